import re

from tandem_protocol.items import Peer
from tandem_protocol.methods.codex import ProcessesStop
from tandem_protocol.methods.threads import ThreadList
from tandem_sdk.testing.model import call, http_error, patch, shell, text
from tandem_tui.transcript.items import AnswerBlock

HOSTILE = "[/x] rows[i] [b [@click=app.quit]x[/] \x1b]0;owned\x07 \u202egnp"
SHOWN = "[/x] rows[i] [b [@click=app.quit]x[/] ␛]0;owned␇ <U+202E>gnp"


def numbered(first, last):
    return [f"Paragraph {n} " + "of words that go on " * 6 + "\n\n" for n in range(first, last)]


async def test_markdown_shows_while_it_streams_and_code_is_highlighted(tui, model):
    reply = text(
        "# Title\n\nSome **bold**.\n\n``", "`python\ndef f", "ee():\n    pass\n```\n", "End"
    )
    model.queue(reply.thinking("First thought\nSecond thought").held(after=2))
    async with tui() as ui:
        ui.send("hello")
        await ui.shows("▌ hello", "Some bold.", "│ def f")
        assert ui.style_of("bold").bold and ui.style_of("def").color.name == "magenta"
        reply.release()
        await ui.ended()
        await ui.shows("│ def fee():", "End", "(ctrl+o)")
        assert "Thought" not in ui.screen
        ui.press("ctrl+o")
        await ui.shows("Thought: First thought")
        assert "```" not in ui.screen and "Second thought" not in ui.screen
        ui.press("ctrl+o")
        await ui.shows("Second thought")


async def test_a_command_shows_live_output_then_its_exit_and_is_folded(tui, model, project):
    script = "seq 101 129; echo; echo -----; echo 130; until [ -e go ]; do sleep 0.05; done; exit 3"
    model.queue(shell(script, yield_time_ms=30_000), text("It failed."))
    async with tui() as ui:
        ui.send("run it")
        await ui.shows("│ 130", "│ 126", "27 more lines", "└ running")
        (project / "go").touch()
        await ui.shows("It failed.", "1 command · edited 1 file", "· last command failed")
        await ui.pilot.click(offset=ui.find("1 command"))
        await ui.until(lambda: re.search(r"└ exit 3 · \d", ui.screen))
        assert "│ 110" not in ui.screen
        await ui.pilot.click(offset=ui.find("│ 130"))
        await ui.shows("│ 110")

        error = "=" * 70 + " 1 failed " + "=" * 70 + "\nerror: " + "so long " * 20 + "THE END\n"
        (project / "error.txt").write_text(error)
        reads = shell("grep -n project README.md"), call("read_file", path="README.md", offset=1)
        model.queue(*reads, shell("cat error.txt missing"))
        await ui.run("look")
        ui.press("ctrl+o")
        await ui.shows("1 line (ctrl+o)\n • Read README.md from line 1\n $ cat", "THE END")
        assert "│ === 1 failed ===\n" in ui.screen and "A project." not in ui.screen
        ui.press("ctrl+o")
        await ui.shows("│ 1:A project.")


async def test_a_long_row_of_progress_keeps_its_end_in_view(tui, model):
    model.queue(shell("printf '%0500d' 7; read", tty=True, yield_time_ms=30_000))
    async with tui(size=(80, 24)) as ui:
        ui.send("run it")
        await ui.shows("│ …000", "007\n   └ running")
        assert ui.screen.count("│ ") == 3


