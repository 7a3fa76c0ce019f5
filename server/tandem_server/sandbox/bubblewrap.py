"""Enforces a view with bubblewrap, which builds it from mounts in namespaces of its own."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from tandem_server.core.errors import TandemError
from tandem_server.sandbox.backends import BackendName, ExpectedMount, Recipe, SandboxStatus
from tandem_server.sandbox.landlock import NO_UNIX_SOCKETS, UNIX_ABI, own_sockets_only
from tandem_server.sandbox.program import SYSTEM_PATH, runtime
from tandem_server.sandbox.seccomp import build_filter
from tandem_server.sandbox.view import TMP, View, top_in_tmp, within
from tandem_server.workspace.files import open_folder

Mount = Literal[
    "read", "write", "empty", "mask", "locked", "copy", "temp", "dev", "proc", "overlay"
]
# The person's own files show through these.
_REAL = ("read", "write", "overlay")

_ROOT = Path("/")
_OPTIONS = (
    "--unshare-user --unshare-pid --unshare-ipc --unshare-uts --as-pid-1 --die-with-parent "
    "--cap-drop ALL --chdir /"
)
# Another agent's task sees only this much of the system. Much of /etc is private to the machine.
_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /nix/store /run/current-system/sw"
_ETC = (
    "alternatives group hosts ld.so.cache localtime nsswitch.conf os-release passwd "
    "pki/ca-trust pki/tls/certs resolv.conf ssl/certs"
)
_MOST_MOUNTS = 2500  # bwrap takes at most 9000 arguments.


class Bubblewrap(Struct, frozen=True):
    """The preferred backend on Linux."""

    landlock_abi: int
    name: BackendName = "bubblewrap"

    def status(self, problems: tuple[str, ...]) -> SandboxStatus:
        gaps = () if self.landlock_abi >= UNIX_ABI else (NO_UNIX_SOCKETS,)
        return SandboxStatus(self.name, problems, gaps, protects_git=True, masks_secrets=True)

    def advice(self) -> str:
        if not shutil.which("bwrap", path=SYSTEM_PATH):
            return "Install your system's bubblewrap package, then run `tandem daemon stop`."
        return (
            "It needs unprivileged user namespaces. On Ubuntu, AppArmor withholds them: install "
            "apparmor-profiles and enable its bwrap-userns-restrict profile. In a container, "
            "its seccomp profile must allow them. Then run `tandem daemon stop`."
        )

    def recipe(self, view: View) -> Recipe:
        if not (bwrap := shutil.which("bwrap", path=SYSTEM_PATH)):
            raise TandemError("bwrap is not installed")
        mounts = _mounts(view)
        if len(mounts) > _MOST_MOUNTS:
            raise TandemError(
                f"The workspace has more than {_MOST_MOUNTS} paths to mask or protect. "
                "Start the thread in a smaller folder."
            )
        words = [*view.entrance, bwrap, *_OPTIONS.split()]
        words += [] if view.network else ["--unshare-net"]
        link = None
        if view.link and not os.stat(bwrap).st_mode & stat.S_ISUID:
            link = bytes(view.link[0]), bytes(view.link[1])
            words += ["--cap-add", "CAP_SYS_ADMIN"]  # The spawner drops it before any command.
        # A later mount covers an earlier one, so parents go first.
        for path in sorted(mounts):
            words += _arguments(mounts[path], str(path), view)
        for path, mount in mounts.items():
            if mount in ("empty", "proc"):
                words += ["--remount-ro", str(path)]
        # A read-only mount does not stop a connection to a socket file. Landlock or seccomp does.
        unix = self.landlock_abi >= UNIX_ABI
        return Recipe(
            wrapper=(*words, "--"),
            mounts=tuple(_expected(mounts, view)),
            link=link,
            landlock=own_sockets_only() if unix else None,
            seccomp=build_filter(internet=True, unix=unix),
            unguarded=view.unguardable,
            mount_points=tuple(path for path in mounts if within(path.parent, view.overlays)),
        )


def _mounts(view: View) -> dict[Path, Mount]:
    """Returns what to mount at each path."""
    mounts: dict[Path, Mount] = {
        _ROOT: "empty" if view.workspace_only else "read",
        Path("/dev"): "dev",
        Path("/proc"): "proc",
        TMP: "temp",
    }

    def above(path: Path) -> Mount:
        return next(mounts[p] for p in (path, *path.parents) if p in mounts)

    if view.workspace_only:
        system = [*map(Path, _SYSTEM.split()), *(Path("/etc", name) for name in _ETC.split())]
        mounts |= {path: "read" for path in system if path.exists()}
    mounts |= dict.fromkeys(view.overlays, "overlay")
    programs = [path for path in view.programs if within(path, view.overlays)]
    for path in sorted(p for p in (*view.readable, *runtime(), *programs) if p.exists()):
        if above(path) != "read":
            mounts[path] = "read"
    mounts |= dict.fromkeys(view.writable, "write")
    for path in sorted((*view.read_only, *view.runtime)):
        if above(path) == "write":
            mounts[path] = "read"
    for path in sorted(view.hidden):
        if above(path) in _REAL:
            mounts[path] = "empty" if path.is_dir() else "mask"
            if view.locked and mounts[path] == "empty" and above(path.parent) == "write":
                has_mounts = any(within(each, [path]) for each in (*view.shown, *view.own))
                mounts[path] = "empty" if has_mounts else "locked"
    for each in view.substitutes:
        if above(each.path) in _REAL:
            mounts[each.path] = "copy"
    mounts |= dict.fromkeys(view.shown, "read")
    mounts |= dict.fromkeys(view.own, "write")

    for path in list(mounts):
        # Commands can write the private /tmp, so no deeper mount point may be made in it.
        if top := top_in_tmp(path):
            mounts.setdefault(top, "empty" if mounts[TMP] == "temp" else mounts[TMP])
        # A mount point cannot be renamed, but a folder above it could, with all its protection.
        for parent in path.parents:
            if above(parent) == "write":
                mounts[parent] = "write"
    return mounts


def _expected(mounts: dict[Path, Mount], view: View) -> Iterator[ExpectedMount]:
    """Yields the mounts that a command in another sandbox could divert, for the spawner to check.

    Bubblewrap takes paths and follows links, and a folder can become a link after we have looked.
    """
    exposed = (*view.readable, *view.writable, *view.overlays)
    for path, mount in mounts.items():
        if mount in ("dev", "proc", "temp") or path in (_ROOT, *view.shown):
            continue
        if within(path, exposed):
            inode = None
            if mount in ("read", "write"):
                with open_folder(path.parent) as folder:
                    status = os.lstat(path.name, dir_fd=folder)
                inode = status.st_dev, status.st_ino
            yield bytes(path), inode, mount in ("write", "overlay")


def _arguments(mount: Mount, path: str, view: View) -> list[str]:
    if mount == "copy":
        copy = next(each.copy for each in view.substitutes if str(each.path) == path)
        return ["--ro-bind", str(copy), path]
    if mount == "overlay":
        return ["--bind", str(view.overlays[Path(path)]), path]
    return {
        "read": ["--ro-bind", path, path],
        "write": ["--bind", path, path],
        "empty": ["--tmpfs", path],
        "mask": ["--ro-bind", str(view.mask), path],
        "locked": ["--ro-bind", str(view.locked), path],
        "temp": ["--bind", str(view.temp), path],
        "dev": ["--dev", path],
        "proc": ["--proc", path],
    }[mount]
