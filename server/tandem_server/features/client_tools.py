"""Tools that a program serves itself, in the turns that it sends."""

from tandem_protocol.client_tools import ClientTool, ToolCallRequest
from tandem_protocol.items import DynamicToolCall
from tandem_protocol.methods.threads import ThreadResume, ThreadStart
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.tool import Action, Arguments, Tool, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import ToolResult, ToolSpec
from tandem_server.policy.approval import CallExternalTool
from tandem_server.threads.client_calls import call_request
from tandem_server.threads.feature import Feature
from tandem_server.threads.feed import Subscriber
from tandem_server.threads.live import LiveThread


class ServedTools:
    """The tools that each of a thread's clients has offered."""

    def __init__(self, thread: LiveThread) -> None:
        self.offered: dict[Subscriber, list[ClientTool]] = {}
        self._calls = thread.calls

    def newest(self, client_id: str | None, principal_key: object) -> Subscriber | None:
        """Finds the latest connection of a client, which keeps its id when it reconnects."""
        for client in reversed(self.offered):
            if (client.sender.client_id, client.principal.key) == (client_id, principal_key):
                return client
        return None

    async def call(self, client: Subscriber, request: ToolCallRequest) -> ToolResult:
        if client_id := client.sender.client_id:
            client = self.newest(client_id, client.principal.key) or client
        return await self._calls.call(client, request)


class SenderTools(TurnPart):
    """Offers a turn the tools of the client that sent it."""

    def __init__(self, turn: Turn, served: ServedTools) -> None:
        self._turn = turn
        self._served = served

    async def tools(self) -> list[Tool]:
        request = self._turn.request
        client = self._served.newest(request.sender.client_id, request.principal.key)
        return [self._tool(client, each) for each in self._served.offered[client]] if client else []

    def _tool(self, client: Subscriber, tool: ClientTool) -> Tool:
        """Returns a tool whose calls go to the client.

        A call needs no approval, since it runs in the very program that sent the turn.
        """

        async def prepare(item_id: str, arguments: Arguments) -> Action:
            item = DynamicToolCall(id=item_id, tool=tool.name, arguments=arguments)

            async def run() -> ToolOutput:
                request = call_request(self._turn.thread_id, self._turn.id, item)
                return ToolOutput(await self._served.call(client, request))

            return Action(
                run, item, CallExternalTool(tool.name, auto_approved=True), sandbox="none"
            )

        spec = ToolSpec(name=tool.name, description=tool.description, parameters=tool.input_schema)
        return Tool(spec, prepare)


class ClientToolsFeature(Feature):
    """Keeps the `dynamicTools` with which a client opens a thread, until it leaves."""

    def on_open(
        self, thread: LiveThread, client: Subscriber, request: ThreadStart | ThreadResume
    ) -> None:
        if request.dynamic_tools is not None and client.principal.role != "agent":
            functions = [tool for tool in request.dynamic_tools if tool.type == "function"]
            thread.local(ServedTools).offered[client] = functions

    def on_detach(self, thread: LiveThread, client: Subscriber) -> None:
        thread.local(ServedTools).offered.pop(client, None)

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        return SenderTools(turn, thread.local(ServedTools))
