"""Defines a ledger's records. Each is one line of JSON, which is appended and never rewritten."""

import re
import zlib
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from tandem_protocol.approvals import Decision
from tandem_protocol.bridges import Binding, Rights
from tandem_protocol.goals import Goal
from tandem_protocol.items import Change, Item, Outcome, Sender, Subagent, UserMessage
from tandem_protocol.kinds import TurnKind, Work
from tandem_protocol.methods.turns import RevertTarget, ReviewTarget
from tandem_protocol.turns import Budget, ChangedFile, PlanStep, Proposal, TurnError
from tandem_protocol.vocabulary import SandboxMode
from tandem_server.core.authority import Authority, Ceiling, Principal
from tandem_server.core.checkpoints import Checkpoint, EditedFile
from tandem_server.core.conversation import (
    Image,
    ModelChoice,
    Part,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
)

FORMAT = 2
# Context that is taken back is replaced by this text.
WITHDRAWN = "This no longer applies."
# How the warning ends for a reply that is dropped, and for one that is partial.
ASKING_AGAIN = "Asking again."
ASKING_FOR_REST = "Asking for the rest."
# A line's last field is the CRC-32 of the bytes before it.
CHECKSUM = re.compile(rb',"crc":"([0-9a-f]{8})"}')
CHECKSUM_BYTES = len(b',"crc":"00000000"}')

Ending = Literal["completed", "interrupted", "failed"]


class Base(BaseModel, defer_build=True):
    """The fields that every record has."""

    # `Ledger` sets `seq`, which is that of the record's first event, and `at`, in Unix ms.
    # Past these bounds a line is damaged: the index, JavaScript or a calendar could not hold it.
    type: str
    seq: int = Field(default=0, ge=0, lt=1 << 53)
    at: int = Field(default=0, ge=0, lt=1 << 47)


class Checkout(BaseModel, defer_build=True):
    """The repository around a thread's folder when the thread went there. Empty if it had none."""

    root: str | None = None
    # For a linked worktree, this is the main checkout.
    main: str | None = None

    @property
    def project(self) -> str | None:
        """Returns the main checkout, which all worktrees of a repository count toward."""
        return self.main or self.root


class ThreadCreated(Base):
    """The thread was created. This is always the first line."""

    type: Literal["thread_created"] = "thread_created"
    format: int = FORMAT
    id: str
    cwd: str
    creator: Principal
    # The creator chose these keys of config.toml.
    settings: dict[str, Any]
    cache_key: str
    forked_from: str | None = None
    # For a subagent's thread, this is the thread that spawned it.
    parent: str | None = None
    checkout: Checkout | None = None


class SettingsChanged(Base):
    """A human changed the thread's settings. The keys are laid over the earlier ones."""

    type: Literal["settings_changed"] = "settings_changed"
    cwd: str | None = None
    checkout: Checkout | None = None
    settings: dict[str, Any]
    ceiling: Ceiling | None = None


class Named(Base):
    """The thread was given a name. An empty name removes it."""

    type: Literal["named"] = "named"
    name: str


class Archived(Base):
    """The thread was archived, or brought back."""

    type: Literal["archived"] = "archived"
    archived: bool


class GrantsRevoked(Base):
    """These standing approvals no longer hold."""

    type: Literal["grants_revoked"] = "grants_revoked"
    ids: list[str]


class Bound(Base):
    """A human bound a bridge to the thread. Without a binding, the bridge's token is gone."""

    type: Literal["bound"] = "bound"
    binding: Binding | None = None
    by: Sender | None = None


class Leased(Base):
    """The lease on approvals changed hands.

    It lapses with the holder's connection, and so also when the daemon stops.
    """

    type: Literal["leased"] = "leased"
    holder: Sender | None = None
    previous: Sender | None = None


class GoalChanged(Base):
    """The goal changed, and this is all of it as it stands now. Without one, it was cleared."""

    type: Literal["goal_changed"] = "goal_changed"
    goal: Goal | None = None


class PromptSet(Base):
    """Stores base instructions and a tool list once. Requests name them by `hash`."""

    type: Literal["prompt_set"] = "prompt_set"
    hash: str
    instructions: str
    tools: list[ToolSpec]


