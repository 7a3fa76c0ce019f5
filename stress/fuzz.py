"""Fuzzes Tandem's parsers with atheris, one at a time: `python -m stress.fuzz [TARGET]...`."""

import multiprocessing
import shutil
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path
from random import Random

import atheris
import click

from stress.mutations import mutate_lines
from stress.targets import NAMES

MAX_INPUT_BYTES = 16_384
HANG_S = 20


def mutate(data, max_size, seed):
    random = Random(seed)
    if random.random() < 0.3 or (changed := mutate_lines(data, random)) == data:
        return atheris.Mutate(data, max_size)
    return changed[:max_size]


def fuzz(name, folder, seconds, seed):
    """Goes on after a find, and saves the first input for each place that raises."""
    with atheris.instrument_imports(include=["tandem_server"], enable_loader_override=False):
        target = import_module(f"stress.targets.{name}")
    (corpus := folder / "corpus").mkdir()
    for number, data in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(data)
    places = set()

    def attempt(data):
        try:
            target.check(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            if (place := (type(error), frames[-1].filename, frames[-1].lineno)) not in places:
                places.add(place)
                (saved := folder / f"find-{len(places)}").write_bytes(data)
                where = "".join(traceback.format_list(frames[-3:]))
                print(f"FIND {saved}: {error!r:.300}\n{where}", flush=True)

    flags = {
        "max_total_time": seconds,
        "seed": seed,
        "max_len": MAX_INPUT_BYTES,
        "timeout": HANG_S,
        "artifact_prefix": f"{folder}/",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], *(f"-{flag}={value}" for flag, value in flags.items()), str(corpus)]
    atheris.Setup(arguments, attempt, custom_mutator=mutate)
    atheris.Fuzz()


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--seconds", default=120, show_default=True, help="For each target.")
@click.option("--seed", default=1, show_default=True)
def main(names, seconds, seed):
    """Exits with 1 if there is a find, and then keeps its input."""
    failed = False
    for name in names or NAMES:
        folder = Path(tempfile.mkdtemp(prefix=f"tandem-fuzz-{name}-"))
        # libFuzzer ends its process, with 0 unless an input hangs or exhausts memory.
        child = multiprocessing.Process(target=fuzz, args=(name, folder, seconds, seed))
        child.start()
        child.join()
        if (finds := len(list(folder.glob("find-*")))) or child.exitcode:
            failed = True
            print(f"FAIL {name}: {finds} finds, exit code {child.exitcode}; see {folder}")
        else:
            print(f"PASS {name}")
            shutil.rmtree(folder)
        sys.stdout.flush()
    sys.exit(failed)


if __name__ == "__main__":
    main()
