"""Lists the package caches in a home, and stands in for one that cannot have an overlay.

Commands read the real caches and never write them. With an overlay, a cache stays at its real path.
Without one, a variable leads the tool to the real cache while that is enough, or else to a private
folder, which starts with links to what the real one holds.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from tandem_server.core.authority import Authority
from tandem_server.sandbox.mounter import FOLDER, Pace

# A private folder gets at most this many new links before one command.
_MOST_LINKS = 50_000
_MOST_CHARS = 16 << 20


class Cache(Struct, frozen=True):
    """One tool's cache. Patterns match the names below it."""

    # This variable moves it. `default` is where it is otherwise, and may start with another's.
    variable: str
    default: str
    # The tool can build from this cache without writing it. A download changes these folders.
    downloads: str = ""
    # A private folder gets links to the entries that match, and its own copy of `copied`.
    linked: tuple[str, ...] = ()
    copied: str = ""
    # These folders hold unpacked wheels. uv follows links only to files, so each file gets one.
    wheels: str = ""
    # The links are many, so only a project with this file gets them.
    project_file: str = ""


_MAC = sys.platform == "darwin"
_USER_CACHE = "~/Library/Caches" if _MAC else "$XDG_CACHE_HOME"
_PNPM = "~/Library/pnpm" if _MAC else "$XDG_DATA_HOME/pnpm"
# These variables only say where other folders are.
_BASES = {"XDG_DATA_HOME": "~/.local/share", "GOPATH": "~/go", "PNPM_HOME": _PNPM}
# Programs and models that a tool has downloaded for good.
_INSTALLED = ("ms-playwright/*", "puppeteer/*/*", "Cypress/*", "node/corepack/*/*/*", "node-gyp/*")
_MODELS = ("huggingface/hub/*", "torch/hub/*/*", "prisma/*/*")
_UV = (
    *("environments-*/*/*", "simple-*/*.rkyv", "simple-*/*/*.rkyv"),
    *("simple-*/*/*/*.rkyv", "flat-index-*/*/*", "wheels-*/pypi/*/*", "wheels-*/index/*/*/*"),
    *("wheels-*/url/*/*/*", "sdists-*/pypi/*/*/*", "sdists-*/index/*/*/*/*"),
)
# Only the wheels that these files name are linked, and those that build backends need.
_REQUIREMENTS = ("uv.lock", "pyproject.toml", "requirements*.txt")
_FOR_BUILDS = "editables packaging pathspec pluggy setuptools tomlkit trove_classifiers wheel"
# Go keeps the checksums of its downloads here, beside the modules.
_GO_SUMS = Cache("", "$GOPATH/pkg")

CACHES = (
    Cache("XDG_CACHE_HOME", "~/.cache", linked=(*_INSTALLED, *_MODELS)),
    Cache("PIP_CACHE_DIR", f"{_USER_CACHE}/pip"),
    Cache("UV_CACHE_DIR", "$XDG_CACHE_HOME/uv", linked=_UV, wheels="archive-*"),
    Cache("UV_TOOL_DIR", "$XDG_DATA_HOME/uv/tools", linked=("*",)),
    Cache("PRE_COMMIT_HOME", "$XDG_CACHE_HOME/pre-commit", copied="db.db"),
    Cache("npm_config_cache", "~/.npm", downloads="_cacache/tmp", linked=("_npx/*",)),
    Cache("npm_config_store_dir", "$PNPM_HOME/store", downloads="*/files/*"),
    Cache("YARN_CACHE_FOLDER", f"{_USER_CACHE}/{'Yarn' if _MAC else 'yarn'}"),
    Cache("BUN_INSTALL_CACHE_DIR", "~/.bun/install/cache"),
    Cache("CARGO_HOME", "~/.cargo", downloads="registry/cache/*", linked=("bin", "config*")),
    Cache("GOMODCACHE", "$GOPATH/pkg/mod", downloads="*/*"),
    Cache("GOCACHE", f"{_USER_CACHE}/go-build", linked=("??/*",), project_file="go.mod"),
    # These have no variable that would leave their settings in force, so they need an overlay.
    _GO_SUMS,
    *(Cache("", path) for path in ("~/.m2", "~/.gradle", "~/.yarn/berry")),
)
# `find_caches` reads only these variables, and HOME.
CACHE_VARIABLES = (*_BASES, "NPM_CONFIG_CACHE", *(c.variable for c in CACHES if c.variable))


