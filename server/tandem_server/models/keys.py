"""Supplies the provider keys that `tandem login` saved, or that a `key_command` prints."""

import asyncio
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tandem_protocol.home import Home
from tandem_protocol.methods.models import MAX_KEY_CHARS
from tandem_protocol.secrets import redact, secret_values
from tandem_server.core.errors import ConfigError
from tandem_server.core.files import Stamp, lock_folder, read_settings, replace_file, stamp_of
from tandem_server.core.tasks import run_program
from tandem_server.core.text import quotable
from tandem_server.models.errors import ModelError

KEY = re.compile(rf"[!-~]{{1,{MAX_KEY_CHARS}}}")
# A paste often brings along the rest of an `export` line or of a header, and quotes.
PASTED = re.compile(r"(?:(?:export\s+)?[A-Z][A-Z0-9]*_[A-Z0-9_]+\s*=\s*|Bearer\s+)?(.*)", re.DOTALL)
AROUND_A_KEY = " \t\r\n\u00a0\u200b\ufeff\"'`\u2018\u2019\u201c\u201d"
COMMAND_TIMEOUT_S = 60
MAX_PRINTED_BYTES = 2 * MAX_KEY_CHARS
MAX_CACHED = 32
MAX_MASKED = 256
MAX_QUOTE_CHARS = 300
# A shell changes these by itself, and they do not choose an account.
SHELL_VARIABLES = {"PWD", "OLDPWD", "SHLVL", "_"}


class SavedKey(BaseModel, frozen=True):
    """A key that `tandem login` saved."""

    key: str = Field(repr=False, pattern=r"^[!-~]+$")
    # The key is sent to this scheme, host and port, and to no other.
    origin: str


SAVED_KEYS = TypeAdapter(dict[str, SavedKey])


def pasted_key(text: str) -> str:
    """Returns the key in what a person pasted. The error does not repeat the text."""
    found = PASTED.fullmatch(text.strip(AROUND_A_KEY))
    if not (found and KEY.fullmatch(key := found[1].strip(AROUND_A_KEY))):
        raise ConfigError(
            f"That is not a key: a key is one word of at most {MAX_KEY_CHARS:,} ASCII characters. "
            "Copy it again."
        )
    return key


class Keys:
    """Holds the home's saved keys, and the keys that commands have printed."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._saved: dict[str, SavedKey] = {}
        self._stamp: Stamp = None
        self._cached: dict[tuple[str, frozenset[tuple[str, str]]], str] = {}
        self._locks: dict[str, asyncio.Lock] = {}
        self._printed = deque[str](maxlen=MAX_MASKED)

    def saved(self) -> Mapping[str, SavedKey]:
        """Returns the saved keys by provider. The file is read again only when it has changed."""
        path = self._home.keys
        if (stamp := stamp_of(str(path))) is None:
            return {}
        if stamp != self._stamp:
            try:
                self._saved = SAVED_KEYS.validate_json(read_settings(path))
            except ValidationError:
                raise ConfigError(f"{path} is damaged. Delete it, and log in again.") from None
            self._stamp = stamp
        return self._saved

    def save(self, provider: str, key: SavedKey | None) -> None:
        """Saves a provider's key, or removes it if `key` is None. Blocks."""
        with lock_folder(self._home.root):
            keys = {name: each for name, each in self.saved().items() if name != provider}
            if key:
                keys[provider] = key
            replace_file(self._home.keys, SAVED_KEYS.dump_json(keys, indent=2) + b"\n")

    def known_secrets(self) -> frozenset[str]:
        """Returns every saved key, and what key commands have printed.

        It can grow during a turn.
        """
        with suppress(ConfigError):  # Choosing a model reports the damage.
            self.saved()
        return frozenset((*(each.key for each in self._saved.values()), *self._printed))

    async def from_command(
        self, provider: str, command: str, env: Mapping[str, str], fresh: bool
    ) -> str:
        """Runs the command once for each environment, and again when a `fresh` key is wanted."""
        which = command, frozenset(item for item in env.items() if item[0] not in SHELL_VARIABLES)
        # Turns that are refused at the same time share one new run.
        stale = self._cached.get(which) if fresh else None
        async with self._locks.setdefault(provider, asyncio.Lock()):
            if self._cached.get(which, stale) == stale:
                self._cached.pop(which, None)
                key = await self._run(f"model_providers.{provider}.key_command", command, env)
                if len(self._cached) == MAX_CACHED:
                    del self._cached[next(iter(self._cached))]
                self._cached[which] = key
                self._printed.append(key)
            return self._cached[which]

    async def _run(self, setting: str, command: str, env: Mapping[str, str]) -> str:
        def failure(what: str) -> ModelError:
            advice = "Check that it prints a key when you run it in a shell."
            return ModelError(f"{setting} {what}. {advice}", "unauthorized")

        try:
            done = await run_program(
                ["/bin/sh", "-c", command],
                env,
                cwd=self._home.root,
                timeout_s=COMMAND_TIMEOUT_S,
                max_bytes=MAX_PRINTED_BYTES,
                max_error_bytes=MAX_PRINTED_BYTES,
            )
        except TimeoutError:
            raise failure(f"did not end within {COMMAND_TIMEOUT_S} s") from None
        except (OSError, ValueError) as error:
            raise failure(f"could not be started: {error}") from None
        key = done.output.decode(errors="replace").strip()
        if done.status and not done.cut:
            secrets = {key, *self.known_secrets(), *secret_values(env.items())}
            said = quotable(redact(done.errors.decode(errors="replace"), secrets), MAX_QUOTE_CHARS)
            raise failure(f"exited with {done.status}{': ' if said else ''}{said}")
        if done.cut or not KEY.fullmatch(key):
            raise failure("printed more than a key" if key else "printed nothing")
        return key
