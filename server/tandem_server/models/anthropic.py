"""Encodes requests and reads replies in Anthropic's Messages format."""

import re
from collections.abc import Iterator

import orjson

from tandem_server.core.conversation import (
    Image,
    Message,
    ModelChoice,
    Part,
    Prompt,
    Reasoning,
    Text,
    Usage,
)
from tandem_server.models.events import ReasoningDelta, TextDelta
from tandem_server.models.wire import (
    Json,
    Reader,
    WireExchange,
    WireFormat,
    byte_size,
    clean,
    stop_of,
    tokens,
    tool_call,
)

# Servers that imitate Anthropic know only the first version.
VERSION, FIRST_VERSION = "2026-10-21", "2023-06-01"
CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
OPTIONAL = ("output_config", "thinking.display", "thinking", "cache_control")
# Models from before adaptive thinking get these budgets, by effort.
THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192}
LARGEST_BUDGET, SMALLEST_BUDGET = 16_000, 1024
FIRST_ADAPTIVE_CLAUDE = (4, 6)


def model_options(provider_id: str, model: str) -> Json:
    """Chooses the kind of thinking from the version in a Claude model's name."""
    name = model.rpartition("/")[2].lower()
    if not (claude := re.search(r"claude-[a-z]+-(\d+)(?:[-.](\d\d?)\b)?", name)):
        return {}
    adaptive = (int(claude[1]), int(claude[2] or 0)) >= FIRST_ADAPTIVE_CLAUDE
    return {"thinking": "adaptive" if adaptive else "budget"}


def headers(host: str, key: str) -> dict[str, str]:
    if host == "api.anthropic.com":
        return {"anthropic-version": VERSION}
    # Gateways differ in whether they read the key here or as a bearer token.
    return {"anthropic-version": FIRST_VERSION, **({"x-api-key": key} if key else {})}


def head(choice: ModelChoice, prompt: Prompt) -> Json:
    limit = choice.options.get("max_output_tokens", 8192)
    body: Json = {"model": choice.model, "stream": True, "max_tokens": limit}
    if prompt.instructions:
        mark = CACHE_MARK if _caches(choice) else {}
        body["system"] = [{"type": "text", "text": prompt.instructions, **mark}]
    if prompt.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in prompt.tools
        ]
    thinking, effort = choice.options.get("thinking"), choice.effort
    if effort == "none":  # Current models refuse to have thinking disabled.
        return body
    if thinking == "adaptive":
        body["thinking"] = {"type": "adaptive", "display": "summarized"}
    if effort and thinking != "budget":
        body["output_config"] = {"effort": "low" if effort == "minimal" else effort}
    elif effort:
        budget = min(THINKING_BUDGETS.get(effort, LARGEST_BUDGET), limit // 2)
        if budget >= SMALLEST_BUDGET:
            body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    return body


def message(entry: Message) -> Json:
    return {"role": "user", "content": _content(entry.text, entry.images)}


def exchange(sent: WireExchange, _: ModelChoice) -> list[Json]:
    reply = {"role": "assistant", "content": [_block(part) for part in sent.parts]}
    results: list[Json] = []
    pictures: list[Json] = []
    for call_id, result in sent.results.items():
        block: Json = {"type": "tool_result", "tool_use_id": call_id, "content": result.text}
        if result.is_error:
            block["is_error"] = True
        if result.images and result.is_error:  # An error holds only text.
            pictures += _content(f"(the image from tool call {call_id})", result.images)
        elif result.images:
            block["content"] = _content(result.text, result.images)
        results.append(block)
    return [reply, {"role": "user", "content": results + pictures}] if results else [reply]


def mark_for_cache(items: list[bytes], last_reply: int, choice: ModelChoice) -> list[bytes]:
    """Marks for the cache where this request ends, and where the one before it did.

    The server looks only 20 blocks back from a mark, and one reply can add more. Both items are
    user messages, and the mark goes on their last block.
    """
    for index in {len(items) - 1, max(last_reply - 1, 0)} if _caches(choice) else ():
        items[index] = b"%s,%s]}" % (items[index][: -len(b"}]}")], orjson.dumps(CACHE_MARK)[1:])
    return items


def _caches(choice: ModelChoice) -> bool:
    return "cache_control" not in choice.options.get("omit", ())


def _content(text: str, images: tuple[Image, ...]) -> list[Json]:
    sources = ({"type": "base64", "media_type": i.media_type, "data": i.base64} for i in images)
    return [{"type": "text", "text": text}, *({"type": "image", "source": s} for s in sources)]


def _block(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Reasoning):
        native = part.native or {}
        if "data" in native:
            return {"type": "redacted_thinking", **native}
        return {"type": "thinking", "thinking": part.text, **native}
    arguments = orjson.Fragment(part.arguments)
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}


