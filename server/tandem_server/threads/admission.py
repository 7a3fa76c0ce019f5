"""Accepts or refuses what clients add to a thread's turns. What it accepts is on disk."""

import asyncio
import base64
import binascii
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tandem_protocol.items import ImageInput, Input, LocalImageInput, TextInput, UserMessage
from tandem_protocol.kinds import KINDS
from tandem_protocol.methods.turns import TurnSteer
from tandem_protocol.turns import TurnError
from tandem_protocol.vocabulary import MAX_IMAGES
from tandem_server.agent.commands import launch_of
from tandem_server.agent.setup import Setup
from tandem_server.core.conversation import Image, new_id
from tandem_server.core.errors import (
    ConfigError,
    Forbidden,
    LimitExceeded,
    NotFound,
    StorageError,
    TandemError,
)
from tandem_server.ledger import records as r
from tandem_server.ledger.state import message_key
from tandem_server.ledger.turn_end import close_turn
from tandem_server.ledger.turn_state import TurnState
from tandem_server.policy.access import (
    owns,
    require_chat,
    require_control,
    require_steering,
    rights_of,
)
from tandem_server.threads.feed import Subscriber
from tandem_server.threads.live import LiveThread
from tandem_server.threads.queue import Job
from tandem_server.workspace.reader import MAX_IMAGE_BYTES, image_type, read_bytes

# Stands in the transcript for an image that was sent inline, so that it is stored only once.
INLINE_IMAGE = ImageInput(url="data:,")


async def admit(
    thread: LiveThread,
    caller: Subscriber,
    request: r.TurnQueued,
    inputs: Sequence[Input] = (),
    client_id: str | None = None,
    *,
    require_sandbox: bool = False,
) -> TurnState:
    """Queues the turn, or finds the one that this message has made already."""
    try:
        async with thread.admission:
            if earlier := _already_sent(thread, caller, client_id):
                await thread.ledger.sync()
                return earlier
            _require_references(thread, request)
            if not KINDS[request.kind].is_notice:
                peer = request.sender.peer
                request.rights = rights_of(request.principal, thread.state.binding, peer)
            if request.principal.role == "script" and request.principal.is_restricted:
                request.marks_sender = True
            setup = await thread.runner.prepare(request, caller.env)
            _require_room(thread, request, setup)
            brief = request.review.model_dump_json() if request.review else request.command or ""
            require_size(len(brief.encode()), setup)
            if inputs:
                request.message, request.images = await read_message(inputs, client_id, setup)
            if require_sandbox and setup.authority.sandboxed:
                await _require_sandbox(thread, setup)
            turn = await _store(thread, request)
            if require_sandbox and setup.authority.sandboxed and not turn.is_task:
                _warm_up_sandbox(thread, turn, setup)
            thread.queue.add(
                Job(turn, caller.env, setup, caller if request.cancel_on_disconnect else None)
            )
            return turn
    finally:
        thread.release_restored(caller)


async def steer(thread: LiveThread, caller: Subscriber, request: TurnSteer) -> TurnState:
    turn_id, client_id = request.expected_turn_id, request.client_user_message_id
    message, images = await read_message(request.input, client_id, await thread.setup_for(caller))
    peer = request.peer if caller.principal.role == "agent" else None
    message.sender = caller.sender.model_copy(update={"peer": peer})
    if (running := thread.queue.running) and running.state.id == turn_id:
        await running.begun.wait()
    if _already_sent(thread, caller, client_id) is None:
        running = _steerable(thread, caller, request)
        assert running.turn is not None
        await running.turn.screen(message.text)
    if (turn := _already_sent(thread, caller, client_id)) is None:  # Again, after that wait.
        turn = _steerable(thread, caller, request).state
        thread.ledger.record(r.Steered(turn=turn.id, message=message, images=images))
    await thread.ledger.sync()
    return turn


def _steerable(thread: LiveThread, caller: Subscriber, request: TurnSteer) -> Job:
    if caller.principal.role == "agent":
        require_chat(caller.principal, thread.state.binding, request.peer)
    running = _active(thread, request.expected_turn_id, "steer")
    require_steering(caller.principal, running.state)
    if running.ending or not running.state.traits.converses:
        raise TandemError("no active turn to steer. Send the message as a turn of its own.")
    if running.turn and len(running.state.unseen) >= running.turn.config.limits.queued_turns:
        raise LimitExceeded(
            "As many messages wait for the model's next step as limits.queued_turns allows. "
            "Wait for that step."
        )
    return running


async def interrupt(thread: LiveThread, caller: Subscriber, turn_id: str) -> None:
    turn = thread.state.queue.get(turn_id) or _active(thread, turn_id, "interrupt").state
    require_control(caller.principal, turn)
    queued = turn.view.queued
    thread.queue.stop(turn)
    if queued:  # Or a crash would bring it back.
        await thread.ledger.sync()


async def edit(
    thread: LiveThread, caller: Subscriber, turn_id: str, inputs: Sequence[Input]
) -> None:
    message, images = await read_message(inputs, None, await thread.setup_for(caller))
    turn = thread.state.queue.get(turn_id)
    if turn is None or turn.request is None or turn.request.message is None:
        raise NotFound(f"Turn {turn_id} is not a queued message. It may have started.")
    if not owns(caller.principal, turn):
        raise Forbidden(f"Turn {turn_id} is someone else's. Cancel it, and send your own.")
    message.id, message.client_id = turn.request.message.id, turn.request.message.client_id
    thread.ledger.record(r.TurnEdited(turn=turn_id, message=message, images=images))
    await thread.ledger.sync()


