"""Defines the state of a thread and of its turns, which the records are folded into.

In a long thread most finished turns are packed, and are read from the cache's file when they are
asked for. `TurnTable` and `History` hide that. To look through all turns, use their outlines.
"""

import pickle
import struct
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, overload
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
from tandem_server.ledger.compact import Blobs, Keys, Names

SEEN_FIELDS = tuple(r.SeenFile.model_fields)
_seen_row = attrgetter(*SEEN_FIELDS)
# A packed turn's `item_count`, `changes_made` and `offsets`.
ROW = struct.Struct("<II4Q")
NO_FILES: tuple[Any, ...] = ({}, ([], 0, 0))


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
    # These count from 0 among all turns, and in the history. A queued turn has no position yet.
    number: int = 0
    position: int | None = None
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
    # A task's edits are only proposed. These records hold the proposals of `view`, by id.
    proposed: dict[str, r.Proposed] = field(default_factory=dict)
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
    def pending_proposals(self) -> list[Proposal]:
        return [each for each in self.view.proposals if each.status == "pending"]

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


@dataclass
class TurnFlags:
    """Copies of `TurnState`'s fields of the same names, for which most turns have equal values."""

    kind: TurnKind
    status: TurnStatus
    started: bool
    undone: Undone | None
    has_plan: bool
    has_files: bool
    human_client: str | None
    is_open: bool
    is_task: bool
    origin: tuple[str, str | None] | None
    remembered: bool
    restarts_history: bool


@dataclass
class PackedTurn(TurnFlags):
    """A packed turn's row, which is made when it is asked for."""

    id: str
    seq: int
    item_count: int
    # It was packed after this many of the changes that `TurnTable.change_entries` notes.
    changes_made: int
    blobs: Blobs
    # Its three blobs lie between these offsets: the turn, its view, and its files.
    offsets: Sequence[int]

    def unpack(self) -> TurnState:
        turn: TurnState = pickle.loads(self.blobs.read(*self.offsets[:2]))
        return turn

    @property
    def json(self) -> bytes:
        """Returns its view as clients get it."""
        return self.blobs.read(*self.offsets[1:3])

    @property
    def seen_rows(self) -> dict[str, tuple[Any, ...]]:
        rows: dict[str, tuple[Any, ...]] = self._files()[0]
        return rows

    @property
    def changed(self) -> tuple[list[str], int, int]:
        changed: tuple[list[str], int, int] = self._files()[1]
        return changed

    def _files(self) -> Any:
        start, end = self.offsets[2:]
        return pickle.loads(self.blobs.read(start, end)) if start < end else NO_FILES


class PackedTurns:
    """Finished turns by number. Each takes one row of memory, and the rest of it is in blobs."""

    def __init__(self) -> None:
        self.blobs = Blobs()
        self.seqs = array("Q")
        self.distinct_flags: list[TurnFlags] = []
        self._flags = array("I")
        self._rows = bytearray()

    def add(self, turn: TurnState, changes_made: int) -> None:
        """Packs a turn, in place of an earlier copy of it."""
        offsets = [self.blobs.size, self.blobs.add(pickle.dumps(turn, pickle.HIGHEST_PROTOCOL))]
        offsets.append(self.blobs.add(turn.view.model_dump_json().encode()))
        if (files := (turn.seen_rows, turn.changed)) != NO_FILES:
            self.blobs.add(pickle.dumps(files))
        offsets.append(self.blobs.size)
        flags = TurnFlags(*(getattr(turn, each.name) for each in fields(TurnFlags)))
        if flags not in self.distinct_flags:
            self.distinct_flags.append(flags)
        while len(self.seqs) <= turn.number:
            self.seqs.append(0)
            self._flags.append(0)
            self._rows += bytes(ROW.size)
        self.seqs[turn.number] = turn.seq
        self._flags[turn.number] = self.distinct_flags.index(flags)
        ROW.pack_into(self._rows, turn.number * ROW.size, turn.item_count, changes_made, *offsets)

    def flags(self, number: int) -> TurnFlags:
        return self.distinct_flags[self._flags[number]]

    def row(self, number: int, turn_id: str) -> PackedTurn:
        items, changes_made, *offsets = ROW.unpack_from(self._rows, number * ROW.size)
        own = turn_id, self.seqs[number], items, changes_made, self.blobs, offsets
        return PackedTurn(*vars(self.flags(number)).values(), *own)  # type: ignore[call-arg]


