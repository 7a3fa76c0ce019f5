"""Finds and reads the instruction files that apply to a turn, Tandem's and other agents'."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path

from msgspec import Struct, field

from tandem_protocol.home import user_folder
from tandem_protocol.text import shorten
from tandem_server.agent.setup import Setup
from tandem_server.core.errors import Forbidden, TandemError
from tandem_server.core.front_matter import CODE, BrokenFile, parse_markdown
from tandem_server.core.globs import path_matcher
from tandem_server.policy import locations
from tandem_server.policy.locations import OVERRIDE, existing, existing_for_user, files_below
from tandem_server.policy.trust import Project
from tandem_server.workspace.prose import read_prose

CUT = "\n[The rest of this file is left out. Read it if you need it.]"
# UTF-32 takes four bytes for what UTF-8 says in one.
MAX_BYTES_PER_BYTE = 4
MAX_IMPORT_DEPTH = 5
MAX_PATTERNS = 1000
PLACES = (*locations.INSTRUCTION_FILES, *locations.RULE_FOLDERS)
_MAIN_NAMES = (OVERRIDE, "AGENTS.md", "CLAUDE.md")
_IMPORT = re.compile(r"(?<![^\s(*])@((?:\\ |[^\s`])+)")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class InstructionFile(Struct):
    """A file that was found, and what became of it."""

    path: Path
    # It is about the files below this folder. For one of the user's own, this is None.
    folder: Path | None
    # A folder's main file gets its share of the limit before all others.
    is_main: bool = False
    # What the model gets. It is empty if the file is not sent now.
    text: str = ""
    # The file is longer than what was read.
    partial: bool = False
    used: bool = True
    # For people: why it is not used, or how it is.
    note: str = ""


class Instructions(Struct):
    """The files in the order in which they are sent, the most general first."""

    files: list[InstructionFile] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # True if a rule is held back until the turn reads or edits a file that it is about.
    awaits_files: bool = False


def find_instructions(
    setup: Setup,
    visited: Collection[Path] = (),
    touched: Collection[Path] = (),
    known: Collection[str] = (),
) -> Instructions:
    """Reads the instruction files that apply to a turn. It blocks.

    The turn has worked in the `visited` folders, and read or edited the `touched` files. `known`
    has the paths of the files that the model has been sent already.
    """
    reader = _Reader(setup, touched, known)
    visited = [*(Path(path).parent for path in known), *sorted(visited)]
    folders, untrusted = _project_folders(setup.project, visited)
    for folder, root in untrusted.items():
        for path in existing(folder, PLACES).values():
            reader.found.warnings.append(
                f"Skipped {path}, since its repository or folder is not trusted. To use it, read "
                f"it and run `tandem trust` in {root}, and work from there."
            )
    if not setup.authority.workspace_only:
        reader.add_places(existing(setup.home.root, _MAIN_NAMES), None)
        reader.add_places(existing_for_user(setup.env, locations.USER_INSTRUCTIONS), None)
    for folder in dict.fromkeys(folders):
        reader.add_places(existing(folder, PLACES), folder)
    _apply_limit(reader.found, setup.config.limits.instructions_bytes)
    return reader.found


class _Reader:
    """Reads files one after the other, and leaves out what an earlier one has said."""

    def __init__(self, setup: Setup, touched: Collection[Path], known: Collection[str]) -> None:
        self.found = Instructions()
        self._setup, self._touched, self._known = setup, touched, known
        self._paths: set[Path] = set()
        self._by_text: dict[str, list[InstructionFile]] = {}
        self._imported_bytes = 0

    def add_places(self, places: dict[str, Path], folder: Path | None) -> None:
        main = next((name for name in _MAIN_NAMES if name in places), None)
        for name, path in places.items():
            if name.endswith("AGENTS.md") and name.replace("AGENTS.md", OVERRIDE) in places:
                note = f"{OVERRIDE} takes its place."
                self.found.files.append(InstructionFile(path, folder, used=False, note=note))
            elif name in locations.RULE_FOLDERS:
                for each in files_below(path):
                    self._add(InstructionFile(each, folder), rules_of=name)
            elif name == "CLAUDE.local.md" and self._setup.authority.workspace_only:
                continue  # It is the person's own, like the files in their home.
            elif os.path.isfile(path):
                self._add(InstructionFile(path, folder, is_main=name == main))

    def _add(self, file: InstructionFile, rules_of: str = "", depth: int = 0) -> None:
        if file.path in self._paths:
            return
        self._paths.add(file.path)
        self.found.files.append(file)
        try:
            text, scope = self._read(file, depth), ""
            if rules_of:
                text, scope = self._rule(file, text, rules_of)
        except (TandemError, OSError) as error:
            file.used, file.note = False, f"{str(error)[:1].upper()}{str(error)[1:]}"
            if not (self._setup.authority.workspace_only and isinstance(error, Forbidden)):
                self.found.warnings.append(f"Skipped {file.path}: {error}")
            return
        if not text or self._is_repeat(file, text):
            return
        imports = list(self._imports(file, text))
        if imports and not _IMPORT.sub("", text).strip():
            file.note = "It only imports other files."
        elif scope or file.path.parent not in (file.folder, self._setup.home.root):
            where = f"{scope or 'the files'} below {file.folder}" if file.folder else scope
            file.text = f"[This applies to {where or 'every project'}.]\n{text}"
        else:
            file.text = text
        for path in imports:
            note = f"Imported by {file.path}."
            self._add(InstructionFile(path, file.folder, note=note), depth=depth + 1)

    def _read(self, file: InstructionFile, depth: int) -> str:
        setup, path = self._setup, file.path
        most = setup.config.limits.instructions_bytes * MAX_BYTES_PER_BYTE
        if depth:
            self._require_importable(file, depth, most)
        setup.require_open_target(path)
        is_own = path.parent == setup.home.root and not depth
        prose = read_prose(None if is_own else setup.workspace, path, most)
        self._imported_bytes += len(prose.text) if depth else 0
        if prose.lossy:
            self.found.warnings.append(
                f"{path} is not valid UTF-8, so some characters are lost. Save it as UTF-8."
            )
        file.partial = prose.partial
        return prose.text.strip()

    def _require_importable(self, file: InstructionFile, depth: int, most: int) -> None:
        project = self._setup.project
        if depth > MAX_IMPORT_DEPTH:
            raise BrokenFile(f"imports go only {MAX_IMPORT_DEPTH} files deep.")
        if self._imported_bytes > most:
            raise BrokenFile("the files imported before it are already over the limit.")
        real = self._setup.workspace.resolve(str(file.path))
        if file.folder and not real.is_relative_to(project.root):
            raise Forbidden("a project's file cannot import one from outside the project.")
        if ".git" in real.parts or _project_folders(project, [real.parent])[1]:
            raise Forbidden("it is git's data, or lies in a folder that is not trusted.")
        if rule := self._setup.read_rule(file.path):
            raise Forbidden(f"{rule} restricts reading it.")

    def _imports(self, file: InstructionFile, text: str) -> Iterator[Path]:
        """Yields the files that `@path` names. Other words with an `@` name none, and are left."""
        user = str(user_folder(self._setup.env))
        for written in _mentions(text):
            name = f"{user}{written[1:]}" if written.startswith("~/") else written
            for each in (name, name.partition("#")[0].rstrip(".,;:!?)*\"'")):
                if os.path.isfile(path := os.path.normpath(file.path.parent / each)):
                    yield Path(path)
                    break

    def _rule(self, file: InstructionFile, text: str, folder_name: str) -> tuple[str, str]:
        """Returns what to send of a rule now, and the patterns of the files that it is about."""
        rule = parse_markdown(text)
        patterns = [each for key in ("paths", "globs", "applyTo") for each in rule.items(key)]
        if rule.flag("alwaysApply") or {"**", "**/*"} & set(patterns):
            return rule.body, ""
        if patterns:
            scope = ", ".join(patterns)
            file.note = f"Sent once the agent reads or edits {scope}."
            base = file.folder or self._setup.project.root
            matches = _matcher(tuple(patterns))
            names = (path.relative_to(base) for path in self._touched if path.is_relative_to(base))
            if str(file.path) in self._known or any(matches(str(name)) for name in names):
                return rule.body, scope
            self.found.awaits_files = True
            return "", ""
        if folder_name == ".claude/rules":
            return rule.body, ""
        if description := rule.text("description"):
            file.note = "The model gets its description, and reads it when that fits."
            return f"Read this file when the work fits: {shorten(description, 500)}", ""
        file.used = False
        file.note = "Its front matter does not say when it applies. Name it in a message to use it."
        return "", ""

    def _is_repeat(self, file: InstructionFile, text: str) -> bool:
        """Returns True if an earlier file with the same text already covers this one's folder.

        The same words in two folders side by side are no repeat, since each is about its own.
        """
        earlier = self._by_text.setdefault(" ".join(text.split()), [])
        for first in earlier:
            if not first.folder or (file.folder and file.folder.is_relative_to(first.folder)):
                file.note = f"It has the same text as {first.path}, which is sent once."
                first.is_main |= file.is_main
                return True
        earlier.append(file)
        return False


@lru_cache(maxsize=256)
def _mentions(text: str) -> tuple[str, ...]:
    words = _IMPORT.findall(CODE.sub(" ", text)) if "@" in text else ()
    return tuple(dict.fromkeys(word.replace("\\ ", " ") for word in words))


@lru_cache(maxsize=256)
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Patterns are written as in .gitignore, and may also have alternatives, as in `*.{ts,tsx}`."""
    pending, lines = list(patterns[::-1]), list[str]()
    while pending:
        if len(pending) + len(lines) > MAX_PATTERNS:
            raise BrokenFile(f"it has more than {MAX_PATTERNS:,} patterns. Use fewer braces.")
        pattern = pending.pop()
        if braces := _BRACES.search(pattern):
            head, tail = pattern[: braces.start()], pattern[braces.end() :]
            pending += (f"{head}{each.strip()}{tail}" for each in braces[1].split(","))
        else:
            lines.append(pattern[1:] if pattern.startswith("./") else pattern)
    try:
        return path_matcher(*lines)
    except ValueError as error:
        raise BrokenFile(f"one of its patterns is not valid: {error}.") from error


