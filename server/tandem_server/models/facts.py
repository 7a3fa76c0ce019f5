"""Finds out a model's window, output limit and price, and works out what a reply cost.

The sources are the provider's list of models, the table that `genai-prices` ships, and the sizes of
known families. They are read in the background, and what is learned is kept in the home.
"""

import asyncio
import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from msgspec import Struct
from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError

from tandem_protocol.home import Home
from tandem_server.core.config import Prices
from tandem_server.core.conversation import Usage
from tandem_server.core.errors import StorageError
from tandem_server.core.files import replace_file
from tandem_server.models.endpoint import Endpoint
from tandem_server.models.probe import is_nearby, named, served_models
from tandem_server.models.providers import BUILT_IN, Provider

FRESH_S = 24 * 3600
RETRY_S = 600
LIST_TIMEOUT_S = 10
# A reply that comes sooner than this after the list was asked for waits out the rest, at most.
LIST_GRACE_S = 0.5
# Importing the table competes with the event loop, so the request gets this long to leave first.
HEAD_START_S = 0.25
MAX_MODELS = 200

# These serve until a list or the table tells of the model. Too small a window only compacts early.
CONTEXT_WINDOWS = {
    r"gpt-[5-9]": 272_000,
    r"claude-": 200_000,
    r"gemini-": 1_000_000,
    r"deepseek-|grok-|kimi-": 128_000,
}
CLAUDE_OUTPUT_TOKENS = {r"claude-opus-4(-[01]|-2025|$)": 32_000, r"claude-[a-z]+-\d": 64_000}


if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# Only their makers run these, so any other server that has one is a gateway to the maker. A model
# with open weights has another window and price on each server.
MAKERS = {r"claude-": "anthropic", r"gpt-\d|o\d": "openai", r"gemini-": "google", r"grok-": "x-ai"}
# From GPT-5 on, OpenAI keeps this much of the window for the reply.
GPT_OUTPUT_TOKENS = 128_000
# These are the table's names for the fields of `Prices`.
TABLE_KEYS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
}


def cost_at(prices: Prices, usage: Usage) -> float:
    """Returns the cost in US dollars, at prices for a million tokens."""
    cached = prices.input if prices.cached_input is None else prices.cached_input
    written = prices.input if prices.cache_write is None else prices.cache_write
    fresh = max(0, usage.input - usage.cached - usage.cache_write)
    return (
        fresh * prices.input
        + usage.cached * cached
        + usage.cache_write * written
        + usage.output * prices.output
    ) / 1e6


class FlatEntry(BaseModel, frozen=True):
    """What the table says of a model for the next day. With it, a daemon need not load that."""

    window: PositiveInt | None = None
    prices: Prices
    # A prompt with more tokens than this has other prices.
    max_input: int | None = None
    # This is in Unix seconds.
    expires_at: float

    def covers(self, input_tokens: int) -> bool:
        fits = self.max_input is None or input_tokens <= self.max_input
        return fits and time.time() < self.expires_at

    def cost(self, usage: Usage) -> float:
        return cost_at(self.prices, usage)


