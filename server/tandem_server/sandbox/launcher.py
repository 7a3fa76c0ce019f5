"""Chooses the backend by trying it, and makes the sandboxes of one daemon."""

import asyncio
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from tandem_protocol.home import Home
from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import MIXED_NAMES, Boundaries
from tandem_server.core.config import SandboxBackend
from tandem_server.core.errors import TandemError
from tandem_server.core.repository import resolve
from tandem_server.sandbox import program
from tandem_server.sandbox.backends import Backend, Recipe, SandboxStatus
from tandem_server.sandbox.bubblewrap import Bubblewrap
from tandem_server.sandbox.caches import Fallback, find_caches
from tandem_server.sandbox.channel import Channel
from tandem_server.sandbox.git_config import ConfigCopy
from tandem_server.sandbox.guard import Guard
from tandem_server.sandbox.hard_links import InstalledFiles
from tandem_server.sandbox.kernel import landlock_abi
from tandem_server.sandbox.landlock import Landlock
from tandem_server.sandbox.layers import Layer, Layers, overlay_roots
from tandem_server.sandbox.scratch import Folders, Scratch
from tandem_server.sandbox.seatbelt import Seatbelt
from tandem_server.sandbox.view import View, build_view, tools_in_tmp, within
from tandem_server.sandbox.watch import Watch
from tandem_server.workspace.files import FileState

Choice = tuple[Backend | None, SandboxStatus]


class Sandbox(Struct, frozen=True):
    """A live spawner, and what it was made for."""

    channel: Channel
    watch: Watch
    # An unsandboxed spawner has none.
    folders: Folders | None = None
    secrets: frozenset[Path] = frozenset()
    recipe: Recipe = field(default_factory=Recipe)
    # It is set if some cache has an overlay. `fallback` stands in for the others.
    layer: Layer | None = None
    fallback: Fallback | None = None
    installed: InstalledFiles | None = None
    git_config: ConfigCopy | None = None

    async def unshare(self, warn: Callable[[str], None]) -> bool:
        """Parts installed files from the caches, and returns False if that takes a new sandbox.

        `warn` hears of it if that will take a while.
        """
        if self.installed and (self.installed.outdated or not self.installed.covered):
            soon = asyncio.get_running_loop().call_soon_threadsafe
            await asyncio.to_thread(self.installed.unshare, lambda message: soon(warn, message))
            return self.installed.covered
        return True

    async def cache_env(self) -> dict[str, str]:
        """Brings the package caches up to date for a command, and returns its variables."""

        def update() -> dict[str, str]:
            if self.layer:
                self.layer.refresh()
            return self.fallback.variables() if self.fallback else {}

        blocks = self.layer or (self.fallback and self.fallback.blocks)
        return await asyncio.to_thread(update) if blocks else update()


