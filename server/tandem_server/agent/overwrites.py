"""Keeps a thread from replacing or deleting a file that someone else changed since it last saw it.

The ledger holds the version of each file that the model has seen. A change that appears while the
thread waits for one of its own commands, checks or hooks is its own. Any other is someone else's.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import islice
from pathlib import Path

from tandem_protocol.items import CommandExecution
from tandem_server.agent.tool import Action, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.errors import EditError, TandemError
from tandem_server.ledger import records as r
from tandem_server.workspace.edits import EditPlan
from tandem_server.workspace.versions import content_of, version_of

MAX_NAMED = 20
MAX_SHOWN_DIFFS = 5
COMMAND_CHARS = 2000
# Hashing this much takes less time than handing it to a thread.
QUICK_HASH_BYTES = 64 << 10
PRINTS_FILES = re.compile(r"(?<![\w.-])(cat|head|tail|sed|nl|bat|awk|grep|rg)\s")
WORD = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'"|&;<>()]+)""")


async def check_overwrites(turn: Turn, plan: EditPlan) -> str:
    """Raises EditError if the plan drops someone else's work. Otherwise gives a note, or ""."""
    seen, versions = turn.ledger.state.seen_files, turn.services.versions
    files = {
        str(write.path): write.expected.data
        for write in plan.writes
        if write.expected and write.path in plan.discarded and write.data != write.expected.data
    }
    known = {path: last for path in files if _is_followed(turn) and (last := seen.get(path))}
    refused: dict[str, r.SeenFile] = {}
    reasons: list[str] = []
    notes: list[str] = []

    def compare() -> None:
        for path, last in known.items():
            if (now := version_of(files[path])) == last.version:
                continue
            shown = len(reasons if now != last.own else notes) < MAX_SHOWN_DIFFS
            diff = (
                versions.diff(Path(path), last.version, files[path]).rstrip("\n") if shown else ""
            )
            name = turn.workspace.label(Path(path))
            if now != last.own:
                refused[path] = last.model_copy(update={"reported": True})
                who = _who(turn, versions.author(path, now))
                reasons.append(
                    f"{name} was changed by {who} since you last saw it.\n{diff}".strip()
                )
            elif diff:
                notes.append(
                    f"\nThat dropped this change to {name}, made while one of your commands or "
                    f"checks ran. Put it back if it was not theirs:\n{diff}"
                )

    if known:
        await asyncio.to_thread(compare)
    if refused:
        _record(turn, refused)
        reasons.append("Nothing was written. Read it again, and keep that change in your edit.")
        raise EditError("\n".join(reasons))
    return "".join(notes)


async def record_read(turn: Turn, action: Action, done: ToolOutput) -> None:
    """Records the files that a finished call has shown to the model."""
    if not _is_followed(turn):
        return
    if (view := done.file) and view.data is not None:
        files = {view.path: (view.data, view.complete)}
        _record(turn, await asyncio.to_thread(_after_reading, turn, files))
    elif isinstance(item := action.item, CommandExecution) and PRINTS_FILES.search(item.command):
        _record(turn, await asyncio.to_thread(_after_printing, turn, item, done.result.text))


@asynccontextmanager
async def own_changes(turn: Turn, may_write: bool = True) -> AsyncIterator[list[str]]:
    """Takes what changes meanwhile for the thread's own work, unless another thread wrote it.

    Afterwards, the list that it gives holds those of the changed files that the model has seen.
    """
    changed: list[str] = []
    seen, versions = turn.ledger.state.seen_files, turn.services.versions
    watched = list(seen.recent) if may_write else []
    if not watched or not _is_followed(turn):
        yield changed
        return

    def current() -> list[str]:
        return list(map(versions.current, watched))

    before = await asyncio.to_thread(current)
    try:
        yield changed
    finally:
        files = {}
        for path, was, now in zip(watched, before, await asyncio.to_thread(current), strict=True):
            if now != was and versions.author(path, now) in (None, turn.thread_id):
                versions.credit(path, now, turn.thread_id)
                changed.append(turn.workspace.label(Path(path)))
                # A formatter that runs over someone else's change does not make it the thread's.
                if (last := seen.get(path)) and was in (last.version, last.own):
                    files[path] = last.model_copy(update={"own": now})
        _record(turn, files)


def _is_followed(turn: Turn) -> bool:
    """Returns False for a task, whose reads the thread's model does not see, and for a proposal,
    all of which a human has seen.
    """
    return not turn.state.is_task and not turn.traits.runs_reviewed_call


def _who(turn: Turn, author: str | None) -> str:
    if author in turn.ledger.state.subagents:
        return f"your subagent (thread {author})"
    if author and author != turn.thread_id:
        return f"another Tandem thread ({author})"
    return "someone else (the person, another program, or a command left running)"


async def record_edit(turn: Turn, plan: EditPlan) -> None:
    """Records the files that an edit has just written."""
    seen, versions = turn.ledger.state.seen_files, turn.services.versions
    sources = {change.move_to: change.path for change in plan.changes}

    def written() -> dict[str, r.SeenFile]:
        files = {}
        for write in plan.writes:
            path, version = str(write.path), version_of(write.data)
            last = seen.get(str(sources.get(write.path, path)))
            # A hunk that fits a file says nothing of what someone changed elsewhere in it.
            if last and write.like and version_of(write.like.data) not in (last.version, last.own):
                files[path] = last
            else:
                files[path] = r.SeenFile(version=version)
                versions.credit(path, version, turn.thread_id)
        return files

    size = sum(len(w.data or b"") + len(w.like.data if w.like else b"") for w in plan.writes)
    files = written() if size <= QUICK_HASH_BYTES else await asyncio.to_thread(written)
    _record(turn, files if _is_followed(turn) else {})


def _after_reading(turn: Turn, files: Mapping[Path, tuple[bytes, bool]]) -> dict[str, r.SeenFile]:
    """Returns the versions of these files that the model has now seen.

    Each file comes with whether all of it was shown: a part may miss someone's change.
    """
    seen = {}
    for path, (data, complete) in files.items():
        last = turn.ledger.state.seen_files.get(str(path))
        if complete or last is None or last.reported:
            version = turn.services.versions.keep(turn.thread_id, path, data)
            seen[str(path)] = r.SeenFile(version=version)
    return seen


def _after_printing(turn: Turn, item: CommandExecution, output: str) -> dict[str, r.SeenFile]:
    """Returns the versions of the files that a command showed the model.

    Many models read with `cat` or `sed`, so the files that such commands name count as read.
    """
    words = ("".join(groups) for groups in WORD.findall(item.command[:COMMAND_CHARS]))
    named = filter(os.path.isfile, (os.path.join(item.cwd, word) for word in dict.fromkeys(words)))
    output = output.replace("\r", "")
    files = {}
    for name in islice(named, MAX_NAMED):
        with suppress(TandemError):
            if (data := content_of(path := turn.workspace.resolve(name))) is not None:
                files[path] = (
                    data,
                    data.decode(errors="replace").replace("\r", "").strip() in output,
                )
    return _after_reading(turn, files)


def _record(turn: Turn, files: dict[str, r.SeenFile]) -> None:
    seen = turn.ledger.state.seen_files
    if news := {path: file for path, file in files.items() if seen.get(path) != file}:
        turn.ledger.note(r.FilesSeen(turn=turn.id, files=news))
