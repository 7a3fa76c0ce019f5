"""Methods that open, find and manage threads."""

from typing import Any, Literal

from pydantic import Field, field_validator

from tandem_protocol.base import EVERYONE, LOCALS, Empty, Request, Returns, ThreadRequest, Wire
from tandem_protocol.client_tools import ClientTool
from tandem_protocol.items import Item
from tandem_protocol.threads import BackgroundProcess, Grant, SandboxPolicy, SandboxPort, Thread
from tandem_protocol.turns import Turn
from tandem_protocol.vocabulary import MAX_NAME_CHARS, ApprovalPolicy, SandboxMode


class Choices(Wire):
    """Settings that a caller asks for. The sandbox has three spellings; send one."""

    cwd: str | None = None
    model: str | None = None
    model_provider: str | None = None
    effort: str | None = None
    approval_policy: ApprovalPolicy | None = None
    sandbox: SandboxMode | None = None
    sandbox_policy: SandboxPolicy | None = None
    permissions: Literal[":read-only", ":workspace", ":danger-full-access"] | None = None
    profile: str | None = None
    # Keys of config.toml, dotted or nested.
    config: dict[str, Any] | None = None

    @field_validator("effort")
    @classmethod
    def _default_is_no_choice(cls, effort: str | None) -> str | None:
        """Codex's TUI sends back what `model/list` gave as the model's default."""
        return None if effort == "default" else effort


class Opened(Wire):
    """The caller is now subscribed, and gets every event after `seq`."""

    thread: Thread
    model: str
    model_provider: str
    reasoning_effort: str | None = None
    cwd: str
    approval_policy: ApprovalPolicy
    approvals_reviewer: Literal["user"] = "user"
    sandbox: SandboxPolicy
    seq: int
    # For `thread/turns/list`, when `recentTurns` left some out.
    older_cursor: str | None = None


class ThreadStart(Request, Choices, Returns[Opened]):
    method = "thread/start"
    roles = LOCALS

    # Nothing is stored, and the thread ends when its last client leaves.
    ephemeral: bool | None = None
    dynamic_tools: list[ClientTool] | None = Field(default=None, max_length=100)
    thread_source: str | None = None

    @field_validator("thread_source")
    @classmethod
    def _not_for_a_title(cls, source: str | None) -> str | None:
        """Codex's TUI asks for one with no tools or hooks, in settings that Tandem lacks."""
        if source == "thread_title":
            raise ValueError("Tandem runs no turn to make a title. Use thread/name/set")
        return source


class ThreadResume(ThreadRequest, Choices, Returns[Opened]):
    """Items in progress come with their text so far. Only a human's choices change the thread."""

    method = "thread/resume"
    roles = EVERYONE

    exclude_turns: bool | None = None
    # Only the turns and items that changed after this event, and those in progress.
    after_seq: int | None = None
    recent_turns: int | None = Field(default=None, ge=1)
    dynamic_tools: list[ClientTool] | None = Field(default=None, max_length=100)


class ThreadFork(ThreadRequest, Choices, Returns[Opened]):
    """A new thread with the finished turns up to `lastTurnId`, or before `beforeTurnId`."""

    method = "thread/fork"
    roles = LOCALS

    last_turn_id: str | None = None
    before_turn_id: str | None = None
    exclude_turns: bool | None = None


class OneThread(Wire):
    thread: Thread


class ThreadRead(ThreadRequest, Returns[OneThread]):
    method = "thread/read"
    roles = EVERYONE

    include_turns: bool | None = None


class Paged(Wire):
    cursor: str | None = None
    limit: int | None = Field(default=None, ge=1)


class Threads(Wire):
    data: list[Thread]
    # On request, this maps a thread's id to a piece of its last message, or of one that matches.
    excerpts: dict[str, str] | None = None
    next_cursor: str | None = None