def find_caches(env: Mapping[str, str]) -> dict[Cache, Path]:
    """Returns the real path of each of the sender's caches, which need not exist. Blocks."""
    home = env.get("HOME") or os.path.expanduser("~")
    defaults = _BASES | {cache.variable: cache.default for cache in CACHES}

    def place(variable: str, default: str) -> str:
        value = env.get(variable) or env.get(variable.upper(), "")
        if os.path.isabs(value := value.partition(":")[0] if variable == "GOPATH" else value):
            return value
        first, _, rest = default.partition("/")
        return f"{home if first == '~' else place(first[1:], defaults[first[1:]])}/{rest}"

    return {each: Path(os.path.realpath(place(each.variable, each.default))) for each in CACHES}


class Fallback:
    """Leads one sandbox's commands to the caches that are not writable at their real paths."""

    def __init__(
        self,
        caches: Mapping[Cache, Path],
        folder: Path,
        authority: Authority,
        hides: Callable[[str], bool],
    ) -> None:
        self._caches = {cache: real for cache, real in caches.items() if cache.variable}
        self._folder, self._authority, self._hides = folder, authority, hides
        self._moves_gopath = _GO_SUMS in caches and any(
            cache.variable == "GOMODCACHE" for cache in caches
        )
        self._existing = [(c, real) for c, real in self._caches.items() if os.path.isdir(real)]
        self._pace = Pace()
        # This holds the time of each real folder when its entries were last linked.
        self._linked: dict[str, int] = {}
        self._budget = 0

    @property
    def blocks(self) -> bool:
        """Returns True if `variables` has to look at files."""
        return bool(self._existing)

    def variables(self) -> dict[str, str]:
        """Returns the variables for the next command, with the private folders up to date."""
        env = {cache.variable: f"{self._folder}/{_name(cache)}" for cache in self._caches}
        due = self._pace.begin()
        for cache, real in self._existing:
            if self._reads_real(cache, real):
                env[cache.variable] = str(real)
            elif due:
                with suppress(OSError):  # The tool then starts with less.
                    self._fill(cache, real)
        if due:
            self._pace.end()
        if "npm_config_cache" in env:
            env["NPM_CONFIG_CACHE"] = env["npm_config_cache"]
        if "npm_config_store_dir" in env:  # From version 11, pnpm reads only its own prefix.
            env["pnpm_config_store_dir"] = env["npm_config_store_dir"]
        if self._moves_gopath:
            env["GOPATH"] = f"{self._folder}/gopath"
        return env

    def _reads_real(self, cache: Cache, real: Path) -> bool:
        """Tells whether the real cache has the latest download, and this command needs no other."""
        if not cache.downloads or self._authority.tokens:
            return False
        if not any(real.glob(cache.downloads)):
            return False
        own = _latest(self._folder / _name(cache), cache.downloads)
        return not own or _latest(real, cache.downloads) > own

    def _fill(self, cache: Cache, real: Path) -> None:
        if not (cache.linked or cache.copied) or not self._is_wanted(cache):
            return
        self._budget = _MOST_LINKS
        for top in _subfolder(None, str(self._folder)):
            for own in _subfolder(top, _name(cache)):
                self._link(str(real), own, [pattern.split("/") for pattern in cache.linked])
                for folder in real.glob(cache.wheels) if cache.wheels else ():
                    for inner in _subfolder(own, folder.name):
                        self._link_wheels(folder, inner)
                if cache.copied and not self._hides(os.path.realpath(real / cache.copied)):
                    _copy_if_newer(real / cache.copied, own)

    def _is_wanted(self, cache: Cache) -> bool:
        if not (name := cache.project_file):
            return True
        workspace = Path(self._authority.workspace)
        above = (folder / name for folder in (workspace, *workspace.parents))
        return any(map(os.path.exists, above)) or any(workspace.glob(f"*/{name}"))

    def _link(self, real: str, own: int, patterns: list[list[str]]) -> None:
        modified = os.stat(real).st_mtime_ns
        changed = self._linked.get(real) != modified
        if not changed and all(len(pattern) == 1 for pattern in patterns):
            return
        present = set(os.listdir(own))
        for name in os.listdir(real):
            path = f"{real}/{name}"
            rests = [rest for first, *rest in patterns if fnmatchcase(name, first)]
            # A tool must be able to write its locks.
            if not rests or name.startswith(".") or name.endswith(".lock"):
                continue
            with suppress(OSError):
                if [] not in rests:
                    if os.path.isdir(path) and not self._hides(os.path.realpath(path)):
                        for inner in _subfolder(own, name):
                            self._link(path, inner, rests)
                elif name not in present:
                    if not self._budget:
                        return
                    self._budget -= 1
                    os.symlink(path, name, dir_fd=own)
        self._linked[real] = modified

    def _link_wheels(self, real: Path, own: int) -> None:
        workspace = Path(self._authority.workspace)
        files = [file for pattern in _REQUIREMENTS for file in workspace.glob(pattern)]
        modified = max(path.lstat().st_ctime_ns for path in (real, *files))
        if self._linked.get(str(real)) == modified:
            return
        text = " ".join((_FOR_BUILDS, *map(_requirements_in, files)))
        wanted = set(re.findall(r"\w+", re.sub(r"[-.]", "_", text.lower())))
        for name in set(os.listdir(real)) - set(os.listdir(own)):
            with suppress(OSError):
                entries = os.listdir(path := f"{real}/{name}")
                infos = (each for each in entries if each.endswith(".dist-info"))
                projects = {info.partition("-")[0].replace(".", "_").lower() for info in infos}
                if "pyvenv.cfg" in entries:  # `uvx` runs a tool from this one.
                    os.symlink(path, name, dir_fd=own)
                elif projects & wanted and not self._hides(os.path.realpath(path)):
                    # It gets its name last, or uv could install half of it.
                    for partial in _subfolder(own, f".{name}"):
                        _link_files(path, partial)
                    os.rename(f".{name}", name, src_dir_fd=own, dst_dir_fd=own)
        self._linked[str(real)] = modified


