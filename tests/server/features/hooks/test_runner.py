"""Hooks as real processes, in the real sandbox."""

import asyncio
import json
import os
import shlex
import sys

import pytest
from msgspec.structs import replace

from tandem_protocol.home import Home
from tandem_server.agent.tool import ToolOutput
from tandem_server.core.authority import Authority
from tandem_server.core.config import Config
from tandem_server.core.conversation import ToolResult
from tandem_server.features.hooks.config import parse_hooks
from tandem_server.features.hooks.runner import HookResult, HookRunner
from tandem_server.sandbox.launcher import Launcher
from tandem_server.sandbox.processes import Processes

PYTHON = shlex.quote(os.path.realpath(sys.executable))
LS = ("exec_command", {"cmd": "ls"}, "call")
PATCH = """\
*** Begin Patch
*** Add File: new.py
+x = 1
*** Update File: old.py
*** Move to: moved.py
@@
-a
+b
*** Delete File: link
*** End Patch"""


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project/web").mkdir(parents=True)
    return tmp_path.resolve() / "project"


@pytest.fixture
async def hooks(tmp_path, root, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "state").mkdir()
    launcher = Launcher(Home(tmp_path / "state"))
    processes = Processes(launcher)

    def make(event, *commands, matcher="", timeout=60, sandboxed=False, **powers):
        given = [c if isinstance(c, dict) else {"command": c} for c in commands]
        entries = [{"type": "command", "timeout": timeout} | each for each in given]
        content = json.dumps({"hooks": {event: [{"matcher": matcher, "hooks": entries}]}})
        defaults = {"sandbox": "workspace-write", "approval": "on-request", "workspace": str(root)}
        return HookRunner(
            hooks=parse_hooks(content.encode(), "hooks.json", sandboxed=sandboxed).hooks,
            processes=processes,
            authority=Authority(**defaults | powers),
            config=Config(model_providers={"p": {"base_url": "http://p", "env_key": "PROVIDER"}}),
            project_root=root,
            env={"PATH": os.environ["PATH"], "COLOUR": "red", "MY_TOKEN": "t", "PROVIDER": "k"},
            thread_id="thread",
            turn_id="turn",
            model="model",
        )

    yield make
    await processes.aclose()
    await launcher.aclose()


def says(**output):
    return f"echo {shlex.quote(json.dumps(output))}"


def specific(**output):
    return says(hookSpecificOutput=output)


def taken(root):
    path = root / "seen"
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return [json.loads(line) for line in lines]


async def test_a_guard_runs_from_the_root_and_covers_commands_and_typing(hooks, root):
    (root / "guard.py").write_text(
        "import json, sys\n"
        "if 'deploy' in json.load(sys.stdin)['tool_input']['command']:\n"
        "    print('noise'); print('No deploys.', file=sys.stderr); sys.exit(2)\n"
    )
    runner = hooks("PreToolUse", f"{PYTHON} guard.py", matcher="Bash", workspace=f"{root}/web")

    started = await runner.pre_tool_use("exec_command", {"cmd": "deploy", "workdir": "/"}, "c")
    typed = await runner.pre_tool_use("write_stdin", {"session_id": 1, "chars": "deploy\x04"}, "c")

    line = f"PreToolUse hook `{PYTHON} guard.py` of hooks.json: exit 2, blocked"
    assert started == typed == HookResult(blocked="No deploys.", log=(line,))
    assert (await runner.pre_tool_use(*LS)).blocked is None
    assert await runner.pre_tool_use("write_stdin", {"session_id": 1}, "c") == HookResult()
    assert await runner.pre_tool_use("read_file", {"path": "deploy"}, "c") == HookResult()


async def test_each_event_gets_its_documented_input(hooks, root):
    def hook(event, **options):
        return hooks(event, "cat >> seen", **options)

    await hook("PostToolUse", matcher="mcp__docs__.*").post_tool_use(
        "mcp__docs__a", {}, "c", ToolOutput(ToolResult(text="out"))
    )
    await hook("UserPromptSubmit").user_prompt_submit("Hi é")
    await hook("SessionStart", matcher="startup|clear").session_start("resume")
    await hook("SessionStart", matcher="startup|clear").session_start("startup")
    await hook("Stop").stop("Done.", 0)
    await hook("Stop").stop(None, 1)

    common = {"session_id": "thread", "turn_id": "turn", "transcript_path": None, "cwd": str(root)}
    common |= {"model": "model", "permission_mode": "default"}
    call = {"tool_name": "mcp__docs__a", "tool_input": {}, "tool_use_id": "c"}
    call["tool_response"] = {"output": "out", "stdout": "out", "stderr": "", "success": True}
    assert taken(root) == [
        {**common, "hook_event_name": event, **fields}
        for event, fields in [
            ("PostToolUse", call),
            ("UserPromptSubmit", {"prompt": "Hi é"}),
            ("SessionStart", {"source": "startup"}),
            ("Stop", {"stop_hook_active": False, "last_assistant_message": "Done."}),
            ("Stop", {"stop_hook_active": True, "last_assistant_message": None}),
        ]
    ]


