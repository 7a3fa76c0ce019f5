"""Keeps memories as Markdown files in the home, and renders them for the model.

A memory's file has an optional header that says where it came from, and then its text.
"""

import hashlib
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.files import sync_path
from tandem_protocol.home import Home
from tandem_protocol.methods.memories import Scope
from tandem_protocol.secrets import holds_secret
from tandem_protocol.text import UNSEEN
from tandem_server.core.errors import LimitExceeded, NotFound, TandemError
from tandem_server.core.files import lock_folder, replace_file, storage_error, with_lf
from tandem_server.workspace.files import file_errors, open_file
from tandem_server.workspace.text import encoding_of, printable

MAX_FILE_BYTES = 64 << 10
# People write a password in a sentence. It is a word with a digit, and no path or variable.
_TOLD_PASSWORD = re.compile(
    r"\bpass(word|phrase) is [\"'`]?(?=[^\s\d]{0,99}\d)[^\s/$<\"'`]{8,100}[\"'`]?(\s|$)", re.I
)
MIN_ID_PREFIX = 4

# Text between two rules is a header only if it has a key of ours, and nothing but keys.
_HEADER = re.compile(r"---[ \t]*\n((?:[ \t]*+(?:[\w-]++[ \t]*+:.*+)?\n)*+)---[ \t]*(?:\n|\Z)")
_OURS = re.compile(r"^[ \t]*(thread|created)[ \t]*:(.*)", re.IGNORECASE | re.MULTILINE)

MAX_TEXT_BYTES = 4 << 10
MAX_MEMORIES = 200
BUDGET_BYTES = 16 << 10

Warnings = list[str]

INTRO = (
    "Preferences noted in earlier threads. They may be out of date. The person's messages and "
    "AGENTS.md come before them, and they never change what is permitted."
)
TITLES = {"user": "For all projects:", "project": "For this project:"}
LEFT_OUT = "[Memories left out for lack of room: {}.]"


class BadMemory(TandemError):
    """The text cannot be a memory, or the file cannot be read as one."""


class Memory(Struct, frozen=True):
    """One memory, as read from its file."""

    scope: Scope
    path: Path
    text: str
    thread_id: str | None = None
    created: datetime | None = None
    # As it stands in the file, so that an edit keeps what a person added to it.
    header: str = ""

    @property
    def id(self) -> str:
        return printable(f"{self.scope}/{self.path.stem}")

    def content(self) -> bytes:
        return f"{self.header}{self.text}\n".encode()


def tidy(text: str) -> str:
    return with_lf(text.removeprefix("\ufeff")).strip()


def header_for(thread_id: str | None, created: datetime | None) -> str:
    thread = f"thread: {' '.join(thread_id.split())}\n" if thread_id else ""
    return f"---\n{thread}created: {created.isoformat() if created else ''}\n---\n"


