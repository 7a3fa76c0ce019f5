"""Reads rules.toml files, and edits the one in the Tandem home."""

import re
import shlex
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec import Struct

from tandem_protocol.home import Home
from tandem_protocol.items import Escalation, escalation_of
from tandem_server.core.authority import OWNER_NAME
from tandem_server.core.errors import ConfigError, Forbidden, NotFound, StorageError
from tandem_server.core.files import (
    lock_folder,
    read_settings,
    replace_file,
    settings_text,
)
from tandem_server.policy.tokens import Tokens

FILE_NAME = "rules.toml"
Decision = Literal["allow", "ask", "forbid"]
_TOKEN_KEYS = ("token", "token_created")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"|\\.")
_SYNTAX = re.compile(r"[*$`|&;<>()‘’“”–—]|,(?: |$)")  # noqa: RUF001 (what word processors type)


class Rule(Struct, frozen=True):
    """One entry of a rules.toml: a decision about the commands that begin with `prefix`."""

    decision: Decision
    prefix: tuple[str, ...]
    source: str
    reason: str = ""
    # The commands get this escalation without a question.
    escalation: Escalation | None = None
    # One of Claude Code's ask or deny patterns, which covers a whole command. `*` is any text.
    pattern: str = ""
    # False if the rule's text must stay out of prompts, since its project is not trusted.
    quotable: bool = True
    # The name and the creation time of the token that saved it. The rule ends with that token.
    token: tuple[str, int] | None = None

    def __str__(self) -> str:
        if not self.quotable:
            return f"a rule in {self.source}"
        granted = f" with {self.escalation}" if self.escalation else ""
        return (
            f"{self.decision} `{self.pattern or shlex.join(self.prefix)}`{granted} in {self.source}"
        )


@lru_cache(maxsize=32)
def parse_rules(content: bytes, source: str, *, may_escalate: bool = False) -> tuple[Rule, ...]:
    """Returns all of a file's rules, or raises ConfigError.

    Only the home's file is read with `may_escalate`.
    """
    try:
        document = tomllib.loads(settings_text(content, source))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid TOML: {error}. Correct that line.") from error
    rules = []
    for key, entries in document.items():
        decision: Any = key.lower()
        if decision not in get_args(Decision):
            raise ConfigError(f"{source}: unknown key {key!r}. The keys are allow, ask and forbid.")
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            try:
                rules.append(_rule(decision, entry, source, may_escalate))
            except ValueError as error:
                raise ConfigError(f"{source}: {key}, entry {number}: {error}") from error
    return tuple(rules)


def _rule(decision: Decision, entry: object, source: str, may_escalate: bool) -> Rule:
    table = entry if isinstance(entry, dict) else {"prefix": entry}
    fields = {key.lower(): value for key, value in table.items()}
    if len(fields) < len(table):
        raise ValueError("a key is given twice. Remove one.")
    if unknown := sorted(fields.keys() - {"prefix", "reason", "escalation", *_TOKEN_KEYS}):
        raise ValueError(f"unknown key {unknown[0]!r}. The keys are prefix, reason and escalation.")
    if not isinstance(reason := fields.get("reason", ""), str):
        raise ValueError("reason must be text. Put it in quotes.")
    escalation: Any = fields.get("escalation")
    if escalation is not None:
        listed = escalation if isinstance(escalation, list) else str(escalation).split("+")
        powers = {str(each).strip().lower() for each in listed}
        if not powers or not powers <= {"network", "git", "unsandboxed"}:
            raise ValueError(
                'escalation must be "network", "git", a list of both or "unsandboxed".'
            )
        escalation = escalation_of(powers)
        if decision != "allow":
            raise ValueError("only an allow rule can have an escalation. Remove it.")
        if not may_escalate:
            raise ValueError(
                f"a project's rule cannot have an escalation. Move it to the home's {FILE_NAME}."
            )
    match [fields.get(key) for key in _TOKEN_KEYS]:
        case [None, None]:
            token = None
        case [str(name), int(created)] if decision == "allow" and may_escalate:
            token = name, created
        case _:
            raise ValueError(
                "Tandem sets token and token_created when it saves a rule. Remove both."
            )
    prefix = _prefix(fields.get("prefix"))
    return Rule(decision, prefix, source, reason.strip(), escalation, token=token)


