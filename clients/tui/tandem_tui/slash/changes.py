"""Commands about changes to the project: plan, see, review and take them back."""

import asyncio
from functools import partial
from typing import Any, Literal

from tandem_protocol.items import UserMessage
from tandem_protocol.methods.turns import (
    DiffRead,
    Reverted,
    ReviewStart,
    ReviewTarget,
    TurnRedo,
    TurnUndo,
)
from tandem_protocol.text import shorten
from tandem_protocol.turns import Turn
from tandem_sdk import SdkError
from tandem_sdk.display import counted
from tandem_sdk.rewind import rewind, undoable
from tandem_tui.branch import other_branches
from tandem_tui.dialogs import enter_text, pick, pick_turn
from tandem_tui.diff_review import DiffReview
from tandem_tui.session import OutgoingMessage, Session
from tandem_tui.slash import Command
from tandem_tui.text.lines import DIM, WARN, Line, StaticBlock
from tandem_tui.text.phrases import ago, file_names, turn_preview, typed_text
from tandem_tui.widgets.controls import Entry

INIT = (
    "Write an AGENTS.md at this project's root, for a coding agent that is new here. Look through "
    "the project first. Give the exact commands that build, test and lint it, its layout, and the "
    "conventions that the code does not make obvious. Keep it under a page, and state only what "
    "you have checked. If there is one already, improve it and keep what is still true."
)

PROMPT_CHARS = 50


def _starting_points(session: Session) -> list[Turn]:
    """Returns the person's prompts, and the first turn of each stretch of work on a goal."""
    turns = [turn for turn in session.transcript.history if undoable(turn, files=False)]
    return [
        turn
        for before, turn in zip([None, *turns], turns, strict=False)
        if session.is_mine(turn.sender)
        if turn.traits.is_prompt or (turn.traits.works_on_goal and not _continues(before, turn))
    ]


def _continues(before: Turn | None, turn: Turn) -> bool:
    has_objective = any(isinstance(item, UserMessage) for item in turn.items)
    return bool(before and before.traits.works_on_goal) and not has_objective


async def go_back(session: Session, _: str) -> None:
    if session.transcript.running or session.my_queue:
        raise SdkError(f"A turn is running. {session.keys.label('interrupt')} stops it first.")
    await session.load_older(everything=True)
    prompts = [
        Entry(turn, turn_preview(turn), ago(turn.started_at or 0))
        for turn in reversed(_starting_points(session))
    ]
    if not prompts:
        raise SdkError("There is no prompt of yours to go back to.")
    if not (turn := await pick(session, "Go back to just before…", prompts)):
        return
    preview = await rewind(session.thread, turn.id, dry_run=True, others="revert")
    if (options := await _choose_extent(session, turn, preview)) is None:
        return
    result = await rewind(session.thread, turn.id, skip_conflicts=True, **options)
    if options.get("conversation", True) and (prompt := typed_text(turn)):
        session.ui.give_back(prompt)
    _report_rewind(session, turn, options, result)


def _quoted(turn: Turn) -> str:
    return f"“{shorten(turn_preview(turn), PROMPT_CHARS)}”"


async def _choose_extent(session: Session, turn: Turn, preview: Reverted) -> dict[str, Any] | None:
    """Shows the files that would change, and returns the options that the person picks."""
    groups = {
        "Edited": preview.edited,
        "Changed while commands ran": preview.others,
        "Changed since, so left as they are": preview.conflicts,
        "Cannot be restored": preview.unrestored,
    }
    intro = [
        Line((f"{title}: ", DIM), file_names(paths, session.cwd))
        for title, paths in groups.items()
        if paths
    ]
    if not intro:
        return {"others": "keep"}
    intro += (Line((sentence, WARN)) for sentence in preview.uncovered)
    entries: list[Entry[dict[str, Any]]] = [Entry({"others": "revert"}, "Files and conversation")]
    if preview.others:
        entries.append(Entry({"others": "keep"}, "The same, but keep what commands changed"))
    entries.append(Entry({"files": False}, "Only the conversation"))
    entries.append(Entry({"conversation": False, "others": "revert"}, "Only the files"))
    return await pick(session, f"Take back to before {_quoted(turn)}", entries, intro)


