"""Recognises the errors that the sandbox causes, and tells the model what to ask for."""

import json
import re
from collections.abc import Collection

from tandem_server.core.authority import Authority
from tandem_server.sandbox.backends import SandboxStatus

_SEARCHED = 32 << 10  # This many characters are searched at each end of the output.

_OFFLINE = re.compile(
    r"network is unreachable|temporary failure (in name resolution|resolving)"
    r"|could(n't| not) resolve (host|proxy)|name or service not known|\bEAI_AGAIN\b|\bENETUNREACH\b"
    r"|getaddrinfo ENOTFOUND|failed to lookup address|dial (tcp|udp).{0,80} lookup "
    r"|unable to resolve host|UnknownHostException|cannot connect to proxy"
    r"|nodename nor servname provided",
    re.IGNORECASE,
)
_NO_SOCKET = re.compile(
    r"(socket|listen|connect)[\s\S]{0,200}(operation not permitted|\bEPERM\b)", re.IGNORECASE
)
_NO_TOKEN = re.compile(r"\bE40[13]\b|_FETCH_40[13]\b|\b401 (Unauthorized|Client Error)")
_READ_ONLY = re.compile(r"read-only file system|\bEROFS\b", re.IGNORECASE)
_WARNING = re.compile(r"warn(ing)?\b", re.IGNORECASE)
_BUSY = re.compile(r"resource busy", re.IGNORECASE)
# These backends' errors are also those of ordinary permissions, so they count only beside a path.
_DENIED = {
    "landlock": re.compile(r"permission denied(?! \(publickey)|\bEACCES\b", re.IGNORECASE),
    "seatbelt": re.compile(r"operation not permitted|\bEPERM\b", re.IGNORECASE),
}
_ABSOLUTE_PATH = re.compile(r"""(?:^|[\s'"`‘])(/[^\s'"`’:]+)(?!: line \d|:\d|[^\s'"`’:])""")  # noqa: RUF001
_GIT_DATA = re.compile(r"\.git/|\.git['\"]|index\.lock")
_INSTALLED = re.compile(r"site-packages/|node_modules/|install packages")  # Pip names no path.
_GIT_CONTROL = re.compile(r"config file|\.git/(config|hooks)")
_GIT_FAILED = re.compile(r"^(fatal|error): |Connection refused", re.MULTILINE)
_NO_LOGIN = re.compile(
    r"Permission denied \(publickey|Host key verification failed|could not read (Username|Password)"
)
# Git gives no cause when it cannot write in a remote that is a folder.
_LOCAL_PUSH = re.compile(r"unable to create temporary object directory\s+To (\.|/|file:)")
_WHAT = {"git": "a write to the repository's git data", "network": "network access"}


def denial_hint(
    output: str,
    authority: Authority,
    status: SandboxStatus,
    needs: Collection[str] = (),
    failed: bool = False,
) -> str | None:
    """Guesses from a command's output whether the sandbox got in its way.

    `needs` are the escalations that the command is known to need, and `failed` says that its exit
    code was not 0. Returns a hint for the model, or None for what looks like an ordinary outcome.
    A hint names all that the command had as well, so that following hints never leads back.
    """
    if not authority.sandboxed or status.backend is None:
        return None
    if len(output) > 2 * _SEARCHED:
        output = f"{output[:_SEARCHED]}\n{output[-_SEARCHED:]}"
    refused = [line for line in output.splitlines() if _is_refusal(line, authority, status)]
    held = {power for power in _WHAT if getattr(authority, power)}
    lacking = set(needs) - held
    if any(_GIT_CONTROL.search(line) for line in refused) and "git" not in lacking:
        hint = _hint("a change to git's config or hooks", ["require_escalated"], authority)
        alone = ' To set an upstream or rename a branch, "git" is enough on a line of only git.'
        return hint + alone if authority.git and not authority.tracking else hint
    if any(_BUSY.search(line) and _INSTALLED.search(line) for line in output.splitlines()):
        what = "the removal of a large installed file, which is shared with the package cache"
        return _hint(what, ["require_escalated"], authority)
    if _LOCAL_PUSH.search(output):
        return _hint("a write to the remote's folder", ["require_escalated"], authority)
    missing = set()
    if any(_GIT_DATA.search(line) for line in refused):
        missing.add("git")
    if _OFFLINE.search(output) or (status.backend != "bubblewrap" and _NO_SOCKET.search(output)):
        missing.add("network")
    # `git stash` fails without a word, and a remote on loopback only refuses the connection.
    doomed = lacking if status.protects_git else lacking - {"git"}
    if missing - held or (doomed and (failed or refused or _GIT_FAILED.search(output))):
        missing = (missing - held) | lacking
        what = " and ".join(_WHAT[power] for power in sorted(missing))
        return _hint(what, sorted(held | missing), authority)
    if authority.network and not authority.tokens and _NO_TOKEN.search(output):
        return _hint("the tokens in the package managers' settings", sorted(held), authority)
    # A tool that only warns, as of a cache that it could not write, has done its job.
    if refused := [line for line in refused if failed or not _WARNING.search(line)]:
        path = _ABSOLUTE_PATH.search(refused[-1])
        what = f"access to {path[1][:200]}" if path else "a write outside the writable folders"
        return _hint(what, ["require_escalated"], authority)
    if "network" in needs and _NO_LOGIN.search(output):
        return _hint("the person's SSH keys and git logins", ["require_escalated"], authority)
    return None


def _is_refusal(line: str, authority: Authority, status: SandboxStatus) -> bool:
    if _READ_ONLY.search(line) or (_BUSY.search(line) and _GIT_DATA.search(line)):
        return True
    if status.backend not in _DENIED or not _DENIED[status.backend].search(line):
        return False
    if status.protects_git and _GIT_DATA.search(line):
        return True
    if not authority.writable or "../" in line:
        return True
    inside = tuple(f"{root}/" for root in authority.writable)
    return any(not path.startswith(inside) for path in _ABSOLUTE_PATH.findall(line))


def _hint(what: str, permissions: list[str], authority: Authority) -> str:
    if not authority.may_escalate:
        return f"The sandbox probably refused {what}, which this turn cannot be given."
    return (
        f"The sandbox probably refused {what}; if the command needs it, run it again with "
        f"sandbox_permissions {json.dumps(permissions)} and a justification."
    )
