"""Measures Tandem at ten times the usual size, beside a small Tandem. Linux only."""

import asyncio
import gc
import shutil
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from uuid import uuid4

import click

from tandem_protocol.files import sync_path

from cases import (
    ITEMS_PER_TURN,
    READY,
    SANDBOXED,
    Sample,
    long_thread,
    long_turn,
    measure,
    measure_steps,
    ok_turn,
    run_together,
    used_thread,
)
from model import CountingModel
from peers import Server, check, running
from pinger import pinging
from table import Table, describe_machine

CONFIG = "model_context_window = 128000\n"
COLUMNS = {"case": 24, "metric": 24, "small": 9, "large": 9, "ratio": 6}
HOLD_MS = 50
LONG_THREAD_MB = 150
# For a cost that should not depend on the size, or that is given for each unit of it.
FLAT = 1.5
SAMPLES = 5
# More than lie between two compactions, so that steps are sampled at every size of request.
TURNS_SAMPLED = 20


def named(name: str, sample: Sample, per: int = 1) -> Sample:
    return {f"{name}_{metric}": value / per for metric, value in sample.items()}


async def items(server: Server, size: int) -> AsyncGenerator[Sample, None]:
    """One thread of so many items, compacted whenever its context fills."""
    assert isinstance(server.model, CountingModel)
    client, holds = await server.connect(), Sample()
    thread = await client.start_thread()
    async with pinging(server, holds, "growing"):
        for _ in range(size // ITEMS_PER_TURN):
            await long_turn(server, client, thread, ITEMS_PER_TURN)
            client.events.clear()
    yield READY
    for _ in range(TURNS_SAMPLED):
        if size < ITEMS_PER_TURN:
            thread = await client.start_thread()
        await long_turn(server, client, thread, min(size, ITEMS_PER_TURN))
        sample = named("step", await measure_steps(server, client, thread, "true"))
        sample["request_kb"] = len(server.model.requests[-1].raw) / 1024
        yield sample | named("turn", await measure(server, partial(ok_turn, client, thread), 3))
    check(size < ITEMS_PER_TURN or server.model.summaries, "it was never compacted")
    yield holds


def copy_to_disk(ledger: Path) -> None:
    """The least that a fork takes, since its ledger is a whole file of its own."""
    sync_path(shutil.copyfile(ledger, ledger.parents[2] / uuid4().hex))


async def reopened(server: Server, size: int) -> AsyncGenerator[Sample, None]:
    """A thread of so many items, in a daemon that has just started."""
    client, once = await server.connect(), Sample()
    thread = await long_thread(server, client, size)
    once["grown_rss_mb"] = server.rss_mb()
    ledger, whole = server.ledger(thread), {"threadId": thread, "excludeTurns": True}
    last = (await client.request("thread/turns/list", {"threadId": thread}))["data"][0]["id"]
    # The kernel remembers each file that came and went in the folder, and is slow to watch it.
    await server.stop()
    shutil.copytree(server.workspace.rename(server.workspace.with_name("used")), server.workspace)
    yield READY

    async def visit(holds: Sample | None = None) -> Sample:
        client, sample = await server.restart(), Sample()
        await asyncio.sleep(0.3)  # What a daemon does once, after it starts, is not the thread's.
        jobs: dict[str, Callable[[], Awaitable[object]]] = {
            "open": partial(client.resume, thread, excludeTurns=True),
            "first_turn": partial(ok_turn, client, thread),
            "next_turn": partial(ok_turn, client, thread),
            "fork": partial(client.request, "thread/fork", whole),
            "fork_earlier": partial(client.request, "thread/fork", whole | {"beforeTurnId": last}),
            "bare_copy": partial(asyncio.to_thread, copy_to_disk, ledger),
            "oldest_page": partial(client.request, "thread/items/list", {"threadId": thread}),
            "newest_turns": partial(client.request, "thread/turns/list", {"threadId": thread}),
            "whole_history": partial(client.resume, thread),
        }
        for name, job in jobs.items():
            async with nullcontext() if holds is None else pinging(server, holds, name):
                sample |= named(name, await measure(server, job))
        return sample | {"rss_mb": server.rss_mb()}

    for _ in range(SAMPLES):
        yield await visit()
    await visit(once)
    await server.stop()
    shutil.rmtree(server.home / "states", ignore_errors=True)
    client = await server.restart()
    async with pinging(server, once, "uncached"):
        opening = await measure(server, partial(client.resume, thread, excludeTurns=True))
    yield once | named("uncached", opening) | {"uncached_rss_mb": server.rss_mb()}


async def creep(server: Server, size: int) -> AsyncGenerator[Sample, None]:
    """One thread of so many empty turns, which is compacted after each hundred."""
    client = await server.connect()
    thread = await client.start_thread()

    async def rss_after(turns: int) -> float:
        for number in range(1, turns + 1):
            await ok_turn(client, thread)
            if number % 100 == 0:
                started = await client.request("thread/compact/start", {"threadId": thread})
                await client.finish_turn(started["turn"]["id"])
                client.events.clear()
        return server.rss_mb()

    yield READY
    half, whole = await rss_after(size // 2), await rss_after(size // 2)
    yield {"rss_mb": whole, "later_turn_rss_kb": (whole - half) * 1024 / (size // 2)}


async def add_threads(server: Server, size: int) -> None:
    """Stores so many copies of one short thread, and leaves the server stopped."""
    first = await used_thread(await server.connect())
    await server.stop()
    ledger = server.ledger(first)
    records = ledger.read_text()
    for copy in (str(uuid4()) for _ in range(size - 1)):
        ledger.with_name(ledger.name.replace(first, copy)).write_text(records.replace(first, copy))


async def threads(server: Server, size: int) -> AsyncGenerator[Sample, None]:
    """A home with so many threads, which are copies of one ledger."""
    await add_threads(server, size)
    client, once = await server.restart(), Sample()

    async def page(**query: str) -> None:
        listed = await client.request("thread/list", {"limit": 50, **query})
        check(len(listed["data"]) == 50, f"listed {len(listed['data'])} threads")

    async with pinging(server, once, "indexing"):
        once |= named("indexing", await measure(server, page))
    yield READY
    for _ in range(SAMPLES):
        client = await server.restart()
        sample = named("first_list", await measure(server, page))
        sample |= named("list", await measure(server, page, 10))
        sample |= named("search", await measure(server, partial(page, searchTerm="go")))
        thread = await used_thread(client)
        yield sample | named("step", await measure_steps(server, client, thread, "true"))
    client = await server.restart()
    async with pinging(server, once, "first_list"):
        await page()
    yield {"rss_mb": server.rss_mb()} | once


async def turns(server: Server, size: int) -> AsyncGenerator[Sample, None]:
    """So many turns at once. The figures are for each."""
    client, once = await server.connect(), Sample()
    await used_thread(client)
    before = server.rss_mb()
    started = [await used_thread(client) for _ in range(size)]
    run = partial(run_together, server, client, started)
    yield READY
    for _ in range(SAMPLES):
        yield named("turn", await measure(server, run), per=size)
    async with pinging(server, once, "turns"):
        await run()
    yield {"thread_rss_kb": (server.rss_mb() - before) * 1024 / size} | once


def add_files(server: Server, size: int) -> None:
    for number in range(size):
        folder = server.workspace / f"part{number // 2500}" / f"package{number // 50}"
        if number % 50 == 0:
            folder.mkdir(parents=True)
        (folder / f"module{number}.py").write_text(f"VALUE = {number % 1000}\n")
    server.commit()


async def files(server: Server, size: int) -> AsyncGenerator[Sample, None]:
    """A sandboxed thread in a repository of so many files."""
    add_files(server, size)
    client, once = await server.connect(), Sample()
    thread = await client.start_thread(sandbox=SANDBOXED)
    steps = partial(measure_steps, server, client, thread)
    yield READY
    async with pinging(server, once, "first_turn"):
        once |= named("first_turn", await measure(server, partial(steps, "true")))
    for _ in range(SAMPLES):
        sample = named("empty_turn", await measure(server, partial(ok_turn, client, thread)))
        sample |= named("step", await steps("true")) | named("patch", await steps("patch"))
        yield sample | named("ten_steps", await measure(server, partial(steps, "true")))
    async with pinging(server, once, "later_turns"):
        await steps("true")
        await steps("patch")
    yield {"rss_mb": server.rss_mb()} | once


class Case(NamedTuple):
    run: Callable[[Server, int], AsyncGenerator[Sample, None]]
    small: int
    large: int
    # The figures that must stay flat. The rest measure a job that grows with the size.
    flat: tuple[str, ...]
    ratio: float = FLAT


CASES = {
    "items": Case(items, 20, 20_000, ("step_wall", "step_cpu")),
    "reopened": Case(reopened, 200, 20_000, ("open_", "first_turn_", "next_turn_", "fork_"), 2),
    "creep": Case(creep, 400, 30_000, ()),
    "threads": Case(threads, 100, 10_000, ("list_", "first_list_", "step_")),
    "turns": Case(turns, 20, 200, ("turn_", "thread_rss")),
    "files": Case(files, 100, 100_000, ("step_wall", "patch_wall")),
}


async def run_case(case: Case) -> list[Sample]:
    """The medians at each size. The two daemons take turns, sample by sample."""
    found: list[dict[str, list[float]]] = [{}, {}]
    async with AsyncExitStack() as stack:
        runs = []
        for size in (case.small, case.large):
            server = await stack.enter_async_context(running("tandem", CountingModel(), CONFIG))
            runs.append(await stack.enter_async_context(aclosing(case.run(server, size))))
        while None not in (samples := [await anext(run, None) for run in runs]):
            gc.collect()
            for figures, sample in zip(found, samples, strict=True):
                for metric, value in (sample or {}).items():
                    figures.setdefault(metric, []).append(value)
    return [{metric: median(values) for metric, values in each.items()} for each in found]


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASE]...")
@click.option("--large", type=click.IntRange(100), help="The larger size, in place of the case's.")
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
def main(cases: tuple[str, ...], large: int | None, markdown: bool) -> None:
    """Measure how Tandem's costs grow with items, threads, turns and files, or with those named.

    A hold is the longest that the event loop left a ping unanswered, and its target is in
    milliseconds. A long thread's memory has one in megabytes. The other targets limit the ratio.
    Exits with 1 if one is missed.
    """
    gc.disable()  # A collection here would be charged to the daemon's wall time.
    table = Table(COLUMNS, labels=2, markdown=markdown)
    for name in cases or CASES:
        case = CASES[name]._replace(large=large or CASES[name].large)
        smaller, larger = asyncio.run(run_case(case))
        for metric, figure in larger.items():
            ratio = figure / smaller[metric] if smaller[metric] > 0 else None
            cells = (f"{case.small:,} and {case.large:,} {name}", metric, f"{smaller[metric]:,.1f}")
            if "_hold_" in metric:
                table.add(*cells, f"{figure:,.1f}", "", value=figure, target=HOLD_MS)
            elif name == "reopened" and metric.endswith("rss_mb"):
                table.add(*cells, f"{figure:,.1f}", "", value=figure, target=LONG_THREAD_MB)
            else:
                shown = (f"{figure:,.1f}", "-" if ratio is None else f"{ratio:.2f}")
                target = case.ratio if metric.startswith(case.flat) else None
                table.add(*cells, *shown, value=ratio, target=target)
    click.echo(f"\n{describe_machine()}")
    sys.exit(table.missed)


if __name__ == "__main__":
    main()
