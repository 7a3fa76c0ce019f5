import asyncio
import errno
import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from inotify_simple import INotify

from support.watching import git
from tandem_server.core.errors import StorageError
from tandem_server.workspace.checkpoints import scanner
from tandem_server.workspace.checkpoints.coverage import MIN_IGNORED_BYTES, SnapshotLimits
from tandem_server.workspace.checkpoints.listing import listing_of
from tandem_server.workspace.checkpoints.store import LEFT_OUT, object_id

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It is about inotify.")


async def settled(path):
    """Waits until the clock has moved on so far that a write to the file would show."""
    probe = path.parent.parent / "clock"
    while probe.touch() or probe.stat().st_ctime_ns < path.stat().st_ctime_ns + 25_000_000:
        await asyncio.sleep(0.005)


async def commit_many(repo):
    """Enough files that snapshots leave their contents to git."""
    repo.sh("mkdir many; for n in $(seq 250); do echo file$n > many/$n; done")
    await settled(repo.root / "many")
    git(repo.root, "add", ".")
    git(repo.root, "commit", "-m", "Many")


async def test_what_is_not_covered_is_said_once_beforehand_and_named_by_undo(bench):
    bench.sh(
        "printf '*.log\\nbuild/\\n' > .gitignore; mkdir build d; echo 1 > a.log; echo 1 > b.log"
    )
    bench.sh("truncate -s 101M big; mkfifo d/.gitignore")
    await bench.turn("true")
    files = await bench.turn("echo 2 > a.log; echo 2 >> big; echo 2 > build/x; echo 2 > c.log")
    assert bench.warnings == ["Undo cannot restore what commands do to: big (over 100 MiB)."]
    undone = await bench.revert(files)
    assert (bench.lists(undone), bench.read("a.log")) == ((True, [], [], []), "2\n")
    assert undone.unrestored == [str(bench.root / name) for name in ("a.log", "big")]
    assert undone.uncovered == [
        "Changed by the turn: a.log (ignored); big (over 100 MiB).",
        "Made by the turn: c.log (ignored).",
    ]


async def test_a_cache_that_ignores_itself_is_not_named(repo):
    cache = "mkdir -p .ruff_cache/v; cd .ruff_cache; echo '*' > .gitignore; touch CACHEDIR.TAG v/a"
    undone = await repo.revert(await repo.turn(cache))
    assert undone.uncovered == undone.unrestored == []


IGNORED = """
    printf '*.env\\n*.json\\n*.log\\n*.bin\\n' > .gitignore; mkdir api
    echo KEY=mine > my.env; chmod 600 my.env; echo mine > api/local.json
    ln -s ../my.env api/link.env
"""


@pytest.mark.parametrize(
    ("steps", "names"),
    [
        (["cp README.md my.env"], ["my.env"]),
        (["git clean -qfdx"], [".gitignore", "api/link.env", "api/local.json", "my.env"]),
        (["head -c 2000000 /dev/zero > my.env"], ["my.env"]),
        (["echo 1 > my.env", "rm my.env", "echo 2 > my.env"], ["my.env"]),
        (["echo 1 > my.env", "*** Update File: my.env\n@@\n-1\n+2"], ["my.env"]),
        (["echo 1 > my.env; rm .gitignore"], [".gitignore", "my.env"]),
        (["rm my.env; touch api/local.json"], ["my.env"]),
    ],
)
async def test_small_ignored_files_come_back_and_are_in_no_diff(repo, steps, names):
    repo.sh(IGNORED)
    start = repo.state()
    files = await repo.turn(*steps)
    end = repo.state()
    await repo.checkpoints.drop("other")
    assert "mine" not in await repo.diff(files)
    listed = listing_of(repo.checkpoints.store, files.before)
    assert listed[repo.root / "my.env"] == (LEFT_OUT, "ignored")
    undone = await repo.revert(files, others="revert")
    assert (repo.lists(undone), undone.uncovered) == ((True, [], names, []), [])
    assert repo.state() == start
    await repo.revert(files, redo=True, others="revert")
    assert repo.state() == end


async def test_an_ignored_file_that_the_person_has_changed_since_is_a_conflict(bench):
    bench.sh(IGNORED)
    files = await bench.turn("echo theirs > my.env; echo new > new.json")
    bench.sh("echo later > my.env")
    undone = await bench.revert(files, others="revert")
    assert bench.lists(undone) == (False, [], ["my.env"], ["my.env"])
    assert undone.uncovered == ["Made by the turn: new.json (ignored)."]


