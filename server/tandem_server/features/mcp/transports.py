"""The two ways to reach an MCP server: a program's standard streams, and streamable HTTP."""

import asyncio
import json
import os
import shlex
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import anyio

from tandem_server.features.mcp.config import MAX_MESSAGE_BYTES, TOO_LARGE, McpTarget
from tandem_server.features.mcp.oauth import Logins, transport_for
from tandem_server.sandbox.channel import Channel, Child
from tandem_server.sandbox.launcher import Launcher
from tandem_server.sandbox.streams import Outbox

if TYPE_CHECKING:
    import httpx2
    from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
    from mcp.shared.message import SessionMessage

_CHUNK_BYTES = 1 << 16
_LOG_BYTES = 4096
# The pause between reads of what is not a message, so that a flood costs the daemon little.
_PAUSE_S = 0.005
# How long a server has to exit by itself once its input has ended.
_GRACE_S = 0.5

# How long the request that ends an HTTP session may take.
_GOODBYE_S = 1


class Stdio:
    """Runs a server under a spawner of its own, so that no part of it outlives the daemon."""

    def __init__(self, target: McpTarget, launcher: Launcher, lost: Callable[[str], None]) -> None:
        self._target = target
        self._launcher = launcher
        self._lost = lost
        self._log = b""

    def remark(self) -> str:
        """Returns a sentence that may explain a failure."""
        words = self._log.decode(errors="replace").strip()
        return f"Its last output: {words}" if words else ""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[Any, Any]]:
        async with AsyncExitStack() as stack:
            # The spawner joins stderr to stdout, where a log line could split a message.
            fifo = await self._launcher.new_temp()
            os.mkfifo(fifo, 0o600)
            stack.callback(fifo.unlink, missing_ok=True)
            errors = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
            stack.callback(os.close, errors)

            channel = self._launcher.unsandboxed().channel
            stack.push_async_callback(_stop, channel)
            command = f"exec {shlex.join(self._target.argv)} 2>{shlex.quote(str(fifo))}"
            env = dict(self._target.env)
            child = await channel.spawn(0, command, self._target.cwd, env, tty=False)
            stack.callback(os.close, child.output)
            os.set_blocking(child.output, False)
            stack.push_async_callback(asyncio.wait, [child.exit_code], timeout=_GRACE_S)
            stdin = Outbox(child.keyboard)
            stack.callback(stdin.close)

            received, read = anyio.create_memory_object_stream["SessionMessage"]()
            write, to_send = anyio.create_memory_object_stream["SessionMessage"]()
            for stream in (received, read, write, to_send):
                stack.enter_context(stream)
            tasks = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(tasks.cancel_scope.cancel)
            tasks.start_soon(self._read_log, errors)
            tasks.start_soon(self._read_messages, child, received)
            tasks.start_soon(self._write_messages, stdin, to_send)
            tasks.start_soon(self._await_exit, child)
            yield read, write

    def _note(self, data: bytes) -> None:
        self._log = (self._log + data[-_LOG_BYTES:])[-_LOG_BYTES:]

    async def _read_log(self, fd: int) -> None:
        async for chunk in _chunks(fd):
            self._note(chunk)
            await asyncio.sleep(_PAUSE_S)

    async def _read_messages(
        self, child: Child, received: "MemoryObjectSendStream[SessionMessage]"
    ) -> None:
        pending = bytearray()
        async for chunk in _chunks(child.output):
            pending += chunk
            if len(pending) > MAX_MESSAGE_BYTES:
                return self._lost(TOO_LARGE)
            if b"\n" not in chunk:
                continue
            lines, _, pending = pending.rpartition(b"\n")
            candidates = lines.split(b"\n") if b'"jsonrpc"' in lines else []
            messages = [m for line in candidates if b'"jsonrpc"' in line and (m := _parse(line))]
            for message in messages:
                with suppress(anyio.BrokenResourceError):  # the session is closing
                    await received.send(message)
            if not messages:
                self._note(bytes(lines + b"\n"))
                await asyncio.sleep(_PAUSE_S)
        await asyncio.sleep(_GRACE_S)  # an exit code says more
        self._lost("it closed its output")

    async def _write_messages(
        self, stdin: Outbox, to_send: "MemoryObjectReceiveStream[SessionMessage]"
    ) -> None:
        async for each in to_send:
            if stdin.unsent_bytes > MAX_MESSAGE_BYTES:
                return self._lost("it stopped reading its input")
            text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
            stdin.send(text.encode() + b"\n")

    async def _await_exit(self, child: Child) -> None:
        # Its output need not end: a child of its own may hold that open.
        code = await asyncio.shield(child.exit_code)
        await asyncio.sleep(10 * _PAUSE_S)  # for its last answer and last words to be read
        self._lost(f"it exited with code {code}")


