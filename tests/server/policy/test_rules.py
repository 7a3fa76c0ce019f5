"""What the rules say of a command line."""

import subprocess
import sys

import pytest

from tandem_server.core.shell import redirects_in
from tandem_server.policy.rule_files import parse_rules
from tandem_server.policy.rules import judge, suggest_prefix

RULES = parse_rules(
    b"""
    allow = [
        "git status", "head", "echo", "find", "printf", "cd", "./gradlew test", "git push",
        { prefix = "git add", escalation = "git" },
        { prefix = "git commit", escalation = "git" },
        { prefix = "docker ps", escalation = "unsandboxed" },
    ]
    ask = ["git push", "npm publish"]
    forbid = [{ prefix = "git clean", reason = "It deletes work." }, "git push --force", "rm -rf"]
    """,
    "rules.toml",
    may_escalate=True,
)

ALLOWED = [
    "git commit -m \"$(cat <<'E'\nDon't (ever) git clean\nE\n)\"",
    "git status",
    "git status | head -3",
    "git status\ngit status --short # git clean",
    "cd web && git 'status' 2>&1 >/dev/null",
    'echo "git clean"',
    "echo '$(git clean)' 'é; git clean' HEAD~1 HEAD@{1} \\* \"a$\"",
    "if git status; then echo a; else (echo b); fi",
    "git \\\n  status",
    "find . -name '*.py'",
    "./gradlew test",
]
UNMATCHED = [
    "",
    "git status && touch x",
    "git status\ntouch x",
    "git status | head | head\ntouch x && echo",
    "git status\n\\touch x",
    "git status\\\nx",
    "git status\r",
    "git statusx",
    "\\time ! git status",
    "git status $(touch x)",
    "git status > out",
    "git status >&out",
    "head < secret",
    "echo $HOME",
    "echo *.py",
    "echo ~",
    "echo {a,b}",
    "GIT_DIR=x git status",
    "PATH=.; git status",
    "printf -v PATH .; git status",
    "echo 'b[$(touch x)]'; printf -v 'a[_]' x",
    "for PATH in .; do git status; done",
    "git() { echo; }; git status",
    "./git status",
    "/usr/bin/git status",
    "git -c core.fsmonitor=x status",
    "sudo git status",
    "sh -c 'git status'",
    "find . -exec touch x ';'",
    "git log clean",
    "git --no-pager log clean",
    "git -C clean log",
    "git add $FILE",
    "rm *.pyc",
    "rm -r build",
    "rm -- -rf",
    "command -v git clean",
    "sudo -n echo git clean",
    '"$VENV/bin/python" x.py',
    "~/bin/tool clean",
    'source "$VENV/bin/activate"',
    "bash script.sh",
    "cat <<'E' > notes\n$(git clean)\ngit clean\nE",
    "case $x in *) echo $((1 + 2));; esac",
    "[[ -n $a && $b ]] && [ -f x ]",
    "for ((i = 0; i < 3; i++)); do echo ${a[i]:-x}; done",
    "words=(git clean)",
    "cat > big <<E\n" + "It's a long line of $text, in a long file.\n" * 1400 + "E",
    'git commit -m "$(cat <<E\nDon\'t (ever) git clean $HOME\nE\n)"',
]
ASKED = [
    "git push",
    "git status; npm publish",
    "npm --registry x publish",
    "git push --forc",
    "$X clean",
    '"$X" clean',
    "git $X",
    "git cl*n",
    "git {clean,-f}",
    "/usr/bin/g?t clean",
    "git -C $X status",
    "git -c alias.x=clean x",
    "$(echo git) clean",
    "echo clean | xargs git",
    "echo clean | xargs -I% git %",
    "echo 'git clean' | sh",
    "bash <(echo git clean)",
    "source <(echo git clean)",
    'eval "$X"',
    'sh -c "echo $X"',
    "sh -c '\"$@\"' sh git clean",
    "alias g=git",
    "printf -v 'a[$(git clean)]' x",
    "printf -v 'a[b[0]$(git clean)]' x",
    "echo 'open",
    "git status; fi )",
    "echo " + "x" * 70_000,
    "echo " + "$(echo " * 40 + ")" * 40,
    "echo;" * 1001,
    "a|" * 30_000,
    ")" * 60_000,
    "\"$SHELL\" -c 'git clean'",
    'env "$A" git clean',
    'git "$A" web clean',
    'echo "${x@P}"',
    "env " * 5000 + "echo",
]
FORBIDDEN = [
    "make; git clean -fd",
    "git status | git clean",
    "git push origin main --force",
    "rm -fr x",
    "rm x -r -f",
    "'git' \"cl\"e\\an",
    "gi\\\nt $'cl\\x65an'",
    "/usr/bin/git clean",
    "/usr/lib/git-core/git-clean",
    "git -C web -c a=b --no-pager clean",
    "git >log clean",
    "true && git 2>&1 clean",
    "A=1 git clean",
    "env -i -u A B=1 git clean",
    "env -S 'git clean'",
    "echo . | xargs -n 1 git clean",
    "sudo --user root timeout -s KILL 5 nohup nice -n 3 git clean",
    "command git clean",
    "exec -a x git clean",
    "time ! git clean",
    "time -p { git clean; }",
    "eval git clean",
    "uv run git clean",
    "watch -n 1 'git clean'",
    "su -c 'git clean' root",
    "trap 'git clean' EXIT",
    "find . -exec echo {} + -execdir git clean {} \\;",
    "bash -euo pipefail -c \"sh -c 'git clean'\"",
    'sh -c "git clean $X"',
    "sh <<E\ngit clean\nE",
    "sh <<< 'git clean'",
    "cat <<E\n`git clean`\nE",
    "cat <<E | git clean\nx\nE",
    'echo "a $(git clean)"',
    "echo `echo \\`git clean\\``",
    "echo ${x:-`git clean`}",
    "diff <(git clean) x",
    "x=$(git clean)",
    "f() { git clean; }",
    "function f { git clean; }",
    "coproc x { git clean; }",
    "for x in a; do git clean; done",
    "case x in x) git clean;; esac",
    "[[ $(git clean) ]]",
    "a | b | c\ngit clean && e",
    "git clean; echo 'open",
]