def _requirements_in(file: Path) -> str:
    if file.is_symlink() or not file.is_file():
        return ""
    with file.open(errors="replace") as text:
        return text.read(_MOST_CHARS)


def _link_files(real: str, own: int) -> None:
    for entry in list(os.scandir(real)):
        if entry.is_dir(follow_symlinks=False):
            for inner in _subfolder(own, entry.name):
                _link_files(entry.path, inner)
        else:
            with suppress(FileExistsError):
                os.symlink(entry.path, entry.name, dir_fd=own)


def _name(cache: Cache) -> str:
    return cache.variable.lower()


def _latest(folder: Path, pattern: str) -> int:
    with suppress(OSError):
        return max((path.lstat().st_mtime_ns for path in folder.glob(pattern)), default=0)
    return 0


def _subfolder(parent: int | None, name: str) -> Iterator[int]:
    """Makes a folder and yields it, open. Commands write these, so no link is followed."""
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    fd = os.open(name, FOLDER, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)


def _copy_if_newer(source: Path, folder: int) -> None:
    with suppress(FileNotFoundError):
        if os.lstat(source.name, dir_fd=folder).st_mtime_ns > source.stat().st_mtime_ns:
            return
        os.unlink(source.name, dir_fd=folder)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with (
        source.open("rb") as original,
        open(os.open(source.name, flags, 0o600, dir_fd=folder), "wb") as copy,
    ):
        shutil.copyfileobj(original, copy)
