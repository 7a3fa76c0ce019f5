"""Keeps the text of denied and hidden files out of a command's output.

Programs may read a file that a `Read` rule denies, and git's history may hold a hidden one. So git
is told to treat both as binary, and lines that still come from them are replaced.
"""

import json
import os
import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice, pairwise, takewhile
from pathlib import Path

from msgspec import Struct

from tandem_server.core.command_kinds import after_git_options
from tandem_server.core.errors import Forbidden, TandemError
from tandem_server.core.globs import Glob, escape
from tandem_server.core.repository import config_values, find_repository, read_small
from tandem_server.core.shell import with_folders
from tandem_server.core.shell_parser import Command
from tandem_server.sandbox.streams import without_controls
from tandem_server.workspace.paths import Workspace

MARK = b"[withheld: text of a denied or hidden file]"
_LONGEST_LINE = 64 << 10
_ATTRIBUTES_BYTES = 256 << 10
# What a search prints after a file's name.
_AFTER_NAME = re.compile(r"[:-](?:\d+[:-])?")
# What a search, a diff or `cat -n` prints before a line.
_DECORATIONS = [
    re.compile(each).match
    for each in (r"[-+<>]", r"\d+[:\t-]", r"[^:]+:(\d+:)?", r"\S+?-\d+-", r"\S+ \(.*? \d+\)")
]
# What may follow a file's name and is not from the file.
_NOT_TEXT = ("", " Permission denied", " Operation not permitted")
_IN_REVISION = re.compile(r"(?!-)[^:]*:(?:\d:)?(.+)").fullmatch
_SHOWS_TEXT = re.compile(r"(range-)?diff(-\w+)?|format-patch|grep|(ref)?log|show|whatchanged")
# The letters that are left out take a value, which may hold an `a`.
_AS_TEXT = re.compile(r"--text|--binary|-[^-efGILOSX]*a.*")
_DIFF_HEADER = re.compile(r'(?:---|\+\+\+) "?(?:[abciow]/)?(.*?)"?')


class Withheld(Struct, frozen=True):
    """The files whose text must not be shown."""

    globs: tuple[Glob, ...]
    # The top of the checkout, where the paths in git's output start.
    root: str
    # The lines that only these files have, without the spaces around them.
    lines: frozenset[str] = frozenset()

    __repr__ = object.__repr__  # Its fields can hold secrets.

    def covers(self, path: str, cwd: str) -> bool:
        """Tells whether a path from `cwd` or from the top of the checkout names such a file."""
        return any(_covers(self.globs, os.path.join(folder, path)) for folder in {cwd, self.root})


@lru_cache(maxsize=1024)
def _covers(globs: tuple[Glob, ...], path: str) -> bool:
    path = os.path.normpath(path)
    return any(glob.covers(path) for glob in globs)


class LineFilter:
    """Replaces the withheld lines of one command's raw output."""

    def __init__(self, withheld: Withheld, cwd: str) -> None:
        self._withheld, self._cwd = withheld, cwd
        self._open = b""
        # These are set in the rest of a long line that is withheld, and in such a file's diff.
        self._in_line = self._in_diff = False

    def feed(self, data: bytes, flush: bool = False) -> bytes:
        """Returns what may be shown. An unfinished line waits for its end, or for `flush`."""
        lines, self._open = (self._open + data).splitlines(keepends=True), b""
        if lines and not flush and lines[-1][-1] not in b"\r\n" and len(lines[-1]) < _LONGEST_LINE:
            self._open = lines.pop()
        # Floods repeat their lines, and outside a withheld part a line's place does not matter.
        plain = set[bytes]()
        for index, line in enumerate(lines):
            if self._in_line or self._in_diff:
                lines[index] = self._shown(line)
            elif line not in plain:
                lines[index] = self._shown(line)
                if lines[index] is line and not self._in_diff:
                    plain.add(line)
        return b"".join(lines)

    def _shown(self, line: bytes) -> bytes:
        body = line.rstrip(b"\r\n")
        ending = line[len(body) :]
        if self._in_line:
            self._in_line = not ending
            return ending
        text = without_controls(body.decode(errors="replace"))
        if (kept := self._kept(text)) is None:
            return line
        self._in_line = not ending
        return text[:kept].encode() + MARK + ending

    def _kept(self, text: str) -> int | None:
        """Returns how much of a line's start stays, or None if the line is not withheld."""
        if self._in_diff and text.startswith(("+", "-", " ", "@@", "\\")):
            return None if text.startswith("+++ ") else 0
        if header := _DIFF_HEADER.fullmatch(text.rstrip("\t")):
            self._in_diff = self._withheld.covers(header[1], self._cwd)
            if self._in_diff:
                return None
        self._in_diff = self._in_diff and not text
        for found in islice(_AFTER_NAME.finditer(text, 0, 300), 8):
            before = text[: found.start()]
            name = before.rpartition(":")[2]  # `git grep` may put a revision first.
            may_be_name = "/" in name or "." in name or (name == before and found[0][0] == ":")
            if may_be_name and text[found.end() :] not in _NOT_TEXT and self._is_file(name):
                return found.end()
        if lines := self._withheld.lines:
            text = text.replace("\ufeff", "").strip()
            rests = (text[lead.end() :].strip() for each in _DECORATIONS if (lead := each(text)))
            if text in lines or not lines.isdisjoint(rests):
                return 0
        return None

    def _is_file(self, name: str) -> bool:
        path = os.path.join(self._cwd, name)
        return os.access(path, os.F_OK) and os.path.isfile(path) and self._withheld.covers(path, "")


