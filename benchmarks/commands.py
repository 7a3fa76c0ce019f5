"""Times each read-only command, and the SDK's call for it, in a small home and a large one."""

import asyncio
import gc
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from statistics import median
from typing import NamedTuple

import click
from homes import NAME, start_home
from scale import add_files
from waits import exec_turn

from tandem_protocol.base import Request
from tandem_protocol.methods.blame import BlameRead
from tandem_protocol.methods.board import BoardRead
from tandem_protocol.methods.bridges import ProposalList
from tandem_protocol.methods.daemon import DaemonStatus, Doctor, TokenCreate, TrustRead
from tandem_protocol.methods.extensions import ExtensionList, PolicyCheck
from tandem_protocol.methods.memories import MemoryList, MemoryWrite
from tandem_protocol.methods.threads import ThreadList, ThreadNameSet, ThreadRead, ThreadTurnsList
from tandem_protocol.methods.turns import DiffRead
from tandem_protocol.methods.usage import UsageRead
from tandem_protocol.methods.worktrees import WorktreeCreate, WorktreeDiff, WorktreeList
from tandem_sdk import Client
from tandem_sdk.testing.model import patch, shell

from cases import long_thread, ms_since, ok_turn
from model import Model
from peers import Server, check, running
from table import Table, describe_machine

TARGET = 1.5
STEPS_PER_TURN = 50
COLUMNS = {"command or call": 40, "small ms": 9, "large ms": 9, "small": 6, "large": 6}
FILE, PROPOSED, WORKTREE = "written.txt", "proposed.txt", "side"


class Size(NamedTuple):
    threads: int
    # The long thread has so many items, most of them edits, and then so many steps of one command.
    items: int
    steps: int
    files: int


SIZES = (Size(10, 100, 50, 100), Size(3000, 1500, 500, 10_000))

# Each command has a piece of what it must print. THREAD stands for the long thread's id, LAST for
# the number of its last step, and PROPOSAL for a proposal's id.
COMMANDS = {
    "--help": "Commands:",
    "--version": "tandem",
    "completion bash": "_TANDEM_COMPLETE",
    "app-server schema": '"thread/start"',
    "daemon status": "Running",
    "doctor": "sandbox",
    "login --list": "key",
    "import --json": "[",
    "trust --show": "trusted",
    "policy check -- git status": "rules:",
    "threads": NAME,
    "threads --search hello": NAME,
    "threads --json": "THREAD",
    "threads --archived --json": "[",
    "threads turns THREAD": "completed",
    f"threads turns {NAME}": "completed",
    "board": NAME,
    "board --json": "THREAD",
    "usage": "replies",
    "usage --json": "cached",
    "undo --dry-run": FILE,
    f"blame {FILE}": "[1] thread THREAD",
    f"blame {FILE} --json": "THREAD",
    "trace": FILE,
    "trace THREAD --json": '"verified":true',
    "trace THREAD --atif": '"schema_version"',
    "trace THREAD --html /dev/stdout": "</html>",
    "trace THREAD --step LAST": FILE,
    f"trace {NAME} --step 1": '"input"',
    "memory list": "tabs",
    "mcp list --json": "[",
    "worktree list": WORKTREE,
    f"worktree diff {WORKTREE}": "+changed",
    "proposals --json": PROPOSED,
    "proposals show PROPOSAL": PROPOSED,
    "token list": "human",
    "bridge status": "No bridge",
}
Job = Callable[[], Awaitable[object]]


def requests(cwd: str, thread: str) -> list[Request]:
    return [
        DaemonStatus(),
        Doctor(cwd=cwd),
        TrustRead(cwd=cwd),
        PolicyCheck(cwd=cwd, command="git status"),
        ThreadList(),
        ThreadRead(thread_id=thread, include_turns=True),
        ThreadTurnsList(thread_id=thread),
        DiffRead(thread_id=thread),
        BoardRead(),
        UsageRead(),
        BlameRead(path=f"{cwd}/{FILE}"),
        MemoryList(cwd=cwd),
        ExtensionList(cwd=cwd),
        WorktreeList(cwd=cwd),
        WorktreeDiff(name=WORKTREE),
    ]


async def run_command(server: Server, line: str, expected: str, values: dict[str, str]) -> None:
    for word, value in values.items():
        line, expected = line.replace(word, value), expected.replace(word, value)
    output = await server.output_of(server.program, *shlex.split(line))
    check(expected in output, f"`{line}` printed {output[:200]!r}")


