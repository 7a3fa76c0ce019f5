"""Matches paths against patterns as in .gitignore, and finds the paths that a pattern matches.

Snapshots, `hidden_paths`, rules about files, instructions and checks all use this one matcher. It
works a folder at a time, so its time does not grow exponentially with the stars in a pattern, as
that of `pathspec` 1.1 does. That also disagrees with git on sets such as `[[:digit:]]`. `rignore`
offers only a walk, so it cannot judge one name.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from pathlib import Path
from string import ascii_letters, ascii_lowercase, ascii_uppercase, digits, hexdigits, punctuation
from typing import NamedTuple

from msgspec import Struct

from tandem_server.core.errors import ConfigError
from tandem_server.core.files import is_settled

MAX_FOLDERS = 100_000
_WILDCARD = re.compile(r"(?<!\\)[*?\[]")
MAX_RULES = 10_000
ANY_DEPTH = "**"
ESCAPE_OR_SET = re.compile(r"\\(.)|\[([!^]?+)(\]?+(?:\[:\w+:\]|\\.|[^\]])*+)\]")
SET_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?")
CLASSES = {
    "alnum": ascii_letters + digits,
    "alpha": ascii_letters,
    "blank": " \t",
    "cntrl": "".join(map(chr, [*range(32), 127])),
    "digit": digits,
    "graph": ascii_letters + digits + punctuation,
    "lower": ascii_lowercase,
    "print": ascii_letters + digits + punctuation + " ",
    "punct": punctuation,
    "space": " \t\n\r",
    "upper": ascii_uppercase,
    "xdigit": hexdigits,
}


class IgnoreRule(NamedTuple):
    """One line of a .gitignore file."""

    # What is left to match, from the folder in hand downward.
    parts: tuple[str, ...]
    negated: bool
    folders_only: bool


# The last rule that matches decides.
IgnoreRules = tuple[IgnoreRule, ...]


def parse_rules(text: str) -> IgnoreRules:
    rules = []
    for row in text.removeprefix("\ufeff").split("\n"):
        row = row.removesuffix("\r")
        line = row.rstrip(" ")
        if line.endswith("\\") and line != row:  # An escaped final space counts.
            line += " "
        pattern = line.removeprefix("!").removesuffix("/")
        if not pattern or line.startswith("#"):
            continue
        parts = pattern.removeprefix("/").split("/") if "/" in pattern else [ANY_DEPTH, pattern]
        parts = [b for a, b in pairwise(["", *parts]) if not a == b == ANY_DEPTH]
        if parts[-1] == ANY_DEPTH:
            parts.append("*")
        rules.append(IgnoreRule(tuple(parts), line.startswith("!"), line.endswith("/")))
    return tuple(rules[:MAX_RULES])


def rules_inside(rules: IgnoreRules, name: str) -> IgnoreRules:
    """Returns the rules as they apply inside the subfolder `name`."""
    inside = []
    for rule in rules:
        for parts in _readings(rule.parts):
            if parts[0] == ANY_DEPTH:
                inside.append(rule if parts is rule.parts else rule._replace(parts=parts))
            elif len(parts) > 1 and _compile((parts[0],))(name):
                inside.append(rule._replace(parts=parts[1:]))
    return tuple(dict.fromkeys(inside[::-1]))[:MAX_RULES][::-1]


@lru_cache(maxsize=256)
def ignore_matcher(rules: IgnoreRules, folders: bool) -> Callable[[str], bool]:
    """Returns a test of whether a name is ignored: a folder's with `folders`, or else a file's."""
    final = [
        (rule.negated, parts[0])
        for rule in reversed(rules)
        for parts in _readings(rule.parts)
        if len(parts) == 1 and (folders or not rule.folders_only)
    ]
    runs = [
        (negated, _compile(tuple(glob for _, glob in run)))
        for negated, run in groupby(final, lambda pair: pair[0])
    ]

    def is_ignored(name: str) -> bool:
        for negated, match in runs:
            if match(name):
                return not negated
        return False

    return is_ignored


def _readings(parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yields the pattern with and without each leading `**`, which may stand for no folder."""
    yield parts
    while parts[0] == ANY_DEPTH:
        parts = parts[1:]
        yield parts


