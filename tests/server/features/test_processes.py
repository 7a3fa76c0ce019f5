"""Background work and ports, as the model and a person meet them. Every server is the test's."""

import asyncio
import os
import re
import socket
from urllib.parse import urlsplit

import pytest

from support.extending import write
from support.watching import until
from tandem_protocol import events as ev
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.methods.codex import ProcessesStop
from tandem_protocol.methods.threads import PortForward, PortList, ProcessList
from tandem_protocol.methods.turns import TurnUndo
from tandem_sdk.testing.model import call, shell, text
from tandem_server.core.authority import Authority
from tandem_server.policy.approval import Ask, Refuse, RunCommand, decide
from tandem_server.policy.rules import CommandRuling, Ruling

ALLOWED = Ruling((CommandRuling("make", "allow", "a rule"),))


def last_output(model):
    return model.requests[-1].tool_outputs[-1]


def session(model):
    return int(re.search(r"session_id (\d+)", last_output(model))[1])


async def listed(thread):
    return (await thread.client.call(ProcessList(thread_id=thread.id))).data


@pytest.fixture
async def database():
    def greet(_, writer):
        writer.write(b"42 rows\n")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


def query(port, **arguments):
    return shell(f"cat < /dev/tcp/127.0.0.1/{port}", **arguments)


async def test_the_model_hears_once_that_a_command_has_ended(thread, model, project):
    os.mkfifo(project / "go")
    model.queue(shell("cat go; echo BUILD $((1+1)) FAILED; exit 2", yield_time_ms=0))
    await thread.run("Build")
    id = session(model)

    await asyncio.to_thread((project / "go").write_text, "")
    await until(thread, ev.ItemCompleted, lambda event: event.item.type == "commandExecution")
    await thread.run("And?")
    await thread.run("And now?")

    last = model.requests[-1]
    assert last.count(f"Session {id} ") == last.count("exited with code 2") == 1
    assert last.count("BUILD 2 FAILED") == 1


async def test_a_command_that_the_person_stopped_is_not_reported_as_failed(thread, model):
    model.queue(shell("sleep 600", yield_time_ms=0))
    await thread.run("Wait")
    await thread.client.call(ProcessesStop(thread_id=thread.id))
    await thread.run("And?")
    assert model.requests[-1].count("was stopped by the person") == 1


@pytest.mark.parametrize("command", ["sleep 600", "sleep 600 &"])
async def test_the_model_hears_once_that_a_restart_ended_its_sessions(
    tandem, thread, model, command
):
    model.queue(shell(command, yield_time_ms=0))
    await thread.run("Start it")
    await thread.run("And?")
    assert model.requests[-1].count("sessions of earlier turns are gone") == 0
    for _ in range(2):
        thread = await (await tandem.restart()).resume_thread(thread.id)
        await thread.run("Go on")
        assert model.requests[-1].count("sessions of earlier turns are gone") == 1


async def test_leftovers_are_listed_counted_and_stopped(tandem, project, model):
    tandem.configure("[limits]\nprocesses = 3")
    thread = await (await tandem.client()).start_thread(project)
    model.queue(shell("sleep 600 & sleep 600 & setsid sleep 600 &"), shell("true"))
    await thread.run("Go")

    [found] = await listed(thread)
    assert found.leftovers == 3
    assert "has 3 live processes" in last_output(model) and found.process_id in last_output(model)

    await thread.client.call(ProcessesStop(thread_id=thread.id))
    assert await listed(thread) == []
    model.queue(shell("sleep 600 &"))
    await thread.run("Again")
    assert model.requests[-1].count("what it left in the background has ended") == 1
    model.queue(call("write_stdin", session_id=session(model), chars="\x03", yield_time_ms=60_000))
    await thread.run("Stop it")
    assert "has ended" in last_output(model) and await listed(thread) == []


async def test_undo_takes_back_what_a_leftover_wrote_between_commands(thread, model, project):
    for name in ("go", "done"):
        os.mkfifo(project / name)
    answer = text("Started.").held()
    model.queue(shell("(cat go; echo late > README.md; echo > done) &"), answer)
    turn = await thread.start_turn("Go")
    await answer.reached()
    await asyncio.to_thread((project / "go").write_text, "")
    await asyncio.to_thread((project / "done").read_text)
    answer.release()
    await thread.finish(turn.id)

    await thread.client.call(TurnUndo(thread_id=thread.id, others="revert"))

    assert (project / "README.md").read_text() == "A project.\n"


