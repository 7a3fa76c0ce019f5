"""`trace --step N` is what the model received, and a ledger that cannot prove it says so."""

import hashlib
import json
import random
import re
import shutil
from pathlib import Path

import pytest

from support.imports import imported, libraries
from support.ledgers import rich_thread
from support.prompts import asks_for_summary
from tandem_protocol.methods import turns
from tandem_sdk.testing import call, overflow, patch, shell, text
from tandem_server.models.request import BodyHasher

FORMAT_1 = Path(__file__).parents[2] / "ledger/ledger-format-1.jsonl"
RECORDED = Path(__file__).parents[4] / "examples/shipping.jsonl"


async def test_every_request_is_rebuilt_across_steering_undo_compaction_and_restarts(
    tandem, model, run, tmp_path
):
    thread_id = (await rich_thread(tandem)).id
    tandem.configure(wire_api="anthropic")
    thread = await (await tandem.restart()).resume_thread(thread_id)
    model.queue(call("write_file", path="gone.txt", content="x").thinking("Hm."), text("Made."))
    await thread.run("After the restart")
    assert (await thread.client.call(turns.TurnUndo(thread_id=thread_id))).applied
    model.queue(held := text("Never ", "ends").held(1))
    await thread.start_turn("Cut off")
    await held.reached()
    tandem.configure(wire_api="chat")
    await tandem.kill()
    thread = await (await tandem.client()).resume_thread(thread_id)
    model.queue(shell("echo hi"), overflow(), overflow(), text("A summary."), text("Done."))
    await thread.run("After the crash")
    requests = list(model.requests)
    fork = await thread.client.fork_thread(thread_id)
    await fork.run("In a fork")

    assert {request.wire_api for request in requests} == {"responses", "anthropic", "chat"}
    for number, request in enumerate(requests, 1):
        assert (await run("trace", thread_id, "--step", number)).stdout_bytes == request.raw
    past = await run("trace", thread_id, "--step", len(requests) + 1, code=2)
    assert f"the thread has {len(requests)}" in past.stderr
    last = await run("trace", fork.id, "--step", len(requests) + 1)
    assert last.stdout_bytes == model.requests[-1].raw

    # The ledger is enough: here there is no home around it.
    alone = shutil.copy(tandem.ledger(thread_id), tmp_path / "alone.jsonl")
    trace = json.loads((await run("trace", alone, "--json")).stdout)
    steps = [step for turn in trace["turns"] for step in turn["steps"]]
    assert not trace["warnings"] and all(step["seen"]["verified"] for step in steps)
    assert [(step["seen"]["size_bytes"], step["purpose"] == "summary") for step in steps] == [
        (len(request.raw), asks_for_summary(request)) for request in requests
    ]
    (after_undo,) = (turn for turn in trace["turns"] if turn["message"] == "Cut off")
    assert after_undo["preceded_by"][-1]["title"].endswith("files undone, conversation undone")
    seen = after_undo["steps"][0]["seen"]
    assert seen["dropped"] >= 2 and seen["added"][-1] == "user: Cut off"
    assert after_undo["steps"][0]["next"] == "stopped: the daemon died"
    assert any(line.startswith("summary: ") for line in steps[-1]["seen"]["added"])

    shown = (await run("trace", thread_id)).stdout
    for words in (
        "injected  instructions",
        "And be quick",
        "stripped  the provider refused the reasoning",
        "went on: the model called tools",
        "went on: the request failed, and another was made",
        "went on: the provider found the request too long",
        "went on: the summary replaced the history",
        "stopped: the model answered and called no tool",
        "stopped: the turn was interrupted",
        "call      $ echo own",
    ):
        assert words in shown


def test_a_hash_that_goes_on_from_the_request_before_is_that_of_the_whole_body():
    rng, hasher, pieces = random.Random(1), BodyHasher(), [b"head"]
    for _ in range(2000):
        pieces = pieces[: rng.randint(1, len(pieces))] if rng.random() < 0.1 else list(pieces)
        pieces += [rng.choice([b"", b"a", b",", b"bc"]) for _ in range(rng.randrange(4))]
        if rng.random() < 0.3:
            pieces[rng.randrange(len(pieces))] += b"!"

        body = b",".join(pieces)
        assert hasher.measure(pieces) == (hashlib.sha256(body).hexdigest(), len(body))


