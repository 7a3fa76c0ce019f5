"""Tracks each file's current content, the thread that wrote it, and what it held before."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tandem_server.core.boundaries import is_secret_file
from tandem_server.core.errors import FileError, TandemError
from tandem_server.core.files import is_settled
from tandem_server.workspace.checkpoints.store import Store, object_id
from tandem_server.workspace.diff import diff_texts
from tandem_server.workspace.files import MAX_FILE_BYTES, open_file
from tandem_server.workspace.text import decode_text

# The version of a path at which there is no file that the edit tools could read.
ABSENT = ""
MAX_KEPT_BYTES = 1 << 20
MAX_REMEMBERED = 10_000
MAX_DIFF_CHARS = 4000

Value = TypeVar("Value")


def version_of(data: bytes | None) -> str:
    return ABSENT if data is None else object_id(data)


def content_of(path: Path) -> bytes | None:
    """Returns a file's bytes, or None if the edit tools could not read it."""
    with suppress(OSError, FileError), open_file(path) as file:
        if (size := os.fstat(file.fileno()).st_size) <= MAX_FILE_BYTES:
            return file.read(size)
    return None


class Versions:
    """The versions of files, shared by all threads. Its methods block, and are thread-safe."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        # By path: its inode, size and time of change, and the version that goes with them.
        self._stamps: dict[str, tuple[tuple[int, int, int], str]] = {}
        # By path: a version, and the thread that wrote it.
        self._authors: dict[str, tuple[str, str]] = {}

    def current(self, path: str) -> str:
        """Returns a file's version, and reads the file only if it may have changed."""
        try:
            status = os.lstat(path)
        except OSError:
            return ABSENT
        stamp = (status.st_ino, status.st_size, status.st_ctime_ns)
        if (known := self._stamps.get(path)) and known[0] == stamp:
            return known[1]
        settled = is_settled(status.st_ctime_ns)
        version = version_of(content_of(Path(path)))
        if settled:
            self._remember(self._stamps, path, (stamp, version))
        return version

    def credit(self, path: str, version: str, thread_id: str) -> None:
        """Records that a thread wrote this version."""
        self._remember(self._authors, path, (version, thread_id))

    def author(self, path: str, version: str) -> str | None:
        """Returns the thread that wrote this version, if that is known."""
        written, thread_id = self._authors.get(path, (None, None))
        return thread_id if written == version else None

    def keep(self, thread_id: str, path: Path, data: bytes) -> str:
        """Stores a copy and returns its version. Without a copy, a change is noticed, not shown."""
        if len(data) <= MAX_KEPT_BYTES and not is_secret_file(path.name):
            with suppress(OSError, TandemError), self._store.locked():
                self._store.keep(thread_id, "blob", [self._store.put(data)])
        return version_of(data)

    def diff(self, path: Path, version: str, now: bytes) -> str:
        """Returns unified hunks from that version to `now`, or nothing if they cannot be shown."""
        try:
            sides = (self._store.get(version) if version else b"", now)
            if max(map(len, sides)) > MAX_KEPT_BYTES or is_secret_file(path.name):
                return ""
            old, new = (decode_text(data, "") for data in sides)
        except (OSError, TandemError):
            return ""
        if len(diff := diff_texts(old, new)) <= MAX_DIFF_CHARS:
            return diff
        return diff[: diff.rfind("\n", 0, MAX_DIFF_CHARS) + 1] + "[... and more ...]\n"

    def _remember(self, table: dict[str, Value], path: str, value: Value) -> None:
        with self._lock:
            table.pop(path, None)
            table[path] = value
            if len(table) > MAX_REMEMBERED:
                del table[next(iter(table))]
