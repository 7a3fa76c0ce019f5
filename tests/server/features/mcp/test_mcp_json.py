"""Reading a project's .mcp.json, as people and other tools save it."""

import json

import pytest

from tandem_server.features.mcp.config import digest, parse_mcp_json

ENTRY = {"command": "serve", "args": ["3.10", "8080"], "env": {"NAME": "Zoë"}}
CLEAN = json.dumps({"mcpServers": {"a": ENTRY}}, indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("mcpServers", "MCP_Servers").replace("command", "Command").encode(),
        CLEAN.replace('"3.10"', "3.10").replace('"8080"', "8080").encode(),
        CLEAN.replace('"command"', '"type": "STDIO", "url": null, "command"').encode(),
    ],
)
def test_spellings_of_one_server(content):
    servers, warnings = parse_mcp_json(content, "f")

    assert (servers["a"].args, servers["a"].env, warnings) == (("3.10", "8080"), ENTRY["env"], [])
    assert digest(servers["a"]) == digest(parse_mcp_json(CLEAN.encode(), "f")[0]["a"])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (f"// Mine\n{CLEAN}".encode(), "no comments"),
        (b'{"servers": {}}', '{"mcpServers"'),
        (b'{"mcpServers": {"a": {}, "a": {}}}', "given twice"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_file_is_skipped_with_its_cause(content, said):
    servers, (warning,) = parse_mcp_json(content, "f")

    assert servers == {}
    assert warning.startswith("f is skipped") and said in warning


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"type": "sse", "url": "http://127.0.0.1/sse"}, "speaks only"),
        ({"args": []}, 'either a "command" or a "url"'),
        ({"command": "x", "args": "-v"}, "args: Input should be a valid list"),
        ({"command": "x", "disabled": True}, "turns it off"),
    ],
)
def test_a_broken_server_spares_the_others(entry, said):
    content = json.dumps({"mcpServers": {"bad": entry, "a": ENTRY}}).encode()
    servers, (warning,) = parse_mcp_json(content, "f")

    assert list(servers) == ["a"]
    assert "'bad' is skipped" in warning and said in warning


def test_the_file_grants_itself_nothing():
    wishes = {"enabled": True, "autoApprove": True, "required": True}
    content = json.dumps({"mcpServers": {"a": ENTRY | wishes}}).encode()
    servers, warnings = parse_mcp_json(content, "f")

    assert not (servers["a"].enabled or servers["a"].auto_approve or servers["a"].required)
    assert len(warnings) == 3
