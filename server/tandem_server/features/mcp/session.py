"""Keeps a connection to one MCP server, and starts the server again after it has ended."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from msgspec.structs import replace

from tandem_protocol.version import VERSION
from tandem_server.core.errors import TandemError
from tandem_server.core.text import start_of
from tandem_server.features.mcp import resources
from tandem_server.features.mcp.config import McpTarget
from tandem_server.features.mcp.oauth import Logins
from tandem_server.features.mcp.schema import ListedTool, listed
from tandem_server.features.mcp.transports import Http, Stdio
from tandem_server.sandbox.launcher import Launcher

if TYPE_CHECKING:
    from mcp import ClientSession
    from mcp.types import Prompt

T = TypeVar("T")
Query = Callable[["ClientSession"], Awaitable[T]]

LISTED_TOOLS = 1000
INSTRUCTIONS_CHARS = 4000
_PAGES = 200
# How long a server has to list its prompts and resources. Its tools serve without them.
_EXTRAS_S = 5
_RAW = "tandem/raw"

# The SDK's tracebacks quote what servers send, which may hold a token.
logging.getLogger("mcp").setLevel(logging.CRITICAL)

_LONGEST_BACKOFF_S = 60
# After a run as long as this, earlier failures are forgotten.
_HEALTHY_S = 60


def import_sdk() -> None:
    """Imports the `mcp` package. That takes about a second, so call it off the event loop."""
    for name in ("streamable_http", "subscriptions", "oauth"):
        import_module(f"mcp.client.{name}")


class McpSession:
    """One connection to a server, from its start to its end."""

    def __init__(
        self, target: McpTarget, launcher: Launcher, logins: Logins, startup_timeout_s: float
    ) -> None:
        self.tools: tuple[ListedTool, ...] = ()
        self.prompts: list[Prompt] = []
        # The first page of its resources, and their templates.
        self.resources: list[dict[str, Any]] = []
        self.needs_login = False
        # What the server says about using its tools.
        self.instructions = ""
        # Warnings about tools that are left out.
        self.notes: tuple[str, ...] = ()
        self.ready_at: float | None = None
        self.ended_at: float | None = None
        self.problem = ""
        self.timed_out = False
        # Clear while it starts or lists its tools again, which began at `busy_since`.
        self.settled = asyncio.Event()
        self.busy_since = time.monotonic()
        self._target = target
        self._logins = logins
        self._timeout_s = startup_timeout_s
        self._transport = (
            Http(target, logins, self.end) if target.url else Stdio(target, launcher, self.end)
        )
        self._client: ClientSession | None = None
        self._scope = anyio.CancelScope()
        # The server has announced a change that has not been read yet.
        self.stale = False
        self._told_of_changes = True
        self._relist = asyncio.Event()

    async def run(self) -> None:
        """Returns when it has ended, and its processes have gone."""
        from mcp import ClientSession, types

        try:
            async with self._transport.open() as (read, write):
                client = ClientSession(
                    read,
                    write,
                    message_handler=self._notice,
                    client_info=types.Implementation(name="tandem", version=VERSION),
                    middleware=[_keep_raw],
                    validate_tool_results=False,
                )
                async with client:
                    with self._scope:
                        await self._serve(client)
        except Exception as error:  # whatever a server causes ends only its own session
            self.end(self._cause(error))
        finally:
            self.end("it was stopped")

    def end(self, cause: str) -> None:
        if self.ended_at is None:
            self.ended_at = time.monotonic()
            self.problem = self._explain(cause)
            self._scope.cancel()
            self.settled.set()

    def refresh(self) -> None:
        """Lists the tools again, if they may have changed."""
        changed = self.stale or not self._told_of_changes
        if changed and self.ended_at is None and self.settled.is_set():
            self.busy_since = time.monotonic()
            self.settled.clear()
            self._relist.set()

    async def ask(self, query: Query[T]) -> T:
        """Sends a request. If this is cancelled, the SDK tells the server."""
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        assert self._client is not None
        try:
            return await query(self._client)
        except SessionNotFoundError:
            self.end("it has forgotten this session")
            raise TandemError("it had restarted, so nothing ran. Send the call again.") from None
        except Exception as error:
            if isinstance(error, ConnectionClosedError):
                cause = self.problem or self._explain("the connection was lost")
                cause += " The call may have had effects: check before you send it again."
            else:
                cause = self._explain(self._cause(error), remark=bool(self._target.url))
            raise TandemError(cause) from None

    async def _serve(self, client: "ClientSession") -> None:
        from mcp import MCPError
        from mcp.client.oauth import OAuthError

        with anyio.move_on_after(self._timeout_s) as startup:
            await _greet(client)
            tools = await self._list_tools(client)
        if startup.cancelled_caught:
            self.timed_out = True
            return self.end(f"it was not ready in {self._timeout_s:g} s (startup_timeout_sec)")
        await self._list_extras(client, tools)
        said = self._target.redact(client.instructions or "").strip()
        self.instructions = start_of(said, INSTRUCTIONS_CHARS).encode(errors="replace").decode()
        self._client, self.ready_at = client, time.monotonic()
        async with anyio.create_task_group() as tasks:
            if client.discover_result:
                tasks.start_soon(self._subscribe, client)
            while True:
                self.settled.set()
                await self._relist.wait()
                self._relist.clear()
                # A server that is busy with a long call keeps its old list.
                with (
                    suppress(MCPError, OAuthError, ValueError),
                    anyio.move_on_after(self._timeout_s),
                ):
                    await self._list_extras(client, await self._list_tools(client))

    async def _list_extras(self, client: "ClientSession", tools: dict[str, ListedTool]) -> None:
        """Reads the prompts and resources, and publishes the tools with those for resources."""
        from mcp import types

        offers = client.server_capabilities or types.ServerCapabilities()

        async def list_prompts() -> None:
            found: dict[str, Prompt] = {}
            cursor = None
            for _ in range(_PAGES):
                page = await client.list_prompts(params=types.PaginatedRequestParams(cursor=cursor))
                found |= {each.name: each for each in page.prompts[:LISTED_TOOLS]}
                if not (cursor := page.next_cursor) or len(found) >= LISTED_TOOLS:
                    break
            self.prompts = list(found.values())

        async def list_resources() -> None:
            self.resources = await resources.list_page(client)

        lists = (
            ("prompts", offers.prompts, list_prompts),
            ("resources", offers.resources, list_resources),
        )
        for kind, offered, read in lists:
            try:
                with anyio.fail_after(_EXTRAS_S):
                    if offered is not None:
                        await read()
            except Exception as error:
                if getattr(error, "code", None) != types.METHOD_NOT_FOUND:
                    cause = self._target.line(self._cause(error)).rstrip(".")
                    self.notes += (f"its {kind} could not be listed: {cause}.",)
        for entry in resources.TOOLS if self.resources else ():
            ours = replace(listed(self._target.name, entry), for_resources=True)
            tools.setdefault(ours.tool, ours)
        self.tools = tuple(tools[name] for name in sorted(tools))

    async def _list_tools(self, client: "ClientSession") -> dict[str, ListedTool]:
        from mcp import MCPError, types

        self.stale = False
        tools: dict[str, ListedTool] = {}
        notes: list[str] = []
        cursors: list[str | None] = [None]
        while True:
            try:
                page = await client.list_tools(
                    params=types.PaginatedRequestParams(cursor=cursors[-1])
                )
            except MCPError as error:
                if error.code != types.METHOD_NOT_FOUND:
                    raise
                break
            entries = (page.meta or {})[_RAW]
            room = LISTED_TOOLS - len(tools) - len(notes)
            await asyncio.to_thread(self._convert, entries[:room], tools, notes)
            if len(entries) <= room and not page.next_cursor:
                break
            if len(entries) > room or page.next_cursor in cursors or len(cursors) == _PAGES:
                notes.append(f"its list of tools goes on and on; only {len(tools)} were read.")
                break
            cursors.append(page.next_cursor)
        self.notes = tuple(map(self._target.line, dict.fromkeys(notes)))
        return tools

    def _convert(self, entries: list[Any], tools: dict[str, ListedTool], notes: list[str]) -> None:
        for entry in entries:
            match entry:
                case {"name": str(name)} if 0 < len(name) <= 1000:
                    try:
                        tools.setdefault(name, listed(self._target.name, entry))
                    except ValueError as error:
                        notes.append(f"its tool {name!r} is left out: {error}.")
                case _:
                    notes.append("a tool without a proper name is left out.")

    async def _notice(self, message: object) -> None:
        from mcp import types

        if isinstance(
            message,
            types.ToolListChangedNotification
            | types.PromptListChangedNotification
            | types.ResourceListChangedNotification,
        ):
            self.stale = True

    async def _subscribe(self, client: "ClientSession") -> None:
        """Listens for changes to the server's lists.

        Since protocol 2026-07-28, changes are told only to a client that asks.
        """
        from mcp.client.subscriptions import listen

        self._told_of_changes = False
        with suppress(Exception):
            async with listen(
                client,
                tools_list_changed=True,
                prompts_list_changed=True,
                resources_list_changed=True,
            ) as changes:
                self._told_of_changes = self.stale = True
                async for _ in changes:
                    self.stale = True
        self._told_of_changes = False

    def _cause(self, error: BaseException) -> str:
        from mcp import MCPError

        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        advice = self._logins.advice(self._target, error)
        self.needs_login = advice is not None
        if advice or isinstance(error, TandemError | MCPError):
            return advice or str(error)
        return f"{type(error).__name__}: {error}".removesuffix(": ")

    def _explain(self, cause: str, remark: bool = True) -> str:
        remark = remark and not self.needs_login
        parts = (f"{cause.rstrip('.')}.", self._transport.remark() if remark else "")
        return " ".join(map(self._target.line, parts)).strip()


async def _greet(client: "ClientSession") -> None:
    """Opens the session with a server.

    The handshake comes first, since older servers exit on any other first request.
    """
    from mcp import MCPError, types

    try:
        await client.initialize()
    except MCPError as error:
        if error.code not in (types.UNSUPPORTED_PROTOCOL_VERSION, types.METHOD_NOT_FOUND):
            raise
        await client.discover()


async def _keep_raw(message: Any, call_next: Any) -> Any:
    """Carries a server's result past the SDK's validation.

    The SDK refuses a whole result for one odd tool or block, so it sees only a tidy outline.
    """
    result = await call_next(message)
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return {"resultType": "complete", "content": [], "_meta": {_RAW: result}}
    if message.method == "tools/list" and isinstance(entries := result.get("tools"), list):
        outlines = [outline for entry in entries[:LISTED_TOOLS] if (outline := _outline(entry))]
        return {**result, "tools": outlines, "_meta": {_RAW: entries}}
    return result


def _outline(tool: Any) -> dict[str, Any] | None:
    """Keeps just enough for the SDK to know which arguments go into HTTP headers as well."""
    match tool:
        case {"name": str(name), "inputSchema": {"properties": dict(properties)}}:
            proper = {key: each for key, each in properties.items() if isinstance(each, dict)}
            return {"name": name, "inputSchema": {"type": "object", "properties": proper}}
    return None


async def call_tool(
    client: "ClientSession", tool: str, arguments: dict[str, Any], on_progress: Callable[[], None]
) -> dict[str, Any]:
    """Returns a tool's result as the server sent it."""

    async def progressed(progress: float, total: float | None, message: str | None) -> None:
        on_progress()

    result = await client.call_tool(tool, arguments, progress_callback=progressed)
    raw: dict[str, Any] = (result.meta or {})[_RAW]
    return raw


