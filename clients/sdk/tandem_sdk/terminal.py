"""Prints for the commands. All text loses its control characters here."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

from tandem_protocol.items import Change
from tandem_sdk.display import counted, short_path, visible, without_cr

DIFF_SIGNS = {"add": "+", "delete": "-", "update": ""}
DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
EVIDENCE_COLOURS = {"passed": "green", "failed": "red", "untested": "yellow"}


def styled(text: str, **style: Any) -> str:
    """Returns `text` safe to show. `style` takes the arguments of `click.style`."""
    plain = not style or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return visible(text) if plain else click.style(visible(text), **style)


def say_styled(text: str, *, err: bool = False, nl: bool = True) -> None:
    """Prints what `styled` has made. One call for thousands of lines is far quicker than many."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", "utf-8")  # None if closed.
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=err, nl=nl)


def say(text: str = "", *, err: bool = False, nl: bool = True, **style: Any) -> None:
    say_styled(styled(text, **style), err=err, nl=nl)


def note(text: str = "", **style: Any) -> None:
    say(text, err=True, **style)


def say_json(value: object) -> None:
    """Prints one line of ASCII, so that no terminal acts on it and no reader splits it."""
    click.echo(json.dumps(value, separators=(",", ":")))


def can_ask() -> bool:
    return os.isatty(0) and os.isatty(2)


def confirm(question: str, yes: bool, without_terminal: str) -> None:
    """Returns only after a yes. `yes` is the command's --yes."""
    if yes:
        return
    if not can_ask():
        raise click.UsageError(without_terminal)
    click.confirm(visible(question), abort=True, err=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"warning: {warning}", fg="yellow")


def say_exactly(text: str) -> None:
    """Prints the exact bytes to a pipe or a file, and what is safe to show to a terminal."""
    if os.isatty(1):
        say(text, nl=False)
    else:
        click.echo(text.encode(), nl=False)


def show_change(
    change: Change, cwd: str, most_lines: int | None, out: Callable[..., None] = note
) -> None:
    """Prints a change to a file as a diff, of at most `most_lines` lines."""
    kind = change.kind
    moved = f" -> {short_path(kind.move_path, cwd, tilde=False)}" if kind.move_path else ""
    out(f"{kind.type} {short_path(change.path, cwd, tilde=False)}{moved}", bold=True)
    lines = change.diff.removesuffix("\n").split("\n") if change.diff else []
    for line in lines[:most_lines]:
        row = DIFF_SIGNS[kind.type] + without_cr(line)
        out(f"  {row}", fg=DIFF_COLOURS.get(row[:1]))
    if most_lines and len(lines) > most_lines:
        out(f"  … {counted(len(lines) - most_lines, 'more line')}", dim=True)
