"""Finds the git repository that holds a folder, and its data, without running git."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from tandem_server.core.files import read_regular

# In a git folder, these name a program, or another repository whose config or hooks could.
_CONTROLS = ("config", "config.worktree", "hooks", "commondir", "remotes", "branches")
_UNUSED_BY_WORKTREES = ("annex", "hooks", "lfs", "modules")


class Repository(Struct, frozen=True):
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
        git_dir = git_dir_of(root)
        if os.path.lexists(git_dir / "HEAD"):
            return Repository(root, git_dir, common_dir_of(git_dir))
    return None


def common_dir_of(git_dir: Path) -> Path:
    """Returns the folder whose config and hooks git uses for a git folder, which may be itself."""
    return resolve(git_dir, _read_path(git_dir / "commondir"))


def git_dir_of(root: Path) -> Path:
    """Returns where a folder's `.git` leads, as a link or a `gitdir:` file. It need not exist."""
    git_dir = resolve(root, ".git")
    if (text := _read_path(git_dir)).startswith("gitdir: "):
        return resolve(root, text.removeprefix("gitdir: "))
    return git_dir


def _read_path(file: Path) -> str:
    """Reads a file that holds a path. To git, spaces are part of the name, and a NUL ends it."""
    try:
        return os.fsdecode(read_regular(file, 1 << 20).rstrip(b"\r\n").partition(b"\0")[0])
    except (OSError, ValueError):
        return ""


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


def checkout_of(cwd: str | Path) -> Path:
    """Returns the resolved top of the checkout that holds `cwd`, or `cwd` if it is in none."""
    folder = Path(os.path.realpath(cwd))
    return repository.root if (repository := find_repository(folder)) else folder
