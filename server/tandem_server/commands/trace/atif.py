"""Writes a trace in Harbor's Agent Trajectory Interchange Format, which leaderboards ask for."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from tandem_protocol.version import VERSION
from tandem_server.agent.tool import BadArguments, parse_arguments
from tandem_server.commands.trace.schema import Call, Note, Step, Trace, TurnTrace

Json = dict[str, Any]


def trajectory(trace: Trace) -> Json:
    """Returns the trace in the ATIF format.

    Each request is an agent's step. What Tandem told the model is a system step.
    """
    first = next(trace.steps(), None)
    agent: Json = {"name": "tandem", "version": VERSION}
    steps: list[Json] = []
    if first and (prompt := trace.prompts.get(first.seen.prompt)):
        tools = [{"type": "function", "function": tool.model_dump()} for tool in prompt.tools]
        agent |= {"model_name": first.seen.settings.model, "tool_definitions": tools}
        steps.append({"source": "system", "message": prompt.instructions})
    steps += (step for turn in trace.turns for step in _turn(turn))
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": trace.thread_id,
        "agent": agent,
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": {
            "total_prompt_tokens": trace.usage.input,
            "total_completion_tokens": trace.usage.output,
            "total_cached_tokens": trace.usage.cached,
            "total_cost_usd": trace.cost_usd,
            "total_steps": len(steps),
        },
    }


def _turn(turn: TurnTrace) -> Iterator[Json]:
    yield from map(_note, turn.preceded_by)
    about = {"turn_id": turn.id, "sender": turn.sender, "status": turn.status, "error": turn.error}
    yield {"source": "user", "timestamp": _time(turn.at), "message": turn.message, "extra": about}
    if turn.calls:  # A person's own command, or a proposal that they accepted.
        yield {"source": "agent", "message": "", "llm_call_count": 0, **_calls(turn.calls)}
    for step in turn.steps:
        yield from map(_note, step.notes)
        yield _step(step)
    yield from map(_note, turn.notes)


def _note(note: Note) -> Json:
    source = "user" if note.kind == "steered" else "system"
    return {"source": source, "message": note.text or note.title, "extra": {"kind": note.kind}}


def _step(step: Step) -> Json:
    written: Json = {
        "source": "agent",
        "timestamp": _time(step.at),
        "model_name": step.seen.settings.model,
        "message": step.text,
        "reasoning_content": step.reasoning or None,
        "llm_call_count": 1,
        "extra": {"purpose": step.purpose},
    }
    if step.usage:
        written["metrics"] = {
            "prompt_tokens": step.usage.input,
            "completion_tokens": step.usage.output,
            "cached_tokens": step.usage.cached,
            "cost_usd": step.cost_usd,
        }
    return written | _calls(step.calls) if step.calls else written


def _calls(calls: list[Call]) -> Json:
    return {
        "tool_calls": [
            {"tool_call_id": call.id, "function_name": call.tool, "arguments": _arguments(call)}
            for call in calls
        ],
        "observation": {"results": [_result(call) for call in calls]},
    }


def _result(call: Call) -> Json:
    about = {"outcome": call.outcome, "subagent_thread_id": call.subagent_thread_id}
    return {"source_call_id": call.id, "content": call.result, "extra": about}


def _arguments(call: Call) -> Json:
    try:
        return parse_arguments(call.arguments)
    except BadArguments:
        return {"raw": call.arguments}


def _time(at_ms: int) -> str:
    return datetime.fromtimestamp(at_ms / 1000, UTC).isoformat()
