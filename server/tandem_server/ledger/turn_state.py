"""Defines the state of one turn, which its records are folded into."""

from collections.abc import Iterable

from msgspec import Struct, field

from tandem_protocol.items import Change, Item
from tandem_protocol.kinds import KINDS, KindTraits, TurnKind
from tandem_protocol.turns import Proposal, Tokens, TurnStatus, Undone
from tandem_protocol.turns import Turn as TurnView
from tandem_server.core.authority import Authority
from tandem_server.core.checkpoints import EditedFile, Span, TurnFiles
from tandem_server.core.conversation import Entry, Message, ModelChoice, ToolCall, ToolResult, Usage
from tandem_server.ledger import records as r


class OpenStep(Struct):
    """A reply whose calls do not all have a result yet. Calls are keyed by their items' ids."""

    reply: r.ModelReplied
    calls: dict[str, ToolCall]
    results: dict[str, ToolResult] = field(default_factory=dict)
    # These calls passed the gates, and so may have had effects.
    begun: set[str] = field(default_factory=set)


class Bill(Struct):
    """The tokens and the money that some model requests used."""

    usage: Usage = field(default_factory=Usage)
    cost_usd: float | None = None

    def add(self, record: r.Billed | r.SideQuestionAsked) -> None:
        self.usage += record.usage
        if record.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0) + record.cost_usd

    @property
    def tokens(self) -> Tokens:
        return Tokens(
            total_tokens=self.usage.input + self.usage.output,
            input_tokens=self.usage.input,
            cached_input_tokens=self.usage.cached,
            cache_write_input_tokens=self.usage.cache_write,
            output_tokens=self.usage.output,
            reasoning_output_tokens=self.usage.reasoning,
            cost_usd=self.cost_usd,
            estimated_tokens=self.usage.estimated,
        )


