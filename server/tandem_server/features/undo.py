"""Takes a turn back or puts it back (its files, its conversation or both), and shows diffs."""

import asyncio
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict

from tandem_protocol.diffs import file_sections
from tandem_protocol.events import ThreadReverted
from tandem_protocol.items import CommandExecution
from tandem_protocol.kinds import KINDS
from tandem_protocol.methods import turns as m
from tandem_protocol.methods.codex import Rewound, ThreadRevert
from tandem_protocol.methods.turns import Revert, Reverted
from tandem_protocol.text import shorten
from tandem_protocol.turns import Undone
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.spans import added_folders
from tandem_server.agent.turn import Turn
from tandem_server.core.checkpoints import TurnFiles
from tandem_server.core.command_kinds import git_writes
from tandem_server.core.errors import FileError, NotFound, StorageError, TandemError
from tandem_server.core.shell import commands_in
from tandem_server.ledger import records as r
from tandem_server.ledger.history import remembered_turns
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_state import TurnState
from tandem_server.ledger.turn_table import Outline
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.router import on_thread
from tandem_server.threads import views
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.feed import Subscriber
from tandem_server.threads.live import LiveThread
from tandem_server.workspace.checkpoints.tracker import as_found
from tandem_server.workspace.uncommitted import section_token, uncommitted_diff, work_tree

SUMMARISED = "A later summary still covers this turn. The model is told that it was taken back."
GIT_STAYS = (
    "The turn ran {}. Any commit, push, staging or change of branch stays. "
    "Files are restored on the branch that you are on now."
)
TAKEN_BACK = (
    "The person took back these turns after they were summarised. Disregard what they asked for, "
    "and all that the summary says of them:"
)
OTHER_FOLDERS = "No snapshot was taken of {}, so anything that commands changed there stays."
GIT_UNSEEN = (
    "The person undid turns that you no longer see, which ran {}. Any commit, push, staging or "
    "change of branch stayed: check `git status` and `git log` before you use git."
)
MAX_NAMED = 20
QUOTED_CHARS = 200


async def undo(caller: Caller, request: m.TurnUndo, thread: LiveThread) -> m.Reverted:
    return await undo_turn(thread, caller, request, redo=False)


async def redo(caller: Caller, request: m.TurnRedo, thread: LiveThread) -> m.Reverted:
    return await undo_turn(thread, caller, request, redo=True)


async def diff(caller: Caller, request: m.DiffRead, thread: LiveThread) -> m.Diff:
    workspace = (await thread.setup_for(caller)).workspace
    if request.turn_id is None:
        text = await uncommitted_diff(thread.state.cwd, workspace.boundaries)
        top = await work_tree(thread.state.cwd)
        versions = await asyncio.to_thread(
            list, (section_token(top, s) for s in file_sections(text))
        )
        return m.Diff(diff=workspace.secrets.mask(text), versions=versions)
    if (turn := thread.state.turns.get(request.turn_id)) is None:
        raise NotFound(f"The thread has no turn {request.turn_id}.")
    for root in {each.root for span in turn.spans for each in span.before.added or ()}:
        await asyncio.to_thread(workspace.secrets.survey_folder, root)
    text = await thread.services.checkpoints.diff(await files_of(thread, caller, turn))
    return m.Diff(diff=workspace.secrets.mask(text))


async def revert_thread(caller: Caller, request: ThreadRevert, thread: LiveThread) -> Rewound:
    history = thread.state.history
    if (first := thread.state.turns.get(request.before_turn_id)) is None or first.position is None:
        raise NotFound(f"The thread has no finished turn {request.before_turn_id}.")
    kept = history.outlines(stop=first.position)
    for turn in reversed(history.outlines(len(kept))):
        with suppress(NotFound):  # It is undone already, never started, or is a task.
            undo = Revert(thread_id=thread.id, turn_id=turn.id, files=False)
            await undo_turn(thread, caller, undo, redo=False)
    caller.notify(ThreadReverted(thread_id=thread.id))  # Codex's TUI exits if this does not come.
    while kept and (undone := kept[-1].undone) and undone.conversation:
        kept.pop()
    items = sum(turn.item_count for turn in kept)
    return Rewound(
        thread=views.describe(thread, caller.principal),
        turns_backwards_cursor=str(len(kept) - 1) if kept else None,
        items_backwards_cursor=str(items - 1) if items else None,
    )


