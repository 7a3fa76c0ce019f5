"""Plans the edit that carries out a proposal, on the files as they are now."""

import asyncio
import stat
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tandem_protocol.items import Change
from tandem_server.agent.tool import parse_arguments
from tandem_server.agent.turn import Services
from tandem_server.core.checkpoints import EditedFile, FileEntry
from tandem_server.core.errors import EditError, MissingFile, StorageError, TandemError
from tandem_server.ledger import records as r
from tandem_server.tools.base import checked
from tandem_server.tools.files import EDIT_TOOLS, EditTool, shown_change
from tandem_server.workspace.checkpoints.restore import entry_of
from tandem_server.workspace.edits import EditPlan, plan_writes
from tandem_server.workspace.files import state_at
from tandem_server.workspace.merge import merge_texts
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.staged import NEW_FILE
from tandem_server.workspace.writes import Write

MAX_NAMED = 10


class ProposalConflict(EditError):
    """A proposal does not fit the files as they are now. Each of `reasons` is a sentence."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__(
            f"Nothing was applied. {' '.join(reasons[:MAX_NAMED])} Reject the proposal, or take "
            "back the changes in its way and accept it again."
        )
        self.reasons = reasons


async def plan_proposal(services: Services, workspace: Workspace, proposed: r.Proposed) -> EditPlan:
    """Plans all of a proposed change, or raises ProposalConflict."""
    if proposed.edits is None:
        return await asyncio.to_thread(_plan_call, workspace, proposed)
    writes, reasons = [], []
    for edit in proposed.edits:
        try:
            writes.append(await _merge(services, workspace, edit))
        except TandemError as error:
            reasons.append(str(error))
    if reasons:
        raise ProposalConflict(reasons)
    return await asyncio.to_thread(plan_writes, workspace, [each for each in writes if each])


async def _merge(services: Services, workspace: Workspace, edit: EditedFile) -> Write | None:
    """Returns the write for one file, or None if the file is as proposed already."""
    path, old, new = Path(edit.path), edit.before, edit.after
    name = workspace.label(path)

    def content(entry: FileEntry) -> bytes:
        try:
            return services.checkpoints.store.get(entry.id)
        except StorageError as error:
            raise EditError(f"The stored change to {name} has expired or is damaged.") from error

    if await asyncio.to_thread(workspace.resolve, edit.path, write=True, follow=False) != path:
        raise EditError(f"{name} now leads through a symbolic link.")
    try:
        current = await asyncio.to_thread(state_at, path)
    except MissingFile:  # Its folder is new too.
        current = None
    now = entry_of(current)
    if _identity(now) == _identity(new) and not (old and new and old.mode != new.mode):
        return None
    unchanged = _identity(now) == _identity(old)
    if not (unchanged or (old and new and now and all(map(_is_file, (old, new, now))))):
        did = "been deleted" if not now else "changed" if old else "been created"
        raise EditError(f"{name} has {did} since the task edited it.")
    if new is None:
        return Write(path, current, None, None)
    data: bytes | None = await asyncio.to_thread(content, new)
    if old and current and data is not None and not unchanged:
        ancestor = await asyncio.to_thread(content, old)
        # No sandbox can read the home, and these copies have no masks.
        with TemporaryDirectory(prefix="merge-", dir=services.home.root) as scratch:
            data = await merge_texts(current.data, ancestor, data, Path(scratch))
        if data is None:
            raise EditError(f"{name} has changed since, in lines that the task also changes.")
    if new.mode == (old or NEW_FILE).mode:
        return Write(path, current, data, current)
    return Write(path, current, data, replace(current or NEW_FILE, mode=new.mode))


def _identity(entry: FileEntry | None) -> tuple[int, str] | None:
    return (stat.S_IFMT(entry.mode), entry.id) if entry else None


def _is_file(entry: FileEntry) -> bool:
    return stat.S_ISREG(entry.mode)


def _plan_call(workspace: Workspace, proposed: r.Proposed) -> EditPlan:
    """Plans a proposal of format 1, which is one call. It must still change the same lines."""
    tool = next(each for each in EDIT_TOOLS if each.name == proposed.call.name)
    call = checked(tool, parse_arguments(proposed.call.arguments))
    assert isinstance(call, EditTool)
    shown = proposed.proposal.changes or []
    names = ", ".join(workspace.label(Path(change.path)) for change in shown)
    changed = ProposalConflict([f"{names} has changed since, in lines that the task also changes."])
    try:
        plan = call.plan(workspace)
    except TandemError as error:
        raise changed from error

    def essence(change: Change) -> object:
        lines = workspace.secrets.mask(change.diff).split("\n")
        if change.kind.type == "update":
            lines = [line for line in lines if line.startswith(("+", "-"))]
        return change.path, change.kind, lines

    if [essence(shown_change(each)) for each in plan.changes] != list(map(essence, shown)):
        raise changed
    return plan
