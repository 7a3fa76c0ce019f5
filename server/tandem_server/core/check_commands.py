"""Recognises test files, and the tests, builds and linters in a command line.

It also tells whether the line's exit code is a check's own. That of `pytest | tail` is not.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tandem_server.core.command_kinds import only_reads
from tandem_server.core.shell import MAX_CHARS, MAX_OPENERS, commands_in, inner_commands
from tandem_server.core.shell_parser import Command, split_sequence

Kind = Literal["test", "build", "lint"]

# These are matched against the words of a path, so that `latest.py` is no test.
TEST_WORDS = frozenset({"test", "tests", "spec", "specs", "conftest", "testdata", "e2e"})
ANSWER_WORDS = frozenset({"expected", "golden", "snap", "snapshots"})

_PROGRAMS: dict[Kind, str] = {
    "test": "pytest py.test unittest doctest tox nox jest vitest mocha rspec phpunit ctest bats",
    "build": "tsc ninja gcc g++ cc clang clang++ javac rustc py_compile compileall",
    "lint": "mypy pyright flake8 pylint eslint shellcheck rubocop golangci-lint staticcheck "
    "lint-imports phpstan",
}
_KINDS = {name: kind for kind, names in _PROGRAMS.items() for name in names.split()}
# These do what their subcommand or target says.
_TASK_RUNNERS = {"npm", "pnpm", "yarn", "bun", "deno", "go", "cargo", "mvn", "mvnw", "gradle"}
_TASK_RUNNERS |= {"gradlew", "make", "just", "mix", "dotnet", "swift", "rake", "bazel", "zig"}
_TASK_RUNNERS |= {"playwright", "rails", "manage.py", "composer", "sbt", "meson", "hatch"}
_TAKE_SEVERAL_TASKS = {"make", "mvn", "mvnw", "gradle", "gradlew", "rake", "sbt"}
# Such a task prepares tests, and runs none.
_PREPARES = re.compile(r"(.*[:_-])?(build|compile|install|setup|clean|lint)([:_-].*)?")
_TASKS: dict[Kind, re.Pattern[str]] = {
    "test": re.compile(r"(.*[:_-])?(tests?|nextest|spec|e2e|verify)([:_-].*)?"),
    "lint": re.compile(r"(lint|vet|clippy|check|type-?check)([:_-].*)?"),
    "build": re.compile(r"(build|compile|package|assemble|all)([:_-].*)?"),
}
# The value of each of these options is neither a task nor a program.
_VALUED = {"-C", "-f", "-w", "--prefix", "--filter", "--workspace", "--cwd", "--dir", "--with"}
_VALUED |= {"--from", "--group", "--extra", "--package", "-x", "--exclude-task"}
# These only check if they are told to.
_FORMATTERS = {"ruff", "black", "isort", "prettier", "biome", "rustfmt"}
_INTERPRETER = re.compile(r"python[\d.]*|pypy\d?|coverage|node|tsx|ruby|php|bash|sh|zsh")
_TEST_SCRIPT = re.compile(r"(run[_-]?)?tests?(\.\w+)?|tests?_.*|.*[._-](test|spec)\.\w+")
_NO_RUN = {"--version", "--help", "-h", "--collect-only", "--co", "--fixtures", "--markers"}
_NO_RUN |= {"--list", "-list", "--listTests", "--no-run", "--dry-run", "--setup-plan", "--init"}
_NO_RUN |= {"--collectonly", "--setup-only", "--notest", "--just-print", "--recon", "--showConfig"}
# With such an argument, the program lists or compiles its checks, and runs none.
_NO_RUN_OF = {
    "pytest": "-V+",
    "make": "-[bBdeikrRsw]*[nqt][a-zA-Z]*|--(touch|question)",
    "go": "-[cn]|-list=.*",
    "tox": "-[al]v?|--listenvs.*|list|config",
    "nox": "-l|--list-sessions|--install-only",
    "ctest": "-N|--show-only.*",
    **dict.fromkeys(("vitest", "cargo"), "list"),
    **dict.fromkeys(("gradle", "gradlew"), "-m"),
    **dict.fromkeys(("mvn", "mvnw"), r"-DskipTests(=true)?|-Dmaven\.test\.skip.*"),
}
# With such an argument, a check may exit with 0 although it failed or did not run.
_ALWAYS_PASSES = re.compile(r"--(exit-zero|if-present|ignore-errors)|-D.*(?i:failure\.?ignore).*")
_IGNORES_ERRORS = re.compile(r"-[bBdekrRsw]*i[a-zA-Z]*")
# After one of these, a script may end with 0 before its check, or run something else by that name.
_DIVERTS = re.compile(
    r"((builtin|command) )?(exit(?! [1-9]$)|trap |eval |hash |alias |exec [^\d<>])"
    r"|set (-\w*n|.*noexec)"
)
# Pytest takes more options from this variable.
_ADDED_OPTIONS = re.compile(r"PYTEST_ADDOPTS=.*(--co|--setup-|--help|--version|--fixtures)")
_FIXES = {"--fix", "--write", "--autocorrect"}
_SELECTORS = ("--lf", "--last-failed", "--ignore", "--deselect", "-k", "-run", "--test", "--grep")
# These run a command and do not pass its exit code on.
_DROP_STATUS = {"find", "watch", "setsid", "coproc", "trap", "alias", "script", "xargs"}
_NEVER_FAIL = {"echo", "printf", "true", "tail", "cat", "tee"}
_READ_ALL = {"tail", "cat", "tee"}
_PIPES = ("|", "|&")
_MAX_DEPTH = 4
# A longer script is not followed, since each check in it is compared with all of its commands.
_MAX_COMMANDS = 200
# A line with none of these words has no check, and is not parsed.
_MENTION = re.compile(
    "|".join(map(re.escape, sorted({*_KINDS, *_TASK_RUNNERS, *_FORMATTERS, "test", "spec"})))
)

_FAILURE = re.compile(
    r"\b[1-9]\d* (failed|failing|failures?)\b|^FAILED\b|^(--- )?FAIL\b|^\W fail [1-9]\d*", re.M
)
_NO_TESTS = re.compile(
    r"^Ran 0 tests|\b[Nn]o tests? (ran|to run|(were |files )?found)|\b0 pass(ed|ing)\b|^\W pass 0$"
    r"|\btests? collected in |^=* ?\d+ (skipped|deselected)\b|\[no test files\]",
    re.M,
)
_SOME_TESTS = re.compile(r"\b[1-9]\d* pass(ed|ing)\b|^Ran [1-9]|^ok\s[^[\n]*$", re.M)
_SEARCHED_CHARS = 2000


class CheckCommand(Struct, frozen=True):
    """One run of tests, a build or a linter within a command line."""

    name: str
    kind: Kind
    # These arguments choose what it checks. Without any, it checks everything.
    scope: frozenset[str] = frozenset()
    # If the line exits with 0, the check ran and passed.
    visible: bool = True
    # Its output goes into a pipe, which hides its exit code.
    piped: bool = False
    # If the line fails, something other than a check may be the cause.
    shares_failure: bool = False
    # A later or an earlier part of the line may change files.
    precedes_writes: bool = False
    follows_writes: bool = False


class CommandLine(Struct, frozen=True):
    """The checks in a command line, and whether anything else in it may change files."""

    checks: tuple[CheckCommand, ...] = ()
    writes: bool = True


def path_words(path: str) -> list[str]:
    return [word.lower() for word in re.findall(r"e2e|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path)]


def is_test(path: str) -> bool:
    return not (TEST_WORDS | ANSWER_WORDS).isdisjoint(path_words(path))


def reported_failure(output: str) -> str | None:
    """Returns the words with which the end of a test run's output reports a failure."""
    return found[0] if (found := _FAILURE.search(output[-_SEARCHED_CHARS:])) else None


