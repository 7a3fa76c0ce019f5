"""Recognises the commands that only read, and the everyday commands that write git's data.

These tables decide which commands an approval covers. The sandbox bounds what they can do.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from tandem_server.core.shell_parser import ANYTHING, EXPANSION, HERE_DOCUMENT, Command, Word

_PRINTERS = {":", "cd", "echo", "false", "printf", "pwd", "true"}
_FILE_READERS = {"[", "cat", "cut", "diff", "grep", "head", "ls", "nl", "tail", "test", "tr", "wc"}
# With only these arguments, a filter reads nothing but its input.
_COUNT = re.compile(r"-[nclw]?\d*")
_GREP_OPTIONS = re.compile(r"-[EFcinovw]+|-[ABCm]\d+")

_GIT_READERS = {"cat-file", "describe", "log", "ls-files", "ls-tree", "merge-base", "rev-list"}
_GIT_READERS |= {"rev-parse", "shortlog", "show", "show-ref", "status"}
# These can be made to show a file outside the repository.
_GIT_FILE_READERS = {"blame", "diff", "grep"}
# These subcommands only list, if their arguments have this form.
_GIT_LISTINGS = {
    "branch": r"(?:(?:-[arv]+|--all|--list|--show-current|--(?:no-)?merged) )*",
    "reflog": r"(?:show )?(?:-n? ?\d+ )?",
    "remote": r"(?:-v )?",
    "stash": r"(?:list|show) .*",
    "tag": r"(?:(?:-l|--list) .*)?",
}
_GIT_WRITERS = {"add", "am", "apply", "branch", "checkout", "cherry-pick", "commit", "merge", "mv"}
_GIT_WRITERS |= {"rebase", "reset", "restore", "revert", "rm", "stash", "switch", "tag"}
_GIT_TRANSFERS = {"fetch", "pull", "push"}
_GIT_TRACKERS = {"branch", "checkout", "switch", *_GIT_TRANSFERS}
_GIT_VALUED = {"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env"}
_GIT_VALUED |= {"--super-prefix", "--attr-source", "--shallow-file"}
_TAKE_GLOBS = {"add", "diff", "log", "mv", "restore", "rm", "status"}
_HARMLESS_SETTING = re.compile(r"user\.(name|email)=.*|core\.editor=(true|:)|commit\.gpgsign=false")
# These options name a program, or a file to write. Git takes any unambiguous start of each.
_PROGRAM_OPTIONS = {"--exec", "--open-files-in-pager", "--output", "--receive-pack", "--strategy"}
_PROGRAM_OPTIONS |= {"--upload-pack", "--unsafe-paths"}
_DOWNLOADS = re.compile(
    r"(\S*/)?((npm|pnpm|yarn|bun) (install|i|ci|add|update)|(uv |python\S* -m )?pip3? install"
    r"|(uv|poetry) (add|sync|lock|install)|cargo (add|fetch|install|update)|git clone"
    r"|go (get|mod download|mod tidy)|(bundle|gem|composer) install)( |$)"
)
_PROGRAM_LETTERS = {"grep": "O", "merge": "s", "pull": "s", "rebase": "sx"}


class _GitCall(Struct, frozen=True):
    subcommand: str
    args: list[str]

    @property
    def only_reads(self) -> bool:
        if pattern := _GIT_LISTINGS.get(self.subcommand):
            return re.fullmatch(pattern, "".join(f"{arg} " for arg in self.args)) is not None
        return self.subcommand in _GIT_READERS | _GIT_FILE_READERS

    @property
    def names_a_program(self) -> bool:
        letters = _PROGRAM_LETTERS.get(self.subcommand)
        for name in (arg.partition("=")[0] for arg in self.args):
            if len(name) > 2 and any(option.startswith(name) for option in _PROGRAM_OPTIONS):
                return True
            if letters and re.match(rf"-[A-Za-z]*[{letters}]", name):
                return True
        return False


def _git_call(command: Command) -> _GitCall | None:
    """Returns the call of git, unless it has expansions or options that could do anything."""
    words = [word.text for word in command.words]
    if words[:1] != ["git"] or (command.opaque and not reads_message(command)):
        return None
    at = 1
    while at + 1 < len(words):
        if words[at] == "--no-pager":
            at += 1
        elif words[at] == "-C" or (
            words[at] == "-c" and _HARMLESS_SETTING.fullmatch(words[at + 1])
        ):
            at += 2
        else:
            break
    if at >= len(words) or any(EXPANSION in word for word in words):
        return None
    literal = command.words[: at + 1] if words[at] in _TAKE_GLOBS else command.words
    call = _GitCall(words[at], words[at + 1 :])
    return call if all(word.known for word in literal) and not call.names_a_program else None


def after_git_options(args: tuple[Word, ...]) -> tuple[Word, ...]:
    """Returns git's subcommand and its arguments, or `ANYTHING` if an expansion hides them."""
    at = 0
    while at < len(args) and args[at].text.startswith("-"):
        at += 2 if args[at].text in _GIT_VALUED else 1
    unsure = any(word.splits or word.may_be("-C") for word in args[at : at + 1])
    return (ANYTHING,) if unsure or any(word.splits for word in args[:at]) else args[at:]


