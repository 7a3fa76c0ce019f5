"""Undo and redo through the daemon."""

import pytest

from support.prompts import blocks, own_words
from support.watching import git, stored_turns, until
from tandem_protocol import events as ev
from tandem_protocol.methods.threads import ThreadDelete, ThreadSettingsUpdate
from tandem_protocol.methods.turns import DiffRead, TurnRedo, TurnUndo
from tandem_sdk import RpcError
from tandem_sdk.lookup import last_thread
from tandem_sdk.testing.model import call, patch, shell, text
from tandem_server.workspace.checkpoints.store import Store, object_id


def files(folder):
    return {each.name: each.read_text() for each in folder.iterdir() if each.is_file()}


def git_data(project):
    return {each: each.read_bytes() for each in (project / ".git").rglob("*") if each.is_file()}


async def test_undo_restores_the_turns_files_and_spares_the_persons(tandem, thread, model, project):
    for name in ("patched", "deleted", "staged", "stashed"):
        (project / name).write_text("old\n")
    (project / ".gitignore").write_text("*.log\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "Files")
    (project / "stashed").write_text("stashed\n")
    git(project, "stash")
    (project / "staged").write_text("staged\n")
    git(project, "add", "staged")
    (project / "patched").write_text("old\nuncommitted\n")
    (project / "untracked").write_text("mine\n")
    before, repository, where = files(project), git_data(project), {"thread_id": thread.id}

    model.queue(
        patch("*** Update File: patched\n@@\n-old\n+new"),
        shell("rm deleted; echo x > build.log"),
        call("write_file", path="created", content="made\n"),
    )
    turn, seen = await thread.start_turn("Change three"), []
    await until(thread, ev.TurnCompleted, seen=seen)
    diff = [each.diff for each in seen if isinstance(each, ev.DiffUpdated)][-1]
    assert all(word in diff for word in ("+new", "a/deleted", "+made")) and "staged" not in diff
    (project / "README.md").write_text("A later change.\n")
    after = files(project)

    await thread.run("Change nothing")
    result = await thread.client.call(TurnUndo(**where))
    assert result.applied and not (result.edited or result.others) and files(project) == after

    human = await tandem.restart()
    assert (await human.call(DiffRead(**where, turn_id=turn.id))).diff == diff
    result = await human.call(TurnUndo(**where))
    assert not result.applied and files(project) == after
    assert result.others == [str(project / "deleted")] and "build.log" in result.uncovered[0]
    assert (await tandem.cli("undo", thread.id, "--yes")).code == 0
    assert files(project) == before | {"README.md": "A later change.\n", "build.log": "x\n"}
    assert git_data(project) == repository

    assert (await human.call(TurnRedo(**where, others="revert"))).turn_id == turn.id
    assert files(project) == after
    await (await human.resume_thread(thread.id)).run("Next")
    assert own_words(model.requests[-1]) == ["Change three", "Next"]


async def test_halves_conflicts_forks_and_lost_snapshots_without_git(tandem, human, model):
    folder = tandem.project.parent / "plain"
    folder.mkdir()
    (folder / "a").write_text("old")
    thread = await human.start_thread(folder)
    model.queue(shell("printf new > a; printf new > b"), text("Changed."))
    turn = await thread.run("Change")
    changed = {"a": "new", "b": "new"}

    async def revert(kind, thread=thread, **options):
        options = {"thread_id": thread.id, "turn_id": turn.id, "others": "revert", **options}
        return await human.call(kind(**options))

    async def remembered():
        await thread.run("Look")
        return "Change" in own_words(model.requests[-1])

    await revert(TurnUndo, files=False)
    assert files(folder) == changed and not await remembered()
    await revert(TurnRedo)
    await revert(TurnUndo, conversation=False)
    assert files(folder) == {"a": "old"} and await remembered()
    assert "undid" in blocks(model.requests[-1], "note")[-1]
    await revert(TurnRedo)

    (folder / "a").write_text("mine")
    result = await revert(TurnUndo)
    assert (result.applied, result.conflicts) == (False, [str(folder / "a")])
    assert files(folder) == {"a": "mine", "b": "new"} and await remembered()
    (folder / "a").write_text("new")

    store = tandem.home.root / "checkpoints"

    def stored():
        return list((store / "objects").glob("??/*"))

    fork = await human.fork_thread(thread.id)
    await human.call(ThreadDelete(thread_id=thread.id))
    assert (await revert(TurnUndo, fork)).applied and files(folder) == {"a": "old"}
    await revert(TurnRedo, fork)

    (store / "objects").rename(store / "away")
    with pytest.raises(RpcError, match="snapshot"):
        await revert(TurnUndo, fork)
    assert files(folder) == changed
    (store / "away").rename(store / "objects")
    assert stored()
    await human.call(ThreadDelete(thread_id=fork.id))
    assert not stored()


async def test_undo_says_that_a_commit_stays(human, model, project):
    thread = await human.start_thread(project, sandbox="danger-full-access")
    commit = 'git commit --allow-empty -m "$(echo Work)"'
    model.queue(shell(f"git status; git branch; git add -A && {commit}"))
    await thread.run("Commit it")
    (sentence,) = (await human.call(TurnUndo(thread_id=thread.id))).uncovered
    assert sentence.startswith("The turn ran `git add`, `git commit`. Any commit")

    await thread.run("Go on")
    assert "`git add`, `git commit`" in blocks(model.requests[-1], "undone")[-1]
    await human.call(TurnRedo(thread_id=thread.id))
    await thread.run("And on")
    assert "git commit" not in blocks(model.requests[-1], "undone")[-1]


async def test_a_turn_names_the_ignored_files_that_its_commands_destroyed(thread, model, project):
    (project / ".gitignore").write_text(".env*\n*.db\n*.log\n")
    for name in (".env", ".env.local", "dev.db", "a.log"):
        (project / name).write_text("old\n")
    model.queue(shell("rm .env a.log; echo new > .env.local; echo new > dev.db"))

    (warning,) = (await thread.run("Clean up")).warnings

    assert ".env, .env.local. Undo" in warning and "dev.db" not in warning


@pytest.mark.parametrize("added", ["lib", "."])
async def test_what_commands_wrote_in_an_added_folder_is_undone(tandem, model, tmp_path, added):
    lib, app = tmp_path / "src/lib", tmp_path / "src/app"
    for folder in (lib, app):
        folder.mkdir(parents=True)
    before = {"changed": "old\n", "deleted": "old\n", ".env": "A=old\n"}
    for name, content in before.items():
        (lib / name).write_text(content)
    model.queue(
        shell(f"echo 1 > own; cd {lib}; rm deleted; echo new | tee changed made; echo A=b > .env"),
        call("write_file", path=f"{lib}/edited", content="new\n"),
    )
    await tandem.cli("exec", "--add-dir", str(lib.parent / added), "Go", cwd=app)
    after, client = files(lib), await tandem.restart()
    thread_id = await last_thread(client, str(app), scripts=True)
    result = await client.call(TurnUndo(thread_id=thread_id, others="revert"))

    assert result.applied and not (result.uncovered or result.unrestored)
    assert (files(lib), files(app)) == (before, {})
    diff = (await client.call(DiffRead(thread_id=thread_id, turn_id=result.turn_id))).diff
    assert "../lib/made" in diff and ".env" not in diff
    await client.call(TurnRedo(thread_id=thread_id, others="revert"))
    assert (files(lib), files(app)) == (after, {"own": "1\n"})


async def test_an_added_folders_secrets_reach_no_diff_model_or_snapshot(tandem, model, tmp_path):
    token, hidden, lib = "q7Lm2vXw9Rt4Zp8Kc3Nb", "Nobody may read this", tmp_path / "lib"
    (lib / "private").mkdir(parents=True)
    (lib / ".env").write_text(f"API_TOKEN={token}\n")
    (lib / "private/notes").write_text(hidden)
    (lib / "link").symlink_to("private/notes")
    tandem.configure(f'hidden_paths = ["{lib}/private"]')
    model.queue(shell(f"cd {lib}; cp .e?v copy; cat copy; rm link"))
    await tandem.cli("exec", "--add-dir", str(lib), "Go")
    client = await tandem.restart()
    thread_id = await last_thread(client, str(tandem.project), scripts=True)
    (turn,) = await stored_turns(client, thread_id)

    diff = (await client.call(DiffRead(thread_id=thread_id, turn_id=turn.id))).diff

    assert "+API_TOKEN=[secret:API_TOKEN]" in diff and hidden not in diff
    assert not model.requests[-1].count(token)
    assert not Store(tandem.home.root / "checkpoints").has(object_id(hidden.encode()))


async def test_a_folder_added_while_a_command_runs_is_undone_after_a_kill(
    tandem, thread, model, tmp_path
):
    (lib := tmp_path / "lib").mkdir()
    (lib / "a").write_text("old")
    held = shell(f"printf new > {lib}/a; echo written; sleep 60").held()
    model.queue(call("exec_command", cmd="sleep 60", yield_time_ms=1), held)
    await thread.start_turn("Go")
    await held.reached()
    roots = {"sandbox_workspace_write.extra_roots": [str(lib)]}
    await thread.client.call(ThreadSettingsUpdate(thread_id=thread.id, config=roots))
    held.release()
    await until(thread, ev.OutputDelta)
    assert files(lib) == {"a": "new"}
    await tandem.kill()

    assert (await tandem.cli("undo", thread.id, "--yes")).code == 0
    assert files(lib) == {"a": "old"}


@pytest.mark.parametrize(("added", "code"), [("", 1), (".cache/tool", 0), ("/var/tmp", 0)])
async def test_no_snapshot_is_taken_of_a_home_a_cache_or_temp_files(tandem, model, added, code):
    (folder := tandem.user / added).mkdir(parents=True, exist_ok=True)
    model.queue(shell("touch a"))
    await tandem.cli("exec", "--add-dir", str(folder), "Go")
    (ledger,) = tandem.home.threads.iterdir()

    undone = await tandem.cli("undo", ledger.stem, "--yes")

    assert undone.code == code and (str(folder) in undone.stderr) == bool(code)
    assert len(list(tandem.home.root.glob("checkpoints/histories/*.*"))) == 1
    assert not (tandem.project / "a").exists()


@pytest.mark.parametrize("name", ["README.md", "{}/READ.md", "{}/edited"])
async def test_a_file_to_keep_that_undo_would_not_keep_is_refused(thread, model, project, name):
    model.queue(call("write_file", path="edited", content=""), shell("echo mine > README.md"))
    await thread.run("Go")
    before, request = files(project), TurnUndo(thread_id=thread.id, others="revert")

    request.keep = [name.format(project)]
    with pytest.raises(RpcError, match="cannot be kept"):
        await thread.client.call(request)
    assert files(project) == before

    request.keep = [str(project / "README.md")]
    assert (await thread.client.call(request)).applied
    assert files(project) == {"README.md": "mine\n"}
