"""The turn loop, in each wire format."""

import json
from itertools import pairwise

import pytest

from support.bodies import assert_extends, check_types
from support.prompts import blocks
from support.watching import assert_converged, items, refused, until
from tandem_protocol import events as ev
from tandem_protocol.errors import ErrorCode as Code
from tandem_sdk.testing.model import call, calls, events, http_error, patch, raw_call, shell, text


@pytest.mark.parametrize("wire_api", ["responses", "chat", "anthropic"])
async def test_a_turn_uses_every_tool(tandem, thread, model, project, wire_api):
    tandem.configure(wire_api=wire_api)
    model.queue(
        call("write_file", path="a.txt", content="one\n").thinking("Hmm").saying("Writing."),
        calls(
            call("edit_file", path="a.txt", old_text="one", new_text="two"),
            patch("*** Update File: a.txt\n@@\n two\n+three"),
            call("update_plan", plan=[{"step": "Check", "status": "in_progress"}]),
        ),
        calls(call("read_file", path="a.txt"), shell("test -t 1 && wc -l a.txt", tty=True)),
        text("I am finished."),
        text("Do", "ne.").with_usage(1000, 7, cached=900),
    )

    turn = await thread.run("Write it")

    assert (project / "a.txt").read_text() == "two\nthree\n"
    assert [each.type for each in turn.items] == [
        *("userMessage", "reasoning", "agentMessage", *["fileChange"] * 3),
        *("dynamicToolCall", "commandExecution", "agentMessage", "agentMessage"),
    ]
    assert (turn.answer, turn.plan[0].status) == ("Done.", "inProgress")
    assert "open steps:\n- Check" in blocks(model.requests[-1], "note")[0]
    *_, read, counted = model.requests[-1].tool_outputs
    assert "three" in read and "2 a.txt" in counted
    last = thread.transcript.thread.token_usage.last
    assert (last.input_tokens, last.cached_input_tokens, last.output_tokens) == (1000, 900, 7)
    assert not model.requests[0].count("maxLength")

    model.queue(raw_call("exec_command", '{"cmd": "rm a.txt').truncated())
    model.queue(shell("rm a.txt").truncated(), text("Stale ", "text").cut(1), text("Fresh"))
    turn = await thread.run("Again")

    assert (project / "a.txt").exists() and turn.answer == "Fresh"
    assert [each.text for each in items(turn, "agentMessage")] == ["Fresh"]
    *steps, retry = model.requests
    assert retry.raw == steps[-1].raw
    for earlier, later in pairwise(steps):
        assert_extends(earlier, later)
    check_types(retry)
    await assert_converged(thread)


async def test_bad_calls_come_back_as_messages_and_cannot_go_on_forever(thread, model, project):
    bad = {
        "not valid JSON": raw_call("exec_command", '{"cmd": "rm README.md'),
        "JSON object": raw_call("exec_command", '["ls"]'),
        "cmd: Field required": call("exec_command", workdir="."),
        "yield_time_ms": shell("ls", yield_time_ms="soon"),
        "NUL": shell("ls\0"),
        "It has: exec_command": call("browse", cmd="ls"),
        "no session 9": call("write_stdin", session_id=9),
        "nowhere.txt": call("read_file", path="nowhere.txt"),
        "Begin Patch": call("apply_patch", input="please"),
        "plan.0.status": call("update_plan", plan=[{"step": "a", "status": "?"}]),
    }
    model.queue(calls(*bad.values()))

    assert (await thread.run("Go")).answer == "ok"

    for words, output in zip(bad, model.requests[-1].tool_outputs, strict=True):
        assert words in output
    assert (project / "README.md").exists()
    model.default = lambda _: call("browse")
    turn = await thread.run("Again")
    assert turn.status == "failed" and "10 replies in a row" in turn.error.message
    await assert_converged(thread)


