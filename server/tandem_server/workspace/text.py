"""Decodes and encodes a project's text files without loss, and shows a file to the model.

A line ends at LF or CRLF, and nowhere else.
"""

import base64
import codecs
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO, StringIO, TextIOWrapper
from pathlib import Path

from tandem_server.core.conversation import Image
from tandem_server.core.errors import EditError, FileError, MissingFile
from tandem_server.core.text import without_split_word
from tandem_server.workspace.files import MAX_FILE_BYTES, file_errors
from tandem_server.workspace.paths import Workspace, missing_file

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


@dataclass(frozen=True)
class Encoding:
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


MAX_LINES = 2000
MAX_TEXT_BYTES = 50_000
MAX_LINE_CHARS = 2000
# 5 MB in base64, which is the least that a provider takes.
MAX_IMAGE_BYTES = 3_750_000
MAX_COUNTED_BYTES = 256 << 20
CHUNK_CHARS = 1 << 16
NOT_UTF8 = (
    "[This file is not UTF-8. Each byte that could not be read shows as U+FFFD; iconv can show "
    "the text. Edits keep those bytes, and may add only ASCII.]"
)

IMAGE_TYPES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


@dataclass(frozen=True)
class FileView:
    """What the model is shown of a file: some numbered lines, or an image."""

    path: Path
    text: str
    image: Image | None = None
    # The bytes of a text file that is small enough to edit, and whether `text` shows every line.
    data: bytes | None = None
    complete: bool = False


def read_file(
    workspace: Workspace, path: str, offset: int = 1, limit: int | None = None
) -> FileView:
    """Shows at most `limit` lines from line `offset`, which counts from 1."""
    if offset < 1 or (limit is not None and limit < 1):
        raise FileError("offset and limit must be at least 1: the first line is line 1.")
    real = workspace.resolve(path)
    try:
        with file_errors(path), workspace.open(real) as file:
            head = file.read(HEAD_BYTES)
            if media_type := image_type(head):
                return _image(real, path, media_type, head + file.read(MAX_IMAGE_BYTES))
            encoding = encoding_of(head, path)
            size = file.seek(0, os.SEEK_END)
            file.seek(len(head))
            data = head + file.read(size) if size <= MAX_FILE_BYTES else None
            source = file if data is None else BytesIO(data)
            source.seek(len(encoding.mark))
            errors = "surrogateescape" if encoding.codec == "utf-8" else "replace"
            with TextIOWrapper(source, encoding.codec, errors, newline="\n") as stream:
                text, following = _window(stream, offset, min(limit or MAX_LINES, MAX_LINES))
                if following:
                    text += f"\n[{_length(stream, size)}. Read on with offset={following}.]"
            if SURROGATE.search(text):
                text = f"{printable(text)}\n{NOT_UTF8}"
            return FileView(real, text, data=data, complete=not following and offset == 1)
    except MissingFile:
        raise missing_file(workspace, path, real) from None


def read_bytes(workspace: Workspace, path: str | Path, max_bytes: int) -> bytes:
    """Returns at most `max_bytes + 1` bytes, so that the caller can tell if there were more."""
    name = os.fspath(path)
    with file_errors(name), workspace.open(workspace.resolve(name)) as file:
        return file.read(max_bytes + 1)


def image_type(data: bytes) -> str | None:
    return next((kind for kind, magic in IMAGE_TYPES.items() if re.match(magic, data)), None)


def _image(path: Path, name: str, media_type: str, data: bytes) -> FileView:
    if len(data) > MAX_IMAGE_BYTES:
        raise FileError(
            f"{name} is an image of more than {MAX_IMAGE_BYTES:,} bytes. "
            "Make a smaller copy with a command, and read that."
        )
    image = Image(media_type=media_type, base64=base64.b64encode(data).decode())
    return FileView(path, f"{name} is an image ({media_type}, {len(data):,} bytes).", image)


def _window(stream: TextIOWrapper, offset: int, limit: int) -> tuple[str, int | None]:
    """Returns the numbered lines, and the number of the next line if there is one."""
    shown: list[str] = []
    size = 0
    for number, line in enumerate(_lines_from(stream, offset), offset):
        if len(line) > MAX_LINE_CHARS:
            line = without_split_word(line[:MAX_LINE_CHARS])
            line += f" [line cut at {MAX_LINE_CHARS:,} characters]"
        row = f"{number}\t{line}"
        size += len(printable(row).encode()) + 1
        if len(shown) == limit or size > MAX_TEXT_BYTES:
            return "\n".join(shown), number
        shown.append(row)
    return "\n".join(shown) or "[The file is empty.]", None


def _length(stream: TextIOWrapper, size: int) -> str:
    """Says how long the file is: in lines, unless counting them would take long."""
    if size > MAX_COUNTED_BYTES:
        return f"The file has {size:,} bytes"
    stream.seek(0)
    total, last = 0, "\n"
    while chunk := stream.read(CHUNK_CHARS):
        total, last = total + chunk.count("\n"), chunk[-1]
    total += last != "\n"
    return f"The file has {total} lines"


def _lines_from(stream: TextIOWrapper, first: int) -> Iterator[str]:
    """Yields the lines from number `first` on, holding little more of each than is shown."""
    number, partial = 1, ""
    while chunk := stream.read(CHUNK_CHARS):
        count = chunk.count("\n")
        if number + count < first:
            partial = chunk[-1].strip("\n")  # All that matters is whether a line is open.
        else:
            *whole, partial = (partial + chunk).split("\n")
            yield from (line.removesuffix("\r") for line in whole[max(first - number, 0) :])
            partial = partial[: MAX_LINE_CHARS + 2]
        number += count
    total = number if partial else number - 1
    if first > max(total, 1):
        raise FileError(f"offset {first} is past the end: the file has {total} lines.")
    if partial:
        yield partial
