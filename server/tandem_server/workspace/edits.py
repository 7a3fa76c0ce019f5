"""Plans an edit in full without writing, and commits it later if nothing has changed since."""

import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from tandem_server.core.errors import EditError, FileError
from tandem_server.workspace.diff import diff_texts, unified_diff
from tandem_server.workspace.drafts import EditDraft, FileDraft, require_small
from tandem_server.workspace.files import MAX_FILE_BYTES, FileState
from tandem_server.workspace.hunks import apply_hunks
from tandem_server.workspace.match import replace_text
from tandem_server.workspace.patch import BadHunks, Section, format_problems, parse_patch
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.syntax import new_syntax_error
from tandem_server.workspace.text import decode_text, printable, require_unicode
from tandem_server.workspace.writes import Write, changed_meanwhile, write_all

LOOSE_MATCH = " It matched only loosely, and new lines are as you sent them: check the indentation."
NOT_APPLIED = "Nothing was applied, in any file. Send the whole patch again, corrected."
# The time for checking the syntax of all of an edit's files. Any that are left go unchecked.
SYNTAX_CHECK_S = 2
SHOWN_FILES = 100

ChangeType = Literal["add", "delete", "update"]


class PlannedChange(Struct, frozen=True):
    """What an edit will do to one file, as it is shown to the user."""

    # The resolved path of the file that really changes.
    path: Path
    kind: ChangeType
    move_to: Path | None
    # The content for an add or a delete; unified hunks for an update.
    diff: str


class EditPlan(Struct, frozen=True):
    """An edit that has been checked in full, and not yet written."""

    changes: tuple[PlannedChange, ...]
    # The paths that the turn may not write without a human's approval.
    beyond: tuple[Path, ...]
    # What the model is told once it is committed.
    summary: str
    workspace: Workspace
    resolutions: Mapping[tuple[str, bool], Path]
    writes: tuple[Write, ...]
    # The files whose content it replaces or deletes as a whole.
    discarded: frozenset[Path] = frozenset()

    __repr__ = object.__repr__  # Its fields can hold secrets.


def plan_patch(workspace: Workspace, patch: str) -> EditPlan:
    """Plans an `apply_patch` call. An error lists the problems of all its sections."""
    _check_text(patch, "The patch")
    drafts = EditDraft(workspace)
    problems: list[str] = []
    failed: set[str | None] = set()
    try:
        for section in parse_patch(patch):
            # After a bad section, what later ones would find in its files is unknown.
            found = () if section.path in failed else _apply_section(drafts, section)
            if found or section.path in failed:
                problems += found
                failed |= {section.path, section.move_to}
        if not problems:
            return _plan(drafts)
    except (EditError, FileError) as error:
        problems.append(str(error))
    raise EditError(f"{format_problems(problems)}\n\n{NOT_APPLIED}")


def _apply_section(drafts: EditDraft, section: Section) -> Sequence[str]:
    """Applies one section to the drafts, and returns its problems."""
    if section.problem:
        return [section.problem]
    try:
        if section.kind == "add":
            drafts.add(section.path, section.content)
        elif section.kind == "delete":
            drafts.delete(section.path)
        if section.hunks:
            draft = drafts.update(section.path)
            if apply_hunks(draft.open(), section.hunks, section.path):
                draft.remark = LOOSE_MATCH
        if section.move_to is not None:
            drafts.move(section.path, section.move_to)
    except BadHunks as error:
        return error.problems
    except (EditError, FileError) as error:
        if drafts.too_large:
            raise
        return [str(error)]
    return []


def plan_edit(
    workspace: Workspace,
    path: str,
    old_text: str,
    new_text: str,
    replace_all: bool,
    expected: int | None = None,
) -> EditPlan:
    """Plans an `edit_file` call. `expected` is the number of places that must match, if given."""
    _check_text(old_text, "old_text")
    _check_text(new_text, "new_text")
    if not old_text:
        raise EditError("old_text is empty. Give the text to replace, or write the whole file.")
    drafts = EditDraft(workspace)
    draft = drafts.update(path)
    if old_text == new_text:
        raise EditError("old_text and new_text are the same, so there is nothing to change.")
    count, loose = replace_text(draft.open(), old_text, new_text, replace_all, path, MAX_FILE_BYTES)
    if expected not in (None, count):
        raise EditError(f"old_text is in {count} places in {path}, not {expected}. Read it again.")
    if count > 1:
        draft.remark += f" Replaced in {count} places."
    if loose:
        draft.remark += LOOSE_MATCH
    return _plan(drafts)


def plan_write(workspace: Workspace, path: str, content: str) -> EditPlan:
    """Plans a `write_file` call."""
    _check_text(content, "content")
    drafts = EditDraft(workspace)
    drafts.add(path, content, overwrite=True)
    return _plan(drafts)


