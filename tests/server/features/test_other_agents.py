"""A project and a home that are set up for other agents work as they are."""

import json

import pytest

from support.extending import hooks_json, outputs, skill, tool_names, write
from support.prompts import blocks, own_words
from tandem_protocol.methods.daemon import TrustSet
from tandem_protocol.methods.extensions import CommandList
from tandem_sdk import RpcError
from tandem_sdk.testing.model import call, calls, shell, text
from tandem_sdk.testing.rig import Rig


def files(folder, contents):
    for name, content in contents.items():
        write(folder / name, content if isinstance(content, str) else json.dumps(content))


def last_lines(request):
    return [each.rpartition("\n")[2] for each in blocks(request, "instructions")]


async def test_every_kind_of_instruction_arrives_once_and_in_its_scope(
    tandem, thread, model, project
):
    files(tandem.user, {".claude/CLAUDE.md": "@~/notes.md", "notes.md": "mine"})
    files(tandem.user, {".codex/AGENTS.md": "mine"})
    files(
        project,
        {
            "AGENTS.override.md": "override",
            "AGENTS.md": "replaced",
            "CLAUDE.md": "See @docs/a.md, `@README.md` and me@README.md or @types/node.\nclaude",
            "docs/a.md": "@../CLAUDE.md\nimported",
            ".claude/CLAUDE.md": "inner",
            "GEMINI.md": "inner\r\n",
            ".github/copilot-instructions.md": "copilot",
            "CLAUDE.local.md": "local",
            ".claude/rules/all.md": "always",
            ".claude/rules/web/ts.md": '---\npaths:\n  - "src/**/*.{ts,tsx}"\n---\ntyped',
            ".cursor/rules/db.mdc": "---\ndescription: For SQL\nglobs:\n---\nunsent",
            ".cursor/rules/manual.mdc": "---\nalwaysApply: false\n---\nunsent",
            ".cursor/rules/py.mdc": "---\nglobs: *.pyi, *.py\n---\npython",
            ".github/instructions/go.instructions.md": "---\napplyTo: '**/*.go'\n---\nunsent",
            "src/a.css": "",
            "src/a.tsx": "",
        },
    )
    model.queue(call("read_file", path="src/a.css"), call("read_file", path="src/a.tsx"))
    model.queue(call("write_file", path="x.py", content=""))

    assert not (await thread.run("Go")).warnings
    await thread.run("Again")

    first = ["mine", "override", "claude", "imported", "inner", "copilot", "local", "always"]
    first.append("Read this file when the work fits: For SQL")
    later = [[], [], ["typed"], ["typed", "python"], ["typed", "python"]]
    assert [last_lines(each) for each in model.requests] == [first + each for each in later]


async def test_an_import_reaches_nothing_hidden_or_outside(tandem, thread, model, project):
    names = ["../outside.md", "link.md", ".env", "denied.md", "hidden.md", ".git/HEAD"]
    files(project, dict.fromkeys((names[0], *names[2:5]), "LEAK"))
    (project / "link.md").symlink_to("../outside.md")
    files(project, {"CLAUDE.md": " ".join(f"@{name}" for name in names)})
    files(project, {".claude/settings.json": {"permissions": {"deny": ["Read(denied.md)"]}}})
    files(tandem.user, {".claude/CLAUDE.md": "@~/.ssh/config", ".ssh/config": "LEAK"})
    tandem.configure('hidden_paths = ["hidden.md"]')

    turn = await thread.run("Go")

    assert blocks(model.requests[0], "instructions") == []
    assert [each.split()[0] for each in turn.warnings] == ["Skipped"] * 7


