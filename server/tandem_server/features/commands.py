"""Custom commands: a message that begins with `/name` also gives the model that command's text.

Commands come from Markdown files, and from any other feature that offers some. They are looked for
only when a message calls one or a client lists them, so other turns pay nothing.
"""

import asyncio
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from tandem_protocol.methods import extensions as m
from tandem_protocol.text import shorten
from tandem_server.agent.definitions import NAME, Definition, find_definitions, unused_keys
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.setup import Setup
from tandem_server.agent.slash import SlashCommand, Template
from tandem_server.agent.turn import Turn
from tandem_server.core.errors import Forbidden
from tandem_server.core.front_matter import Markdown
from tandem_server.core.text import senders_own_text
from tandem_server.policy.access import may_use
from tandem_server.policy.locations import COMMAND_FOLDERS
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import setup_at
from tandem_server.rpc.router import handles
from tandem_server.threads.feature import Feature, Handler, features_for
from tandem_server.threads.live import LiveThread
from tandem_server.threads.registry import Registry

MAX_DESCRIPTION_CHARS = 200
_CALL = re.compile(rf"/(?:{m.CUSTOM_PREFIX})?({NAME.pattern})(?:\s+(.*))?", re.DOTALL)
_UNUSED_KEYS = (
    "allowed-tools",
    "disallowed-tools",
    "model",
    "agent",
    "context",
    "subtask",
    "hooks",
)


def parse_command(name: str, path: Path, file: Markdown, is_own: bool) -> Definition[SlashCommand]:
    if not file.body:
        return Definition(name, path, note="It has no text.")
    description = file.text("description") or file.body.partition("\n")[0].lstrip("# ")
    description = shorten(description, MAX_DESCRIPTION_CHARS)
    template = Template(file.body, " ".join(file.items("arguments")).split())
    command = SlashCommand(
        name, description, str(path), template.expand, file.text("argument-hint")
    )
    return Definition(name, path, command, unused_keys(file, _UNUSED_KEYS))


def named(commands: Sequence[SlashCommand], name: str) -> SlashCommand | None:
    """Finds a command. One in a subfolder also answers to its file's name, if no other does."""
    name = name.casefold()
    exact = [each for each in commands if each.name.casefold() == name]
    found = exact or [each for each in commands if each.name.casefold().endswith(f":{name}")]
    return found[0] if len(found) == 1 else None


class TurnCommands(TurnPart):
    """Expands each of the sender's messages that calls a command, once."""

    def __init__(self, feature: "CommandsFeature", thread: LiveThread, turn: Turn) -> None:
        self._feature, self._thread, self._turn = feature, thread, turn
        self._seen = 0

    async def before_step(self) -> None:
        """Expands each new message that calls a command.

        Another agent's words are between markers, and so call nothing.
        """
        while self._seen < len(messages := self._turn.state.sender_messages):
            text = messages[self._seen].text
            self._seen += 1
            if call := _CALL.fullmatch(senders_own_text(text)):
                await self._expand(call[1], (call[2] or "").strip())

    async def before_end(self) -> None:
        """Expands any message that is left.

        A steer may have reached the model's last request before it was expanded.
        """
        await self.before_step()

    async def _expand(self, name: str, arguments: str) -> None:
        turn, warnings = self._turn, list[str]()
        commands = await self._feature.all_commands(self._thread, turn.setup, warnings)
        if command := named(commands, name):
            text = await command.expand(turn, arguments)
            turn.tell("command", f"The message /{name} stands for this:\n\n{text}")
            return
        for warning in warnings:
            turn.warn_once(warning)
        near = get_close_matches(name, [each.name for each in commands], n=1)
        advice = f"Did you mean /{near[0]}?" if near else "`tandem doctor` lists the commands."
        turn.warn(f"There is no command /{name}, so the message is sent as it is. {advice}")


class CommandsFeature(Feature):
    """Lists and expands the commands of all features, and adds those that files define."""

    def __init__(self, threads: Registry) -> None:
        self._threads = threads

    def handlers(self) -> list[Handler]:
        return [handles(m.CommandList, self._list)]

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        return TurnCommands(self, thread, turn) if turn.traits.converses else None

    async def commands(
        self, thread: LiveThread | None, setup: Setup, warnings: list[str]
    ) -> list[SlashCommand]:
        return [each.value for each in await _files(setup, warnings) if each.value]

    async def all_commands(
        self, thread: LiveThread | None, setup: Setup, warnings: list[str]
    ) -> list[SlashCommand]:
        """Returns every feature's commands.

        Of two commands with one name, that of the earlier feature wins.
        """
        found: dict[str, SlashCommand] = {}
        for feature in features_for(self._threads.features, setup):
            for command in await feature.commands(thread, setup, warnings):
                found.setdefault(command.name.casefold(), command)
        return list(found.values())

    async def list_extensions(self, setup: Setup, start: bool) -> m.Extensions:
        rows = [each.listed("command") for each in await _files(setup, [])]
        return m.Extensions(data=[], files=rows, warnings=[])

    async def _list(self, caller: Caller, request: m.CommandList) -> m.Commands:
        setup = await asyncio.to_thread(setup_at, caller, request.cwd)
        thread = self._threads.live.get(request.thread_id or "")
        if thread and not may_use(caller.principal, thread.id, thread.state.cwd, setup.home):
            raise Forbidden(f"Token {caller.principal.name!r} may not use that thread.")
        warnings: list[str] = []
        data = [
            m.ListedCommand(name=c.name, description=c.description, hint=c.hint, source=c.source)
            for c in await self.all_commands(thread, setup, warnings)
        ]
        return m.Commands(data=data, warnings=warnings)


async def _files(setup: Setup, warnings: list[str]) -> list[Definition[SlashCommand]]:
    return await asyncio.to_thread(
        find_definitions, setup, COMMAND_FOLDERS, parse_command, warnings
    )
