"""The blocks that show a turn's tool calls: commands, edits and other tools."""

import json
import re
import shlex

from tandem_protocol import items
from tandem_protocol.turns import Proposal, Turn
from tandem_sdk.display import ESCALATION_WORDS, counted, one_line, short_path
from tandem_sdk.transcript import text_of
from tandem_tui.session import Session
from tandem_tui.text import phrases
from tandem_tui.text.diffs import file_diff, file_lines, first_changes
from tandem_tui.text.lines import ACCENT, BAD, BOLD, DIM, GOOD, PLAIN, WARN, Line, Part, Span, split
from tandem_tui.text.markdown import highlight, markdown
from tandem_tui.transcript.items import FOLDED_LINE_CHARS, ItemBlock, ItemT, unfold_hint

OUTPUT_LINES = 5
COMMAND_LINES = 6
DIFF_LINES = 12
# A new or deleted file has nothing to compare, so its start is enough.
WHOLE_FILE_LINES = 4
SUBAGENT_STEPS = 3
PROGRESS_ROWS = 3
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
PADDING = re.compile(r"([ =_-])\1{15,}")
RAIL: list[Span] = [("  │ ", DIM)]
ELBOW: list[Part] = [("  └ ", DIM)]
OUTCOMES = {
    "refused": "refused",
    "failedToStart": "failed to start",
    "interrupted": "interrupted",
    "lost": "lost in a crash",
}

READ_ONLY_COMMAND = re.compile(
    r"(cat|cd|cut|find|grep|head|ls|nl|pwd|rg|sort|tail|tree|uniq|wc|sed -n(?!.* -i)"
    r"|git (blame|diff|grep|log|ls-files|show|status))( .*)?"
)
SEPARATORS = {"|", "||", "&&", ";"}
SIDE_EFFECT = re.compile(r"-(delete|exec|execdir|ok)|[<>&(]+")
STDERR_REDIRECT = re.compile(r"2>(&1| ?/dev/null)")
MAX_READ_ONLY_CHARS = 500


def printed(row: str) -> str:
    """Returns what a terminal would end up showing for one row of output, without colours."""
    return COLOUR_CODE.sub("", row).rstrip("\r").rpartition("\r")[2].expandtabs()


def _dim_row(row: str, *, clip: bool) -> Line:
    return Line((row, DIM), gutter=RAIL, hang=RAIL, clip=clip, words=False)


def proposal_state(proposal: Proposal) -> Span:
    if proposal.status == "pending":
        return "proposed", WARN
    return proposal.status, {"applied": GOOD, "failed": BAD}.get(proposal.status, PLAIN)


def tool_name(tool: str) -> str:
    """Returns a tool's name as people read it. An MCP tool's is "server: tool"."""
    if tool.startswith(items.MCP_PREFIX):
        return tool.removeprefix(items.MCP_PREFIX).replace("__", ": ", 1)
    return tool


def task_of(call: items.DynamicToolCall) -> str:
    return str(call.arguments.get("task", "")) if isinstance(call.arguments, dict) else ""


def result_of(call: items.DynamicToolCall) -> str:
    """Returns what a subagent or an MCP tool answered."""
    if call.subagent:
        return (call.subagent.summary or "").strip()
    return "\n".join(part.text for part in call.content_items or ()).strip()


def step_of(item: items.Item, cwd: str) -> str:
    """Describes one step of a subagent in a few words."""
    match item:
        case items.CommandExecution():
            return f"$ {item.command}"
        case items.FileChange():
            return f"± {phrases.file_names([change.path for change in item.changes], cwd)}"
        case items.DynamicToolCall(tool="read_file", arguments={"path": str(path)}):
            return f"Read {short_path(path, cwd)}"
        case items.DynamicToolCall():
            return tool_name(item.tool)
        case items.AgentMessage():
            return item.text
    return ""


