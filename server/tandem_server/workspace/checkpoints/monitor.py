"""Takes one workspace's snapshots, for all the threads that work in it."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tandem_server.core.checkpoints import Checkpoint
from tandem_server.workspace.checkpoints.coverage import SnapshotLimits
from tandem_server.workspace.checkpoints.history import (
    ChangeRow,
    FileRow,
    HistoryLine,
    HistoryWriter,
    links_of,
    prefix_of,
)
from tandem_server.workspace.checkpoints.repository import RepositoryPart, fetch_blobs, link_objects
from tandem_server.workspace.checkpoints.scanner import Scanner
from tandem_server.workspace.checkpoints.store import LEFT_OUT, Store

# While a command runs, a file's time is renewed this often. After a kill it tells the next daemon
# when the command ended, give or take the margin.
HEARTBEAT_S = 0.5
HEARTBEAT_MARGIN_NS = 2_000_000_000


class Monitor:
    """Takes a workspace's snapshots. `scan` and `close` block; the rest is for the event loop."""

    def __init__(
        self, store: Store, root: str, limits: SnapshotLimits, stopped: Callable[[], bool]
    ):
        self._store, self.root, self._limits, self._stopped = store, root, limits, stopped
        # How many turns use it, and how many of them have a command running.
        self.turns = self.running = 0
        # The paths that an edit or an undo is writing now.
        self.claims: Counter[str] = Counter()
        self.hidden: set[str] = set()
        # What is left out and why, grouped by the reason and the topmost folder.
        self.gaps: dict[str, dict[str, str]] = {}
        self._history = HistoryWriter(store, root)
        self._scanner: Scanner | None = None
        self._lock = threading.Lock()
        self._heartbeat = Path(f"{prefix_of(store, root)}-running")
        self._links = links_of(store, root)
        # The repositories as they were when their objects were last linked.
        self._linked: list[RepositoryPart] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def scans_everything(self) -> bool:
        return self._scanner is not None and not self._scanner.watcher.works

    def current(self) -> Checkpoint | None:
        """Returns the last snapshot, if it is certain that nothing has changed since."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            is_current = self._scanner and self._scanner.is_current(self.hidden)
            return self._history.end if is_current else None
        finally:
            self._lock.release()

    def scan(self) -> Checkpoint:
        """Takes a snapshot. Call it under the store's lock."""
        with self._lock:
            try:
                self._scan()
            except BaseException:
                self._forget()
                raise
            assert self._history.end
            return self._history.end

    def command_started(self) -> None:
        self.running += 1
        if self.running == 1:
            self._beat()

    def command_ended(self) -> None:
        self.running -= 1
        if not self.running and self._timer:
            self._timer.cancel()
            with suppress(OSError):
                self._heartbeat.unlink()

    def close_if_collected(self) -> None:
        end = self._history.end
        if end and end.history and not (self._store.histories / end.history).exists():
            self.close()

    def close(self) -> None:
        """Frees the monitor's memory and watches. A later scan starts from the history again."""
        with self._lock:
            self._forget()

    def _forget(self) -> None:
        if self._scanner:
            self._scanner.watcher.close()
        self._scanner = self._linked = None

    def _beat(self) -> None:
        with suppress(OSError):
            self._heartbeat.touch(0o600)
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._beat)

    def _scan(self) -> None:
        history, killed_ns = self._history, None
        if self._scanner is None:
            listing = history.load()
            self._scanner = Scanner(self._store, self.root, listing, self._limits, self._stopped)
            with suppress(FileNotFoundError):
                killed_ns = None if self.running else self._heartbeat.stat().st_mtime_ns
        scanner = self._scanner
        is_first = not scanner.listing
        changes, quiet = scanner.scan(self.hidden)
        if scanner.has_new_gaps:
            self.gaps, scanner.has_new_gaps = _by_kind(scanner.gaps, self.root), False
        if self.claims:
            quiet += [row for row in changes if row[0] in self.claims]
            changes = [row for row in changes if row[0] not in self.claims]
        if is_first:
            history.begin(scanner.listing)
        elif killed_ns:
            ours, later = _split(changes, killed_ns + HEARTBEAT_MARGIN_NS)
            kept, paths = self._secured(ours, scanner), [row[0] for row in later]
            history.append(HistoryLine(changes=kept, quiet=quiet + later, after_crash=paths))
        elif changes or quiet:
            changes = self._secured(changes, scanner) if self.running else changes
            history.append(HistoryLine(changes=changes, quiet=quiet))
        if killed_ns:
            self._heartbeat.unlink(missing_ok=True)
        # This drops old links, and so comes after the changed files have been copied from them.
        if scanner.relies_on_git and (repositories := scanner.repositories) != self._linked:
            sources = {each.objects for each in repositories if each.objects}
            link_objects(sources, self.root, self._links)
            self._linked = repositories
        if history.is_long and self.turns <= 1 and not self.running:
            history.begin(scanner.listing)

    def _secured(self, rows: list[ChangeRow], scanner: Scanner) -> list[ChangeRow]:
        """Copies from git what undo and redo need, so that no later `git gc` takes it away."""
        sides = (side for _, *both in rows for side in both if side and _has_blob(side))
        sources = {*scanner.sources, self._links}
        fetch_blobs(self._store, sources, ((side[1], side[4]) for side in sides))
        return [
            (path, (LEFT_OUT, "lost", *old[2:]), new)
            if old and _has_blob(old) and not self._store.has(old[1])
            else (path, old, new)
            for path, old, new in rows
        ]


def _by_kind(gaps: dict[str, str], root: str) -> dict[str, dict[str, str]]:
    kinds: dict[str, dict[str, str]] = {}
    for path, reason in gaps.items():
        top, slash, _ = path.removeprefix(f"{root}/").partition("/")
        place = top if slash or reason != "bulk" else ""
        kinds.setdefault(f"{root}/{place}: {reason}", {})[path] = reason
    return kinds


def _has_blob(known: FileRow) -> bool:
    return known[0] != LEFT_OUT and bool(known[1])


def _split(rows: Iterable[ChangeRow], time_ns: int) -> tuple[list[ChangeRow], list[ChangeRow]]:
    """Splits rows into those up to that time and later ones. A deletion counts as early."""
    early: list[ChangeRow] = []
    late: list[ChangeRow] = []
    for path, old, new in rows:
        is_late = new is not None and abs(new[2]) > time_ns
        (late if is_late else early).append((path, old, new))
    return early, late
