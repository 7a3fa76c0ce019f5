"""`tandem undo` takes back a turn, or redoes it."""

import os
from pathlib import Path

import click

from tandem_cli.owner import with_owner
from tandem_cli.threads import title_of
from tandem_protocol.methods.threads import ThreadItemsList, ThreadRead
from tandem_protocol.methods.turns import Reverted, TurnRedo, TurnUndo
from tandem_protocol.text import shorten
from tandem_sdk import Client
from tandem_sdk.display import one_line, short_path
from tandem_sdk.flags import complete_thread
from tandem_sdk.lookup import find_thread, last_thread
from tandem_sdk.terminal import can_ask, note, say


@click.command()
@click.argument("thread", required=False, shell_complete=complete_thread)
@click.option("--turn", metavar="ID", help="By default the newest that it applies to.")
@click.option("--redo", is_flag=True, help="Put back a turn that was undone.")
@click.option("--files-only", is_flag=True, help="Leave the conversation as it is.")
@click.option("--conversation-only", is_flag=True, help="Leave the files as they are.")
@click.option("-y", "--yes", is_flag=True, help="Include the files that commands changed.")
@click.option("--edits-only", is_flag=True, help="Leave the files that commands changed.")
@click.option(
    "--keep",
    multiple=True,
    type=click.Path(readable=False),
    help="Leave this one of those files. May be repeated.",
)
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
    keep: tuple[str, ...],
    skip_conflicts: bool,
    dry_run: bool,
) -> None:
    """Take back a turn of THREAD: its changes to files, and its part of the conversation.

    Files that changed while its commands ran are listed and asked about. Files that someone else
    has changed since are never overwritten. Exits 1 if a file could not be restored.

    THREAD is by default your last thread in this folder. If a script has run here since, as
    `tandem exec` does, you must say which you mean.
    """
    if files_only and conversation_only:
        raise click.UsageError("Give --files-only or --conversation-only, not both.")
    request = (TurnRedo if redo else TurnUndo)(
        thread_id=_announced_default(check=turn is None) if thread is None else thread,
        turn_id=turn,
        files=not conversation_only,
        conversation=not files_only,
        others="keep" if edits_only else "revert" if yes else "ask",
        # A link is kept as itself, so only its folder is resolved.
        keep=[str(path.parent.resolve() / path.name) for path in map(Path, keep)],
        skip_conflicts=skip_conflicts,
        dry_run=dry_run,
    )
    result = _send(request=request)
    _list_files(result, request)
    if dry_run:
        say(f"Nothing was changed. This is for turn {result.turn_id}.")
        return
    if not result.applied and _ask(request, result):
        request.turn_id = result.turn_id
        result = _send(request=request)
    if not result.applied:
        raise click.ClickException(
            "Nothing was changed, since someone else or a later turn has changed files too. "
            "Add --skip-conflicts to leave those as they are and go on with the rest."
        )
    if result.unrestored:
        paths = "".join(f"\n  {_shown(path)}" for path in result.unrestored)
        raise click.ClickException(
            f"Turn {result.turn_id} was {'redone' if redo else 'undone'} only in part. "
            f"Could not restore:{paths}"
        )
    half = "files" if files_only else "conversation" if conversation_only else ""
    prompt = _prompt_of(thread_id=request.thread_id, turn_id=result.turn_id)
    done = f"{'Redid' if redo else 'Undid'} turn {result.turn_id}{half and f' (its {half} only)'}"
    left = result.conflicts or request.keep or (request.others == "keep" and result.others)
    done += ", except as listed above" if left or result.uncovered else ""
    say(f"{done}: {prompt}" if prompt else f"{done}.")
    if not redo:
        say(f"To put it back: tandem undo {request.thread_id} --redo --turn {result.turn_id}")


@with_owner
async def _announced_default(client: Client, check: bool) -> str:
    """Returns the person's last thread. With `check`, it refuses if a script's is newer."""
    folder = os.getcwd()
    own = await last_thread(client, folder)
    newest = await last_thread(client, folder, scripts=True) if check else own
    titles = {
        each: shorten(title_of((await client.call(ThreadRead(thread_id=each))).thread), 60)
        for each in dict.fromkeys((newest, own))
    }
    if newest != own:
        rows = "".join(f"\n  tandem undo {each}   # {title}" for each, title in titles.items())
        raise click.ClickException(
            "Nothing was changed, since a script or `tandem exec` has run here after your last "
            f"thread. Say which you mean, that run or your thread:{rows}"
        )
    note(f"In your last thread here: {titles[own]}")
    return own


@with_owner
async def _prompt_of(client: Client, thread_id: str, turn_id: str) -> str:
    first = ThreadItemsList(thread_id=thread_id, turn_id=turn_id, limit=1, sort_direction="asc")
    items = (each.item for each in (await client.call(first)).data)
    return shorten(one_line(next((i.text for i in items if i.type == "userMessage"), "")), 60)


@with_owner
async def _send(client: Client, request: TurnUndo | TurnRedo) -> Reverted:
    request.thread_id = await find_thread(client, request.thread_id)
    return await client.call(request)


def _ask(request: TurnUndo | TurnRedo, result: Reverted) -> bool:
    """Puts the person's choices into a request that stopped. Returns False if they give up."""
    if result.conflicts and not request.skip_conflicts:
        question = "Leave the files that have changed since, and go on with the rest?"
        if not (can_ask() and click.confirm(question, err=True)):
            return False
        request.skip_conflicts = True
    if request.others != "ask":
        return True
    request.others = "revert"
    if not (paths := _open_to_choice(request, result)):
        request.others = "keep"  # Nobody has seen any file that joins them meanwhile.
        return True
    if not can_ask():
        raise click.ClickException(
            "Nothing was changed. Add --yes to include the files that changed while its commands "
            "ran, with --keep FILE for any to leave, or --edits-only to leave them all."
        )
    answer = click.prompt(
        "Include the files that changed while its commands ran? (c chooses file by file, and "
        "Ctrl-C changes nothing) [y/n/c]",
        type=click.Choice(["y", "n", "c", "yes", "no"], case_sensitive=False),
        show_choices=False,
        err=True,
    )[0]
    if answer == "n":
        request.others = "keep"
    elif answer == "c":
        for path in paths:
            if not click.confirm(f"Include {_shown(path)}?", default=None, err=True):
                request.keep.append(path)
    return True


def _open_to_choice(request: TurnUndo | TurnRedo, result: Reverted) -> list[str]:
    settled = {*result.conflicts, *request.keep}
    return [path for path in result.others if path not in settled]


def _shown(path: str) -> str:
    return short_path(path, os.getcwd(), tilde=False)


def _list_files(result: Reverted, request: TurnUndo | TurnRedo) -> None:
    kept = " (left as they are)" if request.others == "keep" else ""
    groups = {
        "Edited by the turn": result.edited,
        f"Changed while its commands ran{kept}": _open_to_choice(request, result),
        "Kept": request.keep,
        "Also changed by someone else, or later (left as they are)": result.conflicts,
    }
    for title, paths in groups.items():
        if paths:
            say(f"{title}:")
        for path in paths:
            say(f"  {_shown(path)}")
    if request.files and not (any(groups.values()) or result.unrestored):
        say("No changed files are on record for this turn. Ignored folders are not covered.")
    for sentence in result.uncovered:
        say(f"Not covered: {sentence}", fg="yellow")
