"""Each kind of fault that fuzzing found in a parser, without a daemon."""

import json
from codecs import BOM_UTF8
from importlib import import_module
from pathlib import Path
from random import Random

import pytest

from tandem_protocol.errors import ErrorCode
from tandem_server.core.config_files import override_layer, parse_layer
from tandem_server.core.errors import ConfigError
from tandem_server.core.limits import MAX_DEPTH
from tandem_server.ledger.ledger import read_ledger
from tandem_server.models.wire import ReplySplitter
from tandem_server.rpc import framing

TESTS = Path(__file__).parents[2]


@pytest.fixture
def stress(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent)
    return lambda name: import_module(f"stress.{name}")


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("name", ["patch", "stream", "ledger", "rpc"])
def test_the_fuzz_targets_pass_their_seeds_and_a_few_changes_to_them(stress, name):
    target, mutate, chance = stress(f"targets.{name}"), stress("mutations").mutate_lines, Random(1)
    seeds = list(target.seeds())
    assert len(seeds) >= 5
    for data in seeds + [mutate(chance.choice(seeds), chance) for _ in range(20)]:
        target.check(data)


@pytest.mark.parametrize("field", ["seq", "at"])
@pytest.mark.parametrize("number", [-1, 2**53, 2**63, 10**400], ids=lambda n: len(str(n)))
def test_a_ledger_line_with_a_number_out_of_range_is_damaged(tmp_path, field, number):
    lines = (TESTS / "server/ledger/ledger-format-1.jsonl").read_text().split("\n")[:4]
    lines[2] = json.dumps(json.loads(lines[2]) | {field: number})
    (path := tmp_path / "thread.jsonl").write_text("\n".join(lines) + "\n")

    contents = read_ledger(path)

    assert (contents.damaged, len(contents.records)) == ([3], 3)


@pytest.mark.parametrize(
    ("wire", "event"),
    [
        (0, '{"type":"response.completed","response":{"output":[{"type":"reasoning",'
            '"encrypted_content":"e","x":%s}]}}'),
        (1, '{"choices":[{"finish_reason":"stop","delta":{"reasoning_details":[{"x":%s}]}}]}'),
        (1, '{"choices":[{"finish_reason":"stop","delta":{"tool_calls":[{"extra_content":%s}]}}]}'),
    ],
)  # fmt: skip
def test_a_reply_that_could_not_be_stored_or_sent_back_is_a_failure(stress, wire, event):
    target = stress("targets.stream")
    choice = list(target.CHOICES.values())[wire]

    def reply_with(value):
        body = f"data: {event % value}\n\n".encode()
        target.check(bytes([wire, 255]) + body)
        return target.read(choice, body, len(body))

    assert reply_with(nested(MAX_DEPTH - 3))
    for value in (nested(210), nested(300), nested(2000), "1" + "0" * 400):
        assert reply_with(value) is None


def test_an_item_that_comes_twice_counts_once_and_no_id_is_sent_back_twice(stress):
    target = stress("targets.stream")
    thought = {"type": "reasoning", "id": "rs_1", "encrypted_content": "sealed"}
    call = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f"}
    items = (thought, thought, call, call, call | {"name": "g"})
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    events.append({"type": "response.completed"})
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

    target.check(bytes([0, 255]) + body)
    reply = target.read(target.CHOICES["/v1/responses"], body, len(body))

    assert [getattr(part, "name", part.type) for part in reply.parts] == ["reasoning", "f", "g"]


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_a_streams_byte_order_mark_is_dropped_however_it_is_split(size):
    splitter, body = ReplySplitter(), BOM_UTF8 + b"data: one\n\n"
    chunks = (body[start : start + size] for start in range(0, len(body), size))
    assert [event for chunk in chunks for event in splitter.feed(chunk)] == [b"one"]


def test_config_cannot_nest_deeper_than_a_ledger_holds():
    key = "model_providers.mine.extra_body"
    for attempt in (
        lambda: override_layer({key + ".a" * 210: 1}),
        lambda: override_layer({key + ".a" * 100: json.loads(nested(90))}),
        lambda: parse_layer(f"{key}.a = {nested(210)}".encode(), "config.toml"),
    ):
        with pytest.raises(ConfigError, match=f"deeper than {MAX_DEPTH}"):
            attempt()


def parsed(params, max_depth=100):
    return framing.parse(b'{"id":1,"method":"m","params":%b}' % params.encode(), max_depth)


def test_no_setting_admits_a_message_deeper_than_a_ledger_holds():
    assert isinstance(parsed(nested(MAX_DEPTH - 1), 10**9), framing.ClientRequest)
    assert parsed(nested(MAX_DEPTH), 10**9).code == ErrorCode.LIMIT


@pytest.mark.parametrize("value", ["[]", "0", '""', r'"\\"', r'"\""'])
def test_a_message_of_countless_small_values_is_refused_unparsed(value):
    def many(count):
        return f"[{','.join([value] * count)}]"

    assert isinstance(parsed(many(1000)), framing.ClientRequest)
    refusal = parsed(many(framing.MAX_VALUES))
    assert refusal.code == ErrorCode.LIMIT and "250,000 JSON values" in refusal.message
    assert parsed(json.dumps(many(framing.MAX_VALUES))).params == many(framing.MAX_VALUES)
