"""Encodes requests and reads replies in Ollama's own format.

Unlike Ollama's /v1 routes, this format can ask for a context window and forbid truncation.
"""

import orjson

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
from tandem_server.models import chat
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

THINK: dict[str, bool | str] = {"none": False, "minimal": "low", "xhigh": "high"}
# Chat Completions has these fields at the top of a request, and Ollama among its `options`.
SAMPLING = ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")


def head(choice: ModelChoice, prompt: Prompt) -> Json:
    # `truncate` would drop the oldest messages, and `shift` the oldest tokens in mid-reply.
    body: Json = {"model": choice.model, "stream": True, "truncate": False, "shift": False}
    body |= chat.instructions_and_tools(prompt)
    if choice.effort:
        body["think"] = THINK.get(choice.effort, choice.effort)
    sizes = {"num_ctx": "num_ctx", "num_predict": "max_output_tokens"}
    body["options"] = {k: size for k, name in sizes.items() if (size := choice.options.get(name))}
    return body


def add_extra(body: Json, extra: Json) -> Json:
    """Adds `extra_body` to a request. Its `options` are merged in, so the window is kept."""
    sampling = {name: extra[name] for name in SAMPLING if name in extra}
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    if "max_tokens" in extra:
        sampling["num_predict"] = extra["max_tokens"]
    own = extra["options"] if isinstance(extra.get("options"), dict) else {}
    return body | extra | {"options": body["options"] | sampling | own}


def message(entry: Message) -> Json:
    return {"role": "user", "content": entry.text, **_images(entry.images)}


def exchange(sent: WireExchange, _: ModelChoice) -> list[Json]:
    text = "\n\n".join(part.text for part in sent.parts if isinstance(part, Text))
    reply: Json = {"role": "assistant", "content": text}
    if thought := "".join(part.text for part in sent.parts if isinstance(part, Reasoning)):
        reply["thinking"] = thought
    messages, pictures = [reply], []
    for call in (part for part in sent.parts if isinstance(part, ToolCall)):
        function = {"name": call.name, "arguments": orjson.Fragment(call.arguments)}
        reply.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        result, source = sent.results[call.id], {"tool_name": call.name, "tool_call_id": call.id}
        messages.append({"role": "tool", "content": result.text, **source})
        if result.images:  # Many templates show only a user's images.
            pictures.append(Message(f"(the image from tool call {call.id})", result.images))
    return messages + [message(each) for each in pictures]


def _images(images: tuple[Image, ...]) -> Json:
    return {"images": [each.base64 for each in images]} if images else {}


class OllamaReader(Reader):
    """Reads one streamed reply in Ollama's format."""

    def __init__(self, choice: ModelChoice) -> None:
        super().__init__(choice)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []

    def on_event(self, event: Json) -> None:
        delta = event.get("message") or {}
        if thought := delta.get("thinking"):
            self._reasoning.append(thought)
            self.shown.append((ReasoningDelta, thought))
        if text := delta.get("content"):
            self._text.append(text)
            self.shown.append((TextDelta, text))
        for call in delta.get("tool_calls") or ():  # Each comes whole.
            name, arguments = call["function"]["name"], call["function"].get("arguments")
            self._calls.append(tool_call(call.get("id"), name, arguments))
            self.written_bytes += byte_size(self._calls[-1].arguments)
        # Without a reason, Ollama gave up on a runner that died or only repeated itself.
        if event.get("done") and (reason := event.get("done_reason")):
            usage = Usage(
                input=tokens(event, "prompt_eval_count"),
                cached=tokens(event, "prompt_eval_cached_count"),
                output=tokens(event, "eval_count"),
            )
            self.finish(self._parts(), usage, stop_of(reason), reason)

    def _parts(self) -> list[Part]:
        parts: list[Part] = [Text(text=clean("".join(self._text))), *self._calls]
        if thought := clean("".join(self._reasoning)):
            parts.insert(0, Reasoning(text=thought, native={"field": "thinking"}))
        return parts


FORMAT = WireFormat(
    path="/api/chat",
    history_key="messages",
    options=chat.model_options,
    head=head,
    message=message,
    exchange=exchange,
    reader=OllamaReader,
    optional=("think",),
    arrange=chat.alternate_roles,
    add_extra=add_extra,
    json_lines=True,
    implies_v1=True,
    sets_window=True,
)
