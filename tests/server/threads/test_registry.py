"""Finding, forking and keeping threads, and what runs in them."""

import asyncio

import pytest

from support.installation import ended
from support.prompts import blocks, own_words
from support.watching import items, until
from tandem_protocol import events as ev
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.items import TextInput
from tandem_protocol.methods import threads as m
from tandem_protocol.methods.turns import (
    ReviewStart,
    ReviewTarget,
    ShellCommand,
    ThreadCompact,
    TurnEdit,
)
from tandem_sdk import RpcError
from tandem_sdk.testing.model import call, calls, shell, text


async def pages(client, request):
    found = []
    while True:
        page = await client.call(request)
        found.append(page.data)
        if page.next_cursor is None:
            return found
        request = request.model_copy(update={"cursor": page.next_cursor})


async def test_threads_are_named_found_and_paged_whatever_befalls_the_index(tandem, model, project):
    human, ids = await tandem.client(), []
    for message in ("Fix the parser", '修复 the "lexer" 100%', "Écrire", "Old work", "Doomed work"):
        thread = await human.start_thread(project)
        model.queue(text(f"Answer {len(ids)}a"))
        await thread.run(message)
        ids.append(thread.id)
    await human.call(m.ThreadNameSet(thread_id=ids[0], name=" Über\nproject "))
    await human.call(m.ThreadList())
    await human.call(m.ThreadArchive(thread_id=ids[3]))
    await human.call(m.ThreadDelete(thread_id=ids[4]))
    await until(thread, ev.ThreadDeleted)

    async def found(**filters):
        listed = await pages(human, m.ThreadList(limit=2, **filters))
        return [ids.index(each.id) for page in listed for each in page]

    async def check():
        assert await found() == [2, 1, 0] and await found(archived=True) == [3]
        assert await found(cwd=str(project.parent)) == []
        searches = {
            "PARSER fix": [0],
            "über": [0],
            "the": [1, 0],
            "修复": [1],
            '"lexer" %': [1],
            "éc": [2],
            "écrire 2A": [2],
            "Doomed": [],
            "parser OR lexer*": [],
        }
        assert {term: await found(search_term=term) for term in searches} == searches

    await check()
    with pytest.raises(RpcError, match=ids[4]):
        await human.resume_thread(ids[4])

    index = tandem.home.index
    (tandem.home.threads / "stray.jsonl").write_text("no ledger")
    (tandem.home.threads / "dangling.jsonl").symlink_to("gone")
    for damage in (
        index.unlink,
        lambda: index.write_bytes(index.read_bytes()[:4096] + b"\xff" * 40_000),
    ):
        await human.stop_daemon()
        damage()
        human = await tandem.client(reconnect=False)
        await check()

    await human.call(m.ThreadUnarchive(thread_id=ids[3]))
    await (await human.resume_thread(ids[0])).run("Unindexed")
    await tandem.kill()
    human = await tandem.client()
    assert await found() == [0, 3, 2, 1] and await found(search_term="unindexed") == [0]


async def test_history_comes_in_pages_and_forks_at_any_turn(tandem, thread, model):
    human, words = thread.client, ["zero", "one", "two", "three"]
    model.queue(shell("true"))
    turn = await thread.start_turn(words[0], approval_policy="untrusted")
    await thread.answer(await until(thread, ApprovalRequest), "acceptForSession")
    ids = [(await thread.finish(turn.id)).id, *[(await thread.run(w)).id for w in words[1:]]]

    listed = await pages(human, m.ThreadTurnsList(thread_id=thread.id, limit=3))
    assert [[turn.id for turn in page] for page in listed] == [ids[:0:-1], ids[:1]]
    listed = await pages(human, m.ThreadItemsList(thread_id=thread.id, limit=4))
    everything = [item for turn in thread.transcript.history for item in turn.items]
    assert [row.item for page in listed for row in page] == everything
    with pytest.raises(RpcError, match="cursor"):
        await human.call(m.ThreadTurnsList(thread_id=thread.id, cursor="-1"))
    recent = await (await tandem.client()).resume_thread(thread.id, recent_turns=1)
    assert list(recent.transcript.turns) == ids[3:]
    assert [turn.id for turn in await recent.load_older()] == ids[:3]

    await thread.finish((await human.call(ThreadCompact(thread_id=thread.id))).turn.id)
    model.queue(held := text("late").held())
    running = await thread.start_turn("running")
    await held.reached()
    before = tandem.ledger(thread.id).read_bytes()
    for point, expected in (
        *(({"last_turn_id": each}, words[: n + 1]) for n, each in enumerate(ids)),
        ({"before_turn_id": ids[0]}, []),
        ({}, ["three"]),
    ):
        fork = await human.fork_thread(thread.id, **point)
        await fork.run("forked")
        assert own_words(model.requests[-1]) == [*expected, "forked"]
        assert bool(blocks(model.requests[-1], "summary")) == (not point)
        assert fork.transcript.thread.forked_from_id == thread.id
        assert not (await human.call(m.GrantList(thread_id=fork.id))).data
    with pytest.raises(RpcError, match="no finished turn"):
        await human.fork_thread(thread.id, last_turn_id=running.id)
    assert tandem.ledger(thread.id).read_bytes() == before


