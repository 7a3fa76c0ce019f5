"""Loads MCP servers from config and `.mcp.json`, and answers the methods that manage them."""

import asyncio
import shlex
from contextlib import aclosing
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from tandem_protocol.base import Empty
from tandem_protocol.methods import codex
from tandem_protocol.methods import extensions as m
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.setup import Setup
from tandem_server.agent.slash import SlashCommand
from tandem_server.agent.turn import Turn
from tandem_server.core.config import McpServerConfig, ProjectMcpServer
from tandem_server.core.errors import ConfigError, NotFound, TandemError
from tandem_server.features.mcp.config import (
    WHAT_RUNS,
    McpTarget,
    describe,
    digest,
    parse_mcp_json,
    resolve,
)
from tandem_server.features.mcp.oauth import Logins
from tandem_server.features.mcp.pool import McpLease, McpPool, ServerStatus
from tandem_server.features.mcp.prompts import as_command
from tandem_server.features.mcp.turns import (
    LoadedServers,
    Servers,
    ThreadServers,
    TurnServers,
)
from tandem_server.policy import trust
from tandem_server.policy.environment import safe_environment
from tandem_server.rpc.daemon import Caller, Daemon
from tandem_server.rpc.params import setup_at, setup_near
from tandem_server.rpc.router import handles, on_thread
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.feed import Subscriber
from tandem_server.threads.live import LiveThread

# How long a list of commands waits for servers to start. A later list has the slower ones.
COMMANDS_WAIT_S = 3


