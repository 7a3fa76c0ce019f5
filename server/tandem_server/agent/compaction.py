"""Makes room in a full context: by hiding old tool output, or else with a summary."""

import asyncio
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from msgspec import Struct

from tandem_protocol.items import ContextCompaction
from tandem_server.agent import sizing
from tandem_server.agent.context import send_overview
from tandem_server.agent.drafts import discard_draft, show_draft
from tandem_server.agent.handover import handover
from tandem_server.agent.limits import require_budget
from tandem_server.agent.prompt import BASE_INSTRUCTIONS
from tandem_server.agent.replies import writes_call
from tandem_server.agent.request import Fallbacks, record_request, send_request
from tandem_server.agent.tool import listed_specs
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import (
    Entry,
    Exchange,
    Text,
    ToolCall,
    Usage,
    new_id,
)
from tandem_server.core.errors import TandemError, TurnStopped
from tandem_server.core.text import marked
from tandem_server.ledger import records as r
from tandem_server.ledger.history import current_request, history_of, with_output_hidden
from tandem_server.models.errors import ModelError
from tandem_server.models.events import Finished

MAX_SHRINKS = 6
# Beside a tool call, less text than this is a remark on the call.
MIN_SUMMARY_CHARS = 400
ABOUT_SIZE = re.compile(
    r"tokens|context|window|length|too (long|large|big|much|many)|exceed|overflow|oversize"
    r"|\bsize\b|\bfit\b|shorte[nr]|reduce|capacity",
    re.IGNORECASE,
)
ABOUT_SETUP = re.compile(
    r"model.{0,80}(not (be )?found|not exist|deprecated|decommissioned)|no such model|model_not"
    r"|(unknown|invalid|unsupported|unrecognized) (model|param|field|request arg|value)"
    r"|not support|schema|\btools[.\[]|max_(output_|completion_)?tokens|temperature|api.key"
    r"|policy|moderation|content.filter|billing|region",
    re.IGNORECASE,
)

MAX_FRUITLESS_ROUNDS = 3
# What outlasts a compaction is measured against the window, taken to lie between these.
MIN_ROOM_TOKENS, MAX_ROOM_TOKENS = 2000, 100_000
# Of the full size: the newest steps that keep their output, and the most that hiding may leave.
RECENT_SHARE, HIDDEN_SHARE = 0.2, 0.7
MIN_HIDDEN_CHARS = 400
# A shorter conversation is not suspected of an error that says nothing about size.
MIN_SUSPECT_TOKENS = 1000

SUMMARY_REQUEST = (
    "The context is full. Write a summary that will replace the conversation so far, for yourself "
    "to go on from. Call no tools. Say: what was asked, with every constraint and preference; what "
    "is done, and how it was checked; what you learned that you would otherwise look up again "
    "(paths, names, commands, errors); and what comes next. Keep finished work apart from open "
    "work. Be brief and exact."
)


def suggests_size(error: ModelError) -> bool:
    """Returns True if the provider's words point to the request's size, and to nothing else."""
    return bool(ABOUT_SIZE.search(error.said) and not ABOUT_SETUP.search(error.said))


def may_be_history(error: ModelError) -> bool:
    """Returns True if a request with less history might be taken.

    If not, compacting cannot help.
    """
    match error.kind:
        case "overflow" | "reasoning_rejected":
            return True
        case "bad_request":
            return bool(ABOUT_SIZE.search(error.said) or not ABOUT_SETUP.search(error.said))
        case "unavailable":  # Local servers answer an overflow with a 500.
            return suggests_size(error)
    return False


class SummaryReply(Struct, frozen=True):
    """The model's reply to a request for a summary."""

    reply: Finished
    # The tokens that the history was cut to. None if the provider took it whole.
    budget: int | None
    # The names of the tools that the model could have tried to call instead.
    tools: Collection[str]

    @property
    def text(self) -> str | None:
        """Returns the summary, or None if the reply is not one."""
        reply = self.reply
        text = "\n".join(part.text for part in reply.parts if isinstance(part, Text)).strip()
        works_on = any(isinstance(part, ToolCall) for part in reply.parts)
        works_on = works_on or writes_call(text, self.tools)
        if reply.stop in ("refusal", "malformed") or (works_on and len(text) < MIN_SUMMARY_CHARS):
            return None
        return text or None


