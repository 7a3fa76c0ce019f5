"""Lists every command that a command line may run, also through wrappers such as `sudo`."""

import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice, pairwise

from msgspec.structs import replace

from tandem_server.core.command_kinds import after_git_options
from tandem_server.core.shell_parser import (
    ANYTHING,
    EXPANSION,
    Command,
    Word,
    hidden,
    split_script,
)

SHELLS = {"sh", "bash", "rbash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"}
# Each has its short options that take a value, and the number of operands before the command.
WRAPPERS = {
    **dict.fromkeys(("builtin", "busybox", "command", "coproc", "nohup", "setsid"), ("", 0)),
    **dict.fromkeys(("chronic", "fakeroot", "pkexec", "unbuffer", "unshare"), ("", 0)),
    **dict.fromkeys(("chroot", "chrt", "taskset"), ("", 1)),
    "doas": ("uC", 0),
    "env": ("uCa", 0),
    "exec": ("a", 0),
    "flock": ("wE", 1),
    "ionice": ("cn", 0),
    "nice": ("n", 0),
    "npx": ("p", 0),
    "stdbuf": ("ioe", 0),
    "strace": ("abeEIoOpPsSuX", 0),
    "sudo": ("CDghpRrTtUu", 0),
    "time": ("fo", 0),
    "timeout": ("ks", 1),
    "uvx": ("pw", 0),
    "watch": ("nq", 0),
    "xargs": ("adEILnPs", 0),
}
# These programs are wrappers only with the given subcommand.
RUNNERS = {
    **dict.fromkeys(("uv", "poetry", "pipenv", "pdm", "hatch", "conda"), "run"),
    **dict.fromkeys(("npm", "pnpm", "yarn", "bundle"), "exec"),
}
# For these programs, the value of -c is a script.
_DASH_C = {"su", "runuser", "script", "flock", "npx"}
_BUILTINS = {"eval", "trap", "alias", "source", ".", "hash", "parallel"}
RUN_OTHERS = {*SHELLS, *WRAPPERS, *_DASH_C, *_BUILTINS}

_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}
_STDIN = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")
# Bash runs a substitution in an array's subscript, quoted or not, when it evaluates the name.
_SUBSCRIPT = re.compile(r"(?>.*?\w\[).*?(\$[({]|`)", re.DOTALL)
_EVALUATE_NAMES = {"[", "test", "printf", "read", "let", "declare", "local", "typeset", "unset"}
_EVALUATE_NAMES |= {"export", "readonly", "mapfile", "readarray", "getopts"}
# The lookahead lets a `>` that is only quoted text swallow no real redirect after it.
_REDIRECT = re.compile(
    r"""(?<![<>])(<>?|>[>|]?)(?=[ \t]*(?:(["'])([^\s"'][^\n"']*)\2|["']?([^\s"'<>|&;()]+)))"""
)
# After one of these, a line may be back in a folder that it had left.
_MAY_RETURN = re.compile(r"""[("']\s*cd\b|\bcd -(?![\w-])|\bpopd\b""")

Words = tuple[Word, ...]
Inner = Iterator[Command | str]

MAX_CHARS = 65_536
MAX_DEPTH = 16
MAX_COMMANDS = 1000
MAX_FOLDERS = 8
# In an invalid script, the parser's time grows with the square of the pipes and parentheses.
MAX_OPENERS = 2000


def with_folders(line: str, cwd: str, home: str) -> Iterator[tuple[Command, str]]:
    """Yields each command with each folder that it may work in, after `cd` and git's `-C`.

    It blocks. A folder that does not exist yet counts along with the one before it.
    """

    def enter(folders: list[str], name: str, may_stay: bool = False) -> list[str]:
        name = re.sub(r"^~(?=/|$)", lambda _: home, name)
        paths = [os.path.normpath(os.path.join(folder, name)) for folder in folders]
        found = [os.path.realpath(path) for path in paths if os.path.isdir(path)]
        if may_stay or len(found) < len(paths):
            found += [*folders, *(path for path in paths if not os.path.isdir(path))]
        return list(dict.fromkeys(found))[:MAX_FOLDERS]

    folders, may_return = [os.path.realpath(cwd)], bool(_MAY_RETURN.search(line))
    for command in filter(lambda each: each.words, commands_in(line)):
        program, args, own = command.words[0].as_program().text, command.words[1:], folders
        if program in ("cd", "pushd") and args:
            folders = enter(folders, args[-1].text, may_return)
        elif program == "git":
            for option, value in pairwise(args[: len(args) - len(after_git_options(args))]):
                own = enter(own, value.text) if option.text == "-C" else own
        yield from ((command, folder) for folder in own)


