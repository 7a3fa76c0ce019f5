"""Gathers a turn's config, trust and authority, from the files as they are now."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from tandem_protocol.home import Home
from tandem_protocol.vocabulary import SandboxMode
from tandem_server.core.authority import Approver, Authority, Ceiling, Principal
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.config import Config, SubagentRole
from tandem_server.core.config_files import (
    Values,
    parse_layer,
    read_layer,
    to_config,
    with_own_profile,
    with_profile,
)
from tandem_server.core.errors import ConfigError, Forbidden
from tandem_server.core.globs import Glob
from tandem_server.core.tables import merge
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_state import TurnState
from tandem_server.models.catalog import Target
from tandem_server.policy.authority import (
    MODEL_KEYS,
    authority_for,
    diverted_roots,
    narrowed,
    narrowing,
    with_chosen_forwards,
)
from tandem_server.policy.guard_files import ToolRule
from tandem_server.policy.guards import Guards, find_guards
from tandem_server.policy.rule_files import Rule, home_rules, parse_rules
from tandem_server.policy.trust import (
    GUARDS,
    PROJECT_CONFIG,
    PROJECT_RULES,
    Digests,
    Project,
    enclosing_projects,
    find_project,
    with_hidden_paths,
)
from tandem_server.sandbox import protected
from tandem_server.workspace.paths import Workspace

# What a project may set, besides its model and narrower permissions.
PROJECT_KEYS = {
    "model_context_window",
    "model_auto_compact_token_limit",
    "edit_tools",
    "checks",
    "hidden_paths",
    "worktrees",
}


class Spending(Struct):
    """What counts toward `limits.max_cost_usd`. A turn shares it with its subagents."""

    usd: float = 0
    # Why the cost of a reply could not be counted.
    unknown: str | None = None


class Parent(Struct, frozen=True):
    """What a subagent's turn takes from the turn that spawned it."""

    state: TurnState
    # They are asked in place of the humans on the subagent's own thread.
    humans: Approver
    spending: Spending
    # Its `instructions` are all that the subagent is told of its job.
    role: SubagentRole


class Setup(Struct, frozen=True):
    """Everything that a turn runs with and that is known before it starts."""

    home: Home
    principal: Principal
    # The sender's environment, secrets included.
    env: Mapping[str, str]
    config: Config
    workspace: Workspace
    project: Project
    warnings: tuple[str, ...]
    # The projects around `project`. They only take permissions away.
    enclosing: tuple[Project, ...] = ()
    # The rules and hooks in other agents' files.
    guards: Guards = field(default_factory=Guards)
    # The paths that `Read` rules deny, and the patterns of `hidden_paths` in the checkout.
    denied: tuple[Glob, ...] = ()
    hidden: tuple[Glob, ...] = ()
    # The config keys that were set for the thread or the turn, and not in a file.
    chosen: Values = field(default_factory=dict)
    # No config key names a provider, so a model's name decides, or else the thread's past.
    detects_provider: bool = False
    # The rest is filled in only for a turn that needs a model.
    rules: tuple[Rule, ...] = ()
    target: Target | None = None
    # What each feature's `load` returned, by feature.
    loaded: Mapping[object, Any] = field(default_factory=dict)
    parent: Parent | None = None

    __repr__ = object.__repr__  # Its fields can hold secrets.

    @property
    def authority(self) -> Authority:
        return self.workspace.authority

    def read_rule(self, path: Path | str) -> ToolRule | None:
        """Returns a rule that restricts reading the path, or the place that it leads to. Blocks."""
        names = (str(path), os.path.realpath(path)) if self.guards.tool_rules else ()
        return next(
            filter(None, (self.guards.rule_for("Read", n, self.project) for n in names)), None
        )

    def require_open_target(self, path: Path | str) -> None:
        """Raises Forbidden if a file that is meant for a prompt is a link to a restricted one."""
        real = os.path.realpath(path) if self.guards.tool_rules else str(path)
        if real != str(path) and (rule := self.read_rule(real)):
            raise Forbidden(f"it leads to {real}, and {rule} restricts reading it.")


