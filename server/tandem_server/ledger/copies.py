"""Copies some of a thread's turns into a new ledger, for a fork or a side question.

The copy has the source's settings, and none of its grants, name, goal or bridge.
"""

import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import BinaryIO, Self

from msgspec import Struct

from tandem_server.core.files import replace_file
from tandem_server.ledger import records as r
from tandem_server.ledger.cache import Folded, StateCache, whole_records
from tandem_server.ledger.compact import chunks_of
from tandem_server.ledger.fold import fold
from tandem_server.ledger.ledger import Ledger, now_ms, read_ledger
from tandem_server.ledger.state import ThreadState

INHERITED = (r.InTurn, r.SettingsChanged, r.PromptSet, r.SideQuestionAsked)
# Lines of these kinds may be copied with the rest, since `_resets` takes back what they did.
REVERSIBLE = (r.Named, r.Archived, r.GoalChanged, r.GrantsRevoked, r.Leased, r.TailRecovered)

# It gets a running turn's records, among others, and that turn's id. It returns those to copy.
Cut = Callable[[list[r.Record], str], list[r.Record]]


class Selection(Struct, frozen=True):
    """Says which turns a copy gets. It names only the exceptions, so it stays short."""

    left_out: Collection[str]
    # These are copied as `cut` leaves them.
    running: Collection[str] = ()
    cut: Cut = lambda records, _: records

    @classmethod
    def of(cls, state: ThreadState, count: int | None = None, cut: Cut | None = None) -> Self:
        """Selects the first `count` turns of the history. Without `cut`, only those that ended."""
        later = [] if count is None else [turn.id for turn in state.history.outlines(count)]
        left_out = {*state.queue, *later}
        running = {turn.id for turn in state.turns.live.values() if turn.status == "inProgress"}
        return cls(left_out, running - left_out, cut) if cut else cls(left_out | running)

    def records(self, records: Iterable[r.Record]) -> Iterable[r.Record]:
        chosen = filter(self._is_copied, records)
        return reduce(self.cut, self.running, list(chosen)) if self.running else chosen

    def takes_whole(self, folded: Folded) -> bool:
        """Returns True if the copy may have every line that this state was folded from."""
        known = all(issubclass(kind, INHERITED + REVERSIBLE) for kind in folded.kinds)
        exceptions = itertools.chain(self.left_out, self.running)
        return known and not any(each in folded.state.turns for each in exceptions)

    def _is_copied(self, record: r.Record) -> bool:
        if isinstance(record, r.InTurn):
            return record.turn not in self.left_out
        return isinstance(record, INHERITED)


def copy_ledger(
    cache: StateCache,
    source: Path,
    size: int,
    header: r.ThreadCreated,
    target: Path | None,
    selection: Selection,
) -> Ledger:
    """Returns a new ledger with some turns of the source's first `size` bytes. Blocks.

    Up to the newest cached state that holds nothing which the copy leaves out, the lines are copied
    without being parsed.
    """
    header.at = now_ms()

    def write(folded: Folded, copied: Iterable[bytes], records: Iterable[r.Record]) -> Ledger:
        lines = _folding(folded, selection.records(records))
        content = itertools.chain([folded.first_line], copied, lines)
        if target is None:
            for _ in content:
                pass
            return Ledger(None, folded.state)
        replace_file(target, content)
        if folded.size >= cache.min_bytes:
            cache.save(target, folded)
        return Ledger(target, folded.state, folded.saved_size)

    def blank() -> Folded:
        return Folded(fold(header, ()), r.encode(header))

    with source.open("rb") as file:
        usable = filter(selection.takes_whole, cache.states(source.stem, file, size))
        start, folded = 0, next(usable, None)
        copied: Iterable[bytes] = ()
        if folded:
            start = folded.size
            chunks = chunks_of(file.fileno(), len(folded.first_line), start)
            copied = _checked(chunks, folded.body_crc)
            _give_header(folded, header)
        else:
            folded = blank()
        try:
            return write(folded, copied, _records(file, start, size))
        except ValueError:  # The source has a damaged line, and the copy gets the others.
            return write(blank(), (), read_ledger(source, size).records)


def _checked(chunks: Iterable[bytes], expected_crc: int) -> Iterator[bytes]:
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk, crc)
        yield chunk
    if crc != expected_crc:
        raise ValueError("The ledger has changed since its state was cached.")


def _records(file: BinaryIO, start: int, end: int) -> Iterator[r.Record]:
    return (record for _, record in whole_records(file, start, end))


def _give_header(folded: Folded, header: r.ThreadCreated) -> None:
    folded.first_line, folded.saved_size, folded.stamp = r.encode(header), 0, None
    folded.state.header = header
    folded.state.updated_ms = max(folded.state.updated_ms, header.at)


def _folding(folded: Folded, records: Iterable[r.Record]) -> Iterator[bytes]:
    """Applies each record, and then the resets, and yields their lines."""
    for record in itertools.chain(records, _resets(folded.state)):
        # The fold changes the items in a record, so the record is encoded first.
        folded.add(line := r.encode(record), record)
        yield line


def _resets(state: ThreadState) -> Iterator[r.Record]:
    """Yields the records that take back what belongs to the source alone."""
    resets: list[tuple[object, r.Record]] = [
        (state.grants, r.GrantsRevoked(ids=[grant.id for grant in state.grants.values()])),
        (state.name, r.Named(name="")),
        (state.archived, r.Archived(archived=False)),
        (state.goal, r.GoalChanged()),
    ]
    for needed, record in resets:
        if needed:
            record.seq, record.at = state.seq + 1, state.header.at
            yield record
