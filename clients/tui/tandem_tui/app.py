"""The Textual app, which builds the parts, lays them out and implements `Ui` for them."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine, Sequence
from enum import Enum
from typing import Any, Literal

from rich.text import Text
from textual import events
from textual._ansi_sequences import ANSI_SEQUENCES_KEYS
from textual.app import App, ComposeResult
from textual.containers import Horizontal
from textual.drivers.linux_driver import LinuxDriver
from textual.reactive import Reactive
from textual.worker import Worker

from tandem_protocol.items import Subagent
from tandem_protocol.methods.worktrees import NewWorktree
from tandem_protocol.turns import Turn
from tandem_sdk import SdkError
from tandem_sdk.display import counted, visible
from tandem_tui import first_run
from tandem_tui.approvals import Approvals
from tandem_tui.board.answer import AnswerDialog
from tandem_tui.board.screen import BoardScreen, follow_board
from tandem_tui.bridge.link import BridgeWatch
from tandem_tui.composer.clipboard import copy_through_tmux
from tandem_tui.composer.outbox import Outbox, QueueView
from tandem_tui.composer.storage import DraftSaver
from tandem_tui.composer.widget import Composer
from tandem_tui.interrupts import Interrupts, confirm_quit
from tandem_tui.plan_mode import PlanMode
from tandem_tui.questions import Questions
from tandem_tui.session import OutgoingMessage, Question, Session, Tone, report_errors
from tandem_tui.slash.table import COMMANDS
from tandem_tui.slash.worktrees import announce
from tandem_tui.status import Activity, Banner, Status
from tandem_tui.subagents import Subagents
from tandem_tui.terminal import Notifier, TerminalTitle
from tandem_tui.text.lines import Block
from tandem_tui.text.markdown import load_parser
from tandem_tui.transcript.turns import note
from tandem_tui.transcript.view import SearchBar, TranscriptView
from tandem_tui.widgets.scroller import Scroller

# These actions also work over a dialog.
EVERYWHERE = {"app.quit", "app.suspend_process"}


class AltKey(Enum):
    """Keys that most terminals send as ESC and a control character."""

    ENTER = "alt+enter"
    BACKSPACE = "alt+backspace"


# Textual drops the Alt of these, so Alt+Enter would send the draft. It has no public way to learn
# a sequence.
ANSI_SEQUENCES_KEYS.update(  # type: ignore[attr-defined]
    {"\x1b\r": (AltKey.ENTER,), "\x1b\x7f": (AltKey.BACKSPACE,)}
)


class TerminalDriver(LinuxDriver):
    """Makes itself known to the app, since Textual gives an app no public way to its driver."""

    def __init__(self, app: "TandemApp", **options: Any) -> None:
        super().__init__(app, **options)
        app.terminal = self


class TandemApp(App[Literal["demo"]], inherit_bindings=False):
    """The main screen, which takes input while `opening` opens the session's first thread.

    `opening` gives the worktree that it made, if any. The app closes if it fails. `prompt` is sent
    first, with `images`. `picker` opens /resume before that, and `board` the board.
    The composer starts with the saved draft of `folder`, and then what was `typed` before the app.
    """

    TITLE = "Tandem"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "Composer, Dialog Field"
    ENABLE_COMMAND_PALETTE = False
    # Setting the theme later would make Textual parse every style sheet again.
    theme = Reactive("ansi-dark")

    def __init__(
        self,
        session: Session,
        opening: asyncio.Future[NewWorktree | None],
        prompt: str = "",
        *,
        images: Sequence[str] = (),
        picker: bool = False,
        board: bool = False,
        folder: str | None = None,
        typed: str = "",
    ) -> None:
        super().__init__(TerminalDriver, ansi_color=True)
        self.session = session
        session.ui = session.app = self
        self._opening, self._picker, self._board = opening, picker, board
        self._folder, self._typed = folder, typed
        self._images = () if prompt else images
        if prompt:
            session.held.append(OutgoingMessage(prompt, f" {prompt}", images=images))
        self._quitting = False
        session.read_preferences()
        # This stays None in an app that runs without a terminal.
        self.terminal: TerminalDriver | None = None

        self.transcript = TranscriptView(session)
        interrupts = Interrupts(session)
        self.composer = Composer(
            session,
            self.transcript,
            interrupts,
            answers_question=lambda text: self.questions.take_letter(text),
            focus_question=lambda: self.questions.take_focus(),
            flashed=lambda: self.activity.flashed,
        )
        self.search_bar = SearchBar(session, self.transcript, self.composer)
        self.banner = Banner()
        self.activity: Activity = Activity(session, self.transcript, self.composer)
        self.queue = QueueView(session)
        self.status = Status(session)
        neighbours = [self.banner, self.activity, self.queue, self.status]
        self.questions: Questions = Questions(self.composer, neighbours)
        self.drafts = DraftSaver(session, self.composer)
        self.outbox = Outbox(session, self.drafts)
        self.notifier = Notifier(session, self._write_to_terminal)
        self.subagents = Subagents(session, self.transcript)
        session.listeners = [
            BridgeWatch(session),
            self.transcript,
            self.banner,
            self.drafts,
            self.composer,
            self.queue,
            self.activity,
            self.status,
            Approvals(session),
            PlanMode(session),
            self.notifier,
            TerminalTitle(session, self._write_to_terminal),
            self.subagents,
            interrupts,
        ]

    def compose(self) -> ComposeResult:
        yield from (self.transcript, self.search_bar, self.banner, self.activity, self.queue)
        yield from (self.questions, self.composer.completions)
        yield Horizontal(self.composer.sign, self.composer, id="prompt")
        yield self.status

    def on_mount(self) -> None:
        self.screen.screen_layout_refresh_signal.subscribe(
            self, lambda _: self.composer.place_cursor()
        )
        self.app_resume_signal.subscribe(self, lambda _: self.action_redraw())
        if self._folder:
            self.drafts.restore(self._folder)
        if not self._picker:
            self._name_images()
        if self._typed:
            self.composer.move_cursor(self.composer.document.end)
            self.composer.type_text(self._typed)
        self.session.changed()
        if self._opening.done():  # The first frame then shows the thread.
            self._show_thread()
        else:
            self.spawn(self._await_thread())

    async def _await_thread(self) -> None:
        await asyncio.wait([self._opening])  # Closing the app cancels this, but not the opening.
        self._show_thread()

    def _show_thread(self) -> None:
        if self._opening.exception():
            return self.exit()
        self.session.follow()
        if self.session.client.notice:
            self.note(self.session.client.notice, "warning")
        for problem in self.session.keys.problems:
            self.note(problem, "warning")
        if worktree := self._opening.result():
            announce(self.session, worktree)
        self.spawn(follow_board(self.session, self.notifier))
        self.spawn(self._begin())

    def on_ready(self) -> None:
        self.call_after_refresh(self.session.drawn.set)
        # That waits for as long as a dialog covers the screen, which a quick key can open first.
        self.screen_change_signal.subscribe(self, lambda _: self.session.drawn.set())

    async def _begin(self) -> None:
        await self.session.drawn.wait()

        if self._board and not await BoardScreen(self.session).run():
            return self.exit()
        try:
            if self._picker:
                await COMMANDS["resume"].run(self.session, "")
                self._name_images()  # Each thread has a draft of its own.
            await first_run.set_up(self.session)
        except SdkError as error:
            self.note(str(error), "error")
        await self.composer.submit_held(self.outbox.send_and_wait)
        await asyncio.to_thread(load_parser)

    def _name_images(self) -> None:
        if self._images:
            self.give_back("".join(f'"{path}" ' for path in self._images))

    def _once_open(self, action: Callable[[], object]) -> None:
        """Runs an action that needs a thread, at once if there is one."""

        async def later() -> None:
            await self.session.opened.wait()
            action()

        if self.session.is_open:
            action()
        else:
            self.spawn(later())

    # The methods from here to `copy` implement `Ui`, which documents them.

    def spawn(self, work: Coroutine[Any, Any, None]) -> Worker[None]:
        return self.run_worker(report_errors(work, lambda text: self.note(text, "error")))

    def note(self, text: str, tone: Tone = "info") -> None:
        self.transcript.add(note(text, tone))

    def add_block(self, block: Block) -> None:
        self.transcript.add(block)

    def flash(self, text: str) -> None:
        self.activity.flash(text)

    async def ask(self, question: Question) -> str:
        return await self.questions.ask(question)

    def send(self, message: OutgoingMessage) -> None:
        self.transcript.to_end()
        self.outbox.send(message)

    def give_back(self, text: str) -> None:
        self.composer.give_back(text)

    def edit_queued(self, turn: Turn) -> None:
        self.composer.edit_queued(turn)

    def show_turn(self, turn_id: str) -> None:
        self.transcript.show_turn(turn_id)

    async def open_subagent(self, subagent: Subagent) -> None:
        await self.subagents.open(subagent)

    def copy(self, text: str) -> None:
        text = visible(text)
        self.copy_to_clipboard(text)
        self.spawn(copy_through_tmux(text, self.session.env))
        self.activity.flash(f"Copied {counted(len(text), 'character')}")

    def _fatal_error(self) -> None:
        """Prints a plain traceback after a crash.

        Textual's own report prints each frame's variables, and the environment holds API keys.
        Textual has no public hook for replacing it.
        """
        self.error_console.soft_wrap = True  # A path can then be copied in one piece.
        self.panic(Text(visible(traceback.format_exc()), no_wrap=True, overflow="ignore"))

    def _write_to_terminal(self, sequence: str) -> None:
        if self.terminal:
            self.terminal.write(sequence)

    async def on_event(self, event: events.Event) -> None:
        is_input = isinstance(event, events.Key | events.Paste)
        if is_input and not event.is_forwarded:
            screen = self.screen
            if self.questions.intercept(event):
                return
            if isinstance(screen, AnswerDialog) and screen.questions.intercept(event):
                return
            if isinstance(screen, BoardScreen) and screen.take_key(event):
                return
        if isinstance(event, events.Key) and not event.is_forwarded:
            for action in EVERYWHERE.intersection(self.session.keys.actions(event.key)):
                await self.run_action(action)
                return
        await super().on_event(event)

    async def on_key(self, event: events.Key) -> None:
        """Runs the app's own actions while a question or the search bar has the focus."""
        if len(self.screen_stack) == 1:
            for action in self.session.keys.actions(event.key):
                if action.startswith("app.") and await self.run_action(action):
                    event.prevent_default()
                    return

    def on_app_focus(self) -> None:
        self.notifier.has_focus = True
        self.status.poll()

    def on_app_blur(self) -> None:
        self.notifier.has_focus = False

    def on_text_area_changed(self) -> None:
        self.drafts.save_soon()
        self.activity.draw()

    def on_scroller_selected(self, selected: Scroller.Selected) -> None:
        if selected.text:
            self.copy(selected.text)

    def on_scroller_moved(self) -> None:
        self.activity.draw()

    def action_command(self, name: str, argument: str = "") -> None:
        self._once_open(lambda: self.spawn(COMMANDS[name].run(self.session, argument)))

    async def action_quit(self) -> None:
        async def ask_first() -> None:
            try:
                if await confirm_quit(self.session):
                    self.exit()
            finally:
                self._quitting = False

        if self._quitting:  # The key was pressed again at the question.
            self.exit()
        else:
            self._quitting = True
            self.spawn(ask_first())

    def action_board(self) -> None:
        async def show() -> None:
            if len(self.screen_stack) == 1:
                await BoardScreen(self.session).run()

        self._once_open(lambda: self.spawn(show()))

    def action_redraw(self) -> None:
        self.refresh(layout=True)

    def action_plan_mode(self) -> None:
        if self.session.held:  # They were written for the mode that is on.
            self.flash("Plan mode can change once your message is sent")
        else:
            self.session.set_plan_mode(not self.session.plan_mode)

    def action_page(self, pages: int) -> None:
        self.transcript.page(pages)

    def action_move(self, rows: int) -> None:
        self.transcript.move(rows)

    def action_jump(self, by: int) -> None:
        self.transcript.jump(by)

    def action_first_turn(self) -> None:
        self._once_open(lambda: self.spawn(self.transcript.to_first_turn()))

    def action_latest(self) -> None:
        self.transcript.to_end()

    def action_folds(self) -> None:
        self.transcript.toggle_folds()

    def action_find(self) -> None:
        self._once_open(self.search_bar.open)
