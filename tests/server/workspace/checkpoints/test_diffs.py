import subprocess

import pytest

from support.watching import git as plain_git
from tandem_server.workspace.git import GitError, git
from tandem_server.workspace.git_diff import CUT, MAX_DIFF_CHARS
from tandem_server.workspace.uncommitted import uncommitted_diff


def uncommitted(bench):
    return uncommitted_diff(str(bench.root), bench.boundaries)


async def test_git_can_apply_a_turns_diff_in_reverse(bench):
    bench.sh(r"seq 30 > long; printf 'a\r\nb' > crlf; echo x > gone; echo x > tool; echo x > swap")
    start = bench.state()
    files = await bench.turn(
        "*** Update File: long\n 3\n-4\n+four",
        r"""sed s/28/x/ long > t; mv t long; printf 'a\r\nc' > crlf; rm gone swap; chmod +x tool
        touch empty; ln -s long swap; echo 1 > 'a b'; echo 1 > "$(printf 'q"\n\377')" """,
    )
    diff = await bench.diff(files)
    assert "diff --git a/long b/long\n--- a/long\n+++ b/long\n@@ -1,7 +1,7 @@\n 1\n" in diff
    subprocess.run(["git", "apply", "-R"], input=diff.encode(), cwd=bench.root, check=True)
    assert {name: content for name, (_, content) in bench.state().items()} == {
        name: content for name, (_, content) in start.items()
    }


async def test_binary_files_are_named_and_long_diffs_are_cut(repo):
    files = await repo.turn(r"printf '\0' > a.bin; seq 200000 > big")
    diffs = [await repo.diff(files), await uncommitted(repo)]
    repo.sh("seq 900000 > big; git add .")
    for diff in [*diffs, await uncommitted(repo)]:
        assert "Binary files /dev/null and b/a.bin differ\n" in diff
        assert diff.endswith(f"\n{CUT}") and len(diff) <= MAX_DIFF_CHARS + len(CUT)


async def test_uncommitted_changes_include_untracked_files_and_no_hidden_ones(project, bench_with):
    repo = bench_with("project", "project/state")
    repo.sh("""
        echo same > same; git add same; git -c user.name=t -c user.email=t@t.invalid commit -qm Add
        mkdir -p state .ssh d/.anet; echo SECRET | tee state/key .ssh/key d/.anet/key > skipped
        echo skipped > .gitignore; echo staged > staged; git add staged .ssh; echo new > d/new
        echo more >> README.md; touch -t 200001010000 same
    """)
    state = repo.state()
    diff = await uncommitted_diff(str(project / "d"), repo.boundaries)
    headers = [line.split(" b/")[1] for line in diff.splitlines() if line.startswith("diff ")]
    assert headers == ["README.md", "staged", ".gitignore", "d/new"]
    assert "+more\n" in diff and "+new\n" in diff
    assert repo.state() == state


async def test_a_folder_without_git_is_refused_and_one_without_commits_is_not(bench):
    with pytest.raises(GitError, match="not in a git work tree"):
        await uncommitted(bench)
    bench.sh("git init -q; echo 1 > a; git add a; echo 2 > b")
    diff = await uncommitted(bench)
    assert "+1\n" in diff and "+2\n" in diff


async def test_git_runs_no_program_that_a_repository_names(repo, tmp_path, monkeypatch):
    log, spy = tmp_path / "ran", tmp_path / "spy"
    spy.write_text(f'#!/bin/sh\necho "$0 $*" >> {log}\n')
    spy.chmod(0o755)
    repo.sh("git init -q sub; echo 1 > sub/f; echo '* filter=a=b diff=d' > sub/.gitattributes")
    repo.sh("cp sub/.gitattributes .")
    for folder in (repo.root / "sub", repo.root):
        plain_git(folder, "add", ".")
        plain_git(folder, "commit", "-m", "Add")
    plain_git(repo.root / "sub", "config", "filter.own.clean", str(spy))
    repo.sh("echo '* filter=own' > sub/.git/info/attributes; echo 2 > sub/f; echo 2 > README.md")
    keys = "core.fsmonitor core.pager diff.external diff.d.textconv diff.d.command"
    for key in [*keys.split(), *(f"filter.a=b.{k}" for k in ("clean", "smudge"))]:
        plain_git(repo.root, "config", key, str(spy))
    plain_git(repo.root, "config", "filter.a=b.required", "true")
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        (repo.root / ".git/hooks" / hook).symlink_to(spy)
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))

    assert "+2\n" in await uncommitted(repo)
    assert (await git(repo.root, "status", "--porcelain")).text == " M README.md"
    assert "+2" in (await git(repo.root, "diff")).text
    assert "+A project." in (await git(repo.root, "log", "-p")).text
    await git(repo.root, "worktree", "add", "--no-checkout", "-b", "side", "../side")
    await git(tmp_path / "side", "reset", "--hard")
    assert (tmp_path / "side/README.md").read_text() == "A project.\n"
    with pytest.raises(GitError, match="`git show` failed"):
        await git(repo.root, "show", "no-such-commit")
    assert not log.exists()
    monkeypatch.delenv("GIT_DIR")
    plain_git(repo.root, "status")
    assert log.exists()


async def test_a_git_that_would_ignore_the_safe_settings_is_refused(tmp_path, monkeypatch):
    """Before 2.31, git reads no settings from GIT_CONFIG_COUNT, and knows no --config-env."""
    old = tmp_path / "git"
    old.write_text(
        '#!/bin/sh\ncase "$1" in --config-env*) echo "unknown option: $1" >&2; exit 129;; esac\n'
        f': > "{tmp_path}/ran"\n'
    )
    old.chmod(0o755)
    monkeypatch.setattr("tandem_server.workspace.git.GIT_PATH", str(tmp_path))

    with pytest.raises(GitError, match=r"Install git 2\.38 or later"):
        await git(tmp_path, "status")
    assert not (tmp_path / "ran").exists()
