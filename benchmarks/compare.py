"""Measures Tandem beside Codex's app-server, through the wire. The cases are in cases.py."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from statistics import median
from typing import TextIO

import click
from waits import WAITS

from cases import SERVER_CASES, SLOW_CASES, Case, Samples
from model import Model
from peers import Server, check, running
from programs import find_program
from table import Table, describe_machine
from targets import TARGETS

PEERS = ("codex", "tandem")
COLUMNS = {"case": 20, "metric": 17, "Codex": 9, "Tandem": 9, "ratio": 6}

CASES = WAITS | SERVER_CASES


@dataclass
class Result:
    """One peer's samples for one case, by metric."""

    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    error: str | None = None

    @property
    def medians(self) -> dict[str, float]:
        return {} if self.error else {name: median(each) for name, each in self.samples.items()}


async def advance(server: Server, samples: Samples, result: Result) -> bool:
    """Runs a case to its next yield and records the sample. False when it has ended."""
    try:
        sample = await anext(samples, None)
        check(not server.strays, f"it tried to call out: {server.strays}")
    except Exception as error:
        result.error = f"{type(error).__name__}: {error}"
        return False
    for metric, value in (sample or {}).items():
        result.samples[metric].append(value)
    return sample is not None


async def run_case(case: Case, peers: Sequence[str], most_samples: int) -> dict[str, Result]:
    results = {peer: Result() for peer in peers}
    async with AsyncExitStack() as stack:
        runs = []
        for peer in peers:
            server = await stack.enter_async_context(running(peer, Model()))
            samples = await stack.enter_async_context(aclosing(case(server)))
            runs.append(partial(advance, server, samples, results[peer]))
        runs = list(compress(runs, await asyncio.gather(*(set_up() for set_up in runs))))
        for _ in range(most_samples):
            if not runs:
                break
            gc.collect()
            # Reversed each time, so that neither always goes first.
            runs = [run for run in reversed(runs) if await run()]
    return results


def add_rows(table: Table, case: str, results: dict[str, Result]) -> None:
    codex, tandem = (results.get(peer, Result()).medians for peer in PEERS)
    for metric in codex | tandem:
        theirs, ours = codex.get(metric), tandem.get(metric)
        ratio = ours / theirs if theirs and ours is not None else None
        cells = ["-" if each is None else f"{each:,.1f}" for each in (theirs, ours)]
        cells.append("-" if ratio is None else f"{ratio:.2f}")
        table.add(case, metric, *cells, value=ratio, target=TARGETS.get((case, metric)))


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASE]...")
@click.option("--peer", type=click.Choice(PEERS), help="Measure this one alone.")
@click.option("--samples", type=click.IntRange(1), default=25, help="At most so many a case.")
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
@click.option("--save", type=click.File("w", lazy=False), help="Write every sample there, as JSON.")
def main(
    cases: tuple[str, ...], peer: str | None, samples: int, markdown: bool, save: TextIO | None
) -> None:
    """Measure Tandem beside Codex, in every case or those named. Lower is better.

    The two take turns, sample by sample, so that they meet the same load. A figure is the median
    of its samples. Exits with 1 if a target is missed or a server did not do the work.

    CODEX_BIN and TANDEM_BIN name other programs to measure.
    """
    peers = [peer] if peer else PEERS
    programs = list(map(find_program, peers))
    with tempfile.TemporaryDirectory() as home:  # Codex writes to its home even for this.
        env = {"HOME": home, "PATH": os.environ["PATH"]}
        ask = partial(subprocess.check_output, env=env, text=True, stderr=subprocess.DEVNULL)
        versions = [ask([each, "--version"]).strip() for each in programs]
    gc.disable()  # A collection here would be charged to the server's wall time.
    table = Table(COLUMNS, labels=2, markdown=markdown)
    report, failed = {}, False
    for case in cases or [case for case in CASES if case not in SLOW_CASES]:
        results = asyncio.run(run_case(CASES[case], peers, samples))
        add_rows(table, case, results)
        report[case] = {name: vars(result) for name, result in results.items()}
        for name, result in results.items():
            if result.error:
                failed = True
                click.echo(f"{case} failed on {name}: {result.error}", err=True)
    click.echo(f"\n{', '.join(versions)}. {describe_machine()}")
    if save:
        json.dump(report, save, indent=1)
    sys.exit(failed or table.missed)


if __name__ == "__main__":
    main()
