"""Works through a thread's turns, one at a time and humans' first."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tandem_protocol import events as ev
from tandem_protocol.turns import TurnError
from tandem_server.agent.limits import OutOfBudget, time_limit
from tandem_server.agent.setup import Setup
from tandem_server.agent.turn import Turn
from tandem_server.core.errors import ConfigError, TandemError, TurnCancelled, TurnStopped
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import Ledger
from tandem_server.ledger.turn_end import close_turn
from tandem_server.ledger.turn_state import TurnState
from tandem_server.models.catalog import MissingKey
from tandem_server.models.errors import ModelError
from tandem_server.threads.feed import Feed, Subscriber

log = logging.getLogger(__name__)


class Runner(Protocol):
    """The stages of a turn, which the queue calls. `runner.py` implements them."""

    async def prepare(self, request: r.TurnQueued, env: Mapping[str, str]) -> Setup: ...

    def start(self, state: TurnState, setup: Setup) -> Turn: ...

    async def run(self, turn: Turn) -> None: ...

    async def finish(self, turn: Turn, interrupted: bool) -> None: ...

    async def settle_files(self) -> None: ...


@dataclass
class Job:
    """The queue's entry for a turn that is on disk and may run. None of it is stored."""

    state: TurnState
    env: Mapping[str, str] = field(repr=False)
    # It is made when the turn is accepted, and kept only if the turn starts at once.
    setup: Setup | None = None
    cancel_on_disconnect: Subscriber | None = None
    # The turn was queued before a restart, so `env` may not be the one that it was sent with.
    restored: bool = False
    # These two are set as the turn leaves the queue and as it starts.
    work: asyncio.Task[None] = field(init=False)
    turn: Turn | None = None
    # This is set when the turn has started, or has failed to.
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    # This is set when the turn has ended, or will not run as this job.
    done: asyncio.Event = field(default_factory=asyncio.Event)
    # Why it was stopped, where that is not a plain interrupt.
    stopped_for: str | None = None

    @property
    def ending(self) -> bool:
        return self.work.done() or self.work.cancelling() > 0


class TurnQueue:
    """Owns the task of a thread's running turn, and ends each turn on the record."""

    def __init__(
        self, ledger: Ledger, feed: Feed, runner: Runner, on_change: Callable[[], None]
    ) -> None:
        self.running: Job | None = None
        self.waiting: dict[str, Job] = {}
        self._runner = runner
        self._ledger = ledger
        self._feed = feed
        self._on_change = on_change
        self._worker: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def jobs(self) -> list[Job]:
        return [*self.waiting.values(), *([self.running] if self.running else [])]

    def is_running(self, state: TurnState) -> bool:
        return self.running is not None and self.running.state is state

    def add(self, job: Job) -> None:
        if self._closed or not job.state.view.queued or self.is_running(job.state):
            return
        if self.busy:
            job.setup = None
        self.waiting[job.state.id] = job
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    def stop(self, state: TurnState, reason: str | None = None) -> None:
        """Interrupts a running turn, or cancels a queued one."""
        if (running := self.running) and running.state is state:
            if not running.ending:  # A second cancel would cut its cleaning up short.
                running.stopped_for = reason
                running.work.cancel()
        elif state.view.queued:
            if job := self.waiting.pop(state.id, None):
                job.done.set()
            close_turn(self._ledger, state, "interrupted", _error(reason))
            self._on_change()

    async def wait(self, state: TurnState) -> None:
        """Waits until the turn has ended, or the thread is closed."""
        if job := self.running if self.is_running(state) else self.waiting.get(state.id):
            await job.done.wait()

    def on_disconnect(self, client: Subscriber) -> None:
        """Stops the turns that were to last only as long as this client's connection."""
        for job in self.jobs:
            if job.cancel_on_disconnect is client:
                self.stop(job.state, "Its sender disconnected.")

    async def aclose(self, reason: str) -> None:
        """Stops the running turn. Queued turns go on when the thread is next resumed."""
        self._closed = True
        while self.waiting:
            self.waiting.popitem()[1].done.set()
        if self.running:
            self.stop(self.running.state, reason)
        if self._worker:
            await asyncio.wait([self._worker])

    def _next(self) -> TurnState | None:
        ready = [state for state in self._ledger.state.queue.values() if state.id in self.waiting]
        urgent = [state for state in ready if state.by_human and state.traits.has_priority]
        return next(iter(urgent or ready), None)

    async def _work(self) -> None:
        while state := self._next():
            self.running = job = self.waiting.pop(state.id)
            job.work = asyncio.create_task(self._attempt(job))
            self._on_change()
            await asyncio.wait([job.work])
            if job.turn:
                try:
                    await self._runner.finish(job.turn, job.work.cancelled())
                except Exception:  # The turn still has to end, and the queue to go on.
                    log.exception("Tidying up after a turn failed")
            self.running = None
            job.begun.set()
            self._on_change()
            job.done.set()
            self._close(job)

    async def _attempt(self, job: Job) -> None:
        assert job.state.request is not None
        setup = job.setup or await self._runner.prepare(job.state.request, job.env)
        await self._runner.settle_files()
        job.turn = self._runner.start(job.state, setup)
        job.begun.set()
        async with time_limit(job.turn):
            await self._runner.run(job.turn)

    def _close(self, job: Job) -> None:
        state, work = job.state, job.work
        if state.view.queued and self._closed and work.cancelled():
            return
        if job.restored and not work.cancelled():
            error = work.exception()
            if state.view.queued and isinstance(error, MissingKey):
                message = f"A queued turn waits until its sender is back with its key. {error}"
                self._feed.publish(ev.Warned(thread_id=self._ledger.state.id, message=message))
                return
        status, failure = _outcome_of(work)
        if status == "interrupted":
            failure = failure or _error(job.stopped_for)
        close_turn(self._ledger, state, status, failure)


def _outcome_of(work: asyncio.Task[None]) -> tuple[r.Ending, TurnError | None]:
    error = TurnCancelled() if work.cancelled() else work.exception()
    match error:
        case None:
            return "completed", None
        case TurnCancelled():
            return "interrupted", None
        case OutOfBudget():
            return "interrupted", TurnError(message=str(error), spent=error.unit)
        case ModelError(kind="overflow"):
            return "failed", TurnError(message=str(error), codex_error_info="contextWindowExceeded")
        case ModelError(kind="unauthorized"):
            return "failed", TurnError(
                message=str(error), codex_error_info="unauthorized", model_unusable=True
            )
        case ModelError(kind="quota" | "rate_limited" | "unavailable") | ConfigError():
            return "failed", TurnError(message=str(error), model_unusable=True)
        case TurnStopped():
            return "failed", TurnError(message=str(error), cause=error.cause)
        case TandemError():
            return "failed", TurnError(message=str(error).encode(errors="replace").decode())
        case _:
            log.error("A turn failed", exc_info=error)
            message = f"A fault in Tandem ({type(error).__name__}). The daemon's log has the rest."
            return "failed", TurnError(message=message)


def _error(reason: str | None) -> TurnError | None:
    return TurnError(message=reason) if reason else None
