import re

from tandem_sdk.testing.model import call, shell, text

QUESTION = "Run this command outside the sandbox?"


def escalated(command, why="It needs to."):
    return shell(command, sandbox_permissions="require_escalated", justification=why)


async def test_the_whole_command_is_shown_with_hidden_characters_visible(tui, model, project):
    lines = [f"echo {n} >> made" for n in range(30)]
    model.queue(escalated("\n".join(["# \x1b[2K\u202eevil", *lines, "# the end"]), "Why\x07 not"))
    async with tui(size=(80, 24)) as ui:
        ui.send("go")
        await ui.shows(QUESTION, "Why␇ not", "There is more", "esc stop turn")
        assert "Sender" not in ui.screen and "Folder" not in ui.screen
        await ui.shows("│ $ # ␛[2K<U+202E>evil")
        await ui.answer(QUESTION, "pagedown")
        ui.press(*["pagedown"] * 8)
        await ui.shows("# the end")
        ui.press("a")
        await ui.shows("confirms: always here: this command in this folder")
        assert not (project / "made").exists()
        ui.press("backspace", "y", "enter")
        await ui.ended()
        ui.press("ctrl+o")
        await ui.shows("approved by you")
        assert (project / "made").read_text().split() == [str(n) for n in range(30)]


async def test_keys_being_typed_cannot_answer(tui, model, project):
    reply = escalated("touch made").held()
    model.queue(reply)
    async with tui() as ui:
        ui.send("go")
        await reply.reached()
        ui.type("and sa")
        reply.release()
        await ui.shows(QUESTION)
        ui.type("y any")
        await ui.until(lambda: ui.app.questions.armed)
        ui.type(" yarn")  # After a pause in mid-sentence.
        await ui.shows("❯ and say any yarn", "tab to answer")
        assert ui.thread.transcript.approvals and not (project / "made").exists()
        ui.press("tab")
        await ui.answer(QUESTION, "y")
        await ui.ended()
        assert (project / "made").exists() and ui.draft == "and say any yarn"


async def test_tab_straight_after_typing_reaches_the_question_once_it_is_safe(tui, model, project):
    model.queue(escalated("touch made"))
    async with tui() as ui:
        ui.press(*"go", "enter", *"and")
        await ui.shows(QUESTION, "❯ and")
        ui.press(*" then", "tab")
        await ui.answer(QUESTION, "y")
        await ui.ended()
        assert (project / "made").exists() and ui.draft == "and then"


async def test_an_answers_letter_after_a_typo_is_not_sent_to_the_model(tui, model, project):
    model.queue(escalated("touch made"))
    async with tui() as ui:
        ui.send("go")
        await ui.until(lambda: ui.app.questions.armed)
        ui.press("x")
        await ui.shows("❯ x")
        ui.press("backspace", "y", "enter")
        await ui.shows("enter confirms: yes, once")
        assert ui.draft == "" and not (project / "made").exists()
        ui.press("enter")
        await ui.ended()
    assert (project / "made").exists() and model.requests[-1].count('"y"') == 0


async def test_a_message_after_an_answers_letter_takes_the_letter_back(tui, model, project):
    model.queue(escalated("touch made"))
    async with tui() as ui:
        ui.send("go")
        await ui.until(lambda: ui.app.questions.armed)
        ui.press("x")
        await ui.shows("❯ x")
        ui.press("backspace", "y", "enter", *"stop", "enter")
        await ui.until(lambda: not ui.app.questions.armed)
        await ui.until(lambda: ui.app.questions.armed)
        await ui.shows("Type a letter, then enter")
        ui.press("enter", "escape")
        await ui.ended()
    assert not (project / "made").exists()


async def test_a_second_press_does_not_answer_the_next_question(tui, model, project):
    model.queue(escalated("touch one"), escalated("touch two"))
    async with tui() as ui:
        ui.send("go")
        await ui.answer(QUESTION, "y")
        await ui.shows("│ $ touch two")
        if not ui.app.questions.armed:  # On a stalled machine the wait may be over already.
            ui.press("y")
            await ui.shows("❯ y")
        assert (project / "one").exists() and not (project / "two").exists()


async def test_decline_with_a_note_then_stop_the_turn(tui, tandem, model, project):
    tandem.configure('approval_policy = "untrusted"')
    model.queue(call("write_file", path="a.txt", content="alpha\n"), escalated("touch b"))
    async with tui() as ui:
        ui.send("go")
        await ui.answer("Make this change?", "down")
        await ui.shows("1 + alpha")
        ui.press("n", "enter")
        await ui.choose("What should it do instead?", "call it b")
        await ui.answer(QUESTION, "escape")
        assert (await ui.ended()).status == "interrupted"
        await ui.shows("└ declined by you: call it b", "stopped by you")
    assert "call it b" in model.requests[1].tool_outputs[0]
    assert not (project / "a.txt").exists() and not (project / "b").exists()