class SideQuestionAsked(Base):
    """A side question used these tokens. Neither it nor its answer is stored."""

    type: Literal["side_question_asked"] = "side_question_asked"
    usage: Usage
    cost_usd: float | None = None


class TailRecovered(Base):
    """The line before this one was torn by a crash, and has been reported."""

    type: Literal["tail_recovered"] = "tail_recovered"


class InTurn(Base):
    """The base of the records that belong to a turn."""

    turn: str


class TurnQueued(InTurn, validate_by_name=True, serialize_by_alias=True):
    """A turn was accepted. This holds all that its sender asked for."""

    type: Literal["turn_queued"] = "turn_queued"
    kind: TurnKind = "message"
    principal: Principal
    sender: Sender
    message: UserMessage | None = None
    images: list[Image] | None = None
    command: str | None = None
    review: ReviewTarget | None = None
    revert: RevertTarget | None = None
    # A compaction's summary should dwell on this.
    focus: str | None = None
    # The turn carries out this proposal. `note` is what the human said to the proposal's sender.
    proposal: str | None = None
    note: str | None = None
    # A human let the model see these turns of other agents.
    include: list[str] | None = None
    output_schema: dict[str, Any] | None = None
    # The sender asked for these, for this turn alone.
    cwd: str | None = None
    settings: dict[str, Any] | None = None
    max_sandbox: SandboxMode | None = None
    budget: Budget | None = None
    # The project is trusted for this turn, with these digests of its files.
    trust: dict[str, str] | None = None
    # The turn ends if its sender's connection does.
    cancel_on_disconnect: bool | None = Field(default=None, alias="tethered")
    # A goal's later turns hold the seq of the turn with which the sender made these choices.
    chosen_seq: int | None = None
    # Models get its sender's messages between markers that name the sender.
    marks_sender: bool | None = None
    # A bridge's task has the rights that a human had given its sender when it was queued.
    rights: Rights | None = None
    # It was sent in plan mode.
    planning: bool | None = None
    # It runs in a copy of a thread that is never stored, and may only read.
    side_question: bool | None = None

    @property
    def work(self) -> Work:
        """Names what the turn does. A revert has the kind `shell`, which every client knows."""
        return "revert" if self.revert else self.kind


class TurnEdited(InTurn):
    """The message of a turn that is still queued was replaced."""

    type: Literal["turn_edited"] = "turn_edited"
    message: UserMessage
    images: list[Image] | None = None


class TurnStarted(InTurn):
    """The turn left the queue, and runs with this authority."""

    type: Literal["turn_started"] = "turn_started"
    authority: Authority
    model: str | None = None
    context_window: int | None = None


class Narrowed(InTurn):
    """A human took permissions away while the turn ran. This is what it has left."""

    type: Literal["narrowed"] = "narrowed"
    authority: Authority


class Widened(InTurn):
    """The human who sent the turn gave it more permissions while it ran. This is what it has."""

    type: Literal["widened"] = "widened"
    authority: Authority
    by: Sender


class Steered(InTurn):
    """A message was added to the running turn."""

    type: Literal["steered"] = "steered"
    message: UserMessage
    images: list[Image] | None = None


class Injected(InTurn):
    """Text that is not the person's was added to the history.

    With a `key` it is context, which stands until another record with that key replaces it.
    """

    type: Literal["injected"] = "injected"
    kind: str
    key: str | None = None
    text: str


class ModelRequested(InTurn):
    """A request was sent to the model. `sha256` is the hash of its body."""

    type: Literal["model_requested"] = "model_requested"
    prompt: str
    choice: ModelChoice
    sha256: str
    # A request for a summary holds its closing message, and the size that its history was cut to.
    summary_request: str | None = None
    summary_tokens: int | None = None


class Billed(InTurn):
    """The base of the records that used tokens."""

    usage: Usage
    cost_usd: float | None = None


