"""Keeps the blocks of one thread in order, and in step with its events."""

from collections import defaultdict
from collections.abc import Iterator

from tandem_protocol import events as ev
from tandem_protocol import items
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.goals import Goal
from tandem_protocol.items import AgentMessage, Item, UserMessage, is_question
from tandem_protocol.turns import Turn
from tandem_protocol.version import VERSION
from tandem_sdk import CaughtUp, Event
from tandem_sdk.display import DECISION_WORDS, counted, short_path
from tandem_tui.session import Session
from tandem_tui.text import phrases
from tandem_tui.text.lines import ACCENT, BOLD, DIM, Block, Line, StaticBlock
from tandem_tui.transcript.items import (
    AnswerBlock,
    CompactionBlock,
    ItemBlock,
    MessageBlock,
    ReasoningBlock,
    ReviewBlock,
)
from tandem_tui.transcript.tools import CallBlock, ChangeBlock, CommandBlock, ToolBlock
from tandem_tui.transcript.turns import (
    EndingBlock,
    HeadingBlock,
    PlanBlock,
    ProposalsBlock,
    SummaryBlock,
    TurnBlock,
    note,
)

# A note's place is the number of items before it, or AFTER if it follows the whole turn.
AFTER = -1
GOAL_FIELDS_SHOWN = ("objective", "check", "status", "created_at")


BLOCKS: dict[type, type[ItemBlock]] = {  # type: ignore[type-arg]  # Each takes its own kind.
    items.UserMessage: MessageBlock,
    items.AgentMessage: AnswerBlock,
    items.Reasoning: ReasoningBlock,
    items.CommandExecution: CommandBlock,
    items.FileChange: ChangeBlock,
    items.DynamicToolCall: CallBlock,
    items.ContextCompaction: CompactionBlock,
    items.ReviewMode: ReviewBlock,
}


def _is_dialogue(item: Item) -> bool:
    """Returns True for what a person said, and for an answer to it."""
    return isinstance(item, UserMessage) or (
        isinstance(item, AgentMessage) and item.phase == "final_answer"
    )


class TurnOutline:
    """The blocks of one turn, in order."""

    def __init__(self, session: Session, turn: Turn) -> None:
        self.session, self.turn = session, turn
        self.heading, self.plan = HeadingBlock(session, turn), PlanBlock(session, turn)
        self.proposals, self.ending = ProposalsBlock(session, turn), EndingBlock(session, turn)
        self.summary = SummaryBlock(session, turn)
        self.summary.gap = False
        self.items: dict[str, ItemBlock[Item]] = {}
        self.notes: defaultdict[int, list[Block]] = defaultdict(list)
        # A stored turn does not say when its warnings and plan came: they follow its message.
        self.plan_place = min(1, len(turn.items))
        self.notes[self.plan_place] += [note(text, "warning") for text in turn.warnings]

    def blocks(self, *, newest: bool, pinned_plan: bool) -> Iterator[Block]:
        """Yields the blocks, and decides which of them fold into the summary line."""
        turn = self.turn
        # What went wrong stays in view until the next turn.
        ended = turn.status == "completed" or (turn.status != "inProgress" and not newest)
        # The steps of any other turn are what the person asked to see.
        fold = self.summary if ended and turn.traits.converses and not turn.traits.spawned else None
        answers = (item for item in reversed(turn.items) if isinstance(item, AgentMessage))
        last_words = next(answers, None)
        plan_is_done = all(step.status == "completed" for step in turn.plan or ())
        self.plan.parent = fold if turn.plan and (plan_is_done or not newest) else None
        plan_place = None if pinned_plan and turn.status == "inProgress" else self.plan_place

        blocks: list[Block] = []
        after_brief = False
        for index, item in enumerate(turn.items):
            blocks += self._between(index, plan_place)
            block = self.block(item)
            opening = index == 0 and (isinstance(item, UserMessage) or turn.traits.is_command)
            block.gap = not opening and not (after_brief and block.brief)
            after_brief = block.brief
            stays = item is last_words or item.id in turn.open_items or _is_dialogue(item)
            block.parent = None if stays else fold
            blocks.append(block)
        for place in sorted({*self.notes, self.plan_place}):
            if place >= len(turn.items):
                blocks += self._between(place, plan_place)
        if self.summary.has_steps != (has_steps := any(block.parent for block in blocks)):
            self.summary.has_steps = has_steps
            self.summary.changed()
        prompt = any(isinstance(item, UserMessage) for item in turn.items[:1])
        after_prompt = blocks.index(self.items[turn.items[0].id]) + 1 if prompt else 0
        blocks.insert(after_prompt, self.summary)
        yield from (self.heading, *blocks, self.proposals, self.ending)
        yield from self.notes.get(AFTER, ())

    def block(self, item: Item) -> ItemBlock[Item]:
        if (block := self.items.get(item.id)) is None:
            block = self.items[item.id] = BLOCKS[type(item)](self.session, self.turn, item)
        if block.item is not item:  # It may have been drawn from the old one since the event.
            block.item = item
            block.changed()
        return block

    def _between(self, place: int, plan_place: int | None) -> Iterator[Block]:
        yield from self.notes.get(place, ())
        if place == plan_place:
            yield self.plan

    def add(self, block: Block) -> None:
        running = self.turn.status == "inProgress"
        self.notes[max(1, len(self.turn.items)) if running else AFTER].append(block)

    def changed(self) -> None:
        still_open = (self.items[each] for each in self.turn.open_items if each in self.items)
        own = self.heading, self.summary, self.plan, self.proposals, self.ending
        for block in (*own, *still_open):
            block.changed()