def inner_commands(command: Command) -> Inner:
    """Yields the commands that `command` runs in its turn. A string is a whole script."""
    if not command.words:
        return
    program, args = command.words[0].as_program(), command.words[1:]
    name = program.text
    if not program.splits and any(map(program.may_be, RUN_OTHERS)):
        yield hidden("a program that is named by an expansion may run another")
    if name in _DASH_C:
        yield from _option_script(args, "c", "--command")
    if name in SHELLS:
        yield from _shell(args, command.stdin)
    elif name in WRAPPERS:
        for words in _wrapped(args, *WRAPPERS[name]):
            yield from _run_by(name, args[: len(args) - len(words)], words, command.stdin)
    elif name in RUNNERS and args[:1] == (Word(RUNNERS[name]),):
        yield from (Command(words) for words in _wrapped(args[1:], "np", 0) if words)
    elif name == "find":
        yield from _find(args)
    elif name in ("eval", "trap"):
        args = args[1:] if args[:1] == (Word("--"),) else args
        yield from _script(args if name == "eval" else args[:1])
    elif name == "alias":
        yield from (f"{w.text.partition('=')[2]} {EXPANSION}" for w in args if "=" in w.text)
    elif name in ("source", ".") and args:
        yield from _script_file(args[0], command.stdin)
    elif name == "parallel" or (name == "hash" and Word("-p") in args):
        yield hidden(f"`{name}` puts commands together as it runs")
    elif name in _EVALUATE_NAMES and any(_SUBSCRIPT.match(word.text) for word in args):
        yield hidden("an array's subscript may run a command")
    elif name in _EVALUATE_NAMES and _names_variable(name, args):
        # It can set PATH, and `a[_]` evaluates the last argument of the command before.
        yield Command((), "it sets or evaluates a variable")


def _names_variable(name: str, args: Words) -> bool:
    return name not in ("[", "test", "printf") or any(word.text.startswith("-v") for word in args)


def _wrapped(args: Words, valued: str, operands: int) -> Iterator[Words]:
    """Yields each tail of `args` that may be the wrapped command.

    There can be several, since a long option may or may not take a value.
    """
    places = {(0, operands)}
    while places:
        places.remove(place := min(places))
        at, left = place
        if at >= len(args) or args[at].splits:
            yield args[at:]
        elif (text := args[at].text).startswith("--"):
            places.add((at + 1, left))
            if text != "--" and "=" not in text and at + 2 < len(args):
                places.add((at + 2, left))
        elif text.startswith("-"):
            first = next((n for n, letter in enumerate(text) if letter in valued), None)
            takes_next = first == len(text) - 1 and not any(w.splits for w in args[at + 1 : at + 2])
            places.add((at + 1 + takes_next, left))
        elif "=" in text:
            places.add((at + 1, left))
        elif left:
            places.add((at + 1, left - 1))
        else:
            yield args[at:]


def _run_by(name: str, options: Words, words: Words, stdin: Word | None) -> Inner:
    texts = [word.text for word in options]
    if name == "env" and (split := _option_at(options, "S", "--split-string")) is not None:
        rest = [re.sub(r"^(--[\w-]+=?|-\w*?S)", "", texts[split]), *texts[split + 1 :]]
        yield " ".join(("env", *rest, *(word.text for word in words)))
        yield hidden("`env -S` splits its command by rules of its own")
    elif name in ("sudo", "doas") and not words and {"-s", "-i", "--shell", "--login"} & {*texts}:
        yield from _shell((), stdin)
    elif not words or (name == "command" and {"-v", "-V"} & {*texts}):
        return
    elif name == "watch":
        yield from _script(words)
    elif name == "xargs":
        if (at := _option_at(options, "[Ii]", "--replace")) is not None:
            mark = re.sub(r"^(--replace=?|-\w*?[Ii])", "", texts[at])
            mark = mark or (texts[at + 1] if texts[at].endswith("I") and texts[at + 1 :] else "{}")
            yield Command(_filled(words, mark, "*"))
        else:
            yield Command((*words, ANYTHING))
    else:
        sets = any("=" in text and not text.startswith("-") for text in texts)
        yield Command(words, "it sets a variable" if sets else None, stdin)


