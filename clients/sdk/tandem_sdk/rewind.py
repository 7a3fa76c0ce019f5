"""Takes a thread back to just before one of its turns, by undoing that turn and all later ones."""

from collections.abc import Sequence
from typing import Any

from tandem_protocol.methods.turns import Reverted, TurnUndo
from tandem_protocol.turns import Turn, Undone
from tandem_sdk.client import LiveThread
from tandem_sdk.errors import SdkError


def undoable(turn: Turn, *, files: bool = True, conversation: bool = True) -> bool:
    """Returns True if the turn ran, is no agent's task, and still has one of these halves."""
    undone, is_task = turn.undone or Undone(), turn.sender and turn.sender.role == "agent"
    left = (files and not undone.files) or (conversation and not undone.conversation)
    return left and turn.started_at is not None and not is_task


async def rewind(thread: LiveThread, turn_id: str, **options: Any) -> Reverted:
    """Undoes the turns from the newest back to `turn_id`, and returns their results as one.

    `options` are fields of `TurnUndo`. It stops at the first turn that is not applied.
    """
    history = thread.transcript.history
    ids = [turn.id for turn in history]
    if turn_id not in ids:
        raise SdkError(f"Turn {turn_id} is not among the loaded turns of this thread.")
    halves = {name: options.get(name, True) for name in ("files", "conversation")}
    results: list[Reverted] = []
    for turn in reversed(history[ids.index(turn_id) :]):
        if not undoable(turn, **halves):
            continue
        result = await thread.client.call(TurnUndo(thread_id=thread.id, turn_id=turn.id, **options))
        if options.get("dry_run"):
            # A later turn's change is no conflict, since that turn would be undone first.
            later = {*_joined(results, "edited"), *_joined(results, "others")}
            result.conflicts = [path for path in result.conflicts if path not in later]
        results.append(result)
        if not (result.applied or options.get("dry_run")):
            break
    lists = ("edited", "others", "conflicts", "uncovered", "unrestored", "created", "deleted")
    joined = {name: _joined(results, name) for name in lists}
    return Reverted(turn_id=turn_id, applied=all(each.applied for each in results), **joined)


def _joined(results: Sequence[Reverted], field: str) -> list[str]:
    return list(dict.fromkeys(value for each in results for value in getattr(each, field)))