async def _stop(channel: Channel) -> None:
    channel.stop()
    await asyncio.wait([channel.ended])


async def _chunks(fd: int) -> AsyncIterator[bytes]:
    while True:
        await anyio.wait_readable(fd)
        try:
            chunk = os.read(fd, _CHUNK_BYTES)
        except BlockingIOError:
            continue
        if not chunk:
            return
        yield chunk


def _parse(line: bytearray) -> "SessionMessage | None":
    """Returns None for noise. A banner that lacks its line end may come before a message."""
    from mcp.shared.message import SessionMessage
    from mcp.types import jsonrpc_message_adapter

    try:
        value = json.loads(line[line.find(b"{") :].decode(errors="replace"))
        # JavaScript servers that cut a string can send half a surrogate pair.
        whole = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        return SessionMessage(jsonrpc_message_adapter.validate_json(whole, by_name=False))
    except (ValueError, RecursionError):
        return None


class Http:
    """The SDK's streamable HTTP transport, with a limit on the size of each message."""

    def __init__(self, target: McpTarget, logins: Logins, lost: Callable[[str], None]) -> None:
        self._target = target
        self._logins = logins
        self._lost = lost
        self._status = 200

    def remark(self) -> str:
        """Returns a sentence that may explain a failure."""
        if self._status in (401, 403):
            return f"It answered HTTP {self._status}: check its token."
        return f"It answered HTTP {self._status}." if self._status >= 400 else ""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[Any, Any]]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        client = httpx2.AsyncClient(
            trust_env=False,
            transport=await transport_for(self._target.route),
            auth=self._logins.auth(self._target) if self._target.takes_login else None,
            headers=dict(self._target.headers) | {"accept-encoding": "identity"},
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"response": [self._inspect]},
        )
        transport = streamable_http_client(
            self._target.url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES
        )
        async with client:
            with anyio.CancelScope() as closing:
                async with transport as streams:
                    try:
                        yield streams
                    finally:
                        closing.deadline = anyio.current_time() + _GOODBYE_S

    async def _inspect(self, response: "httpx2.Response") -> None:
        if response.request.method == "POST":
            self._status = response.status_code
        # A compressed body's size on the wire would bound nothing.
        if response.headers.pop("content-encoding", "identity").lower() != "identity":
            self._lost("it sent a compressed answer, though asked not to")
        kind = response.headers.get("content-type", "").lower()
        if not (response.status_code == 200 and kind.startswith("text/event-stream")):
            response.stream = _bounded(response.stream, self._lost)


def _bounded(body: Any, lost: Callable[[str], None]) -> "httpx2.AsyncByteStream":
    """Wraps a response's body, so that one past the limit ends the connection."""
    import httpx2

    class Bounded(httpx2.AsyncByteStream):
        async def __aiter__(self) -> AsyncIterator[bytes]:
            size = 0
            async for chunk in body:
                if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                    lost(TOO_LARGE)
                    raise httpx2.ReadError(TOO_LARGE)
                yield chunk

        async def aclose(self) -> None:
            await body.aclose()

    return Bounded()
