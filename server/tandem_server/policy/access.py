"""Decides which threads and folders a principal may use, and what it may ask of them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from platformdirs import user_data_path

from tandem_protocol.bridges import Binding, Rights
from tandem_protocol.goals import Goal
from tandem_protocol.home import Home
from tandem_protocol.items import Peer
from tandem_protocol.kinds import KINDS
from tandem_protocol.vocabulary import EXEC_CLIENT, SANDBOX_MODES
from tandem_server.core.authority import Authority, Principal
from tandem_server.core.boundaries import (
    CREDENTIALS,
    READ_ONLY_NAMES,
    SKILL_FOLDERS,
    UNREADABLE_NAMES,
)
from tandem_server.core.config_files import Values
from tandem_server.core.errors import Forbidden, LimitExceeded
from tandem_server.ledger.records import TurnQueued
from tandem_server.ledger.turn_state import TurnState

MAX_CHAT_MESSAGES = 20
MAX_SENT_CHARS = 8000
PERMISSION_KEYS = {"sandbox_mode", "approval_policy", "sandbox_workspace_write"}
SCRIPT_KEYS = {*PERMISSION_KEYS, "model", "model_reasoning_effort"}
# A turn that was sent with one of these keys chose its own permissions.
CHOOSES_PERMISSIONS = {*PERMISSION_KEYS, "profile"}

_HIDDEN_IN_HOME = tuple(f"{name}/" for name in CREDENTIALS)


def may_use(principal: Principal, thread_id: str, cwd: str, home: Home) -> bool:
    """Returns True if the principal may use the thread with this id and folder."""
    if principal.role == "agent":
        return principal.thread_id == thread_id
    return may_use_folder(principal, cwd, home)


def may_see(principal: Principal, turn: TurnState) -> bool:
    """Returns True if the principal gets what is in the turn, and not just its start and end."""
    return principal.history != "private" or owns(principal, turn)


def owns(principal: Principal, turn: TurnState) -> bool:
    return turn.request is not None and turn.request.principal.key == principal.key


def require_control(principal: Principal, turn: TurnState) -> None:
    if principal.role != "human" and not owns(principal, turn):
        raise Forbidden(f"Turn {turn.id} is someone else's. Only a human may steer or stop it.")


def rights_of(principal: Principal, binding: Binding | None, peer: Peer | None) -> Rights | None:
    """Returns the rights of a bridge's sender, and raises Forbidden for one that is kept out.

    A principal that is not the thread's bridge gets None.
    """
    if binding is None or principal.key != ("agent", binding.name):
        return None
    if (rights := binding.rights_of(peer.name if peer else "")) is None:
        raise Forbidden("That sender is not allowed here. `tandem bridge allow NAME` lets it in.")
    return rights


def require_chat(principal: Principal, binding: Binding | None, peer: Peer | None) -> None:
    rights = rights_of(principal, binding, peer)
    if not (rights and rights.steering and peer and peer.kind == "message"):
        raise Forbidden("An agent may steer only with a chat message, where a human allowed that.")


def require_steering(principal: Principal, turn: TurnState) -> None:
    """Raises Forbidden unless it may steer the turn. An agent must also pass `require_chat`."""
    if principal.role != "agent":
        require_control(principal, turn)
    elif not turn.by_human or len(turn.sender_messages) > MAX_CHAT_MESSAGES:
        raise Forbidden(f"Chat steers only a person's turn, and at most {MAX_CHAT_MESSAGES} times.")
    elif turn.authority and not turn.authority.sandboxed and turn.authority.approval != "untrusted":
        raise Forbidden("Chat steers no turn that runs commands unasked and with no sandbox.")


def require_may_resume(principal: Principal, goal: Goal) -> None:
    """Refuses to resume another script's goal.

    A goal and its check run with the authority of whoever makes the goal active.
    """
    if goal.sender.role != "human" and goal.sender.name != principal.name:
        raise Forbidden(
            f"The script {goal.sender.name!r} wrote this goal, and it would run with your "
            "authority. Read it, and set it as a new goal of your own."
        )


def require_short_options(principal: Principal, options: object) -> None:
    """Limits the size of the settings or folders that a token sends.

    Keys and paths take more than linear time to read, and other clients would have to wait.
    """
    if principal.is_restricted and len(repr(options)) > MAX_SENT_CHARS:
        raise LimitExceeded(
            f"A token may send {MAX_SENT_CHARS:,} characters of settings or of folders. Send less."
        )


def still_stands(principal: Principal, current: Principal | None) -> bool:
    """Returns True if the token that now has the principal's name is unchanged.

    Roles are not compared, since a client may have asked for a lesser one.
    """
    return current is not None and current.model_copy(update={"role": principal.role}) == principal


def require_bindable(authority: Authority) -> None:
    """Raises Forbidden if a thread with this authority is too open to have a bridge."""
    if not authority.sandboxed and not authority.may_ask:
        raise Forbidden(
            "A thread with a bridge cannot have full access with approval_policy never. Change "
            "one of the two, or use a thread without a bridge."
        )


def require_project(workspace: Path) -> None:
    """Raises Forbidden if other agents' tasks must not work in this folder."""
    if Path.home().resolve().is_relative_to(workspace):
        raise Forbidden(
            f"Tasks can read the thread's folder, and {workspace} holds your whole home. "
            "Use a thread that works in a project's folder."
        )


