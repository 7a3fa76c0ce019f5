"""Follows one tool call through its records: its gates, its effects, and what went wrong."""

import os
import re
from contextlib import suppress

from tandem_protocol.items import Change, CommandExecution, FileChange, Item
from tandem_sdk.display import sender_label
from tandem_server.agent.tool import BadArguments, parse_arguments
from tandem_server.commands.trace.phrases import short_line, spent
from tandem_server.commands.trace.schema import Call, FileDiff, Gate, ProblemKind, Process
from tandem_server.core.check_commands import reported_failure, runs_tests
from tandem_server.ledger import records as r

MAIN_ARGUMENTS = ("cmd", "path", "chars", "task", "text")
SIGNS = {"add": "+", "delete": "-", "update": ""}
# These find the sandbox's likely refusals, and the checks that follow an edit, in a result.
SANDBOX_HINT = re.compile(r"\n\[Tandem: (.*)\]\Z", re.DOTALL)
BY_RULE = re.compile(r"A rule |`: matches |allow `")
OWN_POLICY = "Tandem's policy"
FAILED_CHECK = "\n<tandem:check"


def _subject(tool: str, arguments: str) -> str:
    subject = "" if tool == "apply_patch" else arguments
    with suppress(BadArguments):
        values = parse_arguments(arguments)
        subject = next((str(values[key]) for key in MAIN_ARGUMENTS if values.get(key)), subject)
    return subject


def new_call(item_id: str, tool: str, arguments: str) -> Call:
    title = short_line(f"{'$' if tool == 'exec_command' else tool} {_subject(tool, arguments)}")
    gates = [Gate(name=name) for name in ("offered", "policy", "approval", "sandbox")]
    return Call(id=item_id, tool=tool, arguments=arguments, title=title, gates=gates)


def show_item(call: Call, item: Item | None, root: str) -> None:
    if isinstance(item, CommandExecution):
        call.process = Process(cwd=item.cwd)
    elif isinstance(item, FileChange):
        call.files = [_file_diff(change, root) for change in item.changes]
        call.title = short_line(f"{call.tool} {', '.join(each.path for each in call.files)}")


def _file_diff(change: Change, root: str) -> FileDiff:
    def relative(path: str) -> str:
        return path.removeprefix(os.path.join(root, ""))

    kind = change.kind
    lines = change.diff.removesuffix("\n").split("\n") if change.diff else []
    return FileDiff(
        path=relative(change.path),
        action=f"move to {relative(kind.move_path)}" if kind.move_path else kind.type,
        diff="\n".join(SIGNS[kind.type] + line for line in lines),
    )


def is_decided(call: Call) -> bool:
    return bool(call.gates[0].by)


def is_routine(call: Call) -> bool:
    """Returns True if no rule, hook or person had a say, and nothing was refused."""
    _, policy, approval, sandbox = call.gates
    unasked = policy.by == OWN_POLICY and approval.verdict == "not needed"
    return unasked and not sandbox.reason


def ask(call: Call, record: r.ApprovalRequested) -> None:
    """Notes an approval request. One about a call that already runs comes from its subagent."""
    if is_decided(call):
        call.log.append(f"the subagent asked: {record.subject or record.reason}")
    else:
        offered, policy, approval, _ = call.gates
        approval.verdict = "unanswered"
        offered.verdict, policy.verdict, policy.reason = "passed", "passed", record.reason


def answer(call: Call, record: r.ApprovalResolved) -> None:
    by = sender_label(record.by) if record.by else "nobody"
    reason = f"{record.decision}: {record.note}" if record.note else record.decision
    if is_decided(call):
        call.log.append(f"{by} answered {reason}")
    elif record.decision == "cancel" and not record.by:
        call.gates[2].reason = record.note or ""
    else:
        approval = call.gates[2]
        approval.verdict = "passed" if record.decision.startswith("accept") else "refused"
        approval.by, approval.reason = by, reason


def follow_subagent(call: Call, record: r.Spawned | r.SubagentEnded) -> None:
    subagent = record.subagent
    call.subagent_thread_id = subagent.thread_id
    if isinstance(record, r.Spawned):
        where = f" in worktree {subagent.worktree}" if subagent.worktree else ""
        call.log.append(f"{subagent.role}{where}: see `tandem trace {subagent.thread_id}`")
    else:
        call.log.append(f"the subagent ended, after {spent(record.usage, record.cost_usd)}")


def decide(call: Call, gates: r.Gates) -> None:
    offered, policy, approval, sandbox = call.gates
    offered.verdict, offered.by = "passed" if gates.offered else "refused", "the turn's tool list"
    if gates.policy is not None:
        policy.verdict = "refused" if gates.refused_by == "policy" else "passed"
        policy.by, policy.reason = _policy_maker(gates.policy), gates.policy
    if gates.approval in (None, "not asked"):
        if policy.verdict == "passed":
            approval.verdict = "not needed"
    elif approval.verdict == "not reached":  # A standing grant answered, or nobody was there.
        approval.verdict = "refused" if gates.refused_by else "passed"
        approval.reason, _, approval.by = str(gates.approval).partition(" by ")
        approval.by += "" if gates.refused_by else ", by a standing grant"
    if policy.verdict == "passed" and not gates.refused_by:
        sandboxed = gates.sandbox not in (None, "none")
        sandbox.verdict = "passed" if sandboxed else "not needed"
        sandbox.by = str(gates.sandbox) if sandboxed else ""
        sandbox.reason = "it ran with no sandbox" if gates.sandbox == "none" else ""


def _policy_maker(reason: str) -> str:
    if reason.startswith("hook: "):
        return "a hook"
    return "a rule" if BY_RULE.search(reason) else OWN_POLICY


def finish(call: Call, record: r.CallFinished) -> None:
    call.outcome, call.result = record.outcome, record.result.text
    call.is_error = record.result.is_error
    if call.process:
        call.process.session_id = record.process_id
        if call.process.exit_code and (hint := SANDBOX_HINT.search(call.result)):
            call.gates[3].verdict = "refused"
            call.gates[3].reason = f"going by the command's output: {hint[1]}"


def problem_of(call: Call) -> tuple[ProblemKind, str] | None:
    if gate := next((gate for gate in call.gates if gate.verdict == "refused"), None):
        return "refusal", f"refused at the {gate.name} gate by {gate.by}"
    if call.outcome in ("failedToStart", "lost") or (call.outcome == "ran" and call.is_error):
        return "execution_failure", short_line(call.result)
    if call.process and call.outcome == "ran":
        testing = runs_tests(_subject(call.tool, call.arguments))
        if code := call.process.exit_code:
            return "failing_test" if testing else "failing_command", f"exit {code}"
        # The exit code of `pytest | tail` is tail's, so the output is searched too.
        if testing and (said := reported_failure(call.result)):
            return "failing_test", f"its output says {short_line(said)!r}"
    if call.files and FAILED_CHECK in call.result:
        return "failing_test", "a check failed after the edit"
    return None
