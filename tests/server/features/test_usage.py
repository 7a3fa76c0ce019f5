"""`tandem usage` and the daily limit."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.watching import until
from tandem_protocol import events as ev
from tandem_protocol.methods.board import BoardRead
from tandem_protocol.methods.threads import ThreadDelete
from tandem_protocol.methods.turns import SideQuestion, TurnInterrupt
from tandem_protocol.methods.usage import UsageRead
from tandem_protocol.turns import Budget
from tandem_sdk.testing.model import call, text
from tandem_server.features.usage.tally import tally
from tandem_server.ledger.ledger import Ledger

# A reply of 1,000 fresh input tokens costs one dollar.
PRICES = "model_prices.scripted = { input = 1000, cached_input = 0, output = 0 }"


async def test_each_reply_counts_once_and_a_cache_miss_is_named(tandem, model, human, project):
    tandem.configure(PRICES)
    thread = await human.start_thread(project)
    model.queue(text("One").with_usage(2000, 10), text("Two").with_usage(3000, 10, 2000))
    await thread.run("First")
    await thread.run("Second")
    fork = await human.fork_thread(thread.id)
    model.queue(text("Three").with_usage(4000, 10))
    await fork.run("Third", model="other")
    script = await (await tandem.guest("script", name="ci")).start_thread(project)
    model.queue(
        call("spawn_agent", role="worker", task="Look").with_usage(1000, 0),
        *[text("Done").with_usage(1000, 0) for _ in range(2)],
    )
    await script.run("Delegate")
    await human.call(ThreadDelete(thread_id=thread.id))

    report = json.loads((await tandem.cli("usage", "--json")).stdout)

    total = report["total"]
    assert (total["replies"], total["input_tokens"], total["cached_input_tokens"]) == (
        6,
        12000,
        2000,
    )
    assert (total["cost_usd"], total["unpriced_replies"]) == (pytest.approx(6), 1)
    assert {row["name"]: row["replies"] for row in report["senders"]} == {
        "owner": 3,
        "ci (script)": 3,
    }
    assert [row["name"] for row in report["models"]] == ["scripted", "other"]
    assert [row["name"] for row in report["projects"]] == [str(project)]
    assert report["cache_breaks"] == [
        {"cause": "the model or its settings changed", "requests": 1, "tokens": 3000}
    ]
    shown = (await tandem.cli("usage")).stdout
    assert "$6.00 for 6 replies" in shown and "█" * 20 in shown and "settings changed" in shown

    (tandem.home.root / "usage.sqlite").write_text("damaged " * 100)
    assert (await human.call(UsageRead())).total.replies == 4


async def test_the_daily_limit_holds_over_threads_senders_and_restarts(tandem, model, project):
    tandem.configure(f"{PRICES}\nlimits.max_daily_cost_usd = 2.5")
    model.default = lambda _: text("Done").with_usage(1000, 0)
    for ephemeral in (True, False, False):
        thread = await (await tandem.client()).start_thread(project, ephemeral=ephemeral)
        assert (await thread.run("Go")).status == "completed"

    for _ in range(2):
        task = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
        turn = await task.run("Go")
        assert (turn.status, turn.error.spent) == ("interrupted", "cost")
        assert "$3.00 today" in turn.error.message and len(model.requests) == 3
        await tandem.restart()


def test_a_released_ledger_adds_up_to_its_own_total(tmp_path):
    content = (Path(__file__).parents[1] / "ledger/ledger-format-1.jsonl").read_bytes()
    (path := tmp_path / "ledger.jsonl").write_bytes(content)

    groups = tally(content.splitlines())

    stored = Ledger.open(path).state.bill.usage.input
    of_its_subagent = 100
    assert sum(each.input_tokens for each in groups.values()) == stored - of_its_subagent == 1200


async def test_replies_without_any_price_are_said_to_have_none(tandem, thread):
    await thread.run("Go")
    shown = (await tandem.cli("usage")).stdout
    assert shown.startswith("In the last 30 days: 1 reply, at an unknown price.\n\n")


async def test_side_questions_and_unfinished_replies_count_once(tandem, model, human, project):
    tandem.configure(f"{PRICES}\nlimits.max_daily_cost_usd = 14.5", wire_api="anthropic")
    thread = await human.start_thread(project)
    model.queue(held := text("Half", "way").with_usage(1000, 5).held(1))
    turn = await thread.start_turn("Interrupted")
    await until(thread, ev.MessageDelta)
    await human.call(TurnInterrupt(thread_id=thread.id, turn_id=turn.id))
    assert (await thread.finish(turn.id)).usage.cost_usd == pytest.approx(1)
    await held.abandoned()
    model.queue(text("Bro", "ken").with_usage(2000, 5).cut(1), text("Whole").with_usage(4000, 5))
    assert (await thread.run("Retried")).usage.cost_usd == pytest.approx(6)
    model.queue(text("Aside").with_usage(8000, 5))
    await human.call(SideQuestion(thread_id=thread.id, question="Why?"))

    for _ in ("live", "after a restart"):
        thread = await (await tandem.client()).resume_thread(thread.id)
        (row,) = (await thread.client.call(BoardRead())).data
        assert row.cost_usd == pytest.approx(15)
        assert (await thread.client.call(UsageRead())).total.cost_usd == pytest.approx(15)
        assert "spent $15.00 today" in (await thread.run("More")).error.message
        await tandem.kill()


@pytest.mark.parametrize("wire_api", ["responses", "ollama", "chat", "anthropic"])
async def test_what_a_broken_stream_did_not_count_is_estimated(
    tandem, model, human, project, wire_api
):
    tandem.configure(PRICES, wire_api=wire_api)
    thread = await human.start_thread(project)
    model.queue(text("word " * 800, "more").held(1))
    turn = await thread.start_turn("Interrupted")
    await until(thread, ev.MessageDelta)
    await human.call(TurnInterrupt(thread_id=thread.id, turn_id=turn.id))
    first = (await thread.finish(turn.id)).usage
    assert first.output_tokens == 1000 and first.input_tokens and first.cost_usd
    assert first.estimated_tokens >= 999

    step = call("read_file", path="README.md").with_usage(1, 1)
    model.queue(text("word " * 800, "more").cut(1), step, text("Over the limit"))
    second = await thread.run("Cut", budget=Budget(tokens=1000))
    assert (second.error.spent, second.usage.output_tokens) == ("tokens", 1001)

    total = (await human.call(UsageRead())).total
    assert total.estimated_tokens == first.estimated_tokens + second.usage.estimated_tokens
    assert total.cost_usd == pytest.approx(first.cost_usd + second.usage.cost_usd)


async def test_sums_that_were_stored_without_estimates_are_kept(tandem, thread, human):
    await thread.run("Go")
    await human.call(ThreadDelete(thread_id=thread.id))
    with closing(sqlite3.connect(tandem.home.root / "usage.sqlite")) as db:
        db.execute("ALTER TABLE sums DROP COLUMN estimated_tokens")

    total = (await human.call(UsageRead())).total
    assert (total.replies, total.estimated_tokens) == (1, 0)
