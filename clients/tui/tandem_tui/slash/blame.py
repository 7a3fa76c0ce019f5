"""The command that lists a file's lines with the turns that wrote them, and opens one of those."""

from tandem_protocol.methods.blame import Author, Blame, BlamedLine, blame_request
from tandem_protocol.text import shorten
from tandem_sdk import SdkError
from tandem_sdk.display import counted, one_line, short_path
from tandem_tui.dialogs import pick
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.slash.threads import open_thread
from tandem_tui.text.lines import ACCENT, DIM, WARN, Line
from tandem_tui.text.phrases import DOT, ago
from tandem_tui.widgets.controls import Entry

TEXT_CHARS = 44
PROMPT_CHARS = 60


async def blame(session: Session, place: str) -> None:
    if not place:
        raise SdkError("Name a file, as in: /blame src/app.py or /blame src/app.py:12")
    request = blame_request(place.removeprefix("@").strip("\"'"), session.cwd)
    found = await session.client.call(request)
    name = short_path(found.path, session.cwd)
    if not found.authors:
        what = name if request.line is None else f"that part of {name}"
        return session.ui.note(" ".join([f"No line of {what} is ours.", *found.warnings]))
    line = found.lines[0] if len(found.lines) == 1 else await _pick_line(session, name, found)
    if line and line.author is not None:
        await _open(session, found.authors[line.author], f"{name}:{line.line}")
    elif line:
        session.ui.note(f"{name}:{line.line} is not ours, so there is no turn to open.")


async def _pick_line(session: Session, name: str, found: Blame) -> BlamedLine | None:
    details = [
        DOT.join([shorten(one_line(each.prompt), PROMPT_CHARS), *_facts(session, each)])
        for each in found.authors
    ]
    digits = len(str(found.lines[-1].line))
    entries = [
        Entry(
            each,
            shorten(one_line(each.text), TEXT_CHARS),
            "not ours" if each.author is None else details[each.author],
            (f"{each.line:>{digits}} ", DIM if each.author is None else ACCENT),
        )
        for each in found.lines
    ]
    ours = [each for each in found.lines if each.author is not None]
    title = f"{name}: Tandem wrote {len(ours):,} of {counted(len(entries), 'line')}"
    intro = [Line(("Enter opens a line's turn.", DIM)), *(Line((w, WARN)) for w in found.warnings)]
    return await pick(session, title, entries, intro, ours[0])


def _facts(session: Session, author: Author) -> list[str]:
    model = [one_line(author.model)] if author.model else []
    parent = author.parent_thread_id
    sender = f"subagent of {parent[:8]}" if parent else session.name(author.sender)
    return [sender, *model, ago(author.written_at)]


async def _open(session: Session, author: Author, place: str) -> None:
    if (previous := session.thread.id) != author.thread_id:
        # Only a thread that has turns is still there once it is left.
        back = f" /resume {previous[:8]} goes back." if session.transcript.turns else ""
        await open_thread(session, author.thread_id)
        session.ui.note(f"This thread wrote {place}.{back}")
    if author.turn_id not in session.transcript.turns:
        await session.load_older(everything=True)
    session.ui.show_turn(author.turn_id)
    session.ui.flash(DOT.join([f"This turn wrote {place}", *_facts(session, author)]))


COMMANDS = [Command("/blame FILE[:LINE]", "Open the turn that wrote a line", blame)]
