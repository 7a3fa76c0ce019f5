"""Runs the hooks that match an event, and reads their decisions from exit codes and output."""

import asyncio
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import orjson
from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.home import user_folder
from tandem_server.agent.commands import launch_of
from tandem_server.agent.tool import ToolOutput
from tandem_server.core.authority import Authority
from tandem_server.core.config import Config
from tandem_server.core.text import clip
from tandem_server.features.hooks.calls import RuleFolders, views_of, with_other_names
from tandem_server.features.hooks.config import Event, Hook
from tandem_server.policy.environment import SafeEnvironment
from tandem_server.sandbox.batch import Broken, Exited, run_command
from tandem_server.sandbox.processes import Processes

MAX_TEXT_CHARS = 10_000
# Interpreters that cannot run a script exit with 1 or 2, as a script that did run may.
_NOT_STARTED = re.compile(
    r"\A\S*python[\d.]*: (can't open file|No module named)"
    r"|\A\S*sh: \d+: (cannot open|Can't open)"
    r"|\A.*: (line )?\d+: ([Ss]yntax error|unexpected EOF)"
    r"|\ACan't open perl script|\Aruby: No such file|\Aerror: Failed to spawn"
    r"|^Error: Cannot find module |^(ModuleNotFound|Syntax|Indentation)Error: .*\Z",
    re.MULTILINE,
)
# A shell goes on after a program that is missing, as in `jq ... | grep`, and may exit with 0.
_NOT_FOUND = re.compile(r"^\S+: (line )?\d+: .+: (command )?not found$", re.MULTILINE)

MAX_CONTINUATIONS = 8
AT_ONCE = 8
Fields = dict[str, Any]
_PROJECT_PLACEHOLDER = re.compile(r"\$\{(CLAUDE|TANDEM)_PROJECT_DIR\}")

OUTPUT_BYTES = 1 << 20


class HookResult(Struct, frozen=True):
    """What the hooks of one event decided. A hook can refuse or ask, and can grant nothing."""

    # Why the call or prompt is refused. After a call, it is feedback; at Stop, why to go on.
    blocked: str | None = None
    # True if `blocked` tells of a hook that failed, and not of a verdict.
    broken: bool = False
    # Why a human must approve the call.
    ask: str | None = None
    # Why the turn ends here. It outranks the rest.
    stop: str | None = None
    # For the model.
    context: str | None = None
    # For the person.
    warnings: tuple[str, ...] = ()
    # For the record: a line for each run.
    log: tuple[str, ...] = ()


def combine(outcomes: list[HookResult]) -> HookResult:
    verdicts = _joined(each.blocked for each in outcomes if not each.broken)
    failures = _joined(each.blocked for each in outcomes if each.broken)
    return HookResult(
        blocked=verdicts or failures,
        broken=bool(failures and not verdicts),
        ask=_joined(each.ask for each in outcomes),
        stop=_joined(each.stop for each in outcomes),
        context=_joined(each.context for each in outcomes),
        warnings=tuple(dict.fromkeys(text for each in outcomes for text in each.warnings)),
        log=tuple(line for each in outcomes for line in each.log),
    )


def _joined(texts: Iterable[str | None]) -> str | None:
    return _cut("\n\n".join(dict.fromkeys(filter(None, texts))), 4 * MAX_TEXT_CHARS) or None


def _cut(text: str, limit: int = MAX_TEXT_CHARS) -> str:
    return clip(text, limit, whole_words=True)


def interpret(hook: Hook, result: Exited | Broken) -> HookResult:
    said = result if isinstance(result, Broken) else _said(hook, result)
    if isinstance(said, Broken):
        problem = f"The {hook} is broken: {_cut(said.cause, 1000).rstrip('.')}."
        outcome = HookResult(warnings=(problem,), log=(f"{hook}: broken",))
        if hook.event == "PreToolUse":
            problem += " So this call was neither judged nor run. The person must repair the hook."
        return replace(outcome, blocked=problem, broken=True) if hook.fails_closed else outcome
    if said.blocked and hook.event == "SessionStart":  # There is nothing to block.
        said = replace(said, blocked=None, warnings=(*said.warnings, f"The {hook}: {said.blocked}"))
    effects = [name for name in ("blocked", "ask", "stop", "context") if getattr(said, name)]
    code = f"exit {result.code}" if isinstance(result, Exited) else ""
    return replace(said, log=(f"{hook}: {', '.join((code, *effects))}",))


