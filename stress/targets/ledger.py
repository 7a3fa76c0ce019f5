"""A ledger file. It is refused with a StorageError, or it opens, recovers and can be served.

Recovery only appends, ends every turn that began, and has nothing left to do the second time.
"""

import re
import sqlite3
import tempfile
from itertools import groupby
from pathlib import Path

from msgspec.structs import astuple

from stress import TESTS
from stress.targets.stream import CHOICES
from tandem_server.core.conversation import Message, Prompt
from tandem_server.core.errors import StorageError
from tandem_server.ledger.history import history_of
from tandem_server.ledger.index import summarise, texts_after
from tandem_server.ledger.ledger import Ledger
from tandem_server.ledger.turn_end import recover
from tandem_server.models.request import encode_request

DATABASE = sqlite3.connect(":memory:")


def seeds():
    """The tests' sample of the format, a turn at a time."""
    header, *lines = (TESTS / "server/ledger/ledger-format-1.jsonl").read_bytes().splitlines(True)
    lines = [line for line in lines if b'"type":"prompt_set"' not in line]
    for _, turn in groupby(lines, lambda line: re.findall(b'"turn":"(.*?)"', line)[:1]):
        yield header + b"".join(turn)


def check(data):
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        (path := Path(file.name)).write_bytes(data)
        try:
            ledger = Ledger.open(path)
        except StorageError:
            assert path.read_bytes() == data, "a ledger that was refused has changed"
            return
        recover(ledger)
        recovered = path.read_bytes()
        assert recovered.startswith(data), "the ledger was rewritten"
        recover(again := Ledger.open(path))
        assert path.read_bytes() == recovered, "a second recovery had work to do"
    assert _served(ledger.state) == _served(again.state), "live and resumed states differ"


def _served(state):
    """All that the index, a client and a model would get."""
    for turn in state.history:
        assert turn.view.status != "inProgress", "a turn is left running"
    row = astuple(summarise(state))
    DATABASE.execute(f"SELECT {', '.join('?' * (len(row) + 1))}", (*row, state.seq))
    prompt = Prompt("", (), [*history_of(state, None), Message("Next")], "")
    return (
        list(texts_after(state, 0)),
        [turn.view.model_dump_json() for turn in state.turns.values()],
        state.token_usage.model_dump_json(),
        [encode_request(choice, prompt) for choice in CHOICES.values()],
    )
