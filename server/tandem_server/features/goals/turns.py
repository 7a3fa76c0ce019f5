"""A goal's turns: the model works, the check is run, and the next turn is queued if need be."""

import hashlib
from typing import Any

from tandem_protocol.goals import Goal, GoalOutcome, GoalStatus
from tandem_protocol.items import CommandExecution
from tandem_server.agent import commands
from tandem_server.agent.commands import SHOWN_OUTPUT_TOKENS, start_shown
from tandem_server.agent.dispatch import objection_to
from tandem_server.agent.feature import CheckedCall
from tandem_server.agent.limits import OutOfBudget, require_may_spend
from tandem_server.agent.loop import run_turn
from tandem_server.agent.overwrites import own_changes
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import new_id
from tandem_server.core.errors import ConfigError, Forbidden, TandemError
from tandem_server.features.goals.check_files import CheckFiles, objection, summary
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import now_ms
from tandem_server.ledger.turn_state import TurnState
from tandem_server.policy.approval import Allow, RunCommand, decide
from tandem_server.threads.admission import admit
from tandem_server.threads.feed import Subscriber
from tandem_server.threads.live import LiveThread

CLAIM = "GOAL MET"
WITH_CHECK = (
    "It is met when `{check}` exits with 0. Tandem runs that after each of your turns, and gives "
    "you another turn if it fails. Make it pass honestly: never weaken or remove what it tests, "
    "and leave the scripts and test files that it names as they are."
)
RESTORE = (
    "Put that back exactly as it was, and fix the work itself. If the goal needs that change, say "
    "so: only the person can allow it."
)
MAY_REMOVE = " The person allows you to delete or skip tests where the goal calls for it."
WITHOUT_CHECK = (
    f"Once you have verified that all of it is done, end your answer with the line {CLAIM}. "
    "Until then you get further turns."
)

# A shell exits with these if a command is not executable, or is not found.
CANNOT_RUN = (126, 127)

Ending = tuple[GoalOutcome, str]
STATUSES: dict[GoalOutcome, GoalStatus] = {
    "met": "complete",
    "outOfBudget": "budgetLimited",
    "stuck": "blocked",
    "failed": "blocked",
    "interrupted": "paused",
}


async def run_goal_turn(turn: Turn) -> None:
    """Runs one turn toward the thread's goal, and records whether the goal is met."""
    if (goal := turn.ledger.state.goal) is None:
        return
    if turn.request.message is None and turn.request.chosen_seq is None:
        await turn.screen(goal.objective)  # It is being resumed, perhaps after a hook refused it.
    gates = await _admit_check(turn, goal.check) if goal.check else None
    condition = WITH_CHECK.format(check=goal.check) if goal.check else WITHOUT_CHECK
    condition += MAY_REMOVE if goal.allow_test_removal else ""
    brief = f"Work toward this goal:\n{goal.objective}\n\n{condition}"
    turn.tell("goal", brief)
    turn.spending.usd += goal.cost_usd or 0
    files, may_go_on = CheckFiles(turn, goal), True
    while True:
        async with files.watching():
            try:
                await run_turn(turn)
            except OutOfBudget:  # The work so far may be enough, and the check costs no tokens.
                may_go_on = False
        changes = await _changes(turn)
        async with own_changes(turn):
            met = await _check(turn, goal.check, gates) if goal.check and gates else _claimed(turn)
        await files.look_again()
        if reason := objection(turn.ledger.state):
            met = False
            turn.warn(reason)
            turn.tell("note", f"{reason} {RESTORE}")
        # Nothing is awaited from here to the turn's end, so no steer can come in unnoticed.
        steered = any(message in turn.state.unseen for message in turn.state.sender_messages)
        if not (steered and may_go_on):
            break
    if steered:
        turn.warn("The budget ran out before the model got the last message. Its next turn will.")
    turn.ledger.record(r.GoalChecked(turn=turn.id, met=met, changes=changes))
    if not met:
        require_may_spend(turn)


async def _admit_check(turn: Turn, check: str) -> r.Gates:
    """Decides whether the goal's check may run, and returns the verdicts for the ledger.

    The owner's check is their own command. A token's has to pass as the model's would.
    """
    authority, sandbox = turn.authority, "none"
    if authority.sandboxed:
        status = await turn.services.launcher.status(turn.config.sandbox_backend)
        if status.backend is None:
            raise ConfigError("No sandbox works here to run the check in. See `tandem doctor`.")
        sandbox = f"{status.backend}, {authority.sandbox}"
    ruling = await turn.ruling_on(check)
    verdict = decide(RunCommand(check, authority.workspace, None, "", True, ruling), authority)
    assert turn.state.request is not None
    if turn.state.request.principal.is_restricted or ruling.decision == "forbid":
        if not isinstance(verdict, Allow):
            raise Forbidden(f"The goal's check may not run. {verdict.reason}")
        call = CheckedCall("exec_command", {"cmd": check}, turn.id)
        if found := await objection_to(turn, call):
            raise Forbidden(f"A {found.source} objects to the goal's check: {found.reason}")
    return r.Gates(offered=True, policy="the goal's check", sandbox=sandbox)


