"""Lets the model find and call MCP tools that are too many to list in every request.

A tool's definition arrives as a call's result, so the request's own list of tools never changes.
That keeps providers' caches and Claude's earlier thinking, and needs no state beside the ledger.
"""

import re
from collections.abc import Sequence
from itertools import groupby
from math import log
from typing import Any

import orjson
from msgspec.structs import replace
from pydantic import Field

from tandem_protocol.items import DynamicToolCall
from tandem_server.agent.tool import Action, Arguments, BadArguments, Tool, ToolOutput
from tandem_server.core.conversation import BYTES_PER_TOKEN, ToolResult, ToolSpec
from tandem_server.core.text import marked
from tandem_server.features.mcp.tool import UNTRUSTED, McpTool
from tandem_server.tools.base import Parameters, checked, describe

# With our own, this stays under the 128 functions that Chat Completions takes.
LISTED_TOOLS = 110
FOUND_TOOLS = 5
UNKNOWN_WINDOW = 128_000


class FindTools(Parameters):
    """The arguments of the tool that searches the unlisted tools."""

    name = "find_mcp_tools"
    description = "Get the definitions of MCP tools, by their names or by keywords."

    query: str = Field(min_length=1, max_length=1000)


class CallTool(Parameters):
    """The arguments of the tool that stands for any unlisted one."""

    name = "call_mcp_tool"
    description = "Call an MCP tool whose definition you got from find_mcp_tools."

    tool: str = Field(description="Its full name.")
    arguments: dict[str, Any] = Field(default_factory=dict)


def budget_bytes(window: int | None) -> int:
    """Returns a tenth of the model's window."""
    return (window or UNKNOWN_WINDOW) * BYTES_PER_TOKEN // 10


def fit(tools: Sequence[McpTool], budget: int) -> bool:
    """Tells whether a request can list all of these tools."""
    return len(tools) <= LISTED_TOOLS and sum(len(_json(each.spec)) for each in tools) <= budget


def index(tools: Sequence[McpTool], budget: int) -> str:
    """Tells the model which tools there are. Each server's names get an equal share of room."""
    servers = {name: [t.spec.name for t in own] for name, own in groupby(tools, lambda t: t.server)}
    lines = [f"These tools are not listed. Use {FindTools.name}, and then {CallTool.name}."]
    for server, names in servers.items():
        text, room = " ".join(names), budget // 4 // len(servers)
        shown = text if len(text) <= room else f"{text[:room].rpartition(' ')[0]} and more"
        lines.append(f"Server {server!r} has {len(names)}: {shown}")
    return "\n".join(lines)


def search(specs: Sequence[ToolSpec], query: str) -> list[ToolSpec]:
    """Returns the tools that the query names, or else the best matches. Rare words count most."""
    asked = set(re.findall(r"[\w-]+", query))
    if named := [spec for spec in specs if spec.name in asked]:
        return named
    texts = [(spec.name.casefold(), spec.description.casefold()) for spec in specs]
    scores = [0.0] * len(specs)
    for word in list(dict.fromkeys(re.findall(r"[^\W_]+", query.casefold())))[:20]:
        stem = word.removesuffix("s") or word
        hits = [3 * (stem in name) + (stem in about) for name, about in texts]
        weight = log(1 + len(specs) / (1 + sum(map(bool, hits))))
        scores = [score + hit * weight for score, hit in zip(scores, hits, strict=True)]
    best = sorted(range(len(specs)), key=lambda at: -scores[at])[:FOUND_TOOLS]
    return [specs[at] for at in best if scores[at]]


def on_demand(tools: Sequence[Tool], budget: int) -> list[Tool]:
    """Returns the two tools that a request lists, followed by the others as unlisted ones."""
    specs = [tool.spec for tool in tools]

    async def find(item_id: str, arguments: Arguments) -> Action:
        query = checked(FindTools, arguments).query

        async def run() -> ToolOutput:
            return ToolOutput(ToolResult(text=_report(search(specs, query), budget)), marked=True)

        return Action(run, DynamicToolCall(id=item_id, tool=FindTools.name, arguments=arguments))

    def forward(arguments: Arguments) -> tuple[str, str]:
        call = checked(CallTool, arguments)
        if not any(spec.name == call.tool for spec in specs):
            raise BadArguments(f"No MCP tool is named {call.tool!r}. Use {FindTools.name}.")
        return call.tool, orjson.dumps(call.arguments).decode()

    finder = Tool(describe(FindTools), find)
    caller = replace(finder, spec=describe(CallTool), forward=forward)
    return [finder, caller, *(replace(tool, listed=False) for tool in tools)]


def _report(found: Sequence[ToolSpec], budget: int) -> str:
    if not found:
        return "No tool matches. Try other keywords, or a server's name."
    lines, left_out = list[str](), list[str]()
    for spec in found:
        budget -= len(line := _json(spec))
        if budget >= 0 or not lines:
            lines.append(line)
        else:
            left_out.append(spec.name)
    more = f" These match too; ask for one by name: {' '.join(left_out)}" if left_out else ""
    return "\n".join((marked("mcp", "\n".join(lines)), UNTRUSTED + more))


def _json(spec: ToolSpec) -> str:
    return orjson.dumps(vars(spec)).decode()
