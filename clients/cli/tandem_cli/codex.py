"""`tandem codex` runs Codex's own TUI on Tandem's threads.

That TUI sends a token only over TCP, and sends neither its environment nor its folder. So it
reaches the daemon through a proxy on a loopback port, which also translates between the two.
"""

import asyncio
import hmac
import os
import secrets
import shlex
import shutil
import signal
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import click
import orjson
from websockets.asyncio.connection import Connection
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from tandem_cli.owner import owner
from tandem_protocol.home import Home
from tandem_protocol.items import Sender
from tandem_protocol.methods.codex import ConfigRead, ConfigValues
from tandem_protocol.methods.models import ModelCheck, ModelList
from tandem_sdk import SdkError
from tandem_sdk.display import ESCALATION_WORDS, one_line, sender_label, visible
from tandem_sdk.transport import Address, sendable

Json = dict[str, Any]

TOKEN_VARIABLE = "TANDEM_CODEX_TOKEN"
# The TUI takes a new thread's permissions from its own config. As flags, they would also change
# every thread that it resumes.
PROFILE = """\
sandbox_mode = "{sandbox}"
approval_policy = "{approval}"

# The TUI is only a screen here, so it has no reason to call out.
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.apps = false
features.plugins = false
features.api_key_model_discovery = false
features.daemon_auto_start = false
"""


class Translator:
    """Adds what Codex's TUI does not send, and spells out what it would not show."""

    def __init__(self, env: Mapping[str, str], *, all_folders: bool, untrusted: bool) -> None:
        self._env = env
        self._all_folders = all_folders
        self._untrusted = untrusted
        self._client_id = secrets.token_hex(8)
        # This is the thread that the TUI opened last.
        self.thread_id: str | None = None
        # Both are keyed by turn id.
        self._senders: dict[str, Json | None] = {}
        self._undone: set[str] = set()

    def to_daemon(self, frame: bytes) -> bytes:
        match message := orjson.loads(frame):
            case {"method": "initialize", "params": dict(params)}:
                params.update(env=sendable(self._env), clientId=self._client_id)
            case {"method": "thread/list", "params": {"limit": 1, "cwd": None} as params}:
                # This is `resume --last`, which in Codex itself means this folder's thread.
                params["cwd"] = None if self._all_folders else self._env["PWD"]
            case {"method": "thread/start", "params": {"approvalPolicy": "on-request"} as params}:
                if self._untrusted:  # The TUI accepts this policy, but its config cannot say it.
                    params["approvalPolicy"] = "untrusted"
        return orjson.dumps(message)

    def to_tui(self, frame: bytes) -> bytes:
        match message := orjson.loads(frame):
            case {"result": {"thread": dict(thread)} as result}:
                if "seq" in result and not thread["ephemeral"]:
                    self.thread_id = thread["id"]
                thread["turns"] = self._without_undone(thread["turns"])
            case {"result": {"data": [{"items": _}, *_]} as page}:
                page["data"] = self._without_undone(page["data"])
            case {"result": {"data": [{"item": _}, *_]} as page}:
                page["data"] = [row for row in page["data"] if row["turnId"] not in self._undone]
                for row in page["data"]:
                    _annotate(row["item"], self._senders.get(row["turnId"]))
            case {"method": "turn/started", "params": {"turn": turn}}:
                self._senders[turn["id"]] = turn["sender"]
            case {"method": "item/started" | "item/completed", "params": params}:
                _annotate(params["item"], self._senders.get(params["turnId"]))
            case {"method": str(method), "params": params} if method.endswith("/requestApproval"):
                _quote(params)
                params["reason"] = _reason(params)
        return orjson.dumps(message)

    def _without_undone(self, turns: list[Json]) -> list[Json]:
        """Leaves out undone turns, since the TUI cannot show one."""
        for turn in turns:
            self._senders[turn["id"]] = turn["sender"]
            self._undone.discard(turn["id"])
            if turn["undone"] and turn["undone"]["conversation"]:
                self._undone.add(turn["id"])
            for item in turn["items"]:
                _annotate(item, turn["sender"])
        return [turn for turn in turns if turn["id"] not in self._undone]


def _outsider(sender: Json | None) -> str | None:
    """Names a sender other than the owner, as the TUI shows every message as its user's own."""
    if sender is None or (sender["role"], sender["name"]) == ("human", "owner"):
        return None
    return sender_label(Sender.model_validate(sender))


def _reason(request: Json) -> str:
    """Returns the reason that Codex's TUI shows with an approval.

    The TUI shows no escalation, folder or sender, so those go ahead of the model's words.
    """
    doing = None
    if tool := request.get("tool"):
        doing = f"calls {tool}"
    elif "command" in request:
        beyond = ESCALATION_WORDS[
            "git+network" if request.get("withGit") else request["escalation"]
        ]
        doing = f"runs{beyond} in {request['cwd']}"
    facts = "".join(f"[{each}] " for each in (_outsider(request["sender"]), doing) if each)
    return one_line(facts + (request["reason"] or ""))


