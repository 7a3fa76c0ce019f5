"""Takes one turn from its request to its end: its setup, its features, its tools and its work."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tandem_protocol.events import DiffUpdated
from tandem_protocol.kinds import KINDS, Work
from tandem_protocol.text import first_few
from tandem_server.agent import commands
from tandem_server.agent.compaction import Compactor
from tandem_server.agent.loop import run_turn
from tandem_server.agent.setup import Setup, authority_now, load_rules, load_setup
from tandem_server.agent.spans import SpanRecorder
from tandem_server.agent.terminals import Terminals
from tandem_server.agent.tool import Tool
from tandem_server.agent.turn import Services, Turn
from tandem_server.core.checkpoints import TurnFiles
from tandem_server.core.errors import ConfigError, Forbidden, TandemError
from tandem_server.core.runner_files import version_changes
from tandem_server.core.tasks import uninterrupted
from tandem_server.ledger import records as r
from tandem_server.ledger.history import history_of
from tandem_server.ledger.turn_state import TurnState
from tandem_server.models.catalog import resolve
from tandem_server.models.request import HistoryEncoder
from tandem_server.policy.access import require_bindable, require_folder, require_project
from tandem_server.threads.feature import Feature, Run, features_for
from tandem_server.threads.live import LiveThread
from tandem_server.tools.base import TypedTool, bind
from tandem_server.tools.files import EDIT_TOOLS, ReadFile, edit_tools
from tandem_server.tools.shell import ExecCommand, WriteStdin
from tandem_server.workspace.checkpoints.coverage import format_paths
from tandem_server.workspace.masks import copied_secrets

MAX_LISTED_CHANGES = 1000
CORE_TOOLS: tuple[type[TypedTool], ...] = (ExecCommand, WriteStdin, ReadFile, *EDIT_TOOLS)


async def _run_compaction(turn: Turn) -> None:
    await Compactor(turn).compact_on_request(turn.request.focus)


async def _run_notice(turn: Turn) -> None:
    """Does nothing, since a notice only has to be on record."""


# How the core's own kinds of turn run. Features add the others.
CORE_RUNS: Mapping[Work, Run] = {
    "message": run_turn,
    "compact": _run_compaction,
    "shell": commands.run_own_command,
    "notice": _run_notice,
}


class TurnRunner:
    """Runs the turns of one thread. Its queue calls `prepare`, `start`, `run` and `finish`."""

    def __init__(self, features: Sequence[Feature], thread: LiveThread) -> None:
        self._features = features
        self._thread = thread
        self._warned: set[str] = set()
        # This turn was interrupted, and what its last command still writes counts as its work.
        self._interrupted: Turn | None = None
        self._settling = asyncio.Lock()
        self._encoder = HistoryEncoder()
        self._runs = dict(CORE_RUNS)
        for feature in features:
            if taken := self._runs.keys() & feature.runs().keys():
                raise ValueError(f"{type(feature).__name__} is a second runner of {min(taken)!r}.")
            self._runs |= feature.runs()

    async def prepare(self, request: r.TurnQueued, env: Mapping[str, str]) -> Setup:
        """Works out what the turn will run with. What raises here refuses the turn."""
        services, state, traits = self._thread.services, self._thread.state, KINDS[request.kind]
        if traits.spawned:
            raise Forbidden(
                "A subagent's turn runs only with the setup that its parent made for it."
            )

        def read() -> Setup:
            setup = load_setup(
                services.home,
                state,
                request.principal,
                env,
                cwd=request.cwd,
                settings=request.settings,
                max_sandbox=request.max_sandbox,
                trust=request.trust,
                read_only=traits.read_only or bool(request.side_question),
            )
            if request.principal.role == "script":  # A person may have moved the thread since.
                require_folder(request.principal, setup.authority.workspace, services.home)
            elif request.principal.role == "agent":
                require_project(Path(setup.authority.workspace))
            if not traits.needs_model:
                return setup
            if not (state.turns.in_use or request.principal.role == "agent"):
                history_of(state, None)  # This unpacks a long thread's context, off the event loop.
            rules, warnings = load_rules(setup), list(setup.warnings)
            loaded: dict[object, Any] = {
                feature: feature.load(setup, warnings)
                for feature in features_for(self._features, setup)
            }
            return replace(setup, rules=rules, loaded=loaded, warnings=tuple(warnings))

        setup = await asyncio.to_thread(read)
        if not traits.needs_model:
            return setup
        if state.binding:
            require_bindable(setup.authority)
        try:
            return replace(setup, target=await resolve(setup.config, env, services.catalog))
        except ConfigError as error:
            if not (kept := state.kept_choice) or kept.provider != setup.config.model_provider:
                raise
            raise type(error)(
                f"{error} This thread has been using {kept.provider}, and does not follow the "
                "default. To move it, use /model, or pass -c model_provider=NAME."
            ) from error

    def start(self, state: TurnState, setup: Setup) -> Turn:
        """Records that the turn has started, and with what authority."""
        thread, target = self._thread, setup.target
        services, ledger, publish = thread.services, thread.ledger, thread.feed.publish
        window = target.context_window if target else None
        model = target.choice.model if target else None
        authority = authority_now(ledger.state, state, setup)
        # A subagent takes over the secrets that its parent knows.
        ledger.state.secrets = setup.workspace.secrets
        ledger.record(
            r.TurnStarted(turn=state.id, authority=authority, model=model, context_window=window)
        )
        terminals = thread.terminals
        if state.is_task or state.traits.spawned:
            # It can neither see the person's processes nor leave any behind.
            terminals = Terminals(services.launcher, ledger, publish)
        root, boundaries = setup.authority.workspace, setup.workspace.boundaries
        tracker = services.checkpoints.track(thread.id, root, boundaries)
        if setup.authority.sandbox == "read-only":
            tracker.postpone()
        spans = SpanRecorder(ledger, state, tracker, self._warned)
        humans = setup.parent.humans if setup.parent else thread.approvals
        turn = Turn(services, setup, ledger, state, terminals, spans, humans, publish, self._warned)
        if not state.is_task:  # Its history goes on from that of the turn before.
            turn.encoder = self._encoder
        if turn.traits.needs_model:
            parts = (feature.join(thread, turn) for feature in features_for(self._features, setup))
            turn.parts = [part for part in parts if part]
        if turn.request.message and any(part.screens_messages for part in turn.parts):
            ledger.note(r.Withheld(turn=turn.id, pending=True))
        return turn

    async def run(self, turn: Turn) -> None:
        """Gives the turn its tools, and does the work of its kind."""
        if turn.traits.needs_model:
            for warning in (*turn.setup.warnings, *turn.target.notes):
                turn.warn_once(warning)
            await self._begin(turn)
        await self._runs[turn.request.work](turn)

    async def finish(self, turn: Turn, interrupted: bool) -> None:
        """Cleans up after `run`, however that ended. An interrupt does not reach it."""
        for part in turn.parts:
            await part.aclose()
        if turn.terminals is not self._thread.terminals:
            await turn.terminals.aclose()
        if interrupted and await turn.spans.outlast_call():
            self._interrupted = turn
            await self._report_changes(turn, await turn.spans.files_so_far())
        else:
            await self._stop_tracking(turn)

    async def settle_files(self) -> None:
        """Ends the count of an interrupted turn's changes, before a turn or an undo needs it."""

        async def settle() -> None:
            async with self._settling:
                if turn := self._interrupted:
                    try:
                        await self._stop_tracking(turn)
                    finally:
                        self._interrupted = None

        if self._interrupted:
            await uninterrupted(settle())

    async def _stop_tracking(self, turn: Turn) -> None:
        await turn.spans.aclose()
        await turn.services.checkpoints.release(turn.spans.tracker, turn.config.limits.undo_bytes)
        await self._report_changes(turn, turn.state.files)

    async def _report_changes(self, turn: Turn, turn_files: TurnFiles) -> None:
        try:
            changed = await turn.services.checkpoints.counted_diff(turn_files)
        except TandemError as error:
            turn.warn(f"The turn's diff cannot be shown. {error}")
            return
        if names := format_paths(changed.destroyed, turn_files.root):
            said = f"Commands deleted or replaced ignored files: {names}. Undo can bring them back."
            if said not in turn.state.view.warnings:  # An interrupted turn is reported twice.
                turn.warn(said)
        if files := changed.files:
            listed = files[:MAX_LISTED_CHANGES]
            record = r.FilesChanged(
                turn=turn.id, count=len(files), changes=listed, spans=changed.spans
            )
            record.only_versions = (
                version_changes(changed.text, listed, turn.state.files.root) or None
            )
            turn.ledger.note(record)
        if diff := turn.ledger.state.secrets.mask_output(changed.text, turn.authority):
            turn.publish(DiffUpdated(thread_id=turn.thread_id, turn_id=turn.id, diff=diff))
        if diff != changed.text:
            with suppress(TandemError):  # Without a working git, nothing can be committed.
                await self._warn_of_secrets(turn, changed.text, turn_files.root)

    async def _warn_of_secrets(self, turn: Turn, diff: str, root: str) -> None:
        if copied := await copied_secrets(turn.ledger.state.secrets, diff, root):
            said = (
                f"The real value of {first_few(copied, 5, '; of ')}, which git does not ignore. "
                "Tandem only shows it masked. Remove it before you commit, and from any commit."
            )
            if said not in turn.state.view.warnings:
                turn.warn(said)
                if turn.state.view.status == "inProgress":
                    turn.ledger.note(r.Injected(turn=turn.id, kind="note", text=said))

    async def _begin(self, turn: Turn) -> None:
        """Starts the features' parts, and shows them the message before any model gets it."""
        message = turn.request.message
        try:
            await self._offer_tools(turn)
            for part in turn.parts:
                await part.on_start()
            if message:
                await turn.screen(message.text)
        except BaseException as error:
            # Otherwise the message would join the history, and the next turn would send it.
            if message and (turn.state.awaits_screening or isinstance(error, Forbidden)):
                turn.ledger.note(r.Withheld(turn=turn.id))
            raise

    async def _offer_tools(self, turn: Turn) -> None:
        """Fills the turn's toolbox, which is the first gate. The order is fixed, for caches."""
        typed = await typed_tools(self._features, turn.setup, turn.services, turn.state.view.model)
        tools = [bind(tool, turn, listed=listed) for tool, listed in typed.items()]
        for part in turn.parts:
            tools += await part.tools()
        if parent := turn.setup.parent:
            tools = [tool for tool in tools if parent.role.permits(tool.spec.name)]
        first: dict[str, Tool] = {}
        for tool in tools:
            if first.setdefault(tool.spec.name, tool) is not tool:
                turn.warn_once(f"Two tools are named {tool.spec.name}. The second is left out.")
        turn.set_tools(first.values())


async def typed_tools(
    features: Sequence[Feature], setup: Setup, services: Services, model: str | None
) -> dict[type[TypedTool], bool]:
    """Returns the core's tools and those that features declare, each with whether it is listed.

    A person gets the same ones in every sandbox mode, so that changing it keeps providers' caches.
    """
    config = setup.config
    tools: dict[type[TypedTool], bool] = {}
    if (
        not setup.authority.workspace_only
        or (await services.launcher.status(config.sandbox_backend)).masks_secrets
    ):
        tools |= {ExecCommand: True, WriteStdin: True}
    tools[ReadFile] = True
    tools |= edit_tools(config, model)
    for feature in features_for(features, setup):
        tools |= dict.fromkeys(feature.tools, True)
    return tools