def require_may_choose(principal: Principal, values: Values) -> None:
    """Raises Forbidden if the principal may not set one of these config keys.

    Permissions may always be asked for, since a turn gets no more than its sender's cap.
    """
    allowed = SCRIPT_KEYS if principal.role == "script" else PERMISSION_KEYS
    if principal.role == "script" and values.get("limits", {}).keys() == {"max_cost_usd"}:
        allowed = {*allowed, "limits"}  # It can only lower that.
    if principal.is_restricted and (beyond := sorted(values.keys() - allowed)):
        raise Forbidden(
            f"A token with the {principal.role} role may not set {', '.join(beyond)}. "
            "Leave that out, or have a human change the thread or config.toml."
        )


def require_within_cap(principal: Principal, values: Values) -> None:
    """Raises Forbidden if a new thread's settings, which last, exceed the token's cap."""
    cap = principal.max_sandbox
    if cap is None or cap == "danger-full-access":
        return
    wider = any(values.get("sandbox_workspace_write", {}).values())
    if wider or SANDBOX_MODES.index(values.get("sandbox_mode", cap)) > SANDBOX_MODES.index(cap):
        raise Forbidden(
            f"Token {principal.name!r} may ask for at most {cap}, with no added network or "
            "folders. Ask for less, or make a token with a higher --max-sandbox."
        )


def require_folder(principal: Principal, cwd: str, home: Home) -> None:
    if not may_use_folder(principal, cwd, home):
        raise Forbidden(
            f"Token {principal.name!r} may not work in {cwd}. Pick another folder, or "
            "make a token with that --root."
        )


def may_use_folder(principal: Principal, cwd: str, home: Home) -> bool:
    """Returns True if the principal may have a thread in this resolved folder."""
    if not principal.is_restricted:
        return True
    if principal.role == "agent":
        return False
    folder, user = Path(cwd), Path.home().resolve()
    in_home = f"{cwd}/".removeprefix(os.path.join(user, ""))
    is_hidden = folder.is_relative_to(home.root) or in_home.startswith(_HIDDEN_IN_HOME)
    if _is_protected(cwd) or is_hidden:
        return False
    roots = [root for root in map(Path, principal.roots or ()) if folder.is_relative_to(root)]
    if folder in roots:
        return True
    if principal.roots and not roots:
        return False
    if not roots and home.root.is_relative_to(folder):
        return False
    settings, programs = _places(user, _changed_ns(user), os.environ.get("PATH", ""))
    if any(each.is_relative_to(folder) for each in (user, *settings, *programs)):
        return False
    # A root above a dot-folder, such as the home folder, does not name it.
    around = (each for each in settings if folder.is_relative_to(each))
    named = all(any(root.is_relative_to(each) for root in roots) for each in around)
    worktrees = (user_data_path("tandem") / "worktrees").resolve()
    return named or worktrees in folder.parent.parents


def _is_protected(cwd: str) -> bool:
    """Returns True for a folder such as `.git`.

    The sandbox guards these inside a workspace, which is no help if one of them is the workspace.
    """
    folded = f"{cwd.casefold()}/"
    names = (*READ_ONLY_NAMES, *UNREADABLE_NAMES, *SKILL_FOLDERS)
    return any(f"/{name}/" in folded for name in names) or any(
        folded.endswith(f"/{Path(name).parent}/") for name in SKILL_FOLDERS
    )


@lru_cache(maxsize=1)
def _places(user: Path, _changed_ns: int, path: str) -> tuple[list[Path], list[Path]]:
    """Returns the person's settings folders and the folders on PATH.

    What is written there would later run as the person. A project's own virtualenv or node_modules
    does not count, or no script could work in that project.
    """
    settings = [user / "Library"]
    with suppress(OSError):
        settings += (user / name for name in os.listdir(user) if name.startswith("."))
    programs = (
        entry
        for entry in map(Path, filter(os.path.isabs, path.split(os.pathsep)))
        if not (entry.match("node_modules/.bin") or os.path.isfile(entry.parent / "pyvenv.cfg"))
    )
    return _resolved(settings), _resolved(programs)


def _resolved(paths: Iterable[Path]) -> list[Path]:
    return [Path(os.path.realpath(path)) for path in paths]


def _changed_ns(folder: Path) -> int:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return 0


def may_widen(principal: Principal, turn: TurnQueued) -> bool:
    """Returns True if the running turn is this human's own, and follows the thread's settings."""
    own = principal.role == "human" and principal.key == turn.principal.key
    by_hand = KINDS[turn.kind].can_be_widened and turn.sender.client != EXEC_CLIENT
    chose = turn.max_sandbox or CHOOSES_PERMISSIONS & (turn.settings or {}).keys()
    return own and by_hand and not chose
