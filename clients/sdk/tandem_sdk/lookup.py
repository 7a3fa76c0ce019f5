"""Finds the thread that a person means by its id, the start of its id, or its name."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tandem_protocol.errors import ErrorCode
from tandem_protocol.home import worktree_name
from tandem_protocol.methods.threads import ThreadList, ThreadRead
from tandem_protocol.methods.worktrees import WorktreeInfo, WorktreeList
from tandem_protocol.text import first_few
from tandem_protocol.threads import Thread
from tandem_sdk.client import Client
from tandem_sdk.display import one_line
from tandem_sdk.errors import RpcError

# Most callers stop within the first page, and the rest want every thread.
FIRST_PAGE, PAGE = 50, 1000
SHOWN_CANDIDATES = 5


async def list_threads(client: Client, **filters: Any) -> AsyncIterator[Thread]:
    """Yields the threads of every page. `filters` are the other fields of `ThreadList`."""
    request = ThreadList(limit=FIRST_PAGE, **filters)
    while True:
        page = await client.call(request)
        for thread in page.data:
            yield thread
        if not page.next_cursor:
            return
        request.cursor, request.limit = page.next_cursor, PAGE


async def find_thread(client: Client, wanted: str) -> str:
    """Returns the id of the one thread, archived or not, that `wanted` fits in any case.

    Failing that, a worktree's name stands for the thread that was last used in it.
    """
    key = wanted.strip().casefold()

    async def threads(**filters: Any) -> AsyncIterator[Thread]:
        for archived in (False, True) if key else ():
            async for thread in list_threads(client, archived=archived, **filters):
                yield thread

    if key and key.isprintable():
        with suppress(RpcError):
            return (await client.call(ThreadRead(thread_id=key))).thread.id
    # The daemon ignores the filter for an agent's token, and so does an older release.
    found = [
        thread
        async for thread in threads(id_or_name=key)
        if thread.id.startswith(key) or (thread.name or "").casefold() == key
    ]
    if not found:
        async for thread in threads():
            if worktree_name(thread.cwd) == key:
                return thread.id
    if len(found) == 1:
        return found[0].id
    if not found:
        raise RpcError(
            ErrorCode.NOT_FOUND,
            f"No thread has the id or name {wanted!r}. `tandem threads` lists them.",
        )
    rows = (
        f"\n  {t.id}  {one_line(t.cwd)}  {one_line(t.preview or t.name or '')[:40]}"
        for t in found[:SHOWN_CANDIDATES]
    )
    raise RpcError(
        ErrorCode.INVALID_PARAMS,
        f"{len(found)} threads match {wanted!r}. Give more of the id:{''.join(rows)}",
    )


async def worktrees_of(client: Client, cwd: str) -> list[WorktreeInfo]:
    """Returns the worktrees made from the folder's checkout, or none if the client may not ask."""
    with suppress(RpcError):
        found = (await client.call(WorktreeList(cwd=cwd))).data
        return [each.worktree for each in found if Path(cwd).is_relative_to(each.worktree.origin)]
    return []


async def last_thread(
    client: Client, cwd: str, *, scripts: bool = False, archived: bool = False
) -> str:
    """Returns the id of the folder's most recently used thread that has a message or a name.

    Threads that only scripts have used count only with `scripts`.
    """
    passed_over = None
    async for thread in list_threads(client, cwd=cwd, archived=archived):
        if thread.scripted and not scripts:
            passed_over = passed_over or thread.id
        elif thread.preview or thread.name:
            return thread.id
    message = f"No thread has run in {cwd}. `tandem threads` lists those of every folder."
    if passed_over:
        message = f"Only scripts have run in {cwd}. To take their newest, give {passed_over}."
    elif names := [tree.name for tree in await worktrees_of(client, cwd)]:
        message = (
            f"No thread has run in {cwd} itself. For one in its worktrees, give that worktree's "
            f"name: {first_few(names, SHOWN_CANDIDATES)}."
        )
    raise RpcError(ErrorCode.NOT_FOUND, message)


def default_thread(cwd: str = ".", **filters: bool) -> str:
    """Does what `last_thread` does on a connection of its own, for a command line."""

    async def look_up() -> str:
        async with Client("tandem-cli", role="human", reconnect=False) as client:
            return await last_thread(client, folder, **filters)

    folder = os.path.realpath(cwd)
    return asyncio.run(look_up())
