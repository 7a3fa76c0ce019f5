"""Derives a turn's proof line from its records: what changed, and what checked it afterwards.

Time is counted in items. A check is current if it comes after the last item that changed a file.
"""

import os
from collections.abc import Iterator
from typing import Literal

from tandem_protocol.items import MCP_PREFIX, CommandExecution, DynamicToolCall, FileChange
from tandem_protocol.text import first_few, shorten
from tandem_protocol.turns import CheckRun, Evidence
from tandem_server.core.check_commands import (
    CheckCommand,
    checks_in,
    is_test,
    may_write,
    ran_no_tests,
    reported_failure,
)
from tandem_server.core.runner_files import (
    changes_only_versions,
    files_written_by,
    is_runner_program,
    is_runner_setting,
)
from tandem_server.ledger.turn_state import TurnState

Outcome = Literal["passed", "failed", "unknown"]

DOT = " · "
NAME_CHARS = 40
MAX_NAMED = 3
# The program was not found or could not start, so these say nothing about the code.
NOT_RUN = (126, 127)
# With these, pytest says that it was called wrongly or found no tests.
PYTEST_NOT_RUN = (4, 5)


def evidence_of(turn: TurnState) -> Evidence | None:
    """Returns the evidence for a turn that has ended, or None if it changed no file."""
    if turn.traits.is_command or turn.authority is None:
        return None
    files = _changed_files(turn)
    # Format 1 shows that commands changed files, and not which.
    unnamed = any(s.after and s.after.tree != s.before.tree for s in turn.spans)
    if not (files or unnamed):
        return None
    root = os.path.join(turn.authority.workspace, "")
    inside = {p.removeprefix(root): kind for p, kind in files.items() if p.startswith(root)}
    changed = [path for path, kind in inside.items() if kind == "update" and is_test(path)]
    removed = [path for path, kind in inside.items() if kind == "delete" and is_test(path)]
    runs = _latest_runs(turn)
    runners = _changed_runners(turn, root, inside, runs)
    named = {
        "changed what runs the tests": runners,
        "changed tests": [path for path in changed if path not in runners],
        "removed tests": removed,
    }
    test_changes = DOT.join(
        f"{what}: {first_few(paths, MAX_NAMED)}" for what, paths in named.items() if paths
    )

    outcomes = {(run.kind, run.outcome) for run in runs if run.current}
    status: Literal["passed", "failed", "untested"] = "untested"
    if any(outcome == "failed" for _, outcome in outcomes):
        status = "failed"
    elif ("test", "passed") in outcomes and ("test", "unknown") not in outcomes and not runners:
        status = "passed"
    count = turn.view.changed_files or len(files)
    heading = f"{count:,} file{'' if count == 1 else 's'} changed" if count else "files changed"
    verdict = _verdict(turn, runs)
    return Evidence(
        status=status,
        summary=DOT.join(filter(None, (heading, verdict, test_changes))),
        verdict=verdict,
        test_changes=test_changes,
        checks=runs,
        changed_tests=changed,
        removed_tests=removed,
        changed_runners=runners,
    )


def _changed_runners(
    turn: TurnState, root: str, files: dict[str, str], runs: list[CheckRun]
) -> list[str]:
    """Returns the turn's changes to the programs and settings by which its tests were run."""
    harmless = {path.removeprefix(root) for path in turn.only_versions}
    for change in (each for proposal in turn.view.proposals for each in proposal.changes or ()):
        if changes_only_versions(change.path, change.diff):
            harmless.add(change.path.removeprefix(root))
    checks = {run.name for run in runs if run.kind == "test"}
    found = [
        path
        for path, kind in files.items()
        if path not in harmless
        if (kind != "delete" and is_runner_program(path, checks))
        or any(is_runner_setting(path, name) for name in checks)
    ]
    # A program may also lie where no snapshot looks, as in /tmp or a virtualenv.
    written: list[str] = []
    for item in turn.view.items if checks else ():
        if isinstance(item, CommandExecution) and item.outcome not in ("refused", "failedToStart"):
            written += files_written_by(item.command)
        elif isinstance(item, FileChange) and item.status == "completed":
            written += (each.path for each in item.changes if each.kind.type != "delete")
    found += (path for path in written if is_runner_program(path, checks))
    return list(dict.fromkeys(os.path.normpath(path).removeprefix(root) for path in found))


def _changed_files(turn: TurnState) -> dict[str, str]:
    """Returns the kind of change by path."""
    if turn.view.changed_files:
        return {each.path: each.kind for each in turn.view.changes}
    # A turn that a crash ended, a task, or an older ledger's turn has only its edits to go by.
    edits = turn.edits or turn.proposed_edits
    before = {edit.path: edit.before for edit in reversed(edits)}
    found = {}
    for path, new in {edit.path: edit.after for edit in edits}.items():
        # A folder has no id.
        if (old := before[path]) != new and any(side and side.id for side in (old, new)):
            found[path] = "update" if old and new else "add" if new else "delete"
    return found


