"""Encodes requests and reads replies in the Chat Completions format.

It includes the extensions by which other vendors carry reasoning.
"""

import re
from itertools import groupby
from operator import methodcaller

from msgspec import Struct, field

from tandem_server.core.conversation import (
    Image,
    Message,
    ModelChoice,
    Part,
    Prompt,
    Reasoning,
    Text,
    ToolCall,
    Usage,
)
from tandem_server.models.errors import stream_failure
from tandem_server.models.events import ReasoningDelta, TextDelta
from tandem_server.models.responses import openai_options
from tandem_server.models.wire import (
    Json,
    Reader,
    WireExchange,
    WireFormat,
    byte_size,
    clean,
    clean_all,
    data_url,
    dumps,
    loads,
    stop_of,
    tokens,
    tool_call,
)

# These fields of OpenRouter's `reasoning_details` have text. To store it only once, `native` holds
# a span of the part's text instead.
DETAIL_TEXTS = ("text", "summary")
# Gemini takes this in place of a signature, on a call that it did not make.
UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
# A call without `reasoning_content` gets this, by the `calls_need` option. Kimi refuses "".
NO_REASONING = {"reasoning_content": "", "reasoning_text": " "}
OPTIONAL = (
    "stream_options",
    "reasoning_effort",
    "reasoning.effort",
    "reasoning",
    "prompt_cache_key",
    "cache_control",
    "max_tokens",
    "max_completion_tokens",
)
OTHER_CACHE_COUNTS = ("prompt_cache_hit_tokens", "cached_tokens")
USER, TOOL = b'{"role":"user"', b'{"role":"tool"'
ACKNOWLEDGEMENT = dumps({"role": "assistant", "content": "Noted."})
# These options fit a request to a family's chat template. The keys match the model's name.
CHAT_FAMILIES: dict[str, Json] = {
    r"(mi[sx]|mini|magi|dev|code|pix|vox)s?tral": {"alternate": True, "call_ids": "mistral"},
    r"llama[-_ ]?3": {"single_calls": True},
    r"deepseek": {"calls_need": "reasoning_content"},
    r"kimi": {"calls_need": "reasoning_text", "call_ids": "kimi"},
    r"^gemini-": {"calls_need": "thought_signature"},
    # A router's next reply may come from another vendor, which refuses the last one's ids.
    r"^auto$": {"call_ids": "portable"},
}
# These providers serve one family, also under names that do not show it.
FAMILY_OF_PROVIDER = {
    "mistral": "mistral",
    "deepseek": "deepseek",
    "moonshot": "kimi",
    "gemini": "gemini-",
}


def model_options(provider_id: str, model: str) -> Json:
    """Returns what this model and its provider need. An unknown model gets a plain request."""
    name = model.rpartition("/")[2].lower()
    options = openai_options(provider_id, model) | {"merge_users": True, "call_ids": "own"}
    if provider_id == "openrouter":
        options["nested_effort"] = True
        if name.startswith("claude-"):
            options["cache_control"] = True
    elif provider_id == "deepseek" and name != "deepseek-flash":
        options["text_only"] = True
    family = FAMILY_OF_PROVIDER.get(provider_id, name)
    for pattern, needs in CHAT_FAMILIES.items():
        if re.search(pattern, family):
            options |= needs
    return options


def head(choice: ModelChoice, prompt: Prompt) -> Json:
    options = choice.options
    body: Json = {"model": choice.model, "stream": True, "stream_options": {"include_usage": True}}
    body |= instructions_and_tools(prompt)
    if choice.effort and options.get("nested_effort"):
        body["reasoning"] = {"effort": choice.effort}
    elif choice.effort:
        body["reasoning_effort"] = choice.effort
    if options.get("cache_key"):
        body["prompt_cache_key"] = prompt.cache_key
    if options.get("cache_control"):
        body["cache_control"] = {"type": "ephemeral"}
    if limit := options.get("max_output_tokens"):
        omitted = options.get("omit", ())  # A server that refuses one name may take the other.
        newer = options.get("reasons") or "max_tokens" in omitted
        newer = newer and "max_completion_tokens" not in omitted
        body["max_completion_tokens" if newer else "max_tokens"] = limit
    return body


def instructions_and_tools(prompt: Prompt) -> Json:
    fields: Json = {}
    if prompt.instructions:
        fields["messages"] = [{"role": "system", "content": prompt.instructions}]
    if prompt.tools:
        fields["tools"] = [{"type": "function", "function": vars(tool)} for tool in prompt.tools]
    return fields


def message(entry: Message) -> Json:
    content = _content(entry.text, entry.images) if entry.images else entry.text
    return {"role": "user", "content": content}


