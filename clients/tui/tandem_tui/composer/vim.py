"""Vim's normal mode for the draft: counts, motions, operators, text objects and `.`."""

import re
from dataclasses import dataclass

from tandem_tui.composer.draft_area import DraftArea

MOTION = r"[hjklwWbBeE0^$G;, ]|gg|[fFtT]."
COUNT = r"[1-9]\d{0,3}"
COMMAND = re.compile(
    rf"(?P<count>{COUNT})?(?:(?P<operator>[dcy])(?P<again>{COUNT})?"
    rf"(?P<target>(?P=operator)|[ia].|{MOTION})|(?P<motion>{MOTION})|(?P<edit>[iaIAoOpPuJ~.]|r.))"
)
UNFINISHED = re.compile(rf"(?:{COUNT})?(?:[dcy](?:{COUNT})?[iagfFtT]?|[gfFtTr])?")
SHORTHANDS = {"x": "dl", "X": "dh", "D": "d$", "C": "c$", "s": "cl", "S": "cc", "Y": "yy"}
WORDS = {"w": r"\w+|[^\w\s]+", "W": r"\S+"}
PAIRS = {key: pair[:2] for pair in ("()b", "[]", "{}B", "<>") for key in pair}


@dataclass(frozen=True)
class TextRange:
    """The text that an operator acts on."""

    start: int
    end: int
    whole_lines: bool = False


def line_start(text: str, at: int) -> int:
    return text.rfind("\n", 0, at) + 1


def line_end(text: str, at: int) -> int:
    return end if (end := text.find("\n", at)) >= 0 else len(text)


def first_word(text: str, at: int) -> int:
    end = line_end(text, at)
    return end - len(text[line_start(text, at) : end].lstrip())


def move(text: str, at: int, motion: str, count: int | None) -> int | None:
    """Returns where a motion leads, or None if it cannot be made."""
    times, start, end = count or 1, line_start(text, at), line_end(text, at)
    match motion[0]:
        case "h":
            return max(start, at - times)
        case "l" | " ":
            return min(end, at + times)
        case "0":
            return start
        case "^":
            return first_word(text, at)
        case "$":
            return end
        case "j" | "k" | "g" | "G":
            starts = [0, *(each.end() for each in re.finditer("\n", text))]
            row = starts.index(start)
            rows = {"j": row + times, "k": row - times, "g": times - 1, "G": (count or 10**9) - 1}
            to = starts[min(max(rows[motion[0]], 0), len(starts) - 1)]
            if motion[0] in "gG":
                return first_word(text, to)
            return None if to == start else min(to + at - start, line_end(text, to))
        case "f" | "t":
            found = [i for i in range(at + 1, end) if text[i] == motion[1]]
            return found[times - 1] - (motion[0] == "t") if len(found) >= times else None
        case "F" | "T":
            found = [i for i in range(start, at) if text[i] == motion[1]]
            return found[-times] + (motion[0] == "T") if len(found) >= times else None
    words = [each.span() for each in re.finditer(WORDS["w" if motion.islower() else "W"], text)]
    if motion in "bB":
        found = [first for first, _ in words if first < at]
        return found[-times] if len(found) >= times else 0
    stops = (first if motion in "wW" else after - 1 for first, after in words)
    found = [stop for stop in stops if stop > at]
    return found[times - 1] if len(found) >= times else len(text)


def text_object(text: str, at: int, name: str) -> TextRange | None:
    """Returns the word, the quotation or the brackets at the cursor, as `iw` or `a(` names it."""
    around, kind = name[0] == "a", name[1]
    start, end = line_start(text, at), line_end(text, at)
    if kind in PAIRS:
        opened = []
        for index, character in enumerate(text):
            if character == PAIRS[kind][0]:
                opened.append(index)
            elif character == PAIRS[kind][1] and opened and (first := opened.pop()) <= at <= index:
                return TextRange(first, index + 1) if around else TextRange(first + 1, index)
        return None
    if kind not in "wW\"'`":
        return None
    pattern = rf"{WORDS[kind]}|\s+" if kind in WORDS else f"{kind}[^{kind}]*{kind}"
    matches = re.compile(pattern).finditer(text, start, end)
    if not (found := next((each for each in matches if each.end() > at), None)):
        return None
    first, after = found.span()
    if not around:
        return TextRange(first, after) if kind in WORDS else TextRange(first + 1, after - 1)
    if (past_spaces := end - len(text[after:end].lstrip())) > after:
        return TextRange(first, past_spaces)
    return TextRange(start + len(text[start:first].rstrip()), after)


def operand(text: str, at: int, operator: str, target: str, count: int | None) -> TextRange | None:
    """Returns the text that an operator takes with this motion or text object."""
    if target[0] in "ia":
        return text_object(text, at, target)
    if target == operator:
        to: int | None = (move(text, at, "j", count - 1) if count and count > 1 else at) or at
    elif operator == "c" and target in "wW" and text[at : at + 1].strip():
        target = "e" if target == "w" else "E"  # `cw` leaves the space after the word.
        to = move(text, at - 1, target, count) if at else move(f" {text}", 0, target, count)
        to = to if at or to is None else to - 1
    else:
        to = move(text, at, target, count)
    if to is None:
        return None
    start, end = sorted((at, to))
    if target in (operator, "j", "k", "G", "gg"):
        return TextRange(line_start(text, start), line_end(text, end), whole_lines=True)
    if target in "wW" and not count:
        end = min(end, line_end(text, start))
    return TextRange(start, min(len(text), end + (target[0] in "eEft")))


