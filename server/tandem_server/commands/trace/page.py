"""Renders a trace as one page that has no script and loads nothing.

Only `tag` makes markup, and it escapes all else, so that no text can ever be read as markup.
"""

import base64
import hashlib
import json
import math
import shlex
from collections.abc import Callable
from functools import cache
from html import escape
from importlib.resources import files

from msgspec import Struct

from tandem_sdk.display import visible
from tandem_server.commands.trace import phrases
from tandem_server.commands.trace.schema import BasePrompt, Call, Note, Step, Trace, TurnTrace
from tandem_server.core.conversation import Usage

DIFF_CLASSES = {"+": "added", "-": "removed", "@": "hunk"}
DIFF_HEADS = ("diff --git ", "--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null")

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 360, 170, 52, 14, 20
MAX_COLUMN = 36
MOST_LABELS = 8

# A series has a class of the style sheet, a name, and a function that gives a step's amount.
Series = tuple[str, str, Callable[[Step], int]]


class Element(Struct):
    """An element's finished markup."""

    html: str


Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """Makes an element.

    `name` may carry classes, as in "p.note", and `_` in an attribute is `-`.
    """
    start, rest, end = _frame(name)
    parts = [start]
    for key, value in attributes.items():
        quoted = escape(str(value), quote=False).replace('"', "&quot;")
        parts.append(f' {key.replace("_", "-")}="{quoted}"')
    parts.append(rest)
    for child in children:
        if isinstance(child, Element):
            parts.append(child.html)
        elif child:
            parts.append(escape(visible(child), quote=False))
    parts.append(end)
    return Element("".join(parts))


@cache
def _frame(name: str) -> tuple[str, str, str]:
    """Returns the markup before the attributes, after them, and after the children."""
    name, *classes = name.split(".")
    listed = escape(" ".join(filter(None, classes)))
    return f"<{name}", f' class="{listed}">' if listed else ">", f"</{name}>" * (name != "meta")


def render_page(trace: Trace) -> str:
    style = files(__package__).joinpath("page.css").read_text()
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    title = phrases.short_line(
        trace.name or next((t.message for t in trace.turns if t.message), "Thread"), 90
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · Tandem trace"),
        Element(f"<style>{style}</style>"),
    )
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p.muted", f"{trace.thread_id} in {trace.cwd}")),
        *(tag("p.alert", warning) for warning in trace.warnings),
        _figures(trace),
        tag("section.charts", *charts(trace)),
        _problems(trace),
        tag("h2", "Timeline"),
        *(each for turn in trace.turns for each in _turn(turn, trace)),
        *map(_note, trace.notes),
        tag("h2", "Instructions and tools"),
        *(_prompt(key, prompt) for key, prompt in trace.prompts.items()),
    )
    page = tag("html", head, body, lang="en")
    return f"<!doctype html>\n{page.html}\n"


def _figures(trace: Trace) -> Element:
    usage = trace.usage
    figures = {
        "Turns": f"{len(trace.turns):,}",
        "Steps": f"{sum(1 for _ in trace.steps()):,}",
        "Tokens in": f"{usage.input:,}",
        "Cache hits": f"{usage.cached / (usage.input or 1):.0%}",
        "Tokens out": f"{usage.output:,}",
        "Time": phrases.seconds(sum(turn.duration_ms or 0 for turn in trace.turns)),
    } | ({} if trace.cost_usd is None else {"Cost": f"${trace.cost_usd:.4f}"})
    return tag("dl.figures", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items()))


def _problems(trace: Trace) -> Element:
    rows = (
        tag(
            "li",
            tag("a", phrases.place(each), href=f"#{phrases.place(each).replace(' ', '-')}"),
            tag("span.badge.bad", phrases.label(each.kind)),
            tag("span", each.message),
        )
        for each in trace.problems
    )
    none = tag("p.muted", "No refusal, execution failure or failing test.")
    listed = tag("ul.problems", *rows) if trace.problems else none
    return tag("section", tag("h2", "Problems"), listed)