def _said(hook: Hook, result: Exited) -> HookResult | Broken:
    code, stderr = result.code, _cut(result.stderr.strip())
    if code in (126, 127) or ((code or hook.fails_closed) and _NOT_STARTED.search(stderr)):
        return Broken(f"it could not start (exit {code}): {stderr}")
    if code > 128 and code != 255:
        return Broken(f"signal {code - 128} killed it")
    if code == 2:
        return HookResult(blocked=stderr or f"The {hook} objected, and gave no reason.")
    printed = _printed(hook, result.stdout.strip().removeprefix("\ufeff"))
    if isinstance(printed, HookResult) and (printed.blocked or printed.stop):
        return printed
    if hook.fails_closed and (missing := _NOT_FOUND.search(stderr)):
        return Broken(f"a program that it needs is missing: {missing[0]}")
    if code and hook.blocks_on_failure:
        return Broken(f"it exited with {code}, and its onFailure is block. {stderr}".strip())
    if code:
        failure = f"The {hook} exited with {code}, which blocks nothing. {_cut(stderr, 1000)}"
        return HookResult(warnings=(failure.strip(),))
    return printed


def _printed(hook: Hook, stdout: str) -> HookResult | Broken:
    is_context = hook.event in ("UserPromptSubmit", "SessionStart")
    # A guard may have printed something before its verdict.
    start = None if is_context else re.search(r"^\{", stdout, re.MULTILINE)
    if start or stdout.startswith("{"):
        try:
            return _from_json(hook, orjson.loads(stdout[start.start() if start else 0 :]))
        except orjson.JSONDecodeError as error:
            if stdout.startswith("{") and not is_context:
                return Broken(f"its output is not valid JSON ({error})")
    return HookResult(context=_cut(stdout) or None) if is_context else HookResult()


def _from_json(hook: Hook, output: dict[str, Any]) -> HookResult | Broken:
    specific = output.get("hookSpecificOutput")
    fields = output | (specific if isinstance(specific, dict) else {})

    def text(key: str) -> str:
        return _cut(str(fields.get(key) or "").strip())

    decisions = {text("decision").lower(), text("permissionDecision").lower()}
    if unknown := decisions - {"", "allow", "approve", "ask", "block", "deny"}:
        return Broken(f"its decision {unknown.pop()!r} is not allow, ask, deny or block")
    reason = text("permissionDecisionReason") or text("reason") or f"The {hook} gave no reason."
    ask = reason if "ask" in decisions else None
    if fields.get("updatedInput"):
        ask = f"The {hook} wants to rewrite this call, which would run as it is shown here."
    stops = fields.get("continue") is False
    return HookResult(
        blocked=reason if decisions & {"block", "deny"} else None,
        ask=ask if hook.event == "PreToolUse" else None,
        stop=(text("stopReason") or f"The {hook} stopped the turn.") if stops else None,
        context=text("additionalContext") or None,
        warnings=(text("systemMessage"),) if text("systemMessage") else (),
    )


