"""Sums up a thread's state as its row of the board. The index stores the row."""

import re

from tandem_protocol.board import BoardNeed, BoardRow
from tandem_protocol.items import (
    AgentMessage,
    CommandExecution,
    DynamicToolCall,
    FileChange,
    Item,
    ReviewMode,
)
from tandem_protocol.text import UNSEEN, shorten
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_end import staged_proposal
from tandem_server.ledger.turn_state import TurnState

LINE_CHARS = 200
# The last line is looked for among this many items, so that a long turn costs no more.
LAST_ITEMS = 20
CUT_OFF = "The daemon stopped during the turn."

_UNSEEN = re.compile(UNSEEN)


def short_line(text: str) -> str:
    """Returns the start of a text as one line without control characters."""
    return shorten(_UNSEEN.sub("\ufffd", " ".join(text[: LINE_CHARS * 4].split())), LINE_CHARS)


def last_turn(state: ThreadState) -> TurnState | None:
    """Returns the newest turn that did any work, as opposed to a notice or a cancelled one."""
    started = (turn for turn in reversed(state.history) if not turn.traits.is_notice)
    return next((t for t in started if t.view.started_at or t.view.status == "failed"), None)


def stored_needs(state: ThreadState, working: bool) -> list[BoardNeed]:
    """Returns what waits for a person even while the thread is not loaded."""
    needs = []
    # If the daemon has died in a task, loading the thread makes a proposal of its edits.
    turn = None if working else last_turn(state)
    unfinished = turn and staged_proposal(turn)
    for proposal in (*state.pending_proposals, *([unfinished.proposal] if unfinished else ())):
        sender = proposal.sender and (proposal.sender.peer or proposal.sender).name
        names = ", ".join(each.path.rpartition("/")[2] for each in proposal.changes or ())
        text = f"{sender or 'A task'} proposes: {f'Change {names}' if names else proposal.text}"
        needs.append(BoardNeed(kind="proposal", id=proposal.id, text=short_line(text)))
    return needs


def row_of(state: ThreadState, scripted: bool, working: bool = False) -> BoardRow:
    """Returns the row as it is if the thread is unread and not loaded."""
    checkout, totals, turn = state.checkout, state.totals, last_turn(state)
    row = BoardRow(
        thread_id=state.id,
        title=short_line(state.name or state.preview),
        state="done",
        needs=stored_needs(state, working),
        cwd=state.cwd,
        project=(checkout and checkout.project) or state.cwd,
        in_worktree=bool(checkout and checkout.main),
        changed_files=totals.files,
        added=totals.added,
        removed=totals.removed,
        tokens=state.bill.usage.input + state.bill.usage.output,
        cost_usd=state.bill.cost_usd,
        since=state.updated_ms // 1000,
        scripted=scripted,
    )
    if turn is None:
        return row
    view = turn.view
    row.since = view.completed_at or view.started_at or row.since
    # A goal's check runs after the answer, and the remarks already say how it ended.
    answers = (item for item in reversed(view.items[-LAST_ITEMS:]) if _is_answer(item))
    row.last_line = next(map(step_line, answers), "") or newest_step(turn)
    if (proof := view.evidence) and not (view.undone and view.undone.files):
        row.remarks += (short_line(each) for each in (proof.verdict, proof.test_changes) if each)
    if view.status == "inProgress" or view.crashed:
        row.state, row.last_line = "failed", CUT_OFF
    elif view.error:
        row.state, row.last_line = "failed", short_line(view.error.message)
    elif view.status == "interrupted":
        row.last_line = "Interrupted."
    elif view.traits.works_on_goal and state.goal and state.goal.outcome not in (None, "met"):
        row.state = "failed"
        row.remarks.append("goal not met")
    return row


def _is_answer(item: Item) -> bool:
    return isinstance(item, AgentMessage) and item.phase == "final_answer"


def newest_step(turn: TurnState) -> str:
    return next(filter(None, map(step_line, reversed(turn.view.items[-LAST_ITEMS:]))), "")


def step_line(item: Item) -> str:
    """Says in one line what an item is, or returns "" for one that is no step."""
    match item:
        case AgentMessage():
            return short_line(re.sub(r"(?m)^#+ |\*\*", "", item.text[: LINE_CHARS * 4]))
        case ReviewMode():
            return short_line(item.review)
        case CommandExecution():
            return short_line(f"$ {item.command}")
        case FileChange():
            names = (change.path.rpartition("/")[2] for change in item.changes[:LAST_ITEMS])
            return short_line(f"Edit {', '.join(names)}")
        case DynamicToolCall():
            values = item.arguments.values() if isinstance(item.arguments, dict) else ()
            return short_line(f"{item.tool} {next((v for v in values if isinstance(v, str)), '')}")
        case _:
            return ""
