"""Shows the thread's turns on the screen, and searches them."""

import time
from collections.abc import Iterable
from typing import ClassVar

from textual.binding import BindingType
from textual.containers import Horizontal
from textual.strip import Strip
from textual.timer import Timer
from textual.widget import Widget

from tandem_protocol.events import Delta, TurnCompleted
from tandem_protocol.items import UserMessage
from tandem_sdk import Event
from tandem_tui.session import Listener, Session
from tandem_tui.text.lines import ACCENT, BOLD, DIM, WARN, Block, Line
from tandem_tui.text.phrases import DOT, turn_preview
from tandem_tui.text.shades import SHADES
from tandem_tui.transcript.items import ItemBlock, MessageBlock, sender_bar
from tandem_tui.transcript.outline import Outline
from tandem_tui.transcript.turns import HeadingBlock, SummaryBlock
from tandem_tui.widgets.controls import Field, Label, hints
from tandem_tui.widgets.scroller import Place, Scroller
from tandem_tui.widgets.search import Search

# Events are drawn together this often at most, which leaves time for the keyboard.
FRAME_S = 0.05
# After a quiet time, an event waits only this long for those that come with it.
BURST_S = 0.005
# For TYPING_S after a key, the transcript is drawn right after each key, when the next one is
# furthest off. If no key comes, it is drawn after TYPING_FRAME_S.
TYPING_S = 0.5
TYPING_FRAME_S = 0.25
# Ctrl+O goes through these levels of detail.
FOLDED, STEPS, EVERYTHING = range(3)


