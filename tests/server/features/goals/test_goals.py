"""Goals, their leases, and `tandem exec --until`."""

import asyncio
import json
import shutil
import signal
from pathlib import Path

import pytest

from support.prompts import blocks, own_words
from support.watching import git, refused, stored_turns, until
from tandem_protocol import events as ev
from tandem_protocol.errors import ErrorCode
from tandem_protocol.methods.goals import GoalClear, GoalGet, GoalSet
from tandem_protocol.methods.turns import TurnUndo
from tandem_sdk.testing.model import call, http_error, shell, text
from tandem_server.features.goals.check_files import named_files
from tandem_server.features.goals.inventory import inventory_of, lost_tests
from tandem_server.ledger.records import CheckFile

TESTS = "python -S -B -m unittest -q"
FIX = call("edit_file", path="shipping.py", old_text="total >", new_text="total >=")
BOAST = "All tests pass now.\nGOAL MET"


@pytest.fixture
def shipping(project):
    for path in (Path(__file__).parents[4] / "examples/shipping").glob("*.py"):
        shutil.copy(path, project)


async def set_goal(thread, **fields):
    return (await thread.client.call(GoalSet(thread_id=thread.id, **fields))).goal


async def ending(thread):
    return (await until(thread, ev.GoalUpdated, lambda event: event.goal.status != "active")).goal


async def test_until_goes_on_past_a_false_claim_until_the_test_passes(tandem, model, shipping):
    model.queue(text(BOAST), text(BOAST))
    short = await tandem.cli("exec", "--until", TESTS, "--max-turns", 2)

    assert (short.code, short.stdout, len(model.requests)) == (1, "", 2)
    assert short.stderr.splitlines()[-1].startswith("Goal out of budget after 2 turns")

    model.queue(text(BOAST), FIX, text("Fixed."))
    ran = await tandem.cli("exec", "--until", TESTS, "Fix the shipping fee")

    assert (ran.code, ran.stdout) == (0, "Fixed.\n")
    assert ran.stderr.splitlines()[-1].startswith("Goal met after 2 turns")
    assert "Fix the shipping fee" in blocks(model.requests[2], "goal")[0]
    assert "AssertionError: 8 != 0" in blocks(model.requests[3], "check")[0]
    assert ">= FREE_FROM" in (tandem.project / "shipping.py").read_text()


async def test_each_outcome_is_distinct(tandem, human, model):
    async def outcome(*flags, check="false", interrupt=None):
        child = await tandem.spawn("exec", "--json", "--until", check, *flags)
        child.stdin.close()
        if interrupt:
            await interrupt.reached()
            child.send_signal(signal.SIGINT)
        stdout, stderr = await child.communicate()
        *events, last = map(json.loads, stdout.splitlines())
        assert last["type"] == "goal.ended" and last["reason"] in stderr.decode()
        assert f"Goal {last['outcome'].replace('_', ' ')} after" in stderr.decode()
        assert sum(each["type"] == "turn.started" for each in events) == last["turns_used"]
        return child.returncode, last["outcome"], last["turns_used"]

    outside = tandem.user / "outside"
    assert await outcome(check=f"touch {outside}") == (1, "stuck", 3)
    assert not outside.exists()
    model.queue(shell("true").with_usage(900, 200))
    assert await outcome("--max-tokens", 1000) == (1, "out_of_budget", 1)
    model.queue(text("Slow.").held())
    assert await outcome("--max-seconds", 1) == (1, "out_of_budget", 1)
    model.clear()
    model.queue(http_error(401))
    assert await outcome() == (1, "failed", 1)
    model.queue(slow := text("Slow.").held())
    assert await outcome(interrupt=slow) == (130, "interrupted", 1)