async def test_ignored_output_is_copied_last_and_within_its_budget(bench_with):
    bench = bench_with(limits=SnapshotLimits(ignored_bytes=4 * MIN_IGNORED_BYTES))
    bench.sh(IGNORED)
    bench.sh("""
        echo LOG > a.log; yes LARGE | head -c 1100000 > a.bin; mkdir api/deep
        for n in $(seq 20); do echo HEAP$n > api/$n.bin; done; echo DEEP > api/deep/a.json
    """)
    await settled(bench.root / "api/deep")
    await bench.turn("true")
    await bench.checkpoints.aclose()
    bench = bench_with(limits=SnapshotLimits(ignored_bytes=4 * MIN_IGNORED_BYTES))
    await bench.turn("true")
    words = (b"mine", b"HEAP", b"DEEP", b"LOG", b"LARGE")
    assert ([bench.stored().count(word) for word in words], bench.warnings) == ([2, 1, 0, 0, 0], [])


async def test_git_keeps_the_contents_until_a_command_changes_them(repo):
    repo.sh(r"""
        printf '*.txt text=auto\n*.rot filter=rot\n*.id ident\n' > .gitattributes
        git config filter.rot.clean 'touch ../ran; tr a-z b-za'; echo abc > f.rot
        printf 'a\r\nb\n' > crlf.txt; echo LF > lf.txt; echo '$Id: x $' > f.id
        echo old > assumed; echo mode > private; chmod 600 private; truncate -s 17M large
    """)
    await commit_many(repo)
    repo.sh("git update-index --assume-unchanged assumed; echo new > assumed; rm ../ran")
    repo.sh("git config core.fsmonitor 'touch ../ran'; git config diff.external 'touch ../ran'")
    start = repo.state()
    await repo.turn("true")
    assert b"file7" not in repo.stored() and b"LF" not in repo.stored()
    files = await repo.turn("rm -r many/7 *.txt f.* assumed private; echo small > large")
    assert not (repo.root.parent / "ran").exists()
    repo.sh("mv .git/objects ../objects")
    assert (await repo.revert(files, others="revert")).unrestored == []
    repo.sh("mv ../objects .git/objects")
    assert repo.state() == start


@pytest.mark.parametrize("storage", ["true", "git gc -q"])
async def test_committed_files_outlast_a_command_that_destroys_git(repo, storage):
    await commit_many(repo)
    repo.sh(storage)
    await repo.turn("true")
    assert await repo.checkpoints.size() < 200_000
    repo.sh("echo later > many/later")
    start = repo.state(repo.root / "many")
    undone = await repo.revert(await repo.turn("rm -rf .git many"), others="revert")
    assert (undone.unrestored, repo.state(repo.root / "many")) == ([f"{repo.root}/.git"], start)
    assert not list(repo.checkpoints.store.links.glob("*/*/*"))


@pytest.mark.parametrize(
    "diversion",
    [
        "mv .git/objects ../far; ln -s ../../far .git/objects",
        "mv .git/objects/pack ../far; ln -s ../../../far .git/objects/pack",
        "mv .git ../far; echo 'gitdir: ../far' > .git",
    ],
)
async def test_no_file_elsewhere_is_linked_as_a_git_object(repo, diversion):
    await commit_many(repo)
    repo.sh(f"git gc -q; {diversion}")
    await repo.turn("true")
    files = [path for path in (repo.root.parent / "far").rglob("*") if path.is_file()]
    assert {path.stat().st_nlink for path in files} == {1}


