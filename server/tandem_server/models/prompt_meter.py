"""Notices when a server drops part of a prompt."""

from typing import Any

from msgspec import Struct

from tandem_server.core.conversation import Usage
from tandem_server.models.wire import loads

# Under these keys is the text that a chat template must show. It may skip tools and reasoning.
TEXT_KEYS = ("messages", "input", "instructions", "system", "content", "text", "output")
END = b"]}"
# No window is smaller, so a lower count is a placeholder and not what is left of a prompt.
SMALLEST_WINDOW = 1024


class PromptMeter(Struct):
    """Follows one turn's requests, to notice when a server drops part of a prompt.

    Some local servers cut a prompt that does not fit, and answer as if they had read it all. A word
    is at least one token, so a token count below the number of words sent shows that this happened.
    """

    _body: bytes = b""
    # `_body` has at least this many tokens as the start of a longer prompt.
    _tokens: int = 0
    _last_output: int = 0

    def shortfall(self, body: bytes, usage: Usage) -> int | None:
        """Returns the fewest tokens that this prompt can have, if the server counted fewer."""
        least = self._least_tokens(body)
        if SMALLEST_WINDOW <= usage.input < least:
            return least
        # Some templates show the reasoning of the newest reply alone.
        self._tokens = max(least, usage.input - self._last_output)
        self._body, self._last_output = body, usage.output
        return None

    def _least_tokens(self, body: bytes) -> int:
        start = self._body.removesuffix(END) + b","
        if self._body and body.startswith(start):
            added = loads(b"[%s]" % body[len(start) : -len(END)])
            # At a new message from the user, templates drop all the earlier reasoning.
            if not any(item.get("role") == "user" for item in added):
                return self._tokens + _words(added)
        return _words(loads(body))


def _words(value: Any) -> int:
    match value:
        case str():
            # Tokenizers join runs of punctuation, and some join the spaces between them.
            return sum(word[0].isalnum() for word in value.split())
        case list():
            return sum(map(_words, value))
        case dict() if value.get("type") != "reasoning":
            return sum(_words(value.get(key)) for key in TEXT_KEYS)
    return 0
