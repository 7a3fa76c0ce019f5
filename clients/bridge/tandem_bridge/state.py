"""The records of a bridge's ledger, the state that they fold into, and the steps of a task."""

import hashlib
import math
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from tandem_bridge.redact import fit_reply
from tandem_protocol.base import Wire
from tandem_protocol.bridges import TOKEN_PREFIX, Rights, Senders
from tandem_protocol.vocabulary import History

# `dispatched` is saved before the daemon is asked, and `concluded` before the hub is told.
Stage = Literal["waiting", "dispatched", "running", "concluded", "closed"]
# A task that the network has `withdrawn` gets no reply.
Outcome = Literal[
    "answered", "failed", "refused", "interrupted", "cancelled", "expired", "withdrawn"
]

HOUR_S = 3600
KEPT_TASKS = 1000
KEPT_NOTES = 200
KEPT_SENDS = 1000

# What is kept of a task and of its reply once it is closed. The thread has both in full.
PREVIEW_CHARS = 200


class Access(Wire):
    """How the node reaches its hub. It holds the path of the token's file, and never the token."""

    path: str
    is_node_config: bool
    poll_s: float


class Binding(Wire):
    """Ties a node of a hub to a thread."""

    type: Literal["binding"] = "binding"
    hub: str
    network: str | None
    alias: str
    thread_id: str
    history: History
    # None lets every node in.
    allow: list[str] | None
    limits: dict[str, int]
    chat_steering: bool = False
    # False once a person has taken the binding away.
    bound: bool = True
    # Older ledgers lack these two. The senders are a copy of the daemon's.
    access: Access | None = None
    senders: Senders | None = None

    @property
    def token_name(self) -> str:
        return TOKEN_PREFIX + self.alias

    @property
    def admitted(self) -> Senders:
        """Returns each sender's rights. Without `senders`, those on the list all have the same."""
        if self.senders:
            return self.senders
        rights = Rights(history=self.history, steering=self.chat_steering)
        if self.allow is None:
            return Senders(others=rights)
        return Senders(named=dict.fromkeys(self.allow, rights))

    def with_senders(self, senders: Senders) -> "Binding":
        return self.model_copy(update={"senders": senders, "allow": senders.allowed})


class Pause(Wire):
    """While paused, the bridge takes rows in and starts no turn."""

    type: Literal["pause"] = "pause"
    paused: bool


class Links(Wire):
    """Tells which of the bridge's connections are up. It means nothing once the bridge stops."""

    type: Literal["links"] = "links"
    hub: bool = False
    doorbell: bool = False
    daemon: bool = False
    thread: Literal["idle", "working", "waiting_input"] = "idle"
    # Why the hub cannot be reached, or why the bridge stopped.
    trouble: str | None = None
    # Why the model cannot be used, how many tries in a row found that, and when the next is due.
    model_trouble: str | None = None
    model_tries: int = 0
    model_retry_at: float = 0


class Task(Wire):
    """One delivery of a hub task; a retry is another. Each record replaces the one before."""

    type: Literal["task"] = "task"
    # The inbox row's id.
    id: str
    task_id: str
    sender: str
    # Who retried or reassigned it.
    forwarder: str | None = None
    origin: str | None = None
    text: str
    text_sha256: str
    # On the hub's clock. The other times are on this machine's.
    sent_at: float
    received_at: float
    started_at: float | None = None
    concluded_at: float | None = None
    stage: Stage = "waiting"
    thread_id: str | None = None
    turn_id: str | None = None
    # The time limit of its turn, which a later run of the bridge does not change.
    max_seconds: int | None = None
    tokens: int = 0
    cost_usd: float | None = None
    # How often it went back to waiting because the model could not be used, and how many of those
    # times the model had worked just before.
    retries: int = 0
    outages: int = 0
    # Set while a turn is under way, it is the order to stop that turn.
    outcome: Outcome | None = None
    # Fit for the sender to read, unlike `detail`.
    reason: str | None = None
    detail: str | None = None
    reply: str | None = None
    reply_sha256: str | None = None
    # Closed by a cancel, which sends its sender nothing that it could answer.
    quiet: bool = False
    # Whether the hub took the reply.
    delivered: bool = False

    @property
    def message_id(self) -> str:
        """The daemon makes one turn for each such id."""
        return f"anet:{self.id}" + (f":{self.retries}" if self.retries else "")

    @property
    def in_daemon(self) -> bool:
        return self.stage in ("dispatched", "running")

    @property
    def vouched(self) -> str | None:
        return self.origin and f"{self.origin} token"


class Note(Wire):
    """A row that is not a task: a message, a reply, a broadcast. It is kept and never answered."""

    type: Literal["note"] = "note"
    id: str
    kind: str
    sender: str
    text: str
    sent_at: float
    # It is the reply to this task, which this node sent.
    task_id: str | None = None
    # It is yet to be shown in the thread.
    waiting: bool = False
    # Why it is not shown there.
    reason: str | None = None


class Proposed(Wire):
    """Holds what a proposal's sender is to be told. The thread has the proposal in full."""

    type: Literal["proposal"] = "proposal"
    id: str
    task_id: str
    sender: str
    summary: str
    status: str
    # The outcome, for as long as it waits to be sent.
    message: str | None = None
    delivered: bool = False
    detail: str | None = None

    @property
    def settled(self) -> bool:
        return self.status not in ("pending", "accepted")


