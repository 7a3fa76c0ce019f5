"""Turns a thread's history and events into ACP's session updates."""

from collections.abc import Iterator
from typing import Any

from acp import schema as s

from tandem_acp import tool_calls
from tandem_protocol import events as ev
from tandem_protocol.items import AgentMessage, Item, Reasoning, ReviewMode, Sender, UserMessage
from tandem_protocol.turns import PlanStep, Turn
from tandem_sdk import Event, LiveThread
from tandem_sdk.display import (
    failure_message,
    one_line,
    sender_label,
    undone_halves,
    verbatim,
    visible,
)

Update = Any  # The package gives the union of `session/update`'s kinds no name.
DISCARDED = "The unfinished reply above is dropped, and the model is asked again."


def _text(words: str) -> s.TextContentBlock:
    return s.TextContentBlock(type="text", text=words)


def note(words: str) -> Update:
    """Shows Tandem's own words. ACP has no other place for them than among the model's."""
    return s.AgentMessageChunk(content=_text(f"\n\n{verbatim(f'Tandem: {words}')}\n\n"))


class Updates:
    """Remembers how much of each item the editor has, and yields only what is new."""

    def __init__(self, thread: LiveThread) -> None:
        self._client = thread.client
        self._transcript = thread.transcript
        # The open items that the editor has been told of, with how much of their text.
        self._sent_chars: dict[str, int] = {}

    def history(self) -> Iterator[Update]:
        for turn in self._transcript.history:
            if turn.started_at is None or (turn.undone and turn.undone.conversation):
                continue
            for item in turn.items:
                if isinstance(item, UserMessage):
                    yield self._message(item, item.sender or turn.sender)
                else:
                    yield from self.item(item, running=item.id in turn.open_items)
            yield from _ending(turn)
            if turn.plan and turn is self._transcript.running:
                yield _plan(turn.plan)

    def event(self, event: Event) -> Iterator[Update]:
        """Yields the updates for an event that the transcript has already taken in."""
        match event:
            case ev.ItemCompleted(item=UserMessage() as message):
                turn = self._transcript.turns.get(event.turn_id)
                sender = message.sender or (turn.sender if turn else None)
                if not self._client.is_me(sender):  # The editor shows what it sent.
                    yield self._message(message, sender)
            case ev.ItemCompleted(discarded=True):
                if self._sent_chars.pop(event.item.id, 0) and isinstance(event.item, AgentMessage):
                    yield note(DISCARDED)
            case ev.ItemStarted() | ev.ItemCompleted():
                yield from self.item(event.item, running=isinstance(event, ev.ItemStarted))
            case ev.Delta() if item := self._transcript.item(event.item_id):
                yield from self.item(item, running=True)
            case ev.PlanUpdated():
                yield _plan(event.plan)
            case ev.TurnCompleted() if not self._client.is_me(event.turn.sender):
                yield from _ending(event.turn)
            case ev.Warned():
                yield note(event.message)
            case ev.TurnUndone():
                halves = undone_halves(event.undone)
                yield note(f"A turn was undone ({halves})." if halves else "A turn was redone.")
            case ev.ThreadNamed():
                yield s.SessionInfoUpdate(title=one_line(event.thread_name or "") or None)
            case ev.TokenUsageUpdated(token_usage=usage) if usage.model_context_window:
                yield s.UsageUpdate(used=usage.last.total_tokens, size=usage.model_context_window)

    def item(self, item: Item, *, running: bool) -> Iterator[Update]:
        """Brings the editor up to date with the item."""
        sent = self._sent_chars.pop(item.id, None)
        if running:
            self._sent_chars[item.id] = (
                len(item.text) if isinstance(item, AgentMessage | Reasoning) else 0
            )
        match item:
            case AgentMessage() | Reasoning():
                kind = s.AgentThoughtChunk if isinstance(item, Reasoning) else s.AgentMessageChunk
                if fresh := item.text[sent or 0 :]:
                    yield kind(content=_text(visible(fresh)), message_id=item.id)
            case ReviewMode():
                if item.type == "enteredReviewMode" and sent is None:
                    yield note(f"Reviewing {item.review}.")
            case UserMessage():
                self._sent_chars.pop(item.id, None)
            case _:
                update = s.ToolCallStart if sent is None else s.ToolCallProgress
                yield update(**tool_calls.describe(item, running=running))

    def _message(self, message: UserMessage, sender: Sender | None) -> Update:
        """Returns the update that shows a sender's message.

        An editor shows every message as its person's, so anyone else's says whose it is.
        """
        client, words = self._client, message.text
        here = client.info.role, client.info.name, client.name
        if sender is None or (sender.role, sender.name, sender.client) != here:
            words = verbatim(f"[{sender_label(sender)}]\n{words}")
        return s.UserMessageChunk(content=_text(words), message_id=message.id)


def _ending(turn: Turn) -> Iterator[Update]:
    if turn.status == "failed":
        yield note(failure_message(turn))
    elif turn.status == "interrupted" and turn.started_at is not None:
        yield note("The turn was interrupted.")


def _plan(steps: list[PlanStep]) -> Update:
    entries = [
        s.PlanEntry(
            content=one_line(each.step),
            priority="medium",
            status="in_progress" if each.status == "inProgress" else each.status,
        )
        for each in steps
    ]
    return s.AgentPlanUpdate(entries=entries)
