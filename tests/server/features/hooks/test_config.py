"""Reading hooks.json."""

import json

import pytest
from msgspec.structs import replace

from tandem_protocol.home import Home
from tandem_server.core.errors import ConfigError
from tandem_server.features.hooks.calls import RuleFolders, views_of
from tandem_server.features.hooks.config import Hook, HookFile, home_hooks, parse_hooks

GROUP = {"matcher": "Bash", "hooks": [{"type": "command", "command": "guard", "timeout": 5}]}
GUARD = Hook("PreToolUse", "Bash", "guard", 5, "h", sandboxed=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "document",
    [
        {"hooks": {"PreToolUse": [GROUP]}},
        {"$schema": "x", "permissions": {"allow": []}, "Hooks": {"pre_tool_use": GROUP}},
        {"description": "Mine", "PreToolUse": [GROUP]},
        {"PreToolUse": [GROUP | {"_comment": "Why", "description": "What"}]},
    ],
)
def test_spellings_of_one_hook(document, encoding):
    assert parse_hooks(json.dumps(document).encode(encoding), "h") == HookFile((GUARD,))


def test_what_only_other_agents_support_is_a_warning():
    entries = [{"type": "prompt", "prompt": "x"}, GROUP["hooks"][0] | {"async": True}]
    others = ["PostToolUseFailure", "SessionEnd", "SubagentStop", "StopFailure", "Setup"]
    events = {"PostToolUse": [GROUP | {"hooks": entries}], **dict.fromkeys(others, GROUP)}
    file = parse_hooks(json.dumps({"hooks": events}).encode(), "h")
    assert file.hooks == (replace(GUARD, event="PostToolUse"),)
    for warning, word in zip(file.warnings, ["'prompt'", "async", *others], strict=True):
        assert warning.startswith("h: ") and word in warning


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"hooks": {,}}', "not valid JSON.*line 2"),
        ("[]", "must be an object"),
        ('{"hooks": {"PreTooluse": [], "PreToolUse": []}}', "given twice"),
        ('{"hooks": {"PreToolsUse": []}}', "Did you mean PreToolUse"),
        ('{"Stop": [{"command": "x"}]}', r'Stop\[0\] needs "hooks"'),
        ('{"Stop": [{"matchers": "x", "hooks": []}]}', "Did you mean matcher"),
        ('{"Stop": [{"matcher": "(", "hooks": []}]}', "not a regular expression"),
        ('{"Stop": [{"matcher": "Bash(rm *)", "hooks": []}]}', "must name tools only"),
        ('{"Stop": [{"hooks": [{"type": "comand", "command": "x"}]}]}', "Did you mean command"),
        ('{"Stop": [{"hooks": [{"command": ["x"]}]}]}', r"Stop\[0\].hooks\[0\].command"),
        ('{"Stop": [{"hooks": [{"command": "x", "timeout": 0}]}]}', "above 0"),
        ('{"Stop": [{"hooks": [{"command": "x", "args": "a b"}]}]}', "args must be a list"),
        ('{"Stop": [{"hooks": [{"command": "x", "onFailure": "deny"}]}]}', "onFailure must be"),
        ('{"Stop": [{"hooks": [{"command": "x", "if": "Bash(a) || Bash(b)"}]}]}', "one rule"),
        ('{"Stop": [{"hooks": [{"command": "x", "if": "rm -rf"}]}]}', "one rule"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_mistake_names_the_file_and_the_place(text, message):
    with pytest.raises(ConfigError, match=f"^my/hooks.json.*{message}"):
        parse_hooks(text.encode(), "my/hooks.json")


@pytest.mark.parametrize(
    ("matcher", "count"), [("Bash.", 1), ("mcp__a__b", 0), ("^(Edit|X)$", 0), ("hub_send", 0)]
)
def test_a_matcher_that_names_no_tool_is_a_warning(matcher, count):
    content = json.dumps({"PreToolUse": [GROUP | {"matcher": matcher}]}).encode()
    assert len(parse_hooks(content, "h", ("exec_command", "hub_send")).warnings) == count


def test_only_the_homes_hooks_are_unsandboxed(tmp_path):
    assert home_hooks(Home(tmp_path)) == HookFile()
    (tmp_path / "hooks.json").write_text(json.dumps({"PreToolUse": [GROUP]}))
    assert [hook.sandboxed for hook in home_hooks(Home(tmp_path)).hooks] == [False]


@pytest.mark.parametrize(
    ("rule", "tool", "subject", "selected"),
    [
        ("Bash(rm *)", "exec_command", "ls", False),
        ("Bash(rm *)", "exec_command", "rmdir a; echo rm a > b", False),
        ("Bash(rm *)", "exec_command", "echo $(date)", False),
        ("Bash(rm *)", "exec_command", "rm", True),
        ("Bash(rm\xa0 *)", "exec_command", "rm a", True),
        ("Bash(rm:*)", "exec_command", "A=b /bin/rm -r a", True),
        ("Bash(rm *)", "exec_command", "make && sudo sh -c 'rm a'", True),
        ("Bash(rm *)", "exec_command", "echo `rm a`", True),
        ("Bash(rm *)", "exec_command", "$PROGRAM a", True),
        ("Bash(git push *)", "exec_command", "git pull", False),
        ("Bash(git push *)", "exec_command", "git $WHAT", True),
        ("Bash(git * main)", "exec_command", "git push origin 'main'", True),
        ("Bash(npm test)", "exec_command", "npm test -- a", False),
        ("Bash", "read_file", "a", False),
        ("Edit(*.ts)", "write_file", "deep/a.ts", True),
        ("Edit(*.ts)", "read_file", "a.ts", False),
        ("Write(*.ts)", "write_file", "a.py", False),
        ("Read(src/**)", "read_file", "src/a/b", True),
        ("Read(src/**)", "read_file", "lib/src/b", False),
        ("Read(./.env)", "read_file", "a/../.env", True),
        ("Read(/docs/**)", "read_file", "../docs/a", True),
        ("Read(~/notes/*)", "read_file", "/me/notes/a", True),
        ("Read(//me/**)", "read_file", "/you/a", False),
        ("mcp__docs", "mcp__docs__find", "", True),
        ("mcp__docs__*", "mcp__docs2__find", "", False),
    ],
)
def test_a_condition_selects_calls(rule, tool, subject, selected):
    content = json.dumps({"PreToolUse": {"hooks": {"command": "x", "if": rule}}}).encode()
    (hook,) = parse_hooks(content, "h").hooks
    folders = RuleFolders(cwd="/me/project/web", project="/me/project", home="/me")
    (view,) = views_of(tool, {"cmd": subject, "path": subject, "content": ""}, folders.cwd)
    assert view.meets(hook.condition, folders) == selected
