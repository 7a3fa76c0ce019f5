"""The command that goes back to an earlier prompt, and puts it in the composer again."""

from typing import Any

from tandem_protocol.methods.turns import Reverted
from tandem_protocol.text import shorten
from tandem_protocol.turns import Turn
from tandem_sdk import SdkError
from tandem_sdk.display import counted
from tandem_sdk.rewind import rewind, undoable
from tandem_tui.dialogs import pick
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.text.lines import DIM, WARN, Line
from tandem_tui.text.phrases import ago, file_names, turn_preview, typed_text
from tandem_tui.widgets.controls import Entry

PROMPT_CHARS = 50


async def go_back(session: Session, _: str) -> None:
    if session.transcript.running or session.my_queue:
        raise SdkError(f"A turn is running. {session.keys.label('interrupt')} stops it first.")
    await session.load_older(everything=True)
    prompts = [
        Entry(turn, turn_preview(turn), ago(turn.started_at or 0))
        for turn in reversed(session.transcript.history)
        if turn.traits.is_prompt and session.is_mine(turn.sender) and undoable(turn, files=False)
    ]
    if not prompts:
        raise SdkError("There is no prompt of yours to go back to.")
    if not (turn := await pick(session, "Go back to just before…", prompts)):
        return
    preview = await rewind(session.thread, turn.id, dry_run=True, others="revert")
    if (options := await _choose_extent(session, turn, preview)) is None:
        return
    result = await rewind(session.thread, turn.id, skip_conflicts=True, **options)
    if options.get("conversation", True):
        session.ui.give_back(typed_text(turn))
    _report(session, turn, options, result)


def _quoted(turn: Turn) -> str:
    return f"“{shorten(turn_preview(turn), PROMPT_CHARS)}”"


async def _choose_extent(session: Session, turn: Turn, preview: Reverted) -> dict[str, Any] | None:
    """Shows the files that would change, and returns the options that the person picks."""
    groups = {
        "Edited": preview.edited,
        "Changed while commands ran": preview.others,
        "Changed since, so left as they are": preview.conflicts,
        "Cannot be restored": preview.unrestored,
    }
    intro = [
        Line((f"{title}: ", DIM), file_names(paths, session.cwd))
        for title, paths in groups.items()
        if paths
    ]
    if not intro:
        return {"others": "keep"}
    intro += (Line((sentence, WARN)) for sentence in preview.uncovered)
    entries: list[Entry[dict[str, Any]]] = [Entry({"others": "revert"}, "Files and conversation")]
    if preview.others:
        entries.append(Entry({"others": "keep"}, "The same, but keep what commands changed"))
    entries.append(Entry({"files": False}, "Only the conversation"))
    entries.append(Entry({"conversation": False, "others": "revert"}, "Only the files"))
    return await pick(session, f"Take back to before {_quoted(turn)}", entries, intro)


def _report(session: Session, turn: Turn, options: dict[str, Any], result: Reverted) -> None:
    changed = result.edited + (result.others if options.get("others") == "revert" else [])
    restored = [path for path in dict.fromkeys(changed) if path not in result.conflicts]
    missed = result.conflicts + result.unrestored
    rows = [f"Went back to before {_quoted(turn)}{', in part' if missed else ''}."]
    if restored:
        names = file_names(restored, session.cwd)
        rows.append(f"Restored {counted(len(restored), 'file')}: {names}.")
    if missed:
        rows.append(f"Not restored: {file_names(missed, session.cwd)}.")
    rows.append("/redo brings the turns back, one at a time.")
    session.ui.note("\n".join(rows), "warning" if missed else "info")


COMMANDS = [Command("/rewind", "Take files and conversation back to an earlier prompt", go_back)]
