"""Starting, resuming, forking, finding and keeping threads, and their settings."""

import asyncio
import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tandem_protocol import events as ev
from tandem_protocol.base import Empty
from tandem_protocol.methods import threads as m
from tandem_protocol.threads import POLICY_TYPES, SandboxPolicy, ThreadSettings
from tandem_server.agent.prompt import measure_context
from tandem_server.agent.setup import Setup, load_setup
from tandem_server.core.authority import Authority
from tandem_server.core.conversation import new_thread_id
from tandem_server.core.errors import ConfigError, Forbidden, NotFound, TandemError
from tandem_server.core.tables import merge
from tandem_server.ledger import records as r
from tandem_server.ledger.fold import fold
from tandem_server.ledger.index import Query, Summary
from tandem_server.models.catalog import resolve
from tandem_server.policy.access import (
    may_use,
    require_bindable,
    require_short_options,
    require_within_cap,
)
from tandem_server.policy.authority import ceiling_of
from tandem_server.policy.trust import find_checkout
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import Chosen, folder_for, read_choices
from tandem_server.rpc.router import handles, on_thread
from tandem_server.threads import views
from tandem_server.threads.live import LiveThread
from tandem_server.threads.registry import fork
from tandem_server.threads.runner import typed_tools
from tandem_server.tools.base import describe

MAX_FOLDERS = 100


async def start(caller: Caller, request: m.ThreadStart) -> m.Opened:
    with caller.daemon.quota.place_for(caller.principal, thread_id := new_thread_id()):
        return await _start(caller, request, thread_id)


async def _start(caller: Caller, request: m.ThreadStart, thread_id: str) -> m.Opened:
    daemon, principal = caller.daemon, caller.principal
    chosen = read_choices(caller, request)
    require_within_cap(principal, chosen.values)
    cwd = chosen.cwd or folder_for(caller, caller.env.get("PWD") or os.getcwd())
    header = r.ThreadCreated(
        id=thread_id, cwd=cwd, creator=principal, settings=chosen.values, cache_key=thread_id
    )
    header.checkout = await asyncio.to_thread(find_checkout, Path(cwd))
    setup = await asyncio.to_thread(
        load_setup, daemon.home, fold(header, ()), principal, caller.env
    )
    if setup.authority.sandboxed:
        daemon.services.launcher.start_trial(setup.config.sandbox_backend)
    settings = await _settings(caller, setup)
    await daemon.threads.create(header, ephemeral=bool(request.ephemeral))
    async with daemon.threads.using(thread_id) as thread:
        caller.notify(
            ev.ThreadStarted(thread_id=thread_id, thread=views.describe(thread, principal))
        )
        _tell_features(caller, thread, request)
        return _opened(caller, thread, settings, chosen.warnings)


async def resume(caller: Caller, request: m.ThreadResume, thread: LiveThread) -> m.Opened | bytes:
    _tell_features(caller, thread, request)
    opened = await _join(caller, thread, request)
    if request.exclude_turns:
        return opened
    after, recent = request.after_seq or 0, request.recent_turns
    opened.older_cursor = views.older_cursor(thread, recent)
    return views.with_turns(opened, thread, caller.principal, after, recent)


async def fork_thread(
    caller: Caller, request: m.ThreadFork, source: LiveThread
) -> m.Opened | bytes:
    with caller.daemon.quota.place_for(caller.principal, thread_id := new_thread_id()):
        return await _fork(caller, request, source, thread_id)


async def _fork(
    caller: Caller, request: m.ThreadFork, source: LiveThread, thread_id: str
) -> m.Opened | bytes:
    threads = caller.daemon.threads
    read_choices(caller, request, source.state.cwd)  # Refuse now, and leave no thread behind.
    await fork(threads, source, thread_id, request.last_turn_id, request.before_turn_id)
    async with threads.using(thread_id) as thread:
        if thread.state.has_files:
            await threads.services.checkpoints.share(source.id, thread_id)
        opened = await _join(caller, thread, request)
        return (
            opened if request.exclude_turns else views.with_turns(opened, thread, caller.principal)
        )


