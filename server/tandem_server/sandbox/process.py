"""Follows one command that has started: its output, its input and its end."""

import asyncio
import fcntl
import os
import signal
import sys
import termios
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from tandem_server.core.authority import Authority
from tandem_server.core.config import Limits, SandboxBackend
from tandem_server.core.errors import LimitExceeded, TandemError
from tandem_server.core.secrets import MaskedStream, Secrets
from tandem_server.core.text import without_split_word
from tandem_server.sandbox import spawner
from tandem_server.sandbox.channel import Channel, Child
from tandem_server.sandbox.output_log import OutputLog
from tandem_server.sandbox.streams import (
    Cleaner,
    HeadAndTail,
    Outbox,
    fold_blank_lines,
    last_frames,
)
from tandem_server.sandbox.withheld import LineFilter, Withheld
from tandem_server.workspace.files import FileState

_CTRL_C, _CTRL_D = "\x03", "\x04"
# This ioctl signals a terminal's foreground job.
_TIOCSIG = 0x2000745F if sys.platform == "darwin" else 0x40045436
_INPUT_BYTES = 1 << 20
# At most this much is read in one turn of the event loop.
_BATCH_BYTES = 256 << 10
# Output that is filtered takes time for each line, so the command waits rather than the clients.
_FILTERED_BATCH_BYTES = 8 << 10
# This is more than a pipe or a terminal holds, so anything beyond it was written after the exit.
_DRAIN_BYTES = 1 << 20
_PROMPT_S = 0.1
_MERGE_S = 0.025
_IF_NEEDED = 'If the change is needed, ask with sandbox_permissions ["require_escalated"].'


class Launch(Struct, frozen=True):
    """All that is needed to start one command."""

    command: str
    cwd: Path
    tty: bool
    authority: Authority
    backend: SandboxBackend
    # This is the sender's whole environment, secrets included.
    env: Mapping[str, str]
    # These variables hold provider keys, and are never passed.
    drop_env: Collection[str]
    # These variables are passed although they look secret.
    pass_env: Collection[str]
    # At most this much of the output is kept, from its head and its tail.
    output_bytes: int
    # These are set for the command alone, and have no say in how its sandbox is built.
    variables: Mapping[str, str] = field(default_factory=dict)
    # This token's turn starts it. A token's commands get their own sandboxes, which end with it.
    owner: str | None = None
    # If a task has edited files, the command runs in a throwaway copy of the workspace with these.
    staged: Mapping[Path, FileState | None] = field(default_factory=dict)
    # These are the patterns of `hidden_paths`.
    hidden: tuple[str, ...] = ()
    # The text of these files is taken out of the output.
    withheld: Withheld | None = None
    # A listener on one of these ports is made reachable on the host's loopback.
    forward_ports: tuple[int, ...] = ()
    # If this is false, a command without a terminal reads from /dev/null.
    takes_input: bool = True
    # If this is set, the output is for the model and for people, and not for a program to parse.
    log: OutputLog | None = None
    # This limits the private layers of the package caches, for all workspaces together.
    cache_bytes: int = Limits.model_fields["cache_bytes"].default

    __repr__ = object.__repr__  # Its fields can hold secrets.