class ThreadList(Request, Paged, Returns[Threads]):
    """The most recently used first. `searchTerm` searches names, messages and answers."""

    method = "thread/list"
    roles = EVERYONE

    archived: bool | None = None
    cwd: str | list[str] | None = None
    search_term: str | None = Field(default=None, max_length=1000)
    # Only the threads that have this name, or whose id starts with it, in any case.
    id_or_name: str | None = None
    excerpts: bool = False


class Ids(Wire):
    data: list[str]


class ThreadLoadedList(Request, Returns[Ids]):
    method = "thread/loaded/list"
    roles = EVERYONE


class Turns(Wire):
    data: list[Turn]
    next_cursor: str | None = None


class ThreadTurnsList(ThreadRequest, Paged, Returns[Turns]):
    method = "thread/turns/list"
    roles = EVERYONE

    sort_direction: Literal["asc", "desc"] | None = None


class TurnItem(Wire):
    turn_id: str
    item: Item


class Items(Wire):
    data: list[TurnItem]
    next_cursor: str | None = None


class ThreadItemsList(ThreadRequest, Paged, Returns[Items]):
    method = "thread/items/list"
    roles = EVERYONE

    turn_id: str | None = None
    sort_direction: Literal["asc", "desc"] | None = None


class Unsubscribed(Wire):
    status: Literal["unsubscribed", "notSubscribed", "notLoaded"]


class ThreadUnsubscribe(ThreadRequest, Returns[Unsubscribed]):
    method = "thread/unsubscribe"
    roles = EVERYONE


class ThreadSettingsUpdate(ThreadRequest, Choices, Returns[Empty]):
    """Takes effect from the next turn, but permissions hold from the running turn's next call.

    Narrower ones hold for any turn. Wider ones hold only for the caller's own turn, if it chose no
    permissions itself.
    """

    method = "thread/settings/update"


class ThreadNameSet(ThreadRequest, Returns[Empty]):
    method = "thread/name/set"
    roles = LOCALS

    name: str = Field(max_length=MAX_NAME_CHARS)
    # Refuses a name that another thread has, which would then find two.
    unique: bool = False


class ThreadArchive(ThreadRequest, Returns[Empty]):
    method = "thread/archive"


class ThreadUnarchive(ThreadRequest, Returns[OneThread]):
    method = "thread/unarchive"


class ThreadDelete(ThreadRequest, Returns[Empty]):
    """A script may delete only a thread that it started and that has no turns."""

    method = "thread/delete"
    roles = LOCALS


class BackgroundProcesses(Wire):
    data: list[BackgroundProcess]


class ProcessList(ThreadRequest, Returns[BackgroundProcesses]):
    method = "thread/backgroundTerminals/list"
    roles = LOCALS


class Terminated(Wire):
    terminated: bool


class ProcessStop(ThreadRequest, Returns[Terminated]):
    method = "thread/backgroundTerminals/terminate"

    process_id: str


class SandboxPorts(Wire):
    data: list[SandboxPort]


class PortList(ThreadRequest, Returns[SandboxPorts]):
    """Lists the ports that the thread's commands listen on, on their private loopback."""

    method = "tandem/port/list"


class PortForward(ThreadRequest, Returns[SandboxPort]):
    """Makes a listed port reachable on the host's loopback, or with `forward` false, closes it."""

    method = "tandem/port/forward"

    port: int = Field(ge=1, le=65535)
    forward: bool = True


class Grants(Wire):
    data: list[Grant]


class GrantList(ThreadRequest, Returns[Grants]):
    method = "tandem/grant/list"


class GrantRevoke(ThreadRequest, Returns[Empty]):
    method = "tandem/grant/revoke"

    grant_id: str


class Context(Wire):
    """Estimated tokens of the next request, by what they are spent on."""

    parts: dict[str, int]
    total: int
    window: int | None
    compact_at: int | None


class ContextRead(ThreadRequest, Returns[Context]):
    method = "tandem/context/read"
    roles = LOCALS
