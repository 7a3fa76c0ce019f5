"""Copies files and folders from a checkout into its new worktree, or into a replay's copy.

These are copies and never hard links, so nothing done in the worktree reaches the origin. A command
may be changing the origin meanwhile, so no link in it is ever followed.
"""

import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from tandem_server.core.boundaries import UNREADABLE_NAMES, Boundaries
from tandem_server.core.errors import FileError, TandemError
from tandem_server.workspace.files import FILE, open_file, open_folder

NOT_COPIED = frozenset({".git", *UNREADABLE_NAMES})
# Installers write the project's absolute path into these files: the scripts of a virtualenv or of
# pnpm, and the records of editable installs.
NAMES_THE_PROJECT = re.compile(
    r"/(\.?bin/[^/]+|[^/]+\.(pth|egg-link)|__editable__[^/]*\.py|_[^/]*_editable[^/]*\.py"
    r"|direct_url\.json|\.pnpm-workspace-state[^/]*\.json)$"
)
DEPENDENCIES = re.compile(
    r"(^|/)(node_modules|bower_components|vendor|vendor/bundle|Pods|deps|__pypackages__"
    r"|[^/]+\.egg-info|\.yarn|\.yarn/[^/]+|\.pnp\.[^/]+)/?$"
)
MAX_REWRITTEN_BYTES = 1 << 20
CHUNK_BYTES = 1 << 30
# An empty file takes time and an inode too.
LEAST_FILE_BYTES = 4096


def is_dependency(origin: Path, name: str) -> bool:
    """Tells whether an ignored path holds installed packages. This blocks."""
    return bool(DEPENDENCIES.search(name)) or os.path.exists(origin / name / "pyvenv.cfg")


class NotCopied(TandemError):
    """A file or folder was left out. The message is a phrase that says why."""


class Copier(Struct):
    """Copies from `origin` to the same places in `target`. Every method blocks."""

    origin: Path
    target: Path
    boundaries: Boundaries
    # The bytes that may still be copied.
    room: int
    cancelled: threading.Event

    def copy_file(self, name: str) -> None:
        """Copies one file, in place of any that is there, or raises NotCopied."""
        target = self.target / name
        if self._is_hidden(name) or os.path.realpath(target) != str(target):
            raise NotCopied("hidden or protected")
        try:
            with open_file(self.origin / name) as source:
                self._reserve(os.fstat(source.fileno()).st_size)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                _write(source, str(target))
        except (FileNotFoundError, FileError):
            raise NotCopied("missing from the origin") from None
        except OSError as error:
            raise NotCopied(error.strerror or "unreadable") from error

    def copy_folder(self, name: str) -> None:
        """Copies a folder whole, with paths into the origin made paths into the worktree.

        If it cannot, it raises NotCopied and leaves none of it.
        """
        target = self.target / name
        if self._is_hidden(name) or os.path.realpath(target) != str(target):
            raise NotCopied("hidden or protected")
        existed = target.exists()
        try:
            if existed and os.listdir(target):
                raise NotCopied("the commit has files there")
            size = 0
            for _, _, status in self._walk(name):
                if (size := size + max(status.st_size, LEAST_FILE_BYTES)) > self.room:
                    break
            self._reserve(size)
            target.mkdir(parents=True, exist_ok=True)
            for folder, path, status in self._walk(name):
                with suppress(FileNotFoundError):  # A build has just removed it.
                    self._copy_entry(folder, path, status)
        except OSError as error:
            shutil.rmtree(target, ignore_errors=True)
            if existed:
                target.mkdir(exist_ok=True)
            raise NotCopied(error.strerror or "unreadable") from error

    def _reserve(self, size: int) -> None:
        if size > self.room or self.cancelled.is_set():
            raise NotCopied("over worktrees.copy_bytes")
        self.room -= size

    def _is_hidden(self, name: str) -> bool:
        protected = not NOT_COPIED.isdisjoint(name.casefold().split("/"))
        return protected or self.boundaries.hides(f"{self.origin}/{name}")

    def _walk(self, name: str) -> Iterator[tuple[int, str, os.stat_result]]:
        """Yields each entry's open folder, its path in the checkout and its status."""
        with open_folder(self.origin / name) as top:
            for place, folders, files, folder in os.fwalk(dir_fd=top):
                prefix = f"{name}{place[1:]}/"
                folders[:] = [each for each in folders if not self._is_hidden(prefix + each)]
                for each in (*folders, *(f for f in files if not self._is_hidden(prefix + f))):
                    if self.cancelled.is_set():
                        return
                    with suppress(FileNotFoundError):
                        yield folder, prefix + each, os.lstat(each, dir_fd=folder)

    def _copy_entry(self, folder: int, path: str, status: os.stat_result) -> None:
        name, target = os.path.basename(path), f"{self.target}/{path}"
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(self._link_text(path, os.readlink(name, dir_fd=folder)), target)
        elif stat.S_ISREG(status.st_mode):
            with open(os.open(name, FILE, dir_fd=folder), "rb", buffering=0) as source:
                content = None
                if status.st_size <= MAX_REWRITTEN_BYTES and NAMES_THE_PROJECT.search(path):
                    content = self._rewritten(source.read(MAX_REWRITTEN_BYTES))
                    source.seek(0)
                _write(source, target, content)

    def _link_text(self, path: str, text: str) -> str:
        """Makes a link into the origin lead into the worktree. Any other leads where it did."""
        end = Path(os.path.normpath((self.origin / path).parent / text))
        if not end.is_relative_to(self.origin):
            return text if os.path.isabs(text) else str(end)
        return str(self.target / end.relative_to(self.origin)) if os.path.isabs(text) else text

    def _rewritten(self, text: bytes) -> bytes | None:
        """Returns the text with the worktree's path for the origin's, or None if it has none."""
        old, new = os.fsencode(self.origin), os.fsencode(self.target)
        if b"\0" in text or old not in text:
            return None
        text = re.sub(rb"(?<![\w.-])%b(?![\w.-])" % re.escape(old), lambda _: new, text)
        line, _, rest = text.partition(b"\n")
        if b" " in new and line.startswith(b"#!" + new) and b"python" in line:
            # A `#!` line ends its program at a space. Both sh and Python can read this opening.
            return b"#!/bin/sh\n'''exec' \"%b\" \"$0\" \"$@\"\n' '''\n%b" % (line[2:], rest)
        return text


def _write(source: BinaryIO, path: str, content: bytes | None = None) -> None:
    """Creates a copy of `source`. It keeps the time that build tools go by, unless rewritten."""
    status = os.fstat(source.fileno())
    with open(path, "xb") as target:
        os.fchmod(target.fileno(), status.st_mode & 0o777)
        if content is not None:
            target.write(content)
            return
        try:
            # On Btrfs, XFS and ZFS the two files share their blocks until one of them changes.
            while os.copy_file_range(source.fileno(), target.fileno(), CHUNK_BYTES):
                pass
        except (OSError, AttributeError):  # They are on different file systems, or this is macOS.
            shutil.copyfileobj(source, target)
            target.flush()
        os.utime(target.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
