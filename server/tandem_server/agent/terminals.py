"""A thread's live processes, each tied to the item that shows it."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.events import Notification, OutputDelta, ProcessesChanged
from tandem_protocol.threads import BackgroundProcess
from tandem_server.core.authority import OWNER_NAME, Principal
from tandem_server.core.errors import LimitExceeded
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import Ledger
from tandem_server.sandbox.launcher import Launcher
from tandem_server.sandbox.process import Launch, Process
from tandem_server.sandbox.processes import Processes
from tandem_server.sandbox.protected import changed, fingerprint

STOP_WAIT_S = 5


class Terminal(Struct, frozen=True):
    """A process, with the turn and the item that started it."""

    process: Process
    turn_id: str
    item_id: str

    @property
    def id(self) -> str:
        return str(self.process.id)


class Terminals:
    """Starts, finds and stops the processes of a thread, or of a turn that has its own."""

    def __init__(
        self, launcher: Launcher, ledger: Ledger, publish: Callable[[Notification], None]
    ) -> None:
        self.launcher = launcher
        # The commands that the model knows to be running, or to have leftovers, and has yet to
        # hear the end of.
        self.awaited: dict[Terminal, Literal["command", "leftovers"]] = {}
        # The tokens whose turns have started commands here, by name.
        self.owners: dict[str, Principal] = {}
        # These were ended by `stop`, and did not fail by themselves.
        self.stopped = WeakSet[Process]()
        self._ledger = ledger
        self._publish = publish
        self.processes = Processes(
            launcher, lambda: publish(ProcessesChanged(thread_id=ledger.state.id))
        )
        self._terminals: dict[int, Terminal] = {}
        self._watched: tuple[str, Path, Mapping[Path, object]] | None = None

    async def start(self, launch: Launch, turn_id: str, item_id: str, limit: int) -> Terminal:
        if (live := self.processes.live_count()) >= limit:
            sessions = ", ".join(each.process_id for each in self.running())
            raise LimitExceeded(
                f"This thread has {live} live processes, and limits.processes allows {limit}. "
                f"End a session first, by sending it \\u0003: {sessions}."
            )
        thread_id = self._ledger.state.id

        def on_output(text: str) -> None:
            self._publish(
                OutputDelta(thread_id=thread_id, turn_id=turn_id, item_id=item_id, delta=text)
            )

        def warn(message: str) -> None:
            self._ledger.note(r.Warned(turn=turn_id, message=message))

        def on_exit(process: Process) -> None:
            if process.put_back:
                warn(process.put_back)
            self._ledger.note(
                r.ProcessEnded(
                    turn=turn_id,
                    item_id=item_id,
                    process_id=str(process.id),
                    exit_code=process.exit_code,
                    duration_ms=process.duration_ms,
                    output=process.output(),
                    stopped=process in self.stopped or None,
                )
            )

        launch = replace(launch, owner=self.owner_for(turn_id))
        secrets = self._ledger.state.secrets
        process = await self.processes.start(launch, on_output, on_exit, secrets, warn)
        self._terminals = {n: t for n, t in self._terminals.items() if self.processes.get(n)}
        terminal = self._terminals[process.id] = Terminal(process, turn_id, item_id)
        return terminal

    def owner_for(self, turn_id: str) -> str | None:
        """Notes and returns the token with which a turn's processes end, if it has one."""
        request = self._ledger.state.turns[turn_id].request
        if request is None or (sender := request.principal).name == OWNER_NAME:
            return None
        self.owners[sender.name] = sender
        return sender.name

    def get(self, process_id: int) -> Terminal | None:
        return self._terminals.get(process_id) if self.processes.get(process_id) else None

    def forget(self, terminal: Terminal) -> None:
        self.processes.forget(terminal.process.id)
        if not terminal.process.alive:
            self._terminals.pop(terminal.process.id, None)

    async def stop(self, process_id: str) -> bool:
        """Ends a command and all that it started. Returns False if none of that was running."""
        process = next((p for p in self.processes.running() if str(p.id) == process_id), None)
        if process is None:
            return False
        if process.exit_code is None:
            self.stopped.add(process)
        process.kill()
        await process.wait(None)
        # A leftover that has changed its user, as under sudo, cannot be killed.
        await self.processes.wait_for_all(process, STOP_WAIT_S)
        return True

    def running(self) -> list[BackgroundProcess]:
        """Lists the commands that are running, and whatever has left processes behind."""
        found = []
        for process in self.processes.running():
            terminal = self._terminals.get(process.id)
            if terminal or process.leftovers:
                found.append(
                    BackgroundProcess(
                        process_id=str(process.id),
                        item_id=terminal.item_id if terminal else "",
                        command=process.command if terminal else "(a hook or check)",
                        cwd=str(process.cwd),
                        leftovers=process.leftovers,
                    )
                )
        return found

    async def watch_git(self, turn_id: str, workspace: Path) -> None:
        """Notes git's config and hooks as they are before a turn's first unguarded command."""
        if self._watched is None or self._watched[0] != turn_id:
            before = await asyncio.to_thread(fingerprint, workspace)
            self._watched = turn_id, workspace, before

    async def git_changes(self, turn_id: str) -> list[Path]:
        if self._watched is None or self._watched[0] != turn_id:
            return []
        _, workspace, before = self._watched
        after = await asyncio.to_thread(fingerprint, workspace)
        self._watched = turn_id, workspace, after
        return changed(before, after)

    async def aclose(self) -> None:
        await self.processes.aclose()
