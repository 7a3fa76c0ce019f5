"""A home that version 0.2.0 wrote opens whole: ledgers, snapshots, a bridge, tokens and keys."""

import hashlib
import json
import re
from itertools import accumulate
from pathlib import Path
from typing import get_args
from unittest.mock import ANY

import pytest

from support.ledgers import holds, replaced
from tandem_bridge import ledger as bridge_ledger
from tandem_protocol.methods.bridges import ProposalList, ProposalResolve
from tandem_protocol.methods.turns import TurnRedo, TurnUndo
from tandem_server.commands.trace.tracer import trace_of
from tandem_server.features.web.feature import search_body
from tandem_server.ledger import records as r
from tandem_server.ledger.fold import fold
from tandem_server.ledger.ledger import read_ledger
from tandem_server.models.keys import Keys

# Tandem wrote these files, in the project /srv/app. Users have files like them: never change one.
STORED = json.loads(Path(__file__).with_name("home-format-2.json").read_text())
FILES = {name: "".join(lines).encode() for name, lines in STORED["text"].items()}
FILES |= {name: bytes.fromhex(data) for name, data in STORED["objects"].items()}
USAGE_RECORDS = Path(__file__).with_name("usage-records-2.jsonl").read_bytes()
STAGED_EDITS = Path(__file__).with_name("staged-edits-2.jsonl").read_bytes()
# This ledger was written later, and is kept without its prompts.
OPTIONAL_FIELDS = Path(__file__).with_name("optional-fields-2.jsonl")
LEDGERS = [name for name in FILES if name.startswith("threads/")]


def store(home, files):
    for name, data in files.items():
        (home.root / name).parent.mkdir(parents=True, exist_ok=True)
        (home.root / name).write_bytes(data)


def moved(project):
    """The files as if they were written in `project`, whose length shifts the snapshots."""
    (history,) = (name for name in FILES if name.startswith("checkpoints/histories/"))
    files = FILES | {history: FILES[history].replace(b"/srv/app", bytes(project))}
    old, new = (accumulate(map(len, each[history].splitlines(True))) for each in (FILES, files))
    offsets = dict(zip(old, new, strict=True))
    for name in LEDGERS:
        shifted = re.sub(
            rb'(?<="offset":)\d+(?=,"line")', lambda n: b"%d" % offsets[int(n[0])], FILES[name]
        )
        files[name] = replaced(shifted, b"/srv/app", bytes(project))
    return files


def test_every_type_of_record_is_in_a_fixture():
    older = Path(__file__).with_name("ledger-format-1.jsonl").read_bytes()
    stored = b"".join([older, USAGE_RECORDS, STAGED_EDITS, *(FILES[name] for name in LEDGERS)])
    kinds = [each.model_fields["type"].default for each in get_args(r.Record)]
    assert [kind for kind in kinds if f'{{"type":"{kind}","seq"'.encode() not in stored] == []


@pytest.mark.parametrize("name", LEDGERS)
async def test_a_ledger_loses_no_field_and_its_requests_are_rebuilt(tandem, name):
    store(tandem.home, FILES)
    contents = read_ledger(path := tandem.home.root / name)

    for record, line in zip(contents.records, FILES[name].splitlines(), strict=True):
        assert holds(json.loads(r.encode(record)), json.loads(line) | {"crc": ANY}), line
        if isinstance(record, r.WebSearched):
            body = search_body(record.choice, record.instructions, record.query)
            assert hashlib.sha256(body).hexdigest() == record.sha256
    trace = trace_of(path, contents).trace
    assert {step.seen.verified for turn in trace.turns for step in turn.steps} == {True}
    assert not trace.warnings


async def test_its_thread_is_undone_takes_its_proposal_and_goes_on(tandem, project):
    store(tandem.home, moved(project))
    (project / "src").mkdir()
    for name in ("src/changed", "made", "edited"):
        (project / name).write_text("new\n")
        (project / name).chmod(0o644)

    def contents():
        paths = [project / name for name in ("src/changed", "made", "edited", "src/gone")]
        return [path.read_text() if path.exists() else None for path in paths]

    human = await tandem.client()
    thread = await human.resume_thread(STORED["thread"], model_provider="test")
    changing = {"thread_id": thread.id, "turn_id": thread.transcript.history[1].id}

    await human.call(TurnUndo(**changing, others="revert"))
    assert contents() == ["old\n", None, "old\n", "old\n"]
    await human.call(TurnRedo(**changing, others="revert"))
    assert contents() == ["new\n", "new\n", "new\n", None]

    (proposal,) = (await human.call(ProposalList(thread_id=thread.id))).data
    accept = ProposalResolve(thread_id=thread.id, proposal_id=proposal.id, accept=True)
    await thread.finish((await human.call(accept)).turn.id)
    assert (project / "proposed").read_text() == "new\n"
    assert (await thread.run("Go on", model="scripted")).status == "completed"
    assert b"The summary." in tandem.model.requests[-1].raw


async def test_its_bridge_and_its_key_are_read(tandem):
    store(tandem.home, FILES)

    state = bridge_ledger.read(bridge_ledger.path_of(tandem.home, "tandem"))

    assert state.binding.access.poll_s == 10 and state.binding.senders.named["planner"].proposals
    assert [(task.stage, task.reply) for task in state.tasks.values()] == [("closed", "Proposed.")]
    assert [proposal.status for proposal in state.proposals.values()] == ["pending"]
    key = Keys(tandem.home).saved()["openai"]
    assert (key.key, key.origin) == ("fixture-key", "http://127.0.0.1:46039")


def test_later_records_lose_no_field():
    for line in (USAGE_RECORDS + OPTIONAL_FIELDS.read_bytes()).splitlines():
        assert holds(json.loads(r.encode(r.decode(line))), json.loads(line) | {"crc": ANY})


def test_added_folders_refusals_and_crashes_are_read():
    contents = read_ledger(OPTIONAL_FIELDS)
    (turn,) = fold(contents.header, [e for e in contents.records if e.type != "warned"]).history

    assert turn.view.crashed and turn.view.refused_unasked
    assert turn.view.items[2].reason.endswith("approval_policy is never.")
    assert [each.before.root for each in turn.spans[0].by_folder()] == ["/srv/app", "/srv/lib"]
