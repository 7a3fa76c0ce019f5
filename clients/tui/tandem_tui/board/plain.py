"""Formats a row's facts, and prints the board as plain text. It needs no Textual."""

from collections.abc import Mapping
from pathlib import PurePath

from tandem_protocol.board import STATE_NAMES, BoardRow
from tandem_sdk import Client
from tandem_sdk.board import watch_board
from tandem_sdk.display import counted, one_line
from tandem_sdk.terminal import note, say, say_json
from tandem_tui.text.phrases import amount, dollars, dotted

CLIENT_NAME = "tandem-board"


def title_of(row: BoardRow) -> str:
    return one_line(row.title) or "(no message)"


def place_of(row: BoardRow) -> str:
    return one_line(" ".join(filter(None, [PurePath(row.project).name, row.branch])))


def last_line_of(row: BoardRow) -> str:
    return one_line(dotted(*row.remarks, row.last_line))


def changes_of(row: BoardRow) -> str:
    if row.added or row.removed:
        return f"+{amount(row.added)} -{amount(row.removed)}"
    return counted(row.changed_files, "file") if row.changed_files else ""


def cost_of(row: BoardRow) -> str:
    """Returns the price, or the number of tokens if no price is known."""
    if row.cost_usd:
        return dollars(row.cost_usd)
    return f"{amount(row.tokens)} tok" if row.tokens else ""


async def print_board(env: Mapping[str, str], as_json: bool, watch: bool) -> None:
    """Prints a line for each row, and with `watch` another for each change."""
    # A human's watch would count as an open board, and hold back the notify command.
    async with Client(CLIENT_NAME, role="script", env=env) as client:
        if client.notice:
            note(client.notice, fg="yellow")
        async for changes in watch_board(client):
            for thread_id, row in changes.items():
                if as_json:
                    say_json(row.model_dump() if row else {"threadId": thread_id, "state": None})
                elif row:
                    facts = title_of(row), place_of(row), changes_of(row), cost_of(row)
                    say("\t".join([thread_id, STATE_NAMES[row.state], *facts, last_line_of(row)]))
                else:
                    say(f"{thread_id}\tGone")
            if not watch:
                return
