"""Small controls: a label, a menu and a one-line input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rich.cells import set_cell_size
from rich.segment import Segment
from textual import events
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input

from tandem_sdk.display import one_line
from tandem_tui.text.lines import ACCENT, BOLD, DIM, PLAIN, POINTER, Line, Part, cells
from tandem_tui.text.phrases import DOT


def hints(*pairs: tuple[str, str]) -> list[Part]:
    """Formats keys, each followed by what it does."""
    parts: list[Part] = []
    for key, meaning in pairs:
        parts += [(DOT, DIM), key, (f" {meaning}", DIM)]
    return parts[1:]


class Label(Widget):
    """Shows a few lines in as many rows as they need, and takes no room if there are none."""

    ALLOW_SELECT = False

    def __init__(self, *lines: Line, id: str | None = None) -> None:
        super().__init__(id=id)
        self.lines: Sequence[Line] = lines

    def show(self, lines: Sequence[Line]) -> None:
        """Replaces the lines. Layout is slow, so it is redone only if the height changes."""
        before, self.lines = self._rows(self.size.width), lines
        if before != (after := self._rows(self.size.width)):
            self.refresh(layout=len(before) != len(after) or not self.size.width)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return sum(len(line.rows(width)) for line in self.lines)

    def render_line(self, y: int) -> Strip:
        width = self.size.width
        for line in self.lines:
            if y < len(rows := line.rows(width)):
                return Strip(line.segments(*rows[y])).adjust_cell_length(width, PLAIN)
            y -= len(rows)
        return Strip.blank(width, PLAIN)

    def _rows(self, width: int) -> list[list[Segment]]:
        return [line.segments(*row) for line in self.lines for row in line.rows(width)]


T = TypeVar("T")
MAX_LABEL_CHARS = 300
MAX_COLUMN_CELLS = 44


@dataclass(frozen=True)
class Entry(Generic[T]):
    """One row of a menu, with the value that choosing it gives."""

    value: T
    label: str
    detail: str = ""
    # The tag is shown before the label.
    tag: Part = ""

    @property
    def tag_text(self) -> str:
        return self.tag if isinstance(self.tag, str) else self.tag[0]

    @property
    def words(self) -> str:
        """Returns the text that a search looks through."""
        return f"{self.tag_text} {self.label} {self.detail}".lower()


class Menu(Label, Generic[T]):
    """A list with one current entry, of which a few rows are in view."""

    class Clicked(Message):
        """Posted when a click has made an entry the current one."""

    class Moved(Message):
        """Posted when the current entry may be another one."""

    def __init__(self, *, rows: int, empty: str = "") -> None:
        super().__init__()
        self._empty = empty
        self.entries: Sequence[Entry[T]] = ()
        self.index = 0
        self.window = rows
        self._first = 0
        # These are the widths of the tags and the labels, which hold while the list scrolls.
        self._columns = 0, 0

    @property
    def current(self) -> Entry[T] | None:
        return self.entries[self.index] if self.entries else None

    def offer(self, entries: Sequence[Entry[T]], index: int = 0) -> None:
        self.entries, self.index, self._first = entries, index, 0
        labels = (one_line(each.label[:MAX_LABEL_CHARS]) for each in entries if each.detail)
        self._columns = (
            max((cells(each.tag_text) for each in entries), default=0),
            min(MAX_COLUMN_CELLS, max(map(cells, labels), default=0)),
        )
        self.step(0)

    def step(self, by: int) -> None:
        self.index = (self.index + by) % max(1, len(self.entries))
        self._first = min(self.index, max(self._first, self.index - self.window + 1))
        shown = self.entries[self._first : self._first + self.window]
        labels = [one_line(entry.label[:MAX_LABEL_CHARS]) for entry in shown]
        tags, column = self._columns
        lines = []
        for index, (entry, label) in enumerate(zip(shown, labels, strict=True), self._first):
            style = ACCENT + BOLD if index == self.index else PLAIN
            if entry.detail and cells(label) > column:
                label = set_cell_size(label, column - 1) + "…"
            detail = entry.detail and " " * (column - cells(label)) + f"  {entry.detail}"
            tag = entry.tag, " " * (tags - cells(entry.tag_text))
            gutter = [(f"{POINTER} " if index == self.index else "  ", style)]
            lines.append(Line(*tag, (label, style), (detail, DIM), gutter=gutter, clip=True))
        if len(self.entries) > self.window:
            lines.append(Line((f"  {self.index + 1} of {len(self.entries):,}", DIM)))
        elif self._empty and not self.entries:
            lines.append(Line((f"  {self._empty}", DIM)))
        self.show(lines)
        self.post_message(self.Moved())

    def on_click(self, event: events.Click) -> None:
        if event.y < min(self.window, len(self.entries)):
            self.step(self._first + event.y - self.index)
            self.post_message(self.Clicked())


class Field(Input):
    """A one-line input."""

    def __init__(self, value: str = "", placeholder: str = "", max_length: int = 1000) -> None:
        super().__init__(
            value, placeholder, max_length=max_length, select_on_focus=False, compact=True
        )
        self.cursor_blink = False

    def on_paste(self, event: events.Paste) -> None:
        """Pastes as one line. Textual would drop later lines and keep control characters."""
        event.stop()
        event.prevent_default()
        self.replace(one_line(event.text), *self.selection)
