"""Creates, lists, compares, applies and removes the worktrees of a Tandem home."""

import asyncio
import hashlib
import os
import re
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from tandem_protocol.home import Home
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.config import COPY_BYTES
from tandem_server.core.errors import TandemError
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
from tandem_server.features.worktrees.create import (
    Origin,
    check_out,
    find_origin,
)
from tandem_server.features.worktrees.extras import changed_secret_files
from tandem_server.features.worktrees.records import (
    NAME,
    ORIGINALS,
    SET_UP,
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
from tandem_server.workspace.copier import Copier
from tandem_server.workspace.git import git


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

    async def apply(self, name: str, markers: bool = False) -> Applied:
        """Merges a worktree's changes into its origin, as uncommitted changes."""
        async with self._changing:
            return await uninterrupted(self._apply(await self.get(name), markers))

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

    async def _apply(self, worktree: Worktree, markers: bool) -> Applied:
        async with self._open_changes(worktree) as (checkout, work):
            head = await checkout.commit("HEAD")
            merge = await self._merge(worktree, work)
            marked, texts = sorted(merge.marked), await asyncio.to_thread(merge.marked_texts)
            if markers:
                merge.accept_markers()
            if not await asyncio.to_thread(merge.write):
                conflicts = sorted({*merge.conflicts, *marked})
                return Applied(False, [], conflicts, work.skipped, marked, texts)
        commits = filter(None, dict.fromkeys([*worktree.applied_commits, head]))
        files = {name: new for name, (_, new) in work.files.items()}
        update = {"applied": worktree.applied | files, "applied_commits": tuple(commits)}
        await asyncio.to_thread(self._records.save, worktree.model_copy(update=update))
        return Applied(True, sorted(merge.changes), marked, work.skipped, marked, texts)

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
            work.skipped += await changed_secret_files(checkout, worktree.origin, private / SET_UP)
            yield checkout, work

    async def _boundaries(self) -> Boundaries:
        return await asyncio.to_thread(Boundaries.of, self._home, os.environ)


def _is_plain_folder(path: Path) -> bool:
    return os.path.isdir(path) and os.path.realpath(path) == str(path)


def _taken(name: str, path: Path) -> WorktreeError:
    return WorktreeError(f"The name {name} is taken, by {path}. Choose another.")
