"""Lists what the keys do, and applies the person's `[tui.keys]` to that list."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches


@dataclass(frozen=True)
class Action:
    """Something that a key can do."""

    # These are the default keys, with a space between them.
    keys: str
    help: str
    # This is a Textual action of the composer, or of the app if it starts with `app.`.
    runs: str
    # A shared action applies only sometimes. Otherwise it raises `SkipAction`, and the key goes on
    # to the next action that has it.
    shared: bool = False
    # Each screen has keys of its own: "main", "board" or "diff".
    screen: str = "main"


ACTIONS = {
    "send": Action("enter", "Send; steer your running turn at its next step", "enter"),
    "queue": Action("tab", "Send once the running turn has ended", "queue"),
    "complete": Action("tab", "Complete, go to a question, or unfold a paste", "complete", True),
    "steer": Action("ctrl+s", "Steer the running turn, whoever sent it", "submit('steer')"),
    "preempt": Action("ctrl+t", "Stop the running turn and run yours", "preempt", True),
    "newline": Action("ctrl+j alt+enter shift+enter", "New line; so does \\ enter", "newline"),
    "interrupt": Action("esc", "Interrupt; again ends its commands. Idle, twice rewinds", "escape"),
    "cancel": Action("ctrl+c", "Interrupt too. Idle, clear the draft; twice closes", "cancel"),
    "previous": Action("up ctrl+p", "Earlier message; first your queued one", "vertical(-1)"),
    "next": Action("down ctrl+n", "Later message", "vertical(1)"),
    "board": Action("ctrl+x", "The board of all threads", "app.board"),
    "board_on_empty": Action("left", "The same, on an empty draft", "on_empty('app.board')", True),
    "history": Action("ctrl+r", "Search your earlier messages", "search_history"),
    "plan_mode": Action("shift+tab", "Plan mode on or off", "app.plan_mode"),
    "editor": Action("ctrl+g", "Edit the draft in $EDITOR", "editor"),
    "paste": Action("ctrl+v alt+v", "Paste an image or text from the clipboard", "clipboard"),
    "page_up": Action("pgup", "Scroll up a page", "app.page(-1)"),
    "page_down": Action("pgdn", "Scroll down a page", "app.page(1)"),
    "scroll_up": Action("ctrl+up", "Scroll up a row", "app.move(-1)"),
    "scroll_down": Action("ctrl+down", "Scroll down a row", "app.move(1)"),
    "previous_prompt": Action("alt+up", "Scroll to the prompt before", "app.jump(-1)"),
    "next_prompt": Action("alt+down", "Scroll to the next prompt", "app.jump(1)"),
    "first": Action("ctrl+home", "Go to the first turn", "app.first_turn"),
    "latest": Action("ctrl+end", "Go to the latest", "app.latest"),
    "fold": Action("ctrl+o", "Unfold steps, then output, then fold again", "app.folds"),
    "find": Action("ctrl+f", "Search the thread", "app.find"),
    "copy": Action("f2", "Copy an answer, code or output; so does a drag", "app.command('copy')"),
    "forward": Action("f4", "Forward a command's port to this machine", "app.command('ports')"),
    "include": Action("f3", "Include a node's newest reply", "app.command('include', 'reply')"),
    "help": Action("f1", "Keys and commands", "app.command('help')"),
    "keys": Action("?", "The same, on an empty draft", "on_empty(\"app.command('help')\")", True),
    "redraw": Action("ctrl+l", "Draw the screen again", "app.redraw"),
    "suspend": Action("ctrl+z", "Suspend to the shell; `fg` comes back", "app.suspend_process"),
    "quit": Action("ctrl+q", "Close", "app.quit"),
    "end_of_input": Action("ctrl+d", "Close, on an empty draft", "on_empty('app.quit')", True),
}
# These are Readline's keys, which the help lists last.
EDITING = {
    "line_start": Action("ctrl+a", "Start of the line", "cursor_line_start"),
    "line_end": Action("ctrl+e", "End of the line", "cursor_line_end"),
    "char_left": Action("ctrl+b", "Back a character", "cursor_left"),
    "char_right": Action("ctrl+f", "Forward a character, inside a draft", "forward", True),
    "word_left": Action("alt+b alt+left ctrl+left", "Back a word", "cursor_word_left"),
    "word_right": Action("alt+f alt+right ctrl+right", "Forward a word", "cursor_word_right"),
    "delete_char": Action("ctrl+d", "Delete a character", "delete_right"),
    "cut_to_space": Action("ctrl+w", "Cut back to a space", "kill('to_space')"),
    "cut_word_left": Action("alt+backspace ctrl+backspace", "Cut a word back", "kill('word_left')"),
    "cut_word_right": Action("alt+d alt+delete", "Cut a word forward", "kill('word_right')"),
    "cut_to_start": Action("ctrl+u", "Cut to the start of the line", "kill('to_start')"),
    "cut_to_end": Action("ctrl+k", "Cut to the end of the line", "kill('to_end')"),
    "yank": Action("ctrl+y", "Put back what was cut", "yank"),
    "yank_older": Action("alt+y", "Swap that for an earlier cut", "yank_older"),
    "transpose": Action("ctrl+t", "Swap two characters, while no turn runs", "transpose"),
    "undo": Action("ctrl+_", "Undo an edit of the draft", "undo"),
    "redo": Action("alt+z", "Redo it", "redo"),
}
BOARD = {
    "board_up": ("up ctrl+p", "The thread above"),
    "board_down": ("down tab", "The thread below"),
    "board_page_up": ("pgup", "Up ten threads"),
    "board_page_down": ("pgdn", "Down ten threads"),
    "board_choose": ("enter", "Answer the thread's question, or else open it"),
    "board_open": ("ctrl+o", "Open the thread"),
    "board_review": ("ctrl+r", "Review its changes, and apply a worktree's"),
    "board_task": ("ctrl+n", "Start a task in a new worktree"),
    "board_mark": ("ctrl+t", "Mark it as read or unread"),
}
# An action of the diff viewer that runs nothing is a character that Enter must confirm.
DIFF = {
    "diff_up": ("up k", "The line above", "move(-1)"),
    "diff_down": ("down j", "The line below", "move(1)"),
    "diff_page_up": ("pgup b", "Up a page", "page(-1)"),
    "diff_page_down": ("pgdn space", "Down a page", "page(1)"),
    "diff_start": ("home g", "The start", "start"),
    "diff_end": ("end G", "The end", "end"),
    "diff_next_file": ("tab right", "The next file", "file(1)"),
    "diff_previous_file": ("shift+tab left", "The file before", "file(-1)"),
    "diff_next_change": ("]", "The next change", "hunk(1)"),
    "diff_previous_change": ("[", "The change before", "hunk(-1)"),
    "diff_files": ("f", "Pick a file", "files"),
    "diff_find": ("/ ctrl+f", "Search", "find"),
    "diff_next_match": ("n ctrl+n", "The next match, or change", "next(1)"),
    "diff_previous_match": ("N p ctrl+p", "The match or change before", "next(-1)"),
    "diff_close": ("q", "Close; so does esc", "close"),
    "diff_note": ("c", "Leave a note on the line", "note"),
    "diff_send": ("s", "Then enter: send the notes", ""),
    "diff_take_back": ("x", "Then enter: take back the change", ""),
    "diff_take_back_file": ("X", "Then enter: take back the file", ""),
    "diff_put_back": ("u", "Then enter: put back what was taken back", ""),
}
ACTIONS |= EDITING
ACTIONS |= {name: Action(*row, "", screen="board") for name, row in BOARD.items()}
ACTIONS |= {name: Action(*row, screen="diff") for name, row in DIFF.items()}

MODIFIERS = {"alt": "alt", "ctrl": "ctrl", "shift": "shift", "super": "super"}
MODIFIERS |= {"a": "alt", "m": "alt", "meta": "alt", "opt": "alt", "option": "alt"}
MODIFIERS |= {"c": "ctrl", "control": "ctrl", "s": "shift", "cmd": "super", "command": "super"}
NAMED_KEYS = {"enter", "tab", "esc", "space", "backspace", "delete", "insert", "home", "end"}
NAMED_KEYS |= {"up", "down", "left", "right", "pgup", "pgdn", *(f"f{n}" for n in range(1, 25))}
# These are other names for keys, Textual's among them.
SPELLINGS = {
    "escape": "esc",
    "return": "enter",
    "del": "delete",
    "pageup": "pgup",
    "pagedown": "pgdn",
    "underscore": "_",
    "question_mark": "?",
    "slash": "/",
    "backslash": "\\",
    "minus": "-",
    "full_stop": ".",
    "comma": ",",
    "left_square_bracket": "[",
    "right_square_bracket": "]",
}
# Most terminals send the same bytes for the two keys of each pair.
SAME_BYTES = {"ctrl+i": "tab", "ctrl+m": "enter", "ctrl+[": "esc", "ctrl+h": "backspace"}
SAME_BYTES |= {
    "ctrl+/": "ctrl+_",
    "ctrl+-": "ctrl+_",
    "ctrl+shift+-": "ctrl+_",
    "ctrl+@": "ctrl+space",
}
SAME_BYTES |= {"ctrl+at": "ctrl+space"}
PREFIX = re.compile(rf"({'|'.join(MODIFIERS)})\s*[-+ ]\s*(?=.)")
ARROWS = {"up": "↑", "down": "↓", "left": "←", "right": "→"}


def key_name(written: str) -> str | None:
    """Returns our spelling of a key such as `Ctrl-J`, `C-j` or `^J`, or None if there is none."""
    plain = unicodedata.normalize("NFKC", written).strip()
    if len(plain) == 1:  # A capital letter is another key than the small one.
        return plain
    plain = plain.lower()
    rest, held = re.sub(r"^\^(?=.)", "ctrl+", plain), set()
    while prefix := PREFIX.match(rest):
        held.add(MODIFIERS[prefix[1]])
        rest = rest[prefix.end() :]
    rest = SPELLINGS.get(rest) or SPELLINGS.get(re.sub(r"[-_ ]", "", rest), rest)
    name = "+".join([*sorted(held), rest])
    if name in SAME_BYTES:
        return SAME_BYTES[name]
    return name if len(rest) == 1 or rest in NAMED_KEYS else None


class Keymap:
    """The keys in force. A key that the person gives to an action is taken from its default one."""

    def __init__(self, chosen: Mapping[str, object] | None = None) -> None:
        # Each of these sentences names something in `chosen` that cannot work.
        self.problems: list[str] = []
        own: dict[str, list[str]] = {}
        for written, keys in (chosen or {}).items():
            name = written.strip().lower().replace("-", "_")
            try:
                own[name] = _parse(name, keys, own)
            except ValueError as error:
                self.problems.append(f"tui.keys.{written} in config.toml is ignored: {error}")
        taken = {(ACTIONS[n].screen, key) for n in own if not ACTIONS[n].shared for key in own[n]}
        self.keys = {
            name: [
                key for key in each.keys.split() if each.shared or (each.screen, key) not in taken
            ]
            for name, each in ACTIONS.items()
        } | own
        self.problems += (
            f"tui.keys in config.toml leaves {name} with no key. Give it one, or write {name} = []."
            for name, keys in self.keys.items()
            if not keys and name not in own
        )
        # This maps a screen and a key to the names of its actions.
        self._names: dict[tuple[str, str | None], list[str]] = {}
        for name in sorted(ACTIONS, key=lambda name: not ACTIONS[name].shared):
            for key in self.keys[name]:
                self._names.setdefault((ACTIONS[name].screen, key), []).append(name)

    def actions(self, key: str) -> list[str]:
        """Returns the Textual actions to try for a key that was pressed, in order."""
        return [ACTIONS[name].runs for name in self._names.get(("main", key_name(key)), [])]

    def name_of(self, key: str, screen: str) -> str | None:
        """Returns the name of the action that a key has on the board or in the diff viewer."""
        return next(iter(self._names.get((screen, key_name(key)), [])), None)

    def label(self, name: str) -> str:
        """Returns the first key of an action as a hint shows it."""
        key = next(iter(self.keys[name]), "(no key)")
        return ARROWS.get(key, key)


def _parse(name: str, keys: object, earlier: Mapping[str, list[str]]) -> list[str]:
    """Returns the keys of one entry of `[tui.keys]`, or raises ValueError with the reason."""
    if name not in ACTIONS:
        near = get_close_matches(name, ACTIONS, n=1)
        advice = f"Did you mean {near[0]}?" if near else "/keymap lists them."
        raise ValueError(f"there is no such action. {advice}")
    if isinstance(keys, str):
        keys = re.split(r"(?<=[^-+\s])\s*,\s*", keys) if keys.strip() else []
    if not isinstance(keys, list):
        raise ValueError('give a key or a list of keys, such as ["ctrl+j", "f5"].')
    parsed = []
    for written in keys:
        if not (key := key_name(str(written))):
            raise ValueError(f'{written!r} is not a key. Write one such as "ctrl+j" or "f5".')
        action = ACTIONS[name]
        if action.screen == "diff" and not action.runs and len(key) > 1:
            raise ValueError(f"{written!r} is not one character, which enter then confirms.")
        if not action.shared:
            if action.screen != "diff" and (len(key.removeprefix("shift+")) == 1 or key == "space"):
                raise ValueError(f"{written!r} could no longer be typed. Add ctrl+ or alt+.")
            for other, used in earlier.items():
                rival = ACTIONS[other].screen == action.screen and not ACTIONS[other].shared
                if key in used and rival:
                    raise ValueError(f"{key} is already given to {other}. Choose another key.")
        parsed.append(key)
    return parsed
