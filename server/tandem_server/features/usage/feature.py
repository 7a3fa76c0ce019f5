"""Keeps each thread's sums in a database, reports them, and stops turns at the daily limit."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date, timedelta
from typing import TypeVar

from msgspec.structs import astuple

from tandem_protocol.home import Home
from tandem_protocol.methods import usage as m
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.limits import OutOfBudget
from tandem_server.agent.turn import Turn
from tandem_server.core.config_files import home_limits
from tandem_server.core.conversation import Usage
from tandem_server.core.errors import StorageError
from tandem_server.features.usage.tally import Group, Sums, project_of, sender_name, tally
from tandem_server.ledger.derived import DerivedDatabase
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.router import handles
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.live import LiveThread

T = TypeVar("T")

GROUP_COLUMNS = ", ".join(Group._fields)
SUM_COLUMNS = Sums.__struct_fields__
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS sums (thread TEXT, {GROUP_COLUMNS}, {", ".join(SUM_COLUMNS)});
CREATE INDEX IF NOT EXISTS by_thread ON sums (thread);
"""
INSERT = f"INSERT INTO sums VALUES ({', '.join('?' * (1 + len(Group._fields) + len(SUM_COLUMNS)))})"
SELECT = (
    f"SELECT {GROUP_COLUMNS}, {', '.join(f'sum({each})' for each in SUM_COLUMNS)} "
    f"FROM sums WHERE day >= ? GROUP BY {GROUP_COLUMNS}"
)


