"""Undoes what a command added to git's data that would make git run a program later.

The sandbox and the guard protect the config and hooks that exist. The `git` escalation leaves the
rest writable, where a command could leave a rebase with `exec` steps, a new submodule with its own
config, a link that git writes through, or a repository so broken that git looks for another.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tandem_server.core.errors import StorageError
from tandem_server.core.files import replace_file
from tandem_server.core.repository import Repository, common_dir_of, git_dir_of, read_small
from tandem_server.sandbox.guard import Guard
from tandem_server.sandbox.protected import submodule_folders, submodule_names
from tandem_server.sandbox.watch import Watch
from tandem_server.workspace.git import TIMEOUT_S, GitError, git_command

# Git would go on tidying after the command, whose processes all end with it.
FOREGROUND_GC = "'gc.autodetach=false' 'maintenance.autodetach=false'"

_STEPS = ("rebase-merge/git-rebase-todo", "sequencer/todo")
_STRATEGIES = ("rebase-merge/strategy", "rebase-apply/strategy")
_SEQUENCER_OPTIONS = "sequencer/opts"
_EXEC_STEP = re.compile(r"^[ \t]*(?:x|exec)\b.*", re.MULTILINE)
_STRATEGY_OPTION = re.compile(r"\bstrategy\b(?!-).*", re.IGNORECASE)
_BUILT_IN = re.compile(r"(strategy = )?(ort|recursive|resolve|octopus|ours|subtree)?")
_HEAD = re.compile(r"ref: refs/\S+|[0-9a-f]{40,64}")
_READ_BYTES = 1 << 20
# Git makes no links in the first two, and never writes through one there. Hooks are guarded.
_UNSEARCHED = ("objects", "lfs", "annex", "hooks")


class GitAudit:
    """Compares a repository after a command with what it was before. Every method blocks."""

    def __init__(self, repository: Repository, guard: Guard) -> None:
        self._repository = repository
        self._guard = guard
        self._heads = {folder: read_small(folder / "HEAD") for folder in repository.git_dirs()}
        self._links = set(repository.links(_UNSEARCHED))
        self._programs = set(self._pending_programs())
        self._nested = self._nested_repositories()

    def undo(self) -> str | None:
        """Undoes the additions, and says what they were. The command's processes must be gone."""
        said = []
        try:
            for find in (self._new_links, self._broken_heads, self._new_folders, self._new_steps):
                said += self._displace(find())
            said += self._repair()
            if nested := self._new_in_index():
                self._git("update-index", "--force-remove", "--", *nested)
                said.append(f"Tandem took the repository {', '.join(nested)} out of the index.")
            # Writing a submodule's index could run a filter that its config names.
            said += self._displace(sorted(self._nested_repositories() - self._nested))
        except (OSError, GitError, StorageError, subprocess.SubprocessError) as error:
            said.append(f"Git's data could not be checked, so look before you use git: {error}.")
        why = "A sandboxed command may not leave anything that makes git run a program later."
        return " ".join([*said, why]) if said else None

    def _displace(self, paths: list[Path]) -> list[str]:
        if not paths:
            return []
        return [f"Tandem moved {', '.join(map(str, paths[:10]))} to {self._guard.displace(paths)}."]

    def _new_links(self) -> list[Path]:
        return sorted(set(self._repository.links(_UNSEARCHED)) - self._links)

    def _broken_heads(self) -> list[Path]:
        head = self._repository.git_dir / "HEAD"
        return [head] if head.exists() and not _HEAD.fullmatch(read_small(head)) else []

    def _new_folders(self) -> list[Path]:
        """Returns the new git folders, less those of worktrees that have no config of their own."""
        common = self._repository.common_dir
        return [
            folder
            for folder in self._repository.git_dirs()
            if folder not in self._heads
            if common_dir_of(folder) != common or os.path.lexists(folder / "config.worktree")
        ]

    def _new_steps(self) -> list[Path]:
        return sorted({path for path, _ in set(self._pending_programs()) - self._programs})

    def _pending_programs(self) -> Iterator[tuple[Path, str]]:
        """Yields what `git rebase --continue` and its like would run, each with its file."""
        for folder in self._repository.git_dirs():
            for name in (*_STEPS, *_STRATEGIES, _SEQUENCER_OPTIONS):
                if not os.path.lexists(path := folder / name):
                    continue
                text = read_small(path)
                if not path.is_file() or path.stat().st_size > _READ_BYTES:
                    found = ["what cannot be read"]
                elif name in _STEPS:
                    found = _EXEC_STEP.findall(text)
                else:
                    named = [text] if name in _STRATEGIES else _STRATEGY_OPTION.findall(text)
                    found = [each for each in named if not _BUILT_IN.fullmatch(each)]
                yield from ((path, each) for each in found)

    def _repair(self) -> list[str]:
        """Keeps the git folder valid, or git would take the working tree for a bare repository."""
        common, own = self._repository.common_dir, self._repository.git_dir
        said = []
        if not (own / "HEAD").exists():
            replace_file(own / "HEAD", os.fsencode(self._heads[own] + "\n"))
            said.append(f"Tandem put {own / 'HEAD'} back.")
        for folder in (common / "objects", common / "refs"):
            if not os.access(folder / ".", os.X_OK) or not folder.is_dir():
                if os.path.lexists(folder):
                    self._guard.displace([folder])
                folder.mkdir()
                said.append(f"Tandem made {folder} again.")
        return said

    def _nested_repositories(self) -> set[Path]:
        """Returns the `.git` of each repository that an index lists and that is no submodule.

        `git status` enters each, and runs what its config names.
        """
        folders = submodule_folders(self._repository, Watch())
        if not (links := {link for each in folders if os.path.lexists(link := each / ".git")}):
            return set()
        own, known = set(self._repository.git_dirs()), self._repository.submodule_links()
        return links - {link for link in known if git_dir_of(link.parent) in own}

    def _new_in_index(self) -> list[str]:
        new, root = self._nested_repositories() - self._nested, self._repository.root
        names = submodule_names(self._repository) if new else []
        return [name for name in names if root / name / ".git" in new]

    def _git(self, *words: str) -> None:
        place = [f"--git-dir={self._repository.git_dir}", "--work-tree=."]
        argv, env = git_command(self._repository.root, [*place, *words])
        subprocess.run(
            argv,
            # Writing the index can run a filter that the person's own config names.
            env=env | {"GIT_CONFIG_GLOBAL": os.devnull},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_S,
            check=True,
        )
