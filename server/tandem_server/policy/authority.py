"""Works out a turn's authority.

It is the least of the thread's settings, the sender's cap and what the turn asked for.
"""

import os
from pathlib import Path

from tandem_protocol.vocabulary import SANDBOX_MODES, ApprovalPolicy, SandboxMode
from tandem_server.core.authority import Authority, Ceiling, Principal
from tandem_server.core.config import Config, SubagentRole
from tandem_server.core.config_files import Values
from tandem_server.core.tables import merge

ROOT_KEYS = {"writable_roots", "extra_roots"}
MODEL_KEYS = {"model", "model_provider", "model_reasoning_effort"}


def least(*modes: SandboxMode | None) -> SandboxMode:
    """Returns the strictest of the modes that are given."""
    return min(filter(None, modes), key=SANDBOX_MODES.index)


def authority_for(
    principal: Principal,
    thread: Config,
    asked: Config,
    cwd: str,
    max_sandbox: SandboxMode | None = None,
) -> Authority:
    """Returns a turn's authority. `asked` is the thread's config plus the turn's own choices."""
    mode = least(asked.sandbox_mode, max_sandbox)
    network = asked.sandbox_workspace_write.network_access
    roots = _roots(asked, cwd)
    ports = set(asked.sandbox_workspace_write.host_ports)
    approval, unattended = asked.approval_policy, False
    if principal.is_restricted:
        mode = least(mode, thread.sandbox_mode, principal.max_sandbox)
        network = network and thread.sandbox_workspace_write.network_access
        roots = tuple(root for root in roots if root in _roots(thread, cwd))
        ports &= set(thread.sandbox_workspace_write.host_ports)
        approval, unattended = _stricter(thread.approval_policy, asked.approval_policy)
    workspace_only = principal.role == "agent"
    if workspace_only:
        mode = "read-only"
    writes = mode == "workspace-write"
    return Authority(
        sandbox=mode,
        approval=approval,
        workspace=cwd,
        writable_roots=roots if writes else (),
        network=network and writes,
        host_ports=tuple(sorted(ports)) if writes else (),
        workspace_only=workspace_only,
        unattended=unattended,
    )


def with_chosen_forwards(asked: Config, thread: Config) -> Config:
    """Returns a token's config, with only those `forward_ports` that its thread has too."""
    table, chosen = asked.sandbox_workspace_write, thread.sandbox_workspace_write.forward_ports
    ports = tuple(port for port in table.forward_ports if port in chosen)
    table = table.model_copy(update={"forward_ports": ports})
    return asked.model_copy(update={"sandbox_workspace_write": table})


def _stricter(one: ApprovalPolicy, other: ApprovalPolicy) -> tuple[ApprovalPolicy, bool]:
    """Returns the stricter policy, and whether its questions become refusals.

    `never` silences the questions of `untrusted`, but does not answer them with yes.
    """
    silent = "never" in (one, other)
    if "untrusted" in (one, other):
        return "untrusted", silent
    return ("never" if silent else "on-request"), False


def _roots(config: Config, cwd: str) -> tuple[str, ...]:
    diverted = diverted_roots(config, cwd)
    return tuple(os.path.realpath(root) for root in _named(config, cwd) if root not in diverted)


def diverted_roots(config: Config, cwd: str) -> list[Path]:
    """Returns the writable roots that lead through a link which a turn could have made."""
    named = _named(config, cwd)
    writable = [cwd, *map(os.path.realpath, named)]
    return [
        root
        for root in named
        if any(link.parent.is_relative_to(each) for link in _links(root) for each in writable)
    ]


def _named(config: Config, cwd: str) -> list[Path]:
    table = config.sandbox_workspace_write
    roots = dict.fromkeys((*table.writable_roots, *table.extra_roots))
    return [cwd / Path(root).expanduser() for root in roots]


