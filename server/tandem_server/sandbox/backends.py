"""Defines what a sandbox backend provides."""

import sys
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct, field

from tandem_server.sandbox.view import View

BackendName = Literal["bubblewrap", "landlock", "seatbelt"]
# A Landlock ruleset has the handled rights, the scopes, and the rights beneath each path.
Ruleset = tuple[int, int, list[tuple[bytes, int]]]
# A mount has a path, the device and inode that it must show if known, and whether it is writable.
ExpectedMount = tuple[bytes, tuple[int, int] | None, bool]


class SandboxStatus(Struct, frozen=True):
    """Which backend is in force, and what it can and cannot enforce."""

    # It is None if no backend works here.
    backend: BackendName | None
    # These say why a preferred backend is not in force, and give the next step.
    problems: tuple[str, ...]
    # Each of these sentences names something that the backend in force cannot enforce.
    gaps: tuple[str, ...]
    # Where .git and .tandem exist, they are read-only for commands.
    protects_git: bool
    # It can enforce Authority.workspace_only.
    masks_secrets: bool


class Recipe(Struct, frozen=True):
    """How to start a spawner. The defaults leave it unsandboxed."""

    # The spawner runs under this program.
    wrapper: tuple[str, ...] = ()
    # The spawner starts no command unless the wrapper has made these.
    mounts: tuple[ExpectedMount, ...] = ()
    # The spawner applies these five to itself.
    adopts: bool = sys.platform == "linux"  # It becomes the parent of its commands' orphans.
    link: tuple[bytes, bytes] | None = None  # It mounts the first, a symlink, on the second.
    private_network: bool = False
    landlock: Ruleset | None = None
    seccomp: bytes | None = None
    # The entries of these folders were granted one by one, so a new entry needs a new sandbox.
    listed: tuple[Path, ...] = ()
    # Every command gets these variables.
    env: dict[str, str] = field(default_factory=dict)
    # The backend cannot keep a command out of these protected paths, so they are put back instead.
    unguarded: tuple[Path, ...] = ()
    # Something is mounted at each of these paths, which lie in an overlay.
    mount_points: tuple[Path, ...] = ()


class Backend(Protocol):
    """One mechanism of the operating system that can enforce a `View`."""

    @property
    def name(self) -> BackendName: ...

    def status(self, problems: tuple[str, ...]) -> SandboxStatus:
        """Returns the status that holds when this backend is in force."""

    def recipe(self, view: View) -> Recipe:
        """Says how to enforce the view, or raises TandemError if it cannot. It may block."""

    def advice(self) -> str:
        """Returns the next step for a person after a failed self-test."""
