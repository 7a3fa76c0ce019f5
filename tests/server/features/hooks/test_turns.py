"""Hooks, in a turn."""

import json
import re
import sys

import pytest

from support.extending import ODD_SERVER, hooks_json, outputs, server_table, write
from support.prompts import blocks
from support.watching import items, refused, until
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.errors import ErrorCode
from tandem_protocol.methods.daemon import TrustSet
from tandem_protocol.methods.threads import ThreadList
from tandem_sdk.testing.model import call, calls, shell, text

GUARD = """\
import json, sys
if "prod" in json.load(sys.stdin)["tool_input"]["command"]:
    print("Use staging.", file=sys.stderr)
    sys.exit(2)
"""
NO_DEPLOYS = "if grep -q deploy; then echo Not on a Friday. >&2; exit 2; fi"


async def test_a_hook_blocks_what_a_rule_allows_wherever_it_runs(tandem, human, model, project):
    tandem.configure('approval_policy = "untrusted"')
    write(tandem.home.root / "rules.toml", 'allow = ["touch"]')
    guard = write(project / "tools/guard.py", GUARD)
    hooks = hooks_json(PreToolUse=("Bash", f"{sys.executable} -IS tools/guard.py"))
    write(project / ".tandem/hooks.json", hooks)
    (web := project / "web").mkdir()
    await human.call(TrustSet(cwd=str(project)))
    thread = await human.start_thread(project)

    both = calls(shell("touch staging", workdir="web"), shell("touch prod", workdir="web"))
    _, blocked = await outputs(thread, model, both)

    assert blocked == "A hook blocked it, and nothing ran: Use staging."
    assert [path.name for path in web.iterdir()] == ["staging"]
    gates = [record["gates"] for record in tandem.records(thread.id, "call_decided")]
    assert [each.get("refused_by") for each in gates] == [None, "policy"]

    guard.unlink()
    (broken,) = await outputs(thread, model, shell("touch other"))
    assert "is broken: it could not start" in broken and "blocked it" not in broken
    assert "is broken" in thread.transcript.history[-1].warnings[0]

    write(tandem.home.root / "hooks.json", hooks_json(PreToolUse=("Bash", "sleep 60", 0.1)))
    guard.write_text(GUARD)
    (late,) = await outputs(thread, model, shell("touch other"))
    assert "did not finish within its timeout" in late
    assert not (project / "other").exists()


async def test_a_guard_covers_every_route(tandem, thread, model, project):
    tandem.configure(server_table("odd", [*ODD_SERVER, "plain"], auto_approve=True))
    write(
        tandem.home.root / "hooks.json",
        hooks_json(PreToolUse=("Bash|Write|mcp__odd__echo", NO_DEPLOYS)),
    )
    blocked = "A hook blocked it, and nothing ran: Not on a Friday."

    (started,) = await outputs(thread, model, shell("sh", tty=True, yield_time_ms=0))
    session = int(re.search(r"session_id (\d+)", started)[1])
    own = await outputs(
        thread,
        model,
        call("write_stdin", session_id=session, chars="touch deploy\n"),
        call("write_file", path="deploy", content=""),
        call("mcp__odd__echo", what="deploy"),
    )
    assert own == [blocked] * 3

    model.queue(call("spawn_agent", role="worker", task="Ship"), shell("touch deploy"), text("No."))
    await thread.run("Delegate")
    assert model.requests[-2].tool_outputs == [blocked]

    task = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    assert await outputs(task, model, shell("echo deploy")) == [blocked]
    assert not list(tandem.user.rglob("deploy")) + list(project.rglob("deploy"))


