"""Chooses the provider and model of a turn, from config, the environment and running servers."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.home import Home
from tandem_server.core.config import Config
from tandem_server.core.conversation import ModelChoice
from tandem_server.core.errors import ConfigError, NeedsLogin
from tandem_server.models.adjustments import as_remembered
from tandem_server.models.endpoint import Endpoint, build_endpoint, origin_of
from tandem_server.models.facts import Facts, FactsCache, known_output_limit, known_window
from tandem_server.models.keys import Keys, SavedKey
from tandem_server.models.probe import ServedModel, named, on_own_network, served_models
from tandem_server.models.providers import BUILT_IN, Provider, load_provider, provider_ids
from tandem_server.models.request import WIRES

Env = Mapping[str, str]
Saved = Mapping[str, SavedKey]

REMEMBER_S = 60
SLOW_S = 0.5
MAX_REMEMBERED = 32
SMALL_WINDOW = 16_000
# Ollama is asked for at least this. A model's whole trained window would often not fit in memory.
OLLAMA_WINDOW = 32_768
LARGER_WINDOW = {
    "ollama": "Choose a model that was trained for a larger one.",
    "llamacpp": "Restart llama-server with a larger -c.",
    "lmstudio": "Load the model with a larger context length.",
}

# This holds what servers listed and when, by provider and URL.
_remembered: dict[tuple[str, str], tuple[float, list[ServedModel] | None]] = {}


class MissingKey(NeedsLogin):
    """The provider is known, but neither the sender's environment nor the home has its key."""


class Target(Struct, frozen=True):
    """The model that a turn uses, and where its requests go."""

    choice: ModelChoice
    endpoint: Endpoint
    context_window: int | None
    provider: Provider
    # These are warnings for the person.
    notes: tuple[str, ...] = ()
    # This is what the server has just said of the model, if it is quick to ask.
    served: ServedModel | None = None

    __repr__ = object.__repr__  # Its fields can hold secrets.

    @property
    def free(self) -> bool:
        """Returns True if the model runs on the person's own server."""
        return self.provider.local or bool(self.served and self.served.on_ollama)

    def needs_key_command(self, env: Env) -> bool:
        provider = self.provider
        return bool(provider.key_command) and not (provider.key_variable(env) or provider.saved_key)


class Catalog:
    """What a daemon knows of providers and models besides config and the environment."""

    def __init__(self, home: Home) -> None:
        self.keys = Keys(home)
        self.facts = FactsCache(home)

    async def with_command_key(
        self, target: Target, env: Env, command_env: Env, *, fresh: bool = False
    ) -> Target:
        """Adds the key that the provider's `key_command` prints when it runs in `command_env`."""
        provider = target.provider
        assert provider.key_command
        key = await self.keys.from_command(provider.id, provider.key_command, command_env, fresh)
        return replace(target, endpoint=build_endpoint(provider, env, key))

    async def aclose(self) -> None:
        await self.facts.aclose()


class FoundProvider(Struct, frozen=True):
    """A provider that can be used now, and its models."""

    provider: str
    name: str
    # This says why it was found, such as "OPENAI_API_KEY is set".
    source: str
    # The default model is first. There are none if a configured server lists none.
    models: tuple[str, ...]


async def resolve(
    config: Config, env: Env, catalog: Catalog | None = None, *, saved: Saved | None = None
) -> Target:
    """Chooses the provider and model, or raises ConfigError with the next step.

    It waits for no hosted provider, unless that provider's list is needed to choose the model.
    `saved` stands in for the home's keys, so that a key can be tried before it is saved.
    """
    saved = saved or (catalog.keys.saved() if catalog else {})
    if config.model_provider:
        provider = _load(config.model_provider, config, env, saved)
    else:
        provider = await _detect(config, env, saved)
    endpoint = build_endpoint(provider, env)
    if provider.lacks_key(env):
        raise _missing_key(provider, saved)
    model = config.model or next(iter(provider.models), None)
    served = None
    if model is None and provider.id == "azure":
        raise ConfigError("Set model in config.toml to the name of your Azure deployment.")
    if model is None:
        served = _default_model(provider, endpoint, await _served(endpoint))
        model = served.name
    elif provider.local or (catalog and on_own_network(endpoint)):
        served = named(model, await _served(endpoint))
    if served and served.on_ollama:
        provider = replace(provider, wire_api="ollama")
        endpoint = build_endpoint(provider, env)
    facts = catalog.facts.known(endpoint, model) if catalog else Facts()
    window = context_window(config, provider, model, served, facts)
    choice = _choice(provider, model, served, config)
    # The other formats need no limit, and some providers hold back credit for one that is stated.
    if WIRES[provider.wire_api].needs_limit and (
        limit := (served and served.max_output) or facts.max_output or known_output_limit(model)
    ):
        choice.options.setdefault("max_output_tokens", limit)
    if WIRES[provider.wire_api].sets_window:
        choice.options["num_ctx"] = window
    notes = _notes(provider, model, served, config) if served else ()
    return Target(as_remembered(choice, endpoint), endpoint, window, provider, notes, served)


