"""A text area whose keys act in order, with folded pastes and Readline's cuts."""

import json
import re
from collections import deque
from collections.abc import Iterator

from rich.text import Text
from textual import events
from textual.actions import SkipAction
from textual.binding import Binding
from textual.widgets import TextArea
from textual.widgets.text_area import Edit, EditResult, Location

from tandem_sdk.display import counted, visible
from tandem_tui.text.lines import ACCENT

MAX_PLAIN_LINES = 10
MAX_PLAIN_CHARS = 1000
MARKER = re.compile(r"\[paste \d+: [\d,]+ \w+\]")
# A saved draft holds each paste as a JSON string, between two characters that cannot be typed.
SAVED_PASTE = re.compile(r'\x02("(?:[ !#-\[\]-~]|\\["\\bfnrt]|\\u[0-9a-f]{4})*+")\x03')
MAX_RESTORED_CHARS = 20_000

KEPT_CUTS = 30
# Each pattern matches what a cut takes, starting at the cursor and going in its direction.
BACKWARD = {"to_space": r"\s*\S*", "word_left": r"[\W_]*[^\W_]*", "to_start": r"\n|.*"}
FORWARD = {"word_right": r"[\W_]*[^\W_]*", "to_end": r"\n|.*"}


def saved_paste(text: str) -> str:
    return f"\x02{json.dumps(text)}\x03"


class Pastes:
    """Holds large pastes, each of which appears in the draft as a short marker."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def fold(self, text: str) -> str:
        """Returns the text for the draft, or a marker if it is large or has hidden characters."""
        text = re.sub(r"\r\n?", "\n", text)
        lines = text.removesuffix("\n").count("\n") + 1
        if lines <= MAX_PLAIN_LINES and len(text) <= MAX_PLAIN_CHARS and visible(text) == text:
            return text
        size = counted(lines, "line") if lines > 1 else counted(len(text), "character")
        marker = f"[paste {len(self._texts) + 1}: {size}]"
        self._texts[marker] = text
        return marker

    def expand(self, draft: str) -> str:
        return MARKER.sub(lambda marker: self._texts.get(marker[0], marker[0]), draft)

    def save(self, draft: str) -> str:
        """Returns the draft with its pastes in it, in a form from which `restore` folds them."""
        return MARKER.sub(
            lambda m: saved_paste(self._texts[m[0]]) if m[0] in self._texts else m[0], draft
        )

    def restore(self, saved: str) -> str:
        """Folds the pastes of a saved draft, and the typed text only if it cannot be shown."""

        def typed(text: str) -> str:
            plain = len(text) <= MAX_RESTORED_CHARS and visible(text) == text
            return text if plain else self.fold(text)

        parts = enumerate(SAVED_PASTE.split(saved))
        return "".join(self.fold(json.loads(part)) if n % 2 else typed(part) for n, part in parts)

    def markers(self, line: str) -> Iterator[tuple[int, int]]:
        return (marker.span() for marker in MARKER.finditer(line) if marker[0] in self._texts)

    def clear(self) -> None:
        self._texts.clear()


class DraftArea(TextArea):
    """The text area under the composer, which keeps a marker in place of each large paste."""

    def __init__(self) -> None:
        self.pastes = Pastes()
        super().__init__(compact=True, highlight_cursor_line=False)
        self.cursor_blink = self.match_cursor_bracket = False
        self._actions = {each.key: each.action for each in Binding.make_bindings(TextArea.BINDINGS)}

    @property
    def cursor(self) -> int:
        """Returns the cursor's place, counted in characters from the start of the text."""
        return self.offset_of(self.cursor_location)

    @cursor.setter
    def cursor(self, offset: int) -> None:
        self.move_cursor(self._location_of(offset))

    def offset_of(self, location: Location) -> int:
        return len(self.get_text_range((0, 0), location))

    def _location_of(self, offset: int) -> Location:
        before = self.text[:offset]
        return before.count("\n"), len(before.rpartition("\n")[2])

    def splice(self, start: int, end: int, text: str) -> str:
        """Replaces the text between two offsets, and returns the text that was there."""
        span = self._location_of(start), self._location_of(end)
        return self.replace(text, *span, maintain_selection_offset=False).replaced_text

    def type_text(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)

    @property
    def draft(self) -> str:
        """Returns the text with each marker replaced by its paste."""
        return self.pastes.expand(self.text)

    def replace_draft(self, text: str) -> None:
        self.pastes.clear()
        self.load_text(self.pastes.fold(text))
        self.move_cursor(self.document.end)

    def give_back(self, text: str) -> None:
        """Puts text ahead of whatever has been typed since."""
        self.insert(self.pastes.fold(text) + ("\n" if self.text else ""), (0, 0))

    def restore(self, saved: str) -> None:
        """Puts a saved draft ahead of whatever has been typed."""
        if self.text:
            self.insert(self.pastes.restore(saved) + "\n", (0, 0))
        else:
            self.load_text(self.pastes.restore(saved))
            self.move_cursor(self.document.end)

    def marker_at(self, location: Location, *, edges: bool) -> tuple[Location, Location] | None:
        row, column = location
        for start, end in self.pastes.markers(self.document[row]):
            if start < column < end or (edges and column in (start, end)):
                return (row, start), (row, end)
        return None

    def unfold(self) -> bool:
        """Opens the paste at the cursor for editing, if there is one."""
        if marker := self.marker_at(self.cursor_location, edges=True):
            text = visible(self.pastes.expand(self.get_text_range(*marker)))
            self.replace(text, *marker, maintain_selection_offset=False)
        return bool(marker)

    def edit(self, edit: Edit) -> EditResult:
        """Widens an edit so that it never splits a marker, which would silently lose its paste."""
        top, bottom = edit.top, edit.bottom
        if marker := self.marker_at(top, edges=False):
            top = marker[1] if top == bottom else marker[0]
        if marker := self.marker_at(bottom, edges=False):
            bottom = marker[1]
        edit.from_location, edit.to_location = top, bottom
        return super().edit(edit)

    def get_line(self, line_index: int) -> Text:
        line = super().get_line(line_index)
        for start, end in self.pastes.markers(line.plain):
            line.stylize(ACCENT, start, end)
        return line

    async def on_key(self, event: events.Key) -> None:
        # Textual inserts letters at once but runs bindings later, so fast typing would reorder.
        event.stop()
        event.prevent_default()
        await self.press(event)

    async def press(self, event: events.Key) -> None:
        """Acts on a key as a plain text area would. A subclass tries its own keys first."""
        if action := self._actions.get(event.key):
            await self.run_action(action)
        elif event.is_printable and event.character and not event.key.startswith("alt+"):
            self.type_text(visible(event.character))

    async def on_paste(self, event: events.Paste) -> None:
        event.stop()
        event.prevent_default()
        self.type_text(self.pastes.fold(event.text))

    def place_cursor(self) -> None:
        """Moves the terminal's cursor to the text cursor, since input methods open there."""
        if self.has_focus:
            self.app.cursor_position = self.cursor_screen_offset

    def on_resize(self) -> None:
        self.call_after_refresh(self.place_cursor)

    def on_focus(self) -> None:
        self.call_after_refresh(self.place_cursor)


