"""Text helpers that the server and every client share."""

from collections.abc import Sequence

# Matches a character that would let a person see one text while a terminal or a model gets another:
# a control other than tab and newline, a mark that reorders or hides text, or a lone surrogate.
# Joiners are left out, since emoji and some scripts need them.
UNSEEN = (
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u00ad\u061c\u115f\u1160\u200b\u200e\u200f\u2028-\u202e"
    "\u2060-\u2069\u3164\ufeff\uffa0\ud800-\udfff\U000e0000-\U000e007f\U000e0100-\U000e01ef]"
)


def shorten(text: str, chars: int) -> str:
    """Returns at most `chars` characters of `text`. A text that was cut ends in an ellipsis."""
    return text if len(text) <= chars else f"{text[: chars - 1].rstrip()}…"


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """Joins the first `most` names, and counts the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + more
