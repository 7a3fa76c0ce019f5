"""`tandem proposals` lists, shows, accepts and rejects what other agents' tasks propose."""

import click

from tandem_cli.owner import call, with_owner
from tandem_protocol.board import BoardRow
from tandem_protocol.methods import bridges as m
from tandem_protocol.methods.board import BoardRead
from tandem_protocol.text import shorten
from tandem_sdk import Client
from tandem_sdk.display import one_line, review_facts, sender_label, short_path
from tandem_sdk.terminal import EVIDENCE_COLOURS, confirm, note, say, say_json, show_change

LINE_CHARS = 100

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
note_option = click.option("--note", "message", help="Goes to the task's sender.")
thread_option = click.option("--thread", default="", help="Its thread, if a fork has it too.")
id_argument = click.argument("prefix", metavar="ID")


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def proposals(context: click.Context, as_json: bool) -> None:
    """Review what other agents' tasks propose. With no command, list what waits."""
    if context.invoked_subcommand is None:
        context.invoke(list_proposals, as_json=as_json)


@with_owner
async def _pending(client: Client, prefix: str) -> list[tuple[BoardRow, m.ProposalReview]]:
    """Returns the pending proposals of all threads whose ids start with `prefix`."""
    return [
        (row, await client.call(m.ProposalRead(thread_id=row.thread_id, proposal_id=need.id)))
        for row in (await client.call(BoardRead(recent=0))).data
        for need in row.needs
        if need.kind == "proposal" and need.id.startswith(prefix)
    ]


def _find(prefix: str, thread: str) -> tuple[BoardRow, m.ProposalReview]:
    found = _pending(prefix=prefix) if prefix else []
    found = [each for each in found if each[0].thread_id.startswith(thread)]
    if not found:
        raise click.UsageError(
            f"No pending proposal has the id {prefix!r}. `tandem proposals` lists them."
        )
    if len(found) > 1:
        named = ", ".join(f"{each.proposal.id} in thread {row.thread_id}" for row, each in found)
        raise click.UsageError(f"That could be {named}. Give more of the id, or add --thread.")
    return found[0]


def _as_json(row: BoardRow, review: m.ProposalReview) -> dict[str, object]:
    fields = review.model_dump(exclude={"proposal"})
    return {**review.proposal.model_dump(), "threadId": row.thread_id, "cwd": row.cwd, **fields}


@proposals.command("list")
@json_option
def list_proposals(as_json: bool) -> None:
    """List the pending proposals of all threads."""
    found = _pending(prefix="")
    if as_json:
        return say_json([_as_json(*each) for each in found])
    for row, review in found:
        proposal = review.proposal
        say(proposal.id, nl=False, bold=True)
        say(f"  {sender_label(proposal.sender)}  {short_path(row.cwd)}")
        names = ", ".join(short_path(each.path, row.cwd) for each in proposal.changes or ())
        for line in (review.task, f"Change {names}" if names else proposal.text or ""):
            say(f"  {shorten(one_line(line), LINE_CHARS)}")
        if evidence := review.evidence:
            say(f"  {one_line(evidence.summary)}", fg=EVIDENCE_COLOURS[evidence.status])
        if warning := review_facts(review).get("Warning"):
            say(f"  {one_line(warning)}", fg="yellow")
        if review.conflicts:
            say(f"  Conflict: {one_line(review.conflicts[0])}", fg="red")
    note("To read one: tandem proposals show ID" if found else "No proposal waits for review.")


def _show(row: BoardRow, review: m.ProposalReview) -> None:
    proposal = review.proposal
    facts = {"Proposal": proposal.id, "Folder": row.cwd, "Sender": sender_label(proposal.sender)}
    for label, text in (facts | review_facts(review)).items():
        say(f"{label:<10}{one_line(text)}", fg="red" if label == "Conflict" else None)
    say()
    for change in proposal.changes or ():
        show_change(change, row.cwd, None, say)
    for line in proposal.text.split("\n") if proposal.text else ():
        say(f"| {line}")


@proposals.command()
@id_argument
@thread_option
@json_option
def show(prefix: str, thread: str, as_json: bool) -> None:
    """Show a proposal's task, sender, proof line, conflicts and diff."""
    row, review = _find(prefix, thread)
    return say_json(_as_json(row, review)) if as_json else _show(row, review)


@proposals.command()
@id_argument
@thread_option
@note_option
@click.option("-y", "--yes", is_flag=True, help="Accept without showing it and asking.")
def accept(prefix: str, thread: str, message: str | None, yes: bool) -> None:
    """Show a proposal, ask, and carry out all of it. With a conflict, change nothing and exit 1."""
    row, review = _find(prefix, thread)
    if not yes:
        _show(row, review)
    if review.conflicts:
        raise click.ClickException(
            f"Nothing was applied. {one_line(' '.join(review.conflicts))} It stays pending."
        )
    confirm("Accept it?", yes, "Nothing was applied. Run this in a terminal, or add --yes.")
    _carry_out(request=_resolution(row, review, True, message))
    say(f"Accepted {review.proposal.id}.")


@with_owner
async def _carry_out(client: Client, request: m.ProposalResolve) -> None:
    thread = await client.resume_thread(request.thread_id)
    queued = (await client.call(request)).turn
    assert queued is not None
    if thread.transcript.running:
        note("The thread is busy. The proposal waits in its queue, even if you stop waiting.")
    if (turn := await thread.finish(queued.id)).status != "completed":
        raise click.ClickException(one_line(turn.error.message if turn.error else "Interrupted."))


@proposals.command()
@id_argument
@thread_option
@note_option
def reject(prefix: str, thread: str, message: str | None) -> None:
    """Reject a proposal. Its sender is told."""
    row, review = _find(prefix, thread)
    call(_resolution(row, review, False, message))
    say(f"Rejected {review.proposal.id}.")


def _resolution(
    row: BoardRow, review: m.ProposalReview, accept: bool, message: str | None
) -> m.ProposalResolve:
    if len(message or "") > m.MAX_NOTE_CHARS:
        raise click.UsageError(f"The note is over {m.MAX_NOTE_CHARS:,} characters. Shorten it.")
    return m.ProposalResolve(
        thread_id=row.thread_id, proposal_id=review.proposal.id, accept=accept, note=message
    )
