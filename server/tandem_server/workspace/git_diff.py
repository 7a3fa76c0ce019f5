"""Writes the changes to files as a diff in git's format, up to a size limit."""

import os
import re
import stat
from collections.abc import Iterable, Iterator

from tandem_server.workspace.diff import diff_texts

MAX_DIFF_CHARS = 1 << 20
MAX_COMPARED_BYTES = 2 << 20
CUT = "[The diff is cut here, at 1 MiB.]\n"
NEEDS_ESCAPE = re.compile('["\\\\\0-\x1f\x7f\udc80-\udcff]')

# A mode and the content.
Side = tuple[int, bytes] | None


def join_up_to_limit(sections: Iterable[str]) -> str:
    """Joins the sections of a diff, and cuts it at a line's end if it is too long."""
    kept: list[str] = []
    room = MAX_DIFF_CHARS
    for section in sections:
        if len(section) > room:
            return "".join([*kept, section[: section.rfind("\n", 0, room) + 1], CUT])
        kept.append(section)
        room -= len(section)
    return "".join(kept)


def file_diff(name: str, old: Side, new: Side) -> Iterator[str]:
    if old and new and stat.S_IFMT(old[0]) != stat.S_IFMT(new[0]):
        yield from file_diff(name, old, None)
        old = None
    modes = ""
    if old and new:
        if _git_mode(old[0]) != _git_mode(new[0]):
            modes = f"old mode {_git_mode(old[0])}\nnew mode {_git_mode(new[0])}\n"
    elif only := old or new:
        modes = f"{'deleted' if old else 'new'} file mode {_git_mode(only[0])}\n"
    a, b = _quoted(f"a/{name}"), _quoted(f"b/{name}")
    labels = (a if old else os.devnull, b if new else os.devnull)
    body = _body(old[1] if old else b"", new[1] if new else b"", *labels)
    if modes or body:
        yield f"diff --git {a} {b}\n{modes}{body}"


def _body(old: bytes, new: bytes, a: str, b: str) -> str:
    if old == new:
        return ""
    if b"\0" in old or b"\0" in new or max(len(old), len(new)) > MAX_COMPARED_BYTES:
        return f"Binary files {a} and {b} differ\n"
    hunks = diff_texts(*(data.decode(errors="surrogateescape") for data in (old, new)))
    a, b = (f"{label}\t" if " " in label else label for label in (a, b))
    return f"--- {a}\n+++ {b}\n{hunks}"


def _git_mode(mode: int) -> str:
    return "120000" if stat.S_ISLNK(mode) else "100755" if mode & stat.S_IXUSR else "100644"


def _quoted(name: str) -> str:
    escaped = NEEDS_ESCAPE.sub(lambda found: f"\\{os.fsencode(found[0])[0]:03o}", name)
    return name if escaped == name else f'"{escaped}"'
