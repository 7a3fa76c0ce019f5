import base64
import os
import re
import signal
from contextlib import AsyncExitStack, contextmanager

import pytest

from support.terminal import on_terminal
from tandem_protocol.home import Home
from tandem_protocol.methods.threads import ThreadList, ThreadNameSet
from tandem_sdk import local
from tandem_sdk.testing.model import shell, text
from tandem_tui.composer.storage import DraftStore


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


@contextmanager
def stalled(tandem):
    """The daemon accepts connections and answers none, as while it loads its code."""
    pid = local.owner_pid(Home.from_env(tandem.env))
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def test_lines_submitted_while_connecting_run_in_order(tandem, model, human):
    model.queue(text("One."), text("Two."))
    async with AsyncExitStack() as stack:
        with stalled(tandem):
            terminal = await stack.enter_async_context(on_terminal(tandem, "the prompt"))
            await terminal.expect("Connecting…")
            terminal.write("/renam\t Early\r\x1b[200~pasted\rlines\x1b[201~ wrong\x17end\t")
            terminal.write("/nonsense\rbehind it\runsent")
            await terminal.expect("unsent")
            assert not model.requests
        await terminal.expect("Two.")
    assert b"There is no /nonsense" in terminal.output
    sent = model.requests[-1].raw.decode()
    assert sent.index("the prompt") < sent.index(r"pasted\nlines end") and "behind it" not in sent
    (thread,) = (await human.call(ThreadList())).data
    assert thread.name == "Early"
    assert DraftStore(human.home).read(thread.id) == "/nonsense\nbehind it\nunsent"


async def test_keys_are_safe_while_connecting_and_plan_mode_stays_on(tandem, model, human):
    model.queue(text("A plan."))
    async with AsyncExitStack() as stack:
        with stalled(tandem):
            terminal = await stack.enter_async_context(on_terminal(tandem, env={"EDITOR": "false"}))
            await terminal.expect("Connecting…")
            # The arrows, paging, jumping, folding, redrawing, steering, preempting and Tab.
            terminal.write("\x1b[A\x1b[B\x1b[5~\x1b[6~\x1b[1;3A\x1b[1;5H\x0f\x0c\x13\x14\t")
            terminal.write("@a $b\x03\x1b[27u\x1b[27u\x07")
            await terminal.expect("false")
            terminal.write("\x1b[Zplan\r\x1b[27u it\r")  # Esc takes the first one back.
            await terminal.expect("plan it")
        await terminal.expect("Go ahead with this plan?")
    assert model.requests[0].count("plan it") == 1


@pytest.mark.parametrize("arguments", [(), ("resume", "--last"), ("--worktree",)])
async def test_leaving_while_connecting_keeps_the_text_and_makes_nothing(tandem, human, arguments):
    drafts, folder = DraftStore(human.home), str(tandem.project)
    drafts.write(folder, "saved")
    with stalled(tandem):
        async with on_terminal(tandem, *arguments) as terminal:
            await terminal.expect("Connecting…")
            terminal.write(" sent\r/quit\r")
            assert await terminal.child.wait() == 0
    assert drafts.read(folder).split() == ["saved", "sent"]
    assert (await human.call(ThreadList())).data == []


async def test_a_resumed_draft_goes_ahead_of_what_was_typed(tandem, model, human, thread):
    model.queue(text("Heard."))
    DraftStore(human.home).write(thread.id, "saved")
    async with AsyncExitStack() as stack:
        with stalled(tandem):
            terminal = await stack.enter_async_context(on_terminal(tandem, "resume", thread.id))
            await terminal.expect("Connecting…")
            terminal.write("early")
            await terminal.expect("early")
        await terminal.expect("saved")
        terminal.write(" late\r")
        await terminal.expect("Heard.")
    assert model.requests[0].count(r"saved\nearly late") == 1


async def test_a_daemon_that_cannot_start_is_reported_and_the_text_is_kept(tandem):
    home = Home.from_env(tandem.env)
    async with AsyncExitStack() as stack:
        home.socket.write_text("A file is in the way.")
        with local.locked(home.start_lock):
            terminal = await stack.enter_async_context(on_terminal(tandem))
            await terminal.expect("Connecting…")
            terminal.write("first\rsecond")
            await terminal.expect("second")
        await terminal.expect("\x1b[?1049l")  # The error comes after the screen is given back.
        await terminal.expect("Error: The daemon did not start")
        assert await terminal.child.wait() == 1
    assert DraftStore(home).read(str(tandem.project)) == "first\n\nsecond"


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}])
async def test_a_line_entered_before_the_first_frame_is_sent_once(tandem, model, env):
    model.queue(text("One."), text("Two."))
    async with on_terminal(tandem, env=env, typed="ahead\r") as terminal:
        await terminal.expect("One.")
        terminal.write("later\r")
        await terminal.expect("Two.")
    assert [each.count('"ahead"') for each in model.requests] == [1, 1]


async def test_lines_pasted_before_the_first_frame_wait_in_the_draft(tandem, model):
    model.queue(text("Heard."))
    async with on_terminal(tandem, typed="one\r!two\r") as terminal:
        await terminal.expect("!two")
        terminal.write("three\r")
        await terminal.expect("Heard.")
    assert model.requests[0].count(r"one\n!two\nthree") == 1
