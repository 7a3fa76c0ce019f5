"""Takes ownership of a home and runs its daemon. The socket listens before the slow imports."""

import fcntl
import gc
import importlib
import logging
import os
import resource
import socket
import stat
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tandem_protocol.home import Home
from tandem_sdk import SdkError, local
from tandem_server.core.errors import StorageError
from tandem_server.core.files import Installation
from tandem_server.policy.owner_token import owner_secret

# A daemon that is stopping holds the lock but no longer listens. The next waits this long for it.
PREDECESSOR_WAIT_S = 20
# With the default thresholds, collecting is a quarter of the time that a long thread takes to load.
GC_THRESHOLDS = (20_000, 2, 10)


def take_lock(home: Home) -> int:
    """Locks the home, and returns the descriptor. It is never closed, so the lock lasts."""
    descriptor = local.open_own_file(home.lock)
    deadline = time.monotonic() + PREDECESSOR_WAIT_S
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(0.01)  # flock has no timeout.
    raise SdkError(
        f"Process {os.read(descriptor, 20).decode()} owns {home.root} and does not answer on "
        f"{home.socket}. End that process, and try again."
    )


def write_pid(lock: int, pid: int) -> None:
    os.ftruncate(lock, 0)
    os.pwrite(lock, str(pid).encode(), 0)


def listen_at(path: Path) -> socket.socket:
    """Listens on a Unix socket. It replaces a socket that a crash left, and no other file."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.exists() and stat.S_ISSOCK(path.lstat().st_mode) and not local.listening(path):
            path.unlink()
        with local.socket_address(path) as address:
            listener.bind(address)
        path.chmod(0o600)
    except OSError as error:
        raise SdkError(f"Cannot listen on {path}: {error.strerror}. Pick another path.") from error
    listener.listen(socket.SOMAXCONN)
    return listener


def listen_at_home(home: Home) -> dict[str, socket.socket]:
    """Writes the owner's token and then listens, as a client reads it once it can connect."""
    try:
        owner_secret(home)
    except StorageError as error:
        raise SdkError(str(error)) from error
    return {f"unix://{home.socket}": listen_at(home.socket)}


def _import_aiohttp() -> None:
    """Imports aiohttp without the file of certificates, which it would parse twice, in 35 ms.

    They are for its default TLS contexts, and each of our requests brings the context of its route.
    """
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    importlib.import_module("aiohttp")
    if given is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = given


def run_daemon(home: Home, sockets: Mapping[str, socket.socket], *, on_demand: bool) -> None:
    """Loads all of Tandem's code first, so that a reinstall cannot reach a running daemon."""
    gc.set_threshold(0)  # Importing makes no garbage to collect.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if sys.platform == "darwin" else 1 << 16  # macOS may refuse more.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, wanted), most))
    installation = Installation()
    _import_aiohttp()
    # Imported here, since the socket listens by now and the commands that only forward need none.
    import uvloop

    from tandem_server.app import serve

    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    uvloop.run(serve(home, sockets, installation, on_demand))
