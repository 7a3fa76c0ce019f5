"""Writes a set of files, all or none, even if the daemon is killed on the way.

A batch is first listed in an intent file in the home. Each file is then staged beside its place,
and all are renamed. The intent file's suffix tells the next daemon how far the batch got.
"""

import errno
import hashlib
import json
import logging
import os
import re
import stat
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from tandem_protocol.home import Home
from tandem_server.core.errors import EditError, FileError
from tandem_server.workspace.files import (
    MAX_STORED_BYTES,
    FileState,
    file_errors,
    open_folder,
    state_in,
)

log = logging.getLogger(__name__)

CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)
SPARE_PREFIX = ".tandem-"
# This matches the name of a temporary file of an edit that is being written.
SPARE_NAME = re.compile(re.escape(SPARE_PREFIX) + r"[0-9a-f]{16}\.tmp")
NOTHING_CHANGED = "No file was changed."
STAGING, INSTALLING, DONE = ".staging", ".installing", ".done"

# Held from the last check to the last rename, so that of two edits to one file, one fails.
_renaming = threading.Lock()


class Write(Struct, frozen=True):
    """One file to create, replace or delete."""

    path: Path
    # What must still be there, or None for nothing.
    expected: FileState | None
    # The new content, or None to delete the file.
    data: bytes | None
    # The new file takes its type, mode, owner and attributes from this state. Writes of the same
    # data whose states are of one hard-linked file become links of one file again.
    like: FileState | None


class IntentStep(NamedTuple):
    """What an intent file keeps of one write: enough to take it back."""

    path: str
    existed: bool
    # The hash of the new content, or None for a deletion.
    digest: str | None
    # The names, beside the file, of its new content and of its old.
    staged: str
    backup: str


def intents_folder(home: Home) -> Path:
    return home.root / "writes"


def changed_meanwhile(name: str | Path) -> EditError:
    return EditError(
        f"{name} changed after this edit was prepared, so nothing was written. "
        "Read it again, and redo the edit."
    )


def workspace_gone(root: str | Path) -> FileError:
    return FileError(
        f"The workspace {root} is gone: it was moved or deleted. Tell the person, who can put it "
        "back or choose another folder."
    )


def write_all(
    writes: Sequence[Write], intents: Path | None = None, root: Path | None = None
) -> None:
    """Performs all the writes or none. It makes missing folders, but never `root`.

    Recovery after a kill needs `intents`, the folder for intent files.
    """
    batch = _Batch(list(map(_step, writes)), _missing_folders(writes, root))
    try:
        batch.run(writes, intents)
    except BaseException as error:
        if failures := batch.close():
            raise FileError(
                f"{error} Undoing the edit failed too, so check these: {'; '.join(failures)}."
            ) from error
        if isinstance(error, FileError):
            raise FileError(f"{error} {NOTHING_CHANGED}") from error
        raise
    batch.close()


def recover_writes(intents: Path) -> None:
    """Takes back each batch that a killed daemon left unfinished, and removes its spare files."""
    for intent in intents.glob("*"):
        try:
            steps, folders = json.loads(intent.read_bytes())
            batch = _Batch([IntentStep(*step) for step in steps], folders, intent.suffix, intent)
        # The intent file was cut short, so no file had been touched yet.
        except (OSError, ValueError, TypeError):
            batch = _Batch([], [], STAGING, intent)
        for failure in batch.close():
            log.error("An unfinished edit could not be taken back: %s", failure)


class _Batch(Struct):
    """One set of writes, and how far it has got."""

    steps: list[IntentStep]
    # The folders that the batch makes, parents first.
    folders: list[str]
    phase: str = STAGING
    intent: Path | None = None

    def run(self, writes: Sequence[Write], intents: Path | None) -> None:
        if intents:
            self._announce(intents)
        for path in map(Path, self.folders):
            with file_errors(str(path)), open_folder(path.parent) as up, suppress(FileExistsError):
                os.mkdir(path.name, dir_fd=up)
        pairs = list(zip(writes, self.steps, strict=True))
        linked: dict[object, Path] = {}
        for write, step in pairs:
            with file_errors(step.path), open_folder(write.path.parent) as folder:
                _stage(write, step, folder, linked)
        with _renaming:
            for write, step in pairs:
                with file_errors(step.path), open_folder(write.path.parent) as folder:
                    if state_in(folder, write.path, MAX_STORED_BYTES) != write.expected:
                        raise changed_meanwhile(write.path)
            self._enter(INSTALLING)
            # Deletions come last: a crash in the middle of a move leaves two copies, never none.
            for write, step in sorted(pairs, key=lambda pair: pair[0].data is None):
                with file_errors(step.path), open_folder(write.path.parent) as folder:
                    _install(step, write.path.name, folder)
            self._enter(DONE)

    def close(self) -> list[str]:
        """Rolls the batch back unless it is done, and tidies up.

        Returns what failed to roll back.
        """
        failures = []
        for step in reversed(self.steps):
            path = Path(step.path)
            try:
                with open_folder(path.parent) as folder:
                    _discard(folder, step.staged)
                    if self.phase == INSTALLING:
                        _take_back(step, path, folder)
                    _discard(folder, step.backup)
            except (OSError, FileError) as error:
                if self.phase == INSTALLING:
                    kept = f", whose old content may be beside it in {step.backup}"
                    failures.append(f"{path}{kept if step.existed else ''} ({error})")
        for path in map(Path, reversed(self.folders)) if self.phase != DONE else ():
            with suppress(OSError), open_folder(path.parent) as parent:
                _discard(parent, path.name, os.rmdir)
        if self.intent:
            with suppress(OSError):
                self.intent.unlink()
        return failures

    def _announce(self, intents: Path) -> None:
        intent = intents / f"{os.urandom(8).hex()}{STAGING}"
        try:
            intents.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(intent, CREATE, 0o600), "w") as file:
                file.write(json.dumps([self.steps, self.folders]))
            self.intent = intent
        except OSError as error:  # As with snapshots, a full home does not stop the work.
            log.warning("An edit goes ahead without an intent file: %s", error)

    def _enter(self, phase: str) -> None:
        if self.intent:
            with file_errors(str(self.intent)):
                self.intent = self.intent.rename(self.intent.with_suffix(phase))
        self.phase = phase


