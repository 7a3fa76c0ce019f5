"""Takes back one file or hunk of the uncommitted changes, as a turn that can be undone.

The old lines come from the last commit's bytes and never from the text of the diff. So a masked
secret, or a byte that is no UTF-8, comes back as it was.
"""

import asyncio
import io
import os
import stat
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tandem_protocol.diffs import HUNK_HEADER, file_sections, names_in
from tandem_protocol.items import FileChange
from tandem_protocol.kinds import Work
from tandem_protocol.methods import turns as m
from tandem_server.agent.turn import Turn
from tandem_server.core.conversation import new_id
from tandem_server.core.errors import FileError, TandemError
from tandem_server.core.tasks import uninterrupted
from tandem_server.ledger import records as r
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import turn_request
from tandem_server.rpc.router import on_thread
from tandem_server.threads.admission import admit
from tandem_server.threads.feature import Feature, Handler, Run
from tandem_server.threads.live import LiveThread
from tandem_server.tools.files import shown_change
from tandem_server.workspace.checkpoints.tracker import keep_contents
from tandem_server.workspace.edits import EditPlan, plan_writes
from tandem_server.workspace.files import (
    MAX_FILE_BYTES,
    FileState,
    file_errors,
    open_folder,
    state_in,
)
from tandem_server.workspace.git import git
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.uncommitted import section_token, uncommitted_diff, work_tree
from tandem_server.workspace.writes import Write

CHANGED = "That file has changed since its diff was read, so nothing was done. Look again."
# With one of these attributes, git stores other bytes than the file holds.
CONVERSIONS = ("filter", "working-tree-encoding")


def _read(path: Path) -> FileState | None:
    with file_errors(str(path)):
        try:
            with open_folder(path.parent) as folder:
                return state_in(folder, path)
        except FileNotFoundError:
            return None


async def _committed(top: Path, name: str) -> FileState:
    """Returns a file as the last commit has it."""
    listed = await git(top, "ls-tree", "HEAD", "--", f":(literal){name}")
    mode, kind, blob = [*listed.text.split(), "", "", ""][:3]
    attributes = await git(top, "check-attr", "-z", *CONVERSIONS, "--", name)
    converted = set(attributes.text.split("\0")[2::3]) - {"unspecified", "unset"}
    if kind != "blob" or converted:
        raise FileError(f"Git does not store {name} as a plain file. Use `git restore` for it.")
    content = await git(top, "cat-file", "blob", blob, limit=MAX_FILE_BYTES)
    if content.cut:
        raise FileError(f"{name} is over {MAX_FILE_BYTES >> 20} MiB. Use `git restore` for it.")
    return FileState(content.output, int(mode, 8), (os.geteuid(), os.getegid()))


def _without_hunk(old: bytes, new: bytes, header: str) -> bytes:
    """Returns the new content, with the lines of one hunk as they were in the old."""
    found = HUNK_HEADER.match(header)
    assert found is not None
    old_first, old_count, new_first, new_count = (int(number or 1) for number in found.groups())
    # A side without lines names the line before its place.
    old_at, new_at = old_first - bool(old_count), new_first - bool(new_count)
    lines = io.BytesIO(new).readlines()
    lines[new_at : new_at + new_count] = io.BytesIO(old).readlines()[old_at : old_at + old_count]
    return b"".join(lines)


def _as_checked_out(old: bytes, new: bytes, section: str) -> bytes:
    """Gives the old content CRLF endings if git has hidden such endings from the diff."""
    hidden = b"\r\n" in new and "\n@@ -" in section and "\r" not in section
    return old.replace(b"\n", b"\r\n") if hidden and b"\r" not in old else old


def _with_mode_of(old: FileState, now: FileState | None) -> FileState:
    """Returns the file's present metadata, but of the old type and executable if the old was."""
    if now is None or now.is_link or old.is_link:
        return old
    if not (now.mode ^ old.mode) & stat.S_IXUSR:
        return now
    executable = (now.mode & 0o444) >> 2 if old.mode & stat.S_IXUSR else 0
    return replace(now, mode=now.mode & ~0o111 | executable)


