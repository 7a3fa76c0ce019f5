"""Splits a Markdown file into its front matter and its text.

People often write front matter that is not strict YAML, such as `globs: *.ts` or a description
with a colon. So it is read key by key, and a fault in a key that nobody uses costs nothing.
"""

import re
import textwrap
from functools import lru_cache
from typing import Any

from msgspec import Struct

from tandem_server.core.errors import TandemError
from tandem_server.core.files import normalize_key, with_lf

MAX_FRONT_MATTER_CHARS = 32_768
_OPENER = re.compile(r"\s*-{3,}[ \t]*\n")
_CLOSER = re.compile(r"^(?:-{3,}|\.\.\.)[ \t]*$", re.MULTILINE)
_KEY = re.compile(r"^[\"']?([\w-]+)[\"']?[ \t]*:(?!//)", re.MULTILINE)
_COMMENT = re.compile(r"^#.*|[ \t]#(?: .*)?$", re.MULTILINE)
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True)
_FLAGS |= dict.fromkeys(("false", "no", "off", "0"), False)
# A comma inside braces or parentheses belongs to the item, as in `*.{ts,tsx}`.
_ITEM = re.compile(r"(?:\{[^{}\n]*\}|\([^()\n]*\)|[^,\n])+")
_QUOTES = " \t\"'“”‘’"  # noqa: RUF001 (what word processors type)
# Matches code fences and code spans.
CODE = re.compile(
    r"^[ \t]*(?P<fence>`{3,}+(?=[^`\n]*+$)|~{3,}+).*?(?:^[ \t]*(?P=fence)|\Z)"
    r"|(?<!`)(?P<ticks>`{1,3}+)(?!`)[^\n]*?(?<!`)(?P=ticks)(?!`)",
    re.MULTILINE | re.DOTALL,
)


class BrokenFile(TandemError):
    """A Markdown file cannot be used. The message goes after the file's name."""


class Markdown(Struct, frozen=True):
    """A file's text and its front matter. Keys match in any case and spelling."""

    body: str
    # Each key with its value as written. It is None if the file has no front matter.
    fields: tuple[tuple[str, str], ...] | None = None

    def has(self, key: str) -> bool:
        return any(value.strip() for value in self._values(key))

    def text(self, key: str) -> str:
        """Returns a value as one line, which is empty if the key is missing."""
        values = {" ".join(_scalar(raw.strip()).split()) for raw in self._values(key)}
        if len(values) > 1:
            raise BrokenFile(f"it sets {key} twice. Remove one.")
        return next(iter(values), "")

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.text(key).lower()) and value not in _FLAGS:
            raise BrokenFile(f"its {key} must be true or false.")
        return _FLAGS.get(value, default)

    def items(self, key: str) -> list[str]:
        """Returns a value that is a YAML list, or text with commas between its items."""
        text = "\n".join(_COMMENT.sub("", raw).strip() for raw in self._values(key))
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        items = (each.strip().removeprefix("- ").strip(_QUOTES) for each in _ITEM.findall(text))
        return [item for item in items if item not in ("", "null")]

    def tree(self, key: str) -> Any:
        """Returns a value as YAML's lists, tables and strings, or None if it is missing."""
        if not self.has(key):
            return None
        try:
            return _yaml(self._values(key)[0])
        except ValueError as error:
            raise BrokenFile(f"its {key} is not valid YAML. Check the indentation.") from error

    def _values(self, key: str) -> list[str]:
        return [raw for name, raw in self.fields or () if name == normalize_key(key)]


@lru_cache(maxsize=256)
def parse_markdown(text: str) -> Markdown:
    """Raises BrokenFile if the front matter has no end or is too long."""
    text = with_lf(text)
    if not (opener := _OPENER.match(text)):
        return Markdown(text.strip())
    if not (closer := _CLOSER.search(text, opener.end())):
        raise BrokenFile("its front matter never ends. Add a line of `---` after it.")
    if closer.start() > MAX_FRONT_MATTER_CHARS:
        raise BrokenFile(f"its front matter is over {MAX_FRONT_MATTER_CHARS:,} characters.")
    front = text[opener.end() : closer.start()].replace("\xa0", " ")
    _, *parts = _KEY.split(textwrap.dedent(front))
    fields = tuple(zip(map(normalize_key, parts[::2]), parts[1::2], strict=True))
    return Markdown(text[closer.end() :].strip(), fields)


def _yaml(raw: str) -> Any:
    import yaml

    try:
        return yaml.load(f"value: {raw.expandtabs(2)}", yaml.BaseLoader)["value"]
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(raw) from error


def _scalar(raw: str) -> str:
    if raw.startswith(("'", '"', "|", ">")):
        try:
            if isinstance(value := _yaml(raw), str):
                return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        except ValueError:
            return re.sub(r"\A[|>][+-]?\s", "", raw)
    return _COMMENT.sub("", raw)
