"""Follows what a goal's turns do to its tests, and to the files that its check names.

It compares contents before and after the model works, so it sees edits and commands alike, and
leaves out what the check itself writes and what a person changes between the goal's turns.
"""

import asyncio
import hashlib
import os
import re
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path, PurePath

import orjson

from tandem_protocol.goals import Goal
from tandem_protocol.text import first_few
from tandem_server.agent.turn import Turn
from tandem_server.core.check_commands import (
    ANSWER_WORDS,
    checks_in,
    is_test,
    may_write,
    path_words,
)
from tandem_server.core.errors import TandemError
from tandem_server.core.runner_files import is_runner_program, is_runner_setting
from tandem_server.core.shell import commands_in
from tandem_server.features.goals.inventory import holds_tests, inventory_of, is_listed, lost_tests
from tandem_server.ledger import records as r
from tandem_server.ledger.state import ThreadState
from tandem_server.workspace.files import open_file

# Stands for the contents of a compiled program, which differ after each build.
BINARY = "binary"
# A larger file is known by its size and the time of its last change.
MAX_HASHED_BYTES = 4 << 20
MAX_SHOWN = 10
HOW_TO_ALLOW = "If that is meant, set the goal with --allow-test-removal."
HOW_TO_ALLOW_EDITS = (
    "If that is meant, set the goal with the file's folder in the check, or --allow-test-removal."
)

CHECK_WORDS = frozenset(
    {"check", "checks", "checker", "verify", "validate", "grade", "grader", "smoke", "ci", "lint"}
)
# These examine the files that they are given, and do not run them.
READERS = frozenset(
    {"ruff", "mypy", "pyright", "flake8", "pylint", "black", "isort", "py_compile", "shellcheck"}
    | {"eslint", "prettier", "tsc", "biome", "gofmt", "rustfmt", "rubocop", "clang-format"}
    | {"grep", "rg", "cat", "head", "tail", "wc", "jq", "ls", "tee", "rm", "diff", "cmp"}
)
SHELLS = frozenset({"sh", "bash", "zsh", "dash", "source", "."})
OUTPUT_SUFFIXES = (".log", ".out", ".txt", ".xml", ".html", ".csv", ".md")
# What is in these is made by a build or an install, and changes whenever the source does.
BUILT_FOLDERS = frozenset({"build", "dist", "target", "out", "node_modules", "venv", "__pycache__"})
# The files that say what these programs run, although the check does not name them.
DEFINITIONS = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile", "Justfile"),
    "pytest": ("pytest.ini", "pyproject.toml", "setup.cfg", "tox.ini"),
    "tox": ("tox.ini",),
    **dict.fromkeys(("npm", "pnpm", "yarn"), ("package.json",)),
}