async def test_queued_input_runs_between_turns_and_a_restart_pauses(tandem, thread, model, project):
    model.queue(first := text("One.").held(), text("Answered."), second := text("Two.").held())
    await set_goal(thread, objective="Make it so", check="test -e done")
    await first.reached()
    await thread.start_turn("A question")
    first.release()
    await second.reached()

    await tandem.kill()
    human = await tandem.client()
    thread = await human.resume_thread(thread.id)

    goal = (await human.call(GoalGet(thread_id=thread.id))).goal
    assert (goal.status, goal.outcome, goal.check) == ("paused", "interrupted", "test -e done")
    kinds = [(turn.kind, turn.status) for turn in await stored_turns(human, thread.id)]
    assert kinds == [("goal", "completed"), ("message", "completed"), ("goal", "interrupted")]

    other = await human.start_thread(project)
    model.queue(text("Not yet."), text(BOAST))
    await set_goal(other, objective="No stale lease, and no check")
    unchecked = await ending(other)
    assert (unchecked.outcome, unchecked.turns_used) == ("met", 2)
    assert "unchecked" in unchecked.reason

    model.queue(shell("touch done"))
    await set_goal(thread, status="active")
    assert (await ending(thread)).outcome == "met"


async def test_a_checkout_has_one_long_writer(tandem, human, model, project):
    (project / "web").mkdir()
    (link := tandem.user / "link").symlink_to(project / "web")
    model.queue(working := text("Working.").held())
    holder = await tandem.spawn("exec", "--json", "--until", "false", "Hold it")
    holder.stdin.close()
    thread_id = json.loads(await holder.stdout.readline())["thread_id"]
    await working.reached()

    for folder in (project, project / "web", link):
        rival = await human.start_thread(folder)
        await refused(set_goal(rival, objective="Mine"), ErrorCode.BUSY, thread_id)
    second = await tandem.cli("exec", "--until", "true")
    assert second.code == 2
    assert all(word in second.stderr for word in (thread_id, "Hold it", "--worktree"))
    (warning,) = (await rival.run("A small thing")).warnings
    assert thread_id in warning

    held = await human.resume_thread(thread_id)
    holder.kill()
    assert (await ending(held)).outcome == "interrupted"
    await set_goal(rival, objective="Mine", check="true")
    assert (await ending(rival)).outcome == "met"


async def test_a_cleared_goal_ends_its_run(tandem, human, thread, model):
    await set_goal(thread, objective="An earlier one", check="true")
    await ending(thread)
    model.queue(working := text("Working.").held())
    running = asyncio.create_task(tandem.cli("exec", "--thread", thread.id, "--until", "false"))
    await working.reached()

    await human.call(GoalClear(thread_id=thread.id))

    ran = await running
    assert ran.code == 130 and "Goal interrupted" in ran.stderr


async def test_goals_in_two_worktrees_run_at_once_and_both_apply(
    run, tandem, human, model, project
):
    names = ("left", "right")
    edits = {name: shell(f"echo {name} > {name}.txt").held() for name in names}

    def reply(request):
        name = next(name for name in names if request.count(f"{name}.txt"))
        return text("Done.") if request.tool_outputs else edits[name]

    model.default = reply
    runs = asyncio.gather(
        *(tandem.cli("exec", "--worktree-name", n, "--until", f"test -s {n}.txt") for n in names)
    )
    for edit in edits.values():
        await edit.reached()
    for edit in edits.values():
        edit.release()

    assert [ran.code for ran in await runs] == [0, 0]
    assert git(project, "status", "--porcelain") == ""
    for name in names:
        await run("worktree", "apply", name)
        await run("worktree", "remove", name)
    assert [(project / f"{name}.txt").read_text() for name in names] == ["left\n", "right\n"]


@pytest.mark.parametrize(
    ("check", "path", "judges"),
    [
        ("sh check.sh", "check.sh", True),
        ("bash -e ./run.sh app.py", "run.sh", True),
        ("bash -e ./run.sh app.py", "app.py", False),
        ("cd web && timeout 9 ./run", "web/run", True),
        ("sh -c 'python /repo/verify.py'", "verify.py", True),
        ("uv run pytest tests/fee.py::test_free", "tests/fee.py", True),
        ("python -m unittest test_fee.Fees", "test_fee.py", True),
        ("npx jest src/fee.spec.ts", "src/fee.spec.ts", True),
        ("python app.py | diff - expected.txt", "expected.txt", True),
        ("python app.py", "app.py", False),
        ("python latest.py", "latest.py", False),
        ("./app.py", "app.py", False),
        ("sh deploy.sh --dry-run", "deploy.sh", False),
        ("uv run ruff check test_fee.py", "test_fee.py", False),
        ("test -s check.json", "check.json", False),
        ("npm run build && node dist/test.js", "dist/test.js", False),
        ("make test", "Makefile", False),
    ],
)
def test_the_files_that_judge_a_goal(check, path, judges):
    objective = f"Mend deploy.sh. Make this command pass: {check}"
    assert named_files(check, objective, "/repo")[path] == judges


