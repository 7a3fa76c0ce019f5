"""The command that sets, pauses, resumes and clears the thread's goal."""

import re
from typing import Any

from tandem_protocol.errors import ErrorCode
from tandem_protocol.goals import Goal
from tandem_protocol.methods.goals import GoalClear, GoalSet
from tandem_sdk import RpcError, SdkError
from tandem_tui.dialogs import enter_text, pick
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.slash.worktrees import STARTS, move_to_new
from tandem_tui.text.lines import BLANK, Line, fact_lines, split
from tandem_tui.text.phrases import amount, clock, goal_state
from tandem_tui.widgets.controls import Entry

MAX_CHARS = 10_000
MAX_TURNS = 10_000
UNTIL = re.compile(r"(?:^|\s)--until(?:[\s=]|$)")
ALLOW_REMOVAL = re.compile(r"(?:^|\s)--allow-test-removal(?=\s|$)")
CHECK = "A command that exits with 0 once it is met (empty takes the model's word)"


def _facts(goal: Goal) -> list[Line]:
    tokens = f" of {amount(goal.token_budget)}" if goal.token_budget else ""
    time = f" of {clock(goal.time_budget_seconds)}" if goal.time_budget_seconds else ""
    facts = {
        "Goal": goal.objective[:300],
        "Check": (goal.check or "none: the model's word is taken")[:300],
        "State": ". ".join(filter(None, [goal_state(goal), goal.reason]))[:300],
        "Used": f"{goal.turns_used} of {goal.turn_budget} turns, "
        f"{amount(goal.tokens_used)}{tokens} tokens, {clock(goal.time_used_seconds)}{time}",
    }
    return [*fact_lines(facts), BLANK]


async def goal(session: Session, words: str) -> None:
    now = session.transcript.thread.goal
    if now and not words:
        actions = [Entry("pause", "Pause it")] if now.status == "active" else []
        if now.status not in ("active", "complete"):
            actions.append(Entry("resume", "Resume it"))
        actions += [Entry("clear", "Clear it"), Entry("", "Set another…")]
        if (action := await pick(session, "This thread's goal", actions, _facts(now))) is None:
            return
        words = action
    if words not in ("pause", "resume", "clear"):
        await _start(session, words)
    elif now is None:
        raise SdkError("This thread has no goal. /goal sets one.")
    elif words == "clear":
        await session.client.call(GoalClear(thread_id=session.thread.id))
    elif words == "pause":
        await session.client.call(GoalSet(thread_id=session.thread.id, status="paused"))
    else:
        await _resume(session, now)


async def _start(session: Session, words: str) -> None:
    words, allows = ALLOW_REMOVAL.subn("", words)
    objective, *until = (part.strip() for part in UNTIL.split(words, maxsplit=1))
    if not (wanted := objective or await enter_text(session, "The goal", max_length=MAX_CHARS)):
        return
    check = "".join(until) or await enter_text(session, CHECK, "pytest -q", MAX_CHARS)
    if check is None:
        return
    if len(check) > MAX_CHARS:
        raise SdkError(f"A check has at most {MAX_CHARS:,} characters. Put it in a script.")
    if quoted := re.fullmatch(r"\"([^\"]+)\"|'([^']+)'", check):  # People quote it as for `exec`.
        check = quoted[1] or quoted[2]
    fields = {"objective": wanted, "check": check or None, "allow_test_removal": bool(allows)}
    await _activate(session, fields, elsewhere=fields)


async def _resume(session: Session, goal: Goal) -> None:
    """Resumes the goal. A budget that has run out is raised to twice what was used."""
    fields: dict[str, Any] = {"status": "active"}
    for name, budget, used in (
        ("turn_budget", goal.turn_budget, goal.turns_used),
        ("token_budget", goal.token_budget, goal.tokens_used),
        ("time_budget_seconds", goal.time_budget_seconds, goal.time_used_seconds),
    ):
        if budget and used >= budget:
            fields[name] = min(2 * used, MAX_TURNS) if name == "turn_budget" else 2 * used
    if len(fields) > 1:
        sure = [Entry(True, "Double it, and go on"), Entry(False, "Leave it")]
        if not await pick(session, "The goal's budget has run out", sure, _facts(goal)):
            return
    await _activate(session, fields, elsewhere={"objective": goal.objective, "check": goal.check})


async def _activate(session: Session, fields: dict[str, Any], elsewhere: dict[str, Any]) -> None:
    if session.plan_mode:
        raise SdkError("A goal is not held to plan mode. Leave that first, with shift+tab.")
    try:
        await session.client.call(GoalSet(thread_id=session.thread.id, **fields))
    except RpcError as error:
        if error.code != ErrorCode.BUSY:
            raise
        title = "Work on it in a new worktree instead?"
        if (carry := await pick(session, title, STARTS, [*split(str(error)), BLANK])) is not None:
            await move_to_new(session, carry=carry)
            await session.client.call(GoalSet(thread_id=session.thread.id, **elsewhere))


COMMANDS = [Command("/goal [TEXT]", "Work until a check passes; pause, resume or clear that", goal)]
