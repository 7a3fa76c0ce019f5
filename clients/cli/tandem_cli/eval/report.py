"""Scores a run, and prints it alone or beside another.

Attempts at one task are alike, so rates and their intervals count tasks, not attempts.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from math import comb, sqrt
from statistics import NormalDist, fmean
from typing import Any, Literal

from tandem_cli.eval.runs import Attempt, Run
from tandem_cli.eval.suite import BadInput
from tandem_sdk.display import counted, one_line
from tandem_sdk.terminal import say

Z = NormalDist().inv_cdf(0.975)

Measure = Literal["finished", "correct"]

MEASURES: tuple[Measure, ...] = ("finished", "correct")
AMOUNTS = ("steps", "input_tokens", "cached_tokens", "output_tokens", "cost_usd", "seconds")
HEADINGS = ["finished", "correct", "steps", "tokens", "cost", "time"]
SIGNIFICANT = 0.05


@dataclass(frozen=True)
class Rate:
    """The mean of the tasks' shares, with its 95% Wilson interval."""

    value: float
    low: float
    high: float


def counted_by_task(attempts: Iterable[Attempt]) -> dict[str, list[Attempt]]:
    by_task = defaultdict(list)
    for attempt in attempts:
        if not attempt.error:
            by_task[attempt.task].append(attempt)
    return dict(by_task)


def share(attempts: list[Attempt], measure: Measure) -> float:
    return fmean(getattr(each, measure) for each in attempts)


def rate(attempts: Iterable[Attempt], measure: Measure) -> Rate | None:
    if not (shares := [share(each, measure) for each in counted_by_task(attempts).values()]):
        return None
    p, n = fmean(shares), len(shares)
    middle = (p + Z * Z / (2 * n)) / (1 + Z * Z / n)
    reach = Z * sqrt(p * (1 - p) / n + Z * Z / (4 * n * n)) / (1 + Z * Z / n)
    return Rate(p, max(middle - reach, 0), min(middle + reach, 1))


def sign_test(better: int, worse: int) -> float:
    """Returns how often chance alone would split the differing tasks at least this unevenly."""
    tail = sum(comb(better + worse, k) for k in range(min(better, worse) + 1))
    return min(2 * tail / (1 << (better + worse)), 1.0)


def shuffle_test(pairs: Iterable[tuple[list[Attempt], list[Attempt]]]) -> float:
    """Returns how often shuffling each task's results between two runs gives as large a gap.

    This is an exact permutation test. It speaks of these very tasks, so repeats sharpen it.
    """
    # This has the chance of each number of correct attempts that the second run could get.
    chances, seen = [1.0], 0
    for a, b in pairs:
        size, right = len(a) + len(b), sum(each.correct for each in (*a, *b))
        seen += sum(each.correct for each in b)
        summed = [0.0] * (len(chances) + len(b))
        for k in range(len(b) + 1):
            if dealt := comb(right, k) * comb(size - right, len(b) - k) / comb(size, len(b)):
                for total, chance in enumerate(chances):
                    summed[total + k] += chance * dealt
        chances = summed
    return min(2 * sum(chances[: seen + 1]), 2 * sum(chances[seen:]), 1.0)


def line(attempt: Attempt) -> str:
    outcome = "finished" if attempt.finished else "not finished"
    outcome += ", correct" if attempt.correct else ", not correct"
    said = f"harness error. {attempt.error}" if attempt.error else f"{outcome}. {attempt.reason}"
    return one_line(f"{attempt.task} #{attempt.repeat}: {said}")


def tally(attempts: list[Attempt]) -> str:
    """Returns a line that says how a run stands while it goes on."""
    errors, cost = sum(bool(each.error) for each in attempts), _total(attempts, "cost_usd")
    facts = [f"{sum(each.correct for each in attempts)} correct"]
    facts += [counted(errors, "harness error")] if errors else []
    return ", ".join(facts + ([] if cost is None else [f"${cost:.4f}"]))


def summary(run: Run) -> dict[str, Any]:
    attempts = run.attempts()
    return {
        "run": str(run.folder),
        **run.plan.model_dump(exclude={"format"}),
        **{m: asdict(found) if (found := rate(attempts, m)) else None for m in MEASURES},
        "harness_errors": sum(bool(each.error) for each in attempts),
        "not_run": len(run.plan.tasks) * run.plan.repeats - len(attempts),
        "totals": {name: _total(attempts, name) for name in AMOUNTS},
        "attempts": [
            each.model_dump() | {"ledger": str(path) if (path := run.ledger(each)) else None}
            for each in attempts
        ],
    }


def _total(attempts: list[Attempt], amount: str) -> float | None:
    known = [value for each in attempts if (value := getattr(each, amount)) is not None]
    return sum(known) if known else None


def show_run(run: Run) -> None:
    attempts, facts = run.attempts(), summary(run)
    by_task = counted_by_task(attempts)
    say(_title(run), bold=True)
    rows = [[name, *_cells(by_task.get(name, []))] for name in run.plan.tasks]
    everything = [each for each in attempts if not each.error]
    _table([["task", *HEADINGS], *rows, ["all", *_cells(everything)]])
    say("Steps, tokens, cost and time are means of an attempt.\n", dim=True)
    for measure in MEASURES:
        say(f"{measure.capitalize():<9} {_rate(attempts, measure)}", bold=True)
    claimed = sum(each.finished and not each.correct for each in everything)
    say(f"Finished but not correct: {claimed} of {counted(len(everything), 'attempt')}.")
    if (cost := facts["totals"]["cost_usd"]) is not None:
        say(f"Cost of all attempts: ${cost:.4f}.")
    for title, errors in (("Attempts", False), ("Harness errors, which are not counted", True)):
        if listed := [each for each in attempts if bool(each.error) == errors]:
            say(f"\n{title}", bold=True)
            for each in listed:
                _show_attempt(run, each)
    if left := facts["harness_errors"] + facts["not_run"]:
        say(f"\n{counted(left, 'attempt')} to go: {resume_command(run)}", fg="yellow")


