"""Defines `tandem [PROMPT]`, `resume` and `board`. Textual is imported only when it is needed."""

import gc
import os
import sys
from typing import Any

import click

from tandem_sdk import local
from tandem_sdk.flags import complete_thread, image_option, with_choices, with_worktree

TUNING = {
    **local.NO_PYDANTIC_PLUGINS,
    # A key waits for the next frame. Frames are drawn only when something has changed.
    "TEXTUAL_FPS": "250",
}

trust_option = click.option(
    "--trust", is_flag=True, help="Trust the project's instructions and config, as they stand."
)


@click.command()
@click.argument("prompt", nargs=-1)
@click.option("--continue", "last", is_flag=True, help="Go on with your last thread here.")
@click.option(
    "-r",
    "--resume",
    "wanted",
    is_flag=False,
    flag_value="",
    metavar="[THREAD]",
    shell_complete=complete_thread,
    help="Go on with this thread, or pick one.",
)
@image_option
@trust_option
@with_worktree
@with_choices
def start(
    prompt: tuple[str, ...],
    last: bool,
    wanted: str | None,
    worktree: dict[str, Any] | None,
    **options: Any,
) -> None:
    """Open the TUI on a new thread, and send PROMPT if there is one."""
    if last + (wanted is not None) + (worktree is not None) > 1:
        raise click.UsageError("Give only one of --continue, --resume and --worktree.")
    _open(prompt, wanted=wanted, last=last, picker=wanted == "", worktree=worktree, **options)


@click.command()
@click.argument("words", nargs=-1, metavar="[THREAD] [PROMPT]", shell_complete=complete_thread)
@click.option("--last", is_flag=True, help="Your last thread in this folder, never a script's.")
@image_option
@trust_option
@with_choices
def resume(words: tuple[str, ...], last: bool, **options: Any) -> None:
    """Open the TUI on THREAD: an id, its start, or a name. Without one, pick from a list.

    PROMPT is sent to the thread. With --last, every word is part of it.
    """
    if last or not words:
        _open(words, last=last, picker=not last, **options)
    else:
        _open(words[1:], wanted=words[0], **options)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print each row as a line of JSON.")
@click.option("--watch", is_flag=True, help="Print the rows, and then each one that changes.")
@with_choices
def board(as_json: bool, watch: bool, choices: dict[str, Any]) -> None:
    """Show the threads of all projects: which need you, have failed, are done, or are working.

    Off a terminal it prints a line for each, with tabs between its id, state, title, project and
    branch, changed lines, cost and last line.
    """
    if not (as_json or watch) and sys.stdin.isatty() and sys.stdout.isatty():
        return _open((), choices, trust=False, board=True)
    import asyncio

    from tandem_tui.board.plain import print_board

    asyncio.run(print_board(os.environ, as_json, watch))


def _open(words: tuple[str, ...], choices: dict[str, Any], trust: bool, **target: Any) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError('The TUI needs a terminal. In a script, use: tandem exec "PROMPT"')
    env = dict(os.environ)  # Commands and the daemon get the environment without TUNING.
    local.start_early(env)
    import uvloop

    # Start-up makes no garbage, so collecting would only delay the first frame.
    gc.disable()
    # Threads read keys and write frames, and each waits this long for the interpreter's lock.
    sys.setswitchinterval(0.0005)
    os.environ.update(TUNING)
    # Pydantic and Textual read TUNING when they load, and `tandem --help` needs neither.
    from tandem_tui.launch import launch

    prompt = os.fsencode(" ".join(words)).decode(errors="replace").strip()
    sys.exit(uvloop.run(launch(env, choices, trust, prompt, **target)))