async def undo_turn(
    thread: LiveThread, caller: Subscriber, request: Revert, *, redo: bool
) -> Reverted:
    async with thread.admission:
        state = thread.state
        if not all(job.state.is_task for job in thread.queue.jobs):
            raise TandemError("A turn is running. Let it finish or interrupt it, then try again.")
        turn = _chosen(state, request, redo)
        now, wanted = turn.view.undone or Undone(), _wanted(turn, request, redo)
        result = Reverted(
            turn_id=turn.id,
            applied=not request.dry_run,
            edited=[],
            others=[],
            conflicts=[],
            uncovered=[],
            unrestored=[],
        )
        names = [] if redo else await asyncio.to_thread(_git_commands, turn)
        if wanted.files != now.files:
            try:
                outcome = await thread.services.checkpoints.revert(
                    await files_of(thread, caller, turn),
                    redo=redo,
                    others=request.others,
                    keep=request.keep,
                    skip_conflicts=request.skip_conflicts,
                    dry_run=request.dry_run,
                )
            except FileError as error:  # The undo failed. There was nothing wrong with the request.
                raise StorageError(str(error)) from error
            result = Reverted(turn_id=turn.id, **asdict(outcome))
            if missed := await _folders_missed(thread, caller, turn):
                result.uncovered.append(OTHER_FOLDERS.format(", ".join(missed)))
                result.unrestored += missed
            if names:
                result.uncovered.append(GIT_STAYS.format(", ".join(names)))
        later = state.history.outlines((turn.position or 0) + 1)
        leaves = wanted.conversation > now.conversation
        summaries = [t for t in later if leaves and t.restarts_history and not t.is_task]
        if any(each.remembered for each in summaries):
            result.uncovered.append(SUMMARISED)
        if result.applied:
            thread.ledger.note(
                r.Undone(
                    turn=turn.id,
                    summarised=bool(summaries) or None,
                    git_commands=names if names and leaves else None,
                    **vars(wanted),
                )
            )
            if not redo:
                _reopen_goal(thread, turn)
            await thread.ledger.sync()
        return result


async def _folders_missed(thread: LiveThread, caller: Subscriber, turn: TurnState) -> list[str]:
    """Returns the folders that a turn's commands could write, and that no snapshot covers."""
    if not (turn.authority and turn.authority.writable_roots and turn.spans):
        return []
    setup = await thread.setup_for(caller)
    boundaries, covered = setup.workspace.boundaries, turn.spans[-1].before.added or ()
    folders = await asyncio.to_thread(added_folders, turn.authority, boundaries, setup.env)
    return [each for each in folders if not any(Path(each).is_relative_to(c.root) for c in covered)]


def _reopen_goal(thread: LiveThread, undone: TurnState) -> None:
    """Pauses a goal that was met with the help of this turn. Resuming it checks it again."""
    goal = thread.state.goal
    if not (goal and goal.status == "complete" and undone.traits.works_on_goal):
        return
    if (undone.view.started_at or 0) >= goal.created_at:
        paused = {"status": "paused", "outcome": "interrupted", "reason": "A turn was undone."}
        thread.ledger.note(r.GoalChanged(goal=goal.model_copy(update=paused)))


