"""The client, which starts the daemon and reconnects by itself, and the threads that it follows."""

import asyncio
import os
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from tandem_protocol.approvals import (
    ApprovalAnswer,
    ApprovalRequest,
    Decision,
    QuestionAnswer,
    UserInputAnswer,
    UserInputRequest,
)
from tandem_protocol.base import ResultT, Returns
from tandem_protocol.client_tools import ClientTool, ToolCallRequest
from tandem_protocol.events import BoardChanged, Notification, WorktreeProgress
from tandem_protocol.home import Home
from tandem_protocol.items import Input, Sender, TextInput
from tandem_protocol.methods.daemon import (
    Capabilities,
    ClientInfo,
    DaemonStop,
    Initialize,
    Initialized,
)
from tandem_protocol.methods.threads import (
    Opened,
    ThreadFork,
    ThreadResume,
    ThreadStart,
    ThreadTurnsList,
    ThreadUnsubscribe,
)
from tandem_protocol.methods.turns import ThreadCompact, TurnInterrupt, TurnStart, TurnSteer
from tandem_protocol.threads import build_shared_validators
from tandem_protocol.turns import Turn
from tandem_protocol.version import VERSION
from tandem_protocol.vocabulary import Role
from tandem_sdk import local
from tandem_sdk.catch_up import missed_events
from tandem_sdk.connection import Connection, ToolServer
from tandem_sdk.errors import ConnectionLost, RpcError, SdkError
from tandem_sdk.tools import Tool
from tandem_sdk.transcript import Disconnected, Event, Transcript
from tandem_sdk.transport import GOING_AWAY, Address, sendable

RECONNECT_DELAYS_S = (0.05, 0.2, 0.5, 1.0, 2.0)
CALL_WAIT_S = 30
Functions = Sequence[Callable[..., Any]]

# With this many events unread, later ones are dropped, and fetched again from the ledger.
MAX_UNREAD_EVENTS = 10_000
START_ATTEMPTS = 3
T = TypeVar("T")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _outdated(daemon: Initialized) -> bool:
    return daemon.reinstalled or _release(daemon.version) < _release(VERSION)


