"""Tells, from a goal's check, which files are the check's code and which are the work itself.

In `sh check.sh` and `pytest test_fee.py` the file is check code, and a model that changes it has
proved nothing. In `python app.py` and `ruff check test_fee.py` it is what has to change.
"""

import os
import re
from collections.abc import Iterator
from pathlib import PurePath

from tandem_server.core.check_commands import ANSWER_WORDS, is_test, path_words
from tandem_server.core.shell import commands_in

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


def named_files(check: str, objective: str, workspace: str) -> dict[str, bool]:
    """Maps each path that the check may mean, from the workspace, to whether it is check code.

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