class UsageStore(DerivedDatabase):
    """The sums of every ledger, and of threads that were deleted or never stored. It blocks."""

    file_name = "usage.sqlite"
    schema = SCHEMA

    def derive(self, db: sqlite3.Connection, thread_id: str, lines: Iterable[bytes]) -> None:
        _replace(db, thread_id, tally(lines))

    def using(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Adds any column that the file lacks. Rebuilding it would forget deleted threads."""

        def with_columns(db: sqlite3.Connection) -> T:
            present = {row[1] for row in db.execute("PRAGMA table_info(sums)")}
            for column in (each for each in SUM_COLUMNS if each not in present):
                db.execute(f"ALTER TABLE sums ADD COLUMN {column} DEFAULT 0")
            return work(db)

        return super().using(with_columns)

    def since(self, day: str) -> dict[Group, Sums]:
        """Reads again each ledger that has changed, and returns the sums from that day on."""

        def work(db: sqlite3.Connection) -> dict[Group, Sums]:
            self.catch_up(db)
            split = len(Group._fields)
            return {Group(*row[:split]): Sums(*row[split:]) for row in db.execute(SELECT, [day])}

        return self.using(work)

    def keep_ledger(self, thread_id: str) -> None:
        self.using(lambda db: self.read(db, thread_id, None))

    def keep(self, thread_id: str, groups: Mapping[Group, Sums]) -> None:
        self.using(lambda db: _replace(db, thread_id, groups))


def _replace(db: sqlite3.Connection, thread_id: str, groups: Mapping[Group, Sums]) -> None:
    db.execute("DELETE FROM sums WHERE thread = ?", [thread_id])
    db.executemany(INSERT, ((thread_id, *group, *astuple(sums)) for group, sums in groups.items()))


class Unstored:
    """The sums of an ephemeral thread, which has no ledger file to read them from."""

    def __init__(self, _: LiveThread) -> None:
        self.groups: dict[Group, Sums] = {}


class Today:
    """What has been spent today. It is read once, and then follows each reply."""

    def __init__(self, store: UsageStore) -> None:
        self._store = store
        self._day, self._usd = "", 0.0
        self._loading = asyncio.Lock()
        self._loaded = False

    @property
    def usd(self) -> float:
        return self._usd if self._day == date.today().isoformat() else 0

    def add(self, usd: float) -> None:
        self._day, self._usd = date.today().isoformat(), self.usd + usd

    async def load(self) -> None:
        async with self._loading:
            if not self._loaded:
                self._usd = 0  # The store has all that came before.
                groups = await asyncio.to_thread(self._store.since, date.today().isoformat())
                self.add(sum(each.cost_usd for each in groups.values()))
                self._loaded = True


class Meter(TurnPart):
    """Counts a turn's replies toward the day, and stops it at the limit."""

    def __init__(self, thread: LiveThread, turn: Turn, today: Today, store: UsageStore) -> None:
        self._thread, self._turn, self._today, self._store = thread, turn, today, store
        self._limit = turn.config.limits.max_daily_cost_usd

    async def on_start(self) -> None:
        if self._limit:
            await self._today.load()

    def before_request(self) -> None:
        if self._limit and (spent := self._today.usd) >= self._limit:
            raise OutOfBudget(
                "cost",
                f"Stopped, since all threads have spent ${spent:.2f} today, and "
                f"limits.max_daily_cost_usd is ${self._limit:g}. Raise it, or wait for midnight.",
            )

    async def after_reply(self, usage: Usage, cost_usd: float | None) -> None:
        thread, turn = self._thread, self._turn
        self._today.add(cost_usd or 0)
        if thread.ledger.path is None:
            project = project_of(thread.state.checkout, thread.state.cwd)
            model, sender = turn.target.choice.model, sender_name(turn.request.sender)
            groups = thread.local(Unstored).groups
            group = Group(date.today().isoformat(), project, model, sender)
            groups.setdefault(group, Sums()).add(usage, cost_usd)
            with suppress(StorageError):  # Failing to count is no reason to drop a paid reply.
                await asyncio.to_thread(self._store.keep, thread.id, dict(groups))


def report(groups: Mapping[Group, Sums], daily_limit_usd: float | None) -> m.UsageReport:
    def rows(name_of: Callable[[Group], str]) -> list[m.UsageRow]:
        named: dict[str, list[Sums]] = {}
        for group, sums in groups.items():
            named.setdefault(name_of(group), []).append(sums)
        found = (_row(name, sums) for name, sums in named.items())
        return sorted(found, key=lambda row: (-row.cost_usd, -row.input_tokens, row.name))

    breaks: dict[str, m.CacheBreak] = {}
    for group, sums in groups.items():
        if group.cause:
            each = breaks.setdefault(
                group.cause, m.CacheBreak(cause=group.cause, requests=0, tokens=0)
            )
            each.requests += sums.replies
            each.tokens += sums.missed_tokens
    return m.UsageReport(
        total=_row("total", list(groups.values())),
        days=sorted(rows(lambda group: group.day), key=lambda row: row.name),
        projects=rows(lambda group: group.project),
        models=rows(lambda group: group.model),
        senders=rows(lambda group: group.sender),
        cache_breaks=sorted(breaks.values(), key=lambda each: -each.tokens),
        daily_limit_usd=daily_limit_usd,
    )


def _row(name: str, sums: list[Sums]) -> m.UsageRow:
    shown = (column for column in SUM_COLUMNS if column in m.UsageRow.model_fields)
    totals = {column: sum(getattr(each, column) for each in sums) for column in shown}
    return m.UsageRow(name=name, **totals)


class UsageFeature(Feature):
    """Counts every turn, whoever sent it."""

    serves_tasks = True
    serves_subagents = True

    def __init__(self, home: Home) -> None:
        self._home = home
        self._store = UsageStore(home)
        self._today = Today(self._store)

    def handlers(self) -> list[Handler]:
        return [handles(m.UsageRead, self._read)]

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        return Meter(thread, turn, self._today, self._store)

    async def before_delete(self, thread: LiveThread) -> None:
        """Keeps the thread's usage, so that totals still count it once it is deleted."""
        if thread.ledger.path and thread.state.bill.usage.input:
            with suppress(StorageError):  # On a full disk, deleting is how to make room.
                await asyncio.to_thread(self._store.keep_ledger, thread.id)

    async def _read(self, _: Caller, request: m.UsageRead) -> m.UsageReport:
        def read() -> m.UsageReport:
            first = date.today() - timedelta(days=request.days - 1)
            limit = home_limits(self._home).max_daily_cost_usd
            return report(self._store.since(first.isoformat()), limit)

        return await asyncio.to_thread(read)
