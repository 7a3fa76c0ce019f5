"""Folds a thread's events into its turns and items."""

from dataclasses import dataclass

from tandem_protocol import events as ev
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.items import (
    AgentMessage,
    CommandExecution,
    DynamicToolCall,
    Item,
    Reasoning,
    UserMessage,
)
from tandem_protocol.methods.threads import Opened
from tandem_protocol.threads import ThreadSettings
from tandem_protocol.turns import Turn


@dataclass(frozen=True)
class Disconnected:
    """The client is reconnecting. Open approval requests are void until they are sent again."""

    reason: str


@dataclass(frozen=True)
class CaughtUp:
    """Follows the events that were missed. Approvals that still wait are asked again after it."""

    opened: Opened


Event = ev.Notification | ApprovalRequest | Disconnected | CaughtUp


def text_of(item: Item) -> str:
    """Returns the part of an item that deltas add to."""
    match item:
        case AgentMessage() | Reasoning():
            return item.text
        case CommandExecution():
            return item.aggregated_output or ""
        case _:
            return ""


class Transcript:
    """A thread's turns, items and open approvals, as of the events applied so far."""

    def __init__(self, opened: Opened) -> None:
        self.turns: dict[str, Turn] = {}
        # The requests that this client may answer, by request id.
        self.approvals: dict[str | int, ApprovalRequest] = {}
        # Where each item stands in its turn.
        self._places: dict[str, tuple[Turn, int]] = {}
        self.add_older(opened.thread.turns)
        # Turns before this position were left out on purpose; see `LiveThread.load_older`.
        self.first_position = 0
        if opened.older_cursor is not None:
            self.first_position = min((t.position or 0 for t in self.history), default=opened.seq)
        self._read_header(opened)

    @property
    def history(self) -> list[Turn]:
        """Lists the turns that have left the queue, oldest first."""
        turns = (turn for turn in self.turns.values() if not turn.queued)
        return sorted(turns, key=lambda turn: turn.position or 0)

    @property
    def queue(self) -> list[Turn]:
        """Lists the turns that wait, in the order in which they will run."""
        turns = (turn for turn in self.turns.values() if turn.queued)
        return sorted(
            turns,
            key=lambda t: not t.traits.has_priority or not (t.sender and t.sender.role == "human"),
        )

    @property
    def running(self) -> Turn | None:
        turns = reversed(self.turns.values())
        return next((t for t in turns if t.status == "inProgress" and not t.queued), None)

    def item(self, item_id: str) -> Item | None:
        place = self._places.get(item_id)
        return place[0].items[place[1]] if place else None

    def add_older(self, turns: list[Turn]) -> list[Turn]:
        turns = [turn for turn in turns if turn.id not in self.turns]
        self.turns = {turn.id: turn for turn in turns} | self.turns
        for turn in turns:
            self._index(turn)
        self.first_position = min((t.position or 0 for t in self.history), default=0)
        return turns

    def apply(self, event: Event) -> None:
        if isinstance(event, ev.Notification) and event.seq is not None:
            self.seq = event.seq
        match event:
            case ev.InTurn() if turn := self.turns.get(event.turn_id):
                self._apply_in_turn(turn, event)
            case ev.TurnChanged():
                self._put_turn(event)
            case ev.Warned(turn_id=str(turn_id)) if turn_id in self.turns:
                self.turns[turn_id].warnings.append(event.message)
            case ev.ThreadStatusChanged():
                self.thread.status = event.status
            case ev.ThreadNamed():
                self.thread.name = event.thread_name
            case ev.ThreadArchived() | ev.ThreadUnarchived():
                self.thread.archived = isinstance(event, ev.ThreadArchived)
            case ev.ThreadSettingsUpdated():
                self.settings = event.thread_settings
            case ev.PresenceChanged():
                self.thread.attached = event.attached
            case ev.LeaseChanged():
                self.thread.lease = event.holder
                self.approvals.clear()
            case ev.GoalUpdated():
                self.thread.goal = event.goal
            case ev.GoalCleared():
                self.thread.goal = None
            case ApprovalRequest():
                self.approvals[event.request_id] = event
            case Disconnected():
                self.approvals.clear()
            case CaughtUp():
                self.approvals.clear()
                self._read_header(event.opened)
                for fresh in event.opened.thread.turns:
                    if known := self.turns.get(fresh.id):
                        known.usage, known.authority = fresh.usage, fresh.authority

    def _apply_in_turn(self, turn: Turn, event: ev.InTurn) -> None:
        match event:
            case ev.Delta():
                self._extend(event)
            case ev.ItemStarted():
                self._put_item(turn, event.item.model_copy())
                turn.open_items.append(event.item.id)
                if isinstance(event.item, UserMessage):
                    self._put_unfinished_last(turn)
            case ev.ItemCompleted():
                self._put_item(turn, event.item)
                turn.open_items = [each for each in turn.open_items if each != event.item.id]
                if event.discarded:
                    del turn.items[self._places.pop(event.item.id)[1]]
                    self._index(turn)
                elif self._overtakes_message(turn, event.item):
                    self._put_unfinished_last(turn)
            case ev.SubagentStarted() if isinstance(
                item := self.item(event.item_id), DynamicToolCall
            ):
                item.subagent = event.subagent
            case ev.PlanUpdated():
                turn.plan = event.plan
            case ev.TokenUsageUpdated():
                self.thread.token_usage = event.token_usage
            case ev.AuthorityChanged():
                turn.authority = event.authority
            case ev.TurnUndone():
                turn.undone = event.undone
            case ev.ProposalUpdated():
                known = {each.id: each for each in (*turn.proposals, event.proposal)}
                turn.proposals = list(known.values())
            case ev.ApprovalResolved():
                self.approvals.pop(event.request_id, None)

    def _read_header(self, opened: Opened) -> None:
        self.seq = opened.seq
        # Its turns are kept apart, in `turns`.
        self.thread = opened.thread.model_copy(update={"turns": []})
        self.settings = ThreadSettings(
            cwd=opened.cwd,
            model=opened.model,
            model_provider=opened.model_provider,
            effort=opened.reasoning_effort,
            approval_policy=opened.approval_policy,
            sandbox_policy=opened.sandbox,
        )

    def _put_turn(self, event: ev.TurnChanged) -> None:
        """Takes the turn's own fields. Its items, plan and warnings come as events of their own."""
        blank = Turn(id=event.turn.id)
        turn = self.turns.setdefault(blank.id, blank)
        apart = {"items", "open_items", "warnings", "plan", "proposals"}
        for name in Turn.model_fields.keys() - apart:
            setattr(turn, name, getattr(event.turn, name))
        if isinstance(event, ev.TurnQueued):
            for item in event.turn.items:
                self._put_item(turn, item)

    def _put_item(self, turn: Turn, item: Item) -> None:
        if place := self._places.get(item.id):
            turn.items[place[1]] = item
        else:
            self._places[item.id] = turn, len(turn.items)
            turn.items.append(item)

    def _overtakes_message(self, turn: Turn, item: Item) -> bool:
        """Returns True if an earlier message of the model's is still open.

        A message that was cut off stays open, and goes on record after what came meanwhile.
        """
        place = self._places[item.id][1]
        return any(
            isinstance(self.item(each), AgentMessage) and self._places[each][1] < place
            for each in turn.open_items
        )

    def _put_unfinished_last(self, turn: Turn) -> None:
        """Moves the model's unfinished items to the end of the turn.

        A steer is on record before the reply that it came in the middle of.
        """
        turn.items.sort(
            key=lambda item: (
                item.id in turn.open_items and isinstance(item, AgentMessage | Reasoning)
            )
        )
        self._index(turn)

    def _index(self, turn: Turn) -> None:
        self._places.update((item.id, (turn, index)) for index, item in enumerate(turn.items))

    def _extend(self, event: ev.Delta) -> None:
        match item := self.item(event.item_id):
            case AgentMessage():
                item.text += event.delta
            case Reasoning():
                item.summary = [item.text + event.delta]
            case CommandExecution():
                item.aggregated_output = text_of(item) + event.delta
