"""Works out what a turn changed, and writes its diff."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from tandem_protocol.turns import ChangedFile
from tandem_server.core.boundaries import is_secret_path
from tandem_server.core.checkpoints import EditedFile, FileEntry, Span, TurnFiles
from tandem_server.workspace.checkpoints.coverage import LITTER, format_paths, with_reasons
from tandem_server.workspace.checkpoints.history import (
    FileRow,
    ignored_content,
    lines_between,
    public_entry,
)
from tandem_server.workspace.checkpoints.store import (
    LEFT_OUT,
    UNREACHED,
    Store,
    Trees,
    is_folder,
    is_left_out,
)
from tandem_server.workspace.git_diff import (
    Side,
    file_diff,
    join_up_to_limit,
)
from tandem_server.workspace.text import printable

IGNORED = FileEntry(LEFT_OUT, "ignored")
NO_END = (
    "No snapshot followed a command, so what it changed is not known: "
    "check with `git status` or by hand."
)


class PathChange(Struct, frozen=True):
    """What was at one path before and after. None means that nothing was there."""

    path: Path
    old: FileEntry | None
    new: FileEntry | None
    # The edit tools made the whole change, and no command had a part in it.
    edited: bool
    # Someone else changed the file between two of the turn's changes to it.
    shared: bool = False
    # A command changed it, and it is an ignored file. The store may lack a side's content.
    ignored: bool = False

    def reverse(self) -> "PathChange":
        return replace(self, old=self.new, new=self.old)


class TurnChanges(Struct):
    """All that one turn changed, and what undo cannot cover."""

    # A folder comes before what is in it.
    changes: list[PathChange] = field(default_factory=list)
    # What the turn changed and undo cannot bring back. The workspace stands for unknown files.
    unrestored: list[str] = field(default_factory=list)
    # A sentence for each thing that `changes` do not cover.
    uncovered: list[str] = field(default_factory=list)
    # The indexes of the spans in which a file that snapshots cover changed, or may have.
    spans: list[int] = field(default_factory=list)

    def lose(self, paths: list[str], sentence: str) -> None:
        """Records paths that undo cannot restore, with a sentence that says why."""
        self.unrestored += [path for path in paths if path not in self.unrestored]
        if sentence not in self.uncovered:
            self.uncovered.append(sentence)


def turn_changes(store: Store, files: TurnFiles, *, for_undo: bool = False) -> TurnChanges:
    """Works out what a turn changed, from its edits and the snapshots around its commands.

    What commands did to small ignored files is among the changes only `for_undo`. Such files often
    hold secrets, so their contents must never be shown.
    """
    result = TurnChanges()
    lost: dict[str, dict[str, None]] = defaultdict(dict)
    for edit in files.edits:
        if edit.lost:
            lost[edit.lost][edit.path] = None
    for reason, paths in lost.items():
        named = format_paths(paths, files.root)
        result.lose([*paths], f"Edits could not be stored ({reason}), and stay: {named}.")

    is_format_1 = files.before and files.before.tree
    histories: dict[Path, list[PathChange]] = defaultdict(list)
    for step in (
        _steps_of_trees(store, files, result)
        if is_format_1
        else _steps(store, files, result, for_undo)
    ):
        if not any(str(step.path) in paths for paths in lost.values()):
            histories[step.path].append(step)

    missed, added = {}, {}
    for path, steps in sorted(histories.items()):
        change = _joined(steps)
        if any(step.ignored for step in steps):
            change = _of_ignored_file(store, change, any(step.edited for step in steps))
        if gap := next((side for side in (change.old, change.new) if is_left_out(side)), None):
            if gap.id == "protected":
                # A command may make git data, and the sandbox makes and removes placeholders.
                if path.name == ".git" and change.old and not change.new:
                    missed[str(path)] = gap.id
            elif gap.id == "ignored" and LITTER.search(str(path)):
                continue
            elif change.old is None and gap.id in ("ignored", "special"):
                added[str(path)] = gap.id
            else:
                missed[str(path)] = gap.id
        elif change.old != change.new:
            result.changes.append(change)
    if missed:
        result.lose([*missed], f"Changed by the turn: {with_reasons(missed, files.root)}.")
    if added:
        result.uncovered.append(f"Made by the turn: {with_reasons(added, files.root)}.")
    return result


def _joined(steps: list[PathChange]) -> PathChange:
    """Returns one change for all that a turn did to a path."""
    edited = all(step.edited for step in steps)
    # An edit knows the content even of a file that snapshots leave out.
    if any(step.edited for step in steps):
        shared = False
        if known := [s for s in steps if not (is_left_out(s.old) or is_left_out(s.new))]:
            shared = len(known) == len(steps) and _is_broken(steps)
            first = steps[0] if steps[0].old is None else known[0]
            return PathChange(first.path, first.old, known[-1].new, edited, shared)
    return PathChange(steps[0].path, steps[0].old, steps[-1].new, edited, _is_broken(steps))


def _of_ignored_file(store: Store, change: PathChange, was_edited: bool) -> PathChange:
    """Leaves out an ignored file of which there is no copy, or which commands alone have made."""
    old, new = change.old, change.new
    if old is None and not was_edited:
        return replace(change, new=new and IGNORED)
    if old and old != new and old.id and not (is_left_out(old) or store.has(old.id)):
        return replace(change, old=IGNORED)
    return replace(change, ignored=True)


def _is_broken(steps: list[PathChange]) -> bool:
    """Tells whether a step starts from something other than what the one before it left."""
    return any(one.new != other.old for one, other in pairwise(steps))


def _steps(
    store: Store, files: TurnFiles, result: TurnChanges, for_undo: bool
) -> Iterator[PathChange]:
    """Yields each single change, in the order in which they were made."""
    done = 0
    for index, span in enumerate(files.spans):
        yield from map(_of_edit, files.edits[done : span.edits_before])
        done = span.edits_before
        steps = list(_of_span(store, span, result, for_undo))
        steps += _of_added_folders(store, span, result, for_undo) if span.before.added else ()
        ends = span.before, span.after
        if any(map(_changes_a_file, steps)) or not all(each and each.history for each in ends):
            result.spans.append(index)
        yield from steps
    yield from map(_of_edit, files.edits[done:])


def _of_added_folders(
    store: Store, span: Span, result: TurnChanges, for_undo: bool
) -> Iterator[PathChange]:
    """Yields what commands changed in the other writable folders, which may hold the workspace.

    Not every reader of a diff knows their values to mask, so only undo learns of secret files.
    """
    for earlier, each in enumerate((parts := span.by_folder())[1:], 1):
        for step in _of_span(store, each, result, for_undo):
            is_known = any(step.path.is_relative_to(part.before.root) for part in parts[:earlier])
            if not is_known and (for_undo or not is_secret_path(str(step.path))):
                yield step


def _changes_a_file(step: PathChange) -> bool:
    sides = [side for side in (step.old, step.new) if side]
    return step.old != step.new and any(not (is_folder(s) or is_left_out(s)) for s in sides)


def _of_edit(edit: EditedFile) -> PathChange:
    return PathChange(Path(edit.path), edit.before, edit.after, True)


def _of_span(store: Store, span: Span, result: TurnChanges, for_undo: bool) -> Iterator[PathChange]:
    before, after, lines = span.before, span.after, None
    if before.history and (after is None or after.history == before.history):
        lines = lines_between(store, before, after)
    if lines is None:
        failure = before.uncovered.get("failed") or (after and after.uncovered.get("failed"))
        result.lose([before.root], failure or NO_END)
    for line in lines or ():
        for path, old, new in line.get("changes", ()):
            was, now = (ignored_content(side) if for_undo else None for side in (old, new))
            sides = was or _entry(old), now or _entry(new)
            yield PathChange(Path(path), *sides, edited=False, ignored=bool(was or now))
        if later := line.get("after_crash"):
            result.uncovered.append(
                f"Changed after the daemon had stopped: {format_paths(later, before.root)}."
            )


def _entry(known: FileRow | None) -> FileEntry | None:
    return public_entry(known) if known else None


def _steps_of_trees(store: Store, files: TurnFiles, result: TurnChanges) -> Iterator[PathChange]:
    """Yields the changes of a turn in format 1, which has a single span.

    Its edits did not wait for the first snapshot, and so may already be in it.
    """
    trees, before, after = Trees(store), files.spans[0].before, files.spans[0].after
    notes = (after.uncovered if after else {"end": NO_END}) | before.uncovered
    for reason in sorted(notes.keys() & {"end", "failed", "limit"}):
        result.lose([files.root], notes[reason])
    histories: dict[Path, list[PathChange]] = defaultdict(list)
    follows_snapshot: dict[Path, bool] = {}
    for edit in files.edits:
        histories[Path(edit.path)].append(_of_edit(edit))
        follows_snapshot.setdefault(Path(edit.path), edit.follows_snapshot)
    for path, old, new in trees.compare(before, after):
        if path not in histories and old != new and UNREACHED not in (old, new):
            yield PathChange(path, old, new, False)
    for path, edits in histories.items():
        first, last = trees.at(before, path), trees.at(after, path)
        start, end = edits[0].old, edits[-1].new
        old = first if follows_snapshot[path] and not is_left_out(first) else start
        new = end if is_left_out(last) else last
        yield PathChange(path, old, new, not _is_broken(edits) and (old, new) == (start, end))


class TurnDiff(Struct, frozen=True):
    """A turn's changes as git would write them, up to a limit, and every file that changed."""

    text: str = ""
    files: list[ChangedFile] = field(default_factory=list)
    spans: list[int] = field(default_factory=list)
    # The ignored files that commands destroyed, which no diff shows.
    destroyed: list[str] = field(default_factory=list)


