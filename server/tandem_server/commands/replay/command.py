"""Defines `tandem replay`, and `tandem demo`, which replays a recording that comes with Tandem.

Both run a daemon of their own, whose code loads only once the flags have been read.
"""

import asyncio
import os
import sys
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tandem_sdk.display import counted
from tandem_sdk.flags import complete_thread
from tandem_sdk.lookup import default_thread
from tandem_sdk.terminal import say
from tandem_server.commands.trace.lookup import find_ledger
from tandem_server.commands.trace.text import reported, show_block

if TYPE_CHECKING:
    from tandem_server.commands.replay.player import ReplayResult

INTRODUCTION = """\
The model in this demo is a replayed script, so it needs no key and no network.
The daemon, sandbox, patch and tests are real, in a temporary copy of a small project."""
NEXT_STEPS = """
Next, with a real model:
  1. Run `tandem login` and paste an API key, or start Ollama.
  2. tandem doctor --check     shows the model and the sandbox that it finds
  3. tandem                    opens the TUI in your project
     tandem exec "PROMPT"      runs one turn, as this demo did

`tandem demo bridge` shows another agent sending this one a task."""


@click.command("replay")
@click.argument("thread", required=False, shell_complete=complete_thread)
@click.option(
    "--files",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Start from a copy of this folder, and not from the thread's snapshots.",
)
@click.option(
    "--keep",
    type=click.Path(resolve_path=True, path_type=Path),
    metavar="DIRECTORY",
    help="Make the copy here, and leave it.",
)
@click.option("--all", "past_first", is_flag=True, help="Go on after a divergence.")
@click.option("--exit-codes", is_flag=True, help="Compare commands by their exit codes alone.")
def replay_command(
    thread: str | None, files: Path | None, keep: Path | None, past_first: bool, exit_codes: bool
) -> None:
    """Run a thread's tool calls again on a fresh copy of its files, in the sandbox, with no model.

    THREAD is an id, the start of one, a name, or the path of a ledger. Exits 1 at the first result
    that differs from the recorded one, times and the folder's name aside.
    """
    if keep and os.path.lexists(keep):
        raise click.UsageError(f"{str(keep)!r} exists. Give --keep a new folder.")
    from tandem_server.commands.replay.player import Options, replay

    options = Options(os.environ, files, keep, past_first, exit_codes)
    with reported():
        result = asyncio.run(
            replay(find_ledger(default_thread() if thread is None else thread), options)
        )
    show_verdict(result)
    sys.exit(1 if result.divergences else 0)


def show_verdict(result: "ReplayResult") -> None:
    for index, each in enumerate(result.divergences):
        which = "Divergence" if index else "First divergence"
        say(f"\n{which}, at {each.place}: {each.subject}", fg="red", bold=True)
        show_block(each.diff, 2, diff=True)
    if not result.divergences:
        skipped = f", and {result.skipped:,} did not run" * bool(result.skipped)
        say(f"\nNo divergence: {counted(result.compared, 'call')} went as recorded{skipped}.")


def examples() -> Path:
    return Path(str(files("tandem_examples.shipping") / "shipping.py")).resolve().parent.parent


@click.command()
@click.argument("story", type=click.Choice(["bridge"]), required=False)
def demo(story: str | None) -> None:
    """Watch a bug being fixed, with no key or config. The model is a replayed script.

    With `bridge`, another agent asks a question and proposes the fix, with no hub.
    """
    from tandem_server.commands import bridge_demo
    from tandem_server.commands.replay.player import Options, replay

    # The recording runs `python3`, whose tracebacks differ from one version to the next.
    path = os.pathsep.join([os.path.join(sys.base_prefix, "bin"), *os.get_exec_path()])
    env, project = {**os.environ, "PATH": path}, examples() / "shipping"
    if story:
        with reported():
            return asyncio.run(bridge_demo.play(project, env))
    say(INTRODUCTION)
    options = Options(env, project, exit_codes_only=True, own=False)
    with reported():
        result = asyncio.run(replay(examples() / "shipping.jsonl", options))
    if result.divergences:
        show_verdict(result)
        raise click.ClickException("The demo did not go as recorded. Run `tandem doctor`.")
    say("\nChecked: the tests failed, the file changed, and the tests then passed.", fg="green")
    say(NEXT_STEPS)
