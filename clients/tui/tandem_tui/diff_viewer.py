"""The dialog that shows a diff, with a file list, a line cursor and search."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import BindingType
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from tandem_sdk.display import counted
from tandem_tui.dialogs import Dialog, Pager, enter_text, pick
from tandem_tui.keymap import ACTIONS
from tandem_tui.session import Session
from tandem_tui.text.diffs import DiffRow, FileDiff, Hunk, hunk_lines, totals
from tandem_tui.text.lines import (
    ACCENT,
    BLANK,
    BOLD,
    DIM,
    POINTER,
    WARN,
    Block,
    Line,
    Part,
    StaticBlock,
    cells,
)
from tandem_tui.text.phrases import DOT
from tandem_tui.widgets.controls import Entry, Label, Menu, hints
from tandem_tui.widgets.scroller import Place, Row, Scroller
from tandem_tui.widgets.search import Search

# On a narrower screen, the file list stands above the diff and scrolls with it.
SIDE_LIST_COLUMNS = 100
NAME_CELLS = 24
LISTED_FILES = 8


class FileBlock(Block):
    """Draws a file's name, and the facts that are no lines of it, such as a new mode."""

    def __init__(self, file: FileDiff) -> None:
        super().__init__()
        self.file = file

    def draw(self, width: int) -> list[Line]:
        facts = (Line((fact, DIM), gutter=["    "]) for fact in self.file.facts)
        return [Line(*self.file.title, gutter=["  "]), *facts]


class HunkBlock(Block):
    """Draws one hunk, with each note below its line."""

    def __init__(self, file: FileDiff, hunk: Hunk) -> None:
        super().__init__()
        self.file, self.hunk = file, hunk
        self.gap = hunk is not file.hunks[0]
        self.notes: dict[DiffRow, str] = {}
        # This maps each drawn line, a note's too, to its row of the diff.
        self.row_of: dict[Line, DiffRow] = {}

    @property
    def source(self) -> str:
        return "\n".join([*(row.text for row in self.hunk.rows), *self.notes.values()])

    def form(self, width: int) -> None:
        return None

    def draw(self, width: int) -> list[Line]:
        drawn = {}
        for row, line in zip(self.hunk.rows, hunk_lines(self.file, self.hunk), strict=True):
            drawn[line] = row
            if note := self.notes and self.notes.get(row):
                drawn[Line((note, WARN), gutter=[("└ note: ".rjust(line.indent + 8), WARN)])] = row
        self.row_of = drawn
        return list(drawn)


class DiffText(Scroller):
    """A scroller with a cursor on one row, which stays in view."""

    class CursorMoved(Message):
        """Posted when the cursor is drawn on another row."""

    def __init__(self) -> None:
        super().__init__()
        self.cursor: Place | None = None
        self._drawn_at: Row | None = None

    @property
    def row(self) -> Row | None:
        """Returns the cursor's row, or the nearest one in view if scrolling has left it behind."""
        rows = [row for row in self.visible_rows() if row.line is not BLANK]
        if not rows or self.cursor is None:
            return rows[0] if rows else None
        wanted = self.rank(self.cursor)
        return next((row for row in rows if self.rank(row.place) >= wanted), rows[-1])

    def step(self, by: int) -> None:
        if not (now := self.row):
            return
        rows = self.rows_from(now.place) if by > 0 else self.rows_before(now.place)
        if row := next((r for r in rows if r.line is not BLANK and r.place != now.place), None):
            self.cursor = row.place
            for _ in range(2):  # A blank row may lie between the two.
                if row not in self.visible_rows():
                    self.move(by)
        self.refresh()

    def go_to(self, top: Block, cursor: Place) -> None:
        self.top, self.cursor = Place(top, int(top.gap)), cursor
        self.move(0)

    def clicked(self, place: Place) -> None:
        self.cursor = next(self.rows_from(place)).place

    def gather_rows(self) -> None:
        super().gather_rows()
        if (row := self.row) != self._drawn_at:
            self._drawn_at = row
            self.post_message(self.CursorMoved())

    def render_row(self, row: Row) -> Strip:
        strip = super().render_row(row)
        if row != self._drawn_at or not row.line.indent:
            return strip
        pointer = Segment(POINTER, ACCENT + BOLD + row.line.shade)
        return Strip([pointer, *strip.crop(1)])


