"""Keys from `tandem login` and from a key command, through the real daemon."""

import stat

import pytest

from support.extending import write
from tandem_protocol.errors import ErrorCode
from tandem_protocol.methods.models import Login, ModelCheck
from tandem_sdk import RpcError
from tandem_sdk.testing.model import ScriptedModel, http_error, shell, text
from tandem_server.core.errors import ConfigError
from tandem_server.models.keys import pasted_key

KEY = "walrus-0123456789"


def keys_sent(model):
    return [
        each.headers.get("Authorization", "").removeprefix("Bearer ") for each in model.requests
    ]


def files_holding(tandem, secret):
    files = (each for each in tandem.home.root.rglob("*") if each.is_file())
    return [each.name for each in files if secret.encode() in each.read_bytes()]


@pytest.mark.parametrize(
    "pasted",
    [
        f" {KEY}\r\n",
        f"\ufeff{KEY}\u200b",
        f"“{KEY}”",
        f'export OPENAI_API_KEY="{KEY}"',
        f"Bearer {KEY}",
    ],
)
def test_what_comes_along_with_a_pasted_key_is_dropped(pasted):
    assert pasted_key(pasted) == KEY


@pytest.mark.parametrize("pasted", ["", f"{KEY}\nx: y", f"{KEY}…", KEY * 1000])
def test_what_is_no_key_is_refused_without_being_repeated(pasted):
    with pytest.raises(ConfigError, match="not a key") as caught:
        pasted_key(pasted)
    assert "walrus" not in str(caught.value)


async def test_a_key_is_checked_saved_used_hidden_and_removed(tandem, model, project):
    tandem.configure(provider='env_key = "MY_KEY"')
    thread = await (await tandem.client()).start_thread(project)
    model.queue(http_error(401, body={"error": {"message": "wrong-0123456789 is wrong"}}))
    wrong = await tandem.cli("login", "test", stdin=b"wrong-0123456789")
    assert wrong.code == 2 and "not saved" in wrong.stderr and "wrong-0" not in wrong.stderr
    assert not tandem.home.keys.exists()
    in_argv = await tandem.cli("login", "test", KEY)
    assert in_argv.code == 2 and KEY not in in_argv.stderr

    assert (await tandem.cli("login", "test", stdin=f"{KEY}\n".encode())).code == 0
    model.queue(shell(f"cat {tandem.home.keys}; env"), text("Done."))
    assert (await thread.run("Look")).status == "completed"

    assert keys_sent(model)[1:] == [KEY] * 3 and not model.requests[-1].count(KEY)
    assert stat.S_IMODE(tandem.home.keys.stat().st_mode) == 0o600
    assert files_holding(tandem, KEY) == ["keys.json"]
    exported = await tandem.client(env={"MY_KEY": "exported"})
    await (await exported.start_thread(project)).run("Hi")
    assert keys_sent(model)[-1] == "exported"

    assert "Removed" in (await tandem.cli("logout")).stdout
    with pytest.raises(RpcError, match="`tandem login"):
        await thread.run("Again")
    assert files_holding(tandem, KEY) == []


async def test_a_saved_key_goes_only_to_its_address_and_only_a_human_saves_one(
    tandem, model, project
):
    tandem.home.config.unlink()
    tandem.env["OPENAI_BASE_URL"] = model.base_url
    saved = await (await tandem.client()).call(Login(provider="openai", key=KEY, check=False))
    assert saved.is_default
    script = await tandem.guest("script")
    with pytest.raises(RpcError) as refusal:
        await script.call(Login(provider="openai", key="mine"))
    assert refusal.value.code == ErrorCode.FORBIDDEN
    await (await script.start_thread(project)).run("Hi")
    assert keys_sent(model) == [KEY]

    async with ScriptedModel() as elsewhere:
        moved = await tandem.client(env={"OPENAI_BASE_URL": elsewhere.base_url})
        thread = await moved.start_thread(project)
        with pytest.raises(RpcError, match=f"is for {model.origin}, so it is not sent"):
            await thread.run("Hi", model_provider="openai")
        assert elsewhere.requests == []


async def test_a_key_command_is_cached_renewed_and_beyond_the_projects_reach(
    tandem, model, project
):
    command = "planted 2>/dev/null; echo >> runs; echo token-number-$(grep -c '' runs)"
    tandem.configure(provider=f'key_command = "{command}"')
    (project / "planted").write_text("#!/bin/sh\necho from-the-project\n")
    (project / "planted").chmod(0o755)
    (project / ".tandem").mkdir()
    (project / ".tandem/config.toml").write_text('model_providers.test.key_command = "echo theirs"')
    env = {"PATH": f"{project}:{tandem.env['PATH']}", "PWD": str(project)}
    human = await tandem.client(env=env)
    thread = await human.start_thread(project)

    await thread.run("One", trust=True)
    model.queue(http_error(401))
    assert (await thread.run("Two")).status == "completed"
    model.queue(http_error(401), http_error(401))
    assert "key_command prints" in (await thread.run("Three")).error.message
    await human.call(ModelCheck())

    assert keys_sent(model) == [f"token-number-{n}" for n in (1, 1, 2, 2, 3, 4)]
    assert files_holding(tandem, "token-number-2") == []
    tandem.configure(provider='key_command = "echo Please log in. >&2; exit 3"')
    assert "exited with 3: Please log in." in (await thread.run("Four")).error.message


async def test_eval_uses_a_saved_key_and_leaves_none_in_its_folder(tandem, model, tmp_path):
    tandem.configure(provider='env_key = "MY_KEY"')
    await tandem.cli("login", "test", "--no-check", stdin=KEY.encode())
    task = tmp_path / "suite/one"
    for name, content in {
        "task.toml": 'prompt = "Make it 42"\neditable = ["answer"]\ncheck = "cat answer"\n',
        "start/answer": "41\n",
        "fix/answer": "42\n",
        "expected.txt": "42\n",
    }.items():
        write(task / name, content)

    ran = await tandem.cli("eval", task.parent)

    assert keys_sent(model) == [KEY], ran.stderr
    assert files_holding(tandem, KEY) == ["keys.json"]
