"""`tandem threads` lists and manages threads."""

import os
import shutil
from datetime import datetime
from pathlib import Path

import click

from tandem_cli.owner import with_owner
from tandem_protocol.methods.threads import (
    ThreadArchive,
    ThreadDelete,
    ThreadNameSet,
    ThreadRead,
    ThreadUnarchive,
)
from tandem_protocol.text import shorten
from tandem_protocol.threads import Thread
from tandem_protocol.vocabulary import MAX_NAME_CHARS
from tandem_sdk import Client, RpcError
from tandem_sdk.display import one_line, thread_title, undone_halves
from tandem_sdk.flags import complete_thread
from tandem_sdk.lookup import (
    default_thread,
    find_thread,
    last_thread,
    list_threads,
    worktrees_of,
)
from tandem_sdk.terminal import confirm, note, say, say_json

TABLE_ROWS = 30
FOLDER_WIDTH = 16
MIN_TITLE_WIDTH = 30
MAX_SEARCH_CHARS = 1000


def _or_last(ctx: click.Context, _: click.Parameter, wanted: str | None) -> str | None:
    if wanted is not None or ctx.resilient_parsing:  # Completion must not start a daemon.
        return wanted
    return default_thread(archived=ctx.command.name == "unarchive")


thread_argument = click.argument(
    "wanted", metavar="[THREAD]", required=False, callback=_or_last, shell_complete=complete_thread
)


def _name(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    if name is not None and not 0 < len(name := name.strip()) <= MAX_NAME_CHARS:
        raise click.BadParameter(f"A name has 1 to {MAX_NAME_CHARS} characters.")
    return name


@click.group(invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option("--search", metavar="TEXT", help="Search names, messages and answers.")
@click.option("--archived", is_flag=True, help="List the archived threads instead.")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"List at most N. By default {TABLE_ROWS}, or all with --json.",
)
@click.option(
    "-C",
    "--cd",
    "cwd",
    type=click.Path(file_okay=False, resolve_path=True),
    help="Only the threads of this folder and its worktrees.",
)
@click.pass_context
def threads(
    ctx: click.Context,
    as_json: bool,
    search: str | None,
    archived: bool,
    limit: int | None,
    cwd: str | None,
) -> None:
    """List threads, the most recently used first.

    In the commands below, THREAD is an id, the start of one, a name, or a worktree's name. By
    default it is your last thread in this folder, never a script's.
    """
    if search and len(search) > MAX_SEARCH_CHARS:
        raise click.UsageError(f"--search takes at most {MAX_SEARCH_CHARS} characters.")
    if ctx.invoked_subcommand is None:
        limit = limit or (None if as_json else TABLE_ROWS)
        _list(as_json=as_json, limit=limit, search_term=search, archived=archived, cwd=cwd)
    elif any(ctx.params.values()):
        raise click.UsageError(f"Those flags are for listing, not for `{ctx.invoked_subcommand}`.")


@with_owner
async def _list(client: Client, as_json: bool, limit: int | None, **filters: object) -> None:
    found: list[Thread] = []
    more = False
    if isinstance(cwd := filters["cwd"], str):
        trees = await worktrees_of(client, cwd)
        twins = (Path(tree.path, Path(cwd).relative_to(tree.origin)) for tree in trees)
        filters["cwd"] = [cwd, *map(str, twins)]
    async for thread in list_threads(client, **filters):
        if more := len(found) == limit:
            break
        found.append(thread)
    if as_json:
        say_json([thread.model_dump(mode="json", exclude={"turns"}) for thread in found])
    elif found:
        _table(found)
    elif any(filters.values()):
        note("No thread matches.")
    else:
        note('No threads. `tandem` or `tandem exec "PROMPT"` starts one.')
    if more:
        note(f"There are more than these {limit}. Raise --limit, or use --search.")


def title_of(thread: Thread) -> str:
    return thread_title(thread) or "(no message yet)"


def _table(found: list[Thread]) -> None:
    rows = [("ID", "UPDATED", "STATE", "FOLDER", "NAME OR FIRST MESSAGE")]
    for thread in found:
        state = "running" if thread.status.type == "active" else "idle"
        rows.append(
            (
                thread.id,
                f"{datetime.fromtimestamp(thread.updated_at):%Y-%m-%d %H:%M}",
                "asking" if thread.status.active_flags else state,
                shorten(one_line(thread.cwd.rpartition("/")[2] or "/"), FOLDER_WIDTH),
                title_of(thread),
            )
        )
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(4)]
    room = max(shutil.get_terminal_size().columns - sum(widths), MIN_TITLE_WIDTH)
    for *cells, title in rows:
        padded = "".join(map(str.ljust, cells, widths))
        say(padded + (shorten(title, room) if os.isatty(1) else title))


