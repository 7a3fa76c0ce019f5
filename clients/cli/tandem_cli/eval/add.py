"""Defines `tandem eval add`, which freezes a past turn as a task of a suite."""

import os
import re
import shlex
import shutil
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import click
import tomlkit

from tandem_cli.eval.attempts import interruptibly
from tandem_cli.eval.checks import Checker
from tandem_cli.eval.suite import EVERYTHING, BadInput, load_suite
from tandem_cli.owner import owner
from tandem_protocol.methods.blame import ExportedTurn, TurnExport
from tandem_sdk.display import counted, one_line
from tandem_sdk.flags import complete_thread
from tandem_sdk.lookup import find_thread, last_thread
from tandem_sdk.terminal import note, say
from tandem_sdk.testing.rig import Rig, with_hidden_paths

NAME = re.compile(r"\w[\w.-]{0,63}")
NAME_WORDS = 5
MAX_HIDDEN_FILES = 50
# A file that the check names, and that has such a name, judges the work and is no part of it.
JUDGE = re.compile(r"(?<![a-z])(check(s|er)?|verify|validate|grader?|smoke)(?![a-z])", re.I)


@click.command()
@click.argument("suite", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option(
    "--thread",
    metavar="THREAD",
    shell_complete=complete_thread,
    help="By default, this folder's newest thread.",
)
@click.option("--turn", metavar="ID", help="By default, the newest turn that changed files.")
@click.option("--check", required=True, metavar="COMMAND", help="It must exit with 0 once solved.")
@click.option("--name", help="The task's folder. By default it comes from the prompt.")
@click.option("--prompt", help="Ask this in place of the turn's own message.")
@click.option(
    "--tests",
    multiple=True,
    metavar="GLOB",
    help="The files that judge the work. By default, those named like tests.",
)
@click.option(
    "--check-timeout", default=60.0, type=click.FloatRange(1, 600), metavar="SECONDS", help="60."
)
def add(
    suite: Path,
    thread: str | None,
    turn: str | None,
    check: str,
    name: str | None,
    prompt: str | None,
    tests: tuple[str, ...],
    check_timeout: float,
) -> None:
    """Freeze a past turn as a task in the folder SUITE: its starting files, prompt and check.

    The task is kept only if the check, in the sandbox, fails before the turn and passes after it.
    Secrets are left out. Tests that the turn wrote are kept from the agent, and judge its work.
    """
    if not check.strip():
        raise click.UsageError('--check needs a command, as in: --check "pytest -q"')
    if name is not None and not NAME.fullmatch(name):
        raise click.UsageError("--name takes up to 64 letters, digits, dots and dashes.")
    if name and (suite / name).exists():
        raise BadInput(f"{suite / name} exists. Give another --name.")
    if (suite / "task.toml").exists():
        raise BadInput(f"{suite} is one task. Give the folder that holds it.")

    async def freeze(draft: Path) -> tuple[ExportedTurn, str, list[str]]:
        async with owner() as client:
            if thread is None:
                thread_id = await last_thread(client, os.getcwd(), scripts=True)
            else:
                thread_id = await find_thread(client, thread)
            request = TurnExport(thread_id=thread_id, turn_id=turn, folder=str(draft))
            exported = await client.call(request)
        for sentence in exported.notes:
            note(sentence, fg="yellow")
        if not (asked := (prompt or exported.prompt).strip()):
            raise BadInput(f"Turn {exported.turn_id} has no message. Give one with --prompt.")
        judges = _judges(exported, draft, check, tests)
        spec = {"prompt": asked, "editable": EVERYTHING, "check": check}
        values = spec | {"check_timeout_s": check_timeout} | _lay_out(exported, draft, judges)
        origin = f"# From turn {exported.turn_id} of thread {thread_id}.\n"
        (draft / "task.toml").write_text(origin + tomlkit.dumps(values), "utf-8")
        await _verify(draft, exported.turn_id)
        return exported, asked, sorted(judges.intersection(exported.changed))

    with tempfile.TemporaryDirectory(prefix="tandem-task-") as scratch:
        exported, asked, written = interruptibly(freeze(draft := Path(scratch).resolve() / "task"))
        suite.mkdir(parents=True, exist_ok=True)
        folder = shutil.move(draft, suite / (name or _free_name(suite, asked)))
    say(one_line(f"Added {folder}, from turn {exported.turn_id}."), bold=True)
    say("The check fails before the turn, and passes after it.")
    if written:
        say(
            f"The turn wrote {counted(len(written), 'test file')}, which the agent will not see. "
            "See that the prompt names whatever they call."
        )
    say(f"To run it: tandem eval {shlex.quote(str(suite))} -n 5 --against MODEL")


def _judges(turn: ExportedTurn, draft: Path, check: str, globs: tuple[str, ...]) -> set[str]:
    """Returns the files that the check gets as the turn left them, whatever the agent does."""
    start = draft / "start"
    files = {str(p.relative_to(start)) for p in start.rglob("*") if p.is_file()} | {*turn.changed}
    if globs:
        patterns = [
            each.removeprefix("./").rstrip("/") + end for each in globs for end in ("", "/*")
        ]
        return {name for name in files if any(fnmatchcase(name, each) for each in patterns)}
    named = {os.path.normpath(word) for word in re.findall(r"[\w./-]+", check)}
    return files & {*turn.tests, *filter(JUDGE.search, named)}


def _lay_out(turn: ExportedTurn, draft: Path, judges: set[str]) -> dict[str, object]:
    """Splits the turn's work into `check/` and `fix/`, and returns the keys that follow from it."""
    deleted = [name for name in turn.deleted if name not in judges]
    if not (work := [name for name in turn.changed if name not in judges] + deleted):
        if turn.changed or turn.deleted:
            raise BadInput(
                f"Turn {turn.turn_id} changed only tests, which leaves nothing to solve. Choose "
                "another with --turn, or say which files judge the work with --tests."
            )
        raise BadInput(f"Turn {turn.turn_id} changed no file that a task can hold. See --turn.")
    fix = (draft / "changed").rename(draft / "fix")
    for name in judges:
        first, last, kept = draft / "start" / name, fix / name, draft / "check" / name
        if name in turn.deleted:  # It would fail a right answer, which need not think to delete it.
            first.unlink()
            continue
        kept.parent.mkdir(parents=True, exist_ok=True)
        if last.is_file():
            last.rename(kept)
        else:
            shutil.copy(first, kept)
    # The project itself holds the answer by now.
    answers = [*work, *sorted(judges.intersection(turn.changed))][:MAX_HIDDEN_FILES]
    top = Path(turn.workspace)
    histories = [git for up in (top, *top.parents) if (git := up / ".git").exists()]
    paths = (*histories[:1], *(top / name for name in answers))
    hidden = [str(path) for path in paths if os.pathsep not in str(path)]
    return {"hidden": hidden} | ({"fix_deletes": deleted} if deleted else {})


async def _verify(draft: Path, turn_id: str) -> None:
    suite = load_suite(str(draft))
    async with Rig(env=with_hidden_paths(os.environ, *suite.private)) as rig:
        if fault := await Checker(rig).verify(suite.tasks[0]):
            raise click.ClickException(
                f"No task was added, with turn {turn_id} as the fix. {one_line(fault)}\n"
                "Give a --check that tells before from after, or another --turn. It runs in a "
                "copy, with no network, secrets or ignored files."
            )


def _free_name(suite: Path, prompt: str) -> str:
    stem = "-".join(re.findall(r"\w+", prompt.lower())[:NAME_WORDS])[:48] or "task"
    name, number = stem, 1
    while os.path.lexists(suite / name):
        number += 1
        name = f"{stem}-{number}"
    return name
