"""Runs git for the daemon, in such a way that no program that a repository names is started."""

import asyncio
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE
from typing import IO

from msgspec import Struct

from tandem_protocol.home import GIT_PATH
from tandem_server.core.errors import TandemError
from tandem_server.core.tasks import run_program

log = logging.getLogger(__name__)

TIMEOUT_S = 60
MAX_OUTPUT_BYTES = 16 << 20
MAX_ERROR_BYTES = 2000
BAD_OPTION = 129
NO_GIT = (
    "git, which diffs and worktrees need, is in no system folder. "
    "Install git 2.38 or later, or link yours into /usr/local/bin."
)

SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.alternateRefsCommand": "true",
    "core.quotePath": "false",
    "commit.gpgSign": "false",
    "tag.gpgSign": "false",
    "log.showSignature": "false",
    "merge.verifySignatures": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "diff.autoRefreshIndex": "false",
    "diff.submodule": "short",
    "status.submoduleSummary": "false",
    "submodule.recurse": "false",
    # A command could lay out a bare repository, with its own config, in any writable folder.
    "safe.bareRepository": "explicit",
}
ENVIRONMENT = {
    "PATH": GIT_PATH,
    "LC_ALL": "C",
    # Git appends these to a reflog, which may be a link to a file that a shell reads.
    "GIT_COMMITTER_NAME": "Tandem",
    "GIT_COMMITTER_EMAIL": "",
    "GIT_EDITOR": ":",
    "GIT_SEQUENCE_EDITOR": ":",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    # No transport is allowed: a partial clone fetches by itself, with the command in its config.
    "GIT_ALLOW_PROTOCOL": "",
}
# These settings have a name that the repository chooses. Each one is looked up and emptied.
DRIVERS = re.compile(r"filter\..*\.(clean|smudge|process|required)|merge\..*\.driver|hook\..*")
# These commands filter no file. All others get a copy of the config, so that a running command
# cannot add a driver to it.
UNFILTERED = ("branch", "config", "for-each-ref", "merge-file", "rev-list", "rev-parse", "worktree")
# With the options that snapshots give them, these read only the config, index and objects.
QUERIES = ("cat-file", "config", "ls-files", "rev-parse")
COPIED = re.compile(r"(core|index|extensions)\.(?!bare$|worktree$|worktreeconfig$)[a-z0-9-]+")
SHARED_DATA = ("objects", "refs", "info", "shallow")
# Git looks into a submodule's files with that submodule's config, which was not searched.
NO_SUBMODULES = "--ignore-submodules=dirty"
DIFFING = ("diff", "diff-files", "diff-index", "diff-tree", "log", "show")
FLAGS = {
    **dict.fromkeys(DIFFING, ("--no-ext-diff", "--no-textconv", NO_SUBMODULES)),
    "status": (NO_SUBMODULES,),
}


class GitError(TandemError):
    """Git is missing, took too long, or failed."""


class GitResult(Struct, frozen=True):
    """The exit status and the output of one git command."""

    status: int
    output: bytes
    complaint: str
    # Git was stopped at the limit, so `status` means nothing.
    cut: bool

    @property
    def text(self) -> str:
        return os.fsdecode(self.output).removesuffix("\n")

    def log_complaint(self) -> str:
        """Logs git's error message, and returns a sentence that says where it is.

        The message is not shown, because git quotes what it cannot parse, and a link can make that
        any file.
        """
        if not self.complaint:
            return ""
        log.warning("git: %r", self.complaint)
        return "Git's message is in daemon.log, in the Tandem home."


async def git(
    cwd: str | Path,
    command: str,
    *arguments: str,
    check: bool = True,
    limit: int = MAX_OUTPUT_BYTES,
) -> GitResult:
    """Runs a git command with hooks, filters and other configured programs turned off.

    Only the config that applies in `cwd` is searched, and an include may depend on the place. So
    never let git work in another work tree: run `worktree add --no-checkout`, then `reset` there.
    """
    listed = await _run(cwd, ["config", "--list", "-z"], SETTINGS, MAX_OUTPUT_BYTES)
    if listed.status or listed.cut:
        advice = "Install git 2.38 or later." if listed.status == BAD_OPTION else "Correct it."
        raise GitError(f"Git cannot read its config in {cwd}. {advice} {listed.log_complaint()}")
    rows = (row.partition("\n") for row in listed.text.split("\0"))
    config = {name: value if has_value else "true" for name, has_value, value in rows}
    settings = SETTINGS | {name: "" for name in config if DRIVERS.fullmatch(name)}
    words = [command, *FLAGS.get(command, ()), *arguments]
    if next(word for word in words if not word.startswith("--")) in UNFILTERED:
        result = await _run(cwd, words, settings, limit)
    else:
        async with _copied_config(cwd, config) as common_dir:
            result = await _run(cwd, words, settings, limit, GIT_COMMON_DIR=common_dir)
    if check and result.status and not result.cut:
        raise GitError(f"`git {command}` failed in {cwd}. {result.log_complaint()}")
    return result


