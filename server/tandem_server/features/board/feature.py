"""Keeps the board: follows every thread's events, and sends changed rows to those who watch."""

import asyncio
import logging
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct

from tandem_protocol import events as ev
from tandem_protocol.base import Empty
from tandem_protocol.board import BoardNeed, BoardRow
from tandem_protocol.items import Sender, is_question
from tandem_protocol.methods.board import Board, BoardMark, BoardRead
from tandem_server.core.authority import Principal
from tandem_server.core.repository import find_repository, read_small
from tandem_server.features.board.notify import Notifier
from tandem_server.ledger.board_row import (
    last_turn,
    newest_step,
    row_of,
    short_line,
    step_line,
)
from tandem_server.ledger.index import is_scripted
from tandem_server.policy.access import may_use
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.router import handles, on_thread
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.feed import Subscriber, frame_of
from tandem_server.threads.live import LiveThread
from tandem_server.threads.registry import Registry

log = logging.getLogger(__name__)

# A thread's row goes out at most this often, however many events it has.
GATHER_S = 0.2
# Rows are built this many at a time, and other work goes on in between.
BATCH = 100


class UnreadMarks:
    """The threads that have worked with nobody watching. Each has an empty file in a folder.

    The mark is set while the turn runs, so a turn that a crash cuts off has it too.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.ids = {path.name for path in folder.glob("*")}

    def set(self, thread_id: str, unread: bool) -> None:
        if unread == (thread_id in self.ids):
            return
        self.ids ^= {thread_id}
        try:
            if unread:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                (self._folder / thread_id).touch(mode=0o600)
            else:
                (self._folder / thread_id).unlink(missing_ok=True)
        except OSError as error:
            log.warning("The unread mark of %s lasts only until a restart: %s", thread_id, error)


class Tracked(Struct):
    """What the board keeps for a loaded thread."""

    thread: LiveThread
    # This is None until it is next worked out, which looks through the thread's turns.
    scripted: bool | None = None
    branch: str | None = None
    branch_is_stale: bool = True
    # These are the row that watchers last got, and the alert that was last acted on.
    sent: BoardRow | None = None
    alert: object = None


def read_branches(folders: Iterable[str]) -> dict[str, str | None]:
    """Returns the branch of each folder, without running git. Blocks."""
    branches: dict[str, str | None] = {}
    for folder in set(folders):
        repository = find_repository(Path(folder))
        head = read_small(repository.git_dir / "HEAD") if repository else ""
        found = re.fullmatch(r"ref: refs/heads/([^.\s]\S*)", head)
        branches[folder] = short_line(found[1]) if found else None
    return branches


def live_needs(thread: LiveThread) -> list[BoardNeed]:
    """Returns what holds up the running turn until a person answers."""
    needs = []
    if (waiting := thread.approvals.waiting) and (asked := waiting.turn.approval):
        subject = asked.subject or ""
        text = short_line(subject) if waiting.request.subagent else step_line(asked.item)
        text = short_line(asked.reason) if is_question(asked.item) else text
        key = f"{asked.item.id}:{asked.seq}"  # The request's own id is for humans alone.
        needs.append(BoardNeed(kind="approval", id=key, text=text))
    return needs


def _is_watched(thread: LiveThread, attached: Sequence[Sender]) -> bool:
    """Returns True if a person is attached, or whoever sent the last turn."""
    if any(each.role == "human" for each in attached):
        return True
    sender = (turn := last_turn(thread.state)) and turn.view.sender
    return any(sender and (e.role, e.name) == (sender.role, sender.name) for e in attached)


class BoardFeature(Feature):
    """Answers the `tandem/board` methods. A turn's event only notes that its row has changed."""

    def __init__(self, threads: Registry) -> None:
        self._threads = threads
        self._home = threads.services.home
        self._unread = UnreadMarks(self._home.root / "unread")
        self._notifier = Notifier(self._home)
        self._tracked: dict[str, Tracked] = {}
        self._changed: dict[str, Tracked] = {}
        self._watchers: set[Subscriber] = set()
        self._sender: asyncio.Task[None] | None = None

    def handlers(self) -> list[Handler]:
        return [handles(BoardRead, self._read), on_thread(BoardMark, self._mark)]

    def on_load(self, thread: LiveThread) -> None:
        # A subagent shows in its parent's row, and an ephemeral thread has its client at hand.
        if thread.ledger.path and not thread.state.header.parent:
            tracked = self._tracked[thread.id] = Tracked(thread)
            thread.feed.observers.append(partial(self._observe, tracked))
            if thread.state.history:  # What it called for before is no news.
                tracked.alert = (row := self._row(tracked)) and row.alert

    async def close_thread(self, thread: LiveThread) -> None:
        self._tracked.pop(thread.id, None)

    async def aclose(self) -> None:
        if self._sender:
            self._sender.cancel()
            await asyncio.wait([self._sender])
        await self._notifier.aclose()

    def _observe(self, tracked: Tracked, event: ev.Notification) -> None:
        thread, kind = tracked.thread, type(event)
        if kind is ev.PresenceChanged:
            assert isinstance(event, ev.PresenceChanged)
            if _is_watched(thread, event.attached):
                self._unread.set(thread.id, False)
            elif thread.queue.busy:
                self._unread.set(thread.id, True)
        elif kind is ev.TurnStarted or kind is ev.TurnCompleted:
            assert isinstance(event, ev.TurnChanged)
            tracked.branch_is_stale = True
            if tracked.scripted:  # A person's turn ends that for good.
                tracked.scripted = None
            attached = [each.sender for each in thread.feed.subscribers]
            if any(each.role == "human" for each in attached):
                self._unread.set(thread.id, False)
            elif not event.turn.traits.is_notice and not _is_watched(thread, attached):
                self._unread.set(thread.id, True)
        elif kind is ev.ThreadArchived:
            self._unread.set(thread.id, False)
        elif kind is ev.ThreadDeleted:
            self._unread.set(thread.id, False)
            self._changed.pop(thread.id, None)
            return self._send(thread, None)
        self._note_change(tracked)

    def _note_change(self, tracked: Tracked) -> None:
        self._changed[tracked.thread.id] = tracked
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_changes())

    async def _send_changes(self) -> None:
        while self._changed:
            await asyncio.sleep(GATHER_S)
            self._watchers = {each for each in self._watchers if not each.gone}
            changed = list(self._changed.values())
            if self._watchers:
                await self._refresh_branches([each for each in changed if each.branch_is_stale])
            for count, tracked in enumerate(changed, 1):
                if self._changed.pop(tracked.thread.id, None):
                    self._update(tracked)
                if count % BATCH == 0:
                    await asyncio.sleep(0)

    async def _refresh_branches(self, stale: list[Tracked]) -> None:
        if folders := [each.thread.state.cwd for each in stale]:
            branches = await asyncio.to_thread(read_branches, folders)
            for each, folder in zip(stale, folders, strict=True):
                each.branch, each.branch_is_stale = branches[folder], False

    def _update(self, tracked: Tracked) -> None:
        thread = tracked.thread
        row = self._row(tracked)
        if row != tracked.sent:
            tracked.sent = row
            self._send(thread, row)
        if (alert := row and row.alert) != tracked.alert:
            tracked.alert = alert
            clients = (*self._watchers, *thread.feed.subscribers)
            if row and alert and not any(each.principal.role == "human" for each in clients):
                self._notifier.tell(row)

    def _send(self, thread: LiveThread, row: BoardRow | None) -> None:
        frame = b""
        for watcher in self._watchers:
            if not watcher.gone and self._shows(watcher.principal, thread.id, thread.state.cwd):
                frame = frame or frame_of(ev.BoardChanged(thread_id=thread.id, row=row))
                watcher.send(frame)

    def _shows(self, principal: Principal, thread_id: str, cwd: str) -> bool:
        """Returns True if the principal may see the thread's row.

        A row tells of everyone's turns, so a token with private history gets none.
        """
        return principal.history != "private" and may_use(principal, thread_id, cwd, self._home)

    def _row(self, tracked: Tracked) -> BoardRow | None:
        """Returns a loaded thread's row, or None if it has none."""
        thread, state = tracked.thread, tracked.thread.state
        # A goal works on between its turns.
        working = thread.queue.busy or (state.goal and state.goal.status == "active")
        if not working and (state.archived or not state.history):
            return None
        if tracked.scripted is None:
            tracked.scripted = is_scripted(state)
        row = row_of(state, tracked.scripted, bool(working))
        row.branch = tracked.branch
        if working and not thread.closed:
            row.state, row.remarks = "working", []
            row.last_line = newest_step(turn) if (turn := last_turn(state)) else ""
            row.needs[:0] = live_needs(thread)
        return self._settled(row)

    def _settled(self, row: BoardRow) -> BoardRow:
        """Gives a row the state that follows from its needs and its unread mark."""
        if row.needs:
            row.state, row.last_line = "needsYou", row.needs[0].text
        elif row.state != "working" and row.thread_id not in self._unread.ids:
            row.state = "idle"
        return row

    async def _read(self, caller: Caller, request: BoardRead) -> Board:
        principal = caller.principal
        seen = partial(self._shows, principal)
        stored = await self._threads.index.board(self._unread.ids, request.recent, seen)
        rows = {row.thread_id: row for row in stored}
        # The index has just caught up, so a loaded thread that it left out is old and idle.
        ids = rows.keys() | {key for key, each in self._tracked.items() if each.thread.queue.busy}
        loaded = [self._tracked[key] for key in ids if key in self._tracked]
        folders = [*(row.cwd for row in stored), *(each.thread.state.cwd for each in loaded)]
        branches = await asyncio.to_thread(read_branches, folders)
        # Nothing is awaited from here on, so no change falls between the reply and the watch.
        for row in stored:
            self._settled(row).branch = branches[row.cwd]
        for key, tracked in self._tracked.items():
            cwd, thread = tracked.thread.state.cwd, tracked.thread
            if (key in ids or thread.queue.busy or key in self._unread.ids) and seen(key, cwd):
                tracked.branch = branches.get(cwd, tracked.branch)
                rows.pop(key, None)
                if live := self._row(tracked):
                    rows[key] = live
                if key in self._changed:  # It goes out again, even if it changes back meanwhile.
                    tracked.sent = None
        if request.watch:
            self._watchers.add(caller)
        ranked = sorted(rows.values(), key=lambda row: row.rank)
        shown = sum(row.state != "idle" for row in ranked) + request.recent
        return Board(data=ranked[:shown])

    async def _mark(self, _: Caller, request: BoardMark, thread: LiveThread) -> Empty:
        if tracked := self._tracked.get(thread.id):
            self._unread.set(thread.id, request.unread)
            if not thread.queue.busy:  # The person's own doing is no news to them.
                tracked.alert = (row := self._row(tracked)) and row.alert
            self._note_change(tracked)
        return Empty()
