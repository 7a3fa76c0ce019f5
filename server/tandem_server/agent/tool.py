"""What a tool is to a turn: a call is prepared as an action, which is judged before it runs."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import orjson
from msgspec import Struct, field

from tandem_protocol.items import ToolItem
from tandem_server.core.conversation import ToolResult, ToolSpec
from tandem_server.core.errors import TandemError
from tandem_server.core.limits import MAX_DEPTH, nests_too_deep

if TYPE_CHECKING:  # `tandem trace` parses arguments too, and needs none of these.
    from tandem_server.policy.approval import Need
    from tandem_server.workspace.edits import EditPlan
    from tandem_server.workspace.reader import FileView

Arguments = dict[str, Any]
# The `sandbox` of an action that reaches files only through the turn's workspace.
FILE_GUARDS = "file guards"


class BadArguments(TandemError):
    """The model's arguments do not fit the tool."""


class ToolOutput(Struct, frozen=True):
    """What running an action gave."""

    result: ToolResult
    # Set while the command's process lives on.
    process_id: str | None = None
    # The text's markers are ours. In any other result, what looks like one is escaped.
    marked: bool = False
    # The file that it shows.
    file: "FileView | None" = None
    # For hooks: what a command printed, without our header, and its exit code once it has one.
    stdout: str | None = None
    exit_code: int | None = None
    # Of a refusal: what a person is shown, and whether it was for want of leave to ask.
    reason: str | None = None
    unasked: bool = False


class Action(Struct, frozen=True):
    """A call that is ready to run, and has changed nothing yet."""

    run: Callable[[], Awaitable[ToolOutput]]
    # How clients are shown the call.
    item: ToolItem
    # What it asks of policy. An action that needs nothing runs unless a feature objects.
    need: "Need" = None
    # For the record: what confines it as it runs.
    sandbox: str | None = None
    # An interrupt waits for it, since it cannot be stopped halfway.
    atomic: bool = False
    # What the model is told if an interrupt ends the wait for it.
    interrupted: Callable[[], ToolOutput | None] = lambda: None
    # For a human who is asked: all that it does, where the item does not say.
    subject: str | None = None
    # The item stays out of the transcript unless a human is asked or the call is refused.
    quiet: bool = False
    # What an edit tool will write.
    plan: "EditPlan | None" = None
    # It is a task's edit, which goes to its private copy and writes nothing.
    stages: bool = False
    # Hooks get these with the arguments, where those alone do not say what the call does.
    details: Arguments = field(default_factory=dict)


class Tool(Struct, frozen=True, eq=False):
    """A tool as a turn has it. `prepare` takes the item's id and the arguments."""

    spec: ToolSpec
    prepare: Callable[[str, Arguments], Awaitable[Action]]
    # Such calls that follow each other in a reply run at the same time.
    concurrent: bool = False
    # A tool that is not listed costs no tokens, and a call to it still runs.
    listed: bool = True
    # Set on a tool that stands for others. It gives the name and the arguments, as JSON, of the
    # call that is meant. The gates see that call, and this tool's `prepare` is never used.
    forward: Callable[[Arguments], tuple[str, str]] | None = None


Toolbox = Mapping[str, Tool]


def listed_specs(offers: Iterable[Tool]) -> list[ToolSpec]:
    """Returns the tools that a request lists."""
    return [offer.spec for offer in offers if offer.listed]


def parse_arguments(arguments: str) -> Arguments:
    try:
        values = orjson.loads(arguments or "{}")
        if isinstance(values, str) and values.startswith("{"):  # Encoded twice.
            values = orjson.loads(values)
    except orjson.JSONDecodeError as error:
        raise BadArguments(
            f"The arguments are not valid JSON ({error}), so nothing ran. Send the call again."
        ) from error
    if not isinstance(values, dict):
        raise BadArguments("The arguments must be a JSON object. Send the call again.")
    if nests_too_deep(values):
        raise BadArguments(f"The arguments nest deeper than {MAX_DEPTH}, so nothing ran.")
    return values