class ToolBlock(ItemBlock[ItemT]):
    """The base class for the block of a tool call, which may need an approval."""

    # This says how its approval was answered and by whom, if this client saw that.
    verdict = ""
    # This is True while it waits for an approval, which someone else may have been asked for.
    waiting = False

    def mark(self, item: items.ToolItem, sign: str) -> Part:
        styles = {"inProgress": ACCENT, "completed": GOOD, "failed": BAD, "declined": WARN}
        return f"{sign} ", styles[item.status] + BOLD

    def outcome(self, item: items.ToolItem) -> list[Line]:
        """Says who allowed a call, or why it did not run or finish."""
        if proposal := next((each for each in self.turn.proposals if each.id == item.id), None):
            by = f"{phrases.DOT}{self.session.name(proposal.by)}" if proposal.by else ""
            note = f": {proposal.note}" if proposal.note else ""
            return split(proposal_state(proposal), (by + note, DIM), gutter=ELBOW)
        if item.status in ("inProgress", "completed") and item.outcome not in OUTCOMES:
            return [Line((self.verdict, DIM), gutter=ELBOW)] if self.verdict else []
        if item.status == "declined" and self.verdict:
            return self.head(split((self.verdict, WARN), gutter=ELBOW), OUTPUT_LINES)
        word = OUTCOMES.get(item.outcome or "", item.status)
        style = WARN if item.status == "declined" else BAD
        reason = f": {item.reason.strip()}" if item.reason else ""
        verdict = (self.verdict and phrases.DOT + self.verdict, DIM)
        return self.head(split((word, style), reason, verdict, gutter=ELBOW), OUTPUT_LINES)


