"""Recognises the files that decide what a test command runs: its settings, and its own program.

A turn that changes one can make any tests pass, so its passing run proves less.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from tandem_protocol.turns import ChangedFile
from tandem_server.core.shell import commands_in, redirects_in

_PYTHON = r"(site|user)customize\.py"
_PYTEST = rf"{_PYTHON}|conftest\.py|\.?pytest\.(ini|toml)|pyproject\.toml|setup\.cfg|tox\.ini"
_NODE = r"package\.json|\.npmrc|\.mocharc.*|(jest|vitest|vite|playwright|karma)\.(conf|setup).*"
# The names of the settings of each program that runs tests itself.
_SETTINGS = {
    "unittest": _PYTHON,
    "pytest": _PYTEST,
    **dict.fromkeys(("jest", "vitest", "mocha", "playwright", "node"), _NODE),
    "cargo": r"Cargo\.toml",
    "go": r"go\.work",
    "ctest": r"CMakeLists\.txt",
    "rspec": r"\.rspec|spec_helper\.rb",
    "phpunit": r"phpunit\.xml.*",
    **dict.fromkeys(("mvn", "mvnw"), r"pom\.xml"),
    **dict.fromkeys(("gradle", "gradlew"), r"build\.gradle(\.kts)?"),
}
MAKEFILE = re.compile(r"(GNUm|[Mm])akefile|.*\.mk|[Jj]ustfile")
_SCRIPTS = r"Rakefile|noxfile\.py|composer\.json|run[_-]?tests?(\.\w+)?|tests?\.sh"
# Any other check, such as `make test` or a script, may go on to run any of those programs.
_ANY_SETTINGS = "|".join([*_SETTINGS.values(), MAKEFILE.pattern, _SCRIPTS])
# A file of such a name may be run in place of the real program.
_PROGRAM = re.compile(
    r"(^|/)((pytest|unittest|tox|nox)(\.py|/__(main|init)__\.py)?|py\.test|python[\d.]*|jest|vitest"
    r"|mocha|rspec|phpunit|ctest|bats|npm|npx|pnpm|mvnw?|gradlew?)$|bin/(node|yarn|make|just|cargo|go)$"
)
_WRITERS = ("tee", "chmod", "cp", "mv", "ln")
_MANIFESTS = ("package.json", "pyproject.toml", "Cargo.toml")
# A line of a manifest that only gives the version of the project or of a dependency.
_VERSION = re.compile(
    r'"[@\w./-]+": *"[~^<>=]*\d[\w.*+-]*",?|[\w-]+ *= *"[~^]?\d[\w.+-]*"'
    r'|"\w[\w.,\[\]-]* *[<>=~!]=? *\d[\w.*,<>=! ]*",?|dependencies *= *\[.*|'
)
# A package.json's first dependency adds a whole table, and a comma to the line before it.
_NEW_COMMA = re.compile(r"^-(.*)\n\+\1,$", re.MULTILINE)
_NEW_DEPENDENCIES = re.compile(
    r'^\+\s*"(?:d|devD|peerD|optionalD)ependencies": *\{\n((?:\+[ \t]*"[^{}\n]*\n)*)\+[ \t]*\},?$',
    re.MULTILINE,
)


def is_runner_program(path: str, check_names: Iterable[str] = ()) -> bool:
    """An everyday word such as `go` counts only in a `bin` folder, or if a check is named so."""
    name = os.path.basename(path)
    return bool(_PROGRAM.search(path)) or any(each.startswith(f"{name} ") for each in check_names)


def is_runner_setting(path: str, check_name: str) -> bool:
    """Tells whether a file has a say in what the check of this name, such as `npm test`, runs."""
    names = _SETTINGS.get(check_name.partition(" ")[0], _ANY_SETTINGS)
    if "." in check_name and os.path.basename(check_name).startswith("test_"):
        names = _PYTHON  # It is itself a test.
    elif "/" in check_name and os.path.normpath(check_name) == path:
        return True
    return re.fullmatch(names, os.path.basename(path)) is not None


def files_written_by(line: str) -> Iterator[str]:
    """Yields the files that a command line plainly writes, also where no snapshot looks."""
    yield from (path for path, is_written in redirects_in(line) if is_written)
    if any(writer in line for writer in _WRITERS):
        for command in commands_in(line):
            words = [word.text for word in command.words]
            if len(words) > 1 and words[0] in _WRITERS:
                yield words[-1]


def changes_only_versions(path: str, diff: str) -> bool:
    """Tells whether a diff of a manifest changes nothing but versions and dependencies."""
    if os.path.basename(path) not in _MANIFESTS:
        return False
    lines = _changed_lines(_NEW_DEPENDENCIES.sub(r"\1+", _NEW_COMMA.sub("+", diff)))
    return bool(lines) and all(_VERSION.fullmatch(line[1:].strip()) for line in lines)


def version_changes(diff: str, files: Sequence[ChangedFile], root: str) -> list[str]:
    """Returns the manifests in which a turn's diff changes nothing but versions."""
    found = []
    for file in (each for each in files if each.path.endswith(_MANIFESTS)):
        rest = diff.partition(f"\n+++ b/{os.path.relpath(file.path, root)}\n")[2]
        own = rest.partition("\ndiff --git ")[0]
        is_whole = len(_changed_lines(own)) == (file.added or 0) + (file.removed or 0)
        if is_whole and changes_only_versions(file.path, own):
            found.append(file.path)
    return found


def _changed_lines(diff: str) -> list[str]:
    return [line for line in diff.split("\n") if line.startswith(("+", "-"))]
