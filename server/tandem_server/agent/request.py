"""Records one request to the model and sends it: with its key, priced, and with fallbacks."""

import asyncio
import hashlib
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import orjson
from msgspec.structs import replace

from tandem_protocol import events as ev
from tandem_server.agent.drafts import StreamedReply
from tandem_server.agent.limits import require_may_spend
from tandem_server.agent.prompt import BASE_INSTRUCTIONS, body_pieces
from tandem_server.agent.tool import listed_specs
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import Usage
from tandem_server.core.errors import ConfigError
from tandem_server.ledger import records as r
from tandem_server.models.catalog import Target, context_window, resolve
from tandem_server.models.errors import ModelError
from tandem_server.models.events import Finished, ModelEvent, ReasoningDelta, Retrying, TextDelta
from tandem_server.models.facts import cost_at
from tandem_server.policy.environment import safe_environment

# The longest wait for a model while another could take over.
WAIT_WITH_FALLBACK_S = 8


def _record_prompt(turn: Turn) -> str:
    specs = listed_specs(turn.tools.values())
    content = orjson.dumps([BASE_INSTRUCTIONS, [vars(spec) for spec in specs]])
    digest = hashlib.sha256(content).hexdigest()[:12]
    if digest not in turn.ledger.state.prompts:
        turn.ledger.record(r.PromptSet(hash=digest, instructions=BASE_INSTRUCTIONS, tools=specs))
    return digest


def record_request(
    turn: Turn, summary_request: str | None = None, summary_tokens: int | None = None
) -> bytes:
    """Puts the next request on record, and returns its body."""
    require_may_spend(turn)
    turn.prompt_hash = turn.prompt_hash or _record_prompt(turn)
    record = r.ModelRequested(
        turn=turn.id,
        prompt=turn.prompt_hash,
        choice=turn.target.choice,
        sha256="",
        summary_request=summary_request,
        summary_tokens=summary_tokens,
    )
    pieces = body_pieces(turn.ledger.state, record, turn.encoder)
    record.sha256, _ = turn.encoder.hasher.measure(pieces)
    turn.ledger.record(record)
    return b",".join(pieces)


async def send_request(turn: Turn, body: bytes, drafts: StreamedReply | None = None) -> Finished:
    """Returns the priced reply. Attempts that gave none are charged to the turn here."""
    abandoned: list[Usage] = []
    try:
        finished = await _receive(turn, body, drafts, abandoned)
    finally:
        task = asyncio.current_task()
        for usage in (_with_likely_cache(turn, each) for each in abandoned):
            bill = await priced(
                turn, Finished((), usage, "done"), hurried=bool(task and task.cancelling())
            )
            turn.ledger.note(r.ReplyAbandoned(turn=turn.id, usage=usage, cost_usd=bill.cost_usd))
    _require_whole_prompt(turn, body, finished)
    return await priced(turn, finished)


def _with_likely_cache(turn: Turn, usage: Usage) -> Usage:
    """Takes an estimated prompt to repeat the last one from the cache, if that one used it."""
    last = turn.ledger.state.last_bill.usage
    if (usage.estimated or 0) <= usage.output or not (last.cached or last.cache_write):
        return usage
    return usage.model_copy(update={"cached": min(usage.input, last.input)})


async def _receive(
    turn: Turn, body: bytes, drafts: StreamedReply | None, abandoned: list[Usage]
) -> Finished:
    finished, waits_s = None, 0.0
    async with aclosing(stream(turn, body, abandoned)) as events:
        async for event in events:
            match event:
                case TextDelta(text) if drafts:
                    drafts.extend("text", text)
                case ReasoningDelta(text) if drafts:
                    drafts.extend("reasoning", text)
                case Retrying():
                    if drafts:
                        drafts.discard()
                    waits_s += event.delay_s
                    if waits_s > WAIT_WITH_FALLBACK_S and await Fallbacks(turn).available():
                        raise event.error
                    _announce(turn, event)
                case Finished():
                    finished = event
    if finished is None:
        raise ModelError("The reply ended before it was whole. Try again.", "unavailable")
    return finished


def _announce(turn: Turn, retry: Retrying) -> None:
    turn.warn(retry.message)
    delay_ms = round(retry.delay_s * 1000)
    turn.publish(ev.RetryScheduled(thread_id=turn.thread_id, turn_id=turn.id, delay_ms=delay_ms))


def _require_whole_prompt(turn: Turn, body: bytes, reply: Finished) -> None:
    """Raises if a local server read only part of the prompt.

    A reply to a prompt that the server cut is not used. It counts as an overflow.
    """
    target = turn.target
    if not (target.free or reply.may_be_cut or (target.served and target.served.self_hosted)):
        return
    if least := turn.prompt_meter.shortfall(body, reply.usage):
        problem = (
            f"{target.endpoint.name} read only {reply.usage.input} tokens of a prompt that has "
            f"over {least - 1}, and dropped the rest."
        )
        step = "Load the model with a larger context window."
        if reply.may_be_cut:
            step = 'It is Ollama: set wire_api = "ollama", so that Tandem can ask for a window.'
        turn.warn(f"{problem} {step}")
        raise ModelError(f"{problem} {step}", "overflow")


