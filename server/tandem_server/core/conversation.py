"""Defines a conversation in a form that belongs to no provider.

Ledgers store this form, and every request to a model is built from it.
"""

import secrets
import uuid
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct, field
from pydantic import BaseModel, Field

WireApi = Literal["responses", "chat", "anthropic", "ollama"]

# This is used for estimates, where no provider has counted the tokens.
BYTES_PER_TOKEN = 4


class Stored(BaseModel, frozen=True, defer_build=True):
    """The base of models that are stored in ledgers.

    A field that is added later needs a default.
    """


class ModelChoice(Stored):
    """Everything besides the prompt that shapes a request's body. It holds no secret."""

    provider: str
    wire_api: WireApi
    model: str
    effort: str | None = None
    # Options for this provider or model. Only the module of its wire format reads them.
    options: dict[str, Any] = Field(default_factory=dict)


class Image(Stored):
    """An image in a message or in a tool's result."""

    media_type: str
    base64: str


class Text(Stored):
    """A part of a reply that is meant for the user."""

    type: Literal["text"] = "text"
    text: str
    phase: Literal["commentary", "final_answer"] | None = None
    # In every kind of part, `native` is data that only the model that made the part can read, such
    # as an id or a signature.
    native: dict[str, Any] | None = None


class Reasoning(Stored):
    """A part of a reply in which the model thinks."""

    type: Literal["reasoning"] = "reasoning"
    text: str
    native: dict[str, Any] | None = None


class ToolCall(Stored):
    """A part of a reply that calls a tool."""

    type: Literal["call"] = "call"
    id: str
    name: str
    # The arguments are kept as the model sent them, and may not be valid JSON.
    arguments: str
    native: dict[str, Any] | None = None


Part = Annotated[Text | Reasoning | ToolCall, Field(discriminator="type")]


class ToolResult(Stored):
    """What the model is told about one tool call."""

    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()


class Usage(Stored):
    """The token counts of one request.

    `input` includes `cached` and `cache_write`, and `output` includes `reasoning`.
    """

    input: int = 0
    cached: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0
    # This many of the input and output tokens are estimated, and were not counted by the provider.
    estimated: int | None = None

    def __add__(self, other: "Usage") -> "Usage":
        counts = vars(self).items()
        sums = {name: (count or 0) + (getattr(other, name) or 0) for name, count in counts}
        return Usage(estimated=sums.pop("estimated") or None, **sums)


# Claude Code's names for our tools, which people's hooks, rules and agents' files use.
CLAUDE_NAMES = {
    "exec_command": ("Bash",),
    "read_file": ("Read",),
    "edit_file": ("Edit", "MultiEdit"),
    "write_file": ("Write",),
    "spawn_agent": ("Task", "Agent"),
    "update_plan": ("TodoWrite",),
    "request_user_input": ("AskUserQuestion",),
    "web_fetch": ("WebFetch",),
    "web_search": ("WebSearch",),
}
# Our tool for each of those names, in lower case.
OWN_NAMES = {name.lower(): own for own, names in CLAUDE_NAMES.items() for name in names}


class ToolSpec(Stored):
    """A tool as it is described to the model."""

    name: str
    description: str
    parameters: dict[str, Any]


class Message(Struct, frozen=True, eq=False):
    """A message in the user's role: the user's words, or text that Tandem adds between markers."""

    text: str
    images: tuple[Image, ...] = ()
    # A wire module's cache, so that an entry is encoded once however often it is sent.
    encoded: dict[Hashable, list[bytes]] = field(default_factory=dict)


class Exchange(Struct, frozen=True, eq=False):
    """One reply, with the result of each of its calls in the calls' order."""

    parts: tuple[Part, ...]
    results: tuple[ToolResult, ...] = ()
    # The model whose `native` data the parts hold. Other models get none of it, and no reasoning.
    # None sends it to no model.
    origin: ModelChoice | None = None
    # The size of the context up to and with this reply, as the provider counted it; 0 if unknown.
    context_tokens: int = 0
    encoded: dict[Hashable, list[bytes]] = field(default_factory=dict)


Entry = Message | Exchange


class Prompt(Struct, frozen=True):
    """Everything that the model is given in one request."""

    instructions: str
    tools: Sequence[ToolSpec]
    history: Sequence[Entry]
    # All of a thread's requests have the same key, so that they reach the same cache.
    cache_key: str


def new_id() -> str:
    """Returns a new id for a turn or an item."""
    return secrets.token_hex(6)


def new_thread_id() -> str:
    return str(uuid.uuid4())
