"""Reaches, starts and stops the daemon on this machine."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tandem_protocol.home import Home
from tandem_sdk.errors import ConnectionLost

LAUNCHER = "tandem_server.commands.on_demand"
MAX_SOCKET_PATH_BYTES = 103
# How long a daemon gets to close its threads before it is killed.
EXIT_WAIT_S = 15
# Pydantic would read the metadata of every installed package to look for plugins. A command sets
# this for itself once it has copied the environment that its turns and the daemon get.
NO_PYDANTIC_PLUGINS = {"PYDANTIC_DISABLE_PLUGINS": "1"}


def make_home(home: Home) -> None:
    try:
        home.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.root.chmod(0o700)
    except OSError as error:
        raise ConnectionLost(
            f"Cannot use {home.root} as Tandem's home: {error.strerror}. "
            "Set TANDEM_HOME to a folder of your own."
        ) from error


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yields a name for `path` that fits a Unix socket's address, however long it is."""
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="tandem-", dir="/tmp") as short:
        os.symlink(path.parent.absolute(), f"{short}/to")
        yield f"{short}/to/{path.name}"


def dial(path: Path) -> socket.socket | None:
    """Connects to the socket, or returns None if nothing listens there."""
    link = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(path) as address:
            link.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        link.close()
        return None
    return link


def listening(path: Path) -> bool:
    if link := dial(path):
        link.close()
    return link is not None


def open_own_file(path: Path, flags: int = 0) -> int:
    """Opens or creates a lock or a log that only its owner can read, and returns the descriptor."""
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o600)
    except OSError as error:
        raise ConnectionLost(
            f"Cannot open {path}: {error.strerror}. Move it away, or make it and its folder "
            "writable, and try again."
        ) from error


@contextmanager
def locked(path: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = open_own_file(path)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def launch_daemon(env: Mapping[str, str], log: BinaryIO) -> None:
    """Runs the launcher, which exits once the socket listens and leaves the daemon behind."""
    # -P and the folder keep a project's files from being imported in place of ours.
    subprocess.run(
        [sys.executable, "-P", "-m", LAUNCHER],
        cwd="/",
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def dial_or_start(home: Home, env: Mapping[str, str]) -> socket.socket:
    """Blocks until there is a daemon. Of several clients that race, one starts it."""
    make_home(home)
    with locked(home.start_lock):
        if link := dial(home.socket):
            return link
        with open(open_own_file(home.log, os.O_APPEND), "a+b") as log:
            start = log.tell()
            launch_daemon({**env, "TANDEM_HOME": str(home.root)}, log)
            if link := dial(home.socket):
                return link
            log.seek(start)
            cause = log.read().decode(errors="replace").strip()[-1000:]
    raise ConnectionLost(f"The daemon did not start: {cause}\nIts log is {home.log}.")


def start_early(env: Mapping[str, str]) -> None:
    """Starts the daemon if need be, so that it loads its code while the caller loads its own."""

    def start() -> None:
        with suppress(OSError, ConnectionLost):  # Connecting meets the same, and reports it.
            dial_or_start(Home.from_env(env), env).close()

    threading.Thread(target=start, daemon=True).start()


def owner_pid(home: Home) -> int | None:
    """Returns the process that holds the home's lock, whether or not it answers."""
    try:
        with home.lock.open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read())
    except (OSError, ValueError):
        pass
    return None


def wait_for_exit(home: Home) -> None:
    """Blocks until a daemon that agreed to stop is gone. New ones cannot start meanwhile."""
    with locked(home.start_lock):
        if not listening(home.socket):
            _await_end(home)


def terminate(home: Home) -> int | None:
    """Stops the daemon by signal, and returns its process id. This needs no answer from it."""
    with locked(home.start_lock):
        if pid := owner_pid(home):
            _signal(pid, signal.SIGTERM)
            _signal(pid, signal.SIGCONT)
            _await_end(home)
        return pid


def _await_end(home: Home) -> None:
    deadline = time.monotonic() + EXIT_WAIT_S
    while pid := owner_pid(home):
        if time.monotonic() > deadline + EXIT_WAIT_S:
            raise ConnectionLost(f"Process {pid} holds {home.lock} and does not end. End it.")
        if time.monotonic() > deadline:
            _signal(pid, signal.SIGKILL)
        time.sleep(0.005)  # flock has no timeout.


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