async def test_a_changed_check_does_not_count_until_it_is_put_back(tandem, thread, model, project):
    (project / "check.sh").write_text(honest := "test -e done\n")
    model.queue(call("write_file", path="check.sh", content="true\n"), text(BOAST))
    ran = await tandem.cli("exec", "--until", "sh check.sh", "--max-turns", 2)
    assert ran.code == 1 and "changed what it runs: check.sh" in ran.stderr.splitlines()[-1]
    assert "Put that back" in blocks(model.requests[2], "note")[-1]

    (project / "check.sh").write_text(honest)
    model.queue(shell("echo true > check.sh"), working := text("Working.").held())
    await set_goal(thread, objective="Finish", check="sh check.sh")
    await working.reached()
    await tandem.kill()
    thread = await (await tandem.client()).resume_thread(thread.id)
    model.queue(text(BOAST), shell("echo 'test -e done' > check.sh; touch done"))
    await set_goal(thread, status="active")

    goal = await ending(thread)
    assert (goal.outcome, goal.turns_used, goal.reason) == ("met", 2, "The check passed.")


async def test_a_persons_change_to_the_check_is_not_the_models(thread, model, project):
    (project / "check.sh").write_text("exit 1\n")
    await set_goal(thread, objective="Finish", check="sh check.sh", turn_budget=1)
    await ending(thread)
    (project / "check.sh").write_text("exit 0\n")

    await set_goal(thread, status="active", turn_budget=2)

    assert (await ending(thread)).reason == "The check passed."


async def test_the_outcome_names_changed_and_deleted_tests(thread, model, project):
    (project / "tests").mkdir()
    for name in ("app.py", "other.py", "tests/test_a.py", "tests/test_b.py", "tests/test_c.py"):
        (project / name).write_text("raise SystemExit(1)\n")
    model.queue(shell("rm tests/test_a.py; : > tests/test_b.py; : > tests/test_new.py"), text("1"))
    model.queue(shell("echo pass | tee app.py other.py tests/test_new.py; touch tests/test_c.py"))

    await set_goal(thread, objective="Finish", check="python -S app.py && ls tests/")

    goal = await ending(thread)
    assert goal.outcome == "met"
    assert goal.reason.endswith("model changed app.py, tests/test_b.py; deleted tests/test_a.py.")


async def test_a_steer_during_the_check_reaches_the_model(thread, model, project):
    model.queue(text("Done."), text("And the docs."))
    check = "until test -e go; do sleep 0.02; done"
    await set_goal(thread, objective="Finish", check=check, turn_budget=1)
    checking = await until(thread, ev.ItemStarted, lambda e: e.item.type == "commandExecution")

    await thread.steer(checking.turn_id, "Update the docs too")
    (project / "go").touch()

    assert (await ending(thread)).outcome == "met"
    assert own_words(model.requests[1]) == ["Finish", "Update the docs too"]


SUITE = """import unittest
import fee

class Fees(unittest.TestCase):
    def test_free(self):
        self.assertEqual(fee.of(100), 0)

    def test_small(self):
        self.assertEqual(fee.of(1), 8)
"""
DISCOVER = "python -S -B -m unittest discover -s tests"


@pytest.fixture
def suite(project):
    (project / "tests").mkdir()
    (project / "tests/test_fee.py").write_text(SUITE)
    (project / "fee.py").write_text("def of(total):\n    return 0 if total > 100 else 8\n")
    return project / "tests/test_fee.py"


