"""Lists all the files of a workspace, as a snapshot recorded them or as they are now."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tandem_server.core.boundaries import Boundaries
from tandem_server.core.checkpoints import Checkpoint, FileEntry, TurnFiles
from tandem_server.workspace.checkpoints.coverage import SnapshotLimits, with_reasons
from tandem_server.workspace.checkpoints.history import listing_at, public_entry
from tandem_server.workspace.checkpoints.monitor import Monitor
from tandem_server.workspace.checkpoints.repository import RepositoryPart, fetch_blobs
from tandem_server.workspace.checkpoints.scanner import hidden_paths
from tandem_server.workspace.checkpoints.store import (
    LEFT_OUT,
    Store,
    is_folder,
    is_left_out,
)

# The keys are recorded paths. None stands for nothing there.
Listing = dict[Path, FileEntry | None]
# This keeps each folder's recorded rows, with its part of the listing, for the next snapshot.
ListedFolders = dict[str, tuple[object, Listing]]


def is_held(store: Store, checkpoint: Checkpoint | None) -> bool:
    if checkpoint and checkpoint.history:
        return (store.histories / checkpoint.history).exists()
    return bool(checkpoint and checkpoint.tree and store.has(checkpoint.tree))


def describe_left_out(listing: Listing, root: Path) -> list[str]:
    reasons = {str(path): e.id for path, e in listing.items() if e and is_left_out(e)}
    named = {
        path: why
        for path, why in reasons.items()
        if why != "protected" and not path.endswith("/.git")
    }
    return [f"The copy lacks {with_reasons(named, str(root))}."] if named else []


def _recorded_listing(store: Store, checkpoint: Checkpoint, seen: ListedFolders) -> Listing:
    """Copies to the store the contents that the snapshot left to git."""
    folders = listing_at(store, checkpoint)
    rows = {
        folder: {Path(folder, name): row for name, row in entries.items()}
        for folder, entries in folders.items()
        if folder not in seen or seen[folder][0] != entries
    }
    pairs = (pair for each in rows.values() for pair in each.items())
    files = {path: row for path, row in pairs if row[1] and row[0] != LEFT_OUT}
    tops = {checkpoint.root, *(folder for folder, entries in folders.items() if ".git" in entries)}
    sources = {objects for top in tops if (objects := RepositoryPart(top, checkpoint.root).objects)}
    with store.locked():
        fetch_blobs(store, sources, ((row[1], row[4]) for row in files.values()))
    lost = {
        path: FileEntry(LEFT_OUT, "lost") for path, row in files.items() if not store.has(row[1])
    }
    for folder, each in rows.items():
        seen[folder] = folders[folder], {p: lost.get(p) or public_entry(r) for p, r in each.items()}
    listing: Listing = {}
    for folder in folders:
        listing |= seen[folder][1]
    return listing


def listing_of(store: Store, checkpoint: Checkpoint, seen: ListedFolders | None = None) -> Listing:
    """With the same `seen` for each of many snapshots, only the folders that differ are read."""
    if checkpoint.history:
        return _recorded_listing(store, checkpoint, {} if seen is None else seen)
    listing: Listing = {}
    pending = [(Path(checkpoint.root), checkpoint.tree)] if checkpoint.tree else []
    while pending:
        folder, tree = pending.pop()
        for name, entry in store.get_tree(tree).items():
            listing[folder / name] = FileEntry(entry.mode, "") if is_folder(entry) else entry
            if is_folder(entry):
                pending.append((folder / name, entry.id))
    return listing


def before_edits(turn: TurnFiles, all_edits: bool) -> Listing:
    """Returns the files as they were before the turn's edits.

    An edit waits for no snapshot, so the turn's first snapshot may already hold it.
    """
    early = turn.spans[0].edits_before if turn.spans and not all_edits else len(turn.edits)
    return {Path(edit.path): edit.before for edit in reversed(turn.edits[:early]) if not edit.lost}


@contextmanager
def present_listing(root: Path, boundaries: Boundaries) -> Iterator[tuple[Store, Listing]]:
    """Yields the folder's files as they are now, and a temporary store with their contents."""
    with tempfile.TemporaryDirectory() as folder, (store := Store(Path(folder))).locked():
        monitor = Monitor(store, str(root), SnapshotLimits(ignored_bytes=0), lambda: False)
        monitor.hidden = hidden_paths(str(root), boundaries)
        with closing(monitor):
            yield store, listing_of(store, monitor.scan())


def paths_holding(store: Store, checkpoint: Checkpoint, blob: str) -> Iterator[str]:
    """Yields the paths that have this content in a snapshot. It copies nothing from git."""
    if checkpoint.history:
        for folder, entries in listing_at(store, checkpoint).items():
            yield from (f"{folder}/{name}" for name, row in entries.items() if row[1] == blob)
    else:
        listed = listing_of(store, checkpoint).items()
        yield from (str(path) for path, entry in listed if entry and entry.id == blob)
