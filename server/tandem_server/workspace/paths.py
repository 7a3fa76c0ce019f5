"""Resolves the paths that a model names, and checks them against limits that no approval lifts.

It also suggests similar names for a missing file, and finds the other names of a hard link.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import (
    READ_ONLY_NAMES,
    UNREADABLE_NAMES,
    Boundaries,
    is_secret_file,
)
from tandem_server.core.errors import FileError, Forbidden, MissingFile, TandemError
from tandem_server.core.repository import git_dir_of
from tandem_server.core.secrets import Secrets
from tandem_server.workspace.files import FileState, open_file, open_folder
from tandem_server.workspace.staged import StagedFiles
from tandem_server.workspace.writes import SPARE_PREFIX

# The daemon's environment, with its keys, can be read there.
KERNEL_FOLDERS = ("/proc", "/sys")
# On macOS these reach the daemon's open files, or any file by a second name that is no symlink.
ALIAS_FOLDERS = ("/dev/fd", "/system/volumes", "/.vol", "/.nofollow", "/.resolve")
MAX_PATH_CHARS = 4096
MAX_LINKS = 40


_TMPDIR = re.compile(r"\$(TMPDIR|\{TMPDIR\})(?=/|$)")


class TempFolder(Struct, frozen=True):
    """The temp folder of a turn's commands, which its file tools share."""

    path: str
    # It is Tandem's, and lies beside those of other sandboxes. Without a sandbox it is not.
    private: bool = False
    # If commands see it as /tmp, these are the names there that still lead to the host's.
    host_names: frozenset[str] | None = None

    def translate(self, path: str) -> str:
        """Returns where a path of the commands' is on the host. It has no links or dots."""
        if self.host_names is None or not _inside(path, "/tmp"):
            return path
        rest = path.removeprefix("/tmp")
        return path if rest[1:].partition("/")[0] in self.host_names else self.path + rest


