"""The examples in CONTRIBUTING.md work as written, and the source keeps to its rules."""

import ast
import re
import shutil
import sys
from collections import Counter
from pathlib import Path
from textwrap import dedent
from types import ModuleType

import pytest

import tandem_server
from support.extending import hooks_json, write
from support.tui import driven
from tandem_sdk.testing.model import call, shell, text
from tandem_tui.session import Session
from tandem_tui.slash import Command, table

GUIDE = Path(__file__).parents[2] / "CONTRIBUTING.md"
EXAMPLES = re.findall(r"```(?:python|text)\n(.*?)```", GUIDE.read_text(), re.DOTALL)


@pytest.mark.executed
async def test_the_example_tool_runs_behind_hooks_and_is_withheld_from_tasks(
    tandem, model, project, tmp_path
):
    source, line, guard, *_ = EXAMPLES
    server = shutil.copytree(Path(tandem_server.__file__).parent, tmp_path / "site/tandem_server")
    write(server / "features/word_count.py", source)
    write(server / "features/git_guard.py", guard)
    line += "        GitGuardFeature(),\n"
    app = (server / "app.py").read_text().replace("    return [\n", f"    return [\n{line}", 1)
    app = f"from .features.git_guard import GitGuardFeature\n{app}"
    write(server / "app.py", f"from .features.word_count import WordCountFeature\n{app}")
    write(tandem.home.root / "hooks.json", hooks_json(PreToolUse=("count_words", "true")))
    env = {"PYTHONPATH": str(server.parent)}
    human = await tandem.client(env=env)
    thread = await human.start_thread(project)

    model.queue(call("count_words", path="README.md"), text("Done"))
    await thread.finish((await thread.start_turn("Count")).id)

    assert model.requests[-1].tool_outputs == ["2 words."]
    assert [record["event"] for record in tandem.records(thread.id, "hooks_ran")] == ["PreToolUse"]
    assert not [r for r in tandem.records(thread.id, "warned") if "matcher" in r["message"]]

    replayed = await tandem.cli("replay", thread.id, env=env)
    assert "1 call went as recorded" in replayed.stdout

    model.queue(shell("echo push --force"), text("Done"))
    await thread.run("Push")

    assert model.requests[-1].tool_outputs[-1] == "Force pushes are refused."
    assert model.requests[-1].count("Force pushes are refused here.") == 1

    agent = await tandem.client("agent", token=await tandem.new_token("agent", thread_id=thread.id))
    task = await agent.resume_thread(thread.id)
    model.queue(call("count_words", path="README.md"), text("Done"))
    await task.finish((await task.start_turn("Count")).id)

    assert model.requests[-1].tool_outputs[-1].startswith("This turn has no tool 'count_words'")


def test_the_example_method_has_all_its_imports(monkeypatch):
    request, handler = (dedent(each) for each in EXAMPLES if "ThreadPing" in each)
    ping, feature = ModuleType("tandem_protocol.methods.ping"), {}
    monkeypatch.setitem(sys.modules, ping.__name__, ping)
    exec(request, vars(ping))
    exec(handler, feature)

    assert [kind.method for kind, _ in feature["PingFeature"]().handlers()] == [
        "tandem/thread/ping"
    ]


async def test_the_example_slash_command_answers(tandem, monkeypatch):
    module = {"Command": Command, "Session": Session}
    exec(next(each for each in EXAMPLES if "COMMANDS" in each), module)
    monkeypatch.setitem(table.COMMANDS, "hello", *module["COMMANDS"])

    async with driven(tandem) as ui:
        ui.send("/hello you")
        await ui.shows("Hello, you.")


def defined_twice(source):
    """Returns the names that a module's top level binds more than once."""
    names = Counter()
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names[node.name] += "overload" not in map(ast.unparse, node.decorator_list)
            case ast.Import() | ast.ImportFrom():
                names.update(each.asname or each.name for each in node.names)
            case ast.Assign() | ast.AnnAssign():
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                used = [n for each in targets for n in ast.walk(each) if isinstance(n, ast.Name)]
                names.update(n.id for n in used if isinstance(n.ctx, ast.Store))
    return [name for name, count in names.items() if count > 1 and name != "_"]


def test_no_module_defines_a_name_twice():
    # Ruff and mypy allow it for a constant, whose second value then holds for the whole module.
    assert defined_twice("from m import A\nA, B = 1, 2\nB: int = 3\nC = {}\nC[A] = B") == ["A", "B"]
    folders = ("protocol", "server", "clients", "tests")
    sources = [path for folder in folders for path in GUIDE.parent.glob(f"{folder}/**/*.py")]
    found = {str(path): names for path in sources if (names := defined_twice(path.read_text()))}
    assert sources and found == {}
