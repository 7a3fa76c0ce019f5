"""Asks git which files are tracked, which are ignored, and which it already stores.

None of the git commands here filters a file's content or writes to the repository.
"""

import errno
import io
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from tandem_server.core.errors import FileError
from tandem_server.core.files import stamp_of
from tandem_server.core.globs import IgnoreRules, ignore_matcher, parse_rules, rules_inside
from tandem_server.workspace.checkpoints.coverage import DEFAULT_RULES
from tandem_server.workspace.checkpoints.history import FileRow
from tandem_server.workspace.checkpoints.store import Store, make_folder
from tandem_server.workspace.files import MAX_STORED_BYTES, open_file, open_folder
from tandem_server.workspace.git import GitError, git_query

log = logging.getLogger(__name__)

MAX_IGNORE_BYTES = 1 << 17
FETCH_BYTES = 64 << 20
# Git packs its loose objects at about 6,700. Linking far more would hold up a command.
MAX_LINKED_OBJECTS = 10_000
LOOSE_FOLDER = re.compile(r"[0-9a-f]{2}")
OBJECT_FILE = re.compile(r"[0-9a-f]{38}|[a-z]+-[0-9a-f]{40}\.(pack|idx)")
# With a larger index, a second query is worth starting before the first has ended.
LARGE_INDEX_BYTES = 100_000
# A row of `ls-files --stage --debug`: the blob, and the file's ctime, inode and size.
STATUS_ROW = re.compile(
    r" (.{40}) 0\t[^\0]*+\0  ctime: (.*+)\n.*+\n[^\t]*+\tino: (.*+)\n.*+\n  size: ([0-9]++)"
)
UNFILTERED = "!filter !ident !working-tree-encoding"
UNCONVERTED = "!text !eol !crlf"


class ExactBlobs(Struct, frozen=True):
    """The index's entries whose blob has exactly the bytes that the file had."""

    # Each has a blob, and the file's ctime, inode and size when git last read it. They stay in
    # git's own words, since parsing the numbers would take longer than all the rest.
    rows: Collection[str] = ()
    written_ns: int = 0

    def record_of(self, blob: str, status: os.stat_result) -> FileRow | None:
        """Returns a file's record, if the index vouches that git holds its exact bytes."""
        ctime, inode, size = status.st_ctime_ns, status.st_ino, status.st_size
        row = f"{blob} {ctime // 10**9}:{ctime % 10**9} {inode & 0xFFFFFFFF} {size}"
        # A file from the same clock tick as the index may have changed after git read it.
        if row in self.rows and ctime < self.written_ns and size <= MAX_STORED_BYTES:
            return status.st_mode, blob, ctime, inode, size
        return None


def read_rules(path: Path) -> IgnoreRules:
    with suppress(OSError, FileError), open_file(path) as file:
        return parse_rules(os.fsdecode(file.read(MAX_IGNORE_BYTES)))
    return ()


class RepositoryPart:
    """The part of a repository that lies in `folder`. Without one, it tracks nothing."""

    def __init__(self, folder: str, workspace: str, read_ahead: bool = False) -> None:
        """With `read_ahead`, it starts at once on what `exact_blobs` will need."""
        self.folder = folder
        # Each tracked file's blob, and the folders that lead to those files.
        self.tracked: dict[str, str] = {}
        self.parents: set[str] = set()
        # The ignore rules that reach `folder` from above. Its own .gitignore is not among them.
        self.rules = DEFAULT_RULES
        # Its object folder, if snapshots may count on what is in there.
        self.objects: str | None = None
        self._index, self._converts = "", False
        self._ahead: Future[tuple[int, set[str]]] | None = None
        # The files that all this was read from, each with its stamp at that time.
        self._sources: dict[str, object] = {}
        if any(os.path.lexists(f / ".git") for f in (Path(folder), *Path(folder).parents)):
            try:
                self._read(workspace, read_ahead)
            except GitError as error:
                log.warning("Snapshots treat %s as a folder without git: %s", folder, error)

    def is_stale(self) -> bool:
        return any(stamp_of(path) != version for path, version in self._sources.items())

    def exact_blobs(self) -> ExactBlobs:
        ahead, self._ahead = self._ahead, None
        if not self.objects:
            return ExactBlobs()
        try:
            written_ns, plain = ahead.result() if ahead else self._unconverted()
            if len(plain) < len(self.tracked) and (rest := self._indexed(UNFILTERED) - plain):
                # Converting line ends only removes bytes, so a blob of equal size is unconverted.
                asked = "".join(f"{row[:40]}\n" for row in rest).encode()
                sizes = self._ask("cat-file", "--batch-check", "--buffer", stdin=asked)
                found = set(sizes.splitlines())
                plain |= {row for row in rest if f"{row[:40]} blob {row.split()[-1]}" in found}
        except (OSError, GitError) as error:
            log.warning("Snapshots read every file in %s: %s", self.folder, error)
            return ExactBlobs()
        return ExactBlobs(plain, written_ns)

    def _unconverted(self) -> tuple[int, set[str]]:
        """Returns the index's time, and its entries that git neither filters nor converts."""
        written_ns = os.stat(self._index).st_mtime_ns
        return written_ns, set() if self._converts else self._indexed(f"{UNFILTERED} {UNCONVERTED}")

    def _indexed(self, attributes: str) -> set[str]:
        rows = self._ask("ls-files", "-z", "--stage", "--debug", "--", f":(attr:{attributes})")
        # The rows are matched one by one, since a single long search would block the event loop.
        return {" ".join(row.groups()) for row in STATUS_ROW.finditer(rows)}

    def _read(self, workspace: str, read_ahead: bool) -> None:
        asked = ("--show-toplevel", "--git-common-dir", "--git-path", "index")
        found = self._ask("rev-parse", "--path-format=absolute", *asked).split("\n")
        top, common, self._index = Path(found[0]), found[1], found[2]
        if not Path(self.folder).is_relative_to(top):
            raise GitError("Its work tree is elsewhere.")
        user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        configs = (f"{common}/config", f"{user}/git/config", os.path.expanduser("~/.gitconfig"))
        self._sources = {path: stamp_of(path) for path in (self._index, *configs)}
        rows = (row.partition("\n") for row in self._ask("config", "--list", "-z").split("\0"))
        config = {name: value for name, _, value in rows}
        self._converts = config.get("core.autocrlf", "false").lower() != "false"
        # A command can delete a nested repository's data along with its files.
        data = Path(common)
        lasts = data.is_relative_to(Path(workspace, ".git")) or not data.is_relative_to(workspace)
        objects = f"{common}/objects" if lasts and "extensions.objectformat" not in config else None
        with suppress(OSError):
            if read_ahead and objects and os.stat(self._index).st_size > LARGE_INDEX_BYTES:
                worker = ThreadPoolExecutor(1, "index")
                self._ahead = worker.submit(self._unconverted)
                worker.shutdown(wait=False)

        prefix = os.path.join(self.folder, "")
        listed = self._ask("ls-files", "-z", "--stage").split("\0")[:-1]
        tab = listed[0].index("\t") if listed else 0
        self.tracked = {prefix + row[tab + 1 :]: row[7 : tab - 2] for row in listed}
        for parent in {path.rpartition("/")[0] for path in self.tracked}:
            while len(parent) >= len(prefix) and parent not in self.parents:
                self.parents.add(parent)
                parent = parent.rpartition("/")[0]

        excludes = os.path.expanduser(config.get("core.excludesfile", f"{user}/git/ignore"))
        rules: IgnoreRules = ()
        for path in (top / excludes, Path(common, "info/exclude")):
            rules += self._rules_in(Path(os.path.realpath(path)))
        for name in Path(self.folder).relative_to(top).parts:
            rules += self._rules_in(top / ".gitignore")
            # A workspace that is itself ignored, as by a repository of dotfiles, stands alone.
            if ignore_matcher(rules, True)(name):
                rules = DEFAULT_RULES
                break
            rules, top = rules_inside(rules, name), top / name
        self.rules, self.objects = rules, objects

    def _rules_in(self, path: Path) -> IgnoreRules:
        self._sources[str(path)] = stamp_of(str(path))
        return read_rules(path)

    def _ask(self, *words: str, stdin: bytes = b"") -> str:
        return os.fsdecode(git_query(self.folder, *words, stdin=stdin))


