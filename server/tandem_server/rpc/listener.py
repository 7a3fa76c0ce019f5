"""Listens on the daemon's sockets, decides who each client is, and reads its frames."""

import asyncio
import logging
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus

from websockets.asyncio.server import Server, ServerConnection
from websockets.asyncio.server import serve as listen
from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from tandem_protocol.base import ROLE_HEADER
from tandem_protocol.vocabulary import ROLES
from tandem_server.core.authority import OWNER_NAME, Principal
from tandem_server.core.errors import StorageError, TandemError
from tandem_server.policy.tokens import Tokens, lowered
from tandem_server.rpc import framing
from tandem_server.rpc.connection import LimitedSocket
from tandem_server.rpc.daemon import CLOSE_WAIT_S, Caller, Daemon
from tandem_server.rpc.router import Router

# With this many unanswered, a client's further frames wait in its socket.
MAX_OPEN_CALLS = 64

log = logging.getLogger(__name__)

# They mostly wait for the disk, and one thread's slow file must not hold up the others.
WORKER_THREADS = 64
# Timers stand still while the machine sleeps, and the calendar does not.
LONGEST_EXPIRY_WAIT_S = 60

Rejection = tuple[HTTPStatus, str]


class Listener:
    """Serves a daemon's sockets until the daemon is told to stop, or is idle."""

    def __init__(self, daemon: Daemon, router: Router) -> None:
        self._daemon = daemon
        self._router = router
        # This is set when a token may have been made, which `tandem token create` does without us.
        self._new_token = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(WORKER_THREADS))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._daemon.stopping.set)
        # It logs a traceback for each probe that connects and hangs up.
        logging.getLogger("websockets").setLevel(logging.CRITICAL)
        servers = [await self._listen(each) for each in self._daemon.sockets.values()]
        self._daemon.watch_idle()
        async with asyncio.TaskGroup() as tasks:
            expiry = tasks.create_task(self._end_expired_tokens())
            await self._daemon.stopping.wait()
            expiry.cancel()
        self._daemon.home.socket.unlink(missing_ok=True)
        for server in servers:
            server.close(close_connections=False)
        await self._daemon.aclose()

    async def _end_expired_tokens(self) -> None:
        ended: set[str] = set()
        while True:
            self._new_token.clear()
            waits = []
            with suppress(StorageError):  # While the file is damaged, no token gets in.
                for token in self._daemon.tokens.all():
                    if token.expires_at is None or token.sha256 in ended:
                        continue
                    if token.expired:
                        ended.add(token.sha256)
                        await self._daemon.token_changed(token.principal.name)
                    else:
                        waits.append(min(token.expires_at - time.time(), LONGEST_EXPIRY_WAIT_S))
            with suppress(TimeoutError):
                async with asyncio.timeout(min(waits, default=None)):
                    await self._new_token.wait()

    def _admit(self, request: Request) -> Principal | Rejection:
        verdict, limit = (
            identify(self._daemon.tokens, request.headers),
            self._daemon.limits.token_connections,
        )
        if not (isinstance(verdict, Principal) and verdict.is_restricted):
            return verdict
        if sum(caller.principal.name == verdict.name for caller in self._daemon.callers) < limit:
            return verdict
        return HTTPStatus.TOO_MANY_REQUESTS, (
            f"Token {verdict.name!r} has {limit} connections, the most that "
            "limits.token_connections allows. Close one, or share one among several threads."
        )

    async def _listen(self, listener: socket.socket) -> Server:
        return await listen(
            self._serve,
            sock=listener,
            unix=listener.family == socket.AF_UNIX,
            create_connection=LimitedSocket,
            process_request=self._screen,
            compression=None,
            max_size=self._daemon.limits.message_bytes,
            max_queue=4,
            ping_interval=None,
            close_timeout=CLOSE_WAIT_S,
            server_header=None,
            backlog=socket.SOMAXCONN,
        )

    def _screen(self, link: ServerConnection, request: Request) -> Response | None:
        if request.path in ("/healthz", "/readyz") and "Origin" not in request.headers:
            return link.respond(HTTPStatus.OK, "ok")
        verdict = self._admit(request)
        return None if isinstance(verdict, Principal) else link.respond(*verdict)

    async def _serve(self, link: ServerConnection) -> None:
        assert link.request is not None
        # Asked again, since the token may have been revoked during the handshake.
        principal = self._admit(link.request)
        if not isinstance(principal, Principal) or self._daemon.stopping.is_set():
            return
        caller = Caller(self._daemon, link, principal)
        self._daemon.callers.add(caller)
        if principal.name != OWNER_NAME:
            self._new_token.set()
        self._daemon.watch_idle()
        try:
            await self._read(caller)
        except Exception:
            log.exception("A connection failed")
        finally:
            self._daemon.callers.remove(caller)
            self._daemon.detach(caller)
            self._daemon.watch_idle()

    async def _read(self, caller: Caller) -> None:
        """Runs a client's calls side by side. Those under way when it goes are still finished."""
        slots = asyncio.Semaphore(MAX_OPEN_CALLS)
        async with asyncio.TaskGroup() as calls:
            with suppress(ConnectionClosed):
                while True:
                    frame = await caller.socket.recv(decode=False)
                    await slots.acquire()
                    message = framing.parse(frame, self._daemon.limits.message_depth)
                    work = calls.create_task(self._router.handle(caller, message))
                    work.add_done_callback(lambda _: slots.release())


def identify(tokens: Tokens, headers: Headers) -> Principal | Rejection:
    if "Origin" in headers:
        return HTTPStatus.FORBIDDEN, "Web pages may not connect. Send no Origin header."
    scheme, _, secret = " ".join(headers.get_all("Authorization")).partition(" ")
    try:
        principal = tokens.principal_for(secret.strip()) if scheme.lower() == "bearer" else None
    except TandemError as error:
        return HTTPStatus.UNAUTHORIZED, str(error)
    if principal is None:
        return HTTPStatus.UNAUTHORIZED, (
            "The token is missing, wrong, expired or revoked. Make one with `tandem token create`, "
            "and send it as `Authorization: Bearer TOKEN`."
        )
    for wanted in headers.get_all(ROLE_HEADER):
        if (role := next((each for each in ROLES if each == wanted.lower()), None)) is None:
            return HTTPStatus.BAD_REQUEST, f"{ROLE_HEADER} must be one of {', '.join(ROLES)}."
        principal = lowered(principal, role)
    return principal
