"""Decides whether a tool call runs, is refused, or is put to a human."""

from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.items import Escalation
from tandem_server.core.authority import Authority
from tandem_server.policy.rules import Ruling

WANTS: dict[Escalation, str] = {
    "network": "with network access and the registries' tokens",
    "git": "with write access to the repository's git data",
    "git+network": "with network access, the registries' tokens and write access to git's data",
    "unsandboxed": "outside the sandbox",
}
NO_RULING = Ruling()


class RunCommand(Struct, frozen=True):
    """A call wants to run a shell command."""

    command: str
    cwd: str
    # This is set only if the turn's authority does not already give it.
    escalation: Escalation | None
    justification: str
    sandbox_works: bool
    ruling: Ruling = NO_RULING
    # If this is set, a rule may stand in for a human's approval of an escalation.
    rules_escalate: bool = False
    # It asks to reach this port of the host's loopback, which the turn's authority does not allow.
    host_port: int | None = None


class TypeInto(Struct, frozen=True):
    """A call wants to type into a live process. Such input can do all that the process can."""

    command: str
    escalated: bool


class EditFiles(Struct, frozen=True):
    """A call wants to change files."""

    # The turn's authority does not cover these files.
    beyond: tuple[str, ...]
    # These files configure agents, so a change would last past this turn.
    configuring: tuple[str, ...] = ()
    # The call also changes files that are not in `beyond`.
    others: bool = False


class CallExternalTool(Struct, frozen=True):
    """A call wants to use another program's tool, which no sandbox holds."""

    tool: str
    auto_approved: bool
    # A subagent's role gives it the tool, and the turn that spawned it could make this call.
    delegated: bool = False


class ReadWeb(Struct, frozen=True):
    """A call wants the daemon to send a request to a site, or to a search service."""

    site: str
    # The person's config allows it.
    listed: bool


class Send(Struct, frozen=True):
    """A call wants to send text to the network of agents."""


class Keep(Struct, frozen=True):
    """A call wants Tandem to store something past the turn, such as a memory or a worktree."""

    what: str


Need = RunCommand | TypeInto | EditFiles | CallExternalTool | ReadWeb | Send | Keep | None


class Allow(Struct, frozen=True):
    """The call runs."""

    reason: str


class Refuse(Struct, frozen=True):
    """The call does not run, and the model is told the reason."""

    reason: str
    # Only the model is told this.
    advice: str = ""
    # A human could have allowed it, but the turn may not ask.
    unasked: bool = False


class Ask(Struct, frozen=True):
    """The call runs only if a human approves it."""

    reason: str
    # A standing grant with this key would answer the question. `grant` says what it would allow.
    grant_key: str | None = None
    grant: str | None = None


class Propose(Struct, frozen=True):
    """The call has no effect now. It is stored, and a human may accept it later."""

    reason: str = "A task from another agent changes nothing and sends nothing itself."


Verdict = Allow | Ask | Refuse | Propose


def decide(need: Need, authority: Authority, doubt: str | None = None) -> Verdict:
    """Returns the verdict on what a call needs.

    `doubt` is a hook's reason for asking a human, and it can only make the verdict stricter.
    """
    verdict = _decide(need, authority)
    if doubt and isinstance(verdict, Allow):
        return _demand(Ask(doubt), authority)
    if doubt and isinstance(verdict, Ask):
        return Ask(f"{verdict.reason} {doubt}")
    return verdict


def _decide(need: Need, authority: Authority) -> Verdict:
    match need:
        case None:
            return Allow("it changes nothing outside the thread")
        case EditFiles() | Send() if authority.workspace_only:
            return Propose()
        case Send():
            return _beyond(Ask("It leaves this machine, for the network of agents."), authority)
        case CallExternalTool(delegated=True) if authority.no_escalation:
            return _decide(need, authority.model_copy(update={"no_escalation": False}))
        case CallExternalTool(auto_approved=True) if authority.may_escalate:
            return Allow("config.toml approves this tool")
        case CallExternalTool():
            key, grant = repr(("tool", need.tool)), f"every call of {need.tool}"
            return _beyond(Ask("It runs outside the sandbox.", key, grant), authority)
        case ReadWeb():
            return _web(need, authority)
        case Keep():
            return (_within if authority.may_escalate else _beyond)(Ask(need.what), authority)
        case RunCommand():
            return _command(need, authority)
        case TypeInto():
            if need.escalated:
                reason = f"This is input to `{need.command}`, which runs with more than the turn."
                return _beyond(Ask(reason), authority)
            return _within(
                Ask(f"This is input to the running command `{need.command}`."), authority
            )
        case EditFiles(beyond=()) if need.configuring and authority.sandboxed:
            return _beyond(Ask(_configures(need)), authority)
        case EditFiles(beyond=()):
            ask = Ask("Every edit is asked about.", "edit", "edits to files that are writable")
            return _within(ask, authority)
        case EditFiles():
            paths = ", ".join(need.beyond)
            reason = f"The sandbox ({authority.sandbox}) does not allow writing {paths}."
            ask = Ask(reason, repr(("edit", need.beyond)), f"edits to {paths}")
            # A grant for these paths must not answer for another that needs a question too.
            if need.configuring:
                ask = Ask(f"{reason} {_configures(need)}")
            elif need.others and authority.approval == "untrusted":
                ask = Ask(reason)
            return _beyond(ask, authority)
        case _:
            assert_never(need)


