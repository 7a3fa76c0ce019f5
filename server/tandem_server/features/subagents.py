"""Runs a turn's subagents: each is one turn of a thread of its own, with no more authority."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pydantic import Field

from tandem_protocol.items import DynamicToolCall, Subagent, TextInput, UserMessage
from tandem_protocol.kinds import TurnKind
from tandem_protocol.methods.extensions import Extensions
from tandem_protocol.turns import Turn as TurnView
from tandem_server.agent.definitions import Definition, find_agents
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.limits import remaining
from tandem_server.agent.loop import run_turn
from tandem_server.agent.setup import Parent, Setup
from tandem_server.agent.tool import Action, Arguments, BadArguments, Tool, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import Answer, Question
from tandem_server.core.config import SubagentRole
from tandem_server.core.conversation import ToolResult, new_id, new_thread_id
from tandem_server.core.errors import Busy, Forbidden, LimitExceeded, TandemError
from tandem_server.core.text import clip, escape_markers, marked
from tandem_server.features.worktrees.edit import describe_skipped, plan_apply
from tandem_server.features.worktrees.feature import new_worktree, run_setup
from tandem_server.features.worktrees.manager import Worktrees, uninterrupted
from tandem_server.features.worktrees.records import Status, Worktree
from tandem_server.ledger import records as r
from tandem_server.ledger.masks import masked, written_by_model
from tandem_server.ledger.turn_state import TurnState
from tandem_server.models.catalog import resolve
from tandem_server.policy.approval import Keep
from tandem_server.policy.authority import for_subagent, in_worktree
from tandem_server.policy.trust import find_checkout
from tandem_server.sandbox.git import find_repository
from tandem_server.threads.feature import Feature, Run
from tandem_server.threads.live import LiveThread
from tandem_server.threads.queue import Job
from tandem_server.threads.registry import Registry
from tandem_server.tools.base import Parameters, checked, describe
from tandem_server.tools.files import edit_action
from tandem_server.workspace.edits import SHOWN_FILES
from tandem_server.workspace.text import printable

log = logging.getLogger(__name__)

BUILT_IN_ROLES = {
    "explorer": SubagentRole(description="reads and reports"),
    "worker": SubagentRole(
        description="edits, in a worktree of its own", sandbox_mode="danger-full-access"
    ),
}

SUMMARY_CHARS = 8000
BRIEF = (
    "You are a subagent. Do your assignment alone, with no questions. Your final message is all "
    f"that goes back, so put everything that matters in it, in under {SUMMARY_CHARS} characters."
)
IN_WORKTREE = "You work in a worktree of your own. Leave your changes uncommitted."


class SpawnAgent(Parameters):
    """The arguments of the tool that hands a task to a subagent."""

    name = "spawn_agent"
    description = (
        "Only when the person asks you to delegate: a subagent with a fresh context does a task "
        "and reports. Calls in one reply run at once."
    )

    role: str
    task: str = Field(min_length=1, max_length=100_000, description="All that it needs to know.")
    background: bool = False


class WaitAgents(Parameters):
    """The arguments of the tool that waits for a subagent."""

    name = "wait_agents"
    description = "Wait until the next background subagent ends."


class ApplyWorktree(Parameters):
    """The arguments of the tool that brings a subagent's changes over."""

    name = "apply_worktree"
    description = "Merge a subagent's changes into the working folder, all or none."

    worktree: str


@dataclass(frozen=True)
class ParentsHumans:
    """Puts a subagent's questions to its parent's humans.

    A grant on the parent's thread does not answer them.
    """

    parent: LiveThread
    turn: TurnState
    item: DynamicToolCall
    subagent: Subagent
    threads: Registry

    async def ask(self, turn_id: str, question: Question) -> Answer:
        # Clients get the question itself and not its record, so it is masked here.
        state = self.threads.live[self.subagent.thread_id].state
        turn = state.turns[turn_id]
        written = written_by_model(turn)
        mask = partial(state.secrets.mask_output, reader=turn.authority, shown=written)
        subject = question.subject and mask(question.subject)
        question = replace(question, item=masked(question.item, mask), subject=subject)
        reason = f"A subagent ({self.subagent.role}) asks. {question.reason}"
        relayed = (self.subagent, self.item)
        answer = await self.parent.approvals.ask(
            self.turn.id,
            replace(question, reason=reason, grant_key=None, grant=None, relayed=relayed),
        )
        if answer.decision == "cancel":
            self.parent.queue.stop(self.turn)
        return answer


