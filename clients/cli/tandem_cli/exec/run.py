"""Runs one turn, or a goal's turns, to the end, prints the answer and cleans up.

The code for goals and worktrees loads only with its flag, which keeps a plain run's start short.
"""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tandem_cli.exec.approvals import ApprovalPrompts
from tandem_cli.exec.job import EXEC_TURN_FIELDS, Job, is_about_turns, model_choices
from tandem_cli.exec.jsonl import JsonLines
from tandem_cli.exec.progress import Progress
from tandem_cli.owner import daemon_runs, owner
from tandem_protocol import events as ev
from tandem_protocol.methods.threads import ThreadDelete
from tandem_protocol.turns import Turn
from tandem_protocol.vocabulary import EXEC_CLIENT, Role
from tandem_sdk import Client, Event, LiveThread, RpcError, SdkError, Transcript
from tandem_sdk.lookup import find_thread
from tandem_sdk.terminal import note, say_exactly, say_json

INTERRUPT_WAIT_S = 10

EXIT_CODES = {"completed": 0, "met": 0, "interrupted": 130}


class Reporter(Protocol):
    """Prints a run's events, for a person or for a program."""

    def show(self, event: Event) -> None:
        """Shows an event of the job's own turns, which the transcript has already applied."""


class Work(Protocol):
    """What a run starts and waits for: one turn, or the turns of a goal."""

    async def start(self, thread: LiveThread, job: Job) -> None: ...

    def follow(self, event: Event) -> bool:
        """Receives every event, and returns True for those of this run."""

    @property
    def over(self) -> bool: ...

    async def interrupt(self) -> None: ...


class OneTurn:
    """The work of a run without `--until`."""

    turn: Turn

    async def start(self, thread: LiveThread, job: Job) -> None:
        self._thread = thread
        self.turn = await thread.start_turn(job.message, **EXEC_TURN_FIELDS, **job.choices)
        self.over = False

    def follow(self, event: Event) -> bool:
        own = is_about_turns(event, {self.turn.id})
        if own and isinstance(event, ev.TurnCompleted):
            self.turn, self.over = self._thread.transcript.turns[self.turn.id], True
        return own

    async def interrupt(self) -> None:
        await self._thread.interrupt(self.turn.id)


@dataclass(frozen=True)
class OpenClient:
    """A connected client, and an event that is set when a signal asks the run to stop."""

    client: Client
    signalled: asyncio.Event


@asynccontextmanager
async def connected(job: Job) -> AsyncIterator[OpenClient]:
    """Connects to the daemon. An ephemeral run also stops a daemon that it started."""
    signalled = _catch_signals()
    own_daemon = job.ephemeral and not daemon_runs(job.env)
    role: Role = "human" if job.asks else "script"
    try:
        async with Client(
            EXEC_CLIENT, role=role, env=job.env, reconnect=False, answers_questions=job.asks
        ) as client:
            if client.notice:
                note(client.notice, fg="yellow")
            yield OpenClient(client, signalled)
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        if own_daemon:
            with suppress(SdkError):
                async with owner(job.env, start_daemon=False) as client:
                    await client.stop_daemon("unused")


async def run_on_thread(
    opened: OpenClient, job: Job, work: Work, reporter: Callable[[Transcript], Reporter]
) -> None:
    """Opens the job's thread, starts the work, and reports its events until it is over."""
    thread = await _open(opened.client, job)
    try:
        await _start(thread, job, work, opened.signalled)
        await _follow(thread, work, reporter(thread.transcript), opened.signalled)
    finally:
        if job.ephemeral:
            with suppress(SdkError):
                await thread.leave()


def _catch_signals() -> asyncio.Event:
    """Returns an event that a signal sets.

    The first signal sets the event. The second, or a daemon that does not react, cancels.
    """
    loop, signalled, task = asyncio.get_running_loop(), asyncio.Event(), asyncio.current_task()
    assert task

    def on_signal() -> None:
        loop.call_later(0 if signalled.is_set() else INTERRUPT_WAIT_S, task.cancel)
        signalled.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # `nohup` ignores SIGHUP.
            loop.add_signal_handler(number, on_signal)
    return signalled


