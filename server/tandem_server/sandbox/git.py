"""Finds a repository's git data, and the config and hooks that make git run programs.

Those would run outside any sandbox, so changes to them are noticed too. This module runs no git.
"""

import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tandem_server.core.files import Stamp, read_regular, stamp_of
from tandem_server.sandbox.git_config import is_harmless_change

# In a git folder, these name a program, or another repository whose config or hooks could.
_CONTROLS = ("config", "config.worktree", "hooks", "commondir", "remotes", "branches")
_UNUSED_BY_WORKTREES = ("annex", "hooks", "lfs", "modules")
# These are all the hooks that githooks(5) names.
_HOOK_NAMES = """applypatch-msg commit-msg fsmonitor-watchman p4-changelist p4-post-changelist
    p4-pre-submit p4-prepare-changelist post-applypatch post-checkout post-commit post-index-change
    post-merge post-receive post-rewrite post-update pre-applypatch pre-auto-gc pre-commit
    pre-merge-commit pre-push pre-rebase pre-receive prepare-commit-msg proc-receive
    push-to-checkout reference-transaction sendemail-validate update""".split()  # noqa: SIM905
_MOST_CONFIG_FILES = 200

_HASHED_BYTES = 1 << 20


@dataclass(frozen=True)
class Repository:
    """Where a git repository keeps its working tree and its data."""

    # This is the top of the working tree, which holds `.git`.
    root: Path
    git_dir: Path
    # In a linked worktree, this differs from `git_dir`.
    common_dir: Path

    def acknowledges_root(self) -> bool:
        """Returns True if the git data is this tree's.

        A `.git` file can be made to point anywhere.
        """
        if self.git_dir != self.common_dir:
            back = resolve(self.git_dir, read_small(self.git_dir / "gitdir"))
            listed = self.git_dir.parent == self.common_dir / "worktrees"
            return listed and back == self.root / ".git" and (self.common_dir / "HEAD").exists()
        return self.git_dir.is_relative_to(self.root) or self.root in _worktrees(self.git_dir)

    def git_dirs(self) -> list[Path]:
        """Returns its own git folders, and those of its other worktrees and its submodules."""
        found = dict.fromkeys([self.common_dir, self.git_dir])
        pending = list(found)
        while pending:
            folder = pending.pop()
            nested = [*_git_dirs_in(folder / "worktrees"), *_git_dirs_in(folder / "modules")]
            pending += [path for path in nested if path not in found]
            found |= dict.fromkeys(nested)
        return list(found)

    def has_links(self) -> bool:
        """Returns True if its data holds a symlink, which git would read and write through."""
        return any(self.links(_UNUSED_BY_WORKTREES))

    def links(self, skipped: Collection[str]) -> Iterator[Path]:
        """Yields the symlinks in its data, less those in the named folders at its top."""
        pending = [str(self.common_dir)]
        while pending:
            with suppress(OSError), os.scandir(folder := pending.pop()) as entries:
                at_top = folder == str(self.common_dir)
                for entry in entries:
                    if at_top and entry.name in skipped:
                        continue
                    if entry.is_symlink():
                        yield Path(entry)
                    elif entry.is_dir():
                        pending.append(entry.path)

    def controls(self) -> list[Path]:
        """Returns the paths in its git folders that can name a program. They need not exist."""
        return [folder / name for folder in self.git_dirs() for name in _CONTROLS]

    def submodule_links(self) -> list[Path]:
        """Returns the `.git` files of its submodules, which `git status` follows."""
        trees = (tree for folder in self.git_dirs() for tree in _worktrees(folder))
        return [tree / ".git" for tree in trees if tree != self.root]


def find_repository(folder: Path) -> Repository | None:
    for root in (folder, *folder.parents):
        git_dir = resolve(root, ".git")
        if (text := read_small(git_dir)).startswith("gitdir:"):
            git_dir = resolve(root, text.removeprefix("gitdir:").strip())
        if os.path.lexists(git_dir / "HEAD"):
            return Repository(root, git_dir, resolve(git_dir, read_small(git_dir / "commondir")))
    return None


def config_values(config: Path, key: str) -> list[str]:
    """Returns the values of `key` in any section, which is enough for the keys that name paths."""
    pattern = rf'(?:^|\])[ \t]*{key}[ \t]*=((?:"(?:\\.|[^"\\\n])*"|\\.|[^"\\#;\n])*)'
    values = re.findall(pattern, re.sub(r"\\\r?\n", "", read_small(config)), re.I | re.M)
    return [re.sub(r'\\(.)|"', r"\1", value.strip()) for value in values if value.strip()]


def read_small(path: Path) -> str:
    """Returns the first MiB of a file, or "" for whatever is not a readable, regular file."""
    try:
        return os.fsdecode(read_regular(path, 1 << 20)).replace("\0", "").strip()
    except (OSError, ValueError):
        return ""


def resolve(folder: Path, name: str) -> Path:
    """Resolves a path. Unlike `Path.resolve`, this does not fail on a loop of symlinks."""
    return Path(os.path.realpath(folder / name))


