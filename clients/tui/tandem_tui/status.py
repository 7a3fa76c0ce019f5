"""The lines around the composer that show the connection, the running turn and the settings."""

import asyncio
import math
import time
from collections import Counter
from contextlib import suppress

from rich.style import Style
from textual.timer import Timer

from tandem_protocol import events as ev
from tandem_protocol.board import BoardState
from tandem_protocol.events import Delta, RetryScheduled
from tandem_protocol.items import (
    AgentMessage,
    CommandExecution,
    ContextCompaction,
    Reasoning,
    Sender,
)
from tandem_protocol.kinds import KindTraits
from tandem_protocol.methods.threads import ContextRead, PortList, ProcessList
from tandem_protocol.threads import SandboxPort
from tandem_protocol.turns import Turn
from tandem_sdk import CaughtUp, Disconnected, Event, SdkError
from tandem_sdk.display import counted, one_line, sender_label
from tandem_tui.branch import branch_of
from tandem_tui.bridge.link import link_state
from tandem_tui.composer.draft_area import DraftArea
from tandem_tui.session import Listener, Session
from tandem_tui.slash.processes import port_facts
from tandem_tui.text import phrases
from tandem_tui.text.lines import (
    ACCENT,
    BAD,
    BLANK,
    BOLD,
    DIM,
    GOOD,
    MARKED,
    OTHER,
    PLAIN,
    WARN,
    Line,
    Part,
    Span,
    cells,
)
from tandem_tui.text.phrases import DOT, clock
from tandem_tui.transcript.turns import plan_lines
from tandem_tui.transcript.view import TranscriptView
from tandem_tui.widgets.controls import Label, hints


class Banner(Label, Listener):
    """Shows a warning while the daemon cannot be reached."""

    def thread_opened(self) -> None:
        self.show([])

    def thread_event(self, event: Event) -> None:
        if isinstance(event, Disconnected):
            text = f" Lost the daemon: {event.reason}. Sending a message restarts it."
            self.show([BLANK, Line((" Reconnecting ", WARN + MARKED), text)])
        elif isinstance(event, CaughtUp):
            self.show([])

    def thread_lost(self, reason: str) -> None:
        self.show(
            [BLANK, Line((" Disconnected ", BAD + MARKED), f" {reason} Try /new or /resume.")]
        )


SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
TICK_S = 0.15
FLASH_S = 3
# The running turn's plan takes up to PLAN_ROWS on a screen of ROOMY_ROWS, and otherwise one row.
PLAN_ROWS = 6
ROOMY_ROWS = 30
ACTIVITIES: dict[type, str] = {
    AgentMessage: "Writing",
    Reasoning: "Thinking",
    CommandExecution: "Running",
    ContextCompaction: "Compacting",
}


class Activity(Label, Listener):
    """The lines above the composer, which show the plan, the activity and the keys that apply."""

    def __init__(self, session: Session, view: TranscriptView, composer: DraftArea) -> None:
        super().__init__()
        self.session = session
        self._view, self._composer = view, composer
        self.flashed = ""
        self._flash_timer: Timer | None = None
        self._ticker: Timer | None = None
        # This holds the id of the turn that waits to retry, and the monotonic time of the retry.
        self._retry = "", 0.0

    def thread_opened(self) -> None:
        self.draw()

    session_changed = thread_opened

    def thread_event(self, event: Event) -> None:
        if isinstance(event, RetryScheduled):
            self._retry = event.turn_id, time.monotonic() + event.delay_ms / 1000
        if not isinstance(event, Delta):
            self.draw()

    def thread_lost(self, reason: str) -> None:
        self.draw()

    def flash(self, text: str) -> None:
        """Shows the text for a moment. Empty text clears it."""
        if self._flash_timer:
            self._flash_timer.stop()
        self.flashed = text
        self._flash_timer = self.set_timer(FLASH_S, lambda: self.flash("")) if text else None
        self.draw()

    def draw(self) -> None:
        session = self.session
        turn = session.running if session.connected else None
        working = turn is not None and not (
            session.transcript.approvals or session.transcript.thread.status.active_flags
        )
        # No timer runs while there is nothing to count.
        if working and not self._ticker:
            self._ticker = self.set_interval(TICK_S, self.draw)
        elif self._ticker and not working:
            self._ticker.stop()
            self._ticker = None
        groups: list[list[Part]] = []
        if not self._view.at_end:
            groups.append([("↓ ", ACCENT), *hints((session.keys.label("latest"), "to the latest"))])
        if said := self.flashed or session.worktree_stage:
            groups = [[(said, ACCENT)]]
        elif turn and working:
            groups += [self._progress(turn), hints(*self._keys(turn))]
        elif (
            turn
            and not session.transcript.approvals
            and (holder := session.transcript.thread.lease)
        ):
            asked = f"Waiting for approval by {session.name(holder)}"
            groups += [[(asked, WARN)], hints(("/lease", "take over"))]
        elif not turn and self._composer.marker_at(self._composer.cursor_location, edges=True):
            groups.append(hints((session.keys.label("complete"), "unfolds the paste")))
        parts = [part for group in groups for part in [(DOT, DIM), *group]][1:]
        line = Line(*parts, clip=True)
        plan = []
        if turn and turn.plan:
            roomy = working and self.app.size.height >= ROOMY_ROWS
            plan = plan_lines(turn.plan, PLAN_ROWS if roomy else 1)
        self.show([BLANK, *plan, line] if working else [*plan, line] if parts else plan or [line])

    def _progress(self, turn: Turn) -> list[Part]:
        now = time.time()
        newest = turn.items[-1] if turn.items and turn.items[-1].id in turn.open_items else None
        spinner = SPINNER[int(now / TICK_S) % len(SPINNER)]
        if self._retry[0] == turn.id and (left_s := self._retry[1] - time.monotonic()) > 0:
            return [(f"{spinner} ", ACCENT), (f"Retrying in {clock(math.ceil(left_s))}", WARN)]
        elapsed = clock(max(0, now - (turn.started_at or now)))
        return [
            (f"{spinner} ", ACCENT),
            ACTIVITIES.get(type(newest), "Working"),
            (f" {elapsed}", DIM),
        ]

    def _keys(self, turn: Turn) -> list[tuple[str, str]]:
        session, writing = self.session, bool(self._composer.text)
        meanings = {"interrupt": "interrupt"}
        if writing and session.send_steers(turn):
            meanings = {"send": "steer", "queue": "queue"} | meanings
        elif writing:
            meanings = {"send": "queue"} | meanings
        if not session.is_mine(turn.sender) and (writing or session.my_queue):
            meanings["preempt"] = "stop their turn and run yours"
        return [(session.keys.label(name), meaning) for name, meaning in meanings.items()]