async def unsubscribe(caller: Caller, request: m.ThreadUnsubscribe) -> m.Unsubscribed:
    if (thread := caller.daemon.threads.live.get(request.thread_id)) is None:
        return m.Unsubscribed(status="notLoaded")
    attached = caller.daemon.threads.detach(thread, caller)
    if thread.ledger.path is None and not thread.in_use:
        await caller.daemon.threads.delete(thread)  # So that the reply means that it is gone.
    return m.Unsubscribed(status="unsubscribed" if attached else "notSubscribed")


async def update(caller: Caller, request: m.ThreadSettingsUpdate, thread: LiveThread) -> Empty:
    chosen = read_choices(caller, request, thread.state.cwd)
    await _change(caller, thread, chosen)
    caller.warn(thread.id, *chosen.warnings)
    return Empty()


def _tell_features(
    caller: Caller, thread: LiveThread, request: m.ThreadStart | m.ThreadResume
) -> None:
    for feature in caller.daemon.threads.features:
        feature.on_open(thread, caller, request)


async def _join(caller: Caller, thread: LiveThread, choices: m.Choices) -> m.Opened:
    """Opens a thread for the caller, and applies a human's choices to it.

    Broken config, or a folder that is gone, stops turns but not the reading of a thread.
    """
    warnings: tuple[str, ...] = ()
    if caller.principal.role == "human":
        chosen = read_choices(caller, choices, thread.state.cwd)
        warnings = chosen.warnings
        if chosen.cwd or merge(thread.state.settings, chosen.values) != thread.state.settings:
            await _change(caller, thread, chosen)
    try:
        settings = await _settings(caller, await thread.setup_for(caller))
    except ConfigError as error:
        warnings += (str(error),)
        summary = views.describe(thread, caller.principal)
        settings = ThreadSettings(
            cwd=summary.cwd,
            model=summary.model or "",
            model_provider=summary.model_provider,
            approval_policy="untrusted",
            sandbox_policy=SandboxPolicy(type="readOnly"),
        )
    return _opened(caller, thread, settings, warnings)


async def _change(caller: Caller, thread: LiveThread, chosen: Chosen) -> None:
    setup = await asyncio.to_thread(
        load_setup,
        caller.daemon.home,
        thread.state,
        caller.principal,
        caller.env,
        cwd=chosen.cwd,
        settings=chosen.values,
    )
    settings = await _settings(caller, setup)
    change = r.SettingsChanged(
        cwd=chosen.cwd,
        checkout=await asyncio.to_thread(find_checkout, Path(chosen.cwd)) if chosen.cwd else None,
        settings=chosen.values,
        ceiling=ceiling_of(chosen.values, setup.config, setup.authority.workspace),
    )
    async with thread.admission:  # A bind that is under way has checked the old settings.
        if thread.state.binding:
            if chosen.cwd:
                raise Forbidden(
                    "A thread with a bridge keeps its folder, which its tasks can read. "
                    "Run `tandem bridge unbind` first."
                )
            require_bindable(setup.authority)
        thread.ledger.record(change)
        for client in list(thread.feed.subscribers):
            if not may_use(client.principal, thread.id, thread.state.cwd, caller.daemon.home):
                caller.daemon.threads.detach(thread, client)
        caller.daemon.threads.narrow(thread)
        if change.ceiling:
            thread.widen(caller, setup.authority)
    if change.ceiling and _keeps_less(thread, setup.authority):
        caller.warn(thread.id, "The running turn gains no permissions. The next turn has these.")
    thread.feed.publish(ev.ThreadSettingsUpdated(thread_id=thread.id, thread_settings=settings))
    await thread.ledger.sync()


def _keeps_less(thread: LiveThread, wanted: Authority) -> bool:
    if not (authority := thread.queue.running and thread.queue.running.state.authority):
        return False
    return not authority.covers(wanted) or authority.approval != wanted.approval


async def _settings(caller: Caller, setup: Setup) -> ThreadSettings:
    config, authority = setup.config, setup.authority
    provider = config.model_provider or ""
    model = (provider and config.model) or ""
    if not model:  # Otherwise there is nothing to find out, and no server to wait for.
        with suppress(ConfigError):  # A turn is refused with it. Until then, a model can be picked.
            choice = (await resolve(config, caller.env, caller.daemon.services.catalog)).choice
            provider, model = choice.provider, choice.model
    return ThreadSettings(
        cwd=authority.workspace,
        model=model,
        model_provider=provider,
        effort=config.model_reasoning_effort,
        approval_policy=authority.approval,
        sandbox_policy=SandboxPolicy(
            type=POLICY_TYPES[authority.sandbox],
            network_access=authority.network,
            writable_roots=list(authority.writable_roots),
        ),
        collaboration_mode={"mode": "default", "settings": {"model": model}},
    )