def _prefix(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        if syntax := _SYNTAX.search(_QUOTED.sub("", value)):
            raise ValueError(
                f"{value!r} has {syntax[0].strip()!r}, but a prefix is the first words of one "
                "command, with no wildcards or shell syntax. Remove it, or quote it if it is meant."
            )
        try:
            value = shlex.split(value.strip().replace("\n", "\\\n"))
        except ValueError as error:
            raise ValueError(f"{value!r} has an open quote or escape. Close it.") from error
    if not (isinstance(value, list) and value and all(isinstance(word, str) for word in value)):
        raise ValueError('it needs a prefix, such as "git status".')
    if odd := next((word for word in value if not word.isprintable()), None):
        raise ValueError(f"{odd!a} has a line break or an invisible character. Type it again.")
    if not re.fullmatch(r"[^-=\s][^=\s]*", value[0]):
        raise ValueError(f"{value[0]!r} is not a program's name. Begin the prefix with one.")
    return tuple(value)


def home_rules(home: Home) -> tuple[Rule, ...]:
    """Reads the rules of the Tandem home that are in force. This blocks."""
    path = home.root / FILE_NAME
    rules = parse_rules(read_settings(path), str(path), may_escalate=True)
    return tuple(rule for rule in rules if not has_lapsed(home, rule))


def has_lapsed(home: Home, rule: Rule) -> bool:
    """Returns True if a token saved the rule, and is not known to work any more. This blocks."""
    if rule.token is None:
        return False
    name, created = rule.token
    with suppress(StorageError):
        return Tokens(home).identity_of(name) != created
    return True


def save_rule(
    home: Home, prefix: Sequence[str], escalation: Escalation | None = None, by: str = OWNER_NAME
) -> Rule:
    """Adds an allow rule, and leaves the rest of the file as the person wrote it. This blocks."""
    import tomlkit

    path = home.root / FILE_NAME
    with lock_folder(home.root):
        if (created := Tokens(home).identity_of(by)) is None:
            raise Forbidden(f"Token {by!r} was revoked, or has expired.")
        token = None if by == OWNER_NAME else (by, created)
        before = read_settings(path)
        known = parse_rules(before, str(path), may_escalate=True)
        rule = Rule("allow", tuple(prefix), str(path), escalation=escalation, token=token)
        if rule in known:
            return rule
        document: Any = tomlkit.parse(settings_text(before, str(path)))
        key = next((key for key in document if key.lower() == "allow"), "allow")
        fields: dict[str, object] = {"prefix": shlex.join(prefix)}
        fields |= {"escalation": escalation} if escalation else {}
        fields |= zip(_TOKEN_KEYS, token or (), strict=False)
        entries = document.setdefault(key, tomlkit.array().multiline(True))
        if isinstance(entries, tomlkit.items.AoT):
            entries.append(fields)
        elif isinstance(entries, list):
            table = tomlkit.inline_table()
            table.update(fields)
            entries.append(table if len(fields) > 1 else fields["prefix"])
        else:
            raise ConfigError(f"Cannot add to {path}: {key} is not a list. Write `{key} = [...]`.")
        _store(path, before, tomlkit.dumps(document), {*known, rule})
    return rule


def remove_rule(home: Home, prefix: Sequence[str], escalation: Escalation | None) -> set[Rule]:
    """Removes every copy of an allow rule, and returns what it removed. This blocks."""
    wanted = tuple(prefix), escalation
    if not (removed := _remove(home, lambda rule: (rule.prefix, rule.escalation) == wanted)):
        raise NotFound(f"{home.root / FILE_NAME} has no such rule. It may be revoked already.")
    return removed


def remove_lapsed_rules(home: Home) -> None:
    """Tidies away the rules whose tokens are gone. They allow nothing if this fails. It blocks."""
    with suppress(ConfigError, StorageError):
        Tokens(home).all()  # While that file is damaged, nobody knows which tokens are gone.
        _remove(home, lambda rule: has_lapsed(home, rule))


def _remove(home: Home, is_unwanted: Callable[[Rule], bool]) -> set[Rule]:
    import tomlkit

    path, removed = home.root / FILE_NAME, set[Rule]()

    def goes(entry: Any) -> bool:
        rule = _rule("allow", entry.unwrap(), str(path), may_escalate=True)
        if found := is_unwanted(rule):
            removed.add(rule)
        return found

    with lock_folder(home.root):
        before = read_settings(path)
        known = parse_rules(before, str(path), may_escalate=True)
        document: Any = tomlkit.parse(settings_text(before, str(path)))
        for key in [key for key in document if key.lower() == "allow"]:
            if isinstance(entries := document[key], list):
                for index in reversed([i for i, entry in enumerate(entries) if goes(entry)]):
                    del entries[index]
            elif goes(entries):
                del document[key]
        if removed:
            _store(path, before, tomlkit.dumps(document), {*known} - removed)
    return removed


def _store(path: Path, before: bytes, text: str, expected: set[Rule]) -> None:
    after = text.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode()
    if {*parse_rules(after, str(path), may_escalate=True)} != expected:
        raise ConfigError(f"Cannot edit {path} without changing another rule. Edit it by hand.")
    replace_file(path, after)
