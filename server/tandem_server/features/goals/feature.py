"""The daemon's active goals: starts, changes and halts them, each with its lease on a checkout."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

from msgspec import Struct

from tandem_protocol.goals import Goal
from tandem_protocol.items import TextInput
from tandem_protocol.kinds import Work
from tandem_protocol.methods import goals as m
from tandem_protocol.turns import Budget
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.limits import left_of
from tandem_server.agent.turn import Turn
from tandem_server.core.errors import Busy, Forbidden, NotFound, StorageError, TandemError
from tandem_server.core.repository import checkout_of
from tandem_server.features.goals.turns import GoalLoop, changed, run_goal_turn, spent_budget
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import now_ms
from tandem_server.policy.access import require_may_resume
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import chosen_request
from tandem_server.rpc.router import on_thread
from tandem_server.threads.admission import admit
from tandem_server.threads.feature import Feature, Handler, Run
from tandem_server.threads.feed import Subscriber
from tandem_server.threads.live import LiveThread

log = logging.getLogger(__name__)

MAX_OBJECTIVE_CHARS = 20_000
ADJUSTABLE = {"allow_test_removal", "token_budget", "turn_budget", "time_budget_seconds"}


class Lease(Struct, frozen=True):
    """A goal's sole right to write a checkout."""

    checkout: Path
    thread_id: str
    objective: str

    def __str__(self) -> str:
        objective = " ".join(self.objective.split())[:80]
        return f"The goal of thread {self.thread_id} ({objective!r}) is writing {self.checkout}."


class Leases:
    """Which thread's goal writes which checkout. It is not stored, so a crash leaves none."""

    def __init__(self) -> None:
        self._held: dict[str, Lease] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def rival(self, checkout: Path, thread_id: str) -> Lease | None:
        """Returns another thread's lease on this checkout, or on a folder above or below it."""
        for lease in self._held.values():
            held = lease.checkout
            overlaps = held.is_relative_to(checkout) or checkout.is_relative_to(held)
            if overlaps and lease.thread_id != thread_id:
                return lease
        return None

    def require_free(self, checkout: Path, thread_id: str) -> None:
        if rival := self.rival(checkout, thread_id):
            raise Busy(f"{rival} Wait for it, pause it, or work in a worktree (--worktree).")

    def take(self, lease: Lease) -> None:
        self.require_free(lease.checkout, lease.thread_id)
        self._held[lease.thread_id] = lease

    def release(self, thread_id: str) -> None:
        self._held.pop(thread_id, None)


class TurnGoal(TurnPart):
    """Holds a goal's turn to the goal's budget, and warns a turn of another thread's goal."""

    def __init__(self, turn: Turn, leases: Leases) -> None:
        self._turn = turn
        self._leases = leases

    def budget(self) -> Budget | None:
        goal = self._turn.ledger.state.goal
        if goal is None or not self._turn.traits.works_on_goal:
            return None
        # The goal counts a turn only once that has ended.
        left = {
            "tokens": left_of(goal.token_budget, goal.tokens_used),
            "seconds": left_of(goal.time_budget_seconds, goal.time_used_seconds),
        }
        return Budget.model_validate(left)

    async def on_start(self) -> None:
        turn, authority = self._turn, self._turn.setup.authority
        if self._leases and authority.sandbox != "read-only":
            checkout = await asyncio.to_thread(checkout_of, authority.workspace)
            if rival := self._leases.rival(checkout, turn.thread_id):
                turn.warn(f"{rival} Edits here may collide with it; a worktree avoids that.")


class ActiveGoal(Struct, frozen=True):
    """A goal's loop, and the task that runs it."""

    loop: GoalLoop
    task: asyncio.Task[None]


