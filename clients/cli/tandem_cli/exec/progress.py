"""Tells a person on stderr what the turn is doing."""

import json
import math
import os
import threading
import time
from textwrap import indent

import click

from tandem_protocol import events as ev
from tandem_protocol import items
from tandem_protocol.text import shorten
from tandem_protocol.turns import Turn
from tandem_sdk import Event, Transcript
from tandem_sdk.display import (
    DECISION_WORDS,
    change_summary,
    counted,
    one_line,
    sender_label,
)
from tandem_sdk.terminal import EVIDENCE_COLOURS, note, show_change

OUTPUT_LINES = 14
DIFF_LINES = 30
LINE_CHARS = 200
STEP_MARKS = {"pending": "[ ]", "inProgress": "[>]", "completed": "[x]"}
DECISIONS = DECISION_WORDS | {"cancel": "declined"}
NOT_ASKED = (
    "`tandem exec` asks no questions by default, so it refused what needs an approval. To be "
    "asked at a terminal, add `-a on-request`. A script needs a rule, or an MCP auto_approve."
)
OUTCOMES = {"failedToStart": "failed to start", "lost": "cut off", "ran": "failed", None: "failed"}


def show_warning(event: Event) -> None:
    match event:
        case ev.Warned(message=message):
            note(f"warning: {message}", fg="yellow")
        case ev.TurnFailed(will_retry=True):
            note(f"warning: {event.error.message}", fg="yellow")


