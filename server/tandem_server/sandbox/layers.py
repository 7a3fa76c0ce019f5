"""Keeps the private layers that take commands' writes to package caches, within a size limit.

A layer is a folder for one workspace and authority. It holds the upper folder of each overlay, and
`files`, which stands in for the caches that have none. Everything here blocks.
"""

import fcntl
import hashlib
import marshal
import os
import shutil
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec import Struct

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import layers_folder
from tandem_server.core.errors import TandemError
from tandem_server.core.files import lock_folder
from tandem_server.sandbox import mounter, program
from tandem_server.sandbox.scratch import remove
from tandem_server.workspace.files import FileState

_UNUSED_S = 30 * 24 * 3600
_SYSTEM = (Path("/dev"), Path("/proc"), Path("/sys"))
# This file holds the size of a layer that is not in use.
_SIZE = "size"


class Layer:
    """A layer that is in use, and the mounter of its overlays."""

    def __init__(self, folder: Path, lock: int) -> None:
        self.folder, self.files = folder, folder / "files"
        self.users = 0
        # This says why the last overlay could not be mounted.
        self.failure = ""
        self._lock = lock
        self._mutex = threading.Lock()
        self._mounter: subprocess.Popen[bytes] | None = None
        self._run = folder
        # This maps a real cache to the inode that was mounted, or to None if that failed.
        self._mounted: dict[Path, int | None] = {}
        self.files.mkdir(exist_ok=True)
        (folder / _SIZE).unlink(missing_ok=True)
        if runs := list(folder.glob("run-*")):  # A daemon that was killed has left these.
            remove(runs)
        os.utime(folder)

    @property
    def usable(self) -> bool:
        """Returns False once the folder has been deleted, or its mounter killed."""
        alive = self._mounter is None or self._mounter.poll() is None
        return alive and os.fstat(self._lock).st_nlink > 0

    @property
    def entrance(self) -> tuple[str, ...]:
        """Returns the words that start a program in the namespace where the overlays are."""
        assert self._mounter
        target = ("-t", str(self._mounter.pid), "-U", "-m")
        return (_nsenter() or "nsenter", *target, "--preserve-credentials", "--")

    def warm_up(self) -> None:
        """Starts the mounter, so that it is ready by the time the caller knows what to mount."""
        with self._mutex:
            self._start()

    def mount(self, caches: Iterable[Path]) -> dict[Path, Path]:
        """Returns the overlay of each cache that can have one."""
        overlays = {}
        with self._mutex:
            for cache in caches:
                inode = cache.stat().st_ino
                if self._mounted.get(cache, 0) not in (inode, None):
                    if failure := self._request(mounter.MOUNT, str(cache), _digest(cache)):
                        self.failure = failure
                    self._mounted[cache] = None if failure else inode
                if self._mounted[cache]:
                    overlays[cache] = self._run / _digest(cache)
        return overlays

    def plant(self, lower: Path, files: Mapping[Path, FileState | None]) -> None:
        """Makes the coming overlay of `lower` show these files. None hides the real one."""
        for path, file in files.items():
            place = self.folder / _digest(lower) / path.relative_to(lower)
            place.parent.mkdir(parents=True, exist_ok=True)
            if file is None:
                os.mknod(place, stat.S_IFCHR)  # An overlay takes device 0 for a deleted file.
            else:
                place.write_bytes(file.data)
                place.chmod(file.mode & 0o777)

    def discard(self) -> None:
        self.close()
        remove([self.folder])

    def uncover(self, cache: Path, mount_point: Path) -> None:
        """Sees that nothing in the layer diverts a mount that is about to be made in a cache."""
        with self._mutex:
            parts = mount_point.relative_to(cache).parts
            if failure := self._request(mounter.UNCOVER, _digest(cache), parts):
                raise TandemError(f"Cannot protect {mount_point}: {failure}. Delete {self.folder}.")

    def refresh(self) -> None:
        with self._mutex:
            if any(self._mounted.values()):
                self._request(mounter.REFRESH)

    def close(self) -> None:
        with self._mutex:
            if self._mounter:
                self._mounter.kill()
                self._mounter.communicate()
                self._mounter = None
                remove([self._run])
            os.close(self._lock)

    def _start(self) -> None:
        if self._mounter or not _nsenter():
            return
        self._run = Path(tempfile.mkdtemp(prefix="run-", dir=self.folder))
        self._mounter = subprocess.Popen(
            program.mounter_command_line(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._lock],
            cwd="/",
            env={},
            start_new_session=True,
        )
        self._send(program.mounter_input(str(self.folder), str(self._run)))

    def _send(self, data: bytes) -> None:
        assert self._mounter and self._mounter.stdin
        with suppress(BrokenPipeError):  # The missing answer shows that it has ended.
            os.write(self._mounter.stdin.fileno(), data)

    def _request(self, *request: object) -> str:
        self._start()
        if self._mounter is None:
            return "nsenter, of util-linux, is not installed"
        self._send(marshal.dumps(request))  # type: ignore[arg-type]  # plain values
        assert self._mounter.stdout
        answer = self._mounter.stdout.readline().decode()
        return answer.strip() if answer else "the process that mounts them has ended"


