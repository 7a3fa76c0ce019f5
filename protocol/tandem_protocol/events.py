"""The notifications that the server sends about a thread."""

from typing import Any, ClassVar

from tandem_protocol.approvals import Decision
from tandem_protocol.base import Wire
from tandem_protocol.board import BoardRow
from tandem_protocol.bridges import Binding, Bridge, BridgeAction
from tandem_protocol.goals import Goal
from tandem_protocol.items import Item, Sender, Subagent
from tandem_protocol.threads import Thread, ThreadSettings, ThreadStatus, TokenUsage
from tandem_protocol.turns import PlanStep, Proposal, Turn, TurnAuthority, TurnError, Undone

NOTIFICATIONS: dict[str, type["Notification"]] = {}


class Notification(Wire):
    method: ClassVar[str]

    thread_id: str
    # Set when a ledger record stands behind it. It rises, and may skip.
    seq: int | None = None

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "method" in vars(cls):
            NOTIFICATIONS[cls.method] = cls


class ThreadStarted(Notification):
    method = "thread/started"
    thread: Thread


class ThreadStatusChanged(Notification):
    method = "thread/status/changed"
    status: ThreadStatus


class ThreadNamed(Notification):
    method = "thread/name/updated"
    thread_name: str | None


class ThreadSettingsUpdated(Notification):
    method = "thread/settings/updated"
    thread_settings: ThreadSettings


class ThreadArchived(Notification):
    method = "thread/archived"


class ThreadUnarchived(Notification):
    method = "thread/unarchived"


class ThreadDeleted(Notification):
    method = "thread/deleted"


class ThreadReverted(Notification):
    """Follows the reply to `thread/revert`, for its caller. Everyone gets `tandem/turn/undone`."""

    method = "thread/reverted"


class BoardChanged(Notification):
    """For clients that watch the board. Without a row, the thread has left it."""

    method = "tandem/board/changed"
    row: BoardRow | None


class WorktreeProgress(Notification):
    """Tells the caller of `tandem/worktree/create` what is being done now. It has no thread."""

    method = "tandem/worktree/progress"
    thread_id: str = ""
    message: str


class PresenceChanged(Notification):
    method = "tandem/presence"
    attached: list[Sender]


class ProcessesChanged(Notification):
    """The thread's leftover processes or its ports have changed. List them again."""

    method = "tandem/processes/changed"


class LeaseChanged(Notification):
    """Open approval requests are void, and are sent again to whoever may answer now."""

    method = "tandem/approval/leased"
    holder: Sender | None


class BridgeChanged(Notification):
    """For humans."""

    method = "tandem/bridge/changed"
    bridge: Bridge


class BindingChanged(Notification):
    """A human changed a sender's rights. For humans and the bridge."""

    method = "tandem/bridge/binding/changed"
    binding: Binding


class BridgeOrdered(Notification):
    """For the bridge."""

    method = "tandem/bridge/ordered"
    action: BridgeAction
    task: str | None = None


class GoalUpdated(Notification):
    method = "thread/goal/updated"
    goal: Goal


class GoalCleared(Notification):
    method = "thread/goal/cleared"


class Warned(Notification):
    """Trouble that does not end a turn."""

    method = "warning"
    turn_id: str | None = None
    message: str


class TurnChanged(Notification):
    turn: Turn


class TurnQueued(TurnChanged):
    """Sent for every accepted turn, with its message, and again if that is edited."""

    method = "tandem/turn/queued"


class TurnStarted(TurnChanged):
    method = "turn/started"


class TurnCompleted(TurnChanged):
    """`turn.items` holds only the final answer. A cancelled turn completes without starting."""

    method = "turn/completed"


class InTurn(Notification):
    turn_id: str


class TurnFailed(InTurn):
    method = "error"
    error: TurnError
    will_retry: bool = False


class RetryScheduled(InTurn):
    """The model request goes out again after this wait. The warning before it says why."""

    method = "tandem/turn/retrying"
    delay_ms: int


class AuthorityChanged(InTurn):
    """A person has changed what the running turn may do from its next call on."""

    method = "tandem/turn/authorityChanged"
    authority: TurnAuthority


class TurnUndone(InTurn):
    method = "tandem/turn/undone"
    undone: Undone


class ProposalUpdated(InTurn):
    """`turnId` is the task's."""

    method = "tandem/proposal/updated"
    proposal: Proposal


class SubagentStarted(InTurn):
    """Its thread can be resumed from now on."""

    method = "tandem/subagent/started"
    item_id: str
    subagent: Subagent


class PlanUpdated(InTurn):
    method = "turn/plan/updated"
    plan: list[PlanStep]
    explanation: str | None = None


class DiffUpdated(InTurn):
    method = "turn/diff/updated"
    diff: str


class TokenUsageUpdated(InTurn):
    method = "thread/tokenUsage/updated"
    token_usage: TokenUsage


class ItemStarted(InTurn):
    method = "item/started"
    item: Item
    started_at_ms: int


class ItemCompleted(InTurn):
    method = "item/completed"
    item: Item
    completed_at_ms: int
    # The item was a draft that is not kept, as when a request is retried. Its text is empty.
    discarded: bool = False


class Delta(InTurn):
    item_id: str
    delta: str


class MessageDelta(Delta):
    method = "item/agentMessage/delta"


class ReasoningDelta(Delta):
    method = "item/reasoning/summaryTextDelta"
    summary_index: int = 0


class OutputDelta(Delta):
    method = "item/commandExecution/outputDelta"


class TerminalInteraction(InTurn):
    method = "item/commandExecution/terminalInteraction"
    item_id: str
    process_id: str
    stdin: str


class ApprovalWaiting(InTurn):
    """Goes to every subscriber. The request that can be answered goes to humans alone."""

    method = "tandem/approval/waiting"
    item_id: str
    reason: str


class ApprovalResolved(InTurn):
    """`by` is None when nobody answered, and `note` then says why."""

    method = "serverRequest/resolved"
    request_id: str
    item_id: str
    decision: Decision
    by: Sender | None = None
    note: str | None = None
