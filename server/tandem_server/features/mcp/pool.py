"""The daemon's MCP servers, and each thread's hold on those that it uses."""

import asyncio
import shlex
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct

from tandem_server.core.config import McpServerConfig, ProjectMcpServer
from tandem_server.core.errors import ConfigError, TandemError
from tandem_server.features.mcp.config import McpTarget, resolve
from tandem_server.features.mcp.oauth import Logins
from tandem_server.features.mcp.session import McpServer, import_sdk
from tandem_server.features.mcp.tool import McpTool
from tandem_server.policy.environment import SafeEnvironment
from tandem_server.sandbox.launcher import Launcher

# How long a server whose definition changed has to make way for its successor.
_HANDOVER_S = 1
_LATE = (
    "it started late, and new tools would cost the model its earlier thinking. It joins after "
    "/compact, or in a new thread. Raise its startup_timeout_sec."
)


class ServerStatus(Struct, frozen=True):
    """How one server is doing, as people are told."""

    name: str
    state: Literal["disabled", "starting", "ready", "failed"]
    # How many the last sync offered.
    tools: int = 0
    # Why it is off.
    reason: str = ""


class McpPool:
    """All of the daemon's servers. Each runs for as long as a thread's lease holds it."""

    def __init__(self, launcher: Launcher, logins: Logins, wait_s: float = 5) -> None:
        """After `wait_s`, a turn names the servers it waits for, or keeps an old tool list."""
        self.wait_s = wait_s
        self.logins = logins
        self._launcher = launcher
        self._servers: dict[McpTarget, McpServer] = {}
        self._ending: set[asyncio.Task[None]] = set()
        self._imported = False
        self.closed = False

    def lease(self) -> "McpLease":
        return McpLease(self)

    async def aclose(self) -> None:
        """Call this before closing the launcher, so that servers can exit by themselves."""
        self.closed = True
        for server in [*self._servers.values()]:
            self._stop(server)
        if self._ending:
            await asyncio.wait(self._ending)

    async def import_sdk(self) -> None:
        if not self._imported:
            await asyncio.to_thread(import_sdk)
            self._imported = True

    def acquire(self, target: McpTarget, startup_timeout_s: float) -> McpServer:
        if target not in self._servers:
            self._servers[target] = McpServer(
                target, self._launcher, self.logins, startup_timeout_s
            )
        self._servers[target].users += 1
        return self._servers[target]

    def reconnect(self, url: str) -> None:
        """Makes the servers at this URL use its new login, or do without the old one."""
        for target, server in self._servers.items():
            if target.url == url and target.takes_login:
                server.reconnect()

    async def release(self, servers: Iterable[McpServer], wait_s: float | None = None) -> None:
        ending: set[asyncio.Task[None]] = set()
        for server in servers:
            server.users -= 1
            if not server.users:
                self._stop(server)
                ending |= server.tasks
        if ending:
            await asyncio.wait(ending, timeout=wait_s)

    def _stop(self, server: McpServer) -> None:
        self._servers.pop(server.target, None)
        server.stop()
        for task in server.tasks:
            self._ending.add(task)
            task.add_done_callback(self._ending.discard)


