"""Keeps a listing of a workspace up to date, and stores the contents that undo may need.

It follows no link. After the first scan it visits only the names that the watcher reports.
"""

import os
import shutil
import stat
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tandem_server.core.boundaries import READ_ONLY_NAMES, UNREADABLE_NAMES, Boundaries
from tandem_server.core.errors import FileError
from tandem_server.core.files import is_settled
from tandem_server.core.globs import IgnoreRules, ignore_matcher, rules_inside
from tandem_server.workspace.checkpoints.coverage import (
    SnapshotLimits,
    fair_share,
    ignored_to_copy,
    may_be_handwritten,
)
from tandem_server.workspace.checkpoints.history import (
    ChangeRow,
    FileRow,
    RowsByFolder,
    as_ignored,
    ignored_content,
    public_entry,
)
from tandem_server.workspace.checkpoints.repository import ExactBlobs, RepositoryPart, read_rules
from tandem_server.workspace.checkpoints.store import BLOCK_BYTES, LEFT_OUT, Store, object_id
from tandem_server.workspace.checkpoints.watcher import Dirty, Watcher
from tandem_server.workspace.files import MAX_STORED_BYTES, open_folder, state_in
from tandem_server.workspace.paths import KERNEL_FOLDERS
from tandem_server.workspace.writes import SPARE_NAME

PROTECTED_NAMES = READ_ONLY_NAMES + UNREADABLE_NAMES
# A change to one of these can change what is covered anywhere below its folder.
SCOPE_NAMES = {".gitignore", ".git", "HEAD"}
# Up to this much is copied even if git has it: that is as quick as asking, and outlasts `.git`.
ALWAYS_COPIED_BYTES = 200 * BLOCK_BYTES
# A larger file that the index does not vouch for is probably filtered, as by Git LFS.
MAX_COMPARED_BYTES = 1 << 20
LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def hidden_paths(root: str, boundaries: Boundaries) -> set[str]:
    """Returns the paths that no snapshot may hold, including the targets of protected links."""
    links = filter(os.path.islink, (os.path.join(root, name) for name in PROTECTED_NAMES))
    paths = (*map(str, boundaries.hidden), *map(os.path.realpath, links), *KERNEL_FOLDERS)
    return {path.casefold() for path in paths}


class _Scope(NamedTuple):
    """What decides whether the names in a folder are covered."""

    repository: RepositoryPart
    rules: IgnoreRules
    # The folder is ignored, and is listed only for the tracked files in it.
    ignored: bool = False
    # The topmost folder with no tracked files that it lies in. Its entries count toward a limit.
    branch: str | None = None


# A file whose content is not known yet: its folder, name, status and repository.
_Unread = tuple[str, str, os.stat_result, RepositoryPart]


