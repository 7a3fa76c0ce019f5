"""Saves sent messages and unsent drafts in the Tandem home, readable only by their owner."""

import asyncio
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from textual.timer import Timer

from tandem_protocol.events import TurnQueued
from tandem_protocol.files import write_atomically
from tandem_protocol.home import Home
from tandem_sdk import Event
from tandem_tui.composer.draft_area import MARKER, DraftArea, saved_paste
from tandem_tui.session import Listener, OutgoingMessage, Session

HISTORY_ENTRIES = 1000
MAX_ENTRY_CHARS = 20_000


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(path, text.encode(errors="replace"))


class InputHistory:
    """Keeps sent messages. Every TUI appends to one file, with a JSON string on each line."""

    def __init__(self, home: Home) -> None:
        self._path = home.root / "history.jsonl"

    @cached_property
    def entries(self) -> list[str]:
        """Returns the messages, oldest first."""
        entries = []
        with suppress(OSError):
            rows = self._path.read_text(errors="replace").splitlines()
            if len(rows) > 2 * HISTORY_ENTRIES:
                _replace(self._path, "\n".join(rows[-HISTORY_ENTRIES:]) + "\n")
            for row in rows[-HISTORY_ENTRIES:]:
                with suppress(ValueError):  # A crash can leave half a line.
                    entries.append(str(json.loads(row)))
        return entries

    def add(self, text: str) -> None:
        if not text.strip() or self.entries[-1:] == [text]:
            return
        self.entries.append(text)
        del self.entries[:-HISTORY_ENTRIES]
        if len(text) <= MAX_ENTRY_CHARS:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            # On a full disk the entry is lost, but the message must still be sent.
            with suppress(OSError), open(os.open(self._path, flags, 0o600), "w") as file:
                file.write(json.dumps(text) + "\n")


class DraftStore:
    """Keeps each draft in a file, under a key that is a thread's id or a folder."""

    def __init__(self, home: Home) -> None:
        self._folder = home.root / "drafts"

    def read(self, key: str) -> str:
        try:
            return self._path(key).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def write(self, key: str, text: str) -> None:
        if text:
            _replace(self._path(key), text)
        else:
            self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]


SAVE_DELAY_S = 0.5


class DraftSaver(Listener):
    """Saves the composer's draft and any unsent messages, so that they outlive the TUI."""

    def __init__(self, session: Session, composer: DraftArea) -> None:
        self.session = session
        self._composer = composer
        self._store = DraftStore(session.client.home)
        # A write waits for the disk, which must not delay typing. One worker keeps them in order.
        self._disk = ThreadPoolExecutor(max_workers=1)
        self._key = ""
        # This is the text that was last written, or None if that failed.
        self._saved: str | None = ""
        self._timer: Timer | None = None

    def restore(self, key: str) -> None:
        """Puts the draft that is saved under the key ahead of what has been typed."""
        self._key = key
        self._saved = self._disk.submit(self._store.read, key).result()
        if self._saved:
            self._composer.restore(self._saved)

    def thread_opened(self) -> None:
        session = self.session
        # An unused thread is deleted, so its draft is kept for the folder's next new one.
        unused = session.disposable and not session.transcript.turns
        key = session.cwd if unused else session.thread.id
        if key == self._key:
            return
        if self._key:
            self._write(self._text(session.unsent))  # Held messages go on to the next thread.
            self._composer.replace_draft("")
        self.restore(key)

    def thread_event(self, event: Event) -> None:
        if isinstance(event, TurnQueued) and self._key != event.thread_id:
            self._write("")
            self._key = event.thread_id
            self.save_soon()

    def save_soon(self) -> None:
        self._timer = self._timer or self.session.app.set_timer(SAVE_DELAY_S, self.save)

    def save(self) -> None:
        self._timer = None
        self._write(self._text([*self.session.unsent, *self.session.held]))

    async def close(self, folder: str) -> None:
        """Saves the draft, and waits until it is on disk.

        If its thread never opened, it joins the draft of the folder's next new thread.
        """
        text = self._text([*self.session.unsent, *self.session.held])
        if not self._key:
            self._key, self._saved = folder, self._disk.submit(self._store.read, folder).result()
            text = "\n\n".join(filter(None, dict.fromkeys([self._saved, text])))
        self._write(text)
        await asyncio.to_thread(self._disk.shutdown)

    def _text(self, waiting: list[OutgoingMessage]) -> str:
        texts = [saved_paste(m.text) if MARKER.search(m.typed) else m.text for m in waiting]
        texts.append(self._composer.pastes.save(self._composer.text))
        return "\n\n".join(filter(None, texts))

    def _write(self, text: str) -> None:
        if self._key and text != self._saved:
            self._saved = text
            written = self._disk.submit(self._store.write, self._key, text)
            asyncio.wrap_future(written).add_done_callback(self._report_failure)

    def _report_failure(self, written: asyncio.Future[None]) -> None:
        try:
            written.result()
        except OSError as error:
            self._saved = None
            if self.session.app.is_running:
                self.session.ui.flash(f"The draft could not be saved: {error.strerror}")
