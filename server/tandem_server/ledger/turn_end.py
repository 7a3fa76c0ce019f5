"""Records the end of a turn, and closes what it left open, whether it ended or crashed."""

from pathlib import Path

from tandem_protocol.items import APPLY_PROPOSAL_TOOL
from tandem_protocol.turns import Proposal, TurnError
from tandem_server.core.conversation import ToolCall, ToolResult
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import Ledger
from tandem_server.ledger.turn_state import TurnState

NOT_RUN = "The turn ended before this call ran."
UNDER_WAY = "The turn ended while this call was under way. It may have done some or all of its work"
CUT_SHORT = f"{UNDER_WAY}, and was not run again. Check before you repeat it."
INTERRUPTED = "That turn was interrupted. Do not go back to it unless asked."
CRASHED = "The daemon stopped during that turn, and all commands ended with it."


def close_turn(
    ledger: Ledger,
    turn: TurnState,
    status: r.Ending,
    error: TurnError | None = None,
    *,
    crashed: bool = False,
) -> None:
    """Gives each open approval and call a result, and then records `TurnEnded`."""
    withdraw_approval(ledger, turn)
    if crashed and turn.awaits_screening:
        ledger.note(r.Withheld(turn=turn.id))
    for item_id, begun in _unfinished_calls(turn).items():
        ledger.note(
            r.CallFinished(
                turn=turn.id,
                item_id=item_id,
                outcome="lost" if begun and crashed else "interrupted",
                result=ToolResult(text=CUT_SHORT if begun else NOT_RUN, is_error=True),
                reason=f"{UNDER_WAY}." if begun else None,
            )
        )
    if crashed:
        propose_staged(ledger, turn)
    if status == "interrupted" and turn.remembered and turn.traits.converses:
        ledger.note(r.Injected(turn=turn.id, kind="note", text=CRASHED if crashed else INTERRUPTED))
    if crashed and turn.remembered:
        ledger.note(r.Warned(turn=turn.id, message=f"{CRASHED} Nothing was run again."))
    ledger.note(r.TurnEnded(turn=turn.id, status=status, error=error, crashed=crashed or None))


def propose_staged(ledger: Ledger, turn: TurnState) -> None:
    if proposed := staged_proposal(turn):
        ledger.note(proposed)


def staged_proposal(turn: TurnState) -> r.Proposed | None:
    """Returns the one proposal that a task's recorded edits add up to, if it has any."""
    if not (files := [turn.staged[path] for path in sorted(turn.staged, key=Path)]):
        return None
    changes, edits = [change for _, change in files], [edit for edit, _ in files]
    proposal = Proposal(
        id=turn.staged_by, turn_id=turn.id, sender=turn.view.sender, changes=changes
    )
    call = ToolCall(id=proposal.id, name=APPLY_PROPOSAL_TOOL, arguments="{}")
    return r.Proposed(turn=turn.id, proposal=proposal, call=call, edits=edits)


def withdraw_approval(ledger: Ledger, turn: TurnState) -> None:
    if turn.approval:
        ledger.note(
            r.ApprovalResolved(
                turn=turn.id,
                request_id=turn.approval.request_id,
                decision="cancel",
                note="The turn ended before anyone answered.",
            )
        )


def _unfinished_calls(turn: TurnState) -> dict[str, bool]:
    """Returns each call without a result, and whether it had begun."""
    if step := turn.step:
        return {each: each in step.begun for each in step.calls if each not in step.results}
    return dict.fromkeys(turn.view.open_items, True) if turn.traits.runs_reviewed_call else {}


def recover(ledger: Ledger) -> None:
    """Ends the turns that a dead daemon left open.

    Queued turns stay, unless they needed that daemon.
    """
    turns = ledger.state.turns
    for turn in [each for _, each in sorted(turns.live.items()) if each.is_open]:
        request = turn.request
        survives = request and not request.cancel_on_disconnect and turn.traits.survives_restart
        if turn.view.status == "inProgress" and not (survives and turn.view.queued):
            close_turn(ledger, turn, "interrupted", crashed=True)
        for item_id in list(turn.view.open_items):
            ledger.note(r.ProcessEnded(turn=turn.id, item_id=item_id))
