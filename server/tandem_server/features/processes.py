"""Tells the model when its background work ends, and lets a person forward a sandbox's ports."""

import re

from msgspec import Struct, field

from tandem_protocol.methods.threads import PortForward, PortList, SandboxPorts
from tandem_protocol.text import shorten
from tandem_protocol.threads import SandboxPort
from tandem_server.agent.commands import describe_leftovers
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.terminals import Terminal
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import Message
from tandem_server.core.errors import TandemError
from tandem_server.ledger.history import history_of
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.router import on_thread
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.live import LiveThread

COMMAND_CHARS = 200
TAIL_CHARS = 1500
SESSIONS_GONE = "This thread was reopened or forked, so the sessions of earlier turns are gone."
# This finds the line with which a result begins if its command, or a part of it, lives on.
_LIVES_ON = re.compile(r".*(with|as) session_id \d").match


class Told(Struct):
    """What a thread's model has been told since the thread was loaded."""

    forwards: dict[int, int] = field(default_factory=dict)
    of_old_sessions: bool = False


class ProcessNews(TurnPart):
    """Tells the model, at its next step, what has ended and which ports the person can open."""

    def __init__(self, turn: Turn, told: Told) -> None:
        self._turn = turn
        self._told = told

    async def before_step(self) -> None:
        if news := [*self._old_sessions(), *self._ends(), *self._forwards()]:
            self._turn.tell("processes", "\n\n".join(news))

    async def on_message(self, text: str) -> None:
        """Ends the model's wait for a command, which lives on."""
        while self._turn.waits:
            self._turn.waits.pop().reschedule(0)

    async def before_end(self) -> None:
        """Keeps the turn going if a port has just moved, since the answer may name the old one."""
        for each in self._turn.terminals.processes.ports.listed():
            if each.host_port not in (None, each.port, self._told.forwards.get(each.port)):
                return await self.before_step()

    def _old_sessions(self) -> list[str]:
        """Says that the commands of an earlier load are gone, since no news of them will come."""
        if self._told.of_old_sessions:
            return []
        self._told.of_old_sessions = True
        for entry in reversed(history_of(self._turn.ledger.state, self._turn.state)):
            if isinstance(entry, Message):
                if SESSIONS_GONE in entry.text:
                    break
            elif any(_LIVES_ON(result.text) for result in entry.results):
                return [SESSIONS_GONE]
        return []

    def _ends(self) -> list[str]:
        awaited, news = self._turn.terminals.awaited, []
        for terminal, what in list(awaited.items()):
            process = terminal.process
            if process.exit_code is None or (what == "leftovers" and process.alive):
                continue
            del awaited[terminal]
            undone = self._turn.ledger.state.turns[terminal.turn_id].undone
            if undone and undone.conversation:  # The model no longer knows of the command.
                continue
            name = f"Session {terminal.id} (`{shorten(process.command, COMMAND_CHARS)}`)"
            if what == "leftovers":
                text = f"{name}: what it left in the background has ended."
            else:
                text = f"{name} {self._describe_exit(terminal)}"
            news.append(f"{text}\n{process.put_back}" if process.put_back else text)
        return news

    def _describe_exit(self, terminal: Terminal) -> str:
        turn, process = self._turn, terminal.process
        if process in turn.terminals.stopped:
            return "was stopped by the person."
        if not (turn.authority.covers(process.authority) or turn.state.granted(terminal.item_id)):
            return "has ended. It had more authority than this turn, so its result is withheld."
        text = f"exited with code {process.exit_code}, after {process.duration_ms / 1000:.1f} s."
        if process.leftovers:
            text += f" {describe_leftovers(turn, terminal)}"
        # The whole is masked first, since a cut could leave half of a secret unrecognised.
        output = turn.ledger.state.secrets.mask_output(process.output(), process.authority)
        return f"{text} Its output ends:\n{output[-TAIL_CHARS:]}" if output else text

    def _forwards(self) -> list[str]:
        news = []
        for each in self._turn.terminals.processes.ports.listed():
            if each.host_port == self._told.forwards.get(each.port):
                continue
            if each.host_port:
                self._told.forwards[each.port] = each.host_port
                news.append(f"The person can open port {each.port} as localhost:{each.host_port}.")
                configured = self._turn.config.sandbox_workspace_write.forward_ports
                if each.host_port != each.port and each.port in configured:
                    self._turn.warn_once(
                        f"Port {each.port} is taken on this machine, so the sandbox's is at "
                        f"http://localhost:{each.host_port}"
                    )
            else:
                del self._told.forwards[each.port]
                news.append(f"Port {each.port} is no longer forwarded to the person.")
        return news


def nothing_told(_: LiveThread) -> Told:
    return Told()


async def list_ports(_: Caller, __: PortList, thread: LiveThread) -> SandboxPorts:
    return SandboxPorts(data=thread.terminals.processes.ports.listed())


async def forward_port(_: Caller, request: PortForward, thread: LiveThread) -> SandboxPort:
    try:
        return await thread.terminals.processes.ports.choose(request.port, request.forward)
    except OSError as error:
        raise TandemError(f"Cannot listen on this machine's loopback: {error}.") from error


class ProcessesFeature(Feature):
    """Gives every turn the news of its processes, and people the methods for ports."""

    serves_tasks = True
    serves_subagents = True

    def handlers(self) -> list[Handler]:
        return [on_thread(PortList, list_ports), on_thread(PortForward, forward_port)]

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        shared = turn.terminals is thread.terminals
        return ProcessNews(turn, thread.local(nothing_told) if shared else Told())
