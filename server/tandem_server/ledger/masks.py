"""Masks the known secret values in a record, before it is written or anyone is shown it.

The ledger is the source of every request, event and trace, so this is where secrets stop. Only
prose is masked. Ids, paths, commands and settings must keep working, and a model's own reply must
go back to it unchanged.
"""

from collections.abc import Callable
from typing import Any

import orjson
from pydantic import BaseModel

from tandem_protocol.items import CommandExecution
from tandem_server.core.conversation import Exchange, ToolCall
from tandem_server.ledger import records as r
from tandem_server.ledger.history import context_of
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_state import TurnState

TEXT_FIELDS = frozenset(
    """aggregated_output description diff explanation focus instructions log message note
    objective output policy reason subject summary text""".split()  # noqa: SIM905
)
# These hold no outside text, and some come at every step.
_UNMASKED = (r.ModelRequested, r.ModelReplied, r.TurnStarted, r.SnapshotTaken, r.FilesEdited)


def mask_record(state: ThreadState, record: r.Record) -> bool:
    """Masks the secrets in a record.

    It changes the record itself, but none of the objects that the record refers to. Returns False
    if the record is context that, once masked, is the same as what the model already has.
    """
    if isinstance(record, _UNMASKED):
        return True
    secrets = state.secrets
    match record:
        case r.CallDecided(item=CommandExecution(command=command, cwd=cwd)):
            secrets.refresh(command, cwd)
        case r.CallFinished():
            secrets.refresh(record.result.text)
        case r.ProcessEnded():
            secrets.refresh(record.output or "")
        case r.Injected() | r.HooksRan() | r.Warned() | r.TurnEnded():
            secrets.refresh()
    if not secrets:
        return True
    turn = state.turns.get(record.turn) if isinstance(record, r.InTurn) else None
    # A steer may come from another agent, who can read less than the turn can.
    reader = turn.authority if turn and not isinstance(record, r.Steered) else None
    # Whoever approves a call must see all that the model wrote in it.
    asks = isinstance(record, r.ApprovalRequested | r.Proposed | r.EditsStaged)
    written = written_by_model(turn) if turn and asks else ""
    if turn and isinstance(record, r.Proposed | r.EditsStaged) and record.edits:
        # Its diffs sum up the whole turn.
        parts = (part for each in turn.archive if isinstance(each, Exchange) for part in each.parts)
        written += "".join(f"\n{_written_in(p)}" for p in parts if isinstance(p, ToolCall))
    changes = _changes(record, lambda text: secrets.mask_output(text, reader, written))
    for name, value in changes.items():
        setattr(record, name, value)
    if changes and turn and isinstance(record, r.Injected) and record.key:
        standing = context_of(state, turn).get(record.key)
        return standing is None or standing.text != record.text
    return True


def masked(value: Any, mask: Callable[[str], str], is_text: bool = False) -> Any:
    """Returns a copy of a model or list with its prose masked, or the same object if unchanged."""
    if isinstance(value, str):
        return mask(value) if is_text else value
    if isinstance(value, BaseModel):
        changes = _changes(value, mask)
        return value.model_copy(update=changes) if changes else value
    if isinstance(value, list | tuple):
        each = [masked(item, mask, is_text) for item in value]
        return value if all(a is b for a, b in zip(each, value, strict=True)) else type(value)(each)
    return value


def _changes(model: BaseModel, mask: Callable[[str], str]) -> dict[str, Any]:
    return {
        name: new
        for name, old in vars(model).items()
        if old and (new := masked(old, mask, name in TEXT_FIELDS)) is not old
    }


def written_by_model(turn: TurnState) -> str:
    """Returns the text of the calls in the turn's current step."""
    return "\n".join(map(_written_in, turn.step.calls.values())) if turn.step else ""


def _written_in(call: ToolCall) -> str:
    try:
        return "\n".join(map(str, orjson.loads(call.arguments).values()))
    except (ValueError, AttributeError):
        return call.arguments
