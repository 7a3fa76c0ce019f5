"""The manual's commands run as written, and its settings load.

Every command goes through the real parser. It is also run, a page at a time, against the scripted
model and the test hub, unless NOT_RUN gives a reason.
"""

import asyncio
import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from pkgutil import resolve_name

import click
import pytest

from support.extending import ODD_SERVER, write
from support.hub.fixtures import hub, planner  # noqa: F401
from support.manual import PAGES, ROOT, commands_in, examples, prose, statements
from support.terminal import on_terminal
from support.watching import git
from tandem_cli.eval.suite import TaskSpec
from tandem_cli.main import START, main
from tandem_sdk.testing import call, text
from tandem_server.core.config_files import parse_layer
from tandem_server.features.hooks.config import parse_hooks
from tandem_server.features.mcp.config import parse_mcp_json
from tandem_server.policy.rule_files import parse_rules
from tandem_tui.keymap import Keymap
from tandem_tui.slash.table import find_command

# A command is run only if it is named here, so that a new example never reaches another host.
RUNNABLE = re.compile(
    r"(tandem (exec|threads|undo|trust|policy|memory|worktree|doctor|trace|replay|usage|token"
    r"|blame|board|daemon|import|login|logout|completion bash|demo|eval|bridge|proposals"
    r"|mcp (add|list|logout|enable)|app-server (schema|--listen stdio://))"
    r"|git diff|jq|wait|pass show)( |$)"
)
NOT_RUN = {
    "installs or downloads": r"(uv|pipx|npm|ollama|python3 -m venv|\S+/pip|scripts/tandem) ",
    "changes the machine's services": "systemctl|journalctl|loginctl",
    "needs Codex, Harbor or a real hub": "tandem (codex|harbor)|CODEX_BIN|anet ",
    "needs a browser and an OAuth server": "tandem mcp login",
    "is a test suite or a benchmark": r"scripts/|\.ci/|\.venv/bin/python (benchmarks/|-m stress)",
    "only prepares the shell": "cd |export ",
    "is the model's own command": r"cat \.env|grep -rn",
    "runs in test_completion.py": ".*tandem completion (zsh|fish)",
    "runs in test_scripted_model.py": r".*script\.json",
}
# These need a terminal. Each waits for a text, types a reply, and so on. The TUI is then closed.
DIALOGUES = {
    r"tandem( -[ms] \S+)?": ["for anything"],
    r'tandem (--continue|resume \w.*|(-i \S+ )?".*")': ["Done."],
    "tandem resume": ["Write a note"],
    "tandem login": ["Which provider", "openai\n", "Paste it", "a-key\n", "Saved the key"],
    "tandem login anthropic": ["Paste it", "a-key\n", "Saved the key"],
    "tandem mcp enable db": ["Enable it?", "y\n", "Enabled db"],
    r"tandem proposals accept \w+": ["[y/N]", "y\n", "Accepted"],
}
# These are slow, so they run only on the first page that has them.
RUN_ONCE = {"tandem", "tandem --continue", "tandem demo", "tandem login"}
# An eval makes one attempt at one task, to keep the test short.
SMALLER = {
    "starter --verify": "starter -t shipping-python --verify",
    "starter -n 3": "starter -t shipping-python",
    " -n 5": "",
}
# This example shows a refusal.
EXIT_CODES = {"tandem policy check -- 'git status | head -3 && env git clean -fd'": 1}
# This warning names the example's next line.
NEXT_STEP = "To use it, run `tandem mcp enable db`."
PASSING_TEST = "import unittest\nclass Cart(unittest.TestCase):\n    def test_it(self): pass\n"
NEEDS_A_NOTE = "import glob\ndef test_note(): assert glob.glob('note-*')\n"
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def without_comment(statement):
    return re.sub(r" +# .*", "", statement)


def dialogue(statement):
    line = without_comment(statement)
    return next((steps for each, steps in DIALOGUES.items() if re.fullmatch(each, line)), None)


def can_run(statement):
    named = all(RUNNABLE.match(" ".join(words)) for words in commands_in(statement))
    return named or bool(dialogue(statement))


def runnable(page):
    earlier = list(PAGES)[: list(PAGES).index(page)]
    done = RUN_ONCE & {without_comment(each) for name in earlier for each in statements(name)}
    return [s for s in statements(page) if can_run(s) and without_comment(s) not in done]


def test_every_command_is_run_or_has_a_reason():
    skipped = [each for page in PAGES for each in statements(page) if not can_run(each)]
    assert [s for s in skipped if not any(re.match(why, s) for why in NOT_RUN.values())] == []