class TurnState(Struct, eq=False, weakref=True):
    """All that is known of one turn."""

    # Clients are shown this. It changes in place, so encode or copy it before the next record.
    view: TurnView
    # These count from 0 among all turns, and in the history. A queued turn has no position yet.
    number: int = 0
    position: int | None = None
    # These two are None if their line is damaged. `authority` is also None until the turn starts.
    request: r.TurnQueued | None = None
    authority: Authority | None = None
    started_ms: int = 0
    # The turn had this many items when its sandbox was last narrowed.
    narrowed_at: int = 0
    # `seq` is that of the turn's last change. `places` holds each item's index, and the seq of its
    # last change.
    seq: int = 0
    places: dict[str, tuple[int, int]] = field(default_factory=dict)
    # A hook must pass its message, and neither a refusal nor a request shows that it has answered.
    awaits_screening: bool = False
    # A hook refused its message, or never passed it.
    withheld: bool = False
    bill: Bill = field(default_factory=Bill)
    approval: r.ApprovalRequested | None = None
    verdict: r.GoalChecked | None = None
    check_files: r.CheckFilesSeen | None = None
    seen_files: dict[str, r.SeenFile] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    # For each span, these are the numbers of items that the turn had at its start and its end.
    span_items: list[tuple[int, int | None]] = field(default_factory=list)
    # The indexes of the spans in which files changed. Older ledgers do not record them.
    changed_spans: list[int] | None = None
    # The manifests in which it changed only versions and dependencies.
    only_versions: list[str] = field(default_factory=list)
    # For each command that has ended, this is the number of items that the turn had then.
    ended_at: dict[str, int] = field(default_factory=dict)
    edits: list[EditedFile] = field(default_factory=list)
    # A task's edits are only proposed. These records hold the proposals of `view`, by id.
    proposed: dict[str, r.Proposed] = field(default_factory=dict)
    proposed_edits: list[EditedFile] = field(default_factory=list)
    # Until they are, this has each file's edit by its path. `staged_by` is the last edit's item.
    staged: dict[str, tuple[EditedFile, Change]] = field(default_factory=dict)
    staged_by: str = ""
    # These files are being written, or were when the daemon was killed.
    pending_edits: list[EditedFile] = field(default_factory=list)

    # `entries` is the turn's share of the model's history. No request has held `unseen` yet.
    entries: list[Entry] = field(default_factory=list)
    unseen: list[Message] = field(default_factory=list)
    # These are its messages and steps as they first were, before compaction changed `entries`.
    archive: list[Entry] = field(default_factory=list)
    # These messages are the sender's own words, or the text of a task.
    sender_messages: list[Message] = field(default_factory=list)
    # These injected messages also say what to do. Both lists outlast a compaction in mid-turn.
    instructions: list[Message] = field(default_factory=list)
    context: dict[str, r.Injected] = field(default_factory=dict)
    # The turn was compacted, so its entries stand in for all earlier turns too.
    restarts_history: bool = False
    # These are the models of its first and its latest request. A fallback makes them differ.
    first_choice: ModelChoice | None = None
    choice: ModelChoice | None = None
    step: OpenStep | None = None

    @property
    def id(self) -> str:
        return self.view.id

    @property
    def kind(self) -> TurnKind:
        return self.view.kind

    @property
    def status(self) -> TurnStatus:
        return self.view.status

    @property
    def started(self) -> bool:
        return self.view.started_at is not None

    @property
    def undone(self) -> Undone | None:
        return self.view.undone

    @property
    def item_count(self) -> int:
        return len(self.view.items)

    @property
    def has_plan(self) -> bool:
        return bool(self.view.plan)

    @property
    def has_files(self) -> bool:
        """Returns True if the turn needs anything in the checkpoint store."""
        edits = self.edits or self.pending_edits or self.proposed_edits or self.staged
        return bool(self.spans or edits or self.seen_files)

    @property
    def changed(self) -> tuple[list[str], int, int]:
        """Returns the paths that the turn changed, and the numbers of lines added and removed."""
        changes = self.view.changes
        added = sum(each.added or 0 for each in changes)
        return [each.path for each in changes], added, sum(each.removed or 0 for each in changes)

    @property
    def seen_paths(self) -> Iterable[str]:
        return self.seen_files

    @property
    def human_client(self) -> str | None:
        """Returns the name of the program that a person sent it with, or None if no person did."""
        sender = self.view.sender
        return sender.client or "" if sender and sender.role == "human" else None

    @property
    def is_open(self) -> bool:
        return self.view.status == "inProgress" or bool(self.view.open_items)

    @property
    def pending_proposals(self) -> list[Proposal]:
        return [each for each in self.view.proposals if each.status == "pending"]

    @property
    def traits(self) -> KindTraits:
        return KINDS[self.view.kind]

    @property
    def by_human(self) -> bool:
        return self.request is not None and self.request.principal.role == "human"

    @property
    def origin(self) -> tuple[str, str | None] | None:
        """Returns the names of the sender's token and of the peer behind it."""
        sender = self.view.sender
        return (sender.name, sender.peer.name if sender.peer else None) if sender else None

    @property
    def is_task(self) -> bool:
        """Returns True if another agent sent the turn, or if damage has left its sender unknown."""
        if self.request:
            return self.request.principal.role == "agent"
        return self.authority is None or self.authority.workspace_only

    @property
    def remembered(self) -> bool:
        """Returns True if the turn is part of the conversation that the model gets."""
        view = self.view
        undone = view.undone is not None and view.undone.conversation
        return view.started_at is not None and self.traits.remembered and not undone

    @property
    def files(self) -> TurnFiles:
        root = self.authority.workspace if self.authority else ""
        return TurnFiles(root=root, spans=tuple(self.spans), edits=tuple(self.edits))

    def granted(self, item_id: str) -> bool:
        """Returns True if this turn made the call, and has not been narrowed since."""
        return item_id in self.places and self.places[item_id][0] >= self.narrowed_at

    def item(self, item_id: str) -> Item | None:
        place = self.places.get(item_id)
        return self.view.items[place[0]] if place else None
