"""Finds the writes that may have led to a file: there, in other checkouts, and by earlier names."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tandem_server.core.checkpoints import Checkpoint
from tandem_server.core.errors import StorageError
from tandem_server.core.repository import find_repository
from tandem_server.features.blame.lines import similarity
from tandem_server.features.blame.writes import Write, last_writes, removed_files, writes_named
from tandem_server.workspace.checkpoints.listing import paths_holding
from tandem_server.workspace.checkpoints.store import Store
from tandem_server.workspace.git import GitError, git_query

# As in git, a file was renamed if one that is gone had half of its lines.
RENAME_SIMILARITY = 0.5
MAX_RENAME_CANDIDATES = 200
MAX_NAMES = 20
FOREVER_MS = 1 << 62

# A path, the content that it had, and the time until which it did.
Place = tuple[str, str, int]
# It gives a content's lines, or None if the store no longer has it.
Reader = Callable[[str], list[str] | None]
# This has the files that have been applied from each worktree that still exists, by its folder.
Applied = Mapping[str, Collection[str]]


class Lineage:
    """The writes behind the content `blob` of the file at `path`. Making one blocks."""

    def __init__(
        self,
        db: sqlite3.Connection,
        store: Store,
        read: Reader,
        applied: Applied,
        path: str,
        blob: str,
    ) -> None:
        self._db, self._store, self._read, self._applied = db, store, read, applied
        self._repository = find_repository(Path(path).parent)
        self._top = str(self._repository.root) if self._repository else None
        self.writes: list[Write] = []
        # These paths are in worktrees whose work on them has been neither applied nor committed.
        self.unapplied: set[str] = set()
        # The repository has these contents.
        self.committed: set[str] = set()
        # A write that made its file by moving or copying another started from this content.
        self.bases: dict[Write, str] = {}
        self._examined: set[Write] = set()
        places: list[Place] = [(path, blob, FOREVER_MS)]
        for place in islice(places, MAX_NAMES):  # The list grows meanwhile.
            places += [each for each in self._add(*place) if each not in places]
        self.writes = sorted(dict.fromkeys(self.writes), key=lambda each: each[:2])

    def _add(self, path: str, blob: str, until_ms: int) -> list[Place]:
        """Adds the writes under one name, and returns the other places that its lines came from."""
        by_path: dict[str, list[Write]] = defaultdict(list)
        for write in writes_named(self._db, os.path.basename(path)):
            if write.start <= until_ms:
                by_path[write.path].append(write)
        found = by_path.pop(path, [])
        name = os.path.relpath(path, self._top) if self._top else None
        others = {p: each for p, each in by_path.items() if name and p.endswith(f"/{name}")}
        self._ask_git(_blobs(w for each in (found, *others.values()) for w in each))
        known = _blobs(found) | self.committed | {blob}
        for other, writes in others.items():
            top = other.removesuffix(f"/{name}")
            if self._is_checkout(top, writes, known):
                found += writes
                waits = top in self._applied and name not in self._applied[top]
                if waits and other != path and writes[-1].new not in self.committed:
                    self.unapplied.add(other)
        self.writes += found
        sources = [self._moved_by(each) for each in found if each not in self._examined]
        self._examined.update(found)
        if (first := min(found, key=lambda each: each[:2], default=None)) is None:
            sources.append(self._moved_unseen(path, blob, until_ms))
        elif first.old:
            sources.append(self._moved_unseen(path, first.old, first.start))
        return [each for each in sources if each]

    def _is_checkout(self, top: str, writes: list[Write], known: set[str]) -> bool:
        """Tells whether `top` is, or was, a checkout of the same repository."""
        assert self._repository
        common = self._repository.common_dir
        if os.path.isdir(top):
            found = find_repository(Path(top))
            return found is not None and (str(found.root), found.common_dir) == (top, common)
        if writes[0].project == str(common.parent):
            return True
        # Ledgers of format 1 name no project, and a project may have been moved. Unrelated ones can
        # start from equal files, so only for a worktree is an equal start enough.
        is_worktree = not writes[0].project and Path(top).match("tandem/worktrees/*/*")
        return not known.isdisjoint(_blobs(writes) if is_worktree else (w.new for w in writes))

    def _moved_by(self, write: Write) -> Place | None:
        """Returns the file that a turn copied or moved in making this write."""
        if not write.new or (write.old and write.via == "edit"):
            return None
        source = None
        if write.copied_from:
            with suppress(StorageError):
                before = Checkpoint.model_validate_json(write.copied_from)
                if original := next(paths_holding(self._store, before, write.new), None):
                    source = original, write.new
        if not source:
            removed = removed_files(self._db, write)
            source = next((each for each in removed if each[1] == write.new), None)
            if not (source or write.old):
                source = self._most_like(write.new, removed)
        if not source:
            return None
        self.bases[write] = source[1]
        return *source, write.end

    def _moved_unseen(self, path: str, blob: str, until_ms: int) -> Place | None:
        """Returns the file that someone else renamed to `path`, if a turn ever wrote that one."""
        last = last_writes(self._db, self._top or os.path.dirname(path), until_ms)
        gone = (w for w in last if w.path != path and not os.path.lexists(w.path))
        source = self._most_like(blob, ((w.path, w.new) for w in gone if w.new))
        return (*source, until_ms) if source else None

    def _most_like(self, blob: str, files: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
        scores = {
            each: similarity(self._read(each[1]) or [], self._read(blob) or [])
            for each in islice(files, MAX_RENAME_CANDIDATES)
        }
        best = max(scores, key=scores.__getitem__, default=None)
        return best if best and scores[best] >= RENAME_SIMILARITY else None

    def _ask_git(self, blobs: set[str]) -> None:
        if self._top and blobs:
            with suppress(GitError):
                asked = "".join(f"{each}\n" for each in blobs).encode()
                rows = git_query(self._top, "cat-file", "--batch-check", "--buffer", stdin=asked)
                words = (row.split() for row in rows.decode().splitlines())
                self.committed |= {each[0] for each in words if each[1] == "blob"}


def _blobs(writes: Iterable[Write]) -> set[str]:
    return {blob for write in writes for blob in (write.old, write.new) if blob}
