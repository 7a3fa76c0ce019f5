"""`tandem worktree` lists, shows, applies and removes worktrees."""

import os
from collections.abc import Callable
from typing import TypeVar

import click

from tandem_cli.owner import call, folder_option
from tandem_protocol.errors import ErrorCode
from tandem_protocol.methods import worktrees as m
from tandem_protocol.text import first_few, shorten
from tandem_sdk import RpcError
from tandem_sdk.display import counted, one_line
from tandem_sdk.flags import complete_worktree
from tandem_sdk.terminal import DIFF_COLOURS, confirm, note, say, say_exactly, say_json, warn

SHOWN_ROWS = 20
TASK_CHARS = 76

T = TypeVar("T")


@click.group()
def worktree() -> None:
    """Look after the checkouts that --worktree and writing subagents make."""


@worktree.command("list")
@folder_option
@click.option("--all", "everywhere", is_flag=True, help="Those of every project.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def list_worktrees(cwd: str, everywhere: bool, as_json: bool) -> None:
    """List this checkout's worktrees, and the work that each holds."""
    found = call(m.WorktreeList(cwd=None if everywhere else cwd))
    warn(found.warnings)
    if as_json:
        return say_json([each.model_dump() for each in found.data])
    for each in found.data:
        say(each.worktree.name, nl=False, bold=True)
        say(f"  {_summary(each)}")
        if each.task:
            say(f"  {shorten(one_line(each.task), TASK_CHARS)}")
        say(f"  {one_line(each.worktree.path)}")
        if everywhere:
            say(f"  from {one_line(each.worktree.origin)}")
    if not found.data:
        note("No worktrees." if everywhere else "No worktrees here. --all lists every project's.")


def _summary(status: m.WorktreeStatus) -> str:
    parts = (
        status.files and f"{counted(len(status.files), 'file')} to apply",
        status.skipped and f"{counted(len(status.skipped), 'change')} that cannot be applied",
        status.commits and f"{counted(len(status.commits), 'commit')} not merged",
        status.problem,
    )
    return ", ".join(part for part in parts if part) or "nothing to apply"


@worktree.command()
@click.argument("name", shell_complete=complete_worktree)
def diff(name: str) -> None:
    """Show all that changed in the worktree: committed, uncommitted and untracked."""
    _, found = _by_start(name, lambda name: call(m.WorktreeDiff(name=name)))
    _warn_of_skipped(found.skipped)
    if not found.diff:
        note("No changes.")
    elif os.isatty(1):
        for line in found.diff.removesuffix("\n").split("\n"):
            say(line.removesuffix("\r"), fg=DIFF_COLOURS.get(line[:1]))
    else:
        say_exactly(found.diff)


@worktree.command()
@click.argument("name", shell_complete=complete_worktree)
@click.option("--markers", is_flag=True, help="Write conflicts into the files, as git does.")
def apply(name: str, markers: bool) -> None:
    """Merge the worktree's work into the checkout that it came from, as uncommitted changes.

    If there are conflicts, it shows them and exits 1. Without --markers it then changes nothing.
    """

    def act(full: str) -> m.WorktreeApplied:
        if full != name:
            advice = f"There is no worktree {name!r}. Did you mean `tandem worktree apply {full}`?"
            confirm(f"There is no worktree {name!r}. Apply {full}?", False, advice)
        return call(m.WorktreeApply(name=full, markers=markers))

    name, result = _by_start(name, act)
    _warn_of_skipped(result.skipped)
    if not result.applied:
        _show_conflicts(result)
        advice = f"`tandem worktree apply {name} --markers` writes both sides into your files."
        if whole := [one_line(path) for path in result.conflicts if path not in result.markable]:
            advice = (
                f"Markers cannot show the conflict in {first_few(whole, SHOWN_ROWS)}, as when one "
                "side is deleted or binary. Make the checkouts agree there, and apply again."
            )
        raise click.ClickException(f"Nothing was changed. {advice}")
    for path in result.changed:
        say(f"  {one_line(path)}")
    changed = counted(len(result.changed), "file")
    part = " in part" if result.skipped else ""
    say(
        f"Applied {name}{part}: {changed} changed."
        if result.changed
        else f"{name} has nothing to apply."
    )
    if result.conflicts:
        _show_conflicts(result)
        raise click.ClickException("Resolve the marked conflicts, or ask the model to.")


def _show_conflicts(result: m.WorktreeApplied) -> None:
    note("Conflicts:")
    for path in result.conflicts:
        note("\n  ".join([f"  {one_line(path)}", *result.excerpts.get(path, "").splitlines()]))


def _by_start(name: str, action: Callable[[str], T]) -> tuple[str, T]:
    """Acts on the worktree of that name, or else on the only one whose name starts so."""
    try:
        return name, action(name)
    except RpcError as error:
        known = call(m.WorktreeList()).data if name and error.code == ErrorCode.NOT_FOUND else []
        fits = [each.worktree.name for each in known if each.worktree.name.startswith(name)]
        if len(fits) != 1:
            raise
        return fits[0], action(fits[0])


@worktree.command()
@click.argument("name", shell_complete=complete_worktree)
@click.option("-y", "--yes", is_flag=True, help="Drop unapplied work without asking.")
def remove(name: str, yes: bool) -> None:
    """Remove the worktree and its branch. If that would drop work, it asks first."""
    known = call(m.WorktreeList()).data
    status = next((each for each in known if each.worktree.name == name and each.unapplied), None)
    if status:
        _list("Files not applied", status.files)
        _list("Changes that cannot be applied", status.skipped)
        _list("Commits not merged", status.commits)
        warn(filter(None, [status.problem]))
        advice = (
            f"Nothing was removed. Run `tandem worktree apply {name}`, or add --yes to drop it."
        )
        confirm(f"Remove {name}, and drop that work for good?", yes, advice)
    kept = call(m.WorktreeRemove(name=name, force=status is not None)).kept_branch
    say(f"Removed {name}." + (f" Its commits stay on the branch {kept}." if kept else ""))


def _list(title: str, rows: list[str]) -> None:
    if rows:
        note("\n  ".join([f"{title}:", *map(one_line, rows[:SHOWN_ROWS])]))
    if len(rows) > SHOWN_ROWS:
        note(f"  … and {len(rows) - SHOWN_ROWS:,} more")


def _warn_of_skipped(paths: list[str]) -> None:
    why = "it is protected, ignored, too large, or a repository of its own"
    warn(f"{one_line(path)} is left out: {why}." for path in paths)