def load_setup(
    home: Home,
    state: ThreadState,
    principal: Principal,
    env: Mapping[str, str],
    *,
    cwd: str | None = None,
    settings: Values | None = None,
    max_sandbox: SandboxMode | None = None,
    trust: Digests | None = None,
    read_only: bool = False,
) -> Setup:
    """Reads config and trust from disk.

    Later sources win: the home, the project, the thread, the turn.
    """
    cwd = cwd or state.cwd
    if not os.path.isdir(cwd):
        raise ConfigError(f"The working folder {cwd} is gone. Restore it, or pick another with -C.")
    layer = read_layer(home.config)
    profiles = layer.values.get("profiles", {})
    creator = state.header.creator
    own = state.header.settings if creator.key == principal.key else {}
    chooses_profile = any("profile" in each for each in (own, state.settings, settings or {}))
    values = layer.values if chooses_profile else with_own_profile(layer.values)
    checkout = state.checkout if cwd == state.cwd else None
    project = find_project(home, to_config(values), Path(cwd), trust, checkout)
    enclosing = enclosing_projects(home, to_config(values), project)
    for outer in enclosing:
        values = merge(values, _limits_of(home, outer, to_config(values)))
    if project.trusted and project.approved(PROJECT_CONFIG) is None:
        values = merge(values, _limits_of(home, project, to_config(values)))
    project_values, project_warnings = _project_values(home, project, to_config(values))
    values = merge(values, project_values)
    cost_limit = to_config(
        merge(values, with_profile(state.settings, profiles))
    ).limits.max_cost_usd

    asked = with_profile(settings or {}, profiles)
    chosen: Values = {}
    if creator.role != "human":
        # What a script chose for its thread gives nobody else more than they would have had.
        chosen = with_profile(state.header.settings, profiles)
        if creator.key != principal.key:
            chosen = narrowing(chosen, to_config(values))
        elif principal.is_restricted and "approval_policy" in chosen:
            chosen = dict(chosen)
            asked = merge({"approval_policy": chosen.pop("approval_policy")}, asked)
    chosen = merge(chosen, with_profile(state.settings, profiles))
    values, chosen = merge(values, chosen), merge(chosen, asked)

    config = to_config(merge(values, asked))
    detects_provider = not config.model_provider
    is_guest = principal.is_restricted and creator.key != principal.key
    name_decides = detects_provider and not (is_guest and "model" in asked)
    config = _with_kept_model(config, state, chosen, name_decides)
    authority = authority_for(principal, to_config(values), config, cwd, max_sandbox)
    warnings = [*layer.warnings, *project_warnings]
    if principal.is_restricted:
        config = with_chosen_forwards(config, to_config(values))
    if principal.is_restricted and cost_limit:
        config = _within_cost_limit(config, cost_limit, warnings)
    if (
        principal.is_restricted
        and asked.get("sandbox_mode", authority.sandbox) != authority.sandbox
    ):
        warnings.append(
            f"This turn asked for {asked['sandbox_mode']} and runs as {authority.sandbox}, "
            "which is the most that its token and its thread allow."
        )
    if authority.sandbox == "workspace-write":
        warnings += (
            f"{root} is not writable: it leads through a link that a turn could have made. Put "
            "its real path in writable_roots."
            for root in diverted_roots(config, cwd)
        )
    if read_only:
        authority = authority.model_copy(update={"no_escalation": True})
    config = with_hidden_paths(home, config, [project, *enclosing], layer.values, values)
    boundaries = Boundaries.of(home, env, config.hidden_paths, cwd)
    guards = find_guards(project, enclosing, env)
    # A variable may have a value in both places, and a password in either must be masked.
    borrowed = {f"CLAUDE_{n}" if n in env else n: v for n, v in guards.variables.items()}
    state.secrets.survey(authority.workspace, boundaries, {**borrowed, **env}, config.pass_env)
    workspace = Workspace(authority, boundaries, state.secrets, protected.objection)
    warnings += filter(None, (source.warning for source in guards.sources))
    denied, hidden = guards.unreadable(project, "forbid"), boundaries.named_in(cwd)
    if authority.workspace_only:  # A task's commands cannot open a denied file at all.
        inside = filter(None, (glob.below(authority.workspace) for glob in denied))
        patterns = (*config.hidden_paths, *map(str, inside))
        config = config.model_copy(update={"hidden_paths": patterns})
    found = tuple(warnings), enclosing, guards, denied, hidden, chosen, detects_provider
    return Setup(home, principal, env, config, workspace, project, *found)