def _folded(name: str, summary: list[Child], *content: Child, opened: bool = False) -> Element:
    return tag(name, tag("summary", *summary), *content, **({"open": ""} if opened else {}))


def _row(label: str, *content: Child) -> Element:
    return tag("div.row", tag("span.label", label), tag("div", *content))


def _note(note: Note) -> Element:
    content = _folded("details", [note.title], tag("pre", note.text)) if note.text else note.title
    return tag("div.row.note", tag("span.label", note.kind), tag("div", content))


def _diff(text: str) -> Element | None:
    def line(row: str) -> Element:
        style = "head" if row.startswith(DIFF_HEADS) else DIFF_CLASSES.get(row[:1], "")
        return tag(f"span.{style}", f"{row}\n")

    return tag("pre.diff", *map(line, text.removesuffix("\n").split("\n"))) if text else None


def _turn(turn: TurnTrace, trace: Trace) -> list[Element]:
    status = {"completed": "good", "failed": "bad"}.get(turn.status, "")
    changes = _folded("details", ["All that the turn changed"], _diff(turn.diff or ""))
    section = tag(
        "section.turn",
        tag("h3", f"Turn {turn.number}", tag(f"span.badge.{status}", turn.status)),
        tag("p.muted", phrases.turn_facts(turn)),
        tag("blockquote", turn.message) if turn.message else None,
        *(_step(step, trace) for step in turn.steps),
        *map(_call, turn.calls),
        *map(_note, turn.notes),
        _row("diff", changes) if turn.diff else None,
        _row("end", phrases.turn_ending(turn)),
        id=f"turn-{turn.number}",
    )
    return [*map(_note, turn.preceded_by), section]


def _step(step: Step, trace: Trace) -> Element:
    seen = step.seen
    first = seen.messages - len(seen.added) + 1
    command = f"tandem trace {shlex.quote(trace.thread_id)} --step {step.number}"
    request = _folded(
        "details",
        [tag("span" if seen.verified else "span.alert", phrases.saw(step, trace))],
        tag("ol.messages", *(tag("li", each) for each in seen.added), start=first),
        tag("pre", seen.settings.model_dump_json(indent=2)),
        tag("p", tag("a", "Its instructions and tools", href=f"#prompt-{seen.prompt}")),
        tag("p", "The whole body: ", tag("code", command)),
        tag("p.muted", f"SHA-256 {seen.sha256}"),
    )
    reasoning = _folded(
        "details", [phrases.short_line(step.reasoning, 90)], tag("pre", step.reasoning)
    )
    return tag(
        f"article.step.{'troubled' * any(call.problem for call in step.calls)}",
        tag("h4", f"Step {step.number}", tag("span.muted", phrases.step_facts(step))),
        *map(_note, step.notes),
        _row("saw", request),
        _row("thought", reasoning) if step.reasoning else None,
        _row("said", tag("div.said", step.text)) if step.text else None,
        *map(_call, step.calls),
        _row("next", step.next),
        id=f"step-{step.number}",
    )


def _call(call: Call) -> Element:
    problem = tag("span.badge.bad", phrases.label(call.problem)) if call.problem else None
    gates = (
        tag(f"li.{gate.verdict.replace(' ', '-')}", tag("b", gate.name), phrases.gate_verdict(gate))
        for gate in call.gates
    )
    details = _folded(
        "details.call",
        [tag("code", call.title), tag("span.muted", phrases.effect(call)), problem],
        tag("ol.gates", *gates),
        *(tag("p.muted", line) for line in call.log),
        *(
            tag("div", tag("p.file", f"{file.action} {file.path}"), _diff(file.diff))
            for file in call.files
        ),
        tag("pre", call.result) if call.result else None,
        _folded("details.muted", ["Arguments"], tag("pre", call.arguments)),
        opened=bool(call.problem or call.files),
    )
    return _row("call", details)