def context_window(
    config: Config, provider: Provider, model: str, served: ServedModel | None, facts: Facts
) -> int | None:
    """Returns the model's window. Config comes first, but cannot exceed what the server allows."""
    listed, most = (served.window, served.max_window) if served else (None, None)
    if WIRES[provider.wire_api].sets_window:
        listed = max(listed or 0, OLLAMA_WINDOW)
    window = config.model_context_window or listed or facts.window or known_window(provider, model)
    return min(window, most) if window and most else window


async def discover(config: Config, env: Env, catalog: Catalog | None = None) -> list[FoundProvider]:
    """Returns every usable provider, with the configured one first and then in detection order."""
    saved = catalog.keys.saved() if catalog else {}
    ids = sorted(provider_ids(config), key=lambda each: each != config.model_provider)
    found = await asyncio.gather(*(_find(each, config, env, saved) for each in ids))
    return [each for each in found if each]


def key_variables(config: Config) -> frozenset[str]:
    """Returns the names of all variables that may hold a provider's key."""
    names = {name for provider in BUILT_IN.values() for name in provider.key_variables}
    for settings in config.model_providers.values():
        names.update(filter(None, (settings.env_key, *settings.env_http_headers.values())))
    return frozenset(names)


def _load(provider_id: str, config: Config, env: Env, saved: Saved) -> Provider:
    provider, key = load_provider(provider_id, config, env), saved.get(provider_id)
    with suppress(ConfigError):  # Choosing that provider reports its bad address.
        if key and key.origin == origin_of(provider):
            return replace(provider, saved_key=key.key)
    return provider


async def _served(endpoint: Endpoint, fresh: bool = False) -> list[ServedModel] | None:
    """Returns the models that a server lists, from memory if it was asked a moment ago."""
    key, asked_at = (endpoint.provider, endpoint.url("")), time.monotonic()
    if not fresh and key in _remembered and asked_at - _remembered[key][0] < REMEMBER_S:
        return _remembered[key][1]
    models = await served_models(endpoint)
    _remembered.pop(key, None)
    # A server that is down or empty is about to be mended, so it is asked again if that is quick.
    if models or (endpoint.provider not in LARGER_WINDOW and time.monotonic() - asked_at > SLOW_S):
        if len(_remembered) >= MAX_REMEMBERED:
            del _remembered[next(iter(_remembered))]
        _remembered[key] = time.monotonic(), models
    return models


async def _detect(config: Config, env: Env, saved: Saved) -> Provider:
    """Chooses a provider when config names none, by the keys and the running servers."""
    model = config.model
    providers = [_load(each, config, env, saved) for each in BUILT_IN]
    keyed = [each for each in providers if not each.local and _is_set_up(each, config, env)]
    preferred = [each for each in keyed if not (each.after_local and each.key_variable(env))]
    preferred.sort(key=lambda each: not each.key_variable(env))
    if preferred and not model:
        return preferred[0]
    # A provider that was moved to a gateway may serve a model of any name.
    serving = [each for each in preferred if model and each.names(model)]
    if serving := serving or [each for each in preferred if each.url_source]:
        return serving[0]
    local = [each for each in providers if each.local]
    answers = await asyncio.gather(*(_served(build_endpoint(each, env)) for each in local))
    running = {p.id: served for p, served in zip(local, answers, strict=True) if served is not None}
    usable = [
        *preferred,
        *(each for each in local if running.get(each.id)),
        *keyed,
        *(each for each in local if each.id in running),
    ]
    if model:
        owners = [each for each in local if named(model, running.get(each.id))]
        # A provider without a key is chosen too, so that the error names the key.
        unkeyed = (each for each in providers if not (each.after_local and running))
        if owners := owners or [each for each in (*keyed, *unkeyed) if each.names(model)]:
            return owners[0]
    if usable:
        return usable[0]
    raise _nothing_found(config, providers)


def _is_set_up(provider: Provider, config: Config, env: Env) -> bool:
    """Returns True if the person has set the provider up. A built-in key command does not count."""
    named_in_config = provider.id in (config.model_provider, *config.model_providers)
    has_key = provider.key_variable(env) or provider.saved_key
    return bool(provider.base_url and (has_key or (provider.key_command and named_in_config)))


