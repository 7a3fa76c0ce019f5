"""Holds a thread's turns, most of them packed.

In a long thread most finished turns are read from the cache's file when they are asked for.
`TurnTable` hides that. To look through all turns, use their outlines or their flags, which unpacks
none.
"""

import pickle
import struct
import threading
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, Self
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import astuple

from tandem_protocol.kinds import TurnKind
from tandem_protocol.turns import Turn as TurnView
from tandem_protocol.turns import TurnStatus, Undone
from tandem_server.core.conversation import Entry
from tandem_server.ledger import records as r
from tandem_server.ledger.compact import Blobs, Names
from tandem_server.ledger.turn_state import TurnState

# A packed turn's `item_count`, `items_seq`, `changes_made` and `offsets`.
ROW = struct.Struct("<IQI5Q")
NO_FILES: tuple[Any, ...] = ({}, ([], 0, 0))
SEEN_FIELDS = tuple(r.SeenFile.model_fields)
_seen_row = attrgetter(*SEEN_FIELDS)


class TurnEntries(Struct):
    """Copies of the few of `TurnState`'s fields that a request to the model is built from."""

    position: int | None
    entries: list[Entry]
    context: dict[str, r.Injected]

    @classmethod
    def of(cls, turn: TurnState) -> Self:
        return cls(turn.position, turn.entries, turn.context)


WithEntries = TurnState | TurnEntries
Change = Callable[[WithEntries], None]


class TurnFlags(Struct):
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


class PackedTurn(TurnFlags):
    """A packed turn's row, which is made when it is asked for."""

    id: str
    number: int
    seq: int
    item_count: int
    # Each of its items last changed at this seq, or later.
    items_seq: int
    # It was packed after this many of the changes that `TurnTable.change_entries` notes.
    changes_made: int
    blobs: Blobs
    # Its four blobs lie between these offsets: the turn, its view, its entries and its files.
    offsets: Sequence[int]

    def unpack(self) -> TurnState:
        turn: TurnState = pickle.loads(self.blobs.read(*self.offsets[:2]))
        return turn

    @property
    def json(self) -> bytes:
        """Returns its view as clients get it."""
        return self.blobs.read(*self.offsets[1:3])

    def unpack_entries(self) -> TurnEntries:
        entries: TurnEntries = pickle.loads(self.blobs.read(*self.offsets[2:4]))
        return entries

    @property
    def seen_paths(self) -> Iterable[str]:
        return list(self._files()[0])

    def seen_file(self, path: str) -> r.SeenFile:
        return r.SeenFile(**dict(zip(SEEN_FIELDS, self._files()[0][path], strict=True)))

    @property
    def changed(self) -> tuple[list[str], int, int]:
        changed: tuple[list[str], int, int] = self._files()[1]
        return changed

    def _files(self) -> Any:
        start, end = self.offsets[3:]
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
        offsets.append(self.blobs.add(pickle.dumps(TurnEntries.of(turn), pickle.HIGHEST_PROTOCOL)))
        seen = {path: _seen_row(file) for path, file in turn.seen_files.items()}
        if (files := (seen, turn.changed)) != NO_FILES:
            self.blobs.add(pickle.dumps(files))
        offsets.append(self.blobs.size)
        flags = TurnFlags(*(getattr(turn, name) for name in TurnFlags.__struct_fields__))
        if flags not in self.distinct_flags:
            self.distinct_flags.append(flags)
        while len(self.seqs) <= turn.number:
            self.seqs.append(0)
            self._flags.append(0)
            self._rows += bytes(ROW.size)
        self.seqs[turn.number] = turn.seq
        self._flags[turn.number] = self.distinct_flags.index(flags)
        items_seq = min((seq for _, seq in turn.places.values()), default=turn.seq)
        counts = turn.item_count, items_seq, changes_made
        ROW.pack_into(self._rows, turn.number * ROW.size, *counts, *offsets)

    def flags(self, number: int) -> TurnFlags:
        return self.distinct_flags[self._flags[number]]

    def row(self, number: int, turn_id: str) -> PackedTurn:
        row = ROW.unpack_from(self._rows, number * ROW.size)
        own = turn_id, number, self.seqs[number], *row[:3], self.blobs, row[3:]
        return PackedTurn(*astuple(self.flags(number)), *own)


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
        self._changes: list[tuple[range, Change]] = []
        self._reset()

    def _reset(self) -> None:
        """Sets the fields that a pickle does not hold."""
        # While the fold applies a record, these are its thread of execution and the record's seq.
        self.applying: tuple[int, int] | None = None
        # These turns are in every request, and are held here so that they are unpacked only once.
        # Whatever outdates one replaces the whole dict, since another thread may be filling it.
        self.in_use: dict[int, WithEntries] = {}
        # These are a `context_version` of the thread, and the turns that its context had then.
        self.context: tuple[int, list[int | None]] = (0, [])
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
        turn = TurnState(TurnView(id=turn_id), number=self.ids.add(turn_id))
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
        _apply_changes(turn := row.unpack(), self._changes[row.changes_made : count])
        return self._unpacked.setdefault((number, count), turn)

    def use(self, numbers: Collection[int]) -> dict[int, WithEntries]:
        """Returns these turns' entries, and holds them in place of those that were in use."""
        held = self.in_use
        for number in held.keys() - numbers:
            held.pop(number, None)
        used = {n: self.live.get(n) or held.get(n) or self._unpack_entries(n) for n in numbers}
        held.update(used)
        return used

    def _unpack_entries(self, number: int) -> TurnEntries:
        row = self.packed.row(number, "")
        _apply_changes(entries := row.unpack_entries(), self._changes[row.changes_made :])
        return entries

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

    def change_entries(self, positions: range, change: Change) -> None:
        """Lets the fold change many turns' entries without unpacking them. `change` is pickled."""
        count = len(self._changes)
        held = {key[0]: turn for key, turn in list(self._unpacked.items()) if key[1] == count}
        for number, turn in (held | self.live).items():
            _apply_changes(turn, [(positions, change)])
            self._unpacked[number, count + 1] = turn
        self._changes.append((positions, change))
        self.in_use = {}

    def pack(self) -> None:
        """Packs the turns that are finished, and have no proposal that waits."""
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
        held = self.in_use.copy()
        if turn.number in held:
            held[turn.number] = TurnEntries.of(turn)
        self.in_use = held


def _apply_changes(turn: WithEntries, changes: Iterable[tuple[range, Change]]) -> None:
    for positions, change in changes:
        if turn.position in positions:
            change(turn)
