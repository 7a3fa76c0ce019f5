"""Folds records into a thread's state, by the same code live and on resume.

The fold is pure: times and random ids arrive in the records. Any line may be damaged, so no case
relies on an earlier record having been seen. This module builds what clients see, and `history`
builds what the model remembers.
"""

import threading
from collections.abc import Iterable
from functools import partial
from typing import assert_never

from tandem_protocol import events as ev
from tandem_protocol.client_tools import ToolText
from tandem_protocol.items import (
    MCP_PREFIX,
    QUESTION_TOOL,
    AgentMessage,
    CommandExecution,
    DynamicToolCall,
    Item,
    ToolItem,
    UserMessage,
)
from tandem_protocol.threads import Grant
from tandem_protocol.turns import Turn as TurnView
from tandem_protocol.turns import TurnAuthority, Undone
from tandem_server.core.authority import Authority
from tandem_server.core.checkpoints import Span
from tandem_server.core.conversation import Message
from tandem_server.core.tables import merge
from tandem_server.core.text import marked, unmarked
from tandem_server.ledger import records as r
from tandem_server.ledger.evidence import evidence_of
from tandem_server.ledger.history import remembered_turns
from tandem_server.ledger.model_fold import add_message, apply_model, close_step, strip, take_unseen
from tandem_server.ledger.state import ThreadState, message_key
from tandem_server.ledger.turn_state import TurnState

PREVIEW_CHARS = 200

LOST_PROCESS = "The daemon stopped, and the command ended with it."
SHOWN_CHARS = 8000

# In a ledger from before `TurnEnded.crashed`, only this stored text tells of a crash.
OLD_CRASH_WARNING = (
    "The daemon stopped during that turn, and all commands ended with it. Nothing was run again."
)
FILES_MOVED = marked(
    "note", "The person undid or redid a turn's file changes. Read before you edit."
)


def fold(header: r.ThreadCreated, records: Iterable[r.Record]) -> ThreadState:
    """Returns the state that these records add up to."""
    state = ThreadState(header, header.cwd, header.at, seq=header.seq, checkout=header.checkout)
    if header.creator.role == "human":
        state.settings = header.settings
    for record in records:
        apply(state, record)
    return state


def apply(state: ThreadState, record: r.Record) -> None:
    """Changes the state in place for one record, and emits the record's events."""
    state.seq = max(state.seq, record.seq - 1)
    outer, state.turns.applying = state.turns.applying, (threading.get_ident(), state.seq + 1)
    try:
        if isinstance(record, r.InTurn):
            _apply_in_turn(state, record)
        else:
            _apply_to_thread(state, record)
    finally:
        state.turns.applying = outer
    state.seq = max(state.seq, record.seq)


def _apply_to_thread(state: ThreadState, record: r.ThreadRecord) -> None:
    match record:
        case r.SettingsChanged():
            state.cwd = record.cwd or state.cwd
            state.checkout = record.checkout if record.cwd else state.checkout
            state.settings = merge(state.settings, record.settings)
            if record.ceiling:
                state.ceilings[record.seq] = record.ceiling
        case r.Named():
            state.name = record.name or None
            state.emit(ev.ThreadNamed, None, thread_name=state.name)
        case r.Archived():
            state.archived = record.archived
            state.emit(ev.ThreadArchived if record.archived else ev.ThreadUnarchived, None)
        case r.GrantsRevoked():
            state.grants = {k: g for k, g in state.grants.items() if g.id not in record.ids}
        case r.Bound():
            state.binding = record.binding
        case r.Leased():
            state.emit(ev.LeaseChanged, None, holder=record.holder)
        case r.GoalChanged():
            state.goal = record.goal
            if record.goal:
                state.emit(ev.GoalUpdated, None, goal=record.goal)
            else:
                state.emit(ev.GoalCleared, None)
        case r.PromptSet():
            state.prompts[record.hash] = record
        case r.SideQuestionAsked():
            state.bill.add(record)
            last = state.history.outlines(-1)[0].id if state.history else ""
            state.emit(ev.TokenUsageUpdated, None, turn_id=last, token_usage=state.token_usage)
        case r.ThreadCreated() | r.TailRecovered():
            pass
        case _:
            assert_never(record)