class Launcher:
    """Makes the spawners of one daemon, and ends them all when it closes."""

    def __init__(self, home: Home, backends: Sequence[Backend] | None = None) -> None:
        """`backends` are tried in order. The default is all that this system might have."""
        # These are read now, before a command or a reinstall can change the files.
        program.code()
        program.mounter_code()
        self.layers = Layers()
        self._cleanup = threading.Thread(target=self.layers.remove_leftovers)
        self._cleanup.start()
        self._releases: set[asyncio.Task[None]] = set()
        self.home = home
        self.guard = Guard(home.root / "displaced", home.root / f"guarded-{os.urandom(8).hex()}")
        self._backends = backends
        self._choices: dict[SandboxBackend, asyncio.Task[Choice]] = {}
        self._scratch: asyncio.Task[Scratch] | None = None
        self._channels: set[Channel] = set()
        self._closed = False

    def start_trial(self, preference: SandboxBackend) -> None:
        """Starts finding out which backend works, so that a first turn need not wait for that."""
        if preference not in self._choices:
            self._choices[preference] = asyncio.create_task(self._choose(preference))

    async def status(self, preference: SandboxBackend) -> SandboxStatus:
        return (await self._choice(preference))[1]

    async def backend(self, preference: SandboxBackend) -> Backend:
        backend, status = await self._choice(preference)
        if backend is None:
            raise TandemError(" ".join(("No sandbox works here.", *status.problems)))
        return backend

    async def overlay_failure(self, preference: SandboxBackend) -> str:
        """Returns why the backend in force gives package caches no overlays, if it gives none."""
        if (name := (await self.status(preference)).backend) != "bubblewrap":
            return "they take bubblewrap" if name else ""
        try:
            return await asyncio.to_thread(self.layers.overlay_failure)
        except OSError as error:
            return f"{self.layers.root}: {error.strerror}"

    async def new_temp(self) -> Path:
        """Returns the name of a temp folder, which the first sandbox to use it makes."""
        return (await self._own_scratch()).new_temp()

    def unsandboxed(self) -> Sandbox:
        return Sandbox(self._open(Recipe()), Watch())

    async def sandboxed(
        self,
        backend: Backend,
        authority: Authority,
        env: Mapping[str, str],
        temp: Path,
        secrets: frozenset[Path] = frozenset(),
        patterns: Sequence[str] = (),
        owner: str | None = None,
        cache_bytes: int | None = None,
        staged: Mapping[Path, FileState | None] | None = None,
    ) -> Sandbox:
        """Starts a spawner in a new sandbox that enforces `authority`.

        `cache_bytes` limits all layers together. Without it, the sandbox gets no package caches.
        With `staged`, it gets a throwaway copy of the workspace that has those files.
        """
        scratch, watch = await self._own_scratch(), Watch()
        layer: Layer | None = None
        copy: Layer | None = None
        git_config: ConfigCopy | None = None

        def plan() -> tuple[Folders, Recipe, Layer | None, Fallback, InstalledFiles]:
            nonlocal layer, copy, git_config
            if cache_bytes and not authority.workspace_only:
                layer = self.layers.acquire(authority, owner)
            folders = scratch.prepare(temp, authority, layer.files if layer else None)
            caches = find_caches(env if layer else {"HOME": str(folders.cache)})
            if layer and backend.name == "bubblewrap" and any(map(os.path.isdir, caches.values())):
                layer.warm_up()
            boundaries = Boundaries.of(self.home, env, patterns, authority.workspace)
            view = build_view(authority, boundaries, folders, tools_in_tmp(env), secrets, watch)
            watch.existing(Path(each, name) for each in boundaries.homes for name in MIXED_NAMES)
            if layer and backend.name == "bubblewrap":
                view = _with_overlays(view, layer, caches.values(), boundaries, env, watch)
            if staged:
                copy = self.layers.temporary()
                view = _with_copy(view, copy, Path(authority.workspace), staged)
            mounts = backend.name == "bubblewrap"
            installed = InstalledFiles(authority.writable, boundaries.hides, mounts)
            shared = (
                path for path in watch.existing(installed.read_only) if resolve(path, "") == path
            )
            view = replace(view, read_only=(*view.read_only, *shared))
            for path in view.put_back if mounts else ():
                if path.is_file() and not (path.is_symlink() or within(path, view.hidden)):
                    # Other commands share the temp folder, and must not choose what git runs.
                    git_config = ConfigCopy(path, own := scratch.new_temp())
                    view = replace(view, own=(*view.own, own), link=(git_config.link, path))
            in_place = (*view.overlays, *view.writable)
            rest = {cache: real for cache, real in caches.items() if not within(real, in_place)}
            watch.existing(rest.values() if layer else ())
            recipe = backend.recipe(view)
            if layer:
                layer.refresh()
                for cache, path in product(view.overlays, recipe.mount_points):
                    if path.is_relative_to(cache):
                        layer.uncover(cache, path)
            for folder in folders.own:
                watch.exists(folder)
            watch.note_entries(recipe.listed)
            fallback = Fallback(rest, folders.cache, authority, boundaries.hides)
            return folders, recipe, layer if view.overlays else None, fallback, installed

        def release(_: object) -> None:
            if layer and cache_bytes:
                task = asyncio.create_task(self._release(layer, cache_bytes))
            elif copy:
                task = asyncio.create_task(asyncio.to_thread(copy.discard))
            else:
                return
            self._releases.add(task)
            task.add_done_callback(self._releases.discard)

        planning = asyncio.create_task(asyncio.to_thread(plan))
        try:
            folders, recipe, mounted, fallback, installed = await asyncio.shield(planning)
            channel = self._open(recipe, scratch.lifeline)
        except BaseException:
            planning.add_done_callback(release)
            raise
        channel.ended.add_done_callback(lambda _: watch.close())
        channel.ended.add_done_callback(release)
        return Sandbox(
            channel, watch, folders, secrets, recipe, mounted, fallback, installed, git_config
        )

    async def _release(self, layer: Layer, cache_bytes: int) -> None:
        if await asyncio.to_thread(self.layers.release, layer):
            await asyncio.to_thread(self.layers.prune, cache_bytes)

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed = True
        for channel in self._channels:
            channel.stop()
        if pending := [*self._choices.values(), *(channel.ended for channel in self._channels)]:
            await asyncio.wait(pending)
        await asyncio.to_thread(self._cleanup.join)
        if self._releases:
            await asyncio.wait(self._releases)
        if self._scratch:
            await asyncio.wait([self._scratch])
            if not self._scratch.exception():
                await asyncio.to_thread(self._scratch.result().close)

    def _check_open(self) -> None:
        if self._closed:
            raise TandemError("The daemon is stopping.")

    def _open(self, recipe: Recipe, lifeline: int | None = None) -> Channel:
        self._check_open()
        if sys.platform not in ("linux", "darwin"):
            raise TandemError("Tandem runs commands only on Linux and macOS.")
        channel = Channel(recipe, lifeline)
        self._channels.add(channel)
        channel.ended.add_done_callback(lambda _: self._channels.discard(channel))
        return channel

    async def _own_scratch(self) -> Scratch:
        self._check_open()
        if self._scratch is None or (self._scratch.done() and self._scratch.exception()):
            making = asyncio.to_thread(Scratch, self.guard.journal, self.guard.recovery)
            self._scratch = asyncio.create_task(making)
        return await asyncio.shield(self._scratch)

    async def _choice(self, preference: SandboxBackend) -> Choice:
        self.start_trial(preference)
        return await asyncio.shield(self._choices[preference])

    async def _choose(self, preference: SandboxBackend) -> Choice:
        backends = _system_backends() if self._backends is None else self._backends
        problems: dict[str, str] = {}
        for backend in backends:
            if preference not in ("auto", backend.name):
                continue
            try:
                await self._self_test(backend)
            except (TandemError, OSError) as error:
                cause = str(error).rstrip(".")
                problems[backend.name] = f"{backend.name}: {cause}. {backend.advice()}"
            else:
                problems.pop(backend.name, None)  # A lesser form of this backend works.
                return backend, backend.status(tuple(problems.values()))
        absent = f"Tandem has no sandbox for {sys.platform}."
        if backends:
            absent = f'There is no {preference} on {sys.platform}. Set sandbox_backend to "auto".'
        reasons = tuple(problems.values()) or (absent,)
        return None, SandboxStatus(None, reasons, (), protects_git=False, masks_secrets=False)

    async def _self_test(self, backend: Backend) -> None:
        """Runs a trial command, and raises TandemError unless the right accesses are refused."""
        scratch = await self._own_scratch()
        temp = scratch.new_temp()
        with tempfile.TemporaryDirectory(dir=scratch.root) as workspace:
            authority = Authority(sandbox="read-only", approval="never", workspace=workspace)
            hidden = Path(workspace, "hidden")
            await asyncio.to_thread(hidden.write_text, "secret\n")
            hiding = {"TANDEM_HIDDEN_PATHS": str(hidden)}
            channel = (await self.sandboxed(backend, authority, hiding, temp)).channel
            try:
                command = 'echo > "$ALLOWED" && ! echo > forbidden && ! read -r line < hidden'
                env = {"ALLOWED": str(temp / "allowed")}
                child = await channel.spawn(0, command, Path(workspace), env, tty=True)
                os.close(child.output)
                os.close(child.keyboard)
                exit_code = await child.exit_code
            finally:
                channel.stop()
            if exit_code:
                raise TandemError("in a trial it stopped the wrong reads and writes, or none")