def _worktrees(git_dir: Path) -> list[Path]:
    return [resolve(git_dir, value) for value in config_values(git_dir / "config", "worktree")]


def _git_dirs_in(folder: Path) -> Iterator[Path]:
    # A submodule's name may hold slashes.
    for parent, folders, files in os.walk(folder) if not os.path.islink(folder) else ():
        if "HEAD" in files:
            folders.clear()
            yield Path(parent)


def git_programs(folder: Path, homes: Iterable[str]) -> list[Path]:
    """Returns the config files and hooks of the repository at `folder`, wherever they are.

    They need not exist. One that is a link is listed along with what it leads to. Every include
    counts, whatever its condition, since a change of branch can make that true.
    """
    if (repository := find_repository(folder)) is None:
        return []
    known = _last_found(repository, homes := tuple(homes), controls := tuple(repository.controls()))
    if not known or any(stamp_of(str(path)) != was for path, was in known[0].items()):
        known[:] = [{path: stamp_of(str(path)) for path in _programs(repository, homes, controls)}]
    return list(known[0])


@lru_cache(maxsize=64)
def _last_found(*key: object) -> list[dict[Path, Stamp]]:
    """Holds the last answer for this key, which stands until one of its paths changes."""
    return []


def _programs(
    repository: Repository, homes: tuple[str, ...], controls: tuple[Path, ...]
) -> list[Path]:
    pending = [path for path in controls if path.name.startswith("config")]
    pending += [Path(home, name) for home in homes for name in (".gitconfig", ".config/git/config")]
    pending += [Path("/etc/gitconfig")]
    hooks = [path for path in controls if path.name == "hooks"]
    configs: dict[Path, None] = {}
    while pending and len(configs) < _MOST_CONFIG_FILES:
        if (config := pending.pop()) not in configs:
            configs[config] = None
            pending += _named(config, "path", [config.parent], homes)
            hooks += _named(config, "hookspath", _trees(repository, config), homes)
    found = [*controls, *configs, *(path for each in hooks for path in _hooks(each, repository))]
    return list(dict.fromkeys(each for path in found for each in (path, resolve(path, ""))))


def _named(config: Path, key: str, bases: list[Path], homes: tuple[str, ...]) -> Iterator[Path]:
    for value in config_values(config, key):
        starts = list(map(Path, homes)) if value.startswith("~/") else bases
        for path in (start / value.removeprefix("~/") for start in starts):
            yield resolve(path.parent, "") / path.name if path.name != ".." else resolve(path, "")


def _trees(repository: Repository, config: Path) -> list[Path]:
    """Returns where a relative hooksPath starts.

    A submodule's config names its own working tree.
    """
    own = [resolve(config.parent, value) for value in config_values(config, "worktree")]
    return own or [repository.root]


def _hooks(folder: Path, repository: Repository) -> Iterator[Path]:
    if repository.root.is_relative_to(resolve(folder, "")):  # It holds all the other files, too.
        yield from (folder / name for name in _HOOK_NAMES)
        return
    # Husky generates stubs in `.husky/_`, each of which runs its namesake in the folder above.
    if folder.name == "_":
        yield from _hooks(folder.parent, repository)
    yield folder
    with suppress(OSError), os.scandir(folder) as entries:
        yield from [Path(entry) for entry in entries if entry.is_symlink()]


def fingerprint(workspace: Path) -> Mapping[Path, object]:
    """Describes the config and hooks of the repository that git would find from `workspace`."""
    if (repository := find_repository(workspace)) is None:
        return {}
    paths = [repository.root / ".git", *repository.submodule_links()]
    for path in git_programs(workspace, ()):
        paths += [path, *_hook_files(path)] if os.path.lexists(path) else []
    return {path: mark for path in paths if (mark := _mark(path)) is not None}


def changed(before: Mapping[Path, object], after: Mapping[Path, object]) -> list[Path]:
    """Returns the paths that were added, altered or removed between two fingerprints."""
    # After `git init` in a subfolder, the outer repository's files are merely no longer described.
    paths = {*after, *(path for path in before if _differ(before[path], _mark(path)))}
    return sorted(path for path in paths if _differ(before.get(path), after.get(path)))


def _differ(before: object, after: object) -> bool:
    if isinstance(before, bytes) and isinstance(after, bytes):
        return not is_harmless_change(before, after)
    return before != after


def _hook_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder) if not name.endswith(".sample")]
    return []


def _mark(path: Path) -> object:
    link = os.readlink(path) if os.path.islink(path) else None
    try:
        status = path.stat()
    except OSError:
        return link
    if not stat.S_ISREG(status.st_mode):
        return link
    if status.st_size > _HASHED_BYTES:
        return link, status.st_ino, status.st_ctime_ns
    if path.name == "config" and link is None:
        return os.fsencode(read_small(path))
    # Files are compared by content, since git rewrites its config without changing it.
    digest = hashlib.sha256(os.fsencode(read_small(path))).digest()
    return link, status.st_mode, status.st_size, digest
