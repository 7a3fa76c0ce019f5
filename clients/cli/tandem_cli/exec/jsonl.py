"""Prints a turn's events in the format of `codex exec --json`."""

from typing import Any

from pydantic.alias_generators import to_snake

from tandem_cli.exec.progress import Countdown, show_warning
from tandem_protocol import events as ev
from tandem_protocol import items
from tandem_protocol.turns import Tokens, Turn
from tandem_sdk import Event, Transcript
from tandem_sdk.display import failure_message
from tandem_sdk.terminal import say_json

Json = dict[str, Any]
# Items have other ids in this format.
UNLISTED = {"checks": {"__all__": {"item_id"}}}


def _emit(kind: str, /, **fields: object) -> None:
    say_json({"type": kind, **fields})


class JsonLines:
    """Prints one JSON object a line on stdout, for a program to read."""

    def __init__(self, transcript: Transcript, **about: object) -> None:
        self._ids: dict[str, str] = {}
        self._plan: Json | None = None
        self._countdown = Countdown()
        _emit("thread.started", thread_id=transcript.thread.id, **about)

    def show(self, event: Event) -> None:
        self._countdown.show(event)
        show_warning(event)
        match event:
            case ev.TurnStarted(turn=Turn(authority=authority)):
                _emit(
                    "turn.started",
                    sandbox=authority and authority.sandbox,
                    approval_policy=authority and authority.approval_policy,
                )
            case ev.ItemStarted() if isinstance(event.item, items.ToolItem):
                self._emit_item("item.started", event.item.id, _fields(event.item))
            case ev.ItemCompleted(discarded=False):
                self._emit_item("item.completed", event.item.id, _fields(event.item))
            case ev.PlanUpdated():
                kind = "item.updated" if self._plan else "item.started"
                steps = [{"text": s.step, "completed": s.status == "completed"} for s in event.plan]
                self._plan = {"type": "todo_list", "items": steps}
                self._emit_item(kind, event.turn_id, self._plan)
            case ev.ApprovalWaiting():
                _emit("approval.requested", item_id=self._id(event.item_id), reason=event.reason)
            case ev.ApprovalResolved():
                _emit(
                    "approval.resolved",
                    item_id=self._id(event.item_id),
                    decision=to_snake(event.decision),
                    by=event.by and event.by.name,
                    note=event.note,
                )
            case ev.TurnCompleted(turn=turn):
                self._emit_item("item.completed", turn.id, self._plan)
                self._plan = None
                _emit_end(turn)

    def _id(self, item_id: str) -> str:
        return self._ids.setdefault(item_id, f"item_{len(self._ids)}")

    def _emit_item(self, kind: str, item_id: str, fields: Json | None) -> None:
        if fields:
            _emit(kind, item={"id": self._id(item_id), **fields})


def _emit_end(turn: Turn) -> None:
    tokens = turn.usage or Tokens()
    usage = tokens.model_dump(by_alias=False, exclude_none=True, exclude={"total_tokens"})
    changes = [each.model_dump(by_alias=False) for each in turn.changes]
    edited: Json = {"changed_files": turn.changed_files, "changes": changes} if changes else {}
    if turn.evidence:
        edited["evidence"] = turn.evidence.model_dump(by_alias=False, exclude=UNLISTED)
    # Codex's SDK takes a run that ends without `turn.failed` for a success.
    if turn.status == "failed" or (turn.error and turn.error.spent == "cost"):
        message = failure_message(turn)
        _emit("error", message=message)
        spent = {"usage": usage} if turn.usage else {}
        _emit("turn.failed", error={"message": message}, **spent, **edited)
    else:
        _emit(f"turn.{turn.status}", usage=usage, **edited)


def _fields(item: items.Item) -> Json | None:
    match item:
        case items.AgentMessage() | items.Reasoning() if item.text:
            return {"type": to_snake(item.type), "text": item.text}
        case items.CommandExecution():
            return {
                "type": "command_execution",
                "command": item.command,
                "aggregated_output": item.aggregated_output or "",
                "exit_code": item.exit_code,
                **_status(item),
            }
        case items.FileChange():
            changes = [{"path": change.path, "kind": change.kind.type} for change in item.changes]
            return {"type": "file_change", "changes": changes, **_status(item)}
        case items.DynamicToolCall() if item.tool.startswith(items.MCP_PREFIX):
            server, _, tool = item.tool.removeprefix(items.MCP_PREFIX).partition("__")
            call = {"server": server, "tool": tool, "arguments": item.arguments}
            if item.content_items:
                content = [{"type": "text", "text": each.text} for each in item.content_items]
                call["result"] = {"content": content, "structured_content": None}
            return {"type": "mcp_tool_call", **call, **_status(item)}
        case items.DynamicToolCall(tool="spawn_agent"):
            about = item.subagent.model_dump(by_alias=False) if item.subagent else {}
            return {"type": "subagent", "arguments": item.arguments, **about, **_status(item)}
        case _:
            return None


def _status(item: items.ToolItem) -> Json:
    return {"status": to_snake(item.status)} | ({"reason": item.reason} if item.reason else {})