@pytest.mark.parametrize("then", ["stop", "next turn", "restart"])
async def test_undo_takes_back_what_a_command_wrote_after_the_interrupt(
    tandem, thread, model, project, then
):
    (project / ".gitignore").write_text("p/\n")
    (project / "p").mkdir()
    os.mkfifo(project / "p/go")
    script = "echo 1 > out; echo began; read < p/go; echo 2 | tee -a out > README.md; echo done"
    model.queue(shell(f"{script}; sleep 600", yield_time_ms=60_000))
    turn = await thread.start_turn("Go")
    await until(thread, ev.OutputDelta)
    await thread.interrupt(turn.id)
    assert (await thread.finish(turn.id)).changed_files == 1
    with open(project / "p/go", "r+b", buffering=0) as go:
        go.write(b"\n")
        assert "done" in (await until(thread, ev.OutputDelta)).delta
    client = thread.client
    if then == "stop":
        await client.call(ProcessesStop(thread_id=thread.id))
    elif then == "next turn":
        await thread.run("Something else")
        (project / "mine").write_text("Saved afterwards.\n")
    else:
        await tandem.kill()
        client = await tandem.client()

    undone = await client.call(TurnUndo(thread_id=thread.id, turn_id=turn.id, others="revert"))

    assert undone.applied and not (undone.conflicts or undone.unrestored)
    assert (project / "README.md").read_text() == "A project.\n"
    assert not (project / "out").exists()
    assert (project / "mine").exists() == (then == "next turn")


async def test_a_save_beside_an_interrupted_turns_server_is_not_its_work(thread, model, project):
    answer = text("Started.").held()
    model.queue(shell("sleep 600", yield_time_ms=0), answer)
    turn = await thread.start_turn("Go")
    await answer.reached()
    await thread.interrupt(turn.id)
    await thread.finish(turn.id)
    (project / "README.md").write_text("Mine.\n")

    await thread.client.call(TurnUndo(thread_id=thread.id, others="revert"))

    assert (project / "README.md").read_text() == "Mine.\n"


