"""Deals with the daemon: runs each task as a turn, and shows other nodes' messages in the thread.

Nothing here answers an approval, and the server would not let it.
"""

import asyncio
import gc
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tandem_bridge import outage
from tandem_bridge.errors import Unbound
from tandem_bridge.ledger import Ledger
from tandem_bridge.policy import Policy, not_allowed
from tandem_bridge.redact import fit_reply, sanitise
from tandem_bridge.state import Note, Outcome, Pause, Proposed, State, Task, concluded, ended
from tandem_protocol.bridges import Senders
from tandem_protocol.errors import ErrorCode
from tandem_protocol.events import (
    BindingChanged,
    BridgeOrdered,
    Delta,
    ProposalUpdated,
    ThreadDeleted,
    TurnCompleted,
)
from tandem_protocol.items import Peer, TextInput
from tandem_protocol.methods.bridges import BindingRead, ProposalList
from tandem_protocol.methods.turns import TurnSteer
from tandem_protocol.secrets import redact
from tandem_protocol.turns import Proposal, Tokens, Turn
from tandem_sdk import CaughtUp, ConnectionLost, Disconnected, LiveThread, RpcError, SdkError
from tandem_sdk.display import one_line
from tandem_sdk.transcript import Event

RECENT_TURNS = 10
# The thread is joined afresh after this many turns, so that its transcript does not pile up.
TURNS_PER_SUBSCRIPTION = 100
RETRY_S = 1.0

SUMMARY_CHARS = 200
PROPOSAL_OUTCOMES = {
    "applied": "was accepted and carried out",
    "failed": "was accepted, but could not be carried out",
    "rejected": "was rejected",
}

# The thread's queue is limited, and chatter must not take the room of tasks and scripts.
MAX_QUEUED_NOTES = 10
DELETED = "The thread was deleted. Bind the bridge to another."


