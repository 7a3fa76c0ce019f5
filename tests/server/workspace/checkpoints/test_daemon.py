"""Undo after kills and upgrades, and what the command line says of it."""

import os

import pytest

from support.ledgers import plant_format_1
from support.watching import until
from tandem_protocol import events as ev
from tandem_protocol.methods.threads import ThreadDelete
from tandem_protocol.methods.turns import TurnRedo, TurnUndo
from tandem_sdk.testing.model import patch, shell, text


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


async def test_a_turn_killed_in_a_command_is_undone_and_later_work_stays(
    tandem, thread, model, project
):
    (project / "untracked").write_text("mine\n")
    start = contents(project)
    model.queue(shell("rm untracked; echo new > README.md; touch made; echo ready; sleep 60"))
    await thread.start_turn("Go")
    await until(thread, ev.OutputDelta, lambda event: "ready" in event.delta)
    await tandem.kill()

    (project / "later").write_text("mine\n")
    # The daemon's last sign of life is dated so that this file alone comes well after it.
    (heartbeat,) = (tandem.home.root / "checkpoints/histories").glob("*-running")
    os.utime(heartbeat, ns=(0, (project / "later").stat().st_ctime_ns - 2_000_000_001))
    undone = await tandem.cli("undo", thread.id, "--yes")
    assert undone.code == 0 and "Changed after the daemon had stopped: later." in undone.stdout
    assert contents(project) == start | {"later": "mine\n"}


@pytest.mark.parametrize("written", [True, False])
async def test_an_edit_that_a_kill_left_unconfirmed_is_undone(
    tandem, thread, model, project, written
):
    start = contents(project)
    model.queue(
        patch("*** Add File: d/a\n+one"),
        patch("*** Update File: d/a\n@@\n-one\n+two\n*** Add File: b\n+b"),
    )
    await thread.run("Edit")
    await tandem.kill()
    ledger = tandem.ledger(thread.id)
    whole = ledger.read_bytes()
    ledger.write_bytes(whole[: whole.index(b"\n", whole.rindex(b'"pending":true')) + 1])
    if not written:
        (project / "d/a").write_text("one\n")
        (project / "b").unlink()
    end, human = contents(project), await tandem.client()
    assert (await human.call(TurnUndo(thread_id=thread.id))).applied
    assert contents(project) == start and not (project / "d").exists()
    await human.call(TurnRedo(thread_id=thread.id))
    assert contents(project) == end


async def test_undo_spares_a_save_between_commands_and_names_what_it_cannot_restore(
    tandem, thread, model, project
):
    (project / ".gitignore").write_text("run.log\n")
    (project / "run.log").write_text("old\n")
    start, answer = contents(project), text("Done.").held()
    model.queue(shell("echo new | tee run.log made"), answer)
    await thread.start_turn("Go")
    await answer.reached()
    (project / "README.md").write_text("mine\n")
    answer.release()
    assert (await until(thread, ev.TurnCompleted)).turn.warnings == []

    undone = await tandem.cli("undo", thread.id, "--yes")
    assert undone.code == 1 and "Undid" not in undone.stdout
    assert "Could not restore:\n  run.log" in undone.stderr
    assert contents(project) == start | {"README.md": "mine\n", "run.log": "new\n"}
    assert "MiB of snapshots" in (await tandem.cli("doctor")).stdout

    project.rename(project.with_name("moved"))
    redone = await tandem.cli("undo", thread.id, "--redo", "--yes", cwd=project.parent)
    assert (redone.code, "is gone" in redone.stderr, project.exists()) == (1, True, False)


async def test_a_command_that_outlives_its_call_is_still_the_turns(thread, model, project):
    os.mkfifo(project / "go")
    answer = text("Done.").held()
    model.queue(shell("cat go; echo late > late", yield_time_ms=0), answer)
    await thread.start_turn("Go")
    await answer.reached()
    (project / "go").write_text("")
    await until(thread, ev.ItemCompleted, lambda event: event.item.type == "commandExecution")
    answer.release()
    await until(thread, ev.TurnCompleted)
    await thread.client.call(TurnUndo(thread_id=thread.id, others="revert"))
    assert not (project / "late").exists()


async def test_a_turn_of_format_1_is_undone_and_redone(tandem, project):
    thread_id = plant_format_1(tandem)
    others = contents(project)
    (project / "src").mkdir()
    for name in ("src/changed", "made", "edited"):
        (project / name).write_text("new\n")
        (project / name).chmod(0o644)
    end, human = contents(project), await tandem.client()
    await human.call(ThreadDelete(thread_id=(await human.start_thread(project)).id))

    assert (await tandem.cli("undo", thread_id, "--yes")).code == 0
    old = dict.fromkeys(("src/gone", "src/changed", "edited"), "old\n")
    assert contents(project) == others | old
    await human.call(TurnRedo(thread_id=thread_id, others="revert"))
    assert contents(project) == end
