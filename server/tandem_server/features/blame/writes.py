"""Reads from the ledgers each write to a file, and keeps the writes in a database by path."""

import os
import re
import sqlite3
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import Struct, field

from tandem_protocol.home import Home
from tandem_protocol.items import APPLY_WORKTREE_TOOL, CommandExecution
from tandem_protocol.kinds import KINDS
from tandem_server.core.checkpoints import Checkpoint, EditedFile, FileEntry, Span, TurnFiles
from tandem_server.core.conversation import ToolCall
from tandem_server.core.errors import StorageError
from tandem_server.ledger import records as r
from tandem_server.ledger.derived import DerivedDatabase, records_of
from tandem_server.workspace.checkpoints.changes import turn_changes
from tandem_server.workspace.checkpoints.store import Store
from tandem_server.workspace.text import printable

READ_TYPES = (
    *("thread_created", "settings_changed", "turn_queued", "model_requested", "model_replied"),
    *("call_decided", "snapshot_taken", "files_edited", "undone", "proposed"),
)
# These commands bring in lines that anyone may have written.
GIT_BRINGS = re.compile(
    r"\bgit(\s+-[Cc]\s+\S+|\s+--\S+)*\s+(?!(checkout|switch)(\s+-q)?\s+-[bBcC]\b)"
    r"(am|checkout|cherry-pick|clone|merge|pull|rebase|reset|restore|revert|stash|submodule"
    r"|switch|worktree)(?![\w-])|\bgh\s+pr\s+checkout\b"
)
COPIES = re.compile(r"\b(cp|rsync|copy\w*)\b")

# With `apply`, an edit brought in a worktree's changes. With `other`, the lines are not the turn's.
Via = Literal["edit", "command", "apply", "other"]


class Write(NamedTuple):
    """One change to one file. `old` and `new` are ids in the checkpoint store, or empty."""

    # It happened between these two times, in Unix ms.
    start: int
    seq: int
    end: int
    turn: str
    path: str
    # The thread is a fork, which only has a copy of the turn.
    is_copy: bool
    thread: str
    old: str
    new: str
    via: Via
    model: str | None
    # This is the main checkout of the repository, where the ledger names one.
    project: str | None
    # For a file that a command may have copied, this is the snapshot from before, as JSON.
    copied_from: str | None


class _Turn(Struct):
    """What has been read so far of one turn."""

    by_person: bool = False
    model: str | None = None
    # The ids of its calls that apply a worktree, and whether the newest call is one.
    applies: set[str] = field(default_factory=set)
    applying: bool = False
    # The open span's first record, and the commands and edits since the span before it.
    opened: r.SnapshotTaken | None = None
    commands: list[str] = field(default_factory=list)
    edits: list[tuple[r.FilesEdited, EditedFile]] = field(default_factory=list)


def _blob(entry: FileEntry | None) -> str:
    return entry.id if entry and stat.S_ISREG(entry.mode) else ""


class _Reader:
    """Turns one ledger's records into writes."""

    def __init__(self, store: Store, thread_id: str) -> None:
        self._store, self._thread_id = store, thread_id
        self._turns: dict[str, _Turn] = defaultdict(_Turn)
        # This has the model behind each proposal.
        self._proposers: dict[str | None, str | None] = {}
        self._forked_ms = 0
        self._checkout: r.Checkout | None = None
        self.writes: list[Write] = []
        self.undos: list[r.Undone] = []

    def read(self, record: r.Record) -> None:
        turn = self._turns[record.turn if isinstance(record, r.InTurn) else ""]
        match record:
            case r.ThreadCreated():
                self._checkout = record.checkout
                self._forked_ms = record.at if record.forked_from else 0
            case r.SettingsChanged(cwd=str()):
                self._checkout = record.checkout
            case r.TurnQueued():
                turn.by_person = KINDS[record.kind].is_command
                turn.model = self._proposers.get(record.proposal)
            case r.Proposed():
                self._proposers[record.proposal.id] = turn.model
            case r.ModelRequested():
                turn.model = record.choice.model
            case r.ModelReplied():
                calls = zip(record.ids, record.parts, strict=False)
                turn.applies = {
                    item_id
                    for item_id, part in calls
                    if isinstance(part, ToolCall) and part.name == APPLY_WORKTREE_TOOL
                }
            case r.CallDecided():
                turn.applying = record.item_id in turn.applies
                if isinstance(record.item, CommandExecution) and not record.gates.refused_by:
                    turn.commands.append(record.item.command)
            case r.FilesEdited() if not record.pending:
                via: Via = "apply" if turn.applying else "edit"
                for edit in record.edits:
                    turn.edits.append((record, edit))
                    self._add(record, record.at, edit.path, edit.before, edit.after, via)
            case r.SnapshotTaken(when="before"):
                turn.opened = record
            case r.SnapshotTaken() if turn.opened:
                if turn.opened.checkpoint != record.checkpoint:
                    with suppress(StorageError):  # The snapshots have expired.
                        self._add_span(turn, turn.opened, record)
                turn.opened, turn.commands, turn.edits = None, [], []
            case r.Undone():
                self.undos.append(record)

    def _add_span(self, turn: _Turn, opened: r.SnapshotTaken, closed: r.SnapshotTaken) -> None:
        before, commands = opened.checkpoint, "\n".join(turn.commands)
        via: Via = "other" if GIT_BRINGS.search(commands) else "command"
        source = before if COPIES.search(commands) else None
        # A span of format 1 lasts for the whole turn, and so has the turn's edits in it.
        edits = turn.edits if before.tree else []
        span = Span(before=before, after=closed.checkpoint)
        files = TurnFiles(root=before.root, spans=(span,), edits=tuple(e for _, e in edits))
        for change in turn_changes(self._store, files).changes:
            path, old = str(change.path), change.old
            since: r.InTurn = opened
            for record, edit in (each for each in edits if each[1].path == path):
                if record.at >= since.at:
                    self._add(since, record.at, path, old, edit.before, via, source)
                    since = record.model_copy(update={"seq": record.seq + 1})
                old = edit.after
            self._add(since, closed.at, path, old, change.new, via, source)

    def _add(
        self,
        since: r.InTurn,
        end_ms: int,
        path: str,
        old: FileEntry | None,
        new: FileEntry | None,
        via: Via,
        source: Checkpoint | None = None,
    ) -> None:
        if _blob(old) == _blob(new):
            return
        turn, checkout = self._turns[since.turn], self._checkout
        write = Write(
            start=since.at,
            seq=since.seq,
            end=end_ms,
            turn=since.turn,
            path=printable(path),
            is_copy=since.at < self._forked_ms,
            thread=self._thread_id,
            old=_blob(old),
            new=_blob(new),
            via="other" if turn.by_person else via,
            model=turn.model,
            project=checkout.project if checkout else None,
            copied_from=source.model_dump_json() if source else None,
        )
        self.writes.append(write)


