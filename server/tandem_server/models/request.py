"""Lists the wire formats, and builds requests. The same choice and prompt give the same bytes.

Ledgers hold the hash of each request, so an encoding changes only behind a new option.
"""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

import orjson

from tandem_server.core.conversation import (
    Entry,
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
    WireApi,
)
from tandem_server.models import anthropic, chat, ollama, responses
from tandem_server.models.wire import Json, WireExchange, WireFormat, clean, dumps

# These options change how a history entry is encoded.
ENTRY_OPTIONS = ("text_only", "calls_need", "single_calls", "omit")


WIRES: dict[WireApi, WireFormat] = {
    "responses": responses.FORMAT,
    "chat": chat.FORMAT,
    "anthropic": anthropic.FORMAT,
    "ollama": ollama.FORMAT,
}

# A server takes these ids, by the `call_ids` option. Most vendors take the "portable" ones.
_LEGAL_IDS = {
    "portable": re.compile(r"[A-Za-z0-9_-]{1,40}"),
    # These are allowed only on the calls that this very model made.
    "own": re.compile(r"[!-~]+"),
    "mistral": re.compile(r"[A-Za-z0-9]{9}"),
    # The model reads the tool's name from the id.
    "kimi": re.compile(r"functions\.[A-Za-z0-9_-]+:[0-9]+"),
}
_ILLEGAL = b""
_identity = attrgetter("provider", "wire_api", "model")


def encode_request(choice: ModelChoice, prompt: Prompt) -> bytes:
    """Returns the body of a request. Each history entry is encoded once, and then cached."""
    return b",".join(request_pieces(choice, prompt, HistoryEncoder()))


def request_pieces(choice: ModelChoice, prompt: Prompt, encoder: "HistoryEncoder") -> list[bytes]:
    """Returns the body of a request as the pieces that commas join, one for each item.

    Passing the `encoder` of the request before saves time, and changes no byte.
    """
    wire = WIRES[choice.wire_api]
    head = wire.add_extra(request_head(choice, prompt), choice.options.get("extra_body", {}))
    leading = [dumps(item) for item in head.pop(wire.history_key, [])]
    pieces = encoder.encode(choice, prompt.history)
    pieces[:0] = leading
    pieces[0] = b'%s,"%s":[%s' % (dumps(head)[:-1], wire.history_key.encode(), pieces[0])
    pieces[-1] += b"]}"
    return pieces


def request_head(choice: ModelChoice, prompt: Prompt) -> Json:
    """Returns the format's head without the fields that the `omit` option names, such as `a.b`."""
    head = WIRES[choice.wire_api].head(choice, prompt)
    for path in choice.options.get("omit", ()):
        outer, _, inner = path.partition(".")
        held = head.get(outer)
        if inner and held and (rest := {key: held[key] for key in held if key != inner}):
            head[outer] = rest
        else:
            head.pop(outer, None)
    return head


class HistoryEncoder:
    """Encodes the histories of a series of requests.

    A history that repeats the last one, as each step's does, costs only what it adds.
    """

    def __init__(self) -> None:
        self.hasher = BodyHasher()
        self._last: _EncodedHistory | None = None

    def encode(self, choice: ModelChoice, history: Sequence[Entry]) -> list[bytes]:
        """Returns the items of a request's history, in a new list."""
        last, history = self._last, list(history)
        if not (last and last.choice == choice and last.entries == history[: len(last.entries)]):
            last = self._last = _EncodedHistory(choice)
        for entry in history[len(last.entries) :]:
            last.add(entry)
        return last.arranged()


class BodyHasher:
    """Hashes the bodies of a series of requests, each from where it parts from the one before."""

    def __init__(self) -> None:
        self._last: list[bytes] = []
        self._restart()

    def _restart(self) -> None:
        # These are the pieces with which the last two bodies began, and the hash and the size of
        # them with a comma after each.
        self._shared: list[bytes] = []
        self._hash, self._size = hashlib.sha256(), 0

    def measure(self, pieces: list[bytes]) -> tuple[str, int]:
        """Returns the SHA-256 and the size of the pieces, joined by commas."""
        end = len(self._shared)
        if end >= len(pieces) or pieces[:end] != self._shared:
            self._restart()
            end = 0
        start, most = end, min(len(pieces) - 1, len(self._last))
        while end < most and pieces[end] == self._last[end]:
            end += 1
        self._last = pieces
        self._shared += pieces[start:end]
        self._hash.update(added := b",".join([*pieces[start:end], b""]))
        self._size += len(added)
        whole = self._hash.copy()
        whole.update(rest := b",".join(pieces[end:]))
        return whole.hexdigest(), self._size + len(rest)


