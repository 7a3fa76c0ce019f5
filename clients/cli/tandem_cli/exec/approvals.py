"""Puts a turn's approval requests and questions to the person at this terminal, one at a time."""

import asyncio
import os
import re
import shlex
import termios
import tty

from tandem_protocol.approvals import (
    ApprovalRequest,
    CommandApproval,
    Decision,
    UserInputRequest,
    UserQuestion,
)
from tandem_protocol.events import ApprovalResolved
from tandem_protocol.items import FileChange
from tandem_sdk import Event, LiveThread, RpcError
from tandem_sdk.display import ESCALATION_WORDS, one_line
from tandem_sdk.terminal import note, show_change

STDIN = 0
MAX_NOTE_CHARS = 10_000
WORDS: dict[Decision, str] = {
    "accept": "yes",
    "acceptForSession": "always",
    "decline": "no",
    "cancel": "stop",
}
DECISIONS: dict[str, Decision] = {
    **{word: decision for decision, word in WORDS.items()},
    "thread": "acceptForSession",
    "rule": "accept",
}
ESCALATIONS = ESCALATION_WORDS | {"unsandboxed": " OUTSIDE the sandbox"}


def _rule(request: ApprovalRequest) -> str:
    words = request.rule if isinstance(request, CommandApproval) else None
    return one_line(shlex.join(words or ()))


def _similar(request: ApprovalRequest) -> str:
    return one_line(request.similar or "") if isinstance(request, CommandApproval) else ""


def _show_question(question: UserQuestion) -> None:
    note(f"? {one_line(question.question)}", fg="yellow", bold=True)
    for number, option in enumerate(question.options or (), 1):
        note(f"  {number}. {one_line(option.label)}", nl=False)
        note(option.description and f"  {one_line(option.description)}", dim=True)
    numbers = "Numbers" if question.multi_select else "A number"
    asked = f"{numbers}, or your own answer" if question.options else "Your answer"
    note(f"  {asked} (Enter skips): ", nl=False)


def _chosen(question: UserQuestion, line: str) -> list[str] | None:
    """Returns the labels that a line of numbers picks, or else the line as it is.

    Returns None for several numbers where only one is allowed.
    """
    labels = {str(n): option.label for n, option in enumerate(question.options or (), 1)}
    numbers = dict.fromkeys(re.findall(r"[^\s,]+", line.removesuffix(".")))
    if not numbers or numbers.keys() - labels.keys():
        return [line]
    return [labels[n] for n in numbers] if question.multi_select or len(numbers) == 1 else None


def _typed_ahead() -> str:
    """Takes what waits in the terminal, which gives up an unfinished line only in raw mode."""
    saved, raw = termios.tcgetattr(STDIN), termios.tcgetattr(STDIN)
    raw[tty.LFLAG] &= ~termios.ICANON
    raw[tty.CC][termios.VMIN] = raw[tty.CC][termios.VTIME] = 0
    termios.tcsetattr(STDIN, termios.TCSANOW, raw)
    try:
        return os.read(STDIN, 4096).decode(errors="replace").replace("\0", "")
    finally:
        termios.tcsetattr(STDIN, termios.TCSANOW, saved)


