"""Finds a thread's turns, and what they hold, without unpacking the others."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import overload

from msgspec import Struct, field

from tandem_server.ledger import records as r
from tandem_server.ledger.compact import Keys, Names
from tandem_server.ledger.turn_state import TurnState
from tandem_server.ledger.turn_table import Flags, Outline, TurnTable

# Only the files seen last are watched around a command, so its cost does not grow with history.
RECENT_FILES = 200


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


class SeenFiles:
    """What the model last saw of each file. That is kept in the turn that saw it."""

    def __init__(self, turns: TurnTable) -> None:
        # These are the paths that it saw last, newest last.
        self.recent: dict[str, None] = {}
        self.turn_numbers = Keys()
        self._turns = turns

    def get(self, path: str) -> r.SeenFile | None:
        if (number := self.turn_numbers.get(path)) is None:
            return None
        turn = self._turns.outline(number)
        return turn.seen_files[path] if isinstance(turn, TurnState) else turn.seen_file(path)

    def add(self, number: int, paths: Iterable[str]) -> None:
        """Notes that the turn with this number has just seen these files."""
        for path in paths:
            self.turn_numbers[path] = number
            self.recent.pop(path, None)
            self.recent[path] = None
            if len(self.recent) > RECENT_FILES:
                del self.recent[next(iter(self.recent))]


class Totals(Struct):
    """What the first turns of a history changed, leaving out those whose files are undone."""

    turns: int = 0
    files: int = 0
    added: int = 0
    removed: int = 0
    paths: Keys = field(default_factory=Keys)

    def catch_up(self, history: History) -> None:
        """Counts the turns that have ended since."""
        for turn in history.outlines(self.turns):
            if turn.status == "inProgress":
                break
            self.turns += 1
            if turn.undone and turn.undone.files:
                continue
            paths, added, removed = turn.changed
            self.added, self.removed = self.added + added, self.removed + removed
            for path in paths:
                if self.paths.get(path) is None:
                    self.paths[path] = self.files = self.files + 1
