"""Renders Markdown as lines with highlighted code, also while it is still arriving."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import takewhile, zip_longest
from pathlib import PurePath
from typing import TYPE_CHECKING

from rich.style import Style

from tandem_sdk.display import visible
from tandem_tui.text.lines import (
    ACCENT,
    BAD,
    BLANK,
    BOLD,
    CODE,
    DIM,
    GOOD,
    ITALIC,
    LINK,
    OTHER,
    PLAIN,
    STRUCK,
    Line,
    Part,
    Span,
    cells,
    split,
)

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token
    from pygments.lexer import Lexer

# Lexing holds up the keyboard, so longer code stays plain.
MAX_HIGHLIGHTED_CHARS = 30_000
TOKEN_STYLES = {
    ("Comment",): DIM,
    ("Keyword",): OTHER,
    ("Keyword", "Constant"): ACCENT,
    ("Keyword", "Type"): ACCENT,
    ("Operator", "Word"): OTHER,
    ("Literal", "String"): GOOD,
    ("Literal", "Number"): ACCENT,
    ("Name", "Builtin"): ACCENT,
    ("Name", "Class"): BOLD,
    ("Name", "Decorator"): ACCENT,
    ("Name", "Function"): Style(color="blue", bold=True),
    ("Name", "Tag"): Style(color="blue"),
    ("Generic", "Deleted"): BAD,
    ("Generic", "Inserted"): GOOD,
    ("Generic", "Subheading"): ACCENT,
}


@lru_cache(maxsize=64)
def _lexer(language: str) -> "Lexer | None":
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language)
    except ClassNotFound:
        return None


@cache
def _languages() -> dict[str, list[tuple[str, ...]]]:
    """Maps each file name or pattern, such as `*.py`, to the aliases of the lexers that have it."""
    from pygments.lexers import get_all_lexers

    languages: dict[str, list[tuple[str, ...]]] = {}
    # Looking for plugins would read the metadata of every installed package.
    for _, aliases, patterns, _ in get_all_lexers(plugins=False):
        for pattern in patterns if aliases else ():
            languages.setdefault(pattern, []).append(aliases)
    return languages


def language_of(file_name: str) -> str:
    """Returns the language that a file's name suggests, or "" if there is none."""
    suffix = PurePath(file_name).suffix
    fitting = _languages().get(file_name) or _languages().get(f"*{suffix}", [("",)])
    return next((aliases for aliases in fitting if suffix[1:] in aliases), fitting[0])[0]


def highlight(code: str, language: str) -> list[Part]:
    if not language or len(code) > MAX_HIGHLIGHTED_CHARS or not (lexer := _lexer(language)):
        return [code]
    parts: list[Part] = []
    left = len(code)
    # Lexers expect a final newline.
    for _, kind, text in lexer.get_tokens_unprocessed(code + "\n"):
        parts.append((text[:left], TOKEN_STYLES.get(kind[:2]) or TOKEN_STYLES.get(kind[:1], PLAIN)))
        left = max(0, left - len(text))
    return parts


INLINE_STYLES = {"strong": BOLD, "em": ITALIC, "s": STRUCK, "a": LINK}
ALIGNMENTS = {"text-align:center": 0.5, "text-align:right": 1}
MARGIN = "  "
BULLET = ("• ", DIM)
BOXES = {"[x] ": ("✓ ", GOOD), "[ ] ": ("○ ", DIM)}
# A table's columns wrap down to this width. If it is still too wide, its rows become records.
MIN_COLUMN_CELLS = 12
# An unfinished block is parsed again for each frame, so one that grows past this is cut.
MAX_OPEN_CHARS = 2000


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # HTML stays text. So do link definitions, which would otherwise vanish.
    return MarkdownIt("js-default").disable("reference")


def load_parser() -> None:
    """Loads the parser now, so that the first answer need not wait for it."""
    _parser()


def code_blocks(text: str) -> list[str]:
    return [t.content.removesuffix("\n") for t in _parser().parse(text) if t.tag == "code"]


def markdown(text: str, width: int) -> list[Line]:
    return _Writer(width).write(_parser().parse(visible(text)))


