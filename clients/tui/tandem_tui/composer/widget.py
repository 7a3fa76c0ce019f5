"""The composer widget, and what each key does in it."""

import asyncio
from collections.abc import Awaitable, Callable

from textual import events
from textual.actions import SkipAction
from textual.geometry import Region
from textual.strip import Strip

from tandem_protocol.events import TurnChanged
from tandem_protocol.turns import Turn
from tandem_sdk import CaughtUp, Disconnected, Event
from tandem_tui.composer.clipboard import read_clipboard
from tandem_tui.composer.completions import COMMAND, Completions, matching_commands
from tandem_tui.composer.draft_area import ReadlineArea
from tandem_tui.composer.outbox import is_shell
from tandem_tui.composer.storage import InputHistory
from tandem_tui.composer.vim import Vim
from tandem_tui.dialogs import edit_in_terminal, pick
from tandem_tui.interrupts import Interrupts
from tandem_tui.session import Delivery, Listener, OutgoingMessage, Session, report_errors
from tandem_tui.slash import command_name
from tandem_tui.slash.table import find_command, no_such_command
from tandem_tui.text.lines import ACCENT, BOLD, OTHER, POINTER, WARN, Line
from tandem_tui.text.phrases import typed_text
from tandem_tui.transcript.view import TranscriptView
from tandem_tui.widgets.controls import Entry, Label

# In vim's normal mode, these keys act as other keys do in insert mode.
VIM_KEYS = {"backspace": "h", "delete": "x"}


