"""A thread that is opened from its cached state is the thread that its ledger folds to."""

import asyncio
import json
import os
import random
import shutil
import signal
import tracemalloc
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path

import pytest
from msgspec import Struct
from msgspec.structs import asdict
from pydantic import BaseModel

from support.ledgers import rich_thread
from support.watching import until
from tandem_protocol import events as ev
from tandem_protocol.methods import threads, turns
from tandem_protocol.turns import ChangedFile
from tandem_sdk.testing.model import call, patch, text
from tandem_server.core.conversation import Usage, new_id
from tandem_server.core.errors import StorageError
from tandem_server.core.files import is_settled
from tandem_server.ledger import cache as cache_module
from tandem_server.ledger import records as r
from tandem_server.ledger.board_row import row_of
from tandem_server.ledger.cache import MIN_BYTES, StateCache
from tandem_server.ledger.compact import Keys
from tandem_server.ledger.copies import Selection, copy_ledger
from tandem_server.ledger.history import history_of
from tandem_server.ledger.index import summarise, texts_after
from tandem_server.ledger.ledger import Ledger, read_ledger
from tandem_server.ledger.turn_indexes import RECENT_FILES, History, SeenFiles
from tandem_server.ledger.turn_table import PackedTurn, TurnEntries

# Between them these hold nearly every kind of record.
FIXTURES = sorted(Path(__file__).parent.glob("*-format-*.jsonl"))
LEDGER_1 = Path(__file__).with_name("ledger-format-1.jsonl")
INSTALLATION = bytes(32)


def ids_of(history):
    return [turn.id for turn in history.outlines()]


