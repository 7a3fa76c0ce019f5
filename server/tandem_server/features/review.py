"""A read-only turn that reviews a diff."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from tandem_protocol.items import ReviewMode
from tandem_protocol.kinds import Work
from tandem_protocol.methods import turns as m
from tandem_protocol.methods.turns import ReviewTarget
from tandem_server.agent.loop import run_turn
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import new_id
from tandem_server.core.errors import TandemError
from tandem_server.ledger import records as r
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import READ_ONLY_SETTINGS, turn_request
from tandem_server.rpc.router import on_thread
from tandem_server.threads import admission
from tandem_server.threads.feature import Feature, Handler, Run
from tandem_server.threads.live import LiveThread
from tandem_server.workspace.git import git

MAIN_BRANCHES = ("origin/HEAD", "main", "master", "trunk")
BRIEF = (
    "The person asks for a code review of {subject}. {how} Read the code around each change. "
    "Report only faults that the change brings in and that its author would want to fix: wrong "
    "behaviour, security holes, lost data, missing tests. Put the worst first, each with "
    "path:line, the case in which it goes wrong, and a fix. If there are none, say so. Change "
    "nothing."
)


def describe_review(target: ReviewTarget) -> tuple[str, str]:
    """Returns what is reviewed, and how the model gets to see it."""
    if target.type == "uncommittedChanges":
        how = "Run `git status --short` and `git diff HEAD`, and read the untracked files."
        return "the uncommitted changes", how
    field = {"baseBranch": "branch", "commit": "sha", "custom": "instructions"}[target.type]
    value = (getattr(target, field) or "").strip()
    if not value or (target.type != "custom" and value.startswith("-")):
        raise TandemError(f"A review of type {target.type} needs a valid `{field}`.")
    if target.type == "baseBranch":
        return f"the changes against {value}", f"Run `git diff --merge-base {shlex.quote(value)}`."
    if target.type == "commit":
        return f"commit {value}", f"Run `git show {shlex.quote(value)}`."
    return value, "Unless that says otherwise, start from `git diff HEAD`."


async def run_review(turn: Turn) -> None:
    target = turn.request.review
    assert target is not None
    subject, how = describe_review(target)
    if target.type == "custom":
        await turn.screen(subject)
    entered = ReviewMode(type="enteredReviewMode", id=new_id(), review=subject)
    turn.ledger.record(r.ItemShown(turn=turn.id, item=entered))
    brief = BRIEF.format(subject=subject, how=how)
    turn.tell("review", brief)
    try:
        await run_turn(turn)
    finally:
        findings = turn.state.view.answer or ""
        exited = ReviewMode(type="exitedReviewMode", id=new_id(), review=findings)
        turn.ledger.note(r.ItemShown(turn=turn.id, item=exited))


async def main_branch(cwd: str) -> str:
    """Returns the branch that work in this repository is usually merged into."""
    for name in MAIN_BRANCHES:
        found = await git(Path(cwd), "rev-parse", "--verify", "-q", name, check=False)
        if not found.status:
            return name
    raise TandemError(f"There is none of {', '.join(MAIN_BRANCHES)} here. Name the base branch.")


async def start_review(caller: Caller, request: m.ReviewStart, thread: LiveThread) -> m.Review:
    if request.target.type == "baseBranch" and request.target.branch == "":
        request.target.branch = await main_branch(thread.state.cwd)
    describe_review(request.target)
    queued = turn_request(caller, kind="review", review=request.target, settings=READ_ONLY_SETTINGS)
    turn = await admission.admit(thread, caller, queued)
    return m.Review(turn=turn.view, review_thread_id=thread.id)


class ReviewFeature(Feature):
    """Answers `review/start`, and runs the turn that it queues."""

    def handlers(self) -> list[Handler]:
        return [on_thread(m.ReviewStart, start_review)]

    def runs(self) -> Mapping[Work, Run]:
        return {"review": run_review}