class GoalsFeature(Feature):
    """Answers the goal methods, and owns the task that drives each active goal."""

    serves_subagents = True

    def __init__(self) -> None:
        self._active: dict[str, ActiveGoal] = {}
        self._leases = Leases()
        self._locks = WeakKeyDictionary[LiveThread, asyncio.Lock]()

    def handlers(self) -> list[Handler]:
        return [
            on_thread(m.GoalSet, self._set_goal),
            on_thread(m.GoalGet, self._get_goal),
            on_thread(m.GoalClear, self._clear_goal),
        ]

    def runs(self) -> Mapping[Work, Run]:
        return {"goal": run_goal_turn}

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        return TurnGoal(turn, self._leases)

    def on_load(self, thread: LiveThread) -> None:
        if (goal := thread.state.goal) and goal.status == "active":
            paused = {"status": "paused", "outcome": "interrupted", "reason": "The daemon stopped."}
            thread.ledger.note(r.GoalChanged(goal=goal.model_copy(update=paused)))

    async def _set_goal(self, caller: Caller, request: m.GoalSet, thread: LiveThread) -> m.OneGoal:
        pattern, warnings = await chosen_request(caller, thread, request)
        await self._set(thread, caller, request, pattern)
        caller.warn(thread.id, *warnings)
        return m.OneGoal(goal=thread.state.goal)

    async def _get_goal(self, _: Caller, __: m.GoalGet, thread: LiveThread) -> m.OneGoal:
        return m.OneGoal(goal=thread.state.goal)

    async def _clear_goal(self, caller: Caller, _: m.GoalClear, thread: LiveThread) -> m.Cleared:
        return m.Cleared(cleared=await self._clear(thread, caller))

    async def _set(
        self, thread: LiveThread, caller: Subscriber, wanted: m.GoalSet, request: r.TurnQueued
    ) -> None:
        """Starts, pauses or changes the goal. Each of its turns is a copy of `request`."""
        async with self._locks.setdefault(thread, asyncio.Lock()):
            earlier = thread.state.goal
            if not (earlier and earlier.status == "complete" and wanted.objective is not None):
                _require_control(thread, caller)
            config = (await thread.setup_for(caller)).config.goals
            goal = _goal_for(thread, caller, wanted, config.max_turns)
            active = thread.id in self._active
            if wanted.status == "paused":
                await self._halt(thread, "It was paused.")
                goal = _goal_for(
                    thread, caller, wanted, config.max_turns
                )  # With that turn counted.
                thread.ledger.record(r.GoalChanged(goal=changed(goal, status="paused")))
            elif wanted.objective is not None or (wanted.status == "active" and not active):
                require_may_resume(caller.principal, goal)
                await self._start(thread, caller, goal, wanted, request, config.stuck_turns)
            else:
                thread.ledger.record(r.GoalChanged(goal=goal))
        await thread.ledger.sync()

    async def _clear(self, thread: LiveThread, caller: Subscriber) -> bool:
        async with self._locks.setdefault(thread, asyncio.Lock()):
            _require_control(thread, caller)
            if thread.state.goal is None:
                return False
            await self._halt(thread, "The goal was cleared.")
            thread.ledger.record(r.GoalChanged())
        await thread.ledger.sync()
        return True

    def on_token_ended(self, name: str) -> None:
        for each in self._active.values():
            if each.loop.caller.principal.name == name:
                each.loop.halt("Its sender's token was revoked.")

    async def stop(self) -> None:
        for each in self._active.values():
            each.loop.halt("The daemon was stopped.")
        await asyncio.gather(*(each.task for each in self._active.values()))

    async def _start(
        self,
        thread: LiveThread,
        caller: Subscriber,
        goal: Goal,
        wanted: m.GoalSet,
        request: r.TurnQueued,
        stuck_turns: int,
    ) -> None:
        if spent := spent_budget(goal):
            raise TandemError(f"The goal cannot go on. {spent} Raise it, or set a new goal.")
        # Fixed for all its turns, so that a change of the thread's folder cannot dodge the lease.
        request.kind, request.cwd = "goal", request.cwd or thread.state.cwd
        leases, checkout = self._leases, await asyncio.to_thread(checkout_of, request.cwd)
        leases.require_free(checkout, thread.id)
        await self._halt(thread, "A new goal took its place.")
        leases.take(Lease(checkout, thread.id, goal.objective))
        try:
            words = [] if wanted.objective is None else [TextInput(text=wanted.objective)]
            first = await admit(
                thread, caller, request, words, require_sandbox=wanted.require_sandbox
            )
            fresh = changed(goal, status="active", outcome=None, reason=None, sender=caller.sender)
            try:  # The turn has not begun yet, since nothing has been awaited.
                thread.ledger.record(r.GoalChanged(goal=fresh))
            except StorageError:
                thread.queue.stop(first)
                raise
        except BaseException:
            leases.release(thread.id)
            raise
        loop = GoalLoop(thread, caller, first, stuck_turns)
        thread.callers += 1
        self._active[thread.id] = ActiveGoal(loop, asyncio.create_task(self._run(thread, loop)))
        if caller.gone:
            loop.halt("Its sender's token was revoked.")

    async def _run(self, thread: LiveThread, loop: GoalLoop) -> None:
        try:
            await loop.run()
        except Exception:
            log.exception("A goal failed")
        finally:
            del self._active[thread.id]
            self._leases.release(thread.id)
            thread.callers -= 1
            thread.changed()

    async def _halt(self, thread: LiveThread, reason: str) -> None:
        if active := self._active.get(thread.id):
            active.loop.halt(reason)
            await asyncio.wait([active.task])


def _require_control(thread: LiveThread, caller: Subscriber) -> None:
    goal, principal = thread.state.goal, caller.principal
    if goal is None or principal.role == "human":
        return
    if (goal.sender.role, goal.sender.name) != principal.key:
        raise Forbidden("The thread's goal is someone else's. Only a human may change it.")


def _goal_for(thread: LiveThread, caller: Subscriber, wanted: m.GoalSet, max_turns: int) -> Goal:
    if wanted.objective is None:
        if (goal := thread.state.goal) is None:
            raise NotFound("The thread has no goal. Give an objective.")
        if wanted.check is not None:
            raise TandemError("A goal's check cannot be changed. Give the objective with it.")
    elif not wanted.objective.strip() or len(wanted.objective) > MAX_OBJECTIVE_CHARS:
        raise TandemError(
            f"An objective has 1 to {MAX_OBJECTIVE_CHARS:,} characters. Say what is wanted, and "
            "put anything long in a file."
        )
    elif wanted.check is not None and ("\0" in wanted.check or not wanted.check.strip()):
        raise TandemError("The check is blank or holds a NUL character. Give a command.")
    else:
        goal = Goal(
            thread_id=thread.id,
            objective=wanted.objective,
            check=wanted.check,
            turn_budget=max_turns,
            created_at=now_ms() // 1000,
            updated_at=0,
            sender=caller.sender,
        )
    return changed(goal, **wanted.model_dump(include=ADJUSTABLE, exclude_none=True, by_alias=False))
