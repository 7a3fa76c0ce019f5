"""The command that shows servers, skills, hooks, rules and checks, and enables a server."""

from functools import partial
from typing import Literal

from tandem_protocol.methods.extensions import Extension, ExtensionList, McpEnable
from tandem_sdk.display import counted, short_path
from tandem_tui.dialogs import Pager, pick
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.text.lines import BLANK, DIM, GOOD, WARN, Line, fact_lines, split
from tandem_tui.text.phrases import dotted
from tandem_tui.widgets.controls import Entry

# Each kind has the title of its list, and what to say if the list is empty.
KINDS = {
    None: ("Extensions", "No MCP server, skill, hook, rule or check is set up."),
    "server": ("MCP servers", "None is set up. `tandem mcp add` in a shell adds one."),
    "skill": ("Skills", "None is set up. A skill is a file .agents/skills/NAME/SKILL.md."),
    "hook": ("Hooks", "None is set up. Hooks go in hooks.json, beside config.toml."),
}
RISK = (
    "A server runs outside the sandbox, with your rights, and the agent can edit any file of the "
    "project that it runs. Enabling it allows this:"
)


def _entry(extension: Extension, cwd: str) -> Entry[Extension | Literal["start", "broken"]]:
    tag = f"{'on ' if extension.on else 'off'} {extension.kind} ", GOOD if extension.on else WARN
    detail = dotted(short_path(extension.source, cwd), extension.note)
    return Entry(extension, extension.name, detail, tag)


async def extensions(kind: str | None, session: Session, _: str) -> None:
    """Lists the extensions of one kind, or all of them."""
    start = False
    while True:
        session.ui.flash("Starting the servers…" if start else "")
        found = await session.client.call(ExtensionList(cwd=session.cwd, start=start))
        session.ui.flash("")
        listed = [each for each in found.data if kind in (None, each.kind)]
        entries = [_entry(each, session.cwd) for each in listed]
        if found.warnings:
            label = counted(len(found.warnings), "warning")
            entries.append(Entry("broken", label, found.warnings[0], ("off", WARN)))
        if any(each.kind == "server" and each.on for each in listed):
            entries.append(Entry("start", "Start the servers", "to see that they work"))
        title, nothing = KINDS[kind]
        chosen = await pick(session, title, entries, [] if entries else [Line((nothing, DIM))])
        start = chosen == "start"
        if chosen is None:
            return
        if isinstance(chosen, Extension):
            await _show(session, chosen)
        elif chosen == "broken":
            lines = [line for text in found.warnings for line in split(text, gutter=[("! ", WARN)])]
            await Pager("Broken, and so not listed", lines).ask(session)


async def _show(session: Session, extension: Extension) -> None:
    cwd = session.cwd
    state = dotted("on" if extension.on else "off", extension.note)
    lines = [*fact_lines({"Source": short_path(extension.source, cwd), "State": state}), BLANK]
    keys = {}
    if extension.digest:
        keys = {"d": "disable"} if extension.on else {"y": "enable exactly this"}
        if not extension.on:
            lines += [Line((RISK, WARN)), BLANK]
    lines += split(extension.detail, words=extension.kind == "skill")
    if key := await Pager(f"The {extension.kind} {extension.name}", lines, keys).ask(session):
        digest = extension.digest if key == "y" else None
        await session.client.call(McpEnable(cwd=cwd, name=extension.name, digest=digest))


COMMANDS = [
    Command("/extensions", "Servers, skills, hooks, rules and checks", partial(extensions, None)),
    Command("/mcp", "MCP servers", partial(extensions, "server")),
    Command("/skills", "Skills; $ in a message loads one", partial(extensions, "skill")),
    Command("/hooks", "Hooks", partial(extensions, "hook")),
]
