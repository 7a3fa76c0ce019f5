"""The tools with which a turn spawns subagents, waits for them and applies their changes."""

import asyncio
import logging

from msgspec.structs import replace

from tandem_protocol.items import APPLY_WORKTREE_TOOL, DynamicToolCall
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.tool import Action, Arguments, BadArguments, Tool, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.config import SubagentRole
from tandem_server.core.conversation import ToolResult
from tandem_server.core.errors import Busy, Forbidden, TandemError
from tandem_server.features.subagents.roles import BUILT_IN_ROLES
from tandem_server.features.subagents.runner import (
    SpawnAgent,
    SubagentRunner,
)
from tandem_server.features.worktrees.apply import plan_apply
from tandem_server.features.worktrees.registry import Worktrees
from tandem_server.ledger import records as r
from tandem_server.policy.approval import Keep
from tandem_server.policy.authority import for_subagent
from tandem_server.threads.live import LiveThread
from tandem_server.threads.registry import Registry
from tandem_server.tools.base import Parameters, checked, describe
from tandem_server.tools.files import edit_action

log = logging.getLogger(__name__)


class WaitAgents(Parameters):
    """The arguments of the tool that waits for a subagent."""

    name = "wait_agents"
    description = "Wait until the next background subagent ends."


class ApplyWorktree(Parameters):
    """The arguments of the tool that brings a subagent's changes over."""

    name = APPLY_WORKTREE_TOOL
    description = "Merge a subagent's changes into the working folder, all or none."

    worktree: str


