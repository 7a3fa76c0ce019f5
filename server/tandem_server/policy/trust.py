"""Decides whether a project is trusted, and which contents of its config a human approved."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal

import orjson
from msgspec import Struct
from pydantic import BaseModel, Field

from tandem_protocol.home import Home
from tandem_server.core.boundaries import SETTINGS_FOLDERS, SKILL_FOLDERS
from tandem_server.core.config import Config
from tandem_server.core.config_files import Values, parse_layer, set_keys
from tandem_server.core.errors import ConfigError
from tandem_server.core.files import lock_folder, read_settings, replace_file, storage_error
from tandem_server.core.globs import in_project
from tandem_server.core.repository import find_repository
from tandem_server.ledger.records import Checkout
from tandem_server.policy.guard_files import GuardFile, read_guard_file
from tandem_server.policy.locations import (
    AGENT_FOLDERS,
    CODEX_RULES,
    COMMAND_FOLDERS,
    GUARD_FILES,
    INSTRUCTION_FILES,
    RULE_FOLDERS,
    existing,
    files_below,
)

PROJECT_CONFIG = ".tandem/config.toml"
PROJECT_RULES = ".tandem/rules.toml"
PROJECT_HOOKS = ".tandem/hooks.json"
PROJECT_MCP = ".mcp.json"
# These load only with the very contents that were approved.
PINNED = (PROJECT_CONFIG, PROJECT_RULES, PROJECT_HOOKS, PROJECT_MCP)
GUARDS = (PROJECT_CONFIG, PROJECT_RULES, PROJECT_HOOKS)
# These hold other agents' rules and hooks.
GUARD_PLACES = (*GUARD_FILES, CODEX_RULES)
# Each of these loads only if it was there when the project was trusted.
APPROVED_FOLDERS = (*SKILL_FOLDERS, *COMMAND_FOLDERS, *AGENT_FOLDERS)
# If a project's digests have this key, only the folders listed among them count.
LISTS_FOLDERS = "skill folders"
PRESENT = "present"
# The parts of another agent's file that are approved one by one. Claude Code adds allow rules to
# its settings all day, which must not turn the hooks beside them off.
Part = Literal["hooks", "allows", "env"]

# This folder of the home holds each approved guard, under its digest.
COPIES = "trusted"

FORMAT = 1
Digests = dict[str, str]


class TrustFile(BaseModel, defer_build=True):
    """The contents of the home's trust.json. Both tables are keyed by `Project.identity`."""

    format: int = FORMAT
    projects: dict[str, Digests] = Field(default_factory=dict)
    servers: dict[str, Digests] = Field(default_factory=dict)


def configures_agents(workspace: str, path: str) -> bool:
    """Returns True for a project's skills, MCP list or agent settings, but not its instructions."""
    folded = path.casefold()
    settings = tuple(f"{workspace.casefold()}/{name}/" for name in SETTINGS_FOLDERS)
    is_skill = any(f"/{folder}/" in folded for folder in SKILL_FOLDERS)
    return is_skill or folded.startswith(settings) or folded.endswith(f"/{PROJECT_MCP}")


def guard_paths(places: Mapping[str, Path]) -> Iterator[Path]:
    """Yields the files in those of `GUARD_PLACES` that exist."""
    for name, path in places.items():
        yield from files_below(path, (".rules",)) if name == CODEX_RULES else [path]


