"""Reads hooks.json, in the shape that Claude Code and Codex use."""

import json
import re
import shlex
import unicodedata
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.home import Home
from tandem_server.core.conversation import CLAUDE_NAMES
from tandem_server.core.errors import ConfigError
from tandem_server.core.files import (
    normalize_key,
    read_settings,
    settings_object,
    settings_text,
    without_repeats,
)
from tandem_server.policy.guard_files import PERMISSION, ToolRule

FILE_NAME = "hooks.json"
Event = Literal["PreToolUse", "PostToolUse", "UserPromptSubmit", "SessionStart", "Stop"]
DEFAULT_TIMEOUT_S = 60
MAX_TIMEOUT_S = 3600
_EVENTS: dict[str, Event] = {event.lower(): event for event in get_args(Event)}
_NAMES = re.compile(r"[\w|, -]*")
_PERMISSION_RULE = re.compile(r"(Bash|Edit|Write|Read)\([^|]*\)")
_SECOND_RULE = re.compile(r"\)\s*(&&|\|\|?|,)\s*\w+\(")
_BLOCKS = "so it blocks all that it matches"
_ASKS_INSTEAD = "so a human is asked about all that it matches"
_ASKS = "Until then, a human is asked about all that the hook may match."
_GROUP_KEYS = {"matcher", "hooks"}
_KEYS = {"type", "command", "args", "shell", "if", "onfailure", "timeout", "timeoutsec"}
# These keys change nothing about what a hook runs or decides. `once` counts only in a skill.
_REMARKS = {"description", "statusmessage", "name", "id", "comment", "note", "//", "$comment"}
_REMARKS |= {"once", "commandwindows", "additionalcontextlimit"}
# Tandem waits for such a hook, which can only make a guard stricter.
_BACKGROUND_KEYS = {"async", "asyncrewake"}


class Hook(Struct, frozen=True):
    """One command of a hooks.json, with the event and the calls that it is for."""

    event: Event
    matcher: str
    command: str
    timeout_s: float
    source: str
    # Only the hooks of the Tandem home run without a sandbox.
    sandboxed: bool
    # With a list here, `command` is a program, and no shell reads either.
    args: tuple[str, ...] | None = None
    condition: ToolRule | None = None
    blocks_on_failure: bool = False
    # Why Tandem cannot run this guard as it is written. It then blocks whatever it matches.
    problem: str | None = None
    # Set for a guard of an enclosing project, which runs there and not in the turn's own.
    root: Path | None = None
    # Set for a hook in another agent's file. If it has a problem, a human judges in its place.
    borrowed: bool = False

    @property
    def fails_closed(self) -> bool:
        return self.event == "PreToolUse" or self.blocks_on_failure

    @property
    def command_line(self) -> str:
        return self.command if self.args is None else shlex.join((self.command, *self.args))

    def matches(self, name: str) -> bool:
        if self.matcher in ("", "*"):
            return True
        if _NAMES.fullmatch(self.matcher):
            return name.lower() in re.split(r"[|, ]+", self.matcher.lower())
        return bool(re.search(self.matcher, name, re.IGNORECASE))

    def __str__(self) -> str:
        command = " ".join(self.command_line.split())
        return f"{self.event} hook `{command[:100]}{'…' * (len(command) > 100)}` of {self.source}"


class HookFile(Struct, frozen=True):
    """The hooks of one file, and warnings about it."""

    hooks: tuple[Hook, ...] = ()
    warnings: tuple[str, ...] = ()


def home_hooks(home: Home, tool_names: tuple[str, ...] = ()) -> HookFile:
    """Reads the hooks of the Tandem home. This blocks on the disk."""
    path = home.root / FILE_NAME
    return parse_hooks(read_settings(path), str(path), tool_names, sandboxed=False)