def destroyed_files(store: Store, files: TurnFiles) -> list[str]:
    """Returns the ignored files that commands deleted, and the `.env` files that they replaced.

    Other ignored files, such as a database, are rewritten all day.
    """
    return [
        str(change.path)
        for change in turn_changes(store, files, for_undo=True).changes
        if change.ignored and change.old
        if change.new is None or change.path.name.startswith(".env")
    ]


def turn_diff(store: Store, changes: Iterable[PathChange], root: str) -> TurnDiff:
    """Writes the diff, and counts each file's lines on the way."""
    files: list[tuple[PathChange, ChangedFile]] = []
    for change in changes:
        was, now = (bool(entry and not is_folder(entry)) for entry in (change.old, change.new))
        if was or now:
            path = printable(str(change.path))
            files.append((change, ChangedFile(path=path, kind=kind_of_change(was, now))))

    def side(entry: FileEntry | None) -> Side:
        return (entry.mode, store.get(entry.id)) if entry and not is_folder(entry) else None

    def sections() -> Iterator[str]:
        for change, file in files:
            name = os.path.relpath(change.path, root)
            parts = list(file_diff(name, side(change.old), side(change.new)))
            hunks = "".join(part.partition("\n@@")[2] for part in parts)
            file.added, file.removed = hunks.count("\n+"), hunks.count("\n-")
            yield from parts

    return TurnDiff(join_up_to_limit(sections()), [file for _, file in files])


def kind_of_change(existed: bool, exists: bool) -> Literal["add", "delete", "update"]:
    return "update" if existed and exists else "add" if exists else "delete"
