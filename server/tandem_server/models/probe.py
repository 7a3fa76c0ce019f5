"""Asks a server which models it has, and what their limits and prices are."""

import asyncio
import re
from typing import Any

import aiohttp
from msgspec import Struct

from tandem_server.core.config import Prices
from tandem_server.models.endpoint import Endpoint
from tandem_server.models.wire import Json, clean_all, dumps, loads, tokens

TIMEOUT_S = 2
MAX_ANSWER_BYTES = 8 << 20
# Ollama describes one model per request.
MAX_DESCRIBED = 32
THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
PRIVATE_HOST = r"(10|192\.168|172\.(1[6-9]|2\d|3[01]))\.[\d.]+|[\w-]+|.+\.(local|lan|internal)"
# Servers that people run themselves list these as a model's `owned_by`.
LM_STUDIO_OWNER = "organization_owner"
SELF_HOSTED_OWNERS = (LM_STUDIO_OWNER, "llamacpp", "vllm")
# Servers list the size with which a model was started at these paths. No request can exceed it.
FIXED_WINDOWS = (("meta", "n_ctx"), ("max_model_len",))
WINDOWS = (
    ("top_provider", "context_length"),  # OpenRouter's plain field is its largest host's.
    ("max_input_tokens",),
    ("context_length",),
    ("context_window",),
    ("max_context_length",),
)
OUTPUT_LIMITS = (
    ("top_provider", "max_completion_tokens"),
    ("max_completion_tokens",),
    ("max_output_tokens",),
    ("max_tokens",),
)
# These are the names of OpenRouter's prices, which are for one token.
PRICE_FIELDS = {
    "input": "prompt",
    "output": "completion",
    "cached_input": "input_cache_read",
    "cache_write": "input_cache_write",
}
# A higher price for a million tokens means that the list counts in another unit.
MAX_PRICE_USD = 2000


class ServedModel(Struct):
    """What a server says of one of its models. A field is None if the server did not say."""

    name: str
    window: int | None = None
    loaded: bool = False
    tools: bool | None = None
    images: bool | None = None
    max_output: int | None = None
    prices: Prices | None = None
    # No request can have more. It is the server's size at its start, or Ollama's trained maximum.
    max_window: int | None = None
    on_ollama: bool = False
    self_hosted: bool = False


async def served_models(
    endpoint: Endpoint, timeout_s: float = TIMEOUT_S
) -> list[ServedModel] | None:
    """Returns a server's models with the best default first, or None if no model server answers."""
    timeout = aiohttp.ClientTimeout(total=timeout_s)
    async with aiohttp.ClientSession(headers=endpoint.headers, timeout=timeout) as session:
        server = _Server(session, endpoint)
        url = endpoint.url("/models")
        if "anthropic-version" in endpoint.headers and not endpoint.base.query:
            url += "?limit=1000"  # A page has 20 models by default.
        listing = await server.ask(url)
        if "data" not in listing:
            return None
        rows = _rows(listing, "data", "id")
        models = {k: _from_row(k, row) for k, row in rows.items() if "embed" not in k.lower()}
        match endpoint.provider:
            case "ollama":
                await server.describe_ollama(models)
            case "llamacpp":
                await server.describe_llamacpp(models)
            case "lmstudio":
                await server.describe_lmstudio(models)
            case _ if LM_STUDIO_OWNER in (row.get("owned_by") for row in rows.values()):
                await server.describe_lmstudio(models)
            case _ if on_own_network(endpoint) and await server.is_ollama():
                await server.describe_ollama(models)
    return sorted(models.values(), key=lambda model: (model.tools is False, not model.loaded))


def named(model: str, served: list[ServedModel] | None) -> ServedModel | None:
    return next((each for each in served or () if each.name in (model, f"{model}:latest")), None)


def is_nearby(endpoint: Endpoint) -> bool:
    """Returns True if the server is on this machine or on Ollama's port, and so is quick to ask."""
    return endpoint.base.port == 11434 or endpoint.base.hostname in THIS_MACHINE


def on_own_network(endpoint: Endpoint) -> bool:
    host = endpoint.base.hostname or ""
    return is_nearby(endpoint) or re.fullmatch(PRIVATE_HOST, host) is not None


