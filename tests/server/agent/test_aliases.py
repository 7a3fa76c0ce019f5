"""Calls in other agents' spellings, and which edit tools a model is shown."""

import json
import sys

import pytest

from support.extending import hooks_json, outputs, tool_names, write
from tandem_sdk.testing.model import call, shell
from tandem_server.agent.aliases import canonical, own_name
from tandem_server.agent.tool import BadArguments, Tool
from tandem_server.core.conversation import CLAUDE_NAMES, ToolSpec
from tandem_server.features.plan import UpdatePlan
from tandem_server.tools.base import bind, checked
from tandem_server.tools.files import ApplyPatch, EditFile, ReadFile, WriteFile
from tandem_server.tools.shell import ExecCommand, WriteStdin

TOOLS = (ExecCommand, WriteStdin, ReadFile, ApplyPatch, EditFile, WriteFile, UpdatePlan)
OURS = {tool.name: tool for tool in TOOLS}
TOOLBOX = {tool.name: bind(tool, turn=None) for tool in TOOLS}
PATCH = "*** Begin Patch\n*** Add File: a\n+$x 'y'\n*** End Patch"
HERE = f"apply_patch <<'END'\n{PATCH}\nEND\n"
EDIT = {"path": "a", "old_text": "x", "new_text": ""}
STEP = {"step": "Fix", "status": "in_progress"}


def run(cmd="ls", **more):
    return "exec_command", {"cmd": cmd, **more}


def patched(path="a"):
    return "apply_patch", {"input": PATCH.replace("File: a", f"File: {path}")}


def taken(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    name, values = canonical(name, text, TOOLBOX)
    checked(OURS[name], values)
    return name, values


@pytest.mark.parametrize(
    ("name", "arguments", "meant"),
    [
        (
            "Bash",
            {"command": "ls", "description": "List", "timeout": 60000},
            run(yield_time_ms=60000),
        ),
        ("bash", {"command": "ls", "timeout": 30}, run(yield_time_ms=30000)),
        ("Bash", {"command": "ls", "run_in_background": True}, run(yield_time_ms=1000)),
        (
            "Bash",
            {"command": "ls", "dangerouslyDisableSandbox": True, "description": "Why"},
            run(sandbox_permissions="require_escalated", justification="Why"),
        ),
        (
            "run_shell_command",
            {"command": "ls", "dir_path": "d", "is_background": False},
            run(workdir="d"),
        ),
        ("shell", {"command": ["bash", "-lc", "ls"], "timeout_ms": 500}, run(yield_time_ms=500)),
        ("exec_command", {"cmd": ["echo", "a b", "$x"]}, run("echo 'a b' '$x'")),
        ("exec_command", {"cmd": '["ls", "-l"]'}, run("ls -l")),
        ("exec_command", {"cmd": "[ -f a ]"}, run("[ -f a ]")),
        (
            "exec_command",
            {"cmd": "ls", "shell": "/bin/bash", "login": False, "prefix_rule": ["ls"]},
            run(),
        ),
        ("exec_command", {"cmd": "ls *", "shell": "zsh"}, run("zsh -c 'ls *'")),
        ("functions.exec_command", json.dumps('{"cmd": "ls", "command": "ls"}'), run()),
        ("exec_command", {"cmd": HERE}, patched()),
        ("exec_command", {"cmd": f"cd 'b c' && {HERE}", "workdir": "d"}, patched("d/b c/a")),
        ("exec_command", {"cmd": f"cat <<EOF | apply_patch\n{PATCH}\nEOF"}, patched()),
        ("shell", {"command": ["apply_patch", PATCH]}, patched()),
        ("shell", {"command": ["bash", "-lc", HERE]}, patched()),
        ("exec_command", {"cmd": f"cat >doc <<'E'\n{HERE}E"}, run(f"cat >doc <<'E'\n{HERE}E")),
        ("apply_patch", PATCH, patched()),
        ("apply_patch", {"input": HERE[:-4]}, ("apply_patch", {"input": HERE[:-4]})),
        ("apply_patch", {"patchText": PATCH}, patched()),
        ("apply_patch", {"patch": PATCH, "workdir": "/d"}, patched("/d/a")),
        ("Edit", {"file_path": "a", "old_string": "x", "new_string": ""}, ("edit_file", EDIT)),
        (
            "edit",
            {"filePath": "a", "oldString": "x", "newString": "", "replaceAll": True},
            ("edit_file", EDIT | {"replace_all": True}),
        ),
        (
            "replace",
            EDIT | {"instruction": "Drop x", "expected_replacements": 2},
            ("edit_file", EDIT | {"replace_all": True, "expected_replacements": 2}),
        ),
        (
            "MultiEdit",
            {"path": "a", "edits": [{"oldText": "x", "newText": ""}]},
            ("edit_file", EDIT),
        ),
        (
            "str_replace_based_edit_tool",
            {"command": "view", "path": "a", "view_range": [3, 4]},
            ("read_file", {"path": "a", "offset": 3, "limit": 2}),
        ),
        (
            "read_file",
            {"file_path": "a", "start_line": 5, "end_line": 5},
            ("read_file", {"path": "a", "offset": 5, "limit": 1}),
        ),
        (
            "Write",
            {"file_path": "a", "content": "[1]", "append": False},
            ("write_file", {"path": "a", "content": "[1]"}),
        ),
        (
            "write_stdin",
            {"session_id": 1, "max_output_tokens": 9},
            ("write_stdin", {"session_id": 1}),
        ),
        ("update_plan", {"plan": json.dumps([STEP])}, ("update_plan", {"plan": [STEP]})),
        (
            "TodoWrite",
            {"todos": [{"content": "Fix", "status": "in_progress", "activeForm": "Fixing"}]},
            ("update_plan", {"plan": [STEP]}),
        ),
    ],
)
def test_a_call_whose_meaning_is_plain_is_taken(name, arguments, meant):
    assert taken(name, arguments) == meant


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("write_file", {"path": "a", "content": "", "append": True}, "append"),
        ("write_file", {"path": "a", "content": "", "encoding": "base64"}, "encoding"),
        ("edit_file", EDIT | {"dry_run": True}, "dry_run"),
        ("exec_command", {"cmd": "ls", "command": "rm a"}, "command"),
        ("exec_command", {"cmd": "ls", "env": {"A": "1"}}, "env"),
        ("exec_command", {"cmd": ["ls -l", "pwd"]}, "cmd"),
        ("exec_command", {"cmd": f"mkdir d && {HERE}"}, "call of its own"),
        ("exec_command", {"cmd": f"{HERE}make test"}, "call of its own"),
        ("exec_command", {"cmd": f"{HERE}rm a\nEND"}, "call of its own"),
        ("exec_command", {"cmd": HERE.removesuffix("END\n")}, "call of its own"),
    ],
)
def test_a_call_that_would_lose_meaning_is_refused(name, arguments, message):
    with pytest.raises(BadArguments, match=message):
        taken(name, arguments)


