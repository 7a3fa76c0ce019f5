"""What extends a folder's turns, the command rules, and what policy says of a command."""

import asyncio
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from tandem_protocol.base import Empty
from tandem_protocol.items import escalation_fields, escalation_of
from tandem_protocol.methods import extensions as m
from tandem_protocol.text import first_few
from tandem_server.agent.instructions import find_instructions
from tandem_server.agent.setup import Setup, load_rules
from tandem_server.core.boundaries import SKILL_FOLDERS
from tandem_server.core.command_kinds import likely_needs
from tandem_server.core.errors import ConfigError
from tandem_server.core.shell import commands_in
from tandem_server.policy import locations, trust
from tandem_server.policy.approval import Allow, Ask, RunCommand, decide
from tandem_server.policy.guards import GuardSource
from tandem_server.policy.rule_files import Rule, home_rules, remove_rule
from tandem_server.policy.rules import judge
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import setup_at
from tandem_server.rpc.router import handles
from tandem_server.threads.feature import features_for

ROW_ORDER = ("server", "skill", "hook", "rule", "check")

PROJECT_FILES: dict[str, m.Kind] = {
    trust.PROJECT_MCP: "server",
    trust.PROJECT_HOOKS: "hook",
    trust.PROJECT_RULES: "rule",
    **dict.fromkeys(SKILL_FOLDERS, "skill"),
}
FILE_KINDS: dict[str, m.FileKind] = {
    **dict.fromkeys((*locations.INSTRUCTION_FILES, *locations.RULE_FOLDERS), "instructions"),
    **dict.fromkeys(locations.COMMAND_FOLDERS, "command"),
    **dict.fromkeys(locations.AGENT_FOLDERS, "agent"),
}


async def list_extensions(caller: Caller, request: m.ExtensionList) -> m.Extensions:
    setup = await asyncio.to_thread(setup_at, caller, request.cwd)
    rows: list[m.Extension] = []
    warnings: list[str] = []
    causes: list[str] = []
    try:
        rules = await asyncio.to_thread(load_rules, setup)
        # Other agents' files often have a hundred rules, so each file gets one row.
        borrowed = set(setup.guards.rules)
        rows += (_rule_row(rule) for rule in rules if rule not in borrowed)
    except ConfigError as error:
        causes.append(str(error))
    files = await asyncio.to_thread(_instruction_rows, setup)
    files += map(_settings_row, setup.guards.sources)
    for feature in features_for(caller.daemon.threads.features, setup):
        try:
            loaded = await asyncio.to_thread(feature.load, setup, warnings)
        except ConfigError as error:
            causes.append(str(error))
            continue
        found = await feature.list_extensions(
            replace(setup, loaded={feature: loaded}), request.start
        )
        rows += found.data
        files += found.files
        warnings += found.warnings
        causes += [found.problem] if found.problem else []
    rows.sort(key=lambda row: ROW_ORDER.index(row.kind))
    for row in await asyncio.to_thread(lambda: list(_skipped(setup.project))):
        if isinstance(row, m.FoundFile):
            files.append(row)
        else:
            rows.append(row)
    problem = f"No turn can run: {' '.join(causes)}" if causes else None
    return m.Extensions(
        data=rows, files=files, warnings=[*filter(None, [problem]), *warnings], problem=problem
    )


def _rule_row(rule: Rule) -> m.Extension:
    granted = f" with {rule.escalation}" if rule.escalation else ""
    name = f"{rule.decision} {shlex.join(rule.prefix)}{granted}"
    return m.Extension(kind="rule", name=name, source=rule.source, on=True, detail=rule.reason)


def _instruction_rows(setup: Setup) -> list[m.FoundFile]:
    return [
        m.FoundFile(kind="instructions", path=str(file.path), used=file.used, note=file.note)
        for file in find_instructions(setup).files
    ]


