"""`tandem blame`, which names the turn behind each line of a file."""

import os
import time
from typing import Any

import click

from tandem_cli.owner import call
from tandem_protocol.methods.blame import Author, Blame, blame_request
from tandem_protocol.text import shorten
from tandem_sdk.display import counted, one_line, sender_label
from tandem_sdk.terminal import say, say_json, say_styled, styled, warn

NOT_OURS = "not ours"
PROMPT_CHARS = 200


@click.command()
@click.argument("place", metavar="FILE[:LINE]", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def blame(place: str, as_json: bool) -> None:
    """Name the thread, turn, sender, model and prompt behind each line that Tandem wrote.

    LINE may be a range, as in app.py:10-20. Any other line is shown as not ours.
    """
    found = call(blame_request(place, os.getcwd()))
    warn(found.warnings)
    if as_json:
        say_json(_as_json(found))
    else:
        _show(found)


def _as_json(found: Blame) -> dict[str, Any]:
    """Gives each line its author's fields, so that a script needs no second look-up."""
    authors = dict(enumerate(each.model_dump(by_alias=False) for each in found.authors))
    nobody = dict.fromkeys(Author.model_fields)
    lines = [
        {"line": each.line, "text": each.text, "ours": each.author is not None}
        | (nobody if each.author is None else authors[each.author])
        for each in found.lines
    ]
    return {"path": found.path, "lines": lines, "warnings": found.warnings}


def _show(found: Blame) -> None:
    marks = [f"[{n}] {each.thread_id[:8]}" for n, each in enumerate(found.authors, 1)]
    width = max(map(len, [NOT_OURS, *marks]))
    digits = len(str(found.lines[-1].line)) if found.lines else 0
    rows = []
    for each in found.lines:
        mark = NOT_OURS if each.author is None else marks[each.author]
        style: dict[str, Any] = {"dim": True} if each.author is None else {"fg": "cyan"}
        margin = styled(f"{mark:<{width}} {each.line:>{digits}} │ ", **style)
        rows.append(f"{margin}{styled(each.text)}\n")
    say_styled("".join(rows), nl=False)
    for number, author in enumerate(found.authors, 1):
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(author.written_at))
        how = "by an edit" if author.via == "edit" else "while its command ran"
        prompt = one_line(author.prompt)
        say(f"\n[{number}] thread {author.thread_id}, turn {author.turn_id}", fg="cyan")
        sender = sender_label(author.sender)
        if author.parent_thread_id:
            sender = f"assigned by the model of thread {author.parent_thread_id[:8]} for {sender}"
        say(f"    {when}, {sender}, {author.model or 'no model'}, {how}")
        say(f"    > {prompt if len(found.lines) == 1 else shorten(prompt, PROMPT_CHARS)}")
    ours = sum(each.author is not None for each in found.lines)
    hint = " In the TUI, /blame FILE opens the turn." if ours else ""
    say(f"\nTandem wrote {ours:,} of {counted(len(found.lines), 'line')}.{hint}", dim=True)
