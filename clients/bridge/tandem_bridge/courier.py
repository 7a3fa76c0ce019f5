"""Deals with the hub: takes rows in, checks tasks, sends replies and reports the node's status."""

import asyncio
import itertools
import re
import time
from collections import Counter
from contextlib import aclosing, suppress

from tandem_bridge import outage
from tandem_bridge.errors import Refused, Superseded, Unavailable
from tandem_bridge.hub import Hub, HubTask, Row
from tandem_bridge.ledger import Ledger
from tandem_bridge.policy import Policy
from tandem_bridge.redact import MAX_REPLY_UNITS, node_name, sanitise
from tandem_bridge.state import HOUR_S, Note, Sent, Task, closed, digest, ended
from tandem_bridge.status import hub_status
from tandem_protocol.network import backoff
from tandem_protocol.secrets import HUB_TOKEN, REDACTED

HEARTBEAT_S = 120
# Per round, so that a flood of one kind of work cannot starve the others.
PAGES = 5
REPLIES = 100
REVIEWS = 20
# Past this many unsent replies, rows stay at the hub.
MAX_UNSENT = 1000
MAX_NOTE_CHARS = 10_000
REPLY_STATUSES: dict[str | None, str] = {"answered": "replied", "cancelled": "cancelled"}
DOORBELLS = ("new_task", "new_message", "new_reply", "chained_reply", "broadcast")