def _quote(holder: Json) -> None:
    """Rewrites a command as a call of bash.

    The TUI reads `command` as one program's words, and would show `a; b` as `'a;' b`.
    """
    if command := holder.get("command"):
        holder["command"] = shlex.join(("bash", "-c", visible(command)))


def _annotate(item: Json, sender: Json | None) -> None:
    _quote(item)
    if item["type"] == "userMessage" and (name := _outsider(item["sender"] or sender)):
        item["content"].insert(0, {"type": "text", "text": f"[{name}] "})


@asynccontextmanager
async def open_proxy(address: Address, translator: Translator) -> AsyncIterator[tuple[str, str]]:
    """Yields the proxy's URL and its token. The token is never stored, and ends with the block."""
    token = secrets.token_urlsafe(32)

    def check_token(link: ServerConnection, request: Request) -> Response | None:
        given = " ".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if hmac.compare_digest(given, f"Bearer {token}".encode()):
            return None
        return link.respond(HTTPStatus.UNAUTHORIZED, "This port serves one Codex TUI.")

    async def connect(tui: ServerConnection) -> None:
        with suppress(SdkError):  # The TUI says that it has lost the server, and tries again.
            async with await address.open(start=True) as daemon:
                await asyncio.gather(
                    _forward(tui, daemon, translator.to_daemon),
                    _forward(daemon, tui, translator.to_tui),
                )

    async with serve(
        connect,
        "127.0.0.1",
        0,
        origins=[None],
        process_request=check_token,
        compression=None,
        max_size=None,
        ping_interval=None,
        close_timeout=1,
    ) as server:
        port = next(iter(server.sockets)).getsockname()[1]
        with address.home.claim_port(port):
            yield f"ws://127.0.0.1:{port}", token


async def _forward(source: Connection, sink: Connection, amend: Callable[[bytes], bytes]) -> None:
    with suppress(ConnectionClosed):
        while True:
            await sink.send(amend(await source.recv(decode=False)), text=True)
    await sink.close()


async def _config(env: Mapping[str, str]) -> ConfigValues:
    """Reads the config. Fails with a reason in the cases where the TUI would exit without one."""
    async with owner(env) as client:
        config = (await client.call(ConfigRead())).config
        if not (await client.call(ModelList())).data:
            await client.call(ModelCheck())
    return config


def _profile(codex_home: Path, config: ConfigValues) -> str:
    """Writes a profile for this pair of permissions, as TUIs in several projects share the home."""
    approval = "never" if config.approval_policy == "never" else "on-request"
    name = f"{config.sandbox_mode}-{approval}"
    codex_home.mkdir(mode=0o700, exist_ok=True)
    if not (path := codex_home / f"{name}.config.toml").exists():
        path.write_text(PROFILE.format(sandbox=config.sandbox_mode, approval=approval))
    return name


async def _run(program: str, arguments: tuple[str, ...], env: Mapping[str, str]) -> int:
    home = Home.from_env(env)
    # A home of its own keeps the model and permissions of the person's Codex out of Tandem.
    codex_home = home.root / "codex"
    config = await _config(env)
    profile = _profile(codex_home, config)
    translator = Translator(
        env, all_folders="--all" in arguments, untrusted=config.approval_policy == "untrusted"
    )
    async with open_proxy(Address(home, env, "human"), translator) as (url, token):
        tui = await asyncio.create_subprocess_exec(
            program,
            *("--remote", url, "--remote-auth-token-env", TOKEN_VARIABLE, "--profile", profile),
            *arguments,
            env={**env, "CODEX_HOME": str(codex_home), TOKEN_VARIABLE: token},
        )
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, lambda: None)  # The terminal sends it to both.
        for number in (signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, tui.send_signal, number)
        code = await tui.wait()
    if translator.thread_id:  # The TUI's parting advice names the port, which is now closed.
        click.echo(f"To resume it here: tandem codex resume {translator.thread_id}", err=True)
    return code if code >= 0 else 128 - code


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option(
    "--bin", "program", default="codex", envvar="CODEX_BIN", show_envvar=True, help="Codex itself."
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def codex(context: click.Context, program: str, arguments: tuple[str, ...]) -> None:
    """Run Codex's TUI on Tandem's threads, as human. ARGUMENTS, such as `resume ID`, go to it."""
    if (path := shutil.which(program)) is None:
        raise click.UsageError(
            f"Cannot find {program!r}. Install it with `npm install -g @openai/codex`, or name "
            "it with --bin."
        )
    context.exit(asyncio.run(_run(path, arguments, {**os.environ, "PWD": os.getcwd()})))