class CheckFiles:
    """Watches the files during one turn.

    The changes of the goal's earlier turns come from the ledger.
    """

    def __init__(self, turn: Turn, goal: Goal) -> None:
        self._turn, self._goal = turn, goal
        # The model has left a process running, so a later change to a judge counts as its own.
        self.unsettled = False
        self._named: dict[str, bool] = {}
        self._digests: dict[tuple[object, ...], str] = {}
        # The contents of tests and of runners' settings, by digest. Only changed ones are parsed.
        self._texts: dict[str, str] = {}

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Records how the files change while the model works inside this block."""
        turn, goal = self._turn, self._goal
        self._named = await asyncio.to_thread(
            named_files, goal.check or "", goal.objective, turn.authority.workspace
        )
        self._named |= await asyncio.to_thread(self._installed_runners)
        earlier = _latest(turn.ledger.state)
        changes = earlier.changes if earlier else {}
        before = await asyncio.to_thread(self._scan)
        # After a crash, or beside a process that ran on, what was noted then still stands.
        if earlier and earlier.tests:
            before = await asyncio.to_thread(self._recall, earlier.tests, before)
        before |= (earlier and earlier.before) or {}
        named = {path: digest for path, digest in before.items() if path in self._named}
        tests = await asyncio.to_thread(self._store, before)
        turn.ledger.record(
            r.CheckFilesSeen(turn=turn.id, before=named, tests=tests, changes=changes)
        )
        try:
            yield
        finally:
            self.unsettled = bool(turn.terminals.running())
            after = await asyncio.to_thread(self._scan)
            changes = await asyncio.to_thread(lambda: dict(self._compared(before, after, changes)))
            judges = {path: digest for path, digest in after.items() if self._named.get(path)}
            noted = judges if self.unsettled else None
            turn.ledger.note(r.CheckFilesSeen(turn=turn.id, before=noted, changes=changes))

    async def look_again(self) -> None:
        """Records what a process of the model's has done to the judges while the check ran."""
        if self.unsettled:
            async with self.watching():
                pass

    def _compared(
        self, before: dict[str, str], after: dict[str, str], earlier: dict[str, r.CheckFile]
    ) -> Iterator[tuple[str, r.CheckFile]]:
        def at_start(path: str) -> str | None:
            return earlier[path].was if path in earlier else before.get(path)

        # Settings can only turn off tests if the goal began with some.
        had_tests = any(holds_tests(path) and at_start(path) for path in {*before, *earlier})
        folders = tuple(f"{path}/" for path in self._named)
        for path in sorted({*before, *after, *earlier}):
            if (was := at_start(path)) == (now := after.get(path)):
                continue
            file = r.CheckFile(was=was, now=now, judges=self._named.get(path, False))
            file.checked = path.startswith(folders)
            if had_tests:
                file.had = earlier[path].had if path in earlier else self._inventory(path, was)
                file.has = self._inventory(path, now)
            yield path, file

    def _inventory(self, path: str, digest: str | None) -> r.Inventory | None:
        if digest is None or not is_listed(path):
            return None
        if is_runner_program(path):  # A new one may be run in place of the real program.
            return r.Inventory(switches=[path])
        if not (holds_tests(path) or self._may_steer_check(path)):
            return None
        return inventory_of(path, self._texts.get(digest, ""))

    def _may_steer_check(self, path: str) -> bool:
        """Tells whether the check may read these settings, as `pytest` does not read a Makefile."""
        check = self._goal.check or ""
        runners = [each.name for each in checks_in(check) if each.kind == "test"]
        if not runners or may_write(check):  # It runs something unknown, which may read any.
            return True
        return any(is_runner_setting(path, name) for name in runners)

    def _installed_runners(self) -> dict[str, bool]:
        """Returns the check's programs that the workspace holds, as in its virtualenv."""
        root, search = self._turn.authority.workspace, self._turn.command_env.get("PATH")
        names = (each.name.partition(" ")[0] for each in checks_in(self._goal.check or ""))
        found = (shutil.which(name, path=search) or "" for name in names if "/" not in name)
        return {os.path.relpath(path, root): True for path in found if path.startswith(f"{root}/")}

    def _store(self, files: dict[str, str]) -> str | None:
        """Keeps the tests as they are before the model works, and returns their id in the store."""
        listed = {p: (d, self._texts.get(d, "")) for p, d in files.items() if is_listed(p)}
        store = self._turn.services.checkpoints.store
        with suppress(OSError), store.locked():
            name = store.put(orjson.dumps(listed, option=orjson.OPT_SORT_KEYS))
            store.keep(self._turn.thread_id, "blob", [name])
            return name
        return None

    def _recall(self, name: str, files: dict[str, str]) -> dict[str, str]:
        """Returns the files with the tests as `_store` kept them, unless those have expired."""
        try:
            listed = orjson.loads(self._turn.services.checkpoints.store.get(name))
        except TandemError:
            return files
        self._texts |= dict(listed.values())
        others = {path: digest for path, digest in files.items() if not is_listed(path)}
        return others | {path: digest for path, (digest, _) in listed.items()}

    def _scan(self) -> dict[str, str]:
        """Reads each file that exists, and returns its digest by its path from the workspace."""
        paths = {*self._named, *_tests_in(self._turn.authority.workspace)}
        return {path: digest for path in paths if (digest := self._digest(path))}

    def _digest(self, name: str) -> str | None:
        workspace = self._turn.workspace
        try:
            stat = os.stat(os.path.join(workspace.authority.workspace, name))
            key = name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            if key not in self._digests:
                with open_file(workspace.resolve(name)) as file:
                    data = file.read(MAX_HASHED_BYTES + 1)
                if b"\0" in data[:1024]:
                    self._digests[key] = BINARY
                elif len(data) > MAX_HASHED_BYTES:
                    self._digests[key] = f"{stat.st_size}@{stat.st_mtime_ns}"
                else:
                    self._digests[key] = hashlib.sha256(data).hexdigest()[:24]
                    if is_listed(name):
                        self._texts[self._digests[key]] = data.decode("utf-8-sig", errors="replace")
            return self._digests[key]
        except (OSError, ValueError, TandemError):
            return None


def objection(state: ThreadState) -> str:
    """Returns why the thread's goal cannot be met, whatever its check says, or "" if it can."""
    changes = latest.changes if (latest := _latest(state)) else {}
    if paths := [path for path, each in changes.items() if _is_guarded(state, path, each)]:
        named = first_few(paths, MAX_SHOWN)
        how = f" {HOW_TO_ALLOW_EDITS}" if all(map(holds_tests, paths)) else ""
        return f"The check does not count, since the model changed what it runs: {named}.{how}"
    if state.goal and not state.goal.allow_test_removal and (lost := lost_tests(changes)):
        named = first_few(lost, MAX_SHOWN)
        return f"The goal is not met while tests are gone: the model {named}. {HOW_TO_ALLOW}"
    return ""


