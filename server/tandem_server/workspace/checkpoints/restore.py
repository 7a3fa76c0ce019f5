"""Undoes or redoes a turn's changes on the files as they are now, either all of them or none."""

import dataclasses
import errno
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tandem_server.core.checkpoints import FileEntry
from tandem_server.core.errors import FileError, StorageError, TandemError
from tandem_server.workspace.checkpoints.changes import PathChange, TurnChanges
from tandem_server.workspace.checkpoints.scanner import LIST
from tandem_server.workspace.checkpoints.store import UNREACHED, Store, is_folder, object_id
from tandem_server.workspace.files import (
    MAX_FILE_BYTES,
    MAX_STORED_BYTES,
    FileState,
    file_errors,
    open_folder,
    state_in,
)
from tandem_server.workspace.text import printable
from tandem_server.workspace.writes import NOTHING_CHANGED, Write, write_all

NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
SQLITE_SUFFIX = re.compile(r"(?<=[^/])-(wal|journal)$")


def entry_of(snapshot: FileState | None) -> FileEntry | None:
    return FileEntry(snapshot.mode, object_id(snapshot.data)) if snapshot else None


def entry_at(path: Path, limit: int = MAX_FILE_BYTES) -> FileEntry | None:
    """Returns what is at a path now. A path that leads through a file or a link holds nothing."""
    try:
        with open_folder(path.parent) as folder:
            mode = os.lstat(path.name, dir_fd=folder).st_mode
            if stat.S_ISDIR(mode):
                return FileEntry(mode, "")
            return entry_of(state_in(folder, path, limit))
    except OSError as error:
        return None if error.errno in NOTHING_THERE else UNREACHED
    except FileError:
        return UNREACHED


def is_same_file(one: Path, other: Path) -> bool:
    try:
        return os.path.samestat(os.lstat(one), os.lstat(other))
    except OSError:
        return False


def linked_inode(path: Path) -> tuple[int, int] | None:
    """Returns the device and inode of a file that has several names, or else None."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    linked = stat.S_ISREG(status.st_mode) and status.st_nlink > 1
    return (status.st_dev, status.st_ino) if linked else None


def children(path: Path) -> list[Path]:
    with file_errors(str(path)), open_folder(path.parent) as parent:
        folder = os.open(path.name, LIST, dir_fd=parent)
        try:
            return [path / name for name in os.listdir(folder)]
        finally:
            os.close(folder)


def replaces_in_place(old: FileEntry | None, new: FileEntry | None) -> bool:
    """Tells whether `new` can replace `old` without `old` being removed first."""
    kinds = {entry and stat.S_IFMT(entry.mode) for entry in (old, new)}
    return kinds in ({stat.S_IFREG}, {stat.S_IFDIR})


def move(
    store: Store,
    path: Path,
    old: FileEntry | None,
    new: FileEntry | None,
    intents: Path | None = None,
    links: Sequence[Path] = (),
) -> None:
    """Takes one path from `old` to `new`, and fails unless `old` is still there.

    One side must be None, or `replaces_in_place` must hold. `links` are other names of the same
    file, which change with it and stay its hard links.
    """
    with file_errors(str(path)), open_folder(path.parent) as parent:
        if new and is_folder(new):
            _shape_folder(parent, path.name, new.mode, create=old is None)
        elif is_folder(old):
            os.rmdir(path.name, dir_fd=parent)
        elif new and stat.S_ISLNK(new.mode):
            os.symlink(store.get(new.id), path.name, dir_fd=parent)
        else:
            current = state_in(parent, path, MAX_STORED_BYTES)
            if entry_of(current) != old:
                raise FileError(f"{path} has just changed. Try again.")
            like = new and dataclasses.replace(
                current or FileState(b"", 0, (-1, -1)), mode=new.mode
            )
            data = store.get(new.id) if new else None
            write_all([Write(name, current, data, like) for name in (path, *links)], intents)


def _shape_folder(parent: int, name: str, mode: int, create: bool) -> None:
    if create:
        os.mkdir(name, stat.S_IMODE(mode), dir_fd=parent)
    folder = os.open(name, LIST, dir_fd=parent)
    try:
        os.fchmod(folder, stat.S_IMODE(mode))
    finally:
        os.close(folder)


Others = Literal["ask", "revert", "keep"]
Transition = tuple[Path, FileEntry | None, FileEntry | None]

NEW_FOLDER = FileEntry(stat.S_IFDIR | 0o755, "")


class RestoreResult(Struct, frozen=True):
    """The fields of the protocol's `Reverted`. A path that needs no change is in no list."""

    applied: bool
    edited: list[str]
    others: list[str]
    conflicts: list[str]
    uncovered: list[str]
    unrestored: list[str]
    created: list[str]
    deleted: list[str]


