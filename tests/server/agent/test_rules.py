"""Command rules and checks after edits, in a turn, and `tandem policy check`."""

import json
import time

import pytest

from support.extending import outputs, write
from support.watching import items, until
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.home import Home
from tandem_protocol.methods.daemon import TokenCreate
from tandem_protocol.methods.extensions import RuleList
from tandem_sdk.testing.model import call, calls, patch, shell, text
from tandem_server.policy.rule_files import home_rules, save_rule
from tandem_server.policy.tokens import Tokens

RULES = '# Mine.\nallow = ["git status", "head"]\nask = ["git push"]\nforbid = ["git clean"]\n'
DOUBTFUL = (
    "git status && touch x",
    "git status\ntouch x",
    "git status $(touch x)",
    "git status > x",
    "git status 'x",
)
FORBIDDEN = ("make; git clean -fd", "env git clean -fd", "echo . | xargs git clean -f")
FORBIDDEN += ("sh -c 'git clean -fd'",)


async def test_every_command_of_a_line_is_judged(tandem, thread, model, project):
    rules = write(tandem.home.root / "rules.toml", RULES)
    untracked = write(project / "untracked", "")

    (ran,) = await outputs(
        thread, model, shell("git status | head -3"), approval_policy="untrusted"
    )
    assert "On branch main" in ran

    model.queue(calls(*map(shell, DOUBTFUL)))
    turn = await thread.start_turn("Go", approval_policy="untrusted")
    for command in DOUBTFUL:
        asked = await until(thread, ApprovalRequest)
        assert (asked.command, asked.rule) == (command, None)
        await thread.answer(asked, "decline")
    await thread.finish(turn.id)
    assert not (project / "x").exists()

    lines = calls(*map(shell, (*FORBIDDEN, 'echo "git clean"')))
    *refusals, echoed = await outputs(thread, model, lines, sandbox="danger-full-access")
    assert all("A rule forbids it" in each and str(rules) in each for each in refusals)
    assert echoed.strip().endswith("git clean") and untracked.exists()

    model.queue(shell("ls -l"), shell("ls -a"))
    turn = await thread.start_turn("Go", approval_policy="untrusted")
    asked = await until(thread, ApprovalRequest)
    assert asked.rule == ["ls"]
    await thread.answer(asked, "accept", save_rule=True)
    commands = items(await thread.finish(turn.id), "commandExecution")
    assert [each.exit_code for each in commands] == [0, 0]
    assert rules.read_text().startswith("# Mine.\n")
    other = await thread.client.start_thread(project, approval_policy="untrusted")
    assert "README.md" in (await outputs(other, model, shell("ls")))[0]


@pytest.mark.parametrize("end", ["revoked", "demoted", "expired"])
async def test_a_saved_rule_ends_with_its_token(tandem, human, thread, model, end):
    rules = write(tandem.home.root / "rules.toml", RULES)
    ann = await (await tandem.guest("human", name="ann")).resume_thread(thread.id)
    model.queue(shell("ls"), shell("ls -a"), later := shell("ls -l").held(), text("Done."))
    turn = await thread.start_turn("Go", approval_policy="untrusted")
    await ann.answer(await until(ann, ApprovalRequest), "accept", save_rule=True)
    await later.reached()
    assert ["ls"] in [rule.prefix for rule in (await human.call(RuleList())).data]

    if end == "revoked":
        await tandem.cli("token", "revoke", "ann")
        await tandem.new_token("human", name="ann")
        assert "ann" not in rules.read_text() and rules.read_text().startswith("# Mine.")
    elif end == "demoted":
        await tandem.new_token("script", name="ann", replace=True)
    else:  # Nothing tells this turn, just as nothing tells one that is still being set up.
        stored = json.loads(tandem.home.tokens.read_text())
        stored["tokens"][0]["expires_at"] = int(time.time())
        tandem.home.tokens.write_text(json.dumps(stored))

    later.release()
    asked = await until(thread, ApprovalRequest, lambda each: each.command != "ls")
    assert (asked.command, asked.turn_id) == ("ls -l", turn.id)
    listed = [rule.prefix for rule in (await human.call(RuleList())).data]
    assert listed == [["git", "status"], ["head"]]