@lru_cache(maxsize=32)
def parse_hooks(
    content: bytes, source: str, tool_names: tuple[str, ...] = (), *, sandboxed: bool = True
) -> HookFile:
    """Raises ConfigError for a mistake, and warns of what only other agents support."""
    text = settings_text(content, source)
    hooks: list[Hook] = []
    warnings: list[str] = []
    try:
        document = json.loads(text.rstrip() or "{}", object_pairs_hook=without_repeats)
        for name, groups in _events(document):
            if event := _EVENTS.get(normalize_key(name)):
                for entry in _entries(name, groups):
                    hook, warning = _hook(event, entry, source, sandboxed)
                    hooks += [hook] if hook else []
                    warnings += [f"{entry.place} {warning}."] if warning else []
            elif near := get_close_matches(normalize_key(name), _EVENTS, n=1, cutoff=0.8):
                raise ValueError(f"{name!r} is not an event. Did you mean {_EVENTS[near[0]]}?")
            else:
                warnings.append(
                    f"{name!r} is skipped: the events are {', '.join(get_args(Event))}."
                )
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid JSON: {error}. Correct that line.") from error
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from error
    names = (*chain(*CLAUDE_NAMES.values()), *tool_names)
    warnings += dict.fromkeys(
        f"the {hook.event} matcher {hook.matcher!r} names none of Tandem's own tools."
        for hook in hooks
        if hook.event.endswith("ToolUse")
        and not ("mcp" in hook.matcher or any(map(hook.matches, names)))
    )
    warnings += dict.fromkeys(
        f"an `if` is about {rule.tool!r}, which is none of Tandem's own tools."
        for hook in hooks
        if (rule := hook.condition)
        and not (rule.tool.startswith("mcp") or any(map(rule.names, names)))
    )
    return HookFile(tuple(hooks), tuple(f"{source}: {warning}" for warning in warnings))


@lru_cache(maxsize=32)
def parse_borrowed_hooks(content: bytes, source: str, *, sandboxed: bool) -> HookFile:
    """Reads the hooks of another agent's file, where a mistake costs only the group that has it.

    The file works for that agent as it is, so it must not keep Tandem's turns from running.
    """
    hooks: list[Hook] = []
    warnings: list[str] = []
    events = json.loads(content)["hooks"]
    if not isinstance(events, dict):
        return HookFile((), (f"{source}: hooks must be an object, in braces.",))
    for name, groups in events.items():
        for group in _list(groups or []):
            try:
                one = json.dumps({"hooks": {name: [_without_rule_as_matcher(group)]}})
                file = parse_hooks(one.encode(), source, sandboxed=sandboxed)
            except ConfigError as error:
                file = HookFile((), (f"{error} That hook is skipped.",))
                if normalize_key(name) == "pretooluse":
                    matcher = group.get("matcher") if isinstance(group, dict) else None
                    named = isinstance(matcher, str) and _NAMES.fullmatch(matcher)
                    guard = Hook("PreToolUse", str(matcher) if named else "", "?", 1, source, True)
                    file = HookFile((replace(guard, problem=str(error)),), (f"{error} {_ASKS}",))
            hooks += (replace(hook, borrowed=True) for hook in file.hooks)
            warnings += (each.replace(_BLOCKS, _ASKS_INSTEAD) for each in file.warnings)
    return HookFile(tuple(hooks), tuple(dict.fromkeys(warnings)))


def _without_rule_as_matcher(group: Any) -> Any:
    """Reads a matcher such as `Bash(npm run build*)` as what it means: `Bash`, with an `if`."""
    match group:
        case {"matcher": str(rule), "hooks": list(entries)} if _PERMISSION_RULE.fullmatch(rule):
            entries = [{"if": rule} | each if isinstance(each, dict) else each for each in entries]
            return group | {"matcher": rule.partition("(")[0], "hooks": entries}
    return group


class _Entry(Struct, frozen=True):
    """One hook as the file gives it."""

    place: str
    matcher: str
    fields: dict[str, Any]
    # The keys that Tandem does not know, here or in the group around it.
    unknown: list[str]


def _hook(event: Event, entry: _Entry, source: str, sandboxed: bool) -> tuple[Hook | None, str]:
    """Returns the hook, unless it is skipped, and what to warn of."""
    place, fields = entry.place, entry.fields
    kind = _word(fields.get("type", "command"))
    if kind != "command" and get_close_matches(kind, ["command"], cutoff=0.8):
        raise ValueError(f"{place}.type is {kind!r}. Did you mean command?")
    if (on_failure := _word(fields.get("onfailure", "continue"))) not in ("block", "continue"):
        raise ValueError(f'{place}.onFailure must be "block" or "continue".')
    condition = _condition(place, fields.get("if", ""))
    if condition and not event.endswith("ToolUse"):
        return None, "is skipped: `if` selects tool calls, and this event has none"
    blocks_on_failure = on_failure == "block" and event not in ("Stop", "SessionStart")
    is_guard = event == "PreToolUse" or (event == "UserPromptSubmit" and blocks_on_failure)
    args, shell = _args(place, fields), _word(fields.get("shell", "bash"))
    problem = None
    if kind != "command":
        problem = f"its type is {kind!r}, not command"
    elif args is None and shell != "bash":
        problem = f"its shell is {shell!r}, not bash"
    elif is_guard and entry.unknown:
        problem = f"it has keys that Tandem does not know: {', '.join(entry.unknown)}"
    if problem and not is_guard:
        return None, f"is skipped: {problem}"
    command = _command(place, fields) if kind == "command" else kind
    hook = Hook(
        event,
        entry.matcher,
        command,
        _timeout_s(place, fields),
        source,
        sandboxed,
        args,
        condition,
        blocks_on_failure,
        problem,
    )
    if problem:
        return hook, f"cannot run as written, {_BLOCKS}: {problem}"
    ignored = [*entry.unknown, *sorted(key for key in _BACKGROUND_KEYS if fields.get(key))]
    return hook, f"runs without regard to: {', '.join(ignored)}" if ignored else ""


