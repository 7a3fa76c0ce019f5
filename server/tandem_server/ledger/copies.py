"""Copies some of a thread's turns into a new ledger, for a fork or a side question.

The copy has the source's settings, and none of its grants, name, goal or bridge.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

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

Edit = Callable[[Iterable[r.Record]], Iterable[r.Record]]


def copy_ledger(
    cache: StateCache,
    source: Path,
    size: int,
    header: r.ThreadCreated,
    target: Path | None,
    finished: Collection[str],
    unfinished: Collection[str] = (),
    edit: Edit = iter,
) -> Ledger:
    """Returns a new ledger with these turns of the source's first `size` bytes. Blocks.

    `edit` gets all the records of the unfinished turns, among others, and returns those to copy.
    As far as the source's cached state holds nothing that the copy leaves out, its lines are copied
    without being parsed.
    """
    header.at, kept = now_ms(), {*finished, *unfinished}

    def write(folded: Folded, copied: Iterable[bytes], records: Iterable[r.Record]) -> Ledger:
        chosen = edit(each for each in records if _is_copied(each, kept))
        lines = _folding(folded, chosen)
        if target is None:
            for _ in lines:
                pass
            return Ledger(None, folded.state)
        replace_file(target, itertools.chain([folded.first_line], copied, lines))
        if folded.size >= cache.min_bytes:
            cache.save(target, folded)
        return Ledger(target, folded.state, folded.saved_size)

    def blank() -> Folded:
        return Folded(fold(header, ()), r.encode(header))

    with source.open("rb") as file:
        start, folded = 0, cache.load(source.stem, file, size)
        copied: Iterable[bytes] = ()
        if folded and _is_inherited(folded, set(finished)):
            start = folded.size
            copied = chunks_of(file.fileno(), len(folded.first_line), start)
            _give_header(folded, header)
        else:
            folded = blank()
        try:
            return write(folded, copied, _records(file, start, size))
        except ValueError:  # The source has a damaged line, and the copy gets the others.
            return write(blank(), (), read_ledger(source).records)


def _records(file: BinaryIO, start: int, end: int) -> Iterator[r.Record]:
    return (record for _, record in whole_records(file, start, end))


def _is_copied(record: r.Record, kept: set[str]) -> bool:
    return record.turn in kept if isinstance(record, r.InTurn) else isinstance(record, INHERITED)


def _is_inherited(folded: Folded, finished: set[str]) -> bool:
    known = all(issubclass(kind, INHERITED + REVERSIBLE) for kind in folded.kinds)
    return known and finished.issuperset(folded.state.turns)


def _give_header(folded: Folded, header: r.ThreadCreated) -> None:
    folded.first_line, folded.saved_size = r.encode(header), 0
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
