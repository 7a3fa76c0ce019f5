"""Defines `tandem trace`, which prints a trace as text, JSON or a page."""

import os
from pathlib import Path

import click

from tandem_sdk.flags import complete_thread
from tandem_sdk.lookup import default_thread
from tandem_sdk.terminal import say, say_json, warn
from tandem_server.commands.trace.atif import trajectory
from tandem_server.commands.trace.lookup import find_ledger, find_task, skim
from tandem_server.commands.trace.page import render_page
from tandem_server.commands.trace.text import reported, show_trace
from tandem_server.commands.trace.tracer import body_of, keep_task, trace_of
from tandem_server.core.errors import NotFound


def _locate(wanted: str) -> tuple[Path, str | None]:
    """Returns the ledger to trace, and `wanted` too if that names a task in it."""
    try:
        return find_ledger(wanted), None
    except NotFound:
        if ledger := find_task(wanted):
            return ledger, wanted
        raise


@click.command()
@click.argument("thread", required=False, shell_complete=complete_thread)
@click.option(
    "--step", type=click.IntRange(1), metavar="N", help="Print that request's body, as it was sent."
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole trace as one JSON object.")
@click.option("--atif", is_flag=True, help="Print it as a trajectory in Harbor's format.")
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Write it to this file, as one self-contained page.",
)
def trace(
    thread: str | None, step: int | None, as_json: bool, atif: bool, page: Path | None
) -> None:
    """Show what a thread's model saw and did, step by step. It needs no daemon.

    THREAD is an id, the start of one, a name, or the path of a ledger. By default it is your last
    thread in this folder, which the daemon is asked for. With the id of a CommHub task, or its
    start, it shows that task's turns.
    """
    if step and page:
        raise click.UsageError("Give --step or --html, not both.")
    if atif and (step or as_json):
        raise click.UsageError("Give --atif without --step or --json.")
    with reported():
        ledger, task = _locate(default_thread() if thread is None else thread)
        if step:
            body = body_of(skim(ledger, last_step=step), step)
            if os.isatty(1):
                say(body.decode())
            else:
                click.echo(body, nl=False)
            return
        story = trace_of(ledger, skim(ledger, diffs=bool(page or not atif))).trace
    if task:
        keep_task(story, task)
    warn(story.warnings)
    if page:
        if page.exists() and page.samefile(ledger):
            raise click.UsageError("--html names the ledger itself. Give another file.")
        # It holds all that the ledger does, so it is as private.
        with open(page, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(render_page(story).encode())
        say(f"Wrote {page}.", err=True)
    if as_json:
        say_json(story.as_json())
    elif atif:
        say_json(trajectory(story))
    elif not page:
        show_trace(story)
