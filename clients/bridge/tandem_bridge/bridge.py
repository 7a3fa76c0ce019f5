"""Runs a bridge: checks the hub, binds the thread, serves until stopped, and signs off."""

import asyncio
import logging
import os
import signal
import stat
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem_bridge import ledger as ledgers
from tandem_bridge.control import CLIENT_NAME
from tandem_bridge.courier import Courier
from tandem_bridge.errors import BridgeError, Refused, Superseded, Unavailable, Unbound
from tandem_bridge.hub import Hub, connected
from tandem_bridge.ledger import Ledger, log
from tandem_bridge.node import Node
from tandem_bridge.policy import Limits, Policy
from tandem_bridge.redact import daemon_env, known_secrets, refuse_readable_token
from tandem_bridge.runner import DELETED, RECENT_TURNS, Runner, show_notes
from tandem_bridge.state import Binding, Links, concluded, ended
from tandem_bridge.status import PAUSED, Reporter, binding_summary, log_changes
from tandem_bridge.tools import HubTools
from tandem_protocol.bridges import Senders
from tandem_protocol.errors import NO_SUCH_THREAD
from tandem_protocol.home import Home
from tandem_protocol.methods.bridges import BridgeBind, BridgeCheck, BridgeRead
from tandem_protocol.methods.daemon import Initialized
from tandem_protocol.methods.threads import ThreadRead
from tandem_protocol.network import backoff
from tandem_protocol.secrets import redact
from tandem_protocol.version import VERSION
from tandem_sdk import Client, RpcError, SdkError, local
from tandem_sdk.errors import Unauthorized
from tandem_sdk.lookup import find_thread

Job = Coroutine[Any, Any, None]

START_ATTEMPTS = 3
READY_S = 30
# For each of the two steps of an orderly stop.
GRACE_S = 3


@dataclass(frozen=True)
class Settings:
    """Holds what `tandem bridge run` was told, or what `start` found saved."""

    node: Node
    # Its thread may also be given by the start of its id, or by its name.
    binding: Binding
    poll_s: float
    # Go on with the thread's binding, whose rights a person may have changed meanwhile.
    resumes: bool = False
    # Called when the thread is bound and the hub knows the node.
    on_ready: Callable[[], None] | None = None


async def run_bridge(settings: Settings) -> None:
    """Returns after SIGINT, SIGTERM or SIGHUP. Whatever else stops the bridge is raised."""
    node = settings.node
    env = daemon_env(os.environ, node.token)
    home = Home.from_env(env)
    local.make_home(home)
    async with AsyncExitStack() as stack:
        ledger = stack.enter_context(ledgers.opened(home, node.alias))
        hub = await stack.enter_async_context(connected(node))
        binding, token = await _bind(settings, await _check_hub(hub), ledger, env)
        client = Client(CLIENT_NAME, role="agent", token=token, env=env, lends_keys=True)
        policy = Policy(node.alias, binding.admitted, Limits(**binding.limits))
        await stack.enter_async_context(client)
        thread = await client.resume_thread(binding.thread_id, recent_turns=RECENT_TURNS)
        ledger.save(Links(daemon=True))

        def secrets() -> set[str]:
            return known_secrets(os.environ, Path(runner.thread.transcript.thread.cwd))

        runner, reporter = (
            Runner(thread, ledger, policy, secrets),
            Reporter(client, ledger, binding),
        )
        client.tools.update(HubTools(hub, ledger, secrets).by_name())
        await reporter.report()  # From here on the daemon calls those tools.
        log.info(binding_summary(binding, Path(thread.transcript.thread.cwd)))
        if ledger.state.paused:
            log.info(PAUSED)
        others = [
            log_changes(ledger),
            reporter.run(),
            show_notes(lambda: runner.thread, ledger, policy),
        ]
        await _serve(Courier(hub, ledger, policy, thread.id), runner, others, ledger, settings)


async def _check_hub(hub: Hub) -> str | None:
    delays = backoff()
    for _ in range(START_ATTEMPTS - 1):
        with suppress(Unavailable):
            return await hub.check()
        await asyncio.sleep(next(delays))
    try:
        return await hub.check()
    except Unavailable as error:
        raise BridgeError(
            f"No CommHub answers at {hub.node.hub}: {error}. Start the hub, or check the address."
        ) from error


def _check_network(ledger: Ledger, binding: Binding) -> None:
    before = ledger.state.binding
    if before and before.network != binding.network and ledger.state.open:
        raise BridgeError(
            f"{binding.alias} still owes replies to another network, at {before.hub}. Run the "
            f"bridge there until they are sent, or give them up by deleting {ledger.path}."
        )


def _check_token_file(path: Path, workspace: Path, home: Home) -> None:
    refuse_readable_token(path, workspace, home)
    hidden = home.root, workspace / ".anet", Path.home().resolve() / ".anet"
    if not any(map(path.resolve().is_relative_to, hidden)):
        log.warning(
            "Your own turns' commands can read the hub's token in %s. Move it into %s to hide it.",
            path,
            home.root,
        )
    if path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        log.warning("Other users may be able to read the hub's token. Run: chmod 600 %s", path)


def check_daemon(info: Initialized) -> None:
    """Tasks are kept read-only by the daemon, so the bridge takes no chance on another release."""
    if info.version.split(".")[:2] != VERSION.split(".")[:2]:
        raise BridgeError(
            f"The daemon is version {info.version} and this bridge is {VERSION}. Stop it with "
            "`tandem daemon stop`, or run the bridge from the daemon's own installation."
        )


