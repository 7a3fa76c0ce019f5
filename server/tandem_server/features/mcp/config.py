"""Reads a project's `.mcp.json`, and turns a server's definition into what is run or reached."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from pydantic import (
    ValidationError,
)

from tandem_protocol.network import (
    CERTIFICATE_VARIABLES,
    PROXY_VARIABLES,
    BadProxy,
    Route,
    route_to,
)
from tandem_protocol.secrets import is_secret_name
from tandem_server.core.config import (
    VARIABLE,
    McpServerConfig,
    ProjectMcpServer,
)
from tandem_server.core.errors import ConfigError
from tandem_server.core.files import (
    normalize_key,
    settings_object,
    settings_text,
    without_repeats,
)
from tandem_server.core.text import end_of, escape_unprintable, start_of
from tandem_server.sandbox.streams import Cleaner

MAX_MESSAGE_BYTES = 16 << 20
TOO_LARGE = f"it sent a message of more than {MAX_MESSAGE_BYTES >> 20} MiB"

_BASIC = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER")
# Without these, a server that `npx` or `uvx` must first download fails behind a proxy.
_NETWORK = (*PROXY_VARIABLES, *CERTIFICATE_VARIABLES)
_URL_PASSWORD = re.compile(r"(?:://|^)[^\s/:@]*:([^\s/@]+)@")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# Hiding a value such as "1" or "debug" would only garble the message.
_SHORTEST_SECRET = 6

_JSON_KEYS = {key: key for key in ("command", "args", "env", "cwd", "url")}
_JSON_KEYS["headers"] = "http_headers"
_GRANTS = {"enabled", "autoapprove", "alwaysallow", "trust"}

WHAT_RUNS = {"command", "args", "env", "env_vars", "cwd"}
WHAT_RUNS |= {"url", "bearer_token_env_var", "http_headers", "env_http_headers"}


@dataclass(frozen=True, repr=False)
class McpTarget:
    """Exactly what is run or reached. Threads whose targets are equal share one server."""

    name: str
    cwd: Path
    argv: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    url: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    route: Route = field(default_factory=Route)
    secrets: frozenset[str] = field(default=frozenset(), compare=False)
    # The tokens of its login, as they become known.
    tokens: set[str] = field(default_factory=set, compare=False)

    @property
    def takes_login(self) -> bool:
        """Returns True for an HTTP server whose definition brings no credentials of its own."""
        has_own = "authorization" in dict(self.headers) or "@" in urlsplit(self.url).netloc
        return bool(self.url) and not has_own

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets | self.tokens, key=len, reverse=True):
            text = text.replace(secret, "[hidden]")
        return text

    def line(self, text: str) -> str:
        """Puts a server's or a library's words on one short line, without secrets or escapes."""
        plain = Cleaner().feed(self.redact(text)[:8000].encode(errors="replace"), final=True)
        words = " ".join(self.redact(plain).split())
        return words if len(words) <= 600 else f"{start_of(words, 200)} ... {end_of(words, 400)}"


def resolve(name: str, server: McpServerConfig, cwd: Path, env: Mapping[str, str]) -> McpTarget:
    """Fills in a definition for one sender and folder. Raises ConfigError if it is incomplete."""
    secrets: set[str] = set()

    def read(variable: str) -> str:
        secrets.add(value := env.get(variable, "").strip())
        return value

    def substitute(found: re.Match[str]) -> str:
        variable, default = found.groups()
        if variable not in env and default is None:
            raise ConfigError(f"it needs the variable {variable}, which is unset. Export it")
        return (read(variable) and env[variable]) or default or ""

    def expand(text: str) -> str:
        return VARIABLE.sub(substitute, text) if server.expands_variables else text

    if server.command and not server.url:
        argv = (os.path.expanduser(expand(server.command)), *map(expand, server.args))
        folder = cwd / os.path.expanduser(expand(server.cwd or "."))
        passed = {key: env[key] for key in (*_BASIC, *_NETWORK, *server.env_vars) if key in env}
        passed |= {key: expand(value) for key, value in server.env.items()}
        secrets.update(passed.get(key, "") for key in (*server.env_vars, *server.env))
        secrets.update(
            _secret_options(pairwise(word for arg in argv for word in arg.split("=", 1)))
        )
        secrets.update(_passwords(*argv, *passed.values()))
        if any(not key or "=" in key for key in passed):
            raise ConfigError("a name in its env is empty or holds '='. Correct it")
        if "\0" in "".join((*argv, str(folder), *passed, *passed.values())):
            raise ConfigError("its definition holds a NUL character. Remove it")
        return McpTarget(name, folder, argv, tuple(sorted(passed.items())), secrets=_hide(secrets))
    if not server.url or server.command:
        raise ConfigError("it needs either a command or a url. Give it one of them")

    url = expand(server.url).strip()
    if not url.lower().startswith(("http://", "https://")):
        raise ConfigError("its url must start with http:// or https://. Correct it")
    headers = {key.lower(): expand(value).strip() for key, value in server.http_headers.items()}
    headers |= {
        key.lower(): v for key, each in server.env_http_headers.items() if (v := read(each))
    }
    if variable := server.bearer_token_env_var:
        if not (token := read(variable)):
            # People paste the token itself here, so only what looks like a name is repeated.
            shown = variable if re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable) else "a variable"
            raise ConfigError(
                f"its bearer_token_env_var names {shown}, which is unset or empty. Export it"
            )
        headers["authorization"] = f"Bearer {token}"
    for key, value in headers.items():
        if not (_HEADER_NAME.fullmatch(key) and value.isascii() and value.isprintable()):
            raise ConfigError(f"its header {key!r} holds a character that HTTP forbids. Remove it")
    secrets.update(value.rpartition(" ")[2] for value in headers.values())
    try:
        route, query = route_to(url, env), parse_qsl(urlsplit(url).query)
    except BadProxy as error:
        raise ConfigError(str(error).removesuffix(".")) from None
    except ValueError:
        raise ConfigError("its url is not valid. Correct it") from None
    secrets.update(route.secrets, _passwords(url), _secret_options(query))
    sent = tuple(sorted(headers.items()))
    network = tuple((key, env[key]) for key in _NETWORK if key in env)
    return McpTarget(name, cwd, (), network, url, sent, route, _hide(secrets))


def _secret_options(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Picks out the values of options such as `--api-key`."""
    return [
        value
        for name, value in pairs
        if re.fullmatch(r"[\w-]+", name) and is_secret_name(name.replace("-", "_"))
    ]


