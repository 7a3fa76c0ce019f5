"""Stores the contents of files, the histories of workspaces, and what each thread needs of them.

The store is a bare git directory, but we write its loose objects ourselves, so that no step starts
a process. Trees are only read: they are the snapshots of ledgers in format 1.
"""

import hashlib
import os
import re
import shutil
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from tandem_server.core.checkpoints import Checkpoint, FileEntry
from tandem_server.core.errors import StorageError
from tandem_server.core.files import lock_folder

# The mode of a path that a snapshot does not cover.
LEFT_OUT = 0o160000
BLOCK_BYTES = 4096
TREE_ROW = re.compile(rb"(\d+) ([^\0]+)\0(.{20})", re.DOTALL)

# Larger contents are stored as they are. They are mostly packed already, and a command is waiting.
MAX_COMPRESSED_BYTES = 1 << 20

Tree = dict[str, FileEntry]


def object_id(data: bytes, kind: bytes = b"blob") -> str:
    """Returns the id that git gives to this content."""
    digest = hashlib.sha1(b"%b %d\0" % (kind, len(data)), usedforsecurity=False)
    digest.update(data)
    return digest.hexdigest()


def is_folder(entry: FileEntry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def is_left_out(entry: FileEntry | None) -> bool:
    return entry is not None and entry.mode == LEFT_OUT


def missing_part(place: str) -> StorageError:
    return StorageError(
        f"A part of this turn's snapshot is missing or damaged ({place}). The oldest turns expire "
        "when the store outgrows limits.undo_bytes. You can still take back the conversation alone."
    )


class Store:
    """The checkpoint folder in Tandem's home. Its methods block."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.histories = folder / "histories"
        # For each workspace, this has hard links to the objects of its repositories.
        self.links = folder / "links"
        # Roughly how much this daemon has added.
        self.written_bytes = 0
        self._objects = f"{folder}/objects"

    @contextmanager
    def locked(self, *, alone: bool = False) -> Iterator[None]:
        """Holds the store's lock: shared, or exclusive with `alone`, for garbage collection."""
        make_folder(self._objects)
        with lock_folder(self.folder, shared=not alone):
            if not os.path.exists(head := f"{self.folder}/HEAD"):
                make_folder(f"{self.folder}/refs")
                self.write(head, b"ref: refs/heads/none\n")
            yield

    def has(self, name: str) -> bool:
        try:
            return os.stat(self._place(name)).st_size > 0  # A power cut can leave it empty.
        except FileNotFoundError:
            return False

    def put(self, data: bytes) -> str:
        name = object_id(data)
        if not self.has(name):
            level = int(len(data) <= MAX_COMPRESSED_BYTES)
            self.write(self._place(name), zlib.compress(b"blob %d\0%b" % (len(data), data), level))
        return name

    def get(self, name: str) -> bytes:
        with suppress(FileNotFoundError, zlib.error), open(self._place(name), "rb") as file:
            header, _, data = zlib.decompress(file.read()).partition(b"\0")
            if object_id(data, header[:4]) == name:
                return data
        raise missing_part(self._place(name))

    def get_tree(self, name: str) -> Tree:
        rows = TREE_ROW.findall(self.get(name))
        return {os.fsdecode(leaf): FileEntry(int(mode, 8), raw.hex()) for mode, leaf, raw in rows}

    def keep(self, thread_id: str, kind: str, names: Iterable[str]) -> None:
        """Saves these objects from collection until the thread goes, or they expire."""
        for name in names:
            try:
                os.utime(ref := f"{self._refs(thread_id)[0]}/{kind}-{name}")
            except FileNotFoundError:
                self.write(ref, f"{name}\n".encode())

    def keep_range(self, thread_id: str, history: str, start: int, end: int | None) -> None:
        """Protects the snapshots between two offsets of a history. An end of None is open."""
        self.write(f"{self._refs(thread_id)[1]}/{history}-{start}", f"{end or ''}".encode())

    def all_refs(self) -> list[Path]:
        return [*self.folder.glob("refs/threads/*/*"), *self.folder.glob("turns/*/*")]

    def share(self, source: str, target: str) -> None:
        """Makes one thread keep all that another does, as a fork must."""
        for theirs, ours in zip(self._refs(source), self._refs(target), strict=True):
            for ref in Path(theirs).glob("*"):
                self.write(f"{ours}/{ref.name}", ref.read_bytes())

    def drop(self, thread_id: str) -> None:
        for refs in self._refs(thread_id):
            with suppress(FileNotFoundError):
                shutil.rmtree(refs)

    def write(self, path: str, data: bytes) -> None:
        """Writes a private file atomically. It is not synced, since a turn may write thousands."""
        draft = f"{self._objects}/tmp_{os.urandom(8).hex()}"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                self.written_bytes += file.write(data) + BLOCK_BYTES
            try:
                os.replace(draft, path)
            except FileNotFoundError:
                make_folder(os.path.dirname(path))
                os.replace(draft, path)
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def _place(self, name: str) -> str:
        return f"{self._objects}/{name[:2]}/{name[2:]}"

    def _refs(self, thread_id: str) -> tuple[str, str]:
        if not re.fullmatch(r"[\w-]+", thread_id):
            raise ValueError(f"{thread_id!r} is not a thread's id")
        return f"{self.folder}/refs/threads/{thread_id}", f"{self.folder}/turns/{thread_id}"


def make_folder(path: str) -> None:
    """Makes a private folder. Unlike os.makedirs, it makes the parents private too."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)


# This stands for a path of which it is not even known whether it changed.
UNREACHED = FileEntry(LEFT_OUT, "f" * 40)


class Trees:
    """Reads the snapshots that ledgers of format 1 name, which are whole trees in the store."""

    def __init__(self, store: Store) -> None:
        self._read = cache(store.get_tree)

    def at(self, checkpoint: Checkpoint | None, path: Path) -> FileEntry | None:
        if not (checkpoint and checkpoint.tree and path.is_relative_to(checkpoint.root)):
            return UNREACHED
        tree = self._read(checkpoint.tree)
        for name in path.parent.relative_to(checkpoint.root).parts:
            if not (entry := tree.get(name)) or not is_folder(entry):
                return entry if is_left_out(entry) else None
            tree = self._read(entry.id)
        return _alone(tree.get(path.name))

    def compare(
        self, before: Checkpoint | None, after: Checkpoint | None
    ) -> Iterator[tuple[Path, FileEntry | None, FileEntry | None]]:
        if not (before and before.tree and after and after.tree):
            return
        pending = [(Path(before.root), self._read(before.tree), self._read(after.tree))]
        while pending:
            folder, olds, news = pending.pop()
            for name in {name for name, _ in olds.items() ^ news.items()}:
                old, new = olds.get(name), news.get(name)
                yield folder / name, _alone(old), _alone(new)
                if not (is_left_out(old) or is_left_out(new)):
                    left, right = (
                        self._read(e.id) if e and is_folder(e) else {} for e in (old, new)
                    )
                    pending.append((folder / name, left, right))


def _alone(entry: FileEntry | None) -> FileEntry | None:
    """Drops a folder's tree id, so that the folder is compared without its contents."""
    return FileEntry(entry.mode, "") if entry and is_folder(entry) else entry