class Runner:
    """Runs one task at a time as a turn, and makes a reply of its answer."""

    def __init__(
        self,
        thread: LiveThread,
        ledger: Ledger,
        policy: Policy,
        secrets: Callable[[], set[str]],
    ) -> None:
        self._thread, self._ledger, self._policy, self._secrets = thread, ledger, policy, secrets
        self._wake = ledger.watch()
        self._stopping = False
        self._turns_seen = 0

    @property
    def thread(self) -> LiveThread:
        return self._thread

    def stop(self) -> None:
        """Makes `run` end its turn and return, so that the task's sender is told."""
        self._stopping = True
        self._wake.set()

    async def run(self) -> None:
        while not self._stopping:
            self._turns_seen = 0
            self._record_links(connected=True)
            async with asyncio.TaskGroup() as group:
                reader = group.create_task(self._read())
                await self._work()
                reader.cancel()
            if not self._stopping:
                await self._rejoin()
                # The old transcript is in a cycle, and the `tandem` command collects very rarely.
                gc.collect()

    async def _rejoin(self) -> None:
        old = self._thread
        with suppress(ConnectionLost):  # Then the old handle serves for another while.
            self._thread = await old.client.resume_thread(old.id, recent_turns=RECENT_TURNS)
            with suppress(SdkError):  # Its end. A person's order may have come just before.
                async for event in old.events():
                    await self._handle(event)

    async def _read(self) -> None:
        await self._read_senders()
        await self._list_proposals()
        async for event in self._thread.events():
            if not isinstance(event, Delta):
                await self._handle(event)
                was = self._ledger.state.links.daemon and not isinstance(event, Disconnected)
                self._record_links(was or isinstance(event, CaughtUp))
                self._wake.set()

    async def _handle(self, event: Event) -> None:
        ledger = self._ledger
        match event:
            case ThreadDeleted():
                raise Unbound(DELETED)
            case TurnCompleted():
                self._turns_seen += 1
                if event.turn.status == "completed" and event.turn.usage:
                    outage.release(ledger)  # The model has answered someone.
            case BindingChanged():
                self._follow_senders(event.binding.senders)
            case ProposalUpdated():
                await self._record_proposal(event.proposal)
            case CaughtUp():
                await self._read_senders()
                await self._list_proposals()
            case BridgeOrdered(action="cancel"):
                if (task := ledger.state.open.get(event.task or "")) and not task.outcome:
                    ledger.save(ended(task, "cancelled", "A person here cancelled the task."))
            case BridgeOrdered():
                ledger.save(Pause(paused=event.action == "pause"))
                ledger.link(model_retry_at=0)

    async def _read_senders(self) -> None:
        with suppress(ConnectionLost):  # Asked again when the connection is back.
            request = BindingRead(thread_id=self._thread.id)
            self._follow_senders((await self._thread.client.connection.call(request)).senders)

    def _follow_senders(self, senders: Senders | None) -> None:
        """Keeps a copy of the daemon's list, by which tasks are refused as they arrive."""
        ledger = self._ledger
        if not senders or not ledger.state.binding or senders == self._policy.senders:
            return
        self._policy.senders = senders
        ledger.save(ledger.state.binding.with_senders(senders))
        for task in list(ledger.state.open.values()):
            if not task.outcome and senders.rights_of(task.sender) is None:
                ledger.save(ended(task, "refused", not_allowed(task.sender)))

    async def _list_proposals(self) -> None:
        """Brings the ledger up to date with the thread's proposals.

        A person may settle one while the bridge is away, however old its task is.
        """
        with suppress(ConnectionLost):  # Asked again when the connection is back.
            request = ProposalList(thread_id=self._thread.id)
            for proposal in (await self._thread.client.connection.call(request)).data:
                await self._record_proposal(proposal)

    async def _record_proposal(self, proposal: Proposal) -> None:
        # With shared history the events of other agents' turns come here too.
        if proposal.sender is None or proposal.sender.name != self._thread.client.info.name:
            return
        workspace = Path(self._thread.transcript.thread.cwd)
        if record := _proposal_change(self._ledger.state, proposal, workspace):
            if record.settled:
                secrets = await asyncio.to_thread(self._secrets)
                record = _with_message(record, proposal.note, secrets)
            self._ledger.save(record)

    def _record_links(self, connected: bool) -> None:
        transcript = self._thread.transcript
        activity = "working" if transcript.running else "idle"
        if "waitingOnApproval" in transcript.thread.status.active_flags:
            activity = "waiting_input"
        self._ledger.link(daemon=connected, thread=activity)

    async def _work(self) -> None:
        while True:
            self._wake.clear()
            if task := self._ledger.state.current:
                await self._run_task(task)
            elif self._stopping or (
                self._turns_seen >= TURNS_PER_SUBSCRIPTION and self._ledger.state.links.daemon
            ):
                return
            else:
                await self._wake.wait()

    async def _run_task(self, task: Task) -> None:
        if task.thread_id != self._thread.id:
            self._give_up(task, "interrupted", "This node was bound anew. Send the task again.")
            return
        while True:
            try:
                turn = await self._follow(task, await self._start(task))
            except ConnectionLost:
                await asyncio.sleep(RETRY_S)
            except RpcError as error:
                if error.code == ErrorCode.NOT_FOUND:
                    raise
                if error.code == ErrorCode.CONFIG and outage.hold(
                    self._ledger, self._latest(task), str(error)
                ):
                    return
                queue_is_full = error.code == ErrorCode.LIMIT and self._thread.transcript.queue
                if not queue_is_full or self._latest(task).outcome:
                    self._give_up(task, "failed", "This node could not start the task.", error)
                    return
                await asyncio.sleep(RETRY_S)
            else:
                await self._conclude(task, turn)
                return

    async def _start(self, task: Task) -> Turn:
        """Starts a task's turn.

        This is safe to repeat after any crash, since the same id gives the same turn.
        """
        turn = await self._thread.start_turn(
            task.text,
            client_user_message_id=task.message_id,
            peer=Peer(name=task.sender, task_id=task.task_id, vouched=task.vouched),
            budget=self._policy.budget(self._ledger.state, task, time.time()),
        )
        if turn.status != "inProgress":
            while turn.id not in self._thread.transcript.turns and self._thread.older_cursor:
                await self._thread.load_older()
        return turn

    async def _follow(self, task: Task, turn: Turn) -> Turn:
        interrupted = False
        while True:
            self._wake.clear()
            known = self._thread.transcript.turns.get(turn.id)
            if known and known.status != "inProgress":
                return known
            task = self._supervise(self._latest(task), known or turn)
            if task.outcome and not interrupted:
                interrupted = True
                with suppress(RpcError):  # It has just ended.
                    await self._thread.interrupt(turn.id)
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_S):
                    await self._wake.wait()
                    continue
            if not self._ledger.state.links.daemon:
                await self._start(task)  # A daemon that was stopped comes back only for a call.

    def _supervise(self, task: Task, turn: Turn) -> Task:
        """Records how far the turn is, and any reason to stop it."""
        if task.stage == "dispatched" and not turn.queued:
            task = self._ledger.update(
                task, stage="running", turn_id=turn.id, started_at=time.time()
            )
        if self._stopping and not task.outcome:
            reason = "This node's bridge was stopped. Send the task again later."
            return self._ledger.update(task, outcome="interrupted", reason=reason)
        return task

    async def _conclude(self, task: Task, turn: Turn) -> None:
        answer = None
        if turn.status == "completed" and (text := sanitise(turn.answer or "")).strip():
            answer = redact(text, await asyncio.to_thread(self._secrets))
        task, used = self._latest(task), turn.usage or Tokens()
        costs = [cost for cost in (task.cost_usd, used.cost_usd) if cost is not None]
        task = task.model_copy(
            update={
                "turn_id": turn.id,
                "tokens": task.tokens + used.total_tokens,
                "cost_usd": sum(costs) if costs else None,
                # A provider's error can name hosts, paths and accounts, so it stays here.
                "detail": turn.error and turn.error.message,
            }
        )
        # A second turn would propose the same again.
        if (error := turn.error) and error.model_unusable and not turn.proposals:
            if outage.hold(self._ledger, task, error.message):
                return
        elif turn.status != "interrupted":
            outage.release(self._ledger)
        if not task.outcome:
            task.outcome, task.reason = _ending(turn)
            if turn.error and turn.error.spent:
                task.reason = self._policy.explain_spent(
                    self._ledger.state, task, turn.error.spent, time.time()
                )
        self._ledger.save(concluded(task, answer))

    def _give_up(
        self, task: Task, outcome: Outcome, reason: str, error: Exception | None = None
    ) -> None:
        task = self._latest(task).model_copy(update={"detail": error and str(error)})
        if not task.outcome:
            task.outcome, task.reason = outcome, reason
        self._ledger.save(concluded(task))

    def _latest(self, task: Task) -> Task:
        return self._ledger.state.tasks[task.id]


