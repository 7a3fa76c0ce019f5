"""Keeps and cleans a command's output, and writes to a command without blocking."""

import asyncio
import codecs
import os
import re

from tandem_server.core.text import without_split_word

_CSI = r"\[[0-?]{0,64}[ -/]{0,4}"
_STRING = r"[\]PX^_][^\x07\x1b\n]{0,4096}"  # This is a title, a link or a clipboard's contents.
_CONTROL = re.compile(
    rf"\x1b(?:{_CSI}[@-~]|{_STRING}(?:\x07|\x1b\\)|[ -/]{{0,4}}[0-~])"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_UNFINISHED = re.compile(rf"\x1b(?:{_CSI}|{_STRING}\x1b?|[ -/]{{0,4}})\Z")
_LONGEST_ESCAPE = 4100
_RETURNS = re.compile("\r{2,}")
_BLANK_RUN = re.compile(r"\n{7,}")
_CONTINUATION = bytes(range(0x80, 0xC0))


class Cleaner:
    """Turns bytes into plain text, the same however they are split.

    A lone CR redraws a line, as progress bars do. It becomes `redraw`.
    """

    def __init__(self, redraw: str = "\n") -> None:
        self.redraw = redraw
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._escape = ""
        self._return = ""
        self._at_line_start = True

    @property
    def held_bytes(self) -> int:
        """Returns the size of the character, escape or line end that is still unfinished."""
        return len(self._decoder.getstate()[0]) + len((self._escape + self._return).encode())

    def feed(self, data: bytes, final: bool = False) -> str:
        text, self._escape = self._escape + self._decoder.decode(data, final), ""
        if not final and (cut := _UNFINISHED.search(text, max(0, len(text) - _LONGEST_ESCAPE))):
            text, self._escape = text[: cut.start()], cut[0]
        text, self._return = _RETURNS.sub("\r", self._return + _CONTROL.sub("", text)), ""
        if not final and text.endswith("\r"):
            text, self._return = text[:-1], "\r"
        text = text.replace("\r\n", "\n").replace("\n\r", "\n")
        text = (text.removeprefix("\r") if self._at_line_start else text).replace("\r", self.redraw)
        if text:
            self._at_line_start = text.endswith("\n")
        return text


def without_controls(text: str) -> str:
    return _CONTROL.sub("", text)


def last_frames(text: str) -> str:
    """Keeps only the last drawing of each line that a CR has redrawn."""
    if "\r" not in text:
        return text
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def fold_blank_lines(text: str) -> str:
    """Replaces each long run of empty lines with its length. Source code has only short ones."""
    return _BLANK_RUN.sub(lambda run: f"\n[... {len(run[0]) - 1} blank lines ...]\n", text)


class HeadAndTail:
    """Keeps the first and the last raw bytes of a stream, `limit` in all."""

    def __init__(self, limit: int) -> None:
        self._head_limit = limit // 2
        self._tail_limit = limit - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self._skipped = 0

    def add(self, data: bytes) -> None:
        if (room := self._head_limit - len(self._head)) > 0:
            self._head += data[:room]
            data = data[room:]
        self._tail += data
        if (excess := len(self._tail) - self._tail_limit) > 0:
            del self._tail[:excess]
            self._skipped += excess

    def text(self, cleaner: Cleaner, max_bytes: int, final: bool) -> tuple[str, Cleaner]:
        """Returns at most `max_bytes` of clean text, and the cleaner for whatever follows."""
        if not self._skipped:
            text = cleaner.feed(bytes(self._head + self._tail), final)
            if len(data := text.encode()) <= max_bytes:
                return text, cleaner
            return _join(data, data, len(data), max_bytes), cleaner
        head = cleaner.feed(bytes(self._head)).encode()
        lost = cleaner.held_bytes + self._skipped
        cleaner = Cleaner(cleaner.redraw)
        whole = bytes(self._tail[:3].lstrip(_CONTINUATION) + self._tail[3:])
        tail = cleaner.feed(whole, final).encode()
        size = len(head) + lost + len(self._tail) - len(whole) + len(tail)
        return _join(head, tail, size, max_bytes), cleaner


def _join(head: bytes, tail: bytes, size: int, max_bytes: int) -> str:
    """Joins the start of `head` and the end of `tail` with a mark, which is never cut.

    The whole stream had `size` bytes.
    """
    room = max(0, max_bytes - len(_gap(size)))
    start = head[: room // 2].decode(errors="ignore")
    end = tail[max(0, len(tail) - (room - room // 2)) :].decode(errors="ignore")
    start, end = without_split_word(start), without_split_word(end[::-1])[::-1]
    return start + _gap(size - len(start.encode()) - len(end.encode())) + end


def _gap(size: int) -> str:
    return f"\n[... {size} bytes omitted ...]\n"


class Outbox:
    """Writes to a descriptor, which it owns, without ever blocking the event loop.

    Once the reader has gone, whatever is sent is dropped.
    """

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._waiting = False
        self.ended = False

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent)

    def send(self, data: bytes) -> None:
        if not self.ended:
            self._unsent += data
            self._flush()

    def drop_unsent(self) -> None:
        self._unsent.clear()

    def end(self) -> None:
        """Closes the descriptor once everything is sent."""
        if not self.ended:
            self.ended = True
            self._flush()

    def close(self) -> None:
        self.drop_unsent()
        self.ended = True
        if self._fd >= 0:
            self._flush()

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._unsent and not self._waiting:
            self._loop.add_writer(self._fd, self._flush)
        elif self._waiting and not self._unsent:
            self._loop.remove_writer(self._fd)
        self._waiting = bool(self._unsent)
        if self.ended and not self._unsent:
            os.close(self._fd)
            self._fd = -1