def link_objects(sources: Iterable[str], workspace: str, target: str) -> None:
    """Makes `target` an object folder of hard links to the packs and loose objects of `sources`.

    The links take no space, and outlast a command that deletes `.git`. What cannot be linked, as on
    another file system, is passed over. A command may have made the repository, so only a `.git`
    in or above the workspace counts, and no symbolic link is followed.
    """
    near = tuple(f"{f / '.git'}/" for f in (Path(workspace), *Path(workspace).parents))
    wanted: dict[str, str] = {}
    for source in (each for each in sources if each.startswith(near)):
        # Objects spread evenly over 256 folders, so one folder tells how many there are.
        has_few = len(_names_in(f"{source}/17")) * 256 <= MAX_LINKED_OBJECTS
        wanted |= dict.fromkeys(_object_files(source, has_few), source)
    linked = set(_object_files(target, True))
    for name in linked - wanted.keys():
        os.unlink(f"{target}/{name}")
    missing: dict[Path, list[str]] = defaultdict(list)
    for name in wanted.keys() - linked:
        missing[Path(wanted[name], os.path.dirname(name))].append(name)
    for place, names in missing.items():
        try:
            with open_folder(place) as folder:
                make_folder(f"{target}/{place.name}")
                for name in names:
                    leaf = os.path.basename(name)
                    with suppress(FileNotFoundError):  # Git has just packed it.
                        os.link(leaf, f"{target}/{name}", src_dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            log.info("Undo depends on %s, which cannot be linked: %s", place, error)
            if error.errno == errno.EXDEV:
                return


def _object_files(objects: str, with_loose: bool) -> Iterator[str]:
    loose = filter(LOOSE_FOLDER.fullmatch, _names_in(objects)) if with_loose else ()
    for folder in ("pack", *loose):
        for name in filter(OBJECT_FILE.fullmatch, _names_in(f"{objects}/{folder}")):
            yield f"{folder}/{name}"


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def fetch_blobs(store: Store, sources: Collection[str], blobs: Iterable[tuple[str, int]]) -> None:
    """Copies to the store what it lacks of `blobs` (id and size), if a source still has it."""
    batches: list[list[str]] = []
    room = 0
    for blob, size in dict(blobs).items():
        if sources and not store.has(blob):
            if room <= 0:
                batches.append([])
                room = FETCH_BYTES
            batches[-1].append(f"{blob}\n")
            room -= size
    # The store stands in as the repository, so that nobody else's config is read.
    alternates = (s.replace("\\", "\\\\").replace('"', '\\"') for s in sources if os.path.isdir(s))
    variables = {
        "GIT_DIR": str(store.folder),
        "GIT_ALTERNATE_OBJECT_DIRECTORIES": ":".join(f'"{each}"' for each in alternates),
    }
    for batch in batches:
        asked = "".join(batch).encode()
        output = io.BytesIO(
            git_query(store.folder, "cat-file", "--batch", "--buffer", stdin=asked, **variables)
        )
        while header := output.readline().split():
            if header[-1] != b"missing":
                store.put(output.read(int(header[-1])))
                output.read(1)
