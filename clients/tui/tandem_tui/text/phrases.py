"""Formats numbers, times, paths, permissions and turns as short text."""

import time

from tandem_protocol.goals import Goal
from tandem_protocol.items import CommandExecution, FileChange, ReviewMode, UserMessage
from tandem_protocol.text import first_few
from tandem_protocol.threads import ThreadSettings
from tandem_protocol.turns import Tokens, Turn, TurnAuthority
from tandem_protocol.vocabulary import POLICY_WORDS, SANDBOX_WORDS
from tandem_sdk.display import one_line, short_path

DOT = " · "
LISTED_FILES = 12
PREVIEW_CHARS = 300


def dotted(*facts: str | None) -> str:
    """Joins the facts that are not empty, with a dot between each two."""
    return DOT.join(filter(None, facts))


def amount(number: int) -> str:
    if number < 1000:
        return str(number)
    scaled, unit = (number / 1e3, "k") if number < 999_950 else (number / 1e6, "M")
    return f"{scaled:.1f}".removesuffix(".0") + unit


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    return clock(seconds)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def ago(timestamp: int) -> str:
    age_s = time.time() - timestamp
    for unit, length_s in (("d", 86400), ("h", 3600), ("m", 60)):
        if age_s >= length_s:
            return f"{int(age_s // length_s)}{unit} ago"
    return "just now"


def file_names(paths: list[str], cwd: str = "") -> str:
    return first_few([short_path(path, cwd) for path in paths], LISTED_FILES)


def dollars(cost_usd: float) -> str:
    return f"${cost_usd:.{2 if cost_usd >= 0.1 else 4}f}"


def spending(tokens: Tokens) -> str:
    text = f"{amount(tokens.input_tokens)} in, {amount(tokens.output_tokens)} out"
    return text if tokens.cost_usd is None else f"{text}, {dollars(tokens.cost_usd)}"


def vouched_for(name: str, vouched: str | None) -> str:
    return f"{name} (hub: {vouched})" if vouched else name


def goal_state(goal: Goal) -> str:
    if goal.status == "active" or goal.outcome is None:
        return goal.status
    return "out of budget" if goal.outcome == "outOfBudget" else goal.outcome


def permissions(granted: TurnAuthority) -> str:
    """Says in plain words what a turn may do. The usual approval policy goes without saying."""
    words = [SANDBOX_WORDS[granted.sandbox]]
    if granted.network and granted.sandbox != "danger-full-access":
        words.append("network on")
    if granted.confined:
        words.append("this folder only")
    if granted.approval_policy != "on-request":
        words.append(POLICY_WORDS[granted.approval_policy])
    return ", ".join(words)


def usual_authority(settings: ThreadSettings) -> TurnAuthority:
    """Returns what a person's turn may do under these settings."""
    policy = settings.sandbox_policy
    return TurnAuthority(
        sandbox=policy.mode, approval_policy=settings.approval_policy, network=policy.network_access
    )


def cost(tokens: Tokens) -> str:
    """Returns the price, or the number of tokens if no price is known."""
    about = "~" if tokens.estimated_tokens else ""
    if tokens.cost_usd:
        return about + dollars(tokens.cost_usd)
    return f"{about}{amount(tokens.input_tokens + tokens.output_tokens)} tokens"


def message_of(turn: Turn) -> str:
    texts = (item.text for item in turn.items if isinstance(item, UserMessage))
    return next(texts, _without_message(turn))


def is_revert(turn: Turn) -> bool:
    """Returns True if the turn took a change back from /diff."""
    return turn.traits.is_command and any(isinstance(item, FileChange) for item in turn.items)


def kind_of(turn: Turn) -> str:
    """Returns the turn's kind and, for a review, its subject."""
    subjects = (item.review for item in turn.items if isinstance(item, ReviewMode))
    return next((f"review of {one_line(each)}" for each in subjects), turn.kind)


def _without_message(turn: Turn) -> str:
    if is_revert(turn):
        return "(taken back in /diff)"
    commands = (f"!{item.command}" for item in turn.items if isinstance(item, CommandExecution))
    return next(commands, "(shell)") if turn.traits.is_command else f"({kind_of(turn)})"


def typed_text(turn: Turn) -> str:
    """Returns the draft that would start the turn again, or nothing if no draft can."""
    match turn.kind, turn.items[:1]:
        case "message", [UserMessage() as message]:
            return message.text
        case "shell", [CommandExecution() as command]:
            return f"!{command.command}"
        case _:
            return ""


def turn_preview(turn: Turn) -> str:
    return one_line(message_of(turn)[:PREVIEW_CHARS])