def _passwords(*urls: str) -> list[str]:
    return [password for url in urls for password in _URL_PASSWORD.findall(url)]


def _hide(values: set[str]) -> frozenset[str]:
    long = [value for value in values if len(value) >= _SHORTEST_SECRET]
    return frozenset((*long, *(quote(value, errors="replace") for value in long)))


def parse_mcp_json(content: bytes, source: str) -> tuple[dict[str, McpServerConfig], list[str]]:
    """Returns the servers of a `.mcp.json`, all off, and a warning for whatever is left out."""
    try:
        entries = _entries(content)
    except (ConfigError, ValueError) as error:
        return {}, [escape_unprintable(f"{source} is skipped: {error}")]
    servers: dict[str, McpServerConfig] = {}
    notes: list[str] = []
    for name, entry in entries.items():
        try:
            if not name or not name.isprintable():
                raise ValueError("its name is empty or holds a control character. Rename it.")
            servers[name], ignored = _server(entry)
        except ValueError as error:
            notes.append(f"server {name!r} is skipped: {error}")
        else:
            notes += (f"server {name!r}: {text}" for text in ignored)
    return servers, [escape_unprintable(f"{source}: {note}") for note in notes]


def _entries(content: bytes) -> dict[str, Any]:
    try:
        text = settings_text(content, "it").rstrip()
        # A number keeps its spelling: as an argument, 3.10 is not 3.1.
        document = json.loads(text or "{}", object_pairs_hook=without_repeats, parse_float=str)
    except RecursionError as error:
        raise ValueError("it is nested too deeply. Check that it is the right file.") from error
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not valid JSON ({error}). JSON allows no comments or trailing commas."
        ) from error
    match settings_object(document, "it") if isinstance(document, dict) else None:
        case {"mcpservers": dict(entries)}:
            return entries
        case {} if not document:
            return {}
    raise ValueError('its servers must be in an object, as {"mcpServers": {"NAME": {...}}}.')


def _server(entry: Any) -> tuple[McpServerConfig, list[str]]:
    if not isinstance(entry, dict):
        raise ValueError('it must be an object with a "command" or a "url".')
    given = settings_object(entry, "it")
    if given.pop("disabled", False) is True or given.get("enabled") is False:
        raise ValueError("the file turns it off.")
    kind = normalize_key(str(given.pop("type", "")))
    needs = {"stdio": "command", "http": "url", "streamablehttp": "url"}.get(kind)
    if kind and not needs:
        raise ValueError(f'its type is {kind!r}, and Tandem speaks only "stdio" and "http".')
    if bool(given.get("command")) == bool(given.get("url")):
        raise ValueError('give it either a "command" or a "url".')
    if needs and not given.get(needs):
        raise ValueError(f'its type is {kind!r}, so give it a "{needs}".')
    try:
        values = {field: given.pop(key) for key, field in _JSON_KEYS.items() if key in given}
        server = ProjectMcpServer.model_validate(values)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        key = ".".join(map(str, problem["loc"])).removeprefix("http_")
        cause = problem["msg"].replace("tuple", "list").replace("dictionary", "object")
        raise ValueError(f"{key}: {cause}. Correct that key.") from error
    return server, [
        f"{key} is ignored: only you can enable a server or approve its tools."
        if key in _GRANTS
        else f"unknown key {key} is ignored."
        for key in given
        if key != "description"
    ]


def digest(server: McpServerConfig) -> str:
    """Returns a hash of what the server would run or connect to, and of what it would be given."""
    what = server.model_dump(include=WHAT_RUNS, exclude_defaults=True)
    text = json.dumps([server.expands_variables, what], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def describe(server: McpServerConfig) -> str:
    """Describes all that `digest` covers, in full, with variables left unexpanded."""
    lines = []
    if server.command:
        lines.append(f"Runs outside the sandbox: {shlex.join([server.command, *server.args])}")
    if server.url:
        lines.append(f"Connects to: {server.url}")
    if server.cwd:
        lines.append(f"In the folder: {server.cwd}")
    lines += (f"Sets: {name}={shlex.quote(value)}" for name, value in server.env.items())
    lines += (f"Sends the header: {name}: {value}" for name, value in server.http_headers.items())
    lines += (f"Sends the header: {h}: ${name}" for h, name in server.env_http_headers.items())
    if server.bearer_token_env_var:
        lines.append(f"Sends as its bearer token: ${server.bearer_token_env_var}")
    names = set(server.env_vars)
    if server.expands_variables:
        texts = [server.command, server.url, server.cwd, *server.args, *server.env.values()]
        texts += server.http_headers.values()
        names |= {found[1] for text in texts for found in VARIABLE.finditer(text or "")}
    if names:
        lines.append(f"Gets the values of your variables: {', '.join(sorted(names))}")
    return "\n".join(map(escape_unprintable, lines))
