"""Windows, output limits and prices: from a provider's list, from the table, and from the cache."""

import asyncio
import re
import subprocess
import sys

import pytest

from tandem_protocol.home import Home
from tandem_server.core.config import Config
from tandem_server.core.conversation import Usage
from tandem_server.models.catalog import Catalog, resolve
from tandem_server.models.facts import FactsCache, look_up
from tandem_server.models.probe import served_models
from tandem_server.models.providers import BUILT_IN

ENV = {name: "k" for each in BUILT_IN.values() for name in each.key_variables} | {
    "AWS_REGION": "us-east-1",
    "GOOGLE_CLOUD_PROJECT": "p",
}


async def entry_of(provider, model, url=None):
    """Resolving a hosted provider sends nothing."""
    providers = {provider: {"base_url": url}} if url else {}
    config = Config(model=model, model_provider=provider, model_providers=providers)
    target = await resolve(config, ENV)
    return look_up(target.endpoint, model)


async def test_the_table_prices_every_model_that_is_offered():
    offered = [(each.id, model) for each in BUILT_IN.values() for model in each.models]
    offered.remove(("openrouter", "openrouter/auto"))  # Each reply says what it cost.

    for provider, model in offered:
        entry = await entry_of(provider, model)
        assert entry and entry.cost(Usage(input=1000, cached=10, cache_write=10, output=10)), model


async def test_the_table_gives_true_windows_and_prices_cached_tokens_apart():
    claude = await entry_of("anthropic", "claude-sonnet-5-6")
    usage = Usage(input=3_000_000, cached=1_000_000, cache_write=1_000_000, output=1_000_000)

    assert claude.window == 1_000_000
    assert claude.cost(usage) == pytest.approx(2 + 0.1 + 2.5 + 10)
    assert (await entry_of("deepseek", "deepseek-v4-pro")).window == 1_000_000
    assert (await entry_of("openai", "gpt-5")).window == 272_000


async def test_another_server_is_priced_by_its_address_or_as_a_gateway_to_a_closed_model():
    assert await entry_of("mine", "openai/gpt-oss-120b", "https://api.groq.com/openai/v1")
    assert await entry_of("mine", "anthropic/claude-opus-5-6", "https://gateway.invalid")
    assert not await entry_of("mine", "deepseek-v4-pro", "https://gateway.invalid")
    assert not await entry_of("openai", "gpt-oss-120b", "https://gateway.invalid")


