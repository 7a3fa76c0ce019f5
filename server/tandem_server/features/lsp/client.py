"""Speaks the Language Server Protocol to one program in a sandbox of its own."""

import asyncio
import os
import re
import shlex
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import orjson
from msgspec import Struct
from msgspec.structs import replace

from tandem_server.core.errors import TandemError
from tandem_server.core.text import start_of
from tandem_server.features.lsp.installed import LANGUAGE_IDS, Program
from tandem_server.sandbox.launcher import Launcher
from tandem_server.sandbox.process import Launch
from tandem_server.sandbox.processes import Processes
from tandem_server.sandbox.streams import Outbox

Json = dict[str, Any]
Reader = Callable[[list[Path]], dict[Path, str]]

MAX_MESSAGE_BYTES = 16 << 20
MAX_WATCHED_FILES = 20_000
MAX_NEW_FILES = 20
ANSWER_WAIT_S = 30
PUBLISH_WAIT_S = 10
CREATED, CHANGED, DELETED = 1, 2, 3
ERROR = 1
TSSERVER = "typescript.tsserverRequest"
# For TypeScript, whose quick second server would answer before the project has loaded.
OPTIONS = {"disableAutomaticTypingAcquisition": True, "tsserver": {"useSyntaxServer": "never"}}
CAPABILITIES = {
    "textDocument": {
        "publishDiagnostics": {"versionSupport": True},
        "diagnostic": {"dynamicRegistration": True},
    },
    "workspace": {"didChangeWatchedFiles": {"dynamicRegistration": True}},
}


class ServerFailed(TandemError):
    """The language server did not start, has ended, or gave no usable answer."""


class Diagnostic(Struct, frozen=True):
    """An error in a file. Lines count from 1."""

    line: int
    message: str


