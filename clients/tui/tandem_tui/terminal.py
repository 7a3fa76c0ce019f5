"""Talks to the terminal outside the screen: its title and its notifications."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

from tandem_protocol.approvals import ApprovalRequest, UserInputRequest
from tandem_protocol.events import Delta, GoalUpdated, ProposalUpdated, TurnCompleted
from tandem_protocol.text import shorten
from tandem_sdk import Event
from tandem_sdk.display import one_line
from tandem_tui.session import Listener, Session
from tandem_tui.text.phrases import DOT, goal_state

NAME_CHARS = 40


def _title_sequence(title: str) -> str:
    return f"\x1b]2;{one_line(title)}\x1b\\"


@contextmanager
def restored_title() -> Iterator[None]:
    """Restores the terminal's title afterwards, or clears it if that is not possible."""
    print("\x1b[22;2t", end="", flush=True)
    try:
        yield
    finally:
        with suppress(OSError):  # The terminal may have been closed.
            print(_title_sequence("") + "\x1b[23;2t", end="", flush=True)


class TerminalTitle(Listener):
    """Names the terminal's tab, so that among many tabs it shows which thread works or waits."""

    def __init__(self, session: Session, write: Callable[[str], None]) -> None:
        self.session = session
        self._write = write
        self._shown = ""

    def thread_opened(self) -> None:
        self._show()

    def thread_event(self, event: Event) -> None:
        if not isinstance(event, Delta):
            self._show()

    def _show(self) -> None:
        transcript = self.session.transcript
        if transcript.approvals:
            state = "Waiting"
        elif transcript.running:
            state = "Working"
        else:
            state = "Tandem"
        name = transcript.thread.name or PurePath(self.session.cwd).name
        title = state + DOT + shorten(name, NAME_CHARS)
        if title != self._shown:
            self._shown = title
            self._write(_title_sequence(title))


ENDINGS = {
    "completed": "the turn is done",
    "failed": "the turn failed",
    "interrupted": "the turn was stopped",
}


class Notifier(Listener):
    """Rings when the person's turn or a goal ends, or when something waits for them."""

    def __init__(self, session: Session, write: Callable[[str], None]) -> None:
        self.session = session
        self._write = write
        # This is True only while the terminal reports that it has the focus. Some never report.
        self.has_focus = False

    def thread_event(self, event: Event) -> None:
        if isinstance(event, UserInputRequest):
            self._notify("a question is waiting")
        elif isinstance(event, ApprovalRequest):
            self._notify("an approval is waiting")
        elif isinstance(event, TurnCompleted) and self.session.is_mine(event.turn.sender):
            if not event.turn.traits.works_on_goal:
                self._notify(ENDINGS[event.turn.status])
        elif isinstance(event, GoalUpdated) and event.goal.outcome:
            self._notify(f"goal {goal_state(event.goal)}")
        elif isinstance(event, ProposalUpdated) and event.proposal.status == "pending":
            self._notify("a proposal is waiting")

    def _notify(self, message: str) -> None:
        if not self.has_focus:
            self.ring(message)

    def ring(self, message: str) -> None:
        """Sends a notification. `message` goes into an escape sequence, so it must be our own."""
        self._write("\a" if self.has_focus else f"\x1b]9;Tandem: {message}\x1b\\\a")
