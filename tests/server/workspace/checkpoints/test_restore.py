import os
import random
import resource
import shutil
import sys

import pytest

from support.watching import git
from tandem_server.core.errors import FileError, StorageError
from tandem_server.workspace.checkpoints import restore


async def test_undo_restores_a_patch_a_deletion_and_a_new_file_and_spares_the_persons_work(repo):
    repo.sh("echo a > patched; echo b > deleted; echo staged > mine; git add .; echo more >> mine")
    git(repo.root, "stash", "store", git(repo.root, "stash", "create").strip())
    start = repo.state()
    files = await repo.turn("*** Update File: patched\n-a\n+A", "rm deleted; echo c > created")
    end = repo.state()
    lists = (["patched"], ["created", "deleted"], [])

    assert repo.lists(await repo.revert(files)) == (False, *lists)
    assert repo.lists(await repo.revert(files, others="revert", dry_run=True)) == (False, *lists)
    assert repo.state() == end
    assert repo.lists(await repo.revert(files, others="revert")) == (True, *lists)
    assert repo.state() == start
    assert repo.lists(await repo.revert(files, others="revert")) == (True, [], [], [])
    assert repo.lists(await repo.revert(files, redo=True, others="revert")) == (True, *lists)
    assert repo.state() == end


async def test_a_turn_that_changed_nothing_moves_nothing(repo):
    repo.sh("echo staged > mine; git add mine")
    turns = [await repo.turn(), await repo.turn("true")]
    repo.sh("echo later >> mine; echo new > new")
    state = repo.state()
    for files in turns:
        assert repo.lists(await repo.revert(files)) == (True, [], [], [])
        assert await repo.diff(files) == ""
    assert repo.state() == state


async def test_redo_after_keeping_the_others_asks_nothing(bench):
    files = await bench.turn(("new/deep/edit", "e"), "mkdir made; echo c > made/c")
    end = bench.state()
    undone = await bench.revert(files, others="keep")
    assert bench.lists(undone) == (True, ["new/deep/edit"], ["made/c"], [])
    assert set(bench.state()) == {"made", "made/c"}
    assert bench.lists(await bench.revert(files, redo=True)) == (True, ["new/deep/edit"], [], [])
    assert bench.state() == end


async def test_a_later_change_stops_it_or_is_skipped(bench):
    bench.sh("echo old > a; echo old > b; echo old > gone; echo old > mode")
    files = await bench.turn(("a", "new"), ("b", "new"), ("mode", "new"), ("d/c", "c"), "rm gone")
    bench.sh("echo mine > a; echo mine > gone; echo mine > d/later; chmod 700 mode")
    state = bench.state()
    stopped = await bench.revert(files, others="revert")
    assert bench.lists(stopped) == (
        False,
        ["a", "b", "d/c", "mode"],
        ["gone"],
        ["a", "gone", "mode"],
    )
    assert bench.state() == state
    assert (await bench.revert(files, others="revert", skip_conflicts=True)).applied
    del state["d/c"]
    assert bench.state() == state | {"b": (state["b"][0], b"old\n")}


@pytest.mark.parametrize(
    "steps",
    [
        ("echo other > f", ("f", "edit")),
        (("f", "edit"), "echo other > f"),
        (("f", "edit"), "echo other > f", ("f", "again")),
    ],
)
async def test_an_edited_file_that_something_else_changed_too_is_asked_about(bench, steps):
    bench.sh("echo old > f")
    files = await bench.turn(*steps)
    assert bench.lists(await bench.revert(files)) == (False, [], ["f"], [])
    await bench.revert(files, others="revert")
    assert bench.read("f") == "old\n"


async def test_an_edit_is_undone_even_if_the_first_snapshot_already_holds_it(bench):
    bench.sh("echo old > f; echo old > back")
    files = await bench.turn(("f", "new"), ("back", "new"), "echo old > back")
    assert bench.lists(await bench.revert(files)) == (True, ["f"], [], [])
    assert bench.read("f") == "old\n"
    assert "back" not in await bench.diff(files)


async def test_edits_cover_ignored_files_moves_and_files_outside(bench):
    bench.sh(
        "echo 'build' > .gitignore; mkdir build; echo 1 > build/x; echo 1 > ../out; echo m > m"
    )
    bench.sh("chmod 750 m; ln -s m link")
    start = bench.state()
    patch = "*** Update File: m\n*** Move to: sub/n\n*** Delete File: link"
    files = await bench.turn(("build/x", "2"), "true", ("../out", "2"), patch)
    undone = await bench.revert(files)
    assert bench.lists(undone) == (True, ["../out", "build/x", "link", "m", "sub/n"], [], [])
    assert (bench.state(), bench.read("../out")) == (start, "1\n")


