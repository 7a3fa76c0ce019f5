"""The checklist that the model keeps for people, and the reminder of its open steps."""

from typing import Literal

from pydantic import BaseModel, Field

from tandem_protocol.items import DynamicToolCall
from tandem_protocol.turns import PlanStep
from tandem_server.agent.feature import CheckedCall, Objection, TurnPart
from tandem_server.agent.tool import Action, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import ToolResult
from tandem_server.ledger import records as r
from tandem_server.threads.feature import Feature
from tandem_server.threads.live import LiveThread
from tandem_server.tools.base import TypedTool

PLAN_ONLY = (
    "The person sent that in plan mode, which holds for this turn: investigate without changing "
    "anything, then give a short plan that names the files to change and how to check the result."
)
PLAN_REMINDER = (
    "Your plan still has open steps:\n{steps}\nDo them, or update the plan if they are done or "
    "no longer needed. If you are blocked or need the person, say so. Then give your whole final "
    "answer again, since only the last one is delivered."
)


class Step(BaseModel, defer_build=True):
    """One step of the plan, as the model sends it."""

    step: str
    status: Literal["pending", "in_progress", "completed"]


class UpdatePlan(TypedTool):
    """The tool that replaces the plan."""

    name = "update_plan"
    description = "Show the person a checklist for work of several steps. Send it whole each time."

    plan: list[Step] = Field(max_length=100)
    explanation: str = ""

    async def prepare(self, turn: Turn, item_id: str) -> Action:
        plan = [
            PlanStep(step=s.step, status="inProgress" if s.status == "in_progress" else s.status)
            for s in self.plan
        ]

        async def run() -> ToolOutput:
            turn.ledger.record(
                r.PlanUpdated(turn=turn.id, plan=plan, explanation=self.explanation or None)
            )
            return ToolOutput(ToolResult(text="Plan updated."))

        item = DynamicToolCall(id=item_id, tool=self.name, arguments=self.model_dump())
        return Action(run, item, quiet=True)


class PlanReminder(TurnPart):
    """Tells the model of plan mode, and once if it answers while its plan has open steps."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._reminded = False

    async def on_start(self) -> None:
        if self._turn.request.planning:
            self._turn.tell("note", PLAN_ONLY)

    async def before_call(self, call: CheckedCall) -> Objection | None:
        """No sandbox keeps another program's tool from changing things, also for a subagent."""
        parent = self._turn.setup.parent
        if call.is_external and (parent.state if parent else self._turn.state).view.planning:
            reason = "Plan mode runs no tool of an MCP server or of a client."
            return Objection("plan", reason, f"Refused, and nothing ran. {reason}", shown=reason)
        return None

    async def before_end(self) -> None:
        plan = self._turn.state.view.plan or ()
        steps = [f"- {each.step}" for each in plan if each.status != "completed"]
        if steps and not self._reminded:
            self._reminded = True
            self._turn.tell("note", PLAN_REMINDER.format(steps="\n".join(steps)))


class PlanFeature(Feature):
    """Gives every turn `update_plan`."""

    serves_tasks = True
    serves_subagents = True
    tools = (UpdatePlan,)

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        return PlanReminder(turn)
