"""Decides which files a snapshot covers, and names those that it leaves out."""

import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from tandem_protocol.text import first_few
from tandem_server.core.globs import parse_rules
from tandem_server.workspace.files import MAX_STORED_BYTES
from tandem_server.workspace.text import printable

NAMES_SHOWN = 8
MAX_IGNORED_BYTES = 1 << 20
# An ignored file counts for at least this much, so that a heap of tiny ones takes little time.
MIN_IGNORED_BYTES = 16 << 10
# Ignored files with these names are logs, build output or the litter of tools.
GENERATED = re.compile(
    r"\.(log(\.\d+)?|o|obj|a|lo|d|so|dylib|dll|exe|py[cod]|class|beam|elc|map|tsbuildinfo|aux"
    r"|gcda|gcno|pid|tmp|sw[op]|\w*cache|coverage|DS_Store)$"
)
# Tools make these again by themselves, so it is no loss if undo cannot bring one back.
LITTER = re.compile(
    r"/(__pycache__|\.(mypy|pytest|ruff)_cache)(/|$)|(\.pyc|/\.DS_Store|/\.eslintcache)$"
)
REASONS = {
    "bulk": "more data than a snapshot copies",
    "crowded": "more untracked files than a snapshot lists",
    "excess": "more tracked data outside git's objects than a snapshot copies",
    "ignored": "ignored",
    "large": f"over {MAX_STORED_BYTES >> 20} MiB",
    "lost": "no longer in git",
    "protected": "git data",
    "special": "not a regular file",
    "unreadable": "unreadable",
}


class SnapshotLimits(Struct, frozen=True):
    """The limits on one scan of a workspace. What git already stores counts toward none of them."""

    tracked_bytes: int = 512 << 20
    untracked_bytes: int = 256 << 20
    ignored_bytes: int = 4 << 20
    # This limits the entries, at any depth, of one folder that holds no tracked file. All such
    # folders together get five times as many.
    untracked_entries: int = 100_000


def fair_share(sizes: Mapping[str, int], budget: int, start: int = 0) -> list[str]:
    """Returns the paths to copy within `budget`. All paths are the same up to the index `start`.

    A folder's subfolders, and its files of each extension, share its budget equally, and what one
    does not need goes to the others. So bulk data gets only what the source code has left over.
    """
    if sum(sizes.values()) <= budget:
        return list(sizes)
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for path, size in sizes.items():
        groups[path[: path.find("/", start) + 1] or os.path.splitext(path)[1]][path] = size
    chosen = []
    ordered = sorted(groups.items(), key=lambda item: sum(item[1].values()))
    for index, (name, group) in enumerate(ordered):
        share = budget // (len(ordered) - index)
        taken = fair_share(group, share, len(name)) if "/" in name else _smallest(group, share)
        budget -= sum(group[path] for path in taken)
        chosen += taken
    return chosen


def _smallest(sizes: Mapping[str, int], budget: int) -> list[str]:
    return [p for p in sorted(sizes, key=sizes.__getitem__) if (budget := budget - sizes[p]) >= 0]


def may_be_handwritten(name: str, status: os.stat_result) -> bool:
    """Tells whether an ignored file is worth a copy, as `.env` is and a log is not."""
    # A write through another hard link gives no event, so the copy could be out of date.
    is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
    is_small = status.st_size <= MAX_IGNORED_BYTES
    return (is_plain or stat.S_ISLNK(status.st_mode)) and is_small and not GENERATED.search(name)


def ignored_to_copy(sizes: Mapping[str, int], budget: int) -> set[str]:
    """Returns the ignored files to copy within `budget`, the shallowest first.

    At one depth, files with few of their type beside them come first, since output comes in heaps.
    """
    kinds = {path: (os.path.dirname(path), os.path.splitext(path)[1]) for path in sizes}
    alike = Counter(kinds.values())
    chosen = set()
    for path in sorted(sizes, key=lambda p: (p.count("/"), alike[kinds[p]], sizes[p], p)):
        if (cost := max(sizes[path], MIN_IGNORED_BYTES)) <= budget:
            budget -= cost
            chosen.add(path)
    return chosen


def format_paths(paths: Iterable[str], root: str) -> str:
    """Names the first few paths, relative to `root`, and counts the rest."""
    names = [path.removeprefix(f"{root}/") for path in sorted(paths)]
    return printable(first_few(names, NAMES_SHOWN))


def with_reasons(reasons: Mapping[str, str], root: str) -> str:
    """Names the paths, grouped by why each is left out."""
    groups = defaultdict(list)
    for path, reason in reasons.items():
        groups[REASONS.get(reason, "left out")].append(path)
    return "; ".join(
        f"{format_paths(paths, root)} ({why})" for why, paths in sorted(groups.items())
    )


# These apply in folders without git. They come before the topmost .gitignore, which can therefore
# override them.
DEFAULT_RULES = parse_rules(
    "node_modules/\n.venv/\n__pycache__/\n.mypy_cache/\n.pytest_cache/\n.ruff_cache/"
)