async def plan_revert(workspace: Workspace, cwd: str, target: m.RevertTarget) -> EditPlan:
    """Works out the writes, and refuses if the file is no longer the one that was shown."""
    top, diff = await work_tree(cwd), await uncommitted_diff(cwd, workspace.boundaries)
    shown = (each for each in file_sections(diff) if section_token(top, each) == target.version)
    if (section := await asyncio.to_thread(next, shown, None)) is None:
        raise FileError(CHANGED)
    old_name, new_name = names_in(section)
    names = {name: str(top / name) for name in (old_name, new_name) if name}
    paths = {
        name: workspace.resolve(full, write=True, follow=False) for name, full in names.items()
    }
    now = await asyncio.to_thread(_read, paths[new_name]) if new_name else None
    if section_token(top, section) != target.version or (new_name and now is None):
        raise FileError(CHANGED)
    if target.hunk and not (HUNK_HEADER.fullmatch(target.hunk) and f"\n{target.hunk}" in section):
        raise TandemError(f"The file's diff has no hunk {target.hunk!r}. Give its `@@ … @@` text.")

    writes = [Write(paths[new_name], now, None, None)] if new_name else []
    if old_name:
        old = await _committed(top, old_name)
        data = _as_checked_out(old.data, now.data, section) if now else old.data
        if target.hunk and now:
            writes = [Write(writes[0].path, now, _without_hunk(data, now.data, target.hunk), now)]
        elif old_name == new_name:
            writes = [Write(paths[old_name], now, data, _with_mode_of(old, now))]
        elif await asyncio.to_thread(os.path.lexists, paths[old_name]):
            raise FileError(f"Something else is at {old_name} now. Move it away first.")
        else:
            # An ordinary file gets its mode from the umask.
            like = old if old.mode & stat.S_IXUSR or old.is_link else None
            writes.append(Write(paths[old_name], None, data, like))
    what = f"the hunk {target.hunk} of" if target.hunk and old_name and now else "all changes to"
    return EditPlan(
        changes=(),
        beyond=(),
        summary=f"{what} {' and '.join(repr(workspace.label(each.path)) for each in writes)}",
        workspace=workspace,
        resolutions={(full, False): paths[name] for name, full in names.items()},
        writes=tuple(writes),
    )


async def run_revert(turn: Turn) -> None:
    """Makes the writes as an edit of the turn, and tells the model of them."""
    workspace, target = turn.workspace, turn.request.revert
    assert target is not None
    plan = await plan_revert(workspace, turn.ledger.state.cwd, target)
    store = turn.services.checkpoints.store
    kept = await asyncio.to_thread(keep_contents, store, turn.thread_id, plan)
    if lost := next((each.lost for each in kept if each.lost), None):
        raise FileError(f"No copy could be kept for undo ({lost}), so nothing was done.")
    shown = await asyncio.to_thread(plan_writes, workspace, plan.writes)
    changes = [shown_change(each) for each in shown.changes]

    async def write_and_record() -> None:
        await turn.spans.commit(plan)
        for write in plan.writes:  # The old lines may hold secrets that were not known before.
            workspace.secrets.notice(str(write.path))
        item = FileChange(id=new_id(), changes=changes, status="completed", outcome="ran")
        turn.ledger.note(r.ItemShown(turn=turn.id, item=item))
        text = (
            f"The person reviewed the uncommitted changes and took back {plan.summary}. "
            "Do not make that change again unless asked, and read the file before you edit it."
        )
        turn.ledger.note(r.Injected(turn=turn.id, kind="note", text=text))

    # An interrupt must not come between the write and its record.
    await uninterrupted(write_and_record())


async def revert(caller: Caller, request: m.DiffRevert, thread: LiveThread) -> m.OneTurn:
    if not all(job.state.is_task for job in thread.queue.jobs):
        raise TandemError("A turn is running. Let it finish or interrupt it, then try again.")
    target = m.RevertTarget(version=request.version, hunk=request.hunk)
    # A refusal should leave no failed turn behind. The turn checks again when it runs.
    await plan_revert((await thread.setup_for(caller)).workspace, thread.state.cwd, target)
    turn = await admit(thread, caller, turn_request(caller, kind="shell", revert=target))
    if job := next((job for job in thread.queue.jobs if job.state is turn), None):
        await job.done.wait()
    if turn.view.status != "completed":
        raise TandemError(turn.view.error.message if turn.view.error else "It was interrupted.")
    return m.OneTurn(turn=turn.view)


class RevertFeature(Feature):
    """Answers `tandem/diff/revert`, and runs the turn that it queues."""

    def handlers(self) -> list[Handler]:
        return [on_thread(m.DiffRevert, revert)]

    def runs(self) -> Mapping[Work, Run]:
        return {"revert": run_revert}
