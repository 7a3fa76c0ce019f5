"""Defines the keys of config.toml, with their types and defaults."""

import json
import re
import shlex
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tandem_protocol.items import RECALL_TOOL
from tandem_protocol.vocabulary import ApprovalPolicy, SandboxMode
from tandem_server.core.conversation import WireApi
from tandem_server.core.globs import check_pattern
from tandem_server.core.hosts import check_entry

OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
AnyCase = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)


def plain_key(key: str) -> str:
    """Returns a key in its standard spelling, in lower case and with underscores."""
    return key.lower().replace("-", "_")


class Table(BaseModel, frozen=True, defer_build=True, extra="allow"):
    """A table of config.toml, whose keys may be written in any case.

    Unknown keys are kept, so that the loader can warn about them.
    """

    @model_validator(mode="before")
    @classmethod
    def _keys_in_any_case(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        return {plain_key(key): value for key, value in table.items()}


CONVERSATION_FIELDS = {"input", "instructions", "messages", "model", "stream", "system", "tools"}


class ProviderConfig(Table):
    """A `[model_providers.NAME]` table. For a built-in provider, it replaces the keys it sets."""

    name: str | None = None
    base_url: str | None = None
    wire_api: Annotated[WireApi | None, AnyCase] = None
    # The variable that holds the key. An empty name means that no key is needed.
    env_key: str | None = None
    # A shell command that prints the key. It runs when the variable is not set.
    key_command: str | None = None
    http_headers: dict[str, str] = Field(default_factory=dict)
    # Headers whose values are in these variables; one that is unset is left out.
    env_http_headers: dict[str, str] = Field(default_factory=dict)
    # Top-level fields for every request. They are stored in the ledger.
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    supports_images: bool | None = None
    request_max_retries: int = Field(default=4, ge=0, le=100)
    retry_delay_ms: int = Field(default=500, ge=0, le=60_000)
    stream_idle_timeout_ms: int = Field(default=300_000, gt=0)

    @field_validator("extra_body")
    @classmethod
    def _leave_the_conversation(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(fields.keys() & CONVERSATION_FIELDS):
            raise ValueError(f"Tandem writes {', '.join(taken)} itself; remove from extra_body")
        return fields


# ${NAME} or ${NAME:-default}
VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-((?:(?!\$\{)[^}])*))?\}")

# People write `PORT = 8080` and `DEBUG = true`.
Word = Annotated[str, BeforeValidator(lambda v: json.dumps(v) if isinstance(v, int) else v)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]


class McpServerConfig(Table, frozen=True):
    """An `[mcp_servers.NAME]` table, or an entry of `.mcp.json`.

    One source may give only some of the keys, so completeness is checked when the server starts.
    """

    expands_variables: ClassVar[bool] = False

    command: str | None = None
    args: tuple[Word, ...] = ()
    env: dict[str, Word] = Field(default_factory=dict)
    # These variables are passed on from the sender's environment, if they are set.
    env_vars: tuple[str, ...] = ()
    cwd: str | None = None
    url: str | None = None
    bearer_token_env_var: str | None = None
    http_headers: dict[str, Word] = Field(default_factory=dict)
    # Headers whose values are in these variables; one that is unset is left out.
    env_http_headers: dict[str, str] = Field(default_factory=dict)
    enabled: bool = False
    # A turn fails unless the server starts.
    required: bool = False
    auto_approve: bool | tuple[str, ...] = False
    enabled_tools: tuple[str, ...] | None = None
    disabled_tools: tuple[str, ...] = ()
    startup_timeout_sec: Seconds = 30
    tool_timeout_sec: Seconds = 60
    # Progress renews `tool_timeout_sec`, up to this much in all.
    tool_max_timeout_sec: Seconds = 3600

    @property
    def turned_off(self) -> bool:
        """Tells whether the server is disabled on purpose.

        A table that was copied from another agent's config merely lacks the key.
        """
        return not self.enabled and "enabled" in self.model_fields_set

    def offers(self, tool: str) -> bool:
        allowed = self.enabled_tools is None or tool in self.enabled_tools
        return allowed and tool not in self.disabled_tools

    def approves(self, tool: str) -> bool:
        approved = self.auto_approve
        return approved if isinstance(approved, bool) else tool in approved


class ProjectMcpServer(McpServerConfig, frozen=True):
    """A server from `.mcp.json`. Enable it with `model_copy`, which keeps its class."""

    expands_variables = True


