"""Gives a new worktree what the daemon's git cannot check out, and notes what it still lacks.

That is the real contents of filtered files, the submodules, and the installed dependencies. All
come from the origin's own files, since making them anew would run the repository's code.
"""

import asyncio
import hashlib
import os
import re
import shutil
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tandem_server.core.boundaries import is_secret_file
from tandem_server.core.repository import read_small
from tandem_server.features.worktrees.apply import file_at, same
from tandem_server.features.worktrees.checkout import OpenCheckout
from tandem_server.features.worktrees.records import Lack, Worktree, first_rows
from tandem_server.workspace.copier import Copier, NotCopied, is_dependency
from tandem_server.workspace.files import MAX_FILE_BYTES, file_errors
from tandem_server.workspace.git import NO_SUBMODULES
from tandem_server.workspace.text import printable

IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
FILTERED = (".", ":(exclude,attr:!filter)", ":(exclude,attr:-filter)")
# An LFS pointer and a file that git-crypt has encrypted begin with these.
STORED_FORMS = (b"version https://git-lfs.", b"\0GITCRYPT")
GITLINK = "160000"

# Ignored folders with these names, or that hold the marker, are build caches.
CACHES = re.compile(r"(^|/)(target|_build|\.gradle|\.turbo|\.parcel-cache|\.?zig-cache)/$")
CACHE_MARKER = "CACHEDIR.TAG"
# Nobody misses these.
LITTER = re.compile(r"(^|/)(__pycache__/|\.DS_Store|\.idea/|\.vscode/|[^/]*\.(pyc|log|swp))$")

