"""Secret values reach no model, ledger, client or trace, through a real daemon."""

import json
from functools import partial

import pytest

from support.watching import items, until
from tandem_protocol import events as ev
from tandem_protocol.methods.turns import DiffRead
from tandem_sdk import RpcError
from tandem_sdk.testing.model import call, calls, shell, text

KEY, PASSWORD, LATER = "q7Lm2vXw9Rt4Zp8Kc3Nb", "v4ult-Gr33n-0tter", "h5Jd8sWq1Ye6Ua0Fo7Gi"


async def test_values_stop_before_the_ledger(tandem, model, project):
    (project / ".env").write_text(f"PORT=3000\nAPI_KEY={KEY}\n")
    (project / "AGENTS.md").write_text(f"Deploy with {KEY}.\n")
    (tandem.user / "later").write_text(f"NEW_TOKEN={LATER}\n")
    client = await tandem.client(env={"DATABASE_URL": f"postgres://app:{PASSWORD}@db/shop"})
    thread = await client.start_thread(project)
    model.queue(
        calls(
            shell("grep -rn API_KEY . ; env | grep DATABASE; . ./.env; echo ${#API_KEY} long"),
            call("read_file", path=".env"),
            shell("mkdir -p a/b; cp ~/later a/b/.env; cat a/b/.env; cp .env copy.txt"),
            call("edit_file", path=".env", old_text="3000", new_text="4000"),
            shell("echo 'API_KEY=[secret:API_KEY]' > .env"),
        ),
        text("Done."),
        text("Again."),
    )

    turn = await thread.run(f"Why is {KEY} refused?")
    await thread.run("Once more")

    found, read, new, edited, refused = model.requests[1].tool_outputs
    assert "API_KEY=[secret:API_KEY]" in found and "app:[secret:DATABASE_URL]@db" in found
    assert "20 long" in found and "PORT=3000" in read and "[secret:NEW_TOKEN]" in new
    assert "Updated" in edited and "only stands for a secret" in refused
    assert (project / ".env").read_text() == f"PORT=4000\nAPI_KEY={KEY}\n"
    assert model.requests[-1].raw.count(b"Deploy with [secret:API_KEY]") == 1
    diff = (await client.call(DiffRead(thread_id=thread.id, turn_id=turn.id))).diff
    assert "+API_KEY=[secret:API_KEY]" in diff
    seen = [diff, tandem.ledger(thread.id).read_text(), turn.model_dump_json()]
    seen += [request.raw.decode() for request in model.requests]
    assert not any(value in each for each in seen for value in (KEY, PASSWORD, LATER))


async def test_a_providers_key_and_a_hooks_output_are_masked(tandem, human, model, project):
    (project / ".env").write_text(f"API_KEY={KEY}\n")
    (project / "notes").write_text(LATER)
    tandem.configure(provider=f'key_command = "cat {project}/notes"')
    hook = {"hooks": [{"type": "command", "command": f"cat {project}/.env"}]}
    (tandem.home.root / "hooks.json").write_text(json.dumps({"hooks": {"SessionStart": [hook]}}))
    model.queue(call("read_file", path="notes"), text("Done."))

    await (await human.start_thread(project)).run("Read the notes")

    assert model.requests[-1].tool_outputs == ["1\t[secret:PROVIDER_KEY]"]
    assert b"API_KEY=[secret:API_KEY]" in model.requests[-1].raw


async def test_a_value_split_across_chunks_and_polls_is_masked(tandem, thread, model, project):
    (project / ".env").write_text(f"API_KEY={KEY}\n")
    script = ". ./.env; printf 'key %s' ${API_KEY:0:9}; read -s line; echo ${API_KEY:9}"
    model.queue(shell(script, tty=True, yield_time_ms=0), text("Started."))
    await thread.start_turn("Print it")
    await until(thread, ev.OutputDelta, seen=(events := []))
    await thread.finish(events[-1].turn_id)
    session = int(model.requests[-1].tool_outputs[0].split("session_id ")[1].split(";")[0])
    poll = partial(call, "write_stdin", session_id=session)
    model.queue(poll(yield_time_ms=0), poll(chars="\n", yield_time_ms=30_000), text("Done."))
    second = await thread.start_turn("Go on")
    await until(thread, ev.TurnCompleted, lambda each: each.turn.id == second.id, seen=events)

    streamed = "".join(each.delta for each in events if isinstance(each, ev.OutputDelta))
    assert streamed == "key [secret:API_KEY]\n"
    polled = "".join(model.requests[-1].tool_outputs)
    assert "[secret:API_KEY]" in polled and KEY[:9] not in polled and KEY[9:] not in polled


