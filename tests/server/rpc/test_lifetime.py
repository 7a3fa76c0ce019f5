"""How a daemon is reached, started, shared, replaced and ended."""

import asyncio
import json
import stat

import psutil
import pytest
from websockets.exceptions import InvalidStatus

from support.installation import ended
from support.raw import HELLO, Lines, Raw, said
from support.watching import refused
from tandem_protocol.errors import ErrorCode as Code
from tandem_protocol.home import Home
from tandem_protocol.methods.daemon import DaemonStatus
from tandem_protocol.methods.threads import ThreadList
from tandem_sdk import Client, ConnectionLost
from tandem_sdk.testing.model import shell, text


async def pid_of(client):
    return (await client.call(DaemonStatus())).pid


@pytest.mark.executed
async def test_every_transport_reaches_the_same_thread(tandem, model, project, tmp_path):
    direct = await tandem.serve()
    forwarded = await asyncio.gather(tandem.serve(), tandem.serve(f"unix://{tmp_path}/s"))
    relay = await tandem.spawn("app-server", "--listen", "stdio://", env={"STAGE": "relay"})
    stdio = Raw(Lines(relay))
    assert (await stdio.initialize())["role"] == "script"
    thread = (await stdio.result("thread/start"))["thread"]
    assert thread["cwd"] == str(project)
    sockets = [await tandem.raw(url=url) for url in (None, direct, *forwarded)]
    for each in sockets:
        await each.result("thread/resume", threadId=thread["id"])
    model.queue(shell("echo stage=$STAGE"), text("One ", "for ", "all"))

    await stdio.result("turn/start", threadId=thread["id"], input=said("Go"))

    streams = []
    for each in (stdio, *sockets):
        await each.event("turn/completed")
        events = [message for message in each.seen if "method" in message]
        streams.append(events[[event["method"] for event in events].index("turn/started") :])
    assert all(stream == streams[0] for stream in streams)
    assert "stage=relay" in model.requests[-1].tool_outputs[0]
    with pytest.raises(InvalidStatus, match="401"):
        await tandem.raw("", url=forwarded[0])
    relay.stdin.close()
    assert await relay.wait() == 0

    await tandem.kill()
    assert (await (await tandem.raw(url=forwarded[0])).result("thread/list"))["data"]


async def test_stdio_answers_all_of_a_file_as_people_save_it(tandem):
    hello = json.dumps({"id": 1, "method": "initialize", "params": HELLO})
    lines = f'\ufeff{hello}\r\n\r\nnonsense\r\n{{"id":2,"method":"thread/list"}}'

    ran = await tandem.cli(
        "app-server", "--listen", "stdio://", "--role", "human", stdin=lines.encode()
    )

    replies = {reply["id"]: reply for reply in ran.events}
    assert (ran.code, replies[1]["result"]["role"]) == (0, "human")
    assert (replies[None]["error"]["code"], replies[2]["result"]["data"]) == (Code.PARSE, [])


async def test_an_address_that_cannot_be_used_is_refused(tandem, tmp_path):
    (kept := tmp_path / "kept").write_text("mine")

    wide, taken = await asyncio.gather(
        tandem.cli("app-server", "--listen", "ws://0.0.0.0:0"),
        tandem.cli("app-server", "--listen", f"unix://{kept}"),
    )

    assert wide.code == 2 and "loopback" in wide.stderr
    assert taken.code != 0 and "Cannot listen" in taken.stderr and kept.read_text() == "mine"
    assert tandem.daemon() is None


@pytest.mark.executed
async def test_ten_clients_share_one_daemon_whatever_was_left_behind(tandem, project):
    async def ten():
        clients = await asyncio.gather(*(tandem.client(reconnect=False) for _ in range(10)))
        (pid,) = {await pid_of(client) for client in clients}
        return pid, clients[0]

    first, _ = await ten()
    await tandem.kill()
    assert tandem.home.socket.exists()
    second, client = await ten()
    assert second != first

    await (await client.start_thread(project)).run("Hello")
    await client.call(ThreadList())
    home = [tandem.home.root, *tandem.home.root.rglob("*")]
    shared = [path for path in home if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert [path for path in shared if path != tandem.home.config] == []

    tandem.home.lock.unlink()
    tandem.home.owner_token.unlink()
    adopter = await tandem.client()
    assert await pid_of(adopter) == second
    daemon = psutil.Process(second)
    assert await adopter.stop_daemon()
    await ended(daemon)


async def test_a_daemon_exits_when_idle_but_not_during_a_turn(tandem, model, project):
    tandem.configure("limits.daemon_idle_s = 0.5\nlimits.thread_idle_s = 0.1")
    model.queue(shell("sleep 600", yield_time_ms=0), slow := text(*"0123456789").paced(0.1))
    async with Client(role="human", env=tandem.env) as client:
        thread = await client.start_thread(project)
        await thread.start_turn("Go")
        daemon = tandem.daemon()

    await ended(daemon)

    assert [each["status"] for each in tandem.records(thread.id, "turn_ended")] == ["completed"]
    assert tandem.records(thread.id, "process_ended")
    assert not slow.dropped.is_set() and not tandem.home.socket.exists()
    with pytest.raises(ConnectionLost, match="No daemon"):
        await tandem.client(start_daemon=False)


@pytest.mark.executed
async def test_a_newer_client_replaces_an_idle_daemon_only(
    tandem, human, thread, model, monkeypatch
):
    old = await pid_of(human)
    model.queue(reply := text("Done").held())
    turn = await thread.start_turn("Go")
    await reply.reached()
    monkeypatch.setattr("tandem_sdk.client.VERSION", "999.0.0")

    patient = await tandem.client("script")

    assert "tandem daemon stop" in patient.notice and await pid_of(human) == old
    await refused(patient.call(DaemonStatus()), Code.FORBIDDEN)
    reply.release()
    assert (await thread.finish(turn.id)).answer == "Done"

    newer = await tandem.client()

    assert newer.notice is None and await pid_of(newer) != old
    assert (await thread.run("And the older client?")).answer == "ok"


@pytest.mark.executed
@pytest.mark.parametrize("name", ["daemon.lock", "start.lock", "daemon.log"])
async def test_a_folder_in_place_of_a_lock_or_log_gets_a_clear_error(tandem, name):
    (path := Home.from_env(tandem.env).root / name).mkdir()
    ran = await tandem.cli("threads")
    path.rmdir()
    assert ran.code == 1 and f"Cannot open {path}: Is a directory. Move it" in ran.stderr
    assert "Traceback" not in ran.stderr