FULL_PERCENT = 80
NAMED_CLIENTS = 2
MAX_FACT_CHARS = 60
COUNTED: list[tuple[BoardState, str, Style]] = [
    ("needsYou", "waiting", WARN + BOLD),
    ("failed", "failed", BAD),
    ("done", "done", GOOD),
    ("working", "working", DIM),
]


class Status(Label, Listener):
    """The bottom line, which shows settings, spending, the branch and who is attached."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._branch = ""
        self._processes = 0
        self._ports: list[SandboxPort] = []
        # After a compaction or an undo, the last request no longer says how full the context is.
        self._context_changed = False
        self._context_tokens: int | None = None

    def thread_opened(self) -> None:
        self._processes, self._ports, self._context_tokens = 0, [], None
        history = self.session.transcript.history
        self._context_changed = any(turn.traits.summarises or turn.undone for turn in history[-1:])
        self.draw()
        self.poll()

    def thread_event(self, event: Event) -> None:
        match event:
            case ev.Delta():
                return
            case Disconnected():
                # Processes end with the daemon. If it is still alive, `CaughtUp` counts them again.
                self._processes, self._ports = 0, []
            case ev.ProcessesChanged():
                self.poll()
            case ev.TokenUsageUpdated():
                self._context_changed, self._context_tokens = False, None
            case ev.TurnUndone() | ev.TurnCompleted(turn=Turn(traits=KindTraits(summarises=True))):
                self._context_changed = True
                self.poll()
            case ev.TurnCompleted() | CaughtUp() | ev.ItemCompleted(item=CommandExecution()):
                self.poll()
        self.draw()

    def session_changed(self) -> None:
        self.draw()

    board_changed = on_resize = session_changed

    def poll(self) -> None:
        """Reads the branch and the processes and ports again, since no event carries them."""
        # Textual accepts a coroutine function here, though its annotation says otherwise.
        self.run_worker(self._poll, exclusive=True)  # type: ignore[arg-type]

    async def _poll(self) -> None:
        await self.session.drawn.wait()
        await self.session.opened.wait()
        session = self.session
        with suppress(SdkError):
            # `client.call` would start a daemon that was stopped on purpose.
            found = await session.client.connection.call(ProcessList(thread_id=session.thread.id))
            self._processes = sum(each.leftovers or 1 for each in found.data)
            self._ports = []
            if found.data:
                listed = await session.client.connection.call(PortList(thread_id=session.thread.id))
                self._ports = listed.data
            if self._context_changed:
                used = await session.client.connection.call(
                    ContextRead(thread_id=session.thread.id)
                )
                if self._context_changed:
                    self._context_changed, self._context_tokens = False, used.total
        self._branch = await asyncio.to_thread(branch_of, session.cwd)
        self.draw()

    def draw(self) -> None:
        """Draws the facts in one row, without the least useful ones if they do not all fit.

        If the others still do not fit, the last of them move to a second row.
        """
        if not self.session.is_open:
            return self.show([Line(("Connecting…", DIM))])
        rows: list[list[Part]] = [[]]
        room = width = self.size.width or self.app.size.width
        facts = [(one_line(text)[:MAX_FACT_CHARS], style) for text, style in self._facts() if text]
        for text, style in self._extras():
            text = one_line(text)[:MAX_FACT_CHARS]
            if text and cells(DOT.join([*(each for each, _ in facts), text])) <= width:
                facts.append((text, style))
        for text, style in facts:
            if rows[-1] and cells(text) > room:
                rows.append([])
                room = width
            rows[-1] += [(DOT, DIM), (text, style)]
            room -= cells(text + DOT)
        self.show([Line(*row[1:], clip=True) for row in rows])

    def _label(self, client: Sender) -> str:
        return "your other window" if self.session.is_my_tui(client) else sender_label(client)

    def _alerts(self) -> list[Span]:
        session, facts = self.session, []
        if goal := session.transcript.thread.goal:
            turns = "" if goal.status == "complete" else f" {goal.turns_used}/{goal.turn_budget}"
            style = {"active": ACCENT, "complete": GOOD}.get(goal.status, WARN)
            facts.append((f"goal {phrases.goal_state(goal)}{turns}", style))
        if pending := self.session.pending_proposals:
            facts.append((f"{counted(len(pending), 'proposal')}: /proposals", WARN + BOLD))
        if holder := session.transcript.thread.lease:
            facts.append((f"approver: {session.name(holder)}", OTHER))
        return [*facts, *self._other_threads()]

    def _other_threads(self) -> list[Span]:
        """Counts the other threads that call for the person or work, and names the board's key."""
        session = self.session
        states = Counter(
            r.state for r in session.board.values() if r.thread_id != session.thread.id
        )
        counts = [(f"{states[s]:,} {word}", style) for s, word, style in COUNTED if states[s]]
        if not counts:
            return []
        words = ", ".join(text for text, _ in counts)
        return [(f"{words}: {session.keys.label('board')}", counts[0][1])]

    def _permissions(self) -> list[Span]:
        """Returns the permissions in force, and those of the next turn if they differ."""
        session = self.session
        granted = usual = phrases.usual_authority(session.transcript.settings)
        turn = session.transcript.running
        if turn and turn.authority and not turn.traits.is_command and session.is_mine(turn.sender):
            granted = turn.authority
        elif session.plan_mode:
            return [("plan mode (read-only)", OTHER + BOLD)]
        if session.plan_mode and granted.sandbox == "read-only":
            return [("plan mode (read-only)", OTHER + BOLD)]
        now = phrases.permissions(granted)
        later = "plan mode" if session.plan_mode else phrases.permissions(usual)
        style = BAD if granted.sandbox == "danger-full-access" else DIM
        return [(now, style), (f"next turn: {later}" if later != now else "", WARN)]

    def _context_fact(self) -> Span:
        usage = self.session.transcript.thread.token_usage
        if not (usage and usage.total.total_tokens):
            return "", DIM
        used = usage.last.total_tokens if self._context_tokens is None else self._context_tokens
        if not usage.model_context_window:
            return f"context {phrases.amount(used)}", DIM
        percent = round(100 * used / usage.model_context_window)
        return f"context {percent}%", WARN if percent >= FULL_PERCENT else DIM

    def _extras(self) -> list[Span]:
        """Returns the facts that show only if there is room, the most useful first."""
        thread = self.session.transcript.thread
        total = thread.token_usage and thread.token_usage.total
        spent = phrases.cost(total) if total and total.total_tokens else ""
        context = self._context_fact()
        facts = [(spent, DIM), (self._branch, DIM), (thread.name or "", DIM)]
        return [context, *facts] if context[1] == DIM else facts

    def _facts(self) -> list[Span]:
        session = self.session
        settings, thread = session.transcript.settings, session.transcript.thread
        facts = [(f"{settings.model} {settings.effort or ''}", PLAIN)]
        if not settings.model:
            facts = [("no model: /model", WARN)]
        facts += [*self._permissions(), *self._alerts()]
        if (context := self._context_fact())[1] == WARN:
            facts.append(context)
        if self._processes:
            facts.append((counted(self._processes, "process"), ACCENT))
        facts += [(each, ACCENT) for each in port_facts(self._ports, session.keys.label("forward"))]
        others = [each for each in thread.attached if not session.client.is_me(each)]
        if binding := (bridge := self.session.bridge).binding:
            state, style = link_state(bridge)
            facts.append((f"bridge {state}", style))
            others = [each for each in others if (each.role, each.name) != ("agent", binding.name)]
        if len(others) > NAMED_CLIENTS:
            facts.append((f"with {len(others)} others", OTHER))
        else:
            facts += [(f"with {self._label(each)}", OTHER) for each in others]
        return [*facts, ("archived" if thread.archived else "", WARN)]
