"""Makes a new worktree's checkout from its origin, with uncommitted work and copied files."""

import asyncio
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from tandem_server.core.boundaries import Boundaries
from tandem_server.core.errors import FileError
from tandem_server.core.repository import checkout_of
from tandem_server.features.worktrees.apply import Merge, WriteLimits, find_changes, same
from tandem_server.features.worktrees.checkout import (
    OpenCheckout,
    open_checkout,
)
from tandem_server.features.worktrees.extras import Extras, filtered_files
from tandem_server.features.worktrees.records import (
    ORIGINALS,
    Worktree,
    WorktreeError,
    first_rows,
)
from tandem_server.workspace.checkpoints.store import Store
from tandem_server.workspace.copier import Copier
from tandem_server.workspace.files import file_errors, open_file
from tandem_server.workspace.git import git
from tandem_server.workspace.text import printable

CARRY_COMMIT = """\
tree {tree}
parent {parent}
author Tandem <> {time} +0000
committer Tandem <> {time} +0000

Uncommitted changes of the origin
"""


class Origin(Struct, frozen=True):
    """The checkout that a worktree is made from."""

    cwd: Path
    top: Path
    git_dir: Path
    repository: Path
    head: str


async def find_origin(cwd: str | Path, boundaries: Boundaries) -> Origin:
    """Returns the checkout that holds `cwd`, or raises if no worktree can start from it."""
    folder = await asyncio.to_thread(lambda: Path(os.path.realpath(cwd)))
    if not await asyncio.to_thread(folder.is_dir):
        raise WorktreeError(f"{folder} is not a folder. Check the path.")
    top = await asyncio.to_thread(checkout_of, folder)
    asked = ("--path-format=absolute", "--show-toplevel", "--git-dir", "--git-common-dir")
    found = await git(folder, "rev-parse", *asked, check=False)
    paths = [Path(line) for line in found.text.split("\n")]
    if found.status or len(paths) != 3 or paths[0] != top:
        raise WorktreeError(
            f"{folder} is not in a git work tree, which a worktree starts from. Run `git init` "
            f"and commit there, or work without a worktree. {found.log_complaint()}".strip()
        )
    if any(path.is_relative_to(hidden) for path in paths for hidden in boundaries.hidden):
        raise WorktreeError(f"The repository of {top} is in a protected folder. Use another.")
    if printable(named := f"{folder} {found.text}") != named:
        raise WorktreeError(printable(f"The path {folder} is not UTF-8. Rename the folder."))
    head = await git(top, "rev-parse", "-q", "--verify", "HEAD^{commit}", check=False)
    if head.status:
        raise WorktreeError(f"{top} has no commit for a worktree to start from. Commit first.")
    return Origin(folder, top, paths[1], paths[2], head.text)


