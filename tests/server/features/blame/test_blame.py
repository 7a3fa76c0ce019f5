"""`tandem blame`, through a daemon."""

import json
import shutil

import pytest

from support.ledgers import plant_format_1
from support.watching import git, until
from tandem_protocol import events as ev
from tandem_protocol.methods.blame import BlameRead
from tandem_protocol.methods.bridges import ProposalList, ProposalResolve
from tandem_protocol.methods.threads import ThreadDelete
from tandem_protocol.methods.turns import ShellCommand, TurnRedo, TurnUndo
from tandem_protocol.methods.worktrees import WorktreeApply, WorktreeCreate, WorktreeRemove
from tandem_sdk.testing.model import call, patch, shell, text


@pytest.fixture
def prompts(human, project):
    """Gives the prompt behind each line of a file, or None for a line that is not ours."""

    async def prompts(name):
        found = await human.call(BlameRead(path=str(project / name)))
        return [None if x.author is None else found.authors[x.author].prompt for x in found.lines]

    return prompts


@pytest.fixture
def do(model):
    async def do(thread, prompt, *replies, **choices):
        model.queue(*replies, text("Done."))
        turn = await thread.run(prompt, **choices)
        assert turn.status == "completed"
        return turn

    return do


def add(name, *lines):
    return patch(f"*** Add File: {name}\n" + "\n".join(f"+{line}" for line in lines))


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


async def test_lines_keep_their_turn_across_threads_commits_and_a_persons_edits(
    tandem, human, thread, project, do, prompts
):
    first = await do(thread, "Add f", add("a.c", "f() {", "  one;", "}", "g() {", "  two;", "}"))
    rewrite(project / "a.c", "g() {\n  two;", "mine() {\n  three;")
    git(project, "add", ".")
    git(project, "commit", "-m", "Work")
    script = await (await tandem.guest("script", name="ci")).start_thread(project)
    await do(script, "Append", shell("echo 'int last;' >> a.c"), model="other")
    own = await human.call(ShellCommand(thread_id=thread.id, command="echo 'int own;' >> a.c"))
    await thread.finish(own.turn.id)
    rewrite(project / "a.c", "f()", "// Mine\nf()")
    (project / "a.c").write_bytes((project / "a.c").read_bytes().replace(b"\n", b"\r\n"))

    expected = [None, *["Add f"] * 3, None, None, None, "Append", None]
    assert await prompts("a.c") == expected
    assert await prompts("README.md") == [None]
    (line,) = json.loads((await tandem.cli("blame", "a.c:8", "--json")).stdout)["lines"]
    facts = [line[key] for key in ("line", "text", "ours", "thread_id", "model", "via")]
    assert facts == [8, "int last;", True, script.id, "other", "command"]
    assert line["sender"]["name"] == "ci"
    shown = (await tandem.cli("blame", "a.c:1-2")).stdout
    assert "not ours" in shown and f"thread {thread.id}, turn {first.id}" in shown
    (project / "bin").write_bytes(b"\0")
    for place, cause in {"a.c:10": "ends at line 9", "no": "not exist", "bin": "binary"}.items():
        ran = await tandem.cli("blame", place)
        assert ran.code == 2 and cause in ran.stderr
    tandem.configure('hidden_paths = ["README.md"]')
    assert "protected path" in (await tandem.cli("blame", "README.md")).stderr

    (tandem.home.root / "blame.sqlite").write_text("damaged " * 100)
    assert await prompts("a.c") == expected


async def test_undo_redo_forks_and_deleted_threads(human, thread, project, do, prompts):
    await do(thread, "First", add("a", "alpha", "beta"))
    second = await do(thread, "Second", patch("*** Update File: a\n@@\n-beta\n+gamma"))
    fork = await human.fork_thread(thread.id)
    found = await human.call(BlameRead(path=str(project / "a")))
    assert [each.thread_id for each in found.authors] == [thread.id] * 2

    await human.call(TurnUndo(thread_id=fork.id, turn_id=second.id))
    assert await prompts("a") == ["First", "First"]
    rewrite(project / "a", "beta", "gamma")
    assert await prompts("a") == ["First", None]
    rewrite(project / "a", "gamma", "beta")
    await human.call(TurnRedo(thread_id=fork.id))
    assert await prompts("a") == ["First", "Second"]

    await human.call(ThreadDelete(thread_id=thread.id))
    found = await human.call(BlameRead(path=str(project / "a")))
    assert [each.thread_id for each in found.authors] == [fork.id] * 2
    await human.call(ThreadDelete(thread_id=fork.id))
    assert await prompts("a") == [None, None]


