"""The `tandem bridge` commands."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import uvloop

from tandem_bridge import control, ledger
from tandem_bridge.bridge import Settings, detach, run_bridge
from tandem_bridge.errors import BridgeError
from tandem_bridge.node import Node, find_node, saved_node
from tandem_bridge.policy import LIMIT_HELP, Limits
from tandem_bridge.redact import node_name
from tandem_bridge.state import Access, Binding
from tandem_bridge.status import GIT_NOTICE, STEERING_NOTICE, render, report_of, view
from tandem_protocol.bridges import BridgeAction
from tandem_protocol.home import Home
from tandem_protocol.secrets import redact
from tandem_protocol.vocabulary import HISTORIES, History
from tandem_sdk.display import visible
from tandem_sdk.errors import SdkError
from tandem_sdk.flags import complete_thread
from tandem_sdk.terminal import say

FILE = click.Path(path_type=Path, readable=False)
with_alias = click.option("--alias", metavar="NAME", help="Which bridge, if several are bound.")
with_token_file = click.option(
    "--token-file", type=FILE, help="A file that holds the node's token."
)
with_node_config = click.option(
    "--node-config", type=FILE, help="By default, .anet/nodes/*/config.json."
)
POLL_S = 10


class SetupError(click.ClickException):
    """The flags or files do not describe a node."""

    exit_code = 2


@contextmanager
def _safe_output(failure: type[click.ClickException]) -> Iterator[None]:
    """Takes terminal controls and tokens out of the bridge's log and errors."""

    class SafeFormatter(logging.Formatter):
        """Keeps secrets and control characters out of the log."""

        def format(self, record: logging.LogRecord) -> str:
            return redact(visible(super().format(record)))

    handler = logging.StreamHandler()
    handler.setFormatter(SafeFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("tandem_bridge").setLevel(logging.INFO)
    try:
        yield
    except (BridgeError, SdkError) as error:
        raise failure(redact(visible(str(error)))) from None


def _with_limits(*, defaults: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name, default in reversed(Limits()._asdict().items()):
            command = click.option(
                f"--{name.replace('_', '-')}",
                type=click.IntRange(min=1),
                metavar="N",
                default=default if defaults else None,
                show_default=True,
                help=LIMIT_HELP[name],
            )(command)
        return command

    return decorate


def _with_node(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that say which node this is."""
    options = (
        click.option("--hub", metavar="URL", envvar="COMMHUB_URL", help="The hub's address."),
        click.option("--alias", metavar="NAME", envvar="COMMHUB_ALIAS", help="This node's name."),
        with_token_file,
        with_node_config,
        click.option("--allow-http", is_flag=True, help="Allow plain HTTP to another machine."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _names(listed: Iterable[str]) -> list[str]:
    names = (name.strip() for each in listed for name in each.split(","))
    return sorted(set(map(node_name, filter(None, names))))


@click.group()
def bridge() -> None:
    """Let other agents on a CommHub network send tasks to a thread."""


@bridge.command()
@click.option(
    "--thread",
    required=True,
    metavar="ID",
    shell_complete=complete_thread,
    help="The thread to bind: its id or name.",
)
@click.option("--allow", multiple=True, metavar="ALIAS", help="Take tasks from this node.")
@click.option("--allow-all", is_flag=True, help="Take tasks from every node.")
@click.option(
    "--history",
    type=click.Choice(HISTORIES, case_sensitive=False),
    default="shared",
    show_default=True,
    help="Whether tasks see the thread's messages and answers.",
)
@click.option("--chat-steering", is_flag=True, help="Let allowed nodes' messages enter your turns.")
@click.option("--detach", "background", is_flag=True, help="Go into the background once connected.")
@_with_node
@click.option(
    "--poll",
    "poll_s",
    type=click.FloatRange(0.05, 60),
    metavar="SECONDS",
    default=POLL_S,
    show_default=True,
    help="How often to look for cancels and missed tasks.",
)
@_with_limits(defaults=True)
def run(
    thread: str,
    allow: tuple[str, ...],
    allow_all: bool,
    history: History,
    chat_steering: bool,
    background: bool,
    hub: str | None,
    alias: str | None,
    token_file: Path | None,
    node_config: Path | None,
    allow_http: bool,
    poll_s: float,
    **limits: int,
) -> None:
    """Bind a thread to a node, and answer its tasks until stopped.

    The settings are saved, so `tandem bridge start` needs none of them.
    """
    if bool(allow) == allow_all:
        raise click.UsageError("Say who may send tasks: either --allow ALIAS or --allow-all.")

    with _safe_output(SetupError):
        node = find_node(
            hub=hub,
            alias=alias,
            token_file=token_file,
            node_config=node_config,
            allow_http=allow_http,
        )
    if not (allow_all or _names(allow)):
        raise click.UsageError("--allow needs a node's name.")
    binding = Binding(
        hub=node.hub,
        network=None,
        alias=node.alias,
        thread_id=thread,
        history=history,
        allow=None if allow_all else _names(allow),
        limits=limits,
        chat_steering=chat_steering,
    )
    _serve(node, binding, poll_s, background=background, resumes=False)


@bridge.command()
@with_alias
@click.option("--foreground", is_flag=True, help="Stay in the foreground, as a service does.")
@with_token_file
@with_node_config
def start(
    alias: str | None, foreground: bool, token_file: Path | None, node_config: Path | None
) -> None:
    """Start a bound bridge again, with its saved settings and rights."""
    with _safe_output(SetupError):
        saved = control.pick(alias).binding
        node = saved_node(saved, token_file, node_config)
    poll_s = saved.access.poll_s if saved.access else POLL_S
    _serve(node, saved, poll_s, background=not foreground, resumes=True)


def _serve(node: Node, binding: Binding, poll_s: float, *, background: bool, resumes: bool) -> None:
    source = node.source
    access = Access(path=str(source.path), is_node_config=source.is_node_config, poll_s=poll_s)
    log_path = ledger.path_of(Home.from_env(os.environ), node.alias).with_suffix(".log")
    on_ready = detach(log_path) if background else None
    binding = binding.model_copy(update={"access": access})
    with _safe_output(click.ClickException):
        uvloop.run(run_bridge(Settings(node, binding, poll_s, resumes, on_ready)))


@bridge.command()
@click.argument("name")
@click.option(
    "--history",
    type=click.Choice(HISTORIES, case_sensitive=False),
    help="Whether its tasks see the thread's messages and answers.",
)
@click.option("--steering/--no-steering", default=None, help="Its messages may enter your turns.")
@click.option("--proposals/--no-proposals", default=None, help="Its tasks may propose changes.")
@click.option("--git/--no-git", default=None, help="Its tasks may read git's log and diffs.")
@_with_limits(defaults=False)
@with_alias
def allow(name: str, alias: str | None, **flags: object) -> None:
    """Take tasks from NAME, or change its rights. What no flag names stays as it is."""
    given = {flag: value for flag, value in flags.items() if value is not None}
    limits = {limit: given.pop(limit) for limit in Limits._fields if limit in given}
    _set_senders(alias, name, given | {"limits": limits})
    if given.get("git"):
        click.echo(GIT_NOTICE)
    if given.get("steering"):
        click.echo(STEERING_NOTICE.strip())


@bridge.command()
@click.argument("name")
@with_alias
def deny(name: str, alias: str | None) -> None:
    """Take no more tasks from NAME, and refuse its unfinished ones."""
    _set_senders(alias, name, None)


def _set_senders(alias: str | None, listed: str, changes: dict[str, object] | None) -> None:
    if not (names := _names([listed])):
        raise click.UsageError("Give a node's name.")
    if "*" in names:
        raise click.UsageError("Name each node. `tandem bridge run --allow-all` lets all in.")
    with _safe_output(click.ClickException):
        for name in names:
            rights = asyncio.run(control.set_sender(control.pick(alias), name, changes))
            click.echo(f"{name} is allowed: {rights.summary}." if rights else f"{name} is denied.")


@bridge.command()
@click.argument("to", metavar="NODE")
@click.argument("text")
@_with_node
def send(to: str, text: str, **flags: Any) -> None:
    """Send NODE a task, and print its answer. Exits with 1 if it gives none.

    It is sent as the node that is bound here, or as the one that the flags name.
    """
    with _safe_output(SetupError):
        bound = {each.binding.alias for each in control.stored_bridges() if each.binding.bound}
        is_saved = not (flags["hub"] or flags["token_file"] or flags["node_config"])
        if is_saved and (flags["alias"] in bound if flags["alias"] else bound):
            node = saved_node(control.pick(flags["alias"]).binding, None, None)
        else:
            node = find_node(**flags)
        if (to := node_name(to.strip())) == node.alias:
            raise BridgeError(
                f"{to} takes no tasks from itself. Send as another node: make one with "
                "`anet node create NAME`, and add --alias NAME."
            )
    with _safe_output(click.ClickException):
        task = asyncio.run(control.ask(node, to, text, lambda news: say(news, err=True)))
        if task.status != "replied":
            raise BridgeError(f"The task is {task.status}. {task.result}")
    say(task.result)


@bridge.command(hidden=True)
@_with_node
def identify(**flags: Any) -> None:
    """Print the hub and the alias that these flags lead to, for the TUI's set-up."""
    with _safe_output(SetupError):
        node = find_node(**flags)
    click.echo(json.dumps({"hub": node.hub, "alias": node.alias}))


@bridge.command(hidden=True)
@with_alias
def report(alias: str | None) -> None:
    """Print what a stopped bridge would report, for the TUI's dashboard."""
    with _safe_output(click.ClickException):
        stored = control.pick(alias)
    click.echo(report_of(stored.state, stored.binding, time.time()).model_dump_json())


@bridge.command()
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, one object per bridge.")
def status(as_json: bool) -> None:
    """Show each bridge of this home: its links, nodes, tasks and proposals."""
    with _safe_output(click.ClickException):
        views = [
            view(each.state, each.binding, running=each.running, now=time.time())
            for each in control.stored_bridges()
        ]
    if as_json:
        click.echo(json.dumps([each.model_dump() for each in views]))
    else:
        nothing = "No bridge has run here. `tandem bridge run` starts one."
        click.echo(visible("\n\n".join(map(render, views))) or nothing)


def _order(alias: str | None, action: BridgeAction, task: str | None = None) -> None:
    with _safe_output(click.ClickException):
        stored = control.pick(alias)
        row = None if task is None else control.open_task(stored.state, task).id
        asyncio.run(control.order(stored, action, row))


@bridge.command()
@with_alias
def pause(alias: str | None) -> None:
    """Start no more tasks. They are still taken in, and wait."""
    _order(alias, "pause")
    click.echo("Paused. A task that has its turn already goes on.")


@bridge.command()
@with_alias
def resume(alias: str | None) -> None:
    """Start tasks again."""
    _order(alias, "resume")
    click.echo("Resumed.")


@bridge.command()
@click.argument("task")
@with_alias
def cancel(task: str, alias: str | None) -> None:
    """Cancel a waiting or running TASK, by the start of its id."""
    _order(alias, "cancel", task)
    click.echo("Cancelled. Its sender is told.")


@bridge.command()
@with_alias
def stop(alias: str | None) -> None:
    """Stop a bridge as Ctrl-C does. Waiting tasks stay for its next start."""
    with _safe_output(click.ClickException):
        click.echo("Stopped." if control.stop(control.pick(alias)) else "It was not running.")


@bridge.command()
@with_alias
def unbind(alias: str | None) -> None:
    """Take the thread away from its bridge, which fails its waiting tasks and stops."""
    with _safe_output(click.ClickException):
        stored = control.pick(alias)
        asyncio.run(control.revoke(stored))
        left = control.record_unbound(stored)
    click.echo("Unbound. The hub's token is still valid: `anet token revoke` retires the node.")
    if left:
        click.echo(f"Tasks that stay open at the hub until this node runs again: {left}.")
