"""Splits a shell script into simple commands, and says what is known of each before it runs.

The tree-sitter grammar tells whether a script is valid and where its nested constructs end. Words
and separators are read from the text, because there the grammar departs from bash without reporting
an error: it takes `a | b | c` and the next line for one command, and `clean` in `git >log clean`
for a file's name.
"""

import re
import shlex
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from glob import escape
from typing import TYPE_CHECKING

from msgspec import Struct, field

# This stands for an expansion in a word's text, and expands too if that text is run as a script.
EXPANSION = "${_}"
# This is why a command is opaque if nothing but its here-document makes it so.
HERE_DOCUMENT = "it has a here-document"
_BRACES = re.compile(r"\{.*(,|\.\.).*\}", re.DOTALL)
_MAX_PATTERN_CHARS = 200

if TYPE_CHECKING:
    from tree_sitter import Language, Node

_IN_WORDS = {"command_substitution", "process_substitution", "expansion", "arithmetic_expansion"}
_OPENERS = {"[[": "]]", "((": "))"}
# On some invalid scripts the lexer reads all the rest again at each token. This cuts it off.
_READ_BYTES, _MAX_READS = 256, 8192
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(\[[^\]]*\])?\+?=")
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_REDIRECT = re.compile(r"(\d*|\{\w+\})(<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())")
_BARE = re.compile(r"[^ \t\n;&|()<>'\"\\$`]+")
_SINGLE = re.compile(r"'([^']*)'?")
_ANSI = re.compile(r"\$'((?:[^'\\]|\\.)*)'?", re.DOTALL)
_PLAIN_ANSI = re.compile(r"(?:[ -\[\]-~]|\\[abfnrtv\\'\"]|\\x[2-7][0-9a-fA-F]|\\1[0-7]{2})*")
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`?", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_IN_QUOTES = re.compile(r"[^\"\\$`]+|\\[^\"\\$`\n]")
_NESTED = re.compile(r"\\.|`|[$<>]\(", re.DOTALL)
# This substitution is the usual way to write a commit message of several lines.
_CAT = re.compile(r"""\$\(cat +<< *(?P<quote>['"]?)(?P<end>\w+)(?P=quote) *\n""", re.ASCII)
# Commands have these values anyway.
_UNATTENDED = re.compile(r"GIT_(SEQUENCE_)?EDITOR=(true|:)|(GIT_)?PAGER=cat")
_KEYWORDS = {"!", "{", "}", "if", "then", "elif", "else", "fi", "while", "until", "do", "done"}
_KEYWORDS |= {"esac"}
_HEADERS = {"for", "select", "case", "function", "coproc"}


class Word(Struct, frozen=True):
    """One word of a command, and what the shell may expand it to."""

    # The text has its quotes removed.
    text: str
    # If the shell expands the word, this glob covers everything that it may become.
    pattern: str | None = None
    # This is true if the word may become any number of words, or none.
    splits: bool = False

    @property
    def known(self) -> bool:
        return self.pattern is None

    def may_be(self, text: str) -> bool:
        return self.pattern is not None and fnmatchcase(text.lower(), self.pattern.lower())

    def as_program(self) -> "Word":
        """Returns the word without its folder, as the name of a program."""
        if self.splits:
            return self
        pattern = self.pattern and self.pattern.rpartition("/")[2]
        if pattern and EXPANSION in self.text.rpartition("/")[2]:
            pattern = "*" + pattern.rpartition("*")[2]  # The expansion may hold a slash.
        return Word(self.text.rpartition("/")[2], pattern)


ANYTHING = Word(EXPANSION, "*", splits=True)


class Command(Struct, frozen=True):
    """One simple command: a program and its arguments."""

    words: tuple[Word, ...]
    # If the words do not tell all that the command does, this says why.
    opaque: str | None = None
    # This is the text of its here-document or here-string.
    stdin: Word | None = None

    @property
    def text(self) -> str:
        shown = (shlex.quote(w.text) if w.known else w.text for w in self.words)
        return " ".join(shown).replace(EXPANSION, "$…")


