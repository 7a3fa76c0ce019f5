"""Plays a recording's replies to a throwaway daemon, a step at a time, and compares the results."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from difflib import unified_diff
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from tandem_protocol.home import Home
from tandem_protocol.items import RECALL_TOOL
from tandem_protocol.methods.daemon import TokenCreate
from tandem_protocol.methods.turns import TurnRedo, TurnUndo
from tandem_sdk import Client, LiveThread, RpcError
from tandem_sdk.terminal import say
from tandem_sdk.testing import Reply, Request, Rig, text
from tandem_sdk.testing.streams import Call as ScriptedCall
from tandem_sdk.testing.streams import Content
from tandem_server.agent.dispatch import CUT_OFF
from tandem_server.agent.tool import FILE_GUARDS, BadArguments, parse_arguments
from tandem_server.commands.replay.files import GivenFolder, Snapshots, Source, config_at
from tandem_server.commands.trace.calls import SANDBOX_HINT, is_decided
from tandem_server.commands.trace.lookup import read, store_beside
from tandem_server.commands.trace.phrases import is_proposed, short_line
from tandem_server.commands.trace.schema import Call, Step, TurnTrace
from tandem_server.commands.trace.text import show_outcome
from tandem_server.commands.trace.tracer import Tracer, trace_of
from tandem_server.core.errors import NotFound, TandemError
from tandem_server.core.text import without_times
from tandem_server.ledger import records as r
from tandem_server.threads.runner import CORE_TOOLS

COMMAND_TOOLS = ("exec_command", "write_stdin")
# The sandbox or the file guards confine these tools. Others say so in each call's record.
SANDBOXED_TOOLS = tuple(tool.name for tool in CORE_TOOLS)
COMMAND_WAIT_MS = 60_000
# Recordings differ in what they say of a file before this.
PAGE_END = re.compile(r"^\[[^\n]{0,60} (Read on with offset=\d+)\.\]$", re.MULTILINE)

# The recording alone decides which steps there are: none is added, and none is cut short.
CONFIG = "model_auto_compact_token_limit = 1_000_000_000\nlimits.repeated_steps = 0\n"


def daemon_config(root: str, env: Mapping[str, str]) -> str:
    """Returns the throwaway daemon's config, which hides what the person's own daemon hides."""
    hidden = config_at(Home.from_env(env), Path(root)).hidden_paths
    return f"{CONFIG}hidden_paths = {json.dumps(hidden, ensure_ascii=False)}\n"


def reason_to_skip(call: Call) -> str | None:
    """Says why a call is not made again, if so. What a person or a rule stopped stays stopped."""
    if is_proposed(call) and call.outcome != "ran":  # A task's later calls see its edits.
        return "it was only proposed"
    if call.outcome == "refused":
        return "it was refused"
    if not is_decided(call) or call.outcome is None or call.result == CUT_OFF:
        return "it never ran"
    if call.tool == RECALL_TOOL:
        return "it reads the recorded thread, and no files"
    is_guarded = any(gate.name == "sandbox" and gate.by == FILE_GUARDS for gate in call.gates)
    if call.tool not in (*SANDBOXED_TOOLS, "update_plan") and not is_guarded:
        return "no sandbox confines this tool"
    return None


def was_cut_short(call: Call) -> bool:
    return call.outcome in ("interrupted", "lost")


def relocated(text: str, old: str, new: str) -> str:
    """Replaces `old` where it is a whole path: `/a/b` is neither in `/a/bc` nor in `/x/a/b`."""
    return re.sub(rf"(?<![\w.-]){re.escape(old)}(?![\w-]|\.\w)", lambda _: new, text)


def turns_with_terminals(records: Sequence[r.Record]) -> set[str]:
    """Returns the turns whose tools gave a terminal to a command whose call did not say."""
    prompts = {
        record.hash
        for record in records
        if isinstance(record, r.PromptSet)
        for tool in record.tools
        if tool.name == "exec_command" and tool.parameters["properties"]["tty"].get("default")
    }
    requests = (record for record in records if isinstance(record, r.ModelRequested))
    return {request.turn for request in requests if request.prompt in prompts}


def call_for_copy(
    call: Call, root: str, copy: str, sessions: Mapping[str, str], tty: bool = False
) -> ScriptedCall:
    """Adapts a recorded call to the copy.

    `sessions` maps recorded process ids to new ones. `tty` is the recorded tool's default.
    """
    try:
        recorded = parse_arguments(call.arguments)
    except BadArguments:
        return ScriptedCall(call.tool, call.arguments)
    values = {k: relocated(v, root, copy) if isinstance(v, str) else v for k, v in recorded.items()}
    if tty and call.tool == "exec_command" and values.get("tty") is None:
        values["tty"] = True
    if session := sessions.get(str(values.get("session_id"))):
        values["session_id"] = int(session)
    if call.tool in COMMAND_TOOLS and was_cut_short(call):
        values["yield_time_ms"] = min(call.duration_ms or 0, COMMAND_WAIT_MS)
    elif call.tool in COMMAND_TOOLS and call.result.startswith("Exit code"):
        # It ended within its call, so a slower machine is no divergence.
        values["yield_time_ms"] = COMMAND_WAIT_MS + 2 * (call.duration_ms or 0)
    return ScriptedCall(call.tool, json.dumps(values))


class Divergence(Struct, frozen=True):
    """A difference from the recording, at a place such as "step 3"."""

    place: str
    subject: str
    diff: str


class Comparison(Struct, frozen=True):
    """Compares a replay with its recording, leaving out what differs on every run."""

    root: str
    copy: str
    # If this is true, only the first line of a command's result counts, which says how it ended.
    exit_codes_only: bool

    def calls(self, recorded: Call, replayed: Call) -> str:
        """Returns a diff of the two results, which is empty if they agree."""
        return self._diff(
            self._comparable(recorded, self.root), self._comparable(replayed, self.copy)
        )

    def changes(self, recorded: str, replayed: str) -> str:
        return self._diff(_normalized(recorded, self.root), _normalized(replayed, self.copy))

    def _comparable(self, call: Call, root: str) -> str:
        # The checks that follow an edit come from config, which is no part of the recording.
        if call.files and call.outcome == "ran" and not call.is_error:
            return _normalized(
                "\n".join(f"{f.action} {f.path}\n{f.diff}" for f in call.files), root
            )
        result = PAGE_END.sub(r"\1", SANDBOX_HINT.sub("", call.result))
        if self.exit_codes_only and call.tool in COMMAND_TOOLS:
            result = result.partition("\n")[0]
        return _normalized(result, root)

    def _diff(self, recorded: str, replayed: str) -> str:
        sides = recorded.split("\n"), replayed.split("\n")
        return "\n".join(unified_diff(*sides, "recorded", "replayed", n=2, lineterm=""))


def _normalized(text: str, root: str) -> str:
    return without_times(relocated(text.replace("\r\n", "\n"), root, "<folder>"))


class Options(Struct, frozen=True):
    """The flags of one replay."""

    env: Mapping[str, str]
    # This folder takes the place of the thread's snapshots.
    files: Path | None = None
    # The copy is made here, and is left afterwards.
    keep: Path | None = None
    past_first: bool = False
    exit_codes_only: bool = False
    # The recording is the person's own. The demo's is not, and works whatever their config says.
    own: bool = True


class ReplayResult(Struct):
    """A replay's divergences, and how many calls it compared and skipped."""

    divergences: list[Divergence]
    compared: int = 0
    skipped: int = 0


