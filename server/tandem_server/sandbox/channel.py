"""Starts a spawner, sends it the daemon's requests, and checks the reports that come back."""

import array
import asyncio
import errno
import marshal
import os
import socket
import stat
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from msgspec import Struct, field

from tandem_server.core.errors import TandemError
from tandem_server.sandbox import program, spawner
from tandem_server.sandbox.backends import Recipe
from tandem_server.sandbox.streams import Cleaner, Outbox

KILLED = 137
_ANSWER_S = 30
_EXIT_S = 5
_REPORTS_AT_ONCE = 256
_UNSENT_BYTES = 16 << 20
_COMMAND_BYTES = (128 << 10) - 1  # This is the kernel's limit on one argument.


class Leftovers(Struct):
    """The processes that run on after their command has exited. Their children do not count."""

    count: int = 0
    # It is set when the command has exited and none of them is left.
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class Child(Struct):
    """A command that has started. Its two descriptors belong to whoever receives this."""

    output: int
    keyboard: int
    exit_code: "asyncio.Future[int]"
    leftovers: Leftovers


class Channel:
    """The daemon's connection to one spawner."""

    def __init__(self, recipe: Recipe, lifeline: int | None = None) -> None:
        """Starts the spawner.

        Call this on the event loop's thread, because bubblewrap dies with the thread that started
        it.
        """
        self._loop = asyncio.get_running_loop()
        self._socket, self._process, self._feed = _start_spawner(recipe, lifeline)
        self._outbox = Outbox(os.dup(self._socket.fileno()))
        # A start that fails resolves to its report's kind and errno.
        self._starting: dict[int, asyncio.Future[Child | tuple[int, int]]] = {}
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._leftovers: dict[int, Leftovers] = {}
        self._sockets: dict[int, asyncio.Future[socket.socket]] = {}
        self._socket_ids = count()
        # The ports that are listened on in the sandbox, if the spawner was asked to watch them.
        self.ports: set[int] = set()
        # It is called when the ports change, or a count of leftovers does.
        self.on_change: Callable[[], None] = lambda: None
        self._last_id: int | None = None
        self._ready = False
        self._retired = False
        self._stopping = asyncio.Event()
        self._last_error = ""
        self._loop.add_reader(self._socket.fileno(), self._read_reports)
        self.ended = asyncio.create_task(self._end_when_stopped())

    @property
    def idle(self) -> bool:
        """Returns True if the spawner has no process left, not even in the background."""
        return self._last_id is None

    @property
    def usable(self) -> bool:
        return not (self._retired or self._stopping.is_set())

    async def spawn(
        self, id: int, command: str, cwd: Path, env: Mapping[str, str], tty: bool
    ) -> Child:
        """Starts a command. If this is cancelled, the command is killed."""
        argv = [*map(os.fsencode, program.shell()), _encode_command(command)]
        variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        self._starting[id] = answer = self._loop.create_future()
        self._last_id = id
        self.request(spawner.SPAWN, id, argv, os.fsencode(cwd), variables, tty)
        deadline = self._loop.call_later(_ANSWER_S, self.stop)
        try:
            outcome = await answer
        except asyncio.CancelledError:
            self.request(spawner.KILL, id)
            self.request(spawner.RELEASE, id)
            if not answer.cancelled() and isinstance(child := answer.result(), Child):
                _close([child.output, child.keyboard])
            raise
        finally:
            deadline.cancel()
        if isinstance(outcome, Child):
            return outcome
        kind, number = outcome
        raise TandemError(self._explain(kind, number, cwd))

    async def open_socket(self, family: int) -> socket.socket:
        """Returns a new TCP socket that binds and connects inside the sandbox. Raises OSError."""
        if self._stopping.is_set():
            raise ConnectionAbortedError(errno.ECONNABORTED, "The sandbox has ended")
        id = next(self._socket_ids) % (1 << 31)
        answer: asyncio.Future[socket.socket] = self._loop.create_future()
        self._sockets[id] = answer
        self.request(spawner.OPEN_SOCKET, id, int(family))
        async with asyncio.timeout(_ANSWER_S):
            return await answer

    def request(self, *message: object) -> None:
        data = marshal.dumps(message)  # type: ignore[arg-type]  # ints, bytes, lists and dicts
        self._outbox.send(spawner.LENGTH.pack(len(data)) + data)
        if self._outbox.unsent_bytes > _UNSENT_BYTES:
            self.stop()

    def retire(self) -> None:
        """Takes no more commands, and stops when the last process has ended."""
        self._retired = True
        if self.idle:
            self.stop()

    def stop(self) -> None:
        """Ends the spawner and all its processes. `ended` completes when they have gone."""
        if not self._stopping.is_set():
            self._stopping.set()
            self._loop.remove_reader(self._socket.fileno())
            self._feed.close()
            self._outbox.close()
            self._socket.close()

    async def _end_when_stopped(self) -> None:
        try:
            await self._stopping.wait()
        finally:
            self.stop()
        self._last_error = await asyncio.to_thread(_wait_for, self._process)
        for answer in self._starting.values():
            if not answer.done():
                answer.set_result((spawner.EXITED, 0))
        for exit_code in self._exits.values():
            exit_code.set_result(KILLED)
        for id in list(self._sockets):
            self._take_socket(id, errno.ECONNABORTED, [])
        for leftovers in self._leftovers.values():
            leftovers.count = 0
            leftovers.gone.set()
        if self.ports or self._leftovers:
            self.ports.clear()
            self.on_change()

    def _read_reports(self) -> None:
        for _ in range(_REPORTS_AT_ONCE):
            if self._stopping.is_set():
                return
            try:
                self._read_report()
            except BlockingIOError:
                return

    def _read_report(self) -> None:
        fds = array.array("i")
        try:
            data, extras, _, _ = self._socket.recvmsg(
                spawner.REPORT.size, socket.CMSG_LEN(2 * fds.itemsize)
            )
        except ConnectionError:
            data, extras = b"", []
        for _, _, payload in extras:
            fds.frombytes(payload)
        unclaimed = fds.tolist()
        for fd in unclaimed:
            os.set_inheritable(fd, False)
        if len(data) != spawner.REPORT.size or not self._accept(data, unclaimed):
            self.stop()
        _close(unclaimed)

    def _accept(self, report: bytes, fds: list[int]) -> bool:
        """Acts on a report. Returns False for one that no sound spawner would make."""
        kind, id, value = spawner.REPORT.unpack(report)
        if kind == spawner.READY:
            self._ready = True
        elif kind in (spawner.STARTED, spawner.BAD_CWD, spawner.FAILED) and id in self._starting:
            if not all(map(_is_stream, fds)):
                return False
            answer = self._starting.pop(id)
            if kind == spawner.STARTED:
                self._exits[id] = self._loop.create_future()
                self._leftovers[id] = Leftovers()
            if answer.cancelled():
                return True
            if kind != spawner.STARTED:
                answer.set_result((kind, value))
            elif len(fds) == 2:
                child = Child(fds.pop(0), fds.pop(0), self._exits[id], self._leftovers[id])
                answer.set_result(child)
            else:  # The kernel drops the descriptors that we have no room for.
                self.request(spawner.KILL, id)
                self.request(spawner.RELEASE, id)
                answer.set_result((spawner.FAILED, errno.EMFILE))
        elif kind == spawner.EXITED and id in self._exits:
            self._exits.pop(id).set_result(value & 0xFF)
            self._note_if_gone(id)
        elif kind == spawner.LEFTOVERS:
            if id in self._leftovers:
                self._leftovers[id].count = max(value, 0)
                self._note_if_gone(id)
                self.on_change()
        elif kind == spawner.PORT and 0 < id < 1 << 16:
            (self.ports.add if value else self.ports.discard)(id)
            self.on_change()
            return len(self.ports) <= spawner.MOST_PORTS
        elif kind == spawner.SOCKET and id in self._sockets:
            self._take_socket(id, value or errno.EMFILE, fds)
        elif kind == spawner.IDLE:
            if id == self._last_id:
                self._last_id = None
            if self._retired:
                self.retire()
        else:
            return False
        return True

    def _note_if_gone(self, id: int) -> None:
        if id not in self._exits and not self._leftovers[id].count:
            self._leftovers.pop(id).gone.set()

    def _take_socket(self, id: int, failure: int, fds: list[int]) -> None:
        if (answer := self._sockets.pop(id)).done():
            return
        if fds and stat.S_ISSOCK(os.fstat(fds[0]).st_mode):
            made = socket.socket(fileno=fds.pop(0))
            made.setblocking(False)
            answer.set_result(made)
        else:
            answer.set_exception(OSError(failure, os.strerror(failure)))

    def _explain(self, kind: int, number: int, cwd: Path) -> str:
        if kind == spawner.BAD_CWD:
            return (
                f"Cannot work in {cwd}: {os.strerror(number)}. "
                "Give a folder that exists and that commands may see."
            )
        if kind == spawner.FAILED:
            return f"Cannot start {program.shell()[0]}: {os.strerror(number)}."
        if self._ready:
            return (
                "The process that starts commands was killed, and this command with it if it had "
                "begun. Check for its effects, then run it again."
            )
        return f"The sandbox could not be set up: {self._last_error or 'it did not answer'}"


