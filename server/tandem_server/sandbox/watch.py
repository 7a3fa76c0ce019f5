"""Tells when the paths that a sandbox was made from have changed, so that it no longer fits."""

import asyncio
import os
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

Identity = tuple[int, int, int] | None
NameReader = Callable[[], list[str]]
# Past this many names, listing their folder is quicker than asking for each.
_LISTED_FROM = 20


class Watch:
    """Remembers what some paths were when a sandbox was made, to tell when it no longer fits.

    A mount goes with the file that it covers. Once that file is replaced from outside, the new one
    is not covered.
    """

    def __init__(self) -> None:
        self._seen: dict[str, Identity] = {}
        self._listed: dict[str, int | None] = {}
        self._held: list[int] = []
        # The contents of `_covered` files do not matter. `_missing` holds absent names, by folder.
        self._covered: set[str] = set()
        self._missing: dict[str, set[str]] = {}
        # For each file, this has what it was, how names are read from it, and those names.
        self._read: dict[str, tuple[Identity, NameReader, list[str]]] = {}

    def exists(self, path: Path) -> bool:
        """Returns True if the path exists, and watches it from now on."""
        name = str(path)
        if name not in self._seen:
            # A folder is held open, or one made in its place could get the same inode number.
            # APFS uses none twice.
            if sys.platform == "linux":
                with suppress(OSError):
                    self._held.append(os.open(name, os.O_PATH | os.O_DIRECTORY))
            self._seen[name] = _identity(name)
        return self._seen[name] is not None

    def existing(self, paths: Iterable[Path]) -> list[Path]:
        """Returns the paths that exist, and watches them all, but not their contents.

        It is meant for hundreds of paths of which few exist. A shell's history grows all the time,
        and that is no reason for a new sandbox.
        """
        found = []
        for path in paths:
            name = str(path)
            if os.access(name, os.F_OK):
                found.append(path)
                if name not in self._seen and sys.platform == "linux":
                    with suppress(OSError):
                        self._held.append(os.open(name, os.O_PATH))
                        self._covered.add(name)
                self._seen.setdefault(name, _identity(name, name in self._covered))
                continue
            folder, leaf = os.path.split(name)
            while folder not in self._missing and not os.path.isdir(folder):
                folder, leaf = os.path.split(folder)
            if os.path.lexists(os.path.join(folder, leaf)):  # It is a file, or a link to nothing.
                self._seen.setdefault(name, None)
            else:
                self._missing.setdefault(folder, set()).add(leaf)
        return found

    def names_in(self, path: Path, read: NameReader) -> list[str]:
        """Returns the names that a file lists, and watches those, but not the rest of the file."""
        self._read[str(path)] = _identity(str(path)), read, (names := read())
        return names

    async def names_changed(self) -> bool:
        for path, (seen, read, names) in self._read.items():
            if (now := _identity(path)) != seen:
                if await asyncio.to_thread(read) != names:
                    return True
                self._read[path] = now, read, names
        return False

    def note_entries(self, folders: Iterable[Path]) -> None:
        self._listed |= {name: _modified(name) for name in map(str, folders)}

    def replaced(self) -> bool:
        """Returns True if a watched path has appeared, gone or become another file."""
        return any(
            _identity(name, name in self._covered) != seen for name, seen in self._seen.items()
        ) or any(_has_any(folder, names) for folder, names in self._missing.items())

    def entries_changed(self) -> bool:
        return any(_modified(name) != seen for name, seen in self._listed.items())

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())

    # A watch that is filled in a worker thread outlives a caller who is cancelled.
    __del__ = close


def _has_any(folder: str, names: set[str]) -> bool:
    if len(names) > _LISTED_FROM:
        with suppress(OSError):
            return not names.isdisjoint(os.listdir(folder))
    return any(os.access(f"{folder}/{name}", os.F_OK) for name in names)


def _identity(name: str, held: bool = False) -> Identity:
    try:
        status = os.stat(name)
    except OSError:
        return None
    held = held or stat.S_ISDIR(status.st_mode)
    return status.st_dev, status.st_ino, 0 if held else status.st_ctime_ns


def _modified(name: str) -> int | None:
    try:
        return os.stat(name).st_mtime_ns
    except OSError:
        return None
