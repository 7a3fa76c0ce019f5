"""Tells the model which errors an edit has added, and finds definitions and references."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from tandem_protocol.items import DynamicToolCall, FileChange
from tandem_protocol.methods.extensions import Extension, Extensions
from tandem_protocol.text import shorten
from tandem_server.agent.commands import launch_of
from tandem_server.agent.feature import CheckedCall, TurnPart
from tandem_server.agent.setup import Setup
from tandem_server.agent.tool import Action, Arguments, BadArguments, Tool, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import BOUNDARY_VARIABLES
from tandem_server.core.conversation import ToolResult
from tandem_server.core.errors import TandemError
from tandem_server.core.text import marked
from tandem_server.features.lsp.client import Diagnostic, Json, LanguageServer, ServerFailed
from tandem_server.features.lsp.installed import Installed, Program, find_installed
from tandem_server.sandbox.launcher import Launcher
from tandem_server.threads.feature import Feature
from tandem_server.threads.live import LiveThread
from tandem_server.tools.base import Parameters, checked, describe
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.reader import read_bytes
from tandem_server.workspace.text import decode_text

EDIT_WAIT_S = 0.5
IDLE_S = 600
MAX_SERVERS = 6
MAX_FILE_BYTES = 1 << 20
MAX_FILES_OF_AN_EDIT = 10
MAX_PROBLEMS = 10
MAX_LOCATIONS = 100
LINE_CHARS = 200
LINE_END = re.compile(r"\r\n|\r|\n")


class FindSymbol(Parameters):
    """The arguments of the tool that asks a language server about a name."""

    name = "find_symbol"
    description = "Find the definition of, or the references to, a name used on a line."

    path: str
    line: int = Field(ge=1)
    symbol: str = Field(min_length=1, max_length=200)
    find: Literal["definition", "references"] = "definition"


class Edit(Struct):
    """A file's text before an edit, and the server's report on the edit once that is asked for."""

    before: str
    report: "asyncio.Task[str] | None" = None


class Servers:
    """The daemon's language servers. Threads of one sender in one workspace share each."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._running: dict[tuple[Any, ...], tuple[LanguageServer, asyncio.TimerHandle]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def get(self, turn: Turn, program: Program) -> LanguageServer:
        """Returns the program's language server for this turn's workspace.

        A server is read-only and has no network, whatever the turn has.
        """
        root = turn.authority.workspace
        hidden = (*turn.config.hidden_paths, *map(turn.env.get, BOUNDARY_VARIABLES))
        key = (turn.request.principal.name, root, program, hidden)
        if key in self._running:
            server, timer = self._running.pop(key)
            timer.cancel()
        else:
            if len(self._running) >= MAX_SERVERS:
                self._stop(next(iter(self._running)))
            authority = Authority(workspace=root, sandbox="read-only", approval="never")
            launch = launch_of(turn.config, turn.env, "", Path(root), False, authority)
            server = LanguageServer(self._launcher, program, launch)
        self._running[key] = server, asyncio.get_running_loop().call_later(IDLE_S, self._stop, key)
        return server

    def files_changed(self, root: str) -> None:
        for server, _ in self._running.values():
            server.stale |= str(server.root) == root

    def start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def stop(self, wanted: Callable[[str], bool]) -> None:
        """Stops the servers of the senders whose names are wanted."""
        for key in [key for key in self._running if wanted(key[0])]:
            self._stop(key)

    async def aclose(self) -> None:
        self.stop(lambda _: True)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _stop(self, key: tuple[Any, ...]) -> None:
        server, timer = self._running.pop(key)
        timer.cancel()
        self.start(server.aclose())


class Known:
    """What was found installed for a thread. It stays, so that the list of tools does."""

    def __init__(self, _: LiveThread) -> None:
        self.inputs: object = None
        self.installed = Installed({}, False)


