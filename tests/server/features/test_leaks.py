"""Rules and masks hold on the less travelled ways to a file, a tool, a port or a client."""

import json
import os
import socket

from support.extending import ODD_SERVER, hooks_json, outputs, server_table, write
from support.watching import git, refused, until
from tandem_protocol.approvals import ApprovalRequest
from tandem_protocol.errors import ErrorCode
from tandem_protocol.events import ProcessesChanged
from tandem_protocol.home import Home
from tandem_protocol.methods.codex import CommandExec
from tandem_protocol.methods.daemon import TrustSet
from tandem_protocol.methods.threads import PortList, ThreadSettingsUpdate
from tandem_protocol.methods.worktrees import WorktreeApply, WorktreeCreate, WorktreeDiff
from tandem_sdk.testing.model import call, calls, shell, text

TOKEN = "q7Lm2vXw9Rt4Zp8Kc3Nb"
FORBIDDEN = "A rule forbids it"


def deny(project, *rules):
    write(project / ".claude/settings.json", json.dumps({"permissions": {"deny": rules}}))


async def test_a_rule_holds_for_every_name_of_a_file(thread, model, project):
    deny(project, "Edit(./gen/**)", "Read(./private.txt)")
    os.link(write(project / "gen/a", "old\n"), project / "b")
    write(project / "private.txt", "LEAK")
    os.symlink(write(project / "gen/c", "old\n"), project / "c")
    edit = {"old_text": "old", "new_text": "new"}

    told = await outputs(
        thread,
        model,
        calls(
            shell(f"ln -s {project}/private.txt {project}/gen/c $TMPDIR"),
            call("edit_file", path="b", **edit),
            call("edit_file", path="$TMPDIR/c", **edit),
            call("read_file", path="$TMPDIR/private.txt"),
        ),
    )

    assert [FORBIDDEN in each for each in told] == [False, True, True, True]


async def test_a_hook_sees_where_a_link_in_the_temp_folder_leads(human, thread, model, project):
    guard = hooks_json(PreToolUse=("Read", "! grep -q README || { echo NO >&2; exit 2; }"))
    write(project / ".tandem/hooks.json", guard)
    await human.call(TrustSet(cwd=str(project)))
    steps = calls(shell("ln -s $PWD/README.md $TMPDIR/a"), call("read_file", path="$TMPDIR/a"))
    assert (await outputs(thread, model, steps))[1].endswith("NO")


async def test_a_worker_cannot_read_a_denied_file_of_its_origin(thread, model, project):
    deny(project, "Read(./private.txt)")
    path = write(project / "private.txt", "LEAK")
    model.queue(call("spawn_agent", role="worker", task="Look"), call("read_file", path=str(path)))
    await thread.run("Go")
    assert FORBIDDEN in model.requests[2].tool_outputs[0]


async def test_the_secrets_of_a_denied_file_are_masked(thread, model, project):
    deny(project, "Read(./config/**)", "Read(*.txt)")
    write(project / "config/prod.yml", f"port: 3000\napi_token: {TOKEN}\n")
    write(project / "config/load.js", "const token = readFromVault\n")
    write(project / "deep/stripe.txt", f"{TOKEN[::-1]}\n")
    write(project / "sent.log", f"{TOKEN}, {TOKEN[::-1]}, 3000, readFromVault\n")

    (found,) = await outputs(thread, model, shell("cat sent.log"))

    assert "[secret:api_token], [secret:stripe.txt], 3000, readFromVault" in found


async def test_a_rule_about_a_domain_holds_however_the_url_is_spelled(
    tandem, thread, model, project
):
    tandem.configure('web.allow = ["localhost"]')
    deny(project, "WebFetch(domain:*.invalid)", "WebFetch(domain:localhost)")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        hosts = ["localhost", "LocalHost.", "ｌocalhost", "localhost。", "a.invalid", "127.1"]
        fetches = (call("web_fetch", url=f"http://{host}:{port}/") for host in hosts)
        model.queue(calls(*fetches))
        turn = await thread.start_turn("Go")
        question = await until(thread, ApprovalRequest)
        assert "127.1" in question.reason
        await thread.answer(question, "decline")
        await thread.finish(turn.id)

    assert [FORBIDDEN in each for each in model.requests[-1].tool_outputs] == [True] * 5 + [False]


async def test_a_worktrees_diff_and_codexs_commands_are_masked(human, project):
    write(project / ".env", f"API_TOKEN={TOKEN}\n")
    made = (await human.call(WorktreeCreate(cwd=str(project)))).worktree
    write(project / made.path / "log.txt", f"sent {TOKEN}\n")
    write(project / made.path / ".env.local", f"NEW_TOKEN={TOKEN[::-1]}\n")

    diff = (await human.call(WorktreeDiff(name=made.name))).diff
    both = ["sh", "-c", "cat .env; cat .env >&2"]
    ran = await human.call(CommandExec(command=both, cwd=str(project)))

    assert "+sent [secret:API_TOKEN]" in diff and "+NEW_TOKEN=[secret:NEW_TOKEN]" in diff
    assert ran.stdout.strip() == ran.stderr.strip() == "API_TOKEN=[secret:API_TOKEN]"


