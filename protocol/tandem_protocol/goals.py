"""A goal: a condition toward which a thread keeps taking turns."""

from typing import Literal

from tandem_protocol.base import Wire
from tandem_protocol.items import Sender

GoalStatus = Literal["active", "paused", "blocked", "usageLimited", "budgetLimited", "complete"]
GoalOutcome = Literal["met", "outOfBudget", "stuck", "interrupted", "failed"]


class Goal(Wire):
    """Only its own turns count toward its budgets."""

    thread_id: str
    objective: str
    status: GoalStatus = "active"
    token_budget: int | None = None
    tokens_used: int = 0
    time_used_seconds: int = 0
    created_at: int
    updated_at: int

    # A command that exits with 0 once it is met. Without one, the model's word is taken.
    check: str | None = None
    # Unless this is set, it is not met while tests that it began with are deleted or disabled.
    allow_test_removal: bool = False
    turn_budget: int
    turns_used: int = 0
    time_budget_seconds: int | None = None
    # What its turns have cost, which `limits.max_cost_usd` caps.
    cost_usd: float | None = None
    # Why it is not active: in a word, and in a sentence.
    outcome: GoalOutcome | None = None
    reason: str | None = None
    sender: Sender