def reads_message(command: Command) -> bool:
    """Returns True for a `git commit` or `git tag` whose input is a here-document of plain text."""
    is_plain = command.opaque == HERE_DOCUMENT and command.stdin and command.stdin.known
    words = [word.text for word in command.words[:2]]
    return bool(is_plain) and words in (["git", "commit"], ["git", "tag"])


def is_git_write(command: Command) -> bool:
    """Returns True for an everyday git command that changes the local repository."""
    call = _git_call(command)
    return call is not None and call.subcommand in _GIT_WRITERS and not call.only_reads


def harmless_with(command: Command) -> frozenset[str]:
    """Returns the escalations that would give a read-only command nothing of use.

    It is empty for any other command. The network comes with registries' tokens, and no sandbox
    with every hidden file, so those two are only for commands that open no file of their choice.
    """
    if call := _git_call(command):
        if not call.only_reads:
            return frozenset()
        return frozenset({"git"} if call.subcommand in _GIT_FILE_READERS else {"git", "network"})
    if command.opaque or not command.words or any(EXPANSION in w.text for w in command.words):
        return frozenset()
    name, *args = (word.text for word in command.words)
    if all(word.known for word in command.words) and _opens_no_file(name, args):
        return frozenset({"git", "network", "unsandboxed"})
    return frozenset({"git"} if name in _PRINTERS | _FILE_READERS else ())


def _opens_no_file(name: str, args: list[str]) -> bool:
    if name == "grep":
        operands = [arg for arg in args if not _GREP_OPTIONS.fullmatch(arg)]
        return len(operands) == 1 and not operands[0].startswith("-")
    if name in ("cat", "head", "tail", "wc"):
        counts = re.sub(r"(-[nc]) \+?(?=\d)", r"\1", " ".join(args)).split(" ")
        return not args or all(map(_COUNT.fullmatch, counts))
    return name in _PRINTERS


def only_reads(commands: Sequence[Command]) -> bool:
    return all(map(harmless_with, commands))


def git_needs(commands: Sequence[Command]) -> frozenset[str]:
    """Returns the escalations that a line's git commands are known to need."""
    calls = [call for call in map(_git_call, commands) if call]
    if any(call.subcommand in _GIT_TRANSFERS for call in calls):
        return frozenset({"git", "network"})
    return frozenset({"git"} if any(map(is_git_write, commands)) else ())


def git_writes(commands: Sequence[Command]) -> list[str]:
    """Returns the subcommands with which a line may change a repository's data or a remote."""
    found = []
    for command in commands:
        if call := _git_call(command):
            found += [] if call.only_reads else [call.subcommand]
        elif [word.text for word in command.words[:1]] == ["git"]:  # As with `-m "$(cat file)"`.
            found += (word.text for word in command.words[1:2])
    return [name for name in found if name in _GIT_WRITERS | _GIT_TRANSFERS]


def likely_needs(commands: Sequence[Command]) -> frozenset[str]:
    """Returns the escalations that a line will probably need. It is a forecast, and grants none."""
    lines = (" ".join(word.text for word in each.words).strip() for each in commands)
    needs = {"network"} if any(map(_DOWNLOADS.match, lines)) else set()
    return git_needs(commands) | needs | ({"git"} if git_writes(commands) else set())


def sets_tracking(commands: Sequence[Command]) -> bool:
    """Returns True if a line may change branches' settings, and runs only git and readers."""
    others = [command for command in commands if not harmless_with(command)]
    subcommands = {call.subcommand if (call := _git_call(each)) else "" for each in others}
    return bool(subcommands & _GIT_TRACKERS) and subcommands <= _GIT_WRITERS | _GIT_TRANSFERS