def stream(turn: Turn, body: bytes, abandoned: list[Usage]) -> AsyncGenerator[ModelEvent, None]:
    """Sends a request to the turn's model, and learns about that model meanwhile."""
    if turn.target.needs_key_command(turn.env):
        return _stream_with_command_key(turn, body, abandoned)
    return _send(turn, turn.target, body, abandoned)


async def priced(turn: Turn, reply: Finished, *, hurried: bool = False) -> Finished:
    """Gives the reply its cost, and the turn the window that has been learned since it started.

    If `hurried`, as after an interrupt, it does not wait for a slow price list.
    """
    target, facts, config = turn.target, turn.services.catalog.facts, turn.config
    model, usage = target.choice.model, reply.usage
    configured = config.model_prices.get(model)
    limited = config.limits.max_cost_usd or config.limits.max_daily_cost_usd
    patient = bool(limited and not configured and reply.cost_usd is None and not hurried)
    prompt = max(usage.input, usage.cached + usage.cache_write)
    entry = await facts.wait_for(target.endpoint, model, patient=patient, input_tokens=prompt)
    known = facts.known(target.endpoint, model)
    turn.context_window = context_window(config, target.provider, model, target.served, known)
    if turn.context_window and turn.context_window != turn.ledger.state.context_window:
        turn.ledger.record(r.WindowChanged(turn=turn.id, context_window=turn.context_window))

    cost = reply.cost_usd
    # A server that counts no tokens has not made its reply free.
    counted = usage.input or usage.output or not reply.parts
    if counted and configured:
        cost = cost_at(configured, usage)
    elif counted and cost is None:
        listed = (target.served or known).prices
        cost = cost_at(listed, usage) if listed else entry.cost(usage) if entry else None
    if cost is not None:
        turn.spending.usd += cost
    elif limited and not target.free:
        turn.spending.unknown = (
            f"the price of {model} is not known. Add it to config.toml as "
            f"[model_prices.{json.dumps(model)}], or remove the limit."
            if counted
            else f"{target.endpoint.name} counts no tokens. Use another, or remove the limit."
        )
        turn.warn(f"The cost limit cannot be kept, since {turn.spending.unknown}")
    for part in turn.parts:
        await part.after_reply(usage, cost)
    return replace(reply, cost_usd=cost)


def _send(
    turn: Turn, target: Target, body: bytes, abandoned: list[Usage]
) -> AsyncGenerator[ModelEvent, None]:
    if not target.free:
        facts = turn.services.catalog.facts
        facts.learn(target.endpoint, target.choice.model, listed=target.served is not None)
    return turn.services.models.stream(target, body, abandoned)


async def _stream_with_command_key(
    turn: Turn, body: bytes, abandoned: list[Usage]
) -> AsyncGenerator[ModelEvent, None]:
    """Streams a reply, with the key that the provider's key command prints.

    The command has no sandbox, so neither a token nor the project may choose what it runs.
    """
    env = os.environ if turn.request.principal.is_restricted else turn.env
    safe_env = await asyncio.to_thread(
        safe_environment, turn.services.home, turn.project, turn.authority, env
    )
    for fresh in (False, True):
        catalog = turn.services.catalog
        target = await catalog.with_command_key(turn.target, turn.env, safe_env.env, fresh=fresh)
        try:
            async with aclosing(_send(turn, target, body, abandoned)) as events:
                async for event in events:
                    yield event
            return
        except ModelError as error:
            if fresh or error.kind != "unauthorized":
                raise


class Fallbacks:
    """The next of `model_fallbacks` serves the rest of this turn. The next turn starts anew."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def take_over(self, error: ModelError) -> bool:
        """Changes the turn's target after an error.

        Returns True if the request is worth making again.
        """
        turn = self._turn
        if error.adjusted:
            turn.target = replace(turn.target, choice=error.adjusted)
            turn.warn(str(error))
            return True
        if error.kind not in ("rate_limited", "unavailable", "quota"):
            return False
        async for name, target in _untried(turn):
            turn.tried_models.append(name)
            if isinstance(target, ConfigError):
                turn.warn(f"Cannot fall back to {name[0]}: {target}")
                continue
            turn.target, turn.context_window = target, target.context_window
            turn.warn(f"{error} Falling back to {name[0]} for the rest of this turn.")
            return True
        return False

    async def available(self) -> bool:
        return any([isinstance(target, Target) async for _, target in _untried(self._turn)])


async def _untried(turn: Turn) -> AsyncIterator[tuple[tuple[str, str], Target | ConfigError]]:
    if not turn.tried_models:
        turn.tried_models.append((turn.target.choice.model, turn.target.choice.provider))
    for each in turn.config.model_fallbacks:
        name = model, provider = each.model, each.model_provider or turn.tried_models[0][1]
        if name not in turn.tried_models:
            config = turn.config.model_copy(update={"model": model, "model_provider": provider})
            try:
                yield name, await resolve(config, turn.env, turn.services.catalog)
            except ConfigError as unusable:
                yield name, unusable
