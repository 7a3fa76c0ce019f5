"""A thread that outgrows its context window."""

import json
import re

import pytest

from support.bodies import assert_extends, check_types
from support.extending import hooks_json, skill, write
from support.prompts import asks_for_summary, blocks, own_words
from support.watching import items, until
from tandem_protocol import events as ev
from tandem_protocol.methods.goals import GoalSet
from tandem_protocol.methods.threads import ContextRead
from tandem_protocol.methods.turns import ReviewStart, ReviewTarget, ThreadCompact, TurnUndo
from tandem_sdk.testing.model import call, calls, http_error, overflow, patch, shell, text
from tandem_server.agent.handover import MAX_MESSAGES

RULES = "\n".join(
    ["Run the tests with `make check`.", "Never touch vendor/ or dist/."]
    + [f"Style rule {number}." for number in range(18)]
)
LIMIT = "model_auto_compact_token_limit = 20000"


def full(reply):
    return reply.with_usage(25_000, 10)


def read(path="README.md"):
    return call("read_file", path=path)


def refusal(words, status=400):
    return http_error(status, body={"error": {"message": words}})


def log_files(project, count=6):
    """Returns the calls that read them. Each is about 4,000 tokens, with one fact in its middle."""
    for number in range(count):
        filler = "a line of some length\n" * 280
        (project / f"{number}.log").write_text(
            f"{filler}port of node{number}: 80{number}\n{filler}"
        )
    return [read(f"{number}.log") for number in range(count)]


def recall(query, **more):
    return call("recall", query=query, **more)


async def test_rules_request_plan_files_and_processes_survive(tandem, model, project):
    (project / "AGENTS.md").write_text(RULES)
    human, threads = await tandem.client(), {}
    for wire_api in ("responses", "chat", "anthropic"):
        tandem.configure(LIMIT, wire_api=wire_api)
        thread = await human.start_thread(project)
        threads[wire_api] = thread.id
        await thread.run("Do A")
        model.queue(
            call("update_plan", plan=[{"step": "Write B", "status": "in_progress"}]),
            shell("sleep 600", yield_time_ms=10),
            full(patch(f"*** Add File: {wire_api}.py\n+b = 1").thinking("hm")),
            text("FIRST SUMMARY"),
            text("B is nearly done."),
            text("B is done."),
        )
        turn = await thread.run("now do B")
        assert turn.answer == "B is done." and len(items(turn, "contextCompaction")) == 1
        request = model.requests[-1]
        assert asks_for_summary(model.requests[-3])
        assert own_words(request) == ["now do B"]
        (summary,) = blocks(request, "summary")
        for fact in ("FIRST SUMMARY", "Do A", "Write B", f"{wire_api}.py", "sleep 600"):
            assert fact in summary

    human = await tandem.restart()
    for wire_api, thread_id in threads.items():
        tandem.configure(LIMIT, wire_api=wire_api)
        thread = await human.resume_thread(thread_id)
        await thread.run("now do C")
        request = model.requests[-1]
        check_types(request)
        assert blocks(request, "instructions") == [RULES] and request.count("make check") == 1
        assert own_words(request) == ["now do B", "now do C"]
        assert f"{wire_api}.py" in blocks(request, "summary")[0]

        model.queue(text("SECOND SUMMARY"))
        assert (await thread.compact()).status == "completed"
        await thread.run("now do D")
        request = model.requests[-1]
        (summary,) = blocks(request, "summary")
        assert "SECOND" in summary and "FIRST" not in summary and "sleep 600" not in summary
        assert "now do B" in summary and f"{wire_api}.py" in summary
        assert blocks(request, "instructions") == [RULES]
        assert own_words(request) == ["now do C", "now do D"]


async def test_the_estimate_counts_what_came_since_the_last_usage(tandem, model, project):
    tandem.configure(LIMIT)
    (project / "big.txt").write_text("a line of some length\n" * 1000)
    thread = await (await tandem.client()).start_thread(project)
    assert "nothing to compact" in (await thread.compact()).error.message.lower()
    assert not model.requests

    model.queue(read().with_usage(18_000, 10), read("big.txt").with_usage(18_100, 10), text("S"))
    await thread.run("Read")
    assert list(map(asks_for_summary, model.requests)) == [False, False, True, False]

    model.queue(http_error(400))
    await thread.run("Fix the parser")
    model.queue(text("Fixed.").with_usage(19_000, 10))
    await thread.run("Try again")
    context = await thread.client.call(ContextRead(thread_id=thread.id))
    assert context.compact_at == 20_000 and context.total == pytest.approx(19_010, abs=10)
    assert {"base instructions", "tools", "summary", "messages"} <= context.parts.keys()
    model.queue(text("S2"))
    await thread.run(long := "word " * 2000)
    assert asks_for_summary(model.requests[-2]) and own_words(model.requests[-1]) == [long]
    assert "[failed] Fix the parser" in blocks(model.requests[-1], "summary")[0]