def _web(need: ReadWeb, authority: Authority) -> Verdict:
    if need.listed and authority.may_escalate:
        return Allow("config.toml allows it under [web]")
    key, grant = repr(("web", need.site)), f"reading from {need.site}"
    ask = Ask(f"It sends a request to {need.site}.", key, grant)
    return (_within if authority.network or not authority.sandboxed else _beyond)(ask, authority)


def _configures(need: EditFiles) -> str:
    return f"It changes what agents load here: {', '.join(need.configuring)}."


def _command(need: RunCommand, authority: Authority) -> Verdict:
    ruling, escalation = need.ruling, need.escalation
    if ruling.decision == "forbid":
        return Refuse(f"A rule forbids it: {ruling.reason}.", "Do not work around that.")
    how = f" {WANTS[escalation]}" if escalation else ""
    key = repr(("command", need.command, need.cwd, escalation, authority.sandbox))
    ask = Ask("Every command is asked about.", key, f"`{need.command}` in {need.cwd}{how}")
    doubt = f"A rule asks about it: {ruling.reason}." if ruling.decision == "ask" else ""
    if need.host_port:
        return _host_port(need, authority, how, doubt)
    if escalation is None:
        if doubt:
            return _demand(Ask(doubt), authority)
        return Allow(ruling.reason) if ruling.decision == "allow" else _within(ask, authority)
    rules_apply = need.rules_escalate and authority.may_escalate
    if need.sandbox_works and rules_apply and ruling.approves(escalation):
        return Allow("; ".join([str(each) for each in ruling.commands if each.powers][:3]))
    why = need.justification.strip()
    if why and escalation == "git+network":  # A client may show only the network.
        why = f"(It needs .git and the network.) {why}"
    if not need.sandbox_works:
        why = "No sandbox works on this machine (see `tandem doctor`), so it would have none."
    verdict = _beyond(Ask(f"{why} {doubt}") if doubt else replace(ask, reason=why), authority)
    if isinstance(verdict, Ask) and not why:
        return Refuse(
            "Asking for more than the sandbox needs a justification. Call again with one."
        )
    if isinstance(verdict, Refuse) and need.sandbox_works:
        return _beyond(Ask(f"It asks to run{how}."), authority)
    return verdict


def _host_port(need: RunCommand, authority: Authority, how: str, doubt: str) -> Verdict:
    """Decides on a command that asks for a port of the host. No rule can allow that."""
    port, why = f"port {need.host_port} on this machine", need.justification.strip()
    wish = f"It asks to run{how}, and to reach {port}." if how else f"It asks to reach {port}."
    ask = Ask(" ".join(filter(None, (wish, why, doubt))))
    # A grant for the port must not answer for anything else that needs a question.
    if not (how or doubt or authority.approval == "untrusted"):
        key = repr(("host_port", need.host_port))
        ask = replace(ask, grant_key=key, grant=f"any sandboxed command to reach {port}")
    verdict = _beyond(ask, authority)
    if isinstance(verdict, Ask) and not why:
        return Refuse("Asking for a host port needs a justification. Call again with one.")
    return verdict


def _within(ask: Ask, authority: Authority) -> Verdict:
    """Decides on something that the turn's authority covers."""
    if authority.approval != "untrusted":
        return Allow(f"within the turn's authority, and approval_policy is {authority.approval}")
    if authority.unattended:
        return Refuse("This thread needs a human's approval for it, and this turn may not ask.")
    return ask


def _beyond(ask: Ask, authority: Authority) -> Ask | Refuse:
    """Decides on something that the turn's authority does not cover."""
    if authority.workspace_only:
        return Refuse("A task from another agent is read-only. Describe the change instead.")
    if authority.no_escalation:
        return Refuse("This turn is read-only, and may not ask for more. Say what is needed.")
    return _demand(ask, authority)


def _demand(ask: Ask, authority: Authority) -> Ask | Refuse:
    """Asks a human, or refuses if the turn may not ask."""
    if authority.may_ask:
        return ask
    return Refuse(
        f"{ask.reason} That needs a human's approval, and approval_policy is never.",
        "Find a way that needs none, or say what is needed.",
        unasked=True,
    )