class Vim:
    """Edits a draft by the keys of normal mode. In insert mode the draft takes keys as usual."""

    def __init__(self, area: DraftArea) -> None:
        self._area = area
        self.normal = False
        # These are the keys of a command that is not yet complete.
        self.pending = ""
        self._register, self._register_has_lines = "", False
        self._search = ""
        # `.` repeats this command, and types this text if the command enters insert mode.
        self._change, self._inserted = "", ""
        self._insert_start: int | None = None

    def insert_mode(self) -> None:
        self.normal, self.pending, self._insert_start = False, "", None

    def escape(self) -> bool:
        """Leaves insert mode, or drops an unfinished command. Returns False if neither applies."""
        area, acted = self._area, bool(self.pending) or not self.normal
        if not self.normal:
            if self._insert_start is not None:
                self._inserted = area.text[self._insert_start : area.cursor]
            area.cursor = max(line_start(area.text, area.cursor), area.cursor - 1)
        self.normal, self.pending = True, ""
        return acted

    def press(self, character: str) -> None:
        """Takes one key in normal mode."""
        only_count = not self.pending or self.pending.isdigit()
        keys = self.pending + (SHORTHANDS.get(character, character) if only_count else character)
        self.pending = ""
        if command := COMMAND.fullmatch(keys):
            self._run(command)
        elif UNFINISHED.fullmatch(keys):
            self.pending = keys

    def _run(self, command: re.Match[str]) -> None:
        area = self._area
        count = None
        if command["count"] or command["again"]:
            count = int(command["count"] or 1) * int(command["again"] or 1)
        area.history.checkpoint()
        if motion := command["motion"]:
            if (to := move(area.text, area.cursor, self._resolve(motion), count)) is not None:
                area.cursor = to
        elif operator := command["operator"]:
            target = self._resolve(command["target"])
            if span := operand(area.text, area.cursor, operator, target, count):
                self._operate(operator, span)
        else:
            self._edit(command["edit"], count or 1)
        if not motion and command["operator"] != "y" and command["edit"] not in ("u", "."):
            self._change, self._insert_start = command[0], area.cursor
        if self.normal:  # In normal mode the cursor is on a character, never after the last.
            text, at = area.text, area.cursor
            area.cursor = max(line_start(text, at), min(at, line_end(text, at) - 1))

    def _resolve(self, motion: str) -> str:
        """Remembers a search for a character, and turns `;` and `,` into the last one."""
        if motion[0] in "fFtT":
            self._search = motion
        elif motion in ";,":
            search = self._search or "f\n"
            return search if motion == ";" else search[0].swapcase() + search[1]
        return motion

    def _operate(self, operator: str, span: TextRange) -> None:
        area, start, end = self._area, span.start, span.end
        if start < end or span.whole_lines:
            self._register = area.pastes.expand(area.text[start:end])
            self._register_has_lines = span.whole_lines
        if operator == "y":
            area.cursor = area.cursor if span.whole_lines else start
        elif operator == "d" and span.whole_lines:
            is_last = end == len(area.text)
            area.splice(max(0, start - is_last), end + (not is_last), "")
            area.cursor = first_word(area.text, area.cursor)
        else:
            area.splice(start, end, "")
            self.normal = operator == "d"

    def _edit(self, key: str, times: int) -> None:
        area = self._area
        text, at = area.text, area.cursor
        start, end = line_start(text, at), line_end(text, at)
        match key[0]:
            case "i" | "a" | "I" | "A":
                places = {"i": at, "a": min(at + 1, end), "I": first_word(text, at), "A": end}
                area.cursor, self.normal = places[key], False
            case "o" | "O":
                place = end if key == "o" else start
                area.splice(place, place, "\n")
                area.cursor, self.normal = place + (key == "o"), False
            case "p" | "P" if self._register_has_lines:
                lines = area.pastes.fold("\n".join([self._register] * times))
                place = end if key == "p" else start
                area.splice(place, place, f"\n{lines}" if key == "p" else f"{lines}\n")
                area.cursor = place + (key == "p")
            case "p" | "P" if self._register:
                place = min(at + (key == "p"), end)
                area.splice(place, place, area.pastes.fold(self._register * times))
                area.cursor -= 1
            case "r" if at + times <= end:
                area.splice(at, at + times, key[1] * times)
                area.cursor -= 1
            case "~":
                area.splice(at, min(at + times, end), text[at : min(at + times, end)].swapcase())
            case "J" if end < len(text):
                area.splice(end, first_word(text, end + 1), " ")
                area.cursor = end
            case "u":
                for _ in range(times):
                    area.undo()
            case "." if command := COMMAND.fullmatch(self._change):
                self._run(command)
                if not self.normal:
                    area.type_text(self._inserted)
                    self.escape()
