"""Builds a thread's trace from its ledger."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tandem_protocol.items import CommandExecution, Item, Sender
from tandem_sdk.display import counted, sender_label
from tandem_server.agent.prompt import body_pieces, request_history, request_prompt
from tandem_server.commands.trace import calls
from tandem_server.commands.trace.lookup import store_beside
from tandem_server.commands.trace.phrases import note_of, short_line, spent
from tandem_server.commands.trace.schema import (
    BasePrompt,
    Call,
    Note,
    Problem,
    Seen,
    Step,
    Trace,
    TurnTrace,
)
from tandem_server.core.conversation import Entry, Message, Reasoning, Text, ToolCall, Usage
from tandem_server.core.errors import NotFound, StorageError
from tandem_server.ledger import records as r
from tandem_server.ledger.fold import apply, fold
from tandem_server.ledger.ledger import Contents
from tandem_server.models.request import HistoryEncoder, request_pieces
from tandem_server.workspace.checkpoints.changes import turn_changes, turn_diff
from tandem_server.workspace.checkpoints.store import Store

MAX_OUTLINED = 50

MARKED = re.compile(r"<tandem:(\S+?)[ >][^\n]*\n")
LINE_CHARS = 120
DIFF_RECORDS = {r.FilesEdited, r.SnapshotTaken}


class Tracer:
    """Folds a ledger as the daemon does, and notes what happened at each record.

    Like the fold, it works even if an earlier record is missing.
    """

    def __init__(self, header: r.ThreadCreated, store: Store | None) -> None:
        self.state = fold(header, [])
        self.trace = Trace(thread_id=header.id, cwd=header.cwd)
        self.store = store
        self._turns: dict[str, TurnTrace] = {}
        self._numbers: dict[str, int] = {}
        # These give each call with its step, and when it began, by its item's id.
        self._calls: dict[str, tuple[Call, Step | None]] = {}
        self._began: dict[str, int] = {}
        self._asked: dict[str, Call] = {}
        self._history: list[Entry] = []
        self._encoder = HistoryEncoder()
        self._steps = 0

    def add(self, record: r.Record) -> None:
        seen = self._describe_request(record) if type(record) is r.ModelRequested else None
        apply(self.state, record)
        turn = self._turn_of(record) if isinstance(record, r.InTurn) else None
        # A failed `isinstance` on a pydantic class is slow, so the commonest records come first.
        if type(record) in DIFF_RECORDS or (turn and self._follow_call(turn, record)):
            return
        if turn and seen and isinstance(record, r.ModelRequested):
            self._begin_step(turn, record, seen)
        elif turn and isinstance(record, r.ModelReplied):
            self._reply(turn, record)
        elif turn and isinstance(record, r.TurnEnded):
            self._end(turn, record)
        else:
            if turn and isinstance(record, r.Compacted):
                self._charge(turn, record)
            if not isinstance(record, r.TurnStarted | r.TurnEnded):
                within = turn if turn and turn.status == "inProgress" else self.trace
                within.notes += filter(None, [note_of(record, self._numbers)])

    def finish(self) -> Trace:
        trace, state = self.trace, self.state
        trace.name, trace.usage, trace.cost_usd = state.name, state.bill.usage, state.bill.cost_usd
        trace.prompts = {
            key: BasePrompt(instructions=each.instructions, tools=each.tools)
            for key, each in state.prompts.items()
        }
        trace.problems = [problem for turn in trace.turns for problem in _problems(turn)]
        for step in trace.steps():
            step.next = step.next or "not known: the turn has not ended"
        return trace

    def _turn_of(self, record: r.InTurn) -> TurnTrace | None:
        """Returns the record's turn, or None if that has not left the queue or never ran."""
        if known := self._turns.get(record.turn):
            return known
        state = self.state.turns[record.turn]
        if state.view.started_at is not None:
            request, trace = state.request, self.trace
            message = request.message.text if request and request.message else ""
            self._numbers[state.id] = len(trace.turns) + 1
            self._turns[state.id] = TurnTrace(
                number=self._numbers[state.id],
                id=state.id,
                kind=state.view.kind,
                sender=sender_label(state.view.sender),
                task_id=_task_id(state.view.sender),
                at=record.at,
                message=message,
                authority=state.authority,
                context_window=self.state.context_window,
                preceded_by=trace.notes,
            )
            trace.turns.append(self._turns[state.id])
            trace.notes = []
        return self._turns.get(record.turn)

    def _describe_request(self, record: r.ModelRequested) -> Seen:
        history, sha256, size = list[Entry](), None, 0
        with suppress(KeyError):  # The line with its turn or its prompt is damaged.
            history = request_history(self.state, record)
            prompt = request_prompt(self.state, record, history)
            pieces = request_pieces(record.choice, prompt, self._encoder)
            sha256, size = self._encoder.hasher.measure(pieces)
        unchanged = common_start(history, self._history)
        dropped, self._history = len(self._history) - unchanged, history
        return Seen(
            settings=record.choice,
            prompt=record.prompt,
            messages=len(history),
            unchanged=unchanged,
            dropped=dropped,
            added=[outline(entry) for entry in history[unchanged:][-MAX_OUTLINED:]],
            size_bytes=size,
            sha256=record.sha256,
            verified=sha256 == record.sha256,
        )

    def _begin_step(self, turn: TurnTrace, record: r.ModelRequested, seen: Seen) -> None:
        if turn.steps:
            turn.steps[-1].next = f"went on: {_why_continued(turn.steps[-1], turn.notes, record)}"
        if record.summary_tokens is not None:
            title = f"the history, to about {record.summary_tokens:,} tokens for this request"
            turn.notes.append(Note(kind="cut", title=title))
        self._steps += 1
        step = Step(
            number=self._steps,
            at=record.at,
            purpose="reply" if record.summary_request is None else "summary",
            notes=turn.notes,
            seen=seen,
        )
        turn.steps.append(step)
        turn.notes = []

    def _charge(self, turn: TurnTrace, record: r.Billed) -> Step | None:
        if step := turn.steps[-1] if turn.steps else None:
            step.usage, step.cost_usd = record.usage, record.cost_usd
            step.model_ms = step.duration_ms = record.at - step.at
        return step

    def _reply(self, turn: TurnTrace, record: r.ModelReplied) -> None:
        if step := self._charge(turn, record):
            step.text = "\n".join(p.text for p in record.parts if isinstance(p, Text))
            step.reasoning = "\n".join(p.text for p in record.parts if isinstance(p, Reasoning))
            for item_id, part in zip(record.ids, record.parts, strict=False):
                if isinstance(part, ToolCall):
                    step.calls.append(calls.new_call(item_id, part.name, part.arguments))
                    self._calls[item_id] = step.calls[-1], step

    def _call(self, turn: TurnTrace, item_id: str, item: Item | None = None) -> Call:
        if item_id not in self._calls:
            request = self.state.turns[turn.id].request
            tool, arguments = "unknown", "{}"
            if proposed := self.state.proposals.get((request and request.proposal) or ""):
                tool, arguments = proposed.call.name, proposed.call.arguments
            elif isinstance(item, CommandExecution):
                tool, arguments = "exec_command", json.dumps({"cmd": item.command})
            turn.calls.append(calls.new_call(item_id, tool, arguments))
            self._calls[item_id] = turn.calls[-1], None
        call = self._calls[item_id][0]
        calls.show_item(call, item, turn.authority.workspace if turn.authority else self.state.cwd)
        return call

    def _follow_call(self, turn: TurnTrace, record: r.Record) -> bool:
        """Applies a record to its call. Returns False if the record is not about a call."""
        match record:
            case r.CallDecided():
                calls.decide(call := self._call(turn, record.item_id, record.item), record.gates)
                staged = call.files and self.state.turns[turn.id].is_task
                if record.item_id in self.state.proposals or (staged and record.gates.sandbox):
                    call.gates[1].verdict = "proposed"
                if record.call:
                    call.tool, call.arguments = record.call.name, record.call.arguments
                self._began[record.item_id] = record.at
            case r.CallFinished():
                calls.finish(call := self._call(turn, record.item_id), record)
                call.duration_ms = record.at - self._began.get(call.id, record.at)
                if step := self._calls[call.id][1]:
                    step.duration_ms = record.at - step.at
            case r.ProcessEnded():
                call = self._call(turn, record.item_id)
                if process := call.process:
                    process.exit_code, process.duration_ms = record.exit_code, record.duration_ms
                    process.lost = record.exit_code is None
                if self._calls[call.id][1] is None and call.outcome is None:
                    call.outcome, call.result = "ran", record.output or ""
            case r.HooksRan(item_id=str(item_id)):
                self._call(turn, item_id).log += record.log
            case r.ApprovalRequested():
                self._asked[record.request_id] = self._call(turn, record.item.id, record.item)
                calls.ask(self._asked[record.request_id], record)
            case r.ApprovalResolved():
                if asked := self._asked.pop(record.request_id, None):
                    calls.answer(asked, record)
            case r.Spawned() | r.SubagentEnded():
                calls.follow_subagent(self._call(turn, record.item_id), record)
            case r.WebSearched():
                searched = self._call(turn, record.item_id)
                searched.log.append(f"the search took {spent(record.usage, record.cost_usd)}")
            case _:
                return False
        return True

    def _end(self, turn: TurnTrace, record: r.TurnEnded) -> None:
        turn.status, turn.duration_ms = record.status, record.at - turn.at
        turn.error = record.error.message if record.error else None
        state = self.state.turns[turn.id]
        if turn.steps:
            turn.steps[-1].next = f"stopped: {_why_stopped(turn, state.view.crashed)}"
        files = state.files
        if not (files.edits or files.before):
            turn.diff = ""
        elif self.store:
            with suppress(StorageError):
                changes = turn_changes(self.store, files).changes
                turn.diff = turn_diff(self.store, changes, files.root).text


