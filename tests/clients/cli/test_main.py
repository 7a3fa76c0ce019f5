"""What the command decides before it reaches a daemon."""

import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from support.imports import imported, libraries
from tandem_cli.exec import job
from tandem_cli.exec.job import with_defaults
from tandem_cli.main import COMMANDS, main
from tandem_protocol.home import Home
from tandem_protocol.version import VERSION


@pytest.fixture
def run(tmp_path):
    home = tmp_path / "home"
    yield lambda *args: CliRunner().invoke(main, args, env={"TANDEM_HOME": str(home)})
    assert not home.exists()


def test_help_lists_every_command_and_imports_nothing_heavy():
    command = [sys.executable, "-v", "-m", "tandem_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    modules = imported(done.stderr)
    assert libraries(modules) == {"click"}
    assert not modules & {"asyncio", "tandem_server", "tandem_cli.exec", "tandem_tui.app"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_mounted(run, name):
    assert run(name, "-h").stdout.startswith(f"Usage: tandem {name} ")


def test_the_manual_names_every_command():
    manual = (Path(__file__).parents[3] / "docs/commands.md").read_text()
    assert [name for name in COMMANDS if f"`tandem {name}" not in manual] == []


def test_version(run):
    assert run("--version").stdout == f"tandem {VERSION}\n"


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["exce", "fix the tests"], "Did you mean `tandem exec`?"),
        (["thread", "--json"], "Did you mean `tandem threads`?"),
        (["-m", "big", "Doctor"], "Did you mean `tandem doctor`?"),
        (["deamon", "stop"], "Did you mean `tandem daemon`?"),
        (["help"], "Did you mean `tandem --help`?"),
        # These are prompts, and so reach the TUI.
        ([], "needs a terminal"),
        (["hello"], "needs a terminal"),
        (["--", "exce"], "needs a terminal"),
        (["-m", "exec"], "needs a terminal"),
        (["redo", "the", "layout"], "needs a terminal"),
        # Flags before a command are that command's.
        (["-c", "a=1", "--config", "oops", "exec", "hi"], "'oops' is not KEY=VALUE"),
        (["exec", "--ephemeral", "--thread", "x", "hi"], "not both"),
        (["exec", "-o", "/no/such/folder/answer", "hi"], "check that its folder exists"),
        (["exec", "-i", "/no/such/picture.png", "hi"], "does not exist"),
        (["exec", "caf\udce9"], "not UTF-8"),
        (["threads", "name", "x", " "], "1 to 200 characters"),
        (["threads", "--archived", "delete", "x"], "for listing"),
        (["undo", "x", "--files-only", "--conversation-only"], "not both"),
    ],
)
def test_bad_usage_exits_2_and_starts_nothing(run, args, said):
    result = run(*args)

    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr


def test_a_deleted_working_folder_is_named(run, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()

    result = run("doctor")

    assert result.exit_code == 2
    assert "folder no longer exists" in result.stderr


def test_daemon_commands_start_no_daemon(run):
    status, stop = run("daemon", "status", "--json"), run("daemon", "stop")

    assert (status.exit_code, status.stdout) == (1, '{"running":false}\n')
    assert stop.exit_code == 0
    assert "No daemon is running" in stop.stdout


CAPPED, SILENT = {"max_sandbox": "workspace-write"}, {"approval_policy": "never"}


@pytest.mark.parametrize(
    ("choices", "added", "asks"),
    [
        ({}, CAPPED | SILENT, False),
        ({"sandbox": "danger-full-access"}, SILENT, False),
        ({"approval_policy": "untrusted"}, CAPPED, True),
        ({"config": {"Approval-Policy": "on-request"}}, CAPPED, True),
        ({"config": {"sandbox_mode": "danger-full-access"}}, SILENT, False),
        ({"profile": "careful"}, CAPPED, True),
        ({"config": {"profile": "careful"}}, CAPPED, True),
        ({"profile": "careful", "approval_policy": "never"}, CAPPED, False),
        ({"profile": "fast"}, CAPPED | SILENT, False),
        ({"profile": "missing"}, CAPPED | SILENT, False),
    ],
)
def test_exec_defaults_yield_only_to_what_the_run_itself_names(tmp_path, choices, added, asks):
    home = Home(tmp_path)
    config = (
        'sandbox_mode = "danger-full-access"\r\napproval_policy = "untrusted"\r\n'
        '[profiles.careful]\r\nApproval_Policy = "Untrusted"\r\n[profiles.fast]\r\nmodel = "m"\r\n'
    )
    for encoding in ("utf-8-sig", "utf-16"):
        home.config.write_bytes(config.encode(encoding))

        assert with_defaults(choices, home) == (choices | added, asks)


@pytest.fixture
def stdin(monkeypatch):
    """The writing end of the pipe that a prompt is read from."""
    reader, writer = os.pipe()
    monkeypatch.setattr(job, "STDIN", reader)
    monkeypatch.setattr(job, "FIRST_BYTE_WAIT_S", 0)
    monkeypatch.setattr(job, "NEXT_BYTE_WAIT_S", 0)
    monkeypatch.setattr(job, "MAX_STDIN_BYTES", 100)
    with open(writer, "wb", buffering=0) as pipe:
        yield pipe
    os.close(reader)


@pytest.mark.parametrize(
    ("words", "piped", "expected"),
    [
        (("fix", "it"), b"", "fix it"),
        ((), b"one\ntwo\n", "one\ntwo"),
        (("-",), b"\xef\xbb\xbf\r\none\r\ntwo\r\n\r\n", "one\ntwo"),
        (("why?",), b"  error\n", "why?\n\n<stdin>\n  error\n</stdin>"),
        (("why?", "-"), b"error", "why?\n\n<stdin>\nerror\n</stdin>"),
    ],
)
def test_prompt_joins_arguments_and_stdin(stdin, words, piped, expected):
    stdin.write(piped)
    stdin.close()

    assert job.read_prompt(words) == expected


@pytest.mark.parametrize(
    ("piped", "said"),
    [
        (b" \n", "no prompt"),
        ("hi".encode("utf-16"), "not UTF-8"),
        (b"a\0b", "not UTF-8"),
        (b"x" * 101, "holds over"),
    ],
)
def test_unusable_stdin_is_refused(stdin, piped, said):
    stdin.write(piped)
    stdin.close()

    with pytest.raises(click.UsageError, match=said):
        job.read_prompt(())


def test_stdin_that_stalls_halfway_is_not_taken_for_whole(stdin):
    stdin.write(b"half")

    with pytest.raises(click.UsageError, match="neither more nor its end"):
        job.read_prompt(("why?",))


def test_the_quick_exit_loses_no_output_thread_handler_or_code():
    program = """
import atexit, sys, threading
from tandem_cli.main import completion, main

def command(shell):
    atexit.register(print, "handler")
    threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
    print("buffered")
    sys.exit(3)

completion.callback = command
main(["completion", "bash"])
"""
    done = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, text=True)

    assert (done.returncode, done.stdout, done.stderr) == (3, "buffered\nthread\nhandler\n", "")


@pytest.mark.parametrize(
    ("word", "advice"), [("status", "tandem daemon status"), ("diff", "with a slash")]
)
async def test_a_commands_name_alone_is_not_sent_as_a_prompt(tandem, word, advice):
    ran = await tandem.cli(word)
    assert ran.code == 2 and advice in ran.stderr
