"""Writes out a past turn's starting files and its changes, without secrets, for `tandem eval`."""

import asyncio
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from copy import copy
from pathlib import Path

from tandem_protocol.items import UserMessage
from tandem_protocol.methods.blame import ExportedTurn, TurnExport
from tandem_protocol.secrets import redact
from tandem_server.agent.setup import Setup
from tandem_server.core.boundaries import is_secret_path
from tandem_server.core.check_commands import is_test
from tandem_server.core.checkpoints import FileEntry, Span, TurnFiles
from tandem_server.core.errors import NotFound, TandemError
from tandem_server.core.secret_files import holds_secrets, secrets_in_file, secrets_in_variable
from tandem_server.ledger.state import ThreadState
from tandem_server.ledger.turn_state import TurnState
from tandem_server.rpc.daemon import Caller
from tandem_server.rpc.router import on_thread
from tandem_server.threads.feature import Feature, Handler
from tandem_server.threads.live import LiveThread
from tandem_server.workspace.checkpoints.changes import turn_changes
from tandem_server.workspace.checkpoints.coverage import format_paths
from tandem_server.workspace.checkpoints.listing import (
    Listing,
    before_edits,
    describe_left_out,
    is_held,
    listing_of,
    present_listing,
)
from tandem_server.workspace.checkpoints.store import Store, is_folder, is_left_out
from tandem_server.workspace.files import file_errors
from tandem_server.workspace.text import printable

TOKEN = re.compile(r"[\w.-]{20,}", re.ASCII)
# A password with a brace or the like in it is a template, and masking it would break the code.
URL_LOGIN = re.compile(r"://[\w.-]*:[\w.~!+=-]+@")


