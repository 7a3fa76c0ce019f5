"""Defines what a trace holds. `--json` prints these structs, so fields are never renamed."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field, to_builtins

from tandem_server.core.authority import Authority
from tandem_server.core.conversation import ModelChoice, ToolSpec, Usage

ProblemKind = Literal[
    "refusal", "execution_failure", "failing_test", "failing_command", "model_error", "turn_failed"
]


class Note(Struct, kw_only=True):
    """An event other than a request or a call. `text` is its content, which may be long."""

    kind: str
    title: str
    text: str = ""


class Gate(Struct, kw_only=True):
    """One of the four checks that a call passes before it runs, and its verdict."""

    name: Literal["offered", "policy", "approval", "sandbox"]
    verdict: Literal["passed", "refused", "proposed", "unanswered", "not needed", "not reached"] = (
        "not reached"
    )
    by: str = ""
    reason: str = ""


class Problem(Struct, kw_only=True):
    """A refusal or a failure, and where it happened."""

    kind: ProblemKind
    # Steps count from 1. This is None outside any step.
    step: int | None
    turn: int
    message: str


class Process(Struct, kw_only=True):
    """The process that a command started."""

    cwd: str
    # This is set if it outlived the call.
    session_id: str | None = None
    exit_code: int | None = None
    duration_ms: int | None = None
    # This is true if it ended with the daemon.
    lost: bool = False


class FileDiff(Struct, kw_only=True):
    """One file that an edit changed."""

    path: str
    action: str
    diff: str


class Call(Struct, kw_only=True):
    """One tool call: its gates, its result and its effects."""

    id: str
    tool: str
    # The arguments are as the model sent them, and may not be JSON.
    arguments: str
    title: str
    gates: list[Gate] = field(default_factory=list)
    # This has what hooks said of it and, for `spawn_agent`, what the subagent asked and did.
    log: list[str] = field(default_factory=list)
    # This is None while it is under way.
    outcome: str | None = None
    result: str = ""
    is_error: bool = False
    duration_ms: int | None = None
    process: Process | None = None
    subagent_thread_id: str | None = None
    # These are the changes that an edit wrote, or would have written.
    files: list[FileDiff] = field(default_factory=list)
    problem: ProblemKind | None = None


class Seen(Struct, kw_only=True):
    """What the model saw in one request. `--step` prints the body."""

    settings: ModelChoice
    # This is a key of `Trace.prompts`.
    prompt: str
    messages: int
    # This many messages, from the first on, were in the previous request too.
    unchanged: int
    # This many of the previous request's messages are gone. Any at all cost the provider's cache.
    dropped: int
    # This has a line for each new message, or for the last 50 of them.
    added: list[str]
    size_bytes: int
    sha256: str
    # This is true if the body, rebuilt from the ledger, has that hash.
    verified: bool


class Step(Struct, kw_only=True):
    """One request to the model, its reply, and the calls in that reply."""

    number: int
    at: int
    purpose: Literal["reply", "summary"]
    # These say what entered or changed the context since the step before.
    notes: list[Note]
    seen: Seen
    # This is None if no reply came.
    usage: Usage | None = None
    cost_usd: float | None = None
    model_ms: int | None = None
    # This runs from the request to the end of its last call.
    duration_ms: int = 0
    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    # This says why the loop went on or stopped.
    next: str = ""


class TurnTrace(Struct, kw_only=True):
    """One turn and its steps."""

    number: int
    id: str
    kind: str
    sender: str
    # For a task from a CommHub, this is the hub's id of it.
    task_id: str | None = None
    at: int
    message: str
    authority: Authority | None
    context_window: int | None
    # These say what happened to the thread since the turn before.
    preceded_by: list[Note]
    steps: list[Step] = field(default_factory=list)
    # No model made these calls: a person's command, or an accepted proposal.
    calls: list[Call] = field(default_factory=list)
    # These came after its last request.
    notes: list[Note] = field(default_factory=list)
    status: str = "inProgress"
    error: str | None = None
    duration_ms: int | None = None
    # This has every change in the workspace, by commands too. It is None without the snapshots.
    diff: str | None = None


class BasePrompt(Struct, kw_only=True):
    """The instructions and the tools that requests were sent with."""

    instructions: str
    tools: list[ToolSpec]


class Trace(Struct, kw_only=True):
    """A whole thread."""

    thread_id: str
    name: str | None = None
    cwd: str
    warnings: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    cost_usd: float | None = None
    problems: list[Problem] = field(default_factory=list)
    turns: list[TurnTrace] = field(default_factory=list)
    # These came after the last turn.
    notes: list[Note] = field(default_factory=list)
    prompts: dict[str, BasePrompt] = field(default_factory=dict)

    def steps(self) -> Iterator[Step]:
        return (step for turn in self.turns for step in turn.steps)

    def as_json(self) -> Any:
        return to_builtins(self, enc_hook=lambda model: model.model_dump(mode="json"))
