"""Defines what a ledger records about a turn's files.

Their contents are in the checkpoint store.
"""

from typing import NamedTuple

from pydantic import Field

from tandem_server.core.conversation import Stored


class FileEntry(NamedTuple):
    """A file, link or folder as it was at one moment."""

    # The mode includes the file type, as `st_mode` does.
    mode: int
    # The id of the content in the store. It is empty for a folder.
    id: str


class Checkpoint(Stored):
    """A snapshot of a workspace."""

    root: str
    # The history file that holds the snapshot, and the end offset and id of its line there.
    history: str | None = None
    offset: int = Field(default=0, ge=0)
    line: int = 0
    # Ledgers of format 1 name a tree instead. With neither, the snapshot could not be taken.
    tree: str | None = None
    # The key "failed" says why no snapshot was taken. Format 1 also has a sentence for each kind of
    # path that was left out.
    uncovered: dict[str, str] = Field(default_factory=dict)
    # The snapshots of the turn's other writable folders, which were taken along with this one.
    added: "tuple[Checkpoint, ...] | None" = None


class Span(Stored):
    """A stretch of a turn in which its commands ran."""

    before: Checkpoint
    # This is None while the commands run, and stays None if the daemon was killed meanwhile.
    after: Checkpoint | None = None
    # The number of the turn's edits that came before this span.
    edits_before: int = 0

    def by_folder(self) -> "list[Span]":
        """Returns this span, which stands for the workspace, and one for each added folder."""
        ends = {each.root: each for each in (self.after and self.after.added) or ()}
        return [self, *(Span(before=c, after=ends.get(c.root)) for c in self.before.added or ())]


class EditedFile(Stored):
    """One path that one edit changed. None means that nothing was at the path."""

    path: str
    before: FileEntry | None = None
    after: FileEntry | None = None
    # Only format 1 sets this. It means that the turn's first snapshot was finished before the edit,
    # and so cannot include it.
    follows_snapshot: bool = False
    # The reason, if the contents could not be stored.
    lost: str | None = None


class TurnFiles(Stored):
    """All that was recorded about the files of one turn."""

    # The workspace. Paths in a diff are relative to it.
    root: str
    spans: tuple[Span, ...] = ()
    # The edits are in the order in which they were written.
    edits: tuple[EditedFile, ...] = ()

    @property
    def before(self) -> Checkpoint | None:
        return self.spans[0].before if self.spans else None
