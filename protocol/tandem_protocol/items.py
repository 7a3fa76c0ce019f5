"""The things in a turn, in Codex's shapes. What is Tandem's own rides in extra fields."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field

from tandem_protocol.base import Wire
from tandem_protocol.client_tools import ToolText
from tandem_protocol.vocabulary import Role

# Begins the name of every tool of an MCP server.
MCP_PREFIX = "mcp__"
# The tool with which the model asks the person questions.
QUESTION_TOOL = "request_user_input"
# The other tools of features that code outside those features has to know.
RECALL_TOOL = "recall"
APPLY_WORKTREE_TOOL = "apply_worktree"
APPLY_PROPOSAL_TOOL = "apply_proposal"

ItemStatus = Literal["inProgress", "completed", "failed", "declined"]

# How a tool call ended. `ran` says nothing of its exit code; `lost` was cut off by a crash.
Outcome = Literal["ran", "refused", "failedToStart", "interrupted", "lost"]

# What a command asks for beyond its turn's sandbox.
Escalation = Literal["network", "git", "git+network", "unsandboxed"]


def powers_of(escalation: Escalation | None) -> frozenset[str]:
    """Returns the single escalations that this one consists of."""
    return frozenset(escalation.split("+") if escalation else ())


def escalation_of(powers: Collection[str]) -> Escalation | None:
    """Returns the narrowest escalation that gives all of these single ones."""
    if "unsandboxed" in powers:
        return "unsandboxed"
    if "git" in powers:
        return "git+network" if "network" in powers else "git"
    return "network" if "network" in powers else None


class Escalated(Wire):
    """Carries an escalation. Both `git` and `network` travel as `network` and a flag."""

    escalation: Literal["network", "git", "unsandboxed"] | None = None
    with_git: bool = False

    @property
    def full_escalation(self) -> Escalation | None:
        both = self.with_git and self.escalation == "network"
        return "git+network" if both else self.escalation


def escalation_fields(escalation: Escalation | None) -> dict[str, Any]:
    """Returns the fields of `Escalated` that stand for an escalation."""
    both = escalation == "git+network"
    return {"escalation": "network" if both else escalation, "with_git": both}


class Peer(Wire):
    """For whom an agent speaks. The name is the network's claim; nothing proves it."""

    name: str = Field(max_length=200)
    task_id: str | None = Field(default=None, max_length=200)
    # Anything but a task is only shown: its turn is a notice, and reaches no model.
    kind: Literal["task", "message", "reply", "broadcast"] = "task"
    # What the network does vouch for, such as "node token".
    vouched: str | None = Field(default=None, max_length=200)


class Sender(Wire):
    """`role` and `name` come from the credential, and the rest from the client."""

    role: Role
    name: str
    client: str | None = None
    # Tells two clients of one principal apart.
    client_id: str | None = None
    peer: Peer | None = None
    # The client puts the model's questions to a person.
    answers_questions: bool | None = None


class TextInput(Wire):
    type: Literal["text"] = "text"
    text: str


class LocalImageInput(Wire):
    type: Literal["localImage"] = "localImage"
    path: str


class ImageInput(Wire):
    type: Literal["image"] = "image"
    url: str


class MentionInput(Wire):
    type: Literal["mention", "skill"] = "mention"
    name: str
    path: str


Input = Annotated[
    TextInput | LocalImageInput | ImageInput | MentionInput, Field(discriminator="type")
]


class UserMessage(Wire):
    type: Literal["userMessage"] = "userMessage"
    id: str
    content: list[Input]
    client_id: str | None = None
    # Set on a message that steered a turn; the first message is from the turn's sender.
    sender: Sender | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextInput))


class AgentMessage(Wire):
    type: Literal["agentMessage"] = "agentMessage"
    id: str
    text: str
    phase: Literal["commentary", "final_answer"] | None = None


class Reasoning(Wire):
    type: Literal["reasoning"] = "reasoning"
    id: str
    summary: list[str]
    content: list[str] = Field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n\n".join(self.summary)


class CommandExecution(Escalated):
    """Stays in progress for as long as its process lives, which may be past its turn's end."""

    type: Literal["commandExecution"] = "commandExecution"
    id: str
    command: str
    cwd: str
    command_actions: list[Any] = Field(default_factory=list)
    source: Literal["agent", "userShell"] = "agent"
    status: ItemStatus = "inProgress"
    aggregated_output: str | None = None
    exit_code: int | None = None
    duration_ms: int | None = None
    process_id: str | None = None
    outcome: Outcome | None = None
    # It was told to stop, so its exit code is no failure of its own.
    stopped: bool | None = None
    # Why it did not run, or did not finish.
    reason: str | None = None


class ChangeKind(Wire):
    type: Literal["add", "delete", "update"]
    move_path: str | None = Field(default=None, alias="move_path")


class Change(Wire):
    """`diff` is the file's content for an add or a delete, and unified hunks for an update."""

    path: str
    kind: ChangeKind
    diff: str


class FileChange(Wire):
    type: Literal["fileChange"] = "fileChange"
    id: str
    changes: list[Change]
    status: ItemStatus = "inProgress"
    outcome: Outcome | None = None
    reason: str | None = None


class Subagent(Wire):
    thread_id: str
    role: str
    # The name of the worktree that it writes. One in which it changed nothing is removed.
    worktree: str | None = None
    summary: str | None = None
    # The first 100 files that it changed there, relative to the checkout's top.
    files: list[str] | None = None


class DynamicToolCall(Wire):
    """A call that has no item type of its own, such as `read_file`, or one that was malformed."""

    type: Literal["dynamicToolCall"] = "dynamicToolCall"
    id: str
    tool: str
    arguments: Any
    status: Literal["inProgress", "completed", "failed"] = "inProgress"
    success: bool | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    # What an MCP tool or a person answered, cut to 8,000 characters. A failure is in `reason`.
    content_items: list[ToolText] | None = None
    # Of `spawn_agent`, from `tandem/subagent/started` on.
    subagent: Subagent | None = None


class ContextCompaction(Wire):
    type: Literal["contextCompaction"] = "contextCompaction"
    id: str
    summary: str | None = None


class ReviewMode(Wire):
    type: Literal["enteredReviewMode", "exitedReviewMode"]
    id: str
    review: str


Item = Annotated[
    UserMessage
    | AgentMessage
    | Reasoning
    | CommandExecution
    | FileChange
    | DynamicToolCall
    | ContextCompaction
    | ReviewMode,
    Field(discriminator="type"),
]
ToolItem = CommandExecution | FileChange | DynamicToolCall


def is_question(item: Item | None) -> bool:
    """Returns True for a well-formed call with which the model asks the person."""
    match item:
        case DynamicToolCall(arguments={"questions": list()}):
            return item.tool == QUESTION_TOOL
    return False
