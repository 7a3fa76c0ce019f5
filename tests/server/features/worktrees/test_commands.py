"""`tandem exec --worktree` and `tandem worktree`."""

import json
from pathlib import Path

from support.extending import outputs, write
from support.watching import git, until
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.methods.memories import MemoryList, MemoryWrite
from tandem_protocol.methods.worktrees import WorktreeCreate, WorktreeList
from tandem_sdk.testing.model import shell, text

COMMIT = "git add -A && git -c user.name=t -c user.email=t@example.invalid commit -qm Work"


async def names(run, *flags):
    listed = json.loads((await run("worktree", "list", "--json", *flags)).stdout)
    return [each["worktree"]["name"] for each in listed]


async def test_a_run_works_apart_and_its_work_is_applied_or_dropped(
    run, tandem, model, project, terminal
):
    tandem.configure('[worktrees]\ncopy_files = [".env"]\nsetup = "cp .env ready.local"')
    git(project, "switch", "-c", "feature")
    for name, content in {".gitignore": ".env\n*.local\n", "web/page": "one\n"}.items():
        write(project / name, content)
        git(project, "add", ".")
        git(project, "commit", "-m", f"Add {name}")
    write(project / ".env", "A=1\n")
    model.queue(shell("echo two >> page; echo new > added"))

    ran = await tandem.cli("exec", "--json", "-C", "web", "--worktree", "Go")

    made = ran.events[0]["worktree"]
    name, path = made["name"], Path(made["path"])
    assert (ran.code, await names(run)) == (0, [name]) and name in ran.stderr
    assert git(path, "rev-parse", "HEAD") == git(project, "rev-parse", "feature")
    assert (path / "ready.local").read_text() == "A=1\n"
    assert git(project, "status", "--porcelain") == ""
    assert "2 files to apply" in (await run("worktree", "list")).stdout
    diff = write(tandem.user / "diff", (await run("worktree", "diff", name)).stdout)
    assert git(project, "apply", "--numstat", diff) == "1\t0\tweb/added\n1\t0\tweb/page\n"

    page = write(project / "web/page", "one\nmine\n")
    assert "Conflicts:\n  web/page" in (await run("worktree", "apply", name, code=1)).stderr
    assert git(project, "status", "--porcelain") == " M web/page\n"
    assert "web/added" in (await run("worktree", "remove", name, code=2)).stderr
    page.write_text("one\n")
    assert "2 files changed" in (await run("worktree", "apply", name)).stdout
    assert (page.read_text(), (project / "web/added").read_text()) == ("one\ntwo\n", "new\n")

    write(path / "late", "")
    for word, left in (("n", [name]), ("y", [])):
        child = await tandem.spawn("worktree", "remove", name, **terminal.streams)
        assert "late" in await terminal.until("[y/N]")
        terminal.type(f"{word}\n")
        await child.wait()
        assert await names(run, "--all") == left
    assert not path.exists() and made["branch"] not in git(project, "branch")
    assert "no worktree" in (await run("worktree", "remove", name, code=2)).stderr


async def test_a_failed_start_never_falls_back_and_leaves_nothing(run, tandem, human, model):
    (plain := tandem.user / "plain").mkdir()

    outside = await tandem.cli("exec", "--worktree", "-C", plain, "Go")
    refused = await tandem.cli("exec", "--worktree", "-p", "missing", "Go")

    assert (outside.code, refused.code, model.requests) == (2, 2, [])
    assert "not in a git work tree" in outside.stderr
    assert await names(run, "--all") == []

    tandem.configure('[worktrees]\nsetup = "echo No luck; false"')
    write(tandem.project / "draft", "Mine.")
    model.queue(shell("cat draft"))
    ran = await tandem.cli("exec", "--ephemeral", "--worktree-name", "idle", "--carry", "Go")
    assert "exited with 1" in ran.stderr and "No luck" in ran.stderr
    assert "Mine." in model.requests[-1].tool_outputs[0]
    assert (ran.code, await names(run)) == (0, [])


async def test_git_and_trust_are_as_in_the_main_checkout(run, human, model, project):
    write(project / "AGENTS.md", "Be kind.")
    made = (await human.call(WorktreeCreate(cwd=str(project), name="side", carry=True))).worktree

    for folder in (project, made.cwd):
        thread = await human.start_thread(folder)
        (status,) = await outputs(thread, model, shell("touch new; git status --short"))
        assert "new" in status and model.requests[-1].count("Be kind.") == 1
        model.queue(shell(COMMIT, sandbox_permissions="git", justification="To commit"))
        turn = await thread.start_turn("Commit")
        await thread.answer(await until(thread, ApprovalRequest), "accept")
        await thread.finish(turn.id)
        assert git(folder, "log", "-1", "--format=%s") == "Work\n"

    assert "Commits not merged" in (await run("worktree", "remove", "side", code=2)).stderr
    await run("worktree", "apply", "side")
    assert f"stay on the branch {made.branch}" in (await run("worktree", "remove", "side")).stdout