class DiskUsage(Struct, frozen=True):
    """How much the layers take, and where."""

    folder: Path
    layers: int
    bytes: int


class Layers:
    """The layers of all workspaces. Other daemons may use the same folder."""

    def __init__(self) -> None:
        self.root = layers_folder()
        self._open: dict[str, Layer] = {}
        self._mutex = threading.Lock()

    def acquire(self, authority: Authority, owner: str | None) -> Layer:
        """Returns the layer for these commands. The caller releases it."""
        # Those who write the same folders can pass files through them anyway, so an escalated
        # command may download for the next one. Nobody else shares a layer.
        powers = authority.writable or (authority.network, authority.git)
        key = _digest((authority.workspace, powers, owner))
        with self._mutex:
            if key not in self._open or not self._open[key].usable:
                try:
                    self._open[key] = self._first_free(key)
                except OSError as error:
                    raise TandemError(
                        f"Cannot make a package cache in {self.root}: {error.strerror}. "
                        "Start the daemon with XDG_CACHE_HOME set to a writable folder."
                    ) from error
            self._open[key].users += 1
            return self._open[key]

    def release(self, layer: Layer) -> bool:
        """Returns True if nothing uses the layer any more."""
        with self._mutex:
            layer.users -= 1
            if layer.users:
                return False
            self._open = {key: each for key, each in self._open.items() if each is not layer}
            layer.close()
            return True

    def prune(self, limit: int) -> None:
        """Deletes unused layers, the oldest first, until the rest fit. Also deletes old ones."""
        sizes = self._sizes()
        total = sum(sizes.values())
        for folder, size in sizes.items():
            with suppress(OSError):
                if total > limit or time.time() - folder.stat().st_mtime > _UNUSED_S:
                    lock = _lock(folder)
                    try:
                        # It goes in one step, so that nothing ever finds half a package.
                        doomed = folder.rename(self.root / f"deleted-{os.urandom(8).hex()}")
                        remove([doomed])
                    finally:
                        os.close(lock)
                    total -= size

    def usage(self) -> DiskUsage:
        sizes = self._sizes()
        return DiskUsage(self.root, len(sizes), sum(sizes.values()))

    def overlay_failure(self) -> str:
        """Tries an overlay, and returns why it failed, or an empty string."""
        layer = self.temporary()
        try:
            layer.mount([layer.files])
            return layer.failure
        finally:
            layer.discard()

    def temporary(self) -> Layer:
        """Returns an empty layer that nobody shares. The caller discards it."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A layer that is made and not yet locked must not be taken for a leftover.
        with lock_folder(self.root, shared=True):
            folder = Path(tempfile.mkdtemp(prefix="temporary-", dir=self.root))
            return Layer(folder, _lock(folder))

    def remove_leftovers(self) -> None:
        """Deletes the temporary layers of daemons that were killed."""
        with suppress(OSError):
            with lock_folder(self.root):
                folders = list(self.root.glob("temporary-*"))
            for folder in folders:
                with suppress(OSError):  # It is in use, or has just gone.
                    Layer(folder, _lock(folder)).discard()

    def _first_free(self, key: str) -> Layer:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in count(1):
            folder = self.root / f"{key}-{number}"
            folder.mkdir(exist_ok=True)
            with suppress(BlockingIOError):  # Another daemon has it.
                return Layer(folder, _lock(folder))
        raise AssertionError

    def _sizes(self) -> Mapping[Path, int]:
        """Returns the size of each layer, from the one that was used longest ago."""
        found = []
        for folder in self.root.glob("*"):
            with suppress(OSError, ValueError):
                found.append((folder.stat().st_mtime, folder, self._size(folder)))
        return {folder: size for _, folder, size in sorted(found)}

    def _size(self, folder: Path) -> int:
        note, before = folder / _SIZE, folder.stat()
        with suppress(OSError, ValueError):
            return int(note.read_text())
        du = subprocess.run(
            ["du", "-sk", "--", folder], capture_output=True, env={"PATH": program.SYSTEM_PATH}
        )
        size = int(du.stdout.partition(b"\t")[0]) << 10
        with self._mutex, suppress(OSError):
            lock = _lock(folder)
            try:
                if folder.stat().st_mtime_ns == before.st_mtime_ns:  # Nothing has used it since.
                    note.write_text(str(size))
                    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
            finally:
                os.close(lock)
        return size


def overlay_roots(
    caches: Iterable[Path], homes: Iterable[str], exists: Callable[[Path], bool]
) -> list[Path]:
    """Returns the folders whose overlays would cover all of these caches that exist."""
    roots: list[Path] = []
    wider = (Path("/tmp"), *map(Path, homes))
    for cache in sorted(set(caches)):
        if any(map(cache.is_relative_to, [*roots, *_SYSTEM])):
            continue
        too_wide = any(each.is_relative_to(cache) for each in wider)
        if not too_wide and exists(cache) and cache.is_dir():
            roots.append(cache)
    return roots


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _nsenter() -> str | None:
    return shutil.which("nsenter", path=program.SYSTEM_PATH)


def _lock(folder: Path) -> int:
    fd = os.open(folder, mounter.FOLDER)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd
