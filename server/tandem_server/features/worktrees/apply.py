"""Finds how a checkout differs from a commit, and merges those changes into another checkout.

Git only names the files that may have changed. We read them ourselves, and follow no link.
"""

import asyncio
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, field

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.checkpoints import FileEntry
from tandem_server.core.errors import EditError, FileError, Forbidden, TandemError
from tandem_server.core.files import storage_error
from tandem_server.features.worktrees.checkout import OpenCheckout
from tandem_server.features.worktrees.records import SHOWN_ROWS, Worktree, first_rows
from tandem_server.sandbox import protected
from tandem_server.workspace.checkpoints.changes import PathChange, TurnChanges
from tandem_server.workspace.checkpoints.restore import (
    NEW_FOLDER,
    Restoration,
    children,
    entry_at,
    entry_of,
)
from tandem_server.workspace.checkpoints.store import Store, is_folder, is_left_out, object_id
from tandem_server.workspace.drafts import MAX_TOTAL_BYTES
from tandem_server.workspace.edits import (
    EditPlan,
    plan_writes,
)
from tandem_server.workspace.files import (
    FileState,
    file_errors,
    open_folder,
    state_at,
    state_in,
)
from tandem_server.workspace.git import NO_SUBMODULES
from tandem_server.workspace.git_diff import Side, file_diff, join_up_to_limit
from tandem_server.workspace.merge import merge_with_markers
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.text import printable
from tandem_server.workspace.writes import Write, changed_meanwhile


class WriteLimits(Struct, frozen=True):
    """Tells which paths the file tools may write in the checkout `top`."""

    top: Path
    boundaries: Boundaries
    # The files are written to `top` and not only read from it, so its hooks are protected too.
    is_target: bool = False

    def allows(self, name: str) -> bool:
        authority = Authority(sandbox="workspace-write", approval="never", workspace=str(self.top))
        workspace = Workspace(authority, self.boundaries)
        if self.is_target:
            workspace = replace(workspace, protection=protected.objection)
        try:
            workspace.resolve(f"./{name}", write=True, follow=False)
        except TandemError:
            return False
        return True


class CheckoutChanges(Struct):
    """The files in which the checkout `top` differs from a commit."""

    top: Path
    # This folder holds the commit's version of each file in `files`.
    base: Path
    # This maps a name to the commit's version and the present one, which may be the same.
    files: dict[str, tuple[FileEntry | None, FileEntry | None]] = field(default_factory=dict)
    # These changed, but each is protected, too large, unreadable, or a repository of its own.
    skipped: list[str] = field(default_factory=list)

    def diff(self) -> str:
        """Returns the changes as a unified diff. This blocks."""

        def side(path: Path, entry: FileEntry | None) -> Side:
            return (entry.mode, _read_entry(path, entry)) if entry else None

        def sections() -> Iterator[str]:
            for name, (old, new) in self.files.items():
                if not same(old, new):
                    yield from file_diff(
                        name, side(self.base / name, old), side(self.top / name, new)
                    )

        return printable(join_up_to_limit(sections()))


def is_executable(entry: FileEntry) -> bool:
    return stat.S_ISREG(entry.mode) and bool(entry.mode & stat.S_IXUSR)


def same(one: FileEntry | None, other: FileEntry | None) -> bool:
    """Compares two entries as git does: of the permissions, only the executable bit counts."""
    left, right = (e and (e.id, stat.S_IFMT(e.mode), is_executable(e)) for e in (one, other))
    return left == right


def file_at(path: Path) -> FileEntry | None:
    return None if is_folder(entry := entry_at(path)) else entry


def _read_entry(path: Path, entry: FileEntry) -> bytes:
    with file_errors(str(path)), open_folder(path.parent) as folder:
        snapshot = state_in(folder, path)
    if snapshot is None or object_id(snapshot.data) != entry.id:
        raise FileError(printable(f"{path} has just changed. Try again when its writer is done."))
    return snapshot.data


