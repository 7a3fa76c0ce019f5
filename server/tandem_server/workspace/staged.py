"""Holds the edits of another agent's task in memory, where they never touch the workspace."""

import stat
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tandem_server.core.errors import EditError
from tandem_server.workspace.files import FileState
from tandem_server.workspace.writes import Write

# A person has to read all of it.
MAX_FILES = 500
MAX_BYTES = 32 << 20

NEW_FILE = FileState(b"", stat.S_IFREG | 0o644, (-1, -1))


class StagedFiles:
    """The files that a task has edited. It reads these in place of the workspace's."""

    def __init__(self) -> None:
        # Each file as the task has left it, or None if it deleted the file.
        self.files: dict[Path, FileState | None] = {}
        # What the workspace had there at the first edit.
        self._originals: dict[Path, FileState | None] = {}

    def stage(self, writes: Sequence[Write]) -> None:
        """Takes all the writes of one edit, or raises EditError and takes none."""
        files, originals = dict(self.files), dict(self._originals)
        for write in writes:
            path, like = write.path, write.like or NEW_FILE
            original = originals.setdefault(path, write.expected)
            files[path] = None if write.data is None else replace(like, data=write.data)
            if _content(files[path]) == _content(original):
                del files[path], originals[path]
        folders = {folder for path in files for folder in path.parents}
        if both := folders & files.keys():
            raise EditError(f"This task's edits need {min(both)} as both a file and a folder.")
        size = sum(len(each.data) for each in (*files.values(), *originals.values()) if each)
        if len(files) > MAX_FILES or size > MAX_BYTES:
            raise EditError(
                f"A task can propose changes to {MAX_FILES} files, of {MAX_BYTES >> 20} MiB in "
                "all, before and after. This edit was left out. Describe the rest instead."
            )
        self.files, self._originals = files, originals

    def writes(self) -> list[Write]:
        """Returns the one change that all the edits add up to."""
        return [
            Write(path, self._originals[path], file.data if file else None, file)
            for path, file in sorted(self.files.items())
        ]


def _content(file: FileState | None) -> tuple[bytes, int] | None:
    return (file.data, file.mode) if file else None