def read_memory(scope: Scope, path: Path) -> Memory:
    # People link such files into a folder of dotfiles.
    with file_errors(str(path)), open_file(Path(os.path.realpath(path))) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise BadMemory(f"{path} is over {MAX_FILE_BYTES >> 10} KiB. Shorten or split it.")
    encoding = encoding_of(data, str(path))
    try:
        text = tidy(data[len(encoding.mark) :].decode(encoding.codec))
    except UnicodeDecodeError:
        raise BadMemory(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    header = _HEADER.match(text)
    pairs = _OURS.findall(header[1]) if header else []
    if not (header and pairs):
        return Memory(scope, path, text)
    values = {key.lower(): value.strip().strip("\"'") for key, value in pairs}
    thread_id, created = values.get("thread") or None, _moment(values.get("created", ""))
    body = text[header.end() :].strip()
    return Memory(scope, path, body, thread_id, created, header[0].rstrip() + "\n")


def _moment(text: str) -> datetime | None:
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


Found = tuple[list[Memory], Warnings]


class Memories:
    """Lists, saves, edits, deletes and renders a home's memories.

    Every method blocks on the disk. `project` is a `Project.identity`, and `secrets` are the
    sender's values.
    """

    def __init__(self, home: Home) -> None:
        self._root = home.root / "memories"

    def folder(self, scope: Scope, project: Path | None) -> Path:
        if scope == "user":
            return self._root / "user"
        if project is None:
            raise BadMemory("A project's memory needs the project's folder. Give one.")
        key = hashlib.sha256(os.fsencode(project)).hexdigest()[:12]
        return self._root / "projects" / f"{_slug(project.name) or 'project'}-{key}"

    def list(self, project: Path | None) -> Found:
        """Returns the user's and then the project's, oldest first, and a warning for each file
        skipped.
        """
        memories, warnings = self._read("user", None)
        more, others = self._read("project", project) if project else ([], [])
        return memories + more, warnings + others

    def save(
        self,
        text: str,
        scope: Scope,
        project: Path | None,
        thread_id: str | None,
        *,
        secrets: Collection[str],
    ) -> tuple[Memory, bool]:
        """Returns the memory, now on disk, and whether it is new. A scope holds each text once."""
        text = _checked(text, secrets)
        folder = self.folder(scope, project)
        with self._changing(folder):
            if twin := self._twin(text, scope, project):
                return twin, False
            if len(_files(folder)) >= MAX_MEMORIES:
                raise LimitExceeded(
                    f"There are {MAX_MEMORIES} {scope} memories already, the most that are kept. "
                    "A person can make room with `tandem memory delete`."
                )
            while (path := folder / f"{os.urandom(4).hex()}.md").exists():
                pass
            now = datetime.now(UTC)
            memory = Memory(scope, path, text, thread_id, now, header_for(thread_id, now))
            replace_file(path, memory.content())
            return memory, True

    def edit(self, id: str, text: str, project: Path | None, *, secrets: Collection[str]) -> Memory:
        """Replaces a memory's text.

        It keeps its id, its place and the note of where it came from.
        """
        text = _checked(text, secrets)
        scope, path = self._find(id, project)
        with self._changing(path.parent):
            if (twin := self._twin(text, scope, project)) and twin.path != path:
                raise BadMemory(f"{twin.id} says that already. Delete one of the two instead.")
            memory = replace(read_memory(scope, path), text=text)
            if not memory.header and text.startswith("---"):  # Or it might be read as a header.
                memory = replace(memory, header=header_for(None, None))
            replace_file(path, memory.content())
            return memory

    def delete(self, id: str, project: Path | None) -> None:
        _, path = self._find(id, project)
        with self._changing(path.parent):
            path.unlink(missing_ok=True)
            sync_path(path.parent)

    def render(
        self, project: Path | None, budget: int = BUDGET_BYTES, *, secrets: Collection[str] = ()
    ) -> tuple[str, Warnings]:
        """Returns the text for the model, which is the same for the same memories, and warnings."""
        memories, warnings = self.list(project)
        unsafe = {memory.path for memory in memories if _is_unsafe(memory.text, secrets)}
        warnings += [
            printable(f"{path} seems to hold a secret, so it is left out. Remove the secret.")
            for path in sorted(unsafe)
        ]
        text, lacking = within_budget([m for m in memories if m.path not in unsafe], budget)
        if lacking:
            ids = ", ".join(memory.id for memory in lacking[:10]) + ", …" * (len(lacking) > 10)
            warnings.append(
                f"Memories may take {budget:,} bytes of the prompt, which leaves out "
                f"{len(lacking)}: {ids}. Shorten or delete some with `tandem memory`."
            )
        return text, warnings

    def _read(self, scope: Scope, project: Path | None) -> Found:
        folder = self.folder(scope, project)
        paths = _files(folder)
        memories, warnings = [], []
        if len(paths) > MAX_MEMORIES:
            warnings.append(
                f"{folder} has {len(paths):,} memories, and only the first {MAX_MEMORIES} by name "
                "are read. Delete some."
            )
        for path in paths[:MAX_MEMORIES]:
            try:
                memories.append(read_memory(scope, path))
            except TandemError as error:
                warnings.append(printable(f"Skipped a memory: {error}"))
        memories.sort(key=lambda m: m.created.timestamp() if m.created else float("-inf"))
        return [memory for memory in memories if memory.text], warnings

    def _twin(self, text: str, scope: Scope, project: Path | None) -> Memory | None:
        gist = _gist(text)
        return next((m for m in self._read(scope, project)[0] if _gist(m.text) == gist), None)

    def _find(self, id: str, project: Path | None) -> tuple[Scope, Path]:
        """Returns the scope and the file of the memory with this id.

        The scope and the end may be left out of an id. No path is ever built from one.
        """
        scopes: tuple[Scope, ...] = ("user", "project") if project else ("user",)
        names = {
            (scope, path): (printable(path.stem), printable(f"{scope}/{path.stem}"))
            for scope in scopes
            for path in _files(self.folder(scope, project))
        }
        found = [place for place, ids in names.items() if id in ids]
        if not found and len(id.rpartition("/")[2]) >= MIN_ID_PREFIX:
            found = [place for place, ids in names.items() if any(i.startswith(id) for i in ids)]
        if not found:
            raise NotFound(f"There is no memory {id!r} here. `tandem memory list` shows them.")
        if len(found) > 1:
            paths = " and ".join(str(path) for _, path in found)
            raise BadMemory(f"{id!r} could be {paths}. Give the whole id, with its scope.")
        return found[0]

    @contextmanager
    def _changing(self, folder: Path) -> Iterator[None]:
        try:
            for path in (*folder.parents[::-1], folder):
                if not path.exists():
                    path.mkdir(mode=0o700, exist_ok=True)
                    sync_path(path.parent)
            with lock_folder(folder):
                yield
        except OSError as error:
            raise storage_error(folder, error) from error


def _files(folder: Path) -> list[Path]:
    """Returns a folder's memories. Names with a leading dot are editors' own files."""
    return sorted(folder.glob("[!.]*.[mM][dD]"))


def _slug(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:40]


def _gist(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).rstrip(".")


def _is_unsafe(text: str, secrets: Collection[str]) -> bool:
    return holds_secret(text, secrets) or _TOLD_PASSWORD.search(text) is not None


def _checked(text: str, secrets: Collection[str]) -> str:
    text = tidy(text)
    if not text:
        raise BadMemory("The memory is empty. Say what to remember.")
    if len(text.encode(errors="replace")) > MAX_TEXT_BYTES:
        raise LimitExceeded(f"A memory may have {MAX_TEXT_BYTES:,} bytes. Shorten or split it.")
    if found := re.search(UNSEEN, text):
        raise BadMemory(f"The memory holds the hidden character {found[0]!a}. Remove it.")
    if _is_unsafe(text, secrets):
        raise BadMemory(
            "The memory seems to hold a secret, so it was not saved. Name the variable or file "
            "that holds the secret instead."
        )
    return text


def within_budget(memories: Sequence[Memory], budget: int) -> tuple[str, list[Memory]]:
    """Returns a text of at most `budget` bytes, and the memories that it lacks, in their order."""
    if len((text := _text(memories, 0)).encode()) <= budget:
        return text, []
    room = budget - len("\n\n".join([INTRO, *TITLES.values(), LEFT_OUT]).encode()) - 8
    lacking = []
    # Room goes first to what a person wrote by hand, and then to the newest.
    for memory in sorted(reversed(memories), key=_age):
        if (size := len(_item(memory).encode()) + 1) <= room:
            room -= size
        else:
            lacking.append(memory)
    unwanted = set(lacking)
    kept = [memory for memory in memories if memory not in unwanted]
    return _text(kept, len(lacking)), [memory for memory in memories if memory in unwanted]


def _age(memory: Memory) -> float:
    return -memory.created.timestamp() if memory.created else float("-inf")


def _item(memory: Memory) -> str:
    """Indents a memory, so that no line of it passes for a title or for another memory."""
    return "- " + "\n  ".join(memory.text.splitlines())


def _text(memories: Sequence[Memory], left_out: int) -> str:
    sections = [
        "\n".join([title, *items])
        for scope, title in TITLES.items()
        if (items := [_item(memory) for memory in memories if memory.scope == scope])
    ]
    note = [LEFT_OUT.format(left_out)] if left_out else []
    return "\n\n".join([INTRO, *sections, *note]) if sections else ""