class Progress:
    """Prints a turn's commands, changes and results for a person to read."""

    def __init__(self, transcript: Transcript, provider: str | None = None) -> None:
        """Takes the provider that the run's flags choose in place of the thread's, if any."""
        self._transcript = transcript
        self._provider = provider
        self._countdown = Countdown()
        # This command's line was printed last, so its result can follow without a label.
        self._latest: str | None = None

    def show(self, event: Event) -> None:
        self._countdown.show(event)
        show_warning(event)
        match event:
            case ev.TurnQueued() if self._transcript.thread.status.type == "active":
                if (running := self._transcript.running) is None or running.id != event.turn.id:
                    note("The thread is busy; this turn waits in its queue.", dim=True)
            case ev.TurnStarted(turn=turn):
                self._show_start(turn)
            case ev.ItemStarted(item=items.CommandExecution() as command):
                self._show_command(command)
            case ev.ItemCompleted(discarded=False):
                self._show_item(event.item)
            case ev.SubagentStarted(subagent=subagent):
                self._latest = None
                note(f"subagent {one_line(subagent.role)}: thread {subagent.thread_id}", dim=True)
            case ev.PlanUpdated():
                for step in event.plan:
                    note(f"{STEP_MARKS[step.status]} {one_line(step.step)}", dim=True)
            case ev.ApprovalWaiting() | ev.ApprovalResolved() if items.is_question(
                self._transcript.item(event.item_id)
            ):
                pass  # The prompt shows the questions, and the item their answers.
            case ev.ApprovalWaiting():
                note(f"  needs approval: {one_line(event.reason)}", fg="yellow")
            case ev.ApprovalResolved() if event.by:
                note(f"  {DECISIONS[event.decision]} by {sender_label(event.by)}", fg="yellow")
            case ev.TurnCompleted():
                self._show_end(self._transcript.turns[event.turn.id])

    def _show_start(self, turn: Turn) -> None:
        thread = self._transcript.thread
        facts = [] if thread.ephemeral else [f"thread {thread.id}"]
        settings = self._transcript.settings
        provider = self._provider or settings.model_provider
        facts.append(f"model {turn.model or settings.model}{provider and f' at {provider}'}")
        if authority := turn.authority:
            facts += f"sandbox {authority.sandbox}", f"approval {authority.approval_policy}"
        note(", ".join(facts), dim=True)

    def _show_command(self, command: items.CommandExecution) -> None:
        self._latest = command.id
        note(f"$ {indent(command.command, '  > ').removeprefix('  > ')}", bold=True)

    def _show_item(self, item: items.Item) -> None:
        match item:
            case items.AgentMessage() if item.phase != "final_answer" and item.text.strip():
                note(item.text.strip())
            case items.UserMessage() if item.sender:
                note(f"{sender_label(item.sender)} adds: {one_line(item.text)}", fg="yellow")
            case items.ContextCompaction():
                note("Summarised the conversation to make room.", dim=True)
            case items.CommandExecution():
                if self._latest != item.id:
                    self._show_command(item)
                _show_result(item)
            case items.FileChange():
                shown = DIFF_LINES if item.status == "completed" else 0
                for change in item.changes:
                    show_change(change, self._transcript.settings.cwd, shown)
                _show_failure(item)
            case items.DynamicToolCall() if items.is_question(item):
                _show_output("\n".join(each.text for each in item.content_items or ()))
                _show_failure(item)
            case items.DynamicToolCall():
                if not isinstance(arguments := item.arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                note(shorten(one_line(f"{item.tool} {arguments}"), LINE_CHARS), bold=True)
                _show_output("\n".join(c.text for c in item.content_items or ()))
                _show_failure(item)
                if item.subagent and (name := item.subagent.worktree):
                    files = shorten(one_line(", ".join(item.subagent.files or ())), LINE_CHARS)
                    note(f"  Its work is in the worktree {name}: {files}")
            case _:
                return
        self._latest = None

    def _show_end(self, turn: Turn) -> None:
        if not self._transcript.thread.ephemeral:
            for item in turn.items:
                if isinstance(item, items.CommandExecution) and item.id in turn.open_items:
                    note(
                        f"Still running: {shorten(one_line(item.command), LINE_CHARS)}", fg="yellow"
                    )
        if turn.refused_unasked:
            note(NOT_ASKED, fg="yellow")
        summary = f"{turn.status.capitalize()} after {(turn.duration_ms or 0) / 1000:.1f} s"
        if turn.changed_files:
            summary += f", edited {change_summary(turn)}"
        if (usage := turn.usage) and usage.total_tokens:
            summary += f", {usage.input_tokens:,} tokens in and {usage.output_tokens:,} out"
            summary += f" ({usage.estimated_tokens:,} estimated)" if usage.estimated_tokens else ""
            summary += "" if usage.cost_usd is None else f", ${usage.cost_usd:.4f}"
        note(f"{summary}.", dim=True)
        if evidence := turn.evidence:
            note(one_line(evidence.summary), fg=EVIDENCE_COLOURS[evidence.status])


def _show_output(text: str) -> None:
    output = text.replace("\r\n", "\n").rstrip()
    lines = output.split("\n") if output else []
    if len(lines) > OUTPUT_LINES:
        note(f"  … {counted(len(lines) - OUTPUT_LINES, 'earlier line')}", dim=True)
    for line in lines[-OUTPUT_LINES:]:
        note(f"  {shorten(line, LINE_CHARS)}", dim=True)


def _show_result(command: items.CommandExecution) -> None:
    _show_output(command.aggregated_output or "")
    if command.exit_code is None:
        _show_failure(command)
    else:
        note(f"  exit {command.exit_code}", fg="red" if command.exit_code else "green")


def _show_failure(item: items.ToolItem) -> None:
    if item.status != "completed":
        outcome = OUTCOMES.get(item.outcome, item.outcome)
        note(
            f"  {outcome}{f': {one_line(item.reason)}' if item.reason else ''}",
            fg="red",
        )


class Countdown:
    """Counts down to a retry on one line of stderr, which it wipes before the next event shows."""

    def __init__(self) -> None:
        self._over = threading.Event()
        self._ticker: threading.Thread | None = None

    def show(self, event: Event) -> None:
        if self._ticker:
            self._over.set()
            self._ticker.join()
            self._over.clear()
            self._ticker = None
        if isinstance(event, ev.RetryScheduled) and os.isatty(2):
            end = time.monotonic() + event.delay_ms / 1000
            self._ticker = threading.Thread(target=self._tick, args=[end], daemon=True)
            self._ticker.start()

    def _tick(self, end: float) -> None:
        shown = ""
        while (left_s := end - time.monotonic()) > 0:
            shown = f"Retrying in {math.ceil(left_s)} s. Ctrl-C stops.".ljust(len(shown))
            _rewrite_line(shown)
            if self._over.wait(left_s % 1):
                break
        _rewrite_line(" " * len(f"{shown}^C"))
        _rewrite_line("")


def _rewrite_line(text: str) -> None:
    click.echo(f"\r{text}", err=True, nl=False)
