"""The dialog of `/resume`, which lists threads and previews the current one."""

import asyncio
import re
from collections.abc import Iterable
from pathlib import PurePath

from textual.widget import Widget

from tandem_protocol.methods.threads import ThreadList
from tandem_protocol.text import shorten
from tandem_protocol.threads import Thread
from tandem_sdk import SdkError
from tandem_sdk.display import one_line, short_path, thread_title
from tandem_tui.branch import branch_of
from tandem_tui.dialogs import Picker
from tandem_tui.session import Session
from tandem_tui.text.lines import ACCENT, BLANK, DIM, FOUND, GOOD, PLAIN, WARN, Line, Span
from tandem_tui.text.phrases import DOT, ago
from tandem_tui.widgets.controls import Entry, Label

LISTED_THREADS = 100
TITLE_CHARS = 44
STATES: list[Span] = [("waiting", WARN), ("running", GOOD), ("idle", DIM), ("archived", DIM)]


def _state(thread: Thread) -> int:
    """Returns the index of the thread's state in STATES, which is also its rank in the list."""
    if thread.status.type == "active":
        return 0 if thread.status.active_flags else 1
    return 3 if thread.archived else 2


class ThreadPicker(Picker[str]):
    """Picks a thread, and has the daemon search for more as the person types."""

    SEARCHES_MORE = True

    def __init__(self, session: Session) -> None:
        super().__init__("Resume a thread", [])
        self._session = session
        self._searched = asyncio.Event()
        self._searched.set()
        self._preview = Label(BLANK, BLANK, BLANK)
        # These two are found by a thread's id, and the branches by folder.
        self._folders: dict[str, str] = {}
        self._excerpts: dict[str, str] = {}
        self._branches: dict[str, str] = {}

    async def ask(self, session: Session) -> str | None:
        self.entries = await self._find("")
        return await super().ask(session)

    def contents(self) -> Iterable[Widget]:
        return *super().contents(), self._preview

    async def _find(self, query: str) -> list[Entry[str]]:
        """Lists threads, first those that wait for a person and then those that run.

        A search also looks through messages, answers and archived threads.
        """
        session, threads = self._session, dict[str, Thread]()
        for archived in (False, True) if query else (False,):
            request = ThreadList(
                search_term=query or None, archived=archived, limit=LISTED_THREADS, excerpts=True
            )
            found = await session.client.call(request)
            threads |= {thread.id: thread for thread in found.data}
            self._excerpts |= found.excerpts or {}
        threads.pop(session.thread.id, None)
        self._folders |= {thread.id: thread.cwd for thread in threads.values()}
        ranked = sorted(
            threads.values(), key=lambda t: (_state(t), t.scripted, t.cwd != session.cwd)
        )
        return [
            self._entry(each) for each in ranked if each.name or each.preview or _state(each) < 2
        ]

    def _entry(self, thread: Thread) -> Entry[str]:
        title = shorten(thread_title(thread), TITLE_CHARS) or "(no message)"
        facts = [*["by a script"] * thread.scripted, ago(thread.updated_at)]
        if thread.cwd != self._session.cwd:
            facts.append(one_line(PurePath(thread.cwd).name))
        state, style = STATES[_state(thread)]
        return Entry(thread.id, title, DOT.join(facts), (state.ljust(9), style))

    def on_menu_moved(self) -> None:
        if not (entry := self.menu.current):
            return self._preview.show([BLANK] * 3)
        folder = self._folders[entry.value]
        if folder not in self._branches:
            self._branches[folder] = ""
            self.run_worker(self._read_branch(folder), group="branch")
        branch = self._branches[folder]
        place = Line((branch, ACCENT), (DOT * bool(branch) + short_path(folder), DIM), clip=True)
        pieces = [one_line(self._excerpts.get(entry.value, ""))]
        if words := "|".join(map(re.escape, self.field.value.split())):
            pieces = re.split(f"({words})", pieces[0], flags=re.IGNORECASE)
        excerpt = ((piece, FOUND if index % 2 else PLAIN) for index, piece in enumerate(pieces))
        self._preview.show([place, Line(*excerpt, gutter=[("│ ", DIM)], clip=True), BLANK])

    async def _read_branch(self, folder: str) -> None:
        self._branches[folder] = await asyncio.to_thread(branch_of, folder)
        self.on_menu_moved()

    def narrow(self, query: str) -> None:
        super().narrow(query)
        self._searched.clear()
        self.run_worker(self._search(query.strip()), exclusive=True)

    def choose(self) -> None:
        async def once_searched() -> None:
            await self._searched.wait()
            Picker.choose(self)

        self.run_worker(once_searched(), group="choice")

    async def _search(self, query: str) -> None:
        try:
            found = await self._find(query)
        except SdkError:
            found = []  # The titles that match are still on offer, and the banner says why.
        shown = {entry.value for entry in self.menu.entries}
        more = [entry for entry in found if entry.value not in shown]
        self.menu.offer([*self.menu.entries, *more], self.menu.index)
        self._searched.set()
