"""Finds models, tries one, and saves or removes a provider's key."""

import asyncio
from contextlib import aclosing, suppress

from msgspec.structs import replace

from tandem_protocol.methods import models as m
from tandem_server.core.config import Config
from tandem_server.core.config_files import home_config
from tandem_server.core.conversation import Message, Prompt, Text
from tandem_server.core.errors import ConfigError
from tandem_server.models.catalog import Target, discover, resolve
from tandem_server.models.endpoint import origin_of
from tandem_server.models.errors import ModelError
from tandem_server.models.events import Finished, Retrying
from tandem_server.models.keys import SavedKey, pasted_key
from tandem_server.models.providers import load_provider, provider_ids
from tandem_server.models.request import encode_request
from tandem_server.policy.environment import safe_environment
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import setup_at
from tandem_server.rpc.router import handles

CHECK = Prompt("Answer in one word.", (), [Message("Say ready.")], "check")
LOGIN_CHECK_S = 20


async def list_models(caller: Caller, _: m.ModelList) -> m.Models:
    config = await asyncio.to_thread(home_config, caller.daemon.home)
    default, catalog = None, caller.daemon.services.catalog
    with suppress(ConfigError):
        choice = (await resolve(config, caller.env, catalog)).choice
        default = choice.provider, choice.model
    return m.Models(
        data=[
            m.Model(
                id=model,
                model=model,
                display_name=model,
                description=f"{found.name}: {found.source}",
                is_default=(found.provider, model) == default,
                default_reasoning_effort=config.model_reasoning_effort or "default",
                model_provider=found.provider,
            )
            for found in await discover(config, caller.env, catalog)
            for model in found.models
        ]
    )


async def check_model(caller: Caller, request: m.ModelCheck) -> m.ModelAnswer:
    config = await asyncio.to_thread(home_config, caller.daemon.home)
    keys = {name: value for name, value in request if value}
    catalog = caller.daemon.services.catalog
    target = await resolve(config.model_copy(update=keys), caller.env, catalog)
    if target.needs_key_command(caller.env):
        setup = await asyncio.to_thread(setup_at, caller, caller.env.get("PWD") or "/")
        home = caller.daemon.home
        safe_env = await asyncio.to_thread(
            safe_environment, home, setup.project, setup.authority, caller.env
        )
        # A check starts from a fresh key, since the person may just have renewed it.
        target = await catalog.with_command_key(target, caller.env, safe_env.env, fresh=True)
    choice = target.choice
    text = await _answer(caller, target)
    return m.ModelAnswer(model=choice.model, model_provider=choice.provider, text=text)


async def _answer(caller: Caller, target: Target) -> str:
    stream = caller.daemon.services.models.stream(target, encode_request(target.choice, CHECK))
    text = ""
    try:
        async with aclosing(stream):
            async for event in stream:
                # A person is waiting.
                if isinstance(event, Retrying) and (event.attempt > 1 or event.delay_s > 5):
                    raise event.error
                if isinstance(event, Finished):
                    text = "".join(part.text for part in event.parts if isinstance(part, Text))
    except ModelError as error:
        if not error.adjusted:
            raise
        return await _answer(caller, replace(target, choice=error.adjusted))
    return text


async def list_providers(caller: Caller, _: m.ProviderList) -> m.Providers:
    config = await asyncio.to_thread(home_config, caller.daemon.home)
    saved = caller.daemon.services.catalog.keys.saved()
    providers = []
    # A provider that has left config.toml may still have a key to remove.
    for each in dict.fromkeys([*provider_ids(config), *saved]):
        row = m.Provider(
            id=each, name=each, saved_for=saved[each].origin if each in saved else None
        )
        try:
            provider = load_provider(each, config, caller.env)
            row.name, row.local = provider.name, provider.local
            row.key_variable = provider.key_variable(caller.env)
            row.origin = origin_of(provider)
        except ConfigError as error:
            row.problem = str(error)
        providers.append(row)
    return m.Providers(data=providers)


async def log_in(caller: Caller, request: m.Login) -> m.LoggedIn:
    config = await asyncio.to_thread(home_config, caller.daemon.home)
    catalog = caller.daemon.services.catalog
    provider = load_provider(request.provider, config, caller.env)
    key = SavedKey(key=pasted_key(request.key), origin=origin_of(provider))
    warnings = await _try_key(caller, config, provider.id, key) if request.check else []
    await asyncio.to_thread(catalog.keys.save, provider.id, key)
    if variable := provider.key_variable(caller.env):
        warnings.append(f"{variable} is set, and is used ahead of the saved key. Unset it.")
    is_default = False
    with suppress(ConfigError):
        is_default = (await resolve(config, caller.env, catalog)).provider.id == provider.id
    return m.LoggedIn(is_default=is_default, warnings=warnings)


async def _try_key(caller: Caller, config: Config, provider: str, key: SavedKey) -> list[str]:
    """Raises if the key is refused. Any other failure says nothing of the key, and is a warning."""
    hidden = load_provider(provider, config, caller.env).key_variables
    env = {name: value for name, value in caller.env.items() if name not in hidden}
    if provider != config.model_provider:
        config = config.model_copy(update={"model_provider": provider, "model": None})
    try:
        async with asyncio.timeout(LOGIN_CHECK_S):
            target = await resolve(config, env, saved={provider: key})
            endpoint = replace(target.endpoint, key_name="that the whole key was pasted")
            await _answer(caller, replace(target, endpoint=endpoint))
    except (ConfigError, ModelError, TimeoutError) as error:
        if isinstance(error, ModelError) and error.kind == "unauthorized":
            raise ConfigError(f"The key was not saved. {error}") from None
        return [f"The key could not be checked. {str(error) or 'The provider did not answer.'}"]
    return []


async def log_out(caller: Caller, request: m.Logout) -> m.LoggedOut:
    keys = caller.daemon.services.catalog.keys
    if removed := request.provider in keys.saved():
        await asyncio.to_thread(keys.save, request.provider, None)
    return m.LoggedOut(removed=removed)


HANDLERS = [
    handles(m.ModelList, list_models),
    handles(m.ModelCheck, check_model),
    handles(m.ProviderList, list_providers),
    handles(m.Login, log_in),
    handles(m.Logout, log_out),
]
