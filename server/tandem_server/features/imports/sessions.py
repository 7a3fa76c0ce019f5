"""Reads another agent's session file line by line, and defines what its readers find in it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import Struct, field

MAX_LINE_BYTES = 32 << 20
MAX_LINES_NAMED = 10
NO_IMAGE = "[An image or a file was left out here.]"

Json = dict[str, Any]


class Start(Struct, frozen=True):
    """Names the session and its folder. It comes before the first prompt."""

    session_id: str
    cwd: str


class Prompt(Struct, frozen=True):
    """A message that the person wrote. Each starts a turn."""

    text: str


class Reply(Struct, frozen=True):
    """Text that the model wrote for the person."""

    text: str


class Call(Struct, frozen=True):
    """A tool call that the model made."""

    id: str
    name: str
    arguments: object


class Result(Struct, frozen=True):
    """What the model was told about a call."""

    id: str
    text: str
    is_error: bool = False


class Note(Struct, frozen=True):
    """Text that the other agent added in the person's place."""

    text: str


class Summary(Struct, frozen=True):
    """A summary that replaced the history so far."""

    text: str


class Rewind(Struct, frozen=True):
    """The conversation goes on from the turn with this number. The first prompt is number 1."""

    turn: int


class Title(Struct, frozen=True):
    """The session's name. The last one holds."""

    text: str


class Interrupt(Struct, frozen=True):
    """The person stopped the turn."""


Event = Start | Prompt | Reply | Call | Result | Note | Summary | Rewind | Title | Interrupt


class SessionFile(Struct):
    """A file with one JSON object on each line. It keeps track of where its reader is."""

    path: Path
    warnings: list[str] = field(default_factory=list)
    # This is the newest time read so far, in Unix ms.
    at: int = 0
    unread_bytes: int = 0
    _number: int = 0
    _damaged: list[int] = field(default_factory=list)

    def lines(self) -> Iterator[Json]:
        """Yields each line that is whole. At the end, a warning names the others."""
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            while line := file.readline(MAX_LINE_BYTES):
                self._number += 1
                while len(line) == MAX_LINE_BYTES and not line.endswith(b"\n"):
                    line = file.readline(MAX_LINE_BYTES)  # The rest of it is no JSON.
                self.unread_bytes = size - file.tell()
                if line.strip() and (parsed := self._parse(line)):
                    yield parsed
        if self._damaged:
            numbers = ", ".join(map(str, self._damaged[:MAX_LINES_NAMED]))
            more = " and more" if len(self._damaged) > MAX_LINES_NAMED else ""
            self.warnings.append(
                f"{self.path} is damaged, or has over {MAX_LINE_BYTES >> 20} MiB, at line "
                f"{numbers}{more}. That much is left out."
            )

    def reject_line(self) -> None:
        if len(self._damaged) <= MAX_LINES_NAMED:
            self._damaged.append(self._number)

    def _parse(self, line: bytes) -> Json | None:
        parsed = None
        # Claude Code may cut a text inside a surrogate pair, which orjson would refuse.
        with suppress(ValueError, RecursionError):
            parsed = json.loads(line)
        if not isinstance(parsed, dict):
            self.reject_line()
            return None
        with suppress(KeyError, TypeError, ValueError):
            at = int(datetime.fromisoformat(parsed["timestamp"]).timestamp() * 1000)
            self.at = max(self.at, at) if at < 1 << 47 else self.at
        return parsed


def texts_of(content: object) -> list[str]:
    """Returns a text for each block of a message's content, in either vendor's format."""
    texts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case {"type": "image" | "input_image" | "document" | "input_file"}:
                texts.append(NO_IMAGE)
            case _:
                texts.append("")
    return texts


def text_of(content: object) -> str:
    return "\n".join(filter(None, texts_of(content)))
