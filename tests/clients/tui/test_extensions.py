import asyncio
import json
import sys

from support.extending import write
from support.mcp_server import serving, table
from tandem_protocol.methods.daemon import TrustSet
from tandem_protocol.methods.memories import MemoryList
from tandem_sdk.testing.model import call, shell, text

SERVER = """
import json, pathlib, sys
pathlib.Path(sys.argv[1]).touch()
results = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "notes", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "add", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "Added."}]},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = results.get(message["method"])
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""


async def test_a_projects_server_is_read_enabled_and_its_call_approved(
    tui, human, model, project, tmp_path
):
    started = tmp_path / "started"
    (project / "server.py").write_text(SERVER)
    server = {"command": sys.executable, "args": ["server.py", str(started)]}
    (project / ".mcp.json").write_text(json.dumps({"mcpServers": {"notes": server}}))
    await human.call(TrustSet(cwd=str(project)))
    async with tui(size=(120, 30)) as ui:
        ui.send("/extensions")
        await ui.shows("off server notes", ".mcp.json")
        await ui.choose("Extensions", "notes")
        assert not started.exists()
        await ui.shows("The server notes")
        await ui.until(lambda: ui.app.screen.text.end_was_drawn)
        ui.send("yes, but why")  # A sentence only closes it.
        await ui.shows("off server notes")
        await ui.choose("Extensions", "notes")
        await ui.page("The server notes", "y", "outside the sandbox", "server.py")
        await ui.shows("on  server notes")
        await ui.choose("Extensions", "start the")
        await ui.page("Extensions", "escape", "Tools: 1")
        model.queue(call("mcp__notes__add", text="milk"))
        ui.send("note it")
        await ui.shows('"text": "milk"', "mcp__notes__add")
        await ui.answer("Call this tool?", "y")
        await ui.ended()
        await ui.shows("1 tool call")
        ui.press("ctrl+o")
        await ui.shows("• notes: ", "│ Added.")
    assert "Added." in model.requests[1].tool_outputs[0]


async def test_a_skill_completes_and_an_approval_becomes_a_rule(tui, tandem, model):
    for name, front in (("deploy", "description: Ship it"), ("broken", "")):
        (tandem.home.skills / name).mkdir(parents=True)
        body = f"---\nname: {name}\n{front}\n---\nZEBRA\n" if front else ""
        (tandem.home.skills / name / "SKILL.md").write_text(body)
    tandem.configure('approval_policy = "untrusted"')
    model.queue(shell("git tag one"), shell("git tag two"), text("Tagged."))
    async with tui(size=(120, 30)) as ui:
        ui.type("use $de")
        await ui.shows("deploy  Ship it")
        ui.press("tab")
        await ui.shows("❯ use $deploy")
        ui.press("enter")
        await ui.answer("Run this command?", "down")
        ui.press("r")
        await ui.shows("save rule: any `git tag …`, in every thread")
        ui.press("backspace")
        await ui.answer("Run this command?", "r")
        await ui.shows("Tagged.")
        assert model.requests[0].count("ZEBRA") == 1
        ui.send("/extensions")
        await ui.shows("on  skill deploy", "on  rule", "git tag", "rules.toml", "1 warning")
        await ui.choose("Extensions", "warning")
        await ui.shows("Broken, and so not listed", "SKILL.md")


async def test_memories_are_added_edited_and_deleted(tui, human, project):
    async def remembered():
        return [each.text for each in (await human.call(MemoryList(cwd=str(project)))).data]

    async with tui() as ui:
        ui.send("/memories")
        await ui.choose("Memories", "add one")
        await ui.choose("Remember it for")
        await ui.choose("The memory", "Use tabs")
        await ui.shows("Remembered: Use tabs")
        ui.send("/memories")
        await ui.choose("project  Use tabs")
        await ui.page("A project memory", "e", f"Thread  {ui.thread.id}")
        await ui.choose("The memory", " [always]")
        await ui.shows("Remembered: Use tabs [always]")
        assert await remembered() == ["Use tabs [always]"]
        ui.send("/memories")
        await ui.choose("project  Use tabs")
        await ui.page("A project memory", "d")
        await ui.shows("Deleted the memory")
        assert await remembered() == []


async def test_a_custom_command_is_completed_and_sent(tui, model, project):
    (folder := project / ".claude/commands").mkdir(parents=True)
    (folder / "ship.md").write_text("---\ndescription: Ships it\nargument-hint: WHAT\n---\nDo $1.")
    (folder / "help.md").write_text("Their help.")
    async with tui() as ui:
        await ui.run("/ship v1")
        assert model.requests[-1].count("Do v1.") == 1
        ui.type("/shi")
        await ui.shows("/ship WHAT", "Ships it")
        ui.type("p v2")
        await ui.shows("/ship v2")
        ui.send("")
        await ui.ended(2)
        ui.send("/custom:help")
        await ui.ended(3)
        assert [model.requests[-1].count(each) for each in ("Do v2.", "Their help.")] == [1, 1]


async def test_a_files_command_is_offered_before_the_servers_have_answered(
    tui, tandem, monkeypatch
):
    write(tandem.home.root / "commands/fix.md", "Fix it.")
    async with serving() as url, tui() as ui:
        tandem.configure(table("docs", url))
        completions, known = ui.app.composer.completions, []
        monkeypatch.setattr(completions, "offer", lambda _: known.append({*completions.custom}))
        async with asyncio.timeout(60):  # A list waits only briefly for a server to start.
            while "mcp__docs__explain" not in completions.custom:
                await completions.list_commands()
        assert known == [{"fix"}, {"fix", "mcp__docs__explain"}]