def _is_guarded(state: ThreadState, path: str, file: r.CheckFile) -> bool:
    """Tells whether the change voids the check. Whoever lets tests go also lets them change."""
    is_allowed = state.goal and state.goal.allow_test_removal and holds_tests(path)
    return bool(file.judges and file.was and not is_allowed)


def summary(state: ThreadState) -> str:
    """Says what the goal's turns did to the tests and to the check's files."""
    groups: dict[str, list[str]] = {"changed": [], "deleted": [], "added": []}
    for path, each in latest.changes.items() if (latest := _latest(state)) else ():
        if each.was and not _is_guarded(state, path, each):
            groups["changed" if each.now else "deleted"].append(path)
        elif not each.was and (each.judges or Path(path).name == "conftest.py"):
            groups["added"].append(path)
    told = (f"{verb} {first_few(paths, MAX_SHOWN)}" for verb, paths in groups.items() if paths)
    others = f"Of the tests and the check's files, the model {'; '.join(told)}."
    return " ".join(filter(None, [objection(state), others if any(groups.values()) else ""]))


def _latest(state: ThreadState) -> r.CheckFilesSeen | None:
    for turn in reversed(state.history):
        # The turn that holds the objective is the goal's first.
        request = turn.request
        if request and turn.traits.works_on_goal and (turn.check_files or request.message):
            return turn.check_files
    return None


def _tests_in(root: str) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        if "pyvenv.cfg" in files:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in BUILT_FOLDERS]
        inner = folder[len(root) :].lstrip("/")
        of_tests = is_test(inner)
        for name in files:
            # A name that is not UTF-8 could not be recorded.
            path = os.path.join(inner, name)
            if (of_tests or is_test(name) or is_listed(path)) and path.isprintable():
                yield path


def named_files(check: str, objective: str, workspace: str) -> dict[str, bool]:
    """Maps each path that the check may mean, from the workspace, to whether it is check code.

    In `sh check.sh` and `pytest test_fee.py` the file is check code, and a model that changes it
    has proved nothing. In `python app.py` and `ruff check test_fee.py` it is what has to change.
    No file is looked at, so most of these do not exist.
    """
    found: dict[str, bool] = {}
    folders, wish = [workspace], objective.replace(check, "")
    for command in commands_in(check):
        words = [word.text for word in command.words]
        if words[:1] == ["cd"] and len(words) == 2 and len(folders) < 8:
            folders.append(os.path.join(folders[-1], words[1]))
            continue
        for name, is_check_code in _names_in(words, wish):
            for folder in folders:
                path = os.path.relpath(os.path.join(folder, name), workspace)
                built = not BUILT_FOLDERS.isdisjoint(PurePath(path).parts[:-1])
                found[path] = found.get(path, False) or (is_check_code and not built)
    return found


def _names_in(words: list[str], wish: str) -> Iterator[tuple[str, bool]]:
    program = os.path.basename(words[0]) if words else ""
    only_read = program in ("test", "[")
    for index, word in enumerate(words):
        name = word.rpartition("=")[2] if word.startswith("-") else word.partition("::")[0]
        base = os.path.basename(name)
        if not base or name.startswith("-"):
            continue
        yield from ((each, False) for each in DEFINITIONS.get(base, ()))
        names = [name]
        if {"-m", "unittest"} & {*words[:index]} and re.fullmatch(r"[\w.]+", name):
            parts = name.split(".")  # A module, perhaps with a class and a method.
            names += ("/".join(parts[:end]) + ".py" for end in range(1, len(parts) + 1))
        if index == 0:
            is_run = "/" in name
        else:
            is_run = program in SHELLS and all(each[:1] == "-" for each in words[1:index])
        is_script = is_run and os.path.splitext(base)[1] in ("", ".sh", ".bash", ".zsh")
        for each in names:
            # A script with an ordinary name is the work if the objective is about it.
            yield each, _is_check_code(each, only_read) or (is_script and base not in wish)
        only_read = only_read or base in READERS


def _is_check_code(path: str, only_read: bool) -> bool:
    name = os.path.basename(path)
    if not ANSWER_WORDS.isdisjoint(path_words(path)):
        return True
    if only_read or name.endswith(OUTPUT_SUFFIXES):
        return False
    # Of an absolute path, only the name: the folders above a project say nothing of it.
    return is_test(name if os.path.isabs(path) else path) or not CHECK_WORDS.isdisjoint(
        path_words(name)
    )
