"""Turns the events of another agent's session into the records of a thread.

It holds one step at a time. Each step becomes a record that already has its calls' results, so
nothing in an imported thread can run again, not even in a replay.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, assert_never

from msgspec import Struct, field

from tandem_protocol.items import Sender, TextInput, UserMessage
from tandem_protocol.secrets import redact
from tandem_server.core.authority import Authority
from tandem_server.core.conversation import ToolCall, ToolResult, Usage, new_id
from tandem_server.core.limits import nests_too_deep
from tandem_server.core.secret_files import mentioned_files, secrets_in_file
from tandem_server.core.secrets import Secrets
from tandem_server.core.text import clip, escape_markers
from tandem_server.features.imports import sessions as s
from tandem_server.ledger import records as r

# Calls and results keep this many characters in the last `RECENT_BYTES` of a file, and fewer
# before. The model's window could not hold the older ones anyway.
RECENT_BYTES = 8 << 20
RECENT_CHARS, OLDER_CHARS = 16_000, 300
MAX_MESSAGE_CHARS = 200_000
MAX_TITLE_CHARS = 200
LONGEST_SECRET = 4000
MAX_STEP_PARTS = 100
NO_RESULT = ToolResult(text="The session has no result for this call.", is_error=True)
LINE_NUMBER = re.compile(r"^ *\d+[→\t]", re.MULTILINE)


class OpenStep(Struct):
    """What the model has said and called since its last results were all in."""

    texts: list[str] = field(default_factory=list)
    calls: dict[str, ToolCall] = field(default_factory=dict)
    results: dict[str, ToolResult] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        is_answered = len(self.results) == len(self.calls) and bool(self.calls or self.notes)
        return is_answered or len(self.texts) + len(self.calls) >= MAX_STEP_PARTS


class Converter:
    """Converts one session."""

    def __init__(
        self, file: s.SessionFile, header: r.ThreadCreated, agent: str, secrets: Secrets
    ) -> None:
        self._file = file
        self._header = header
        self._sender = Sender(role="human", name=header.creator.name, client=agent)
        self._secrets = secrets
        self._step = OpenStep()
        self._turn: str | None = None
        # The turn's last step so far is an answer, and makes no call.
        self._answered = False
        self._interrupted = False
        self._title = ""
        # Each prompt's turn, with the number of the turn that it follows. Numbers start at 1.
        self._turns: list[tuple[str, int]] = []
        self._last = 0

    def records(self, events: Iterable[s.Event]) -> Iterator[r.Record]:
        """Yields the records that follow the header, each at the time of the line just read."""
        for record in self._convert(events):
            record.at = record.at or max(self._file.at, self._header.at)
            yield record

    def _convert(self, events: Iterable[s.Event]) -> Iterator[r.Record]:
        before = self._header.at
        for event in events:
            if isinstance(event, s.Prompt):
                for record in self._end_turn():  # The next prompt may be days later.
                    record.at = before
                    yield record
            yield from self._take(event)
            before = max(before, self._file.at)
        yield from self._end_turn()
        kept, number = set(), self._last
        while number:
            kept.add(number)
            number = self._turns[number - 1][1]
        for number, (turn, _) in enumerate(self._turns, 1):
            if number not in kept:
                yield r.Undone(turn=turn, files=False, conversation=True)
        if self._title:
            yield r.Named(name=self._title)

    def _take(self, event: s.Event) -> Iterator[r.Record]:
        if isinstance(event, s.Reply | s.Call | s.Summary):
            if self._turn is None:
                yield from self._start_turn(None)
            if self._step.is_over or isinstance(event, s.Summary):
                yield from self._end_step()
        step = self._step
        match event:
            case s.Prompt():
                content = TextInput(text=self._safe(event.text, MAX_MESSAGE_CHARS))
                yield from self._start_turn(UserMessage(id=new_id(), content=[content]))
            case s.Reply():
                step.texts.append(self._safe(event.text, MAX_MESSAGE_CHARS))
            case s.Call():
                step.calls[event.id] = self._call(event)
            case s.Result():
                if call := step.calls.get(event.id):
                    step.results[event.id] = self._result(call, event)
            case s.Note():
                if self._turn and len(step.notes) < MAX_STEP_PARTS:
                    step.notes.append(self._safe(event.text, self._tool_chars))
            case s.Summary():
                assert self._turn
                yield r.Compacted(
                    turn=self._turn,
                    usage=Usage(),
                    item_id=new_id(),
                    summary=self._safe(event.text, MAX_MESSAGE_CHARS),
                    keeps_last_exchange=False,
                    keeps_request=False,
                )
            case s.Rewind():
                self._last = event.turn
            case s.Title():
                self._title = " ".join(self._safe(event.text, MAX_MESSAGE_CHARS).split())
                self._title = self._title[:MAX_TITLE_CHARS]
            case s.Interrupt():
                self._interrupted = True
            case s.Start():
                pass
            case _:
                assert_never(event)

    def _start_turn(self, message: UserMessage | None) -> Iterator[r.Record]:
        self._turn, self._answered, self._interrupted = new_id(), not message, False
        if message:
            self._turns.append((self._turn, self._last))
            self._last = len(self._turns)
        header = self._header
        yield r.TurnQueued(
            turn=self._turn, principal=header.creator, sender=self._sender, message=message
        )
        authority = Authority(sandbox="read-only", approval="never", workspace=header.cwd)
        yield r.TurnStarted(turn=self._turn, authority=authority)

    def _end_step(self) -> Iterator[r.Record]:
        step, self._step = self._step, OpenStep()
        assert self._turn
        text = "\n\n".join(filter(str.strip, step.texts))
        if text or step.calls:
            self._answered = not step.calls
            yield r.StepImported(
                turn=self._turn,
                item_id=new_id(),
                text=text,
                calls=list(step.calls.values()),
                results=[step.results.get(key, NO_RESULT) for key in step.calls],
            )
        for note in step.notes:
            yield r.Injected(turn=self._turn, kind="imported", text=note)

    def _end_turn(self) -> Iterator[r.Record]:
        if self._turn:
            yield from self._end_step()
            done = self._answered and not self._interrupted
            yield r.TurnEnded(turn=self._turn, status="completed" if done else "interrupted")

    @property
    def _tool_chars(self) -> int:
        return RECENT_CHARS if self._file.unread_bytes <= RECENT_BYTES else OLDER_CHARS

    def _call(self, call: s.Call) -> ToolCall:
        given = call.arguments
        arguments = given if isinstance(given, dict) else {"input": given}
        safe = {} if nests_too_deep(arguments) else self._safe_values(arguments)
        name = self._safe(call.name, MAX_TITLE_CHARS)
        return ToolCall(
            id=f"call_{new_id()}", name=name, arguments=json.dumps(safe, ensure_ascii=False)
        )

    def _result(self, call: ToolCall, result: s.Result) -> ToolResult:
        """Learns the values of a secret file that the call read, which may have changed since."""
        for path in sorted(mentioned_files(call.arguments))[:1]:
            lines = LINE_NUMBER.sub("", result.text)
            self._secrets.add(secrets_in_file(path, lines, by_looks=False), readable=False)
        text = escape_markers(self._safe(result.text, self._tool_chars))
        return ToolResult(text=text, is_error=result.is_error)

    def _safe_values(self, value: Any) -> Any:
        match value:
            case str():
                return self._safe(value, self._tool_chars)
            case list():
                return [self._safe_values(each) for each in value]
            case dict():
                return {self._safe_values(k): self._safe_values(v) for k, v in value.items()}
        return value

    def _safe(self, text: str, chars: int) -> str:
        """Masks secrets and then shortens the text.

        A first cut, well beyond the second, saves searching text that would be dropped.
        """
        text = clip(text, chars + 2 * LONGEST_SECRET).encode(errors="replace").decode()
        return clip(redact(self._secrets.mask(text)), chars)
