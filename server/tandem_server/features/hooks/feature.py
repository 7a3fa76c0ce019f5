"""Loads a turn's hooks, runs them at their events, and records what they say."""

import asyncio
import hashlib
import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.methods import codex as m
from tandem_protocol.methods.extensions import Extension, Extensions
from tandem_protocol.text import first_few
from tandem_server.agent.feature import CheckedCall, Objection, TurnPart
from tandem_server.agent.overwrites import own_changes
from tandem_server.agent.setup import Setup
from tandem_server.agent.tool import ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.errors import Forbidden, TandemError
from tandem_server.features.hooks.calls import files_reached
from tandem_server.features.hooks.config import Hook, home_hooks, parse_borrowed_hooks, parse_hooks
from tandem_server.features.hooks.runner import HookResult, HookRunner
from tandem_server.ledger import records as r
from tandem_server.policy.environment import SafeEnvironment, safe_environment
from tandem_server.policy.trust import PROJECT_HOOKS
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import setup_near
from tandem_server.rpc.router import handles
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.live import LiveThread
from tandem_server.threads.registry import Registry

# These hooks can refuse. If their file changes, they run as they were approved.
GUARD_EVENTS = ("PreToolUse", "UserPromptSubmit")


class LoadedHooks(Struct, frozen=True):
    """The hooks of the home, of the project and of the projects around it."""

    hooks: tuple[Hook, ...]
    # Where the home's hooks run. It is None if the home has none.
    safe_env: SafeEnvironment | None
    # What Tandem does not run of other agents' hooks. That is no mistake, so turns do not warn.
    notes: tuple[str, ...] = ()


class HookSession(Struct):
    """For hooks, a session starts with the first turn after the thread was loaded."""

    thread: LiveThread
    started: bool = False


class StoppedByHook(TandemError):
    """A hook answered `continue: false`, which ends the turn."""


class TurnHooks(TurnPart):
    """Runs one turn's hooks, with one method for each event."""

    def __init__(
        self,
        turn: Turn,
        hooks: Sequence[Hook],
        safe_env: SafeEnvironment | None,
        session: HookSession,
    ) -> None:
        self._turn = turn
        self._session = session
        self._continuations = 0
        self.writes_after_edits = any(hook.event == "PostToolUse" for hook in hooks)
        self.screens_messages = any(hook.event == "UserPromptSubmit" for hook in hooks)
        self._has_stop_hook = any(hook.event == "Stop" for hook in hooks)
        self._first_runner = HookRunner(
            hooks=hooks,
            processes=turn.terminals.processes,
            authority=turn.authority,
            config=turn.config,
            project_root=turn.project.root,
            env=turn.env,
            thread_id=turn.thread_id,
            turn_id=turn.id,
            model=turn.state.view.model or "",
            transcript_path=turn.ledger.path,
            safe_env=safe_env,
            owner=turn.terminals.owner_for(turn.id),
        )

    @property
    def _runner(self) -> HookRunner:
        """Returns a runner with the turn's current authority, which may have been narrowed."""
        runner, authority = self._first_runner, self._turn.authority
        return runner if runner.authority is authority else replace(runner, authority=authority)

    async def on_start(self) -> None:
        turn = self._turn
        if turn.traits.converses and not (self._session.started or turn.state.is_task):
            self._session.started = True
            own = turn.ledger.state.history.newest(lambda each: not each.is_task)
            earlier = any(each.choice for each in own)
            await self._session_start("resume" if earlier else "startup")

    async def after_compaction(self) -> None:
        if not self._turn.state.is_task:
            await self._session_start("compact")

    async def _session_start(self, source: Literal["startup", "resume", "compact"]) -> None:
        if self._runner.hooks:
            self._apply("SessionStart", await self._runner.session_start(source))

    async def on_message(self, text: str) -> None:
        """Raises Forbidden if the message is not to reach the model."""
        if self._runner.hooks:
            outcome = await self._runner.user_prompt_submit(text)
            self._record("UserPromptSubmit", outcome)
            if reason := outcome.stop or outcome.blocked:
                raise Forbidden(f"A hook refused the message: {reason}")
            self._tell(outcome.context)

    async def before_call(self, call: CheckedCall) -> Objection | None:
        if not self._runner.hooks:
            return None
        reached = await asyncio.to_thread(files_reached, call, self._turn.workspace)
        outcome = await self._runner.pre_tool_use(call.name, call.arguments, call.item_id, reached)
        self._record("PreToolUse", outcome, call.item_id)
        self._tell(outcome.context)
        if reason := outcome.stop or outcome.blocked:
            text = reason if outcome.broken else f"A hook blocked it, and nothing ran: {reason}"
            stop = StoppedByHook(f"A hook stopped the turn: {reason}") if outcome.stop else None
            return Objection("hook", reason, text, stop)
        return Objection("hook", outcome.ask) if outcome.ask else None

    async def after_call(self, call: CheckedCall, output: ToolOutput) -> None:
        if not self.writes_after_edits:
            return
        async with own_changes(self._turn) as changed:
            outcome = await self._runner.post_tool_use(
                call.name, call.arguments, call.item_id, output
            )
            self._apply("PostToolUse", outcome, call.item_id)
            self._tell(outcome.blocked)
        self._tell_of(changed)

    async def before_end(self) -> None:
        """Runs the Stop hooks.

        A Stop hook that objects leaves the model a message, and so the turn goes on.
        """
        if not self._runner.hooks:
            return
        turn, state = self._turn, self._turn.state
        async with own_changes(turn, self._has_stop_hook) as changed:
            if self._has_stop_hook and (state.edits or state.spans):
                await turn.before_writing()  # The hook may be a formatter.
            outcome = await self._runner.stop(state.view.answer, self._continuations)
            await turn.spans.end_call()
            self._record("Stop", outcome)
        if outcome.blocked and not outcome.stop:
            self._continuations += 1
            self._tell(outcome.blocked)
            self._tell_of(changed)

    def _tell_of(self, changed: list[str]) -> None:
        if changed:
            self._tell(f"A hook then changed {first_few(changed, 20)}. Read again before you edit.")

    def _tell(self, text: str | None) -> None:
        if text:
            self._turn.tell("hook", text)

    def _apply(self, event: str, outcome: HookResult, item_id: str | None = None) -> None:
        self._record(event, outcome, item_id)
        if outcome.stop:
            raise StoppedByHook(f"A hook stopped the turn: {outcome.stop}")
        self._tell(outcome.context)

    def _record(self, event: str, outcome: HookResult, item_id: str | None = None) -> None:
        turn = self._turn
        if outcome.log:
            turn.ledger.note(
                r.HooksRan(turn=turn.id, event=event, item_id=item_id, log=list(outcome.log))
            )
        for warning in outcome.warnings:
            turn.warn(warning)