class SubagentTools(TurnPart):
    """Offers a turn the three tools, and keeps it going while a subagent is in the background."""

    def __init__(
        self,
        threads: Registry,
        worktrees: Worktrees,
        parent: LiveThread,
        turn: Turn,
        defined: dict[str, SubagentRole],
    ) -> None:
        self._worktrees = worktrees
        self._turn = turn
        self._roles = BUILT_IN_ROLES | defined | turn.config.subagents.roles
        self._runner = SubagentRunner(threads, worktrees, parent, turn, self._list_other_tools)
        # The subagents in the background, each by the id of the call that spawned it.
        self._background: dict[str, asyncio.Task[None]] = {}
        # This is set when one of those ends, or a person steers.
        self._news = asyncio.Event()

    async def tools(self) -> list[Tool]:
        spec = describe(SpawnAgent)
        roles = "; ".join(
            f"{name}: {role.description or name}" for name, role in self._roles.items()
        )
        spec = spec.model_copy(update={"description": f"{spec.description} Roles: {roles}."})
        # The other two cost tokens only in a thread that has had a use for them.
        state = self._turn.ledger.state
        last = state.prompts.get(state.prompt)
        listed = last is not None and any(each.name == ApplyWorktree.name for each in last.tools)
        return [
            Tool(spec, self._prepare, concurrent=True),
            Tool(describe(WaitAgents), self._prepare_wait, listed=listed),
            Tool(describe(ApplyWorktree), self._prepare_apply, listed=listed),
        ]

    async def on_message(self, text: str) -> None:
        self._news.set()

    async def before_end(self) -> None:
        await self._wait()

    async def aclose(self) -> None:
        tasks = list(self._background.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._runner.kept:
            names = ", ".join(self._runner.kept)
            text = f"Subagents left changes that are not applied, in the worktrees {names}."
            self._turn.ledger.note(r.Injected(turn=self._turn.id, kind="note", text=text))
        for name in self._runner.kept:
            self._turn.warn(
                "A subagent's work is still in its worktree. Next: /worktrees, or "
                f"tandem worktree diff|apply|remove {name}"
            )

    async def _wait(self) -> None:
        """Waits until there is a message for the model, or no subagent is left to send one."""
        while self._background and not self._turn.state.unseen:
            self._news.clear()
            await self._news.wait()

    def _list_other_tools(self) -> None:
        self._turn.set_tools(
            replace(tool, listed=True) if name in (WaitAgents.name, ApplyWorktree.name) else tool
            for name, tool in self._turn.tools.items()
        )

    async def _prepare_wait(self, item_id: str, arguments: Arguments) -> Action:
        checked(WaitAgents, arguments)

        async def run() -> ToolOutput:
            await self._wait()
            follows = "A message follows. " if self._turn.state.unseen else ""
            return ToolOutput(ToolResult(text=f"{follows}Still running: {len(self._background)}."))

        return Action(run, DynamicToolCall(id=item_id, tool=WaitAgents.name, arguments={}))

    async def _prepare_apply(self, item_id: str, arguments: Arguments) -> Action:
        turn, name = self._turn, checked(ApplyWorktree, arguments).worktree
        if name in self._runner.busy:
            raise Busy(f"The subagent in {name} is still running. Call wait_agents first.")
        calls = (item for each in reversed(turn.ledger.state.history) for item in each.view.items)
        spawned = (call.subagent for call in calls if isinstance(call, DynamicToolCall))
        if not any(each and each.worktree == name for each in spawned):
            raise Forbidden(f"No subagent of this thread left a worktree named {name!r}.")
        worktree = await self._worktrees.get(name)
        async with self._worktrees.planned_merge(worktree) as (merge, skipped):
            plan = await asyncio.to_thread(plan_apply, turn.workspace, worktree, merge, skipped)
        edit = edit_action(turn, item_id, plan)

        async def run() -> ToolOutput:
            output = await edit.run()
            if not await self._runner.keep(worktree) and name in self._runner.kept:
                self._runner.kept.remove(name)
            return output

        changes = [{"path": str(c.path), "kind": c.kind, "diff": c.diff} for c in plan.changes]
        return replace(edit, run=run, details={"changes": changes})

    async def _prepare(self, item_id: str, arguments: Arguments) -> Action:
        call = checked(SpawnAgent, arguments)
        if (role := self._roles.get(call.role)) is None:
            raise BadArguments(
                f"There is no role {call.role!r}. Use one of: {', '.join(self._roles)}."
            )
        item = DynamicToolCall(
            id=item_id, tool=call.name, arguments=call.model_dump(exclude_unset=True)
        )

        async def run() -> ToolOutput:
            if not call.background:
                return ToolOutput(await self._runner.run(item, call, role), marked=True)
            # The call lasts until the worktree is made, so that it holds the files as they are now.
            ready: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._in_background(item, call, role, ready))
            self._background[item.id] = task
            started = await ready
            self._list_other_tools()
            return ToolOutput(ToolResult(text=started), process_id=item.id)

        writes = not for_subagent(self._turn.authority, role).no_escalation
        return Action(run, item, Keep("It gets a new worktree to write in.") if writes else None)

    async def _in_background(
        self,
        item: DynamicToolCall,
        call: SpawnAgent,
        role: SubagentRole,
        ready: asyncio.Future[str],
    ) -> None:
        """Runs a subagent, and sends its result to the model as a message."""
        turn, label = self._turn, ""
        result = ToolResult(text="It was stopped, since the turn ended.", is_error=True)

        def announce(number: int, worktree: str | None) -> None:
            nonlocal label
            label = f"Subagent {number} ({call.role})"
            place = f" in the worktree {worktree}" if worktree else ""
            if not ready.done():
                ready.set_result(f"{label} has started{place}. You get a message when it ends.")

        try:
            result = await self._runner.run(item, call, role, announce)
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
                return
            if not isinstance(error, TandemError):
                log.exception("A subagent failed")
            result = ToolResult(text=f"It failed. {error}", is_error=True)
        finally:
            del self._background[item.id]
            self._news.set()
            if ready.done() and not ready.cancelled() and not ready.exception():
                text = f"{label} has ended.\n{result.text}"
                turn.ledger.note(r.Injected(turn=turn.id, kind="subagent", text=text))
                turn.ledger.note(
                    r.ProcessEnded(
                        turn=turn.id,
                        item_id=item.id,
                        exit_code=int(result.is_error),
                        output=result.text if result.is_error else None,
                    )
                )