COLUMNS = ", ".join(Write._fields)


class WriteIndex(DerivedDatabase):
    """The writes of every stored thread."""

    file_name = "blame.sqlite"
    schema = f"""
    CREATE TABLE IF NOT EXISTS writes (name, {COLUMNS});
    CREATE INDEX IF NOT EXISTS by_name ON writes (name);
    CREATE INDEX IF NOT EXISTS by_path ON writes (path, start);
    CREATE INDEX IF NOT EXISTS by_thread ON writes (thread, turn, new);
    CREATE TABLE IF NOT EXISTS undos (thread, turn, at, files);
    CREATE INDEX IF NOT EXISTS undos_by_thread ON undos (thread);
    """

    def __init__(self, home: Home, store: Store) -> None:
        super().__init__(home)
        self._store = store

    def derive(self, db: sqlite3.Connection, thread_id: str, lines: Iterable[bytes]) -> None:
        _forget(db, thread_id)
        reader = _Reader(self._store, thread_id)
        for record in records_of(filter(_matters, lines), READ_TYPES):
            reader.read(record)
        db.executemany(
            f"INSERT INTO writes VALUES (?{', ?' * len(Write._fields)})",
            ((os.path.basename(each.path), *each) for each in reader.writes),
        )
        undos = ((thread_id, each.turn, each.at, each.files) for each in reader.undos)
        db.executemany("INSERT INTO undos VALUES (?, ?, ?, ?)", undos)

    def refresh(self, db: sqlite3.Connection) -> None:
        for thread_id in self.catch_up(db):
            _forget(db, thread_id)


def _matters(line: bytes) -> bool:
    """Returns False for nearly all replies, which are the longest lines."""
    return b'"model_replied"' not in line[:30] or APPLY_WORKTREE_TOOL.encode() in line


def _forget(db: sqlite3.Connection, thread_id: str) -> None:
    for table in ("writes", "undos", "ledgers"):
        db.execute(f"DELETE FROM {table} WHERE thread = ?", [thread_id])


def writes_named(db: sqlite3.Connection, name: str) -> list[Write]:
    """Returns the standing writes to files of this name in any folder, oldest first.

    A turn that forks share counts once, and any of them may have undone it.
    """
    undone = dict(db.execute("SELECT turn, files FROM undos ORDER BY at, rowid"))
    found: dict[tuple[object, ...], Write] = {}
    rows = db.execute(f"SELECT {COLUMNS} FROM writes WHERE name = ?", [name])
    for write in sorted(map(Write._make, rows), key=lambda each: each[:7]):
        if not undone.get(write.turn):
            found.setdefault((*write[:5], write.old, write.new), write)
    return list(found.values())


def last_writes(db: sqlite3.Connection, folder: str, before_ms: int) -> Iterator[Write]:
    """Yields the last write before a time to each path below a folder, newest first."""
    rows = db.execute(
        f"SELECT max(start), {COLUMNS} FROM writes WHERE path > ? AND path < ? AND start <= ? "
        "GROUP BY path ORDER BY 1 DESC",
        [f"{folder}/", f"{folder}0", before_ms],
    )
    return (Write._make(row[1:]) for row in rows)


def removed_files(db: sqlite3.Connection, write: Write) -> list[tuple[str, str]]:
    """Returns the path and the last content of each other file that a write's turn removed."""
    query = "SELECT path, old FROM writes WHERE thread = ? AND turn = ? AND new = '' AND path != ?"
    return db.execute(query, [write.thread, write.turn, write.path]).fetchall()