def exchange(sent: WireExchange, choice: ModelChoice) -> list[Json]:
    text = "\n\n".join(part.text for part in sent.parts if isinstance(part, Text))
    reply: Json = {"role": "assistant", "content": text or None}
    if calls := [_call(part) for part in sent.parts if isinstance(part, ToolCall)]:
        reply["tool_calls"] = calls
        match choice.options.get("calls_need"):
            case need if need in NO_REASONING:
                reply["reasoning_content"] = NO_REASONING[need]
            case "thought_signature" if "extra_content" not in calls[0]:
                calls[0] |= UNSIGNED
    for part in sent.parts:
        if isinstance(part, Reasoning):
            reply |= _reasoning_fields(part, text)
    if "reasoning_content" in choice.options.get("omit", ()):
        reply.pop("reasoning_content", None)
    messages, pictures = [reply], []
    for call_id, result in sent.results.items():
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result.text})
        if result.images:
            pictures += _content(f"(the image from tool call {call_id})", result.images)
    if pictures:  # A tool message holds only text, and nothing may come between two of them.
        messages.append({"role": "user", "content": pictures})
    return messages


def alternate_roles(items: list[bytes], _: int, choice: ModelChoice) -> list[bytes]:
    """Makes the roles alternate.

    Many chat templates refuse two user messages in a row, and Mistral's refuses a user message
    right after a tool result.
    """
    if not choice.options.get("merge_users"):
        return items
    arranged: list[bytes] = []
    for from_user, group in groupby(items, methodcaller("startswith", USER)):
        if not from_user:
            arranged += group
            continue
        if choice.options.get("alternate") and arranged and arranged[-1].startswith(TOOL):
            arranged.append(ACKNOWLEDGEMENT)
        run = list(group)
        arranged.append(run[0] if len(run) == 1 else dumps(_merged(list(map(loads, run)))))
    return arranged


def _merged(messages: list[Json]) -> Json:
    contents = [each["content"] for each in messages]
    if all(isinstance(each, str) for each in contents):
        images = [image for each in messages for image in each.get("images", ())]  # Ollama's
        merged = {"role": "user", "content": "\n\n".join(contents)}
        return merged | ({"images": images} if images else {})
    lists = (_content(each, ()) if isinstance(each, str) else each for each in contents)
    return {"role": "user", "content": [part for each in lists for part in each]}


def _content(text: str, images: tuple[Image, ...]) -> list[Json]:
    pictures = ({"type": "image_url", "image_url": {"url": data_url(each)}} for each in images)
    return [{"type": "text", "text": text}, *pictures]


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function, **(call.native or {})}


def _reasoning_fields(part: Reasoning, answer: str) -> Json:
    native = part.native or {}
    if native.get("field") == "content":  # Mistral
        thought = {"type": "thinking", "thinking": _content(part.text, ())}
        return {"content": [thought, *(_content(answer, ()) if answer else ())]}
    fields: Json = {native["field"]: part.text} if "field" in native else {}
    for detail in native.get("details", ()):
        spans = (key for key in DETAIL_TEXTS if isinstance(detail.get(key), list))
        texts = {key: part.text[slice(*detail[key])] for key in spans}
        fields.setdefault("reasoning_details", []).append(detail | texts)
    return fields


class _OpenCall(Struct):
    id: str | None = None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)
    native: Json | None = None


