"""Defines who a client is, what a turn may do, and how a turn asks a human for more."""

from typing import Protocol

from msgspec import Struct
from pydantic import BaseModel, ConfigDict, Field

from tandem_protocol.approvals import Decision, UserQuestion
from tandem_protocol.items import Sender, Subagent, ToolItem
from tandem_protocol.vocabulary import SANDBOX_MODES, ApprovalPolicy, History, Role, SandboxMode

OWNER_NAME = "owner"


class Principal(BaseModel, frozen=True, defer_build=True):
    """The identity of a client, as its credential establishes it."""

    name: str
    role: Role
    # The widest sandbox that a token allows. It is None for a human's credential, even one that
    # asks for the script role.
    max_sandbox: SandboxMode | None = None
    # The folders whose threads a script may use.
    roots: tuple[str, ...] | None = None
    # The one thread of an agent, and how much of it the agent sees.
    thread_id: str | None = None
    history: History | None = None

    @property
    def is_restricted(self) -> bool:
        """Tells whether the client uses a token with limits, and not a human's credential."""
        return self.max_sandbox is not None

    @property
    def key(self) -> tuple[Role, str]:
        """Returns the value that identifies this principal as the sender of a turn or a message."""
        return self.role, self.name


class TokenLookup(Protocol):
    """Looks up tokens by name. Both methods return None for one that is revoked or expired."""

    def principal_named(self, name: str) -> Principal | None: ...

    def valid_since(self, name: str) -> int | None: ...


class Authority(BaseModel):
    """What one turn, and each process that it starts, may do. Paths are absolute and resolved."""

    # The aliases are the names that ledgers store.
    model_config = ConfigDict(
        frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True
    )

    sandbox: SandboxMode
    approval: ApprovalPolicy
    workspace: str
    # These folders are writable too, under workspace-write.
    writable_roots: tuple[str, ...] = ()
    # Commands may use the host's network, including its loopback.
    network: bool = False
    # Without `network`, these ports of the private loopback lead to the host's.
    host_ports: tuple[int, ...] = ()
    # Commands read the registries' tokens in settings files such as ~/.npmrc. This is granted to
    # one approved command at a time, along with the network.
    tokens: bool = False
    # The repository's git data is writable, except for its config and hooks. This is granted to one
    # approved command at a time.
    git: bool = False
    # Along with `git`, a line that runs only git may write the repository's config. Any change
    # other than to branches' settings is dropped.
    tracking: bool = False
    # The turn is another agent's task. Of the user's files it may read only the workspace, and not
    # the secret files in it.
    workspace_only: bool = Field(default=False, alias="confined")
    # Whatever `approval` would ask about is refused instead.
    unattended: bool = False
    # Nothing beyond the sandbox is asked about or allowed, not even by a rule.
    no_escalation: bool = Field(default=False, alias="sealed")

    @property
    def may_ask(self) -> bool:
        return self.approval != "never" and not self.unattended

    @property
    def may_escalate(self) -> bool:
        """Tells whether a rule or a human may let a call go beyond the sandbox."""
        return not (self.workspace_only or self.no_escalation)

    @property
    def sandboxed(self) -> bool:
        return self.sandbox != "danger-full-access"

    @property
    def writable(self) -> tuple[str, ...]:
        """Returns the folders that a sandboxed turn may write."""
        if self.sandbox == "read-only":
            return ()
        return (self.workspace, *self.writable_roots)

    def covers(self, other: "Authority") -> bool:
        """Tells whether this allows all that `other` does. Approval settings are not compared."""
        if not self.sandboxed:
            return True
        return (
            SANDBOX_MODES.index(self.sandbox) >= SANDBOX_MODES.index(other.sandbox)
            and set(self.writable) >= set(other.writable)
            and self.network >= other.network
            and (self.network or set(self.host_ports) >= set(other.host_ports))
            and self.tokens >= other.tokens
            and self.git >= other.git
            and self.workspace_only <= other.workspace_only
        )


class Ceiling(BaseModel, frozen=True, defer_build=True):
    """The permissions that one change of a thread's settings named.

    They limit the turns that were sent before the change, and never widen one.
    """

    sandbox: SandboxMode | None = None
    approval: ApprovalPolicy | None = None
    writable_roots: tuple[str, ...] | None = None
    network: bool | None = None
    host_ports: tuple[int, ...] | None = None


class Question(Struct, frozen=True):
    """A request that a human approve one tool call."""

    item: ToolItem
    reason: str
    grant_key: str | None
    grant: str | None
    # How long to wait for an answer, if the turn was not started by a human.
    patience_s: float
    # A full description of the call, for cases where its item does not give one.
    subject: str | None = None
    # A command prefix that the human could save as a rule.
    rule: list[str] | None = None
    # If a subagent asks, this is the subagent and the `spawn_agent` call that started it.
    relayed: tuple[Subagent, ToolItem] | None = None
    # The key and the description of a wider grant, for commands like this one.
    similar: tuple[str, str] | None = None
    # If the call is the model's own questions, the human answers these and approves nothing.
    questions: tuple[UserQuestion, ...] = ()


class Answer(Struct, frozen=True):
    """The decision on a question, and who made it."""

    decision: Decision
    by: Sender | None
    note: str | None
    save_rule: bool = False
    similar: bool = False


class Approver(Protocol):
    """Puts a turn's questions to the humans of its thread."""

    async def ask(self, turn_id: str, question: Question) -> Answer:
        """Waits for the answer, and returns it once it is on disk."""