def _task_id(sender: Sender | None) -> str | None:
    return sender.peer.task_id if sender and sender.peer else None


def _why_continued(step: Step, since: list[Note], following: r.ModelRequested) -> str:
    if step.usage is None:
        if any(note.kind == "hidden" for note in since):
            return "the provider found the request too long, so old output is hidden"
        warning = next((note.title for note in reversed(since) if note.kind == "warning"), "")
        if following.summary_request is not None and not warning:
            return "the provider found the request too long, so a summary is asked for"
        return f"the request failed, and another was made. {warning}".strip()
    if step.purpose == "summary":
        compacted = any(note.kind == "compacted" for note in since)
        return "the summary replaced the history" if compacted else "the summary was not used"
    if step.calls:
        return "the model called tools, and gets their results"
    endings = (r.ASKING_AGAIN, r.ASKING_FOR_REST)
    if flaws := [n.title for n in since if n.kind == "warning" and n.title.endswith(endings)]:
        return f"the reply was not a whole answer. {flaws[0]}"
    unread = [f"{n.kind} {n.title}" for n in since if n.kind in ("steered", "injected")]
    return f"the model answered, but had a message to read ({'; '.join(unread)})"


def _why_stopped(turn: TurnTrace, crashed: bool) -> str:
    if turn.status == "failed":
        return f"the turn failed. {turn.error or ''}".strip()
    if turn.status == "interrupted":
        approvals = (call.gates[2] for call in turn.steps[-1].calls)
        if any(each.by and each.reason.startswith("cancel") for each in approvals):
            return "a person answered an approval by stopping the turn"
        return "the daemon died" if crashed else "the turn was interrupted"
    if turn.steps[-1].purpose == "summary":
        return "the summary replaced the history"
    return "the model answered and called no tool"


