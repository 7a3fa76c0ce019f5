"""What all messages have in common."""

from functools import cache
from typing import Any, ClassVar, Generic, TypeVar, get_args

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from tandem_protocol.vocabulary import Role

# Asks for less than the credential's role, in the WebSocket upgrade.
ROLE_HEADER = "Tandem-Role"

EVERYONE: tuple[Role, ...] = ("human", "script", "agent")
LOCALS: tuple[Role, ...] = ("human", "script")
HUMANS: tuple[Role, ...] = ("human",)


class Wire(BaseModel):
    """Snake case in Python, camel case in JSON. Unknown fields are ignored."""

    model_config = ConfigDict(
        alias_generator=cache(to_camel),  # Many models have fields of the same name.
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )


class Empty(Wire):
    pass


ResultT = TypeVar("ResultT", bound=Wire)


class Returns(Generic[ResultT]):
    """Names a request's result. It is no model, since generic models are slow to import."""


# Every method that a client may call. Filled as `tandem_protocol.methods.*` are imported.
METHODS: dict[str, type["Request"]] = {}


class Request(Wire):
    """The params of a client's call. The server refuses it from any role not in `roles`."""

    method: ClassVar[str]
    roles: ClassVar[tuple[Role, ...]] = HUMANS
    result: ClassVar[type[Wire]]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "method" in vars(cls):
            (cls.result,) = get_args(vars(cls)["__orig_bases__"][-1])
            METHODS[cls.method] = cls


class ThreadRequest(Request):
    thread_id: str
