"""Keeps the folded state of each long ledger in a file, so that opening it folds only the end.

A file is made from the ledger's bytes alone, by the one fold. It is used only if it is whole, if
this installation wrote it, and if the ledger still starts with the bytes that it was made from.
Those are read again only if the ledger has been touched since they were checked. No file reaches
past a damaged line, so the damage is found and named at each opening.

A file holds the blobs of the packed turns, then the rest of the state as a pickle, then `TRAILER`.
Blobs never move or change, so a file grows by replacing only what follows them, and an older pickle
still fits it. Some of those are kept in a folder beside it, for forks from an earlier turn.
"""

import logging
import os
import pickle
import shutil
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct, field

from tandem_server.core.files import Stamp, is_settled, stamp_of
from tandem_server.core.secrets import Secrets
from tandem_server.ledger import records as r
from tandem_server.ledger.compact import BlobFile, Blobs, chunks_of
from tandem_server.ledger.fold import apply, fold
from tandem_server.ledger.state import ThreadState

log = logging.getLogger(__name__)

# A shorter ledger is simply folded.
MIN_BYTES = 1 << 17
# Turns are packed after each stretch of this size at the latest, which bounds their memory.
PACK_BYTES = 4 << 20
# These are the installation's digest, the pickle's offset, and the CRC-32 of all before them.
TRAILER = struct.Struct("<32sQI")


class Folded(Struct):
    """The state that the first lines of a ledger add up to."""

    state: ThreadState
    first_line: bytes
    # These are the size and the CRC-32 of the lines after the first, which a fork can copy.
    body_size: int = 0
    body_crc: int = 0
    kinds: set[type[r.Record]] = field(default_factory=set)
    # The cache's file stands for this many bytes of the ledger.
    saved_size: int = 0
    # While the ledger has this stamp, it is known to start with those bytes.
    stamp: Stamp = None

    @property
    def size(self) -> int:
        return len(self.first_line) + self.body_size

    @property
    def blobs(self) -> Blobs:
        return self.state.turns.packed.blobs

    def add(self, lines: bytes, record: r.Record) -> bool:
        """Applies a record. `lines` is its line, after the torn one that it reports, if any.

        Returns True if that ended a stretch of `PACK_BYTES`.
        """
        apply(self.state, record)
        self.kinds.add(type(record))
        stretch = self.body_size // PACK_BYTES
        self.body_size += len(lines)
        self.body_crc = zlib.crc32(lines, self.body_crc)
        if ended := self.body_size // PACK_BYTES > stretch:
            self.state.pack()
        return ended


