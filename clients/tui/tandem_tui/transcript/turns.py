"""Draws the blocks around a turn's items: its sender, its plan, how it ended, and notes."""

from tandem_protocol.items import CommandExecution, DynamicToolCall, FileChange, ToolItem
from tandem_protocol.turns import PlanStep, Proposal, Turn
from tandem_sdk.display import changed_lines, counted, failure_message, one_line, undone_halves
from tandem_tui.session import Session, Tone
from tandem_tui.text import phrases
from tandem_tui.text.diffs import file_diff, totals
from tandem_tui.text.lines import (
    ACCENT,
    BAD,
    BLANK,
    BOLD,
    DIM,
    GOOD,
    OTHER,
    PLAIN,
    WARN,
    Block,
    Line,
    Part,
    StaticBlock,
    split,
)
from tandem_tui.text.phrases import DOT
from tandem_tui.text.shades import SHADES
from tandem_tui.transcript.items import sender_bar, unfold_hint

TONES = {"info": ("• ", DIM, PLAIN), "warning": ("! ", WARN, PLAIN), "error": ("✗ ", BAD, BAD)}
# `tandem bridge status` shows this much of a task's id too.
TASK_ID_CHARS = 13
KINDS = {
    "shell": "run directly, outside the sandbox",
    "compact": "compacting the conversation",
    "goal": "working towards the goal",
    "proposal": "carrying out a proposal",
    "subagent": "task for the subagent",
}
EVIDENCE = {"passed": GOOD, "failed": BAD, "untested": WARN}
STEPS = {
    "completed": ("✓ ", GOOD, DIM),
    "inProgress": ("▸ ", ACCENT, BOLD),
    "pending": ("○ ", DIM, PLAIN),
}


def note(text: str, tone: Tone) -> StaticBlock:
    sign, sign_style, style = TONES[tone]
    return StaticBlock(split((text.strip(), style), gutter=[(sign, sign_style + BOLD)]))


def undone(turn: Turn) -> str:
    halves = undone_halves(turn.undone)
    return f"undone ({halves})" if halves else ""


def proposal_preview(proposal: Proposal, cwd: str) -> str:
    if proposal.changes:
        return f"Change {phrases.file_names([each.path for each in proposal.changes], cwd)}"
    return " ".join((proposal.text or "")[:300].split())


class TurnBlock(Block):
    """The base class for a block that describes a whole turn."""

    def __init__(self, session: Session, turn: Turn) -> None:
        super().__init__()
        self.session, self.turn = session, turn


class HeadingBlock(TurnBlock):
    """Starts a turn, and names its sender and authority where they are not the usual ones."""

    def __init__(self, session: Session, turn: Turn) -> None:
        super().__init__(session, turn)
        self.gap = False  # It draws the gap itself, since it often has nothing else to draw.

    def draw(self, width: int) -> list[Line]:
        turn, session = self.turn, self.session
        peer = turn.sender and turn.sender.peer
        facts: list[Part] = []
        if (name := session.name(turn.sender)) != "you":
            facts.append((name, (ACCENT if session.is_mine(turn.sender) else OTHER) + BOLD))
        if peer and peer.kind == "reply":
            to = f" to task {peer.task_id[:TASK_ID_CHARS]}" if peer.task_id else ""
            facts.append((f"reply{to}{DOT}{session.keys.label('include')} includes it", DIM))
        elif turn.traits.is_notice:
            facts.append((f"{peer.kind if peer else turn.kind}{DOT}no model reads it", DIM))
        elif phrases.is_revert(turn):
            facts.append(("taken back in /diff", DIM))
        elif not turn.traits.is_prompt:
            facts.append((KINDS.get(turn.kind) or phrases.kind_of(turn), DIM))
        if turn.authority and turn.traits.needs_model and not turn.traits.summarises:
            granted = phrases.permissions(turn.authority)
            if granted != phrases.permissions(phrases.usual_authority(session.transcript.settings)):
                facts.append(
                    (granted, BAD if turn.authority.sandbox == "danger-full-access" else DIM)
                )
        if peer and peer.task_id and turn.traits.is_prompt:
            facts.append((f"task {peer.task_id[:TASK_ID_CHARS]}", DIM))
        if taken_back := undone(turn):
            facts.append((taken_back, WARN))
        if not facts:
            return [BLANK]
        bar = sender_bar(session, turn)
        parts = [part for fact in facts for part in ((DOT, DIM), fact)][1:]
        return [BLANK, Line(*parts, gutter=bar, hang=bar, shade=SHADES.get("prompt"))]


def plan_lines(steps: list[PlanStep], rows: int | None = None) -> list[Line]:
    """Draws a plan. With `rows`, it takes at most that many, around the step that is next."""
    done = sum(step.status == "completed" for step in steps)
    title: list[Part] = ["Plan", (f" {done} of {len(steps)} done", DIM)]
    if rows is not None:
        ahead = [i for i, step in enumerate(steps) if step.status != "completed"]
        now = next((i for i in ahead if steps[i].status == "inProgress"), ahead[0] if ahead else 0)
        if rows == 1 and ahead:
            title += [(DOT, DIM), one_line(steps[now].step)]
        first = max(0, min(now - 1, len(steps) - rows + 1))
        steps = steps[first : first + rows - 1]
    lines = [Line(*title, gutter=[("≡ ", ACCENT)], clip=True)]
    for step in steps:
        sign, sign_style, style = STEPS[step.status]
        gutter: list[Part] = ["  ", (sign, sign_style)]
        lines.append(Line((one_line(step.step), style), gutter=gutter, clip=rows is not None))
    return lines


