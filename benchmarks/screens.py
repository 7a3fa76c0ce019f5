"""Times the TUI in tmux, from a key to its result on the screen, in a small and a large home."""

# ruff: noqa: RUF001

import asyncio
import gc
import re
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple
from uuid import uuid4

import click
import psutil
from homes import BIG_FILE, NAME, SIZES, Home, Size, big_edit, code, fill, long_answer

from tandem_protocol.methods.threads import ThreadDelete
from tandem_sdk.testing.model import Reply, call, shell, text
from tandem_tui.questions import QUIET_S

from cases import ms_since
from peers import check
from table import Table, describe_machine

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.screen import on_screen

# These are the targets for what follows a key, and for what opens or loads something large.
KEY_MS, LOAD_MS = 100, 300
# A person looks at the screen for this long before the next key.
PAUSE_S = 0.1
# A question takes no answer until the keyboard has been still for a while.
QUESTION_PAUSE_S = QUIET_S + 0.3
COLUMNS = {"case": 10, "step": 30, "small ms": 9, "large ms": 9, "TUI cpu": 8, "daemon cpu": 10}
PASTE, WIDEN = "paste-buffer -p", "resize-window -x 130"
# This is Esc as the kitty keyboard protocol sends it, which cannot be the start of another key.
KITTY_ESC = "-H 1b 5b 32 37 75"
CHOICES = [{"label": "Yes", "description": "Keep it"}, {"label": "No", "description": "Waive it"}]
SERVER = shell("sleep 600", yield_time_ms=250)


class Step(NamedTuple):
    """`typed` is typed first. The clock then runs from `keys` until `shows` is on the screen.

    `keys` are in tmux's names, or are a command of tmux. `shows` is a pattern that must not match
    before them. A step without a target is not reported: it leads to the next.
    """

    name: str
    keys: str
    shows: str
    target: int | None = KEY_MS
    typed: str = ""
    replies: Sequence[Reply] = ()
    pause_s: float = PAUSE_S


def enter(line: str, shows: str, target: int | None = KEY_MS, *replies: Reply) -> Step:
    return Step(line, "Enter", shows, target, line, replies)


def without(pattern: str) -> str:
    return rf"\A(?!.*{pattern})"


def dialog(line: str, shows: str, target: int = KEY_MS, *replies: Reply) -> list[Step]:
    return [enter(line, shows, target, *replies), Step("", "C-c", without("esc close"), None)]


