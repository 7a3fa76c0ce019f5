"""The codes of JSON-RPC errors."""

from enum import IntEnum

# This key is true in the `data` of an error if no provider is set up, or if it has no key.
NEEDS_LOGIN = "needsLogin"

# The error for a missing thread starts with these words, which are Codex's.
NO_SUCH_THREAD = "no rollout found for thread id"


class ErrorCode(IntEnum):
    """The standard codes of JSON-RPC, and then those of Tandem."""

    PARSE = -32700
    INVALID_REQUEST = -32600
    UNKNOWN_METHOD = -32601
    INVALID_PARAMS = -32602
    INTERNAL = -32603
    FORBIDDEN = -32001
    NOT_FOUND = -32002
    LIMIT = -32003
    CONFIG = -32004
    STORAGE = -32005
    BUSY = -32006
