"""Compares two texts, tracks which lines an edit has changed, and writes unified diffs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from tandem_server.workspace.text import ending, printable, split_lines

Pairs = list[tuple[int, int]]

# Bounds the table that one comparison fills, and so how long it holds the interpreter's lock.
MAX_COMPARED_PAIRS = 500_000_000
CONTEXT_LINES = 3


def align(old: Sequence[str], new: Sequence[str]) -> Pairs:
    """Returns the index pairs of the items that both sequences keep, in rising order.

    They are a longest common subsequence, unless finding one would cost too much.
    """
    shorter = min(len(old), len(new))
    head = next((i for i in range(shorter) if old[i] != new[i]), shorter)
    tail = next((i for i in range(shorter - head) if old[-1 - i] != new[-1 - i]), shorter - head)
    old_end, new_end = len(old) - tail, len(new) - tail
    # An item that only one side has cannot pair, so it is left out of the comparison. The others
    # are numbered, because rapidfuzz would compare strings by their hashes alone.
    shared = set(old[head:old_end]).intersection(new[head:new_end])
    numbers = {item: number for number, item in enumerate(shared)}
    left = [i for i in range(head, old_end) if old[i] in shared]
    right = [j for j in range(head, new_end) if new[j] in shared]
    middle = _common_items([numbers[old[i]] for i in left], [numbers[new[j]] for j in right])
    return [
        *((i, i) for i in range(head)),
        *((left[i], right[j]) for i, j in middle),
        *((old_end + i, new_end + i) for i in range(tail)),
    ]


def _common_items(a: list[int], b: list[int]) -> Pairs:
    """Pairs up equal items. Sequences that are both very long and very different get no pairs."""
    if a == b:
        return [(i, i) for i in range(len(a))]
    from rapidfuzz.distance import Indel, Levenshtein  # Slow to import, and most edits end above.

    if len(a) * len(b) <= MAX_COMPARED_PAIRS:
        edits = Indel.editops(a, b)
    else:
        # With a known distance, only a band of the table that wide is filled.
        max_distance = MAX_COMPARED_PAIRS // max(len(a), len(b))
        distance = Levenshtein.distance(a, b, score_cutoff=max_distance)
        if distance > max_distance:
            return []
        edits = Levenshtein.editops(a, b, score_hint=distance)
    blocks = edits.as_matching_blocks()
    return [(block.a + i, block.b + i) for block in blocks for i in range(block.size)]


class Splice(Struct, frozen=True):
    """Puts `lines`, which have no endings, in place of the lines from `start` up to `end`."""

    start: int
    end: int
    lines: Sequence[str]


def splices_between(old: Sequence[str], new: Sequence[str], start: int = 0) -> Iterator[Splice]:
    """Yields the splices that turn `old`, which begins at line `start`, into `new`."""
    x = y = 0
    for i, j in [*align(old, new), (len(old), len(new))]:
        if i > x or j > y:
            yield Splice(start + x, start + i, new[y:j])
        x, y = i + 1, j + 1


class Revision:
    """A text that is being edited. It tracks which lines are original, so that their bytes stay."""

    def __init__(self, text: str) -> None:
        self.original = split_lines(text)
        self.lines = self.original
        # For each line, its index in `original`, or None if an edit wrote it.
        self.origins: list[int | None] = list(range(len(self.lines)))

    @property
    def text(self) -> str:
        return "".join(self.lines)

    def apply(self, splices: Iterable[Splice], final_newline: bool | None = None) -> None:
        """Applies splices, which must be in order.

        The file keeps or lacks its final newline as before, unless `final_newline` says otherwise.
        """
        old = self.lines
        unended = bool(old) and not ending(old[-1])
        if final_newline is None:
            final_newline = not unended
        lines: list[str] = []
        origins: list[int | None] = []
        done = 0
        # The last line as it was before it got an ending. Stripping the ending instead would take a
        # final lone CR for part of a CRLF.
        unfinished: dict[int, str] = {}
        if unended:
            old = [*old[:-1], old[-1] + (ending(old[-2]) if len(old) > 1 else "\n")]
        for splice in splices:
            newline = _newline_for(old, splice)
            lines += old[done : splice.start] + [line + newline for line in splice.lines]
            origins += self.origins[done : splice.start] + [None] * len(splice.lines)
            done = splice.end
            if splice.lines:
                unfinished = {len(lines): splice.lines[-1]}
        lines += old[done:]
        origins += self.origins[done:]
        if unended and done < len(old):
            unfinished = {len(lines): self.lines[-1]}
        if lines and not final_newline:
            lines[-1] = unfinished.get(len(lines), lines[-1].removesuffix(ending(lines[-1])))
            if not lines[-1]:
                del lines[-1], origins[-1]
        self.lines, self.origins = lines, origins

    def replace(self, text: str) -> None:
        """Replaces the whole text, and takes its line endings as they are."""
        self.lines = split_lines(text)
        self.origins = [None] * len(self.lines)


def _newline_for(lines: list[str], splice: Splice) -> str:
    """Returns the ending of most of the replaced lines, or else that of the neighbouring line."""
    models = lines[splice.start : splice.end] or lines[max(splice.start - 1, 0) : splice.start or 1]
    return "\r\n" if 2 * sum(line.endswith("\r\n") for line in models) > len(models) else "\n"


class Gap(NamedTuple):
    """A run of old lines, and the run of new lines that takes its place."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def unified_diff(revision: Revision) -> str:
    """Returns a revision as unified hunks, without file headers."""
    hunks: list[list[Gap]] = []
    for gap in _gaps(revision):
        if hunks and gap.old_start - hunks[-1][-1].old_end <= 2 * CONTEXT_LINES:
            hunks[-1].append(gap)
        else:
            hunks.append([gap])
    old, new = revision.original, revision.lines
    return printable("".join(row for gaps in hunks for row in _hunk(old, new, gaps)))