def hidden(why: str) -> Command:
    """Returns a stand-in for commands that cannot be known before they run."""
    return Command((ANYTHING,), why)


class WordBuilder(Struct):
    """Collects the quoted, bare and expanded parts of one word."""

    text: list[str] = field(default_factory=list)
    pattern: list[str] = field(default_factory=list)
    # This holds what was written without quotes, and a `'` for every other part.
    bare: list[str] = field(default_factory=list)
    expands: bool = False
    splits: bool = False

    def add_quoted(self, text: str) -> None:
        self.text.append(text)
        self.pattern.append(escape(text))
        self.bare.append("'")

    def add_bare(self, text: str) -> None:
        for part in (self.text, self.pattern, self.bare):
            part.append(text)

    def add_expansion(self, splits: bool) -> None:
        self.text.append(EXPANSION)
        self.pattern.append("*")
        self.bare.append("'")
        self.expands = True
        self.splits |= splits

    def word(self) -> Word:
        text, pattern, bare = map("".join, (self.text, self.pattern, self.bare))
        if "{" in bare and (len(bare) > _MAX_PATTERN_CHARS or _BRACES.search(bare)):
            # Whatever the braces make begins as the word does.
            start = pattern.partition("{")[0]
            return Word(text, start + "*", self.splits or not start)
        if bare.startswith("~"):
            pattern = "*" + "".join(pattern.partition("/")[1:])
        elif "[" in bare and "]" in bare:
            pattern = pattern.partition("[")[0] + "*"  # fnmatch lacks some of bash's classes.
        elif not (self.expands or "*" in bare or "?" in bare):
            return Word(text)
        return Word(text, pattern if len(pattern) < _MAX_PATTERN_CHARS else "*", self.splits)


class Outline(Struct):
    """What the grammar says of a script. Both tables map a construct's start to its end."""

    valid: bool
    defines_function: bool = False
    # These are $(...), <(...), ${...}, $((...)) and an array's (...).
    expansions: dict[int, int] = field(default_factory=dict)
    # These stand where a command might, but are none: [[...]], ((...)) and the patterns of a case.
    clauses: dict[int, int] = field(default_factory=dict)


@cache
def _bash() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def outline(script: str) -> Outline:
    """Parses `script` with tree-sitter."""
    from tree_sitter import Parser

    # With one byte a character, the tree's offsets are the string's.
    data = _NOT_ASCII.sub("x", script).encode()
    reads_left = _MAX_READS

    def read(offset: int, _: object) -> bytes:
        nonlocal reads_left
        reads_left -= 1
        return data[offset : offset + _READ_BYTES] if reads_left > 0 else b""

    root = Parser(_bash()).parse(read).root_node
    if reads_left <= 0:
        return Outline(valid=False)
    found = Outline(valid=not root.has_error)
    pending = [root]
    while pending:
        node = pending.pop()
        pending += node.named_children
        if node.has_error:
            continue
        if node.type in _IN_WORDS or node.type == "array":
            # Inside quotes, a node takes in the blanks before it.
            text = script[node.start_byte : node.end_byte]
            found.expansions[node.end_byte - len(text.lstrip())] = node.end_byte
        elif node.type == "function_definition":
            found.defines_function = True
        elif node.type == "case_item":
            _note_clause(found, node, node.start_byte, ")")
        elif node.type in ("test_command", "compound_statement", "c_style_for_statement"):
            for child in node.children[:2]:
                if child.type in _OPENERS:
                    _note_clause(found, node, child.start_byte, _OPENERS[child.type])
    return found


def _note_clause(found: Outline, node: "Node", start: int, closer: str) -> None:
    if last := next((child for child in node.children if child.type == closer), None):
        found.clauses[start] = last.end_byte


class _PartialCommand(Struct):
    # This is the separator or keyword that comes just before it.
    before: str = ""
    words: list[Word] = field(default_factory=list)
    opaque: str | None = None
    stdin: Word | None = None


