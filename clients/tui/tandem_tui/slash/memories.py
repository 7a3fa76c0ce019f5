"""The command that lists, adds, edits and deletes memories."""

from typing import Literal

from tandem_protocol.methods.memories import (
    MemoryDelete,
    MemoryInfo,
    MemoryList,
    MemoryWrite,
    Scope,
)
from tandem_sdk import RpcError
from tandem_sdk.display import one_line, short_path
from tandem_tui.dialogs import Pager, edit_in_terminal, enter_text, pick
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.text.lines import BLANK, DIM, WARN, fact_lines, split
from tandem_tui.text.phrases import ago
from tandem_tui.widgets.controls import Entry

MAX_LINE_CHARS = 1000
SCOPES: list[Entry[Scope]] = [Entry("project", "This project"), Entry("user", "Every project")]


async def memories(session: Session, _: str) -> None:
    found = await session.client.call(MemoryList(cwd=session.cwd))
    entries: list[Entry[MemoryInfo | Literal["new"]]] = [
        Entry(each, each.text, tag=(f"{each.scope}  ", DIM)) for each in found.data
    ]
    entries.append(Entry("new", "Add one…"))
    intro = [line for text in found.warnings[:3] for line in split(text, gutter=[("! ", WARN)])]
    chosen = await pick(session, "Memories", entries, intro)
    if isinstance(chosen, MemoryInfo):
        await _show(session, chosen)
    elif chosen and (scope := await pick(session, "Remember it for", SCOPES)):
        await _write(session, "", scope)


async def _show(session: Session, memory: MemoryInfo) -> None:
    facts = {
        "File": short_path(memory.path),
        "Thread": memory.thread_id,
        "Saved": ago(memory.created_at) if memory.created_at else None,
    }
    lines = [*fact_lines(facts), BLANK, *split(memory.text)]
    key = await Pager(f"A {memory.scope} memory", lines, {"e": "edit", "d": "delete"}).ask(session)
    if key == "e":
        await _write(session, memory.text, memory.scope, memory.id)
    elif key:
        await session.client.call(MemoryDelete(id=memory.id, cwd=session.cwd))
        session.ui.note(f"Deleted the memory: {memory.text}")


async def _write(session: Session, old: str, scope: Scope, memory_id: str | None = None) -> None:
    if one_line(old) == old and len(old) < MAX_LINE_CHARS:
        text = await enter_text(session, "The memory", max_length=MAX_LINE_CHARS, value=old)
    else:
        text = edit_in_terminal(session, old)
    if not text or text == old:
        return
    request = MemoryWrite(text=text, scope=scope, id=memory_id, cwd=session.cwd)
    request.thread_id = None if memory_id else session.thread.id
    try:
        session.ui.note(f"Remembered: {(await session.client.call(request)).memory.text}")
    except RpcError as error:
        session.ui.note(f"Not saved: {error}\nYou wrote: {text}", "error")
        return
    for warning in (await session.client.call(MemoryList(cwd=session.cwd))).warnings:
        session.ui.note(warning, "warning")


COMMANDS = [Command("/memories", "List, add, edit and delete memories", memories)]
