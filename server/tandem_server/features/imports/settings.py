"""Finds the MCP servers and providers in Claude Code's and Codex's settings, as our config tables.

Their login files are never opened, and a provider's key is never copied out of a settings file.
"""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from pydantic import ValidationError

from tandem_protocol.home import user_folder
from tandem_protocol.methods.imports import OtherAgent
from tandem_protocol.secrets import REDACTED, is_secret_name, redact
from tandem_server.core.config import VARIABLE, McpServerConfig, ProviderConfig, plain_key
from tandem_server.core.errors import ConfigError
from tandem_server.core.files import decode_settings, normalize_key, with_lf
from tandem_server.policy.locations import existing_for_user

Table = dict[str, Any]
Kind = Literal["server", "provider"]
# An entry's kind, name and value, with notes on it.
Entry = tuple[Kind, str, object, list[str]]
Entries = Callable[[Table, str], Iterator[Entry]]

SECTIONS: dict[Kind, str] = {"server": "mcp_servers", "provider": "model_providers"}
# Claude Code's file also holds its caches, and grows with use.
MAX_FILE_BYTES = 64 << 20
# Only a person's own word in Tandem lets a server's tools run unasked.
SERVER_KEYS = McpServerConfig.model_fields.keys() - {"auto_approve"}
PROVIDER_KEYS = ProviderConfig.model_fields.keys() - {"key_command", "extra_body"}
BEARER = re.compile(rf"Bearer +{VARIABLE.pattern}", re.IGNORECASE)


class Setting(Struct, frozen=True):
    """One table for config.toml, and where it came from."""

    kind: Kind
    agent: OtherAgent
    path: Path
    name: str
    table: Table
    # What the person should know before they say yes.
    notes: tuple[str, ...] = ()

    @property
    def detail(self) -> str:
        """Returns the table and the notes as a person is shown them, without secret values."""
        shown = (f"{key} = {json.dumps(_without_secrets(v))}" for key, v in self.table.items())
        return "\n".join([*shown, *self.notes])


def _without_secrets(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(each, key) for key, each in value.items()}
    if isinstance(value, list | tuple):
        flags = (str(each) if str(each).startswith("-") else "" for each in ("", *value))
        return [_without_secrets(each, flag) for each, flag in zip(value, flags, strict=False)]
    if not isinstance(value, str):
        return value
    if "=" not in name and _is_secret(name):
        return REDACTED
    pair = r"(?<![\w-])([\w-]+)=[^&\s]+"
    return redact(re.sub(pair, lambda m: f"{m[1]}={REDACTED}" if _is_secret(m[1]) else m[0], value))


def _is_secret(name: str) -> bool:
    return is_secret_name(name.replace("-", "_"))


def find_settings(env: Mapping[str, str], cwd: str, warnings: list[str]) -> list[Setting]:
    """Returns what can be imported. Whatever cannot gets a warning that says why."""
    found = existing_for_user(env, [".claude/settings.json", ".codex/config.toml"])
    user = env.get("CLAUDE_CONFIG_DIR") or user_folder(env)
    settings: list[Setting] = []
    sources: list[tuple[OtherAgent, Path | None, Callable[[str], Any], Entries]] = [
        ("claude-code", Path(user, ".claude.json"), json.loads, _claude_servers),
        ("claude-code", found.get(".claude/settings.json"), json.loads, _claude_provider),
        ("codex", found.get(".codex/config.toml"), tomllib.loads, _codex_entries),
    ]
    for agent, path, parse, entries in sources:
        if not (path and path.exists()):
            continue
        for kind, name, given, notes in entries(_load(path, parse, warnings), cwd):
            try:
                table = _checked(kind, name, given, agent == "claude-code", env, notes)
            except ValueError as error:
                warnings.append(f"{path}: {kind} {name!r} cannot be imported: {error}")
            else:
                settings.append(Setting(kind, agent, path, name, table, tuple(notes)))
    return settings


def _load(path: Path, parse: Callable[[str], Any], warnings: list[str]) -> Table:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it has over {MAX_FILE_BYTES >> 20} MiB")
        text = with_lf(decode_settings(path.read_bytes(), str(path))).rstrip()
        document = parse(text) if text else {}
        if not isinstance(document, dict):
            raise ValueError("it holds no object")
    except ConfigError as error:
        warnings.append(str(error))
    except (OSError, ValueError, RecursionError) as error:
        warnings.append(f"{path} is left out: {error}. Correct it, and import again.")
    else:
        return document
    return {}


def _table_at(table: Table, key: str) -> Table:
    """Returns the table under a key, however its case and separators were typed."""
    found = (v for k, v in table.items() if normalize_key(k) == normalize_key(key))
    return next((each for each in found if isinstance(each, dict)), {})


