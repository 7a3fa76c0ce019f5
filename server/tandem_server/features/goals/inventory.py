"""Lists the tests in a file, and finds those that a goal's turns have deleted or disabled.

A test is followed by its name, or by its shape if it was renamed, so it may move between files.
The commands of `make test` and `npm test` are listed as tests too, since they can go the same way.
"""

import ast
import json
import os
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping

from tandem_server.core.check_commands import checks_in
from tandem_server.core.runner_files import MAKEFILE, is_runner_program, is_runner_setting
from tandem_server.core.shell import commands_in
from tandem_server.ledger.records import CheckFile, Inventory, ListedTest

_PYTHON_FILE = re.compile(r"(test.*|.*_test)\.py")
_OTHER_FILE = re.compile(
    r".*([._](test|spec)\.[cm]?[jt]sx?|_test\.(go|exs)|_(spec|test)\.rb|Tests?\.(java|kt|cs|php))"
    r"|(.*/)?(tests?|__tests__)/.*\.([cm]?[jt]sx?|rs)"
)
# The start of a test in a language other than Python, with the annotations above it.
_START = re.compile(
    r"^(?P<marks>(?:[ \t]*(?:@\w|#?\[\w).*\n){0,8})[ \t]*(?:"
    r"[xf]?(?:it|test|specify)(?:\.\w+)*[( ]\s*(?P<quote>['\"`])(?P<title>.+?)(?P=quote)"
    r"|(?:(?:pub|public|async) )*(?:func|fn|fun|void|Task|def|function) (?P<name>\w+))",
    re.M,
)
_BLOCK_COMMENT = re.compile(r"^[ \t]*/\*.*?(\*/|\Z)", re.M | re.S)
_SKIP = re.compile(
    r"(?<![\w.])((pytest|unittest|mark|pytest\.mark|self|this|it|test|t)\.)?"
    r"(skip(if|If|Unless|Test)?|SkipTest|importorskip|xfail|Skip(f|Now)?)\("
    r"|(\bmark\.|@|@unittest\.)(skip|xfail|expectedFailure)\w*\b(?!\()|__test__ = False"
    r"|\b(it|test)\.(todo|failing|fails|fixme)\b|\bx(it|test)\b|markTestSkipped"
    r"|^[ \t]*(skip|pending)( ['\"].*)?$|[@#]\[?(ignore|Ignore|Disabled)\b|\[Ignore|Skip ?= ?\"",
    re.M,
)
# Each of these may turn off any test of its file.
_FILE_SKIP = re.compile(
    r"\b(describe|suite|context)\.skip|\b(xdescribe|xcontext|fdescribe|fit)[( ]+['\"`]"
    r"|\b(describe|it|test)\.only\b|^//go:build|^@(Disabled|Ignore)|^#!\[cfg|process\.exit\(",
    re.M,
)
_ASSERTS = re.compile(
    r"assert|expect|should|raises?\b|\bfail|\bt\.(Error|Fatal|Fail)|\b_?(check|verify)\w*\(", re.I
)
# In a runner's settings, a line with one of these leaves tests out or overrules their results.
_PYTHON_SWITCH = re.compile(
    r"\b(skip\w*|xfail|_?exit)\(|mark\.(skip|xfail)|collect_ignore|def pytest_(collection|ignore_"
    r"|pycollect|pyfunc_call|runtest(loop|_protocol|_makereport)|sessionfinish|cmdline_main)"
)
_SWITCH = re.compile(
    r"(^|pytest|addopts|ADDOPTS|jest|mocha)((?<=\w)[^&;]{0,300}?[ \"'=]|[\"']?)"
    r"(--(ignore(-glob)?|deselect|co|collect-?only|setup-(only|plan))(?![\w-])|-[km][ \"'])"
    r"|^(testpaths|norecursedirs|python_(files|classes|functions))\b|^\.IGNORE"
    r"|test(PathIgnorePatterns|Match|Regex|NamePattern|Ignore)|script-shell"
)
_TEST_TARGET = re.compile(r"(.*[:_-])?(tests?|check|spec|e2e|verify|unit)([:_-].*)?")
_HIDES_FAILURE = re.compile(r"^[@+]*-|\|\||; *(true|exit 0)|^@?exit 0")
_TESTS_NOTHING = ("", "echo", "printf", "true", ":", "cd", "exit", "export", "rm", "mkdir", "sleep")


def is_listed(path: str) -> bool:
    """Tells whether `inventory_of` has anything to say about a file of this name."""
    return holds_tests(path) or is_runner_setting(path, "") or is_runner_program(path)


def holds_tests(path: str) -> bool:
    """Tells whether the usual runners look for tests in a file of this name."""
    return bool(_PYTHON_FILE.fullmatch(os.path.basename(path)) or _OTHER_FILE.fullmatch(path))


def inventory_of(path: str, text: str) -> Inventory:
    if holds_tests(path):
        tests = _python_tests(text) if path.endswith(".py") else _other_tests(text)
        return Inventory(tests=list(tests))
    lines = (line.strip() for line in text.split("\n"))
    switch = _PYTHON_SWITCH if path.endswith(".py") else _SWITCH
    switches = [_digest(line) for line in lines if line[:1] != "#" and switch.search(line)]
    return Inventory(tests=list(_commands(path, text)), switches=switches)


