import pytest

from support.watching import git
from tandem_protocol.methods.threads import ContextRead, ThreadSettingsUpdate
from tandem_sdk.testing.model import patch, shell, text
from tandem_tui.text import shades
from tandem_tui.text.diffs import hunk_lines, parse_diff, parse_indented
from tandem_tui.text.phrases import amount

CODE = "".join(f"value_{number} = {number}\n" for number in range(40))
EDITED = CODE.replace("= 3\n", "= 'three'\n").replace("= 33\n", "= None\n")


@pytest.fixture
def changed(project):
    (project / "a.py").write_text(CODE)
    git(project, "add", ".")
    git(project, "commit", "-m", "Code")
    (project / "a.py").write_text(EDITED)
    (project / "b.py").write_text("import needle\n")


async def test_the_diff_is_walked_searched_noted_and_taken_back(tui, model, project, changed):
    async with tui(size=(80, 24)) as ui:
        ui.send("/diff")
        await ui.dialog("2 files +3 -2", "File 1 of 2, change 1 of 2 · a.py")
        ui.press("]", "down")
        await ui.shows("change 2 of 2", "❯ 34 + value_33 = None")
        ui.press("c")
        await ui.choose("Your note on a.py:34", "Why None?")
        await ui.shows("note: Why None?", "s send 1 note")

        ui.press("[", "x")
        await ui.shows("enter confirms: take back change 1 of a.py")
        ui.press("enter")
        await ui.shows("Taken back", "2 files +2 -1", "note: Why None?")
        assert (project / "a.py").read_text() == CODE.replace("= 33\n", "= None\n")
        ui.press("u", "enter")
        await ui.shows("Put back", "2 files +3 -2")
        assert (project / "a.py").read_text() == EDITED

        ui.press("/")
        await ui.choose("Find in the changes", "needle")
        await ui.shows("1 of 1", "File 2 of 2")
        (project / "b.py").write_text("saved since\n")
        ui.press("X", "enter")
        await ui.shows("has changed since", "+ saved since")
        ui.press("s", "enter")
        await ui.ended(2)
    assert "a.py:34\\n> value_33 = None\\nWhy None?" in model.requests[0].raw.decode()


async def test_unsent_notes_go_to_the_composer(tui, changed):
    async with tui(size=(120, 40)) as ui:
        ui.send("/diff")
        await ui.dialog("❯ a.py", "❯  4 - value_3")
        ui.press("c")
        await ui.choose("Your note", "Keep it")
        await ui.shows("note: Keep it")
        ui.press("escape")
        await ui.until(lambda: "a.py:4 (a removed line)\n> value_3 = 3\nKeep it" in ui.draft)


async def test_a_large_approval_names_its_files_and_opens_in_full(tui, tandem, model, project):
    tandem.configure('approval_policy = "untrusted"')
    model.queue(patch("\n".join(f"*** Add File: {name}.py" + "\n+pass" * 20 for name in "abc")))
    async with tui(size=(80, 24)) as ui:
        ui.send("go")
        await ui.answer("Make this change?  3 files +60  a.py, b.py, c.py", "d")
        await ui.dialog("File 1 of 3", "y yes, once")
        ui.press("tab", "tab")
        await ui.shows("File 3 of 3")
        ui.press("G")
        await ui.hides("There is more")
        ui.press("y", "enter")
        await ui.shows("edited 3 files +60")
    assert (project / "c.py").exists()


async def test_progress_takes_one_row_and_keys_jump_between_prompts(tui, model):
    last = text("Long.\n\n" * 30).held()
    progress = "echo FAILED one; for n in $(seq 30); do printf 'copying %s%%\\r' $n; done"
    model.queue(text("Long.\n\n" * 30), shell(progress), last)
    async with tui(size=(80, 24)) as ui:
        await ui.run("first prompt")
        ui.send("second prompt")
        await ui.shows("│ FAILED one\n   │ copying 30%\n   └ exit 0")
        last.release()
        await ui.ended(2)
        await ui.hides("second prompt")
        for key, prompt in (("alt+up", "second"), ("alt+up", "first"), ("alt+down", "second")):
            ui.press(key)
            await ui.until(lambda: ui.rows[1] == f" ▌ {prompt} prompt")  # noqa: B023
            await ui.shows("to the latest")


async def test_the_status_line_follows_a_compaction_and_the_permissions_in_force(tui, model, human):
    working = text("Done.").held()
    model.queue(working, text("Summary."))
    async with tui(size=(80, 24)) as ui:
        ui.send("go")
        await working.reached()
        await human.call(ThreadSettingsUpdate(thread_id=ui.thread.id, sandbox="read-only"))
        await ui.shows("scripted · read-only")
        working.release()
        await ui.ended()
        await ui.run("/compact")
        used = await human.call(ContextRead(thread_id=ui.thread.id))
        await ui.until(lambda: f"context {amount(used.total)}" in ui.rows[-1])


async def test_resume_previews_the_last_words_or_the_match(tui, model, thread):
    model.queue(text("So " * 40 + "walruses swim."), text("The last words."))
    await thread.run("hi")
    await thread.run("more")
    async with tui(size=(80, 24)) as ui:
        ui.send("/resume")
        await ui.dialog("hi  just now ", "main · ", "│ The last words.")
        ui.type("WALRUS")
        await ui.shows("So walruses swim.")


def test_a_subagents_new_file_cannot_pass_for_a_removal_or_another_file():
    edit = "add \"/p/it's\"\n    -a\n\n    delete '/p/x'\n\nupdate '/p/b', and move it to '/p/c'\n"
    added, moved = parse_indented(edit + "    @@ -1 +1 @@\n    -b\n    +c\n", "/p")
    rows = [row.sign + row.text for row in added.hunks[0].rows]
    assert (added.name, rows) == ("it's", ["+-a", "+", "+delete '/p/x'"])
    assert (moved.old_name, moved.name, len(moved.hunks[0].rows)) == ("b", "c", 2)


@pytest.mark.parametrize("background", [(0, 0, 0), (255, 255, 255), (253, 246, 227)])
def test_changed_lines_keep_their_syntax_colour_on_a_shade_near_the_background(background):
    (file,) = parse_diff("diff --git a/a.py b/a.py\n@@ -1 +1 @@\n-return 1\n+return 2\n")
    shades.set_background(background)
    try:
        removed, added = hunk_lines(file, file.hunks[0])
    finally:
        shades.SHADES.clear()
    assert removed.spans[0][1].color.name == added.spans[0][1].color.name == "magenta"
    red, green = removed.shade.bgcolor.triplet, added.shade.bgcolor.triplet
    assert red.red > red.green and green.green > green.red
    assert all(
        abs(a - b) < 45 for each in (red, green) for a, b in zip(each, background, strict=True)
    )


def test_a_dark_terminal_of_256_colours_gets_coloured_text_and_no_shade():
    (file,) = parse_diff("diff --git a/a.py b/a.py\n@@ -1 +1 @@\n-one\n+two\n")
    shades.set_background((30, 30, 30), true_colour=False)
    try:
        lines = hunk_lines(file, file.hunks[0])
    finally:
        shades.SHADES.clear()
    assert [line.shade for line in lines] == [None, None]
    assert [line.spans[0][1].color.name for line in lines] == ["red", "green"]
