"""Reads config from files and overrides, validates and merges it, and edits config.toml."""

import json
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from pydantic import BaseModel, ValidationError

from tandem_protocol.home import Home
from tandem_server.core.config import Config, Limits, plain_key
from tandem_server.core.errors import ConfigError
from tandem_server.core.files import (
    decode_settings,
    lock_folder,
    read_settings,
    replace_file,
    settings_text,
    with_lf,
)
from tandem_server.core.limits import MAX_DEPTH, nests_too_deep
from tandem_server.core.tables import merge

Values = dict[str, Any]


class ConfigLayer(Struct, frozen=True):
    """The keys that one source sets, nested and in their standard spelling. Do not modify it."""

    values: Values
    warnings: tuple[str, ...] = ()


def read_layer(path: Path) -> ConfigLayer:
    return parse_layer(read_settings(path), str(path))


@lru_cache(maxsize=32)
def parse_layer(content: bytes, source: str) -> ConfigLayer:
    text = settings_text(content, source)
    try:
        return _checked(tomllib.loads(text), source)
    except (ValueError, RecursionError) as error:
        advice = _advice(text, str(error))
        raise ConfigError(f"{source} is not valid TOML: {error}. {advice}") from error


def _advice(text: str, error: str) -> str:
    """Suggests a fix for a TOML error, such as a character pasted from a web page.

    It never quotes the line, which may hold an API key.
    """
    if place := re.search(r"at line (\d+), column (\d+)", error):
        rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
        if rest.startswith("```"):
            return "Remove the Markdown fence."
        if not rest[:1].isascii():
            return f"Replace the {unicodedata.name(rest[0], 'odd character').lower()} there."
    return "Correct that line."


def override_layer(overrides: Mapping[str, Any]) -> ConfigLayer:
    """Builds a layer from overrides, whose keys may be dotted as in `-c a.b=1`."""
    values: Values = {}
    for key, value in overrides.items():
        for part in reversed(split_key(key)):
            value = {part: value}
        values = merge(values, value)
    return _checked(values, "The override") if values else ConfigLayer({})


def split_key(key: str) -> list[str]:
    """Splits a dotted key by TOML's rules: `projects."/a.b".trust_level` has three parts."""
    if key.count(".") > MAX_DEPTH:
        raise ConfigError(f"{key[:100]!r}... nests keys deeper than {MAX_DEPTH}. Flatten them.")
    try:
        table: Any = tomllib.loads(f"{key} = 0")
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{key!r} is not a config key. Quote its odd parts.") from error
    parts = []
    while isinstance(table, dict):
        part, table = table.popitem()
        parts.append(part)
    return parts


def with_profile(values: Values, profiles: Mapping[str, Values]) -> Values:
    """Returns `values` on top of the profile that they name, if they name one."""
    if (name := values.get("profile")) is None:
        return values
    if name not in profiles:
        known = ", ".join(profiles) or "none"
        raise ConfigError(f"config.toml has no [profiles.{name}] table. It has: {known}.")
    return merge(profiles[name], values)


def with_own_profile(values: Values) -> Values:
    """Applies the profile that config.toml itself names, which wins over the file's other keys."""
    named = with_profile({"profile": values.get("profile")}, values.get("profiles", {}))
    return merge(values, named)


def home_config(home: Home) -> Config:
    return to_config(with_own_profile(read_layer(home.config).values))


def home_limits(home: Home) -> Limits:
    """Returns the configured limits, or the defaults if config.toml is broken.

    The daemon has to run in order to report what is wrong.
    """
    try:
        return home_config(home).limits
    except ConfigError:
        return Limits()


def to_config(values: Values) -> Config:
    return _config_of(json.dumps(values))  # orjson refuses huge numbers, and makes `inf` null.


@lru_cache(maxsize=32)
def _config_of(values: str) -> Config:
    return Config.model_validate(json.loads(values))