# These are what is known of a turn without unpacking it, and the part that is quickest to get.
Outline = TurnState | PackedTurn
Flags = TurnState | TurnFlags


class TurnTable(Mapping[str, TurnState]):
    """A thread's turns by id, in the order in which they were sent, which also numbers them.

    A packed turn that is read stays in memory only while something refers to it. One that the fold
    reads stays until it is packed again, since the fold may have changed it.
    """

    def __init__(self) -> None:
        self.ids = Names()
        # These turns are not packed, or their packed copy may be out of date.
        self.live: dict[int, TurnState] = {}
        self.packed = PackedTurns()
        # Each of these changes is for a range of the history, and waits until a turn is unpacked.
        self._changes: list[tuple[range, Callable[[TurnState], None]]] = []
        self._reset()

    def _reset(self) -> None:
        """Sets the fields that a pickle does not hold."""
        # While the fold applies a record, these are its thread of execution and the record's seq.
        self.applying: tuple[int, int] | None = None
        # These turns are in every request, and are held here so that they are unpacked only once.
        self.in_use: list[TurnState] = []
        # By sender: the position of its latest task, and what that sees of each turn before it.
        self.shared: dict[object, tuple[int, list[tuple[int, list[Entry]]]]] = {}
        self._read_by_fold: dict[int, int] = {}
        # The keys are a turn's number, and how many of the changes it has had.
        self._unpacked = WeakValueDictionary[tuple[int, int], TurnState]()

    def __getstate__(self) -> tuple[Any, ...]:
        return self.ids, self.live, self.packed, self._changes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.ids, self.live, self.packed, self._changes = state
        self._reset()

    def __getitem__(self, turn_id: str) -> TurnState:
        if (number := self.ids.numbers.get(turn_id)) is None:
            raise KeyError(turn_id)
        return self.at(number)

    def __contains__(self, turn_id: object) -> bool:
        return isinstance(turn_id, str) and self.ids.numbers.get(turn_id) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, turn_id: str) -> TurnState:
        turn = TurnState(Turn(id=turn_id), number=self.ids.add(turn_id))
        self.live[turn.number] = turn
        return turn

    def at(self, number: int) -> TurnState:
        turn = self.live.get(number) or self._unpack(number)
        if (applying := self.applying) and applying[0] == threading.get_ident():
            self.live[number], self._read_by_fold[number] = turn, applying[1]
        return turn

    def _unpack(self, number: int) -> TurnState:
        if turn := self._unpacked.get((number, count := len(self._changes))):
            return turn
        row = self.packed.row(number, "")
        turn = row.unpack()
        for positions, change in self._changes[row.changes_made : count]:
            if turn.position in positions:
                change(turn)
        return self._unpacked.setdefault((number, count), turn)

    def outline(self, number: int) -> Outline:
        return self.live.get(number) or self.packed.row(number, self.ids[number])

    def flags(self, number: int) -> Flags:
        return self.live.get(number) or self.packed.flags(number)

    def all_flags(self) -> list[Flags]:
        """Returns the flags that any turn has, or had when it was packed."""
        return [*self.packed.distinct_flags, *self.live.values()]

    def changed_after(self, seq: int) -> list[Outline]:
        """Returns the turns that have changed after the event `seq`, by number."""
        numbers = {number for number, last in enumerate(self.packed.seqs) if last > seq}
        numbers.update(n for n, turn in self.live.items() if turn.seq > seq)
        return list(map(self.outline, sorted(numbers)))

    def change_entries(self, positions: range, change: Callable[[TurnState], None]) -> None:
        """Lets the fold change many turns' entries without unpacking them. `change` is pickled."""
        count = len(self._changes)
        held = {key[0]: turn for key, turn in list(self._unpacked.items()) if key[1] == count}
        for number, turn in (held | self.live).items():
            if turn.position in positions:
                change(turn)
            self._unpacked[number, count + 1] = turn
        self._changes.append((positions, change))

    def pack(self) -> None:
        """Packs the turns that are finished, and have no proposal that waits."""
        self.in_use = []
        for turn in list(self.live.values()):
            if not (turn.is_open or turn.pending_proposals):
                self.packed.add(turn, len(self._changes))
                self._release(turn)

    def adopt(self, earlier: "TurnTable", seq: int) -> None:
        """Takes the packed turns of the same thread as it was at `seq`, where they still hold."""
        self.packed = earlier.packed
        for number, turn in list(self.live.items()):
            is_packed = number < len(earlier) and number not in earlier.live
            if is_packed and self._read_by_fold.get(number, 0) <= seq:
                self._release(turn)

    def _release(self, turn: TurnState) -> None:
        self._unpacked[turn.number, len(self._changes)] = turn
        self._read_by_fold.pop(turn.number, None)
        del self.live[turn.number]