async def test_approval_for_the_thread_lasts_until_revoked(tui, model, project):
    model.queue(escalated("touch made"), escalated("touch made"), text("Twice."))
    async with tui() as ui:
        ui.send("go")
        await ui.answer(QUESTION, "a")
        await ui.ended()
        ui.press("ctrl+o")
        await ui.shows("approved for this thread by you", "Twice.")
        ui.send("/permissions")
        await ui.choose("Permissions", "revoke")
        await ui.shows("Revoked")
        model.queue(escalated("touch made"))
        ui.send("again")
        await ui.shows(QUESTION)


async def test_it_closes_when_another_person_answers_and_says_who(tui, tandem, model):
    model.queue(escalated("true"))
    made = await tandem.cli("token", "create", "--role", "human", "--name", "reviewer")
    async with tui() as ui:
        ui.send("go")
        await ui.answer(QUESTION, "n")
        await ui.shows("What should it do instead?")
        ui.type("half a note")
        await ui.shows("half a note")
        async with tui(ui.thread.id, token=made.stdout.strip()) as other:
            await other.shows("Sender  person owner (tandem-tui)")
            await other.answer(QUESTION, "y")
            await ui.ended()
            ui.press("ctrl+o")
            await ui.shows("approved by person reviewer (tandem-tui)")
        await ui.until(lambda: "instead?" not in ui.screen and QUESTION not in ui.screen)
        assert ui.draft == "half a note"


async def test_a_sentence_is_a_draft_however_it_is_typed(tui, tandem, model, project):
    model.queue(escalated("touch made"))
    async with tui() as ui:
        ui.send("go")
        await ui.answer(QUESTION, "down")
        ui.press("r")
        await ui.shows("enter confirms: save rule")  # A pause after the first letter.
        ui.type("ather use uv")
        await ui.until(lambda: ui.draft == "rather use uv")
        for sentence in ("you forgot the docs", "any", "no, a y"):
            ui.press("ctrl+u", "tab")
            await ui.answer(QUESTION, "down")
            ui.type(sentence)
            await ui.until(lambda: ui.draft == sentence)  # noqa: B023
        ui.press("ctrl+u", "tab")
        await ui.answer(QUESTION, "down")
        ui.press("a", "backspace", "enter", "y")
        await ui.shows("enter confirms: yes, once")
        assert ui.thread.transcript.approvals and not (project / "made").exists()

        await ui.thread.interrupt(ui.thread.transcript.running.id)
        await ui.until(lambda: ui.draft == "y")
    assert not (tandem.home.root / "rules.toml").exists()


async def test_a_saved_rule_is_shown_and_can_be_revoked_in_mid_turn(tui, model):
    second = escalated("git tag two").held()
    model.queue(escalated("git tag one"), second)
    async with tui(size=(140, 40)) as ui:
        ui.send("go")
        await ui.answer(QUESTION, "r")
        await ui.shows("Saved a rule for every thread: allow `git tag` with unsandboxed")
        await second.reached()
        ui.send("/permissions")
        await ui.choose("Permissions", "git tag")
        await ui.shows("Revoked")
        second.release()
        await ui.shows(QUESTION, "│ $ git tag two")


async def test_one_answer_covers_git_writes_and_typing_is_shown_once(tui, model, project):
    def type_a_name(request):
        model.default = lambda _: text("Done.")
        session = re.search(r"session_id (\d+)", request.tool_outputs[-1])[1]
        return call("write_stdin", session_id=int(session), chars="Ada\n", yield_time_ms=20_000)

    first = shell("git branch one", sandbox_permissions=["git"], justification="To branch")
    model.queue(first, shell("git tag two"), shell("read name", tty=True, yield_time_ms=0))
    model.default = type_a_name
    async with tui() as ui:
        ui.send("go")
        await ui.answer("with write access to .git?", "down")
        ui.press("t")
        await ui.shows("confirms: similar too: git writes")
        ui.press("enter")
        await ui.ended()
        ui.press("ctrl+o")
        await ui.shows("Typed 'Ada\\n' into process")
        assert ui.screen.count("Typed") == 1 and "chars" not in ui.screen
    assert (project / ".git/refs/tags/two").exists()
