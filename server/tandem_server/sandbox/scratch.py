"""Makes the temp folders that sandboxes get, which end with the daemon."""

import fcntl
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec import Struct

from tandem_server.core.authority import Authority
from tandem_server.sandbox.program import SYSTEM_PATH

_PREFIX = "tandem-tmp-"
# Go, for one, leaves folders that are not writable.
_REMOVE = 'rm -rf -- "$@" || { chmod -R -- u+rwx "$@"; rm -rf -- "$@"; }'
_MASK_NOTE = "# Tandem masks this file, which may hold secrets, from other agents' tasks.\n"


class Folders(Struct, frozen=True):
    """The folders and files that Tandem gives to one sandbox."""

    temp: Path
    # This stands in for the package caches that have no overlay.
    cache: Path
    mask: Path
    # The copies of settings files, which lack their tokens, go here.
    copies: Path
    # Other sandboxes' folders lie in these.
    private: tuple[Path, ...]
    # If this is set, it stands in for a hidden folder among the files that git may stage.
    locked: Path | None = None

    @property
    def own(self) -> tuple[Path, ...]:
        return (self.temp,) if self.cache.is_relative_to(self.temp) else (self.temp, self.cache)


class Scratch:
    """One daemon's temp folder. Every method but `new_temp` blocks."""

    def __init__(self, journal: Path, recovery: list[str]) -> None:
        """The command `recovery` runs once all sandboxes have ended, if `journal` exists then."""
        # The user's own temp folder on macOS has so long a path that no socket's would fit in it.
        parent = Path("/tmp" if sys.platform == "darwin" else tempfile.gettempdir()).resolve()
        _sweep(parent)
        # The folder is locked before it gets a name that another daemon would sweep.
        fresh = tempfile.mkdtemp(prefix="tandem-new-", dir=parent)
        self._lock = os.open(fresh, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.root = Path(fresh).rename(parent / (_PREFIX + fresh[-8:]))
        # The janitor acts when the daemon and every spawner have let go of this, however they end.
        waiting, self.lifeline = os.pipe()
        recover = f"test -e {shlex.quote(str(journal))} && {shlex.join(recovery)}"
        self._janitor = _shell(f"read -r line; {recover}; {_REMOVE}", [self.root], stdin=waiting)
        os.close(waiting)
        # Names are short, since the path of a Unix socket must be.
        self._temps = self.root / "t"
        self._temps.mkdir()
        (self._temps / "empty").touch()
        (self._temps / "locked").touch(mode=0)
        (self._temps / "shut").mkdir(mode=0)
        (self._temps / "masked").write_text(_MASK_NOTE)
        self._numbers = count(1)

    def new_temp(self) -> Path:
        return self._temps / str(next(self._numbers))

    def prepare(self, temp: Path, authority: Authority, cache: Path | None) -> Folders:
        """Makes a sandbox's folders. Without `cache`, its caches go in its temp folder."""
        temp.mkdir(mode=0o700, exist_ok=True)
        # Git would stage an empty file in a hidden one's place, but stops at an unreadable one.
        mask = "masked" if authority.workspace_only else "locked" if authority.git else "empty"
        # Likewise it takes the files of an empty folder for deleted, but skips an unreadable one.
        locked = self._temps / "shut" if authority.git else None
        return Folders(
            temp, cache or temp / ".cache", self._temps / mask, self._temps, (self._temps,), locked
        )

    def close(self) -> None:
        os.close(self.lifeline)
        self._janitor.wait()
        os.close(self._lock)


def remove(folders: list[Path]) -> None:
    """Removes the folders and all that is in them. Blocks."""
    _shell(_REMOVE, folders, stdin=subprocess.DEVNULL).wait()


def _shell(script: str, paths: list[Path], stdin: int) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "tandem-janitor", *paths],
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": SYSTEM_PATH},
        start_new_session=True,
    )


def _sweep(parent: Path) -> None:
    """Removes the folders of daemons whose janitor was killed with them."""
    for folder in parent.glob(_PREFIX + "?" * 8):
        with suppress(OSError):
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(fd).st_uid == os.getuid():
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove([folder])
            finally:
                os.close(fd)
