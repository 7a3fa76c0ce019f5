"""Makes the system calls with which a spawner restricts itself and manages its processes.

A spawner is handed this module as code, so it may import only the standard library.

On Linux a spawner adopts its commands' orphans, so all of their processes are its descendants.
Elsewhere an orphan is known only by the session or process group that its command led.
"""

import _socket
import ctypes
import fcntl
import os
import signal
import stat
import struct
import sys
from collections.abc import Callable, Collection

PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_SECCOMP = 4, 15, 22
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38

# These system calls have the same numbers on every architecture.
_OPEN_TREE, _MOVE_MOUNT = 428, 429
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
# A rule on anything but a folder may hold only these rights: execute, write, read and truncate.
_FILE_RIGHTS = 0b111 | 1 << 14
_LISTENING = b"0A"

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def prctl(option: int, first: int | bytes, second: int | bytes = 0) -> None:
    _call("prctl", option, first, second, 0, 0)


def drop_privileges() -> None:
    """Drops all capabilities for good. After this, not even root gets them back from an exec."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    _call("capset", struct.pack("=Ii", 0x20080522, 0), bytes(24))


def enter_private_network() -> None:
    """Moves to user, IPC and network namespaces of our own, with a working loopback."""
    uid, gid = os.getuid(), os.getgid()
    _call("unshare", 0x10000000 | 0x08000000 | 0x40000000)
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    control = _socket.socket()
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    control.close()


def _open_path(path: bytes) -> int:
    """Opens an absolute path, following no link. Raises NotADirectoryError at one on the way."""
    fd = os.open("/", os.O_PATH)
    for name in filter(None, path.split(b"/")):
        parent = fd
        try:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return fd


def is_mounted(path: bytes, inode: tuple[int, int] | None, writable: bool) -> bool:
    """Tells whether a mount is at this very path, and has that device and inode if one is given."""
    opened: list[int] = []
    try:
        opened.append(folder := _open_path(os.path.dirname(path)))
        name = os.path.basename(path)
        opened.append(fd := os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
        status = os.fstat(fd)
        return (
            _mount_id(fd) != _mount_id(folder)
            and inode in (None, (status.st_dev, status.st_ino))
            and (writable or bool(os.fstatvfs(fd).f_flag & os.ST_RDONLY))
        )
    except OSError:
        return False
    finally:
        for each in opened:
            os.close(each)


def _mount_id(fd: int) -> bytes:
    return _read(f"/proc/self/fdinfo/{fd}").partition(b"mnt_id:")[2].partition(b"\n")[0]


def mount_link(link: bytes, onto: bytes) -> None:
    """Mounts a symlink on a file, in a mount namespace of our own. Bubblewrap would follow it."""
    _call("unshare", 0x00020000)
    # The flags are OPEN_TREE_CLONE and AT_SYMLINK_NOFOLLOW, then MOVE_MOUNT_F_EMPTY_PATH.
    tree = _call("syscall", _OPEN_TREE, -1, link, 1 | 0x100)
    try:
        _call("syscall", _MOVE_MOUNT, tree, b"", -1, onto, 4)
    finally:
        os.close(tree)


def load_seccomp(program: bytes) -> None:
    buffer = ctypes.create_string_buffer(program)
    prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)))


def landlock_abi() -> int:
    """Returns the kernel's version of Landlock, or 0 if it has none."""
    try:
        return _call("syscall", _CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def load_landlock(handled: int, scoped: int, rules: list[tuple[bytes, int]]) -> None:
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("QQQ", handled, 0, scoped), 24, 0)
    for path, rights in rules:
        try:
            fd = _open_path(path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        mode = os.fstat(fd).st_mode
        rights &= handled if stat.S_ISDIR(mode) else handled & _FILE_RIGHTS
        if rights and not stat.S_ISLNK(mode):
            _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, fd), 0)
        os.close(fd)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


if sys.platform == "darwin":
    _MOST_PIDS = 100_000
    # struct proc_bsdshortinfo begins with the pid, the parent and the group.
    _SHORT_INFO, _SHORT_INFO_BYTES = 13, 64

    def list_pids() -> list[int]:
        pids = (ctypes.c_int * _MOST_PIDS)()
        count = _libc.proc_listallpids(pids, ctypes.sizeof(pids))
        return [pid for pid in pids[: max(count, 0)] if pid]

    def process_ids(pid: int) -> tuple[int, int, int]:
        """Returns its parent, group and session. Raises OSError if it has gone or is hidden."""
        info = ctypes.create_string_buffer(_SHORT_INFO_BYTES)
        if _libc.proc_pidinfo(pid, _SHORT_INFO, ctypes.c_uint64(0), info, len(info)) <= 0:
            raise ProcessLookupError
        _, parent, group = struct.unpack_from("3I", info)
        return parent, group, os.getsid(pid)

