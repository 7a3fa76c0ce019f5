"""Works out which paths an authority may see and write. Each backend enforces that in its way."""

import fnmatch
import hashlib
import os
import re
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import (
    MIXED_FILES,
    READ_ONLY_NAMES,
    SECRET_FILES,
    SETTINGS_FOLDERS,
    SKILL_FOLDERS,
    STARTUP_FILES,
    UNREADABLE_NAMES,
    Boundaries,
    is_secret_file,
)
from tandem_server.core.errors import TandemError
from tandem_server.core.repository import find_repository, resolve
from tandem_server.core.secret_files import read_text, secrets_in_file
from tandem_server.core.secrets import Secrets, replace_spans
from tandem_server.sandbox.git import git_programs
from tandem_server.sandbox.program import runtime
from tandem_server.sandbox.protected import installed_code
from tandem_server.sandbox.scratch import Folders

Identity = tuple[int, int, int] | None
# Past this many names, listing their folder is quicker than asking for each.
_LISTED_FROM = 20

# Unlike a mask, it has no brackets, which mean something in YAML and in a URL.
PLACEHOLDER = "hidden-by-tandem"

TMP = Path("/tmp")
# Other agents' rules and hooks restrict a turn only as long as they stay as they are.
_RULES = (
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".codex/hooks.json",
    ".codex/rules",
)


class Watch:
    """Remembers what some paths were when a sandbox was made, to tell when it no longer fits.

    A mount goes with the file that it covers. Once that file is replaced from outside, the new one
    is not covered.
    """

    def __init__(self) -> None:
        self._seen: dict[str, Identity] = {}
        self._listed: dict[str, int | None] = {}
        self._held: list[int] = []
        # The contents of `_covered` files do not matter. `_missing` holds absent names, by folder.
        self._covered: set[str] = set()
        self._missing: dict[str, set[str]] = {}

    def exists(self, path: Path) -> bool:
        """Returns True if the path exists, and watches it from now on."""
        name = str(path)
        if name not in self._seen:
            # A folder is held open, or one made in its place could get the same inode number.
            # APFS uses none twice.
            if sys.platform == "linux":
                with suppress(OSError):
                    self._held.append(os.open(name, os.O_PATH | os.O_DIRECTORY))
            self._seen[name] = _identity(name)
        return self._seen[name] is not None

    def existing(self, paths: Iterable[Path]) -> list[Path]:
        """Returns the paths that exist, and watches them all, but not their contents.

        It is meant for hundreds of paths of which few exist. A shell's history grows all the time,
        and that is no reason for a new sandbox.
        """
        found = []
        for path in paths:
            name = str(path)
            if os.access(name, os.F_OK):
                found.append(path)
                if name not in self._seen and sys.platform == "linux":
                    with suppress(OSError):
                        self._held.append(os.open(name, os.O_PATH))
                        self._covered.add(name)
                self._seen.setdefault(name, _identity(name, name in self._covered))
                continue
            folder, leaf = os.path.split(name)
            while folder not in self._missing and not os.path.isdir(folder):
                folder, leaf = os.path.split(folder)
            if os.path.lexists(os.path.join(folder, leaf)):  # It is a file, or a link to nothing.
                self._seen.setdefault(name, None)
            else:
                self._missing.setdefault(folder, set()).add(leaf)
        return found

    def note_entries(self, folders: Iterable[Path]) -> None:
        self._listed |= {name: _modified(name) for name in map(str, folders)}

    def replaced(self) -> bool:
        """Returns True if a watched path has appeared, gone or become another file."""
        return any(
            _identity(name, name in self._covered) != seen for name, seen in self._seen.items()
        ) or any(_has_any(folder, names) for folder, names in self._missing.items())

    def entries_changed(self) -> bool:
        return any(_modified(name) != seen for name, seen in self._listed.items())

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())

    # A watch that is filled in a worker thread outlives a caller who is cancelled.
    __del__ = close


def _has_any(folder: str, names: set[str]) -> bool:
    if len(names) > _LISTED_FROM:
        with suppress(OSError):
            return not names.isdisjoint(os.listdir(folder))
    return any(os.access(f"{folder}/{name}", os.F_OK) for name in names)


def _identity(name: str, held: bool = False) -> Identity:
    try:
        status = os.stat(name)
    except OSError:
        return None
    held = held or stat.S_ISDIR(status.st_mode)
    return status.st_dev, status.st_ino, 0 if held else status.st_ctime_ns