@threads.command("name")
@click.argument("wanted", metavar="[THREAD]", nargs=-1, shell_complete=complete_thread)
@click.argument("name", callback=_name)
@with_owner
async def name_thread(client: Client, wanted: tuple[str, ...], name: str) -> None:
    """Give THREAD a name, by which the other commands find it."""
    if len(wanted) > 1:
        raise click.UsageError("Put quotes around a NAME of several words.")
    thread_id = await (find_thread(client, *wanted) if wanted else last_thread(client, os.getcwd()))
    await client.call(ThreadNameSet(thread_id=thread_id, name=name, unique=True))
    say(f"Named {thread_id}: {one_line(name)}")


@threads.command()
@thread_argument
@with_owner
async def archive(client: Client, wanted: str) -> None:
    """Take THREAD off the list, and keep it."""
    thread_id = await find_thread(client, wanted)
    await client.call(ThreadArchive(thread_id=thread_id))
    say(f"Archived {thread_id}.")


@threads.command()
@thread_argument
@with_owner
async def unarchive(client: Client, wanted: str) -> None:
    """Put THREAD back on the list."""
    thread_id = await find_thread(client, wanted)
    await client.call(ThreadUnarchive(thread_id=thread_id))
    say(f"Unarchived {thread_id}.")


@threads.command()
@thread_argument
@click.option("--turn", metavar="ID", help="The last turn to copy. By default the newest.")
@click.option("--name", callback=_name, help="A name for the new thread.")
@with_owner
async def fork(client: Client, wanted: str, turn: str | None, name: str | None) -> None:
    """Copy THREAD's conversation into a new thread, and print its id."""
    thread_id = await find_thread(client, wanted)
    copy = await client.fork_thread(thread_id, last_turn_id=turn, exclude_turns=True)
    if name:
        try:
            await client.call(ThreadNameSet(thread_id=copy.id, name=name, unique=True))
        except RpcError:
            await client.call(ThreadDelete(thread_id=copy.id))
            raise
    say(copy.id)


@threads.command()
@thread_argument
@with_owner
async def turns(client: Client, wanted: str) -> None:
    """List THREAD's turns, with the ids that --turn takes."""
    request = ThreadRead(thread_id=await find_thread(client, wanted), include_turns=True)
    for turn in (await client.call(request)).thread.turns:
        undone = undone_halves(turn.undone)
        texts = (item.text for item in turn.items if item.type == "userMessage")
        message = shorten(one_line(next(texts, f"({turn.kind})")), 60)
        say(f"{turn.id}  {'undone' if undone else turn.status:<11}  {message}")


@threads.command()
@click.argument("wanted", metavar="[THREAD]", required=False, shell_complete=complete_thread)
@click.option("-y", "--yes", is_flag=True, help="Do not ask. THREAD must then be given.")
def delete(wanted: str | None, yes: bool) -> None:
    """Delete THREAD for good. The project's files stay as they are."""
    if wanted is None and yes:  # A script's unset variable must not delete the person's thread.
        raise click.UsageError("With --yes, name the THREAD.")
    thread = read_thread(wanted=default_thread() if wanted is None else wanted)
    question = f"Delete {thread.id} ({shorten(title_of(thread), 60)}) for good?"
    confirm(question, yes, "Deleting cannot be undone. Add --yes, or archive the thread.")
    _delete(thread_id=thread.id)


@with_owner
async def read_thread(client: Client, wanted: str) -> Thread:
    return (await client.call(ThreadRead(thread_id=await find_thread(client, wanted)))).thread


@with_owner
async def _delete(client: Client, thread_id: str) -> None:
    await client.call(ThreadDelete(thread_id=thread_id))
    say(f"Deleted {thread_id}.")
