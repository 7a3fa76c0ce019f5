"""Starts one thread's commands in the sandboxes that they share."""

import asyncio
import random
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from itertools import count
from pathlib import Path
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import BOUNDARY_VARIABLES, find_matches
from tandem_server.core.errors import TandemError
from tandem_server.core.repository import find_repository
from tandem_server.core.secrets import Secrets
from tandem_server.sandbox import spawner
from tandem_server.sandbox.caches import CACHE_VARIABLES
from tandem_server.sandbox.channel import Channel, Child
from tandem_server.sandbox.git_audit import FOREGROUND_GC, GitAudit
from tandem_server.sandbox.guard import changes
from tandem_server.sandbox.launcher import Launcher, Sandbox
from tandem_server.sandbox.masks import find_secrets
from tandem_server.sandbox.output_log import OutputLog, SavedOutputs
from tandem_server.sandbox.ports import Ports
from tandem_server.sandbox.process import Launch, Process
from tandem_server.sandbox.scratch import remove
from tandem_server.sandbox.variables import cache_variables_for, command_env, sandbox_env
from tandem_server.sandbox.view import tools_in_tmp

UNREAD_PROCESSES = 64
SANDBOXES = 32
# A sandbox with no process ends this long after the thread's last command. Its temp folder stays.
IDLE_S = 30
# A command that may write git's data is stopped at this many changes to protected files. Git LFS
# makes five.
MOST_CHANGES = 12

# A check runs when a command has ended, and says which protected files it put back. It blocks.
Check = Callable[[], str | None]

CTRL_D = "\x04"


class StartFailed(TandemError):
    """The command never started."""