def lost_tests(changes: Mapping[str, CheckFile]) -> list[str]:
    """Says which tests were deleted or disabled, each as a phrase such as "deleted a.py::test"."""
    found: list[str] = []
    # Each test as it is now, with its file, until it is matched with the one that it was.
    present = [
        (path, test) for path, file in changes.items() if file.has for test in file.has.tests
    ]
    earlier = [
        (path, test) for path, file in changes.items() if file.had for test in file.had.tests
    ]
    for key in (
        lambda path, test: (path, test.name),
        lambda _, test: test.name,
        lambda _, test: test.shape,
    ):
        candidates: dict[object, list[tuple[str, ListedTest]]] = {}
        for each in present:
            candidates.setdefault(key(*each), []).append(each)
        missing = []
        for path, old in earlier:
            same = candidates.get(key(path, old), [])
            # A test that has left the folder which the check names is no longer run.
            match = next((e for e in same if changes[e[0]].checked >= changes[path].checked), None)
            if match is None:
                missing.append((path, old))
                continue
            same.remove(match)
            if match[1].skips > old.skips or (old.asserts and not match[1].asserts):
                found.append(f"disabled {path}::{old.name}")
        earlier, present = missing, [each for same in candidates.values() for each in same]
    found += (f"deleted {path}::{test.name}" for path, test in earlier)
    had = {line for file in changes.values() if file.had for line in file.had.switches}
    for path, file in changes.items():
        if file.has and not had.issuperset(file.has.switches):
            found.append(f"turned tests off in {path}")
    return found


def _python_tests(text: str) -> Iterator[ListedTest]:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
        yield from list(_tests_below(module, 0))
    except (SyntaxError, ValueError, RecursionError):  # It may be for a newer Python than ours.
        yield from _other_tests(text)


def _tests_below(scope: ast.Module | ast.ClassDef, skips: int) -> Iterator[ListedTest]:
    functions = ast.FunctionDef | ast.AsyncFunctionDef
    # A skip among these reaches every test of the module or class.
    shared: list[ast.AST] = [*getattr(scope, "decorator_list", ())]
    for node in scope.body:
        if isinstance(node, functions):
            shared += [node] if re.match(r"set_?up", node.name, re.I) else []
        elif not isinstance(node, ast.ClassDef):
            shared.append(node)
    skips += sum(len(_SKIP.findall(ast.unparse(node))) for node in shared)
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            # Pytest collects a class by its name, and unittest by its base.
            collected = node.name.startswith("Test") or node.bases
            yield from _tests_below(node, skips + (not collected))
        elif isinstance(node, functions) and node.name.startswith("test"):
            ends = (at for at, each in enumerate(node.body) if isinstance(each, ast.Return))
            body = "\n".join(map(ast.unparse, node.body[: next(ends, len(node.body)) + 1]))
            marks = "\n".join(f"@{ast.unparse(each)}" for each in node.decorator_list)
            if not re.search(r"(?m)^@[\w.]*fixture\b", marks):
                yield _listed(node.name, marks, body, skips)


def _other_tests(text: str) -> Iterator[ListedTest]:
    text = _BLOCK_COMMENT.sub("", text)
    starts, skips = list(_START.finditer(text)), len(_FILE_SKIP.findall(text))
    ends = [each.start() for each in starts[1:]]
    for start, end in zip(starts, [*ends, len(text)], strict=False):
        name = start["title"] or start["name"]
        is_marked = re.search(r"test|Fact|Theory", start["marks"], re.I)
        if start["title"] or is_marked or name.lower().startswith("test"):
            body = re.sub(r"(?m)^[ \t]*(//|#).*", "", text[start.end() : end])
            yield _listed(name, start[0], body, skips)


def _listed(name: str, marks: str, body: str, skips: int) -> ListedTest:
    # Renaming changes names, also inside strings, and leaves the numbers and the punctuation.
    shape = re.sub(r"[^\W\d][\w.]*", "x", re.sub(r"\s+", " ", body))
    skips += len(_SKIP.findall(f"{marks}\n{body}"))
    asserts = _ASSERTS.search(body) is not None
    return ListedTest(name=name[:200], shape=_digest(shape), skips=skips, asserts=asserts)


def _commands(path: str, text: str) -> Iterator[ListedTest]:
    """Yields each program that a test target of a Makefile or of package.json runs."""
    for target, line in _recipes(os.path.basename(path), text):
        if not _TEST_TARGET.fullmatch(target):
            continue
        bare, hides = line.lstrip("@+-"), len(_HIDES_FAILURE.findall(line))
        checks = [each for each in checks_in(bare) if each.kind == "test"]
        programs = {each.name: hides + (not each.visible) for each in checks}
        if not checks:
            words = (command.words[0].text for command in commands_in(bare) if command.words)
            programs = {word: hides for word in words if word not in _TESTS_NOTHING}
        for program, skips in programs.items():
            name = f"{target} ({program})"[:200]
            yield ListedTest(name=name, shape=_digest(name), skips=skips, asserts=False)


def _recipes(name: str, text: str) -> Iterator[tuple[str, str]]:
    if MAKEFILE.fullmatch(name):
        target = ""
        for line in text.replace("\\\n", " ").split("\n"):
            if rule := re.match(r"([\w.-]+)[^:=#]*:(?!=)", line):
                target = rule[1]
            elif line[:1] in (" ", "\t") and line.strip()[:1] not in ("", "#"):
                yield target, line.strip()
    elif name == "package.json":
        try:
            scripts = json.loads(text)["scripts"].items()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return
        yield from ((target, line) for target, line in scripts if isinstance(line, str))


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