class Client:
    """A connection to the daemon. Use it with `async with`.

    The client gets `role` or the token's role, whichever is less. `env` names the home, and is the
    environment of this client's turns. The client answers no approval unless the caller does.
    With `answers_questions`, a human's model may ask questions, which the caller must then answer.
    """

    info: Initialized

    def __init__(
        self,
        name: str = "tandem-sdk",
        *,
        role: Role = "script",
        token: str | None = None,
        url: str | None = None,
        env: Mapping[str, str] = os.environ,
        start_daemon: bool = True,
        reconnect: bool = True,
        answers_questions: bool = False,
        lends_keys: bool = False,
    ) -> None:
        self.name = name
        self.client_id = secrets.token_hex(8)
        self.home = Home.from_env(env)
        # This is something to tell the person, such as that the daemon is out of date.
        self.notice: str | None = None
        # These serve the daemon's tool calls in any thread, by name. An error fails the call.
        self.tools: dict[str, ToolServer] = {}
        # `watch_board` sets this.
        self.on_board_change: Callable[[BoardChanged], None] | None = None
        # This is told of each stage of a worktree that this client is having made.
        self.on_worktree_progress: Callable[[str], None] = lambda _: None
        self._address = Address(self.home, env, role, url, token)
        self._start_daemon = start_daemon
        self._reconnect = reconnect
        self._answers_questions = answers_questions
        # An agent sends no environment, unless it is a bridge whose tasks use its provider's key.
        self._sends_env = role != "agent" or lends_keys
        self._threads: dict[str, LiveThread] = {}
        self._connection: Connection | None = None
        self._failure: SdkError | None = None
        self._settled = asyncio.Event()
        self._call_waiting = asyncio.Event()

    async def __aenter__(self) -> Self:
        connection = await self._open(start=self._start_daemon)
        if _outdated(self.info):
            connection = await self._replace_daemon(connection)
        self._connection = connection
        self._settled.set()
        self._reconnector = asyncio.create_task(self._stay_connected(connection))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reconnector.cancel()
        await asyncio.wait([self._reconnector])
        if self._connection:
            await self._connection.close()
        self._give_up(ConnectionLost("The client is closed."))

    def is_me(self, sender: Sender | None) -> bool:
        return sender is not None and sender.client_id == self.client_id

    async def call(
        self, request: Returns[ResultT], on_reply: Callable[[ResultT], None] | None = None
    ) -> ResultT:
        """Sends any request of `tandem_protocol.methods`, and returns its result."""
        self._call_waiting.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(CALL_WAIT_S):
                await self._settled.wait()
        return await self.connection.call(request, on_reply)

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            raise self._failure or ConnectionLost("The daemon cannot be reached.")
        return self._connection

    async def connected(self) -> Connection:
        """Waits, for as long as it takes, until the client is connected or has given up."""
        while not self._settled.is_set():
            await self._settled.wait()
        return self.connection

    async def start_thread(
        self, cwd: str | Path = ".", *, tools: Functions = (), **choices: Any
    ) -> "LiveThread":
        """Starts a thread in `cwd`, and subscribes to it.

        The model may call `tools` in this client's turns. `choices` are `ThreadStart`'s.
        """
        request = ThreadStart(cwd=os.path.abspath(cwd), **choices)  # noqa: ASYNC240
        return await self._join_with(request, tools)

    async def resume_thread(
        self, thread_id: str, *, tools: Functions = (), **choices: Any
    ) -> "LiveThread":
        return await self._join_with(ThreadResume(thread_id=thread_id, **choices), tools)

    async def fork_thread(self, thread_id: str, **choices: Any) -> "LiveThread":
        return await self._join(ThreadFork(thread_id=thread_id, **choices))

    async def stop_daemon(self, only_if: Literal["idle", "unused"] | None = None) -> bool:
        """Returns True if the daemon agreed to stop. It is then gone when this returns."""
        self._reconnect = False
        connection = self.connection
        if stopping := (await connection.call(DaemonStop(only_if=only_if))).stopping:
            await connection.closed()
            await asyncio.to_thread(local.wait_for_exit, self.home)
        return stopping

    async def _join_with(
        self, request: ThreadStart | ThreadResume, functions: Functions
    ) -> "LiveThread":
        tools = [Tool(function) for function in functions]
        if tools:
            request.dynamic_tools = [*(request.dynamic_tools or ()), *(t.spec for t in tools)]
        thread = await self._join(request)
        thread.offered = request.dynamic_tools
        thread.tools = {tool.spec.name: tool for tool in tools}
        return thread

    async def _join(self, request: Returns[Opened]) -> "LiveThread":
        asyncio.get_running_loop().call_soon(build_shared_validators)  # While the daemon works.

        def follow(opened: Opened) -> None:
            if earlier := self._threads.get(opened.thread.id):
                earlier.end(SdkError("The thread was resumed again; use the newer handle."))
            self._threads[opened.thread.id] = LiveThread(self, opened)

        return self._threads[(await self.call(request, follow)).thread.id]

    def forget(self, thread: "LiveThread") -> None:
        if self._threads.get(thread.id) is thread:
            del self._threads[thread.id]

    def _route(self, event: Notification | ApprovalRequest) -> None:
        if isinstance(event, BoardChanged):
            if self.on_board_change:
                self.on_board_change(event)
        elif isinstance(event, WorktreeProgress):
            self.on_worktree_progress(event.message)
        elif thread := self._threads.get(event.thread_id):
            thread.receive(event)

    async def _serve_tool(self, call: ToolCallRequest) -> str:
        thread = self._threads.get(call.thread_id)
        tools = self.tools | (thread.tools if thread else {})
        if call.tool not in tools:
            raise SdkError(f"This client does not serve {call.tool}.")
        return await tools[call.tool](call)

    async def _offer_again(self, connection: Connection) -> None:
        """Offers the tools again before any other call, so that no turn starts without them."""
        for thread in [each for each in self._threads.values() if each.offered]:
            offer = ThreadResume(
                thread_id=thread.id, exclude_turns=True, dynamic_tools=thread.offered
            )
            with suppress(RpcError):  # The thread is gone, as its reader will be told.
                await connection.call(offer)

    async def _open(self, *, start: bool, address: Address | None = None) -> Connection:
        address = address or self._address
        connection = Connection(await address.open(start=start), self._route, self._serve_tool)
        hello = Initialize(
            client_info=ClientInfo(name=self.name, version=VERSION),
            capabilities=Capabilities(answers_questions=self._answers_questions),
            client_id=self.client_id,
            env=sendable(address.env) if self._sends_env else None,
        )
        try:
            self.info = await connection.call(hello)
            await self._offer_again(connection)
        except BaseException:
            await connection.close()
            raise
        return connection

    async def _replace_daemon(self, connection: Connection) -> Connection:
        if self._address.token or self._address.url or not self._start_daemon:
            return connection
        await connection.close()
        owner = await self._open(start=True, address=replace(self._address, role="human"))
        stopping = False
        if outdated := _outdated(self.info):  # Unless another client has replaced it meanwhile.
            with suppress(SdkError):
                stopping = (await owner.call(DaemonStop(only_if="idle"))).stopping
        await (owner.closed() if stopping else owner.close())
        if outdated and not stopping:
            self.notice = (
                f"The daemon (version {self.info.version}) runs older code than is installed. It "
                "is busy, so it was left running. `tandem daemon stop` replaces it now."
            )
        return await self._open(start=True)

    async def _stay_connected(self, connection: Connection) -> None:
        try:
            while True:
                await connection.closed()
                reason = connection.socket.close_reason or "the connection dropped"
                if not self._reconnect:
                    raise ConnectionLost(f"Lost the daemon: {reason}.")
                self._connection = None
                self._settled.clear()
                self._call_waiting.clear()
                for thread in self._threads.values():
                    thread.disconnected(reason)
                connection = await self._reopen(stopped=connection.socket.close_code == GOING_AWAY)
                self._connection = connection
                self._settled.set()
        except SdkError as error:
            self._give_up(error)
        except Exception as error:
            self._give_up(SdkError(f"The daemon sent what this client cannot read: {error}"))

    async def _reopen(self, *, stopped: bool) -> Connection:
        """Reconnects. A crashed daemon is started again, and a stopped one only for a new call."""
        delays = iter(RECONNECT_DELAYS_S)
        while True:
            await asyncio.sleep(next(delays, RECONNECT_DELAYS_S[-1]))
            start = self._start_daemon and (not stopped or self._call_waiting.is_set())
            with suppress(ConnectionLost):
                return await self._open(start=start)

    def _give_up(self, failure: SdkError) -> None:
        self._connection, self._failure = None, failure
        self._settled.set()
        for thread in self._threads.values():
            thread.end(failure)