class Scanner:
    """Scans one workspace for changes. After an error its listing is unsound, so discard it."""

    def __init__(
        self,
        store: Store,
        root: str,
        listing: RowsByFolder,
        limits: SnapshotLimits,
        stopped: Callable[[], bool],
    ) -> None:
        self._store, self._root, self._limits, self._stopped = store, root, limits, stopped
        self.listing = listing
        self.watcher = Watcher(root)
        # Why each path is left out, for those that a person would expect to be covered.
        self.gaps: dict[str, str] = {}
        self.has_new_gaps = True
        # The object folders of the repositories that hold contents in place of the store.
        self.sources: set[str] = set()
        # Some contents may have been left to git. That is not known of an earlier listing.
        self.relies_on_git = bool(listing)
        self._repositories: dict[str, RepositoryPart] = {}
        self._scopes: dict[str, _Scope] = {}
        # Files with several names. A write through one of them gives no event for the others.
        self._linked: set[str] = set()
        self._hidden: set[str] = set()
        self._identity: tuple[int, int] | None = None

    @property
    def repositories(self) -> list[RepositoryPart]:
        """The repositories as the last scan read them. One whose index changes is read anew."""
        return list(self._repositories.values())

    def is_current(self, hidden: set[str]) -> bool:
        """Tells whether a scan would surely find nothing. It is fast enough for the event loop."""
        return (
            self.watcher.is_quiet()
            and not self._linked
            and (hidden, self._identify()) == (self._hidden, self._identity)
            and not any(each.is_stale() for each in self._repositories.values())
        )

    def scan(self, hidden: set[str]) -> tuple[list[ChangeRow], list[ChangeRow]]:
        """Returns the paths that have changed, and those of which only the coverage has changed."""
        root, identity = self._root, self._identify()
        if any(str(folder).casefold() in hidden for folder in (root, *Path(root).parents)):
            raise FileError(f"{root} is a protected folder.")
        if identity is None:
            raise FileError(f"{root} is gone.")
        self._changes: list[ChangeRow] = []
        self._quiet: list[ChangeRow] = []
        self._records = bool(self.listing)
        dirty = self.watcher.take()
        if (hidden, identity) != (self._hidden, self._identity):
            self._hidden, self._identity, dirty = hidden, identity, None
        self._beside_hidden = {path.rpartition("/")[0] or "/" for path in hidden}
        linked = set(self._linked)
        if dirty is not None:
            self._scan_names(self._widened(dirty))
        if dirty is None or self._linked - linked:  # The new link's other names may be anywhere.
            self._scan_names(None)
        return self._changes, self._quiet

    def _identify(self) -> tuple[int, int] | None:
        try:
            status = os.lstat(self._root)
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def _widened(self, dirty: Dirty) -> Dirty | None:
        """Adds what may have changed with no event of its own. None stands for everything."""
        paths, subtrees = set(self._linked), set()
        for folder, names in dirty.items():
            if ".git" in names:
                self._repositories.pop(folder, None)
            if names & SCOPE_NAMES:
                subtrees.add(folder)
        for folder, old in list(self._repositories.items()):
            if old.is_stale():
                new = self._repositories[folder] = RepositoryPart(folder, self._root)
                if (new.rules, new.objects) != (old.rules, old.objects):
                    subtrees.add(folder)
                # Git may collect a blob that has left its index, so those files are copied.
                paths.update(path for path, _ in old.tracked.items() ^ new.tracked.items())
                for path, scope in self._scopes.items():
                    if scope.repository is old:
                        self._scopes[path] = scope._replace(repository=new)
        if self._root in subtrees:
            return None
        for path in paths | subtrees:
            folder, name = os.path.split(path)
            while folder not in self._scopes and len(folder) > len(self._root):
                folder, name = os.path.split(folder)
            dirty[folder].add(name)
        return dirty

    def _scan_names(self, dirty: Dirty | None) -> None:
        # Folders to list whole: each with its parent's scope, and whether it was left out before.
        self._queue: deque[tuple[str, _Scope | None, bool]] = deque()
        self._unread: dict[str, _Unread] = {}
        self._ignored: dict[str, _Unread] = {}
        self._exact: dict[RepositoryPart, ExactBlobs] = {}
        self._revealed: set[str] = set()
        self._listed: set[str] = set()
        self._counts: Counter[str | None] = Counter()
        if dirty is None:
            self._queue.append((self._root, None, False))
            self._drain()
        for folder, names in sorted((dirty or {}).items()):
            if folder in self._scopes and folder not in self._listed:
                with ExitStack() as stack:
                    try:
                        descriptor = stack.enter_context(open_folder(Path(folder)))
                    except OSError:  # It has just gone, and its parent's event is in the queue.
                        continue
                    self._visit(folder, descriptor, names)
                self._drain()
        self._store_contents()
        self._store_ignored()
        self._unread, self._ignored, self._exact, self._listed = {}, {}, {}, set()

    def _drain(self) -> None:
        """Lists each folder in the queue. Siblings come in a row, and share their open parent."""
        opened, passed = None, -1
        with ExitStack() as stack:
            while self._queue:
                self._check_stop()
                path, outer, revealed = self._queue.popleft()
                parent, name = os.path.split(path)
                if revealed:
                    self._revealed.add(path)
                try:
                    if parent != opened:
                        opened = None
                        stack.close()
                        passed, opened = stack.enter_context(open_folder(Path(parent))), parent
                    descriptor = os.open(name or ".", LIST, dir_fd=passed)
                except OSError as error:
                    if outer is None:
                        raise
                    gone = isinstance(error, FileNotFoundError)
                    self._set(parent, name, None if gone else (LEFT_OUT, "unreadable", 1, 0, -1))
                    continue
                try:
                    self._list(path, descriptor, outer)
                finally:
                    os.close(descriptor)

    def _list(self, path: str, descriptor: int, outer: _Scope | None) -> None:
        """Decides whether an open folder is covered, and by which rules, and visits its names."""
        self.watcher.watch(path, descriptor)
        status, limit = os.fstat(descriptor), self._limits.untracked_entries
        branch = None
        if outer and not (path in outer.repository.parents or path in outer.repository.tracked):
            branch = outer.branch or path
        if branch:
            with os.scandir(descriptor) as found:
                names = {each.name for each in islice(found, limit + 1)}
        else:
            names = set(os.listdir(descriptor))
        reason = None
        if "HEAD" in names and ("commondir" in names or {"objects", "refs"} <= names):
            reason = "protected"
        elif branch and ".git" not in names:
            # A folder that is covered stays so, whatever has grown beside it.
            room = min(limit - self._counts[branch], 5 * limit - self._counts[None])
            if len(names) > (limit if path in self.listing else room):
                reason = "crowded"
            else:
                self._counts[branch] += len(names)
                self._counts[None] += len(names)
        if outer is None and reason:
            raise FileError(f"{path} holds a repository's git data.")
        if outer:
            mode = LEFT_OUT if reason else status.st_mode
            self._set(*os.path.split(path), (mode, reason or "", 0, status.st_ino, -1))
        if reason:
            self.watcher.forget(path)
            return
        if outer is None or ".git" in names:
            if (repository := self._repositories.get(path)) is None or repository.is_stale():
                repository = RepositoryPart(path, self._root, read_ahead=not self._records)
                self._repositories[path] = repository
            scope = _Scope(repository, repository.rules)
        else:
            scope = outer if branch == outer.branch else outer._replace(branch=branch)
        if objects := scope.repository.objects:
            self.sources.add(objects)
        if ".gitignore" in names:
            scope = scope._replace(rules=scope.rules + read_rules(Path(path, ".gitignore")))
        self._scopes[path] = scope
        self._listed.add(path)
        self._visit(path, descriptor, names | self.listing.setdefault(path, {}).keys())

    def _visit(self, folder: str, descriptor: int, names: Iterable[str]) -> None:
        """Checks these names of an open folder, and queues the subfolders and changed files."""
        scope, entries, prefix = (
            self._scopes[folder],
            self.listing[folder],
            os.path.join(folder, ""),
        )
        repository, hidden, unread = scope.repository, self._hidden, self._unread
        if not self._records and len(repository.tracked) * BLOCK_BYTES > ALWAYS_COPIED_BYTES:
            names = self._record_unchanged(folder, descriptor, names)
        for name in names:
            path, old = prefix + name, entries.get(name)
            if name[0] == "." and SPARE_NAME.fullmatch(name):
                continue
            try:
                status = os.lstat(name, dir_fd=descriptor)
            except FileNotFoundError:
                self._set(folder, name, None)
                continue
            except OSError:
                self._set(folder, name, (LEFT_OUT, "unreadable", 1, 0, 0))
                continue
            blob, is_folder = repository.tracked.get(path), stat.S_ISDIR(status.st_mode)
            ignored = not blob and (scope.ignored or ignore_matcher(scope.rules, is_folder)(name))
            if path.casefold() in hidden or (name[0] == "." and name.casefold() in PROTECTED_NAMES):
                self._set(folder, name, (LEFT_OUT, "protected", 0, status.st_ino, -1))
            elif ignored and not (is_folder and path in repository.parents):
                if not is_folder and (may_be_handwritten(name, status) or ignored_content(old)):
                    self._ignored[path] = (folder, name, status, repository)
                else:
                    self._set(folder, name, _left_out("ignored", status))
            elif is_folder:
                inner = _Scope(repository, rules_inside(scope.rules, name), ignored, scope.branch)
                was_left_out = bool(old and old[0] == LEFT_OUT and old[4] < 0)
                self._queue.append((path, inner, was_left_out or folder in self._revealed))
            else:
                if status.st_nlink > 1:
                    self._linked.add(path)
                elif self._linked:
                    self._linked.discard(path)
                if not (old and self._stands(path, old, status, blob, repository)):
                    unread[path] = (folder, name, status, repository)

    def _record_unchanged(
        self, folder: str, descriptor: int, names: Iterable[str]
    ) -> Iterable[str]:
        """Records the ordinary files that git holds, and returns the other names.

        In the first scan of a large repository nearly every file ends here, so the loop is lean.
        """
        repository = self._scopes[folder].repository
        exact = self._exact_blobs(repository)
        if not exact.rows or folder.casefold() in self._beside_hidden:
            return names
        entries, prefix, others = self.listing[folder], os.path.join(folder, ""), []
        blob_of, record_of, lstat = repository.tracked.get, exact.record_of, os.lstat
        for name in names:
            if name[0] != "." and (blob := blob_of(prefix + name)):
                try:
                    status = lstat(name, dir_fd=descriptor)
                except OSError:
                    others.append(name)
                    continue
                known = record_of(blob, status)
                if known and status.st_nlink == 1 and not stat.S_ISDIR(known[0]):
                    entries[name] = known
                    continue
            others.append(name)
        return others

    def _exact_blobs(self, repository: RepositoryPart) -> ExactBlobs:
        if repository not in self._exact:
            self.relies_on_git = True
            self._exact[repository] = repository.exact_blobs()
        return self._exact[repository]

    def _stands(
        self,
        path: str,
        old: FileRow,
        status: os.stat_result,
        blob: str | None,
        repo: RepositoryPart,
    ) -> bool:
        """Tells whether a file's record still holds, and its content is still available."""
        if old[2:] != (status.st_ctime_ns, status.st_ino, status.st_size):
            return False
        if old[0] != LEFT_OUT:
            return bool(old[1] == blob and repo.objects) or self._store.has(old[1])
        if stands := old[1] in ("large", "special", "excess") or (old[1] == "bulk" and not blob):
            self._note_gap(path, old)
        return stands

    def _store_contents(self) -> None:
        """Stores the changed files. Tracked files have their own budget, apart from untracked."""
        unread = self._unread
        many = sum(each[2].st_size + BLOCK_BYTES for each in unread.values()) > ALWAYS_COPIED_BYTES
        sizes: dict[bool, dict[str, int]] = defaultdict(dict)
        for path, (folder, name, status, repository) in unread.items():
            blob, size = repository.tracked.get(path), status.st_size
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                self._set(folder, name, _left_out("special", status))
                continue
            if size > MAX_STORED_BYTES:
                self._set(folder, name, _left_out("large", status))
                continue
            if many and blob and repository.objects:
                if known := self._exact_blobs(repository).record_of(blob, status):
                    self._set(folder, name, known)
                    continue
                # Its times may be all that differs, as in a repository that was copied here.
                known = self._read(path, status, keep=False) if size <= MAX_COMPARED_BYTES else None
                if known and known[1] == blob:
                    self._set(folder, name, known)
                    continue
            sizes[blob is not None][path] = size + BLOCK_BYTES
        for tracked in sorted(sizes, reverse=True):
            limit = self._limits.tracked_bytes if tracked else self._limits.untracked_bytes
            budget = min(limit, shutil.disk_usage(self._store.folder).free // 4)
            chosen = set(fair_share(sizes[tracked], budget))
            for path in sizes[tracked]:
                folder, name, status, _ = unread[path]
                skipped = _left_out("excess" if tracked else "bulk", status)
                known = self._read(path, status, keep=True) if path in chosen else skipped
                self._set(folder, name, known)

    def _store_ignored(self) -> None:
        """Stores the small ignored files that a person may have written, on their own budget."""
        sizes = {
            path: status.st_size
            for path, (_, name, status, _) in self._ignored.items()
            if may_be_handwritten(name, status)
        }
        chosen = ignored_to_copy(sizes, self._limits.ignored_bytes)
        for path, (folder, name, status, _) in self._ignored.items():
            old, new = self.listing[folder].get(name), _left_out("ignored", status)
            content = ignored_content(old)
            is_stored = bool(content and self._store.has(content.id))
            if old and content and old[2:] == new[2:] and (is_stored or path not in chosen):
                continue
            # To put a copy back, undo must recognise what has replaced it, but need not store that.
            if path in chosen or (is_stored and status.st_size <= MAX_STORED_BYTES):
                if (known := self._read(path, status, keep=path in chosen)) is None:
                    self._set(folder, name, None)
                    continue
                new = new if known[0] == LEFT_OUT else as_ignored(known)
            self._set(folder, name, new)

    def _read(self, path: str, status: os.stat_result, keep: bool) -> FileRow | None:
        self._check_stop()
        ctime = status.st_ctime_ns * (1 if is_settled(status.st_ctime_ns) else -1)
        known: FileRow | None = _left_out("unreadable", status)
        snapshot = None
        with suppress(OSError, FileError), open_folder(Path(path).parent) as descriptor:
            snapshot, known = state_in(descriptor, Path(path), MAX_STORED_BYTES), None
        if snapshot is None:
            return known
        blob = self._store.put(snapshot.data) if keep else object_id(snapshot.data)
        return snapshot.mode, blob, ctime, status.st_ino, status.st_size

    def _set(self, folder: str, name: str, new: FileRow | None, quiet: bool = False) -> None:
        """Updates one record, and notes the change. A quiet change is not a command's work."""
        entries = self.listing[folder]
        old = entries.get(name)
        if not (old or self._records) and new and new[0] != LEFT_OUT:
            entries[name] = new
            return
        path = os.path.join(folder, name)
        self._note_gap(path, new)
        both_read = ignored_content(old) and ignored_content(new)
        if old and new and both_read:
            quiet |= old[1] == new[1]
        elif old and new and LEFT_OUT in (old[0], new[0]):
            quiet |= (abs(old[2]), *old[3:]) == (abs(new[2]), *new[3:]) or new[1] == "protected"
        if path in self.listing and not (new and stat.S_ISDIR(new[0])):
            # What is in a folder that is now left out has not been deleted.
            self._empty(path, quiet or bool(new and new[0] == LEFT_OUT and new[4] < 0))
            del self.listing[path]
            self._scopes.pop(path, None)
            self._repositories.pop(path, None)
            self.watcher.forget(path)
        if new:
            entries[name] = new
        else:
            entries.pop(name, None)
        if not new or new[0] == LEFT_OUT:
            self._linked.discard(path)
        same = old == new or (old and new and new[0] != LEFT_OUT and old[:2] == new[:2])
        if self._records and not same:
            rows = self._quiet if quiet or folder in self._revealed else self._changes
            rows.append((path, old, new))

    def _empty(self, path: str, quiet: bool) -> None:
        """Removes all records below a folder, without recursion, since folders can be very deep."""
        folders = [path]
        for folder in folders:  # The list grows as it is read.
            folders += filter(
                self.listing.__contains__, (f"{folder}/{n}" for n in self.listing[folder])
            )
        for folder in reversed(folders):
            for name in list(self.listing[folder]):
                self._set(folder, name, None, quiet)

    def _note_gap(self, path: str, known: FileRow | None) -> None:
        expected = ("ignored", "protected", "special")
        if known and known[0] == LEFT_OUT and public_entry(known).id not in expected:
            self.has_new_gaps |= self.gaps.get(path) != known[1]
            self.gaps[path] = known[1]
        elif self.gaps.pop(path, None):
            self.has_new_gaps = True

    def _check_stop(self) -> None:
        if self._stopped():
            raise FileError("The daemon was stopping.")


def _left_out(reason: str, status: os.stat_result) -> FileRow:
    if stat.S_ISDIR(status.st_mode):
        return LEFT_OUT, reason, 0, status.st_ino, -1
    return LEFT_OUT, reason, status.st_ctime_ns, status.st_ino, status.st_size
