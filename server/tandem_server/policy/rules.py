"""Judges each command of a command line by the rules. The strictest decision wins."""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from glob import escape

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.items import Escalation, escalation_of, powers_of
from tandem_protocol.text import shorten
from tandem_server.core.command_kinds import (
    after_git_options,
    harmless_with,
    is_git_write,
    reads_message,
)
from tandem_server.core.shell import RUN_OTHERS, RUNNERS, commands_in
from tandem_server.core.shell_parser import EXPANSION, Command, Word
from tandem_server.core.text import escape_unprintable
from tandem_server.policy.grants import SimilarCommands
from tandem_server.policy.rule_files import Decision, Rule

# One command that no rule allows keeps the line from being allowed.
_STRICTNESS: tuple[Decision | None, ...] = ("allow", None, "ask", "forbid")
_SHOWN_CHARS = 200
# A pattern with one of these is about the line as it is written, as `curl * | sh` is.
_SHELL_SYNTAX = re.compile(r"[|&;<>$`'\"=]")
_MOST_PREFIXES = 5
_POWERS = ("network", "git", "unsandboxed")
_INTERPRETER = re.compile(
    r"(python|pypy|ipython|node|nodejs|deno|bun|bunx|tsx|ruby|perl|php|lua|luajit|[gmn]?awk|sed"
    r"|rscript|r|java|julia|tclsh|expect|osascript|pwsh|ssh|find|vim?|nvim|emacs|gdb)[\d.]*"
)
_IN_VIRTUALENV = re.compile(r"[\w./+-]*/(pip3?|pytest|python[\d.]*)")
_SUBCOMMAND = re.compile(r"[a-z][a-z0-9:_-]*")
# Their first argument says what they do, so their name alone would allow too much.
_SUITES = {"git", "gh", "cargo", "go", "docker", "podman", "kubectl", "pip", "pip3", *RUNNERS}
_PLAIN_READERS = {"cat", "echo", "grep", "head", "ls", "pwd", "tail", "wc", "which"}

Words = tuple[Word, ...]
_CLUSTER = re.compile(r"-[A-Za-z]+")


class CommandRuling(Struct, frozen=True):
    """What the rules say about one command."""

    command: str
    decision: Decision | None
    why: str
    # Its rules and grants give it these single escalations.
    powers: frozenset[str] = frozenset()
    # It only reads, and may share a line that has these.
    harmless_with: frozenset[str] = frozenset()

    def __str__(self) -> str:
        shown = shorten(self.command, _SHOWN_CHARS)
        line = f"`{shown}`: {self.why}" if shown else self.why
        return escape_unprintable(line)


class Ruling(Struct, frozen=True):
    """What the rules say about a whole command line."""

    commands: tuple[CommandRuling, ...] = ()

    @property
    def decision(self) -> Decision | None:
        """Returns None if the rules leave the decision to the approval policy."""
        return max((each.decision for each in self.commands), key=_STRICTNESS.index, default=None)

    @property
    def reason(self) -> str:
        decision = self.decision
        deciding = [str(each) for each in self.commands if each.decision == decision]
        return "; ".join(deciding[:3]) or "no rule applies"

    @property
    def escalation(self) -> Escalation | None:
        """Returns the escalation that the line gets without anybody asking for it."""
        return escalation_of([power for power in _POWERS if self._gives(power)])

    def without_escalation(self) -> "Ruling":
        """Returns the same decisions, with any escalation left for a human to approve."""
        return Ruling(tuple(replace(each, powers=frozenset()) for each in self.commands))

    def approves(self, escalation: Escalation) -> bool:
        return all(map(self._gives, powers_of(escalation)))

    def _gives(self, power: str) -> bool:
        """Returns True if the rules give the command line this power.

        The whole line would get it, so each command must be given it or have no use for it.
        """
        return any(power in each.powers for each in self.commands) and all(
            power in each.powers | each.harmless_with for each in self.commands
        )

    def explain(self) -> str:
        head: str = self.decision or "no match"
        if granted := [each for each in _POWERS if self._gives(each)]:
            head += f" (runs with: {', '.join(granted)})"
        rows = (f"  {each.decision or 'no match':8}  {each}" for each in self.commands)
        return "\n".join((head, *rows))