def resume_command(run: Run) -> str:
    return f"tandem eval --resume {shlex.quote(str(run.folder))}"


def _title(run: Run) -> str:
    plan = run.plan
    size = f"{counted(len(plan.tasks), 'task')}, {counted(plan.repeats, 'attempt')} each"
    return one_line(f"{run.folder}: {plan.model or 'no model'}; {size}")


def _show_attempt(run: Run, attempt: Attempt) -> None:
    say(f"  {line(attempt)}")
    if ledger := run.ledger(attempt):
        say(f"    tandem trace {shlex.quote(str(ledger))}", dim=True)


def _rate(attempts: list[Attempt], measure: Measure) -> str:
    if (found := rate(attempts, measure)) is None:
        return "not measured"
    tasks = counted(len(counted_by_task(attempts)), "task")
    return f"{found.value:.0%} (95% interval {found.low:.0%} to {found.high:.0%}, over {tasks})"


def _cells(attempts: list[Attempt]) -> list[str]:
    if not attempts:
        return ["-"] * len(HEADINGS)
    costs = [each.cost_usd for each in attempts if each.cost_usd is not None]
    return [
        *(f"{sum(getattr(each, m) for each in attempts)}/{len(attempts)}" for m in MEASURES),
        f"{fmean(each.steps for each in attempts):.1f}",
        f"{fmean(each.input_tokens + each.output_tokens for each in attempts):,.0f}",
        f"${fmean(costs):.4f}" if costs else "-",
        f"{fmean(each.seconds for each in attempts):.1f} s",
    ]


def _table(rows: list[list[str]]) -> None:
    rows = [[one_line(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    say()
    for name, *cells in rows:
        say("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]))


def _paired(a: Run, b: Run) -> dict[str, tuple[list[Attempt], list[Attempt]]]:
    """Pairs the attempts at each task that both runs measured, and that was the same in both."""
    left, right = counted_by_task(a.attempts()), counted_by_task(b.attempts())
    same = (n for n in left if n in right and a.plan.tasks.get(n) == b.plan.tasks.get(n))
    if not (pairs := {name: (left[name], right[name]) for name in same}):
        raise BadInput("These runs measured no task in common. Run both on the same suite.")
    return pairs


def comparison(a: Run, b: Run) -> dict[str, Any]:
    pairs = _paired(a, b)
    gains = {name: share(y, "correct") - share(x, "correct") for name, (x, y) in pairs.items()}
    better = [name for name, gain in gains.items() if gain > 0]
    worse = [name for name, gain in gains.items() if gain < 0]
    p, p_repeats = sign_test(len(better), len(worse)), shuffle_test(pairs.values())
    return {
        "a": summary(a),
        "b": summary(b),
        "left_out": sorted({*a.plan.tasks, *b.plan.tasks} - pairs.keys()),
        "difference": fmean(gains.values()),
        "better": better,
        "worse": worse,
        "p": p,
        "p_repeats": p_repeats,
        "noise": min(p, p_repeats) >= SIGNIFICANT,
    }


def show_comparison(a: Run, b: Run) -> None:
    pairs, facts = _paired(a, b), comparison(a, b)
    say(f"A  {_title(a)}\nB  {_title(b)}", bold=True)
    change = dict.fromkeys(facts["better"], "better") | dict.fromkeys(facts["worse"], "worse")
    rows = [[n, _cells(x)[1], _cells(y)[1], change.get(n, "")] for n, (x, y) in pairs.items()]
    _table([["correct", "A", "B", ""], *rows])
    sides = {
        side: [each for pair in pairs.values() for each in pair[index]]
        for index, side in enumerate("AB")
    }
    _table([["", *HEADINGS], *([side, *_cells(attempts)] for side, attempts in sides.items())])
    say()
    for measure in MEASURES:
        for side, attempts in sides.items():
            say(f"{measure.capitalize():<9} {side} {_rate(attempts, measure)}")
    chance = "unlikely to be chance" if facts["p"] < SIGNIFICANT else "which chance could explain"
    say(
        f"B is {facts['difference'] * 100:+.0f} points: better on "
        f"{counted(len(facts['better']), 'task')} and worse on {len(facts['worse'])}, "
        f"{chance} (sign test, p = {facts['p']:.3f}).",
        bold=True,
    )
    if facts["noise"]:
        say("Any difference may be only noise. More repeats (-n) or more tasks would tell.")
    elif facts["p"] >= SIGNIFICANT:
        say(
            "On these very tasks, the repeats show a real difference (permutation test, "
            f"p = {facts['p_repeats']:.3f}). More tasks would tell whether it holds for others."
        )
    for side, run in zip("ab", (a, b), strict=True):
        if errors := facts[side]["harness_errors"]:
            say(
                f"Not counted, {counted(errors, 'harness error')}: {resume_command(run)}",
                fg="yellow",
            )
    if left_out := ", ".join(facts["left_out"]):
        say(f"Left out, as changed or not measured in both: {one_line(left_out)}.", fg="yellow")
