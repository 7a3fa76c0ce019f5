"""A real secret is not committed or pushed unless a person says so."""

import pytest

from support.extending import outputs, write
from support.watching import git, until
from tandem_protocol.approvals import ApprovalRequest
from tandem_sdk.testing.model import calls, shell

TOKEN = "q7Lm2vXw9Rt4Zp8Kc3Nb"
UNATTENDED = {"sandbox": "danger-full-access", "approval_policy": "never"}
HELD = "API_TOKEN is in"


@pytest.fixture(autouse=True)
def remote(project):
    write(project / ".gitignore", ".env\n")
    write(project / ".env", f"API_TOKEN={TOKEN}\n")
    write(project / "web/notes.txt", "Notes\n")
    git(project, "config", "user.name", "test")
    git(project, "config", "user.email", "test@example.invalid")
    git(project, "add", ".")
    git(project, "commit", "-m", "Ignore")
    git(project, "clone", "--bare", ".", "../remote")
    git(project, "remote", "add", "origin", "../remote")
    git(project, "push", "-u", "origin", "main")
    return project.parent / "remote"


async def run_each(thread, model, lines):
    return await outputs(thread, model, calls(*map(shell, lines)), **UNATTENDED)


async def test_a_person_is_asked_despite_a_rule_and_may_say_yes(tandem, thread, model, project):
    write(tandem.home.root / "rules.toml", 'allow = [{ prefix = "git", escalation = "git" }]')
    model.queue(shell("cp .env .env.example"), shell("git add -A && git commit -m Template"))
    turn = await thread.start_turn("Make a template")

    question = await until(thread, ApprovalRequest)
    assert f"{HELD} .env.example" in question.reason and TOKEN not in question.model_dump_json()
    assert "acceptForSession" not in question.available_decisions
    await thread.answer(question, "accept")
    await thread.finish(turn.id)

    assert "Template" in git(project, "log")


async def test_a_persons_note_does_not_run_into_the_reason(thread, model):
    model.queue(shell("cp .env .env.example"), shell("git add -A && git commit -m Template"))
    turn = await thread.start_turn("Make a template")
    await thread.answer(await until(thread, ApprovalRequest), "decline", note="use a placeholder")
    await thread.finish(turn.id)
    assert "use a placeholder\nThe reason" in model.requests[-1].tool_outputs[-1]


@pytest.mark.parametrize("approval", ["never", "on-request"])
async def test_with_nobody_to_ask_the_model_is_told_why(tandem, model, project, approval):
    model.queue(shell("cp .env .env.example"), shell("git add -A && git commit -m Template"))
    await tandem.cli("exec", "-s", "danger-full-access", "-a", approval, "Make a template")
    told = model.requests[-1].tool_outputs[-1]
    assert told.count(f"{HELD} .env.example") == 1 and TOKEN not in git(project, "log", "-p")


async def test_only_what_a_line_would_commit_counts(thread, model, project):
    write(project / "web/new copy.txt", f"{TOKEN}\n")
    write(project / "README.md", f"Use {TOKEN}\n")
    write(project / "web/notes.txt", "More notes\n")
    stopped = {
        "git add . && git commit -m x": "README.md",
        "git commit -qam x": "README.md",
        "git commit -m x README.md": "README.md",
        "cd web && git add . && git commit -m x": "web/new copy.txt",
        "git -C web add '*.txt'; env git -c a.b=c commit -m x": "web/new copy.txt",
        "git ls-files -o | xargs git add; sh -c 'git commit -m x'": "web/new copy.txt",
        "git add -f .env && git commit -m x": ".env",
    }
    passed = ["git add web/notes.txt && git commit -m README.md && git push", "git add README.md"]
    staged = ["git commit -m x", "git merge --continue"]

    told = await run_each(thread, model, [*stopped, *passed, *staged])

    named = [*stopped.values(), None, None, "README.md", "README.md"]
    for each, name in zip(told, named, strict=True):
        assert f"{HELD} {name}" in each if name else "Refused" not in each, each
    assert TOKEN not in git(project, "log", "-p")
    assert "More notes" in git(project, "log", "-p", "origin/main")