class Project(Struct, frozen=True, dict=True):
    """The project around a working folder, and how far it is trusted."""

    root: Path
    cwd: Path
    # Trust is stored under this path. For a linked worktree, it is the main checkout.
    identity: Path
    trusted: bool
    decided: bool
    digests: Digests
    # A human enabled these servers of `.mcp.json`. Each has the digest of what it runs.
    servers: Digests
    # Config marks these folders as untrusted. Some may lie inside this project.
    distrusted: frozenset[Path] = frozenset()

    @cached_property
    def folders(self) -> list[Path]:
        """Returns the folders from the root down to the working folder."""
        return [f for f in (*self.cwd.parents[::-1], self.cwd) if f.is_relative_to(self.root)]

    @cached_property
    def guard_files(self) -> dict[Path, GuardFile]:
        """Reads other agents' files of rules and hooks, whether or not the project is trusted.

        A file whose hooks were approved and that is gone reads as empty, and so as changed.
        """
        paths = [path for f in self.folders for path in guard_paths(existing(f, GUARD_PLACES))]
        paths += (path for path in self._gone_hook_files() if path.parents[1] in self.folders)
        return {path: read_guard_file(path) for path in paths}

    def _gone_hook_files(self) -> list[Path]:
        if self.root != self.identity:  # A worktree has only what is committed.
            return []
        hooked = (key.removesuffix("#hooks") for key in self.digests if key.endswith("#hooks"))
        return [self.root / name for name in hooked if not os.path.exists(self.root / name)]

    def files(self) -> list[Path]:
        """Returns the files and folders that trust would let in."""
        places = (*INSTRUCTION_FILES, *RULE_FOLDERS)
        instructions = (path for f in self.folders for path in existing(f, places).values())
        guards = (path for path, f in self.guard_files.items() if f.hooks or f.allows or f.env)
        return [*instructions, *self._pinned().values(), *guards, *self._folders().values()]

    def approved_folders(self, names: Sequence[str] = APPROVED_FOLDERS) -> list[Path]:
        """Returns the approved folders of skills, commands or agents, nearest first.

        A command can make a new folder, but cannot write to an existing one.
        """
        listed = self.digests if LISTS_FOLDERS in self.digests else None
        found = self._folders(names).items() if self.trusted else ()
        return [path for name, path in found if listed is None or name in listed]

    def approves(self, path: Path, part: Part) -> bool:
        """Returns True if a human approved this part of one of `guard_files`, as it is now."""
        key, digest = self._part(path, part)
        return self.trusted and self.digests.get(key) == digest

    def approved(self, name: str) -> bytes | None:
        """Returns a pinned file's contents, if they are the approved ones."""
        if not self.trusted or name not in self.digests or name not in self._pinned():
            return None
        content = read_settings(self.root / name)
        return content if hashlib.sha256(content).hexdigest() == self.digests[name] else None

    def last_approved(self, home: Home, name: str) -> bytes | None:
        """Returns one of `GUARDS` as it was approved, even if it has changed or gone since.

        Only what restricts may be taken from that, so that a change neither adds nor frees.
        """
        if (content := self.approved(name)) is not None:
            return content
        is_here = self.root == self.identity or name in self._pinned()
        return self._copy(home, name) if is_here else None

    def label(self, name: str) -> str:
        """Names what `last_approved` returns, so that nobody looks for it in a changed file."""
        if self.approved(name) is not None:
            return str(self.root / name)
        return f"{self.root / name} (as approved, until you run `tandem trust` again)"

    def last_approved_hooks(self, home: Home, path: Path) -> bytes | None:
        """Does the same for the hooks in one of `guard_files`."""
        return self._copy(home, self._part(path, "hooks")[0]) if path in self.guard_files else None

    def _copy(self, home: Home, key: str) -> bytes | None:
        if not (self.trusted and (digest := self.digests.get(key))):
            return None
        content = read_settings(home.root / COPIES / digest)
        return content if hashlib.sha256(content).hexdigest() == digest else None

    def skipped(self) -> list[Path]:
        """Returns the files and folders that do not load, because they are not approved."""
        if not self.trusted:
            return self.files()
        # A guard that is gone counts too, but not in a worktree, which has only what is committed.
        guards = [name for name in GUARDS if name in self.digests and self.root == self.identity]
        names = dict.fromkeys([*self._pinned(), *guards])
        changed = [self.root / name for name in names if self.approved(name) is None]
        changed += (
            path
            for path, file in self.guard_files.items()
            if (
                (file.hooks or self._part(path, "hooks")[0] in self.digests)
                and not self.approves(path, "hooks")
            )
            or (file.env and not self.approves(path, "env"))
        )
        changed += (path for path in self._gone_hook_files() if path not in self.guard_files)
        folders = self.approved_folders()
        return changed + [path for path in self._folders().values() if path not in folders]

    def where_to_trust(self) -> str:
        """Tells a person where `tandem trust` would approve this project. Blocks."""
        own = (f for f in self.folders[::-1] if find_checkout(f).root in (None, str(self.root)))
        if (folder := next(own, self.root)) == self.cwd:
            return f"in {folder}"
        return f"in {folder}, not in the repository below it, whose own files need a new thread"

    def current_digests(self) -> Digests:
        """Returns what trusting the project now would approve."""
        digests = {LISTS_FOLDERS: PRESENT}
        # What was approved from another working folder stays so.
        for key, digest in self.digests.items():
            path = self.root / (key.rpartition("#")[0] or key)
            is_elsewhere = "#" in key and path not in self.guard_files
            if (is_elsewhere or key.endswith(APPROVED_FOLDERS)) and os.path.exists(path):
                digests[key] = digest
        digests |= dict.fromkeys(self._folders(), PRESENT)
        for path, file in self.guard_files.items():
            digests.update([self._part(path, "hooks")] if file.hooks else [])
            digests.update([self._part(path, "allows")] if file.allows else [])
            digests.update([self._part(path, "env")] if file.env else [])
        pinned = self._pinned().items()
        return digests | {
            name: hashlib.sha256(read_settings(path)).hexdigest() for name, path in pinned
        }

    def _part(self, path: Path, part: Part) -> tuple[str, str]:
        """Returns the key under which the part's digest is stored, and its digest now."""
        file = self.guard_files[path]
        content = file.hooks if part == "hooks" else file.allows
        if part == "env":
            content = repr(file.env).encode()
        return f"{path.relative_to(self.root)}#{part}", hashlib.sha256(content).hexdigest()

    def _folders(self, names: Sequence[str] = APPROVED_FOLDERS) -> dict[str, Path]:
        paths = (path for f in self.folders[::-1] for path in existing(f, names).values())
        return {str(path.relative_to(self.root)): path for path in filter(os.path.isdir, paths)}

    def _pinned(self) -> dict[str, Path]:
        return {name: path for name, path in existing(self.root, PINNED).items() if path.is_file()}


