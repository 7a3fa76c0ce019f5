"""Records a workspace's files over time as JSON lines, and collects the store's garbage.

The first line of a history lists every file. Each later line holds the changes that one scan found.
A snapshot is an offset in this file, so taking one, and comparing two, cost only as much as has
changed.
"""

import json
import math
import os
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, cast

import orjson

from tandem_server.core.checkpoints import Checkpoint, FileEntry
from tandem_server.core.errors import StorageError
from tandem_server.workspace.checkpoints.store import (
    LEFT_OUT,
    Store,
    is_folder,
    missing_part,
    object_id,
)

# A history starts anew once its changes take this much more room than its first line.
SLACK_BYTES = 4 << 20

# The mode, the blob, the ctime, the inode and the size. A folder has no blob and a size of -1.
# A path that is left out has the mode LEFT_OUT, and the reason in place of a blob. A ctime is
# negative if the file was read so soon after a write that another might not change it.
# An ignored file that was read is left out all the same, so that no diff or export shows it. Its
# reason is followed by its mode and blob, which only undo looks at.
FileRow = tuple[int, str, int, int, int]
# The records of all files, by folder and then by name.
RowsByFolder = dict[str, dict[str, FileRow]]
# A path, what it was and what it is.
ChangeRow = tuple[str, FileRow | None, FileRow | None]


class HistoryLine(TypedDict, total=False):
    """One line of a history file."""

    # When it was written, in nanoseconds. A checkpoint names its line by this too.
    id: int
    listing: RowsByFolder
    changes: list[ChangeRow]
    # Rows that are no command's work: an edit tool made them, or only the coverage changed.
    quiet: list[ChangeRow]
    # A line with this key ends the commands that were running when a daemon was killed. It lists
    # the paths that changed after that.
    after_crash: list[str]


def as_ignored(known: FileRow) -> FileRow:
    """Returns the record of an ignored file that was read."""
    return LEFT_OUT, f"ignored {known[0]:o} {known[1]}", *known[2:]


def ignored_content(known: FileRow | None) -> FileEntry | None:
    """Returns the mode and blob of an ignored file that was read, and None for anything else."""
    if not (known and known[1].startswith("ignored ")):
        return None
    _, mode, blob = known[1].split()
    return FileEntry(int(mode, 8), blob)


def public_entry(known: FileRow) -> FileEntry:
    """Returns a record's mode and its blob or reason, with nothing of an ignored file's content."""
    return FileEntry(known[0], known[1].partition(" ")[0])


def prefix_of(store: Store, root: str) -> str:
    """Returns the path with which the names of this workspace's history files begin."""
    return f"{store.histories}/{object_id(os.fsencode(root))[:16]}"


def links_of(store: Store, root: str) -> str:
    """Returns the folder with the hard links to this workspace's git objects."""
    return f"{store.links}/{os.path.basename(prefix_of(store, root))}"


class HistoryWriter:
    """Appends to a workspace's newest history. Use it under the store's lock."""

    def __init__(self, store: Store, root: str) -> None:
        self._store, self._root = store, root
        # The newest snapshot. It is None until `load` or `begin` is called.
        self.end: Checkpoint | None = None
        self._first_line_bytes = 0

    @property
    def is_long(self) -> bool:
        return bool(self.end and self.end.offset > 2 * self._first_line_bytes + SLACK_BYTES)

    def load(self) -> RowsByFolder:
        """Returns the newest recorded state, or nothing if there is none that can be read."""
        pattern = f"{os.path.basename(prefix_of(self._store, self._root))}.*"
        listing: RowsByFolder = {}
        self.end = end = None
        with suppress(StorageError):
            if newest := max(self._store.histories.glob(pattern), default=None):
                for offset, line in read_lines(newest, 0):
                    if end is None:
                        self._first_line_bytes = offset
                    apply_line(listing, line)
                    end = offset, line["id"]
                if end:
                    os.truncate(newest, end[0])  # A kill may have torn the last line.
                    self._ends_at(newest.name, *end)
            return listing
        return {}

    def begin(self, listing: RowsByFolder) -> None:
        """Starts a new history file with a full listing."""
        line = HistoryLine(id=time.time_ns(), listing=listing)
        path, data = f"{prefix_of(self._store, self._root)}.{line['id']}", _encode(line)
        self._store.write(path, data)
        self._first_line_bytes = len(data)
        self._ends_at(os.path.basename(path), len(data), line["id"])

    def append(self, line: HistoryLine) -> None:
        assert self.end and self.end.history
        line["id"] = time.time_ns()
        with open(self._store.histories / self.end.history, "r+b") as file:
            file.seek(0, os.SEEK_END)
            self._store.written_bytes += file.write(_encode(line))
            self._ends_at(self.end.history, file.tell(), line["id"])

    def _ends_at(self, name: str, offset: int, line: int) -> None:
        self.end = Checkpoint(root=self._root, history=name, offset=offset, line=line)


def read_lines(path: Path, start: int) -> Iterator[tuple[int, HistoryLine]]:
    """Yields each whole line from `start` on, with the offset at which it ends."""
    try:
        with open(path, "rb") as file:
            file.seek(start)
            for data in file:
                if data.endswith(b"\n"):
                    start += len(data)
                    yield start, _decode(data)
    except (FileNotFoundError, ValueError):
        raise missing_part(str(path)) from None


