"""Reads a frame as a JSON-RPC message, and writes replies."""

from typing import Any

import orjson
from msgspec import Struct
from pydantic import ValidationError

from tandem_protocol.base import Wire
from tandem_protocol.errors import ErrorCode
from tandem_server.core.limits import MAX_DEPTH, nests_too_deep

Id = str | int
# Parsed, `[],` takes over twenty times its size: 32 MiB of it would take most of a gigabyte.
MAX_VALUES = 250_000


class ClientRequest(Struct, frozen=True):
    """A client's request."""

    id: Id
    method: str
    params: Any


class Response(Struct, frozen=True):
    """A client's answer to a request of the server's. `result` is None for an error."""

    id: Id
    result: Any


class Malformed(Struct, frozen=True):
    """A frame that is not a valid message, with the error to answer it with."""

    id: Id | None
    code: ErrorCode
    message: str


def parse(frame: bytes, max_depth: int) -> ClientRequest | Response | Malformed | None:
    """Reads one frame.

    Returns None for a notification, since Tandem needs none from its clients.
    """
    max_depth = min(max_depth, MAX_DEPTH)
    if len(frame) > MAX_VALUES and _too_many_values(frame):
        text = (
            f"A message may hold {MAX_VALUES:,} JSON values, nested {max_depth} deep "
            "(limits.message_depth). Put bulk data in a file, and name that."
        )
        return Malformed(None, ErrorCode.LIMIT, text)
    try:
        message = orjson.loads(frame)
    except orjson.JSONDecodeError as error:
        if error.msg.startswith("depth limit"):
            return _too_deep(None, max_depth)
        return Malformed(None, ErrorCode.PARSE, f"Not valid JSON: {error}.")
    if not isinstance(message, dict):
        return _invalid(None, "Send one JSON object a message. Batches are not served.")
    id = message.get("id")
    if not (id is None or type(id) in (str, int)):
        return _invalid(None, "`id` must be a string or an integer.")
    if frame.count(b"[") + frame.count(b"{") > max_depth and nests_too_deep(message, max_depth):
        return _too_deep(id, max_depth)
    # Method before id: a client picks its own ids, so one may equal an open question's.
    if isinstance(method := message.get("method"), str):
        return None if id is None else ClientRequest(id, method, message.get("params"))
    if "method" not in message and message.keys() & {"result", "error"}:
        return None if id is None else Response(id, message.get("result"))
    return _invalid(id, "A message needs a string `method`, or a `result` or `error`.")


def result_frame(id: Id, result: Wire | bytes) -> bytes:
    """Frames a result, which may be JSON already."""
    body = result if isinstance(result, bytes) else result.model_dump_json().encode()
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (orjson.dumps(id), body)


def error_frame(id: Id | None, code: int, message: str, data: object = None) -> bytes:
    error = {"code": code, "message": message.encode(errors="replace").decode()}
    error |= {"data": data} if data else {}
    return orjson.dumps({"jsonrpc": "2.0", "id": id, "error": error})


def invalid_params(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    place = ".".join(map(str, problem["loc"])) or "params"
    return f"Invalid request: {place}: {problem['msg']}"[:500]


def _invalid(id: Id | None, reason: str) -> Malformed:
    return Malformed(id, ErrorCode.INVALID_REQUEST, f"Invalid request: {reason}")


def _too_deep(id: Id | None, limit: int) -> Malformed:
    text = f"The message is nested deeper than {limit}, which is limits.message_depth."
    return Malformed(id, ErrorCode.LIMIT, text)


def _too_many_values(frame: bytes) -> bool:
    """Counts commas and opening brackets outside strings, without building any value."""
    if _count_marks(frame) <= MAX_VALUES:
        return False
    unescaped = frame.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:  # A value and its key have four at most.
        return True
    return _count_marks(b"".join(unescaped.split(b'"')[::2])) > MAX_VALUES


def _count_marks(text: bytes) -> int:
    return sum(map(text.count, (b",", b"[", b"{")))
