"""Makes the checkout that `tandem exec --worktree` works in."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from tandem_cli.exec.job import Job
from tandem_cli.owner import owner
from tandem_protocol.methods.worktrees import WorktreeCreate, WorktreeInfo, WorktreeRemove
from tandem_sdk import Client, RpcError, SdkError
from tandem_sdk.display import one_line
from tandem_sdk.terminal import note, warn


@asynccontextmanager
async def new_worktree(
    client: Client, job: Job, fields: dict[str, Any]
) -> AsyncIterator[WorktreeInfo]:
    """Yields a new worktree, which is removed only if no work and no thread is left in it."""
    client.on_worktree_progress = lambda stage: note(one_line(stage), dim=True)
    made = await client.call(WorktreeCreate(cwd=job.choices.get("cwd", os.getcwd()), **fields))
    name, unused = made.worktree.name, job.ephemeral
    warn(f"{one_line(path)} is left out of the worktree." for path in made.left_out)
    warn(made.warnings)
    note(f"worktree {name}, in {made.worktree.path}", dim=True)
    try:
        yield made.worktree
    except RpcError:  # The daemon refused, so nothing ran.
        unused = True
        raise
    finally:
        if not (unused and await _remove(name, job)):
            note(f"Any changes are in the worktree. Next: tandem worktree diff|apply|remove {name}")
            if not job.ephemeral:
                note(f"To ask for more there: tandem exec --thread {name} PROMPT")


async def _remove(name: str, job: Job) -> bool:
    try:
        async with owner(job.env, start_daemon=False) as client:
            await client.call(WorktreeRemove(name=name))
    except SdkError:
        return False
    note("Removed the worktree, which held no work.", dim=True)
    return True
