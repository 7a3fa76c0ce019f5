"""Lets a turn delegate to subagents, and tells each subagent its role."""

from collections.abc import Mapping
from dataclasses import dataclass

from tandem_protocol.kinds import Work
from tandem_protocol.methods.extensions import Extensions
from tandem_server.agent.definitions import Definition
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.loop import run_turn
from tandem_server.agent.setup import Setup
from tandem_server.agent.turn import Turn
from tandem_server.core.config import SubagentRole
from tandem_server.features.subagents.roles import find_agents
from tandem_server.features.subagents.runner import SpawnAgent
from tandem_server.features.subagents.tools import ApplyWorktree, SubagentTools, WaitAgents
from tandem_server.features.worktrees.registry import Worktrees
from tandem_server.threads.feature import Feature, Run
from tandem_server.threads.live import LiveThread
from tandem_server.threads.registry import Registry


@dataclass
class RoleBrief(TurnPart):
    """Tells a subagent its role."""

    role: SubagentRole

    def context(self) -> Mapping[str, str]:
        return {"role": self.role.instructions}


class SubagentsFeature(Feature):
    """Lets a turn delegate. A subagent's own thread cannot spawn further ones."""

    serves_subagents = True
    other_tool_names = (SpawnAgent.name, WaitAgents.name, ApplyWorktree.name)

    def __init__(self, threads: Registry, worktrees: Worktrees) -> None:
        self._threads = threads
        self._worktrees = worktrees

    def load(self, setup: Setup, warnings: list[str]) -> list[Definition[SubagentRole]]:
        return find_agents(setup, warnings)

    async def list_extensions(self, setup: Setup, start: bool) -> Extensions:
        rows = [each.listed("agent") for each in setup.loaded[self]]
        return Extensions(data=[], files=rows, warnings=[])

    def runs(self) -> Mapping[Work, Run]:
        return {"subagent": run_turn}

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        if parent := turn.setup.parent:
            return RoleBrief(parent.role)
        if turn.config.subagents.max_running and not thread.state.header.parent:
            defined = {each.name: each.value for each in turn.setup.loaded[self] if each.value}
            return SubagentTools(self._threads, self._worktrees, thread, turn, defined)
        return None
