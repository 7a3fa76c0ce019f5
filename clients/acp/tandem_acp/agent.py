"""`tandem acp` answers the methods that an editor calls, on stdin and stdout.

An ACP session is a thread, and has the thread's id.
"""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import acp
from acp import schema as s
from acp.connection import StreamDirection, StreamEvent

from tandem_acp.prompts import Block
from tandem_acp.session import CLIENT_NAME, Session
from tandem_acp.settings import Settings, editor_servers
from tandem_acp.updates import note
from tandem_protocol.errors import NEEDS_LOGIN, ErrorCode
from tandem_protocol.methods.models import ModelList
from tandem_protocol.methods.threads import ThreadDelete, ThreadList
from tandem_protocol.turns import Turn
from tandem_protocol.version import VERSION
from tandem_protocol.vocabulary import Role
from tandem_sdk import Client, LiveThread, RpcError, SdkError
from tandem_sdk.display import failure_message, thread_title

P = ParamSpec("P")
T = TypeVar("T")
# Tandem's other codes mean something else to an editor, or nothing.
SHARED_CODES = (ErrorCode.INVALID_REQUEST, ErrorCode.INVALID_PARAMS, ErrorCode.NOT_FOUND)
AUTH_REQUIRED = acp.RequestError.auth_required().code
LOGIN_STEP = "Run `tandem login` in a terminal to save a model provider's key."
NO_MODEL = f"No model is set up. {LOGIN_STEP}"
# By a turn's `error.cause` or `error.spent`. ACP has no reason for a cost or a time limit.
STOP_REASONS: dict[str | None, s.StopReason] = {
    "refusal": "refusal",
    "outputLimit": "max_tokens",
    "tokens": "max_tokens",
    "cost": "max_tokens",
    "loop": "max_turn_requests",
    "seconds": "max_turn_requests",
}


async def serve(role: Role, choices: dict[str, Any]) -> None:
    """Serves until stdin ends. Turns that are running go on in the daemon."""
    async with (
        Client(CLIENT_NAME, role=role, answers_questions=True) as client,
        asyncio.TaskGroup() as tasks,
    ):
        agent = Agent(client, tasks, choices)
        try:
            await acp.run_agent(cast(acp.Agent, agent), observers=[agent.observe])
        finally:
            for session in agent.sessions.values():
                session.stop()


