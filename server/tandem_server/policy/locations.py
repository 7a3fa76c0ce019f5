"""Knows where Tandem and other agents keep instructions, guards, commands and agents.

Every turn looks for all of them, and most folders have none. So a folder's names are remembered
until it changes, and looking costs one `stat`.
"""

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path

from tandem_protocol.home import IGNORE_USER_FILES, user_folder
from tandem_server.core.files import is_settled, stamp_of

OVERRIDE = "AGENTS.override.md"
# The instruction files of a folder, in the order in which they are sent.
INSTRUCTION_FILES = (
    OVERRIDE,
    "AGENTS.md",
    "CLAUDE.md",
    ".claude/CLAUDE.md",
    "GEMINI.md",
    ".cursorrules",
    ".github/copilot-instructions.md",
    "CLAUDE.local.md",
)
RULE_FOLDERS = (".claude/rules", ".cursor/rules", ".github/instructions")
COMMAND_FOLDERS = (
    ".agents/commands",
    ".claude/commands",
    ".opencode/commands",
    ".opencode/command",
)
AGENT_FOLDERS = (".agents/agents", ".claude/agents", ".opencode/agents", ".opencode/agent")
CODEX_RULES = ".codex/rules"
GUARD_FILES = (".claude/settings.json", ".claude/settings.local.json", ".codex/hooks.json")
USER_INSTRUCTIONS = (
    f".codex/{OVERRIDE}",
    ".codex/AGENTS.md",
    ".claude/CLAUDE.md",
    ".gemini/GEMINI.md",
    ".opencode/AGENTS.md",
    ".claude/rules",
)
MAX_FOLDERS = 1000


def existing(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Returns those of these relative paths that exist, in order. Blocks.

    The name of a Markdown file directly in the folder may be in any letter case.
    """
    if not (listed := _names_in(str(folder))):
        return {}
    found = {}
    for name in names:
        first, slash, rest = name.partition("/")
        actual = listed.get(first.lower())
        if actual and os.path.exists(path := folder / f"{actual}{slash}{rest}"):
            found[name] = path
    return found


def existing_for_user(env: Mapping[str, str], names: Iterable[str]) -> dict[str, Path]:
    """Does what `existing` does for the user's own files, which variables may move."""
    if env.get(IGNORE_USER_FILES, "0") not in ("", "0"):
        return {}
    user = user_folder(env)
    listed = _names_in(str(user))
    config = env.get("XDG_CONFIG_HOME") or (f"{user}/.config" if ".config" in listed else "")
    moved = {
        ".claude": env.get("CLAUDE_CONFIG_DIR", ""),
        ".codex": env.get("CODEX_HOME", ""),
        ".opencode": config and f"{config}/opencode",
    }
    found = {}
    for name in names:
        first, _, rest = name.partition("/")
        if os.path.isabs(folder := moved.get(first, "")):
            path = f"{folder}/{rest}"
        elif first in listed:
            path = f"{user}/{name}"
        else:
            continue
        if os.path.exists(path):
            found[name] = Path(path)
    return found


def files_below(folder: Path, suffixes: tuple[str, ...] = (".md", ".mdc")) -> list[Path]:
    """Returns the files with these endings, in a fixed order. It follows links. Blocks."""
    found: list[Path] = []
    seen = set()
    for parent, folders, names in islice(os.walk(folder, followlinks=True), MAX_FOLDERS):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        wanted = (name for name in names if name[0] != "." and name.lower().endswith(suffixes))
        found += (Path(parent, name) for name in sorted(wanted))
    return found


def _names_in(folder: str) -> Mapping[str, str]:
    if (stamp := stamp_of(folder)) is None:
        return {}
    return _list(folder, stamp) if is_settled(stamp[2]) else _list.__wrapped__(folder, stamp)


@lru_cache(maxsize=512)
def _list(folder: str, stamp: object) -> Mapping[str, str]:
    """Maps each lower-case name that could matter to its spelling. Capitals win a tie."""
    try:
        names = os.listdir(folder)
    except OSError:
        return {}
    markdown = [name for name in names if name.lower().endswith(".md")]
    markdown.sort(key=lambda name: (name.endswith(".md"), name[:-3].isupper(), name))
    others = (name for name in names if name[0] == "." or name in ("commands", "agents"))
    return {name: name for name in others} | {name.lower(): name for name in markdown}
