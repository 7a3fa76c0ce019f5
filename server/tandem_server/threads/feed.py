"""Sends a thread's events to its clients, each of which gets only what it may see."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct, field

from tandem_protocol import events as ev
from tandem_protocol.base import EVERYONE, HUMANS, LOCALS, Wire
from tandem_protocol.items import (
    AgentMessage,
    CommandExecution,
    Item,
    Reasoning,
    Sender,
)
from tandem_protocol.turns import Turn as TurnView
from tandem_protocol.vocabulary import Role
from tandem_server.core.authority import Principal
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_state import TurnState
from tandem_server.policy.access import may_see

# All that a subscriber with private history gets, besides its own turns and the others' outlines.
PUBLIC = (ev.ThreadStatusChanged, ev.ThreadDeleted)
# A diff may hold a secret file that a command changed.
AUDIENCES: dict[type, tuple[Role, ...]] = {
    ev.DiffUpdated: LOCALS,
    ev.BridgeChanged: HUMANS,
    ev.ProcessesChanged: LOCALS,
}


class Subscriber(Protocol):
    """A client, as a thread knows it."""

    principal: Principal
    sender: Sender
    # What its turns run with.
    env: Mapping[str, str]
    # The notifications that it does not want.
    muted: frozenset[str]
    # Its connection has ended.
    gone: bool

    def send(self, frame: bytes) -> None:
        """Sends a frame without waiting or raising. A client that falls behind is dropped."""


def frame_of(event: ev.Notification) -> bytes:
    return f'{{"method":"{event.method}","params":{event.model_dump_json()}}}'.encode()


def request_frame(id: str | int, method: str, params: Wire) -> bytes:
    return f'{{"id":"{id}","method":"{method}","params":{params.model_dump_json()}}}'.encode()


def outline(turn: TurnView) -> TurnView:
    """Returns a turn with its start and end, and nothing of what was in it."""
    return TurnView(
        id=turn.id, status=turn.status, position=turn.position, started_at=turn.started_at
    )


class OpenItem(Struct):
    """An item in progress, with the text that has been sent for it."""

    turn_id: str
    item: Item
    pieces: list[str] = field(default_factory=list)

    def so_far(self) -> Item:
        text = "".join(self.pieces)
        match self.item:
            case AgentMessage():
                return self.item.model_copy(update={"text": text})
            case Reasoning() if text:
                return self.item.model_copy(update={"summary": [text]})
            case CommandExecution() if text:
                return self.item.model_copy(update={"aggregated_output": text})
            case _:
                return self.item


class Feed:
    """Sends a thread's events to its subscribers, and holds what was sent but is not on record."""

    def __init__(self, state: ThreadState) -> None:
        self.subscribers: dict[Subscriber, None] = {}
        # Features hear of every event but deltas here, without counting as clients.
        self.observers: list[Callable[[ev.Notification], None]] = []
        self._state = state
        self._open: dict[str, OpenItem] = {}
        # Deltas of one item that came in one turn of the event loop. They go out as one.
        self._piled: list[ev.Delta] = []

    def publish(self, event: ev.Notification) -> None:
        if isinstance(event, ev.Delta):
            self._extend(event)
            return
        self.flush()
        if isinstance(event, ev.ItemStarted):
            self._open[event.item.id] = OpenItem(event.turn_id, event.item)
        elif isinstance(event, ev.ItemCompleted) and not self._open.pop(event.item.id, None):
            self._send(
                ev.ItemStarted(
                    thread_id=event.thread_id,
                    turn_id=event.turn_id,
                    item=event.item,
                    started_at_ms=event.completed_at_ms,
                )
            )
        self._send(event)
        for observe in self.observers:
            observe(event)

    def flush(self) -> None:
        if piled := self._piled:
            self._piled = []
            piled[0].delta = "".join(each.delta for each in piled)
            self._send(piled[0])

    def open_items(self, turn: TurnState) -> dict[str, Item]:
        """Returns the turn's items in progress, with all the text that has been sent."""
        self.flush()
        return {key: each.so_far() for key, each in self._open.items() if each.turn_id == turn.id}

    def _extend(self, event: ev.Delta) -> None:
        if (item := self._open.get(event.item_id)) is None:
            return
        item.pieces.append(event.delta)
        if self._piled and self._piled[0].item_id != event.item_id:
            self.flush()
        if len(item.pieces) == 1:
            self._send(event)
            return
        if not self._piled:
            asyncio.get_running_loop().call_soon(self.flush)
        self._piled.append(event)

    def _send(self, event: ev.Notification) -> None:
        frame, roles = b"", AUDIENCES.get(type(event), EVERYONE)
        for subscriber in self.subscribers:
            if event.method in subscriber.muted or subscriber.principal.role not in roles:
                continue
            if subscriber.principal.history != "private" or self._shows(subscriber, event):
                frame = frame or frame_of(event)
                subscriber.send(frame)
            elif isinstance(event, ev.TurnStarted | ev.TurnCompleted):
                subscriber.send(frame_of(event.model_copy(update={"turn": outline(event.turn)})))

    def _shows(self, subscriber: Subscriber, event: ev.Notification) -> bool:
        turn_id = event.turn.id if isinstance(event, ev.TurnChanged) else vars(event).get("turn_id")
        if turn_id is None:
            return isinstance(event, PUBLIC)
        return may_see(subscriber.principal, self._state.turns[turn_id])
