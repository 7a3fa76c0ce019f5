"""Learns the secret values and the lines of the files that a `Read` rule denies.

Such a rule cannot stop `grep -r` or a script from printing a file, but what they print can be
recognised.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice

from msgspec import Struct

from tandem_server.core.files import Stamp, stamp_of
from tandem_server.core.globs import Glob
from tandem_server.core.secret_files import (
    MAX_SEARCHED_NAMES,
    MAX_SECRETS,
    Secret,
    is_template,
    looks_random,
    read_text,
    secrets_in_file,
    walk,
)

_MOST_FILES, _MOST_SETTINGS_FILES, _MOST_OPEN_FILES = 256, 64, 5000
_MOST_CHARS, _MOST_OPEN_CHARS = 4 << 20, 32 << 20
_SHORTEST_LINE = 6
_SEARCH_LASTS_S = 60
_QUICK_S = 0.02
# People also deny source code and lock files, to save context. Those hold names and not values.
_SETTINGS = re.compile(
    r"(?!.*lock)(\.?[^.]+|.*\.(cfg|cnf|conf|ini|json|properties|secret|token|toml|txt|xml|ya?ml))",
    re.IGNORECASE,
).fullmatch


class DeniedFiles(Struct):
    """What is known of the files that some rules deny in one project."""

    root: str
    globs: tuple[Glob, ...]
    secrets: tuple[Secret, ...] = ()
    lines: frozenset[str] = frozenset()
    _denied: tuple[str, ...] = ()
    _open: tuple[str, ...] = ()
    _stamps: tuple[Stamp, ...] = ()
    _expires: float = 0
    _rests_until: float = 0

    def refresh(self) -> None:
        """Reads the files again if they have changed, and seeks new ones each minute. It blocks."""
        if expired := time.monotonic() > self._expires:
            self._search()
        stamps, began = tuple(map(stamp_of, self._denied)), time.monotonic()
        if stamps == self._stamps or began < self._rests_until:
            return
        if not expired:  # A build may repeat source files that are new since the last search.
            self._search()
            stamps = tuple(map(stamp_of, self._denied))
        settings = islice(filter(_holds_settings, self._denied), _MOST_SETTINGS_FILES)
        self.secrets = tuple(islice((s for p in settings for s in _secrets_in(p)), MAX_SECRETS))
        lines = {n for n in _lines_in(self._denied, _MOST_CHARS) if len(n) >= _SHORTEST_LINE}
        # A denied build folder repeats the source, and `.env` its template. Those stay readable.
        lines.difference_update(_lines_in(self._open, _MOST_OPEN_CHARS) if lines else ())
        self.lines, self._stamps = frozenset(lines), stamps
        # A denied log changes at every step, and must not have a large project read each time.
        if (took := time.monotonic() - began) > _QUICK_S:
            self._rests_until = began + min(took * 100, _SEARCH_LASTS_S)

    def _search(self) -> None:
        named = [glob.base for glob in self.globs if not glob.rest]
        found = dict.fromkeys(filter(os.path.isfile, named))
        for top in (self.root, *filter(os.path.isdir, named)):
            room = MAX_SEARCHED_NAMES if top == self.root else _MOST_FILES
            found |= dict.fromkeys(walk([top], {}, room, bool))
        denied = dict.fromkeys(path for path in found if any(g.covers(path) for g in self.globs))
        # The bounds are spent on settings first, since a denied build folder could use them up.
        self._denied = tuple(sorted(denied, key=lambda p: not _holds_settings(p))[:_MOST_FILES])
        self._open = tuple(islice((p for p in found if p not in denied), _MOST_OPEN_FILES))
        self._expires = time.monotonic() + _SEARCH_LASTS_S


# There is one object for each project and set of rules, so that it lasts from turn to turn.
denied_files = lru_cache(maxsize=16)(DeniedFiles)


def _holds_settings(path: str) -> bool:
    name = os.path.basename(path)
    return bool(_SETTINGS(name)) and not is_template(name.lower())


def _text_of(path: str) -> str:
    return "" if os.path.islink(path) else read_text(path).removeprefix("\ufeff")


def _lines_in(paths: Iterable[str], room: int) -> Iterator[str]:
    for text in map(_text_of, paths):
        yield from map(str.strip, text.splitlines())
        if (room := room - len(text)) <= 0:
            return


def _secrets_in(path: str) -> Iterator[Secret]:
    name, text = os.path.basename(path), _text_of(path)
    if looks_random(text.strip()):  # The file is one token.
        yield Secret(name, text.strip())
    yield from (each for each in secrets_in_file(name, text, by_looks=False) if each.is_distinctive)