async def files_of(thread: LiveThread, caller: Subscriber, turn: TurnState) -> TurnFiles:
    """Returns a turn's files, after finding out what it had done if a kill cut it short."""
    if turn.view.status == "inProgress":
        return turn.files
    await thread.runner.settle_files()
    if turn.pending_edits:
        edits = await asyncio.to_thread(as_found, turn.pending_edits)
        thread.ledger.note(r.FilesEdited(turn=turn.id, edits=edits))
    files = turn.files
    parts = (part for span in files.spans if span.after is None for part in span.by_folder())
    for root in {part.before.root for part in parts if part.before.history}:
        boundaries = (await thread.setup_for(caller)).workspace.boundaries
        await thread.services.checkpoints.recover(thread.id, root, boundaries)
    return files


def _git_commands(turn: TurnState) -> list[str]:
    """Names the git commands of a turn whose effects undo does not take back."""
    lines = (
        item.command
        for item in turn.view.items
        if isinstance(item, CommandExecution) and item.outcome not in ("refused", "failedToStart")
    )
    names = (name for line in lines if "git" in line for name in git_writes(commands_in(line)))
    return [f"`git {name}`" for name in dict.fromkeys(names)]


def _wanted(turn: Outline, request: Revert, redo: bool) -> Undone:
    now = turn.undone or Undone()
    return Undone(
        files=not redo if request.files else now.files,
        conversation=not redo if request.conversation else now.conversation,
    )


def _chosen(state: ThreadState, request: Revert, redo: bool) -> TurnState:
    """Returns the turn to revert: by default the newest for an undo, and the one undone last for a
    redo.
    """
    verb = "redo" if redo else "undo"
    turns = [
        turn
        for turn in state.history.outlines()
        if turn.started
        and not turn.is_task
        and (turn.id == request.turn_id if request.turn_id else KINDS[turn.kind].undone_by_default)
        and _wanted(turn, request, redo) != (turn.undone or Undone())
    ]
    if not turns:
        where = f"turn {request.turn_id}" if request.turn_id else "this thread"
        raise NotFound(f"There is nothing to {verb} in {where}.")
    return state.turns[(max(turns, key=lambda turn: turn.seq) if redo else turns[-1]).id]


class TakenBack(TurnPart):
    """Tells the model of undone turns that its summary covers, or whose work in git stays."""

    def __init__(self, state: ThreadState) -> None:
        summary = next((each for each in remembered_turns(state) if each.restarts_history), None)
        start = (summary and summary.position) or 0
        undone = sorted({state.turns[each].position or 0 for each in state.summarised_undos})
        covered = [state.history[position] for position in undone if position < start]
        lines = [_describe(each) for each in covered[:MAX_NAMED]]
        if len(covered) > MAX_NAMED:
            lines.append(f"- {len(covered) - MAX_NAMED:,} later turns.")
        lines = [TAKEN_BACK, *lines] if lines else []
        if names := dict.fromkeys(name for each in state.git_undos.values() for name in each):
            lines.append(GIT_UNSEEN.format(", ".join(names)))
        self._text = "\n".join(lines)

    def context(self) -> dict[str, str]:
        return {"undone": self._text}


def _describe(turn: TurnState) -> str:
    name = f"A {turn.kind} turn"
    if turn.sender_messages:
        name = f'The turn that began "{shorten(turn.sender_messages[0].text, QUOTED_CHARS)}"'
    if not turn.view.changed_files:
        return f"- {name}."
    fate = "were undone too" if turn.undone and turn.undone.files else "were kept"
    return f"- {name}. Its changes to files {fate}."


class UndoFeature(Feature):
    """Answers the methods for undo, redo and diffs. The core takes the snapshots."""

    def handlers(self) -> list[Handler]:
        return [
            on_thread(m.TurnUndo, undo),
            on_thread(m.TurnRedo, redo),
            on_thread(m.DiffRead, diff),
            on_thread(ThreadRevert, revert_thread),
        ]

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        state = thread.state
        return TakenBack(state) if state.summarised_undos or state.git_undos else None
