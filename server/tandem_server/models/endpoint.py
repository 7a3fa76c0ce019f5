"""Works out where a provider's requests go, and the headers and secrets that go with them."""

import re
from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct

from tandem_protocol.network import BadProxy, Route, route_to
from tandem_protocol.version import VERSION
from tandem_server.core.conversation import WireApi
from tandem_server.core.errors import ConfigError
from tandem_server.models.providers import (
    Provider,
)
from tandem_server.models.request import WIRES

# A shorter value is a placeholder such as "none", and hiding it would garble the message.
SHORTEST_SECRET = 6
# This is more than fit in the two minutes for which a busy server is waited for.
BUSY_RETRIES = 20


class Endpoint(Struct, frozen=True):
    """Where a provider's requests go, and the secrets that go with them. It is never stored."""

    # `provider` is the key in `model_providers`, and `name` is what people see.
    provider: str
    name: str
    origin: str
    # This names the key in the advice that follows a refusal: "Check ...".
    key_name: str
    max_retries: int
    # This limit is for a rate limit or an overload.
    busy_retries: int
    retry_delay_s: float
    idle_timeout_s: float
    base: SplitResult
    headers: Mapping[str, str]
    route: Route
    secrets: tuple[str, ...]

    __repr__ = object.__repr__  # Its fields can hold secrets.

    def url(self, path: str) -> str:
        return self.base._replace(path=self.base.path + path).geturl()

    def root_url(self, path: str) -> str:
        """Returns a URL of the server's own API, which lies beside /v1."""
        return self.base._replace(path=self.base.path.removesuffix("/v1") + path).geturl()

    def request_url(self, wire_api: WireApi) -> str:
        path = WIRES[wire_api].path
        return self.root_url(path) if path.startswith("/api/") else self.url(path)

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[hidden]")
        return text


def build_endpoint(provider: Provider, env: Mapping[str, str], command_key: str = "") -> Endpoint:
    """Returns a provider's endpoint. `command_key` is what its `key_command` printed, if it ran."""
    settings = provider.settings
    base = _base_url(provider)
    variable = provider.key_variable(env)
    key = env[variable].strip() if variable else provider.saved_key or command_key
    headers = {"User-Agent": f"tandem/{VERSION}", "Content-Type": "application/json"}
    if key:
        _check_header("Authorization", key, f"The key in {variable}")
        headers["Authorization"] = f"Bearer {key}"
    bearer_only = variable == "ANTHROPIC_AUTH_TOKEN" or provider.needs
    headers |= WIRES[provider.wire_api].headers(base.hostname or "", "" if bearer_only else key)
    named = {**provider.env_headers, **settings.env_http_headers}
    from_env = {name: value for name in named if (value := env.get(named[name], "").strip())}
    added = from_env | settings.http_headers
    for name, value in added.items():
        _check_header(name, value, f"The header {name!r} of model_providers.{provider.id}")
        usual = next((each for each in headers if each.lower() == name.lower()), name)
        headers[usual] = value
    try:
        route = route_to(base.geturl(), env)
    except BadProxy as error:
        raise ConfigError(str(error)) from None
    secrets = {key, *added.values(), *(value.rpartition(" ")[2] for value in added.values())}
    secrets |= {pair.partition("=")[2] for pair in base.query.split("&")}
    secrets |= route.secrets
    retries_set = "request_max_retries" in settings.model_fields_set
    return Endpoint(
        provider=provider.id,
        name=provider.name,
        origin=f"{base.scheme}://{base.netloc}",
        key_name=_key_name(provider, variable),
        max_retries=settings.request_max_retries,
        busy_retries=settings.request_max_retries if retries_set else BUSY_RETRIES,
        retry_delay_s=settings.retry_delay_ms / 1000,
        idle_timeout_s=settings.stream_idle_timeout_ms / 1000,
        base=base,
        headers=headers,
        route=route,
        secrets=tuple(sorted((s for s in secrets if len(s) >= SHORTEST_SECRET), key=len))[::-1],
    )


def origin_of(provider: Provider) -> str:
    """Returns the scheme, host and port to which a saved key is tied."""
    base = _base_url(provider)
    return f"{base.scheme}://{base.netloc}".lower()


def _key_name(provider: Provider, variable: str | None) -> str:
    table, login = f"model_providers.{provider.id}", f"`tandem login {provider.id}`"
    if variable:
        return f"the key in {variable}"
    if provider.saved_key:
        return f"the saved key, which {login} replaces"
    if provider.key_command:
        return f"the key that {table}.key_command prints"
    return f"that it has a key, from {login} or the variable in {table}.env_key"


def _http_url(text: str, source: str) -> SplitResult:
    """Parses an HTTP URL. The error leaves the text out, since a URL can hold a password."""
    try:
        url = urlsplit(text.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    raise ConfigError(f"{source} must be an http or https URL, such as http://127.0.0.1:8080.")


def _base_url(provider: Provider) -> SplitResult:
    source = provider.url_source or f"model_providers.{provider.id}.base_url"
    if not provider.base_url:
        raise ConfigError(
            f"{provider.name} has no address. Export {provider.needs}, or set {source} in "
            "config.toml."
        )
    url = _http_url(provider.base_url, source)
    if url.username is not None:
        raise ConfigError(f"{source} holds a user name. Use env_key or env_http_headers instead.")
    path = url.path.rstrip("/")
    # Any format's path is removed, since a recognised server changes the format.
    for wire in WIRES.values():
        path = path.removesuffix(wire.path)
    if WIRES[provider.wire_api].implies_v1 or provider.local:
        path = path.removesuffix("/v1") + "/v1"
    return url._replace(path=path, fragment="")


def _check_header(name: str, value: str, source: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name) or not re.fullmatch("[ -~]*", value):
        raise ConfigError(
            f"{source} has a line break or another character that HTTP cannot carry. Set it again."
        )
