"""Defines the state of a thread and of its turns, which the records are folded into.

In a long thread most finished turns are packed, and are read from the cache's file when they are
asked for. `TurnTable` and `History` hide that. To look through all turns, use their outlines.
"""

import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Any, Self, overload
from weakref import WeakValueDictionary

from tandem_protocol import events as ev
from tandem_protocol.bridges import Binding
from tandem_protocol.goals import Goal
from tandem_protocol.items import Change, Item
from tandem_protocol.kinds import KINDS, KindTraits, TurnKind
from tandem_protocol.threads import Grant, TokenUsage
from tandem_protocol.turns import Proposal, Tokens, Turn, TurnStatus, Undone
from tandem_protocol.vocabulary import Role
from tandem_server.core.authority import Authority, Ceiling
from tandem_server.core.checkpoints import EditedFile, Span, TurnFiles
from tandem_server.core.conversation import Entry, Message, ModelChoice, ToolCall, ToolResult, Usage
from tandem_server.core.secrets import Secrets
from tandem_server.ledger import records as r
from tandem_server.ledger.blobs import Blob

SEEN_FIELDS = tuple(r.SeenFile.model_fields)
_seen_row = attrgetter(*SEEN_FIELDS)


@dataclass
class OpenStep:
    """A reply whose calls do not all have a result yet. Calls are keyed by their items' ids."""

    reply: r.ModelReplied
    calls: dict[str, ToolCall]
    results: dict[str, ToolResult] = field(default_factory=dict)
    # These calls passed the gates, and so may have had effects.
    begun: set[str] = field(default_factory=set)


@dataclass
class Bill:
    """The tokens and the money that some model requests used."""

    usage: Usage = field(default_factory=Usage)
    cost_usd: float | None = None

    def add(self, record: r.Billed | r.SideQuestionAsked) -> None:
        self.usage += record.usage
        if record.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0) + record.cost_usd

    @property
    def tokens(self) -> Tokens:
        return Tokens(
            total_tokens=self.usage.input + self.usage.output,
            input_tokens=self.usage.input,
            cached_input_tokens=self.usage.cached,
            cache_write_input_tokens=self.usage.cache_write,
            output_tokens=self.usage.output,
            reasoning_output_tokens=self.usage.reasoning,
            cost_usd=self.cost_usd,
            estimated_tokens=self.usage.estimated,
        )


class SeenFiles(Mapping[str, r.SeenFile]):
    """What the model last saw of each file, newest last. Plain rows keep it small."""

    def __init__(self) -> None:
        self.rows: dict[str, tuple[Any, ...]] = {}

    def __getitem__(self, path: str) -> r.SeenFile:
        return r.SeenFile(**dict(zip(SEEN_FIELDS, self.rows[path], strict=True)))

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, rows: dict[str, tuple[Any, ...]]) -> None:
        for path, row in rows.items():
            self.rows.pop(path, None)
            self.rows[path] = row

    @staticmethod
    def rows_of(files: Mapping[str, r.SeenFile]) -> dict[str, tuple[Any, ...]]:
        return {path: _seen_row(file) for path, file in files.items()}


