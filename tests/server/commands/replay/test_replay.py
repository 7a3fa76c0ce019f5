"""`tandem replay`: a recording stands in for the model, and the tools are real."""

import re
from pathlib import Path

import pytest

from support.watching import until
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.methods import turns
from tandem_sdk.testing import call, calls, patch, shell, text
from tandem_server.commands.replay.player import Comparison

EXAMPLES = Path(__file__).parents[4] / "examples"


def files(folder):
    return {each.name: each.read_text() for each in folder.iterdir() if each.name != ".git"}


async def test_a_thread_replays_from_its_snapshots_and_touches_nothing_else(
    tandem, thread, model, project, run, tmp_path
):
    where = {"thread_id": thread.id}

    async def finished(request):
        await thread.finish((await thread.client.call(request)).turn.id)

    def answer_the_process(request):
        model.default = lambda _: text("Done.")
        session = re.search(r"session_id (\d+)", request.tool_outputs[-1])[1]
        return call("write_stdin", session_id=int(session), chars="Ada\n", yield_time_ms=20_000)

    (project / "uncommitted").write_text("mine\n")
    model.queue(
        patch("*** Update File: README.md\n@@\n-A project.\n+A better project."),
        calls(shell("pwd; date +%T; git log --format=%s"), shell(f"cp {project}/uncommitted copy")),
        call("read_file", path=str(project / "absent")),
        shell("stty -echo; read name; echo $name > name", tty=True, yield_time_ms=300),
    )
    model.default = answer_the_process
    await thread.run("Start")
    (project / "between").write_text("by hand\n")
    await finished(turns.ShellCommand(**where, command="echo own > own"))
    model.queue(call("write_file", path="undone", content="x"))
    await thread.run("A mistake")
    await thread.client.call(turns.TurnUndo(**where))
    await finished(turns.ThreadCompact(**where))
    model.queue(shell("touch declined"), shell("ls; cat between own name"))
    last = await thread.start_turn("Look", approval_policy="untrusted")
    for decision in ("decline", "accept"):
        await thread.answer(await until(thread, ApprovalRequest), decision)
    await thread.finish(last.id)
    recorded, ledger = files(project), tandem.ledger(thread.id).read_bytes()
    requests = len(model.requests)
    for name in recorded:
        (project / name).write_text("changed since\n")

    ran = await run("replay", thread.id, "--keep", copy := tmp_path / "copy")

    assert "No divergence: 8 calls went as recorded, and 2 did not run." in ran.stdout
    assert "$ touch declined: not run, since it was refused" in ran.stdout
    assert files(copy) == recorded and recorded["name"] == "Ada\n" and "undone" not in recorded
    assert files(project) == dict.fromkeys(recorded, "changed since\n")
    assert (tandem.ledger(thread.id).read_bytes(), len(model.requests)) == (ledger, requests)


async def test_the_first_divergence_is_shown_and_the_sandbox_holds(
    tandem, thread, model, project, run, tmp_path
):
    outside = tandem.user / "outside"
    model.queue(
        shell("true"),
        shell("cat README.md"),
        shell(f"echo x > {outside}"),
        call("write_file", path="last", content="x"),
    )
    await thread.run("Go", sandbox="danger-full-access")
    outside.unlink()
    (other := tmp_path / "other").mkdir()
    (other / "README.md").write_text("Another project.\n")
    flags = (thread.id, "--files", other, "--keep")

    first = await run("replay", *flags, tmp_path / "first", code=1)
    every = await run("replay", *flags, tmp_path / "all", "--all", "--exit-codes", code=1)

    verdict = first.stdout.partition("First divergence, at step 2: $ cat README.md")[2]
    assert "-A project." in verdict and "+Another project." in verdict
    assert not (tmp_path / "first/last").exists()
    assert "First divergence, at step 3" in every.stdout and (tmp_path / "all/last").exists()
    assert not outside.exists() and files(other) == {"README.md": "Another project.\n"}


async def test_what_cannot_be_replayed_says_what_is_missing(run, project, tmp_path):
    recording = EXAMPLES / "shipping.jsonl"
    (empty := tmp_path / "empty.jsonl").write_text(recording.read_text().partition("\n")[0])

    assert "nothing to replay" in (await run("replay", empty, code=2)).stderr
    assert "--files DIR" in (await run("replay", recording, code=2)).stderr
    assert "a new folder" in (await run("replay", recording, "--keep", project, code=2)).stderr


@pytest.mark.parametrize(
    ("recorded", "replayed", "same"),
    [
        ("3 passed in 0.12s", "3 passed in 11.50s", True),
        ("/a/b/x.py\r\n", "/copy/x.py\n", True),
        ("2026-01-02T03:04:05Z <A at 0x7f01>", "2027-11-12T13:14:15Z <A at 0x7e99>", True),
        ("3 passed in 0.12s", "2 passed in 0.12s", False),
        ("/a/bc/x.py", "/copyc/x.py", False),
    ],
)
def test_only_times_addresses_and_the_folder_may_differ(recorded, replayed, same):
    assert (Comparison("/a/b", "/copy", False).changes(recorded, replayed) == "") == same


async def test_a_replay_gets_a_copy_of_the_installed_dependencies(thread, model, project, run):
    (project / ".gitignore").write_text(".venv/\n")
    (project / ".venv/bin").mkdir(parents=True)
    (project / ".venv/pyvenv.cfg").touch()
    (project / ".venv/bin/tool").write_text(f"cat {project}/README.md\n")
    model.queue(shell("sh .venv/bin/tool"))
    await thread.run("Use the tool")
    (project / "README.md").write_text("Changed since.\n")
    assert "No divergence: 1 call" in (await run("replay", thread.id)).stdout


@pytest.mark.parametrize("sandbox", ["workspace-write", "read-only"])
async def test_a_replay_gets_no_copy_of_what_the_project_hides(
    thread, model, project, run, tmp_path, sandbox
):
    (project / ".gitignore").write_text("vendor/\n")
    (project / ".tandem").mkdir(exist_ok=True)
    (notes := tmp_path / "notes").write_text("The text of the notes\n")
    (project / ".tandem/config.toml").write_text(f'hidden_paths = ["*.lic", "{notes}"]\n')
    (project / "vendor").mkdir()
    for name in ("own.lic", "vendor/bought.lic", "vendor/code"):
        (project / name).write_text(f"The text of {name}\n")
    model.queue(shell(f"cat vendor/code own.lic vendor/bought.lic {notes}"))
    await thread.run("Read them", sandbox=sandbox)
    replayed = await run("replay", thread.id, "--keep", copy := tmp_path / "kept", code=1)
    assert (copy / "vendor/code").exists()
    assert not list(copy.rglob("*.lic"))
    assert set(re.findall(r"The text of (.*)", replayed.stdout)) == {"vendor/code"}
