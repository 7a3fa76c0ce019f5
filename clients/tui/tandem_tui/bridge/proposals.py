"""Lets the person review a task's proposals, and include a task in their next turn."""

from tandem_protocol.methods.bridges import MAX_NOTE_CHARS, ProposalRead, ProposalResolve
from tandem_protocol.turns import Proposal, Turn
from tandem_sdk import SdkError
from tandem_sdk.display import one_line, review_facts
from tandem_tui.dialogs import Pager, enter_text, pick
from tandem_tui.diff_viewer import DiffViewer
from tandem_tui.session import Session
from tandem_tui.text.diffs import file_diff
from tandem_tui.text.lines import ACCENT, BAD, BLANK, OTHER, PLAIN, WARN, fact_lines, split
from tandem_tui.text.phrases import message_of, turn_preview
from tandem_tui.transcript.tools import proposal_state
from tandem_tui.transcript.turns import EVIDENCE, proposal_preview
from tandem_tui.widgets.controls import Entry

MAX_INCLUDED = 20


def proposal_entry(session: Session, proposal: Proposal) -> Entry[Proposal]:
    word, style = proposal_state(proposal)
    label, sender = proposal_preview(proposal, session.cwd), session.name(proposal.sender)
    return Entry(proposal, label, sender, (f"{word:<10}", style))


async def proposals(session: Session, _: str) -> None:
    if not (found := list(session.proposals.values())):
        return session.ui.note("No task has proposed anything.")
    if len(pending := session.pending_proposals) == 1:
        return await review(session, pending[0])
    found.sort(key=lambda each: each.status != "pending")
    if proposal := await pick(
        session, "Proposals", [proposal_entry(session, each) for each in found]
    ):
        await review(session, proposal)


async def review(session: Session, proposal: Proposal) -> None:
    found = await session.client.call(
        ProposalRead(thread_id=session.thread.id, proposal_id=proposal.id)
    )
    proposal = found.proposal
    decided = proposal.by and proposal.status != "pending"
    settled = f"{proposal.status}, by {session.name(proposal.by)}" if decided else None
    styles = {"Warning": WARN, "Conflict": BAD}
    styles["Proof"] = EVIDENCE[found.evidence.status] if found.evidence else PLAIN
    facts = {
        label: (one_line(text), styles.get(label, PLAIN))
        for label, text in review_facts(found).items()
    }
    sender = session.name(proposal.sender), OTHER
    lines = fact_lines({"Sender": sender, **facts, "State": settled, "Note": proposal.note})
    files = [file_diff(change, session.cwd) for change in proposal.changes or ()]
    if proposal.text:
        lines += [BLANK, *split(proposal.text, gutter=[("│ ", OTHER)], hang=[("│ ", OTHER)])]
    title, keys = "A proposal", {}
    if found.conflicts:
        title, keys = "This proposal conflicts with the files as they are now", {"n": "reject"}
    elif proposal.status == "pending":
        title = "Accept this proposal? It is done exactly as shown, with your authority"
        keys = {"y": "accept", "n": "reject"}
    while key := await (
        DiffViewer(title, files, keys, lines) if files else Pager(title, lines, keys)
    ).ask(session):
        asking = f"{keys[key].title()}. A note for its sender? (optional)"
        if (note := await enter_text(session, asking, max_length=MAX_NOTE_CHARS)) is not None:
            await session.client.call(
                ProposalResolve(
                    thread_id=session.thread.id,
                    proposal_id=proposal.id,
                    accept=key == "y",
                    note=note or None,
                )
            )
            return


async def find_turn(session: Session, turn_id: str) -> Turn:
    turns = session.transcript
    if turn_id not in turns.turns:
        await session.load_older(everything=True)
    if turn_id not in turns.turns:
        raise SdkError("That task's turn is not in this thread.")
    return turns.turns[turn_id]


async def include(session: Session, _: str) -> None:
    await session.load_older(everything=True)
    chosen = session.included
    entries = [
        Entry(
            t, turn_preview(t), session.name(t.sender), ("● " if t.id in chosen else "  ", ACCENT)
        )
        for t in reversed(session.transcript.history)
        if t.sender and t.sender.role == "agent" and t.status != "inProgress"
    ]
    if not entries:
        session.ui.note("No other agent has a finished turn in this thread.")
    elif turn := await pick(session, "Include in your next turn", entries):
        await toggle_included(session, turn)


async def toggle_included(session: Session, turn: Turn) -> None:
    chosen = session.included
    if chosen.pop(turn.id, None) is None:
        if len(chosen) == MAX_INCLUDED:
            raise SdkError(f"A turn includes at most {MAX_INCLUDED} tasks.")
        sender = session.name(turn.sender), OTHER
        lines = fact_lines({"Sender": sender, "Text": message_of(turn), "Answer": turn.answer})
        title = "Include this? A model with your authority will read it"
        if await Pager(title, lines, {"y": "include"}).ask(session):
            chosen[turn.id] = turn
    session.changed()
