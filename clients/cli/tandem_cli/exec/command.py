"""Defines the flags of `tandem exec`. Its help and its completion import only this module."""

import math
import os
import re
import sys
from pathlib import Path
from typing import Any

import click

from tandem_sdk import local
from tandem_sdk.flags import complete_thread, image_option, with_choices, with_worktree

MAX_CHECK_CHARS = 10_000
BUDGETS = {
    "turn_budget": "--max-turns",
    "token_budget": "--max-tokens",
    "time_budget_seconds": "--max-seconds",
}


@click.command("exec")
@click.argument("prompt", nargs=-1, metavar="[PROMPT|-]")
@click.option("--json", "as_json", is_flag=True, help="Print events, one JSON object a line.")
@with_choices
@click.option("--trust", is_flag=True, help="Trust the project's files, for this run.")
@click.option(
    "--thread",
    metavar="ID",
    shell_complete=complete_thread,
    help="Continue this thread: an id, its start, or a name.",
)
@click.option("--last", is_flag=True, help="Continue this folder's newest thread, whoever ran it.")
@click.option("--ephemeral", is_flag=True, help="Leave no thread or process behind.")
@image_option
@click.option(
    "-o",
    "--output-last-message",
    "answer_file",
    type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
    help="Also write the final answer to this file.",
)
@click.option(
    "--output-schema",
    "schema_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A JSON Schema that the final answer must fit.",
)
@with_worktree
@click.option(
    "--max-cost",
    type=click.FloatRange(0, min_open=True),
    metavar="USD",
    help="Stop once the turn, or the goal, has cost this much.",
)
@click.option("--until", metavar="CHECK", help="Take turns until this command exits with 0.")
@click.option(
    "--max-turns", "turn_budget", type=click.IntRange(1, 10_000), metavar="N", help="For --until."
)
@click.option(
    "--max-tokens",
    "token_budget",
    type=click.IntRange(1, 10**12),
    metavar="N",
    help="For --until.",
)
@click.option(
    "--max-seconds",
    "time_budget_seconds",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="For --until.",
)
@click.option(
    "--allow-test-removal",
    is_flag=True,
    help="For --until: it may be met although tests were deleted or skipped.",
)
def exec_command(
    prompt: tuple[str, ...],
    as_json: bool,
    choices: dict[str, Any],
    trust: bool,
    thread: str | None,
    last: bool,
    ephemeral: bool,
    images: tuple[str, ...],
    answer_file: Path | None,
    schema_file: Path | None,
    worktree: dict[str, Any] | None,
    max_cost: float | None,
    until: str | None,
    allow_test_removal: bool,
    **budgets: int | None,
) -> None:
    """Run one turn. Stdout gets the final answer, and stderr the progress.

    Piped text is added to PROMPT, or is the prompt; `-` waits for it however long it takes. Unless
    flags say otherwise, the turn can write only to the workspace and asks no questions. Flags last
    for this run. Exits 0 when done, 1 on failure, 2 on bad usage or config, 130 if interrupted.

    With --until, PROMPT is optional, and the exit code is 0 only if CHECK passed.
    """
    if prompt[:1] == ("resume",) and len(prompt) <= 3:  # Codex's form.
        if last and len(prompt) <= 2:
            prompt = prompt[1:]
        elif len(prompt) > 1 and re.fullmatch(r"[0-9a-f-]{36}", prompt[1]):
            thread, prompt = prompt[1], prompt[2:]
    if last and thread is not None:
        raise click.UsageError("Give --thread or --last, not both.")
    if (last or thread is not None) and (ephemeral or worktree is not None):
        other = "--ephemeral" if ephemeral else "--worktree"
        raise click.UsageError(f"Give {'--last' if last else '--thread'} or {other}, not both.")
    if answer_file and not (answer_file.exists() or os.access(answer_file.parent, os.W_OK)):
        raise click.UsageError(f"Cannot create {str(answer_file)!r}: check that its folder exists.")
    if max_cost is not None:
        if not math.isfinite(max_cost):
            raise click.UsageError("--max-cost takes an amount of US dollars, such as 2.50.")
        choices["config"] = choices.get("config", {}) | {"limits.max_cost_usd": max_cost}
    goal = _goal(until, budgets, only_for_a_turn=bool(images or schema_file))
    if allow_test_removal:
        if goal is None:
            raise click.UsageError("--allow-test-removal is for --until.")
        goal["allow_test_removal"] = True

    env = dict(os.environ)
    if prompt and not ephemeral:  # An ephemeral run must know whether the daemon is its own.
        local.start_early(env)
    from tandem_cli.exec.job import job_of, read_prompt, read_schema
    from tandem_cli.exec.run import Output, execute
    from tandem_sdk.lookup import default_thread

    if last:
        thread = default_thread(choices.get("cwd", "."), scripts=True)
    fields = choices | {"trust": trust}
    if schema_file:
        fields["output_schema"] = read_schema(schema_file)
    text = read_prompt(prompt or ((f"Make this command pass: {until}",) if goal else ()))
    os.environ.update(local.NO_PYDANTIC_PLUGINS)
    job = job_of(text, images, fields, thread, ephemeral, env)
    sys.exit(execute(job, goal, worktree, Output(as_json, answer_file)))


def _goal(
    check: str | None, budgets: dict[str, int | None], only_for_a_turn: bool
) -> dict[str, Any] | None:
    """Returns the fields of `GoalSet` for these flags, or None without `--until`."""
    given = {name: value for name, value in budgets.items() if value}
    if check is None:
        if given:
            raise click.UsageError(f"{BUDGETS[next(iter(given))]} is a budget for --until.")
        return None
    if not check.strip():  # An unset variable gives this, and a shell would exit with 0 for it.
        raise click.UsageError('--until needs a command, as in: --until "pytest -q"')
    if len(check) > MAX_CHECK_CHARS:
        raise click.UsageError("The check is too long. Save it as a script, and name that.")
    if only_for_a_turn:
        raise click.UsageError("--image and --output-schema are for one turn, not for --until.")
    return {"check": check, **given}
