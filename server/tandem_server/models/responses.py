"""Encodes requests and reads replies in OpenAI's Responses format."""

import re
from collections.abc import Iterator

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
from tandem_server.models.errors import stream_failure
from tandem_server.models.events import ReasoningDelta, TextDelta
from tandem_server.models.wire import (
    Json,
    Reader,
    WireExchange,
    WireFormat,
    byte_size,
    clean,
    clean_all,
    data_url,
    stop_of,
    tokens,
    tool_call,
)

# A reasoning item has these lists of text. A part holds their pieces joined, and its `native` field
# holds their lengths.
REASONING_LISTS = {"summary": "summary_text", "content": "reasoning_text"}
PARAGRAPH = "\n\n"
OPTIONAL = (
    "reasoning.summary",
    "reasoning.effort",
    "reasoning",
    "include",
    "prompt_cache_key",
    "max_output_tokens",
    "store",
)


def openai_options(provider_id: str, model: str) -> Json:
    """Returns the options that OpenAI's models need in either of OpenAI's formats."""
    if re.match(r"(openai\.)?(gpt-[5-9]|o\d)", model) and "-chat" not in model:
        return {"reasons": True, "cache_key": True}
    return {"cache_key": True} if provider_id == "openai" else {}


def model_options(provider_id: str, model: str) -> Json:
    options = openai_options(provider_id, model)
    if options.get("reasons"):  # Without a stated effort, some of these do not reason at all.
        options["default_effort"] = "medium"
    return options


def head(choice: ModelChoice, prompt: Prompt) -> Json:
    body: Json = {"model": choice.model, "stream": True, "store": False}
    if prompt.instructions:
        body["instructions"] = prompt.instructions
    if prompt.tools:
        body["tools"] = [{"type": "function", **vars(t), "strict": False} for t in prompt.tools]
    effort = choice.effort or choice.options.get("default_effort")
    reasoning = {"effort": effort} if effort else {}
    if choice.options.get("reasons"):
        reasoning["summary"] = "auto"
        body["include"] = ["reasoning.encrypted_content"]
    if reasoning:
        body["reasoning"] = reasoning
    if choice.options.get("cache_key"):
        body["prompt_cache_key"] = prompt.cache_key
    if limit := choice.options.get("max_output_tokens"):
        body["max_output_tokens"] = limit
    return body


def message(entry: Message) -> Json:
    return {"type": "message", "role": "user", "content": _content(entry.text, entry.images)}


def exchange(sent: WireExchange, _: ModelChoice) -> list[Json]:
    items: list[Json] = []
    after_reasoning = False
    for part in sent.parts:
        # An item's id ties it to the reasoning before it, and is refused without that.
        tie = (part.native or {}) if after_reasoning else {}
        if isinstance(part, Reasoning):
            items.append(_reasoning_item(part))
            after_reasoning = True
        elif isinstance(part, Text):
            item: Json = {"type": "message", "role": "assistant", "content": part.text}
            if tie:
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                item |= {**tie, "status": "completed", "content": content}
            items.append(item | ({"phase": part.phase} if part.phase else {}))
        else:
            call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
            items.append({"type": "function_call", **tie, **call})
    for call_id, result in sent.results.items():
        output = _content(result.text, result.images) if result.images else result.text
        items.append({"type": "function_call_output", "call_id": call_id, "output": output})
    return items


def _content(text: str, images: tuple[Image, ...]) -> list[Json]:
    pictures = ({"type": "input_image", "image_url": data_url(i), "detail": "auto"} for i in images)
    return [{"type": "input_text", "text": text}, *pictures]


def _reasoning_item(part: Reasoning) -> Json:
    item: Json = {"type": "reasoning", "summary": [], **(part.native or {})}
    start = 0
    for name, kind in REASONING_LISTS.items():
        pieces = []
        for length in item.get(name, ()):
            pieces.append({"type": kind, "text": part.text[start : start + length]})
            start += length + len(PARAGRAPH)
        if pieces:
            item[name] = pieces
    return item