class PlanBlock(TurnBlock):
    """Shows the steps of the turn's plan."""

    def draw(self, width: int) -> list[Line]:
        return plan_lines(self.turn.plan) if self.turn.plan else []


class SummaryBlock(TurnBlock):
    """Sums up a finished turn in one line, and stands for its steps while it is folded."""

    # The outline sets this if the turn has steps that fold into this line.
    has_steps = False

    def draw(self, width: int) -> list[Line]:
        turn = self.turn
        completed = turn.status == "completed" and turn.traits.needs_model
        if not (completed or self.has_steps or turn.evidence):
            return []
        parts = [part for fact in self.facts() for part in ((DOT, DIM), *fact)][1:]
        if self.has_steps and not self.unfolded:
            parts.append((unfold_hint(self.session), DIM))
        return [Line(*parts, gutter=[("✓ " if completed else "▸ ", DIM)])]

    def facts(self) -> list[list[Part]]:
        """Returns the phrases of the line."""
        turn = self.turn
        facts: list[list[Part]] = [[(phrases.duration((turn.duration_ms or 0) / 1000), DIM)]]
        calls = [item for item in turn.items if isinstance(item, DynamicToolCall)]
        edits = [item for item in turn.items if isinstance(item, FileChange)]
        commands = [item for item in turn.items if isinstance(item, CommandExecution)]
        ran = [each for each in commands if each.status != "declined"]
        subagents = sum(call.subagent is not None for call in calls)
        reads = sum(call.tool == "read_file" for call in calls)
        numbers = {
            "command": len(ran),
            "read": reads,
            "tool call": len(calls) - reads - subagents,
            "subagent": subagents,
        }
        if work := ", ".join(counted(count, noun) for noun, count in numbers.items() if count):
            facts.append([(work, DIM)])
        changes = [each for edit in edits if edit.status == "completed" for each in edit.changes]
        if turn.changed_files:
            lines = zip("+-", changed_lines(turn) or (0, 0), (GOOD, BAD), strict=True)
            signs = [(f" {sign}{count}", style) for sign, count, style in lines if count]
            facts.append([(f"edited {counted(turn.changed_files, 'file')}", DIM), *signs])
        elif files := [file_diff(change, self.session.cwd) for change in changes]:
            # A turn that a crash ended, or an older ledger's, has only its edits to go by.
            is_task = turn.authority and turn.authority.confined
            facts.append([("proposed " if is_task else "edited ", DIM), *totals(files)])
        named: set[str] = set()
        if evidence := turn.evidence:
            facts.append([(one_line(evidence.verdict), EVIDENCE[evidence.status])])
            if evidence.test_changes:
                facts.append([(one_line(evidence.test_changes), WARN)])
            named = {run.item_id for run in evidence.checks if run.outcome == "failed"}
        # Folding must not hide that something was left undone.
        if ran and (ran[-1].stopped or ran[-1].outcome == "interrupted"):
            facts.append([("last command stopped", WARN)])
        elif ran and ran[-1].status == "failed" and ran[-1].id not in named:
            facts.append([("last command failed", BAD)])
        if edits and edits[-1].status == "failed":
            facts.append([("last edit failed", BAD)])
        proposed = {proposal.id for proposal in turn.proposals}
        steps: list[ToolItem] = [*calls, *edits, *commands]
        if refused := sum(step.outcome == "refused" and step.id not in proposed for step in steps):
            facts.append([(f"{refused} not allowed", WARN)])
        if not turn.traits.runs_reviewed_call:  # It runs no model.
            if turn.model and turn.model != self.session.transcript.settings.model:
                facts.append([(turn.model, DIM)])
            if turn.usage and turn.usage.total_tokens:
                facts.append([(phrases.cost(turn.usage), DIM)])
        return facts


class ProposalsBlock(TurnBlock):
    """Shows how many of the turn's proposals wait for review."""

    def draw(self, width: int) -> list[Line]:
        pending = sum(each.status == "pending" for each in self.turn.proposals)
        words = f"{counted(pending, 'proposal')} to review", (f"{DOT}/proposals", DIM)
        return [Line(*words, gutter=[("◆ ", WARN)])] if pending else []


class EndingBlock(TurnBlock):
    """Shows that the turn failed, was interrupted or was undone."""

    def draw(self, width: int) -> list[Line]:
        lines = self._outcome()
        # The heading shows an undo too, but it is seldom still in view.
        if taken_back := undone(self.turn):
            lines.append(Line((taken_back, WARN), gutter=[("↶ ", WARN)]))
        return lines

    def _outcome(self) -> list[Line]:
        turn = self.turn
        if turn.status == "failed":
            message = failure_message(turn)
            return split((message.strip(), BAD), gutter=[("✗ ", BAD + BOLD)])
        if turn.status == "interrupted":
            word = "Interrupted" if turn.started_at else "Cancelled before it started"
            return [Line(word, gutter=[("■ ", WARN)])]
        return []