def ran_no_tests(output: str) -> bool:
    """Tells whether a test run's output ends by saying that it found none, or skipped them all."""
    return bool(_NO_TESTS.search(output[-_SEARCHED_CHARS:])) and not _SOME_TESTS.search(output)


def checks_in(line: str) -> tuple[CheckCommand, ...]:
    return _read(line).checks if _MENTION.search(line) else ()


def with_pipefail(line: str) -> str:
    """Makes a line that ends like `pytest | tail` exit with the check's code.

    Nothing else about the line changes: that is its only pipeline, nothing follows it, and its
    filters read all of their input, so that the check is not cut short. Other lines stay as given.
    """
    checks, prefixed = checks_in(line), f"set -o pipefail; {line}"
    if not (checks and checks[-1].piped and (sequence := split_sequence(line))):
        return line
    commands, between = sequence
    pipes = [index for index, text in enumerate(between) if _operator(text) in _PIPES]
    filters = commands[pipes[0] :] if pipes else []
    if len(filters) != len(pipes) or not all(_program(each) in _READ_ALL for each in filters):
        return line
    return prefixed if any(each.visible for each in checks_in(prefixed)[-1:]) else line


def runs_tests(line: str) -> bool:
    return any(check.kind == "test" for check in checks_in(line))


def may_write(line: str) -> bool:
    """Returns False if the line only reads and runs checks."""
    return _read(line).writes


