"""What an agent's file gives a subagent."""

from pathlib import Path

import pytest

from tandem_server.core.front_matter import parse_markdown
from tandem_server.features.subagents.roles import parse_agent

TOOLS = ("read_file", "exec_command", "edit_file", "mcp__db__query")


@pytest.mark.parametrize(
    ("front", "tools", "writes"),
    [
        ("", TOOLS, True),
        ("tools: Read, Grep", TOOLS[:2], False),
        ("tools:\n  - Read\n  - Write", TOOLS[::2], True),
        ('tools: ["Bash(git diff:*)", mcp__db]', TOOLS[1::2], False),
        ("tools: Read\nmcpServers:\n  - db", TOOLS[::3], False),
        ("disallowedTools: Edit, mcp__*", TOOLS[:2], False),
        ("permissionMode: plan", TOOLS, False),
        ("tools:\n  write: false\n  bash: false", TOOLS[::3], False),
        ("permission:\n  edit: deny", (*TOOLS[:2], TOOLS[3]), False),
        ("permissions:\n  - action: shell\n    effect: deny", (TOOLS[0], *TOOLS[2:]), True),
    ],
)
def test_tools_and_sandbox(front, tools, writes):
    file = parse_markdown(f"---\ndescription: Use it: always\n{front}\n---\nText")
    role = parse_agent("a", Path("a.md"), file, False).value
    assert tuple(filter(role.permits, TOOLS)) == tools
    assert (role.sandbox_mode != "read-only", role.description) == (writes, "Use it: always")
