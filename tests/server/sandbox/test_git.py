"""Git's data in each layout: read-only, writable by one escalation, and watched."""

import os

import pytest

from tandem_server.core.repository import find_repository
from tandem_server.sandbox.denials import denial_hint
from tandem_server.sandbox.git_config import is_harmless_change
from tandem_server.sandbox.protected import changed, fingerprint

COMMIT = "echo text > new && git add new && git commit -qm second"


@pytest.fixture(params=["clone", "subfolder", "worktree", "submodule"])
def tree(request, tmp_path, git, make_repository):
    main = make_repository(tmp_path / "main")
    match request.param:
        case "clone":
            return main
        case "subfolder":
            (main / "sub").mkdir()
        case "worktree":
            git(main, "worktree", "add", tmp_path / "linked")
            return tmp_path / "linked"
        case "submodule":
            git(main, "submodule", "add", make_repository(tmp_path / "library"), "sub")
    return main / "sub"


def git_path(git, tree, name):
    return (tree / git(tree, "rev-parse", "--git-path", name).strip()).resolve()


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
async def test_a_commit_works_or_takes_one_escalation(kind, open_shell, tree, git):
    shell = await open_shell(kind)
    status = await shell.status()
    await shell.ok("git status && git log && git diff", workspace=tree)

    if status.protects_git or not (tree / ".git").is_dir():
        output = await shell.fails(COMMIT, workspace=tree)
        assert '"git"' in denial_hint(output, shell.authority(workspace=tree), status)
    await shell.ok(COMMIT, workspace=tree, git=True)

    assert git(tree, "log", "--format=%s") == "second\nfirst\n"
    await shell.fails("touch ../beside", workspace=tree, git=True)


async def test_config_and_hooks_stay_protected_from_an_escalated_command(bubblewrap, tree, git):
    hooks, config = git_path(git, tree, "hooks"), git_path(git, tree, "config")
    attempts = [f"touch {hooks}/pre-commit", f"mv {hooks} {hooks}2", f"echo >> {config}"]
    attempts += [bubblewrap.python(f"import os; os.rename('{config.parent}', '{config.parent}2')")]
    if (tree / ".git").is_file():
        attempts += ["echo gitdir: . > .git", "rm .git"]
    await bubblewrap.ok("true", workspace=tree, git=True)
    git(tree, "config", "set.outside", "yes")
    before = fingerprint(tree)

    for attempt in attempts:
        await bubblewrap.fails(attempt, workspace=tree, git=True)
    output = await bubblewrap.fails("git config core.pager x", workspace=tree, git=True)

    assert changed(before, fingerprint(tree)) == []
    authority = bubblewrap.authority(workspace=tree, git=True)
    assert '"require_escalated"' in denial_hint(output, authority, await bubblewrap.status())


async def test_a_submodules_link_is_read_only(bubblewrap, tmp_path, git, make_repository):
    main = make_repository(bubblewrap.workspace)
    await bubblewrap.ok("true")
    git(main, "submodule", "add", make_repository(tmp_path / "library"), "vendor/library")

    await bubblewrap.fails("echo gitdir: . > vendor/library/.git || mv vendor moved")
    await bubblewrap.fails("touch .git/modules/vendor/library/hooks/post-commit", git=True)
    await bubblewrap.ok("touch vendor/library/file")


@pytest.mark.parametrize(
    "forgery",
    [
        "echo gitdir: ../other/.git > .git",
        "ln -s ../other/.git .git",
        "mkdir .git; cd .git; touch HEAD; echo $PWD > gitdir; echo ../../other/.git > commondir",
        "mkdir .git; cd .git; touch HEAD; echo $PWD > gitdir; echo ../.. > commondir",
    ],
)
async def test_a_forged_link_opens_no_other_folder(bubblewrap, tmp_path, make_repository, forgery):
    other = make_repository(tmp_path / "other")
    await bubblewrap.ok(forgery)
    await bubblewrap.fails(f"touch {other}/.git/planted", git=True)


def test_changes_to_config_and_hooks_are_noticed_and_commits_are_not(tree, git):
    hooks, config = git_path(git, tree, "hooks"), git_path(git, tree, "config")
    (tree / "husky").mkdir()
    before = fingerprint(tree)
    git(tree, "commit", "--allow-empty", "-m", "second")
    assert changed(before, fingerprint(tree)) == []

    (hooks / "pre-push").write_text("true")
    git(tree, "config", "core.hooksPath", tree / "husky")
    assert changed(before, fingerprint(tree)) == [config, hooks / "pre-push"]

    before = fingerprint(tree)
    (hooks / "pre-push").chmod(0o755)
    (tree / "husky" / "pre-commit").write_text("true")
    assert set(changed(before, fingerprint(tree))) == {
        hooks / "pre-push",
        tree / "husky" / "pre-commit",
    }