class Sent(Wire):
    """A task or a message that went out with a human's approval."""

    type: Literal["sent"] = "sent"
    id: str
    kind: str
    to: str
    answered: bool = False


class Spent(Wire):
    """The tokens of a sender's tasks that ended in one minute, and are no longer kept."""

    type: Literal["spent"] = "spent"
    sender: str
    # The end of that minute.
    at: float
    tokens: int


Record = Annotated[
    Binding | Pause | Links | Task | Note | Proposed | Sent | Spent, Field(discriminator="type")
]


@dataclass
class State:
    """A bridge's state is the result of applying its ledger's records in order."""

    binding: Binding | None = None
    paused: bool = False
    links: Links = field(default_factory=Links)
    # Each by row id, in the order of arrival.
    tasks: dict[str, Task] = field(default_factory=dict)
    notes: dict[str, Note] = field(default_factory=dict)
    # The tasks that are not closed.
    open: dict[str, Task] = field(default_factory=dict)
    proposals: dict[str, Proposed] = field(default_factory=dict)
    sent: dict[str, Sent] = field(default_factory=dict)
    spent: list[Spent] = field(default_factory=list)

    def apply(self, record: Record) -> None:
        match record:
            case Binding():
                self.binding = record
            case Pause():
                self.paused = record.paused
            case Proposed():
                self.proposals[record.id] = record
            case Sent():
                self.sent[record.id] = record
            case Spent():
                self.spent.append(record)
            case Links():
                self.links = record
            case Note():
                self.notes[record.id] = record
            case Task():
                self.tasks[record.id] = self.open[record.id] = record
                if record.stage == "closed":
                    del self.open[record.id]

    def at(self, stage: Stage) -> list[Task]:
        return [task for task in self.open.values() if task.stage == stage]

    @property
    def current(self) -> Task | None:
        """Returns the task that the daemon has. There is at most one."""
        return next((task for task in self.open.values() if task.in_daemon), None)

    @property
    def unshown(self) -> list[Note]:
        return [note for note in self.notes.values() if note.waiting]

    def hourly_tokens(self, now: float) -> Counter[str]:
        """Returns the tokens that each sender's tasks have used in the last hour."""
        used = Counter[str]()
        for task in self.tasks.values():
            if task.tokens and now - (task.concluded_at or 0) < HOUR_S:
                used[task.sender] += task.tokens
        for each in self.spent:
            if now - each.at < HOUR_S:
                used[each.sender] += each.tokens
        return used

    def records_to_keep(self, now: float) -> list[Record]:
        """Returns open tasks, those that still count against a limit, and the newest of the rest.

        Every proposal stays, since the thread lists them for ever and none may be told twice.
        """
        newest = set(list(self.tasks)[-KEPT_TASKS:])
        last_sent = max((task.sent_at for task in self.tasks.values()), default=0)
        tasks, spent = [], Counter[tuple[str, float]]()
        for each in self.spent:
            if now - each.at < HOUR_S:
                spent[each.sender, each.at] += each.tokens
        for task in self.tasks.values():
            in_last_hour = now - (task.concluded_at or now) < HOUR_S
            in_last_minute = task.turn_id and in_last_hour and last_sent - task.sent_at < 60
            if task.id in newest or task.id in self.open or in_last_minute:
                tasks.append(task)
            elif task.tokens and task.concluded_at and in_last_hour:
                spent[task.sender, 60 * math.ceil(task.concluded_at / 60)] += task.tokens
        binding = [self.binding] if self.binding else []
        notes = list(self.notes.values())
        return [
            *binding,
            Pause(paused=self.paused),
            self.links,
            *tasks,
            *(Spent(sender=sender, at=at, tokens=tokens) for (sender, at), tokens in spent.items()),
            *(note for note in notes[:-KEPT_NOTES] if note.waiting),
            *notes[-KEPT_NOTES:],
            *self.proposals.values(),
            *list(self.sent.values())[-KEPT_SENDS:],
        ]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def ended(task: Task, outcome: Outcome, reason: str) -> Task:
    """Ends a task without an answer. If it has a turn, that must be stopped first."""
    task = task.model_copy(update={"outcome": outcome, "reason": reason})
    return task if task.in_daemon else concluded(task)


def concluded(task: Task, answer: str | None = None) -> Task:
    """Prepares the reply. Without an `answer`, it gives the task's outcome and reason."""
    task = task.model_copy(update={"concluded_at": task.concluded_at or time.time()})
    if task.outcome == "withdrawn":
        return closed(task)
    if task.outcome == "cancelled":  # The person's word holds even if the turn got to its end.
        answer = None
    if answer is not None:
        task = task.model_copy(update={"outcome": "answered", "reason": None})
    reply = fit_reply(answer or f"{str(task.outcome).capitalize()}: {task.reason}")
    return task.model_copy(
        update={
            "stage": "concluded",
            "text": task.text[:PREVIEW_CHARS],
            "reply": reply,
            "reply_sha256": digest(reply),
        }
    )


def closed(task: Task, *, delivered: bool = False, detail: str | None = None) -> Task:
    """Marks a task as done with, and keeps only the start of its texts."""
    return task.model_copy(
        update={
            "stage": "closed",
            "delivered": delivered,
            "detail": detail or task.detail,
            "text": task.text[:PREVIEW_CHARS],
            "reply": task.reply and task.reply[:PREVIEW_CHARS],
        }
    )
