"""What a trace says of calls, gates and problems: as JSON, in a terminal and in a browser."""

import json
import os
import re
import shutil
import stat
import subprocess
from html import unescape
from pathlib import Path

import pytest

from support.extending import hooks_json
from support.watching import until
from tandem_protocol.approvals import ApprovalRequest
from tandem_sdk.testing import call, calls, http_error, patch, shell, text
from tandem_server.commands.trace.calls import new_call, problem_of
from tandem_server.commands.trace.schema import Process

EXAMPLES = Path(__file__).parents[4] / "examples"
FIX = "@@\n-    if order_total > FREE_FROM:\n+    if order_total >= FREE_FROM:"
MARKUP = '</pre></title><script>document.title="ran"</script><img src=x>\x1b[2J &amp;'
PRICES = "[model_prices.scripted]\ninput = 3\ncached_input = 0.3\noutput = 15\n"


def verdicts(call):
    return [gate["verdict"] for gate in call["gates"]]


async def test_each_call_shows_its_gates_its_effects_and_its_problem(
    tandem, model, project, run, tmp_path
):
    shutil.copytree(EXAMPLES / "shipping", project, dirs_exist_ok=True)
    tandem.configure(PRICES)
    (tandem.home.root / "rules.toml").write_text('forbid = ["git clean"]\nask = ["touch"]')
    guard = hooks_json(PreToolUse=("write_file", "echo Not that file >&2; exit 2"))
    (tandem.home.root / "hooks.json").write_text(guard)
    replies = (
        shell("python3 -B -m unittest").thinking("The tests first.").saying("I'll run the tests."),
        calls(call("deploy"), shell("git clean -fd"), call("write_file", path="x", content="")),
        shell("touch declined"),
        shell("touch accepted"),
        calls(shell("touch .git/denied"), call("read_file", path="absent"), shell("exit 3")),
        patch(f"*** Update File: shipping.py\n{FIX}"),
        shell("read line", tty=True, yield_time_ms=1),
        text("An order of 100 now ships free."),
    )
    model.queue(*(r.with_usage(2000 + 500 * n, 80, 1800 * bool(n)) for n, r in enumerate(replies)))
    thread = await (await tandem.client()).start_thread(project)
    turn = await thread.start_turn("An order of exactly 100 is charged a fee. Fix it.")
    for decision in ("decline", "accept", "accept"):
        await thread.answer(await until(thread, ApprovalRequest), decision)
    await thread.finish(turn.id)
    model.queue(http_error(401))
    await thread.run("And the docs")
    model.queue(shell("touch late"))
    turn = await thread.start_turn("And more")
    await until(thread, ApprovalRequest)
    await thread.interrupt(turn.id)
    await thread.finish(turn.id)

    trace = json.loads((await run("trace", thread.id, "--json")).stdout)

    first, second, third = trace["turns"]
    made = [call for step in first["steps"] for call in step["calls"]]
    tests, unknown, ruled, hooked, declined, accepted, denied, _, _, patched, waiting = made
    assert verdicts(tests) == ["passed", "passed", "not needed", "passed"]
    assert verdicts(unknown) == ["refused", "not reached", "not reached", "not reached"]
    assert verdicts(ruled) == verdicts(hooked) == ["passed", "refused", *["not reached"] * 2]
    assert (ruled["gates"][1]["by"], hooked["gates"][1]["by"]) == ("a rule", "a hook")
    assert verdicts(declined) == ["passed", "passed", "refused", "not reached"]
    assert verdicts(accepted) == ["passed"] * 4
    assert declined["gates"][2]["by"] == accepted["gates"][2]["by"] == "person owner (test)"
    if denied["process"]["exit_code"]:  # Landlock cannot make a part of the workspace read-only.
        assert verdicts(denied) == ["passed", "passed", "passed", "refused"]
    assert [(p["step"], p["kind"]) for p in trace["problems"] if ".git/" not in p["message"]] == [
        (1, "failing_test"),
        *[(2, "refusal")] * 3,
        (3, "refusal"),
        (5, "execution_failure"),
        (5, "failing_command"),
        (9, "turn_failed"),
    ]
    assert "+    if order_total >= FREE_FROM:" in patched["files"][0]["diff"]
    assert waiting["process"]["session_id"] and waiting["process"]["exit_code"] is None
    assert re.findall(r"^diff --git a/(\S+)", first["diff"], re.M) == ["accepted", "shipping.py"]
    assert (trace["usage"]["input"], trace["usage"]["cached"]) == (30_100, 12_600)
    costs = [step["cost_usd"] for step in first["steps"] + third["steps"]]
    assert trace["cost_usd"] == pytest.approx(sum(costs))
    assert verdicts(third["steps"][0]["calls"][0])[2:] == ["unanswered", "not reached"]
    assert second["steps"][0]["next"].startswith("stopped: the turn failed")

    shown = (await run("trace", thread.id)).stdout
    for words in (
        "approval  refused by person owner (test) (decline)",
        "gates     offered; allowed by policy; no approval; sandbox: file guards",
        "changed   accepted, shipping.py",
        "lived on as session",
        "step 1    failing test       $ python3 -B -m unittest: exit 1",
    ):
        assert words in shown
    await run("trace", thread.id, "--html", page := tmp_path / "trace.html")
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    html = page.read_text()
    assert set(re.findall(r'href="#(.*?)"', html)) <= set(re.findall(r' id="(.*?)"', html))
    assert html.count('<a href="#step-9">') == 4  # Three charts and a problem.