def test_a_worktree_that_comes_or_goes_is_no_change_unless_it_is_redirected(
    tmp_path, git, make_repository
):
    main = make_repository(tmp_path / "main")
    without = fingerprint(main)
    git(main, "worktree", "add", tmp_path / "side")
    assert changed(without, present := fingerprint(main)) == []
    (link := main / ".git/worktrees/side/commondir").write_text("../../../../other\n")
    assert changed(present, fingerprint(main)) == [link]
    link.unlink()
    (config := link.with_name("config")).write_text("[core]\n\tpager = x\n")
    assert changed(present, fingerprint(main)) == [config]
    config.unlink()
    link.write_text("../..\n")
    git(main, "worktree", "remove", tmp_path / "side")
    assert changed(present, fingerprint(main)) == []


@pytest.mark.parametrize("text", ["../.. \n", " ../..", "../..\t", "..\0/..", "\n../.."])
def test_a_commondir_is_read_as_git_reads_it(tmp_path, git, make_repository, text):
    main = make_repository(tmp_path / "main")
    git(main, "worktree", "add", tmp_path / "side")
    before = fingerprint(main)
    (link := main / ".git/worktrees/side/commondir").write_text(text)
    assert changed(before, fingerprint(main)) == [link]
    assert find_repository(tmp_path / "side").common_dir != main / ".git"


def test_a_new_or_redirected_repository_is_noticed(workspace, make_repository):
    before = fingerprint(workspace)
    assert changed(before, fingerprint(make_repository(workspace))) == []

    (inner := workspace / "inner").mkdir()
    before = fingerprint(inner)
    assert changed(before, fingerprint(make_repository(inner))) == []
    config = inner / ".git" / "config"
    plain = config.read_text()
    for extra in ("[core]\nfsmonitor = x", "[core] pager = x", "[include]\npath = x", "[user]x"):
        config.write_text(f"{plain}{extra}\n")
        assert changed(before, fingerprint(inner)) == [config]

    before = fingerprint(workspace)
    (workspace / ".git" / "commondir").write_text("../elsewhere")
    assert workspace / ".git" / "commondir" in changed(before, fingerprint(workspace))


CONFIG = b'[remote "origin"]\n\turl = /r\n[branch "a"]\n\tremote = origin\n\tdescription = Mine\n'


@pytest.mark.parametrize(
    ("after", "harmless"),
    [
        (CONFIG + b'[branch "b"]\n\tremote = origin\n\tmerge = refs/heads/b\n', True),
        (CONFIG + b'[branch "b"]\n\tremote = .\n\trebase = true\n[user]\n\tname = N\n', True),
        (CONFIG.replace(b'"a"', b'"renamed"'), True),
        (CONFIG.partition(b"[branch")[0], True),
        (CONFIG + b'[branch "b"]\n\tremote = planted\n', False),
        (CONFIG + b"\tpushRemote = ./planted\n", False),
        (CONFIG + b"\tmergeOptions = -s planted\n", False),
        (CONFIG + b'[branch "b"] [core] fsmonitor = x\n', False),
        (CONFIG + b'[user]\n\tname = "N; Jr."\n', True),
        (CONFIG + b'[user]\n\tname = "x\n', False),
        (CONFIG + b'[user]\n\temail = "a" "b\n', False),
        (CONFIG + b'[branch "b"]\n\tmerge = "a"b"\n', False),
        (CONFIG + b"[user]\n\tsigningKey = x\n", False),
        (CONFIG.replace(b"/r", b"./planted"), False),
    ],
)
def test_only_tracking_and_the_users_name_may_change_in_a_config(after, harmless):
    assert is_harmless_change(CONFIG, after) is harmless


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
async def test_a_git_command_leaves_nothing_that_git_would_run_later(
    kind, open_shell, git, make_repository
):
    shell = await open_shell(kind)
    here = make_repository(shell.workspace)
    data, config = here / ".git", (here / ".git/config").read_text()
    plants = """
        git init -q nested && git -C nested commit -q --allow-empty -m n && git add nested
        git init -q --bare .git/modules/library
        mkdir .git/rebase-merge .git/remotes; echo 'URL: ./nested' > .git/remotes/origin
        echo 'exec touch ran' > .git/rebase-merge/git-rebase-todo
        echo planted > .git/rebase-merge/strategy
        ln -s ~/.bashrc .git/ORIG_HEAD
        git config core.fsmonitor 'touch ran'
        echo broken > .git/HEAD
        mkfifo fifo; setsid sh -c 'exec 3<>fifo; echo > up; read line <&3' &
        until test -e up; do :; done
    """

    process = await shell.run(plants, git=True, tracking=True)

    left = "modules/library remotes rebase-merge/git-rebase-todo rebase-merge/strategy ORIG_HEAD"
    assert [name for name in left.split() if os.path.lexists(data / name)] == []
    assert (data / "config").read_text() == config
    assert git(here, "ls-files") == "" and git(here, "log", "--format=%s") == "first\n"
    assert "git-rebase-todo" in process.put_back and "out of the index" in process.put_back
    with pytest.raises(OSError, match="No such device"):  # Its reader has gone.
        os.open(here / "fifo", os.O_WRONLY | os.O_NONBLOCK)


