"""Speaks JSON-RPC on one open socket: calls, their replies, and what the server sends unasked."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import orjson

from tandem_protocol.approvals import APPROVAL_REQUESTS, ApprovalRequest
from tandem_protocol.base import Request, ResultT, Returns, Wire
from tandem_protocol.client_tools import ToolCallAnswer, ToolCallRequest, ToolText
from tandem_protocol.errors import ErrorCode
from tandem_protocol.events import NOTIFICATIONS, Notification
from tandem_sdk.errors import ConnectionLost, RpcError
from tandem_sdk.transport import MESSAGE_TOO_BIG

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

Json = dict[str, Any]
Listener = Callable[[Notification | ApprovalRequest], None]
ToolServer = Callable[[ToolCallRequest], Awaitable[str]]


def _encode(message: Json) -> bytes:
    try:
        return orjson.dumps(message)
    except orjson.JSONEncodeError as error:
        raise RpcError(
            ErrorCode.INVALID_PARAMS,
            f"The request cannot be sent as JSON: {error}. Check its text, paths and numbers.",
        ) from error


class Connection:
    """One open socket. It ends when the socket closes, and `Client` then makes another."""

    def __init__(
        self, socket: "ClientConnection", listener: Listener, serve_tool: ToolServer
    ) -> None:
        self.socket = socket
        self._serve_tool = serve_tool
        self._serving: set[asyncio.Task[None]] = set()
        self._listener = listener
        self._ids = itertools.count(1)
        self._largest_sent = 0
        self._pending: dict[int | str, tuple[asyncio.Future[Any], Callable[[Json], Wire]]] = {}
        self._reader = asyncio.create_task(self._read())

    async def close(self) -> None:
        await self.socket.close()
        await self.closed()

    async def closed(self) -> None:
        await asyncio.shield(self._reader)

    async def call(
        self, request: Returns[ResultT], on_reply: Callable[[ResultT], None] | None = None
    ) -> ResultT:
        """Sends a request, and returns its result.

        `on_reply` runs before any later message is handled, which awaiting cannot promise.
        """
        assert isinstance(request, Request)

        def accept(raw: Json) -> Wire:
            result = cast(ResultT, request.result.model_validate(raw))
            if on_reply:
                on_reply(result)
            return result

        call_id = next(self._ids)
        reply: asyncio.Future[ResultT] = asyncio.get_running_loop().create_future()
        params = request.model_dump(exclude_none=True)
        frame = _encode({"id": call_id, "method": request.method, "params": params})
        self._pending[call_id] = reply, accept
        try:
            await self._write(frame)
            return await reply
        except ConnectionLost as error:
            await self.closed()
            too_big = self.socket.close_code == MESSAGE_TOO_BIG
            if too_big and len(frame) == self._largest_sent:
                raise RpcError(
                    ErrorCode.LIMIT,
                    f"The request is {len(frame):,} bytes, more than limits.message_bytes allows. "
                    "Put the long part in a file, and name that.",
                ) from error
            raise
        finally:
            del self._pending[call_id]
            # If sending failed, nobody has read the reader's verdict, and asyncio would log that.
            if reply.done() and not reply.cancelled():
                reply.exception()

    async def send(self, message: Json) -> None:
        await self._write(_encode(message))

    async def _write(self, frame: bytes) -> None:
        from websockets.exceptions import ConnectionClosed

        self._largest_sent = max(self._largest_sent, len(frame))
        try:
            await self.socket.send(frame, text=True)
        except ConnectionClosed as error:
            raise self._lost() from error

    async def _read(self) -> None:
        from websockets.exceptions import ConnectionClosed

        try:
            with suppress(ConnectionClosed):
                while True:
                    await self._dispatch(orjson.loads(await self.socket.recv(decode=False)))
        finally:
            self.socket.transport.abort()
            for task in self._serving:
                task.cancel()
            for reply, _ in self._pending.values():
                if not reply.done():
                    reply.set_exception(self._lost())

    def _lost(self) -> ConnectionLost:
        reason = self.socket.close_reason or "it closed the connection"
        return ConnectionLost(f"Lost the daemon: {reason}.")

    async def _dispatch(self, message: Json) -> None:
        # Method before id: the server picks its requests' ids, so one may equal a pending call's.
        if "method" not in message:
            self._settle(message)
        elif "id" not in message:
            if kind := NOTIFICATIONS.get(message["method"]):
                self._listener(kind.model_validate(message["params"]))
        elif question := APPROVAL_REQUESTS.get(message["method"]):
            self._listener(
                question.model_validate(message["params"] | {"requestId": message["id"]})
            )
        elif message["method"] == ToolCallRequest.method:
            call = ToolCallRequest.model_validate(message["params"])
            self._serving.add(task := asyncio.create_task(self._serve(message["id"], call)))
            task.add_done_callback(self._serving.discard)
        else:
            error = {"code": ErrorCode.UNKNOWN_METHOD, "message": "This client has no such method."}
            await self.socket.send(orjson.dumps({"id": message["id"], "error": error}), text=True)

    async def _serve(self, request_id: int | str, call: ToolCallRequest) -> None:
        try:
            text, success = await self._serve_tool(call), True
        except Exception as error:  # The turn waits for an answer, whatever went wrong.
            text, success = str(error) or type(error).__name__, False
        content = [ToolText(text=text.encode(errors="replace").decode())]
        answer = ToolCallAnswer(success=success, content_items=content)
        with suppress(ConnectionLost):
            await self.send({"id": request_id, "result": answer.model_dump()})

    def _settle(self, message: Json) -> None:
        reply, accept = self._pending.get(message["id"], (None, None))
        if reply is None or accept is None or reply.done():
            return
        if error := message.get("error"):
            reply.set_exception(RpcError(error["code"], error["message"], error.get("data")))
        else:
            reply.set_result(accept(message["result"]))
