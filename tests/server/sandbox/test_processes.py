"""Starting, feeding, reading and ending commands."""

import asyncio
import os
import subprocess
import sys
import tracemalloc
import uuid
from functools import partial
from pathlib import Path

import psutil
import pytest

from tandem_server.core.authority import Authority
from tandem_server.core.errors import LimitExceeded, TandemError
from tandem_server.sandbox import launcher, processes
from tandem_server.sandbox.backends import Recipe
from tandem_server.sandbox.channel import Channel
from tandem_server.sandbox.landlock import Landlock
from tandem_server.sandbox.process import Launch
from tandem_server.sandbox.processes import UNREAD_PROCESSES, Processes, StartFailed

both_ways = pytest.mark.parametrize("tty", [True, False], ids=["tty", "pipe"])


@pytest.fixture
def sleeper():
    """A long sleep that no other test runs."""
    return f"sleep 600.{uuid.uuid4().int % 10**12}"


def alive(command, ancestor=None):
    found = []
    for process in psutil.Process(ancestor).children(recursive=True):
        try:
            if process.cmdline() == command.split():
                found.append(process)
        except psutil.Error:
            continue
    return found


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@both_ways
async def test_output_and_exit_are_reported_once_and_in_order(shell, tty):
    process = await shell.run("echo out; echo err >&2; test -t 1 && echo tty; exit 3", tty=tty)

    expected = "out\nerr\n" + "tty\n" * tty
    assert (process.exit_code, process.output()) == (3, expected)
    assert ("".join(shell.events[:-1]), shell.events[-1]) == (expected, process)
    assert (process.take_output(100), process.take_output(100)) == (expected, "")
    assert (await shell.run("kill -TERM $$", tty=tty)).exit_code == 143
    assert await shell.ok("yes | head -1", tty=tty) == "y\n"


@both_ways
async def test_a_prompt_can_be_answered_and_a_command_interrupted(shell, tty):
    process = await shell.start("echo name?; read name; echo hello $name; exec cat", tty=tty)
    await shell.until(process, "name?")
    process.write("wörld\n")
    await shell.until(process, "hello wörld")

    process.write("\x03")
    await process.wait(30)

    assert process.exit_code == 130
    with pytest.raises(TandemError, match="exited with code 130"):
        process.write("more\n")


@both_ways
async def test_ctrl_d_ends_the_input(bare, tty):
    process = await bare.start("wc -l", tty=tty)
    process.write("a\nb\n\x04")
    await process.wait(30)
    assert (process.exit_code, process.output()[-2:]) == (0, "2\n")


@both_ways
async def test_unread_input_is_bounded_and_does_not_hold_up_an_interrupt(bare, sleeper, tty):
    process = await bare.start(sleeper, tty=tty)
    await eventually(lambda: alive(sleeper))
    process.write("line\n" * 200_000)
    with pytest.raises(LimitExceeded, match="Nothing was written"):
        process.write("line\n" * 200_000)

    process.write("\x03")
    await process.wait(30)

    assert process.exit_code == 130


@both_ways
async def test_a_background_child_neither_holds_up_its_shell_nor_ends_with_it(shell, tty):
    os.mkfifo(shell.workspace / "go")
    os.mkfifo(shell.workspace / "done")
    child = "cat go; head -c 1000000 /dev/zero && echo survived > done"

    assert await shell.ok(f"({child}) & echo up", tty=tty) == "up\n"
    assert await shell.ok("echo > go; cat done") == "survived\n"


async def test_ctrl_c_reaches_an_interactive_shells_job_and_not_the_shell(shell, sleeper):
    process = await shell.start("PS1='ready> ' bash --norc -i")
    process.write(f"{sleeper}\n")
    await eventually(lambda: alive(sleeper))

    process.write("\x03")
    await eventually(lambda: not alive(sleeper))
    process.write("echo code $?\n")

    await shell.until(process, "code 130")


async def test_a_child_that_keeps_printing_does_not_hold_up_its_shell(bare):
    assert (await bare.run("yes & sleep 0.05")).exit_code == 0
    assert await bare.ok("echo next") == "next\n"


async def test_the_next_command_can_kill_a_background_one(shell, sleeper):
    pid = await shell.ok(f"{sleeper} & echo $!")
    await eventually(lambda: alive(sleeper))
    await shell.ok(f"kill {pid}", approval="untrusted")
    await eventually(lambda: not alive(sleeper))