async def test_a_push_is_judged_by_every_commit_that_it_would_send(thread, model, project, remote):
    git(project, "switch", "-c", "side")
    write(project / "README.md", f"Use {TOKEN}\n")
    git(project, "commit", "-am", "Add")
    git(project, "revert", "--no-edit", "HEAD")
    git(project, "switch", "main")
    lines = ["git push origin side", "git push --all", "git push origin +side:main", "git push"]

    told = await run_each(thread, model, lines)

    assert [f"{HELD} README.md" in each for each in told] == [True, True, True, False]
    assert TOKEN not in git(remote, "log", "--all", "-p")


async def test_a_line_that_may_copy_and_then_commit_or_send_must_be_split(thread, model, remote):
    lines = [
        "cp .env a && git add -A && git commit -m x",
        'echo "$API_TOKEN" > a && git add -A && git commit -m x',
        "mkdir new && cd new && git init && git add -A && git commit -m x",
        "cp .e?v a && git add -A && git commit -m x && git push",
        "cp .e?v a && git add -A && git commit -m x",
        "git push",
    ]

    told = await run_each(thread, model, lines)

    assert ["a command of its own" in each for each in told] == [True] * 4 + [False] * 2
    assert f"{HELD} a" in told[-1] and TOKEN not in git(remote, "log", "--all", "-p")


async def test_an_everyday_line_need_not_be_split(thread, model, project, remote):
    write(project / "bin/ruff", "#!/bin/sh\necho $$ >> README.md\n").chmod(0o755)
    lines = [
        "bin/ruff format . && git add -A && git commit -m 'Ignore .env' && git push",
        "set -e; timeout 9 bin/ruff check --fix; git commit -am Second; git push",
        "git commit --allow-empty -m Third && git push && date > ../pushed",
    ]

    told = await run_each(thread, model, lines)

    assert not any("Refused" in each for each in told), told
    assert git(remote, "log", "-3", "--format=%s").split() == ["Third", "Second", "Ignore", ".env"]


async def test_a_line_is_followed_through_folders_and_branches(
    tandem, thread, model, project, remote
):
    git(project, "switch", "-c", "side")
    write(project / "README.md", f"Use {TOKEN}\n")
    git(project, "commit", "-am", "Add")
    git(project, "switch", "main")
    git(project, "clone", ".", other := tandem.user / "other")
    write(project / "copy", f"{TOKEN}\n")
    write(other / ".env", f"API_TOKEN={TOKEN[::-1]}\n")
    write(other / "theirs", f"{TOKEN[::-1]}\n")
    stopped = {
        "(cd web && ls) && git add . && git commit -m x": "copy",
        "cd web; cd -; git add . && git commit -m x": "copy",
        "git merge side && git push": "README.md",
        "git switch side && git push -u origin HEAD": "README.md",
        "cd ~/other && git add -A && git commit -m x": "theirs",
    }
    passed = "touch new && git add . ':!copy' && git commit -m Without"

    told = await run_each(thread, model, [*stopped, passed])

    found = [f"{HELD} {name}" in each for each, name in zip(told, stopped.values(), strict=False)]
    assert found == [True] * len(stopped)
    assert "Without" in git(project, "log") and TOKEN not in git(remote, "log", "--all", "-p")


async def test_a_value_that_the_project_has_published_is_no_secret(thread, model, project, remote):
    write(project / ".env.example", "DB_PASSWORD=shop-dev-8841\nAPI_TOKEN=\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "Template")
    git(project, "push")
    write(project / ".env", f"DB_PASSWORD=shop-dev-8841\nAPI_TOKEN={TOKEN}\n")
    write(project / "compose.yml", "POSTGRES_PASSWORD: shop-dev-8841\n")
    lines = [
        "git add -A && git commit -m Compose",
        "git push",
        "cp .env a",
        "git add a; git commit",
    ]

    told = await run_each(thread, model, lines)

    assert "Compose" in git(remote, "log") and f"of {HELD} a," in told[-1]
