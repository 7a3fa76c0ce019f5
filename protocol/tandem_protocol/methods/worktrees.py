"""Methods about worktrees. Lists of files are relative to the checkout's top."""

from pydantic import Field

from tandem_protocol.base import LOCALS, Request, Returns, Wire


class WorktreeInfo(Wire):
    name: str
    path: str
    # The folder in it that matches the one it was made from.
    cwd: str
    branch: str
    base: str
    origin: str
    created_at: int


class NewWorktree(Wire):
    worktree: WorktreeInfo
    # What was to be carried or copied, and could not be.
    left_out: list[str] = Field(default_factory=list)
    # Such as that the set-up command failed, with its output. The worktree stays.
    warnings: list[str] = Field(default_factory=list)


class WorktreeCreate(Request, Returns[NewWorktree]):
    """A second checkout, on a new branch from HEAD. Start a thread in its `cwd`."""

    method = "tandem/worktree/create"
    roles = LOCALS

    cwd: str
    name: str | None = None
    # Takes the uncommitted changes along, as part of the base.
    carry: bool = False


class WorktreeStatus(Wire):
    worktree: WorktreeInfo
    # Whether any of the four below is set. If so, removing needs `force`.
    unapplied: bool
    files: list[str]
    # Changed, but never applied: protected, ignored, too large, or a repository of its own.
    skipped: list[str]
    commits: list[str]
    # Why it could not be examined.
    problem: str | None = None
    # The name or first message of the newest thread in it, which may be a subagent's.
    task: str | None = None


class WorktreeStatuses(Wire):
    data: list[WorktreeStatus]
    warnings: list[str] = Field(default_factory=list)


class WorktreeList(Request, Returns[WorktreeStatuses]):
    """All, or those made from the checkout of `cwd` and, in a worktree, from its origin."""

    method = "tandem/worktree/list"

    cwd: str | None = None


class WorktreeChanges(Wire):
    diff: str
    skipped: list[str]


class WorktreeDiff(Request, Returns[WorktreeChanges]):
    """Everything since the base: committed, uncommitted and untracked."""

    method = "tandem/worktree/diff"

    name: str


class WorktreeApplied(Wire):
    # False if conflicts stopped it. Then no file was changed.
    applied: bool
    changed: list[str]
    conflicts: list[str]
    skipped: list[str]
    # The conflicts that `markers` can write. If `applied`, it has.
    markable: list[str] = Field(default_factory=list)
    # The first conflicting lines of the first few of those, numbered as they are with markers.
    excerpts: dict[str, str] = Field(default_factory=dict)


class WorktreeApply(Request, Returns[WorktreeApplied]):
    """Merges its work into the origin's files, as uncommitted changes."""

    method = "tandem/worktree/apply"

    name: str
    # Writes conflicts in text files between git's markers. Any other conflict still stops it.
    markers: bool = False


class WorktreeRemoved(Wire):
    # Set if the branch stays, for the sake of its commits.
    kept_branch: str | None = None


class WorktreeRemove(Request, Returns[WorktreeRemoved]):
    """Without `force` it is refused while there is unapplied work, which the error names."""

    method = "tandem/worktree/remove"

    name: str
    force: bool = False