@dataclass(eq=False)
class TurnState:
    """All that is known of one turn."""

    # Clients are shown this. It changes in place, so encode or copy it before the next record.
    view: Turn
    # These two are None if their line is damaged. `authority` is also None until the turn starts.
    request: r.TurnQueued | None = None
    authority: Authority | None = None
    started_ms: int = 0
    # The turn had this many items when its sandbox was last narrowed.
    narrowed_at: int = 0
    # `seq` is that of the turn's last change. `places` holds each item's index, and the seq of its
    # last change.
    seq: int = 0
    places: dict[str, tuple[int, int]] = field(default_factory=dict)
    # A hook must pass its message, and neither a refusal nor a request shows that it has answered.
    awaits_screening: bool = False
    bill: Bill = field(default_factory=Bill)
    approval: r.ApprovalRequested | None = None
    verdict: r.GoalChecked | None = None
    check_files: r.CheckFilesSeen | None = None
    seen_files: dict[str, r.SeenFile] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    # For each span, these are the numbers of items that the turn had at its start and its end.
    span_items: list[tuple[int, int | None]] = field(default_factory=list)
    # The indexes of the spans in which files changed. Older ledgers do not record them.
    changed_spans: list[int] | None = None
    # The manifests in which it changed only versions and dependencies.
    only_versions: list[str] = field(default_factory=list)
    # For each command that has ended, this is the number of items that the turn had then.
    ended_at: dict[str, int] = field(default_factory=dict)
    edits: list[EditedFile] = field(default_factory=list)
    # A task's edits are only proposed.
    proposed_edits: list[EditedFile] = field(default_factory=list)
    # Until they are, this has each file's edit by its path. `staged_by` is the last edit's item.
    staged: dict[str, tuple[EditedFile, Change]] = field(default_factory=dict)
    staged_by: str = ""
    # These files are being written, or were when the daemon was killed.
    pending_edits: list[EditedFile] = field(default_factory=list)

    # `entries` is the turn's share of the model's history. No request has held `unseen` yet.
    entries: list[Entry] = field(default_factory=list)
    unseen: list[Message] = field(default_factory=list)
    # These are its messages and steps as they first were, before compaction changed `entries`.
    archive: list[Entry] = field(default_factory=list)
    # These messages are the sender's own words, or the text of a task.
    sender_messages: list[Message] = field(default_factory=list)
    # These injected messages also say what to do. Both lists outlast a compaction in mid-turn.
    instructions: list[Message] = field(default_factory=list)
    context: dict[str, r.Injected] = field(default_factory=dict)
    # The turn was compacted, so its entries stand in for all earlier turns too.
    restarts_history: bool = False
    choice: ModelChoice | None = None
    step: OpenStep | None = None

    @property
    def id(self) -> str:
        return self.view.id

    @property
    def kind(self) -> TurnKind:
        return self.view.kind

    @property
    def status(self) -> TurnStatus:
        return self.view.status

    @property
    def started(self) -> bool:
        return self.view.started_at is not None

    @property
    def undone(self) -> Undone | None:
        return self.view.undone

    @property
    def item_count(self) -> int:
        return len(self.view.items)

    @property
    def has_plan(self) -> bool:
        return bool(self.view.plan)

    @property
    def has_files(self) -> bool:
        """Returns True if the turn needs anything in the checkpoint store."""
        edits = self.edits or self.pending_edits or self.proposed_edits or self.staged
        return bool(self.spans or edits or self.seen_files)

    @property
    def changed(self) -> tuple[list[str], int, int]:
        """Returns the paths that the turn changed, and the numbers of lines added and removed."""
        changes = self.view.changes
        added = sum(each.added or 0 for each in changes)
        return [each.path for each in changes], added, sum(each.removed or 0 for each in changes)

    @property
    def seen_rows(self) -> dict[str, tuple[Any, ...]]:
        return SeenFiles.rows_of(self.seen_files)

    @property
    def human_client(self) -> str | None:
        """Returns the name of the program that a person sent it with, or None if no person did."""
        sender = self.view.sender
        return sender.client or "" if sender and sender.role == "human" else None

    @property
    def is_open(self) -> bool:
        return self.view.status == "inProgress" or bool(self.view.open_items)

    @property
    def traits(self) -> KindTraits:
        return KINDS[self.view.kind]

    @property
    def by_human(self) -> bool:
        return self.request is not None and self.request.principal.role == "human"

    @property
    def origin(self) -> tuple[str, str | None] | None:
        """Returns the names of the sender's token and of the peer behind it."""
        sender = self.view.sender
        return (sender.name, sender.peer.name if sender.peer else None) if sender else None

    @property
    def is_task(self) -> bool:
        """Returns True if another agent sent the turn, or if damage has left its sender unknown."""
        if self.request:
            return self.request.principal.role == "agent"
        return self.authority is None or self.authority.workspace_only

    @property
    def remembered(self) -> bool:
        """Returns True if the turn is part of the conversation that the model gets."""
        view = self.view
        undone = view.undone is not None and view.undone.conversation
        return view.started_at is not None and self.traits.remembered and not undone

    @property
    def files(self) -> TurnFiles:
        root = self.authority.workspace if self.authority else ""
        return TurnFiles(root=root, spans=tuple(self.spans), edits=tuple(self.edits))

    def granted(self, item_id: str) -> bool:
        """Returns True if this turn made the call, and has not been narrowed since."""
        return item_id in self.places and self.places[item_id][0] >= self.narrowed_at

    def item(self, item_id: str) -> Item | None:
        place = self.places.get(item_id)
        return self.view.items[place[0]] if place else None


