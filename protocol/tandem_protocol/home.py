"""Names the places that a daemon and its clients share: the files of a Tandem home, and git."""

import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

# Where the daemon and its clients look for the git that they run without a sandbox. The PATH of
# the environment is not used, since a virtualenv or direnv can put a workspace's folder on it.
GIT_PATH = (
    "/opt/homebrew/bin:/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin"
    ":/nix/var/nix/profiles/default/bin"
)
# With this variable set, the instructions, guards, commands and agents in the user's home folder
# are not read. Those of the project and of the Tandem home still are.
IGNORE_USER_FILES = "TANDEM_IGNORE_USER_FILES"


def worktree_name(folder: str) -> str | None:
    """Returns the name of the worktree that a folder lies in, going by its path alone."""
    found = re.search(r"/tandem/worktrees/[0-9a-f]{8}/([^/]+)", folder)
    return found[1] if found else None


def user_folder(env: Mapping[str, str]) -> Path:
    """Returns the home folder of the user who has this environment."""
    return Path(env.get("HOME") or Path.home())


@dataclass(frozen=True)
class Home:
    """The folder with one daemon's config, threads and socket."""

    root: Path

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        path = Path(env.get("TANDEM_HOME") or "~/.tandem")
        if path.parts[:1] == ("~",) and env.get("HOME"):
            path = Path(env["HOME"], *path.parts[1:])
        return cls(path.expanduser().resolve())

    @contextmanager
    def claim_port(self, port: int) -> Iterator[None]:
        """Marks a TCP port as one that leads to the daemon, so that no sandbox is joined to it."""
        (self.root / "ports").mkdir(mode=0o700, exist_ok=True)
        with (self.root / "ports" / str(port)).open("a") as mark:
            fcntl.flock(mark, fcntl.LOCK_SH)
            yield

    def is_claimed(self, port: int) -> bool:
        """Tells whether a live process has claimed the port for this home's daemon."""
        try:
            with (self.root / "ports" / str(port)).open() as mark:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    @property
    def config(self) -> Path:
        return self.root / "config.toml"

    @property
    def mcp_logins(self) -> Path:
        return self.root / "mcp-logins"

    @property
    def socket(self) -> Path:
        return self.root / "daemon.sock"

    @property
    def lock(self) -> Path:
        """Returns the file whose lock decides which daemon owns the home."""
        return self.root / "daemon.lock"

    @property
    def start_lock(self) -> Path:
        """Returns the file that a client locks while it starts a daemon."""
        return self.root / "start.lock"

    @property
    def log(self) -> Path:
        return self.root / "daemon.log"

    @property
    def owner_token(self) -> Path:
        return self.root / "owner.token"

    @property
    def tokens(self) -> Path:
        return self.root / "tokens.json"

    @property
    def keys(self) -> Path:
        """Returns the file of the providers' keys that `tandem login` saved."""
        return self.root / "keys.json"

    @property
    def models(self) -> Path:
        """Returns the file that caches models' windows, output limits and prices."""
        return self.root / "models.json"

    @property
    def threads(self) -> Path:
        return self.root / "threads"

    def ledger(self, thread_id: str) -> Path:
        return self.threads / f"{thread_id}.jsonl"

    def ledger_sizes(self) -> dict[str, int]:
        """Returns the size of each thread's ledger, by the thread's id."""
        sizes = {}
        with suppress(FileNotFoundError), os.scandir(self.threads) as files:
            for file in files:
                with suppress(FileNotFoundError):  # It may be deleted meanwhile.
                    if file.name.endswith(".jsonl") and file.is_file():
                        sizes[file.name.removesuffix(".jsonl")] = file.stat().st_size
        return sizes

    @property
    def index(self) -> Path:
        return self.root / "index.sqlite"

    @property
    def worktrees(self) -> Path:
        """Returns the folder with a folder of records for each worktree, by its name."""
        return self.root / "worktrees"

    def worktree_names(self) -> list[str]:
        return sorted(path.parent.name for path in self.worktrees.glob("*/worktree.json"))

    @property
    def skills(self) -> Path:
        return self.root / "skills"