def _from_row(name: str, row: Json) -> ServedModel:
    fixed = _size(row, FIXED_WINDOWS)
    return ServedModel(
        name,
        window=fixed or _size(row, WINDOWS),
        max_window=fixed,
        max_output=_size(row, OUTPUT_LIMITS),
        prices=_prices(row),
        self_hosted=row.get("owned_by") in SELF_HOSTED_OWNERS,
    )


def _rows(answer: Json, key: str, name: str) -> dict[str, Json]:
    rows = answer[key] if isinstance(answer.get(key), list) else []
    return {r[name]: r for r in rows if isinstance(r, dict) and isinstance(r.get(name), str)}


def _size(row: Json, paths: tuple[tuple[str, ...], ...]) -> int | None:
    return next((size for path in paths if (size := tokens(row, *path))), None)


def _prices(row: Json) -> Prices | None:
    """Returns a row's prices, or None if they are missing or negative, as a router's are."""
    try:
        listed = row["pricing"]
        prices = {
            name: float(listed[field]) * 1e6
            for name, field in PRICE_FIELDS.items()
            if listed.get(field) is not None
        }
        return Prices(**prices) if max(prices.values()) < MAX_PRICE_USD else None
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        return None


def _flag(answer: Json, table: str, key: str) -> bool | None:
    flags = answer.get(table)
    return bool(flags[key]) if isinstance(flags, dict) and key in flags else None


class _Server(Struct):
    session: aiohttp.ClientSession
    endpoint: Endpoint

    async def ask(self, url: str, body: Json | None = None) -> Json:
        """Returns the JSON answer, or `{}` on any failure. Another program may have the port."""
        method, data = ("POST", dumps(body)) if body else ("GET", None)
        route = self.endpoint.route
        try:
            async with self.session.request(
                method, url, data=data, proxy=route.proxy, ssl=route.tls, allow_redirects=False
            ) as response:
                raw = await read_at_most(response, MAX_ANSWER_BYTES)
            answer: Any = await asyncio.to_thread(lambda: clean_all(loads(raw)))
        except (aiohttp.ClientError, OSError, RecursionError, ValueError):
            return {}
        return answer if response.status == 200 and isinstance(answer, dict) else {}

    async def is_ollama(self) -> bool:
        """Asks for Ollama's list of loaded models, because other servers copy its version route."""
        return "models" in await self.ask(self.endpoint.root_url("/api/ps"))

    async def describe_ollama(self, models: dict[str, ServedModel]) -> None:
        for model in models.values():
            model.on_ollama = True
        described = list(models.values())[:MAX_DESCRIBED]
        running, *shown = await asyncio.gather(
            self.ask(self.endpoint.root_url("/api/ps")),
            *(self.ask(self.endpoint.root_url("/api/show"), {"model": m.name}) for m in described),
        )
        for model, details in zip(described, shown, strict=True):
            if isinstance(abilities := details.get("capabilities"), list):
                model.tools, model.images = "tools" in abilities, "vision" in abilities
            if size := re.search(r"num_ctx\s+([0-9]{1,9})", str(details.get("parameters"))):
                model.window = int(size[1])
            if isinstance(info := details.get("model_info"), dict):
                trained = f"{info.get('general.architecture')}.context_length"
                model.max_window = tokens(info, trained) or None
            if details.get("remote_host"):  # A cloud model's window takes no memory here.
                model.window = model.max_window
        for name, row in _rows(running, "models", "name").items():
            if name in models:
                model = models[name]
                model.loaded = True
                model.window = max(tokens(row, "context_length"), model.window or 0) or None

    async def describe_llamacpp(self, models: dict[str, ServedModel]) -> None:
        props = await self.ask(self.endpoint.root_url("/props"))
        for model in models.values():
            model.window = tokens(props, "default_generation_settings", "n_ctx") or model.window
            model.max_window = model.window
            model.images = _flag(props, "modalities", "vision")
            model.tools = _flag(props, "chat_template_caps", "supports_tools")

    async def describe_lmstudio(self, models: dict[str, ServedModel]) -> None:
        listing = await self.ask(self.endpoint.root_url("/api/v0/models"))
        for name, row in _rows(listing, "data", "id").items():
            if model := models.get(name):
                model.loaded = row.get("state") == "loaded"
                model.window = model.max_window = tokens(row, "loaded_context_length") or None
                model.images = row["type"] == "vlm" if "type" in row else None


async def read_at_most(response: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        return await response.content.readexactly(size)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
