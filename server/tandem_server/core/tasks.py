"""Runs work that a cancellation must not leave behind: another program, or a coroutine."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, TypeVar

from msgspec import Struct

T = TypeVar("T")

# A child that has left the process group can keep a killed program's pipes open.
_KILLED_S = 1


class ProgramResult(Struct, frozen=True):
    """The exit status and the output of a program."""

    status: int
    output: bytes
    errors: bytes
    # The program was killed for printing too much, so `status` means nothing.
    cut: bool


async def run_program(
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    cwd: str | Path | None = None,
    stdin: bytes = b"",
    timeout_s: float | None = None,
    max_bytes: int | None = sys.maxsize,
    max_error_bytes: int | None = None,
) -> ProgramResult:
    """Runs a program without a sandbox. Raises TimeoutError, or OSError if it cannot start.

    Its process group is killed if it takes too long, prints more than `max_bytes`, or the caller is
    cancelled. A stream whose limit is None is discarded.
    """
    process = await asyncio.create_subprocess_exec(
        *argv,
        cwd=cwd,
        env=dict(env),
        stdin=PIPE if stdin else DEVNULL,
        stdout=DEVNULL if max_bytes is None else PIPE,
        stderr=DEVNULL if max_error_bytes is None else PIPE,
        start_new_session=True,
    )

    def kill() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    async def read(stream: asyncio.StreamReader | None, most: int) -> bytes:
        data = bytearray()
        while stream and (chunk := await stream.read(1 << 16)):
            data += chunk[: most + 1 - len(data)]
            if len(data) > most and stream is process.stdout:
                kill()
        return bytes(data)

    async def finish(most: int, most_errors: int) -> ProgramResult:
        output, errors, status = await asyncio.gather(
            read(process.stdout, most), read(process.stderr, most_errors), process.wait()
        )
        return ProgramResult(status, output[:most], errors[:most_errors], len(output) > most)

    try:
        if process.stdin:
            with suppress(ConnectionError, RuntimeError):  # It need not read its input.
                process.stdin.write(stdin)
            process.stdin.close()
        async with asyncio.timeout(timeout_s):
            return await finish(max_bytes or 0, max_error_bytes or 0)
    except BaseException:
        kill()
        with suppress(TimeoutError):
            await asyncio.wait_for(finish(0, 0), _KILLED_S)
        raise


async def uninterrupted(
    work: Coroutine[Any, Any, T], hurry: Callable[[], None] = lambda: None
) -> T:
    """Awaits `work`. If cancelled, it calls `hurry`, and raises only after `work` has ended."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        hurry()
        while not task.done():
            with suppress(asyncio.CancelledError):  # The first cancellation is still raised.
                await asyncio.wait([task])