def _inputs(message: str | Sequence[Input]) -> list[Input]:
    return [TextInput(text=message)] if isinstance(message, str) else list(message)


class LiveThread:
    """A thread that a client follows: its events in order, and the calls that act on it.

    Only one task may read it. `transcript` holds exactly the events that were read so far.
    """

    def __init__(self, client: Client, opened: Opened) -> None:
        self.id = opened.thread.id
        self.client = client
        self.transcript = Transcript(opened)
        # `load_older` goes on from here. It is None once the transcript reaches the thread's start.
        self.older_cursor = opened.older_cursor
        # These are the tools that this client offers here, and the functions that serve them.
        self.offered: list[ClientTool] | None = None
        self.tools: dict[str, ToolServer] = {}
        self._unread: deque[Event | Opened] = deque()
        self._arrived = asyncio.Event()
        self._behind = False
        self._failure: SdkError | None = None

    async def events(self) -> AsyncIterator[Event]:
        """Yields every event from now on, with no gap or repeat, across lost connections."""
        while True:
            yield await self.next_event()

    async def next_event(self) -> Event:
        while True:
            if self._unread:
                event = self._unread.popleft()
                if isinstance(event, Opened):
                    self._unread.extendleft(reversed(missed_events(self.transcript, event)))
                    continue
                self.transcript.apply(event)
                return event
            if self._failure:
                raise self._failure
            if self._behind:
                await self._catch_up()
            else:
                self._arrived.clear()
                await self._arrived.wait()

    async def run(self, message: str | Sequence[Input], **choices: Any) -> Turn:
        """Starts a turn, and reads events until it has ended."""
        return await self.finish((await self.start_turn(message, **choices)).id)

    async def ask(self, message: str | Sequence[Input], shape: type[T], **choices: Any) -> T:
        """Runs a turn whose answer must fit `shape`, any type that pydantic can check."""
        adapter = TypeAdapter(shape)
        turn = await self.run(message, output_schema=adapter.json_schema(), **choices)
        if turn.status != "completed":
            raise SdkError(turn.error.message if turn.error else "The turn was interrupted.")
        try:
            return adapter.validate_json(turn.answer or "")
        except ValidationError as error:  # A validator asks for more than a schema can say.
            raise SdkError(f"The model's answer does not fit: {error}") from error

    async def finish(self, turn_id: str) -> Turn:
        while (turn := self.transcript.turns.get(turn_id)) is None or turn.status == "inProgress":
            await self.next_event()
        return turn

    async def start_turn(self, message: str | Sequence[Input], **choices: Any) -> Turn:
        """Queues a turn, and asks again if the reply is lost. `choices` are `TurnStart`'s."""
        choices.setdefault("client_user_message_id", secrets.token_hex(8))
        request = TurnStart(thread_id=self.id, input=_inputs(message), **choices)
        for _ in range(START_ATTEMPTS - 1):
            with suppress(ConnectionLost):
                return (await self.client.call(request)).turn
            await asyncio.sleep(0.1)
        return (await self.client.call(request)).turn

    async def compact(self, focus: str | None = None) -> Turn:
        """Replaces the model's history with a summary, and reads events until that has ended."""
        started = await self.client.call(ThreadCompact(thread_id=self.id, focus=focus))
        return await self.finish(started.turn.id)

    async def steer(self, turn_id: str, message: str | Sequence[Input]) -> None:
        await self.client.call(
            TurnSteer(thread_id=self.id, expected_turn_id=turn_id, input=_inputs(message))
        )

    async def interrupt(self, turn_id: str) -> None:
        await self.client.call(TurnInterrupt(thread_id=self.id, turn_id=turn_id))

    async def answer(
        self,
        request: ApprovalRequest,
        decision: Decision,
        note: str | None = None,
        *,
        save_rule: bool = False,
        similar: bool = False,
    ) -> None:
        """Answers an approval request.

        The first human to answer wins; `ApprovalResolved` says who that was.
        """
        answer = ApprovalAnswer(decision=decision, note=note, save_rule=save_rule, similar=similar)
        result = answer.model_dump(exclude_none=True)
        await self.client.connection.send({"id": request.request_id, "result": result})

    async def answer_questions(
        self, request: UserInputRequest, answers: Mapping[str, str | Sequence[str]]
    ) -> None:
        """Sends labels or free text by each question's id. A question left out is skipped."""
        given = {
            key: QuestionAnswer(answers=[said] if isinstance(said, str) else list(said))
            for key, said in answers.items()
        }
        result = UserInputAnswer(answers=given).model_dump()
        await self.client.connection.send({"id": request.request_id, "result": result})

    async def load_older(self, limit: int = 20) -> list[Turn]:
        """Adds to the transcript the turns before its first, and returns them, oldest first."""
        if self.older_cursor is None:
            return []
        page = await self.client.call(
            ThreadTurnsList(
                thread_id=self.id, cursor=self.older_cursor, limit=limit, sort_direction="desc"
            )
        )
        self.older_cursor = page.next_cursor
        return self.transcript.add_older(page.data[::-1])

    async def leave(self) -> None:
        """Unsubscribes. The thread and its turns go on."""
        self.client.forget(self)
        self.end(SdkError("This client has left the thread."))
        await self.client.call(ThreadUnsubscribe(thread_id=self.id))

    # The client calls the next three.

    def receive(self, event: Notification | ApprovalRequest) -> None:
        self._behind = self._behind or len(self._unread) >= MAX_UNREAD_EVENTS
        if not self._behind:
            self._push(event)

    def disconnected(self, reason: str) -> None:
        self._behind = True
        self._push(Disconnected(reason))

    def end(self, failure: SdkError) -> None:
        self._failure = failure
        self._arrived.set()

    def _push(self, event: Event | Opened) -> None:
        self._unread.append(event)
        self._arrived.set()

    async def _catch_up(self) -> None:
        def resumed(opened: Opened) -> None:
            self._behind = False
            self._push(opened)

        request = ThreadResume(thread_id=self.id, after_seq=self.transcript.seq)
        try:
            await (await self.client.connected()).call(request, resumed)
        except ConnectionLost:
            await asyncio.sleep(0.01)  # The client is about to notice the loss too.