def is_task(turn: TurnTrace) -> bool:
    return turn.authority is not None and turn.authority.workspace_only


@asynccontextmanager
async def joined_as_agent(rig: Rig, thread: LiveThread) -> AsyncIterator[LiveThread]:
    """Yields the thread as another agent has it, so that what it sends runs as a task."""
    made = await rig.client.call(TokenCreate(role="agent", name="network", thread_id=thread.id))
    async with Client(role="agent", token=made.token, env=rig.env, reconnect=False) as agent:
        yield await agent.resume_thread(thread.id)


async def replay(ledger: Path, options: Options) -> ReplayResult:
    contents = read(ledger)
    recording = trace_of(ledger, contents)
    turns = {turn.id: turn for turn in recording.trace.turns}
    root = next((turn.authority.workspace for turn in turns.values() if turn.authority), None)
    if root is None or not any(step.usage for step in recording.trace.steps()):
        raise NotFound("No model has replied in this thread, so there is nothing to replay.")
    files = {key: recording.state.turns[key].files for key in turns}
    files = {key: each for key, each in files.items() if each.root == root}
    on_terminals = turns_with_terminals(contents.records)
    source: Source = (
        GivenFolder(options.files)
        if options.files
        else Snapshots(ledger, Path(root), list(files.values()))
    )
    config = await asyncio.to_thread(daemon_config, root, options.env) if options.own else CONFIG
    async with Rig(config, env=options.env) as rig, AsyncExitStack() as stack:
        copy = options.keep or rig.root / "copy" / (Path(root).name.strip(".") or "project")
        copy.parent.mkdir(parents=True, exist_ok=True)
        for note in (*contents.warnings(ledger), *source.fill(copy)):
            say(f"note: {note}", dim=True)
        thread = await rig.client.start_thread(copy, approval_policy="never")
        as_agent = thread
        if any(map(is_task, turns.values())):
            as_agent = await stack.enter_async_context(joined_as_agent(rig, thread))
        with rig.home.ledger(thread.id).open("rb") as lines:
            comparison = Comparison(root, str(copy), options.exit_codes_only)
            player = _Player(rig, thread, lines, comparison, options.past_first)
            for record in contents.records:
                if isinstance(record, r.Undone):
                    await player.undo(record)
                    source.undone()
                elif isinstance(record, r.TurnStarted) and record.turn in files:
                    turn = turns[record.turn]
                    sender = as_agent if is_task(turn) else thread
                    source.before(files[record.turn])
                    played = await player.play(turn, sender, turn.id in on_terminals)
                    source.after(files[record.turn], played)
                elif isinstance(record, r.TurnStarted):
                    player.skip(turns[record.turn], "it ran in another folder")
                if player.over:
                    break
    return player.result


