"""Runs the configured checks on the files that an edit has changed."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from tandem_protocol.items import FileChange
from tandem_protocol.methods.extensions import Extension, Extensions
from tandem_server.agent.commands import launch_of, with_files_withheld
from tandem_server.agent.feature import CheckedCall, TurnPart
from tandem_server.agent.overwrites import own_changes
from tandem_server.agent.setup import Setup
from tandem_server.agent.tool import ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.config import Check
from tandem_server.core.conversation import ToolResult
from tandem_server.core.errors import TandemError
from tandem_server.core.globs import path_matcher
from tandem_server.core.text import marked
from tandem_server.sandbox.batch import run_to_end
from tandem_server.threads.feature import Feature
from tandem_server.threads.live import LiveThread

FINDINGS_BYTES = 8000


async def run_checks(turn: Turn, edit: FileChange) -> list[str]:
    """Runs the checks that match an edit's files, and returns what each failed one said."""
    root = Path(turn.authority.workspace)
    kept = (each.kind.move_path or each.path for each in edit.changes if each.kind.type != "delete")
    paths = [str(path.relative_to(root)) for path in map(Path, kept) if path.is_relative_to(root)]
    findings = []
    for check in turn.config.checks:
        # With `./`, no file's name reads as an option.
        if matched := [f"./{path}" for path in _matching(turn, check, paths)]:
            command = check.command.replace("{files}", shlex.join(matched))
            if finding := await _run(turn, command, check.timeout_s):
                findings.append(marked("check", f"$ {command}\n{finding}"))
    return findings


def _matching(turn: Turn, check: Check, paths: list[str]) -> list[str]:
    try:
        return list(filter(path_matcher(*check.files), paths))
    except ValueError as error:
        turn.warn_once(f"The check `{check.command}` did not run: correct its files. {error}")
        return []


async def _run(turn: Turn, command: str, timeout_s: float) -> str | None:
    authority = turn.authority
    launch = launch_of(
        turn.config, turn.command_env, command, Path(authority.workspace), False, authority
    )
    variables = turn.setup.guards.variables_for(authority)
    launch = replace(launch, owner=turn.terminals.owner_for(turn.id), variables=variables)
    try:
        launch = await with_files_withheld(turn, launch)
        code, output = await run_to_end(turn.terminals.processes, launch, timeout_s, FINDINGS_BYTES)
    except TandemError as error:
        turn.warn_once(f"The check `{command}` could not start. {error}")
        return None
    if code is None:
        return f"Stopped after {timeout_s:g} s.\n{output}"
    return f"Exit code {code}.\n{output}" if code else None


class EditChecks(TurnPart):
    """Adds what failed checks say to the result of each edit."""

    writes_after_edits = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def amend_output(self, call: CheckedCall, output: ToolOutput) -> ToolOutput:
        if not isinstance(call.item, FileChange):
            return output
        async with own_changes(self._turn):
            findings = await run_checks(self._turn, call.item)
        return replace(output, result=ToolResult(text="\n".join([output.result.text, *findings])))


class ChecksFeature(Feature):
    """Runs the `[[checks]]` of a turn's config."""

    serves_subagents = True

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        return EditChecks(turn) if turn.config.checks else None

    async def list_extensions(self, setup: Setup, start: bool) -> Extensions:
        rows = [
            Extension(
                kind="check",
                name=", ".join(each.files),
                source="config.toml",
                on=True,
                detail=each.command,
            )
            for each in setup.config.checks
        ]
        return Extensions(data=rows, warnings=[])
