"""Reads the rules and hooks in Claude Code's settings and in Codex's files, where they are.

A rule about commands becomes one of Tandem's own. A rule about any other tool becomes a `ToolRule`.
"""

import ast
import json
import math
import re
import shlex
import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from tandem_protocol.secrets import is_secret_name
from tandem_server.core.conversation import OWN_NAMES
from tandem_server.core.errors import ConfigError
from tandem_server.core.files import (
    read_settings,
    settings_object,
    settings_text,
    without_repeats,
)
from tandem_server.core.globs import Glob, anchored, any_case_matcher
from tandem_server.policy.rule_files import Decision, Rule

# Matches one of Claude Code's permission rules, such as `Bash(git *)`.
PERMISSION = re.compile(r"([\w*-]+)\s*(?:\((.*)\))?", re.DOTALL)
MAX_ALTERNATIVES = 1000
_CLAUDE_DECISIONS: dict[str, Decision] = {"deny": "forbid", "ask": "ask", "allow": "allow"}
_CODEX_DECISIONS: dict[str, Decision] = {"forbidden": "forbid", "prompt": "ask", "allow": "allow"}
_PATH_TOOLS = dict.fromkeys(("read", "grep", "glob", "ls"), "Read")
_PATH_TOOLS |= dict.fromkeys(("edit", "write", "multiedit", "notebookedit"), "Edit")
# A rule for one of these may have a pattern too.
_PATTERN_TOOLS = ("webfetch", "agent", "task")
_PARAMETER = re.compile(
    r"(command|description|timeout|run_in_background|dangerously\w+)\s*:(?!\*$)"
)
_PLAIN_WORDS = re.compile(r"[\w./@+][\w./@+-]*( [\w./@:=+,-]+)*")
# Rules judge a command by the sender's PATH, and git's variables could undo the settings that keep
# hidden files out of its output. The rest configure an agent itself.
_UNUSED_VARIABLE = re.compile(r"PATH|(ANTHROPIC|CLAUDE|GIT|TANDEM)_.*")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
_MAY_RESTRICT = re.compile(rb'"(deny|ask)"|forbidden|prompt["\']', re.IGNORECASE)


class ToolRule(Struct, frozen=True):
    """A rule about a tool, in Claude Code's names. A hook's `if` is one too."""

    tool: str
    pattern: str = ""
    decision: Decision = "forbid"
    source: str = ""
    # False if the rule's text must stay out of prompts, since its project is not trusted.
    quotable: bool = True
    # The folder of the project that has the rule, or the one that holds the user's settings.
    root: Path | None = None

    def names(self, tool: str) -> bool:
        """Returns True if this entry is about the tool.

        The name of an MCP server, as in `mcp__docs`, stands for all of its tools.
        """
        wanted = self.tool.lower()
        return any(fnmatchcase(tool.lower(), each) for each in (wanted, f"{wanted}__*"))

    def covers(self, path: str, cwd: str, project: str, home: str) -> bool:
        pattern, bases = self._places(cwd, project, home)
        try:
            matches = any_case_matcher(pattern)
        except ValueError:
            return True
        tops = (f"{base.rstrip('/')}/" for base in bases)
        return any(path.startswith(top) and matches(path[len(top) :]) for top in tops)

    def globs(self, cwd: str, project: str, home: str) -> list[Glob]:
        """Returns what `covers` accepts, as patterns that can be searched for. It blocks."""
        pattern, bases = self._places(cwd, project, home)
        try:
            any_case_matcher(pattern)
        except ValueError:
            return [anchored(project, "")]
        if "/" not in pattern.rstrip("/"):
            pattern = f"**/{pattern}"
        # A folder stands for all that is in it.
        return [anchored(base, re.sub(r"(/\*\*)+(/\*)?$", "/", pattern)) for base in bases]

    def _places(self, cwd: str, project: str, home: str) -> tuple[str, list[str]]:
        """Returns the pattern, and the folders where its first characters say that it starts."""
        anchors = {"//": ["/"], "~/": [home], "/": [project], "./": [cwd, project]}
        pattern, bases = self.pattern or "//**", [cwd, project]
        if prefix := next((each for each in anchors if pattern.startswith(each)), None):
            bases, pattern = anchors[prefix], f"/{pattern.removeprefix(prefix)}"
            if prefix == "/" and self.source:  # People also write absolute paths this way.
                bases.append("/")
        elif self.source and re.fullmatch(r"[^/]+/\*\*", pattern):
            pattern = f"**/{pattern}"  # A rule that restricts holds for that folder at any depth.
        return pattern, bases if self.source else bases[:1]

    def __str__(self) -> str:
        text = f"{self.tool}({self.pattern})" if self.pattern else self.tool
        return f"`{text}` in {self.source}" if self.quotable else f"a rule in {self.source}"


class GuardFile(Struct):
    """What one of another agent's files says. Do not change one, since they are cached."""

    rules: list[Rule] = field(default_factory=list)
    tool_rules: list[ToolRule] = field(default_factory=list)
    # The file's hooks as JSON, in one spelling. It is empty if there are none.
    hooks: bytes = b""
    # The variables that the file sets for commands.
    env: dict[str, str] = field(default_factory=dict)
    # The deny and ask rules that Tandem cannot apply, each with the reason.
    unapplied: list[str] = field(default_factory=list)
    # Why nothing in the file could be read.
    problem: str | None = None
    # True if the file has a problem and seems to hold a rule that restricts.
    blocks_turns: bool = False

    @property
    def allows(self) -> bytes:
        """Returns the allow rules in one spelling, so that a change to them can be noticed."""
        return "\n".join(repr(r.prefix) for r in self.rules if r.decision == "allow").encode()