async def test_what_a_turn_was_given_to_do_survives_and_hooks_are_told(tandem, model, project):
    tandem.configure(LIMIT)
    skill(project / ".agents/skills", "deploy")
    write(tandem.home.root / "hooks.json", hooks_json(SessionStart=("compact", "echo Welcome.")))
    thread = await (await tandem.client()).start_thread(project)

    def compact_twice(answer):
        model.queue(full(read()), text("S1"), full(read("other")), text("S2"), text(answer))

    def given(kind):
        assert "S2" in blocks(model.requests[-1], "summary")[0]
        (block,) = blocks(model.requests[-1], kind)
        return block

    compact_twice("Nothing is wrong.")
    peer = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    task = await peer.run("Is anything wrong?")
    assert given("task") == "Is anything wrong?" and not model.requests[-1].count("Welcome.")

    compact_twice("42")
    await thread.run("Use $deploy", include=[task.id], output_schema={"type": "integer"})
    assert "BODY-OF-deploy" in given("skill") and "Nothing is wrong." in given("included")
    assert '{"type":"integer"}' in given("format") and given("hook") == "Welcome."

    compact_twice("No faults.")
    target = ReviewTarget(type="baseBranch", branch="release")
    review = await thread.client.call(ReviewStart(thread_id=thread.id, target=target))
    await thread.finish(review.turn.id)
    assert "git diff --merge-base release" in given("review")
    assert not blocks(model.requests[-1], "skill")

    compact_twice("GOAL MET")
    await thread.client.call(GoalSet(thread_id=thread.id, objective="Make the parser fast"))
    await until(thread, ev.GoalUpdated, lambda event: event.goal.status != "active")
    assert "Make the parser fast" in given("goal")

    model.queue(text("S2"))
    await thread.compact()
    await thread.run("Next")
    assert given("hook") == "Welcome." and not blocks(model.requests[-1], "goal")


async def test_overflow_shrinks_the_summary_request_and_never_loops(thread, model, project):
    (project / "big.txt").write_text("a line of some length\n" * 1500)
    model.queue(overflow())
    turn = await thread.run("Too long by itself")
    assert turn.error.codex_error_info == "contextWindowExceeded" and len(model.requests) == 1

    base_bytes = len(model.requests[0].raw)

    def small_window(request):
        if len(request.raw) > base_bytes + 2000:
            return overflow()
        return text("SUMMARY" if asks_for_summary(request) else "Done.")

    model.default = small_window
    model.queue(calls(read("big.txt"), read(), read("big.txt")), read("big.txt"))
    turn = await thread.run("Read it all")
    assert turn.answer == "Done." and own_words(model.requests[-1]) == ["Read it all"]
    sizes = [len(each.raw) for each in model.requests if asks_for_summary(each)]
    assert len(sizes) > 1 and sizes == sorted(sizes, reverse=True)

    model.requests.clear()
    model.default = lambda request: text("S") if asks_for_summary(request) else overflow()
    assert (await thread.run("Again")).error.codex_error_info == "contextWindowExceeded"
    assert list(map(asks_for_summary, model.requests)) == [False, True, False]

    model.requests.clear()
    model.default = lambda _: overflow()
    assert (await thread.run("And again")).status == "failed" and len(model.requests) < 10
    model.default = lambda _: text("ok")
    await thread.run("Last")
    assert own_words(model.requests[-1]) == ["Again", "And again", "Last"]