class History(Sequence[TurnState]):
    """The turns that have left the queue, in order."""

    def __init__(self, turns: TurnTable) -> None:
        self._numbers = array("I")
        self._turns = turns

    @overload
    def __getitem__(self, index: int) -> TurnState: ...
    @overload
    def __getitem__(self, index: slice) -> list[TurnState]: ...
    def __getitem__(self, index: int | slice) -> TurnState | list[TurnState]:
        if isinstance(index, slice):
            return list(map(self._turns.at, self._numbers[index]))
        return self._turns.at(self._numbers[index])

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def ids(self) -> list[str]:
        return list(map(self._turns.ids.__getitem__, self._numbers))

    def append(self, turn: TurnState) -> None:
        turn.position = len(self)
        self._numbers.append(turn.number)

    def outlines(self, start: int = 0, stop: int | None = None) -> list[Outline]:
        return list(map(self._turns.outline, self._numbers[start:stop]))

    def flags(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, Flags]]:
        """Yields each turn's number and flags, newest first."""
        numbers = self._numbers[start:stop][::-1]
        return zip(numbers, map(self._turns.flags, numbers), strict=True)

    def newest(
        self, wanted: Callable[[Flags], object], start: int = 0, stop: int | None = None
    ) -> Iterator[TurnState]:
        """Yields the wanted turns, newest first, and unpacks no others."""
        return (self._turns.at(number) for number, each in self.flags(start, stop) if wanted(each))


class Proposals(Mapping[str, r.Proposed]):
    """A thread's proposals by id, oldest first. Each is kept in its turn, and packed with it."""

    def __init__(self, turns: TurnTable) -> None:
        self.ids = Names()
        self._turn_numbers = Keys()
        self._turns = turns

    def __getitem__(self, proposal_id: str) -> r.Proposed:
        if (number := self._turn_numbers.get(proposal_id)) is None:
            raise KeyError(proposal_id)
        return self._turns.at(number).proposed[proposal_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, turn: TurnState, record: r.Proposed) -> None:
        self.ids.add(record.proposal.id)
        self._turn_numbers[record.proposal.id] = turn.number
        turn.proposed[record.proposal.id] = record
        turn.view.proposals.append(record.proposal)

    def compact(self) -> None:
        self.ids.numbers.compact()
        self._turn_numbers.compact()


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
    # This maps each `message_key` to the number of the turn with that message.
    messages: Keys = field(default_factory=Keys)
    prompts: dict[str, r.PromptSet] = field(default_factory=dict)
    # This is the hash of the prompt that the newest request used, not counting tasks.
    prompt: str = ""
    binding: Binding | None = None
    goal: Goal | None = None
    # These turns were taken out of the conversation after a summary had covered them.
    summarised_undos: list[str] = field(default_factory=list)
    # These are the ids of the threads that this one has spawned.
    subagents: list[str] = field(default_factory=list)
    proposals: Proposals = field(init=False)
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
        self.history, self.proposals = History(self.turns), Proposals(self.turns)

    @property
    def id(self) -> str:
        return self.header.id

    @property
    def has_files(self) -> bool:
        """Returns True if the thread needs anything in the checkpoint store."""
        return any(turn.has_files for turn in self.turns.all_flags())

    @property
    def pending_proposals(self) -> list[Proposal]:
        waiting = sorted(n for n, turn in self.turns.live.items() if turn.view.proposals)
        return [each for number in waiting for each in self.turns.live[number].pending_proposals]

    @property
    def token_usage(self) -> TokenUsage:
        return TokenUsage(
            last=self.last_bill.tokens,
            total=self.bill.tokens,
            model_context_window=self.context_window,
        )

    def pack(self, earlier: "ThreadState | None" = None) -> None:
        """Packs the finished turns, or takes those of this thread's `earlier`, packed state."""
        if earlier:
            self.turns.adopt(earlier.turns, earlier.seq)
        else:
            self.turns.pack()
        for keys in (self.turns.ids.numbers, self.messages, self.proposals):
            keys.compact()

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


def message_key(role: Role, name: str, message_id: str) -> str:
    """Returns what tells a message from all others: its sender, and the id that it was given."""
    return repr((role, name, message_id))