class Process:
    """A command that is running, or that has exited."""

    def __init__(
        self,
        id: int,
        launch: Launch,
        channel: Channel,
        child: Child,
        on_output: Callable[[str], None],
        on_exit: Callable[["Process"], None],
        secrets: Secrets,
    ) -> None:
        self.id = id
        self.command = launch.command
        self.cwd = launch.cwd
        self.authority = launch.authority
        self.owner = launch.owner
        # Death by signal n is 128 + n.
        self.exit_code: int | None = None
        # This tells the model which protected files were put back after the command.
        self.put_back: str | None = None
        self._leftovers = child.leftovers
        self._tty = os.isatty(child.output)
        self._takes_input = launch.takes_input
        self._log = launch.log
        self._limit = launch.output_bytes
        self._channel = channel
        self._on_exit = on_exit
        self._started = time.monotonic()
        self._ended: float | None = None
        self._exited = asyncio.Event()
        self._all = HeadAndTail(self._limit)
        self._untaken = HeadAndTail(self._limit)
        self._cleaner = Cleaner()
        self._taken = MaskedStream(secrets, launch.authority)
        masks = MaskedStream(secrets, launch.authority)
        self._live = _LiveOutput(on_output, self._limit, masks, self._new_cleaner())
        self._filter = launch.withheld and LineFilter(launch.withheld, str(launch.cwd))
        self._prompt: asyncio.TimerHandle | None = None
        self._keyboard = Outbox(child.keyboard)
        self._fd = child.output
        os.set_blocking(self._fd, False)
        self._loop = asyncio.get_running_loop()
        batch = _FILTERED_BATCH_BYTES if self._filter else _BATCH_BYTES
        self._loop.add_reader(self._fd, self._read, batch)
        child.exit_code.add_done_callback(self._finish)

    @property
    def duration_ms(self) -> int:
        return round(((self._ended or time.monotonic()) - self._started) * 1000)

    @property
    def leftovers(self) -> int:
        """Returns the number of processes that it left running when it exited, as with `&`."""
        return self._leftovers.count

    @property
    def alive(self) -> bool:
        """Returns True while the command runs, or anything that it left behind does."""
        return self.exit_code is None or not self._leftovers.gone.is_set()

    async def wait_for_all(self, timeout_s: float | None = None) -> None:
        """Waits until its leftovers have ended as well, or until the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._exited.wait()
                await self._leftovers.gone.wait()

    async def wait(self, timeout_s: float | None) -> None:
        """Waits until the process has exited and its output is in, or until the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._exited.wait()

    def take_output(self, max_bytes: int) -> str:
        """Returns the output that came since the last call."""
        ended = self.exit_code is not None
        if self._log:
            text = self._log.take(max_bytes, ended)
        else:
            untaken, self._untaken = self._untaken, HeadAndTail(self._limit)
            text, self._cleaner = untaken.text(self._cleaner, max_bytes, ended)
            text = self._taken.feed(text, final=ended)
        return f"{text}\n[Tandem: {self.put_back} {_IF_NEEDED}]" if self.put_back else text

    def output(self) -> str:
        text = self._all.text(self._new_cleaner(), self._limit, self.exit_code is not None)[0]
        return fold_blank_lines(last_frames(text)) if self._log else text

    def write(self, chars: str) -> None:
        """Types `chars`. Even without a terminal, Ctrl-C interrupts and Ctrl-D ends the input."""
        if self.exit_code is not None:
            raise TandemError(
                f"Process {self.id} has exited with code {self.exit_code} and takes no input."
            )
        if chars == _CTRL_C:
            self._keyboard.drop_unsent()  # A terminal does the same.
        if not self._tty:
            self._write_to_pipe(chars)
        elif chars == _CTRL_C and termios.tcgetattr(self._fd)[3] & termios.ISIG:
            # If it were typed, it would wait behind whatever input the command is not reading.
            if sys.platform == "linux":  # macOS drops that input along with the signal.
                termios.tcflush(self._fd, termios.TCOFLUSH)
            fcntl.ioctl(self._fd, _TIOCSIG, signal.SIGINT)
        else:
            self._send(chars)

    def kill(self) -> None:
        """Kills the process and its children, including those that it left behind."""
        self._channel.request(spawner.KILL, self.id)

    def _new_cleaner(self) -> Cleaner:
        """Returns a cleaner for live output.

        Live output keeps its CRs, so that clients can redraw the line as a terminal would.
        """
        return Cleaner(redraw="\r" if self._log else "\n")

    def _write_to_pipe(self, chars: str) -> None:
        text, end, _ = chars.replace(_CTRL_C, "").partition(_CTRL_D)
        if text and not self._takes_input:
            raise TandemError(
                f"Process {self.id} has no input, so nothing was typed. To type into a command, "
                "start it with tty: true. \\u0003 still interrupts this one."
            )
        if text:
            self._send(text)
        if end:
            self._keyboard.end()
        if _CTRL_C in chars:
            self._channel.request(spawner.INTERRUPT, self.id)

    def _send(self, text: str) -> None:
        if self._keyboard.ended:
            raise TandemError(f"The input of process {self.id} was closed by Ctrl-D.")
        data = text.encode(errors="replace")
        if self._keyboard.unsent_bytes + len(data) > _INPUT_BYTES:
            raise LimitExceeded(
                f"Process {self.id} would have more than {_INPUT_BYTES} bytes of unread input. "
                "Nothing was written. Put the text in a file, and redirect from that."
            )
        self._keyboard.send(data)

    def _read(self, budget: int) -> None:
        chunks = []
        while budget > 0:
            try:
                chunk = os.read(self._fd, min(budget, 1 << 16))
            except BlockingIOError:
                break
            except OSError:  # This is how a terminal says that its last writer has gone.
                chunk = b""
            if not chunk:
                self._loop.remove_reader(self._fd)
                break
            chunks.append(chunk)
            budget -= len(chunk)
        self._add(b"".join(chunks))
        # In a terminal, an unfinished line that nothing follows is a prompt.
        if self._filter and self._tty:
            self._prompt = self._loop.call_later(_PROMPT_S, self._add, b"", True)

    def _add(self, data: bytes, flush: bool = False) -> None:
        if self._prompt:
            self._prompt.cancel()
        if data := self._filter.feed(data, flush) if self._filter else data:
            self._all.add(data)
            (self._log or self._untaken).add(data)
            self._live.add(data)

    def _finish(self, exit_code: "asyncio.Future[int]") -> None:
        # The output need not end here: a child in the background may hold it open.
        try:
            self._read(_DRAIN_BYTES)
            self._add(b"", flush=True)
            self._live.close()
            if self._log:
                self._log.close()
        finally:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._keyboard.close()
            self._channel.request(spawner.RELEASE, self.id)
            self._ended = time.monotonic()
            self.exit_code = exit_code.result()
            self._exited.set()
            self._on_exit(self)


