"""Parses diffs into files and hunks, and renders them with line numbers and syntax colour."""

import re
from ast import literal_eval
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import PurePath
from typing import NamedTuple

from rich.style import Style

from tandem_protocol.diffs import HUNK_HEADER, file_sections, names_in
from tandem_protocol.items import Change, ChangeKind
from tandem_sdk.display import counted, short_path, without_cr
from tandem_tui.text.lines import BAD, BOLD, DIM, GOOD, PLAIN, Line, Part, Span, by_line
from tandem_tui.text.markdown import highlight, language_of
from tandem_tui.text.shades import SHADES

NO_FILE_LINE = re.compile(r"@@ -\d|\\ No newline")
QUOTED = "|".join(rf"{quote}(?:[^{quote}\\\n]|\\.)*{quote}" for quote in "'\"")
INDENTED_TITLE = re.compile(
    rf"(?:\A|\n)(add|delete|update) ({QUOTED})(?:, and move it to ({QUOTED}))?\n"
)
STYLES = {"+": GOOD, "-": BAD}
CHANGED = Style(bold=True, underline=True)
VERBS = {"add": "Add", "delete": "Delete", "update": "Edit"}
# The title of a file already says what these lines of git's header do.
PLAIN_HEADERS = (
    "index ",
    "--- ",
    "+++ ",
    "rename ",
    "similarity ",
    "deleted file mode 100",
    "new file mode 1006",
)


class DiffRow(NamedTuple):
    """One row of a hunk. Its sign is "+", "-" or " ", or is empty for a remark of git's."""

    sign: str
    # A removed row has its number in the old file, and any other row its number in the new one.
    number: int
    text: str

    @property
    def changed(self) -> bool:
        return self.sign in STYLES


@dataclass(eq=False)
class Hunk:
    """A run of changed lines with their context. `header` is its `@@ … @@` text."""

    header: str
    rows: list[DiffRow] = field(default_factory=list)


@dataclass(eq=False)
class FileDiff:
    """The changes to one file."""

    verb: str
    name: str
    hunks: list[Hunk]
    old_name: str | None = None
    # These are changes that no hunk shows, such as a new mode.
    facts: Sequence[str] = ()

    @cached_property
    def counts(self) -> list[Span]:
        return counts([self])

    @cached_property
    def digits(self) -> int:
        return len(str(max((row.number for hunk in self.hunks for row in hunk.rows), default=0)))

    @property
    def title(self) -> list[Part]:
        name = f"{self.old_name} → {self.name}" if self.old_name else self.name
        return [f"{self.verb} ", (name, BOLD), *self.counts]


def _rows(text: str) -> list[str]:
    """Splits text into rows, and drops CRs only if every line ends in one.

    A stray CR stays visible, since a shell would take it for text.
    """
    rows = text.removesuffix("\n").split("\n") if text else []
    ended = rows if text.endswith("\n") else rows[:-1]
    ended = [row for row in ended if not NO_FILE_LINE.match(row)]
    if all(row.endswith("\r") for row in ended):
        return [without_cr(row) for row in rows]
    return rows


def _hunks(rows: list[str]) -> list[Hunk]:
    hunks: list[Hunk] = []
    old = new = 1
    for row in rows:
        header = HUNK_HEADER.match(row)
        if header or not hunks:
            hunks.append(Hunk(header[0] if header else ""))
        if header:
            old, new = int(header[1]), int(header[3])
        elif (sign := row[:1] or " ") in "+- ":
            hunks[-1].rows.append(DiffRow(sign, old if sign == "-" else new, row[1:]))
            old, new = old + (sign != "+"), new + (sign != "-")
        else:
            hunks[-1].rows.append(DiffRow("", new, row))
    return hunks


def hunk_rows(change: Change) -> list[str]:
    """Returns an edit's rows as in a unified diff, also for a new or deleted file."""
    rows = _rows(change.diff)
    if change.kind.type == "update":
        return rows
    sign = "+" if change.kind.type == "add" else "-"
    return [sign + row for row in rows]


def file_diff(change: Change, cwd: str) -> FileDiff:
    """Parses one file's part of an edit."""
    rows, kind = hunk_rows(change), change.kind
    name = short_path(kind.move_path or change.path, cwd)
    old_name = short_path(change.path, cwd) if kind.move_path else None
    return FileDiff(VERBS[kind.type], name, _hunks(rows), old_name)


def parse_diff(diff: str) -> list[FileDiff]:
    """Parses a diff in git's format."""
    files = []
    for section in file_sections(diff):
        head, start, rest = section.partition("\n@@ -")
        old, new = names_in(section)
        verb = "Edit" if old and new else "Add" if new else "Delete"
        facts = [row for row in _rows(head)[1:] if not row.startswith(PLAIN_HEADERS)]
        hunks = _hunks(_rows(start[1:] + rest))
        files.append(
            FileDiff(verb, new or old or "", hunks, old if new and old != new else None, facts)
        )
    return files


