"""Binds a thread to a bridge, relays reports and orders, and offers the hub's tools."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import Field

from tandem_protocol import events as ev
from tandem_protocol.base import Empty
from tandem_protocol.bridges import Binding, Bridge, BridgeAction, BridgeReport
from tandem_protocol.client_tools import ToolCallRequest
from tandem_protocol.items import DynamicToolCall, Sender
from tandem_protocol.methods import bridges as m
from tandem_protocol.methods.daemon import NewToken, TokenCreate
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.tool import Action, Arguments, Tool, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import TokenLookup
from tandem_server.core.conversation import ToolResult
from tandem_server.core.errors import Forbidden, TandemError
from tandem_server.core.text import marked
from tandem_server.ledger import records as r
from tandem_server.policy.access import require_bindable, require_project
from tandem_server.policy.approval import Send
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.router import on_thread
from tandem_server.threads.client_calls import call_request
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.feed import Subscriber, frame_of
from tandem_server.threads.live import LiveThread
from tandem_server.tools.base import Parameters, checked, describe


class ListNodes(Parameters):
    """The arguments of the tool that lists the hub's agents."""

    name = "hub_list_nodes"
    description = "List the other agents on the CommHub network."


class GetTask(Parameters):
    """The arguments of the tool that looks up a task on the hub."""

    name = "hub_get_task"
    description = "Look up a CommHub task's state and result."

    task_id: str = Field(min_length=1, max_length=200)


class SendText(Parameters):
    """The arguments of the tool that sends another agent a task or a message."""

    name = "hub_send"
    description = (
        "Send another agent a task, which it answers later, or a message. Only when asked to. "
        "A human approves the text first."
    )

    kind: Literal["task", "message"]
    alias: str = Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")
    text: str = Field(min_length=1, max_length=10_000)


HUB_TOOLS: tuple[type[Parameters], ...] = (ListNodes, GetTask, SendText)


class BridgeLink:
    """A thread's side of its bridge: which client that is, and what it last reported."""

    def __init__(self, thread: LiveThread) -> None:
        self._ledger = thread.ledger
        self._feed = thread.feed
        self._calls = thread.calls
        self._client: Subscriber | None = None
        self._report: BridgeReport | None = None

    @property
    def view(self) -> Bridge:
        return Bridge(binding=self._ledger.state.binding, report=self._report)

    def bind(self, binding: Binding | None, by: Sender | None = None) -> None:
        write = self._ledger.record if binding else self._ledger.note
        write(r.Bound(binding=binding, by=by))
        self._show(None, None)

    def report(self, client: Subscriber, report: BridgeReport) -> None:
        binding = self._ledger.state.binding
        if binding is None or binding.name != client.principal.name:
            raise Forbidden("This token is not the thread's bridge. Run `tandem bridge run`.")
        self._show(client, report)

    def order(self, action: BridgeAction, task: str | None) -> None:
        order = ev.BridgeOrdered(thread_id=self._ledger.state.id, action=action, task=task)
        self.attached().send(frame_of(order))

    def forget(self, client: Subscriber) -> None:
        if client is self._client:
            self._show(None, None)

    async def call(self, call: ToolCallRequest) -> ToolResult:
        return await self._calls.call(self.attached(), call)

    def attached(self) -> Subscriber:
        if self._client is None:
            raise TandemError("The bridge is not running. `tandem bridge start` starts it.")
        return self._client

    def require_hub(self) -> None:
        """Raises if nothing could be sent now, so that nobody is asked to approve it."""
        self.attached()
        if self._report and self._report.trouble:
            raise TandemError("The hub cannot be reached, so nothing was sent. Try again later.")

    def _show(self, client: Subscriber | None, report: BridgeReport | None) -> None:
        self._client, self._report = client, report
        self._feed.publish(ev.BridgeChanged(thread_id=self._ledger.state.id, bridge=self.view))


class HubTools(TurnPart):
    """Offers a turn the tools that the thread's bridge serves."""

    def __init__(self, turn: Turn, link: BridgeLink) -> None:
        self._turn = turn
        self._link = link

    async def tools(self) -> list[Tool]:
        if not self._turn.ledger.state.binding:
            return []
        return [Tool(describe(tool), partial(self._prepare, tool)) for tool in HUB_TOOLS]

    async def _prepare(self, tool: type[Parameters], item_id: str, arguments: Arguments) -> Action:
        values = checked(tool, arguments)
        item = DynamicToolCall(id=item_id, tool=tool.name, arguments=values.model_dump())

        async def run() -> ToolOutput:
            result = await self._link.call(call_request(self._turn.thread_id, self._turn.id, item))
            text = marked("hub", result.text)
            return ToolOutput(ToolResult(text=text, is_error=result.is_error), marked=True)

        if not isinstance(values, SendText):
            return Action(run, item)
        if not self._turn.state.is_task:
            self._link.require_hub()
        subject = f"Send a {values.kind} to {values.alias}:\n{values.text}"
        return Action(run, item, Send(), subject=subject)


async def bind(caller: Caller, request: m.BridgeBind, thread: LiveThread) -> NewToken:
    binding = Binding.model_validate(vars(request))
    wanted = TokenCreate(
        role="agent", name=binding.name, thread_id=thread.id, history=binding.history, replace=True
    )
    async with thread.admission:
        if (bound := thread.state.binding) and bound.name != binding.name:
            raise TandemError(
                f"The thread has the bridge {bound.name} already. Use another thread, or run "
                "`tandem bridge unbind`."
            )
        require_project(Path(thread.state.cwd))
        require_bindable((await thread.setup_for(caller)).authority)
        token = await asyncio.to_thread(caller.daemon.tokens.create, wanted)
        await caller.daemon.token_changed(token.name)
        thread.local(BridgeLink).bind(binding, caller.sender)
        await thread.ledger.sync()
    thread.release_restored(caller)
    return token


async def read(_: Caller, __: m.BridgeRead, thread: LiveThread) -> Bridge:
    return thread.local(BridgeLink).view


async def report(caller: Caller, request: m.BridgeReportSet, thread: LiveThread) -> Empty:
    thread.local(BridgeLink).report(caller, request.report)
    return Empty()


async def control(_: Caller, request: m.BridgeControl, thread: LiveThread) -> Empty:
    if request.action == "cancel" and not request.task:
        raise TandemError("Say which task to cancel.")
    thread.local(BridgeLink).order(request.action, request.task)
    return Empty()


class BridgeFeature(Feature):
    """Binds threads to bridges, and offers a bound thread's turns the hub's tools."""

    serves_tasks = True
    other_tool_names = tuple(tool.name for tool in HUB_TOOLS)

    def handlers(self) -> list[Handler]:
        return [
            on_thread(m.BridgeBind, bind),
            on_thread(m.BridgeRead, read),
            on_thread(m.BridgeReportSet, report),
            on_thread(m.BridgeControl, control),
        ]

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        return HubTools(turn, thread.local(BridgeLink))

    def on_detach(self, thread: LiveThread, client: Subscriber) -> None:
        thread.local(BridgeLink).forget(client)

    def check_tokens(self, thread: LiveThread, tokens: TokenLookup) -> None:
        if binding := thread.state.binding:
            bridge = tokens.principal_named(binding.name)
            if bridge is None or bridge.thread_id != thread.id:
                thread.local(BridgeLink).bind(None)
