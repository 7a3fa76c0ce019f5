"""Turns the result of `thread/resume` with `afterSeq` into the events that a client missed."""

import time
from collections.abc import Iterator
from typing import Any

from tandem_protocol import events as ev
from tandem_protocol.items import (
    AgentMessage,
    CommandExecution,
    DynamicToolCall,
    Item,
    Reasoning,
    UserMessage,
)
from tandem_protocol.methods.threads import Opened
from tandem_protocol.turns import Turn
from tandem_sdk.transcript import CaughtUp, Event, Transcript, text_of

DELTAS: dict[type, type[ev.Delta]] = {
    AgentMessage: ev.MessageDelta,
    Reasoning: ev.ReasoningDelta,
    CommandExecution: ev.OutputDelta,
}


def missed_events(transcript: Transcript, opened: Opened) -> list[Event]:
    events: list[Event] = []
    for turn in opened.thread.turns:
        if turn.position is None or turn.position >= transcript.first_position:
            events += _of_turn(transcript, turn)
    return [*events, CaughtUp(opened)]


def _of_turn(transcript: Transcript, turn: Turn) -> Iterator[ev.Notification]:
    thread_id = transcript.thread.id
    where: dict[str, Any] = {"thread_id": thread_id, "turn_id": turn.id}
    known = transcript.turns.get(turn.id) or Turn(id=turn.id)
    messages: list[Item] = [item for item in turn.items[:1] if isinstance(item, UserMessage)]
    if turn.id not in transcript.turns or (turn.queued and messages):
        waiting = Turn(id=turn.id, kind=turn.kind, sender=turn.sender, items=messages)
        yield ev.TurnQueued(thread_id=thread_id, turn=waiting)
    if turn.started_at is not None:
        if known.queued:
            fresh: dict[str, Any] = {"status": "inProgress", "items": [], "error": None}
            yield ev.TurnStarted(thread_id=thread_id, turn=turn.model_copy(update=fresh))
        yield from _of_items(transcript, known, turn, where)
    for message in turn.warnings[len(known.warnings) :]:
        yield ev.Warned(**where, message=message)
    if turn.plan and turn.plan != known.plan:
        yield ev.PlanUpdated(**where, plan=turn.plan)
    for proposal in turn.proposals:
        if proposal not in known.proposals:
            yield ev.ProposalUpdated(**where, proposal=proposal)
    if known.status == "inProgress" != turn.status:
        yield ev.TurnCompleted(thread_id=thread_id, turn=turn)
    if turn.undone and turn.undone != known.undone:
        yield ev.TurnUndone(**where, undone=turn.undone)


def _of_items(
    transcript: Transcript, known: Turn, turn: Turn, where: dict[str, Any]
) -> Iterator[ev.Notification]:
    now_ms = int(time.time() * 1000)
    present = {item.id for item in turn.items}
    for item_id in known.open_items:
        if item_id not in present and (draft := transcript.item(item_id)):
            yield ev.ItemCompleted(**where, item=draft, completed_at_ms=now_ms, discarded=True)
    for item in turn.items:
        seen = None if known.queued else transcript.item(item.id)
        if seen is None:
            yield ev.ItemStarted(**where, item=_as_started(item), started_at_ms=now_ms)
        elif item.id not in known.open_items:
            continue
        announced = isinstance(seen, DynamicToolCall) and seen.subagent
        if isinstance(item, DynamicToolCall) and item.subagent and not announced:
            subagent = item.subagent.model_copy(update={"summary": None})
            yield ev.SubagentStarted(**where, item_id=item.id, subagent=subagent)
        old, new = text_of(seen) if seen else "", text_of(item)
        if len(new) > len(old) and new.startswith(old):
            yield DELTAS[type(item)](**where, item_id=item.id, delta=new[len(old) :])
        if item.id not in turn.open_items:
            yield ev.ItemCompleted(**where, item=item, completed_at_ms=now_ms)


def _as_started(item: Item) -> Item:
    """Returns the item as it was when it started, before any delta."""
    match item:
        case AgentMessage():
            return item.model_copy(update={"text": ""})
        case Reasoning():
            return item.model_copy(update={"summary": []})
        case CommandExecution():
            return item.model_copy(update={"aggregated_output": None})
        case DynamicToolCall():
            return item.model_copy(update={"subagent": None})
        case _:
            return item