async def test_moving_or_copying_a_file_writes_none_of_its_lines(thread, project, do, prompts):
    await do(thread, "Write", shell("printf 'alpha\\nbeta\\n' >> README.md"))
    expected = [None, "Write", "Write"]
    await do(thread, "Move", shell("mv README.md b"), shell("cp b copy"))
    assert await prompts("b") == await prompts("copy") == expected
    await do(thread, "Back", shell("mv b README.md"))
    assert await prompts("README.md") == expected
    moved = "*** Update File: README.md\n*** Move to: c\n@@\n beta\n+gamma"
    await do(thread, "Patch", patch(moved))
    (project / "c").rename(project / "d")
    rewrite(project / "d", "gamma\n", "gamma\nmine\n")
    assert await prompts("d") == [*expected, "Patch", None]
    (project / "typed").write_text("something else\nalpha\nand more\nstill more\n")
    assert await prompts("typed") == [None] * 4


async def test_what_git_brings_in_keeps_its_author(thread, project, do, prompts):
    git(project, "checkout", "-b", "theirs")
    rewrite(project / "README.md", "A project.\n", "Theirs.\nA project.\n")
    git(project, "commit", "-am", "Theirs")
    git(project, "checkout", "-b", "ours", "main")
    await do(thread, "Ours", shell("echo Ours. >> README.md"))
    git(project, "commit", "-am", "Ours")
    await do(thread, "Switch", shell("git checkout theirs"), sandbox="danger-full-access")
    assert await prompts("README.md") == [None, None]
    git(project, "merge", "ours")
    assert await prompts("README.md") == [None, None, "Ours"]


async def test_a_worktrees_lines_count_once_they_are_applied(
    run, human, thread, project, do, prompts
):
    made = (await human.call(WorktreeCreate(cwd=str(project), name="side"))).worktree
    await do(await human.start_thread(made.cwd), "Side", shell("echo Side. >> README.md"))
    rewrite(project / "README.md", "A project.\n", "A project.\nSide.\n")
    assert await prompts("README.md") == [None, None]
    rewrite(project / "README.md", "A project.\nSide.\n", "Mine.\nA project.\n")
    await human.call(WorktreeApply(name="side"))
    assert await prompts("README.md") == [None, None, "Side"]
    await human.call(WorktreeRemove(name="side"))
    assert await prompts("README.md") == [None, None, "Side"]

    spawn = call("spawn_agent", role="worker", task="Work")
    turn = await do(thread, "Delegate", spawn, add("new", "By the worker."), text("Made."))
    (name,) = [i.subagent.worktree for i in turn.items if getattr(i, "subagent", None)]
    await do(thread, "Apply", call("apply_worktree", worktree=name))
    assert await prompts("new") == ["Work"]
    shown = (await run("blame", project / "new")).stdout
    assert f"assigned by the model of thread {thread.id[:8]} for person" in shown


async def test_a_change_during_two_turns_commands_is_nobodys(
    human, thread, model, project, do, prompts
):
    model.queue(shell("echo ready; until [ -e go ]; do sleep 0.02; done"))
    waiting = await thread.start_turn("Wait")
    await until(thread, ev.OutputDelta)
    other = await human.start_thread(project)
    await do(other, "Write", shell("echo either > a"), add("b", "edited"))
    (project / "go").touch()
    await thread.finish(waiting.id)
    assert (await prompts("a"), await prompts("b")) == ([None], ["Write"])
    assert "Two turns" in (await human.call(BlameRead(path=str(project / "a")))).warnings[0]


async def test_a_moved_project_is_followed_and_one_that_only_looks_alike_is_not(
    human, project, do, prompts
):
    other = shutil.copytree(project, project.with_name("other"))
    await do(await human.start_thread(other), "Elsewhere", shell("echo Same. >> README.md"))
    moved = other.rename(project.with_name("moved"))
    rewrite(project / "README.md", "A project.\n", "A project.\nSame.\nMine.\n")
    assert await prompts("README.md") == [None, None, None]
    assert await prompts(moved / "README.md") == [None, "Elsewhere"]


async def test_a_thread_of_format_1(tandem, human, project):
    thread_id = plant_format_1(tandem)
    (project / "src").mkdir()
    for name, via in {"src/changed": "command", "made": "command", "edited": "edit"}.items():
        (project / name).write_text("mine\nnew\n")
        found = await human.call(BlameRead(path=str(project / name)))
        assert [each.author for each in found.lines] == [None, 0]
        assert [(each.thread_id, each.via) for each in found.authors] == [(thread_id, via)]


async def test_an_accepted_proposals_lines_name_the_task(tandem, human, thread, project, do):
    task = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    await do(task, "Add a fee", add("fee.py", "FEE = 1"))
    (proposal,) = (await human.call(ProposalList(thread_id=thread.id))).data
    accept = ProposalResolve(thread_id=thread.id, proposal_id=proposal.id, accept=True)
    await thread.finish((await human.call(accept)).turn.id)

    (author,) = (await human.call(BlameRead(path=str(project / "fee.py")))).authors

    assert (author.prompt, author.sender.role, author.model) == ("Add a fee", "agent", "scripted")