@pytest.mark.parametrize(
    ("command", "exit_code", "output", "kind"),
    [
        ("cd web && npm run test", 1, "", "failing_test"),
        (f"cd {'long/' * 50}\n./run_tests.sh", 2, "", "failing_test"),
        ("pytest -q | tail -1", 0, "2 failed, 7 passed in 0.1s", "failing_test"),
        ("go test ./... || true", 0, "--- FAIL: TestFee", "failing_test"),
        ("cargo test | tail", 0, "test result: ok. 3 passed; 0 failed", None),
        ("cat ci.log", 0, "2 failed", None),
        ("cat test_fee.py", 1, "No such file", "failing_command"),
    ],
)
def test_a_failing_test_is_told_from_another_command(command, exit_code, output, kind):
    made = new_call("id", "exec_command", json.dumps({"cmd": command}))
    made.outcome, made.result, made.process = "ran", output, Process(cwd="/", exit_code=exit_code)

    assert (problem_of(made) or [None])[0] == kind


@pytest.fixture
def marked_up(tmp_path):
    """The demo's recording, with markup in the message, reply, arguments, output, diff and path."""
    ledger = (EXAMPLES / "shipping.jsonl").read_text()
    for words in ("Fix it.", "The tests again.", "AssertionError", "FREE_FROM", "/shipping"):
        ledger = ledger.replace(words, words + json.dumps(MARKUP)[1:-1])
    (path := tmp_path / "marked.jsonl").write_text(ledger)
    return path


async def test_content_stays_text_in_a_terminal(run, marked_up):
    shown = (await run("trace", marked_up)).stdout

    assert "\x1b" not in shown and shown.count(MARKUP.replace("\x1b", "␛")) >= 5


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
async def test_content_stays_text_in_a_browser(run, marked_up, tmp_path):
    await run("trace", marked_up, "--html", page := tmp_path / "trace.html")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--enable-logging=stderr", f"--user-data-dir={tmp_path / 'profile'}"),
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]

    ran = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()],
        capture_output=True,
        text=True,
        env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]},
    )

    assert ran.returncode == 0, ran.stderr
    assert "Content Security Policy" not in ran.stderr  # The style sheet's hash is right.
    elements = re.findall(r"<(\w+)", ran.stdout)
    assert not {"script", "img", "link", "iframe"} & set(elements)
    assert (elements.count("article"), elements.count("svg")) == (5, 3)
    assert unescape(ran.stdout).count(MARKUP.replace("\x1b", "␛")) >= 8
    assert all(link.startswith("#") for link in re.findall(r' href="(.*?)"', ran.stdout))


async def test_a_trajectory_has_every_call_with_its_result_and_the_totals(tandem):
    ledger = Path(__file__).parents[4] / "examples" / "shipping.jsonl"

    ran, whole = [await tandem.cli("trace", flag, ledger) for flag in ("--atif", "--json")]

    trajectory, trace = json.loads(ran.stdout), json.loads(whole.stdout)
    steps = [step for step in trajectory["steps"] if step["source"] == "agent"]
    calls = [call for turn in trace["turns"] for step in turn["steps"] for call in step["calls"]]
    results = [each for step in steps for each in step.get("observation", {}).get("results", ())]
    assert calls and [each["content"] for each in results] == [each["result"] for each in calls]
    assert steps[0]["tool_calls"][0]["arguments"] == json.loads(calls[0]["arguments"])
    tokens = sum(step["metrics"]["prompt_tokens"] for step in steps)
    assert trajectory["final_metrics"]["total_prompt_tokens"] == tokens > 0