def judge(command: str, rules: Sequence[Rule], grants: Sequence[SimilarCommands] = ()) -> Ruling:
    """Judges a line by the rules, and then by the thread's grants, which overrule no rule."""
    if not (rules or grants):
        return Ruling()
    limits = [rule for rule in rules if rule.decision != "allow"]
    allows = [rule for rule in rules if rule.decision == "allow"]
    rulings, granted = [], False
    for each in commands_in(command):
        ruling = _judge_command(each, limits, allows)
        if ruling.decision in ("allow", None):
            ruling = replace(ruling, harmless_with=harmless_with(each))
            if covering := [grant for grant in grants if grant.covers(each)]:
                powers = ruling.powers | _powers(grant.escalation for grant in covering)
                why = f"a person allowed {covering[0]} for this thread"
                ruling, granted = replace(ruling, decision="allow", why=why, powers=powers), True
        rulings.append(ruling)
    line = " ".join(command.split())
    rulings += (
        CommandRuling(line, rule.decision, f"matches {rule}")
        for rule in limits
        if _SHELL_SYNTAX.search(rule.pattern) and fits(rule.pattern, line)
    )
    return Ruling(tuple(map(_allow_reader, rulings) if granted else rulings))


def _allow_reader(ruling: CommandRuling) -> CommandRuling:
    if ruling.decision is None and ruling.harmless_with:
        return replace(ruling, decision="allow", why="it only reads")
    return ruling


def _powers(escalations: Iterable[Escalation | None]) -> frozenset[str]:
    named = frozenset(power for each in escalations for power in powers_of(each))
    return frozenset(_POWERS) if "unsandboxed" in named else named


def _judge_command(command: Command, limits: list[Rule], allows: list[Rule]) -> CommandRuling:
    text, opaque = command.text, _opaque(command)
    matches = [(_match_rule(rule, command.words), rule) for rule in limits]
    if matches:
        sure, rule = max(matches, key=lambda each: (each[0], each[1].decision == "forbid"))
        because = f" ({rule.reason})" if rule.reason else ""
        if sure == Match.YES:
            return CommandRuling(text, rule.decision, f"matches {rule}{because}")
        if sure == Match.MAYBE:
            doubt = opaque or "its options can be read in more than one way"
            return CommandRuling(text, "ask", f"{doubt}, so it might match {rule}{because}")
    if opaque:
        return CommandRuling(text, None, f"{opaque}, so no rule can allow it")
    words = tuple(word.text for word in command.words)
    if not (found := [rule for rule in allows if words[: len(rule.prefix)] == rule.prefix]):
        return CommandRuling(text, None, "no rule matches")
    granted = _powers(rule.escalation for rule in found)
    shown = max(found, key=lambda rule: bool(rule.escalation))
    return CommandRuling(text, "allow", f"matches {shown}", granted)


def _opaque(command: Command) -> str | None:
    known = all(word.known for word in command.words)
    opaque = None if reads_message(command) else command.opaque
    return opaque or (None if known else "it has an expansion")


def suggest_prefix(command: str) -> list[str] | None:
    """Returns a prefix that would allow this line, or None if it would allow too much."""
    found = commands_in(command)
    return _prefix_of(found[0]) if len(found) == 1 else None


def suggest_similar(
    command: str, escalation: Escalation | None, sandbox: str
) -> SimilarCommands | None:
    """Returns a grant that would cover this line and those like it, if there is a narrow one."""
    powers = powers_of(escalation)
    found = commands_in(command)
    # Every reader can go along with git, so that stands in for no escalation.
    others = [each for each in found if not (powers or {"git"}) <= harmless_with(each)] or found
    git_writes = escalation == "git" and any(map(is_git_write, others))
    prefixes: dict[tuple[str, ...], None] = {}
    for each in others:
        if not (git_writes and is_git_write(each)):
            prefix = _prefix_of(each)
            if prefix is None and escalation in (None, "network"):
                prefix = _virtualenv_prefix(each)
            if prefix is None:
                return None
            prefixes[tuple(prefix)] = None
    if not others or len(prefixes) > _MOST_PREFIXES:
        return None
    return SimilarCommands(sandbox, escalation, tuple(prefixes), git_writes)


def _virtualenv_prefix(command: Command) -> list[str] | None:
    """Returns a prefix such as `.venv/bin/pip install`.

    Commands may be able to replace that program, but these would run the project's code anyway.
    """
    if _opaque(command) or not (found := _IN_VIRTUALENV.fullmatch(command.words[0].text)):
        return None
    prefix = _prefix_of(replace(command, words=(Word(found[1]), *command.words[1:])))
    is_other_pip = found[1].startswith("pip") and prefix and prefix[1:] != ["install"]
    return [found[0], *prefix[1:]] if prefix and not is_other_pip else None


def _prefix_of(command: Command) -> list[str] | None:
    if _opaque(command):
        return None
    words = [word.text for word in command.words]
    name, args = words[0], words[1:]
    if not re.fullmatch(r"\w[\w.+-]*", name):
        return None
    if name.startswith("python") and args[:2] in (["-m", "pytest"], ["-m", "unittest"]):
        return words[:3]
    if name.startswith("python") and args[:3] == ["-m", "pip", "install"]:
        return words[:4]
    if name in RUN_OTHERS or _INTERPRETER.fullmatch(name.lower()):
        return None
    if name in _PLAIN_READERS:
        return [name]
    if name not in _SUITES:
        return words if "".join(words).isprintable() else None
    size = 3 if args[:1] in (["run"], ["exec"], ["pip"], ["compose"]) or name == "gh" else 2
    named = len(words) >= size and all(map(_SUBCOMMAND.fullmatch, words[1:size]))
    return words[:size] if named else None


