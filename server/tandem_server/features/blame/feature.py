"""Answers `tandem/blame/read`."""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tandem_protocol.home import Home
from tandem_protocol.items import Sender
from tandem_protocol.kinds import KINDS
from tandem_protocol.methods import blame as m
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.config_files import home_config
from tandem_server.core.errors import FileError, Forbidden, StorageError, TandemError
from tandem_server.core.secrets import Secrets
from tandem_server.features.blame.authors import Playback
from tandem_server.features.blame.lineage import Applied, Lineage
from tandem_server.features.blame.writes import Write, WriteIndex
from tandem_server.ledger import records as r
from tandem_server.ledger.derived import records_of
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.router import handles
from tandem_server.threads.feature import Feature, Handler
from tandem_server.workspace.checkpoints.store import Store, object_id
from tandem_server.workspace.files import file_errors, open_file
from tandem_server.workspace.git_diff import MAX_COMPARED_BYTES
from tandem_server.workspace.text import ending, printable, split_lines

CACHED_CONTENTS = 128


def _lines(data: bytes) -> list[str]:
    """Splits a content into lines. A change of line endings alone changes none of them."""
    lines = split_lines(data.decode("utf-8-sig", errors="surrogateescape"))
    return [line.removesuffix(ending(line)) for line in lines]


def _content(path: str) -> bytes:
    if os.path.isdir(path):
        raise FileError(f"{path} is a folder. Name one of its files.")
    with file_errors(path), open_file(Path(path)) as file:
        data = file.read(MAX_COMPARED_BYTES + 1)
    if len(data) > MAX_COMPARED_BYTES:
        raise FileError(f"{path} is over {MAX_COMPARED_BYTES >> 20} MiB, the most for blame.")
    if b"\0" in data:
        raise FileError(f"{path} is binary, so it has no lines to blame.")
    return data


def _wanted(request: m.BlameRead, count: int) -> range:
    """Returns the indexes of the lines that are asked for."""
    if request.line is None:
        return range(count)
    last = request.last_line or request.line
    if request.line > count:
        raise TandemError(f"{request.path} has no line {request.line}. It ends at line {count}.")
    if last < request.line:
        raise TandemError(f"Lines {request.line} to {last} run backwards. Give the lower first.")
    return range(request.line - 1, min(last, count))


def _requests(ledger: Path) -> dict[str, tuple[Sender, str]]:
    """Returns the sender and the prompt of each of a thread's turns.

    A turn that carries out a proposal has those of the task that made the proposal.
    """
    found: dict[str, tuple[Sender, str]] = {}
    proposed: dict[str | None, tuple[Sender, str]] = {}
    objective = ""
    with suppress(FileNotFoundError), ledger.open("rb") as lines:
        for record in records_of(lines, ("turn_queued", "turn_edited", "goal_changed", "proposed")):
            match record:
                case r.GoalChanged() if record.goal:
                    objective = record.goal.objective
                case r.TurnQueued():
                    other = objective if KINDS[record.kind].works_on_goal else record.note or ""
                    prompt = record.message.text if record.message else other
                    found[record.turn] = proposed.get(record.proposal, (record.sender, prompt))
                case r.Proposed() if record.turn in found:
                    proposed[record.proposal.id] = found[record.turn]
                case r.TurnEdited() if record.turn in found:
                    found[record.turn] = found[record.turn][0], record.message.text
    return found


def _parent(ledger: Path) -> str | None:
    with suppress(FileNotFoundError, ValueError), ledger.open("rb") as lines:
        return r.ThreadCreated.model_validate_json(lines.readline()).parent
    return None


class BlameFeature(Feature):
    """Takes no part in turns. All that it needs is read from the ledgers when it is asked."""

    def __init__(self, home: Home, store: Store, applied: Callable[[], Applied]) -> None:
        self._home, self._store, self._applied = home, store, applied
        self._index = WriteIndex(home, store)

    def handlers(self) -> list[Handler]:
        return [handles(m.BlameRead, self._read)]

    async def _read(self, _: Caller, request: m.BlameRead) -> m.Blame:
        return await asyncio.to_thread(self._blame, request)

    def _blame(self, request: m.BlameRead) -> m.Blame:
        if not os.path.isabs(request.path) or "\0" in request.path:
            raise TandemError(f"{request.path!r} is not an absolute path.")
        path, hidden = os.path.realpath(request.path), home_config(self._home).hidden_paths
        boundaries = Boundaries.of(self._home, os.environ, hidden, os.path.dirname(path))
        if boundaries.hides(path):
            raise Forbidden(f"{request.path} is a protected path, so its lines are not shown.")
        data = _content(path)
        blob, lines = object_id(data), _lines(data)
        wanted = _wanted(request, len(lines))

        @lru_cache(CACHED_CONTENTS)
        def read(name: str) -> list[str] | None:
            if name in ("", blob):
                return lines if name else []
            try:
                return _lines(self._store.get(name))
            except StorageError:
                return None

        def find(db: sqlite3.Connection) -> Lineage:
            self._index.refresh(db)
            return Lineage(db, self._store, read, self._applied(), printable(path), blob)

        playback = Playback(self._index.using(find), read)
        writes = playback.authors_of(printable(path), blob)
        authors, numbers = self._authors(filter(None, (writes[index] for index in wanted)))
        (secrets := Secrets()).survey(os.path.dirname(path), boundaries, os.environ, ())
        secrets.notice(path)
        blamed = [
            m.BlamedLine(
                line=index + 1,
                text=printable(secrets.mask(lines[index])),
                author=numbers.get(writes[index]),
            )
            for index in wanted
        ]
        warnings = _warnings(playback) if any(each.author is None for each in blamed) else []
        return m.Blame(path=printable(path), lines=blamed, authors=authors, warnings=warnings)

    def _authors(self, writes: Iterable[Write]) -> tuple[list[m.Author], dict[Write | None, int]]:
        """Describes the turns behind these writes, and gives each write's place in that list."""
        requests = lru_cache(None)(lambda id: _requests(self._home.ledger(id)))
        authors: list[m.Author] = []
        places: dict[tuple[str, str | None, str], int] = {}
        numbers: dict[Write | None, int] = {}
        for write in dict.fromkeys(writes):
            numbers[write] = places.setdefault((write.turn, write.model, write.via), len(authors))
            if numbers[write] == len(authors):
                sender, prompt = requests(write.thread).get(write.turn, (None, ""))
                author = m.Author(
                    thread_id=write.thread,
                    turn_id=write.turn,
                    sender=sender,
                    model=write.model,
                    prompt=prompt,
                    parent_thread_id=_parent(self._home.ledger(write.thread)),
                    written_at=write.end // 1000,
                    via="edit" if write.via == "edit" else "command",
                )
                authors.append(author)
        return authors, numbers


def _warnings(playback: Playback) -> list[str]:
    causes = {
        "Some turns' snapshots have expired (limits.undo_bytes)": playback.expired,
        "Two turns changed the file while a command of one ran": playback.contested,
    }
    return [f"{cause}, so their lines are shown as not ours." for cause, on in causes.items() if on]