async def test_a_worktree_sees_its_origins_other_worktrees_and_memories(human, project):
    for name in ("one", "two"):
        made = (await human.call(WorktreeCreate(cwd=str(project), name=name))).worktree
    await human.call(MemoryWrite(text="Use tabs.", scope="project", cwd=str(project)))

    listed = await human.call(WorktreeList(cwd=made.cwd))
    memories = await human.call(MemoryList(cwd=made.cwd))

    assert {each.worktree.name for each in listed.data} == {"one", "two"}
    assert [each.text for each in memories.data] == ["Use tabs."]


async def test_conflicts_are_shown_and_can_be_written_between_markers(run, human, project):
    made = (await human.call(WorktreeCreate(cwd=str(project), name="side-1a2b"))).worktree
    write(project / ".git/info/exclude", ".env\n")
    write(project / ".env", "API_KEY=hunter2-0123456789abcdef\n")
    write(project / "README.md", "Mine: hunter2-0123456789abcdef\n")
    for top, side in ((project, "mine"), (Path(made.path), "theirs")):
        write(top / "new", f"same\n{side}\n")
        write(top / "binary", f"\0{side}")
    write(Path(made.path, "README.md"), "Theirs.\n")

    assert "apply side-1a2b`?" in (await run("worktree", "apply", "side", code=2)).stderr
    stopped = (await run("worktree", "apply", "side-1a2b", "--markers", code=1)).stderr
    assert "cannot show the conflict in binary," in stopped
    (project / "binary").unlink()
    shown = (await run("worktree", "apply", "side-1a2b", code=1)).stderr
    assert "4  Theirs." in shown and "apply side-1a2b --markers" in shown and "hunter2" not in shown
    assert (project / "new").read_text() == "same\nmine\n"

    await run("worktree", "apply", "side-1a2b", "--markers", code=1)
    marked = "same\n<<<<<<< yours\nmine\n=======\ntheirs\n>>>>>>> side-1a2b\n"
    assert (project / "new").read_text() == marked and (project / "binary").exists()
    write(project / "new", "resolved\n")
    assert "nothing to apply" in (await run("worktree", "apply", "side-1a2b")).stdout


async def test_a_worktrees_thread_is_found_from_the_origin_by_that_name(run, tandem, model):
    model.queue(text("First."), text("Second."))
    await tandem.cli("exec", "--worktree-name", "fix", "Mend it")
    assert "Mend it" in (await run("threads", "-C", ".")).stdout
    assert "worktree's name: fix." in (await tandem.cli("trace")).stderr
    await tandem.cli("exec", "--thread", "fix", "One more")
    assert model.requests[-1].count("Mend it") == 1
    assert "One more" in (await run("trace", "fix")).stdout


async def test_what_the_setup_command_made_is_not_said_to_be_lacking(tandem, model, project):
    tandem.configure('[worktrees]\nsetup = "mkdir dist out; touch dist/a"')
    write(project / ".gitignore", "dist/\nout/\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "Ignore")
    for name in ("dist/a", "out/a"):
        write(project / name, "built")

    ran = await tandem.cli("exec", "--worktree", "Go")

    progress, _, warnings = ran.stderr.partition("warning: ")
    assert "Making a worktree" in progress and "set-up command: mkdir dist out" in progress
    assert "lacks out/ (" in warnings and "dist/" not in warnings
    assert model.requests[0].count("lacks out/ (") == 1


async def test_a_changed_env_file_is_named_and_not_dropped_unasked(run, tandem, model, project):
    tandem.configure('[worktrees]\nsetup = "echo A=1 | tee .env .env.local"')
    write(project / ".git/info/exclude", ".env*\n*.db\n")
    model.queue(shell("echo B=2 >> .env; touch dev.db"))
    await tandem.cli("exec", "--worktree-name", "side", "Go")

    (status,) = json.loads((await run("worktree", "list", "--json")).stdout)
    assert status["skipped"] == [".env"]
    assert ".env is left out" in (await run("worktree", "apply", "side")).stderr
    assert "Nothing was removed" in (await run("worktree", "remove", "side", code=2)).stderr
    write(project / ".env", "A=1\nB=2\n")
    await run("worktree", "remove", "side")