class Courier:
    """One loop makes every call, so none races another. After a failure it starts over."""

    def __init__(self, hub: Hub, ledger: Ledger, policy: Policy, thread_id: str) -> None:
        self.dispatching = True
        self._hub, self._ledger, self._policy, self._thread_id = hub, ledger, policy, thread_id
        self._wake = ledger.watch()
        self._inbox_due = True
        self._reported: tuple[str, str | None] | None = None
        self._reported_at = 0.0
        self._reviewed_at: dict[str, float] = {}
        self._failed_sends: Counter[str] = Counter()

    async def run(self, poll_s: float) -> None:
        delays, poll_at = backoff(), 0.0
        while True:
            self._wake.clear()
            retry_s = outage.seconds_to_retry(self._ledger.state)
            try:
                if polling := time.monotonic() >= poll_at:
                    self._inbox_due = True
                await self._round(polling)
            except (Unavailable, Refused) as error:
                self._ledger.link(hub=False, trouble=node_name(str(error)))
                self._inbox_due, self._reported = True, None
                await asyncio.sleep(next(delays))
                continue
            self._ledger.link(hub=True, trouble=None)
            delays = backoff()
            if polling:
                poll_at = time.monotonic() + poll_s
            wait_s = min(poll_at - time.monotonic(), retry_s or poll_s)
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._wake.wait()

    async def listen(self) -> None:
        delays = backoff()
        while True:
            with suppress(Unavailable):
                async with aclosing(self._hub.doorbells()) as events:
                    async for event in events:
                        if event.get("type") == "connected":
                            # The hub may have restarted, and no doorbell is ever replayed.
                            delays, self._reported = backoff(), None
                            self._ledger.link(doorbell=True)
                            self._request_inbox()
                        elif event.get("type") in DOORBELLS:
                            self._request_inbox()
                        elif event.get("reason") == "superseded_by_new_connection":
                            raise Superseded(
                                f"Another program has connected to the hub as "
                                f"{self._policy.alias}, and two would share one inbox. Stop that "
                                "one, then start this bridge again."
                            )
            self._ledger.link(doorbell=False)
            await asyncio.sleep(next(delays))

    async def sign_off(self) -> None:
        while self._ledger.state.at("concluded"):
            await self._send_replies()
        await self._send_outcomes()
        await self._hub.report("offline")

    @property
    def _held(self) -> bool:
        return self._ledger.state.paused or not self.dispatching

    def _request_inbox(self) -> None:
        self._inbox_due = True
        self._wake.set()

    async def _round(self, polling: bool) -> None:
        if self._reported is None:
            await self._report()
        if self._inbox_due:
            await self._drain()
        if polling:
            await self._review_some()
            outage.release_if_stale(self._ledger)
        await self._dispatch()
        await self._report()
        await self._send_replies()
        await self._send_outcomes()

    async def _report(self) -> None:
        state = self._ledger.state
        running = next(iter(state.at("running")), None)
        report = hub_status(state), running.id if running else None
        if report == self._reported and abs(self._hub.now() - self._reported_at) < HEARTBEAT_S:
            return
        content = ""
        if running and (theirs := await self._hub.task(running.task_id)):
            # The hub marks a task as running when its very text is reported.
            if len(theirs.content.encode("utf-16-le", "replace")) <= 2 * MAX_REPLY_UNITS:
                content = theirs.content
            with suppress(Refused, Unavailable):
                await self._hub.call("mark_tasks_consumed", task_ids=[running.task_id])
        await self._hub.report(report[0], content)
        self._reported, self._reported_at = report, self._hub.now()

    async def _drain(self) -> None:
        self._inbox_due = False
        for _ in range(PAGES):
            if len(self._ledger.state.at("concluded")) >= MAX_UNSENT:
                break
            if not (rows := await self._hub.inbox()):
                return
            # All are saved before any is acked: one ack can take two rows of a retried task.
            for row in sorted(rows, key=lambda row: row.sent_at):
                await self._take(row)
            for row in rows:
                await self._hub.ack(row)
        self._request_inbox()

    async def _take(self, row: Row) -> None:
        ledger, policy = self._ledger, self._policy
        if row.id in ledger.state.tasks or row.id in ledger.state.notes:
            return
        if row.kind != "task":
            note = _note_from(row)
            note.reason = policy.refuse_note(ledger.state, note)
            note.waiting = note.reason is None
            if note.waiting and note.kind == "reply" and (sent := await self._answered_by(row)):
                note.task_id = sent.id
                ledger.save(note, sent.model_copy(update={"answered": True}))
            else:
                ledger.save(note)
            return
        # A retry's row names whoever retried it, but the text and the reply are the sender's.
        theirs = await self._hub.task(row.task_id) if row.id != row.task_id else None
        task = _task_from(row, theirs.sender if theirs else row.sender)
        for earlier in [each for each in ledger.state.open.values() if each.task_id == row.task_id]:
            ledger.save(ended(earlier, "withdrawn", "It was delivered again."))
        chars = len(row.content) + len(row.context)
        if reason := policy.refuse_arrival(ledger.state, task, chars, time.time()):
            task.quiet = policy.is_looping(ledger.state, task.sender)
            task = ended(task, "refused", reason)
        ledger.save(task)

    async def _answered_by(self, reply: Row) -> Sent | None:
        """A reply's row does not name its task, so the hub is asked about those that it may be."""
        awaited = [
            sent
            for sent in self._ledger.state.sent.values()
            if sent.kind == "task" and not sent.answered and reply.sender in (sent.to, "hub")
        ]
        for sent in reversed(awaited[-REVIEWS:]):
            theirs = await self._hub.task(sent.id)
            if theirs is None or theirs.open:
                continue
            if reply.sender == "hub" and theirs.status == "expired":
                return sent
            if theirs.result and reply.content.startswith(theirs.result):
                return sent
        return None

    async def _review_some(self) -> None:
        """Checks whether the waiting tasks that were checked longest ago still stand.

        No event tells of a cancel, a reassignment or an expiry, so the hub is asked.
        """
        state, before = self._ledger.state, self._reviewed_at
        self._reviewed_at = {task.id: before.get(task.id, 0) for task in state.at("waiting")}
        stalest = sorted(state.at("waiting"), key=lambda task: self._reviewed_at[task.id])
        for task in itertools.chain(filter(None, [state.current]), stalest[:REVIEWS]):
            await self._review(task)
            self._reviewed_at[task.id] = time.monotonic()

    async def _review(self, task: Task) -> bool:
        """Ends the task unless the network still wants it, and says whether it does."""
        theirs = await self._hub.task(task.task_id)
        if (fresh := self._ledger.state.open.get(task.id)) is None or fresh.outcome:
            return False
        if reason := self._withdrawal(theirs):
            self._ledger.save(ended(fresh, "withdrawn", reason))
            return False
        # The hub never expires a task that was acked.
        deadline = theirs and theirs.expires_at
        no_model = fresh.retries or self._ledger.state.links.model_trouble
        if no_model and not deadline:
            deadline = fresh.sent_at + HOUR_S
        if deadline and deadline < self._hub.now() and fresh.stage != "running":
            reason = "The task's time to live ran out before it could start."
            reason += " This node's model could not be used." if no_model else ""
            self._ledger.save(ended(fresh, "expired", reason))
            return False
        return True

    def _withdrawal(self, theirs: HubTask | None) -> str | None:
        if theirs is None:
            return "The hub no longer has it."
        if theirs.assignee != self._policy.alias:
            return f"It was reassigned to {node_name(theirs.assignee)}."
        return None if theirs.open else f"The hub has it as {node_name(theirs.status)}."

    async def _dispatch(self) -> None:
        ledger = self._ledger
        if self._held or ledger.state.current or not (task := outage.next_task(ledger.state)):
            return
        if not await self._review(task):
            return
        if reason := self._policy.refuse_start(ledger.state, task, time.time()):
            ledger.save(ended(task, "refused", reason))
        elif not self._held:
            seconds = self._policy.limits_of(task.sender).max_seconds
            ledger.update(task, stage="dispatched", thread_id=self._thread_id, max_seconds=seconds)

    async def _send_replies(self) -> None:
        # One that the hub keeps failing on goes last, and so holds up no other.
        unsent = sorted(self._ledger.state.at("concluded"), key=lambda t: self._failed_sends[t.id])
        for task in unsent[:REPLIES]:
            self._failed_sends[task.id] += 1
            await self._send(task)
            del self._failed_sends[task.id]

    async def _send(self, task: Task) -> None:
        """Reads the task first, since the hub would pass on a repeated reply to a failed task."""
        theirs = await self._hub.task(task.task_id)
        if theirs and theirs.status == "delivered":
            await self._drain()  # Our row was acked, so this may be a retry's, which is not ours.
        if task.id not in self._ledger.state.open:
            return
        status = REPLY_STATUSES.get(task.outcome, "failed")
        if theirs and (theirs.status, theirs.result) == (status, task.reply):
            self._ledger.save(closed(task, delivered=True))
        elif reason := self._withdrawal(theirs):
            self._ledger.save(closed(task, detail=f"The reply was not sent. {reason}"))
        else:
            try:
                if task.quiet:
                    await self._hub.call("cancel_task", task_id=task.task_id, reason=task.reply)
                else:
                    reply = {"text": task.reply, "status": status}
                    await self._hub.call("send_reply", in_reply_to=task.task_id, **reply)
            except Refused as refusal:
                detail = f"The hub refused the reply: {node_name(str(refusal))}"
                self._ledger.save(closed(task, detail=detail))
            else:
                self._ledger.save(closed(task, delivered=not task.quiet))

    async def _send_outcomes(self) -> None:
        """Sends proposals' outcomes as messages. One whose answer was lost goes out again."""
        unsent = [each for each in self._ledger.state.proposals.values() if each.message]
        for proposal in sorted(unsent, key=lambda each: self._failed_sends[each.id])[:REPLIES]:
            self._failed_sends[proposal.id] += 1
            told: dict[str, object] = {"delivered": True}
            try:
                await self._hub.call(
                    "send_message", alias=proposal.sender, message=proposal.message
                )
            except Refused as refusal:
                told = {"detail": f"The hub refused the outcome: {node_name(str(refusal))}"}
            self._ledger.save(proposal.model_copy(update={"message": None, **told}))
            del self._failed_sends[proposal.id]


def _clean(text: str) -> str:
    return HUB_TOKEN.sub(REDACTED, sanitise(text))


def _note_from(row: Row) -> Note:
    return Note(
        id=row.id,
        kind=re.sub(r"[^a-z_]", "", row.kind)[:40],
        sender=node_name(row.sender),
        text=_clean(row.content[:MAX_NOTE_CHARS]),
        sent_at=row.sent_at,
    )


def _task_from(row: Row, sender: str) -> Task:
    text = _clean(row.content)
    if context := _clean(row.context).strip():
        text += f"\n\nContext from the sender:\n{context}"
    if row.attachments:
        text += f"\n\n[Attachments were left out: {row.attachments}.]"
    return Task(
        id=row.id,
        task_id=row.task_id,
        sender=node_name(sender),
        forwarder=None if sender == row.sender else node_name(row.sender),
        origin=row.origin,
        text=text,
        text_sha256=digest(text),
        sent_at=row.sent_at,
        received_at=time.time(),
    )
