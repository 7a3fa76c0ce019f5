"""Has a person asked before a command commits or pushes the real value of a secret.

The model sees only masks, so it takes a file with such a value for a harmless template.
"""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from tandem_protocol.text import first_few
from tandem_server.agent.feature import CheckedCall, Objection, TurnPart
from tandem_server.agent.turn import Turn
from tandem_server.core.command_kinds import after_git_options, harmless_with
from tandem_server.core.secret_files import mentioned_files
from tandem_server.core.secrets import mask_for
from tandem_server.core.shell import commands_in
from tandem_server.core.shell_parser import EXPANSION, Command
from tandem_server.threads.feature import Feature
from tandem_server.threads.live import LiveThread
from tandem_server.workspace.git import GitError, git
from tandem_server.workspace.masks import added_secrets
from tandem_server.workspace.uncommitted import additions, head_or_empty_tree, work_tree

MAX_DIFF_BYTES = 64 << 20
# The others commit what is staged when they are told to continue.
_COMMITS = {"commit", "commit-tree", "am", "cherry-pick", "merge", "rebase", "revert"}
_SENDS = {"push", "send-email", "send-pack"}
_STAGES = {"add", "stage", "update-index"}
_MAY_MATTER = re.compile(r"\b(git|gh)\b").search
_TAKES_MESSAGE = re.compile(r"-\w*[mF]|--message|--file").fullmatch
_SPLIT = (
    "Refused, and nothing ran. Tandem checks what git would commit or push for secrets, and "
    "cannot see what the start of this line would leave. Run `git {}` in a command of its own."
)


class GitCall(Struct, frozen=True):
    """One call of git in a command line, with the folder that it runs in."""

    folder: str
    subcommand: str
    args: list[str]

    @property
    def operands(self) -> list[str]:
        pairs = pairwise(["", *self.args])
        return [word for before, word in pairs if word[:1] != "-" and not _TAKES_MESSAGE(before)]

    def has(self, option: str) -> bool:
        return any(re.fullmatch(option, word) for word in self.args)

    def stages(self, path: Path, tracked: bool) -> bool:
        """Tells whether the call may take this file's changes from the work tree."""
        if self.subcommand in _STAGES:
            if not self.operands:
                return tracked or not self.has("-u|--update")
        elif self.subcommand != "commit" or not tracked:
            return False
        elif self.has(r"-[a-ln-z]*a.*|--all"):
            return True
        return any(_may_name(each, self.folder, str(path)) for each in self.operands)


def _may_name(pathspec: str, folder: str, path: str) -> bool:
    if EXPANSION in pathspec or pathspec.startswith((":", "~")) or "{" in pathspec:
        return True
    full = os.path.normpath(os.path.join(folder, pathspec))
    return f"{path}/".startswith(f"{full}/") or fnmatchcase(f"{path}/", f"{full}/*")


def _git_calls(commands: Sequence[Command], cwd: str) -> Iterator[GitCall]:
    """Yields the calls of git. If the folder of one cannot be told, it is the last known one."""

    def entered(folder: str, name: str) -> str:
        return os.path.realpath(path) if os.path.isdir(path := Path(folder, name)) else folder

    for command in filter(lambda each: each.words, commands):
        program, args = command.words[0].as_program().text, command.words[1:]
        words = [word.text for word in args]
        if program in ("cd", "pushd") and words:
            cwd = entered(cwd, words[-1])
        elif program == "gh" and (words[:2] == ["pr", "create"] or "--push" in words):
            yield GitCall(cwd, "push", [])
        elif program == "git" and (rest := [word.text for word in after_git_options(args)]):
            folder = cwd
            for option, value in pairwise(words[: -len(rest)]):
                folder = entered(folder, value) if option == "-C" else folder
            yield GitCall(folder, rest[0], rest[1:])