async def test_a_failed_compaction_loses_nothing(tandem, model, project):
    tandem.configure(LIMIT)
    human = await tandem.client()
    as_text = text('{"name": "read_file", "arguments": {"path": "README.md"}}')
    for failure in (http_error(400), text(" "), read(), read().saying("Let me look."), as_text):
        thread = await human.start_thread(project)
        model.queue(read(), full(text("First answer.")), failure, text("Second answer."))
        await thread.run("first")
        turn = await thread.run("second")
        assert turn.answer == "Second answer." and "Compaction failed" in turn.warnings[0]
        assert not items(turn, "contextCompaction")
        assert turn.usage.input_tokens == (200 if failure.status == 200 else 100)
        request = model.requests[-1]
        assert own_words(request) == ["first", "second"] and not blocks(request, "summary")
        assert "A project." in request.tool_outputs[0]

    model.queue(held := text("half a ", "summary").held(after=1))
    turn = (await human.call(ThreadCompact(thread_id=thread.id))).turn
    await held.reached()
    await thread.interrupt(turn.id)
    assert not (await thread.finish(turn.id)).items
    await thread.run("third")
    assert own_words(model.requests[-1]) == ["first", "second", "third"]


async def test_fruitless_rounds_end_the_turn_and_fruitful_ones_do_not(tandem, model, project):
    tandem.configure(LIMIT)
    thread = await (await tandem.client()).start_thread(project)
    for number in range(8):
        model.queue(full(call("write_file", path=f"{number}.txt", content="x")), text("S"))
    turn = await thread.run("Write eight files")
    assert turn.status == "completed" and len(items(turn, "contextCompaction")) == 8

    same = [f"{number}.txt" for number in range(3)]
    model.default = lambda r: text("S") if asks_for_summary(r) else full(calls(*map(read, same)))
    turn = await thread.run("Read three files")
    assert turn.status == "failed" and "same calls" in turn.error.message
    assert len(items(turn, "contextCompaction")) == 3


async def test_old_output_is_hidden_in_one_batch_and_can_be_recalled(tandem, model, project):
    tandem.configure(LIMIT, wire_api="anthropic")
    thread = await (await tandem.client()).start_thread(project)
    model.queue(*(each.thinking("hm").with_usage(0, 0) for each in log_files(project)))

    turn = await thread.run("Read the logs")

    assert turn.answer == "ok" and not any(map(asks_for_summary, model.requests))
    assert len(turn.warnings) == 1 and "hidden" in turn.warnings[0]
    *hidden, last_hidden, kept, newest = model.requests[-1].tool_outputs
    assert all("recall" in each and len(each) < 100 for each in (*hidden, last_hidden))
    assert "node4" in kept and "node5" in newest
    assert_extends(*model.requests[-2:])
    check_types(model.requests[-1])

    thread = await (await tandem.restart()).resume_thread(thread.id)
    pointer = re.search(r"#[\d.]+\d", hidden[1])[0]
    model.queue(calls(recall("Port of NODE2"), recall(pointer), recall("#9.9"), recall("zebra")))
    await thread.run("Which ports?")
    found, whole, no_id, no_word = model.requests[-1].tool_outputs[-4:]
    assert "node2: 802" in found.split("\n\n")[0] and len(found) < 6000
    assert "node1: 801" in whole and whole.count("a line of some length") == 560
    assert "no #9.9" in no_id and "Nothing" in no_word

    traced = await tandem.cli("trace", thread.id, "--json")
    assert not json.loads(traced.stdout)["warnings"] and '"hidden"' in traced.stdout
    replayed = await tandem.cli("replay", thread.id, "--files", project)
    assert replayed.code == 0, replayed.stderr


async def test_recall_finds_only_what_the_turn_may_see(tandem, model, project):
    guard = "grep -q WITHHELD && exit 2; exit 0"
    write(tandem.home.root / "hooks.json", hooks_json(UserPromptSubmit=("", guard)))
    (project / "notes").write_text("mark OUTPUT")
    thread = await (await tandem.client()).start_thread(project)

    async def marks(seat):
        model.queue(calls(recall("mark"), *(recall(f"#{n}.2.1") for n in range(1, 7))))
        await seat.run("Look it up")
        return set(re.findall(r"mark ([A-Z]+)", str(model.requests[-1].tool_outputs[-7:])))

    async def guest(**fields):
        client = await tandem.guest("agent", thread_id=thread.id, **fields)
        return await client.resume_thread(thread.id)

    model.queue(read("notes"), text("mark ANSWER"))
    await thread.run("mark MESSAGE")
    assert (await thread.run("mark WITHHELD")).status == "failed"
    undone = await thread.run("mark UNDONE")
    assert "UNDONE" in await marks(thread)
    await thread.client.call(TurnUndo(thread_id=thread.id, turn_id=undone.id, conversation=True))
    shared, private = await guest(), await guest(history="private")
    await shared.run("mark SHARED")
    await private.run("mark PRIVATE")
    await thread.compact()

    assert await marks(thread) == {"MESSAGE", "OUTPUT", "ANSWER"}
    assert await marks(shared) == {"MESSAGE", "ANSWER", "SHARED"}
    assert await marks(private) == set()


