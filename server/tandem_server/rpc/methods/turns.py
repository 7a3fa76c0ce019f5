"""Starting, steering and stopping turns, and the lease on their approvals."""

from tandem_protocol.base import Empty
from tandem_protocol.methods import turns as m
from tandem_protocol.methods.bridges import ApprovalLease
from tandem_server.agent.output_schema import require_valid_schema
from tandem_server.core.errors import Forbidden, TandemError
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import READ_ONLY_SETTINGS, chosen_request, turn_request
from tandem_server.rpc.router import on_thread
from tandem_server.threads import admission, views
from tandem_server.threads.live import LiveThread


async def start(caller: Caller, request: m.TurnStart, thread: LiveThread) -> m.OneTurn:
    principal = caller.principal
    queued, warnings = await chosen_request(caller, thread, request)
    if principal.role == "agent":
        queued.sender = caller.sender.model_copy(update={"peer": request.peer})
        queued.kind = "notice" if request.peer and request.peer.kind != "task" else "message"
    if request.include and principal.role != "human":
        raise Forbidden("Only a human can include another agent's text in a turn.")
    if request.output_schema is not None:
        if principal.role == "agent":
            raise Forbidden("A token with the agent role may not send outputSchema.")
        require_valid_schema(request.output_schema)
    queued.include, queued.output_schema = request.include or None, request.output_schema
    queued.budget = request.budget
    if request.planning:
        queued.planning, queued.settings = True, (queued.settings or {}) | READ_ONLY_SETTINGS
    turn = await admission.admit(
        thread,
        caller,
        queued,
        request.input,
        request.client_user_message_id,
        require_sandbox=request.require_sandbox,
    )
    caller.warn(thread.id, *warnings)
    return m.OneTurn(turn=views.turn_view(thread, principal, turn))


async def steer(caller: Caller, request: m.TurnSteer, thread: LiveThread) -> m.SteeredTurn:
    turn = await admission.steer(thread, caller, request)
    return m.SteeredTurn(turn_id=turn.id)


async def interrupt(caller: Caller, request: m.TurnInterrupt, thread: LiveThread) -> Empty:
    await admission.interrupt(thread, caller, request.turn_id)
    return Empty()


async def edit(caller: Caller, request: m.TurnEdit, thread: LiveThread) -> Empty:
    await admission.edit(thread, caller, request.turn_id, request.input)
    return Empty()


async def compact(caller: Caller, request: m.ThreadCompact, thread: LiveThread) -> m.OneTurn:
    queued = turn_request(caller, kind="compact", focus=(request.focus or "").strip() or None)
    turn = await admission.admit(thread, caller, queued)
    return m.OneTurn(turn=turn.view)


async def shell(caller: Caller, request: m.ShellCommand, thread: LiveThread) -> m.OneTurn:
    if "\0" in request.command:
        raise TandemError("A command cannot hold a NUL character. Remove it.")
    settings = {"sandbox_mode": "danger-full-access"}
    queued = turn_request(caller, kind="shell", command=request.command, settings=settings)
    return m.OneTurn(turn=(await admission.admit(thread, caller, queued)).view)


async def lease(caller: Caller, request: ApprovalLease, thread: LiveThread) -> Empty:
    if caller not in thread.feed.subscribers:
        raise TandemError("Only a client that has resumed the thread can hold its lease.")
    if not request.hold:
        thread.approvals.require_lease(caller)
    thread.approvals.lease(caller if request.hold else None)
    await thread.ledger.sync()
    return Empty()


HANDLERS = [
    on_thread(m.TurnStart, start),
    on_thread(m.TurnSteer, steer),
    on_thread(m.TurnInterrupt, interrupt),
    on_thread(m.TurnEdit, edit),
    on_thread(m.ThreadCompact, compact),
    on_thread(m.ShellCommand, shell),
    on_thread(ApprovalLease, lease),
]
