"""Methods that start, steer, stop and take back turns."""

from typing import Any, Literal

from pydantic import Field

from tandem_protocol.base import EVERYONE, HUMANS, LOCALS, Empty, Returns, ThreadRequest, Wire
from tandem_protocol.items import Input, Peer
from tandem_protocol.methods.threads import Choices
from tandem_protocol.turns import Budget, Tokens, Turn
from tandem_protocol.vocabulary import SandboxMode


class OneTurn(Wire):
    turn: Turn


class TurnChoices(Choices):
    # Lowers the thread's sandbox setting, and never raises it.
    max_sandbox: SandboxMode | None = None
    # For the owner: trust the project's files, as they stand, for this turn.
    trust: bool = False
    # Refuse the turn if it should be sandboxed and no sandbox works.
    require_sandbox: bool = False
    interrupt_on_disconnect: bool = False


class TurnStart(ThreadRequest, TurnChoices, Returns[OneTurn]):
    """Queues a turn, and replies once it is on disk. Its choices last for this turn alone."""

    method = "turn/start"
    roles = EVERYONE

    input: list[Input] = Field(min_length=1, max_length=100)
    # Sent again by the same principal, it gives the same turn.
    client_user_message_id: str | None = Field(default=None, max_length=300)
    # For agents: the node that sent the task.
    peer: Peer | None = None
    # For humans: the ids of agents' turns whose text and answer this turn's model is to see.
    include: list[str] = Field(default_factory=list, max_length=20)
    # A JSON Schema that the final answer must fit, or the turn fails.
    output_schema: dict[str, Any] | None = None
    # The daemon interrupts the turn when this is used up, whether or not its sender is there.
    budget: Budget | None = None
    # Plan mode: the turn is read-only, asks nothing, and is told to answer with a plan.
    planning: bool = False


class SteeredTurn(Wire):
    turn_id: str


class TurnSteer(ThreadRequest, Returns[SteeredTurn]):
    """Adds a message to the running turn, which the model sees at its next step."""

    method = "turn/steer"
    roles = EVERYONE

    expected_turn_id: str
    input: list[Input] = Field(min_length=1, max_length=100)
    client_user_message_id: str | None = Field(default=None, max_length=300)
    # An agent may steer only with a chat message, a person's turn, where its binding allows that.
    peer: Peer | None = None


class TurnInterrupt(ThreadRequest, Returns[Empty]):
    """Ends a running turn, but none of its processes, or cancels a queued one."""

    method = "turn/interrupt"
    roles = EVERYONE

    turn_id: str


class TurnEdit(ThreadRequest, Returns[Empty]):
    """Replaces the message of one's own queued turn."""

    method = "tandem/turn/edit"
    roles = LOCALS

    turn_id: str
    input: list[Input] = Field(min_length=1, max_length=100)


class ThreadCompact(ThreadRequest, Returns[OneTurn]):
    method = "thread/compact/start"
    roles = LOCALS

    # What the summary should dwell on.
    focus: str | None = Field(None, max_length=4000)


class ShellCommand(ThreadRequest, Returns[OneTurn]):
    """A person's own command, outside the sandbox, as a turn. The model sees its output later."""

    method = "thread/shellCommand"

    command: str = Field(min_length=1)


class SideAnswer(Wire):
    """The model's answer, and what it used, which the thread's own usage does not count."""

    answer: str
    usage: Tokens | None = None


class SideQuestion(ThreadRequest, Returns[SideAnswer]):
    """Asks the model about the thread, also during a turn. It only reads, and nothing is stored."""

    method = "tandem/thread/ask"

    question: str = Field(min_length=1)


class ReviewTarget(Wire):
    """`baseBranch` needs `branch`, `commit` needs `sha`, and `custom` needs `instructions`.

    An empty `branch` stands for the repository's main branch.
    """

    type: Literal["uncommittedChanges", "baseBranch", "commit", "custom"]
    branch: str | None = None
    sha: str | None = None
    instructions: str | None = None


class Review(Wire):
    turn: Turn
    review_thread_id: str


class ReviewStart(ThreadRequest, Returns[Review]):
    """A read-only turn that reviews a diff."""

    method = "review/start"
    roles = LOCALS

    target: ReviewTarget


class Reverted(Wire):
    """Nothing at all changes unless `applied`. Paths are absolute."""

    turn_id: str
    applied: bool
    # Changed by the turn's edit tools.
    edited: list[str]
    # Changed while one of the turn's commands ran.
    others: list[str]
    # Changed again since. They stop the call, unless `skipConflicts` leaves them as they are.
    conflicts: list[str]
    # What snapshots do not hold, a sentence each.
    uncovered: list[str]
    # Changed by the turn, and beyond undo's reach. The workspace stands for files not known.
    unrestored: list[str] = Field(default_factory=list)
    # Those of `edited` and `others` that the call brings back, and those that it deletes.
    created: list[str] = Field(default_factory=list)
    deleted: list[str] = Field(default_factory=list)


class Revert(ThreadRequest):
    # By default the newest turn that it applies to.
    turn_id: str | None = None
    files: bool = True
    conversation: bool = True
    # With `ask`, the call applies nothing if there are any `others`.
    others: Literal["ask", "revert", "keep"] = "ask"
    # With `revert`, these of the `others` are still left as they are.
    keep: list[str] = Field(default_factory=list)
    skip_conflicts: bool = False
    dry_run: bool = False


class TurnUndo(Revert, Returns[Reverted]):
    method = "tandem/turn/undo"


class TurnRedo(Revert, Returns[Reverted]):
    method = "tandem/turn/redo"


class Diff(Wire):
    diff: str
    # For uncommitted changes, this holds a token for each file of the diff, in the same order.
    versions: list[str] = Field(default_factory=list)


class RevertTarget(Wire):
    # This is one of the diff's `versions`. It names a file as it was shown.
    version: str = Field(max_length=100)
    # This is the `@@ … @@` text of one hunk. Without it, the whole file is taken back.
    hunk: str | None = Field(default=None, max_length=100)


class DiffRevert(ThreadRequest, RevertTarget, Returns[OneTurn]):
    """Takes back one file or hunk of the uncommitted changes, unless the file has changed since.

    It runs as a `shell` turn with one file change, which tells the model and can be undone. The
    reply comes when that turn has ended.
    """

    method = "tandem/diff/revert"
    roles = HUMANS


class DiffRead(ThreadRequest, Returns[Diff]):
    """One turn's whole diff or, without `turnId`, the work tree's uncommitted changes."""

    method = "tandem/diff/read"

    turn_id: str | None = None
