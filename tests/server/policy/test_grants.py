"""Which lines a grant for similar commands covers, and which commands may ride along."""

import pytest

from tandem_server.policy.grants import grants_in
from tandem_server.policy.rule_files import parse_rules
from tandem_server.policy.rules import judge, suggest_similar

MODE = "workspace-write"


def granted(line, escalation):
    return grants_in([suggest_similar(line, escalation, MODE).key], MODE)


def with_message(body, opener="'EOF'"):
    return f'git add -A && git commit -m "$(cat <<{opener}\n{body}\nEOF\n)"'


@pytest.mark.parametrize(
    ("line", "escalation"),
    [
        (with_message('Fix `a` (it\'s $5)\n\n1) "Why"'), "git"),
        (with_message("Plain", "EOF"), "git"),
        ("git commit -F - <<'EOF'\nSubject\nEOF", "git"),
        ("cd web && git add *.py && git commit -m B 2>&1 | tail -3; git log --oneline -1", "git"),
        ("git stash && git switch -c x && git stash pop && git status --short", "git"),
        ("GIT_EDITOR=true git -C . rebase --continue", "git"),
        ("git commit -s -m 'A'; cat a.txt", "git"),
        ("git status; git branch -vv; git stash list", None),
        (with_message("$(touch x)", "EOF"), None),
        (with_message("a\nEOF\ntouch x\ncat <<'EOF'"), None),
        (with_message('EOF)"; touch x; echo "$(cat <<EOF'), None),
        ('git commit -m "$(touch x)"', None),
        ("git add . && make", None),
        ("git add . && echo x > .git/HEAD", None),
        ("git commit -F - > .git/HEAD <<'EOF'\nS\nEOF", None),
        ("git add . && git log --outp=.git/HEAD", None),
        ("git rebase -ix make main", None),
        ("git rebase --ex=make main", None),
        ("git merge -s planted x", None),
        ("git -c core.hooksPath=x commit", None),
        ("PATH=. git commit", None),
        ("git config alias.x y", None),
        ("git gc --prune=now", None),
        ("git pull", None),
    ],
)
def test_git_writes_cover_everyday_lines_and_nothing_that_runs_other_code(line, escalation):
    assert judge(line, (), granted("git add .", "git")).escalation == escalation


@pytest.mark.parametrize(
    ("line", "escalation"),
    [
        ("pip install httpx 2>&1 | tail -n 5", "network"),
        ("cd api && pip install . | grep -i error; echo done", "network"),
        ("pip install x; cat .npmrc", None),
        ("pip install x | tail -5 ../.npmrc", None),
        ("pip install x | grep -r token", None),
        ("pip download x", None),
    ],
)
def test_only_commands_that_open_no_file_ride_along_with_the_network(line, escalation):
    assert judge(line, (), granted("pip install requests", "network")).escalation == escalation


def test_a_prefix_is_offered_for_each_command_that_needs_one():
    grants = granted("cd x && python3 -m unittest a && npm run build | tail", None)
    assert str(grants[0]) == "`python3 -m unittest …`, `npm run build …`"
    assert judge("cd y && python3 -m unittest b", (), grants).decision == "allow"
    assert judge("rm a && python3 -m unittest b", (), grants).decision is None
    assert suggest_similar("git add . && python3 x.py", "git", MODE) is None


def test_a_grant_overrules_no_rule_and_serves_only_its_own_sandbox_mode():
    rules = parse_rules(b'ask = ["git reset"]', "rules.toml")
    ruling = judge("git add . && git reset --hard", rules, granted("git add .", "git"))
    assert (ruling.decision, ruling.escalation) == ("ask", None)
    assert grants_in([suggest_similar("git add .", "git", MODE).key], "read-only") == []


def test_a_rule_can_name_git_and_the_network_together():
    text = b'allow = [{ prefix = "git pull", escalation = ["network", "git"] }]'
    rules = parse_rules(text, "rules.toml", may_escalate=True)
    assert judge("git pull && git log -1", rules).escalation == "git+network"


@pytest.mark.parametrize("start", [".venv/bin/pip install", "/opt/v/bin/python3 -m pip install"])
def test_an_installer_that_is_named_by_its_path_gets_a_grant_inside_the_sandbox(start):
    grants = granted(f"{start} six", "network")
    assert judge(f"{start} httpx | tail -1", (), grants).escalation == "network"
    assert judge("other/bin/pip install httpx", (), grants).escalation is None
    for escalation in ("git", "git+network", "unsandboxed"):
        assert suggest_similar(f"{start} six", escalation, MODE) is None
    for line in ("bin/git fetch", "bin/python x.py", "bin/pip download x", "./setup.sh"):
        assert suggest_similar(line, "network", MODE) is None
