"""Parses the text of a patch into file sections and hunks."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from tandem_server.core.errors import EditError
from tandem_server.workspace.text import BOM

BEGIN, END, END_OF_FILE = "*** Begin Patch", "*** End Patch", "*** End of File"
MOVE = "*** Move to:"
NO_NEWLINE = "\\ No newline at end of file"
SECTION = re.compile(r"\*\*\* (Add|Delete|Update) File:(.*)")
NUMBERS = re.compile(r"-(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,\d+)?(?: *@@|$)")
OPENER = re.compile(r"```\w*|(?:apply_?patch *)?<<-? *['\"]?(\w+)['\"]?")
MAX_SECTIONS = 500
MAX_DETAILED = 8
MAX_LISTED = 100
SECTIONS = "`*** Add File: PATH`, `*** Update File: PATH` or `*** Delete File: PATH`"


def format_problems(problems: Sequence[str]) -> str:
    """Lists an edit's problems: the first few in full, and the others by their first sentence."""
    brief = (f"{problem.partition('. ')[0]}." for problem in problems[MAX_DETAILED:MAX_LISTED])
    more = [f"And {len(problems) - MAX_LISTED} more."] if len(problems) > MAX_LISTED else []
    return "\n\n".join([*problems[:MAX_DETAILED], *brief, *more])