class MarkdownStream:
    """Keeps the lines of finished blocks, so that a frame's cost does not grow with the text."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._seen = 0
        self._settled: list[Line] = []
        self._open = ""

    def lines(self, text: str) -> list[Line]:
        """Returns the lines for `text`, which is all that has arrived so far."""
        self._open += visible(text[self._seen :])
        self._seen = len(text)
        tokens = _parser().parse(self._open)
        starts = [(i, t.map[0]) for i, t in enumerate(tokens) if t.level == 0 and t.map]
        if len(starts) > 1:
            index, row = starts[-1]
            self._settled += [*_Writer(self.width).write(tokens[:index]), BLANK]
            self._open, tokens = self._open.split("\n", row)[-1], tokens[index:]
        if tokens and len(self._open) > MAX_OPEN_CHARS:
            self._cut(tokens[0])
            tokens = _parser().parse(self._open)
        return self._settled + _Writer(self.width).write(tokens)

    def _cut(self, block: "Token") -> None:
        head, _, tail = self._open.rstrip().rpartition("\n")
        if block.type == "fence":
            if "\n" not in head or tail.strip().startswith(block.markup):
                return
            opening = f"{block.markup}{block.info}\n"
        else:
            head, opening = head or self._open.rstrip().rpartition(" ")[0], ""
        if head:
            self._settled += markdown(head, self.width)
            self._open = opening + self._open[len(head) + 1 :]


def _inline(tokens: "Sequence[Token] | None", base: Style = PLAIN) -> list[Span]:
    spans: list[Span] = []
    styles, target, link_start = [base], "", 0
    for token in tokens or ():
        if token.nesting > 0:
            styles.append(styles[-1] + INLINE_STYLES[token.tag])
            if token.tag == "a":
                target, link_start = str(token.attrs["href"]), len(spans)
        elif token.nesting < 0:
            styles.pop()
            # A link's words can lie about where it leads.
            if token.tag == "a" and target != "".join(text for text, _ in spans[link_start:]):
                spans.append((f" ({target})", DIM))
        elif token.tag == "br":
            spans.append(("\n", PLAIN))
        elif token.tag == "img":
            spans += [(token.content, styles[-1]), (f" (image {token.attrs['src']})", DIM)]
        else:
            spans.append((token.content, styles[-1] + (CODE if token.tag == "code" else None)))
    return spans


class _Writer:
    def __init__(self, width: int) -> None:
        self.width = width
        self.lines: list[Line] = []
        # Each open list item or quote has a gutter for its next line and one for later lines.
        self.gutters: list[tuple[Part, Part]] = [(MARGIN, MARGIN)]
        self.gap = False

    def write(self, tokens: "Sequence[Token]") -> list[Line]:
        stream = iter(tokens)
        for token in stream:
            match token.type:
                case "paragraph_open":
                    self.add(*self.ticked(_inline(next(stream).children)), gap=not token.hidden)
                case "heading_open":
                    style = BOLD + (ACCENT if token.tag in ("h1", "h2") else None)
                    self.add(*_inline(next(stream).children, style))
                case "fence" | "code_block":
                    language = token.info.strip().partition(" ")[0].lower()
                    self.gutters.append((("│ ", DIM), ("│ ", DIM)))
                    self.add(*highlight(token.content.removesuffix("\n"), language), words=False)
                    self.gutters.pop()
                case "list_item_open":
                    bullet = (f"{token.info}{token.markup} ", DIM) if token.info else BULLET
                    self.gutters.append((bullet, " " * len(bullet[0])))
                case "bullet_list_open" | "ordered_list_open" if token.level:
                    self.gap = False  # A nested list stays with the item that it belongs to.
                case "blockquote_open":
                    self.gutters.append((("▎ ", DIM), ("▎ ", DIM)))
                case "list_item_close" | "blockquote_close":
                    if self.gutters[-1][0] != self.gutters[-1][1]:
                        self.add(gap=False)  # An empty item still shows its bullet.
                    self.gutters.pop()
                case "hr":
                    self.add(("─" * 24, DIM))
                case "table_open":
                    self.table(takewhile(lambda each: each.type != "table_close", stream))
            self.gap = self.gap or (token.level == 0 and token.nesting < 0)
        return self.lines

    def ticked(self, spans: list[Span]) -> list[Span]:
        """Turns the `[x]` or `[ ]` that starts a list item into that item's bullet."""
        if spans and self.gutters[-1][0] == BULLET and (box := BOXES.get(spans[0][0][:4].lower())):
            self.gutters[-1] = box, self.gutters[-1][1]
            return [(spans[0][0][4:], spans[0][1]), *spans[1:]]
        return spans

    def add(self, *parts: Part, gap: bool = True, words: bool = True) -> None:
        if self.gap:
            self.lines.append(BLANK)
        first, later = zip(*self.gutters, strict=True)
        self.lines += split(*parts, gutter=first, hang=later, words=words)
        self.gutters = [(each, each) for each in later]
        self.gap = gap

    def table(self, tokens: "Iterator[Token]") -> None:
        rows: list[list[list[Span]]] = []
        # Each column has a share of a cell's padding that goes before the text.
        shares: list[float] = []
        for token in tokens:
            if token.type == "tr_open":
                rows.append([])
            elif token.type == "th_open":
                shares.append(ALIGNMENTS.get(str(token.attrs.get("style")), 0))
            elif token.type == "inline":
                rows[-1].append(_inline(token.children, BOLD if len(rows) == 1 else PLAIN))
        sizes = [[sum(cells(text) for text, _ in cell) for cell in row] for row in rows]
        widths = [max(column) for column in zip(*sizes, strict=True)]
        room = self.width - 2 * (len(widths) + len(self.gutters) - 1)
        # The widest columns give way first.
        limits = range(min(max(widths), room), MIN_COLUMN_CELLS - 1, -1)
        limit = next((n for n in limits if sum(min(n, each) for each in widths) <= room), 0)
        if sum(widths) > room and not limit and len(rows) > 1:
            for row in rows[1:]:
                for name, cell in zip(rows[0], row, strict=True):
                    self.add(*name, (": ", DIM), *cell, gap=False)
                self.gap = True
            return
        widths = [min(limit or each, each) for each in widths]
        for row in rows:
            for pieces in zip_longest(*map(_wrapped, row, widths), fillvalue=()):
                parts: list[Part] = []
                for piece, width, share in zip(pieces, widths, shares, strict=True):
                    spare = width - sum(cells(text) for text, _ in piece)
                    before = int(spare * share)
                    parts += [" " * before, *piece, " " * (spare - before + 2)]
                self.add(*parts[:-1], gap=False)
            if row is rows[0]:
                self.add(("  ".join("─" * width for width in widths), DIM), gap=False)
        self.gap = True


def _wrapped(cell: list[Span], width: int) -> list[Sequence[Span]]:
    """Returns the rows of a table's cell."""
    line = Line(*cell)
    rows = ((start, start + len(line.text[start:end].rstrip())) for start, end in line.rows(width))
    return [[(each.text, each.style or PLAIN) for each in line.segments(*row)] for row in rows]
