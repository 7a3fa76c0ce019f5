"""Tells the changes to a git config that make git run nothing from all other changes."""

import re

_BRANCH = re.compile(rb'\[branch "[^"\\\0]*"\]')
_REMOTE = re.compile(rb'\[remote "([^"\\\0]*)"\]')
_USER = b"[user]"
# Git refuses a whole config in which a quote is left open.
_VALUE = rb'([^\\\r\0"]|"[^\\\r\0"]*")*'
# Git, people and editors change these settings all day.
_BRANCH_SETTING = re.compile(rb"(merge|rebase|vscode-merge-base) = " + _VALUE)
_USER_SETTING = re.compile(rb"(name|email) = " + _VALUE)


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
