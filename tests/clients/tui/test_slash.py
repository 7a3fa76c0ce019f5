import socket
import tomllib

from support.watching import git
from tandem_protocol.methods.daemon import TrustRead
from tandem_sdk.testing.model import call, http_error, shell, text
from tandem_tui.slash.table import COMMANDS


async def test_first_run_finds_checks_and_saves_a_model_then_asks_about_trust(
    tui, tandem, model, project, human
):
    tandem.home.config.write_text(
        f'[model_providers.mine]\nbase_url = "{model.base_url}"\nwire_api = "chat"\n'
    )
    (project / "AGENTS.md").write_text("Use the marker ZEBRA.\n")
    model.models = [{"id": "broken"}, {"id": "sound"}]
    model.queue(http_error(404, body={"error": {"message": "it is not loaded"}}))
    async with tui() as ui:
        await ui.choose("Welcome to Tandem", "broken")
        await ui.choose("it is not loaded", "sound")
        await ui.answer("AGENTS.md", "y")
        await ui.shows("is trusted")
        await ui.run("hello")
    saved = tomllib.loads(tandem.home.config.read_text())
    assert (saved["model"], saved["model_provider"]) == ("sound", "mine")
    assert (await human.call(TrustRead(cwd=str(project)))).trusted
    assert model.requests[-1].body["model"] == "sound" and model.requests[-1].count("ZEBRA") == 1


async def test_first_run_takes_a_servers_address_or_leaves_for_the_demo(tui, tandem, model):
    tandem.home.config.unlink()
    async with tui() as ui:
        await ui.choose("Welcome to Tandem", "another server")
        await ui.choose("The server's address", model.base_url)
        await ui.choose("Which API", "responses")
        await ui.choose("environment variable")
        await ui.shows("Welcome to Tandem", "❯ scripted")
        ui.send("demo")
        await ui.until(lambda: ui.app.return_value == "demo")
    providers = tomllib.loads(tandem.home.config.read_text())["model_providers"]
    assert {"base_url": model.base_url, "wire_api": "responses"} in providers.values()


async def test_first_run_takes_a_pasted_key_and_never_shows_it(tui, tandem, model):
    tandem.home.config.unlink()
    tandem.env["OPENAI_BASE_URL"] = model.base_url
    async with tui() as ui:
        await ui.choose("Welcome to Tandem", "paste")
        await ui.choose("Whose key", "openai")
        await ui.shows("Paste the key")
        ui.type("walrus-key")
        await ui.shows("•" * 10)
        ui.press("enter")
        await ui.choose("❯ gpt-6.2-sol")
        await ui.shows("is this thread's model")
    assert model.requests[-1].headers["Authorization"] == "Bearer walrus-key"
    assert "walrus" not in tandem.home.config.read_text()


async def test_the_picker_shows_running_and_waiting_threads_and_searches(
    tui, human, model, project
):
    held = text("never", "ends").held(after=1)
    asking = shell("true", sandbox_permissions="require_escalated", justification="Because.")
    model.queue(text("about walruses"), asking, held)
    done, waiting, running = [await human.start_thread(project) for _ in range(3)]
    await done.run("finished job")
    await waiting.start_turn("blocked job")
    while not waiting.transcript.approvals:
        await waiting.next_event()
    await running.start_turn("busy job")
    await held.reached()
    async with tui(picker=True) as ui:
        await ui.shows("❯ waiting  blocked job", "running  busy job", "idle     finished job")
        ui.type("qq")
        await ui.shows("Nothing was found.")
        ui.press("backspace", "backspace")
        await ui.hides("Nothing was found.")
        await ui.choose("Resume a thread", "walruses")
        await ui.shows("about walruses")
        assert ui.thread.id == done.id
        ui.send(f"/resume {waiting.id[:-2]}")
        await ui.shows("Run this command")


async def test_rename_fork_new_and_resume_by_name(tui, model):
    model.queue(text("answer one"), text("answer two"))
    async with tui() as ui:
        await ui.run("turn one")
        await ui.run("turn two")
        parent = ui.thread.id
        ui.send("/rename Fees")
        await ui.shows("· Fees")
        ui.send("/fork")
        await ui.choose("Fork:", "turn one")
        await ui.shows("This is a fork of Fees.", "answer one")
        assert (
            ui.thread.transcript.thread.forked_from_id == parent and "answer two" not in ui.screen
        )
        ui.send("/rename Branch")
        await ui.shows("· Branch")
        ui.send("/new")
        await ui.hides("answer one")
        ui.send("/resume fees")
        await ui.shows("answer two")


