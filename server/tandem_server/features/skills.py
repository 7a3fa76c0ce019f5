"""Skills: instructions in a SKILL.md, listed by name and loaded when they are wanted."""

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tandem_protocol.home import user_folder
from tandem_protocol.methods import codex as m
from tandem_protocol.methods.extensions import Extension, Extensions
from tandem_protocol.text import shorten
from tandem_server.agent.definitions import NAME
from tandem_server.agent.feature import CheckedCall, TurnPart
from tandem_server.agent.setup import Setup
from tandem_server.agent.slash import SlashCommand, Template
from tandem_server.agent.tool import ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.boundaries import SKILL_FOLDERS
from tandem_server.core.conversation import ToolResult
from tandem_server.core.errors import Forbidden, TandemError
from tandem_server.core.files import Stamp, stamp_of
from tandem_server.core.front_matter import CODE, BrokenFile, Markdown
from tandem_server.core.text import marked, senders_own_text
from tandem_server.policy.trust import Project
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import setup_near
from tandem_server.rpc.router import handles
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.live import LiveThread
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.prose import read_markdown

MAX_DESCRIPTION_CHARS = 1024

Origin = Literal["project", "home", "user"]
MAX_FOLDERS = 1000
MAX_DEPTH = 3

LISTING_BYTES = 16_384
_INTRO = (
    "Skills hold instructions for particular tasks. When a task fits one's description, read its "
    "file with read_file before you begin, and follow it. Paths in it start at its folder."
)
_MENTION = re.compile(rf"(?<![A-Za-z0-9_$\\/=])\$({NAME.pattern})(?![\w/])")


class Skill(Struct, frozen=True):
    """A skill, and where it was found."""

    name: str
    description: str
    path: Path
    origin: Origin
    # If not, it is left out of the listing, and only `$name` loads it.
    model_may_load: bool
    text: str
    # Whether a message can call it as `/name`, and then what arguments it takes.
    is_command: bool = True
    hint: str = ""
    argument_names: tuple[str, ...] = ()


def parse_skill(file: Markdown, path: Path, origin: Origin) -> Skill:
    if file.fields is None:
        raise BrokenFile("it has no front matter. Begin it with `---`, a description and `---`.")
    name = "-".join((file.text("name") or path.parent.name).split())
    if not NAME.fullmatch(name):
        raise BrokenFile(f"its name {name[:80]!r} must be 1 to 64 letters, digits and hyphens.")
    if not (description := shorten(file.text("description"), MAX_DESCRIPTION_CHARS)):
        raise BrokenFile("it has no description. Add `description:` and when to use the skill.")
    return Skill(
        name,
        description,
        path,
        origin,
        not file.flag("disable-model-invocation"),
        file.body,
        file.text("user-invocable").lower() != "false",
        file.text("argument-hint"),
        tuple(" ".join(file.items("arguments")).split()),
    )


def find_skills(
    workspace: Workspace,
    project: Project,
    env: Mapping[str, str],
    vet: Callable[[str], None] = lambda _: None,
) -> tuple[list[Skill], list[str]]:
    """Reads the skills from disk.

    Returns them, the nearest first, and warnings. `env` is the sender's. `vet` may raise to leave
    out a file.
    """
    found: dict[str, Skill] = {}
    warnings: list[str] = []
    for root, origin in _roots(workspace, project, env).items():
        for path in _skill_files(root, warnings):
            try:
                vet(path)
                skill = _load(workspace, path, origin, stamp_of(path))
            except (TandemError, OSError) as error:
                cause = f"{error.strerror}." if isinstance(error, OSError) else error
                if not (workspace.authority.workspace_only and isinstance(error, Forbidden)):
                    warnings.append(f"Skipped the skill {path}: {cause}")
                continue
            first = found.setdefault(skill.name.casefold(), skill)
            if (first.description, first.text) != (skill.description, skill.text):
                warnings.append(
                    f"Skipped the skill {path}: {first.path} has the same name. Rename one."
                )
    return list(found.values()), warnings


def _roots(workspace: Workspace, project: Project, env: Mapping[str, str]) -> dict[Path, Origin]:
    roots: dict[Path, Origin] = dict.fromkeys(project.approved_folders(SKILL_FOLDERS), "project")
    if not workspace.authority.workspace_only:
        roots[workspace.boundaries.skills] = "home"
        user = user_folder(env)
        roots.update((user / name, "user") for name in SKILL_FOLDERS)
    return roots


def _skill_files(root: Path, warnings: list[str]) -> Iterator[str]:
    """Yields each SKILL.md. A folder without one may group others."""
    pending = deque([(str(root), 0)])
    for _ in range(MAX_FOLDERS):
        folder, depth = pending.popleft()
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
            if depth and (own := [e.path for e in entries if e.name.lower() == "skill.md"]):
                yield own[0]
            elif depth < MAX_DEPTH:
                inner = (e for e in entries if e.name[0] != "." and (e.is_symlink() or e.is_dir()))
                pending += ((entry.path, depth + 1) for entry in inner)
        except NotADirectoryError:
            pass
        except OSError as error:
            if depth or not isinstance(error, FileNotFoundError):
                warnings.append(f"Skipped the skill folder {folder}: {error.strerror}.")
        if not pending:
            return
    warnings.append(f"Only the first {MAX_FOLDERS:,} folders of {root} are searched for skills.")


