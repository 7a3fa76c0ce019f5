"""`tandem token` makes, lists and revokes credentials. It never starts a daemon."""

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from tandem_protocol.home import Home
from tandem_protocol.vocabulary import HISTORIES, ROLES, SANDBOX_MODES
from tandem_sdk import local
from tandem_sdk.display import one_line
from tandem_server.core.errors import ConfigError, TandemError

if TYPE_CHECKING:
    from tandem_server.policy.tokens import Tokens

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@contextmanager
def _tokens() -> Iterator["Tokens"]:
    from tandem_server.policy.tokens import Tokens

    home = Home.from_env(os.environ)
    local.make_home(home)
    try:
        yield Tokens(home)
    except ConfigError as error:
        raise click.UsageError(str(error)) from error
    except TandemError as error:
        raise click.ClickException(str(error)) from error


def _seconds(_: click.Context, __: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    found = re.fullmatch(r"([0-9]{1,9}) ?([smhdw])", value.strip().lower())
    if not found or not 0 < (seconds := int(found[1]) * UNIT_SECONDS[found[2]]) < 1 << 31:
        raise click.BadParameter("Give a whole number and a unit, such as 90m, 12h or 30d.")
    return seconds


@click.group()
def token() -> None:
    """Make, list and revoke the tokens that clients connect with."""


@token.command()
@click.option("--role", required=True, type=click.Choice(ROLES, case_sensitive=False))
@click.option("--name", help="How its turns are labelled, and what `revoke` takes.")
@click.option("--thread", "thread_id", metavar="ID", help="An agent's one thread.")
@click.option(
    "--history",
    type=click.Choice(HISTORIES, case_sensitive=False),
    default="shared",
    help="Whether an agent sees the thread's other turns.",
)
@click.option(
    "--root",
    "roots",
    multiple=True,
    type=click.Path(exists=True, file_okay=False),
    help="A folder under which a script may work. Repeatable.",
)
@click.option(
    "--max-sandbox",
    type=click.Choice(SANDBOX_MODES, case_sensitive=False),
    help="The most that a script may ask for. Default: workspace-write.",
)
@click.option(
    "--expires",
    "expires_in_seconds",
    metavar="TIME",
    callback=_seconds,
    help="How long it works, such as 90m, 12h or 30d. Default: until it is revoked.",
)
def create(**fields: Any) -> None:
    """Print a new token. Only its hash is kept, so it cannot be shown again."""
    from tandem_protocol.methods.daemon import TokenCreate

    with _tokens() as tokens:
        click.echo(tokens.create(TokenCreate(**fields)).token)


@token.command("list")
def list_tokens() -> None:
    """Show each token's name, role and limits."""
    with _tokens() as tokens:
        for each in tokens.all():
            principal = each.principal
            limits = principal.model_dump(exclude={"name", "role"}, exclude_none=True)
            limits["roots"] = ",".join(principal.roots or ())
            if each.expires_at:
                when = f"{datetime.fromtimestamp(each.expires_at):%Y-%m-%dT%H:%M}"
                limits["expired" if each.expired else "expires"] = when
            shown = " ".join(f"{name}={value}" for name, value in limits.items() if value)
            made = f"{datetime.fromtimestamp(each.created_at):%Y-%m-%d}"
            click.echo("\t".join(map(one_line, (principal.name, principal.role, made, shown))))


@token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Make a token useless, and end its connections, turns, processes and grants."""
    from tandem_protocol.methods.daemon import TokenRevoke
    from tandem_sdk import Client

    async def through_daemon() -> None:
        async with Client("tandem-token", role="human", start_daemon=False) as client:
            await client.call(TokenRevoke(name=name))

    home = Home.from_env(os.environ)
    # No daemon can start, and let the token in, between the look and the change.
    with _tokens() as tokens, local.locked(home.start_lock):
        if local.listening(home.socket):
            asyncio.run(through_daemon())
        else:
            tokens.revoke(name)
