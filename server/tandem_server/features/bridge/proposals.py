"""Turns a task's edits into one proposal, describes proposals, and carries out accepted ones."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.items import APPLY_PROPOSAL_TOOL, FileChange, Sender, ToolItem
from tandem_protocol.kinds import Work
from tandem_protocol.methods import bridges as m
from tandem_server.agent.dispatch import MAX_PENDING_PROPOSALS, dispatch
from tandem_server.agent.feature import CheckedCall, Objection, TurnPart
from tandem_server.agent.tool import Action, Arguments, Tool, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.authority import Answer, Question
from tandem_server.core.conversation import new_id
from tandem_server.core.errors import NotFound, TandemError
from tandem_server.features.bridge.apply import ProposalConflict, plan_proposal
from tandem_server.features.bridge.feature import BridgeLink
from tandem_server.ledger import records as r
from tandem_server.ledger.turn_end import propose_staged
from tandem_server.policy.access import owns
from tandem_server.policy.trust import configures_agents
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import turn_request
from tandem_server.rpc.router import on_thread
from tandem_server.threads.admission import admit, pending_proposal
from tandem_server.threads.feature import Feature, Handler, Run
from tandem_server.threads.live import LiveThread
from tandem_server.tools.base import Parameters, describe
from tandem_server.tools.files import edit_action, shown_change
from tandem_server.workspace.checkpoints.tracker import keep_contents
from tandem_server.workspace.edits import EditPlan, plan_writes
from tandem_server.workspace.files import FileState

MAX_NAMED_CHARS = 500
GUIDE = (
    "If the task calls for a change, make it with the edit tools. Your edits go to a private copy "
    "of the workspace, where your later reads, edits and commands see them, so test them. When "
    "you answer, they become one proposal, which a person may accept or reject later: say that "
    "they are proposed, not applied. Only the edit tools change the proposal. Commands cannot "
    "write the workspace. After your first edit each command can write a copy of its own, which "
    "is thrown away, so build and test in one command. Each task starts from the real workspace."
)
SENDING = " A hub_send is kept for a person's review too."


class ApplyProposal(Parameters):
    """The call that writes an accepted change. No model is offered it."""

    name = APPLY_PROPOSAL_TOOL
    description = "Apply the change that a person has accepted."


class TaskEdits(TurnPart):
    """Tells a task that its edits are kept, records each, and proposes them when it ends."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        # The staged files as the ledger has them.
        self._recorded: dict[Path, FileState | None] = {}

    def context(self) -> Mapping[str, str]:
        return {"proposals": GUIDE + (SENDING if self._turn.ledger.state.binding else "")}

    async def before_call(self, call: CheckedCall) -> Objection | None:
        is_edit = isinstance(call.item, FileChange)
        if is_edit and len(self._turn.ledger.state.pending_proposals) >= MAX_PENDING_PROPOSALS:
            refusal = "Too many proposals wait already. Describe the change instead."
            return Objection("proposals", "too many wait for review", refusal)
        return None

    async def amend_output(self, call: CheckedCall, output: ToolOutput) -> ToolOutput:
        if isinstance(call.item, FileChange):
            await self._record(call.item_id)
        return output

    async def aclose(self) -> None:
        turn = self._turn
        items = reversed(turn.state.view.items)
        last = next(
            (i for i in items if isinstance(i, FileChange) and i.status == "completed"), None
        )
        # An interrupt or a full disk may have kept an edit off the record.
        if last and (lost := await self._record(last.id)):
            return turn.warn(f"The task's edits could not be stored for review: {lost}.")
        propose_staged(turn.ledger, turn.state)

    async def _record(self, item_id: str) -> str | None:
        """Stores what has been staged since the last call. Returns the reason if it cannot."""
        turn, recorded = self._turn, self._recorded
        files = turn.workspace.staged.files
        fresh = {p for p, file in files.items() if p not in recorded or recorded[p] is not file}
        restored = sorted(map(str, recorded.keys() - files.keys()))
        if not (fresh or restored):
            return None
        writes = [each for each in turn.workspace.staged.writes() if each.path in fresh]
        plan = await asyncio.to_thread(plan_writes, turn.workspace, writes)
        store = turn.services.checkpoints.store
        kept = await asyncio.to_thread(keep_contents, store, turn.thread_id, plan)
        if kept and kept[0].lost:
            return kept[0].lost
        edits = kept[-len(writes) :]  # New folders come first.
        changes = [shown_change(each) for each in plan.changes]
        turn.ledger.note(
            r.EditsStaged(
                turn=turn.id, item_id=item_id, edits=edits, changes=changes, restored=restored
            )
        )
        self._recorded = dict(files)
        return None


class Accepted(Struct, frozen=True):
    """The human has seen all of this call, so accepting it was its approval."""

    by: Sender | None

    async def ask(self, turn_id: str, question: Question) -> Answer:
        return Answer("accept", self.by, None)


