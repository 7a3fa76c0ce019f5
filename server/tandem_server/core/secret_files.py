"""Finds the files of a workspace that hold secrets, and decides which of their values are secret.

A value that could also be ordinary text, such as a short password, is recognised only beside its
name. A placeholder or a well-known default is not a secret.
"""

import fnmatch
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from urllib.parse import quote, unquote

from msgspec import Struct, field

from tandem_protocol.secrets import MIN_SECRET_CHARS, holds_secret, is_secret_name
from tandem_server.core.boundaries import VALUE_FILES
from tandem_server.core.files import Stamp, read_regular, stamp_of

# Bounds on the work that an odd file can cause, now and for each text that is masked.
MAX_SETTINGS, MAX_SECRETS, MAX_VALUE_CHARS = 5000, 500, 8000
_MOST_UNQUOTED_IN_A_LINE = 8

# `NAME=value` as dotenv, INI, TOML, YAML, JSON, properties and shell files write it.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,200})["']?[ \t]*[=:](?!//)[ \t]*
    (?="(?P<double>(?:[^"\\\n]|\\.)*)" | '(?P<single>[^'\n]*)' | `(?P<back>[^`\n]*)`
      | (?P<bare>[^\s"']))""",
    re.VERBOSE | re.ASCII,
)
_SEVERAL_LINES = re.compile(r"""^(?:export )?(\w{1,200}) ?= ?(["'])([^"'\n]*\n[^"']*)\2""", re.M)
# Maven's elements, which may span lines.
_ELEMENT = re.compile(r"(<(\w{1,64})>\s*)([^<\s][^<\r\n]*)")
# NuGet's attributes, and the words of .netrc and Yarn 1.
_OTHER_FORMS = (
    re.compile(r'key="(?P<name>\w{1,64})"\s+value="(?P<value>[^"\n]+)"'),
    re.compile(r'(?<!\w)(?P<name>password|_authToken|_auth)"?[ \t]+"?(?P<value>[^\s"=:][^\s"]*)'),
)
_MAY_SET = re.compile(r"[=:]|password|_auth")
_COMMENT = re.compile(r"\s#")
_URL_USER = re.compile(r"://([^\s/:@\"']*)(?::([^\s\"'/]{1,500}))?@")
_URL_PARAMETER = re.compile(r"[?&;]([\w-]{1,64})=([^\s&;#\"']+)")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(.*?)(?:-----END|\Z)", re.DOTALL)
_KEY_LINE = re.compile(r"[A-Za-z0-9+/=]{16,}")
_TOKEN = re.compile(r"[\w+/=.~-]{20,}", re.ASCII)
_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) +", re.IGNORECASE)
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ALSO_SECRET = re.compile(
    r"(^|_)(PWD?|SALT|SIG|SIGNATURE|MNEMONIC)$|^BUNDLE_\w+__(COM|DEV|IO|NET|ORG)$", re.IGNORECASE
)
# These name something about a secret, and not the secret.
_ABOUT_A_SECRET = re.compile(
    r"(^|_)(URL|URI|ENDPOINT|HOST|DOMAIN|PORT|PATH|FILE|DIR|NAME|USER|USERNAME|EMAIL|TYPE|MODE"
    r"|METHOD|PROVIDER|BACKEND|ALGORITHM|ISSUER|AUDIENCE|REGION|HEADER|PREFIX|TTL|TIMEOUT|EXPIRY"
    r"|EXPIRES_IN|EXPIRATION|LENGTH|ENABLED|COMMAND|HELPER|STORE|VAR|SHA|COMMIT|VERSION)$"
    r"|(^|_)(PUBLIC|PUBLISHABLE|ENV)_?KEY$|(?-i:^signing_Key$)",
    re.IGNORECASE,
)
_REFERENCE = re.compile(
    r"\$\{\w+[}:]|^\$\(|^\$[A-Z_]+$|^%\w+%$|^\$?\{\{|^<.*>$|^\[.*\]$|^[\[{|>]-?$|^op://"
    r"|^(~|\.\.?)/|^(/[a-z_.][\w.-]*)+/?$|^[A-Z]+(_[A-Z]+)+$|\[secret:|^hidden-by-tandem$"
)
_PLACEHOLDER = re.compile(
    r"(?<![a-z0-9])(your|change[-_ ]?(me|this)|replace[-_ ]?(me|this|with)|placeholder)(?![a-z0-9])"
    r"|x{5}|\*{3}|\.{3}",
    re.IGNORECASE,
)
_COMMON_WORDS = frozenset(
    """a access admin api app auth db default dev development dummy example fake false guest here
    insecure jwt key local localhost mariadb minio minioadmin mongo my mysql no none not null off on
    pass passwd password postgres postgresql production rabbitmq redis required root sample secret
    session sk staging test testing todo token true undefined unset user yes""".split()  # noqa: SIM905
)


