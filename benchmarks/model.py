"""The scripted model that both servers talk to, and a proxy that catches any other request."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tandem_sdk.testing.model import Reply, Request, ScriptedModel, text
from tandem_sdk.testing.streams import Call
from tandem_server.agent.compaction import SUMMARY_REQUEST

_SUMMARY_REQUEST = json.dumps(SUMMARY_REQUEST)[1:60].encode()


class _AdaptingModel(ScriptedModel):
    """Keeps its own queue, so that a subclass sees each request and its reply together."""

    def __init__(self) -> None:
        super().__init__()
        self._replies: deque[Reply] = deque()
        self.default = self.answer

    def queue(self, *replies: Reply) -> None:
        self._replies.extend(replies)

    def answer(self, request: Request) -> Reply:
        return self._replies.popleft() if self._replies else text("ok")


class Model(_AdaptingModel):
    """Calls each tool in the form that the request offers: Codex's apply_patch is freeform."""

    # Only the first request is parsed for these, or each step would include the parsing.
    _freeform: set[str] | None = None

    def answer(self, request: Request) -> Reply:
        reply = super().answer(request)
        if (freeform := self._freeform) is None:
            holders = (request.body, *request.body["input"])
            tools = (tool for holder in holders for tool in holder.get("tools") or ())
            freeform = self._freeform = {tool["name"] for tool in tools if tool["type"] == "custom"}
        if reply.content.calls:
            reply.content.calls = [
                _freeform(call) if call.name in freeform else call for call in reply.content.calls
            ]
        return reply


class CountingModel(_AdaptingModel):
    """Reports each request's size as its usage, and answers a request for a summary."""

    summaries = 0

    def answer(self, request: Request) -> Reply:
        if _SUMMARY_REQUEST in request.raw:
            self.summaries += 1
            return text("Files were added, and commands were run. " * 50)
        return super().answer(request).with_usage(len(request.raw) // 4, 10)


def _freeform(call: Call) -> Call:
    return Call(call.name, json.loads(call.arguments)["input"], freeform=True)


@asynccontextmanager
async def dead_end_proxy(strays: list[str]) -> AsyncIterator[str]:
    """Yields its URL. It forwards nothing, and adds each request's first line to `strays`."""

    async def refuse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        strays.append((await reader.readline()).decode(errors="replace").strip())
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
