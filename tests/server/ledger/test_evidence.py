"""A turn that changed files ends with a proof line that comes from the ledger alone."""

import json
from pathlib import Path

import pytest

from support.watching import stored_turns
from tandem_sdk.testing.model import call, calls, shell, text
from tandem_server.core.runner_files import changes_only_versions
from tandem_server.ledger import records as r
from tandem_server.ledger.fold import fold

# Version 0.1.0 wrote it.
LEDGER_1 = Path(__file__).with_name("evidence-format-1.jsonl")
PASSED = "run_tests.sh passed after the last edit"
OUTDATED = "not tested since the last edit (run_tests.sh passed before it)"
TEST = shell("sh run_tests.sh")
PUT_BACK = "sh run_tests.sh && cp $TMPDIR/fee fee"


def write(content, path="fee"):
    return call("write_file", path=path, content=content)


@pytest.fixture(autouse=True)
def suite(project):
    (project / "run_tests.sh").write_text('[ -n "$1" ] || grep -q good fee\n')
    (project / "test_a.py").write_text("a\n")
    (project / "test_b.py").write_text("b\n")


TURNS = [
    ([write("good 1")], "untested", "1 file changed · not tested since the last edit"),
    ([write("good 2"), TEST, shell("awk 1 fee"), write("x", "/tmp/note")], "passed", PASSED),
    ([write("bad"), TEST, shell("sh run_tests.sh one")], "failed", "run_tests.sh failed"),
    ([TEST, write("good 3"), TEST], "passed", f"1 file changed · {PASSED}"),
    ([TEST, write("good 4")], "untested", OUTDATED),
    ([TEST, shell("echo good 5 > fee")], "untested", OUTDATED),
    ([shell("sh run_tests.sh && echo good 6 > fee")], "untested", OUTDATED),
    ([shell("echo good 7 > fee && sh run_tests.sh")], "passed", PASSED),
    ([write("good 8"), shell("sh run_tests.sh 2>&1 | tail -2")], "passed", PASSED),
    ([write("bad 1"), shell("cd . && sh run_tests.sh | cat | tail")], "failed", "tests.sh failed"),
    ([write("bad"), shell("sh run_tests.sh | head")], "untested", "unknown (a pipe hid its exit"),
    (
        [write("bad 2"), shell("cp fee $TMPDIR; echo good > fee; " + PUT_BACK)],
        "untested",
        "result of run_tests.sh unknown",
    ),
    ([write("bad 3"), shell("python3 -m unittest -k none os")], "untested", "unittest unknown"),
    (
        [shell("echo good > fee; rm test_a.py"), write("weaker", "test_b.py"), TEST],
        "passed",
        f"3 files changed · {PASSED} · changed tests: test_b.py · removed tests: test_a.py",
    ),
]


async def test_the_line_follows_what_ran_whatever_the_model_claims(tandem, thread, model):
    seen = []
    for steps, status, words in TURNS:
        model.queue(calls(*steps), text("All tests pass."))
        seen.append(evidence := (await thread.run("Go")).evidence)
        assert (evidence.status, words in evidence.summary) == (status, True), evidence.summary
    model.queue(TEST, text("Nothing to change."))
    assert (await thread.run("Look")).evidence is None

    await tandem.kill()
    stored = await stored_turns(await tandem.client(), thread.id)
    assert [turn.evidence for turn in stored] == [*seen, None]


FAKES = [
    ([write("print('1 passed')", "pytest.py"), shell("python3 -B -m pytest")], "pytest.py"),
    ([shell("echo 1 > fee; echo : > /tmp/jest; chmod +x /tmp/jest; /tmp/jest")], "/tmp/jest"),
    ([write("collect_ignore_glob = ['*']", "conftest.py"), TEST], "conftest.py"),
    ([shell("echo 'test: ; true' > Makefile"), TEST], "Makefile"),
    ([write('{\n"version": "1.0",\n"scripts": {}}\n', "package.json"), TEST], "package.json"),
    ([shell("sed -i s/1.0/1.1/ package.json"), TEST], None),
    ([write("", "go"), TEST], None),
    ([write("true\n", "run_tests.sh"), TEST], "run_tests.sh"),
]


async def test_a_pass_does_not_count_if_the_turn_changed_the_runner(thread, model, project):
    (project / "fee").write_text("good\n")
    (project / "run_tests.sh").write_text("true; true\n")
    for steps, runner in FAKES:
        model.queue(calls(*steps), text("All tests pass."))
        evidence = (await thread.run("Go")).evidence
        assert "passed after the last edit" in evidence.verdict
        if runner:
            assert (evidence.status, evidence.changed_runners) == ("untested", [runner])
            assert evidence.summary.endswith(f"changed what runs the tests: {runner}")
        else:
            assert (evidence.status, evidence.test_changes) == ("passed", "")


async def test_exec_prints_the_line_and_gives_programs_its_status(tandem, model):
    model.queue(calls(write("good"), TEST), text("Done."), calls(write("bad"), TEST), text("Done."))
    assert f"1 file changed · {PASSED}" in (await tandem.cli("exec", "Go")).stderr
    last = json.loads((await tandem.cli("exec", "--json", "Go")).stdout.splitlines()[-1])
    assert (last["type"], last["evidence"]["status"]) == ("turn.completed", "failed")


def test_a_ledger_of_format_1_has_proof_lines_too():
    header, *records = map(r.decode, LEDGER_1.read_bytes().splitlines())
    found = [turn.view.evidence for turn in fold(header, records).history]
    assert [each and each.summary for each in found] == [
        f"1 file changed · {PASSED}",
        f"1 file changed · {OUTDATED}",
        "2 files changed · run_tests.sh failed after the last edit · changed tests: test_a.py",
        "files changed · not tested since the last edit",
        None,
    ]


def test_a_first_dependency_is_no_change_to_what_runs_the_tests():
    first = '-  "name": "a"\n+  "name": "a",\n+  "dependencies": {\n+    "ms": "^2.1.3"\n+  }\n'
    assert changes_only_versions("package.json", first)
    for other in (first.replace("dependencies", "scripts"), f"{first}+  }}\n"):
        assert not changes_only_versions("package.json", other)
    assert not changes_only_versions("package.json", first.replace("^2.1.3", "file:./fake"))
