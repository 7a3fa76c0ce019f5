"""Finds the Markdown files that define commands and agents, in a project and in a person's home."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import Struct

from tandem_protocol.methods.extensions import FileKind, FoundFile
from tandem_server.agent.setup import Setup
from tandem_server.core.errors import TandemError
from tandem_server.core.front_matter import BrokenFile, Markdown
from tandem_server.policy.locations import existing, existing_for_user, files_below
from tandem_server.workspace.prose import read_markdown

T = TypeVar("T")
NAME = re.compile(r"\w(?:[\w.:-]{0,62}\w)?")


class Definition(Struct, Generic[T], frozen=True):
    """A command's or an agent's file, and what it defines. That is None if it is not used."""

    name: str
    path: Path
    value: T | None = None
    # For people: why it is not used, or which of its keys do nothing.
    note: str = ""

    def listed(self, kind: FileKind) -> FoundFile:
        used = self.value is not None
        return FoundFile(kind=kind, path=str(self.path), used=used, note=self.note)


def find_definitions(
    setup: Setup,
    folder_names: Sequence[str],
    parse: Callable[[str, Path, Markdown, bool], Definition[T]],
    warnings: list[str],
) -> list[Definition[T]]:
    """Reads the project's files, the home's and the user's. The first of a name wins. Blocks.

    `parse` takes the name that the path gives, the path, the file, and whether the file is in one
    of Tandem's own folders.
    """
    own = existing(setup.home.root, [Path(folder_names[0]).name]).values()
    user = existing_for_user(setup.env, folder_names).values()
    found: list[Definition[T]] = []
    winners: dict[str, Path] = {}
    for folder in dict.fromkeys([*setup.project.approved_folders(folder_names), *own, *user]):
        for path in files_below(folder, (".md",)):
            name = "-".join(":".join(path.relative_to(folder).with_suffix("").parts).split())
            try:
                setup.require_open_target(path)
                file = read_markdown(None if folder in own else setup.workspace, path)
                each = parse(name, path, file, folder in own or folder.parent.name == ".agents")
                if each.value is not None and not NAME.fullmatch(each.name):
                    raise BrokenFile("its name must be 1 to 64 letters, digits and hyphens.")
            except TandemError as error:
                warnings.append(f"Skipped {path}: {error}")
                each = Definition(name, path, note=f"Skipped: {error}")
            if each.value is not None:
                first = winners.setdefault(each.name.casefold(), path)
                if first != path:
                    each = Definition(each.name, path, note=f"{first} has the same name.")
            found.append(each)
    return found


def unused_keys(file: Markdown, keys: Sequence[str]) -> str:
    """Returns a note that names those of these keys that the file sets."""
    listed = ", ".join(key for key in keys if file.has(key))
    return f"Tandem does not use its {listed}." if listed else ""
