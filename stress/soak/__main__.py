"""Runs the soak: kills, one long-lived daemon, kills among files, then the audit."""

import asyncio
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext
from random import Random

import click

from stress.install import installed
from stress.soak.audit import audit
from stress.soak.clients import PATIENCE_S, Clients
from stress.soak.daemons import Daemons
from stress.soak.evidence import Evidence
from stress.soak.files import Files
from stress.soak.provider import Provider
from support.forking import running_forker

THREADS_AT_ONCE = 3
MOST_EVENTS_BETWEEN_KILLS = 80
MAX_GROWTH_MIB = 8
# The connections to the model are pooled, and the pool's size follows the last burst.
MAX_MORE_DESCRIPTORS = THREADS_AT_ONCE


async def crash(clients, daemons, evidence, kills, chance):
    async def keep_working():
        while evidence.counts["kills"] < kills:
            await clients.work()

    async with asyncio.TaskGroup() as tasks:
        for _ in range(THREADS_AT_ONCE):
            tasks.create_task(keep_working())
        for number in range(1, kills + 1):
            if chance.random() < 0.1:  # While it starts, or recovers from the last kill.
                await asyncio.sleep(chance.random())
            else:
                for _ in range(chance.randrange(MOST_EVENTS_BETWEEN_KILLS)):
                    clients.stirred.clear()
                    await asyncio.wait_for(clients.stirred.wait(), PATIENCE_S)
            await daemons.kill()
            await daemons.start()
            evidence.counts["kills"] = number
            if number % 10 == 0:
                print(f"{number} kills, {len(evidence.jobs)} turns", file=sys.stderr)


async def endure(clients, daemons, evidence, threads):
    async def footprint_after(count):
        slots = asyncio.Semaphore(THREADS_AT_ONCE)

        async def work():
            async with slots:
                await clients.work()

        async with asyncio.TaskGroup() as tasks:
            for _ in range(count):
                tasks.create_task(work())
        await clients.unloaded()
        return await daemons.at_rest()

    # The first half fills caches and starts worker threads.
    before, after = [await footprint_after(threads // 2) for _ in range(2)]
    memory = f"from {before.memory_mib:.1f} to {after.memory_mib:.1f} MiB"
    descriptors = f"from {before.descriptors} to {after.descriptors} descriptors"
    print(f"At rest: {memory}, {descriptors}")
    evidence.require("memory", after.memory_mib <= before.memory_mib + MAX_GROWTH_MIB, memory)
    most = before.descriptors + MAX_MORE_DESCRIPTORS
    evidence.require("descriptors", after.descriptors <= most, descriptors)


async def soak(folder, forker, evidence, kills, threads, rounds, seed):
    async with installed(folder) as tandem:
        tandem.configure("limits.thread_idle_s = 0.2", provider="retry_delay_ms = 5")
        tandem.model.default = Provider(seed, tandem.model, evidence).reply
        daemons, clients = Daemons(tandem, forker, evidence), Clients(tandem, seed, evidence)
        try:
            await daemons.start()
            await clients.connect()
            try:
                await crash(clients, daemons, evidence, kills, Random(seed))
                await endure(clients, daemons, evidence, threads)
                await Files(tandem, daemons, evidence, seed).run(rounds)
            except Exception:  # The audit may tell why.
                evidence.require("health", False, f"it stopped early: {traceback.format_exc()}")
            await daemons.kill()
            await daemons.start()
            await audit(tandem, evidence)
        finally:
            await daemons.kill()


@click.command()
@click.option("--kills", default=200, show_default=True)
@click.option(
    "--threads",
    type=click.IntRange(2),
    default=120,
    show_default=True,
    help="Of eight turns each, for the daemon that is not killed.",
)
@click.option(
    "--rounds",
    type=click.IntRange(2),
    default=50,
    show_default=True,
    help="Kills inside a snapshot, a patch, a command or an undo.",
)
@click.option("--seed", default=1, show_default=True)
@click.option("--faulty", is_flag=True, help="Use a daemon with faults, to see the checks fail.")
def main(kills, threads, rounds, seed, faulty):
    """Exits with 1 if a check fails, and then keeps the home and the project."""
    folder, evidence, began = tempfile.mkdtemp(prefix="tandem-soak-"), Evidence(), time.monotonic()
    with nullcontext() if faulty else running_forker(f"{folder}/forker") as forker:
        asyncio.run(soak(folder, forker, evidence, kills, threads, rounds, seed))
    counts = ", ".join(f"{count:,} {name}" for name, count in sorted(evidence.counts.items()))
    print(f"In {time.monotonic() - began:.0f} s: {counts}")
    for check, problems in evidence.problems.items():
        print(f"FAIL {check}: {len(problems)}" if problems else f"PASS {check}")
        for problem in problems[:3]:
            print(f"     {problem}")
    if any(evidence.problems.values()):
        sys.exit(f"The home and the project are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
