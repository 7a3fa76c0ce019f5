"""Joins single ports of a sandbox's private loopback to the host's, in either direction.

A socket stays in the network namespace in which it was made. So the spawner only makes sockets and
hands them over, and the daemon binds them, connects them and copies the bytes.
"""

import asyncio
import errno
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial

from msgspec import Struct, field

from tandem_protocol.home import Home
from tandem_protocol.threads import SandboxPort
from tandem_server.core.authority import Authority
from tandem_server.core.errors import Forbidden, NotFound
from tandem_server.sandbox import spawner
from tandem_server.sandbox.backends import Backend, Recipe
from tandem_server.sandbox.channel import Channel
from tandem_server.sandbox.landlock import Landlock
from tandem_server.sandbox.process import Launch

# A port takes this many connections at once, and closes any more.
CONNECTIONS = 256
_CHUNK_BYTES = 1 << 16
# Programs take "localhost" to mean either of these.
_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
# Without the network, any other address is unreachable, so a refusal is the loopback's.
_REFUSED = re.compile(
    r"connection ?refused|ECONNREFUSED|ERR_CONNECTION_REFUSED"
    r"|(failed to|could not|couldn't|can't) connect to .{0,40}(localhost|127\.0\.0\.1)",
    re.IGNORECASE,
)
_LAST_CHARS = 600

# This makes a TCP socket of the given family, on the host or in one sandbox.
OpenSocket = Callable[[int], Awaitable[socket.socket]]


