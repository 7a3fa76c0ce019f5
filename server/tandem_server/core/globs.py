"""Matches the patterns of `hidden_paths`, and finds the paths that they match.

They are written as in .gitignore. One that starts with `/` or `~/` is a path on this machine, and
any other is looked for in the project.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from tandem_server.core.errors import ConfigError

MAX_FOLDERS = 100_000
_WILDCARD = re.compile(r"(?<!\\)[*?\[]")


def check_pattern(pattern: str) -> str:
    """Returns a pattern without surrounding spaces, or raises ValueError if it is not valid."""
    pattern = pattern.strip()
    if not pattern.strip("/~.") or "\0" in pattern or "\n" in pattern:
        raise ValueError("name a file or a folder, such as `~/notes` or `*.pem`")
    if pattern.startswith("!"):
        raise ValueError("`!` is not supported, since nothing that is hidden can be shown again")
    _matcher(pattern.lstrip("/"))
    return pattern


@dataclass(frozen=True)
class Glob:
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
        # Letter case is ignored, as some file systems ignore it.
        prefix, path = self.base.rstrip("/").lower() + "/", path.lower()
        return path.startswith(prefix) and _matcher(self.rest.lower())(path[len(prefix) :])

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
        matched, folders = [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                if self.matches(entry.path + "/" * entry.is_dir(follow_symlinks=False)):
                    matched.append(entry.path)
                elif entry.is_dir(follow_symlinks=False) and entry.name != ".git":
                    folders.append(entry.path)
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
    for pattern in patterns:
        if pattern.startswith(("~/", "$HOME/")):
            yield anchored(home, pattern.partition("/")[2])
            continue
        yield anchored("/", in_project(pattern, project))
        # In .gitignore a first slash means the top of the project, and so people write it.
        if pattern.startswith("/") and not pattern.startswith(f"{project}/"):
            yield anchored(project, pattern)


@lru_cache(maxsize=1024)
def path_matcher(*patterns: str) -> Callable[[str], bool]:
    """Returns a test of a relative path against lines of a .gitignore, or raises ValueError."""
    from pathspec import GitIgnoreSpec  # Slow to import, and most people have no patterns.

    return GitIgnoreSpec.from_lines(patterns).match_file


def _matcher(pattern: str) -> Callable[[str], bool]:
    return path_matcher(f"/{pattern}")


def anchored(folder: str, pattern: str) -> Glob:
    parts = pattern.lstrip("/").split("/")
    plain = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    base = os.path.join(folder, *(re.sub(r"\\(.)", r"\1", part) for part in parts[:plain]))
    return _glob(os.path.realpath(base), "/".join(parts[plain:]))


# One object for each pattern, so that its listings last from turn to turn.
_glob = lru_cache(maxsize=256)(Glob)