async def test_applying_a_worktree_leaves_the_origins_hooks_alone(human, project):
    check = write(project / "scripts/check", "mine\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "Check")
    (project / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    made = (await human.call(WorktreeCreate(cwd=str(project)))).worktree
    write(project / made.path / "scripts/check", "planted\n")

    applied = await human.call(WorktreeApply(name=made.name))

    assert (check.read_text(), applied.skipped) == ("mine\n", ["scripts/check"])


async def test_a_subagents_question_masks_all_that_it_did_not_write(thread, model, project):
    written = TOKEN[::-1]
    write(project / ".env", f"API_TOKEN={TOKEN}\nOTHER_TOKEN={written}\n")
    write(project / "log.txt", f"sent {TOKEN}\n")
    git(project, "add", "log.txt")
    git(project, "commit", "-m", "Log")
    patch = f"*** Begin Patch\n*** Delete File: log.txt\n*** Add File: a\n+{written}\n*** End Patch"
    model.queue(call("spawn_agent", role="worker", task="Go"), call("apply_patch", input=patch))
    model.queue(text("No."))
    turn = await thread.start_turn("Delegate", approval_policy="untrusted")
    while not (question := await until(thread, ApprovalRequest)).subagent:
        await thread.answer(question, "accept")
    await thread.answer(question, "decline")
    await thread.finish(turn.id)

    assert "sent [secret:API_TOKEN]" in question.command and written in question.command


async def test_plan_mode_runs_no_tool_of_a_server(tandem, thread, model):
    tandem.configure(server_table("odd", [*ODD_SERVER, "plain"], auto_approve=True, required=True))
    (planned,) = await outputs(thread, model, call("mcp__odd__big", size=3), planning=True)
    (ran,) = await outputs(thread, model, call("mcp__odd__big", size=3))
    assert planned.startswith("Refused, and nothing ran") and not ran.startswith("Refused")


async def test_a_scripts_turn_forwards_no_port_that_a_person_did_not_choose(
    tandem, human, model, project
):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    thread = await (await tandem.guest("script")).start_thread(project)
    listen = f"import socket; s = socket.create_server(('127.0.0.1', {port})); s.accept()"
    step = shell(f'python -c "{listen}"', yield_time_ms=0)
    await outputs(thread, model, step, config={"sandbox_workspace_write.forward_ports": [port]})

    await until(thread, ProcessesChanged)
    (listed,) = (await human.call(PortList(thread_id=thread.id))).data

    assert (listed.port, listed.host_port) == (port, None)


async def test_an_argument_is_no_syntax_inside_a_substitution(thread, model, project):
    write(project / ".claude/commands/log.md", '!`echo "$(echo $1)"`')

    hostile = await thread.run("/log '$(touch ran)'")
    plain = await thread.run("/log fine")

    assert not (project / "ran").exists() and "cannot be quoted" in hostile.error.message
    assert plain.status == "completed"


def test_the_home_lies_in_the_given_users_folder(tmp_path):
    env = {"HOME": str(tmp_path)}
    assert Home.from_env(env).root == tmp_path / ".tandem"
    assert Home.from_env(env | {"TANDEM_HOME": "~/other"}).root == tmp_path / "other"


async def test_a_real_value_that_lands_where_git_would_commit_it_is_warned_of(
    thread, model, project
):
    write(project / ".gitignore", ".env\n*.local\n")
    write(project / ".env", f"API_TOKEN={TOKEN}\n")
    write(project / "old.txt", f"a {TOKEN}\n")
    copy = shell("cp .env .env.example; cp .env .env.local; sed -i.local s/^a/b/ old.txt")
    model.queue(copy, call("edit_file", path=".env", old_text="API_", new_text="X=1\nAPI_"))

    (warning,) = (await thread.run("Make a template")).warnings

    assert "API_TOKEN is now in .env.example," in warning and TOKEN not in warning
    assert not (await thread.run("Commit everything")).warnings
    assert model.requests[-1].count("API_TOKEN is now in .env.example,") == 1


async def test_an_agent_gets_no_turn_in_the_home_folder(tandem, human, thread, model):
    agent = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)
    await human.call(ThreadSettingsUpdate(thread_id=thread.id, cwd=str(tandem.user)))
    await refused(agent.run("Read it all"), ErrorCode.FORBIDDEN, "holds your whole home")
    assert not model.requests
