"""Reads a suite, which is a folder of tasks."""

import hashlib
import json
import os
import re
import shutil
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import click
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationError,
    field_validator,
)

from tandem_sdk.config import decode_settings, plain_keys
from tandem_sdk.display import visible

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_TEXT_BYTES = 1 << 20
# This character comes with text that is pasted from a web page, and cannot be seen.
NO_BREAK_SPACE = "\xa0"

EVERYTHING = ("*",)

NonEmpty = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Words = Annotated[tuple[NonEmpty, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


@cache
def _globs(patterns: tuple[str, ...]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(f"/{each.removeprefix('./')}" for each in patterns)


class BadInput(click.ClickException):
    """A suite, a run or a flag is wrong. The command exits with 2."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(visible(message))


class TaskSpec(BaseModel, frozen=True, extra="forbid"):
    """The contents of a task.toml."""

    prompt: NonEmpty
    # The check gets only these of the agent's files.
    editable: Words = Field(min_length=1)
    check: NonEmpty
    # These programs must be on the PATH.
    needs: Words = ()
    timeout_s: float = Field(default=600, gt=0, allow_inf_nan=False)
    check_timeout_s: float = Field(default=60, gt=0, le=600)
    # The reference fix deletes these files of the start.
    fix_deletes: Words = ()
    # These absolute paths would give the answer away, so the agent and the check cannot read them.
    hidden: Words = ()

    @field_validator("editable", "check", "needs")
    @classmethod
    def _plain_spaces(cls, value: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if NO_BREAK_SPACE in "".join(value):
            raise ValueError("it holds a no-break space; type a plain one")
        return value

    @field_validator("fix_deletes")
    @classmethod
    def _inside(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        if any(os.path.isabs(each) or ".." in Path(each).parts for each in value):
            raise ValueError("give paths inside start/")
        return value

    @field_validator("editable")
    @classmethod
    def _valid_globs(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        try:
            _globs(value)
        except re.error as error:
            raise ValueError(f"a glob has a {error.msg}") from error
        return value


@dataclass(frozen=True)
class Task:
    """One task of a suite, as read from its folder."""

    name: str
    folder: Path
    spec: TaskSpec
    # The check's output has to end with these lines. With none, its exit code alone decides.
    expected: list[str]
    # The digest covers the spec, the expected lines, and the starting and check files.
    digest: str

    @property
    def message(self) -> str:
        if self.spec.editable == EVERYTHING:
            return self.spec.prompt
        return f"{self.spec.prompt}\n\nOnly your changes to {', '.join(self.spec.editable)} count."

    def is_editable(self, path: str) -> bool:
        """Matches as git does from the task's top, except that `*` also matches `/`."""
        patterns = [each.removeprefix("./") for each in self.spec.editable]
        return _globs(self.spec.editable).match_file(path) or any(
            fnmatchcase(path, each) or path.startswith(f"{each.rstrip('/')}/") for each in patterns
        )

    def missing_programs(self) -> str | None:
        missing = [each for each in ("git", *self.spec.needs) if not shutil.which(each)]
        return f"It needs {', '.join(missing)}. Put that on the PATH." if missing else None


@dataclass(frozen=True)
class Suite:
    """A suite's folder, and the tasks that were chosen from it."""

    folder: Path
    tasks: list[Task]

    @property
    def private(self) -> list[Path]:
        """Lists the paths that hold a check or a fix, including link targets and git history."""
        parts = ("", "check", "fix", "expected.txt")
        found = {(task.folder / part).resolve() for task in self.tasks for part in parts}
        found |= {git for up in self.folder.parents if (git := up / ".git").is_dir()}
        named = (Path(each).expanduser() for task in self.tasks for each in task.spec.hidden)
        found |= {path.resolve() for path in named if os.path.exists(path)}
        return [
            self.folder,
            *sorted(path for path in found if not path.is_relative_to(self.folder)),
        ]


def significant_lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def load_suite(wanted: str, patterns: tuple[str, ...] = ()) -> Suite:
    """Loads a folder of tasks, one task's folder, or a shipped suite by its name."""
    shipped = {each.name: each for each in (files("tandem_examples") / "evals").iterdir()}
    if not (os.path.isdir(wanted) or wanted.lower() in shipped):
        raise BadInput(
            f"{wanted!r} is neither a folder nor a shipped suite ({', '.join(shipped)})."
        )
    root = Path(wanted if os.path.isdir(wanted) else str(shipped[wanted.lower()])).resolve()
    inside = [
        p for p in sorted(root.iterdir()) if (p / "task.toml").exists() or (p / "start").is_dir()
    ]
    if not (folders := [root] if (root / "task.toml").exists() else inside):
        raise BadInput(f"{root} has no task. A task is a folder with a task.toml and a start/.")
    names = [folder.name for folder in folders]
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise BadInput(f"No task matches {pattern!r}. The suite has: {', '.join(names)}.")
    chosen = [f for f in folders if not patterns or any(_matches(f.name, p) for p in patterns)]
    for folder in chosen:
        _require_inside(folder / "start", root)
    return Suite(root, [_load_task(folder) for folder in chosen])


def _require_inside(start: Path, suite: Path) -> None:
    """Refuses links out of the suite. The agent gets their targets, which could be keys."""
    for place, folders, names in os.walk(start, followlinks=True):
        for path in (Path(place, name) for name in ("", *folders, *names)):
            if not Path(os.path.realpath(path)).is_relative_to(suite):
                raise BadInput(f"{path} is a link that leads out of {suite}. Put a copy there.")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name.lower(), pattern.lower())


def _load_task(folder: Path) -> Task:
    path, answers = folder / "task.toml", folder / "expected.txt"
    values = read_toml(path)
    try:
        spec = TaskSpec.model_validate(values)
    except ValidationError as error:
        problem = error.errors(include_input=False)[-1]
        raise BadInput(
            f"{path}: {problem['loc'][0]}: {problem['msg']}. "
            f"The keys are {', '.join(TaskSpec.model_fields)}."
        ) from error
    if not (folder / "start").is_dir():
        raise BadInput(f"{folder} has no start/ folder. Put the starting files there.")
    expected = significant_lines(_read_text(answers)) if answers.exists() else []
    if answers.exists() and not expected:
        raise BadInput(f"{answers} is empty. Fill it, or delete it to go by the exit code alone.")
    return Task(folder.name, folder, spec, expected, _digest(folder, spec, expected))


def read_toml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    try:
        return plain_keys(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        hint = " The file holds a no-break space." * (NO_BREAK_SPACE in text)
        raise BadInput(f"{path} is not valid TOML: {error}.{hint} Correct that line.") from error


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise BadInput(f"{path} is larger than 1 MiB. Check that it is the right file.")
        return decode_settings(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8. Save it as UTF-8.") from error


def _digest(folder: Path, spec: TaskSpec, expected: list[str]) -> str:
    asked = spec.model_dump(exclude={"fix_deletes", "hidden"})
    digest = hashlib.sha256(json.dumps([asked, expected]).encode())
    for path in sorted(path for part in ("start", "check") for path in (folder / part).rglob("*")):
        if path.is_file() and not {"__pycache__", ".git"} & set(path.relative_to(folder).parts):
            digest.update(
                bytes(path.relative_to(folder)) + hashlib.sha256(path.read_bytes()).digest()
            )
    return digest.hexdigest()[:16]