async def _check(turn: Turn, check: str, gates: r.Gates) -> bool:
    terminal = await start_shown(turn, check, gates)
    process, timeout_s = terminal.process, turn.config.goals.check_timeout_s
    try:
        await process.wait(timeout_s)
    finally:
        if late := process.exit_code is None:
            await turn.terminals.stop(terminal.id)
    preface = f"Stopped after {timeout_s:g} s (goals.check_timeout_s). " if late else ""
    report = commands.report(turn, terminal, SHOWN_OUTPUT_TOKENS, preface).result.text
    turn.tell("check", f"$ {check}\n{report}")
    return process.exit_code == 0 and not late


def _claimed(turn: Turn) -> bool:
    last_line = (turn.state.view.answer or "").rstrip().rpartition("\n")[2]
    return last_line.strip(" *_`.") == CLAIM


async def _changes(turn: Turn) -> str | None:
    files = await turn.spans.files_so_far()
    diff = await turn.services.checkpoints.diff(files)
    return hashlib.sha256(diff.encode(errors="replace")).hexdigest()[:12] if diff else None


def changed(goal: Goal, **changes: Any) -> Goal:
    return goal.model_copy(update={"updated_at": now_ms() // 1000, **changes})


def spent_budget(goal: Goal) -> str | None:
    budgets = {
        "seconds": (goal.time_used_seconds, goal.time_budget_seconds),
        "tokens": (goal.tokens_used, goal.token_budget),
        "turns": (goal.turns_used, goal.turn_budget),
    }
    for unit, (used, budget) in budgets.items():
        if budget is not None and used >= budget:
            return f"Its budget of {unit}, {budget:,}, is used up."
    return None


class GoalLoop:
    """Queues a goal's next turn each time that one has ended, for as long as the goal is active."""

    def __init__(
        self, thread: LiveThread, caller: Subscriber, first: TurnState, stuck_turns: int
    ) -> None:
        assert first.request is not None
        self.caller = caller
        self._thread = thread
        self._turn = first
        self._request = first.request
        self._stuck_turns = stuck_turns
        self._halted: str | None = None
        self._changes: set[str | None] = {None}
        self._idle_turns = 0
        self._used_ms = self._goal.time_used_seconds * 1000

    def halt(self, reason: str) -> None:
        self._halted = reason
        self._thread.queue.stop(self._turn, reason)

    async def run(self) -> None:
        while True:
            await self._thread.queue.wait(self._turn)
            goal = self._counted()
            if ending := self._ending(goal):
                break
            self._record(goal)
            if ending := await self._go_on():
                goal = self._goal
                break
        outcome, reason = ending
        reason = f"{reason} {summary(self._thread.state)}".rstrip()
        self._record(goal, status=STATUSES[outcome], outcome=outcome, reason=reason)

    @property
    def _goal(self) -> Goal:
        assert self._thread.state.goal is not None
        return self._thread.state.goal

    def _counted(self) -> Goal:
        goal, turn = self._goal, self._turn
        self._used_ms += turn.view.duration_ms or 0
        changes = turn.verdict.changes if turn.verdict else None
        self._idle_turns = self._idle_turns + 1 if changes in self._changes else 0
        self._changes.add(changes)
        used: dict[str, float] = {
            "turns_used": goal.turns_used + (turn.view.started_at is not None),
            "tokens_used": goal.tokens_used + turn.bill.tokens.total_tokens,
            "time_used_seconds": round(self._used_ms / 1000),
        }
        if turn.bill.cost_usd is not None:
            used["cost_usd"] = (goal.cost_usd or 0) + turn.bill.cost_usd
        return goal.model_copy(update=used)

    def _ending(self, goal: Goal) -> Ending | None:
        view, verdict = self._turn.view, self._turn.verdict
        error = view.error.message if view.error else None
        if verdict and verdict.met:
            return "met", "The check passed." if goal.check else "The model says so, unchecked."
        if view.status == "failed":
            return "failed", error or "Its turn failed."
        ran_out = view.error is not None and view.error.spent is not None
        if self._halted or (view.status != "completed" and not ran_out):
            return "interrupted", self._halted or error or "Its turn was interrupted."
        checks = (item for item in reversed(view.items) if isinstance(item, CommandExecution))
        last = next(checks, None) if goal.check and verdict else None
        # While the model changes files, it may be writing or installing that command.
        if last and last.exit_code in CANNOT_RUN and self._idle_turns:
            return "stuck", (
                f"The check `{goal.check}` exited with {last.exit_code}: a command in it is "
                "missing or cannot be run. Correct the check, or activate its environment."
            )
        if spent := spent_budget(goal) or (ran_out and error):
            return "outOfBudget", spent
        if self._idle_turns >= self._stuck_turns:
            return "stuck", f"{self._idle_turns} turns in a row made no new change to any file."
        return None

    async def _go_on(self) -> Ending | None:
        fields = {"turn": new_id(), "message": None, "chosen_seq": self._request.seq}
        request = self._request.model_copy(update=fields)
        try:
            self._turn = await admit(self._thread, self.caller, request)
        except TandemError as error:
            return "interrupted" if self._thread.closed else "failed", str(error)
        if request.cancel_on_disconnect and self.caller.gone:
            self.halt("Its sender disconnected.")
        elif self._halted:
            self.halt(self._halted)
        return None

    def _record(self, goal: Goal, **changes: Any) -> None:
        self._thread.ledger.note(r.GoalChanged(goal=changed(goal, **changes)))