class McpLease:
    """One thread's hold on the servers that it uses."""

    def __init__(self, pool: McpPool) -> None:
        self._pool = pool
        self._held: dict[str, McpServer] = {}
        self._off: dict[str, ServerStatus] = {}
        self._tools: tuple[McpTool, ...] = ()
        self._warned: set[str] = set()
        # The servers that a turn went without, because they had missed their startup timeout.
        self._late: set[McpServer] = set()
        # What the servers of the last sync say about their tools, by name.
        self.instructions: dict[str, str] = {}
        self.configs: Mapping[str, McpServerConfig] = {}
        # Each server's list of tools, as it was when they were last collected.
        self._lists: dict[str, object] = {}
        self._closed = False

    @property
    def held(self) -> Mapping[str, McpServer]:
        return self._held

    @property
    def tools(self) -> tuple[McpTool, ...]:
        return self._tools

    async def refresh(self) -> bool:
        """Follows the changes that servers have announced. Returns True if the tools changed."""
        ready = {name: server for name, server in self._held.items() if server.ready}
        for server in ready.values():
            if server.session.stale or not server.session.settled.is_set():
                await server.settle(self._pool.wait_s, insist=False)
        if all(self._lists.get(name) is each.session.tools for name, each in ready.items()):
            return False
        before = self._tools
        self._collect_tools(self.configs, fixed=True)
        return self._tools is not before

    async def sync(
        self,
        servers: Mapping[str, McpServerConfig],
        cwd: Path,
        env: Mapping[str, str],
        safe_env: SafeEnvironment | None = None,
        *,
        on_wait: Callable[[list[str]], None] = lambda names: None,
        tools_are_fixed: Callable[[], bool] = lambda: False,
    ) -> tuple[tuple[McpTool, ...], list[str]]:
        """Returns the tools for a turn, and the warnings that the last sync did not give.

        While `tools_are_fixed`, a server's timing neither adds tools nor takes them away.
        """
        required = {name for name, server in servers.items() if server.required}
        if not await self._start(servers, cwd, env, safe_env, required, on_wait):
            return (), []
        held = self._held.values()
        self._late = {each for each in held if (each in self._late if each.ready else each.slow)}
        fixed = any(each in self._late or not each.ready for each in held) and tools_are_fixed()
        if not fixed:
            self._late = {each for each in self._late if not each.ready}
        notes = self._collect_tools(servers, fixed)
        for each in self.status():
            if each.state == "failed" and each.name in required:
                raise TandemError(f"MCP server {each.name!r} is required, and {each.reason}")
            if each.state in ("starting", "failed"):
                state = (
                    "is down" if any(t.server == each.name for t in self._tools) else "is left out"
                )
                notes.append(f"MCP server {each.name!r} {state}: {each.reason}")
        warnings, self._warned = [note for note in notes if note not in self._warned], set(notes)
        return self._tools, warnings

    async def try_out(
        self,
        servers: Mapping[str, McpServerConfig],
        cwd: Path,
        env: Mapping[str, str],
        safe_env: SafeEnvironment | None = None,
    ) -> list[str]:
        """Waits until each is ready or has failed, as `status` tells. Returns notes on tools."""
        await self._start(servers, cwd, env, safe_env, servers.keys())
        return self._collect_tools(servers)

    async def _start(
        self,
        servers: Mapping[str, McpServerConfig],
        cwd: Path,
        env: Mapping[str, str],
        safe_env: SafeEnvironment | None,
        awaited: Container[str],
        on_wait: Callable[[list[str]], None] = lambda names: None,
    ) -> bool:
        """Returns False if the lease or the pool was closed meanwhile."""
        wanted = self._resolve(servers, cwd, env, safe_env)
        gone = [name for name, held in self._held.items() if held.target != wanted.get(name)]
        await self._pool.release([self._held.pop(name) for name in gone], _HANDOVER_S)
        self.configs = servers
        if wanted:
            await self._pool.import_sdk()
        if self._closed or self._pool.closed:
            return False
        for name, target in wanted.items():
            if name not in self._held:
                self._held[name] = self._pool.acquire(target, servers[name].startup_timeout_sec)
            self._held[name].startup_timeout_s = servers[name].startup_timeout_sec
        wait_s = self._pool.wait_s
        async with asyncio.TaskGroup() as tasks:
            waits = {
                name: tasks.create_task(server.settle(wait_s, insist=name in awaited))
                for name, server in self._held.items()
            }
            if waits:
                await asyncio.wait(waits.values(), timeout=wait_s)
            held = self._held.items()
            if starting := [name for name, s in held if not (waits[name].done() or s.ready)]:
                on_wait(starting)
        return True

    def status(self) -> list[ServerStatus]:
        """Tells how the servers that the last sync was given are doing now."""
        counts = Counter(tool.server for tool in self._tools)
        statuses = dict(self._off)
        for name, server in self._held.items():
            if server.ready:
                statuses[name] = ServerStatus(name, "ready", counts[name])
            elif problem := server.session.problem or server.last_failure:
                statuses[name] = ServerStatus(name, "failed", reason=problem)
            else:
                statuses[name] = ServerStatus(name, "starting", reason="it is still starting.")
        return [statuses[name] for name in sorted(statuses)]

    async def aclose(self) -> None:
        """Returns when the servers that no other thread uses have gone."""
        self._closed = True
        held, self._held = self._held, {}
        await self._pool.release(held.values())

    def _resolve(
        self,
        servers: Mapping[str, McpServerConfig],
        cwd: Path,
        env: Mapping[str, str],
        safe_env: SafeEnvironment | None,
    ) -> dict[str, McpTarget]:
        wanted, self._off = {}, {}
        for name, config in servers.items():
            if not (config.enabled or config.turned_off):
                reason = f"it is not enabled. Run `tandem mcp enable {shlex.quote(name)}`."
                self._off[name] = ServerStatus(name, "failed", reason=reason)
                continue
            if not config.enabled:
                self._off[name] = ServerStatus(name, "disabled", reason="it is not enabled.")
                continue
            own_env = None if isinstance(config, ProjectMcpServer) else safe_env
            try:
                place = (own_env.folder, own_env.env) if own_env else (cwd, env)
                wanted[name] = resolve(name, config, *place)
            except ConfigError as error:
                self._off[name] = ServerStatus(name, "failed", reason=f"{error}.")
        return wanted

    def _collect_tools(
        self, configs: Mapping[str, McpServerConfig], fixed: bool = False
    ) -> list[str]:
        earlier = {tool.spec.name: tool for tool in self._tools}
        tools: dict[str, McpTool] = {}
        notes: list[str] = []
        said = dict(self.instructions)
        self._lists = {name: server.session.tools for name, server in self._held.items()}
        for name, server in sorted(self._held.items()):
            config, session = configs[name], server.session
            if not server.ready:
                if fixed:  # A call starts it again, or says why it cannot.
                    tools |= {key: t for key, t in earlier.items() if t.running is server}
                continue
            if server in self._late and not config.required:
                notes.append(f"MCP server {name!r} is left out: {_LATE}")
                continue
            said[name] = session.instructions
            own = [*session.notes]
            named = {*(config.enabled_tools or ()), *config.disabled_tools}
            if unknown := named - {each.tool for each in session.tools}:
                own.append(f"its config names tools that it lacks: {', '.join(sorted(unknown))}.")
            for each in (each for each in session.tools if config.offers(each.tool)):
                tool = McpTool(each, config, server)
                if (key := each.spec.name) in tools:
                    own.append(f"a second tool that would be called {key} is left out.")
                else:
                    tools[key] = earlier[key] if earlier.get(key) == tool else tool
            notes += (f"MCP server {name!r}: {note}" for note in own)
        if (collected := tuple(tools.values())) != self._tools:
            self._tools = collected
        self.instructions = {t.server: said[t.server] for t in collected if said.get(t.server)}
        return notes
