"""`tandem app-server` runs the daemon in the foreground, or relays to the one that runs.

The relay loads only when used, so that a starting daemon listens sooner.
"""

import ipaddress
import os
import socket
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import click

import tandem_protocol
from tandem_protocol.home import Home
from tandem_sdk import SdkError, local
from tandem_sdk.flags import OPTIONS
from tandem_server.commands import startup

ADDRESSES = "unix://[PATH], ws://127.0.0.1:PORT or stdio://"


@click.group("app-server", invoke_without_command=True)
@click.option("--listen", default="unix://", metavar="ADDRESS", help=f"{ADDRESSES}.")
@click.option(
    "--role",
    type=click.Choice(["script", "human"], case_sensitive=False),
    help="For stdio://. The default is script, which cannot approve.",
)
@OPTIONS["config"]
@click.pass_context
def app_server(
    context: click.Context,
    listen: str,
    role: Literal["script", "human"] | None,
    config: dict[str, Any],
) -> None:
    """Run the daemon in the foreground. If one runs already, forward ADDRESS to it."""
    if context.invoked_subcommand:
        return
    home = Home.from_env(os.environ)
    local.make_home(home)
    if listen == "stdio://":
        from tandem_server.commands.relay import relay

        relay(home, role or "script", config)
        return
    if role or config:
        raise click.UsageError(
            "--role and --config go with --listen stdio://. On a socket, each client has its "
            "token's role and sends its own settings."
        )
    extra = _listen(listen, home)
    for listener in extra.values():
        if listener.family != socket.AF_UNIX:
            context.with_resource(home.claim_port(listener.getsockname()[1]))
    with local.locked(home.start_lock):
        if not (running := local.listening(home.socket)):
            startup.write_pid(startup.take_lock(home), os.getpid())
            extra |= startup.listen_at_home(home)
    if not running:
        click.echo(f"Listening on {' and '.join(extra)}", err=True)
        startup.run_daemon(home, extra, on_demand=False)
    elif extra:
        from tandem_server.commands.relay import forward

        click.echo(f"Forwarding {next(iter(extra))} to the daemon that is running.", err=True)
        forward(home, next(iter(extra.values())))
    else:
        click.echo(f"A daemon already serves unix://{home.socket}", err=True)


@app_server.command()
def schema() -> None:
    """Print the JSON Schema of every message."""
    # A test holds this file equal to the models, which are slow to build.
    click.echo(Path(tandem_protocol.__file__).with_name("schema.json").read_bytes(), nl=False)


def _listen(address: str, home: Home) -> dict[str, socket.socket]:
    """Listens on `address`, and returns the socket by its name. The home's own is left out."""
    if address.startswith("unix://"):
        path = Path(address.removeprefix("unix://") or home.socket).expanduser().absolute()
        return {} if path == home.socket else {f"unix://{path}": startup.listen_at(path)}
    try:
        url = urlsplit(address)
        host = ipaddress.ip_address(
            "127.0.0.1" if url.hostname == "localhost" else url.hostname or ""
        )
        usable = url.scheme == "ws" and url.port is not None and host.is_loopback
    except ValueError:
        usable = False
    if not usable:
        raise click.BadParameter(
            f"{address!r} is not {ADDRESSES}. Tandem listens only on loopback; to reach it from "
            "another machine, forward the port with ssh.",
            param_hint="--listen",
        )
    family, name = (socket.AF_INET, host) if host.version == 4 else (socket.AF_INET6, f"[{host}]")
    try:
        listener = socket.create_server((str(host), url.port), family=family)
    except OSError as error:
        raise SdkError(
            f"Cannot listen on {address}: {error.strerror}. Pick another port."
        ) from error
    return {f"ws://{name}:{listener.getsockname()[1]}": listener}
