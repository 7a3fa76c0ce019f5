"""The command that lists, shows, applies and removes worktrees, and moves to one."""

from pathlib import PurePath
from typing import Literal

from tandem_protocol.methods import worktrees as m
from tandem_protocol.text import shorten
from tandem_sdk import SdkError
from tandem_sdk.display import counted, one_line, short_path
from tandem_tui.dialogs import pick
from tandem_tui.diff_viewer import DiffViewer
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.text.diffs import parse_diff
from tandem_tui.text.lines import BLANK, Line, fact_lines
from tandem_tui.text.phrases import DOT, ago, file_names
from tandem_tui.widgets.controls import Entry

TASK_CHARS = 36
SHOWN_CONFLICT_LINES = 12
ACTIONS = [
    Entry("diff", "Show its changes"),
    Entry("apply", "Apply them", "to the checkout that it came from, uncommitted"),
    Entry("enter", "Start a thread in it"),
    Entry("remove", "Remove it"),
]
MARKERS = [
    Entry(False, "Change nothing"),
    Entry(True, "Apply it with conflict markers", "writes both sides into the files"),
]
STARTS = [
    Entry(False, "From the last commit"),
    Entry(True, "From the files as they are", "takes the uncommitted changes along"),
]


def announce(session: Session, made: m.NewWorktree) -> None:
    tree = made.worktree
    session.ui.note(
        f"This thread works in the worktree {tree.name}, on the branch {tree.branch}. "
        f"/worktrees applies its work to {short_path(tree.origin)}."
    )
    left_out = [f"Left out of it: {file_names(made.left_out)}."] if made.left_out else []
    for warning in made.warnings + left_out:
        session.ui.note(warning, "warning")


async def move_to_new(session: Session, *, carry: bool) -> None:
    made = await session.make_worktree(m.WorktreeCreate(cwd=session.cwd, carry=carry))
    await session.new_thread(made.worktree.cwd)
    announce(session, made)


def _work(status: m.WorktreeStatus) -> str:
    counts = {"file": status.files, "commit": status.commits, "skipped file": status.skipped}
    work = ", ".join(counted(len(found), noun) for noun, found in counts.items() if found)
    return status.problem or work or "nothing to apply"


def _unapplied(status: m.WorktreeStatus) -> list[Line]:
    return fact_lines(
        {
            "Task": one_line(status.task or ""),
            "Folder": short_path(status.worktree.path),
            "Files": file_names(status.files),
            "Skipped": file_names(status.skipped),
            "Commits": counted(len(status.commits), "commit") if status.commits else "",
            "Problem": status.problem,
        }
    )


def _entry(status: m.WorktreeStatus) -> Entry[m.WorktreeStatus | Literal["new"]]:
    tree = status.worktree
    task = shorten(one_line(status.task or ""), TASK_CHARS)
    facts = filter(None, [task, _work(status), ago(tree.created_at)])
    return Entry(status, tree.name, DOT.join(facts))


async def worktrees(session: Session, _: str) -> None:
    found = await session.client.call(m.WorktreeList(cwd=session.cwd))
    for warning in found.warnings:
        session.ui.note(warning, "warning")
    entries: list[Entry[m.WorktreeStatus | Literal["new"]]] = [_entry(each) for each in found.data]
    entries.append(Entry("new", "New worktree…", "a second checkout, with a new thread"))
    status = await pick(session, "Worktrees", entries)
    if isinstance(status, m.WorktreeStatus):
        await _act_on(session, status)
    elif status and (carry := await pick(session, "Start the worktree", STARTS)) is not None:
        await move_to_new(session, carry=carry)


async def _act_on(session: Session, status: m.WorktreeStatus) -> None:
    tree = status.worktree
    match await pick(session, f"Worktree {tree.name}", ACTIONS, [*_unapplied(status), BLANK]):
        case "diff":
            await review(session, tree)
        case "apply":
            await _apply(session, tree)
        case "enter":
            await session.new_thread(tree.cwd)
        case "remove":
            await _remove(session, status)


async def review(session: Session, tree: m.WorktreeInfo, *, may_apply: bool = True) -> str | None:
    """Shows a worktree's changes. If the person has them applied, it returns what was done."""
    changes = await session.client.call(m.WorktreeDiff(name=tree.name))
    intro = fact_lines({"Never applied": file_names(changes.skipped)})
    keys = {"y": "apply"} if may_apply else {}
    viewer = DiffViewer(f"The changes in {tree.name}", parse_diff(changes.diff), keys, intro)
    return await _apply(session, tree) if await viewer.ask(session) else None


async def _apply(session: Session, tree: m.WorktreeInfo) -> str:
    result = await session.client.call(m.WorktreeApply(name=tree.name))
    origin = short_path(tree.origin)
    if result.conflicts and result.conflicts == result.markable:
        intro = [
            Line(row, clip=True)
            for path in result.conflicts
            for row in [path, *result.excerpts.get(path, "").splitlines()]
        ]
        title = f"{tree.name} conflicts with {origin}"
        if await pick(session, title, MARKERS, [*intro[:SHOWN_CONFLICT_LINES], BLANK]):
            result = await session.client.call(m.WorktreeApply(name=tree.name, markers=True))
    if not result.applied:
        raise SdkError(
            f"Nothing was changed: {tree.name} conflicts with {origin} in "
            f"{file_names(result.conflicts)}. Settle that in either, and apply again."
        )
    changed = file_names(result.changed) or "nothing new"
    session.ui.note(done := f"Applied {tree.name} to {origin}: {changed}.")
    if result.conflicts:
        marked = f"Conflicts are marked in {file_names(result.conflicts)}."
        session.ui.note(f"{marked} Resolve them, or ask the model to.", "warning")
        done += f" {marked}"
    if result.skipped:
        session.ui.note(f"Not applied: {file_names(result.skipped)}.", "warning")
    return done


async def _remove(session: Session, status: m.WorktreeStatus) -> None:
    tree = status.worktree
    if status.unapplied:
        sure = [Entry(False, "Keep it"), Entry(True, "Remove it, and lose that work")]
        title = f"{tree.name} holds work that was never applied"
        if not await pick(session, title, sure, [*_unapplied(status), BLANK]):
            return
    removal = m.WorktreeRemove(name=tree.name, force=status.unapplied)
    kept = (await session.client.call(removal)).kept_branch
    if PurePath(session.cwd).is_relative_to(tree.path):  # This thread's folder is gone.
        await session.new_thread(tree.origin)
    session.ui.note(
        f"Removed {tree.name}." + (f" Its commits stay on the branch {kept}." if kept else "")
    )


COMMANDS = [Command("/worktrees", "List, show, apply and remove second checkouts", worktrees)]
