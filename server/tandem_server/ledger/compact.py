"""Containers that take a few bytes for each entry, where Python's own take a few hundred.

A thread needs something in memory for each of its turns, and may have a million of them.
"""

import os
import weakref
import zlib
from array import array
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path

from tandem_server.core.errors import StorageError

CHUNK_BYTES = 1 << 18
DIGEST_BYTES, NUMBER_BYTES = 12, 4


class Keys:
    """Maps strings to numbers. `compact` replaces the strings so far with their digests."""

    def __init__(self) -> None:
        self._recent: dict[str, int] = {}
        # Each holds the digests that start with one byte, and after each digest its number.
        self.buckets: dict[int, bytearray] = {}

    def __setitem__(self, key: str, number: int) -> None:
        self._recent[key] = number

    def get(self, key: str) -> int | None:
        if (number := self._recent.get(key)) is not None or not self.buckets:
            return number
        digest = _digest(key)
        bucket = self.buckets.get(digest[0], b"")
        if (at := bucket.rfind(digest)) < 0:
            return None
        return int.from_bytes(bucket[at + DIGEST_BYTES : at + DIGEST_BYTES + NUMBER_BYTES])

    def compact(self) -> None:
        for key, number in self._recent.items():
            digest = _digest(key)
            bucket, row = self.buckets.setdefault(digest[0], bytearray()), digest
            row += number.to_bytes(NUMBER_BYTES)
            at = at if (at := bucket.rfind(digest)) >= 0 else len(bucket)
            bucket[at : at + len(row)] = row
        self._recent = {}


def _digest(key: str) -> bytes:
    return blake2b(key.encode(errors="surrogatepass"), digest_size=DIGEST_BYTES).digest()


class Names:
    """Distinct strings, which are numbered in the order in which they were added."""

    def __init__(self) -> None:
        self.numbers = Keys()
        self._text = bytearray()
        self._ends = array("I", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> str:
        return self._text[self._ends[number] : self._ends[number + 1]].decode()

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def add(self, name: str) -> int:
        """Returns the name's number, which is a new one unless the name was there."""
        if (number := self.numbers.get(name)) is None:
            number = self.numbers[name] = len(self)
            self._text += name.encode()
            self._ends.append(len(self._text))
        return number


class BlobFile:
    """An open file that starts with blobs. It stays readable after it is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class Blobs:
    """Compressed byte strings, end to end. They stay in memory until a file has them.

    A pickle holds none of them, so call `move_to` after unpickling.
    """

    def __init__(self, size: int = 0, crc: int = 0) -> None:
        self.size, self.crc = size, crc
        # The file has this many bytes of them.
        self.saved = 0
        self.file: BlobFile | None = None
        self._unsaved = bytearray()

    def __reduce__(self) -> tuple[type["Blobs"], tuple[int, int]]:
        return Blobs, (self.size, self.crc)

    def add(self, content: bytes) -> int:
        """Appends a blob, and returns where it ends."""
        self._unsaved += (packed := zlib.compress(content, 1))
        self.size, self.crc = self.size + len(packed), zlib.crc32(packed, self.crc)
        return self.size

    def read(self, start: int, end: int) -> bytes:
        """Returns a blob's bytes, which zlib checks against their checksum."""
        try:
            if self.file and start < self.saved:
                return zlib.decompress(os.pread(self.file.descriptor, end - start, start))
            return zlib.decompress(self._unsaved[start - self.saved : end - self.saved])
        except (OSError, zlib.error) as error:
            raise StorageError(
                "The cache of this thread's older turns was damaged while the thread was open. "
                "Nothing is lost: run `tandem daemon stop`, and open the thread again."
            ) from error

    def chunks(self, start: int) -> Iterator[bytes | bytearray]:
        """Yields their compressed bytes from an offset on, which is at most `saved`."""
        if self.file:
            yield from chunks_of(self.file.descriptor, start, self.saved)
        yield self._unsaved

    def move_to(self, file: BlobFile) -> None:
        """Reads them from this file from now on."""
        self.file, self.saved, self._unsaved = file, self.size, bytearray()


def chunks_of(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, CHUNK_BYTES):
        yield os.pread(descriptor, min(CHUNK_BYTES, end - offset), offset)