def _modified(name: str) -> int | None:
    try:
        return os.stat(name).st_mtime_ns
    except OSError:
        return None


@dataclass(frozen=True)
class Substitute:
    """A settings file with tokens, such as `~/.npmrc`, and a copy of it without them."""

    path: Path
    copy: Path
    # This is the file's usual name in a home folder.
    name: str

    @property
    def variable(self) -> str:
        """Returns the variable that leads its tool to a copy that cannot be mounted."""
        return MIXED_FILES.get(self.name, "")

    @property
    def can_be_closed(self) -> bool:
        """Returns True if its tool works with the file unreadable and no copy mounted."""
        return bool(self.variable) or self.name not in MIXED_FILES


def substitutes(
    authority: Authority, boundaries: Boundaries, folder: Path, watch: Watch
) -> Iterator[Substitute]:
    """Writes a copy in `folder` of each settings file that has tokens, and yields them. Blocks."""
    workspace = Path(authority.workspace)
    holds_a_home = any(Path(home).is_relative_to(workspace) for home in boundaries.homes)
    for path, name in boundaries.mixed:
        if authority.tokens and name not in STARTUP_FILES:
            continue
        # In a repository of dotfiles it is one of the files to work on, and git must never stage
        # the copy in its place.
        if path.is_relative_to(workspace) and (authority.git or not holds_a_home):
            continue
        watch.exists(path)
        if data := _without_tokens(path):
            copy = folder / f"{hashlib.sha256(data).hexdigest()[:16]}-{os.path.basename(name)}"
            # The copy is never truncated, since another sandbox may be reading the same bytes.
            with open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(data)
            yield Substitute(path, copy, name)


def holds_tokens(boundaries: Boundaries) -> bool:
    """Tells whether a `network` escalation would release any token. Blocks."""
    return any(name not in STARTUP_FILES and _without_tokens(p) for p, name in boundaries.mixed)


def _without_tokens(path: Path) -> bytes | None:
    """Returns a settings file with a placeholder for each token, or None if it has none."""
    text, secrets = read_text(str(path)), Secrets()
    secrets.add(secrets_in_file(path.name, text, by_looks=False), readable=False)
    spans = secrets.spans(text)
    return replace_spans(text, spans, lambda _: PLACEHOLDER).encode() if spans else None


@dataclass(frozen=True)
class View:
    """The paths that commands may read and write.

    They are resolved and exist, unless a field says otherwise. Later fields overrule earlier ones.
    """

    network: bool
    # If this is set, only system folders and `readable` can be read. Otherwise all but `hidden`
    # can.
    workspace_only: bool
    # These are needed even where the backend covers their parent, as with a private /tmp.
    readable: tuple[Path, ...]
    writable: tuple[Path, ...]
    # These hold git's and Tandem's data.
    read_only: tuple[Path, ...]
    # Tandem's own code and interpreter run outside the sandbox, so every backend keeps them
    # read-only.
    runtime: tuple[Path, ...]
    hidden: tuple[Path, ...]
    # These do not exist.
    hidden_if_made: tuple[Path, ...]
    # These are readable, though in a hidden folder. They may be symlinks.
    shown: tuple[Path, ...]
    # The temp folder and the caches are writable, though in a hidden folder.
    own: tuple[Path, ...]
    temp: Path
    # This file stands in for a hidden one.
    mask: Path
    substitutes: tuple[Substitute, ...]
    # No command may change these, although they lie in a writable folder. They need not exist.
    protected: tuple[Path, ...]
    # These protected paths are left writable on purpose, and are checked after each command.
    put_back: tuple[Path, ...] = ()
    # The first is a symlink, to be mounted on the second where the system allows that.
    link: tuple[Path, Path] | None = None
    # Each of these package caches has an overlay, which is found after running `entrance`.
    overlays: Mapping[Path, Path] = field(default_factory=dict)
    entrance: tuple[str, ...] = ()
    # These are the folders of the sender's PATH. An overlay leaves them read-only, or a command
    # could replace a program that a later one is approved to run.
    programs: tuple[Path, ...] = ()
    # If this is set, it stands in for a hidden folder in a writable one.
    locked: Path | None = None

    @property
    def unguardable(self) -> tuple[Path, ...]:
        """Returns the protected paths that cannot be made read-only: missing ones, and links.

        It blocks. A new `.tandem` is not among them, since nothing in it loads until a person
        approves it. A git config is, since a mount on it is gone once git replaces it from outside.
        """
        return tuple(
            path
            for path in self.protected
            if path.name != ".tandem"
            if path.name == "config" or path.is_symlink() or not path.exists()
            if not within(path.parent, self.read_only)
        )

    @property
    def closed(self) -> tuple[Path, ...]:
        """Returns the files with tokens that a backend without mounts refuses to open."""
        return tuple(each.path for each in self.substitutes if each.can_be_closed)

    @property
    def redirects(self) -> dict[str, str]:
        """Returns the variables that lead tools to the copies of those files."""
        return {each.variable: str(each.copy) for each in self.substitutes if each.variable}


