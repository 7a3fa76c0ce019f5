"""Decides which environment variables a turn gets, and which the unsandboxed programs get.

The person's own hooks and MCP servers have no sandbox. They must be kept away from a project's
files, which `python -c`, `npx` or a search of PATH would otherwise run.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from tandem_protocol.bridges import TOKEN_PREFIX
from tandem_protocol.home import Home, user_folder
from tandem_protocol.secrets import is_secret_name
from tandem_server.core.authority import Authority, Principal
from tandem_server.core.files import storage_error
from tandem_server.policy.trust import Project

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH")
# These hold no key. They say where one is kept, and so what is hidden, or which program prints it.
_LEADS_TO_A_SECRET = re.compile(
    r"(FILE|PATH|DIR|COMMAND|CMD|HELPER|PROCESS|PROVIDER|URL|URI|APPLICATION_CREDENTIALS)$",
    re.IGNORECASE,
)


def environment_for(
    principal: Principal, sent: Mapping[str, str] | None, daemons: Mapping[str, str]
) -> Mapping[str, str]:
    """Returns the variables for a principal's turns, from those it sent and the daemon's own.

    A token that is held to the sandbox brings only its keys and its folder. Hooks, MCP servers and
    approved commands run outside the sandbox, and variables such as `PATH` or `LD_PRELOAD` choose
    what they run. Other variables choose where a model request goes. A bridge adds its keys to the
    daemon's, and any other agent brings nothing.
    """
    if sent and principal.role == "agent" and principal.name.startswith(TOKEN_PREFIX):
        keys = {name: value for name, value in sent.items() if value and _is_the_senders(name)}
        return {**daemons, **keys}
    if sent is None or principal.role == "agent":
        return daemons
    if principal.max_sandbox in (None, "danger-full-access"):
        return sent
    rest = {name: value for name, value in daemons.items() if not _is_the_senders(name)}
    return rest | {name: value for name, value in sent.items() if _is_the_senders(name)}


def _is_the_senders(name: str) -> bool:
    return name == "PWD" or (is_secret_name(name) and not _LEADS_TO_A_SECRET.search(name))


class SafeEnvironment(Struct, frozen=True):
    """The folder in which an unsandboxed program starts, and the variables that it may have."""

    folder: Path
    env: Mapping[str, str]

    __repr__ = object.__repr__  # Its fields can hold secrets.


def safe_environment(
    home: Home, project: Project, authority: Authority, env: Mapping[str, str]
) -> SafeEnvironment:
    """Takes the project's folders out of the search paths, and picks a folder. Blocks."""
    user = Path(os.path.realpath(user_folder(env)))
    folders = {project.root, project.identity, *map(Path, authority.writable)}
    # Someone who works in their home folder has all of their programs in the workspace.
    theirs = [folder for folder in folders if not user.is_relative_to(folder)]

    def is_safe(entry: str) -> bool:
        if not os.path.isabs(entry) or "\0" in entry:
            return False
        steps = (Path(os.path.realpath(step)) for step in (Path(entry), *Path(entry).parents))
        return not any(step.is_relative_to(folder) for step in steps for folder in theirs)

    kept = {name: value for name, value in env.items() if name not in _SEARCH_PATHS}
    for name in _SEARCH_PATHS:
        if entries := os.pathsep.join(filter(is_safe, env.get(name, "").split(os.pathsep))):
            kept[name] = entries
    kept.setdefault("PATH", os.defpath)  # bash's own default may name the working folder.
    if project.trusted:
        return SafeEnvironment(project.root, kept)
    try:
        (neutral := home.root / "neutral").mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise storage_error(neutral, error) from error
    return SafeEnvironment(neutral, kept)
