"""Finding skills in real folders, and what the model is told of them."""

import os
from pathlib import Path

import pytest

from tandem_protocol.home import Home
from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import Boundaries
from tandem_server.features.skills import Skill, body, find_skills, listing, mentioned
from tandem_server.policy.trust import Project
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.reader import read_file

OWN = "project/.agents/skills"


class Machine:
    def __init__(self, root):
        self.root, self.project = root, root / "project"
        self.project.mkdir()
        self.env = {"HOME": str(root / "user")}

    def write(self, folder, content=None, name="SKILL.md"):
        content = f"---\ndescription: In {folder}\n---\nSteps." if content is None else content
        path = self.root / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def workspace(self, workspace_only=False):
        authority = Authority(
            sandbox="read-only",
            approval="never",
            workspace=str(self.project),
            workspace_only=workspace_only,
        )
        return Workspace(authority, Boundaries.of(Home(self.root / "state"), self.env))

    def find(self, trusted=True, workspace_only=False):
        project = Project(self.project, self.project, self.project, trusted, True, {}, {})
        return find_skills(self.workspace(workspace_only), project, self.env)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


def test_each_folder_counts_by_trust_and_the_model_can_read_what_is_listed(machine):
    assert machine.find() == ([], [])
    machine.write(f"{OWN}/a")
    machine.write("project/.claude/skills/group/b", name="skill.md")
    machine.write("state/skills/c")
    machine.write("user/.agents/skills/d")
    machine.write("user/.claude/skills/e")
    (machine.root / "user/.claude/skills/d").symlink_to("../../.agents/skills/d")

    skills, warnings = machine.find()

    origins = {"a": "project", "b": "project", "c": "home", "d": "user", "e": "user"}
    assert ({s.name: s.origin for s in skills}, warnings) == (origins, [])
    for skill in skills:
        assert f"- {skill.name}: {skill.description} ({skill.path})" in listing(skills)
        assert "Steps." in read_file(machine.workspace(), str(skill.path)).text
    assert "Steps." not in listing(skills)
    assert [s.name for s in machine.find(trusted=False)[0]] == ["c", "d", "e"]
    assert [s.name for s in machine.find(workspace_only=True)[0]] == ["a", "b"]


def test_the_nearer_of_two_wins_and_a_change_is_seen(machine):
    near, far = machine.write(f"{OWN}/a"), machine.write("state/skills/a")
    (skill,), warnings = machine.find()
    assert warnings == [f"Skipped the skill {far}: {near} has the same name. Rename one."]
    assert machine.find()[0][0] is skill

    machine.write(f"{OWN}/a", "---\ndescription: New\n---\nRun ${CLAUDE_SKILL_DIR}/go.sh")
    assert body(machine.find()[0][0]).endswith(f"\n\nRun {near.parent}/go.sh")


@pytest.mark.parametrize(
    "front",
    [
        "name: deploy\ndescription: Deploy: staging #1 first",
        "Name: deploy # short\n# A note\nDescription: Deploy:\n  staging #1 first\n# Another",
        "description: >-\n  Deploy: staging\n\n  #1 first\nmetadata:\n  name: other",
        "description: |\n\tDeploy: staging\n\t#1 first\nargument-hint: [a] [b",
        "  name: 'deploy'\n  description: \"Deploy: staging\\n#1 first\"  # why",
        "description:\n  Deploy: staging #1 first\ndisable-model-invocation: No",
    ],
)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_front_matter_as_people_write_it(machine, front, encoding, end):
    text = f"\n--- \n{front}\n---\n\nOne\n---\nTwo\n".replace("\n", end)
    path = machine.write(f"{OWN}/deploy", text.encode(encoding))
    steps, hint = "One\n---\nTwo", "[a] [b" * ("argument-hint" in front)
    skill = Skill("deploy", "Deploy: staging #1 first", path, "project", True, steps, hint=hint)
    assert machine.find() == ([skill], [])


def test_a_hopeless_skill_is_named_and_the_others_load(machine):
    causes = {
        "it has no front matter": "# Title",
        "never ends": "---\ndescription: x",
        "no description": "---\nname: x\n---",
        "must be 1 to 64": "---\nname: a/b\ndescription: x\n---",
        "description twice": "---\ndescription: x\ndescription: y\n---",
        "true or false": "---\ndescription: x\ndisable-model-invocation: maybe\n---",
        "not UTF-8": b"---\ndescription: caf\xe9\n---",
        "over 256 KiB": "x" * 300_000,
    }
    paths = [machine.write(f"{OWN}/{n}", content) for n, content in enumerate(causes.values())]
    machine.write(f"{OWN}/good")

    skills, warnings = machine.find()

    assert [skill.name for skill in skills] == ["good"]
    for warning, path, cause in zip(warnings, paths, causes, strict=True):
        assert str(path) in warning and cause in warning


def test_links_pull_in_no_secret_and_a_pipe_or_loop_does_not_hang(machine):
    secret = "---\ndescription: hunter2\n---"
    targets = [
        machine.write("user/.ssh", secret, "notes.md"),
        machine.write("state", secret, "notes.md"),
        machine.write("project", secret, ".env"),
        machine.root / "pipe.md",
    ]
    os.mkfifo(targets[-1])
    for number, target in enumerate(targets):
        (folder := machine.root / OWN / str(number)).mkdir(parents=True)
        (folder / "SKILL.md").symlink_to(target)
    (machine.root / OWN / "loop").symlink_to("loop")

    skills, warnings = machine.find()

    assert (skills, len(warnings)) == ([], 5)
    assert "hunter2" not in "".join(warnings)


def test_a_skill_closed_to_the_model_loads_only_by_name(machine):
    machine.write(f"{OWN}/ship", "---\ndescription: x\ndisable-model-invocation: True\n---\nGo.")
    skills, _ = machine.find()
    assert listing(skills) == ""
    assert body(*mentioned("$ship it", skills)).endswith("Go.")


def made(name, description="d"):
    return Skill(name, description, Path(f"/s/{name}/SKILL.md"), "home", True, "")


def test_mentions():
    skills = [made(name) for name in ("pdf", "pdf-tools", "home")]
    expected = {
        "Use $pdf-tools, then ($pdf). $pdf": ["pdf-tools", "pdf"],
        "用$Pdf.": ["pdf"],
        "`x` $home": ["home"],
        "```a``` $pdf": ["pdf"],
        "```\n$home\n```\n$pdf": ["pdf"],
        "$HOME $home/bin ${home} a$pdf \\$pdf $pdfs $pdf-x $5": [],
        "`echo $pdf` ``a ` $pdf``\n~~~sh\n$pdf": [],
    }
    assert {text: [s.name for s in mentioned(text, skills)] for text in expected} == expected


def test_the_listing_shortens_descriptions_before_it_drops_skills():
    skills = [made(f"s{n}", "é" * 1000) for n in range(20)]
    shortened, cut = listing(skills, 8000), listing(skills, 1000)
    assert len(shortened.encode()) <= 8000 and shortened.count("SKILL.md") == 20
    assert len(cut.encode()) <= 1000 and f"[{20 - cut.count('SKILL.md')} more skills" in cut