def plan_writes(
    workspace: Workspace, writes: Sequence[Write], notes: Sequence[str] = ()
) -> EditPlan:
    """Plans writes whose paths are resolved and checked. `notes` end the summary."""
    changes = tuple(map(_planned, writes))
    lines = [describe_change(workspace, change) for change in changes[:SHOWN_FILES]]
    if len(changes) > SHOWN_FILES:
        lines.append(f"And {len(changes) - SHOWN_FILES:,} more files.")
    return EditPlan(
        changes=changes,
        beyond=tuple(write.path for write in writes if not workspace.may_write(write.path)),
        summary="\n".join([*lines, *notes]),
        workspace=workspace,
        resolutions={(str(write.path), False): write.path for write in writes},
        writes=tuple(writes),
    )


def _planned(write: Write) -> PlannedChange:
    kind: ChangeType = "delete" if write.data is None else "update" if write.expected else "add"
    old = shown_content(write.expected.data, write.path.name) if write.expected else ""
    new = shown_content(write.data or b"", write.path.name)
    if write.like and write.like.is_link:
        new = f"Symbolic link to {new}\n"
    if write.data is not None and (runs := _is_executable(write.like)) != _is_executable(
        write.expected
    ):
        new += "" if new.endswith("\n") or not new else "\n"
        new += "[Becomes executable.]\n" if runs else "[Is no longer executable.]\n"
    if kind != "update":
        return PlannedChange(write.path, kind, None, old or new)
    if old == new:  # Its mode changes, or it is binary and keeps its size.
        new = f"{new}[Changed in its mode, or in bytes that cannot be shown.]\n"
    return PlannedChange(write.path, kind, None, diff_texts(old, new))


def _is_executable(file: FileState | None) -> bool:
    return file is not None and not file.is_link and bool(file.mode & stat.S_IXUSR)


def commit(plan: EditPlan, intents: Path | None = None) -> None:
    """Writes all of the plan, `beyond` included, or none of it."""
    for (name, follow), path in plan.resolutions.items():
        if plan.workspace.resolve(name, write=True, follow=follow) != path:
            raise changed_meanwhile(f"The place that {name} leads to")
    write_all(plan.writes, intents, Path(plan.workspace.authority.workspace))


def _check_text(text: str, what: str) -> None:
    require_small(text, what)
    require_unicode(text, what)


def _plan(drafts: EditDraft) -> EditPlan:
    workspace = drafts.workspace
    drafts.follow_hard_links()
    files = [draft for draft in drafts.files if draft.before or draft.path]
    if not files:
        raise EditError("The patch deletes all that it adds, so there is nothing to change.")
    writes = {d.source: Write(d.source, d.before, None, None) for d in files if d.before}
    deadline = time.monotonic() + SYNTAX_CHECK_S
    for draft in files:
        if path := draft.path:
            before, after = draft.before.data if draft.before else None, draft.encode()
            writes[path] = Write(path, drafts.states[path], after, draft.before)
            if time.monotonic() < deadline and (error := new_syntax_error(path, before, after)):
                draft.remark += f" {error}"
    changes = tuple(map(_change, files))
    return EditPlan(
        changes=changes,
        beyond=tuple(path for path in writes if not workspace.may_write(path)),
        summary="\n".join(
            describe_change(workspace, change) + draft.remark
            for change, draft in zip(changes, files, strict=True)
        ),
        workspace=workspace,
        resolutions=drafts.resolutions,
        writes=tuple(writes.values()),
        discarded=frozenset(draft.source for draft in files if draft.before and draft.discards),
    )


def _change(draft: FileDraft) -> PlannedChange:
    if draft.path is None:
        data = draft.before.data if draft.before else b""
        return PlannedChange(draft.source, "delete", None, shown_content(data, draft.name))
    if draft.before is None:
        return PlannedChange(draft.path, "add", None, draft.open().text)
    move_to = draft.path if draft.path != draft.source else None
    diff = unified_diff(draft.revision) if draft.revision else ""
    return PlannedChange(draft.source, "update", move_to, diff)


def shown_content(data: bytes, name: str) -> str:
    try:
        return printable(decode_text(data, name))
    except FileError:
        return f"Binary file of {len(data):,} bytes\n"


def describe_change(workspace: Workspace, change: PlannedChange) -> str:
    name = workspace.label(change.path)
    if change.move_to:
        verb = "Updated and moved" if change.diff else "Moved"
        return f"{verb} {name} to {workspace.label(change.move_to)}."
    if change.kind == "update":
        return f"Updated {name}." if change.diff else f"{name} is unchanged: it already reads so."
    return f"{'Added' if change.kind == 'add' else 'Deleted'} {name}."