class Secret(Struct, frozen=True):
    """One secret value, and the name of the setting that holds it."""

    name: str
    value: str
    # The text before and after the value, in the place where it was found.
    before: str = ""
    after: str = ""

    @property
    def is_distinctive(self) -> bool:
        """Tells whether the value can be masked everywhere without hiding ordinary words."""
        value = self.value
        is_word = value.isalpha() and value[1:].islower() and len(value) <= 12
        is_number = value.isdigit() and len(value) <= 10
        return len(value) >= MIN_SECRET_CHARS and not (is_word or is_number)


def secrets_in_variable(name: str, value: str) -> Iterator[Secret]:
    yield from _in_value(name, value.strip(), f"{name}=", by_looks=False)
    yield from _in_private_keys(name, value)


def secrets_in_file(name: str, text: str, *, by_looks: bool) -> Iterator[Secret]:
    """Yields a file's secrets. With `by_looks`, any value that looks random counts as one."""
    return islice(_in_file(name, text, by_looks), MAX_SECRETS)


def _in_file(name: str, text: str, by_looks: bool) -> Iterator[Secret]:
    for line in islice(filter(_MAY_SET.search, text.split("\n")), MAX_SETTINGS):
        # A value inside another is found twice, and the outer setting names it.
        found = {each.value: each for each in reversed([*_in_line(name, line, by_looks)])}
        yield from reversed(found.values())
    for each in islice(_ELEMENT.finditer(text), MAX_SETTINGS):
        yield from _in_value(each[2], each[3].rstrip(), each[1].rpartition("\n")[2], by_looks=False)
    for setting, _, lines in _SEVERAL_LINES.findall(text):
        if "PRIVATE KEY" not in lines and _is_secret_setting(setting):
            yield from (Secret(setting, word) for word in lines.split() if looks_random(word))
    yield from _in_private_keys(name, text)
    if name.endswith(".key") and looks_random(text.strip()):
        yield Secret(name, text.strip())


def _in_line(file_name: str, line: str, by_looks: bool) -> Iterator[Secret]:
    unquoted = 0
    for found in islice(_ASSIGNMENT.finditer(line), MAX_SETTINGS):
        group = found.lastgroup or "bare"
        values = [found[group]]
        if group == "bare":  # It ends at a comment for some readers, and at a space for others.
            if (unquoted := unquoted + 1) > _MOST_UNQUOTED_IN_A_LINE:
                continue
            rest = line[found.start(group) :]
            values = [_COMMENT.split(rest, 1)[0], *rest.split(maxsplit=1)[:1]]
            values = [each.rstrip().rstrip("\"',;") for each in values]
        before = line[found.start() : found.start(group)]
        for value in dict.fromkeys(values):
            yield from _in_value(found["name"], value, before, by_looks)
    for form in _OTHER_FORMS:
        for found in form.finditer(line):
            before = line[found.start() : found.start("value")]
            yield from _in_value(found["name"], found["value"], before, by_looks=False)
    yield from _in_urls(file_name, line)


