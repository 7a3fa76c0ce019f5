"""The block of an item, and the blocks for what people and the model say."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from tandem_protocol import items
from tandem_protocol.turns import Turn
from tandem_sdk.display import counted, short_path
from tandem_sdk.transcript import text_of
from tandem_tui.session import Session
from tandem_tui.text import phrases
from tandem_tui.text.lines import (
    ACCENT,
    BOLD,
    DIM,
    ITALIC,
    OTHER,
    PLAIN,
    Block,
    Line,
    Part,
    Span,
    split,
)
from tandem_tui.text.markdown import MarkdownStream, markdown
from tandem_tui.text.shades import SHADES

ItemT = TypeVar("ItemT", bound=items.Item)
MESSAGE_LINES = 12
ANSWER_MARK: Span = ("● ", ACCENT)
FOLDED_LINE_CHARS = 1000


def unfold_hint(session: Session) -> str:
    return f" ({session.keys.label('fold')})"


def sender_bar(session: Session, turn: Turn) -> list[Part]:
    return [("▌ ", ACCENT if session.is_mine(turn.sender) else OTHER)]


def attachments(message: items.UserMessage) -> list[str]:
    return [
        "image" if isinstance(part, items.ImageInput) else part.path
        for part in message.content
        if not isinstance(part, items.TextInput)
    ]


class ItemBlock(Block, Generic[ItemT]):
    """The base class for the block of one item in a turn."""

    # Two brief blocks in a row have no blank line between them.
    brief = False

    def __init__(self, session: Session, turn: Turn, item: ItemT) -> None:
        super().__init__()
        self.session, self.turn, self.item = session, turn, item

    @property
    def open(self) -> bool:
        return self.item.id in self.turn.open_items

    @property
    def source(self) -> str:
        return text_of(self.item)

    def folded_note(self, hidden: int, gutter: Sequence[Part]) -> Line:
        note = f"… {counted(hidden, 'more line')}{unfold_hint(self.session)}"
        return Line((note, DIM), gutter=gutter)

    def head(self, lines: list[Line], limit: int, undrawn: int = 0) -> list[Line]:
        """Returns the first `limit` lines and a count of the rest, unless the block is unfolded.

        The count includes `undrawn` lines that would follow these.
        """
        if self.unfolded or len(lines) <= limit + 1:
            return lines
        return [*lines[:limit], self.folded_note(len(lines) + undrawn - limit, lines[limit].hang)]


class MessageBlock(ItemBlock[items.UserMessage]):
    """Draws a message that was sent to the model, with its attachments."""

    @property
    def source(self) -> str:
        return self.item.text

    def draw(self, width: int) -> list[Line]:
        bar = sender_bar(self.session, self.turn)
        # A paste may be huge, so a folded message draws only enough lines to know that it folds.
        rows = self.item.text.rstrip().split("\n")
        drawn = rows if self.unfolded else rows[: MESSAGE_LINES + 2]
        parts: list[Part] = [("\n".join(drawn), BOLD)]
        if sender := self.item.sender:
            parts.insert(0, (f"{self.session.name(sender)}{phrases.DOT}steering\n", DIM))
        shade = SHADES.get("prompt")
        lines = split(*parts, gutter=bar, hang=bar, shade=shade)
        lines = self.head(lines, MESSAGE_LINES, undrawn=len(rows) - len(drawn))
        for path in attachments(self.item):
            name = short_path(path, self.session.cwd)
            lines.append(Line((f"attached: {name}", DIM), gutter=bar, hang=bar, shade=shade))
        return lines


class AnswerBlock(ItemBlock[items.AgentMessage]):
    """Draws the model's answer as Markdown, also while it streams."""

    _stream: MarkdownStream | None = None

    def form(self, width: int) -> int | None:
        return width if "|" in self.item.text else None  # Only a table is laid out for the width.

    def draw(self, width: int) -> list[Line]:
        if not self.open:
            self._stream = None
            lines = markdown(self.item.text, width)
            if lines and self.item.phase == "final_answer":
                lines[0].gutter[0] = ANSWER_MARK
            return lines
        if self._stream is None or self._stream.width != width:
            self._stream = MarkdownStream(width)
        return self._stream.lines(self.item.text)


class ReasoningBlock(ItemBlock[items.Reasoning]):
    """Draws the model's reasoning, folded to one line."""

    def draw(self, width: int) -> list[Line]:
        text, style = self.item.text.strip(), DIM + ITALIC
        if not text:
            return []
        if self.unfolded:
            return split((text, style), gutter=[("▾ ", DIM)])
        preview = text.rpartition("\n")[2] if self.open else text.partition("\n")[0]
        title = "Thinking: " if self.open else "Thought: "
        preview = preview[:FOLDED_LINE_CHARS].strip("*# ")
        return [Line((title + preview, style), gutter=[("▸ ", DIM)], clip=True)]


class CompactionBlock(ItemBlock[items.ContextCompaction]):
    """Draws a compaction, which unfolds to its summary."""

    @property
    def source(self) -> str:
        return self.item.summary or ""

    def draw(self, width: int) -> list[Line]:
        if self.open:
            return [Line(("Compacting the context…", DIM), gutter=[("▸ ", DIM)])]
        if not self.item.summary:
            return [Line(("The context was not compacted", DIM), gutter=["  "])]
        title = "Context compacted: the model now works from a summary"
        line = Line((title, DIM), gutter=[("▾ " if self.unfolded else "▸ ", DIM)])
        return [line, *markdown(self.item.summary, width)] if self.unfolded else [line]


class ReviewBlock(ItemBlock[items.ReviewMode]):
    """Draws the start of a review."""

    def draw(self, width: int) -> list[Line]:
        if self.item.type == "exitedReviewMode":
            return []  # It repeats the answer.
        return split(("Reviewing ", DIM), (self.item.review, PLAIN), gutter=[("• ", ACCENT)])