def within(path: Path, folders: Iterable[Path]) -> bool:
    return f"{path}/".startswith(tuple(f"{str(folder).rstrip('/')}/" for folder in folders))


def top_in_tmp(path: Path) -> Path | None:
    return Path(*path.parts[:3]) if path.parts[:2] == TMP.parts and path != TMP else None


def tools_in_tmp(env: Mapping[str, str]) -> frozenset[Path]:
    """Returns the sender's home and program folders, where a private /tmp would cover them."""
    names = (env.get("HOME", ""), *env.get("PATH", "").split(":"))
    return frozenset(Path(name) for name in names if name.startswith("/tmp/"))


def host_names_in_tmp(
    authority: Authority, env: Mapping[str, str], temp: Path, boundaries: Boundaries
) -> frozenset[str] | None:
    """Returns the names that a private /tmp takes from the host's, or None if it takes all."""
    folders = [Path(folder) for folder in (authority.workspace, *authority.writable)]
    if TMP in folders:
        return None
    shown = (*folders, *tools_in_tmp(env), *runtime(), temp, boundaries.skills)
    return frozenset(top.name for top in map(top_in_tmp, shown) if top)


def foreign_folders(authority: Authority) -> list[str]:
    """Returns the writable folders that root can write only by the privilege that it drops.

    Root keeps none in a sandbox, since it would open the owner's other files too.
    """
    if os.geteuid() or not authority.sandboxed:
        return []
    found = []
    for folder in authority.writable:
        with suppress(OSError):
            status = os.stat(folder)
            in_group = status.st_gid in (os.getegid(), *os.getgroups())
            if status.st_uid and not status.st_mode & (stat.S_IWGRP if in_group else stat.S_IWOTH):
                found.append(folder)
    return found


def foreign_warning(folders: Iterable[str]) -> str:
    return (
        f"Sandboxed commands cannot write {', '.join(folders)}: another user owns it, and root has "
        "no privileges in the sandbox. Run Tandem as that user, as with `docker run --user`."
    )