async def test_diffs_plans_warnings_and_errors_show_in_place(tui, model, project):
    mend = patch("*** Update File: a.py\n@@\n line11\n-line12\n+twelve").held()
    (project / "a.py").write_text("".join(f"line{n}\n" for n in range(1, 21)))
    steps = [{"step": "Look", "status": "completed"}, {"step": "Mend", "status": "in_progress"}]
    model.queue(
        call("update_plan", plan=steps),
        mend,
        http_error(503, {"Retry-After": "0"}),
        http_error(400, body={"error": {"message": "no such luck"}}),
    )
    async with tui() as ui:
        ui.send("mend")
        await ui.shows("Plan 1 of 2 done\n   ✓ Look\n   ▸ Mend\n")
        assert "esc interrupt" in ui.rows[ui.find("▸ Mend")[1] + 1]
        mend.release()
        await ui.ended()
        order = ["✓ Look", "▸ Mend", "Edit a.py +1 -1", "12 - line12", "12 + twelve", "503", "luck"]
        await ui.shows(*order)
        assert sorted(order, key=ui.screen.index) == order
        assert (ui.style_of("line12").color.name, ui.style_of("twelve").color.name) == (
            "red",
            "green",
        )


async def test_each_turn_names_its_sender_and_any_unusual_authority(tui, tandem):
    async with tui() as ui:
        thread_id = ui.thread.id
        person = await tandem.token_client("human", "--name", "reviewer")
        script = await tandem.client("script")
        agent = await tandem.token_client("agent", "--name", "hub", "--thread", thread_id)
        node = Peer(name="builder", task_id="0123456789abcdef")
        await (await person.resume_thread(thread_id)).run("one")
        await (await script.resume_thread(thread_id)).run("two", approval_policy="never")
        await (await agent.resume_thread(thread_id)).run("three", peer=node)
        await ui.shows(
            "▌ person reviewer (test)\n",
            "▌ script owner (test) · can edit this folder, never asks",
            "▌ agent builder via hub · read-only, this folder only",
            "task 0123456789abc\n",
            "with 3 others",
        )


async def test_outside_text_is_neither_markup_nor_an_escape(tui, model, project, human):
    model.queue(
        shell(f"echo '{HOSTILE}'"),
        call("write_file", path="[b]x[", content=HOSTILE),
        text(HOSTILE + " &#x202e;"),
    )
    async with tui() as ui:
        await (await human.resume_thread(ui.thread.id)).run(HOSTILE)
        await ui.ended()
        ui.press("ctrl+o")
        await ui.shows(f"▌ {SHOWN}", f"$ echo '{SHOWN}'", "Add [b]x[", f"+ {SHOWN}")
        await ui.shows(f"● {SHOWN} <U+202E>")
        ui.send("/copy")
        await ui.shows(f"answer  {SHOWN}")
        assert not re.search("[\x1b\x07\u202e]", ui.screen)


async def test_scrolling_up_holds_through_streaming_and_resizing(tui, model):
    reply = text(*numbered(0, 80)).held(after=40)
    model.queue(reply)
    async with tui() as ui:
        ui.send("write")
        await ui.shows("Paragraph 39 ")
        ui.type("draft")
        for _ in range(2):
            top = ui.app.transcript.top
            ui.press("pageup")
            await ui.until(lambda: ui.app.transcript.top != top)  # noqa: B023
        await ui.shows("to the latest", "❯ draft")
        before = ui.rows[:30]
        passage = re.search(r"Paragraph \d+ ", ui.screen)[0]
        reply.release()
        await ui.ended()
        assert ui.rows[:30] == before
        await ui.pilot.resize_terminal(50, 20)
        await ui.until(lambda: len(ui.rows) == 20 and ui.screen.count(passage) == 1)
        await ui.pilot.resize_terminal(100, 40)
        await ui.until(lambda: ui.rows[:30] == before)
        assert ui.draft == "draft"
        ui.press("ctrl+end")
        await ui.shows("Paragraph 79 ")


async def test_search_reaches_folded_output_and_turns_not_yet_loaded(tui, model, thread):
    model.queue(shell("echo NEED''LE one; seq 40"), text("done"), text("A **needle** two"))
    for number in range(14):
        await thread.run(f"message {number}")
    async with tui(thread.id, size=(80, 24)) as ui:
        await ui.shows("message 13")
        assert len(ui.thread.transcript.turns) < 14
        ui.press("ctrl+f")
        await ui.shows("Find")
        ui.type("needle")
        await ui.shows("A needle two", "1 of 2")
        ui.press("up")
        await ui.shows("│ NEEDLE one", "2 of 2")
        ui.press("up")
        await ui.shows("No more matches")
        ui.press("escape")
        await ui.hides("│ ")


