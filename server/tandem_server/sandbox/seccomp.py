"""Builds the seccomp filter of both Linux backends.

It limits which sockets may exist, and refuses a few system calls that would get around the sandbox.
"""

import errno
import os
import socket
import struct

from msgspec import Struct

from tandem_server.core.errors import TandemError


class Numbers(Struct, frozen=True):
    """The audit number of one architecture, and the numbers of its system calls."""

    architecture: int
    socket: int
    socketpair: int
    ioctl: int
    keyrings: tuple[int, ...]


MACHINES = {
    "x86_64": Numbers(0xC000003E, socket=41, socketpair=53, ioctl=16, keyrings=(248, 249, 250)),
    "aarch64": Numbers(0xC00000B7, socket=198, socketpair=199, ioctl=29, keyrings=(217, 218, 219)),
}
_IO_URING = (425, 426, 427)  # io_uring can open sockets without a system call.
_X32 = 0x40000000
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C  # These ioctls type into a terminal.

# These are offsets in struct seccomp_data. An argument's low half comes first on both machines.
_NUMBER, _ARCHITECTURE, _FIRST, _SECOND = 0, 4, 16, 24
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06


def _op(code: int, value: int, skip_unless: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_unless, value)


_ALLOW = _op(_RETURN, 0x7FFF0000)
_DENY = _op(_RETURN, 0x00050000 | errno.EPERM)
_KILL = _op(_RETURN, 0x80000000)


def _when(value: int, body: bytes) -> bytes:
    return _op(_IF_EQUAL, value, len(body) // 8) + body


def _any_of(values: tuple[int, ...], verdict: bytes) -> bytes:
    return b"".join(_when(value, verdict) for value in values)


def build_filter(*, internet: bool, unix: bool) -> bytes:
    """Returns the filter. Allow `unix` only if something else closes the host's socket files."""
    machine = os.uname().machine
    if (numbers := MACHINES.get(machine)) is None:
        raise TandemError(f"there is no seccomp filter for {machine}, only for x86-64 and aarch64")
    families: tuple[int, ...] = (socket.AF_UNIX,) if unix else ()
    if internet:
        families += (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    # One of a datagram pair could still send to any socket file.
    pairs = (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, *([socket.SOCK_DGRAM] if unix else []))
    calls = [
        _op(_LOAD, _NUMBER),
        _op(_IF_AT_LEAST, _X32, 1) + _DENY,
        _any_of(_IO_URING + numbers.keyrings, _DENY),
        _when(numbers.socket, _op(_LOAD, _FIRST) + _any_of(families, _ALLOW) + _DENY),
        _when(
            numbers.socketpair,
            _op(_LOAD, _SECOND) + _op(_AND, 0xF) + _any_of(pairs, _ALLOW) + _DENY,
        ),
        _when(numbers.ioctl, _op(_LOAD, _SECOND) + _any_of((_TIOCSTI, _TIOCLINUX), _DENY)),
        _ALLOW,
    ]
    return _op(_LOAD, _ARCHITECTURE) + _when(numbers.architecture, b"".join(calls)) + _KILL
