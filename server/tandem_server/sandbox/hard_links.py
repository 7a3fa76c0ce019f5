"""Gives a workspace its own copies of the installed files that it shares with a package cache.

uv, pnpm and Bun install by hard link. No sandbox can tell a write to one name of such a file from a
write to the others, which are in the cache, in other projects and perhaps in Tandem's own
installation. So the workspace's name is given a copy before any command can write it. Where that
would take gigabytes, and the backend has mounts, the large files are made read-only instead.
"""

import errno
import fcntl
import os
import shutil
import stat
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from tandem_server.core.errors import TandemError
from tandem_server.core.files import Stamp, stamp_of
from tandem_server.sandbox.protected import installed_code
from tandem_server.workspace.files import FILE, open_folder

# Files past the first size are binaries that nobody edits. A folder's are copied too, unless
# together they are past the second.
LARGE_FILE_BYTES = 16 << 20
MAX_COPIED_BYTES = 512 << 20
# Copying fewer files than this is over before anyone wonders.
ANNOUNCED_FILES = 200
_USUAL = (".venv", "venv", "node_modules")
_MOST_NAMES = 300
_FICLONE = 0x40049409

# This has, for each folder that an installer changes, its stamp when it was last searched.
_searched: dict[str, Stamp] = {}
# This has, for each searched folder, the large files that are still shared.
_shared: dict[str, list[Path]] = {}
_lock = threading.Lock()


class InstalledFiles:
    """The virtualenvs and `node_modules` at the top of some writable folders, or one level down."""

    def __init__(self, roots: Collection[str], hides: Callable[[str], bool], mounts: bool) -> None:
        """Looks for the folders, which blocks. `mounts` says that a file can be made read-only."""
        folders = [Path(root, name) for root in roots for name in _USUAL]
        for root in roots:
            with suppress(OSError), os.scandir(root) as entries:
                for entry in islice(entries, _MOST_NAMES):
                    if not entry.is_dir(follow_symlinks=False):
                        continue
                    if os.path.exists(f"{entry.path}/pyvenv.cfg"):
                        folders.append(Path(entry))
                    inner = (f"{entry.path}/{name}" for name in _USUAL)
                    folders += map(Path, filter(os.path.isdir, inner))
        # A virtualenv whose removal stopped at a read-only file no longer looks like one.
        left = [Path(folder) for folder, files in list(_shared.items()) if files]
        folders += (folder for folder in left if str(folder.parent) in roots)
        self._hides, self._mounts = hides, mounts
        self._folders = [str(each) for each in dict.fromkeys(folders)]
        # This maps each folder whose entries an installer changes to the folder to search.
        self._watched = {folder: folder for folder in self._folders}
        # The sandbox that this is made for must keep these read-only.
        self.read_only = self._still_shared() if mounts else []

    @property
    def outdated(self) -> bool:
        """True if something may have been installed since `unshare` last ran."""
        return any(stamp_of(name) != _searched.get(name) for name in self._watched)

    @property
    def covered(self) -> bool:
        """True if `read_only` names just the files that are still shared."""
        return self.read_only == self._still_shared()

    def _still_shared(self) -> list[Path]:
        return [path for folder in self._folders for path in _shared.get(folder, ())]

    def unshare(self, announce: Callable[[str], object]) -> None:
        """Replaces each file that has another name with a copy. Blocks.

        `announce` gets a message for the person, early in the copying of a large folder.
        """
        with _lock:
            for folder in self._folders:
                inner = [*Path(folder).glob("lib/*/site-packages"), Path(folder, ".pnpm")]
                self._watched |= dict.fromkeys(map(str, inner), folder)
                stamps = {n: stamp_of(n) for n, each in self._watched.items() if each == folder}
                changed = any(stamp != _searched.get(name) for name, stamp in stamps.items())
                if changed or (_shared.get(folder) and not self._mounts):
                    _shared[folder] = self._unshare_below(Path(folder), announce)
                    _searched.update(stamps)

    def _unshare_below(self, top: Path, announce: Callable[[str], object]) -> list[Path]:
        """Returns the large files that it has left shared."""
        if top.resolve() != top or not top.is_dir() or top in installed_code():
            return []
        large: dict[Path, int] = {}
        announced = False

        def copy(folder: int, path: Path, was: os.stat_result, slow: bool) -> None:
            nonlocal announced
            if slow and not announced:
                announced = True
                announce(
                    f"{top} is hard-linked to your package cache. Tandem is copying its "
                    "files before the command runs, so that no command can change the "
                    "cache. This happens once after an install, and can take some seconds."
                )
            _replace(folder, path.name, was, clone_only=False)

        for count, (folder, path, was) in enumerate(self._linked(top), 1):
            with _copy_errors(top):
                if was.st_size <= LARGE_FILE_BYTES:
                    copy(folder, path, was, slow=count >= ANNOUNCED_FILES)
                    continue
                large[path] = was.st_size
                # Even a failed clone changes the folder, which would bring on another search.
                if path not in _shared.get(str(top), ()):
                    _replace(folder, path.name, was, clone_only=True)
                    del large[path]
        if not self._mounts or sum(large.values()) <= MAX_COPIED_BYTES:
            for path in list(large):
                with _copy_errors(top), open_folder(path.parent) as folder:
                    was = os.lstat(path.name, dir_fd=folder)
                    copy(folder, path, was, slow=sum(large.values()) > MAX_COPIED_BYTES)
                    del large[path]
        return list(large) if self._mounts else []

    def _linked(self, top: Path) -> Iterator[tuple[int, Path, os.stat_result]]:
        """Yields the files that have another name, each with its open folder and its status.

        Commands control these folders, so no link is followed.
        """
        with suppress(PermissionError, FileNotFoundError), open_folder(top) as opened:
            for place, _, names, folder in os.fwalk(dir_fd=opened):
                for name in names:
                    with suppress(OSError):
                        was = os.lstat(name, dir_fd=folder)
                        if was.st_nlink < 2 or not stat.S_ISREG(was.st_mode):
                            continue
                        # A new file would lose the mount that hides it.
                        if not self._hides(path := f"{top}{place[1:]}/{name}"):
                            yield folder, Path(path), was


@contextmanager
def _copy_errors(top: Path) -> Iterator[None]:
    """Skips a file that cannot be copied, unless the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise TandemError(
                f"{top} shares files with your package cache, and there is no "
                "room to copy them before a command runs. Free some disk space."
            ) from error


def _replace(folder: int, name: str, was: os.stat_result, clone_only: bool) -> None:
    """Replaces a file with a copy. A clone takes no time or space, but few file systems have it."""
    spare = f".tandem-copy-{os.urandom(6).hex()}"
    with open(os.open(name, FILE, dir_fd=folder), "rb") as source:
        fd = os.open(spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            with open(fd, "wb") as copy:
                if clone_only:
                    fcntl.ioctl(fd, _FICLONE, source.fileno())
                else:
                    shutil.copyfileobj(source, copy)
                copy.flush()
                with suppress(PermissionError):
                    os.fchown(fd, was.st_uid, was.st_gid)
                os.fchmod(fd, was.st_mode & 0o777)
                # Python's bytecode and build tools go by this time.
                os.utime(fd, ns=(was.st_atime_ns, was.st_mtime_ns))
            now = os.lstat(name, dir_fd=folder)
            if (now.st_ino, now.st_mtime_ns) == (was.st_ino, was.st_mtime_ns):
                os.rename(spare, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(spare, dir_fd=folder)
