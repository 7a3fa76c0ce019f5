"""Works out the variables that a command gets from those of its sender."""

import re
from collections.abc import Collection, Mapping

from tandem_protocol.secrets import is_secret_name
from tandem_server.core.authority import Authority
from tandem_server.sandbox.scratch import Folders

# Another agent's task gets only these variables, since any other value might be private.
_BASIC = re.compile(r"PATH|LANG|LC_\w+|TZ")

# These name a start-up file, force colour, or lead to the person's own terminal or screen.
_UNSET = frozenset(
    {"BASH_ENV", "CLICOLOR_FORCE", "COLORTERM", "FORCE_COLOR", "COLUMNS", "LINES", "OLDPWD"}
    | {"GPG_TTY", "SSH_TTY", "GIT_ASKPASS", "SSH_ASKPASS"}
)
_UNATTENDED = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "SSH_ASKPASS_REQUIRE": "never",
    **dict.fromkeys(("PAGER", "GIT_PAGER", "GH_PAGER", "MANPAGER", "SYSTEMD_PAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true"),
}

# With no network, these tools would wait and retry for up to minutes before they say so.
_NO_RETRIES = dict.fromkeys(
    ("npm_config_fetch_retries", "pnpm_config_fetch_retries", "PIP_RETRIES", "CARGO_NET_RETRY"), "0"
)
_NPM = re.compile(r"\bnp[mx]\b")


def command_env(
    env: Mapping[str, str], drop: Collection[str], keep: Collection[str]
) -> dict[str, str]:
    """Returns the sender's variables without its secrets, for a command that nobody is watching."""

    def passes(name: str) -> bool:
        if name in drop or name in _UNSET:
            return False
        if is_secret_name(name):
            return name in keep and not name.startswith("TANDEM_")
        return True

    possible = ((n, v) for n, v in env.items() if n and "=" not in n and "\0" not in n + v)
    return {name: value for name, value in possible if passes(name)} | _UNATTENDED


def sandbox_env(env: dict[str, str], folders: Folders, authority: Authority) -> dict[str, str]:
    """Returns a command's variables with its temp folder in them."""
    temp = str(folders.temp)
    if authority.workspace_only:
        env = {n: v for n, v in env.items() if _BASIC.fullmatch(n)} | _UNATTENDED | {"HOME": temp}
    return {
        # A cache is another mount, or read-only, so uv could only warn that it cannot link.
        "UV_LINK_MODE": "copy",
        **({} if authority.network else _NO_RETRIES),
        **env,
        **dict.fromkeys(("TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR"), temp),
        "TMPPREFIX": f"{temp}/zsh",
        "GIT_OPTIONAL_LOCKS": "0",
    }


def cache_variables_for(command: str, caches: dict[str, str]) -> dict[str, str]:
    """Keeps the variable that pnpm reads up to version 10 from npm, which warns about it."""
    if _NPM.search(command) and "pnpm" not in command:
        return {name: value for name, value in caches.items() if name != "npm_config_store_dir"}
    return caches