class Outline:
    """The blocks of all the loaded turns of a thread, in order."""

    def __init__(self, session: Session, *, pinned_plan: bool = False) -> None:
        self.session = session
        # With this, a running turn's plan is left out, since it shows above the composer.
        self._pinned_plan = pinned_plan
        self._opening: list[Block] = []
        self._goal = session.transcript.thread.goal
        self._older = StaticBlock([Line(("Loading earlier turns…", DIM), gutter=["  "])])
        name = Line(
            ("Tandem", ACCENT + BOLD),
            (f" {VERSION}  ", DIM),
            short_path(session.cwd),
            gutter=["  "],
        )
        self._title = StaticBlock([name, Line((f"thread {session.thread.id}", DIM), gutter=["  "])])
        self._turns = {t.id: TurnOutline(session, t) for t in session.transcript.history}

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [self._older if self.session.thread.older_cursor else self._title]
        blocks += self._opening
        history = self.session.transcript.history
        for turn in history:
            newest = turn is history[-1]
            blocks += self._outline(turn).blocks(newest=newest, pinned_plan=self._pinned_plan)
        return blocks

    def keep_open(self, turn_id: str, reading: Block) -> None:
        """Keeps a turn from folding if the person is reading one of its steps."""
        if isinstance(reading, ItemBlock | TurnBlock) and reading.turn.id == turn_id:
            self._outline(reading.turn).summary.unfolded = True

    def add(self, block: Block) -> None:
        """Puts a block that only this client sees after all that is there now."""
        transcript = self.session.transcript
        if history := transcript.history:
            self._outline(transcript.running or history[-1]).add(block)
        else:
            self._opening.append(block)

    def running_changed(self) -> None:
        if turn := self.session.transcript.running:
            self._outline(turn).changed()

    def apply(self, event: Event) -> None:
        match event:
            case ev.LeaseChanged():
                whom = f"{self.session.name(event.holder)} alone" if event.holder else "everyone"
                self.add(note(f"Approvals now go to {whom}.", "info"))
                self.running_changed()
            case ev.GoalUpdated():
                self._note_goal(event.goal)
            case ev.GoalCleared():
                self._goal = None
                self.add(note("The goal was cleared.", "info"))
            case ev.Warned() if event.turn_id in self._turns:
                self._turns[event.turn_id].add(note(event.message, "warning"))
            case ev.Warned():
                turn = self.session.transcript.turns.get(event.turn_id or "")
                if turn is None:  # Otherwise the warning is shown with its turn.
                    self.add(note(event.message, "warning"))
            case ev.TurnChanged() if not event.turn.queued:
                self._outline(self.session.transcript.turns[event.turn.id]).changed()
            case ev.InTurn() | ApprovalRequest() if outline := self._turns.get(event.turn_id):
                self._apply_in_turn(outline, event)
            case CaughtUp() | ev.ThreadSettingsUpdated():
                for outline in self._turns.values():
                    outline.changed()

    def _note_goal(self, goal: Goal) -> None:
        """Adds a note if the goal has changed. Its usage changes with each turn, and gets none."""
        before, self._goal = self._goal, goal
        if before and all(
            getattr(before, name) == getattr(goal, name) for name in GOAL_FIELDS_SHOWN
        ):
            return
        if goal.status == "active":
            until = f"`{goal.check}` passes" if goal.check else "the model says that it is met"
            turns = counted(goal.turn_budget, "turn")
            self.add(note(f"Goal: {goal.objective}\nUntil {until}, for at most {turns}.", "info"))
        else:
            text = f"Goal {phrases.goal_state(goal)}. {goal.reason or ''}"
            self.add(note(text, "info" if goal.status in ("complete", "paused") else "warning"))

    def _apply_in_turn(self, outline: TurnOutline, event: ev.InTurn | ApprovalRequest) -> None:
        match event:
            case ev.Delta():
                if block := outline.items.get(event.item_id):
                    block.changed()
                return
            case ev.ItemCompleted() if block := outline.items.get(event.item.id):
                block.changed()
            case ev.ProposalUpdated() if block := outline.items.get(event.proposal.id):
                block.changed()
            case ev.PlanUpdated():
                outline.plan_place = len(outline.turn.items)
            case ev.ApprovalWaiting() if item := self.session.transcript.item(event.item_id):
                if isinstance(asked := outline.block(item), ToolBlock):
                    asked.waiting = True
            case ev.ApprovalResolved() if not is_question(
                self.session.transcript.item(event.item_id)
            ):
                who = f" by {self.session.name(event.by)}" if event.by else ""
                why = f": {event.note}" if event.note else ""
                verdict = DECISION_WORDS[event.decision] + who + why
                item = self.session.transcript.item(event.item_id)
                if item and isinstance(asked := outline.block(item), ToolBlock):
                    # If nobody stopped it, the turn has ended, and the call itself says so.
                    withdrawn = event.decision == "cancel" and not event.by
                    asked.verdict, asked.waiting = "" if withdrawn else verdict, False
                    asked.changed()
                else:
                    outline.add(note(f"The request was {verdict}", "info"))
        outline.changed()

    def _outline(self, turn: Turn) -> TurnOutline:
        if turn.id not in self._turns:
            self._turns[turn.id] = TurnOutline(self.session, turn)
        return self._turns[turn.id]
