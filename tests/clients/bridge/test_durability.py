"""Whoever dies, and whenever, a task gets one turn and one reply."""

import asyncio
import itertools
import random
import re
import signal
from collections import Counter

from support.hub.bridged import Bridged
from support.watching import until
from tandem_protocol.events import TurnCompleted, TurnQueued
from tandem_sdk.testing.model import call, http_error, text

HUB_WINDOWS = {
    "not saved": ("get_inbox", "hold-before"),
    "saved, not acked": ("ack_inbox", "hold-before"),
    "acked, not started": ("ack_inbox", "hold-after"),
    "reply saved, not sent": ("send_reply", "hold-before"),
    "sent, not recorded": ("send_reply", "hold-after"),
}
WINDOWS = (*HUB_WINDOWS, "in the daemon's queue", "mid-turn")


def job_of(request):
    """A task's own text comes last in its request. A person's request ends with their words."""
    return re.findall(rb"job-\d+|person-\d+", request.raw)[-1].decode()


async def test_each_party_is_killed_in_each_window(bridge, hub, planner, tandem, thread, model):
    chance = random.Random(5)
    cases = list(itertools.product(("bridge", "daemon", "hub"), WINDOWS))
    chance.shuffle(cases)
    script, tasks = {}, []
    model.default = lambda request: script[job_of(request)]
    await bridge.start()

    for number, (party, window) in enumerate(cases):
        job = f"job-{number}"
        # The hub would pass a repeated failure on, where it refuses a repeated answer.
        fails = window != "mid-turn" and (window == "sent, not recorded" or chance.random() < 0.3)
        script[job] = http_error(400) if fails else text(f"answer to {job}")
        if window in HUB_WINDOWS:
            gate = hub.fault(*HUB_WINDOWS[window], by="tandem")
        elif window == "mid-turn":
            gate = script[job].held()
        else:
            gate = script[f"person-{number}"] = text("mine").held()
            await thread.start_turn(f"person-{number}")
            await gate.reached()
        tasks.append(task := await planner.send("tandem", job))
        if window in HUB_WINDOWS:
            await gate.struck()
        elif window == "mid-turn":
            await gate.reached()
        else:
            await until(thread, TurnQueued, lambda event, job=job: event.turn.items[0].text == job)

        if party == "bridge":
            await bridge.ended(signal.SIGKILL)
        else:
            await (tandem.kill() if party == "daemon" else hub.restart())
        gate.released.set()
        if party == "bridge":
            await bridge.start()

        status, reply = await planner.outcome(task)
        if (party, window) == ("daemon", "mid-turn"):
            assert status == "failed" and reply.startswith("Interrupted:")
        elif fails:
            assert status == "failed" and reply.startswith("Failed:"), (party, window)
        else:
            assert (status, reply) == ("replied", f"answer to {job}"), (party, window)

    await bridge.stop()
    assert [turn.sender.peer.task_id for turn in await bridge.turns()] == tasks
    assert planner.replies == [hub.task(task)["result"] for task in tasks]
    assert sum(call.tool == "send_reply" for call in hub.calls) == len(tasks)
    assert Counter(map(job_of, model.requests)) == Counter(script.keys())
    assert all(task["delivered"] for task in (await bridge.status())["tasks"])


async def test_a_turn_that_ended_long_before_the_bridge_came_back_is_found(
    bridge, planner, thread, model
):
    await bridge.start()
    model.queue(held := text("the answer").held())
    task = await planner.send("tandem", "hello")
    await held.reached()
    await bridge.ended(signal.SIGKILL)
    held.release()
    for number in range(12):
        await thread.run(f"later {number}")

    await bridge.start()

    assert await planner.outcome(task) == ("replied", "the answer")


async def test_a_task_is_not_run_again_in_another_thread(
    bridge, hub, planner, tandem, human, model, project
):
    await bridge.start()
    model.queue(held := text("never").held())
    task = await planner.send("tandem", "hello")
    await held.reached()
    await bridge.ended(signal.SIGKILL)
    rebound = Bridged(tandem, hub, await human.start_thread(project))
    own_token = rebound.token_file.read_text()
    rebound.token_file.write_text(hub.token("tandem", network="other"))
    assert "another network" in (await tandem.cli(*rebound.arguments, "--allow-all")).stderr

    rebound.token_file.write_text(own_token)
    await rebound.start()

    assert "bound anew" in (await planner.outcome(task))[1]
    assert await rebound.turns() == []
    await rebound.stop()


async def test_200_tasks_from_5_nodes_get_their_own_answers_while_a_person_works(
    bridge, hub, thread, model
):
    chance = random.Random(200)
    model.default = lambda request: text(f"answer to {job_of(request)}")
    nodes = [await hub.node(f"node-{number}") for number in range(5)]
    await bridge.start("--allow-all", "--poll", "3", "--max-per-minute", "200")
    logging = asyncio.create_task(bridge.process.stderr.read())
    for tool, how in zip(
        ("ack_inbox", "send_reply") * 3, ("lost", "empty", "5xx") * 2, strict=True
    ):
        hub.fault(tool, how)
    tasks = {}
    for number in range(200):
        hub.stalled = number > 150 or chance.random() < 0.5
        node, meta = chance.choice(nodes), {"client_request_id": f"dreq_{number:016}"}
        for _ in range(chance.choice((1, 1, 2))):
            tasks[await node.send("tandem", f"job-{number}", meta=meta)] = node, f"job-{number}"
        if (delivery := chance.choice(hub.store.deliveries)).to == "tandem":
            delivery.acked_at = None  # A row that was acked comes back.

    for number, task in enumerate(list(tasks)[::20]):
        assert (await thread.run(f"person-{number}")).answer == f"answer to person-{number}"
        await nodes[0].outcome(task)
    for task, (node, job) in tasks.items():
        assert await node.outcome(task) == ("replied", f"answer to {job}")

    assert sum(len(node.replies) for node in nodes) == len(tasks) == 200
    assert [turn.sender.peer.task_id for turn in await bridge.turns()] == list(tasks)
    assert len(model.requests) == 210
    logging.cancel()
    await asyncio.wait([logging])


async def test_a_tasks_limits_outlive_the_bridge(bridge, planner, thread, model):
    await bridge.start("--allow-all", "--max-task-tokens", 1000)
    model.queue(working := call("read_file", path="README.md").with_usage(1100, 0).held())
    task = await planner.send("tandem", "Go on for ever")
    await working.reached()

    await bridge.ended(signal.SIGKILL)
    working.release()

    assert (await until(thread, TurnCompleted)).turn.error.spent == "tokens"
    await bridge.start()
    status, reply = await planner.outcome(task)
    assert status == "failed" and "used 1100 tokens" in reply and len(model.requests) == 1


async def test_the_sender_is_told_the_time_limit_that_its_task_had(bridge, planner, model):
    await bridge.start("--allow-all", "--max-seconds", 3)
    model.queue(working := call("read_file", path="README.md").held())
    task = await planner.send("tandem", "Go on for ever")
    await working.reached()

    await bridge.ended(signal.SIGKILL)
    await bridge.start("--allow-all", "--max-seconds", 600)

    assert "ran for 3 s" in (await planner.outcome(task))[1]
