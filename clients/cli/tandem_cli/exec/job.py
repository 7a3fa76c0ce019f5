"""Works out what `tandem exec` is asked to do, from its arguments, its stdin and the config."""

import json
import os
import select
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from tandem_protocol import events as ev
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.home import Home
from tandem_protocol.items import Input, LocalImageInput, TextInput
from tandem_sdk import Event
from tandem_sdk.config import config_table, plain_keys
from tandem_sdk.terminal import can_ask, note

EXEC_TURN_FIELDS: dict[str, Any] = {"require_sandbox": True, "interrupt_on_disconnect": True}

STDIN = 0
MAX_STDIN_BYTES = 16 << 20
MAX_SCHEMA_FILE_BYTES = 1 << 20
# A run that already has a prompt waits this long for stdin's first byte, and for each later one.
FIRST_BYTE_WAIT_S = 1.0
NEXT_BYTE_WAIT_S = 10.0


@dataclass(frozen=True)
class Job:
    """The message of one `tandem exec`, and the settings that it runs with."""

    message: list[Input]
    # These are fields of `TurnStart`.
    choices: dict[str, Any]
    thread: str | None = None
    ephemeral: bool = False
    # If this is true, the run connects as human and puts the turn's questions to this terminal.
    asks: bool = False
    env: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)


def job_of(
    text: str,
    images: tuple[str, ...],
    choices: dict[str, Any],
    thread: str | None,
    ephemeral: bool,
    env: Mapping[str, str],
) -> Job:
    message: list[Input] = [TextInput(text=text), *(LocalImageInput(path=p) for p in images)]
    fields, may_ask = with_defaults(choices, Home.from_env(env))
    return Job(message, fields, thread, ephemeral, asks=may_ask and can_ask(), env=env)


def is_about_turns(event: Event, turn_ids: set[str]) -> bool:
    """Returns True if `event` is about one of these turns, or is a warning for the whole thread."""
    match event:
        case ev.TurnChanged():
            return event.turn.id in turn_ids
        case ev.InTurn() | ApprovalRequest():
            return event.turn_id in turn_ids
        case ev.Warned():
            return event.turn_id is None or event.turn_id in turn_ids
        case _:
            return False


def read_prompt(words: tuple[str, ...]) -> str:
    """Returns the prompt, from the arguments and whatever is piped to stdin."""
    typed = " ".join(word for word in words if word != "-").strip()
    piped = ""
    if sys.stdin is None:  # The parent closed it.
        pass
    elif "-" in words:
        piped = _read_stdin(None)
    elif not os.isatty(STDIN):
        if not words:
            piped = _read_stdin(None)
        elif _arrives(FIRST_BYTE_WAIT_S):
            piped = _read_stdin(NEXT_BYTE_WAIT_S)
        else:
            note("Nothing came on stdin, so it is left out. To wait for it, add `-`.", dim=True)
    if not (typed or piped):
        raise click.UsageError('There is no prompt. Give one, as in: tandem exec "Fix the tests"')
    return f"{typed}\n\n<stdin>\n{piped}\n</stdin>" if typed and piped else typed or piped


def read_schema(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_SCHEMA_FILE_BYTES + 1)
    if len(content) > MAX_SCHEMA_FILE_BYTES:
        raise click.UsageError(f"{str(path)!r} is over 1 MiB. Check that it is the right file.")
    try:
        schema = json.loads(content)
        json.dumps(schema, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{str(path)!r} is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise click.UsageError(f'{str(path)!r} must hold an object, such as {{"type": "object"}}.')
    return schema


def _arrives(within_s: float | None) -> bool:
    return bool(select.select([STDIN], [], [], within_s)[0])


def _read_stdin(patience_s: float | None) -> str:
    data = bytearray()
    while _arrives(patience_s):
        try:
            chunk = os.read(STDIN, 1 << 16)
        except OSError:  # `nohup` leaves a stdin that is open for writing only.
            chunk = b""
        if not chunk:
            return _text(data)
        data += chunk
        if len(data) > MAX_STDIN_BYTES:
            raise click.UsageError("Stdin holds over 16 MiB. Save it, and name the file instead.")
    raise click.UsageError(
        "Stdin sent some text, then neither more nor its end. "
        "Add `-` to wait for it, or `</dev/null` to leave it out."
    )


def _text(data: bytearray) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise click.UsageError("Stdin is not UTF-8 text. Convert it, or use --image for a picture.")
    return text.replace("\r\n", "\n").lstrip("\n").rstrip()


def _named_keys(choices: dict[str, Any], home: Home) -> dict[str, Any]:
    """Returns the config keys that `-p` and `-c` set."""
    overrides = plain_keys(choices.get("config", {}))
    profile = choices.get("profile") or overrides.get("profile")
    return (config_table(home, "profiles", profile) if profile else {}) | overrides


def model_choices(job: Job) -> dict[str, Any]:
    """Returns the model and the provider that the flags choose, in whichever way."""
    named = _named_keys(job.choices, Home.from_env(job.env))
    found = {key: job.choices.get(key) or named.get(key) for key in ("model", "model_provider")}
    return {key: value for key, value in found.items() if isinstance(value, str)}


def with_defaults(choices: dict[str, Any], home: Home) -> tuple[dict[str, Any], bool]:
    """Returns the fields of `TurnStart` for these flags, and whether the turn may ask a human.

    Unless the flags choose permissions, the turn gets at most the workspace, and asks no questions.
    """
    named, fields = _named_keys(choices, home), dict(choices)
    if "sandbox" not in choices and "sandbox_mode" not in named:
        fields["max_sandbox"] = "workspace-write"
    if "approval_policy" not in named:
        fields.setdefault("approval_policy", "never")
    policy = fields.get("approval_policy") or named["approval_policy"]
    return fields, str(policy).strip().lower() != "never"