class Composer(ReadlineArea, Listener):
    """The text area in which the person writes messages and commands.

    `focus_question` moves to a waiting question and returns True if there is one. `flashed` returns
    the text that is flashed above the composer.
    """

    def __init__(
        self,
        session: Session,
        view: TranscriptView,
        interrupts: Interrupts,
        *,
        focus_question: Callable[[], bool],
        answers_question: Callable[[str], bool],
        flashed: Callable[[], str],
    ) -> None:
        super().__init__()
        self.session = session
        self.sent = InputHistory(session.client.home)
        # The app places these two widgets beside and above the composer.
        self.sign = Label(id="sign")
        self.completions = Completions(session, self._accept_completion)
        self._view, self._interrupts = view, interrupts
        self._vim = Vim(self)
        self._focus_question, self._flashed = focus_question, flashed
        self._answers_question = answers_question
        # This holds how far back in the history the draft is from, and the text that was put here.
        self._recalled = 0, ""
        self._drawn = ""

    def thread_opened(self) -> None:
        self.stop_editing()

    def thread_event(self, event: Event) -> None:
        session = self.session
        if not session.editing or not isinstance(event, TurnChanged | CaughtUp | Disconnected):
            return
        if all(turn.id != session.editing for turn in session.my_queue):
            self.stop_editing()
            session.ui.flash("That turn has left the queue. Enter sends a new one.")

    def session_changed(self) -> None:
        self.draw_sign()

    def edit_queued(self, turn: Turn) -> None:
        self.sent.add(self.draft)
        self.replace_draft(typed_text(turn))
        self.session.editing = turn.id
        self.session.changed()

    def stop_editing(self) -> None:
        self.session.editing = None
        self.session.changed()

    def draw_sign(self) -> None:
        planning = self.session.plan_mode
        sign, style = (
            ("!", WARN) if is_shell(self.text) else (POINTER, OTHER if planning else ACCENT)
        )
        if self._in_normal_mode:
            sign = "N"
        self.sign.show([Line((sign, style + BOLD))])
        self.placeholder = (
            "Plan mode: describe the change. Nothing is written until you agree."
            if planning
            else "Ask for anything.  / commands   @ files   ! shell   "
            f"{self.session.keys.label('keys')} keys"
        )

    @property
    def _in_normal_mode(self) -> bool:
        return self.session.vim and self._vim.normal

    @property
    def _holds(self) -> bool:
        """Returns True if a line that is submitted now has to wait its turn."""
        return not self.session.is_open or bool(self.session.held)

    async def press(self, event: events.Key) -> None:
        actions = self.session.keys.actions(event.key)
        if self.session.vim and await self._press_in_vim(event, bound=bool(actions)):
            return self.draw_sign()
        for action in actions:
            if await self.app.run_action(action, self):
                return
        await super().press(event)

    async def _press_in_vim(self, event: events.Key, *, bound: bool) -> bool:
        """Returns True if vim mode took the key."""
        vim, character = self._vim, event.character if event.is_printable else None
        if event.key == "escape":
            # With nothing to edit, the key interrupts or rewinds at once.
            return bool(self.text) and vim.escape()
        if event.key.startswith("alt+"):
            if bound or not character:
                return False
            vim.escape()  # A quick Esc and a letter arrive as Alt and that letter.
        if not vim.normal:
            return False
        if event.key == "ctrl+r":
            self.redo()
        elif not (character := character or VIM_KEYS.get(event.key)):
            return False
        elif character in "jk" and not vim.pending and self.document.line_count == 1:
            text, cursor = self.text, self.cursor
            self.action_vertical(1 if character == "j" else -1)
            self.cursor = cursor if self.text == text else 0
        elif character in "/!?" and not self.text:
            vim.insert_mode()
            return False
        else:
            vim.press(character)
        return True

    def _confirmed(self, hint: str) -> bool:
        """Flashes a hint to press a key again. Returns True if that hint was already showing."""
        again = self._flashed() == hint
        self.session.ui.flash("" if again else hint)
        return again

    async def action_on_empty(self, action: str) -> None:
        if self.text:
            raise SkipAction
        await self.run_action(action)

    def on_text_area_changed(self) -> None:
        self.draw_sign()
        self._complete()

    def render_lines(self, crop: Region) -> list[Strip]:
        # `call_after_refresh` would not do, as it can run before the frame that shows the key.
        before, self._drawn = self._drawn, self.text
        if self._drawn != before:
            self.app.call_later(self._view.key_shown, typing=bool(self._drawn))
        return super().render_lines(crop)

    def on_text_area_selection_changed(self) -> None:
        self._complete()

    def _complete(self) -> None:
        row, column = self.cursor_location
        browsing = self._recalled[0] and self.text == self._recalled[1]
        self.completions.complete(self.text, "" if browsing else self.document[row][:column])

    def action_enter(self, delivery: Delivery = "send") -> None:
        self._complete()
        completions = self.completions
        row, column = self.cursor_location
        # The best fit is not known until the daemon has listed its commands.
        unsure = self._holds and completions.word.startswith("/") and not completions.index
        entry = None if unsure else completions.current
        if entry and entry.value.strip() != completions.word:
            runs = completions.word.startswith("/")
            self._accept_completion()
            if not runs:
                return
        elif self.document[row][:column].endswith("\\"):
            self.replace("\n", (row, column - 1), (row, column), maintain_selection_offset=False)
            return
        self.action_submit(delivery)

    def action_queue(self) -> None:
        # An idle Tab is more often a try at completion than a wish to send.
        session = self.session
        busy = session.running or session.unsent or session.held or session.my_queue
        if "tab" not in session.keys.keys["queue"] or (busy and self.text):
            self.action_enter("queue")

    def action_preempt(self) -> None:
        if not self.session.running:
            raise SkipAction
        self.action_submit("preempt")

    def action_submit(self, delivery: Delivery) -> None:
        session, typed, text, editing = self.session, self.text, self.draft, self.session.editing
        if not text.strip():
            if editing:
                self.stop_editing()
                session.ui.spawn(session.thread.interrupt(editing))
            elif delivery == "preempt" and session.my_queue:
                session.interrupt()
            return
        if not editing and self._answers_question(text.strip()):
            return self.replace_draft("")
        name = None if editing else command_name(typed)
        if name and self.completions.is_custom(name):
            name = None  # It is sent as a message, which the daemon expands.
        command = None if name is None else find_command(name)
        quits = command is find_command("quit")
        holds = self._holds and not editing and not quits
        if name is not None and not command and not holds:
            session.ui.spawn(self._submit_if_custom(name, typed, delivery))
            return
        self._vim.insert_mode()
        self.sent.add(text)
        self.replace_draft("")
        self.session.editing = None
        if holds:
            session.held.append(OutgoingMessage(text, typed, delivery))
            session.changed()
        elif name is None or not command:
            session.ui.send(OutgoingMessage(text, typed, delivery, editing))
        else:
            self._view.to_end()
            session.ui.spawn(command.run(session, text[len(name) + 1 :].strip()))

    async def submit_held(self, send: Callable[[OutgoingMessage], Awaitable[None]]) -> None:
        """Sends or runs each held line, and lets it finish before the next one starts."""
        session, completions = self.session, self.completions
        if any(command_name(line.typed) is not None for line in session.held):
            await completions.list_commands()
        while session.held:
            line = session.held.pop(0)
            session.changed()
            if COMMAND.fullmatch(line.typed) and (
                fits := matching_commands(line.typed[1:], completions.custom)
            ):
                line.text = line.typed = fits[0].value
            name = command_name(line.typed)
            if name is None or completions.is_custom(name):
                await send(line)
            elif command := find_command(name):
                work = command.run(session, line.text[len(name) + 1 :].strip())
                await report_errors(work, lambda text: session.ui.note(text, "error"))
            else:  # The lines behind it may depend on it, so they come back too.
                session.held.insert(0, line)
                session.take_back_held()
                session.ui.flash(no_such_command(name))

    async def _submit_if_custom(self, name: str, typed: str, delivery: Delivery) -> None:
        """Lists the custom commands again, and sends the line if it calls one.

        The line may have been pasted, or sent before the daemon had listed its commands.
        """
        await self.completions.list_commands()
        if not self.completions.is_custom(name):
            self.session.ui.flash(no_such_command(name))
        elif self.text == typed:
            self.action_submit(delivery)

    def action_newline(self) -> None:
        self.type_text("\n")

    def _accept_completion(self) -> bool:
        self._complete()
        if entry := self.completions.current:
            self.splice(self.cursor - len(self.completions.word), self.cursor, entry.value)
        return entry is not None

    def action_complete(self) -> None:
        if self._accept_completion() or self._focus_question():
            return
        if self.session.running or not self.unfold():
            raise SkipAction

    def action_escape(self) -> None:
        session = self.session
        rewinds = f"{session.keys.label('interrupt')} again goes back to an earlier prompt"
        if self.completions.entries:
            self.completions.offer([])
        elif session.editing:
            self.replace_draft("")
            self.stop_editing()
        elif self._interrupts.press():
            return
        elif not self._view.at_end:
            self._view.to_end()
        elif self.text or not (session.is_open and session.transcript.history):
            return
        elif self._confirmed(rewinds):
            self.app.call_next(self.app.run_action, "command('rewind')")

    def action_vertical(self, by: int) -> None:
        self._complete()
        back, recalled = self._recalled
        if not self.text or self.text != recalled:
            back = 0
        if self.completions.entries:
            self.completions.step(by)
        elif by < 0 and not self.text and (mine := self.session.editable_queue):
            self.edit_queued(mine[-1])
        elif (back or not self.text) and not self.session.editing:
            back = min(max(0, back - by), len(self.sent.entries))
            self.replace_draft(self.sent.entries[-back] if back else "")
            self._recalled = back, self.text
        elif by < 0:
            self.action_cursor_up()
        else:
            self.action_cursor_down()

    def action_search_history(self) -> None:
        async def search() -> None:
            entries = [Entry(text, text) for text in dict.fromkeys(reversed(self.sent.entries))]
            if text := await pick(self.session, "History", entries):
                self.sent.add(self.draft)
                self.replace_draft(text)

        self.session.ui.spawn(search())

    def action_editor(self) -> None:
        if (text := edit_in_terminal(self.session, self.draft)) is not None:
            self.replace_draft(text)

    def action_clipboard(self) -> None:
        async def paste() -> None:
            text = await asyncio.to_thread(read_clipboard, self.session.env)
            self.type_text(self.pastes.fold(text if self.text else text.lstrip(" ")))

        self.session.ui.spawn(paste())

    async def action_cancel(self) -> None:
        # A turn that waits for an answer does no harm, and the draft is in the way of answering.
        clears_first = self.text and self.session.is_open and self.session.transcript.approvals
        if self.selected_text:
            self.session.ui.copy(self.pastes.expand(self.selected_text))
        elif not clears_first and self._interrupts.press():
            return
        elif self.text:
            self.sent.add(self.draft)
            self.replace_draft("")
            self._vim.insert_mode()
            self.stop_editing()
        elif self._confirmed(f"{self.session.keys.label('cancel')} again closes"):
            await self.run_action("app.quit")
