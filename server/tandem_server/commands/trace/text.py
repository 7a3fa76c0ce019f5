"""Prints traces and the server's errors in a terminal. Long content is cut."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from tandem_protocol.diffs import file_sections, names_in
from tandem_protocol.text import shorten
from tandem_sdk.display import counted, visible
from tandem_sdk.terminal import say_styled, styled
from tandem_server.commands.trace import phrases
from tandem_server.commands.trace.calls import is_routine
from tandem_server.commands.trace.schema import Call, Note, Step, Trace, TurnTrace
from tandem_server.core.errors import NotFound, TandemError

OUTPUT_LINES = 8
DIFF_LINES = 20
LINE_CHARS = 200
LABEL_CHARS = 10
DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}

Lines = Iterator[str]


def show_trace(trace: Trace) -> None:
    _show(_trace(trace))


def show_block(text: str, indent: int, *, diff: bool = False) -> None:
    _show(_block(text, indent, diff=diff))


def show_outcome(call: Call, indent: int) -> None:
    _show(_outcome(call, indent))


def _show(lines: Lines) -> None:
    say_styled("".join(f"{line}\n" for line in lines), nl=False)


def _block(text: str, indent: int, *, diff: bool = False) -> Lines:
    """Yields the first lines of a diff, or the last lines of any other text."""
    lines = visible(text).rstrip("\n").split("\n") if text.strip() else []
    shown = lines[:DIFF_LINES] if diff else lines[-OUTPUT_LINES:]
    margin = f"{' ' * indent}│ "
    gap = f"{margin}… {counted(len(lines) - len(shown), 'more line')}"
    if len(shown) < len(lines) and not diff:
        yield styled(gap, dim=True)
    for line in shown:
        row = margin + shorten(line, LINE_CHARS)
        yield styled(row, fg=DIFF_COLOURS.get(line[:1]) if diff else None, dim=not diff)
    if len(shown) < len(lines) and diff:
        yield styled(gap, dim=True)


def _trace(trace: Trace) -> Lines:
    yield styled(
        f"Thread {trace.thread_id}{f' ({phrases.short_line(trace.name)})' if trace.name else ''}",
        bold=True,
    )
    yield styled(f"{phrases.short_line(trace.cwd)}: {phrases.totals(trace)}")
    for turn in trace.turns:
        yield from _turn(turn, trace)
    yield from _between(trace.notes)
    yield ""
    yield styled(
        "Problems" if trace.problems else "No refusal, execution failure or failing test.",
        bold=True,
    )
    for problem in trace.problems:
        where = f"{phrases.place(problem):<9} {phrases.label(problem.kind):<18}"
        yield styled(f"  {where} {phrases.short_line(problem.message, 300)}", fg="red")


def _row(indent: int, label: str, text: str, **style: Any) -> str:
    return styled(f"{' ' * indent}{label:<{LABEL_CHARS}}{phrases.short_line(text, 300)}", **style)


def _notes(notes: list[Note], indent: int) -> Lines:
    for note in notes:
        text = f": {phrases.short_line(note.text, 80)}" if note.text else ""
        yield _row(indent, note.kind, note.title + text, fg="yellow")


def _between(notes: list[Note]) -> Lines:
    if notes:
        yield ""
        yield from _notes(notes, 0)


def _turn(turn: TurnTrace, trace: Trace) -> Lines:
    yield from _between(turn.preceded_by)
    yield styled(f"\nTurn {turn.number}: {phrases.turn_facts(turn)}", bold=True)
    if turn.message:
        yield styled(f"  > {phrases.short_line(turn.message, 300)}")
    for step in turn.steps:
        yield from _step(step, trace)
    for call in turn.calls:
        yield from _call(call)
    yield from _notes(turn.notes, 2)
    names = map(names_in, file_sections(turn.diff or ""))
    if changed := [old or new or "" for old, new in names]:
        yield _row(2, "changed", ", ".join(changed))
    yield _row(2, "end", phrases.turn_ending(turn), fg="red" if turn.error else None)


def _step(step: Step, trace: Trace) -> Lines:
    yield styled(f"  Step {step.number}: {phrases.step_facts(step)}", bold=True)
    yield from _notes(step.notes, 4)
    yield _row(4, "saw", phrases.saw(step, trace), fg=None if step.seen.verified else "red")
    if step.seen.dropped:  # Otherwise what is new is what stands above.
        yield from _block("\n".join(step.seen.added), 6)
    for label, text in (("thought", step.reasoning), ("said", step.text)):
        if text:
            yield _row(4, label, text)
    for call in step.calls:
        yield from _call(call)
    yield _row(4, "next", step.next)


def _call(call: Call) -> Lines:
    yield _row(4, "call", call.title, bold=True)
    if routine := is_routine(call):
        sandbox = call.gates[3].by or "not needed"
        yield _row(
            6, "gates", f"offered; allowed by policy; no approval; sandbox: {sandbox}", dim=True
        )
    for gate in call.gates:
        if not routine and gate.verdict != "not reached":
            colour = "red" if gate.verdict == "refused" else None
            yield _row(6, gate.name, phrases.gate_verdict(gate), fg=colour, dim=not colour)
    for line in call.log:
        yield _row(6, "log", line, dim=True)
    yield _row(6, "result", phrases.effect(call), fg="red" if call.problem else None)
    yield from _outcome(call, 6)


def _outcome(call: Call, indent: int) -> Lines:
    for file in call.files:
        yield styled(f"{' ' * indent}{phrases.short_line(f'{file.action} {file.path}')}")
        yield from _block(file.diff, indent, diff=True)
    if call.problem or call.is_error or not call.files:
        yield from _block(call.result, indent)


class _BadInput(click.ClickException):
    exit_code = 2


@contextmanager
def reported() -> Iterator[None]:
    """Turns the server's errors into errors of the command line."""
    try:
        yield
    except TandemError as error:
        failure = _BadInput if isinstance(error, NotFound) else click.ClickException
        raise failure(visible(str(error))) from error
