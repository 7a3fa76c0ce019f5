"""Commands that take text out of the TUI, to the clipboard or to a Markdown file."""

import asyncio
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tandem_protocol import items
from tandem_protocol.items import AgentMessage, CommandExecution, FileChange, UserMessage
from tandem_protocol.turns import Turn
from tandem_sdk import SdkError, Transcript
from tandem_sdk.display import fenced, one_line, sender_label, short_path, visible
from tandem_tui.dialogs import pick
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.text import phrases
from tandem_tui.text.diffs import VERBS, hunk_rows
from tandem_tui.text.lines import DIM
from tandem_tui.text.markdown import code_blocks
from tandem_tui.transcript.items import attachments
from tandem_tui.transcript.tools import OUTCOMES, printed, result_of
from tandem_tui.transcript.turns import undone
from tandem_tui.widgets.controls import Entry


def output_of(command: items.CommandExecution) -> str:
    return "\n".join(map(printed, (command.aggregated_output or "").rstrip().split("\n")))


def as_markdown(transcript: Transcript) -> str:
    thread = transcript.thread
    parts = [f"# {one_line(thread.name or 'Tandem thread')}", fenced(f"{thread.id}\n{thread.cwd}")]
    for turn in transcript.history:
        parts += _turn(turn, thread.cwd)
    return visible("\n\n".join(filter(None, parts))) + "\n"


def _quoted(text: str) -> str:
    return "\n".join(f"> {row}".rstrip() for row in text.strip().split("\n"))


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]])", r"\\\1", one_line(text))


def _turn(turn: Turn, cwd: str) -> Iterator[str]:
    granted = phrases.permissions(turn.authority) if turn.authority else ""
    facts = [_escaped(sender_label(turn.sender)), granted, undone(turn)]
    yield f"## {phrases.DOT.join(filter(None, facts))}"
    for item in turn.items:
        yield from _item(item, cwd)
    steps = ((step.status == "completed", _escaped(step.step)) for step in turn.plan or ())
    yield "\n".join(f"- [{'x' if done else ' '}] {step}" for done, step in steps)
    yield from (f"**Warning:** {_escaped(text)}" for text in turn.warnings)
    if turn.status in ("failed", "interrupted"):
        yield f"**{turn.status.title()}.** {_escaped(turn.error.message) if turn.error else ''}"


def _item(item: items.Item, cwd: str) -> Iterator[str]:
    match item:
        case items.UserMessage():
            yield _quoted("\n".join([item.text, *attachments(item)]))
        case items.AgentMessage():
            yield item.text
        case items.Reasoning() if item.text:
            yield _quoted(f"Reasoning: {item.text}")
        case items.CommandExecution():
            yield fenced(f"$ {item.command}\n{output_of(item)}".rstrip(), "console")
            yield "" if item.exit_code is None else f"Exit {item.exit_code}."
        case items.FileChange():
            for change in item.changes:
                yield f"{VERBS[change.kind.type]} {_escaped(short_path(change.path, cwd))}:"
                yield fenced("\n".join(hunk_rows(change)), "diff")
        case items.DynamicToolCall():
            yield fenced(f"{item.tool} {json.dumps(item.arguments, ensure_ascii=False)}")
            yield _quoted(result) if (result := result_of(item)) else ""
        case items.ContextCompaction() if item.summary:
            yield _quoted(f"Summary that replaced the context: {item.summary}")
    if isinstance(item, items.ToolItem) and (item.outcome in OUTCOMES or item.reason):
        word = OUTCOMES.get(item.outcome or "", item.status)
        yield f"**{word.capitalize()}.** {_escaped(item.reason or '')}"


COPYABLE = 200


def _pieces(transcript: Transcript) -> Iterator[tuple[str, str]]:
    """Yields each piece that can be copied with its kind, newest first."""
    for turn in reversed(transcript.history):
        for item in reversed(turn.items):
            match item:
                case AgentMessage():
                    yield "answer", item.text
                    yield from (("code", code) for code in code_blocks(item.text))
                case CommandExecution():
                    yield from (("command", item.command), ("output", output_of(item)))
                case FileChange():
                    yield from (("diff", "\n".join(hunk_rows(each))) for each in item.changes)
                case UserMessage():
                    yield "message", item.text


async def copy(session: Session, _: str) -> None:
    pieces = islice(_pieces(session.transcript), COPYABLE)
    entries = [Entry(text, text, tag=(f"{kind:<8}", DIM)) for kind, text in pieces if text]
    if not entries:
        session.ui.note("There is nothing to copy yet.")
    elif text := await pick(session, "Copy", entries):
        session.ui.copy(text)


async def copy_id(session: Session, _: str) -> None:
    thread_id = session.thread.id
    session.disposable = False  # Whoever asks for the id means to use it.
    session.ui.copy(thread_id)
    session.ui.note(f"This thread is {thread_id}")


async def export(session: Session, name: str) -> None:
    await session.load_older(everything=True)
    name = name or f"tandem-{session.thread.id}.md"
    path = Path(session.cwd, os.path.expanduser(name))  # noqa: ASYNC240
    shown = short_path(str(path), session.cwd)
    try:
        await asyncio.to_thread(_create, path, as_markdown(session.transcript))
    except OSError as error:
        raise SdkError(
            f"Cannot write {shown}: {error.strerror}. Give /export another path."
        ) from error
    session.ui.note(f"Exported to {shown}")


def _create(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


COMMANDS = [
    Command("/copy", "Copy an answer, code, a command, output or a diff", copy),
    Command("/id", "Show and copy this thread's id", copy_id),
    Command("/export [PATH]", "Write the whole thread to a Markdown file", export),
]
