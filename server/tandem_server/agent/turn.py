"""A running turn, as the loop, the tools and the features all see it."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from tandem_protocol.events import Notification
from tandem_protocol.home import Home
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.setup import Setup, Spending
from tandem_server.agent.spans import SpanRecorder, added_folders
from tandem_server.agent.terminals import Terminals
from tandem_server.agent.tool import Tool, Toolbox
from tandem_server.core.authority import Approver, Authority
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import Ledger
from tandem_server.ledger.turn_state import TurnState
from tandem_server.models.catalog import Catalog, Target
from tandem_server.models.client import ModelClient
from tandem_server.models.prompt_meter import PromptMeter
from tandem_server.models.request import HistoryEncoder
from tandem_server.policy.grants import grants_in
from tandem_server.policy.rule_files import has_lapsed
from tandem_server.policy.rules import Ruling, judge
from tandem_server.sandbox.launcher import Launcher
from tandem_server.sandbox.view import host_names_in_tmp
from tandem_server.workspace.checkpoints.tracker import Checkpoints
from tandem_server.workspace.paths import TempFolder, Workspace
from tandem_server.workspace.versions import Versions


class Services:
    """What all of a daemon's threads share."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.launcher = Launcher(home)
        self.checkpoints = Checkpoints(home)
        self.versions = Versions(self.checkpoints.store)
        self.catalog = Catalog(home)
        self.models = ModelClient()

    async def aclose(self) -> None:
        for part in (self.launcher, self.checkpoints, self.catalog, self.models):
            await part.aclose()


class Turn:
    """A turn from its start to its end. What must outlast it goes into `ledger`."""

    # The model that the next request goes to. A turn that needs no model has none.
    target: Target

    def __init__(
        self,
        services: Services,
        setup: Setup,
        ledger: Ledger,
        state: TurnState,
        terminals: Terminals,
        spans: SpanRecorder,
        humans: Approver,
        publish: Callable[[Notification], None],
        warned: set[str],
    ) -> None:
        self.services = services
        self.setup = setup
        self.ledger = ledger
        self.state = state
        self.terminals = terminals
        # This takes snapshots around the commands that may write, for undo and the turn's diff.
        self.spans = spans
        self._covered_roots: tuple[str, ...] = ()
        # This puts approvals to the people on the thread.
        self.humans = humans
        # This sends an event that has no record.
        self.publish = publish
        # The warnings that the thread has had since it was loaded.
        self.warned = warned

        self.traits = state.traits
        self.config = setup.config
        self.project = setup.project
        self.env = setup.env
        # Commands get this one. A feature may change it before the first request.
        self.command_env = setup.env
        self.rules = list(setup.rules)
        self.spending = setup.parent.spending if setup.parent else Spending()
        self.context_window = setup.target.context_window if setup.target else None
        if setup.target:
            self.target = setup.target
        self._workspace = setup.workspace

        self.parts: list[TurnPart] = []
        self.tools: Toolbox = {}
        # The folders in which the turn has read, edited or run something.
        self.visited: set[Path] = set()
        # The files that it has read or edited, and whether an instruction waits for some such file.
        self.touched: set[Path] = set()
        self.awaits_files = False
        # The deadlines of the model's waits for commands, which a steer brings forward.
        self.waits: set[asyncio.Timeout] = set()
        # The hash of the base instructions and tools, once a request has needed it.
        self.prompt_hash: str | None = None
        # The models that the turn has used or found unusable, each with its provider.
        self.tried_models: list[tuple[str, str]] = []
        self.prompt_meter = PromptMeter()
        self.encoder = HistoryEncoder()

    @property
    def request(self) -> r.TurnQueued:
        assert self.state.request is not None
        return self.state.request

    @property
    def id(self) -> str:
        return self.state.id

    @property
    def thread_id(self) -> str:
        return self.ledger.state.id

    @property
    def workspace(self) -> Workspace:
        """Follows the turn's authority, which a human may change at any moment."""
        if (authority := self.state.authority) and authority is not self._workspace.authority:
            self._workspace = replace(self._workspace, authority=authority, temp=None)
        return self._workspace

    async def share_temp_folder(self) -> None:
        """Makes the file tools find in /tmp and $TMPDIR what this turn's commands do."""
        await self.terminals.processes.hide_outputs_from(self.authority)
        workspace = self.workspace
        authority = workspace.authority
        if workspace.temp or authority.workspace_only:
            return
        temp = TempFolder(self.env.get("TMPDIR") or "/tmp")
        if authority.sandboxed:
            status = await self.terminals.launcher.status(self.config.sandbox_backend)
            if status.backend:
                path, names = await self.terminals.processes.temp_for(authority), None
                if status.backend == "bubblewrap":
                    names = host_names_in_tmp(authority, self.env, path, workspace.boundaries)
                temp = TempFolder(str(path), private=True, host_names=names)
        if self.workspace is workspace:  # A human may have narrowed the turn meanwhile.
            self._workspace = replace(workspace, temp=temp)

    @property
    def authority(self) -> Authority:
        return self.workspace.authority

    async def ruling_on(self, command: str) -> Ruling:
        """Judges a command line by the rules, and by the thread's grants where those serve."""
        served = self.state.by_human and self.authority.may_ask
        grants = grants_in(self.ledger.state.grants if served else (), self.authority.sandbox)
        if not (self.rules or grants):
            return Ruling()
        # A rule's token may have ended while the turn was being set up. This is read in the thread.
        rules = (rule for rule in tuple(self.rules) if not has_lapsed(self.services.home, rule))
        return await asyncio.to_thread(lambda: judge(command, list(rules), grants))

    def set_tools(self, tools: Iterable[Tool]) -> None:
        """Replaces the turn's tools. The next request lists them in this order."""
        self.tools, self.prompt_hash = {tool.spec.name: tool for tool in tools}, None

    async def screen(self, text: str) -> None:
        """Raises Forbidden if a feature keeps a sender's text from the model."""
        for part in self.parts:
            await part.on_message(text)

    async def before_writing(self) -> None:
        """Lets undo cover what follows.

        Call it ahead of anything but an edit tool that may change files.
        """
        if (roots := self.authority.writable_roots) != self._covered_roots:
            boundaries = self.workspace.boundaries
            folders = await asyncio.to_thread(added_folders, self.authority, boundaries, self.env)
            await self.spans.cover(folders, boundaries)
            self._covered_roots = roots
        await self.spans.open()

    def touch(self, file: Path) -> None:
        """Notes that the turn has read or edited a file, to which more instructions may apply."""
        self.touched.add(file)
        self.visited.add(file.parent)

    def tell(self, kind: str, text: str) -> None:
        """Leaves the model a message for its next step, between markers that name the kind."""
        self.ledger.record(r.Injected(turn=self.id, kind=kind, text=text))

    def warn(self, message: str) -> None:
        self.ledger.note(r.Warned(turn=self.id, message=message))

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            self.warn(message)
