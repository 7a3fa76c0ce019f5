"""The tools that start a command, and that type into one that is running."""

import asyncio
import os
import re
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from tandem_protocol.events import TerminalInteraction
from tandem_protocol.items import (
    CommandExecution,
    DynamicToolCall,
    Escalation,
    escalation_fields,
    escalation_of,
    powers_of,
)
from tandem_server.agent import commands
from tandem_server.agent.terminals import Terminal
from tandem_server.agent.tool import Action, BadArguments, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import Authority
from tandem_server.core.check_commands import with_pipefail
from tandem_server.core.command_kinds import sets_tracking
from tandem_server.core.errors import Forbidden, NotFound
from tandem_server.core.shell import commands_in
from tandem_server.policy.approval import RunCommand, TypeInto
from tandem_server.policy.planted import may_run_planted
from tandem_server.sandbox.masks import holds_tokens
from tandem_server.sandbox.ports import offers_private_loopback
from tandem_server.tools.base import TypedTool
from tandem_server.workspace.masks import require_no_mask

Permission = Literal["git", "network", "require_escalated"]

CTRL_C = "\x03"
WAIT_AFTER_TYPING_MS = 1000


class ExecCommand(TypedTool):
    """The tool that starts a command."""

    name = "exec_command"
    description = (
        "Run a bash command. If it outlasts yield_time_ms, it gets a session_id and lives on into "
        "later turns."
    )

    cmd: str = Field(min_length=1)
    workdir: str = Field("", description="Default: the working folder.")
    tty: bool = Field(False, description="Needed for any input.")
    yield_time_ms: int = Field(10_000, ge=0)
    max_output_tokens: int = Field(commands.DEFAULT_OUTPUT_TOKENS, ge=1)
    sandbox_permissions: list[Permission] = Field(
        default_factory=list,
        description="Ask a human for more: writing .git, the network, both (pull), or no sandbox. "
        "Use the narrowest.",
    )
    host_port: int = Field(0, ge=0, le=65535, description="Ask to reach this host port.")
    justification: str = Field("", description="Why it needs more, in a sentence for the human.")

    @field_validator("sandbox_permissions", mode="before")
    @classmethod
    def _as_list(cls, given: object) -> object:
        """Takes a string too, as Codex's models send and as recorded threads hold."""
        names = re.findall(r'[^\s,+"\'\[\]]+', given) if isinstance(given, str) else given
        return [n for n in names if n != "use_default"] if isinstance(names, list) else names

    async def prepare(self, turn: Turn, item_id: str) -> Action:
        if "\0" in self.cmd + self.workdir:
            raise BadArguments("A command or folder cannot hold a NUL character. Remove it.")
        require_no_mask(turn.workspace.secrets, self.cmd)
        cwd = Path(turn.authority.workspace)
        if self.workdir:
            cwd = Path(await asyncio.to_thread(os.path.realpath, cwd / self.workdir))
        request, ruling = turn.state.request, await turn.ruling_on(self.cmd)
        alone = not turn.terminals.processes.live_count()
        if ruling.escalation and await self._may_run_planted(turn, cwd, alone):
            ruling = ruling.without_escalation()
        rules_escalate = bool(request and not (request.principal.is_restricted or request.planning))
        applies = rules_escalate and turn.authority.may_escalate
        escalation = self._escalation(turn.authority, ruling.escalation if applies else None)
        if turn.authority.network and "network" in powers_of(escalation):
            # All that it would add is the registries' tokens. If there are none, or nobody could
            # release them, the command goes without.
            possible = turn.authority.may_ask or (applies and ruling.approves("network"))
            if not (possible and await asyncio.to_thread(holds_tokens, turn.workspace.boundaries)):
                escalation = escalation_of(powers_of(escalation) - {"network"})
        backend = None
        if turn.authority.sandboxed:
            status = await turn.terminals.launcher.status(turn.config.sandbox_backend)
            if (backend := status.backend) is None:
                escalation = "unsandboxed"
        authority = await self._widen(turn.authority, escalation)
        if authority.tracking and await self._may_run_planted(turn, cwd, alone=True):
            authority = authority.model_copy(update={"tracking": False})
        if host_port := await self._host_port(turn, authority):
            ports = tuple(sorted((*authority.host_ports, host_port)))
            authority = authority.model_copy(update={"host_ports": ports})
        started: list[Terminal] = []
        line = await asyncio.to_thread(with_pipefail, self.cmd) if "|" in self.cmd else self.cmd

        async def run() -> ToolOutput:
            turn.visited.add(cwd)
            if "cd " in self.cmd:
                turn.visited.update(await asyncio.to_thread(self._folders_entered, cwd))
            started.append(await commands.start(turn, item_id, line, cwd, self.tty, authority))
            return await commands.wait(turn, started[0], self.yield_time_ms, self.max_output_tokens)

        added = f" with {escalation}" if escalation else ""
        added += f" with host port {host_port}" if host_port else ""
        return Action(
            run,
            item=CommandExecution(
                id=item_id, command=line, cwd=str(cwd), **escalation_fields(escalation)
            ),
            need=RunCommand(
                self.cmd,
                str(cwd),
                escalation,
                self.justification,
                sandbox_works=bool(backend),
                ruling=ruling,
                rules_escalate=rules_escalate,
                host_port=host_port,
            ),
            sandbox=f"{backend}, {authority.sandbox}{added}" if authority.sandboxed else "none",
            interrupted=lambda: commands.report_interrupted(turn, started[0]) if started else None,
        )

    def _folders_entered(self, cwd: Path) -> list[Path]:
        """Returns the existing folders that the line's `cd` commands name, each from the last."""
        folders = [cwd]
        for command in commands_in(self.cmd):
            match [word.text for word in command.words]:
                case ["cd", name] if os.path.isdir(folders[-1] / name):
                    folders.append(Path(os.path.realpath(folders[-1] / name)))
        return folders

    async def _may_run_planted(self, turn: Turn, cwd: Path, alone: bool) -> bool:
        path = turn.command_env.get("PATH", "")
        found = await asyncio.to_thread(commands_in, self.cmd)
        return await asyncio.to_thread(may_run_planted, found, cwd, turn.authority, path, alone)

    def _escalation(self, authority: Authority, unasked: Escalation | None) -> Escalation | None:
        """Returns what the model asks for and what rules give unasked."""
        powers = {
            "unsandboxed" if each == "require_escalated" else each
            for each in self.sandbox_permissions
        }
        if not (powers and unasked == "unsandboxed"):  # A narrower request is taken at its word.
            powers |= powers_of(unasked)
        return escalation_of(powers) if authority.sandboxed else None

    async def _widen(self, authority: Authority, escalation: Escalation | None) -> Authority:
        if escalation == "unsandboxed":
            return authority.model_copy(update={"sandbox": "danger-full-access"})
        update = dict.fromkeys(powers_of(escalation), True)
        if "network" in update:
            update["tokens"] = True
        if "git" in update:
            update["tracking"] = sets_tracking(await asyncio.to_thread(commands_in, self.cmd))
        return authority.model_copy(update=update)

    async def _host_port(self, turn: Turn, authority: Authority) -> int | None:
        """Returns the port that the call asks for, unless its authority reaches that already."""
        port = self.host_port
        if not port or port in authority.host_ports or authority.network or not authority.sandboxed:
            return None
        if (
            not authority.workspace_only
        ):  # Policy refuses a task, which must learn nothing of the host.
            turn.terminals.processes.ports.require_unclaimed(port)
            backend = await turn.terminals.launcher.backend(turn.config.sandbox_backend)
            if not offers_private_loopback(backend):
                raise BadArguments('This sandbox cannot open a single port. Ask for "network".')
        return port


