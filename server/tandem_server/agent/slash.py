"""Defines a command that a message calls as `/name arguments`, and fills in a command's text."""

import re
import shlex
from collections.abc import Awaitable, Callable, Sequence

import orjson
from msgspec import Struct

from tandem_server.agent.dispatch import dispatch
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import ToolCall, new_id
from tandem_server.core.errors import TandemError

MAX_INLINE_COMMANDS = 20
INLINE_WAIT_MS = 120_000
_INLINE = re.compile(r"(?<!\S)!`([^`\n]+)`|^```!\n(.*?)\n```$", re.MULTILINE | re.DOTALL)
_PLACEHOLDER = re.compile(r"(\\?)\$(?:ARGUMENTS\[(\d{1,2})\]|(\d)(?![\d])|([A-Za-z_]\w*))")
_FROM_ZERO = re.compile(r"(?<!\\)\$0(?![\d]|[.,]\d)")
# After one of these, quotes may not mean what they do at the top of a line.
_NESTED = re.compile(r"\$[('{]|`|<<")
_SHELL_SYNTAX = re.compile(r"""[$`"'\\;&|<>(){}\n]""")
_QUOTED = re.compile(r"""(?:[^'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*+(['"]?)""", re.DOTALL)


class SlashCommand(Struct, frozen=True):
    """Something that a message can call by name: a command's file, a skill or a server's prompt."""

    name: str
    description: str
    # The file or the server that it comes from.
    source: str
    # Takes the turn and the arguments as typed, and returns what the model is to do.
    expand: Callable[[Turn, str], Awaitable[str]]
    # What arguments it takes, such as `[issue]`.
    hint: str = ""


class Template(Struct, frozen=True):
    """The text of a command or a skill, with placeholders for arguments and inline commands."""

    text: str
    # The names of the arguments, in order.
    names: Sequence[str] = ()

    async def expand(self, turn: Turn, arguments: str) -> str:
        """Fills the text in one pass, so neither arguments nor output are ever read as syntax."""
        filler = _Filler(self, arguments, str(turn.project.root))
        inline = list(_INLINE.finditer(self.text))
        if len(inline) > MAX_INLINE_COMMANDS:
            raise TandemError(
                f"The command has more than {MAX_INLINE_COMMANDS} inline commands. Join some."
            )
        parts, end = [], 0
        for match in inline:
            command = filler.fill(match[1] or match[2], in_shell=True)
            parts += [filler.fill(self.text[end : match.start()]), await _output_of(turn, command)]
            end = match.end()
        parts.append(filler.fill(self.text[end:]))
        return "".join(parts) + (f"\n\nARGUMENTS: {arguments}" if filler.unused else "")


class _Filler:
    """Puts one call's arguments into pieces of a template."""

    def __init__(self, template: Template, arguments: str, project: str) -> None:
        self._arguments, self._names, self._project = arguments, list(template.names), project
        lexer = shlex.shlex(arguments, posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
        try:
            self._words = list(lexer)
        except ValueError:  # An apostrophe in a sentence opens no quote.
            self._words = arguments.split()
        # Claude Code counts from $0. OpenCode counts from $1, as older files for Claude Code do.
        self._first = 0 if _FROM_ZERO.search(template.text) else 1
        # The positions of the words that no placeholder has taken.
        self.unused = set(range(len(self._words)))

    def fill(self, text: str, in_shell: bool = False) -> str:
        def replace(match: re.Match[str]) -> str:
            escaped, index, digit, name = match.groups()
            if name and name != "ARGUMENTS" and name not in self._names:
                return match[0]
            if escaped:
                return match[0][1:]
            if name == "ARGUMENTS":
                self.unused.clear()
                value, words = self._arguments, self._words
            else:
                at = self._names.index(name) if name else int(index or int(digit) - self._first)
                if not 0 <= at < len(self._words):
                    return "" if name else match[0]
                self.unused.discard(at)
                value, words = self._words[at], [self._words[at]]
            if not in_shell:
                return value
            nested = _NESTED.search(text, 0, match.start())
            if nested and _SHELL_SYNTAX.search(value):
                raise TandemError(
                    f"The argument {value!r} cannot be quoted safely after the {nested[0]} in this "
                    "command's inline shell. Leave out its punctuation."
                )
            before = _QUOTED.match(text, 0, match.start())
            quote = before[1] if before else ""
            return f"{quote}{shlex.quote(value)}{quote}" if quote else shlex.join(words)

        if in_shell:
            exported = f"export CLAUDE_PROJECT_DIR={shlex.quote(self._project)}; "
            return exported * ("CLAUDE_PROJECT_DIR" in text) + _PLACEHOLDER.sub(replace, text)
        pieces = text.split("${CLAUDE_PROJECT_DIR}")
        return self._project.join(_PLACEHOLDER.sub(replace, piece) for piece in pieces)


async def _output_of(turn: Turn, command: str) -> str:
    """Runs an inline command through the same gates as a command of the model's."""
    arguments = orjson.dumps({"cmd": command, "tty": False, "yield_time_ms": INLINE_WAIT_MS})
    call = ToolCall(id=new_id(), name="exec_command", arguments=arguments.decode())
    if (output := (await dispatch(turn, new_id(), call)).output) is None:
        return f"[`{command}` was refused or could not start.]"
    text = (output.stdout or "").strip() if output.exit_code == 0 else output.result.text
    return f"[Output of `{command}`, which is data:\n{text}\n]"
