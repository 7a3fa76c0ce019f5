"""Starts a command under an authority, waits for it and reports on it, for tools and features."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tandem_protocol.items import CommandExecution
from tandem_server.agent.denied_files import denied_files
from tandem_server.agent.terminals import Terminal
from tandem_server.agent.tool import ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import Authority
from tandem_server.core.command_kinds import git_needs, only_reads
from tandem_server.core.config import Config
from tandem_server.core.conversation import BYTES_PER_TOKEN, ToolResult, new_id
from tandem_server.core.errors import TandemError
from tandem_server.core.shell import commands_in
from tandem_server.ledger import records as r
from tandem_server.models.catalog import key_variables
from tandem_server.sandbox.denials import denial_hint
from tandem_server.sandbox.ports import refusal_hint
from tandem_server.sandbox.process import Launch, Process
from tandem_server.sandbox.withheld import Withheld, check_git_commands, git_setting
from tandem_server.workspace.paths import Workspace

DEFAULT_OUTPUT_TOKENS = 10_000
MAX_OUTPUT_TOKENS = 25_000
MAX_WAIT_MS = 600_000
# No wait is longer than this while the model has yet to see a message.
STEERED_WAIT_MS = 10_000
# Begins the result of a command that has not ended.
STILL_RUNNING = "Still running"
HOW_TO_WAIT = (
    "you will be told when it ends. To wait for that, call write_stdin with yield_time_ms up to "
    f"{MAX_WAIT_MS}."
)

SHOWN_OUTPUT_TOKENS = 4000


def launch_of(
    config: Config, env: Mapping[str, str], command: str, cwd: Path, tty: bool, authority: Authority
) -> Launch:
    return Launch(
        command=command,
        cwd=cwd,
        tty=tty,
        authority=authority,
        backend=config.sandbox_backend,
        env=env,
        drop_env=key_variables(config),
        pass_env=() if authority.workspace_only else config.pass_env,
        output_bytes=config.limits.output_bytes,
        hidden=config.hidden_paths,
        forward_ports=config.sandbox_workspace_write.forward_ports if authority.writable else (),
        cache_bytes=config.limits.cache_bytes,
    )


async def start(
    turn: Turn, item_id: str, command: str, cwd: Path, tty: bool, authority: Authority
) -> Terminal:
    config, terminals = turn.config, turn.terminals
    if authority.sandboxed:
        status = await terminals.launcher.status(config.sandbox_backend)
        if status.backend and not status.protects_git:
            turn.warn_once(f"The sandbox is {status.backend}. {' '.join(status.gaps)}")
        if authority.git or authority.writable:  # Even where .git is guarded, one can be made.
            await terminals.watch_git(turn.id, Path(authority.workspace))
    launch = launch_of(config, turn.command_env, command, cwd, tty, authority)
    if authority.host_ports == turn.authority.host_ports:  # A further port is an escalation too.
        launch = replace(launch, variables=turn.setup.guards.variables_for(authority))
    launch = await with_files_withheld(turn, launch)
    if authority.sandbox != "read-only":
        if authority == turn.authority:  # A first sandbox starts beside the first snapshot.
            terminals.processes.warm_up(replace(launch, owner=terminals.owner_for(turn.id)))
        await turn.before_writing()
    await terminals.processes.hide_outputs_from(turn.authority)
    log = await terminals.processes.new_log(
        turn.authority, turn.ledger.state.secrets, config.limits.saved_output_bytes
    )
    launch = replace(launch, takes_input=tty, log=log, staged=turn.workspace.staged.files)
    terminal = await terminals.start(launch, turn.id, item_id, config.limits.processes)
    if authority.sandbox != "read-only":
        turn.spans.follow(terminal.process)
    return terminal


async def with_files_withheld(turn: Turn, launch: Launch) -> Launch:
    """Returns a launch whose output has no text of denied or hidden files."""
    # A task can open neither those nor git's data, and must not get its guesses confirmed.
    if launch.authority.workspace_only or not (turn.setup.denied or turn.setup.hidden):
        return launch
    await turn.share_temp_folder()  # This closes other sandboxes' folders to the workspace.
    temp = await turn.terminals.processes.temp_for(launch.authority)
    return await asyncio.to_thread(_withhold, turn, turn.workspace, launch, temp)


def _withhold(turn: Turn, workspace: Workspace, launch: Launch, temp: Path) -> Launch:
    setup, root, env = turn.setup, str(turn.project.root), launch.env
    # Without a sandbox nothing is hidden, and rules still hold.
    globs = (*setup.denied, *(setup.hidden if launch.authority.sandboxed else ()))
    if not globs:
        return launch
    files = denied_files(root, setup.denied)
    if setup.denied:
        files.refresh()
    withheld = Withheld(globs, root, files.lines)
    hidden = setup.workspace.boundaries.hidden if launch.authority.sandboxed else ()
    home = workspace.boundaries.homes[0]
    check_git_commands(launch.command, str(launch.cwd), home, withheld, hidden)
    if setting := git_setting(withheld, workspace, temp, env.get("XDG_CONFIG_HOME", "")):
        settings = f"{env.get('GIT_CONFIG_PARAMETERS', '')} {setting}".strip()
        env = {**env, "GIT_CONFIG_PARAMETERS": settings}
    return replace(launch, env=env, withheld=withheld)


async def wait(turn: Turn, terminal: Terminal, wait_ms: int, tokens: int) -> ToolOutput:
    process = terminal.process
    is_steered = any(message in turn.state.unseen for message in turn.state.sender_messages)
    wait_s = min(wait_ms, STEERED_WAIT_MS if is_steered else MAX_WAIT_MS) / 1000
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            turn.waits.add(deadline)
            try:
                if turn.terminals.awaited.get(terminal) == "leftovers":
                    await turn.terminals.processes.wait_for_all(process, wait_s)
                else:
                    await process.wait(wait_s)
            finally:
                turn.waits.discard(deadline)
    if changed := await turn.terminals.git_changes(turn.id):
        turn.warn(
            f"{', '.join(map(str, changed))} changed while `{process.command}` ran. Git runs what "
            "its config and hooks name, outside any sandbox: look before you next use git here."
        )
    done = report(turn, terminal, tokens)
    if hint := await _hint(turn, process, done.stdout or ""):
        return replace(done, result=ToolResult(text=f"{done.result.text}\n[Tandem: {hint}]"))
    return done


async def _hint(turn: Turn, process: Process, output: str) -> str | None:
    """Says what to ask for if the sandbox got in the command's way, whatever its exit code."""
    authority, failed = process.authority, bool(process.exit_code)
    if not authority.sandboxed or authority.workspace_only:
        return None
    status = await turn.terminals.launcher.status(turn.config.sandbox_backend)
    may_hint = partial(denial_hint, output, authority, status, failed=failed)
    # Most output gives no hint whatever the command needs, and then the line is not parsed.
    refused = refusal_hint(output, failed, authority)
    if not (refused or may_hint(needs=("git", "network") if "git" in process.command else ())):
        return None
    found = await asyncio.to_thread(commands_in, process.command)
    # A search of source code or of a log can show any error message.
    return None if only_reads(found) and not failed else may_hint(needs=git_needs(found)) or refused