def _problems(turn: TurnTrace) -> list[Problem]:
    found = []

    def look_at(each: list[Call], step: int | None) -> None:
        for call in each:
            if problem := calls.problem_of(call):
                call.problem, message = problem[0], f"{call.title}: {problem[1]}"
                found.append(Problem(kind=problem[0], step=step, turn=turn.number, message=message))

    look_at(turn.calls, None)
    for step in turn.steps:
        look_at(step.calls, step.number)
        if step.usage is None and step.next.startswith("went on"):
            message = step.next.removeprefix("went on: ")
            found.append(
                Problem(kind="model_error", step=step.number, turn=turn.number, message=message)
            )
    if turn.status == "failed":
        last = turn.steps[-1].number if turn.steps else None
        found.append(
            Problem(kind="turn_failed", step=last, turn=turn.number, message=turn.error or "")
        )
    return found


def trace_of(ledger: Path, contents: Contents) -> Tracer:
    tracer = Tracer(contents.header, store_beside(ledger))
    for record in contents.records:
        tracer.add(record)
    trace = tracer.finish()
    trace.warnings = contents.warnings(ledger)
    if wrong := [step.number for step in trace.steps() if not step.seen.verified]:
        trace.warnings.append(
            f"{len(wrong)} of the requests, from step {wrong[0]} on, cannot be rebuilt as they "
            "were sent: the ledger was changed or damaged, or another version of Tandem wrote it."
        )
    return tracer