class ReadlineArea(DraftArea):
    """A draft with the editing actions that a shell's prompt has and Textual lacks."""

    def __init__(self) -> None:
        super().__init__()
        # The newest cut is first. Cuts hold pastes whole, since markers end with their draft.
        self._cuts: deque[str] = deque(maxlen=KEPT_CUTS)
        # These hold the text and the cursor as the last cut and the last yank left them.
        self._after_cut = self._after_yank = "", -1
        self._yank_start = 0

    def action_kill(self, reach: str) -> None:
        """Cuts the selection, or the text within a reach. Cuts in a row join into one."""
        text, start, end = self.text, *sorted(map(self.offset_of, self.selection))
        joins = self._after_cut == (text, self.cursor)
        if start == end and reach in FORWARD:
            end += _matched(FORWARD[reach], text[end:])
        elif start == end:
            start -= _matched(BACKWARD[reach], text[:start][::-1])
        if cut := self.pastes.expand(self.splice(start, end, "")):
            before = self._cuts.popleft() if joins else ""
            self._cuts.appendleft(before + cut if reach in FORWARD else cut + before)
            self._after_cut = self.text, self.cursor

    def action_yank(self) -> None:
        if self._cuts:
            self._yank_start = min(map(self.offset_of, self.selection))
            self.type_text(self.pastes.fold(self._cuts[0]))
            self._after_yank = self.text, self.cursor

    def action_yank_older(self) -> None:
        if self._after_yank == (self.text, self.cursor):
            self.splice(self._yank_start, self.cursor, "")
            self._cuts.rotate(-1)
            self.action_yank()

    def action_transpose(self) -> None:
        row, column = self.cursor_location
        line = self.document[row]
        column = min(column, len(line) - 1)
        if column > 0 and not self.marker_at((row, column), edges=True):
            start = self.offset_of((row, column - 1))
            self.splice(start, start + 2, line[column] + line[column - 1])

    def action_forward(self) -> None:
        if self.cursor_at_end_of_text:
            raise SkipAction
        self.action_cursor_right()


def _matched(pattern: str, text: str) -> int:
    return match.end() if (match := re.match(pattern, text)) else 0
