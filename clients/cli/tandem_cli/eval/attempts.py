"""Runs the attempts that a run still lacks, several at a time."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tandem_cli.eval.checks import Checker, make_workspace
from tandem_cli.eval.runs import Attempt, Run
from tandem_cli.eval.suite import BadInput, Suite, Task
from tandem_protocol.errors import ErrorCode
from tandem_protocol.events import TokenUsageUpdated, TurnCompleted
from tandem_protocol.turns import Turn
from tandem_sdk import Client, ConnectionLost, LiveThread, RpcError, SdkError
from tandem_sdk.testing.rig import Rig, own_daemon, with_hidden_paths, with_other_home

CLIENT_NAME = "tandem-eval"
# These folders are hidden, since the person's skills would come from them.
PERSONAL = ("~/.agents", "~/.claude")

T = TypeVar("T")
PendingAttempt = tuple[Task, int]


def pending_attempts(run: Run, suite: Suite) -> list[PendingAttempt]:
    """Lists the attempts that the run lacks, and those that ended in a harness error.

    Each task's first attempt comes before any second one.
    """
    done = {(each.task, each.repeat) for each in run.attempts() if not each.error}
    repeats = range(1, run.plan.repeats + 1)
    return [(task, n) for n in repeats for task in suite.tasks if (task.name, n) not in done]


async def attempt_all(
    run: Run, suite: Suite, todo: list[PendingAttempt], jobs: int, report: Callable[[Attempt], None]
) -> None:
    """Runs `todo` on `jobs` workers, in a daemon of the run's own, and reports each result."""
    async with AsyncExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix="tandem-eval-", ignore_cleanup_errors=True)
        scratch = Path(os.path.realpath(stack.enter_context(temporary)))  # noqa: ASYNC240
        worker_folders = [scratch / str(number) for number in range(min(jobs, len(todo)))]
        private = with_hidden_paths(os.environ, *suite.private, run.folder)
        rig = await stack.enter_async_context(Rig(env=with_hidden_paths(private, scratch)))
        env = with_other_home(private, run.home.root, scratch / "cache")
        personal = [Path(os.path.expanduser(each)) for each in PERSONAL]  # noqa: ASYNC240
        env = with_hidden_paths(env, rig.root, *personal)
        await stack.enter_async_context(own_daemon(CLIENT_NAME, env))
        checker, pending = Checker(rig), iter(todo)

        async def run_worker(own_folder: Path) -> None:
            own_folder.mkdir()  # noqa: ASYNC240
            others = with_hidden_paths(
                env, *(each for each in worker_folders if each != own_folder)
            )
            async with Client(CLIENT_NAME, env=others, reconnect=False) as client:
                await _Worker(run, client, checker, own_folder).work(pending, report)

        try:
            async with asyncio.TaskGroup() as tasks:
                for own_folder in worker_folders:
                    tasks.create_task(run_worker(own_folder))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


@dataclass
class _Worker:
    run: Run
    client: Client
    checker: Checker
    # This folder holds the worker's workspaces, and is hidden from the other workers' agents.
    own_folder: Path

    async def work(
        self, pending: Iterator[PendingAttempt], report: Callable[[Attempt], None]
    ) -> None:
        for task, repeat in pending:
            attempt = Attempt(task=task.name, repeat=repeat, error=task.missing_programs())
            try:
                if not attempt.error:
                    await self._attempt(task, attempt)
            except (SdkError, OSError, subprocess.CalledProcessError) as error:
                if _ends_the_run(error):
                    raise
                attempt.error, attempt.finished = str(error), False
            self.run.add(attempt)
            report(attempt)

    async def _attempt(self, task: Task, attempt: Attempt) -> None:
        with tempfile.TemporaryDirectory(dir=self.own_folder, ignore_cleanup_errors=True) as folder:
            await asyncio.to_thread(make_workspace, task, work := Path(folder, "project"))
            thread = await self.client.start_thread(work, **self.run.plan.choices)
            try:
                self._require_same_model(thread)
                turn = await _take_turn(thread, task, attempt)
            finally:
                with suppress(SdkError):
                    await thread.leave()
            _record_outcome(attempt, turn, task)
            if not attempt.error:
                verdict = await self.checker.check(task, work)
                attempt.correct = verdict.passed
                attempt.reason = f"{attempt.reason} {verdict.reason}".strip()

    def _require_same_model(self, thread: LiveThread) -> None:
        settings, plan = thread.transcript.settings, self.run.plan
        effort = f", effort {settings.effort}" if settings.effort else ""
        model = f"{settings.model} at {settings.model_provider}{effort}"
        if settings.model and plan.model is None:
            plan.model = model
            self.run.save_plan()
        elif settings.model and plan.model != model:
            raise BadInput(
                f"This run began with {plan.model}, and config.toml now gives {model}. "
                "Change it back, or start a new run."
            )


def _ends_the_run(error: Exception) -> bool:
    refused = isinstance(error, RpcError) and error.code == ErrorCode.CONFIG
    return refused or isinstance(error, ConnectionLost)


async def _take_turn(thread: LiveThread, task: Task, attempt: Attempt) -> Turn:
    started = await thread.start_turn(
        task.message,
        sandbox="workspace-write",
        approval_policy="never",
        require_sandbox=True,
        interrupt_on_disconnect=True,
    )
    attempt.thread_id = thread.id
    try:
        async with asyncio.timeout(task.spec.timeout_s):
            while not isinstance(event := await thread.next_event(), TurnCompleted):
                attempt.steps += isinstance(event, TokenUsageUpdated)
    except TimeoutError:
        with suppress(RpcError):  # It has just ended by itself.
            await thread.interrupt(started.id)
    return await thread.finish(started.id)


def _record_outcome(attempt: Attempt, turn: Turn, task: Task) -> None:
    attempt.finished, attempt.seconds = turn.status == "completed", (turn.duration_ms or 0) / 1000
    if usage := turn.usage:
        attempt.input_tokens, attempt.output_tokens = usage.input_tokens, usage.output_tokens
        attempt.cached_tokens, attempt.cost_usd = usage.cached_input_tokens, usage.cost_usd
    if error := turn.error:
        # Only an attempt that failed by the model's own doing is counted.
        overflowed = error.codex_error_info == "contextWindowExceeded"
        if overflowed or error.cause:
            attempt.reason = error.message
        else:
            attempt.error = error.message
    elif not attempt.finished and attempt.steps:
        attempt.reason = f"Stopped after {task.spec.timeout_s:g} s."
    elif not attempt.finished:
        attempt.error = f"The provider sent no reply within {task.spec.timeout_s:g} s."


def interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` so that SIGTERM cleans up as Ctrl-C does."""

    async def watched() -> T:
        task = asyncio.current_task()
        assert task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await work

    try:
        return asyncio.run(watched())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