async def test_a_rebase_that_stops_at_a_conflict_goes_on(bubblewrap, git, make_repository):
    here = make_repository(bubblewrap.workspace)
    git(here, "branch", "-m", "main")
    diverge = "git switch -qc side; echo a > f; git add f; git commit -qm a; git switch -q main"
    diverge += "; echo b > f; git add f; git commit -qm b; git rebase side"

    assert (await bubblewrap.run(diverge, git=True)).put_back is None
    await bubblewrap.ok("echo c > f; git add f; git rebase --continue", git=True)

    assert git(here, "log", "--format=%s").split() == ["b", "a", "first"]


async def test_a_new_worktree_that_only_seems_to_share_the_config_is_removed(
    bubblewrap, tmp_path, make_repository
):
    main = make_repository(tmp_path / "main")
    folder = main / ".git/worktrees/side"
    line = f"mkdir -p {folder} && cp .git/HEAD {folder} && echo '../.. ' > {folder}/commondir"
    await bubblewrap.run(line, workspace=main, git=True)
    assert folder.parent.exists() and not folder.exists()


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
@pytest.mark.parametrize("escalated", [False, True])
async def test_no_repository_can_be_planted_in_a_submodule_that_is_not_checked_out(
    kind, escalated, open_shell, tmp_path, git, make_repository
):
    shell = await open_shell(kind)
    main = make_repository(shell.workspace)
    git(main, "submodule", "add", make_repository(tmp_path / "library"), "used")
    commit = git(main, "rev-parse", "HEAD").strip()
    names = ["vendor/empty", "missing", "copied", "used/inner"]
    for name in names:
        top, path = (main / "used", "inner") if name == "used/inner" else (main, name)
        git(top, "update-index", "--add", "--cacheinfo", f"160000,{commit},{path}")
        if name != "missing":
            (main / name).mkdir(parents=True)
    (main / "copied/source").touch()
    plant = "git init -q $n && git -C $n config core.fsmonitor 'touch ~/ran'"

    await shell.ok("rm .gitmodules && touch copied/built")
    await shell.ok(f"for n in {' '.join(names)}; do {plant}; done; true", git=escalated)

    assert [name for name in names if (main / name / ".git").exists()] == []
    assert "vendor/empty" in git(main, "ls-files")


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
@pytest.mark.parametrize("top", [".", "used"])
async def test_a_submodule_that_is_added_later_is_protected_too(
    kind, top, open_shell, tmp_path, git, make_repository
):
    shell = await open_shell(kind)
    main = make_repository(shell.workspace)
    git(main, "submodule", "add", make_repository(tmp_path / "library"), "used")
    listed = f"cd {top} && git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),"
    plant = "git init -q $n && git -C $n config core.fsmonitor 'touch ~/ran'"

    await shell.ok(f"n={top}/early; {plant}")
    await shell.ok(f"{listed}early", git=True)
    await shell.ok(f"{listed}late", git=True)
    await shell.ok(f"n={top}/late; {plant}")

    git(main, "status")
    assert not (tmp_path / "user/ran").exists() and "late" in git(main / top, "ls-files")


@pytest.mark.parametrize("link", ["", "gitdir: ../.git/modules/used "])
async def test_a_removed_submodule_cannot_come_back_with_other_git_data(
    link, bubblewrap, tmp_path, git, make_repository
):
    main = make_repository(bubblewrap.workspace)
    git(main, "submodule", "add", make_repository(tmp_path / "library"), "used")
    git(main, "rm", "--cached", "used")
    (main / "used/.git").unlink()
    plant = f"echo '{link}' > used/.git" if link else "git init -q used"

    await bubblewrap.ok(plant)
    add = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),used"
    await bubblewrap.ok(add, git=True)

    assert "used" not in git(main, "ls-files")


async def test_only_a_change_of_submodules_in_the_index_ends_a_sandbox(
    bubblewrap, git, make_repository
):
    main = make_repository(bubblewrap.workspace)
    (main / "empty").mkdir()
    commit = git(main, "rev-parse", "HEAD").strip()
    git(main, "update-index", "--add", "--cacheinfo", f"160000,{commit},empty")
    await bubblewrap.ok("touch /dev/shm/same new")
    git(main, "add", "new")
    await bubblewrap.ok("test -e /dev/shm/same")
    await bubblewrap.ok("touch own", workspace=main / "empty")
