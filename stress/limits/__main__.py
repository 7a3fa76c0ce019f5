"""Runs the trials, and checks that the manual gives each limit with its default."""

import asyncio
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import pytest

from stress.install import installed
from stress.limits import bridge, daemon
from stress.limits.trial import MIB, Trial

DOCS = Path(__file__).resolve().parents[2] / "docs"
TRIAL_CAP_S = 180


class Limit(NamedTuple):
    exercise: Callable
    default: int
    documented_as: str
    other: int


LIMITS = {
    "limits.message_bytes": Limit(daemon.message_bytes, 32 * MIB, "32 MiB", MIB),
    "limits.message_depth": Limit(daemon.message_depth, 100, "100", 150),
    "limits.prompt_bytes": Limit(daemon.prompt_bytes, MIB, "1 MiB", 2 * MIB),
    "limits.queued_turns": Limit(daemon.queued_turns, 100, "100", 3),
    "limits.unsent_bytes": Limit(daemon.unsent_bytes, 16 * MIB, "16 MiB", 4 * MIB),
    "limits.processes": Limit(daemon.processes, 64, "64", 3),
    "limits.output_bytes": Limit(daemon.output_bytes, MIB, "1 MiB", 1000),
    "limits.instructions_bytes": Limit(daemon.instructions_bytes, 64 << 10, "64 KiB", 128 << 10),
    "--max-per-minute": Limit(bridge.max_per_minute, 30, "30", 3),
    "--max-waiting": Limit(bridge.max_waiting, 100, "100", 3),
}


def require_documented(name, limit):
    page = DOCS / ("bridge.md" if name.startswith("--") else "config.md")
    start = f"| `{name.removeprefix('limits.')}`"
    rows = [line.split("|") for line in page.read_text().splitlines() if line.startswith(start)]
    found = any(row[2].startswith(f" {limit.documented_as} ") for row in rows)
    assert found, f"{page.name} does not give its default as {limit.documented_as}"


async def attempt(name, limit, value):
    require_documented(name, limit)
    async with installed() as tandem, asyncio.timeout(TRIAL_CAP_S):
        trial = Trial(tandem, name, value, configured=value != limit.default)
        await trial.start()
        try:
            await limit.exercise(trial)
            peak = await trial.finish()
        except Exception as error:
            error.add_note(f"The daemon's log ends: {tandem.home.log.read_text()[-1500:]}")
            raise
    return f"{peak} MiB at most" + (f", refused in {trial.refusal_s:.2f} s" * bool(trial.refusal_s))


@click.command()
@click.argument("words", nargs=-1)
def main(words):
    """Tries the limits whose names hold one of WORDS, or all. Exits with 1 if one fails."""
    if not (names := [name for name in LIMITS if any(word in name for word in words or [""])]):
        raise click.UsageError(f"No limit has that in its name. They are: {', '.join(LIMITS)}.")
    failed = False
    for name in names:
        limit = LIMITS[name]
        for value in (limit.default, limit.other):
            try:
                print(f"PASS {name} = {value:,}: {asyncio.run(attempt(name, limit, value))}")
            except (Exception, pytest.fail.Exception):
                failed = True
                print(f"FAIL {name} = {value:,}\n{traceback.format_exc(-3):.3000}")
            sys.stdout.flush()
    sys.exit(failed)


if __name__ == "__main__":
    main()
