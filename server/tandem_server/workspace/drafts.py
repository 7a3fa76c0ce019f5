"""Applies the steps of one edit in memory, so that each step sees what the earlier ones did."""

import os
from pathlib import Path

from msgspec import Struct

from tandem_server.core.errors import EditError, FileError
from tandem_server.core.secrets import Secrets
from tandem_server.workspace.diff import Revision, splices_between
from tandem_server.workspace.files import (
    MAX_FILE_BYTES,
    FileState,
    file_errors,
    open_folder,
    state_in,
)
from tandem_server.workspace.masks import require_still_secret, unmask
from tandem_server.workspace.paths import Workspace, find_names, missing_file
from tandem_server.workspace.text import (
    BOM,
    Encoding,
    bare_lines,
    encoding_of,
    printable,
    require_one_encoding,
)
from tandem_server.workspace.writes import workspace_gone

MAX_FILE_LINES = 1_000_000
MAX_TOTAL_BYTES = 64 << 20


class FileDraft(Struct, eq=False):
    """One file of an edit, followed through its changes and moves."""

    # The path as the model wrote it.
    name: str
    source: Path
    # This is None for a new file.
    before: FileState | None
    # The file's new path, or None once it is deleted.
    path: Path | None
    secrets: Secrets
    encoding: Encoding | None = None
    revision: Revision | None = None
    unmasked: str = ""
    remark: str = ""
    # The edit drops the old content as a whole, without having had to match any of it.
    discards: bool = False
    # The draft of another hard link of this file, whose content it takes.
    follows: "FileDraft | None" = None

    __repr__ = object.__repr__  # Its fields can hold secrets.

    def open(self) -> Revision:
        """Decodes the file at the first call, and returns its revision."""
        if self.revision is None:
            data = self.before.data if self.before else b""
            self.encoding = encoding_of(data, self.name)
            text = self.encoding.decode(data, self.name)
            require_small(text, self.name)
            # The model has seen only the masked text, so that is what it edits.
            self.unmasked, self.revision = text, Revision(self.secrets.mask(text))
        require_few_lines(len(self.revision.lines), self.name)
        return self.revision

    def overwrite(self, content: str) -> None:
        """Replaces the whole content, and keeps the file's style of line endings if it has one."""
        revision, self.discards = self.open(), True
        text = revision.text
        if self.encoding and self.encoding.mark:
            content = content.removeprefix(BOM)
        if "\n" in text:
            splices = splices_between(bare_lines(printable(text)), bare_lines(content))
            revision.apply(splices, final_newline=content.endswith("\n"))
        else:
            revision.replace(content)

    def encode(self) -> bytes:
        """Returns the bytes to write."""
        if self.follows:
            return self.follows.encode()
        if self.revision is None or self.encoding is None:
            return self.before.data if self.before else b""
        lines = self.revision.lines
        if self.encoding.mark and lines and self.revision.origins[0] is None:
            # A model that saw the mark in a command's output writes it again.
            lines[0] = lines[0].removeprefix(BOM) or lines[0]
        text = self.revision.text
        kept = (
            line for line, at in zip(lines, self.revision.origins, strict=True) if at is not None
        )
        require_one_encoding("".join(self.revision.original), text, kept, self.name)
        text = unmask(self.secrets, self.unmasked, lines, self.revision.origins, self.name)
        data = self.encoding.encode(text)
        if len(data) > MAX_FILE_BYTES:
            raise _too_large(self.name)
        return data


