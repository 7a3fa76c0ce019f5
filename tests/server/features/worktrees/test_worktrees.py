import asyncio
import os
import shutil
import subprocess
from pathlib import Path
from string import Template

import pytest

from support.watching import git
from tandem_protocol.home import Home
from tandem_server.core.errors import NotFound, TandemError
from tandem_server.core.repository import checkout_of, find_repository
from tandem_server.features.worktrees.records import Applied, UnappliedWork, WorktreeError
from tandem_server.features.worktrees.registry import Worktrees

TOOLS = """
commit() { git add -A; git -c user.name=t -c user.email=t@example.invalid commit -qm "$1"; }
swap() { sed "s/^$1/$2/" "${3:-lines}" > .new; cat .new > "${3:-lines}"; rm .new; }
"""


def sh(folder, script):
    subprocess.run(["sh", "-ec", TOOLS + script], cwd=folder, check=True)


def files(top):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {
        str(path.relative_to(top)): (path.lstat().st_mode, content(path))
        for path in top.rglob("*")
        if path.relative_to(top).parts[0] != ".git"
    }


def traces(origin, home):
    """All that a worktree consists of."""
    folders = [*home.root.glob("worktrees/*"), *Path.home().glob("**/worktrees/*/*")]
    return git(origin, "for-each-ref"), git(origin, "worktree", "list"), folders


async def status(worktrees, name):
    return next(s for s in (await worktrees.list()).worktrees if s.worktree.name == name)


async def test_it_starts_from_here_and_is_its_own_checkout(worktrees, origin, home, tmp_path):
    sh(origin, "git checkout -qb topic; touch one; commit 1; touch two; commit 2; touch dirty")
    (tmp_path / "link").symlink_to(origin / "src")

    made = await worktrees.create(tmp_path / "link", "fix")

    assert (made.origin, made.cwd, made.branch) == (origin, made.path / "src", "tandem-fix")
    assert made.base == git(origin, "rev-parse", "topic").strip()
    assert files(origin).keys() - files(made.path).keys() == {"dirty"}
    assert git(made.path, "status", "-sb") == "## tandem-fix\n"
    assert made.path.is_relative_to(Path.home()) and find_repository(made.cwd).acknowledges_root()
    places = (tmp_path / "link", origin / "src", made.cwd, tmp_path)
    assert [*map(checkout_of, places)] == [origin, origin, made.path, tmp_path.resolve()]
    restarted = Worktrees(home)
    for cwd, expected in ((None, [made]), (origin, [made]), (made.cwd, [made]), (tmp_path, [])):
        assert [s.worktree for s in (await restarted.list(cwd)).worktrees] == expected
    assert not (await status(restarted, "fix")).unapplied
    assert (await Worktrees(Home(tmp_path / "other")).list()).worktrees == []


async def test_carried_changes_are_the_base(worktrees, origin):
    sh(origin, "swap 1$ one; git add lines; swap 2$ two; rm README.md; ln -s lines link")
    sh(origin, "rm -r src; echo x > src; chmod +x src; mkdir .anet; echo t > .anet/token")
    index = (origin / ".git/index").read_bytes()

    made = await worktrees.create(origin, carry=True)

    assert files(made.path) == {k: v for k, v in files(origin).items() if ".anet" not in k}
    assert made.left_out == (".anet/token",)
    assert git(made.path, "status", "-s") == (await worktrees.diff(made.name)).text == ""
    assert git(origin, "rev-parse", f"{made.base}^") == git(origin, "rev-parse", "HEAD")
    git(origin, "fsck", "--strict")
    sh(made.path, "swap two TWO")
    assert await worktrees.apply(made.name) == Applied(True, ["lines"], [], [])
    assert (origin / "lines").read_text().startswith("one\nTWO\n3\n")
    assert (origin / ".git/index").read_bytes() == index
    assert await worktrees.remove(made.name) is None