@dataclass(eq=False, slots=True)
class PackedTurn:
    """A finished turn as bytes. Its other fields are copies of `TurnState`'s of the same names."""

    whole: Blob
    # This is its view as clients get it.
    json: Blob
    seen: Blob
    # These changes to its entries wait until it is unpacked.
    deferred: tuple[Callable[[TurnState], None], ...] = field(default=(), kw_only=True)
    id: str
    seq: int
    kind: TurnKind
    status: TurnStatus
    started: bool
    undone: Undone | None
    item_count: int
    has_plan: bool
    has_files: bool
    changed: tuple[list[str], int, int]
    human_client: str | None
    is_open: bool
    is_task: bool
    origin: tuple[str, str | None] | None
    remembered: bool
    restarts_history: bool

    @classmethod
    def of(cls, turn: TurnState) -> Self:
        names = (each.name for each in fields(cls) if each.type is not Blob and not each.kw_only)
        return cls(
            Blob(pickle.dumps(turn, pickle.HIGHEST_PROTOCOL)),
            Blob(turn.view.model_dump_json().encode()),
            Blob(pickle.dumps(turn.seen_rows)),
            **{name: getattr(turn, name) for name in names},
        )

    def unpack(self) -> TurnState:
        turn: TurnState = pickle.loads(self.whole.read())
        for change in self.deferred:
            change(turn)
        return turn

    @property
    def seen_rows(self) -> dict[str, tuple[Any, ...]]:
        rows: dict[str, tuple[Any, ...]] = pickle.loads(self.seen.read())
        return rows


# This is what is known of a turn without unpacking it.
Outline = TurnState | PackedTurn