def find_checkout(cwd: Path) -> Checkout:
    """Returns the git checkout around a folder. Blocks."""
    if (repository := find_repository(cwd)) is None:
        return Checkout()
    main = None
    if repository.git_dir != repository.common_dir and repository.acknowledges_root():
        shared = repository.common_dir
        main = str(shared.parent if shared.name == ".git" else shared)
    return Checkout(root=str(repository.root), main=main)


def project_path(key: str) -> Path:
    """Returns the folder that a key of config's `[projects]` names. Blocks."""
    return Path(os.path.realpath(os.path.expanduser(key)))


def find_project(
    home: Home,
    config: Config,
    cwd: Path,
    pinned: Digests | None = None,
    checkout: Checkout | None = None,
) -> Project:
    """Finds the project around `cwd`, and whether it is trusted.

    The nearest config entry at or above `cwd` decides, but none above its repository, so a clone
    inside a trusted folder is not trusted. With `pinned`, the project is trusted with those
    contents, whatever config says. A thread passes the `checkout` that it started in, so that no
    command can move it to another project.
    """
    levels = {
        project_path(key): each.trust_level == "trusted" for key, each in config.projects.items()
    }
    folders = [cwd, *cwd.parents]
    root = identity = next((folder for folder in folders if folder in levels), cwd)
    if (checkout := checkout or find_checkout(cwd)).root:
        root, identity = Path(checkout.root), Path(checkout.main or checkout.root)
        folders = [folder for folder in folders if folder.is_relative_to(root)]
        if identity in levels:
            levels.setdefault(root, levels[identity])
    distrusted = frozenset(folder for folder, trusted in levels.items() if not trusted)
    if pinned is not None:
        servers = _approvals(home).servers.get(str(identity), {})
        return Project(root, cwd, identity, True, True, pinned, servers, distrusted)
    nearest = next((folder for folder in folders if folder in levels), None)
    trusted = nearest is not None and levels[nearest]
    if nearest and nearest != root and not (trusted and levels.get(root)):
        root = identity = nearest
    approvals, key = _approvals(home) if trusted else TrustFile(), str(identity)
    digests, servers = approvals.projects.get(key, {}), approvals.servers.get(key, {})
    return Project(root, cwd, identity, trusted, nearest is not None, digests, servers, distrusted)


def enclosing_projects(home: Home, config: Config, project: Project) -> tuple[Project, ...]:
    """Returns the trusted projects around this one that have config, rules or hooks.

    Those hold inside this project too, or a `git init` in a subfolder would free the next thread
    there from them. Blocks.
    """
    found = {}
    for folder in project.root.parents:
        if existing(folder, (*GUARDS, *GUARD_PLACES)) and folder / ".tandem" != home.root:
            outer = find_project(home, config, folder)
            if outer.trusted and outer.identity != project.identity:
                found[outer.root] = outer
    return tuple(found.values())