@both_ways
async def test_kill_ends_a_commands_children_and_no_other_command(shell, sleeper, tty):
    other = await shell.start("read line; echo still $line", tty=tty)
    process = await shell.start(f"({sleeper} &); setsid -w {sleeper} & {sleeper}", tty=tty)
    await eventually(lambda: len(alive(sleeper)) == 3)

    process.kill()
    await process.wait(30)

    assert process.exit_code == 137
    await eventually(lambda: not alive(sleeper))
    other.write("here\n")
    await shell.until(other, "still here")


@both_ways
async def test_orphans_that_cannot_be_adopted_are_still_ended(bare, sleeper, monkeypatch, tty):
    """As on macOS."""
    monkeypatch.setattr(launcher, "Recipe", partial(Recipe, adopts=False))

    async def leave_orphan():
        process = await bare.run(f"{sleeper} & echo $!", tty=tty)
        orphan = psutil.Process(int(process.output()))
        assert orphan not in psutil.Process().children(recursive=True)
        return process, orphan

    def ended(orphan):
        try:
            return orphan.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    (first, killed), (_, kept) = await leave_orphan(), await leave_orphan()
    first.kill()
    await eventually(lambda: ended(killed))
    assert not ended(kept)

    await bare.processes.aclose()
    await eventually(lambda: ended(kept))


async def test_a_spawner_that_adopts_nothing_is_idle_once_its_orphans_end(sleeper, workspace):
    channel = Channel(Recipe(adopts=False))
    child = await channel.spawn(1, f"{sleeper} & echo $!", workspace, os.environ, tty=False)
    assert await child.exit_code == 0
    channel.retire()
    assert not channel.idle

    psutil.Process(int(os.read(child.output, 100))).kill()

    await channel.ended
    os.close(child.output)
    os.close(child.keyboard)


async def test_a_cancelled_wait_leaves_the_process_running(bare):
    process = await bare.start("read line; echo got $line")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(process.wait(None), 0.01)
    process.write("it\n")
    await process.wait(30)
    assert process.output().endswith("got it\n")


async def test_a_start_cancelled_at_any_point_leaves_nothing_untracked(shell, sleeper):
    for delay in (0, 0.001, 0.003, 0.02, 0.2, 0, 0.001, 0.002):
        task = asyncio.create_task(shell.start(sleeper))
        await asyncio.sleep(delay)
        task.cancel()
        await asyncio.wait([task])
    for process in shell.processes.running():
        process.kill()

    assert await shell.ok("echo next") == "next\n"
    await eventually(lambda: not alive(sleeper))


async def test_closing_ends_everything_and_gives_back_every_descriptor(shell, sleeper):
    await shell.ok("true")
    await shell.processes.aclose()
    shell.processes, shell.events = Processes(shell.launcher), []
    descriptors = psutil.Process().num_fds()
    temp = await shell.ok(f"(setsid {sleeper} &); printf %s $TMPDIR")
    process = await shell.start(sleeper)
    await eventually(lambda: len(alive(sleeper)) == 2)
    sleepers = alive(sleeper)

    await shell.processes.aclose()

    assert not any(sleeper.is_running() for sleeper in sleepers)
    assert (process.exit_code, shell.events.count(process)) == (137, 1)
    assert not os.path.exists(temp)
    # The process that mounts the caches ends just after its last sandbox.
    await eventually(lambda: psutil.Process().num_fds() <= descriptors)
    with pytest.raises(StartFailed, match="closing"):
        await shell.start("true")