class ChatReader(Reader):
    """Reads one streamed reply in the Chat Completions format."""

    def __init__(self, choice: ModelChoice) -> None:
        super().__init__(choice)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field: str | None = None
        self._details: list[Json] = []
        self._calls: list[_OpenCall] = []
        self._call_at: dict[int | None, _OpenCall] = {}
        self._finish_reason = ""
        self._refusal: list[str] = []
        self._usage: Json | None = None

    def on_event(self, event: Json) -> None:
        self._usage = event.get("usage") or self._usage
        self.may_be_cut |= event.get("system_fingerprint") == "fp_ollama"
        if not event.get("choices"):
            return
        choice = event["choices"][0]
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        if stop_of(native := choice.get("native_finish_reason")) != "done":  # OpenRouter
            self._finish_reason = native
        if self._finish_reason in ("error", "network_error", "insufficient_system_resource"):
            raise stream_failure(choice.get("error") or self._finish_reason)
        delta = choice.get("delta") or {}
        for name in ("reasoning_content", "reasoning"):  # Some servers fill both alike.
            if thought := delta.get(name):
                self._add_thought(name, thought)
                break
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        if content := delta.get("content"):
            self._add_content(content)
        elif refusal := delta.get("refusal"):
            self._refusal.append(refusal)
            self._add_content(refusal)
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)

    def _add_thought(self, field_name: str, thought: str) -> None:
        self._reasoning_field = field_name
        self._reasoning.append(thought)
        self.shown.append((ReasoningDelta, thought))

    def _add_content(self, content: str | list[Json]) -> None:
        """Adds text. Mistral's reasoning models send a list of chunks, with thinking among them."""
        for chunk in _chunks(content):
            if text := chunk.get("text"):
                self._text.append(text)
                self.shown.append((TextDelta, text))
            for piece in _chunks(chunk.get("thinking") or []):
                self._add_thought("content", piece.get("text") or "")

    def _add_detail(self, piece: Json) -> None:
        """Adds a piece of a reasoning detail. Its text comes in pieces, and then its signature."""
        last = self._details[-1] if self._details else {}
        same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if not (last and same) or last.get("signature") or "data" in piece:
            self._details.append(last := {})
        for key, value in piece.items():
            if key in DETAIL_TEXTS:
                last.setdefault(key, []).append(value or "")
            elif value or key not in last:
                last[key] = value

    def _add_to_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        index, call_id, name = piece.get("index"), piece.get("id"), function.get("name")
        call = self._call_at.get(index)
        # Gemini gives calls no index, or the same one, so only a name or a new id starts the next.
        new_id = call is not None and call_id and call.id and call_id != call.id
        if call is None or (name and call.name and (new_id or _is_whole(call, function))):
            self._calls.append(call := _OpenCall())
        self._call_at[index] = self._call_at[None] = call
        call.id, call.name = call.id or call_id, call.name or name
        if arguments := function.get("arguments"):
            whole = not isinstance(arguments, str)
            call.arguments.append(dumps(arguments).decode() if whole else arguments)
            self.written_bytes += byte_size(call.arguments[-1])
        if piece.get("extra_content"):
            call.native = {"extra_content": piece["extra_content"]}

    def on_end(self, announced: bool) -> None:
        """Finishes the reply.

        This format has no final event, and usage follows the finish reason.
        """
        if not (announced or self._finish_reason):
            super().on_end(announced)
        parts: list[Part] = [self._reasoning_part()] if self._reasoning or self._details else []
        parts.append(Text(text=clean("".join(self._text))))
        parts += (tool_call(c.id, c.name, "".join(c.arguments), c.native) for c in self._calls)
        usage = self.usage()
        match self._usage:
            case {"is_byok": True}:
                pass  # The model's host bills the person, and `cost` is only OpenRouter's fee.
            case {"cost": int() | float() as cost} if 0 <= cost < 1e6:  # OpenRouter
                self.cost_usd = cost
        if self._refusal:
            self.finish(parts, usage, "refusal", "".join(self._refusal))
        else:
            self.finish(parts, usage, stop_of(self._finish_reason), self._finish_reason)

    def usage(self) -> Usage:
        counts = self._usage
        cached = tokens(counts, "prompt_tokens_details", "cached_tokens")
        return Usage(
            input=tokens(counts, "prompt_tokens"),
            cached=cached or max(tokens(counts, name) for name in OTHER_CACHE_COUNTS),
            cache_write=tokens(counts, "prompt_tokens_details", "cache_write_tokens"),
            output=tokens(counts, "completion_tokens"),
            reasoning=tokens(counts, "completion_tokens_details", "reasoning_tokens"),
        )

    def _reasoning_part(self) -> Reasoning:
        text, end = clean("".join(self._reasoning)), 0
        for detail in self._details:
            for key in DETAIL_TEXTS:
                if key in detail:
                    detail[key] = piece = clean("".join(detail[key]))
                    if piece and text.startswith(piece, end):
                        detail[key] = [end, end := end + len(piece)]
        native: Json = {"details": clean_all(self._details)} if self._details else {}
        if self._reasoning_field and not end:
            native["field"] = self._reasoning_field
        return Reasoning(text=text, native=native)


def _chunks(content: str | list[Json]) -> list[Json]:
    return [{"text": content}] if isinstance(content, str) else content


def _is_whole(call: _OpenCall, following: Json) -> bool:
    """Returns True if the call's arguments came in one piece, and `following` starts new ones."""
    if len(call.arguments) != 1 or not call.arguments[0].endswith("}"):
        return False
    return str(following.get("arguments")).startswith("{")


FORMAT = WireFormat(
    path="/chat/completions",
    history_key="messages",
    options=model_options,
    head=head,
    message=message,
    exchange=exchange,
    reader=ChatReader,
    optional=OPTIONAL,
    arrange=alternate_roles,
)