def set_trust(home: Home, project: Project, trusted: bool) -> None:
    """Stores a human's decision. Trust approves the project's files as they are now."""
    key = str(project.identity)
    with _changing(home) as approvals:
        approvals.projects[key] = project.current_digests() if trusted else {}
        if not trusted:
            approvals.servers.pop(key, None)
        _keep_copies(home, project if trusted else None, approvals)
    level = "trusted" if trusted else "untrusted"
    set_keys(home, {f"projects.{orjson.dumps(key).decode()}.trust_level": level})


def _keep_copies(home: Home, project: Project | None, approvals: TrustFile) -> None:
    """Copies the project's approved guards, and removes the copies that no project needs."""
    needed = {digest for each in approvals.projects.values() for digest in each.values()}
    contents: list[bytes] = []
    if project:
        paths = filter(os.path.isfile, existing(project.root, GUARDS).values())
        contents += map(read_settings, paths)
        contents += (file.hooks for file in project.guard_files.values() if file.hooks)
    folder = home.root / COPIES
    try:
        for content in contents:
            if (digest := hashlib.sha256(content).hexdigest()) in needed:
                folder.mkdir(mode=0o700, exist_ok=True)
                replace_file(folder / digest, content)
        for path in folder.glob("*"):
            if path.name not in needed:
                path.unlink()
    except OSError as error:
        raise storage_error(folder, error) from error


def enable_server(home: Home, project: Project, name: str, digest: str | None) -> None:
    """Enables a server of `.mcp.json` with this digest, or disables it if there is none."""
    with _changing(home) as approvals:
        servers = approvals.servers.setdefault(str(project.identity), {})
        servers.pop(name, None)
        if digest:
            servers[name] = digest


@contextmanager
def _changing(home: Home) -> Iterator[TrustFile]:
    with lock_folder(home.root):
        approvals = _approvals(home)
        yield approvals
        replace_file(home.root / "trust.json", approvals.model_dump_json().encode())


def _approvals(home: Home) -> TrustFile:
    path = home.root / "trust.json"
    try:
        approvals = TrustFile.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return TrustFile()
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} is damaged. Delete it, and run `tandem trust` again.") from error
    if approvals.format > FORMAT:
        raise ConfigError(
            f"{path} is in format {approvals.format}, which is newer. Upgrade Tandem."
        )
    return approvals


def with_hidden_paths(
    home: Home, config: Config, projects: Sequence[Project], *layers: Values
) -> Config:
    """Adds up the `hidden_paths` of all sources, so that none can show what another hides.

    `projects` holds the thread's project, and then those around it. A project's patterns hold
    whether it is trusted or not, since they can only take something away. Blocks.
    """
    own = [pattern for layer in layers for pattern in layer.get("hidden_paths", ())]
    patterns = [*config.hidden_paths, *own, *_of_project(home, projects[0])]
    # The relative forms stay too, and so follow a subagent into its worktree.
    patterns += [in_project(pattern, str(projects[0].root)) for pattern in patterns]
    for outer in projects[1:]:
        theirs = (*own, *_of_project(home, outer))
        patterns += [in_project(each, str(outer.root)) for each in theirs]
    if not patterns:
        return config
    return config.model_copy(update={"hidden_paths": tuple(dict.fromkeys(patterns))})


def _of_project(home: Home, project: Project) -> list[str]:
    """Returns a project's own `hidden_paths`, both as they are and as they were approved."""
    path = project.root / PROJECT_CONFIG
    content = read_settings(path) if os.path.isfile(path) else b""
    patterns = _hidden_in(content, str(path))
    if (approved := project.last_approved(home, PROJECT_CONFIG)) and approved != content:
        patterns += _hidden_in(approved, project.label(PROJECT_CONFIG))
    return patterns


def _hidden_in(content: bytes, source: str) -> list[str]:
    """Returns a config file's `hidden_paths`, or raises ConfigError if they cannot be read."""
    # An untrusted file that hides nothing is not parsed, so it cannot stop a turn.
    if b"hidden" not in content.replace(b"\0", b"").lower():
        return []
    return list(parse_layer(content, source).values.get("hidden_paths", ()))
