"""Enforces a view with Landlock, as an allow-list of paths that the spawner applies to itself."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from tandem_server.core.errors import TandemError
from tandem_server.sandbox.backends import BackendName, Recipe, Ruleset, SandboxStatus
from tandem_server.sandbox.seccomp import build_filter
from tandem_server.sandbox.view import TMP, View, within

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_REFER, _TRUNCATE, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 16
_READ = _EXECUTE | _READ_FILE | _READ_DIR
# RESOLVE_UNIX is never granted, so only the sockets that were made in this sandbox answer.
_WRITE = (1 << 15) - 1
_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11

REFER_ABI, TRUNCATE_ABI, SCOPES_ABI, UNIX_ABI = 2, 3, 6, 9
NO_UNIX_SOCKETS = (
    f"Commands cannot use Unix sockets, even their own: that takes Landlock ABI {UNIX_ABI}."
)

_DEV = Path("/dev")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")


def own_sockets_only() -> Ruleset:
    """Returns a ruleset that closes other programs' sockets, and leaves files alone.

    It grants REFER, without which any ruleset stops moves between folders.
    """
    return _RESOLVE_UNIX | _REFER, _ABSTRACT_SOCKETS_AND_SIGNALS, [(b"/", _REFER)]


class Landlock(Struct, frozen=True):
    """The backend on Linux where bubblewrap does not work."""

    abi: int
    # It uses a network namespace, which not every system allows. Port rules are no substitute:
    # they cannot tell a command's own listener from another, or from another host's.
    private_network: bool
    name: BackendName = "landlock"

    def status(self, problems: tuple[str, ...]) -> SandboxStatus:
        gaps = [
            "Commands can write .git and .tandem in a writable folder, and its skills; git's "
            "config and hooks, .tandem and agents' rules are put back when the command ends.",
            "Tokens in the settings of git, Maven, Gradle, Yarn and some other tools can be read, "
            "though they are masked in output.",
            "Secret files cannot be masked, so other agents' tasks get no commands.",
            "Commands can change the mode and times of your files anywhere, open your other "
            "terminals, and see your processes' command lines; /dev/shm is the host's.",
            "There is no private /tmp: only $TMPDIR is writable.",
            "A folder above a hidden path, such as your home, cannot be listed; if it is a "
            "writable one, it can be listed, but no entry can be added to it or removed.",
        ]
        if not self.private_network:
            gaps.append("Without network access there is no loopback either: local servers fail.")
        by_abi = {
            UNIX_ABI: NO_UNIX_SOCKETS,
            SCOPES_ABI: "Commands can signal your other processes, the daemon included.",
            TRUNCATE_ABI: "Commands can truncate your files anywhere.",
            REFER_ABI: "Commands cannot rename or link a file into another folder.",
        }
        gaps += [gap for abi, gap in by_abi.items() if self.abi < abi]
        return SandboxStatus(
            self.name, problems, tuple(gaps), protects_git=False, masks_secrets=False
        )

    def advice(self) -> str:
        return "It needs Linux 5.13 or later, with landlock in the lsm= boot parameter."

    def recipe(self, view: View) -> Recipe:
        if not self.abi:
            raise TandemError("this kernel does not offer it")
        if view.workspace_only:
            raise TandemError(
                "Landlock cannot mask secret files, so another agent's task cannot run commands. "
                "Install bubblewrap."
            )
        listed: list[Path] = []
        # The rules also go around what does not exist yet, so that it is hidden from the start.
        unread = (*view.hidden, *view.hidden_if_made, *view.closed, _DEV)
        rules = [(path, _READ) for path in _around(Path("/"), unread, listed)]
        for root in (*view.writable, _DEV / "shm"):
            rules.append((root, _READ_DIR))
            unwritten = (*view.hidden, *view.closed, *view.runtime)
            rules += [(path, _WRITE) for path in _around(root, unwritten, listed)]
        rules += [(_DEV / name, _READ | _WRITE_FILE | _TRUNCATE) for name in _DEVICES]
        rules += [(path, _WRITE) for path in view.own]
        rules += [(path.resolve(), _READ) for path in view.shown]
        rules += [(Path(copy), _READ) for copy in view.redirects.values()]

        by_abi = {
            1: _REFER - 1,
            REFER_ABI: _REFER,
            TRUNCATE_ABI: _TRUNCATE,
            UNIX_ABI: _RESOLVE_UNIX,
        }
        handled = sum(rights for abi, rights in by_abi.items() if self.abi >= abi)
        scoped = _ABSTRACT_SOCKETS_AND_SIGNALS if self.abi >= SCOPES_ABI else 0
        return Recipe(
            private_network=self.private_network and not view.network,
            landlock=(handled, scoped, [(os.fsencode(path), rights) for path, rights in rules]),
            seccomp=build_filter(
                internet=view.network or self.private_network, unix=self.abi >= UNIX_ABI
            ),
            # The temp folders change all the time.
            listed=tuple(set(listed) - {TMP, *view.temp.parents}),
            env=view.redirects,
            unguarded=view.protected,
        )


def _around(path: Path, holes: Collection[Path], listed: list[Path]) -> Iterator[Path]:
    """Yields the paths that cover `path` except for `holes`.

    A right on a folder holds for all below it, so the folders above a hole are granted entry by
    entry, and added to `listed`.
    """
    if within(path, holes):
        return
    prefix = os.path.join(path, "")
    if not (below := [hole for hole in holes if str(hole).startswith(prefix)]):
        yield path
        return
    if not os.path.lexists(path):
        return
    listed.append(path)
    on_the_way = {hole.parts[len(path.parts)] for hole in below}
    names = set(on_the_way)
    with suppress(OSError):  # The folder is missing, or may be passed through but not listed.
        names.update(os.listdir(path))
    for name in names:
        if name in on_the_way:
            yield from _around(path / name, below, listed)
        else:
            yield path / name