async def test_scrolling_to_the_top_loads_earlier_turns(tui, thread):
    for number in range(12):
        await thread.run(f"message {number}.")
    async with tui(thread.id, size=(80, 24)) as ui:
        await ui.shows("message 11.")
        ui.press(*["pageup"] * 6)
        await ui.until(lambda: len(ui.thread.transcript.turns) == 12)
        await ui.shows("message 2.")
        ui.press("pageup", "pageup")
        await ui.shows("message 0.", thread.id)


async def test_copy_gives_the_source_of_a_wrapped_command(tui, model):
    command = "true " + " ".join(f"word{n:03}" for n in range(25)) + " END"
    model.queue(shell(command), text("Use:\n\n```make\nall:\n\tcc a.c\n```"))
    async with tui(size=(80, 24)) as ui:
        await ui.run("go")
        ui.press("ctrl+o")
        await ui.shows("END", "cc a.c", "✓ ")
        await ui.hides("esc interrupt")
        x, y = ui.find("END")
        await ui.pilot.mouse_down(offset=ui.find("$ true"))
        await ui.pilot.hover(offset=(x + 10, y))
        await ui.pilot.mouse_up(offset=(x + 10, y))
        await ui.shows("Copied")
        assert ui.app.clipboard == command
        ui.press("f2")
        await ui.choose("Copy ", "all:")
        await ui.until(lambda: ui.app.clipboard.startswith("Use:\n\n```make"))
        ui.press("f2")
        await ui.shows("code    all:")
        ui.press("down", "enter")
        await ui.until(lambda: ui.app.clipboard == "all:\n\tcc a.c")


async def test_a_command_that_the_person_stopped_has_not_failed(tandem, tui, model):
    model.queue(shell("echo be$((1+1))gun; sleep 600", yield_time_ms=30_000))
    async with tui() as ui:
        ui.send("run it")
        await ui.shows("be2gun")
        human = await tandem.client()
        (thread,) = (await human.call(ThreadList())).data
        await human.call(ProcessesStop(thread_id=thread.id))
        await ui.shows("last command stopped")


async def test_a_block_that_was_drawn_from_an_outdated_item_is_drawn_again(tui, model):
    model.queue(text("Earlier words"))
    async with tui() as ui:
        await ui.run("Go")
        outline = ui.app.transcript.outline
        items = ui.app.session.transcript.history[-1].items
        (block,) = (each for each in outline.blocks() if getattr(each, "item", None) is items[-1])
        items[-1] = items[-1].model_copy(update={"text": "Later words"})
        block.changed()
        assert "Earlier" in block.lines(80)[-1].text  # As when a turn ends before the next layout.

        outline.blocks()

        assert "Later" in block.lines(80)[-1].text


async def test_a_long_message_counts_the_lines_that_it_leaves_undrawn(tui):
    async with tui() as ui:
        ui.paste("\n".join(f"row {n}." for n in range(1, 101)))
        await ui.shows("[paste 1: 100 lines]")
        ui.press("enter")
        await ui.ended()
        await ui.shows("row 12.", "… 88 more lines")
        ui.press("ctrl+o")
        await ui.shows("row 100.")


async def test_a_new_width_draws_an_answer_again_only_if_it_has_a_table(tui, model):
    model.queue(text("Plain words"), text("| a | b |\n|---|---|\n| " + "word " * 20 + "| c |"))
    async with tui() as ui:
        await ui.run("Go")
        await ui.run("Again")
        blocks = ui.app.transcript.outline.blocks()
        plain, table = (each for each in blocks if isinstance(each, AnswerBlock))
        assert plain.lines(40) is plain.lines(200)
        assert len(table.lines(40)) > len(table.lines(200))
