"""What Codex's TUI asks on its way, answered from what Tandem has."""

import asyncio
import hashlib
import shlex
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tandem_protocol.base import Empty
from tandem_protocol.methods import codex as m
from tandem_server.agent.commands import launch_of
from tandem_server.core.config_files import Values, set_keys, split_key
from tandem_server.core.errors import ConfigError, TandemError
from tandem_server.models.catalog import resolve
from tandem_server.policy.trust import set_trust
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import PERMISSIONS, project_at, setup_near
from tandem_server.rpc.router import handles, on_thread
from tandem_server.sandbox.batch import Broken, run_command
from tandem_server.sandbox.processes import Processes
from tandem_server.threads.live import LiveThread

EXEC_TIMEOUT_MS = 30_000


async def read_account(_: Caller, __: m.AccountRead) -> m.Account:
    return m.Account()


async def read_requirements(_: Caller, __: m.RequirementsRead) -> m.Requirements:
    return m.Requirements()


async def list_profiles(_: Caller, __: m.ProfileList) -> m.Profiles:
    return m.Profiles(data=[m.Profile(id=name) for name in PERMISSIONS])


async def read_config(caller: Caller, request: m.ConfigRead) -> m.EffectiveConfig:
    setup = await setup_near(caller, request.cwd)
    config, project = setup.config, setup.project
    values = m.FolderConfig(**{key: getattr(config, key) for key in m.ConfigValues.model_fields})
    if project.decided:
        level = "trusted" if project.trusted else "untrusted"
        values.projects[setup.authority.workspace] = {"trust_level": level}
    with suppress(ConfigError):
        choice = (await resolve(config, caller.env, caller.daemon.services.catalog)).choice
        values.model, values.model_provider = choice.model, choice.provider
    return m.EffectiveConfig(config=values)


async def write_config(caller: Caller, request: m.ConfigBatchWrite) -> m.ConfigWritten:
    home = caller.daemon.home
    values: Values = {}
    trust: dict[str, bool] = {}
    for edit in request.edits:
        match split_key(edit.key_path), edit.value:
            case ["projects", folder, "trust_level"], "trusted" | "untrusted":
                trust[folder] = edit.value == "trusted"
            case ["model_reasoning_effort"], "default":
                values[edit.key_path] = None
            case [key], _ if key in m.ConfigValues.model_fields:
                values[key] = edit.value
            case _:
                raise ConfigError(
                    f"{edit.key_path[:200]} cannot be set through this method. Put it in Codex's "
                    "config.toml if it is Codex's setting, and in Tandem's if it is Tandem's."
                )

    def write() -> str:
        projects = [(project_at(caller, folder), trusted) for folder, trusted in trust.items()]
        set_keys(home, values)
        for project, trusted in projects:
            set_trust(home, project, trusted)
        return hashlib.sha256(home.config.read_bytes()).hexdigest()

    return m.ConfigWritten(file_path=str(home.config), version=await asyncio.to_thread(write))


async def execute(caller: Caller, request: m.CommandExec) -> m.Executed:
    setup = await setup_near(caller, request.cwd, {"sandbox_mode": "read-only"})
    given = {**caller.env, **(request.env or {})}
    env = {name: value for name, value in given.items() if value is not None}
    command, cwd = shlex.join(request.command), Path(setup.authority.workspace)
    launch = replace(
        launch_of(setup.config, env, command, cwd, False, setup.authority), pass_env=()
    )
    async with aclosing(Processes(caller.daemon.services.launcher)) as processes:
        timeout_s = (request.timeout_ms or EXEC_TIMEOUT_MS) / 1000
        ran = await run_command(processes, launch, "", timeout_s)
    if isinstance(ran, Broken):
        raise TandemError(f"The command gave no result: {ran.cause}.")
    mask = partial(setup.workspace.secrets.mask_output, reader=setup.authority)
    return m.Executed(exit_code=ran.code, stdout=mask(ran.stdout), stderr=mask(ran.stderr))


async def stop_processes(_: Caller, __: m.ProcessesStop, thread: LiveThread) -> Empty:
    terminals = thread.terminals
    await asyncio.gather(*(terminals.stop(each.process_id) for each in terminals.running()))
    return Empty()


HANDLERS = [
    handles(m.AccountRead, read_account),
    handles(m.RequirementsRead, read_requirements),
    handles(m.ProfileList, list_profiles),
    handles(m.ConfigRead, read_config),
    handles(m.ConfigBatchWrite, write_config),
    handles(m.CommandExec, execute),
    on_thread(m.ProcessesStop, stop_processes),
]
