"""The built-in roles of subagents, and those that Claude Code's and OpenCode's files define."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tandem_protocol.text import shorten
from tandem_server.agent.definitions import Definition, find_definitions, unused_keys
from tandem_server.agent.setup import Setup
from tandem_server.core.config import SubagentRole
from tandem_server.core.conversation import OWN_NAMES
from tandem_server.core.front_matter import BrokenFile, Markdown
from tandem_server.policy.locations import AGENT_FOLDERS

MAX_DESCRIPTION_CHARS = 300

_SHELL = ("exec_command", "write_stdin")
_EDITS = ("apply_patch", "edit_file", "write_file")
# Tandem's tools for each of Claude Code's and OpenCode's.
_TOOLS = {
    **{name: (own,) for name, own in OWN_NAMES.items()},
    **dict.fromkeys(("bash", "shell"), _SHELL),
    **dict.fromkeys(("edit", "write", "multiedit", "patch"), _EDITS),
}
# Tandem searches with the shell.
_SEARCHES = {"grep", "glob", "ls"}
_UNUSED_KEYS = ("hooks", "skills", "maxTurns", "memory", "temperature", "effort")

BUILT_IN_ROLES = {
    "explorer": SubagentRole(description="reads and reports"),
    "worker": SubagentRole(
        description="edits, in a worktree of its own", sandbox_mode="danger-full-access"
    ),
}


def find_agents(setup: Setup, warnings: list[str]) -> list[Definition[SubagentRole]]:
    """Reads the files that define subagents' roles. It blocks."""
    return find_definitions(setup, AGENT_FOLDERS, parse_agent, warnings)


def parse_agent(name: str, path: Path, file: Markdown, is_own: bool) -> Definition[SubagentRole]:
    """Reads one agent's file as a subagent's role.

    Another agent's `model` is left out, since it names a model of that agent's provider.
    """
    name = "-".join(file.text("name").split()) or name
    if not (description := shorten(file.text("description"), MAX_DESCRIPTION_CHARS)):
        return Definition(name, path, note="It has no description, so it is not an agent.")
    if file.flag("disable") or file.text("mode").lower() == "primary":
        return Definition(name, path, note="It is disabled, or is not meant as a subagent.")
    denied = [*file.items("disallowedTools"), *_denied_by_opencode(file)]
    disallowed = tuple(tool for each in denied for tool in _tools_for(each))
    listed = [] if _switches(file) else file.items("tools")
    tools = [tool for each in listed for tool in _tools_for(each)]
    tools += _SHELL if _SEARCHES & {each.lower() for each in listed} else ()
    writes = any(each not in disallowed and (not listed or each in tools) for each in _EDITS)
    writes = writes and file.text("permissionMode").lower() != "plan"
    servers = [each for each in _as_list(file.tree("mcpServers")) if isinstance(each, str)]
    servers = [name.strip() for each in servers for name in each.split(",")]
    tools += (f"mcp__{server}__*" for server in servers)
    servers += (each.split("__")[1] for each in listed if each.startswith("mcp__"))
    model = file.text("model") if is_own else ""
    fields = {
        "description": description,
        "instructions": file.body,
        "sandbox_mode": file.text("sandbox_mode") or ("danger-full-access" if writes else None),
        "model": None if model == "inherit" else model,
        "model_reasoning_effort": file.text("model_reasoning_effort"),
        "tools": tuple(dict.fromkeys(tools)) if listed else None,
        "disallowed_tools": disallowed,
        "mcp_servers": tuple(dict.fromkeys(servers)),
    }
    try:
        role = SubagentRole.model_validate({key: each for key, each in fields.items() if each})
    except ValidationError as error:
        mistake = error.errors()[0]
        raise BrokenFile(f"its {mistake['loc'][0]} is wrong. {mistake['msg']}.") from error
    note = unused_keys(file, _UNUSED_KEYS if is_own else ("model", *_UNUSED_KEYS))
    if any("(" in each for each in listed) or any(_partial_limits(file)):
        note += " It limits a tool to some calls, which Tandem does not apply. Use a rule for that."
    return Definition(name, path, role, note.strip())


def _tools_for(written: str) -> tuple[str, ...]:
    name = written.partition("(")[0].strip()
    if name.startswith("mcp__") and name.count("__") == 1:
        return (f"{name}__*",)
    return _TOOLS.get(name.lower(), (name,))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _switches(file: Markdown) -> dict[str, Any]:
    """Returns OpenCode's form of `tools`, which is a table of true and false."""
    is_table = any(re.match(r"\{?\s*[\"']?[\w*-]+[\"']?\s*:", each) for each in file.items("tools"))
    tools = file.tree("tools") if is_table else None
    return tools if isinstance(tools, dict) else {}


def _opencode_permissions(file: Markdown) -> Iterator[tuple[str, str, str]]:
    """Yields the tool, the calls that are meant and the decision, from each of OpenCode's forms."""
    for tool, switch in _switches(file).items():
        yield tool, "*", "deny" if str(switch).lower() == "false" else "allow"
    if isinstance(table := file.tree("permission"), dict):
        for tool, value in table.items():
            calls = value if isinstance(value, dict) else {"*": value}
            yield from ((tool, pattern, str(each)) for pattern, each in calls.items())
    for entry in _as_list(file.tree("permissions")):
        if isinstance(entry, dict):
            yield (
                str(entry.get("action")),
                str(entry.get("resource", "*")),
                str(entry.get("effect")),
            )


def _denied_by_opencode(file: Markdown) -> list[str]:
    """Returns the tools that are denied whole. A `*` denies all that are not allowed by name."""
    whole = {tool: each for tool, calls, each in _opencode_permissions(file) if calls == "*"}
    if whole.pop("*", None) == "deny":
        allowed = {tool for name in whole if whole[name] != "deny" for tool in _tools_for(name)}
        whole = {name: "deny" for name in _TOOLS if not allowed & set(_TOOLS[name])} | whole
    return [tool for tool, decision in whole.items() if decision == "deny"]


def _partial_limits(file: Markdown) -> Iterator[bool]:
    return (each == "ask" or calls != "*" for _, calls, each in _opencode_permissions(file))
