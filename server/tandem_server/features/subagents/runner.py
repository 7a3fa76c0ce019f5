"""Runs a subagent from its setup to its report, in a worktree if it may write."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from tandem_protocol.items import DynamicToolCall, Subagent, TextInput, UserMessage
from tandem_protocol.turns import Turn as TurnView
from tandem_server.agent.limits import remaining
from tandem_server.agent.setup import Parent, Setup
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import Answer, Question
from tandem_server.core.config import SubagentRole
from tandem_server.core.conversation import ToolResult, new_id, new_thread_id
from tandem_server.core.errors import Forbidden, LimitExceeded, TandemError
from tandem_server.core.repository import find_repository
from tandem_server.core.tasks import uninterrupted
from tandem_server.core.text import clip, escape_markers, marked
from tandem_server.features.worktrees.apply import describe_skipped
from tandem_server.features.worktrees.extras import current_notes
from tandem_server.features.worktrees.feature import new_worktree, run_setup
from tandem_server.features.worktrees.records import Status, Worktree
from tandem_server.features.worktrees.registry import Worktrees
from tandem_server.ledger import records as r
from tandem_server.ledger.masks import masked, written_by_model
from tandem_server.ledger.turn_state import TurnState
from tandem_server.models.catalog import resolve
from tandem_server.policy.authority import for_subagent, in_worktree
from tandem_server.policy.trust import find_checkout
from tandem_server.threads.live import LiveThread
from tandem_server.threads.queue import Job
from tandem_server.threads.registry import Registry
from tandem_server.tools.base import Parameters
from tandem_server.workspace.edits import SHOWN_FILES
from tandem_server.workspace.text import printable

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


class ParentsHumans(Struct, frozen=True):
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


class SubagentRunner:
    """Runs one turn's subagents. `on_kept` is called when one leaves work in its worktree."""

    def __init__(
        self,
        threads: Registry,
        worktrees: Worktrees,
        parent: LiveThread,
        turn: Turn,
        on_kept: Callable[[], None],
    ) -> None:
        self._threads = threads
        self._worktrees = worktrees
        self._parent = parent
        self._turn = turn
        self._on_kept = on_kept
        self._slots = asyncio.Semaphore(turn.config.subagents.max_running)
        self._spawned = 0
        # The worktrees of the subagents that are running, and of those that have left work.
        self.busy: set[str] = set()
        self.kept: list[str] = []

    async def run(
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
            self.busy.add(worktree.name)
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
            self.busy.remove(worktree.name)
            if await self.keep(worktree):
                work = await self._worktrees.status(worktree)
                self.kept.append(worktree.name)
                self._on_kept()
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
            for warning in (*await asyncio.to_thread(current_notes, worktree), *problems):
                turn.warn_once(warning)
        chosen = role.model_dump(include={"model", "model_reasoning_effort"}, exclude_none=True)
        if role.model and setup.detects_provider:
            chosen["model_provider"] = None
        config = setup.config.model_copy(update=chosen)
        target = await resolve(config, turn.env, turn.services.catalog) if chosen else setup.target
        humans = ParentsHumans(self._parent, turn.state, item, subagent, self._threads)
        texts = (BRIEF, IN_WORKTREE if worktree else "", *problems, role.instructions)
        role = role.model_copy(update={"instructions": " ".join(filter(None, texts))})
        return replace(
            setup,
            config=config,
            workspace=setup.workspace.under(authority),
            project=project,
            warnings=(),
            rules=tuple(turn.rules),
            target=target,
            parent=Parent(turn.state, humans, turn.spending, role),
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

    async def keep(self, worktree: Worktree) -> bool:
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
