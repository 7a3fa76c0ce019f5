"""Makes a worktree as config asks, and answers the methods that list, apply and remove them."""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from tandem_protocol.events import WorktreeProgress
from tandem_protocol.methods import worktrees as m
from tandem_protocol.text import shorten
from tandem_server.agent.commands import launch_of
from tandem_server.agent.feature import TurnPart
from tandem_server.agent.setup import Setup
from tandem_server.agent.turn import Services, Turn
from tandem_server.core.authority import Authority
from tandem_server.core.errors import Busy, Forbidden, TandemError
from tandem_server.features.worktrees.extras import current_notes, environment_in, environment_notes
from tandem_server.features.worktrees.records import SET_UP, Worktree, first_rows
from tandem_server.features.worktrees.registry import Worktrees
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import folder_for, setup_at
from tandem_server.rpc.router import handles
from tandem_server.sandbox.batch import run_to_end
from tandem_server.sandbox.processes import Processes
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.feed import frame_of
from tandem_server.threads.live import LiveThread
from tandem_server.workspace.files import file_errors
from tandem_server.workspace.text import printable

SHOWN_OUTPUT_BYTES = 2000
SHOWN_CONFLICT_LINES = 30
SHOWN_LINE_CHARS = 200


async def new_worktree(
    worktrees: Worktrees, setup: Setup, name: str | None = None, *, carry: bool
) -> Worktree:
    return await worktrees.create(
        setup.authority.workspace,
        name,
        copy=setup.config.worktrees.copy_files,
        carry=carry,
        copy_bytes=setup.config.worktrees.copy_bytes,
        boundaries=setup.workspace.boundaries,
    )


async def run_setup(
    services: Services, setup: Setup, env: Mapping[str, str], worktree: Worktree
) -> list[str]:
    """Runs the configured set-up command in a new worktree. Returns a warning if it fails."""
    problems = await _run_command(services, setup, env, worktree)
    with file_errors(str(stamp := services.home.worktrees / worktree.name / SET_UP)):
        await asyncio.to_thread(stamp.touch, 0o600)
    return problems


async def _run_command(
    services: Services, setup: Setup, env: Mapping[str, str], worktree: Worktree
) -> list[str]:
    settings = setup.config.worktrees
    if not settings.setup:
        return []
    authority = Authority(
        sandbox="workspace-write" if setup.authority.sandboxed else "danger-full-access",
        approval="never",
        workspace=str(worktree.path),
        network=settings.setup_network or setup.authority.network,
    )
    env = await asyncio.to_thread(environment_in, worktree, env)
    launch = launch_of(setup.config, env, settings.setup, worktree.path, False, authority)
    processes = Processes(services.launcher)
    try:
        code, output = await run_to_end(
            processes, launch, settings.setup_timeout_s, SHOWN_OUTPUT_BYTES
        )
    except TandemError as error:
        return [f"The worktree's set-up command could not start. {error}"]
    finally:
        await processes.aclose()
    if code == 0:
        return []
    how = f"exited with {code}" if code else "ran out of time (worktrees.setup_timeout_s)"
    offline = authority.sandboxed and not authority.network
    hint = " It had no network, which worktrees.setup_network gives." if offline else ""
    return [f"The worktree's set-up command {how}.{hint}\n{output}".rstrip()]


async def create(worktrees: Worktrees, caller: Caller, request: m.WorktreeCreate) -> m.NewWorktree:
    if caller.principal.is_restricted:
        raise Forbidden("A script's token cannot make a worktree. Have a human make one for it.")

    def report(message: str) -> None:
        if WorktreeProgress.method not in caller.muted:
            caller.send(frame_of(WorktreeProgress(message=message)))

    services = caller.daemon.services
    setup = await asyncio.to_thread(setup_at, caller, request.cwd)
    report("Making a worktree, and copying dependencies into it…")
    worktree = await new_worktree(worktrees, setup, request.name, carry=request.carry)
    if command := setup.config.worktrees.setup:
        shown = shorten(setup.workspace.secrets.mask(command), SHOWN_LINE_CHARS)
        report(f"Running its set-up command: {shown}")
    problems = await run_setup(services, setup, caller.env, worktree)
    return m.NewWorktree(
        worktree=_info(worktree),
        left_out=_shown(list(worktree.left_out)),
        warnings=[*await asyncio.to_thread(current_notes, worktree), *problems],
    )


async def list_worktrees(
    worktrees: Worktrees, caller: Caller, request: m.WorktreeList
) -> m.WorktreeStatuses:
    cwd = folder_for(caller, request.cwd) if request.cwd else None
    listing = await worktrees.list(cwd)
    folders = [str(each.worktree.cwd) for each in listing.worktrees]
    tasks = await caller.daemon.threads.index.titles(folders) if folders else {}
    data = [
        m.WorktreeStatus(
            worktree=_info(each.worktree),
            unapplied=each.unapplied,
            files=_shown(each.files),
            skipped=_shown(each.skipped),
            commits=_shown(each.commits),
            problem=each.problem,
            task=tasks.get(str(each.worktree.cwd)),
        )
        for each in listing.worktrees
    ]
    return m.WorktreeStatuses(data=data, warnings=listing.warnings)


