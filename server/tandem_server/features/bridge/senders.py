"""Keeps each sender's rights, holds tasks to them, and tells the model of other nodes' answers."""

import os
import re
from collections.abc import Iterator, Mapping

from tandem_protocol import events as ev
from tandem_protocol.base import Empty
from tandem_protocol.bridges import TOKEN_PREFIX, Binding, Rights
from tandem_protocol.items import FileChange
from tandem_protocol.kinds import KINDS
from tandem_protocol.methods import bridges as m
from tandem_server.agent.feature import CheckedCall, Objection, TurnPart
from tandem_server.agent.tool import Tool
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import Principal
from tandem_server.core.conversation import Message, new_id
from tandem_server.core.errors import ConfigError, Forbidden, TandemError
from tandem_server.features.bridge.feature import SendText
from tandem_server.features.bridge.git import ReadGit
from tandem_server.ledger import records as r
from tandem_server.ledger.turn_state import TurnState
from tandem_server.policy.environment import environment_for
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.router import on_thread
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.feed import frame_of
from tandem_server.threads.live import LiveThread
from tandem_server.tools.base import bind

HAS_GIT = "`git` does not work in commands. read_git shows the log and diffs."
# What a task is told of each right that it lacks.
LACKS = {
    "git": "Git's data is closed to this task: it has no log or diff, and `git` commands fail.",
    "history": "It sees nothing of this thread's earlier conversation.",
    "proposals": "It may not propose edits or send anything. Describe a change in the answer.",
}
WHO_GRANTS = "If it needs one of these, say so: this node's owner can grant it."
# The note is read with a person's authority, so it quotes no id that could hold a sentence.
PLAIN_ID = re.compile(r"[\w-]{1,64}", re.ASCII)


class TaskRights(TurnPart):
    """Gives a bridge's task what its sender was granted, and says what it lacks."""

    def __init__(self, turn: Turn, rights: Rights) -> None:
        self._turn = turn
        self._rights = rights

    async def tools(self) -> list[Tool]:
        return [bind(ReadGit, self._turn)] if self._rights.git else []

    def context(self) -> Mapping[str, str]:
        lines = [text for right, text in LACKS.items() if right not in self._rights.granted]
        lines += [WHO_GRANTS] if lines else []
        lines += [HAS_GIT] if self._rights.git else []
        return {"rights": " ".join(lines)}

    async def before_call(self, call: CheckedCall) -> Objection | None:
        proposes = isinstance(call.item, FileChange) or call.name == SendText.name
        if proposes and not self._rights.proposals:
            refusal = f"Refused, and nothing was stored. {LACKS['proposals']}"
            return Objection("rights", "its sender may not propose", refusal)
        return None


class AnswerNotes(TurnPart):
    """Tells the model that a task which this node sent is closed. The answer's text stays out."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._seen: set[str] = set()
        self._previous: TurnState | None = None
        self._arrived: list[TurnState] = []
        history = turn.ledger.state.history
        for each in history.newest(lambda each: not each.is_task or KINDS[each.kind].is_notice):
            if each is turn.state:
                continue
            if each.remembered and not each.is_task and each.traits.converses:
                self._previous = each
                break
            self._arrived.append(each)

    async def before_step(self) -> None:
        for task_id in self._answered():
            text = (
                f"Task {task_id}, which this node sent, has its reply. hub_get_task shows it, if "
                "the person has not included it."
            )
            # The turn before may have heard of a reply that waited behind it.
            told = self._previous.archive if self._previous else []
            if not any(isinstance(each, Message) and text in each.text for each in told):
                self._turn.tell("note", text)

    def _answered(self) -> Iterator[str]:
        turns = [*reversed(self._arrived), *self._turn.ledger.state.queue.values()]
        self._arrived.clear()
        for turn in turns:
            peer = turn.view.sender and turn.view.sender.peer
            if peer and peer.kind == "reply" and turn.id not in self._seen:
                self._seen.add(turn.id)
                if peer.task_id and PLAIN_ID.fullmatch(peer.task_id):
                    yield peer.task_id


async def check(caller: Caller, _: m.BridgeCheck, thread: LiveThread) -> Empty:
    bridge = Principal(
        name=TOKEN_PREFIX, role="agent", max_sandbox="read-only", thread_id=thread.id
    )
    task = r.TurnQueued(turn=new_id(), principal=bridge, sender=caller.sender)
    try:
        await thread.runner.prepare(task, environment_for(bridge, caller.env, os.environ))
    except ConfigError as error:
        raise ConfigError(f"No task could run here. {error}") from error
    return Empty()


async def read_binding(caller: Caller, _: m.BindingRead, thread: LiveThread) -> Binding:
    binding = thread.state.binding
    if binding is None or binding.name != caller.principal.name:
        raise Forbidden("This token is not the thread's bridge. Run `tandem bridge run`.")
    return binding


async def set_sender(caller: Caller, request: m.SenderSet, thread: LiveThread) -> Binding:
    async with thread.admission:
        if (binding := thread.state.binding) is None:
            raise TandemError("This thread has no bridge. `tandem bridge run` binds one.")
        if binding.senders is None:
            raise TandemError(
                "This bridge was bound without a list of senders. Stop it, and run `tandem bridge "
                "start`, which brings its list along."
            )
        named = binding.senders.named | {request.name: request.rights}
        senders = binding.senders.model_copy(update={"named": named})
        binding = binding.model_copy(update={"senders": senders})
        thread.ledger.record(r.Bound(binding=binding, by=caller.sender))
        changed = frame_of(ev.BindingChanged(thread_id=thread.id, binding=binding))
        for client in thread.feed.subscribers:
            if client.principal.role == "human" or client.principal.name == binding.name:
                client.send(changed)
        _stop_overreaching_turns(thread, binding)
        await thread.ledger.sync()
    thread.release_restored(caller)
    return binding


def _stop_overreaching_turns(thread: LiveThread, binding: Binding) -> None:
    for turn in thread.unfinished:
        if (request := turn.request) and request.rights and request.sender.peer:
            now = binding.rights_of(request.sender.peer.name)
            if now is None or request.rights.granted - now.granted - {"steering"}:
                thread.queue.stop(turn, "A person took a right away from its sender.")


class SendersFeature(Feature):
    """Answers the methods about a bridge's senders, and takes part in a bound thread's turns."""

    serves_tasks = True
    other_tool_names = (ReadGit.name,)

    def handlers(self) -> list[Handler]:
        return [
            on_thread(m.BridgeCheck, check),
            on_thread(m.BindingRead, read_binding),
            on_thread(m.SenderSet, set_sender),
        ]

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        if rights := turn.request.rights:
            return TaskRights(turn, rights)
        return AnswerNotes(turn) if thread.state.binding and not turn.state.is_task else None