class LanguagePart(TurnPart):
    """Follows a turn's reads and edits with the servers of their languages."""

    def __init__(self, turn: Turn, servers: Servers, known: Known) -> None:
        self._turn = turn
        self._servers = servers
        self._known = known
        self._failures: list[str] = []
        self._warmed: set[Program] = set()
        # The text of each file before the edit that is about to run.
        self._before: dict[Path, str] = {}
        # The edits whose reports the model has not had yet.
        self._unreported: dict[Path, Edit] = {}

    async def tools(self) -> list[Tool]:
        turn, known = self._turn, self._known
        inputs = (
            turn.authority.workspace,
            turn.project.trusted,
            turn.env.get("PATH"),
            turn.config.lsp,
        )
        if known.inputs != inputs:
            known.inputs, known.installed = (
                inputs,
                await asyncio.to_thread(find_installed, turn.setup),
            )
        self._servers.files_changed(turn.authority.workspace)
        return [Tool(describe(FindSymbol), self._prepare)] if known.installed.fits_project else []

    async def before_call(self, call: CheckedCall) -> None:
        if paths := self._edited(call):
            texts = await asyncio.to_thread(_texts, self._turn.workspace, paths)
            self._before = {path: texts.get(path, "") for path in paths}

    async def amend_output(self, call: CheckedCall, output: ToolOutput) -> ToolOutput:
        turn = self._turn
        if output.file is None and call.name != FindSymbol.name:
            self._servers.files_changed(turn.authority.workspace)
        elif output.file:
            self._warm(call)
        if not (paths := self._edited(call)):
            return output
        texts = await asyncio.to_thread(_texts, turn.workspace, paths)
        reports = [self._report_on(path, text) for path, text in texts.items()]
        if reports:
            await asyncio.wait(reports, timeout=EDIT_WAIT_S)
        if not (found := self._take_reports()):
            return output
        return replace(
            output, result=ToolResult(text=f"{output.result.text}\n{marked('check', found)}")
        )

    async def before_step(self) -> None:
        if found := self._take_reports():
            self._turn.tell("check", found)

    async def before_end(self) -> None:
        await self.before_step()

    def _program_for(self, path: Path) -> Program | None:
        authority = self._turn.authority
        if authority.approval == "untrusted" or not path.is_relative_to(authority.workspace):
            return None  # With `untrusted`, no program runs unasked.
        return self._known.installed.programs.get(path.suffix)

    def _is_denied(self, path: Path) -> bool:
        guards, project = self._turn.setup.guards, self._turn.project
        return any(guards.rule_for("Read", str(each), project) for each in {path, path.resolve()})

    def _edited(self, call: CheckedCall) -> list[Path]:
        changes = call.item.changes if isinstance(call.item, FileChange) else ()
        kept = (c for c in changes if c.kind.type != "delete" and not c.kind.move_path)
        paths = [path for path in (Path(each.path) for each in kept) if self._program_for(path)]
        return paths[:MAX_FILES_OF_AN_EDIT]

    def _warm(self, call: CheckedCall) -> None:
        """Starts the language server of a file that is being read.

        An edit usually follows a read, and a server takes seconds to load a project.
        """
        path = Path(self._turn.authority.workspace, str(call.arguments.get("path", "")))
        if (program := self._program_for(path)) and program not in self._warmed:
            self._warmed.add(program)
            server, workspace = self._servers.get(self._turn, program), self._turn.workspace

            async def load() -> None:
                for text in (await asyncio.to_thread(_texts, workspace, [path])).values():
                    with suppress(ServerFailed):
                        await server.problems(path, text)

            self._servers.start(load())

    def _report_on(self, path: Path, text: str) -> "asyncio.Task[str]":
        """Starts a task that reports the problems in an edited file.

        An earlier report that is still to come would be out of date, so this one covers both.
        """
        program = self._known.installed.programs[path.suffix]
        edit = self._unreported.setdefault(path, Edit(self._before.get(path, "")))
        server, label = self._servers.get(self._turn, program), self._turn.workspace.label(path)

        async def report() -> str:
            try:
                problems = await server.problems(path, text)
                known = await server.problems(path, edit.before) if problems and edit.before else []
            except ServerFailed as error:
                self._failures.append(f"The language server {program.name} failed: {error}.")
                return ""
            return _describe(program, label, added(known, problems))

        edit.report = self._servers.start(report())
        return edit.report

    def _take_reports(self) -> str:
        while self._failures:
            self._turn.warn_once(self._failures.pop())
        done = {p: e.report for p, e in self._unreported.items() if e.report and e.report.done()}
        for path in done:
            del self._unreported[path]
        return "\n".join(filter(None, (report.result() for report in done.values())))

    async def _prepare(self, item_id: str, arguments: Arguments) -> Action:
        call, workspace = checked(FindSymbol, arguments), self._turn.workspace
        path = await asyncio.to_thread(workspace.resolve, call.path)
        if not (program := self._program_for(path)):
            raise BadArguments(
                f"No language server serves {call.path} here. Search with the shell."
            )
        text = await asyncio.to_thread(_text, workspace, path)
        position = _position(text, call)

        async def run() -> ToolOutput:
            server = self._servers.get(self._turn, program)
            try:
                method, read = f"textDocument/{call.find}", partial(_texts, workspace)
                found = await server.locations(method, path, text, position, read)
            except ServerFailed as error:
                raise TandemError(
                    f"{program.name} failed: {error}. Search with the shell."
                ) from None
            listing = await asyncio.to_thread(_listing, workspace, found, self._is_denied)
            return ToolOutput(ToolResult(text=listing or f"{program.name} found no {call.find}."))

        item = DynamicToolCall(id=item_id, tool=call.name, arguments=arguments)
        return Action(run, item, sandbox="read-only")