class TableEntry(Struct, frozen=True):
    """One model of the table. Its price can depend on the date, the hour and the prompt's size."""

    model: "ModelInfo"

    @property
    def window(self) -> int | None:
        window = self.model.context_window
        if window and window > 3 * GPT_OUTPUT_TOKENS and re.search(r"gpt-[5-9]", self.model.id):
            return window - GPT_OUTPUT_TOKENS
        return window

    def cost(self, usage: Usage) -> float | None:
        import genai_prices  # `look_up` has loaded it.

        prices = self.model.get_prices(datetime.now(UTC))
        if prices.input_mtok is None and not self.model.id.endswith(":free"):
            return None
        counts = genai_prices.Usage(
            input_tokens=max(usage.input, usage.cached + usage.cache_write),
            cache_read_tokens=usage.cached,
            cache_write_tokens=usage.cache_write,
            output_tokens=usage.output,
        )
        return float(prices.calc_price(counts)["total_price"])

    def flat(self) -> FlatEntry | None:
        """Returns the entry as plain rates, unless they vary within a day or come with a fee."""
        from genai_prices.types import TieredPrices, TimeOfDateConstraint

        now, dated = datetime.now(UTC), self.model.prices
        until, prices = now + timedelta(seconds=FRESH_S), self.model.get_prices(now)
        hourly = isinstance(dated, list) and any(
            isinstance(each.constraint, TimeOfDateConstraint) for each in dated
        )
        if hourly or prices.requests_kcount or self.model.get_prices(until) != prices:
            return None
        rates: dict[str, float] = {}
        tier_starts: list[int] = []
        for name, key in TABLE_KEYS.items():
            if isinstance(rate := getattr(prices, key), TieredPrices):
                tier_starts += (tier.start for tier in rate.tiers)
                rate = rate.base
            if rate is not None:
                rates[name] = float(rate)
        if not rates.keys() >= {"input", "output"}:
            return None
        return FlatEntry(
            window=self.window or None,
            prices=Prices(**rates),
            max_input=min(tier_starts, default=None),
            expires_at=until.timestamp(),
        )


Entry = TableEntry | FlatEntry | None


def look_up(endpoint: Endpoint, model: str) -> TableEntry | None:
    """Finds a model in the table. Blocks, and imports the table only if it may have the model."""
    name = model.rpartition("/")[2]
    maker = next((maker for start, maker in MAKERS.items() if re.match(start, name)), None)
    if maker is None and is_nearby(endpoint):
        return None
    from genai_prices.data_snapshot import get_snapshot

    table = get_snapshot()
    host = "aws" if endpoint.provider == "bedrock" else None
    url = endpoint.origin + endpoint.base.path
    ways = [(model, host, url), (name, host, url), *([(name, maker, None)] if maker else [])]
    for reference, provider_id, provider_url in ways:
        try:
            found = table.find_provider_model(reference, None, provider_id, provider_url)
        except LookupError:
            continue
        return TableEntry(found[1])
    return None


class Facts(BaseModel, frozen=True):
    """What is known of one model at one address. A field is None if no source gave it."""

    window: PositiveInt | None = None
    max_output: PositiveInt | None = None
    # These come from the provider's list.
    prices: Prices | None = None
    from_table: FlatEntry | None = None
    # The table lacked the model. It is not loaded for it again until this time, in Unix seconds.
    not_in_table_until: float = 0
    # The provider's list is asked for again after this time.
    expires_at: float = 0


CACHE = TypeAdapter(dict[str, Facts])


class _Lookup(Struct, frozen=True):
    table: asyncio.Task[Entry]
    listing: asyncio.Task[None]
    started_at: float
    replied: asyncio.Event