def _apply_in_turn(state: ThreadState, record: r.TurnRecord) -> None:
    state.updated_ms = max(state.updated_ms, record.at)
    if record.turn not in state.turns:
        state.queue[record.turn] = state.turns.add(record.turn)
    turn = state.turns[record.turn]
    if record.turn in state.queue and not isinstance(record, r.QueueRecord):
        # The record of its start is damaged. It must not run a second time.
        _start(state, turn, record.at)
    # The commonest records come first, here and in the unions, because a failed `isinstance` on a
    # pydantic class is slow.
    if isinstance(record, r.FileRecord):
        _apply_files(state, turn, record)
    elif isinstance(record, r.CallRecord):
        _apply_call(state, turn, record)
    elif isinstance(record, r.ModelRecord):
        apply_model(state, turn, record)
    else:
        _apply_to_queue(state, turn, record)


def _apply_to_queue(state: ThreadState, turn: TurnState, record: r.QueueRecord) -> None:
    match record:
        case r.TurnQueued():
            turn.request = record
            turn.view.kind, turn.view.sender = record.kind, record.sender
            turn.view.planning = bool(record.planning)
            if record.message and record.message.client_id:
                key = message_key(*record.principal.key, record.message.client_id)
                state.messages[key] = turn.number
            _show_queued(state, turn, record.message)
            if record.proposal:
                state.settle(record.proposal, status="accepted", by=record.sender, note=record.note)
        case r.TurnEdited():
            if turn.request:
                turn.request.message, turn.request.images = record.message, record.images
            _show_queued(state, turn, record.message)
        case r.TurnStarted():
            _authorise(turn, record.authority)
            turn.view.model = record.model
            state.context_window = record.context_window or state.context_window
            _start(state, turn, record.at)
        case r.WindowChanged():
            state.context_window = record.context_window
        case r.Narrowed() | r.Widened():
            if turn.authority and not record.authority.covers(turn.authority):
                turn.narrowed_at = len(turn.view.items)
            state.emit(ev.AuthorityChanged, turn, authority=_authorise(turn, record.authority))
        case r.Warned():
            turn.view.warnings.append(record.message)
            state.emit(ev.Warned, turn, message=record.message)
        case r.TurnEnded():
            _end(state, turn, record)
        case _:
            assert_never(record)


def _authorise(turn: TurnState, authority: Authority) -> TurnAuthority:
    """Gives the turn an authority, and returns it as clients see it."""
    turn.authority = authority
    turn.view.authority = TurnAuthority(
        sandbox=authority.sandbox,
        approval_policy="never" if authority.unattended else authority.approval,
        network=authority.network or not authority.sandboxed,
        confined=authority.workspace_only,
    )
    return turn.view.authority


def _show_queued(state: ThreadState, turn: TurnState, message: UserMessage | None) -> None:
    if message:
        state.place(turn, message)
        state.preview = state.preview or ("" if turn.is_task else message.text[:PREVIEW_CHARS])
    state.emit(ev.TurnQueued, turn, turn=turn.view)


def _leave_queue(state: ThreadState, turn: TurnState) -> None:
    if state.queue.pop(turn.id, None):
        turn.view.position = state.seq + 1
        state.history.append(turn)


def _start(state: ThreadState, turn: TurnState, at: int) -> None:
    _leave_queue(state, turn)
    turn.started_ms, turn.view.started_at = at, at // 1000
    state.context_version += 1
    state.emit(ev.TurnStarted, turn, turn=_with_items(turn, []))
    if turn.request and turn.request.message:
        add_message(state, turn, turn.request.message, turn.request.images, at)


def _end(state: ThreadState, turn: TurnState, record: r.TurnEnded) -> None:
    _leave_queue(state, turn)
    close_step(turn)
    take_unseen(turn)
    view = turn.view
    view.status, view.error, view.completed_at = record.status, record.error, record.at // 1000
    view.crashed = bool(record.crashed) or OLD_CRASH_WARNING in view.warnings
    view.evidence = evidence_of(turn)
    if turn.is_task:  # No later request holds its steps, and a node may run very many.
        turn.entries, turn.archive, turn.context, turn.staged = [], [], {}, {}
    if turn.started_ms:
        view.duration_ms = record.at - turn.started_ms
    if turn.request and turn.request.proposal:
        state.settle(turn.request.proposal, status=_proposal_status(turn))
    if record.error and record.status == "failed":
        state.emit(ev.TurnFailed, turn, error=record.error)
    answers: list[Item] = [
        item
        for item in view.items
        if isinstance(item, AgentMessage) and item.phase == "final_answer"
    ]
    state.emit(ev.TurnCompleted, turn, turn=_with_items(turn, answers[-1:]))