class WriteStdin(TypedTool):
    """The tool that types into a running command, or waits for more of its output."""

    name = "write_stdin"
    description = "Type into a running command and return its new output. Empty chars only waits."

    session_id: int
    chars: str = Field("", description="End a line with \\n. \\u0003 is Ctrl-C.")
    yield_time_ms: int = Field(10_000, ge=0, description="Default 1000 after typing.")

    async def prepare(self, turn: Turn, item_id: str) -> Action:
        terminal = turn.terminals.get(self.session_id)
        if terminal is None:
            raise NotFound(
                f"There is no session {self.session_id}: its command has ended and its output was "
                "read, or the daemon restarted. Start the command again if you need it."
            )
        process = terminal.process
        escalated = not turn.authority.covers(process.authority)
        if escalated and not turn.state.granted(terminal.item_id):
            raise Forbidden(
                f"Session {self.session_id} runs with more authority than this turn has, so it "
                "can be neither read nor written. The person can stop it."
            )
        if self.chars and (ruling := await turn.ruling_on(self.chars)).decision == "forbid":
            raise Forbidden(f"A rule forbids it: {ruling.reason}. Do not work around that.")
        require_no_mask(turn.workspace.secrets, self.chars)
        typed = self.chars and "yield_time_ms" not in self.model_fields_set
        wait_ms = WAIT_AFTER_TYPING_MS if typed else self.yield_time_ms

        async def run() -> ToolOutput:
            if process.authority.sandbox != "read-only":
                await turn.before_writing()
                turn.spans.follow(process)
            if CTRL_C in self.chars and process.leftovers:
                process.kill()
            elif self.chars and process.exit_code is None:
                process.write(self.chars)
                turn.publish(
                    TerminalInteraction(
                        thread_id=turn.thread_id,
                        turn_id=terminal.turn_id,
                        item_id=terminal.item_id,
                        process_id=terminal.id,
                        stdin=self.chars,
                    )
                )
            return await commands.wait(turn, terminal, wait_ms, commands.DEFAULT_OUTPUT_TOKENS)

        arguments = self.model_dump(exclude_unset=True)
        return Action(
            run,
            item=DynamicToolCall(id=item_id, tool=self.name, arguments=arguments),
            need=TypeInto(process.command, escalated) if self.chars.strip(CTRL_C) else None,
            sandbox="the process's own",
            interrupted=lambda: commands.report_interrupted(turn, terminal),
        )
