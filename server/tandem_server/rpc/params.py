"""Turns what a caller chose into config keys, a turn's request or a folder's setup, if it may."""

import asyncio
import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from tandem_protocol.methods.threads import Choices
from tandem_protocol.methods.turns import TurnChoices
from tandem_protocol.threads import POLICY_TYPES, PROFILES
from tandem_server.agent.setup import Setup, load_setup
from tandem_server.core.config_files import Values, home_config, override_layer
from tandem_server.core.conversation import new_id
from tandem_server.core.errors import ConfigError, Forbidden
from tandem_server.ledger import records as r
from tandem_server.ledger.fold import fold
from tandem_server.policy.access import require_folder, require_may_choose, require_short_options
from tandem_server.policy.trust import Project, find_project
from tandem_server.rpc.daemon import Caller
from tandem_server.threads.live import LiveThread

PERMISSIONS = {PROFILES[policy]: mode for mode, policy in POLICY_TYPES.items()}
# The settings of a turn that can neither write nor ask to.
READ_ONLY_SETTINGS = {"sandbox_mode": "read-only", "approval_policy": "never"}


class Chosen(Struct, frozen=True):
    """The folder and config keys that a request asks for."""

    # Set only if it is not the thread's own.
    cwd: str | None
    values: Values
    warnings: tuple[str, ...]


def read_choices(caller: Caller, choices: Choices, thread_cwd: str | None = None) -> Chosen:
    policy = choices.sandbox_policy
    modes = {choices.sandbox, PERMISSIONS.get(choices.permissions or ""), policy and policy.mode}
    if len(modes := modes - {None}) > 1:
        raise ConfigError("sandbox, sandboxPolicy and permissions disagree. Send one of them.")
    named = {
        "model": choices.model,
        "model_provider": choices.model_provider,
        "model_reasoning_effort": choices.effort,
        "approval_policy": choices.approval_policy,
        "sandbox_mode": next(iter(modes), None),
        "profile": choices.profile,
    }
    keys = (choices.config or {}) | {key: value for key, value in named.items() if value}
    if policy and policy.mode == "workspace-write":
        for name in policy.model_fields_set - {"type"}:
            keys[f"sandbox_workspace_write.{name}"] = getattr(policy, name)
    require_short_options(caller.principal, keys)
    layer = override_layer({key: value for key, value in keys.items() if value is not None})
    require_may_choose(caller.principal, layer.values)
    cwd = None if choices.cwd in (None, thread_cwd) else folder_for(caller, choices.cwd or "")
    return Chosen(None if cwd == thread_cwd else cwd, layer.values, layer.warnings)


def folder_for(caller: Caller, path: str) -> str:
    """Returns the real path of a working folder, if the caller may use it."""
    require_short_options(caller.principal, path)
    if not os.path.isabs(path) or "\0" in path:
        raise ConfigError(f"cwd must be an absolute path, which {path[:200]!r} is not.")
    cwd = os.path.realpath(path)
    require_folder(caller.principal, cwd, caller.daemon.home)
    if not os.path.isdir(cwd):
        raise ConfigError(f"{path} is not a folder. Check the path.")
    if cwd.encode(errors="replace").decode() != cwd:
        raise ConfigError(f"{path} leads to a folder whose name is not UTF-8. Rename it.")
    return cwd


def turn_request(caller: Caller, **fields: Any) -> r.TurnQueued:
    return r.TurnQueued(turn=new_id(), principal=caller.principal, sender=caller.sender, **fields)


async def chosen_request(
    caller: Caller, thread: LiveThread, choices: TurnChoices
) -> tuple[r.TurnQueued, tuple[str, ...]]:
    """Returns the record that asks for the turn, and warnings for the caller."""
    chosen = read_choices(caller, choices, thread.state.cwd)
    request = turn_request(
        caller,
        cwd=chosen.cwd,
        settings=chosen.values or None,
        max_sandbox=choices.max_sandbox,
        cancel_on_disconnect=choices.interrupt_on_disconnect or None,
    )
    if choices.trust:
        if caller.principal.is_restricted:
            raise Forbidden("Only a human can trust a project: run `tandem trust` in it.")
        cwd = chosen.cwd or thread.state.cwd
        checkout = None if chosen.cwd else thread.state.checkout
        project = await asyncio.to_thread(project_at, caller, cwd, checkout)
        request.trust = await asyncio.to_thread(project.current_digests)
    return request, chosen.warnings


def project_at(caller: Caller, cwd: str, checkout: r.Checkout | None = None) -> Project:
    """Reads from disk the project that holds a folder."""
    home = caller.daemon.home
    return find_project(home, home_config(home), Path(folder_for(caller, cwd)), None, checkout)


def setup_at(caller: Caller, cwd: str, settings: Values | None = None) -> Setup:
    """Reads from disk what the first turn of a new thread in that folder would get."""
    folder = folder_for(caller, cwd)
    header = r.ThreadCreated(id="", cwd=folder, creator=caller.principal, settings={}, cache_key="")
    state = fold(header, ())
    state.secrets.provider_keys = caller.daemon.services.catalog.keys.known_secrets
    return load_setup(caller.daemon.home, state, caller.principal, caller.env, settings=settings)


async def setup_near(caller: Caller, cwd: str | None, settings: Values | None = None) -> Setup:
    """Calls `setup_at` for Codex's TUI, which may name its folder as `.` or not at all."""
    folder = os.path.join(caller.env.get("PWD") or os.getcwd(), cwd or ".")
    return await asyncio.to_thread(setup_at, caller, folder, settings)
