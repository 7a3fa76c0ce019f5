"""A turn: the work that one input sets off."""

from typing import Literal

from pydantic import Field

from tandem_protocol.base import Wire
from tandem_protocol.items import AgentMessage, Change, Item, Sender
from tandem_protocol.kinds import KINDS, KindTraits, TurnKind
from tandem_protocol.vocabulary import ApprovalPolicy, SandboxMode, StopCause

TurnStatus = Literal["inProgress", "completed", "interrupted", "failed"]
BudgetUnit = Literal["tokens", "seconds", "cost"]
MAX_TOKENS, MAX_SECONDS = (1 << 53) - 1, (1 << 31) - 1


class Budget(Wire):
    """What a turn may use. Tokens are counted before each model request, time from its start."""

    tokens: int | None = Field(default=None, ge=0, le=MAX_TOKENS)
    seconds: int | None = Field(default=None, ge=0, le=MAX_SECONDS)


class TurnError(Wire):
    message: str
    codex_error_info: Literal["other", "contextWindowExceeded", "unauthorized"] = "other"
    # Set if the turn was interrupted because this part of its budget was used up.
    spent: BudgetUnit | None = None
    # Set if it was the model's conduct that failed the turn.
    cause: StopCause | None = None
    # The model could not be used, whatever was asked of it, so the same message may work later.
    model_unusable: bool = False


class TurnAuthority(Wire):
    """What the turn may do."""

    sandbox: SandboxMode
    approval_policy: ApprovalPolicy
    network: bool = False
    # Reads only the workspace, without its secret files.
    confined: bool = False


class Tokens(Wire):
    """Input includes cached tokens, and output includes reasoning."""

    total_tokens: int = 0
    input_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_output_tokens: int = 0
    # Of the replies whose price is known. None if there is no such reply.
    cost_usd: float | None = None
    # This many of the tokens are estimated, since their reply ended before they were counted.
    estimated_tokens: int | None = None


class PlanStep(Wire):
    step: str
    status: Literal["pending", "inProgress", "completed"]


class Undone(Wire):
    """Which halves of a turn are taken back."""

    files: bool = False
    conversation: bool = False


class CheckRun(Wire):
    """The latest run, in one turn, of some tests, a build or a linter."""

    name: str
    kind: Literal["test", "build", "lint"]
    # `unknown` means that the command's exit code does not tell, as after a pipe.
    outcome: Literal["passed", "failed", "unknown"]
    # No file changed after it had started.
    current: bool
    item_id: str


class Evidence(Wire):
    """What the ledger shows of how a turn's changes were checked. No model has a say in it."""

    # `passed` takes a test that passed after the last change, and no check that failed since.
    # It is never given if the turn changed what runs the tests.
    status: Literal["passed", "failed", "untested"]
    # The whole line, such as "3 files changed · pytest passed after the last edit".
    summary: str
    # Two parts of that line: what it says of the checks, and of changes to the tests.
    verdict: str
    test_changes: str = ""
    checks: list[CheckRun] = Field(default_factory=list)
    # These paths are relative to the workspace.
    changed_tests: list[str] = Field(default_factory=list)
    removed_tests: list[str] = Field(default_factory=list)
    # The programs and settings that ran the tests, such as a Makefile or conftest.py.
    changed_runners: list[str] = Field(default_factory=list)


class Proposal(Wire):
    """All of a task's edits, or one thing to send. It is done only if a human accepts."""

    id: str
    turn_id: str
    sender: Sender | None = None
    # One of these two.
    changes: list[Change] | None = None
    text: str | None = None
    # `accepted` lasts until the turn that carries it out has ended.
    status: Literal["pending", "accepted", "applied", "failed", "rejected"] = "pending"
    by: Sender | None = None
    note: str | None = None


class ChangedFile(Wire):
    """A file that a turn changed, by an edit or by a command."""

    path: str
    kind: Literal["add", "delete", "update"]
    # The numbers of lines. They are None for a file past the end of a diff that was cut.
    added: int | None = None
    removed: int | None = None


class Turn(Wire):
    id: str
    items: list[Item] = Field(default_factory=list)
    status: TurnStatus = "inProgress"
    error: TurnError | None = None
    started_at: int | None = None
    completed_at: int | None = None
    duration_ms: int | None = None

    kind: TurnKind = "message"
    # It was sent in plan mode: it only reads, and answers with a plan.
    planning: bool = False
    sender: Sender | None = None
    # Orders a thread's turns. None while the turn waits in the queue.
    position: int | None = None
    authority: TurnAuthority | None = None
    model: str | None = None
    usage: Tokens | None = None
    plan: list[PlanStep] | None = None
    warnings: list[str] = Field(default_factory=list)
    # A call was refused because it needed an approval, and the turn may not ask for one.
    refused_unasked: bool = False
    # It was interrupted by the daemon's stopping.
    crashed: bool = False
    # The ids of the items that have started and not completed.
    open_items: list[str] = Field(default_factory=list)
    undone: Undone | None = None
    proposals: list[Proposal] = Field(default_factory=list)
    # Once the turn has ended: how many files it changed, and the first 1,000 of them.
    changed_files: int = 0
    changes: list[ChangedFile] = Field(default_factory=list)
    # Set when a turn that changed files has ended.
    evidence: Evidence | None = None

    @property
    def traits(self) -> KindTraits:
        return KINDS[self.kind]

    @property
    def queued(self) -> bool:
        return self.position is None

    @property
    def answer(self) -> str | None:
        """Returns the final answer, if the turn gave one."""
        for item in reversed(self.items):
            if isinstance(item, AgentMessage) and item.phase == "final_answer":
                return item.text
        return None
