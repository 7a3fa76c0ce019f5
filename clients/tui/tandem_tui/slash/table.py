"""Lists every `/` command with its other names, and shows the help for commands and keys."""

import json
from collections.abc import Iterable
from difflib import get_close_matches

from tandem_tui.dialogs import Pager
from tandem_tui.keymap import ACTIONS, BOARD, DIFF, EDITING
from tandem_tui.session import Session
from tandem_tui.slash import (
    Command,
    blame,
    bridge,
    changes,
    export,
    extensions,
    goals,
    memories,
    processes,
    settings,
    status,
    threads,
    worktrees,
)
from tandem_tui.text.lines import ACCENT, BLANK, BOLD, DIM, Line

SIGNS = {
    "@path, $skill": "Name a file or attach an image; load a skill",
    "!command": "Run your own command, outside the sandbox",
}


def _rows(table: list[tuple[str, str]]) -> list[Line]:
    column = max(len(name) for name, _ in table) + 2
    return [Line(text, gutter=[(name.ljust(column), ACCENT)]) for name, text in table]


async def show_help(session: Session, _: str) -> None:
    def key_rows(names: Iterable[str]) -> list[tuple[str, str]]:
        bound = ((session.keys.keys[name], ACTIONS[name].help) for name in names)
        return [(", ".join(keys[:2]), meaning) for keys, meaning in bound if keys]

    main = (name for name, each in ACTIONS.items() if each.screen == "main")
    keys = [*SIGNS.items(), *key_rows(name for name in main if name not in EDITING)]
    commands = [(each.usage, each.help) for each in COMMANDS.values()]
    lines = [*_rows(keys), BLANK, *_rows(commands), BLANK, *_rows(key_rows(EDITING))]
    for title, names in (("On the board", BOARD), ("In a diff", DIFF)):
        lines += [BLANK, Line((title, BOLD)), *_rows(key_rows(names))]
    await Pager("Keys and commands", lines).ask(session)


async def show_keymap(session: Session, _: str) -> None:
    intro = Line("To change one, /config and copy its line. An empty list takes the keys away.")
    lines = [
        Line((name, ACCENT), f" = {json.dumps(keys)}", (f"  # {ACTIONS[name].help}", DIM))
        for name, keys in session.keys.keys.items()
    ]
    await Pager("The keys in force", [intro, BLANK, Line("[tui.keys]"), *lines]).ask(session)


async def close(session: Session, _: str) -> None:
    await session.app.run_action("quit")


COMMANDS = {
    command.name: command
    for command in [
        Command("/help", "Keys and commands", show_help),
        Command("/keymap", "The keys in force, as config.toml names them", show_keymap),
        *threads.COMMANDS,
        *changes.COMMANDS,
        *blame.COMMANDS,
        *goals.COMMANDS,
        *worktrees.COMMANDS,
        *bridge.COMMANDS,
        *settings.COMMANDS,
        *extensions.COMMANDS,
        *memories.COMMANDS,
        *status.COMMANDS,
        *processes.COMMANDS,
        *export.COMMANDS,
        Command("/quit", "Close", close),
    ]
}

# These are the names that other agents use, by the command that does the same here.
OTHER_NAMES = {
    "quit": "exit q",
    "new": "clear reset",
    "resume": "continue sessions",
    "rewind": "checkpoint",
    "cost": "usage stats",
    "config": "settings",
    "stop": "clean",
    "btw": "side",
    "fork": "branch",
    "compact": "summarize",
    "model": "models connect login",
    "effort": "reasoning",
    "permissions": "approvals allowed-tools sandbox",
    "processes": "ps bashes tasks",
    "agents": "agent subagents",
    "memories": "memory",
    "keymap": "keybindings keys",
    "worktrees": "worktree",
    "rename": "title",
    "review": "code-review",
    "export": "share",
}
ALIASES = {alias: name for name, others in OTHER_NAMES.items() for alias in others.split()}
# These are other agents' commands that are done another way here, or not at all.
ELSEWHERE = {
    "logout": "`tandem logout PROVIDER` in a shell removes a saved key.",
    "doctor debug-config": "`!tandem doctor` checks the model, config and sandbox.",
    "theme themes": "Tandem uses the terminal's own colours, so change the theme there.",
    "terminal-setup": "Nothing needs setting up: alt+enter and ctrl+j make a new line.",
    "mention": "Type @ to name a file.",
    "editor": "ctrl+g opens the draft in your editor.",
    "details thinking": "ctrl+o unfolds output and reasoning.",
    "todos": "The plan shows in the transcript as the model works.",
    "ide": "`tandem acp` serves an editor.",
    "security-review": "Try /review security.",
    "personality output-style": "Say how to answer in AGENTS.md, or in /memories.",
    "plugin plugins apps": "Tandem has no plugins. /extensions lists what extends it.",
    "statusline": "The status line is fixed. /status shows the rest.",
    "upgrade update": "Upgrade Tandem with the tool that installed it.",
}


def find_command(name: str) -> Command | None:
    return COMMANDS.get(name) or COMMANDS.get(ALIASES.get(name, ""))


def advice_for(name: str) -> str | None:
    """Returns where to find what another agent's command of this name does, if that is known."""
    return next((text for names, text in ELSEWHERE.items() if name in names.split()), None)


def no_such_command(name: str) -> str:
    near = get_close_matches(name, [*COMMANDS, *ALIASES], n=1, cutoff=0.7)
    advice = f"Did you mean /{near[0]}?" if near else "Start with a space to send it as a message."
    return advice_for(name) or f"There is no /{name}. {advice}"