def _report_rewind(session: Session, turn: Turn, options: dict[str, Any], result: Reverted) -> None:
    changed = result.edited + (result.others if options.get("others") == "revert" else [])
    restored = [path for path in dict.fromkeys(changed) if path not in result.conflicts]
    missed = result.conflicts + result.unrestored
    rows = [f"Went back to before {_quoted(turn)}{', in part' if missed else ''}."]
    if restored:
        names = file_names(restored, session.cwd)
        rows.append(f"Restored {counted(len(restored), 'file')}: {names}.")
    if missed:
        rows.append(f"Not restored: {file_names(missed, session.cwd)}.")
    rows += result.uncovered
    rows.append("/redo brings the turns back, one at a time.")
    session.ui.note("\n".join(rows), "warning" if missed else "info")


async def revert(kind: type[TurnUndo | TurnRedo], session: Session, half: str) -> None:
    verb = "Undo" if kind is TurnUndo else "Redo"
    if half not in ("", "files", "chat"):
        raise SdkError(f"/{verb.lower()} takes `files`, `chat` or nothing, which means both.")
    request = kind(thread_id=session.thread.id, files=half != "chat", conversation=half != "files")
    result = await session.client.call(request)
    if not result.applied:
        request.turn_id = result.turn_id
        if result.conflicts:
            title = f"{verb}: these files have changed since, and will not be overwritten"
            entries = [Entry(False, "Cancel"), Entry(True, f"{verb} the rest")]
            if not await pick(
                session, title, entries, [Line(file_names(result.conflicts, session.cwd))]
            ):
                return
            request.skip_conflicts = True
        result.others = [path for path in result.others if path not in result.conflicts]
        if not result.others:
            request.others = "keep"  # Nobody has seen any file that joins them meanwhile.
        else:
            if not (others := await _ask_about_others(session, verb, result)):
                return
            if others == "choose":
                if (keep := await _choose_files(session, verb, result)) is None:
                    return
                request.others, request.keep = "revert", keep
            else:
                request.others = others
        result = await session.client.call(request)
    if not result.applied:
        raise SdkError(
            f"Files changed meanwhile, so nothing was done. /{verb.lower()} tries again."
        )
    session.ui.note(_undo_report(session, verb, request, result))
    session.ui.add_block(
        StaticBlock([Line((text, DIM), gutter=["  "]) for text in result.uncovered], gap=False)
    )


async def _ask_about_others(
    session: Session, verb: str, result: Reverted
) -> Literal["keep", "revert", "choose"] | None:
    """Enter includes the files only if all are missing now, since nothing can then be lost.

    It leaves them only if the turn edited no others, which may not work without them.
    """
    created, deleted = set(result.created), set(result.deleted)
    groups: dict[str, list[str]] = {}
    for path in result.others:
        fate = "bring back" if path in created else "delete" if path in deleted else "rewrite"
        groups.setdefault(fate, []).append(path)
    intro = [
        Line((f"{verb} would {fate}: ", DIM), file_names(paths, session.cwd))
        for fate, paths in groups.items()
    ]
    intro.append(Line(("Those commands changed them, unless someone saved just then.", DIM)))
    intro += (Line((sentence, WARN)) for sentence in result.uncovered)
    entries: list[Entry[Literal["keep", "revert", "choose"]]] = [
        Entry("keep", "Leave them as they are"),
        Entry("revert", f"{verb} these too"),
    ]
    if created.issuperset(result.others):
        entries.reverse()
    if result.edited or len(result.others) > 1:
        is_first = result.edited and not created.issuperset(result.others)
        entries.insert(0 if is_first else 2, Entry("choose", "Choose file by file"))
    title = f"{verb}: these files changed while the turn's commands ran"
    return await pick(session, title, entries, intro)


async def _choose_files(session: Session, verb: str, result: Reverted) -> list[str] | None:
    """Lets the person untick files, and returns those. It returns None if they give up."""
    paths, kept = result.others, set[str]()
    title, current = f"{verb}: enter unticks a file, which then stays as it is", paths[:1]
    while True:
        entries = [Entry[list[str]]([], f"{verb} the edits and the ticked files")]
        entries += (
            Entry([path], f"[{' ' if path in kept else 'x'}] {file_names([path], session.cwd)}")
            for path in paths
        )
        if (chosen := await pick(session, title, entries, current=current)) is None:
            return None
        if not chosen:
            return sorted(kept)
        kept, current = kept ^ set(chosen), chosen