class ModelReplied(Billed):
    """The model's reply arrived."""

    type: Literal["model_replied"] = "model_replied"
    parts: list[Part]
    # These are the ids of the parts' items, in the same order.
    ids: list[str]
    # A "cut" reply's last message goes on in the next reply. No model gets a "dropped" one back.
    flaw: Literal["cut", "dropped"] | None = None
    # This is the text of the cut replies before it. People see it at the start of its first
    # message.
    lead: str | None = None


class StepImported(InTurn):
    """A reply from another agent's session, with the result of each call. Nothing here ran them."""

    type: Literal["step_imported"] = "step_imported"
    item_id: str
    text: str
    calls: list[ToolCall]
    results: list[ToolResult]


class Compacted(Billed):
    """From here on the summary stands in for the history."""

    type: Literal["compacted"] = "compacted"
    item_id: str
    summary: str
    keeps_last_exchange: bool
    # This is False if the last turn is over, and its messages are too long to stay word for word.
    keeps_request: bool = True


class OutputHidden(InTurn):
    """From here on, a pointer for `recall` stands in for each old and long result of a call."""

    type: Literal["output_hidden"] = "output_hidden"
    # This many of the newest replies keep their results, and so do results under `min_chars`.
    keeps_steps: int
    min_chars: int


class Stripped(InTurn):
    """The provider refused something in the history, which is left out from now on."""

    type: Literal["stripped"] = "stripped"
    what: Literal["reasoning", "images"]


class ItemShown(InTurn):
    """An item was added to the transcript alone, such as the text of an interrupted reply."""

    type: Literal["item_shown"] = "item_shown"
    item: Item


class ApprovalRequested(InTurn):
    """A call waits for a human's approval."""

    type: Literal["approval_requested"] = "approval_requested"
    request_id: str
    item: Item
    reason: str
    grant_key: str | None = None
    grant: str | None = None
    # This is all that the human was shown of the call, where the item does not say.
    subject: str | None = None


class ApprovalResolved(InTurn):
    """A request for approval was answered, or ended without an answer."""

    type: Literal["approval_resolved"] = "approval_resolved"
    request_id: str
    decision: Decision
    by: Sender | None = None
    note: str | None = None
    # The key and the description of the grant that was chosen in place of the request's own.
    similar: tuple[str, str] | None = None


class Gates(BaseModel, defer_build=True):
    """What each gate said of a call, in order. Those after a refusal were not reached."""

    offered: bool
    policy: str | None = None
    approval: str | None = None
    sandbox: str | None = None
    refused_by: Literal["offered", "policy", "approval"] | None = None


class CallDecided(InTurn):
    """The gates have judged a call.

    If none refused it, this is the intent to run, and it is synced before any side effect.
    """

    type: Literal["call_decided"] = "call_decided"
    item_id: str
    gates: Gates
    item: Item | None = None
    # The gates judged this call, if it is to another tool than the one that the model named.
    call: ToolCall | None = None


class CallFinished(InTurn):
    """A call has its result, which the model gets."""

    type: Literal["call_finished"] = "call_finished"
    item_id: str
    outcome: Outcome
    result: ToolResult
    # This is set if the command's process lives on. Its item then stays open.
    process_id: str | None = None
    # What a person is shown of a failure, if the result also has words for the model alone.
    reason: str | None = None
    # The call was refused because it needed an approval, and the turn may not ask for one.
    unasked: bool | None = None


class ProcessEnded(InTurn):
    """A command's process ended, or a subagent that ran in the background.

    The turn that started it may be long over. Without an exit code, the process was lost in a
    crash.
    """

    type: Literal["process_ended"] = "process_ended"
    item_id: str
    process_id: str | None = None
    exit_code: int | None = None
    duration_ms: int | None = None
    output: str | None = None
    # It was told to stop, and did not end by itself.
    stopped: bool | None = None


class PlanUpdated(InTurn):
    """The model replaced its plan."""

    type: Literal["plan_updated"] = "plan_updated"
    plan: list[PlanStep]
    explanation: str | None = None


class EditsStaged(InTurn):
    """A task edited these files in its private copy. Each is compared with the workspace's."""

    type: Literal["edits_staged"] = "edits_staged"
    item_id: str
    # These two lists have the same files, in the same order.
    edits: list[EditedFile]
    changes: list[Change]
    # These files are as they were before the task again.
    restored: list[str]


