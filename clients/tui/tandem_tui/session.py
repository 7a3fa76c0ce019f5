"""The session: the thread that the TUI is on, and the state that the parts of the TUI share.

Each part depends on the session and never on the app. It learns of changes as a `Listener`, and
acts on the main screen through `Ui`. This module loads before Textual does.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from tandem_protocol.board import BoardRow
from tandem_protocol.bridges import Bridge
from tandem_protocol.items import Sender, Subagent
from tandem_protocol.methods.threads import ThreadDelete, ThreadRead
from tandem_protocol.methods.worktrees import NewWorktree, WorktreeCreate
from tandem_protocol.turns import Proposal, Turn
from tandem_sdk import CaughtUp, Client, Disconnected, Event, LiveThread, SdkError, Transcript
from tandem_sdk.config import config_table
from tandem_sdk.display import one_line, sender_label
from tandem_tui.keymap import Keymap
from tandem_tui.text.phrases import vouched_for

if TYPE_CHECKING:
    from textual.app import App
    from textual.worker import Worker

    from tandem_tui.text.lines import Block, Line

CLIENT_NAME = "tandem-tui"
RECENT_TURNS = 10
OLDER_TURNS = 50

Tone = Literal["info", "warning", "error"]
# `send` steers a running turn of the person's own, and otherwise queues. `steer` steers any turn.
# `preempt` queues the message and stops the running turn, so that the queue moves on.
Delivery = Literal["send", "queue", "steer", "preempt"]


@dataclass(eq=False)
class OutgoingMessage:
    """A message that the person has submitted."""

    text: str
    # This is the text as it stood in the composer, with its pastes folded.
    typed: str
    delivery: Delivery = "queue"
    # This is the id of the queued turn whose message it replaces.
    replaces: str | None = None
    # These images are attached besides those that the text names.
    images: Sequence[str] = ()


@dataclass(eq=False)
class Question:
    """A question, with the future that receives the key of its answer."""

    heading: "Sequence[Line]"
    body: "Sequence[Line]"
    # This maps each key to its meaning. One of the keys is `escape`. What follows a colon in a
    # meaning shows only once the key is picked.
    keys: dict[str, str]
    # These lines stay in view below the body.
    facts: "Sequence[Line]" = ()
    # An urgent question holds up a turn, and so goes ahead of the others.
    urgent: bool = False
    # These labels, each with a description, are listed below the body. Digits pick them.
    choices: Sequence[tuple[str, str]] = ()
    # More than one choice may be picked. The answer is then all their digits.
    several: bool = False
    answer: "asyncio.Future[str]" = field(default_factory=asyncio.Future)

    @property
    def digits(self) -> list[str]:
        return [str(number) for number in range(1, len(self.choices) + 1)]

    def meaning(self, picked: str) -> str:
        if picked in self.keys:
            return self.keys[picked]
        return ", ".join(one_line(self.choices[int(digit) - 1][0]) for digit in sorted(picked))


async def report_errors(work: Awaitable[object], show: Callable[[str], None]) -> None:
    """Awaits `work`, and passes the message of an `SdkError` to `show`."""
    try:
        await work
    except SdkError as error:
        show(str(error))


class Listener:
    """A part of the TUI that follows the session. Its methods must not block."""

    def thread_opened(self) -> None:
        """Runs for the first thread, and again whenever the session moves to another."""

    def thread_event(self, event: Event) -> None:
        """Runs for each event of the thread, after the transcript has applied it."""

    def thread_lost(self, reason: str) -> None:
        """Runs when the client has given up reconnecting to the thread."""

    def older_turns_loaded(self) -> None:
        """Runs after earlier turns were added to the transcript."""

    def board_changed(self) -> None:
        """Runs when rows of the board have changed."""

    def session_changed(self) -> None:
        """Runs when a part has changed the session's shared state, such as plan mode."""


class Ui(Protocol):
    """What any part may ask of the main screen."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> "Worker[None]":
        """Runs a job in the background. An `SdkError` from it is shown in the transcript."""

    def note(self, text: str, tone: Tone = "info") -> None:
        """Adds a note to the transcript, which only this client sees."""

    def add_block(self, block: "Block") -> None:
        """Adds styled lines to the transcript, which only this client sees."""

    def flash(self, text: str) -> None:
        """Shows text above the composer for a moment. Empty text clears it."""

    def copy(self, text: str) -> None:
        """Puts text on the clipboard."""

    async def ask(self, question: Question) -> str:
        """Shows a question above the composer, and returns the key that answered it."""

    def send(self, message: OutgoingMessage) -> None:
        """Sends a message to the thread, after any that are still on their way."""

    def give_back(self, text: str) -> None:
        """Puts text into the composer, ahead of whatever has been typed there."""

    def edit_queued(self, turn: Turn) -> None:
        """Puts a queued turn's message into the composer for editing."""

    def show_turn(self, turn_id: str) -> None:
        """Scrolls the transcript to the start of a turn that is loaded."""

    async def open_subagent(self, subagent: Subagent) -> None:
        """Shows a subagent's thread until the person closes it."""


