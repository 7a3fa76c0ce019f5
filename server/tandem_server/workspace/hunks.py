"""Finds the one place where each hunk of a patch belongs, or says why there is not exactly one."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise

from msgspec import Struct
from msgspec.structs import replace

from tandem_server.workspace.diff import Revision, Splice
from tandem_server.workspace.match import (
    IGNORES_INDENT,
    LEVELS,
    LineIndex,
    indent_of,
    line_numbers,
    nearest_text,
)
from tandem_server.workspace.patch import MAX_DETAILED, BadHunks, Hunk
from tandem_server.workspace.text import bare_lines


class Placement(Struct, frozen=True):
    """The places where a hunk could begin: those of `starts` that are not before `earliest`."""

    number: int
    hunk: Hunk
    starts: Sequence[int]
    earliest: int
    level: int


# What is wrong with each bad hunk, by its number.
Problems = dict[int, str]


def apply_hunks(revision: Revision, hunks: list[Hunk], name: str) -> bool:
    """Applies all the hunks, or raises BadHunks.

    Returns whether a hunk matched only with its indentation ignored.
    """
    index = LineIndex(bare_lines(revision.text), name)
    problems: Problems = {}
    placed = _place(index, dict(enumerate(hunks, 1)), problems)
    edits = sorted(
        (
            (list(_splices(fit.hunk, start)), fit.number)
            for fit, start in placed
            if fit.hunk.changes and fit.number not in problems
        ),
        key=lambda edit: (edit[0][0].start, edit[0][-1].end),
    )
    for (first, one), (second, other) in pairwise(edits):
        if first[-1].end > second[0].start:
            problems[other] = (
                f"Hunks {one} and {other} of {name} both change the text at line "
                f"{second[0].start + 1}. Merge them into one hunk."
            )
    if problems:
        raise BadHunks([problems[number] for number in sorted(problems)])
    final_newline = next((h.final_newline for h in hunks if h.final_newline is not None), None)
    revision.apply((splice for splices, _ in edits for splice in splices), final_newline)
    return any(fit.level >= IGNORES_INDENT for fit, _ in placed)


class _OutOfOrder(Exception):
    """The hunks do not fit one after another. They may overlap, or be out of order."""


class _NoAnchor(Exception):
    """No line matches this `@@` line."""


def _place(
    index: LineIndex, hunks: dict[int, Hunk], problems: Problems
) -> list[tuple[Placement, int]]:
    """Returns each hunk with its start.

    Hunks that fit nowhere are set aside, and the others are placed as if they were alone.
    """
    with suppress(_OutOfOrder):
        return _settle_in_order(index, _fits(index, hunks, problems, ordered=True), problems)
    fits = _fits(index, hunks, problems, ordered=False)
    if len(fits) < len(hunks):
        return _place(index, {fit.number: hunks[fit.number] for fit in fits}, problems)
    return [(fit, _only(index, fit, fit.starts, problems)) for fit in fits]


def _fits(
    index: LineIndex, hunks: dict[int, Hunk], problems: Problems, ordered: bool
) -> list[Placement]:
    """Finds the possible places of each hunk. With `ordered`, each must follow the one before."""
    fits: list[Placement] = []
    cursor = 0
    for number, hunk in hunks.items():
        # A hunk that only has context is there to point at the next one.
        points = fits and fits[-1].number == number - 1 and not fits[-1].hunk.changes
        try:
            fit, anchor = _fit(index, number, hunk, cursor, fits[-1] if points else None), None
        except _NoAnchor as error:
            fit, anchor = None, str(error)
        if fit:
            fits.append(fit)
            cursor = fit.earliest + len(fit.hunk.old) if ordered else 0
        elif ordered:
            raise _OutOfOrder
        else:
            problems[number] = _no_match(index, number, hunk, anchor, len(problems) < MAX_DETAILED)
    return fits


def _fit(
    index: LineIndex, number: int, hunk: Hunk, cursor: int, pointer: Placement | None
) -> Placement | None:
    """Finds a hunk's possible places from `cursor` on, at the strictest level that has any."""
    heads = _heads(index, hunk, pointer)
    for form in _forms(hunk):
        old = form.old
        if not old:
            level, starts = 0, _insertion_points(index, form, heads, pointer)
        else:
            found = (_matches(index, form, old, level) for level in range(len(LEVELS)))
            if heads is None:
                reachable = (f for f in enumerate(found) if f[1] and f[1][-1] >= cursor)
                level, starts = next(reachable, (0, []))
            else:
                level, starts = _under(index, heads, found, cursor, reach_back=len(old) - 1)
        if starts and starts[-1] >= cursor:
            stated = form.stated_start
            if stated is not None and cursor <= stated <= starts[-1]:
                starts = [stated] if starts[bisect_left(starts, stated)] == stated else starts
            return Placement(number, form, starts, starts[bisect_left(starts, cursor)], level)
    return None


