"""Permissions that a person changes in mid-turn, and guards that a command cannot shed."""

import json
import re

from support.prompts import blocks
from support.watching import until
from tandem_protocol import events as ev
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.methods.daemon import TrustSet
from tandem_protocol.methods.goals import GoalSet
from tandem_protocol.methods.threads import ThreadSettingsUpdate
from tandem_protocol.methods.turns import TurnUndo
from tandem_sdk.testing.model import call, shell, text


async def change(thread, **settings):
    await thread.client.call(ThreadSettingsUpdate(thread_id=thread.id, **settings))


async def test_narrowing_holds_from_the_next_call(thread, model, project):
    model.queue(
        shell("bash --norc", tty=True, yield_time_ms=0), first := shell("touch command").held()
    )
    turn = await thread.start_turn("Go", sandbox="danger-full-access", approval_policy="never")
    await first.reached()
    session = int(re.search(r"session_id (\d+)", model.requests[1].tool_outputs[0])[1])
    model.queue(
        call("write_stdin", session_id=session, chars="touch typed\n"),
        last := call("write_file", path="edit", content="x").held(),
    )

    await change(thread, sandbox="read-only")
    first.release()
    await last.reached()
    await change(thread, sandbox="workspace-write")  # A turn that chose its own is not widened.
    last.release()
    ended = await thread.finish(turn.id)

    assert {path.name for path in project.iterdir()} == {".git", "README.md"}
    assert "more authority than this turn" in model.requests[3].tool_outputs[-1]
    assert "Sandbox: read-only" in blocks(model.requests[2], "permissions")[-1]
    assert any(
        "from now on: read-only, never asks" in w and "/processes" in w for w in ended.warnings
    )
    model.queue(shell("touch later"))
    await thread.run("Again")
    assert (project / "later").exists()


async def test_a_person_widens_their_own_turn_on_the_record(thread, model, project, tmp_path):
    (other := tmp_path / "other").mkdir()
    await change(thread, sandbox="read-only")
    model.queue(first := shell(f"touch made {other}/made").held())
    turn = await thread.start_turn("Go")
    await first.reached()

    wider = {"network_access": True, "extra_roots": [str(other)]}
    await change(thread, sandbox="workspace-write", config={"sandbox_workspace_write": wider})
    first.release()
    ended = await thread.finish(turn.id)

    assert (project / "made").exists() and (other / "made").exists()
    assert (ended.authority.sandbox, ended.authority.network) == ("workspace-write", True)
    assert "Sandbox: workspace-write" in blocks(model.requests[1], "permissions")[-1]
    with open(thread.transcript.thread.path) as ledger:
        (widened,) = (each for each in map(json.loads, ledger) if each["type"] == "widened")
    assert widened["by"]["role"] == "human"
    await thread.client.call(TurnUndo(thread_id=thread.id, others="revert"))
    assert not (project / "made").exists()


async def test_widening_reaches_no_turn_but_the_persons_own(tandem, thread, model, project):
    senders = [
        (await tandem.token_client("script"), {}),
        (await tandem.token_client("agent", "--thread", thread.id), {}),
        (await tandem.token_client("human"), {}),
        (await tandem.client(), {"planning": True}),
    ]
    for client, choices in senders:
        await change(thread, sandbox="read-only")
        model.queue(first := shell("touch made").held(), text("Could not."))
        theirs = await client.resume_thread(thread.id)
        turn = await theirs.start_turn("Go", **choices)
        await first.reached()
        await change(thread, sandbox="workspace-write")
        first.release()
        assert (await theirs.finish(turn.id)).authority.sandbox == "read-only"
        assert not (project / "made").exists()


async def test_a_call_that_waited_through_it_is_refused(thread, model, project):
    model.queue(first := shell("touch made").held())
    turn = await thread.start_turn("Go")
    await first.reached()
    await change(thread, approval_policy="untrusted")
    first.release()
    question = await until(thread, ApprovalRequest)

    await change(thread, sandbox="read-only")
    await thread.answer(question, "accept")
    await thread.finish(turn.id)

    assert "narrowed" in model.requests[1].tool_outputs[0] and not (project / "made").exists()


