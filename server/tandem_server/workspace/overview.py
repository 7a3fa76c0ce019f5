"""Collects the facts about a workspace that a model would otherwise spend its first steps on."""

import asyncio
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tandem_server.core.errors import TandemError
from tandem_server.core.repository import checkout_of
from tandem_server.core.text import escape_unprintable
from tandem_server.workspace.git import GitError, git
from tandem_server.workspace.paths import Workspace

PROGRAMS = (
    *("rg", "git", "make", "python", "python3", "pytest", "uv", "node", "npm", "pnpm"),
    *("cargo", "go", "java", "cc", "jq"),
)
# Where another agent's task can run programs from.
SYSTEM_FOLDERS = ("/usr/", "/bin/")
STATUS_TIMEOUT_S = 1
MAX_STATUS_BYTES = 64 << 10
MAX_ENTRIES = 2000
LISTING_BYTES = 500
CHANGES_BYTES = 350
MAX_NAME_CHARS = 100
PLAIN_NAME = re.compile(r"[\w.@+/-]+")


async def overview(workspace: Workspace, search_path: str) -> str:
    """Describes the repository, the top-level files and the installed programs.

    It names nothing that the turn's file tools may not read, and its size is bounded.
    """
    repository, files, programs = await asyncio.gather(
        _repository(workspace),
        asyncio.to_thread(_listing, workspace),
        asyncio.to_thread(_programs, workspace, search_path),
    )
    return "\n".join([*repository, f"Top level: {files}", programs])


async def _repository(workspace: Workspace) -> list[str]:
    folder = workspace.authority.workspace
    if workspace.authority.workspace_only:  # Git's data is closed to another agent's task.
        return []
    top = await asyncio.to_thread(checkout_of, folder)
    if not await asyncio.to_thread(os.path.lexists, top / ".git"):
        return ["Not a git repository."]
    flags = ("--porcelain", "-z", "--branch", "--no-ahead-behind", "--no-renames", "-unormal")
    with suppress(GitError, TimeoutError):
        async with asyncio.timeout(STATUS_TIMEOUT_S):
            status = await git(folder, "status", *flags, ".", limit=MAX_STATUS_BYTES)
        head, *rows, _ = status.text.split("\0")
        branch = head.removeprefix("## ").partition("...")[0][:MAX_NAME_CHARS]
        changes = await asyncio.to_thread(_changes, workspace, top, rows, status.cut)
        return [f"Git branch: {escape_unprintable(branch)}", f"Uncommitted: {changes}"]
    try:  # The status is too slow in a huge repository.
        async with asyncio.timeout(STATUS_TIMEOUT_S):
            branch = (await git(folder, "branch", "--show-current")).text[:MAX_NAME_CHARS]
    except GitError:  # Git's own message is left out, because it can quote any file.
        return ["Git fails here, or is missing. `git status` says why."]
    except TimeoutError:
        return []
    return [f"Git branch: {escape_unprintable(branch) or 'none'}", "Uncommitted: not checked"]


def _changes(workspace: Workspace, top: Path, rows: list[str], cut: bool) -> str:
    below = f"{workspace.authority.workspace}/".removeprefix(f"{top}/")
    named = [(f"{row[:2].strip()} ", row[3:].removeprefix(below) or "./") for row in rows]
    return _fitted(workspace, named, CHANGES_BYTES, cut)


def _listing(workspace: Workspace) -> str:
    try:
        with os.scandir(workspace.authority.workspace) as entries:
            names = [
                f"{entry.name}/" if entry.is_dir(follow_symlinks=False) else entry.name
                for entry in islice(entries, MAX_ENTRIES)
                if entry.name != ".git"
            ]
    except OSError as error:
        return f"cannot be listed ({error.strerror})"
    names.sort(key=lambda name: (name.startswith("."), not name.endswith("/"), name))
    cut = len(names) >= MAX_ENTRIES - 1
    return _fitted(workspace, [("", name) for name in names], LISTING_BYTES, cut)


def _fitted(workspace: Workspace, named: list[tuple[str, str]], room: int, cut: bool) -> str:
    """Lists the readable paths, each after its label, as far as they fit in `room` bytes."""
    shown: list[str] = []
    for index, (label, name) in enumerate(named):
        if not _readable(workspace, name):
            continue
        if not PLAIN_NAME.fullmatch(name):
            name = escape_unprintable(json.dumps(name, ensure_ascii=False))
        if (room := room - len(f"{label}{name}, ".encode())) < 0:
            shown.append(f"and {'over ' if cut else ''}{len(named) - index} more")
            break
        shown.append(label + name)
    return ", ".join(shown) or "nothing"


def _programs(workspace: Workspace, search_path: str) -> str:
    folders = _reachable(workspace, dict.fromkeys(search_path.split(os.pathsep)))
    found = [
        name for name in PROGRAMS if any(os.access(f"{each}/{name}", os.X_OK) for each in folders)
    ]
    missing = [name for name in PROGRAMS if name not in found]
    return f"On PATH: {' '.join(found) or 'none'}. Not on PATH: {' '.join(missing) or 'none'}."


def _reachable(workspace: Workspace, folders: Iterable[str]) -> list[str]:
    return [
        folder
        for folder in filter(os.path.isabs, folders)
        if f"{folder}/".startswith(SYSTEM_FOLDERS) or _readable(workspace, folder)
    ]


def _readable(workspace: Workspace, name: str) -> bool:
    try:
        workspace.resolve(name, follow=False)
    except TandemError:
        return False
    return True
