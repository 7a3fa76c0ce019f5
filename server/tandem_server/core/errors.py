"""Defines the errors that a user or the model reads. Each message names a cause and a next step."""

from tandem_protocol.vocabulary import StopCause


class TandemError(Exception):
    """An error whose message is shown as it is: in an RPC error, on stderr or in a tool result."""


class ConfigError(TandemError):
    """A setting is wrong or missing."""


class NeedsLogin(ConfigError):
    """No provider is set up, or the provider has no key."""


class Forbidden(TandemError):
    """The principal, or the turn's authority, does not allow this."""


class NotFound(TandemError):
    """The thread, turn or token does not exist."""


class LimitExceeded(TandemError):
    """A stated limit was passed. The message names its config key."""


class StorageError(TandemError):
    """Something could not be stored, so it was not acknowledged."""


class Busy(TandemError):
    """Other work holds what this needs."""


class TurnStopped(TandemError):
    """The model refused, or could not be brought to finish the turn."""

    def __init__(self, message: str, cause: StopCause) -> None:
        super().__init__(message)
        self.cause: StopCause = cause


class TurnCancelled(Exception):
    """A human answered an approval by stopping the turn."""


class FileError(TandemError):
    """The path is not a usable file, or the system refused."""


class MissingFile(FileError):
    """Nothing is at the path."""


class EditError(TandemError):
    """The edit is malformed, or does not fit the file. Nothing was written."""
