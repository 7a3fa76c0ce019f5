"""Shows questions that the person did not open, such as approvals, above the composer.

A letter picks an answer, and Enter confirms it. Any other typing goes to the composer together with
that letter, so a sentence never answers a question by accident.
"""

from collections.abc import Sequence

from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import TextArea

from tandem_sdk.display import one_line
from tandem_tui.session import Question
from tandem_tui.text.lines import ACCENT, BLANK, BOLD, DIM, PLAIN, POINTER, WARN, Line, Part, cells
from tandem_tui.widgets.controls import Label
from tandem_tui.widgets.scroller import Scroller

# A question takes no answer until it has been in view this long with no key pressed.
QUIET_S = 0.7
ERASERS = ("backspace", "delete", "ctrl+u", "ctrl+w", "ctrl+c")
# The borders of the question and of the composer take this many rows.
BORDER_ROWS = 4
MIN_BODY_ROWS = 2
# A screen of this height has room for a blank row below the body.
ROOMY_ROWS = 30


def _body(question: Question, picked: str) -> list[Line]:
    """Returns the body and the choices, with the picked ones marked."""
    lines = list(question.body)
    for digit, (label, description) in zip(question.digits, question.choices, strict=True):
        on = digit in picked
        mark = ("[x]" if on else "[ ]") if question.several else (POINTER if on else " ")
        style = ACCENT + BOLD if on else PLAIN
        words = (one_line(label), style), (description and f"  {one_line(description)}", DIM)
        lines.append(Line(*words, gutter=[(f"{mark} {digit} ", ACCENT + BOLD)]))
    return lines