async def test_lines_that_a_trace_does_not_parse_are_still_checked(
    tandem, thread, model, run, tmp_path
):
    model.queue(patch("*** Add File: old.txt\n+old"), shell("exit 3"), text("An old answer."))
    await thread.run("First")
    whole = await run("trace", thread.id)
    assert "changed   old.txt" in whole.stdout and not whole.stderr

    lines, copy = tandem.ledger(thread.id).read_bytes().splitlines(True), tmp_path / "copy.jsonl"
    for kind in (b"files_edited", b"files_seen", b"snapshot_taken"):
        at = next(n for n, line in enumerate(lines) if line.startswith(b'{"type":"%b"' % kind))
        changed = lines[at].replace(b'"at":1', b'"at":2')
        copy.write_bytes(b"".join([*lines[:at], changed, *lines[at + 1 :]]))
        assert f"damaged at line {at + 1}." in (await run("trace", copy)).stderr
    at = next(n for n, line in enumerate(lines) if b'"sha256"' in line)
    lines[at] = re.sub(rb',"crc":"\w+"', b"", lines[at]).replace(b'"sha256":"', b'"sha256":"0')
    copy.write_bytes(b"".join(lines))
    assert "1 of the requests, from step 1 on" in (await run("trace", copy)).stderr


async def test_a_changed_ledger_is_never_passed_off_as_what_was_sent(run, tmp_path):
    ledger = tmp_path / "changed.jsonl"
    ledger.write_bytes(RECORDED.read_bytes().replace(b"One fails", b"None fails"))

    # If this fails, requests are encoded in a new way, and no older thread's can be rebuilt.
    assert "Fix it." in (await run("trace", ledger, "--step", 2)).stdout
    refused = await run("trace", ledger, "--step", 3, code=1)
    shown = await run("trace", ledger)

    assert not refused.stdout and "does not have the hash" in refused.stderr
    assert "HASH MISMATCH" in shown.stdout and "from step 3 on" in shown.stderr


async def test_a_ledger_with_any_line_damaged_still_has_a_trace(run, tmp_path):
    lines, ledger = FORMAT_1.read_bytes().splitlines(keepends=True), tmp_path / "damaged.jsonl"
    first_of_each_kind = {line.split(b",")[0]: n for n, line in reversed([*enumerate(lines)])}
    for at in first_of_each_kind.values():
        ledger.write_bytes(b"".join([*lines[:at], b"{damaged\n", *lines[at + 1 :]]))

        shown = await run("trace", ledger, "--html", tmp_path / "page.html")

        assert re.search(rf"damaged at line (\d+, )?{at + 1}\b", shown.stderr)


async def test_other_line_ends_and_blank_lines_change_nothing(run, tmp_path):
    (ledger := tmp_path / "saved.jsonl").write_bytes(
        RECORDED.read_bytes().replace(b"\n", b"\r\n\r\n")
    )

    assert (await run("trace", ledger)).output == (await run("trace", RECORDED)).output


async def test_threads_are_found_by_id_or_name_with_no_daemon(tandem, run, tmp_path):
    tandem.home.threads.mkdir()
    for stem in ("abc-1", "abc-2"):
        shutil.copy(FORMAT_1, tandem.home.threads / f"{stem}.jsonl")

    assert "2 threads match" in (await run("trace", "abc", code=2)).stderr
    assert "Turn 1" in (await run("trace", "ABC-2")).stdout
    (tandem.home.threads / "abc-2.jsonl").unlink()
    assert "Turn 1" in (await run("trace", "café ☕")).stdout
    assert "`tandem threads`" in (await run("trace", "nothing", code=2)).stderr
    assert "is not a ledger" in (await run("trace", "README.md", code=2)).stderr
    ledger = tandem.home.threads / "abc-1.jsonl"
    assert "the ledger itself" in (await run("trace", "abc", "--html", ledger, code=2)).stderr
    assert ledger.read_bytes() == FORMAT_1.read_bytes() and tandem.daemon() is None


@pytest.mark.executed
async def test_a_trace_loads_nothing_that_only_runs_turns(tandem):
    ran = await tandem.cli("trace", RECORDED, env={"PYTHONVERBOSE": "1"})

    modules = imported(ran.stderr)
    assert ran.code == 0 and "tandem_server.agent.turn" not in modules
    assert not {"tandem_server.core.config", "tandem_server.policy.approval"} & set(modules)
    assert not libraries(modules) & {"aiohttp", "jsonschema"}