def read_guard_file(path: Path) -> GuardFile:
    """Reads a settings file, a hooks.json or a .rules file. Blocks."""
    try:
        return parse_guard_file(read_settings(path), str(path))
    except ConfigError as error:
        return GuardFile(problem=str(error))


@lru_cache(maxsize=64)
def parse_guard_file(content: bytes, source: str) -> GuardFile:
    try:
        text = settings_text(content, source)
        return (_codex_rules if source.endswith(".rules") else _settings)(text, source)
    except ConfigError as error:
        problem = str(error)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        problem = f"{source} cannot be read: {str(error).rstrip('.')}. Correct that."
    restricts = _MAY_RESTRICT.search(content.replace(b"\0", b"")) is not None
    return GuardFile(problem=problem, blocks_turns=restricts)


def _settings(text: str, source: str) -> GuardFile:
    document = json.loads(text.strip() or "{}", object_pairs_hook=without_repeats)
    document = settings_object(document or {}, "it")
    file = GuardFile()
    if document.get("hooks") and document.get("disableallhooks") is not True:
        file.hooks = json.dumps({"hooks": document["hooks"]}, sort_keys=True).encode()
    if isinstance(env := document.get("env"), dict):
        file.env = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in sorted(env.items())
            if _VARIABLE.fullmatch(name) and not _UNUSED_VARIABLE.fullmatch(name)
            if isinstance(value, str | int | float) and not is_secret_name(name)
        }
    permissions = settings_object(document.get("permissions") or {}, "permissions")
    for key, decision in _CLAUDE_DECISIONS.items():
        entries = permissions.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            why = _add_permission(file, decision, " ".join(str(entry).split()), source)
            if why and decision != "allow":
                file.unapplied.append(f"{str(entry)[:200]!a} ({why})")
    return file


def _add_permission(file: GuardFile, decision: Decision, entry: str, source: str) -> str | None:
    """Adds one of Claude Code's rules to the file, or returns why it cannot be applied."""
    if not (entry.isprintable() and (parts := PERMISSION.fullmatch(entry))):
        return "it is not in the form Tool or Tool(pattern)"
    tool, pattern = parts[1], (parts[2] or "").strip()
    name, pattern = tool.lower(), "" if pattern == "*" else pattern
    if name == "bash":
        if _PARAMETER.match(pattern):
            return "Tandem does not match on a parameter"
        if rule := _command_rule(decision, pattern or "*", source):
            file.rules.append(rule)
        return None
    if decision == "allow":
        return None
    if pattern and name in _PATH_TOOLS:
        tool = _PATH_TOOLS[name]
    elif not (name in OWN_NAMES or name.startswith("mcp__") or "*" in name):
        return "Tandem has no such tool to refuse"
    elif pattern and (name not in _PATTERN_TOOLS or ":" in pattern.removeprefix("domain:")):
        return "Tandem does not match on a parameter"
    file.tool_rules.append(ToolRule(tool, pattern, decision, source))
    return None


def _command_rule(decision: Decision, pattern: str, source: str) -> Rule | None:
    """Turns another agent's command pattern into a rule.

    An allow rule counts only if it is a prefix, since Tandem's own allow nothing else.
    """
    if pattern.endswith(":*"):
        pattern = f"{pattern.removesuffix(':*').rstrip()} *"
    stem = pattern.removesuffix("*").rstrip()
    is_open = pattern.endswith("*") and _PLAIN_WORDS.fullmatch(stem) and not stem.endswith("/")
    prefix = tuple(stem.split()) if is_open else ()
    if prefix and pattern.endswith(" *"):
        return Rule(decision, prefix, source)
    return None if decision == "allow" else Rule(decision, prefix, source, pattern=pattern)


def _codex_rules(text: str, source: str) -> GuardFile:
    """Reads a Codex .rules file.

    Its Starlark parses as Python. Nothing is run: only literals and their names are read.
    """
    file, names = GuardFile(), dict[str, Any]()

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.List | ast.Tuple):
            return [value(each) for each in node.elts]
        return names[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node)

    with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as `\d`.
        statements = ast.parse(text, "the file").body
    for statement in statements:
        try:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=given):
                    names.pop(name, None)
                    names[name] = value(given)
                case ast.Expr(ast.Call(func=ast.Name(id="prefix_rule"), args=args, keywords=keys)):
                    fields = dict(zip(("pattern", "decision"), args, strict=False))
                    fields |= {key.arg or "": key.value for key in keys}
                    used = fields.keys() - {"match", "not_match"}
                    file.rules += _prefix_rules({key: value(fields[key]) for key in used}, source)
                case ast.Expr(ast.Constant() | ast.Call(func=ast.Name(id="host_executable"))):
                    pass
                case _:
                    raise ValueError
        except (ValueError, KeyError, TypeError):
            why = "Tandem reads only a prefix_rule with a literal pattern and a known decision"
            file.unapplied.append(f"line {statement.lineno} ({why})")
    return file


def _prefix_rules(fields: dict[str, Any], source: str) -> Iterator[Rule]:
    """Yields a rule for each choice among the pattern's alternatives."""
    pattern, reason = fields.pop("pattern"), fields.pop("justification", "")
    decision = _CODEX_DECISIONS[fields.pop("decision", "allow")]
    if fields or not isinstance(reason, str):
        raise ValueError
    words = shlex.split(pattern) if isinstance(pattern, str) else pattern
    choices = [each if isinstance(each, list) else [each] for each in words]
    if not choices or not 0 < math.prod(map(len, choices)) <= MAX_ALTERNATIVES:
        raise ValueError
    if not all(isinstance(word, str) for each in choices for word in each):
        raise ValueError
    for prefix in product(*choices):
        yield Rule(decision, prefix, source, " ".join(reason.split()))