class Match(IntEnum):
    """How sure it is that a rule applies to a command."""

    NO = 0
    MAYBE = 1
    YES = 2


def fits(pattern: str, text: str) -> bool:
    """Tests text against one of Claude Code's patterns, in which only `*` is special."""
    pattern = re.sub(r":\*$", " *", pattern)
    forms = {pattern, pattern.removesuffix(" *")}
    return any(fnmatchcase(text, "*".join(map(escape, each.split("*")))) for each in forms)


def spellings(words: Words) -> set[str]:
    """Returns a command's text without quotes, with and without its program's folder."""
    programs = (words[0], words[0].as_program()) if words else ()
    return {" ".join(word.text for word in (name, *words[1:])) for name in programs}


def _match_rule(rule: Rule, words: Words) -> Match:
    found = match(rule.prefix, words) if rule.prefix else Match.NO
    if not rule.pattern:
        return found
    start = rule.pattern.partition("*")[0]
    for text in spellings(words):
        known, expands, _ = text.partition(EXPANSION)
        if fits(rule.pattern, text):
            return Match.YES
        # The expansion could become the rest of what the pattern begins with.
        if expands and start and (start.startswith(known) or known.startswith(start)):
            found = max(found, Match.MAYBE)
    return found


def match(prefix: tuple[str, ...], words: Words) -> Match:
    """Tests a command against an ask or forbid rule, however the command is spelled.

    The rule's operands must be the command's first operands. Its options may stand anywhere.
    """
    if not words:
        return Match.NO
    if words[0].splits:
        return Match.MAYBE
    name, program, args = prefix[0].rpartition("/")[2], words[0].as_program(), words[1:]
    if name == "git" and program.text.startswith("git-"):
        program, args = Word("git"), (Word(program.text.removeprefix("git-")), *args)
    if not (found := _same(name, program)):
        return Match.NO
    operands = [word for word in prefix[1:] if not word.startswith("-")]
    options = [word for word in prefix[1:] if word.startswith("-")]
    # A rule that begins with one of git's own options is about them.
    skips = name == "git" and operands[:1] == list(prefix[1:2])
    leading = _leads(operands, after_git_options(args) if skips else args)
    found = min(found, leading, *(_has(option, args) for option in options))
    return max(found, Match.MAYBE) if name == "git" and _sets_git_alias(args) else found


def _same(wanted: str, word: Word) -> Match:
    if word.text.lower() == wanted.lower():
        return Match.YES
    return Match.MAYBE if word.splits or word.may_be(wanted) else Match.NO


def _leads(operands: list[str], args: Words) -> Match:
    # This maps a number of operands to how sure it is that so many have been found.
    reached = {0: Match.YES}
    after_option = False
    for word in args:
        if word.text.startswith("-") and not word.splits:
            after_option = "=" not in word.text and word.text != "--"
            continue
        following: dict[int, Match] = {}
        for count, sure in reached.items():
            if count == len(operands):
                steps = [(count, sure)]
            elif word.splits:
                steps = [(len(operands), Match.MAYBE)]
            else:
                steps = [(count + 1, min(sure, _same(operands[count], word)))]
                if after_option or not word.known:  # It may be an option's value, or an option.
                    steps.append((count, Match.MAYBE))
            for step, surely in steps:
                following[step] = max(surely, following.get(step, Match.NO))
        reached = {count: sure for count, sure in following.items() if sure}
        after_option = False
    return reached.get(len(operands), Match.NO)


def _has(option: str, args: Words) -> Match:
    if Word("--") in args:
        args = args[: args.index(Word("--")) + 1]
    if any(word.text == option or word.text.startswith(f"{option}=") for word in args):
        return Match.YES
    if _CLUSTER.fullmatch(option):  # -rf is also -fr, and -r -f.
        letters = "".join(word.text for word in args if _CLUSTER.fullmatch(word.text))
        if set(option) <= set(letters):
            return Match.YES
    for word in args:
        shortened = word.text.startswith("--") and word.text != "--"
        if word.splits or word.may_be(option) or (shortened and option.startswith(word.text)):
            return Match.MAYBE
    return Match.NO


def _sets_git_alias(args: Words) -> bool:
    options = args[: len(args) - len(after_git_options(args))]
    return any(word.text.lower().startswith(("alias.", "--config-env=alias.")) for word in options)
