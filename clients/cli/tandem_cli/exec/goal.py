"""Sets the goal of `tandem exec --until`, and follows its turns."""

from typing import Any

from pydantic.alias_generators import to_snake

from tandem_cli.exec.job import EXEC_TURN_FIELDS, Job, is_about_turns
from tandem_protocol import events as ev
from tandem_protocol.goals import Goal, GoalOutcome
from tandem_protocol.items import TextInput
from tandem_protocol.methods.goals import GoalSet
from tandem_sdk import Event, LiveThread
from tandem_sdk.display import counted
from tandem_sdk.terminal import note, say_json

HEADLINES: dict[GoalOutcome, str] = {
    "met": "Goal met",
    "outOfBudget": "Goal out of budget",
    "stuck": "Goal stuck",
    "interrupted": "Goal interrupted",
    "failed": "Goal failed",
}


class GoalTurns:
    """The work of a run with `--until`: all the turns that its goal takes."""

    def __init__(self, fields: dict[str, Any]) -> None:
        """`fields` holds the check and the budgets."""
        self._fields = fields
        # This is None until our goal's first event, since earlier ones may be about another goal.
        self._goal: Goal | None = None
        self._turns: set[str] = set()
        self._open: set[str] = set()
        self.answer: str | None = None

    async def start(self, thread: LiveThread, job: Job) -> None:
        self._thread = thread
        objective = "\n".join(each.text for each in job.message if isinstance(each, TextInput))
        fields = EXEC_TURN_FIELDS | job.choices | self._fields
        await thread.client.call(GoalSet(thread_id=thread.id, objective=objective, **fields))

    @property
    def over(self) -> bool:
        return self._goal is not None and self._goal.status != "active" and not self._open

    def follow(self, event: Event) -> bool:
        active = self._goal is not None and self._goal.status == "active"
        is_me = self._thread.client.is_me
        match event:
            case ev.GoalUpdated(goal=goal) if is_me(goal.sender):
                self._goal = goal
            case ev.GoalUpdated() | ev.GoalCleared() if self._goal and active:
                reason = "Someone else cleared the goal, or took it over."
                update = {"status": "paused", "outcome": "interrupted", "reason": reason}
                self._goal = self._goal.model_copy(update=update)
            case ev.TurnCompleted(turn=turn) if turn.id in self._turns:
                self._open.discard(turn.id)
                self.answer = turn.answer or self.answer
            case ev.TurnQueued(turn=turn) | ev.TurnStarted(turn=turn) if (
                turn.traits.works_on_goal and is_me(turn.sender)
            ):
                self._turns.add(turn.id)
                self._open.add(turn.id)
        return is_about_turns(event, self._turns)

    async def interrupt(self) -> None:
        await self._thread.client.call(GoalSet(thread_id=self._thread.id, status="paused"))

    def report(self, as_json: bool) -> GoalOutcome:
        goal = self._goal
        assert goal
        outcome = goal.outcome or "interrupted"
        if as_json:
            used = {"reason", "turns_used", "tokens_used", "time_used_seconds"}
            if goal.cost_usd is not None:
                used.add("cost_usd")
            fields = goal.model_dump(by_alias=False, include=used)
            say_json({"type": "goal.ended", "outcome": to_snake(outcome), **fields})
        spent = f"{counted(goal.turns_used, 'turn')}, {counted(goal.tokens_used, 'token')}"
        spent += "" if goal.cost_usd is None else f", ${goal.cost_usd:.4f}"
        note(
            f"{HEADLINES[outcome]} after {spent} and {goal.time_used_seconds:,} s. "
            f"{goal.reason or ''}".rstrip(),
            fg="green" if outcome == "met" else "red",
        )
        return outcome
