"""Works out which paths an authority may see and write. Each backend enforces that in its way."""

import os
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import (
    READ_ONLY_NAMES,
    SETTINGS_FOLDERS,
    SKILL_FOLDERS,
    UNREADABLE_NAMES,
    Boundaries,
)
from tandem_server.core.errors import TandemError
from tandem_server.core.repository import find_repository, resolve
from tandem_server.sandbox.masks import Substitute, substitutes
from tandem_server.sandbox.program import runtime
from tandem_server.sandbox.protected import git_programs, installed_code, submodule_folders
from tandem_server.sandbox.scratch import Folders
from tandem_server.sandbox.watch import Watch

TMP = Path("/tmp")
# Other agents' rules and hooks restrict a turn only as long as they stay as they are.
_RULES = (
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".codex/hooks.json",
    ".codex/rules",
)


class View(Struct, frozen=True):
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
        read_only = set(self.read_only)
        return tuple(
            path
            for path in self.protected
            if path.name != ".tandem"
            if path.name == "config" or path.is_symlink() or not path.exists()
            if read_only.isdisjoint(path.parents)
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
        submodules: list[Path] = []
        for repository in set(filter(None, map(find_repository, {workspace, *writable}))):
            data = present({repository.git_dir, repository.common_dir})
            present([repository.common_dir / "modules", repository.root / ".gitmodules"])
            readable += data
            read_only += data + present(repository.submodule_links())
            submodules += submodule_folders(repository, watch) if writable else ()
        # These keep their git data in their own folder.
        embedded = [folder for folder in submodules if (folder / ".git").is_dir()]
        for folder in submodules:
            if not watch.exists(link := folder / ".git"):
                protected.append(link)
            # A mount needs no check after each command, but git could not remove its folder.
            if not authority.git and resolve(folder, "") == folder:
                is_unused = _is_empty(folder) and folder not in writable
                read_only += present([folder if is_unused else link])
        if authority.git:
            data = _git_data(workspace)
            writable += data
            read_only = [path for path in read_only if path not in data]
        roots = {workspace, *writable, *embedded} if writable else ()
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
    inside = {path: None for path in protected if within(path, writable)}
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
        protected=unhidden(path for path in inside if inside.keys().isdisjoint(path.parents)),
        put_back=tuple(put_back),
    )


def _is_empty(folder: Path) -> bool:
    with suppress(OSError):
        return not os.listdir(folder)
    return False


def _git_data(workspace: Path) -> list[Path]:
    """Returns the folders that a commit writes."""
    repository = find_repository(workspace)
    if repository is None or not repository.acknowledges_root():
        return []
    with suppress(OSError):  # Only what exists can be protected.
        (repository.common_dir / "hooks").mkdir()
    return [repository.common_dir, repository.git_dir]