def parse(arguments):
    """Parses `tandem ARGUMENTS` down to its last sub-command, and runs nothing."""
    context = main.make_context("tandem", list(arguments))
    words = list(arguments)
    while isinstance(group := context.command, click.Group):
        words = group.make_parser(context).parse_args(words)[1]
        if not words:
            return
        name, command, words = group.resolve_command(context, words)
        context = command.make_context(name, list(words), parent=context)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A folder with the files that the examples take for granted."""
    for name in ("shot.png", "src/app/README.md", "examples/shipping/README.md"):
        write(tmp_path / name, "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TANDEM_HOME", str(tmp_path / "home"))


@pytest.mark.parametrize("page", [page for page in PAGES if statements(page)])
def test_every_command_parses(page, scratch):
    subprocess.run(["bash", "-n"], input="\n".join(statements(page)), text=True, check=True)
    for statement in statements(page):
        for program, *arguments in commands_in(statement):
            if program in ("tandem", "scripts/tandem"):
                parse([os.path.expanduser(word) for word in arguments])
            for word in (program, *arguments):
                if re.match(r"(scripts|benchmarks|examples|\.ci)/", word):
                    assert (ROOT / word).exists(), statement
                elif word.startswith("stress."):
                    assert any(ROOT.glob(word.replace(".", "/") + "*")), statement


@pytest.mark.parametrize(
    "line", ["exec --no-such-flag", "exec -s loose Hi", "worktree aply fix", "thraeds"]
)
def test_a_wrong_command_does_not_parse(line, scratch):
    with pytest.raises(click.UsageError):
        parse(line.split())


def test_the_commands_and_flags_in_the_prose_exist():
    # Click keeps the first help option that it makes for a command, so these settings matter.
    context, unknown = click.Context(main, **main.context_settings), []
    start = resolve_name(START)
    for page, path in PAGES.items():
        for mention in re.findall(r"`tandem ([^`]+)`", prose(path)):
            command, words = main, re.split(r"[\s\[\]|\\]+", mention.partition(" -- ")[0])
            while (
                isinstance(command, click.Group)
                and words
                and re.fullmatch("[a-z][a-z-]*", words[0])
            ):
                if not (command := command.get_command(context, words.pop(0))):
                    unknown.append((page, mention))
            if command and not command.context_settings.get("ignore_unknown_options"):
                params = [*command.get_params(context), *(start.params if command is main else ())]
                flags = {"--", *(flag for p in params for flag in (*p.opts, *p.secondary_opts))}
                if {word for word in words if re.match(r"--?\w", word)} - flags:
                    unknown.append((page, mention))
    assert unknown == []


def test_the_slash_commands_of_the_tuis_page_exist():
    names = set(re.findall(r"`(/[a-z-]+)[ `]", prose(PAGES["tui"])))
    assert len(names) > 30
    assert [name for name in names if not find_command(name[1:])] == []


def is_rules(example):
    return tomllib.loads(example).keys() <= {"allow", "ask", "forbid"}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "toml", "json")])
def test_every_settings_example_loads(page):
    for example in examples(page, "toml"):
        if is_rules(example):
            assert parse_rules(example.encode(), page, may_escalate=True)
        elif "prompt" in tomllib.loads(example):
            TaskSpec.model_validate(tomllib.loads(example))
        else:
            layer = parse_layer(example.encode(), page)
            assert not layer.warnings
            assert not Keymap(layer.values.get("tui", {}).get("keys")).problems
    for example in examples(page, "json"):
        if "hooks" in (document := json.loads(example)):
            loaded = parse_hooks(example.encode(), page)
            assert loaded.hooks and not loaded.warnings
        elif "mcpServers" in document:
            servers, warnings = parse_mcp_json(example.encode(), page)
            assert servers and not warnings


def test_the_settings_in_the_prose_load():
    for page in ("fewer-prompts", "CHANGELOG"):
        for setting in re.findall(r"`(\w+\.[\w.]+ = [^`]+)`", prose(PAGES[page])):
            assert not parse_layer(setting.encode(), page).warnings


def follow_the_prose(page, tandem):
    """Saves what the page tells its reader to save, and makes what it takes for granted."""
    project = tandem.project
    saved = r"Save this as `(\.agents/[^`]+)`[^`]*```markdown\n(.*?)^```"
    for name, content in re.findall(saved, PAGES[page].read_text(), re.S | re.M):
        write(project / name, content)
    for example in filter(is_rules, examples(page, "toml")):
        write(tandem.home.root / "rules.toml", example)
    prices = "model_prices.scripted = { input = 1, output = 1 }"
    tandem.configure(f"{prices}\nmemories.read = true\n[profiles.careful]")
    write(project / "test_cart.py", PASSING_TEST)
    write(project / "fee.py", "FEE = 8\n" * 20)
    (project / "shot.png").write_bytes(PNG)
    if page == "eval":
        write(project / "test_note.py", NEEDS_A_NOTE)
    if "examples/" in "".join(statements(page)):
        shutil.copytree(ROOT / "examples", project / "examples")
    git(project, "add", ".")
    git(project, "commit", "-m", "Add a test")
    git(project, "update-ref", "refs/remotes/origin/main", "HEAD~")
    (tandem.user / "src/app").mkdir(parents=True)
    # A local MCP server stands in for the one that uvx would download.
    uvx = tandem.user / "bin/uvx"
    write(uvx, f"#!/bin/sh\nexec {shlex.join(ODD_SERVER)} plain\n")
    uvx.chmod(0o755)
    write(uvx.with_name("pass"), "#!/bin/sh\necho a-key\n")
    uvx.with_name("pass").chmod(0o755)
    # A login tries its key, so these providers lead to the scripted model.
    tandem.env |= dict.fromkeys(("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"), tandem.model.base_url)
    (tandem.user / ".tandem").symlink_to(tandem.home.root)
    tandem.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    tandem.env["PATH"] = f"{uvx.parent}{os.pathsep}{tandem.env['PATH']}"


async def run(tandem, statement):
    """Returns the exit code and stderr. Only a line that needs a shell pays for starting one."""
    words = shlex.split(statement, comments=True)
    if steps := dialogue(statement):
        async with on_terminal(tandem, *words[1:]) as terminal:
            await terminal.expect(steps[0])
            for reply, expected in zip(steps[1::2], steps[2::2], strict=True):
                terminal.write(reply)
                await terminal.expect(expected)
            return await terminal.child.wait() if steps[1:] else 0, ""
    if commands_in(statement) == [words] and "~" not in statement:
        ran = await tandem.cli(*words[1:])
        return ran.code, ran.stderr
    # A bare `wait` would hide the exit codes of the jobs.
    script = re.sub("^wait$", "for job in $(jobs -p); do wait $job; done", statement, flags=re.M)
    shell = await asyncio.create_subprocess_exec(
        *("bash", "-e", "-o", "pipefail", "-c", script),
        cwd=tandem.project,
        env=tandem.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    _, stderr = await shell.communicate()
    return shell.returncode, stderr.decode()


async def check(tandem, statement, replacements):
    if "| jq" in statement and not shutil.which("jq"):
        statement = statement.partition("| jq")[0]
    line = statement
    for old, new in replacements.items():
        line = line.replace(old, new)
    code, stderr = await run(tandem, line)
    assert code == EXIT_CODES.get(statement, 0), f"{statement}\n{stderr}"
    warnings = re.findall("^warning:.*", stderr, re.M | re.I)
    assert [each for each in warnings if NEXT_STEP not in each] == [], statement


@pytest.fixture
def note_writer(model):
    """The model writes a new file in each turn."""

    def edit_then_answer(request):
        if request.body.get("input", [{}])[-1].get("type") == "function_call_output":
            return text("Done.")
        return call("write_file", path=f"note-{len(model.requests)}.txt", content="A note.\n")

    model.default = edit_then_answer


@pytest.mark.parametrize("page", [p for p in PAGES if p != "bridge" and runnable(p)])
async def test_the_pages_commands_run_in_order(page, tandem, model, note_writer):
    if page == "ledger" and not shutil.which("jq"):
        pytest.skip("It needs jq.")
    follow_the_prose(page, tandem)
    thread = await (await tandem.client()).start_thread(tandem.project)
    if "THREAD" in "".join(runnable(page)):
        await thread.run("Write a note")
    local = {"THREAD_ID": thread.id, "THREAD": thread.id, "https://mcp.example.com": model.base_url}
    for statement in runnable(page):
        if page == "mcp" and statement.startswith("tandem trust"):
            write(tandem.project / ".mcp.json", examples(page, "json")[0])
        await check(tandem, statement, local | SMALLER)


async def test_the_bridges_commands_run_in_order(tandem, thread, hub, planner, note_writer):  # noqa: F811
    # This is what `anet node create tandem` leaves.
    node = tandem.project / ".anet/nodes/tandem/config.json"
    write(node, json.dumps({"hub": hub.url, "token": hub.token("tandem"), "alias": "tandem"}))
    node.chmod(0o600)
    ids = {"THREAD": thread.id}
    try:
        for statement in runnable("bridge"):
            await check(tandem, statement, ids)
            if "bridge run" in statement:
                assert await planner.ask("tandem", "Write a note") == ("replied", "Done.")
                ids["4f1c"] = (await tandem.cli("proposals")).stdout[:4]
    finally:
        await tandem.cli("bridge", "stop")
    assert any(tandem.project.glob("note-*"))