async def test_snapshots_work_on_a_python_that_lacks_memfd(repo, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    start = repo.state()
    await repo.revert(await repo.turn("rm README.md"), others="revert")
    assert repo.state() == start


async def test_links_to_git_go_with_the_objects_or_the_last_thread(repo):
    await commit_many(repo)
    await repo.turn("true")
    links = repo.checkpoints.store.links
    repo.sh("rm .git/objects/[0-7]?/*")
    await repo.checkpoints.drop("other")
    assert {path.lstat().st_nlink for path in links.glob("*/*/*")} == {2}
    await repo.checkpoints.drop("one")
    assert not list(links.iterdir())


async def test_a_blob_that_git_drops_is_copied_in_time_or_named_as_lost(repo, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    repo.sh("echo staged > staged")
    await commit_many(repo)
    with monkeypatch.context() as patched:
        patched.setattr(os, "link", refuse)
        await repo.turn("true")
        blob = object_id(b"staged\n")
        repo.sh(f"git rm -q --cached staged; rm -f .git/objects/{blob[:2]}/{blob[2:]}")
        files = await repo.turn("rm -rf staged many/1 .git")
    undone = await repo.revert(files, others="revert")
    assert repo.read("staged") == "staged\n"
    assert undone.unrestored == [str(repo.root / name) for name in (".git", "many/1")]


async def test_a_nested_repository_has_its_own_rules_and_comes_back_without_its_git(repo):
    repo.sh("echo '*.c' > .gitignore; git init -q inner; echo '*.o' > inner/.git/info/exclude")
    repo.sh("cd inner; for n in $(seq 250); do echo $n > $n.c; done; git add .; touch x.o")
    undone = await repo.revert(await repo.turn("rm -rf inner"), others="revert")
    assert len(list(repo.root.glob("inner/*.c"))) == 250
    assert undone.unrestored == [str(repo.root / name) for name in ("inner/.git", "inner/x.o")]


async def test_tracked_files_and_the_exclude_files_count_as_they_do_for_git(repo):
    repo.sh(f"""
        git config core.excludesFile {repo.root.parent}/global; echo '*.g' > ../global
        printf '*.x\\nout/\\n' > .git/info/exclude; mkdir -p out/deep node_modules
        touch a.g a.x kept.x out/deep/kept out/deep/other node_modules/m; git add -f kept.x
    """)
    for change in ("true", "git add -f out/deep/kept", ": > ../global", "echo m > .gitignore"):
        repo.sh(change)
        listed = git(repo.root, "ls-files", "-co", "--exclude-standard").split()
        assert repo.covered((await repo.turn("true")).before) == set(listed)


@pytest.mark.parametrize("has_git", [True, False])
async def test_bulk_data_never_crowds_out_source(bench_with, has_git):
    bench = bench_with(limits=SnapshotLimits(untracked_bytes=200_000, untracked_entries=80))
    bench.sh("git init -q" if has_git else "true")
    bench.sh("""
        mkdir -p a/data heap z/deep/src; seq 9000 > z/deep/src/main.py; seq 9000 > a/load.py
        for n in $(seq 60); do echo $n > a/$n.json; done; (cd heap; touch $(seq 81))
        for n in $(seq 9); do head -c 90000 /dev/urandom > a/data/$n; done
    """)
    start = bench.state()
    files = await bench.turn("rm -r z a/load.py")
    assert (await bench.revert(files, others="revert")).unrestored == []
    assert bench.state() == start
    (warning,) = bench.warnings
    assert "more data than" in warning and "heap (more untracked files" in warning
    assert len(bench.stored()) < 200_000


@linux_only
async def test_a_turn_looks_only_at_what_has_changed(repo, monkeypatch):
    await commit_many(repo)
    await repo.turn("true")
    looked, lstat = set(), os.lstat
    monkeypatch.setattr(os, "lstat", lambda p, **at: looked.add(str(p)) or lstat(p, **at))
    await repo.turn("echo new > many/7")
    assert {name for name in looked if name.isdigit()} == {"7"}


@linux_only
@pytest.mark.parametrize("trouble", ["none", "no watches left", "overflow"])
async def test_no_change_is_missed(bench, monkeypatch, trouble):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    bench.sh("mkdir -p a/b; echo 1 > a/b/f; echo 1 > mapped; echo 1 > linked; echo 1 > ../outer")
    bench.sh("ln ../outer outer; touch p q")
    await bench.turn("true")
    if trouble == "no watches left":
        monkeypatch.setattr(INotify, "add_watch", refuse)
    await bench.turn("mv a moved; mkdir -p a/b; echo 2 > a/b/f; ln linked a/link")
    start, turn = bench.state(), bench.start()
    await turn.spans.open()
    if trouble == "overflow":
        for n in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
            os.utime(bench.root / "pq"[n % 2])
    mapped = "import mmap; f = open('mapped', 'r+b'); mmap.mmap(f.fileno(), 0)[0] = 50"
    bench.sh(f'{sys.executable} -S -c "{mapped}"; echo 3 | tee moved/b/f a/b/f a/link ../outer')
    undone = await bench.revert(await turn.end(), others="revert")
    changed = ["a/b/f", "a/link", "linked", "mapped", "moved/b/f", "outer"]
    assert (bench.lists(undone), bench.state()) == ((True, [], changed, []), start)


async def test_random_commands_between_a_persons_changes_are_undone(bench):
    rng = random.Random(3)
    forms = ("mkdir -p {0}", "echo {2} > {0}", "mv {0} {1}", "rm -r {0}", "cp -r {0} {1}")

    def script():
        names = ["/".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(8)]
        lines = (rng.choice(forms).format(*rng.sample(names, 2), rng.random()) for _ in range(4))
        return "exec 2> /dev/null; " + "; ".join(f"{line} || true" for line in lines)

    for _ in range(40):
        bench.sh(script())
        start = bench.state()
        files = await bench.turn(script(), script())
        assert (await bench.revert(files, others="revert")).applied
        assert bench.state() == start


async def test_files_that_stop_being_ignored_are_not_taken_for_new(bench):
    bench.sh("printf '.env\\ndata\\n' > .gitignore; mkdir data; echo 1 > .env; echo 1 > data/f")
    start = bench.state()
    files = await bench.turn("rm .gitignore")
    assert bench.lists(await bench.revert(files, others="revert")) == (True, [], [".gitignore"], [])
    assert bench.state() == start


@pytest.mark.parametrize(("start", "ending"), [("", "\n"), ("\ufeff", "\r\n"), ("\n\n", "  \n")])
async def test_ignore_rules_agree_with_git(repo, bench_with, start, ending):
    rules = r"*.log|!keep.log|/top|build/|a/**/z|doc/*.md|\#x|#c|\!y|[^a-c]1|t\ |"
    rules += r"gen/**|!gen/k|**/q/r|\*|[[:digit:]x]2|[a\]]3|[\!-]4"
    names = (
        "x.log keep.log top build/f z #x #c !y a1 d1 t_ t doc/a.md doc/d/a.md a/z a/b/c/z a/top "
        "a/build gen/k gen/l gen/m/k q/r q/q/r/s r * X.LOG 72 x2 y2 ]3 b3 !4 -4 ,4"
    )
    for folder in ("", "a/b/", "sub/"):
        for name in names.split():
            path = repo.root / (folder + name.replace("_", " "))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    (repo.root / ".gitignore").write_bytes((start + rules.replace("|", ending)).encode())
    (repo.root / "sub/.gitignore").write_text("!x.log\n/z\n!build\n")
    for bench in (repo, bench_with("project/a"), bench_with("project/sub")):
        listed = git(bench.root, "ls-files", "-z", "-co", "--exclude-per-directory=.gitignore")
        assert bench.covered((await bench.turn("true")).before) == set(listed.split("\0")[:-1])


async def test_hidden_paths_are_never_stored_even_with_the_home_in_the_workspace(bench_with):
    bench = bench_with(home="work/state")
    hidden = ".ssh .config/gh state d/.anet d/.TANDEM d/.git moved bare"
    bench.sh(f"mkdir -p {hidden} bare/objects bare/refs; touch bare/HEAD; ln -s moved .tandem")
    write = f"for d in {hidden}; do echo SECRET$N > $d/key; done; echo plain$N > .config/f"
    bench.sh(f"N=1; {write}; ln -s .ssh/key link; ln -s .ssh folder")
    files = await bench.turn(f"N=2; {write}")
    assert bench.lists(await bench.revert(files, others="revert")) == (True, [], [".config/f"], [])
    assert {bench.read(f"{folder}/key") for folder in hidden.split()} == {"SECRET2\n"}
    assert b"plain1" in bench.stored() and b"SECRET" not in bench.stored()
    modes = {mode for mode, _ in bench.state(bench.checkpoints.store.folder).values()}
    assert modes == {"0o40700", "0o100600"}
    inside = (await bench_with("work/state/inner", "work/state").turn("true")).before
    assert inside.history is None and "protected" in inside.uncovered["failed"]


async def test_a_snapshot_that_fails_gives_back_its_space_and_the_next_one_works(bench):
    bench.sh("echo 1 > small; head -c 3000000 /dev/urandom > large; git init -q; git add small")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        failed = await bench.turn("true")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [p.name for p in bench.home.root.rglob("*") if p.is_file()] == ["HEAD"]
    assert "A snapshot failed" in bench.warnings[0]
    assert (await bench.revert(failed)).unrestored == [str(bench.root)]
    await bench.revert(await bench.turn("rm small"), others="revert")
    assert bench.read("small") == "1\n"


async def test_the_oldest_turns_expire_when_the_store_is_full(bench_with):
    bench, turns = bench_with(), []
    for _ in range(8):
        turns.append(await bench.turn("head -c 200000 /dev/urandom > f"))
    await settled(bench.root / "f")
    last = await bench.turn("rm f", limit_bytes=1_000_000)
    await bench.checkpoints.aclose()
    bench = bench_with()
    assert 200_000 < await bench.checkpoints.size() < 1_000_000
    assert (await bench.revert(last, others="revert")).applied
    assert (await bench.revert(turns[-1], others="revert")).applied
    with pytest.raises(StorageError, match="expire"):
        await bench.diff(turns[0])


async def test_a_store_that_cannot_be_written_fails_no_turn(bench_with):
    broken = bench_with("other", "blocked")
    broken.sh("mkdir ../blocked; touch ../blocked/checkpoints")
    files = await broken.turn(("edit", "e"), "echo c > command")
    broken.sh("rm ../blocked/checkpoints")
    undone = await broken.revert(files)
    assert set(broken.state()) == {"edit", "command"}
    assert [text[:17] for text in undone.uncovered] == ["Edits could not b", "A snapshot failed"]


async def test_a_turn_abandoned_at_once_touches_no_disk(bench):
    bench.sh("echo bystander > f")
    await bench.turn()
    await bench.checkpoints.aclose()
    assert not bench.home.root.exists()
    assert (await bench.turn("true")).before.history is None


async def test_a_seen_folder_is_not_read_again_by_a_new_thread_or_daemon(bench_with, monkeypatch):
    bench, read, take = bench_with(), [], scanner.state_in
    bench.sh("echo 1 > a; echo 1 > b")
    await settled(bench.root / "b")
    await bench.turn("true")
    monkeypatch.setattr(scanner, "state_in", lambda *a: read.append(a[1].name) or take(*a))
    bench.sh("touch -r b ../time; echo 2 > b; touch -r ../time b")
    files = await bench_with().turn("rm a b", thread="two")
    assert set(read) == {"b"}
    await bench.revert(files, others="revert")
    assert (bench.read("a"), bench.read("b")) == ("1\n", "2\n")


async def test_a_dropped_threads_content_goes_unless_a_fork_needs_it(bench):
    bench.sh("mkdir d; echo FIRST > d/f; echo SHARED > g")
    files = await bench.turn("echo SECOND > d/f", ("../out", "EDITED"))
    await bench.checkpoints.share("one", "fork")
    await bench.checkpoints.drop("one")
    assert (await bench.revert(files, others="revert")).applied
    bench.sh("rm -r d")
    await bench.turn("true", thread="two")
    await bench.checkpoints.drop("fork")
    assert [w for w in (b"FIRST", b"SECOND", b"EDITED", b"SHARED") if w in bench.stored()] == [
        b"SHARED"
    ]
    await bench.checkpoints.drop("two")
    assert [p.name for p in bench.home.root.rglob("*") if p.is_file()] == ["HEAD"]
    await bench.revert(await bench.turn("rm g"), others="revert")
    assert bench.read("g") == "SHARED\n"


async def test_threads_in_one_folder_and_a_collection_run_at_once(bench):
    bench.sh("for n in $(seq 100); do echo $n > f$n; done")
    start = bench.state()
    turns = (bench.turn("true", (f"f{n}", "edit"), thread=f"t{n}") for n in range(1, 7))
    *turns, _, _ = await asyncio.gather(*turns, *map(bench.checkpoints.drop, "xy"))
    for n, files in enumerate(turns, 1):
        assert files.before.history and files.spans[0].after.history
        assert bench.lists(await bench.revert(files, others="keep"))[:2] == (True, [f"f{n}"])
    assert bench.state() == start


async def test_a_killed_daemon_leaves_no_lock(bench):
    program = f"""
import os, pathlib
from tandem_server.workspace.checkpoints.store import Store
with Store(pathlib.Path({os.fspath(bench.checkpoints.store.folder)!r})).locked(alone=True):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert (await bench.revert(await bench.turn("touch f"), others="revert")).applied
    assert bench.state() == {}
