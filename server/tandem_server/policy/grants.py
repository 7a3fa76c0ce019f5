"""Defines the grant for similar commands, which a person can give for the rest of one thread."""

import json
import shlex
from collections.abc import Iterable

from msgspec import Struct

from tandem_protocol.items import Escalation
from tandem_server.core.command_kinds import is_git_write
from tandem_server.core.shell_parser import Command

_KEY_PREFIX = "similar "
_GIT_WRITES = "git writes (add, commit, branch, stash, merge, rebase, reset and the like)"


class SimilarCommands(Struct, frozen=True):
    """The commands that one answer covers, and the escalation that they get."""

    # The grant serves only turns with this sandbox mode.
    sandbox: str
    escalation: Escalation | None
    prefixes: tuple[tuple[str, ...], ...]
    git_writes: bool

    @property
    def key(self) -> str:
        """Returns the text under which the ledger stores the grant."""
        fields = [self.sandbox, self.escalation, self.prefixes, self.git_writes]
        return _KEY_PREFIX + json.dumps(fields)

    def __str__(self) -> str:
        names = [f"`{shlex.join(prefix)} …`" for prefix in self.prefixes]
        return ", ".join([_GIT_WRITES] * self.git_writes + names)

    def covers(self, command: Command) -> bool:
        if self.git_writes and is_git_write(command):
            return True
        if command.opaque or not all(word.known for word in command.words):
            return False
        words = tuple(word.text for word in command.words)
        return any(words[: len(prefix)] == prefix for prefix in self.prefixes)


def grants_in(keys: Iterable[str], sandbox: str) -> list[SimilarCommands]:
    """Returns those of a thread's grants that cover similar commands in this sandbox mode."""
    stored = (json.loads(k.removeprefix(_KEY_PREFIX)) for k in keys if k.startswith(_KEY_PREFIX))
    return [
        SimilarCommands(mode, escalation, tuple(map(tuple, prefixes)), git_writes)
        for mode, escalation, prefixes, git_writes in stored
        if mode == sandbox
    ]
