"""The board's screen, and the watch that keeps the session's rows fresh and rings for them."""

import re
import secrets
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from rich.style import Style
from textual import events
from textual.widget import Widget

from tandem_protocol.board import BoardRow
from tandem_protocol.methods.board import BoardMark
from tandem_protocol.methods.threads import ThreadDelete
from tandem_protocol.methods.turns import DiffRead
from tandem_protocol.methods.worktrees import WorktreeCreate, WorktreeList, WorktreeRemove
from tandem_sdk import SdkError
from tandem_sdk.board import watch_board
from tandem_sdk.display import counted, one_line, short_path
from tandem_tui.board.answer import ANSWERED_HERE, AnswerDialog
from tandem_tui.board.plain import last_line_of, place_of, title_of
from tandem_tui.board.rows import WIDE_CELLS, BoardRows
from tandem_tui.dialogs import Dialog, enter_text, pick
from tandem_tui.diff_viewer import DiffViewer
from tandem_tui.session import Listener, Session
from tandem_tui.slash.threads import open_thread
from tandem_tui.slash.worktrees import review
from tandem_tui.terminal import Notifier
from tandem_tui.text.diffs import parse_diff
from tandem_tui.text.lines import ACCENT, BLANK, BOLD, DIM, GOOD, WARN, Line
from tandem_tui.text.phrases import dotted
from tandem_tui.widgets.controls import Entry, Field, Label, hints

NOTIFICATIONS = {
    "needsYou": "another thread needs you",
    "done": "another thread is done",
    "failed": "another thread failed",
}
MAX_TASK_CHARS = 100_000
NAME_WORDS = 3
PAGE_ROWS = 10


async def follow_board(session: Session, notifier: Notifier) -> None:
    """Keeps `session.board` fresh, and rings when another thread calls for the person."""
    await session.drawn.wait()
    first = True
    with suppress(SdkError):  # The banner reports a lost daemon.
        async for changes in watch_board(session.client):
            rings = []
            for thread_id, row in changes.items():
                before = session.board.pop(thread_id, None)
                if row:
                    session.board[thread_id] = row
                    is_news = row.alert and row.alert != (before and before.alert)
                    if is_news and not first and thread_id != session.thread.id:
                        rings.append(row)
            if rings:
                notifier.ring(NOTIFICATIONS[min(rings, key=lambda row: row.rank).state])
            first = False
            for listener in session.listeners:
                listener.board_changed()


def worktree_name(task: str) -> str:
    words = re.findall("[a-z0-9]{3,12}", task[:200].lower())
    telling = [word for word in words if word not in ("the", "and", "for", "please")]
    return "-".join([*telling[:NAME_WORDS], secrets.token_hex(2)])