@pytest.mark.parametrize(
    ("decision", "lines"),
    [("allow", ALLOWED), (None, UNMATCHED), ("ask", ASKED), ("forbid", FORBIDDEN)],
)
def test_decision(decision, lines):
    rulings = {line[:80]: judge(line, RULES) for line in lines}
    assert {line: r.explain() for line, r in rulings.items() if r.decision != decision} == {}


def test_what_is_hidden_is_not_asked_about_when_there_is_nothing_to_hide():
    assert judge("$X clean", parse_rules(b'allow = ["git"]', "r")).decision is None


def test_the_explanation_has_a_line_for_each_command():
    ruling = judge("git status | wc '\x1b[2J' && env git clean", RULES)
    assert ruling.explain().splitlines() == [
        "forbid",
        "  allow     `git status`: matches allow `git status` in rules.toml",
        "  no match  `wc '\\x1b[2J'`: no rule matches",
        "  no match  `env git clean`: no rule matches",
        "  forbid    `git clean`: matches forbid `git clean` in rules.toml (It deletes work.)",
    ]
    assert (
        ruling.reason == "`git clean`: matches forbid `git clean` in rules.toml (It deletes work.)"
    )


@pytest.mark.parametrize(
    ("line", "approved"),
    [
        ("git add . && git commit -m 'A; b'", ["git"]),
        ("git add . && echo done", ["git"]),
        ("git add . && touch done", []),
        ("git add $(echo x)", []),
        ("git status", []),
        ("", []),
        ("docker ps", ["network", "git", "unsandboxed"]),
    ],
)
def test_an_escalation_needs_every_command_to_name_it(line, approved):
    ruling = judge(line, RULES)
    assert [e for e in ("network", "git", "unsandboxed") if ruling.approves(e)] == approved


def test_suggested_prefixes():
    expected = {
        "git commit -m 'A b'": ["git", "commit"],
        "npm run build -- --watch": ["npm", "run", "build"],
        "python3 -m pytest -q": ["python3", "-m", "pytest"],
        "ls -l": ["ls"],
        "rm -r build": ["rm", "-r", "build"],
    }
    none = ["python3.12 x.py", "node -e 1", "bash", "sh -c ls", "sudo ls", "env", "git", "", "./x"]
    none += ["uv run python", "npm run", "git -C x log", "a && b", "ls $X", "ls > f", "A=1 ls"]
    expected |= dict.fromkeys(none)
    assert {line: suggest_prefix(line) for line in expected} == expected


def test_without_rules_no_parser_is_loaded():
    code = (
        "import sys; from tandem_server.policy.rules import judge; "
        "print(judge('ls', ()).decision, 'tree_sitter' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"None False\n"


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("sort <a >>b 2>&1", [("a", False), ("b", True)]),
        ("echo >| a; cat <> b", [("a", True), ("b", True)]),
        ("""echo > "my plan.md" < 'a b'""", [("my plan.md", True), ("a b", False)]),
        ("""sh -c "echo > a" && echo "b" """, [("a", True)]),
        ("grep '>' a > 'b'", [("b", True)]),
        pytest.param(f"cat > a <<END\n{'x' * 70_000}\nEND", [("a", True)], id="long"),
    ],
)
def test_the_files_of_redirects_are_found(line, found):
    assert redirects_in(line) == found