def _settings_row(source: GuardSource) -> m.FoundFile:
    """Says which parts of another agent's file of rules and hooks are in force."""
    file = source.file
    allows = sum(rule.decision == "allow" for rule in file.rules)
    limits = len(file.rules) + len(file.tool_rules) - allows
    parts = {
        f"deny and ask rules ({limits})": (limits, True),
        f"allow rules ({allows})": (allows, source.allows),
        "hooks": (len(file.hooks), source.runs_hooks),
        f"variables ({first_few(list(file.env), 20)})": (len(file.env), source.sets_env),
    }
    used = [name for name, (count, is_used) in parts.items() if count and is_used]
    waiting = [name for name, (count, is_used) in parts.items() if count and not is_used]
    notes = [f"In force: {', '.join(used)}."] if used else []
    if waiting and source.origin == "project":
        notes.append(f"Waiting for `tandem trust`: {', '.join(waiting)}.")
    if file.unapplied:
        notes.append(f"Not applied: {'; '.join(file.unapplied)}.")
    note = file.problem or " ".join(notes) or "It has no rules or hooks that apply here."
    return m.FoundFile(kind="settings", path=str(source.path), used=bool(used), note=note)


async def check(caller: Caller, request: m.PolicyCheck) -> m.Judgement:
    setup = await asyncio.to_thread(setup_at, caller, request.cwd)
    rules = await asyncio.to_thread(load_rules, setup)
    ruling = await asyncio.to_thread(judge, request.command, rules)
    authority = setup.authority
    status = await caller.daemon.services.launcher.status(setup.config.sandbox_backend)
    bare = authority.sandboxed and status.backend is None
    needs = likely_needs(await asyncio.to_thread(commands_in, request.command))
    held = {"network": authority.network, "git": not status.protects_git}
    lacking = {power for power in needs if authority.sandboxed and not held[power]}
    escalation = "unsandboxed" if bare else escalation_of(lacking)
    why = f"It will probably need the {escalation} escalation." if lacking and not bare else ""
    need = RunCommand(
        request.command, authority.workspace, escalation, why, not bare, ruling, rules_escalate=True
    )
    verdict = decide(need, authority)
    outcome: Literal["run", "ask", "refuse"] = "refuse"
    reason = verdict.reason
    if isinstance(verdict, Allow):
        outcome = "run"
        reason = "Rules allow it." if ruling.decision == "allow" else "It needs no approval."
    elif isinstance(verdict, Ask):
        outcome = "ask"
    return m.Judgement(
        outcome=outcome,
        reason=reason if why in reason else f"{why} {reason}",
        rules=ruling.explain(),
        warnings=list(setup.warnings),
    )


async def list_rules(caller: Caller, _: m.RuleList) -> m.AllowRules:
    rules = await asyncio.to_thread(home_rules, caller.daemon.home)
    allowed = dict.fromkeys((r.prefix, r.escalation) for r in rules if r.decision == "allow")
    return m.AllowRules(
        data=[m.AllowRule(prefix=list(p), **escalation_fields(e)) for p, e in allowed]
    )


async def revoke_rule(caller: Caller, request: m.RuleRevoke) -> Empty:
    daemon, rule = caller.daemon, request.rule
    removed = await asyncio.to_thread(remove_rule, daemon.home, rule.prefix, rule.full_escalation)
    daemon.threads.drop_rules(lambda rule: rule in removed)
    return Empty()


def _skipped(project: trust.Project) -> Iterator[m.Extension | m.FoundFile]:
    """Yields a row for each file that waits for trust, without reading it."""
    why = "It changed, or was never approved." if project.trusted else "The project is not trusted."
    note = f"{why} Read it, and run `tandem trust`."
    for path in project.skipped():
        for name, kind in PROJECT_FILES.items():
            if path.match(name):
                yield m.Extension(kind=kind, name=name, source=str(path), on=False, note=note)
        folded = Path(str(path).lower())
        if found := next((k for name, k in FILE_KINDS.items() if folded.match(name.lower())), None):
            for file in locations.files_below(path) or [path]:
                yield m.FoundFile(kind=found, path=str(file), used=False, note=note)


HANDLERS = [
    handles(m.ExtensionList, list_extensions),
    handles(m.PolicyCheck, check),
    handles(m.RuleList, list_rules),
    handles(m.RuleRevoke, revoke_rule),
]