def _opened(
    caller: Caller, thread: LiveThread, settings: ThreadSettings, warnings: tuple[str, ...]
) -> m.Opened:
    """Returns the thread's snapshot, and subscribes the caller once that has been sent.

    Nothing may be awaited from here to the reply.
    """
    thread.feed.flush()
    if caller.gone:
        raise Forbidden("The token was revoked.")
    caller.after_reply.append(lambda: thread.attach(caller))
    if caller.principal.role != "agent":
        caller.warn(thread.id, *warnings)
    view = views.describe(thread, caller.principal)
    if caller not in thread.feed.subscribers:
        view.attached.append(caller.sender)
    return m.Opened(
        thread=view,
        model=settings.model,
        model_provider=settings.model_provider,
        reasoning_effort=settings.effort,
        cwd=settings.cwd,
        approval_policy=settings.approval_policy,
        sandbox=settings.sandbox_policy,
        seq=thread.state.seq,
    )


async def list_threads(caller: Caller, request: m.ThreadList) -> m.Threads:
    threads, principal, home = caller.daemon.threads, caller.principal, caller.daemon.home
    if principal.role == "agent" and request.search_term:
        raise Forbidden("A token with the agent role may not search.")
    require_short_options(principal, request.cwd)
    size, query = views.page_size(request.limit), await asyncio.to_thread(_query, request)
    if principal.role != "agent":  # The name may be private, and the token has one thread anyway.
        query = replace(query, id_or_name=request.id_or_name or "")
    found: list[Summary] = []
    while len(found) <= size:
        rows = await threads.index.find(query)
        found += [row for row in rows if may_use(principal, row.id, row.cwd, home)]
        if len(rows) < query.limit:
            break
        query = replace(query, after=(rows[-1].updated_ms, rows[-1].id), limit=views.MAX_PAGE)
    page, excerpts = found[:size], None
    if request.excerpts and principal.role != "agent":
        excerpts = await threads.index.excerpts([row.id for row in page], query.search)
    return m.Threads(
        excerpts=excerpts,
        data=[
            views.listed(
                row, caller.daemon.home.ledger(row.id), principal, threads.live.get(row.id)
            )
            for row in page
        ],
        next_cursor=f"{page[-1].updated_ms}:{page[-1].id}" if len(found) > size else None,
    )


def _query(request: m.ThreadList) -> Query:
    after, folders = None, [request.cwd] if isinstance(request.cwd, str) else request.cwd
    if request.cursor:
        if not (cursor := re.fullmatch("([0-9]{1,16}):(.+)", request.cursor)):
            raise TandemError("That cursor is not one that this method gave. Leave it out.")
        after = int(cursor[1]), cursor[2]
    if folders is not None:
        folders = [os.path.realpath(each.replace("\0", "")) for each in folders[:MAX_FOLDERS]]
    size = views.page_size(request.limit)
    return Query(size + 1, bool(request.archived), after, folders, request.search_term or "")


async def list_loaded(caller: Caller, _: m.ThreadLoadedList) -> m.Ids:
    principal, home, live = caller.principal, caller.daemon.home, caller.daemon.threads.live
    return m.Ids(data=[id for id, t in live.items() if may_use(principal, id, t.state.cwd, home)])


async def read(caller: Caller, request: m.ThreadRead, thread: LiveThread) -> m.OneThread | bytes:
    reply = m.OneThread(thread=views.describe(thread, caller.principal))
    return views.with_turns(reply, thread, caller.principal) if request.include_turns else reply


async def list_turns(caller: Caller, request: m.ThreadTurnsList, thread: LiveThread) -> bytes:
    return views.turns_page(thread, caller.principal, request)


async def list_items(caller: Caller, request: m.ThreadItemsList, thread: LiveThread) -> m.Items:
    return views.items_page(thread, caller.principal, request)


