"""Times each command that changes something, and the SDK's call for it, small and large."""

import asyncio
import gc
import json
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import Any
from uuid import uuid4

import click
from homes import BIG_FILE, ITEMS_PER_TURN, NAME, SIZES, Home, code, fill

from tandem_protocol.base import Request
from tandem_protocol.methods import threads, worktrees
from tandem_protocol.methods.daemon import TokenCreate
from tandem_protocol.methods.imports import ImportList, ImportRun
from tandem_protocol.methods.memories import MemoryWrite
from tandem_protocol.methods.turns import TurnRedo, TurnUndo

from cases import ms_since
from peers import check
from table import Table, describe_machine

TARGET_MS = 300
# A replay does a thread's work again, so it has no target.
REPLAY = f"replay {NAME} --all"
COLUMNS = {"command or call": 44, "small ms": 9, "large ms": 9}


def add_conversation(home: Home) -> None:
    """Stores a Claude Code conversation that is as long as the long thread."""
    rows = []
    for number in range(home.size.turns * ITEMS_PER_TURN):
        role = "assistant" if number % 2 else "user"
        message = {"role": role, "content": [{"type": "text", "text": f"Message {number}."}]}
        row = {"uuid": str(number), "parentUuid": str(number - 1), "type": role, "message": message}
        rows.append(row | {"cwd": str(home.server.workspace), "timestamp": "2026-03-01T10:00:00Z"})
    path = Path(home.server.env["HOME"], f".claude/projects/project/{uuid4()}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def work_in(home: Home, worktree: str, mark: str) -> None:
    """Adds a long file and many short ones to the worktree."""
    (folder := Path(worktree, mark)).mkdir()
    (folder / BIG_FILE).write_text("\n".join(code(home.size)))
    for number in range(home.size.edited):
        (folder / f"{number}.txt").write_text(f"{number}\n")


async def commands(home: Home) -> AsyncIterator[tuple[str, float]]:
    """Yields each command with its time, and checks a piece of what it printed."""
    server, mark = home.server, uuid4().hex[:6]

    async def run(line: str, expected: str) -> tuple[str, float]:
        words, start = shlex.split(line.replace("NEW", mark)), time.perf_counter()
        # The shell joins the two streams, since a command may confirm on either.
        output = await server.output_of("sh", "-c", 'exec "$@" 2>&1', "sh", server.program, *words)
        check(expected.replace("NEW", mark) in output, f"`{line}` printed {output[-300:]!r}")
        return f"tandem {line}", ms_since(start)

    yield await run(f"undo {NAME}", BIG_FILE)
    check(not (server.workspace / BIG_FILE).exists(), "the undo left the new file")
    yield await run(f"undo {NAME} --redo", BIG_FILE)
    yield await run(f"threads fork {NAME} --name NEW", "-")
    yield await run("exec --thread NEW Continue", "ok")
    yield await run("threads name NEW NEW2", "NEW2")
    yield await run("threads archive NEW2", "Archived")
    yield await run("threads unarchive NEW2", "Unarchived")
    yield await run("threads delete --yes NEW2", "Deleted")
    yield await run("exec --worktree-name NEW Begin", "ok")
    listed = await home.client.call(worktrees.WorktreeList(cwd=str(server.workspace)))
    work_in(home, listed.data[0].worktree.path, mark)
    yield await run("worktree apply NEW", "Applied")
    yield await run("worktree remove NEW", "Removed")
    yield await run("memory add 'Remember NEW.'", "Saved")
    add_conversation(home)
    yield await run("import --yes conversations", "Imported")
    yield await run("token create --role script", "tdm_")
    yield await run(REPLAY, "No divergence")


async def calls(home: Home) -> AsyncIterator[tuple[str, float]]:
    """Yields each call with its time. The daemon answers a call that fails with an error."""
    client, cwd, mark = home.client, str(home.server.workspace), uuid4().hex[:6]
    timed: list[tuple[str, float]] = []

    async def call(request: Request) -> Any:
        start, result = time.perf_counter(), await client.call(request)
        timed.append((f"SDK {type(request).__name__}", ms_since(start)))
        return result

    for revert in (TurnUndo, TurnRedo):
        check((await call(revert(thread_id=home.thread))).applied, "no file was restored")
    fork = (await call(threads.ThreadFork(thread_id=home.thread))).thread.id
    start = time.perf_counter()
    thread = await client.resume_thread(fork)
    check((await thread.run("Continue")).answer == "ok", "the turn was not answered")
    timed.append(("SDK resume_thread, then run", ms_since(start)))
    await thread.leave()
    await call(threads.ThreadNameSet(thread_id=fork, name=mark))
    for change in (threads.ThreadArchive, threads.ThreadUnarchive, threads.ThreadDelete):
        await call(change(thread_id=fork))
    work_in(home, (await call(worktrees.WorktreeCreate(cwd=cwd, name=mark))).worktree.path, mark)
    check((await call(worktrees.WorktreeApply(name=mark))).applied, "nothing was applied")
    await call(worktrees.WorktreeRemove(name=mark))
    await call(MemoryWrite(text=f"Remember {mark}.", cwd=cwd))
    add_conversation(home)
    (item,) = (each for each in (await client.call(ImportList(cwd=cwd))).data if not each.present)
    check((await call(ImportRun(cwd=cwd, item=item))).added, "nothing was imported")
    await call(TokenCreate(role="script"))
    for each in timed:
        yield each


CLIENTS = {"cli": commands, "sdk": calls}


async def time_all(names: tuple[str, ...], samples: int) -> dict[str, list[list[float]]]:
    spent: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in SIZES])
    async with AsyncExitStack() as stack:
        homes = [await fill(stack, size) for size in SIZES.values()]
        for name in [*(names or CLIENTS)] * samples:
            for index, home in enumerate(homes):
                gc.collect()
                async for label, ms in CLIENTS[name](home):
                    spent[label][index].append(ms)
    return spent


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1, type=click.Choice(list(CLIENTS)))
@click.option("--samples", type=click.IntRange(1, 7), default=3, help="So many of each.")
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
def main(names: tuple[str, ...], samples: int, markdown: bool) -> None:
    """Time the commands and SDK calls that change something, or those of one client.

    A figure is the median of its samples, with the daemon running. Exits with 1 if one in either
    home is over the target.
    """
    gc.disable()  # A collection here would be charged to a command's wall time.
    spent = asyncio.run(time_all(names, samples))
    table = Table(COLUMNS, labels=1, markdown=markdown)
    for label, runs in spent.items():
        times, target = [*map(median, runs)], None if label.endswith(REPLAY) else TARGET_MS
        table.add(label, *(f"{ms:,.0f}" for ms in times), value=max(times), target=target)
    click.echo("".join(f"\nThe {label} home has {size}." for label, size in SIZES.items()))
    click.echo(describe_machine())
    sys.exit(table.missed)


if __name__ == "__main__":
    main()
