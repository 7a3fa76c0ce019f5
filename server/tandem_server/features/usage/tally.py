"""Reads from a ledger what its replies used, and why any of them missed the provider's cache."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

from msgspec import Struct

from tandem_protocol.items import Sender
from tandem_server.core.conversation import Usage
from tandem_server.ledger import records as r
from tandem_server.ledger.derived import records_of

# What changes the history that the next request repeats, by the record's type.
CAUSES = {
    "compacted": "the history was summarised",
    "output_hidden": "old output was hidden",
    "stripped": "the provider refused reasoning or images",
    "undone": "a turn was undone or redone",
}
_READ_TYPES = (
    *CAUSES,
    *("thread_created", "settings_changed", "turn_queued", "web_searched", "reply_abandoned"),
)
# Providers keep a cached prompt for at least this long.
CACHE_LIFE_MS = 300_000
# They cache no prompt that is shorter.
MIN_CACHED_TOKENS = 1024


class Group(NamedTuple):
    """The replies that are added up together. `cause` is empty unless they missed the cache."""

    day: str
    project: str
    model: str
    sender: str
    cause: str = ""


class Sums(Struct):
    """What a group of replies used."""

    replies: int = 0
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0
    unpriced_replies: int = 0
    missed_tokens: int = 0
    estimated_tokens: int = 0

    def add(self, usage: Usage, cost_usd: float | None, missed_tokens: int = 0) -> None:
        self.replies += 1
        self.input_tokens += usage.input
        self.cached_input_tokens += usage.cached
        self.output_tokens += usage.output
        self.cost_usd += cost_usd or 0
        self.unpriced_replies += cost_usd is None
        self.missed_tokens += missed_tokens
        self.estimated_tokens += usage.estimated or 0


def day_of(at_ms: int) -> str:
    return date.fromtimestamp(at_ms / 1000).isoformat()


def sender_name(sender: Sender) -> str:
    name = (sender.peer or sender).name
    return name if sender.role == "human" else f"{name} ({sender.role})"


def project_of(checkout: r.Checkout | None, cwd: str) -> str:
    """Returns the folder under which a thread's usage is counted.

    A worktree counts toward the repository that it was made from.
    """
    return (checkout and checkout.project) or cwd


def tally(lines: Iterable[bytes]) -> dict[Group, Sums]:
    """Sums the usage in one ledger's lines, by group.

    A subagent's replies are in its own ledger, and a fork's earlier ones in its source's.
    """
    groups: dict[Group, Sums] = defaultdict(Sums)
    senders: dict[str, Sender] = {}
    project, created_ms, cache = "", 0, _Cache()
    request: r.ModelRequested | None = None
    for record in records_of(lines, (*_READ_TYPES, "model_requested", "model_replied")):
        match record:
            case r.ThreadCreated():
                project = project_of(record.checkout, record.cwd)
                created_ms = record.at if record.forked_from else 0
            case r.SettingsChanged(cwd=str(cwd)):
                project = project_of(record.checkout, cwd)
            case r.TurnQueued():
                senders[record.turn] = record.sender
            case r.ModelRequested():
                request = record
            case r.Billed() if request and (sender := senders.get(record.turn)):
                apart = isinstance(record, r.WebSearched | r.ReplyAbandoned)
                cause, missed = ("", 0) if apart else cache.check(request, sender, record)
                if record.at >= created_ms:
                    model, name = request.choice.model, sender_name(sender)
                    group = Group(day_of(record.at), project, model, name, cause)
                    groups[group].add(record.usage, record.cost_usd, missed)
        cache.change = CAUSES.get(record.type, cache.change)
    return groups


class _Cache:
    """Follows a thread's requests, to tell a miss from a provider that never caches."""

    def __init__(self) -> None:
        # What has happened to the history since the last reply.
        self.change = ""
        self._last: tuple[r.ModelRequested, Sender, r.Billed] | None = None
        self._caching: set[str] = set()

    def check(self, request: r.ModelRequested, sender: Sender, reply: r.Billed) -> tuple[str, int]:
        """Returns the cause of a miss, and the tokens that the cache would have served."""
        last, change, usage = self._last, self.change, reply.usage
        self._last, self.change = (request, sender, reply), ""
        if usage.cached or usage.cache_write:
            self._caching.add(request.choice.provider)
        if last is None or request.choice.provider not in self._caching:
            return "", 0
        earlier, earlier_sender, earlier_reply = last
        repeated = min(earlier_reply.usage.input, usage.input)
        if repeated < MIN_CACHED_TOKENS or usage.cached * 2 >= repeated:
            return "", 0
        if request.choice != earlier.choice:
            cause = "the model or its settings changed"
        elif sender != earlier_sender and "agent" in (sender.role, earlier_sender.role):
            cause = "another agent's task has a history of its own"
        elif request.prompt != earlier.prompt:
            cause = "the tools or base instructions changed"
        elif request.at - earlier.at > CACHE_LIFE_MS and not change:
            cause = "over five minutes passed between requests"
        else:
            cause = change or "the provider dropped it, as nothing had changed"
        return cause, repeated - usage.cached
