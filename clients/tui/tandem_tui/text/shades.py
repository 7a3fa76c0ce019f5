"""Background shades for prompts and diffs, mixed from the terminal's own background colour.

No fixed colour is readable on both dark and light terminals, so there are no shades until the
terminal has reported its background. This module loads before Textual does.
"""

import os
import re
import select
import termios
import time
import tty
from collections.abc import Mapping

from rich.color import Color
from rich.style import Style

Rgb = tuple[int, int, int]

# Every terminal answers the second question, so its answer ends the wait.
QUESTIONS = b"\x1b]11;?\x1b\\\x1b[c"
BACKGROUND = re.compile(r"\x1b]11;rgba?:([0-9a-f]+)/([0-9a-f]+)/([0-9a-f]+)", re.IGNORECASE)
LAST_ANSWER = re.compile(rb"\x1b\[\?[\d;]*c")
ANSWERS = re.compile(r"\x1b][^\a\x1b]*(\a|\x1b\\)|\x1b\[\?[\d;]*c")
NOT_TEXT = re.compile(r"\x1b[\[O][0-?]*[@-~]|[\0-\t\v-\x1f\x7f]")
WAIT_S = 0.3
REMOTE_WAIT_S = 2.0
GREEN, RED = (46, 190, 90), (248, 70, 70)

# This maps "prompt", "+", "-", "+word" and "-word" to a style. It is empty if there are no shades.
SHADES: dict[str, Style] = {}


def set_background(background: Rgb, *, true_colour: bool = True) -> None:
    """Mixes the shades for a terminal with this background."""

    def mixed(tint: Rgb, share: float) -> Style:
        channels = (
            own + (other - own) * share for own, other in zip(background, tint, strict=True)
        )
        return Style(bgcolor=Color.from_rgb(*channels))

    dark = sum(background) < 3 * 128
    SHADES["prompt"] = mixed((255, 255, 255), 0.13) if dark else mixed((0, 0, 0), 0.07)
    if dark and not true_colour:  # The darkest green and red among the 256 colours still glare.
        return
    for sign, tint in (("+", GREEN), ("-", RED)):
        SHADES[sign], SHADES[f"{sign}word"] = mixed(tint, 0.16), mixed(tint, 0.38)


def ask_terminal(env: Mapping[str, str]) -> str:
    """Sets the shades from the terminal's answer. Returns the keys that were pressed meanwhile."""
    if env.get("NO_COLOR") or not (env.get("COLORTERM") or "256" in env.get("TERM", "")):
        return ""
    before, heard = termios.tcgetattr(0), b""
    deadline = time.monotonic() + (REMOTE_WAIT_S if env.get("SSH_TTY") else WAIT_S)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        os.write(1, QUESTIONS)
        while not LAST_ANSWER.search(heard):
            ready, _, _ = select.select([0], [], [], max(0, deadline - time.monotonic()))
            if not ready or not (more := os.read(0, 4096)):
                break
            heard += more
    finally:
        termios.tcsetattr(0, termios.TCSANOW, before)
    text = heard.decode(errors="replace")
    if found := BACKGROUND.search(text):
        red, green, blue = (int((digits * 2)[:2], 16) for digits in found.groups())
        true_colour = env.get("COLORTERM", "").lower() in ("truecolor", "24bit")
        set_background((red, green, blue), true_colour=true_colour)
    return ANSWERS.sub("", text)


def typed_ahead(heard: str) -> tuple[str, bool]:
    """Returns what was typed before the app took the keys, and whether Enter has submitted it.

    `heard` is the part that `ask_terminal` read. Only one plain line counts as submitted. Several
    may be a paste, which the terminal does not mark yet, and editing keys have had no effect.
    """
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        if select.select([0], [], [], 0)[0]:
            heard += ANSWERS.sub("", os.read(0, 1 << 16).decode(errors="replace"))
    finally:
        termios.tcsetattr(0, termios.TCSANOW, before)
    heard = re.sub(r"\r\n?", "\n", heard).lstrip("\n")
    text = NOT_TEXT.sub("", heard)
    if text == heard and re.fullmatch(r".*[^\\\s] *\n+", text):
        return text.rstrip(), True
    return text, False
