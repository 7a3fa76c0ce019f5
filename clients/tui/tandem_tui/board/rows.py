"""Draws the board's rows in groups, with one of them selected."""

import time
from collections.abc import Sequence
from itertools import groupby

from rich.cells import set_cell_size
from rich.style import Style
from textual import events
from textual.message import Message

from tandem_protocol.board import STATE_NAMES, BoardRow, BoardState
from tandem_tui.board.plain import changes_of, cost_of, last_line_of, place_of, title_of
from tandem_tui.text.lines import (
    ACCENT,
    BAD,
    BLANK,
    BOLD,
    DIM,
    GOOD,
    PLAIN,
    POINTER,
    WARN,
    Line,
    Part,
    cells,
)
from tandem_tui.text.phrases import ago, clock
from tandem_tui.text.shades import SHADES
from tandem_tui.widgets.controls import Label

MARKS: dict[BoardState, tuple[str, Style]] = {
    "needsYou": ("?", WARN),
    "failed": ("✗", BAD),
    "done": ("✓", GOOD),
    "working": ("•", ACCENT),
    "idle": (" ", DIM),
}
# From this width on, a thread takes one row of the screen and not two.
WIDE_CELLS = 110
CHANGES_CELLS, COST_CELLS, AGE_CELLS = 12, 11, 5


def _fit(text: str, width: int) -> str:
    """Pads or cuts text to a column's width, which includes two cells of gap."""
    if cells(text) > width - 2:
        text = set_cell_size(text, max(0, width - 3)).rstrip() + "…"
    return set_cell_size(text, width)


def _age(row: BoardRow) -> str:
    if row.state == "working":
        return clock(max(0, time.time() - row.since)).split()[0]
    return ago(row.since).removesuffix(" ago").removeprefix("just ")


def row_lines(row: BoardRow, width: int, *, selected: bool, current: bool) -> list[Line]:
    mark, colour = MARKS[row.state]
    changes = changes_of(row).rjust(CHANGES_CELLS)
    added, minus, removed = changes.partition(" -")
    numbers: list[Part] = [(added, GOOD if minus else DIM), (minus + removed, BAD)]
    numbers += [(cost_of(row).rjust(COST_CELLS) + _age(row).rjust(AGE_CELLS), DIM)]
    room = width - 4 - CHANGES_CELLS - COST_CELLS - AGE_CELLS
    title = "(here) " * current + "(script) " * row.scripted + title_of(row)
    named = ACCENT + BOLD if selected else PLAIN if row.state in ("idle", "working") else BOLD
    told = colour if row.state in ("needsYou", "failed") else DIM if mark == " " else PLAIN
    shade = SHADES.get("prompt") if selected else None
    gutter = [(f"{POINTER} " if selected else "  ", named), (f"{mark} ", colour + BOLD)]
    if width >= WIDE_CELLS:
        first, second = room * 33 // 100, room * 40 // 100
        parts: list[Part] = [(_fit(title, first), named), (_fit(last_line_of(row), second), told)]
        place = _fit(place_of(row), room - first - second + 2)[:-2], DIM
        return [Line(*parts, place, *numbers, gutter=gutter, clip=True, shade=shade)]
    first = room * 52 // 100
    parts = [(_fit(title, first), named), (_fit(place_of(row), room - first + 2)[:-2], DIM)]
    below = _fit(last_line_of(row), width - 4), DIM if told == PLAIN else told
    return [
        Line(*parts, *numbers, gutter=gutter, clip=True, shade=shade),
        Line(below, gutter=["    "], clip=True, shade=shade),
    ]


class BoardRows(Label):
    """Draws only the rows in view. The selection stays on its thread when the rows move."""

    class Moved(Message):
        """Posted when the selected row may be another one."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: Sequence[BoardRow] = ()
        self.index = 0
        self.current_id = ""
        self.empty = ""
        self._top = 0
        # This has the index of the row that each drawn line belongs to.
        self._owners: list[int | None] = []

    @property
    def selected(self) -> BoardRow | None:
        return self.rows[self.index] if self.rows else None

    def offer(self, rows: Sequence[BoardRow], *, from_top: bool = False) -> None:
        kept = None if from_top else self.selected
        found = (i for i, row in enumerate(rows) if kept and row.thread_id == kept.thread_id)
        self.rows, self.index = rows, next(found, 0 if from_top else self.index)
        self.step(0)

    def step(self, by: int) -> None:
        self.index = max(0, min(len(self.rows) - 1, self.index + by))
        width, height = self.size.width, max(4, self.size.height)
        tall = 1 if width >= WIDE_CELLS else 2
        # A slot is a heading, or a row's index with the number of its line.
        slots: list[Line | tuple[int, int]] = []
        for state, group in groupby(enumerate(self.rows), lambda pair: pair[1].state):
            indexes = [index for index, _ in group]
            name = STATE_NAMES[state], MARKS[state][1] + BOLD
            slots += [BLANK] * bool(slots) + [Line(name, (f"  {len(indexes):,}", DIM))]
            slots += [(index, line) for index in indexes for line in range(tall)]
        if len(slots) > height:
            height -= 1
        at = slots.index((self.index, 0)) if self.rows else 1
        self._top = max(0, min(self._top, at - 1, len(slots) - height), at + tall - height)
        shown = slots[self._top : self._top + height]
        self._owners = [None if isinstance(slot, Line) else slot[0] for slot in shown]
        lines = [s if isinstance(s, Line) else self._lines(s[0], width)[s[1]] for s in shown]
        if len(slots) > height:
            lines.append(Line((f"    {self.index + 1:,} of {len(self.rows):,}", DIM)))
        self.show(lines or [Line((self.empty, DIM))])
        self.post_message(self.Moved())

    def _lines(self, index: int, width: int) -> list[Line]:
        row = self.rows[index]
        here = row.thread_id == self.current_id
        return row_lines(row, width, selected=index == self.index, current=here)

    def on_resize(self) -> None:
        self.step(0)

    def on_click(self, event: events.Click) -> None:
        if event.y < len(self._owners) and (index := self._owners[event.y]) is not None:
            self.step(index - self.index)

    def on_mouse_scroll_down(self) -> None:
        self.step(1)

    def on_mouse_scroll_up(self) -> None:
        self.step(-1)