def _links(path: Path) -> set[Path]:
    """Returns the real place of each symlink on the way to `path`."""
    found, pending = set[Path](), [path]
    while pending:
        way = pending.pop()
        for step in filter(os.path.islink, (way, *way.parents)):
            if (link := Path(os.path.realpath(step.parent), step.name)) not in found:
                found.add(link)
                pending.append(link.parent / os.readlink(link))
    return found


def narrowing(values: Values, base: Config) -> Values:
    """Returns those of `values` that pick a model, or allow less than `base` does."""
    kept = {key: value for key, value in values.items() if key in MODEL_KEYS}
    if mode := values.get("sandbox_mode"):
        kept |= {"sandbox_mode": mode} if least(mode, base.sandbox_mode) == mode else {}
    if (policy := values.get("approval_policy")) in ("untrusted", base.approval_policy):
        kept["approval_policy"] = policy
    if (table := values.get("sandbox_workspace_write")) and not any(table.values()):
        kept["sandbox_workspace_write"] = table
    limit, most = values.get("limits", {}).get("max_cost_usd"), base.limits.max_cost_usd
    if limit and limit <= (most or limit):
        kept["limits"] = {"max_cost_usd": limit}
    return kept


def ceiling_of(values: Values, config: Config, cwd: str) -> Ceiling | None:
    """Returns the limit that a change of settings puts on turns, if it names any permissions.

    `values` are the keys that a human has just set, and `config` is the result.
    """
    profile = config.profiles.get(values.get("profile", ""))
    values = merge(profile.model_dump(exclude_unset=True) if profile else {}, values)
    table = values.get("sandbox_workspace_write", {})
    ceiling = Ceiling(
        sandbox=values.get("sandbox_mode"),
        approval=values.get("approval_policy"),
        writable_roots=_roots(config, cwd) if table.keys() & ROOT_KEYS else None,
        network=table.get("network_access"),
        host_ports=config.sandbox_workspace_write.host_ports if "host_ports" in table else None,
    )
    return None if ceiling == Ceiling() else ceiling


def narrowed(authority: Authority, ceiling: Ceiling, principal: Principal) -> Authority:
    """Returns `authority` without what the ceiling does not allow."""
    mode = least(authority.sandbox, ceiling.sandbox)
    writes, allowed = mode == "workspace-write", ceiling.writable_roots
    roots = (root for root in authority.writable_roots if allowed is None or root in allowed)
    kept = authority.host_ports if ceiling.host_ports is None else ceiling.host_ports
    approval, unattended = authority.approval, authority.unattended
    if ceiling.approval == "untrusted":
        # A token's `never` still turns questions into refusals.
        unattended = unattended or (principal.is_restricted and approval == "never")
        approval = "untrusted"
    elif ceiling.approval == "never" and approval == "on-request":
        approval = "never"
    less = {
        "sandbox": mode,
        "writable_roots": tuple(roots) if writes else (),
        "network": authority.network and writes and ceiling.network is not False,
        "host_ports": tuple(port for port in authority.host_ports if writes and port in kept),
        "approval": approval,
        "unattended": unattended,
    }
    return authority.model_copy(update=less)


def for_subagent(parent: Authority, role: SubagentRole) -> Authority:
    """Returns a subagent's authority.

    One that cannot write may not ask to, since it has no worktree to write in.
    """
    mode = least(parent.sandbox, role.sandbox_mode)
    if mode == "read-only":
        less = {"writable_roots": (), "network": False, "host_ports": (), "no_escalation": True}
        return parent.model_copy(update={"sandbox": mode, **less})
    return parent.model_copy(update={"sandbox": mode})


def in_worktree(authority: Authority, cwd: Path, origin: Path) -> Authority:
    """Returns the same authority for another checkout, with no way left to write `origin`."""
    roots = tuple(
        root
        for root in authority.writable_roots
        if not (origin.is_relative_to(root) or Path(root).is_relative_to(origin))
    )
    return authority.model_copy(update={"workspace": str(cwd), "writable_roots": roots})