else:

    def list_pids() -> list[int]:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]

    def process_ids(pid: int) -> tuple[int, int, int]:
        """Returns its parent, group and session. Raises OSError if it has gone."""
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            if not (fields := file.read().rpartition(b")")[2].split()):
                raise ProcessLookupError
        return int(fields[1]), int(fields[2]), int(fields[3])


def list_children() -> list[int]:
    """Returns our own children, the adopted ones too."""
    me = os.getpid()
    try:
        return [int(pid) for pid in _read(f"/proc/{me}/task/{me}/children").split()]
    except FileNotFoundError:  # Only kernels built with CONFIG_PROC_CHILDREN have this file.
        return [pid for pid, _ in _process_tree(None).get(me, ())]


def read_variable(pid: int, name: bytes) -> bytes | None:
    """Returns a variable that a process started with, if it can still be read."""
    try:
        entries = _read(f"/proc/{pid}/environ").split(b"\0")
    except OSError:
        return None
    return next((each.partition(b"=")[2] for each in entries if each.startswith(name + b"=")), None)


def listening_ports() -> set[int]:
    """Returns the TCP ports that have a listener in our network namespace."""
    ports = set()
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table, "rb") as rows:
            next(rows)
            for _, address, _, state, *_ in map(bytes.split, rows):
                if state != _LISTENING:  # The listeners come first.
                    break
                ports.add(int(address.rpartition(b":")[2], 16))
    return ports


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def kill_descendants(leaders: Collection[int] | None = None) -> None:
    """Kills our descendants.

    With `leaders`, it kills only those, the members of their sessions and process groups, and
    their children.
    """
    _kill(lambda: _find(os.getpid(), leaders))


def kill_members(leaders: Collection[int]) -> None:
    """Kills all members of these sessions or process groups, orphans too, and their children."""
    _kill(lambda: _find(None, leaders))


def live_leaders(leaders: Collection[int]) -> set[int]:
    """Returns the `leaders` whose session or process group still has a member."""
    found: set[int] = set()
    for pid in list_pids():
        try:
            found |= {os.getpgid(pid), os.getsid(pid)}
        except OSError:  # The process has just gone.
            continue
    return found.intersection(leaders)


def _kill(find: Callable[[], set[int]]) -> None:
    seen: set[int] = set()
    # A target may have forked between the listing and the signal, so look until none is new.
    while targets := find() - seen:
        seen |= targets
        for pid in targets:
            try:
                os.kill(pid, signal.SIGKILL)
            except (ProcessLookupError, PermissionError):
                continue


def _process_tree(leaders: Collection[int] | None) -> dict[int, list[tuple[int, bool]]]:
    """Returns each process's children, and for each child whether it belongs to the `leaders`."""
    children: dict[int, list[tuple[int, bool]]] = {}
    for pid in list_pids():
        try:
            parent, group, session = process_ids(pid)
        except OSError:  # The process has just gone.
            continue
        led = leaders is None or pid in leaders or group in leaders or session in leaders
        children.setdefault(parent, []).append((pid, led))
    return children


def _find(ancestor: int | None, leaders: Collection[int] | None) -> set[int]:
    """Returns the members of the leaders' sessions and groups below `ancestor`, and their children.

    For either argument, None stands for any.
    """
    children = _process_tree(leaders)
    found = set()
    if ancestor is None:
        stack = [child for siblings in children.values() for child in siblings if child[1]]
    else:
        stack = [(ancestor, False)]
    while stack:
        pid, selected = stack.pop()
        if selected:
            found.add(pid)
        stack += [(child, selected or led) for child, led in children.pop(pid, ())]
    return found


def watch_children() -> int:
    """Returns a descriptor that becomes readable when a child exits. Blocks all other signals."""
    readable, writable = os.pipe()
    os.set_blocking(readable, False)
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    return readable


def reap() -> tuple[dict[int, int], bool]:
    """Returns the exit codes of the children that have ended, by pid, and whether any is left."""
    codes: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return codes, False
        if not pid:
            return codes, True
        codes[pid] = exit_code(status)


def exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
