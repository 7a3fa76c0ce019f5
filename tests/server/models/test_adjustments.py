"""A request that a server refuses is changed, and what a local server cuts is noticed."""

import json

import pytest

from support.watching import until
from tandem_protocol import events as ev
from tandem_sdk.testing.model import events, http_error, shell, text
from tandem_server.core.conversation import (
    Exchange,
    Message,
    ModelChoice,
    Prompt,
    ToolCall,
    ToolResult,
    Usage,
)
from tandem_server.models.adjustments import adjust
from tandem_server.models.errors import http_failure
from tandem_server.models.prompt_meter import PromptMeter
from tandem_server.models.request import encode_request

CALLS = tuple(ToolCall(id=each, name="f", arguments="{}") for each in ("first_id", "second_id"))
HISTORY = [Message("hi"), Exchange(CALLS, (ToolResult(text="ok"),) * 2), Message("more")]
UNVERIFIED = "Your organization must be verified to generate reasoning summaries."
OPTIONS = {
    "reasons": True,
    "cache_key": True,
    "merge_users": True,
    "thinking": "adaptive",
    "max_output_tokens": 64_000,
}


def body(choice, history=HISTORY):
    return encode_request(choice, Prompt("Hi.", [], history, "k"))


def refusal(said, status=400, **fields):
    return http_failure(status, {}, json.dumps({"error": {"message": said, **fields}}).encode())


def choice_of(wire, **options):
    options = OPTIONS | options
    return ModelChoice(provider="p", wire_api=wire, model="m", effort="high", options=options)


@pytest.mark.parametrize(
    ("wire", "failure", "gone", "present"),
    [
        ("responses", refusal(UNVERIFIED), "summary", '"reasoning":{"effort":"high"}'),
        ("responses", refusal("No", param="prompt_cache_key"), "prompt_cache_key", "summary"),
        ("responses", refusal("Unsupported parameter: 'reasoning.effort'"), "high", "summary"),
        ("responses", refusal("Unknown parameter: store"), "store", "summary"),
        ("responses", refusal("Encrypted content: no", param="include"), "include", "store"),
        ("chat", refusal("extra_forbidden: ('body', 'stream_options')", 422), "usage", "high"),
        ("chat", refusal("Unknown max_completion_tokens"), "completion", '"max_tokens":64000'),
        ("chat", refusal("max_tokens must be in [1, 8192]"), "64000", ":8192"),
        ("chat", refusal("Roles must alternate", 500), 'ok"},{"role":"user', "Noted."),
        ("chat", refusal("Tool call IDs should have length 9!", 500), "first_id", "call00001"),
        ("chat", refusal("Only supports single tool-calls", 500), '}},{"id"', "second_id"),
        ("chat", refusal("reasoning_content is missing"), "}}]},", '"reasoning_content":" "'),
        ("anthropic", refusal("max_tokens: 64000 > 32000 for m-20250514"), "64000", ":32000"),
        ("anthropic", refusal("Does not support the effort parameter"), "high", "adaptive"),
        ("anthropic", refusal("adaptive thinking is not supported"), "adaptive", "high"),
        ("anthropic", refusal("system.0.cache_control: not permitted"), "cache_control", "high"),
        ("ollama", refusal('"m" does not support thinking'), "think", '"truncate":false'),
    ],
)
def test_what_a_server_refuses_is_changed(wire, failure, gone, present):
    choice = choice_of(wire)

    changed, _ = adjust(choice, failure)

    stored = ModelChoice.model_validate_json(changed.model_dump_json())
    assert gone in body(choice).decode() and gone not in body(stored).decode()
    assert present in body(stored).decode()
    for _ in range(3):  # The same refusal cannot go on for ever.
        changed = changed and (adjust(changed, failure) or [None])[0]
    assert changed is None


def test_a_host_that_refuses_reasoning_content_gets_none():
    choice = choice_of("chat", calls_need="reasoning_content")

    changed, _ = adjust(choice, refusal("property 'reasoning_content' is unsupported"))

    assert b"reasoning_content" in body(choice) and b"reasoning_content" not in body(changed)


@pytest.mark.parametrize(
    ("wire", "failure"),
    [
        ("responses", refusal("We could not store that; please include a model")),
        ("responses", refusal("Unknown parameter: 'tools'", param="tools")),
        ("responses", refusal("Unsupported parameter: 'prompt_cache_key'")),
        ("chat", refusal("max_tokens and the prompt exceed the context length of 8192")),
        ("chat", refusal("Failed on stream_options", 500)),
        ("anthropic", refusal("`thinking` blocks cannot be modified")),
        ("ollama", refusal("Unknown field 'truncate'")),
    ],
)
def test_nothing_else_is_changed_nor_what_the_config_asks_for(wire, failure):
    assert adjust(choice_of(wire, extra_body={"prompt_cache_key": "mine"}), failure) is None


async def test_a_refused_parameter_is_dropped_remembered_and_on_record(tandem, model, project):
    def answer(request):
        refused = "summary" in request.body["reasoning"]
        return http_error(400, body={"error": {"message": UNVERIFIED}}) if refused else text("Hi")

    model.default, human = answer, await tandem.client()
    threads = [await human.start_thread(project, model="gpt-6.2-sol") for _ in range(2)]

    first, second = [await each.run("Hello") for each in threads]

    assert (first.answer, second.answer, len(model.requests)) == ("Hi", "Hi", 3)
    assert "without reasoning.summary" in first.warnings[-1] and not second.warnings
    rebuilt = await tandem.cli("trace", threads[0].id, "--step", 2)
    assert rebuilt.stdout.strip().encode() == model.requests[1].raw


async def test_a_wait_is_announced_can_be_interrupted_and_yields_to_a_fallback(
    tandem, model, thread
):
    limit = {"code": "rate_limit_exceeded", "message": "Please try again in 100s."}
    model.queue(*[events({"type": "response.failed", "response": {"error": limit}})] * 3)

    for fallbacks in ("", 'model_fallbacks = [{ model = "a", model_provider = "nowhere" }]'):
        tandem.configure(fallbacks)
        turn = await thread.start_turn("Go")
        assert (await until(thread, ev.RetryScheduled)).delay_ms == 100_000
        await thread.interrupt(turn.id)
        assert (await thread.finish(turn.id)).status == "interrupted"
    tandem.configure('model_fallbacks = ["second"]')

    assert (await thread.run("Go")).status == "completed"
    assert [each.body["model"] for each in model.requests] == [*["scripted"] * 3, "second"]


def test_a_count_below_what_was_sent_shows_a_cut_prompt():
    choice, meter = choice_of("chat"), PromptMeter()
    step = Exchange(CALLS[:1], (ToolResult(text="word " * 300),))

    def shortfall(counted, *history):
        return meter.shortfall(body(choice, history), Usage(input=counted, output=20))

    task = Message("word " * 2000 + "- " * 5000)
    assert shortfall(1500, task) == 2001
    assert shortfall(0, task) is shortfall(3500, task) is None
    assert shortfall(3900, task, step) is None
    assert shortfall(3950, task, step, step) == 4180
    assert shortfall(3000, task, step, Message("Earlier reasoning now goes.")) is None


async def test_a_reply_to_a_cut_prompt_is_not_used(tandem, model, project):
    model.models = [{"id": "scripted", "owned_by": "organization_owner"}]
    tandem.configure(wire_api="chat")
    model.default = lambda _: shell("touch made").with_usage(4096, 5)

    ran = await tandem.cli("exec", "word " * 5000)

    assert ran.code == 1 and "read only 4096 tokens" in ran.stderr
    assert not (project / "made").exists()
