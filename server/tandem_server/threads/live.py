"""A loaded thread: its ledger, its subscribers, its queue and its processes."""

import asyncio
import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from tandem_protocol import events as ev
from tandem_protocol.threads import ThreadStatus
from tandem_protocol.vocabulary import POLICY_WORDS, SANDBOX_WORDS
from tandem_server.agent.setup import Setup, authority_now, load_setup
from tandem_server.agent.terminals import Terminals
from tandem_server.agent.turn import Services
from tandem_server.core.authority import Authority, TokenLookup
from tandem_server.ledger import records as r
from tandem_server.ledger.ledger import Ledger
from tandem_server.ledger.turn_state import TurnState
from tandem_server.policy.access import may_widen, still_stands
from tandem_server.threads.approvals import Approvals
from tandem_server.threads.client_calls import ClientCalls
from tandem_server.threads.feed import Feed, Subscriber, frame_of
from tandem_server.threads.queue import Job, Runner, TurnQueue

T = TypeVar("T")


class LiveThread:
    """A thread that is in memory."""

    def __init__(
        self,
        services: Services,
        ledger: Ledger,
        runner_for: Callable[["LiveThread"], Runner],
        on_change: Callable[["LiveThread"], None],
    ) -> None:
        self.services = services
        self.ledger = ledger
        self.state = ledger.state
        self.id = ledger.state.id
        self.feed = Feed(self.state)
        self.approvals = Approvals(ledger, self.feed, self.changed)
        self.calls = ClientCalls()
        self.terminals = Terminals(self.services.launcher, ledger, self.feed.publish)
        self.runner = runner_for(self)
        self.queue = TurnQueue(ledger, self.feed, self.runner, self.changed)
        # Held by whoever checks the thread and then, after an await, adds to it.
        self.admission = asyncio.Lock()
        # The calls that are under way on it.
        self.callers = 0
        self.closed = False
        self._locals: dict[object, Any] = {}
        self._on_change = on_change
        self._shown_status = self.status
        self.state.listener = self.feed.publish
        self.state.secrets.provider_keys = self.services.catalog.keys.known_secrets

    @property
    def status(self) -> ThreadStatus:
        if self.approvals.waiting:
            return ThreadStatus(type="active", active_flags=["waitingOnApproval"])
        return ThreadStatus(type="active" if self.queue.busy else "idle")

    @property
    def in_use(self) -> bool:
        return bool(self.callers or self.feed.subscribers or self.queue.busy)

    def local(self, make: Callable[["LiveThread"], T]) -> T:
        """Returns a feature's live state for this thread, which `make` builds on first use."""
        if make not in self._locals:
            self._locals[make] = make(self)
        state: T = self._locals[make]
        return state

    def changed(self) -> None:
        if (status := self.status) != self._shown_status:
            self._shown_status = status
            self.feed.publish(ev.ThreadStatusChanged(thread_id=self.id, status=status))
        self._on_change(self)

    async def setup_for(self, caller: Subscriber) -> Setup:
        """Returns what a turn of the caller's would get if it asked for nothing."""
        home = self.services.home
        return await asyncio.to_thread(load_setup, home, self.state, caller.principal, caller.env)

    def attach(self, subscriber: Subscriber) -> None:
        """Subscribes a client to every event from here on, so call this right after taking its
        snapshot.
        """
        self.feed.flush()
        if subscriber not in self.feed.subscribers:
            self._announce([*self.feed.subscribers, subscriber])
            self.feed.subscribers[subscriber] = None
        if subscriber.principal.role != "agent":
            for warning in self.ledger.warnings:
                subscriber.send(frame_of(ev.Warned(thread_id=self.id, message=warning)))
        self.approvals.remind(subscriber)
        self.release_restored(subscriber)
        self.changed()

    def detach(self, subscriber: Subscriber) -> bool:
        self.calls.forget(subscriber)
        if attached := subscriber in self.feed.subscribers:
            del self.feed.subscribers[subscriber]
            if self.approvals.holder is subscriber:
                self.approvals.lease(None)
            self._announce(list(self.feed.subscribers))
            self.changed()
        return attached

    def release_restored(self, subscriber: Subscriber) -> None:
        """Lets the turns that were queued before a restart run."""
        if self.admission.locked():
            return  # One of them may not be on disk yet. Whoever holds the lock calls this too.
        for turn in list(self.state.queue.values()):
            if turn.request and turn.id not in self.queue.waiting:
                own = turn.request.principal.key == subscriber.principal.key
                self.queue.add(Job(turn, subscriber.env if own else os.environ, restored=True))

    def narrow(self) -> None:
        """Takes from the running turn what the thread no longer allows."""
        running = self.queue.running
        if not (running and (turn := running.turn)):
            return  # A turn that has yet to start does this as it starts.
        before, now = turn.authority, authority_now(self.state, turn.state, turn.setup)
        if now != before:
            self.ledger.note(r.Narrowed(turn=turn.id, authority=now))
            turn.warn(_authority_notice(before, now, bool(turn.terminals.running())))

    def widen(self, by: Subscriber, authority: Authority) -> None:
        """Gives the running turn the thread's new permissions, if it is this person's own."""
        running = self.queue.running
        if not (running and (turn := running.turn)) or turn.authority == authority:
            return
        in_same_folder = authority.workspace == turn.authority.workspace
        if in_same_folder and may_widen(by.principal, turn.request):
            before = turn.authority
            self.ledger.record(r.Widened(turn=turn.id, authority=authority, by=by.sender))
            turn.warn(_authority_notice(before, authority, has_processes=False))

    @property
    def unfinished(self) -> list[TurnState]:
        running = [self.queue.running.state] if self.queue.running else []
        return [*self.state.queue.values(), *running]

    def check_tokens(self, tokens: TokenLookup) -> None:
        """Ends what belonged to a token that is gone: its turns, processes and grants."""
        principal_named, valid_since = cache(tokens.principal_named), cache(tokens.valid_since)
        for turn in self.unfinished:
            sender = turn.request.principal if turn.request else None
            if sender and not still_stands(sender, principal_named(sender.name)):
                self.queue.stop(turn, "Its sender's token was revoked, or has expired.")
        for name, sender in self.terminals.owners.items():
            if not still_stands(sender, principal_named(name)):
                self.terminals.processes.end_owned_by(name)
        # A new token of the same name does not inherit what was granted while this was not loaded.
        if lapsed := [
            grant.id
            for grant in self.state.grants.values()
            if (since := valid_since(grant.by.name)) is None or since > grant.granted_at
        ]:
            self.ledger.note(r.GrantsRevoked(ids=lapsed))

    async def aclose(self, reason: str) -> None:
        self.closed = True
        await self.queue.aclose(reason)
        await self.terminals.aclose()
        await self.runner.settle_files()

    def _announce(self, attached: list[Subscriber]) -> None:
        senders = [each.sender for each in attached]
        self.feed.publish(ev.PresenceChanged(thread_id=self.id, attached=senders))


def _authority_notice(before: Authority, now: Authority, has_processes: bool) -> str:
    network = folders = ""
    if now.sandboxed and before.network != now.network:
        network = ", network on" if now.network else ", network off"
    if now.sandbox == "workspace-write" and before.writable_roots != now.writable_roots:
        gained = set(now.writable_roots) - set(before.writable_roots)
        folders = ", more folders" if gained else ", fewer folders"
    words = f"{SANDBOX_WORDS[now.sandbox]}, {POLICY_WORDS[now.approval]}"
    notice = f"This turn's permissions from now on: {words}{network}{folders}."
    if has_processes and not now.covers(before):
        notice += " Commands that are running keep what they started with; /processes stops them."
    return notice