class Tunnel:
    """Listens on one loopback, and passes each connection on to wherever `dial` leads."""

    def __init__(self, dial: Callable[[], Awaitable[socket.socket]]) -> None:
        self.port = 0
        self._dial = dial
        self._servers: list[asyncio.Server] = []
        self._connections: set[asyncio.Task[None]] = set()

    async def listen(self, open_socket: OpenSocket, port: int) -> None:
        """Listens on the port, or on a free one if it is 0. Raises OSError."""
        with ExitStack() as undo:
            undo.callback(self.close)
            for family, address in _LOOPBACKS.items():
                try:
                    listener = undo.enter_context(await open_socket(family))
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    listener.bind((address, port))
                    listener.listen()
                except OSError as error:
                    if family == socket.AF_INET6 and error.errno in _NO_IPV6:
                        continue
                    raise
                port = listener.getsockname()[1]
                self._servers.append(await asyncio.start_server(self._accept, sock=listener))
            undo.pop_all()
        self.port = port

    def stop_listening(self) -> None:
        while self._servers:
            self._servers.pop().close()

    def close(self) -> None:
        self.stop_listening()
        for connection in self._connections:
            connection.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(self._join(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(sock=await self._dial())
            try:
                await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
            finally:
                far_writer.close()


class _Loopback(Struct):
    """One sandbox's private loopback."""

    owner: str | None
    # The config forwards these ports.
    configured: tuple[int, ...] = ()
    # These lead to the host, by port.
    host_ports: dict[int, Tunnel] = field(default_factory=dict)


class Ports:
    """The ports of one thread's sandboxes, and the tunnels that a person has chosen for them."""

    def __init__(self, home: Home, on_change: Callable[[], None]) -> None:
        self._home = home
        self._on_change = on_change
        self._loopbacks: dict[Channel, _Loopback] = {}
        # A person's choices, by token and port. They outlast a restart of the server behind them.
        self._chosen: dict[tuple[str | None, int], bool] = {}
        self._forwards: dict[int, tuple[Channel, Tunnel]] = {}
        self._lock = asyncio.Lock()
        self._update: asyncio.Task[None] | None = None
        self._stale = False

    async def attach(self, channel: Channel, recipe: Recipe, launch: Launch) -> None:
        """Readies a sandbox's loopback for a command. Raises OSError."""
        channel.on_change = self._changed
        if launch.authority.workspace_only or not has_private_loopback(recipe):
            return
        if (loopback := self._loopbacks.get(channel)) is None:
            loopback = self._loopbacks[channel] = _Loopback(launch.owner)
            channel.request(spawner.WATCH_PORTS, 0)
            channel.ended.add_done_callback(lambda _: self._detach(channel))
        if loopback.configured != launch.forward_ports:
            loopback.configured = launch.forward_ports
            if channel.ports:
                self._changed()
        for port in set(launch.authority.host_ports) - loopback.host_ports.keys():
            tunnel = Tunnel(partial(self._dial_host, port))
            await tunnel.listen(channel.open_socket, port)
            loopback.host_ports[port] = tunnel

    def listed(self) -> list[SandboxPort]:
        """Returns the ports that commands listen on, each with its port on the host, if any."""
        on_host = {port: tunnel.port for port, (_, tunnel) in self._forwards.items()}
        ports = sorted(self._listeners())
        return [SandboxPort(port=port, host_port=on_host.get(port)) for port in ports]

    async def choose(self, port: int, forward: bool) -> SandboxPort:
        """Starts or stops forwarding a port, as a person asks."""
        if (channel := self._listeners().get(port)) is None:
            raise NotFound(
                f"No sandboxed command of this thread listens on port {port}. "
                "Start the server first."
            )
        self._chosen[self._loopbacks[channel].owner, port] = forward
        await self._match_choices()
        self._on_change()
        tunnel = self._forwards[port][1] if port in self._forwards else None
        return SandboxPort(port=port, host_port=tunnel.port if tunnel else None)

    def require_unclaimed(self, port: int) -> None:
        if self._home.is_claimed(port):
            raise Forbidden(f"Port {port} leads to Tandem's daemon, which commands may not reach.")

    async def aclose(self) -> None:
        for channel in list(self._loopbacks):
            self._detach(channel)
        if self._update:
            await asyncio.wait([self._update])
        await self._match_choices()

    def _listeners(self) -> dict[int, Channel]:
        """Returns the sandbox that listens on each port. If several do, it is the oldest."""
        return {
            port: channel
            for channel, loopback in reversed(self._loopbacks.items())
            for port in channel.ports - loopback.host_ports.keys()
        }

    def _detach(self, channel: Channel) -> None:
        if loopback := self._loopbacks.pop(channel, None):
            for tunnel in loopback.host_ports.values():
                tunnel.close()

    def _changed(self) -> None:
        self._stale = True
        if self._update is None or self._update.done():
            self._update = asyncio.create_task(self._catch_up())

    async def _catch_up(self) -> None:
        while self._stale:
            self._stale = False
            with suppress(OSError):  # The port is then listed as not forwarded.
                await self._match_choices()
            self._on_change()

    async def _match_choices(self) -> None:
        """Leaves a listener on the host for exactly the chosen ports that have one inside."""
        async with self._lock:
            listeners, wanted = self._listeners(), {}
            for port, channel in listeners.items():
                loopback = self._loopbacks[channel]
                if self._chosen.get((loopback.owner, port), port in loopback.configured):
                    wanted[port] = channel
            for port, (channel, tunnel) in list(self._forwards.items()):
                if wanted.get(port) is not channel:
                    del self._forwards[port]
                    # A server that has stopped listening may still be sending its last answer.
                    tunnel.close() if port in listeners else tunnel.stop_listening()
            for port in wanted.keys() - self._forwards.keys():
                tunnel = Tunnel(partial(_dial, wanted[port].open_socket, port))
                try:
                    await tunnel.listen(_host_socket, port)
                except OSError:  # The host's port is taken, or only root may use it.
                    await tunnel.listen(_host_socket, 0)
                self._forwards[port] = wanted[port], tunnel

    async def _dial_host(self, port: int) -> socket.socket:
        # A forwarder may have taken the port since it was chosen, so each connection checks.
        if self._home.is_claimed(port):
            raise ConnectionRefusedError
        return await _dial(_host_socket, port)


def refusal_hint(output: str, failed: bool, authority: Authority) -> str | None:
    """Returns a hint for the model if a command could not connect on its private loopback."""
    if not authority.sandboxed or authority.network or authority.workspace_only:
        return None
    # A pipe hides a failure, but text that merely quotes the error seldom ends with it.
    if not _REFUSED.search(output if failed else output[-_LAST_CHARS:]):
        return None
    hint = (
        "This localhost is private. It has only the servers that you started with the same "
        "permissions, so one of the person's may well be up."
    )
    if authority.may_ask and not authority.no_escalation:
        hint += " To reach it, run the command again with host_port and a justification."
    return hint


def offers_private_loopback(backend: Backend) -> bool:
    return backend.private_network if isinstance(backend, Landlock) else backend.name != "seatbelt"


def has_private_loopback(recipe: Recipe) -> bool:
    return recipe.private_network or "--unshare-net" in recipe.wrapper


async def _host_socket(family: int) -> socket.socket:
    made = socket.socket(family)
    made.setblocking(False)
    return made


async def _dial(open_socket: OpenSocket, port: int) -> socket.socket:
    for family, address in _LOOPBACKS.items():
        with suppress(OSError), ExitStack() as undo:
            link = undo.enter_context(await open_socket(family))
            await asyncio.get_running_loop().sock_connect(link, (address, port))
            undo.pop_all()
            return link
    raise ConnectionRefusedError


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copies one direction. Its end leaves the other open, but a failure ends both."""
    while data := await reader.read(_CHUNK_BYTES):
        if writer.is_closing():
            raise ConnectionResetError
        writer.write(data)
        await writer.drain()
    if not writer.is_closing():
        writer.write_eof()
