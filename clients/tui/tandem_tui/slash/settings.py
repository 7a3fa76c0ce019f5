"""Commands that change the model, the permissions, trust and the config."""

import os
import shlex
from typing import Any

from tandem_protocol.methods.bridges import ApprovalLease
from tandem_protocol.methods.daemon import ConfigWrite, Doctor
from tandem_protocol.methods.extensions import RuleList, RuleRevoke
from tandem_protocol.methods.threads import GrantList, GrantRevoke, ThreadSettingsUpdate
from tandem_protocol.vocabulary import POLICY_WORDS, SANDBOX_WORDS, ApprovalPolicy, SandboxMode
from tandem_sdk import SdkError
from tandem_sdk.display import ESCALATION_WORDS, short_path
from tandem_sdk.flags import EXTRA_ROOTS
from tandem_tui import first_run
from tandem_tui.dialogs import edit_file_in_terminal, enter_text, pick
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.text.lines import ACCENT, BAD, Line
from tandem_tui.widgets.controls import Entry

SANDBOXES: dict[SandboxMode, str] = {
    "read-only": "reads, and changes nothing",
    "workspace-write": "writes in this folder only",
    "danger-full-access": "can do all that you can",
}
POLICIES: dict[ApprovalPolicy, str] = {
    "untrusted": "asks before every edit and command",
    "on-request": "asks only to go beyond the sandbox",
    "never": "refuses instead of asking",
}
EFFORTS = ("low", "medium", "high")


async def model(session: Session, name: str) -> None:
    if name:
        provider = session.transcript.settings.model_provider
        await first_run.use_model(
            session, *await first_run.check_model(session, provider, name), save=False
        )
    elif choice := await first_run.choose_model(session, "Choose a model"):
        scopes = [Entry(False, "This thread"), Entry(True, "This thread and new ones", "saves it")]
        if (save := await pick(session, f"Use {choice[1]} for", scopes)) is not None:
            await first_run.use_model(session, *choice, save=save)


async def effort(session: Session, level: str) -> None:
    entries = [Entry(each, each) for each in EFFORTS]
    current = session.transcript.settings.effort
    if chosen := level or await pick(session, "Reasoning effort", entries, current=current):
        await session.client.call(ThreadSettingsUpdate(thread_id=session.thread.id, effort=chosen))


def _configure(session: Session, keys: dict[str, Any]) -> ThreadSettingsUpdate:
    return ThreadSettingsUpdate(thread_id=session.thread.id, config=keys)


async def add_dir(session: Session, typed: str) -> None:
    sandbox = session.transcript.settings.sandbox_policy
    if sandbox.mode != "workspace-write":
        raise SdkError(f"The sandbox is {sandbox.mode}. /permissions changes that first.")
    if not (typed := typed or await enter_text(session, "The folder to write in too") or ""):
        return
    name = os.path.expanduser(typed.removeprefix("@").strip("\"'").replace("\\ ", " "))  # noqa: ASYNC240
    folder = os.path.realpath(os.path.join(session.cwd, name))  # noqa: ASYNC240
    if not os.path.isdir(folder):  # noqa: ASYNC240
        raise SdkError(f"{short_path(folder)} is not a folder. Check the path.")
    await session.client.call(_configure(session, {EXTRA_ROOTS: [*sandbox.writable_roots, folder]}))
    session.ui.note(f"This thread may also write in {short_path(folder)}. /permissions revokes it.")


async def vim(session: Session, _: str) -> None:
    await session.client.call(ConfigWrite(values={"tui.vim": not session.vim}))
    session.vim = not session.vim
    session.changed()
    session.ui.note(f"Vim mode is {'on' if session.vim else 'off'}, and saved in config.toml.")


async def config(session: Session, _: str) -> None:
    path = session.client.home.config
    path.touch(mode=0o600)
    if edit_file_in_terminal(session, path):
        session.read_preferences()
        session.changed()
        found = (await session.client.call(Doctor(cwd=session.cwd))).data
        problems = [each.text for each in found if each.topic == "config" and each.level != "ok"]
        for problem in [*problems, *session.keys.problems]:
            session.ui.note(problem, "warning")
        session.ui.note(f"Keys follow {short_path(str(path))} now, the rest from the next turn.")


