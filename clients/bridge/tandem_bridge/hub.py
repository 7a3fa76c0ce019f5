"""Calls a CommHub and reads its answers. Only this module sends the hub's token anywhere."""

import hashlib
import json
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from tandem_bridge.errors import BridgeError, Refused, Unavailable
from tandem_bridge.node import Node
from tandem_protocol.secrets import REDACTED, redact
from tandem_protocol.sse import EventSplitter, Oversized
from tandem_protocol.version import VERSION

# The library is slow to load, and most `tandem bridge` commands call no hub.
if TYPE_CHECKING:
    import aiohttp

MAX_DEPTH = 32
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')

Json = dict[str, Any]

NEEDED_TOOLS = (
    "report_status",
    "get_inbox",
    "ack_inbox",
    "get_task",
    "send_reply",
    "cancel_task",
    "send_task",
    "send_message",
    "get_all_status",
)
PAGE_ROWS = 100
MAX_ID_CHARS = 200
# Enough for one row: the hub takes 13 MiB, and sends `meta` back twice, escaped twice.
MAX_ANSWER_BYTES = 96 << 20
MAX_EVENT_BYTES = 1 << 20
CALL_TIMEOUT = {"total": 30}
# Three missed keep-alives.
STREAM_TIMEOUT = {"connect": 30, "sock_read": 90}
# Refusals that concern the node and not one call.
FATAL_REFUSALS = (
    "access_denied",
    "permission_denied",
    "network_token_required",
    "alias_identity_mismatch",
    "inbox_identity_mismatch",
)


@dataclass(frozen=True)
class Row:
    """A row of the inbox. The sender chose all of it but its ids and its time."""

    id: str
    kind: str
    task_id: str
    sender: str
    content: str
    context: str
    sent_at: float
    attachments: int
    # What kind of token sent it, where the hub has written that itself.
    origin: str | None


@dataclass(frozen=True)
class HubTask:
    """A task as the hub has it."""

    status: str
    sender: str
    assignee: str
    content: str
    result: str
    expires_at: float | None

    @property
    def open(self) -> bool:
        return self.status in ("created", "delivered", "acked", "running")


