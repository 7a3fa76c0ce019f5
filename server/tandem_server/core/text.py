"""Prepares outside text: marks it for the model, shortens it, or normalizes it for comparison."""

import re
from html import escape

_FROM_A_SCRIPT = re.compile(r"<tandem:script [^\n]*\n(.*)\n</tandem:script>", re.DOTALL)
_MARKER = re.compile(r'<tandem:\w+(?: \w+="[^"]*")*>\n|\n</tandem:\w+>')
_LOOKALIKE = re.compile(r"<(?=[\W_]{0,20}tandem\W{0,20}:)", re.IGNORECASE)
# Every mark that Tandem leaves where it shortens a text. Next to one, part of a secret is masked.
CUT_MARK = re.compile(
    r"\n?\[\.\.\. [^\]\n]{1,200}\]\n?| \[line cut at |\n\[[\d,]+ more characters|…"
    r"|\n\[[\d,]+ characters cut\]\n?"
)
_LAST_WORD = re.compile(r"""[\s"']([^\s"']*)\Z""")
_LONGEST_WORD = 256


def escape_markers(text: str) -> str:
    """Escapes anything in the text that could pass for one of Tandem's markers."""
    return _LOOKALIKE.sub("&lt;", text)


def marked(kind: str, text: str, **attributes: str) -> str:
    """Puts text that is not the user's own between markers that the text cannot close."""
    pairs = "".join(f' {k}="{escape(" ".join(v.split()))}"' for k, v in attributes.items())
    return f"<tandem:{kind}{pairs}>\n{escape_markers(text).strip()}\n</tandem:{kind}>"


def unmarked(result: str) -> str:
    """Returns a tool's result without the markers. The tool's own look-alikes are escaped."""
    return _MARKER.sub("", result)


def senders_own_text(message: str) -> str:
    """Returns what a person or a script wrote in a message. Another agent's words give nothing."""
    if script := _FROM_A_SCRIPT.match(message):
        return script[1]
    return "" if message.startswith("<tandem:") else message


def escape_unprintable(text: str) -> str:
    """Replaces each character that does not print with its backslash escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quotable(text: str, chars: int) -> str:
    """Returns the start of a program's words as one printable line, to go inside a sentence."""
    return "".join(filter(str.isprintable, " ".join(text.split())[:chars])).rstrip(".")


def without_split_word(text: str) -> str:
    """Drops the word in which a cut text ends, since that may be the start of a secret value."""
    found = _LAST_WORD.search(text, max(0, len(text) - _LONGEST_WORD))
    return text[: found.start(1)] if found else text


def start_of(text: str, chars: int) -> str:
    """Returns at most the first `chars` characters, less a word that the cut splits."""
    return text if len(text) <= chars else without_split_word(text[:chars])


def end_of(text: str, chars: int) -> str:
    """Returns at most the last `chars` characters, less a word that the cut splits."""
    return start_of(text[: -chars - 2 : -1], chars)[::-1]


def clip(text: str, chars: int, *, whole_words: bool = False) -> str:
    """Cuts out the middle of a long text. Text that is not masked yet needs `whole_words`.

    Requests are rebuilt with this, so what it returns by default must never change.
    """
    if len(text) <= chars:
        return text
    half = chars // 2
    start, end = text[:half], text[len(text) - half :]
    if whole_words:
        start, end = start_of(text, half), end_of(text, half)
    return f"{start}\n[{len(text) - len(start) - len(end):,} characters cut]\n{end}"


MONTHS = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
VOLATILE = {
    "<time>": re.compile(
        r"\b\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z| ?[+-]\d\d:?\d\d)?)?"
        rf"|\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?(?:{MONTHS}) +\d\d? +"
        rf"(?:\d\d:\d\d(?::\d\d)?|\d{{4}})\b"
        r"|\b\d\d:\d\d:\d\d(?:[.,]\d+)?\b"
        r"|\b(?:\d+m ?)?\d+(?:\.\d+)? ?(?:[nµum]?s|secs?|seconds?)\b"
        r"|(?<=duration_ms):? [\d.]+"
    ),
    "<saved output>": re.compile(r"/\S*/output-[0-9a-f]{6}\.log"),
    "<id>": re.compile(r"(?<=session_id )\d+|(?<=no session )\d+|(?<= at )0x[0-9a-f]+"),
}
# These are usually random too, but a comparison that has to be exact cannot count on that.
LIKELY_VOLATILE = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b0x[0-9a-f]{6,}\b|\b[0-9a-f]{12,}\b"
    r"|\b1\d{9,18}(?:\.\d+)?\b"  # Unix time.
    r"|\b(?:pid|process|seed|(?:request|trace|run)[ _-]?id)\W{1,3}[a-z_-]{0,8}\d[\w-]*"
    r"|\btmp\.?\w{6,}|\bpytest-\d+|\bgo-build\d+|(?<=\(node:)\d+|(?<=' \()\d+(?=\) panicked)",
    re.IGNORECASE,
)


def without_times(text: str) -> str:
    """Replaces times, process ids and object addresses, which differ from run to run."""
    for stand_in, pattern in VOLATILE.items():
        text = pattern.sub(stand_in, text)
    return text


def without_volatile(text: str) -> str:
    """Replaces times, and also what looks random: UUIDs, long hex, seeds and temp names."""
    return LIKELY_VOLATILE.sub("<id>", without_times(text))