class Session:
    """Follows one thread at a time, and passes its events on to the listeners.

    `choices` holds the command line's settings, which apply to every thread that is started here.
    The app draws before the first thread is open, and `thread` is not set until then.
    """

    thread: LiveThread
    bridge: Bridge
    # The app sets these two. `app` is for what Textual itself offers, such as screens and timers.
    ui: Ui
    app: "App[Any]"

    def __init__(self, client: Client, env: Mapping[str, str], choices: dict[str, Any]) -> None:
        self.client, self.env, self.choices = client, env, choices
        self.listeners: list[Listener] = []
        # Work that the first frame does not need waits for this event.
        self.drawn = asyncio.Event()
        # Work that needs a thread waits for this one.
        self.opened = asyncio.Event()
        self.connected = False
        # A thread that was started here is deleted if it is left unused.
        self.disposable = False
        # Each subagent that is being followed has a session of its own, found by its thread id.
        self.subagents: dict[str, Session] = {}
        self._loading = asyncio.Lock()
        # This is held while a message is sent or taken back, which keeps those in order.
        self.sending = asyncio.Lock()
        self.keys = Keymap()

        # The rest is shared state. A part that changes it calls `changed`.
        self.plan_mode = False
        self.vim = False
        # While a worktree is being made, this says how far that has got.
        self.worktree_stage = ""
        # The daemon has not yet acknowledged these messages, so they are saved with the draft.
        self.unsent: list[OutgoingMessage] = []
        # These messages and commands were submitted before the thread was open, or behind others
        # that were. They run in order, once the questions of a first run are answered.
        self.held: list[OutgoingMessage] = []
        # This is the id of the queued turn whose message is in the composer.
        self.editing: str | None = None
        # These are the rows of all projects' threads, by id.
        self.board: dict[str, BoardRow] = {}
        # These are the proposals of the whole thread, also of turns that are not loaded.
        self.proposals: dict[str, Proposal] = {}
        # The person's next turn includes these turns of other agents.
        self.included: dict[str, Turn] = {}

    @property
    def transcript(self) -> Transcript:
        return self.thread.transcript

    @property
    def cwd(self) -> str:
        return self.transcript.settings.cwd

    @property
    def is_open(self) -> bool:
        return self.opened.is_set()

    @property
    def running(self) -> Turn | None:
        return self.transcript.running if self.is_open else None

    @property
    def queue(self) -> Sequence[Turn]:
        return self.transcript.queue if self.is_open else []

    @property
    def my_queue(self) -> list[Turn]:
        return [turn for turn in self.queue if self.is_mine(turn.sender)]

    @property
    def editable_queue(self) -> list[Turn]:
        return [turn for turn in self.my_queue if turn.traits.is_prompt]

    @property
    def pending_proposals(self) -> list[Proposal]:
        return [each for each in self.proposals.values() if each.status == "pending"]

    def is_mine(self, sender: Sender | None) -> bool:
        """Returns True if the sender holds this person's credential, in any client."""
        return sender is not None and (sender.role, sender.name) == ("human", self.client.info.name)

    def is_my_tui(self, sender: Sender) -> bool:
        return self.is_mine(sender) and sender.client == CLIENT_NAME

    def name(self, sender: Sender | None) -> str:
        """Returns what the screen calls a sender, such as "you"."""
        if sender is None or not self.is_my_tui(sender):
            peer = sender and sender.peer
            return vouched_for(sender_label(sender), peer.vouched if peer else None)
        here = any(each.client_id == sender.client_id for each in self.transcript.thread.attached)
        return "you, in another window" if here and not self.client.is_me(sender) else "you"

    def send_steers(self, running: Turn) -> bool:
        """Returns True if sending a message now would steer this turn, and not queue behind it."""
        # A steer has the turn's permissions and context: it changes no mode and includes no task.
        fits = running.planning == self.plan_mode and not self.included
        return (
            fits
            and self.is_mine(running.sender)
            and running.traits.converses
            and not running.traits.read_only
        )

    def asks_about(self, item_id: str) -> bool:
        """Returns True if an approval of the item is waiting in this client."""
        return any(request.item_id == item_id for request in self.transcript.approvals.values())

    def changed(self) -> None:
        """Tells the listeners that the shared state has changed."""
        for listener in self.listeners:
            listener.session_changed()

    async def make_worktree(self, request: WorktreeCreate) -> NewWorktree:
        """Has a worktree made, and shows each stage for as long as it lasts."""

        def show(stage: str) -> None:
            self.worktree_stage = one_line(stage)
            self.changed()

        self.client.on_worktree_progress = show
        try:
            return await self.client.call(request)
        finally:
            show("")

    def read_preferences(self) -> None:
        """Reads `[tui]` from config.toml, with the command line's `-c tui.…` laid over it."""
        table = config_table(self.client.home, "tui")
        keys = dict(table["keys"]) if isinstance(table.get("keys"), dict) else {}
        overrides = self.choices.get("config", {})
        for name, value in overrides.items():
            if name.startswith("tui.keys."):
                keys[name.removeprefix("tui.keys.")] = value
        vim = overrides.get("tui.vim", table.get("vim"))
        self.keys, self.vim = Keymap(keys), str(vim).lower() in ("true", "yes", "on", "1")

    def set_plan_mode(self, on: bool) -> None:
        self.plan_mode = on
        self.changed()

    def take_back_held(self) -> None:
        """Returns the held lines to the composer."""
        self.ui.give_back("\n".join(each.text for each in self.held))
        self.held.clear()
        self.changed()

    def interrupt(self) -> None:
        """Stops the running turn, if there is one."""
        if turn := self.transcript.running:
            self.ui.spawn(self.thread.interrupt(turn.id))

    async def open(self, thread_id: str | None) -> None:
        """Opens the session's first thread, or a new one if no id is given."""
        if thread_id:
            self.thread = await self.client.resume_thread(
                thread_id, recent_turns=RECENT_TURNS, **self.choices
            )
        else:
            self.thread = await self.client.start_thread(**self.choices)
        self.disposable = thread_id is None

    async def switch(self, opening: Awaitable[LiveThread], *, disposable: bool = False) -> None:
        """Moves to another thread, and leaves the current one once the other is open."""
        previous, was_disposable = self.thread, self.disposable
        self.thread, self.disposable = await opening, disposable
        self.follow()
        if previous.id != self.thread.id:
            await self.leave(previous, was_disposable)

    async def new_thread(self, cwd: str) -> None:
        choices: dict[str, Any] = self.choices | {"cwd": cwd}
        await self.switch(self.client.start_thread(**choices), disposable=True)

    def follow(self) -> None:
        """Announces the current thread to the listeners, and starts passing its events on."""
        self.connected = True
        self.opened.set()
        for listener in self.listeners:
            listener.thread_opened()
        self.app.run_worker(self._pass_events(self.thread), group="thread", exclusive=True)

    async def _pass_events(self, thread: LiveThread) -> None:
        try:
            async for event in thread.events():
                if isinstance(event, Disconnected | CaughtUp):
                    self.connected = isinstance(event, CaughtUp)
                for listener in self.listeners:
                    listener.thread_event(event)
        except SdkError as error:
            self.connected = False
            for listener in self.listeners:
                listener.thread_lost(str(error))

    async def load_older(self, *, everything: bool = False) -> None:
        """Loads one more page of earlier turns, or all of them."""
        thread = self.thread
        async with self._loading:
            await thread.load_older(OLDER_TURNS)
            while everything and thread.older_cursor:
                await thread.load_older(OLDER_TURNS)
        for listener in self.listeners:
            listener.older_turns_loaded()

    async def leave(self, thread: LiveThread, disposable: bool) -> bool:
        """Leaves a thread without stopping its turn. Returns True if the thread still exists."""
        with suppress(SdkError):
            # This uses the bare connection, so that leaving never waits for or starts a daemon.
            call = self.client.connection.call
            if disposable and not thread.transcript.turns:
                now = (await call(ThreadRead(thread_id=thread.id, include_turns=True))).thread
                if not (now.turns or now.name) and all(map(self.client.is_me, now.attached)):
                    self.client.forget(thread)
                    await call(ThreadDelete(thread_id=thread.id))
                    return False
            await thread.leave()
        return True
