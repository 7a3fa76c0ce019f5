"""Builds the daemon out of the core and the features. Importing this loads all of its code."""

import asyncio
import socket
from collections.abc import Mapping

from tandem_protocol.home import Home
from tandem_protocol.threads import build_shared_validators
from tandem_server.core.files import Installation
from tandem_server.features.blame.feature import BlameFeature
from tandem_server.features.board.feature import BoardFeature
from tandem_server.features.bridge.feature import BridgeFeature
from tandem_server.features.bridge.proposals import ProposalsFeature
from tandem_server.features.bridge.senders import SendersFeature
from tandem_server.features.checks import ChecksFeature
from tandem_server.features.client_tools import ClientToolsFeature
from tandem_server.features.commands import CommandsFeature
from tandem_server.features.commits import CommitsFeature
from tandem_server.features.export import ExportFeature
from tandem_server.features.goals.feature import GoalsFeature
from tandem_server.features.hooks.feature import HooksFeature
from tandem_server.features.hooks.permissions import PermissionsFeature
from tandem_server.features.imports.feature import ImportFeature
from tandem_server.features.lsp.feature import LanguageServersFeature
from tandem_server.features.mcp.feature import McpFeature
from tandem_server.features.memories.feature import MemoriesFeature
from tandem_server.features.plan import PlanFeature
from tandem_server.features.processes import ProcessesFeature
from tandem_server.features.questions import QuestionsFeature
from tandem_server.features.recall import RecallFeature
from tandem_server.features.revert import RevertFeature
from tandem_server.features.review import ReviewFeature
from tandem_server.features.side_question import SideQuestionFeature
from tandem_server.features.skills import SkillsFeature
from tandem_server.features.subagents.feature import SubagentsFeature
from tandem_server.features.undo import UndoFeature
from tandem_server.features.usage.feature import UsageFeature
from tandem_server.features.web.feature import WebFeature
from tandem_server.features.worktrees.feature import WorktreesFeature
from tandem_server.features.worktrees.records import Records
from tandem_server.features.worktrees.registry import Worktrees
from tandem_server.ledger.records import record_parser
from tandem_server.rpc.daemon import Daemon
from tandem_server.rpc.listener import Listener
from tandem_server.rpc.methods import codex, extensions, models, threads, turns
from tandem_server.rpc.methods import daemon as daemon_methods
from tandem_server.rpc.router import Router
from tandem_server.threads.feature import Feature
from tandem_server.workspace.writes import intents_folder, recover_writes

SETTLED_S = 0.2


def features(daemon: Daemon) -> list[Feature]:
    """Returns every feature. The order is that of their tools and context in each request."""
    worktrees = Worktrees(daemon.home)
    return [
        PlanFeature(),
        RecallFeature(),
        PermissionsFeature(),
        HooksFeature(daemon.threads),
        CommitsFeature(),
        GoalsFeature(),
        BridgeFeature(),
        SendersFeature(),
        ProposalsFeature(),
        SubagentsFeature(daemon.threads, worktrees),
        MemoriesFeature(),
        CommandsFeature(daemon.threads),
        SkillsFeature(),
        McpFeature(daemon),
        ClientToolsFeature(),
        WebFeature(),
        QuestionsFeature(),
        LanguageServersFeature(daemon.services.launcher),
        ChecksFeature(),
        ReviewFeature(),
        SideQuestionFeature(),
        ProcessesFeature(),
        ImportFeature(),
        UndoFeature(),
        UsageFeature(daemon.home),
        BlameFeature(
            daemon.home, daemon.services.checkpoints.store, Records(daemon.home).applied_files
        ),
        ExportFeature(),
        RevertFeature(),
        WorktreesFeature(worktrees),
        BoardFeature(daemon.threads),
    ]


def _prepare_to_read(daemon: Daemon) -> None:
    """Builds the parser of ledgers ahead of its use, at a moment when that delays no turn."""
    if any(thread.queue.busy for thread in daemon.threads.live.values()):
        asyncio.get_running_loop().call_later(SETTLED_S, _prepare_to_read, daemon)
    else:
        record_parser()


async def serve(
    home: Home, sockets: Mapping[str, socket.socket], installation: Installation, on_demand: bool
) -> None:
    """Runs a daemon on these sockets until it stops."""
    build_shared_validators()
    daemon = Daemon(home, sockets, installation, on_demand)
    asyncio.get_running_loop().call_later(SETTLED_S, _prepare_to_read, daemon)
    daemon.threads.features = features(daemon)
    handlers = [
        *daemon_methods.HANDLERS,
        *models.HANDLERS,
        *threads.HANDLERS,
        *turns.HANDLERS,
        *extensions.HANDLERS,
        *codex.HANDLERS,
    ]
    for feature in daemon.threads.features:
        handlers += feature.handlers()
    recover_writes(intents_folder(home))
    await Listener(daemon, Router(handlers)).run()