class Proposed(InTurn):
    """A task left a proposal. `proposal.id` is the item of its call, or of its last edit."""

    type: Literal["proposed"] = "proposed"
    proposal: Proposal
    call: ToolCall
    # These are all the files that the task edited. Format 1 has a proposal for each call instead.
    edits: list[EditedFile] | None = None


class ProposalRejected(InTurn):
    """A human rejected a proposal."""

    type: Literal["proposal_rejected"] = "proposal_rejected"
    proposal_id: str
    by: Sender
    note: str | None = None


class Spawned(InTurn):
    """The turn started a subagent."""

    type: Literal["spawned"] = "spawned"
    item_id: str
    subagent: Subagent


class SubagentEnded(Billed):
    """A subagent ended, and its usage is charged to the turn."""

    type: Literal["subagent_ended"] = "subagent_ended"
    item_id: str
    subagent: Subagent


class WebSearched(Billed):
    """A request of its own, which `choice`, `instructions` and `query` rebuild, ran a search."""

    type: Literal["web_searched"] = "web_searched"
    item_id: str
    choice: ModelChoice
    instructions: str
    query: str
    sha256: str


class ReplyAbandoned(Billed):
    """A reply was interrupted or failed. What its stream had not reported is estimated."""

    type: Literal["reply_abandoned"] = "reply_abandoned"


class GoalChecked(InTurn):
    """The turn found out whether its goal is met."""

    type: Literal["goal_checked"] = "goal_checked"
    met: bool
    # This is the digest of the turn's diff before the check, or None if it changed no file.
    changes: str | None = None


class ListedTest(BaseModel, defer_build=True):
    """One test of a file."""

    name: str
    # This digest of its body stays the same if things are only renamed.
    shape: str
    # The number of marks and calls that may skip it, and whether it asserts anything.
    skips: int
    asserts: bool


class Inventory(BaseModel, defer_build=True):
    """The tests in a file, and the digests of its lines that can turn off other files' tests."""

    tests: list[ListedTest] = []
    switches: list[str] = []


class CheckFile(BaseModel, defer_build=True):
    """The digests of a file before a goal's turns changed it, and now. None means no file."""

    was: str | None = None
    now: str | None = None
    # The check runs it, so the goal is not met while it differs.
    judges: bool
    # What it held then, and what it holds now.
    had: Inventory | None = None
    has: Inventory | None = None
    # It lies in a folder that the check names.
    checked: bool = False


class CheckFilesSeen(InTurn):
    """Lists what a goal's turns have done so far to tests and to the files that its check names."""

    type: Literal["check_files_seen"] = "check_files_seen"
    changes: dict[str, CheckFile]
    # Before the model starts work, this holds the digests of the files that the check names.
    before: dict[str, str] | None = None
    # With it comes the id in the checkpoint store of the tests as they are, in case of a crash.
    tests: str | None = None


class HooksRan(InTurn):
    """The hooks for an event ran."""

    type: Literal["hooks_ran"] = "hooks_ran"
    event: str
    item_id: str | None = None
    # Each hook has a line, which says which hook it is and what it said.
    log: list[str]


class SeenFile(BaseModel, defer_build=True):
    """A file as the model saw it.

    Contents are named by their ids in the checkpoint store, and an empty id stands for no file.
    """

    version: str
    # This is what the thread's own commands have made of that version since.
    own: str | None = None
    # The model has been told that someone else changed it.
    reported: bool | None = None


class FilesSeen(InTurn):
    """The model has just read or written these files, which are keyed by their resolved paths."""

    type: Literal["files_seen"] = "files_seen"
    files: dict[str, SeenFile]


class Withheld(InTurn):
    """A hook refused the turn's message, so no model ever gets it."""

    type: Literal["withheld"] = "withheld"
    # The hook has yet to answer. The message is withheld if the daemon dies before a request.
    pending: bool | None = None


class SnapshotTaken(InTurn):
    """The workspace was captured, before a command that can write or after the last has ended."""

    type: Literal["snapshot_taken"] = "snapshot_taken"
    when: Literal["before", "after"]
    checkpoint: Checkpoint


