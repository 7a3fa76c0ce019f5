"""Lists what Claude Code and Codex have that needs a person's choice, and imports one item."""

import asyncio
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

from tandem_protocol.files import write_atomically
from tandem_protocol.home import Home
from tandem_protocol.methods import imports as m
from tandem_protocol.secrets import redact, secret_values
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.config_files import home_config, read_layer, set_keys
from tandem_server.core.errors import NotFound, StorageError
from tandem_server.core.secrets import Secrets
from tandem_server.features.imports import claude_code, codex
from tandem_server.features.imports import sessions as s
from tandem_server.features.imports.converter import Converter
from tandem_server.features.imports.settings import SECTIONS, find_settings
from tandem_server.ledger import records as r
from tandem_server.ledger.fold import PREVIEW_CHARS
from tandem_server.ledger.ledger import now_ms
from tandem_server.policy.trust import find_checkout
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.params import folder_for
from tandem_server.rpc.router import handles
from tandem_server.threads.feature import Feature, Handler

READERS = {"claude-code": claude_code.read, "codex": codex.read}
# Each record gives at most one event for each of its parts, and takes a seq for each event.
SEQ_STEP = 256
GONE = "It has changed or gone since it was listed. Run `tandem import` again."


def thread_id_of(agent: m.OtherAgent, start: s.Start) -> str:
    """Returns the same id each time, which is why a second import finds the first."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{agent}:{start.session_id!a}"))


def _conversations(
    home: Home, env: Mapping[str, str], folder: str | None, warnings: list[str]
) -> list[m.Importable]:
    """Lists the sessions with a prompt, reading each only that far."""
    paths: list[tuple[m.OtherAgent, Path]] = [
        *(("claude-code", path) for path in sorted(claude_code.session_paths(env))),
        *(("codex", path) for path in sorted(codex.session_paths(env))),
    ]
    # Codex starts a new file when a session is rewound. Its name sorts last, and so it wins.
    found: dict[str, m.Importable] = {}
    for agent, path in paths:
        file = s.SessionFile(path)
        try:
            events = READERS[agent](file, env)
            start = next((each for each in events if isinstance(each, s.Start)), None)
            if start and folder and not Path(_folder_of(start)).is_relative_to(folder):
                continue
            prompt = next((each for each in events if isinstance(each, s.Prompt)), None)
            if not (start and prompt):
                warnings += file.warnings
                continue
            thread_id = thread_id_of(agent, start)
            present = (ledger := home.ledger(thread_id)).exists()
            if present and path.stat().st_mtime > ledger.stat().st_mtime:
                warnings.append(
                    f"{path} has changed since it was imported. To import it anew, first run "
                    f"`tandem threads delete {thread_id}`."
                )
            words = redact(prompt.text, secret_values(env.items()))[:PREVIEW_CHARS]
        except OSError as error:
            warnings.append(f"Cannot read {path}: {error.strerror}.")
            continue
        found[thread_id] = m.Importable(
            kind="conversation",
            agent=agent,
            path=str(path),
            name=thread_id,
            detail=words.encode(errors="replace").decode(),
            present=present,
        )
    return list(found.values())


def _folder_of(start: s.Start) -> str:
    cwd = start.cwd.replace("\0", "").encode(errors="replace").decode()
    return os.path.realpath(os.path.join("/", cwd))


async def list_importable(caller: Caller, request: m.ImportList) -> m.Importables:
    home = caller.daemon.home

    def find() -> m.Importables:
        cwd, warnings = folder_for(caller, request.cwd), list[str]()
        own = read_layer(home.config).values
        settings = [
            m.Importable(
                kind=each.kind,
                agent=each.agent,
                path=str(each.path),
                name=each.name,
                detail=each.detail,
                present=each.name in own.get(SECTIONS[each.kind], {}),
            )
            for each in find_settings(caller.env, cwd, warnings)
        ]
        sessions = _conversations(home, caller.env, None if request.all_folders else cwd, warnings)
        return m.Importables(data=settings + sessions, warnings=warnings)

    return await asyncio.to_thread(find)


def _import_setting(caller: Caller, request: m.ImportRun) -> m.Imported:
    home, item = caller.daemon.home, request.item
    wanted = item.kind, item.path, item.name, item.detail
    for each in find_settings(caller.env, folder_for(caller, request.cwd), []):
        if (each.kind, str(each.path), each.name, each.detail) == wanted:
            section = SECTIONS[each.kind]
            if each.name in read_layer(home.config).values.get(section, {}):
                return m.Imported(added=False)
            set_keys(home, {f"{section}.{json.dumps(each.name, ensure_ascii=False)}": each.table})
            return m.Imported(added=True)
    raise NotFound(f"{item.path} has no such {item.kind}. {GONE}")


def _import_conversation(caller: Caller, item: m.Importable) -> m.Imported:
    """Writes the thread's ledger whole or not at all, without holding it in memory."""
    home, env, file = caller.daemon.home, caller.env, s.SessionFile(Path(item.path))
    events, titles = READERS[item.agent](file, env), list[s.Event]()
    while (start := next(events, None)) and not isinstance(start, s.Start):
        titles = [start] if isinstance(start, s.Title) else titles
    if not isinstance(start, s.Start) or thread_id_of(item.agent, start) != item.name:
        raise NotFound(f"{item.path} does not hold that conversation. {GONE}")
    if (path := home.ledger(item.name)).exists():
        return m.Imported(added=False)
    cwd, secrets = _folder_of(start), Secrets()
    secrets.provider_keys = caller.daemon.services.catalog.keys.known_secrets
    secrets.survey(cwd, Boundaries.of(home, env, home_config(home).hidden_paths, cwd), env, ())
    header = r.ThreadCreated(
        at=file.at or now_ms(),
        id=item.name,
        cwd=cwd,
        creator=caller.principal,
        settings={},
        cache_key=item.name,
        checkout=find_checkout(Path(cwd)),
    )

    def lines() -> Iterator[bytes]:
        yield r.encode(header)
        records = Converter(file, header, item.agent, secrets).records(chain(titles, events))
        for number, record in enumerate(records, 1):
            record.seq = number * SEQ_STEP
            yield r.encode(record)

    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(path, lines())
    if not os.path.isdir(cwd):
        file.warnings.append(f"{cwd} is gone. To go on with {item.name}, name a folder with -C.")
    return m.Imported(added=True, warnings=file.warnings)


class ImportFeature(Feature):
    """Answers the two import methods."""

    def __init__(self) -> None:
        # Two imports of one conversation must not both find it missing.
        self._one_at_a_time = asyncio.Lock()

    def handlers(self) -> list[Handler]:
        return [handles(m.ImportList, list_importable), handles(m.ImportRun, self._run)]

    async def _run(self, caller: Caller, request: m.ImportRun) -> m.Imported:
        item, threads = request.item, caller.daemon.threads
        async with self._one_at_a_time:
            if item.kind != "conversation":
                return await asyncio.to_thread(_import_setting, caller, request)
            try:
                imported = await asyncio.to_thread(_import_conversation, caller, item)
            except OSError as error:
                raise StorageError(f"Cannot import {item.path}: {error}.") from error
        if imported.added:
            # Loading the thread puts it in the index, and unloading it frees the memory at once.
            async with threads.using(item.name) as thread:
                threads.index.touch(thread.state)
                await threads.index.flush()
            threads.unload_unused(thread)
        return imported