def split_script(text: str) -> tuple[list[Command], list[str]]:
    """Returns the script's own commands, and the scripts of its substitutions."""
    reader = _Reader(text)
    reader.read()
    found = (each for each in reader.partial if each.words or each.opaque)
    commands = [Command(tuple(each.words), each.opaque, each.stdin) for each in found]
    if reader.outline.defines_function:
        commands.append(Command((), "it defines a function"))
    if reader.unparsed or not reader.outline.valid:
        commands.append(hidden("a part of it could not be parsed"))
    return commands, reader.scripts


def split_sequence(text: str) -> tuple[list[Command], list[str]] | None:
    """Returns the script's own commands, and the operators and keywords around them.

    The second list has an entry before each command, and one after the last. The result is None if
    the script is invalid or defines a function.
    """
    reader = _Reader(text)
    reader.read()
    if reader.unparsed or reader.outline.defines_function or not reader.outline.valid:
        return None
    commands, between = [], [""]
    for each in reader.partial:
        between[-1] += each.before
        if each.words or each.opaque:
            commands.append(Command(tuple(each.words), each.opaque, each.stdin))
            between.append("")
    return commands, between


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.outline = outline(text)
        self.partial = [_PartialCommand()]
        self.scripts: list[str] = []
        self.unparsed = False
        # The text of these starts on the next line. Each has its command, its delimiter, whether
        # the delimiter is quoted, and its operator.
        self.heredocs: list[tuple[_PartialCommand, str, bool, str]] = []

    def read(self) -> None:
        while self._take(_BLANKS) and self.at < len(self.text):
            if end := self.outline.clauses.get(self.at):
                self._skip_to(end)
                self.partial += [
                    _PartialCommand(opaque="it has a test, a sum or a case"),
                    _PartialCommand(),
                ]
            elif redirect := self._take(_REDIRECT):
                self._redirect(redirect[1], redirect[2])
            elif (char := self.text[self.at]) in "\n;&|()":
                self.at += 1
                self.partial.append(_PartialCommand(char))
                if char == "\n":
                    self._read_heredocs()
            else:
                self._add(self._word())

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def _add(self, built: WordBuilder) -> None:
        command, bare = self.partial[-1], "".join(built.bare)
        first = command.words[0].text if command.words else None
        if bare in _KEYWORDS and first in (None, "time", *_HEADERS) and len(command.words) <= 2:
            # A keyword also starts a command after `time -p`, `function f` and `for x`.
            self.partial.append(_PartialCommand(bare))
        elif first is None and ASSIGNMENT.match(bare):
            if not _UNATTENDED.fullmatch(bare):
                command.opaque = "it sets a variable"
        else:
            command.words.append(built.word())
            if first is None and bare in _HEADERS:
                command.opaque = f"it uses `{bare}`"

    def _redirect(self, descriptor: str, operator: str) -> None:
        self._take(_BLANKS)
        command, built = self.partial[-1], self._word()
        target = built.word()
        if operator == "<<<":
            command.stdin = target
        elif operator.startswith("<<"):
            self.unparsed |= built.expands
            self.heredocs.append((command, target.text, "'" in built.bare, operator))
            command.opaque = command.opaque or HERE_DOCUMENT
            return
        elif not descriptor.startswith("{") and (
            target.text == "/dev/null" or (operator[-1] == "&" and target.text in ("1", "2", "-"))
        ):
            return
        command.opaque = "it has a redirect"

    def _read_heredocs(self) -> None:
        for command, delimiter, quoted, operator in self.heredocs:
            tabs = "\t*" if operator == "<<-" else ""
            closer = re.compile(f"^{tabs}{re.escape(delimiter)}$", re.MULTILINE)
            last = closer.search(self.text, self.at)
            end, after = last.span() if last else (len(self.text), len(self.text))
            body = self.text[self.at : end]
            expands = not quoted and any(char in body for char in "$`\\")
            command.stdin = Word(body, "*" if expands else None)
            if expands:
                self.unparsed |= f"{delimiter[:1]}\\\n" in body  # It may join into the delimiter.
                self._skip_to(end)
            self.at = max(self.at, after)
        self.heredocs.clear()

    def _word(self) -> WordBuilder:
        word = WordBuilder()
        while ahead := self.text[self.at : self.at + 2]:
            if match := self._take(_BARE):
                word.add_bare(match[0])
            elif match := self._take(_SINGLE):
                word.add_quoted(match[1])
            elif match := self._take(_ANSI):
                if _PLAIN_ANSI.fullmatch(match[1]):
                    word.add_quoted(match[1].encode().decode("unicode_escape"))
                else:
                    word.add_expansion(splits=False)
            elif ahead[0] == '"' or ahead == '$"':
                self.at += ahead.index('"') + 1
                self._double_quoted(word)
            elif ahead[0] == "\\":
                self._escape(word)
            elif ahead[0] in "$`" or ahead in ("<(", ">(") or self.at in self.outline.expansions:
                self._expansion(word, quoted=False)
            else:
                break
        return word

    def _double_quoted(self, word: WordBuilder) -> None:
        word.add_quoted("")
        while (char := self.text[self.at : self.at + 1]) not in ("", '"'):
            if match := self._take(_IN_QUOTES):
                word.add_quoted(match[0])
            elif char == "\\":
                self._escape(word)
            elif (text := self._literal_text()) is not None:
                word.add_quoted(text)
            else:
                self._expansion(word, quoted=True)
        self.unparsed |= not char
        self.at += len(char)

    def _literal_text(self) -> str | None:
        """Reads a substitution that only prints a here-document, and returns what it gives."""
        if not (opener := _CAT.match(self.text, self.at)):
            return None
        # In a substitution, bash may end the text at any line that only begins with the delimiter.
        closer = re.compile(rf"^{opener['end']}(\n\s*\))?", re.MULTILINE)
        if not (last := closer.search(self.text, opener.end())) or not last[1]:
            return None
        body = self.text[opener.end() : last.start()]
        special = "" if opener["quote"] else "$`\\"
        if sys.platform == "darwin":  # Its bash 3.2 can take one for the end of the substitution.
            special += ")"
        if any(char in body for char in special):
            return None
        self.at = last.end()
        return body.rstrip("\n")

    def _escape(self, word: WordBuilder) -> None:
        char = self.text[self.at + 1 : self.at + 2]
        self.at += 1 + len(char)
        if char != "\n":
            word.add_quoted(char or "\\")

    def _expansion(self, word: WordBuilder, quoted: bool) -> None:
        start = self.at
        if self.text.startswith(EXPANSION, start):
            self.at += len(EXPANSION)
        elif not (self._substitution() or self._take(_VARIABLE)):
            self.at += 1
            if end := self.outline.expansions.get(start):
                self._skip_to(end)
            elif self.text.startswith(("(", "{", "[", "\\\n"), self.at):
                self.unparsed = True
            else:
                word.add_quoted("$")
                return
        written = self.text[start : self.at]
        braced = written if written.startswith("${") else ""
        # `${x@P}`, `${ command; }` and `${|command; }` run code.
        self.unparsed |= braced.endswith("@P}") or braced[2:3] in (" ", "\t", "\n", "|")
        word.add_expansion(splits=not quoted or written.startswith("$@") or "@" in braced)

    def _substitution(self) -> bool:
        start = self.at
        if match := self._take(_BACKTICKS):
            self.scripts.append(re.sub(r"\\([`\\$])", r"\1", match[1]))
        elif self.text[start + 1 : start + 2] == "(" and not self.text.startswith("$((", start):
            with suppress(KeyError):
                self.at = self.outline.expansions[start]
                self.scripts.append(self.text[start + 2 : self.at - 1])
        return self.at > start

    def _skip_to(self, end: int) -> None:
        """Moves past text in which only substitutions run, and collects those."""
        while found := _NESTED.search(self.text, self.at, end):
            self.at = found.start()
            if found[0][0] == "\\" or not self._substitution():
                self.unparsed |= found[0] == "$(" and self.at not in self.outline.expansions
                self.at = found.end()
        self.at = max(self.at, end)