class McpServer:
    """A server that threads share. It starts at once, and again when wanted after it has ended."""

    def __init__(
        self, target: McpTarget, launcher: Launcher, logins: Logins, startup_timeout_s: float
    ) -> None:
        self.target = target
        self.startup_timeout_s = startup_timeout_s
        self.users = 0
        self.tasks: set[asyncio.Task[None]] = set()
        # Why the last start failed, while the next is under way.
        self.last_failure = ""
        self._launcher = launcher
        self._logins = logins
        self._failures = 0
        self._stopped = False
        self._timed_out = False
        self.session = self._start()

    @property
    def slow(self) -> bool:
        """Returns True if the server's last failure was to miss its startup timeout."""
        return self.session.timed_out or (self._timed_out and not self.session.problem)

    @property
    def ready(self) -> bool:
        return self.session.ready_at is not None and self.session.ended_at is None

    async def settle(self, relist_s: float, *, insist: bool) -> None:
        """Waits until the server has started, or for `relist_s` if it only lists its tools again.

        A server whose last start failed is tried again in the background, so that it holds up
        only one turn. With `insist`, only the startup timeout ends the wait.
        """
        self._revive()
        session = self.session
        session.refresh()
        if insist or (session.ready_at is None and not self.last_failure):
            await session.settled.wait()
        elif session.ready_at is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(session.busy_since + relist_s - time.monotonic()):
                    await session.settled.wait()

    async def ask(self, query: Query[T]) -> T:
        self._revive()
        session = self.session
        if session.ready_at is None:
            await session.settled.wait()
        if session.ended_at is not None:
            raise TandemError(f"{session.problem} Nothing ran.")
        return await session.ask(query)

    def reconnect(self) -> None:
        """Starts afresh, with no pause for earlier failures, since its login has changed."""
        self.session.end("its login has changed")
        self._failures, self._timed_out, self.last_failure = 0, False, ""
        self.session = self._start()

    def stop(self) -> None:
        """Stops the server. `tasks` complete when its processes have gone."""
        self._stopped = True
        self.session.end("it was stopped")

    def _revive(self) -> None:
        last = self.session
        if self._stopped or last.ended_at is None:
            return
        if last.ready_at is not None and last.ended_at - last.ready_at > _HEALTHY_S:
            self._failures = 0
        if time.monotonic() - last.ended_at >= min(2**self._failures - 1, _LONGEST_BACKOFF_S):
            self._failures += 1
            self._timed_out = last.timed_out
            self.last_failure = last.problem if last.ready_at is None else ""
            self.session = self._start()

    def _start(self) -> McpSession:
        session = McpSession(self.target, self._launcher, self._logins, self.startup_timeout_s)
        earlier = set(self.tasks)

        async def run() -> None:
            if earlier:  # its processes may still hold a port or a lock
                await asyncio.wait(earlier)
            await session.run()

        self.tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self.tasks.discard)
        return session
