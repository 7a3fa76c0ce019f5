"""The interface through which a feature takes part in a turn.

A feature may add tools and context, refuse a message or a call, ask for a human, and keep the turn
going. It cannot allow anything: policy, approval and the sandbox are applied in `dispatch.py`.
"""

from collections.abc import Mapping

from msgspec import Struct

from tandem_protocol.items import ToolItem
from tandem_protocol.turns import Budget
from tandem_server.agent.tool import Arguments, Tool, ToolOutput
from tandem_server.core.conversation import Usage


class CheckedCall(Struct, frozen=True):
    """A tool call whose arguments have passed the tool's own check."""

    name: str
    arguments: Arguments
    item_id: str
    # How clients are shown the call. It is None for a command that no model asked for.
    item: ToolItem | None = None
    # Another program runs it, such as an MCP server or a client, and no sandbox holds that.
    is_external: bool = False


class Objection(Struct, frozen=True):
    """A feature's reason not to let a call run unasked."""

    # The ledger records a refusal as "source: reason".
    source: str
    reason: str
    # What the model is told when the call is refused. If this is None, a human is asked instead.
    refusal: str | None = None
    # This is raised once the refusal is on record.
    ends_turn: Exception | None = None
    # What a person is shown in place of `refusal`.
    shown: str | None = None


class TurnPart:
    """A feature's part in one turn. Each method does nothing unless it is overridden.

    The methods are listed in the order in which a turn calls them. Parts are called in the order
    of the list in `app.py`.
    """

    # Set this if the part may change files after an edit, as a formatter does, so that undo and
    # the turn's diff cover those changes.
    writes_after_edits = False
    # Set this if `on_message` may refuse, so that a message which it never passed is withheld.
    screens_messages = False

    def budget(self) -> Budget | None:
        """Returns a further limit on the turn's tokens and seconds."""
        return None

    async def tools(self) -> list[Tool]:
        """Returns the tools that the part adds. It is called once, before the first request."""
        return []

    async def on_start(self) -> None:
        """Runs once, when the turn has its tools."""

    async def on_message(self, text: str) -> None:
        """Sees the message and each steer before the model does. Raise Forbidden to refuse one."""

    def context(self) -> Mapping[str, str]:
        """Returns texts by kind. The model gets one when it changes, and hears if it is gone."""
        return {}

    async def before_step(self) -> None:
        """Runs before each step, and may leave the model a message with `Turn.tell`."""

    def before_request(self) -> None:
        """Runs before every request to the model, a summary's too. Raise to end the turn."""

    async def after_reply(self, usage: Usage, cost_usd: float | None) -> None:
        """Runs when any such request has been answered, before the reply is on record."""

    async def after_compaction(self) -> None:
        """Runs when a summary has replaced the history."""

    async def before_call(self, call: CheckedCall) -> Objection | None:
        """Sees a call before policy does, and may refuse it or have a human asked."""
        return None

    async def amend_output(self, call: CheckedCall, output: ToolOutput) -> ToolOutput:
        """Returns what the model gets for a call that ran. Wrap any added text with `marked`."""
        return output

    async def after_call(self, call: CheckedCall, output: ToolOutput) -> None:
        """Runs when the result of a call that ran is on record."""

    async def before_end(self) -> None:
        """Runs when the model has answered. A message from `Turn.tell` keeps the turn going."""

    async def aclose(self) -> None:
        """Runs however the turn has ended, before that is on record. Nothing interrupts it."""
