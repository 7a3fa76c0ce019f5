"""Defines `tandem eval`, which starts, resumes, verifies and reports runs."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from tandem_cli.eval import report
from tandem_cli.eval.add import add
from tandem_cli.eval.attempts import attempt_all, interruptibly, pending_attempts
from tandem_cli.eval.checks import Checker
from tandem_cli.eval.runs import Attempt, Run, RunPlan, runs_of
from tandem_cli.eval.suite import BadInput, Suite, load_suite
from tandem_protocol.home import Home
from tandem_protocol.version import VERSION
from tandem_sdk import local
from tandem_sdk.display import one_line
from tandem_sdk.flags import OPTIONS, parse_overrides
from tandem_sdk.terminal import note, say, say_json
from tandem_sdk.testing.rig import Rig, with_hidden_paths


class EvalCommand(click.Command):
    """Takes `add` as a sub-command, and any other first word as a suite."""

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        if args[:1] == ["add"]:
            return add.make_context(f"{info_name} add", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


@click.command("eval", cls=EvalCommand)
@click.argument("suite", required=False, type=click.Path(readable=False))
@OPTIONS["model"]
@OPTIONS["profile"]
@OPTIONS["config"]
@click.option(
    "--against",
    multiple=True,
    metavar="MODEL|KEY=VALUE",
    help="Also run with this model or setting, and compare the two.",
)
@click.option("-t", "--task", "tasks", multiple=True, metavar="GLOB", help="Only these tasks.")
@click.option("-n", "--repeats", type=click.IntRange(1, 1000), help="Attempts at each task: 1.")
@click.option("-j", "--jobs", type=click.IntRange(1, 64), default=4, help="Attempts at once: 4.")
@click.option(
    "--out", type=click.Path(resolve_path=True, path_type=Path), help="A new folder for the run."
)
@click.option(
    "--verify", is_flag=True, help="With no model: each check fails, then its fix passes."
)
@click.option("--resume", metavar="RUN", help="Do what a run lacks, and retry its harness errors.")
@click.option("--report", "shown", metavar="RUN", help="Print a run's report.")
@click.option("--compare", nargs=2, metavar="RUN RUN", help="Compare two runs, task by task.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
def eval_command(
    suite: str | None,
    against: tuple[str, ...],
    tasks: tuple[str, ...],
    repeats: int | None,
    jobs: int,
    out: Path | None,
    verify: bool,
    resume: str | None,
    shown: str | None,
    compare: tuple[str, str] | None,
    as_json: bool,
    **choices: Any,
) -> None:
    """Run frozen tasks in fresh copies, and report how many finish and how many are correct.

    SUITE is a folder of tasks, or `starter`, which comes with Tandem. Exits 1 if the harness or
    the provider failed in any attempt; a wrong answer is no failure.

    `tandem eval add SUITE --thread THREAD --check COMMAND` makes a task of a past turn.
    """
    choices = {name: value for name, value in choices.items() if value}
    if sum(each is not None for each in (suite, resume, shown, compare)) != 1:
        raise click.UsageError("Give one of SUITE, --resume, --report and --compare.")
    if suite is None and (choices or against or tasks or repeats or out or verify):
        raise click.UsageError("A run keeps its model, tasks and repeats. Give those with SUITE.")
    if against and verify:
        raise click.UsageError("--verify uses no model. Give it without --against.")
    home = Home.from_env(os.environ)
    if compare:
        return _compare(*(Run.open(each, home) for each in compare), as_json=as_json)
    if suite and against:
        loaded, runs = load_suite(suite, tasks), []
        for side, chosen in {"a": choices, "b": _changed(choices, against)}.items():
            note(f"Run {side.upper()}", bold=True)
            runs.append(_new_run(loaded, home, out and out / side, repeats or 1, chosen))
            _run_attempts(runs[-1], loaded, home, jobs)
        _compare(*runs, as_json=as_json)
        sys.exit(1 if any(each.error for run in runs for each in run.attempts()) else 0)
    if suite is None:
        run = Run.open(resume or shown or "", home)
        if resume:
            _run_attempts(run, _same_suite(run), home, jobs)
    elif verify:
        sys.exit(interruptibly(_verify(load_suite(suite, tasks), as_json)))
    else:
        loaded = load_suite(suite, tasks)
        run = _new_run(loaded, home, out, repeats or 1, choices)
        _run_attempts(run, loaded, home, jobs)
    if as_json:
        say_json(report.summary(run))
    else:
        report.show_run(run)
    sys.exit(1 if not shown and any(each.error for each in run.attempts()) else 0)


def _changed(choices: dict[str, Any], against: tuple[str, ...]) -> dict[str, Any]:
    """Returns the choices of the second run, which are the first's with `--against` laid over."""
    config = parse_overrides(
        each if "=" in each else f"model={json.dumps(each)}" for each in against
    )
    named = {key: str(config.pop(key)) for key in ("model", "profile") if key in config}
    return choices | named | {"config": choices.get("config", {}) | config}


def _compare(*runs: Run, as_json: bool) -> None:
    if as_json:
        say_json(report.comparison(*runs))
    else:
        report.show_comparison(*runs)


def _new_run(
    suite: Suite, home: Home, out: Path | None, repeats: int, choices: dict[str, Any]
) -> Run:
    digests = {task.name: task.digest for task in suite.tasks}
    plan = RunPlan(
        version=VERSION, suite=str(suite.folder), tasks=digests, repeats=repeats, choices=choices
    )
    if out is None:
        local.make_home(home)
        name = f"{suite.folder.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        out = runs_of(home) / name
    return Run.create(out, plan)


def _same_suite(run: Run) -> Suite:
    suite = load_suite(run.plan.suite, tuple(run.plan.tasks))
    if changed := [t.name for t in suite.tasks if t.digest != run.plan.tasks.get(t.name)]:
        raise BadInput(f"{', '.join(changed)} changed since this run began. Start a new run.")
    return suite


def _run_attempts(run: Run, suite: Suite, home: Home, jobs: int) -> None:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    console = Console(stderr=True)
    progress = Progress(*columns, console=console, transient=True, disable=not os.isatty(2))

    def show(attempt: Attempt) -> None:
        colour = "yellow" if attempt.error else "green" if attempt.correct else "red"
        console.out(report.line(attempt), style=colour, highlight=False)
        so_far.append(attempt)
        progress.update(bar, advance=1, description=report.tally(so_far))

    with run.locked():
        todo, total = pending_attempts(run, suite), len(suite.tasks) * run.plan.repeats
        so_far = [each for each in run.attempts() if not each.error]
        bar = progress.add_task(report.tally(so_far), total=total, completed=total - len(todo))
        try:
            run.copy_config(home)
            with progress:
                if todo:
                    interruptibly(attempt_all(run, suite, todo, jobs, show))
        except BaseException:
            if run.attempts():
                note(f"To go on: {report.resume_command(run)}", fg="yellow")
            else:
                shutil.rmtree(run.folder, ignore_errors=True)
            raise


async def _verify(suite: Suite, as_json: bool) -> int:
    faults = {}
    async with Rig(env=with_hidden_paths(os.environ, *suite.private)) as rig:
        checker = Checker(rig)
        for task in suite.tasks:
            faults[task.name] = fault = await checker.verify(task)
            if not as_json:
                verdict = fault or "fails before its fix, and passes after."
                say(one_line(f"{task.name}: {verdict}"), fg="red" if fault else None)
    if as_json:
        say_json(faults)
    return 1 if any(faults.values()) else 0
