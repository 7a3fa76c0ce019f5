"""Estimates the tokens of a history, and cuts one down to a size."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import orjson

from tandem_server.core.conversation import (
    BYTES_PER_TOKEN,
    Entry,
    Exchange,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from tandem_server.core.text import clip, marked

if TYPE_CHECKING:
    from tandem_server.core.config import Config

IMAGE_TOKENS = 1500
# Of the context window: where compaction starts, unless config says sooner.
FULL = 0.85
# Every step pays for the whole history, so even a huge window is not filled by default.
DEFAULT_LIMIT_TOKENS = 300_000
OMITTED = Message(marked("note", "Some of the oldest steps are left out, and long texts are cut."))
MARKED_KINDS = {"instructions": "instruction files", "summary": "summary", "task": "messages"}


def tokens(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN + 4


def compaction_limit(config: "Config", window: int | None) -> int:
    limit = config.model_auto_compact_token_limit or DEFAULT_LIMIT_TOKENS
    return min(limit, int(window * FULL)) if window else limit


def base_parts(instructions: str, tools: Sequence[ToolSpec]) -> dict[str, int]:
    specs = orjson.dumps([tool.model_dump() for tool in tools]).decode()
    return {"base instructions": tokens(instructions), "tools": tokens(specs)}


def parts_of(entry: Entry) -> Iterator[tuple[str, int]]:
    """Yields what the entry's tokens are spent on."""
    if isinstance(entry, Message):
        marker = re.match(r"<tandem:(\w+)", entry.text)
        yield MARKED_KINDS.get(marker[1], "notes") if marker else "messages", tokens(entry.text)
        yield "images", IMAGE_TOKENS * len(entry.images)
        return
    for part in entry.parts:
        if isinstance(part, ToolCall):
            yield "tool calls", tokens(part.name + part.arguments)
        else:
            yield "reasoning" if isinstance(part, Reasoning) else "messages", tokens(part.text)
    for result in entry.results:
        yield "tool output", tokens(result.text)
        yield "images", IMAGE_TOKENS * len(result.images)


def size(entry: Entry) -> int:
    return sum(count for _, count in parts_of(entry))


def breakdown(history: Sequence[Entry]) -> Counter[str]:
    parts = Counter[str]()
    for entry in history:
        for name, count in parts_of(entry):
            parts[name] += count
    return +parts


def estimate(history: Sequence[Entry]) -> tuple[int, bool]:
    """Returns the provider's last count plus a guess at what came since, and whether there is a
    count.

    A count takes in the base instructions and the tools; a pure guess does not.
    """
    total = 0
    for entry in reversed(history):
        if isinstance(entry, Exchange) and entry.context_tokens:
            return total + entry.context_tokens + size(Exchange((), entry.results)), True
        total += size(entry)
    return total, False


def fit(history: Sequence[Entry], budget: int) -> list[Entry]:
    """Cuts long texts, then drops whole entries: the oldest steps first, the messages last."""
    entries = [_clipped(entry, budget) for entry in history]
    excess = sum(map(size, entries)) - budget
    dropped = set()
    for entry in sorted(entries, key=lambda entry: isinstance(entry, Message)):
        if excess <= 0:
            break
        dropped.add(entry)
        excess -= size(entry)
    return [OMITTED, *(entry for entry in entries if entry not in dropped)]


def _clipped(entry: Entry, budget: int) -> Entry:
    if isinstance(entry, Message):
        return Message(clip(entry.text, budget))
    chars = max(200, budget // (2 + len(entry.results)))
    parts: list[Text | ToolCall] = []
    for part in entry.parts:
        if isinstance(part, Text):
            parts.append(Text(text=clip(part.text, chars)))
        elif isinstance(part, ToolCall):
            cut = orjson.dumps({"cut": clip(part.arguments, chars)}).decode()
            arguments = part.arguments if len(part.arguments) <= chars else cut
            parts.append(ToolCall(id=part.id, name=part.name, arguments=arguments))
    results = (ToolResult(text=clip(r.text, chars), is_error=r.is_error) for r in entry.results)
    return Exchange(tuple(parts), tuple(results))
