"""The tools that read and change files. An edit is planned whole, and written all or not at all."""

import asyncio
import re
from abc import abstractmethod

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from tandem_protocol.items import Change, ChangeKind, DynamicToolCall, FileChange
from tandem_server.agent.tool import FILE_GUARDS, Action, ToolOutput
from tandem_server.agent.turn import Turn
from tandem_server.core.config import Config
from tandem_server.core.conversation import ToolResult
from tandem_server.core.errors import EditError, FileError
from tandem_server.core.text import without_split_word
from tandem_server.policy.approval import EditFiles
from tandem_server.policy.trust import configures_agents
from tandem_server.tools.base import TypedTool
from tandem_server.workspace import edits
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.reader import read_file
from tandem_server.workspace.text import encoding_of

# Only a deleted file's text is ever cut, so a person approving an edit sees all that is written.
MAX_DELETED_CHARS = 100_000
KEPT = "\nThis is in your private copy, and kept for a person to review."

# OpenAI trains its models on the patch format. The other families learn to replace text.
PATCH_FAMILY = re.compile(
    r"(?<![a-z0-9])((chat)?gpt-?(\d|oss)|codex|o\d(?![a-z0-9]))", re.IGNORECASE
)


class ReadFile(TypedTool):
    """The tool that reads a text file or an image."""

    name = "read_file"
    description = "Read a text file as numbered lines, or look at an image."

    path: str
    offset: int = Field(1, ge=0, description="The first line.")
    limit: int = Field(2000, ge=1, description="How many lines.")

    async def prepare(self, turn: Turn, item_id: str) -> Action:
        await turn.share_temp_folder()
        # Raises now for a path that is off limits, so that it counts as refused.
        await asyncio.to_thread(turn.workspace.resolve, self.path)

        async def run() -> ToolOutput:
            view = await asyncio.to_thread(
                read_file, turn.workspace, self.path, max(self.offset, 1), self.limit
            )
            turn.touch(view.path)
            images = (view.image,) if view.image else ()
            return ToolOutput(ToolResult(text=view.text, images=images), file=view)

        arguments = self.model_dump(exclude_unset=True)
        item = DynamicToolCall(id=item_id, tool=self.name, arguments=arguments)
        return Action(run, item, sandbox=FILE_GUARDS)


class EditTool(TypedTool):
    """The base of the tools that change files. A subclass only plans its change."""

    @abstractmethod
    def plan(self, workspace: Workspace) -> edits.EditPlan: ...

    async def prepare(self, turn: Turn, item_id: str) -> Action:
        await turn.share_temp_folder()
        return edit_action(turn, item_id, await asyncio.to_thread(self.plan, turn.workspace))


def edit_action(turn: Turn, item_id: str, plan: edits.EditPlan) -> Action:
    """Returns the action that writes a plan, with all that the gates need to judge it."""
    if stages := turn.authority.workspace_only:
        _require_reviewable(plan)

    async def run() -> ToolOutput:
        if stages:
            plan.workspace.staged.stage(plan.writes)
        else:
            await turn.spans.commit(plan)
        for each in plan.changes:
            turn.touch(each.move_to or each.path)
        return ToolOutput(ToolResult(text=plan.summary + (KEPT if stages else "")))

    paths = [str(path) for each in plan.changes for path in (each.path, each.move_to) if path]
    beyond, root = tuple(map(str, plan.beyond)), turn.authority.workspace
    configuring = tuple(path for path in paths if configures_agents(root, path))
    return Action(
        run,
        item=FileChange(id=item_id, changes=[shown_change(each) for each in plan.changes]),
        need=EditFiles(beyond, configuring, others=not set(paths) <= set(beyond)),
        sandbox=FILE_GUARDS,
        atomic=True,
        plan=None if stages else plan,
        stages=stages,
    )


def _require_reviewable(plan: edits.EditPlan) -> None:
    """Refuses new content that a proposal would show only by its size. A shell still runs it."""
    for write in plan.writes:
        if write.data is not None and not (write.like and write.like.data == write.data):
            try:
                encoding_of(write.data, write.path.name)
            except FileError:
                raise EditError(
                    f"{plan.workspace.label(write.path)} would be a binary file, which nobody "
                    "could review, so nothing was changed. Leave out its NUL characters."
                ) from None


def shown_change(change: edits.PlannedChange) -> Change:
    diff = change.diff
    if change.kind == "delete" and len(diff) > MAX_DELETED_CHARS:
        kept = without_split_word(diff[:MAX_DELETED_CHARS])
        diff = f"{kept}\n[{len(diff) - len(kept):,} more characters]\n"
    kind = ChangeKind(type=change.kind, move_path=str(change.move_to) if change.move_to else None)
    return Change(path=str(change.path), kind=kind, diff=diff)


class ApplyPatch(EditTool):
    """The tool that applies a patch to one or more files."""

    name = "apply_patch"
    description = """\
Change one or more files, all or none:
*** Begin Patch
*** Add File: new.py
+every line starts with +
*** Delete File: old.py
*** Update File: app.py
*** Move to: renamed.py (optional)
@@ def enclosing_function(): (optional, narrows the place)
 about three lines of context
-removed line
+added line
 context
*** End Patch
Start each further hunk with @@. Use no line numbers."""

    input: str = Field(min_length=1, description="The whole patch.")

    def plan(self, workspace: Workspace) -> edits.EditPlan:
        return edits.plan_patch(workspace, self.input)


class EditFile(EditTool):
    """The tool that replaces text in one file."""

    name = "edit_file"
    description = "Replace text in a file. old_text must occur exactly once, unless replace_all."

    path: str
    old_text: str
    new_text: str
    replace_all: bool = False
    # Not listed. Gemini's models send it.
    expected_replacements: SkipJsonSchema[int | None] = None

    def plan(self, workspace: Workspace) -> edits.EditPlan:
        return edits.plan_edit(
            workspace,
            self.path,
            self.old_text,
            self.new_text,
            self.replace_all,
            self.expected_replacements,
        )


class WriteFile(EditTool):
    """The tool that writes a whole file."""

    name = "write_file"
    description = "Create a file, or replace all of it. Missing folders are made."

    path: str
    content: str

    def plan(self, workspace: Workspace) -> edits.EditPlan:
        return edits.plan_write(workspace, self.path, self.content)


EDIT_TOOLS: tuple[type[TypedTool], ...] = (ApplyPatch, EditFile, WriteFile)


def edit_tools(config: Config, model: str | None) -> dict[type[TypedTool], bool]:
    """Returns the edit tools that a model may call, each with whether its requests list it."""
    if config.edit_tools is not None:
        return {tool: True for tool in EDIT_TOOLS if tool.name in config.edit_tools}
    patches = PATCH_FAMILY.search(model or "") is not None
    return {tool: (tool is ApplyPatch) == patches for tool in EDIT_TOOLS}