def _forms(hunk: Hunk) -> Iterator[Hunk]:
    """Yields the hunk, and then the hunk without final blank context, which models often invent."""
    yield hunk
    rows = list(hunk.rows)
    while rows and rows[-1][0] == " " and not rows[-1][1].strip():
        rows.pop()
    shorter = replace(hunk, rows=rows)
    if len(rows) < len(hunk.rows) and shorter.old:
        yield shorter


def _matches(index: LineIndex, hunk: Hunk, old: list[str], level: int) -> list[int]:
    starts = index.find(old, level)
    if not hunk.at_end or not starts:
        return starts
    rest = index.lines[starts[-1] + len(old) :]
    index.spend(len(rest) // 10)
    return [] if any(map(str.strip, rest)) else starts[-1:]


def _heads(index: LineIndex, hunk: Hunk, pointer: Placement | None) -> list[int] | None:
    """Returns the lines that the hunk's `@@` lines may mean, or None if nothing narrows it down."""
    heads = None
    if pointer and not hunk.anchors:
        depths = [indent_of(line) if line.strip() else float("inf") for line in pointer.hunk.old]
        outermost = len(depths) - 1 - depths[::-1].index(min(depths))
        heads = [start + outermost for start in _starts_of(index, pointer)]
    for anchor in hunk.anchors:
        found = index.find_anchor(anchor)
        if heads is None:
            heads = next(filter(None, found), [])
        else:
            _, heads = _under(index, heads, found, cursor=0, skip=1)
        if not heads:
            if hunk.stated_start is not None:  # A unified diff's heading is only a remark.
                return None
            raise _NoAnchor(anchor)
    return heads


def _starts_of(index: LineIndex, fit: Placement) -> Sequence[int]:
    index.spend(len(fit.starts))
    return fit.starts[bisect_left(fit.starts, fit.earliest) :]


def _under(
    index: LineIndex,
    heads: list[int],
    found: Iterable[list[int]],
    cursor: int,
    skip: int = 0,
    reach_back: int = 0,
) -> tuple[int, list[int]]:
    """Narrows matches, given strictest first, to those that the lines `heads` point at.

    These are all matches in a head's indented block; failing that, a match that has the head
    among its own lines; failing that, all later matches. In flat text, such as under a Markdown
    heading, there is no block to go by, and a head means the first match after it.
    """
    levels = []
    for starts in found:
        levels.append(starts)
        blocks = ((max(head + skip, cursor), index.block_ends[head]) for head in heads)
        if chosen := _between(index, starts, blocks):
            return len(levels) - 1, chosen
    for level, starts in enumerate(levels):
        if chosen := _between(index, starts, ((max(h - reach_back, cursor), h) for h in heads)):
            return level, chosen
    ahead = heads[bisect_left(heads, cursor) :] or heads
    for level, starts in enumerate(levels):
        onward = (_onward(index, head, starts, max(head + skip, cursor)) for head in ahead)
        if chosen := _between(index, starts, onward):
            return level, chosen
    return 0, []


def _onward(index: LineIndex, head: int, starts: list[int], low: int) -> tuple[int, int]:
    """Returns the range that a head points at when its block holds no match."""
    position, lines = bisect_left(starts, low), index.lines
    if position < len(starts) and not index.has_block(head):
        first = starts[position]
        if indent_of(lines[first]) <= indent_of(lines[head]):
            return first, first + 1
    return low, len(lines)


def _between(index: LineIndex, starts: list[int], spans: Iterable[tuple[int, int]]) -> list[int]:
    chosen: set[int] = set()
    for low, high in spans if starts else ():
        inside = starts[bisect_left(starts, low) : bisect_left(starts, high)]
        index.spend(2 + len(inside))
        chosen.update(inside)
    return sorted(chosen)


def _insertion_points(
    index: LineIndex, hunk: Hunk, heads: list[int] | None, pointer: Placement | None
) -> list[int]:
    """Returns the places where a hunk that has only `+` lines could go."""
    end = len(index.lines)
    if hunk.at_end:
        return [end]
    if hunk.stated_start is not None:
        return [min(max(hunk.stated_start, 0), end)]
    if pointer and not hunk.anchors:
        size = len(pointer.hunk.old)
        return [start + size for start in _starts_of(index, pointer)]
    index.spend(len(heads or ()))
    return [head + 1 for head in heads] if heads else [end]


def _settle_in_order(
    index: LineIndex, fits: list[Placement], problems: Problems
) -> list[tuple[Placement, int]]:
    """Picks each hunk's start from the places that the hunks before and after it leave."""
    placed = []
    limit = len(index.lines)
    for fit in reversed(fits):
        low = bisect_left(fit.starts, fit.earliest)
        high = bisect_right(fit.starts, limit - len(fit.hunk.old))
        limit = fit.starts[high - 1]
        placed.append((fit, low, high))
    return [
        (fit, _only(index, fit, fit.starts[low : min(high, low + 100)], problems))
        for fit, low, high in reversed(placed)
    ]


def _only(index: LineIndex, fit: Placement, starts: Sequence[int], problems: Problems) -> int:
    """Returns the first start, and records a problem if there are several."""
    if len(starts) > 1 and fit.hunk.changes:
        problems[fit.number] = (
            f"Hunk {fit.number} of {index.name} fits in several places: {line_numbers(starts)}. "
            "Add lines of context, or name the enclosing definitions with `@@` lines, such as "
            "`@@ class Name` and then `@@ def name`."
        )
    return starts[0]


def _no_match(index: LineIndex, number: int, hunk: Hunk, anchor: str | None, detailed: bool) -> str:
    subject = f"Hunk {number} of {index.name}"
    if not detailed:  # Finding the nearest text takes a pass over the whole file.
        return f"{subject} does not match the file. Read it again."
    if anchor:
        return (
            f"{subject}: no line matches `@@ {anchor[:200]}`. Give a line of the file there, or "
            f"`@@` alone. {nearest_text(index.lines, [anchor])}"
        )
    if elsewhere := index.find(hunk.old, len(LEVELS) - 1):
        where = "at the end of the file" if hunk.at_end else "after the text that should precede it"
        return (
            f"{subject} does not match {where}, but only at {line_numbers(elsewhere)}. "
            "Correct or remove its `@@` or `*** End of File` line."
        )
    return (
        f"{subject} does not match the file. Its context and `-` lines must be the file's current "
        f"lines, with none left out. {nearest_text(index.lines, hunk.old)}"
    )


def _splices(hunk: Hunk, at: int) -> Iterator[Splice]:
    for is_context, group in groupby(hunk.rows, lambda row: row[0] == " "):
        rows = list(group)
        end = at + sum(mark != "+" for mark, _ in rows)
        if not is_context:
            yield Splice(at, end, [text for mark, text in rows if mark == "+"])
        at = end