class _LiveOutput:
    """Passes output on as it comes.

    The first piece goes at once, and close followers are merged.
    """

    def __init__(
        self, deliver: Callable[[str], None], limit: int, masks: MaskedStream, cleaner: Cleaner
    ) -> None:
        self._deliver = deliver
        self._masks = masks
        self._limit = limit
        self._room = limit  # It is negative once the limit is passed.
        self._cleaner = cleaner
        self._pending: list[str] = []
        self._pause: asyncio.TimerHandle | None = None

    def add(self, data: bytes, final: bool = False) -> None:
        if self._room < 0:
            return
        clean = self._cleaner.feed(data, final).encode()
        self._pending.append(clean[: self._room].decode(errors="ignore"))
        # Escapes count too, or a flood of them would be cleaned without end.
        self._room -= max(len(data), len(clean))
        if self._room < 0:
            self._pending = [without_split_word("".join(self._pending))]
            self._pending.append(f"\n[... live output stops after {self._limit} bytes ...]\n")
        if self._pause is None:
            self._flush()

    def close(self) -> None:
        self.add(b"", final=True)
        if self._pause:
            self._pause.cancel()
        if text := self._masks.feed("".join(self._pending), final=True):
            self._deliver(text)

    def _flush(self) -> None:
        text, self._pending, self._pause = "".join(self._pending), [], None
        if text:
            self._pause = asyncio.get_running_loop().call_later(_MERGE_S, self._flush)
            if text := self._masks.feed(text):
                self._deliver(text)
