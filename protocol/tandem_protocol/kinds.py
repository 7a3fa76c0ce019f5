"""The table of the kinds of turn, which says how they differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

TurnKind = Literal[
    "message", "compact", "shell", "review", "notice", "proposal", "goal", "subagent"
]
# What a turn does, which picks the function that runs it. Only its kind is stored and sent.
Work = TurnKind | Literal["revert"]


@dataclass(frozen=True)
class KindTraits:
    """How a kind of turn behaves. The daemon and its clients test these, never its name."""

    # Without a model, a turn has no tools or features, and the thread's limits do not narrow it.
    needs_model: bool = True
    # The model works in steps, so the turn can be steered, and the model hears of an interrupt.
    converses: bool = False
    # The turn can neither write nor ask to.
    read_only: bool = False
    # A human's turn of this kind goes ahead of scripts' and agents' turns.
    has_priority: bool = True
    # A turn that is still queued when the daemon dies runs after the restart.
    survives_restart: bool = True
    # Another turn makes its setup and writes its message, and it has processes of its own.
    spawned: bool = False
    # It runs one call that a human has reviewed. The call belongs to no step of the model's.
    runs_reviewed_call: bool = False
    # An undo that names no turn may pick it.
    undone_by_default: bool = True
    # It is part of the conversation that the model gets.
    remembered: bool = True
    # While it runs, its sender can give it more permissions by changing the thread's settings.
    can_be_widened: bool = False
    # It works toward the thread's goal, and counts against that goal's budgets.
    works_on_goal: bool = False
    # It is a message as its sender wrote it, so it can be edited and sent again.
    is_prompt: bool = False
    # It replaces the model's history with a summary.
    summarises: bool = False
    # It only shows a notice from the network, and nothing runs.
    is_notice: bool = False
    # It is a person's own command, which is shown in place of a prompt.
    is_command: bool = False
    # The kinds of injected text that quote what its sender wrote.
    quotes_sender: tuple[str, ...] = ()


KINDS: Mapping[TurnKind, KindTraits] = {
    "message": KindTraits(
        converses=True, can_be_widened=True, is_prompt=True, quotes_sender=("format",)
    ),
    "review": KindTraits(converses=True, read_only=True, quotes_sender=("review",)),
    "goal": KindTraits(
        converses=True,
        has_priority=False,
        survives_restart=False,
        can_be_widened=True,
        works_on_goal=True,
        quotes_sender=("goal", "check"),
    ),
    "subagent": KindTraits(converses=True, spawned=True),
    "proposal": KindTraits(runs_reviewed_call=True),
    "compact": KindTraits(undone_by_default=False, summarises=True),
    "shell": KindTraits(needs_model=False, is_command=True),
    "notice": KindTraits(needs_model=False, remembered=False, is_notice=True),
}
