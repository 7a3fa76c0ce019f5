"""Each cell of the table of roles."""

import json

from support.raw import said
from support.watching import items, refused, stored_turns, until
from tandem_protocol import events as ev
from tandem_protocol import schema  # noqa: F401 (fills METHODS)
from tandem_protocol.base import METHODS
from tandem_protocol.errors import ErrorCode as Code
from tandem_protocol.items import LocalImageInput, Peer
from tandem_protocol.methods.threads import ThreadList, ThreadLoadedList, ThreadNameSet
from tandem_protocol.methods.worktrees import WorktreeCreate
from tandem_protocol.threads import SandboxPolicy
from tandem_sdk.testing.model import call, calls, shell, text

# Written out, so that widening a method's roles takes two edits. Any other is for humans alone.
FOR_ALL = {
    *("initialize", "turn/start", "turn/steer", "turn/interrupt"),
    *("thread/resume", "thread/read", "thread/list", "thread/loaded/list", "thread/unsubscribe"),
    *("thread/turns/list", "thread/items/list"),
}
AGENTS_ALONE = {"tandem/bridge/report", "tandem/bridge/binding/read"}
FOR_AGENTS = FOR_ALL | AGENTS_ALONE | {"tandem/proposal/list"}
FOR_SCRIPTS = FOR_ALL | {
    *("thread/start", "thread/fork", "thread/name/set", "thread/delete", "thread/compact/start"),
    *("tandem/turn/edit", "review/start", "model/list", "account/read", "configRequirements/read"),
    *("thread/backgroundTerminals/list", "tandem/context/read", "tandem/worktree/create"),
    *("thread/goal/set", "thread/goal/get", "thread/goal/clear", "tandem/board/read"),
    "tandem/command/list",
}


async def test_each_method_refuses_the_roles_that_it_should(tandem, thread):
    for role, raw, allowed in [
        ("human", await tandem.raw(), METHODS.keys() - AGENTS_ALONE),
        ("script", await tandem.raw(await tandem.new_token("script")), FOR_SCRIPTS),
        ("script", await tandem.raw(headers={"Tandem-Role": "script"}), FOR_SCRIPTS),
        (
            "agent",
            await tandem.raw(await tandem.new_token("agent", thread_id=thread.id)),
            FOR_AGENTS,
        ),
    ]:
        codes = {}
        for method in METHODS.keys() - {"initialize"}:
            await raw.send({"id": method, "method": method, "params": "nothing can run with this"})
            codes[method] = (await raw.reply(method))["error"]["code"]
        assert codes == {
            m: Code.INVALID_PARAMS if m in allowed else Code.FORBIDDEN for m in codes
        }, role


async def test_a_token_reaches_only_its_threads(tandem, human, thread, project, tmp_path):
    (beside := tmp_path / "project-two").mkdir()
    (project / "way-out").symlink_to(beside)
    other, at_home = await human.start_thread(beside), await human.start_thread(tandem.user)
    for each in (thread, other, at_home):
        await each.run("Hello")
    on_threads = [m for m, kind in METHODS.items() if "thread_id" in kind.model_fields]
    params = {"input": said("Hi"), "turnId": "t", "expectedTurnId": "t", "name": "n"}
    params["target"] = {"type": "uncommittedChanges"}
    params["report"] = {"alias": "a", "hub": "h", "hubConnected": True, "status": "idle"}
    params["cwd"] = str(project)
    rooted = await tandem.new_token("script", roots=[str(project)])

    for token, allowed, reachable in [
        (await tandem.new_token("script"), FOR_SCRIPTS, {thread.id, other.id}),
        (rooted, FOR_SCRIPTS, {thread.id}),
        (await tandem.new_token("agent", thread_id=thread.id), FOR_AGENTS, {thread.id}),
    ]:
        client, raw = await tandem.client("script", token=token), await tandem.raw(token)
        assert {each.id for each in (await client.call(ThreadList())).data} == reachable
        assert set((await client.call(ThreadLoadedList())).data) == reachable
        for id in {other.id, at_home.id} - reachable:
            for method in allowed.intersection(on_threads) - {"thread/unsubscribe"}:
                reply = await raw.call(method, threadId=id, **params)
                assert reply["error"]["code"] == Code.FORBIDDEN, method
        own = await client.resume_thread(thread.id)
        await refused(own.start_turn("Hi", cwd=str(tandem.user)), Code.FORBIDDEN)

    script = await tandem.client("script", token=rooted)
    for folder in (beside, project / "way-out"):
        await refused(script.start_thread(folder), Code.FORBIDDEN, "--root")
    await refused(script.call(WorktreeCreate(cwd=str(project))), Code.FORBIDDEN, "a human")
    script = await tandem.guest("script")
    for folder in (tandem.user, tmp_path, "/", tandem.home.threads):
        await refused(script.start_thread(folder), Code.FORBIDDEN)


