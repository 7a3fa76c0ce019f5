"""Defines the flags by which a command line picks a folder, a model, permissions and a thread."""

import os
import shlex
import tomllib
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import wraps
from typing import Any

import click

from tandem_protocol.home import Home
from tandem_protocol.vocabulary import APPROVAL_POLICIES, SANDBOX_MODES


def complete_thread(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """Offers the names of threads and worktrees, and ids once one is begun. It needs no daemon."""
    import sqlite3  # Only completion needs it.

    if param.nargs == -1 and ctx.params.get(param.name or ""):
        return []  # Only the first of these words is a thread.
    home = Home.from_env(os.environ)
    words = [*home.worktree_names(), *(home.ledger_sizes() if typed else ())]
    address = f"{home.index.as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, timeout=0, uri=True)) as index:
        words += (name for (name,) in index.execute("SELECT name FROM threads WHERE name != ''"))
    return _completions(words, typed)


def complete_worktree(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    return _completions(Home.from_env(os.environ).worktree_names(), typed)


def _completions(words: Iterable[str], typed: str) -> list[str]:
    fits = sorted(
        {w for w in words if w.casefold().startswith(typed.casefold()) and w.isprintable()}
    )
    if os.environ.get("_TANDEM_COMPLETE") != "bash_complete":  # The other shells quote a word.
        return fits
    if any(word.count('"') % 2 for word in os.environ.get("COMP_WORDS", "").split("\n")):
        # Bash puts it after the open double quote, where single quotes would protect nothing.
        return [word for word in fits if set(word).isdisjoint('$`"\\!')]
    return list(map(shlex.quote, fits))


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key.strip() and equals):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, such as model=some-model.")
        try:
            values[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key.strip()] = text.strip()  # A bare word needs no quotes.
    return values


EXTRA_ROOTS = "sandbox_workspace_write.extra_roots"
image_option = click.option(
    "-i",
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="Attach an image.",
)
OPTIONS = {
    "cwd": click.option(
        "-C", "--cd", "cwd", type=click.Path(exists=True, file_okay=False), help="Working folder."
    ),
    "model": click.option("-m", "--model", help="Model to use."),
    "sandbox": click.option(
        "-s",
        "--sandbox",
        type=click.Choice(SANDBOX_MODES, case_sensitive=False),
        help="What commands and edits may touch.",
    ),
    "approval_policy": click.option(
        "-a",
        "--ask-for-approval",
        "approval_policy",
        type=click.Choice(APPROVAL_POLICIES, case_sensitive=False),
        help="When a human is asked.",
    ),
    "extra_roots": click.option(
        "--add-dir",
        "extra_roots",
        multiple=True,
        type=click.Path(exists=True, file_okay=False, resolve_path=True),
        help="Another folder that commands and edits may write in.",
    ),
    "profile": click.option("-p", "--profile", help="A [profiles.NAME] table of config.toml."),
    "config": click.option(
        "-c",
        "--config",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _context, _option, pairs: parse_overrides(pairs),
        help="Override a key of config.toml.",
    ),
}


def with_choices(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags. Those that were given reach `command` as `choices`, fields of `Choices`."""

    @wraps(command)
    def gathered(**arguments: Any) -> None:
        choices = {name: value for name in OPTIONS if (value := arguments.pop(name))}
        if "cwd" in choices:
            choices["cwd"] = os.path.abspath(choices["cwd"])
        if roots := choices.pop("extra_roots", None):
            choices["config"] = choices.get("config", {}) | {EXTRA_ROOTS: list(roots)}
        command(choices=choices, **arguments)

    decorated: Callable[..., None] = gathered
    for option in reversed(OPTIONS.values()):
        decorated = option(decorated)
    return decorated


def with_worktree(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags. `command` gets `worktree`: fields of `WorktreeCreate` but `cwd`, or None."""

    @click.option("--worktree", is_flag=True, help="Work in a new checkout, made from HEAD.")
    @click.option("--worktree-name", metavar="NAME", help="The same, with this name.")
    @click.option("--carry", is_flag=True, help="Take uncommitted changes into the worktree.")
    @wraps(command)
    def gathered(worktree: bool, worktree_name: str | None, carry: bool, **others: Any) -> None:
        wanted = worktree or worktree_name is not None
        if carry and not wanted:
            raise click.UsageError("--carry goes with --worktree.")
        command(worktree={"name": worktree_name, "carry": carry} if wanted else None, **others)

    return gathered
