"""Reads the system's clipboard and writes tmux's, through the programs that the system has."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from tandem_sdk import SdkError

PNG = b"\x89PNG\r\n\x1a\n"
TIMEOUT_S = 10
WINDOWS_IMAGE = (
    "$image = Get-Clipboard -Format Image; if ($image) { $bytes = New-Object IO.MemoryStream; "
    "$image.Save($bytes, 'Png'); $bytes.WriteTo([Console]::OpenStandardOutput()) }"
)


def _readers(env: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Returns the commands that print the clipboard as a PNG and as text."""
    if sys.platform == "darwin":
        return ["osascript", "-e", "the clipboard as «class PNGf»"], ["pbpaste"]
    if env.get("WSL_DISTRO_NAME"):
        shell = ["powershell.exe", "-NoProfile", "-Command"]
        text = "[Console]::OutputEncoding = [Text.Encoding]::UTF8; Get-Clipboard -Raw"
        return [*shell, WINDOWS_IMAGE], [*shell, text]
    if env.get("WAYLAND_DISPLAY"):
        return ["wl-paste", "--type", "image/png"], ["wl-paste", "--no-newline", "--type", "text"]
    if env.get("DISPLAY"):
        xclip = ["xclip", "-selection", "clipboard", "-out"]
        return [*xclip, "-target", "image/png"], xclip
    raise SdkError("This terminal has no clipboard in reach, as over SSH. Type the image's path.")


def _output(command: list[str], env: Mapping[str, str]) -> bytes:
    if not shutil.which(command[0], path=env.get("PATH")):
        raise SdkError(f"Reading the clipboard needs {command[0]}. Install it, or type a path.")
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S
        )
    except subprocess.TimeoutExpired as error:
        raise SdkError(f"{command[0]} did not answer. Copy it again, and retry.") from error
    return b"" if done.returncode else done.stdout


def read_clipboard(env: Mapping[str, str]) -> str:
    """Returns what to type: the path of a private copy of an image, or else the text. It blocks."""
    read_image, read_text = _readers(env)
    image = _output(read_image, env)
    if read_image[0] == "osascript":  # It prints `«data PNGf89504E47…»`.
        with suppress(ValueError):
            image = bytes.fromhex(image.decode().partition("PNGf")[2].rstrip("»\n"))
    if not image.startswith(PNG):
        if text := _output(read_text, env).decode(errors="replace"):
            return text
        raise SdkError("The clipboard holds no image or text.")
    try:
        descriptor, path = tempfile.mkstemp(".png", "clipboard-", env.get("TMPDIR"))
        with os.fdopen(descriptor, "wb") as file:
            file.write(image)
    except OSError as error:
        raise SdkError(f"Cannot save the image: {error.strerror}. Check $TMPDIR.") from error
    return f' "{path}" ' if " " in path else f" {path} "


async def copy_through_tmux(text: str, env: Mapping[str, str]) -> None:
    """Hands copied text to tmux, which by default ignores a program's OSC 52 sequence."""
    if env.get("TMUX"):
        command = ["tmux", "load-buffer", "-w", "-"]
        with suppress(OSError, subprocess.TimeoutExpired):
            await asyncio.to_thread(
                subprocess.run,
                command,
                input=text.encode(),
                env=env,
                capture_output=True,
                timeout=5,
            )
