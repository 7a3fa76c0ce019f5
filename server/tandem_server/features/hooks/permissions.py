"""Applies Claude Code's deny and ask rules about files and tools to each call.

Its rules about commands are among the turn's command rules instead.
"""

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import iglob
from itertools import islice
from urllib.parse import urlsplit

from tandem_protocol.items import DynamicToolCall
from tandem_server.agent.denied_files import denied_files
from tandem_server.agent.feature import CheckedCall, Objection, TurnPart
from tandem_server.agent.turn import Turn
from tandem_server.core.shell import commands_in, redirects_in
from tandem_server.core.shell_parser import EXPANSION, Word
from tandem_server.features.hooks.calls import CallView, files_reached, views_of, with_other_names
from tandem_server.policy.guard_files import ToolRule
from tandem_server.threads.feature import Feature
from tandem_server.threads.live import LiveThread

MAX_GLOB_MATCHES = 1000
# These programs show or copy the files that they are given.
_READERS = {"cat", "tac", "nl", "head", "tail", "less", "more", "bat", "sed", "awk", "cut", "sort"}
_READERS |= {"uniq", "grep", "egrep", "rg", "jq", "yq", "diff", "strings", "xxd", "od", "hexdump"}
_READERS |= {"base64", "cp"}
# The first operand of these is a pattern or a script.
_SCRIPTED = {"grep", "egrep", "rg", "sed", "awk", "jq", "yq"}
_WRITERS = {"tee", "mv", "truncate", "touch"}


class TurnPermissions(TurnPart):
    """Refuses a call that a deny rule covers, and has a human asked for an ask rule."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._guards = turn.setup.guards

    async def on_start(self) -> None:
        """Has the secrets in denied files masked, since a search would print them."""
        project = self._turn.project
        if globs := await asyncio.to_thread(self._guards.unreadable, project, "forbid", "ask"):
            files = denied_files(str(project.root), globs)
            await asyncio.to_thread(files.refresh)
            self._turn.workspace.secrets.add(files.secrets, readable=False)

    async def before_call(self, call: CheckedCall) -> Objection | None:
        rules = await asyncio.to_thread(lambda: list(self._matching(call)))
        if denying := next((rule for rule in rules if rule.decision == "forbid"), None):
            reason = f"A rule forbids it: {denying}."
            refusal = f"Refused, and nothing ran. {reason} Do not work around that."
            return Objection("rule", reason, refusal, shown=reason)
        return Objection("rule", f"A rule asks about it: {rules[0]}.") if rules else None

    def _matching(self, call: CheckedCall) -> Iterator[ToolRule]:
        cwd = self._turn.authority.workspace
        # The item has a URL as it will be fetched, with its host in ASCII.
        shown = call.item.arguments if isinstance(call.item, DynamicToolCall) else {}
        views = views_of(call.name, shown if call.name == "web_fetch" else call.arguments, cwd)
        for view in with_other_names(views, files_reached(call, self._turn.workspace)):
            yield from (rule for rule in self._guards.tool_rules if _is_about(rule, view))
            for access, path in self._files(view, cwd):
                if rule := self._guards.rule_for(access, path, self._turn.project):
                    yield rule

    def _files(self, view: CallView, cwd: str) -> Iterator[tuple[str, str]]:
        """Yields each file that the call names, after "Read" or "Edit"."""
        if "Bash" in view.names:
            folder = os.path.join(cwd, view.tool_input.get("workdir") or "")
            for access, path in _files_in(
                view.tool_input["command"], folder, self._guards.user_home
            ):
                slash = "/" * os.path.isdir(path)
                yield access, os.path.normpath(path) + slash
                yield access, os.path.realpath(path) + slash
        elif "Read" in view.names or "Edit" in view.names or "Write" in view.names:
            yield "Read" if "Read" in view.names else "Edit", view.tool_input["file_path"]


def _is_about(rule: ToolRule, view: CallView) -> bool:
    """Tests a rule that is not about a path."""
    if not any(map(rule.names, (*view.names, "Edit") if "Write" in view.names else view.names)):
        return False
    if not rule.pattern:
        return True
    pattern = rule.pattern.lower()
    if "WebFetch" in view.names:
        url = str(view.tool_input.get("url")).strip().lower()
        try:
            host = (urlsplit(url if "//" in url else f"//{url}").hostname or "").rstrip(".")
        except ValueError:
            return True
        wanted = pattern.removeprefix("domain:").strip().rstrip(".")
        with suppress(UnicodeError):
            wanted = wanted.encode("idna").decode()
        return fnmatchcase(host, wanted)
    role = str(view.tool_input.get("role")).lower()
    return "Agent" in view.names and fnmatchcase(
        role, {"explore": "explorer"}.get(pattern, pattern)
    )


def _files_in(line: str, cwd: str, home: str) -> Iterator[tuple[str, str]]:
    """Yields the files that a command line is seen to read or change."""
    folders = [cwd]
    for command in commands_in(line):
        if not command.words:
            continue
        program, *rest = command.words
        name = program.as_program().text
        operands = [word for word in rest if not word.text.startswith("-")]
        writes = name in _WRITERS or (name == "sed" and any(w.text[:2] == "-i" for w in rest))
        if name == "cd" and operands:
            folders += islice(_paths(operands[0], folders[-1], home), 1)
        elif writes or name in _READERS:
            for word in operands[name in _SCRIPTED :]:
                access = "Edit" if writes or (name == "cp" and word is operands[-1]) else "Read"
                for folder in {cwd, folders[-1]}:
                    yield from ((access, path) for path in _paths(word, folder, home))
    for target, is_written in redirects_in(line):
        for folder in {cwd, folders[-1]}:
            for path in _paths(Word(target), folder, home):
                yield "Edit" if is_written else "Read", path


def _paths(word: Word, cwd: str, home: str) -> Iterator[str]:
    """Yields the paths that a command's word may name.

    A word that begins with a variable is taken to start in the user's home, as most do.
    """
    text = re.sub(rf"\A(~|\$HOME|{re.escape(EXPANSION)})(?=/)", lambda _: home, word.text)
    if "\0" not in text:
        yield os.path.join(cwd, text)
        if not word.known:
            matches = islice(iglob(text, root_dir=cwd), MAX_GLOB_MATCHES)
            yield from (os.path.join(cwd, each) for each in matches)


class PermissionsFeature(Feature):
    """Guards every turn that has such rules."""

    serves_tasks = True
    serves_subagents = True

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        return TurnPermissions(turn) if turn.setup.guards.tool_rules else None