@lru_cache(maxsize=MAX_FOLDERS)
def _load(workspace: Workspace, path: str, origin: Origin, stamp: Stamp) -> Skill:
    return parse_skill(read_markdown(workspace, Path(path)), Path(path), origin)


def listing(skills: Sequence[Skill], max_bytes: int = LISTING_BYTES) -> str:
    """Returns the list for the model, or "".

    To fit, descriptions are cut first, and then the last skills go.
    """
    offered = [skill for skill in skills if skill.model_may_load]
    if not offered:
        return ""
    for chars in (MAX_DESCRIPTION_CHARS, 500, 250, 120, 60):
        rows = [_INTRO, *(_row(skill, chars) for skill in offered)]
        if len((text := "\n".join(rows)).encode()) <= max_bytes:
            return text
    note = "[{} more skills do not fit here. The person can load one with $name.]"
    room = max(0, max_bytes - len(note.format(len(offered))))
    kept = text.encode()[:room].decode(errors="ignore").split("\n")[:-1]
    return "\n".join((*kept, note.format(len(rows) - max(1, len(kept)))))


def _row(skill: Skill, chars: int) -> str:
    cut = skill.description[:chars] + "…" * (len(skill.description) > chars)
    return f"- {skill.name}: {cut} ({skill.path})"


def mentioned(text: str, skills: Sequence[Skill]) -> list[Skill]:
    """Returns the skills named as `$name`, in order.

    A name in capitals is a variable, unless the skill is spelled so.
    """
    if "$" not in text:
        return []
    by_name = {skill.name.casefold(): skill for skill in skills}
    found: dict[str, Skill] = {}
    for name in _MENTION.findall(CODE.sub(" ", text)):
        skill = by_name.get(name.casefold())
        if skill and (name == skill.name or not name.isupper()):
            found[skill.name] = skill
    return list(found.values())


def body(skill: Skill) -> str:
    folder = str(skill.path.parent)
    text = skill.text.replace("${CLAUDE_SKILL_DIR}", folder) or skill.description
    return f"Paths in this skill start at {folder}.\n\n{text}"


class TurnSkills(TurnPart):
    """Lists the skills to the model, and loads those that it reads or the sender names."""

    def __init__(self, turn: Turn, skills: Sequence[Skill]) -> None:
        self._turn = turn
        self._skills = skills
        self._sent: set[str] = set()

    def context(self) -> Mapping[str, str]:
        return {"skills": listing(self._skills)}

    async def before_step(self) -> None:
        """Sends the skills that the sender names as `$name`. Another agent's words name none."""
        words = (senders_own_text(each.text) for each in self._turn.state.sender_messages)
        for skill in mentioned("\n".join(words), self._skills):
            if skill.name not in self._sent:
                self._sent.add(skill.name)
                self._turn.tell("skill", body(skill))

    async def amend_output(self, call: CheckedCall, output: ToolOutput) -> ToolOutput:
        """Marks a listed skill that the model has read. The text of any other file is only data."""
        file = output.file
        if file is not None and await asyncio.to_thread(self._is_listed, file.path):
            return replace(output, result=ToolResult(text=marked("skill", file.text)))
        return output

    def _is_listed(self, real: Path) -> bool:
        listed = (skill for skill in self._skills if skill.model_may_load)
        return any(os.path.realpath(skill.path) == str(real) for skill in listed)


async def list_skills(caller: Caller, request: m.SkillList) -> m.Skills:
    data = []
    for cwd in request.cwds or ["."]:
        setup = await setup_near(caller, cwd)
        found, warnings = await asyncio.to_thread(
            find_skills, setup.workspace, setup.project, caller.env, setup.require_open_target
        )
        skills = [
            m.ListedSkill(
                name=each.name,
                description=each.description,
                path=str(each.path),
                scope="repo" if each.origin == "project" else "user",
            )
            for each in found
        ]
        errors = [m.Problem(path=setup.authority.workspace, message=each) for each in warnings]
        data.append(m.FolderSkills(cwd=cwd, skills=skills, errors=errors))
    return m.Skills(data=data)


class SkillsFeature(Feature):
    """Finds the skills of each turn. Another agent's task gets only the project's."""

    serves_tasks = True
    serves_subagents = True

    def handlers(self) -> list[Handler]:
        return [handles(m.SkillList, list_skills)]

    def load(self, setup: Setup, warnings: list[str]) -> list[Skill]:
        skills, problems = find_skills(
            setup.workspace, setup.project, setup.env, setup.require_open_target
        )
        warnings += problems
        return skills

    def join(self, thread: LiveThread, turn: Turn) -> TurnPart | None:
        skills = turn.setup.loaded[self]
        return TurnSkills(turn, skills) if skills else None

    async def commands(
        self, thread: LiveThread | None, setup: Setup, warnings: list[str]
    ) -> list[SlashCommand]:
        return [
            SlashCommand(
                skill.name,
                skill.description,
                str(skill.path),
                Template(body(skill), skill.argument_names).expand,
                skill.hint,
            )
            for skill in await asyncio.to_thread(self.load, setup, warnings)
            if skill.is_command
        ]

    async def list_extensions(self, setup: Setup, start: bool) -> Extensions:
        rows = [
            Extension(
                kind="skill",
                name=skill.name,
                source=str(skill.path),
                on=True,
                detail=skill.description,
            )
            for skill in setup.loaded[self]
        ]
        return Extensions(data=rows, warnings=[])