def _in_value(name: str, value: str, before: str, by_looks: bool) -> Iterator[Secret]:
    if len(value) > MAX_VALUE_CHARS:
        return
    if "://" in value:
        yield from _in_urls(name, value)
        # A webhook's secret is in its path.
        if is_secret_name(name) and not value.startswith("op:"):
            parts = value.partition("://")[2].partition("?")[0].split("/")[1:]
            yield from (Secret(name, part) for part in parts if looks_random(part))
    elif "PRIVATE KEY" in value or "\n" in value:
        return
    elif _is_secret_setting(name):
        if scheme := _SCHEME.match(value):
            before, value = before + scheme[0], value[scheme.end() :]
        if not _is_placeholder(value):
            yield Secret(name, value, before)
            if "\\" in value:  # The program gets the value without its escapes.
                yield Secret(name, re.sub(r"\\(.)", r"\1", value), before)
    elif _TOKEN.fullmatch(value) and not _is_placeholder(value):
        looks_secret = by_looks and looks_random(value) and not _ABOUT_A_SECRET.search(name)
        if looks_secret or holds_secret(value):
            yield Secret(name, value, before)
    elif ";" in value:  # A connection string.
        yield from _in_parameters(name, value)


def _in_urls(name: str, text: str) -> Iterator[Secret]:
    for user, password in _URL_USER.findall(text):
        if looks_random(user):
            yield Secret(name, user)
        if not _is_placeholder(password):
            plain = unquote(password)
            for spelling in dict.fromkeys((password, plain, quote(plain, safe=""))):
                yield Secret(name, spelling, f"{user}:", "@")
    yield from _in_parameters(name, text)


def _in_parameters(name: str, text: str) -> Iterator[Secret]:
    for key, value in _URL_PARAMETER.findall(text):
        if _is_secret_setting(key) and not _is_placeholder(value):
            yield Secret(name, value, f"{key}=")


def _in_private_keys(name: str, text: str) -> Iterator[Secret]:
    """Yields each line of a key separately, since output may number, indent or escape lines."""
    for body in _PRIVATE_KEY.findall(text):
        yield from (Secret(name, line) for line in _KEY_LINE.findall(body.replace("\\n", "\n")))


def _is_secret_setting(name: str) -> bool:
    name = re.sub(r"[.-]", "_", _CAMEL_CASE.sub("_", name))
    named = is_secret_name(name) or (name != "PWD" and _ALSO_SECRET.search(name))
    return bool(named) and not _ABOUT_A_SECRET.search(name)


def _is_placeholder(value: str) -> bool:
    if len(value) < 4 or _REFERENCE.search(value) or _PLACEHOLDER.search(value):
        return True
    words = re.findall(r"[^\W\d_]+", value.lower())
    digits = re.sub(r"\D", "", value)
    is_counting = "1234567890".startswith(digits) or not digits.strip("0")
    return is_counting and _COMMON_WORDS.issuperset(words) and value.isascii()


def looks_random(value: str) -> bool:
    runs = _RUN.findall(value) if _TOKEN.fullmatch(value) else ()
    return any(not (run.isalpha() or run.isdigit()) for run in runs)


MAX_FILE_BYTES = 256 << 10
# A search goes breadth first, and ends after this many names.
MAX_SEARCHED_NAMES = 20_000
_SEARCH_LASTS_S = 60
_WATCHED_FOLDERS = 16
_MOST_FILES, _MOST_KEYS = 64, 8
_MOST_MENTIONS = 500

_is_listed = re.compile("|".join(map(fnmatch.translate, VALUE_FILES.split())), re.IGNORECASE).match
is_template = re.compile(r"example|sample|template|\.(dist|defaults|schema|[cm]?[jt]s)$").search
_NOT_SEARCHED = frozenset(
    {".git", ".hg", ".cache", ".tox", ".venv", "__pycache__", "node_modules", "site-packages"}
)
_MENTION = re.compile(r"\.(?:env|dev\.vars|npmrc|pem|key|tfvars)\b[\w.-]{0,40}")
_PATH_BEFORE = re.compile(r"[\w./@+-]*")


def holds_secrets(path: str) -> bool:
    name = os.path.basename(path)
    return bool(_is_listed(name)) and not is_template(name.lower())