def _ending(turn: Turn) -> tuple[Outcome, str]:
    """Returns what the sender is told if the turn gave no answer."""
    if turn.status == "interrupted":
        return "interrupted", "The task was stopped on this node. Send it again if you need it."
    if turn.error and turn.error.codex_error_info == "contextWindowExceeded":
        return "failed", "The task did not fit the model's context. Ask for less at once."
    if turn.status == "failed":
        return "failed", "The task met an error on this node. Its owner can see which."
    return "failed", "The task ended without an answer."


def _proposal_change(state: State, proposal: Proposal, workspace: Path) -> Proposed | None:
    """Returns the record to save, if any. An outcome is final: events can come out of order."""
    known = state.proposals.get(proposal.id)
    peer = proposal.sender and proposal.sender.peer
    if not peer or (known and (known.settled or known.status == proposal.status)):
        return None
    return Proposed(
        id=proposal.id,
        task_id=peer.task_id or "",
        sender=peer.name,
        summary=one_line(_summary(proposal, workspace))[:SUMMARY_CHARS],
        status=proposal.status,
    )


def _with_message(record: Proposed, note: str | None, secrets: Iterable[str]) -> Proposed:
    """Words the outcome for the sender, who must not learn of any person or error."""
    text = (
        f"Proposal {record.id} of task {record.task_id} ({record.summary}) "
        f"{PROPOSAL_OUTCOMES[record.status]}."
    )
    if note and note.strip():
        text += f"\nThe person's note: {note}"
    return record.model_copy(update={"message": fit_reply(redact(sanitise(text), secrets))})


def _summary(proposal: Proposal, workspace: Path) -> str:
    if proposal.changes is None:
        return (proposal.text or "").partition(":\n")[0]
    paths = (Path(change.path) for change in proposal.changes)
    names = (
        str(p.relative_to(workspace)) if p.is_relative_to(workspace) else p.name for p in paths
    )
    return f"Change {', '.join(names)}"


async def show_notes(current: Callable[[], LiveThread], ledger: Ledger, policy: Policy) -> None:
    """Shows the network's messages, replies and broadcasts in the thread. None is answered."""
    changed = ledger.watch()
    while True:
        changed.clear()
        state = ledger.state
        with suppress(ConnectionLost):
            for note in state.unshown:
                if state.links.daemon and not ledger.state.paused:
                    rights = policy.senders.rights_of(note.sender)
                    await _show(current(), ledger, note, bool(rights and rights.steering))
        with suppress(TimeoutError):
            async with asyncio.timeout(RETRY_S if ledger.state.unshown else None):
                await changed.wait()


async def _show(thread: LiveThread, ledger: Ledger, note: Note, steering: bool) -> None:
    """Puts a peer's message into the thread.

    This is safe to repeat, since the daemon takes a steer and a turn with one id as one.
    """
    peer = Peer.model_validate({"name": note.sender, "kind": note.kind, "task_id": note.task_id})
    message_id, reason = f"anet:{note.id}", None
    if not (steering and note.kind == "message" and await _steer(thread, note, peer, message_id)):
        if sum(turn.traits.is_notice for turn in thread.transcript.queue) >= MAX_QUEUED_NOTES:
            return
        try:
            await thread.start_turn(note.text, client_user_message_id=message_id, peer=peer)
        except RpcError as error:
            if error.code == ErrorCode.LIMIT and thread.transcript.queue:
                return
            reason = str(error)
    ledger.save(note.model_copy(update={"waiting": False, "reason": reason}))


async def _steer(thread: LiveThread, note: Note, peer: Peer, message_id: str) -> bool:
    """Tries to steer the running turn with a message, and returns True if that worked.

    The daemon decides: with private history the bridge cannot tell whose turn is running.
    """
    if running := thread.transcript.running:
        request = TurnSteer(
            thread_id=thread.id,
            expected_turn_id=running.id,
            input=[TextInput(text=note.text)],
            client_user_message_id=message_id,
            peer=peer,
        )
        with suppress(RpcError):
            await thread.client.call(request)
            return True
    return False
