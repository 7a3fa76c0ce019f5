"""Runs as a spawner, the small process in a sandbox that starts commands for the daemon.

The two talk over a Unix stream socket. A request is a length and a marshalled tuple. A report comes
from inside a sandbox and is not trusted, so it is just three integers: its kind, a process's id and
a value.

A spawner is handed this module as code, so it may import only the standard library and the modules
that `program` lists. The daemon imports it for the kinds of messages.
"""

import _socket
import errno
import marshal
import os
import select
import selectors
import signal
import struct
import termios
import time

from ptyprocess.ptyprocess import PtyProcess  # type: ignore[import-untyped]  # has no hints

from tandem_server.sandbox.kernel import (
    PR_SET_CHILD_SUBREAPER,
    PR_SET_DUMPABLE,
    PR_SET_NAME,
    drop_privileges,
    enter_private_network,
    exit_code,
    is_mounted,
    kill_descendants,
    kill_members,
    list_children,
    listening_ports,
    live_leaders,
    load_landlock,
    load_seccomp,
    mount_link,
    prctl,
    read_variable,
    reap,
    watch_children,
)

LENGTH = struct.Struct("=I")
REPORT = struct.Struct("=iii")

# A request is (SPAWN, id, argv, cwd, env, tty), or (kind, id).
SPAWN, INTERRUPT, KILL = 1, 2, 3
# The daemon has stopped reading: discard what the command's children still print.
RELEASE = 4
# Report the ports that are listened on from now on. Only a private loopback is watched.
WATCH_PORTS = 5
# This request is (OPEN_SOCKET, id, family). It asks for a TCP socket on the sandbox's loopback.
OPEN_SOCKET = 6

# These are the kinds of reports.
READY = 1
STARTED = 2  # It comes with two descriptors, the command's output and its input.
BAD_CWD, FAILED = 3, 4  # The value is an errno.
EXITED = 5  # The value is the exit code.
IDLE = 6  # No process is left, up to and including the one with this id.
LEFTOVERS = 7  # The value counts the processes that run on after their command has exited.
PORT = 8  # The id is a port. The value is 1 if it has gained a listener, and 0 if it has lost it.
SOCKET = 9  # It comes with the socket, or with an errno as its value.

ROWS, COLUMNS = 40, 160
# No signal tells of a new listener, or of the end of an orphan that we could not adopt.
CHECKED_EVERY_S = 1
MOST_PORTS = 64
# This variable names the command of a process that has left both its parent and its session.
COMMAND_ID = b"TANDEM_SESSION_ID"
SIGNALS = [int(number) for number in signal.valid_signals()]


def main(
    inherited: list[int],
    adopts: bool,
    mounts: tuple[tuple[bytes, tuple[int, int] | None, bool], ...],
    link: tuple[bytes, bytes] | None,
    private_network: bool,
    landlock: tuple[int, int, list[tuple[bytes, int]]] | None,
    seccomp: bytes | None,
) -> None:
    """Restricts this process, sees that nothing outlives it, and then serves the daemon.

    The first of the `inherited` descriptors is the channel to the daemon.
    """
    for fd in inherited:
        os.set_inheritable(fd, False)
    if not adopts:  # All that follows works only on Linux.
        Spawner(inherited[0], adopts).serve()
        return
    prctl(PR_SET_NAME, b"tandem-spawner")  # This name is safe from a command's `pkill python`.
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    # When the first process of a PID namespace exits, the kernel ends the rest. Elsewhere a
    # keeper does, which stays outside the sandbox so that commands cannot stop it.
    if os.getpid() != 1:
        if spawner := os.fork():
            _keep(spawner, inherited[0])
            return
        prctl(PR_SET_CHILD_SUBREAPER, 1)
    for path, inode, writable in mounts:
        if not is_mounted(path, inode, writable):
            os.write(2, b"%b changed while the sandbox was being made. Try again.\n" % path)
            os._exit(1)
    if link:
        try:  # noqa: SIM105 (importing contextlib would slow every sandbox's start)
            mount_link(*link)
        except OSError:  # AppArmor may forbid it. The daemon guards the real file in any case.
            pass
    if private_network:
        enter_private_network()
    if seccomp:
        drop_privileges()
        load_seccomp(seccomp)
    if landlock:
        load_landlock(*landlock)
    # Commands run as the same user: this keeps them out of our memory and descriptors.
    prctl(PR_SET_DUMPABLE, 0)
    Spawner(inherited[0], adopts).serve()


def _keep(spawner: int, channel: int) -> None:
    """Waits until the spawner or the daemon has gone, and then kills all that is left."""
    exits = watch_children()
    poll = select.poll()
    poll.register(channel, select.POLLRDHUP)
    poll.register(exits, select.POLLIN)
    while spawner not in reap()[0] and channel not in dict(poll.poll()):
        os.read(exits, 4096)
    kill_descendants()
    # A child that changed its user cannot be killed, so the wait for the dead has an end.
    poll.unregister(channel)
    while reap()[1] and poll.poll(1000):
        os.read(exits, 4096)