@pytest.mark.parametrize(
    ("words", "status"), [("E4411: nope", 400), ("More tokens than this slot holds", 500)]
)
async def test_an_overflow_in_unknown_words_compacts(tandem, model, project, words, status):
    tandem.configure(provider="request_max_retries = 0")
    thread = await (await tandem.client()).start_thread(project)
    steps = log_files(project, 2)

    def small_window(request):
        if len(request.raw) > 30_000:
            return refusal(words, status)
        return text("SUMMARY") if asks_for_summary(request) else (steps or [text("Done.")]).pop()

    model.default = small_window
    turn = await thread.run("Read the logs")
    assert turn.answer == "Done." and "SUMMARY" in blocks(model.requests[-1], "summary")[0]


async def test_a_different_error_does_not_cost_the_history(tandem, thread, model, project):
    model.queue(*log_files(project, 1))
    await thread.run("Read the log")
    for error, lasts in [
        (refusal("The model `scripted` does not exist", 404), True),
        (refusal("Invalid schema for function 'x'"), False),
        (refusal("max_tokens exceeds what the model has"), False),
        (refusal("E4411: nope"), False),
        (refusal("E4411: nope"), True),
        (refusal("Bad key", 401), True),
    ]:
        model.queue(error)
        model.default = lambda _, error=error, lasts=lasts: error if lasts else text("S")
        turn = await thread.run("Go on")
        assert json.loads(error.body)["error"]["message"] in turn.error.message
        assert not items(turn, "contextCompaction")
    assert (await thread.compact()).status == "failed"
    tandem.configure(provider="request_max_retries = 0")
    config = tandem.home.config.read_text()
    tandem.home.config.write_text(config.replace(model.origin, tandem.env["LLAMACPP_HOST"]))
    assert "could not be reached" in (await thread.compact()).error.message
    tandem.configure()
    model.default = lambda _: text("ok")
    await thread.run("Last")
    assert "node0: 800" in model.requests[-1].tool_outputs[0]


async def test_compact_takes_a_focus_and_frees_a_stuck_thread(tandem, model, project):
    tandem.configure(provider="request_max_retries = 0")
    human = await tandem.client()
    thread = await human.start_thread(project)
    assert (await human.call(ContextRead(thread_id=thread.id))).compact_at == 300_000
    await thread.run("Hello")
    await thread.compact("the parser </tandem:note>")
    assert "focus on this:\nthe parser" in blocks(model.requests[-1], "note")[-1]

    for no_summary in (refusal("E4411: nope"), refusal("Crashed", 500), text(""), read()):
        thread = await human.start_thread(project)

        def stubborn(request, no_summary=no_summary):
            if asks_for_summary(request):
                return no_summary
            return refusal("Crashed", 500) if len(request.raw) > 16_000 else text("Going.")

        model.default = stubborn
        assert (await thread.run("Start " + "word " * 4000 + "needle " + "word " * 4000)).error
        turn = await thread.compact()
        assert turn.status == "completed" and "No summary" in turn.warnings[-1]
        model.queue(recall("needle"))
        assert (await thread.run("Go on")).answer == "Going."
        assert "Start word" in blocks(model.requests[-1], "summary")[0]
        assert "word needle word" in model.requests[-1].tool_outputs[0]


async def test_a_summary_names_the_files_that_commands_changed(thread, model, project):
    model.queue(shell("echo made > by_command.txt"), text("Done"), text("The summary."))
    await thread.run("Go")
    await thread.compact()

    await thread.run("Go on")

    assert f"{project}/by_command.txt (add)" in blocks(model.requests[-1], "summary")[0]


async def test_a_summary_lists_only_the_latest_of_many_short_messages(thread, model):
    for number in range(MAX_MESSAGES + 2):
        model.queue(text("ok"))
        await thread.run(f"m{number}.")
    model.queue(text("We only talked. " * 20), text("ok"))
    await thread.compact()
    await thread.run("Go on")

    sent = model.requests[-1].raw.decode()
    assert "m0." not in sent and f"m{MAX_MESSAGES + 1}." in sent and "- m2." in sent