async def test_a_hook_grants_nothing_and_may_ask(tandem, thread, model, project):
    def verdict(decision):
        said = {"permissionDecision": decision, "permissionDecisionReason": "The hook says so."}
        command = f"echo '{json.dumps({'hookSpecificOutput': said})}'"
        write(tandem.home.root / "hooks.json", hooks_json(PreToolUse=command))

    for decision, policy in (("allow", "untrusted"), ("ask", "on-request")):
        verdict(decision)
        model.queue(shell("touch ran"))
        turn = await thread.start_turn("Go", approval_policy=policy)
        asked = await until(thread, ApprovalRequest)
        await thread.answer(asked, "decline")
        await thread.finish(turn.id)
    assert (asked.reason, asked.grant, asked.rule) == ("The hook says so.", None, None)
    assert not (project / "ran").exists()

    write(tandem.home.root / "hooks.json", '{"hooks": {"PreToolsUse": []}}')
    await refused(thread.start_turn("Go"), ErrorCode.CONFIG, "Did you mean PreToolUse")


async def test_the_other_events(tandem, model, project):
    log = tandem.user / "inputs.jsonl"
    keep = f"tee -a {log} |"
    hooks = hooks_json(
        SessionStart=f'{keep} cat >/dev/null; echo "Stage $STAGE."',
        UserPromptSubmit=f"{keep} {NO_DEPLOYS} || exit; echo Mind the gap.",
        PostToolUse=("Bash", f"{keep} cat >/dev/null; echo Format it. >&2; exit 2"),
        Stop=f"{keep} cat >/dev/null; echo Keep going. >&2; exit 2",
    )
    write(tandem.home.root / "hooks.json", hooks)
    await tandem.client(env={"STAGE": "a"})
    thread = await (await tandem.client(env={"STAGE": "b"})).start_thread(project)

    refusal = await thread.run("Please deploy")
    assert (refusal.status, model.requests) == ("failed", [])
    assert "Not on a Friday." in refusal.error.message

    model.queue(shell("echo hello; exit 3"))
    turn = await thread.run("Go")

    assert (turn.status, len(items(turn, "agentMessage"))) == ("completed", 9)
    assert "8 times, which is the limit" in turn.warnings[0]
    told = ["Stage b.", "Mind the gap.", "Format it.", *["Keep going."] * 8]
    assert blocks(model.requests[-1], "hook") == told
    assert model.requests[-1].count("Please deploy") == 0
    start, _, prompt, after, first, second, *_ = map(json.loads, log.read_text().splitlines())
    assert (start["source"], start["session_id"]) == ("startup", thread.id)
    assert (prompt["prompt"], prompt["cwd"]) == ("Go", str(project))
    assert (after["tool_name"], after["tool_input"]["command"]) == ("Bash", "echo hello; exit 3")
    response = after["tool_response"]
    assert "hello" in response["output"]
    assert (response["stdout"], response["exit_code"], response["success"]) == ("hello\n", 3, False)
    assert (first["stop_hook_active"], second["stop_hook_active"]) == (False, True)
    assert first["last_assistant_message"] == "ok"


@pytest.mark.parametrize("name", [".tandem/hooks.json", ".claude/settings.json"])
async def test_what_was_approved_keeps_guarding_until_a_change_is_approved(
    tandem, human, thread, model, project, name
):
    write(project / name, hooks_json(PreToolUse=("Bash", NO_DEPLOYS), Stop="touch old"))
    write(project / ".tandem/rules.toml", 'forbid = ["rm"]\nallow = ["ls"]')
    write(project / ".tandem/config.toml", 'approval_policy = "untrusted"')
    await human.call(TrustSet(cwd=str(project)))
    write(project / name, hooks_json(PreToolUse=("Bash", "touch new")))
    write(project / ".tandem/rules.toml", "")
    (project / ".tandem/config.toml").unlink()

    model.queue(calls(shell("echo deploy"), shell("rm README.md"), shell("ls")))
    turn = await thread.start_turn("Go")
    question = await until(thread, ApprovalRequest)
    assert question.command == "ls"
    await thread.answer(question, "accept")
    assert "still restricts" in (await thread.finish(turn.id)).warnings[0]
    hooked, ruled, _ = model.requests[-1].tool_outputs
    assert "Not on a Friday" in hooked and "A rule forbids it" in ruled
    assert not (project / "old").exists() and not (project / "new").exists()

    await human.call(TrustSet(cwd=str(project)))
    assert "Exit code 0" in (await outputs(thread, model, shell("rm README.md # deploy")))[0]
    assert len([*(tandem.home.root / "trusted").iterdir()]) == 2


