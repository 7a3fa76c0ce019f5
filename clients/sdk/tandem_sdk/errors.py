"""Defines the errors that the SDK raises. Each message is fit to show to a person."""


class SdkError(Exception):
    """The base of every error that the SDK raises."""


class RpcError(SdkError):
    """The daemon refused a call. `code` is a `tandem_protocol.errors.ErrorCode`."""

    def __init__(self, code: int, message: str, data: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.code, self.data = code, data or {}


class ConnectionLost(SdkError):
    """The daemon cannot be reached. A call that was under way may or may not have taken effect."""


class Unauthorized(SdkError):
    """The token is wrong or revoked."""