class TurnTable(Mapping[str, TurnState]):
    """A thread's turns by id, in the order in which they were sent.

    A packed turn that is read stays in memory only while something refers to it. One that the fold
    reads stays until it is packed again, since the fold may have changed it.
    """

    def __init__(self, outlines: dict[str, Outline] | None = None) -> None:
        self.outlines = outlines or {}
        # While the fold applies a record, these are its thread of execution and the record's seq.
        self.applying: tuple[int, int] | None = None
        # These turns are in every request, and are held here so that they are unpacked only once.
        self.in_use: list[TurnState] = []
        # This is the id of the latest task, and what it sees of the turns before it.
        self.shared: tuple[str, list[Entry]] | None = None
        self._read_by_fold: dict[str, int] = {}
        self._unpacked = WeakValueDictionary[PackedTurn, TurnState]()

    def __reduce__(self) -> tuple[Any, ...]:
        return TurnTable, (self.outlines,)

    def __getitem__(self, turn_id: str) -> TurnState:
        turn = self.outlines[turn_id]
        if isinstance(turn, PackedTurn):
            turn = self._unpacked.get(turn) or self._unpacked.setdefault(turn, turn.unpack())
        if (applying := self.applying) and applying[0] == threading.get_ident():
            self.outlines[turn_id], self._read_by_fold[turn_id] = turn, applying[1]
        return turn

    def __contains__(self, turn_id: object) -> bool:
        return turn_id in self.outlines

    def __iter__(self) -> Iterator[str]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)

    def change_entries(self, turn_ids: list[str], change: Callable[[TurnState], None]) -> None:
        """Lets the fold change many turns' entries without unpacking them. `change` is pickled."""
        assert self.applying
        for turn_id in turn_ids:
            turn = self.outlines[turn_id]
            if isinstance(turn, PackedTurn) and turn not in self._unpacked:
                self.outlines[turn_id] = replace(turn, deferred=(*turn.deferred, change))
                self._read_by_fold[turn_id] = self.applying[1]
            else:
                change(self[turn_id])

    def pack(self) -> None:
        """Packs the finished turns, except those that share a proposal with the thread's state."""
        self.in_use = []
        for turn in list(self.outlines.values()):
            if isinstance(turn, TurnState) and not turn.is_open and not turn.view.proposals:
                self.outlines[turn.id] = PackedTurn.of(turn)

    def blobs(self) -> list[Blob]:
        packed = (each for each in self.outlines.values() if isinstance(each, PackedTurn))
        return [blob for each in packed for blob in (each.whole, each.json, each.seen)]

    def adopt(self, earlier: "TurnTable", seq: int) -> None:
        """Takes the packed turns of the same thread as it was at `seq`, where they still hold."""
        for turn_id, packed in earlier.outlines.items():
            own = self.outlines.get(turn_id)
            if own and isinstance(packed, PackedTurn) and self._read_by_fold.get(turn_id, 0) <= seq:
                if turn := own if isinstance(own, TurnState) else self._unpacked.pop(own, None):
                    self._unpacked[packed] = turn
                self.outlines[turn_id] = packed
                self._read_by_fold.pop(turn_id, None)


class History(Sequence[TurnState]):
    """The turns that have left the queue, in order."""

    def __init__(self, turns: TurnTable) -> None:
        self.ids: list[str] = []
        self._turns = turns

    @overload
    def __getitem__(self, index: int) -> TurnState: ...
    @overload
    def __getitem__(self, index: slice) -> list[TurnState]: ...
    def __getitem__(self, index: int | slice) -> TurnState | list[TurnState]:
        if isinstance(index, slice):
            return [self._turns[each] for each in self.ids[index]]
        return self._turns[self.ids[index]]

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, turn: object) -> bool:
        return isinstance(turn, TurnState) and turn.id in self.ids

    def index(self, turn: Any, start: int = 0, stop: int | None = None) -> int:
        return self.ids.index(turn.id, start, len(self.ids) if stop is None else stop)

    def outlines(self, start: int = 0, stop: int | None = None) -> list[Outline]:
        return [self._turns.outlines[each] for each in self.ids[start:stop]]

    def newest(self, wanted: Callable[[Outline], object]) -> Iterator[TurnState]:
        """Yields the wanted turns, newest first, and unpacks no others."""
        outlines = self._turns.outlines
        return (self._turns[each] for each in reversed(self.ids) if wanted(outlines[each]))