@dataclass(frozen=True)
class Workspace:
    """What one turn's file tools may reach. Relative paths start at `authority.workspace`."""

    authority: Authority
    boundaries: Boundaries
    secrets: Secrets = field(default_factory=Secrets, compare=False)
    # Given a resolved path, the workspace and the user's homes, says why it may not be changed.
    protection: Callable[[Path, Path, tuple[str, ...]], str | None] = lambda *_: None
    temp: TempFolder | None = None
    # Only another agent's task has any.
    staged: StagedFiles = field(default_factory=StagedFiles, compare=False)

    def resolve(self, name: str, *, write: bool = False, follow: bool = True) -> Path:
        """Returns the real path of `name`, or raises Forbidden.

        Without `follow`, a final link is not resolved. An edit shows a file's text, so whatever may
        not be read may not be written either.
        """
        _check_name(name)
        asked = os.path.join(self.authority.workspace, self._expand(name))
        translate = self.temp.translate if self.temp else str
        real = _real_path(asked, translate)
        if not follow:
            parent, leaf = os.path.split(asked)
            if os.path.islink(link := os.path.join(_real_path(parent, translate), leaf)):
                real = link
        # A person may point the model to a file of their own in /tmp, such as a screenshot.
        if not write and self.is_scratch(real) and not os.path.lexists(real):
            real = host if os.path.isfile(host := _real_path(asked)) else real
        if reason := self._objection(os.path.normpath(asked), real, write):
            raise Forbidden(
                f"{name} cannot be {'changed' if write else 'read'}: {reason}. "
                "No approval lifts this limit; go on without it."
            )
        _check_name(real)
        self.secrets.notice(os.path.normpath(asked))
        return Path(real)

    def open(self, path: Path) -> BinaryIO:
        """Opens a resolved path for reading, as the turn's own edits have left it."""
        if path not in self.staged.files:
            return open_file(path)
        if (file := self.staged.files[path]) is None:
            raise FileNotFoundError(path)
        return BytesIO(file.data)

    def under(self, authority: Authority) -> "Workspace":
        """Returns the same limits for a subagent, whose workspace may be a worktree."""
        boundaries = self.boundaries
        if authority.workspace != self.authority.workspace:
            boundaries = boundaries.also_in(authority.workspace)
        return replace(self, authority=authority, boundaries=boundaries, temp=None)

    def may_write(self, path: Path) -> bool:
        """Tells whether this resolved path may be written without a human's approval."""
        authority = self.authority
        if not authority.sandboxed or self.is_scratch(path):
            return True
        return any(_inside(str(path), folder) for folder in authority.writable)

    def is_scratch(self, path: Path | str) -> bool:
        """Tells whether this resolved path is in the sandbox's temp folder."""
        return bool(self.temp and self.temp.private and _inside(str(path), self.temp.path))

    def label(self, path: Path) -> str:
        """Returns a resolved path as the model would write it."""
        if self.temp and self.is_scratch(path):
            top = "$TMPDIR" if self.temp.host_names is None else "/tmp"
            return top + str(path).removeprefix(self.temp.path)
        return str(path).removeprefix(self.authority.workspace + "/")

    def _expand(self, name: str) -> str:
        if not (variable := _TMPDIR.match(name)):
            return name
        if self.temp is None:
            raise FileError(f"{name}: $TMPDIR is not expanded here. Give the file's own path.")
        return self.temp.path + name[variable.end() :]

    def _objection(self, asked: str, real: str, write: bool) -> str | None:
        """Returns the reason why the path is forbidden, or None if it is allowed."""
        root, workspace_only = self.authority.workspace, self.authority.workspace_only
        if workspace_only and not _inside(real, root):
            return "another agent's task reads only inside the workspace"
        temps = os.path.dirname(self.temp.path) if self.temp and self.temp.private else None
        if temps and _inside(real, temps) and not self.is_scratch(real):
            return "it belongs to another sandbox"
        barred = UNREADABLE_NAMES + (READ_ONLY_NAMES if write or workspace_only else ())
        for path in {asked, real}:
            if any(_inside(path, folder) for folder in KERNEL_FOLDERS):
                return "/proc and /sys are closed to the file tools"
            if any(_inside(path.casefold(), folder) for folder in ALIAS_FOLDERS):
                return "the file tools take a file's ordinary path, not this alias"
            if self._is_hidden(path, write):
                return "it is among the user's credentials, hidden_paths or Tandem's own state"
            if part := next((p for p in path.casefold().split("/") if p in barred), None):
                return f"{part} is protected"
            if workspace_only and is_secret_file(os.path.basename(path)):
                return "files that may hold secrets are closed to another agent's task"
        for part, folder in _relocated(root, barred):
            if _inside(real.casefold(), folder.casefold()):
                return f"it is where {part} leads, which is protected"
        if ".git" in barred and _in_git_folder(real, root):
            return "it is a repository's git data, which is protected"
        return self.protection(Path(real), Path(root), self.boundaries.homes) if write else None

    def _is_hidden(self, path: str, write: bool) -> bool:
        skills = str(self.boundaries.skills)
        if write or not _inside(path, skills):
            return self.boundaries.hides(path)
        return any(
            _inside(path.casefold(), hidden.casefold()) and not _inside(skills, hidden)
            for hidden in map(str, self.boundaries.hidden)
        )


def _check_name(name: str) -> None:
    if not name.strip():
        raise FileError("The path is empty. Name a file.")
    if len(name) > MAX_PATH_CHARS:
        raise FileError(f"The path is over {MAX_PATH_CHARS:,} characters. Give a shorter one.")
    if not name.isprintable() and any(c < " " or "\ud800" <= c <= "\udfff" for c in name):
        raise FileError(f"The path {name!a} has a control character or is not UTF-8. Check it.")
    if name.partition("/")[0] == "~":
        raise FileError(f"{name}: `~` is not expanded here. Give the absolute path.")


def _real_path(path: str, translate: Callable[[str], str] = str) -> str:
    """Resolves links. Unlike os.path.realpath, it raises at a loop, and stops at /proc.

    `translate` says where each step is on the host, so a link means what it does to a command.
    """
    real, links = "", 0
    pending = path.split("/")[::-1]
    while pending and real not in KERNEL_FOLDERS:
        part = pending.pop()
        if part == "..":
            real = real.rpartition("/")[0]
        elif part not in ("", "."):
            try:
                target = os.readlink(translate(f"{real}/{part}"))
            except OSError:  # The name is not a link, or does not exist.
                real += f"/{part}"
                continue
            links += 1
            if links > MAX_LINKS:
                raise FileError(f"{path} leads through symbolic links that loop. Check them.")
            real = "" if target.startswith("/") else real
            pending += target.split("/")[::-1]
    return translate(real or "/")


def _inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _upward(path: str) -> Iterator[str]:
    """Yields `path` and its parents, without a final slash, so the root is the empty string."""
    path = path.rstrip("/")
    yield path
    while path:
        path = path.rpartition("/")[0]
        yield path