class Questions(Vertical, can_focus=True):
    """Shows the waiting questions one at a time, urgent ones first."""

    def __init__(self, composer: TextArea, neighbours: Sequence[Widget]) -> None:
        super().__init__()
        self._composer = composer
        # These widgets share the screen's height with a question.
        self._neighbours = [composer, *neighbours]
        self.body = Scroller()
        self.current: Question | None = None
        self.armed = False
        self._heading, self._keys = Label(), Label()
        self._waiting: list[Question] = []
        self._quiet: Timer | None = None
        # The last key was Tab, so the question gets the focus once the wait is over.
        self._tabbed = False
        # This is the letter of the answer that waits for Enter.
        self._picked = ""
        # This letter was entered in the composer, and is picked once the wait is over.
        self._entered = ""
        # An arrow picked it or it was entered, so it is not the start of a sentence.
        self._by_arrow = False
        # The choices are drawn with these digits marked.
        self._marked = ""
        self.display = False

    def compose(self) -> ComposeResult:
        yield from (self._heading, self.body, self._keys)

    async def ask(self, question: Question) -> str:
        """Returns the key that answered the question. Cancelling withdraws the question."""
        self._waiting.append(question)
        self._show_next()
        try:
            return await question.answer
        finally:
            self._waiting.remove(question)
            if self.app.is_running:
                self._show_next()

    def allow_focus(self) -> bool:
        return self.armed

    def take_focus(self) -> bool:
        """Takes the focus if it is ready for an answer. Returns True if a question shows."""
        if self.armed:
            self.screen.set_focus(self)
        return self.current is not None

    def take_letter(self, text: str) -> bool:
        """Takes a message that is only the key of an answer. That still needs its own Enter."""
        question = self.current
        if not (question and len(text) == 1 and (text in question.keys or text in question.digits)):
            self._entered = ""  # The person has more to say, so an earlier letter no longer stands.
            return False
        self._entered = text
        self.disarm()
        return True

    def intercept(self, event: events.Event) -> bool:
        """Returns whether the question took the input. Otherwise it goes to the focused widget.

        The app calls this as input arrives, so that keys keep their order when the focus moves.
        """
        key = event.key if isinstance(event, events.Key) else ""
        self._tabbed = key == "tab" and self.current is not None
        if self.current is None:
            return False
        # Any key anywhere starts the wait again. So does one that may empty the draft.
        if not self.armed or (self.app.focused is self._composer and key in ERASERS):
            self.disarm()
        elif self.app.focused is self and not self.current.answer.done():
            if self._choose(self.current, key):
                return True
            if not isinstance(event, events.Key) or event.is_printable or key == "ctrl+c":
                self.disarm()  # The person is writing, not answering.
        return False

    def _choose(self, question: Question, key: str) -> bool:
        if key == "escape" or (key == "enter" and self._picked):
            question.answer.set_result(self._picked if key == "enter" else key)
            self._picked = ""
            self.disarm()
            return True
        picked, digits = self._picked, question.digits
        is_free = not picked or self._by_arrow
        is_arrow = key in ("up", "down") and bool(digits) and not question.several
        if is_arrow:
            step = 1 if key == "down" else -1
            index = digits.index(picked) + step if picked in digits else min(step, 0)
            picked = digits[index % len(digits)]
        elif key in digits and question.several and picked not in question.keys:
            picked = picked.replace(key, "") if key in picked else picked + key
        elif is_free and (key in digits or key in question.keys):
            picked = key
        elif key == "backspace":
            picked = ""
        elif not (key == "comma" and question.several and picked.isdigit()):
            return False
        self._picked, self._by_arrow = picked, is_arrow
        self._draw_keys()
        return True

    def _give_back(self) -> None:
        """Types the picked letter into the composer, since it turned out to start a sentence."""
        typed, self._picked = "" if self._by_arrow else self._picked, ""
        for letter in typed:
            self._composer.post_message(events.Key(letter, letter))

    def disarm(self) -> None:
        """Stops taking answers until the keyboard has been still for QUIET_S."""
        self.armed = False
        self._give_back()
        if self.screen.focused is self:
            self.screen.set_focus(self._composer)
        if self._quiet:
            self._quiet.stop()
        self._quiet = self.set_timer(QUIET_S, self._arm) if self.current else None
        self._draw_keys()

    def _arm(self) -> None:
        if self.app.screen is not self.screen:
            self.disarm()  # A dialog covers it.
            return
        self.armed = True
        # A pause in the middle of a draft must not move the focus to the question.
        composer = self._composer
        if self.screen.focused is composer and (self._tabbed or not composer.text):
            self.take_focus()
            self._picked, self._by_arrow = self._entered, bool(self._entered)
        self._entered = ""
        self._draw_keys()

    def _show_next(self) -> None:
        first = max(self._waiting, key=lambda question: question.urgent, default=None)
        if first is not self.current:
            self.current, self.display, self._tabbed = first, first is not None, False
            self._entered = ""
            if first:
                self._heading.show(first.heading)
                self.body.show(_body(first, ""))
                self._marked = ""
                self.set_class(first.urgent, "urgent")
            self.disarm()

    def _draw_keys(self) -> None:
        if self.current is None:
            return
        if self.current.choices and self._marked != self._picked:
            self._marked = self._picked
            self.body.show(_body(self.current, self._picked))
        live = self.screen.focused is self
        rows: list[list[Part]] = [[]]
        room = width = self.app.size.width - 4
        for key, meaning in self.current.keys.items():
            key, meaning = key.replace("escape", "esc"), meaning.partition(": ")[0]
            if (room := room - cells(f"{key} {meaning}   ")) < -3:
                rows.append([])
                room = width - cells(f"{key} {meaning}   ")
            lit = live and self._picked in ("", key)
            name = key, ACCENT + BOLD if lit else DIM
            rows[-1] += ["   " if rows[-1] else "", name, (f" {meaning}", PLAIN if lit else DIM)]
        hint = self._hint(self.current, live)
        if not (self.body.at_end or self._picked):
            hint = Line(("↓ There is more: pgdn   ", WARN + BOLD), *hint.spans)
        above = [*self.current.facts, hint]
        if self.current.body and self.app.size.height >= ROOMY_ROWS:
            above.insert(0, BLANK)
        self._keys.show([*above, *(Line(*row) for row in rows)])
        self._fit(width)

    def _hint(self, question: Question, live: bool) -> Line:
        if self._picked:
            meaning = f" confirms: {question.meaning(self._picked)}"
            return Line(("enter", ACCENT + BOLD), (meaning, BOLD), ("   backspace undoes", DIM))
        if not live and (self.armed or self._composer.text):
            return Line(("tab", ACCENT + BOLD if self.armed else DIM), (" to answer", DIM))
        if question.choices:
            how = "Type each number" if question.several else "Type a number or use ↑↓"
            return Line((f"{how}, then enter", DIM))
        return Line(("Type a letter, then enter", DIM))

    def _fit(self, width: int) -> None:
        """Limits the body to half the screen, or to less if the keys would not stay in view."""
        height = self.app.size.height
        own = sum(len(line.rows(width)) for line in (*self._heading.lines, *self._keys.lines))
        room = height - own - BORDER_ROWS - sum(each.size.height for each in self._neighbours)
        self.body.styles.max_height = max(MIN_BODY_ROWS, min(height // 2, room - 1))

    def on_key(self, event: events.Key) -> None:
        if self.current is None or self.current.answer.done():
            return
        if event.key in ("up", "down"):
            self.body.move(1 if event.key == "down" else -1)
        elif event.key in ("pageup", "pagedown") and not (self.body.at_start and self.body.at_end):
            self.body.page(1 if event.key == "pagedown" else -1)
        elif event.key == "tab":
            self.screen.set_focus(self._composer)
        else:
            return
        event.stop()

    def on_blur(self) -> None:
        if self.screen.focused is not self:
            self._give_back()
        self._draw_keys()

    def on_focus(self) -> None:
        self._draw_keys()

    on_resize = on_scroller_moved = on_focus
