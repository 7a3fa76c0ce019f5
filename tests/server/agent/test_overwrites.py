"""No edit destroys someone else's change, through a real daemon."""

from support.extending import hooks_json, outputs, write
from support.prompts import blocks
from tandem_protocol.methods.turns import TurnUndo
from tandem_sdk.testing.model import call, patch, shell

READ = call("read_file", path="a.py")
WRITE = call("write_file", path="a.py", content="mine = 1\n")
DELETE = "*** Delete File: a.py"


def add_line(project, line="theirs = 1\n"):
    with (project / "a.py").open("a") as file:
        file.write(line)


async def test_a_change_that_the_thread_has_not_seen_is_never_dropped(
    tandem, thread, model, project
):
    write(project / "a.py", "x = 1\ny = 1\n")
    await outputs(thread, model, READ)
    await tandem.restart()
    add_line(project)
    thread = await (await tandem.client()).resume_thread(thread.id)

    # None of these shows the new line to the model.
    await outputs(
        thread,
        model,
        call("read_file", path="a.py", limit=1),
        call("edit_file", path="a.py", old_text="y", new_text="z"),
        shell("sed -i s/x/w/ a.py"),
    )
    for told in await outputs(
        thread,
        model,
        WRITE,
        WRITE,
        patch(DELETE),
        patch(f"{DELETE}\n*** Add File: a.py\n+x"),
        patch(f"{DELETE}\n*** Update File: README.md\n*** Move to: a.py"),
    ):
        assert told.startswith("a.py was changed by someone else") and "\n+theirs = 1\n" in told
    assert (project / "a.py").read_text() == "w = 1\nz = 1\ntheirs = 1\n"
    assert (await outputs(thread, model, READ, WRITE))[1] == "Updated a.py."

    add_line(project)
    move = patch("*** Update File: a.py\n*** Move to: b.py")
    _, told = await outputs(thread, model, move, call("write_file", path="b.py", content=""))
    assert "\n+theirs = 1\n" in told


async def test_another_thread_is_named_and_cat_counts_as_reading(human, thread, model, project):
    write(project / "a.py", "x = 1\n")
    await outputs(thread, model, shell("cat a.py"))
    other = await human.start_thread(project)
    await outputs(other, model, call("edit_file", path="a.py", old_text="1", new_text="2"))

    refused, _, written = await outputs(thread, model, WRITE, shell("cat a.py"), WRITE)

    assert f"another Tandem thread ({other.id})" in refused and "-x = 1\n+x = 2" in refused
    assert written == "Updated a.py."


async def test_the_threads_own_commands_and_formatters_are_not_someone_else(
    tandem, thread, model, project
):
    write(project / "a.py", "x = 1\n")
    tandem.configure('[[checks]]\nfiles = "*.py"\ncommand = "echo check = 1 >>{files}"')
    hooks = hooks_json(
        PostToolUse=("Write", f"echo hook = 1 >>{project}/a.py"),
        Stop=f"echo stop = 1 >>{project}/a.py",
    )
    write(tandem.home.root / "hooks.json", hooks)

    *_, first, second = await outputs(thread, model, READ, shell("echo y = 1 >>a.py"), WRITE, WRITE)
    await tandem.restart()
    thread = await (await tandem.client()).resume_thread(thread.id)
    (third,) = await outputs(thread, model, WRITE)

    assert all(told.startswith("Updated a.py.") for told in (first, second, third))
    assert "+y = 1" in first and "+check = 1\n+hook = 1" in second and "+stop = 1" in third
    notes = blocks(model.requests[-1], "hook")
    assert len(notes) == 3 and all("A hook then changed a.py." in each for each in notes)


async def test_what_an_undone_turn_read_is_no_longer_seen(thread, model, project):
    write(project / "a.py", "x = 1\n")
    await outputs(thread, model, READ, call("edit_file", path="a.py", old_text="1", new_text="2"))
    add_line(project)
    await outputs(thread, model, READ)
    await thread.client.call(TurnUndo(thread_id=thread.id))

    assert "+theirs = 1" in (await outputs(thread, model, WRITE))[0]


async def test_checks_match_files_as_git_does(tandem, thread, model):
    tandem.configure('[[checks]]\nfiles = ["**/test_*.py", "!old/"]\ncommand = "false {files}"')
    names = ("src/latest_news.py", "test_a.py", "src/test_b.py", "old/test_c.py")
    (told,) = await outputs(thread, model, patch("\n".join(f"*** Add File: {n}" for n in names)))
    assert "$ false ./test_a.py ./src/test_b.py\n" in told


async def test_hard_links_stay_one_file_through_an_edit_and_its_undo(thread, model, project):
    write(project / "a.py", "x = 1\n")
    (twin := project / "b.py").hardlink_to(project / "a.py")
    await outputs(thread, model, WRITE)
    assert twin.read_text() == "mine = 1\n"
    await thread.client.call(TurnUndo(thread_id=thread.id))
    assert twin.read_text() == "x = 1\n" and twin.samefile(project / "a.py")