def test_a_rule_passes_to_a_renewed_token_but_not_to_a_namesake(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)  # It all happens in one second.
    tokens = Tokens(home := Home(tmp_path))
    tokens.create(ann := TokenCreate(role="human", name="ann", replace=True))
    rule = save_rule(home, ["ls"], by="ann")
    tokens.create(ann)
    assert home_rules(home) == (rule,)
    tokens.revoke("ann")
    tokens.create(ann)
    assert home_rules(home) == ()


async def test_policy_check_explains_and_runs_nothing(run, tandem, project):
    async def outcome(*words, code):
        return json.loads((await run("policy", "check", "--json", *words, code=code)).stdout)

    rules = write(tandem.home.root / "rules.toml", RULES)

    said = (await run("policy", "check", "--", "git status | env git clean -fd", code=1)).stdout
    assert said.startswith("refuse: A rule forbids it")
    assert "`git status`" in said and str(rules) in said
    assert (await outcome("--", "git", "push", "--force", code=1))["outcome"] == "ask"
    assert (await outcome("echo", "a; git clean", code=0))["outcome"] == "run"
    assert (await outcome("touch x", code=0))["outcome"] == "run"
    tandem.configure('approval_policy = "untrusted"')
    assert (await outcome("touch x", code=1))["outcome"] == "ask"
    assert not (project / "x").exists()
    rules.write_text('forbid = ["git clean"')
    assert str(rules) in (await run("policy", "check", "ls", code=2)).stderr


async def test_policy_check_foresees_the_escalation_that_a_command_needs(tandem, run):
    async def said(line, code):
        return (await run("policy", "check", "--", line, code=code)).stdout.partition("\n")[0]

    for line, need in (("git push", "git+network"), ("npm ci", "network"), ("git add *.py", "git")):
        first = await said(line, 1)
        assert first.startswith("ask: ") and f"need the {need} escalation" in first
    write(tandem.home.root / "rules.toml", 'allow = [{ prefix = "git add", escalation = "git" }]')
    assert (
        await said("git add -A", 0)
        == "run: It will probably need the git escalation. Rules allow it."
    )
    assert (await said("git add -A && git commit -m x", 1)).startswith("ask: ")
    tandem.configure("sandbox_workspace_write.network_access = true")
    assert await said("npm ci", 0) == "run: It needs no approval."


async def test_checks_run_in_the_sandbox_after_an_edit(tandem, thread, model, project):
    outside = tandem.user / "escaped"
    tandem.configure(
        '[[checks]]\nfiles = "*.py"\n'
        f'command = "touch {outside} 2>/dev/null; ! grep -Hn TODO {{files}}"\n'
        '[[checks]]\nfiles = ["slow/**/*.txt"]\ncommand = "sleep 60"\ntimeout_s = 0.1\n'
    )
    odd = "-a $(touch x).py"

    found, clean, unmatched, slow = await outputs(
        thread,
        model,
        patch(f"*** Add File: {odd}\n+# TODO\n*** Add File: src/b.py\n+\n+# TODO too"),
        call("edit_file", path="src/b.py", old_text="TODO", new_text="done"),
        call("write_file", path="notes.txt", content="TODO"),
        call("write_file", path="slow/a.txt", content=""),
    )

    assert f"Exit code 1.\n./{odd}:1:# TODO\n./src/b.py:2:# TODO too" in found
    assert "<tandem:check>" in found and "<tandem:check>" not in clean + unmatched
    assert "Stopped after 0.1 s" in slow
    assert not outside.exists() and not (project / "x").exists()
