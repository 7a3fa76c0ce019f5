"""Starts commands and daemons by forking a process that has done their imports already.

Imports are most of what a start costs, and the tests make about a thousand. What is forked runs the
real entry point in a process of its own, with its own session, folder, environment and pipes. Only
`/proc` differs: it shows the forker's arguments and environment. A test that looks there, or at
imports, is marked `executed`, and has everything started as a shell would.
"""

import asyncio
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from pkgutil import walk_packages

from tandem_sdk import local

PACKAGES = ("tandem_protocol", "tandem_server", "tandem_cli", "tandem_bridge", "tandem_acp")
# Never imported by a daemon or a command, only run.
PROGRAMS = ("harbor.agent", "__main__", "spawner", "keeper")
MAX_ORDER_BYTES = 1 << 17


class Forker:
    def __init__(self, address):
        self._address = address

    def _order(self, entry, arguments, env, cwd, streams):
        """The socket on which the exit status will come, the process's id and a pidfd for it."""
        report = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        report.connect(self._address)
        order = json.dumps([entry, [*map(str, arguments)], {**env}, str(cwd)], default=str)
        socket.send_fds(report, [order.encode()], streams)
        pid, (pidfd,), *_ = socket.recv_fds(report, 16, 1)
        return report, int(pid), pidfd

    def launch_daemon(self, env, log):
        """Takes the place of `local.launch_daemon`."""
        with open(os.devnull) as nothing:
            streams = [nothing.fileno(), log.fileno(), log.fileno()]
            report, _, pidfd = self._order(local.LAUNCHER, [], env, "/", streams)
        with report:
            report.recv(16)
        os.close(pidfd)

    async def spawn(self, arguments, env, cwd):
        """`tandem ARGUMENTS`, with three pipes."""
        (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        given = [stdin, stdout, stderr]
        started = await asyncio.to_thread(
            self._order, "tandem_cli.main", arguments, env, cwd, given
        )
        for descriptor in given:
            os.close(descriptor)
        return Child(*started, await _writer(feed), await _reader(out), await _reader(err))


class Child(asyncio.subprocess.Process):
    returncode = None

    def __init__(self, report, pid, pidfd, stdin, stdout, stderr):
        self.pid, self.stdin, self.stdout, self.stderr = pid, stdin, stdout, stderr
        self._pidfd = pidfd
        self._end = asyncio.create_task(self._hear(report))

    async def _hear(self, report):
        with report:
            report.setblocking(False)
            self.returncode = int(await asyncio.get_running_loop().sock_recv(report, 16))
        os.close(self._pidfd)
        self.stdin.close()

    def send_signal(self, number):
        if self.returncode is not None:
            raise ProcessLookupError
        signal.pidfd_send_signal(self._pidfd, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    async def wait(self):
        await asyncio.shield(self._end)
        return self.returncode

    async def communicate(self, input=None):
        if input is not None:
            self.stdin.write(input)
            self.stdin.close()
        return (await asyncio.gather(self.stdout.read(), self.stderr.read(), self.wait()))[:2]


async def _reader(descriptor):
    reader = asyncio.StreamReader(1 << 26)
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(descriptor, "rb", 0)
    )
    return reader


async def _writer(descriptor):
    loop = asyncio.get_running_loop()
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(None), os.fdopen(descriptor, "wb", 0)
    )
    return asyncio.StreamWriter(transport, protocol, None, loop)


@contextmanager
def running_forker(address):
    """It ends with its standard input, and so with the tests however they end."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env={"LANG": "C.UTF-8"}
        ):
            listener.close()  # So that a forker that died refuses, and is not waited for.
            yield Forker(address)


def _preload():
    import_module("uvloop")
    for package in PACKAGES:
        for module in walk_packages(import_module(package).__path__, f"{package}."):
            if not module.name.endswith(PROGRAMS):
                import_module(module.name)
    for base in ("tandem_protocol.base:Wire", "tandem_server.ledger.records:Base"):
        module, name = base.split(":")
        models = [getattr(import_module(module), name)]
        for model in models:
            model.model_rebuild()
            models += model.__subclasses__()
    import_module("tandem_server.ledger.records").record_parser()
    gc.freeze()


def _serve(listener):
    """Returns in each forked process, with its order and its streams."""
    children = {}
    while True:
        ready, _, _ = select.select([0, listener, *children], [], [])
        if 0 in ready:
            os._exit(0)
        for pidfd in set(ready) & set(children):
            pid, report = children.pop(pidfd)
            os.close(pidfd)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with report, suppress(OSError):  # Whoever ordered it was killed.
                report.send(b"%d" % status)
        if listener not in ready:
            continue
        report, _ = listener.accept()
        order, streams, *_ = socket.recv_fds(report, MAX_ORDER_BYTES, 3)
        if order and not (pid := os.fork()):
            for each in (listener, report, *(other for _, other in children.values())):
                each.close()
            return json.loads(order), streams
        for descriptor in streams:
            os.close(descriptor)
        if order:
            children[pidfd := os.pidfd_open(pid)] = pid, report
            with suppress(OSError):
                socket.send_fds(report, [b"%d" % pid], [pidfd])


def _become(order, streams):
    entry, arguments, env, cwd = order
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    os.closerange(3, 1024)
    sys.stdin, sys.stdout, sys.stderr = (
        open(number, mode, buffering, errors=was.errors, closefd=False)  # noqa: SIM115
        for number, mode, buffering, was in (
            (0, "r", -1, sys.stdin),
            (1, "w", -1, sys.stdout),
            (2, "w", 1, sys.stderr),
        )
    )
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["tandem", *arguments]
    sys.modules["__main__"].__package__ = None  # So that click names the program by its argv.
    import_module(entry).main()
    if entry == local.LAUNCHER:  # Taking down all that was preloaded would be most of a stop.
        os._exit(0)


if __name__ == "__main__":
    _listener = socket.socket(fileno=int(sys.argv[1]))
    local.launch_daemon = Forker(_listener.getsockname()).launch_daemon
    _preload()
    _become(*_serve(_listener))
