"""Makes the copy that a replay works in, and brings in what changed between recorded turns."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Protocol

from tandem_protocol.home import Home
from tandem_server.commands.trace.lookup import store_beside
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.checkpoints import FileEntry, TurnFiles
from tandem_server.core.config import Config
from tandem_server.core.config_files import home_config
from tandem_server.core.errors import FileError, NotFound
from tandem_server.core.repository import find_repository
from tandem_server.policy.trust import enclosing_projects, find_project, with_hidden_paths
from tandem_server.workspace.checkpoints.changes import IGNORED, turn_changes
from tandem_server.workspace.checkpoints.coverage import format_paths
from tandem_server.workspace.checkpoints.listing import (
    ListedFolders,
    Listing,
    before_edits,
    describe_left_out,
    is_held,
    listing_of,
    present_listing,
)
from tandem_server.workspace.checkpoints.restore import entry_at, move, replaces_in_place
from tandem_server.workspace.checkpoints.store import (
    UNREACHED,
    Store,
    is_folder,
    is_left_out,
)
from tandem_server.workspace.copier import Copier, NotCopied, is_dependency


def config_at(home: Home, root: Path) -> Config:
    """Returns the person's config, with all the `hidden_paths` that hold in a folder."""
    config = home_config(home)
    project = find_project(home, config, root)
    return with_hidden_paths(home, config, [project, *enclosing_projects(home, config, project)])


class Source(Protocol):
    """Supplies the files that a replay starts from, and follows the recorded turns."""

    def fill(self, copy: Path) -> list[str]:
        """Makes the copy, and returns what a person should know about it."""

    def before(self, turn: TurnFiles) -> None: ...

    def after(self, turn: TurnFiles, replayed: bool) -> None: ...

    def undone(self) -> None: ...


class GivenFolder:
    """Starting files that the person named. Only the replayed calls change them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def fill(self, copy: Path) -> list[str]:
        if copy.is_relative_to(self._folder):
            raise NotFound(f"The copy would lie inside {self._folder}. Give a smaller folder.")
        shutil.copytree(self._folder, copy, symlinks=True)
        return []

    def before(self, turn: TurnFiles) -> None:
        pass

    def after(self, turn: TurnFiles, replayed: bool) -> None:
        pass

    def undone(self) -> None:
        pass


class Snapshots:
    """The files as the thread's snapshots recorded them.

    Replayed commands may be alive meanwhile, so no write follows a link.
    """

    def __init__(self, ledger: Path, root: Path, turns: list[TurnFiles]) -> None:
        self._ledger, self._root, self._turns = ledger, root, turns
        self._store = store_beside(ledger) or Store(ledger.parent)  # The latter holds nothing.
        # This is the recorded state, as far as the replay has got.
        self._known: Listing = {}
        self._seen: ListedFolders = {}

    def fill(self, copy: Path) -> list[str]:
        self._copy = copy
        home = Home.from_env(os.environ)
        own = self._ledger.is_relative_to(home.root)
        first = next((turn for turn in self._turns if is_held(self._store, turn.before)), None)
        earlier = self._turns[: self._turns.index(first) + 1] if first else self._turns
        if first and first.before:
            copy.mkdir()
            self._bring(self._store, listed := listing_of(self._store, first.before, self._seen))
            notes = describe_left_out(listed, self._root)
            if own:
                notes = self._add_dependencies(home, listed)
        elif own and self._root.is_dir():
            copy.mkdir()
            notes, earlier = self._fill_from_folder(home), self._turns
        else:
            raise NotFound(
                "The thread's starting files are not at hand: it took no snapshot, or the ledger "
                "was moved away from it. Give them with --files DIR."
            )
        start: Listing = {}
        for turn in reversed(earlier):
            start |= before_edits(turn, all_edits=turn is not first)
        self._bring(self._store, start)
        if own and (found := find_repository(self._root)) and found.root == self._root:
            (copy / ".git").write_bytes(b"gitdir: %b\n" % os.fsencode(found.git_dir))
            notes.append("Git sees the repository's history and index as they are now, read-only.")
        return notes

    def _fill_from_folder(self, home: Home) -> list[str]:
        hidden = config_at(home, self._root).hidden_paths
        boundaries = Boundaries.of(home, os.environ, hidden, str(self._root))
        with present_listing(self._root, boundaries) as (store, listed):
            self._bring(store, listed)
        return [
            "The thread has no snapshot, so this is its folder as it is now, less its edits.",
            *self._add_dependencies(home, listed),
        ]

    def _add_dependencies(self, home: Home, listed: Listing) -> list[str]:
        """Copies the installed packages that the listing leaves out, as a worktree gets them."""
        config, root = config_at(home, self._root), self._root
        boundaries = Boundaries.of(home, os.environ, config.hidden_paths, str(root))
        copier = Copier(root, self._copy, boundaries, config.worktrees.copy_bytes, Event())
        rest, copied = dict(listed), list[str]()
        for path in sorted(p for p, entry in listed.items() if entry == IGNORED):
            if root in path.parents and ".." not in path.parts:
                name = str(path.relative_to(root))
                with suppress(NotCopied, FileError):  # It is then named among what is lacking.
                    if is_dependency(root, name):
                        (copier.copy_folder if path.is_dir() else copier.copy_file)(name)
                        copied.append(name)
                        del rest[path]
        note = f"Dependencies are copied as they are now: {format_paths(copied, str(root))}."
        return [note] * bool(copied) + describe_left_out(rest, root)

    def before(self, turn: TurnFiles) -> None:
        wanted: Listing = {}
        if turn.before and is_held(self._store, turn.before):
            listed = listing_of(self._store, turn.before, self._seen)
            gone = self._known.keys() - listed.keys()
            covered = (p for p in gone if not any(is_left_out(listed.get(a)) for a in p.parents))
            wanted = dict.fromkeys(covered) | listed
        self._bring(self._store, wanted | before_edits(turn, all_edits=not wanted))

    def after(self, turn: TurnFiles, replayed: bool) -> None:
        changed = {change.path: change.new for change in turn_changes(self._store, turn).changes}
        if replayed:
            self._known |= changed
        else:
            self._bring(self._store, changed)

    def undone(self) -> None:
        self._known = dict.fromkeys(self._known, UNREACHED)

    def _bring(self, store: Store, wanted: Mapping[Path, FileEntry | None]) -> None:
        differing = (each for each in wanted.items() if each[1] != self._known.get(each[0]))
        news = {
            self._copy / path.relative_to(self._root): entry
            for path, entry in sorted(differing)
            if self._root in path.parents and ".." not in path.parts and not is_left_out(entry)
        }
        self._known |= wanted
        for path, new in reversed(news.items()):
            if (old := entry_at(path)) and old != new and not replaces_in_place(old, new):
                with suppress(FileError):  # A folder that still holds ignored files stays.
                    move(store, path, old, None)
        for path, new in news.items():
            if new and (old := entry_at(path)) != (new := _writable(new)):
                with suppress(FileError):  # So does an edited file whose folder is ignored.
                    move(store, path, old, new)


def _writable(entry: FileEntry) -> FileEntry:
    return FileEntry(entry.mode | 0o700, "") if is_folder(entry) else entry
