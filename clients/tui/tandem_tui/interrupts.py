"""Stops the agent in two stages: first its turn, and then the commands that the turn left."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from tandem_protocol.events import TurnCompleted, TurnStarted
from tandem_protocol.methods.threads import ProcessList, ProcessStop
from tandem_protocol.text import first_few, shorten
from tandem_protocol.threads import BackgroundProcess
from tandem_protocol.turns import Turn
from tandem_sdk import Event, LiveThread, RpcError
from tandem_sdk.display import counted, one_line
from tandem_tui.dialogs import pick
from tandem_tui.session import Listener, Session
from tandem_tui.text.phrases import typed_text
from tandem_tui.widgets.controls import Entry

NAMED_COMMANDS = 3
COMMAND_CHARS = 50


def _names(processes: Sequence[BackgroundProcess]) -> str:
    names = [shorten(one_line(each.command), COMMAND_CHARS) for each in processes]
    return first_few(names, NAMED_COMMANDS, "; ")


async def live_processes(thread: LiveThread, turn: Turn | None = None) -> list[BackgroundProcess]:
    """Lists the thread's processes, or only those that one turn started."""
    found = (await thread.client.call(ProcessList(thread_id=thread.id))).data
    started = {item.id for item in turn.items} if turn else None
    return [each for each in found if started is None or each.item_id in started]


async def end_processes(session: Session, processes: Sequence[BackgroundProcess]) -> None:
    stops = (ProcessStop(thread_id=session.thread.id, process_id=p.process_id) for p in processes)
    await asyncio.gather(*map(session.client.call, stops))
    if processes:
        session.ui.note(f"Stopped: {_names(processes)}")


async def take_back_queue(session: Session) -> None:
    """Cancels the person's queued turns, and returns their messages to the composer."""
    thread, returned = session.thread, []
    for turn in reversed(session.my_queue):
        with suppress(RpcError):  # It has ended meanwhile.
            await thread.interrupt(turn.id)
            returned.append(typed_text(turn))
    if text := "\n".join(filter(None, reversed(returned))):
        session.ui.give_back(text)


async def stop_turns(session: Session) -> Turn | None:
    """Takes the person's queued messages back, and interrupts the running turn, which it returns.

    The queue goes first, since its next turn would start as soon as the running one ends.
    """
    async with session.sending:  # A message that is on its way is stopped too.
        thread = session.thread
        await take_back_queue(session)
        if running := thread.transcript.running:
            with suppress(RpcError):
                await thread.interrupt(running.id)
    return running


class Interrupts(Listener):
    """Gives the stop keys their meaning, which depends on what was stopped last."""

    def __init__(self, session: Session) -> None:
        self.session = session
        # This turn was interrupted, and may have commands that still run.
        self._stopped: Turn | None = None
        self._presses = 0
        self._order = asyncio.Lock()

    def thread_opened(self) -> None:
        self._stopped = None

    def thread_event(self, event: Event) -> None:
        if isinstance(event, TurnStarted):
            self._stopped = None
        elif isinstance(event, TurnCompleted) and event.turn.status == "interrupted":
            # This also covers a turn that was stopped from its question.
            turn = self.session.transcript.turns[event.turn.id]
            if turn.items[1:] or turn.traits.is_command:
                self._stopped = turn
                self.session.ui.spawn(self._report(turn))

    def press(self) -> bool:
        """Takes the next stage of stopping. Returns False if nothing is left to stop."""
        session = self.session
        if session.held:
            session.take_back_held()
            return True
        busy = session.running or session.my_queue or session.unsent
        if not (session.connected and (busy or self._stopped or self._presses)):
            return False
        self._presses += 1
        session.ui.spawn(self._stop())
        return True

    async def _stop(self) -> None:
        session = self.session
        try:
            async with self._order:
                if turn := self._stopped:
                    self._stopped = None
                    await end_processes(session, await live_processes(session.thread, turn))
                elif turn := await stop_turns(session):
                    self._stopped = turn
                    if not await live_processes(session.thread, turn):
                        self._stopped = None
        finally:
            self._presses -= 1

    async def _report(self, turn: Turn) -> None:
        session = self.session
        async with self._order:
            left = await live_processes(session.thread, turn)
            if self._stopped is turn and left:
                key, them = session.keys.label("interrupt"), "it" if len(left) == 1 else "them"
                session.ui.note(f"Still running: {_names(left)}\n{key} ends {them}.", "warning")
            elif self._stopped is turn:
                self._stopped = None


async def stop_everything(session: Session, _: str = "") -> None:
    """Stops the running turn, the person's queued ones, and every process of the thread."""
    turn = await stop_turns(session)
    processes = await live_processes(session.thread)
    await end_processes(session, processes)
    if not (turn or processes):
        session.ui.note("Nothing is running.")


async def confirm_quit(session: Session) -> bool:
    """Asks what should become of a turn of the person's that still runs. False means stay."""
    running = session.running
    if not (session.connected and running and session.is_mine(running.sender)):
        return True
    queued = f", with {counted(len(session.my_queue), 'queued turn')}" if session.my_queue else ""
    entries = [
        Entry("leave", "Close, and let it go on", "`tandem resume` joins it"),
        Entry("stop", "Stop it and its commands, then close"),
    ]
    choice = await pick(session, f"Your turn is still running{queued}", entries)
    if choice == "stop" and (turn := await stop_turns(session)):
        await end_processes(session, await live_processes(session.thread, turn))
    return choice is not None
