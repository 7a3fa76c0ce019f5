"""Makes, forks, loads, unloads and deletes the daemon's threads, within each token's quota."""

import asyncio
import logging
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from tandem_protocol import events as ev
from tandem_protocol.errors import NO_SUCH_THREAD
from tandem_protocol.files import sync_path
from tandem_server.agent.turn import Services
from tandem_server.core.authority import Principal, TokenLookup
from tandem_server.core.errors import LimitExceeded, NotFound, StorageError, TandemError
from tandem_server.core.files import storage_error
from tandem_server.ledger import records as r
from tandem_server.ledger.cache import StateCache
from tandem_server.ledger.copies import Cut, Selection, copy_ledger
from tandem_server.ledger.index import Index
from tandem_server.ledger.ledger import Ledger
from tandem_server.ledger.turn_end import recover
from tandem_server.policy.rule_files import Rule
from tandem_server.threads.feature import Feature
from tandem_server.threads.feed import Subscriber
from tandem_server.threads.live import LiveThread
from tandem_server.threads.runner import CORE_TOOLS, TurnRunner

log = logging.getLogger(__name__)

THREAD_ID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Registry:
    """Holds the loaded threads, and tells the features what happens to them."""

    def __init__(
        self,
        services: Services,
        idle_s: float,
        tokens: TokenLookup,
        on_change: Callable[[], None],
        installation: bytes,
    ) -> None:
        self.services = services
        self.cache = StateCache(services.home.root / "states", installation)
        self.index = Index(services.home, self.cache)
        self.live: dict[str, LiveThread] = {}
        # `app.py` sets these before the first thread is loaded.
        self.features: Sequence[Feature] = ()
        self._idle_s = idle_s
        self._tokens = tokens
        self._on_change = on_change
        # The threads that are being loaded or closed.
        self._changing: dict[str, asyncio.Task[None]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        # The threads whose state is being cached.
        self._caching: dict[str, asyncio.Task[None]] = {}

    @cached_property
    def tool_names(self) -> tuple[str, ...]:
        """Returns the names of all the tools that are Tandem's own."""
        names = [tool.name for tool in CORE_TOOLS]
        for feature in self.features:
            names += [*(tool.name for tool in feature.tools), *feature.other_tool_names]
        return tuple(names)

    @asynccontextmanager
    async def using(self, thread_id: str) -> AsyncIterator[LiveThread]:
        """Loads the thread if need be, and keeps it loaded."""
        while (thread := self.live.get(thread_id)) is None:
            change = self._changing.get(thread_id) or self._change(thread_id, self._load(thread_id))
            await asyncio.shield(change)
        thread.callers += 1
        try:
            yield thread
        finally:
            thread.callers -= 1
            self._changed(thread)

    async def create(self, header: r.ThreadCreated, *, ephemeral: bool = False) -> None:
        path = None if ephemeral else self.services.home.ledger(header.id)
        self._adopt(await asyncio.to_thread(Ledger.create, path, header))

    async def copy(
        self,
        source: LiveThread,
        new_id: str,
        count: int | None = None,
        cut: Cut | None = None,
        *,
        ephemeral: bool = False,
    ) -> None:
        """Makes a new thread with turns of another. `Selection.of` says which."""
        if (path := source.ledger.path) is None:
            raise TandemError("An ephemeral thread is not stored, so it cannot be forked.")
        await source.runner.settle_files()
        await source.ledger.sync()
        header = source.state.header.model_copy(
            update={"id": new_id, "forked_from": source.id, "parent": None, "format": r.FORMAT}
        )
        target = None if ephemeral else self.services.home.ledger(new_id)
        # Nothing is awaited between these, so the selection covers every turn in those bytes.
        size, selection = source.ledger.size, Selection.of(source.state, count, cut)
        copy = partial(copy_ledger, self.cache, path, size, header, target, selection)
        self._adopt(await asyncio.to_thread(copy))

    async def delete(self, thread: LiveThread) -> None:
        if self.live.pop(thread.id, None):
            await asyncio.shield(self._change(thread.id, self._delete(thread)))

    def tokens_changed(self) -> None:
        for thread in self.live.values():
            self._check_tokens(thread)

    def drop_rules(self, is_revoked: Callable[[Rule], bool]) -> None:
        """Takes rules away from the turns that are running."""
        for thread in self.live.values():
            if (running := thread.queue.running) and (turn := running.turn):
                turn.rules[:] = [rule for rule in turn.rules if not is_revoked(rule)]

    def detach(self, thread: LiveThread, client: Subscriber) -> bool:
        """Removes a client from a thread. Returns True if it was subscribed."""
        for feature in self.features:
            feature.on_detach(thread, client)
        return thread.detach(client)

    def narrow(self, thread: LiveThread) -> None:
        """Applies a thread's narrower settings to its running turn and that turn's subagents."""
        thread.narrow()
        for child in self.live.values():
            if child.state.header.parent == thread.id:
                self.narrow(child)

    async def aclose(self) -> None:
        while self.live or self._changing:
            for thread in list(self.live.values()):
                self._unload(thread, "The daemon was stopped.")
            await asyncio.wait(list(self._changing.values()))
        await self.index.aclose()

    def _change(self, thread_id: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def change() -> None:
            try:
                await work
            finally:
                del self._changing[thread_id]
                self._on_change()

        if timer := self._timers.pop(thread_id, None):
            timer.cancel()
        self._changing[thread_id] = asyncio.create_task(change())
        return self._changing[thread_id]

    async def _load(self, thread_id: str) -> None:
        missing = NotFound(f"{NO_SUCH_THREAD} {thread_id[:100]}. See `tandem threads`.")
        if not THREAD_ID.fullmatch(thread_id):
            raise missing
        path = self.services.home.ledger(thread_id)
        try:
            ledger = await asyncio.to_thread(Ledger.open, path, self.cache)
        except FileNotFoundError:
            raise missing from None
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
        if ledger.state.id != thread_id:
            raise StorageError(f"{path} holds thread {ledger.state.id}. Give it that name.")
        self._check_tokens(self._adopt(ledger))

    def _adopt(self, ledger: Ledger) -> LiveThread:
        recover(ledger)
        runner_for = partial(TurnRunner, self.features)
        thread = LiveThread(self.services, ledger, runner_for, self._changed)
        self.live[thread.id] = thread
        for feature in self.features:
            feature.on_load(thread)
        return thread

    def _check_tokens(self, thread: LiveThread) -> None:
        thread.check_tokens(self._tokens)
        for feature in self.features:
            feature.check_tokens(thread, self._tokens)

    async def _close(self, thread: LiveThread, reason: str) -> None:
        await thread.aclose(reason)
        for feature in self.features:
            await feature.close_thread(thread)
        if caching := self._caching.get(thread.id):
            await asyncio.wait([caching])

    def _cache_if_due(self, thread: LiveThread) -> None:
        ledger = thread.ledger
        if ledger.cached_size is None or thread.id in self._caching:
            return
        if self.cache.is_due(ledger.cached_size, ledger.size):
            task = asyncio.create_task(ledger.cache_state(self.cache))
            task.add_done_callback(lambda _: self._caching.pop(thread.id))
            self._caching[thread.id] = task

    def _changed(self, thread: LiveThread) -> None:
        if self.live.get(thread.id) is not thread:
            return
        stored = thread.ledger.path is not None
        if stored:
            self.index.touch(thread.state)
            self._cache_if_due(thread)
        if timer := self._timers.pop(thread.id, None):
            timer.cancel()
        if not thread.in_use:
            thread.terminals.processes.release_idle()
            self._timers[thread.id] = asyncio.get_running_loop().call_later(
                self._idle_s if stored else 0, self.unload_unused, thread
            )
        self._on_change()

    def unload_unused(self, thread: LiveThread) -> None:
        if not thread.in_use:
            self._unload(thread, "The thread was unloaded.")

    def _unload(self, thread: LiveThread, reason: str) -> None:
        async def unload() -> None:
            await self._close(thread, reason)
            try:
                await thread.ledger.sync()
                self.index.touch(thread.state)
                await self.index.flush()
                await thread.ledger.cache_state(self.cache)
            except StorageError as error:
                log.warning("While unloading %s: %s", thread.id, error)

        del self.live[thread.id]
        self._change(thread.id, unload() if thread.ledger.path else self._delete(thread))

    async def _delete(self, thread: LiveThread) -> None:
        await self._close(thread, "The thread was deleted.")
        for feature in self.features:
            await feature.before_delete(thread)
        if path := thread.ledger.path:
            try:
                await asyncio.to_thread(path.unlink, missing_ok=True)
                await asyncio.to_thread(sync_path, path.parent)
            except OSError as error:
                raise storage_error(path, error) from error
            await asyncio.to_thread(self.cache.remove, thread.id)
            with suppress(StorageError):  # The index is checked against the ledgers anyway.
                await self.index.remove(thread.id)
        thread.feed.publish(ev.ThreadDeleted(thread_id=thread.id))
        await self.services.checkpoints.drop(thread.id)
        for child_id in thread.state.subagents if path else ():
            with suppress(NotFound):
                async with self.using(child_id) as child:
                    if child.state.header.parent == thread.id:  # A fork only refers to it.
                        await self.delete(child)


async def fork(
    registry: Registry,
    source: LiveThread,
    new_id: str,
    last_turn_id: str | None,
    before_turn_id: str | None,
) -> None:
    """Copies finished turns into a new thread, which has the source's settings and none of its
    grants.
    """
    count = None
    if turn_id := last_turn_id or before_turn_id:
        turn = source.state.turns.get(turn_id)
        if turn is None or (last_turn_id and turn.status == "inProgress"):
            raise NotFound(f"The thread has no finished turn {turn_id}.")
        count = None if turn.position is None else turn.position + bool(last_turn_id)
    await registry.copy(source, new_id, count)


class ThreadQuota:
    """Caps how many threads a script's token keeps loaded at one time."""

    def __init__(self, registry: Registry, limit: int) -> None:
        self._registry = registry
        self._limit = limit
        # By token: the threads that it has used, oldest first, each with its calls under way.
        self._used: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @contextmanager
    def place_for(self, principal: Principal, thread_id: str) -> Iterator[None]:
        """Surrounds a call that makes or loads the thread, so that calls side by side count."""
        if not principal.is_restricted:
            yield
            return
        used = self._used[principal.name]
        if thread_id not in used and len(used) >= self._limit:
            self._make_room(principal.name)
        used[thread_id] += 1
        try:
            yield
        finally:
            used[thread_id] -= 1

    def _make_room(self, name: str) -> None:
        """Gives up the oldest thread that the token has finished with."""
        used = self._used[name]
        for thread_id, calls in used.items():
            thread = self._registry.live.get(thread_id)
            if not calls and not (thread and _is_held(thread, name)):
                del used[thread_id]
                if thread and thread.state.header.creator.name == name:
                    self._registry.unload_unused(thread)
                return
        raise LimitExceeded(
            f"Token {name!r} uses {self._limit} threads, the most that limits.token_threads "
            "allows. Unsubscribe from one that is idle, or wait for a turn to end."
        )


def _is_held(thread: LiveThread, name: str) -> bool:
    senders = (turn.request.principal for turn in thread.unfinished if turn.request)
    attached = (subscriber.principal for subscriber in thread.feed.subscribers)
    if any(principal.name == name for principal in (*senders, *attached)):
        return True
    return any(process.owner == name for process in thread.terminals.processes.running())
