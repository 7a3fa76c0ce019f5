"""Shows another thread's question over the board, by the same code as on its own screen."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.worker import Worker

from tandem_protocol.board import BoardRow
from tandem_protocol.events import ApprovalResolved, TurnCompleted
from tandem_protocol.items import is_question
from tandem_protocol.methods.board import BoardMark
from tandem_sdk import SdkError
from tandem_sdk.display import short_path
from tandem_tui.approvals import Approvals
from tandem_tui.board.plain import title_of
from tandem_tui.composer.draft_area import DraftArea
from tandem_tui.dialogs import Dialog
from tandem_tui.questions import Questions
from tandem_tui.session import Question, Session, Ui, report_errors
from tandem_tui.text.lines import ACCENT, BOLD, DIM, POINTER, WARN, Line
from tandem_tui.text.phrases import dotted
from tandem_tui.widgets.controls import Label

# These kinds of need are answered on the board. For others, the thread is opened.
ANSWERED_HERE = {"approval"}
# On the board Esc goes back, so what Esc means on the thread's own screen gets this letter.
FOR_ESCAPE = "s"


class MessageArea(DraftArea):
    """Takes what the person writes in place of an answer."""

    def __init__(self, dialog: "AnswerDialog") -> None:
        super().__init__()
        self._dialog = dialog
        self.placeholder = "A sentence typed here goes to that thread, and answers nothing."

    async def press(self, event: events.Key) -> None:
        if event.key == "enter":
            self._dialog.send_draft()
        elif event.key == "tab":
            self._dialog.questions.take_focus()
        else:
            await super().press(event)


class DialogUi:
    """The `Ui` of the other thread's session. What it does not define is the main screen's."""

    def __init__(self, main: Ui, dialog: "AnswerDialog") -> None:
        self._main, self._dialog = main, dialog

    def __getattr__(self, name: str) -> Any:
        return getattr(self._main, name)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Worker[None]:
        return self._dialog.spawn(work)

    async def ask(self, question: Question) -> str:
        keys = {FOR_ESCAPE if k == "escape" else k: words for k, words in question.keys.items()}
        question = replace(question, keys=keys | {"escape": "back"})
        if (key := await self._dialog.questions.ask(question)) == "escape":
            self._dialog.answer(None)
            await asyncio.Event().wait()  # Closing the dialog cancels this.
        return "escape" if key == FOR_ESCAPE else key


class AnswerDialog(Dialog[str]):
    """Joins a thread for as long as its question is open. It answers with what became of that."""

    def __init__(self, session: Session, row: BoardRow) -> None:
        super().__init__("")
        self._session, self._row = session, row
        self._other = Session(session.client, session.env, {})
        self._other.app, self._other.keys = session.app, session.keys
        self._other.ui = cast(Ui, DialogUi(session.ui, self))
        self._draft, self._said = MessageArea(self), Label()
        self.questions = Questions(self._draft, [self.heading, self._said])
        place = dotted(row.branch, short_path(row.cwd))
        self.heading.show([Line((title_of(row), BOLD), clip=True), Line((place, DIM), clip=True)])

    def compose(self) -> ComposeResult:
        sign = Label(Line((POINTER, ACCENT + BOLD)), id="sign")
        prompt = Horizontal(sign, self._draft, id="prompt")
        yield Vertical(self.heading, self.questions, self._said, prompt, id="answer")

    async def run(self) -> str | None:
        other, client = self._other, self._session.client
        other.thread = await client.resume_thread(self._row.thread_id, recent_turns=1)
        try:
            return await self.ask(self._session)
        finally:
            self.workers.cancel_node(self)
            if self._draft.text and self._session.app.is_running:
                self._session.ui.give_back(self._draft.draft)
            await other.leave(other.thread, disposable=False)
            with suppress(SdkError):  # The person has seen the question, and not the result.
                await client.connection.call(BoardMark(thread_id=other.thread.id, unread=True))

    def on_mount(self) -> None:
        self.set_focus(self._draft)
        self.spawn(self._follow())

    def spawn(self, work: Coroutine[Any, Any, None]) -> Worker[None]:
        return self.run_worker(report_errors(work, lambda t: self._said.show([Line((t, WARN))])))

    async def _follow(self) -> None:
        other = self._other
        other.listeners = [Approvals(other)]
        if not other.transcript.thread.status.active_flags:
            return self.answer("Someone else has answered.")
        if (holder := other.transcript.thread.lease) and not other.client.is_me(holder):
            return self.answer(f"Only {other.name(holder)} may answer. In the thread, see /lease.")
        async for event in other.thread.events():
            for listener in other.listeners:
                listener.thread_event(event)
            if isinstance(event, ApprovalResolved):
                done = {"decline": "Declined", "cancel": "Stopped"}.get(event.decision, "Approved")
                if is_question(other.transcript.item(event.item_id)):
                    done = {"Approved": "Answered", "Declined": "Skipped"}.get(done, done)
                by = f" by {other.name(event.by)}" if event.by else ""
                return self.answer(f"{done}{by}: {title_of(self._row)}")
            if isinstance(event, TurnCompleted) and not other.transcript.running:
                return self.answer(None)

    def send_draft(self) -> None:
        async def send(text: str) -> None:
            other = self._other
            try:
                if (running := other.transcript.running) and other.send_steers(running):
                    await other.thread.steer(running.id, text)
                else:
                    await other.thread.start_turn(text)
            except SdkError:
                self._draft.replace_draft(text + self._draft.draft)
                raise
            self._said.show([Line(("Sent. The thread reads it once you have answered.", ACCENT))])

        if text := self._draft.draft.strip():
            self._draft.replace_draft("")
            self.spawn(send(text))