DAEMON = """
import asyncio, os, sys
from pathlib import Path
from tandem_protocol.home import Home
from tandem_server.core.authority import Authority
from tandem_server.sandbox.launcher import Launcher
from tandem_server.sandbox.process import Launch
from tandem_server.sandbox.processes import Processes

async def main(home, backend, sandbox, command):
    authority = Authority(sandbox=sandbox, approval="never", workspace=os.getcwd())
    launch = Launch(command, Path.cwd(), True, authority, backend, os.environ, (), (), 1000)
    await Processes(Launcher(Home(Path(home)))).start(launch, print, print)
    await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


async def test_nothing_outlives_a_killed_daemon(shell, tandem_home, tmp_path, sleeper):
    (temp := tmp_path / "temp").mkdir()
    command = f"(setsid {sleeper} &); {sleeper}"
    if shell.sandbox == "workspace-write":
        (temp / "tandem-tmp-leftover" / "t").mkdir(parents=True)
        command = f"mkdir -p $TMPDIR/locked/in && chmod 0 $TMPDIR/locked && {command}"
    arguments = [tandem_home.root, shell.backend, shell.sandbox, command]
    env = os.environ | {"TMPDIR": str(temp)}
    with subprocess.Popen(
        [sys.executable, "-c", DAEMON, *arguments], cwd=shell.workspace, env=env
    ) as daemon:
        try:
            await eventually(lambda: len(alive(sleeper, daemon.pid)) == 2)
            family = psutil.Process(daemon.pid).children(recursive=True)
        finally:
            daemon.kill()

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await eventually(lambda: all(map(gone, family)))
    assert list(temp.iterdir()) == []


async def test_a_thread_goes_on_after_its_spawner_is_killed(bare, sleeper):
    process = await bare.start(f"{sleeper} & read; kill -9 $PPID; wait", tty=False)
    process.write("\n")
    await process.wait(30)

    assert (process.exit_code, alive(sleeper)) == (137, [])
    assert await bare.ok("echo next") == "next\n"


@both_ways
async def test_a_flood_keeps_its_head_and_tail_in_flat_memory(bare, tty):
    tracemalloc.start()
    try:
        command = "echo first; yes | head -c 100000000; echo the error"
        process = await bare.run(command, tty=tty, output_bytes=10_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 8 << 20
    for text, cap in ((process.take_output(500), 500), (process.output(), 10_000)):
        head, _, rest = text.partition("\n[... ")
        omitted, _, tail = rest.partition(" bytes omitted ...]\n")
        assert (head[:8], tail[-12:]) == ("first\ny\n", "y\nthe error\n")
        assert len(head) + int(omitted) + len(tail) == 100_000_016
        assert len(text) <= cap
    live, _, note = "".join(bare.events[:-1]).partition("\n[... ")
    assert (len(live), note) == (10_000, "live output stops after 10000 bytes ...]\n")


async def test_a_character_or_escape_split_between_takes_stays_whole(bare):
    script = r"stty -echo; printf 'a\342\202'; read; printf '\254\033[3'; read; printf '1mb\r\n'"
    process = await bare.start(script)
    takes = []
    for shown in ("a", "€"):
        await bare.until(process, shown)
        takes.append(process.take_output(100))
        process.write("\n")
    await process.wait(30)

    assert [*takes, process.take_output(100)] == ["a", "€", "b\n"]
    assert "".join(bare.events[:-1]) == "a€b\n"


async def test_exited_processes_are_kept_until_forgotten_but_not_without_bound(bare):
    waiting = await bare.start("cat")
    first, second, *rest = [await bare.run("true", tty=False) for _ in range(UNREAD_PROCESSES + 1)]
    bare.processes.forget(rest[0].id)
    bare.processes.forget(waiting.id)

    found = [bare.processes.get(process.id) for process in (first, second, rest[0], waiting)]
    assert found == [None, second, None, waiting]
    assert bare.processes.running() == [waiting]


@both_ways
async def test_what_cannot_start_says_why(shell, tty):
    (shell.workspace / "file").touch()
    cases = [
        ("true", {"cwd": shell.workspace / "missing"}, "missing: No such file"),
        ("true", {"cwd": shell.workspace / "file"}, "file: Not a directory"),
        ("true", {"cwd": Path("/a\0b")}, "NUL"),
        ("echo \0", {}, "NUL"),
        ("echo \ud800", {}, "surrogate"),
        ("#" * (128 << 10), {}, "Write it to a file"),
        ("true", {"env": shell.env | {"HUGE": "x" * 500_000}}, "Argument list too long"),
    ]
    for command, options, cause in cases:
        with pytest.raises(StartFailed, match=cause):
            await shell.start(command, tty=tty, **options)

    assert shell.events == []
    await shell.ok("#" * ((128 << 10) - 1), tty=tty)
    assert (await shell.run("--version", tty=tty)).exit_code == 127


async def test_without_a_sandbox_only_full_access_runs(open_shell):
    shell = await open_shell("auto", backends=[Landlock(abi=0, private_network=False)])

    with pytest.raises(StartFailed, match=r"No sandbox works here.*Linux 5\.13"):
        await shell.start("touch ran")

    assert (await shell.status()).backend is None
    assert not (shell.workspace / "ran").exists()
    await shell.ok("touch ran", sandbox="danger-full-access")


async def test_commands_get_the_senders_environment_less_its_secrets(shell, user_home, tmp_path):
    (tools := tmp_path / "venv" / "bin").mkdir(parents=True)
    (tools / "python").touch(mode=0o755)
    for name in (".bashrc", ".bash_profile", ".profile"):
        (user_home / name).write_text("echo start-up file\n")
    kept = ["STAGE", "TOKENIZERS_PARALLELISM", "GIT_AUTHOR_NAME", "KEYBOARD", "NPM_TOKEN"]
    dropped = ["OPENAI_API_KEY", "gh_token", "PGPASSWORD", "MYSQL_PWD", "MINE", "TANDEM_TOKEN"]
    env = shell.env | dict.fromkeys(kept, "kept") | dict.fromkeys(dropped, "dropped")
    env |= {"PATH": f"{tools}:/usr/bin:/bin", "BASH_ENV": "~/.bashrc", "SSH_CLIENT": "x"}
    options = {"env": env, "drop_env": ["MINE"], "pass_env": ["NPM_TOKEN", "MINE", "TANDEM_TOKEN"]}

    output = await shell.ok("command -v python; env", **options)

    assert output.startswith(f"{tools}/python\n")
    assert {f"{name}=kept" for name in kept} <= set(output.splitlines())
    assert "dropped" not in output


async def test_git_opens_no_pager_or_editor(bare, git, make_repository):
    make_repository(bare.workspace)
    git(bare.workspace, "commit", "--allow-empty", "-m", "line\n" * 200)
    git(bare.workspace, "config", "core.pager", "sleep 600")
    git(bare.workspace, "config", "core.editor", "sleep 600;")

    assert (await bare.ok("git log")).endswith("first\n")
    assert "empty commit message" in await bare.fails("git commit --allow-empty")


@both_ways
async def test_leftovers_are_counted_and_end_with_their_own_command(shell, sleeper, tty):
    other = await shell.start(f"(setsid {sleeper}1 &); echo up; read line", tty=tty)
    await shell.until(other, "up")
    await eventually(lambda: alive(f"{sleeper}1"))
    process = await shell.run(f"{sleeper} & setsid {sleeper} & env -i setsid {sleeper} &", tty=tty)
    await eventually(lambda: len(alive(sleeper)) == 3)
    shell.processes.forget(process.id)

    assert (process.exit_code, process.leftovers, shell.processes.live_count()) == (0, 3, 4)
    assert shell.processes.running() == [other, process]
    process.kill()
    await shell.processes.wait_for_all(process, 30)

    assert (shell.processes.running(), alive(sleeper)) == ([other], [])
    assert alive(f"{sleeper}1")
    other.kill()
    await shell.processes.wait_for_all(other, 30)
    assert not alive(f"{sleeper}1")


async def test_what_a_leftover_does_to_protected_files_is_put_back(open_shell, make_repository):
    shell = await open_shell("landlock")
    hook = make_repository(shell.workspace) / ".git/hooks/pre-commit"
    os.mkfifo(shell.workspace / "go")
    process = await shell.run(f"(cat go; echo changed > {hook}) &")

    await asyncio.to_thread((shell.workspace / "go").write_text, "")
    await shell.processes.wait_for_all(process, 30)

    assert not hook.exists()
    assert str(hook) in process.put_back
    assert not shell.launcher.guard.active


async def test_an_idle_sandbox_ends_and_its_temp_files_stay(bubblewrap, sleeper, monkeypatch):
    def spawners():
        found = psutil.Process().children(recursive=True)
        return {each for each in found if each.is_running() and each.name() == "tandem-spawner"}

    monkeypatch.setattr(processes, "IDLE_S", 0)
    before = spawners()
    process = await bubblewrap.run(f"echo kept > /tmp/note; {sleeper} &")
    await bubblewrap.ok("true")
    [spawner] = spawners() - before
    await eventually(lambda: alive(sleeper))

    process.kill()

    await eventually(lambda: not spawner.is_running())
    assert await bubblewrap.ok("cat /tmp/note") == "kept\n"


def test_a_launch_does_not_print_its_variables():
    authority = Authority(sandbox="read-only", approval="never", workspace="/")
    launch = Launch("true", Path("/"), False, authority, "auto", {"KEY": "top secret"}, (), (), 1)
    assert "top secret" not in repr(launch)
