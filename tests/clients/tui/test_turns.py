import pytest
from textual.worker import WorkerFailed

from tandem_protocol.items import Peer
from tandem_protocol.methods.threads import ThreadList
from tandem_sdk.testing.model import http_error, shell, text


async def test_tab_queues_and_the_queue_can_be_edited(tui, model):
    reply = text("working", " done").held(after=1)
    model.queue(reply)
    async with tui() as ui:
        ui.send("first")
        await ui.shows("working")
        ui.press(*"second", "tab")
        ui.press(*"third", "tab")
        await ui.shows("queued 1 you  second", "queued 2 you  third")
        ui.press("up")
        ui.send(", edited")
        await ui.shows("queued 2 you  third, edited")
        ui.send("/queue")
        await ui.choose("Queued turns", "second")
        await ui.choose("Cancel it", "cancel")
        await ui.shows("queued 1 you  third, edited")
        reply.release()
        await ui.ended(3)
    assert len(model.requests) == 2
    assert (model.requests[1].count("third, edited"), model.requests[1].count('"second"')) == (1, 0)


async def test_enter_steers_and_escape_interrupts(tui, model):
    first, second = shell("true").saying("looking").held(after=1), text("on", "ward").held(after=1)
    model.queue(first, second)
    async with tui() as ui:
        ui.send("go")
        await ui.shows("looking")
        ui.press(*"use tabs", "enter")
        await ui.shows("Steering")
        first.release()
        await second.reached()
        await ui.shows("you · steering", "use tabs")
        assert model.requests[1].count("use tabs") == 1
        ui.press("escape")
        await second.abandoned()
        await ui.shows("■ Interrupted")
        assert len(ui.thread.transcript.turns) == 1


async def test_one_key_stops_another_senders_turn_to_run_yours(tui, tandem, model):
    model.queue(text("their", " answer").held(after=1), text("your answer"))
    async with tui() as ui:
        agent = await tandem.token_client("agent", "--thread", ui.thread.id)
        await (await agent.resume_thread(ui.thread.id)).start_turn("task", peer=Peer(name="node"))
        ui.type("mine")
        await ui.shows("  their\n", "ctrl+t stop their turn and run yours")
        ui.press("ctrl+t")
        await ui.ended(2)
        assert [turn.status for turn in ui.thread.transcript.history] == [
            "interrupted",
            "completed",
        ]
        await ui.shows("your answer")


async def test_closing_stops_nothing_and_resuming_joins_the_turn(tui, model):
    reply = text("first half, ", "second half").held(after=1)
    model.queue(reply)
    async with tui(prompt="from the command line") as ui:
        await ui.shows("from the command line", "first half")
    async with tui(ui.thread.id) as again:
        await again.shows("first half", "esc interrupt")
        reply.release()
        await again.shows("first half, second half")


async def test_an_unused_thread_is_not_left_behind_unless_its_id_was_taken(tui, human):
    async with tui() as ui:
        await ui.shows(ui.thread.id)
    async with tui() as ui:
        ui.send("/id")
        await ui.until(lambda: ui.app.clipboard == ui.thread.id)
    assert [each.id for each in (await human.call(ThreadList())).data] == [ui.thread.id]


async def test_the_status_line_and_background_processes(tui, tandem, model, human):
    tandem.configure("model_context_window = 100000")
    model.queue(
        shell("echo serving; sleep 300", yield_time_ms=250).with_usage(1000, 100),
        text("Started.").with_usage(24_000, 1000),
    )
    async with tui() as ui:
        await human.resume_thread(ui.thread.id)
        await ui.run("serve")
        await ui.shows("scripted · can edit this folder · ", "context 25%", "26.1k tokens")
        await ui.shows("main", "1 process", "with person owner (test)", "running in the background")
        ui.send("/processes")
        await ui.choose("Background processes")
        await ui.choose("Stop it", "stop")
        await ui.shows("Stopped: echo serving")
        await ui.hides("1 process")
        await ui.hides("running in the background")


async def test_a_crash_reports_where_but_not_the_variables_there(tui, capfd):
    async def fault(key):
        raise RuntimeError("a fault of ours, " * 20 + "unwrapped")

    with pytest.raises(WorkerFailed):
        async with tui() as ui:
            ui.app.spawn(fault("sk-" + "private"))
            await ui.until(lambda: ui.app.return_code == 1)
    # At the descriptor: Textual may still have its own sys.stderr in place when it prints.
    report = capfd.readouterr().err
    assert (
        "a fault of ours, " * 20 in report and "in fault" in report and "sk-private" not in report
    )


async def test_the_wait_for_a_rate_limit_counts_down_until_interrupted(tui, model):
    model.queue(http_error(429, {"Retry-After": "59"}))
    async with tui() as ui:
        ui.send("go")
        await ui.shows("answered HTTP 429", "Retrying in ", "esc interrupt")
        ui.press("escape")
        await ui.shows("■ Interrupted")
    assert len(model.requests) == 1


async def test_stopping_a_turn_to_run_yours_hands_back_what_was_queued(tui, model):
    model.queue(text("working", " done").held(after=1), text("corrected"))
    async with tui() as ui:
        ui.send("start")
        await ui.shows("working")
        for number, word in enumerate(("first", "second"), 1):
            ui.press(*word, "tab")
            await ui.shows(f"queued {number}")
        ui.press("up")
        await ui.shows("❯ second", "Editing")
        ui.press("escape", *"urgent", "ctrl+t")
        await ui.shows("corrected")
        assert model.requests[1].count("urgent") == 1 and len(model.requests) == 2
        assert ui.draft == "first\nsecond"
