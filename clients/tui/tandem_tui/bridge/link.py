"""The TUI's link to the thread's bridge: it follows its state, and runs `tandem bridge`."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from functools import partial

from tandem_protocol.bridges import Bridge
from tandem_protocol.events import BindingChanged, BridgeChanged, ProposalUpdated
from tandem_protocol.methods.bridges import BridgeRead, ProposalList
from tandem_protocol.turns import Proposal
from tandem_protocol.vocabulary import History
from tandem_sdk import CaughtUp, Event, SdkError
from tandem_sdk.display import one_line
from tandem_tui.session import Listener, Session
from tandem_tui.text.lines import BAD, GOOD, WARN, Span

VISIBLE_HISTORY: dict[History, str] = {
    "shared": "this thread's messages and answers, but no tool output",
    "private": "nothing of this thread",
}

WAIT_S = 120


def link_state(bridge: Bridge) -> Span:
    if bridge.report is None:
        return "not running", WARN
    if not bridge.report.hub_connected:
        return "cannot reach the hub", BAD
    if bridge.report.model_trouble:
        return "waits for the model", BAD
    return ("paused", WARN) if bridge.report.paused else ("connected", GOOD)


async def read_bridge(session: Session) -> None:
    """Asks the daemon for the thread's bridge and proposals, and stores them in the session."""
    await session.drawn.wait()
    with suppress(SdkError):
        # Each reply is stored as it arrives, so that it cannot overwrite a later event.
        call = session.client.connection.call
        await call(BridgeRead(thread_id=session.thread.id), partial(_set_bridge, session))
        listing = ProposalList(thread_id=session.thread.id)
        await call(listing, lambda found: _add_proposals(session, found.data))


def _set_bridge(session: Session, bridge: Bridge) -> None:
    session.bridge = bridge
    if session.app.is_running:
        session.changed()


def _add_proposals(session: Session, proposals: list[Proposal]) -> None:
    session.proposals |= {each.id: each for each in proposals}
    if session.app.is_running:
        session.changed()


class BridgeWatch(Listener):
    """Keeps the session's bridge and proposals up to date."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def thread_opened(self) -> None:
        session = self.session
        session.bridge, session.proposals, session.included = Bridge(), {}, {}
        self._read()

    def thread_event(self, event: Event) -> None:
        match event:
            case BridgeChanged():
                self._note_strangers(event.bridge)
                _set_bridge(self.session, event.bridge)
            case BindingChanged():
                bridge = Bridge(binding=event.binding, report=self.session.bridge.report)
                _set_bridge(self.session, bridge)
            case ProposalUpdated():
                _add_proposals(self.session, [event.proposal])
            case CaughtUp():
                self._read()

    def _note_strangers(self, bridge: Bridge) -> None:
        """Says when a new name is turned away, since its task makes no turn."""
        if not (bridge.report and (before := self.session.bridge.report)):
            return
        known = {node.name for node in before.nodes}
        new = [n.name for n in bridge.report.nodes if n.refused and not n.allowed]
        if names := ", ".join([one_line(name) for name in new if name not in known][:3]):
            self.session.ui.note(f"A task from {names} was refused. In /bridge, `a` allows it.")

    def _read(self) -> None:
        self.session.app.run_worker(read_bridge(self.session), group="bridge", exclusive=True)


async def bridge_command(session: Session, *arguments: str) -> tuple[str, str]:
    """Returns what the command printed on stdout and on stderr, or raises its error.

    The bridge is a program of its own, which outlives the TUI.
    """
    # With -P, no module of the project can stand in for one of ours.
    command = [sys.executable, "-P", "-m", "tandem_cli", "bridge", *arguments]
    try:
        done = await asyncio.to_thread(
            subprocess.run,
            command,
            cwd=session.cwd,
            env={**session.env, "TANDEM_HOME": str(session.client.home.root)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=WAIT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SdkError(str(error)) from error
    if done.returncode:
        raise SdkError(done.stderr.rpartition("Error: ")[2].strip())
    return done.stdout, done.stderr
