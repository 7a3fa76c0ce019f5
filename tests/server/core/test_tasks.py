"""Running programs within limits, and finishing work despite a cancellation."""

import asyncio
import os

import pytest

from tandem_server.core.tasks import run_program, uninterrupted


async def test_a_program_that_prints_too_much_is_killed():
    done = await run_program(["yes"], os.environ, max_bytes=4)

    assert (done.output, done.cut) == (b"y\ny\n", True)


async def test_a_program_need_not_read_its_input():
    script = ["/bin/sh", "-c", "echo complaint >&2; exit 3"]
    done = await run_program(script, {}, stdin=bytes(1 << 20), max_error_bytes=4)

    assert (done.status, done.errors, done.cut) == (3, b"comp", False)


async def test_a_program_that_takes_too_long_is_ended():
    with pytest.raises(TimeoutError):
        await run_program(["sleep", "600"], os.environ, timeout_s=0)


async def test_uninterrupted_work_outlasts_repeated_cancellations():
    begun, go_on, ended = asyncio.Event(), asyncio.Event(), []

    async def work():
        begun.set()
        await go_on.wait()
        ended.append(True)

    caller = asyncio.create_task(uninterrupted(work()))
    await begun.wait()
    for _ in range(2):
        caller.cancel()
        await asyncio.sleep(0)
    assert not caller.done()
    go_on.set()
    await asyncio.wait([caller])

    assert ended and caller.cancelled()