def report(turn: Turn, terminal: Terminal, tokens: int, preface: str = "") -> ToolOutput:
    """Describes a command's state and new output. A non-zero exit is not an error of the call's."""
    process = terminal.process
    room = min(tokens, MAX_OUTPUT_TOKENS, (turn.context_window or 1 << 30) // 4)
    output = process.take_output(room * BYTES_PER_TOKEN)
    body = f"Output:\n{output}" if output else "No output."
    if process.exit_code is None:
        turn.terminals.awaited[terminal] = "command"
        head = f"{STILL_RUNNING}, with session_id {terminal.id}; {HOW_TO_WAIT}"
        return ToolOutput(ToolResult(text=f"{preface}{head}\n{body}"), terminal.id, stdout=output)
    turn.terminals.forget(terminal)
    head = f"Exit code {process.exit_code}, after {process.duration_ms / 1000:.1f} s."
    had_leftovers = turn.terminals.awaited.pop(terminal, None) == "leftovers"
    if process.leftovers:
        head += f" {describe_leftovers(turn, terminal)}"
    elif had_leftovers:
        head += " What it left in the background has ended."
    return ToolOutput(
        ToolResult(text=f"{preface}{head}\n{body}"), stdout=output, exit_code=process.exit_code
    )


def describe_leftovers(turn: Turn, terminal: Terminal) -> str:
    """Says that a command has left processes behind, and sees that the model hears of their end."""
    turn.terminals.awaited[terminal] = "leftovers"
    return (
        f"Left in the background: {terminal.process.leftovers}, as session_id {terminal.id} "
        "(no output; write_stdin waits, \\u0003 kills)."
    )


def report_interrupted(turn: Turn, terminal: Terminal) -> ToolOutput:
    preface = "The turn was interrupted, which does not end a command. "
    return report(turn, terminal, DEFAULT_OUTPUT_TOKENS, preface)


async def run_own_command(turn: Turn) -> None:
    """Runs a person's own command. The model is told of it at its next step."""
    command = turn.request.command
    assert command is not None
    gates = r.Gates(offered=True, policy="a human's own command", sandbox="none")
    terminal = await start_shown(turn, command, gates)
    try:
        await terminal.process.wait(None)
    finally:
        result = report(turn, terminal, SHOWN_OUTPUT_TOKENS).result.text
        text = f"The person ran a command of their own.\n$ {command}\n{result}"
        turn.ledger.note(r.Injected(turn=turn.id, kind="shell", text=text))


async def start_shown(turn: Turn, command: str, gates: r.Gates) -> Terminal:
    """Starts a command with the turn's authority and no input, as an item of the turn."""
    cwd = turn.authority.workspace
    item = CommandExecution(id=new_id(), command=command, cwd=cwd, source="userShell")
    turn.ledger.record(r.CallDecided(turn=turn.id, item_id=item.id, gates=gates, item=item))
    try:
        await turn.ledger.sync()
        terminal = await start(turn, item.id, command, Path(cwd), False, turn.authority)
    except (TandemError, asyncio.CancelledError) as error:
        result = ToolResult(text=str(error) or "It was interrupted as it started.", is_error=True)
        turn.ledger.note(
            r.CallFinished(turn=turn.id, item_id=item.id, outcome="failedToStart", result=result)
        )
        raise
    return terminal
