"""Opens and reads files without following links, so that the checked path is the one used."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path

from tandem_server.core.errors import FileError, MissingFile

# O_PATH, where there is one, passes folders that may be entered but not listed.
FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

KINDS = {
    stat.S_IFDIR: "a folder",
    stat.S_IFIFO: "a named pipe",
    stat.S_IFSOCK: "a socket",
    stat.S_IFLNK: "a symbolic link that has just appeared",
}


@contextmanager
def file_errors(name: str) -> Iterator[None]:
    """Turns an OSError into a FileError. `name` is the path as the model gave it."""
    try:
        yield
    except FileNotFoundError:
        raise MissingFile(f"{name} does not exist.") from None
    except OSError as error:
        if error.errno in (errno.ENOTDIR, errno.ELOOP):
            raise FileError(
                f"{name}: a part of this path is not a folder, or has just changed. Check the path."
            ) from None
        raise FileError(f"{name}: {error.strerror}.") from None


@contextmanager
def open_folder(path: Path) -> Iterator[int]:
    """Opens a resolved folder one name at a time, and fails if any of them is a link."""
    folder = os.open("/", FOLDER)
    try:
        for name in path.parts[1:]:
            parent, folder = folder, os.open(name, FOLDER, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def open_in(folder: int, path: Path) -> BufferedReader:
    """Opens the regular file `path`, whose parent is `folder`."""
    # The type is checked before opening, since opening alone sets some devices going, and again
    # afterwards, in case the file was swapped.
    _require_regular(os.lstat(path.name or ".", dir_fd=folder), path)
    descriptor = os.open(path.name, FILE, dir_fd=folder)
    try:
        _require_regular(os.fstat(descriptor), path)
    except FileError:
        os.close(descriptor)
        raise
    return open(descriptor, "rb")


def open_file(path: Path) -> BufferedReader:
    with open_folder(path.parent) as folder:
        return open_in(folder, path)


def _require_regular(status: os.stat_result, path: Path) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = KINDS.get(stat.S_IFMT(status.st_mode), "a device")
        raise FileError(f"{path} is {kind}, not a regular file. Use a command, such as `ls -l`.")


MAX_FILE_BYTES = 16 << 20
# The largest file that undo keeps and puts back.
MAX_STORED_BYTES = 100 << 20


@dataclass(frozen=True)
class FileState:
    """The content and metadata of one file or symbolic link at one moment."""

    # For a symbolic link, this is its target.
    data: bytes
    mode: int
    owner: tuple[int, int]
    # Extended attributes, which hold access control lists too.
    attributes: tuple[tuple[str, bytes], ...] = ()
    # The device and inode, and the number of hard links. They are not compared, because saving the
    # same content again changes them.
    inode: tuple[int, int] = field(default=(0, 0), compare=False)
    links: int = field(default=1, compare=False)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


def state_in(folder: int, path: Path, limit: int = MAX_FILE_BYTES) -> FileState | None:
    """Reads `path`, whose open parent is `folder`. Returns None if nothing is there."""
    try:
        status = os.lstat(path.name or ".", dir_fd=folder)
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(status.st_mode):
        target = os.readlink(os.fsencode(path.name), dir_fd=folder)
        return FileState(target, status.st_mode, (status.st_uid, status.st_gid))
    with open_in(folder, path) as file:
        status = os.fstat(file.fileno())
        if status.st_size > limit:
            raise FileError(
                f"{path} is over {limit >> 20} MiB, the most that the edit tools take. "
                "Use a command."
            )
        # One extra byte is read, so that a growing file differs from its next state.
        data = file.read(status.st_size + 1)
        owner, inode = (status.st_uid, status.st_gid), (status.st_dev, status.st_ino)
        attributes = _attributes(file.fileno())
        return FileState(data, status.st_mode, owner, attributes, inode, status.st_nlink)


def _attributes(file: int) -> tuple[tuple[str, bytes], ...]:
    try:
        # The kernel takes a program's capabilities away when its content changes, and so do we.
        names = sorted(set(os.listxattr(file)) - {"security.capability"})
        return tuple((name, os.getxattr(file, name)) for name in names)
    except (OSError, AttributeError):  # The file system, or Python on macOS, has none.
        return ()


def state_at(path: Path) -> FileState | None:
    """Reads a resolved path. Raises MissingFile if its folder does not exist."""
    with file_errors(str(path)), open_folder(path.parent) as folder:
        return state_in(folder, path)
