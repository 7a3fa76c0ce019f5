"""Tracks each turn's files, and shows or reverts their changes. The daemon calls only this."""

import asyncio
import logging
import os
import stat
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from tandem_protocol.home import Home
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.checkpoints import Checkpoint, EditedFile, FileEntry, TurnFiles
from tandem_server.core.errors import FileError, TandemError
from tandem_server.core.files import storage_error
from tandem_server.workspace.checkpoints.changes import (
    PathChange,
    TurnDiff,
    destroyed_files,
    turn_changes,
    turn_diff,
)
from tandem_server.workspace.checkpoints.coverage import SnapshotLimits
from tandem_server.workspace.checkpoints.history import collect, expire, size_of
from tandem_server.workspace.checkpoints.monitor import Monitor
from tandem_server.workspace.checkpoints.restore import (
    NEW_FOLDER,
    Others,
    Restoration,
    RestoreResult,
    entry_at,
    entry_of,
)
from tandem_server.workspace.checkpoints.scanner import hidden_paths
from tandem_server.workspace.checkpoints.store import Store, object_id
from tandem_server.workspace.edits import EditPlan, commit
from tandem_server.workspace.text import printable
from tandem_server.workspace.writes import Write, intents_folder

log = logging.getLogger(__name__)

# A turn that is over sooner than this starts no snapshot.
HEAD_START_S = 0.015
SNAPSHOTS_AT_ONCE = 4
IDLE_MONITORS = 8
# A file's time may lag the clock by this much.
CLOCK_TICK_S = 0.02

T = TypeVar("T")


