"""Defines what a model's stream yields, whatever its wire format."""

from typing import Literal

from msgspec import Struct

from tandem_server.core.conversation import Part, Usage
from tandem_server.models.errors import ModelError

Stop = Literal[
    "done",
    # The output limit cut the reply.
    "length",
    # The context window filled up in mid-reply.
    "window",
    # The model or its provider declined. The reply holds no calls.
    "refusal",
    # The provider could not read what the model wrote. The reply holds no calls.
    "malformed",
    # The provider paused a long reply, which goes on when it is sent back.
    "paused",
]


class TextDelta(Struct, frozen=True):
    """The next piece of the reply's text."""

    text: str


class ReasoningDelta(Struct, frozen=True):
    """The next piece of the model's reasoning."""

    text: str


class Retrying(Struct, frozen=True):
    """The request is being tried again, so discard all deltas so far. `attempt` starts at 1."""

    message: str
    attempt: int
    delay_s: float
    # A caller that would rather not wait can raise this.
    error: ModelError


class Finished(Struct, frozen=True):
    """The whole reply, in order. The deltas were only for display."""

    parts: tuple[Part, ...]
    usage: Usage
    stop: Stop
    # This is the provider's explanation of a refusal or a malformed reply, as one printable line.
    detail: str = ""
    # This is set where the provider says what it charged.
    cost_usd: float | None = None
    # The reply shows that it came from a server which cuts a long prompt without a word.
    may_be_cut: bool = False


ModelEvent = TextDelta | ReasoningDelta | Retrying | Finished
