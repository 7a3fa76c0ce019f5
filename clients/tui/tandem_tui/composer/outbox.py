"""Sends the person's messages to the daemon, and shows those that still wait."""

import os
import re
from itertools import islice

from tandem_protocol.errors import ErrorCode
from tandem_protocol.events import TurnChanged
from tandem_protocol.items import Input, LocalImageInput, TextInput
from tandem_protocol.methods.turns import ShellCommand, TurnEdit
from tandem_protocol.turns import Turn
from tandem_protocol.vocabulary import MAX_IMAGES
from tandem_sdk import CaughtUp, Disconnected, Event, LiveThread, RpcError, SdkError
from tandem_sdk.display import counted, one_line
from tandem_tui.composer.storage import DraftSaver
from tandem_tui.interrupts import take_back_queue
from tandem_tui.plan_mode import start_turn
from tandem_tui.session import Listener, OutgoingMessage, Session
from tandem_tui.text.lines import ACCENT, DIM, OTHER, WARN, Line
from tandem_tui.text.phrases import PREVIEW_CHARS, turn_preview
from tandem_tui.widgets.controls import Label, hints

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
# Terminals quote a dropped file's path, or put a backslash before its spaces.
WORD = re.compile(r"""(?<!\S)@?(?:"([^"\n]{1,1000})"|'([^'\n]{1,1000})'|((?:\\ |\S)+))""")
SHOWN_TURNS = 3


def is_shell(typed: str) -> bool:
    return typed.startswith("!") and not typed.startswith("![")


def inputs(text: str, cwd: str, typed: str) -> list[Input]:
    """Returns the message with each image that it names.

    `typed` is the draft with its pastes still folded, so that a path in a paste attaches nothing.
    """
    words = (
        m[1] or m[2] or m[3].replace("\\ ", " ").rstrip(".,:;?!)") for m in WORD.finditer(typed)
    )
    names = (word for word in words if word.lower().endswith(IMAGE_SUFFIXES))
    paths = dict.fromkeys(os.path.join(cwd, os.path.expanduser(name)) for name in names)
    images = (LocalImageInput(path=path) for path in paths if os.path.isfile(path))
    return [TextInput(text=text), *islice(images, MAX_IMAGES)]


class Outbox:
    """Sends messages in order, and returns one to the composer if sending it fails."""

    def __init__(self, session: Session, drafts: DraftSaver) -> None:
        self.session = session
        self._drafts = drafts

    def send(self, outgoing: OutgoingMessage) -> None:
        self.session.unsent.append(outgoing)
        self.session.ui.spawn(self._deliver(self.session.thread, outgoing))

    async def send_and_wait(self, outgoing: OutgoingMessage) -> None:
        self.session.unsent.append(outgoing)
        await self._deliver(self.session.thread, outgoing)

    async def _deliver(self, thread: LiveThread, outgoing: OutgoingMessage) -> None:
        self.session.changed()
        try:
            async with self.session.sending:
                await self._send(thread, outgoing)
        except SdkError as error:
            self.session.ui.give_back(outgoing.text)
            self.session.ui.note(f"Not sent: {error}", "error")
        # Closing the app cancels this job before here, so the message is saved as a draft.
        self.session.unsent.remove(outgoing)
        self.session.changed()
        self._drafts.save()

    async def _send(self, thread: LiveThread, outgoing: OutgoingMessage) -> None:
        message = inputs(outgoing.text, thread.transcript.settings.cwd, outgoing.typed)
        message += (LocalImageInput(path=path) for path in outgoing.images)
        running = thread.transcript.running
        if outgoing.delivery == "preempt" and not outgoing.replaces:
            await take_back_queue(self.session)  # Those would run first.
        if outgoing.replaces:
            edit = TurnEdit(thread_id=thread.id, turn_id=outgoing.replaces, input=message)
            await thread.client.call(edit)
        elif is_shell(outgoing.typed):
            if not (command := outgoing.text[1:].strip()):
                raise SdkError("put a command after the !, such as !git status.")
            await thread.client.call(ShellCommand(thread_id=thread.id, command=command))
        elif running and self._steers(outgoing, running):
            try:
                await thread.steer(running.id, message)
            except RpcError as error:
                if running.status == "inProgress" or error.code == ErrorCode.LIMIT:
                    raise
                await start_turn(self.session, thread, message)  # The turn has ended meanwhile.
            else:
                self.session.ui.flash("Steering: the model sees this at its next step")
        else:
            await start_turn(self.session, thread, message)
        if outgoing.delivery == "preempt" and running and running.status == "inProgress":
            self.session.ui.spawn(thread.interrupt(running.id))

    def _steers(self, outgoing: OutgoingMessage, running: Turn) -> bool:
        if outgoing.delivery == "send":
            return self.session.send_steers(running)
        return outgoing.delivery == "steer"


class QueueView(Label, Listener):
    """Lists the queued turns, the included tasks, and messages that wait for the daemon."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def session_changed(self) -> None:
        self.draw()

    def thread_event(self, event: Event) -> None:
        if isinstance(event, TurnChanged | CaughtUp | Disconnected):
            self.draw()

    def draw(self) -> None:
        session, editing = self.session, self.session.editing
        # On an idle thread the first turn is about to start, and would only flicker here.
        queue = session.queue if session.running or len(session.queue) > 1 else []
        lines = []
        for number, turn in enumerate(queue[:SHOWN_TURNS], 1):
            who = session.name(turn.sender), ACCENT if session.is_mine(turn.sender) else OTHER
            lines.append(
                Line((f"queued {number} ", DIM), who, f"  {turn_preview(turn)}", clip=True)
            )
        if editing:
            keys = hints(
                (send := session.keys.label("send"), "save"),
                (f"empty + {send}", "cancel it"),
                (session.keys.label("interrupt"), "leave it"),
            )
            lines.append(Line(("Editing a queued turn  ", WARN), *keys, clip=True))
        elif queue:
            more = f"and {len(queue) - SHOWN_TURNS} more  " if len(queue) > SHOWN_TURNS else ""
            edit = (
                [(session.keys.label("previous"), "edit yours")] if session.editable_queue else []
            )
            keys = hints(*edit, ("/queue", "edit, steer or cancel"))
            lines.append(Line((more, DIM), *keys, clip=True))
        if included := list(self.session.included.values()):
            tasks = "; ".join(turn_preview(turn) for turn in included)
            label = f"Your next turn includes {counted(len(included), 'task')}  "
            lines.append(Line((label, OTHER), tasks, clip=True))
        waiting = session.held if session.connected else [*session.unsent, *session.held]
        for outgoing in waiting[:SHOWN_TURNS]:
            preview = one_line(outgoing.text[:PREVIEW_CHARS])
            lines.append(Line(("sending  ", DIM), preview, clip=True))
        self.show(lines)
