"""One client's connection, with the limits on what it may send and leave unread."""

import logging
import os
from collections.abc import Callable, Mapping

from websockets.asyncio.server import ServerConnection, broadcast
from websockets.exceptions import PayloadTooBig
from websockets.frames import Close, CloseCode, Frame, Opcode

from tandem_protocol.events import Notification, Warned
from tandem_protocol.items import Sender
from tandem_server.core.authority import Principal
from tandem_server.threads.feed import frame_of

log = logging.getLogger(__name__)

# For the rest of the message to arrive, and the client to read why it was refused.
LINGER_S = 0.5


class Connection:
    """A connected client: who it is, and how frames reach it."""

    def __init__(self, socket: ServerConnection, principal: Principal, unsent_bytes: int) -> None:
        self.socket = socket
        self.principal = principal
        self.sender = Sender(role=principal.role, name=principal.name)
        self.env: Mapping[str, str] = os.environ
        self.muted: frozenset[str] = frozenset()
        self.initialized = False
        self.gone = False
        # Run right after the reply that is being made. A handler adds to it after its last await.
        self.after_reply: list[Callable[[], None]] = []
        self._unsent_bytes = unsent_bytes
        self._largest_unsent = 0

    def send(self, frame: bytes) -> None:
        """Sends a frame, or drops a client that has fallen behind.

        One frame may be larger than the limit, so that a long thread can still be read.
        """
        transport = self.socket.transport
        if transport.is_closing():
            return
        unsent = transport.get_write_buffer_size()
        largest = self._largest_unsent if unsent else 0
        if unsent - largest > self._unsent_bytes:
            log.warning("Dropped %s, which fell behind by limits.unsent_bytes", self.principal.name)
            transport.abort()  # A closing handshake would wait for the client to read.
            return
        self._largest_unsent = max(largest, len(frame))
        broadcast([self.socket], frame, text=True)

    def notify(self, event: Notification) -> None:
        """Sends it to this client alone, after the reply."""
        if event.method not in self.muted:
            self.after_reply.append(lambda: self.send(frame_of(event)))

    def warn(self, thread_id: str, *messages: str) -> None:
        for message in messages:
            self.notify(Warned(thread_id=thread_id, message=message))


class LimitedSocket(ServerConnection):
    """A connection that ends soon after a message that is too large, and says why.

    Left to itself, websockets half-closes and then discards input for as long as it comes.
    A client that is still writing must not see that end of stream either: on Python 3.11,
    asyncio's `abort` raises on a transport that met it with data left to send.
    """

    def send_data(self) -> None:
        if not isinstance(self.protocol.parser_exc, PayloadTooBig):
            super().send_data()
        elif self.protocol.data_to_send():
            limit = self.protocol.max_message_size
            reason = f"A message may have {limit:,} bytes, which is limits.message_bytes."
            close = Frame(Opcode.CLOSE, Close(CloseCode.MESSAGE_TOO_BIG, reason).serialize())
            self.transport.write(close.serialize(mask=False))
            self.loop.call_later(LINGER_S, self.transport.abort)
