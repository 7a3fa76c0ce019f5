"""The base class of a feature: its methods, its tools, and the events of threads that it follows.

A feature takes part in a turn through the `TurnPart` (see `agent/feature.py`) that `join` returns.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from tandem_protocol.base import Request, Wire
from tandem_protocol.kinds import Work
from tandem_protocol.methods.extensions import Extensions
from tandem_protocol.methods.threads import ThreadResume, ThreadStart
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.setup import Setup
from tandem_server.agent.slash import SlashCommand
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import TokenLookup
from tandem_server.threads.feed import Subscriber
from tandem_server.threads.live import LiveThread
from tandem_server.tools.base import TypedTool

# A request's type and the function that answers it. `rpc/router.py` makes these.
Handler = tuple[type[Request], Callable[..., Awaitable[Wire | bytes]]]
Run = Callable[[Turn], Awaitable[None]]


class Feature:
    """One feature of a daemon. Each method does nothing unless it is overridden."""

    # A feature is left out of other agents' tasks and of subagents' turns unless it sets these.
    # One that guards calls must set both, or those turns would go unguarded.
    serves_tasks = False
    serves_subagents = False
    # The tools that it adds to a turn. A tool with state comes from `TurnPart.tools` instead.
    tools: Sequence[type[TypedTool]] = ()
    # The names of those that come from there, if they are fixed, for checking hooks' matchers.
    other_tool_names: Sequence[str] = ()

    def handlers(self) -> list[Handler]:
        """Returns the RPC methods that it answers."""
        return []

    def runs(self) -> Mapping[Work, Run]:
        """Returns the work that it runs, each with its function. None may be run by another."""
        return {}

    def load(self, setup: Setup, warnings: list[str]) -> Any:
        """Reads its files for a turn, in a worker thread. Raising TandemError refuses the turn.

        The result is kept as `setup.loaded[self]`. A subagent gets what its parent loaded.
        """

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        """Returns its part in a turn that is starting."""
        return None

    async def list_extensions(self, setup: Setup, start: bool) -> Extensions:
        """Describes what `load` found, for people. With `start`, it may try its programs out."""
        return Extensions(data=[], warnings=[])

    async def commands(
        self, thread: LiveThread | None, setup: Setup, warnings: list[str]
    ) -> list[SlashCommand]:
        """Returns what a message can call as `/name`. `setup.loaded` is empty outside a turn."""
        return []

    def on_load(self, thread: LiveThread) -> None:
        """Runs when a thread has been made or read from disk, which may follow a crash."""

    def on_open(
        self, thread: LiveThread, client: Subscriber, request: ThreadStart | ThreadResume
    ) -> None:
        """Runs when a client starts or resumes a thread."""

    def on_detach(self, thread: LiveThread, client: Subscriber) -> None:
        """Runs when a client leaves a thread or the daemon."""

    def on_token_ended(self, name: str) -> None:
        """Runs when a token has been revoked or replaced, or has expired."""

    def check_tokens(self, thread: LiveThread, tokens: TokenLookup) -> None:
        """Ends whatever it keeps in the thread for a token that no longer works."""

    async def close_thread(self, thread: LiveThread) -> None:
        """Runs when a thread is unloaded or deleted, after its turn has ended."""

    async def before_delete(self, thread: LiveThread) -> None:
        """Runs when a thread has been closed, and its ledger is about to be deleted."""

    async def stop(self) -> None:
        """Runs when the daemon begins to stop, while its threads are still loaded."""

    async def aclose(self) -> None:
        """Runs when the daemon has closed its threads."""


def features_for(features: Sequence[Feature], setup: Setup) -> list[Feature]:
    """Returns the features that a turn with this setup gets."""
    is_task = setup.principal.role == "agent" or setup.authority.workspace_only
    return [
        feature
        for feature in features
        if (feature.serves_tasks or not is_task) and (feature.serves_subagents or not setup.parent)
    ]