def added(before: list[Diagnostic], after: list[Diagnostic]) -> list[Diagnostic]:
    """Compares by message, since an edit moves the lines below it."""
    more = Counter(each.message for each in after) - Counter(each.message for each in before)
    return [each for each in after if each.message in more and each not in before]


def _describe(program: Program, label: str, problems: list[Diagnostic]) -> str:
    lines = [
        f"{label}:{each.line}: {shorten(' '.join(each.message.split()), 2 * LINE_CHARS)}"
        for each in problems[:MAX_PROBLEMS]
    ]
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"and {len(problems) - MAX_PROBLEMS} more")
    return "\n".join([f"{program.name} finds new errors after the edit:", *lines]) if lines else ""


def _text(workspace: Workspace, path: Path) -> str:
    return decode_text(read_bytes(workspace, path, MAX_FILE_BYTES), path.name).removeprefix(
        "\ufeff"
    )


def _texts(workspace: Workspace, paths: list[Path]) -> dict[Path, str]:
    """Leaves out what the turn may not read, and what is missing, large or not text."""
    texts = {}
    for path in paths:
        with suppress(TandemError):
            texts[path] = _text(workspace, path).encode(errors="replace").decode()
    return texts


def _position(text: str, call: FindSymbol) -> Json:
    """Models are often a line or two out, so the nearest lines are tried too."""
    lines, name = LINE_END.split(text), call.symbol.rpartition(".")[2]
    for index in (call.line - 1 + shift for shift in (0, -1, 1, -2, 2)):
        line = lines[index] if 0 <= index < len(lines) else ""
        if name and (found := re.search(rf"(?<![\w$]){re.escape(name)}(?![\w$])", line)):
            before = line[: found.start()].encode("utf-16-le", "replace")
            return {"line": index, "character": len(before) // 2}
    raise BadArguments(f"Line {call.line} of {call.path} has no {call.symbol!r}. Read it again.")


def _listing(workspace: Workspace, locations: list[Json], denied: Callable[[Path], bool]) -> str:
    """Quotes each line through the file guards, so that a server can reveal no hidden file."""
    places = set()
    for each in locations:
        match each:
            case {"uri": str(uri), "range": {"start": {"line": int(index)}}} if index >= 0:
                with suppress(ValueError):
                    places.add((Path(unquote(urlsplit(uri).path)), index))
    shown = sorted(places)[:MAX_LOCATIONS]
    texts = _texts(workspace, list({path for path, _ in shown if not denied(path)}))
    files = {path: LINE_END.split(text) for path, text in texts.items()}
    rows = [
        f"{workspace.label(path)}:{index + 1}: {shorten(files[path][index].strip(), LINE_CHARS)}"
        for path, index in shown
        if index < len(files.get(path, ()))
    ]
    if len(places) > len(rows):
        rows.append(f"[{len(places) - len(rows)} more are not shown.]")
    return "\n".join(rows)


class LanguageServersFeature(Feature):
    """Runs language servers for people's and scripts' turns, and never for a task."""

    serves_subagents = True
    other_tool_names = (FindSymbol.name,)

    def __init__(self, launcher: Launcher) -> None:
        self._servers = Servers(launcher)

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        if not turn.config.lsp.enabled:
            return None
        return LanguagePart(turn, self._servers, thread.local(Known))

    async def list_extensions(self, setup: Setup, start: bool) -> Extensions:
        programs = (await asyncio.to_thread(find_installed, setup)).programs.values()
        rows = [
            Extension(
                kind="check",
                name=f"{each.name} (language server)",
                source=each.command[0],
                on=setup.config.lsp.enabled,
                detail=" ".join(each.suffixes),
            )
            for each in dict.fromkeys(programs)
            if not each.markers or any((setup.project.root / m).exists() for m in each.markers)
        ]
        return Extensions(data=rows, warnings=[])

    def on_token_ended(self, name: str) -> None:
        self._servers.stop(lambda sender: sender == name)

    async def aclose(self) -> None:
        await self._servers.aclose()