async def test_a_replys_content_counts_and_silence_has_a_deadline(tandem, thread, model, project):
    def chat(delta, reason):
        return events(
            {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}, "[DONE]"
        )

    retries = "request_max_retries = 1\nretry_delay_ms = 0\nstream_idle_timeout_ms = 500"
    tandem.configure(wire_api="chat", provider=retries)
    function = {"name": "exec_command", "arguments": json.dumps({"cmd": "echo >> ran"})}
    model.queue(
        chat({"tool_calls": [{"index": 0, "id": "c", "function": function}]}, "stop"),
        text("Stale ", "words ", "here").held(2),
        chat({"content": "Fresh"}, "tool_calls"),
    )

    turn = await thread.run("Go")

    assert [each.text for each in items(turn, "agentMessage")] == ["Fresh"]
    assert (project / "ran").read_text() == "\n" and len(model.requests) == 3
    assert any("Retry" in warning for warning in turn.warnings)
    model.queue(http_error(500), http_error(500))
    assert (await thread.run("Fail")).status == "failed"
    assert not model.requests[-1].count("Stale")
    await assert_converged(thread)


async def test_an_interrupt_ends_sampling_a_retrys_wait_or_a_queued_turn(thread, model):
    model.queue(reply := text("Half ", "done").held(1))
    turn = await thread.start_turn("First")
    queued = await thread.start_turn("Never asked")
    await until(thread, ev.MessageDelta)

    await thread.interrupt(queued.id)
    await refused(thread.interrupt("other"), Code.INVALID_REQUEST, turn.id)
    await thread.interrupt(turn.id)

    await reply.abandoned()
    turn = await thread.finish(turn.id)
    assert (turn.status, items(turn, "agentMessage")[0].text) == ("interrupted", "Half ")
    assert (await thread.finish(queued.id)).started_at is None
    await refused(thread.interrupt(turn.id), Code.INVALID_REQUEST, "no active turn")

    model.queue(http_error(429, {"Retry-After": "50"}))
    turn = await thread.start_turn("Second")
    await until(thread, ev.Warned, lambda event: "Retry" in event.message)
    await thread.interrupt(turn.id)
    assert (await thread.finish(turn.id)).status == "interrupted"

    model.default = lambda _: text("Slow").held()
    for _ in range(5):
        turn = await thread.start_turn("At once")
        await thread.interrupt(turn.id)
        assert (await thread.finish(turn.id)).status == "interrupted"
    model.default = lambda _: text("ok")
    assert (await thread.run("Third")).answer == "ok"
    assert not model.requests[-1].count("Never asked")
    await assert_converged(thread)


async def test_steering_reaches_the_next_step_and_is_never_lost(thread, model):
    model.queue(reply := text("Nearly ", "done").held(1), text("Steered"))
    turn = await thread.start_turn("Go")
    await reply.reached()

    await refused(thread.steer("other", "Lost"), Code.INVALID_REQUEST, turn.id)
    await thread.steer(turn.id, "Use tabs")
    reply.release()

    assert (await thread.finish(turn.id)).answer == "Steered"
    assert_extends(*model.requests)
    assert "Use tabs" in json.dumps(model.requests[1].body["input"][-1])
    await refused(thread.steer(turn.id, "Late"), Code.INVALID_REQUEST, "no active turn")

    model.queue(reply := text("Again").held())
    turn = await thread.start_turn("Go")
    await reply.reached()
    await thread.steer(turn.id, "Use spaces")
    await thread.interrupt(turn.id)
    await thread.run("Next")
    assert [model.requests[-1].count(each) for each in ("Use tabs", "Use spaces")] == [1, 1]
    await assert_converged(thread)


async def test_with_no_config_a_key_or_a_local_server_is_found(tandem, model, project):
    tandem.home.config.unlink()
    bare = await (await tandem.client()).start_thread(project)
    await refused(bare.start_turn("Hi"), Code.CONFIG, "OPENAI_API_KEY")

    for env, wire_api in [
        ({"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": model.base_url}, "responses"),
        ({"ANTHROPIC_API_KEY": "k", "ANTHROPIC_BASE_URL": model.origin}, "anthropic"),
        ({"LLAMACPP_HOST": model.origin}, "chat"),
    ]:
        thread = await (await tandem.client(env=env)).start_thread(project)
        assert (await thread.run("Hi")).answer == "ok"
        assert model.requests[-1].wire_api == wire_api


async def test_a_fence_is_taken_from_an_answer_only_if_it_must_fit_a_schema(thread, model):
    fenced = '```json\n{"n": 1}\n```\n'
    model.queue(text(fenced), text(fenced))
    turn = await thread.run("Count", output_schema={"type": "object"})
    assert (turn.answer, len(model.requests)) == ('{"n": 1}', 1)
    assert (await thread.run("Again")).answer == fenced