async def summarise(
    turn: Turn, fallbacks: Fallbacks, *, whole: bool, insist: bool, focus: str | None = None
) -> SummaryReply:
    """Sends ever less of the history, starting with all of it, which is cached, if `whole`.

    With `insist`, it goes on after any refusal that the history may have caused, in any words.
    """
    size = sum(map(sizing.size, history_of(turn.ledger.state, turn.state)))
    half = min(size, turn.context_window or size) // 2
    budgets: list[int | None] = [half >> shrinks for shrinks in range(MAX_SHRINKS)]
    if whole:
        budgets.insert(0, None)
    while True:
        require_budget(turn)
        try:
            reply = await send_request(
                turn, record_request(turn, summary_request(focus), budgets[0])
            )
        except ModelError as error:
            if await fallbacks.take_over(error):
                continue
            likely = insist or error.kind != "bad_request" or suggests_size(error)
            if len(budgets) == 1 or not (likely and may_be_history(error)):
                raise
        else:
            if reply.stop != "window" or len(budgets) == 1:
                return SummaryReply(reply, budgets[0], turn.tools)
            charge_unused(turn, reply)
        del budgets[0]


def charge_unused(turn: Turn, reply: Finished) -> None:
    """Puts on record what a summary cost that does not replace the history."""
    usage, cost = reply.usage, reply.cost_usd
    turn.ledger.record(
        r.ModelReplied(turn=turn.id, parts=[], ids=[], usage=usage, cost_usd=cost, flaw="dropped")
    )