def build_view(
    authority: Authority,
    boundaries: Boundaries,
    folders: Folders,
    tools: Collection[Path],
    secrets: Collection[Path],
    watch: Watch,
) -> View:
    """Returns an authority's view. Blocks, and has `watch` note all that the result depends on."""

    def present(paths: Iterable[Path]) -> list[Path]:
        return [resolve(path, "") for path in paths if watch.exists(path)]

    workspace = Path(authority.workspace)
    if not (watch.exists(workspace) and workspace.is_dir()):
        raise TandemError(f"The workspace {workspace} is gone. Restore it, or start a new thread.")
    writable = [root for root in map(Path, authority.writable) if watch.exists(root)]
    for root in (workspace, *writable):
        if resolve(root, "") != root:
            raise TandemError(f"{root} has become a symlink. Restore it, or start a new thread.")

    near = {workspace, *workspace.parents, *writable}
    existing = dict.fromkeys(watch.existing(boundaries.hidden))
    hidden = [resolve(path, "") for path in existing] + present([*folders.private, *secrets])
    hidden += present(folder / name for folder in near for name in UNREADABLE_NAMES)
    if covering := [path for path in hidden if workspace.is_relative_to(path)]:
        raise TandemError(
            f"The workspace lies in {covering[0]}, which is hidden from commands. "
            "Start the thread in another folder."
        )

    readable = [workspace]
    read_only = present(root / name for root in writable for name in READ_ONLY_NAMES)
    read_only += present(root / ".mcp.json" for root in writable)
    skill_folders = [root / name for root in writable for name in SKILL_FOLDERS]
    settings = [root / name for root in writable for name in SETTINGS_FOLDERS]
    guarded = present([*settings, *skill_folders])
    read_only += (path for path in guarded if within(path.parent, writable))
    protected = [root / ".tandem" for root in writable]
    protected += (root / name for root in writable for name in _RULES if (root / name).exists())
    put_back: list[Path] = []
    if not authority.workspace_only:
        present(folder / ".git" for folder in near)
        for root in {workspace, *writable}:
            if repository := find_repository(root):
                data = present({repository.git_dir, repository.common_dir})
                present([repository.common_dir / "modules", repository.root / ".gitmodules"])
                readable += data
                read_only += data + present(repository.submodule_links())
        if authority.git:
            data = _git_data(workspace)
            writable += data
            read_only = [path for path in read_only if path not in data]
        roots = {workspace, *writable} if writable else ()
        programs = [path for root in roots for path in git_programs(root, boundaries.homes)]
        # Those that cannot be written are watched too, since they say where the others are.
        read_only += (path for path in present(programs) if within(path, writable))
        if authority.tracking:  # Git replaces its config whole, which a mount would refuse.
            put_back = [folder / "config" for folder in _git_data(workspace)[:1]]
            read_only = [path for path in read_only if path not in put_back]
        protected += programs + [
            path for path in read_only if path.name == ".git" and path.is_file()
        ]
        # All of a folder in /tmp is readable, for the sake of a virtualenv or repository beside it.
        wanted = (*readable, *writable, *tools, *runtime())
        readable += present(filter(None, map(top_in_tmp, wanted)))

    def unhidden(paths: Iterable[Path]) -> tuple[Path, ...]:
        return tuple(path for path in dict.fromkeys(paths) if not within(path, hidden))

    code = [path for path in installed_code() if within(path, writable) and path.exists()]
    code += (root for root in writable if within(root, installed_code()))
    mixed = (
        ()
        if authority.workspace_only
        else substitutes(authority, boundaries, folders.copies, watch)
    )
    protected = [path for path in dict.fromkeys(protected) if within(path, writable)]
    skills = not authority.workspace_only and watch.exists(boundaries.skills)
    return View(
        network=authority.network,
        workspace_only=authority.workspace_only,
        readable=unhidden(readable),
        writable=unhidden(writable),
        read_only=unhidden(read_only),
        runtime=tuple(code),
        hidden=tuple(dict.fromkeys(hidden)),
        hidden_if_made=tuple(path for path in boundaries.hidden if path not in existing),
        shown=(boundaries.skills,) if skills else (),
        own=folders.own,
        temp=folders.temp,
        mask=folders.mask,
        locked=folders.locked,
        substitutes=tuple(each for each in mixed if not within(each.path, hidden)),
        protected=unhidden(p for p in protected if not within(p.parent, protected)),
        put_back=tuple(put_back),
    )


def _git_data(workspace: Path) -> list[Path]:
    """Returns the folders that a commit writes."""
    repository = find_repository(workspace)
    if repository is None or not repository.acknowledges_root():
        return []
    with suppress(OSError):  # Only what exists can be protected.
        (repository.common_dir / "hooks").mkdir()
    return [repository.common_dir, repository.git_dir]


def find_secrets(workspace: Path) -> frozenset[Path]:
    """Returns the paths to hide from another agent's task.

    Blocks. Git's data is among them, since history keeps every secret ever committed, and config
    may hold tokens.
    """
    return frozenset(path for path in _secrets(str(workspace)) if path.is_relative_to(workspace))


def _secrets(workspace: str) -> Iterator[Path]:
    # One expression rules out nearly every name, many times faster than a pattern at a time.
    suspect = re.compile("|".join(map(fnmatch.translate, SECRET_FILES)), re.IGNORECASE).match
    pending = [workspace]
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except PermissionError:  # Its files could still be opened by name.
            yield Path(folder)
            continue
        except (FileNotFoundError, NotADirectoryError):
            continue
        if folder != workspace and {"HEAD", "objects", "refs"} <= {e.name for e in entries}:
            yield Path(folder)
            continue
        for entry in entries:
            name = entry.name
            if name == ".git" or name in UNREADABLE_NAMES:
                yield resolve(Path(folder), name)
            elif entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            elif suspect(name) and is_secret_file(name) and os.path.isfile(entry.path):
                yield resolve(Path(folder), name)
