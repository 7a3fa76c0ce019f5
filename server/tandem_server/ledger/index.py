"""Keeps an SQLite index of all threads, for listing and search. The ledgers can rebuild it."""

import asyncio
import itertools
import json
import logging
import sqlite3
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import aiosqlite
from msgspec import Struct
from msgspec.structs import astuple

from tandem_protocol.board import BoardRow
from tandem_protocol.home import Home
from tandem_protocol.items import AgentMessage, UserMessage
from tandem_protocol.vocabulary import EXEC_CLIENT
from tandem_server.core.errors import StorageError, TandemError
from tandem_server.ledger.board_row import row_of
from tandem_server.ledger.cache import StateCache
from tandem_server.ledger.fold import fold
from tandem_server.ledger.ledger import read_ledger
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_state import TurnState
from tandem_server.ledger.turn_table import PackedTurn

# The trigram index cannot match a shorter word.
MIN_INDEXED_CHARS = 3
MAX_WORDS = 32
EXCERPT_CHARS = 200

log = logging.getLogger(__name__)
T = TypeVar("T")
# This is a thread's row, together with the rows of its texts.
Rows = tuple[tuple[object, ...], Iterator[tuple[str, str]]]

# A rebuild reads this many ledgers at a time.
BATCH = 100
VERSION = 4
SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS threads (
    id TEXT PRIMARY KEY, cwd, name, preview, provider, model, created_ms, updated_ms,
    archived, forked_from, parent, scripted, seq, size, board, has_needs
);
CREATE INDEX IF NOT EXISTS by_use ON threads (archived, updated_ms, id);
CREATE INDEX IF NOT EXISTS with_needs ON threads (id) WHERE has_needs;
CREATE TABLE IF NOT EXISTS texts (id INTEGER PRIMARY KEY, thread TEXT, text TEXT);
CREATE INDEX IF NOT EXISTS by_thread ON texts (thread);
CREATE VIRTUAL TABLE IF NOT EXISTS search USING fts5 (
    text, content = texts, content_rowid = id, tokenize = trigram
);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON texts BEGIN
    INSERT INTO search (rowid, text) VALUES (new.id, new.text);
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON texts BEGIN
    INSERT INTO search (search, rowid, text) VALUES ('delete', old.id, old.text);
