"""Answers a person's side question in a copy of the thread that only reads and is never stored."""

from tandem_protocol.items import RECALL_TOOL, TextInput
from tandem_protocol.methods import turns as m
from tandem_server.agent.feature import CheckedCall, Objection, TurnPart
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import new_thread_id
from tandem_server.core.errors import TandemError
from tandem_server.ledger import records as r
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import READ_ONLY_SETTINGS, turn_request
from tandem_server.rpc.router import on_thread
from tandem_server.threads import admission
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.live import LiveThread

BRIEF = (
    "The person's last message is a side question. Answer it briefly, from the conversation if you "
    "can. You may read, and can change nothing. Do not go on with the work above, which continues "
    "elsewhere and will not see this exchange."
)
# The other tools stay listed, so that the provider's cache of the thread still serves.
READING_TOOLS = {"exec_command", "write_stdin", "read_file", RECALL_TOOL}


class ReadOnlyGuard(TurnPart):
    """Refuses the tools that the read-only sandbox does not hold, such as those of MCP servers."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def on_start(self) -> None:
        self._turn.tell("note", BRIEF)

    async def before_call(self, call: CheckedCall) -> Objection | None:
        if call.name in READING_TOOLS:
            return None
        shown = "A side question may only read."
        refusal = f"Refused, and nothing ran. {shown}"
        return Objection("side question", "it may only read", refusal, shown=shown)


def _up_to_last_request(records: list[r.Record], turn_id: str) -> list[r.Record]:
    """Ends a running turn where it last asked the model, since each call had its result then."""
    own = [each for each in records if isinstance(each, r.InTurn) and each.turn == turn_id]
    cut = max((each.seq for each in own if isinstance(each, r.ModelRequested)), default=0)
    dropped = {each.seq for each in own if each.seq >= cut}
    kept = [each for each in records if each.seq not in dropped]
    if cut:
        last = records[-1]
        kept.append(r.TurnEnded(seq=last.seq + 1, at=last.at, turn=turn_id, status="completed"))
    return kept


async def ask(caller: Caller, request: m.SideQuestion, source: LiveThread) -> m.SideAnswer:
    threads, copy_id = caller.daemon.threads, new_thread_id()
    await threads.copy(source, copy_id, cut=_up_to_last_request, ephemeral=True)
    async with threads.using(copy_id) as thread:
        queued = turn_request(
            caller, side_question=True, settings=READ_ONLY_SETTINGS, cancel_on_disconnect=True
        )
        turn = await admission.admit(thread, caller, queued, [TextInput(text=request.question)])
        try:
            await thread.queue.wait(turn)
        finally:
            if (bill := turn.bill).tokens.total_tokens and not source.closed:
                source.ledger.note(r.SideQuestionAsked(usage=bill.usage, cost_usd=bill.cost_usd))
    if (answer := turn.view.answer) is None:
        raise TandemError(turn.view.error.message if turn.view.error else "No answer came. Retry.")
    return m.SideAnswer(answer=answer, usage=turn.view.usage)


class SideQuestionFeature(Feature):
    """Answers `tandem/thread/ask`, and keeps the turn that it queues in the copy to reading."""

    def handlers(self) -> list[Handler]:
        return [on_thread(m.SideQuestion, ask)]

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        return ReadOnlyGuard(turn) if turn.request.side_question else None
