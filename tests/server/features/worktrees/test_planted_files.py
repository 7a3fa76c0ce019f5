"""What a command can plant in a workspace makes the daemon's git neither run nor show anything."""

import os

import pytest

from support.watching import git
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.errors import TandemError
from tandem_server.workspace import git as running
from tandem_server.workspace.uncommitted import uncommitted_diff


@pytest.fixture
def ran(tmp_path):
    return tmp_path / "ran"


def plant(path, ran):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n: > {ran}\n")
    path.chmod(0o755)
    return path


async def test_a_git_in_an_active_virtualenv_is_not_run(worktrees, origin, ran, monkeypatch):
    planted = plant(origin / ".venv/bin/git", ran)
    monkeypatch.setenv("PATH", f"{planted.parent}:{os.environ['PATH']}")

    made = await worktrees.create(origin)

    assert (made.path / "lines").exists() and not ran.exists()


async def test_a_filter_that_appears_as_git_starts_is_not_run(
    worktrees, origin, home, ran, monkeypatch
):
    """As a live process would have it, with the best of luck: only a listing misses the filter."""
    (origin / ".gitattributes").write_text("* filter=late\n")
    git(origin, "add", ".")
    git(origin, "commit", "-m", "Attributes")
    (origin / "src/app.py").write_text("changed\n")
    config, run = origin / ".git/config", running._run
    plain, spy = config.read_text(), plant(origin.with_name("spy"), ran)

    def racing(cwd, words, *rest, **options):
        late = f'[filter "late"]\nclean = {spy}\nsmudge = {spy}\n'
        config.write_text(plain + ("" if "--list" in words else late))
        return run(cwd, words, *rest, **options)

    monkeypatch.setattr(running, "_run", racing)

    diff = await uncommitted_diff(str(origin), Boundaries.of(home, {}))
    made = await worktrees.create(origin, carry=True)

    assert not ran.exists()
    assert "+changed" in diff and (made.path / "src/app.py").read_text() == "changed\n"


async def test_gits_complaint_about_a_linked_file_stays_in_the_log(worktrees, origin, home, caplog):
    home.root.mkdir()
    home.owner_token.write_text("the-owners-token\n")
    git(origin, "config", "core.useReplaceRefs", "false")
    git(origin, "config", "core.warnAmbiguousRefs", "false")
    (origin / ".git/HEAD").write_text(git(origin, "rev-parse", "HEAD"))
    (origin / ".git/packed-refs").symlink_to(home.owner_token)

    with pytest.raises(TandemError) as caught:
        await worktrees.create(origin)

    assert "the-owners-token" not in str(caught.value)
    assert "daemon.log" in str(caught.value) and "packed-refs" in caplog.text


async def test_the_repository_chooses_no_word_of_a_reflog(worktrees, origin):
    git(origin, "config", "user.name", "$(planted)")

    made = await worktrees.create(origin)

    line = (origin / ".git/logs/refs/heads" / made.branch).read_text()
    assert " Tandem " in line and "planted" not in line


@pytest.mark.parametrize(
    "command",
    ["sparse-checkout set src", "update-index --split-index", 'config core.excludesFile a"\\b'],
)
async def test_the_copy_of_the_config_keeps_what_git_needs(worktrees, origin, home, command):
    git(origin, *command.split())
    (origin / "src/app.py").write_text("changed\n")

    diff = await uncommitted_diff(str(origin), Boundaries.of(home, {}))
    made = await worktrees.create(origin, carry=True)

    assert diff.count("diff --git") == 1 and "+changed" in diff
    assert (made.path / "src/app.py").read_text() == "changed\n"
    assert git(made.path, "status", "--porcelain") == ""
