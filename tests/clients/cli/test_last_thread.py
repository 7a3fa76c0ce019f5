"""Commands default to the person's own last thread, and `exec --last` to the newest of all."""

import pytest

from support.prompts import own_words
from tandem_sdk.testing.model import shell, text


async def test_a_scripts_thread_is_never_the_default(tandem, thread, model, project, tmp_path):
    await thread.run("mine")
    assert (await tandem.cli("exec", "the hook's")).code == 0

    assert thread.id in (await tandem.cli("threads", "name", "Fees")).stdout
    assert thread.id in (await tandem.cli("trace", "--json")).stdout
    assert (await tandem.cli("threads", "delete", "--yes")).code == 2

    (other := tmp_path / "other").mkdir()
    model.queue(shell(f"touch {other}/made"))
    assert (await tandem.cli("exec", "--last", "--add-dir", str(other), "more")).code == 0
    assert model.requests[-1].count("the hook's") == 1 and (other / "made").exists()

    for form in ("--last", thread.id):
        model.queue(text("Resumed."))
        assert (await tandem.cli("exec", "resume", form, "go on")).stdout == "Resumed.\n"
        assert own_words(model.requests[-1])[-1] == "go on"


async def test_another_agents_command_is_not_sent_as_a_prompt(tandem):
    ran = await tandem.cli("review")
    assert ran.code == 2 and "/review" in ran.stderr and tandem.daemon() is None


async def test_undo_does_not_guess_when_a_script_ran_last(tandem, thread, model, project):
    model.queue(shell("touch mine"), text("Done."), shell("touch later"))
    await thread.run("Make mine")
    await tandem.cli("exec", "Make another")

    refused = await tandem.cli("undo", "--yes")
    assert refused.code == 1 and (project / "mine").exists() and (project / "later").exists()
    assert "Make another" in refused.stderr and f"tandem undo {thread.id}" in refused.stderr

    turn = await thread.run("Say no more")
    undone = (await tandem.cli("undo")).stdout
    assert f"Undid turn {turn.id}: Say no more" in undone
    again = undone.rpartition("tandem ")[2].split()
    assert f"Redid turn {turn.id}" in (await tandem.cli(*again)).stdout


async def test_a_name_that_another_thread_has_is_refused(tandem, human, thread, project):
    await thread.run("One")
    other = await human.start_thread(project)
    await other.run("Two")
    for name in ("demo", "Demo"):
        assert (await tandem.cli("threads", "name", thread.id, name)).code == 0
    for words in (("name", other.id, "DEMO"), ("fork", other.id, "--name", "demo")):
        ran = await tandem.cli("threads", *words)
        assert ran.code and f"{thread.id} already has" in ran.stderr


@pytest.mark.parametrize("flags", ["-c model_provider=mine -m own", "-p local", "-c profile=local"])
async def test_a_new_thread_keeps_the_provider_of_its_model(tandem, human, model, flags):
    tandem.configure(
        f'model_providers.mine = {{ base_url = "{model.base_url}", wire_api = "chat" }}\n'
        'profiles.local = { model = "own", model_provider = "mine" }'
    )
    first = await tandem.cli("exec", *flags.split(), "One")
    second = await tandem.cli("exec", "--last", "Two")
    third = await tandem.cli("exec", "--last", "-c", "model_provider=test", "Three")

    sent = [(each.body["model"], "messages" in each.body) for each in model.requests]
    assert sent == [("own", True), ("own", True), ("own", False)]
    assert "model own at mine" in first.stderr and "model own at mine" in second.stderr
    assert "model own at test" in third.stderr
