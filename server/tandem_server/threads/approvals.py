"""Puts a turn's questions to the humans on its thread, and takes the first answer."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from textwrap import indent

import orjson
from msgspec import Struct

from tandem_protocol import events as ev
from tandem_protocol.approvals import (
    ApprovalAnswer,
    ApprovalRequest,
    CommandApproval,
    Decision,
    FileChangeApproval,
    UserInputAnswer,
    UserInputRequest,
)
from tandem_protocol.items import Change, CommandExecution, DynamicToolCall, FileChange, Sender
from tandem_server.core.authority import Answer, Question
from tandem_server.core.errors import Forbidden
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import Ledger, now_ms
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_end import withdraw_approval
from tandem_server.ledger.turn_state import TurnState
from tandem_server.policy.access import may_see
from tandem_server.threads.feed import Feed, Subscriber, frame_of, request_frame

NOBODY_HERE = "No human is attached to the thread."


class OpenQuestion(Struct, frozen=True):
    """The question that is open, and the future of its answer."""

    turn: TurnState
    request: ApprovalRequest
    answer: asyncio.Future[Answer]

    @property
    def frame(self) -> bytes:
        return request_frame(self.request.request_id, self.request.method, self.request)


class Approvals:
    """Asks a thread's humans one question at a time, and records each answer."""

    def __init__(self, ledger: Ledger, feed: Feed, on_change: Callable[[], None]) -> None:
        self.waiting: OpenQuestion | None = None
        # While set, only this client is asked.
        self.holder: Subscriber | None = None
        self._one_at_a_time = asyncio.Lock()
        self._ledger = ledger
        self._feed = feed
        self._on_change = on_change

    async def ask(self, turn_id: str, question: Question) -> Answer:
        async with self._one_at_a_time:
            return await self._ask(turn_id, question)

    def lease(self, holder: Subscriber | None) -> None:
        previous = self.holder
        if holder is previous:
            return
        self._ledger.note(
            r.Leased(
                holder=holder.sender if holder else None,
                previous=previous.sender if previous else None,
            )
        )
        self.holder = holder
        if self.waiting:
            for human in self._humans():
                human.send(self.waiting.frame)

    def require_lease(self, client: Subscriber) -> None:
        if self.holder not in (None, client):
            raise Forbidden("Someone else holds the lease on approvals. Take it over first.")

    async def _ask(self, turn_id: str, question: Question) -> Answer:
        state = self._ledger.state
        turn = state.turns[turn_id]
        assert turn.request is not None
        sender = turn.request.sender
        by_human = sender.role == "human"
        if by_human and (grant := state.grants.get(question.grant_key or "")):
            return Answer("acceptForSession", grant.by, None)

        asked = r.ApprovalRequested(
            turn=turn_id,
            request_id=secrets.token_hex(16),
            item=question.relayed[1] if question.relayed else question.item,
            subject=_in_words(question) if question.relayed else question.subject,
            reason=question.reason,
            grant_key=question.grant_key if by_human else None,
            grant=question.grant if by_human else None,
        )
        self._ledger.record(asked)
        if by_human or self._humans():
            request = _request(state, asked, sender, question)
            try:
                answer = await self._wait(turn, request, None if by_human else question.patience_s)
            except asyncio.CancelledError:
                withdraw_approval(self._ledger, turn)  # A subagent may end before its parent.
                raise
        else:
            answer = Answer("decline", None, NOBODY_HERE)
        wider = answer.similar and answer.decision == "acceptForSession"
        resolved = r.ApprovalResolved(
            turn=turn_id,
            request_id=asked.request_id,
            decision=answer.decision,
            by=answer.by,
            note=answer.note,
            similar=question.similar if wider else None,
        )
        self._ledger.record(resolved, synced=True)
        return answer

    def answer(
        self, subscriber: Subscriber, request_id: object, answer: ApprovalAnswer | UserInputAnswer
    ) -> None:
        """Takes a subscribed human's first answer to the open question, and ignores any other."""
        waiting = self.waiting
        if waiting is None or waiting.answer.done() or waiting.request.request_id != request_id:
            return
        if subscriber not in self._humans():
            return
        request = waiting.request
        if isinstance(answer, UserInputAnswer):
            if isinstance(request, UserInputRequest):
                waiting.answer.set_result(_answers_in_words(request, answer, subscriber.sender))
            return
        offered = answer.decision in request.available_decisions
        if offered or not isinstance(request, UserInputRequest):
            decision = answer.decision if offered else "accept"
            waiting.answer.set_result(
                Answer(decision, subscriber.sender, answer.note, answer.save_rule, answer.similar)
            )

    def remind(self, subscriber: Subscriber) -> None:
        """Tells a newcomer of the open question, and asks it if it is a human."""
        waiting = self.waiting
        if waiting is None or not may_see(subscriber.principal, waiting.turn):
            return
        request = waiting.request
        notice = ev.ApprovalWaiting(
            thread_id=request.thread_id,
            turn_id=request.turn_id,
            item_id=request.item_id,
            reason=request.reason or "",
        )
        subscriber.send(frame_of(notice))
        if subscriber in self._humans():
            subscriber.send(waiting.frame)

    def _humans(self) -> list[Subscriber]:
        """Returns the clients that may answer the open question."""
        humans = [each for each in self._feed.subscribers if each.principal.role == "human"]
        if self.waiting and isinstance(self.waiting.request, UserInputRequest):
            humans = [each for each in humans if each.sender.answers_questions]
            if self.holder not in humans:
                return humans
        return [self.holder] if self.holder else humans

    async def _wait(
        self, turn: TurnState, request: ApprovalRequest, patience_s: float | None
    ) -> Answer:
        self.waiting = waiting = OpenQuestion(
            turn, request, asyncio.get_running_loop().create_future()
        )
        try:
            self._on_change()
            for human in self._humans():
                human.send(waiting.frame)
            with suppress(TimeoutError):
                return await asyncio.wait_for(waiting.answer, patience_s)
            return Answer("decline", None, f"No human answered within {patience_s:g} s.")
        finally:
            self.waiting = None
            self._on_change()