@lru_cache(maxsize=1024)
def _compile(globs: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(map(_translate, globs))).match


def _translate(glob: str) -> str:
    return fnmatch.translate(ESCAPE_OR_SET.sub(_for_fnmatch, glob))


def _for_fnmatch(found: re.Match[str]) -> str:
    """Rewrites one of git's escapes or sets for fnmatch, which has no escapes or named classes."""
    escaped, negated, body = found.groups()
    if escaped:
        return f"[{escaped}]" if escaped in "*?[" else escaped
    members, ranges = set[str](), ""
    for name, first, last in SET_MEMBER.findall(body):
        members.update(CLASSES.get(name, ""), first, last if first <= last else "")
        if first < last and not {first, last} & {"]", "-"}:
            ranges += f"{first}-{last}"
    # No name holds a slash. It keeps a `!` from coming first, and the set from being empty.
    plain = "".join(sorted(members - {"]", "-"}))
    opening = "[!" if negated else "["
    bracket = "]" if "]" in members else ""
    dash = "-" if "-" in members else ""
    return f"{opening}{bracket}/{ranges}{plain}{dash}]"


@lru_cache(maxsize=1024)
def path_matcher(*patterns: str) -> Callable[[str], bool]:
    """Returns a test of a relative path, or raises ValueError. A folder's path ends in a slash.

    The last pattern that matches the path, or a folder above it, decides. So, unlike in git,
    `!gen/` takes back what `*.py` matched in that folder.
    """
    for pattern in patterns:
        _require_valid(pattern)
    # To git, `a/**/` means only the folders in `a`. People mean all that is in it.
    lines = "\n".join(re.sub(r"(?<=/\*\*)/$", "", pattern) for pattern in patterns)
    runs = [
        (negated, tuple(rule._replace(negated=False) for rule in run))
        for negated, run in groupby(parse_rules(lines)[::-1], lambda rule: rule.negated)
    ]

    def matches(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        for negated, rules in runs if path else ():
            inside = _rules_in_folder(rules, folder)
            if inside is None or (name and ignore_matcher(inside, False)(name)):
                return not negated
        return False

    return matches


@lru_cache(maxsize=1024)
def any_case_matcher(pattern: str) -> Callable[[str], bool]:
    """Is `path_matcher`, but ignores letter case, as some file systems do."""
    exact = path_matcher(pattern)
    # A set may hold fewer letters in lower case, as `[!A-Z]` does, so there both spellings count.
    has_set, lower = "[" in pattern, pattern.lower().replace("[:upper:]", "[:lower:]")
    folded = path_matcher(lower)
    return lambda path: folded(path.lower()) or (has_set and exact(path))


@lru_cache(maxsize=1024)
def _rules_in_folder(rules: IgnoreRules, folder: str) -> IgnoreRules | None:
    """Returns the rules as they apply in a folder, or None if they match all that it may hold."""
    for name in filter(None, folder.split("/")):
        if ignore_matcher(rules, True)(name):
            return None
        rules = rules_inside(rules, name)
    return None if IgnoreRule((ANY_DEPTH, "*"), False, False) in rules else rules


def _require_valid(pattern: str) -> None:
    """Raises ValueError for a mistake that git passes over, and that would match too little."""
    if ESCAPE_OR_SET.sub("", pattern).endswith("\\"):
        raise ValueError("a backslash at the end escapes nothing")
    for _, _, body in ESCAPE_OR_SET.findall(pattern):
        for name, first, last in SET_MEMBER.findall(body):
            if name and name not in CLASSES:
                raise ValueError(f"[:{name}:] is none of the classes {', '.join(CLASSES)}")
            if last and last < first:
                raise ValueError(f"the range {first}-{last} runs backwards")


def check_pattern(pattern: str) -> str:
    """Returns a pattern without surrounding spaces, or raises ValueError if it is not valid."""
    pattern = pattern.strip()
    if not pattern.strip("/~.") or "\0" in pattern or "\n" in pattern:
        raise ValueError("name a file or a folder, such as `~/notes` or `*.pem`")
    if pattern.startswith("!"):
        raise ValueError("`!` is not supported, since nothing that is hidden can be shown again")
    any_case_matcher(pattern)
    return pattern


class Glob(Struct, frozen=True, dict=True):
    """One pattern, anchored at a resolved folder."""

    # The resolved path up to the first wildcard, and the rest, which may be empty.
    base: str
    rest: str

    @cached_property
    def _listings(self) -> dict[str, tuple[int, list[str], list[str]]]:
        """Holds, for each folder, when it last changed, its matches, and its other folders."""
        return {}

    def matches(self, path: str) -> bool:
        """Tells whether the pattern matches the path, or a folder above it."""
        prefix = self.base.rstrip("/").lower() + "/"
        below = path.split("/", prefix.count("/"))[-1]
        return path.lower().startswith(prefix) and any_case_matcher(f"/{self.rest}")(below)

    def covers(self, path: str) -> bool:
        """Is `matches`, but also for a pattern without wildcards."""
        if self.rest:
            return self.matches(path)
        return f"{path}/".lower().startswith(f"{self.base.rstrip('/')}/".lower())

    def below(self, folder: str) -> "Glob | None":
        """Returns a pattern for the same paths in a folder, or None if it matches nothing there."""
        if Path(self.base).is_relative_to(folder):
            return self
        if not Path(folder).is_relative_to(self.base):
            return None
        if self.covers(f"{folder}/"):
            return _glob(folder, "")
        return _glob(folder, self.rest) if self.rest.startswith("**/") else self

    def __str__(self) -> str:
        return os.path.join(escape(self.base), self.rest) if self.rest else escape(self.base)

    def find(self) -> Iterator[Path]:
        """Yields the matching paths. It blocks, and lists a folder again only if it has changed."""
        depth = MAX_FOLDERS if "**" in self.rest else self.rest.rstrip("/").count("/")
        pending, seen = [(self.base, depth)], 0
        while pending:
            if (seen := seen + 1) > MAX_FOLDERS:
                raise ConfigError(
                    f"hidden_paths: {self.rest} would be looked for in more than {MAX_FOLDERS:,} "
                    f"folders of {self.base}. Start the pattern with a narrower folder."
                )
            folder, depth = pending.pop()
            with suppress(OSError):
                matched, folders = self._list(folder)
                yield from (Path(os.path.realpath(path)) for path in matched)
                pending += [(each, depth - 1) for each in folders if depth]

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        changed = os.stat(folder).st_ctime_ns
        if (known := self._listings.get(folder)) and known[0] == changed:
            return known[1:]
        settled, matched, folders = is_settled(changed), [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                if self.matches(entry.path + "/" * entry.is_dir(follow_symlinks=False)):
                    matched.append(entry.path)
                elif entry.is_dir(follow_symlinks=False) and entry.name != ".git":
                    folders.append(entry.path)
        if settled:
            self._listings[folder] = changed, matched, folders
        return matched, folders


def in_project(pattern: str, project: str) -> str:
    """Rewrites a pattern so that it means the same from any folder."""
    if pattern.startswith(("/", "~/", "$HOME/")):
        return pattern
    anywhere = "/" not in pattern.rstrip("/")
    return escape(project) + ("/**/" if anywhere else "/") + pattern


def escape(path: str) -> str:
    return re.sub(r"[*?\[\\]", r"\\\g<0>", path)


def globs_of(patterns: Iterable[str], home: str, project: str) -> Iterator[Glob]:
    """Anchors the patterns of `hidden_paths`.

    One that starts with `/` or `~/` is a path on this machine, and any other is in the project.
    """
    for pattern in patterns:
        if pattern.startswith(("~/", "$HOME/")):
            yield anchored(home, pattern.partition("/")[2])
            continue
        yield anchored("/", in_project(pattern, project))
        # In .gitignore a first slash means the top of the project, and so people write it.
        if pattern.startswith("/") and not pattern.startswith(f"{project}/"):
            yield anchored(project, pattern)


def anchored(folder: str, pattern: str) -> Glob:
    parts = pattern.lstrip("/").split("/")
    plain = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    base = os.path.join(folder, *(re.sub(r"\\(.)", r"\1", part) for part in parts[:plain]))
    return _glob(os.path.realpath(base), "/".join(parts[plain:]))


# One object for each pattern, so that its listings last from turn to turn.
_glob = lru_cache(maxsize=256)(Glob)