class Checkpoints:
    """The daemon's checkpoints. It touches the disk only when there is something to keep."""

    def __init__(self, home: Home, limits: SnapshotLimits | None = None) -> None:
        self.store = Store(home.root / "checkpoints")
        self.intents = intents_folder(home)
        self._limits = limits or SnapshotLimits()
        # The monitors by workspace, with the most recently used at the end.
        self._monitors: dict[str, Monitor] = {}
        self._trackers: set[Tracker] = set()
        # Snapshots have their own threads, so that a slow one never holds up an edit.
        self._workers = ThreadPoolExecutor(SNAPSHOTS_AT_ONCE, "snapshot")
        self._reverting = asyncio.Lock()
        # The store's size when it was last measured, less all that had been written by then.
        self._size_offset: int | None = None
        self._closed = False

    def track(self, thread_id: str, root: str, boundaries: Boundaries) -> "Tracker":
        """Starts tracking a turn in the resolved path `root`. Pass the tracker to `release`."""
        monitor = self._monitors.pop(root, None)
        idle = [each for each in self._monitors.values() if not each.turns]
        for each in idle[:-IDLE_MONITORS]:
            self.run(self._monitors.pop(each.root).close)
        monitor = monitor or Monitor(self.store, root, self._limits, lambda: self._closed)
        self._monitors[root] = monitor
        monitor.turns += 1
        self._trackers.add(tracker := Tracker(self, monitor, thread_id, boundaries))
        return tracker

    async def release(self, tracker: "Tracker", limit_bytes: int | None = None) -> None:
        """Ends the tracking. If the store is past its limit, older turns expire in a while."""
        since_s = min(each.started_s for each in self._trackers) - CLOCK_TICK_S
        try:
            for each in tracker.added:
                await self.release(each)
            await tracker.aclose()
        finally:
            self._trackers.remove(tracker)
            tracker.monitor.turns -= 1
        written, offset = self.store.written_bytes, self._size_offset
        if self._closed or not (limit_bytes and written):
            return
        if offset is None or offset + written > limit_bytes:
            self._size_offset = -written
            self.run(lambda: self._trim(limit_bytes, since_s))

    async def changes(self, files: TurnFiles) -> list[PathChange]:
        return (await asyncio.to_thread(turn_changes, self.store, files)).changes

    async def diff(self, files: TurnFiles) -> str:
        return (await self.counted_diff(files)).text

    async def counted_diff(self, files: TurnFiles) -> TurnDiff:
        def work() -> TurnDiff:
            found = turn_changes(self.store, files)
            diff = turn_diff(self.store, found.changes, files.root)
            destroyed = destroyed_files(self.store, files) if found.unrestored else []
            return replace(diff, spans=found.spans, destroyed=destroyed)

        changed = files.edits or any(span.before != span.after for span in files.spans)
        return await asyncio.to_thread(work) if changed else TurnDiff()

    async def recover(self, thread_id: str, root: str, boundaries: Boundaries) -> None:
        """Finds out what the commands that ran when a daemon was killed have changed."""
        tracker = self.track(thread_id, root, boundaries)
        try:
            await tracker.warm_up()
        finally:
            await self.release(tracker)

    async def revert(
        self,
        files: TurnFiles,
        *,
        redo: bool = False,
        others: Others = "ask",
        keep: Collection[str] = (),
        skip_conflicts: bool = False,
        dry_run: bool = False,
    ) -> RestoreResult:
        """Undoes a turn's changes, or redoes them with `redo`.

        Once begun it runs to its end, even if it is cancelled. A second run finds nothing to do.
        """

        def work() -> RestoreResult:
            if not os.path.isdir(files.root):
                raise FileError(
                    f"The workspace {files.root} is gone, and undo does not make it again. "
                    "Put it back, or take back the conversation alone."
                )
            with self._locked():
                wanted = found.changes if redo else [each.reverse() for each in found.changes]
                restoration = Restoration(wanted, others, set(keep))
                return restoration.run(self.store, found, skip_conflicts, dry_run, self.intents)

        async def in_turn() -> RestoreResult:
            async with self._reverting, self.claimed([str(each.path) for each in found.changes]):
                return await asyncio.to_thread(work)

        found = await asyncio.to_thread(turn_changes, self.store, files, for_undo=True)
        return await asyncio.shield(in_turn())

    @asynccontextmanager
    async def claimed(self, paths: Collection[str]) -> AsyncIterator[None]:
        """Keeps writes to these paths from being attributed to a command that is running."""
        monitors = [
            monitor
            for root, monitor in self._monitors.items()
            if monitor.turns and any(path.startswith(os.path.join(root, "")) for path in paths)
        ]

        async def catch_up() -> None:
            for monitor in monitors:
                if monitor.running and not monitor.current():
                    await self.scan(monitor)

        await catch_up()
        for monitor in monitors:
            monitor.claims.update(paths)
        try:
            yield
            await catch_up()
        finally:
            for monitor in monitors:
                monitor.claims.subtract(paths)
                monitor.claims = +monitor.claims

    def scan(
        self, monitor: Monitor, keep: Callable[[Checkpoint], None] = lambda _: None
    ) -> asyncio.Future[Checkpoint]:
        """Takes a snapshot. One that fails says so in its `uncovered`, and raises nothing."""

        def work() -> Checkpoint:
            try:
                with self.store.locked():
                    keep(checkpoint := monitor.scan())
                    return checkpoint
            except (OSError, TandemError) as error:
                if isinstance(error, OSError) and not self._closed:
                    with suppress(TandemError):
                        self._collect(lambda: collect(self.store))
                return _failed(monitor.root, str(error))

        if not self._closed:
            return self.run(work)
        refused = asyncio.get_running_loop().create_future()
        refused.set_result(_failed(monitor.root, "The daemon was stopping."))
        return refused

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def size(self) -> int:
        return await asyncio.to_thread(size_of, self.store)

    async def share(self, from_thread: str, to_thread: str) -> None:
        def work() -> None:
            with self._locked():
                self.store.share(from_thread, to_thread)

        await asyncio.to_thread(work)

    async def drop(self, thread_id: str) -> None:
        def work() -> None:
            self.store.drop(thread_id)
            collect(self.store)

        if self.store.folder.exists():
            await asyncio.to_thread(self._collect, work)

    async def aclose(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._workers.shutdown)
        for monitor in self._monitors.values():
            monitor.close()

    def _trim(self, limit_bytes: int, spared_since_s: float) -> None:
        written = self.store.written_bytes
        try:
            if (size := size_of(self.store)) > limit_bytes:
                size = self._collect(lambda: expire(self.store, limit_bytes, spared_since_s))
            self._size_offset = size - written
        except TandemError as error:
            log.warning("Old snapshots could not be removed: %s", error)

    def _collect(self, work: Callable[[], T]) -> T:
        with self._locked(alone=True):
            try:
                return work()
            finally:
                for monitor in list(self._monitors.values()):
                    monitor.close_if_collected()

    @contextmanager
    def _locked(self, *, alone: bool = False) -> Iterator[None]:
        try:
            with self.store.locked(alone=alone):
                yield
        except OSError as error:
            raise storage_error(self.store.folder, error) from error


