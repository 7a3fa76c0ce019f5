"""Enforces a view on macOS, with a Seatbelt profile that sandbox-exec applies to the spawner.

Of an operation's rules the last that matches wins, and a named operation wins over a wildcard.
"""

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from tandem_server.core.errors import TandemError
from tandem_server.sandbox.backends import BackendName, Recipe, SandboxStatus
from tandem_server.sandbox.view import View, within

_READ, _WRITE = "file-read*", "file-write* file-link"

_BASE = """\
(version 1)
(deny default)

(allow process-fork process-exec)
(allow signal (target same-sandbox))
; Another process's details include its environment, and the daemon's holds provider keys.
(deny process-info*)
(allow process-info* (target same-sandbox))
(allow process-info-listpids)
; By name, since the sysctl that tells the same has none to deny it by.
(allow sysctl-read
  (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os")
  (sysctl-name-prefix "kern.max") (sysctl-name "kern.argmax") (sysctl-name "kern.boottime")
  (sysctl-name "kern.hostname") (sysctl-name "kern.ipc.somaxconn") (sysctl-name "kern.ngroups")
  (sysctl-name "kern.secure_kernel") (sysctl-name "kern.sysv.semmns")
  (sysctl-name "kern.usrstack64") (sysctl-name "kern.version")
  (sysctl-name "sysctl.proc_translated") (sysctl-name "vm.loadavg")
  (sysctl-name "sysctl.proc_cputype") (sysctl-name "kern.grade_cputype"))
; Java asks for the processor's grade by writing this one, which changes nothing.
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
; Node and Chromium ask about power management when they start.
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow ipc-posix-sem)
; Users, groups, the user's temp folder and power management. No service that opens apps, or holds
; the keychain, the clipboard or other programs' preferences.
(allow mach-lookup
  (global-name "com.apple.bsd.dirhelper") (global-name "com.apple.PowerManagement.control")
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.opendirectoryd.membership"))

(allow file-read*)
(deny file-link)
; F_MAKECOMPRESSED and F_TRANSFEREXTENTS change a file that is open only for reading.
(deny system-fcntl (fcntl-command 80 110))
(allow file-write-data
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/dtracehelper") (subpath "/dev/fd"))

; Apple's bash 3.2 may ignore TMPDIR for here-documents, and then looks for a writable /var/tmp.
(allow file-write-data (literal "/private/var/tmp"))
(allow file-write* (regex #"^/private/var/tmp/sh-thd-?[0-9]+$"))

; Only terminals that were made in this sandbox carry the extension, and can be opened.
(allow pseudo-tty)
(deny file-read* (regex #"^/dev/tty.+"))
(allow file-read* file-write*
  (literal "/dev/ptmx") (literal "/dev/tty")
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (literal "/dev/ptmx") (literal "/dev/tty") (regex #"^/dev/ttys[0-9]+$"))

(allow system-socket (socket-domain AF_UNIX))
"""

_NETWORK = """\
(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow sysctl-read (sysctl-name-prefix "net.routetable."))
; Names, proxies and certificates.
(allow mach-lookup
  (global-name "com.apple.dnssd.service")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.networkd") (global-name "com.apple.ocspd")
  (global-name "com.apple.trustd.agent"))
"""

_GAPS = (
    "Seatbelt is experimental: Tandem has not been tested on macOS.",
    "Secret files are not masked, so other agents' tasks get no commands.",
    "Tokens in the settings of git, Maven, Gradle, Yarn and some other tools can be read, though "
    "they are masked in output.",
    "Without network access there is no loopback either: local servers fail.",
    "There is no private /tmp: only $TMPDIR is writable, and Unix sockets work only there.",
    "A process that leaves its session and its parent, as a daemon does, outlives the thread.",
)


class Seatbelt(Struct, frozen=True):
    """The backend on macOS."""

    name: BackendName = "seatbelt"

    def status(self, problems: tuple[str, ...]) -> SandboxStatus:
        return SandboxStatus(self.name, problems, _GAPS, protects_git=True, masks_secrets=False)

    def advice(self) -> str:
        return (
            "It is experimental, and cannot start inside another sandbox. Run `tandem daemon "
            "stop`, and start Tandem from an ordinary terminal."
        )

    def recipe(self, view: View) -> Recipe:
        if view.workspace_only:
            raise TandemError(
                "Seatbelt does not mask secret files, so another agent's task cannot run commands."
            )
        # Paths go in as parameters, so that nothing in a name is ever read as the profile's syntax.
        numbers: dict[Path, int] = {}
        rules = [
            rule.format(f'(param "P{numbers.setdefault(path, len(numbers))}")')
            for rule, path in _rules(view)
        ]
        profile = _BASE + (_NETWORK if view.network else "") + "\n".join(rules)
        parameters = [word for path, n in numbers.items() for word in ("-D", f"P{n}={path}")]
        wrapper = ("/usr/bin/sandbox-exec", "-p", profile, *parameters, "--")
        # Apple's git, make and clang keep their paths in this file. The person's own stays
        # read-only, since it says what those commands run outside the sandbox.
        env = view.redirects | {"xcrun_db": f"{view.temp}/xcrun_db"}
        return Recipe(wrapper=wrapper, env=env, unguarded=view.put_back)


def _rules(view: View) -> Iterator[tuple[str, Path]]:
    """Yields the profile's rules with their paths. Each rule has `{}` where its path goes."""
    hidden = (*view.hidden, *view.hidden_if_made, *view.closed)
    copies = list(map(Path, view.redirects.values()))
    shown = [path.resolve() for path in view.shown] + copies
    writes = dict.fromkeys(view.writable, "allow")
    writes |= dict.fromkeys((*view.read_only, *view.runtime, *view.unguardable), "deny")
    writes |= dict.fromkeys(view.put_back, "allow")
    for path in sorted(writes):  # Parents go first, so that the deepest rule wins.
        yield f"({writes[path]} {_WRITE} (subpath {{}}))", path
    for path in hidden:
        yield f"(deny {_READ} {_WRITE} (subpath {{}}))", path
    for path in shown:
        yield f"(allow {_READ} (subpath {{}}))", path
    for path in view.own:
        yield f"(allow {_READ} {_WRITE} (subpath {{}}))", path
    yield "(allow network-bind network-inbound (local unix-socket (subpath {})))", view.temp
    yield "(allow network-outbound (remote unix-socket (subpath {})))", view.temp

    # Resolving a path looks at each folder on the way.
    on_the_way = {parent for path in (*view.own, *view.shown, *copies) for parent in path.parents}
    for path in sorted(on_the_way | set(view.shown)):
        if within(path, hidden):
            yield "(allow file-read-metadata (literal {}))", path
    # A rule goes with a path, so renaming a folder would carry what is in it out of the rule.
    above = {parent for path in (*writes, *hidden) for parent in path.parents}
    for path in sorted({*view.writable, *view.own} | above):
        if within(path, (*view.writable, *view.own)):
            yield "(deny file-write-unlink (literal {}))", path