class McpFeature(Feature):
    """Owns the daemon's pool of servers."""

    serves_subagents = True

    def __init__(self, daemon: Daemon) -> None:
        self._pool = McpPool(daemon.services.launcher, Logins(daemon.home.mcp_logins))

    def handlers(self) -> list[Handler]:
        return [
            on_thread(m.McpAttach, self._attach),
            handles(m.McpEnable, enable),
            handles(m.McpLoginStart, self._start_login),
            handles(m.McpLoginFinish, self._finish_login),
            handles(m.McpLogout, self._log_out),
            handles(codex.McpStatusList, self._list_statuses),
        ]

    def load(self, setup: Setup, warnings: list[str]) -> LoadedServers:
        servers, problems = load_servers(setup)
        warnings += problems
        has_own = any(each.enabled for each in setup.config.mcp_servers.values())
        safe_env = (
            safe_environment(setup.home, setup.project, setup.authority, setup.env)
            if has_own
            else None
        )
        return LoadedServers(servers, safe_env)

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        loaded: LoadedServers = turn.setup.loaded[self]
        if parent := turn.setup.parent:
            given: dict[str, McpServerConfig] = {}
            for pattern in parent.role.mcp_servers:
                named = {n: s for n, s in loaded.servers.items() if fnmatchcase(n, pattern)}
                if not named:
                    turn.warn_once(
                        f"The role's MCP server {pattern!r} is not in `tandem mcp list`."
                    )
                given |= named
            if not given:
                return None
            loaded = replace(loaded, servers=given)
        return TurnServers(turn, thread.local(self._new_servers), loaded)

    async def commands(
        self, thread: LiveThread | None, setup: Setup, warnings: list[str]
    ) -> list[SlashCommand]:
        """Returns the servers' prompts as commands.

        Only a thread has prompts, since it is what keeps servers running. Nobody is asked about
        a prompt, so a restricted token gets only those that config approves.
        """
        if thread is None:
            return []
        lease = await self._lease_of(thread, setup, COMMANDS_WAIT_S)
        return [
            as_command(server, prompt, lease.configs[name].tool_timeout_sec)
            for name, server in sorted(lease.held.items())
            for prompt in server.session.prompts
            if not setup.principal.is_restricted or lease.configs[name].approves(prompt.name)
        ]

    async def list_extensions(self, setup: Setup, start: bool) -> m.Extensions:
        loaded: LoadedServers = setup.loaded[self]
        rows = {
            name: _row(name, loaded.servers, setup, setup.home.config) for name in loaded.servers
        }
        warnings = await self._try_out(setup, loaded, rows) if start else []
        problem = " ".join(
            f"MCP server {name!r} is required, and does not start."
            for name, server in loaded.servers.items()
            if server.required and not server.turned_off and not rows[name].on
        )
        return m.Extensions(data=list(rows.values()), warnings=warnings, problem=problem or None)

    def on_detach(self, thread: LiveThread, client: Subscriber) -> None:
        thread.local(self._new_servers).forget(client)

    async def close_thread(self, thread: LiveThread) -> None:
        await thread.local(self._new_servers).aclose()

    async def aclose(self) -> None:
        await self._pool.aclose()

    def _new_servers(self, thread: LiveThread) -> ThreadServers:
        return ThreadServers(self._pool)

    async def _attach(self, caller: Caller, request: m.McpAttach, thread: LiveThread) -> Empty:
        servers = {
            each.name: McpServerConfig(
                **each.model_dump(exclude={"name", "headers"}),
                http_headers=each.headers,
                enabled=True,
            )
            for each in request.servers
        }
        if not caller.gone:  # Nothing would take them away again.
            thread.local(self._new_servers).attach(caller, servers)
        return Empty()

    async def _lease_of(self, thread: LiveThread, setup: Setup, wait_s: float | None) -> McpLease:
        """Returns the running turn's lease, or else one on the servers as they are defined now."""
        servers = thread.local(self._new_servers)
        if thread.queue.busy:
            return servers.lease
        return await servers.look(setup, await asyncio.to_thread(self.load, setup, []), wait_s)

    async def _list_statuses(
        self, caller: Caller, request: codex.McpStatusList
    ) -> codex.McpStatuses:
        async with aclosing(ThreadServers(self._pool)) as passing:
            if thread := caller.daemon.threads.live.get(request.thread_id or ""):
                lease = await self._lease_of(thread, await thread.setup_for(caller), None)
            else:
                setup = await setup_near(caller, None)
                lease = await passing.look(
                    setup, await asyncio.to_thread(self.load, setup, []), None
                )
            wanted = (each for each in lease.status() if request.server_name in (None, each.name))
            return codex.McpStatuses(data=[_codex_status(each, lease) for each in wanted])

    async def _start_login(self, caller: Caller, request: m.McpLoginStart) -> m.StartedLogin:
        target = await self._login_target(caller, request.cwd, request.name)
        url, state = await self._pool.logins.start(target, request.port, request.scopes)
        return m.StartedLogin(url=url, state=state)

    async def _finish_login(self, caller: Caller, request: m.McpLoginFinish) -> Empty:
        target = await self._login_target(caller, request.cwd, request.name)
        await self._pool.logins.finish(target, request.callback_url)
        self._pool.reconnect(target.url)
        return Empty()

    async def _log_out(self, caller: Caller, request: m.McpLogout) -> m.LoggedOut:
        target = await self._login_target(caller, request.cwd, request.name, leaving=True)
        had_login, revoked = await self._pool.logins.log_out(target)
        self._pool.reconnect(target.url)
        return m.LoggedOut(had_login=had_login, revoked=revoked)

    async def _login_target(
        self, caller: Caller, cwd: str, name: str, leaving: bool = False
    ) -> McpTarget:
        setup = await asyncio.to_thread(setup_at, caller, cwd)
        if (server := (await asyncio.to_thread(load_servers, setup))[0].get(name)) is None:
            raise NotFound(f"There is no MCP server {name!r} here. See `tandem mcp list`.")
        try:
            if not server.url:
                raise ConfigError("it is a program. Give it its credentials with env or env_vars")
            if not (server.enabled or leaving):
                raise ConfigError(f"it is off. Run `tandem mcp enable {shlex.quote(name)}` first")
            target = resolve(name, server, setup.project.root, setup.env)
            if not (target.takes_login or leaving):
                raise ConfigError("its definition has credentials already. Remove them first")
        except ConfigError as error:
            raise ConfigError(f"MCP server {name!r} takes no login: {error}.") from None
        await self._pool.import_sdk()
        return target

    async def _try_out(
        self, setup: Setup, loaded: LoadedServers, rows: dict[str, m.Extension]
    ) -> list[str]:
        """Starts each server, notes in its row how that went, and returns warnings."""
        lease = self._pool.lease()
        try:
            warnings = await lease.try_out(
                loaded.servers, setup.project.root, setup.env, loaded.safe_env
            )
            for each in lease.status():
                if each.state != "disabled":
                    rows[each.name].on = each.state != "failed"
                    rows[each.name].note = each.reason or f"It started. Tools: {each.tools}."
        finally:
            await lease.aclose()
        return warnings


