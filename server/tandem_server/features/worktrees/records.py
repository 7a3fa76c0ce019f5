"""Stores each worktree's record in the Tandem home, and defines what is reported about one."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from pydantic import Field, ValidationError

from tandem_protocol.files import sync_path
from tandem_protocol.home import Home
from tandem_protocol.text import first_few
from tandem_server.core.checkpoints import FileEntry
from tandem_server.core.conversation import Stored
from tandem_server.core.errors import NotFound, TandemError
from tandem_server.core.files import replace_file, storage_error
from tandem_server.workspace.text import printable

# Names are lower case, since they also name a folder and a branch.
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")

SHOWN_ROWS = 10
# In a worktree's private folder, this holds its filtered files as they were at first.
ORIGINALS = "originals"
# And this empty file has the time at which its set-up ended.
SET_UP = "set-up"


class WorktreeError(TandemError):
    """A worktree cannot be made, read or applied."""


class UnappliedWork(WorktreeError):
    """Removing the worktree would lose something. The message says what."""


class Lack(Stored):
    """Paths that a worktree did not get, all for one reason."""

    # These words go before the names, as in "the submodule ".
    what: str
    names: tuple[str, ...]
    reason: str


class Worktree(Stored):
    """The stored record of one worktree. Its paths are resolved."""

    format: Literal[1] = 1
    name: str
    path: Path
    # This is the folder in the worktree that matches the one it was made from.
    cwd: Path
    branch: str
    base: str
    # These are the top of the checkout that it was made from, and the git data that both share.
    origin: Path
    repository: Path
    created_at: int
    ready: bool = False
    # These files were to be carried or copied, but could not be.
    left_out: tuple[str, ...] = ()
    # These copied files are ignored in the origin but not here. They do not count as work.
    copies: tuple[str, ...] = ()
    # These filtered files were carried, though git does not track them.
    untracked: tuple[str, ...] = ()
    # This has the fingerprint of each submodule's copy, by which changes in it are noticed.
    submodules: dict[str, str] = Field(default_factory=dict)
    lacks: tuple[Lack, ...] = ()
    # These sentences tell the model and the person how else it differs from its origin.
    notes: tuple[str, ...] = ()
    # The next merge starts from each file as it was last applied. None means deleted.
    applied: dict[str, FileEntry | None] = Field(default_factory=dict)
    applied_commits: tuple[str, ...] = ()

    @property
    def base_ref(self) -> str:
        """Names the ref that keeps the base from git's garbage collection, even with no branch."""
        return f"refs/tandem/{self.name}"


class Records:
    """Keeps a folder for each worktree, with its record and the files last applied.

    Every method but `folder` blocks.
    """

    def __init__(self, home: Home) -> None:
        self._root, self.names = home.worktrees, home.worktree_names

    def folder(self, name: str) -> Path:
        return self._root / name

    def claim(self, name: str) -> bool:
        """Creates the folder for `name`. Returns False if the name is taken."""
        try:
            self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._root.mkdir(mode=0o700, exist_ok=True)
            self.folder(name).mkdir(mode=0o700)
            sync_path(self._root)
        except FileExistsError:
            return False
        except OSError as error:
            raise storage_error(self.folder(name), error) from error
        return True

    def load(self, name: str) -> Worktree:
        path = self.folder(name) / "worktree.json"
        if not (NAME.fullmatch(name) and path.exists()):
            raise NotFound(f"There is no worktree {name!r}. `tandem worktree list` shows them.")
        try:
            return Worktree.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise WorktreeError(
                f"{path} is damaged, or from a newer Tandem. The worktree's files are untouched: "
                f"`git worktree list` finds them. To forget it, delete {path.parent}."
            ) from error

    def applied_files(self) -> dict[str, list[str]]:
        """Returns the files that have been applied from each worktree, by its folder."""
        found = {}
        for name in self.names():
            with suppress(TandemError):
                worktree = self.load(name)
                found[str(worktree.path)] = list(worktree.applied)
        return found

    def save(self, worktree: Worktree) -> None:
        content = worktree.model_dump_json(indent=2).encode()
        replace_file(self.folder(worktree.name) / "worktree.json", content)


class Status(Struct, frozen=True):
    """What a worktree holds that its origin lacks. Paths are relative to the checkout's top."""

    worktree: Worktree
    # Applying would change these files, or find a conflict in them.
    files: list[str] = field(default_factory=list)
    # These changes are never applied: each is protected, ignored, too large, or a repository.
    skipped: list[str] = field(default_factory=list)
    # This has the short id and subject of each commit that is neither applied nor merged.
    commits: list[str] = field(default_factory=list)
    # If the worktree could not be examined, this says why.
    problem: str | None = None

    @property
    def unapplied(self) -> bool:
        return bool(self.files or self.skipped or self.commits or self.problem)

    def describe(self) -> str:
        kinds = (
            ("Files not applied", self.files),
            ("Changes that cannot be applied", self.skipped),
            ("Commits not merged", self.commits),
        )
        sentences = [f"{title}: {first_rows(rows)}." for title, rows in kinds if rows]
        return " ".join(filter(None, [*sentences, self.problem]))


class Listing(Struct, frozen=True):
    """The status of each worktree whose record can be read."""

    worktrees: list[Status]
    # There is one warning for each record that cannot be read.
    warnings: list[str]


class Diff(Struct, frozen=True):
    """A worktree's changes since its base, and the paths that the diff leaves out."""

    text: str
    skipped: list[str]


class Applied(Struct, frozen=True):
    """The result of applying a worktree. Paths are relative to the checkout's top."""

    # This is False if conflicts stopped it. Then no file was changed.
    applied: bool
    changed: list[str]
    conflicts: list[str]
    skipped: list[str]
    # These conflicts can be written between markers. If `applied`, they were.
    markable: list[str] = field(default_factory=list)
    # This has the first few of those files, with the markers in them.
    texts: dict[str, str] = field(default_factory=dict)


def first_rows(rows: Sequence[str]) -> str:
    """Joins the first few rows, and counts the rest."""
    return printable(first_few(rows, SHOWN_ROWS))
