"""Commands that move between threads, and manage this one."""

from tandem_protocol.methods.threads import ThreadArchive, ThreadNameSet, ThreadUnarchive
from tandem_protocol.methods.turns import SideQuestion, ThreadCompact
from tandem_protocol.vocabulary import MAX_NAME_CHARS
from tandem_sdk import SdkError
from tandem_sdk.display import one_line
from tandem_sdk.lookup import find_thread
from tandem_tui.dialogs import Pager, enter_text, pick, pick_turn
from tandem_tui.first_run import ask_about_trust
from tandem_tui.session import RECENT_TURNS, OutgoingMessage, Session
from tandem_tui.slash import Command
from tandem_tui.text.lines import BLANK, DIM, Line, split
from tandem_tui.text.markdown import markdown
from tandem_tui.text.phrases import turn_preview, typed_text
from tandem_tui.thread_picker import ThreadPicker
from tandem_tui.widgets.controls import Entry

PAGER_MARGIN = 4


async def new(session: Session, _: str) -> None:
    await session.new_thread(session.cwd)


async def resume(session: Session, wanted: str) -> None:
    if wanted:
        thread_id: str | None = await find_thread(session.client, wanted)
    else:
        thread_id = await ThreadPicker(session).ask(session)
    if thread_id:
        await open_thread(session, thread_id)


async def open_thread(session: Session, thread_id: str) -> None:
    await session.switch(session.client.resume_thread(thread_id, recent_turns=RECENT_TURNS))
    session.ui.spawn(ask_about_trust(session))


async def board(session: Session, _: str) -> None:
    await session.app.run_action("board")


async def fork(session: Session, _: str) -> None:
    parent, name = session.thread.id, session.transcript.thread.name
    await session.load_older(everything=True)
    turns = [turn for turn in session.transcript.history if turn.status != "inProgress"]
    if not turns:
        raise SdkError("There is no finished turn to fork from yet.")
    if last := await pick_turn(session, "Fork: the new thread goes on after…", reversed(turns)):
        await session.switch(session.client.fork_thread(parent, last_turn_id=last.id))
        session.ui.note(f"This is a fork of {name or parent}. The two share the folder's files.")


async def rename(session: Session, name: str) -> None:
    if len(name) > MAX_NAME_CHARS:
        raise SdkError(f"A name has at most {MAX_NAME_CHARS} characters.")
    if chosen := name or await enter_text(session, "Name this thread", max_length=MAX_NAME_CHARS):
        await session.client.call(
            ThreadNameSet(thread_id=session.thread.id, name=chosen, unique=True)
        )


async def archive(session: Session, _: str) -> None:
    if session.transcript.thread.archived:
        await session.client.call(ThreadUnarchive(thread_id=session.thread.id))
    else:
        await session.client.call(ThreadArchive(thread_id=session.thread.id))
        session.ui.note(
            "Archived. A search in /resume still finds it, and /archive brings it back."
        )


async def compact(session: Session, focus: str) -> None:
    await session.client.call(ThreadCompact(thread_id=session.thread.id, focus=focus))


async def side_question(session: Session, question: str) -> None:
    if not question:
        raise SdkError("Put the question after /btw, as in: /btw what does this flag do?")
    pager = Pager(f"By the way: {one_line(question)}", [Line(("Asking…", DIM))])

    async def fill() -> None:
        try:
            asked = SideQuestion(thread_id=session.thread.id, question=question)
            answer = (await session.client.call(asked)).answer
            lines = markdown(answer, session.app.size.width - PAGER_MARGIN)
            pager.text.show([*lines, BLANK, Line(("The thread does not keep this.", DIM))])
        except SdkError as error:
            pager.text.show(split(f"No answer: {error}"))

    asking = session.ui.spawn(fill())
    await pager.ask(session)
    asking.cancel()


async def queue(session: Session, _: str) -> None:
    if not (turns := session.transcript.queue):
        return session.ui.note("No turn is queued.")
    if not (turn := await pick_turn(session, "Queued turns", turns)):
        return
    actions = [Entry("edit", "Edit it")] if turn in session.editable_queue else []
    if actions and session.transcript.running:
        actions.append(Entry("steer", "Steer the running turn with it now"))
    action = await pick(session, turn_preview(turn), [*actions, Entry("cancel", "Cancel it")])
    if action and not turn.queued:
        raise SdkError("That turn has left the queue meanwhile.")
    if action == "edit":
        session.ui.edit_queued(turn)
    elif action:
        await session.thread.interrupt(turn.id)
        if action == "steer":
            session.ui.send(OutgoingMessage(text := typed_text(turn), f" {text}", "steer"))


COMMANDS = [
    Command("/new", "Start a new thread in this folder", new),
    Command("/board", "All threads, and which of them need you", board),
    Command("/resume [THREAD]", "Go to another thread", resume),
    Command("/fork", "Copy this thread up to a turn, and go on there", fork),
    Command("/rename [NAME]", "Name this thread", rename),
    Command("/archive", "Hide this thread from the list, or bring it back", archive),
    Command("/compact [FOCUS]", "Summarise the conversation to free context", compact),
    Command("/btw QUESTION", "Ask on the side; the thread does not keep it", side_question),
    Command("/queue", "Edit, steer with or cancel a queued turn", queue),
]
