"""Reads and appends to a thread's ledger file, and keeps the thread's state in step with it."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import orjson
from msgspec import Struct

from tandem_protocol.files import sync_path
from tandem_protocol.version import VERSION
from tandem_server.core.authority import Principal
from tandem_server.core.errors import StorageError
from tandem_server.core.files import replace_file, storage_error
from tandem_server.ledger import records as r
from tandem_server.ledger.cache import StateCache
from tandem_server.ledger.fold import apply, fold
from tandem_server.ledger.masks import mask_record
from tandem_server.ledger.state import ThreadState

MAX_LINES_NAMED = 10


class NotALedger(StorageError):
    """Nothing in the file says which thread it holds."""


class Contents(Struct):
    """What a ledger file holds, and which of its lines could not be read."""

    header: r.ThreadCreated
    records: list[r.Record]
    # These are line numbers, counted from 1. A torn last line is not among them.
    damaged: list[int]
    torn: bool
    ends_in_newline: bool

    def warnings(self, path: Path) -> list[str]:
        """Returns the sentences that tell a person what is wrong with the file."""
        warnings = []
        if self.damaged:
            lines = ", ".join(map(str, self.damaged[:MAX_LINES_NAMED]))
            more = " and more" if len(self.damaged) > MAX_LINES_NAMED else ""
            warnings.append(
                f"{path} is damaged at line {lines}{more}. That much of the thread is missing; "
                "the rest is open, and the file is left as it is. Check the thread's settings."
            )
        if self.torn:
            warnings.append(
                f"The last line of {path} was cut off, as a crash or a full disk leaves it. "
                "That one record is lost, and the rest is whole."
            )
        return warnings


def read_ledger(path: Path, size: int | None = None) -> Contents:
    """Reads every record that is whole, in the file or in its first `size` bytes.

    Blocks, and raises StorageError for a newer format.
    """
    records: list[r.Record] = []
    damaged: list[int] = []
    # For each damaged line, this holds how many records came before it.
    gaps: list[int] = []
    number, line = 0, b"\n"
    with path.open("rb") as file:
        lines = file if size is None else file.readlines(size - 1)
        for number, line in enumerate(lines, 1):
            if number == 1:
                _check_format(path, line)
            try:
                records.append(record := r.decode(line))
            except ValueError:
                if line.strip():
                    damaged.append(number)
                    gaps.append(len(records))
                continue
            if type(record) is r.TailRecovered and damaged[-1:] == [number - 1]:
                damaged.pop()
                gaps.pop()
    whole = line.endswith(b"\n")
    torn = not whole and damaged[-1:] == [number]
    if damaged := damaged[: len(damaged) - torn]:
        _revoke_grants(records, gaps[len(damaged) - 1])
    return Contents(_header(path, records), records, damaged, torn, whole)


def _revoke_grants(records: list[r.Record], gap: int) -> None:
    """Revokes the standing approvals from before a damaged line, which may have revoked one."""
    if ids := [each.item.id for each in records[:gap] if isinstance(each, r.ApprovalRequested)]:
        records.insert(gap, r.GrantsRevoked(ids=ids))


def _check_format(path: Path, line: bytes) -> None:
    try:
        newer = (version := orjson.loads(line)["format"]) > r.FORMAT
    except (ValueError, KeyError, TypeError):
        return  # The line is damaged, which the caller reports.
    if newer:
        raise StorageError(
            f"{path} is in ledger format {version}, and Tandem {VERSION} reads up to format "
            f"{r.FORMAT}. Upgrade Tandem to open this thread."
        )


def _header(path: Path, records: list[r.Record]) -> r.ThreadCreated:
    """Returns the first record, or makes one up if the first line is damaged."""
    if records and isinstance(records[0], r.ThreadCreated):
        return records[0]
    # The thread's settings went with its first line, so it opens with the safest.
    for record in records:
        if isinstance(record, r.TurnStarted):
            return r.ThreadCreated(
                at=records[0].at,
                id=path.stem,
                cwd=record.authority.workspace,
                creator=Principal(name="unknown", role="human"),
                settings={"sandbox_mode": "read-only"},
                cache_key=path.stem,
            )
    raise NotALedger(f"{path} has no readable first line and no turn. Delete the file.")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Ledger:
    """One thread's records and state.

    Each record is first written to the file, and then applied to the state. A ledger without a
    `path` belongs to an ephemeral thread and is kept only in memory. Of the methods, only `create`
    and `open` wait for the disk.
    """

    def __init__(self, path: Path | None, state: ThreadState, cached_size: int = 0) -> None:
        self.path = path
        self.state = state
        # The file had this size when its state was last cached. With None, it cannot be cached.
        self.cached_size = cached_size if path else None
        # These say what was found wrong with the file when it was opened.
        self.warnings: list[str] = []
        # These bytes are written ahead of the next record. They are notes that a full disk refused,
        # or the line break that a torn line lacks.
        self._backlog = b""
        self._synced_seq = 0
        self._syncing = asyncio.Lock()

    @classmethod
    def create(cls, path: Path | None, header: r.ThreadCreated) -> Self:
        """Writes a new ledger, which starts with `header`."""
        header.at = now_ms()
        if path:
            try:
                path.parent.mkdir(mode=0o700, exist_ok=True)
            except OSError as error:
                raise storage_error(path, error) from error
            replace_file(path, r.encode(header))
        return cls(path, fold(header, ()))

    @classmethod
    def open(cls, path: Path, cache: StateCache | None = None) -> Self:
        """Reads an existing ledger and folds it, from its cached state if there is one."""
        if cache and (folded := cache.fold(path, path.stat().st_size)):
            return cls(path, folded.state, folded.size)
        contents = read_ledger(path)
        ledger = cls(path, fold(contents.header, contents.records))
        ledger.warnings = contents.warnings(path)
        ledger.cached_size = None if contents.damaged else 0
        ledger._backlog = b"" if contents.ends_in_newline else b"\n"
        if contents.torn:
            ledger.note(r.TailRecovered())
        return ledger

    def record(self, record: r.Record, *, synced: bool = False) -> None:
        """Appends a record and applies it.

        Raises StorageError, and changes nothing, if the record cannot be written. With `synced`,
        the record is on disk before its events go out. That blocks, so use it only for rare
        records.
        """
        if not mask_record(self.state, record):
            return
        self._append(self._stamped(record), synced)
        apply(self.state, record)

    def note(self, record: r.Record) -> None:
        """Records something that has already happened, and so cannot be refused.

        If the write fails, the record is applied anyway, and is written along with the next one.
        """
        if not mask_record(self.state, record):
            return
        line = self._stamped(record)
        try:
            self._append(line, synced=False)
        except StorageError:
            self._backlog += line
        apply(self.state, record)

    async def sync(self) -> None:
        """Returns once all records so far are on disk. Callers that overlap share one sync."""
        wanted = self.state.seq
        if self.path is None:
            return
        async with self._syncing:
            if self._synced_seq < wanted:
                reached = self.state.seq
                if self._backlog:
                    self._append(b"", synced=False)
                try:
                    await asyncio.to_thread(sync_path, self.path)
                except OSError as error:
                    raise storage_error(self.path, error) from error
                self._synced_seq = reached

    async def cache_state(self, cache: StateCache) -> None:
        """Caches the state that the file adds up to, and frees the turns that this packs."""
        size = self.size
        if not self.path or self.cached_size in (None, size) or size < cache.min_bytes:
            return
        self.cached_size = size
        with suppress(OSError, StorageError):  # The next append says what is wrong with the file.
            loop = asyncio.get_running_loop()
            if folded := await loop.run_in_executor(cache.worker, cache.fold, self.path, size):
                self.state.pack(folded.state)
            else:
                self.cached_size = None

    @property
    def size(self) -> int:
        """Returns the file's size, or 0 if there is no file."""
        with suppress(OSError):
            return self.path.stat().st_size if self.path else 0
        return 0

    def _stamped(self, record: r.Record) -> bytes:
        record.seq, record.at = self.state.seq + 1, now_ms()
        return r.encode(record)

    def _append(self, line: bytes, synced: bool) -> None:
        if self.path is None:
            return
        try:
            # Opened each time, so that a thousand loaded threads hold no descriptors.
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                _write_whole(descriptor, self._backlog + line, synced)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise storage_error(self.path, error) from error
        self._backlog = b""


def _write_whole(descriptor: int, data: bytes, synced: bool) -> None:
    """Appends all of `data`, or leaves the file as it was."""
    written = 0
    try:
        while written < len(data):
            written += os.write(descriptor, data[written:])
        if synced:
            os.fsync(descriptor)
    except OSError:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
        raise
