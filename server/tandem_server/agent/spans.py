"""Records a turn's changes to files, so that undo can tell them from anyone else's.

A span opens with a snapshot when a command that can write starts, and closes with another when the
last such command has ended. What changes outside a span, and not by an edit, is not the turn's.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.checkpoints import Checkpoint, EditedFile, TurnFiles
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import Ledger
from tandem_server.ledger.turn_state import TurnState
from tandem_server.sandbox.caches import find_caches
from tandem_server.sandbox.process import Process
from tandem_server.workspace.checkpoints.coverage import with_reasons
from tandem_server.workspace.checkpoints.tracker import Tracker
from tandem_server.workspace.edits import EditPlan

TEMP_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def added_folders(
    authority: Authority, boundaries: Boundaries, env: Mapping[str, str]
) -> list[str]:
    """Returns the writable folders outside the workspace that may hold someone's work.

    That leaves out the temp folders, caches, git data and hidden paths.
    """
    temp = {os.path.realpath(each) for each in (*TEMP_FOLDERS, env.get("TMPDIR") or "/tmp")}
    skipped = [Path(authority.workspace), *find_caches(env).values()]
    return [
        root
        for root in sorted(authority.writable_roots)
        if os.path.isdir(root) and not (root in temp or boundaries.hides(root))
        if not (".git" in Path(root).parts or os.path.exists(f"{root}/CACHEDIR.TAG"))
        if not any(map(Path(root).is_relative_to, skipped))
    ]


class SpanRecorder:
    """Opens and closes one turn's spans, and records its edits."""

    def __init__(self, ledger: Ledger, turn: TurnState, tracker: Tracker, warned: set[str]):
        self._ledger, self._turn, self.tracker, self._warned = ledger, turn, tracker, warned
        self._is_open = self._in_call = False
        # The processes that keep the span open, each with the task that waits for its end.
        self._processes: dict[Process, asyncio.Task[None]] = {}
        # The current call waits for this one of them.
        self._awaited: Process | None = None
        self._lock = asyncio.Lock()

    async def cover(self, folders: Sequence[str], boundaries: Boundaries) -> None:
        """Has the spans cover these folders too, from now on."""
        async with self._lock:
            known = len(self.tracker.monitors)
            for folder in folders:
                # A home is full of caches, and of files that other programs write all day.
                if not any(Path(home).is_relative_to(folder) for home in boundaries.homes):
                    self.tracker.add(folder)
            for monitor in (new := self.tracker.monitors[known:]):
                await asyncio.to_thread(self._ledger.state.secrets.survey_folder, monitor.root)
            if self._is_open and new:
                for monitor in new:
                    monitor.command_started()
                self._split(await self.tracker.snapshot())

    async def open(self) -> None:
        """Opens a span. Call it ahead of anything but an edit tool that may change files."""
        self._in_call = True
        async with self._lock:
            if not self._is_open:
                checkpoint = await self.tracker.snapshot()
                self._record("before", checkpoint, self._ledger.record)
                self._is_open = True
                taken = (checkpoint, *(checkpoint.added or ()))
                for monitor, each in zip(self.tracker.monitors, taken, strict=True):
                    monitor.command_started()
                    self._warn_of_gaps(each, monitor.gaps)

    def follow(self, process: Process) -> None:
        """Keeps the span open until the process and its leftovers end, or until `aclose`."""

        async def close_at_exit() -> None:
            await process.wait_for_all()
            await self._close_if_idle()

        self._processes = {p: task for p, task in self._processes.items() if not task.done()}
        self._awaited = process
        if process not in self._processes:
            self._processes[process] = asyncio.create_task(close_at_exit())

    async def end_call(self) -> None:
        self._in_call, self._awaited = False, None
        await self._close_if_idle()

    async def outlast_call(self) -> bool:
        """Keeps the span open for a command that an interrupted call has left running, if any.

        Other processes may be servers, beside which the person goes on working.
        """
        if not ((awaited := self._awaited) and awaited.alive):
            return False
        others = [self._processes.pop(each) for each in list(self._processes) if each != awaited]
        await self.end_call()
        await _cancel(others)
        return True

    async def commit(self, plan: EditPlan) -> None:
        """Makes an edit. It is on record before its first write, in case the daemon is killed."""
        edited: list[EditedFile] = []
        turn_id = self._turn.id

        def announce(planned: Sequence[EditedFile]) -> None:
            self._ledger.record(r.FilesEdited(turn=turn_id, edits=list(planned), pending=True))

        async with self._lock:
            checkpoint = await self.tracker.snapshot() if self._is_open else None
            try:
                edited = await self.tracker.commit(plan, announce)
            finally:
                if self._turn.pending_edits:
                    self._ledger.note(r.FilesEdited(turn=turn_id, edits=edited))
            if checkpoint:
                self._split(checkpoint)

    async def files_so_far(self) -> TurnFiles:
        """Returns the turn's files, with what its running commands have changed until now."""
        async with self._lock:
            if not self._is_open:
                return self._turn.files
            self._split(await self.tracker.snapshot())
            files = self._turn.files
            return files.model_copy(update={"spans": files.spans[:-1]})

    async def aclose(self) -> None:
        tasks, self._processes = self._processes.values(), {}
        await self.end_call()
        await _cancel(list(tasks))

    async def _close_if_idle(self) -> None:
        async with self._lock:
            running = any(process.alive for process in self._processes)
            if self._is_open and not (running or self._in_call):
                checkpoint = await self.tracker.snapshot()
                self._record("after", checkpoint, self._ledger.note)
                self._is_open = False
                for monitor in self.tracker.monitors:
                    monitor.command_ended()
                for each in (checkpoint, *(checkpoint.added or ())):
                    self._warn_of_gaps(each, {})

    def _split(self, checkpoint: Checkpoint) -> None:
        """Ends the open span at the checkpoint, and starts the next one there."""
        self._record("after", checkpoint, self._ledger.note)
        self._record("before", checkpoint, self._ledger.note)

    def _record(
        self,
        when: Literal["before", "after"],
        checkpoint: Checkpoint,
        write: Callable[[r.Record], None],
    ) -> None:
        write(r.SnapshotTaken(turn=self._turn.id, when=when, checkpoint=checkpoint))

    def _warn_of_gaps(self, checkpoint: Checkpoint, gaps: Mapping[str, dict[str, str]]) -> None:
        if failure := checkpoint.uncovered.get("failed"):
            self._warn_once(failure)
        # Each kind of gap is named once for each topmost folder, however its files come and go.
        elif kinds := gaps.keys() - self._warned:
            self._warned |= kinds
            paths = {p: why for kind in kinds for p, why in gaps.get(kind, {}).items()}
            named = with_reasons(paths, self.tracker.monitor.root)
            self._warn_once(f"Undo cannot restore what commands do to: {named}.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._ledger.note(r.Warned(turn=self._turn.id, message=message))


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