def _step(write: Write) -> IntentStep:
    staged, backup = (f"{SPARE_PREFIX}{os.urandom(8).hex()}.tmp" for _ in range(2))
    digest = None if write.data is None else _digest(write.data)
    return IntentStep(str(write.path), write.expected is not None, digest, staged, backup)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _missing_folders(writes: Sequence[Write], root: Path | None) -> list[str]:
    missing: set[Path] = set()
    for folder in {write.path.parent for write in writes}:
        while folder not in missing and not os.path.lexists(folder):
            missing.add(folder)
            folder = folder.parent
    if root and any(root.is_relative_to(folder) for folder in missing):
        raise workspace_gone(root)
    return list(map(str, sorted(missing)))


def _stage(write: Write, step: IntentStep, folder: int, linked: dict[object, Path]) -> None:
    """Writes the new content beside the file. `linked` has each hard-linked file's first copy."""
    like = write.like
    if write.data is None:
        return
    if like and like.is_link:
        os.symlink(write.data, step.staged, dir_fd=folder)
        return
    if like and like.links > 1:
        place = write.path.with_name(step.staged)
        if (first := linked.setdefault((like.inode, like.mode, step.digest), place)) != place:
            with open_folder(first.parent) as source:
                os.link(
                    first.name,
                    place.name,
                    src_dir_fd=source,
                    dst_dir_fd=folder,
                    follow_symlinks=False,
                )
            return
    with open(os.open(step.staged, CREATE, 0o600 if like else 0o666, dir_fd=folder), "wb") as file:
        file.write(write.data)
        file.flush()
        if like:
            _copy_metadata(file.fileno(), like)
        os.fsync(file.fileno())


def _install(step: IntentStep, name: str, folder: int) -> None:
    if step.existed and step.digest:
        # With a second link, the file is never absent for someone who is reading it.
        _link(folder, name, step.backup)
        _rename(folder, step.staged, name)
    elif step.existed:
        _rename(folder, name, step.backup)
    elif step.digest:
        _link(folder, step.staged, name)  # Unlike a rename, it fails if the name has been taken.


def _take_back(step: IntentStep, path: Path, folder: int) -> None:
    """Rolls back one write. Content that the batch did not write stays, as it may be new work."""
    now = state_in(folder, path, MAX_STORED_BYTES)
    if now and _digest(now.data) != step.digest:
        return
    with suppress(FileNotFoundError):  # The batch did not get this far.
        if step.existed:
            _rename(folder, step.backup, path.name)
        else:
            os.unlink(path.name, dir_fd=folder)


def _copy_metadata(file: int, like: FileState) -> None:
    user, group = like.owner
    # They are set separately, since an ordinary user may set the group but not the owner.
    for owner in ((-1, group), (user, -1)):
        with suppress(OSError):
            os.fchown(file, *owner)
    for name, value in like.attributes:
        with suppress(OSError):
            os.setxattr(file, name, value)
    os.fchmod(file, stat.S_IMODE(like.mode))


def _rename(folder: int, source: str, target: str) -> None:
    os.rename(source, target, src_dir_fd=folder, dst_dir_fd=folder)


def _link(folder: int, source: str, target: str) -> None:
    """Gives `source` the second name `target`, or renames it if hard links are not supported."""
    try:
        os.link(source, target, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
    except OSError as error:
        if error.errno not in NO_HARD_LINKS:
            raise
        _rename(folder, source, target)


def _discard(folder: int, name: str, remove: Callable[..., None] = os.unlink) -> None:
    with suppress(OSError):
        remove(name, dir_fd=folder)