class _EncodedHistory:
    """The entries of a history so far, and the items that they make for one choice of model."""

    def __init__(self, choice: ModelChoice) -> None:
        self.choice = choice
        self.entries: list[Entry] = []
        self._wire = WIRES[choice.wire_api]
        options = [choice.options.get(name) for name in ENTRY_OPTIONS]
        self._shape = repr((choice.provider, choice.wire_api, choice.model, options))
        self._items: list[bytes] = []
        self._call_ids = CallIds(choice)
        # The index of the last reply among the items.
        self._last_reply = 0
        self._answerable = False

    def add(self, entry: Entry) -> None:
        wire, choice, shape = self._wire, self.choice, self._shape
        if isinstance(entry, Message):
            if (own := entry.encoded.get(shape)) is None:
                own = entry.encoded[shape] = [_kept(wire.message(prepare_message(entry, choice)))]
            self._answerable = True
        else:
            ids = self._call_ids.claim(entry)
            # `replace(entry, origin=None)` shares the cache, so that is part of the key.
            key = (shape, entry.origin is None, *ids)
            if (own := entry.encoded.get(key)) is None:
                prepared = prepare_exchange(entry, ids, choice)
                own = [_kept(item) for each in prepared for item in wire.exchange(each, choice)]
                entry.encoded[key] = own
            if own:
                self._items += self._cue()
                self._last_reply, self._answerable = len(self._items), bool(ids)
        self._items += own
        self.entries.append(entry)

    def arranged(self) -> list[bytes]:
        return self._wire.arrange(self._items + self._cue(), self._last_reply, self.choice)

    def _cue(self) -> list[bytes]:
        """Returns a message for the next reply to answer, if it lacks one.

        Vendors refuse a history that starts or ends with the model.
        """
        return [] if self._answerable else [dumps(self._wire.message(Message("(continue)")))]


def _kept(item: object) -> bytes:
    """Encodes an item that is kept. orjson's own result takes 4 KiB, however short it is."""
    return bytes(memoryview(dumps(item)))


class CallIds:
    """Gives each call of one request an id that is legal and unique, its own where that will do.

    An id depends only on earlier calls, so it stays the same as the history grows.
    """

    def __init__(self, choice: ModelChoice) -> None:
        self._choice = choice
        self._style: str = choice.options.get("call_ids", "portable")
        self._taken = {_ILLEGAL}
        self._spare = 0

    def claim(self, exchange: Exchange) -> list[bytes]:
        style = self._style
        if style == "own" and not _made_by(exchange, self._choice):
            style = "portable"
        if (wanted := exchange.encoded.get(style)) is None:
            own, legal = (call.id for call in _calls(exchange)), _LEGAL_IDS[style].fullmatch
            wanted = exchange.encoded[style] = [i.encode() if legal(i) else _ILLEGAL for i in own]
        ids: list[bytes] = []
        for call_id in wanted:
            while call_id in self._taken:
                self._spare += 1
                call_id = b"call%05d" % self._spare
                if style == "kimi":
                    name = _legal_name(_calls(exchange)[len(ids)].name)
                    call_id = f"functions.{name}:{self._spare - 1}".encode()
            self._taken.add(call_id)
            ids.append(call_id)
        return ids


def prepare_message(message: Message, choice: ModelChoice) -> Message:
    """Returns the message in a form that any provider accepts."""
    return Message(*_content(message.text, message.images, choice, "(empty message)"))


def prepare_exchange(
    exchange: Exchange, ids: Sequence[bytes], choice: ModelChoice
) -> list[WireExchange]:
    """Returns the exchange in a form that any provider accepts.

    An empty one gives nothing, and under the `single_calls` option each call gets a reply of its
    own.
    """
    own = _made_by(exchange, choice)
    parts: list[Part] = []
    results: dict[str, ToolResult] = {}
    for part in exchange.parts:
        if isinstance(part, ToolCall):
            call_id, result = ids[len(results)].decode(), exchange.results[len(results)]
            parts.append(_prepare_call(part, call_id, own))
            text, images = _content(result.text, result.images, choice, "(no output)")
            if (text, images) != (result.text, result.images):
                result = ToolResult(text=text, is_error=result.is_error, images=images)
            results[call_id] = result
        elif isinstance(part, Text):
            if clean(part.text).strip():
                parts.append(part if own else Text(text=part.text))
        elif own and part.native:
            parts.append(part)
    while parts and isinstance(parts[-1], Reasoning):  # Vendors refuse it with nothing after it.
        parts.pop()
    if len(results) > 1 and choice.options.get("single_calls"):
        first, *others = (part for part in parts if isinstance(part, ToolCall))
        said = [part for part in parts if not isinstance(part, ToolCall)]
        singles = (WireExchange([call], {call.id: results[call.id]}) for call in others)
        return [WireExchange([*said, first], {first.id: results[first.id]}), *singles]
    return [WireExchange(parts, results)] if parts else []


def _prepare_call(call: ToolCall, call_id: str, own: bool) -> ToolCall:
    name, arguments = _legal_name(call.name), _object_or_empty(call.arguments)
    native = call.native if own else None
    if (call_id, name, arguments, native) == (call.id, call.name, call.arguments, call.native):
        return call
    return ToolCall(id=call_id, name=name, arguments=arguments, native=native)


def _made_by(exchange: Exchange, choice: ModelChoice) -> bool:
    return exchange.origin is not None and _identity(exchange.origin) == _identity(choice)


def _calls(exchange: Exchange) -> list[ToolCall]:
    return [part for part in exchange.parts if isinstance(part, ToolCall)]


@lru_cache(maxsize=256)
def _legal_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"


def _content(
    text: str, images: tuple[Image, ...], choice: ModelChoice, if_blank: str
) -> tuple[str, tuple[Image, ...]]:
    if images and choice.options.get("text_only"):
        return f"{text}\n(An image is left out: this model reads only text.)".lstrip(), ()
    if not clean(text).strip():
        text = "(see the image)" if images else if_blank
    return text, images


def _object_or_empty(arguments: str) -> str:
    """Replaces arguments that are no JSON object, since servers refuse a request that has any."""
    try:
        return arguments if isinstance(orjson.loads(arguments), dict) else "{}"
    except orjson.JSONDecodeError:
        return "{}"