def _with_acp_errors(method: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    @wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await method(*args, **kwargs)
        except SdkError as error:
            raise acp.RequestError(_code_of(error), str(error)) from error

    return call


def _code_of(error: SdkError) -> int:
    code = error.code if isinstance(error, RpcError) else None
    if isinstance(error, RpcError) and error.data.get(NEEDS_LOGIN):
        return AUTH_REQUIRED
    return int(code if code in SHARED_CODES else ErrorCode.INTERNAL)


def _stop_reason(turn: Turn) -> s.StopReason:
    """Returns ACP's reason for the turn's end, or raises the turn's error if ACP has none."""
    error = turn.error
    if error and (reason := STOP_REASONS.get(error.cause or error.spent)):
        return reason
    if turn.status != "failed":
        return "end_turn" if turn.status == "completed" else "cancelled"
    if error and error.codex_error_info == "unauthorized":
        raise acp.RequestError(AUTH_REQUIRED, error.message)
    raise SdkError(failure_message(turn))


class Agent:
    """Serves one editor. The `acp` package calls its methods by their names."""

    def __init__(self, client: Client, tasks: asyncio.TaskGroup, choices: dict[str, Any]) -> None:
        self.sessions: dict[str, Session] = {}
        self._client = client
        self._tasks = tasks
        self._choices = choices
        self._has_forms = False

    def on_connect(self, editor: acp.Client) -> None:
        self._editor = editor

    def observe(self, event: StreamEvent) -> None:
        """Starts a new session's updates after its reply, since editors drop earlier ones."""
        match event.direction, event.message:
            case StreamDirection.OUTGOING, {"result": {"sessionId": str(id)}} if (
                id in self.sessions
            ):
                self.sessions[id].follow()

    async def initialize(
        self, client_capabilities: s.ClientCapabilities | None = None, **_: Any
    ) -> s.InitializeResponse:
        """Tells the editor what Tandem can do, and how to log in.

        An editor that has a terminal runs the login itself. Any other shows what to run.
        """
        elicitation = client_capabilities and client_capabilities.elicitation
        self._has_forms = bool(elicitation and elicitation.form)
        auth = client_capabilities and client_capabilities.auth
        login: s.TerminalAuthMethod | s.AuthMethodAgent
        if auth and auth.terminal:
            login = s.TerminalAuthMethod(id="login", name="Save an API key", args=["--login"])
        else:
            login = s.AuthMethodAgent(id="login", name="Use a saved key", description=LOGIN_STEP)
        return s.InitializeResponse(
            auth_methods=[login],
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=s.Implementation(name="tandem", title="Tandem", version=VERSION),
            agent_capabilities=s.AgentCapabilities(
                load_session=True,
                mcp_capabilities=s.McpCapabilities(http=True),
                prompt_capabilities=s.PromptCapabilities(image=True, embedded_context=True),
                session_capabilities=s.SessionCapabilities(
                    list=s.SessionListCapabilities(),
                    resume=s.SessionResumeCapabilities(),
                    close=s.SessionCloseCapabilities(),
                ),
            ),
        )

    @_with_acp_errors
    async def authenticate(self, **_: Any) -> s.AuthenticateResponse:
        if not (await self._client.call(ModelList())).data:
            raise acp.RequestError(AUTH_REQUIRED, NO_MODEL)
        return s.AuthenticateResponse()

    @_with_acp_errors
    async def new_session(
        self, cwd: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> s.NewSessionResponse:
        choices: dict[str, Any] = {"cwd": cwd} | self._choices
        thread = await self._client.start_thread(**choices)
        if not thread.transcript.settings.model_provider:
            try:
                await self.authenticate()
            except acp.RequestError:
                await self._client.call(ThreadDelete(thread_id=thread.id))
                raise
        session = await self._open(thread, mcp_servers)
        return s.NewSessionResponse(session_id=thread.id, **session.settings.offered())

    @_with_acp_errors
    async def load_session(
        self, session_id: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> s.LoadSessionResponse:
        """Reopens a thread, and replays it to the editor.

        The thread stays in its own folder, whichever one the editor has open.
        """
        session = await self._reopen(session_id, mcp_servers)
        await session.replay()
        session.follow()
        return s.LoadSessionResponse(**session.settings.offered())

    @_with_acp_errors
    async def resume_session(
        self, session_id: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> s.ResumeSessionResponse:
        session = await self._reopen(session_id, mcp_servers)
        session.follow()
        return s.ResumeSessionResponse(**session.settings.offered())

    @_with_acp_errors
    async def close_session(self, session_id: str, **_: Any) -> s.CloseSessionResponse:
        session = self._session(session_id)
        await session.cancel()
        self.sessions.pop(session_id, session).stop()
        await session.thread.leave()
        return s.CloseSessionResponse()

    @_with_acp_errors
    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> s.ListSessionsResponse:
        page = await self._client.call(ThreadList(cwd=cwd, cursor=cursor))
        sessions = [
            s.SessionInfo(
                session_id=thread.id,
                cwd=thread.cwd,
                title=thread_title(thread),
                updated_at=datetime.fromtimestamp(thread.updated_at, UTC).isoformat(),
            )
            for thread in page.data
            if thread.name or thread.preview
        ]
        return s.ListSessionsResponse(sessions=sessions, next_cursor=page.next_cursor)

    @_with_acp_errors
    async def prompt(self, session_id: str, prompt: list[Block], **_: Any) -> s.PromptResponse:
        turn = await self._session(session_id).run(prompt)
        reason = _stop_reason(turn)
        if turn.error and reason != "cancelled":  # A stop reason has no room for an explanation.
            await self._editor.session_update(
                session_id=session_id, update=note(turn.error.message)
            )
        return s.PromptResponse(stop_reason=reason)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self.sessions.get(session_id):
            await session.cancel()

    @_with_acp_errors
    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        await self._session(session_id).settings.choose("sandbox", mode_id)

    @_with_acp_errors
    async def set_config_option(
        self, session_id: str, config_id: str, value: str | bool, **_: Any
    ) -> s.SetSessionConfigOptionResponse:
        options = await self._session(session_id).settings.choose(config_id, value)
        return s.SetSessionConfigOptionResponse(config_options=[*options])

    def _session(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise RpcError(ErrorCode.NOT_FOUND, f"No session {session_id} is open. Load it first.")
        return self.sessions[session_id]

    async def _reopen(self, session_id: str, mcp_servers: list[Any] | None) -> Session:
        if earlier := self.sessions.pop(session_id, None):
            earlier.stop()
        return await self._open(await self._client.resume_thread(session_id), mcp_servers)

    async def _open(self, thread: LiveThread, mcp_servers: list[Any] | None) -> Session:
        try:
            models = (await self._client.call(ModelList())).data
        except RpcError:  # Broken config, of which the thread warns. It can still be read.
            models = []
        notes = [self._client.notice] if self._client.notice else []
        servers, skipped = editor_servers(mcp_servers or [], self._client.info.role)
        settings = Settings(thread, models)
        session = Session(self._editor, thread, self._tasks, settings, servers, notes + skipped)
        session.has_forms = self._has_forms
        self.sessions[thread.id] = session
        return session
