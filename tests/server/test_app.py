"""A daemon loads all of its code as it starts, so a reinstall cannot break it."""

import asyncio
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from pkgutil import walk_packages

import pytest

import tandem_server
from support.installation import ended
from tandem_protocol.items import TextInput
from tandem_protocol.methods.daemon import DaemonStatus
from tandem_protocol.methods.turns import TurnStart
from tandem_sdk.testing.model import shell, text

# Commands are programs of their own, and a sandbox's spawner is handed its code as bytes.
NOT_IMPORTED = ("commands",)


def test_a_daemon_imports_all_of_its_own_modules_and_no_large_library_it_may_not_need():
    code = "import sys, tandem_server.app; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    names = {each.name for each in walk_packages(tandem_server.__path__, "tandem_server.")}
    missing = {name.partition(".")[2] for name in names - loaded}
    assert [name for name in missing if not name.startswith(NOT_IMPORTED)] == []
    assert not loaded & {"mcp", "genai_prices", "yaml", "tomlkit", "tree_sitter"}


@pytest.mark.executed
async def test_turns_sent_at_once_to_a_new_daemon_keep_their_order(tandem, human, thread):
    words = [f"message {number}" for number in range(8)]
    starts = (TurnStart(thread_id=thread.id, input=[TextInput(text=word)]) for word in words)
    await asyncio.gather(*map(human.call, starts))

    queued = tandem.records(thread.id, "turn_queued")
    assert [record["message"]["content"][0]["text"] for record in queued] == words


@pytest.mark.executed
async def test_a_reinstall_breaks_nothing_and_the_daemon_is_replaced_once_idle(
    tandem, model, project, tmp_path
):
    installed = tmp_path / "site" / "tandem_server"
    shutil.copytree(Path(tandem_server.__file__).parent, installed)
    human = await tandem.client(env={"PYTHONPATH": str(installed.parent)})
    old = (await human.call(DaemonStatus())).pid
    assert not human.info.reinstalled

    shutil.rmtree(installed)
    thread = await human.start_thread(project)
    model.queue(shell("echo new > made.txt"), reply := text("Done").held())
    turn = await thread.start_turn("Go")
    await reply.reached()
    patient = await tandem.client("script")
    assert "older code" in patient.notice and tandem.daemon().pid == old
    reply.release()
    assert (await thread.finish(turn.id)).answer == "Done"
    assert (project / "made.txt").read_text() == "new\n"

    later = await tandem.client()

    assert later.notice is None and not later.info.reinstalled and tandem.daemon().pid != old


@pytest.mark.parametrize("fault", ["refuses", "suspended", "socket gone"])
async def test_stop_ends_a_daemon_that_does_not_answer(tandem, fault):
    await tandem.client(reconnect=False)
    daemon = tandem.daemon()
    if fault == "suspended":
        daemon.send_signal(signal.SIGSTOP)
    elif fault == "socket gone":
        tandem.home.socket.unlink()
    else:
        tandem.home.owner_token.unlink()
        tandem.home.owner_token.mkdir()
        careful = await tandem.cli("daemon", "stop", "--if-idle")
        assert careful.code == 1 and tandem.daemon()

    ran = await tandem.cli("daemon", "stop")

    assert (ran.code, ran.stderr) == (0, "") and f"(pid {daemon.pid}) by signal" in ran.stdout
    await ended(daemon)