async def test_diff_undo_and_redo(tui, model, project):
    readme = project / "README.md"
    model.queue(call("write_file", path="README.md", content="Changed.\n"), shell("touch extra"))
    async with tui() as ui:
        await ui.run("change it")
        ui.send("/diff")
        await ui.shows("Uncommitted changes", "README.md +1 -1", "1 - A project.", "1 + Changed.")
        ui.press("escape")
        await ui.hides("Uncommitted changes")
        ui.send("/undo")
        await ui.choose("changed while the turn's commands ran", "too")
        await ui.shows("Restored README.md.", "Deleted extra.", "undone (files and conversation)")
        assert readme.read_text() == "A project.\n" and not (project / "extra").exists()
        ui.send("/redo")
        await ui.until(lambda: "Redid" in ui.screen or "Redo: these" in ui.screen)
        if "Redid" not in ui.screen:
            await ui.choose("Redo: these", "too")
        await ui.shows("Redid")
        assert readme.read_text() == "Changed.\n"

        readme.write_text("My own edit.\n")
        ui.send("/undo")
        await ui.choose("will not be overwritten", "the rest")
        await ui.shows("Undo would delete: extra")
        assert "would rewrite" not in ui.screen
        await ui.choose("changed while the turn's commands ran", "leave")
        await ui.shows("No file was changed.")
        assert readme.read_text() == "My own edit.\n"


async def test_undo_asks_once_about_a_file_that_a_command_and_the_person_changed(
    tui, model, project
):
    model.queue(call("write_file", path="new", content="a\n"), shell("echo more >> README.md"))
    async with tui() as ui:
        await ui.run("change both")
        (project / "README.md").write_text("My own edit.\n")
        ui.send("/undo")
        await ui.choose("will not be overwritten", "the rest")
        await ui.shows("Deleted new.", "Left as they are: README.md.")
        assert (project / "README.md").read_text() == "My own edit.\n"
        ui.send("/fork")
        await ui.dialog("Fork:", "you, undone")


async def test_enter_brings_back_a_deleted_folder_and_redo_says_that_it_deletes(
    tui, model, project
):
    (project / ".gitignore").write_text("__pycache__/\n")
    (project / "docs/__pycache__").mkdir(parents=True)
    (project / "docs/__pycache__/conf.pyc").write_text("litter")
    (project / "docs/page").write_text("text")
    model.queue(shell("rm -rf docs"))
    async with tui() as ui:
        await ui.run("clean up")
        ui.send("/undo")
        await ui.shows("Undo would bring back: docs/page")
        ui.press("enter")
        await ui.shows("Restored docs/page.")
        assert "in part" not in ui.screen and "__pycache__" not in ui.screen
        ui.send("/redo")
        await ui.shows("Redo would delete: docs/page")
        ui.press("enter")
        await ui.shows("Left as they are: docs/page.")


async def test_undo_warns_before_it_asks_that_a_change_of_branch_stays(tui, tandem, model, project):
    tandem.configure('sandbox_mode = "danger-full-access"')
    git(project, "switch", "-c", "feature")
    (project / "README.md").write_text("A feature.\n")
    git(project, "commit", "-am", "Feature")
    model.queue(shell("git switch -"))
    async with tui(size=(160, 30)) as ui:
        await ui.run("switch back")
        ui.send("/undo")
        await ui.shows("Undo would rewrite: README.md", "`git switch`", "change of branch stays")


async def test_plan_mode_reads_only_then_asks_to_go_ahead(tui, model, project):
    write = call("write_file", path="a.txt", content="a\n")
    model.queue(write, text("1. Write a.txt"))
    async with tui() as ui:
        ui.press("shift+tab")
        await ui.shows("plan mode")
        planned = await ui.run("add a file")
        assert (planned.authority.sandbox, planned.authority.approval_policy) == (
            "read-only",
            "never",
        )
        assert not (project / "a.txt").exists()
        model.queue(write)
        await ui.answer("Go ahead with this plan?", "y")
        await ui.ended(2)
        assert (project / "a.txt").exists()
        await ui.hides("plan mode")


