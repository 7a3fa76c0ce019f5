"""Commands about what runs beside the turn: processes, their ports, and subagents."""

from collections.abc import Sequence

from tandem_protocol.methods.threads import PortForward, PortList, ProcessList, ProcessStop
from tandem_protocol.threads import BackgroundProcess, SandboxPort
from tandem_sdk.display import counted, short_path
from tandem_sdk.transcript import text_of
from tandem_tui.dialogs import Pager, pick
from tandem_tui.interrupts import stop_everything
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.subagents import choose_subagent
from tandem_tui.text.lines import Line
from tandem_tui.transcript.tools import printed
from tandem_tui.widgets.controls import Entry

NAMED_PORTS = 2


def _where(process: BackgroundProcess) -> str:
    left = f"left {counted(process.leftovers, 'process')} in " if process.leftovers else ""
    return left + short_path(process.cwd)


async def processes(session: Session, _: str) -> None:
    found = (await session.client.call(ProcessList(thread_id=session.thread.id))).data
    if not found:
        return session.ui.note("No process is running.")
    entries = [Entry(each, each.command, _where(each)) for each in found]
    if not (process := await pick(session, "Background processes", entries)):
        return
    actions = [Entry("output", "Show its output"), Entry("stop", "Stop it")]
    action = await pick(session, f"Process {process.process_id}", actions)
    if action == "stop":
        stop = ProcessStop(thread_id=session.thread.id, process_id=process.process_id)
        stopped = (await session.client.call(stop)).terminated
        session.ui.note(f"{'Stopped' if stopped else 'Already ended'}: {process.command}")
    elif action:
        if session.transcript.item(process.item_id) is None:
            await session.load_older(everything=True)
        item = session.transcript.item(process.item_id)
        rows = (text_of(item) if item else "").split("\n")
        lines = [Line(printed(row), words=False) for row in rows]
        await Pager(f"Output of process {process.process_id}", lines).ask(session)


def port_facts(ports: Sequence[SandboxPort], key: str) -> list[str]:
    """Returns what the status line says of the ports. `key` is the one that forwards."""
    open_ = [
        f"{'' if each.host_port == each.port else f'{each.port} is at '}localhost:{each.host_port}"
        for each in ports
        if each.host_port
    ]
    closed = [str(each.port) for each in ports if not each.host_port]
    if len(open_) > NAMED_PORTS:
        open_ = [f"{len(open_)} ports forwarded"]
    if not closed:
        return open_
    named = f"port {closed[0]}" if len(closed) == 1 else f"{len(closed)} ports"
    return [f"{key} forwards {named}", *open_]


async def ports(session: Session, argument: str) -> None:
    """Forwards the only port at once. With more, or to close one, the person picks."""
    found = (await session.client.call(PortList(thread_id=session.thread.id))).data
    if not found:
        return session.ui.note("No sandboxed command listens on a port.")
    closed = [each for each in found if not each.host_port]
    port: SandboxPort | None
    if argument:
        if not (port := next((each for each in found if str(each.port) == argument), None)):
            listed = ", ".join(str(each.port) for each in found)
            return session.ui.note(f"No command listens on {argument}. The ports are: {listed}.")
    elif len(found) == 1 and closed:
        port = closed[0]
    else:
        entries = [Entry(each, str(each.port), _offer(each)) for each in found]
        if not (port := await pick(session, "Ports", entries)):
            return
    change = PortForward(thread_id=session.thread.id, port=port.port, forward=not port.host_port)
    session.ui.note(_outcome(await session.client.call(change)))


def _offer(port: SandboxPort) -> str:
    return f"Stop forwarding localhost:{port.host_port}" if port.host_port else "Forward it"


def _outcome(port: SandboxPort) -> str:
    if not port.host_port:
        return f"Port {port.port} is no longer forwarded."
    text = f"Port {port.port} is at http://localhost:{port.host_port}"
    return text if port.host_port == port.port else f"{text} ({port.port} is taken on this machine)"


COMMANDS = [
    Command("/processes", "See or stop background processes", processes),
    Command("/stop", "Stop the turn and every background process", stop_everything),
    Command("/agents", "Open a subagent's thread", choose_subagent),
    Command("/ports [PORT]", "Forward a command's port, or stop that", ports),
]
