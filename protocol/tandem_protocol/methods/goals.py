"""Methods that set, pause and clear a thread's goal."""

from typing import Literal

from pydantic import Field

from tandem_protocol.base import LOCALS, Returns, ThreadRequest, Wire
from tandem_protocol.goals import Goal
from tandem_protocol.methods.turns import TurnChoices


class OneGoal(Wire):
    goal: Goal | None


class GoalSet(ThreadRequest, TurnChoices, Returns[OneGoal]):
    """An `objective` starts a new goal. Without one, this pauses, resumes or rebudgets the last.

    Its turns run with the authority and the choices of whoever last made it active. It is refused
    with the code BUSY while another thread's goal writes the same checkout.
    """

    method = "thread/goal/set"
    roles = LOCALS

    objective: str | None = None
    status: Literal["active", "paused"] | None = None
    check: str | None = Field(default=None, min_length=1, max_length=10_000)
    allow_test_removal: bool | None = None
    token_budget: int | None = Field(default=None, ge=1, lt=1 << 53)
    turn_budget: int | None = Field(default=None, ge=1, le=10_000)
    time_budget_seconds: int | None = Field(default=None, ge=1, lt=1 << 31)


class GoalGet(ThreadRequest, Returns[OneGoal]):
    method = "thread/goal/get"
    roles = LOCALS


class Cleared(Wire):
    cleared: bool


class GoalClear(ThreadRequest, Returns[Cleared]):
    """Interrupts its turn, if one runs. Pausing does so too."""

    method = "thread/goal/clear"
    roles = LOCALS
