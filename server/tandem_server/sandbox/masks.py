"""Finds the secret files that a sandbox masks, and copies settings files without their tokens."""

import fnmatch
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import (
    MIXED_FILES,
    SECRET_FILES,
    STARTUP_FILES,
    UNREADABLE_NAMES,
    Boundaries,
    is_secret_file,
)
from tandem_server.core.repository import resolve
from tandem_server.core.secret_files import read_text, secrets_in_file
from tandem_server.core.secrets import Secrets, replace_spans
from tandem_server.sandbox.watch import (
    Watch,
)

# Unlike a mask, it has no brackets, which mean something in YAML and in a URL.
PLACEHOLDER = "hidden-by-tandem"


class Substitute(Struct, frozen=True):
    """A settings file with tokens, such as `~/.npmrc`, and a copy of it without them."""

    path: Path
    copy: Path
    # This is the file's usual name in a home folder.
    name: str

    @property
    def variable(self) -> str:
        """Returns the variable that leads its tool to a copy that cannot be mounted."""
        return MIXED_FILES.get(self.name, "")

    @property
    def can_be_closed(self) -> bool:
        """Returns True if its tool works with the file unreadable and no copy mounted."""
        return bool(self.variable) or self.name not in MIXED_FILES


def substitutes(
    authority: Authority, boundaries: Boundaries, folder: Path, watch: Watch
) -> Iterator[Substitute]:
    """Writes a copy in `folder` of each settings file that has tokens, and yields them. Blocks."""
    workspace = Path(authority.workspace)
    holds_a_home = any(Path(home).is_relative_to(workspace) for home in boundaries.homes)
    for path, name in boundaries.mixed:
        if authority.tokens and name not in STARTUP_FILES:
            continue
        # In a repository of dotfiles it is one of the files to work on, and git must never stage
        # the copy in its place.
        if path.is_relative_to(workspace) and (authority.git or not holds_a_home):
            continue
        watch.exists(path)
        if data := _without_tokens(path):
            copy = folder / f"{hashlib.sha256(data).hexdigest()[:16]}-{os.path.basename(name)}"
            # The copy is never truncated, since another sandbox may be reading the same bytes.
            with open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(data)
            yield Substitute(path, copy, name)


def holds_tokens(boundaries: Boundaries) -> bool:
    """Tells whether a `network` escalation would release any token. Blocks."""
    return any(name not in STARTUP_FILES and _without_tokens(p) for p, name in boundaries.mixed)


def _without_tokens(path: Path) -> bytes | None:
    """Returns a settings file with a placeholder for each token, or None if it has none."""
    text, secrets = read_text(str(path)), Secrets()
    secrets.add(secrets_in_file(path.name, text, by_looks=False), readable=False)
    spans = secrets.spans(text)
    return replace_spans(text, spans, lambda _: PLACEHOLDER).encode() if spans else None


def find_secrets(workspace: Path) -> frozenset[Path]:
    """Returns the paths to hide from another agent's task.

    Blocks. Git's data is among them, since history keeps every secret ever committed, and config
    may hold tokens.
    """
    return frozenset(path for path in _secrets(str(workspace)) if path.is_relative_to(workspace))


def _secrets(workspace: str) -> Iterator[Path]:
    # One expression rules out nearly every name, many times faster than a pattern at a time.
    suspect = re.compile("|".join(map(fnmatch.translate, SECRET_FILES)), re.IGNORECASE).match
    pending = [workspace]
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except PermissionError:  # Its files could still be opened by name.
            yield Path(folder)
            continue
        except (FileNotFoundError, NotADirectoryError):
            continue
        if folder != workspace and {"HEAD", "objects", "refs"} <= {e.name for e in entries}:
            yield Path(folder)
            continue
        for entry in entries:
            name = entry.name
            if name == ".git" or name in UNREADABLE_NAMES:
                yield resolve(Path(folder), name)
            elif entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            elif suspect(name) and is_secret_file(name) and os.path.isfile(entry.path):
                yield resolve(Path(folder), name)
