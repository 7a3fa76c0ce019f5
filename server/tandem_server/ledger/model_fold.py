"""Folds the records that change what the model remembers into the entries of their turns."""

from functools import partial
from typing import assert_never

from msgspec.structs import replace

from tandem_protocol import items
from tandem_protocol.client_tools import ToolText
from tandem_server.core.conversation import (
    Entry,
    Exchange,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from tandem_server.core.text import marked
from tandem_server.ledger import records as r
from tandem_server.ledger.history import context_of, current_request, with_output_hidden
from tandem_server.ledger.state import ThreadState, message_key
from tandem_server.ledger.turn_state import Bill, OpenStep, TurnState
from tandem_server.ledger.turn_table import WithEntries

LOST_RESULT = ToolResult(text="The record of this call's result is lost.", is_error=True)
NO_IMAGE = "\n[An image was left out here, since the model does not take it.]"
# A compaction drops the context with this key, since the workspace has changed by then.
WORKSPACE_KEY = "workspace"
INSTRUCTION_KINDS = {"command", "format", "goal", "included", "review", "skill"}


def apply_model(state: ThreadState, turn: TurnState, record: r.ModelRecord) -> None:
    """Applies a record that changes what the model remembers."""
    match record:
        case r.Steered():
            message, sender = record.message, record.message.sender
            if sender and message.client_id:
                key = message_key(sender.role, sender.name, message.client_id)
                state.messages[key] = turn.number
            add_message(state, turn, message, record.images, record.at)
        case r.Injected(key=None):
            turn.unseen.append(_as_script(turn, record) or _rendered(record))
            if record.kind in INSTRUCTION_KINDS:
                turn.instructions.append(turn.unseen[-1])
        case r.Injected():
            close_step(turn)
            turn.entries.append(_rendered(record))
            turn.context[record.key or ""] = record
        case r.ModelRequested():
            close_step(turn)
            state.choice = turn.choice = record.choice
            turn.first_choice = turn.first_choice or record.choice
            turn.awaits_screening = False
            state.prompt = state.prompt if turn.is_task else record.prompt
            if record.summary_request is None:
                take_unseen(turn)
        case r.ModelReplied():
            _reply(state, turn, record)
            _keep_choice(state, turn)
        case r.StepImported():
            _import_step(state, turn, record)
        case r.Compacted():
            _compact(state, turn, record)
        case r.OutputHidden():
            close_step(turn)
            for each, entries in with_output_hidden(state, turn, record).items():
                each.entries = entries
        case r.Stripped() if turn.is_task:
            strip(turn, record.what)
        case r.Stripped():
            state.turns.change_entries(range(len(state.history)), partial(strip, what=record.what))
        case r.Withheld(pending=True):
            turn.awaits_screening = True
        case r.Withheld():
            turn.awaits_screening, turn.withheld, state.withheld_seq = False, True, state.seq + 1
            turn.unseen = [each for each in turn.unseen if each not in turn.sender_messages[:1]]
            del turn.sender_messages[:1]
            match turn.view.items[:1]:  # It may hold a password, and so must not be the title.
                case [items.UserMessage() as first] if first.text.startswith(state.preview):
                    state.preview = ""
        case _:
            assert_never(record)


def _keep_choice(state: ThreadState, turn: TurnState) -> None:
    """Makes the model of an answered turn the thread's, unless it was chosen for that turn alone.

    Even then it counts if the thread has none yet, and its creator chose it. A token's turn in
    somebody else's thread never counts, since its keys or its folder may have decided.
    """
    if (request := turn.request) and turn.first_choice:
        once = any(
            key in (request.settings or ()) for key in ("model", "model_provider", "profile")
        )
        by_creator = request.principal.key == state.header.creator.key
        may_choose = by_creator or not request.principal.is_restricted
        if (may_choose and not once) or (state.kept_choice is None and by_creator):
            state.kept_choice, state.keeps_only_provider = turn.first_choice, once


def add_message(
    state: ThreadState,
    turn: TurnState,
    message: items.UserMessage,
    images: list[Image] | None,
    at: int,
) -> None:
    """Adds a sender's message to the turn, between markers unless it is the person's own."""
    text = message.text
    sender = message.sender or turn.view.sender
    if sender is None or sender.role == "agent":
        name = (sender.peer or sender).name if sender else "unknown"
        text = marked("chat" if message.sender else "task", text, sender=name)
    elif sender.role == "script" and turn.request and turn.request.marks_sender:
        text = marked("script", text, sender=sender.name)
    elif turn.traits.spawned and message.sender is None:
        text = marked("assignment", text)
    entry = Message(text, tuple(images or ()))
    turn.sender_messages.append(entry)
    turn.unseen.append(entry)
    state.start_item(turn, message, at)
    state.complete_item(turn, message, at)


def take_unseen(turn: TurnState) -> None:
    """Moves the messages that no request has held yet into the history."""
    turn.entries += turn.unseen
    turn.archive += turn.unseen
    turn.unseen.clear()


def close_step(turn: TurnState) -> None:
    """Moves the open step into the history, with exactly one result for each call."""
    if step := turn.step:
        results = tuple(step.results.get(item_id, LOST_RESULT) for item_id in step.calls)
        usage = step.reply.usage
        tokens = usage.input + usage.output if usage.input else 0
        turn.entries.append(Exchange(tuple(step.reply.parts), results, turn.choice, tokens))
        turn.archive.append(turn.entries[-1])
        turn.step = None


def strip(turn: WithEntries, what: str) -> None:
    """Removes the "reasoning" or the "images" from a turn's entries."""
    change = without_reasoning if what == "reasoning" else _without_images
    turn.entries = [change(entry) for entry in turn.entries]


def without_reasoning(entry: Entry) -> Entry:
    if isinstance(entry, Exchange):
        return Exchange(entry.parts, entry.results)
    return entry


def _without_images(entry: Entry) -> Entry:
    if isinstance(entry, Message):
        return Message(entry.text + NO_IMAGE) if entry.images else entry
    results = tuple(
        ToolResult(text=result.text + NO_IMAGE) if result.images else result
        for result in entry.results
    )
    return replace(entry, results=results, origin=None, encoded={})


def _as_script(turn: TurnState, record: r.Injected) -> Message | None:
    """Marks the text that repeats a token's own words, which would else pass for the person's."""
    request = turn.request
    if request and request.marks_sender and record.kind in turn.traits.quotes_sender:
        return Message(marked("script", record.text, sender=request.sender.name))
    return None


def _rendered(record: r.Injected) -> Message:
    source = {"source": record.key} if record.key and record.key != record.kind else {}
    return Message(marked(record.kind, record.text, **source))


def messages_of(record: r.ModelReplied) -> dict[str, str]:
    """Returns the text of each of a reply's messages as people read it, by its item's id."""
    pairs = zip(record.ids, record.parts, strict=False)
    texts = {item_id: part.text for item_id, part in pairs if isinstance(part, Text) and part.text}
    if record.lead and (first := next(iter(texts), None)):
        texts[first] = record.lead + texts[first]
    return texts


def _reply(state: ThreadState, turn: TurnState, record: r.ModelReplied) -> None:
    close_step(turn)
    parts = dict(zip(record.ids, record.parts, strict=False))
    calls = {item_id: part for item_id, part in parts.items() if isinstance(part, ToolCall)}
    texts = messages_of(record)
    if texts and record.flaw == "cut":
        texts.popitem()
    elif record.flaw == "dropped":
        texts = {item_id: text for item_id, text in texts.items() if text.strip()}
    for item_id, part in parts.items():
        if isinstance(part, Text) and item_id in texts:
            message = items.AgentMessage(
                id=item_id,
                text=texts[item_id],
                phase="commentary" if calls or record.flaw else part.phase or "final_answer",
            )
            state.complete_item(turn, message, record.at)
        elif isinstance(part, Reasoning) and part.text:
            state.complete_item(turn, items.Reasoning(id=item_id, summary=[part.text]), record.at)
    if record.flaw != "dropped":
        turn.step = OpenStep(record, calls)
    if not calls:
        close_step(turn)
    state.last_bill = Bill(record.usage, record.cost_usd)
    state.charge(turn, record)


def _import_step(state: ThreadState, turn: TurnState, record: r.StepImported) -> None:
    turn.view.authority = None  # What the other agent was allowed to do is not known.
    take_unseen(turn)
    said = [Text(text=record.text)] if record.text else []
    turn.entries.append(Exchange((*said, *record.calls), tuple(record.results)))
    turn.archive.append(turn.entries[-1])
    if said:
        message = items.AgentMessage(id=record.item_id, text=record.text)
        message.phase = "commentary" if record.calls else "final_answer"
        state.complete_item(turn, message, record.at)
    for call, result in zip(record.calls, record.results, strict=False):
        item = items.DynamicToolCall(
            id=call.id,
            tool=call.name,
            arguments=call.arguments,
            status="failed" if result.is_error else "completed",
            success=not result.is_error,
            reason=result.text if result.is_error else None,
            content_items=None if result.is_error else [ToolText(text=result.text)],
        )
        state.complete_item(turn, item, record.at)


def _compact(state: ThreadState, turn: TurnState, record: r.Compacted) -> None:
    close_step(turn)
    turn.context = {
        key: each
        for key, each in context_of(state, turn).items()
        if each.text != r.WITHDRAWN and key != WORKSPACE_KEY
    }
    last = [entry for entry in turn.entries if isinstance(entry, Exchange)][-1:]
    request = [*(current_request(state, turn) if record.keeps_request else ()), *turn.instructions]
    turn.entries = [
        *map(_rendered, turn.context.values()),
        *(message for message in request if message not in turn.unseen),
        Message(marked("summary", record.summary)),
        *map(without_reasoning, last if record.keeps_last_exchange else []),
    ]
    turn.restarts_history = True
    state.context_version += 1
    item = items.ContextCompaction(id=record.item_id, summary=record.summary)
    state.complete_item(turn, item, record.at)
    state.last_bill = Bill(record.usage.model_copy(update={"input": 0, "cached": 0}))
    state.charge(turn, record)