def diff_texts(old: str, new: str) -> str:
    """Returns the unified hunks that lead from one text to another."""
    revision = Revision(old)
    revision.replace(new)
    return unified_diff(revision)


def _gaps(revision: Revision) -> Iterator[Gap]:
    old, new = revision.original, revision.lines
    kept = [(i, j) for j, i in enumerate(revision.origins) if i is not None and old[i] == new[j]]
    x = y = 0
    for i, j in [*kept, (len(old), len(new))]:
        if i > x or j > y:
            # A line that was removed and written again is no change.
            shift = y - x
            for splice in splices_between(old[x:i], new[y:j], x):
                start = splice.start + shift
                yield Gap(splice.start, splice.end, start, start + len(splice.lines))
                shift += len(splice.lines) - (splice.end - splice.start)
        x, y = i + 1, j + 1


def _hunk(old: list[str], new: list[str], gaps: list[Gap]) -> Iterator[str]:
    first, last = gaps[0], gaps[-1]
    before, after = min(CONTEXT_LINES, first.old_start), min(CONTEXT_LINES, len(old) - last.old_end)
    old_range = _range(first.old_start - before, last.old_end + after)
    new_range = _range(first.new_start - before, last.new_end + after)
    yield f"@@ -{old_range} +{new_range} @@\n"
    done = first.old_start - before
    for gap in gaps:
        yield from _rows(" ", old[done : gap.old_start])
        yield from _rows("-", old[gap.old_start : gap.old_end])
        yield from _rows("+", new[gap.new_start : gap.new_end])
        done = gap.old_end
    yield from _rows(" ", old[done : done + after])


def _range(start: int, end: int) -> str:
    count = end - start
    return str(end) if count == 1 else f"{start + 1 if count else start},{count}"


def _rows(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line if line[-1] == "\n" else f"{mark}{line}\n\\ No newline at end of file\n"