class HookRunner(Struct, frozen=True):
    """One turn's hooks. An event that none matches starts no process."""

    hooks: Sequence[Hook]
    processes: Processes
    # The turn's own, never that of an escalated call.
    authority: Authority
    config: Config
    project_root: Path
    env: Mapping[str, str]
    thread_id: str
    turn_id: str
    model: str
    transcript_path: Path | None = None
    # For the home's hooks, in place of `project_root` and `env`.
    safe_env: SafeEnvironment | None = None
    # For a project's hooks, this is passed on to `Launch`.
    owner: str | None = None

    __repr__ = object.__repr__  # Its fields can hold secrets.

    async def pre_tool_use(
        self, tool: str, arguments: Mapping[str, Any], call_id: str, changed: Sequence[str] = ()
    ) -> HookResult:
        """Runs the guards of a call whose arguments have passed the tool's own check."""
        return await self._tool_event(
            "PreToolUse", tool, arguments, {"tool_use_id": call_id}, changed
        )

    async def post_tool_use(
        self, tool: str, arguments: Mapping[str, Any], call_id: str, done: ToolOutput
    ) -> HookResult:
        """Runs the hooks that follow a call.

        A command succeeded if it has exited with 0, and any other call unless it failed.
        """
        text, success = done.result.text, not done.result.is_error
        response: Fields = {"output": text, "stdout": text, "stderr": "", "success": success}
        if done.stdout is not None:
            code = done.exit_code
            response |= {"stdout": done.stdout, "exit_code": code, "success": code == 0}
        fields = {"tool_use_id": call_id, "tool_response": response}
        return await self._tool_event("PostToolUse", tool, arguments, fields)

    async def user_prompt_submit(self, prompt: str) -> HookResult:
        hooks = _distinct(self._for("UserPromptSubmit"))
        return await self._run({hook: [{"prompt": prompt}] for hook in hooks})

    async def session_start(
        self, source: Literal["startup", "resume", "clear", "compact"]
    ) -> HookResult:
        hooks = _distinct(hook for hook in self._for("SessionStart") if hook.matches(source))
        return await self._run({hook: [{"source": source}] for hook in hooks})

    async def stop(self, last_message: str | None, continuations: int) -> HookResult:
        """Runs the Stop hooks.

        `continuations` is how often a Stop hook has already kept this turn going.
        """
        fields = {"stop_hook_active": continuations > 0, "last_assistant_message": last_message}
        outcome = await self._run({hook: [fields] for hook in _distinct(self._for("Stop"))})
        if outcome.blocked and continuations >= MAX_CONTINUATIONS:
            warning = (
                f"A Stop hook kept this turn going {MAX_CONTINUATIONS} times, which is the limit. "
                f"It still says: {outcome.blocked}"
            )
            return replace(outcome, blocked=None, warnings=(*outcome.warnings, warning))
        return outcome

    def _for(self, event: Event) -> list[Hook]:
        return [hook for hook in self.hooks if hook.event == event]

    async def _tool_event(
        self,
        event: Event,
        tool: str,
        arguments: Mapping[str, Any],
        fields: Fields,
        changed: Sequence[str] = (),
    ) -> HookResult:
        if not (hooks := self._for(event)):
            return HookResult()
        return await self._run(
            await asyncio.to_thread(self._inputs, hooks, tool, arguments, fields, changed)
        )

    def _inputs(
        self,
        hooks: list[Hook],
        tool: str,
        arguments: Mapping[str, Any],
        fields: Fields,
        changed: Sequence[str],
    ) -> dict[Hook, list[Fields]]:
        """Gives each view of the call to each hook that selects it, and to a command only once."""
        cwd = self.authority.workspace
        user = str(user_folder(self.env))

        def folders(hook: Hook) -> RuleFolders:
            return RuleFolders(cwd, str(hook.root or self.project_root), user)

        inputs: dict[Hook, list[Fields]] = {}
        for view in with_other_names(views_of(tool, arguments, cwd), changed):
            selecting = (
                hook
                for hook in hooks
                if view.name_for(hook)
                and (not hook.condition or view.meets(hook.condition, folders(hook)))
            )
            for hook in _distinct(selecting):
                given = {"tool_name": view.name_for(hook), "tool_input": dict(view.tool_input)}
                inputs.setdefault(hook, []).append(fields | given)
        return inputs

    async def _run(self, inputs: dict[Hook, list[Fields]]) -> HookResult:
        """Hooks run side by side, and each takes its inputs in turn."""
        places = asyncio.Semaphore(AT_ONCE)

        async def run(hook: Hook) -> HookResult:
            outcomes = []
            async with places:
                for fields in inputs[hook]:
                    outcomes.append(await self._run_one(hook, fields))
                    if outcomes[-1].broken:
                        break
            return combine(outcomes)

        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(run(hook)) for hook in inputs]
        return combine([task.result() for task in running])

    async def _run_one(self, hook: Hook, fields: Fields) -> HookResult:
        if hook.problem and hook.borrowed and hook.event == "PreToolUse":
            ask = f"Tandem cannot run the {hook}, which would have judged this: {hook.problem}"
            return HookResult(ask=ask, log=(f"{hook}: ask",))
        if hook.problem:
            return interpret(hook, Broken(f"Tandem cannot run it as written: {hook.problem}"))
        authority = self.authority
        common = {
            "hook_event_name": hook.event,
            "session_id": self.thread_id,
            "turn_id": self.turn_id,
            "transcript_path": self.transcript_path and str(self.transcript_path),
            "cwd": authority.workspace,
            "model": self.model,
            "permission_mode": "default" if authority.may_ask else "dontAsk",
        }
        if not hook.sandboxed:
            authority = Authority(
                sandbox="danger-full-access", approval="never", workspace=authority.workspace
            )
        safe_env = None if hook.sandboxed else self.safe_env
        root = hook.root or self.project_root
        env, cwd = (safe_env.env, safe_env.folder) if safe_env else (self.env, root)
        launch = launch_of(self.config, env, _script(hook, root), cwd, False, authority)
        launch = replace(
            launch,
            output_bytes=OUTPUT_BYTES,
            hidden=launch.hidden if hook.sandboxed else (),
            owner=self.owner if hook.sandboxed else None,
        )
        stdin = orjson.dumps(common | fields).decode()
        ran = await run_command(self.processes, launch, stdin, hook.timeout_s, root)
        return interpret(hook, ran)


def _distinct(hooks: Iterable[Hook]) -> Iterable[Hook]:
    """Keeps one of the hooks that would run the same command in the same way."""
    return {
        (
            hook.command,
            hook.args,
            hook.sandboxed,
            hook.blocks_on_failure,
            hook.problem,
            hook.root,
        ): hook
        for hook in hooks
    }.values()


def _script(hook: Hook, root: Path) -> str:
    if hook.args is None:
        return hook.command
    words = (_PROJECT_PLACEHOLDER.sub(lambda _: str(root), w) for w in (hook.command, *hook.args))
    return f"exec {shlex.join(words)}"
