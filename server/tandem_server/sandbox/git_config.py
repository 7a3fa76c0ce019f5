"""Lets through only the changes to a git config that make git run nothing."""

import os
import re
import shutil
import stat
from pathlib import Path

_BRANCH = re.compile(rb'\[branch "[^"\\\0]*"\]')
_REMOTE = re.compile(rb'\[remote "([^"\\\0]*)"\]')
_USER = b"[user]"
# Git refuses a whole config in which a quote is left open.
_VALUE = rb'([^\\\r\0"]|"[^\\\r\0"]*")*'
# Git, people and editors change these settings all day.
_BRANCH_SETTING = re.compile(rb"(merge|rebase|vscode-merge-base) = " + _VALUE)
_USER_SETTING = re.compile(rb"(name|email) = " + _VALUE)
_INITIAL_LINE = re.compile(
    rb"\[(core|extensions|user)\]|bare = false|(repositoryformatversion|filemode|logallrefupdates"
    rb"|ignorecase|precomposeunicode|symlinks|objectformat|refstorage) = \w+"
)
_CONFIG_BYTES = 16 << 20


def is_harmless_change(before: bytes, after: bytes) -> bool:
    """Returns True if only the user's name and address, and branches' names and upstreams differ.

    A branch may track only a remote that was there before. Git takes any other name for the path
    of a repository, and a push would run that one's hooks.
    """
    if before == after:
        return True
    if re.search(rb"\\\r?\n", before + after):  # What looks like a setting may continue a value.
        return False
    remotes = {b".", *(found[1] for found in map(_REMOTE.fullmatch, _lines(before)) if found)}
    (old, old_of_branches), (new, new_of_branches) = (
        _settings(config, remotes) for config in (before, after)
    )
    return old == new and new_of_branches <= old_of_branches


def is_initial(config: bytes) -> bool:
    """Returns True if it holds only what `git init` writes, and the user's name and address."""
    lines = _lines(config)
    return all(_INITIAL_LINE.fullmatch(line) or _USER_SETTING.fullmatch(line) for line in lines)


def carry_over(before: bytes, after: bytes, onto: bytes) -> bytes:
    """Returns `onto` with the sections of branches and the user that differ between the others."""
    old, new = _sections(before), _sections(after)
    changed = {
        header: new.get(header, b"")
        for header in old | new
        if old.get(header) != new.get(header) and (header == _USER or _BRANCH.fullmatch(header))
    }
    parts = []
    for header, text in _split(onto):
        parts.append(changed.get(header, text))
        if header in changed:
            changed[header] = b""  # The first section of that name now holds all its settings.
    return b"".join([*parts, *changed.values()]) if changed else onto


def _split(config: bytes) -> list[tuple[bytes, bytes]]:
    """Returns the first line and the whole text of each section."""
    texts = filter(None, re.split(rb"(?m)^(?=[ \t]*\[)", config))
    return [(text.partition(b"\n")[0].strip(), text.removesuffix(b"\n") + b"\n") for text in texts]


def _sections(config: bytes) -> dict[bytes, bytes]:
    found: dict[bytes, list[bytes]] = {}
    for header, text in _split(config):
        found.setdefault(header, []).append(text)
    return {header: b"".join(texts) for header, texts in found.items()}


def _lines(config: bytes) -> list[bytes]:
    return [line for raw in config.split(b"\n") if (line := raw.strip(b" \t\r"))]


def _settings(config: bytes, remotes: set[bytes]) -> tuple[list[tuple[bytes, bytes]], set[bytes]]:
    """Returns the lines that matter, each with its section, and apart from them those of branches.

    A branch's lines move when it is renamed, and go when it is deleted.
    """
    found, of_branches, section = [], set(), b""
    tracking = {b"remote = " + name for name in remotes}
    for line in _lines(config):
        if line.startswith(b"["):
            section = line
        if _BRANCH.fullmatch(section):
            if not (line == section or line in tracking or _BRANCH_SETTING.fullmatch(line)):
                of_branches.add(line)
        elif not (section == _USER and (line == section or _USER_SETTING.fullmatch(line))):
            found.append((section, line))
    return found, of_branches


class ConfigCopy:
    """A private copy of a repository's config, for a command that may set an upstream.

    Git replaces its config whole, which a mounted file would refuse. But it follows a link first,
    so the sandbox mounts `link` on the config. Every method blocks.
    """

    def __init__(self, config: Path, folder: Path) -> None:
        self.config, self.link, self._copy = config, folder / "link", folder / "config"
        self._before = _read_config(config)
        folder.mkdir(mode=0o700)
        self._copy.write_bytes(self._before)
        self.link.symlink_to(self._copy)

    def apply(self) -> str | None:
        """Makes the harmless changes in the real config, and says so if there were others."""
        try:
            after = _read_config(self._copy)
            if after == self._before or (
                self._merge(after) and is_harmless_change(self._before, after)
            ):
                return None
        except OSError as error:
            return f"The command's changes to {self.config} were not saved: {error}."
        finally:
            shutil.rmtree(self._copy.parent, ignore_errors=True)
        return (
            f"The command changed more in {self.config} than branches' names and upstreams. "
            "It worked on a copy, and Tandem has dropped those changes."
        )

    def _merge(self, after: bytes) -> bool:
        """Takes git's own lock, so that a change that the person made meanwhile stays."""
        lock = self.config.with_name("config.lock")
        with lock.open("xb") as file:
            try:
                now = _read_config(self.config)
                merged = carry_over(self._before, after, now)
                if (harmless := is_harmless_change(now, merged)) and merged != now:
                    os.fchmod(file.fileno(), stat.S_IMODE(self.config.stat().st_mode))
                    file.write(merged)
                    file.flush()
                    lock.replace(self.config)
                    return True
            except OSError:
                lock.unlink()
                raise
        lock.unlink()
        return harmless


def _read_config(path: Path) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        if len(data := file.read(_CONFIG_BYTES + 1) or b"") > _CONFIG_BYTES:
            raise OSError(f"{path} is over {_CONFIG_BYTES >> 20} MiB")
    return data