class TranscriptView(Scroller, Listener):
    """Scrolls through the thread, and redraws it as events arrive."""

    outline: Outline

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._detail = FOLDED
        self._reordered = False
        self._frame: Timer | None = None
        self._typing_until = self._drawn_at = 0.0
        # These notes came before the first thread, and join its outline.
        self._early: list[Block] = []

    def thread_opened(self) -> None:
        self.outline = Outline(self.session, pinned_plan=True)
        while self._early:
            self.outline.add(self._early.pop(0))
        self.top = None
        self.reorder()
        self.call_after_refresh(self.on_scroller_moved)

    def thread_event(self, event: Event) -> None:
        self.outline.apply(event)
        if isinstance(event, TurnCompleted) and not self.at_end:
            for row in self.visible_rows():
                self.outline.keep_open(event.turn.id, row.block)
        self._reordered = self._reordered or not isinstance(event, Delta)
        self._draw_soon()

    def redraw_running(self) -> None:
        """Redraws the running turn after a change that is no event of this thread."""
        self.outline.running_changed()
        self._draw_soon()

    def key_shown(self, *, typing: bool) -> None:
        """Draws pending changes, now that the composer has drawn a key.

        `typing` is False once the composer is empty, and the answer is then drawn at the full rate.
        """
        self._typing_until = time.monotonic() + TYPING_S if typing else 0.0
        self._draw()

    def add(self, block: Block) -> None:
        if self.session.is_open:
            self.outline.add(block)
            self.reorder()
        else:
            self._early.append(block)
            self.set_blocks([*self._early])

    def reorder(self) -> None:
        self._reordered = False
        blocks = self.outline.blocks()
        if self._detail != FOLDED:
            self._set_folds(set(blocks).difference(self.blocks))
        self.set_blocks(blocks)

    def toggle_folds(self) -> None:
        """Shows the steps of finished turns, then all their output, and then folds both again."""
        if self._reordered:  # The key came before the frame that folds the last turn.
            self.reorder()
        self._detail = (self._detail + 1) % (EVERYTHING + 1)
        newest = next((b for b in reversed(self.blocks) if isinstance(b, SummaryBlock)), None)
        if self._detail == STEPS and self.at_end and newest and newest.turn.status != "completed":
            self._detail = EVERYTHING  # The steps in view are not folded.
        if self._detail == STEPS and not any(block.hidden for block in self.blocks):
            self._detail = EVERYTHING
        self._set_folds(self.blocks)
        self.move(0)

    def _set_folds(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.unfolded = self._detail >= (
                STEPS if isinstance(block, SummaryBlock) else EVERYTHING
            )

    def jump(self, by: int) -> None:
        """Scrolls to the previous prompt with -1, or to the next with 1."""
        if not (rows := self.visible_rows()):
            return
        here = self.rank(rows[0].place)
        prompts = [Place(block, 0) for block in self.blocks if isinstance(block, HeadingBlock)]
        if by < 0:
            earlier = [place for place in prompts if self.rank(place) < here]
            self.top = earlier[-1] if earlier else Place(self.blocks[0], 0)
        else:
            self.top = next((place for place in prompts if self.rank(place) > here), None)
        self.move(0)

    def show_turn(self, turn_id: str) -> None:
        for block in self.blocks:
            if isinstance(block, HeadingBlock) and block.turn.id == turn_id:
                self.top = Place(block, 0)
        self.move(0)

    def older_turns_loaded(self) -> None:
        if self.top and self.top.block is self.blocks[0]:
            self.top = Place(self.blocks[1], 0)
        self.reorder()

    async def to_first_turn(self) -> None:
        await self.session.load_older(everything=True)
        self.to_start()

    def on_scroller_moved(self) -> None:
        if self.at_start and self.session.is_open and self.session.thread.older_cursor:
            self.session.ui.spawn(self.session.load_older())

    def gather_rows(self) -> None:
        # A repaint for any other reason must not draw an item that an event has since replaced.
        if self._reordered:
            self.reorder()
        super().gather_rows()

    def render_line(self, y: int) -> Strip:
        strip = super().render_line(y)
        return (self._pinned_prompt() or strip) if y == 0 else strip

    def _pinned_prompt(self) -> Strip | None:
        """Returns the prompt of the top row's turn, to cover that row once it is out of view."""
        shade, block = SHADES.get("prompt"), self.rows[0].block if self.rows else None
        # Without a shade, it would look like a part of the text below it.
        if not shade or not isinstance(block, ItemBlock) or isinstance(block, MessageBlock):
            return None
        if self.selection or not isinstance(block.turn.items[0], UserMessage):
            return None
        bar = sender_bar(self.session, block.turn)
        line = Line(turn_preview(block.turn), gutter=bar, clip=True, shade=shade)
        width = self.size.width
        return Strip(line.segments(*line.rows(width)[0])).adjust_cell_length(width, shade)

    def _draw_soon(self) -> None:
        if not self._frame:
            now = time.monotonic()
            due_s = max(BURST_S, self._drawn_at + FRAME_S - now)
            wait_s = TYPING_FRAME_S if now < self._typing_until else due_s
            self._frame = self.set_timer(wait_s, self._draw)

    def _draw(self) -> None:
        if self._frame:
            self._frame.stop()
            self._frame, self._drawn_at = None, time.monotonic()
            self.refresh()


SEARCH_KEYS = hints(("↑", "older"), ("↓", "newer"), ("esc", "close"))


class SearchBar(Horizontal):
    """Searches the whole thread, including folded text and turns that are not yet loaded."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("up", "step(True)"),
        ("down", "step(False)"),
        ("escape", "close"),
    ]

    def __init__(self, session: Session, view: TranscriptView, composer: Widget) -> None:
        super().__init__()
        self.session = session
        self._view, self._composer = view, composer
        self._field, self._keys = Field(), Label(Line(*SEARCH_KEYS), id="keys")
        self._search: Search | None = None
        self.display = False

    def open(self) -> None:
        if not self.children:  # Styling these would delay the first frame.
            self.mount(Label(Line(("Find", ACCENT + BOLD)), id="name"), self._field, self._keys)
        if self.display:
            self.action_step(True)
        self.display = True
        self.screen.set_focus(self._field)
        self.session.ui.spawn(self._load())

    async def _load(self) -> None:
        if self.session.thread.older_cursor:
            await self.session.load_older(everything=True)
            if self.display:
                self.on_input_changed()

    def action_close(self) -> None:
        self.display = False
        self.screen.set_focus(self._composer)
        self._field.clear()

    def on_input_changed(self) -> None:
        if self._search:
            self._search.close()
        text = self._field.value
        self._search = Search(self._view, text, from_end=True) if text.strip() else None
        self.action_step(True)

    def on_input_submitted(self) -> None:
        self.action_step(True)

    def action_step(self, older: bool) -> None:
        line = Line(*SEARCH_KEYS)
        if search := self._search:
            found = search.step(1 if older else -1)
            if found:
                line = Line(search.position, (DOT, DIM), *SEARCH_KEYS)
            else:
                more = f"{DOT}No more matches" if self._view.selection else ""
                line = Line((search.position + more, WARN))
        self._keys.show([line])
        self._view.refresh()
