"""Commands that set up and control the bridge, and review its tasks and proposals."""

import json
import os
from typing import ClassVar

from textual.binding import BindingType

from tandem_protocol.bridges import TOKEN_PREFIX
from tandem_protocol.methods.daemon import TokenRevoke
from tandem_protocol.vocabulary import History
from tandem_sdk import SdkError
from tandem_sdk.display import short_path
from tandem_tui.bridge import senders
from tandem_tui.bridge.dashboard import Dashboard, control
from tandem_tui.bridge.link import VISIBLE_HISTORY, bridge_command, read_bridge
from tandem_tui.bridge.proposals import include, proposals
from tandem_tui.dialogs import Pager, enter_text, pick
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.text.lines import WARN, Line, fact_lines
from tandem_tui.widgets.controls import Entry

# Each way to name the node lists its flags, with a question and an example for each flag.
NODES: list[Entry[dict[str, tuple[str, str]]]] = [
    Entry({}, "This project's node", "from .anet/nodes"),
    Entry({"alias": ("The node's name", "")}, "One of this project's nodes…"),
    Entry(
        {
            "hub": ("The hub's address", "https://HOST:PORT"),
            "alias": ("This node's name", ""),
            "token-file": ("The file that holds its token (not the token itself)", ""),
        },
        "Another node…",
        "by hub, name and token file",
    ),
]


async def _required(session: Session, title: str, example: str = "") -> str | None:
    """Asks until there is an answer. Only Esc gives None."""
    answer = await enter_text(session, title, example)
    while answer == "":
        answer = await enter_text(session, f"{title} (needed; esc cancels)", example)
    return answer


async def _set_up(session: Session) -> bool:
    """Asks what a bridge needs, shows what it would let in, and starts it if the person agrees."""
    if (questions := await pick(session, "Take tasks from a CommHub network as", NODES)) is None:
        return False
    flags = []
    for flag, (title, example) in questions.items():
        if not (answer := await _required(session, title, example)):
            return False
        flags.append(f"--{flag}={os.path.expanduser(answer) if 'file' in flag else answer}")  # noqa: ASYNC240
    node = json.loads((await bridge_command(session, "identify", *flags))[0])
    title = "Which nodes may send tasks? Names with commas between, or * for all"
    if not (allowed := await _required(session, title)):
        return False
    histories = [Entry(name, name.title(), seen) for name, seen in VISIBLE_HISTORY.items()]
    if not (history := await pick(session, "What may tasks see?", histories)):
        return False
    terms = _terms(session.cwd, node, allowed, history)
    if not await Terms("Bind this thread to the network?", terms, {"y": "bind it"}).ask(session):
        return False
    flags += "--allow-all" if allowed == "*" else f"--allow={allowed}", f"--history={history}"
    await _start(session, "run", "--detach", f"--thread={session.thread.id}", *flags)
    return True


class Terms(Pager):
    """A pager that Enter alone does not close, so that it cannot throw the answers away."""

    BINDINGS: ClassVar[list[BindingType]] = [("enter", "remind")]

    def action_remind(self) -> None:
        self.heading.show([Line(("Type y and enter to bind this thread, or esc to cancel", WARN))])


def _terms(cwd: str, node: dict[str, str], allowed: str, history: History) -> list[Line]:
    claim = "Anyone in the network can claim any name, and can read the answers."
    return fact_lines(
        {
            "Hub": node["hub"],
            "Node": node["alias"],
            "Tasks from": "Every node" if allowed == "*" else allowed,
            "Beware": (claim, WARN),
            "Tasks see": VISIBLE_HISTORY[history].capitalize(),
            "They read": f"{short_path(cwd)}, less its secret files",
            "They write": "Nothing. An edit or a message waits for you, as a proposal",
            "It runs": "Until /bridge unbind, also once this window is closed",
        }
    )


async def _start(session: Session, *arguments: str) -> None:
    session.disposable = False
    session.ui.flash("Starting the bridge…")
    try:
        _, said = await bridge_command(session, *arguments)
    except SdkError as error:
        raise SdkError(f"The bridge did not start. {error}") from error
    finally:
        session.ui.flash("")
    session.ui.note(f"{said.strip()}\n/bridge shows its tasks.")


async def _include(session: Session, which: str) -> None:
    """With `reply`, includes the newest reply of another node, or takes it out again."""
    if which != "reply":
        return await include(session, which)
    transcript = session.transcript
    for turn in reversed([*transcript.history, *transcript.queue]):
        if turn.sender and turn.sender.peer and turn.sender.peer.kind == "reply":
            if session.included.pop(turn.id, None) is None:
                session.included[turn.id] = turn
            return session.changed()
    raise SdkError("No node's reply is in view. /include lists all that other agents sent.")


async def bridge(session: Session, action: str) -> None:
    await read_bridge(session)
    now = session.bridge
    action, _, name = action.partition(" ")
    name = name.strip()
    match action:
        case "" if now.binding:
            await Dashboard(session).ask(session)
        case "start" if now.report:
            raise SdkError("The bridge is running already. /bridge stop stops it.")
        case "start" if now.binding:
            await _start(session, "start", f"--alias={now.binding.name.removeprefix(TOKEN_PREFIX)}")
        case "" | "start":
            if not await _set_up(session):
                session.ui.note("The set-up was cancelled. Nothing is bound.")
        case "stop" if now.binding:
            alias = now.binding.name.removeprefix(TOKEN_PREFIX)
            session.ui.note((await bridge_command(session, "stop", f"--alias={alias}"))[0].strip())
        case "allow" if name:
            session.ui.note(f"{name} is allowed: {(await senders.allow(session, name)).summary}.")
        case "deny" if name:
            await senders.set_rights(session, name, None)
            session.ui.note(f"{name} is denied.")
        case "pause":
            await control(session, "pause")
        case "resume":
            await control(session, "resume")
        case "unbind" if now.binding:
            sure = [Entry(False, "Keep it"), Entry(True, "Unbind it", "its open tasks fail")]
            if await pick(session, "Take this thread away from the bridge?", sure):
                await session.client.call(TokenRevoke(name=now.binding.name))
                session.ui.note("Unbound. The bridge stops, and takes no more tasks.")
        case "unbind" | "stop":
            raise SdkError("This thread has no bridge. /bridge sets one up.")
        case _:
            raise SdkError(
                "/bridge takes `start`, `stop`, `pause`, `resume`, `allow NAME`, `deny NAME`, "
                "`unbind` or nothing."
            )


COMMANDS = [
    Command(
        "/bridge [ACTION]", "Tasks from a CommHub network; start, stop, allow, deny, unbind", bridge
    ),
    Command("/proposals", "Accept or reject what tasks propose", proposals),
    Command("/include", "Let your next turn see a task and its answer", _include),
]