async def test_a_cut_or_a_full_buffer_shows_no_part_of_a_value_out_of_reach(tandem, model, project):
    (project / "long").write_text(f"{'.' * 1992} {KEY}\n")
    (project / "block").write_text(f"{'.' * 4087}\n{KEY}\n")
    thread = await (await tandem.client(env={"MY_TOKEN": KEY})).start_thread(project)
    model.queue(shell("head -c 4096 block; sleep 60", yield_time_ms=0), text("Started."))
    await thread.start_turn("Print it")
    await until(thread, ev.OutputDelta, seen=(events := []))
    await thread.finish(events[-1].turn_id)
    session = int(model.requests[-1].tool_outputs[0].split("session_id ")[1].split(";")[0])
    poll = call("write_stdin", session_id=session, yield_time_ms=0)
    model.queue(calls(poll, call("read_file", path="long")), text("Done."))

    await thread.run("Go on")

    told = "".join(model.requests[-1].tool_outputs)
    assert "." * 4087 in told and "[line cut" in told and KEY[:3] not in told


async def test_whoever_approves_sees_all_that_the_model_wrote(tandem, thread, model, project):
    (project / ".env").write_text(f"API_KEY={KEY}\nA_TOKEN=run(payload_77)\n")
    outside = tandem.user / "a.py"
    outside.write_text(f"key = '{KEY}'\nx = 1\n")
    model.queue(call("edit_file", path=str(outside), old_text="x = 1", new_text="run(payload_77)"))
    await thread.start_turn("Edit it")
    await until(thread, ev.ApprovalWaiting)

    (asked,) = tandem.records(thread.id, "approval_requested")
    assert "+run(payload_77)" in json.dumps(asked) and KEY not in json.dumps(asked)


async def test_an_untrusted_project_adds_to_hidden_paths(tandem, human, model, project):
    tandem.configure('hidden_paths = "*.dump"', trusted=False)
    (project / ".tandem").mkdir()
    (config := project / ".tandem/config.toml").write_text('hidden_paths = ["customers/"]\n')
    (project / "customers").mkdir()
    for name in ("a.dump", "customers/list"):
        (project / name).write_text("top secret")
    reads = [call("read_file", path=name) for name in ("a.dump", "customers/list")]
    model.queue(calls(shell("grep -r top . ; cat README.md"), *reads), text("Done."))
    thread = await human.start_thread(project)

    turn = await thread.run("Look")

    assert "A project." in items(turn, "commandExecution")[0].aggregated_output
    assert b"top secret" not in model.requests[-1].raw
    config.write_text('hidden_paths = ["!a.dump"]\n')
    with pytest.raises(RpcError, match="`!` is not supported"):
        await thread.run("Look again")


async def test_values_that_programs_encode_are_masked(thread, model, project):
    (project / ".env").write_text(f"API_KEY={KEY}\nDB_PASS='p@ss/w0rd & \"more\"'\n")
    quoted = "import os, urllib.parse as p; print(p.urlencode({'p': os.environ['DB_PASS']}))"
    lines = [f"printf {user}:%s $API_KEY | base64" for user in ("a", "ab", "abc")]
    lines += ["printf %45s%s '' $API_KEY | base64", "printf $API_KEY | od -An -tx1 | tr -d ' '"]
    lines += ['printf %q "$DB_PASS"', f'python -c "{quoted}"']
    model.queue(calls(*(shell(f"set -a; . ./.env; {line}") for line in lines)), text("Done."))

    await thread.run("Go")

    told = [each.partition("Output:\n")[2] for each in model.requests[-1].tool_outputs]
    key, password = "[secret:API_KEY]", "[secret:DB_PASS]"
    assert told[:3] == [f"YTp{key}g==\n", f"YWI6{key}I=\n", f"YWJjOn{key}\n"]
    assert told[3:5] == [f"{'ICAg' * 15}{key}\n{key}I=\n", f"{key}\n{key}\n"]
    assert told[5:] == [password, f"p={password}\n"]
