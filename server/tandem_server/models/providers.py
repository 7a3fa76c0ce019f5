"""Lists the built-in providers, and applies config and the environment to them."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from tandem_server.core.config import Config, ProviderConfig
from tandem_server.core.conversation import WireApi
from tandem_server.core.errors import ConfigError

KEY_HEADERS = {"authorization", "api-key", "x-api-key"}


class Provider(Struct, frozen=True):
    """A service that serves models, with the changes that config and the environment make."""

    id: str
    name: str
    base_url: str
    wire_api: WireApi
    # The first of these that is set holds the key.
    key_variables: tuple[str, ...] = ()
    # The default model is first.
    models: tuple[str, ...] = ()
    # This matches the names of its models.
    model_pattern: str | None = None
    url_variable: str | None = None
    env_headers: Mapping[str, str] = field(default_factory=dict)
    # It runs on the person's machine, so it needs no key and can be asked what it runs.
    local: bool = False
    # Its variable is often set for other programs, so detection prefers a running local server.
    after_local: bool = False
    # A provider with no usual address makes its address from this variable.
    needs: str | None = None
    key_command: str | None = None
    # This is the key from `tandem login`, if it was saved for the provider's present address.
    saved_key: str = ""
    # This variable or config key moved it from its usual address.
    url_source: str | None = None
    settings: ProviderConfig = ProviderConfig.model_construct()

    __repr__ = object.__repr__  # Its fields can hold secrets.

    def key_variable(self, env: Mapping[str, str]) -> str | None:
        return next((name for name in self.key_variables if env.get(name, "").strip()), None)

    def key_source(self, env: Mapping[str, str]) -> str | None:
        """Says where its key comes from, in words for a person. Returns None if it has no key."""
        if variable := self.key_variable(env):
            return f"{variable} is set"
        if self.saved_key:
            return "logged in"
        return "key_command" if self.key_command else None

    def lacks_key(self, env: Mapping[str, str]) -> bool:
        settings = self.settings
        headers = {name.lower() for name in (*settings.http_headers, *settings.env_http_headers)}
        optional = (self.local or headers & KEY_HEADERS) and not settings.env_key
        return bool(self.key_variables) and not optional and not self.key_source(env)

    def names(self, model: str) -> bool:
        """Returns True if the model's name is one of this provider's."""
        matches = self.model_pattern and re.fullmatch(self.model_pattern, model)
        return bool(matches) or model in self.models


# Detection tries them in this order.
_BUILT_IN = (
    Provider(
        "openai",
        "OpenAI",
        "https://api.openai.com/v1",
        "responses",
        ("OPENAI_API_KEY",),
        ("gpt-6.2-sol", "gpt-6.3-astra", "gpt-6.1-terra", "gpt-6-luna"),
        r"(gpt-|o)\d[^:/]*|ft:.+",
        "OPENAI_BASE_URL",
        {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"},
    ),
    Provider(
        "anthropic",
        "Anthropic",
        "https://api.anthropic.com",
        "anthropic",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("claude-sonnet-5-6", "claude-opus-5-6", "claude-fable-5-2", "claude-haiku-5-5"),
        r"claude-[^:/]+",
        "ANTHROPIC_BASE_URL",
    ),
    Provider(
        "openrouter",
        "OpenRouter",
        "https://openrouter.ai/api/v1",
        "chat",
        ("OPENROUTER_API_KEY",),
        ("openrouter/auto",),
        r"[\w-]+/[^/]+",
    ),
    Provider(
        "gemini",
        "Gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "chat",
        ("GEMINI_API_KEY",),
        ("gemini-flash-latest", "gemini-pro-latest"),
        r"gemini-[^:/]+",
    ),
    Provider(
        "deepseek",
        "DeepSeek",
        "https://api.deepseek.com",
        "chat",
        ("DEEPSEEK_API_KEY",),
        ("deepseek-v4-pro", "deepseek-flash"),
        r"deepseek-[^:/]+",
    ),
    Provider(
        "mistral",
        "Mistral",
        "https://api.mistral.ai/v1",
        "chat",
        ("MISTRAL_API_KEY",),
        ("mistral-medium-latest", "mistral-large-4", "mistral-small-latest"),
        r"(mistral|ministral|magistral|devstral|codestral)-[^:/]+",
        after_local=True,
    ),
    Provider(
        "groq",
        "Groq",
        "https://api.groq.com/openai/v1",
        "chat",
        ("GROQ_API_KEY",),
        ("openai/gpt-oss-120b", "qwen/qwen3.8-27b"),
        after_local=True,
    ),
    Provider(
        "xai",
        "xAI",
        "https://api.x.ai/v1",
        "chat",
        ("XAI_API_KEY",),
        ("grok-4.7", "grok-build-0.1"),
        r"grok-[^:/]+",
        after_local=True,
    ),
    Provider(
        "moonshot",
        "Moonshot",
        "https://api.moonshot.ai/v1",
        "chat",
        ("MOONSHOT_API_KEY",),
        ("kimi-k3", "kimi-k2.7-code"),
        r"kimi-[^:/]+",
        after_local=True,
    ),
    Provider(
        "azure",
        "Azure OpenAI",
        "",
        "responses",
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        url_variable="AZURE_OPENAI_ENDPOINT",
        after_local=True,
        needs="AZURE_OPENAI_ENDPOINT",
    ),
    Provider(
        "bedrock",
        "Amazon Bedrock",
        "",
        "chat",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        ("anthropic.claude-sonnet-5-6", "anthropic.claude-opus-5-6", "openai.gpt-6.2-sol"),
        r"(anthropic|openai)\.[^/]+",
        after_local=True,
        needs="AWS_REGION",
    ),
    Provider(
        "vertex",
        "Vertex AI",
        "",
        "chat",
        models=("google/gemini-3.8-flash",),
        after_local=True,
        needs="GOOGLE_CLOUD_PROJECT",
        key_command="gcloud auth print-access-token",
    ),
    Provider(
        "ollama",
        "Ollama",
        "http://127.0.0.1:11434",
        "ollama",
        url_variable="OLLAMA_HOST",
        local=True,
    ),
    Provider(
        "llamacpp",
        "llama-server",
        "http://127.0.0.1:8080",
        "chat",
        ("LLAMA_API_KEY",),
        url_variable="LLAMACPP_HOST",
        local=True,
    ),
    Provider(
        "lmstudio",
        "LM Studio",
        "http://127.0.0.1:1234",
        "chat",
        url_variable="LMSTUDIO_HOST",
        local=True,
    ),
)
BUILT_IN = {provider.id: provider for provider in _BUILT_IN}


def provider_ids(config: Config) -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *config.model_providers]))


def load_provider(provider_id: str, config: Config, env: Mapping[str, str]) -> Provider:
    """Returns a built-in or configured provider, with config and the environment applied."""
    settings, provider = config.model_providers.get(provider_id), BUILT_IN.get(provider_id)
    table = f"model_providers.{provider_id}"
    if provider is None:
        if settings is None:
            raise ConfigError(
                f"model_provider is {provider_id!r}, which is not defined. Choose one of "
                f"{', '.join(provider_ids(config))}, or add [{table}] to config.toml."
            )
        if not settings.base_url:
            raise ConfigError(f"[{table}] has no base_url. Add the server's URL to config.toml.")
        provider = Provider(provider_id, provider_id, settings.base_url, "chat")
    elif settings and settings.base_url:
        # A built-in command's key is meant for the built-in address alone.
        provider = replace(provider, key_command=None)
    elif moved := env.get(provider.url_variable or "", "").strip():
        url = _host_url(moved, provider.base_url) if provider.local else moved
        provider = replace(provider, base_url=url, url_source=provider.url_variable)
    elif provider.needs:
        provider = replace(provider, base_url=_cloud_url(provider_id, env))
    if settings and settings.base_url:
        provider = replace(provider, base_url=settings.base_url, url_source=f"{table}.base_url")
    if provider.needs and provider.base_url:
        provider = _with_cloud_api(provider, config.model or next(iter(provider.models), ""))
    if settings is None:
        return provider
    keys = provider.key_variables if settings.env_key is None else (settings.env_key,)
    command = provider.key_command if settings.key_command is None else settings.key_command
    if provider.url_source and provider.url_source == provider.url_variable and not provider.needs:
        command = None  # A variable in someone's shell must not redirect the key from config.toml.
    return replace(
        provider,
        name=settings.name or provider.name,
        wire_api=settings.wire_api or provider.wire_api,
        key_variables=tuple(filter(None, keys)),
        key_command=command or None,
        settings=settings,
    )


def _cloud_url(provider_id: str, env: Mapping[str, str]) -> str:
    """Builds the address from the variables that the vendor's SDK reads, or returns ""."""

    def word(*names: str) -> str:
        # The value becomes part of a host or a path, so it must not be able to name another.
        values = (env.get(name, "").strip() for name in names)
        return next((value for value in values if re.fullmatch("[a-z0-9-]+", value)), "")

    if provider_id == "bedrock" and (region := word("AWS_REGION", "AWS_DEFAULT_REGION")):
        return f"https://bedrock-mantle.{region}.api.aws"
    if provider_id == "vertex" and (project := word("GOOGLE_CLOUD_PROJECT")):
        location = word("GOOGLE_CLOUD_LOCATION") or "global"
        host = f"{location}-aiplatform.googleapis.com".removeprefix("global-")
        if location in ("us", "eu"):
            host = f"aiplatform.{location}.rep.googleapis.com"
        return f"https://{host}/v1/projects/{project}/locations/{location}/endpoints/openapi"
    return ""