def _proposal_status(turn: TurnState) -> str:
    calls = [item for item in turn.view.items if isinstance(item, ToolItem)]
    if not calls:  # It was cancelled, or met a conflict, before anything was tried.
        return "pending"
    return "applied" if any(call.status == "completed" for call in calls) else "failed"


def _with_items(turn: TurnState, items: list[Item]) -> TurnView:
    return turn.view.model_copy(update={"items": items})


def _apply_call(state: ThreadState, turn: TurnState, record: r.CallRecord) -> None:
    """Applies a record about a tool call: its item, its approval or its process."""
    match record:
        case r.CallDecided():
            if record.item:
                _show(state, turn, record.item, record.at)
            if turn.step and not record.gates.refused_by:
                turn.step.begun.add(record.item_id)
        case r.CallFinished():
            _finish(state, turn, record)
        case r.ProcessEnded():
            _end_process(state, turn, record)
        case r.ApprovalRequested():
            _show(state, turn, record.item, record.at)
            turn.approval = record
            state.emit(ev.ApprovalWaiting, turn, item_id=record.item.id, reason=record.reason)
        case r.ApprovalResolved():
            _resolve(state, turn, record)
        case r.ItemShown():
            state.complete_item(turn, record.item, record.at)
        case r.PlanUpdated():
            turn.view.plan = record.plan
            state.emit(ev.PlanUpdated, turn, plan=record.plan, explanation=record.explanation)
        case r.EditsStaged():
            turn.staged_by = record.item_id
            for edit, change in zip(record.edits, record.changes, strict=False):
                turn.staged[edit.path] = edit, change
            for path in record.restored:
                turn.staged.pop(path, None)
        case r.Proposed():
            if record.edits:
                turn.staged = {}
            state.proposals.add(turn, record)
            turn.proposed_edits += record.edits or ()
            state.settle(record.proposal.id)
        case r.ProposalRejected():
            state.settle(record.proposal_id, status="rejected", by=record.by, note=record.note)
        case r.Spawned():
            state.subagents.append(record.subagent.thread_id)
            _link(turn, record)
            state.emit(ev.SubagentStarted, turn, item_id=record.item_id, subagent=record.subagent)
        case r.SubagentEnded():
            _link(turn, record)
            state.charge(turn, record)
        case r.WebSearched() | r.ReplyAbandoned():
            state.charge(turn, record)
        case r.GoalChecked():
            turn.verdict = record
        case r.CheckFilesSeen():
            turn.check_files = record
        case r.FilesSeen():
            turn.seen_files |= record.files
            state.seen_files.add(turn.number, record.files)
        case r.HooksRan():
            pass
        case _:
            assert_never(record)


def _show(state: ThreadState, turn: TurnState, item: Item, at: int) -> None:
    if item.id not in turn.places:
        state.start_item(turn, item, at)


def _link(turn: TurnState, record: r.Spawned | r.SubagentEnded) -> None:
    if isinstance(item := turn.item(record.item_id), DynamicToolCall):
        item.subagent = record.subagent


def _resolve(state: ThreadState, turn: TurnState, record: r.ApprovalResolved) -> None:
    asked, turn.approval = turn.approval, None
    if asked is None or asked.request_id != record.request_id:
        return
    if record.decision == "acceptForSession" and record.by and asked.grant_key and asked.grant:
        key, description = record.similar or (asked.grant_key, asked.grant)
        state.grants[key] = Grant(
            id=asked.item.id, description=description, by=record.by, granted_at=record.at // 1000
        )
    state.emit(
        ev.ApprovalResolved,
        turn,
        request_id=record.request_id,
        item_id=asked.item.id,
        decision=record.decision,
        by=record.by,
        note=record.note,
    )


