"""Sends one thread's events to the editor, and takes the editor's prompts and answers."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

import acp
from acp import schema as s
from pydantic import ValidationError

from tandem_acp import prompts, questions
from tandem_acp.questions import permission_options, permission_request
from tandem_acp.settings import Settings
from tandem_acp.updates import Update, Updates, note
from tandem_protocol import events as ev
from tandem_protocol.approvals import ApprovalRequest, Decision, UserInputRequest
from tandem_protocol.methods.extensions import McpAttach, McpServer
from tandem_protocol.turns import Turn
from tandem_sdk import Event, LiveThread, RpcError, SdkError

CLIENT_NAME = "tandem-acp"


class Session:
    """A thread that the editor has open."""

    def __init__(
        self,
        editor: acp.Client,
        thread: LiveThread,
        tasks: asyncio.TaskGroup,
        settings: Settings,
        servers: list[McpServer],
        notes: list[str],
    ) -> None:
        self.thread = thread
        self.settings = settings
        # The editor can show a form, and so take free text and several choices.
        self.has_forms = False
        self._editor = editor
        self._tasks = tasks
        self._servers = servers
        self._notes = notes
        self._updates = Updates(thread)
        self._reader: asyncio.Task[None] | None = None
        self._asking: dict[str | int, tuple[ApprovalRequest, asyncio.Task[None]]] = {}
        # The turns of the prompts that await their reply.
        self._own: set[str] = set()
        # Held while a prompt has no turn yet, so that a cancel that follows it finds one.
        self._starting = asyncio.Lock()
        self._advanced = asyncio.Event()
        self._failure: SdkError | None = None

    async def replay(self) -> None:
        await self._send(self._updates.history())

    def follow(self) -> None:
        self._reader = self._reader or self._tasks.create_task(self._read())

    def stop(self, failure: SdkError | None = None) -> None:
        self._failure = failure or SdkError("The session was closed. Its turns are in the thread.")
        self._advanced.set()
        for task in (self._reader, *(task for _, task in self._asking.values())):
            if task:
                task.cancel()

    async def run(self, prompt: list[prompts.Block]) -> Turn:
        """Returns once the editor has been sent all of the turn."""
        async with self._starting:
            if self.thread.client.info.role == "human":
                # They are sent with each prompt, since a daemon that restarts forgets them.
                attach = McpAttach(thread_id=self.thread.id, servers=self._servers)
                await self.thread.client.call(attach)
            self._own.add(turn_id := (await prompts.start(self.thread, prompt)).id)
        try:
            turns = self.thread.transcript.turns
            while (turn := turns.get(turn_id)) is None or turn.status == "inProgress":
                if self._failure:
                    raise self._failure
                self._advanced.clear()
                await self._advanced.wait()
            return turn
        finally:
            self._own.discard(turn_id)

    async def cancel(self) -> None:
        """Interrupts only the editor's own turns, which may be waiting behind someone else's."""
        async with self._starting:
            for turn_id in list(self._own):
                with suppress(RpcError):  # It has ended meanwhile.
                    await self.thread.interrupt(turn_id)

    async def _send(self, updates: Iterable[Update]) -> None:
        for update in updates:
            await self._editor.session_update(session_id=self.thread.id, update=update)

    async def _read(self) -> None:
        with suppress(ConnectionError):  # The editor has gone, and this process is ending.
            offered = await prompts.commands(self.thread)
            commands = s.AvailableCommandsUpdate(available_commands=offered)
            await self._send([commands, *map(note, self._notes)])
            try:
                async for event in self.thread.events():
                    await self._handle(event)
            except SdkError as error:
                await self._send([note(str(error))])
                self.stop(error)

    async def _handle(self, event: Event) -> None:
        await self._send(self._updates.event(event))
        for request_id in self._asking.keys() - self.thread.transcript.approvals.keys():
            await self._withdraw(request_id, event)
        match event:
            case UserInputRequest() if event.request_id not in self._asking:
                asking = self._tasks.create_task(self._ask_questions(event))
                self._asking[event.request_id] = event, asking
            case ApprovalRequest() if event.request_id not in self._asking:
                question = permission_request(event, self.thread.transcript)
                if event.subagent:
                    await self._send([s.ToolCallStart(**question)])
                asking = self._tasks.create_task(self._ask(event, s.ToolCallUpdate(**question)))
                self._asking[event.request_id] = event, asking
            case ev.ThreadSettingsUpdated() if self.settings.offered():
                mode = s.CurrentModeUpdate(current_mode_id=self.settings.mode)
                menus = s.ConfigOptionUpdate(config_options=[*self.settings.options()])
                await self._send([mode, menus])
            case ev.TurnCompleted():
                self._advanced.set()

    async def _ask(self, request: ApprovalRequest, question: s.ToolCallUpdate) -> None:
        """Puts an approval to the editor's user.

        An error, or a choice that was not offered, leaves the question to another human.
        """
        options = permission_options(request)
        with suppress(acp.RequestError, ValidationError, ConnectionError, SdkError):
            reply = await self._editor.request_permission(
                session_id=self.thread.id, tool_call=question, options=list(options.values())
            )
            decision: Decision | None = "cancel" if request.turn_id in self._own else None
            if isinstance(outcome := reply.outcome, s.AllowedOutcome):
                decision = next((each for each in options if each == outcome.option_id), None)
            if decision:
                await self.thread.answer(request, decision)

    async def _ask_questions(self, request: UserInputRequest) -> None:
        """Asks the model's questions in the editor. An error leaves them to another human."""
        ask = questions.ask_in_form if self.has_forms else questions.ask_as_permissions
        with suppress(acp.RequestError, ValidationError, ConnectionError, SdkError):
            if (answers := await ask(self._editor, request)) is not None:
                await self.thread.answer_questions(request, answers)
            elif request.turn_id in self._own:
                await self.thread.answer(request, "cancel")

    async def _withdraw(self, request_id: str | int, cause: Event) -> None:
        """Takes back a question that was answered, or is no longer this client's to answer."""
        request, asking = self._asking.pop(request_id)
        asking.cancel()
        if request.subagent:
            allowed = isinstance(cause, ev.ApprovalResolved) and cause.decision.startswith("accept")
            update = s.ToolCallProgress(
                tool_call_id=str(request_id), status="completed" if allowed else "failed"
            )
            await self._send([update])
        elif item := self.thread.transcript.item(request.item_id):
            turn = self.thread.transcript.turns[request.turn_id]
            if item.id in turn.open_items:
                await self._send(self._updates.item(item, running=True))