def _request(
    state: ThreadState, asked: r.ApprovalRequested, sender: Sender, question: Question
) -> ApprovalRequest:
    item = question.item
    decisions: list[Decision] = ["accept", "acceptForSession", "decline", "cancel"]
    if asked.grant is None:
        decisions.remove("acceptForSession")
    common = ApprovalRequest(
        request_id=asked.request_id,
        thread_id=state.id,
        turn_id=asked.turn,
        item_id=asked.item.id,
        started_at_ms=now_ms(),
        reason=asked.reason,
        available_decisions=decisions,
        sender=sender,
        grant=asked.grant,
        subagent=question.relayed[0] if question.relayed else None,
    )
    if question.questions:
        common.available_decisions = ["decline", "cancel"]
        return UserInputRequest(**vars(common), questions=list(question.questions))
    if isinstance(item, FileChange) and not question.relayed:
        return FileChangeApproval(**vars(common))
    if isinstance(item, CommandExecution):
        return CommandApproval(
            **vars(common),
            command=_in_words(question),
            cwd=item.cwd,
            escalation=item.escalation,
            with_git=item.with_git,
            rule=question.rule,
            similar=question.similar[1] if question.similar and asked.grant else None,
        )
    # Codex's clients know only those two questions, so any other call is put as a command.
    tool = item.tool if isinstance(item, DynamicToolCall) else "apply_patch"
    return CommandApproval(**vars(common), command=_in_words(question), cwd=state.cwd, tool=tool)


def _answers_in_words(request: UserInputRequest, given: UserInputAnswer, by: Sender) -> Answer:
    """Returns an answer whose note has each question and what was said to it."""
    lines, answered = [], False
    for question in request.questions:
        texts = given.answers[question.id].answers if question.id in given.answers else []
        # Codex's TUI puts this prefix before what the person typed.
        said = [text for each in texts if (text := each.removeprefix("user_note: ").strip())]
        answered = answered or bool(said)
        lines.append(f"{question.question} → {'; '.join(said) or '(skipped)'}")
    return Answer("accept", by, "\n".join(lines)) if answered else Answer("decline", by, None)


def _in_words(question: Question) -> str:
    """Returns all that the call does, as text."""
    match item := question.item:
        case CommandExecution():
            # Clients show CRLF as a line break, while to a shell the CR is a character.
            return item.command.replace("\r", "␍")
        case FileChange():
            return "\n".join(map(_change_in_words, item.changes))
        case DynamicToolCall():
            arguments = orjson.dumps(item.arguments, option=orjson.OPT_INDENT_2).decode()
            return question.subject or f"{item.tool} {arguments}"


def _change_in_words(change: Change) -> str:
    moved = f", and move it to {change.kind.move_path!r}" if change.kind.move_path else ""
    return f"{change.kind.type} {change.path!r}{moved}\n{indent(change.diff, '    ')}"
