"""Keeps facts that are derived from all ledgers in a database, which is rebuilt if it is lost."""

import logging
import re
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import ClassVar, TypeVar

from tandem_protocol.home import Home
from tandem_server.core.errors import StorageError
from tandem_server.ledger import records as r

log = logging.getLogger(__name__)
T = TypeVar("T")

SIZES = """
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS ledgers (thread TEXT PRIMARY KEY, size);
"""


def records_of(lines: Iterable[bytes], types: Iterable[str]) -> Iterator[r.Record]:
    """Yields a ledger's records of these types, and parses no other line."""
    wanted = re.compile(rf'{{"type": ?"({"|".join(types)})"'.encode())
    for line in filter(wanted.match, lines):
        with suppress(ValueError):  # Opening the thread names a damaged line.
            yield r.decode(line)


class DerivedDatabase:
    """A file in the home that has rows for each ledger. Its methods block."""

    file_name: ClassVar[str]
    schema: ClassVar[str]

    def __init__(self, home: Home) -> None:
        self._home = home
        self._path = home.root / self.file_name
        self._lock = threading.Lock()

    def derive(self, db: sqlite3.Connection, thread_id: str, lines: Iterable[bytes]) -> None:
        """Replaces a thread's rows, given the lines of its ledger."""
        raise NotImplementedError

    def catch_up(self, db: sqlite3.Connection) -> list[str]:
        """Reads again each ledger that has changed. Returns the threads whose ledgers are gone."""
        known = dict(db.execute("SELECT thread, size FROM ledgers"))
        for thread_id, size in self._home.ledger_sizes().items():
            if size != (known_size := known.pop(thread_id, None)):
                self.read(db, thread_id, known_size)
        return list(known)

    def read(self, db: sqlite3.Connection, thread_id: str, known_size: int | None) -> None:
        path = self._home.ledger(thread_id)
        with suppress(FileNotFoundError, IsADirectoryError):
            if (size := path.stat().st_size) != known_size:
                with path.open("rb") as lines:
                    self.derive(db, thread_id, lines)
                db.execute("REPLACE INTO ledgers VALUES (?, ?)", [thread_id, size])

    def using(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Runs `work` in one transaction, on a new file if the old one is damaged."""
        with self._lock:
            try:
                try:
                    return self._transact(work)
                except sqlite3.OperationalError:  # The disk is at fault, and not the file.
                    raise
                except sqlite3.DatabaseError as error:
                    log.warning("Rebuilding %s: %s", self._path, error)
                    self._path.unlink()
                    return self._transact(work)
            except (sqlite3.Error, OSError) as error:
                raise StorageError(f"Cannot bring {self._path} up to date: {error}.") from error

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        self._path.touch(mode=0o600)
        with closing(sqlite3.connect(self._path)) as db, db:
            db.executescript(SIZES + self.schema)
            return work(db)
