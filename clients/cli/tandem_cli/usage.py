"""`tandem usage`, which shows where the tokens and the money went."""

from collections.abc import Callable

import click

from tandem_cli.owner import call
from tandem_protocol.methods.usage import UsageRead, UsageReport, UsageRow
from tandem_sdk.display import counted, one_line, short_path
from tandem_sdk.terminal import say, say_json

NAME_CHARS = 26
BAR_CHARS = 20
SHOWN_ROWS = 10


@click.command()
@click.option(
    "--days", default=30, type=click.IntRange(1, 36_500), metavar="N", help="The default is 30."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every row.")
def usage(days: int, as_json: bool) -> None:
    """Show tokens, cache hits and cost, by day, project, model and sender."""
    report = call(UsageRead(days=days))
    if as_json:
        say_json(report.model_dump(by_alias=False))
    elif report.total.replies:
        _show(report, days)
    else:
        say(f"No model has replied in the last {counted(days, 'day')}.")


def _show(report: UsageReport, days: int) -> None:
    total = report.total
    limit = f" The daily limit is ${report.daily_limit_usd:g}." if report.daily_limit_usd else ""
    priced = total.unpriced_replies < total.replies
    replies = _replies(total.replies)
    spent = f"{_cost(total)} for {replies}" if priced else f"{replies}, at an unknown price"
    say(f"In the last {counted(days, 'day')}: {spent}.{limit}")
    if priced and total.unpriced_replies:
        say(f"The price of {_replies(total.unpriced_replies)} is not known, and is left out.")
    if total.estimated_tokens:
        say(f"{total.estimated_tokens:,} tokens of unfinished replies are estimated.")

    def size(row: UsageRow) -> float:
        return row.cost_usd if total.cost_usd else row.input_tokens + row.output_tokens

    _table("Day", report.days, size, len(report.days))
    projects = [row.model_copy(update={"name": short_path(row.name)}) for row in report.projects]
    for title, rows in (
        ("Project", projects),
        ("Model", report.models),
        ("Sender", report.senders),
    ):
        _table(title, rows, size, SHOWN_ROWS)
    if report.cache_breaks:
        say(f"\n{'The cache was missed because':<50}{'requests':>9}{'tokens':>8}", bold=True)
    for each in report.cache_breaks:
        say(f"{each.cause:<50}{each.requests:>9,}{_tokens(each.tokens):>8}")


def _table(title: str, rows: list[UsageRow], size: Callable[[UsageRow], float], most: int) -> None:
    say(f"\n{title:<{NAME_CHARS}}{'input':>7}{'cached':>7}{'output':>7}{'cost':>10}", bold=True)
    largest = max(map(size, rows)) or 1
    for row in rows[:most]:
        name = one_line(row.name)
        name = name if len(name) < NAME_CHARS else f"…{name[2 - NAME_CHARS :]}"
        hits = row.cached_input_tokens / (row.input_tokens or 1)
        figures = f"{_tokens(row.input_tokens):>7}{hits:>7.0%}{_tokens(row.output_tokens):>7}"
        bar = "█" * round(BAR_CHARS * size(row) / largest)
        say(f"{name:<{NAME_CHARS}}{figures}{_cost(row):>10}  {bar}".rstrip())
    if len(rows) > most:
        say(f"and {len(rows) - most:,} more, which --json has", dim=True)


def _replies(count: int) -> str:
    return "1 reply" if count == 1 else f"{count:,} replies"


def _cost(row: UsageRow) -> str:
    if row.unpriced_replies == row.replies:
        return "unknown"
    return "<$0.01" if 0 < row.cost_usd < 0.005 else f"${row.cost_usd:,.2f}"


def _tokens(count: int) -> str:
    for unit, letter in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count >= unit:
            return f"{count / unit:.1f}{letter}"
    return str(count)