def _prompt(key: str, prompt: BasePrompt) -> Element:
    tools = (
        _folded(
            "details",
            [tag("code", tool.name)],
            tag("pre", f"{tool.description}\n\n{json.dumps(tool.parameters, indent=2)}"),
        )
        for tool in prompt.tools
    )
    instructions = _folded("details", ["Base instructions"], tag("pre", prompt.instructions))
    return tag("section.turn", instructions, *tools, id=f"prompt-{key}")


def _usage(step: Step) -> Usage:
    return step.usage or Usage()


def charts(trace: Trace) -> list[Element]:
    """Draws the charts. Each has a column for each step, which links to that step."""
    steps = list(trace.steps())
    if not steps:
        return []
    tokens: list[Series] = [
        ("cached", "cache hits", lambda step: _usage(step).cached),
        ("fresh", "other input", lambda step: _usage(step).input - _usage(step).cached),
        ("output", "output", lambda step: _usage(step).output),
    ]
    context: list[Series] = [
        ("context", "request", lambda step: step.seen.size_bytes * (step.purpose == "reply")),
        ("summary", "compaction", lambda step: step.seen.size_bytes * (step.purpose == "summary")),
    ]
    time: list[Series] = [
        ("fresh", "model", lambda step: step.model_ms or 0),
        ("tools", "tools and approvals", lambda step: step.duration_ms - (step.model_ms or 0)),
    ]
    troubled = {problem.step for problem in trace.problems}
    return [
        _chart("Tokens per step", steps, tokens, lambda n: f"{n:,}", troubled),
        _chart("Context growth", steps, context, lambda n: f"{n / 1000:,.1f} kB", troubled),
        _chart("Time per step", steps, time, phrases.seconds, troubled),
    ]


def _chart(
    title: str,
    steps: list[Step],
    series: list[Series],
    unit: Callable[[int], str],
    troubled: set[int | None],
) -> Element:
    floor, room = HEIGHT - BOTTOM, HEIGHT - BOTTOM - TOP
    columns = [[max(amount(step), 0) for _, _, amount in series] for step in steps]
    most = max(*map(sum, columns), 1)
    pitch = min((WIDTH - LEFT) / len(steps), MAX_COLUMN)
    drawing = []
    for share in (0, 0.5, 1):
        y = floor - share * room
        drawing.append(tag("line", x1=LEFT, x2=WIDTH, y1=y, y2=y))
        drawing.append(tag("text.y", unit(round(most * share)), x=LEFT - 5, y=y + 3))
    for index, (step, amounts) in enumerate(zip(steps, columns, strict=True)):
        x, y = LEFT + (index + 0.1) * pitch, float(floor)
        facts = (f"{name} {unit(n)}" for (_, name, _), n in zip(series, amounts, strict=True) if n)
        tip = tag("title", f"Step {step.number}: {', '.join(facts)}")
        column = [tip]
        for (style, _, _), amount in zip(series, amounts, strict=True):
            y -= (height := amount / most * room)
            box = {"x": x, "y": y, "width": pitch * 0.8, "height": height}
            column.append(tag(f"rect.{style}", **{k: f"{v:.2f}" for k, v in box.items()}))
        middle = f"{x + pitch * 0.4:.2f}"
        if step.number in troubled:
            column.append(tag("circle", cx=middle, cy=f"{y - 6:.2f}", r=2.5))
        if index % math.ceil(len(steps) / MOST_LABELS) == 0:
            column.append(tag("text.x", str(step.number), x=middle, y=HEIGHT - 6))
        drawing.append(tag("a", *column, href=f"#step-{step.number}"))
    svg = tag("svg", *drawing, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="group", aria_label=title)
    keys = (tag(f"span.key.{style}", name) for style, name, _ in series)
    return tag("figure", tag("h3", title), svg, tag("figcaption", *keys))