async def find_changes(
    checkout: OpenCheckout,
    repository: Path,
    commit: str,
    limits: WriteLimits,
    *,
    also: Collection[str] = (),
    without: Collection[str] = (),
    originals: Path | None = None,
    submodules: Mapping[str, str] | None = None,
) -> CheckoutChanges:
    """Compares a checkout with `commit`. Files in `also` are reported even if unchanged.

    A file in the folder `originals` stands in for the commit's version. A submodule is unchanged
    if it has the fingerprint that `submodules` gives.
    """
    rows = await checkout.fields("diff-index", "-z", "--no-renames", NO_SUBMODULES, commit)
    others = await checkout.fields("ls-files", "-z", "--others", "--exclude-standard")
    modules = await checkout.fields(
        *("config", "-z", "--blob", f"{commit}:.gitmodules", "--get-regexp", r"\.path$"),
        check=False,
    )
    committed: dict[str, FileEntry | None] = dict.fromkeys(others)
    for row, name in zip(rows[::2], rows[1::2], strict=True):
        mode, _, blob, *_ = row[1:].split()
        committed[name] = FileEntry(int(mode, 8), blob) if int(mode, 8) else None
    # Git's silence means that such a file is as committed, or is ignored by now.
    unlisted = set(also) - committed.keys()
    if unlisted:
        committed |= dict.fromkeys(unlisted) | await _in_commit(checkout, commit, unlisted)
    skipped: set[str] = set()
    present: dict[str, FileEntry | None] = {}
    replaced: dict[str, Path] = {}
    for name in (row.partition("\n")[2] for row in modules):
        if await asyncio.to_thread(_is_filled, checkout.top / name):
            known = (submodules or {}).get(name)
            if not known or known != await checkout.fingerprint(repository, name):
                skipped.add(f"{name}/")

    def inspect() -> None:
        for name in sorted(committed.keys() - set(without)):
            if originals and (original := file_at(originals / name)):
                committed[name], replaced[name] = original, originals / name
            old, new = committed[name], file_at(checkout.top / name)
            if is_left_out(old) or name.endswith("/"):
                skipped.add(name.removesuffix("/") + "/")
            elif same(old, new) and name not in also:
                continue
            elif is_left_out(new) or not limits.allows(name):
                skipped.add(name)
            else:
                present[name] = new

    await asyncio.to_thread(inspect)
    exported = [name for name in present if committed[name] and name not in replaced]
    base = await checkout.export(repository, commit, exported)
    found = CheckoutChanges(checkout.top, base)

    def compare() -> None:
        for name, new in present.items():
            if name in replaced:
                with file_errors(name):
                    (base / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(replaced[name], base / name)
            if is_left_out(old := committed[name] and file_at(base / name)):
                skipped.add(name)
            elif name in also or not same(old, new):
                found.files[name] = (old, new)

    await asyncio.to_thread(compare)
    found.skipped = sorted(map(printable, skipped))
    return found


async def _in_commit(checkout: OpenCheckout, commit: str, names: set[str]) -> dict[str, FileEntry]:
    entries = {}
    for row in await checkout.fields("ls-tree", "-r", "-z", "--full-tree", commit):
        about, _, name = row.partition("\t")
        if name in names:
            mode, _, blob = about.split()
            entries[name] = FileEntry(int(mode, 8), blob)
    return entries


def _is_filled(folder: Path) -> bool:
    is_plain = os.path.realpath(folder) == str(folder)
    return is_plain and is_folder(entry_at(folder)) and bool(children(folder))


class Merge:
    """A three-way merge that changes all of its files or none. "Ours" is the target's version of a
    file, and "theirs" is the source's.
    """

    def __init__(
        self,
        source: CheckoutChanges,
        target: Path,
        applied: Mapping[str, FileEntry | None],
        store: Store,
    ) -> None:
        """`store` holds the contents of `applied`, which replace the base as the ancestor."""
        self._source, self._target, self._applied, self._store = source, target, applied, store
        self._scratch = source.base.parent
        # This maps an object id to a file with that content.
        self._places: dict[str, Path] = {}
        self.changes: dict[str, PathChange] = {}
        self.conflicts: list[str] = []
        # These changes would write the conflicts in text files between markers.
        self.marked: dict[str, PathChange] = {}

    async def plan(self) -> None:
        """Computes the merge in a scratch folder. Neither checkout changes."""
        for name, ancestor, ours, theirs in await asyncio.to_thread(self._plan_one_sided):
            blob, conflicts = await self._merge_content(ancestor, ours, theirs)
            if conflicts:
                self.conflicts.append(name)
            if blob and (merged := FileEntry(_mode(ancestor, ours, theirs), blob)) != ours:
                planned = self.marked if conflicts else self.changes
                planned[name] = PathChange(self._target / name, ours, merged, True)
        self.conflicts.sort()

    def accept_markers(self) -> None:
        """Has `write` put conflicts between markers. Those that cannot be marked still stop it."""
        self.changes |= self.marked
        self.conflicts = [name for name in self.conflicts if name not in self.marked]

    def marked_texts(self) -> dict[str, str]:
        """Returns the first few conflicting files, as they would be with markers. This blocks."""
        first = list(self.marked.items())[:SHOWN_ROWS]
        return {n: self.content(c.new).decode(errors="replace") for n, c in first if c.new}

    def write(self) -> bool:
        """Writes the merge to the target, and returns True if it did. This blocks.

        Files that are in the way are added to `conflicts`. With any conflict, nothing changes.
        """
        changes = self._with_folders()
        restoration = Restoration(changes, "revert")
        theirs = [new for _, new in self._source.files.values()]
        try:
            with self._store.locked():
                for entry in [*theirs, *(side for c in changes for side in (c.old, c.new))]:
                    if entry and entry.id and not self._store.has(entry.id):
                        self._store.put(self.content(entry))
        except OSError as error:
            raise storage_error(self._store.folder, error) from error
        outcome = restoration.run(self._store, TurnChanges(), False, dry_run=bool(self.conflicts))
        blocked = (str(Path(path).relative_to(self._target)) for path in outcome.conflicts)
        self.conflicts = sorted({*self.conflicts, *blocked})
        return outcome.applied

    def _plan_one_sided(self) -> list[tuple[str, FileEntry | None, FileEntry, FileEntry]]:
        """Plans the files that one side changed, and returns those that both changed."""
        contested = []
        for name, (old, theirs) in self._source.files.items():
            ancestor, path = self._applied.get(name, old), self._target / name
            there = entry_at(path)
            ours = None if is_folder(there) else there
            sides = ((ours, self._target), (theirs, self._source.top), (old, self._source.base))
            self._places |= {entry.id: top / name for entry, top in sides if entry}
            if same(ancestor, theirs) or same(ours, theirs):
                continue
            if same(ancestor, ours):
                new = theirs and FileEntry(_mode(ancestor, ours, theirs), theirs.id)
                self.changes[name] = PathChange(path, there, new, True)
            elif ours and theirs and all(map(_is_file, (ancestor or ours, ours, theirs))):
                contested.append((name, ancestor, ours, theirs))
            else:
                self.conflicts.append(name)
        return contested

    async def _merge_content(
        self, ancestor: FileEntry | None, ours: FileEntry, theirs: FileEntry
    ) -> tuple[str | None, bool]:
        """Returns the id of the merged content, if there is any, and whether it has conflicts."""
        if ancestor and ancestor.id == ours.id:
            return theirs.id, False
        if ancestor and theirs.id in (ancestor.id, ours.id):
            return ours.id, False
        sides = (self.content(each) if each else b"" for each in (ours, ancestor, theirs))
        mine, base, other = await asyncio.to_thread(list, sides)
        label = self._source.top.name
        merged, conflicts = await merge_with_markers(mine, base, other, self._scratch, label)
        # Two new files that differ never merge, even if one is empty or only their modes differ.
        if merged is None or not (ancestor or conflicts):
            return None, True
        blob = object_id(merged)
        self._places[blob] = self._scratch / blob
        await asyncio.to_thread(self._places[blob].write_bytes, merged)
        return blob, conflicts

    def content(self, entry: FileEntry) -> bytes:
        """Returns the bytes of any version in the merge. This blocks."""
        place = self._places.get(entry.id)
        return _read_entry(place, entry) if place else self._store.get(entry.id)

    def _with_folders(self) -> list[PathChange]:
        """Returns the changes with those to folders, parents first.

        A folder is removed with its last file if it is gone from the source too.
        """
        changes = {Path(name): change for name, change in self.changes.items()}
        filled = {p for name, change in changes.items() if change.new for p in name.parents[:-1]}
        emptied = {p for name, change in changes.items() if change.old for p in name.parents[:-1]}
        for name in filled & changes.keys():
            changes[name] = PathChange(self._target / name, changes[name].old, NEW_FOLDER, True)
        for name in emptied - filled - changes.keys():
            there = entry_at(self._target / name)
            if is_folder(there) and not is_folder(entry_at(self._source.top / name)):
                changes[name] = PathChange(self._target / name, there, None, True)
        return [changes[name] for name in sorted(changes)]


def _is_file(entry: FileEntry) -> bool:
    return stat.S_ISREG(entry.mode) and not is_left_out(entry)


def _mode(ancestor: FileEntry | None, ours: FileEntry | None, theirs: FileEntry) -> int:
    """Keeps our permissions, except for an executable bit that they changed."""
    if not (ancestor and ours and _is_file(ours) and _is_file(theirs)):
        return theirs.mode & ~(stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX)
    if is_executable(ancestor) == is_executable(theirs):
        return ours.mode
    return ours.mode | (ours.mode & 0o444) >> 2 if is_executable(theirs) else ours.mode & ~0o111


def plan_apply(
    workspace: Workspace, worktree: Worktree, merge: Merge, skipped: Sequence[str]
) -> EditPlan:
    """Plans all of the merge but its protected paths, or raises EditError. This blocks."""
    if merge.conflicts:
        raise EditError(
            f"Nothing was applied. These conflict with changes here: {first_rows(merge.conflicts)}."
            f" The subagent's versions are in {worktree.path}. Make the files here agree with "
            "them and apply again, or make its changes yourself."
        )
    by_hand = f"Nothing was applied. The person can run `tandem worktree apply {worktree.name}`."
    writes: list[Write] = []
    size = 0
    for name, change in sorted(merge.changes.items()):
        try:
            real = workspace.resolve(str(change.path), write=True, follow=False)
        except Forbidden:
            skipped = [*skipped, name]
            continue
        blocked = any(map(os.path.isfile, real.parents))
        if real != change.path or is_folder(change.old) or blocked:
            raise EditError(f"A folder, file or link is in the way of {name}. {by_hand}")
        writes.append(write := _write(merge, change))
        size += len(write.data or b"") + len(write.expected.data if write.expected else b"")
        if size > MAX_TOTAL_BYTES:
            raise EditError(f"The files are over {MAX_TOTAL_BYTES >> 20} MiB. {by_hand}")
    left_out = [describe_skipped(skipped)] if skipped else []
    if not writes:
        raise EditError(" ".join([f"{worktree.name} has nothing to apply.", *left_out]))
    return plan_writes(workspace, writes, left_out)


def describe_skipped(names: Sequence[str]) -> str:
    return f"Left out, as protected, ignored, too large or in a submodule: {first_rows(names)}."


def _write(merge: Merge, change: PathChange) -> Write:
    current = state_at(change.path) if change.old else None
    if entry_of(current) != change.old:
        raise changed_meanwhile(change.path)
    if change.new is None:
        return Write(change.path, current, None, None)
    like = replace(current or FileState(b"", 0, (-1, -1)), mode=change.new.mode)
    return Write(change.path, current, merge.content(change.new), like)