class _Player:
    def __init__(
        self,
        rig: Rig,
        thread: LiveThread,
        lines: BinaryIO,
        comparison: Comparison,
        past_first: bool,
    ) -> None:
        self.result = ReplayResult([])
        self._thread, self._lines, self._comparison = thread, lines, comparison
        self._past_first = past_first
        # In the turn that is being played, a command got a terminal unless its call declined one.
        self._tty = False
        header = r.ThreadCreated.model_validate_json(lines.readline())
        self._tracer = Tracer(header, None)
        self._ledger = Path(lines.name)
        # Here each request waits for its reply. None says that the turn is over.
        self._requests: asyncio.Queue[asyncio.Future[Reply] | None] = asyncio.Queue()
        # These map recorded ids to the replay's.
        self._turns: dict[str, str] = {}
        self._sessions: dict[str, str] = {}
        rig.model.default = self._wait_for_reply
        self._model = rig.model

    @property
    def over(self) -> bool:
        return bool(self.result.divergences) and not self._past_first

    def skip(self, turn: TurnTrace, why: str) -> None:
        say(f"\nTurn {turn.number} ({turn.kind}) is not replayed: {why}.", dim=True)
        self.result.skipped += len(turn.calls) + sum(len(step.calls) for step in turn.steps)

    async def undo(self, record: r.Undone) -> None:
        if turn_id := self._turns.get(record.turn):
            method = TurnUndo if record.files else TurnRedo
            where = {"thread_id": self._thread.id, "turn_id": turn_id, "conversation": False}
            with suppress(RpcError):  # Only the conversation changed.
                await self._thread.client.call(
                    method.model_validate(where | {"others": "revert", "skip_conflicts": True})
                )
                say(f"\nA turn's files are {'taken back' if record.files else 'back'}.", dim=True)

    async def play(self, turn: TurnTrace, sender: LiveThread, tty: bool) -> bool:
        """Plays one turn. Returns False if no model acted in it."""
        self._tty = tty
        steps = [step for step in turn.steps if step.usage and step.purpose == "reply"]
        if not steps:
            self.skip(turn, "no model acted in it")
            return False
        say(f"\n> {short_line(turn.message or turn.kind, 300)}", bold=True)
        async with self._running(turn, sender):
            request = await self._next_request()
            for step in steps:
                request = await self._play_step(step, request)
                if self.over:
                    break
            request.set_result(text("Done."))
        self._catch_up()
        replayed = self._tracer.trace.turns[-1].diff
        if not self.over and turn.diff is not None and replayed is not None:
            diff = self._comparison.changes(turn.diff, replayed)
            self._note(f"turn {turn.number}", "the files that it changed", diff)
        return True

    @asynccontextmanager
    async def _running(self, turn: TurnTrace, sender: LiveThread) -> AsyncIterator[None]:
        writes = turn.authority is not None and turn.authority.sandbox != "read-only"
        started = await sender.start_turn(
            turn.message.strip() or turn.kind,
            sandbox="workspace-write" if writes else "read-only",
            require_sandbox=True,
            interrupt_on_disconnect=True,
        )
        self._turns[turn.id] = started.id
        self._ending = asyncio.create_task(sender.finish(started.id))
        self._ending.add_done_callback(lambda _: self._requests.put_nowait(None))
        try:
            yield
            while reminder := await self._requests.get():  # A plan still has open steps.
                reminder.set_result(text("Done."))
            await self._ending
        finally:
            self._ending.cancel()

    async def _play_step(self, step: Step, request: asyncio.Future[Reply]) -> asyncio.Future[Reply]:
        if step.text.strip():
            say(step.text.strip())
        for call in step.calls:
            if why := reason_to_skip(call):
                self.result.skipped += 1
                say(f"{call.title}: not run, since {why}", dim=True)
        if not (recorded := [call for call in step.calls if not reason_to_skip(call)]):
            return request
        root, copy = self._comparison.root, self._comparison.copy
        made = [call_for_copy(call, root, copy, self._sessions, self._tty) for call in recorded]
        request.set_result(Reply(Content(deltas=[step.text] * bool(step.text), calls=made)))
        request = await self._next_request()
        self._catch_up()
        for old, new in zip(recorded, self._tracer.trace.turns[-1].steps[-2].calls, strict=True):
            say(old.title, bold=True)
            show_outcome(new, 2)
            if old.process and new.process and old.process.session_id and new.process.session_id:
                self._sessions[old.process.session_id] = new.process.session_id
            if not (was_cut_short(old) or self.over):
                self.result.compared += 1
                self._note(f"step {step.number}", old.title, self._comparison.calls(old, new))
        return request

    def _note(self, place: str, subject: str, diff: str) -> None:
        if diff:
            self.result.divergences.append(Divergence(place, subject, diff))

    def _wait_for_reply(self, _: Request) -> asyncio.Future[Reply]:
        self._model.requests.clear()  # Each holds the whole history.
        self._requests.put_nowait(reply := asyncio.get_running_loop().create_future())
        return reply

    async def _next_request(self) -> asyncio.Future[Reply]:
        if request := await self._requests.get():
            return request
        turn = await self._ending
        raise TandemError(
            f"The replay's turn ended early. {turn.error.message if turn.error else ''}"
        )

    def _catch_up(self) -> None:
        self._tracer.store = store_beside(self._ledger)
        for line in self._lines:
            if not line.endswith(b"\n"):  # It is being written.
                self._lines.seek(-len(line), 1)
                return
            self._tracer.add(r.decode(line))