def read_text(path: str) -> str:
    """Reads a regular file, and returns nothing for any other path.

    NULs are dropped, so that UTF-16 reads as a terminal would show it.
    """
    with suppress(OSError):
        return read_regular(path, MAX_FILE_BYTES).replace(b"\0", b"").decode(errors="replace")
    return ""


@lru_cache(maxsize=256)
def read_secrets(path: str, stamp: Stamp) -> tuple[Secret, ...]:
    """Returns a file's secrets. `stamp` makes the cache miss once the file has changed."""
    name = os.path.basename(path)
    return tuple(secrets_in_file(name, read_text(path), by_looks="env" in name.lower()))


def mentioned_files(text: str) -> set[str]:
    """Returns the paths of secret files that a command or its output names, as `grep -r` does."""
    paths: set[str] = set()
    for found in islice(_MENTION.finditer(text), _MOST_MENTIONS):
        backwards = _PATH_BEFORE.match(text[max(0, found.start() - 300) : found.start()][::-1])
        path = (backwards[0][::-1] if backwards else "") + found[0]
        # With line numbers, the lines around a match begin `.env-12-`.
        paths |= {path, re.sub(r"-\d+-[^/]*$", "", path)}
    return set(filter(holds_secrets, paths))


class _Search(Struct):
    """The cached result of searching one workspace for secret files."""

    files: tuple[str, ...] = ()
    # The folders nearest the top, which are listed again as soon as they change.
    folders: dict[str, Stamp] = field(default_factory=dict)
    expires: float = 0


@lru_cache(maxsize=64)
def _last_search(workspace: str) -> _Search:
    return _Search()


def find_files(workspace: str) -> tuple[str, ...]:
    """Returns the secret files in and above the workspace. It blocks."""
    search = _last_search(workspace)
    if time.monotonic() > search.expires:
        folders: dict[str, Stamp] = {}
        search.files = _first(walk([workspace], folders, MAX_SEARCHED_NAMES))
        search.folders, search.expires = folders, time.monotonic() + _SEARCH_LASTS_S
    return (*_files_above(workspace), *known_files(workspace))


def _files_above(workspace: str) -> Iterator[str]:
    """Yields the dotenv files of parent folders, which dotenv loaders read too."""
    while (parent := os.path.dirname(workspace)) != workspace:
        workspace = parent
        paths = (os.path.join(parent, name) for name in (".env", ".env.local", ".envrc"))
        yield from (path for path in paths if os.access(path, os.R_OK))


def known_files(workspace: str) -> tuple[str, ...]:
    """Returns what the last search found, and what has since appeared near the top."""
    search = _last_search(workspace)
    if changed := [f for f, was in search.folders.items() if stamp_of(f) != was]:
        folders = dict(search.folders)
        found = list(walk(changed, folders, MAX_SEARCHED_NAMES // 20))
        search.files, search.folders = _first([*found, *search.files]), folders
    return search.files


def _first(files: Iterable[str]) -> tuple[str, ...]:
    """Keeps the first few files. Some projects have hundreds of test keys, with a value a line."""
    found = dict.fromkeys(files)
    keys = [path for path in found if path.endswith((".pem", ".key"))]
    others = [path for path in found if not path.endswith((".pem", ".key"))]
    return (*others[:_MOST_FILES], *keys[:_MOST_KEYS])


def walk(
    tops: list[str],
    watched: dict[str, Stamp],
    room: int,
    wanted: Callable[[str], object] = holds_secrets,
) -> Iterator[str]:
    """Yields wanted files, breadth first. It adds folders to `watched`, and skips those in it."""
    pending = deque(tops)
    while pending and room > 0:
        folder = pending.popleft()
        if folder in watched or len(watched) < _WATCHED_FOLDERS:
            watched[folder] = stamp_of(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            # One huge folder must not use up the search.
            for entry in islice(entries, MAX_SEARCHED_NAMES // 10):
                room -= 1
                if not entry.is_dir(follow_symlinks=False):
                    if wanted(entry.name):
                        yield entry.path
                elif entry.name not in _NOT_SEARCHED and entry.path not in watched:
                    pending.append(entry.path)
