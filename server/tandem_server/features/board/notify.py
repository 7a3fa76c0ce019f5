"""Runs the `notify` command of the home's config, which no project or thread can set."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import orjson

from tandem_protocol.board import STATE_NAMES, BoardRow
from tandem_protocol.home import Home
from tandem_protocol.text import shorten
from tandem_server.core.authority import Authority
from tandem_server.core.config_files import home_config
from tandem_server.core.errors import TandemError
from tandem_server.core.tasks import run_program
from tandem_server.policy.environment import safe_environment
from tandem_server.policy.trust import find_project

log = logging.getLogger(__name__)

TIMEOUT_S = 10
# What happens during a command, or this soon after it, makes one message together.
PAUSE_S = 2
TITLE_CHARS = 60
MAX_ROWS = 100


def message_of(rows: Sequence[BoardRow]) -> str:
    """Returns one line. It starts with our own words, so no program takes it for an option."""
    first = rows[0]
    text = f"{STATE_NAMES[first.state].partition(',')[0]}: {shorten(first.title, TITLE_CHARS)}"
    more = f" (and {len(rows) - 1} more)" if rows[1:] else ""
    return text + (f" — {first.last_line}" if first.last_line else "") + more


class Notifier:
    """Runs one command at a time. It gets a message as its last argument, and the rows as JSON."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._waiting: dict[str, BoardRow] = {}
        self._worker: asyncio.Task[None] | None = None

    def tell(self, row: BoardRow) -> None:
        self._waiting[row.thread_id] = row
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def aclose(self) -> None:
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])

    async def _work(self) -> None:
        while self._waiting:
            rows = sorted(self._waiting.values(), key=lambda row: row.rank)
            self._waiting = {}
            try:
                command, env = await asyncio.to_thread(self._prepare, rows[:MAX_ROWS])
                if command:
                    await self._run([*command, message_of(rows)], env, rows[:MAX_ROWS])
            except TimeoutError:
                log.warning("The notify command was ended after %s s.", TIMEOUT_S)
            except (TandemError, OSError, ValueError) as error:
                log.warning("The notify command of config.toml could not run: %s", error)
            await asyncio.sleep(PAUSE_S)

    def _prepare(self, rows: Sequence[BoardRow]) -> tuple[list[str], Mapping[str, str]]:
        """Returns the command, and variables that lead to no program in the threads' folders."""
        config = home_config(self._home)
        env: Mapping[str, str] = os.environ
        for cwd in {row.cwd for row in rows} if config.notify else ():
            project = find_project(self._home, config, Path(cwd))
            authority = Authority(sandbox="workspace-write", approval="never", workspace=cwd)
            env = safe_environment(self._home, project, authority, env).env
        return [os.path.expanduser(word) for word in config.notify], env

    async def _run(self, words: list[str], env: Mapping[str, str], rows: list[BoardRow]) -> None:
        stdin = orjson.dumps([row.model_dump() for row in rows])
        done = await run_program(
            words, env, cwd=self._home.root, stdin=stdin, timeout_s=TIMEOUT_S, max_bytes=None
        )
        if done.status:
            log.warning("The notify command of config.toml exited with %s.", done.status)
