from pathlib import Path

from support.terminal import on_terminal
from tandem_protocol.methods.goals import GoalSet
from tandem_protocol.methods.worktrees import WorktreeCreate, WorktreeList
from tandem_sdk.testing.model import call, shell, text


async def test_a_goal_is_paused_resumed_met_and_cleared(tui, model, project):
    held = text("Done, honestly.").held()
    model.queue(held, text("Done, really."), shell("touch made"), text("Now it is."))
    async with tui() as ui:
        ui.send("/goal make the file")
        await ui.choose("A command that exits with 0", "test -e made")
        await held.reached()
        await ui.shows("goal active", "Until `test -e made` passes")
        ui.send("/goal pause")
        await ui.until(lambda: ui.thread.transcript.thread.goal.status == "paused")
        ui.send("/goal")
        await ui.choose("This thread's goal", "resume")
        await ui.shows("Goal met.", "· goal met")
        assert (project / "made").exists()
        ui.send("/goal clear")
        await ui.shows("The goal was cleared.")
        await ui.hides("· goal met")


async def test_a_second_goal_is_offered_a_worktree_whose_work_is_applied(
    tui, thread, model, project
):
    held = text("Busy.").held()
    model.queue(held, call("write_file", path="b.txt", content="beta\n"), text("Wrote it."))
    await thread.client.call(GoalSet(thread_id=thread.id, objective="hold the checkout"))
    await held.reached()
    async with tui(size=(120, 40)) as ui:
        ui.send('/goal write b --until "test -e b.txt"')
        await ui.shows(thread.id[:8])
        await ui.choose("Work on it in a new worktree instead?")
        await ui.shows("This thread works in the worktree", "Goal met.")
        checkout = Path(ui.app.session.cwd)
        assert (checkout / "b.txt").exists() and not (project / "b.txt").exists()

        async def apply():
            ui.send("/worktrees")
            await ui.choose("1 file")
            await ui.choose("Show its changes")
            await ui.page("The changes in", "y", "1 + beta")

        (project / "b.txt").write_text("mine\n")
        await apply()
        await ui.shows("<<<<<<< yours", "2  mine", "4  beta")
        await ui.choose("Apply it with conflict markers", "nothing")
        await ui.shows("Nothing was changed")
        assert (project / "b.txt").read_text() == "mine\n"
        (project / "b.txt").unlink()
        await apply()
        await ui.shows("Applied")
        assert (project / "b.txt").read_text() == "beta\n"

        ui.send("/worktrees")
        await ui.choose("Worktrees")
        await ui.choose("Show its changes", "remove")
        await ui.shows("Removed")
        assert not checkout.exists() and ui.app.session.cwd == str(project)


async def test_unapplied_work_is_removed_only_with_a_yes(tui, human, project):
    made = await human.call(WorktreeCreate(cwd=str(project), name="side"))
    work = Path(made.worktree.path, "work.txt")
    work.write_text("Hours of it.\n")
    async with tui() as ui:
        for answer, kept in (("", True), ("lose", False)):
            assert work.exists()
            ui.send("/worktrees")
            await ui.choose("Worktrees", "side")
            await ui.choose("Worktree side", "remove")
            await ui.shows("never applied", "work.txt")
            await ui.choose("never applied", answer)
            await ui.shows("" if kept else "Removed side.")
        assert not work.exists()


async def test_the_worktree_flag_starts_there_and_leaves_no_unused_one(tandem, human, model):
    waits = "case $PWD in */idle) until rm go; do sleep .1; done; esac"
    tandem.configure(f'[worktrees]\nsetup = "{waits}"')
    async with on_terminal(tandem, "--worktree-name", "idle") as terminal:
        await terminal.expect("Running its set-up command: case")
        next(tandem.user.glob(".local/share/tandem/worktrees/*/idle")).joinpath("go").touch()
        await terminal.expect("works in the worktree idle")
    model.queue(shell("touch made"))
    async with on_terminal(tandem, "--worktree", "go") as terminal:
        await terminal.expect("the turn is done")
    (status,) = (await human.call(WorktreeList())).data
    assert status.files == ["made"] and not (tandem.project / "made").exists()


async def test_a_subagent_shows_live_asks_through_its_parent_and_opens(tui, tandem, model):
    tandem.configure('approval_policy = "untrusted"')
    held = text("It says ", "that it is a project.").held(after=1)
    model.queue(
        call("spawn_agent", role="worker", task="Study the README"),
        call("read_file", path="README.md"),
        call("write_file", path="notes.txt", content="Noted.\n"),
        held,
        text("All done."),
    )
    async with tui() as ui:
        ui.send("delegate")
        await ui.answer("Start this subagent?", "y")
        await ui.shows("Subagent worker  Study the README", "│ Read README.md", "Noted.")
        await ui.answer("Subagent worker: Make this change?", "y")
        await held.reached()
        await ui.shows("│ ± notes.txt", "└ running")
        ui.send("/agents")
        await ui.choose("Open a subagent")
        await ui.shows("Subagent: worker", "1 + Noted.", "It says")
        held.release()
        await ui.page("Subagent: worker", "escape", "that it is a project.")
        await ui.shows("1 subagent")
        ui.press("ctrl+o")
        await ui.shows("│ It says that it is a project.", "└ done · worktree", "All done.")
        await ui.until(lambda: not ui.app.session.subagents)
        ui.send("/agents")
        await ui.choose("ended    worker")
        await ui.shows("Subagent: worker", "1 + Noted.")


async def test_a_goal_is_one_place_to_go_back_to(tui, model, project):
    model.queue(text("Hello."), text("Not yet."), shell("touch made"), text("Now it is."))
    async with tui() as ui:
        await ui.run("first")
        ui.send("/goal make the file --until test -e made")
        await ui.shows("Goal met.")
        await ui.ended(3)
        ui.send("/rewind")
        await ui.choose("Go back to just before")
        await ui.choose("Take back to before")
        await ui.shows("Went back to before")
        undone = [bool(turn.undone) for turn in ui.thread.transcript.history]
        assert undone == [False, True, True] and not (project / "made").exists()
