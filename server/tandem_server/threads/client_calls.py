"""Asks clients to run the tools that they serve, such as an editor's or a bridge's."""

import asyncio
import secrets
from typing import Any

from pydantic import ValidationError

from tandem_protocol.client_tools import ToolCallAnswer, ToolCallRequest
from tandem_protocol.items import (
    DynamicToolCall,
)
from tandem_server.core.conversation import ToolResult
from tandem_server.core.text import clip
from tandem_server.threads.feed import (
    Subscriber,
    request_frame,
)

WAIT_S = 300
MAX_RESULT_CHARS = 40_000
UNKNOWN = "The call may or may not have taken effect."


class ClientCalls:
    """The calls that wait for a client's answer."""

    def __init__(self) -> None:
        self._open: dict[object, tuple[Subscriber, asyncio.Future[ToolResult]]] = {}

    async def call(self, client: Subscriber, request: ToolCallRequest) -> ToolResult:
        request_id, result = secrets.token_hex(16), asyncio.Future[ToolResult]()
        if client.gone:
            return _failed("The client that serves this tool has left. Nothing was done.")
        self._open[request_id] = client, result
        try:
            client.send(request_frame(request_id, request.method, request))
            return await asyncio.wait_for(result, WAIT_S)
        except TimeoutError:
            return _failed(f"The client gave no answer within {WAIT_S} s. {UNKNOWN}")
        finally:
            del self._open[request_id]

    def answer(self, client: Subscriber, request_id: object, answer: Any) -> None:
        asked, result = self._open.get(request_id, (None, None))
        if asked is not client or result is None or result.done():
            return
        try:
            parsed = ToolCallAnswer.model_validate(answer)
        except ValidationError:
            result.set_result(_failed("The client could not serve this call."))
            return
        text = "\n".join(each.text for each in parsed.content_items)
        text = clip(text, MAX_RESULT_CHARS, whole_words=True)
        result.set_result(ToolResult(text=text or "No output.", is_error=not parsed.success))

    def forget(self, client: Subscriber) -> None:
        for asked, result in self._open.values():
            if asked is client and not result.done():
                result.set_result(_failed(f"The client left before it answered. {UNKNOWN}"))


def _failed(reason: str) -> ToolResult:
    return ToolResult(text=reason, is_error=True)


def call_request(thread_id: str, turn_id: str, item: DynamicToolCall) -> ToolCallRequest:
    """Returns the request that asks a client to run this call."""
    return ToolCallRequest(
        thread_id=thread_id,
        turn_id=turn_id,
        call_id=item.id,
        tool=item.tool,
        arguments=item.arguments,
    )