def plain(value):
    """Returns all that a state holds as plain data, so a new field is compared without a word."""
    if isinstance(value, History):
        return ids_of(value)
    if isinstance(value, SeenFiles):
        return plain([value.turn_numbers, [(path, value.get(path)) for path in value.recent]])
    if isinstance(value, Keys):
        value.compact()
        return value.buckets
    if isinstance(value, BaseModel):
        return type(value), value.model_dump()
    if isinstance(value, Mapping):
        return [(key, plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, Struct):
        return plain(asdict(value))
    if is_dataclass(value):
        return plain({name: each for name, each in vars(value).items() if name != "secrets"})
    return value


def assert_is_the_fold(state, path):
    def derived(each):
        row = row_of(each, False)
        texts = list(texts_after(each, each.seq // 2))
        return plain([each, history_of(each, None), summarise(each), row, texts, each.has_files])

    assert derived(state) == derived(Ledger.open(path).state)
    for each in state.history.outlines():
        if isinstance(each, PackedTurn):
            assert each.json == state.turns[each.id].view.model_dump_json().encode()


def packed(ledger):
    return sum(isinstance(each, PackedTurn) for each in ledger.state.history.outlines())


def renamed(rng, records):
    """Returns the records of some turn of a fixture, with the thread's in between, as new ones."""
    old = rng.choice([each.turn for each in records if isinstance(each, r.TurnQueued)])
    own = [n for n, each in enumerate(records) if getattr(each, "turn", None) == old]
    chosen = [each for each in records[own[0] : own[-1] + 3] if getattr(each, "turn", old) == old]
    new = f"{rng.getrandbits(48):012x}"
    return [r.decode(each.model_dump_json().replace(old, new).encode()) for each in chosen]


def reaching_back(rng, state):
    """Returns a record that changes turns which may have been packed long ago."""
    old, last, flip = (
        rng.choice(ids_of(state.history)),
        ids_of(state.history)[-1],
        rng.random() < 0.5,
    )
    sender = state.turns[old].view.sender
    summary = {"summary": "So far.", "keeps_last_exchange": flip, "usage": Usage()}
    return rng.choice(
        [
            r.Undone(turn=old, files=flip, conversation=rng.random() < 0.5),
            r.Warned(turn=old, message="Late."),
            r.FilesSeen(turn=old, files={f"/{rng.randrange(4)}": r.SeenFile(version=old)}),
            r.ProposalRejected(turn=last, proposal_id=next(iter(state.proposals), ""), by=sender),
            r.Stripped(turn=last, what="reasoning" if flip else "images"),
            r.OutputHidden(turn=last, keeps_steps=1, min_chars=1),
            r.Compacted(turn=last, item_id=new_id(), **summary),
            r.Named(name="A name"),
        ]
    )


@pytest.fixture
def cache(tmp_path):
    return StateCache(tmp_path / "states", INSTALLATION, min_bytes=1)


@pytest.fixture
def cached(tmp_path, cache):
    """The path of a ledger whose state has been cached."""
    path = Path(shutil.copy(LEDGER_1, tmp_path / "thread.jsonl"))
    while not is_settled(path.stat().st_ctime_ns):  # Only then does the cache trust its stamp.
        os.sched_yield()
    assert packed(Ledger.open(path, cache))
    return path


@pytest.mark.parametrize("seed", range(6))
async def test_any_life_of_a_thread_equals_the_plain_fold(tmp_path, cache, monkeypatch, seed):
    monkeypatch.setattr(cache_module, "PACK_BYTES", 20_000)
    rng, sources = random.Random(seed), [read_ledger(each).records for each in FIXTURES]
    ledger, most_packed = Ledger.create(tmp_path / "0.jsonl", sources[0][0]), 0
    caching, held = [], []
    for step in range(1, 21):
        for record in renamed(rng, rng.choice(sources)):
            ledger.record(record)
            if rng.random() < 0.1 and not caching:  # The thread goes on while its state is cached.
                caching.append(asyncio.create_task(ledger.cache_state(cache)))
                await asyncio.sleep(0)
        held = [*held[-2:], rng.choice(ledger.state.history)]
        ledger.record(reaching_back(rng, ledger.state))
        while caching:
            await caching.pop()
        assert all(turn is ledger.state.turns[turn.id] for turn in held)
        most_packed = max(most_packed, packed(ledger))
        if step % 4 == 0:
            assert_is_the_fold(ledger.state, ledger.path)
        if rng.random() < 0.2:
            ledger, held = Ledger.open(ledger.path, cache), []
        elif rng.random() < 0.2:
            ledger, held = forked(ledger, cache, tmp_path / f"{step}.jsonl", rng), []
    assert most_packed > 3
    assert_is_the_fold(Ledger.open(ledger.path, cache).state, ledger.path)


def forked(source, cache, target, rng):
    ids = [each.id for each in source.state.history if each.status != "inProgress"]
    ids = ids[: rng.choice([None, -1])] or ids
    selection = Selection.of(source.state, source.state.turns[ids[-1]].position + 1)
    header = source.state.header.model_copy(update={"id": target.stem})
    fork = copy_ledger(cache, source.path, source.size, header, target, selection)
    state = fork.state
    assert ids_of(state.history) == ids and state.settings == source.state.settings
    assert not (state.grants or state.name or state.goal or state.binding or state.archived)
    assert_is_the_fold(state, target)
    return fork


def test_a_cached_thread_opens_without_parsing_a_line(cached, cache, monkeypatch):
    monkeypatch.delattr(r, "decode")
    assert len(Ledger.open(cached, cache).state.history) == 10


def test_only_a_ledger_that_was_touched_is_checked_again(cached, cache, monkeypatch):
    checks, has_body = [], cache_module._has_body
    monkeypatch.setattr(
        cache_module, "_has_body", lambda *args: checks.append(1) or has_body(*args)
    )
    Ledger.open(cached, cache)
    assert not checks
    before = cached.stat()
    cached.write_bytes(cached.read_bytes().replace(b'"completed"', b'"failed"   '))
    os.utime(cached, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_is_the_fold(Ledger.open(cached, cache).state, cached)
    assert checks


def test_a_fork_gets_the_whole_lines_of_a_source_that_was_damaged(tmp_path, cache):
    header, *records = read_ledger(LEDGER_1).records
    first = next(each.turn for each in records if isinstance(each, r.TurnQueued))
    source = Ledger.create(tmp_path / "source.jsonl", header)
    for record in (each for each in records if getattr(each, "turn", None) == first):
        source.record(record)
    source.record(r.Warned(turn=first, message="Spoiled."))
    source = Ledger.open(source.path, cache)
    size, selection = source.size, Selection.of(source.state)
    source.path.write_bytes(source.path.read_bytes().replace(b"Spoiled", b"spoiled"))
    source.record(r.Warned(turn=first, message="Too late."))
    fork = copy_ledger(cache, source.path, size, header, tmp_path / "fork.jsonl", selection)
    assert fork.state.turns[first].view.warnings == [] and not read_ledger(fork.path).damaged
    assert_is_the_fold(fork.state, fork.path)


def test_a_fork_from_an_earlier_turn_parses_only_the_lines_near_it(tmp_path, cache, monkeypatch):
    header, *records = read_ledger(LEDGER_1).records
    first = next(each.turn for each in records if isinstance(each, r.TurnQueued))
    own = [each for each in records if getattr(each, "turn", None) == first]
    rng, source = random.Random(1), Ledger.create(tmp_path / "source.jsonl", header)
    for _ in range(64):
        for record in renamed(rng, own):
            source.record(record)
        Ledger.open(source.path, cache)
    kept = list((tmp_path / "states" / "source.earlier").iterdir())
    assert len(kept) <= 12
    decode, parsed = r.decode, []
    monkeypatch.setattr(r, "decode", lambda line: parsed.append(line) or decode(line))

    def turns_parsed(count):
        selection, target = Selection.of(source.state, count), tmp_path / f"{rng.random()}.jsonl"
        parsed.clear()
        fork = copy_ledger(cache, source.path, source.size, header, target, selection)
        turns = len(parsed) / len(own)
        assert ids_of(fork.state.history) == ids_of(source.state.history)[:count]
        assert_is_the_fold(fork.state, target)
        return turns

    for back in (1, 3, 10):
        assert turns_parsed(64 - back) <= 2 * back + 1
    for path in kept:
        path.write_bytes(b"?" + path.read_bytes()[1:])
    assert turns_parsed(63) >= 63
    cache.remove("source")
    assert not list((tmp_path / "states").glob("source*"))


def test_a_request_unpacks_only_the_entries_of_old_turns(cached, cache, monkeypatch):
    state = Ledger.open(cached, cache).state
    monkeypatch.delattr(PackedTurn, "unpack")
    assert plain(history_of(state, None)) == plain(history_of(Ledger.open(cached).state, None))
    assert any(isinstance(each, TurnEntries) for each in state.turns.in_use.values())


def test_a_file_that_was_seen_long_ago_is_still_known(cached, cache):
    ledger = Ledger.open(cached, cache)
    first, second = ids_of(ledger.state.history)[:2]
    files = {f"/{n}": r.SeenFile(version=str(n)) for n in range(RECENT_FILES + 2)}
    ledger.record(r.FilesSeen(turn=first, files=files))
    ledger.record(r.FilesSeen(turn=second, files={"/1": r.SeenFile(version="1", own="new")}))
    for seen in (ledger.state.seen_files, Ledger.open(cached, cache).state.seen_files):
        assert (seen.get("/0"), seen.get("/1").own, seen.get("/x")) == (files["/0"], "new", None)
        assert list(seen.recent) == [*list(files)[3:], "/1"]


def test_the_totals_follow_a_late_count_and_an_undo(cached, cache):
    ledger = Ledger.open(cached, cache)
    ids = ids_of(ledger.state.history)
    for turn in ids:
        ledger.record(r.FilesChanged(turn=turn, count=0, changes=[]))
    for turn, paths in zip(ids, ("ab", "bc"), strict=False):
        changes = [ChangedFile(path=path, kind="update", added=2, removed=1) for path in paths]
        ledger.record(r.FilesChanged(turn=turn, count=2, changes=changes))
        ledger.record(r.Undone(turn=turn, files=False, conversation=False))

    def totals():
        states = ledger.state, Ledger.open(cached, cache).state
        return {(each.totals.files, each.totals.added, each.totals.removed) for each in states}

    assert totals() == {(3, 8, 4)}
    ledger.record(r.Undone(turn=ids[0], files=True, conversation=False))
    assert totals() == {(2, 4, 2)}
    ledger.record(r.FilesChanged(turn=ids[1], count=0, changes=[]))
    assert totals() == {(0, 0, 0)}


def test_an_old_turn_shows_what_became_of_its_proposal(cached, cache):
    ledger = Ledger.open(cached, cache)
    ((key, proposed),) = ledger.state.proposals.items()
    by = ledger.state.history[0].view.sender
    ledger.record(r.ProposalRejected(turn=proposed.turn, proposal_id=key, by=by, note="Later."))
    assert ledger.state.turns[proposed.turn].view.proposals[0].note == "Later."


def test_a_packed_turn_leaves_only_a_row_in_memory(tmp_path, cache):
    header, *records = read_ledger(LEDGER_1).records
    rng, ledger = random.Random(1), Ledger.create(tmp_path / "long.jsonl", header)
    first = next(each.turn for each in records if isinstance(each, r.TurnQueued))
    own = [each for each in records if getattr(each, "turn", None) == first]

    def held_after(count):
        for _ in range(count):
            for record in renamed(rng, own):
                ledger.record(record)
        Ledger.open(ledger.path, cache)
        tracemalloc.start()
        reopened = Ledger.open(ledger.path, cache)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert packed(reopened) == len(ledger.state.history)
        return held

    few = held_after(100)
    assert held_after(200) - few < 200 * 200


def test_a_turn_is_packed_once_its_proposal_is_settled(cached, cache):
    ledger = Ledger.open(cached, cache)
    ((key, proposed),) = ledger.state.proposals.items()
    by = ledger.state.history[0].view.sender
    ledger.record(r.ProposalRejected(turn=proposed.turn, proposal_id=key, by=by, note="No."))
    ledger = Ledger.open(cached, cache)
    assert packed(ledger) == len(ledger.state.history)
    assert ledger.state.proposals[key].proposal.note == "No."


def test_a_cache_grows_in_place_under_its_readers(cached, cache, tmp_path):
    rng, records = random.Random(1), read_ledger(LEDGER_1).records
    file, reader = tmp_path / "states" / "thread", Ledger.open(cached, cache)
    before, size = file.stat(), cached.stat().st_size
    with cached.open("rb") as ledger:
        overtaken = next(cache.states("thread", ledger, size))
    for record in renamed(rng, records):
        reader.record(record)
    grown = Ledger.open(cached, cache)
    assert (file.stat().st_ino, file.stat().st_size > before.st_size) == (before.st_ino, True)
    cache.save(cached, overtaken)  # It must not write over the blobs that `grown` reads.
    for each in (reader, grown, Ledger.open(cached, cache)):
        assert_is_the_fold(each.state, cached)


def test_undoing_the_first_turn_unpacks_no_other(cached, cache):
    ledger = Ledger.open(cached, cache)
    before = packed(ledger)
    ledger.record(r.Undone(turn=ids_of(ledger.state.history)[0], files=False, conversation=True))
    assert packed(ledger) == before - 1
    assert_is_the_fold(ledger.state, cached)


def test_a_cache_that_is_spoiled_or_foreign_is_made_again(cached, cache, tmp_path, monkeypatch):
    file = tmp_path / "states" / "thread"
    good = file.read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (9, len(good) - 99))
    for content in (b"", good[:50], good[:-1], *flipped, good[:-12] + b"\xff" * 8 + good[-4:]):
        file.write_bytes(content)
        assert_is_the_fold(Ledger.open(cached, cache).state, cached)
        assert file.read_bytes() != content
    with cached.open("rb") as ledger:
        assert list(cache.states("thread", ledger, 1 << 30))
        ledger.seek(0)
        assert not list(StateCache(file.parent, b"1" * 32).states("thread", ledger, 1 << 30))


def test_a_cache_may_be_deleted_while_it_is_in_use(cached, cache, tmp_path):
    ledger = Ledger.open(cached, cache)
    shutil.rmtree(tmp_path / "states")
    assert_is_the_fold(ledger.state, cached)
    (tmp_path / "states").touch()  # Now none can be written.
    assert_is_the_fold(Ledger.open(cached, cache).state, cached)


def test_a_cache_that_is_spoiled_while_in_use_says_what_to_do(cached, cache, tmp_path):
    ledger = Ledger.open(cached, cache)
    (tmp_path / "states" / "thread").write_bytes(b"")
    with pytest.raises(StorageError, match="Nothing is lost"):
        list(ledger.state.history)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (
            lambda old: old.replace(b'{"type":"grants_revoked"', b'?"type":"grants_revoked"'),
            "damaged",
        ),
        (lambda old: b"?" + old[1:], "damaged at line 1"),
        (lambda old: old + b"?\n", "damaged"),
        (lambda old: old + b'{"type":', "cut off"),
        (lambda old: old[: old.rindex(b'{"type":"turn_queued"')], ""),
        (lambda old: old.replace(b'"completed"', b'"failed"   '), ""),
    ],
)
def test_a_cache_hides_no_change_to_the_ledger(cached, cache, change, warning):
    cached.write_bytes(change(cached.read_bytes()))
    ledger = Ledger.open(cached, cache)
    assert warning in "".join(ledger.warnings) and bool(warning) == bool(ledger.warnings)
    assert_is_the_fold(ledger.state, cached)
    assert bool(Ledger.open(cached, cache).warnings) == warning.startswith("damaged")


async def test_clients_and_models_get_old_turns_from_the_cache(tandem, model, project):
    thread = await rich_thread(tandem)
    where = {"thread_id": thread.id}
    model.queue(patch("*** Add File: old.txt\n+old"), text("The quince is ripe."))
    old = await thread.finish((await thread.start_turn("Plant", client_user_message_id="m1")).id)
    model.queue(text("pad " * (MIN_BYTES // 4)), text("The summary."))
    await thread.run("Pad")
    await thread.finish((await thread.client.call(turns.ThreadCompact(**where))).turn.id)

    async def shown(client):
        requests = [
            threads.ThreadRead(**where, include_turns=True),
            threads.ThreadResume(**where, after_seq=old.position + 3),
            threads.ThreadResume(**where, recent_turns=3),
            *(threads.ThreadResume(**where, after_seq=old.position + n) for n in range(-3, 3)),
        ]
        pages = [
            threads.ThreadTurnsList(**where, cursor="4", limit=3),
            threads.ThreadTurnsList(**where, sort_direction="asc"),
            threads.ThreadItemsList(**where, cursor="5", limit=9),
        ]
        lists = [(await client.call(each)).thread.turns for each in requests]
        return [*lists, *[await client.call(each) for each in pages]]

    before = await shown(thread.client)
    await tandem.kill(signal.SIGTERM)
    states = tandem.home.root / "states"
    assert [each.name for each in states.iterdir()] == [thread.id]
    tandem.home.index.unlink()
    client = await tandem.client()
    assert await shown(client) == before and all(before)
    assert len((await client.call(threads.ThreadList(search_term="quince"))).data) == 1

    thread = await client.resume_thread(thread.id, recent_turns=1)
    assert (await thread.start_turn("Plant", client_user_message_id="m1")).id == old.id
    model.queue(call("recall", query="quince"), text("Found."))
    await thread.run("What is ripe?")
    assert "The quince is ripe." in json.dumps(model.requests[-1].body)
    await client.call(turns.TurnUndo(**where, turn_id=old.id))
    assert not (project / "old.txt").exists()
    await client.call(turns.TurnRedo(**where))
    assert (project / "old.txt").exists()
    assert (await until(thread, ev.TurnUndone)).turn_id == old.id

    fork = (await client.call(threads.ThreadFork(**where))).thread
    assert fork.turns == (await shown(client))[0] and fork.name is None
    await client.call(threads.ThreadDelete(**where))
    assert [each.name for each in states.iterdir()] == [fork.id]