def _reasoning_part(item: Json) -> Reasoning:
    lists = {name: [clean(p["text"]) for p in item.get(name) or ()] for name in REASONING_LISTS}
    text = PARAGRAPH.join(piece for pieces in lists.values() for piece in pieces)
    if not (item.get("encrypted_content") or lists["content"]):
        return Reasoning(text=text)  # Only a server that stored it could take it back.
    lengths = {name: [len(piece) for piece in pieces] for name, pieces in lists.items()}
    native = {k: v for k, v in (item | lengths).items() if v and k not in ("type", "status")}
    return Reasoning(text=text, native=clean_all(native))


def _distinct(items: list[Json]) -> list[Json]:
    """Drops repeated items and ids. No call may run twice, and no request may hold an id twice."""
    first: dict[str, Json] = {}
    kept = []
    for item in items:
        if not (item_id := item.get("id")) or item_id not in first:
            first[item_id or ""] = item
            kept.append(item)
        elif item != first[item_id]:
            kept.append(item | {"id": None})
    return kept


class ResponsesReader(Reader):
    """Reads one streamed reply in the Responses format."""

    def __init__(self, choice: ModelChoice) -> None:
        super().__init__(choice)
        self._items: list[Json] = []
        self._text: list[str] = []
        self._refusal = ""

    def on_event(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._text.append(event["delta"])
                self.shown.append((TextDelta, event["delta"]))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.shown.append((ReasoningDelta, event["delta"]))
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                self.shown.append((ReasoningDelta, PARAGRAPH))
            case "response.function_call_arguments.delta":
                self.written_bytes += byte_size(event.get("delta"))
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" as kind:
                self._complete(event.get("response") or {}, kind == "response.incomplete")
            case "response.failed":
                raise stream_failure(event["response"].get("error"))

    def _complete(self, response: Json, incomplete: bool) -> None:
        # Some servers list the items only here, and some only as each is done.
        items = max(_distinct(self._items), _distinct(response.get("output") or []), key=len)
        parts = list(self._parts(items))
        if not any(isinstance(part, Text) and part.text for part in parts):
            thoughts = sum(isinstance(part, Reasoning) for part in parts)
            parts.insert(thoughts, Text(text=clean("".join(self._text))))
        counts = response.get("usage")
        usage = Usage(
            input=tokens(counts, "input_tokens"),
            cached=tokens(counts, "input_tokens_details", "cached_tokens"),
            cache_write=tokens(counts, "input_tokens_details", "cache_write_tokens"),
            output=tokens(counts, "output_tokens"),
            reasoning=tokens(counts, "output_tokens_details", "reasoning_tokens"),
        )
        # llama-server calls a reply complete even when the limit cut it.
        limit = self.choice.options.get("max_output_tokens")
        cut = incomplete or (limit is not None and usage.output >= limit)
        cut = cut or any(each.get("status") == "incomplete" for each in (response, *items))
        reason = (response.get("incomplete_details") or {}).get("reason") or ""
        stop = "refusal" if self._refusal else stop_of(reason)
        if stop == "done" and cut:
            stop = "length"
        self.finish(parts, usage, stop, self._refusal or reason)

    def _parts(self, items: list[Json]) -> Iterator[Part]:
        encrypted = False
        for item in items:
            item_id = clean(item.get("id") or "")
            tie = {"id": item_id} if encrypted and 0 < len(item_id) <= 64 else None
            match item.get("type"):
                case "reasoning":
                    encrypted = bool(item.get("encrypted_content"))
                    yield _reasoning_part(item)
                case "message":
                    content = item.get("content") or ()
                    self._refusal += "".join(each.get("refusal") or "" for each in content)
                    text = "".join(p.get("text") or p.get("refusal") or "" for p in content)
                    known = item.get("phase") in ("commentary", "final_answer")
                    yield Text(text=clean(text), phase=item["phase"] if known else None, native=tie)
                case "function_call":
                    tie = tie if item_id.startswith("fc") else None
                    yield tool_call(item.get("call_id"), item["name"], item.get("arguments"), tie)


FORMAT = WireFormat(
    path="/responses",
    history_key="input",
    options=model_options,
    head=head,
    message=message,
    exchange=exchange,
    reader=ResponsesReader,
    optional=OPTIONAL,
)