def lines_between(
    store: Store, before: Checkpoint, after: Checkpoint | None
) -> list[HistoryLine] | None:
    """Returns the lines between two snapshots.

    Without `after`, it returns those up to the scan that followed a crash, or None if there has
    been no such scan.
    """
    if after and after.line == before.line:
        return []
    path, lines = store.histories / os.path.basename(before.history or ""), []
    for _, line in read_lines(path, before.offset):
        lines.append(line)
        if line["id"] == after.line if after else "after_crash" in line:
            return lines
    if after:
        raise missing_part(str(path))
    return None


def listing_at(store: Store, checkpoint: Checkpoint) -> RowsByFolder:
    path, listing = store.histories / os.path.basename(checkpoint.history or ""), RowsByFolder()
    for _, line in read_lines(path, 0):
        apply_line(listing, line)
        if line["id"] == checkpoint.line:
            return listing
    raise missing_part(str(path))


def rows_of(line: HistoryLine) -> list[ChangeRow]:
    return [*line.get("changes", ()), *line.get("quiet", ())]


def apply_line(listing: RowsByFolder, line: HistoryLine) -> None:
    for folder, entries in line.get("listing", {}).items():
        listing[folder] = {name: cast(FileRow, tuple(known)) for name, known in entries.items()}
    for path, _, new in rows_of(line):
        folder, name = os.path.split(path)
        if new:
            listing.setdefault(folder, {})[name] = cast(FileRow, tuple(new))
        else:
            listing.get(folder, {}).pop(name, None)
        if not (new and stat.S_ISDIR(new[0])):
            listing.pop(path, None)


def _encode(line: HistoryLine) -> bytes:
    try:
        return orjson.dumps(line) + b"\n"
    except TypeError:  # A name is not UTF-8, which only the slower module can write and read.
        return json.dumps(line).encode() + b"\n"


def _decode(data: bytes) -> HistoryLine:
    try:
        line: HistoryLine = orjson.loads(data)
    except ValueError:
        line = json.loads(data)
    return line


def size_of(store: Store) -> int:
    """Returns the number of bytes that the store takes on disk, less what it shares with git."""
    total = 0
    for folder, _, names in os.walk(store.folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(f"{folder}/{name}")
                if status.st_nlink == 1 or not folder.startswith(f"{store.links}/"):
                    total += status.st_blocks * 512
    return total


def expire(store: Store, limit_bytes: int, spared_since_s: float) -> int:
    """Forgets the oldest turns until a quarter of the limit is free, and returns the size.

    It needs the store's exclusive lock.
    """
    ages = sorted((ref.stat().st_mtime, ref) for ref in store.all_refs())
    refs = [ref for written_s, ref in ages if written_s < spared_since_s]
    step = len(refs) // 8 + 1
    collect(store)
    while (size := size_of(store)) > limit_bytes * 3 // 4 and refs:
        for ref in refs[:step]:
            ref.unlink()
        del refs[:step]
        collect(store)
    return size


def collect(store: Store) -> None:
    """Removes from the store what no thread needs. It needs the store's exclusive lock."""
    needed = _named_by_refs(store)
    ranges: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for ref in store.folder.glob("turns/*/*"):
        history, _, start = ref.name.rpartition("-")
        end = ref.read_text()
        ranges[history].append((int(start), int(end) if end.isdigit() else math.inf))
    for path in store.histories.glob("*.*"):
        if path.name in ranges:
            with suppress(StorageError):  # One damaged history must not stop all collection.
                _add_needed(needed, path, ranges[path.name])
        else:
            path.unlink()
    for path in store.folder.glob("objects/??/*"):
        if path.parent.name + path.name not in needed:
            path.unlink()
    for path in (*store.folder.glob("objects/tmp_*"), *store.folder.glob("seen/*")):
        path.unlink()
    _collect_links(store)


def _collect_links(store: Store) -> None:
    """Removes the links of workspaces with no history, and to objects that git has dropped."""
    for folder in store.links.glob("*"):
        if not any(store.histories.glob(f"{folder.name}.*")):
            shutil.rmtree(folder)
        # A command that is running, or was at a kill, may just have deleted `.git`.
        elif not (store.histories / f"{folder.name}-running").exists():
            for path in folder.glob("*/*"):
                if path.lstat().st_nlink == 1:
                    path.unlink()


def _add_needed(needed: set[str], history: Path, ranges: list[tuple[int, float]]) -> None:
    """Adds the blobs that were current at any time in one of the ranges, or are current now."""
    ranges.sort(reverse=True)
    # The blob of each path that has changed since the last line that lay in a range.
    fresh: dict[str, str] = {}
    for offset, line in read_lines(history, 0):
        for folder, entries in line.get("listing", {}).items():
            fresh |= {os.path.join(folder, name): _blob(known) for name, known in entries.items()}
        fresh |= {path: _blob(new) if new else "" for path, _, new in rows_of(line)}
        while ranges and ranges[-1][1] < offset:
            ranges.pop()
        if ranges and ranges[-1][0] <= offset:
            needed.update(fresh.values())
            fresh = {}
    needed.update(fresh.values())


def _blob(known: FileRow) -> str:
    return known[1].rpartition(" ")[2]


def _named_by_refs(store: Store) -> set[str]:
    """Returns the blobs of edited files, and the trees of format 1 with all that is in them."""
    refs = [ref.name.partition("-") for ref in store.folder.glob("refs/threads/*/*")]
    needed = {name for _, _, name in refs}
    pending = [name for kind, _, name in refs if kind == "tree"]
    while pending:
        with suppress(StorageError):
            for entry in store.get_tree(pending.pop()).values():
                if is_folder(entry) and entry.id not in needed:
                    pending.append(entry.id)
                needed.add(entry.id)
    return needed