class Subagents(TurnPart):
    """Offers a turn `spawn_agent`, and runs the subagents that it spawns."""

    def __init__(
        self,
        threads: Registry,
        worktrees: Worktrees,
        parent: LiveThread,
        turn: Turn,
        defined: dict[str, SubagentRole],
    ) -> None:
        self._threads = threads
        self._worktrees = worktrees
        self._parent = parent
        self._turn = turn
        self._roles = BUILT_IN_ROLES | defined | turn.config.subagents.roles
        self._slots = asyncio.Semaphore(turn.config.subagents.max_running)
        self._spawned = 0
        # The subagents in the background, each by the id of the call that spawned it.
        self._background: dict[str, asyncio.Task[None]] = {}
        # This is set when one of those ends, or a person steers.
        self._news = asyncio.Event()
        # The worktrees of this turn's subagents, as long as those run and after they have ended.
        self._busy: set[str] = set()
        self._kept: list[str] = []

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
        if self._kept:
            names = ", ".join(self._kept)
            text = f"Subagents left changes that are not applied, in the worktrees {names}."
            self._turn.ledger.note(r.Injected(turn=self._turn.id, kind="note", text=text))
        for name in self._kept:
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
        turn = self._turn
        for name in (WaitAgents.name, ApplyWorktree.name):
            turn.tools[name] = replace(turn.tools[name], listed=True)
        turn.prompt_hash = None

    async def _prepare_wait(self, item_id: str, arguments: Arguments) -> Action:
        checked(WaitAgents, arguments)

        async def run() -> ToolOutput:
            await self._wait()
            follows = "A message follows. " if self._turn.state.unseen else ""
            return ToolOutput(ToolResult(text=f"{follows}Still running: {len(self._background)}."))

        return Action(run, DynamicToolCall(id=item_id, tool=WaitAgents.name, arguments={}))

    async def _prepare_apply(self, item_id: str, arguments: Arguments) -> Action:
        turn, name = self._turn, checked(ApplyWorktree, arguments).worktree
        if name in self._busy:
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
            if not await self._keep(worktree) and name in self._kept:
                self._kept.remove(name)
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
                return ToolOutput(await self._spawn(item, call, role), marked=True)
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
            result = await self._spawn(item, call, role, announce)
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

    async def _spawn(
        self,
        item: DynamicToolCall,
        call: SpawnAgent,
        role: SubagentRole,
        announce: Callable[[int, str | None], None] = lambda *_: None,
    ) -> ToolResult:
        """Runs a subagent to its end. `announce` gets its number and worktree as it starts."""
        if self._spawned == (limit := self._turn.config.subagents.max_per_turn):
            raise LimitExceeded(
                f"This turn has had {limit} subagents, the most that subagents.max_per_turn "
                "allows. Do the rest yourself."
            )
        self._spawned += 1
        number, subagent = self._spawned, Subagent(thread_id=new_thread_id(), role=call.role)
        worktree, child = None, TurnState(TurnView(id=""))
        if not for_subagent(self._turn.authority, role).no_escalation:
            await asyncio.to_thread(_require_own_git_data, self._turn.authority.workspace)
            worktree = await new_worktree(self._worktrees, self._turn.setup, carry=True)
            subagent.worktree = worktree.name
            self._busy.add(worktree.name)
        try:
            announce(number, subagent.worktree)
            async with self._slots:
                setup = await self._setup_for(item, subagent, role, worktree)
                async with self._started(item, subagent, call.task, setup) as (thread, child):
                    await thread.queue.wait(child)
        finally:
            work = await uninterrupted(self._settle(item, subagent, child, worktree))
        summary = clip(child.view.answer or "", SUMMARY_CHARS)
        # A message is put between markers as a whole.
        report = marked("subagent", summary) if summary and not call.background else summary
        return _result(child.view, report, work)

    async def _settle(
        self, item: DynamicToolCall, subagent: Subagent, child: TurnState, worktree: Worktree | None
    ) -> Status | None:
        """Records a subagent's end. Returns the work that it left, if any."""
        turn, work = self._turn, None
        if worktree:
            self._busy.remove(worktree.name)
            if await self._keep(worktree):
                work = await self._worktrees.status(worktree)
                self._kept.append(worktree.name)
                self._list_other_tools()
        ended = {
            "summary": clip(child.view.answer or "", SUMMARY_CHARS),
            "worktree": work and work.worktree.name,
            "files": work and [printable(name) for name in work.files[:SHOWN_FILES]],
        }
        if child.id:
            turn.ledger.note(
                r.SubagentEnded(
                    turn=turn.id,
                    item_id=item.id,
                    subagent=subagent.model_copy(update=ended),
                    usage=child.bill.usage,
                    cost_usd=child.bill.cost_usd,
                )
            )
        return work

    async def _setup_for(
        self,
        item: DynamicToolCall,
        subagent: Subagent,
        role: SubagentRole,
        worktree: Worktree | None,
    ) -> Setup:
        turn = self._turn
        setup = replace(turn.setup, workspace=turn.workspace)
        authority, project = for_subagent(turn.authority, role), setup.project
        problems: list[str] = []
        if worktree:
            authority = in_worktree(authority, worktree.cwd, worktree.origin)
            root = worktree.path / project.root.relative_to(worktree.origin)
            project = replace(project, root=root, cwd=worktree.cwd)
            problems = await run_setup(self._parent.services, setup, turn.env, worktree)
            for warning in (*worktree.notes, *problems):
                turn.warn_once(warning)
        chosen = role.model_dump(include={"model", "model_reasoning_effort"}, exclude_none=True)
        config = setup.config.model_copy(update=chosen)
        target = await resolve(config, turn.env, turn.services.catalog) if chosen else setup.target
        humans = ParentsHumans(self._parent, turn.state, item, subagent, self._threads)
        texts = (BRIEF, IN_WORKTREE if worktree else "", *problems, role.instructions)
        return replace(
            setup,
            config=config,
            workspace=setup.workspace.under(authority),
            project=project,
            warnings=(),
            rules=tuple(turn.rules),
            target=target,
            parent=Parent(turn.state, humans, turn.spending, " ".join(filter(None, texts)), role),
        )

    @asynccontextmanager
    async def _started(
        self, item: DynamicToolCall, subagent: Subagent, task: str, setup: Setup
    ) -> AsyncIterator[tuple[LiveThread, TurnState]]:
        """Starts the subagent's turn, which is over once this block is left in any way."""
        turn, registry, thread_id = self._turn, self._threads, subagent.thread_id
        parents = turn.state.request
        assert parents is not None
        header = r.ThreadCreated(
            id=thread_id,
            cwd=setup.authority.workspace,
            creator=parents.principal,
            settings={},
            cache_key=thread_id,
            parent=turn.thread_id,
        )
        header.checkout = await asyncio.to_thread(find_checkout, Path(header.cwd))
        request = r.TurnQueued(
            turn=new_id(),
            kind="subagent",
            principal=parents.principal,
            sender=parents.sender,
            message=UserMessage(id=new_id(), content=[TextInput(text=task)]),
            budget=remaining(turn),
            cancel_on_disconnect=True,
        )
        await registry.create(header, ephemeral=turn.ledger.path is None)
        async with registry.using(thread_id) as thread:
            turn.ledger.record(r.Spawned(turn=turn.id, item_id=item.id, subagent=subagent))
            thread.ledger.record(request)
            child = thread.state.turns[request.turn]
            thread.queue.add(Job(child, turn.env, setup))
            try:
                yield thread, child
            finally:
                thread.queue.stop(child, "The turn that spawned it was interrupted.")
                await thread.queue.wait(child)

    async def _keep(self, worktree: Worktree) -> bool:
        """Removes the worktree unless it holds any work. Returns True if it is still there."""
        try:
            await self._worktrees.remove(worktree.name)
        except TandemError:
            return True
        return False


