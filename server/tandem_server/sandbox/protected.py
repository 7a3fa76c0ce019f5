"""Finds the files that decide what runs outside the sandbox, and notices changes to them.

These are git's hooks and config, and Tandem's own code. Commands and file tools may read them, but
may not change them.
"""

import hashlib
import os
import re
import site
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path

import tandem_protocol
import tandem_server
from tandem_server.core.files import Stamp, read_regular, stamp_of
from tandem_server.core.repository import (
    Repository,
    common_dir_of,
    config_values,
    find_repository,
    read_small,
    resolve,
)
from tandem_server.sandbox.git_config import is_harmless_change, is_initial
from tandem_server.sandbox.program import runtime
from tandem_server.sandbox.watch import Watch
from tandem_server.workspace.git import GitError, git_query

# These are all the hooks that githooks(5) names.
_HOOK_NAMES = """applypatch-msg commit-msg fsmonitor-watchman p4-changelist p4-post-changelist
    p4-pre-submit p4-prepare-changelist post-applypatch post-checkout post-commit post-index-change
    post-merge post-receive post-rewrite post-update pre-applypatch pre-auto-gc pre-commit
    pre-merge-commit pre-push pre-rebase pre-receive prepare-commit-msg proc-receive
    push-to-checkout reference-transaction sendemail-validate update""".split()  # noqa: SIM905
_MOST_CONFIG_FILES = 200

# This is a submodule's mode as an index stores it.
_GITLINK = (0o160000).to_bytes(4)

_HASHED_BYTES = 1 << 20
_SYSTEM_CONFIG = Path("/etc/gitconfig")


@cache
def installed_code() -> tuple[Path, ...]:
    """Returns the paths of Tandem's packages, the packages that it imports, and the interpreter."""
    in_venv = sys.prefix != sys.base_prefix
    folders = [*site.getsitepackages(), *(site.PREFIXES[:1] if in_venv else [])]
    folders += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    # An editable install has a folder for each package, and any file there can be imported.
    folders += [str(Path(p.__path__[0]).parent) for p in (tandem_server, tandem_protocol)]
    folders += [f for f in sys.path if os.path.isabs(f) and any(Path(f).glob("tandem_*/py.typed"))]
    return tuple(dict.fromkeys([*runtime(), *(Path(folder).resolve() for folder in folders)]))


def objection(path: Path, workspace: Path, homes: Iterable[str]) -> str | None:
    """Returns the reason why a file tool may not change this resolved path, if there is one."""
    if _among(path, installed_code()):
        return (
            "it is part of the installation that Tandem itself runs from (to work on that code, "
            "the person must run Tandem from another copy)"
        )
    repositories = set(filter(None, map(find_repository, {workspace, path.parent})))
    if any(_among(path, _known_programs(each, homes)) for each in repositories):
        return "git runs it or reads its config from it, outside any sandbox"
    return None


def _among(path: Path, folders: Iterable[Path]) -> bool:
    """Returns True if the path is in one of the folders.

    It ignores case, as some file systems do.
    """
    return f"{path}/".casefold().startswith(tuple(f"{folder}/".casefold() for folder in folders))


def git_programs(folder: Path, homes: Iterable[str]) -> list[Path]:
    """Returns the config files and hooks of the repository at `folder`, wherever they are.

    They need not exist. One that is a link is listed along with what it leads to. Every include
    counts, whatever its condition, since a change of branch can make that true.
    """
    return _known_programs(found, homes) if (found := find_repository(folder)) else []


def _known_programs(repository: Repository, homes: Iterable[str]) -> list[Path]:
    known = _last_found(repository, homes := tuple(homes), controls := tuple(repository.controls()))
    if not known or any(stamp_of(str(path)) != was for path, was in known[0].items()):
        known[:] = [{path: stamp_of(str(path)) for path in _programs(repository, homes, controls)}]
    return list(known[0])


@lru_cache(maxsize=64)
def _last_found(*key: object) -> list[dict[Path, Stamp]]:
    """Holds the last answer for this key, which stands until one of its paths changes."""
    return []


def _programs(
    repository: Repository, homes: tuple[str, ...], controls: tuple[Path, ...]
) -> list[Path]:
    pending = [path for path in controls if path.name.startswith("config")]
    pending += [Path(home, name) for home in homes for name in (".gitconfig", ".config/git/config")]
    pending += [_SYSTEM_CONFIG]
    hooks = [path for path in controls if path.name == "hooks"]
    configs: dict[Path, None] = {}
    while pending and len(configs) < _MOST_CONFIG_FILES:
        if (config := pending.pop()) not in configs:
            configs[config] = None
            pending += _named(config, "path", [config.parent], homes)
            hooks += _named(config, "hookspath", _trees(repository, config), homes)
    found = [*controls, *configs, *(path for each in hooks for path in _hooks(each, repository))]
    return list(dict.fromkeys(each for path in found for each in (path, resolve(path, ""))))