def _checked(values: Values, source: str) -> ConfigLayer:
    if nests_too_deep(values):
        raise ConfigError(f"{source} nests keys deeper than {MAX_DEPTH}. Flatten them.")
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        key = ".".join(map(str, problem["loc"]))
        raise ConfigError(f"{source}: {key}: {problem['msg']}. Correct that key.") from error
    for problem_text in _misread(values, config, ""):
        raise ConfigError(f"{source}: {problem_text}. Correct that key.")
    warnings = tuple(f"{source}: {text}" for text in _unknown_keys(config, ""))
    return ConfigLayer(_known(config), warnings)


def _misread(given: Any, read: Any, key: str) -> Iterator[str]:
    """Yields problems that validation lets through by guessing: `128.000` may not mean 128."""
    if isinstance(given, bool | float) and type(read) is int:
        yield f"{key}: Input should be a whole number, such as 128000"
    elif isinstance(given, bool) and type(read) is float:
        yield f"{key}: Input should be a number"
    elif isinstance(given, dict) and isinstance(read, BaseModel | dict):
        # `dict(model)` would take a key named `keys` for a mapping's method.
        fields, seen = read if isinstance(read, dict) else dict(iter(read)), set()
        for written, each in given.items():
            name = written if written in fields else plain_key(written)
            path = f"{key}.{name}" if key else name
            if name in seen:
                yield f"{path}: It is set twice, in different spellings"
            seen.add(name)
            yield from _misread(each, fields.get(name), path)


def _known(value: Any) -> Any:
    """Returns the known keys that were set, as plain dicts and lists."""
    match value:
        case BaseModel():
            names = value.model_fields_set & type(value).model_fields.keys()
            return {name: _known(getattr(value, name)) for name in sorted(names)}
        case dict():
            return {key: _known(each) for key, each in value.items()}
        case tuple():
            return [_known(each) for each in value]
        case _:
            return value


def _unknown_keys(value: Any, prefix: str) -> Iterator[str]:
    """Yields a warning for each unknown key."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        for key in value.model_extra or ():
            near = get_close_matches(key, fields, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            if not near and key in Config.model_fields:
                hint = " Move it above the first [table] line."
            yield f"unknown key {prefix}{key} is ignored.{hint}"
        value = {name: getattr(value, name) for name in fields}
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _unknown_keys(each, f"{prefix}{key}.")


# The keys in these tables are names, and must match exactly. Other keys may be in any case.
NAMED_BY_PEOPLE = {
    "mcp_servers",
    "model_prices",
    "model_providers",
    "profiles",
    "projects",
    "roles",
}


def set_keys(home: Home, values: Mapping[str, Any]) -> None:
    """Changes keys of config.toml, and leaves the rest as the user wrote it.

    A value of None removes its key. Nothing is written unless the result is valid.
    """
    import tomlkit  # Slow to import.

    with lock_folder(home.root):
        try:
            content = home.config.read_bytes() if home.config.exists() else b""
            before = decode_settings(content, str(home.config))
            document = tomlkit.parse(with_lf(before))
            for key, value in values.items():
                _set(document, split_key(key), value)
        except (
            tomlkit.exceptions.TOMLKitError,
            OSError,
            ValueError,
            TypeError,
            AttributeError,
        ) as error:
            raise ConfigError(f"Cannot change {home.config}: {error}. Edit it by hand.") from error
        after = tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in before else "\n")
        parse_layer(after.encode(), str(home.config))
        replace_file(home.config, after.encode())


def _set(table: Any, path: list[str], value: Any) -> None:
    import tomlkit

    for depth, part in enumerate(path, 1):
        names = depth > 1 and path[depth - 2] in NAMED_BY_PEOPLE
        if not names and part not in table:
            part = next((key for key in table if plain_key(key) == part), part)
        if value is None and part not in table:
            return
        if depth < len(path):
            inline = isinstance(table, tomlkit.items.InlineTable)
            empty = tomlkit.inline_table() if inline else tomlkit.table(depth + 1 < len(path))
            table = table.setdefault(part, empty)
        elif value is None:
            del table[part]
        else:
            table[part] = value