def cases(size: Size) -> dict[str, list[Step]]:
    """Each case has a TUI of its own, which has just opened a fork of the long thread."""
    last, mark = f"Answer {size.turns} ends", uuid4().hex[:6]
    files, lines = f"{size.edited + 1} files", size.lines
    question = call("request_user_input", questions=[{"question": "Flat fee?", "options": CHOICES}])
    return {
        "threads": [
            enter("/new", without(last)),
            enter("/resume", r"Resume a thread.*idle", LOAD_MS),
            Step("next thread", "Down", r"idle[^\n]*\n[^\n]*❯ idle"),
            Step("narrow threads", "q", "Nothing was found"),
            Step("", "BSpace", "❯ idle", None),
            Step("", "q", "Nothing was found", None, "boundary"),
            Step("search their text", "BSpace", rf"idle +{NAME} .*│ │ [^\n]*boundary", LOAD_MS),
            Step("open the long thread", "Enter", without("esc close") + f".*{last}", LOAD_MS),
            enter("/fork", f"goes on after.*Task {size.turns} ", LOAD_MS),
            Step("fork at the last turn", "Enter", "This is a fork", LOAD_MS),
            enter(f"/rename n{mark}", without("/rename") + f".*n{mark}")._replace(name="/rename"),
            enter("/archive", "Archived"),
            Step("quit", "C-q", "To continue: tandem resume", LOAD_MS),
        ],
        "board": [
            Step("open the board", "C-x", r"Board +[\d,]+ threads.*❯", LOAD_MS),
            Step("next row", "Down", r"\n│   [^\n]*\n│ ❯"),
            Step("filter", "z", "No thread fits"),
            Step("close with Esc", "Escape", without("esc close")),
        ],
        "composer": [
            Step("slash completion", "/", "/keymap"),
            Step("narrow commands", "u", "❯ /undo"),
            Step("", "C-u", "Ask for anything", None),
            Step("@ completion", "@", "notes/", LOAD_MS),
            Step("narrow files", "7", r"❯ \S+/module77\.py", typed="module7"),
            Step("", "C-u", "Ask for anything", None),
            Step("scattered letters", "8", r"❯ \S+/module88\.py", typed="@pmod8"),
            Step("", "C-u", "Ask for anything", None),
            Step("history", "C-r", "History.*Earlier message"),
            Step("search history", "q", "Nothing was found"),
            Step("", "C-c", without("esc close"), None),
            Step("paste", PASTE, r"\[paste 1: ", LOAD_MS),
            Step("key after the paste", "z", r"lines\]z"),
            Step("send the paste", "Enter", "more lines.*Read it", LOAD_MS, "", [text("Read it")]),
        ],
        "scroll": [
            Step("page up", "PPage", without(last)),
            Step("first turn", "C-Home", "Task 1 is", LOAD_MS),
            Step("next prompt", "M-Down M-Down", without("Task 1 is")),
            Step("latest", "C-End", last),
            Step("resize", WIDEN, "─{130}"),
            Step("unfold steps", "C-o", r"\+ VALUE"),
            Step("unfold output", "C-o M-Up", r"\$ seq 40\s+│ 1\s", LOAD_MS),
            Step("send, all loaded", "Enter", "Sent", KEY_MS, "Go on", [text("Sent")]),
        ],
        "find": [
            Step("open search", "C-f", "Find "),
            Step("first letter", "k", r"1 of \d", LOAD_MS),
            Step("", "C-u", without(r"1 of \d"), None),
            Step(
                "find the oldest turn", "s", r"Task 1 is.*Find Task 1 is +1 of 1 ", typed="Task 1 i"
            ),
            Step("", "C-u", without(r"1 of \d"), None),
            Step("find in a large edit", ",", r"# row 77\b.*Find \(77, +1 of 1 ", LOAD_MS, "(77"),
            Step("close with kitty's Esc", KITTY_ESC, without("Find ")),
        ],
        "diff": [
            enter("/diff", f"{files}.*File 1 of", LOAD_MS),
            Step("next file", "Tab", "File 2 of"),
            Step("the long file", "BTab BTab", "# row 1 ", LOAD_MS),
            Step("page down", "NPage", "# row 50 "),
            Step("end", "End", f"# row {lines} "),
            Step("resize", WIDEN, "╰─{128}╯"),
            Step("", "/", "Find in the changes", None),
            Step("search the diff", "Enter", "# row 77 .*1 of 1 ", LOAD_MS, "(77,"),
            Step("note", "c", "enter done"),
            Step("", "C-c", without("enter done"), None),
            Step("close", "q", without("esc close")),
            enter("/diff turn", "which turn"),
            Step("the turn's diff", "Enter", f"{files}.*# row 1 ", LOAD_MS),
            Step("", "q", without("esc close"), None),
            enter("/review", "Review, read-only"),
            Step("start a review", "Enter", "No faults", LOAD_MS, replies=[text("No faults")]),
        ],
        "undo": [
            enter(
                "Edit", "Edited.", None, big_edit(size, f"{mark}.py", size.edited), text("Edited.")
            ),
            enter("/undo", "Undid", LOAD_MS),
            enter("/redo", "Redid", LOAD_MS),
            enter("/rewind", "just before", LOAD_MS),
            Step("preview the rewind", "Enter", "Files and conversation", LOAD_MS),
            Step("rewind", "Enter", "Went back", LOAD_MS),
        ],
        "blame": [
            # The first one in a home reads every ledger into an index.
            enter("/blame notes/1.md", "Task 1 is.*This turn wrote", LOAD_MS),
            enter(f"/blame {BIG_FILE}", "Tandem wrote", LOAD_MS),
            Step("search its lines", "z", "Nothing was found"),
        ],
        "notes": [
            enter("/status", "Stored in"),
            enter("/usage", "reasoning|no tokens"),
            enter("/context", "next request holds", LOAD_MS),
            enter("/id", "This thread is"),
            enter(f"/export ../{mark}.md", "Exported to", LOAD_MS)._replace(name="/export"),
            enter("/queue", "No turn is queued"),
            enter("/agents", "no subagents"),
            enter("/ports", "No sandboxed"),
            enter("/proposals", "No task has"),
            enter("/include", "No other agent"),
            enter("/lease", "Approvals now go"),
            enter("/add-dir ../user", "may also write"),
            enter("/vim", "Vim mode is on"),
            enter("/vim", "Vim mode is off", None),
            enter("/config", "Keys follow", LOAD_MS),
            enter("/plan", "Plan mode: describe"),
            enter("/trust", "yes, trust it"),
        ],
        "dialogs": [
            *dialog("/help", "Keys and commands.*esc close"),
            *dialog("/keymap", r"\[tui\.keys\]"),
            *dialog("/model", "Another server", LOAD_MS),
            *dialog("/effort", "Reasoning effort.*high"),
            *dialog("/permissions", "Sandbox: "),
            *dialog("/memories", r"Fee \d+ is flat"),
            *dialog("/copy", "Copy.*answer "),
            *dialog("/extensions", "Extensions.*esc close"),
            *dialog("/mcp", "None is set up"),
            *dialog("/skills", "None is set up"),
            *dialog("/hooks", "None is set up"),
            *dialog("/bridge", "Another node"),
            *dialog("/btw why?", "Because", LOAD_MS, text("Because")),
        ],
        "worktrees": [
            enter("/worktrees", "New worktree", LOAD_MS),
            Step("", "Enter", "From the last commit", None, "New work"),
            Step("make a worktree", "Enter", "works in the worktree", LOAD_MS),
            enter("/worktrees", "nothing to apply", LOAD_MS)._replace(name="/worktrees, with one"),
            Step("", "Enter", "Remove it", None),
            Step("remove it", "Enter", "Removed ", LOAD_MS, "Remove"),
        ],
        "turn": [
            Step("first text", "Enter", "Begun", KEY_MS, "Go", [text("Begun ", "on").held(1)]),
            Step("queue a message", "Tab", "Later.*Ask for anything", typed="Later"),
            Step("interrupt", "C-c", "Interrupted"),
            Step("", "C-u", "Ask for anything", None),
            Step("long answer", "Enter", "Fin", LOAD_MS, "Say", [text(long_answer(size), "Fin")]),
            Step("resize on it", WIDEN, "─{130}"),
            Step("page up in it", "PPage", without("Fin")),
            enter(f"!seq {lines}", rf"│ {lines}\s.*exit 0", LOAD_MS)._replace(name="large output"),
            enter("/init", "Written", KEY_MS, text("Written")),
            enter("/goal Mend --until true", "Goal complete|Goal met", LOAD_MS),
            enter("/compact", "Context compacted", LOAD_MS, text("The fee was mended. " * 50)),
        ],
        "approval": [
            enter("/permissions", "Sandbox: ", None),
            Step(
                "set a permission",
                "Enter",
                without("esc close") + ".*asks first",
                typed="every edit",
            ),
            Step("approval appears", "Enter", "Type a letter", KEY_MS, "Serve", [SERVER, question]),
            Step("pick an answer", "y", "enter confirms", pause_s=QUESTION_PAUSE_S),
            Step("approve", "Enter", "pproved by you"),
            Step("", "", "Flat fee.*Type a number", None),
            Step("pick a choice", "1", "enter confirms", pause_s=QUESTION_PAUSE_S),
            Step("answer a question", "Enter", r"● ok"),
            *dialog("/processes", "Background processes.*sleep"),
            enter("/stop", "Stopped: "),
            Step("question appears", "Enter", "Type a number", KEY_MS, "Ask me", [question]),
        ],
    }