class BadHunks(EditError):
    """Several parts of one patch are wrong, each for its own reason."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(format_problems(problems))
        self.problems = problems


class Hunk(Struct):
    """One run of context, removed and added lines in a patch."""

    # The text after each `@@`, outermost first.
    anchors: list[str] = field(default_factory=list)
    # Each line's mark (space, - or +) and text.
    rows: list[tuple[str, str]] = field(default_factory=list)
    # The index at which a unified diff's header says that the hunk begins.
    stated_start: int | None = None
    at_end: bool = False
    final_newline: bool | None = None

    @property
    def old(self) -> list[str]:
        return [text for mark, text in self.rows if mark != "+"]

    @property
    def changes(self) -> bool:
        return any(mark != " " for mark, _ in self.rows)


class Section(Struct):
    """The part of a patch that adds, deletes or updates one file."""

    kind: Literal["add", "delete", "update"]
    path: str
    content: str = ""
    move_to: str | None = None
    hunks: list[Hunk] = field(default_factory=list)
    # What is wrong with its lines. It is kept here so that the other sections are still checked.
    problem: str | None = None


Numbered = list[tuple[int, str]]


def parse_patch(patch: str) -> list[Section]:
    parts: list[tuple[re.Match[str], Numbered]] = []
    body: Numbered | None = None
    strict = False
    for number, line in _inside_envelope(patch):
        # In an update, a line that starts with a space is context even if it looks like a marker,
        # unless the section's own marker shows that this model indents them.
        marker = line.rstrip() if strict else line.strip()
        if header := SECTION.fullmatch(marker):
            body, strict = [], line.startswith("*** Update")
            parts.append((header, body))
        elif marker in (BEGIN, END):  # The model has sent several patches as one.
            body, strict = None, False
        elif body is not None:
            body.append((number, marker if marker == END_OF_FILE else line))
        elif marker:
            raise _unexpected(number, line, f"A section starts with {SECTIONS}.")
    if not parts:
        raise EditError(f"The patch is empty. Give it a section: {SECTIONS}.")
    if len(parts) > MAX_SECTIONS:
        raise EditError(f"The patch has more than {MAX_SECTIONS} sections. Split it.")
    return [_section(header[1], header[2].strip(), body) for header, body in parts]


def _inside_envelope(patch: str) -> Numbered:
    """Returns the numbered lines between the outer markers, inside any fence or heredoc."""
    texts = patch.removeprefix(BOM).replace("\r\n", "\n").rstrip().split("\n")
    lines = _without_outer_blanks(list(enumerate(texts, 1)))
    for _ in ("code fence", "heredoc"):
        if len(lines) > 2 and (opener := OPENER.fullmatch(lines[0][1].strip())):
            closed = lines[-1][1].strip() == (opener[1] or "```")
            lines = _without_outer_blanks(lines[1 : -1 if closed else None])
    if not lines or lines[0][1].strip() != BEGIN:
        raise EditError(
            f"A patch must start with the line `{BEGIN}`, followed by {SECTIONS}. "
            "Put nothing before it."
        )
    if lines[-1][1].strip() != END:
        raise EditError(
            f"A patch must end with the line `{END}`. This one may have been cut short: "
            "send it again, whole, with nothing after that line."
        )
    indent, inside = lines[0][1].partition("*")[0], lines[1:-1]
    if indent and all(text.startswith(indent) for _, text in inside if text.strip()):
        return [(number, text.removeprefix(indent)) for number, text in inside]
    return inside


def _without_outer_blanks(lines: Numbered) -> Numbered:
    filled = [index for index, (_, text) in enumerate(lines) if text.strip()]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _section(verb: str, path: str, body: Numbered) -> Section:
    try:
        return _valid_section(verb, path, body)
    except EditError as error:
        return Section("update", path, problem=str(error))


def _valid_section(verb: str, path: str, body: Numbered) -> Section:
    if verb == "Add":
        return Section("add", path, content=_content(_without_outer_blanks(body)))
    if verb == "Delete":
        for number, line in body:
            if line.strip():
                raise _unexpected(number, line, "`*** Delete File` takes no further lines.")
        return Section("delete", path)
    section = Section("update", path)
    body = body[next((i for i, (_, line) in enumerate(body) if line), len(body)) :]
    if body and body[0][1].strip().startswith(MOVE):
        section.move_to = body.pop(0)[1].strip().removeprefix(MOVE).strip()
    if [line[:4] for _, line in body[:3]] == ["--- ", "+++ ", "@@ -"]:  # A unified diff's header.
        del body[:2]
    section.hunks = _hunks(body)
    if section.move_to is None and not any(hunk.changes for hunk in section.hunks):
        raise EditError(
            f"The section for {path} changes nothing. Start lines to remove with `-`, "
            "and lines to add with `+`."
        )
    return section


def _content(body: Numbered) -> str:
    newline = "\n"
    if body and body[-1][1].strip() == END_OF_FILE:
        body = body[:-1]
    if body and body[-1][1].strip() == NO_NEWLINE:
        body, newline = body[:-1], ""
    if body and body[0][1].startswith("@@"):
        body = body[1:]
    for number, line in body:
        if line and not line.startswith("+"):
            raise _unexpected(number, line, "Every line of an added file starts with `+`.")
    return "\n".join(line[1:] for _, line in body) + newline if body else ""


def _hunks(body: Numbered) -> list[Hunk]:
    hunks = [Hunk()]
    blanks = 0  # Empty lines are blank context only between a hunk's lines.
    for number, line in body:
        hunk = hunks[-1]
        if not line:
            blanks += 1
            continue
        if line.startswith("@@"):
            if hunk.rows:
                hunks.append(Hunk())
            _read_header(hunks[-1], line[2:].strip())
        elif line.rstrip() == END_OF_FILE:
            hunk.at_end = True
        elif line.rstrip() == NO_NEWLINE and hunk.rows:
            hunk.at_end, hunk.final_newline = True, hunk.rows[-1][0] == "-"
        elif line[0] in " -+":
            if hunk.rows or line[0] == "+":
                hunk.rows += [(" ", "")] * blanks
            hunk.rows.append((line[0], line[1:]))
        else:
            raise _unexpected(
                number,
                line,
                "Each line of a hunk starts with a space (context), `-` or `+`, and a section "
                f"with {SECTIONS}.",
            )
        blanks = 0
    return [hunk for hunk in hunks if hunk.rows]


def _read_header(hunk: Hunk, text: str) -> None:
    if numbers := NUMBERS.match(text):
        # An empty range names the line before it.
        hunk.stated_start = int(numbers[1]) - (numbers[2] != "0")
        text = text[numbers.end() :]
    if anchor := text.removesuffix("@@").strip():
        hunk.anchors.append(anchor)


def _unexpected(number: int, line: str, rule: str) -> EditError:
    return EditError(f"Line {number} of the patch is not valid: {line[:200]!r}. {rule}")
