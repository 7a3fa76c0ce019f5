"""Commands about changes to the project: plan, see, review and take them back."""

from functools import partial
from typing import Literal

from tandem_protocol.methods.turns import (
    DiffRead,
    Reverted,
    ReviewStart,
    ReviewTarget,
    TurnRedo,
    TurnUndo,
)
from tandem_protocol.text import shorten
from tandem_sdk import SdkError
from tandem_tui.dialogs import enter_text, pick, pick_turn
from tandem_tui.diff_review import DiffReview
from tandem_tui.session import OutgoingMessage, Session
from tandem_tui.slash import Command
from tandem_tui.text.lines import DIM, Line, StaticBlock
from tandem_tui.text.phrases import file_names, turn_preview
from tandem_tui.widgets.controls import Entry

OTHERS: list[Entry[Literal["keep", "revert"]]] = [
    Entry("keep", "Leave them as they are"),
    Entry("revert", "Restore them too"),
]
INIT = (
    "Write an AGENTS.md at this project's root, for a coding agent that is new here. Look through "
    "the project first. Give the exact commands that build, test and lint it, its layout, and the "
    "conventions that the code does not make obvious. Keep it under a page, and state only what "
    "you have checked. If there is one already, improve it and keep what is still true."
)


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
        if result.others:
            title = f"{verb}: these files changed while the turn's commands ran"
            why = Line(("By those commands, unless someone saved a file just then.", DIM))
            intro = [Line(file_names(result.others, session.cwd)), why]
            if not (others := await pick(session, title, OTHERS, intro)):
                return
            request.others = others
        result = await session.client.call(request)
    if not result.applied:
        raise SdkError(
            f"Files changed meanwhile, so nothing was done. /{verb.lower()} tries again."
        )
    session.ui.note(_report(session, verb, request, result))
    session.ui.add_block(
        StaticBlock([Line((text, DIM), gutter=["  "]) for text in result.uncovered], gap=False)
    )


def _report(session: Session, verb: str, request: TurnUndo | TurnRedo, result: Reverted) -> str:
    cwd, turn = session.cwd, session.transcript.turns.get(result.turn_id)
    changed = result.edited + (result.others if request.others == "revert" else [])
    restored = [path for path in changed if path not in result.conflicts]
    left = [
        path for path in dict.fromkeys(result.others + result.conflicts) if path not in restored
    ]
    what = f"“{shorten(turn_preview(turn), 60)}”" if turn else "an earlier turn"
    rows = [
        f"{'Undid' if verb == 'Undo' else 'Redid'} {what}{' in part' if result.unrestored else ''}"
    ]
    rows.append(f"Restored {file_names(restored, cwd)}." if restored else "No file was changed.")
    if result.unrestored:
        rows.append(f"Could not restore {file_names(result.unrestored, cwd)}.")
    if left:
        rows.append(f"Left as they are: {file_names(left, cwd)}.")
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
            target.branch = await enter_text(session, "The base branch")
        elif target.type == "commit":
            target.sha = await enter_text(session, "The commit")
        if target.type != "uncommittedChanges" and not (target.branch or target.sha):
            return
    await session.client.call(ReviewStart(thread_id=session.thread.id, target=target))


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
]
