"""Writes the diff of a work tree's uncommitted changes."""

import asyncio
import hmac
import os
import secrets
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from tandem_protocol.diffs import names_in
from tandem_server.core.boundaries import UNREADABLE_NAMES, Boundaries
from tandem_server.core.errors import FileError
from tandem_server.core.files import stamp_of
from tandem_server.workspace.files import open_folder, state_in
from tandem_server.workspace.git import GitError, git
from tandem_server.workspace.git_diff import (
    MAX_DIFF_CHARS,
    file_diff,
    join_up_to_limit,
)

# With a key, nobody can test guesses at a masked secret against the version of its file.
VERSION_KEY = secrets.token_bytes()


async def work_tree(cwd: str) -> Path:
    """Returns the top of the git work tree that the resolved path `cwd` lies in."""
    found = await git(cwd, "rev-parse", "--show-toplevel", check=False)
    top = Path(found.text)
    if found.status or not Path(cwd).is_relative_to(top):
        raise GitError(
            f"{cwd} is not in a git work tree, so it has no uncommitted changes to show. "
            f"Ask for one turn's diff instead. {found.log_complaint()}".strip()
        )
    return top


async def head_or_empty_tree(top: Path) -> str:
    base = await git(top, "rev-parse", "--verify", "--quiet", "HEAD", check=False)
    if base.status:  # No commit yet.
        base = await git(top, "hash-object", "-t", "tree", os.devnull)
    return base.text


def section_token(top: Path, section: str) -> str:
    """Returns a token that changes whenever a file or its section of the uncommitted diff does."""
    name = names_in(section)[1]
    state = section, str(top), name and stamp_of(str(top / name))
    return hmac.new(VERSION_KEY, ascii(state).encode(), "sha256").hexdigest()[:32]


async def uncommitted_diff(cwd: str, boundaries: Boundaries) -> str:
    """Returns the diff of the work tree against HEAD, including untracked files.

    It covers the whole repository that the resolved path `cwd` lies in, except for hidden paths.
    The repository is only read.
    """
    top = await work_tree(cwd)
    if any(top.is_relative_to(hidden) for hidden in boundaries.hidden):
        raise GitError(f"{top} is a protected folder, so its changes are not shown.")
    paths = [
        *(f":(exclude,glob,icase)**/{n}{below}" for n in UNREADABLE_NAMES for below in ("", "/**")),
        *(
            f":(exclude,literal,icase){hidden.relative_to(top)}"
            for hidden in boundaries.hidden
            if hidden.is_relative_to(top)
        ),
    ]
    base = await head_or_empty_tree(top)
    # A character takes at most four bytes, so if git's output is cut, the diff is marked as cut.
    limit = 4 * MAX_DIFF_CHARS + 4
    tracked = await git(top, "diff-index", "-p", "-M", base, "--", *paths, limit=limit)
    others = await git(top, "ls-files", "-z", "--others", "--exclude-standard", "--", *paths)
    untracked = additions(top, others.text.split("\0")[:-1])
    sections = chain([tracked.output.decode(errors="replace")], untracked)
    return await asyncio.to_thread(join_up_to_limit, sections)


def additions(top: Path, names: list[str]) -> Iterator[str]:
    """Yields the part of a diff that adds each of these untracked files. It blocks."""
    for name in names:
        path = top / name
        try:
            with open_folder(path.parent) as folder:
                state = state_in(folder, path)
        except (OSError, FileError):  # Too large, unreadable, or a repository of its own.
            yield from file_diff(name, None, (0, b"\0"))
        else:
            yield from file_diff(name, None, (state.mode, state.data) if state else None)