class HooksFeature(Feature):
    """Runs hooks in every turn, since they may be guards."""

    serves_tasks = True
    serves_subagents = True

    def __init__(self, threads: Registry) -> None:
        self._threads = threads

    def handlers(self) -> list[Handler]:
        return [handles(m.HookList, self._list_hooks)]

    def load(self, setup: Setup, warnings: list[str]) -> LoadedHooks:
        """Reads the hooks' files.

        A broken file raises, since it may have held a guard.
        """
        project, names = setup.project, self._threads.tool_names
        files = [home_hooks(setup.home, names)]
        if (content := project.approved(PROJECT_HOOKS)) is not None:
            files.append(parse_hooks(content, str(project.root / PROJECT_HOOKS), names))
        hooks = [hook for file in files for hook in file.hooks]
        if content is None and (content := project.last_approved(setup.home, PROJECT_HOOKS)):
            earlier = parse_hooks(content, project.label(PROJECT_HOOKS), names).hooks
            hooks += (hook for hook in earlier if hook.event in GUARD_EVENTS)
        for outer in setup.enclosing:
            if (content := outer.last_approved(setup.home, PROJECT_HOOKS)) is not None:
                theirs = parse_hooks(content, outer.label(PROJECT_HOOKS), names).hooks
                hooks += (replace(h, root=outer.root) for h in theirs if h.event == "PreToolUse")
        warnings += (each for file in files for each in file.warnings)
        notes: list[str] = []
        for source in setup.guards.sources:
            if source.runs_hooks and (content := source.file.hooks):
                is_users = source.origin == "user"
                file = parse_borrowed_hooks(content, str(source.path), sandboxed=not is_users)
                notes += file.warnings
                hooks += (
                    hook if is_users else replace(hook, root=source.root)
                    for hook in file.hooks
                    if source.origin != "outer" or hook.event == "PreToolUse"
                )
        for source in setup.guards.sources:
            owners = () if source.runs_hooks else (project, *setup.enclosing)
            copies = (each.last_approved_hooks(setup.home, source.path) for each in owners)
            if content := next(filter(None, copies), None):
                events = GUARD_EVENTS if source.origin == "project" else ("PreToolUse",)
                earlier = parse_borrowed_hooks(content, str(source.path), sandboxed=True).hooks
                hooks += (replace(h, root=source.root) for h in earlier if h.event in events)
        safe_env = None
        if not all(hook.sandboxed for hook in hooks):
            safe_env = safe_environment(setup.home, project, setup.authority, setup.env)
        return LoadedHooks(tuple(hooks), safe_env, tuple(notes))

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart:
        loaded: LoadedHooks = turn.setup.loaded[self]
        hooks, safe_env = loaded.hooks, loaded.safe_env
        if turn.setup.parent:  # A subagent gets only the hooks on tool calls, in its own folder.
            hooks = tuple(hook for hook in hooks if hook.event.endswith("ToolUse"))
            if safe_env and turn.project.trusted:
                safe_env = replace(safe_env, folder=turn.project.root)
        return TurnHooks(turn, hooks, safe_env, thread.local(HookSession))

    async def list_extensions(self, setup: Setup, start: bool) -> Extensions:
        rows = [
            Extension(
                kind="hook",
                name=f"{hook.event} {hook.matcher}".strip(),
                source=hook.source,
                on=True,
                detail=hook.command_line,
            )
            for hook in setup.loaded[self].hooks
        ]
        return Extensions(data=rows, warnings=list(setup.loaded[self].notes))

    async def _list_hooks(self, caller: Caller, request: m.HookList) -> m.Hooks:
        data = []
        for cwd in request.cwds or ["."]:
            warnings: list[str] = []
            found = await asyncio.to_thread(self.load, await setup_near(caller, cwd), warnings)
            hooks = [_listed(hook, order) for order, hook in enumerate(found.hooks)]
            data.append(m.FolderHooks(cwd=cwd, hooks=hooks, warnings=warnings, errors=[]))
        return m.Hooks(data=data)


def _listed(hook: Hook, order: int) -> m.ListedHook:
    return m.ListedHook(
        key=f"{hook.source}:{order}",
        event_name=hook.event[0].lower() + hook.event[1:],
        matcher=hook.matcher or None,
        command=hook.command_line,
        timeout_sec=math.ceil(hook.timeout_s),
        source="project" if hook.sandboxed else "user",
        source_path=hook.source,
        display_order=order,
        current_hash=hashlib.sha256(repr(hook).encode()).hexdigest(),
    )