async def test_bytes_modes_links_names_and_swaps_come_back_exactly(repo):
    repo.sh(r"""
        printf '* text=auto eol=lf ident\n' > .gitattributes; printf 'a\r\n$Id: x $\r\nb\n' > crlf
        printf '\0\377' > binary; echo s > secret; chmod 600 secret; echo x > tool; ln -s crlf link
        for n in '-rf' ':(top)*' 'a "b' "$(printf 'new\nline')" "$(printf 'bad\377')" é; do
            echo odd > "./$n"
        done
        mkdir -p folder/sub empty emptied nested closed; echo 1 > folder/sub/f; echo 2 > file
        echo 3 > emptied/f; chmod 700 folder; git init -q nested; echo n > nested/f
        echo c > closed/f; chmod 555 closed
    """)
    start = repo.state()
    files = await repo.turn(r"""
        echo lf > crlf; rm binary secret link ./-rf ./:* a\ * new* bad* é emptied/f; chmod +x tool
        rm -r folder file empty; echo now > folder; mkdir file made; echo 4 > file/f; echo l > link
        ln -s nowhere dangling; echo changed > nested/f; chmod 755 closed; rm -r closed
    """)
    end = repo.state()
    undone = await repo.revert(files, others="revert")
    assert repo.state() == start
    assert {"empty", "made", "bad\ufffd", "nested/f"} <= set(repo.lists(undone)[2])
    assert undone.uncovered == undone.unrestored == []
    await repo.revert(files, redo=True, others="revert")
    assert repo.state() == end


async def test_a_change_of_letter_case_is_undone(bench):
    bench.sh("mkdir Docs; echo 1 > Docs/f; echo 2 > Readme")
    start = bench.state()
    await bench.revert(await bench.turn("mv Docs docs; mv Readme README"), others="revert")
    assert bench.state() == start


async def test_random_turns_are_undone_and_redone(bench):
    rng = random.Random(7)

    def fill(folder, depth):
        for name in rng.sample("abc", rng.randint(0, 3)):
            path, kind = folder / name, rng.choice("ffldd" if depth else "ffl")
            if kind == "l":
                path.symlink_to(rng.choice(["a", "..", "../b"]))
                continue
            if kind == "d":
                path.mkdir()
                fill(path, depth - 1)
            else:
                path.write_text(rng.choice(["", "x", "y"]))
            path.chmod(rng.choice([0o755, 0o755, 0o700]))

    history = [(None, bench.state())]
    for _ in range(40):
        shutil.rmtree(bench.root.parent / "next", ignore_errors=True)
        os.mkdir(bench.root.parent / "next")
        fill(bench.root.parent / "next", 2)
        history.append((await bench.turn("rm -rf ./*; cp -a ../next/. ."), bench.state()))
    for index in range(40, 0, -1):
        assert (await bench.revert(history[index][0], others="revert")).applied
        assert bench.state() == history[index - 1][1]
    for files, state in history[1:]:
        assert (await bench.revert(files, redo=True, others="revert")).applied
        assert bench.state() == state


async def test_a_planted_link_is_replaced_or_stops_it_but_is_never_followed(bench):
    bench.sh("mkdir d e ../outside; echo 1 > d/f; echo 1 > e/f; echo 1 > g; echo 2 > ../outside/f")
    outside = bench.state(bench.root.parent / "outside")
    files = await bench.turn("rm -r d g; ln -s ../outside d; ln -s ../outside/f g; echo 2 > e/f")
    bench.sh("rm -r e; ln -s ../outside e")
    undone = await bench.revert(files, others="revert", skip_conflicts=True)
    assert bench.lists(undone) == (True, [], ["d", "d/f", "e/f", "g"], ["e/f"])
    assert (bench.read("d/f"), bench.read("g")) == ("1\n", "1\n")
    assert bench.state(bench.root.parent / "outside") == outside


async def test_a_folder_that_holds_later_work_is_not_swapped_for_a_file(bench):
    bench.sh("echo file > x; mkdir d; echo 1 > d/f; echo 1 > d/g")
    files = await bench.turn("rm x d/f; mkdir x; echo 1 > x/made")
    bench.sh("echo mine > x/later; rm -r d")
    undone = await bench.revert(files, others="revert", skip_conflicts=True)
    assert bench.lists(undone)[3] == ["x"]
    assert set(bench.state()) == {"x", "x/later", "d", "d/f"}


async def test_what_changes_while_no_command_runs_is_not_the_turns(bench):
    bench.sh("echo old > ours; echo old > theirs; echo old > both; echo old > first")
    turn = bench.start()
    await turn.do("echo ours > ours; echo ours >> both")
    bench.sh("echo mine > theirs; echo mine > created; echo mine >> both; echo mine > first")
    await turn.do("echo ours >> both; echo ours >> first")
    undone = await bench.revert(await turn.end(), others="revert", skip_conflicts=True)
    assert bench.lists(undone) == (True, [], ["both", "first", "ours"], ["both"])
    assert [bench.read(name) for name in ("ours", "theirs", "created", "first", "both")] == [
        *("old\n", "mine\n", "mine\n", "mine\n"),
        "old\nours\nmine\nours\n",
    ]