def only_tidies(command: Command) -> bool:
    """Returns True for a formatter or a linter, which brings no new text into a file."""
    name, args = _program(command), [word.text for word in command.words[1:]]
    tasks = [each for each in _operands(args) if each != "run"] if name in _TASK_RUNNERS else []
    if name in (*_FORMATTERS, "gofmt", "clang-format") or tasks in (["fmt"], ["format"]):
        return True
    return bool((check := _recognise(command)) and check.kind == "lint")


@lru_cache(maxsize=128)
def _read(line: str, depth: int = 0) -> CommandLine:
    if depth > _MAX_DEPTH or len(line) > MAX_CHARS or sum(map(line.count, "|(")) > MAX_OPENERS:
        return CommandLine()
    sequence = None if _ADDED_OPTIONS.search(line) else split_sequence(line)
    if sequence is None or len(sequence[0]) > _MAX_COMMANDS:
        found = filter(None, map(_recognise, commands_in(line)))
        return CommandLine(tuple(replace(check, visible=False) for check in found))
    commands, between = sequence
    parts = [_read_command(command, depth) for command in commands]
    checks: list[CheckCommand] = []
    writes = may_fail = False
    for index in reversed(range(len(commands))):
        visible = bool(parts[index].checks) and _is_visible(index, commands, between)
        checks += (
            replace(
                check,
                visible=check.visible and visible,
                piped=check.piped or (not visible and _operator(between[index + 1]) in _PIPES),
                shares_failure=check.shares_failure or may_fail,
                precedes_writes=check.precedes_writes or writes,
                follows_writes=check.follows_writes or any(each.writes for each in parts[:index]),
            )
            for check in reversed(parts[index].checks)
        )
        writes |= parts[index].writes
        may_fail |= not (parts[index].checks or _program(commands[index]) in _NEVER_FAIL)
    return CommandLine(tuple(reversed(checks)), writes)


def _read_command(command: Command, depth: int) -> CommandLine:
    words = [word.text for word in command.words]
    if check := _recognise(command):
        ignores_errors = _program(command) == "make" and any(map(_IGNORES_ERRORS.fullmatch, words))
        if ignores_errors or any(map(_ALWAYS_PASSES.fullmatch, words)):
            check = replace(check, visible=False)
        return CommandLine((check,), writes=not _FIXES.isdisjoint(words))
    for inner in inner_commands(command) if depth < _MAX_DEPTH else ():
        if isinstance(inner, str):
            found = _read(inner, depth + 1)
        elif words[-len(inner.words) - 1 :][0] in _VALUED:  # As in `uv run --with pytest app.py`.
            continue
        else:
            found = _read_command(inner, depth + 1)
        if found.checks:
            if _program(command) in _DROP_STATUS:
                return CommandLine(tuple(replace(each, visible=False) for each in found.checks))
            return found
    return CommandLine(writes=not (_program(command) in ("set", "export") or only_reads([command])))


def _program(command: Command) -> str:
    return os.path.basename(command.words[0].text) if command.words else ""