class Spawner:
    """Starts, signals and reaps commands as the daemon requests."""

    def __init__(self, channel: int, adopts: bool) -> None:
        self._adopts = adopts
        self._channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, channel)
        self._selector = selectors.DefaultSelector()  # macOS cannot poll() a terminal.
        self._running: dict[int, int] = {}  # This maps a running command's pid to its id.
        # This is the same, but an entry stays while the command's children may live.
        self._leaders: dict[int, int] = {}
        self._outputs: dict[int, int] = {}  # This maps an id to the descriptor of its output.
        self._orphans: dict[int, int] = {}  # This maps an adopted child's pid to its command's id.
        self._leftovers: dict[int, int] = {}  # This maps an id to the count last reported.
        self._killed: set[int] = set()
        self._ports: set[int] | None = None  # It is None unless ports are watched.
        self._busy_with: int | None = None

    def serve(self) -> None:
        """Handles requests, and returns when the daemon has gone."""
        channel, exits = self._channel.fileno(), watch_children()
        self._selector.register(channel, selectors.EVENT_READ)
        self._selector.register(exits, selectors.EVENT_READ)
        try:
            self._report(READY, 0)
            checked = time.monotonic()
            while True:
                watching = self._busy_with is not None and (
                    self._ports is not None or not self._adopts
                )
                due_s = checked + CHECKED_EVERY_S - time.monotonic()
                ready = self._selector.select(max(due_s, 0) if watching else None)
                if not watching:
                    checked = time.monotonic()
                elif due_s <= 0:
                    self._report_exits()
                    checked = time.monotonic()
                for fd in (key.fd for key, _ in ready):
                    if fd == channel:
                        self._handle_request()
                    elif fd == exits:
                        os.read(exits, 4096)
                        self._report_exits()
                    else:
                        self._discard(fd)
        except (EOFError, ConnectionError):
            return
        finally:
            if not self._adopts:  # There is no keeper to do this.
                kill_members(self._leaders)

    def _handle_request(self) -> None:
        (size,) = LENGTH.unpack(self._receive(LENGTH.size))
        kind, id, *details = marshal.loads(self._receive(size))
        if kind == SPAWN:
            self._spawn(id, *details)
        elif kind == RELEASE and id in self._outputs:
            self._selector.register(self._outputs.pop(id), selectors.EVENT_READ)
        elif kind == KILL and not self._adopts:
            kill_members(_pids(self._leaders, id))
        elif kind == KILL:
            self._killed.add(id)
            self._report_exits()
        elif kind == WATCH_PORTS:
            self._ports = set()
        elif kind == OPEN_SOCKET:
            self._open_socket(id, *details)
        elif kind == INTERRUPT:
            for pid in _pids(self._running, id):
                try:
                    os.killpg(pid, signal.SIGINT)
                except (ProcessLookupError, PermissionError):
                    continue

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._channel.recv(size - len(data))):
                raise EOFError
            data += more
        return data

    def _report(self, kind: int, id: int, value: int = 0, fds: tuple[int, ...] = ()) -> None:
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
        self._channel.sendmsg([REPORT.pack(kind, id, value)], [rights] if fds else [])

    def _open_socket(self, id: int, family: int) -> None:
        try:
            made = _socket.socket(family, _socket.SOCK_STREAM)
        except OSError as error:
            self._report(SOCKET, id, error.errno or errno.EIO)
        else:
            self._report(SOCKET, id, fds=(made.fileno(),))
            made.close()

    def _spawn(
        self, id: int, argv: list[bytes], cwd: bytes, env: dict[bytes, bytes], tty: bool
    ) -> None:
        self._busy_with = id
        env[COMMAND_ID] = b"%d" % id
        failure = BAD_CWD
        try:
            os.chdir(cwd)
            failure = FAILED
            pid, output, keyboard = (_on_terminal if tty else _on_pipes)(argv, env)
        except OSError as error:
            self._report(failure, id, error.errno or errno.EIO)
            self._report_exits()
            return
        finally:
            os.chdir("/")
        self._running[pid] = self._leaders[pid] = id
        self._outputs[id] = output
        self._report(STARTED, id, fds=(output, keyboard))
        os.close(keyboard)

    def _report_exits(self) -> None:
        codes, children_left = reap()
        if self._adopts:
            self._track_orphans(list(codes), children_left)
        ended = [pid for pid in codes if pid in self._running]
        exits = [REPORT.pack(EXITED, self._running.pop(pid), codes[pid]) for pid in ended]
        if self._adopts:
            self._kill_marked()
        else:
            # The others' pids are free to be given to a stranger.
            kept = live_leaders(self._leaders) | self._running.keys()
            self._leaders = {pid: self._leaders[pid] for pid in kept}
            self._orphans = self._leaders.copy()
            children_left = bool(kept)
        # The daemon learns what a command has left behind before it learns of its exit.
        reports = [*self._port_reports(children_left), *self._leftover_reports(), *exits]
        if not children_left and self._busy_with is not None:
            reports.append(REPORT.pack(IDLE, self._busy_with, 0))
            self._busy_with = None
            self._leaders.clear()
        # They go together, so that the daemon knows that we are idle before its next command.
        if reports:
            self._channel.sendall(b"".join(reports))

    def _track_orphans(self, reaped: list[int], children_left: bool) -> None:
        """Finds the command that each adopted child came from."""
        known = self._orphans | self._running
        children = list_children() if children_left else []
        self._orphans = {
            pid: known[pid] if pid in known else self._command_of(pid, known, reaped)
            for pid in children
            if pid not in self._running
        }

    def _command_of(self, orphan: int, known: dict[int, int], reaped: list[int]) -> int:
        leaders = self._leaders | known
        for leader in (os.getsid(orphan), os.getpgid(orphan)):
            if leader in leaders:
                return leaders[leader]
        named = read_variable(orphan, COMMAND_ID)
        for id in known.values():
            if named == b"%d" % id:
                return id
        # Its parent is most likely a child that has just ended. If none has, take the newest.
        parents = [known[pid] for pid in reaped if pid in known]
        return parents[0] if parents else max(known.values(), default=self._busy_with or 0)

    def _kill_marked(self) -> None:
        """Kills what remains of the killed commands, and forgets the commands that are over."""
        live = {*self._running.values(), *self._orphans.values()}
        self._leaders = {pid: id for pid, id in self._leaders.items() if id in live}
        self._killed &= live
        if self._killed:
            known = self._leaders | self._orphans
            kill_descendants({pid for pid, id in known.items() if id in self._killed})

    def _leftover_reports(self) -> list[bytes]:
        before, running = self._leftovers, set(self._running.values())
        now: dict[int, int] = {}
        for id in self._orphans.values():
            if id not in running:
                now[id] = now.get(id, 0) + 1
        self._leftovers = now
        changed = [id for id in before | now if before.get(id) != now.get(id)]
        return [REPORT.pack(LEFTOVERS, id, now.get(id, 0)) for id in changed]

    def _port_reports(self, children_left: bool) -> list[bytes]:
        if (before := self._ports) is None:
            return []
        now = self._ports = set(sorted(listening_ports())[:MOST_PORTS] if children_left else ())
        return [REPORT.pack(PORT, port, port in now) for port in (*before - now, *now - before)]

    def _discard(self, fd: int) -> None:
        try:
            if os.read(fd, 1 << 16):
                return
        except BlockingIOError:
            return
        except OSError:  # This is how a terminal says that its last writer has gone.
            pass
        self._selector.unregister(fd)
        os.close(fd)