async def permissions(session: Session, _: str) -> None:
    settings, thread_id = session.transcript.settings, session.thread.id
    entries: list[Entry[ThreadSettingsUpdate | GrantRevoke | RuleRevoke]] = []
    for mode, meaning in SANDBOXES.items():
        tag = "● " if mode == settings.sandbox_policy.mode else "  "
        update = ThreadSettingsUpdate(thread_id=thread_id, sandbox=mode)
        entries.append(Entry(update, f"Sandbox: {SANDBOX_WORDS[mode]}", meaning, (tag, ACCENT)))
    for policy, meaning in POLICIES.items():
        tag = "● " if policy == settings.approval_policy else "  "
        update = ThreadSettingsUpdate(thread_id=thread_id, approval_policy=policy)
        entries.append(Entry(update, f"Approval: {POLICY_WORDS[policy]}", meaning, (tag, ACCENT)))
    if (sandbox := settings.sandbox_policy).mode == "workspace-write":
        on = sandbox.network_access
        switch = _configure(session, {"sandbox_workspace_write.network_access": not on})
        label = f"Network: turn it {'off' if on else 'on'}"
        entries.append(Entry(switch, label, f"commands can{'' if on else 'not'} reach it", "  "))
        for root in sandbox.writable_roots:
            rest = [each for each in sandbox.writable_roots if each != root]
            keys = {"sandbox_workspace_write.writable_roots": rest, EXTRA_ROOTS: []}
            label = f"Revoke: writing in {short_path(root)}"
            entries.append(Entry(_configure(session, keys), label, "for this thread", "  "))
    for grant in (await session.client.call(GrantList(thread_id=thread_id))).data:
        revoke = GrantRevoke(thread_id=thread_id, grant_id=grant.id)
        given = f"given by {session.name(grant.by)}"
        entries.append(Entry(revoke, f"Revoke: {grant.description}", given, "  "))
    for rule in (await session.client.call(RuleList())).data:
        label = f"Revoke: any `{shlex.join(rule.prefix)} …`{ESCALATION_WORDS[rule.full_escalation]}"
        entries.append(Entry(RuleRevoke(rule=rule), label, "a rule, for every thread", "  "))
    if not (request := await pick(session, "Permissions", entries)):
        return
    if isinstance(request, ThreadSettingsUpdate) and request.sandbox == "danger-full-access":
        risk = Line(("Commands could read, change and send anything that you can.", BAD))
        sure = [Entry(False, "Keep the sandbox"), Entry(True, "Turn it off")]
        if not await pick(session, "Turn the sandbox off?", sure, [risk]):
            return
    await session.client.call(request)
    if isinstance(request, GrantRevoke | RuleRevoke):
        session.ui.note("Revoked. It will ask again.")


async def lease(session: Session, _: str) -> None:
    holder = session.transcript.thread.lease
    mine = session.client.is_me(holder)
    if holder and not mine:
        sure = [Entry(False, "Leave it with them"), Entry(True, "Take it over", "on the record")]
        if not await pick(session, f"The lease is held by {session.name(holder)}", sure):
            return
    await session.client.call(ApprovalLease(thread_id=session.thread.id, hold=not mine))


async def trust(session: Session, _: str) -> None:
    await first_run.ask_about_trust(session, again=True)


COMMANDS = [
    Command("/model [NAME]", "Choose the model", model),
    Command("/effort [LEVEL]", "Choose how hard the model reasons", effort),
    Command("/permissions", "Sandbox, network and approvals, also in mid-turn", permissions),
    Command("/add-dir [FOLDER]", "Let this thread write in another folder too", add_dir),
    Command("/config", "Open config.toml in your editor", config),
    Command("/vim", "Vim's keys in the composer, on or off", vim),
    Command("/lease", "Have approvals put to you alone, or to everyone again", lease),
    Command("/trust", "Trust this project's files, or stop trusting them", trust),
]