class ApprovalPrompts:
    """Shows each approval request on stderr, and reads its answer from the terminal."""

    def __init__(self, thread: LiveThread) -> None:
        self._thread = thread
        self._waiting: asyncio.Queue[ApprovalRequest] = asyncio.Queue()
        # This is set when the terminal has a line, or someone has answered elsewhere.
        self._woken = asyncio.Event()
        # These lines were typed at this question, but did not answer it.
        self._said: list[str] = []

    def notice(self, event: Event) -> None:
        if isinstance(event, ApprovalRequest):
            self._waiting.put_nowait(event)
        elif isinstance(event, ApprovalResolved):
            self._woken.set()

    async def serve(self) -> None:
        while True:
            request = await self._waiting.get()
            if not self._is_open(request):
                continue
            if isinstance(request, UserInputRequest):
                await self._ask_questions(request)
            else:
                self._describe(request)
                await self._answer(request, await self._decide(request))

    async def _ask_questions(self, request: UserInputRequest) -> None:
        """Asks each question in turn. What was typed before they were shown goes as a steer."""
        self._said.append(_typed_ahead())
        await self._answer(request, None)
        answers: dict[str, list[str]] = {}
        for question in request.questions:
            _show_question(question)
            while (line := await self._read_line(request)) and (
                chosen := _chosen(question, line.strip())
            ) is None:
                note("  Choose one number: ", nl=False)
            if not line:
                note()
                break
            answers[question.id] = chosen or []
        await self._thread.answer_questions(request, answers)

    async def _answer(self, request: ApprovalRequest, word: str | None) -> None:
        """Sends the answer. Other typed text goes along, as the reason for a no or as a steer."""
        said, self._said = "\n".join(self._said).strip(), []
        refuses = word in ("no", "stop")
        reason = said if refuses and len(said) <= MAX_NOTE_CHARS else ""
        if said and not reason:
            try:
                await self._thread.steer(request.turn_id, said)
            except RpcError as error:
                note(f"  Not sent ({one_line(str(error))}): {one_line(said)}")
        if word:
            await self._thread.answer(
                request,
                DECISIONS[word],
                reason or None,
                save_rule=word == "rule",
                similar=word == "thread",
            )

    def _is_open(self, request: ApprovalRequest) -> bool:
        return request.request_id in self._thread.transcript.approvals

    def _describe(self, request: ApprovalRequest) -> None:
        transcript = self._thread.transcript
        if isinstance(request, CommandApproval):
            where = f"in {one_line(request.cwd)}{ESCALATIONS[request.full_escalation]}"
            question = f"Call {one_line(request.tool)}" if request.tool else f"Run this {where}"
            note(f"? {question}?", fg="yellow", bold=True)
            for line in request.command.replace("\r", "␍").split("\n"):
                note(f"  │ {line}")
        else:
            note("? Make this change?", fg="yellow", bold=True)
            item = transcript.item(request.item_id)
            for change in item.changes if isinstance(item, FileChange) else ():
                show_change(change, transcript.settings.cwd, most_lines=None)
        if request.reason:
            note(f"  Reason: {one_line(request.reason)}")
        if request.grant:
            note(f"  `always` allows, in this thread: {one_line(request.grant)}")
        if similar := _similar(request):
            note(f"  `thread` allows, in this thread: {similar}")
        if rule := _rule(request):
            note(f"  `rule` allows, in every thread, commands that begin: {rule}")

    async def _decide(self, request: ApprovalRequest) -> str | None:
        """Returns the word that answers, or None if another client answered."""
        offered = [WORDS[decision] for decision in request.available_decisions]
        offered[1:1] = ["thread"] * bool(_similar(request)) + ["rule"] * bool(_rule(request))
        # What was typed before the question was shown is no answer, nor is the rest of its line.
        *lines, begun = _typed_ahead().split("\n")
        self._keep("\n".join(lines))
        while True:
            note(f"  {', '.join(f'[{word[0]}]{word[1:]}' for word in offered)}: ", nl=False)
            note(begun, nl=False)
            line = await self._read_line(request)
            if not line:
                note()
                self._said.append(begun)
                return None if line is None else "no"
            for word in offered:
                if not begun.strip() and line.strip().lower() in (word, word[0]):
                    return word
            self._keep(begun + line)
            begun = ""

    def _keep(self, text: str) -> None:
        if text.strip():
            self._said.append(text.strip())
            note("  That is no answer. It will go to the model with the answer that you give.")

    async def _read_line(self, request: ApprovalRequest) -> str | None:
        """Returns a line, "" at the end of input, or None if another client answered."""
        loop, lines = asyncio.get_running_loop(), []

        def on_readable() -> None:
            loop.remove_reader(STDIN)
            lines.append(os.read(STDIN, 4096).decode(errors="replace"))
            self._woken.set()

        loop.add_reader(STDIN, on_readable)
        try:
            while self._is_open(request) and not lines:
                self._woken.clear()
                await self._woken.wait()
        finally:
            loop.remove_reader(STDIN)
        return lines[0] if lines else None
