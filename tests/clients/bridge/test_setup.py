"""Starting and stopping a bridge, and where its token may go."""

import json
import stat

import psutil
import pytest

from support.hub.bridged import Bridged
from support.hub.node import Node
from tandem_bridge.bridge import _explained
from tandem_bridge.errors import Unbound
from tandem_protocol.methods.bridges import BridgeRead
from tandem_protocol.methods.daemon import TokenRevoke
from tandem_protocol.methods.threads import ThreadDelete
from tandem_sdk import RpcError
from tandem_sdk.testing.model import text


@pytest.mark.executed
async def test_the_hubs_token_goes_nowhere_and_secrets_stay_out_of_replies(
    bridge, planner, tandem, human, model, project, tmp_path
):
    (project / ".env").write_bytes(
        b"\xef\xbb\xbfexport DB_PASSWORD='from the file'\r\nA=public-word\r\n"
    )
    await human.stop_daemon()
    env = {"COMMHUB_TOKEN": bridge.token, "COPY": f"x{bridge.token}", "MY_API_KEY": "from-the-env"}
    await bridge.start(env=env)
    model.queue(text("from the file, from-\u200bthe-env, sk-" + "a" * 30 + ", public-word"))

    reply = await planner.ask("tandem", f"Is {bridge.token} yours?")

    assert reply == ("replied", "[redacted], [redacted], [redacted], public-word")
    daemon, child = tandem.daemon(), psutil.Process(bridge.process.pid)
    assert daemon.environ()["MY_API_KEY"] == "from-the-env"
    assert bridge.token not in str((daemon.environ(), daemon.cmdline(), child.cmdline()))
    assert [request.count(bridge.token) for request in model.requests] == [0]
    await bridge.stop()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if bridge.token.encode() in path.read_bytes()] == [
        bridge.token_file
    ]
    folder = tandem.home.root / "bridges"
    modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {"": 0o700, ".jsonl": 0o600, ".lock": 0o600, ".pid": 0o600}
    assert "commands can read the hub's token" in bridge.said


async def test_the_node_config_stands_in_for_flags_and_private_history_is_hidden(
    tandem, hub, planner, thread, model, project
):
    bridge = Bridged(tandem, hub, thread, alias="助手")
    config = project / ".anet/nodes/slug/config.json"
    config.parent.mkdir(parents=True)
    fields = {"hub": f"{hub.url}/", "token": bridge.token, "alias": "助手", "node_id": "n_1"}
    config.write_text(json.dumps(fields))
    config.chmod(0o644)
    await thread.run("A private wish")

    await bridge.launch(
        "bridge", "run", "--thread", thread.id, "--allow", "a, planner", "--history", "private"
    )

    assert await planner.ask("助手", "hello") == ("replied", "ok")
    assert [request.count("private wish") for request in model.requests] == [1, 0]
    assert "see nothing of this thread" in bridge.said and "chmod 600" in bridge.said
    assert "can read the hub's token" not in bridge.said
    assert hub.store.sessions["net", "助手"]["resume_id"] == "sdk-n_1"
    await bridge.stop()


async def test_a_node_without_an_id_names_its_network_and_takes_over_its_old_row(
    bridge, hub, planner
):
    await Node(hub, bridge.alias, bridge.token).report("offline")
    assert hub.store.sessions["net", "tandem"]["resume_id"] == "sdk-tandem"
    waiting = await planner.send("tandem", "Sent before the upgrade")

    await bridge.start()

    assert await planner.outcome(waiting) == ("replied", "ok")
    assert hub.store.sessions["net", "tandem"]["resume_id"].startswith("sdk-net-")


async def test_what_cannot_work_is_refused_at_the_start(
    bridge, hub, tandem, human, thread, project
):
    async def refusal(*flags):
        ran = await tandem.cli(*bridge.arguments, *flags)
        assert ran.code and "Traceback" not in ran.stderr and bridge.token not in ran.stderr
        return ran.stderr

    (project / "token").write_text(bridge.token)
    assert "either --allow ALIAS or --allow-all" in await refusal()
    assert "Cannot read" in await refusal("--allow-all", "--token-file", bridge.token)
    assert "a task could read" in await refusal("--allow-all", "--token-file", "token")
    assert (await human.call(BridgeRead(thread_id=thread.id))).binding is None
    assert "belongs to the node tandem" in await refusal("--allow-all", "--alias", "other")
    assert "no-such-thread" in await refusal("--allow-all", "--thread", "no-such-thread")
    assert "No CommHub answers" in await refusal("--allow-all", "--hub", f"{hub.url}/elsewhere")
    del hub.tools["send_reply"]
    assert "it lacks send_reply" in await refusal("--allow-all")
    assert hub.calls == []
    assert "No bridge has run" in (await tandem.cli("bridge", "status")).stdout


async def test_a_replaced_hub_token_is_read_again_and_a_revoked_one_stops_it(
    bridge, hub, planner, model
):
    await bridge.start("--allow-all", "--poll", "0.05")
    bridge.token_file.write_text(fresh := hub.token("tandem"))
    hub.revoke(bridge.token)
    model.queue(held := text("never").held())
    await planner.send("tandem", "hello")
    await held.reached()

    hub.revoke(fresh)

    assert await bridge.ended() == 1 and "wrong or was revoked" in bridge.said
    await held.abandoned()
    status = await bridge.status()
    assert not status["running"] and "revoked" in status["links"]["trouble"]


async def test_a_call_that_meets_the_deleted_thread_unbinds_the_bridge(human, thread):
    await human.call(ThreadDelete(thread_id=thread.id))
    with pytest.raises(RpcError) as refused:
        await human.resume_thread(thread.id)

    error = _explained(refused.value, "tandem")

    assert isinstance(error, Unbound) and "deleted" in str(error)


async def test_it_stops_when_its_alias_or_its_binding_is_taken_away(bridge, hub, human, thread):
    await bridge.start()
    async with (await hub.node("tandem")).doorbells():
        assert await bridge.ended() == 1 and "Another program" in bridge.said
    assert hub.status("tandem") != "offline"

    await bridge.start()
    await human.call(TokenRevoke(name="bridge:tandem"))
    assert await bridge.ended() == 1 and "bridge:tandem, was revoked" in bridge.said
    assert hub.status("tandem") == "offline"

    await bridge.start()
    await human.call(ThreadDelete(thread_id=thread.id))
    assert await bridge.ended() == 1 and "deleted" in bridge.said
