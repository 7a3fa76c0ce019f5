"""Puts protected files back after a command that the sandbox could not keep out of them."""

import asyncio
import errno
import marshal
import os
import shutil
import stat
import sys
import tempfile
import threading
import time
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from inotify_simple import INotify, flags
from msgspec import Struct

from tandem_protocol.home import Home
from tandem_server.core.errors import FileError, LimitExceeded
from tandem_server.core.files import stamp_of
from tandem_server.sandbox.git_config import is_harmless_change
from tandem_server.workspace.files import open_file, open_folder, open_in

MAX_BYTES = 64 << 20
MAX_FILES = 5000
_EVENTS = (
    flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.MODIFY | flags.ATTRIB
)
# Opening a folder fails with one of these if a link is on the way.
_LINK_ERRORS = (errno.ENOTDIR, errno.ELOOP)
_LISTABLE = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_WITHOUT_INOTIFY_S = 0.05
_OVERLAP = (
    "Even a command with require_escalated can make such a change only while no sandboxed command "
    "runs in this workspace, so stop those first."
)

# An entry is a file's mode, and its bytes or a link's target.
Entry = tuple[int, bytes]


class _Baseline(Struct):
    entries: dict[Path, Entry]
    # This many running commands could change it.
    commands: int = 0


class Guard:
    """Remembers what protected paths hold while commands run, and undoes changes to them.

    Nothing tells who changed a file while a command ran, and it may have been the person. So what
    is taken away is kept, and a change made while no command was running is left alone.

    The daemon has one guard, or a command would take another thread's change for the baseline.
    Every method blocks.
    """

    def __init__(self, keep_in: Path, journal: Path) -> None:
        self._keep_in = keep_in
        # While commands run, this file holds the baselines, in case the daemon is killed.
        self.journal = journal
        self._baselines: dict[Path, _Baseline] = {}
        self._lock = threading.Lock()

    @property
    def active(self) -> bool:
        return bool(self._baselines)

    @property
    def recovery(self) -> list[str]:
        """The command that puts back what the journal holds, when the daemon is gone."""
        return [sys.executable, "-P", "-m", __name__, str(self._keep_in), str(self.journal)]

    def recover(self) -> str | None:
        """Restores the paths that a killed daemon was guarding, and says what was put back."""
        for top, entries in marshal.loads(self.journal.read_bytes()).items():
            self._baselines[Path(top)] = _Baseline({Path(n): e for n, e in entries.items()}, 1)
        return self.end(list(self._baselines))

    def begin(self, paths: Collection[Path]) -> None:
        """Remembers what the paths hold. Call it before a command starts."""
        with self._lock:
            new = {path: _Baseline(_read(path)) for path in paths if path not in self._baselines}
            if new:
                self._save(self._baselines | new)
            self._baselines |= new
            for path in paths:
                self._baselines[path].commands += 1

    def end(self, paths: Collection[Path]) -> str | None:
        """Restores the paths after the command has ended, and says what was put back."""
        with self._lock:
            try:
                return self._put_back(paths)
            finally:
                for path in paths:
                    self._baselines[path].commands -= 1
                    if not self._baselines[path].commands:
                        del self._baselines[path]
                with suppress(OSError):
                    self._save(self._baselines)

    def restore(self, paths: Collection[Path]) -> str | None:
        """Restores the paths while the command still runs, and says what was put back."""
        with self._lock:
            return self._put_back(self._baselines.keys() & paths)

    def restore_in(self, workspace: Path) -> str | None:
        """Restores a workspace's paths before or after a command that has no sandbox.

        That command's changes cannot be told from those of a sandboxed one that runs meanwhile.
        """
        with self._lock:
            said = self._put_back([p for p in self._baselines if p.is_relative_to(workspace)])
        return said and f"{said} {_OVERLAP}"

    def displace(self, paths: Collection[Path]) -> str:
        """Moves the paths away, and returns the folder in which they are kept."""
        kept = self._new_folder()
        for path in paths:
            _move_away(path, kept)
        return kept

    def _save(self, baselines: dict[Path, _Baseline]) -> None:
        """Writes the journal. It is not synced, since nothing reads it after a power loss."""
        if not baselines:
            self.journal.unlink(missing_ok=True)
            return
        plain = {
            str(top): {str(path): entry for path, entry in each.entries.items()}
            for top, each in baselines.items()
        }
        spare = self.journal.with_suffix(".new")
        spare.write_bytes(marshal.dumps(plain))
        spare.replace(self.journal)

    def _put_back(self, paths: Collection[Path]) -> str | None:
        restored, failed, kept = [], [], ""
        for top in paths:
            if top.parent.parent.name == "worktrees" and not os.path.lexists(top.parent):
                continue  # Git has removed that worktree.
            before = self._baselines[top].entries
            for path in _differing(top, before):
                try:
                    if os.path.lexists(path):
                        kept = kept or self._new_folder()
                        _move_away(path, kept)
                    for each in (each for each in before if each.is_relative_to(path)):
                        _write(each, before[each])
                    restored.append(str(path))
                except OSError as error:
                    linked = error.errno in _LINK_ERRORS
                    cause = "a folder above it has become a link" if linked else error.strerror
                    failed.append(f"{path} changed and could not be put back: {cause}.")
        said = []
        if restored:
            names = ", ".join(restored[:10]) + (" and more" if len(restored) > 10 else "")
            said.append(
                f"{names} changed while a sandboxed command ran. Commands may not change what "
                "runs outside the sandbox, so Tandem has undone that."
            )
        if kept:
            said.append(f"In case it was the person's own change, it is kept in {kept}.")
        return " ".join([*said, *failed[:10]]) or None

    def _new_folder(self) -> str:
        self._keep_in.mkdir(mode=0o700, exist_ok=True)
        return tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self._keep_in)