class BoardScreen(Dialog[bool], Listener):
    """Lists every project's threads. Typing only narrows the list, so it sets nothing off.

    It answers True once the person has opened a thread.
    """

    def __init__(self, session: Session) -> None:
        super().__init__("Board")
        self._session = session
        self._rows, self._field, self._detail = BoardRows(), Field(), Label(BLANK, BLANK)
        self._field.placeholder = "Type to filter"
        self._rows.current_id = session.thread.id
        self._said: Line | None = None
        self._busy = False
        # A task that could not be started is offered again.
        self._task_text = ""

    async def run(self) -> bool:
        self._session.listeners.append(self)
        try:
            return bool(await self.ask(self._session))
        finally:
            self._session.listeners.remove(self)

    def contents(self) -> Iterable[Widget]:
        return self._field, self._rows, self._detail

    def on_mount(self) -> None:
        self.board_changed()
        self.set_interval(1, lambda: self._rows.step(0))  # The ages move on.

    def board_changed(self, *, from_top: bool = False) -> None:
        rows = sorted(self._session.board.values(), key=lambda row: row.rank)
        projects = counted(len({row.project for row in rows}), "project")
        summary = f"  {counted(len(rows), 'thread')} in {projects}" if rows else ""
        self.heading.show([Line(("Board", BOLD), (summary, DIM))])
        self._rows.empty = "No thread fits that." if rows else "No thread has run yet."
        for word in self._field.value.casefold().split():
            rows = [r for r in rows if word in f"{r.title} {place_of(r)} {r.last_line}".casefold()]
        self._rows.offer(rows, from_top=from_top)

    def on_input_changed(self) -> None:
        self.board_changed(from_top=True)

    def on_board_rows_moved(self) -> None:
        row, label, keys = self._rows.selected, self._session.keys.label, {}
        detail = [BLANK, BLANK]
        if row:
            facts = dotted(row.branch, short_path(row.project))
            detail = [
                Line((title_of(row), BOLD), (f"  {facts}", DIM), clip=True),
                Line(last_line_of(row), clip=True),
            ]
            keys = {"board_choose": "open"}
            if self._asks_here(row):
                keys = {"board_choose": "answer", "board_open": "open"}
            if row.changed_files or row.in_worktree:
                keys["board_review"] = "review"
            if row.state in ("done", "failed"):
                keys["board_mark"] = "mark read"
        keys["board_task"] = "new task"
        if self._rows.size.width < WIDE_CELLS:  # Each row then shows its last line in full.
            detail = []
        self._detail.show([*detail[:1], self._said] if self._said else detail)
        pairs = [(label(name), meaning) for name, meaning in keys.items()]
        self.footer.show([Line(*hints(*pairs, ("esc", "close")), clip=True)])

    def _say(self, text: str | None, style: Style = GOOD) -> None:
        """Shows a message below the rows until the next key."""
        self._said = Line((text, style)) if text else None
        self.on_board_rows_moved()

    def _asks_here(self, row: BoardRow) -> bool:
        here = row.thread_id == self._session.thread.id
        return bool(row.needs) and row.needs[0].kind in ANSWERED_HERE and not here

    def take_key(self, event: events.Event) -> bool:
        """Returns True if the key is the board's. The filter would take some of these itself."""
        if not isinstance(event, events.Key):
            return False
        if not self._busy:
            self._say(None)
        if "app.board" in self._session.keys.actions(event.key):
            self.answer(None)
            return True
        if not (name := self._session.keys.name_of(event.key, "board")):
            return False
        steps = {"up": -1, "down": 1, "page_up": -PAGE_ROWS, "page_down": PAGE_ROWS}
        acts: dict[str, Callable[[BoardRow], Coroutine[Any, Any, None]]] = {
            "choose": self._choose,
            "open": self._open,
            "review": self._review,
            "mark": self._mark,
        }
        if (name := name.removeprefix("board_")) in steps:
            self._rows.step(steps[name])
        elif not self._busy:
            self.board_changed()  # The filter may have letters that it has not yet announced.
            if name == "task":
                self._start(self._new_task())
            elif row := self._rows.selected:
                self._start(acts[name](row))
        return True

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        async def run_and_report() -> None:
            try:
                await work
            except SdkError as error:
                self._say(str(error), WARN)
                if not self.is_attached:
                    raise
            finally:
                self._busy = False

        self._busy = True
        self._session.ui.spawn(run_and_report())  # It goes on if the board is closed meanwhile.

    async def _choose(self, row: BoardRow) -> None:
        if not self._asks_here(row):
            return await self._open(row)
        if outcome := await AnswerDialog(self._session, row).run():
            self._say(outcome)
            waiting = (i for i, each in enumerate(self._rows.rows) if each.needs and each != row)
            self._rows.step(next(waiting, self._rows.index) - self._rows.index)

    async def _open(self, row: BoardRow) -> None:
        if row.thread_id != self._session.thread.id:
            await open_thread(self._session, row.thread_id)
        self.answer(True)

    async def _mark(self, row: BoardRow) -> None:
        if row.state not in ("working", "needsYou"):
            mark = BoardMark(thread_id=row.thread_id, unread=row.state == "idle")
            await self._session.client.call(mark)
            self._rows.step(1)

    async def _review(self, row: BoardRow) -> None:
        session, client = self._session, self._session.client
        found = (await client.call(WorktreeList(cwd=row.cwd))).data if row.in_worktree else []
        trees = (each.worktree for each in found)
        if not (tree := next((t for t in trees if PurePath(row.cwd).is_relative_to(t.path)), None)):
            diff = await client.call(DiffRead(thread_id=row.thread_id))
            title = f"The uncommitted changes in {short_path(row.cwd)}"
            await DiffViewer(title, parse_diff(diff.diff)).ask(session)
        elif row.state in ("working", "needsYou"):
            await review(session, tree, may_apply=False)
        elif applied := await review(session, tree):
            await client.call(BoardMark(thread_id=row.thread_id, unread=False))
            self._say(applied)

    async def _new_task(self) -> None:
        session, row = self._session, self._rows.selected
        own = session.board.get(session.thread.id)
        folders = [own.project if own else session.cwd, *(r.project for r in self._rows.rows)]
        entries = [Entry(each, short_path(each)) for each in dict.fromkeys(folders)]
        folder: str | None = folders[0]
        if entries[1:]:
            title = "New task in which project?"
            current = row.project if row else None
            folder = await pick(session, title, entries, current=current)
        if not folder:
            return
        title = f"New task, in a new worktree of {short_path(folder)}"
        example = "Say what to do"
        if task := await enter_text(session, title, example, MAX_TASK_CHARS, self._task_text):
            self._task_text = task
            self._say("Making a worktree…", ACCENT)
            await self._run_task(folder, task)
            self._task_text = ""

    async def _run_task(self, folder: str, task: str) -> None:
        session, client = self._session, self._session.client
        client.on_worktree_progress = lambda stage: self._say(one_line(stage), ACCENT)
        made = await client.call(WorktreeCreate(cwd=folder, name=worktree_name(task)))
        choices: dict[str, Any] = session.choices | {"cwd": made.worktree.cwd}
        thread = None
        try:
            thread = await client.start_thread(**choices)
            await thread.start_turn(task)
        except SdkError:
            with suppress(SdkError):  # The daemon keeps a worktree that holds any work.
                await client.call(WorktreeRemove(name=made.worktree.name))
                if thread:
                    client.forget(thread)
                    await client.call(ThreadDelete(thread_id=thread.id))
            raise
        await thread.leave()
        await client.call(BoardMark(thread_id=thread.id, unread=True))
        problems = [each.partition("\n")[0] for each in made.warnings]
        self._say(
            " ".join([f"Started on the branch {made.worktree.branch}.", *problems]),
            WARN if problems else GOOD,
        )
