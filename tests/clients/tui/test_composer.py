import base64
import stat

from tandem_sdk.testing.model import shell, text

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def message(turn):
    return turn.items[0].text


async def test_keys_act_in_the_order_typed_and_make_several_lines(tui):
    async with tui() as ui:
        ui.press(*"onx", "backspace", "e", "ctrl+j", *"two\\", "enter", *"hree", "home", "t")
        ui.press("end", "shift+enter", *"four")
        assert message(await ui.run("")) == "one\ntwo\nthree\nfour"


async def test_a_paste_is_one_draft_and_a_large_one_folds(tui):
    large = "".join(f"row {n}\n" for n in range(300))
    async with tui() as ui:
        ui.paste("/new\r\nsecond\rthird\n")
        await ui.shows("❯ /new", "third")
        assert ui.draft == "/new\nsecond\nthird\n" and not ui.thread.transcript.turns
        ui.paste(large)
        await ui.shows("[paste 1: 300 lines]")
        ui.press("left", "left", "!")
        assert message(await ui.run("")) == f"/new\nsecond\nthird\n{large}!"

        ui.paste(large)
        ui.press("backspace", *"x ")
        ui.paste(large)
        ui.press("tab", "backspace", "backspace", "X")
        await ui.shows("row 29X")
        assert message(await ui.run("")) == f"x {large[:-2]}X"


async def test_history_outlives_the_tui_and_can_be_searched(tui, tandem):
    async with tui() as ui:
        await ui.run("first apple")
        await ui.run("second pear")
    assert stat.S_IMODE((tandem.home.root / "history.jsonl").stat().st_mode) == 0o600
    async with tui() as ui:
        ui.press("up", "up", "down")
        await ui.shows("❯ second pear")
        ui.press("ctrl+r")
        await ui.choose("History", "apple")
        await ui.until(lambda: ui.draft == "first apple")


async def test_files_complete_without_the_ignored_ones_and_images_attach(tui, model, project):
    (project / "src").mkdir()
    (project / "src" / ".gitignore").write_text("*.log\n")
    for name in ("fee.py", "fee.log", "fee chart.png"):
        (project / "src" / name).write_bytes(PNG)
    async with tui() as ui:
        ui.type("see @sr")
        await ui.shows("❯ src/\n")
        ui.press("backspace", "backspace", *"fee")
        await ui.hides("❯ src/\n")
        await ui.shows("src/fee.py", "src/fee chart.png")
        assert "fee.log" not in ui.screen
        ui.press("down", "tab")
        turn = await ui.run("")
        assert message(turn) == 'see @"src/fee chart.png" '
        await ui.shows("attached: src/fee chart.png")
        assert model.requests[0].count(base64.b64encode(PNG).decode()) == 1


async def test_commands_complete_and_a_wrong_one_is_kept(tui, model):
    async with tui() as ui:
        ui.type("/sta")
        await ui.shows("/status")
        ui.press("enter")
        await ui.shows(f"Thread       {ui.thread.id}")
        ui.send("/nonsense")
        await ui.shows("There is no /nonsense")
        assert ui.draft == "/nonsense" and not model.requests


async def test_a_bang_runs_the_persons_own_command(tui, model, project):
    async with tui() as ui:
        turn = await ui.run("!echo made | tee mine.txt")
        await ui.shows("│ made", "exit 0")
        assert turn.kind == "shell" and (project / "mine.txt").exists() and not model.requests


async def test_the_terminal_cursor_follows_wide_characters(tui):
    async with tui(size=(40, 24)) as ui:
        ui.type("修复 한글")
        await ui.shows("修复 한글")
        x, y = ui.find("修")
        await ui.until(lambda: ui.app.cursor_position == (x + 9, y))
        ui.press("left")
        await ui.until(lambda: ui.app.cursor_position == (x + 7, y))
        ui.press("end", " ", *"字" * 17)
        await ui.until(lambda: "字" * 17 in ui.screen and ui.app.cursor_position == (x + 34, y))
        assert message(await ui.run("")) == "修复 한글 " + "字" * 17


async def test_a_restart_shows_a_banner_heals_and_keeps_the_draft(tui, tandem, model):
    model.queue(shell("sleep 300", yield_time_ms=250), text("before"), text("after"))
    async with tui() as ui:
        await ui.run("one")
        ui.type("half a thought")
        await ui.shows("1 process")
        await tandem.kill(15)
        await ui.shows("Reconnecting", "half a thought")
        await ui.hides("1 process")
        await tandem.client()
        await ui.hides("Reconnecting")
        assert message(await ui.run("")) == "half a thought"
        await ui.shows("after")
        assert ui.screen.count("before") == 1


async def test_a_crash_in_mid_turn_leaves_no_spinner(tui, tandem, model):
    model.queue(text("half", " done").held(after=1))
    async with tui() as ui:
        ui.send("one")
        await ui.shows("half", "esc interrupt")
        await tandem.kill()
        await ui.shows("Interrupted")
        await ui.until(lambda: "interrupt" not in ui.screen and "Reconnecting" not in ui.screen)


async def test_a_draft_outlives_the_tui_and_a_refusal(tui, tandem):
    async with tui() as ui:
        await ui.run("one")
        tandem.configure('sandbox_mode = "sideways"')
        ui.send("not lost")
        await ui.shows("Not sent", "sandbox_mode", "❯ not lost")
    tandem.configure()
    (saved,) = (tandem.home.root / "drafts").iterdir()
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    async with tui(ui.thread.id) as again:
        await again.shows("❯ not lost")


async def test_a_failed_save_of_the_draft_says_so_and_leaves_no_file_behind(tui, tandem):
    async with tui() as ui:
        await ui.run("one")
        ui.type("half")
        await ui.shows("❯ half")
    (saved,) = (tandem.home.root / "drafts").iterdir()
    async with tui(ui.thread.id) as again:
        await again.shows("❯ half")
        saved.unlink()
        saved.mkdir()
        again.type(" a thought")
        await again.shows("The draft could not be saved")
    assert list(saved.parent.iterdir()) == [saved]


async def test_a_restored_draft_folds_only_its_pastes_and_attaches_its_image(tui, project):
    (project / "my shot.png").write_bytes(PNG)
    (project / "logged.png").write_bytes(PNG)
    large = "logged.png \x02 \x03\n" * 30
    async with tui() as ui:
        await ui.run("one")
        ui.type("Look ")
        ui.paste(large)
        ui.paste(" 'my shot.png'")
        await ui.shows("Look [paste 1: 30 lines] 'my shot.png'")
    async with tui(ui.thread.id) as again:
        await again.shows("Look [paste 1: 30 lines] 'my shot.png'")
        sent = (await again.run("")).items[0]
    assert sent.content[0].text == f"Look {large} 'my shot.png'" and len(sent.content) == 2
