"""Runs the real `tandem` command on a pseudo-terminal, and reads the bytes that it writes."""

import asyncio
import os
import termios
from contextlib import asynccontextmanager

from support.watching import DEADLINE_S


class Terminal:
    def __init__(self, descriptor, child):
        self.child = child
        self.output = bytearray()
        self._descriptor = descriptor
        self._grew = asyncio.Event()
        self._searched = 0

    def read(self):
        self.output += os.read(self._descriptor, 1 << 16)
        self._grew.set()

    def write(self, text):
        os.write(self._descriptor, text.encode())

    def hang_up(self):
        """It is not the child's controlling terminal, so no signal tells of this."""
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

    async def expect(self, text):
        """Waits for the text, anywhere after what was last expected."""
        needle, start = text.encode(), self._searched
        try:
            async with asyncio.timeout(DEADLINE_S):
                while (found := self.output.find(needle, start)) < 0:
                    start = max(start, len(self.output) - len(needle))
                    self._grew.clear()
                    await self._grew.wait()
        except TimeoutError:
            raise AssertionError(f"No {text!r} in {bytes(self.output[-4000:])}") from None
        self._searched = found + len(needle)


@asynccontextmanager
async def on_terminal(tandem, *arguments, env=None, size=(100, 30), typed=""):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, size[::-1])
    modes = termios.tcgetattr(theirs)
    modes[3] &= ~termios.ECHO  # So that a key that comes back was drawn by the TUI.
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    os.write(ours, typed.encode())
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = {"TERM": "xterm-256color"} | (env or {})
    terminal = Terminal(ours, await tandem.spawn(*arguments, env=env, **streams))
    terminal.far_end = theirs
    asyncio.get_running_loop().add_reader(ours, terminal.read)
    try:
        yield terminal
    finally:
        if terminal.child.returncode is None:
            terminal.child.terminate()
        await terminal.child.wait()
        terminal.hang_up()
        os.close(theirs)