class FilesEdited(InTurn):
    """A file tool changed these files."""

    type: Literal["files_edited"] = "files_edited"
    edits: list[EditedFile]
    # The files are about to be written. The next such record says which of them were.
    pending: bool | None = None


class FilesChanged(InTurn):
    """Sums up what the turn's edits and commands changed. `changes` may list only the first."""

    type: Literal["files_changed"] = "files_changed"
    count: int
    changes: list[ChangedFile]
    # These are the indexes of the spans in which files changed.
    spans: list[int] | None = None
    # In these manifests, such as package.json, only versions and dependencies changed.
    only_versions: list[str] | None = None


class Undone(InTurn):
    """Says which halves of the turn are taken back from now on. A redo sets one to false again."""

    type: Literal["undone"] = "undone"
    files: bool
    conversation: bool
    # A later summary had been written when the conversation was taken back.
    summarised: bool | None = None
    # The turn ran these git commands, whose effects stay.
    git_commands: list[str] | None = None


class WindowChanged(InTurn):
    """The model's window was learned after the turn started, or a fallback model took over."""

    type: Literal["window_changed"] = "window_changed"
    context_window: int


class Warned(InTurn):
    """Clients were shown a warning."""

    type: Literal["warned"] = "warned"
    message: str


class TurnEnded(InTurn):
    """The turn is over."""

    type: Literal["turn_ended"] = "turn_ended"
    status: Ending
    error: TurnError | None = None
    # The daemon had stopped during the turn, and the next one wrote this.
    crashed: bool | None = None


ThreadRecord = (
    ThreadCreated
    | SettingsChanged
    | Named
    | Archived
    | GrantsRevoked
    | Bound
    | Leased
    | GoalChanged
    | PromptSet
    | SideQuestionAsked
    | TailRecovered
)
QueueRecord = (
    TurnQueued | TurnEdited | TurnStarted | WindowChanged | Warned | TurnEnded | Narrowed | Widened
)
ModelRecord = (
    Steered
    | Injected
    | ModelRequested
    | ModelReplied
    | Compacted
    | OutputHidden
    | Stripped
    | Withheld
    | StepImported
)
CallRecord = (
    CallDecided
    | CallFinished
    | ItemShown
    | ApprovalRequested
    | ApprovalResolved
    | ProcessEnded
    | PlanUpdated
    | EditsStaged
    | Proposed
    | ProposalRejected
    | Spawned
    | SubagentEnded
    | WebSearched
    | ReplyAbandoned
    | GoalChecked
    | CheckFilesSeen
    | HooksRan
    | FilesSeen
)
FileRecord = FilesEdited | SnapshotTaken | FilesChanged | Undone
TurnRecord = QueueRecord | ModelRecord | CallRecord | FileRecord
Record = ThreadRecord | TurnRecord


@cache
def record_parser() -> TypeAdapter[Record]:
    """Builds the parser of all record types on first use, since that takes a while."""
    # Cached values, which are mostly ids, would outlive their records and pin memory.
    config = ConfigDict(cache_strings="keys")
    return TypeAdapter(Annotated[Record, Field(discriminator="type")], config=config)


def encode(record: Record) -> bytes:
    """Returns the record's line, which ends in its checksum."""
    body = record.model_dump_json(exclude_none=True).encode()[:-1]
    return b'%b,"crc":"%08x"}\n' % (body, zlib.crc32(body))


def checksum_holds(line: bytes) -> bool | None:
    """Checks a line. Returns None if it has no checksum, as in format 1."""
    line = line.rstrip()
    end = len(line) - CHECKSUM_BYTES
    stored = CHECKSUM.fullmatch(line, end)
    return int(stored[1], 16) == zlib.crc32(line[:end]) if stored else None


def decode(line: bytes) -> Record:
    """Parses a line, or raises ValueError if it is damaged."""
    if checksum_holds(line) is False:
        raise ValueError("The line does not match its checksum.")
    record: Record = record_parser().validator.validate_json(line)
    return record
