"""Defines what a wire format consists of, and the parts that all formats share.

JSON to and from providers is cleaned of lone surrogates, which no encoder or vendor accepts.
"""

import json
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import orjson

from tandem_protocol.sse import EventSplitter, Oversized
from tandem_server.core.conversation import (
    Image,
    Message,
    ModelChoice,
    Part,
    Prompt,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from tandem_server.core.limits import MAX_DEPTH, nests_too_deep
from tandem_server.models.errors import Failure, hung_up, stream_failure
from tandem_server.models.events import Finished, ReasoningDelta, Stop, TextDelta

Json = dict[str, Any]

# An escaped backslash and a whole pair are matched too, so that their halves are not.
_ESCAPES = re.compile(
    r"(\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
    r"|\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
)

MAX_EVENT_BYTES = 16 << 20
MAX_STREAM_BYTES = 64 << 20

Delta = TextDelta | ReasoningDelta

# Gateways pass on the stop reasons of the vendor behind them, so any format may have these.
STOP_REASONS: dict[Stop, str] = {
    "malformed": r"malformed|function_call_filter|unexpected_tool_call|schema_enforcement",
    "refusal": r"refus|filter|safety|prohibited|blocklist|recitation|spii|sensitive|guardrail",
    "window": r"context|model_length",
    "length": r"length|max_\w*tokens",
    "paused": r"pause",
}


def clean(text: str) -> str:
    """Joins the halves of surrogate pairs, and drops those that are alone."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
    )


def byte_size(text: object) -> int:
    return len(text.encode(errors="replace")) if isinstance(text, str) else 0


def clean_all(value: Any) -> Any:
    match value:
        case str():
            return clean(value)
        case dict():
            return {clean(key): clean_all(each) for key, each in value.items()}
        case list():
            return [clean_all(each) for each in value]
    return value


def clean_arguments(arguments: str) -> str:
    """Cleans a call's arguments, also of escaped lone surrogates. Blank arguments become `{}`."""
    return _ESCAPES.sub(r"\1", clean(arguments)) if arguments.strip() else "{}"


def loads(data: bytes) -> Any:
    """Parses JSON. It keeps surrogates, since a pair's other half may come in the next delta."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return json.loads(data.decode(errors="replace"))


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return orjson.dumps(clean_all(value))


class ReplySplitter:
    """Splits the bytes of one reply into its events. Raises Failure past a size limit."""

    def __init__(self, json_lines: bool = False) -> None:
        self._splitter = _LineSplitter() if json_lines else EventSplitter(MAX_EVENT_BYTES)
        self._stream_bytes = 0

    def feed(self, chunk: bytes) -> list[bytes]:
        """Returns the events that this chunk completes."""
        self._stream_bytes += len(chunk)
        try:
            if self._stream_bytes > MAX_STREAM_BYTES:
                raise Oversized(f"a reply of more than {MAX_STREAM_BYTES >> 20} MiB")
            return self._splitter.feed(chunk)
        except Oversized as error:
            advice = "Set model_max_output_tokens, or ask for less at a time."
            raise Failure("unavailable", f"sent {error}", advice=advice) from None

    def end(self) -> list[bytes]:
        """Returns the last event, if the stream ended without the line breaks that close it."""
        return self.feed(b"\n\n\n")


class _LineSplitter:
    """Splits a stream that has one JSON object on each line."""

    def __init__(self) -> None:
        self._unfinished_line = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest
        if len(self._unfinished_line) > MAX_EVENT_BYTES:
            raise Oversized(f"an event of more than {MAX_EVENT_BYTES >> 20} MiB")
        return [line for line in lines if line.strip()]


class Reader(ABC):
    """Turns one reply's events into deltas, and sets `finished` at the last event."""

    def __init__(self, choice: ModelChoice) -> None:
        self.choice = choice
        self.finished: Finished | None = None
        self.cost_usd: float | None = None
        self.may_be_cut = False
        # The size of the text, reasoning and calls' arguments so far. Readers add the arguments.
        self.written_bytes = 0
        self.shown: list[tuple[type[Delta], str]] = []

    @abstractmethod
    def on_event(self, event: Json) -> None:
        """Takes one event. It must ignore unknown kinds, which providers add without notice."""

    def usage(self) -> Usage:
        """Returns the token counts that the stream has reported so far."""
        return self.finished.usage if self.finished else Usage()

    def on_end(self, announced: bool) -> None:
        """Runs if the stream ends before `finished` is set. `announced` means by `[DONE]`."""
        raise hung_up()

    def read(self, events: Iterable[bytes], last: bool) -> list[Delta]:
        """Returns the deltas of these events, with neighbours of one kind merged."""
        try:
            for data in events:
                if data == b"[DONE]":
                    self.on_end(announced=True)
                elif (event := loads(data)).get("error") or event.get("type") == "error":
                    raise stream_failure(event)
                else:
                    self.on_event(event)
                if self.finished:
                    break
            if last and not self.finished:
                self.on_end(announced=False)
            runs = groupby(self.shown, itemgetter(0))
            deltas = [kind(clean("".join(text for _, text in run))) for kind, run in runs]
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            # Skipping the event could lose a piece from the middle of a call's arguments.
            cause = f"sent an event that does not fit wire_api {self.choice.wire_api!r}"
            raise Failure("unavailable", cause, str(error), retry=True) from error
        finally:
            self.written_bytes += sum(byte_size(text) for _, text in self.shown)
        self.shown.clear()
        return [each for each in deltas if each.text]

    def finish(self, parts: Iterable[Part], usage: Usage, stop: Stop, detail: str = "") -> None:
        """Sets `finished` to the whole reply, without its empty texts."""
        # A refusal can strike in mid-call, and what was refused or misread must not run.
        rejected = stop in ("refusal", "malformed")
        unwanted = ToolCall if rejected else ()
        wanted = (part for part in parts if not isinstance(part, unwanted))
        kept = tuple(part for part in wanted if not isinstance(part, Text) or part.text)
        for native in filter(None, (part.native for part in kept)):
            # It is stored, and sent back in every later request. `dumps` refuses huge numbers.
            dumps(native)
            if nests_too_deep(native):
                raise ValueError(f"it nests deeper than {MAX_DEPTH}")
        detail = clean(detail) if rejected else ""
        self.finished = Finished(kept, usage, stop, detail, self.cost_usd, self.may_be_cut)


def stop_of(reason: str | None) -> Stop:
    """Translates any vendor's reason for the end of a reply."""
    found = (stop for stop, words in STOP_REASONS.items() if re.search(words, reason or "", re.I))
    return next(found, "done")


def tool_call(call_id: Any, name: Any, arguments: Any, native: Json | None = None) -> ToolCall:
    """Builds a call from a provider's fields. An empty or repeated id is replaced in requests."""
    if not isinstance(arguments, str):  # Some servers send the object itself.
        arguments = dumps(arguments or {}).decode()
    return ToolCall(
        id=clean(str(call_id or "")),
        name=clean(name or ""),
        arguments=clean_arguments(arguments),
        native=clean_all(native),
    )


def tokens(usage: Any, *path: str) -> int:
    """Returns the count at this path, or 0.

    Servers leave counts out, or send null, at any level.
    """
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return int(usage) if isinstance(usage, int | float) and 0 < usage < 1 << 53 else 0


class WireExchange(NamedTuple):
    """An exchange with no blank text, and whose calls have legal ids, names and arguments."""

    parts: list[Part]
    # By call id, in the calls' order.
    results: dict[str, ToolResult]


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


class WireFormat(NamedTuple):
    """All that differs between wire formats. Each format's module defines one, named `FORMAT`."""

    # Requests go to this path under the provider's base URL.
    path: str
    # This field of the request holds the history.
    history_key: str
    # Returns `ModelChoice.options` for a provider's id and a model's name.
    options: Callable[[str, str], Json]
    # Returns the request without the history, but with any items that go ahead of the history.
    head: Callable[[ModelChoice, Prompt], Json]
    # These two encode the entries of the history.
    message: Callable[[Message], Json]
    exchange: Callable[[WireExchange, ModelChoice], list[Json]]
    reader: Callable[[ModelChoice], Reader]
    # A request can do without these fields of the head. List `a.b` ahead of `a`.
    optional: tuple[str, ...]
    # Changes the encoded history as a whole. It is given the index of the last reply.
    arrange: Callable[[list[bytes], int, ModelChoice], list[bytes]] = lambda items, *_: items
    # Adds the provider's `extra_body` to the head.
    add_extra: Callable[[Json, Json], Json] = operator.or_
    # Returns the format's own headers for a host and a key.
    headers: Callable[[str, str], dict[str, str]] = lambda *_: {}
    # Replies are lines of JSON, and not server-sent events.
    json_lines: bool = False
    # A base URL may leave out its final /v1.
    implies_v1: bool = False
    # Every request states an output limit.
    needs_limit: bool = False
    # Every request states the context window that it wants, in the `num_ctx` option.
    sets_window: bool = False