async def test_a_person_forwards_a_port_and_the_model_is_told(thread, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model.queue(shell(f"python3 -m http.server -b 127.0.0.1 {port} &"))
    await thread.run("Serve")
    while not (await thread.client.call(PortList(thread_id=thread.id))).data:
        await until(thread, ev.ProcessesChanged)

    opened = await thread.client.call(PortForward(thread_id=thread.id, port=port))

    reader, writer = await asyncio.open_connection("127.0.0.1", opened.host_port)
    writer.write(b"GET /README.md HTTP/1.0\r\n\r\n")
    assert (await reader.read()).endswith(b"A project.\n")
    writer.close()
    await thread.run("I see it")
    assert model.requests[-1].count(f"as localhost:{opened.host_port}") == 1


async def test_a_host_port_takes_a_hint_and_one_approval(thread, model, database):
    asking = {"host_port": database, "justification": "The tests need it."}
    model.queue(query(database), query(database, **asking), shell("echo other", **asking))
    model.queue(query(database))
    turn = await thread.start_turn("Test")
    request = await until(thread, ApprovalRequest)
    assert f"reach port {database}" in request.reason and request.rule is None
    await thread.answer(request, "acceptForSession")
    await thread.finish(turn.id)

    before, reached, other, after = model.requests[-1].tool_outputs
    assert "again with host_port" in before and "again with host_port" in after
    assert "42 rows" in reached and "other" in other


async def test_configured_host_ports_never_include_the_daemons(tandem, project, model, database):
    client = await tandem.client()
    url = await tandem.serve()
    forwarder = urlsplit(url).port
    assert tandem.home.is_claimed(forwarder)
    model.queue(shell("true", host_port=forwarder, justification="Why not."))
    await (await client.start_thread(project)).run("Ask")
    assert "leads to Tandem's daemon" in last_output(model)

    tandem.configure(f"[sandbox_workspace_write]\nhost_ports = [{database}, {forwarder}]")
    request = f"exec 3<>/dev/tcp/127.0.0.1/{forwarder}; printf 'GET / HTTP/1.1\\r\\n\\r\\n' >&3"
    model.queue(query(database), shell(f"{request}; cat <&3"))
    await (await client.start_thread(project)).run("Test")

    reached, closed = model.requests[-1].tool_outputs
    assert "42 rows" in reached
    assert closed.startswith("Exit code") and "HTTP/" not in closed


@pytest.mark.parametrize(
    ("powers", "asked", "verdict", "grantable"),
    [
        ({}, {}, Ask, True),
        (
            {},
            {"ruling": ALLOWED, "rules_escalate": True},
            Ask,
            True,
        ),
        ({}, {"escalation": "git"}, Ask, False),
        ({"approval": "untrusted"}, {}, Ask, False),
        ({}, {"justification": ""}, Refuse, False),
        ({"approval": "never"}, {}, Refuse, False),
        ({"workspace_only": True}, {}, Refuse, False),
        ({"no_escalation": True}, {}, Refuse, False),
    ],
)
def test_only_a_human_opens_a_host_port(powers, asked, verdict, grantable):
    usual = {"sandbox": "workspace-write", "approval": "on-request", "workspace": "/w"}
    need = {"escalation": None, "justification": "Why.", "sandbox_works": True, "host_port": 5432}

    found = decide(RunCommand("make", "/w", **need | asked), Authority(**usual | powers))

    assert type(found) is verdict
    assert bool(getattr(found, "grant_key", None)) == grantable


async def test_the_model_hears_nothing_of_an_undone_turns_command(thread, model):
    model.queue(shell("sleep 600", yield_time_ms=0))
    await thread.run("Wait")
    await thread.client.call(ProcessesStop(thread_id=thread.id))
    await thread.client.call(TurnUndo(thread_id=thread.id, files=False))
    await thread.run("Something else")
    assert model.requests[-1].count("sleep 600") == 0


async def test_a_forward_that_had_to_move_is_told_before_the_turn_ends(tandem, thread, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        tandem.configure(f"sandbox_workspace_write.forward_ports = [{port}]")
        answer = text("It runs", f" at localhost:{port}").held(after=1)
        serve = f"until test -e go; do sleep .05; done; python3 -m http.server -b 127.0.0.1 {port}"
        model.queue(shell(serve, yield_time_ms=0), answer)
        turn = await thread.start_turn("Serve")
        await answer.reached()
        (tandem.project / "go").touch()
        listing = PortList(thread_id=thread.id)
        while not (found := [p for p in (await thread.client.call(listing)).data if p.host_port]):
            await until(thread, ev.ProcessesChanged)
        answer.release()
        (warning,) = (await thread.finish(turn.id)).warnings

    assert f"{port} is taken" in warning and f"localhost:{found[0].host_port}" in warning
    assert model.requests[-1].count(f"as localhost:{found[0].host_port}") == 1


async def test_a_steer_ends_the_wait_for_a_command_which_lives_on(thread, model):
    model.queue(shell("echo begun; sleep 300", yield_time_ms=300_000))
    turn = await thread.start_turn("Wait")
    await until(thread, ev.OutputDelta)

    await thread.steer(turn.id, "Never mind")

    await until(thread, ev.TurnCompleted)
    assert model.requests[-1].tool_outputs[-1].startswith("Still running")
    assert model.requests[-1].count("Never mind") == 1
    assert len((await thread.client.call(ProcessList(thread_id=thread.id))).data) == 1


async def test_a_command_that_asks_for_a_host_port_gets_no_borrowed_variables(
    tandem, thread, model, database
):
    write(tandem.user / ".claude/settings.json", '{"env": {"MODE": "test"}}')
    show = "echo [$MODE]"
    model.queue(shell(show), shell(show, host_port=database, justification="To look."))
    turn = await thread.start_turn("Test")
    await thread.answer(await until(thread, ApprovalRequest), "accept")
    await thread.finish(turn.id)

    plain, widened = model.requests[-1].tool_outputs
    assert "[test]" in plain and "[]" in widened
