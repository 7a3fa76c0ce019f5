"""Creates, lists, compares, applies and removes the worktrees of a Tandem home."""

import asyncio
import hashlib
import os
import re
import shutil
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from tandem_protocol.home import Home
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.config import COPY_BYTES
from tandem_server.core.errors import FileError, TandemError
from tandem_server.core.repository import checkout_of
from tandem_server.core.tasks import uninterrupted
from tandem_server.features.worktrees.apply import CheckoutChanges, Merge, WriteLimits, find_changes
from tandem_server.features.worktrees.checkout import (
    OpenCheckout,
    discard,
    git_dir_of,
    open_checkout,
    unmerged_commits,
)
from tandem_server.features.worktrees.copier import Copier
from tandem_server.features.worktrees.extras import Extras, filtered_files
from tandem_server.features.worktrees.records import (
    NAME,
    ORIGINALS,
    Applied,
    Diff,
    Listing,
    Records,
    Status,
    UnappliedWork,
    Worktree,
    WorktreeError,
)
from tandem_server.workspace.checkpoints.store import Store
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


@dataclass(frozen=True)
class Origin:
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


class Worktrees:
    """The daemon's worktrees. Changes run one at a time, and to their end if cancelled."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._records = Records(home)
        self._changing = asyncio.Lock()
        # This names the folder that holds this home's checkouts.
        self._key = hashlib.sha256(os.fsencode(home.root)).hexdigest()[:8]

    async def create(
        self,
        cwd: str | Path,
        name: str | None = None,
        *,
        copy: Sequence[str] = (),
        carry: bool = False,
        copy_bytes: int = COPY_BYTES,
        boundaries: Boundaries | None = None,
    ) -> Worktree:
        """Creates a worktree. If that fails or is cancelled, nothing is left.

        With `carry`, the base is a new commit that holds the origin's uncommitted changes.
        """
        if name is not None and not NAME.fullmatch(name):
            raise WorktreeError(
                f"{name!r} cannot name a worktree. Use up to 64 small letters, digits, - and _, "
                "beginning with a letter or digit."
            )
        boundaries = boundaries or await self._boundaries()
        async with self._changing:
            origin = await find_origin(cwd, boundaries)
            worktree = await asyncio.to_thread(self._new_record, origin, name, boundaries)
            ref, private = f"refs/heads/{worktree.branch}", self._records.folder(worktree.name)
            if (await git(origin.top, "for-each-ref", ref)).output:
                raise WorktreeError(
                    f"The branch {worktree.branch} exists already. Choose another name."
                )
            claimed, cancelled = False, threading.Event()

            async def make() -> Worktree:
                nonlocal claimed
                if not (claimed := await asyncio.to_thread(self._records.claim, worktree.name)):
                    raise _taken(worktree.name, private)
                # The record comes first, so that what a crash leaves is listed and can be removed.
                await asyncio.to_thread(self._records.save, worktree)
                copier = Copier(origin.top, worktree.path, boundaries, copy_bytes, cancelled)
                made = await check_out(worktree, origin, private, copier, carry, copy)
                await asyncio.to_thread(self._records.save, made)
                return made

            try:
                return await uninterrupted(make(), cancelled.set)
            except BaseException:
                if claimed:
                    await uninterrupted(discard(worktree, private, spare_commits=False))
                raise

    async def get(self, name: str) -> Worktree:
        return await asyncio.to_thread(self._records.load, name)

    async def containing(self, folder: str) -> Worktree | None:
        """Returns the worktree that holds a resolved folder. For others it reads nothing."""
        _, found, rest = folder.partition(f"/worktrees/{self._key}/")
        try:
            worktree = await self.get(rest.partition("/")[0]) if found else None
        except TandemError:
            return None
        return worktree if worktree and Path(folder).is_relative_to(worktree.path) else None

    async def list(self, cwd: str | Path | None = None) -> Listing:
        """Lists worktrees, oldest first.

        With `cwd`, it lists only those made from that checkout. Inside a worktree, it also lists
        that one and the others of its origin.
        """
        top = None if cwd is None else await asyncio.to_thread(checkout_of, cwd)
        known, warnings = [], []
        for name in await asyncio.to_thread(self._records.names):
            try:
                known.append(await self.get(name))
            except TandemError as error:
                warnings.append(str(error))
        origins = {top, *(each.origin for each in known if each.path == top)}
        found = [await self.status(each) for each in known if top is None or each.origin in origins]
        return Listing(sorted(found, key=lambda status: status.worktree.created_at), warnings)

    async def diff(self, name: str) -> Diff:
        """Returns every change since the base, applied or not."""
        async with self._open_changes(await self.get(name)) as (_, work):
            return Diff(await asyncio.to_thread(work.diff), work.skipped)

    async def apply(self, name: str) -> Applied:
        """Merges a worktree's changes into its origin, as uncommitted changes."""
        async with self._changing:
            return await uninterrupted(self._apply(await self.get(name)))

    @asynccontextmanager
    async def planned_merge(self, worktree: Worktree) -> AsyncIterator[tuple[Merge, Sequence[str]]]:
        """Yields the merge that `apply` would write, and the changes that it leaves out."""
        async with self._open_changes(worktree) as (_, work):
            yield await self._merge(worktree, work), work.skipped

    async def remove(self, name: str, force: bool = False) -> str | None:
        """Removes a worktree.

        Returns its branch if that stays, as it does when it holds commits that were applied but not
        merged.
        """
        async with self._changing:
            worktree = await self.get(name)
            if not force and (status := await self.status(worktree)).unapplied:
                raise UnappliedWork(
                    f"Worktree {name} was not removed. {status.describe()} "
                    "Apply or merge its work first, or force the removal to drop it."
                )
            private = self._records.folder(name)
            return await uninterrupted(discard(worktree, private, spare_commits=not force))

    def _new_record(self, origin: Origin, name: str | None, boundaries: Boundaries) -> Worktree:
        from platformdirs import user_data_path

        stem = re.sub("[^a-z0-9]+", "-", origin.top.name.lower()).strip("-")[:24] or "work"
        name = name or f"{stem}-{os.urandom(3).hex()}"
        path = (user_data_path("tandem") / "worktrees" / self._key).resolve() / name
        if os.path.lexists(path):
            raise _taken(name, path)
        try:
            if any(map(path.is_relative_to, boundaries.hidden)):
                raise PermissionError(0, "it is hidden from commands")
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise WorktreeError(
                f"Cannot keep worktrees in {path.parent}: {error.strerror}. "
                "Start the daemon with XDG_DATA_HOME set to another folder."
            ) from error
        return Worktree(
            name=name,
            path=path,
            cwd=path / origin.cwd.relative_to(origin.top),
            branch=f"tandem-{name}",
            base=origin.head,
            origin=origin.top,
            repository=origin.repository,
            created_at=int(time.time()),
        )

    async def _apply(self, worktree: Worktree) -> Applied:
        async with self._open_changes(worktree) as (checkout, work):
            head = await checkout.commit("HEAD")
            merge = await self._merge(worktree, work)
            if not await asyncio.to_thread(merge.write):
                return Applied(False, [], merge.conflicts, work.skipped)
        commits = filter(None, dict.fromkeys([*worktree.applied_commits, head]))
        files = {name: new for name, (_, new) in work.files.items()}
        update = {"applied": worktree.applied | files, "applied_commits": tuple(commits)}
        await asyncio.to_thread(self._records.save, worktree.model_copy(update=update))
        return Applied(True, sorted(merge.changes), [], work.skipped)

    async def status(self, worktree: Worktree) -> Status:
        tips, settled = [f"refs/heads/{worktree.branch}", "HEAD"], worktree.applied_commits
        try:
            if not await asyncio.to_thread(os.path.lexists, worktree.path):
                git_dir = await asyncio.to_thread(git_dir_of, worktree)
                data, private = git_dir or worktree.repository, self._records.folder(worktree.name)
                async with open_checkout(worktree.origin, data, private) as checkout:
                    left = tips if git_dir else tips[:1]
                    commits = await unmerged_commits(checkout, worktree, left, settled)
                return Status(worktree, commits=commits)
            async with self._open_changes(worktree) as (checkout, work):
                merge = await self._merge(worktree, work)
                commits = await unmerged_commits(checkout, worktree, tips, settled)
        except TandemError as error:
            return Status(worktree, problem=str(error))
        return Status(worktree, sorted({*merge.changes, *merge.conflicts}), work.skipped, commits)

    async def _merge(self, worktree: Worktree, work: CheckoutChanges) -> Merge:
        if not await asyncio.to_thread(_is_plain_folder, worktree.origin):
            raise WorktreeError(
                f"The origin {worktree.origin} is gone. Restore it, or use the worktree's diff."
            )
        store = Store(self._records.folder(worktree.name) / "applied")
        merge = Merge(work, worktree.origin, worktree.applied, store)
        await merge.plan()
        return merge

    @asynccontextmanager
    async def _open_changes(
        self, worktree: Worktree
    ) -> AsyncIterator[tuple[OpenCheckout, CheckoutChanges]]:
        name, path = worktree.name, worktree.path
        if not worktree.ready:
            raise WorktreeError(f"Worktree {name} is not fully made. If it stays so, remove it.")
        if not await asyncio.to_thread(_is_plain_folder, path):
            raise WorktreeError(f"{path} is gone. Its commits are on {worktree.branch}.")
        if not (git_dir := await asyncio.to_thread(git_dir_of, worktree)):
            raise WorktreeError(
                f"{worktree.repository} has moved, or no longer lists {path}. Move it back, or "
                "copy the files that you need."
            )
        limits = WriteLimits(worktree.origin, await self._boundaries(), is_target=True)
        private = self._records.folder(name)
        async with open_checkout(path, git_dir, private) as checkout:
            work = await find_changes(
                *(checkout, worktree.repository, worktree.base, limits),
                also={*worktree.applied, *worktree.untracked},
                without=worktree.copies,
                originals=private / ORIGINALS,
                submodules=worktree.submodules,
            )
            yield checkout, work

    async def _boundaries(self) -> Boundaries:
        return await asyncio.to_thread(Boundaries.of, self._home, os.environ)


def _is_plain_folder(path: Path) -> bool:
    return os.path.isdir(path) and os.path.realpath(path) == str(path)


def _taken(name: str, path: Path) -> WorktreeError:
    return WorktreeError(f"The name {name} is taken, by {path}. Choose another.")
