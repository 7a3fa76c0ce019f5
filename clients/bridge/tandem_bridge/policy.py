"""Decides which tasks may run, and within what limits. Each reason is written for the sender."""

from dataclasses import dataclass
from typing import NamedTuple

from tandem_bridge.state import Note, State, Task
from tandem_protocol.bridges import Senders
from tandem_protocol.turns import MAX_SECONDS, MAX_TOKENS, Budget, BudgetUnit

# Of all nodes together, since names cost nothing.
MAX_WAITING = 1000
MAX_UNSHOWN = 200
SHOWN_KINDS = ("message", "reply", "broadcast")


class Limits(NamedTuple):
    """These bound what one node may ask. Each field is a flag of `tandem bridge run`."""

    max_chars: int = 20_000
    max_waiting: int = 100
    max_per_minute: int = 30
    max_seconds: int = 600
    max_task_tokens: int = 1_000_000
    max_hourly_tokens: int = 5_000_000
    max_refusals: int = 200


LIMIT_HELP = {
    "max_chars": "Characters in a task and its context.",
    "max_waiting": "Unfinished tasks of one node.",
    "max_per_minute": "Tasks, and likewise messages, of one node in a minute.",
    "max_seconds": "How long a task's turn may run.",
    "max_task_tokens": "Tokens that one task may use.",
    "max_hourly_tokens": "Tokens that one node's tasks may use in an hour.",
    "max_refusals": "Refusals in a row, after which a node's refused tasks get no reply.",
}


@dataclass
class Policy:
    """Each `refuse_` method returns the reason for a refusal, or None."""

    alias: str
    # This is replaced whenever a person changes a sender's rights.
    senders: Senders
    limits: Limits

    def limits_of(self, sender: str) -> Limits:
        rights = self.senders.rights_of(sender)
        own = rights.limits if rights else {}
        return self.limits._replace(**{name: own[name] for name in own.keys() & Limits._fields})

    def refuse_arrival(self, state: State, task: Task, chars: int, now: float) -> str | None:
        limits = self.limits_of(task.sender)
        if reason := self.refuse_start(state, task, now):
            return reason
        if chars > limits.max_chars:
            return f"The task has {chars} characters; the limit is {limits.max_chars}. Shorten it."
        if not task.text.strip():
            return "The task has no text."
        unfinished = [each for each in state.open.values() if each.outcome is None]
        if sum(each.sender == task.sender for each in unfinished) >= limits.max_waiting:
            return f"You have {limits.max_waiting} tasks waiting here, the limit. Wait for them."
        if len(unfinished) >= MAX_WAITING:
            return f"This node has {MAX_WAITING} tasks waiting, the limit. Try again later."
        # By when they were sent, so that what piled up while the bridge was off is no burst.
        recent = sum(
            each.outcome != "refused" and abs(task.sent_at - each.sent_at) < 60
            for each in _from(state, task.sender)
        )
        if recent >= limits.max_per_minute:
            return f"You sent over {limits.max_per_minute} tasks in a minute, the limit. Slow down."
        return None

    def refuse_start(self, state: State, task: Task, now: float) -> str | None:
        """Returns the reason why a task may not start, if there is one.

        This is asked again at the start, since spending or the allow list may have changed.
        """
        if task.sender == self.alias:
            return "This node takes no tasks from itself."
        for name in (task.sender, task.forwarder or task.sender):
            if not self._allows(name):
                return not_allowed(name)
        limits = self.limits_of(task.sender)
        if state.hourly_tokens(now)[task.sender] >= limits.max_hourly_tokens:
            return _past_hourly_limit(limits)
        return None

    def refuse_note(self, state: State, note: Note) -> str | None:
        """Returns the reason why a message is not shown, if there is one.

        The sender of a refused message is not told, since that could start a loop.
        """
        asked = {sent.to for sent in state.sent.values() if sent.kind == "task"}
        # The hub itself replies when a task expires.
        awaited = note.kind == "reply" and asked and note.sender in (*asked, "hub")
        if note.kind not in SHOWN_KINDS or not note.text.strip() or note.sender == self.alias:
            return "It is not another node's message."
        if not (awaited or self._allows(note.sender)):
            return "Its sender is not on the allow list."
        recent = sum(
            not each.reason and abs(note.sent_at - each.sent_at) < 60
            for each in state.notes.values()
            if each.sender == note.sender
        )
        if recent >= (most := self.limits_of(note.sender).max_per_minute):
            return f"Its sender sent over {most} in a minute, the limit."
        if len(state.unshown) >= MAX_UNSHOWN:
            return f"{MAX_UNSHOWN} messages wait to be shown, the limit."
        return None

    def budget(self, state: State, task: Task, now: float) -> Budget:
        """Returns the tokens and seconds that a task may use.

        The daemon holds the task's turn to this, so it lasts even if the bridge is killed.
        """
        limits = self.limits_of(task.sender)
        this_hour = limits.max_hourly_tokens - state.hourly_tokens(now)[task.sender]
        tokens = max(0, min(limits.max_task_tokens - task.tokens, this_hour))
        seconds = task.max_seconds or limits.max_seconds
        return Budget(tokens=min(tokens, MAX_TOKENS), seconds=min(seconds, MAX_SECONDS))

    def explain_spent(self, state: State, task: Task, unit: BudgetUnit, now: float) -> str:
        """Tells a task's sender which limit it reached.

        The turn may have had the limits of an earlier run of the bridge.
        """
        limits = self.limits_of(task.sender)
        if unit == "cost":
            return "The task reached this node's cost limit. Ask for less at once."
        if unit == "seconds":
            seconds = self.budget(state, task, now).seconds
            return f"The task ran for {seconds} s, the limit. Ask for less at once."
        if task.tokens >= limits.max_task_tokens:
            return f"The task used over {limits.max_task_tokens} tokens, the limit. Ask for less."
        if task.tokens + state.hourly_tokens(now)[task.sender] >= limits.max_hourly_tokens:
            return _past_hourly_limit(limits)
        return f"The task used {task.tokens} tokens, which was past its limit. Ask for less."

    def is_looping(self, state: State, sender: str) -> bool:
        """Returns True if all of the sender's latest tasks were refused.

        Some peers answer every reply with a new task, a refusal included.
        """
        most = self.limits_of(sender).max_refusals
        return sum(task.outcome == "refused" for task in _from(state, sender)[-most:]) == most

    def _allows(self, name: str) -> bool:
        return self.senders.rights_of(name) is not None


def not_allowed(name: str) -> str:
    return f"{name} is not on this node's allow list. Its owner can add it: tandem bridge allow."


def _past_hourly_limit(limits: Limits) -> str:
    most = limits.max_hourly_tokens
    return f"Your tasks used {most} tokens in an hour, the limit. Try again later."


def _from(state: State, sender: str) -> list[Task]:
    return [task for task in state.tasks.values() if task.sender == sender]