async def test_only_plain_ignored_files_are_copied(worktrees, origin, tmp_path):
    sh(tmp_path, "mkdir outside; echo private > outside/key")
    sh(origin, "mkdir -p cache/.anet; echo a > a.local; chmod 600 a.local; echo b > src/b.local")
    sh(origin, "touch cache/c cache/.anet/token untracked; ln -s ../../outside cache/folder")
    sh(origin, "ln -s ../outside/key key.local; echo .env >> .gitignore; echo K=v > .env")

    patterns = ["*.local", "cache/", "untracked", "/.env", "absent"]
    made = await worktrees.create(origin, copy=patterns)

    extra = files(made.path).keys() - {"README.md", "lines", "src", "src/app.py", ".gitignore"}
    assert extra == {"a.local", "cache", "cache/c", ".env"}
    assert files(made.path)["a.local"] == (0o100600, b"a\n")
    assert made.left_out == ("cache/.anet/token", "cache/folder", "key.local")
    assert (await worktrees.diff(made.name)).text == ""


async def test_a_failure_names_its_cause_and_leaves_nothing(worktrees, origin, home, tmp_path):
    sh(tmp_path, "mkdir plain; git init -q unborn")
    await worktrees.create(origin, "taken")
    git(origin, "branch", "tandem-mine")
    before = traces(origin, home)
    for cwd, options, cause in (
        (tmp_path / "plain", {}, "not in a git work tree"),
        (origin / ".git", {}, "not in a git work tree"),
        (tmp_path / "unborn", {}, "no commit"),
        (tmp_path / "absent", {}, "not a folder"),
        (origin, {"name": "../up"}, "cannot name"),
        (origin, {"name": ""}, "cannot name"),
        (origin, {"name": "taken"}, "is taken"),
        (origin, {"name": "mine"}, "exists already"),
        (origin, {"copy": ["../x"]}, "worktrees.copy_files"),
    ):
        with pytest.raises(WorktreeError, match=cause):
            await worktrees.create(cwd, **options)
        assert traces(origin, home) == before

    making = asyncio.create_task(worktrees.create(origin, "cancelled"))
    while not (making.done() or (home.root / "worktrees/cancelled").exists()):
        await asyncio.sleep(0)
    making.cancel()
    await asyncio.wait([making])
    assert making.cancelled() and traces(origin, home) == before

    blob = git(origin, "rev-parse", "HEAD:lines").strip()
    (origin / ".git/objects" / blob[:2] / blob[2:]).unlink()
    with pytest.raises(TandemError, match="git reset"):
        await worktrees.create(origin)
    assert traces(origin, home) == before
    with pytest.raises(NotFound):
        await worktrees.diff("../worktrees/taken")


async def test_every_kind_of_change_is_shown_and_applied(worktrees, origin, tmp_path):
    sh(origin, "mkdir -p gone/deep tree/deep; touch gone/deep/f tree/deep/f flat; commit More")
    made = await worktrees.create(origin)
    sh(made.path, "swap 1$ one; echo forced > f.local; git add -f f.local; commit Work")
    sh(made.path, "git mv README.md 'read me'; chmod +x src/app.py; ln -s lines link; rm -r gone")
    sh(made.path, "rm -r tree flat; echo t > tree; mkdir flat; echo é > 'flat/-[é]*'")
    shutil.copytree(origin, tmp_path / "patched")
    (tmp_path / "patch").write_text((await worktrees.diff(made.name)).text)
    git(tmp_path / "patched", "apply", "../patch")
    assert files(tmp_path / "patched") == files(made.path)
    (made.path / "binary").write_bytes(b"\0\xff")
    index, head = (origin / ".git/index").read_bytes(), git(origin, "rev-parse", "HEAD")

    assert (await worktrees.apply(made.name)).applied

    assert files(origin) == files(made.path)
    assert ((origin / ".git/index").read_bytes(), git(origin, "rev-parse", "HEAD")) == (index, head)
    assert await worktrees.apply(made.name) == Applied(True, [], [], [])
    assert files(origin) == files(made.path)
    assert "+one" in (await worktrees.diff(made.name)).text