async def diff(worktrees: Worktrees, caller: Caller, request: m.WorktreeDiff) -> m.WorktreeChanges:
    changes = await worktrees.diff(request.name)
    worktree = await worktrees.get(request.name)
    (text,) = await asyncio.to_thread(_masked, caller, worktree, [changes.text])
    return m.WorktreeChanges(diff=text, skipped=_shown(changes.skipped))


def _masked(caller: Caller, worktree: Worktree, texts: Iterable[str]) -> list[str]:
    """Masks the secrets of a worktree and of its origin. This blocks."""
    setup = setup_at(caller, str(worktree.origin))
    secrets = setup.workspace.secrets
    for folder in (worktree.origin, worktree.path):
        secrets.survey(str(folder), setup.workspace.boundaries, setup.env, ())
    return list(map(secrets.mask, texts))


def _conflicting_lines(text: str) -> str:
    """Returns the first lines that stand between conflict markers, with their numbers."""
    rows, inside = list[str](), False
    for number, line in enumerate(text.split("\n"), 1):
        if inside := inside or line.startswith("<<<<<<< yours"):
            if len(rows) == SHOWN_CONFLICT_LINES:
                return "\n".join([*rows, "…"])
            rows.append(f"{number:>4}  {shorten(line.rstrip(), SHOWN_LINE_CHARS)}")
            inside = not line.startswith(">>>>>>> ")
    return "\n".join(rows)


async def apply(
    worktrees: Worktrees, caller: Caller, request: m.WorktreeApply
) -> m.WorktreeApplied:
    done = await worktrees.apply(request.name, request.markers)
    excerpts: list[str] = []
    if done.texts:
        worktree = await worktrees.get(request.name)
        texts = await asyncio.to_thread(_masked, caller, worktree, done.texts.values())
        excerpts = await asyncio.to_thread(list, map(_conflicting_lines, texts))
    return m.WorktreeApplied(
        applied=done.applied,
        changed=_shown(done.changed),
        conflicts=_shown(done.conflicts),
        skipped=_shown(done.skipped),
        markable=_shown(done.markable),
        excerpts=dict(zip(_shown(list(done.texts)), excerpts, strict=True)),
    )


async def remove(
    worktrees: Worktrees, caller: Caller, request: m.WorktreeRemove
) -> m.WorktreeRemoved:
    path = (await worktrees.get(request.name)).path
    for thread in caller.daemon.threads.live.values():
        if thread.queue.busy and Path(thread.state.cwd).is_relative_to(path):
            raise Busy(f"Thread {thread.id} is working in it. Wait for that, or interrupt it.")
    return m.WorktreeRemoved(kept_branch=await worktrees.remove(request.name, request.force))


def _info(worktree: Worktree) -> m.WorktreeInfo:
    return m.WorktreeInfo.model_validate(worktree.model_dump(mode="json"))


def _shown(names: list[str]) -> list[str]:
    return list(map(printable, names))


class InWorktree(TurnPart):
    """Has a turn in a worktree use that worktree's dependencies, and tells it what is lacking."""

    def __init__(self, worktrees: Worktrees, turn: Turn) -> None:
        self._worktrees = worktrees
        self._turn = turn
        self._notes: list[str] = []

    async def on_start(self) -> None:
        turn = self._turn
        if not (worktree := await self._worktrees.containing(turn.authority.workspace)):
            return
        turn.command_env = await asyncio.to_thread(environment_in, worktree, turn.env)
        warnings = await asyncio.to_thread(environment_notes, worktree, turn.command_env)
        for warning in warnings:
            turn.warn_once(warning)
        notes = await asyncio.to_thread(current_notes, worktree)
        self._notes = [f"This is a git worktree of {worktree.origin}.", *notes, *warnings]
        if worktree.left_out:
            self._notes.append(f"Not brought along: {first_rows(worktree.left_out)}.")
        if worktree.submodules:
            self._notes.append("Its submodules are plain copies. Changes in them are not applied.")

    def context(self) -> Mapping[str, str]:
        return {"worktree": "\n".join(self._notes)}


class WorktreesFeature(Feature):
    """Answers the `tandem/worktree` methods, and fits a turn to the worktree that it is in."""

    serves_subagents = True

    def __init__(self, worktrees: Worktrees) -> None:
        self._worktrees = worktrees

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        return InWorktree(self._worktrees, turn)

    def handlers(self) -> list[Handler]:
        return [
            handles(m.WorktreeCreate, partial(create, self._worktrees)),
            handles(m.WorktreeList, partial(list_worktrees, self._worktrees)),
            handles(m.WorktreeDiff, partial(diff, self._worktrees)),
            handles(m.WorktreeApply, partial(apply, self._worktrees)),
            handles(m.WorktreeRemove, partial(remove, self._worktrees)),
        ]
