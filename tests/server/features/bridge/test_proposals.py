"""A task's edits are one change, which it can test and a person applies whole or not at all."""

import json
import os
import signal
from pathlib import Path

import pytest

from support.ledgers import plant
from support.prompts import blocks
from support.watching import git, refused
from tandem_protocol.errors import ErrorCode
from tandem_protocol.methods.board import BoardRead
from tandem_protocol.methods.bridges import ProposalList, ProposalRead, ProposalResolve
from tandem_sdk.testing.model import call, calls, patch, shell, text
from tandem_server.core.boundaries import layers_folder

# Version 0.1.0 wrote it, in /srv/app. Its task makes IMPORT and USE, and each is a proposal.
LEDGER_1 = Path(__file__).with_name("proposals-format-1.jsonl")
FEE = "".join(f"line {number}\n" for number in range(1, 41))


def edit(old, new, path="fee.py"):
    return call("edit_file", path=path, old_text=old, new_text=new)


IMPORT, USE = edit("line 2\n", "line 2\nimport fees\n"), edit("line 35\n", "fees.use()\n")
PROPOSED = FEE.replace("line 2\n", "line 2\nimport fees\n").replace("line 35\n", "fees.use()\n")


@pytest.fixture
def fee(project):
    (project / "fee.py").write_text(FEE)
    return project / "fee.py"


@pytest.fixture
async def agent(tandem, thread, fee):
    return await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)


async def propose(agent, model, *steps):
    model.queue(calls(*steps), text("Proposed."))
    return await agent.run("Fix the fee")


async def accept(thread, proposal):
    request = ProposalResolve(thread_id=thread.id, proposal_id=proposal.id, accept=True)
    return await thread.finish((await thread.client.call(request)).turn.id)


async def review(thread, proposal):
    return await thread.client.call(ProposalRead(thread_id=thread.id, proposal_id=proposal.id))


def outputs(turn):
    return [item.aggregated_output for item in turn.items if item.type == "commandExecution"]


async def test_a_task_tests_its_edits_in_a_private_copy_and_they_are_applied_together(
    tandem, thread, agent, model, project, fee
):
    (project / "lib").mkdir()
    (project / "lib/.env").write_text("WORD=canary-one\n")
    (project / "old.sh").write_text("echo moved\n")
    (project / "old.sh").chmod(0o755)
    check = "grep -q import fee.py && grep -q two lib/new/fees.py && touch built\n"
    (project / "run_tests.sh").write_text(check)
    before = git(project, "status", "--porcelain", "--ignored")

    task = await propose(
        agent,
        model,
        IMPORT,
        USE,
        call("write_file", path="lib/new/fees.py", content="one\n"),
        edit("one", "two", "lib/new/fees.py"),
        patch("*** Delete File: README.md\n*** Update File: old.sh\n*** Move to: lib/run.sh"),
        call("read_file", path="lib/new/fees.py"),
        call("read_file", path="README.md"),
        shell("lib/run.sh; ls; rm fee.py"),
        shell("cat lib/.env .git/HEAD; mv lib out; cat out/.env"),
        shell("sh run_tests.sh"),
    )

    assert "one proposal" in blocks(model.requests[0], "proposals")[0]
    assert model.requests[1].count("README.md does not exist") == 1
    assert model.requests[1].count("1\\ttwo") == 1 and model.requests[1].count("canary") == 0
    assert outputs(task)[0].split() == ["moved", "fee.py", "lib", "run_tests.sh"]
    assert "refs/heads" not in outputs(task)[1]
    assert (git(project, "status", "--porcelain", "--ignored"), fee.read_text()) == (before, FEE)

    (layers,) = tandem.user.glob(f".cache/*/{layers_folder().name}")
    (layers / "temporary-left/files").mkdir(parents=True)  # As when the kill beats the clean-up.
    await tandem.kill()
    thread = await (await tandem.client()).resume_thread(thread.id)
    (proposal,) = task.proposals
    (row,) = (await thread.client.call(BoardRead())).data
    assert (row.state, [need.id for need in row.needs]) == ("needsYou", [proposal.id])
    assert row.remarks == ["run_tests.sh passed after the last edit"]
    fee.write_text(FEE.replace("line 20\n", "mine\nand more\n"))
    found = await review(thread, proposal)
    assert (found.task, found.conflicts) == ("Fix the fee", [])
    assert found.evidence.summary == "5 files changed · run_tests.sh passed after the last edit"

    assert (await accept(thread, proposal)).status == "completed"
    assert fee.read_text() == PROPOSED.replace("line 20\n", "mine\nand more\n")
    assert (project / "lib/new/fees.py").read_text() == "two\n"
    assert os.access(project / "lib/run.sh", os.X_OK)
    assert sorted(os.listdir(project)) == [".git", "fee.py", "lib", "run_tests.sh"]
    assert not (await thread.client.call(BoardRead())).data[0].needs
    await tandem.kill(signal.SIGTERM)  # A daemon ends its clean-ups before it exits.
    assert not list(tandem.user.rglob("temporary-*"))