async def test_parallel_work_on_one_file_merges_and_can_go_on(worktrees, origin, home):
    made = await asyncio.gather(*(worktrees.create(origin) for _ in range(3)))
    assert len({each.path for each in made}) == 3
    first, second, _ = made
    sh(first.path, "swap 1$ first; echo new > new")
    sh(second.path, "swap 20$ second; chmod +x lines; commit Second")
    sh(origin, "swap 10$ mine; chmod 600 lines")

    results = await asyncio.gather(worktrees.apply(first.name), worktrees.apply(second.name))

    def words():
        return [line for line in (origin / "lines").read_text().split() if not line.isdigit()]

    assert [result.changed for result in results] == [["lines", "new"], ["lines"]]
    assert words() == ["first", "mine", "second"]
    assert (origin / "lines").stat().st_mode == 0o100700
    sh(origin, "swap second improved")
    sh(first.path, "git checkout -q lines; rm new")
    sh(second.path, "swap 5$ later")
    for each in made:
        assert (await Worktrees(home).apply(each.name)).applied
    assert words() == ["later", "mine", "improved"] and not (origin / "new").exists()


async def test_conflicts_are_all_named_and_change_nothing(worktrees, origin, tmp_path):
    sh(origin, r"printf '\0001' > binary; commit Binary; mkdir ../outside")
    made = await worktrees.create(origin)
    sh(made.path, r"swap 5$ theirs; echo a > both; rm README.md; printf '\0002' > binary")
    sh(made.path, "echo fine > fine; mkdir out; echo x > out/file; echo x > full")
    sh(origin, r"swap 5$ ours; echo b > both; echo more >> README.md; printf '\0003' > binary")
    sh(origin, "ln -s ../outside out; mkdir full; touch full/mine")
    before = files(origin)

    result = await worktrees.apply(made.name)

    conflicts = ["README.md", "binary", "both", "full", "lines", "out/file"]
    assert result == Applied(False, [], conflicts, [], ["both", "lines"], result.texts)
    assert files(origin) == before and files(tmp_path / "outside") == {}


async def test_converted_line_ends_are_no_change(worktrees, origin):
    sh(origin, "echo '* text eol=crlf' > .gitattributes; commit Attributes")
    made = await worktrees.create(origin)
    assert (made.path / "lines").read_bytes().startswith(b"1\r\n")
    sh(made.path, "touch -t 200001010000 README.md; swap 7 seven")

    assert (await worktrees.diff(made.name)).text.count("\n+") == 2
    assert await worktrees.apply(made.name) == Applied(True, ["lines"], [], [])
    assert b"\n6\nseven\n8\n" in (origin / "lines").read_bytes()


async def test_the_contents_of_a_worktree_are_not_trusted(worktrees, origin, tmp_path):
    ran = tmp_path / "ran"
    sh(origin, f"printf '#!/bin/sh\ntouch {ran}' > ../mark; chmod +x ../mark")
    sh(origin, "cp ../mark .git/hooks/post-checkout; cp ../mark .git/hooks/reference-transaction")
    for key in ("filter.f.clean", "filter.f.smudge", "core.fsmonitor", "diff.external"):
        git(origin, "config", key, str(tmp_path / "mark"))
    sh(tmp_path, "mkdir outside; echo private > outside/app.py")
    made = await worktrees.create(origin)
    sh(made.path, f"rm .git; git init -q; git config core.worktree {tmp_path}/outside")
    sh(made.path, "echo '* filter=f' > .gitattributes; swap 1$ one; git init -q nested")
    sh(made.path, "mkdir .tandem .ANET; echo private | tee .tandem/config.toml > .ANET/token")
    sh(made.path, f"rm -r src; ln -s {tmp_path}/outside src; mkfifo pipe")
    with (made.path / "huge").open("wb") as file:
        file.truncate(17 << 20)

    diff, result = await worktrees.diff(made.name), await worktrees.apply(made.name)

    skipped = [".ANET/token", ".tandem/config.toml", "huge", "nested/"]
    assert "+one" in diff.text and "+private" not in diff.text and diff.skipped == skipped
    assert result == Applied(True, [".gitattributes", "lines", "src", "src/app.py"], [], skipped)
    assert not {".ANET", ".tandem", "nested"} & files(origin).keys()
    with pytest.raises(UnappliedWork, match=r"cannot be applied: \.ANET/token"):
        await worktrees.remove(made.name)
    await worktrees.remove(made.name, force=True)
    assert (tmp_path / "outside/app.py").read_text() == "private\n"
    assert not made.path.exists() and not ran.exists()