class TurnCommits(TurnPart):
    """Looks for secrets in what one turn's commands would commit or push."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def before_call(self, call: CheckedCall) -> Objection | None:
        key = {"exec_command": "cmd", "write_stdin": "chars"}.get(call.name)
        if not (key and _MAY_MATTER(line := str(call.arguments.get(key, "")))):
            return None
        cwd = os.path.join(self._turn.authority.workspace, str(call.arguments.get("workdir", "")))
        calls, too_late = await asyncio.to_thread(self._read_line, line, cwd)
        if too_late:
            return Objection("secrets", "the line must be split", _SPLIT.format(too_late))
        found: dict[str, str] = {}
        try:
            for folder in dict.fromkeys(each.folder for each in calls):
                if top := await self._repository_at(folder):
                    found |= await self._found_in(top, folder, calls)
        except GitError as error:
            return Objection("secrets", f"Tandem cannot check this for secrets. {error}")
        if not found:
            return None
        places = first_few([f"{names} is in {path}" for path, names in found.items()], 5, "; of ")
        return Objection(
            "secrets",
            f"The real value of {places}, which this would commit or push. Tandem only shows it "
            "masked. Take it out of the file, the index and any commit first.",
        )

    def _read_line(self, line: str, cwd: str) -> tuple[list[GitCall], str | None]:
        """Returns the calls to check, and the subcommand that cannot be checked ahead. It blocks.

        An unchecked commit stays on this machine, and its push is checked. So a line may write
        files and then commit, unless it plainly handles secrets, but may not push as well.
        """
        secrets, commands = self._turn.workspace.secrets, commands_in(line)
        calls = list(_git_calls(commands, os.path.realpath(cwd)))
        used = {each.subcommand for each in calls}
        if not used & (_COMMITS | _SENDS):
            return [], None
        secrets.refresh(line, cwd)
        if secrets.any_readable and "commit" in used:
            others = (each for each in commands if not any(_git_calls([each], cwd)))
            writes = not all(map(harmless_with, others))
            variables = "".join(map(mask_for, re.findall(r"\$\{?(\w+)", line)))
            handles_secrets = mentioned_files(line) or secrets.masks_in(variables)
            if "init" in used or (writes and handles_secrets):
                return [], "commit"
            if writes and used & _SENDS:
                return [], min(used & _SENDS)
        return calls if secrets else [], None

    async def _repository_at(self, folder: str) -> Path | None:
        try:
            top = await work_tree(folder)
        except GitError:  # The command's own git will say what is wrong.
            return None
        return None if self._is_hidden(top) else top

    def _is_hidden(self, path: Path) -> bool:
        """Tells whether the turn's commands are kept from a path, and so must learn nothing."""
        return self._turn.authority.sandboxed and self._turn.workspace.boundaries.hides(str(path))

    async def _found_in(self, top: Path, folder: str, calls: list[GitCall]) -> dict[str, str]:
        """Returns the names of the secrets that the calls in a folder would add, by file."""
        secrets, found = self._turn.workspace.secrets, dict[str, str]()
        for call in (each for each in calls if each.folder == folder):
            if call.subcommand in _SENDS:
                diff = await _diff(top, "log", "--format=", *_unpushed(call))
                found |= await asyncio.to_thread(added_secrets, secrets, diff)
            elif call.subcommand in _COMMITS and not call.has("--abort|--quit"):
                base = await head_or_empty_tree(top)
                staged = await _diff(top, "diff-index", "--cached", base, "--")
                changed = await _diff(top, "diff-index", base, "--")
                new = await _untracked(top, calls)
                found |= await asyncio.to_thread(self._committed, top, calls, staged, changed, new)
        return found

    def _committed(
        self, top: Path, calls: list[GitCall], staged: str, changed: str, new: list[str]
    ) -> dict[str, str]:
        secrets = self._turn.workspace.secrets

        def is_taken(name: str, tracked: bool = True) -> bool:
            path = top / name
            return any(call.stages(path, tracked) for call in calls) and not self._is_hidden(path)

        # Staging a file again replaces what was staged of it.
        found = {p: names for p, names in added_secrets(secrets, staged).items() if not is_taken(p)}
        found |= {p: names for p, names in added_secrets(secrets, changed).items() if is_taken(p)}
        for section in additions(top, [name for name in new if is_taken(name, tracked=False)]):
            found |= added_secrets(secrets, section)
        return found


def _unpushed(call: GitCall) -> list[str]:
    """Returns the arguments with which `git log` lists the commits that a push may send."""
    sources = [each.removeprefix("+").partition(":")[0] for each in call.operands[1:]]
    groups = ["--branches"] * call.has("--all|--branches|--mirror")
    groups += ["--tags"] * call.has("--tags|--mirror")
    # A word that names no commit may be an option's value, or an expansion.
    named = [each for each in sources if re.fullmatch(r"[\w@][^\0]*", each)]
    return ["--ignore-missing", *groups, "HEAD", *named, "--not", "--remotes", "--"]


async def _untracked(top: Path, calls: list[GitCall]) -> list[str]:
    adding = [each for each in calls if each.subcommand in _STAGES]
    if not adding:
        return []
    listed = await git(top, "ls-files", "-z", "--others", "--exclude-standard")
    names = listed.text.split("\0")[:-1]
    if forced := [each for each in adding if each.has(r"-\w*f\w*|--force")]:
        listed = await git(top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")
        ignored = listed.text.split("\0")[:-1]
        names += await asyncio.to_thread(
            lambda: [n for n in ignored if any(each.stages(top / n, False) for each in forced)]
        )
    return names


async def _diff(top: Path, command: str, *arguments: str) -> str:
    form = ("-p", "-M", "-U0", "--no-color", "--src-prefix=a/", "--dst-prefix=b/")
    done = await git(top, command, *form, *arguments, limit=MAX_DIFF_BYTES)
    if done.cut:
        raise GitError(f"Its changes are over {MAX_DIFF_BYTES >> 20} MiB.")
    return done.output.decode(errors="replace")


class CommitsFeature(Feature):
    """Guards every turn but another agent's task, whose commands cannot see git's data."""

    serves_subagents = True

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        return TurnCommits(turn)