class CommandBlock(ToolBlock[items.CommandExecution]):
    """Draws a shell command, the end of its output, and how it ended."""

    def __init__(self, session: Session, turn: Turn, item: items.CommandExecution) -> None:
        super().__init__(session, turn, item)
        # Finished rows of output are drawn once and kept here.
        self._drawn_text = ""
        self._drawn: list[Line] = []
        self.brief = item.source == "agent" and not item.escalation and is_read_only(item.command)

    @property
    def source(self) -> str:
        return f"{self.item.command}\n{text_of(self.item)}\n{self.item.reason or ''}"

    def draw(self, width: int) -> list[Line]:
        item = self.item
        mark = self.mark(item, "!" if item.source == "userShell" else "$")
        command = split(*highlight(item.command.strip("\n"), "bash"), gutter=[mark], words=False)
        if self.session.asks_about(item.id) and not self.unfolded:
            command = self.head(command, 1)  # The question shows it whole.
        whole = self.unfolded or item.source == "userShell"
        command = self.head(command, COMMAND_LINES)
        if whole:
            return [*command, *self._output(), *self._ending()]
        # What a search or a read found is for the model, unless it went wrong.
        if self.brief and item.exit_code == 0 and (text := text_of(item).rstrip()):
            size = counted(text.count("\n") + 1, "line")
            return [*command, *self._ending(size + unfold_hint(self.session))]
        return [*command, *self._tail(width), *self._ending()]

    def _output(self) -> list[Line]:
        text = text_of(self.item)
        if not text.startswith(self._drawn_text):
            self._drawn_text, self._drawn = "", []
        *rows, rest = text[len(self._drawn_text) :].split("\n")
        self._drawn += map(self._row, rows)
        self._drawn_text = text[: len(text) - len(rest)]
        return [*self._drawn, self._row(rest)] if rest else self._drawn

    def _row(self, row: str) -> Line:
        return Line(printed(row), gutter=RAIL, hang=RAIL, words=False)

    def _tail(self, width: int) -> list[Line]:
        if not (text := text_of(self.item).rstrip()):
            return []
        total = text.count("\n") + 1
        reach = 4 * OUTPUT_LINES
        rows = [printed(row)[:FOLDED_LINE_CHARS] for row in text.rsplit("\n", reach)[-reach:]]
        room = max(2, width - len(RAIL[0][0]))
        if total > OUTPUT_LINES + 1:  # The few rows that are left should each say something.
            rows = [row for row in rows if row.strip(" -=_")][-OUTPUT_LINES:]
        # Commands pad their rules and columns to a terminal that is wider than this one.
        rows = [PADDING.sub(r"\1" * 3, row) if len(row) > room else row for row in rows]
        # An error is often one long line, and its end is what matters.
        wraps = sum(len(row) // room + 1 for row in rows) <= 2 * OUTPUT_LINES
        lines = [_dim_row(row, clip=not wraps) for row in rows]
        if self.open and lines and len(last := printed(text.rpartition("\n")[2])) > room:
            # A progress line grows at its end. Whole rows are cut from its start, so that a line
            # of dots still appears to move.
            gone = max(0, (len(last) - 1) // room + 1 - PROGRESS_ROWS) * room
            lines[-1] = _dim_row("…" + last[gone + 1 :] if gone else last, clip=False)
        return [self.folded_note(total - len(rows), RAIL), *lines] if total > len(rows) else lines

    def _ending(self, folded: str = "") -> list[Line]:
        item, facts = self.item, []
        if item.exit_code is not None and item.outcome not in OUTCOMES:
            state: Part = (f"exit {item.exit_code}", BAD if item.exit_code else GOOD)
        elif item.status != "inProgress":
            return self.outcome(item)
        elif self.waiting or self.session.asks_about(item.id):
            state = ("waiting for approval", WARN)
        else:
            behind = self.turn.status != "inProgress"
            state = ("running in the background" if behind else "running", ACCENT)
        if item.duration_ms is not None:
            facts.append(phrases.duration(item.duration_ms / 1000))
        if item.cwd != self.session.cwd:
            facts.append(f"in {short_path(item.cwd, self.session.cwd)}")
        if item.escalation:
            facts.append(ESCALATION_WORDS[item.full_escalation].strip())
        details = "".join(phrases.DOT + fact for fact in [*facts, self.verdict, folded] if fact)
        return [Line(state, (details, DIM), gutter=ELBOW)]


class ChangeBlock(ToolBlock[items.FileChange]):
    """Draws an edit as a diff."""

    @property
    def source(self) -> str:
        changes = (f"{change.path}\n{change.diff}" for change in self.item.changes)
        return "\n".join([*changes, self.item.reason or ""])

    def form(self, width: int) -> bool:
        return self.unfolded

    def draw(self, width: int) -> list[Line]:
        mark = self.mark(self.item, "±")
        lines = [] if self.item.changes else [Line("Edit", gutter=[mark])]
        for change in self.item.changes:
            file = file_diff(change, self.session.cwd)
            if self.unfolded:
                lines += file_lines(file, mark)
                continue
            lines.append(Line(*file.title, gutter=[mark]))
            if not self.session.asks_about(self.item.id):  # The question shows the diff.
                size = sum(row.changed for hunk in file.hunks for row in hunk.rows)
                limit = DIFF_LINES if change.kind.type == "update" else WHOLE_FILE_LINES
                shown = size if size <= limit + 1 else limit
                lines += first_changes(file, shown)
                if shown < size:
                    lines.append(self.folded_note(size - shown, ["  "]))
        return lines + self.outcome(self.item)


class CallBlock(ToolBlock[items.DynamicToolCall]):
    """Draws any other tool call, including one that starts a subagent."""

    def __init__(self, session: Session, turn: Turn, item: items.DynamicToolCall) -> None:
        super().__init__(session, turn, item)
        self.brief = not item.tool.startswith(
            ("spawn_agent", items.QUESTION_TOOL, items.MCP_PREFIX)
        )

    @property
    def source(self) -> str:
        item = self.item
        return f"{item.tool} {self._arguments()}\n{item.reason or ''}\n{result_of(item)}"

    def _arguments(self) -> str:
        match self.item.arguments:
            case {"path": str(path), **rest} if not self.unfolded and self.item.tool == "read_file":
                start = f" from line {rest['offset']}" if rest.get("offset") else ""
                return short_path(path, self.session.cwd) + start
            case {"session_id": number, **rest} if self.item.tool == "write_stdin":
                typed = rest.get("chars")
                return f"{typed!r} into process {number}" if typed else f"for process {number}"
            case str(text):
                return text
            case dict(named) if not self.unfolded:
                return ", ".join(
                    f"{name}: {json.dumps(value, ensure_ascii=False)}"
                    for name, value in named.items()
                )
            case other:
                return json.dumps(other, ensure_ascii=False)

    def draw(self, width: int) -> list[Line]:
        if self.item.subagent:
            return self._subagent(self.item.subagent, width)
        if items.is_question(self.item):
            return self._questions()
        name = "Read" if self.item.tool == "read_file" else tool_name(self.item.tool)
        if self.item.tool == "write_stdin" and isinstance(given := self.item.arguments, dict):
            name = "Typed" if given.get("chars") else "Waited"
        arguments = (one_line(self._arguments()), DIM)
        mark = self.mark(self.item, "•")
        title = Line(f"{name} ", arguments, gutter=[mark], clip=not self.unfolded)
        return [title, *self._result(), *self.outcome(self.item)]

    def _questions(self) -> list[Line]:
        """Shows the model's questions, with their answers once they have them."""
        asked = "\n".join(each["question"] for each in self.item.arguments["questions"])
        lines = split(result_of(self.item) or asked, gutter=[self.mark(self.item, "?")])
        return lines + (self.outcome(self.item) if self.item.status == "failed" else [])

    def _result(self) -> list[Line]:
        if not (text := result_of(self.item)):
            return []
        if self.unfolded:
            return split((text, DIM), gutter=RAIL, hang=RAIL)
        # One line of JSON could fill the screen.
        rows = [Line((row, DIM), gutter=RAIL, hang=RAIL, clip=True) for row in text.split("\n")]
        return self.head(rows, OUTPUT_LINES)

    def _subagent(self, subagent: items.Subagent, width: int) -> list[Line]:
        name, task = (f"Subagent {subagent.role}  ", BOLD), one_line(task_of(self.item))
        lines = [Line(name, task, gutter=[self.mark(self.item, "↳")], clip=not self.unfolded)]
        facts = [subagent.worktree and f"worktree {subagent.worktree}", "/agents opens it"]
        state: Part = ("done", GOOD)
        if self.open:
            state = ("waiting for approval", WARN) if self.waiting else ("running", ACCENT)
            if child := self.session.subagents.get(subagent.thread_id):
                done = (item for turn in child.transcript.history for item in turn.items)
                steps = [step for item in done if (step := step_of(item, child.cwd))]
                for step in steps[-SUBAGENT_STEPS:]:
                    text = one_line(step[:FOLDED_LINE_CHARS])
                    lines.append(Line((text, DIM), gutter=RAIL, clip=True))
                facts.insert(0, counted(len(steps), "step"))
        else:
            report = markdown(result_of(self.item), width - len(RAIL[0][0]))
            railed = [
                Line(*line.spans, gutter=RAIL + line.gutter[1:], hang=RAIL + line.hang[1:])
                for line in report
                if line.text or self.unfolded
            ]
            lines += self.head(railed, OUTPUT_LINES)
        if self.item.status == "failed":
            return lines + self.outcome(self.item)
        details = "".join(phrases.DOT + fact for fact in [*facts, self.verdict] if fact)
        return [*lines, Line(state, (details, DIM), gutter=ELBOW)]


def is_read_only(command: str) -> bool:
    """Returns True if a command only shows files. This decides folding, and never permission."""
    if len(command) > MAX_READ_ONLY_CHARS or "\n" in command.strip():
        return False
    lexer = shlex.shlex(STDERR_REDIRECT.sub("", command), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    stages: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word in SEPARATORS:
                stages.append([])
            else:
                stages[-1].append(word)
    except ValueError:  # A quote was left open.
        return False
    return all(map(_stage_is_read_only, stages))


def _stage_is_read_only(words: list[str]) -> bool:
    return bool(READ_ONLY_COMMAND.fullmatch(" ".join(words))) and not any(
        map(SIDE_EFFECT.fullmatch, words)
    )
