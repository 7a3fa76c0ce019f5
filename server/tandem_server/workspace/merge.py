"""Merges two versions of a text file that have a common ancestor."""

import asyncio
from pathlib import Path

from tandem_server.workspace.files import MAX_FILE_BYTES
from tandem_server.workspace.git import git

# Git's exit code is the number of conflicts up to this one. A higher code is an error.
MAX_COUNTED_CONFLICTS = 127


async def merge_texts(ours: bytes, ancestor: bytes, theirs: bytes, scratch: Path) -> bytes | None:
    """Returns the merged content, or None for a conflict. It leaves three files in `scratch`."""
    merged, conflicts = await merge_with_markers(ours, ancestor, theirs, scratch)
    return None if conflicts else merged


async def merge_with_markers(
    ours: bytes, ancestor: bytes, theirs: bytes, scratch: Path, their_name: str = "theirs"
) -> tuple[bytes | None, bool]:
    """Returns the merged content, and whether it has conflicts, which stand between git's markers.

    The content is None if the files are binary or too large.
    """
    paths = [scratch / name for name in ("ours", "ancestor", "theirs")]

    def write_files() -> None:
        for path, text in zip(paths, _with_our_line_ends(ours, ancestor, theirs), strict=True):
            path.write_bytes(text)

    await asyncio.to_thread(write_files)
    names = ["-L", "yours", "-L", "base", "-L", their_name, *map(str, paths)]
    merged = await git(scratch, "merge-file", "-p", *names, check=False, limit=MAX_FILE_BYTES)
    if merged.cut or not 0 <= merged.status <= MAX_COUNTED_CONFLICTS:
        return None, True
    return merged.output, merged.status > 0


def _with_our_line_ends(ours: bytes, ancestor: bytes, theirs: bytes) -> list[bytes]:
    """Gives all three our line ends, since git may convert a fresh checkout differently."""
    wanted, found = _line_end(ours), _line_end(ancestor)
    if wanted and found and wanted != found and _line_end(theirs) == found:
        ancestor, theirs = (text.replace(found, wanted) for text in (ancestor, theirs))
    return [ours, ancestor, theirs]


def _line_end(text: bytes) -> bytes | None:
    """Returns the line end that `text` uses, or None if it mixes them."""
    pairs = text.count(b"\r\n")
    return b"\n" if not pairs else b"\r\n" if pairs == text.count(b"\n") else None
