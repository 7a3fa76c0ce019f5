"""Gives the model a command's output: cut at line ends, with all of it saved in a file."""

import os
import re
import secrets
from collections import deque
from contextlib import suppress
from pathlib import Path

from tandem_server.core.authority import Authority
from tandem_server.core.secrets import MaskedStream, Secrets
from tandem_server.sandbox.streams import Cleaner, fold_blank_lines, last_frames

MOST_FILES = 20
# No result shows more than this of the start or of the end of the output.
_END_BYTES = 128 << 10
_BLOCK_BYTES = 1024
# This matches a prompt whole, and any other line up to its last word.
_WHOLE_WORDS = re.compile(r""".*[:?>\]]\Z|.*[\s"']""")
_CONTINUATION = bytes(range(0x80, 0xC0))


class SavedOutputs:
    """The newest files of one thread's output, each with the authority of the turn it was for."""

    def __init__(self) -> None:
        self._files: deque[tuple[Path, Authority]] = deque()

    def create(self, folder: Path, reader: Authority) -> tuple[Path, int]:
        """Returns a new file's path and descriptor."""
        # Commands can write the folder, so nothing that is in it already is opened.
        path = folder / f"output-{secrets.token_hex(3)}.log"
        folder.mkdir(mode=0o700, exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)
        self._files.append((path, reader))
        if len(self._files) > MOST_FILES:
            self._remove(self._files[0])
        return path, fd

    def keep_from(self, authority: Authority, folder: Path) -> None:
        """Removes the files in a turn's temp folder that were for a turn with more authority."""
        for path, reader in list(self._files):
            if path.parent == folder and not authority.covers(reader):
                self._remove((path, reader))

    def _remove(self, file: tuple[Path, Authority]) -> None:
        self._files.remove(file)
        with suppress(OSError):
            file[0].unlink()


class OutputLog:
    """One command's output, with secret values masked and each redrawn line in its last state.

    The file is made only when the output is too long for a result. Past `limit` bytes, only the
    end of the output is kept, and it is cleaned when it is taken.
    """

    def __init__(
        self, files: SavedOutputs, folder: Path, reader: Authority, masks: Secrets, limit: int
    ) -> None:
        self._files, self._folder, self._reader = files, folder, reader
        self._secrets, self._limit = masks, limit
        self._cleaner = Cleaner(redraw="\r")
        self._masks = MaskedStream(masks, reader)
        self._open_line = ""
        self._raw_bytes = 0
        # A program that buffers its output pauses at the end of a block, perhaps inside a secret.
        self._ends_with_block = False
        self._path: Path | None = None
        self._fd: int | None = None
        self._problem = ""
        self._unsaved = bytearray()
        self._saved_lines = 0
        # These describe the text that has not been taken: its ends, its size and its place.
        self._head, self._tail = bytearray(), bytearray()
        self._size = 0
        self._lines_taken = self._lines = 0
        # This is the end of what came past the limit.
        self._overflow = bytearray()
        self._overflow_cut = False

    def add(self, data: bytes) -> None:
        room = max(0, self._limit - self._raw_bytes)
        self._raw_bytes += len(data)
        self._ends_with_block = len(data) % _BLOCK_BYTES == 0
        if room:
            self._clean(data[:room])
        self._overflow += data[room:]
        if (excess := len(self._overflow) - _END_BYTES) > 0:
            self._lines += self._overflow.count(b"\n", 0, excess)
            del self._overflow[:excess]
            self._overflow_cut = True

    def close(self) -> None:
        """Ends the output. What has not been taken yet can still be."""
        self._settle(final=True)
        self._close_file()

    def take(self, max_bytes: int, ended: bool) -> str:
        """Returns about `max_bytes` at most of the output that came since the last call."""
        self._settle(final=ended)
        if self._size <= min(max_bytes, _END_BYTES) and not self._overflow_cut:
            text = self._head.decode()
        else:
            self._save()
            text = self._cut(min(max_bytes // 2, _END_BYTES))
        if ended:
            self._close_file()
        self._head, self._tail, self._size = bytearray(), bytearray(), 0
        self._lines_taken, self._overflow_cut = self._lines, False
        return fold_blank_lines(text)

    def _clean(self, data: bytes, final: bool = False) -> None:
        lines, end, rest = (self._open_line + self._cleaner.feed(data, final)).rpartition("\n")
        # The last line is held back, since it may yet be redrawn.
        text, self._open_line = lines + end, rest.rstrip("\r").rpartition("\r")[2]
        if len(self._open_line) > _END_BYTES:
            text, self._open_line = text + self._open_line, ""
        self._append(self._masks.feed(last_frames(text)))

    def _settle(self, final: bool) -> None:
        """Lets through what is held back, such as a prompt or the current frame."""
        overflow, self._overflow = bytes(self._overflow), bytearray()
        if overflow and self._overflow_cut:
            # What is held back goes, since it may end in the first half of a secret value.
            self._masks, self._open_line = MaskedStream(self._secrets, self._reader), ""
            self._cleaner, self._tail = Cleaner(redraw="\r"), bytearray()
            # The cut may have split a secret value, which is recognised next to a mark.
            mark = "[... cut ...]"
            text = last_frames(self._cleaner.feed(overflow.lstrip(_CONTINUATION), final))
            text = self._secrets.mask_output(mark + text, self._reader).removeprefix(mark)
            self._append(self._masks.feed(text, final), save=False)
        else:
            if overflow or final:
                self._clean(overflow, final)
            end = len(line := self._open_line)
            if self._ends_with_block and self._secrets and not final:
                end = found.end() if (found := _WHOLE_WORDS.match(line)) else 0
            self._open_line = line[end:]
            self._append(self._masks.feed(line[:end], final))

    def _append(self, text: str, save: bool = True) -> None:
        data = text.encode()
        if save:
            self._head += data[: _END_BYTES - len(self._head)]
        self._tail += data
        del self._tail[:-_END_BYTES]
        self._size += len(data)
        self._lines += data.count(b"\n")
        if not save:
            self._save()
            self._problem = self._problem or f"past the limit of {self._limit:,} bytes"
        elif data and not self._problem:
            self._unsaved += data
            if self._path or len(self._unsaved) > _END_BYTES:
                self._save()

    def _save(self) -> None:
        if self._problem or not self._unsaved:
            return
        try:
            if self._fd is None:
                self._path, self._fd = self._files.create(self._folder, self._reader)
            with open(self._fd, "wb", closefd=False) as file:
                file.write(self._unsaved)
            self._saved_lines += self._unsaved.count(b"\n")
        except OSError as error:
            self._problem = error.strerror or "not writable"
        self._unsaved.clear()

    def _close_file(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _cut(self, end_bytes: int) -> str:
        """Joins whole lines from both ends. Only a line that is longer than an end is split."""
        head, tail = self._head[:end_bytes], self._tail[-end_bytes - 1 :]
        head = head[: head.rfind(b"\n") + 1] or head
        tail = tail[tail.find(b"\n", 0, -1) + 1 :]
        first = self._lines_taken + head.count(b"\n") + 1
        last = max(first, self._lines - tail.count(b"\n"))
        if self._path is None:
            where = f"not saved: {self._problem}"
        elif self._problem:
            where = f"{self._path} has only the first {self._saved_lines} ({self._problem})"
        else:
            where = f"search or read all of it in {self._path}"
        start, end = head.decode(errors="ignore"), tail.decode(errors="ignore")
        start += "" if start.endswith("\n") or not start else "\n"
        return f"{start}[... lines {first}-{last} omitted; {where} ...]\n{end}"
