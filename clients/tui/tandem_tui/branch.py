"""Reads the git branches of a folder, for the status line, the list of threads and /review."""

import shutil
import subprocess
from contextlib import suppress

from tandem_protocol.home import GIT_PATH


def branch_of(cwd: str) -> str:
    """Returns the branch, or "" if there is none. It blocks."""
    return _git(cwd, "branch", "--show-current")


def other_branches(cwd: str) -> list[str]:
    """Returns the other local and remote branches, the latest commit first. It blocks."""
    other = "%(if)%(HEAD)%(then)%(else)%(if)%(symref)%(then)%(else)%(refname:short)%(end)%(end)"
    listing = ("for-each-ref", "--sort=-committerdate", f"--format={other}")
    return _git(cwd, *listing, "refs/heads", "refs/remotes").split()


def _git(cwd: str, *arguments: str) -> str:
    if not (git := shutil.which("git", path=GIT_PATH)):
        return ""
    command = [git, "-C", cwd, *arguments]
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
        return done.stdout.decode(errors="replace").strip()
    return ""