class Tracker:
    """Tracks the files of one turn."""

    def __init__(
        self, checkpoints: Checkpoints, monitor: Monitor, thread_id: str, boundaries: Boundaries
    ) -> None:
        self._checkpoints, self.monitor = checkpoints, monitor
        self._thread_id, self._boundaries = thread_id, boundaries
        self.started_s = time.time()
        # The turn's first and last offset in each history that it has a snapshot in.
        self._ranges: dict[str, tuple[int, int]] = {}
        self._has_bounds = False
        self._timer = asyncio.get_running_loop().call_later(HEAD_START_S, self._start_early)
        # The trackers of the turn's other writable folders.
        self.added: list[Tracker] = []

    @property
    def monitors(self) -> list[Monitor]:
        return [self.monitor, *(each.monitor for each in self.added)]

    def add(self, root: str) -> None:
        """Has later snapshots cover another folder, unless they do already."""
        if not any(Path(root).is_relative_to(each.root) for each in self.monitors):
            self.added.append(self._checkpoints.track(self._thread_id, root, self._boundaries))

    def warm_up(self) -> asyncio.Future[Checkpoint]:
        """Scans the workspace now, so that the next snapshot has little left to do."""
        self._set_bounds()
        return self._checkpoints.scan(self.monitor)

    def postpone(self) -> None:
        """Starts no snapshot until one is asked for. It suits a turn that is unlikely to write."""
        self._timer.cancel()

    async def snapshot(self) -> Checkpoint:
        self._timer.cancel()
        self._set_bounds()
        checkpoint = self.monitor.current()
        if checkpoint is None or checkpoint.history not in self._ranges:
            checkpoint = await asyncio.shield(self._checkpoints.scan(self.monitor, self._keep))
        if history := checkpoint.history:
            self._ranges[history] = self._ranges[history][0], checkpoint.offset
        if self.added:
            added = [await each.snapshot() for each in self.added]
            return checkpoint.model_copy(update={"added": tuple(added)})
        return checkpoint

    async def commit(
        self, plan: EditPlan, announce: Callable[[Sequence[EditedFile]], None]
    ) -> list[EditedFile]:
        """Stores an edit's contents and writes it. `announce` is told of the changes beforehand."""
        checkpoints = self._checkpoints
        planned = await asyncio.to_thread(keep_contents, checkpoints.store, self._thread_id, plan)

        def write() -> list[EditedFile]:
            commit(plan, checkpoints.intents)
            return as_written(planned)

        async with checkpoints.claimed([edit.path for edit in planned]):
            if planned:
                announce(planned)
            return await asyncio.to_thread(write)

    async def aclose(self) -> None:
        def work() -> None:
            # If this fails, the store only keeps more than it has to.
            with suppress(OSError), (store := self._checkpoints.store).locked():
                for history, (start, end) in list(self._ranges.items()):
                    store.keep_range(self._thread_id, history, start, end)

        self._timer.cancel()
        if self._ranges:
            await asyncio.to_thread(work)

    def _start_early(self) -> None:
        if not (self.monitor.scans_everything or self.monitor.current()):
            self.warm_up()

    def _set_bounds(self) -> None:
        if not self._has_bounds:
            self._has_bounds = True
            self.monitor.hidden = hidden_paths(self.monitor.root, self._boundaries)

    def _keep(self, checkpoint: Checkpoint) -> None:
        if (history := checkpoint.history) and history not in self._ranges:
            self._checkpoints.store.keep_range(self._thread_id, history, checkpoint.offset, None)
            self._ranges[history] = checkpoint.offset, checkpoint.offset


def _failed(root: str, cause: str) -> Checkpoint:
    sentence = (
        f"A snapshot failed, so undo does not cover what commands change: {cause.rstrip('.')}."
    )
    return Checkpoint(root=root, uncovered={"failed": printable(sentence)})


def keep_contents(store: Store, thread_id: str, plan: EditPlan) -> list[EditedFile]:
    """Stores an edit's old and new contents, and returns what it is going to change.

    The modes of new files and folders are guesses. Scratch files are left out, since they end with
    the thread and undo has no business with them.
    """
    writes = [write for write in plan.writes if not plan.workspace.is_scratch(write.path)]
    contents = [write.data for write in writes if write.data is not None]
    contents += [write.expected.data for write in writes if write.expected]
    lost = None
    try:
        with store.locked():
            store.keep(thread_id, "blob", map(store.put, contents))
    except OSError as error:
        lost = error.strerror or str(error)
    parents = {p for write in writes if not write.expected for p in write.path.parents}
    rows: list[tuple[Path, FileEntry | None, FileEntry | None]] = [
        *((folder, None, NEW_FOLDER) for folder in sorted(parents) if not os.path.lexists(folder)),
        *((write.path, entry_of(write.expected), _planned(write)) for write in writes),
    ]
    return [EditedFile(path=str(path), before=old, after=new, lost=lost) for path, old, new in rows]


def as_written(edits: Sequence[EditedFile]) -> list[EditedFile]:
    """Corrects the modes, which depend on the umask and file system. No content is read back."""
    return [edit.model_copy(update={"after": _with_real_mode(edit)}) for edit in edits]


def as_found(edits: Sequence[EditedFile]) -> list[EditedFile]:
    """Returns all of an edit that a kill interrupted if it was written, or else nothing."""
    files = (edit for edit in edits if edit.after != NEW_FOLDER and edit.before != edit.after)
    return [] if any(entry_at(Path(e.path)) == e.before for e in files) else as_written(edits)


def _planned(write: Write) -> FileEntry | None:
    if write.data is None:
        return None
    return FileEntry(write.like.mode if write.like else stat.S_IFREG | 0o644, object_id(write.data))


def _with_real_mode(edit: EditedFile) -> FileEntry | None:
    if edit.after is None:
        return None
    try:
        mode = os.lstat(edit.path).st_mode
    except OSError:  # The file is already gone.
        return edit.after
    return FileEntry(stat.S_IFMT(edit.after.mode) | stat.S_IMODE(mode), edit.after.id)