END;
PRAGMA user_version = {VERSION};
"""
REPLACE_THREAD = f"REPLACE INTO threads VALUES ({', '.join('?' * 16)})"


class Summary(Struct, frozen=True):
    """What a list of threads shows of one thread. The fields are columns of the index."""

    id: str
    cwd: str
    name: str | None
    preview: str
    provider: str
    model: str | None
    created_ms: int
    updated_ms: int
    archived: bool
    forked_from: str | None
    parent: str | None
    # Only scripts and agents have used the thread.
    scripted: bool


class Query(Struct, frozen=True):
    """Selects one page of the list of threads."""

    limit: int
    archived: bool = False
    # This is the time and id of the last row on the page before.
    after: tuple[int, str] | None = None
    cwds: Sequence[str] | None = None
    # Each word must occur somewhere in the thread's name, messages or answers.
    search: str = ""
    id_or_name: str = ""


def summarise(state: ThreadState) -> Summary:
    return Summary(
        id=state.id,
        cwd=state.cwd,
        name=state.name,
        preview=state.preview,
        provider=state.choice.provider if state.choice else "",
        model=state.choice.model if state.choice else None,
        created_ms=state.header.at,
        updated_ms=state.updated_ms,
        archived=state.archived,
        forked_from=state.header.forked_from,
        parent=state.header.parent,
        scripted=is_scripted(state),
    )


def is_scripted(state: ThreadState) -> bool:
    """Returns True if only scripts and agents have used the thread."""
    scripted = state.header.creator.role != "human"
    for turn in state.turns.all_flags():
        if (client := turn.human_client) is not None:
            if client != EXEC_CLIENT:
                return False
            scripted = True
    return scripted


def texts_after(state: ThreadState, seq: int) -> Iterator[str]:
    """Returns the messages and answers that have changed after `seq`, for the search table.

    Packed turns never change, so they are left for whichever thread goes through the result.
    """
    changed = state.turns.changed_after(seq)
    parts = [each if isinstance(each, PackedTurn) else _texts(each, seq) for each in changed]
    return itertools.chain.from_iterable(
        _texts(each.unpack(), seq) if isinstance(each, PackedTurn) else each for each in parts
    )


def _texts(turn: TurnState, seq: int) -> list[str]:
    """Leaves out a message that a hook refused, since it may hold a password."""
    return [
        item.text
        for item in turn.view.items[turn.withheld :]
        if isinstance(item, UserMessage | AgentMessage) and turn.places[item.id][1] > seq
    ]


def _holding(word: str) -> tuple[str, str]:
    """Returns the SQL condition for a text that holds a word, and the value of its parameter."""
    if len(word) < MIN_INDEXED_CHARS:
        return "instr(casefold(text), ?)", word.casefold()
    quoted = '"' + word.replace('"', '""') + '"'
    return "id IN (SELECT rowid FROM search WHERE search MATCH ?)", quoted


def select(query: Query) -> tuple[str, list[object]]:
    """Returns the SQL for a query, and the values of its parameters."""
    conditions, values = ["archived = ?", "parent IS NULL"], list[object]([query.archived])
    if query.after:
        conditions.append("(updated_ms, id) < (?, ?)")
        values += query.after
    if query.cwds is not None:
        conditions.append(f"cwd IN ({', '.join('?' * len(query.cwds))})")
        values += query.cwds
    if key := query.id_or_name.casefold():
        conditions.append("(instr(id, ?) = 1 OR (name != '' AND casefold(name) = ?))")
        values += [key, key]
    for word in query.search.replace("\0", " ").split()[:MAX_WORDS]:
        found, value = _holding(word)
        values += [word.casefold(), value]
        conditions.append(
            f"(instr(casefold(name), ?) OR id IN (SELECT thread FROM texts WHERE {found}))"
        )
    columns = ", ".join(Summary.__struct_fields__)
    order = "ORDER BY updated_ms DESC, id DESC LIMIT ?"
    sql = f"SELECT {columns} FROM threads WHERE {' AND '.join(conditions)} {order}"
    return sql, [*values, query.limit]


class Index:
    """The index of one home's threads.

    Turns never wait for it. It catches up when it is queried, or when a thread is unloaded.
    """

    def __init__(self, home: Home, cache: StateCache) -> None:
        self._home = home
        self._cache = cache
        self._db: aiosqlite.Connection | None = None
        self._stale: dict[str, ThreadState] = {}
        self._checked = False
        self._lock = asyncio.Lock()

    def touch(self, state: ThreadState) -> None:
        """Notes that a thread has changed, without writing anything yet."""
        self._stale[state.id] = state

    async def flush(self) -> None:
        if self._stale:
            await self._using(self._store_stale)

    async def find(self, query: Query) -> list[Summary]:
        async def work(db: aiosqlite.Connection) -> list[Summary]:
            await self._catch_up(db)
            return [Summary(*row) for row in await db.execute_fetchall(*select(query))]

        return await self._using(work)

    async def board(
        self, ids: Collection[str], recent: int, shows: Callable[[str, str], bool]
    ) -> list[BoardRow]:
        """Returns the rows of these threads, of those with needs, and of `recent` newest others.

        `shows` gets a thread's id and folder, and says whether the caller may see it.
        """
        select = "SELECT id, cwd, board FROM threads WHERE board IS NOT NULL"
        # With `archived = 0` in these two, SQLite would go through all threads by that index.
        chosen = f"{select} AND NOT archived AND id IN (SELECT value FROM json_each(?))"
        needy = f"{select} AND NOT archived AND has_needs"
        by_use = f"{select} AND archived = 0 ORDER BY updated_ms DESC, id DESC"

        async def work(db: aiosqlite.Connection) -> dict[str, str]:
            await self._catch_up(db)
            rows = [
                *await db.execute_fetchall(chosen, [json.dumps(list(ids))]),
                *await db.execute_fetchall(needy),
            ]
            found = {key: row for key, cwd, row in rows if shows(key, cwd)}
            wanted = len(found) + recent
            async with db.execute(by_use) as newest:
                async for key, cwd, row in newest:
                    if len(found) >= wanted:
                        break
                    if shows(key, cwd):
                        found[key] = row
            return found

        return list(map(BoardRow.model_validate_json, (await self._using(work)).values()))

    async def names(self) -> dict[str, str]:
        """Returns the name of each thread that has one, archived or not, by its id."""

        async def work(db: aiosqlite.Connection) -> dict[str, str]:
            await self._catch_up(db)
            rows = await db.execute_fetchall("SELECT id, name FROM threads WHERE name != ''")
            return {row[0]: row[1] for row in rows}

        return await self._using(work)

    async def titles(self, folders: Sequence[str]) -> dict[str, str]:
        """Returns the title of each folder's newest thread, which may be a subagent's."""

        async def work(db: aiosqlite.Connection) -> dict[str, str]:
            await self._catch_up(db)
            rows = await db.execute_fetchall(
                "SELECT cwd, coalesce(name, preview) AS title FROM threads WHERE title != '' "
                "AND cwd IN (SELECT value FROM json_each(?)) ORDER BY updated_ms",
                [json.dumps(folders)],
            )
            return {row[0]: row[1] for row in rows}

        return await self._using(work)

    async def excerpts(self, thread_ids: Sequence[str], search: str) -> dict[str, str]:
        """Returns a piece of each thread's last text, or of the last with the longest word."""
        word = max(search.replace("\0", " ").split(), key=len, default="")
        found, *values = _holding(word) if word else ("1",)
        sql = (
            "SELECT thread, substr(text, max(1, instr(casefold(text), ?) - ?), ?) FROM texts "
            "WHERE id IN (SELECT max(id) FROM texts "
            f"WHERE thread IN ({', '.join('?' * len(thread_ids))}) AND {found} GROUP BY thread)"
        )
        parameters = [word.casefold(), EXCERPT_CHARS // 5, EXCERPT_CHARS, *thread_ids, *values]
        rows = await self._using(lambda db: db.execute_fetchall(sql, parameters))
        return {row[0]: row[1] for row in rows}

    async def remove(self, thread_id: str) -> None:
        self._stale.pop(thread_id, None)
        await self._using(lambda db: self._remove(db, [thread_id]))

    async def aclose(self) -> None:
        async with self._lock:
            await self._disconnect()

    async def _disconnect(self) -> None:
        db, self._db, self._checked = self._db, None, False
        if db:
            await db.close()

    async def _using(self, work: Callable[[aiosqlite.Connection], Awaitable[T]]) -> T:
        """Runs `work` in a transaction. A broken index is rebuilt, on disk or else in memory."""
        async with self._lock:
            try:
                return await self._transact(work)
            except (sqlite3.Error, OSError) as error:
                log.warning("Rebuilding the index: %s", error)
            await self._disconnect()
            try:
                await asyncio.to_thread(self._delete_files)
                return await self._transact(work)
            except (sqlite3.Error, OSError) as error:
                log.warning("Keeping the index in memory: %s", error)
            await self._disconnect()
            try:  # On a full disk, a person needs the list to find a thread to delete.
                return await self._transact(work, stored=False)
            except (sqlite3.Error, OSError) as error:
                await self._disconnect()
                raise StorageError(f"Cannot list {self._home.threads}: {error}.") from error

    async def _transact(
        self, work: Callable[[aiosqlite.Connection], Awaitable[T]], *, stored: bool = True
    ) -> T:
        if self._db is None:
            if stored:
                self._home.index.touch(mode=0o600)
            self._db = await aiosqlite.connect(self._home.index if stored else ":memory:")
            ((version,),) = await self._db.execute_fetchall("PRAGMA user_version")
            if version not in (0, VERSION):
                raise sqlite3.DatabaseError(f"it has version {version}")
            await self._db.executescript(SCHEMA)
            # SQLite's own `lower` knows only ASCII.
            await self._db.create_function("casefold", 1, lambda text: text and text.casefold())
        result = await work(self._db)
        await self._db.commit()
        return result

    async def _catch_up(self, db: aiosqlite.Connection) -> None:
        await self._store_stale(db)
        if not self._checked:
            await self._reconcile(db)

    async def _store_stale(self, db: aiosqlite.Connection) -> None:
        # Threads that change meanwhile wait for the next time, or busy ones would keep this going.
        for key in list(self._stale):
            if (state := self._stale.pop(key, None)) is None:
                continue
            found = await db.execute_fetchall("SELECT seq FROM threads WHERE id = ?", [state.id])
            indexed = next(iter(found), [0])[0]
            # The ledger may have lost its end since, or a hook refused an indexed message.
            if indexed > state.seq or 0 < indexed < state.withheld_seq:
                await self._remove(db, [state.id])
                indexed = 0
            if (path := self._home.ledger(state.id)).exists():
                # No await between reading the size and the state, which a running turn changes.
                await self._store(db, [_rows(state, indexed, path.stat().st_size)])

    async def _store(self, db: aiosqlite.Connection, threads: list[Rows]) -> None:
        # The database's own thread goes through these, and so does the unpacking.
        texts = (text for _, each in threads for text in each)
        await db.executemany("INSERT INTO texts (thread, text) VALUES (?, ?)", texts)
        await db.executemany(REPLACE_THREAD, [row for row, _ in threads])

    async def _remove(self, db: aiosqlite.Connection, thread_ids: list[str]) -> None:
        keys = [[thread_id] for thread_id in thread_ids]
        await db.executemany("DELETE FROM threads WHERE id = ?", keys)
        await db.executemany("DELETE FROM texts WHERE thread = ?", keys)

    async def _reconcile(self, db: aiosqlite.Connection) -> None:
        """Reads again each ledger whose size differs from the indexed one.

        It runs once per daemon.
        """
        sizes = await asyncio.to_thread(self._ledger_sizes)
        indexed = {
            row[0]: row[1] for row in await db.execute_fetchall("SELECT id, size FROM threads")
        }
        changed = [key for key in indexed.keys() | sizes if indexed.get(key) != sizes.get(key)]
        await self._remove(db, changed)
        for key in indexed.keys() - sizes.keys():
            await asyncio.to_thread(self._cache.remove, key)
        present = [(key, sizes[key]) for key in changed if key in sizes]
        for start in range(0, len(present), BATCH):
            batch = self._replay(present[start : start + BATCH])
            await self._store(db, await asyncio.to_thread(list, batch))
        self._checked = True

    def _delete_files(self) -> None:
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._home.index}{suffix}").unlink(missing_ok=True)

    def _ledger_sizes(self) -> dict[str, int]:
        self._home.threads.mkdir(mode=0o700, exist_ok=True)
        return self._home.ledger_sizes()

    def _replay(self, sizes: list[tuple[str, int]]) -> Iterator[Rows]:
        for thread_id, size in sizes:
            path = self._home.ledger(thread_id)
            try:
                if folded := self._cache.fold(path, size):
                    state = folded.state
                else:
                    state = fold((contents := read_ledger(path)).header, contents.records)
            except (TandemError, OSError) as error:
                log.warning("Not listing thread %s: %s", thread_id, error)
                continue
            if state.id == thread_id:
                yield _rows(state, 0, size)


def _rows(state: ThreadState, after: int, size: int) -> Rows:
    summary, board, has_needs = summarise(state), None, False
    if state.history and not state.header.parent:
        shown = row_of(state, summary.scripted)
        board, has_needs = shown.model_dump_json(exclude_defaults=True), bool(shown.needs)
    row = (*astuple(summary), state.seq, size, board, has_needs)
    return row, zip(itertools.repeat(state.id), texts_after(state, after))
