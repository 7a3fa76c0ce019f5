"""Tells the model where it is, what it may do and which instruction files apply."""

import asyncio
import platform
from collections.abc import Sequence
from datetime import date

from tandem_protocol.text import first_few
from tandem_server.agent.instructions import find_instructions
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import Authority
from tandem_server.ledger import records as r
from tandem_server.ledger.history import context_of
from tandem_server.ledger.model_fold import WORKSPACE_KEY
from tandem_server.sandbox.program import has_old_bash
from tandem_server.sandbox.view import foreign_folders, foreign_warning
from tandem_server.workspace.overview import overview

# The context that the core keeps current itself.
CORE_KEYS = ("environment", "permissions", WORKSPACE_KEY)

INSTRUCTIONS = "instructions"


async def send_situation(turn: Turn) -> None:
    if foreign := foreign_folders(turn.authority):
        turn.warn_once(foreign_warning(foreign))
    shell = ", with bash 3.2" if has_old_bash() else ""
    facts = {
        "environment": (
            f"Working folder: {turn.authority.workspace}\n"
            f"System: {platform.system()}{shell}\nDate: {date.today()}"
        ),
        "permissions": describe_permissions(turn.authority, foreign),
    }
    if (names := sorted(turn.setup.guards.variables)) and not turn.authority.workspace_only:
        facts["permissions"] += (
            f"\nThe `env` of .claude/settings*.json ({first_few(names, 20)}) is set only in the "
            "sandbox with no sandbox_permissions or host_port. Otherwise set what a command needs "
            "on its line."
        )
    known = context_of(turn.ledger.state, turn.state)
    moved = "environment" not in known or known["environment"].text != facts["environment"]
    for key, text in facts.items():
        if key not in known or known[key].text != text:
            turn.ledger.record(r.Injected(turn=turn.id, kind=key, key=key, text=text))
    # Once a folder and day: it costs a `git status`, and the model knows what it has changed.
    if WORKSPACE_KEY not in known or moved:
        await send_overview(turn)
    await send_instructions(turn)


async def send_overview(turn: Turn) -> None:
    text = await overview(turn.workspace, turn.env.get("PATH", ""))
    turn.ledger.record(r.Injected(turn=turn.id, kind=WORKSPACE_KEY, key=WORKSPACE_KEY, text=text))


async def send_instructions(turn: Turn) -> None:
    context = context_of(turn.ledger.state, turn.state)
    known = {key: each.text for key, each in context.items() if each.kind == INSTRUCTIONS}
    result = await asyncio.to_thread(
        find_instructions, turn.setup, set(turn.visited), set(turn.touched), known
    )
    turn.awaits_files = result.awaits_files
    found = {str(file.path): file.text for file in result.files if file.text}
    for warning in result.warnings:
        turn.warn_once(warning)
    for path, text in (dict.fromkeys(known, r.WITHDRAWN) | found).items():
        if known.get(path) != text:
            turn.ledger.record(r.Injected(turn=turn.id, kind=INSTRUCTIONS, key=path, text=text))


def describe_permissions(authority: Authority, foreign: Sequence[str] = ()) -> str:
    if authority.workspace_only:
        return (
            "This turn is another agent's task. You can read the workspace, less its secret "
            "files, and nothing else. You cannot change it or use the network, or ask to."
        )
    if authority.no_escalation:
        return "This turn is read-only, with no network, and cannot ask for more."
    if not authority.sandboxed:
        lines = ["There is no sandbox: commands can change anything and use the network."]
    else:
        own = (folder for folder in authority.writable if folder not in foreign)
        writable = ", ".join((*own, "a private $TMPDIR (usually /tmp)", "private copies of caches"))
        lines = [
            # Not every backend can make it read-only, and finding out would delay the request.
            f"Sandbox: {authority.sandbox}. Writable: {writable}. To write .git, ask for git.",
            "The network is on." if authority.network else _describe_loopback(authority),
        ]
        if foreign:
            lines.append(
                f"Sandboxed commands cannot write {', '.join(foreign)}, which another user owns. "
                "The file tools can."
            )
    if authority.approval == "untrusted":
        outcome = "will be refused" if authority.unattended else "waits for a human's approval"
        lines.append(f"Every command and edit {outcome}.")
    elif authority.sandboxed:
        lines.append(
            "For more, use sandbox_permissions. An edit elsewhere asks a human by itself."
            if authority.may_ask
            else "Nobody can approve more, so do not ask. If something is out of reach, say so."
        )
    return "\n".join(lines)


def _describe_loopback(authority: Authority) -> str:
    ports = ", ".join(map(str, authority.host_ports))
    text = "The network is off. localhost is private, unless the person forwards a port."
    return f"{text} These ports lead to the person's own: {ports}." if ports else text


def send_feature_context(turn: Turn) -> None:
    """Sends each text of a feature's that has changed, and withdraws those that are gone."""
    known = context_of(turn.ledger.state, turn.state)
    texts: dict[str, str] = {}
    for part in turn.parts:
        texts |= part.context()
    for key, each in known.items():
        if key == each.kind and key not in CORE_KEYS:
            texts.setdefault(key, "")
    for key, given in texts.items():
        text = given or r.WITHDRAWN
        if text != (known[key].text if key in known else r.WITHDRAWN):
            turn.ledger.record(r.Injected(turn=turn.id, kind=key, key=key, text=text))


async def send_included(turn: Turn) -> None:
    """Gives the model the other agents' turns that a person has included.

    Hooks see each text first, since they may have refused it before, or never have seen it.
    """
    request = turn.state.request
    for turn_id in (request and request.include) or ():
        task = turn.ledger.state.turns.get(turn_id)
        if task and task.request and task.request.message:
            await turn.screen(task.request.message.text)
            sender = task.request.sender
            text = f"From {(sender.peer or sender).name}:\n{task.request.message.text}"
            if task.view.answer:
                text += f"\n\nThe answer that it got:\n{task.view.answer}"
            turn.tell("included", text)
