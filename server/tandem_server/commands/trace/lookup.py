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

# Tandem writes a record's type first, so these tell what a line holds before it is parsed.
NAME_LINE = b'\n{"type":"named"'
# Half of a ledger's lines are these. A trace needs the first two only for a turn's diff.
DIFF_LINES = (b'{"type":"files_edited"', b'{"type":"snapshot_taken"')
SEEN_LINE = b'{"type":"files_seen"'
# No request holds anything of these either, since the model gets only a call's result.
ITEM_LINES = (b'{"type":"call_decided"', b'{"type":"process_ended"')


def read(ledger: Path) -> Contents:
    """Reads a ledger, and explains a file that is none, since a person may name any file."""
    try:
        return read_ledger(ledger)
    except NotALedger as error:
        raise NotFound(
            f"{ledger} is not a ledger. Give a file from the threads folder of a Tandem home."
        ) from error


def skim(ledger: Path, *, diffs: bool = False, last_step: int | None = None) -> Contents:
    """Reads what a trace needs. Of the other lines it checks only the checksums.

    With `last_step`, it reads only what rebuilds that request. A file with anything wrong in it is
    read in full, which names the fault.
    """
    records: list[r.Record] = []
    unneeded = (SEEN_LINE, *(() if diffs else DIFF_LINES), *(ITEM_LINES if last_step else ()))
    steps = 0
    with ledger.open("rb") as lines, suppress(ValueError):
        header = r.decode(line := lines.readline())
        if isinstance(header, r.ThreadCreated) and header.format <= r.FORMAT:
            for line in lines:
                if line.isspace() or (line.startswith(unneeded) and r.checksum_holds(line)):
                    continue
                records.append(record := r.decode(line))
                if type(record) is r.ModelRequested and (steps := steps + 1) == last_step:
                    break
            return Contents(header, [header, *records], [], False, line.endswith(b"\n"))
    return read(ledger)


def find_ledger(wanted: str) -> Path:
    """Finds a ledger by its path, or by its thread's id, the start of that id, or its name.

    Failing that, a worktree's name stands for the thread that was last used in it.
    """
    if os.path.isfile(wanted):
        return Path(wanted).resolve()
    key = wanted.strip().casefold()
    ledgers = _ledgers() if key else {}
    if key in ledgers:
        return Path(ledgers[key])
    found = [p for stem, p in ledgers.items() if stem.startswith(key) or _name(p).casefold() == key]
    if not found and (in_worktree := [p for p in ledgers.values() if _worktree(p) == key]):
        return Path(max(in_worktree, key=os.path.getmtime))
    if not found:
        raise NotFound(
            f"{wanted!r} is neither a ledger file nor a thread's id or name. "
            "`tandem threads` lists the threads."
        )
    if len(found) > 1:
        rows = (f"\n  {Path(p).stem}  {one_line(_name(p))[:40]}" for p in found[:SHOWN_CANDIDATES])
        raise NotFound(
            f"{len(found)} threads match {wanted!r}. Give more of the id:{''.join(rows)}"
        )
    return Path(found[0])


def _ledgers() -> dict[str, str]:
    """Returns the path of each of the home's ledgers, by its thread's id."""
    folder, names = os.fspath(Home.from_env(os.environ).threads), []
    with suppress(FileNotFoundError):
        names = sorted(name for name in os.listdir(folder) if name.endswith(".jsonl"))
    return {name.removesuffix(".jsonl"): f"{folder}/{name}" for name in names}


def find_task(wanted: str) -> Path | None:
    """Finds the ledger of a thread with a hub task whose id starts like this."""
    if len(key := wanted.strip()) < MIN_TASK_CHARS:
        return None
    field = b'"taskId":' + orjson.dumps(key)[:-1]
    for ledger in _ledgers().values():
        with open(ledger, "rb") as lines:
            queued = (line for line in lines if line.startswith(b'{"type":"turn_queued"'))
            if any(field.lower() in line.lower() for line in queued):
                return Path(ledger)
    return None


def _worktree(ledger: str) -> str | None:
    with open(ledger, "rb") as lines, suppress(ValidationError):
        header = r.ThreadCreated.model_validate_json(lines.readline())
        return None if header.parent else worktree_name(header.cwd)
    return None


def _name(ledger: str) -> str:
    with open(ledger, "rb", buffering=0) as file:
        data = file.read()
    start = len(data)
    while (start := data.rfind(NAME_LINE, 0, start)) >= 0:
        with suppress(ValidationError):
            return r.Named.model_validate_json(data[start + 1 :].partition(b"\n")[0]).name
    return ""


def store_beside(ledger: Path) -> Store | None:
    """Returns the snapshots of the home that the ledger lies in, if there are any."""
    folder = ledger.parent.parent / "checkpoints"
    return Store(folder) if folder.is_dir() else None
