"""`tandem threads`, `trust`, `doctor`, `daemon` and `undo`, on a real daemon."""

import json

from tandem_protocol.methods.threads import ThreadNameSet
from tandem_sdk import lookup
from tandem_sdk.testing.model import http_error, patch, shell, text


async def test_threads_are_listed_found_and_managed(run, tandem, human, model, thread, monkeypatch):
    async def listed(*flags):
        return [each["id"] for each in json.loads((await run("threads", "--json", *flags)).stdout)]

    monkeypatch.setattr(lookup, "FIRST_PAGE", 1)
    monkeypatch.setattr(lookup, "PAGE", 1)
    model.queue(text("It is a walrus."))
    first = await thread.run("What \x1b[2J is\nthis?")
    await thread.run("Thanks")
    (tandem.user / "other").mkdir()
    other = await human.start_thread(tandem.user / "other")
    await other.run("Elsewhere")

    assert await listed() == [other.id, thread.id]
    assert await listed("--limit", "1") == [other.id]
    assert await listed("--search", "walrus") == await listed("-C", ".") == [thread.id]
    assert "What ␛[2J is this?\n" in (await run("threads")).stdout

    await run("threads", "name", thread.id[:-4].upper(), " Zoo ")
    copy = (await run("threads", "fork", "zoo", "--turn", first.id, "--name", "Cub")).stdout.strip()
    assert "Cub" in (await run("threads")).stdout
    await human.call(ThreadNameSet(thread_id=copy, name="ZOO"))  # Other clients may repeat a name.
    await run("threads", "name", copy, "ZOO")
    assert (await run("threads", "turns", copy)).stdout.split()[1:3] == ["completed", "What"]
    assert "Thanks" not in (await run("threads", "turns", copy)).stdout
    ambiguous = await run("threads", "delete", "zoo", "--yes", code=2)
    assert thread.id in ambiguous.stderr
    assert copy in ambiguous.stderr
    for unknown in ("", "nothing", "../*"):
        assert "No thread has" in (await run("threads", "archive", unknown, code=2)).stderr

    assert (await tandem.cli("threads", "delete", copy)).code == 2
    await run("threads", "delete", copy, "--yes")
    await run("threads", "archive", "zoo")
    assert (await listed(), await listed("--archived")) == ([other.id], [thread.id])
    await run("threads", "unarchive", "zoo")
    assert set(await listed()) == {other.id, thread.id}


async def test_trust_doctor_and_daemon(run, tandem, model, project):
    async def examined(*flags, code=0):
        findings = json.loads((await run("doctor", "--json", *flags, code=code)).stdout)
        return {each["topic"]: each["level"] for each in findings}

    tandem.configure(trusted=False)
    (project / "AGENTS.md").write_text("Use tabs.\n")
    untrusted = (
        f"{project} is not trusted.\n  not used  AGENTS.md\n"
        "              The project is not trusted. Read it, and run `tandem trust`.\n"
    )
    assert (await run("trust", "--show")).stdout == untrusted
    assert (await examined())["trust"] == "warning"
    assert (await run("trust")).stdout == f"{project} is trusted.\n  used      AGENTS.md\n"
    assert not model.requests
    levels = await examined("--check")
    assert {levels[topic] for topic in ("daemon", "model", "trust", "git", "request")} == {"ok"}
    assert "sandbox" in levels
    assert (await run("trust", "--revoke")).stdout == untrusted

    model.queue(http_error(401))
    assert (await examined("--check", code=1))["request"] == "error"
    tandem.configure('sandbox_mode = "wide-open"')
    assert "config.toml: sandbox_mode" in (await run("doctor", code=1)).stdout

    tandem.configure()
    for name in ("hooks.json", "rules.toml"):
        (broken := tandem.home.root / name).write_text("{,")
        assert f"No turn can run: {broken}" in (await run("doctor", code=1)).stdout
        broken.unlink()

    thread = await (await tandem.client()).start_thread(project)
    model.queue(reply := text("slow").held())
    await thread.start_turn("wait")
    await reply.reached()
    status = json.loads((await run("daemon", "status", "--json")).stdout)
    assert (status["pid"], status["activeTurns"]) == (tandem.daemon().pid, 1)
    assert "left running" in (await run("daemon", "stop", "--if-idle", code=1)).stderr
    assert "1 running turn" in (await run("daemon", "stop")).stdout
    assert tandem.daemon() is None


async def test_undo_asks_about_commands_and_spares_later_work(
    run, tandem, model, project, thread, terminal
):
    def contents():
        return {path.name: path.read_text() for path in project.iterdir() if path.is_file()}

    before = contents()
    model.queue(patch("*** Add File: new.txt\n+new"), shell("rm README.md"))
    await thread.run("Change things")
    after = {"new.txt": "new\n"}

    assert "README.md" in (await run("undo", thread.id, "--yes", "--dry-run")).stdout
    unconfirmed = await tandem.cli("undo", thread.id)
    assert (unconfirmed.code, contents()) == (1, after)
    assert "--yes" in unconfirmed.stderr

    child = await tandem.spawn("undo", thread.id, **terminal.streams)
    await terminal.until("[y/n/c]")
    terminal.type("y\n")
    assert (await child.wait(), contents()) == (0, before)
    await run("undo", thread.id, "--redo", "--yes")
    assert contents() == after

    (project / "new.txt").write_text("mine\n")
    assert "--skip-conflicts" in (await run("undo", thread.id, "--yes", code=1)).stderr
    assert contents() == {"new.txt": "mine\n"}
    await run("undo", thread.id, "--yes", "--skip-conflicts", "--files-only")
    assert contents() == before | {"new.txt": "mine\n"}
    await thread.run("And now?")
    assert model.requests[-1].count("Change things") == 1
    await run("undo", thread.id, "--conversation-only")
    await thread.run("Last")
    assert model.requests[-1].count("And now?") == 0


async def test_undo_leaves_the_files_that_are_chosen(run, tandem, thread, model, project, terminal):
    def made():
        return "".join(name for name in "abc" if (project / name).exists())

    model.queue(shell("touch a b c"))
    await thread.run("Go")
    assert "cannot be kept" in (await run("undo", thread.id, "-y", "--keep", "x", code=2)).stderr
    said = (await run("undo", thread.id, "--yes", "--keep", "./b")).stdout
    assert made() == "b" and "Kept:\n  b\n" in said and "except as listed above" in said
    await run("undo", thread.id, "--redo", "--yes")

    (project / "a").write_text("mine")
    child = await tandem.spawn("undo", thread.id, **terminal.streams)
    for question, answer in {"the rest?": "y", "[y/n/c]": "c", " b?": "y", " c?": "n"}.items():
        await terminal.until(question)
        terminal.type(f"{answer}\n")
    assert (await child.wait(), made()) == (0, "ac")
