"""Prepares text for display: makes it safe to show, and holds the wording that clients share."""

import os
import re
from typing import TYPE_CHECKING

from tandem_protocol.approvals import Decision
from tandem_protocol.items import Escalation, Sender
from tandem_protocol.text import UNSEEN
from tandem_protocol.threads import Thread
from tandem_protocol.turns import Turn, Undone

if TYPE_CHECKING:
    from tandem_protocol.methods.bridges import ProposalReview

# These phrases follow "run", for a command that asks for more than its sandbox.
ESCALATION_WORDS: dict[Escalation | None, str] = {
    None: "",
    "network": " with the network",
    "git": " with write access to .git",
    "git+network": " with the network and write access to .git",
    "unsandboxed": " outside the sandbox",
}

DECISION_WORDS: dict[Decision, str] = {
    "accept": "approved",
    "acceptForSession": "approved for this thread",
    "decline": "declined",
    "cancel": "stopped",
}
_UNSEEN = re.compile(UNSEEN)


def _stand_in(match: re.Match[str]) -> str:
    code = ord(match[0])
    return chr(0x2400 + code) if code < 0x20 else f"<U+{code:04X}>"


def visible(text: str) -> str:
    """Replaces each character that a terminal would act on with a visible stand-in."""
    if text.isascii() and text.isprintable():  # Most lines are, and this is far quicker.
        return text
    return _UNSEEN.sub(_stand_in, text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """Returns `text` safe to show, with each run of white space turned into one space."""
    return " ".join(visible(text).split())


def sender_label(sender: Sender | None) -> str:
    """Names a sender. The role comes first, as the server vouches only for that."""
    if sender is None:
        return "unknown sender"
    if sender.role == "agent":
        via = f"{sender.peer.name} via {sender.name}" if sender.peer else sender.name
        return one_line(f"agent {via}")
    kind = "person" if sender.role == "human" else "script"
    return one_line(f"{kind} {sender.name} ({sender.client})")


def counted(count: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 file" or "2 files"."""
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}"


def thread_title(thread: Thread) -> str:
    """Returns a thread's name, or else its first message, on one line."""
    return one_line(thread.name or thread.preview)


def failure_message(turn: Turn) -> str:
    return turn.error.message if turn.error else "The turn failed."


def undone_halves(undone: Undone | None) -> str:
    """Returns "files", "conversation", "files and conversation", or "" if neither is undone."""
    return " and ".join(half for half, taken in undone or () if taken)


def without_cr(line: str) -> str:
    """Drops a line's final CR, unless it follows a backslash.

    There it stops a shell from continuing the line, so a reader must see it.
    """
    return line if line.endswith("\\\r") else line.removesuffix("\r")


def changed_lines(turn: Turn) -> tuple[int, int] | None:
    """Returns the lines that a turn added and removed, or None unless all were counted."""
    known = [each for each in turn.changes if each.added is not None]
    if len(known) < turn.changed_files:
        return None
    return sum(each.added or 0 for each in known), sum(each.removed or 0 for each in known)


def change_summary(turn: Turn) -> str:
    """Sums up what a turn's edits and commands changed, such as "3 files +13 -5"."""
    files, lines = counted(turn.changed_files, "file"), changed_lines(turn)
    return f"{files} +{lines[0]:,} -{lines[1]:,}" if lines and any(lines) else files


def review_facts(review: "ProposalReview") -> dict[str, str]:
    """Returns what a person is told above a proposal's diff, by label."""
    unfinished = review.proposal.changes and review.task_status in ("failed", "interrupted")
    warnings = ["The task did not finish, so this may be half a change."] if unfinished else []
    if review.configures:
        warnings.append(f"It changes what agents load here: {', '.join(review.configures)}.")
    facts = {
        "Task": review.task,
        "Warning": " ".join(warnings),
        "Proof": review.evidence.summary if review.evidence else "",
        "Conflict": " ".join(review.conflicts),
    }
    return {label: text for label, text in facts.items() if text}


def fenced(text: str, language: str = "") -> str:
    """Puts `text` in a Markdown code fence that the text itself cannot close."""
    fence = "`" * max((3, *(len(run) + 1 for run in re.findall("`+", text))))
    return f"{fence}{language}\n{text.removesuffix(chr(10))}\n{fence}"


def verbatim(text: str, language: str = "") -> str:
    """Fences `text`, and shows the characters that could hide or reorder a part of it."""
    return fenced(visible(text), language)


def short_path(path: str, cwd: str = "", *, tilde: bool = True) -> str:
    """Returns `path` on one line, relative to `cwd` if it lies below that folder.

    With `tilde`, any other path in the user's home folder begins with `~`.
    """
    folder, home = cwd.rstrip("/") + "/", os.path.expanduser("~")
    if cwd and path.startswith(folder):
        path = path.removeprefix(folder)
    elif tilde and f"{path}/".startswith(f"{home}/"):
        path = "~" + path.removeprefix(home)
    return visible(path).replace("\n", "␊")