def _is_visible(index: int, commands: list[Command], between: list[str]) -> bool:
    """Tells whether a command has surely run and passed if the script exits with 0."""
    earlier = [" ".join(word.text for word in each.words) for each in commands[:index]]
    if any(map(_DIVERTS.match, earlier)):
        return False
    operators = [_operator(text) for text in between]
    first = last = index  # These become the ends of its pipeline.
    while first and operators[first] in _PIPES:
        first -= 1
    while last + 1 < len(commands) and operators[last + 1] in _PIPES:
        last += 1
    ahead = " ".join(between[: index + 1])
    skippable = re.search(r"\|\||!", ahead)
    if re.search(r"\|\||!", between[first]) or (
        skippable and re.search("[({]", ahead[skippable.end() :])
    ):
        return False
    # Options count only where they plainly apply: set at the start of a script without groups.
    options = ""
    if earlier and earlier[0].startswith("set ") and operators[1] in (";", "&&"):
        is_flat = not re.search("[a-z({]", "".join(between))
        if is_flat and not any(re.match(r"set .*\+", text) for text in earlier):
            options = earlier[0]
    if last > index and "pipefail" not in options:
        return False
    if re.search(r" -\w*e|errexit", options) and operators[first] == operators[last + 1] == ";":
        return True
    # A failure skips what follows `&&`, but a pipe after the end of a group would hide it.
    closes = re.search("[)}]", "".join(between[last + 1 :]))
    allowed = {"&&"} if closes else {"&&", *_PIPES}
    return set(operators[last + 1 : -1]) <= allowed and operators[-1] in ("", ";")


def _operator(text: str) -> str:
    """Reduces what stands between two commands to its operator. Keywords stay."""
    bare = re.sub(r"[;\n]*[)}]|[({]\n*", "", text)
    return bare.strip(";\n") or (";" if bare else "")


def _recognise(command: Command) -> CheckCommand | None:
    words = [word.text for word in command.words]
    if not words or not _NO_RUN.isdisjoint(words):
        return None
    path, args = words[0], words[1:]
    name, is_script = os.path.basename(path), "/" in path
    if _INTERPRETER.fullmatch(name):
        args = args[1:] if name == "coverage" else args
        at = next((n for n, arg in enumerate(args) if not arg.startswith("-")), len(args))
        if name == "node" and "--test" in args[:at]:
            return CheckCommand("node --test", "test", _scope(args[at:]))
        if at == len(args) or any(re.fullmatch(r"-\w*[cenV]|--check", arg) for arg in args[:at]):
            return None
        path, args, is_script = args[at], args[at + 1 :], True
        name = os.path.basename(path)
    if name in _NO_RUN_OF and any(re.fullmatch(_NO_RUN_OF[name], arg) for arg in args):
        return None
    if kind := _KINDS.get(name):
        return CheckCommand(name, kind, _scope(args))
    if name in _FORMATTERS:
        checks = args[:1] in (["check"], ["lint"], ["ci"]) or {"--check", "--check-only"} & {*args}
        return CheckCommand(name, "lint", _scope(args)) if checks else None
    if name in _TASK_RUNNERS:
        return _task(name, args)
    if is_script and _TEST_SCRIPT.fullmatch(name) and not path.endswith("bin/test"):
        return CheckCommand(path.removeprefix("./"), "test", _scope(args))
    return None


def _task(runner: str, args: list[str]) -> CheckCommand | None:
    tasks = [each for each in _operands(args) if each != "run" or runner in ("go", "cargo")]
    if runner == "make" and not tasks:
        return CheckCommand(runner, "build", _scope(args))
    for kind, pattern in _TASKS.items():
        for task in tasks if runner in _TAKE_SEVERAL_TASKS else tasks[:1]:
            if kind == "test" and _PREPARES.fullmatch(task):
                continue
            # By convention, `check` runs the tests of a project that these build.
            tests = task == "check" and runner in _TAKE_SEVERAL_TASKS
            if tests or pattern.fullmatch(task):
                scope = _scope(args) - {task, "run"}
                return CheckCommand(f"{runner} {task}", "test" if tests else kind, scope)
    # Package managers also run installed programs by name, as in `yarn jest`.
    if runner in ("yarn", "pnpm", "bun") and tasks and tasks[0] in _KINDS:
        return CheckCommand(tasks[0], _KINDS[tasks[0]], _scope(args) - {tasks[0], "run"})
    return None


def _operands(args: list[str]) -> Iterator[str]:
    for before, arg in zip(["", *args], args, strict=False):
        if not (arg.startswith(("-", "+")) or "=" in arg or arg.isdigit() or before in _VALUED):
            yield arg


def _scope(args: list[str]) -> frozenset[str]:
    chosen = (arg for arg in args if not arg.startswith("-") or arg.startswith(_SELECTORS))
    return frozenset(chosen) - {".", "./..."}
