"""Finds a ledger by its path, its thread or a task in it, and reads it, with no daemon or index."""

import os
from contextlib import suppress
from pathlib import Path

import orjson
from pydantic import ValidationError

from tandem_protocol.home import Home, worktree_name
from tandem_sdk.display import one_line
from tandem_server.core.errors import NotFound
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import Contents, NotALedger, read_ledger
from tandem_server.workspace.checkpoints.store import Store

SHOWN_CANDIDATES = 5
MIN_TASK_CHARS = 6


def read(ledger: Path) -> Contents:
    """Reads a ledger, and explains a file that is none, since a person may name any file."""
    try:
        return read_ledger(ledger)
    except NotALedger as error:
        raise NotFound(
            f"{ledger} is not a ledger. Give a file from the threads folder of a Tandem home."
        ) from error


def find_ledger(wanted: str) -> Path:
    """Finds a ledger by its path, or by its thread's id, the start of that id, or its name.

    Failing that, a worktree's name stands for the thread that was last used in it.
    """
    if os.path.isfile(wanted):
        return Path(wanted).resolve()
    key = wanted.strip().casefold()
    ledgers = sorted(Home.from_env(os.environ).threads.glob("*.jsonl")) if key else []
    found = [path for path in ledgers if path.stem == key] or [
        path for path in ledgers if path.stem.startswith(key) or _name(path).casefold() == key
    ]
    if not found and (in_worktree := [path for path in ledgers if _worktree(path) == key]):
        return max(in_worktree, key=os.path.getmtime)
    if not found:
        raise NotFound(
            f"{wanted!r} is neither a ledger file nor a thread's id or name. "
            "`tandem threads` lists the threads."
        )
    if len(found) > 1:
        rows = (f"\n  {p.stem}  {one_line(_name(p))[:40]}" for p in found[:SHOWN_CANDIDATES])
        raise NotFound(
            f"{len(found)} threads match {wanted!r}. Give more of the id:{''.join(rows)}"
        )
    return found[0]


def find_task(wanted: str) -> Path | None:
    """Finds the ledger of a thread with a hub task whose id starts like this."""
    if len(key := wanted.strip()) < MIN_TASK_CHARS:
        return None
    field = b'"taskId":' + orjson.dumps(key)[:-1]
    for ledger in sorted(Home.from_env(os.environ).threads.glob("*.jsonl")):
        with ledger.open("rb") as lines:
            queued = (line for line in lines if line.startswith(b'{"type":"turn_queued"'))
            if any(field.lower() in line.lower() for line in queued):
                return ledger
    return None


def _worktree(ledger: Path) -> str | None:
    with ledger.open("rb") as lines, suppress(ValidationError):
        header = r.ThreadCreated.model_validate_json(lines.readline())
        return None if header.parent else worktree_name(header.cwd)
    return None


def _name(ledger: Path) -> str:
    name = ""
    with ledger.open("rb") as lines:
        for line in lines:
            if line.startswith(b'{"type":"named"'):
                with suppress(ValidationError):
                    name = r.Named.model_validate_json(line).name
    return name


def store_beside(ledger: Path) -> Store | None:
    """Returns the snapshots of the home that the ledger lies in, if there are any."""
    folder = ledger.parent.parent / "checkpoints"
    return Store(folder) if folder.is_dir() else None
