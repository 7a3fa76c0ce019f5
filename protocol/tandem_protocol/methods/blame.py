"""The methods that lead from a line to the turn that wrote it, and from a turn to its files."""

import os
import re
from typing import Literal

from pydantic import Field

from tandem_protocol.base import Request, Returns, ThreadRequest, Wire
from tandem_protocol.items import Sender

# Compilers and grep add a column or a colon after the line.
PLACE = re.compile(r"(.+?):0*([1-9]\d{0,8})(?:[-,]0*([1-9]\d{0,8})|:\d+)?:?", re.DOTALL)


class Author(Wire):
    """The turn that wrote some lines."""

    thread_id: str
    turn_id: str
    sender: Sender | None = None
    model: str | None = None
    # This is the message that started the turn, or else the goal that it worked on.
    prompt: str = ""
    # For a subagent, this is the thread that spawned it. That thread's model wrote `prompt`.
    parent_thread_id: str | None = None
    # In Unix seconds.
    written_at: int
    # With `command`, the lines appeared while one of the turn's commands ran.
    via: Literal["edit", "command"]


class BlamedLine(Wire):
    """One line, without its ending. `author` is an index into `authors`, or null if not ours."""

    line: int
    text: str
    author: int | None = None


class Blame(Wire):
    path: str
    lines: list[BlamedLine]
    authors: list[Author]
    warnings: list[str]


class BlameRead(Request, Returns[Blame]):
    """Names the turn behind each line of a file, or behind `line` to `lastLine`."""

    method = "tandem/blame/read"

    # An absolute path.
    path: str = Field(min_length=1)
    line: int | None = Field(default=None, ge=1)
    last_line: int | None = Field(default=None, ge=1)


class ExportedTurn(Wire):
    """Paths are relative to `workspace`."""

    turn_id: str
    prompt: str
    workspace: str
    # The turn wrote these files, which are in `changed/`, and deleted those.
    changed: list[str]
    deleted: list[str]
    # These files, of the start or the end, are named like tests.
    tests: list[str]
    # These sentences say what the copy lacks, and what was masked.
    notes: list[str]


class TurnExport(ThreadRequest, Returns[ExportedTurn]):
    """Writes a turn's starting files to `start/` in a new folder, and its work to `changed/`.

    Secrets are left out. The default turn is the newest whose changes to files still stand.
    """

    method = "tandem/turn/export"

    turn_id: str | None = None
    # An absolute path.
    folder: str = Field(min_length=1)


def blame_request(place: str, cwd: str) -> BlameRead:
    """Returns the request for `FILE`, `FILE:LINE` or `FILE:FIRST-LAST`, relative to `cwd`."""
    path = os.path.join(cwd, os.path.expanduser(place))
    if os.path.lexists(path) or not (found := PLACE.fullmatch(path)):
        return BlameRead(path=path)
    return BlameRead(path=found[1], line=int(found[2]), last_line=int(found[3] or found[2]))
