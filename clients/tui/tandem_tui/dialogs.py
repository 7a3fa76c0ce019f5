"""Dialogs open over the main screen and return an answer: pickers, pagers and text entry."""

import asyncio
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from textual import events
from textual.app import ComposeResult, SuspendNotSupported
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widget import Widget

from tandem_protocol.turns import Turn
from tandem_tui.session import Session
from tandem_tui.text.lines import ACCENT, BLANK, BOLD, WARN, Line
from tandem_tui.text.phrases import turn_preview
from tandem_tui.widgets.controls import Entry, Field, Label, Menu, hints
from tandem_tui.widgets.scroller import Scroller

T = TypeVar("T")


class Dialog(ModalScreen[None], Generic[T]):
    """A panel at the bottom of the screen that Esc closes. Subclasses supply its contents."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,ctrl+c", "close", priority=True)]

    def __init__(self, title: str, *keys: tuple[str, str]) -> None:
        super().__init__()
        self.heading = Label(Line((title, BOLD)))
        self.footer = Label(Line(*hints(*keys, ("esc", "close")), clip=True))
        self._answer: asyncio.Future[T | None] = asyncio.Future()

    def contents(self) -> Iterable[Widget]:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield Vertical(self.heading, *self.contents(), self.footer, id="panel")

    async def ask(self, session: Session) -> T | None:
        """Shows the dialog and returns its answer, or None after Esc. Cancelling closes it."""
        try:
            await session.app.push_screen(self)
            return await self._answer
        finally:
            self._answer.cancel()
            self.on_screen_resume()

    def answer(self, value: T | None) -> None:
        if not self._answer.done():
            self._answer.set_result(value)

    def action_close(self) -> None:
        self.answer(None)

    def on_screen_resume(self) -> None:
        """Closes a dialog that has its answer, as soon as no other dialog covers it."""
        if self._answer.done() and self.app.is_running and self.app.screen_stack[-1:] == [self]:
            self.app.pop_screen()


ROWS = 10
# A list of at most this many entries shows no hint to search it.
FEW = 5


class Picker(Dialog[T]):
    """Lets the person pick one entry from a list, which typing narrows."""

    # A subclass sets this if a search can find more than the entries that it starts with.
    SEARCHES_MORE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        ("up,ctrl+p", "step(-1)"),
        ("down,ctrl+n,tab", "step(1)"),
        ("pageup", f"step(-{ROWS})"),
        ("pagedown", f"step({ROWS})"),
    ]

    def __init__(
        self, title: str, entries: Sequence[Entry[T]], intro: Sequence[Line] = (), index: int = 0
    ) -> None:
        super().__init__(title, ("↑↓", "move"), ("enter", "choose"))
        self.entries = entries
        self.menu = Menu[T](rows=ROWS, empty="Nothing was found.")
        self.field = Field(
            placeholder="Type to search" if len(entries) > FEW or self.SEARCHES_MORE else ""
        )
        self._intro, self._index = intro, index
        self._query = ""

    def contents(self) -> Iterable[Widget]:
        return Label(*self._intro), self.field, self.menu

    def on_mount(self) -> None:
        self.menu.offer(self.entries, self._index)

    def narrow(self, query: str) -> None:
        words = query.lower().split()
        found = [entry for entry in self.entries if all(word in entry.words for word in words)]
        # A label that matches goes ahead of a detail that does.
        self.menu.offer(sorted(found, key=lambda e: not all(w in e.label.lower() for w in words)))

    def on_input_changed(self) -> None:
        if self.field.value != self._query:
            self._query = self.field.value
            self.narrow(self._query)

    def on_input_submitted(self) -> None:
        self.on_input_changed()
        self.choose()

    def on_menu_clicked(self) -> None:
        self.choose()

    def choose(self) -> None:
        if entry := self.menu.current:
            self.answer(entry.value)

    def action_step(self, by: int) -> None:
        self.menu.step(by)


async def pick(
    session: Session,
    title: str,
    entries: Sequence[Entry[T]],
    intro: Sequence[Line] = (),
    current: T | None = None,
) -> T | None:
    """Returns the value of the entry that the person picks, or None. It starts on `current`."""
    index = next((i for i, entry in enumerate(entries) if entry.value == current), 0)
    return await Picker(title, entries, intro, index).ask(session)


async def pick_turn(session: Session, title: str, turns: Iterable[Turn]) -> Turn | None:
    entries = [
        Entry(turn, turn_preview(turn), session.name(turn.sender) + ", undone" * bool(turn.undone))
        for turn in turns
    ]
    return await pick(session, title, entries)


MORE = Line(("↓ There is more: pgdn", WARN + BOLD))


class Pager(Dialog[str]):
    """Shows long text on the whole screen, and answers with one of `keys` followed by Enter.

    Until the end of the text has been in view, `y` turns the page instead.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        ("up,k", "move(-1)"),
        ("down,j", "move(1)"),
        ("pageup,b", "page(-1)"),
        ("pagedown,space", "page(1)"),
        ("home,g", "start"),
        ("end,G", "end"),
        ("q,enter", "close"),
    ]

    def __init__(
        self, title: str, lines: Sequence[Line], keys: Mapping[str, str] | None = None
    ) -> None:
        self.choices = keys or {}
        super().__init__(title, *self.choices.items(), ("↑↓", "scroll"))
        self.text, self._more = Scroller(), Label(BLANK)
        self.text.show(lines)
        # This holds the characters typed in a row. More than one is a word, and never an answer.
        self._typed = ""

    def contents(self) -> Iterable[Widget]:
        return self.text, self._more

    def on_scroller_moved(self) -> None:
        self.draw_hint()

    def idle_hint(self) -> Line:
        return BLANK if self.text.at_end else MORE

    def meaning(self, key: str) -> str | None:
        """Returns what Enter would confirm after this key, if anything."""
        return self.choices.get(key)

    def moves(self, character: str) -> bool:
        """Returns True if the character is bound to an action, and so starts no answer."""
        return character in "jkbgG " and character not in self.choices

    def confirm(self, key: str) -> None:
        self.answer(key)

    def draw_hint(self) -> None:
        if meaning := self.meaning(self._typed):
            parts = ("enter", ACCENT + BOLD), (f" confirms: {meaning}", BOLD)
            self._more.show([Line(*parts, clip=True)])
        else:
            self._more.show([self.idle_hint()])

    def on_key(self, event: events.Key) -> None:
        if event.key == "y" and "y" in self.choices and not self.text.end_was_drawn:
            self.text.page(1)
        elif event.key == "enter" and self.meaning(self._typed):
            key, self._typed = self._typed, ""
            event.stop()  # Enter would otherwise close the dialog.
            self.confirm(key)
        elif not event.is_printable:
            self._typed = ""
        elif not self.moves(event.character or ""):
            self._typed += event.character or ""
        elif self._typed:
            self._typed += " "
        self.draw_hint()

    def action_move(self, rows: int) -> None:
        self.text.move(rows)

    def action_page(self, pages: int) -> None:
        self.text.page(pages)

    def action_start(self) -> None:
        self.text.to_start()

    def action_end(self) -> None:
        self.text.to_end()


