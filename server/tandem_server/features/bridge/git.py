"""The tool through which a task reads git's log and diffs.

A task's commands never see git's data, whose objects hold every version of every file. The daemon
runs git for it instead, on commits alone, and leaves out each path that the task may not read.
"""

import asyncio
import os
import re
from typing import Literal

from pydantic import Field

from tandem_protocol.items import DynamicToolCall
from tandem_server.agent.setup import Setup
from tandem_server.agent.tool import Action, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.boundaries import is_secret_path
from tandem_server.core.conversation import ToolResult
from tandem_server.core.errors import TandemError
from tandem_server.tools.base import TypedTool
from tandem_server.workspace.git import git

MAX_COMMITS = 50
MAX_FILES = 500
MAX_OUTPUT_BYTES = 40_000
# With no colon or brace, a revision names neither a file's content nor an entry of a reflog.
REVISION = re.compile(r"\w[\w./+~^-]*")
# A rename would show the lines of one name under another.
DIFF_FLAGS = ("--relative", "--no-renames", "--no-color")
ONE_LINE = "--format=%h %as %an: %s"
WHOLE_MESSAGE = "--format=commit %H%n%as %an%n%n%B"


class ReadGit(TypedTool):
    """Shows the log, a diff or a commit."""

    name = "read_git"
    description = (
        "Read git. log: commits. show: one commit. diff: the uncommitted changes, the changes "
        "since a revision, or those of a range such as main...HEAD."
    )

    command: Literal["log", "show", "diff"]
    revision: str = Field(default="HEAD", min_length=1, max_length=300)
    path: str = Field(default=".", min_length=1, description="Only this file or folder.")

    async def prepare(self, turn: Turn, item_id: str) -> Action:
        setup = turn.setup
        path = await asyncio.to_thread(setup.workspace.resolve, self.path)

        async def run() -> ToolOutput:
            text = await self._read(setup, f":(literal){path}")
            return ToolOutput(ToolResult(text=text.strip("\n") or "There is nothing to show."))

        item = DynamicToolCall(id=item_id, tool=self.name, arguments=self.model_dump())
        return Action(run, item)

    async def _read(self, setup: Setup, within: str) -> str:
        cwd = setup.authority.workspace
        first, *rest = re.split(r"(\.{2,3})", self.revision, maxsplit=1)
        commits = await _commit(cwd, first or "HEAD")
        if rest:
            if self.command == "show":
                raise TandemError("show takes one commit. For a range, use log or diff.")
            commits += rest[0] + await _commit(cwd, rest[1] or "HEAD")
        if self.command == "log":
            return await _text(cwd, "log", f"-{MAX_COMMITS}", ONE_LINE, commits, "--", within)
        if self.command == "show":
            message = await _text(cwd, "log", "-1", WHOLE_MESSAGE, commits, "--")
            changes = ("show", "--format=", "--diff-merges=first-parent", commits)
            return message + await _diff(setup, changes, within)
        diff = await _diff(setup, ("diff", commits), within)
        return diff if rest else diff + await _untracked(setup, within)


async def _commit(cwd: str, revision: str) -> str:
    """Returns the id of a commit in the history of HEAD, a branch or a tag, and so of no stash."""
    if REVISION.fullmatch(revision):
        found = await git(cwd, "rev-parse", "--verify", "-q", f"{revision}^{{commit}}", check=False)
        if found.status == 0:
            public = ("--branches", "--tags", "--remotes", "HEAD")
            if not (await git(cwd, "rev-list", "-1", found.text, "--not", *public, "--")).output:
                return found.text
    raise TandemError(
        f"No branch or tag here has a commit {revision!r}. Give one such as HEAD~2 or main, and "
        "name a file in `path`."
    )


async def _text(cwd: str, *words: str) -> str:
    result = await git(cwd, *words, limit=MAX_OUTPUT_BYTES)
    cut = "\n[The rest was cut. Ask for one path at a time.]\n" if result.cut else ""
    return result.output.decode(errors="replace") + cut


async def _names(setup: Setup, *words: str) -> tuple[list[str], list[str]]:
    """Returns the files that git lists: those that the task may read, and the others."""
    listed = await git(setup.authority.workspace, *words)
    names = list(filter(None, listed.text.split("\0")))
    if listed.cut or len(names) > MAX_FILES:
        raise TandemError(f"That has over {MAX_FILES} files. Ask for one folder, with `path`.")
    closed = await asyncio.to_thread(lambda: [n for n in names if _is_closed(setup, n)])
    return [name for name in names if name not in closed], closed


def _is_closed(setup: Setup, name: str) -> bool:
    path = os.path.join(setup.authority.workspace, name)
    try:
        setup.workspace.resolve(path)
    except TandemError:
        return True
    return is_secret_path(name) or bool(setup.read_rule(path))


async def _diff(setup: Setup, words: tuple[str, ...], within: str) -> str:
    shown, closed = await _names(setup, *words, *DIFF_FLAGS, "--name-only", "-z", "--", within)
    note = f"\n[Left out, since they are closed to this task: {len(closed)}.]" if closed else ""
    if not shown:
        return note
    # A name also matches a folder that took the file's place, so the closed ones are named too.
    paths = [f":(literal){name}" for name in shown] + [f":(exclude,literal){n}" for n in closed]
    return await _text(setup.authority.workspace, *words, *DIFF_FLAGS, "--", *paths) + note


async def _untracked(setup: Setup, within: str) -> str:
    flags = "--others", "--exclude-standard", "--directory", "--no-empty-directory", "-z"
    shown, _ = await _names(setup, "ls-files", *flags, "--", within)
    names = os.fsencode(", ".join(shown)).decode(errors="replace")
    return f"\nUntracked: {names}" if shown else ""