async def changes(
    paths: Collection[Path], until: "asyncio.Future[int]"
) -> AsyncGenerator[None, None]:
    """Yields at once, and whenever one of the paths may have changed, until a command ends."""
    try:
        inotify = INotify(nonblocking=True)
    except (OSError, AttributeError):  # The user has run out of instances, or this is macOS.
        while not (await asyncio.wait([until], timeout=_WITHOUT_INOTIFY_S))[0]:
            yield
        return
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        inotify.read(timeout=0)
        woken.set()

    until.add_done_callback(lambda _: woken.set())
    loop.add_reader(inotify.fileno(), wake)
    try:
        while not until.done():
            woken.clear()
            for path in paths:
                for each in (path, next(filter(os.path.isdir, path.parents))):
                    with suppress(OSError):
                        inotify.add_watch(each, _EVENTS | flags.ONLYDIR | flags.DONT_FOLLOW)
            yield
            await woken.wait()
    finally:
        loop.remove_reader(inotify.fileno())
        loop.run_in_executor(None, inotify.close)  # The kernel takes milliseconds over this.


def _read(top: Path) -> dict[Path, Entry]:
    """Reads all that is at or below `top`. Folders come before what is in them."""
    entries, pending, room = {}, [top], MAX_BYTES
    while pending:
        if entry := _entry(path := pending.pop(), room):
            entries[path], room = entry, room - len(entry[1])
            pending += _children(path, entry)
        if room < 0 or len(entries) > MAX_FILES:
            raise LimitExceeded(
                f"{top} holds more than {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files, which is too "
                "much to put back after a command. Move some out, or install bubblewrap."
            )
    return entries


def _differing(path: Path, before: dict[Path, Entry]) -> Iterator[Path]:
    was = before.get(path)
    now = _entry(path, len(was[1]) + (1 << 20) if was else 0)
    if was and now and was[0] == now[0] and stat.S_ISDIR(now[0]):
        for child in sorted({*_children(path, now), *(p for p in before if p.parent == path)}):
            yield from _differing(child, before)
    elif was != now:
        is_config = path.name == "config" and was and now and was[0] == now[0]
        if not (was and now and is_config and is_harmless_change(was[1], now[1])):
            yield path