class TextEntry(Dialog[str]):
    """Asks for one line of text."""

    def __init__(self, title: str, field: Field) -> None:
        super().__init__(title, ("enter", "done"))
        self._field = field

    def contents(self) -> Iterable[Widget]:
        return [self._field]

    def on_input_submitted(self) -> None:
        self.answer(self._field.value.strip())


async def enter_secret(session: Session, title: str, max_length: int) -> str | None:
    """Asks for one line of text, and shows a dot for each character."""
    field = Field(max_length=max_length)
    field.password = True
    return await TextEntry(title, field).ask(session)


async def enter_text(
    session: Session, title: str, example: str = "", max_length: int = 1000, value: str = ""
) -> str | None:
    return await TextEntry(title, Field(value, example, max_length)).ask(session)


def edit_in_terminal(session: Session, text: str) -> str | None:
    """Opens text in the person's editor and returns the result, or None after noting a failure."""
    try:
        with tempfile.TemporaryDirectory(dir=session.client.home.root) as private:
            path = Path(private, "message.md")
            path.write_text(text, encoding="utf-8", errors="replace")
            if edit_file_in_terminal(session, path):
                return path.read_text(encoding="utf-8-sig", errors="replace").removesuffix("\n")
    except OSError as error:
        session.ui.note(str(error), "error")
    return None


def edit_file_in_terminal(session: Session, path: Path) -> bool:
    """Runs the person's editor on a file until it exits. Returns False after noting a failure."""
    editor = session.env.get("VISUAL") or session.env.get("EDITOR") or "vi"
    command, code = f"{editor} {shlex.quote(str(path))}", 1
    try:
        with session.app.suspend(), suppress(OSError):  # Textual would not resume after an error.
            code = subprocess.run(command, shell=True, env=session.env).returncode
    except SuspendNotSupported:
        session.ui.note("This terminal cannot be handed to an editor.", "error")
        return False
    if code:
        session.ui.note(
            f"The editor ({editor}) exited with {code}, so the text is as it was. "
            "$VISUAL or $EDITOR chooses the editor.",
            "error",
        )
    return not code