def _pids(table: dict[int, int], id: int) -> list[int]:
    return [pid for pid, its_id in table.items() if its_id == id]


def _start(argv: list[bytes], env: dict[bytes, bytes], streams: tuple[int, ...] = ()) -> int:
    """Starts a program in its own process group, with none of our blocked or ignored signals."""
    actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(streams)]
    return os.posix_spawn(
        argv[0], argv, env, file_actions=actions, setpgroup=0, setsigmask=(), setsigdef=SIGNALS
    )


def _on_pipes(argv: list[bytes], env: dict[bytes, bytes]) -> tuple[int, int, int]:
    opened: list[int] = []
    try:
        opened += os.pipe()
        opened += os.pipe()
        stdin, keyboard, output, stdout = opened
        pid = _start(argv, env, (stdin, stdout, stdout))
        opened = [stdin, stdout]
        return pid, output, keyboard
    finally:
        for fd in opened:
            os.close(fd)


def _on_terminal(argv: list[bytes], env: dict[bytes, bytes]) -> tuple[int, int, int]:
    try:
        child = PtyProcess.spawn(
            argv, dimensions=(ROWS, COLUMNS), preexec_fn=lambda: _lead_session(argv, env)
        )
    except OSError as error:
        # Of an error in the child, ptyprocess keeps only the text, which is the errno.
        text = str(error)
        raise OSError(int(text), text) if text.isdigit() else error from None
    child.closed = True  # Otherwise its finalizer would sleep, and then kill the command.
    with child.fileobj:
        return child.pid, os.dup(child.fd), os.dup(child.fd)


def _lead_session(argv: list[bytes], env: dict[bytes, bytes]) -> None:
    """Runs the shell as the terminal's foreground job, and exits as it does.

    When a session's leader exits, the foreground group is hung up. If the shell were the leader,
    that would end every `server &`. So this process leads, and takes the foreground back before it
    leaves.
    """
    signal.set_wakeup_fd(-1)
    modes = termios.tcgetattr(0)
    modes[1] &= ~termios.OPOST  # Turning LF into CRLF makes a terminal many times slower.
    termios.tcsetattr(0, termios.TCSANOW, modes)
    try:
        shell = _start(argv, env)
    except OSError as error:
        raise OSError(str(error.errno)) from None
    code = 1
    try:
        try:
            os.tcsetpgrp(0, shell)
            os.killpg(shell, signal.SIGCONT)  # It has stopped if it read the terminal before that.
        finally:
            # This tells ptyprocess that the shell has started.
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            code = exit_code(os.waitpid(shell, 0)[1])
        os.tcsetpgrp(0, os.getpid())
    finally:
        os._exit(code)
