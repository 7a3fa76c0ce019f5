"""Asks the person about the daemon's approval requests and the model's questions."""

import asyncio
import shlex
from contextlib import suppress

from textual.worker import Worker

from tandem_protocol.approvals import (
    ApprovalRequest,
    CommandApproval,
    Decision,
    UserInputRequest,
    UserQuestion,
)
from tandem_protocol.events import ApprovalResolved, LeaseChanged
from tandem_protocol.items import FileChange
from tandem_protocol.methods.threads import ThreadRead
from tandem_sdk import CaughtUp, Disconnected, Event, SdkError
from tandem_sdk.display import ESCALATION_WORDS, one_line, short_path
from tandem_tui.dialogs import TextEntry
from tandem_tui.diff_viewer import DiffViewer
from tandem_tui.session import Listener, Question, Session
from tandem_tui.text.diffs import FileDiff, file_diff, file_lines, parse_indented, totals
from tandem_tui.text.lines import BLANK, BOLD, DIM, OTHER, PLAIN, WARN, Line, split
from tandem_tui.text.markdown import highlight
from tandem_tui.text.phrases import file_names
from tandem_tui.widgets.controls import Field

ANSWERS: dict[str, tuple[Decision, str]] = {
    "y": ("accept", "yes, once"),
    "a": ("acceptForSession", "always here"),
    "t": ("acceptForSession", "similar too"),
    "r": ("accept", "save rule"),
    "n": ("decline", "no, with note"),
    "escape": ("cancel", "stop turn"),
}
TOOL_TITLES = {
    "hub_send": "Send this to the hub?",
    "apply_patch": "Make this change?",
    "spawn_agent": "Start this subagent?",
}
# A change with more lines than this is also offered on the whole screen.
SMALL_CHANGE_LINES = 8
# A longer fact scrolls with the command, so that it cannot push that out of view.
MAX_FACT_CHARS = 140
MAX_NOTE_CHARS = 10_000


