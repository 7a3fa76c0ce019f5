"""Plan mode runs turns that only read, and then asks whether to go ahead."""

from textual.worker import Worker

from tandem_protocol.events import TurnCompleted, TurnQueued
from tandem_protocol.items import Input, TextInput
from tandem_protocol.turns import Turn
from tandem_sdk import Event, LiveThread
from tandem_tui.session import Listener, Question, Session
from tandem_tui.text.lines import BOLD, DIM, Line
from tandem_tui.text.phrases import permissions, usual_authority

GO_AHEAD = "Go ahead with the plan."


async def start_turn(session: Session, thread: LiveThread, message: list[Input]) -> None:
    """Starts a turn with the tasks that the person included. In plan mode it is read-only."""
    included = list(session.included)
    await thread.start_turn(message, include=included, planning=session.plan_mode)
    for turn_id in included:
        session.included.pop(turn_id, None)


class PlanMode(Listener):
    """Offers to go ahead when a planning turn ends, also in a thread that is resumed after one."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._asking: Worker[None] | None = None
        self._first = True

    def thread_opened(self) -> None:
        self._withdraw()
        history = self.session.transcript.history
        planned = bool(history) and self._is_my_plan(history[-1])
        # The person may have turned plan mode on while the first thread was opening.
        self.session.set_plan_mode(planned or (self._first and self.session.plan_mode))
        self._first = False
        if planned:
            self._offer(history[-1])

    def thread_event(self, event: Event) -> None:
        if isinstance(event, TurnQueued) and self.session.is_mine(event.turn.sender):
            self._withdraw()
        elif isinstance(event, TurnCompleted):
            self._offer(self.session.transcript.turns[event.turn.id])

    def _is_my_plan(self, turn: Turn) -> bool:
        return self.session.is_mine(turn.sender) and turn.planning and not turn.undone

    def _offer(self, turn: Turn) -> None:
        if self._is_my_plan(turn) and turn.status == "completed" and not self.session.my_queue:
            self._asking = self.session.ui.spawn(self._ask())

    def _withdraw(self) -> None:
        if self._asking:
            self._asking.cancel()

    async def _ask(self) -> None:
        session = self.session
        granted = permissions(usual_authority(session.transcript.settings))
        heading = Line(("Go ahead with this plan?", BOLD), (f"  Permissions: {granted}.", DIM))
        keys = {"y": "yes, go ahead", "n": "no, keep planning", "escape": "later"}
        if await self.session.ui.ask(Question([heading], [], keys)) == "y":
            self._asking = None
            self.session.set_plan_mode(False)
            await start_turn(session, session.thread, [TextInput(text=GO_AHEAD)])
