"""Defines the state of a thread, which its records are folded into."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tandem_protocol import events as ev
from tandem_protocol.bridges import Binding
from tandem_protocol.goals import Goal
from tandem_protocol.items import Item
from tandem_protocol.threads import Grant, TokenUsage
from tandem_protocol.turns import Proposal
from tandem_protocol.vocabulary import Role
from tandem_server.core.authority import Ceiling
from tandem_server.core.conversation import ModelChoice
from tandem_server.core.secrets import Secrets
from tandem_server.ledger import records as r
from tandem_server.ledger.compact import Keys
from tandem_server.ledger.turn_indexes import History, Proposals, SeenFiles, Totals
from tandem_server.ledger.turn_state import Bill, TurnState
from tandem_server.ledger.turn_table import TurnTable


@dataclass
class ThreadState:
    """All that is known of one thread. Only the fold changes what the records hold."""

    header: r.ThreadCreated
    cwd: str
    updated_ms: int
    seq: int = 0
    # Humans chose these config keys. If a script made the thread, its keys stay in the header.
    settings: dict[str, Any] = field(default_factory=dict)
    # These are the changes of permissions among those settings, by their seq.
    ceilings: dict[int, Ceiling] = field(default_factory=dict)
    # Older ledgers do not record it.
    checkout: r.Checkout | None = None
    name: str | None = None
    preview: str = ""
    archived: bool = False
    turns: TurnTable = field(default_factory=TurnTable)
    # `history` holds the turns that have left the queue, and `queue` the rest. Both are in order.
    history: History = field(init=False)
    queue: dict[str, TurnState] = field(default_factory=dict)
    # It rises whenever a turn may have entered or left the model's context.
    context_version: int = 0
    # This maps each `message_key` to the number of the turn with that message.
    messages: Keys = field(default_factory=Keys)
    prompts: dict[str, r.PromptSet] = field(default_factory=dict)
    # This is the hash of the prompt that the newest request used, not counting tasks.
    prompt: str = ""
    binding: Binding | None = None
    goal: Goal | None = None
    # These turns were taken out of the conversation after a summary had covered them.
    summarised_undos: list[str] = field(default_factory=list)
    # These turns are out of the conversation, and each ran git commands whose effects stay.
    git_undos: dict[str, list[str]] = field(default_factory=dict)
    # These are the ids of the threads that this one has spawned.
    subagents: list[str] = field(default_factory=list)
    proposals: Proposals = field(init=False)
    grants: dict[str, Grant] = field(default_factory=dict)
    seen_files: SeenFiles = field(init=False)
    # These may lag behind the history, so read `totals` instead.
    counted: Totals = field(default_factory=Totals)
    choice: ModelChoice | None = None
    # The thread stays with this provider and model when the defaults change.
    kept_choice: ModelChoice | None = None
    # That model was chosen for one turn, so the default replaces it if it has the same provider.
    keeps_only_provider: bool = False
    # The first event after the latest withheld message. An index from before it may hold that.
    withheld_seq: int = 0
    context_window: int | None = None
    bill: Bill = field(default_factory=Bill)
    last_bill: Bill = field(default_factory=Bill)
    # The listener gets each event that a record gives. Without one, no events are built.
    listener: Callable[[ev.Notification], None] | None = None
    # These values are masked in new records. They are learned from files, and never stored.
    secrets: Secrets = field(default_factory=Secrets, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.history, self.proposals = History(self.turns), Proposals(self.turns)
        self.seen_files = SeenFiles(self.turns)

    @property
    def id(self) -> str:
        return self.header.id

    @property
    def has_files(self) -> bool:
        """Returns True if the thread needs anything in the checkpoint store."""
        return any(turn.has_files for turn in self.turns.all_flags())

    @property
    def pending_proposals(self) -> list[Proposal]:
        waiting = sorted(n for n, turn in self.turns.live.items() if turn.view.proposals)
        return [each for number in waiting for each in self.turns.live[number].pending_proposals]

    @property
    def totals(self) -> Totals:
        self.counted.catch_up(self.history)
        return self.counted

    @property
    def token_usage(self) -> TokenUsage:
        return TokenUsage(
            last=self.last_bill.tokens,
            total=self.bill.tokens,
            model_context_window=self.context_window,
        )

    def pack(self, earlier: "ThreadState | None" = None) -> None:
        """Packs the finished turns, or takes those of this thread's `earlier`, packed state."""
        changed, seen = self.totals.paths, self.seen_files.turn_numbers
        if earlier:
            self.turns.adopt(earlier.turns, earlier.seq)
        else:
            self.turns.pack()
        for keys in (self.turns.ids.numbers, self.messages, self.proposals, changed, seen):
            keys.compact()

    def emit(self, kind: type[ev.Notification], about: TurnState | None, /, **fields: Any) -> None:
        """Takes the next seq for an event, and passes the event to the listener."""
        self.seq += 1
        if about:
            about.seq = self.seq
            fields["turn_id"] = about.id
        if self.listener:
            self.listener(kind(thread_id=self.header.id, seq=self.seq, **fields))

    def charge(self, turn: TurnState, record: r.Billed) -> None:
        turn.bill.add(record)
        self.bill.add(record)
        turn.view.usage = turn.bill.tokens
        self.emit(ev.TokenUsageUpdated, turn, token_usage=self.token_usage)

    def recount(self, turn: TurnState) -> None:
        """Notes that what a turn did to the files has changed."""
        if turn.position is not None and turn.position < self.counted.turns:
            self.counted = Totals()

    def forget_undone_files(self) -> None:
        """Forgets the files that the model saw only in turns that are now undone."""
        seen = SeenFiles(self.turns)
        for turn in self.history.outlines():
            seen.add(turn.number, turn.seen_paths if turn.remembered else ())
        self.seen_files = seen

    def settle(self, proposal_id: str, **changes: Any) -> None:
        """Updates a proposal's fields, and tells clients."""
        if (proposed := self.proposals.get(proposal_id)) is not None:
            vars(proposed.proposal).update(changes)
            self.emit(ev.ProposalUpdated, self.turns[proposed.turn], proposal=proposed.proposal)

    def place(self, turn: TurnState, item: Item) -> None:
        """Adds or replaces an item, as a change that the next event makes."""
        items = turn.view.items
        index = turn.places[item.id][0] if item.id in turn.places else len(items)
        items[index : index + 1] = [item]
        turn.places[item.id] = index, self.seq + 1

    def start_item(self, turn: TurnState, item: Item, at: int) -> None:
        self.place(turn, item)
        turn.view.open_items.append(item.id)
        self.emit(ev.ItemStarted, turn, item=item, started_at_ms=at)

    def complete_item(self, turn: TurnState, item: Item, at: int) -> None:
        self.place(turn, item)
        if item.id in turn.view.open_items:
            turn.view.open_items.remove(item.id)
        self.emit(ev.ItemCompleted, turn, item=item, completed_at_ms=at)


def message_key(role: Role, name: str, message_id: str) -> str:
    """Returns what tells a message from all others: its sender, and the id that it was given."""
    return repr((role, name, message_id))
