import dataclasses
import hashlib
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from pydantic import TypeAdapter

from support.bodies import assert_extends, check_pairing, check_types
from tandem_sdk.testing.model import WIRE_APIS, Request, call, calls, raw_call, text
from tandem_server.core.conversation import (
    Exchange,
    Image,
    Message,
    ModelChoice,
    Part,
    Prompt,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from tandem_server.models.request import HistoryEncoder, encode_request, request_pieces

PATHS = {wire: path for path, wire in WIRE_APIS.items()}
PNG = Image(media_type="image/png", base64="UElDVFVSRQ==")
PARTS = TypeAdapter(tuple[Part, ...])


def encoded(wire, history, **options):
    choice = ModelChoice(provider="p", wire_api=wire, model="m", options=options)
    return Request(PATHS[wire], {}, encode_request(choice, Prompt("Hi.", [], history, "k")), 0)


def exchange(*ids, **result):
    parts = tuple(ToolCall(id=each, name="f", arguments="{}") for each in ids)
    return Exchange(parts, (ToolResult(**{"text": "ok", **result}),) * len(ids))


async def converse(line, scripted, *replies):
    """The history after these replies, each of which went through its stored form."""
    history = [Message("Look.", (PNG,))]
    for reply in replies:
        scripted.queue(reply)
        parts = PARTS.validate_json(PARTS.dump_json((await line.reply(*history)).parts))
        results = [ToolResult(text="seen", images=(PNG,)), ToolResult(text="", is_error=True)]
        results = results[: sum(part.type == "call" for part in parts)]
        history.append(Exchange(parts, tuple(results), (await line.target()).choice))
        if not results:
            history.append(Message("And?"))
    return history


@pytest.mark.parametrize("model", ["m", "gpt-6.2-sol", "claude-opus-5-6", "claude-haiku-4-5"])
async def test_a_conversation_fits_the_vendors_types_and_only_grows(
    each_line, scripted, model, wire
):
    each_line.config |= {"model": model, "model_reasoning_effort": "high"}
    each_line.config["model_max_output_tokens"] = 9000
    broken = "{}" if wire == "ollama" else '{"pa'  # Ollama passes on no broken call.
    both = calls(call("read_file", path="a"), raw_call("read_file", broken))
    replies = both.thinking("Hm.").saying("Reading."), text().thinking("Only this."), text("Done.")

    await each_line.reply(*await converse(each_line, scripted, *replies))

    *earlier, last = scripted.requests
    if wire != "ollama":
        check_types(last)
    for request in earlier:
        assert_extends(request, last)
    kept, dropped = ("Hm.", "Only this.") if wire == "ollama" else ("sealed-1", "sealed-2")
    assert last.tool_outputs == ["seen", "(no output)"]
    assert [last.count(each) for each in (kept, dropped, PNG.base64)] == [1, 0, 2]


async def test_reasoning_goes_only_to_the_model_that_made_it(each_line, scripted, wire):
    ask, reply = await converse(
        each_line, scripted, call("f").thinking("Private.").saying("Hello.")
    )
    config, settings = dict(each_line.config), dict(each_line.settings)

    async def carried(entry, wire_api=wire, **changes):
        each_line.config, each_line.settings = config | changes, settings | {"wire_api": wire_api}
        await each_line.reply(ask, entry)
        request = scripted.requests[-1]
        assert request.count("Hello.") == 1
        return any(request.count(each) for each in ("sealed-", "Private.", "fc_", "msg_"))

    assert await carried(reply)
    assert await carried(reply, model_reasoning_effort="low")
    assert not await carried(reply, model="other")
    assert not await carried(reply, model_provider="other")
    assert not await carried(replace(reply, origin=None))
    for other in PATHS.keys() - {wire}:
        assert not await carried(reply, wire_api=other)


async def test_an_unknown_model_gets_a_plain_body_and_the_extra_fields(each_line, scripted, wire):
    each_line.settings["extra_body"] = {"temperature": 0}

    await each_line.reply()

    own = {
        "responses": {"input", "instructions", "store"},
        "chat": {"messages", "stream_options"},
        "anthropic": {"messages", "system", "max_tokens"},
        "ollama": {"messages", "truncate", "shift", "options"},
    }
    assert (
        scripted.requests[0].body.keys() == {"model", "stream", "tools", "temperature"} | own[wire]
    )


@pytest.mark.parametrize(
    ("provider", "model", "expected"),
    [
        ("openai", "gpt-6.2-sol", '"prompt_cache_key":"thread-1"'),
        ("openai", "gpt-6.2-sol", '"reasoning":{"effort":"low","summary":"auto"}'),
        ("openai", "openai.gpt-6.2-sol", "reasoning.encrypted_content"),
        ("anthropic", "claude-sonnet-5-6", '"type":"adaptive"'),
        ("anthropic", "claude-opus-4-20250514", '"budget_tokens":2048'),
        ("openrouter", "anthropic/claude-opus-4.8", '"reasoning":{"effort":"low"},"cache_control"'),
        ("gemini", "gemini-pro-latest", "skip_thought_signature_validator"),
        ("deepseek", "deepseek-flash", '"reasoning_content":""'),
        ("gateway", "deepseek-ai/DeepSeek-V4", '"reasoning_content":""'),
        ("gateway", "moonshotai/Kimi-K2.5", '"reasoning_content":" "'),
        ("gateway", "kimi-k3", '"tool_call_id":"functions.f:0"'),
        ("gateway", "devstral-small", '"tool_call_id":"call00001"'),
        ("mistral", "some-new-model", '"tool_call_id":"call00001"'),
    ],
)
async def test_each_family_of_models_gets_what_it_needs(line, scripted, provider, model, expected):
    line.config = {"model_provider": provider, "model": model, "model_reasoning_effort": "low"}

    await line.reply(Message("hi"), exchange("made_by_another"))

    assert scripted.requests[0].count(expected) == 1


async def test_a_text_model_is_told_of_images_and_sent_none(each_line, scripted):
    history = Message("", (PNG,)), exchange("a", images=(PNG,))
    await each_line.reply(*history)
    each_line.settings["supports_images"] = False

    await each_line.reply(*history)

    assert [each.count(PNG.base64) for each in scripted.requests] == [2, 0]
    assert scripted.requests[1].count("An image is left out") == 2


def test_a_call_keeps_its_id_unless_that_is_taken_or_illegal():
    again = exchange("call_0")
    history = [Message("hi"), exchange("call_0", "", "a.b:0", "call00004"), again]

    def ids(history):
        messages = encoded("chat", history).body["messages"]
        return [each["tool_call_id"] for each in messages if each["role"] == "tool"]

    assert ids(history) == ["call_0", "call00001", "call00002", "call00004", "call00003"]
    assert ids([Message("hi"), again]) == ["call_0"]


def test_anthropic_marks_the_end_of_this_request_and_of_the_one_before():
    history = [Message("hi"), exchange("a"), exchange(*(f"c{n}" for n in range(30)))]

    body = encoded("anthropic", history).body

    blocks = [block for each in body["messages"] for block in each["content"]]
    assert [b["tool_use_id"] for b in blocks if "cache_control" in b] == ["a", "c29"]
    assert "cache_control" in body["system"][0]


def test_an_entry_is_encoded_once(wire):
    history = [Message("first"), exchange("a", text="second")]
    encoded(wire, history)
    for entry in history:
        for items in entry.encoded.values():
            items[:] = [re.sub(b"first|second", b"cached", each) for each in items]

    assert encoded(wire, [*history, Message("third")]).count("cached") == 2


STRICT = {"merge_users": True, "alternate": True, "single_calls": True, "call_ids": "mistral"}


def assert_suits_strict_templates(messages):
    spoken = [m["role"] for m in messages if m["role"] != "tool" and "tool_calls" not in m]
    assert spoken == ["user", "assistant"] * (len(spoken) // 2) + ["user"] * (len(spoken) % 2)
    for calls_made in (each["tool_calls"] for each in messages if "tool_calls" in each):
        assert len(calls_made) == 1 and re.fullmatch("[A-Za-z0-9]{9}", calls_made[0]["id"])


TEXTS = st.sampled_from(["", " \n", "word", "\ud800", 'a"\\\x00\udc00😀', "}]}"])
IMAGES = st.sampled_from([(), (PNG,)])
CALLS = st.builds(
    ToolCall,
    id=st.sampled_from(["", "call_0", "call00001", "x" * 41, "a b", "é", "?", "ok\n"]),
    name=st.sampled_from(["f", "", "multi_tool.use", "n" * 70]),
    arguments=st.sampled_from(["", "{}", "[]", "null", '{"a', '{"a":"\\ud800"}', '{"a": 1e999}']),
)
THOUGHTS = st.builds(Reasoning, text=TEXTS, native=st.just({"signature": "S"}))
RESULTS = st.builds(ToolResult, text=TEXTS, is_error=st.booleans(), images=IMAGES)


@st.composite
def exchanges(draw):
    parts = draw(st.lists(CALLS | THOUGHTS | st.builds(Text, text=TEXTS), max_size=4))
    return Exchange(tuple(parts), tuple(draw(RESULTS) for part in parts if part.type == "call"))


HISTORIES = st.lists(st.builds(Message, TEXTS, IMAGES) | exchanges(), max_size=6)


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(HISTORIES, HISTORIES)
def test_an_encoder_that_is_reused_gives_the_same_bytes(history, other):
    encoder = HistoryEncoder()
    growing = [history[:count] for count in range(len(history) + 1)]
    for wire in PATHS:
        for options in ({}, {"call_ids": "mistral"}):
            choice = ModelChoice(provider="p", wire_api=wire, model="m", options=options)
            for each in (history, *growing, history, other + history, history + other, history):
                prompt = Prompt("Hi.", [], each, "k")
                pieces = request_pieces(choice, prompt, encoder)
                assert b",".join(pieces) == encode_request(choice, prompt)


@settings(
    derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(HISTORIES)
def test_no_stored_history_is_unacceptable(history):
    for wire in PATHS:
        request = encoded(wire, history)

        check_pairing(request)
        if wire in ("chat", "ollama"):
            strict = encoded(wire, history, **STRICT)
            check_pairing(strict)
            assert_suits_strict_templates(strict.body["messages"][1:])
        assert request.raw == encoded(wire, history).raw
        assert request.raw == encoded(wire, [replace(each, encoded={}) for each in history]).raw
        assert_extends(request, encoded(wire, [*history, exchange("call_0")]))


@pytest.mark.parametrize("wire", ["responses", "chat", "anthropic"])
def test_the_checks_refuse_a_lost_result_a_changed_past_and_an_unknown_field(wire):
    good = encoded(wire, [Message("hi"), exchange("a"), Message("more")])
    body = json.loads(good.raw)
    del body["input" if wire == "responses" else "messages"][-2]

    with pytest.raises(AssertionError, match="'a'"):
        check_pairing(dataclasses.replace(good, raw=json.dumps(body).encode()))
    with pytest.raises(AssertionError, match="changed"):
        assert_extends(encoded(wire, [Message("hello")]), good)
    with pytest.raises(AssertionError, match="unknown field"):
        check_types(encoded(wire, [Message("hi")], extra_body={"made_up": 1}))


def eventful(choice):
    thought = Reasoning(text="Hm.", native={"field": "reasoning_content", "signature": "S"})
    both = exchange("functions.f:0", "x" * 41, images=(PNG,))
    own = Exchange((thought, Text(text="Looking."), *both.parts), both.results, choice)
    said = Exchange((Text(text="Done."),))
    asked = [Message("a"), Message("b", (PNG,))]
    return [*asked, own, Message("steer"), exchange("c"), Message("more"), said, said]


RELEASED_OPTIONS = {"reasons": True, "calls_need": "reasoning_content", "thinking": "adaptive"}


@pytest.mark.parametrize(
    ("wire", "digest"),
    [
        ("responses", "40469486f45a10bb"),
        ("chat", "c7623488652173ae"),
        ("anthropic", "acba536d9dcce80e"),
    ],
)
def test_a_request_from_a_ledger_of_format_1_keeps_its_bytes(wire, digest):
    """The digests are of what the release that wrote such ledgers sent. Never change one."""
    options = RELEASED_OPTIONS | {"max_output_tokens": 900}
    choice = ModelChoice(provider="p", wire_api=wire, model="kimi-mistral", options=options)

    body = encode_request(choice, Prompt("Hi.", [], eventful(choice), "k"))

    assert hashlib.sha256(body).hexdigest()[:16] == digest


@pytest.mark.parametrize("model", ["Ministral-3", "llama3.1:8b", "qwen3"])
@pytest.mark.parametrize("wire", ["chat", "ollama"])
async def test_messages_are_arranged_for_the_models_template(each_line, scripted, model):
    each_line.config["model"] = model

    await each_line.reply(*eventful(None))

    messages = scripted.requests[0].body["messages"]
    assert (
        "".join(each["role"][0] for each in messages)
        == {
            "Ministral-3": "suattauatauauau",
            "llama3.1:8b": "suatuatuatuauau",
            "qwen3": "suattuatuauau",
        }[model]
    )
    assert scripted.requests[0].count(PNG.base64) == 3
    assert re.search(r'"a(\\n\\n|".*")b"', json.dumps(messages[1]))


def test_a_model_gets_its_own_call_ids_back():
    choice = ModelChoice(provider="p", wire_api="chat", model="m")
    history = [Message("hi"), replace(exchange("f:0"), origin=choice), exchange("f:1")]

    messages = encoded("chat", history, call_ids="own").body["messages"]

    assert [m["tool_call_id"] for m in messages if m["role"] == "tool"] == ["f:0", "call00001"]


async def test_a_reasoning_model_reasons_unless_told_not_to(line, scripted):
    line.config = {"model_provider": "openai", "model": "gpt-5.4"}
    await line.reply()
    line.config["model_reasoning_effort"] = "none"
    await line.reply()

    assert [each.body["reasoning"]["effort"] for each in scripted.requests] == ["medium", "none"]


async def test_ollama_is_asked_for_the_window_and_keeps_it_beside_extra_fields(line, scripted):
    line.config |= {"model_context_window": 50_000, "model_reasoning_effort": "none"}
    extra = {"temperature": 0, "keep_alive": "1h", "options": {"top_k": 5}}
    url = f"{scripted.base_url}/chat/completions"
    line.settings |= {"wire_api": "ollama", "extra_body": extra, "base_url": url}

    await line.reply()

    body = scripted.requests[0].body
    assert body["options"] == {"num_ctx": 50_000, "temperature": 0, "top_k": 5}
    assert (body["keep_alive"], body["think"], body["truncate"]) == ("1h", False, False)
