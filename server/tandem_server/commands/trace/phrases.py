"""Words the facts of a trace, for both the terminal and the page."""

import json
from collections.abc import Mapping
from datetime import datetime

from tandem_protocol.items import AgentMessage, ReviewMode
from tandem_protocol.text import shorten
from tandem_sdk.display import counted, one_line, sender_label
from tandem_server.commands.trace.schema import Call, Gate, Note, Problem, Step, Trace, TurnTrace
from tandem_server.core.conversation import Usage
from tandem_server.ledger import records as r

TITLE_CHARS = 160
OUTCOMES = {None: "under way", "failedToStart": "failed to start", "lost": "cut off by a crash"}

# These records show in a turn's or a call's own fields, or change nothing that a step depends on.
SILENT = (
    r.ThreadCreated,
    r.Named,
    r.Archived,
    r.Leased,
    r.PromptSet,
    r.CheckFilesSeen,
    r.TurnQueued,
    r.TurnEdited,
    r.WindowChanged,
    r.EditsStaged,
    r.FilesChanged,
    r.FilesSeen,
    r.PlanUpdated,
    r.Withheld,
)


def short_line(text: str, chars: int = TITLE_CHARS) -> str:
    """Returns the start of `text` as one line that is safe to show."""
    return shorten(one_line(text[: chars * 4]), chars)


def seconds(ms: int) -> str:
    return f"{ms} ms" if ms < 1000 else f"{ms / 1000:,.1f} s"


def spent(usage: Usage, cost_usd: float | None) -> str:
    cost = "" if cost_usd is None else f", ${cost_usd:.4f}"
    return f"{usage.input:,} tokens in ({usage.cached:,} cached), {usage.output:,} out{cost}"


def totals(trace: Trace) -> str:
    steps = counted(sum(1 for _ in trace.steps()), "step")
    return f"{counted(len(trace.turns), 'turn')}, {steps}, {spent(trace.usage, trace.cost_usd)}"