def _already_sent(
    thread: LiveThread, caller: Subscriber, client_id: str | None
) -> TurnState | None:
    """Returns the turn that holds the message with this id, if a client is sending it again."""
    number = thread.state.messages.get(message_key(*caller.principal.key, client_id or ""))
    return None if number is None else thread.state.turns.at(number)


def _active(thread: LiveThread, turn_id: str, verb: str) -> Job:
    """Returns the running job if it is this turn's. Codex's SDK parses the two error messages."""
    if (running := thread.queue.running) is None:
        raise TandemError(f"no active turn to {verb}")
    if (active := running.state.id) != turn_id:
        tick = "`" if verb == "steer" else ""
        raise TandemError(
            f"expected active turn id {tick}{turn_id}{tick} but found {tick}{active}{tick}"
        )
    return running


def _require_references(thread: LiveThread, request: r.TurnQueued) -> None:
    for turn_id in request.include or ():
        if (task := thread.state.turns.get(turn_id)) is None or not task.is_task:
            raise NotFound(f"The thread has no turn {turn_id} from another agent to include.")
    if request.proposal:
        pending_proposal(thread, request.proposal)


def pending_proposal(thread: LiveThread, proposal_id: str) -> r.Proposed:
    """Returns a proposal that is pending.

    Hold `thread.admission` for as long as that has to stay true.
    """
    if (proposed := thread.state.proposals.get(proposal_id)) is None:
        raise NotFound(f"The thread has no proposal {proposal_id}.")
    if (status := proposed.proposal.status) != "pending":
        raise TandemError(f"That proposal is {status} already.")
    return proposed


def _require_room(thread: LiveThread, request: r.TurnQueued, setup: Setup) -> None:
    """Raises if the queue is full. Humans are counted apart, so that others cannot fill theirs."""
    human, limit = request.principal.role == "human", setup.config.limits.queued_turns
    waiting = (turn for turn in thread.state.queue.values() if not thread.queue.is_running(turn))
    if sum(turn.by_human == human for turn in waiting) >= limit:
        raise LimitExceeded(
            f"The thread's queue holds {limit} turns, the most that limits.queued_turns allows. "
            "Wait for some to finish, or cancel them."
        )


async def _require_sandbox(thread: LiveThread, setup: Setup) -> None:
    status = await thread.services.launcher.status(setup.config.sandbox_backend)
    if status.backend is None:
        raise ConfigError(
            f"No sandbox works here. {' '.join(status.problems)} To run without one, ask for "
            "danger-full-access."
        )


def _warm_up_sandbox(thread: LiveThread, turn: TurnState, setup: Setup) -> None:
    """Makes the sandbox while the model thinks, since its sender expects commands."""
    authority = setup.authority
    launch = launch_of(setup.config, setup.env, "", Path(authority.workspace), False, authority)
    thread.terminals.processes.warm_up(replace(launch, owner=thread.terminals.owner_for(turn.id)))


async def _store(thread: LiveThread, request: r.TurnQueued) -> TurnState:
    if thread.closed:
        raise NotFound(f"Thread {thread.id} was closed meanwhile. Resume it, and send again.")
    thread.ledger.record(request)
    turn = thread.state.turns[request.turn]
    try:
        await thread.ledger.sync()
    except StorageError as error:
        close_turn(thread.ledger, turn, "failed", TurnError(message=str(error)))
        raise
    return turn


async def read_message(
    inputs: Sequence[Input], client_id: str | None, setup: Setup
) -> tuple[UserMessage, list[Image] | None]:
    if setup.authority.workspace_only and not all(isinstance(each, TextInput) for each in inputs):
        raise Forbidden("A token with the agent role may send only text.")
    content = [INLINE_IMAGE if isinstance(each, ImageInput) else each for each in inputs]
    message = UserMessage(id=new_id(), content=content, client_id=client_id)
    require_size(sum(len(value.encode()) for each in content for value in _texts(each)), setup)
    pictures = [each for each in inputs if isinstance(each, ImageInput | LocalImageInput)]
    if len(pictures) > MAX_IMAGES:
        raise LimitExceeded(f"A message may hold at most {MAX_IMAGES} images. Send fewer.")
    if not pictures and not message.text.strip():
        raise TandemError("The message is empty. Say what is wanted.")
    return message, [await asyncio.to_thread(_image, each, setup) for each in pictures] or None


def require_size(size: int, setup: Setup) -> None:
    if size > (limit := setup.config.limits.prompt_bytes):
        raise LimitExceeded(
            f"The message is {size:,} bytes, and limits.prompt_bytes allows {limit:,}. "
            "Put the long part in a file, and name that."
        )


def _texts(part: Input) -> list[str]:
    return [value for name, value in part if name != "type"]


def _image(source: ImageInput | LocalImageInput, setup: Setup) -> Image:
    if isinstance(source, LocalImageInput):
        name, data = source.path, read_bytes(setup.workspace, source.path, MAX_IMAGE_BYTES)
    else:
        name, data = "The image", _decoded(source.url)
    if (media_type := image_type(data)) is None:
        raise TandemError(f"{name} is not a PNG, JPEG, GIF or WebP image. Convert it to one.")
    if len(data) > MAX_IMAGE_BYTES:
        raise LimitExceeded(f"{name} is over {MAX_IMAGE_BYTES:,} bytes. Send a smaller copy.")
    return Image(media_type=media_type, base64=base64.b64encode(data).decode())


def _decoded(url: str) -> bytes:
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise TandemError("Tandem fetches no image. Send a base64 `data:` URL, or a localImage.")
    try:
        return base64.b64decode(data)
    except (binascii.Error, ValueError) as error:
        raise TandemError(f"The image's URL is not valid base64: {error}.") from error