async def check_out(
    worktree: Worktree,
    origin: Origin,
    private: Path,
    copier: Copier,
    carry: bool,
    copy: Sequence[str],
) -> Worktree:
    """Creates and fills the worktree's folder, and returns the finished record.

    Nobody else has the folder yet, so its `.git` can be trusted.
    """
    path, base = worktree.path, origin.head
    left_out: list[str] = []
    ignored: list[str] = []
    copies: set[str] = set()
    limits = WriteLimits(origin.top, copier.boundaries)
    async with open_checkout(origin.top, origin.git_dir, private) as source:
        await source.git("worktree", "add", "--no-checkout", "-b", worktree.branch, str(path), base)
        target = OpenCheckout(path, path)
        await target.git("reset", "--hard", "--quiet")
        filtered = await filtered_files(source)
        if carry:
            # Without their filters they must not be committed: git-crypt's would be in plain text.
            filtered = await asyncio.to_thread(_plain_files, origin.top, filtered)
            work = await find_changes(source, origin.repository, base, limits, without=filtered)
            merge = Merge(work, path, {}, Store(source.scratch / "store"))
            await merge.plan()
            if not await asyncio.to_thread(merge.write):
                raise WorktreeError(
                    f"Cannot carry the changes to {', '.join(merge.conflicts)}. Commit them first."
                )
            left_out += work.skipped
            if merge.changes:
                base = await _commit(target, sorted(merge.changes), worktree, source.scratch)
        if copy:
            ignored = await source.fields(
                *("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--"),
                *map(_pathspec, copy),
            )
            left_out += await asyncio.to_thread(_copy_all, ignored, limits, path)
        await source.git("update-ref", worktree.base_ref, base)
        extras = Extras(source, target, copier)
        await extras.add_filtered(filtered, private / ORIGINALS, carry)
        submodules = await extras.add_submodules(origin.repository)
        installed = tuple(await extras.add_dependencies())
        if not carry:
            work = await find_changes(source, origin.repository, base, limits, without=filtered)
            changed = (name for name, sides in work.files.items() if not same(*sides))
            if behind := sorted(printable(n) for n in changed if not n.startswith(installed)):
                extras.notes.append(
                    "The worktree starts from the last commit, and lacks the uncommitted changes "
                    f"to {first_rows(behind)}. One made with --carry has them."
                )
        if ignored or installed:
            seen = await target.fields("ls-files", "-z", "--others", "--exclude-standard")
            copies = {*ignored} & {*seen} | {name for name in seen if name.startswith(installed)}
    await asyncio.to_thread(_make_folder, worktree.cwd)
    # A file that is too large to have an original is too large to be applied.
    comparable = await asyncio.to_thread(_plain_files, private / ORIGINALS, {*extras.untracked})
    copies |= {*extras.untracked} - comparable
    found = {
        "base": base,
        "left_out": tuple(name for name in left_out if name.removesuffix("/") not in submodules),
        "copies": tuple(sorted(copies)),
        "untracked": tuple(sorted(comparable)),
        "submodules": submodules,
        "lacks": tuple(extras.lacks),
        "notes": tuple(extras.notes),
    }
    return worktree.model_copy(update=found | {"ready": True})


def _plain_files(top: Path, names: set[str]) -> set[str]:
    return {name for name in names if os.path.isfile(top / name) and not os.path.islink(top / name)}


async def _commit(target: OpenCheckout, names: list[str], worktree: Worktree, scratch: Path) -> str:
    """Writes the commit object itself, since `git commit` needs an identity that may not be set."""
    await target.for_each(names, "update-index", "--add", "--remove", "--replace")
    tree = (await target.git("write-tree")).text
    text = CARRY_COMMIT.format(tree=tree, parent=worktree.base, time=worktree.created_at)
    await asyncio.to_thread((scratch / "commit").write_text, text)
    commit = (await target.git("hash-object", "-w", "-t", "commit", str(scratch / "commit"))).text
    await target.git("update-ref", "HEAD", commit)
    return commit


def _pathspec(pattern: str) -> str:
    if not pattern.strip("/ ") or "\0" in pattern or ".." in pattern.split("/"):
        raise WorktreeError(
            f"worktrees.copy_files holds {pattern!r}. Give a pattern below the checkout's top, "
            'such as ".env" or "**/*.local".'
        )
    return f":(glob){pattern.lstrip('/')}"


def _copy_all(names: list[str], limits: WriteLimits, target: Path) -> list[str]:
    """Copies the files, and returns those left out as links, protected, or not plain files."""
    return [
        printable(name)
        for name in names
        if not (limits.allows(name) and _copy(limits.top / name, target / name))
    ]


def _copy(source: Path, target: Path) -> bool:
    if os.path.realpath(target) != str(target) or os.path.lexists(target):
        return False
    try:
        file = open_file(source)
    except (OSError, FileError):
        return False
    with file, file_errors(str(target)):
        _make_folder(target.parent)
        with target.open("xb") as written:
            os.fchmod(written.fileno(), os.fstat(file.fileno()).st_mode & 0o777)
            shutil.copyfileobj(file, written)
    return True


def _make_folder(path: Path) -> None:
    if os.path.realpath(path) != str(path):
        raise WorktreeError(f"{path} is behind a symbolic link in HEAD. Commit the folder first.")
    with file_errors(str(path)):
        path.mkdir(parents=True, exist_ok=True)