def body_of(contents: Contents, number: int) -> bytes:
    """Rebuilds the body of a request exactly as it was sent. Requests count from 1."""
    records = contents.records
    asked = [(at, each) for at, each in enumerate(records) if isinstance(each, r.ModelRequested)]
    if number > len(asked):
        raise NotFound(f"There is no step {number}: the thread has {len(asked)}.")
    at, record = asked[number - 1]
    with suppress(KeyError):  # The line with its turn or its prompt is damaged.
        body = b",".join(body_pieces(fold(contents.header, records[:at]), record, HistoryEncoder()))
        if hashlib.sha256(body).hexdigest() == record.sha256:
            return body
    raise StorageError(
        f"Step {number} cannot be rebuilt: the result does not have the hash that was recorded "
        "when it was sent. The ledger was changed or damaged, or another version of Tandem wrote "
        "it; try that version."
    )


def common_start(one: Sequence[Entry], other: Sequence[Entry]) -> int:
    """Counts the entries with which both histories begin."""
    if one[: len(other)] == other:  # Entries compare by identity, which is quick.
        return len(other)
    for count, (a, b) in enumerate(zip(one, other, strict=False)):
        if a is not b and _content(a) != _content(b):
            return count
    return min(len(one), len(other))


def _content(entry: Entry) -> object:
    if isinstance(entry, Message):
        return entry.text, entry.images
    return entry.parts, entry.results


def outline(entry: Entry) -> str:
    """Describes one entry of a request in a line."""
    if isinstance(entry, Message):
        images = f"[{counted(len(entry.images), 'image')}] " * bool(entry.images)
        if marked := MARKED.match(entry.text):
            text = entry.text[marked.end() :].partition(f"</tandem:{marked[1]}>")[0]
            return short_line(f"{marked[1]}: {images}{text}", LINE_CHARS)
        return short_line(f"user: {images}{entry.text}", LINE_CHARS)
    tools = ", ".join(part.name for part in entry.parts if isinstance(part, ToolCall))
    calls = f"[{tools}, and {counted(len(entry.results), 'result')}] " * bool(tools)
    said = " ".join(part.text for part in entry.parts if isinstance(part, Text))
    return short_line(f"model: {calls}{said}", LINE_CHARS)


def keep_task(trace: Trace, wanted: str) -> None:
    """Takes out all but the turns of the hub task whose id starts like this."""
    key = wanted.strip().lower()
    trace.turns = [turn for turn in trace.turns if (turn.task_id or "").lower().startswith(key)]
    numbers = {turn.number for turn in trace.turns}
    trace.problems = [problem for problem in trace.problems if problem.turn in numbers]
    trace.notes = []
    for turn in trace.turns:
        turn.preceded_by = []
    steps = list(trace.steps())
    trace.usage = sum((step.usage for step in steps if step.usage), Usage())
    costs = [step.cost_usd for step in steps if step.cost_usd is not None]
    trace.cost_usd = sum(costs) if costs else None