class Compactor:
    """Decides when one turn's history is compacted, and does it."""

    def __init__(self, turn: Turn, fallbacks: Fallbacks | None = None) -> None:
        self._turn = turn
        self._fallbacks = fallbacks or Fallbacks(turn)
        self._automatic = True
        self._calls_made: set[tuple[str, str]] | None = None
        self._fruitless = 0

    @property
    def _limit(self) -> int:
        return sizing.compaction_limit(self._turn.config, self._turn.context_window)

    @property
    def _history(self) -> list[Entry]:
        return history_of(self._turn.ledger.state, self._turn.state)

    async def compact_if_full(self) -> None:
        if not (self._automatic and self._size() >= self._limit and self._has_steps()):
            return
        if self.hide_output():
            return
        self._require_progress()
        with self._item() as item_id:
            try:
                summary = await self._summarise(whole=self._fits(), insist=False)
                if summary.text is None:
                    charge_unused(self._turn, summary.reply)
                    raise ModelError("The model wrote no summary.", "bad_request")
                await self._replace_history(item_id, summary, overflowed=False)
            except ModelError as error:
                self._turn.warn(f"Compaction failed, and the history is as it was. {error}")
        # If it is still too large, another round would not help. An overflow may yet ask for one.
        self._automatic = self._size() < self._limit

    def hide_output(self) -> bool:
        """Hides the output of all but the newest steps, but only if that frees enough."""
        turn, size = self._turn, self._size()
        full = min(size, self._limit)
        steps = [entry for entry in self._history if isinstance(entry, Exchange)]
        recent, room = 0, min(full, MAX_ROOM_TOKENS) * RECENT_SHARE
        while recent < len(steps) and (room := room - sizing.size(steps[-1 - recent])) >= 0:
            recent += 1
        # The model has yet to read the last step's results.
        unread = bool(steps and steps[-1].results)
        record = r.OutputHidden(
            turn=turn.id, keeps_steps=max(recent, int(unread)), min_chars=MIN_HIDDEN_CHARS
        )
        freed = sum(
            sum(map(sizing.size, each.entries)) - sum(map(sizing.size, entries))
            for each, entries in with_output_hidden(turn.ledger.state, turn.state, record).items()
        )
        if size - freed > full * HIDDEN_SHARE:
            return False
        self._require_progress()
        turn.ledger.record(record)
        turn.warn(
            f"The context was full, so about {freed:,} tokens of old tool output are hidden from "
            "the model. It can recall them."
        )
        return True

    async def compact_after_overflow(self, *, may_hide: bool = True) -> None:
        if may_hide and self.hide_output():
            return
        if not self._has_past():
            raise ModelError(
                "The message and instructions alone do not fit the model's context window. "
                "Shorten them, or pick a model with a larger window.",
                "overflow",
            )
        self._require_progress()
        with self._item() as item_id:
            summary = await self._summarise(whole=False, insist=True)
            await self._replace_history(item_id, summary, overflowed=True)

    async def compact_if_too_large(self, error: ModelError) -> bool:
        """Finds out by trial whether an unknown error is an overflow, and compacts only if so.

        It is one if the provider takes less history, but not all of it. Words that point to the
        size are proof enough of the second.
        """
        if not (may_be_history(error) and self._has_past()):
            return False
        sized = suggests_size(error)
        parts = sizing.breakdown(self._history)
        text_tokens = parts.total() - parts["images"] - parts["instruction files"]
        if not sized and text_tokens < MIN_SUSPECT_TOKENS:
            return False
        with self._item() as item_id:
            try:
                summary = await self._summarise(whole=not sized, insist=True)
            except ModelError:
                return False
            if summary.budget is None:
                charge_unused(self._turn, summary.reply)
                return False
            self._require_progress()
            self._turn.warn(f"The provider refused the history and took less of it. {error}")
            await self._replace_history(item_id, summary, overflowed=True)
        return True

    async def compact_on_request(self, focus: str | None) -> None:
        """Goes without a summary if need be, unless the fault is plainly not the history's."""
        turn = self._turn
        if not self._history:
            raise TandemError("There is nothing to compact yet. Send a message first.")
        earlier = (each for each in reversed(turn.ledger.state.history) if each.sender_messages)
        stuck = next(earlier, turn.state).view.status == "failed"
        with self._item() as item_id:
            try:
                summary = await self._summarise(whole=self._fits(), insist=True, focus=focus)
            except ModelError as error:
                server_fault = error.kind == "unavailable" and error.said
                if not (may_be_history(error) or (stuck and server_fault)):
                    raise
                turn.warn(str(error))
                summary = None
            await self._replace_history(
                item_id, summary, overflowed=stuck, on_request=True, focus=focus
            )

    @contextmanager
    def _item(self) -> Iterator[str]:
        """Shows a compaction as under way, and withdraws it if none gets on record."""
        item = ContextCompaction(id=new_id())
        show_draft(self._turn, item)
        try:
            yield item.id
        finally:
            if item.id not in self._turn.state.places:
                discard_draft(self._turn, item)

    async def _summarise(
        self, *, whole: bool, insist: bool, focus: str | None = None
    ) -> SummaryReply:
        return await summarise(self._turn, self._fallbacks, whole=whole, insist=insist, focus=focus)

    async def _replace_history(
        self,
        item_id: str,
        summary: SummaryReply | None,
        *,
        overflowed: bool,
        on_request: bool = False,
        focus: str | None = None,
    ) -> None:
        turn, text = self._turn, summary.text if summary else None
        if text is None:
            turn.warn("No summary could be had. The model has the main facts, and `recall`.")
        elif summary and summary.reply.stop in ("length", "window"):
            turn.warn("The summary was cut off at the output limit, so its end is missing.")
        room = min(self._limit, MAX_ROOM_TOKENS)
        if overflowed:  # The window is smaller than was thought.
            taken = (summary.budget or self._size()) if summary else 0
            room = min(room, max(taken, MIN_ROOM_TOKENS))
        request = sum(map(sizing.size, current_request(turn.ledger.state, turn.state)))
        keeps_request = not on_request or request < room // 3
        last = [entry for entry in turn.state.entries if isinstance(entry, Exchange)][-1:]
        running = turn.terminals.running()
        # It may have to unpack many old turns.
        handed = await asyncio.to_thread(handover, turn, text, room, focus, keeps_request, running)
        turn.ledger.record(
            r.Compacted(
                turn=turn.id,
                item_id=item_id,
                summary=handed,
                keeps_last_exchange=not overflowed and sum(map(sizing.size, last)) < room // 5,
                keeps_request=keeps_request,
                usage=summary.reply.usage if summary else Usage(),
                cost_usd=summary.reply.cost_usd if summary else None,
            )
        )
        if not on_request:
            await send_overview(turn)
        for part in turn.parts:
            await part.after_compaction()

    def _fits(self) -> bool:
        window = self._turn.context_window
        return not window or self._size() <= window

    def _has_past(self) -> bool:
        return self._has_steps() or len(self._turn.ledger.state.history) > 1

    def _size(self) -> int:
        turn = self._turn
        history = history_of(turn.ledger.state, turn.state)
        size, counted = sizing.estimate([*history, *turn.state.unseen])
        if counted:
            return size
        specs = listed_specs(turn.tools.values())
        return size + sum(sizing.base_parts(BASE_INSTRUCTIONS, specs).values())

    def _has_steps(self) -> bool:
        return any(isinstance(entry, Exchange) for entry in self._history)

    def _require_progress(self) -> None:
        """Stops a turn that keeps compacting without getting further.

        A round is fruitless if the model only repeated calls that it had made before.
        """
        calls = {
            (part.name, part.arguments)
            for entry in self._turn.state.entries
            if isinstance(entry, Exchange)
            for part in entry.parts
            if isinstance(part, ToolCall)
        }
        repeats = self._calls_made is not None and calls <= self._calls_made
        self._fruitless = self._fruitless + 1 if repeats else 0
        self._calls_made = calls | (self._calls_made or set())
        if self._fruitless >= MAX_FRUITLESS_ROUNDS:
            raise TurnStopped(
                f"The context filled {MAX_FRUITLESS_ROUNDS} times over with the same calls, so "
                "the turn was stopped. Ask for a smaller piece, or use a larger context window.",
                "loop",
            )


def summary_request(focus: str | None) -> str:
    wish = f"\nThe person wants the summary to focus on this:\n{focus}" if focus else ""
    return marked("note", SUMMARY_REQUEST + wish)