def _word(value: object) -> str:
    return str(value).strip().lower()


def _unknown(fields: dict[str, Any], known: set[str]) -> list[str]:
    return sorted(key for key in fields.keys() - known - _REMARKS if fields[key])


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _events(document: Any) -> Iterator[tuple[str, object]]:
    """Yields each event and its groups. The rest of another agent's settings is passed over."""
    wrapped = "hooks" in settings_object(document, "the file")
    for key, value in document.items():
        if value is None:
            continue
        if normalize_key(key) == "hooks":
            settings_object(value, key)
            yield from ((name, groups) for name, groups in value.items() if groups is not None)
        elif normalize_key(key) in _EVENTS or not (wrapped or isinstance(value, str)):
            yield key, value


def _entries(event: str, groups: object) -> Iterator[_Entry]:
    for number, each in enumerate(_list(groups)):
        group = settings_object(each, place := f"{event}[{number}]")
        if "hooks" not in group:
            raise ValueError(f'{place} needs "hooks": [{{"type": "command", "command": "..."}}].')
        if typos := get_close_matches("matcher", group.keys() - {"matcher"}):
            raise ValueError(f"{place}: unknown key {typos[0]!r}. Did you mean matcher?")
        matcher = _matcher(place, group.get("matcher", ""))
        for index, entry in enumerate(_list(group["hooks"])):
            fields = settings_object(entry, inner := f"{place}.hooks[{index}]")
            unknown = _unknown(group, _GROUP_KEYS) + _unknown(fields, _KEYS | _BACKGROUND_KEYS)
            yield _Entry(inner, matcher, fields, unknown)


def _matcher(place: str, value: object) -> str:
    if not isinstance(value, str) or _PERMISSION_RULE.fullmatch(value):
        raise ValueError(f'{place}.matcher must name tools only, as "Bash" or "Edit|Write" does.')
    try:
        re.compile("" if value.strip() == "*" else value)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{place}.matcher is not a regular expression: {error}.") from error
    return unicodedata.normalize("NFKC", value).strip()


def _command(place: str, entry: dict[str, Any]) -> str:
    command = entry.get("command")
    if not isinstance(command, str) or not command.strip():
        raise ValueError(f"{place}.command must be a shell command, in one string.")
    return _passable(f"{place}.command", command.strip())


def _args(place: str, entry: dict[str, Any]) -> tuple[str, ...] | None:
    if (args := entry.get("args")) is None:
        return None
    if not isinstance(args, list) or not all(type(each) in (str, int) for each in args):
        raise ValueError(f'{place}.args must be a list of strings, as in ["guard.py", "--all"].')
    return tuple(_passable(f"{place}.args", str(each)) for each in args)


def _passable(place: str, text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"{place} has a NUL or half a character. Remove it.")
    return text


def _condition(place: str, value: object) -> ToolRule | None:
    if isinstance(value, str) and not value.strip():
        return None
    rule = PERMISSION.fullmatch(value.strip()) if isinstance(value, str) else None
    if not rule or _SECOND_RULE.search(rule[0]):
        raise ValueError(
            f'{place}.if must be one rule, such as "Bash(git *)" or "Edit(*.ts)". '
            "Give each further rule a hook of its own."
        )
    return ToolRule(rule[1], " ".join((rule[2] or "").split()))


def _timeout_s(place: str, entry: dict[str, Any]) -> float:
    value = str(entry.get("timeout", entry.get("timeoutsec", DEFAULT_TIMEOUT_S))).strip()
    if not re.fullmatch(r"\d+(\.\d+)?", value) or not float(value):
        raise ValueError(f"{place}.timeout must be a number of seconds, above 0.")
    return min(float(value), MAX_TIMEOUT_S)
