"""Reads and writes Tandem's own small files, and notices when its installed sources change."""

import errno
import fcntl
import hashlib
import json
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic

import tandem_protocol
import tandem_server
from tandem_protocol.files import write_atomically
from tandem_server.core.errors import ConfigError, StorageError

MAX_CONFIG_BYTES = 1 << 20
# A file's times move in ticks, so one written just now could change again and look the same.
FINE_TICK_NS = 20_000_000
COARSE_TICK_NS = 2_000_000_000

Stamp = tuple[int, int, int] | None


def stamp_of(path: str | Path) -> Stamp:
    """Returns a value that changes whenever the file, or the folder's list of names, does."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def is_settled(ctime_ns: int) -> bool:
    """Tells whether a file changed so long ago that a further change would alter its stamp."""
    tick = FINE_TICK_NS if ctime_ns % 10_000_000 else COARSE_TICK_NS
    return time.time_ns() - ctime_ns > tick


def read_regular(path: str | Path, limit: int) -> bytes:
    """Returns the first `limit` bytes of a regular file, or raises OSError. It follows links."""
    # A pipe is not even opened, since a password manager may be waiting to write to it.
    if not stat.S_ISREG(os.stat(path).st_mode) and not os.path.samefile(path, os.devnull):
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(limit) or b""


def read_settings(path: Path) -> bytes:
    """Reads a settings file. A missing file reads as empty, but a broken link is an error."""
    try:
        return read_regular(path, MAX_CONFIG_BYTES + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return b""
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error


def decode_settings(content: bytes, source: str) -> str:
    """Decodes a settings file as UTF-8, or as the UTF-16 that PowerShell saves."""
    if len(content) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{source} is larger than 1 MiB. Check that it is the right file.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source} is not UTF-8 at line {line}. Save it as UTF-8.") from error


def settings_text(content: bytes, source: str) -> str:
    """Returns a settings file's text with LF line ends, or raises ConfigError."""
    return with_lf(decode_settings(content, source))


def settings_object(value: object, place: str) -> dict[str, Any]:
    """Returns a JSON object with normalized keys and without nulls, or raises ValueError."""
    if not isinstance(value, dict):
        raise ValueError(f"{place} must be an object, in braces.")
    return without_repeats([(normalize_key(k), v) for k, v in value.items() if v is not None])


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object and refuses a repeated key. Pass it as `object_pairs_hook`."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} is given twice, so the first would be lost. Merge them.")
        table[key] = value
    return table


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def normalize_key(word: str) -> str:
    """Returns the same key for `timeoutSec`, `timeout_sec` and `Timeout Sec`."""
    return re.sub(r"[\s_-]", "", word).lower()


def storage_error(path: Path, error: OSError) -> StorageError:
    return StorageError(
        f"Cannot write {path}: {error.strerror}. Free some disk space or check the folder's "
        "permissions, then try again."
    )


def replace_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replaces a private file atomically and durably, or raises StorageError."""
    try:
        write_atomically(path, content)
    except OSError as error:
        raise storage_error(path, error) from error


@contextmanager
def lock_folder(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Keeps two processes from changing one of the folder's files at once.

    Those who hold it `shared` keep out only the others. A killed process loses its lock.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Installation:
    """Tells whether Tandem has been reinstalled since this process started.

    Create it before importing the modules that it is to check.
    """

    def __init__(self) -> None:
        folders = (*tandem_protocol.__path__, *tandem_server.__path__)
        self._stamps = {path: _stamp(path) for folder in folders for path in _sources(folder)}
        # This differs between any two installations, and after any change to one.
        versions = (self._stamps, sys.version, pydantic.VERSION)
        self.digest = hashlib.sha256(repr(versions).encode()).digest()

    def changed(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())


def _sources(package: str) -> Iterator[str]:
    for folder, children, names in os.walk(package):
        children[:] = [name for name in children if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))


def _stamp(path: str) -> tuple[int, int, int] | None:
    """Is `stamp_of` with mtime, since ctime changes when another install hard-links the file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