async def test_file_hooks_see_every_file(hooks, root):
    (root / "link").symlink_to(".env")

    async def seen(matcher, tool, *keys, **arguments):
        await hooks("PreToolUse", "cat >> seen", matcher=matcher).pre_tool_use(tool, arguments, "c")
        return [(e["tool_name"], *(e["tool_input"][key] for key in keys)) for e in taken(root)]

    assert await seen("Edit|Write", "apply_patch", "file_path", input=PATCH) == [
        ("Write", f"{root}/new.py"),
        *(("Edit", f"{root}/{name}") for name in ("old.py", "moved.py", "link", ".env")),
    ]
    edit = {"path": "web/../a", "old_text": "x\n", "new_text": "y\n"}
    assert await seen("*", "edit_file", "file_path", "old_string", "new_string", **edit) == [
        ("Edit", f"{root}/a", "x\n", "y\n")
    ]
    assert await seen("apply_patch|Edit", "edit_file", "command", **edit) == [
        ("apply_patch", "*** Begin Patch\n*** Update File: web/../a\n@@\n-x\n+y\n*** End Patch")
    ]
    assert await seen("Write", "edit_file", **edit) == []
    assert await seen("Write", "write_file", "content", path="a", content="z") == [("Write", "z")]
    assert await seen("Read", "read_file", "file_path", path="a") == [("Read", f"{root}/a")]


async def test_output_is_read_as_documented(hooks):
    expected = {
        specific(permissionDecision="deny", permissionDecisionReason="No"): HookResult(
            blocked="No"
        ),
        "echo Checking; " + says(decision="block", reason="No"): HookResult(blocked="No"),
        specific(permissionDecision="ask", permissionDecisionReason="Sure?"): HookResult(
            ask="Sure?"
        ),
        specific(permissionDecision="allow"): HookResult(),
        specific(additionalContext="Note") + "; echo noise >&2": HookResult(context="Note"),
        says(**{"continue": False}, stopReason="Enough"): HookResult(stop="Enough"),
        says(systemMessage="Look"): HookResult(warnings=("Look",)),
        "echo plain": HookResult(),
    }
    for command, outcome in expected.items():
        assert replace(await hooks("PreToolUse", command).pre_tool_use(*LS), log=()) == outcome
    together = await hooks("PreToolUse", *expected).pre_tool_use(*LS)
    assert (together.blocked, together.ask, len(together.log)) == ("No", "Sure?", len(expected))

    failed = await hooks("PreToolUse", "echo Oops >&2; exit 1").pre_tool_use(*LS)
    assert failed.blocked is None and failed.warnings[0].endswith("blocks nothing. Oops")
    rewrite = specific(permissionDecision="allow", updatedInput={"command": "x"})
    assert "rewrite" in (await hooks("PreToolUse", rewrite).pre_tool_use(*LS)).ask
    assert (await hooks("UserPromptSubmit", "echo plain").user_prompt_submit("")).context == "plain"
    start = await hooks("SessionStart", "echo Hm >&2; exit 2").session_start("startup")
    assert start.blocked is None and start.warnings[0].endswith("Hm")


async def test_a_broken_guard_blocks_and_is_no_verdict(hooks):
    causes = {
        "no-such-program": "could not start",
        "./web": "could not start",
        f"{PYTHON} missing.py": "can't open file",
        f"{PYTHON} -c 'import missing'": "No module named",
        "sh missing.sh": "could not start",
        "echo 'open": "could not start",
        "no-such-jq | grep -q rm && exit 2; exit 0": "no-such-jq: command not found",
        f"{PYTHON} missing.py | cat": "can't open file",
        "kill -9 $$": "signal 9",
        "echo '{\"decision\": '": "not valid JSON",
        says(decision="never"): "'never' is not",
    }
    for command, cause in causes.items():
        outcome = await hooks("PreToolUse", command).pre_tool_use(*LS)
        assert outcome.broken and cause in outcome.blocked and "neither judged" in outcome.blocked
    elsewhere = replace(hooks("PreToolUse", "true"), project_root=hooks("Stop").project_root / "no")
    assert (await elsewhere.pre_tool_use(*LS)).broken

    stop = await hooks("Stop", f"{PYTHON} missing.py").stop("", 0)
    assert stop.blocked is None and "is broken" in stop.warnings[0]


async def test_a_stop_hook_cannot_loop_for_ever(hooks):
    runner = hooks("Stop", "echo More >&2; exit 2")
    assert (await runner.stop("", 7)).blocked == "More"
    last = await runner.stop("", 8)
    assert last.blocked is None and "the limit" in last.warnings[0]