def git_query(cwd: str | Path, *words: str, stdin: bytes = b"", **variables: str) -> bytes:
    """Runs a git command that filters no file's content, and so needs no drivers turned off.

    It blocks.
    """
    assert words[0] in QUERIES
    argv, env = git_command(cwd, ["--no-replace-objects", *words])
    try:
        with _output_file() as output:
            done = subprocess.run(
                argv,
                env=env | variables,
                input=stdin,
                stdout=output,
                stderr=PIPE,
                timeout=TIMEOUT_S,
                start_new_session=True,
            )
            output.seek(0)
            answer = output.read()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitError(f"`git {words[0]}` did not finish in {cwd}: {error}") from None
    if done.returncode:
        complaint = done.stderr[:MAX_ERROR_BYTES].decode(errors="replace").strip()
        where = GitResult(done.returncode, b"", complaint, False).log_complaint()
        raise GitError(f"`git {words[0]}` failed in {cwd}. {where}")
    return answer


def _output_file() -> IO[bytes]:
    """Returns a nameless file. A pipe would stall git whenever another thread holds the GIL."""
    if hasattr(os, "memfd_create"):  # Even on Linux, some builds of Python lack it.
        return open(os.memfd_create("git"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


@asynccontextmanager
async def _copied_config(cwd: str | Path, config: dict[str, str]) -> AsyncIterator[str]:
    """Yields a common folder for git, with the repository's data and only harmless settings."""
    asked = ["rev-parse", "--path-format=absolute", "--git-common-dir"]
    found = await _run(cwd, asked, SETTINGS, MAX_OUTPUT_BYTES)
    if found.status:
        raise GitError(f"Git finds no repository in {cwd}. {found.log_complaint()}")

    def lay_out() -> "tempfile.TemporaryDirectory[str]":
        folder = tempfile.TemporaryDirectory(prefix="tandem-git-")
        for name in SHARED_DATA:
            Path(folder.name, name).symlink_to(Path(found.text, name))
        lines = (_config_line(*pair) for pair in config.items() if COPIED.fullmatch(pair[0]))
        Path(folder.name, "config").write_bytes(os.fsencode("".join(lines)))
        return folder

    try:
        folder = await asyncio.to_thread(lay_out)
    except OSError as error:
        raise GitError(f"Cannot make a temp folder for git: {error.strerror}.") from error
    try:
        yield folder.name
    finally:
        await asyncio.to_thread(folder.cleanup)


def _config_line(name: str, value: str) -> str:
    section, key = name.split(".")
    escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'[{section}] {key} = "{escaped}"\n'


def git_command(
    cwd: str | Path, words: list[str], settings: dict[str, str] = SETTINGS
) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments and the variables that run the system's git with these settings."""
    if not (program := shutil.which("git", path=GIT_PATH)):
        raise GitError(NO_GIT)
    env = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
    # Unlike `-c`, these take a name with `=` in it.
    for number, (name, value) in enumerate(settings.items()):
        env |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
    env |= ENVIRONMENT | {"GIT_CONFIG_COUNT": str(len(settings))}
    # A git that is too old for those variables refuses this option, and so runs nothing unsafely.
    guard = "--config-env=tandem.settings=GIT_CONFIG_COUNT"
    return [program, guard, "--no-pager", "-C", str(cwd), *words], env


async def _run(
    cwd: str | Path, words: list[str], settings: dict[str, str], limit: int, **variables: str
) -> GitResult:
    argv, env = git_command(cwd, words, settings)
    try:
        done = await run_program(
            argv,
            env | variables,
            timeout_s=TIMEOUT_S,
            max_bytes=limit,
            max_error_bytes=MAX_ERROR_BYTES,
        )
    except TimeoutError:
        raise GitError(
            f"`git {words[0]}` took over {TIMEOUT_S} s in {cwd}. Run it there to see why."
        ) from None
    except OSError as error:
        raise GitError(f"Cannot run git: {error.strerror}. Install git 2.38 or later.") from None
    complaint = done.errors.decode(errors="replace").strip()
    return GitResult(done.status, done.output, complaint, done.cut)