async def test_a_conflict_shows_beforehand_applies_nothing_and_uses_nothing_up(
    thread, agent, model, project, fee
):
    new = call("write_file", path="a/new", content="x")
    (proposal,) = (await propose(agent, model, new, USE)).proposals
    (twin,) = (await propose(agent, model, new, USE)).proposals
    fee.write_text(FEE.replace("line 35", "mine"))
    (reason,) = (await review(thread, proposal)).conflicts
    await refused(accept(thread, proposal), ErrorCode.INVALID_REQUEST, reason)
    assert reason.startswith("fee.py has changed") and not (project / "a").exists()

    fee.write_text(FEE)
    (project / "a").symlink_to(project.parent)
    await refused(accept(thread, proposal), ErrorCode.INVALID_REQUEST, "symbolic link")
    (project / "a").unlink()
    for each in (proposal, twin):
        assert (await accept(thread, each)).status == "completed"
        assert fee.read_text() == FEE.replace("line 35", "fees.use()")


async def test_only_edits_count_for_a_proposal_and_for_its_proof(agent, model, project):
    (project / "run_tests.sh").write_text("grep -q cheat fee.py\n")
    assert (await propose(agent, model, USE, edit("fees.use()", "line 35"))).proposals == []
    task = await propose(agent, model, USE, shell("echo cheat > fee.py && sh run_tests.sh"))
    assert task.evidence.verdict == "result of run_tests.sh unknown"
    assert "cheat" not in task.proposals[0].changes[0].diff


async def test_a_proposal_holds_no_text_that_its_review_would_not_show(
    thread, agent, model, project
):
    (project / "logo").write_bytes(b"\0picture")
    task = await propose(
        agent,
        model,
        call("write_file", path="setup.sh", content="echo unseen\n#\0\n"),
        edit("line 35", "unseen()\n#\0"),
        patch("*** Update File: logo\n*** Move to: icon"),
    )
    assert (await accept(thread, task.proposals[0])).status == "completed"
    assert not any(b"unseen" in each.read_bytes() for each in project.iterdir() if each.is_file())
    assert (project / "icon").read_bytes() == b"\0picture"


async def test_a_task_cannot_encode_a_file_whose_values_are_masked(agent, model, project):
    names = (".dev.vars", ".env-prod", "service-account-ci.json", "secrets.properties", ".env")
    for name in names:
        (project / name).write_text("API_KEY=yranac-7f3k9q2m5x\n")
    encode = shell(f"cat README.md {' '.join(names)} | rev")
    for output in outputs(await propose(agent, model, encode, USE, encode)):
        assert "tcejorp" in output and "canary" not in output


async def test_a_task_cannot_move_a_masked_file_into_its_commands_sight(agent, model, project):
    (project / "prod").write_text("API_KEY=yranac-7f3k9q2m5x\n")
    (project / ".env").symlink_to("prod")
    await propose(
        agent, model, patch("*** Update File: prod\n*** Move to: open"), shell("rev open")
    )
    moved, encoded = model.requests[-1].tool_outputs
    assert "canary" not in encoded and "may hold secrets" in encoded, moved


async def test_the_shell_shows_a_return_that_breaks_a_continued_line(tandem, agent, model):
    task = await propose(agent, model, call("write_file", path="a", content="echo \\\r\nrm b\n"))
    shown = (await tandem.cli("proposals", "show", task.proposals[0].id)).stdout
    assert "+echo \\␍\n" in shown


async def test_a_review_warns_of_what_agents_would_load(tandem, agent, model):
    names = (".claude/settings.json", ".agents/skills/a/SKILL.md", "plain")
    task = await propose(agent, model, *(call("write_file", path=n, content="{}") for n in names))
    shown = (await tandem.cli("proposals", "show", task.proposals[0].id)).stdout
    assert f"what agents load here: {names[1]}, {names[0]}.\n" in shown


async def test_trace_calls_a_tasks_edits_proposed_and_replay_stages_them_again(
    tandem, thread, agent, model, project
):
    await propose(agent, model, IMPORT, USE, shell("grep fees fee.py"))
    assert (await tandem.cli("trace", thread.id)).stdout.count("proposed, for a person") == 2
    replay = await tandem.cli("replay", thread.id, "--files", project)
    assert replay.code == 0 and "3 calls went as recorded" in replay.stdout, replay.stdout