async def add_proposal(server: Server, client: Client) -> str:
    """Has another agent's task propose an edit in a new thread, and returns the proposal's id."""
    thread = await client.start_thread(server.workspace)
    made = await client.call(TokenCreate(role="agent", name="peer", thread_id=thread.id))
    server.model.queue(patch(f"*** Add File: {PROPOSED}\n+hello"))
    async with Client(role="agent", token=made.token, env=server.env) as agent:
        await (await agent.resume_thread(thread.id)).run("propose")
    return (await client.call(ProposalList(thread_id=thread.id))).data[0].id


async def prepare(stack: AsyncExitStack, size: Size) -> dict[str, Job]:
    """Fills a home, and returns what is to be timed in it."""
    server, client = await start_home(stack, size.threads)
    wire = await server.connect()
    proposal = await add_proposal(server, client)
    thread, cwd = await long_thread(server, wire, size.items), str(server.workspace)
    for first in range(0, size.steps, STEPS_PER_TURN):
        server.model.queue(
            *(shell(f"seq {first + n} {first + n + 9}") for n in range(STEPS_PER_TURN))
        )
        await ok_turn(wire, thread)
    add_files(server, size.files)
    server.model.queue(patch(f"*** Add File: {FILE}" + "\n+hello" * size.items))
    await wire.run_turn(thread, "hello")
    steps = server.ledger(thread).read_bytes().count(b'{"type":"model_requested"')
    values = {"THREAD": thread, "LAST": str(steps), "PROPOSAL": proposal}
    await client.call(ThreadNameSet(thread_id=thread, name=NAME))
    await client.call(MemoryWrite(text="Indent with tabs.", cwd=cwd))
    made = await client.call(WorktreeCreate(cwd=cwd, name=WORKTREE))
    (server.workspace / made.worktree.path / "README.md").write_text("changed\n")
    return {
        f"tandem {line}": partial(run_command, server, line, expected, values)
        for line, expected in COMMANDS.items()
    } | {f"SDK {type(each).__name__}": partial(client.call, each) for each in requests(cwd, thread)}


async def time_all(words: tuple[str, ...], samples: int) -> tuple[float, dict[str, list[float]]]:
    """Returns the median of `exec_warm`, and each job's median in each home."""
    spent: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in SIZES])
    execs = []
    async with AsyncExitStack() as stack:
        homes = [await prepare(stack, size) for size in SIZES]
        names = [name for name in homes[0] if not words or any(word in name for word in words)]
        if not names:
            raise click.UsageError("No command or call has such a word. Run it without any.")
        server = await stack.enter_async_context(running("tandem", Model()))
        runs = await stack.enter_async_context(aclosing(exec_turn(True, server)))
        await anext(runs)
        for _ in range(samples):
            gc.collect()
            execs.append((await anext(runs))["wall_ms"])
            for name in names:
                for jobs, times in zip(homes, spent[name], strict=True):
                    start = time.perf_counter()
                    await jobs[name]()
                    times.append(ms_since(start))
        execs += [sample["wall_ms"] async for sample in runs]
    return median(execs), {name: list(map(median, times)) for name, times in spent.items()}


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("words", nargs=-1, metavar="[WORD]...")
@click.option("--samples", type=click.IntRange(1, 7), default=3, help="So many of each.")
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
def main(words: tuple[str, ...], samples: int, markdown: bool) -> None:
    """Time every read-only command and SDK call, or those that contain a WORD.

    A figure is the median of its samples, with the daemon running. The last two columns divide
    it by the time of `exec_warm`. Exits with 1 if either is over the target.
    """
    gc.disable()  # A collection here would be charged to a command's wall time.
    exec_ms, found = asyncio.run(time_all(words, samples))
    table = Table(COLUMNS, labels=1, markdown=markdown)
    for name, times in found.items():
        cells = [f"{ms:,.1f}" for ms in times] + [f"{ms / exec_ms:.2f}" for ms in times]
        table.add(name, *cells, value=max(times) / exec_ms, target=TARGET)
    click.echo(f"\nexec_warm took {exec_ms:,.1f} ms.")
    for label, size in zip(("small", "large"), SIZES, strict=True):
        click.echo(
            f"The {label} home has {size.threads:,} threads, one of them with "
            f"{size.items + size.steps:,} items, and its repository has {size.files:,} files."
        )
    click.echo(describe_machine())
    sys.exit(table.missed)


if __name__ == "__main__":
    main()