class Restoration:
    """Works out which changes can be applied and which conflict, and then applies them."""

    def __init__(
        self, changes: list[PathChange], others: Others, keep: Collection[str] = ()
    ) -> None:
        """Takes the changes that lead to the wanted state, with parents first.

        `keep` names those of the commands' changes that stay, whatever `others` says.
        """
        by_commands = (printable(str(change.path)) for change in changes if not change.edited)
        if unknown := set(keep).difference(by_commands):
            raise TandemError(
                f"Nothing was changed, since {min(unknown)[:200]!r} cannot be kept: it did not "
                "change while the turn's commands ran. Give each path as a dry run lists it."
            )
        aliases = _aliases(changes)
        self._now = cache(
            lambda path: None if path in aliases else entry_at(path, MAX_STORED_BYTES)
        )
        pending = [change for change in changes if self._now(change.path) != change.new]
        self._conflicts: set[Path] = set()
        self._chosen: dict[Path, PathChange] = {}
        for change in pending:
            if change.edited or not (others == "keep" or printable(str(change.path)) in keep):
                self._choose(change)
        self._notes = list(self._spare_databases())
        self._spare_full_folders()
        # A folder that comes or goes is named by the files in it, if it has any.
        parents = {parent for change in changes for parent in change.path.parents}
        self._named = [
            change
            for change in pending
            if change.path in self._conflicts
            or not _is_bare_folder(change)
            or not (change.path in parents or self._stays(change))
        ]
        self._asks = others == "ask" and not all(change.edited for change in self._named)

    def run(
        self,
        store: Store,
        found: TurnChanges,
        skip_conflicts: bool,
        dry_run: bool,
        intents: Path | None = None,
    ) -> RestoreResult:
        steps = self._steps()
        self._store_replaced(store)
        # Both sides must be in the store, since the old one is put back after a failure.
        names = {entry.id: path for path, *sides in steps for entry in sides if entry and entry.id}
        for name, path in names.items():
            try:
                store.get(name)
            except StorageError as error:
                raise StorageError(printable(f"Cannot restore {path}. {error}")) from error
        applied = not (dry_run or self._asks or (self._conflicts and not skip_conflicts))
        if applied:
            _apply(store, steps, intents)
        return RestoreResult(
            applied,
            edited=[printable(str(change.path)) for change in self._named if change.edited],
            others=[printable(str(change.path)) for change in self._named if not change.edited],
            conflicts=[printable(str(path)) for path in sorted(self._conflicts)],
            uncovered=[*found.uncovered, *self._notes],
            unrestored=list(map(printable, found.unrestored)),
            created=[printable(str(change.path)) for change in self._named if not change.old],
            deleted=[printable(str(change.path)) for change in self._named if not change.new],
        )

    def _store_replaced(self, store: Store) -> None:
        """Stores the ignored files that are about to be replaced, which snapshots may only hash."""
        for path, change in self._chosen.items():
            if change.ignored and change.old and change.old.id and not store.has(change.old.id):
                with file_errors(str(path)), open_folder(path.parent) as folder:
                    snapshot = state_in(folder, path, MAX_STORED_BYTES)
                if snapshot:
                    store.put(snapshot.data)

    def _choose(self, change: PathChange) -> None:
        path, now = change.path, self._now(change.path)
        # A kill may have come between two steps for this path.
        if (
            now == _opened(change.old)
            or (not now and not replaces_in_place(change.old, change.new))
            or (is_folder(now) and now == _opened(change.new))
        ):
            change = replace(change, old=now)
        if _is_bare_folder(change) and is_folder(now) and now != change.old:
            return  # Someone has made it again, or set its mode, and that stands.
        missing = self._missing_parents(path) if change.new else []
        if now != change.old or change.shared or missing is None:
            self._conflicts.add(path)
            return
        self._chosen |= {parent: PathChange(parent, None, NEW_FOLDER, True) for parent in missing}
        self._chosen[path] = change

    def _missing_parents(self, path: Path) -> list[Path] | None:
        """Returns the folders to make for a path, or None if a file is in the way."""
        missing: list[Path] = []
        for parent in path.parents[:-1]:
            chosen = self._chosen.get(parent)
            if entry := chosen.new if chosen else self._now(parent):
                return missing if is_folder(entry) else None
            missing.append(parent)
        return missing

    def _spare_databases(self) -> Iterator[str]:
        """Makes conflicts of the files of a SQLite database that would change only in part.

        SQLite applies a log to whichever database lies beside it, and a mismatch corrupts that.
        """
        by_commands = (str(path) for path, change in self._chosen.items() if not change.edited)
        for name in sorted({SQLITE_SUFFIX.sub("", path) for path in by_commands}):
            main, wal, journal, shm = (Path(name + s) for s in ("", "-wal", "-journal", "-shm"))
            parts = [p for p in (main, wal, journal) if p in self._chosen or os.path.isfile(p)]
            staying = [path for path in parts if path not in self._chosen]
            # An empty journal is what some modes leave behind after a commit.
            if journal in staying and not os.path.getsize(journal):
                staying.remove(journal)
            if main not in parts or not staying or not any(p in self._chosen for p in parts):
                continue
            for path in (*parts, shm):
                if self._chosen.pop(path, None):
                    self._conflicts.add(path)
            names = " and ".join(path.name for path in parts)
            yield printable(f"{names} are one database, and changing only a part could corrupt it.")

    def _spare_full_folders(self) -> None:
        """Cancels the removal of each folder that would not be empty by then."""
        for path in sorted(self._chosen, reverse=True):
            change = self._chosen[path]
            if is_folder(change.old) and not is_folder(change.new):
                inside = (self._chosen.get(child) for child in children(path))
                if not all(child and child.new is None for child in inside):
                    del self._chosen[path]
                    if change.new:
                        self._conflicts.add(path)

    def _stays(self, change: PathChange) -> bool:
        now = self._now(change.path)
        return is_folder(now) and (now != change.old or bool(children(change.path)))

    def _steps(self) -> list[Transition]:
        """Orders the work. A read-only folder is made writable while its contents change."""
        opening: list[Transition] = []
        removals: list[Transition] = []
        writes: list[Transition] = []
        closing: list[Transition] = []
        for path, change in sorted(self._chosen.items()):
            old, new = _opened(change.old), _opened(change.new)
            opening.append((path, change.old, old))
            closing.append((path, new, change.new))
            if not replaces_in_place(old, new):
                removals.append((path, old, None))
                old = None
            writes.append((path, old, new))
        steps = opening + removals[::-1] + writes + closing[::-1]
        return [(path, old, new) for path, old, new in steps if old != new]