async def test_model_and_permissions_change_the_next_turn(tui, model):
    model.models.append({"id": "larger"})
    async with tui() as ui:
        ui.send("/model")
        await ui.choose("Choose a model", "larger")
        await ui.choose("Use larger for")
        await ui.shows("larger · can edit this folder")
        ui.send("/permissions")
        await ui.choose("Permissions", "read-only")
        await ui.shows("larger · read-only")
        turn = await ui.run("hello")
        assert (turn.model, turn.authority.sandbox) == ("larger", "read-only")


async def test_review_compact_context_init_and_help(tui, model, project):
    (project / "README.md").write_text("Changed.\n")
    model.queue(text("Looks fine."), text("Wrote it."), text("The summary so far."))
    async with tui(size=(100, 100)) as ui:
        ui.send("/review")
        await ui.choose("Review, read-only")
        review = await ui.ended()
        assert (review.kind, review.authority.sandbox) == ("review", "read-only")
        await ui.run("/init")
        assert model.requests[1].count("Write an AGENTS.md") == 1
        await ui.run("/compact")
        await ui.shows("Looks fine.", "Context compacted")
        ui.send("/context")
        await ui.shows("The next request holds about", "━")
        ui.send("/help")
        await ui.shows("ctrl+t", *(command.usage for command in COMMANDS.values()))


async def test_export_writes_every_turn_and_overwrites_nothing(tui, model, thread, project):
    model.queue(shell("echo '```'"), text("The **first** answer"))
    for number in range(12):
        await thread.run(f"message {number}")
    async with tui(thread.id, size=(100, 24)) as ui:
        ui.send("/export README.md")
        await ui.shows("File exists")
        ui.send("/export out.md")
        await ui.shows("Exported to")
    exported = (project / "out.md").read_text()
    assert "````console\n$ echo '```'\n```\n````\n\nExit 0.\n\nThe **first** answer" in exported
    assert exported.count("## person owner (test) · can edit this folder") == 12
    assert (project / "README.md").read_text() == "A project.\n"


async def test_one_key_forwards_the_port_that_a_command_listens_on(tui, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model.queue(shell(f"python3 -m http.server -b 127.0.0.1 {port} &"))
    async with tui() as ui:
        await ui.run("Serve")
        await ui.shows(f"f4 forwards port {port}")
        ui.press("f4")
        await ui.shows(f"http://localhost:{port}")
        socket.create_connection(("127.0.0.1", port)).close()
        ui.send(f"/ports {port}")
        await ui.shows("no longer forwarded", f"f4 forwards port {port}")


async def test_undo_of_edits_mixed_with_commands_lets_me_choose_the_files(tui, model, project):
    edit = call("write_file", path="moved.py", content="")
    model.queue(edit, shell("echo new > README.md; mkdir notes; touch notes/mine notes/theirs"))
    before = (project / "README.md").read_text()
    async with tui(size=(120, 30)) as ui:
        await ui.run("rename")
        ui.send("/undo")
        await ui.dialog("changed while the turn's commands ran")
        ui.press("enter")
        await ui.choose("[x] notes/mine", "mine")
        await ui.choose("[ ] notes/mine", "ticked")
        await ui.shows("in part", "Left as they are: notes/mine.", "/redo and /undo again")
    assert (project / "README.md").read_text() == before and not (project / "moved.py").exists()
    assert [path.name for path in (project / "notes").iterdir()] == ["mine"]


async def test_enter_reviews_against_the_main_branch_or_the_last_commit(tui, model, project):
    git(project, "switch", "-c", "feature")
    cases = {
        "another": ("The base branch", "--merge-base main"),
        "commit…": ("The commit", "HEAD"),
    }
    async with tui() as ui:
        for number, (entry, (title, told)) in enumerate(cases.items(), 1):
            ui.send("/review")
            await ui.choose("Review, read-only", entry)
            await ui.dialog(title)
            ui.press("enter")
            await ui.ended(number)
            assert model.requests[-1].count(f"{told}`") == 1
        git(project, "branch", "release/2")
        ui.send("/review")
        await ui.choose("Review, read-only", "another")
        await ui.choose("The base branch", "release/2")
        await ui.ended(3)
        assert model.requests[-1].count("--merge-base release/2`") == 1
        await ui.shows("review of the changes against release/2")
