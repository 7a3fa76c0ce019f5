"""Drives the real app through Textual's Pilot, and reads its screen."""

import asyncio
from contextlib import asynccontextmanager

from textual import events
from textual.keys import _character_to_key
from textual.widgets import Input

from support.watching import DEADLINE_S
from tandem_sdk import Client
from tandem_tui.app import TandemApp
from tandem_tui.session import CLIENT_NAME, Session

CHARACTERS = {"enter": "\r", "tab": "\t", "space": " "}


class Driver:
    def __init__(self, app):
        self.app = app
        self.pilot = None
        self._handled = asyncio.Event()

    @property
    def thread(self):
        return self.app.session.thread

    @property
    def draft(self):
        return self.app.composer.draft

    @property
    def strips(self):
        with self.app._context():
            screen = self.app.screen._compositor
            update = screen.render_update(full=True, screen_stack=self.app._background_screens)
        return [[segment for strip in row for segment in strip] for row in update.strips]

    @property
    def rows(self):
        return ["".join(segment.text for segment in row).rstrip() for row in self.strips]

    @property
    def screen(self):
        return "\n".join(self.rows)

    def on_message(self, _message):
        self._handled.set()

    async def until(self, condition):
        """Looks again whenever the app has handled a message."""
        try:
            async with asyncio.timeout(DEADLINE_S):
                while True:
                    self._handled.clear()
                    if result := condition():
                        return result
                    await self._handled.wait()
                    await asyncio.sleep(0.02)  # Reading the screen is slow, so look in batches.
        except TimeoutError:
            raise AssertionError(f"Waited in vain. The screen:\n{self.screen}") from None

    @property
    def takes_keys(self):
        """A dialog is drawn before its field has the focus, and keys would be lost until then."""
        screen = self.app.screen
        return screen is self.app.screen_stack[0] or screen.focused or not screen.query(Input)

    def has(self, *texts):
        screen = self.screen
        return self.takes_keys and all(text in screen for text in texts)

    async def shows(self, *texts):
        await self.until(lambda: self.has(*texts))

    async def dialog(self, *texts):
        """Waits for a dialog while these texts show, which the main screen may also hold."""
        await self.until(lambda: len(self.app.screen_stack) > 1 and self.has(*texts))
        return self.app.screen

    async def row(self, text):
        """Waits until exactly one row holds the text, and returns that row."""
        await self.until(lambda: sum(text in row for row in self.rows) == 1)
        return next(row for row in self.rows if text in row)

    async def hides(self, text):
        await self.until(lambda: text not in self.screen)

    def press(self, *keys):
        """All at once, as a fast typist's keys arrive."""
        for key in keys:
            character = key if len(key) == 1 else CHARACTERS.get(key)
            name = _character_to_key(key) if len(key) == 1 else key
            self.app.post_message(events.Key(name, character))

    def type(self, text):
        self.press(*text)

    def send(self, text):
        self.press(*text, "enter")

    def paste(self, text):
        self.app.post_message(events.Paste(text))

    async def ended(self, turns=1):
        """Waits until this many turns have ended, and returns the last of them."""

        def done():
            return [t for t in self.thread.transcript.history if t.status != "inProgress"]

        await self.until(lambda: len(done()) >= turns)
        return done()[turns - 1]

    async def run(self, text):
        before = len(self.thread.transcript.history)
        self.send(text)
        return await self.ended(before + 1)

    async def answer(self, question, key):
        await self.shows(question)
        await self.until(lambda: self.app.focused is self.app.questions)
        self.press(key, *["enter"] * (len(key) == 1))

    async def choose(self, title, words=""):
        """Answers the dialog with this title: types the words, then Enter."""
        dialog = await self.dialog(title)
        self.send(words)
        await self.until(lambda: dialog not in self.app.screen_stack)

    async def page(self, title, key, *texts):
        """Answers the pager with this title, once it shows these texts."""
        dialog = await self.dialog(title, *texts)
        self.press(key, *["enter"] * (len(key) == 1))
        await self.until(lambda: dialog not in self.app.screen_stack)

    def find(self, text):
        """The cell at which the text first shows."""
        return next((row.index(text), y) for y, row in enumerate(self.rows) if text in row)

    def style_of(self, text):
        return next(s.style for row in self.strips for s in row if text in s.text)


@asynccontextmanager
async def driven(tandem, thread_id=None, *, size=(100, 40), env=None, token=None, **options):
    env = tandem.env | (env or {})
    async with Client(
        CLIENT_NAME, role="human", env=env, token=token, answers_questions=True
    ) as client:
        session = Session(client, env, {} if thread_id else {"cwd": str(tandem.project)})
        await session.open(thread_id)
        opened = asyncio.Future()
        opened.set_result(None)
        driver = Driver(TandemApp(session, opened, **options))
        async with driver.app.run_test(size=size, message_hook=driver.on_message) as driver.pilot:
            yield driver
        await driver.app.drafts.close(str(tandem.project))
        await session.leave(session.thread, session.disposable)