async def test_a_turn_gets_the_least_of_thread_token_and_request(tandem, human, thread, project):
    async def authority(on, **choices):
        got = (await on.run("Go", **choices)).authority
        return got.sandbox, got.network

    script = await tandem.guest("script")
    capped = await script.resume_thread(thread.id, sandbox="danger-full-access")
    reader = await (await tandem.guest("script", max_sandbox="read-only")).resume_thread(thread.id)
    owner = await (await tandem.client("script")).resume_thread(thread.id)
    online = SandboxPolicy(type="workspaceWrite", network_access=True)

    assert await authority(thread, sandbox="danger-full-access") == ("danger-full-access", True)
    assert await authority(thread, sandbox_policy=online) == ("workspace-write", True)
    assert await authority(thread) == ("workspace-write", False)
    assert await authority(owner, sandbox="danger-full-access") == ("danger-full-access", True)
    assert await authority(capped, sandbox="danger-full-access") == ("workspace-write", False)
    assert await authority(capped, sandbox_policy=online) == ("workspace-write", False)
    assert await authority(capped, sandbox="read-only") == ("read-only", False)
    assert await authority(reader) == ("read-only", False)
    assert (await capped.run("Go", model="other", effort="low")).model == "other"
    assert (await thread.run("Go")).model == "scripted"

    for choices in [
        {"model_provider": "test"},
        {"profile": "any"},
        {"trust": True},
        {"config": {"pass_env": ["KEY"]}},
        {"config": {"PASS-ENV": ["KEY"]}},
        {"config": {"model_providers.test.env_key": "KEY"}},
    ]:
        await refused(capped.start_turn("Go", **choices), Code.FORBIDDEN)
    for choices in [{"sandbox": "danger-full-access"}, {"sandbox_policy": online}]:
        await refused(script.start_thread(project, **choices), Code.FORBIDDEN, "--max-sandbox")

    # What a script chose for its thread does not widen a person's turn there.
    wide = await (await tandem.client("script")).start_thread(project, sandbox="danger-full-access")
    assert await authority(await human.resume_thread(wide.id)) == ("workspace-write", False)


async def test_an_agent_chooses_no_model_even_through_a_profile(tandem, model, project):
    tandem.configure('[profiles.dear]\nmodel = "dear-model"\n')
    thread = await (await tandem.client()).start_thread(project)
    task = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)

    for choices in [{"model": "dear-model"}, {"profile": "dear"}, {"config": {"profile": "dear"}}]:
        await refused(task.start_turn("Go", **choices), Code.FORBIDDEN, "may not set")
    assert (await task.run("Go", sandbox="read-only")).model == "scripted"


async def test_a_task_only_reads_the_workspace_less_its_secrets(tandem, human, model, project):
    (project / ".env").write_text("hidden-one")
    (notes := tandem.user / "notes").write_text("hidden-two")
    thread = await human.start_thread(project, sandbox="danger-full-access")
    task = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    model.queue(
        calls(
            shell(f"cat README.md .env {notes}; touch made"),
            shell("touch made", sandbox_permissions="require_escalated", justification="Please"),
            shell("true", sandbox_permissions="network", justification="Please"),
            call("write_file", path="made", content=""),
            call("read_file", path=".env"),
            call("read_file", path=str(notes)),
            call("read_file", path="README.md"),
        )
    )

    turn = await task.run("Look around", sandbox="danger-full-access")

    assert (turn.authority.sandbox, turn.authority.confined) == ("read-only", True)
    outcomes = [each["outcome"] for each in tandem.records(thread.id, "call_finished")]
    assert outcomes[1:] == ["refused", "refused", "ran", "refused", "refused", "ran"]
    assert [each.status for each in turn.proposals] == ["pending"]  # The edit is only proposed.
    assert "A project." in model.requests[-1].tool_outputs[-1]
    assert not model.requests[-1].count("hidden-") and not (project / "made").exists()
    assert not tandem.records(thread.id, "approval_requested")
    await refused(task.start_turn("Hi", model="other"), Code.FORBIDDEN)
    await refused(task.start_turn([LocalImageInput(path=str(notes))]), Code.FORBIDDEN)


