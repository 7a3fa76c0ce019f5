"""What `tandem exec` does with words that are typed at an approval and do not answer it."""

from support.prompts import own_words
from tandem_sdk.testing.model import call, shell, text


async def test_a_sentence_answers_nothing_and_reaches_the_model(tandem, model, project, terminal):
    model.queue(first := shell("touch one").held(), shell("touch two"), text("Done."))
    child = await tandem.spawn("exec", "-a", "untrusted", "Go", **terminal.streams)
    await first.reached()
    terminal.type("wait\nI would sa")
    await terminal.until("I would sa")
    first.release()

    await terminal.until("[s]top: I would sa")
    terminal.type("y\n")
    await terminal.until("[s]top: ")
    terminal.type("no\n")
    await terminal.until("touch two")
    await terminal.until("[s]top: ")
    terminal.type("rather use uv\n")
    await terminal.until("That is no answer")
    terminal.type("y\n")

    assert await child.wait() == 0
    assert not (project / "one").exists() and (project / "two").exists()
    assert model.requests[1].tool_outputs[0].endswith("They said: wait\nI would say")
    assert own_words(model.requests[2]) == ["Go", "rather use uv"]
    assert not (tandem.home.root / "rules.toml").exists()


async def test_a_person_reads_a_refusal_without_the_models_advice(tandem, model):
    model.queue(shell("true", sandbox_permissions="require_escalated", justification="To try."))
    said = (await tandem.cli("exec", "Go")).stderr

    (told,) = model.requests[-1].tool_outputs
    assert told.startswith("Refused, and nothing ran.") and told.endswith("say what is needed.")
    assert "is never.\n" in said and "nothing ran" not in said and "asks no questions" in said

    model.queue(call("read_file", path="approval_policy is never"))
    said = (await tandem.cli("exec", "Go")).stderr
    assert "failed" in said and "asks no questions" not in said
