"""Stops a turn that has used up its budget or its money, or that goes round in circles."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property

import orjson
from msgspec import Struct

from tandem_protocol.turns import Budget, BudgetUnit
from tandem_server.agent.aliases import canonical
from tandem_server.agent.commands import STILL_RUNNING
from tandem_server.agent.tool import Arguments, Toolbox
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import ToolCall, ToolResult
from tandem_server.core.errors import ConfigError, TandemError, TurnStopped
from tandem_server.core.text import without_volatile
from tandem_server.ledger.ledger import now_ms
from tandem_server.ledger.turn_state import TurnState

# The longest cycle that is noticed, in steps.
RECENT_STEPS = 8
NOTE_AFTER_STEPS = 3
REPEAT_NOTE = (
    "Your last steps repeated earlier calls and got the same results. Repeating them will not "
    "change that, and will stop the turn. Try something else, or say what blocks you."
)
# They do not change what a call does.
INCIDENTAL_ARGUMENTS = ("yield_time_ms", "justification", "description", "explanation")
SLEEP = re.compile(r"\bsleep \d")


class OutOfBudget(Exception):
    """Ends the turn as interrupted, because a budget is used up."""

    def __init__(self, unit: BudgetUnit, message: str = "") -> None:
        super().__init__(message or f"The turn's budget of {unit} is used up.")
        self.unit = unit


def used(turn: TurnState) -> dict[BudgetUnit, float]:
    return {
        "tokens": turn.bill.tokens.total_tokens,
        "seconds": (now_ms() - turn.started_ms) // 1000,
    }


def remaining(turn: Turn) -> Budget:
    """Returns what is left of the least budget that the sender or a feature has set."""
    budgets = [turn.request.budget, *(part.budget() for part in turn.parts)]
    left = {}
    for unit, spent in used(turn.state).items():
        limits = [getattr(budget, unit) for budget in budgets if budget]
        least = min((limit for limit in limits if limit is not None), default=None)
        left[unit] = left_of(least, spent)
    return Budget.model_validate(left)


def require_budget(turn: Turn) -> None:
    """Raises if a budget is used up. It runs before each request, so no paid reply is dropped."""
    left = remaining(turn)
    for unit in used(turn.state):
        if getattr(left, unit) == 0:
            raise OutOfBudget(unit)


def require_may_spend(turn: Turn) -> None:
    """Raises if a feature's `before_request` does, or if the cost limit is reached or unusable.

    Subagents run side by side, so they draw on their parent's sum in place of a budget each.
    """
    for part in turn.parts:
        part.before_request()
    limit, spending = turn.config.limits.max_cost_usd, turn.spending
    if limit and spending.usd >= limit:
        raise OutOfBudget(
            "cost",
            f"Stopped after spending ${spending.usd:.4f}, since the cost limit is ${limit:g}. "
            "--max-cost or limits.max_cost_usd sets it.",
        )
    if spending.unknown:
        raise ConfigError(f"Stopped, because there is a cost limit and {spending.unknown}")


@asynccontextmanager
async def time_limit(turn: Turn) -> AsyncIterator[None]:
    """Interrupts whatever the turn waits for when its time is up."""
    try:
        async with asyncio.timeout(remaining(turn).seconds) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise OutOfBudget("seconds") from None


def left_of(limit: float | None, spent: float) -> float | None:
    return None if limit is None else max(0, limit - spent)


class Attempt(Struct, dict=True):
    """A call's result, which is only examined once the call comes again."""

    result: ToolResult

    @cached_property
    def outcome(self) -> object:
        return without_volatile(self.result.text), self.result.images

    def repeats(self, other: "Attempt") -> bool:
        return self.result == other.result or self.outcome == other.outcome


class Repeats:
    """Counts the steps in a row that brought nothing which the recent steps had not."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._recent = deque[dict[bytes, Attempt]](maxlen=RECENT_STEPS)
        self._stale_steps = 0
        self._messages = len(turn.state.sender_messages)

    def check(self, calls: Sequence[tuple[ToolCall, ToolResult]]) -> None:
        """Takes a finished step. Leaves the model a note at first, and raises TurnStopped later."""
        turn, limit = self._turn, self._turn.config.limits.repeated_steps
        step: dict[bytes, Attempt] = {}
        waited = False
        for call, result in calls:
            name, arguments = _meaning(call, turn.tools)
            waited = waited or self._waits(name, arguments, result)
            key = orjson.dumps([name, arguments], option=orjson.OPT_SORT_KEYS)
            step[key] = Attempt(result)
        steered = len(turn.state.sender_messages) > self._messages
        stale = not (waited or steered) and all(
            any(key in earlier and attempt.repeats(earlier[key]) for earlier in self._recent)
            for key, attempt in step.items()
        )
        self._recent.append(step)
        self._messages = len(turn.state.sender_messages)
        self._stale_steps = self._stale_steps + 1 if stale and limit else 0
        if self._stale_steps == limit > 0:
            names = ", ".join(dict.fromkeys(call.name for call, _ in calls))
            raise TurnStopped(
                f"The model repeated the same calls ({names}) with the same results for {limit} "
                "steps (limits.repeated_steps), so the turn was stopped. Give it a hint, or try "
                "another model.",
                "loop",
            )
        if self._stale_steps == NOTE_AFTER_STEPS:
            turn.warn("The model is repeating itself, and was told so.")
            turn.tell("note", REPEAT_NOTE)

    def _waits(self, name: str, arguments: Arguments, result: ToolResult) -> bool:
        """Returns True if the call waited on a live process, by polling it or by sleeping beside
        it.
        """
        if result.text.startswith(STILL_RUNNING):
            return name == "write_stdin" and not arguments.get("chars")
        sleeps = SLEEP.search(str(arguments.get("cmd", ""))) is not None
        return sleeps and bool(self._turn.terminals.running())


def _meaning(call: ToolCall, tools: Toolbox) -> tuple[str, Arguments]:
    try:
        name, arguments = canonical(call.name, call.arguments, tools)
    except TandemError:
        return call.name, {"": call.arguments}
    return name, {key: value for key, value in arguments.items() if key not in INCIDENTAL_ARGUMENTS}
