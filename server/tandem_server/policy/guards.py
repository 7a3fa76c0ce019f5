"""Gathers the rules and hooks that other agents' files give a turn, by how far each is trusted.

What restricts holds at once. What runs or allows needs a human's approval, unless it is the user's.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.home import user_folder
from tandem_server.core.authority import Authority
from tandem_server.core.errors import ConfigError
from tandem_server.core.globs import Glob
from tandem_server.policy.guard_files import GuardFile, ToolRule, read_guard_file
from tandem_server.policy.locations import GUARD_FILES, existing, existing_for_user
from tandem_server.policy.rule_files import Decision, Rule
from tandem_server.policy.trust import GUARD_PLACES, Project, guard_paths


class GuardSource(Struct, frozen=True):
    """One file, and which of its parts are in force."""

    path: Path
    file: GuardFile
    # An "outer" file is that of an enclosing project or of a worktree's main checkout.
    origin: Literal["user", "project", "outer"]
    # The folder that holds its `.claude` or `.codex`. It is None for the project's root.
    root: Path | None
    trusted: bool
    runs_hooks: bool
    allows: bool
    sets_env: bool = False

    @property
    def label(self) -> str:
        """Returns the name that prompts give this source.

        An untrusted project chooses the names of its .rules files, so only their folder is named.
        """
        named = self.trusted or self.path.suffix != ".rules"
        return str(self.path if named else self.path.parent)

    @property
    def warning(self) -> str | None:
        if self.file.unapplied:
            return f"{self.path}: these rules are not applied: {'; '.join(self.file.unapplied)}."
        return self.file.problem


class Guards(Struct, frozen=True):
    """All that other agents' files add to a turn."""

    sources: tuple[GuardSource, ...] = ()
    rules: tuple[Rule, ...] = ()
    tool_rules: tuple[ToolRule, ...] = ()
    user_home: str = ""

    __repr__ = object.__repr__  # Its fields can hold secrets.

    def variables_for(self, authority: Authority) -> dict[str, str]:
        """Returns the variables that these files set for a command. A project's win.

        A variable can choose which program runs, so a command with an escalation gets none.
        """
        if authority.git or authority.tokens or authority.workspace_only or not authority.sandboxed:
            return {}
        return self.variables

    @property
    def variables(self) -> dict[str, str]:
        used = sorted((s for s in self.sources if s.sets_env), key=lambda s: s.origin != "user")
        return {name: value for source in used for name, value in source.file.env.items()}

    def require_readable(self) -> None:
        """Raises ConfigError for a broken file that may have held a rule that restricts."""
        for source in self.sources:
            if source.file.blocks_turns:
                raise ConfigError(f"{source.file.problem} It has rules that must not be skipped.")

    def rule_for(self, tool: str, path: str, project: Project) -> ToolRule | None:
        """Returns the strictest rule on reading ("Read") or changing ("Edit") a path."""
        # A worker in a worktree can also name the files of the main checkout.
        cwd, roots = str(project.cwd), {project.root, project.identity}
        matching = (
            rule
            for rule in self.tool_rules
            if rule.pattern
            # What may not be read may not be changed either.
            and (rule.tool == tool or (rule.tool, rule.decision) == ("Read", "forbid"))
            and any(rule.covers(path, cwd, str(rule.root or r), self.user_home) for r in roots)
        )
        return max(matching, key=lambda rule: rule.decision == "forbid", default=None)

    def unreadable(self, project: Project, *decisions: Decision) -> tuple[Glob, ...]:
        """Returns the paths of the `Read` rules that have one of these decisions. It blocks."""
        globs = (
            glob
            for rule in self.tool_rules
            if rule.tool == "Read" and rule.pattern and rule.decision in decisions
            for root in (project.root, project.identity)
            for glob in rule.globs(str(project.cwd), str(rule.root or root), self.user_home)
        )
        return tuple(dict.fromkeys(globs))


def find_guards(project: Project, enclosing: Sequence[Project], env: Mapping[str, str]) -> Guards:
    """Reads the rules and hooks in other agents' files. It blocks. `env` is the sender's."""
    sources: dict[Path, GuardSource] = {}
    for each in (project, *enclosing):
        own = each is project
        for path, file in each.guard_files.items():
            folder = path.parents[2 if path.suffix == ".rules" else 1]
            sources[path] = GuardSource(
                path,
                file,
                "project" if own else "outer",
                None if folder == project.root else folder,
                each.trusted,
                runs_hooks=each.approves(path, "hooks"),
                allows=own and each.approves(path, "allows"),
                sets_env=own and each.approves(path, "env"),
            )
    if (
        project.identity != project.root
    ):  # Local settings are not committed, so a worktree has none.
        for path in existing(project.identity, GUARD_FILES[1:2]).values():
            file = read_guard_file(path)
            sources[path] = GuardSource(path, file, "outer", None, project.trusted, False, False)
    for path in guard_paths(existing_for_user(env, GUARD_PLACES)):
        # With the home folder as the project, a turn could have written the file.
        if path not in sources or sources[path].origin == "outer":
            file = read_guard_file(path)
            sources[path] = GuardSource(path, file, "user", path.parent, True, True, True, True)
    if not sources:
        return Guards()
    rules: list[Rule] = []
    tool_rules: list[ToolRule] = []
    for source in sources.values():
        for rule in source.file.rules:
            if not source.trusted:
                rule = replace(rule, source=source.label, reason="", quotable=False)
            if source.allows or rule.decision != "allow":
                rules.append(rule)
        tool_rules += (
            replace(rule, quotable=source.trusted, root=source.root)
            for rule in source.file.tool_rules
        )
    user_home = str(user_folder(env))
    return Guards(tuple(sources.values()), tuple(rules), tuple(tool_rules), user_home)
