"""Finds, queries and removes git checkouts.

Git runs on a checkout without reading the `.git` in it, which a sandboxed command may have changed.
"""

import asyncio
import hashlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import Struct

from tandem_server.core.files import storage_error
from tandem_server.features.worktrees.records import Worktree
from tandem_server.workspace.files import file_errors
from tandem_server.workspace.git import MAX_OUTPUT_BYTES, GitError, GitResult, git
from tandem_server.workspace.text import printable

MAX_ARGUMENT_CHARS = 30_000


def git_dir_of(worktree: Worktree) -> Path | None:
    """Finds a worktree's git data through the repository, which no sandboxed command can write."""
    for link in (worktree.repository / "worktrees").glob("*/gitdir"):
        with suppress(OSError):
            named = link.parent / os.fsdecode(link.read_bytes()).removesuffix("\n")
            if Path(os.path.normpath(named)) == worktree.path / ".git":
                return link.parent
    return None


class OpenCheckout(Struct, frozen=True):
    """A work tree, opened for one operation."""

    top: Path
    # Git starts in this private folder, and so finds the git data that we chose.
    scratch: Path

    async def git(self, *words: str, check: bool = True) -> GitResult:
        """Runs git on this work tree.

        The shared `git` helper sees no command behind `--work-tree`, so a caller that runs a diff
        must pass the safe flags itself.
        """
        result = await git(self.scratch, f"--work-tree={self.top}", *words, check=False)
        if result.cut:
            raise GitError(
                f"The list of files in {self.top} is over {MAX_OUTPUT_BYTES >> 20} MiB. "
                "Add generated folders to .gitignore, and copy fewer of them."
            )
        if check and result.status:
            raise GitError(f"`git {words[0]}` failed for {self.top}. {result.log_complaint()}")
        return result

    async def fields(self, *words: str, check: bool = True) -> list[str]:
        """Runs a command that has `-z`, and returns the fields of its output."""
        return (await self.git(*words, check=check)).text.split("\0")[:-1]

    async def commit(self, ref: str) -> str | None:
        found = await self.git("rev-parse", "-q", "--verify", f"{ref}^{{commit}}", check=False)
        return None if found.status else found.text

    async def for_each(self, names: Sequence[str], *words: str) -> None:
        for batch in _batches(names):
            await self.git(*words, "--", *batch)

    async def export(self, repository: Path, commit: str, names: Sequence[str]) -> Path:
        """Returns a folder with these files of `commit`, converted as a checkout converts them."""
        folder = self.scratch / "base"
        if names:
            await asyncio.to_thread(_make_git_data, folder, repository, commit)
            exported = OpenCheckout(folder, folder)
            await exported.git("read-tree", "--no-sparse-checkout", commit)
            await exported.for_each(names, "checkout-index")
        return folder

    async def fingerprint(self, repository: Path, name: str) -> str:
        """Returns a digest of the names, sizes and times of a folder's files, less ignored ones."""
        top, scratch = self.top / name, self.scratch / "listing"
        await asyncio.to_thread(_make_git_data, scratch, repository, "ref: refs/heads/none")
        listing = ("ls-files", "-z", "--others", "--exclude-standard")
        names = await OpenCheckout(top, scratch).fields(*listing)

        def digest() -> str:
            with file_errors(str(top)):
                found = ((each, os.lstat(top / each)) for each in names)
                rows = [(each, now.st_mode, now.st_size, now.st_mtime_ns) for each, now in found]
            return hashlib.sha256(ascii(rows).encode()).hexdigest()

        return await asyncio.to_thread(digest)


def _make_git_data(folder: Path, repository: Path, head: str) -> None:
    """Gives `folder` an empty index of its own, so that no other index is locked or changed."""
    (folder / ".git").mkdir(parents=True, exist_ok=True)
    (folder / ".git" / "HEAD").write_text(f"{head}\n")
    (folder / ".git" / "commondir").write_bytes(os.fsencode(repository))


@asynccontextmanager
async def open_checkout(top: Path, git_dir: Path, private: Path) -> AsyncIterator[OpenCheckout]:
    """Opens `top` with a scratch folder under `private`, which is a folder of the Tandem home."""

    def prepare() -> "tempfile.TemporaryDirectory[str]":
        try:
            scratch = tempfile.TemporaryDirectory(
                prefix="scratch-", dir=private, ignore_cleanup_errors=True
            )
            Path(scratch.name, ".git").write_bytes(b"gitdir: " + os.fsencode(git_dir))
        except OSError as error:
            raise storage_error(private, error) from error
        return scratch

    scratch = await asyncio.to_thread(prepare)
    try:
        yield OpenCheckout(top, Path(scratch.name))
    finally:
        await asyncio.to_thread(scratch.cleanup)


def _batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    start = size = 0
    for end, name in enumerate(names, 1):
        size += len(name) + 1
        if size > MAX_ARGUMENT_CHARS or end == len(names):
            yield names[start:end]
            start, size = end, 0


async def unmerged_commits(
    checkout: OpenCheckout, worktree: Worktree, tips: Sequence[str], settled: Sequence[str]
) -> list[str]:
    """Returns the short id and subject of each commit of `tips` that no other ref holds."""
    found = await checkout.git(
        *("rev-list", "--ignore-missing", "--no-commit-header", "--format=%h %s", *tips),
        *("--not", worktree.base, *settled, f"--exclude={worktree.branch}", "--branches"),
        *("--tags", "--remotes", "--"),
    )
    return [printable(line) for line in found.text.split("\n") if line]


async def discard(worktree: Worktree, private: Path, *, spare_commits: bool) -> str | None:
    """Removes whatever exists of a worktree, the record last. Returns the branch if it stays.

    `git worktree remove` is not used: it reads the folder's contents, and fails on a half-made one.
    """
    kept = None
    await asyncio.to_thread(_remove_folder, worktree.path)
    if git_dir := await asyncio.to_thread(git_dir_of, worktree):
        await asyncio.to_thread(_remove_folder, git_dir)
        with suppress(OSError):
            await asyncio.to_thread(git_dir.parent.rmdir)
    if await asyncio.to_thread(os.path.exists, worktree.repository / "HEAD"):
        async with open_checkout(worktree.origin, worktree.repository, private) as checkout:
            ref = f"refs/heads/{worktree.branch}"
            if not (spare_commits and await unmerged_commits(checkout, worktree, [ref], [])):
                # Git refuses if someone has it checked out elsewhere.
                await checkout.git("branch", "-D", worktree.branch, check=False)
            kept = worktree.branch if await checkout.commit(ref) else None
            await checkout.git("update-ref", "-d", worktree.base_ref, check=False)
    await asyncio.to_thread(_remove_folder, private)
    return kept


def _remove_folder(path: Path) -> None:
    with file_errors(f"Cannot remove {path}"):
        if path.is_symlink():
            path.unlink()
        elif path.exists():
            # Some tools, such as Go, leave folders that are not writable.
            path.chmod(0o700)
            for _, folders, _, parent in os.fwalk(path):
                for name in folders:
                    with suppress(OSError, NotImplementedError, ValueError):  # It is a link.
                        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
            shutil.rmtree(path)
