"""Makes a server's tool into a name and a schema that every provider accepts."""

import hashlib
import re
from typing import Any

import orjson
from msgspec import Struct

from tandem_protocol.text import shorten
from tandem_server.core.conversation import ToolSpec
from tandem_server.core.text import escape_markers

NAME_CHARS = 64
DESCRIPTION_CHARS = 4000
SCHEMA_BYTES = 32 << 10

Schema = dict[str, Any]

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
# Providers differ in which values of these they take, so they are said in words.
_IN_WORDS = ("format", "pattern", "default")
# Tried in turn until the schema fits: how deep it goes, and the length of a description.
_DETAIL = ((10, 1000), (4, 300), (1, 100))
_NODES = 2000


class ListedTool(Struct, frozen=True):
    """A tool as its server lists it."""

    tool: str
    spec: ToolSpec
    # The server's names for the parameters that the model knows by another.
    renamed: dict[str, str]
    # It is one of the two that Tandem adds for a server that has resources.
    for_resources: bool = False


def tool_name(server: str, tool: str) -> str:
    """Returns the name under which the model is offered a server's tool.

    It depends on these two alone, so no other tool's coming or going can change it.
    """
    name = f"mcp__{server}__{tool}"
    # With "__" in a server's name, two different pairs could be spelled alike.
    if len(name) <= NAME_CHARS and not _ILLEGAL.search(name) and "__" not in f"{server}_":
        return name
    return _marked(f"mcp__{server[: max(24, 46 - len(tool))]}__{tool}", [server, tool])


def listed(server: str, tool: Schema) -> ListedTool:
    """Raises ValueError if the schema cannot be made to fit."""
    source = _table(tool.get("inputSchema"))
    for depth, chars in _DETAIL:
        rewriter = _Rewriter(source, chars)
        schema = _as_object(rewriter.rewrite(source, depth))
        if rewriter.nodes_left >= 0 and len(orjson.dumps(schema)) <= SCHEMA_BYTES:
            break
    else:
        raise ValueError(f"its schema is larger than {SCHEMA_BYTES >> 10} KiB")
    names = {n: n if _PARAMETER.fullmatch(n) else _marked(n, n) for n in schema["properties"]}
    schema["properties"] = {names[name]: each for name, each in schema["properties"].items()}
    if required := [names[name] for name in schema.pop("required", ()) if name in names]:
        schema["required"] = required
    words = str(tool.get("description") or tool.get("title") or tool["name"])
    spec = ToolSpec(
        name=tool_name(server, tool["name"]),
        description=_cut(words, DESCRIPTION_CHARS),
        parameters=schema,
    )
    return ListedTool(tool["name"], spec, {new: old for old, new in names.items() if new != old})


class _Rewriter:
    """Keeps the keywords that all providers know, where well formed, and inlines references."""

    def __init__(self, root: Schema, description_chars: int) -> None:
        self._root = root
        self._chars = description_chars
        self.nodes_left = _NODES

    def rewrite(self, node: Any, depth: int, inside: tuple[str, ...] = ()) -> Schema:
        self.nodes_left -= 1
        if self.nodes_left < 0:
            return {}
        node = _table(node)
        while isinstance(reference := node.get("$ref"), str):
            own = {key: value for key, value in node.items() if key != "$ref"}
            node = self._find(reference) | own
            if reference in inside or len(inside) > 20:
                depth = 0
                break
            inside = (*inside, reference)
        schema = self._own_keywords(node)
        if depth > 0:
            self._add_members(schema, node, depth - 1, inside)
        if "array" in _list(schema.get("type")):
            schema.setdefault("items", {})
        if schema.get("type") == "object":
            schema.setdefault("properties", {})
        return schema

    def _own_keywords(self, node: Schema) -> Schema:
        schema: Schema = {}
        if types := [kind for kind in _TYPES if kind in _list(node.get("type"))]:
            schema["type"] = types if len(types) > 1 else types[0]
        words = [_cut(str(node.get("description") or ""), self._chars)]
        words += (
            f"({key}: {_cut(str(node[key]), 200)})"
            for key in _IN_WORDS
            if node.get(key) not in (None, "")
        )
        if description := " ".join(words).strip():
            schema["description"] = description
        choices = [node["const"]] if "const" in node else _list(node.get("enum"))
        if choices and all(isinstance(c, str | bool | None) or _is_number(c) for c in choices):
            schema["enum"] = choices
        schema |= {key: node[key] for key in _BOUNDS if _is_number(node.get(key))}
        schema |= {k: int(node[k]) for k in _COUNTS if _is_number(node.get(k)) and node[k] >= 0}
        return schema

    def _add_members(
        self, schema: Schema, node: Schema, depth: int, inside: tuple[str, ...]
    ) -> None:
        def rewrite(member: Any) -> Schema:
            return self.rewrite(member, depth, inside)

        if properties := _table(node.get("properties")):
            schema.setdefault("type", "object")
            schema["properties"] = {name: rewrite(each) for name, each in properties.items()}
        if isinstance(extra := node.get("additionalProperties"), bool | dict):
            schema["additionalProperties"] = extra if isinstance(extra, bool) else rewrite(extra)
        if items := [*map(rewrite, _list(node.get("prefixItems")) or _list(node.get("items")))]:
            schema["items"] = items[0] if len(items) == 1 else {"anyOf": items}
        if branches := _list(node.get("anyOf") or node.get("oneOf")):
            schema["anyOf"] = [*map(rewrite, branches)]
        required = [name for name in _list(node.get("required")) if isinstance(name, str)]
        for member in _list(node.get("allOf")):
            # As deep as this node, since it becomes a part of it.
            part = self.rewrite(member, depth + (len(inside) < 20), (*inside, ""))
            required += part.pop("required", ())
            if "properties" in part:
                schema["properties"] = part["properties"] | schema.get("properties", {})
            schema |= part | schema
        if required := [n for n in dict.fromkeys(required) if n in schema.get("properties", ())]:
            schema["required"] = required

    def _find(self, reference: str) -> Schema:
        """Returns what a reference names within the schema. Nothing is ever fetched."""
        start, *path = reference.split("/")
        node: Any = self._root if start == "#" else None
        for step in path:
            members = {str(i): v for i, v in enumerate(node)} if isinstance(node, list) else node
            node = _table(members).get(step.replace("~1", "/").replace("~0", "~"))
        return _table(node)


def _as_object(schema: Schema) -> Schema:
    """Providers refuse a choice at the top, so its branches' parameters become optional ones."""
    properties = schema.get("properties", {})
    options: dict[str, dict[bytes, Schema]] = {}
    for branch in schema.get("anyOf", ()):
        for name, each in branch.get("properties", {}).items():
            options.setdefault(name, {})[orjson.dumps(each)] = each
    for name, found in options.items():
        forms = list(found.values())
        properties.setdefault(name, forms[0] if len(forms) == 1 else {"anyOf": forms})
    kept = {key: schema[key] for key in schema if key in ("required", "additionalProperties")}
    return {"type": "object", "properties": properties, **kept}


def _marked(name: str, identity: object) -> str:
    mark = hashlib.sha256(ascii(identity).encode()).hexdigest()[:10]
    return f"{_ILLEGAL.sub('_', name[: NAME_CHARS - 11])}_{mark}"


def _cut(text: str, chars: int) -> str:
    return escape_markers(shorten(text, chars))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1 << 63


def _table(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