class Exporter:
    """Writes the files of the first of `turns`. The others followed it. Its methods block."""

    def __init__(self, store: Store, turns: list[TurnFiles], setup: Setup) -> None:
        self._stores, self._turns = [store], turns
        self._setup, self._boundaries = setup, setup.workspace.boundaries
        # The values that it learns on the way are no business of the thread's.
        self._secrets = copy(setup.workspace.secrets)
        self._root = Path(turns[0].root)
        self._notes: list[str] = []
        self._left_out: set[str] = set()
        self._masked: set[str] = set()

    def write(self, folder: Path, turn_id: str, prompt: str) -> ExportedTurn:
        found = turn_changes(self._stores[0], self._turns[0])
        with ExitStack() as stack, file_errors(str(folder)):
            start = self._start(stack) | {each.path: each.old for each in found.changes}
            end = {each.path: each.new for each in found.changes}
            self._notes += [*describe_left_out(start, self._root), *found.uncovered]
            self._learn_secrets(start)
            self._learn_secrets(end)
            folder.mkdir(mode=0o700)
            started = self._write_files(start, folder / "start")
            changed = self._write_files(end, folder / "changed")
        gone = {self._name(path) for path, new in end.items() if not new or is_folder(new)}
        for title, paths in (("Left out", self._left_out), ("Secrets are masked in", self._masked)):
            if paths:
                self._notes.append(f"{title}: {format_paths(paths, str(self._root))}.")
        return ExportedTurn(
            turn_id=turn_id,
            prompt=self._mask(prompt),
            workspace=str(self._root),
            changed=changed,
            deleted=[name for name in started if name in gone],
            tests=sorted(filter(is_test, {*started, *changed})),
            notes=self._notes,
        )

    def _start(self, stack: ExitStack) -> Listing:
        """Lists the nearest snapshot, or else today's folder, less the changes made since."""
        store, turns = self._stores[0], self._turns
        held = (i for i, turn in enumerate(turns) if is_held(store, turn.before))
        index = next(held, len(turns))
        if index < len(turns) and (before := turns[index].before):
            listed = listing_of(store, before) | before_edits(turns[index], all_edits=False)
        elif self._root.is_dir():
            present, listed = stack.enter_context(present_listing(self._root, self._boundaries))
            self._stores.append(present)
        else:
            raise NotFound(f"The turn has no snapshot, and its folder {self._root} is gone.")
        if index:
            when = "a later turn found them" if index < len(turns) else "they are now"
            self._notes.append(
                f"The turn has no snapshot, so the files that the thread left alone are as {when}."
            )
        for turn in reversed(turns[:index]):
            listed |= {each.path: each.old for each in turn_changes(store, turn).changes}
        return listed

    def _name(self, path: Path) -> str:
        return printable(os.path.relpath(path, self._root))

    def _content(self, entry: FileEntry) -> bytes:
        return next((s for s in self._stores if s.has(entry.id)), self._stores[0]).get(entry.id)

    def _files(self, listing: Listing) -> Iterator[tuple[Path, FileEntry]]:
        for path, entry in sorted(listing.items()):
            inside = self._root in path.parents and ".." not in path.parts
            if inside and entry and not is_left_out(entry):
                yield path, entry

    def _learn_secrets(self, listing: Listing) -> None:
        """Learns what the secret files held then, which may be in other files too."""
        for path, entry in self._files(listing):
            if holds_secrets(path.name) and stat.S_ISREG(entry.mode):
                text = self._content(entry).decode(errors="replace")
                found = secrets_in_file(path.name, text, by_looks="env" in path.name.lower())
                self._secrets.add(found, readable=False)

    def _mask(self, text: str) -> str:
        """Masks known values, private keys, passwords in URLs and what has a token's shape."""
        places = [*URL_LOGIN.findall(text), *([text] if "PRIVATE KEY-" in text else ())]
        found = (each for place in places for each in secrets_in_variable("value", place))
        self._secrets.add((each for each in found if each.is_distinctive), readable=False)
        return TOKEN.sub(lambda token: redact(token[0]), self._secrets.mask(text))

    def _write_files(self, listing: Listing, folder: Path) -> list[str]:
        """Returns the names of the files that it wrote. A link becomes a copy of its file."""
        folder.mkdir()
        written = []
        for path, entry in self._files(listing):
            target, source = folder / path.relative_to(self._root), path
            if is_folder(entry):
                if not self._boundaries.hides(str(path)):
                    target.mkdir(parents=True, exist_ok=True)
                continue
            if stat.S_ISLNK(entry.mode):
                source = Path(os.path.normpath(path.parent / os.fsdecode(self._content(entry))))
                entry = (self._root in source.parents and listing.get(source)) or entry
            if not stat.S_ISREG(entry.mode) or self._is_secret(path) or self._is_secret(source):
                self._left_out.add(str(path))
                continue
            text = self._content(entry).decode(errors="surrogateescape")
            if (masked := self._mask(text)) != text:
                self._masked.add(str(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(masked.encode(errors="surrogateescape"))
            target.chmod(0o755 if entry.mode & stat.S_IXUSR else 0o644)
            written.append(self._name(path))
        return written

    def _is_secret(self, path: Path) -> bool:
        closed = is_secret_path(self._name(path)) or self._boundaries.hides(str(path))
        return closed or bool(self._setup.read_rule(path))


def _chosen(state: ThreadState, turn_id: str | None) -> TurnState:
    if turn_id:
        turns: Iterable[TurnState] = [state.turns[turn_id]] if turn_id in state.turns else []
    else:
        turns = filter(_changes_stand, state.history.newest(lambda turn: turn.has_files))
    for turn in turns:
        if turn.status != "inProgress":
            return turn
    what = f"finished turn {turn_id}" if turn_id else "finished turn that changed files"
    raise NotFound(f"The thread has no {what}. `tandem threads turns {state.id}` lists its turns.")


def _changes_stand(turn: TurnState) -> bool:
    touched = turn.view.changed_files or turn.edits or any(map(_trees_differ, turn.spans))
    return bool(touched) and turn.traits.converses and not (turn.undone and turn.undone.files)


def _trees_differ(span: Span) -> bool:
    """Ledgers of format 1 do not count a turn's changed files."""
    return span.after is not None and span.before.tree != span.after.tree


async def export(caller: Caller, request: TurnExport, thread: LiveThread) -> ExportedTurn:
    if not os.path.isabs(request.folder) or "\0" in request.folder:
        raise TandemError(f"{request.folder!r} is not an absolute path.")
    await thread.runner.settle_files()
    history, turn = thread.state.history, _chosen(thread.state, request.turn_id)
    if not (root := turn.files.root):
        raise NotFound(f"Turn {turn.id} never ran. Choose another.")
    turns = [each.files for each in history[turn.position :] if each.files.root == root]
    prompt = "\n\n".join(item.text for item in turn.view.items if isinstance(item, UserMessage))
    exporter = Exporter(thread.services.checkpoints.store, turns, await thread.setup_for(caller))
    return await asyncio.to_thread(exporter.write, Path(request.folder), turn.id, prompt)


class ExportFeature(Feature):
    """Answers `tandem/turn/export`."""

    def handlers(self) -> list[Handler]:
        return [on_thread(TurnExport, export)]