async def test_it_reaches_subagents_and_a_goals_later_turns(thread, model, project):
    working = shell("touch by-worker").held()
    model.queue(call("spawn_agent", role="worker", task="Work"), working, text("Failed."))
    model.queue(text("It failed."), shell("touch by-goal"))
    wish = {"check": "false", "turn_budget": 2, "sandbox": "workspace-write"}
    await thread.client.call(GoalSet(thread_id=thread.id, objective="Delegate", **wish))
    await working.reached()

    await change(thread, sandbox="read-only")
    working.release()
    await until(thread, ev.GoalUpdated, lambda event: event.goal.status != "active")

    for request in (model.requests[2], model.requests[5]):
        assert "Read-only file system" in request.tool_outputs[-1]
        assert "Sandbox: read-only" in blocks(request, "permissions")[-1]


async def test_trust_for_one_run_keeps_the_threads_project_after_git_init(tandem, model, project):
    (project / ".tandem").mkdir()
    (project / ".tandem/rules.toml").write_text('forbid = ["rm"]')
    (pkg := project / "pkg").mkdir()
    model.queue(shell("git init -q && touch kept"))
    await tandem.cli("exec", "--trust", "-C", str(pkg), "Make a repository")

    model.queue(shell("rm kept"))
    await tandem.cli("exec", "--trust", "-C", str(pkg), "--last", "Remove it")

    assert "A rule forbids it" in model.requests[-1].tool_outputs[-1] and (pkg / "kept").exists()


async def test_a_warning_says_where_to_trust_the_threads_project(tandem, human, model, project):
    (project / "AGENTS.md").write_text("ZEBRA")
    tandem.configure(trusted=False)
    (pkg := project / "libs/pkg").mkdir(parents=True)
    thread = await human.start_thread(pkg)
    model.queue(shell("git init -q"))
    assert f"`tandem trust` in {pkg}." in "".join((await thread.run("Make it")).warnings)

    assert f"`tandem trust` in {pkg.parent}, " in "".join((await thread.run("Go on")).warnings)

    await tandem.cli("trust", str(pkg.parent))
    assert not (await thread.run("And again")).warnings
    assert "ZEBRA" in "".join(blocks(model.requests[-1], "instructions"))


async def test_git_init_sheds_no_guard_for_this_thread_or_the_next(tandem, human, model, project):
    (project / ".tandem").mkdir()
    (project / ".tandem/rules.toml").write_text('forbid = ["rm"]')
    (project / "guard.sh").write_text("! grep -q mv || exit 2")
    guard = {"hooks": [{"type": "command", "command": "sh guard.sh"}]}
    (project / ".tandem/hooks.json").write_text(json.dumps({"hooks": {"PreToolUse": [guard]}}))
    (project / ".tandem/config.toml").write_text("sandbox_workspace_write.network_access = false")
    (project / "AGENTS.md").write_text("ZEBRA")
    (pkg := project / "pkg").mkdir()
    tandem.configure("sandbox_workspace_write.network_access = true")
    await human.call(TrustSet(cwd=str(project)))
    first = await human.start_thread(pkg)
    model.queue(shell("git init -q && touch kept && echo true > guard.sh"))
    await first.run("Make a repository")
    assert (pkg / ".git/HEAD").exists()

    human = await tandem.restart()
    for thread in (await human.resume_thread(first.id), await human.start_thread(pkg)):
        model.queue(shell("rm kept"), shell("mv kept gone"))
        turn = await thread.run("Remove it")
        removed, moved = model.requests[-1].tool_outputs[-2:]
        assert "A rule forbids it" in removed and "A hook blocked it" in moved
        assert not turn.authority.network
        # The new repository itself is not trusted, so only the first thread has the instructions.
        told = "".join(blocks(model.requests[-1], "instructions")[-1:])
        assert ("ZEBRA" in told) == (thread.id == first.id)