class Approvals(Listener):
    """Shows a question for each approval request, and withdraws it once the request is settled."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._asking: dict[str | int, Worker[None]] = {}

    def thread_opened(self) -> None:
        self._withdraw_settled()

    def thread_event(self, event: Event) -> None:
        if isinstance(event, ApprovalRequest) and event.request_id not in self._asking:
            self._asking[event.request_id] = self.session.ui.spawn(self._ask(event))
        elif isinstance(event, ApprovalResolved | LeaseChanged | Disconnected | CaughtUp):
            self._withdraw_settled()

    def _withdraw_settled(self) -> None:
        for request_id in self._asking.keys() - self.session.transcript.approvals.keys():
            self._asking.pop(request_id).cancel()

    async def _ask(self, request: ApprovalRequest) -> None:
        thread = self.session.thread
        if isinstance(request, UserInputRequest):
            return await self._ask_questions(request)
        while True:
            key = await self._show(request)
            decision, _ = ANSWERS[key]
            note: str | None = ""
            if decision == "decline":
                note = await self._text("Decline. What should it do instead? (optional)")
            if note is not None:
                return await thread.answer(
                    request, decision, note or None, save_rule=key == "r", similar=key == "t"
                )

    async def _ask_questions(self, request: UserInputRequest) -> None:
        thread, answers = self.session.thread, dict[str, list[str]]()
        while (index := len(answers)) < len(request.questions):
            question = request.questions[index]
            key = await self._show_question(question, index, len(request.questions))
            if key == "escape":
                return await thread.answer(request, "cancel")
            if key == "b":
                answers.popitem()
            elif key == "n":
                answers[question.id] = []
            elif key != "o":
                options = question.options or []
                answers[question.id] = [options[int(digit) - 1].label for digit in sorted(key)]
            elif text := await self._text(one_line(question.question)):
                answers[question.id] = [text]
        await thread.answer_questions(request, answers)

    async def _show_question(self, question: UserQuestion, index: int, count: int) -> str:
        """Returns the digits of the chosen options, or the key of another answer."""
        place = f"Question {index + 1} of {count}" if count > 1 else "Question"
        heading = Line((place, WARN + BOLD), (f"  {one_line(question.header)}", DIM), clip=True)
        keys = {"o": "own answer", "n": "no answer", **({"b": "back"} if index else {})}
        asked = Question(
            [heading],
            split((question.question, BOLD)),
            keys | {"escape": "stop turn"},
            urgent=True,
            choices=[(each.label, each.description) for each in question.options or ()],
            several=question.multi_select,
        )
        return await self.session.ui.ask(asked)

    async def _text(self, title: str) -> str | None:
        """Asks for a line of the person's own words. Returns None if they back out."""
        field = Field(max_length=MAX_NOTE_CHARS)
        dialog = TextEntry(title, field)
        try:
            return await dialog.ask(self.session)
        except asyncio.CancelledError:  # Someone else has answered.
            if field.value and self.session.app.is_running:
                self.session.ui.give_back(field.value)
            raise

    async def _folder_of(self, request: CommandApproval) -> str:
        """Returns the folder of the thread that asks, which for a subagent may be a worktree."""
        if request.subagent:
            with suppress(SdkError):
                read = ThreadRead(thread_id=request.subagent.thread_id)
                return (await self.session.client.call(read)).thread.cwd
        return request.cwd

    async def _show(self, request: ApprovalRequest) -> str:
        """Shows the request as a question, and returns the key that answered it."""
        session, grant = self.session, request.grant
        rule = folder = None
        files: list[FileDiff] = []
        similar = request.similar if isinstance(request, CommandApproval) else None
        if isinstance(request, CommandApproval) and request.tool:
            title = TOOL_TITLES.get(request.tool, "Call this tool?")
            body = split(request.command, gutter=[("• ", BOLD)])
            if request.tool == "apply_patch":  # A subagent's edit arrives as plain text.
                files = parse_indented(request.command, await self._folder_of(request))
        elif isinstance(request, CommandApproval):
            if request.rule:
                beyond = ESCALATION_WORDS[request.full_escalation]
                rule = f"any `{shlex.join(request.rule)} …`{beyond}, in every thread"
            grant = grant and grant.replace(
                f"`{request.command}` in {request.cwd}", "this command in this folder"
            )
            title, folder = (
                f"Run this command{ESCALATION_WORDS[request.full_escalation]}?",
                request.cwd,
            )
            body = split(*highlight(request.command, "bash"), gutter=[("$ ", BOLD)], words=False)
        else:
            title, body = "Make this change?", []
            item = session.transcript.item(request.item_id)
            changes = item.changes if isinstance(item, FileChange) else []
            files = [file_diff(change, session.cwd) for change in changes]
        if files:
            body = [line for file in files for line in file_lines(file, ("± ", BOLD))]
        if subagent := request.subagent:
            title = f"Subagent {subagent.role}: {title}"
        facts = {
            "Reason": request.reason,
            "Folder": short_path(folder) if folder and folder != session.cwd else None,
            "Sender": None if (sender := session.name(request.sender)) == "you" else sender,
        }
        footing = []
        for name, fact in facts.items():
            style = OTHER if name == "Sender" and not session.is_mine(request.sender) else PLAIN
            gutter = [(f"{name:<8}", DIM)]
            if fact and len(fact) > MAX_FACT_CHARS:
                body += [BLANK, *split((fact, style), gutter=gutter)]
            elif fact:
                footing.append(Line((fact, style), gutter=gutter))
        keys = {k: words for k, (d, words) in ANSWERS.items() if d in request.available_decisions}
        if "a" in keys and grant:
            keys["a"] += f": {grant}, for this thread"
        if rule:
            keys["r"] += f": {rule}"
        else:
            del keys["r"]
        if similar:
            keys["t"] += f": {similar}, for this thread"
        else:
            keys.pop("t", None)
        heading = [Line((title, WARN + BOLD))]
        if len(files) > 1:
            names = (f"  {file_names([file.name for file in files])}", DIM)
            heading = [Line((f"{title}  ", WARN + BOLD), *totals(files), names, clip=True)]
        offered = keys | {"d": "full diff"} if files and len(body) > SMALL_CHANGE_LINES else keys
        while True:
            key = await session.ui.ask(Question(heading, body, offered, footing, urgent=True))
            if key != "d":
                return key
            answers = {letter: words for letter, words in keys.items() if letter in ("y", "n")}
            if answer := await DiffViewer(title, files, answers, footing).ask(session):
                return answer
