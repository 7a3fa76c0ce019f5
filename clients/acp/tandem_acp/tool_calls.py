"""Shows commands, edits and other calls as ACP's tool calls."""

import re
from collections.abc import Iterator
from typing import Any

import orjson
from acp import schema as s

from tandem_protocol.items import (
    Change,
    CommandExecution,
    ContextCompaction,
    DynamicToolCall,
    FileChange,
)
from tandem_protocol.text import shorten
from tandem_sdk.display import one_line, verbatim, visible

Call = CommandExecution | FileChange | DynamicToolCall | ContextCompaction
Content = s.ContentToolCallContent | s.FileEditToolCallContent

TITLE_CHARS = 200
# An update replaces all of a call's content, so a running command shows only its end.
LIVE_OUTPUT_CHARS = 4000
COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
HUNK_HEAD = re.compile(r"^@@ -\d+(?:,\d+)? \+(\d+)(?:,\d+)? @@\n", re.MULTILINE)
NO_NEWLINE = "\n\\ No newline at end of file"


def code_block(words: str, language: str = "") -> s.ContentToolCallContent:
    block = s.TextContentBlock(type="text", text=verbatim(words, language))
    return s.ContentToolCallContent(type="content", content=block)


def short_title(words: str) -> str:
    return shorten(one_line(words), TITLE_CHARS)


def describe(item: Call, *, running: bool) -> dict[str, Any]:
    """Returns the fields that a tool call and its updates share."""
    fields = {"tool_call_id": item.id, "content": []} | _fields_of_kind(item, running)
    failed = not isinstance(item, ContextCompaction) and item.status != "completed"
    fields["status"] = "in_progress" if running else "failed" if failed else "completed"
    if not isinstance(item, ContextCompaction) and item.reason:
        fields["content"] = [*fields["content"], code_block(item.reason)]
    return fields


def _fields_of_kind(item: Call, running: bool) -> dict[str, Any]:
    match item:
        case CommandExecution():
            output = (item.aggregated_output or "")[-LIVE_OUTPUT_CHARS if running else 0 :]
            ending = f"\n[exit code {item.exit_code}]" if item.exit_code else ""
            shown = (COLOURS.sub("", output).rstrip() + ending).lstrip("\n")
            return {
                "kind": "execute",
                "title": short_title(item.command),
                "raw_input": {"command": item.command, "cwd": item.cwd},
                "content": [code_block(shown)] if shown else [],
            }
        case FileChange():
            names = ", ".join(each.path.rpartition("/")[2] for each in item.changes)
            return {
                "kind": "edit",
                "title": short_title(f"Edit {names}"),
                "content": [part for each in item.changes for part in _diffs(each)],
                "locations": [_location(each) for each in item.changes],
            }
        case DynamicToolCall():
            arguments = item.arguments if isinstance(item.arguments, dict) else {}
            subject = arguments.get("path") or arguments.get("task")
            summary = item.subagent and item.subagent.summary
            return {
                "kind": "read" if item.tool == "read_file" else "other",
                "title": short_title(
                    f"{item.tool} {subject or orjson.dumps(item.arguments).decode()}"
                ),
                "raw_input": item.arguments,
                "content": [code_block(summary)] if summary else [],
            }
        case ContextCompaction():
            return {"kind": "think", "title": "Compact the conversation"}


def _location(change: Change) -> s.ToolCallLocation:
    head = HUNK_HEAD.search(change.diff) if change.kind.type == "update" else None
    line = int(head[1]) if head else None
    return s.ToolCallLocation(path=change.kind.move_path or change.path, line=line)


def _diffs(change: Change) -> Iterator[Content]:
    """Yields a file's change as ACP's diffs.

    ACP wants a text before and after. An update gives one such pair for each hunk.
    """

    def diff(old: str | None, new: str) -> s.FileEditToolCallContent:
        old_text, new_text = old and visible(old), visible(new)
        return s.FileEditToolCallContent(
            type="diff", path=change.path, old_text=old_text, new_text=new_text
        )

    if change.kind.type == "add":
        yield diff(None, change.diff)
    elif change.kind.type == "delete":
        yield from (code_block(f"Delete {change.path}"), diff(change.diff, ""))
    else:
        if change.kind.move_path:
            yield code_block(f"Move {change.path} to {change.kind.move_path}")
        for hunk in HUNK_HEAD.split(change.diff)[2::2]:
            yield diff(_side(hunk, "-"), _side(hunk, "+"))


def _side(hunk: str, mark: str) -> str:
    rows = re.findall(rf"^[ \{mark}](.*)({re.escape(NO_NEWLINE)})?$", hunk, re.MULTILINE)
    return "".join(row if unended else f"{row}\n" for row, unended in rows)
