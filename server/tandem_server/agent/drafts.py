"""Shows clients a model's reply as it streams, before it is on record."""

from collections.abc import Sequence

from msgspec import Struct, field

from tandem_protocol import events as ev
from tandem_protocol import items
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import Part, ToolCall, new_id
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import now_ms
from tandem_server.ledger.model_fold import messages_of


class StreamedItem(Struct):
    """A message or piece of reasoning that clients are shown before it is on record."""

    # A part's `type`.
    kind: str
    id: str = field(default_factory=new_id)
    pieces: list[str] = field(default_factory=list)

    def item(self, text: str = "") -> items.AgentMessage | items.Reasoning:
        if self.kind == "text":
            return items.AgentMessage(id=self.id, text=text)
        return items.Reasoning(id=self.id, summary=[text] if text else [])


def show_draft(turn: Turn, item: items.Item) -> None:
    turn.publish(
        ev.ItemStarted(thread_id=turn.thread_id, turn_id=turn.id, item=item, started_at_ms=now_ms())
    )


def discard_draft(turn: Turn, item: items.Item) -> None:
    turn.publish(
        ev.ItemCompleted(
            thread_id=turn.thread_id,
            turn_id=turn.id,
            item=item,
            completed_at_ms=now_ms(),
            discarded=True,
        )
    )


class StreamedReply:
    """The streamed items of one reply.

    If it is cut off, its message stays open for the next reply to add to.
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._open: list[StreamedItem] = []
        # The text of that message so far, and its draft for as long as it is shown and waits.
        self.lead = ""
        self._waiting: StreamedItem | None = None

    def extend(self, kind: str, text: str) -> None:
        turn = self._turn
        if kind == "text" and self._waiting:
            self._resume()
        elif not self._open or self._open[-1].kind != kind:
            if kind == "text" and not any(each.kind == kind for each in self._open):
                text = self.lead + text
            self._open.append(StreamedItem(kind))
            show_draft(turn, self._open[-1].item())
        draft = self._open[-1]
        draft.pieces.append(text)
        delta = ev.MessageDelta if kind == "text" else ev.ReasoningDelta
        turn.publish(delta(thread_id=turn.thread_id, turn_id=turn.id, item_id=draft.id, delta=text))

    def ids_for(self, parts: Sequence[Part]) -> list[str]:
        """Returns an item id for each part of the reply.

        Each part takes the id of the next draft of its kind, if there is one.
        """
        free = [*filter(None, [self._waiting]), *self._open]
        ids = []
        for part in parts:
            shown = not isinstance(part, ToolCall) and part.text
            draft = next((each for each in free if shown and each.kind == part.type), None)
            ids.append(draft.id if draft else new_id())
            free = [each for each in free if each is not draft]
        return ids

    def settle(self, reply: r.ModelReplied) -> None:
        """Closes the streamed items of a reply that is now on record."""
        if reply.flaw != "dropped" and (texts := messages_of(reply)):
            self._resume()
            self.lead = ""
            if reply.flaw == "cut":
                item_id, self.lead = texts.popitem()
                self._waiting = next((each for each in self._open if each.id == item_id), None)
                self._open = [each for each in self._open if each is not self._waiting]
        self.discard()

    def keep(self) -> None:
        """Records the unfinished drafts as items.

        People keep what they saw of an interrupted reply. The model does not get it back.
        """
        for draft in self._open:
            item = draft.item("".join(draft.pieces))
            self._turn.ledger.note(r.ItemShown(turn=self._turn.id, item=item))
            if draft.kind == "text":
                self.lead = ""

    def discard(self) -> None:
        """Withdraws those that did not get on record."""
        for draft in self._open:
            if draft.id not in self._turn.state.places:
                discard_draft(self._turn, draft.item())
        self._open.clear()

    def close(self) -> None:
        """Discards the drafts. A message that was cut off is recorded, though not as an answer."""
        self.discard()
        if self.lead:
            item_id = self._waiting.id if self._waiting else new_id()
            item = items.AgentMessage(id=item_id, text=self.lead, phase="commentary")
            self._turn.ledger.note(r.ItemShown(turn=self._turn.id, item=item))
        self.lead, self._waiting = "", None

    def _resume(self) -> None:
        if self._waiting:
            self._open.append(self._waiting)
            self._waiting = None
