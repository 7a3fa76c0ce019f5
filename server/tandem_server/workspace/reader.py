"""Shows a file to the model, as numbered lines or as an image."""

import base64
import os
import re
from collections.abc import Iterator
from io import BytesIO, TextIOWrapper
from pathlib import Path

from msgspec import Struct

from tandem_server.core.conversation import Image
from tandem_server.core.errors import FileError, MissingFile
from tandem_server.core.text import without_split_word
from tandem_server.workspace.files import MAX_FILE_BYTES, file_errors
from tandem_server.workspace.paths import Workspace, missing_file
from tandem_server.workspace.text import (
    HEAD_BYTES,
    SURROGATE,
    encoding_of,
    printable,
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


class FileView(Struct, frozen=True):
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