async def run_proposal(turn: Turn) -> None:
    """Makes the call of a proposal that a human has accepted. No model takes part."""
    proposed = turn.ledger.state.proposals[turn.request.proposal or ""]
    proposal, item_id, call = proposed.proposal, new_id(), proposed.call
    if proposal.changes is not None:
        plan = await plan_proposal(turn.services, turn.workspace, proposed)
        # A proposal of format 1 names the edit tool that the task called.
        turn.set_tools([*turn.tools.values(), _tool_for(turn, call.name, plan)])

    def as_shown(action: Action) -> None:
        mask = turn.workspace.secrets.mask
        if mask(action.subject or "") != mask(proposal.text or ""):
            raise TandemError("It would no longer send what was shown, so nothing was done.")

    turn.humans = Accepted(turn.state.view.sender)
    await dispatch(turn, item_id, call, vet=as_shown)
    if isinstance(item := turn.state.item(item_id), ToolItem) and item.status != "completed":
        raise TandemError(f"The proposal was not carried out. {item.reason}")
    # The task chose these names, and the note is read with the person's authority.
    paths = ", ".join(repr(change.path) for change in proposal.changes or ())[:MAX_NAMED_CHARS]
    done = f"changed {paths}" if paths else "sent something to the network"
    text = f"The person accepted another agent's proposal, which {done}."
    turn.ledger.note(r.Injected(turn=turn.id, kind="note", text=text))


def _tool_for(turn: Turn, name: str, plan: EditPlan) -> Tool:
    async def prepare(item_id: str, _: Arguments) -> Action:
        changes = [{"path": str(c.path), "kind": c.kind, "diff": c.diff} for c in plan.changes]
        return replace(edit_action(turn, item_id, plan), details={"changes": changes})

    return Tool(describe(ApplyProposal).model_copy(update={"name": name}), prepare, listed=False)


async def list_proposals(caller: Caller, _: m.ProposalList, thread: LiveThread) -> m.Proposals:
    principal, state = caller.principal, thread.state
    return m.Proposals(
        data=[
            each.proposal
            for each in state.proposals.values()
            if principal.role == "human" or owns(principal, state.turns[each.turn])
        ]
    )


async def read(caller: Caller, request: m.ProposalRead, thread: LiveThread) -> m.ProposalReview:
    if (proposed := thread.state.proposals.get(request.proposal_id)) is None:
        raise NotFound(f"The thread has no proposal {request.proposal_id}.")
    proposal, task = proposed.proposal, thread.state.turns[proposed.turn]
    root, paths = thread.state.cwd, (change.path for change in proposal.changes or ())
    review = m.ProposalReview(
        proposal=proposal,
        task=task.request.message.text if task.request and task.request.message else "",
        task_status=task.view.status,
        evidence=task.view.evidence if proposal.changes else None,
        configures=[p.removeprefix(f"{root}/") for p in paths if configures_agents(root, p)],
    )
    if proposal.changes and proposal.status == "pending":
        workspace = (await thread.setup_for(caller)).workspace
        try:
            await plan_proposal(thread.services, workspace, proposed)
        except ProposalConflict as conflict:
            review.conflicts = conflict.reasons
    return review


async def resolve(caller: Caller, request: m.ProposalResolve, thread: LiveThread) -> m.Resolution:
    proposal_id, note = request.proposal_id, request.note
    thread.approvals.require_lease(caller)
    if request.accept:
        if (proposed := pending_proposal(thread, proposal_id)).proposal.changes is not None:
            # A conflict raises here, and the proposal stays pending.
            workspace = (await thread.setup_for(caller)).workspace
            await plan_proposal(thread.services, workspace, proposed)
        else:
            thread.local(BridgeLink).require_hub()  # Or the proposal would fail, and be used up.
        # Accepting is the approval, so a thread that never asks must not turn it into a refusal.
        settings = {"approval_policy": "on-request"}
        queued = turn_request(
            caller, kind="proposal", proposal=proposal_id, note=note, settings=settings
        )
        return m.Resolution(turn=(await admit(thread, caller, queued)).view)
    async with thread.admission:
        task = pending_proposal(thread, proposal_id).turn
        thread.ledger.record(
            r.ProposalRejected(turn=task, proposal_id=proposal_id, by=caller.sender, note=note)
        )
    await thread.ledger.sync()
    return m.Resolution()


class ProposalsFeature(Feature):
    """Keeps what tasks propose, and lets people read, accept and reject it."""

    serves_tasks = True
    other_tool_names = (ApplyProposal.name,)

    def handlers(self) -> list[Handler]:
        return [
            on_thread(m.ProposalList, list_proposals),
            on_thread(m.ProposalRead, read),
            on_thread(m.ProposalResolve, resolve),
        ]

    def runs(self) -> Mapping[Work, Run]:
        return {"proposal": run_proposal}

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        rights = turn.request.rights
        may_propose = rights is None or rights.proposals
        return TaskEdits(turn) if turn.authority.workspace_only and may_propose else None