def _undo_report(
    session: Session, verb: str, request: TurnUndo | TurnRedo, result: Reverted
) -> str:
    cwd, turn = session.cwd, session.transcript.turns.get(result.turn_id)
    changed = result.edited + (result.others if request.others == "revert" else [])
    staying = {*result.conflicts, *request.keep}
    restored = [path for path in changed if path not in staying]
    left = [
        path for path in dict.fromkeys(result.others + result.conflicts) if path not in restored
    ]
    what = f"“{shorten(turn_preview(turn), 60)}”" if turn else "an earlier turn"
    in_part = " in part" if result.unrestored or left else ""
    rows = [f"{'Undid' if verb == 'Undo' else 'Redid'} {what}{in_part}"]
    gone = set(result.deleted)
    for word, deletes in (("Restored", False), ("Deleted", True)):
        if paths := [path for path in restored if (path in gone) == deletes]:
            rows.append(f"{word} {file_names(paths, cwd)}.")
    if not restored:
        rows.append("No file was changed.")
    if result.unrestored:
        rows.append(f"Could not restore {file_names(result.unrestored, cwd)}.")
    if left:
        rows.append(f"Left as they are: {file_names(left, cwd)}.")
    if verb == "Undo" and set(left) - set(result.conflicts):
        rows.append("To include those, /redo and /undo again.")
    if not request.conversation:
        rows.append("The conversation is as it was.")
    return "\n".join(rows)


async def diff(session: Session, which: str) -> None:
    title, turn_id = "Uncommitted changes", None
    if which == "turn":
        turns = reversed(session.transcript.history)
        if not (turn := await pick_turn(session, "The changes of which turn?", turns)):
            return
        title, turn_id = "The turn's changes", turn.id
    elif which:
        raise SdkError("/diff takes `turn` or nothing, which shows the uncommitted changes.")
    found = await session.client.call(DiffRead(thread_id=session.thread.id, turn_id=turn_id))
    if found.diff:
        await DiffReview(title, found).review(session)
    else:
        session.ui.note(f"{title}: none.")


async def review(session: Session, instructions: str) -> None:
    target = ReviewTarget(type="custom", instructions=instructions)
    if not instructions:
        entries = [
            Entry(ReviewTarget(type="uncommittedChanges"), "Uncommitted changes"),
            Entry(ReviewTarget(type="baseBranch"), "This branch, against another…"),
            Entry(ReviewTarget(type="commit"), "A commit…"),
        ]
        if not (picked := await pick(session, "Review, read-only", entries)):
            return
        target = picked
        if target.type == "baseBranch":
            target.branch = await _pick_base(session)
        elif target.type == "commit":
            sha = await enter_text(session, "The commit", "HEAD")
            target.sha = "HEAD" if sha == "" else sha
        if target.type != "uncommittedChanges" and target.branch is None and target.sha is None:
            return
    await session.client.call(ReviewStart(thread_id=session.thread.id, target=target))


async def _pick_base(session: Session) -> str | None:
    """Returns the base of a review. The daemon takes "" for the main branch."""
    names = await asyncio.to_thread(other_branches, session.cwd)
    entries = [Entry([""], "The main branch"), *(Entry([name], name) for name in names)]
    entries.append(Entry([], "A tag or commit…"))
    picked = await pick(session, "The base branch", entries)
    if picked == []:
        return await enter_text(session, "The tag or commit") or None
    return picked[0] if picked else None


async def plan(session: Session, request: str) -> None:
    session.set_plan_mode(bool(request) or not session.plan_mode)
    if request:
        session.ui.send(OutgoingMessage(request, f" {request}"))


async def init(session: Session, _: str) -> None:
    session.ui.send(OutgoingMessage(INIT, INIT))


COMMANDS = [
    Command("/plan [REQUEST]", "Plan mode: investigate read-only, then ask to go ahead", plan),
    Command("/diff [turn]", "Show the uncommitted changes, or one turn's", diff),
    Command("/review [FOCUS]", "Have changes reviewed, read-only", review),
    Command("/undo [files|chat]", "Take back the last turn", partial(revert, TurnUndo)),
    Command("/redo [files|chat]", "Bring back an undone turn", partial(revert, TurnRedo)),
    Command("/init", "Have an AGENTS.md written for this project", init),
    Command("/rewind", "Take files and conversation back to an earlier prompt", go_back),
]