def parse_indented(text: str, cwd: str) -> list[FileDiff]:
    """Parses a subagent's edit, in which each file's title is followed by its indented diff."""
    _, *parts = INDENTED_TITLE.split(text)
    files = []
    for kind, path, moved, body in zip(*(parts[start::4] for start in range(4)), strict=True):
        how = ChangeKind.model_validate({"type": kind, "move_path": moved and literal_eval(moved)})
        diff = re.sub(r"(?m)^    (?=.*\S)", "", body)
        files.append(file_diff(Change(path=literal_eval(path), kind=how, diff=diff), cwd))
    return files


def counts(files: Sequence[FileDiff]) -> list[Span]:
    """Returns the numbers of added and removed lines, each with a space before it."""
    signs = [row.sign for file in files for hunk in file.hunks for row in hunk.rows]
    return [(f" {sign}{signs.count(sign)}", STYLES[sign]) for sign in STYLES if sign in signs]


def totals(files: Sequence[FileDiff]) -> list[Span]:
    return [(counted(len({file.name for file in files}), "file"), DIM), *counts(files)]


def file_lines(file: FileDiff, mark: Part) -> list[Line]:
    """Renders a file's title and hunks."""
    lines = [Line(*file.title, gutter=[mark])]
    for hunk in file.hunks:
        if len(lines) > 1:
            lines.append(Line(gutter=[("⋮".rjust(file.digits + 2), DIM)]))
        lines += hunk_lines(file, hunk)
    return lines


def first_changes(file: FileDiff, limit: int) -> list[Line]:
    """Renders the first added and removed lines, without their context."""
    shown: list[Line] = []
    for hunk in file.hunks:
        if changed := [i for i, row in enumerate(hunk.rows) if row.changed][: limit - len(shown)]:
            # Highlighting is slow, so it stops at the last row that is shown.
            lines = hunk_lines(file, hunk, changed[-1] + 1)
            shown += (lines[index] for index in changed)
    return shown


def hunk_lines(file: FileDiff, hunk: Hunk, end: int | None = None) -> list[Line]:
    """Returns one line for each row of the hunk, up to the index `end`."""
    rows, digits = hunk.rows[:end], file.digits + 2
    language = language_of(PurePath(file.name).name)
    # Each side is lexed as one text, so that a string or comment can span lines.
    coloured = _coloured(rows, "- ", language) | _coloured(rows, "+ ", language)
    partners = _partners(hunk.rows)
    lines = []
    for row in rows:
        if not row.sign:
            lines.append(Line((row.text, DIM), gutter=[" " * (digits + 3)]))
            continue
        spans, colour, shade = coloured[row], STYLES.get(row.sign, PLAIN), SHADES.get(row.sign)
        if row.changed and not shade:  # Only the text's colour can tell the sides apart.
            spans = [(text, colour + (style if row.sign == "+" else None)) for text, style in spans]
        if row in partners:
            spans = _marked(spans, partners[row], SHADES.get(f"{row.sign}word", CHANGED))
        gutter = [(f"{row.number:>{digits}} ", DIM), (f"{row.sign} ", colour)]
        hang: list[Part] = [" " * (digits + 1), gutter[1]]
        lines.append(Line(*spans, gutter=gutter, hang=hang, words=False, shade=shade))
    return lines


def _coloured(rows: list[DiffRow], signs: str, language: str) -> dict[DiffRow, list[Span]]:
    """Highlights the rows that have one of these signs."""
    side = [row for row in rows if row.sign and row.sign in signs]
    groups = by_line(highlight("\n".join(row.text for row in side), language))
    return dict(zip(side, groups, strict=False))


def _partners(rows: list[DiffRow]) -> dict[DiffRow, str]:
    """Maps each row that was replaced one for one to the text on the other side."""
    partners: dict[DiffRow, str] = {}
    removed: list[DiffRow] = []
    for sign, group in groupby(rows, lambda row: row.sign):
        run = list(group)
        if sign == "+" and len(run) == len(removed):
            for old, new in zip(removed, run, strict=True):
                partners |= {old: new.text, new: old.text}
        removed = run if sign == "-" else []
    return partners


def _shared(one: str, other: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _marked(spans: list[Span], other: str, mark: Style) -> list[Span]:
    """Marks the part of a line that differs from `other`, unless that is most of it."""
    text = "".join(piece for piece, _ in spans)
    head = _shared(text, other)
    end = len(text) - _shared(text[head:][::-1], other[head:][::-1])
    if end - head > len(text.strip()) / 2:
        return spans
    marked, at = [], 0
    for piece, style in spans:
        low, high = max(0, head - at), max(0, end - at)
        marked += [(piece[:low], style), (piece[low:high], style + mark), (piece[high:], style)]
        at += len(piece)
    return marked