def _apply_limit(found: Instructions, limit: int) -> None:
    room, cuts = limit, []
    for file in sorted(found.files, key=lambda each: not each.is_main):
        whole = file.text.encode()
        if whole and (file.partial or len(whole) > room):
            kept = whole[:room].decode(errors="ignore")
            line = kept.count("\n") + 1
            cuts.append(f"{file.path} is cut at line {line}")
            file.text, file.used = kept + CUT, bool(kept)
            file.note = f"It is cut at line {line}, by limits.instructions_bytes."
        room = max(0, room - len(whole))
    if cuts:
        more = f", and {len(cuts) - 1} more files are cut too" if cuts[1:] else ""
        found.warnings.append(
            f"{cuts[0]}{more}: instruction files may total {limit:,} bytes. "
            "Shorten them, or raise limits.instructions_bytes."
        )


def _project_folders(project: Project, visited: list[Path]) -> tuple[list[Path], dict[Path, Path]]:
    """Returns the folders whose files apply, and the untrusted ones with where to trust each."""
    trusted, untrusted = [*project.folders] if project.trusted else [], {}
    for place in visited:
        barred = None if project.trusted else project.root
        for folder in (*place.parents[::-1], place):
            if folder.is_relative_to(project.root) and not project.cwd.is_relative_to(folder):
                if folder in project.distrusted or os.path.lexists(folder / ".git"):
                    barred = folder  # A repository inside the project is not trusted with it.
                if barred:
                    untrusted[folder] = barred
                else:
                    trusted.append(folder)
    return trusted, untrusted