def _latest_runs(turn: TurnState) -> list[CheckRun]:
    """Returns each run that no later one has superseded."""
    found = [
        (index, item, checks)
        for index, item in enumerate(turn.view.items)
        if isinstance(item, CommandExecution) and item.outcome not in ("refused", "failedToStart")
        if (checks := _checks_of(turn, item))
    ]
    last_change = max(_changes(turn), default=-1) if found else -1
    kept: list[tuple[CheckCommand, str, CheckRun]] = []
    for index, item, checks in found:
        outcomes = [_outcome(turn, item, check) for check in checks]
        # One exit code cannot tell which of several checks failed.
        suspects = [c.name for c, each in zip(checks, outcomes, strict=True) if each == "failed"]
        for check, outcome in zip(checks, outcomes, strict=True):
            name = " or ".join(dict.fromkeys(suspects)) if outcome == "failed" else check.name
            current = index > last_change or (index == last_change and not check.precedes_writes)
            run = CheckRun(
                name=name, kind=check.kind, outcome=outcome, current=current, item_id=item.id
            )
            same = [each for each in kept if each[0].name == check.name]
            if outcome == "unknown" and any(
                old.scope == check.scope and earlier.current and earlier.outcome != "unknown"
                for old, _, earlier in same
            ):
                continue  # The same files have had a run whose result is known.
            for each in same:
                old, cwd, earlier = each
                covers = cwd == item.cwd and (not check.scope or check.scope == old.scope)
                if not earlier.current or (covers and outcome != "unknown") or _void(turn, earlier):
                    kept.remove(each)
            kept.append((check, item.cwd, run))
    return [run for _, _, run in kept]


def _checks_of(turn: TurnState, item: CommandExecution) -> tuple[CheckCommand, ...]:
    checks = checks_in(item.command)
    if _is_goal_check(turn, item) and not checks:
        return (CheckCommand(f"`{shorten(item.command, NAME_CHARS)}`", "test"),)
    return checks


def _is_goal_check(turn: TurnState, item: CommandExecution) -> bool:
    return turn.view.traits.works_on_goal and item.source == "userShell"


def _did_not_run(item: CommandExecution, name: str) -> bool:
    return item.exit_code in NOT_RUN or (name == "pytest" and item.exit_code in PYTEST_NOT_RUN)


def _void(turn: TurnState, run: CheckRun) -> bool:
    item = turn.item(run.item_id)
    return isinstance(item, CommandExecution) and _did_not_run(item, run.name)


def _is_piped(turn: TurnState, run: CheckRun) -> bool:
    item = turn.item(run.item_id)
    checks = checks_in(item.command) if isinstance(item, CommandExecution) else ()
    return any(check.piped and check.name == run.name for check in checks)


def _outcome(turn: TurnState, item: CommandExecution, check: CheckCommand) -> Outcome:
    code = item.exit_code
    if code is None or not check.visible or _did_not_run(item, check.name):
        return "unknown"
    if item.stopped and not _is_goal_check(turn, item):  # That one is stopped for taking too long.
        return "unknown"
    # What a task's command writes is thrown away, so the check may have seen other files.
    if turn.is_task and check.follows_writes:
        return "unknown"
    if code == 0:
        # Between `git stash` and `git stash pop`, it has checked files that are gone again.
        if check.follows_writes and check.precedes_writes:
            return "unknown"
        if check.kind == "test" and ran_no_tests(item.aggregated_output or ""):
            return "unknown"
        # A goal's check does not count if the model changed what it runs.
        overruled = _is_goal_check(turn, item) and turn.verdict and not turn.verdict.met
        return "unknown" if overruled else "passed"
    doubtful = check.shares_failure and not reported_failure(item.aggregated_output or "")
    return "unknown" if doubtful else "failed"


def _changes(turn: TurnState) -> Iterator[float]:
    """Yields the places at which files changed, or may have.

    A whole number is an item during which that happened. A half is just after an item.
    """
    items = turn.view.items
    # An edit of a scratch file is not on record, and does not count.
    edited = {edit.path for edit in turn.edits} | {each.path for each in turn.view.changes}
    for index, item in enumerate(items):
        made = item.changes if isinstance(item, FileChange) and item.status == "completed" else ()
        if any(turn.is_task or change.path in edited for change in made):
            yield index
    spans = turn.changed_spans
    if spans is None:
        spans = [index for index, span in enumerate(turn.spans) if span.before != span.after]
    for opened, closed in (turn.span_items[each] for each in spans if each < len(turn.span_items)):
        last = (len(items) if closed is None else closed) - 1
        ran = False
        for index in range(last, -1, -1):
            item = items[index]
            if isinstance(item, DynamicToolCall) and index >= opened - 1:
                if item.tool.startswith(MCP_PREFIX):
                    yield index
            elif isinstance(item, CommandExecution) and item.outcome != "refused":
                end = min(turn.ended_at.get(item.id, len(items)) - 1, last)
                if end < opened - 1:
                    continue
                ran = True
                if may_write(item.command) and not _is_goal_check(turn, item):
                    yield end if end == index else end + 0.5
                    if end == last:
                        break
        if not ran:  # A hook or a formatter changed them.
            yield last + 0.5


def _verdict(turn: TurnState, runs: list[CheckRun]) -> str:
    def names(outcome: str, current: bool = True) -> str:
        chosen = (run.name for run in runs if (run.outcome, run.current) == (outcome, current))
        return first_few(list(dict.fromkeys(chosen)), MAX_NAMED)

    known = [f"{names(each)} {each}" for each in ("failed", "passed") if names(each)]
    phrases = [f"{', '.join(known)} after the last edit"] if known else []
    if unknown := names("unknown"):
        piped = all(_is_piped(turn, r) for r in runs if r.current and r.outcome == "unknown")
        phrases.append(f"result of {unknown} unknown{' (a pipe hid its exit code)' * piped}")
    if not any(run.current and run.kind == "test" for run in runs):
        earlier = [run for run in runs if run.kind == "test"][-1:]
        before = [f" ({r.name} {r.outcome} before it)" for r in earlier if r.outcome != "unknown"]
        phrases.append("not tested since the last edit" + "".join(before))
    return DOT.join(phrases)