class MessagesReader(Reader):
    """Reads one streamed reply in the Messages format."""

    def __init__(self, choice: ModelChoice) -> None:
        super().__init__(choice)
        # This holds each block as it started, with the pieces of its text or input.
        self._blocks: list[tuple[Json, list[str]]] = []
        self._block_at: dict[int, tuple[Json, list[str]]] = {}
        self._usage: Json = {}
        self._stop_reason = ""
        self._stop_details: Json = {}

    def on_event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._add(event["index"], event["delta"])
            case "content_block_start":
                block = event["content_block"]
                self._blocks.append((block, []))
                self._block_at[event["index"]] = self._blocks[-1]
                self._add(event["index"], block)
            case "message_start":
                self._count(event["message"].get("usage"))
            case "message_delta":
                self._count(event.get("usage"))
                self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
                self._stop_details = event["delta"].get("stop_details") or self._stop_details
            case "message_stop":
                self._complete()

    def _add(self, index: int, delta: Json) -> None:
        block, pieces = self._block_at[index]
        if text := delta.get("text"):
            pieces.append(text)
            self.shown.append((TextDelta, text))
        elif thought := delta.get("thinking"):
            pieces.append(thought)
            self.shown.append((ReasoningDelta, thought))
        elif arguments := delta.get("partial_json"):
            pieces.append(arguments)
            self.written_bytes += byte_size(arguments)
        elif signature := delta.get("signature"):
            block["signature"] = signature

    def _count(self, usage: Json | None) -> None:
        self._usage |= {key: value for key, value in (usage or {}).items() if value is not None}

    def usage(self) -> Usage:
        cached = tokens(self._usage, "cache_read_input_tokens")
        written = tokens(self._usage, "cache_creation_input_tokens")
        return Usage(
            input=tokens(self._usage, "input_tokens") + cached + written,
            cached=cached,
            cache_write=written,
            output=tokens(self._usage, "output_tokens"),
            reasoning=tokens(self._usage, "output_tokens_details", "thinking_tokens"),
        )

    def _complete(self) -> None:
        stop = stop_of(self._stop_reason)
        said = filter(None, map(self._stop_details.get, ("category", "explanation")))
        detail = self._stop_reason if stop == "malformed" else ": ".join(said)
        self.finish(self._parts(), self.usage(), stop, detail)

    def _parts(self) -> Iterator[Part]:
        for block, pieces in self._blocks:
            text = clean("".join(pieces))
            match block["type"]:
                case "text":
                    yield Text(text=text)
                case "thinking":  # Without a signature it cannot be sent back.
                    signature = clean(block.get("signature") or "")
                    native = {"signature": signature} if signature else None
                    yield Reasoning(text=text, native=native)
                case "redacted_thinking":
                    yield Reasoning(text="", native={"data": clean(block["data"])})
                case "tool_use":
                    yield tool_call(block.get("id"), block["name"], text or block.get("input"))


FORMAT = WireFormat(
    path="/messages",
    history_key="messages",
    options=model_options,
    head=head,
    message=message,
    exchange=exchange,
    reader=MessagesReader,
    optional=OPTIONAL,
    arrange=mark_for_cache,
    headers=headers,
    implies_v1=True,
    needs_limit=True,
)