def test_another_programs_tool_keeps_its_name_and_keys():
    schema = {"properties": {"ids": {"type": "array"}, "command": {"type": "string"}}}
    theirs = Tool(ToolSpec(name="bash", description="", parameters=schema), None)
    sent = json.dumps({"ids": "[1]", "command": "[2]", "description": None})
    assert canonical("bash", sent, TOOLBOX | {"bash": theirs}) == (
        "bash",
        {"ids": [1], "command": "[2]", "description": None},
    )


async def test_the_gates_judge_the_call_that_was_meant(tandem, thread, model, project):
    guard = "import sys; sys.exit(2 * ('/locked' in sys.stdin.read()))"
    write(script := tandem.home.root / "guard.py", guard)
    hooks = hooks_json(PreToolUse=("Write", f"{sys.executable} -IS {script}"))
    write(tandem.home.root / "hooks.json", hooks)
    write(tandem.home.root / "rules.toml", 'forbid = ["rm"]')

    blocked, forbidden, protected, added, miscounted = await outputs(
        thread,
        model,
        shell(HERE.replace("File: a", "File: locked")),
        call("Bash", command=["rm", "README.md"]),
        shell(HERE, workdir=".git"),
        shell(HERE),
        call("replace", file_path="a", old_string="'", new_string="", expected_replacements=3),
    )

    assert "hook blocked" in blocked and "rule" in forbidden and ".git is protected" in protected
    assert added == "Added a." and "2 places in a, not 3" in miscounted
    assert (project / "a").read_text() == "$x 'y'\n"
    assert (project / "README.md").exists() and not (project / "locked").exists()
    decided = [each for each in tandem.records(thread.id, "call_decided") if "call" in each]
    assert [each["call"]["name"] for each in decided] == [
        "apply_patch",
        "exec_command",
        "apply_patch",
    ]


async def test_a_model_is_shown_its_own_edit_format_and_may_use_the_others(tandem, thread, model):
    async def listed(name):
        await thread.run("Go", model=name)
        return [each for each in tool_names(model.requests[-1]) if each in OURS][3:-1]

    for name in ("gpt-5.5", "openai/gpt-oss-20b", "o3"):
        assert await listed(name) == ["apply_patch"]
    for name in ("claude-sonnet-5-6", "olmo2", "Qwen3-Coder-GPTQ"):
        assert await listed(name) == ["edit_file", "write_file"]
    assert await outputs(thread, model, shell(HERE)) == ["Added a."]

    tandem.configure('edit_tools = ["write_file"]')
    assert await listed("gpt-5.5") == ["write_file"]
    for told in await outputs(thread, model, shell(HERE), call("edit_file", **EDIT)):
        assert "has no tool" in told


def test_a_model_may_call_each_tool_by_the_name_that_hooks_and_rules_have_for_it():
    for own, names in CLAUDE_NAMES.items():
        assert {own_name(name, CLAUDE_NAMES) for name in names} == {own}