def _default_model(
    provider: Provider, endpoint: Endpoint, served: list[ServedModel] | None
) -> ServedModel:
    if served and (provider.local or len(served) == 1):
        return served[0]
    where = f"{provider.name} at {endpoint.origin}"
    if served:
        names = ", ".join(repr(each.name) for each in served[:10])
        raise ConfigError(f"{where} has several models. Set model in config.toml, such as {names}.")
    if served is None:
        raise ConfigError(
            f"{where} did not list its models. Start it, correct "
            f"model_providers.{provider.id}.base_url, or set model in config.toml."
        )
    fetch = " with `ollama pull`" if provider.id == "ollama" else ""
    raise ConfigError(f"{where} has no chat model. Add one that can call tools{fetch}.")


def _choice(
    provider: Provider, model: str, served: ServedModel | None, config: Config
) -> ModelChoice:
    settings, options = provider.settings, WIRES[provider.wire_api].options(provider.id, model)
    images = settings.supports_images
    if images is None and served:
        images = served.images
    if images is not None:
        options["text_only"] = not images
    if config.model_max_output_tokens:
        options["max_output_tokens"] = config.model_max_output_tokens
    if settings.extra_body:
        options["extra_body"] = settings.extra_body
    return ModelChoice(
        provider=provider.id,
        wire_api=provider.wire_api,
        model=model,
        effort=config.model_reasoning_effort or None,
        options=options,
    )


def _notes(provider: Provider, model: str, served: ServedModel, config: Config) -> tuple[str, ...]:
    notes, size = [], served.max_window
    if served.tools is False:
        notes.append(f"{provider.name} says that {model} cannot call tools. Choose one that can.")
    advice = LARGER_WINDOW.get(
        "ollama" if served.on_ollama else provider.id, "Restart the server with a larger one."
    )
    if size and size < (config.model_context_window or 0):
        notes.append(
            f"{provider.name} gives {model} a window of only {size} tokens, which is used in place "
            f"of model_context_window. {advice}"
        )
    elif size and size < SMALL_WINDOW:
        notes.append(f"{provider.name} gives {model} a window of only {size} tokens. {advice}")
    elif provider.id == "lmstudio" and not served.loaded:
        notes.append(
            f"{provider.name} has not loaded {model}, and its default window may be too small. "
            f"{advice}"
        )
    return tuple(notes)


async def _find(provider_id: str, config: Config, env: Env, saved: Saved) -> FoundProvider | None:
    with suppress(ConfigError):  # Choosing that provider reports it.
        provider = _load(provider_id, config, env, saved)
        if provider.lacks_key(env) or (
            provider.key_command and not _is_set_up(provider, config, env)
        ):
            return None
        endpoint, models = build_endpoint(provider, env), provider.models
        if not (models and (source := provider.key_source(env))):
            source = f"running at {endpoint.origin}" if provider.local else "in config.toml"
        # Azure lists the models that could be deployed, but a request names a deployment.
        if not models and provider_id != "azure":
            models = tuple(each.name for each in await _served(endpoint, fresh=True) or ())
        if provider.local and not models:
            return None
        if config.model and provider_id == config.model_provider:
            models = tuple(dict.fromkeys((config.model, *models)))
        return FoundProvider(provider_id, provider.name, source, models)
    return None


def _missing_key(provider: Provider, saved: Saved) -> MissingKey:
    problem = f"{provider.name} has no key."
    if key := saved.get(provider.id):
        problem = (
            f"{provider.name}'s saved key is for {key.origin}, so it is not sent to "
            f"{origin_of(provider)} ({provider.url_source or 'its present address'})."
        )
    return MissingKey(
        f"{problem} Run `tandem login {provider.id}`, "
        f"export {' or '.join(provider.key_variables)}, "
        f"or change model_providers.{provider.id}.env_key in config.toml."
    )


def _nothing_found(config: Config, providers: list[Provider]) -> ConfigError:
    keys = ", ".join(p.key_variables[0] for p in providers if p.key_variables and not p.local)
    servers = ", ".join(f"{p.name} ({p.url_variable})" for p in providers if p.local)
    custom = [each for each in config.model_providers if each not in BUILT_IN]
    step = f'set model_provider = "{custom[0]}"' if custom else "define a [model_providers.NAME]"
    return NeedsLogin(
        "No model is set up. Do one of these:\n"
        "  - run `tandem login` and paste a key\n"
        f"  - export one of {keys}\n"
        f"  - start a local server (the variable gives another address): {servers}\n"
        f"  - {step} in config.toml (see docs/models.md)\n"
        "To see Tandem work without a model, run `tandem demo`."
    )
