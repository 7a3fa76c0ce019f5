"""Writes what a compaction leaves the model: its summary, and facts from the ledger."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from tandem_protocol.items import FileChange
from tandem_protocol.threads import BackgroundProcess
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import (
    Exchange,
    Reasoning,
    ToolCall,
)
from tandem_server.core.text import clip
from tandem_server.ledger.turn_state import TurnState
from tandem_server.ledger.turn_table import Flags

WITH_SUMMARY = (
    "The earlier conversation was replaced by this summary, written by the model. "
    "The recall tool finds what it leaves out."
)
WITHOUT_SUMMARY = (
    "The earlier conversation was removed to make room, and no summary of it could be had. "
    "Use the recall tool for what you need of it."
)
MAX_LAST_STEPS = 8
MAX_FILES = 50
MAX_MESSAGES = 100
MAX_MESSAGE_CHARS = 4000


def handover(
    turn: Turn,
    summary: str | None,
    room_tokens: int,
    focus: str | None,
    keeps_request: bool,
    running: Sequence[BackgroundProcess],
) -> str:
    """Returns the summary, followed by facts from the ledger so that no summary can lose them."""
    history = turn.ledger.state.history

    def newest(wanted: Callable[[Flags], bool] = lambda _: True) -> Iterator[TurnState]:
        if turn.state.is_task:
            return iter([turn.state])
        return history.newest(lambda each: each.remembered and not each.is_task and wanted(each))

    plan = next((each.view.plan for each in newest(lambda each: each.has_plan)), None) or []
    sections = {
        "Earlier messages from the person, already dealt with unless marked": _messages(
            newest(), room_tokens // 3, keeps_request
        ),
        "The person asked to focus on": [focus] if focus else [],
        "Your last steps": [] if summary else _last_steps(newest()),
        "Plan": [f"[{step.status}] {step.step}" for step in plan],
        "Files changed, the latest last": _files(newest(lambda each: each.has_files)),
        "Commands still running": [
            f"session_id {each.process_id}: {clip(each.command, 200)}" for each in running
        ],
    }
    lines = [WITH_SUMMARY, summary] if summary else [WITHOUT_SUMMARY]
    for title, entries in sections.items():
        if entries:
            lines.append("\n- ".join([f"{title}:", *entries]))
    return "\n\n".join(lines)


def _last_steps(newest: Iterator[TurnState]) -> list[str]:
    steps = (
        f"{part.name} {part.arguments}" if isinstance(part, ToolCall) else part.text
        for turn in newest
        for entry in reversed(turn.archive)
        if isinstance(entry, Exchange)
        for part in reversed(entry.parts)
        if not isinstance(part, Reasoning)
    )
    return [clip(step, 160) for step in islice(steps, MAX_LAST_STEPS)][::-1]


def _messages(newest: Iterator[TurnState], room_chars: int, keeps_request: bool) -> list[str]:
    """Returns the newest messages that fit, less the last turn's if those stay in the history."""
    earlier = islice((turn for turn in newest if turn.sender_messages), int(keeps_request), None)
    kept, chars = [], room_chars
    messages = ((turn, each) for turn in earlier for each in reversed(turn.sender_messages))
    for turn, message in islice(messages, MAX_MESSAGES):
        text = clip(message.text, min(MAX_MESSAGE_CHARS, room_chars // 2))
        if (chars := chars - len(text)) < 0:
            break
        status = turn.view.status
        kept.append(text if status == "completed" else f"[{status}] {text}")
    return kept[::-1]


def _files(newest: Iterator[TurnState]) -> list[str]:
    files: dict[str, str] = {}
    for turn in newest:
        if turn.undone and turn.undone.files:
            continue
        for item in reversed(turn.view.items):
            if isinstance(item, FileChange) and item.status == "completed":
                for change in reversed(item.changes):
                    moved = change.kind.move_path
                    files.setdefault(
                        change.path, f"moved to {moved}" if moved else change.kind.type
                    )
        for changed in reversed(turn.view.changes):  # An ended turn has its commands' too.
            files.setdefault(changed.path, changed.kind)
        if len(files) >= MAX_FILES:
            break
    return [f"{path} ({what})" for path, what in files.items()][:MAX_FILES][::-1]