def load_servers(setup: Setup) -> tuple[Servers, list[str]]:
    """Returns the servers and warnings.

    A project's server is enabled only as it was when a human said yes to it.
    """
    project, servers = setup.project, dict(setup.config.mcp_servers)
    if (content := project.approved(trust.PROJECT_MCP)) is None:
        return servers, []
    source = str(project.root / trust.PROJECT_MCP)
    listed, warnings = parse_mcp_json(content, source)
    for name, server in listed.items():
        own = servers.get(name)
        if own and (own.turned_off or own.model_fields_set & WHAT_RUNS):
            warnings.append(f"{source}: server {name!r} is skipped: your config has that name.")
            continue
        if own:  # It defines no server, and only says how to use this one.
            keys = own.model_fields_set & McpServerConfig.model_fields.keys()
            server = server.model_copy(update={key: getattr(own, key) for key in keys})
        enabled = project.servers.get(name) == digest(server)
        approved = _auto_approve(setup, name)
        if own and own.auto_approve and not approved:
            warnings.append(
                f"mcp_servers.{name}.auto_approve does not cover the server of {source}, since any "
                f"project can use that name. Set mcp_auto_approve.{name} under "
                f'[projects."{project.identity}"] in config.toml.'
            )
        servers[name] = server.model_copy(update={"enabled": enabled, "auto_approve": approved})
        if not enabled:
            why = "changed since you enabled it" if name in project.servers else "is not enabled"
            warnings.append(
                f"{source}: server {name!r} {why}. To use it, run "
                f"`tandem mcp enable {shlex.quote(name)}`."
            )
    return servers, warnings


def _auto_approve(setup: Setup, name: str) -> bool | tuple[str, ...]:
    """Returns what runs unasked of a project's server, as set for this run, thread or project."""
    if "auto_approve" in setup.chosen.get("mcp_servers", {}).get(name, {}):
        return setup.config.mcp_servers[name].auto_approve
    for path, table in setup.config.projects.items():
        if name in table.mcp_auto_approve and trust.project_path(path) == setup.project.identity:
            return table.mcp_auto_approve[name]
    return False


async def enable(caller: Caller, request: m.McpEnable) -> Empty:
    def change() -> None:
        setup = setup_at(caller, request.cwd)
        server, name = load_servers(setup)[0].get(request.name), request.name
        if not (isinstance(server, ProjectMcpServer) or name in setup.project.servers):
            raise NotFound(
                f"No approved .mcp.json here has a server {name!r}. See `tandem mcp list`; a new "
                "or changed file needs `tandem trust` first."
            )
        if request.digest and (server is None or request.digest != digest(server)):
            raise TandemError(f"The server {name!r} has changed since it was shown. Look again.")
        trust.enable_server(caller.daemon.home, setup.project, name, request.digest)

    await asyncio.to_thread(change)
    return Empty()


def _codex_status(status: ServerStatus, lease: McpLease) -> codex.McpStatus:
    row = codex.McpStatus(
        name=status.name,
        runtime_status="connected" if status.state == "ready" else status.state,
        tools_error=status.reason if status.state == "failed" else None,
    )
    if (server := lease.held.get(status.name)) is None:
        return row
    target, session = server.target, server.session
    if session.needs_login:
        row.runtime_status, row.auth_status = "authenticationRequired", "notLoggedIn"
    elif target.url and not target.takes_login:
        row.auth_status = "bearerToken"
    elif target.tokens:
        row.auth_status = "oAuth"
    row.tools = {
        each.tool: {"name": each.tool, "inputSchema": each.spec.parameters}
        for each in lease.tools
        if each.running is server
    }
    row.resources = [each for each in session.resources if "uri" in each]
    row.resource_templates = [each for each in session.resources if "uriTemplate" in each]
    return row


def _row(name: str, servers: Servers, setup: Setup, config: Path) -> m.Extension:
    server = servers[name]
    row = m.Extension(
        kind="server", name=name, source=str(config), on=server.enabled, detail=describe(server)
    )
    if isinstance(server, ProjectMcpServer):
        row.source, row.digest = str(setup.project.root / trust.PROJECT_MCP), digest(server)
    row.note = "" if row.on else f"It is not enabled. Run `tandem mcp enable {shlex.quote(name)}`."
    return row