def _with_cloud_api(provider: Provider, model: str) -> Provider:
    """Adds the API's path to an address that has none. On Bedrock the model decides which API."""
    try:
        url = urlsplit(provider.base_url.strip())
    except ValueError:
        return provider  # Building the endpoint reports it.
    path = url.path.rstrip("/")
    wire_api: WireApi = "chat"
    if provider.id == "azure" and path in ("", "/openai", "/openai/v1"):
        wire_api, path = "responses", "/openai/v1"
    elif provider.id == "bedrock" and not path:
        path = "/v1"
        if model.startswith("anthropic."):
            wire_api, path = "anthropic", "/anthropic/v1"
        elif re.match(r"openai\.gpt-\d", model):
            wire_api, path = "responses", "/openai/v1"
    return replace(provider, wire_api=wire_api, base_url=url._replace(path=path).geturl())


def _host_url(address: str, usual: str) -> str:
    """Reads a URL, or `HOST`, `HOST:PORT` or `:PORT` as Ollama does."""
    if "://" in address:
        return address
    address, slash, path = address.partition("/")
    host, port = address, usual.rpartition(":")[2]
    if split := re.fullmatch(r"(.*):(\d+)", address):
        host, port = split.groups()
    return f"http://{'127.0.0.1' if host in ('', '0.0.0.0') else host}:{port}{slash}{path}"
