"""What Claude Code's and Codex's rules decide."""

import json

import pytest

from tandem_server.policy.guard_files import parse_guard_file
from tandem_server.policy.rules import judge


def denying(*rules, encoding="utf-8"):
    content = json.dumps({"permissions": {"deny": rules}}).encode(encoding)
    return parse_guard_file(content, "settings.json")


@pytest.mark.parametrize(
    ("rule", "line", "decision"),
    [
        ("Bash", "ls", "forbid"),
        ("Bash(git push:*)", "make; git -C web push", "forbid"),
        ("Bash(git push *)", "git pushy", None),
        ("Bash(install :*)", "install a b", "forbid"),
        ("Bash(sudo *)", "sudo ls", "forbid"),
        ("Bash(git push)", "git push", "forbid"),
        ("Bash(git push)", "git push origin", None),
        ("Bash(git push --force*)", "git push --force-with-lease", "forbid"),
        ("Bash(git push --force*)", "git push origin --force", "forbid"),
        ("Bash(git push --force*)", 'git commit -m "$(date)"', None),
        ("Bash(git * main)", "sh -c 'git merge main'", "forbid"),
        ("Bash(git * main)", "git status && echo main", None),
        ("Bash(rm -rf /)", "/bin/rm -rf '/'", "forbid"),
        ("Bash(rm -rf /)", "rm -rf /tmp/x", None),
        ("Bash(rm -rf /)", 'rm -rf "$X"', "ask"),
        ("Bash(curl * | sh)", "curl -s x  | sh", "forbid"),
        ("Bash(curl * | sh)", "curl -s x | wc", None),
        ("Bash(.venv/bin/*)", ".venv/bin/pip list", "forbid"),
    ],
)
def test_a_rule_about_commands(rule, line, decision):
    assert judge(line, denying(rule).rules).decision == decision


@pytest.mark.parametrize(
    ("rule", "covered", "free"),
    [
        ("Read(.env)", "/p/web/a/.env", "/elsewhere/.env"),
        ("Read(./.env)", "/p/.env", "/p/web/a/.env"),
        ("Read(secrets/**)", "/p/a/secrets/b", "/p/secrets.txt"),
        ("Edit(/src/**)", "/p/src/a", "/p/web/src/a"),
        ("Grep(~/notes)", "/u/notes/a", "/p/notes/a"),
        ("Write(//**/*.pem)", "/etc/A.PEM", "/etc/a.txt"),
    ],
)
def test_a_rule_about_paths(rule, covered, free):
    (rule,) = denying(rule).tool_rules
    assert [rule.covers(path, "/p/web", "/p", "/u") for path in (covered, free)] == [True, False]


def test_what_cannot_be_applied_is_named_and_the_rest_holds():
    odd = ["Bash(run_in_background:true)", "Agent(model:opus)", "PowerShell", "Bash(rm"]
    file = denying(*odd, "Bash(rm:*)", "mcp__db", encoding="utf-16")
    assert [each.split("'")[1] for each in file.unapplied] == odd
    assert (len(file.rules), len(file.tool_rules)) == (1, 1)


def test_any_tool_that_hooks_know_can_be_denied():
    file = denying("AskUserQuestion", "TodoWrite", "Task", "WebSearch")
    assert (len(file.tool_rules), file.unapplied) == (4, [])


def test_codexs_rules_are_read_and_never_run():
    content = b"""\xef\xbb\xbf# Rules\r
VERBS = ["push", "fetch"]\r
prefix_rule(pattern=["git", VERBS], decision="prompt", justification="It leaves.", match=[f()])
prefix_rule(pattern=["ls"])
prefix_rule(pattern=[open("x").read()], decision="forbidden")
"""
    file = parse_guard_file(content, "a.rules")
    assert [(rule.decision, *rule.prefix) for rule in file.rules] == [
        ("ask", "git", "push"),
        ("ask", "git", "fetch"),
        ("allow", "ls"),
    ]
    assert [each[:6] for each in file.unapplied] == ["line 5"]