@dataclass
class ThreadState:
    """All that is known of one thread. Only the fold changes what the records hold."""

    header: r.ThreadCreated
    cwd: str
    updated_ms: int
    seq: int = 0
    # Humans chose these config keys. If a script made the thread, its keys stay in the header.
    settings: dict[str, Any] = field(default_factory=dict)
    # These are the changes of permissions among those settings, by their seq.
    ceilings: dict[int, Ceiling] = field(default_factory=dict)
    # Older ledgers do not record it.
    checkout: r.Checkout | None = None
    name: str | None = None
    preview: str = ""
    archived: bool = False
    turns: TurnTable = field(default_factory=TurnTable)
    # `history` holds the turns that have left the queue, and `queue` the rest. Both are in order.
    history: History = field(init=False)
    queue: dict[str, TurnState] = field(default_factory=dict)
    # This maps a principal's role, name and message id to the id of the turn with that message.
    messages: dict[tuple[Role, str, str], str] = field(default_factory=dict)
    prompts: dict[str, r.PromptSet] = field(default_factory=dict)
    # This is the hash of the prompt that the newest request used, not counting tasks.
    prompt: str = ""
    binding: Binding | None = None
    goal: Goal | None = None
    # These turns were taken out of the conversation after a summary had covered them.
    summarised_undos: list[str] = field(default_factory=list)
    # These are the ids of the threads that this one has spawned.
    subagents: list[str] = field(default_factory=list)
    proposals: dict[str, r.Proposed] = field(default_factory=dict)
    grants: dict[str, Grant] = field(default_factory=dict)
    seen_files: SeenFiles = field(default_factory=SeenFiles)
    choice: ModelChoice | None = None
    context_window: int | None = None
    bill: Bill = field(default_factory=Bill)
    last_bill: Bill = field(default_factory=Bill)
    # The listener gets each event that a record gives. Without one, no events are built.
    listener: Callable[[ev.Notification], None] | None = None
    # These values are masked in new records. They are learned from files, and never stored.
    secrets: Secrets = field(default_factory=Secrets, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.history = History(self.turns)

    @property
    def id(self) -> str:
        return self.header.id

    @property
    def has_files(self) -> bool:
        """Returns True if the thread needs anything in the checkpoint store."""
        return any(turn.has_files for turn in self.history.outlines())

    @property
    def pending_proposals(self) -> list[Proposal]:
        return [p.proposal for p in self.proposals.values() if p.proposal.status == "pending"]

    @property
    def token_usage(self) -> TokenUsage:
        return TokenUsage(
            last=self.last_bill.tokens,
            total=self.bill.tokens,
            model_context_window=self.context_window,
        )

    def emit(self, kind: type[ev.Notification], about: TurnState | None, /, **fields: Any) -> None:
        """Takes the next seq for an event, and passes the event to the listener."""
        self.seq += 1
        if about:
            about.seq = self.seq
            fields["turn_id"] = about.id
        if self.listener:
            self.listener(kind(thread_id=self.header.id, seq=self.seq, **fields))

    def charge(self, turn: TurnState, record: r.Billed) -> None:
        turn.bill.add(record)
        self.bill.add(record)
        turn.view.usage = turn.bill.tokens
        self.emit(ev.TokenUsageUpdated, turn, token_usage=self.token_usage)

    def see(self, files: dict[str, r.SeenFile]) -> None:
        """Notes that the model has just seen these files."""
        self.seen_files.add(SeenFiles.rows_of(files))

    def forget_undone_files(self) -> None:
        """Forgets the files that the model saw only in turns that are now undone."""
        self.seen_files = SeenFiles()
        for turn in self.history.outlines():
            self.seen_files.add(turn.seen_rows if turn.remembered else {})

    def settle(self, proposal_id: str, **changes: Any) -> None:
        """Updates a proposal's fields, and tells clients."""
        if (proposed := self.proposals.get(proposal_id)) is not None:
            vars(proposed.proposal).update(changes)
            self.emit(ev.ProposalUpdated, self.turns[proposed.turn], proposal=proposed.proposal)

    def place(self, turn: TurnState, item: Item) -> None:
        """Adds or replaces an item, as a change that the next event makes."""
        items = turn.view.items
        index = turn.places[item.id][0] if item.id in turn.places else len(items)
        items[index : index + 1] = [item]
        turn.places[item.id] = index, self.seq + 1

    def start_item(self, turn: TurnState, item: Item, at: int) -> None:
        self.place(turn, item)
        turn.view.open_items.append(item.id)
        self.emit(ev.ItemStarted, turn, item=item, started_at_ms=at)

    def complete_item(self, turn: TurnState, item: Item, at: int) -> None:
        self.place(turn, item)
        if item.id in turn.view.open_items:
            turn.view.open_items.remove(item.id)
        self.emit(ev.ItemCompleted, turn, item=item, completed_at_ms=at)