PATH_VARIABLES = ("PATH", "VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "PYTHONPATH", "NODE_PATH")


async def filtered_files(checkout: OpenCheckout) -> set[str]:
    """Returns the files, tracked or not, that have a `filter` attribute."""
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return set(await checkout.fields(*listing, "--", *FILTERED))


class Extras:
    """Fills one worktree, which nobody else has yet."""

    def __init__(self, source: OpenCheckout, target: OpenCheckout, copier: Copier) -> None:
        self._source, self._target, self._copier = source, target, copier
        self.lacks: list[Lack] = []
        # Each sentence says how else the worktree differs from a plain checkout.
        self.notes: list[str] = []
        # The filtered files that were copied although git does not track them.
        self.untracked: list[str] = []

    async def add_filtered(self, names: Collection[str], originals: Path, carry: bool) -> None:
        """Puts the origin's versions in place of the stored forms.

        `originals` gets a copy of each, from which its changes are later measured.
        """
        if not names:
            return
        top, entries = self._target.top, await self._index_entries()
        tracked = {name for name in names if name in entries and entries[name][0][:3] == "100"}
        wanted = sorted(names if carry else tracked)
        copied = await self._copy(wanted, self._copier.copy_file, "the real contents of ")
        self.untracked = [name for name in copied if name not in tracked]

        def keep() -> list[str]:
            stored = []
            for name in copied:
                with file_errors(name), (top / name).open("rb") as file:
                    if file.read(32).startswith(STORED_FORMS):
                        stored.append(name)
                    if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES:
                        (originals / name).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy(top / name, originals / name)
            return stored

        if stored := await asyncio.to_thread(keep):
            self._note_lack(
                "the real contents of ", stored, "not fetched or unlocked in the origin"
            )
        await self._mark_unchanged({name: entries[name][1] for name in copied if name in tracked})
        if not carry:
            touched = await self._source.fields(
                "diff-index", "-z", "--name-only", NO_SUBMODULES, "HEAD"
            )
            if doubtful := sorted({*touched} & {*copied} - {*stored}):
                self.notes.append(
                    "These filtered files are as they are in the origin, with any uncommitted "
                    f"changes: {first_rows(doubtful)}."
                )

    async def add_submodules(self, repository: Path) -> dict[str, str]:
        """Copies each submodule's files, and returns the fingerprints of the copies by path."""
        if not await asyncio.to_thread(os.path.lexists, self._target.top / ".gitmodules"):
            return {}

        def copy(name: str) -> None:
            if not os.path.lexists(self._source.top / name / ".git"):
                raise NotCopied("not checked out in the origin")
            self._copier.copy_folder(name)

        names = [
            name for name, (mode, _) in (await self._index_entries()).items() if mode == GITLINK
        ]
        copied = await self._copy(names, copy, "the submodule ")
        opened = OpenCheckout(self._target.top, self._source.scratch)
        return {name: await opened.fingerprint(repository, name) for name in copied}

    async def add_dependencies(self) -> list[str]:
        """Copies installed packages and then build caches. Returns the paths that it copied."""
        origin, top = self._source.top, self._target.top
        ignored = await self._source.fields(*IGNORED)

        def choose() -> list[str]:
            packages, caches, chosen = [], [], "\0"
            for name in sorted(ignored):
                if name.startswith(chosen):  # Git also lists what a folder's own .gitignore names.
                    continue
                if is_dependency(origin, name):
                    packages.append(name)
                elif CACHES.search(name) or os.path.exists(origin / name / CACHE_MARKER):
                    caches.append(name)
                else:
                    continue
                chosen = name if name.endswith("/") else chosen
            return [name for name in (*packages, *caches) if not os.path.lexists(top / name)]

        def copy(name: str) -> None:
            if name.endswith("/"):
                self._copier.copy_folder(name.removesuffix("/"))
            else:
                self._copier.copy_file(name)

        def missing() -> list[str]:
            names, covered = [], "\0"
            for name in sorted(ignored):
                if name.startswith(covered):
                    continue
                if not (name in tried or LITTER.search(name) or os.path.lexists(top / name)):
                    names.append(name)
                if name.endswith("/") and (name in tried or not os.path.lexists(top / name)):
                    covered = name
            return names

        copied = await self._copy(wanted := await asyncio.to_thread(choose), copy, "")
        tried = set(wanted)
        if others := await asyncio.to_thread(missing):
            self._note_lack("", others, "ignored by git, and not in worktrees.copy_files")
        return copied

    async def _copy(
        self, names: Iterable[str], copy: Callable[[str], None], what: str
    ) -> list[str]:
        """Returns the names that were copied, and notes the others with their reasons."""
        copied: list[str] = []
        failed: dict[str, list[str]] = defaultdict(list)

        def work() -> None:
            for name in names:
                try:
                    copy(name)
                    copied.append(name)
                except NotCopied as error:
                    failed[str(error)].append(name)

        await asyncio.to_thread(work)
        for reason, left_out in failed.items():
            self._note_lack(what, left_out, reason)
        return copied

    def _note_lack(self, what: str, names: list[str], reason: str) -> None:
        self.lacks.append(Lack(what=what, names=tuple(map(printable, names)), reason=reason))

    async def _index_entries(self) -> dict[str, tuple[str, str]]:
        """Returns the mode and object id of each path in the worktree's index."""
        rows = (row.split(None, 2) for row in await self._target.fields("ls-files", "-z", "-s"))
        return {rest.partition("\t")[2]: (mode, blob) for mode, blob, rest in rows}

    async def _mark_unchanged(self, blobs: Mapping[str, str]) -> None:
        """Records in the index that these files are the checked-out forms of their blobs.

        Git does that only by running the filter, so the stat fields are written here, as
        gitformat-index(5) lays them out. `git status` then takes the files for unchanged.
        """
        if not blobs:
            return
        await self._target.git("update-index", "--no-split-index", "--index-version", "3")
        git_dir = (await self._target.git("rev-parse", "--absolute-git-dir")).text
        index = Path(git_dir, "index")

        def work() -> None:
            digest_bytes = len(next(iter(blobs.values()))) // 2
            data, at = bytearray(index.read_bytes()[:-digest_bytes]), 0
            # Git compares the content of a file that is as new as the index.
            earlier = int(time.time()) - 2
            for name in sorted(blobs, key=os.fsencode):
                raw, path = os.fsencode(name), self._target.top / name
                key = bytes.fromhex(blobs[name]) + struct.pack(">H", len(raw)) + raw + b"\0"
                if (found := data.find(key, at)) < 0:  # A sparse checkout has left it out.
                    continue
                os.utime(path, (earlier, earlier))
                now, at = path.stat(), found
                times = (*divmod(now.st_ctime_ns, 10**9), *divmod(now.st_mtime_ns, 10**9))
                (mode,) = struct.unpack_from(">I", data, at - 16)
                fields = (*times, now.st_dev, now.st_ino, mode, now.st_uid, now.st_gid, now.st_size)
                struct.pack_into(">10I", data, at - 40, *(each & 0xFFFFFFFF for each in fields))
            algorithm = "sha1" if digest_bytes == 20 else "sha256"
            index.write_bytes(data + hashlib.new(algorithm, data).digest())

        with file_errors(str(index)):
            await asyncio.to_thread(work)


async def changed_secret_files(checkout: OpenCheckout, origin: Path, stamp: Path) -> list[str]:
    """Returns the ignored files such as `.env` that were written after `stamp`, and now differ from
    the origin's. Unlike other ignored files, they are someone's work and cannot be made again.
    """

    def is_work(name: str) -> bool:
        if is_secret_file(os.path.basename(name)):
            with suppress(OSError):
                is_later = (checkout.top / name).lstat().st_ctime_ns > stamp.stat().st_mtime_ns
                return is_later and not same(file_at(checkout.top / name), file_at(origin / name))
        return False

    names = filter(is_work, await checkout.fields(*IGNORED))
    return await asyncio.to_thread(list, map(printable, names))


def current_notes(worktree: Worktree) -> list[str]:
    """Returns its notes, and what it still lacks after its set-up. This blocks."""

    def is_filled(name: str) -> bool:
        with suppress(OSError):
            return name.endswith("/") and bool(os.listdir(worktree.path / name))
        return False

    lacking = [
        f"The worktree lacks {lack.what}{first_rows(names)} ({lack.reason})."
        for lack in worktree.lacks
        if (names := [name for name in lack.names if not is_filled(name)])
    ]
    return [*lacking, *worktree.notes]


def environment_in(worktree: Worktree, env: Mapping[str, str]) -> dict[str, str]:
    """Points search paths into the origin, such as an active virtualenv's, at the worktree.

    Otherwise tests would run the origin's code. This blocks.
    """

    def moved(entry: str) -> str:
        if os.path.isabs(entry):
            with suppress(ValueError):
                twin = worktree.path / Path(os.path.realpath(entry)).relative_to(worktree.origin)
                return str(twin) if os.path.exists(twin) else entry
        return entry

    lists = {name: env[name].split(os.pathsep) for name in PATH_VARIABLES if name in env}
    return {**env, **{name: os.pathsep.join(map(moved, each)) for name, each in lists.items()}}


def environment_notes(worktree: Worktree, env: Mapping[str, str]) -> list[str]:
    """Warns of an active Python environment that imports the origin's code. This blocks."""
    if not (active := env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")):
        return []
    origin = re.compile(rf"{re.escape(str(worktree.origin))}(?![\w.-])")
    for pattern in ("*.pth", "__editable__*.py"):
        for path in Path(active).glob(f"lib/python*/site-packages/{pattern}"):
            if origin.search(read_small(path)):
                return [
                    printable(
                        f"The Python environment {active} imports the project from "
                        f"{worktree.origin}. To test the worktree's code, set PYTHONPATH."
                    )
                ]
    return []