KIB, MIB = 1 << 10, 1 << 20

SandboxBackend = Literal["auto", "bubblewrap", "landlock", "seatbelt"]
EditTool = Literal["apply_patch", "edit_file", "write_file"]


Port = Annotated[int, Field(ge=1, le=65535)]


class WorkspaceWrite(Table):
    """What the workspace-write sandbox allows besides writing to the workspace."""

    network_access: bool = False
    # Commands reach these ports of the host's loopback, and the host reaches these of theirs.
    host_ports: tuple[Port, ...] = ()
    forward_ports: tuple[Port, ...] = ()
    writable_roots: tuple[str, ...] = ()
    # `--add-dir` sets these, so that it adds to `writable_roots` and does not replace them.
    extra_roots: tuple[str, ...] = ()


class ProjectTable(Table):
    """The user's settings for one project folder."""

    trust_level: Annotated[Literal["trusted", "untrusted"], AnyCase] = "untrusted"
    # The `auto_approve` of each server in the project's `.mcp.json`.
    mcp_auto_approve: dict[str, bool | tuple[str, ...]] = Field(default_factory=dict)


class FallbackTable(Table):
    """A model to try when the turn's own model fails."""

    model: str
    # The default is the turn's own provider.
    model_provider: str | None = None


class Prices(Table):
    """US dollars per million tokens. Cached input costs as much as other input unless it is set."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class Check(Table):
    """A command that runs in the sandbox after an edit of a matching file.

    In the command, `{files}` stands for the paths of those files.
    """

    files: Annotated[tuple[str, ...], OneOrMore]
    command: str = Field(min_length=1)
    timeout_s: PositiveFloat = 60


class MemoriesTable(Table):
    """Whether the model may read and write memories."""

    read: bool = False
    write: bool = False


class SubagentRole(Table):
    """A kind of subagent. One that may write gets a worktree."""

    description: str = ""
    instructions: str = ""
    # The widest sandbox for this role. It never exceeds that of the turn that spawns it.
    sandbox_mode: Annotated[SandboxMode, AnyCase] = "read-only"
    model: str | None = None
    model_reasoning_effort: Annotated[str | None, AnyCase] = None
    # The tools that it gets, and those that it does not. A name may have a `*`.
    tools: tuple[str, ...] | None = None
    disallowed_tools: tuple[str, ...] = ()
    mcp_servers: tuple[str, ...] = ()

    def permits(self, tool: str) -> bool:
        """Returns True if a subagent in this role gets the tool.

        A role always keeps `recall`, since hidden output is read back with it.
        """
        wanted = ("*",) if self.tools is None else (RECALL_TOOL, *self.tools)
        listed = any(fnmatchcase(tool, each) for each in wanted)
        return listed and not any(fnmatchcase(tool, each) for each in self.disallowed_tools)


class SubagentsTable(Table):
    """The limits on subagents, and their roles."""

    # With 0, the model is not offered `spawn_agent`.
    max_running: NonNegativeInt = 4
    max_per_turn: PositiveInt = 16
    roles: dict[str, SubagentRole] = Field(default_factory=dict)


COPY_BYTES = 2 << 30


class WorktreesTable(Table):
    """How a new worktree is prepared."""

    # A command that runs in each new worktree, in the sandbox.
    setup: str | None = None
    setup_network: bool = False
    setup_timeout_s: PositiveFloat = 600
    # Patterns of ignored files that each new worktree gets a copy of.
    copy_files: Annotated[tuple[str, ...], OneOrMore] = ()
    # The most that is copied of filtered files, submodules, dependencies and build caches.
    copy_bytes: NonNegativeInt = COPY_BYTES


class Goals(Table):
    """The defaults and limits of goals."""

    # This applies to a goal that sets no budget of its own.
    max_turns: PositiveInt = 20
    # A goal is stuck after this many turns in a row that make no new change to any file.
    stuck_turns: PositiveInt = 3
    check_timeout_s: PositiveFloat = 600


class Web(Table):
    """What the model may read from the web."""

    allow: Annotated[tuple[Annotated[str, AfterValidator(check_entry)], ...], OneOrMore] = ()
    fetch: bool = True
    search: Annotated[Literal["ask", "allow", "off"], AnyCase] = "ask"
    max_bytes: PositiveInt = 20 * MIB
    timeout_s: PositiveFloat = 30


class Tui(Table):
    """The TUI reads these itself, and checks the names of actions and keys."""

    vim: bool = False
    keys: dict[str, JsonValue] = Field(default_factory=dict)


class LanguageServerConfig(Table):
    """A language server that Tandem does not know by itself."""

    command: Annotated[tuple[str, ...], OneOrMore] = Field(min_length=1)
    extensions: Annotated[tuple[str, ...], OneOrMore] = Field(min_length=1)


class Lsp(Table):
    """Whether installed language servers are used, and which others there are."""

    enabled: bool = True
    servers: dict[str, LanguageServerConfig] = Field(default_factory=dict)


class Limits(Table):
    """The `[limits]` table, which bounds the daemon's use of memory, disk, time and money."""

    message_bytes: PositiveInt = 32 * MIB
    message_depth: PositiveInt = 100
    prompt_bytes: PositiveInt = MIB
    queued_turns: PositiveInt = 100
    unsent_bytes: PositiveInt = 16 * MIB
    processes: PositiveInt = 64
    # These two limit what each token of a script or an agent may have at one time.
    token_connections: PositiveInt = 64
    token_threads: PositiveInt = 64
    output_bytes: PositiveInt = MIB
    saved_output_bytes: PositiveInt = 32 * MIB
    instructions_bytes: PositiveInt = 64 * KIB
    repeated_steps: NonNegativeInt = 10
    undo_bytes: PositiveInt = 2048 * MIB
    cache_bytes: PositiveInt = 10_240 * MIB
    approval_wait_s: PositiveFloat = 600
    thread_idle_s: PositiveFloat = 1800
    daemon_idle_s: PositiveFloat = 60
    # US dollars for one turn or one goal, with its subagents and compactions.
    max_cost_usd: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    # This covers all threads and senders together, from local midnight on.
    max_daily_cost_usd: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class Config(Table):
    """The whole of config.toml, or one profile in it."""

    model: str | None = None
    model_provider: str | None = None
    model_reasoning_effort: Annotated[str | None, AnyCase] = None
    model_context_window: PositiveInt | None = None
    model_auto_compact_token_limit: PositiveInt | None = None
    model_max_output_tokens: PositiveInt | None = None
    model_providers: dict[str, ProviderConfig] = Field(default_factory=dict)
    model_fallbacks: tuple[
        Annotated[
            FallbackTable, BeforeValidator(lambda v: {"model": v} if isinstance(v, str) else v)
        ],
        ...,
    ] = ()
    model_prices: dict[str, Prices] = Field(default_factory=dict)
    sandbox_mode: Annotated[SandboxMode, AnyCase] = "workspace-write"
    sandbox_backend: Annotated[SandboxBackend, AnyCase] = "auto"
    sandbox_workspace_write: WorkspaceWrite = Field(default_factory=WorkspaceWrite)
    approval_policy: Annotated[ApprovalPolicy, AnyCase] = "on-request"
    # By default the model may call all of them, and is shown those that its family knows.
    edit_tools: tuple[Annotated[EditTool, AnyCase], ...] | None = None
    # Variables that commands get although their names look like secrets.
    pass_env: tuple[str, ...] = ()
    # Patterns of files to hide from commands and file tools. Those of all sources add up.
    hidden_paths: Annotated[
        tuple[Annotated[str, AfterValidator(check_pattern)], ...], OneOrMore
    ] = ()
    checks: tuple[Check, ...] = ()
    mcp_servers: dict[str, McpServerConfig] = Field(default_factory=dict)
    memories: MemoriesTable = Field(default_factory=MemoriesTable)
    subagents: SubagentsTable = Field(default_factory=SubagentsTable)
    worktrees: WorktreesTable = Field(default_factory=WorktreesTable)
    web: Web = Field(default_factory=Web)
    lsp: Lsp = Field(default_factory=Lsp)
    goals: Goals = Field(default_factory=Goals)
    # A program and its arguments. It runs when a thread calls for a person and no TUI is open.
    notify: Annotated[
        tuple[str, ...], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)
    ] = ()
    tui: Tui = Field(default_factory=Tui)
    projects: dict[str, ProjectTable] = Field(default_factory=dict)
    profile: str | None = None
    profiles: dict[str, "Config"] = Field(default_factory=dict)
    limits: Limits = Field(default_factory=Limits)