async def test_edits_and_undos_during_a_command_stay_with_their_own_thread(bench):
    bench.sh("echo old > f")
    earlier = await bench.turn(("undone", "x"), thread="two")
    turn = bench.start()
    await turn.spans.open()
    bench.sh("echo command > f")
    await bench.turn(("new/theirs", "x"), thread="two")
    await bench.revert(earlier)
    await turn.do(("f", "edit"), ("ours", "edit"))
    bench.sh("echo again >> f")
    undone = await bench.revert(await turn.end(), others="revert")
    assert bench.lists(undone) == (True, ["ours"], ["f"], [])
    assert (set(bench.state()), bench.read("f")) == ({"f", "new", "new/theirs"}, "old\n")


async def test_an_undo_that_stopped_after_any_step_can_be_run_again(bench, monkeypatch):
    bench.sh("mkdir d e; echo 1 > d/f; echo 1 > e/f; echo 1 > swap; ln -s a link; chmod 555 d")
    start = bench.state()
    files = await bench.turn("chmod 755 d; rm -r d swap; mkdir swap; ln -sf b link; chmod 500 e")
    apply, lengths = restore._apply, []

    def apply_some(store, steps, intents):
        lengths.append(len(steps))
        apply(store, steps[:done], intents)

    for done in range(10):  # noqa: B007 (apply_some reads it)
        with monkeypatch.context() as patched:
            patched.setattr(restore, "_apply", apply_some)
            await bench.revert(files, others="revert")
        assert (await bench.revert(files, others="revert")).applied
        assert bench.state() == start
        await bench.revert(files, redo=True, others="revert")
    assert 5 < max(lengths) < 10


async def test_a_workspace_that_has_gone_is_not_made_again(bench):
    bench.sh("echo old > f")
    files = await bench.turn("rm f")
    bench.root.rmdir()
    with pytest.raises(FileError, match="is gone"):
        await bench.revert(files, others="revert")
    assert not bench.root.exists()


async def test_any_missing_or_damaged_object_is_an_error_and_nothing_moves(bench):
    bench.sh("mkdir d; echo 1 > d/a; echo 2 > b")
    files = await bench.turn("echo 3 > d/a; echo 4 > c", ("b", "5"))
    end = bench.state()
    objects = list(bench.checkpoints.store.folder.glob("objects/??/*"))
    objects += bench.checkpoints.store.histories.iterdir()
    assert len(objects) == 6
    for index, path in enumerate(objects):
        content = path.read_bytes()
        path.unlink()
        if index % 2:
            path.write_bytes(objects[index - 1].read_bytes())
        with pytest.raises(StorageError, match="missing or damaged"):
            await bench.revert(files, others="revert")
        assert bench.state() == end
        path.write_bytes(content)


async def test_a_write_that_fails_puts_back_the_ones_before_it(bench):
    bench.sh("echo 1 > a; mkdir d; echo 1 > d/f; head -c 3000000 /dev/zero > z")
    files = await bench.turn("echo 2 > a; rm -r d z; echo 2 > made")
    end = bench.state()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(FileError, match=r"/z: File too large\. No file was changed\.$"):
            await bench.revert(files, others="revert")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert bench.state() == end


def sql(statements, ending="db.close()"):
    program = f"import os, sqlite3; db = sqlite3.connect('a.db'); db.executescript('{statements}')"
    return f'{sys.executable} -S -c "{program}; {ending}"'


@pytest.mark.parametrize("ignored", ["a.db*", "a.db-*"])
async def test_a_database_is_not_restored_under_a_log_that_stays(repo, ignored):
    repo.sh(f"echo '{ignored}' > .gitignore; {sql('pragma journal_mode=wal; create table a(x)')}")
    changes = "create table b(x); pragma wal_checkpoint; insert into b values(1)"
    files = await repo.turn(f"{sql(changes, 'os._exit(0)')}; echo new > other")

    outcome = await repo.revert(files, others="revert", skip_conflicts=True)

    assert repo.lists(outcome)[3] == ["a.db"] and "a.db-wal" in outcome.uncovered[-1]
    assert not (repo.root / "other").exists()
    repo.sh(sql("select * from b"))


async def test_a_database_is_restored_with_its_log_and_a_log_never_alone(repo):
    repo.sh(sql("pragma journal_mode=wal; create table a(x)"))
    start = repo.state()
    both = await repo.turn(sql("create table b(x); pragma wal_checkpoint", "os._exit(0)"))
    assert (await repo.revert(both, others="revert")).applied and repo.state() == start

    log = await repo.turn(sql("create table c(x)", "os._exit(0)"))
    assert repo.lists(await repo.revert(log, others="revert"))[3] == ["a.db-shm", "a.db-wal"]