def _with_kept_model(
    config: Config, state: ThreadState, chosen: Values, name_decides: bool
) -> Config:
    """Puts a thread's own provider and model in place of the defaults.

    Otherwise a changed default, or a new key, would send an old conversation to another company.
    With `name_decides`, the name of another model picks its provider.
    """
    kept = state.kept_choice
    if not kept or (state.keeps_only_provider and config.model_provider == kept.provider):
        return config
    model, provider = chosen.get("model") or kept.model, chosen.get("model_provider")
    if provider not in (None, kept.provider) or (model != kept.model and name_decides):
        return config
    return config.model_copy(update={"model": model, "model_provider": kept.provider})


def _limits_of(home: Home, project: Project, base: Config) -> Values:
    if (content := project.last_approved(home, PROJECT_CONFIG)) is None:
        return {}
    narrower = narrowing(parse_layer(content, project.label(PROJECT_CONFIG)).values, base)
    return {key: value for key, value in narrower.items() if key not in MODEL_KEYS}


def _within_cost_limit(config: Config, most: float, warnings: list[str]) -> Config:
    if (config.limits.max_cost_usd or most + 1) <= most:
        return config
    warnings.append(f"A token cannot raise limits.max_cost_usd, so it stays at ${most:g}.")
    limits = config.limits.model_copy(update={"max_cost_usd": most})
    return config.model_copy(update={"limits": limits})


def _project_values(home: Home, project: Project, base: Config) -> tuple[Values, list[str]]:
    warnings = []
    if skipped := ", ".join(str(path.relative_to(project.root)) for path in project.skipped()):
        why = (
            "it changed or was never approved" if project.trusted else "the project is not trusted"
        )
        kept = any(
            project.last_approved(home, name) and project.approved(name) is None for name in GUARDS
        ) or any(
            project.last_approved_hooks(home, path) and not project.approves(path, "hooks")
            for path in project.guard_files
        )
        warnings.append(
            f"Skipped {skipped}, since {why}. To use it, read it and run `tandem trust` "
            f"{project.where_to_trust()}."
            + (" Until then, the version that you approved still restricts." if kept else "")
        )
    if (content := project.approved(PROJECT_CONFIG)) is None:
        return {}, warnings
    source = str(project.root / PROJECT_CONFIG)
    layer = parse_layer(content, source)
    values = {key: value for key, value in layer.values.items() if key in PROJECT_KEYS}
    values |= narrowing(layer.values, base)
    values.pop("model_provider", None)
    ignored = layer.values.keys() - values.keys()
    if "limits" in values:
        ignored |= {f"limits.{key}" for key in layer.values["limits"].keys() - values["limits"]}
    if values.get("worktrees", {}).get("setup_network") and not base.worktrees.setup_network:
        values["worktrees"] = values["worktrees"] | {"setup_network": False}
        ignored.add("worktrees.setup_network")
    if refused := ", ".join(sorted(ignored)):
        warnings.append(
            f"{source}: {refused} is ignored. A project cannot set providers, trust, limits or "
            "wider permissions; set that in your own config.toml."
        )
    return values, [*warnings, *layer.warnings]


def load_rules(setup: Setup) -> tuple[Rule, ...]:
    """Reads the command rules from disk. A broken file raises, since it may have held a guard."""
    setup.guards.require_readable()
    project, rules = setup.project, home_rules(setup.home) + setup.guards.rules
    if (content := project.approved(PROJECT_RULES)) is not None:
        rules += parse_rules(content, str(project.root / PROJECT_RULES))
    for each in setup.enclosing if content is not None else (project, *setup.enclosing):
        if (content := each.last_approved(setup.home, PROJECT_RULES)) is not None:
            theirs = parse_rules(content, each.label(PROJECT_RULES))
            rules += tuple(rule for rule in theirs if rule.decision != "allow")
    return rules


def authority_now(thread: ThreadState, turn: TurnState, setup: Setup) -> Authority:
    """Returns the turn's authority, less what humans took from its thread since it was sent."""
    request, authority = turn.request, turn.authority or setup.authority
    if request is None or not turn.traits.needs_model:
        return authority
    latest: dict[str, object] = {}
    for seq, ceiling in thread.ceilings.items():
        if seq > (request.chosen_seq or request.seq):
            latest |= ceiling.model_dump(exclude_none=True)
    if latest:
        authority = narrowed(authority, Ceiling.model_validate(latest), request.principal)
    if parent := setup.parent and setup.parent.state.authority:
        inherited = Ceiling.model_validate(parent.model_dump())
        authority = narrowed(authority, inherited, request.principal)
    return authority
