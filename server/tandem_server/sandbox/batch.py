"""Runs a command that no model watches to its end, as hooks, checks and setup scripts need."""

import asyncio
import secrets
import shlex
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tandem_server.core.errors import LimitExceeded
from tandem_server.sandbox.process import Launch, Process
from tandem_server.sandbox.processes import (
    CTRL_D,
    Processes,
    StartFailed,
    end_input,
)
from tandem_server.sandbox.program import shell

_STDERR_BYTES = 64 << 10
_CHUNK_CHARS = 1 << 16

# A process has one output, so this holds stderr back and prints: stdout MARK status MARK stderr.
# The variables are set here since another agent's task gets next to none of the environment.
_WRAPPER = """\
export CLAUDE_PROJECT_DIR={root} TANDEM_PROJECT_DIR={root}
exec 3>&1 2>/dev/null
held=$({{ {command} 2>&1 >&3 3>&-; printf {mark}%s $? >&3; }} |
  {{ command -p head -c {limit}; command -p cat >/dev/null; }})
printf {mark}%s "$held"
"""


async def run_to_end(
    processes: Processes, launch: Launch, timeout_s: float, max_bytes: int
) -> tuple[int | None, str]:
    """Runs a command that nobody can type into, until it ends or its time is up.

    Returns its exit code, or None if it was killed for taking too long, and its output.
    """
    process = await processes.start(launch, lambda _: None, lambda p: processes.forget(p.id))
    try:
        end_input(process)
        await process.wait(timeout_s)
        return process.exit_code, process.take_output(max_bytes)
    finally:
        if process.exit_code is None:
            process.kill()


class Exited(Struct, frozen=True):
    """A command that ran to its end."""

    code: int
    stdout: str
    stderr: str


class Broken(Struct, frozen=True):
    """A command that gave no result."""

    cause: str


async def run_command(
    processes: Processes, launch: Launch, stdin: str, timeout_s: float, root: Path | None = None
) -> Exited | Broken:
    """Runs a command to its end, with stdout and stderr apart.

    `stdin` must hold no control characters, which is true of JSON.
    """
    mark = f"@{secrets.token_hex(16)}@"
    script = _WRAPPER.format(
        root=shlex.quote(str(root or launch.cwd)),
        command=shlex.join((*shell(), launch.command)),
        mark=mark,
        limit=_STDERR_BYTES,
    )
    try:
        process = await processes.start(
            replace(launch, command=script), lambda _: None, lambda p: processes.forget(p.id)
        )
    except StartFailed as error:
        return Broken(f"it could not start: {error}")
    try:
        async with asyncio.timeout(timeout_s):
            await _feed(process, stdin)
            await process.wait(None)
    except TimeoutError:
        return Broken(f"it did not finish within its timeout of {timeout_s:g} s")
    finally:
        if process.exit_code is None:
            process.kill()
    match process.output().split(mark):
        case [stdout, code, stderr] if code.isdigit():
            return Exited(int(code), stdout, stderr)
        case _:
            return Broken("it was killed, or left a process that kept writing")


async def _feed(process: Process, text: str) -> None:
    text += "\n" + CTRL_D
    sent = 0
    while sent < len(text) and process.exit_code is None:
        try:
            process.write(text[sent : sent + _CHUNK_CHARS])
            sent += _CHUNK_CHARS
        except LimitExceeded:  # A megabyte is waiting to be read.
            await process.wait(0.005)
