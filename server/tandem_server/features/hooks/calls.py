"""Shows a tool call as hooks written for other agents expect it, and tests their conditions."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from tandem_protocol.items import APPLY_PROPOSAL_TOOL, APPLY_WORKTREE_TOOL, FileChange
from tandem_server.agent.feature import CheckedCall
from tandem_server.core.conversation import CLAUDE_NAMES
from tandem_server.core.errors import TandemError
from tandem_server.core.shell import commands_in
from tandem_server.core.shell_parser import EXPANSION
from tandem_server.features.hooks.config import Hook
from tandem_server.policy.guard_files import ToolRule
from tandem_server.policy.rules import fits, spellings
from tandem_server.workspace.checkpoints.restore import is_same_file
from tandem_server.workspace.patch import BEGIN, END, MOVE, Hunk, Section, parse_patch
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.text import bare_lines

PATCH = "apply_patch"
READ_TOOLS = ("read_file", "find_symbol")
# A file that no name of the call is seen to lead to is shown with this many of its changes.
MAX_GUESSED_VIEWS = 10


class RuleFolders(Struct, frozen=True):
    """The folders that a path in a hook's `if` may start from."""

    cwd: str
    project: str
    home: str


class CallView(Struct, frozen=True):
    """One call as a hook is shown it. A patch has a view for each of its files."""

    # What a matcher may call it, the most usual first.
    names: tuple[str, ...]
    tool_input: Mapping[str, Any]

    def name_for(self, hook: Hook) -> str | None:
        """Returns the name under which the hook's matcher selects this call, if it does."""
        matching = [name for name in self.names if hook.matches(name)]
        if PATCH in matching and PATCH in hook.matcher:
            return PATCH
        return matching[0] if matching else None

    def meets(self, condition: ToolRule, folders: RuleFolders) -> bool:
        """Returns True if a hook's `if` selects this call, or if that cannot be told."""
        names = (*self.names, "Edit") if "Write" in self.names else self.names
        if not any(map(condition.names, names)):
            return False
        if condition.pattern in ("", "*"):
            return True
        if "Bash" in names:
            return _may_run(condition.pattern, self.tool_input["command"])
        if "Read" in names or "Edit" in names:
            path = self.tool_input["file_path"]
            return condition.covers(path, folders.cwd, folders.project, folders.home)
        return True


def _may_run(pattern: str, line: str) -> bool:
    """Returns True if any command in the line fits the pattern, in which only `*` is special."""
    has_arguments = " " in pattern.removesuffix(":*").removesuffix(" *")
    texts = {line.strip()}
    for command in commands_in(line):
        if not command.words:
            continue
        program, *rest = command.words
        # An expansion could become the very words that the pattern asks for.
        if not program.known or (has_arguments and any(EXPANSION in word.text for word in rest)):
            return True
        texts |= spellings(command.words)
    return any(fits(pattern, text) for text in texts)


def views_of(tool: str, arguments: Mapping[str, Any], cwd: str) -> list[CallView]:
    """Returns the views of a call whose arguments have passed the tool's check.

    It reads the disk.
    """
    match tool:
        case "exec_command":
            shell = {"command": arguments["cmd"], "description": arguments.get("justification", "")}
            return [CallView(("Bash", tool), {**arguments, **shell})]
        case "write_stdin" if arguments.get("chars"):
            return [CallView(("Bash", tool), {**arguments, "command": arguments["chars"]})]
        case "read_file" | "find_symbol":
            paths = _paths(arguments["path"], cwd)
            return [CallView(("Read", tool), {**arguments, "file_path": path}) for path in paths]
        case "write_file":
            section = Section("add", arguments["path"], arguments["content"])
            return [*_change(section, ("Write", PATCH, tool), arguments, cwd)]
        case "edit_file":
            old, new = arguments["old_text"], arguments["new_text"]
            rows = [("-", line) for line in bare_lines(old)] + [("+", n) for n in bare_lines(new)]
            section = Section("update", arguments["path"], hunks=[Hunk(rows=rows)])
            exact = {**arguments, "old_string": old, "new_string": new}
            return [*_change(section, ("Edit", "MultiEdit", PATCH, tool), exact, cwd)]
        case "apply_patch":
            views: list[CallView] = []
            for each in parse_patch(arguments["input"]):
                names = ("Write", "Edit") if each.kind == "add" else ("Edit", "Write")
                views += _change(each, (*names, "MultiEdit", PATCH), {}, cwd)
            return views
        case _ if tool in (APPLY_WORKTREE_TOOL, APPLY_PROPOSAL_TOOL):
            editing = ("Edit", "Write", "MultiEdit", PATCH, tool)
            sections = (_section(**each) for each in arguments["changes"])
            return [view for each in sections for view in _change(each, editing, {}, cwd)]
        case _:
            return [CallView((tool, *CLAUDE_NAMES.get(tool, ())), arguments)]


def files_reached(call: CheckedCall, workspace: Workspace) -> list[str]:
    """Returns the real paths of the files that a call reads or changes. It reads the disk."""
    if isinstance(call.item, FileChange):
        return [p for each in call.item.changes for p in (each.path, each.kind.move_path) if p]
    if call.name in READ_TOOLS:
        with suppress(TandemError):
            return [str(workspace.resolve(call.arguments["path"]))]
    return []


def with_other_names(views: list[CallView], reached: Sequence[str]) -> list[CallView]:
    """Adds a view for each file that the call reaches without naming it. It reads the disk.

    That is a hard link, or where a link in the sandbox's temp folder leads.
    """
    named = {path: view for view in views if (path := view.tool_input.get("file_path"))}
    added = []
    for path in (each for each in reached if each not in named):
        same = [view for name, view in named.items() if is_same_file(Path(name), Path(path))]
        for view in same or list(named.values())[:MAX_GUESSED_VIEWS]:
            added.append(CallView(view.names, {**view.tool_input, "file_path": path}))
    return views + added


def _section(path: str, kind: Literal["add", "delete", "update"], diff: str) -> Section:
    if kind != "update":
        return Section(kind, path, diff if kind == "add" else "")
    rows = [(line[0], line[1:]) for line in bare_lines(diff) if line.startswith((" ", "+", "-"))]
    return Section(kind, path, hunks=[Hunk(rows=rows)])


def _paths(name: str, cwd: str) -> list[str]:
    """Returns a file's absolute path, and also its real path if a link leads to it."""
    path = os.path.join(cwd, name)
    return list(dict.fromkeys((os.path.normpath(path), os.path.realpath(path))))


def _change(
    section: Section, names: tuple[str, ...], given: Mapping[str, Any], cwd: str
) -> Iterator[CallView]:
    rows = [row for hunk in section.hunks for row in hunk.rows]
    new = section.content or "\n".join(text for mark, text in rows if mark != "-")
    old = "\n".join(text for mark, text in rows if mark != "+")
    fields = {"command": _patch(section), "content": new, "old_string": old, "new_string": new}
    for name in filter(None, (section.path, section.move_to)):
        for path in _paths(name, cwd):
            yield CallView(names, {**fields, **given, "file_path": path})


def _patch(section: Section) -> str:
    lines = [BEGIN, f"*** {section.kind.title()} File: {section.path}"]
    lines += [f"{MOVE} {section.move_to}"] if section.move_to else []
    lines += (f"+{line}" for line in bare_lines(section.content))
    for hunk in section.hunks:
        lines += [f"@@ {anchor}" for anchor in hunk.anchors] or ["@@"]
        lines += (mark + text for mark, text in hunk.rows)
    return "\n".join((*lines, END))