async def test_a_person_runs_the_queue_processes_commands_and_reviews(tandem, thread, project):
    human, model, where = thread.client, tandem.model, {"thread_id": thread.id}
    model.queue(shell("echo up; exec sleep 612", yield_time_ms=10), held := text("Up.").held())
    first = await thread.start_turn("Serve")
    await held.reached()
    cancelled, edited = await thread.start_turn("Never mind"), await thread.start_turn("Draft")
    await thread.interrupt(cancelled.id)
    edit = TurnEdit(**where, turn_id=edited.id, input=[TextInput(text="Final")])
    await human.call(edit)
    other = await (await tandem.client()).resume_thread(thread.id)
    assert [turn.items[0].text for turn in other.transcript.queue] == ["Final"]
    await until(thread, ev.OutputDelta)
    held.release()
    await thread.finish(edited.id)
    assert own_words(model.requests[-1]) == ["Serve", "Final"]
    with pytest.raises(RpcError, match="may have started"):
        await human.call(edit)

    (listed,) = (await human.call(m.ProcessList(**where))).data
    family = tandem.daemon().children(recursive=True)
    process = next(each for each in family if "612" in " ".join(each.cmdline()))
    stop = m.ProcessStop(**where, process_id=listed.process_id)
    assert [(await human.call(stop)).terminated for _ in range(2)] == [True, False]
    await ended(process)
    assert (await until(thread, ev.ItemCompleted)).turn_id == first.id
    assert not (await human.call(m.ProcessList(**where))).data

    count = len(model.requests)
    command = "echo mine | tee ../outside.txt; cat; exit 3"
    turn = await thread.finish((await human.call(ShellCommand(**where, command=command))).turn.id)
    assert items(turn, "commandExecution")[0].exit_code == 3 and len(model.requests) == count
    assert (project.parent / "outside.txt").read_text() == "mine\n"

    (project / "README.md").write_text("A bug.\n")
    writes = (shell("touch by-command"), call("write_file", path="by-tool", content=""))
    model.queue(calls(shell("git diff HEAD"), *writes), text("README.md:1 is a bug."))
    review = await human.call(ReviewStart(**where, target=ReviewTarget(type="uncommittedChanges")))
    turn = await thread.finish(review.turn.id)
    assert items(turn, "exitedReviewMode")[0].review == "README.md:1 is a bug."
    request = model.requests[-1]
    assert "A bug." in request.tool_outputs[-3] and not list(project.glob("by-*"))
    assert "Exit code 3" in blocks(request, "shell")[0]
    assert own_words(request) == ["Serve", "Final"]
    assert (await thread.run("Mend it")).authority.sandbox == "workspace-write"


async def test_a_name_that_must_be_unique_goes_to_one_thread(tandem, human, project):
    one, other, third = [await human.start_thread(project) for _ in range(3)]
    named = (m.ThreadNameSet(thread_id=each.id, name="Fees", unique=True) for each in (one, other))
    first, second = await asyncio.gather(*map(human.call, named), return_exceptions=True)
    assert isinstance(first, RpcError) != isinstance(second, RpcError)

    human = await tandem.restart()
    refused = await tandem.cli("threads", "fork", third.id, "--name", " FEES")
    assert refused.code == 2 and "already has that name" in refused.stderr
    assert len(list(tandem.home.threads.iterdir())) == 3

    await human.call(m.ThreadNameSet(thread_id=third.id, name="Fees"))
    assert (await human.call(m.ThreadRead(thread_id=third.id))).thread.name == "Fees"

    async def found(key):
        return [each.id for each in (await human.call(m.ThreadList(id_or_name=key))).data]

    assert len(await found("FEES")) == 2 and not await found("Fee") and not await found("%")
    assert await found(other.id[:-1].upper()) == [other.id]