def _claude_servers(document: Table, cwd: str) -> Iterator[Entry]:
    """Yields the servers for every project, and this project's private ones, which win."""
    entries: dict[str, Entry] = {}
    for name, given in _table_at(document, "mcpServers").items():
        entries[name] = "server", name, given, []
    for folder, project in sorted(_table_at(document, "projects").items()):
        if Path(cwd).is_relative_to(folder) and isinstance(project, dict):
            for name, given in _table_at(project, "mcpServers").items():
                note = f"Claude Code has it only in {folder}. Here it is for every folder."
                entries[name] = "server", name, given, [note]
    yield from entries.values()


def _claude_provider(document: Table, cwd: str) -> Iterator[Entry]:
    variables = _table_at(document, "env")
    if url := str(variables.get("ANTHROPIC_BASE_URL") or "").strip().rstrip("/"):
        key = "ANTHROPIC_AUTH_TOKEN" if "ANTHROPIC_AUTH_TOKEN" in variables else "ANTHROPIC_API_KEY"
        table = {"base_url": f"{url}/v1", "wire_api": "anthropic", "env_key": key}
        yield "provider", "claude-gateway", table, []


def _codex_entries(document: Table, cwd: str) -> Iterator[Entry]:
    for kind, section in SECTIONS.items():
        for name, given in _table_at(document, section).items():
            yield kind, name, given, []


def _checked(
    kind: Kind, name: str, given: object, is_claude: bool, env: Mapping[str, str], notes: list[str]
) -> Table:
    """Returns an entry as a valid table of ours, or raises ValueError."""
    if not isinstance(given, dict):
        raise ValueError("it is not a table of settings.")
    if not name or not name.isprintable():
        raise ValueError("its name is empty or holds a control character. Rename it.")
    table = {plain_key(key): value for key, value in given.items() if value not in (None, {}, [])}
    if kind == "provider":
        table = _provider(table, notes)
    else:
        table = {"enabled": True} | (_claude_server(table, env) if is_claude else table)
        if bool(table.get("command")) == bool(table.get("url")):
            raise ValueError("it needs either a command or a url.")
    known = SERVER_KEYS if kind == "server" else PROVIDER_KEYS
    if dropped := sorted(table.keys() - known):
        notes.append(f"Left out: {', '.join(dropped)}.")
    model = McpServerConfig if kind == "server" else ProviderConfig
    try:
        valid = model.model_validate({key: v for key, v in table.items() if key in known})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    return valid.model_dump(mode="json", exclude_unset=True)


def _provider(table: Table, notes: list[str]) -> Table:
    if not table.get("base_url"):
        raise ValueError("it has no base_url. `tandem login` sets up a built-in provider.")
    headers = _table_at(table, "http_headers")
    if keys := [name for name in headers if _is_secret(name)]:
        notes.append(f"Left out, as a key: the header {', '.join(keys)}.")
        table["http_headers"] = {name: v for name, v in headers.items() if name not in keys}
    return {"wire_api": "responses"} | table


def _claude_server(given: Table, env: Mapping[str, str]) -> Table:
    """Renames the keys, and rewrites each `${NAME}`, which config.toml does not expand."""
    if str(given.pop("type", "")).lower() in ("sse", "ws"):
        raise ValueError('Tandem speaks only "stdio" and "http". Add it with `tandem mcp add`.')
    variables, headers = dict(_table_at(given, "env")), dict(_table_at(given, "headers"))
    table = {key: value for key, value in given.items() if key not in ("env", "headers")}
    for name in [name for name, value in variables.items() if value == f"${{{name}}}"]:
        table.setdefault("env_vars", []).append(name)
        del variables[name]
    for name, value in list(headers.items()):
        if name.lower() == "authorization" and (found := BEARER.fullmatch(str(value))):
            table["bearer_token_env_var"] = found[1]
        elif (found := VARIABLE.fullmatch(str(value))) and found[2] is None:
            table.setdefault("env_http_headers", {})[name] = found[1]
        else:
            continue
        del headers[name]
    table |= {key: v for key, v in (("env", variables), ("http_headers", headers)) if v}
    return {key: _expanded(value, env) for key, value in table.items()}


def _expanded(value: Any, env: Mapping[str, str]) -> Any:
    def substitute(found: re.Match[str]) -> str:
        name, default = found.groups()
        if is_secret_name(name):
            raise ValueError(
                f"the value of {name} would have to be stored. Add it with `tandem mcp add`."
            )
        if name not in env and default is None:
            raise ValueError(f"it needs the variable {name}, which is unset. Export it.")
        return env.get(name) or default or ""

    def expand(each: Any) -> Any:
        return VARIABLE.sub(substitute, each) if isinstance(each, str) else each

    if isinstance(value, dict):
        return {key: expand(each) for key, each in value.items()}
    return [*map(expand, value)] if isinstance(value, list) else expand(value)
