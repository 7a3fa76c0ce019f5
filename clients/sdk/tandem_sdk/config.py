"""Reads config.toml for the few keys that a client acts on itself."""

import json
import tomllib
from typing import Any

from tandem_protocol.home import Home


def plain_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Returns the table with its keys in lower case, and with underscores for dashes."""
    return {key.lower().replace("-", "_"): value for key, value in table.items()}


def decode_settings(content: bytes) -> str:
    """Returns the text of a file that a person saved, with LF as its line ending."""
    return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")


def config_table(home: Home, *path: str) -> dict[str, Any]:
    """Returns a table of config.toml, or an empty one if it is missing or the file is broken."""
    try:
        table = plain_keys(tomllib.loads(decode_settings(home.config.read_bytes())))
        for name in path:
            table = table[name]
        return plain_keys(table)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}  # The daemon reads the same file, and says what is wrong with it.