def _finish(state: ThreadState, turn: TurnState, record: r.CallFinished) -> None:
    if (step := turn.step) and record.item_id in step.calls:
        step.results[record.item_id] = record.result
        if len(step.results) == len(step.calls):
            close_step(turn)
    item = turn.item(record.item_id)
    if not isinstance(item, ToolItem) or item.status != "inProgress":
        return
    if record.process_id:  # A command or a subagent goes on in the background.
        if isinstance(item, CommandExecution):
            item.process_id = record.process_id
        return
    item.outcome = record.outcome
    if record.outcome == "ran" and not record.result.is_error:
        item.status = "completed"
    else:
        item.status, item.reason = "failed", record.reason or unmarked(record.result.text)
        turn.view.refused_unasked |= bool(record.unasked)
    if isinstance(item, DynamicToolCall):
        item.success = item.status == "completed"
        if item.success and (item.tool.startswith(MCP_PREFIX) or item.tool == QUESTION_TOOL):
            text = unmarked(record.result.text)
            shown = text if len(text) <= SHOWN_CHARS else f"{text[: SHOWN_CHARS - 1]}…"
            item.content_items = [ToolText(text=shown)]
    elif record.outcome == "refused":
        item.status = "declined"
    state.complete_item(turn, item, record.at)


def _end_process(state: ThreadState, turn: TurnState, record: r.ProcessEnded) -> None:
    item = turn.item(record.item_id)
    if not isinstance(item, ToolItem) or item.status != "inProgress":
        return
    turn.ended_at[item.id] = len(turn.view.items)
    item.status = "completed" if record.exit_code == 0 else "failed"
    if record.exit_code is None:
        item.outcome, item.reason = "lost", LOST_PROCESS
    elif isinstance(item, CommandExecution):
        item.outcome, item.exit_code, item.process_id = "ran", record.exit_code, record.process_id
        item.duration_ms, item.aggregated_output = record.duration_ms, record.output
        item.stopped = record.stopped
    elif isinstance(item, DynamicToolCall):
        item.outcome, item.success, item.reason = "ran", record.exit_code == 0, record.output
    state.complete_item(turn, item, record.at)


def _apply_files(state: ThreadState, turn: TurnState, record: r.FileRecord) -> None:
    """Applies a record about the files that a turn changed, or about undoing the turn."""
    match record:
        case r.SnapshotTaken(when="before"):
            turn.spans.append(Span(before=record.checkpoint, edits_before=len(turn.edits)))
            turn.span_items.append((len(turn.view.items), None))
        case r.SnapshotTaken():
            if turn.spans and turn.spans[-1].after is None:
                turn.spans[-1] = turn.spans[-1].model_copy(update={"after": record.checkpoint})
                turn.span_items[-1] = turn.span_items[-1][0], len(turn.view.items)
        case r.FilesEdited():
            turn.pending_edits = record.edits if record.pending else []
            turn.edits += [] if record.pending else record.edits
        case r.FilesChanged():
            turn.view.changed_files, turn.view.changes = record.count, record.changes
            turn.changed_spans, turn.only_versions = record.spans, record.only_versions or []
            state.recount(turn)
        case r.Undone():
            if record.summarised:
                state.summarised_undos.append(turn.id)
            elif not record.conversation and turn.id in state.summarised_undos:
                state.summarised_undos.remove(turn.id)
            if record.git_commands:
                state.git_undos[turn.id] = record.git_commands
            elif not record.conversation:
                state.git_undos.pop(turn.id, None)
            _undo(state, turn, Undone(files=record.files, conversation=record.conversation))
        case _:
            assert_never(record)


def _undo(state: ThreadState, turn: TurnState, now: Undone) -> None:
    before, turn.view.undone = turn.view.undone or Undone(), now
    state.turns.shared = {}
    state.context_version += 1
    state.recount(turn)
    if now.conversation != before.conversation:
        state.forget_undone_files()
        # The reasoning and token counts of later turns belong to a history that has now changed.
        later = range((turn.position or 0) + 1, len(state.history))
        state.turns.change_entries(later, partial(strip, what="reasoning"))
    elif now.files != before.files and (last := next(remembered_turns(state), None)):
        last.entries.append(Message(FILES_MOVED))
    state.emit(ev.TurnUndone, turn, undone=now)
