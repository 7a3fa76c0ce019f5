"""Runs the TUI once: runs the app while the thread opens, and then prints how to come back."""

import asyncio
import gc
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from typing import Any

from tandem_protocol.methods.daemon import TrustSet
from tandem_protocol.methods.worktrees import NewWorktree, WorktreeCreate, WorktreeRemove
from tandem_sdk import Client, LiveThread, SdkError
from tandem_sdk.display import counted, visible
from tandem_sdk.lookup import find_thread, last_thread
from tandem_sdk.rewind import undoable
from tandem_tui.session import CLIENT_NAME, OutgoingMessage, Session
from tandem_tui.terminal import restored_title
from tandem_tui.text.shades import ask_terminal, typed_ahead

# Of a longer answer, leaving prints this many lines.
ANSWER_LINES = 60
# Once its terminal is gone, the TUI has this long to save its draft and leave its thread.
CLOSE_WAIT_S = 4


def _farewell(session: Session) -> str:
    """Returns what stays in the terminal: the last answer, and how to come back."""
    turns = (turn for turn in reversed(session.transcript.history) if undoable(turn, files=False))
    lines = visible(next((turn.answer for turn in turns if turn.answer), "")).splitlines()
    if (more := len(lines) - ANSWER_LINES) > 0:
        lines[ANSWER_LINES:] = [f"… and {counted(more, 'more line')}"]
    state = "The turn goes on. To join it" if session.transcript.running else "To continue"
    return "\n".join([*lines, *[""] * bool(lines), f"{state}: tandem resume {session.thread.id}"])


def _watch_for_hang_up() -> None:
    """Raises SIGHUP when the terminal closes.

    Not every terminal sends it, and Textual would then read end of file in a busy loop. Its writer
    also dies of the error, which blocks the app for good if the queue of frames was full. So the
    process is ended if it has not closed by itself.
    """
    terminal = select.poll()
    terminal.register(sys.stdin, select.POLLHUP)
    if any(happened & select.POLLHUP for _, happened in terminal.poll()):
        os.kill(os.getpid(), signal.SIGHUP)
        time.sleep(CLOSE_WAIT_S)
        os._exit(128 + signal.SIGHUP)


async def launch(
    env: dict[str, str],
    choices: dict[str, Any],
    trust: bool,
    prompt: str = "",
    images: Sequence[str] = (),
    wanted: str | None = None,
    last: bool = False,
    picker: bool = False,
    board: bool = False,
    worktree: dict[str, Any] | None = None,
) -> int:
    """Runs the TUI until the person closes it, and returns the exit code."""
    loop = asyncio.get_running_loop()
    loading = loop.run_in_executor(None, import_module, "tandem_tui.app")
    probe = loop.run_in_executor(None, ask_terminal, env)
    client = Client(CLIENT_NAME, role="human", env=env, answers_questions=True)
    session = Session(client, env, choices)
    cwd = os.path.realpath(choices.get("cwd", "."))  # noqa: ASYNC240
    new_here = not (last or wanted or worktree)
    connected = False
    first: LiveThread | None = None

    async def open_thread() -> NewWorktree | None:
        nonlocal connected, first
        # The daemon reads a thread or makes a worktree while the app loads. A thread that is
        # merely to be typed in can wait, and connecting would delay the first frame.
        if new_here and not prompt:
            await session.drawn.wait()
        await stack.enter_async_context(client)
        connected, made = True, None
        if last or wanted:
            found = find_thread(client, wanted) if wanted else last_thread(client, cwd)
            await session.open(await found)
            if trust:
                await client.call(TrustSet(cwd=session.cwd))
        else:
            if trust:  # This comes first, so that the thread starts with the project's config.
                await client.call(TrustSet(cwd=cwd))
            if worktree:
                made = await session.make_worktree(WorktreeCreate(cwd=cwd, **worktree))
                choices["cwd"] = made.worktree.cwd
            await session.open(None)
        first = session.thread
        return made

    async with AsyncExitStack() as stack:
        opening = asyncio.create_task(open_thread())
        stack.callback(opening.cancel)
        await loading
        from tandem_tui.app import TandemApp

        typed, submitted = typed_ahead(await probe)
        submitted &= not images or bool(prompt)  # The images wait in the draft for their text.
        app = TandemApp(
            session,
            opening,
            prompt,
            images=images,
            picker=picker,
            board=board,
            folder=cwd if new_here else None,
            typed="" if submitted else typed,
        )
        if submitted:
            session.held.append(OutgoingMessage(typed.strip(), typed))
        for number in (signal.SIGHUP, signal.SIGTERM):
            loop.add_signal_handler(number, app.exit)
        threading.Thread(target=_watch_for_hang_up, daemon=True).start()
        gc.freeze()
        gc.enable()
        try:
            with restored_title():
                await app.run_async()
        finally:
            await app.drafts.close(cwd)
        if not (connected or opening.done()):
            return app.return_code or 0
        made = await opening  # What the daemon has begun to make is finished, and then removed.
        kept = await session.leave(session.thread, session.disposable)
        if made and session.thread is first and not kept:
            with suppress(SdkError):  # The daemon refuses if the worktree holds any work.
                await client.connection.call(WorktreeRemove(name=made.worktree.name))
    if app.return_value == "demo":
        os.execve(sys.executable, [*sys.orig_argv[: -len(sys.argv)], sys.argv[0], "demo"], env)
    if kept:
        with suppress(OSError):  # The terminal may have been closed.
            print(_farewell(session), flush=True)
    return app.return_code or 0
