"""What a task wants to change or send waits for a person, and its sender hears the outcome."""

import json
import signal

from support.prompts import blocks
from support.watching import refused, until
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.errors import ErrorCode
from tandem_protocol.events import LeaseChanged
from tandem_protocol.methods.bridges import ApprovalLease, ProposalList, ProposalResolve
from tandem_sdk.testing.model import call, shell, text


def write(path, content="theirs\n"):
    return call("write_file", path=path, content=content)


async def proposals(thread):
    return (await thread.client.call(ProposalList(thread_id=thread.id))).data


async def resolve(thread, proposal, accept, note=None):
    """The turn that carried it out, once that has ended."""
    request = ProposalResolve(
        thread_id=thread.id, proposal_id=proposal.id, accept=accept, note=note
    )
    turn = (await thread.client.call(request)).turn
    return turn and await thread.finish(turn.id)


async def test_proposals_are_accepted_rejected_or_stale_and_the_sender_hears_each_once(
    bridge, hub, planner, tandem, thread, model, project
):
    (project / ".env").write_text("DB_PASSWORD=from-the-file\n")
    await bridge.start()
    edit = call("edit_file", path="README.md", old_text="A project.", new_text="Theirs.")
    tasks = []
    for step in (write("new"), write("unwanted"), edit, write("late")):
        model.queue(step, text("Proposed."))
        tasks.append(await planner.send("tandem", f"Change thing {len(tasks)}"))
        assert await planner.outcome(tasks[-1]) == ("replied", "Proposed.")
    new, unwanted, stale, late = await proposals(thread)
    assert sorted(path.name for path in project.iterdir()) == [".env", ".git", "README.md"]

    turn = await resolve(thread, new, True)
    assert (turn.status, turn.kind, turn.sender.role) == ("completed", "proposal", "human")
    assert (project / "new").read_text() == "theirs\n" and len(model.requests) == 8
    await refused(resolve(thread, new, False), ErrorCode.INVALID_REQUEST, "applied already")
    await planner.told(1)

    await tandem.kill()
    await resolve(
        await (await tandem.client()).resume_thread(thread.id),
        unwanted,
        False,
        "No\x1b[2J: from-the-file",
    )
    await planner.told(2)
    (project / "README.md").write_text("My project.\n")
    await refused(resolve(thread, stale, True), ErrorCode.INVALID_REQUEST, "changed since")
    assert (project / "README.md").read_text() == "My project.\n"
    (project / "README.md").write_text("A project.\n")
    guard = {"matcher": "Edit", "hooks": [{"type": "command", "command": "echo No >&2; exit 2"}]}
    (hooks := tandem.home.root / "hooks.json").write_text(
        json.dumps({"hooks": {"PreToolUse": [guard]}})
    )
    assert "not carried out" in (await resolve(thread, stale, True)).error.message
    assert (project / "README.md").read_text() == "A project.\n"
    hooks.unlink()
    await bridge.says("failed")

    await bridge.ended(signal.SIGKILL)
    for number in range(11):  # The task is no longer among the turns that the bridge resumes with.
        await thread.run(f"later {number}")
    await resolve(thread, late, True)
    hub.fault("send_message", "5xx")
    await bridge.start()
    await planner.told(4)
    await bridge.stop()

    assert planner.messages == [
        f"Proposal {new.id} of task {tasks[0]} (Change new) was accepted and carried out.",
        f"Proposal {unwanted.id} of task {tasks[1]} (Change unwanted) was rejected.\n"
        "The person's note: No: [secret:DB_PASSWORD]",
        f"Proposal {stale.id} of task {tasks[2]} (Change README.md) was accepted, but could not be "
        "carried out.",
        f"Proposal {late.id} of task {tasks[3]} (Change late) was accepted and carried out.",
    ]
    assert not (project / "unwanted").exists() and (project / "late").exists()
    assert "proposal from planner: rejected. Change unwanted." in await bridge.cli("status")
    assert any(str(project / "new") in note for note in blocks(model.requests[-1], "note"))


async def test_a_tasks_send_is_a_proposal_that_outlasts_a_stopped_bridge(
    bridge, hub, planner, thread, model
):
    other = await hub.node("other")
    await bridge.start()
    model.queue(call("hub_send", kind="message", alias="other", text="Hello"), text("Proposed."))
    assert await planner.ask("tandem", "Greet other") == ("replied", "Proposed.")
    (proposal,) = await proposals(thread)
    assert (proposal.text, other.messages) == ("Send a message to other:\nHello", [])

    await bridge.stop()
    assert "To review: /proposals" in await bridge.cli("status")
    await refused(resolve(thread, proposal, True), ErrorCode.INVALID_REQUEST, "not running")
    await bridge.start()
    assert (await resolve(thread, proposal, True)).status == "completed"

    assert other.messages == ["Hello"]
    assert "(Send a message to other) was accepted and carried out" in (await planner.told(1))[0]


async def test_the_lease_gives_one_person_the_approvals_until_it_is_taken_or_they_leave(
    tandem, human, thread, model, project
):
    agent = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    model.queue(write("theirs"), text("Proposed."), shell("touch made"))
    await agent.run("Write")
    (proposal,) = await proposals(thread)
    second = await (await tandem.guest("human", name="second")).resume_thread(thread.id)
    hold = ApprovalLease(thread_id=thread.id)
    await refused(agent.client.call(hold), ErrorCode.FORBIDDEN)
    await refused(resolve(agent, proposal, True), ErrorCode.FORBIDDEN)

    await human.call(hold)
    turn = await second.start_turn("go", approval_policy="untrusted")
    question = await until(thread, ApprovalRequest)
    await second.answer(question, "accept")  # Ignored, though it has the request's id.
    await refused(resolve(second, proposal, True), ErrorCode.FORBIDDEN, "lease")
    release = ApprovalLease(thread_id=thread.id, hold=False)
    await refused(second.client.call(release), ErrorCode.FORBIDDEN, "lease")

    await second.client.call(hold)
    seen = []
    await until(second, ApprovalRequest, seen=seen)
    holders = [event.holder.name for event in seen if isinstance(event, LeaseChanged)]
    assert holders == ["owner", "second"]
    await second.leave()
    await thread.answer(await until(thread, ApprovalRequest), "decline")

    await thread.finish(turn.id)
    assert not (project / "made").exists()
    record = [
        [each.get(key, {}).get("name") for key in ("previous", "holder")]
        for each in tandem.records(thread.id)
        if "holder" in each or "previous" in each
    ]
    assert record == [[None, "owner"], ["owner", "second"], ["second", None]]


async def test_edits_outlive_a_killed_daemon_as_an_unfinished_proposal(
    bridge, hub, planner, tandem, model, project
):
    await bridge.start()
    model.queue(write("one"), write("two"), working := text("Working.").held())
    task = await planner.send("tandem", "Write both")
    await working.reached()

    await tandem.kill()

    status, answer = await planner.outcome(task)
    assert status == "failed" and "nterrupted" in answer
    listed = (await tandem.cli("proposals")).stdout
    assert "Change one, two" in listed and "did not finish" in listed
    assert (await tandem.cli("proposals", "accept", listed.split()[0], "--yes")).code == 0
    assert (project / "two").read_text() == "theirs\n"
    await planner.told(1)
    assert len(model.requests) == 3 and planner.replies == [answer]