async def name(caller: Caller, request: m.ThreadNameSet, thread: LiveThread) -> Empty:
    threads, name = caller.daemon.threads, " ".join(request.name.split())
    if request.unique and name:
        names = await threads.index.names()
        # Nothing yields from here until the record, so two calls cannot take one name.
        names |= {id: each.state.name or "" for id, each in threads.live.items()}
        holders = [id for id, each in names.items() if each.casefold() == name.casefold()]
        if holders and thread.id not in holders:
            who = "Another thread" if caller.principal.is_restricted else f"Thread {holders[0]}"
            raise TandemError(f"{who} already has that name. Rename it, or choose another.")
    stored = await _store(thread, r.Named(name=name))
    threads.index.touch(thread.state)
    await threads.index.flush()  # Shell completion reads the index.
    return stored


async def archive(_: Caller, __: m.ThreadArchive, thread: LiveThread) -> Empty:
    return await _store(thread, r.Archived(archived=True))


async def unarchive(caller: Caller, _: m.ThreadUnarchive, thread: LiveThread) -> m.OneThread:
    await _store(thread, r.Archived(archived=False))
    return m.OneThread(thread=views.describe(thread, caller.principal))


async def delete(caller: Caller, _: m.ThreadDelete, thread: LiveThread) -> Empty:
    principal, state = caller.principal, thread.state
    if principal.role != "human" and (state.turns or state.header.creator.key != principal.key):
        raise Forbidden("A script may delete only a thread that it started and that has no turns.")
    await caller.daemon.threads.delete(thread)
    return Empty()


async def list_processes(_: Caller, __: m.ProcessList, thread: LiveThread) -> m.BackgroundProcesses:
    return m.BackgroundProcesses(data=thread.terminals.running())


async def stop_process(_: Caller, request: m.ProcessStop, thread: LiveThread) -> m.Terminated:
    return m.Terminated(terminated=await thread.terminals.stop(request.process_id))


async def list_grants(_: Caller, __: m.GrantList, thread: LiveThread) -> m.Grants:
    return m.Grants(data=list(thread.state.grants.values()))


async def revoke_grant(_: Caller, request: m.GrantRevoke, thread: LiveThread) -> Empty:
    if all(grant.id != request.grant_id for grant in thread.state.grants.values()):
        raise NotFound(f"The thread has no grant {request.grant_id}. It may be revoked already.")
    return await _store(thread, r.GrantsRevoked(ids=[request.grant_id]))


async def _store(thread: LiveThread, record: r.Record) -> Empty:
    thread.ledger.record(record)
    await thread.ledger.sync()
    return Empty()


async def read_context(caller: Caller, _: m.ContextRead, thread: LiveThread) -> m.Context:
    setup = await thread.setup_for(caller)
    if prompt := thread.state.prompts.get(thread.state.prompt):
        return measure_context(thread.state, setup.config, prompt.tools)
    features = caller.daemon.threads.features
    tools = await typed_tools(features, setup, thread.services, setup.config.model)
    specs = [describe(tool) for tool, listed in tools.items() if listed]
    return measure_context(thread.state, setup.config, specs)


HANDLERS = [
    handles(m.ThreadStart, start),
    on_thread(m.ThreadResume, resume),
    on_thread(m.ThreadFork, fork_thread),
    handles(m.ThreadUnsubscribe, unsubscribe),
    on_thread(m.ThreadSettingsUpdate, update),
    handles(m.ThreadList, list_threads),
    handles(m.ThreadLoadedList, list_loaded),
    on_thread(m.ThreadRead, read),
    on_thread(m.ThreadTurnsList, list_turns),
    on_thread(m.ThreadItemsList, list_items),
    on_thread(m.ThreadNameSet, name),
    on_thread(m.ThreadArchive, archive),
    on_thread(m.ThreadUnarchive, unarchive),
    on_thread(m.ThreadDelete, delete),
    on_thread(m.ProcessList, list_processes),
    on_thread(m.ProcessStop, stop_process),
    on_thread(m.GrantList, list_grants),
    on_thread(m.GrantRevoke, revoke_grant),
    on_thread(m.ContextRead, read_context),
]
