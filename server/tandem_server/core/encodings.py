"""Spells a secret value as ordinary programs escape or encode it, and finds it in encoded text."""

import html
import json
import re
from base64 import b64encode
from bisect import bisect_right
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import accumulate
from urllib.parse import quote, quote_plus

# Encoders wrap their lines. The next may be indented, or numbered by `read_file`.
_WRAP = r"(?:\r?\n(?: *\d+\t)?[ \t]*|\\n)"
_WRAPS = re.compile(_WRAP)
_PIECE = re.compile(rf"{_WRAP}?([\w+/-]+)", re.ASCII)
_BLOCK = re.compile(rf"[\w+/-]{{10,}}(?:{_WRAP}[\w+/-]+)*", re.ASCII)
# A row of `xxd`, `hexdump -C` or `od -tx1`. The first two repeat its bytes as text.
_DUMP_ROW = re.compile(
    r"\n[0-9a-f]{6,8}:? +((?:[0-9a-f]{4} ){0,7}[0-9a-f]{2,4}(?=  \S|   )|(?:[0-9a-f]{2} {0,2})+).*"
)
_URL_SAFE = str.maketrans("-_", "+/")


@lru_cache(maxsize=4096)
def escaped_forms(value: str) -> frozenset[str]:
    """Returns the value itself, and as URLs, JSON, HTML, Python and shells write it."""
    data, in_json = value.encode(errors="replace"), json.dumps(value)[1:-1]
    in_urls = {quote(data), quote(data, safe=""), quote(data, safe="!*'()"), quote_plus(data)}
    return frozenset(
        {
            value,
            *in_urls,
            *(re.sub(r"%..", lambda code: code[0].lower(), each) for each in in_urls),
            in_json,
            in_json.replace("/", r"\/"),
            re.sub(r"[<>&]", lambda sign: f"\\u{ord(sign[0]):04x}", in_json),
            json.dumps(value, ensure_ascii=False)[1:-1],
            html.escape(value),
            repr(value)[1:-1],
            value.replace("'", r"'\''"),
            value.replace("'", "'\"'\"'"),
            re.sub(r'["$`\\]', r"\\\g<0>", value),
            re.sub(r"[^\w%+./:=@#~-]", r"\\\g<0>", value),
        }
    )


@lru_cache(maxsize=4096)
def encoded_forms(value: str) -> tuple[str, ...]:
    """Returns the value in hex, and in base64 at each of the three places in a group of bytes.

    A base64 character at either end that also depends on a neighbouring byte is left out.
    """
    data = value.encode(errors="replace")
    shifted = (
        b64encode(bytes(shift) + data)[(0, 2, 3)[shift] : (shift + len(data)) * 4 // 3].decode()
        for shift in range(3)
    )
    return data.hex(), data.hex().upper(), *shifted


def find_encoded(text: str, forms: Collection[str]) -> Iterator[tuple[int, int, str]]:
    """Yields the start and end of each form in the text, once for each line that it lies on."""
    if not forms:
        return
    # One search of all that could be encoded rules out nearly every form.
    if blocks := _unwrapped(" ".join(_BLOCK.findall(text))):
        present = [form for form in forms if form in blocks]
        for block in _BLOCK.finditer(text) if present else ():
            pieces = [each.span(1) for each in _PIECE.finditer(text, *block.span())]
            parts = [text[start:end].translate(_URL_SAFE) for start, end in pieces]
            for index, start, end, form in _across(parts, present):
                yield pieces[index][0] + start, pieces[index][0] + end, form
    if rows := list(_DUMP_ROW.finditer(f"\n{text}")):
        for index, _, _, form in _across([row[1].replace(" ", "") for row in rows], forms):
            yield rows[index].start(1) - 1, rows[index].end() - 1, form


def last_block(text: str, most: int) -> tuple[int, str]:
    """Returns the start of the encoded text with which `text` ends, and that text unwrapped."""
    for block in _BLOCK.finditer(text, max(0, len(text) - most)):
        if block.end() == len(text) or _WRAPS.fullmatch(text, block.end()):
            return block.start(), _unwrapped(block[0])
    return len(text), ""


def _unwrapped(text: str) -> str:
    return _WRAPS.sub("", text).replace("-", "+").replace("_", "/")


def _across(parts: list[str], forms: Collection[str]) -> Iterator[tuple[int, int, int, str]]:
    """Finds the forms in the joined parts, and yields each part's index and its share of them."""
    joined, starts = "".join(parts), [0, *accumulate(map(len, parts))]
    for form in forms:
        start = joined.find(form)
        while start >= 0:
            end = start + len(form)
            for index in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
                first = starts[index]
                yield index, max(start - first, 0), min(end - first, len(parts[index])), form
            start = joined.find(form, end)