async def test_a_timeout_or_a_cancellation_kills_the_hook(hooks, root):
    runner = hooks("PreToolUse", "sleep 600", timeout=0.05)
    outcome = await runner.pre_tool_use(*LS)
    assert outcome.broken and "timeout of 0.05 s" in outcome.blocked

    os.mkfifo(root / "started")
    task = asyncio.create_task(hooks("Stop", "echo > started; sleep 600").stop("", 0))
    await asyncio.to_thread((root / "started").read_text)
    running = runner.processes.running()
    task.cancel()
    await asyncio.wait([task])
    for process in running:
        await process.wait_for_all(30)  # Its child may be reaped after it.
    assert task.cancelled() and running and not runner.processes.running()


async def test_input_of_any_size_and_capped_output(hooks, root):
    prompt = "é" * 2_000_000
    await hooks("UserPromptSubmit", "cat > seen").user_prompt_submit(prompt)
    assert taken(root)[0]["prompt"] == prompt

    flood = "yes | head -c 3000000; yes No | head -c 3000000 >&2; exit 2"
    outcome = await hooks("UserPromptSubmit", flood).user_prompt_submit(prompt)
    assert outcome.blocked.startswith("No\nNo") and len(outcome.blocked) < 10_100


async def test_a_projects_hook_has_the_turns_sandbox_and_the_homes_has_none(hooks, root):
    probe = 'touch made; echo "$CLAUDE_PROJECT_DIR $TANDEM_PROJECT_DIR $COLOUR$MY_TOKEN$PROVIDER."'

    async def run(**options):
        outcome = await hooks("SessionStart", probe, **options).session_start("startup")
        made = (root / "made").exists()
        (root / "made").unlink(missing_ok=True)
        return outcome.context, made

    agent = {"sandbox": "read-only", "workspace_only": True}
    assert await run(sandboxed=True) == (f"{root} {root} red.", True)
    assert await run(sandboxed=True, sandbox="read-only") == (f"{root} {root} red.", False)
    assert await run(sandboxed=True, **agent) == (f"{root} {root} .", False)
    assert await run(**agent) == (f"{root} {root} red.", True)

    (root / ".tandem").mkdir()
    (root / ".tandem/guard.sh").write_text("echo No >&2; exit 2")
    guard = hooks("PreToolUse", "sh .tandem/guard.sh", sandboxed=True, **agent)
    assert (await guard.pre_tool_use(*LS)).blocked == "No"


async def test_args_reach_the_program_as_written(hooks, root):
    (root / "my guard").write_text('#!/bin/sh\nprintf "%s|" "$@" >&2; exit 2\n')
    (root / "my guard").chmod(0o755)
    args = ["a b", "$HOME; `x` 'y'", "", "${CLAUDE_PROJECT_DIR}/z"]
    guard = {"command": "${CLAUDE_PROJECT_DIR}/my guard", "args": args}

    outcome = await hooks("PreToolUse", guard, guard | {"args": ["other"]}).pre_tool_use(*LS)

    assert outcome.blocked == f"a b|$HOME; `x` 'y'||{root}/z|\n\nother|"
    assert (await hooks("PreToolUse", {"command": "true x", "args": []}).pre_tool_use(*LS)).broken


async def test_on_failure_blocks_a_call_or_a_prompt_but_keeps_no_turn_going(hooks):
    strict = {"command": "echo Oops >&2; exit 1", "onFailure": "block"}

    call = await hooks("PreToolUse", strict, strict["command"]).pre_tool_use(*LS)

    assert call.broken and "exited with 1" in call.blocked and "Oops" in call.blocked
    assert "Oops" in (await hooks("UserPromptSubmit", strict).user_prompt_submit("")).blocked
    assert (await hooks("Stop", strict).stop("", 0)).blocked is None
    denial = says(decision="block", reason="No") + "; exit 1"
    assert (await hooks("PreToolUse", denial).pre_tool_use(*LS)).blocked == "No"


async def test_one_command_under_two_conditions_sees_the_files_of_both(hooks, root):
    rules = ("Edit(new.*)", "Edit(old.*)", "Edit(old.py)")
    runner = hooks("PreToolUse", *({"command": "cat >> seen", "if": rule} for rule in rules))

    await runner.pre_tool_use("apply_patch", {"input": PATCH}, "c")

    seen = sorted(each["tool_input"]["file_path"] for each in taken(root))
    assert seen == [f"{root}/new.py", f"{root}/old.py"]
    assert await runner.pre_tool_use(*LS) == HookResult()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"type": "prompt", "prompt": "Is it safe?"}, "its type is 'prompt'"),
        ({"command": "true", "shell": "powershell"}, "its shell is 'powershell'"),
        ({"command": "true", "env": {"STRICT": "1"}}, "does not know: env"),
    ],
)
async def test_a_guard_that_cannot_run_as_written_blocks_what_it_matches(hooks, entry, cause):
    runner = hooks("PreToolUse", entry | {"if": "Bash(ls *)"}, matcher="Bash")

    outcome = await runner.pre_tool_use(*LS)

    assert outcome.broken and cause in outcome.blocked
    assert await runner.pre_tool_use("exec_command", {"cmd": "pwd"}, "c") == HookResult()