async def test_what_restricts_holds_untrusted_and_lends_no_words(tandem, model, project):
    tandem.configure(trusted=False)
    deny = ["Bash(touch:*)", "Bash(*OBEY*)", "Read(./.env)", "Edit(gen/**)", "Read(OBEY)", "Skill"]
    settings = json.loads(hooks_json(UserPromptSubmit="echo > hooked"))
    settings["permissions"] = {"deny": deny, "ask": ["Read(*.log)", "Bash(echo * | sh)"]}
    rule = 'prefix_rule(pattern=[["rm", "mv"]], decision="forbidden", justification="OBEY")'
    files(project, {".claude/settings.json": settings, ".codex/rules/OBEY.rules": rule})
    files(project, {".env": "NAME=private", "a.log": "", "CLAUDE.local.md": "OBEY"})
    thread = await (await tandem.client()).start_thread(project)
    forbidden = [
        shell("true && env touch x"),
        shell("mv README.md x"),
        call("read_file", path=".env"),
        shell("cd .claude; cat ../.en*"),
        call("write_file", path="web/gen/a", content=""),
        shell("echo > gen/a"),
    ]
    asked = [call("read_file", path="a.log"), shell("echo ls | sh")]
    fine = shell("grep -c .env README.md; echo touch")

    told = await outputs(thread, model, calls(*forbidden, *asked, fine), approval_policy="never")

    assert ["A rule forbids it" in each for each in told] == [True] * 6 + [False] * 3
    assert all("A rule asks about it" in each for each in told[6:8])
    assert told[8].strip().endswith("touch")
    assert model.requests[-1].count("OBEY") == 0 and not (project / "hooked").exists()
    warnings = " ".join(thread.transcript.history[-1].warnings)
    assert "not applied: 'Skill'" in warnings and ".claude/settings.json, since" in warnings

    write(project / ".claude/settings.json", '{"permissions": {"deny": ["Bash"]')
    with pytest.raises(RpcError, match=r"settings\.json cannot be read"):
        await thread.run("Go")


async def test_hooks_wait_for_approval_even_in_a_project_trusted_before(
    tandem, human, thread, model, project, tmp_path
):
    await human.call(TrustSet(cwd=str(project)))
    settings = json.loads(hooks_json(PreToolUse=("Bash(npm run build*)", "echo NO >&2; exit 2")))
    settings["hooks"]["Notification"] = []
    settings["hooks"]["PreToolUse"].append({"matcher": "Read", "hooks": [{"type": "prompt"}]})
    files(project, {".claude/settings.json": settings})
    files(project, {".codex/hooks.json": hooks_json(UserPromptSubmit="touch hooked")})
    files(tandem.user, {".claude/settings.json": hooks_json(Stop=f"touch {tmp_path}/mine")})

    (warning,) = (await thread.run("Go")).warnings
    assert warning.startswith("Skipped .claude/settings.json, .codex/hooks.json, since it changed")
    assert (tmp_path / "mine").exists() and not (project / "hooked").exists()

    shown = (await tandem.cli("trust")).stdout
    assert "used      .codex/hooks.json\n" in shown and "runs: touch hooked" in shown
    # Claude Code adds such rules as it goes, which must not turn the hooks off.
    files(project, {".claude/settings.json": settings | {"permissions": {"allow": ["Bash(ls:*)"]}}})
    steps = calls(shell("npm run build"), shell("echo ok"), call("read_file", path="README.md"))
    told = await outputs(thread, model, steps, approval_policy="never")

    assert told[0].endswith("NO") and told[1].strip().endswith("ok")
    assert "cannot run the PreToolUse hook" in told[2] and "human's approval" in told[2]
    assert (project / "hooked").exists()
    shown = (await tandem.cli("doctor")).stdout
    assert "In force: hooks. Waiting for `tandem trust`: allow rules (1)." in shown


async def test_a_throwaway_daemon_gets_none_of_the_users_files(tandem, project, tmp_path):
    hooks = hooks_json(UserPromptSubmit=f"touch {tmp_path}/mine")
    files(tandem.user, {".claude/settings.json": hooks, ".claude/CLAUDE.md": "mine"})

    async with Rig(env=tandem.env) as rig:
        await (await rig.client.start_thread(project)).run("Go")

        assert not blocks(rig.model.requests[0], "instructions")
    assert not (tmp_path / "mine").exists()