async def _open(client: Client, job: Job) -> LiveThread:
    if job.thread is not None:
        return await client.resume_thread(await find_thread(client, job.thread), exclude_turns=True)
    cwd = job.choices.get("cwd", ".")
    return await client.start_thread(cwd, ephemeral=job.ephemeral, **model_choices(job))


async def _start(thread: LiveThread, job: Job, work: Work, signalled: asyncio.Event) -> None:
    try:
        if signalled.is_set():
            raise asyncio.CancelledError
        await work.start(thread, job)
    except BaseException:
        if job.thread is None and not job.ephemeral:
            with suppress(SdkError):
                await thread.client.call(ThreadDelete(thread_id=thread.id))
        raise


async def _follow(
    thread: LiveThread, work: Work, reporter: Reporter, signalled: asyncio.Event
) -> None:
    async def interrupt_on_signal() -> None:
        await signalled.wait()
        with suppress(RpcError):  # It has just ended by itself.
            await work.interrupt()

    try:
        async with asyncio.TaskGroup() as tasks:
            approvals = ApprovalPrompts(thread)
            waiters = tasks.create_task(interrupt_on_signal()), tasks.create_task(approvals.serve())
            while not work.over:
                event = await thread.next_event()
                if isinstance(event, ev.ThreadDeleted):
                    raise SdkError("Someone deleted the thread before the turn ended.")
                if work.follow(event):
                    # Printing blocks on a slow reader, and the daemon drops a client that stalls.
                    await asyncio.to_thread(reporter.show, event)
                    approvals.notice(event)
            for waiter in waiters:
                waiter.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@dataclass(frozen=True)
class Output:
    """Where the final answer goes."""

    as_json: bool
    answer_file: Path | None


def execute(
    job: Job, goal: dict[str, Any] | None, worktree: dict[str, Any] | None, output: Output
) -> int:
    """Runs the job, and returns the exit code."""
    ending: str
    if goal:
        from tandem_cli.exec.goal import GoalTurns

        _run(job, turns := GoalTurns(goal), worktree, output.as_json)
        ending, answer = turns.report(output.as_json), turns.answer
    else:
        _run(job, one := OneTurn(), worktree, output.as_json)
        ending, answer = one.turn.status, one.turn.answer
        if one.turn.error:
            note(f"Error: {one.turn.error.message}")
            if one.turn.error.spent == "cost":  # 130 is for a run that somebody interrupted.
                ending = "failed"
    if not (code := EXIT_CODES.get(ending, 1)):
        _deliver(answer or "", output)
    return code


def _run(job: Job, work: Work, worktree: dict[str, Any] | None, as_json: bool) -> None:
    async def run(job: Job) -> None:
        async with connected(job) as opened, AsyncExitStack() as stack:
            about: dict[str, Any] = {}
            if worktree is not None:
                from tandem_cli.exec.worktree import new_worktree

                made = await stack.enter_async_context(new_worktree(opened.client, job, worktree))
                job = replace(job, choices=job.choices | {"cwd": made.cwd})
                about["worktree"] = made.model_dump(include={"name", "path", "branch"})
            progress = partial(Progress, provider=model_choices(job).get("model_provider"))
            await run_on_thread(
                opened, job, work, partial(JsonLines, **about) if as_json else progress
            )

    try:
        asyncio.run(run(job))
    except SdkError as error:
        if as_json:
            say_json({"type": "error", "message": str(error)})
        raise


def _deliver(answer: str, output: Output) -> None:
    try:
        if output.answer_file:
            output.answer_file.write_bytes(answer.encode())
    except OSError as error:
        raise SdkError(f"Cannot write {output.answer_file}: {error.strerror}.") from error
    finally:
        if answer and not output.as_json:
            say_exactly(answer.removesuffix("\n") + "\n")