class Processes:
    """The table of one thread's processes, and of the sandboxes that they run in."""

    def __init__(self, launcher: Launcher, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called when the leftovers or the ports have changed."""
        self._launcher = launcher
        self.ports = Ports(launcher.home, on_change)
        # The history may name the processes of an earlier daemon.
        self._ids = count(random.randrange(1000, 90_000))
        self._running: dict[int, Process] = {}
        # These have exited, and each has a task that waits for its leftovers.
        self._lingering: dict[Process, asyncio.Task[None]] = {}
        self._starting = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._unread: dict[int, Process] = {}
        self._sandboxes: dict[object, Sandbox] = {}
        self._channels: set[Channel] = set()  # It holds the retired ones too.
        self._owners = WeakKeyDictionary[Channel, str | None]()
        self._temps: dict[object, Path] = {}
        self._outputs = SavedOutputs()
        self._choosing = asyncio.Lock()
        self._warming: asyncio.Task[None] | None = None
        self._closed = False

    async def start_server(self, launch: Launch) -> Child:
        """Starts a read-only program whose pipes the caller takes over. `aclose` ends it."""
        assert launch.authority.sandbox == "read-only"
        return (await self._begin(replace(launch, takes_input=True)))[2]

    def warm_up(self, launch: Launch) -> None:
        """Starts the sandbox of such a command in the background, so that it is ready for one."""

        async def prepare() -> None:
            with suppress(TandemError, OSError):  # A command meets the same, and reports it.
                async with self._choosing:
                    self._owners[(await self._sandbox_for(launch)).channel] = launch.owner
            self._restart_idle_timer()

        if not (self._channels or (self._warming and not self._warming.done())):
            self._warming = asyncio.create_task(prepare())

    async def _begin(
        self, launch: Launch, warn: Callable[[str], None] = lambda _: None
    ) -> tuple[Sandbox, int, Child, Check | None]:
        env = command_env({**launch.env, **launch.variables}, launch.drop_env, launch.pass_env)
        self._starting += 1
        try:
            if "\0" in str(launch.cwd):
                raise TandemError("The working folder's name holds a NUL character.")
            async with self._choosing:
                while not await (sandbox := await self._sandbox_for(launch)).unshare(warn):
                    sandbox.channel.retire()
                self._owners[sandbox.channel] = launch.owner
                await self.ports.attach(sandbox.channel, sandbox.recipe, launch)
            if sandbox.folders:
                env = sandbox_env(env, sandbox.folders, launch.authority)
                env |= cache_variables_for(launch.command, await sandbox.cache_env())
            env |= sandbox.recipe.env
            env["PWD"] = str(launch.cwd)
            spawned = launch
            if not (launch.tty or launch.takes_input):
                # Given an empty pipe, rg and its like would search that in place of the folder.
                spawned = replace(launch, command=f"exec </dev/null; {launch.command}")
                env.setdefault("PYTHONUNBUFFERED", "1")
            id = next(self._ids)
            spawn = self._spawn_with_git if launch.authority.git else self._spawn
            child, afterwards = await spawn(sandbox, id, spawned, env)
            if launch.staged:
                sandbox.channel.retire()
        except TandemError as error:
            raise StartFailed(str(error)) from error
        except UnicodeEncodeError as error:
            raise StartFailed(
                "The command, its folder or its environment holds a lone surrogate. Remove it."
            ) from error
        except OSError as error:
            raise StartFailed(f"The sandbox could not be set up: {error}") from error
        finally:
            self._starting -= 1
            self._restart_idle_timer()
        return sandbox, id, child, afterwards

    async def start(
        self,
        launch: Launch,
        on_output: Callable[[str], None],
        on_exit: Callable[[Process], None],
        secrets: Secrets | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> Process:
        """Starts a command, or raises StartFailed.

        `secrets` are masked in the output. `warn` hears of a slow start, and of protected files
        that were restored after the command's leftovers. The other callbacks are not called before
        this has returned.
        """
        sandbox, id, child, afterwards = await self._begin(launch, warn)
        guard, unguarded = self._launcher.guard, sandbox.recipe.unguarded
        guards_leftovers = False

        def exited(process: Process) -> None:
            self._unread[id] = self._running.pop(id)
            if len(self._unread) > UNREAD_PROCESSES:
                self.forget(next(iter(self._unread)))
            if process.alive or guards_leftovers:
                self._lingering[process] = asyncio.create_task(outlast(process))
            self._restart_idle_timer()
            on_exit(process)

        async def outlast(process: Process) -> None:
            try:
                await process.wait_for_all()
                if guards_leftovers and (said := await asyncio.to_thread(guard.end, unguarded)):
                    process.put_back = said
                    warn(said)
            finally:
                del self._lingering[process]
                self._restart_idle_timer()

        async def settle(exit_code: "asyncio.Future[int]", check: Check) -> int:
            nonlocal guards_leftovers
            code = await exit_code
            if unguarded and process.leftovers:
                # This keeps the baseline for a second check, when the leftovers have ended.
                await asyncio.to_thread(guard.begin, unguarded)
                guards_leftovers = True
            process.put_back = await asyncio.to_thread(check)
            return code

        if afterwards:  # Nobody hears of its end until the protected files are as they were.
            child = replace(
                child, exit_code=asyncio.create_task(settle(child.exit_code, afterwards))
            )
        masks = Secrets() if secrets is None else secrets
        process = Process(id, launch, sandbox.channel, child, on_output, exited, masks)
        self._running[id] = process
        return process

    async def new_log(self, reader: Authority, secrets: Secrets, limit: int) -> OutputLog:
        """Returns a log whose file, if it needs one, lies in the temp folder of a turn."""
        return OutputLog(self._outputs, await self.temp_for(reader), reader, secrets, limit)

    async def hide_outputs_from(self, authority: Authority) -> None:
        """Removes the saved output that this authority could reach, but may not read."""
        if self._temps:
            self._outputs.keep_from(authority, await self.temp_for(authority))

    def get(self, id: int) -> Process | None:
        """Returns a process that is running, or that has exited and is not yet forgotten."""
        found = self._running.get(id) or self._unread.get(id)
        return found or next((each for each in self._lingering if each.id == id), None)

    def running(self) -> list[Process]:
        """Returns the commands that are running, and those whose leftovers are."""
        return [*self._running.values(), *(each for each in self._lingering if each.alive)]

    def live_count(self) -> int:
        """Counts the running commands, and each process that the others have left behind."""
        return len(self._running) + sum(each.leftovers for each in self._lingering)

    async def wait_for_all(self, process: Process, timeout_s: float | None = None) -> None:
        """Waits until nothing of a command runs, and the protected files are as they were."""
        await process.wait_for_all(timeout_s)
        if not process.alive and (task := self._lingering.get(process)):
            await asyncio.wait([task])

    def release_idle(self) -> None:
        """Ends the sandboxes that have no process. The next command gets a new one."""
        if not self._starting:  # A command that is starting may have chosen an idle one.
            for channel in self._channels:
                if channel.idle:
                    channel.stop()

    def forget(self, id: int) -> None:
        """Drops a process that has exited. It stays while it runs, or its leftovers do."""
        self._unread.pop(id, None)

    def end_owned_by(self, owner: str) -> None:
        """Ends a token's commands, and whatever they left in the background."""
        for channel in self._channels:
            if self._owners.get(channel) == owner:
                channel.stop()

    async def aclose(self) -> None:
        self._closed = True
        for channel in self._channels:
            channel.stop()
        async with self._choosing:
            for channel in list(self._channels):
                channel.stop()
                await asyncio.wait([channel.ended])
            for process in [*self._running.values(), *self._lingering]:
                await self.wait_for_all(process)
            await self.ports.aclose()
            if self._idle_timer:
                self._idle_timer.cancel()
            if temps := list(self._temps.values()):
                self._temps.clear()
                await asyncio.to_thread(remove, temps)

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if not self._closed:
            self._idle_timer = asyncio.get_running_loop().call_later(IDLE_S, self.release_idle)

    async def _spawn_with_git(
        self, sandbox: Sandbox, id: int, launch: Launch, env: dict[str, str]
    ) -> tuple[Child, Check | None]:
        """Starts a command that may write git's data, in a sandbox that ends with it.

        A process that it left behind could change that data after it has been checked.
        """

        undone: list[str] = []

        def begin() -> GitAudit | None:
            repository = find_repository(Path(launch.authority.workspace))
            if repository and repository.acknowledges_root():
                return GitAudit(repository, self._launcher.guard)
            return None

        async def end(exit_code: "asyncio.Future[int]") -> int:
            # The person's prompt or editor may run git at any moment, so this does not wait for
            # the command's end.
            guard, paths = self._launcher.guard, sandbox.recipe.unguarded
            async with aclosing(changes(paths, until=exit_code)) as each_change:
                async for _ in each_change:
                    if said := await asyncio.to_thread(guard.restore, paths):
                        undone.append(said)
                    if len(undone) >= MOST_CHANGES:
                        undone[1:] = ["It kept doing so, and Tandem stopped the command."]
                        sandbox.channel.request(spawner.KILL, id)
                        break
            code = await exit_code
            sandbox.channel.stop()
            await asyncio.wait([sandbox.channel.ended])
            return code

        def check() -> str | None:
            steps = (restore, audit and audit.undo, sandbox.git_config and sandbox.git_config.apply)
            return _joined(*undone, *(step() for step in steps if step))

        settings = f"{env.get('GIT_CONFIG_PARAMETERS', '')} {FOREGROUND_GC}".strip()
        try:
            audit = await asyncio.to_thread(begin)
            child, restore = await self._spawn(
                sandbox, id, launch, env | {"GIT_CONFIG_PARAMETERS": settings}
            )
        except BaseException:
            sandbox.channel.stop()
            raise
        return replace(child, exit_code=asyncio.create_task(end(child.exit_code))), check

    async def _spawn(
        self, sandbox: Sandbox, id: int, launch: Launch, env: dict[str, str]
    ) -> tuple[Child, Check | None]:
        spawn = partial(sandbox.channel.spawn, id, launch.command, launch.cwd, env, launch.tty)
        guard, paths = self._launcher.guard, sandbox.recipe.unguarded
        if guard.active and not launch.authority.sandboxed:
            restore = partial(guard.restore_in, Path(launch.authority.workspace))
            before = await asyncio.to_thread(restore)  # It must not run what another has planted.
            return await spawn(), lambda: _joined(before, restore())
        if not paths:
            return await spawn(), None
        begun = asyncio.create_task(asyncio.to_thread(guard.begin, paths))
        try:
            await asyncio.shield(begun)
            return await spawn(), partial(guard.end, paths)
        except BaseException:
            begun.add_done_callback(lambda _: begun.exception() or guard.end(paths))
            raise

    async def _sandbox_for(self, launch: Launch) -> Sandbox:
        authority = launch.authority
        self._check_open()
        if not authority.sandboxed:
            if authority.workspace_only:
                raise TandemError("Another agent's task cannot run commands without a sandbox.")
            return self._reuse(launch.owner) or self._add(
                launch.owner, self._launcher.unsandboxed()
            )
        backend = await self._launcher.backend(launch.backend)
        secrets: frozenset[Path] = frozenset()
        if authority.workspace_only:
            secrets = await asyncio.to_thread(find_secrets, Path(authority.workspace))
        if launch.hidden:
            home = launch.env.get("HOME", "~")
            secrets |= await asyncio.to_thread(
                find_matches, launch.hidden, home, authority.workspace
            )
        if masked := secrets.intersection(launch.staged or ()):  # A move would unmask its bytes.
            raise TandemError(
                f"Your edits touch {min(masked)}, which may hold secrets, so no command can see "
                "them. Take that edit back, or say that the change is untested."
            )
        hides = (*map(launch.env.get, (*BOUNDARY_VARIABLES, *CACHE_VARIABLES)), *launch.hidden)
        key = (backend, _powers(authority), hides, tools_in_tmp(launch.env), launch.owner)
        if authority.git or launch.staged:  # Each such command has a sandbox to itself.
            key = (*key[:-1], str(next(self._ids)))
        if (sandbox := self._sandboxes.get(key)) and await sandbox.watch.names_changed():
            sandbox.channel.retire()
        if sandbox := self._reuse(key, secrets):
            return sandbox
        temp = await self.temp_for(authority)
        sandbox = await self._launcher.sandboxed(
            backend,
            authority,
            launch.env,
            temp,
            secrets,
            launch.hidden,
            launch.owner,
            launch.cache_bytes,
            launch.staged,
        )
        return self._add(key, sandbox)

    def _reuse(self, key: object, secrets: frozenset[Path] = frozenset()) -> Sandbox | None:
        """Returns the sandbox with this key if it still fits.

        Otherwise it makes room for a new one.
        """
        if sandbox := self._sandboxes.get(key):
            unsafe = sandbox.secrets != secrets or sandbox.watch.replaced()
            # Merely seeing new files is not worth parting from a running server.
            behind = sandbox.channel.idle and sandbox.watch.entries_changed()
            if sandbox.channel.usable and not (unsafe or behind):
                return sandbox
            self._sandboxes.pop(key).channel.retire()
        if len(self._channels) >= SANDBOXES:
            if not (idle := [channel for channel in self._channels if channel.idle]):
                raise TandemError(
                    f"This thread has processes in {SANDBOXES} sandboxes, which is the limit. "
                    "End some, or start a new thread."
                )
            for channel in idle:
                channel.stop()
        return None

    def _add(self, key: object, sandbox: Sandbox) -> Sandbox:
        def drop(_: object) -> None:
            self._channels.discard(sandbox.channel)
            if self._sandboxes.get(key) is sandbox:
                del self._sandboxes[key]

        self._sandboxes[key] = sandbox
        self._channels.add(sandbox.channel)
        sandbox.channel.ended.add_done_callback(drop)
        self._check_open()
        return sandbox

    async def temp_for(self, authority: Authority) -> Path:
        """Returns the temp folder of commands with this authority. It may not exist yet."""
        # Those who write one workspace can pass files through it anyway, so an escalated command
        # may as well find what the one before it left in /tmp.
        shares = authority.sandboxed and authority.writable and not authority.workspace_only
        key = authority.workspace if shares else _powers(authority)
        if key not in self._temps:
            self._temps[key] = await self._launcher.new_temp()
        return self._temps[key]

    def _check_open(self) -> None:
        if self._closed:
            raise TandemError("The thread is closing, and starts no more commands.")


def _joined(*messages: str | None) -> str | None:
    return " ".join(filter(None, messages)) or None


def _powers(authority: Authority) -> object:
    """Returns the parts of an authority that a sandbox enforces, for use as a key."""
    return tuple(
        value
        for name, value in authority
        if name not in ("approval", "unattended", "no_escalation")
    )


def end_input(process: Process) -> None:
    if process.exit_code is None:
        process.write(CTRL_D)
