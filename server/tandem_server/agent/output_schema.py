"""Holds a turn's final answer to the JSON Schema that its sender gave."""

import re
from typing import Any

import orjson
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import Part, Text, ToolCall
from tandem_server.core.errors import TandemError
from tandem_server.core.limits import cpu_limit

MAX_CORRECTIONS = 2
MAX_SCHEMA_BYTES = 64 << 10
MAX_CPU_S = 1
TOO_SLOW = f"outputSchema takes over {MAX_CPU_S} s to check. Simplify its patterns and references."
FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*)\n[ \t]*```", re.DOTALL | re.IGNORECASE)
Schema = dict[str, Any]


def require_valid_schema(schema: Schema) -> None:
    if len(orjson.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise TandemError("outputSchema is over 64 KiB. Send a smaller one.")
    try:
        with cpu_limit(MAX_CPU_S, TOO_SLOW):
            validator_for(schema, Draft202012Validator).check_schema(schema)
    except (SchemaError, TypeError) as error:
        problem = error.message if isinstance(error, SchemaError) else error
        raise TandemError(f"outputSchema is not a valid JSON Schema: {problem}") from error


def without_fence(turn: Turn, parts: list[Part]) -> list[Part]:
    """Takes away the code fence that many models put around an answer that must be JSON alone."""
    request = turn.state.request
    if not request or request.output_schema is None or any(isinstance(p, ToolCall) for p in parts):
        return parts
    return [
        part.model_copy(update={"text": found[1].strip()})
        if isinstance(part, Text) and (found := FENCED.fullmatch(part.text.strip()))
        else part
        for part in parts
    ]


class OutputSchema:
    """Asks for the schema and then checks the answer, which works with every provider."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._schema = turn.state.request.output_schema if turn.state.request else None
        self._corrections = 0
        if self._schema is not None:
            self._turn.tell(
                "format",
                "A program reads this turn's final answer. It must be JSON alone, with no code "
                f"fence, and fit this JSON Schema:\n{orjson.dumps(self._schema).decode()}",
            )

    def check(self) -> None:
        """Checks the model's answer against the schema.

        If the answer does not fit, it leaves the model a message, and so the turn goes on.
        """
        if self._schema is None or not (problem := self._problem(self._schema)):
            return
        if self._corrections == MAX_CORRECTIONS:
            raise TandemError(f"The model's answer does not fit outputSchema: {problem}")
        self._corrections += 1
        self._turn.tell(
            "format", f"That answer does not fit: {problem}\nSend it again, as JSON alone."
        )

    def _problem(self, schema: Schema) -> str | None:
        # The empty registry keeps a `$ref` from being fetched.
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        try:
            answer = orjson.loads(self._turn.state.view.answer or "")
            with cpu_limit(MAX_CPU_S, TOO_SLOW):
                error = best_match(validator.iter_errors(answer))
        except orjson.JSONDecodeError as broken:
            return f"it is not JSON ({broken})."
        except (Unresolvable, RecursionError) as unusable:
            raise TandemError(
                f"outputSchema has a $ref that cannot be followed: {unusable}"
            ) from None
        return f"at {error.json_path}, {error.message[:500]}." if error else None