class DiffViewer(Pager, inherit_bindings=False):
    """Shows the changes to some files. Like a `Pager`, it answers with one of `keys`."""

    # The other keys come from the key map.
    BINDINGS: ClassVar[list[BindingType]] = [*Dialog.BINDINGS, ("enter", "close")]
    session: Session
    text: DiffText

    def __init__(
        self,
        title: str,
        files: Sequence[FileDiff],
        keys: Mapping[str, str] | None = None,
        intro: Sequence[Line] = (),
    ) -> None:
        super().__init__(title, [], keys)
        self.text = DiffText()
        self.files, self._title, self._intro = files, title, intro
        self._list, self._place = Menu[int](rows=1), Label(BLANK)
        self._search: Search | None = None
        self._said: Line | None = None
        self._headings: list[FileBlock] = []
        self._listing = StaticBlock([], gap=False)
        self.hunks: list[HunkBlock] = []

    async def ask(self, session: Session) -> str | None:
        self.session = session
        return await super().ask(session)

    def contents(self) -> Iterable[Widget]:
        return Horizontal(self._list, Vertical(self._place, self.text)), self._more

    def on_mount(self) -> None:
        self.show(self.files)

    def show(self, files: Sequence[FileDiff]) -> None:
        """Replaces the diff, and stays at about the same hunk."""
        now = self.text.row
        was_at = self.hunks.index(now.block) if now and isinstance(now.block, HunkBlock) else None
        self._end_search()
        self.files, self._headings, self.hunks = files, [], []
        blocks: list[Block] = [StaticBlock(self._intro, gap=False), self._listing]
        for file in files:
            hunks = [HunkBlock(file, hunk) for hunk in file.hunks]
            self._headings.append(FileBlock(file))
            self.hunks += hunks
            blocks += [self._headings[-1], *hunks]
        self.text.top = self.text.cursor = None
        self.text.set_blocks(blocks)
        self.text.to_start()
        self.heading.show([Line((f"{self._title}  ", BOLD), *totals(files))])
        self.on_resize()
        if self.hunks:
            self.call_after_refresh(self._start_at, was_at)

    def _start_at(self, hunk: int | None) -> None:
        if self.text.cursor is not None:  # A key or a search has moved it before this frame.
            return
        if hunk is not None:
            self._go_to_hunk(self.hunks[min(hunk, len(self.hunks) - 1)])
        else:
            self.text.cursor = self._first_change(self.hunks[0])
            self.text.refresh()

    def on_resize(self) -> None:
        files, (width, height) = self.files, self.app.size
        beside = self._list.display = width >= SIDE_LIST_COLUMNS and len(files) > 1
        self._list.window = max(1, height - 8)
        self._list.offer(self._entries(NAME_CELLS), self._list.index)
        above = [] if beside or len(files) < 2 else files
        lines = [Line(*file.title, gutter=["    "], clip=True) for file in above[:LISTED_FILES]]
        if len(above) > LISTED_FILES:
            lines.append(
                Line((f"… and {len(above) - LISTED_FILES} more (f)", DIM), gutter=["    "])
            )
        self._listing.replace(lines)
        self._listing.gap = bool(self._intro)
        if self._headings:
            self._headings[0].gap = bool(lines or self._intro)
        self.draw_keys()

    def _entries(self, room: int) -> list[Entry[int]]:
        entries = []
        for index, file in enumerate(self.files):
            name = file.name if cells(file.name) <= room else f"…{file.name[1 - room :]}"
            entries.append(Entry(index, name, "".join(text for text, _ in file.counts).strip()))
        return entries

    def own_keys(self) -> list[tuple[str, str]]:
        """Returns the keys that act on the diff, as opposed to moving through it."""
        return list(self.choices.items())

    def draw_keys(self) -> None:
        label = self.session.keys.label
        moves = [(label("diff_next_file"), "next file"), (label("diff_files"), "files")]
        moves = moves if len(self.files) > 1 else []
        changes = f"{label('diff_next_change')} {label('diff_previous_change')}"
        moves += [(changes, "next, previous change"), (label("diff_find"), "search")]
        moves.append(("esc", "close"))
        rows = [self.own_keys(), moves]
        self.footer.show([Line(*hints(*row), clip=True) for row in rows if row])

    @property
    def file_index(self) -> int:
        """Returns the index of the file that holds the cursor, or -1 above the first."""
        row = self.text.row
        if row and isinstance(row.block, FileBlock | HunkBlock):
            return self.files.index(row.block.file)
        return -1

    def on_diff_text_cursor_moved(self) -> None:
        if not self.files:
            return self._place.show([Line(("No changes.", DIM))])
        index = max(0, self.file_index)
        self._list.step(index - self._list.index)
        parts: list[Part] = [(f"File {index + 1} of {len(self.files)}", DIM)]
        if (row := self.text.row) and isinstance(row.block, HunkBlock):
            hunks = row.block.file.hunks
            parts.append((f", change {hunks.index(row.block.hunk) + 1} of {len(hunks)}", DIM))
        parts += [(DOT, DIM), (self.files[index].name, ACCENT)]
        self._place.show([Line(*parts, gutter=["  "], clip=True)])
        self.draw_hint()

    def say(self, text: str, style: Style = WARN) -> None:
        """Shows a message below the diff until the next key."""
        self._said = Line((text, style))
        self.draw_hint()

    def _action_of(self, key: str) -> str:
        """Returns the action that a key runs at once, if it has one and is not an answer."""
        name = key not in self.choices and self.session.keys.name_of(key, "diff")
        return ACTIONS[name].runs if name else ""

    def moves(self, character: str) -> bool:
        return bool(self._action_of("space" if character == " " else character))

    async def on_key(self, event: events.Key) -> None:  # type: ignore[override]
        """Runs the key's action. Textual calls the Pager's handler too."""
        self._said = None
        typed = event.character if event.is_printable and event.key != "space" else None
        if action := self._action_of(typed or event.key):
            event.stop()
            await self.run_action(action)

    def idle_hint(self) -> Line:
        if self._said:
            return self._said
        if self._search:
            bound = (self.session.keys.keys[f"diff_{way}_match"] for way in ("next", "previous"))
            keys = " ".join(next(filter(self._action_of, each), "") for each in bound)
            steps = hints((keys, "next, previous match"))
            return Line((self._search.position, BOLD), (DOT, DIM), *steps)
        return super().idle_hint()

    def on_menu_clicked(self) -> None:
        self._go_to_file(self._list.index)

    def _go_to_file(self, index: int) -> None:
        heading = self._headings[index]
        self.text.go_to(heading, Place(heading, 0))

    def _go_to_hunk(self, block: HunkBlock) -> None:
        top = block if block.gap else self._headings[self.files.index(block.file)]
        self.text.go_to(top, self._first_change(block))

    def _first_change(self, block: HunkBlock) -> Place:
        lines = zip(block.lines(self.text.size.width), block.starts, strict=True)
        changed = (at for line, at in lines if (row := block.row_of.get(line)) and row.changed)
        return Place(block, next(changed, 0))

    def action_move(self, rows: int) -> None:
        self.text.step(rows)

    def action_start(self) -> None:
        self.text.cursor = None
        self.text.to_start()

    def action_end(self) -> None:
        self.text.to_end()
        if rows := self.text.visible_rows():
            self.text.cursor = rows[-1].place

    def action_file(self, by: int) -> None:
        if self.files:
            self._go_to_file((max(0, self.file_index) + by) % len(self.files))

    def action_hunk(self, by: int) -> None:
        if row := self.text.row:
            index = self.text.blocks.index(row.block)
            ahead = self.text.blocks[index::by][1:]
            if block := next((each for each in ahead if isinstance(each, HunkBlock)), None):
                self._go_to_hunk(block)

    def action_next(self, by: int) -> None:
        if not self._search:
            self.action_hunk(by)
        elif place := self._search.step(by):
            self.text.clicked(place)
        self.draw_hint()

    def action_files(self) -> None:
        async def choose() -> None:
            title, entries = counted(len(self.files), "file"), self._entries(self.app.size.width)
            index = await pick(self.session, title, entries, current=self.file_index)
            if index is not None:
                self._go_to_file(index)

        self.run_worker(choose())

    def action_find(self) -> None:
        async def find() -> None:
            text = await enter_text(self.session, "Find in the changes")
            self._end_search()
            if text:
                self._search = Search(self.text, text)
                self.action_next(1)

        self.run_worker(find())

    def _end_search(self) -> None:
        if self._search:
            self._search.close()
            self._search = None
            self.draw_hint()