def check_git_commands(
    line: str, cwd: str, home: str, withheld: Withheld, hidden: Collection[Path]
) -> None:
    """Raises Forbidden if git would print a withheld file, or commit a hidden folder's removal."""
    for command, here in with_folders(line, cwd, home) if "git" in line else ():
        program, *words = [word.text for word in command.words]
        if os.path.basename(program) != "git":
            continue
        for path in _printed_whole(words):
            if withheld.covers(path, cwd) or withheld.covers(path, here):
                raise Forbidden(
                    f"Nothing ran: {path} is hidden or denied, and so are its versions in git. "
                    "Go on without it."
                )
        if (remedy := _shows_binary(command)) and any(_attributes(withheld.globs, withheld.root)):
            raise Forbidden(f"Nothing ran: git would show hidden or denied files. Run it {remedy}.")
        # Given paths, `git commit` removes every file in them that it cannot find.
        for before, word in pairwise(words[words.index("commit") :] if "commit" in words else ()):
            if re.fullmatch(r"-\w*m|--message", before) or "\0" in word or not word:
                continue
            top = os.path.realpath(os.path.join(here, word))
            if held := next((p for p in hidden if p.is_relative_to(top) and p.is_dir()), None):
                raise Forbidden(
                    f"Nothing ran: `git commit {word}` would commit the hidden folder {held} as "
                    "deleted. Stage with `git add`, and commit without paths."
                )


def _shows_binary(command: Command) -> str | None:
    """If this call of git shows what binary files hold, returns how to run it instead."""
    words = [word.text for word in after_git_options(command.words[1:])]
    if words[:2] == ["stash", "show"]:
        del words[0]
    if not (words and _SHOWS_TEXT.fullmatch(words[0])):
        return None
    for before, word in pairwise(options := list(takewhile("--".__ne__, words))):
        if before != "-e" and _AS_TEXT.fullmatch(word):
            return f"without {word}"
    is_binary = words[0] == "format-patch" and "--no-binary" not in options
    return "with --no-binary" if is_binary else None


def _printed_whole(words: list[str]) -> Iterator[str]:
    """Yields the files that git prints with these arguments, whatever their attributes say."""
    if {"show", "cat-file"}.intersection(words):
        yield from (found[1] for found in map(_IN_REVISION, words) if found)
    if {"blame", "annotate"}.intersection(words):
        yield words[-1]
    if "log" in words:
        yield from (word.rpartition(":")[2] for word in words if re.match(r"-L.*:|\d+,.*:", word))


def git_setting(withheld: Withheld, workspace: Workspace, temp: Path, config_home: str) -> str:
    """Returns a setting with which git shows no line of the files, in any revision. It blocks.

    The setting names a file of attributes in `temp`. That takes the place of the user's own, so it
    starts with a copy of theirs.
    """
    repository = find_repository(Path(workspace.authority.workspace))
    home = workspace.boundaries.homes[0]
    if not (repository and (rules := "".join(_attributes(withheld.globs, str(repository.root))))):
        return ""
    folder = Path(config_home or f"{home}/.config", "git")
    configs = (folder / "config", Path(home, ".gitconfig"), repository.common_dir / "config")
    named = [value for config in configs for value in config_values(config, "attributesfile")]
    own = Path(re.sub(r"^~(?=/)", lambda _: home, named[-1])) if named else folder / "attributes"
    text = rules
    # A command may have chosen the path or made it a link, and can read the copy.
    with suppress(TandemError, OSError):
        real = workspace.resolve(str(own))
        if str(real) not in map(os.path.realpath, workspace.boundaries.token_files()):
            with workspace.open(real) as source:
                text = f"{os.fsdecode(source.read(_ATTRIBUTES_BYTES))}\n{rules}"
    known = _last_written(temp, text)
    if not known or read_small(known[0]) != text.strip():
        # Commands can write the folder, so nothing that is in it already is opened.
        known[:] = [temp / f".gitattributes-{secrets.token_hex(4)}"]
        temp.mkdir(mode=0o700, exist_ok=True)
        with known[0].open("xb") as file:
            file.write(os.fsencode(text))
    return "'core.attributesfile={}'".format(str(known[0]).replace("'", r"'\''"))


@lru_cache(maxsize=64)
def _last_written(temp: Path, text: str) -> list[Path]:
    return []


def _attributes(globs: Iterable[Glob], root: str) -> Iterator[str]:
    for glob in filter(None, (each.below(root) for each in globs)):
        if f"{glob.base}/".startswith(f"{root}/"):
            pattern = f"{escape(glob.base[len(root) :])}/{glob.rest}".rstrip("/")
            for each in filter(None, (pattern, f"{pattern}/**")):
                yield f"{json.dumps(each, ensure_ascii=False)} -diff\n"