def _relocated(root: str, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yields the real places of protected names that are links, or are a `gitdir:` file."""
    for name in names:
        # The repository may begin above the workspace.
        for folder in _upward(root) if name == ".git" else (root,):
            entry = f"{folder}/{name}"
            if os.path.islink(entry):
                try:
                    entry = _real_path(entry)
                except FileError:  # A loop leads nowhere.
                    continue
                yield name, entry
            if name == ".git" and os.path.exists(entry):
                if os.path.isfile(entry):
                    yield name, str(git_dir_of(Path(f"{folder}/")))
                break


def _in_git_folder(path: str, root: str) -> bool:
    """Recognises git data by its layout, as git does, since its folder may have any name."""
    for folder in _upward(path):
        if os.access(f"{folder}/HEAD", os.F_OK) and (
            os.path.isfile(f"{folder}/commondir")
            or (os.path.isdir(f"{folder}/objects") and os.path.isdir(f"{folder}/refs"))
        ):
            return True
        if folder == root:  # Some people keep their worktrees inside a bare repository.
            break
    return False


MAX_NAMES_COMPARED = 2000


def missing_file(workspace: Workspace, name: str, path: Path) -> MissingFile:
    """Returns the error for a missing file, with similar names that the turn may read."""
    if near := _near_names(workspace, path):
        return MissingFile(f"{name} does not exist. Did you mean {' or '.join(near)}?")
    return MissingFile(
        f"{name} does not exist. Relative paths start at {workspace.authority.workspace}; "
        "search for the file with a command."
    )


def _near_names(workspace: Workspace, path: Path) -> list[str]:
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    wrong, *rest = path.relative_to(folder).parts
    try:
        names = _names_in(folder)
    except OSError:
        return []
    # Forbidden names are dropped before the best three are chosen, so that no gap in the list gives
    # one away.
    near = []
    folded = {name.casefold(): name for name in names}
    for match in get_close_matches(wrong.casefold(), folded, n=MAX_NAMES_COMPARED):
        candidate = folder.joinpath(folded[match], *rest)
        with suppress(TandemError):
            real = workspace.resolve(str(candidate))
            if workspace.staged.files.get(real, os.path.exists(real)):
                near.append(workspace.label(candidate))
        if len(near) == 3:
            break
    return near


def _names_in(path: Path) -> list[str]:
    with open_folder(path) as folder:
        listable = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        with os.scandir(listable) as entries:
            return [entry.name for entry in islice(entries, MAX_NAMES_COMPARED)]
    finally:
        os.close(listable)


MAX_ENTRIES_SEARCHED = 300_000

Inode = tuple[int, int]


def find_names(workspace: Workspace, files: Mapping[Path, FileState]) -> dict[Inode, set[Path]]:
    """Returns the given names of each file, and its other hard links that the turn may write.

    An edit never writes into an existing file. A name that is not found here, or that the turn may
    not write, therefore keeps the old content: it may be in a package cache or another project.
    """
    names: dict[Inode, set[Path]] = {}
    for path, state in files.items():
        names.setdefault(state.inode, set()).add(path)
    missing = {s.inode: s.links - len(names[s.inode]) for s in files.values()}
    numbers = {number for (_, number), count in missing.items() if count > 0}
    authority = workspace.authority
    roots = [authority.workspace, *authority.writable_roots]
    near = [str(path.parent) for path in files if _in_reach(workspace, path)]
    for entry in islice(_files([*near, *roots]), MAX_ENTRIES_SEARCHED if numbers else 0):
        if entry.inode() not in numbers or entry.name.startswith(SPARE_PREFIX):
            continue
        with suppress(OSError, TandemError):
            status = entry.stat(follow_symlinks=False)
            inode, path = (status.st_dev, status.st_ino), workspace.resolve(entry.path, write=True)
            if inode in names and path not in names[inode] and _in_reach(workspace, path):
                names[inode].add(path)
                missing[inode] -= 1
        if all(count <= 0 for count in missing.values()):
            break
    return names


def _in_reach(workspace: Workspace, path: Path) -> bool:
    """Tells whether an edit may change this hard link too.

    In a read-only turn, the whole edit waits for a human, who is shown every name.
    """
    return workspace.may_write(path) or path.is_relative_to(workspace.authority.workspace)


def _files(folders: Collection[str]) -> Iterator[os.DirEntry[str]]:
    """Yields everything in these folders, level by level, following no symbolic link."""
    pending, known = deque(dict.fromkeys(folders)), set(folders)
    while pending:
        with suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                yield entry
                wanted = entry.name not in READ_ONLY_NAMES and entry.path not in known
                if wanted and entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