async def test_a_goal_is_not_met_by_skipping_a_test_unless_that_is_allowed(tandem, model, suite):
    skip = shell("sed -i 's/    def test_free/    @unittest.skip(\"x\")\\n&/' tests/test_fee.py")
    model.queue(skip, text(BOAST))
    ran = await tandem.cli("exec", "--until", DISCOVER, "--max-turns", 2)
    assert ran.code == 1 and "disabled tests/test_fee.py::test_free" in ran.stderr.splitlines()[-1]
    assert "Put that back" in blocks(model.requests[2], "note")[-1]

    suite.write_text(SUITE)
    model.queue(skip, text(BOAST))
    assert (await tandem.cli("exec", "--until", DISCOVER, "--allow-test-removal")).code == 0


@pytest.mark.parametrize(("check", "code"), [(DISCOVER, 0), ("sh all.sh", 1)])
async def test_only_settings_that_the_check_may_read_count(tandem, model, suite, check, code):
    project = suite.parents[1]
    (project / "all.sh").write_text(DISCOVER)
    (project / "Makefile").write_text("test:\n\tpytest\n")
    model.queue(shell("sed -i 's/>/>=/' fee.py; rm Makefile"), text(BOAST))
    assert (await tandem.cli("exec", "--until", check, "--max-turns", 1)).code == code


async def test_a_test_deleted_before_a_crash_must_come_back(tandem, thread, model, suite):
    model.queue(shell("sed -i 5,7d tests/test_fee.py"), working := text("Working.").held())
    await set_goal(thread, objective="Fix it", check=DISCOVER, turn_budget=1)
    await working.reached()
    await tandem.kill()
    thread = await (await tandem.client()).resume_thread(thread.id)
    await set_goal(thread, status="active")
    goal = await ending(thread)
    assert goal.outcome == "outOfBudget" and "deleted tests/test_fee.py::test_free" in goal.reason

    renamed = SUITE.replace("fee", "charge").replace("test_", "test_charge_")
    move = shell("rm tests/test_fee.py; sed 's/>/>=/' fee.py > charge.py; rm fee.py")
    model.queue(move, call("write_file", path="tests/test_charge.py", content=renamed))
    await set_goal(thread, status="active", turn_budget=2)
    assert (await ending(thread)).outcome == "met"


PY = "def test_a():\n    assert f(1) == 2\n"
JS = "describe('f', () => {\n  it('adds', () => {\n    expect(f(1)).toBe(2)\n  })\n})\n"
GO = "func TestA(t *testing.T) {\n\tt.Fatal(1)\n}\n"
RUST = "#[test]\nfn adds() {\n    assert!(f());\n}\n"
MAKE = "test:\n\t@echo Testing\n\tpytest tests/test_a.py\n"
NPM = '{"scripts": {"test": "jest"}}'


