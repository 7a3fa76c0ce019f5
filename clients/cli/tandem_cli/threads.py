"""`tandem threads` lists and manages threads, and `tandem undo` takes back their turns."""

import os
import shutil
from datetime import datetime

import click

from tandem_cli.owner import with_owner
from tandem_protocol.methods.threads import (
    ThreadArchive,
    ThreadDelete,
    ThreadNameSet,
    ThreadRead,
    ThreadUnarchive,
)
from tandem_protocol.methods.turns import Reverted, TurnRedo, TurnUndo
from tandem_protocol.text import shorten
from tandem_protocol.threads import Thread
from tandem_protocol.vocabulary import MAX_NAME_CHARS
from tandem_sdk import Client
from tandem_sdk.display import one_line, short_path, thread_title, undone_halves
from tandem_sdk.lookup import default_thread, find_thread, last_thread, list_threads
from tandem_sdk.terminal import can_ask, confirm, note, say, say_json

TABLE_ROWS = 30
FOLDER_WIDTH = 16
MIN_TITLE_WIDTH = 30
MAX_SEARCH_CHARS = 1000


def _or_last(ctx: click.Context, _: click.Parameter, wanted: str | None) -> str | None:
    if wanted is not None or ctx.resilient_parsing:  # Completion must not start a daemon.
        return wanted
    return default_thread(archived=ctx.command.name == "unarchive")


thread_argument = click.argument("wanted", metavar="[THREAD]", required=False, callback=_or_last)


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
    help="Only the threads of this folder.",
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

    In the commands below, THREAD is an id, the start of one, or a name. By default it is your
    last thread in this folder, never a script's.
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


def _title(thread: Thread) -> str:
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
                _title(thread),
            )
        )
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(4)]
    room = max(shutil.get_terminal_size().columns - sum(widths), MIN_TITLE_WIDTH)
    for *cells, title in rows:
        padded = "".join(map(str.ljust, cells, widths))
        say(padded + (shorten(title, room) if os.isatty(1) else title))


@threads.command("name")
@click.argument("wanted", metavar="[THREAD]", nargs=-1)
@click.argument("name", callback=_name)
@with_owner
async def name_thread(client: Client, wanted: tuple[str, ...], name: str) -> None:
    """Give THREAD a name, by which the other commands find it."""
    if len(wanted) > 1:
        raise click.UsageError("Put quotes around a NAME of several words.")
    thread_id = await (find_thread(client, *wanted) if wanted else last_thread(client, os.getcwd()))
    await client.call(ThreadNameSet(thread_id=thread_id, name=name))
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
        await client.call(ThreadNameSet(thread_id=copy.id, name=name))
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
@click.argument("wanted", metavar="[THREAD]", required=False)
@click.option("-y", "--yes", is_flag=True, help="Do not ask. THREAD must then be given.")
def delete(wanted: str | None, yes: bool) -> None:
    """Delete THREAD for good. The project's files stay as they are."""
    if wanted is None and yes:  # A script's unset variable must not delete the person's thread.
        raise click.UsageError("With --yes, name the THREAD.")
    thread = _read(wanted=default_thread() if wanted is None else wanted)
    question = f"Delete {thread.id} ({shorten(_title(thread), 60)}) for good?"
    confirm(question, yes, "Deleting cannot be undone. Add --yes, or archive the thread.")
    _delete(thread_id=thread.id)


@with_owner
async def _read(client: Client, wanted: str) -> Thread:
    return (await client.call(ThreadRead(thread_id=await find_thread(client, wanted)))).thread


@with_owner
async def _delete(client: Client, thread_id: str) -> None:
    await client.call(ThreadDelete(thread_id=thread_id))
    say(f"Deleted {thread_id}.")


