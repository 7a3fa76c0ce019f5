"""Makes a tool for the model out of a Python function."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import orjson
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic_core import to_json

from tandem_protocol.client_tools import ClientTool, ToolCallRequest
from tandem_sdk.errors import SdkError


class Tool:
    """A function that the model can call. The model sees its name, docstring and typed parameters.

    One that is not `async` runs in a worker thread. A result that is no string is sent as JSON.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__name__", "")
        fields: dict[str, Any] = {}
        for each in inspect.signature(function, eval_str=True).parameters.values():
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise SdkError(f"The tool {name} takes `{each}`. Give it named parameters only.")
            kind = Any if each.annotation is each.empty else each.annotation
            default = ... if each.default is each.empty else each.default
            # Under an alias, since pydantic keeps names such as `json` and `schema` for itself.
            fields[f"p_{each.name}"] = kind, Field(default, alias=each.name)
        self._function = function
        self._arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema, description = self._arguments.model_json_schema(), inspect.getdoc(function) or ""
        try:
            self.spec = ClientTool(name=name, description=description, input_schema=schema)
        except ValidationError as error:
            raise SdkError(
                f"{function!r} cannot be a tool. Use a `def` whose name is up to 64 ASCII "
                "characters, and whose docstring is up to 10,000."
            ) from error

    async def __call__(self, call: ToolCallRequest) -> str:
        try:
            checked = self._arguments.model_validate_json(orjson.dumps(call.arguments))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise SdkError(f"Wrong arguments. {'; '.join(problems)}.") from error
        arguments = {name.removeprefix("p_"): value for name, value in checked}
        if inspect.iscoroutinefunction(self._function):
            result = await self._function(**arguments)
        else:
            result = await asyncio.to_thread(self._function, **arguments)
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()