def _entry(path: Path, limit: int) -> Entry | None:
    """Returns a path's entry, or None if it is missing. It reads one byte more than `limit`."""
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return None
    try:
        if stat.S_ISLNK(mode):
            return mode, os.readlink(bytes(path))
        if stat.S_ISREG(mode):
            with open_file(path) as file:
                return mode, file.read(min(limit, os.fstat(file.fileno()).st_size) + 1)
    except (OSError, FileError) as error:
        # A file behind a link may be a hidden one. Its changes are noticed, but it is not copied.
        if isinstance(error, OSError) and error.errno in _LINK_ERRORS:
            return 0, repr(stamp_of(str(path))).encode()
    return mode, b""


def _children(path: Path, entry: Entry) -> list[Path]:
    with suppress(OSError):
        names = os.listdir(path) if stat.S_ISDIR(entry[0]) else ()
        return [path / name for name in names if not name.endswith(".sample")]
    return []


def _move_away(path: Path, kept: str) -> None:
    """Moves a path to the same path below `kept`. It follows no link, on either side."""
    if any(os.path.islink(kept + str(parent)) for parent in path.parents):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    with open_folder(path.parent) as folder:
        (to := Path(kept + str(path))).parent.mkdir(parents=True, exist_ok=True)
        _move(folder, path.name, to)


def _move(folder: int, name: str, to: Path) -> None:
    """Moves an entry of an open folder. Across file systems, `shutil.move` would go by path."""
    with suppress(OSError):  # The command may have locked the folder.
        os.chmod(".", os.fstat(folder).st_mode | stat.S_IRWXU, dir_fd=folder)
    with suppress(OSError):
        return os.rename(name, to, src_dir_fd=folder)
    mode = (status := os.lstat(name, dir_fd=folder)).st_mode
    # Git can run a hook that cannot be read. A file with other names may be one from outside.
    if stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and status.st_nlink == 1):
        with suppress(OSError, ValueError, NotImplementedError):  # It has become a link.
            os.chmod(name, mode | stat.S_IRWXU, dir_fd=folder, follow_symlinks=False)
    if stat.S_ISDIR(mode):
        inner = os.open(name, _LISTABLE, dir_fd=folder)
        try:
            to.mkdir()
            for child in os.listdir(inner):
                _move(inner, child, to / child)
        finally:
            os.close(inner)
        return os.rmdir(name, dir_fd=folder)
    if stat.S_ISLNK(mode):
        to.symlink_to(os.readlink(name, dir_fd=folder))
    else:
        # A pipe or a socket has no content to keep.
        with suppress(FileError), open_in(folder, Path(name)) as file, to.open("xb") as copy:
            shutil.copyfileobj(file, copy)
            os.fchmod(copy.fileno(), mode & 0o777)
    os.unlink(name, dir_fd=folder)


def _write(path: Path, entry: Entry) -> None:
    """Makes a missing path. It follows no link, since a running command may have just made one."""
    mode, data = entry
    with open_folder(path.parent) as folder:
        if stat.S_ISLNK(mode):
            os.symlink(data, os.fsencode(path.name), dir_fd=folder)
        elif stat.S_ISDIR(mode):
            os.mkdir(path.name, dir_fd=folder)
            made = os.open(path.name, _LISTABLE, dir_fd=folder)
            try:
                os.fchmod(made, stat.S_IMODE(mode))
            finally:
                os.close(made)
        elif stat.S_ISREG(mode):
            new = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(path.name, new, 0o600, dir_fd=folder), "wb") as file:
                file.write(data)
                os.fchmod(file.fileno(), stat.S_IMODE(mode))


if __name__ == "__main__":  # This is `Guard.recovery`.
    keep_in, journal = map(Path, sys.argv[1:])
    if said := Guard(keep_in, journal).recover():
        with Home(journal.parent).log.open("a", errors="replace") as log:
            log.write(f"The daemon was killed while a command ran. {said}\n")