async def test_humans_go_first_and_only_they_control_others_turns(tandem, thread, model):
    script = await (await tandem.guest("script")).resume_thread(thread.id)
    rival = await (await tandem.guest("script")).resume_thread(thread.id)
    agent = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    model.queue(reply := text("Working").held())
    running = await script.start_turn("Running")
    await reply.reached()
    senders = {"a1": agent, "s1": script, "h1": thread, "a2": agent, "s2": rival, "h2": thread}
    queued = {name: (await on.start_turn(name)).id for name, on in senders.items()}

    for outsider in (rival, agent):
        await refused(outsider.steer(running.id, "Mine now"), Code.FORBIDDEN)
        for turn_id in (running.id, queued["s1"], queued["h1"]):
            await refused(outsider.interrupt(turn_id), Code.FORBIDDEN)
    await script.steer(running.id, "Own")
    await thread.steer(running.id, "Any")
    await agent.interrupt(queued["a2"])
    await thread.interrupt(running.id)

    await thread.finish(queued["s2"])
    names = {id: name for name, id in queued.items()} | {running.id: "running"}
    order = [names[each["turn"]] for each in tandem.records(thread.id, "turn_started")]
    assert order == ["running", "h1", "h2", "a1", "s1", "s2"]
    steered = items(thread.transcript.turns[running.id], "userMessage")[1:]
    assert [(m.text, m.sender.role) for m in steered] == [("Own", "script"), ("Any", "human")]


async def test_what_a_task_sees_and_what_is_seen_of_it(tandem, human, thread, model):
    token = await tandem.new_token("agent", thread_id=thread.id, history="private")
    private = await tandem.raw(token)
    shared = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    await private.result("thread/resume", threadId=thread.id)
    plan = [{"step": "hush-plan", "status": "completed"}]
    model.queue(
        calls(shell("echo hush-output"), call("update_plan", plan=plan)).thinking("hush-thought"),
        reply := text("hush-", "answer").held(1),
    )
    await human.call(ThreadNameSet(thread_id=thread.id, name="hush-name"))
    await thread.start_turn("hush-message")
    await reply.reached()
    waiting = await thread.start_turn("hush-queued")

    await private.result("thread/resume", threadId=thread.id)
    reply.release()
    await until(shared, ev.OutputDelta)
    await thread.finish(waiting.id)
    await private.result("turn/start", threadId=thread.id, input=said("private-task"))
    await private.until(lambda m: m.get("method") == "item/agentMessage/delta")

    assert model.requests[-1].count("private-task") and not model.requests[-1].count("hush")
    for method in ("thread/read", "thread/list", "thread/turns/list", "thread/items/list"):
        await private.result(method, threadId=thread.id, includeTurns=True)
    assert "error" in await private.call("thread/list", searchTerm="hus")
    assert "hush" not in json.dumps(private.seen)
    assert sum(m.get("method") == "turn/started" for m in private.seen) == 3

    await shared.run("first-task </tandem:task>", peer=Peer(name="ann"))
    await shared.run("second-task", peer=Peer(name="bob"))
    await shared.run("third-task", peer=Peer(name="ann"))
    words = ("hush-message", "hush-answer", "hush-output", "first-task", "second-task", "private-")
    assert [model.requests[-1].count(word) for word in words] == [1, 1, 0, 1, 0, 0]
    assert model.requests[-1].count("<tandem:task ") == model.requests[-1].count("</tandem:task>")

    await thread.run("Back to me")
    assert not any(model.requests[-1].count(f"{n}-task") for n in ("private", "first", "third"))
    labels = [turn.sender.peer for turn in await stored_turns(human, thread.id)]
    assert [peer.name for peer in labels if peer] == ["ann", "bob", "ann"]