class LanguageServer:
    """One server. It is shown a file's text only for the length of a question."""

    def __init__(self, launcher: Launcher, program: Program, launch: Launch) -> None:
        self.program = program
        self.root = launch.cwd
        # Set when files may have changed on disk, which not every server notices by itself.
        self.stale = False
        self.failure: str | None = None
        self._processes = Processes(launcher)
        self._numbers = count(1)
        self._waiting: dict[int | str, asyncio.Future[Any]] = {}
        self._version = 0
        self._opened: list[Path] = []
        self._created: deque[Path] = deque(maxlen=MAX_NEW_FILES)
        self._capabilities: Json = {}
        self._stamps: dict[Path, int] | None = None
        self._one_question = asyncio.Lock()
        self._outbox: Outbox | None = None
        # The workspace is read-only to it, so a build goes to the temp folder.
        command = (
            f'CARGO_TARGET_DIR="$TMPDIR/target" exec {shlex.join(program.command)} 2>/dev/null'
        )
        self._reader = asyncio.create_task(self._run(replace(launch, command=command)))
        self._started = asyncio.Event()

    async def aclose(self) -> None:
        self._reader.cancel()
        await asyncio.wait([self._reader])
        await self._processes.aclose()

    async def problems(self, path: Path, text: str) -> list[Diagnostic]:
        """Returns the errors that the file would have with this text."""
        async with self._question():
            self._open(path, text)
            return await self._diagnose(path.as_uri())

    async def locations(
        self, method: str, path: Path, text: str, position: Json, read: Reader
    ) -> list[Json]:
        """Servers take a while to list new files, so those are shown too, as `read` gives them."""
        async with self._question():
            texts = await asyncio.to_thread(read, list(self._created))
            for each, content in (texts | {path: text}).items():
                self._open(each, content)
            params = {"position": position, "context": {"includeDeclaration": True}}
            found = await self._call(method, params | _document(path.as_uri()))
            return found if isinstance(found, list) else [found]

    @asynccontextmanager
    async def _question(self) -> AsyncIterator[None]:
        async with self._one_question:
            try:
                async with asyncio.timeout(ANSWER_WAIT_S):
                    await self._catch_up()
                    yield
            except TimeoutError:
                raise ServerFailed(f"it gave no answer in {ANSWER_WAIT_S} s") from None
            except (LookupError, TypeError, AttributeError, ValueError):
                raise ServerFailed("its answer does not follow the protocol") from None
            finally:
                while self._opened:
                    params = _document(self._opened.pop().as_uri())
                    self._send({"method": "textDocument/didClose", "params": params})

    def _open(self, path: Path, text: str) -> None:
        self._version += 1
        self._opened.append(path)
        language = LANGUAGE_IDS.get(path.suffix, path.suffix[1:])
        params = _document(path.as_uri(), languageId=language, version=self._version, text=text)
        self._send({"method": "textDocument/didOpen", "params": params})

    async def _diagnose(self, uri: str) -> list[Diagnostic]:
        """Asks where it can, since a server that publishes first waits for the typing to stop."""
        if TSSERVER in self._capabilities.get("executeCommandProvider", {}).get("commands", ()):
            found = []
            for kind in ("syntacticDiagnosticsSync", "semanticDiagnosticsSync"):
                params = {"command": TSSERVER, "arguments": [kind, {"file": uri}]}
                found += (await self._call("workspace/executeCommand", params))["body"]
            errors = (each for each in found if each["category"] == "error")
            return [Diagnostic(int(each["start"]["line"]), str(each["text"])) for each in errors]
        if "diagnosticProvider" in self._capabilities:
            found = (await self._call("textDocument/diagnostic", _document(uri)))["items"]
        else:
            found = []
            with suppress(TimeoutError):  # Some say nothing about a file that has no errors.
                found = await asyncio.wait_for(self._answer_to(uri), PUBLISH_WAIT_S)
        errors = (each for each in found if each.get("severity", ERROR) == ERROR)
        return [Diagnostic(int(e["range"]["start"]["line"]) + 1, str(e["message"])) for e in errors]

    async def _catch_up(self) -> None:
        """Greets the server the first time, and tells it which files have changed since."""
        await self._started.wait()
        if not (self.stale or self._stamps is None):
            return
        self.stale = False
        before, now = self._stamps, await asyncio.to_thread(lambda: dict(self._sources()))
        if before is None:
            uri = self.root.as_uri()
            hello = {
                "processId": None,
                "rootUri": uri,
                "workspaceFolders": [{"uri": uri, "name": self.root.name}],
                "capabilities": CAPABILITIES,
                "initializationOptions": OPTIONS,
            }
            self._capabilities |= (await self._call("initialize", hello))["capabilities"]
            self._send({"method": "initialized", "params": {}})
            self._send({"method": "workspace/didChangeConfiguration", "params": {"settings": {}}})
        elif changed := {path for path, _ in before.items() ^ now.items()}:
            kinds = {
                p: CREATED if p not in before else CHANGED if p in now else DELETED for p in changed
            }
            changes = [{"uri": path.as_uri(), "type": kind} for path, kind in kinds.items()]
            self._send(
                {"method": "workspace/didChangeWatchedFiles", "params": {"changes": changes}}
            )
            self._created.extend(now.keys() - before.keys())
        self._stamps = now

    def _sources(self) -> Iterator[tuple[Path, int]]:
        import rignore

        for path in islice(rignore.walk(self.root, require_git=False), MAX_WATCHED_FILES):
            if path.suffix in self.program.suffixes:
                with suppress(OSError):
                    yield path, path.stat().st_ctime_ns

    async def _call(self, method: str, params: Json) -> Any:
        number = next(self._numbers)
        self._send({"id": number, "method": method, "params": params})
        return await self._answer_to(number)

    async def _answer_to(self, key: int | str) -> Any:
        """Waits for the reply to a request's number, or for the diagnostics of a file's URI."""
        if self.failure:
            raise ServerFailed(self.failure)
        self._waiting[key] = asyncio.get_running_loop().create_future()
        try:
            return await self._waiting[key]
        finally:
            del self._waiting[key]

    def _send(self, message: Json) -> None:
        if self._outbox and self._outbox.unsent_bytes < MAX_MESSAGE_BYTES:
            body = orjson.dumps({"jsonrpc": "2.0", **message})
            self._outbox.send(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))

    async def _run(self, launch: Launch) -> None:
        failure = "it was stopped"
        try:
            child = await self._processes.start_server(launch)
            self._outbox, reader = Outbox(child.keyboard), asyncio.StreamReader()
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(child.output, "rb", 0)
            )
            self._started.set()
            try:
                while True:
                    self._receive(await _read_message(reader))
                    await asyncio.sleep(0)  # A flood of messages must not hold the event loop.
            finally:
                transport.close()
        except TandemError as error:
            failure = str(error)
        except asyncio.IncompleteReadError:
            failure = f"it exited. Run `{shlex.join(self.program.command)}` to see why"
        except (ValueError, LookupError, TypeError, AttributeError, asyncio.LimitOverrunError):
            failure = "its output does not follow the protocol"
        finally:
            self.failure = failure
            if outbox := self._outbox:
                self._outbox = None
                outbox.close()
            self._started.set()
            for waiting in self._waiting.values():
                if not waiting.done():
                    waiting.set_exception(ServerFailed(failure))

    def _receive(self, message: Json) -> None:
        method, params = message.get("method"), message.get("params")
        if method is None:
            self._settle(message["id"], message.get("result"), message.get("error"))
        elif "id" in message:
            if method == "client/registerCapability" and any(
                each["method"] == "textDocument/diagnostic"
                for each in message["params"]["registrations"]
            ):
                self._capabilities["diagnosticProvider"] = True
            settings = method == "workspace/configuration"
            result = [None] * len(message["params"]["items"]) if settings else None
            self._send({"id": message["id"], "result": result})
        elif method == "textDocument/publishDiagnostics" and params:
            # Closing a file clears its diagnostics, with no version, and that may come late.
            version = params.get("version")
            if version == self._version or (version is None and params["diagnostics"]):
                self._settle(params["uri"], params["diagnostics"], None)

    def _settle(self, key: int | str, result: Any, error: Json | None) -> None:
        if (waiting := self._waiting.get(key)) and not waiting.done():
            if error:
                said = start_of(str(error["message"]), 300)
                waiting.set_exception(ServerFailed(f"it answered: {said}"))
            else:
                waiting.set_result(result)


def _document(uri: str, **fields: object) -> Json:
    return {"textDocument": {"uri": uri, **fields}}


async def _read_message(reader: asyncio.StreamReader) -> Json:
    length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
    if not length or int(length[1]) > MAX_MESSAGE_BYTES:
        raise ValueError("The message has no length, or is too long.")
    message: Json = orjson.loads(await reader.readexactly(int(length[1])))
    return message