def turn_facts(turn: TurnTrace) -> str:
    when = datetime.fromtimestamp(min(max(turn.at // 1000, 0), 1 << 35))
    facts = [f"{turn.kind} from {turn.sender}", f"{when:%Y-%m-%d %H:%M:%S}"]
    if turn.task_id:
        facts.insert(1, f"task {short_line(turn.task_id, 200)}")
    if authority := turn.authority:
        network = " with network" * authority.network
        facts += f"sandbox {authority.sandbox}{network}", f"approval {authority.approval}"
    return ", ".join(facts)


def turn_ending(turn: TurnTrace) -> str:
    if turn.duration_ms is None:
        return "not ended"
    return (
        f"{turn.status} after {seconds(turn.duration_ms)}{f': {turn.error}' if turn.error else ''}"
    )


def step_facts(step: Step) -> str:
    purpose = "a summary, " * (step.purpose == "summary")
    if step.usage is None:
        return f"{purpose}no reply"
    return f"{purpose}{spent(step.usage, step.cost_usd)}, {seconds(step.model_ms or 0)}"


def saw(step: Step, trace: Trace) -> str:
    seen, choice = step.seen, step.seen.settings
    tools = trace.prompts[seen.prompt].tools if seen.prompt in trace.prompts else []
    effort = f", effort {choice.effort}" if choice.effort else ""
    dropped = f", {seen.dropped:,} dropped" * bool(seen.dropped)
    return (
        f"{counted(seen.messages, 'message')} ({seen.messages - seen.unchanged:,} new{dropped}), "
        f"{counted(len(tools), 'tool')}, {seen.size_bytes:,} bytes, to {choice.model} at "
        f"{choice.provider} ({choice.wire_api}{effort}); "
        f"{'hash verified' if seen.verified else 'HASH MISMATCH'}"
    )


def gate_verdict(gate: Gate) -> str:
    by = f" by {gate.by}" if gate.by else ""
    return f"{gate.verdict}{by}{f' ({gate.reason})' if gate.reason else ''}"


def is_proposed(call: Call) -> bool:
    return any(gate.verdict == "proposed" for gate in call.gates)


def effect(call: Call) -> str:
    """Says how the call ended, and what became of its process."""
    if is_proposed(call):
        return "proposed, for a person to review"
    facts = [OUTCOMES.get(call.outcome, str(call.outcome))]
    if (process := call.process) and call.outcome in ("ran", "interrupted") and call.gates[0].by:
        if process.session_id:
            facts.append(f"lived on as session {process.session_id}")
        if process.exit_code is not None:
            facts.append(f"exit {process.exit_code} after {seconds(process.duration_ms or 0)}")
        else:
            facts.append("ended with the daemon" if process.lost else "no exit recorded")
    elif call.files:
        written = call.outcome == "ran" and not call.is_error
        facts.append(f"{counted(len(call.files), 'file')} {'changed' if written else 'unchanged'}")
    return ", ".join(facts)


def place(problem: Problem) -> str:
    return f"step {problem.step}" if problem.step else f"turn {problem.turn}"


def label(kind: str) -> str:
    return kind.replace("_", " ")


def note_of(record: r.Record, turn_numbers: Mapping[str, int]) -> Note | None:
    """Describes a record that is neither a request nor a call. Some records get no note."""
    match record:
        case r.Injected():
            source = f" from {record.key}" if record.key not in (None, record.kind) else ""
            return Note(kind="injected", title=f"{record.kind}{source}", text=record.text)
        case r.Steered():
            sender = sender_label(record.message.sender)
            return Note(kind="steered", title=f"by {sender}", text=record.message.text)
        case r.Compacted():
            kept = " and the last step" if record.keeps_last_exchange else ""
            title = f"the history is now a summary{kept}"
            return Note(kind="compacted", title=title, text=record.summary)
        case r.OutputHidden():
            title = f"the long results of all but the last {counted(record.keeps_steps, 'step')}"
            return Note(kind="hidden", title=title)
        case r.Stripped():
            return Note(kind="stripped", title=f"the provider refused the {record.what}")
        case r.Withheld(pending=None):
            return Note(kind="withheld", title="a hook kept the message from the model")
        case r.Undone():
            halves = {"files": record.files, "conversation": record.conversation}
            state = ", ".join(f"{k} {'undone' if v else 'in place'}" for k, v in halves.items())
            return Note(kind="restored", title=f"turn {turn_numbers.get(record.turn)}: {state}")
        case r.TailRecovered():
            return Note(kind="restored", title="the ledger, after a crash cut off a record")
        case r.Warned():
            return Note(kind="warning", title=record.message)
        case r.HooksRan():
            return Note(kind="hooks", title=record.event, text="\n".join(record.log))
        case r.ItemShown(item=AgentMessage(text=text)):
            return Note(kind="shown", title="part of a reply that was not finished", text=text)
        case r.ItemShown(item=ReviewMode(type="enteredReviewMode", review=subject)):
            return Note(kind="review", title=f"of {subject}")
        case r.ItemShown():
            return None
        case r.SettingsChanged():
            changes = record.settings | ({"cwd": record.cwd} if record.cwd else {})
            pairs = (f"{key} = {json.dumps(value)}" for key, value in changes.items())
            return Note(kind="settings", title=", ".join(pairs))
        case r.GrantsRevoked():
            return Note(kind="revoked", title=counted(len(record.ids), "standing approval"))
        case r.Proposed():
            return Note(kind="proposed", title=f"{record.call.name}, for a person to accept")
        case r.ProposalRejected():
            title = f"a proposal, by {sender_label(record.by)}"
            return Note(kind="rejected", title=title, text=record.note or "")
        case r.GoalChanged(goal=goal):
            if goal is None:
                return Note(kind="goal", title="cleared")
            title = f"{goal.status}, after {goal.turns_used} of {goal.turn_budget} turns"
            title += f". {goal.reason}" if goal.reason else ""
            check = f"\nCheck: {goal.check}" if goal.check else ""
            return Note(kind="goal", title=title, text=goal.objective + check)
        case r.GoalChecked():
            return Note(kind="goal", title="met" if record.met else "not met yet")
        case _ if isinstance(record, SILENT):
            return None
        case _:
            fields = record.model_dump(mode="json", exclude={"type", "seq", "at", "turn"})
            return Note(kind="recorded", title=record.type.replace("_", " "), text=_json(fields))


def _json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