async def _bind(
    settings: Settings, network: str | None, ledger: Ledger, env: dict[str, str]
) -> tuple[Binding, str]:
    """Binds the thread to this node.

    The person who runs the command binds the thread. Their credential serves for that alone.
    """
    node, wanted = settings.node, settings.binding
    async with Client(CLIENT_NAME, role="human", env=env) as owner:
        check_daemon(owner.info)
        thread_id = await find_thread(owner, wanted.thread_id)
        workspace = Path((await owner.call(ThreadRead(thread_id=thread_id))).thread.cwd)
        _check_token_file(node.source.path, workspace, owner.home)
        senders = await _current_senders(owner, wanted) if settings.resumes else wanted.admitted
        found = {"network": network, "thread_id": thread_id}
        binding = wanted.with_senders(senders).model_copy(update=found)
        await owner.call(BridgeCheck(thread_id=thread_id))
        _check_network(ledger, binding)
        request = BridgeBind(
            thread_id=thread_id,
            name=binding.token_name,
            history=binding.history,
            chat_steering=binding.chat_steering,
            senders=binding.senders,
        )
        token = (await owner.call(request)).token
    ledger.save(binding)
    return binding, token


async def _current_senders(owner: Client, saved: Binding) -> Senders:
    bound = (await owner.call(BridgeRead(thread_id=saved.thread_id))).binding
    if bound is None or bound.name != saved.token_name:
        raise Unbound(
            f"{saved.alias} was taken away from its thread. `tandem bridge run` binds it anew."
        )
    return bound.senders or saved.admitted


async def _serve(
    courier: Courier, runner: Runner, others: list[Job], ledger: Ledger, settings: Settings
) -> None:
    stop = asyncio.Event()
    failures: list[BridgeError] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def watched(job: Job) -> None:
        try:
            await job
        except* (BridgeError, SdkError) as errors:
            failures.append(_explained(errors.exceptions[0], settings.node.alias))
            stop.set()

    async with asyncio.TaskGroup() as group:
        jobs = [runner.run(), courier.run(settings.poll_s), courier.listen(), *others]
        jobs += [_when_connected(ledger, settings.on_ready)] if settings.on_ready else []
        running = [group.create_task(watched(job)) for job in jobs]
        await stop.wait()
        courier.dispatching = False
        if failures:
            running[1].cancel()
        runner.stop()
        await asyncio.wait(running[:1], timeout=GRACE_S)
        for task in running:
            task.cancel()
    if any(isinstance(failure, Unbound) for failure in failures):
        _release_tasks(ledger)
    if not any(isinstance(failure, Superseded) for failure in failures):
        with suppress(TimeoutError, Unavailable, Refused, BridgeError):
            async with asyncio.timeout(GRACE_S):
                await courier.sign_off()
    if unfinished := len(ledger.state.open):
        log.info("Unfinished tasks, which the next start takes up: %d.", unfinished)
    if failures:
        ledger.link(trouble=redact(str(failures[0])))
        raise failures[0]


async def _when_connected(ledger: Ledger, act: Callable[[], None]) -> None:
    changed = ledger.watch()
    try:
        async with asyncio.timeout(READY_S):
            while not ledger.state.links.hub:
                await changed.wait()
                changed.clear()
    except TimeoutError:
        raise BridgeError(
            f"The hub did not take this node on in {READY_S} s: "
            f"{ledger.state.links.trouble or 'it did not answer'}. Check the hub, and try again."
        ) from None
    act()


def _release_tasks(ledger: Ledger) -> None:
    """Marks the node as unbound, and concludes its open tasks.

    The hub never expires a task that was acked, so their senders would wait for ever.
    """
    assert ledger.state.binding
    ledger.save(ledger.state.binding.model_copy(update={"bound": False}))
    for task in list(ledger.state.open.values()):
        if task.stage != "concluded":
            if task.outcome not in ("withdrawn", "cancelled"):
                task = ended(task, "interrupted", "This node no longer takes tasks.")
            ledger.save(concluded(task))


def _explained(error: Exception, alias: str) -> BridgeError:
    if isinstance(error, Unauthorized):
        return Unbound(
            f"The daemon's token for this bridge, bridge:{alias}, was revoked. "
            "`tandem bridge run` binds it anew."
        )
    if isinstance(error, RpcError) and str(error).startswith(NO_SUCH_THREAD):
        return Unbound(DELETED)  # A call has met the deletion before its event came.
    return error if isinstance(error, BridgeError) else BridgeError(str(error))


def detach(log_path: Path) -> Callable[[], None]:
    """Forks, and returns in the child a function that lets the parent exit with 0.

    If the child ends first, the parent exits as it did. Call this before there is a thread or
    an event loop.
    """
    waiting, ready = os.pipe()
    if child := os.fork():
        os.close(ready)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
        if os.read(waiting, 1):
            sys.exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        sys.exit(code if code > 0 else 1)
    os.close(waiting)
    os.setsid()

    def release_parent() -> None:
        # The ledger has each task, so the log needs only what stops the bridge, and stays small.
        logging.getLogger("tandem_bridge").setLevel(logging.ERROR)
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        nothing = os.open(os.devnull, os.O_RDONLY)
        for stream, source in enumerate((nothing, log, log)):
            os.dup2(source, stream)
        os.write(ready, b".")
        for descriptor in (log, nothing, ready):
            os.close(descriptor)

    return release_parent
