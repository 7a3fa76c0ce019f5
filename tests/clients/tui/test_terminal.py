import base64
import re
import signal

from support.terminal import on_terminal
from tandem_protocol.methods.threads import ThreadList, ThreadNameSet
from tandem_sdk.testing.model import shell, text


async def test_paste_editor_bell_and_clipboard_on_a_real_terminal(tandem, model):
    asking = shell("true", sandbox_permissions="require_escalated", justification="Because.")
    model.queue(text("Title \x1b]0;owned\x07"), asking)
    async with on_terminal(tandem, env={"EDITOR": "sed -i s/rough/polished/"}) as terminal:
        await terminal.expect("for anything")
        terminal.write("\x1b[200~/a rough\rdraft\r\x1b[201~\x07")
        await terminal.expect("polished")
        terminal.write("\r")
        await terminal.expect("\x1b]9;Tandem: the turn is done\x1b\\\a")
        assert model.requests[0].count(r"/a polished\ndraft") == 1
        terminal.write("/copy\r")
        await terminal.expect("choose")
        terminal.write("\r")
        await terminal.expect(f"\x1b]52;c;{base64.b64encode('Title ␛]0;owned␇'.encode()).decode()}")
        terminal.write("again\r")
        await terminal.expect("an approval is waiting\x1b\\\a")
        terminal.write("\x11")
        await terminal.expect("still running")
        terminal.write("\x11")
        await terminal.expect("\x1b[23;2t")
        await terminal.expect("Title ␛]0;owned␇\r\n")
        await terminal.expect("The turn goes on. To join it: tandem resume ")
        assert await terminal.child.wait() == 0
    assert b"\x1b]0;" not in terminal.output
    titles = re.findall("\x1b]2;(.*?)\x1b", terminal.output.decode())
    assert [titles[0], *titles[-2:]] == ["Tandem · project", "Waiting · project", ""]


async def test_resume_takes_a_name_or_the_last_thread_and_honours_no_color(tandem, model, thread):
    model.queue(text("```python\nimport marker\n```"))
    await thread.run("hello")
    await thread.client.call(ThreadNameSet(thread_id=thread.id, name="Fees"))
    colour = re.compile(rb"\x1b\[(?:\d+;)*(?:[349][0-8]|10[0-7])[;m]")
    for argument, env in (("--last", {}), ("fees", {"NO_COLOR": "1"})):
        async with on_terminal(tandem, "resume", argument, env=env, size=(80, 24)) as terminal:
            await terminal.expect("marker")
        assert bool(colour.search(terminal.output)) == (not env)
        # Only the terminal's own sixteen colours, which follow a light theme.
        assert not re.search(rb"[34]8;[25];", terminal.output)
    async with on_terminal(tandem, "resume", "nothing-like-it") as terminal:
        await terminal.expect("No thread has the id or name 'nothing-like-it'")
        assert await terminal.child.wait() == 2


async def test_a_closed_terminal_leaves_the_draft_and_no_empty_thread(tandem, human):
    async with on_terminal(tandem) as terminal:
        terminal.write("typed early")
        await terminal.expect("typed early")
        terminal.child.send_signal(signal.SIGHUP)
        await terminal.child.wait()
    assert (await human.call(ThreadList())).data == []
    async with on_terminal(tandem) as terminal:
        await terminal.expect("typed early")
        terminal.hang_up()
        await terminal.child.wait()
    assert (await human.call(ThreadList())).data == []


async def test_without_a_terminal_it_points_to_exec(tandem):
    ran = await tandem.cli("fix the bug")
    assert ran.code == 2 and "tandem exec" in ran.stderr and tandem.daemon() is None


async def test_alt_enter_and_alt_backspace_work_as_most_terminals_send_them(tandem, model):
    model.queue(text("Heard."))
    async with on_terminal(tandem) as terminal:
        await terminal.expect("for anything")
        terminal.write("first\x1b\rsecond wrong\x1b\x7fline\r")
        await terminal.expect("Heard.")
    assert model.requests[0].count(r"first\nsecond line") == 1
