"""Follows the threads of running subagents, and shows one on the whole screen."""

from contextlib import suppress

from textual.worker import Worker

from tandem_protocol.events import Delta
from tandem_protocol.items import DynamicToolCall, Subagent
from tandem_protocol.turns import Turn
from tandem_sdk import Event, SdkError
from tandem_tui.dialogs import Pager, pick
from tandem_tui.session import Listener, Session
from tandem_tui.text.lines import ACCENT, DIM
from tandem_tui.transcript.outline import Outline
from tandem_tui.transcript.tools import task_of
from tandem_tui.transcript.view import TranscriptView
from tandem_tui.widgets.controls import Entry


def spawned(turn: Turn) -> list[tuple[DynamicToolCall, Subagent]]:
    """Returns each call of the turn that started a subagent, with that subagent."""
    return [(i, i.subagent) for i in turn.items if isinstance(i, DynamicToolCall) and i.subagent]


class SubagentView(Pager, Listener):
    """Shows a subagent's transcript on the whole screen, as it grows."""

    def __init__(self, title: str) -> None:
        super().__init__(title, [])
        self._outline: Outline | None = None

    def follow(self, session: Session) -> None:
        session.listeners = [self]
        self._outline = Outline(session)
        self.text.set_blocks(self._outline.blocks()[1:])
        self.text.to_end()

    def thread_event(self, event: Event) -> None:
        if self._outline:
            self._outline.apply(event)
            self.text.set_blocks(self._outline.blocks()[1:])


class Subagents(Listener):
    """Gives each subagent that runs or is on the screen a session that follows its thread."""

    def __init__(self, session: Session, view: TranscriptView) -> None:
        self.session = session
        self._transcript_view = view
        self._following: dict[str, Worker[None]] = {}
        self._views: dict[str, SubagentView] = {}

    def thread_opened(self) -> None:
        self._update_followed()

    def thread_event(self, event: Event) -> None:
        if not isinstance(event, Delta):
            self._update_followed()

    async def open(self, subagent: Subagent) -> None:
        view = self._views[subagent.thread_id] = SubagentView(f"Subagent: {subagent.role}")
        if child := self.session.subagents.get(subagent.thread_id):
            view.follow(child)
        self._update_followed()
        try:
            await view.ask(self.session)
        finally:
            del self._views[subagent.thread_id]
            if child := self.session.subagents.get(subagent.thread_id):
                child.listeners = []
            if self.session.app.is_running:
                self._update_followed()

    def _update_followed(self) -> None:
        """Follows the subagents that are running or on the screen, and stops following others."""
        turn, wanted = self.session.transcript.running, set(self._views)
        if turn:
            wanted |= {s.thread_id for call, s in spawned(turn) if call.id in turn.open_items}
        for thread_id in self._following.keys() - wanted:
            self._following.pop(thread_id).cancel()
        for thread_id in wanted - self._following.keys():
            self._following[thread_id] = self.session.ui.spawn(self._follow(thread_id))

    async def _follow(self, thread_id: str) -> None:
        parent = self.session
        child = Session(parent.client, parent.env, {})
        await child.open(thread_id)
        parent.subagents[thread_id] = child
        try:
            if view := self._views.get(thread_id):
                view.follow(child)
            self._transcript_view.redraw_running()
            with suppress(SdkError):  # The banner reports a lost daemon.
                async for event in child.thread.events():
                    for listener in child.listeners:
                        listener.thread_event(event)
                    if not isinstance(event, Delta):
                        self._transcript_view.redraw_running()
        finally:
            del parent.subagents[thread_id]
            if parent.thread.id != thread_id:  # Otherwise /resume has taken it over.
                await child.leave(child.thread, disposable=False)


async def choose_subagent(session: Session, _: str) -> None:
    await session.load_older(everything=True)
    entries = []
    for turn in reversed(session.transcript.history):
        for call, subagent in spawned(turn):
            state = ("running  ", ACCENT) if call.id in turn.open_items else ("ended    ", DIM)
            entries.append(Entry(subagent, f"{subagent.role}: {task_of(call)}", tag=state))
    if not entries:
        session.ui.note("This thread has no subagents. Ask the model to delegate something.")
    elif chosen := await pick(session, "Open a subagent", entries):
        await session.ui.open_subagent(chosen)
