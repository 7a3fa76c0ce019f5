"""Has a person asked before a command commits or pushes the real value of a secret.

The model sees only masks, so it takes a file with such a value for a harmless template.
"""

import asyncio
import os
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from tandem_protocol.diffs import file_sections, names_in
from tandem_protocol.text import first_few
from tandem_server.agent.feature import CheckedCall, Objection, TurnPart
from tandem_server.agent.turn import Turn
from tandem_server.core.check_commands import only_tidies
from tandem_server.core.command_kinds import after_git_options, harmless_with
from tandem_server.core.secret_files import mentioned_files
from tandem_server.core.secrets import mask_for
from tandem_server.core.shell import commands_in, inner_commands, with_folders
from tandem_server.core.shell_parser import EXPANSION, Command, split_script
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
# These bring the commits that they name into the current branch.
_BRINGS = {"checkout", "cherry-pick", "merge", "rebase", "reset", "switch"}
_ADD_NO_TEXT = {"chmod", "export", "mkdir", "rm", "set", "sleep", "touch"}
_EXCLUDES = re.compile(r":(?:[!^]|\(exclude\))(.+)").fullmatch
_MAY_MATTER = re.compile(r"\b(git|gh)\b").search
_ALL = r"-[a-ln-z]*a.*|--all"
_TAKES_MESSAGE = re.compile(r"-\w*[mF]|--message|--file").fullmatch
_UNSEEN = (
    "Tandem checks what git would commit or push for secrets, and cannot see what the start of "
    "this line would leave."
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

    @property
    def may_stage(self) -> bool:
        is_wide = self.subcommand == "commit" and (self.operands or self.has(_ALL))
        return self.subcommand in _STAGES or bool(is_wide)

    def stages(self, path: Path, tracked: bool) -> bool:
        """Tells whether the call may take this file's changes from the work tree."""
        excluded = (found[1] for found in map(_EXCLUDES, self.operands) if found)
        if any(_names(each, self.folder, str(path)) for each in excluded):
            return False
        if self.subcommand in _STAGES:
            if not self.operands:
                return tracked or not self.has("-u|--update")
        elif self.subcommand != "commit" or not tracked:
            return False
        elif self.has(_ALL):
            return True
        named = [each for each in self.operands if not _EXCLUDES(each)] or self.operands
        return any(_is_vague(each) or _names(each, self.folder, str(path)) for each in named)


def _is_vague(pathspec: str) -> bool:
    return EXPANSION in pathspec or pathspec.startswith((":", "~")) or "{" in pathspec


def _names(pathspec: str, folder: str, path: str) -> bool:
    full = os.path.normpath(os.path.join(folder, pathspec))
    return f"{path}/".startswith(f"{full}/") or fnmatchcase(f"{path}/", f"{full}/*")


def _git_call(command: Command, folder: str) -> GitCall | None:
    """Returns the call of git that a command makes, if it makes one."""
    if not command.words:
        return None
    program, args = command.words[0].as_program().text, command.words[1:]
    words = [word.text for word in (after_git_options(args) if program == "git" else args)]
    if program == "gh" and (words[:2] == ["pr", "create"] or "--push" in words):
        return GitCall(folder, "push", [])
    return GitCall(folder, words[0], words[1:]) if program == "git" and words else None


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
            advice = f"Run `git {too_late}` in a command of its own."
            refusal = f"Refused, and nothing ran. {_UNSEEN} {advice}"
            return Objection("secrets", "the line must be split", refusal, shown=_UNSEEN)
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
        secrets, home = self._turn.workspace.secrets, self._turn.workspace.boundaries.homes[0]
        found = (_git_call(*each) for each in with_folders(line, cwd, home))
        calls = [call for call in found if call and os.path.isdir(call.folder)]
        used = {each.subcommand for each in calls}
        if not used & (_COMMITS | _SENDS):
            return [], None
        for folder in {each.folder for each in calls}:
            if not self._is_hidden(Path(folder)):
                secrets.survey_folder(folder)
        secrets.refresh(line, cwd)
        if secrets.any_readable and "commit" in used:
            writes = _writes_before_commit(line)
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
        own, found = [each for each in calls if each.folder == folder], dict[str, str]()
        if sent := [each for each in own if each.subcommand in _SENDS]:
            diff = await _diff(top, "log", "--format=", *_unpushed(sent, calls))
            newest = ("--count=1", "--sort=-committerdate", "--format=%(objectname)")
            remote = await git(top, "for-each-ref", *newest, "refs/remotes")
            found |= await self._new_secrets(top, remote.text, lambda: [diff])
        if any(each.subcommand in _COMMITS and not each.has("--abort|--quit") for each in own):
            base = await head_or_empty_tree(top)
            staged = await _diff(top, "diff-index", "--cached", base, "--")
            is_staging = any(each.may_stage for each in calls)
            changed = await _diff(top, "diff-index", base, "--") if is_staging else ""
            new = await _untracked(top, calls)
            diffs = partial(self._committed, top, calls, staged, changed, new)
            found |= await self._new_secrets(top, base, diffs)
        return found

    async def _new_secrets(
        self, top: Path, commit: str, diffs: Callable[[], Iterable[str]]
    ) -> dict[str, str]:
        """Returns the secrets that the diffs add, less those that a commit has beside their name.

        A `.env` often keeps the passwords of the template that it was copied from.
        """

        def search(published: str = "") -> dict[str, str]:
            secrets = self._turn.workspace.secrets
            each = (added_secrets(secrets, diff, published) for diff in diffs())
            return {path: names for found in each for path, names in found.items()}

        if not ((found := await asyncio.to_thread(search)) and commit):
            return found
        names = {f"-e{name}" for each in found.values() for name in each.split(", ")}
        lines = await git(top, "grep", "-hIF", "--no-color", *names, commit, "--", check=False)
        return await asyncio.to_thread(search, lines.output.decode(errors="replace"))

    def _committed(
        self, top: Path, calls: list[GitCall], staged: str, changed: str, new: list[str]
    ) -> Iterator[str]:
        """Yields the diff of each file that the calls would commit."""

        def is_taken(name: str, tracked: bool = True) -> bool:
            path = top / name
            return any(call.stages(path, tracked) for call in calls) and not self._is_hidden(path)

        # Staging a file again replaces what was staged of it.
        for diff, wanted in ((staged, False), (changed, True)):
            sections = (s for s in file_sections(diff) if is_taken(names_in(s)[1] or "") == wanted)
            yield from (f"diff --git {each}" for each in sections)
        yield from additions(top, [name for name in new if is_taken(name, tracked=False)])


def _writes_before_commit(line: str) -> bool:
    """Tells whether a line may put new text in a file ahead of its last commit."""

    def subcommand(command: Command) -> str | None:
        return call.subcommand if (call := _git_call(command, "/")) else None

    def may_write(command: Command) -> bool:
        if used := subcommand(command):
            return used in ("apply", "stash")
        if command.opaque or not command.words:
            return True
        # What a wrapper runs is listed too.
        is_inert = command.words[0].text in _ADD_NO_TEXT or any(inner_commands(command))
        return not (is_inert or harmless_with(command) or only_tidies(command))

    own = split_script(line)[0]
    last = max((at for at, each in enumerate(own) if subcommand(each) == "commit"), default=None)
    later = set() if last is None else set(own[last:]) - set(own[:last])
    return any(may_write(each) for each in commands_in(line) if each not in later)


def _unpushed(pushes: list[GitCall], calls: list[GitCall]) -> list[str]:
    """Returns the arguments with which `git log` lists the commits that the pushes may send."""
    sources = [s.removeprefix("+").partition(":")[0] for each in pushes for s in each.operands[1:]]
    sources += (name for each in calls if each.subcommand in _BRINGS for name in each.operands)
    groups = ["--branches"] * any(each.has("--all|--branches|--mirror") for each in pushes)
    groups += ["--tags"] * any(each.has("--tags|--mirror") for each in pushes)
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
