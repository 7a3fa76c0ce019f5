"""Styles, lines of styled text, and blocks of lines.

All text that the TUI shows passes through `Line`, which makes control characters visible.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from rich.cells import cell_len, get_character_cell_size
from rich.segment import Segment
from rich.style import Style

from tandem_sdk.display import visible

POINTER = "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT}"

# All colours are the terminal's own, so they follow a light or dark theme.
PLAIN = Style()
BOLD = Style(bold=True)
ITALIC = Style(italic=True)
DIM = Style(dim=True)
ACCENT = Style(color="cyan")
GOOD = Style(color="green")
BAD = Style(color="red")
WARN = Style(color="yellow")
OTHER = Style(color="magenta")
# Code is bold as well, so that it still stands out with NO_COLOR.
CODE = Style(color="cyan", bold=True)
LINK = Style(color="blue", underline=True)
STRUCK = Style(strike=True)
MARKED = Style(reverse=True)
FOUND = Style(color="yellow", underline=True, bold=True)


Part = str | tuple[str, Style]
Span = tuple[str, Style]
# A mark lays a style over the characters from one index up to another.
Mark = tuple[int, int, Style]

TAB = "    "
MIN_TEXT_CELLS = 8


def _spans(parts: Iterable[Part]) -> list[Span]:
    spans = []
    for part in parts:
        text, style = (part, PLAIN) if isinstance(part, str) else part
        if text:
            spans.append((visible(text).replace("\n", "␊"), style))
    return spans


def cells(text: str) -> int:
    return cell_len(text.replace("\t", TAB))


class Line:
    """One line of styled text, which wraps into rows.

    `gutter` is drawn before its first row and `hang` before the others, and neither is copied with
    the text. With `clip` it is cut to one row. Without `words` it breaks at the edge, as code
    should, unless a space is near that edge. `shade` colours the background of its whole rows.
    """

    def __init__(
        self,
        *parts: Part,
        gutter: Sequence[Part] = (),
        hang: Sequence[Part] | None = None,
        clip: bool = False,
        words: bool = True,
        shade: Style | None = None,
    ) -> None:
        self.spans = _spans(parts)
        self.text = "".join([text for text, _ in self.spans])
        # Most lines of a long text never come into view, so these are prepared on first use.
        self._gutter, self._hang = gutter, hang
        self.clip, self.words, self.shade = clip, words, shade
        self._width = -1
        self._rows: list[tuple[int, int]] = []

    @cached_property
    def gutter(self) -> list[Span]:
        return _spans(self._gutter)

    @cached_property
    def hang(self) -> list[Span]:
        return [(" " * self.indent, PLAIN)] if self._hang is None else _spans(self._hang)

    @property
    def indent(self) -> int:
        return sum(cell_len(text) for text, _ in self.gutter)

    def rows(self, width: int) -> list[tuple[int, int]]:
        """Returns where in `text` each row starts and ends."""
        if width != self._width:
            self._width = width
            room = max(MIN_TEXT_CELLS, width - self.indent)
            if self.clip:
                end = self.index_at(0, room)
                self._rows = [(0, end if end == len(self.text) else self.index_at(0, room - 1))]
            else:
                self._rows = list(pairwise([0, *self._breaks(room), len(self.text)]))
        return self._rows

    def index_at(self, start: int, cell: int) -> int:
        """Returns the index of the character that lies `cell` cells to the right of `start`."""
        ahead = self.text[start : start + cell]
        if ahead.isascii() and "\t" not in ahead:
            return start + len(ahead)
        for index in range(start, len(self.text)):
            character = self.text[index]
            cell -= len(TAB) if character == "\t" else get_character_cell_size(character)
            if cell < 0:
                return index
        return len(self.text)

    def segments(self, start: int, end: int, marks: Sequence[Mark] = ()) -> list[Segment]:
        """Renders one row, with its gutter."""
        row = [Segment(text, style) for text, style in (self.hang if start else self.gutter)]
        edges = {edge for low, high, _ in marks for edge in (low, high)}
        at = 0
        for text, style in self.spans:
            low, high = max(at, start), min(at + len(text), end)
            at += len(text)
            if low >= high:
                continue
            for left, right in pairwise([low, *sorted(e for e in edges if low < e < high), high]):
                over = [mark for first, last, mark in marks if first <= left < last]
                piece = self.text[left:right].replace("\t", TAB)
                row.append(Segment(piece, Style.chain(style, *over) if over else style))
        if self.clip and end < len(self.text):
            row.append(Segment("…", row[-1].style))
        return list(Segment.apply_style(row, self.shade)) if self.shade else row

    def _breaks(self, room: int) -> Iterator[int]:
        start = 0
        while (end := self.index_at(start, room)) < len(self.text):
            # Code keeps the space at a break in view, since it may matter there.
            low, high = (start, end + 1) if self.words else ((start + end) // 2, end)
            if (space := self.text.rfind(" ", low, high)) > start:
                end = space + 1
            if end < len(self.text):
                yield end
            start = end


BLANK = Line()


def by_line(parts: Iterable[Part]) -> list[list[Span]]:
    """Cuts styled text at each newline."""
    groups: list[list[Span]] = [[]]
    for part in parts:
        text, style = (part, PLAIN) if isinstance(part, str) else part
        first, *rest = text.split("\n")
        groups[-1].append((first, style))
        groups += [[(each, style)] for each in rest]
    return groups


def split(
    *parts: Part,
    gutter: Sequence[Part] = (),
    hang: Sequence[Part] | None = None,
    words: bool = True,
    shade: Style | None = None,
) -> list[Line]:
    """Returns a `Line` for each line of the text. Only the first has the `gutter`."""
    pairs = ((part, PLAIN) if isinstance(part, str) else part for part in parts)
    groups = by_line((text.replace("\r\n", "\n"), style) for text, style in pairs)
    head = Line(*groups[0], gutter=gutter, hang=hang, words=words, shade=shade)
    later = (
        Line(*g, gutter=head.hang, hang=head.hang, words=words, shade=shade) for g in groups[1:]
    )
    return [head, *later]


def fact_lines(facts: Mapping[str, Part | None], indent: str = "") -> list[Line]:
    """Lays names and values out in two columns, and leaves out empty values."""
    column = max(map(len, facts)) + 2
    return [
        line
        for name, fact in facts.items()
        if fact
        for line in split(fact, gutter=[(indent + name.ljust(column), DIM)])
    ]


class Block:
    """Lines that belong together, and are drawn only when they come into view.

    A place in a block is an offset into the text of its lines, so rewrapping does not move it.
    """

    def __init__(self) -> None:
        self.gap = True
        self.unfolded = False
        # While this other block is folded, it stands for this one, which then has no lines.
        self.parent: Block | None = None
        # This holds the offset at which each line starts.
        self.starts: list[int] = []
        # This holds the lines and their starts by `form` and gap, for the last two of those.
        self._drawings: dict[Hashable, tuple[list[Line], list[int]]] = {}
        self._source: str | None = None

    @property
    def hidden(self) -> bool:
        return self.parent is not None and not self.parent.unfolded

    def draw(self, width: int) -> Sequence[Line]:
        raise NotImplementedError

    def form(self, width: int) -> Hashable:
        """Returns what `draw` depends on between changes. Lines wrap by themselves."""
        return width, self.unfolded

    @property
    def source(self) -> str:
        """Returns all its text, including folded text, so that a search need not wrap it."""
        if self._source is None:
            self._source = "\n".join(line.text for line in self.draw(0))
        return self._source

    def changed(self) -> None:
        self._drawings.clear()
        self._source = None

    def lines(self, width: int) -> list[Line]:
        if self.hidden:
            self.starts = []
            return []
        key = self.form(width), self.gap
        if (drawing := self._drawings.pop(key, None)) is None:
            drawn = self.draw(width)
            lines = [BLANK, *drawn] if self.gap and drawn else list(drawn)
            drawing = lines, [0, *accumulate([len(line.text) + 1 for line in lines])][:-1]
            if len(self._drawings) > 1:
                del self._drawings[next(iter(self._drawings))]
        lines, self.starts = self._drawings[key] = drawing
        return lines

    def text(self, width: int) -> str:
        return "\n".join([line.text for line in self.lines(width)])

    def whole_text(self, width: int) -> str:
        """Returns the text that the block would have if nothing were folded."""
        before, self.parent, self.unfolded = (self.parent, self.unfolded), None, True
        text = self.text(width)
        self.parent, self.unfolded = before
        return text


class StaticBlock(Block):
    """A block that is given its lines."""

    def __init__(self, lines: Sequence[Line], *, gap: bool = True) -> None:
        super().__init__()
        self.gap = gap
        self._fixed = lines

    def replace(self, lines: Sequence[Line]) -> None:
        self._fixed = lines
        self.changed()

    def draw(self, width: int) -> Sequence[Line]:
        return self._fixed
