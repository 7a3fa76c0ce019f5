"""The tool that searches and reads the thread's history, including what compaction removed."""

import asyncio
import re
from collections.abc import Iterable, Iterator

from msgspec import Struct
from pydantic import Field

from tandem_protocol.items import RECALL_TOOL, DynamicToolCall
from tandem_server.agent.tool import Action, BadArguments, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import (
    BYTES_PER_TOKEN,
    Entry,
    Message,
    Text,
    ToolCall,
    ToolResult,
)
from tandem_server.core.errors import NotFound
from tandem_server.ledger.history import (
    recall_id,
    recall_number,
    remembered_turns,
    shared_entries,
    shared_turns,
)
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_state import TurnState
from tandem_server.threads.feature import Feature
from tandem_server.tools.base import TypedTool

PASSAGE_ID = re.compile(r"#\d+(\.\d+){1,2}")
MAX_READ_CHARS = 20_000
MAX_WORDS = 20
MAX_MATCHES = 8
EXCERPT_CHARS = 600


class Passage(Struct, frozen=True):
    """A piece of the history that `recall` can find: a message, a reply, or a call and result."""

    # "#3.5" is the third turn's fifth entry, and "#3.5.2" that entry's second call.
    id: str
    kind: str
    text: str


def visible_entries(state: ThreadState, turn: TurnState) -> list[tuple[int, list[Entry]]]:
    """Returns all that the turn's prompt could hold without compaction, by turn number."""
    if turn.is_task:
        visible = [
            (recall_number(each), shared_entries(each)) for each in shared_turns(state, turn)
        ]
        return [*reversed(visible), (recall_number(turn), list(turn.archive))]
    return [(recall_number(each), list(each.archive)) for each in remembered_turns(state)][::-1]


def passages(turns: list[tuple[int, list[Entry]]]) -> Iterator[Passage]:
    """Yields the passages of these turns, oldest first.

    The results of `recall` are left out, because they are copies, perhaps of a turn that has been
    undone.
    """
    for number, entries in turns:
        for index, entry in enumerate(entries, 1):
            if isinstance(entry, Message):
                yield Passage(recall_id(number, index), "message", entry.text)
                continue
            if text := "\n".join(part.text for part in entry.parts if isinstance(part, Text)):
                yield Passage(recall_id(number, index), "your reply", text)
            calls = (part for part in entry.parts if isinstance(part, ToolCall))
            for place, (call, result) in enumerate(zip(calls, entry.results, strict=False), 1):
                if call.name != RECALL_TOOL:
                    text = f"{call.arguments}\n{result.text}"
                    yield Passage(recall_id(number, index, place), call.name, text)


class Recall(TypedTool):
    """The tool that searches the thread's history, or reads one passage of it."""

    name = RECALL_TOOL
    description = "Search this thread's earlier messages and tool output, even if compacted away."

    query: str = Field(max_length=1000, description="Words, or an id like #3.5.1 to read it all.")
    offset: int = Field(0, ge=0)

    async def prepare(self, turn: Turn, item_id: str) -> Action:
        if not (query := self.query.strip().strip("\"'")):
            raise BadArguments("The query is empty. Give words to search for, or an id.")
        room = MAX_READ_CHARS
        if turn.context_window:
            room = min(room, turn.context_window * BYTES_PER_TOKEN // 8)

        async def run() -> ToolOutput:
            entries = await asyncio.to_thread(visible_entries, turn.ledger.state, turn.state)
            look_up = read if PASSAGE_ID.fullmatch(query) else search
            text = await asyncio.to_thread(look_up, passages(entries), query, self.offset, room)
            return ToolOutput(ToolResult(text=text))

        arguments = self.model_dump(exclude_unset=True)
        return Action(run, DynamicToolCall(id=item_id, tool=self.name, arguments=arguments))


def read(history: Iterable[Passage], passage_id: str, offset: int, room: int) -> str:
    passage = next((each for each in history if each.id == passage_id), None)
    if passage is None:
        raise NotFound(f"This turn's history has no {passage_id}. Search by words instead.")
    end, length = offset + room, len(passage.text)
    if offset >= length:
        raise NotFound(f"{passage_id} has only {length} characters. Give a smaller offset.")
    rest = f"\n[{length - end} more characters: call again with offset {end}.]" * (end < length)
    return f"{passage.id} ({passage.kind}):\n{passage.text[offset:end]}{rest}"


def search(history: Iterable[Passage], query: str, offset: int, room: int) -> str:
    """Ranks the whole phrase first, then the rarer words, then the newer passage."""
    words = [query.lower(), *query.lower().split()[:MAX_WORDS]]
    holders: dict[str, list[int]] = {word: [] for word in words}
    everything = list(history)
    for index, passage in enumerate(everything):
        text = passage.text.lower()
        for word, indexes in holders.items():
            if word in text:
                indexes.append(index)
    # For each passage that matches: its score, and the word that its excerpt should show.
    matches: dict[int, tuple[float, str]] = {}
    for word, indexes in sorted(holders.items(), key=lambda pair: len(pair[1])):
        for index in indexes:
            score, rarest = matches.get(index, (0, word))
            matches[index] = score + 1 + 1 / len(indexes), rarest
    ranked = sorted(matches, key=lambda index: (matches[index][0], index), reverse=True)
    shown = ranked[offset : offset + max(1, min(MAX_MATCHES, room // EXCERPT_CHARS))]
    if not shown:
        return f"Nothing{' more' * bool(ranked)} in this thread's history matches. Try other words."
    lines = [_excerpt(everything[index], matches[index][1]) for index in shown]
    if (end := offset + len(shown)) < len(ranked):
        lines.append(f"[{len(ranked) - end} more matches: call again with offset {end}.]")
    return "\n\n".join(lines)


def _excerpt(passage: Passage, word: str) -> str:
    text = passage.text
    if len(text) <= EXCERPT_CHARS:
        return f"{passage.id} ({passage.kind}):\n{text}"
    found = re.search(re.escape(word), text, re.IGNORECASE)
    start = max(0, (found.start() if found else 0) - EXCERPT_CHARS // 3)
    place = f"from offset {start} of {len(text)} characters"
    return f"{passage.id} ({passage.kind}, {place}):\n{text[start : start + EXCERPT_CHARS]}"


class RecallFeature(Feature):
    """Gives every turn `recall`, which finds only what that turn may see."""

    serves_tasks = True
    serves_subagents = True
    tools = (Recall,)
