"""What a daemon's handlers share: its home, its tokens, its threads and its clients."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress

from websockets.asyncio.server import ServerConnection
from websockets.frames import CloseCode

from tandem_protocol.home import Home
from tandem_server.agent.turn import Services
from tandem_server.core.authority import Principal
from tandem_server.core.config_files import home_limits
from tandem_server.core.files import Installation
from tandem_server.policy.rule_files import remove_lapsed_rules
from tandem_server.policy.tokens import Tokens
from tandem_server.rpc.connection import Connection
from tandem_server.threads.registry import Registry, ThreadQuota

CLOSE_WAIT_S = 1


class Daemon:
    """The state of a running daemon."""

    def __init__(
        self,
        home: Home,
        sockets: Mapping[str, socket.socket],
        installation: Installation,
        on_demand: bool,
    ) -> None:
        self.home = home
        self.installation = installation
        self.sockets = sockets
        self.limits = home_limits(home)
        self.tokens = Tokens(home)
        self.services = Services(home)
        self.threads = Registry(
            self.services,
            self.limits.thread_idle_s,
            self.tokens,
            self.watch_idle,
            installation.digest,
        )
        self.quota = ThreadQuota(self.threads, self.limits.token_threads)
        self.callers: set[Connection] = set()
        self.stopping = asyncio.Event()
        self._on_demand = on_demand
        self._idle_timer: asyncio.TimerHandle | None = None

    async def aclose(self) -> None:
        """Ends the turns, drops the clients, and then closes the features and services."""
        for feature in self.threads.features:
            await feature.stop()
        await self.threads.aclose()
        await self._drop(list(self.callers), CloseCode.GOING_AWAY, "it was stopped")
        for feature in self.threads.features:
            await feature.aclose()
        await self.services.aclose()

    async def token_changed(self, name: str) -> None:
        """Drops the clients of a token that was revoked or replaced."""
        callers = [caller for caller in self.callers if caller.principal.name == name]
        for caller in callers:
            self.detach(caller)
        for feature in self.threads.features:
            feature.on_token_ended(name)
        self.threads.tokens_changed()
        await asyncio.to_thread(remove_lapsed_rules, self.home)
        await self._drop(
            callers, CloseCode.POLICY_VIOLATION, "the token was revoked, or has expired"
        )

    def detach(self, caller: Connection) -> None:
        caller.gone = True
        for thread in self.threads.live.values():
            self.threads.detach(thread, caller)
            thread.queue.on_disconnect(caller)

    async def _drop(self, callers: list[Connection], code: CloseCode, reason: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_WAIT_S):
                await asyncio.gather(*(caller.socket.close(code, reason) for caller in callers))
        for caller in callers:
            caller.socket.transport.abort()

    def watch_idle(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._on_demand and not self.callers:
            self._idle_timer = asyncio.get_running_loop().call_later(
                self.limits.daemon_idle_s, self._stop_if_idle
            )

    def _stop_if_idle(self) -> None:
        """Stops, unless a thread is in use or has a process, such as a server, still running."""
        threads = self.threads.live.values()
        if not any(each.in_use or each.terminals.processes.running() for each in threads):
            self.stopping.set()


class Caller(Connection):
    """A connection as handlers get it, along with the daemon that it reached."""

    def __init__(self, daemon: Daemon, socket: ServerConnection, principal: Principal) -> None:
        super().__init__(socket, principal, daemon.limits.unsent_bytes)
        self.daemon = daemon