class FactsCache:
    """Learns facts about models in the background, and keeps them in a file in the home."""

    def __init__(self, home: Home) -> None:
        self._path = home.models
        self._lookups: dict[str, _Lookup] = {}
        self._saving = asyncio.Lock()
        try:
            self._known = CACHE.validate_json(self._path.read_bytes())
        except (OSError, ValidationError):  # It is a cache, and fills again.
            self._known = {}

    def known(self, endpoint: Endpoint, model: str) -> Facts:
        """Returns what is known now, without waiting. Expired facts serve until newer ones come."""
        return self._known.get(_name(endpoint, model)) or Facts()

    def learn(self, endpoint: Endpoint, model: str, *, listed: bool) -> None:
        """Starts to find out what is missing or old. `listed` says that the list was just read."""
        name = _name(endpoint, model)
        earlier = self._lookups.get(name)
        fresh = time.time() < self.known(endpoint, model).expires_at
        if earlier and (fresh or listed or not earlier.listing.done()):
            return
        for each, lookup in list(self._lookups.items())[:-MAX_MODELS]:
            if lookup.listing.done():
                del self._lookups[each]
        replied = asyncio.Event()
        table = asyncio.create_task(self._from_table(endpoint, model, replied))
        listing = asyncio.create_task(self._update(endpoint, model, table, not (fresh or listed)))
        self._lookups[name] = _Lookup(table, listing, time.monotonic(), replied)

    async def wait_for(
        self, endpoint: Endpoint, model: str, *, patient: bool, input_tokens: int = 0
    ) -> Entry:
        """Waits for the lookup after a reply, and returns the table's entry for such a prompt.

        With `patient`, it also waits for a slow list if the table lacks the model.
        """
        if (lookup := self._lookups.get(_name(endpoint, model))) is None:
            return None
        lookup.replied.set()
        entry = await asyncio.shield(lookup.table)
        if not lookup.listing.done():
            grace_s = max(0, lookup.started_at + LIST_GRACE_S - time.monotonic())
            await asyncio.wait([lookup.listing], timeout=None if patient and not entry else grace_s)
        if flat := self._flat(endpoint, model, input_tokens):
            return flat
        if isinstance(entry, FlatEntry):
            return await asyncio.to_thread(look_up, endpoint, model)
        return entry

    async def aclose(self) -> None:
        tasks = [task for each in self._lookups.values() for task in (each.table, each.listing)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _flat(self, endpoint: Endpoint, model: str, input_tokens: int) -> FlatEntry | None:
        flat = self.known(endpoint, model).from_table
        return flat if flat and flat.covers(input_tokens) else None

    async def _from_table(self, endpoint: Endpoint, model: str, replied: asyncio.Event) -> Entry:
        if flat := self._flat(endpoint, model, 0):
            return flat
        if time.time() < self.known(endpoint, model).not_in_table_until:
            return None
        with suppress(TimeoutError):
            await asyncio.wait_for(replied.wait(), HEAD_START_S)
        return await asyncio.to_thread(look_up, endpoint, model)

    async def _update(
        self, endpoint: Endpoint, model: str, table: asyncio.Task[Entry], ask: bool
    ) -> None:
        before = facts = self.known(endpoint, model)
        if ask:
            models = await served_models(endpoint, LIST_TIMEOUT_S)
            if row := named(model, models):
                facts = Facts(window=row.window, max_output=row.max_output, prices=row.prices)
            expires_at = time.time() + (RETRY_S if models is None else FRESH_S)
            facts = facts.model_copy(update={"expires_at": expires_at})
        if entry := await table:
            flat = entry.flat() if isinstance(entry, TableEntry) else entry
            window = facts.window or entry.window
            facts = facts.model_copy(update={"window": window, "from_table": flat})
        elif time.time() >= before.not_in_table_until:
            facts = facts.model_copy(update={"not_in_table_until": time.time() + FRESH_S})
        if facts != before:
            self._known.pop(name := _name(endpoint, model), None)
            self._known = dict([*self._known.items(), (name, facts)][-MAX_MODELS:])
            await self._save()

    async def _save(self) -> None:
        async with self._saving:
            content = CACHE.dump_json(self._known, indent=2, exclude_none=True)
            with suppress(StorageError):  # The next daemon asks again.
                await asyncio.to_thread(replace_file, self._path, content)


def _name(endpoint: Endpoint, model: str) -> str:
    """Returns a model's key in the cache. It leaves out the URL's query, which can hold a key."""
    return f"{endpoint.origin}{endpoint.base.path} {model}"


def known_window(provider: Provider, model: str) -> int | None:
    """Returns the usual window of the model's family, if a built-in hosted provider serves it."""
    # Another server can run a model of the same name with any window.
    if provider.local or provider.id not in BUILT_IN:
        return None
    return _by_family(CONTEXT_WINDOWS, model)


def known_output_limit(model: str) -> int | None:
    return _by_family(CLAUDE_OUTPUT_TOKENS, model)


def _by_family(sizes: dict[str, int], model: str) -> int | None:
    return next((size for name, size in sizes.items() if re.search(rf"\b{name}", model)), None)