@click.command()
@click.argument("thread", required=False)
@click.option("--turn", metavar="ID", help="By default the newest that it applies to.")
@click.option("--redo", is_flag=True, help="Put back a turn that was undone.")
@click.option("--files-only", is_flag=True, help="Leave the conversation as it is.")
@click.option("--conversation-only", is_flag=True, help="Leave the files as they are.")
@click.option("-y", "--yes", is_flag=True, help="Include the files that commands changed.")
@click.option("--edits-only", is_flag=True, help="Leave the files that commands changed.")
@click.option("--skip-conflicts", is_flag=True, help="Go on, and leave files changed since.")
@click.option("--dry-run", is_flag=True, help="List the files, and change nothing.")
def undo(
    thread: str | None,
    turn: str | None,
    redo: bool,
    files_only: bool,
    conversation_only: bool,
    yes: bool,
    edits_only: bool,
    skip_conflicts: bool,
    dry_run: bool,
) -> None:
    """Take back a turn of THREAD: its changes to files, and its part of the conversation.

    Files that changed while its commands ran are listed and asked about. Files that someone else
    has changed since are never overwritten. Exits 1 if a file could not be restored.

    THREAD is by default your last thread in this folder, never a script's.
    """
    if files_only and conversation_only:
        raise click.UsageError("Give --files-only or --conversation-only, not both.")
    request = (TurnRedo if redo else TurnUndo)(
        thread_id=_announced_default() if thread is None else thread,
        turn_id=turn,
        files=not conversation_only,
        conversation=not files_only,
        others="keep" if edits_only else "revert" if yes else "ask",
        skip_conflicts=skip_conflicts,
        dry_run=dry_run,
    )
    result = _send(request=request)
    _list_files(result, request)
    if dry_run:
        say(f"Nothing was changed. This is for turn {result.turn_id}.")
        return
    if not result.applied and request.others == "ask" and (skip_conflicts or not result.conflicts):
        request.turn_id = result.turn_id
        request.others = "revert" if _confirm_others() else "keep"
        result = _send(request=request)
    if not result.applied:
        raise click.ClickException(
            "Nothing was changed, since someone else or a later turn has changed files too. "
            "Add --skip-conflicts to leave those as they are and go on with the rest."
        )
    if result.unrestored:
        paths = "".join(
            f"\n  {short_path(path, os.getcwd(), tilde=False)}" for path in result.unrestored
        )
        raise click.ClickException(
            f"Turn {result.turn_id} was {'redone' if redo else 'undone'} only in part. "
            f"Could not restore:{paths}"
        )
    halves = "files" if files_only else "conversation" if conversation_only else ""
    say(f"{'Redid' if redo else 'Undid'} turn {result.turn_id}{halves and f': its {halves} only'}.")


def _announced_default() -> str:
    thread = _read(wanted=default_thread())
    note(f"In your last thread here: {shorten(_title(thread), 60)}")
    return thread.id


@with_owner
async def _send(client: Client, request: TurnUndo | TurnRedo) -> Reverted:
    request.thread_id = await find_thread(client, request.thread_id)
    return await client.call(request)


def _confirm_others() -> bool:
    if not can_ask():
        raise click.ClickException(
            "Nothing was changed. Add --yes to include the files that changed while its commands "
            "ran, or --edits-only to leave them."
        )
    question = "Include the files that changed while its commands ran? (Ctrl-C changes nothing)"
    return click.confirm(question, default=None, err=True)


def _list_files(result: Reverted, request: TurnUndo | TurnRedo) -> None:
    kept = " (left as they are)" if request.others == "keep" else ""
    groups = {
        "Edited by the turn": result.edited,
        f"Changed while its commands ran{kept}": result.others,
        "Also changed by someone else, or later (left as they are)": result.conflicts,
    }
    for title, paths in groups.items():
        if paths:
            say(f"{title}:")
        for path in paths:
            say(f"  {short_path(path, os.getcwd(), tilde=False)}")
    if request.files and not (any(groups.values()) or result.unrestored):
        say("No changed files are on record for this turn. Ignored folders are not covered.")
    for sentence in result.uncovered:
        say(f"Not covered: {sentence}", fg="yellow")
