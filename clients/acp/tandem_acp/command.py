"""Defines the flags of `tandem acp`. Its help and its completion import only this module."""

import asyncio
import os
import stat
from typing import Any, Literal

import click

from tandem_sdk.flags import with_choices


@click.command("acp")
@click.option(
    "--role",
    type=click.Choice(["human", "script"], case_sensitive=False),
    default="human",
    help="Use script for a client with no person behind it: it is asked for no approval.",
)
@click.option("--login", is_flag=True, help="Run `tandem login`, as an editor does to sign in.")
@with_choices
def acp_command(role: Literal["human", "script"], login: bool, choices: dict[str, Any]) -> None:
    """Serve an editor over the Agent Client Protocol. The flags apply to new threads."""
    if login:  # An editor can only add arguments to the command that it was given.
        root = click.get_current_context().find_root()
        root.command.main(["login"], prog_name=root.info_name)
    if not all(stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK) for fd in (0, 1)):
        raise click.UsageError(
            "This speaks JSON-RPC on pipes. Name `tandem acp` as an agent in your editor's "
            "settings, and the editor starts it."
        )
    from tandem_acp.agent import serve

    asyncio.run(serve(role, choices))