class StateCache:
    """The folder of cached states. All of its methods but `is_due` block."""

    def __init__(self, folder: Path, installation: bytes, min_bytes: int = MIN_BYTES) -> None:
        self.min_bytes = min_bytes
        self._folder = folder
        self._installation = installation
        self._lock = threading.Lock()
        # Loaded threads are cached one at a time, which also reuses the memory that it takes.
        self.worker = ThreadPoolExecutor(1, "cache")

    def is_due(self, saved_size: int, size: int) -> bool:
        """Returns True if a ledger has grown enough to be worth checking and saving again."""
        return size - saved_size >= max(4 * self.min_bytes, min(size // 256, PACK_BYTES))

    def fold(self, ledger: Path, size: int) -> Folded | None:
        """Returns the state of the ledger's first `size` bytes, and saves it for the next time.

        Returns None if they are too few to be cached, or if any line of them is not a record.
        """
        if size < self.min_bytes:
            return None
        stamp = stamp_of(ledger)
        stamp = stamp if stamp and is_settled(stamp[2]) else None
        with ledger.open("rb") as file:
            folded = next(self.states(ledger.stem, file, size), None)
            if not (folded and ((stamp and stamp == folded.stamp) or _has_body(file, folded))):
                folded = _first_line(file)
            if folded is None or not _fold_lines(folded, file, size, partial(self.save, ledger)):
                return None
        if folded.saved_size < size or stamp not in (None, folded.stamp):
            folded.stamp = stamp
            self.save(ledger, folded)
        return folded

    def states(self, thread_id: str, ledger: BinaryIO, size: int) -> Iterator[Folded]:
        """Yields the saved states that may be of this ledger's first `size` bytes, newest first.

        The caller has yet to check the lines after the first.
        """
        path, first_line = self._folder / thread_id, ledger.readline()
        if not (newest := self._read(path)) or newest[0].first_line != first_line:
            return
        folded, file = newest
        if (end := folded.body_size) + len(first_line) <= size:
            folded.blobs.move_to(file)
            yield folded
        for body_size in reversed(_saved_sizes(path)):
            if body_size < end and (found := self._read(_earlier(path) / str(body_size))):
                folded, blobs = found[0], found[0].blobs
                fits = folded.size <= size and folded.first_line == first_line
                if fits and _crc(file.descriptor, 0, blobs.size) == blobs.crc:
                    blobs.move_to(file)
                    yield folded

    def save(self, ledger: Path, folded: Folded) -> None:
        """Packs the state's finished turns, and moves them to the file if there is room."""
        folded.state.pack()
        path = self._folder / ledger.stem
        with self._lock:
            try:
                if ledger.exists():  # The thread may have been deleted meanwhile.
                    self._write(path, folded)
            except OSError as error:
                log.warning("Cannot cache the state of %s: %s", ledger, error)
                with suppress(OSError):
                    path.unlink()

    def remove(self, thread_id: str) -> None:
        with self._lock, suppress(OSError):
            shutil.rmtree(_earlier(path := self._folder / thread_id), ignore_errors=True)
            path.unlink()

    def _write(self, path: Path, folded: Folded) -> None:
        """A file that a crash leaves half written fails its checksum."""
        blobs = folded.blobs
        start = blobs.saved if _ends_with(path, blobs) else 0
        if not start:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            path.unlink(missing_ok=True)  # A loaded thread may still read the old one.
            shutil.rmtree(_earlier(path), ignore_errors=True)
            path.touch(mode=0o600)
        with path.open("r+b") as file:
            file.seek(start)
            file.writelines(blobs.chunks(start))
            file.flush()
            blobs.move_to(BlobFile(path))
            folded.saved_size = folded.size
            pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
            pickler.dispatch_table = {Secrets: lambda _: (Secrets, ())}
            pickler.dump(folded)
            file.flush()
            crc = _crc(file.fileno(), blobs.size, end := file.tell(), blobs.crc)
            file.write(TRAILER.pack(self._installation, blobs.size, crc))
            file.truncate()
            if folded.body_size >= 8 * self.min_bytes:
                self._keep_earlier(path, folded.body_size, file.fileno(), blobs.size, end)

    def _keep_earlier(self, path: Path, body_size: int, source: int, start: int, end: int) -> None:
        """Keeps a copy of the pickle between these offsets. The further back, the fewer stay."""
        (folder := _earlier(path)).mkdir(mode=0o700, exist_ok=True)
        (copy := folder / str(body_size)).touch(mode=0o600)
        with copy.open("wb") as file:
            file.writelines(chunks_of(source, start, end))
            file.write(TRAILER.pack(self._installation, 0, _crc(source, start, end)))
        before = 0
        for each, after in pairwise(_saved_sizes(path)):
            if after - before <= max(4 * self.min_bytes, body_size - after):
                (folder / str(each)).unlink()
            else:
                before = each

    def _read(self, path: Path) -> tuple[Folded, BlobFile] | None:
        try:
            with self._lock:
                file = BlobFile(path)
                installation, start, crc, end = _trailer(file)
                if installation != self._installation or crc != _crc(file.descriptor, 0, end):
                    return None
                with open(file.descriptor, "rb", closefd=False) as rest:
                    rest.seek(start)
                    folded: Folded = pickle.load(rest)
        except (OSError, OverflowError, ValueError, struct.error, pickle.UnpicklingError, EOFError):
            return None
        return folded, file


def _earlier(path: Path) -> Path:
    return path.with_suffix(".earlier")


def _saved_sizes(path: Path) -> list[int]:
    """Returns the `body_size` of each earlier state, which is its file's name."""
    return sorted(int(each.name) for each in _earlier(path).glob("*") if each.name.isdecimal())


def _trailer(file: BlobFile) -> tuple[bytes, int, int, int]:
    """Returns the trailer's fields, and its offset."""
    end = os.fstat(file.descriptor).st_size - TRAILER.size
    installation, start, crc = TRAILER.unpack(os.pread(file.descriptor, TRAILER.size, end))
    return installation, start, crc, end


def _ends_with(path: Path, blobs: Blobs) -> bool:
    """Returns True if these blobs were read from this file, and nobody has added others since."""
    with suppress(OSError, struct.error):
        if blobs.file and os.path.samestat(os.fstat(blobs.file.descriptor), path.stat()):
            return _trailer(blobs.file)[1] == blobs.saved
    return False


def _crc(descriptor: int, start: int, end: int, crc: int = 0) -> int:
    for chunk in chunks_of(descriptor, start, end):
        crc = zlib.crc32(chunk, crc)
    return crc


def _has_body(ledger: BinaryIO, folded: Folded) -> bool:
    return _crc(ledger.fileno(), len(folded.first_line), folded.size) == folded.body_crc


def _first_line(ledger: BinaryIO) -> Folded | None:
    ledger.seek(0)
    with suppress(ValueError):
        header = r.decode(line := ledger.readline())
        if isinstance(header, r.ThreadCreated) and header.format <= r.FORMAT:
            return Folded(fold(header, ()), line)
    return None


def _fold_lines(
    folded: Folded, ledger: BinaryIO, size: int, save: Callable[[Folded], None]
) -> bool:
    """Folds the lines up to `size`. Returns False at one that is damaged or newly torn."""
    with suppress(ValueError):
        for lines, record in whole_records(ledger, folded.size, size):
            if folded.add(lines, record):
                save(folded)
    return folded.size == size


def whole_records(ledger: BinaryIO, start: int, end: int) -> Iterator[tuple[bytes, r.Record]]:
    """Yields each record with its bytes, and raises ValueError at a line that is not whole.

    A torn line that has been reported counts among the bytes of the record that says so.
    """
    ledger.seek(start)
    while ledger.tell() < end:
        lines = ledger.readline()
        try:
            record = r.decode(lines)
        except ValueError:
            record = r.decode(following := ledger.readline())
            if not isinstance(record, r.TailRecovered):
                raise
            lines += following
        if not lines.endswith(b"\n"):
            raise ValueError("The last line has no end.")
        yield lines, record