async def test_removal_spares_work_until_it_is_applied_merged_or_forced(worktrees, origin, home):
    before = traces(origin, home)
    for script, named in (
        ("touch notes", "Files not applied: notes"),
        ("touch x; commit Hidden; git checkout -q --detach HEAD^", "not merged: .* Hidden"),
        ("git checkout -q --detach; touch x; commit Loose; rm x", "not merged: .* Loose"),
        ('touch x; commit Orphan; rm -r "$PWD"', "not merged: .* Orphan"),
    ):
        made = await worktrees.create(origin, "job")
        sh(made.path, script)
        with pytest.raises(UnappliedWork, match=named):
            await worktrees.remove("job")
        assert await worktrees.remove("job", force=True) is None
        assert traces(origin, home) == before

    made = await worktrees.create(origin, "merged")
    sh(made.path, "swap 1$ one; commit One; mkdir cache; touch cache/x; chmod 500 cache")
    sh(origin, "git merge -q tandem-merged; swap 20$ twenty")
    assert await worktrees.remove("merged") is None and not made.path.exists()

    made = await worktrees.create(origin, "applied")
    sh(made.path, "swap 5$ five; commit Five")
    await worktrees.apply("applied")
    assert await worktrees.remove("applied") == "tandem-applied"
    assert git(origin, "log", "-1", "--format=%s", "tandem-applied") == "Five\n"


async def test_a_submodule_is_copied_and_what_is_put_there_is_work(worktrees, origin):
    sh(origin, "git clone -q . ../library")
    sh(origin, "git -c protocol.file.allow=always submodule -q add ../library lib; commit Lib")
    made = await worktrees.create(origin, carry=True)
    assert files(made.path / "lib") == files(origin / "lib") != {}
    sh(made.path, "mkdir lib/cache; touch lib/cache/built")
    assert made.left_out == () and not (await status(worktrees, made.name)).unapplied
    assert git(made.path, "status", "--porcelain") == ""
    sh(made.path, "touch lib/work")
    assert (await status(worktrees, made.name)).skipped == ["lib/"]

    inner = await worktrees.create(origin / "lib")
    sh(inner.path, "swap 1$ one")
    assert (await worktrees.apply(inner.name)).changed == ["lines"]
    assert (origin / "lib/lines").read_text().startswith("one\n")
    assert await worktrees.remove(inner.name) is None


async def test_a_lost_origin_or_record_loses_no_work(worktrees, origin, home):
    outer = await worktrees.create(origin, "outer")
    inner = await worktrees.create(outer.path, "inner")
    other = await worktrees.create(origin, "other")
    sh(inner.path, "echo kept > notes")
    await worktrees.remove("outer")
    with pytest.raises(UnappliedWork, match=r"origin .* is gone"):
        await worktrees.remove("inner")
    assert "+kept" in (await worktrees.diff("inner")).text
    assert await worktrees.remove("inner", force=True) is None

    shutil.rmtree(origin)
    assert "has moved" in (await status(worktrees, "other")).problem
    (home.root / "worktrees/other/worktree.json").write_text('{"format": 2}')
    listing = await worktrees.list()
    assert listing.worktrees == [] and "newer Tandem" in listing.warnings[0]
    assert (other.path / "lines").exists()


async def test_a_record_of_format_1_is_read(worktrees, origin, home):
    made = await worktrees.create(origin, "old")
    fixture = Template(Path(__file__).with_name("format-1.json").read_text())
    record = fixture.substitute(PATH=made.path, BASE=made.base, ORIGIN=origin)
    (home.root / "worktrees/old/worktree.json").write_text(record)
    sh(made.path, "rm README.md; touch empty copied new")

    assert await worktrees.apply("old") == Applied(True, ["new"], [], [])


async def test_uncommitted_work_that_stays_behind_is_named(worktrees, origin):
    sh(origin, "touch lines")
    assert (await worktrees.create(origin, "clean")).notes == ()
    sh(origin, "echo more >> lines; touch new")
    (note,) = (await worktrees.create(origin, "dirty")).notes
    assert "lines, new" in note and "--carry" in note
    assert (await worktrees.create(origin, "carried", carry=True)).notes == ()
