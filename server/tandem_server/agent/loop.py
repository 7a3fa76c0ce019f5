"""The turn loop: get a reply, run its calls, and repeat until the model has answered."""

import asyncio
import re
from itertools import groupby

from tandem_server.agent import sizing
from tandem_server.agent.compaction import Compactor
from tandem_server.agent.context import (
    send_feature_context,
    send_included,
    send_instructions,
    send_situation,
)
from tandem_server.agent.dispatch import dispatch
from tandem_server.agent.drafts import StreamedReply
from tandem_server.agent.limits import Repeats, require_budget
from tandem_server.agent.output_schema import OutputSchema, without_fence
from tandem_server.agent.replies import Flaw, Retries, flaw_of
from tandem_server.agent.request import Fallbacks, record_request, send_request
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import ToolCall
from tandem_server.core.errors import TurnStopped
from tandem_server.ledger import records as r
from tandem_server.ledger.history import history_of
from tandem_server.models.errors import ModelError
from tandem_server.models.events import Finished

MAX_REFUSED_STEPS = 10

ABOUT_IMAGES = re.compile(r"\b(image|vision|multimodal)|_image", re.IGNORECASE)


async def run_turn(turn: Turn) -> None:
    """Runs the model's steps until it has answered and has seen every message."""
    told = turn.authority
    await send_situation(turn)
    send_feature_context(turn)
    await send_included(turn)
    sampler, schema, repeats, refused_steps = Sampler(turn), OutputSchema(turn), Repeats(turn), 0
    while True:
        if turn.authority != told:  # A person has changed it.
            told = turn.authority
            await send_situation(turn)
        for part in turn.parts:
            await part.before_step()
        reply = await sampler.sample()
        if step := turn.state.step:
            refused_steps = 0 if await _run_calls(turn, reply) else refused_steps + 1
            repeats.check([(call, step.results[each]) for each, call in step.calls.items()])
        elif await _is_over(turn, schema):
            return
        if refused_steps == MAX_REFUSED_STEPS:
            raise TurnStopped(
                f"The model made {MAX_REFUSED_STEPS} replies in a row whose calls were all invalid "
                "or refused, so the turn was stopped. Rephrase the request, or try another model.",
                "badReply",
            )


async def _is_over(turn: Turn, schema: OutputSchema) -> bool:
    """Returns True if the turn may end. Any message that the model has not seen keeps it going."""
    for part in turn.parts:
        if not turn.state.unseen:
            await part.before_end()
    if not turn.state.unseen:
        schema.check()
    return not turn.state.unseen


async def _run_calls(turn: Turn, reply: Finished) -> bool:
    """Runs the step's calls. Returns True if any of them got past the gates or reached a person."""
    assert turn.state.step is not None
    visited, cut_off, ran = len(turn.visited), reply.stop == "length", list[bool]()
    touched = len(turn.touched)

    async def run(item_id: str, call: ToolCall) -> None:
        ran.append((await dispatch(turn, item_id, call, cut_off=cut_off)).got_through)

    def concurrent(pair: tuple[str, ToolCall]) -> bool:
        return pair[1].name in turn.tools and turn.tools[pair[1].name].concurrent

    for together, calls in groupby(list(turn.state.step.calls.items()), concurrent):
        if not together:
            for call in calls:
                await run(*call)
            continue
        try:
            async with asyncio.TaskGroup() as tasks:
                for call in calls:
                    tasks.create_task(run(*call))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    if len(turn.visited) > visited or (turn.awaits_files and len(turn.touched) > touched):
        await send_instructions(turn)
    return any(ran)


class Sampler:
    """Gets one usable reply from the model, recovering from refusals and flawed replies."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._fallbacks = Fallbacks(turn)
        self._compactor = Compactor(turn, self._fallbacks)
        self._retries = Retries()

    async def sample(self) -> Finished:
        """Records replies until one has calls or is a whole answer, and returns that one."""
        turn, drafts = self._turn, StreamedReply(self._turn)
        try:
            while True:
                await self._compactor.compact_if_full()
                reply = await self._request(drafts)
                flaw = flaw_of(turn, reply, drafts.lead)
                self._record(reply, flaw, drafts)
                self._retries.count(flaw)
                if flaw is None:
                    return reply
                turn.warn(
                    f"{flaw.problem}. {r.ASKING_FOR_REST if flaw.partial else r.ASKING_AGAIN}"
                )
                if turn.state.step:
                    return reply
                if flaw.restarts:
                    drafts.close()
                if reply.stop == "window":
                    await self._compactor.compact_after_overflow()
                else:
                    turn.tell("note", flaw.note)
        except asyncio.CancelledError:
            drafts.keep()
            raise
        finally:
            drafts.close()

    async def _request(self, drafts: StreamedReply) -> Finished:
        """Sends the step's request. Each remedy for an error is tried once, so this always ends."""
        tried: set[str] = set()
        while True:
            require_budget(self._turn)
            try:
                return await send_request(self._turn, record_request(self._turn), drafts)
            except ModelError as error:
                drafts.discard()
                if not await self._recover(error, tried):
                    raise

    def _record(self, reply: Finished, flaw: Flaw | None, drafts: StreamedReply) -> None:
        turn = self._turn
        parts = without_fence(turn, list(reply.parts))
        dropped = flaw is not None and not flaw.partial
        if dropped:
            parts = [part for part in parts if not isinstance(part, ToolCall)]
            if drafts.lead:
                drafts.discard()
        cut = flaw is not None and flaw.partial and bool(flaw.note)
        record = r.ModelReplied(
            turn=turn.id,
            parts=parts,
            ids=drafts.ids_for(parts),
            usage=reply.usage,
            cost_usd=reply.cost_usd,
            flaw="dropped" if dropped else "cut" if cut else None,
            lead=None if dropped else drafts.lead or None,
        )
        turn.ledger.record(record)
        drafts.settle(record)

    async def _recover(self, error: ModelError, tried: set[str]) -> bool:
        turn = self._turn

        def first_try(remedy: str) -> bool:
            untried = remedy not in tried
            tried.add(remedy)
            return untried

        if self._refuses_images(error) and first_try("images"):
            turn.warn(f"{error} Trying again without the thread's images.")
            turn.ledger.record(r.Stripped(turn=turn.id, what="images"))
            return True
        if error.kind == "reasoning_rejected" and first_try("reasoning"):
            turn.warn("The provider refused the earlier reasoning, so it is left out.")
            turn.ledger.record(r.Stripped(turn=turn.id, what="reasoning"))
            return True
        if error.kind == "overflow":
            if first_try("hiding") and self._compactor.hide_output():
                return True
            if summarise := first_try("summary"):
                await self._compactor.compact_after_overflow(may_hide=False)
            return summarise
        # Each fallback is used once, so this ends too.
        if await self._fallbacks.take_over(error):
            return True
        return first_try("summary") and await self._compactor.compact_if_too_large(error)

    def _refuses_images(self, error: ModelError) -> bool:
        history = history_of(self._turn.ledger.state, self._turn.state)
        return (
            error.kind in ("bad_request", "unavailable")
            and ABOUT_IMAGES.search(str(error)) is not None
            and "images" in sizing.breakdown(history)
        )
