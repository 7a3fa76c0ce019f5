"""The secret values that a thread knows of, and their replacement by `[secret:NAME]` in text.

Part of a value is masked too, where Tandem's own cut or the end of a chunk splits it. Whether a
guessed part gets masked would give a value away a character at a time, so short parts are masked
only for a reader who could have read the value anyway. For other readers, a cut drops the word
that it splits, whatever that is.
"""

import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice

from tandem_protocol.secrets import MIN_SECRET_CHARS, is_secret_name
from tandem_server.core import secret_files
from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.encodings import encoded_forms, escaped_forms, find_encoded, last_block
from tandem_server.core.files import Stamp, stamp_of
from tandem_server.core.secret_files import Secret, secrets_in_variable
from tandem_server.core.text import CUT_MARK

MASK = re.compile(r"\[secret:([\w.-]+)\]")
_MOST_CUTS = 200
_MOST_WATCHED = 100
_SHORTEST_PART, _SHORTEST_ENCODED_PART = 3, 4
_MOST_HELD = 4096

# The start and end of a value in a text, and its name.
Span = tuple[int, int, str]


def mask_for(name: str) -> str:
    return f"[secret:{name}]"


class Secrets:
    """The secret values that a thread knows of.

    A value stays known after it has left its file, since a diff or a log may still show it.
    """

    def __init__(self) -> None:
        # Gives the providers' keys that are in no variable. They can change during a turn.
        self.provider_keys: Callable[[], Iterable[str]] = tuple
        # The key is the text to look for. Worker threads add secrets, so the dict is always
        # replaced and never changed in place.
        self._known: dict[str, Secret] = {}
        # The same values in base64 and hex. These are looked for only in text that may be encoded.
        self._encoded: dict[str, Secret] = {}
        # The keys of both that a sandboxed command could read for itself.
        self._readable: set[str] = set()
        self._stamps: dict[str, Stamp] = {}
        self._files: frozenset[str] = frozenset()
        self._workspace = self._folder = self._own_paths = ""
        self._boundaries: Boundaries | None = None
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._known)

    @property
    def any_readable(self) -> bool:
        """Tells whether a sandboxed command could read any of the values for itself."""
        return bool(self._readable)

    def survey(
        self,
        workspace: str,
        boundaries: Boundaries,
        env: Mapping[str, str],
        passed: Collection[str],
    ) -> None:
        """Learns a turn's secrets. It blocks. `passed` names the variables that commands get."""
        self._workspace = self._folder = workspace
        self._boundaries = boundaries
        self._own_paths = f"{workspace}\n{env.get('HOME', '')}"
        self._read_workspace_files(secret_files.find_files(workspace))
        for name, found in _in_environment(tuple(env.items())):
            self.add(found, readable=name in passed or not is_secret_name(name))
        for path in boundaries.token_files():
            self._read(path)
        self._add_provider_keys()

    def survey_folder(self, folder: str) -> None:
        """Learns the secrets of another folder that a turn works in. It blocks."""
        if not f"{folder}/".startswith(f"{self._workspace}/"):
            self._read_workspace_files(secret_files.find_files(folder))

    def refresh(self, text: str = "", folder: str | None = None) -> None:
        """Rereads the files that have changed, and those that `text` names relative to `folder`."""
        if not self._workspace:
            return
        self._folder = folder or self._folder
        folders = {self._workspace, self._folder}
        named = [os.path.join(f, p) for p in secret_files.mentioned_files(text) for f in folders]
        self._read_workspace_files([*secret_files.known_files(self._workspace), *self._files])
        for path in filter(os.path.isfile, named):
            self.notice(os.path.normpath(path))
        self._add_provider_keys()

    def notice(self, path: str) -> None:
        """Learns the values of a file that is about to be shown, if its name says it has any."""
        if secret_files.holds_secrets(path) and self._workspace:
            self._read_workspace_files([path])

    def add(self, secrets: Iterable[Secret], *, readable: bool) -> None:
        with self._lock:
            new: dict[str, Secret] = {}
            encoded: dict[str, Secret] = {}
            for secret in secrets:
                for text in self._encodings(secret):
                    if text not in self._encoded:
                        encoded.setdefault(text, Secret(_mask_name(secret), text))
                    if readable:
                        self._readable.add(text)
                for text, form in self._forms(secret, new):
                    if text not in self._known:
                        new.setdefault(text, form)
                    if readable:
                        self._readable.add(text)
            if new:
                self._known = self._known | new
            if encoded:
                self._encoded = self._encoded | encoded

    def mask(self, text: str) -> str:
        """Masks whole values. The text keeps its lines."""
        return replace_spans(text, self.spans(text))

    def mask_output(self, text: str, reader: Authority | None, shown: str = "") -> str:
        """Masks secret values, and what a cut has left of one. A value in `shown` stays."""
        return replace_spans(text, self.output_spans(text, reader, shown))

    def output_spans(self, text: str, reader: Authority | None, shown: str = "") -> list[Span]:
        spans = [span for span in self.spans(text) if text[span[0] : span[1]] not in shown]
        if self._known:
            for cut in islice(CUT_MARK.finditer(text), _MOST_CUTS):
                spans += self._parts_at(text, cut.start(), cut.end(), reader)
        return _merged(spans)

    def spans(self, text: str) -> list[Span]:
        """Returns where the known values are, in order and without overlaps."""
        return _merged(
            (start + len(secret.before), end - len(secret.after), secret.name)
            for start, end, secret in self._matches(text)
        )

    def masks_in(self, text: str) -> list[str]:
        """Returns the masks in the text that stand for a known value. Others are ordinary text."""
        found = list(MASK.finditer(text))
        names = {secret.name for secret in self._known.values()} if found else ()
        return [each[0] for each in found if each[1] in names]

    def settled_length(self, text: str, reader: Authority | None) -> int:
        """Returns how much of `text` is masked the same way whatever follows it."""
        end = len(text)
        for known, secret in self._known.items():
            if length := _overlap(text, len(text), known, self._least(known, secret, reader)):
                end = min(end, len(text) - length)
        start, block = last_block(text, _MOST_HELD)
        for known, secret in self._encoded.items() if block else ():
            least = max(_SHORTEST_ENCODED_PART, self._least(known, secret, reader))
            if _overlap(block, len(block), known, least):
                end = min(end, start)
        if end < len(text):
            for start, stop, _ in sorted(self._matches(text), key=lambda each: -each[0]):
                end = start if start < end < stop else end
        return end

    def _matches(self, text: str) -> Iterator[tuple[int, int, Secret]]:
        for known, secret in self._known.items():
            start = text.find(known)
            while start >= 0:
                yield start, start + len(known), secret
                start = text.find(known, start + len(known))
        for start, end, form in find_encoded(text, self._encoded):
            yield start, end, self._encoded[form]

    def _parts_at(self, text: str, start: int, end: int, reader: Authority | None) -> list[Span]:
        """Finds the start of a value that is cut at `start`, and the rest of one from `end` on."""
        spans = []
        for known, secret in chain(self._known.items(), self._encoded.items()):
            shortest = _SHORTEST_PART if known in self._known else _SHORTEST_ENCODED_PART
            least = max(shortest, self._least(known, secret, reader))
            if (length := _overlap(text, start, known, least) - len(secret.before)) > 0:
                spans.append((start - length, start, secret.name))
            rest = text[end : end + len(known)][::-1]
            if length := _overlap(rest, len(rest), known[::-1], least):
                spans.append((end, end + length - len(secret.after), secret.name))
        return spans

    def _least(self, known: str, secret: Secret, reader: Authority | None) -> int:
        """Returns the length of the shortest part of a value that is recognised."""
        if (
            reader
            and not reader.workspace_only
            and (known in self._readable or not reader.sandboxed)
        ):
            return 1
        return len(known) if secret.before else max(MIN_SECRET_CHARS, len(known) // 2)

    def _forms(self, secret: Secret, new: Mapping[str, Secret]) -> Iterator[tuple[str, Secret]]:
        name, value = _mask_name(secret), secret.value
        # A password that is also the project's name would blot out every path.
        if distinctive := secret.is_distinctive and value not in self._own_paths:
            for spelling in escaped_forms(value):
                yield spelling, Secret(name, spelling)
        # Where two names have one value, each line shows its own name.
        first = self._known.get(value) or new.get(value)
        if secret.before and not (distinctive and first and first.name == name):
            in_place = Secret(name, value, secret.before, secret.after)
            yield secret.before + value + secret.after, in_place

    def _encodings(self, secret: Secret) -> tuple[str, ...]:
        # A short password is known with what precedes it, as `user:` does in a Basic header.
        value = secret.value
        text = value if len(value) >= MIN_SECRET_CHARS else secret.before + value
        return encoded_forms(text) if len(text) >= MIN_SECRET_CHARS else ()

    def _add_provider_keys(self) -> None:
        if keys := [key for key in self.provider_keys() if key not in self._known]:
            self.add((Secret("PROVIDER_KEY", key) for key in keys), readable=False)

    def _read_workspace_files(self, paths: Iterable[str]) -> None:
        paths = dict.fromkeys(paths)
        if len(self._files) < _MOST_WATCHED:
            self._files = self._files.union(paths)
        for path in paths:
            self._read(path)

    def _read(self, path: str) -> None:
        if (stamp := stamp_of(path)) and stamp != self._stamps.get(path):
            real, boundaries = os.path.realpath(path), self._boundaries
            closed = not boundaries or boundaries.hides(real) or real in boundaries.token_files()
            readable = secret_files.holds_secrets(real) and not closed
            self.add(secret_files.read_secrets(path, stamp), readable=readable)
            self._stamps[path] = stamp


class MaskedStream:
    """Masks text that comes in pieces, by holding back an end that may be a value's beginning."""

    def __init__(self, secrets: Secrets, reader: Authority | None) -> None:
        self._secrets = secrets
        self._reader = reader
        self._held = ""
        # The end of what was passed on. A value that began there is masked from here on.
        self._sent = ""

    def feed(self, text: str, final: bool = False) -> str:
        if not (text := self._held + text):
            return ""
        self._secrets.refresh(text)
        before, whole = len(self._sent), self._sent + text
        settled = len(whole) if final else self._secrets.settled_length(whole, self._reader)
        end = max(settled - before, 0)
        spans = [
            (max(start - before, 0), min(stop - before, end), name)
            for start, stop, name in self._secrets.output_spans(whole, self._reader)
            if max(start - before, 0) < min(stop - before, end)
        ]
        self._sent, self._held = (self._sent + text[:end])[-_MOST_HELD:], text[end:]
        return replace_spans(text[:end], spans)


def _mask_name(secret: Secret) -> str:
    return re.sub(r"[^\w.-]", "_", secret.name)[-64:]


@lru_cache(maxsize=16)
def _in_environment(env: tuple[tuple[str, str], ...]) -> list[tuple[str, list[Secret]]]:
    return [(name, found) for name, value in env if (found := [*secrets_in_variable(name, value)])]


def _overlap(text: str, end: int, known: str, least: int) -> int:
    """Returns the length of the longest proper prefix of `known` with which `text[:end]` ends."""
    start = text.find(known[:least], max(0, end - len(known) + 1), end)
    while start >= 0 and not known.startswith(text[start:end]):
        start = text.find(known[:least], start + 1, end)
    return end - start if start >= 0 else 0


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Merges overlapping spans. Of spans that are equal, the last gives the name."""
    merged: list[Span] = []
    for start, end, name in sorted(spans, key=lambda span: span[:2]):
        if not merged or start >= merged[-1][1]:
            merged.append((start, end, name))
        elif end >= merged[-1][1]:
            first, _, earlier = merged[-1]
            merged[-1] = first, end, name if start == first else earlier
    return merged


def replace_spans(text: str, spans: Iterable[Span], by: Callable[[str], str] = mask_for) -> str:
    pieces: list[str] = []
    done = 0
    for start, end, name in spans:
        pieces += text[done:start], by(name)
        done = end
    return "".join([*pieces, text[done:]]) if pieces else text