def _text(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    return value if isinstance(value, str) else ""


def _time(stamp: str) -> float | None:
    """Returns a hub's timestamp as Unix time.

    The hub's times are UTC, with no mark that says so.
    """
    try:
        return datetime.fromisoformat(stamp).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None


def parse_row(fields: dict[str, Any], network: str | None, now: float) -> Row:
    meta = fields["meta"] if isinstance(fields.get("meta"), dict) else {}
    attachments, origin = meta.get("attachments"), meta.get("auth_origin")
    kind = _text(fields, "type")
    if network and _text(fields, "network_id") not in ("", network):
        kind = "foreign"  # Names mean nothing across networks, so it is neither run nor shown.
    return Row(
        id=str(fields["id"]),
        kind=kind,
        task_id=_text(fields, "task_id") or str(fields["id"]),
        sender=_text(fields, "from_session"),
        content=_text(fields, "content"),
        context=_text(fields, "context"),
        sent_at=_time(_text(fields, "created_at")) or now,
        attachments=len(attachments) if isinstance(attachments, list) else 0,
        origin=origin if kind == "task" and origin in ("node", "user", "legacy") else None,
    )


def parse_task(fields: dict[str, Any]) -> HubTask:
    return HubTask(
        status=_text(fields, "status"),
        sender=_text(fields, "from_name"),
        assignee=_text(fields, "to_name"),
        content=_text(fields, "content"),
        result=_text(fields, "result"),
        expires_at=_time(_text(fields, "expires_at")),
    )


def loads(text: str) -> Any:
    """Reads JSON that other nodes had a hand in, so that no one row can shut the inbox.

    What nests too deeply for Python is dropped. orjson would refuse a lone surrogate.
    """
    try:
        return json.loads(text)
    except RecursionError:
        return json.loads(_shallow(text))


def _shallow(text: str) -> str:
    kept, depth, start = [], 0, 0
    for token in _JSON_TOKEN.finditer(text):
        if token[0] in ("[", "{") and (depth := depth + 1) == MAX_DEPTH:
            kept += [text[start : token.start()], "null"]
        elif token[0] in ("]", "}") and (depth := depth - 1) == MAX_DEPTH - 1:
            start = token.end()
    return "".join(kept) + (text[start:] if depth < MAX_DEPTH else "")


class Hub:
    """One node's client of a hub."""

    def __init__(self, node: Node, http: "aiohttp.ClientSession") -> None:
        self.node = node
        self._http = http
        self._token = node.token
        self._instance = secrets.token_hex(16)
        self._skew_s = 0.0
        self._network: str | None = None

    def now(self) -> float:
        """Returns the time on the hub's clock, by which tasks expire."""
        return time.time() + self._skew_s

    async def check(self) -> str | None:
        """Refuses a hub or a token that cannot serve this node. Returns the network's id."""
        async with self._request("GET", "/api/auth/me") as response:
            me = await self._answer(response)
        match me.get("credential"):
            case {"node_alias": str(alias)} if alias != self.node.alias:
                raise BridgeError(
                    f"The token in {self.node.source.path} belongs to the node {alias}, not to "
                    f"{self.node.alias}. Use that alias, or another token."
                )
        match await self._rpc("tools/list", {}):
            case {"tools": list(tools)}:
                offered = [tool.get("name") for tool in tools if isinstance(tool, dict)]
            case _:
                raise self._incompatible("it lists no tools")
        if missing := [name for name in NEEDED_TOOLS if name not in offered]:
            raise self._incompatible(f"it lacks {', '.join(missing)}")
        network = me.get("current_network")
        self._network = network if isinstance(network, str) else None
        return self._network

    async def call(self, tool: str, /, **arguments: Any) -> Json:
        given = {name: value for name, value in arguments.items() if value is not None}
        match await self._rpc("tools/call", {"name": tool, "arguments": given}):
            case {"isError": True, "content": [{"text": str(text)}, *_]}:
                if text.startswith("MCP error -32602"):
                    raise Refused(text[:200])
                raise Unavailable(f"{tool} failed: {text[:200]}")
            case {"content": [{"text": str(text)}, *_]}:
                result = self._object(text)
            case _:
                raise Unavailable(f"{tool} gave no result")
        if result.get("ok") or result.get("error") == "alias_offline":  # That one is queued too.
            return result
        if result.get("error") in FATAL_REFUSALS:
            raise BridgeError(
                f"The hub refused {tool} for {self.node.alias}: {result['error']}. Check the "
                "alias, and that the token's owner may still write to the network."
            )
        raise Refused(str(result.get("error"))[:200])

    async def report(self, status: str, task: str = "") -> None:
        """Sends this node's status to the hub.

        The whole network sees a report, so it names no host, path or model.
        """
        result = await self.call(
            "report_status",
            resume_id=self._resume_id(),
            alias=self.node.alias,
            node_id=self.node.node_id,
            status=status,
            task=task,
            agent="tandem",
            version=VERSION,
        )
        if result.get("renamed_from"):
            raise BridgeError(
                f"This node was renamed to {result.get('alias')}. Start the bridge with that alias."
            )

    def _resume_id(self) -> str:
        """Returns the id under which this node reports.

        The hub keys its roster on this alone, and an alias is unique only in its network. A report
        under a new id replaces the alias's earlier row, and keeps its inbox.
        """
        if self.node.node_id or not self._network:
            return f"sdk-{self.node.node_id or self.node.alias}"[:MAX_ID_CHARS]
        # An alias can be as long as the whole id may be.
        return f"sdk-{self._network}-{hashlib.sha256(self.node.alias.encode()).hexdigest()[:16]}"

    async def inbox(self) -> list[Row]:
        try:
            result = await self.call("get_inbox", alias=self.node.alias, limit=PAGE_ROWS)
        except Unavailable as error:
            if not isinstance(error.__cause__, Oversized):
                raise
            result = await self.call("get_inbox", alias=self.node.alias, limit=1)
        rows = result.get("messages")
        if not isinstance(rows, list) or not all(isinstance(r, dict) and "id" in r for r in rows):
            raise self._incompatible("its inbox is not a list of rows with ids")
        parsed = [parse_row(row, self._network, self.now()) for row in rows]
        if any(max(len(row.id), len(row.task_id)) > MAX_ID_CHARS for row in parsed):
            raise self._incompatible(f"it gives ids of over {MAX_ID_CHARS} characters")
        return parsed

    async def ack(self, row: Row) -> None:
        """Acknowledges a row of the inbox.

        Call it only for a row that was just fetched. A later ack could swallow the row of a retry.
        """
        try:
            await self.call("ack_inbox", alias=self.node.alias, message_id=row.id)
        except Refused as refusal:
            if not str(refusal).startswith("message not found"):
                raise

    async def task(self, task_id: str) -> HubTask | None:
        try:
            result = await self.call("get_task", task_id=task_id)
        except Refused as refusal:
            if str(refusal) == "task not found":
                return None
            raise
        if not isinstance(result.get("task"), dict):
            raise self._incompatible("get_task gives no task")
        return parse_task(result["task"])

    async def doorbells(self) -> AsyncGenerator[Json, None]:
        """Yields the events of one connection. They say that there is news, never what it is."""
        path = f"/events/{quote(self.node.alias, safe='')}"
        async with self._request("GET", path, STREAM_TIMEOUT) as response:
            splitter = EventSplitter(MAX_EVENT_BYTES)
            async for chunk in response.content.iter_any():
                for data in splitter.feed(chunk):
                    yield self._object(data.decode(errors="replace"))

    async def _rpc(self, method: str, params: Json) -> Any:
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        async with self._request("POST", "/mcp", json=body) as response:
            answer = await self._answer(response)
        with suppress(KeyError, ValueError):
            self._skew_s = parsedate_to_datetime(response.headers["Date"]).timestamp() - time.time()
        if "result" not in answer:
            raise self._incompatible(f"it answers {method} with {str(answer.get('error'))[:200]}")
        return answer["result"]

    async def _answer(self, response: "aiohttp.ClientResponse") -> Json:
        """Reads the one JSON object in a body, which may or may not be framed as an event."""
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > MAX_ANSWER_BYTES:
                raise Oversized(f"an answer of over {MAX_ANSWER_BYTES >> 20} MiB")
        data = bytes(body)
        if response.content_type == "text/event-stream":
            splitter = EventSplitter(MAX_ANSWER_BYTES)
            data = b"".join((*splitter.feed(data), *splitter.end()))
        return self._object(data.decode(errors="replace"))

    def _object(self, text: str) -> Json:
        with suppress(ValueError):
            # Whatever repeats the token, be it a task or an error, loses it here.
            if isinstance(value := loads(text.replace(self._token, REDACTED)), dict):
                return value
        raise Unavailable("its answer is not a JSON object")

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, timeouts: dict[str, Any] = CALL_TIMEOUT, **options: Any
    ) -> AsyncIterator["aiohttp.ClientResponse"]:
        import aiohttp

        token = self._token
        headers = {
            "Authorization": f"Bearer {token}",
            "Accept": "application/json, text/event-stream",
            "X-Anet-Tools": "all",
            "X-Anet-Instance-Id": self._instance,
        }
        options = {
            "timeout": aiohttp.ClientTimeout(**timeouts),
            "allow_redirects": False,
            **options,
        }
        url, route = self.node.hub + path, self.node.route
        options |= {"proxy": route.proxy, "ssl": route.tls}
        try:
            async with self._http.request(method, url, headers=headers, **options) as response:
                self._check_status(response.status, path, token)
                yield response
        except (aiohttp.ClientError, TimeoutError, Oversized) as error:
            cause = redact(str(error), (token, *route.secrets)) or "it did not answer in time"
            if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
                cause += " (from the proxy: check HTTPS_PROXY, HTTP_PROXY and NO_PROXY)"
            elif isinstance(error, aiohttp.ClientConnectorCertificateError):
                cause += " (if its CA is your own, set SSL_CERT_FILE)"
            raise Unavailable(cause) from error

    def _check_status(self, status: int, path: str, token: str) -> None:
        if status == 401:
            self._token = self.node.source.read()
            if self._token != token:
                raise Unavailable("the token was replaced")
            raise BridgeError(
                f"The hub refused the token in {self.node.source.path}: it is wrong or was "
                "revoked. Put a new node token there, and start the bridge again."
            )
        if status != 200:
            # A proxy answers 404 and the like while the hub behind it restarts.
            raise Unavailable(f"it answers {path} with HTTP {status}")

    def _incompatible(self, why: str) -> BridgeError:
        return BridgeError(
            f"The bridge cannot work with the hub at {self.node.hub}: {why}. "
            "It needs a CommHub server of the 0.9 line."
        )


@asynccontextmanager
async def connected(node: Node) -> AsyncIterator[Hub]:
    import aiohttp

    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as http:
        yield Hub(node, http)
