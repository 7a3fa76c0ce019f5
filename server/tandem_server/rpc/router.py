"""Hands a client's call to its handler, after the checks that every call passes."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast

from jsonrpcserver import JsonRpcError, Result, Success, dispatch_to_serializable
from pydantic import ValidationError

from tandem_protocol.approvals import ApprovalAnswer, UserInputAnswer
from tandem_protocol.base import Request, ThreadRequest, Wire
from tandem_protocol.errors import NEEDS_LOGIN, ErrorCode
from tandem_protocol.methods.daemon import Initialize
from tandem_server.core import errors
from tandem_server.policy.access import may_use
from tandem_server.rpc import framing
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.framing import invalid_params
from tandem_server.threads.feature import Handler
from tandem_server.threads.live import LiveThread

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Request)
T = TypeVar("T", bound=ThreadRequest)
CODES = {
    errors.Forbidden: ErrorCode.FORBIDDEN,
    errors.NotFound: ErrorCode.NOT_FOUND,
    errors.LimitExceeded: ErrorCode.LIMIT,
    errors.Busy: ErrorCode.BUSY,
    errors.ConfigError: ErrorCode.CONFIG,
    errors.StorageError: ErrorCode.STORAGE,
    errors.TandemError: ErrorCode.INVALID_REQUEST,
}

Methods = dict[str, Callable[..., Any]]


def handles(kind: type[R], handler: Callable[[Caller, R], Awaitable[Wire | bytes]]) -> Handler:
    """Pairs a method with its handler, which gets the caller and the checked request."""
    return kind, handler


def on_thread(
    kind: type[T], handler: Callable[[Caller, T, LiveThread], Awaitable[Wire | bytes]]
) -> Handler:
    """Pairs a method with a handler that also gets the loaded thread, if the caller may use it."""

    async def with_thread(caller: Caller, request: T) -> Wire | bytes:
        principal, daemon = caller.principal, caller.daemon
        refusal = errors.Forbidden(
            f"Token {principal.name!r} may not use that thread. Use one that was made for it."
        )
        if principal.role == "agent" and principal.thread_id != request.thread_id:
            raise refusal
        with daemon.quota.place_for(principal, request.thread_id):
            async with daemon.threads.using(request.thread_id) as thread:
                if not may_use(principal, thread.id, thread.state.cwd, daemon.home):
                    raise refusal
                return await handler(caller, request, thread)

    return kind, with_thread


class Router:
    """The daemon's table of methods."""

    def __init__(self, handlers: Iterable[Handler]) -> None:
        self._methods: Methods = {}
        for kind, handler in handlers:
            if kind.method in self._methods:
                raise ValueError(f"{kind.method} has two handlers.")
            self._methods[kind.method] = _method(kind, handler)

    async def handle(
        self,
        caller: Caller,
        message: framing.ClientRequest | framing.Response | framing.Malformed | None,
    ) -> None:
        if caller.gone or caller.daemon.stopping.is_set():
            return  # The connection is about to close, which says more than an error could.
        match message:
            case framing.ClientRequest():
                await _serve_call(self._methods, caller, message)
            case framing.Response():
                _take_answer(caller, message)
            case framing.Malformed():
                caller.send(framing.error_frame(message.id, message.code, message.message))


def _method(
    kind: type[Request], handler: Callable[..., Awaitable[Wire | bytes]]
) -> Callable[[Caller, Any], Result]:
    """Returns a plain function, as jsonrpcserver reads its signature at every call."""
    return lambda caller, params: Success(handler(caller, _checked(caller, kind, params)))


async def _serve_call(methods: Methods, caller: Caller, call: framing.ClientRequest) -> None:
    if caller.initialized == (call.method == Initialize.method):
        state = "Already initialized" if caller.initialized else "Not initialized"
        message = f"{state}. Call `initialize` once, first."
        caller.send(framing.error_frame(call.id, ErrorCode.INVALID_REQUEST, message))
        return
    routed = _route(methods, caller, call)
    if error := routed.get("error"):
        name = f": {call.method[:200]}" if call.method not in methods else ""
        caller.send(framing.error_frame(call.id, error["code"], error["message"] + name))
        return
    try:
        frame = framing.result_frame(call.id, await routed["result"])
    except Exception as failure:
        data = {NEEDS_LOGIN: True} if isinstance(failure, errors.NeedsLogin) else None
        frame = framing.error_frame(call.id, *_error_of(failure, call.method), data)
        caller.after_reply.clear()
    if caller.gone:  # Its token was revoked meanwhile, and the call may have queued a turn since.
        caller.daemon.threads.tokens_changed()
    followers, caller.after_reply = caller.after_reply, []
    caller.send(frame)
    for follow in followers:
        follow()


def _route(methods: Methods, caller: Caller, call: framing.ClientRequest) -> dict[str, Any]:
    """Returns jsonrpcserver's response, whose result is the handler's coroutine.

    Its own async dispatch yields to the event loop after a handler returns. An event could then
    come between a snapshot and the reply that holds it, so the caller awaits the handler instead.
    """
    request = {"jsonrpc": "2.0", "id": call.id, "method": call.method, "params": [call.params]}
    response = dispatch_to_serializable(
        "",
        methods,
        context=caller,
        # `framing` has parsed and checked the frame, within the daemon's limits.
        deserializer=lambda _: request,
        validator=lambda checked: checked,
    )
    return cast(dict[str, Any], response)


def _take_answer(caller: Caller, response: framing.Response) -> None:
    """Passes a client's response to the tool call or the approval that waits for it.

    An error, or a result that is no answer, leaves the question open for another human.
    """
    threads = caller.daemon.threads.live.values()
    for thread in threads:
        thread.calls.answer(caller, response.id, response.result)
    with suppress(ValidationError):
        answer = ApprovalAnswer.model_validate(response.result)
        for thread in threads:
            thread.approvals.answer(caller, response.id, answer)
    with suppress(ValidationError):
        answers = UserInputAnswer.model_validate(response.result)
        for thread in threads:
            thread.approvals.answer(caller, response.id, answers)


def _error_of(failure: Exception, method: str) -> tuple[int, str]:
    """Returns the code and message for a handler's exception.

    A fault's own text goes only to the log.
    """
    if isinstance(failure, errors.TandemError):
        return next(code for kind, code in CODES.items() if isinstance(failure, kind)), str(failure)
    log.error("%s failed", method, exc_info=failure)
    return ErrorCode.INTERNAL, "A fault in Tandem. The daemon's log has the rest."


def _checked(caller: Caller, kind: type[R], params: Any) -> R:
    if (role := caller.principal.role) not in kind.roles:
        raise JsonRpcError(
            ErrorCode.FORBIDDEN,
            f"{kind.method} needs the role {' or '.join(kind.roles)}, and this client has {role}.",
        )
    try:
        return kind.model_validate({} if params is None else params)
    except ValidationError as error:
        raise JsonRpcError(ErrorCode.INVALID_PARAMS, invalid_params(error)) from error