def _start_spawner(
    recipe: Recipe, lifeline: int | None
) -> tuple[socket.socket, "subprocess.Popen[bytes]", Outbox]:
    """Returns our end of the channel, the process, and its input, which takes its code."""
    ours, theirs = socket.socketpair()
    with ExitStack() as undo, theirs:
        undo.enter_context(ours)
        inherited = [theirs.fileno(), *([] if lifeline is None else [lifeline])]
        limits = (recipe.link, recipe.private_network, recipe.landlock, recipe.seccomp)
        code = marshal.dumps((program.code(), (inherited, recipe.adopts, recipe.mounts, *limits)))
        stdin, writer = os.pipe()
        feed = Outbox(writer)
        undo.callback(feed.close)
        try:
            # Popen uses vfork, so the daemon's size does not matter; uvloop would fork.
            process = subprocess.Popen(
                [*recipe.wrapper, *program.command_line()],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=inherited,
                cwd="/",
                env={},
                start_new_session=True,
            )
        finally:
            os.close(stdin)
        undo.pop_all()
    ours.setblocking(False)
    feed.send(code)
    feed.end()
    return ours, process, feed


def _wait_for(process: "subprocess.Popen[bytes]") -> str:
    """Waits for the spawner to exit, and returns the last line of its standard error. Blocks."""
    with process, suppress(subprocess.TimeoutExpired):
        try:
            errors = process.communicate(timeout=_EXIT_S)[1]
        finally:
            process.kill()
        return Cleaner().feed(errors[-1000:], final=True).strip().rpartition("\n")[2]
    return ""


def _encode_command(command: str) -> bytes:
    if "\0" in command:
        raise TandemError("The command holds a NUL character. Write it as printf '\\0' instead.")
    data = os.fsencode(command)
    if len(data) > _COMMAND_BYTES:
        raise TandemError(
            f"The command is {len(data)} bytes long, and the system's limit is {_COMMAND_BYTES}. "
            "Write it to a file, and run that."
        )
    return data


def _is_stream(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)


def _close(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