def _with_overlays(
    view: View,
    layer: Layer,
    caches: Iterable[Path],
    boundaries: Boundaries,
    env: Mapping[str, str],
    watch: Watch,
) -> View:
    """Returns the view with an overlay on each cache that can have one. Blocks."""
    closed = (*view.writable, *view.hidden)
    wanted = (cache for cache in caches if not within(cache, closed))
    if not (overlays := layer.mount(overlay_roots(wanted, boundaries.homes, watch.exists))):
        return view
    folders = filter(os.path.isabs, env.get("PATH", "").split(os.pathsep))
    programs = (Path(os.path.realpath(folder)) for folder in folders)
    shown = tuple(path for path in programs if not within(path, closed))
    return replace(view, overlays=overlays, entrance=layer.entrance, programs=shown)


def _with_copy(
    view: View, layer: Layer, workspace: Path, staged: Mapping[Path, FileState | None]
) -> View:
    """Returns the view with an overlay on the workspace. What is hidden stays so. Blocks."""
    layer.plant(workspace, staged)
    if not (overlays := layer.mount([workspace])):
        raise TandemError(
            f"Commands cannot see your edits on this machine, which mounts no overlay here "
            f"({layer.failure}). Go on with the file tools, and say that the change is untested."
        )
    readable = tuple(path for path in view.readable if path != workspace)
    return replace(view, readable=readable, overlays=overlays, entrance=layer.entrance)


def _system_backends() -> list[Backend]:
    if sys.platform == "darwin":
        return [Seatbelt()]
    if sys.platform != "linux":
        return []
    abi = landlock_abi()
    return [
        Bubblewrap(abi),
        Landlock(abi, private_network=True),
        Landlock(abi, private_network=False),
    ]