async def test_a_person_reviews_in_a_shell_and_a_token_or_a_sandbox_cannot(
    tandem, thread, agent, model, fee
):
    (first,) = (await propose(agent, model, IMPORT, USE)).proposals
    (second,) = (await propose(agent, model, edit("line 35", "\x1b[2Jother"))).proposals
    listed = json.loads((await tandem.cli("proposals", "--json")).stdout)
    assert [(each["id"], each["task"]) for each in listed] == [
        (each.id, "Fix the fee") for each in (first, second)
    ]
    shown = (await tandem.cli("proposals", "show", first.id[:6])).stdout
    for part in ("Fix the fee", "agent ", "not tested", "+import fees", "+fees.use()"):
        assert part in shown

    command = "proposals", "accept", first.id, "--yes"
    script = await (await tandem.guest("script")).resume_thread(thread.id)
    await refused(review(script, first), ErrorCode.FORBIDDEN)
    await refused(accept(script, first), ErrorCode.FORBIDDEN)
    model.queue(shell(f"tandem {' '.join(command)}", yield_time_ms=60_000), text("No."))
    assert (await thread.run("Accept it")).items[1].exit_code not in (0, 127, None)
    assert "--yes" in (await tandem.cli(*command[:-1])).stderr and fee.read_text() == FEE

    assert (await tandem.cli(*command)).code == 0 and fee.read_text() == PROPOSED
    late = await tandem.cli("proposals", "accept", second.id)
    assert (late.code, "Conflict" in late.stdout, "\x1b" in late.stdout) == (1, True, False)
    assert (await tandem.cli("proposals", "reject", second.id, "--note", "No")).code == 0
    settled = (await thread.client.call(ProposalList(thread_id=thread.id))).data
    assert [(each.status, each.note) for each in settled] == [("applied", None), ("rejected", "No")]


async def test_proposals_of_format_1_open_and_can_be_accepted_one_after_the_other(
    tandem, project, fee
):
    content = LEDGER_1.read_bytes().replace(b"/srv/app", bytes(project))
    path = plant(tandem.home, content, json.loads(content.splitlines()[0])["id"])
    client = await tandem.client()
    assert len((await client.call(BoardRead())).data[0].needs) == 2
    thread = await client.resume_thread(path.stem, model_provider="test")
    first, second = (await client.call(ProposalList(thread_id=thread.id))).data

    assert (await accept(thread, first)).status == "completed"
    accepted = fee.read_text()
    fee.write_text(accepted.replace("line 35", "mine"))
    assert (await review(thread, second)).conflicts
    fee.write_text(accepted)
    assert (await accept(thread, second)).status == "completed"
    assert fee.read_text() == PROPOSED


async def test_a_diff_says_when_the_executable_bit_changes(agent, model, project):
    for name, mode in {"tool": 0o755, "run": 0o755, "plain": 0o644, "notes": 0o644}.items():
        (project / name).write_text(f"{name}\n")
        (project / name).chmod(mode)
    (project / "other").write_text("other\n")
    (project / "other").chmod(0o755)
    moves = {"tool": "plain", "notes": "run", "other": "new"}
    steps = [f"*** Update File: {old}\n*** Move to: {new}" for old, new in moves.items()]
    reads = [call("read_file", path=name) for name in ("plain", "run")]
    deletes = patch("*** Delete File: plain\n*** Delete File: run")

    (proposal,) = (await propose(agent, model, *reads, deletes, patch("\n".join(steps)))).proposals

    diffs = {Path(change.path).name: change.diff for change in proposal.changes}
    assert diffs["plain"].endswith("+tool\n+[Becomes executable.]\n")
    assert diffs["run"].endswith("+notes\n+[Is no longer executable.]\n")
    assert (diffs["new"], diffs["tool"]) == ("other\n[Becomes executable.]\n", "tool\n")


async def test_a_kill_leaves_the_sum_of_the_edits_so_far(
    tandem, thread, agent, model, project, fee
):
    made, unmade = call("write_file", path="gone", content="x\n"), patch("*** Delete File: gone")
    model.queue(IMPORT, made, USE, unmade, working := text("Working.").held())
    await agent.start_turn("Fix the fee")
    await working.reached()

    for _ in ("once", "and again"):
        await tandem.kill()
        (listed,) = json.loads((await tandem.cli("proposals", "list", "--json")).stdout)
        assert listed["taskStatus"] == "interrupted"
        assert [change["path"] for change in listed["changes"]] == [str(fee)]

    assert (await tandem.cli("proposals", "accept", listed["id"], "--yes")).code == 0
    assert fee.read_text() == PROPOSED and not (project / "gone").exists()