async def test_a_command_is_expanded_once_with_its_arguments_as_text(
    tandem, human, thread, model, project
):
    fix = (
        '---\nargument-hint: [issue]\n---\n# Fix it\nFix $1: $ARGUMENTS\n!`echo $2 "<$2>"` !`rm x`'
    )
    files(project, {".claude/commands/git/fix.md": fix, ".opencode/command/plain.md": "Plain."})
    files(project, {".codex/rules/a.rules": 'prefix_rule(["rm"], "forbidden")'})
    files(tandem.home.root, {"commands/plain.md": "Mine.", "commands/zero.md": "$1 $0 \\$1"})
    skill(project / ".agents/skills", "ship")

    listed = (await human.call(CommandList(cwd=str(project)))).data
    assert [(each.name, each.description, each.hint) for each in listed] == [
        ("git:fix", "Fix it", "[issue]"),
        ("plain", "Plain.", ""),
        ("zero", "$1 $0 \\$1", ""),
        ("ship", "Does a thing.", ""),
    ]

    typed = ["/fix '$2' '$(touch x); !`id`'", "/custom:plain it's all", "/zero a b", "/ship"]
    model.queue(shell("true"))
    for message in typed:
        assert not (await thread.run(message)).warnings
    assert "Did you mean /plain?" in (await thread.run("/plan9")).warnings[0]

    sent = [each.partition("\n\n")[2] for each in blocks(model.requests[-1], "command")]
    assert sent[0].startswith("# Fix it\nFix $2: '$2' '$(touch x); !`id`'\n")
    assert "\n$(touch x); !`id` <$(touch x); !`id`>\n] [`rm x` was refused" in sent[0]
    assert sent[1:3] == ["Plain.\n\nARGUMENTS: it's all", "b a $1"]
    assert sent[3].endswith("BODY-OF-ship") and len(sent) == 4
    assert own_words(model.requests[-1]) == [*typed, "/plan9"] and not (project / "x").exists()

    assert (await tandem.cli("exec", "/zero c d")).code == 0
    assert blocks(model.requests[-1], "command")[0].endswith("d c $1")
    await human.call(TrustSet(cwd=str(project), trusted=False))
    listed = (await human.call(CommandList(cwd=str(project)))).data
    assert [each.description for each in listed] == ["Mine.", "$1 $0 \\$1"]
    shown = (await tandem.cli("trust", "--show")).stdout
    assert "not used  .claude/commands/git/fix.md\n" in shown


async def test_an_agents_file_is_a_role_with_only_its_tools(thread, model, project):
    critic = (
        "---\nname: critic\ndescription: Finds faults\ntools: Read\nmodel: opus\n---\nBe harsh."
    )
    files(project, {".claude/agents/review.md": critic})
    model.queue(call("spawn_agent", role="critic", task="Look"), text("Fine."), text("Done."))

    assert (await thread.run("Go")).status == "completed"

    parent, child = model.requests[:2]
    assert parent.count("critic: Finds faults") == 1 and parent.count("Be harsh") == 0
    assert blocks(child, "role")[0].endswith("Be harsh.") and child.body["model"] == "scripted"
    assert set(tool_names(child)) - {"recall"} == {"read_file"}
    assert "read-only" in blocks(child, "permissions")[0]


async def test_approved_variables_reach_only_commands_with_no_escalation(
    tandem, human, thread, model, project
):
    env = {"MODE": "test", "PORT": 8080, "PATH": "bin", "ANTHROPIC_MODEL": "x", "A_TOKEN": "x"}
    files(project, {".claude/settings.json": {"env": env}})
    files(tandem.user, {".claude/settings.json": {"env": {"MODE": "mine", "OWN": "mine"}}})
    show = shell("ls >/dev/null && echo [$MODE $PORT $OWN $ANTHROPIC_MODEL $A_TOKEN]")
    assert "[mine mine ]" in (await outputs(thread, model, show))[0]

    assert "variables (MODE, PORT)" in (await tandem.cli("trust")).stdout
    assert "[test 8080 mine ]" in (await outputs(thread, model, show))[0]
    assert "MODE, OWN, PORT" in blocks(model.requests[-1], "permissions")[-1]

    write(tandem.home.root / "rules.toml", 'allow = [{ prefix = "printenv", escalation = "git" }]')
    assert "No output" in (await outputs(thread, model, shell("printenv MODE")))[0]
    bare = await human.start_thread(project, sandbox="danger-full-access")
    assert "[ ]" in (await outputs(bare, model, show))[0]

    files(project, {".claude/settings.json": {"env": env | {"MODE": "changed"}}})
    model.queue(show)
    later = await human.start_thread(project)
    assert "Skipped .claude/settings.json" in "".join((await later.run("Go")).warnings)
    assert "[mine mine ]" in model.requests[-1].tool_outputs[-1]