def _require_own_git_data(workspace: str) -> None:
    """Raises unless the workspace's `.git` leads to its own repository.

    A command can make a `.git` that leads anywhere, and the daemon's git has no sandbox.
    """
    repository = find_repository(Path(workspace))
    if repository and (not repository.acknowledges_root() or repository.has_links()):
        raise Forbidden(
            f"{repository.root / '.git'} leads to git data that is not this folder's, so no "
            "worktree was made. Do the work yourself."
        )


def _result(child: TurnView, report: str, work: Status | None) -> ToolResult:
    lines = []
    if failed := child.status != "completed":
        why = f" {clip(child.error.message, SUMMARY_CHARS)}" if child.error else ""
        lines.append(f"Its turn ended as {child.status}.{why}")
    if work:
        lines.append(
            f"Its changes are in {work.worktree.path}, and not in the working folder until you "
            f'call apply_worktree with "{work.worktree.name}". Files changed: {len(work.files)}'
        )
        lines += map(printable, work.files[:SHOWN_FILES])
        lines += filter(
            None, [describe_skipped(work.skipped) if work.skipped else "", work.problem]
        )
    text = [report or "The subagent gave no summary.", *map(escape_markers, lines)]
    return ToolResult(text="\n".join(text), is_error=failed)


class SubagentsFeature(Feature):
    """Lets a turn delegate. A subagent's own thread cannot spawn further ones."""

    other_tool_names = (SpawnAgent.name, WaitAgents.name, ApplyWorktree.name)

    def __init__(self, threads: Registry, worktrees: Worktrees) -> None:
        self._threads = threads
        self._worktrees = worktrees

    def load(self, setup: Setup, warnings: list[str]) -> list[Definition[SubagentRole]]:
        return find_agents(setup, warnings)

    async def list_extensions(self, setup: Setup, start: bool) -> Extensions:
        rows = [each.listed("agent") for each in setup.loaded[self]]
        return Extensions(data=[], files=rows, warnings=[])

    def runs(self) -> Mapping[TurnKind, Run]:
        return {"subagent": run_turn}

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        if turn.config.subagents.max_running and not thread.state.header.parent:
            defined = {each.name: each.value for each in turn.setup.loaded[self] if each.value}
            return Subagents(self._threads, self._worktrees, thread, turn, defined)
        return None
