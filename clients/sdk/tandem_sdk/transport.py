"""Opens the WebSocket to a daemon, with a credential."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tandem_protocol.base import ROLE_HEADER
from tandem_protocol.home import Home
from tandem_protocol.vocabulary import Role
from tandem_sdk import local
from tandem_sdk.errors import ConnectionLost, Unauthorized

# The library loads with the first connection, so that the TUI's first frame does not wait for it.
if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

GOING_AWAY = 1001
MESSAGE_TOO_BIG = 1009


def sendable(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment as JSON can carry it: bytes that are not UTF-8 become U+FFFD."""

    def clean(text: str) -> str:
        return os.fsencode(text).decode(errors="replace")

    return {clean(name): clean(value) for name, value in env.items()}


@dataclass(frozen=True)
class Address:
    """Where to connect, and as whom.

    Without a `url` it is the home's own socket, and without a `token` it is the home's owner.
    """

    home: Home
    env: Mapping[str, str] = field(repr=False)
    role: Role
    url: str | None = None
    token: str | None = field(default=None, repr=False)

    async def open(self, *, start: bool) -> "ClientConnection":
        from websockets.exceptions import InvalidStatus, WebSocketException

        try:
            if not self.url:
                # A daemon that is stopping hangs up, and the second try starts the next. One whose
                # owner's token was deleted refuses, and has made a new one by the second try.
                with suppress(OSError, WebSocketException):
                    return await self._handshake(start)
            return await self._handshake(start)
        except (OSError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code < 500:
                raise Unauthorized(bytes(error.response.body).decode(errors="replace")) from error
            raise ConnectionLost(
                f"Cannot reach the daemon: {error}. Its log is {self.home.log}."
            ) from error

    async def _handshake(self, start: bool) -> "ClientConnection":
        from websockets.asyncio.client import connect, unix_connect

        if self.url:
            return await connect(self.url, proxy=None, **self._options())
        link = local.dial(self.home.socket)
        if link is None and start:
            link = await asyncio.to_thread(local.dial_or_start, self.home, self.env)
        if link is None:
            raise ConnectionLost(f"No daemon is running in {self.home.root}.")
        return await unix_connect(sock=link, **self._options())

    def _secret(self) -> str:
        with suppress(FileNotFoundError):
            return self.token or self.home.owner_token.read_text().strip()
        return ""

    def _options(self) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self._secret()}", ROLE_HEADER: self.role}
        return {
            "additional_headers": headers,
            "compression": None,
            "max_size": None,
            "open_timeout": 30,
            "close_timeout": 1,
            # A daemon on this machine that dies closes the socket; one that is suspended returns.
            "ping_interval": None,
        }
