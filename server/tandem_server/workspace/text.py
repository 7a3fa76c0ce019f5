"""Decodes and encodes a project's text files without loss.

A line ends at LF or CRLF, and nowhere else.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterable
from io import StringIO

from msgspec import Struct

from tandem_server.core.errors import EditError, FileError

BOM = "\ufeff"
REPLACEMENT = "\ufffd"
# The mark of UTF-32-LE begins with that of UTF-16-LE.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
HEAD_BYTES = 8192
SURROGATE = re.compile("[\ud800-\udfff]")
NON_ASCII = re.compile("[^\0-\x7f\ud800-\udfff]")


class Encoding(Struct, frozen=True):
    """A file's byte order mark and codec.

    Bytes that are not valid UTF-8 are decoded as lone surrogates, so that an edit keeps them.
    """

    mark: bytes = b""
    codec: str = "utf-8"

    def decode(self, data: bytes, name: str) -> str:
        try:
            text = data[len(self.mark) :].decode(self.codec, "surrogateescape")
            if self.codec == "utf-8" or not SURROGATE.search(text):
                return text
        except UnicodeDecodeError:
            pass
        raise FileError(
            f"{name} is marked as {self.codec} but is not valid, so an edit would damage it. "
            "Repair it with a command first."
        )

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.codec, "surrogateescape")


def encoding_of(data: bytes, name: str) -> Encoding:
    """Returns the encoding that the byte order mark names, or UTF-8. Refuses a binary file."""
    encoding = next((Encoding(m, codec) for m, codec in MARKS if data.startswith(m)), Encoding())
    if "\0" in data[:HEAD_BYTES].decode(encoding.codec, "replace"):
        raise FileError(f"{name} is a binary file, not text. Use a command that knows its format.")
    return encoding


def decode_text(data: bytes, name: str) -> str:
    """Decodes a project's file without loss. Raises FileError if it is not text."""
    return encoding_of(data, name).decode(data, name)


def split_lines(text: str) -> list[str]:
    """Returns each line with its ending. A form feed or a lone CR does not end a line."""
    return StringIO(text, newline="\n").readlines()


def ending(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else "\n" if line.endswith("\n") else ""


def bare_lines(text: str) -> list[str]:
    """Returns each line without its ending."""
    lines = text.replace("\r\n", "\n").split("\n")
    return lines if lines[-1] else lines[:-1]


def printable(text: str) -> str:
    """Makes text encodable as UTF-8, by showing each undecodable byte as U+FFFD."""
    return text if text.isascii() else SURROGATE.sub(REPLACEMENT, text)


def require_unicode(text: str, what: str) -> None:
    if not text.isascii() and (found := SURROGATE.search(text)):
        raise EditError(
            f"{what} holds half of a surrogate pair ({found[0]!a}). Send the whole character."
        )


def require_one_encoding(before: str, after: str, kept: Iterable[str], name: str) -> None:
    """Refuses to put UTF-8 beside the bytes of some other encoding. `kept` are untouched lines.

    Some of those bytes may be valid UTF-8 by chance, so only what the edit adds counts as UTF-8.
    """
    if after.isascii() or not SURROGATE.search(before):
        return
    added = Counter(NON_ASCII.findall(after)) - Counter(NON_ASCII.findall(before))
    legacy_stays = SURROGATE.search(after) or not all(map(str.isascii, kept))
    if REPLACEMENT in added or (added and legacy_stays):
        raise EditError(
            f"{name} is not UTF-8, so new text in it must be ASCII. Leave the lines that show "
            "U+FFFD as they are, or convert the file first, for example with iconv."
        )
