"""Offers commands after `/`, files after `@` and skills after `$`."""

import asyncio
import heapq
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tandem_protocol.methods.extensions import (
    CUSTOM_PREFIX,
    CommandList,
    Extension,
    ExtensionList,
    ListedCommand,
)
from tandem_sdk import SdkError
from tandem_sdk.display import one_line, visible
from tandem_tui.composer.outbox import is_shell
from tandem_tui.session import Session
from tandem_tui.slash.table import ALIASES, COMMANDS, advice_for, find_command
from tandem_tui.widgets.controls import Entry, Menu

MAX_FILES = 100_000
MAX_MATCHES = 50
# Of the paths that only contain the letters in order, this many of the shortest are ranked.
MAX_RANKED = 2000


def project_files(cwd: str) -> list[str]:
    """Lists the project's files, and its folders with a final slash. It blocks.

    It reads the ignore files itself, since git could run a project's code.
    """
    import rignore

    walk = rignore.walk(
        Path(cwd), ignore_hidden=False, require_git=False, additional_ignores=[".git"]
    )
    skip = len(cwd.rstrip("/")) + 1
    found = (
        str(path)[skip:] + ("/" if os.path.isdir(path) else "") for path in islice(walk, MAX_FILES)
    )
    return [path for path in found if path != "/"]


def matching(files: list[str], query: str) -> list[str]:
    """Returns the paths that contain the query, with names that start with it first.

    If there are none, it returns the paths that contain its letters in order, best fit first.
    """
    query = query.lower()
    if found := [path for path in files if query in path.lower()]:
        return heapq.nsmallest(
            MAX_MATCHES, found, key=lambda p: (not _name(p).startswith(query), len(p), p)
        )
    scattered = re.compile("".join(f"[^{c}]*+{c}" for c in map(re.escape, query)))
    found = heapq.nsmallest(MAX_RANKED, (p for p in files if scattered.match(p.lower())), key=len)
    return heapq.nsmallest(MAX_MATCHES, found, key=lambda path: _rank(path, query))


def _name(path: str) -> str:
    return path.removesuffix("/").rpartition("/")[2].lower()


def _rank(path: str, query: str) -> tuple[bool, int, int]:
    """Ranks a path for a query such as `tuiapp`, which is a part of its folder and then its name.

    A folder that holds that part in one piece goes first, and then the name with the least left.
    """
    name = _name(path)
    folder, stem = path.lower().removesuffix("/").removesuffix(name), name.partition(".")[0]
    for cut in range(len(query)):
        head, tail = query[:cut].rstrip("/"), query[cut:]
        if tail in name and head in folder:
            return False, max(0, len(stem) - len(tail)), len(path)
    return True, 0, len(path)


def matching_commands(query: str, custom: Mapping[str, ListedCommand]) -> list[Entry[str]]:
    """Returns the commands that fit. Other names are offered once typed whole, or if none fits."""
    if advice_for(query) and not find_command(query) and query not in custom:
        return []  # Enter must give the advice, and not run a command with a similar name.
    names = [name for name in (*COMMANDS, *custom) if query in name]
    aliases = (each for each in ALIASES if each not in custom)
    names += [each for each in aliases if each == query or (not names and each.startswith(query))]
    names.sort(key=lambda name: (name != query, f":{query}" not in f":{name}"))
    entries = []
    for name in names:
        if listed := custom.get(name):
            usage = one_line(f"/{name} {listed.hint}")
            entries.append(Entry(f"/{name} ", usage, one_line(listed.description)))
        elif each := find_command(name):
            entries.append(Entry(f"/{name} ", each.usage.replace(each.name, name, 1), each.help))
    return entries


def mention(path: str) -> str:
    return f'@"{path}" ' if " " in path else f"@{path} "


COMMAND = re.compile(r"/[\w.:-]*")
FILE = re.compile(r"(?<!\S)@\S{0,200}$")
SKILL = re.compile(r"(?<!\S)\$[\w:.-]{0,100}$")


class Completions(Menu[str]):
    """The menu of completions. An entry's value replaces `word`, which ends at the cursor."""

    def __init__(self, session: Session, accept: Callable[[], object]) -> None:
        super().__init__(rows=7)
        self.session = session
        self._accept = accept
        self.word = ""
        # The files are listed again for each `@`.
        self._files: list[str] | None = None
        self._skills: list[Extension] = []
        # The commands that the daemon expands, by the name that calls each here.
        self.custom: dict[str, ListedCommand] = {}

    def complete(self, draft: str, before_cursor: str) -> None:
        if draft == before_cursor and COMMAND.fullmatch(draft):
            word = draft
        else:
            skill = None if is_shell(draft) else SKILL.search(before_cursor)
            word = match[0] if (match := FILE.search(before_cursor) or skill) else ""
        if word == self.word:
            return
        if word.startswith("@") and not self.word.startswith("@"):
            self._files = None
            self.run_worker(self._list_files(), exclusive=True)
        elif word.startswith("$") and not self.word.startswith("$"):
            self._skills = []
            self.run_worker(self._list_skills(), exclusive=True)
        elif word.startswith("/") and not self.word.startswith("/"):
            self.run_worker(self.list_commands(), exclusive=True)
        self.word = word
        self._offer()

    async def _list_files(self) -> None:
        await self.session.opened.wait()
        files = await asyncio.to_thread(project_files, self.session.cwd)
        self._files = [path for path in files if visible(path) == path and "\n" not in path]
        self._offer()

    async def list_commands(self) -> None:
        session = self.session
        await session.opened.wait()
        # The files' commands come first, since the thread's list waits for MCP servers to start.
        for thread_id in (None, session.thread.id):
            with suppress(SdkError):
                request = CommandList(cwd=session.cwd, thread_id=thread_id)
                found = (await session.client.connection.call(request)).data
                custom = {} if thread_id else dict(self.custom)
                custom |= {CUSTOM_PREFIX * (c.name in COMMANDS) + c.name: c for c in found}
                if custom != self.custom:
                    self.custom = custom
                    self._offer()

    def is_custom(self, name: str) -> bool:
        """Returns True if the name calls a custom command.

        A command in a subfolder also answers to its file's name, unless one of ours has that.
        """
        short = not find_command(name) and any(each.endswith(f":{name}") for each in self.custom)
        return short or (name not in COMMANDS and name in map(str.lower, self.custom))

    async def _list_skills(self) -> None:
        session = self.session
        await session.opened.wait()
        with suppress(SdkError):
            found = (await session.client.connection.call(ExtensionList(cwd=session.cwd))).data
            usable = (each for each in found if each.on and SKILL.fullmatch(f"${each.name}"))
            self._skills = [each for each in usable if each.kind == "skill"]
            self._offer()

    def _offer(self) -> None:
        query = self.word[1:]
        if self.word.startswith("/"):
            self.offer(matching_commands(query, self.custom))
        elif self.word.startswith("$"):
            # Only a name's start matches, so that `$HOME` or `$5` in a message offers no skill.
            skills = [each for each in self._skills if each.name.startswith(query)]
            skills.sort(key=lambda each: each.name)
            self.offer([Entry(f"${s.name} ", s.name, one_line(s.detail)) for s in skills])
        elif self.word:
            self.offer([Entry(mention(path), path) for path in matching(self._files or [], query)])
        else:
            self.offer([])

    def on_menu_clicked(self) -> None:
        self._accept()
