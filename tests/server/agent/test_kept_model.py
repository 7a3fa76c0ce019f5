"""A thread stays with its provider and model until somebody chooses otherwise for it."""

import pytest

from tandem_protocol.methods.threads import ThreadSettingsUpdate
from tandem_sdk.testing.model import http_error

OTHER = 'model_providers.other = {{ base_url = "{}", wire_api = "chat" }}\n'


@pytest.fixture
def change_default(tandem, model):
    def change(keep_old=True):
        tandem.configure(OTHER.format(model.base_url))
        text = tandem.home.config.read_text().replace('"scripted"', '"new"')
        text = text.replace('"test"', '"other"')
        tandem.home.config.write_text(text if keep_old else text.replace(".test]", ".third]"))

    return change


def sent(model):
    return [(r.body["model"], "other" if "messages" in r.body else "test") for r in model.requests]


async def test_a_changed_default_is_only_for_new_threads(tandem, model, change_default):
    await tandem.cli("exec", "One")
    change_default()
    await tandem.kill()
    kept = await tandem.cli("exec", "--last", "Two")
    await tandem.cli("exec", "--last", "-m", "small", "Only the model")
    await tandem.cli("exec", "--last", "-c", "model_provider=other", "For one run")
    await tandem.cli("exec", "--last", "Back")
    await tandem.cli("exec", "New")

    old, new = ("scripted", "test"), ("new", "other")
    assert sent(model) == [old, old, ("small", "test"), new, old, new]
    assert "model scripted at test" in kept.stderr


async def test_a_provider_that_is_gone_is_an_error_until_another_is_chosen(
    tandem, human, thread, model, change_default
):
    await thread.run("One")
    change_default(keep_old=False)
    failed = await tandem.cli("exec", "--last", "Two")
    assert failed.code and "This thread has been using test" in failed.stderr
    assert "/model" in failed.stderr and len(model.requests) == 1

    await human.call(ThreadSettingsUpdate(thread_id=thread.id, model_provider="other"))
    await thread.run("Three")
    assert sent(model)[1:] == [("new", "other")]


async def test_a_model_that_never_answered_is_not_kept(thread, model, change_default):
    model.queue(http_error(404))
    assert (await thread.run("One")).status == "failed"
    change_default()
    await thread.run("Two")
    assert sent(model)[1:] == [("new", "other")]


async def test_a_thread_that_began_on_another_provider_does_not_go_to_the_default(
    tandem, thread, model
):
    tandem.configure(OTHER.format(model.base_url))
    await thread.run("One", model="own", model_provider="other")
    await thread.run("Two")
    assert sent(model) == [("own", "other")] * 2


async def test_a_new_key_does_not_move_a_thread_whose_provider_was_detected(tandem, model):
    tandem.home.config.write_text(
        f'model_providers.groq = {{ base_url = "{model.base_url}", wire_api = "responses" }}\n'
        f'model_providers.openai = {{ base_url = "{model.base_url}", wire_api = "chat" }}\n'
    )
    keys = {"GROQ_API_KEY": "first-key"}
    await tandem.cli("exec", "One", env=keys)
    keys["OPENAI_API_KEY"] = "second-key"
    kept = await tandem.cli("exec", "--last", "Two", env=keys)
    new = await tandem.cli("exec", "New", env=keys)
    assert "at groq" in kept.stderr and "at openai" in new.stderr
    assert ["messages" in each.body for each in model.requests] == [False, False, True]


@pytest.fixture
async def script(tandem, model):
    """Makes a token's client with these keys, on a daemon that detects its provider."""
    tandem.home.config.write_text(
        f'model_providers.xai = {{ base_url = "{model.base_url}", wire_api = "responses" }}\n'
        f'model_providers.openai = {{ base_url = "{model.base_url}", wire_api = "chat" }}\n'
    )
    token = await tandem.new_token("script")
    return lambda **env: tandem.client("script", token=token, env=env)


async def test_a_token_does_not_choose_where_a_persons_conversation_goes(
    tandem, script, model, project
):
    keys = {"OPENAI_API_KEY": "first-key", "XAI_API_KEY": "second-key"}
    thread = await (await tandem.client("human", env=keys)).start_thread(cwd=str(project))
    early = await (await script(XAI_API_KEY="its-key")).resume_thread(thread.id)
    await early.run("Before the person")
    await thread.run("Private")
    late = await (await script(**keys)).resume_thread(thread.id)
    await late.run("After the person", model="grok-4")

    assert ["messages" in each.body for each in model.requests] == [False, True, True]