def _named(config: Path, key: str, bases: list[Path], homes: tuple[str, ...]) -> Iterator[Path]:
    for value in config_values(config, key):
        starts = list(map(Path, homes)) if value.startswith("~/") else bases
        for path in (start / value.removeprefix("~/") for start in starts):
            yield resolve(path.parent, "") / path.name if path.name != ".." else resolve(path, "")


def _trees(repository: Repository, config: Path) -> list[Path]:
    """Returns where a relative hooksPath starts.

    A submodule's config names its own working tree.
    """
    own = [resolve(config.parent, value) for value in config_values(config, "worktree")]
    return own or [repository.root]


def _hooks(folder: Path, repository: Repository) -> Iterator[Path]:
    if repository.root.is_relative_to(resolve(folder, "")):  # It holds all the other files, too.
        yield from (folder / name for name in _HOOK_NAMES)
        return
    # Husky generates stubs in `.husky/_`, each of which runs its namesake in the folder above.
    if folder.name == "_":
        yield from _hooks(folder.parent, repository)
    yield folder
    with suppress(OSError), os.scandir(folder) as entries:
        yield from [Path(entry) for entry in entries if entry.is_symlink()]


def submodule_folders(repository: Repository, watch: Watch) -> Iterator[Path]:
    """Yields the folders that `git status` would enter if they held a repository. It blocks.

    They come from the index, since a command can change `.gitmodules`.
    """
    root = repository.root
    for name in watch.names_in(repository.git_dir / "index", partial(submodule_names, repository)):
        if root in (folder := root / name).parents and ".." not in folder.parts:
            yield folder
            if os.path.lexists(folder / ".git") and resolve(folder, "") == folder:
                inner = find_repository(folder)
                yield from submodule_folders(inner, watch) if inner and inner.root == folder else ()


def submodule_names(repository: Repository) -> list[str]:
    """Returns the submodules that the repository's own index lists. It blocks."""
    root, git_dir = repository.root, repository.git_dir
    with suppress(OSError, GitError):
        indexes = (git_dir / "index", *git_dir.glob("sharedindex.*"))
        if any(_GITLINK in read_regular(each, each.stat().st_size) for each in indexes):
            stages = git_query(root, "ls-files", "--stage", "-z", GIT_DIR=str(git_dir))
            names = re.findall(rb"(?:\A|\0)160000 [^\t]*\t([^\0]*)", stages)
            return list(dict.fromkeys(map(os.fsdecode, names)))
    return []


def fingerprint(workspace: Path) -> Mapping[Path, object]:
    """Describes the config and hooks of the repository that git would find from `workspace`."""
    paths = [_SYSTEM_CONFIG]  # A repository that a command makes will read it too.
    if repository := find_repository(workspace):
        paths += [repository.root / ".git", *repository.submodule_links()]
    for path in git_programs(workspace, ()):
        paths += [path, *_hook_files(path)] if os.path.lexists(path) else []
    return {path: mark for path in paths if (mark := _mark(path)) is not None}


def changed(before: Mapping[Path, object], after: Mapping[Path, object]) -> list[Path]:
    """Returns the paths that were added, altered or removed between two fingerprints."""
    # After `git init` in a subfolder, the outer repository's files are merely no longer described.
    paths = {*after, *(p for p in before.keys() - after.keys() if _differ(before[p], _mark(p)))}
    return sorted(path for path in paths if _differ(before.get(path), after.get(path)))


def _differ(before: object, after: object) -> bool:
    if isinstance(before, bytes) and isinstance(after, bytes):
        return not is_harmless_change(before, after)
    if before is None and isinstance(after, bytes):
        return not is_initial(after)
    return before != after


def _hook_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder) if not name.endswith(".sample")]
    return []


def _leads_back(commondir: Path) -> bool:
    """Tells whether a worktree's `commondir` names the git folder that lists that worktree."""
    lister = commondir.parents[2]
    is_plain = os.path.realpath(commondir) == str(commondir) and os.path.isfile(lister / "HEAD")
    return is_plain and common_dir_of(commondir.parent) == lister


def _mark(path: Path) -> object:
    link = os.readlink(path) if os.path.islink(path) else None
    try:
        status = path.stat()
    except OSError:
        return link
    if not stat.S_ISREG(status.st_mode):
        return link
    if status.st_size > _HASHED_BYTES:
        return link, status.st_ino, status.st_ctime_ns
    # Each linked worktree has this file, which comes and goes with it and leads nowhere new.
    if path.match("worktrees/*/commondir") and link is None and _leads_back(path):
        return None
    if path.name == "config" and link is None:
        return os.fsencode(read_small(path))
    # Files are compared by content, since git rewrites its config without changing it.
    digest = hashlib.sha256(os.fsencode(read_small(path))).digest()
    return link, status.st_mode, status.st_size, digest