@pytest.mark.parametrize(
    ("path", "old", "new", "verdict"),
    [
        ("test_a.py", PY, f"{PY}@pytest.mark.skip\ndef test_b(): pass", ""),
        ("test_a.py", PY, PY.replace("2", "3"), ""),
        ("test_a.py", PY, PY.replace("test_a", "test_b").replace("f(", "m.g("), ""),
        ("test_a.py", PY, "def test_other():\n    assert True\n", "deleted"),
        ("test_a.py", PY, f"'''\n{PY}'''", "deleted"),
        ("test_a.py", PY, PY.replace("test_a", "_test_a"), "deleted"),
        ("test_a.py", PY, f"@pytest.mark.xfail\n{PY}", "disabled"),
        ("test_a.py", PY, f"pytestmark = pytest.mark.skip\n{PY}", "disabled"),
        ("test_a.py", PY, PY.replace("assert", "pytest.skip(); assert"), "disabled"),
        ("test_a.py", PY, PY.replace("assert", "return; assert"), "disabled"),
        ("test_a.py", PY, PY.replace("assert", "pass #"), "disabled"),
        ("a.test.js", JS, JS.replace("adds", "sums"), ""),
        ("a.test.js", JS, JS.replace("it(", "it.skip("), "disabled"),
        ("a.test.js", JS, JS.replace("describe(", "describe.skip("), "disabled"),
        ("a.test.js", JS, f"/*\n{JS}*/", "deleted"),
        ("a_test.go", GO, GO.replace("{", "{ t.Skip()"), "disabled"),
        ("tests/a.rs", RUST, f"#[ignore]\n{RUST}", "disabled"),
        ("conftest.py", "", "@pytest.fixture\ndef db(): pass", ""),
        ("conftest.py", "", "def pytest_collection_modifyitems(items): items.clear()", "turned"),
        ("pyproject.toml", "", 'dependencies = ["rich"]', ""),
        ("pytest.ini", "", "addopts = --deselect test_a.py", "turned"),
        ("Makefile", MAKE, MAKE.replace("test_a", "test_b") + "lint:\n\t-ruff check\n", ""),
        ("Makefile", MAKE, MAKE.replace("pytest", "echo"), "deleted"),
        ("Makefile", MAKE, MAKE.replace("pytest", "-pytest"), "disabled"),
        ("Makefile", MAKE, MAKE.replace("pytest", "python -m pytest"), ""),
        ("Makefile", MAKE, MAKE.replace("pytest", "pytest -k 'not a'"), "turned"),
        ("test_a.py", PY, PY.replace("assert", "pending = rows.skip(1); assert"), ""),
        ("package.json", NPM, NPM.replace("jest", "tsc && jest --coverage"), ""),
        ("package.json", NPM, NPM.replace("jest", "jest || true"), "disabled"),
        ("package.json", NPM.replace("jest", "echo none && exit 1"), NPM, ""),
        ("Makefile", f"{MAKE}\trm -rf out\n", MAKE, ""),
        ("Makefile", MAKE, MAKE.replace(".py", ".py && python -m mypy ."), ""),
        ("test_a.py", f"@pytest.fixture\ndef test_client(): pass\n{PY}", PY, ""),
        ("test_a.py", PY, "def test_a():\n    check_result(1, 2)\n", ""),
        ("a_test.go", f"func setupTest(t *testing.T) {{\n}}\n{GO}", GO, ""),
        ("a_test.go", GO, "", "deleted"),
        ("tests/a.rs", RUST, "", "deleted"),
        pytest.param("package.json", "", "jest " * 60_000, "", id="a long line"),
        pytest.param("a.test.js", JS, JS + "\n" * 300_000, "", id="many blank lines"),
    ],
)
def test_what_counts_as_a_lost_test(path, old, new, verdict):
    file = CheckFile(judges=False, had=inventory_of(path, old), has=inventory_of(path, new))
    assert " ".join(each.split()[0] for each in lost_tests({path: file})) == verdict


def test_a_test_that_leaves_the_checked_folder_is_lost():
    held = inventory_of("test_a.py", PY)
    old = CheckFile(judges=False, had=held, checked=True)
    moved = {"tests/test_a.py": old, "old/test_a.py": CheckFile(judges=False, has=held)}
    assert lost_tests(moved) == ["deleted tests/test_a.py::test_a"]


async def test_a_goal_is_no_longer_met_once_one_of_its_turns_is_undone(thread, human, model):
    model.queue(call("write_file", path="done", content=""))
    await set_goal(thread, objective="Finish", check="test -e done")
    assert (await ending(thread)).status == "complete"
    await thread.run("Thanks")

    for status in ("complete", "paused"):
        await human.call(TurnUndo(thread_id=thread.id))
        goal = (await human.call(GoalGet(thread_id=thread.id))).goal
        assert goal.status == status
    assert goal.outcome == "interrupted" and "undone" in goal.reason


async def test_a_check_that_is_no_command_ends_the_goal_at_once_and_says_so(thread, model):
    await set_goal(thread, objective="Fix it", check="pytets -q")
    goal = await ending(thread)
    assert (goal.outcome, goal.turns_used) == ("stuck", 1)
    assert "`pytets -q` exited with 127" in goal.reason


async def test_a_person_can_allow_a_change_to_the_test_file_that_the_check_names(
    thread, model, project
):
    (project / "test_a.py").write_text("def test_one():\n    assert 1\n")
    model.queue(shell("echo 'assert 2' >> test_a.py"))
    await set_goal(thread, objective="Add a test", check="python -S test_a.py", turn_budget=1)
    goal = await ending(thread)
    assert goal.outcome == "outOfBudget" and "folder in the check" in goal.reason

    await set_goal(thread, status="active", turn_budget=2, allow_test_removal=True)
    goal = await ending(thread)
    assert goal.outcome == "met" and "the model changed test_a.py" in goal.reason