def _opened(entry: FileEntry | None) -> FileEntry | None:
    """Returns a folder's entry with all of its owner's permissions, and any other unchanged."""
    return FileEntry(entry.mode | stat.S_IRWXU, "") if entry and is_folder(entry) else entry


def _aliases(changes: list[PathChange]) -> set[Path]:
    """Returns the new names that seem taken only because the file system ignores letter case."""
    leaving = {str(change.path).casefold(): change.path for change in changes if not change.new}
    return {
        change.path
        for change in changes
        if not change.old
        and (twin := leaving.get(str(change.path).casefold()))
        and is_same_file(twin, change.path)
    }


def _is_bare_folder(change: PathChange) -> bool:
    """Tells whether a folder comes or goes, with no file taking its place."""
    return is_folder(change.old or change.new) and None in (change.old, change.new)


def _apply(store: Store, steps: list[Transition], intents: Path | None) -> None:
    """Performs all the steps, or rolls them back if one fails."""
    # The names of one hard-linked file change in one step, so that they stay one file.
    groups: dict[object, tuple[Transition, list[Path]]] = {}
    for number, (path, old, new) in enumerate(steps):
        inode = old and new and linked_inode(path)
        first, links = groups.setdefault(
            (inode, old, new) if inode else number, (steps[number], [])
        )
        if first[0] != path:
            links.append(path)
    moves = list(groups.values())
    for done, (step, links) in enumerate(moves):
        try:
            move(store, *step, intents, links)
        except TandemError as error:
            stuck = []
            for (path, old, new), others in reversed(moves[:done]):
                try:
                    move(store, path, new, old, intents, others)
                except TandemError:
                    stuck.append(str(path))
            cause = str(error).removesuffix(f" {NOTHING_CHANGED}")
            state = f"Check what could not be put back: {', '.join(stuck)}."
            raise FileError(printable(f"{cause} {state if stuck else NOTHING_CHANGED}")) from error
