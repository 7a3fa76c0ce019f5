"""Selects the part of the conversation that each turn's model sees.

Text carries no authority from one turn to another. So another agent's task sees at most the
messages and final answers of other turns, and those turns see only a note in place of the task.
"""

from collections.abc import Iterator
from itertools import chain

from tandem_protocol.items import RECALL_TOOL
from tandem_server.core.conversation import (
    Entry,
    Exchange,
    Message,
    Text,
    ToolCall,
    ToolResult,
)
from tandem_server.core.text import marked
from tandem_server.ledger import records as r
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_state import TurnState
from tandem_server.ledger.turn_table import Flags

TASK_NOTE = Message(marked("note", "Other agents' read-only tasks ran here. They are not shown."))
# A task sees as much of the newest conversation as fits in this many characters.
SHARED_HISTORY_CHARS = 48_000
# That is kept ready for this many senders.
RECENT_SENDERS = 16

# Requests hold this text, so a change would keep older requests from being rebuilt.
HIDDEN = '[Hidden to make room. To read it again, call recall with the query "{id}".]'


def current_request(state: ThreadState, turn: TurnState) -> list[Message]:
    """Returns the messages of the newest turn that has any. An earlier turn's lose their images."""
    if turn.sender_messages:
        return turn.sender_messages
    earlier = (each for each in remembered_turns(state) if each.sender_messages)
    return [Message(message.text) for message in next(earlier, turn).sender_messages]


def history_of(state: ThreadState, turn: TurnState | None) -> list[Entry]:
    """Returns the history that a turn's model gets, without the turn's unseen messages.

    If `turn` is None, this is the history that a person's next turn would get.
    """
    if turn and turn.is_task:
        return [*([] if turn.restarts_history else _shared_with(state, turn)), *turn.entries]
    numbers = _since_compaction(state)
    turns = state.turns.use([number for number in numbers if number is not None])
    history: list[Entry] = []
    for number in numbers:
        if number is not None:
            history += turns[number].entries
        elif history[-1:] != [TASK_NOTE]:
            history.append(TASK_NOTE)
    return history


def context_of(state: ThreadState, turn: TurnState | None) -> dict[str, r.Injected]:
    """Returns the standing context that the turn's history holds, by key."""
    if turn and turn.is_task:
        return turn.context
    turns = state.turns.use(_own_numbers(state)).values()
    return {key: record for each in turns for key, record in each.context.items()}


def own_turns(state: ThreadState, turn: TurnState) -> list[TurnState]:
    """Returns the turns whose entries are in this turn's history."""
    if turn.is_task:
        return [turn]
    return list(map(state.turns.at, _own_numbers(state)))


def remembered_turns(state: ThreadState) -> Iterator[TurnState]:
    """Yields the turns of the person's conversation, newest first."""
    return state.history.newest(lambda turn: turn.remembered and not turn.is_task)


def _since_compaction(state: ThreadState) -> list[int | None]:
    """Returns the numbers of the turns in the person's context. None stands for tasks."""
    version, (known_for, known) = state.context_version, state.turns.context
    if known_for == version:
        return known
    numbers: list[int | None] = []
    for number, flags in state.history.flags():
        if flags.remembered and not flags.is_task:
            numbers.append(number)
            if flags.restarts_history:
                break
        elif flags.remembered and numbers[-1:] != [None]:
            numbers.append(None)
    numbers.reverse()
    state.turns.context = version, numbers
    return numbers


def _own_numbers(state: ThreadState) -> list[int]:
    return [number for number in _since_compaction(state) if number is not None]


def shared_turns(state: ThreadState, task: TurnState, start: int = 0) -> Iterator[TurnState]:
    """Yields the turns that a task may know of, from the newest back to the position `start`.

    Another task is among them only if it has the same sender.
    """
    origin = task.origin

    def is_shared(each: Flags) -> bool:
        return each.remembered and (not each.is_task or each.origin == origin)

    for turn in state.history.newest(is_shared, start, task.position) if _shares(task) else ():
        if turn.sender_messages and not (turn.is_task and _is_sent_again(turn)):
            yield turn


def _shares(task: TurnState) -> bool:
    request = task.request
    return request is not None and (request.rights or request.principal).history == "shared"


def shared_entries(turn: TurnState) -> list[Entry]:
    """Returns what a task sees of a shared turn, which is its messages and its final answer."""
    entries: list[Entry] = [Message(message.text) for message in turn.sender_messages]
    if answer := turn.view.answer:
        entries.append(Exchange((Text(text=answer),)))
    return entries


def _shared_with(state: ThreadState, task: TurnState) -> list[Entry]:
    """Only an undo changes what came before a task, so it starts from what the last one saw."""
    if not _shares(task):
        return []
    kept = state.turns.shared
    start, older = kept.pop(task.origin, (0, []))
    if task.position is not None and task.position < start:
        start, older = 0, []
    newer = ((_chars(turn), shared_entries(turn)) for turn in shared_turns(state, task, start))
    room, shared = SHARED_HISTORY_CHARS, []
    for chars, entries in chain(newer, older):
        if (room := room - chars) < 0:
            break
        shared.append((chars, entries))
    if task.position is not None:
        kept[task.origin] = task.position, shared
        if len(kept) > RECENT_SENDERS:
            del kept[next(iter(kept))]
    return [entry for _, entries in reversed(shared) for entry in entries]


def _chars(turn: TurnState) -> int:
    return len(turn.view.answer or "") + sum(len(each.text) for each in turn.sender_messages)


def _is_sent_again(task: TurnState) -> bool:
    return task.view.error is not None and task.view.error.model_unusable


def recall_number(turn: TurnState) -> int:
    """Returns the number by which `recall` knows a turn of the history."""
    return (turn.position or 0) + 1


def with_output_hidden(
    state: ThreadState, turn: TurnState, record: r.OutputHidden
) -> dict[TurnState, list[Entry]]:
    """Returns the entries that each turn in the history has once this record applies."""
    changed, kept = {}, 0
    for each in reversed(own_turns(state, turn)):
        # An entry may have been replaced since it was archived, but never its parts.
        indexes = {id(e.parts): i for i, e in enumerate(each.archive, 1) if isinstance(e, Exchange)}
        entries = changed[each] = list(each.entries)
        for at, entry in reversed(list(enumerate(entries))):
            if not isinstance(entry, Exchange):
                continue
            results = entry.results
            if (kept := kept + 1) > record.keeps_steps:
                where = recall_number(each), indexes[id(entry.parts)]
                results = tuple(_hidden(entry, where, record.min_chars))
            # The reasoning and the token count are dropped, since they belong to the old history.
            entries[at] = Exchange(entry.parts, results)
    return changed


def _hidden(entry: Exchange, where: tuple[int, int], min_chars: int) -> Iterator[ToolResult]:
    calls = (part for part in entry.parts if isinstance(part, ToolCall))
    for place, (call, result) in enumerate(zip(calls, entry.results, strict=False), 1):
        # A marked result, such as a skill's text, says what to do and so stays.
        is_marked = result.text.startswith("<tandem:")
        if (len(result.text) < min_chars and not result.images) or is_marked:
            yield result
        elif call.name == RECALL_TOOL or result.images:
            yield ToolResult(text="[Hidden to make room. Repeat the call if you need it.]")
        else:
            yield ToolResult(
                text=HIDDEN.format(id=recall_id(*where, place)), is_error=result.is_error
            )


def recall_id(*numbers: int) -> str:
    return "#" + ".".join(map(str, numbers))