def test_the_table_is_not_imported_on_the_way_to_a_request(tmp_path):
    program = """
import asyncio, pathlib, sys
from tandem_protocol.home import Home
from tandem_server.core.config import Config
from tandem_server.models.catalog import Catalog, resolve
catalog = Catalog(Home(pathlib.Path(sys.argv[1])))
target = asyncio.run(resolve(Config(), {"ANTHROPIC_API_KEY": "k"}, catalog))
print(target.context_window, "genai_prices" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]) == b"200000 False\n"


async def test_each_vendors_list_is_read_and_nonsense_is_passed_over(line, scripted):
    routed = {
        "context_length": 9,
        "top_provider": {"context_length": 1, "max_completion_tokens": 2},
    }
    scripted.models = [
        {"id": "openrouter", **routed, "pricing": {"prompt": "0.000003", "completion": "0.00001"}},
        {"id": "anthropic", "max_input_tokens": 1, "max_tokens": 2},
        {"id": "groq", "context_window": 1, "max_completion_tokens": 2},
        {"id": "mistral", "max_context_length": 1},
        {"id": "auto", "context_length": 1, "pricing": {"prompt": "-1", "completion": "-1"}},
        {"id": "per-million", "context_length": 1, "pricing": {"prompt": 3, "completion": 9}},
        {"id": "odd", "context_length": 1, "max_tokens": "x", "pricing": ["free"]},
    ]

    models = await served_models((await line.target()).endpoint)

    assert [(each.window, each.max_output) for each in models] == [(1, 2)] * 3 + [(1, None)] * 4
    assert [each.name for each in models if each.prices] == ["openrouter"]
    assert (models[0].prices.input, models[0].prices.output) == pytest.approx((3, 10))


async def test_what_the_list_said_is_kept_in_the_home_under_config(scripted, tmp_path):
    scripted.models = [{"id": "claude-new-9", "max_input_tokens": 500_000, "max_tokens": 99_000}]
    # This spelling of loopback is not among those that are asked ahead of a turn.
    url = scripted.base_url.replace("127.0.0.1", "[::ffff:127.0.0.1]") + "?key=hunter2"
    providers = {"mine": {"base_url": url, "wire_api": "anthropic"}}
    config = Config(model="claude-new-9", model_provider="mine", model_providers=providers)

    async def limits(config):
        target = await resolve(config, {}, Catalog(Home(tmp_path)))
        return target.context_window, target.choice.options["max_output_tokens"]

    (tmp_path / "models.json").write_text("{ torn")
    assert await limits(config) == (None, 64_000)
    catalog = Catalog(Home(tmp_path))
    endpoint = (await resolve(config, {}, catalog)).endpoint
    catalog.facts.learn(endpoint, "claude-new-9", listed=False)
    await catalog.facts.wait_for(endpoint, "claude-new-9", patient=True)

    assert await limits(config) == (500_000, 99_000)
    chosen = {"model_context_window": 600_000, "model_max_output_tokens": 7}
    assert await limits(config.model_copy(update=chosen)) == (600_000, 7)
    assert "hunter2" not in (tmp_path / "models.json").read_text()


async def test_a_flat_entry_costs_what_the_table_does_and_only_where_it_may():
    usage, flats = Usage(input=9000, cached=3000, cache_write=2000, output=500), 0
    for provider in BUILT_IN.values():
        for model in provider.models:
            if (entry := await entry_of(provider.id, model)) and (flat := entry.flat()):
                flats += 1
                assert flat.cost(usage) == pytest.approx(entry.cost(usage)), model

    assert flats > 3
    assert (await entry_of("deepseek", "deepseek-chat")).flat() is None  # It is cheaper at night.
    tiered = (await entry_of("openai", "gpt-5.5")).flat()
    assert tiered.covers(272_000) and not tiered.covers(272_001)
    assert not tiered.model_copy(update={"expires_at": 0}).covers(1)


async def saved_cache(home):
    cache = home / "models.json"
    async with asyncio.timeout(30):
        while not cache.exists():  # Saving sends no event.
            await asyncio.sleep(0.01)
    return cache


async def test_a_model_that_the_table_lacks_is_not_looked_up_again_for_a_day(tmp_path):
    endpoint = (await resolve(Config(model="gpt-5.5", model_provider="openai"), ENV)).endpoint

    async def entry(model):
        facts = FactsCache(Home(tmp_path))
        facts.learn(endpoint, model, listed=True)
        return await facts.wait_for(endpoint, model, patient=True)

    assert await entry("unheard-of") is None
    cache = await saved_cache(tmp_path)
    cache.write_text(cache.read_text().replace("unheard-of", "gpt-5.5"))
    assert await entry("gpt-5.5") is None

    cache.write_text(re.sub(r'(?<=_until": )[\d.]+', "1", cache.read_text()))
    assert await entry("gpt-5.5")


async def test_a_later_daemon_reads_the_table_only_for_a_prompt_past_the_first_tier(tmp_path):
    endpoint = (await resolve(Config(model="gpt-5.5", model_provider="openai"), ENV)).endpoint

    async def price(tokens):
        facts = FactsCache(Home(tmp_path))
        facts.learn(endpoint, "gpt-5.5", listed=True)
        entry = await facts.wait_for(endpoint, "gpt-5.5", patient=True, input_tokens=tokens)
        return entry.cost(Usage(input=tokens)) * 1e6 / tokens

    assert await price(1000) == pytest.approx(5)
    cache = await saved_cache(tmp_path)
    cache.write_text(cache.read_text().replace('"input": 5.0', '"input": 7.0'))

    assert await price(1000) == pytest.approx(7)
    assert await price(300_000) == pytest.approx(10)
