"""Tells whether a line that looks like plain git could run a program that a command has planted.

Rules and grants judge a line by its words, and take git and the commands that only read for
harmless. That holds only for the system's programs, and for a repository whose config is protected.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from tandem_server.core.authority import Authority
from tandem_server.core.command_kinds import harmless_with
from tandem_server.core.repository import find_repository, resolve
from tandem_server.core.shell_parser import Command
from tandem_server.sandbox.view import within

_BUILT_IN = {":", "[", "cd", "echo", "false", "printf", "pwd", "test", "true"}
_MOST_FOLDERS = 64


def may_run_planted(
    commands: Sequence[Command], cwd: Path, authority: Authority, search_path: str, alone: bool
) -> bool:
    """Blocks. `alone` says that no process of the thread could change the folders meanwhile."""
    lines = [[word.text for word in command.words] for command in commands if command.words]
    trusted = {c.words[0].text for c in commands if harmless_with(c)} - _BUILT_IN
    trusted |= {"git"} & {words[0] for words in lines}
    if any(_is_replaced(name, cwd, authority, search_path) for name in trusted):
        return True
    if "git" not in trusted:
        return False
    folders = {cwd}
    for target in _moves(lines):
        # Which of the line's moves happen is not known, so each counts from every folder so far.
        reached = {resolve(folder, target) for folder in folders}
        reached |= {resolve(Path(os.path.normpath(folder / target)), "") for folder in folders}
        existing = {folder for folder in reached if folder.is_dir()}
        if not existing or target.startswith("-") or len(folders) > _MOST_FOLDERS:
            return True
        folders |= existing
    return not all(_is_own(folder, Path(authority.workspace), alone) for folder in folders)


def _is_replaced(name: str, cwd: Path, authority: Authority, search_path: str) -> bool:
    """Returns True if the program lies where commands write, as in an active virtualenv."""
    folders = os.pathsep.join(str(cwd / each) for each in search_path.split(os.pathsep))
    found = shutil.which(name, path=folders)
    places = (resolve(Path(found).parent, ""), resolve(Path(found), "")) if found else ()
    return any(within(place, map(Path, authority.writable)) for place in places)


def _moves(lines: list[list[str]]) -> Iterator[str]:
    """Yields the folders that `cd` and `git -C` are given. A dash stands for an unknown one."""
    for name, *arguments in lines:
        if name == "cd":
            yield arguments[0] if len(arguments) == 1 else "-"
        elif name == "git":
            for before, (option, value) in zip(
                ["-", *arguments], pairwise(arguments), strict=False
            ):
                if not option.startswith("-") and before not in ("-C", "-c"):
                    break  # This is the subcommand, which may have a -C of its own.
                if option == "-C":
                    yield value


def _is_own(folder: Path, workspace: Path, alone: bool) -> bool:
    """Returns True if git, started in the folder, finds the workspace's repository or submodule."""
    if folder == workspace:
        return True
    if (repository := find_repository(workspace)) is None:
        return False
    tops = {workspace, repository.root, *(link.parent for link in repository.submodule_links())}
    for each in (folder, *folder.parents):
        if each in tops:
            return alone or each == folder
        if os.path.lexists(each / ".git") or os.path.lexists(each / "HEAD"):
            break
    return False