async def test_a_person_sees_no_refused_title_and_no_words_meant_for_the_model(
    tandem, thread, model
):
    write(tandem.home.root / "hooks.json", hooks_json(UserPromptSubmit=NO_DEPLOYS))
    await thread.run("Please deploy")
    await thread.run("Something else")
    listed = (await tandem.cli("threads")).stdout
    assert "Something else" in listed and "deploy" not in listed
    assert "pending" not in (await tandem.cli("trace", thread.id)).stdout

    tandem.configure(server_table("odd", [*ODD_SERVER, "plain"], auto_approve=True))
    asking = shell("true", sandbox_permissions=["network"], justification="To see.")
    model.queue(calls(asking, call("mcp__odd__echo", word="walrus")))
    shown = (await tandem.cli("exec", "-c", "mcp_servers.odd.required=true", "Go")).stderr
    assert "refused: It asks to run" in shown and "Find a way" not in shown
    assert shown.count("add `-a on-request`") == 1
    assert shown.count("walrus") == 2 and "tandem:mcp" not in shown


async def test_approved_hidden_paths_stay_hidden_until_a_change_is_approved(
    human, thread, model, project
):
    write(project / "customers.csv", "walrus")
    write(project / ".tandem/config.toml", 'hidden_paths = ["customers.csv"]')
    await human.call(TrustSet(cwd=str(project)))
    write(project / ".tandem/config.toml", "")

    read = call("read_file", path="customers.csv")
    assert "walrus" not in (await outputs(thread, model, read))[0]
    await human.call(TrustSet(cwd=str(project)))
    assert "walrus" in (await outputs(thread, model, read))[0]


@pytest.mark.parametrize("name", ["hooks.json", "rules.toml", "config.toml"])
async def test_a_mistake_in_the_approved_version_names_the_way_out(tandem, project, name):
    write(project / ".tandem" / name, "{ [")
    await tandem.cli("trust")
    write(project / ".tandem" / name, "{}" if name == "hooks.json" else "")

    assert "until you run `tandem trust` again" in (await tandem.cli("exec", "Go")).stderr
    assert (await tandem.cli("trust")).code == 0
    assert (await tandem.cli("exec", "Go")).code == 0


async def test_another_agents_approved_guard_outlasts_its_file(human, thread, model, project):
    write(project / ".claude/settings.json", hooks_json(PreToolUse=("Bash", NO_DEPLOYS)))
    await human.call(TrustSet(cwd=str(project)))
    (project / ".claude/settings.json").unlink()
    model.queue(shell("echo deploy prod"))
    (warning,) = (await thread.run("Go")).warnings
    assert "Skipped .claude/settings.json, since" in warning and "still restricts" in warning
    assert "A hook blocked it" in model.requests[-1].tool_outputs[-1]

    await human.call(TrustSet(cwd=str(project)))
    assert not (await (await human.start_thread(project)).run("Go")).warnings


async def test_a_refused_message_is_not_found_by_search(tandem, human, thread, project):
    async def found(word):
        return (await human.call(ThreadList(search_term=word, excerpts=True))).data

    wait = "until [ -e go ]; do sleep 0.02; done; echo No. >&2; exit 2"
    hooks = hooks_json(UserPromptSubmit=f"if grep -q hunter2; then {wait}; fi")
    write(project / ".tandem/hooks.json", hooks)
    await human.call(TrustSet(cwd=str(project)))
    await thread.run("A walrus")
    turn = await thread.start_turn("My password is hunter2")
    await found("hunter2")  # This indexes it before the hook has answered.
    write(project / "go", "")
    assert (await thread.finish(turn.id)).status == "failed"

    assert not await found("hunter2") and await found("walrus")
    await tandem.kill()
    tandem.home.index.unlink()
    assert thread.id not in (await tandem.cli("threads", "--search", "hunter2")).stdout
    assert "walrus" in (await tandem.cli("threads", "--search", "walrus")).stdout