def _option_at(args: Words, short: str, long: str) -> int | None:
    pattern = re.compile(rf"-[A-Za-z0-9]*?{short}|{long}")
    return next((n for n, word in enumerate(args) if pattern.match(word.text)), None)


def _option_script(args: Words, short: str, long: str) -> Inner:
    if (at := _option_at(args, short, long)) is not None:
        attached = re.sub(rf"^({long}=?|-\w*?{short})", "", args[at].text)
        yield from _script((replace(args[at], text=attached),) if attached else args[at + 1 :][:1])


def _script(words: Words) -> Inner:
    yield " ".join(word.text for word in words)
    if not all(word.known for word in words):
        yield hidden("it runs a script that has an expansion")


def _shell(args: Words, stdin: Word | None) -> Inner:
    letters, at = "", 0
    while at < len(args) and (text := args[at].text).startswith(("-", "+")) and args[at].known:
        if text in ("--version", "--help"):
            return
        short = "c" if text == "--command" else "" if text.startswith("--") else text
        letters += short
        at += 1 + short.lower().count("o") + (text in ("--rcfile", "--init-file"))
    if "c" in letters:
        yield from _script(args[at : at + 1])
    else:
        from_stdin = "s" in letters or at >= len(args)
        yield from _script_file(Word(_STDIN[0]) if from_stdin else args[at], stdin)


def _script_file(path: Word, stdin: Word | None) -> Inner:
    if path.text.startswith(_STDIN):
        yield from _script((stdin,)) if stdin else [hidden("a shell runs what its input holds")]
    elif path.splits or path.may_be("-c"):
        yield hidden("it runs a script that has an expansion")


def _find(args: Words) -> Inner:
    start = None
    for at, word in enumerate((*args, Word(";"))):
        if start is None and word.text in _FIND_ACTIONS:
            start = at + 1
        elif start and (word.text == ";" or (word.text == "+" and args[at - 1].text == "{}")):
            yield Command(_filled(args[start:at], "{}", "[!-]*"))
            start = None
    if any(word.splits for word in args):
        yield hidden("an unquoted expansion may give `find` a command")


def _filled(words: Words, mark: str, pattern: str) -> Words:
    return tuple(
        Word(w.text.replace(mark, EXPANSION), pattern if w.text == mark else "*")
        if mark in w.text
        else w
        for w in words
    )


def commands_in(line: str) -> list[Command]:
    """Lists the commands, outermost first. Whatever lies past a limit is one hidden command."""
    if len(line) > MAX_CHARS:
        return [hidden(f"it is longer than {MAX_CHARS:,} characters")]
    found: list[Command] = []
    pending: deque[tuple[Command | str, int]] = deque([(line, 0)])
    room, chars = MAX_COMMANDS, MAX_CHARS * 4
    while pending:
        item, depth = pending.popleft()
        chars -= len(item if isinstance(item, str) else item.words)
        if depth > MAX_DEPTH or chars < 0:
            return [*found, hidden("it is nested too deeply to follow")]
        inner: list[tuple[Command | str, int]]
        if isinstance(item, str) and sum(map(item.count, "|(")) > MAX_OPENERS:
            inner = [(hidden(f"it has more than {MAX_OPENERS:,} pipes and parentheses"), depth)]
        elif isinstance(item, str):
            commands, scripts = split_script(item)
            inner = [(each, depth) for each in commands]
            inner += ((each, depth + 1) for each in scripts)
        else:
            found.append(item)
            inner = [(each, depth + 1) for each in islice(inner_commands(item), room + 1)]
        if len(inner) > room:
            found.append(hidden(f"it has more than {MAX_COMMANDS:,} commands"))
        pending += inner[:room]
        room = max(0, room - len(inner))
    return list(dict.fromkeys(found))


def redirects_in(line: str) -> list[tuple[str, bool]]:
    """Lists the files that a line seems to redirect, each with whether it is written.

    This searches the text, so it also covers a line that is too long or too odd to parse.
    """
    return [(quoted or bare, ">" in sign) for sign, _, quoted, bare in _REDIRECT.findall(line)]