def cpu_ms(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return 1000 * sum(process.cpu_times()[:2])
    return 0


def matches(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern, re.DOTALL).search


async def run_case(home: Home, name: str) -> AsyncIterator[tuple[Step, float, float, float]]:
    """Yields each step with its wait, and the CPU time of the TUI and the daemon meanwhile."""
    server, root = home.server, home.server.home.parent
    fork = await home.client.fork_thread(home.thread, exclude_turns=True)
    await fork.leave()
    (root / "paste").write_text("\n".join(code(home.size)))
    command, env = (server.program, "resume", fork.id), server.env | {"EDITOR": "true"}
    async with on_screen(root / fork.id[:8], command, cwd=server.workspace, env=env) as screen:
        await screen.command("resize-window", "-y", "40")
        await screen.command("load-buffer", str(root / "paste"))
        await screen.shows(f"Answer {home.size.turns} ends")
        shell_pid = int(await screen.command("display", "-p", "#{pane_pid}"))
        (tui,) = psutil.Process(shell_pid).children()
        await asyncio.sleep(3 * PAUSE_S)
        for step in cases(home.size)[name]:
            server.model.queue(*step.replies)
            if step.typed:
                await screen.press("-l", step.typed)
                await screen.until(matches(rf"(❯|│|!|Find) @?{re.escape(step.typed)}"))
            await asyncio.sleep(step.pause_s)
            shows, before = matches(step.shows), await screen.text()
            check(not (step.target and shows(before)), f"{step.name} showed too early:\n{before}")
            used, start = (cpu_ms(tui), server.cpu_ms()), time.perf_counter()
            act = screen.command if step.keys in (PASTE, WIDEN) else screen.press
            await act(*step.keys.split())
            await screen.until(shows)
            if step.target:
                yield (
                    step,
                    ms_since(start),
                    max(0, cpu_ms(tui) - used[0]),
                    server.cpu_ms() - used[1],
                )
    await home.client.call(ThreadDelete(thread_id=fork.id))
    server.model.requests.clear()
    gc.collect()


async def report(homes: Sequence[Home], name: str, samples: int, table: Table) -> None:
    found = defaultdict(lambda: [[] for _ in homes])
    for _ in range(samples):
        for index, home in enumerate(homes):
            async for step, *figures in run_case(home, name):
                found[step.name, step.target][index].append(figures)
    for (step_name, target), runs in found.items():
        small, large = ([*map(median, zip(*each, strict=True))] for each in runs)
        cells = (f"{figure:,.0f}" for figure in (small[0], *large))
        table.add(name, step_name, *cells, value=max(small[0], large[0]), target=target)


NAMES = list(cases(SIZES["small"]))


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1, type=click.Choice(NAMES), metavar="[CASE]...")
@click.option("--samples", type=click.IntRange(1, 7), default=1, help="So many of each.")
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
def main(names: tuple[str, ...], samples: int, markdown: bool) -> None:
    """Time the TUI's commands and keys, or those of the cases named. It needs tmux.

    A figure is the median of its samples. The CPU times are those of the large home. Exits with 1
    if a wait in either home is over its target.
    """

    async def run() -> bool:
        async with AsyncExitStack() as stack:
            homes = [await fill(stack, size) for size in SIZES.values()]
            table = Table(COLUMNS, labels=2, markdown=markdown)
            for name in names or NAMES:
                await report(homes, name, samples, table)
        return table.missed

    gc.disable()  # A collection here would be charged to the TUI's wall time.
    missed = asyncio.run(run())
    click.echo("".join(f"\nThe {label} home has {size}." for label, size in SIZES.items()))
    click.echo(describe_machine())
    sys.exit(missed)


if __name__ == "__main__":
    main()
