"""What a turn's tools, its model and its person find of the sandbox, through a daemon."""

import asyncio
import os
import uuid
from contextlib import suppress

import psutil
import pytest

from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.methods.daemon import DaemonStatus, Doctor
from tandem_sdk.testing import call, shell, text

TOKEN = "q7Lm2vXw9Rt4Zp8Kc3Nb"


async def run(thread, model, *replies):
    """Accepts every question. Returns the calls' results and the questions."""
    model.queue(*replies, text("Done."))
    turn, asked = await thread.start_turn("Go."), []
    while turn.status == "inProgress":
        if isinstance(event := await thread.next_event(), ApprovalRequest):
            asked.append(event)
            await thread.answer(event, "accept")
        turn = thread.transcript.turns.get(turn.id, turn)
    return model.requests[-1].tool_outputs[-len(replies) :], asked


def write(path, content="x\n"):
    return call("write_file", path=path, content=content)


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_file_tools_and_commands_share_scratch_files(backend, tandem, project, model):
    tandem.configure(f'sandbox_backend = "{backend}"')
    thread = await (await tandem.client()).start_thread(project)
    top, name = "/tmp" if backend == "bubblewrap" else "$TMPDIR", uuid.uuid4().hex

    outputs, asked = await run(
        thread,
        model,
        write(f"{top}/{name}/one", "first\n"),
        shell(f"cd $TMPDIR/{name}; cp one two; ln -s {top}/{name}/two link"),
        call("edit_file", path=f"${{TMPDIR}}/{name}/link", old_text="first", new_text="second"),
        call("read_file", path=f"{top}/{name}/two"),
    )

    assert outputs[0] == f"Added {top}/{name}/one." and "second" in outputs[3]
    assert not asked and not os.path.lexists(f"/tmp/{name}")
    assert sorted(os.listdir(project)) == [".git", "README.md"]


async def test_a_link_in_the_scratch_is_judged_by_where_it_leads(tandem, thread, model, tmp_path):
    outside = tmp_path / "outside"
    links = f"ln -s {tandem.home.owner_token} /tmp/token; ln -s {outside} /tmp/out"

    outputs, asked = await run(
        thread,
        model,
        shell(links),
        call("read_file", path="/tmp/token"),
        write("$TMPDIR/../99/planted"),
        write("/tmp/out"),
    )

    assert "cannot be read" in outputs[1] and "another sandbox" in outputs[2]
    assert [str(outside) in each.reason for each in asked] == [True]


async def test_undo_leaves_scratch_files_alone(thread, model, project, tandem):
    await run(thread, model, write("/tmp/repro.py"), write("kept.txt"), shell("rm /tmp/repro.py"))

    undone = await tandem.cli("undo", thread.id, "--yes")

    assert undone.code == 0 and "repro" not in undone.stdout + undone.stderr
    assert not (project / "kept.txt").exists()


async def test_tokens_take_an_approval_even_with_the_network_on(tandem, project, model):
    tandem.configure("sandbox_workspace_write.network_access = true")
    thread = await (await tandem.client()).start_thread(project)
    count = "grep -c hidden-by-tandem ~/.npmrc"
    asking = {"sandbox_permissions": "network", "justification": "A private package."}
    assert (await run(thread, model, shell("true", **asking)))[1] == []
    with open(f"{tandem.env['HOME']}/.npmrc", "w") as file:
        file.write(f"//r.invalid/:_authToken={TOKEN}\n")

    outputs, asked = await run(thread, model, shell(count), shell(count, **asking))

    assert [output.split()[-1] for output in outputs] == ["1", "0"]
    assert [each.escalation for each in asked] == ["network"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's folder")
async def test_root_is_told_that_commands_cannot_write_anothers_folder(human, model, tmp_path):
    (folder := tmp_path / "mounted").mkdir()
    os.chown(folder, 1234, 1234)
    thread = await human.start_thread(folder)

    outputs, _ = await run(thread, model, shell("touch new"), write("new"))
    findings = (await human.call(Doctor(cwd=str(folder)))).data

    assert "Permission denied" in outputs[0] and outputs[1] == "Added new."
    assert model.requests[0].count(f"Sandboxed commands cannot write {folder}")
    assert not model.requests[0].count(f"Writable: {folder}")
    assert any("Run Tandem as that user" in each.text for each in findings)
    assert any(each.topic == "caches" and "limit 10,240 MiB" in each.text for each in findings)


async def test_a_required_sandbox_starts_while_the_model_thinks_and_runs_its_command(
    human, thread, model, project
):
    daemon = psutil.Process((await human.call(DaemonStatus())).pid)

    def sandboxes():
        found = set()
        for child in daemon.children():
            with suppress(psutil.NoSuchProcess):
                if "bwrap" in child.name() and str(project) in child.cmdline():
                    found.add(child.pid)
        return found

    model.queue(reply := shell("touch ran").held())
    turn = await thread.start_turn("Go", require_sandbox=True)
    async with asyncio.timeout(30):
        while not (early := sandboxes()):  # A sandbox's start sends no event.
            await asyncio.sleep(0.01)
    reply.release()
    await thread.finish(turn.id)

    assert (project / "ran").exists() and sandboxes() == early


async def test_installers_give_up_at_once_offline_and_npm_gets_no_setting_of_pnpms(thread, model):
    show = 'echo "$npm_config_fetch_retries,$PIP_RETRIES,${npm_config_store_dir:+old}"'
    model.queue(shell(f": npm; {show}"), shell(f": pnpm; {show},${{pnpm_config_store_dir:+new}}"))
    await thread.run("Install")
    npm, pnpm = model.requests[-1].tool_outputs
    assert (npm.split()[-1], pnpm.split()[-1]) == ("0,0,", "0,0,old,new")