class EditDraft:
    """All the files that one edit changes."""

    def __init__(self, workspace: Workspace) -> None:
        if not os.path.isdir(workspace.authority.workspace):
            raise workspace_gone(workspace.authority.workspace)
        self.workspace = workspace
        self.files: list[FileDraft] = []
        # What was on disk at each path that the edit touches.
        self.states: dict[Path, FileState | None] = {}
        # Where each name led, with and without following a final link.
        self.resolutions: dict[tuple[str, bool], Path] = {}
        self._current: dict[Path, FileDraft | None] = {}
        self._deleted: dict[Path, FileDraft] = {}
        self._total_bytes = 0

    @property
    def too_large(self) -> bool:
        return self._total_bytes > MAX_TOTAL_BYTES

    def update(self, name: str) -> FileDraft:
        """Returns the draft of an existing file whose text is about to change."""
        path, draft = self._look(name)
        if draft is None:
            raise missing_file(self.workspace, name, path)
        if draft.revision:  # Each further section searches the whole file again.
            self._count(len(draft.revision.text))
        return self._editable(draft)

    def add(self, name: str, content: str, overwrite: bool = False) -> None:
        path, draft = self._look(name)
        if draft and not overwrite:
            raise EditError(
                f"{name} already exists. Change it with `*** Update File`, or replace it with "
                "`*** Delete File` and then `*** Add File` in one patch."
            )
        if draft is None:
            self._require_room(name, path)
            # A file that is deleted and added again shows as what it is: an update.
            draft = self._deleted.pop(path, None) or self._track(name, path, None)
            draft.path, self._current[path] = path, draft
        self._editable(draft).overwrite(content)

    def delete(self, name: str) -> None:
        """Deletes a file. A symbolic link is removed itself, and its target stays."""
        path, draft = self._look(name, follow=False)
        if draft is None:
            raise missing_file(self.workspace, name, path)
        draft.path = self._current[path] = None
        draft.discards = True
        if draft.source == path:
            self._deleted[path] = draft

    def move(self, name: str, new_name: str) -> None:
        path, draft = self._look(name, follow=False)
        if draft is None:
            raise missing_file(self.workspace, name, path)
        if draft.before and draft.before.is_link:
            raise EditError(f"{name} is a symbolic link. Move it with a command.")
        new_path, occupant = self._look(new_name, follow=False)
        if occupant and occupant is not draft:
            raise EditError(
                f"{name} cannot move to {new_name}, which already exists. Choose another name, or "
                "put `*** Delete File` for it earlier in the patch."
            )
        require_still_secret(name, draft.source, new_path)
        self._require_room(new_name, new_path)
        self._current[path] = None
        draft.path, self._current[new_path] = new_path, draft

    def follow_hard_links(self) -> None:
        """Gives the other names of each changed file the same content. Call it after all steps."""
        linked = [(d, d.before) for d in self.files if d.before and d.before.links > 1 and d.path]
        names = find_names(self.workspace, {draft.source: before for draft, before in linked})
        for draft, before in linked:
            for path in sorted(names[before.inode] - {draft.source}):
                if path not in self.states:
                    twin = self.update(str(path))
                    twin.follows, twin.revision = draft, draft.revision
                    twin.remark = f" It is a hard link of {draft.name}."
            if apart := before.links - len(names[before.inode]):
                draft.remark += (
                    f" {apart} of its hard links lie beyond this turn's reach: they keep the old "
                    "content, and are a separate file now."
                )
        contents: dict[tuple[int, int], FileDraft] = {}
        for draft, before in linked:
            first = contents.setdefault(before.inode, draft)
            if first is not draft and first.encode() != draft.encode():
                raise EditError(
                    f"{first.name} and {draft.name} are hard links of one file. Change it under "
                    "one name, and the other follows."
                )

    def _look(self, name: str, follow: bool = True) -> tuple[Path, FileDraft | None]:
        """Resolves a name, and returns the path with the draft that is there now, if any."""
        path = self._resolve(name, True)
        if not follow:
            path = self._resolve(name, False)
        elif self._deleted and self._deleted_link(self._resolve(name, False)):
            raise EditError(f"{name} is a link that this patch deletes. Use a second patch.")
        if path not in self._current:
            state = self.states[path] = self._read(name, path)
            if follow and state and state.is_link:
                raise FileError(f"{name} has just become a symbolic link. Try again.")
            self._current[path] = self._track(name, path, state) if state else None
        return path, self._current[path]

    def _deleted_link(self, path: Path) -> bool:
        draft = self._deleted.get(path)
        return bool(draft and draft.before and draft.before.is_link)

    def _resolve(self, name: str, follow: bool) -> Path:
        path = self.workspace.resolve(name, write=True, follow=follow)
        if name.endswith(("/", "/.")):
            raise FileError(f"{name} names a folder. Give the path of a file.")
        return self.resolutions.setdefault((name, follow), path)

    def _read(self, name: str, path: Path) -> FileState | None:
        if path in self.workspace.staged.files:
            return self.workspace.staged.files[path]
        with file_errors(name):
            try:
                with open_folder(path.parent) as folder:
                    state = state_in(folder, path)
            except FileNotFoundError:
                return None
        self._count(len(state.data) if state else 0)
        return state

    def _count(self, size: int) -> None:
        self._total_bytes += size
        if self.too_large:
            raise EditError(f"The patch's files are over {MAX_TOTAL_BYTES >> 20} MiB. Split it.")

    def _track(self, name: str, path: Path, before: FileState | None) -> FileDraft:
        draft = FileDraft(name, path, before, path, self.workspace.secrets)
        self.files.append(draft)
        return draft

    def _editable(self, draft: FileDraft) -> FileDraft:
        # Renaming over a read-only file would work, but its owner has asked that it stay.
        is_staged = draft.source in self.workspace.staged.files
        if draft.before and not is_staged and not os.access(draft.source, os.W_OK):
            raise FileError(f"{draft.name} is read-only. If it should change, chmod it first.")
        return draft

    def _require_room(self, name: str, path: Path) -> None:
        """Refuses a path that the same edit needs both as a file and as a folder."""
        inside = f"{path}/"
        for other, draft in self._current.items():
            if (
                draft
                and other != path
                and (inside.startswith(f"{other}/") or str(other).startswith(inside))
            ):
                raise EditError(f"{name} and {draft.name} need one name as a file and a folder.")


def require_small(text: str, name: str) -> None:
    if len(text) > MAX_FILE_BYTES:
        raise _too_large(name)
    require_few_lines(text.count("\n"), name)


def require_few_lines(count: int, name: str) -> None:
    if count > MAX_FILE_LINES:
        raise _too_large(name)


def _too_large(name: str) -> FileError:
    return FileError(
        f"{name} is over the edit tools' limit of {MAX_FILE_BYTES >> 20} MiB or "
        f"{MAX_FILE_LINES:,} lines. Use a command."
    )
