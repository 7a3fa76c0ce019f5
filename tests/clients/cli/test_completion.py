"""Completion, by pressing Tab in real shells."""

import asyncio
import os
import shutil
import subprocess

import pytest

from support.installation import TANDEM
from tandem_protocol.methods.threads import ThreadNameSet
from tandem_protocol.methods.worktrees import WorktreeCreate

LINES = {
    "tandem workt": "tandem worktree",
    "tandem -m big mcp ena": "mcp enable",
    "tandem exec --sandbox rea": "--sandbox read-only",
    "tandem undo --ke": "--keep",
    "tandem --ask": "--ask-for-approval",
}
# How each is started, and set up.
SHELLS = {
    "bash": ("bash --norc -i", 'eval "$(tandem completion bash)"'),
    "zsh": ("zsh -f -i", 'autoload -U compinit; compinit -u -D; eval "$(tandem completion zsh)"'),
}


@pytest.fixture
def env(tmp_path):
    path = f"{os.path.dirname(TANDEM)}{os.pathsep}{os.environ['PATH']}"
    yield {"PATH": path, "HOME": str(tmp_path), "TERM": "dumb", "LANG": "C.UTF-8"}
    assert not (tmp_path / ".tandem").exists()


def needs(shell):
    return pytest.mark.skipif(not shutil.which(shell), reason=f"{shell} is not installed")


@pytest.mark.parametrize("shell", [pytest.param(each, marks=needs(each)) for each in SHELLS])
async def test_tab_completes_commands_flags_and_values(shell, env, terminal, tmp_path):
    start, setup = SHELLS[shell]
    streams = terminal.streams | {"stdout": terminal.slave}
    child = await asyncio.create_subprocess_exec(
        "setsid", "--ctty", *start.split(), env=env, cwd=tmp_path, **streams
    )
    try:
        terminal.type(f"{setup}; PS1=READY$((1+1))\n")
        await terminal.until("READY2")
        for typed, completed in LINES.items():
            # The line is then run as an argument of `echo`, which shows what it has become.
            terminal.type(f"{typed}\t\x01echo $((6*7)) \n")
            await terminal.until("42 tandem")
            assert completed in f"tandem{await terminal.until('READY2')}"
    finally:
        child.kill()
        await child.wait()


@needs("fish")
def test_fish_offers_commands_flags_and_values(env, tmp_path):
    script = ["tandem completion fish | source", *(f"complete -C '{typed}'" for typed in LINES)]
    command = ["fish", "--no-config", "-c", "; ".join(script)]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    offered = [line.partition("\t")[0] for line in done.stdout.splitlines()]
    assert (offered, done.stderr) == ([each.split()[-1] for each in LINES.values()], "")


async def test_names_are_completed_with_and_without_a_daemon(tandem, human, thread, project):
    async def offered(line, shell="bash"):
        asked = {"COMP_WORDS": f"tandem {line}", "COMP_CWORD": str(line.count(" ") + 1)}
        done = await tandem.cli(env=asked | {"_TANDEM_COMPLETE": f"{shell}_complete"})
        return done.stdout.replace("plain,", "").strip().splitlines()

    await human.call(ThreadNameSet(thread_id=thread.id, name="Zoo $(fee)"))
    await human.call(WorktreeCreate(cwd=str(project), name="zebra"))
    both = ["'Zoo $(fee)'", "zebra"]
    assert await offered("undo z") == both
    await human.stop_daemon()

    for command in ("resume", "-r", "trace", "threads fork", "threads name", "exec --thread"):
        assert await offered(f"{command} z") == both, command
    assert await offered(f"threads delete {thread.id[:4]}") == [thread.id]
    assert await offered("worktree apply z") == ["zebra"]
    assert await offered("resume zebra z") == []
    assert "Zoo $(fee)" in await offered("undo zo", "zsh")
    assert not tandem.daemon()


@pytest.mark.parametrize("words", ["tandem blame RE", "tandem eval RE"])
def test_an_argument_that_is_a_path_completes_files(env, words):
    asked = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    env = env | asked | {"_TANDEM_COMPLETE": "bash_complete"}
    assert subprocess.check_output([TANDEM], env=env, text=True) == "file,RE\n"


async def test_bash_runs_nothing_in_a_name_after_an_open_quote(tandem, human, thread, terminal):
    await human.call(ThreadNameSet(thread_id=thread.id, name="Zoo $(touch ran)"))
    other = await human.start_thread(cwd=str(tandem.project))
    await human.call(ThreadNameSet(thread_id=other.id, name="Fix it"))
    path = f"{os.path.dirname(TANDEM)}{os.pathsep}{os.environ['PATH']}"
    child = await asyncio.create_subprocess_exec(
        *("setsid", "--ctty", *SHELLS["bash"][0].split()),
        env=tandem.env | {"PATH": path, "TERM": "dumb"},
        cwd=tandem.project,
        **terminal.streams | {"stdout": terminal.slave},
    )
    try:
        terminal.type(f"{SHELLS['bash'][1]}; PS1=READY$((1+1))\n")
        await terminal.until("READY2")
        for typed in ('"Zo\t #"', '"Fi\t'):
            terminal.type(f"tandem undo {typed}\x01printf '<%s>' $((6*7)) \n")
            await terminal.until("<42><tandem>")
            shown = await terminal.until("READY2")
    finally:
        child.kill()
        await child.wait()
    assert "<Fix it>" in shown and not (tandem.project / "ran").exists()
