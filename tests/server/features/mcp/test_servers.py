"""Stdio servers that are slow, noisy, untidy or dead."""

import asyncio
import gc
import json
import re
import subprocess
import sys

import psutil
import pytest

from tandem_server.core.config import McpServerConfig
from tandem_server.core.errors import TandemError
from tandem_server.features.mcp.config import parse_mcp_json


async def test_odd_names_are_legal_and_reach_their_originals(user):
    assert await user.sync(odd=user.odd("untidy")) == [
        "MCP server 'odd': its tool 'huge' is left out: its schema is larger than 32 KiB.",
        "MCP server 'odd': a tool without a proper name is left out.",
    ]
    names = [tool.spec.name for tool in user.offered]
    assert len(set(names)) == 13
    assert all(re.fullmatch(r"mcp__odd__[\w-]{1,54}", name) for name in names)
    assert list(user.tools) == sorted(user.tools)
    for name in ("files.read/v2", "files_read_v2", "x" * 69 + "a", "x" * 69 + "b", "bare"):
        assert (await user.ask(name))["tool"] == name
    (renamed,) = user.tools["echo"].spec.parameters["properties"]
    assert re.fullmatch(r"\w+", renamed)
    assert (await user.ask("echo", **{renamed: "é"}))["arguments"] == {"filter[name]": "é"}


async def test_tools_stay_the_same_objects_until_the_list_or_config_changes(user):
    await user.sync(odd=user.odd())
    first, echo = user.offered, user.tools["echo"]
    await user.sync(odd=user.odd())
    assert user.offered is first
    assert not echo.auto_approved

    await user.ask("add")
    await user.sync(odd=user.odd())
    assert "added" in user.tools
    assert user.tools["echo"] is echo

    lists = {"enabled_tools": ["echo", "env", "exit"], "disabled_tools": ["exit", "typo"]}
    (warning,) = await user.sync(odd=user.odd(auto_approve=["env"], **lists))
    assert warning.endswith("names tools that it lacks: typo.")
    assert {t.tool: t.auto_approved for t in user.offered} == {"echo": False, "env": True}
    assert len(user.logged("started")) == 1


async def test_lists_without_end_are_cut(user):
    warnings = await user.sync(a=user.odd("endless"), b=user.odd("many"))
    assert "only 5 were read" in warnings[0]
    assert [each.tools for each in user.lease.status()] == [5, 150]


async def test_a_server_gets_only_what_its_definition_names(user):
    user.env |= {"OPENAI_API_KEY": "secret", "PASSED": "yes", "WORD": "a b; $(c)", "EMPTY": ""}
    (user.folder / "sub").mkdir()
    own = user.odd(env={"SET": "${WORD}", "PORT": 80}, env_vars=["PASSED", "UNSET"], cwd="sub")
    await user.sync(odd=own)
    env = (await user.ask("env"))["env"]
    assert env.keys() - {"PWD", "SHLVL", "_", "LC_CTYPE"} == {
        "HOME",
        "PATH",
        "PASSED",
        "SET",
        "PORT",
        "TANDEM_SESSION_ID",
    }
    assert (env["SET"], env["PORT"]) == ("${WORD}", "80")
    assert (await user.ask("echo"))["cwd"] == str(user.folder / "sub")

    args = [*own.args, "${WORD}", "${EMPTY:-x}${EMPTY}", "${LATER}"]
    content = json.dumps({"mcpServers": {"odd": {"command": own.command, "args": args}}})
    server = parse_mcp_json(content.encode(), "f")[0]["odd"].model_copy(update={"enabled": True})
    assert "needs the variable LATER" in (await user.sync(odd=server))[0]
    user.env["LATER"] = "${WORD}"
    assert await user.sync(odd=server) == []
    assert (await user.ask("env"))["argv"] == ["a b; $(c)", "x", "${WORD}"]


async def test_a_slow_server_is_named_and_waited_for(user):
    def let_it_start(names):
        waited.extend(names)
        (user.folder / "go").touch()

    waited = []
    await user.sync(quick=user.odd())
    user.pool.wait_s = 0.05
    servers = {"quick": user.odd(), "slow": user.odd("slow")}

    tools, warnings = await user.lease.sync(servers, user.folder, user.env, on_wait=let_it_start)

    assert (waited, warnings) == (["slow"], [])
    assert {tool.server for tool in tools} == {"quick", "slow"}


async def test_fixed_tools_outlast_a_late_start_and_a_crash(user):
    async def sync(fixed, timeout_s=30):
        servers = {"quick": user.odd(), "slow": user.odd("slow", startup_timeout_sec=timeout_s)}
        return await user.lease.sync(servers, user.folder, user.env, tools_are_fixed=lambda: fixed)

    first, _ = await sync(False, timeout_s=0.1)
    (user.folder / "go").touch()
    await sync(True)
    await user.until(lambda: user.states()["slow"] == "ready")
    tools, (warning,) = await sync(True)
    assert tools is first and "'slow' is left out: it started late" in warning

    (crash,) = (tool for tool in tools if tool.tool == "exit")
    await crash.call({})
    await crash.call({})
    assert (await sync(True))[0] is first
    assert "slow" in {tool.server for tool in (await sync(False))[0]}


async def test_a_table_without_enabled_is_named_once_and_required_holds(user):
    assert await user.sync(copied=McpServerConfig(command="x"), off=user.odd(enabled=False)) == [
        "MCP server 'copied' is left out: it is not enabled. Run `tandem mcp enable copied`."
    ]
    assert await user.sync(copied=McpServerConfig(command="x")) == []
    with pytest.raises(TandemError, match="'copied' is required, and it is not enabled"):
        await user.sync(copied=McpServerConfig(command="x", required=True))


async def test_a_program_gets_the_proxy_and_certificates_and_shows_no_secret(user):
    network = {"https_proxy": "http://me:sesame-1@proxy.invalid", "NODE_EXTRA_CA_CERTS": "/ca.pem"}
    user.env |= network
    await user.sync(odd=user.odd())
    assert network.items() <= (await user.ask("env"))["env"].items()

    args = [
        *user.odd("crash").args,
        "--api-key",
        "sesame-2",
        "--token=sesame-3",
        "--root",
        "shown!",
    ]
    (warning,) = await user.sync(odd=user.odd(args=[*args, network["https_proxy"]]))
    assert "--root shown! http://me:[hidden]@" in warning and "sesame" not in warning


async def test_a_required_server_and_a_trial_are_waited_for(user):
    user.pool.wait_s = 0
    assert await user.sync(needed=user.odd(required=True)) == []
    assert len(user.offered) == 12
    with pytest.raises(TandemError, match=r"'needed' is required, and .*startup_timeout_sec"):
        await user.sync(needed=user.odd("slow", required=True, startup_timeout_sec=0.2))
    assert await user.sync(needed=user.odd("crash", required=True, enabled=False)) == []

    servers = {"fine": user.odd(), "needed": user.odd("crash", required=True)}
    assert await user.lease.try_out(servers, user.folder, user.env) == []
    assert user.states() == {"fine": "ready", "needed": "failed"}


async def test_each_failure_to_start_is_explained(user):
    warnings = await user.sync(
        a=user.odd("crash", env={"KEY": "sesame-123"}),
        b=user.odd("slow", startup_timeout_sec=0.2),
        c=user.odd(command="no-such-program"),
        d=user.odd(cwd="missing"),
        e=McpServerConfig(enabled=True),
    )
    assert "code 1. Its last output: cannot log in with [hidden]" in warnings[0]
    assert "not ready in 0.2 s (startup_timeout_sec)" in warnings[1]
    assert "no-such-program: not found" in warnings[2]
    assert "missing: No such file or directory" in warnings[3]
    assert "either a command or a url" in warnings[4]
    assert set(user.states().values()) == {"failed"}


async def test_a_server_that_failed_to_start_holds_up_no_later_turn(user):
    await user.sync(odd=user.odd("slow", startup_timeout_sec=0.1))
    user.pool.wait_s = 1000
    assert await user.sync(odd=user.odd("slow", startup_timeout_sec=1000)) == []
    (user.folder / "go").touch()
    await user.until(lambda: user.states()["odd"] == "ready")


async def test_noise_blocks_nothing(user):
    assert await user.sync(odd=user.odd("noisy")) == []
    assert (await user.ask("echo", a=1))["arguments"] == {"a": 1}


async def test_timeouts_and_interrupts_reach_the_server(user):
    def cancelled():
        return [params["requestId"] for params in user.logged("params") if "requestId" in params]

    await user.sync(odd=user.odd(tool_timeout_sec=0.1))
    result = await user.tools["hang"].call({})
    assert result.is_error
    assert "tool_timeout_sec" in result.text

    await user.sync(odd=user.odd())
    waiting = asyncio.create_task(user.tools["hang"].call({}))
    await user.until(lambda: user.logged("method").count("tools/call") == 2)
    await user.ask("echo")
    waiting.cancel()
    await user.until(lambda: len(cancelled()) == 2)
    assert cancelled() == user.logged("id")[-3:-1]
    assert waiting.cancelled()


async def test_errors_odd_results_and_large_ones(user):
    await user.sync(odd=user.odd(env={"KEY": "sesame-123"}))
    failed = await user.tools["fail"].call({})
    assert (failed.is_error, failed.text) == (True, "MCP server 'odd': bad key [hidden].")
    odd = {"content": [{"type": "hologram"}, {"type": "text", "text": "no"}], "isError": True}
    result = await user.tools["return"].call(odd)
    assert (result.is_error, result.text) == (True, "[Content of type hologram left out]\nno")
    large = await user.tools["big"].call({"size": 2 << 20})
    assert len(large.text) <= 64 << 10
    assert "bytes omitted" in large.text
    assert "more than 16 MiB" in (await user.tools["big"].call({"size": 17 << 20})).text


async def test_a_dead_server_is_started_again_with_back_off(user):
    await user.sync(odd=user.odd("wrapper"))
    result = await user.tools["exit"].call({})
    assert result.is_error
    assert "exited with code 1. Its last output: out of cheese" in result.text
    assert (await user.ask("echo"))["pid"] == user.logged("started")[1]
    assert not psutil.pid_exists(user.logged("child")[0])

    await user.tools["exit"].call({})
    assert "exited with code 1" in (await user.sync(odd=user.odd("wrapper")))[0]
    assert (user.offered, len(user.logged("started"))) == ((), 2)
    async with asyncio.timeout(30):
        while not user.offered:
            await asyncio.sleep(0.05)
            await user.sync(odd=user.odd("wrapper"))
    assert user.logged("method").count("tools/call") == 3


async def test_threads_share_a_server_until_the_last_lets_go(user):
    server, other = user.odd(env_vars=["WHO"]), user.another()
    other.env["UNRELATED"] = "1"
    await asyncio.gather(user.sync(odd=server), other.sync(odd=server))
    (shared,) = user.logged("started")

    other.env["WHO"] = "other"
    await other.sync(odd=server)
    own = (await other.ask("echo"))["pid"]
    assert (await user.ask("echo"))["pid"] == shared != own

    await user.lease.aclose()
    assert (psutil.pid_exists(shared), psutil.pid_exists(own)) == (False, True)
    assert "it was stopped. Nothing ran." in (await user.tools["echo"].call({})).text
    await other.sync()
    await user.until(lambda: not psutil.pid_exists(own))


async def test_fifty_threads_leave_nothing_behind(user):
    async def visit(number):
        thread = user.another()
        assert await thread.sync(odd=user.odd("wrapper", env={"N": number % 5})) == []
        await thread.ask("echo")
        await thread.lease.aclose()

    def counts():
        gc.collect()
        me = psutil.Process()
        return len(me.children(recursive=True)), me.num_fds(), len(asyncio.all_tasks())

    await visit(0)
    before = counts()
    for _ in range(2):
        await asyncio.gather(*map(visit, range(25)))
    assert counts() == before
    assert len(user.logged("child")) == 11
    assert not any(map(psutil.pid_exists, user.logged("child") + user.logged("started")))


DAEMON = """
import asyncio, pathlib, sys, uvloop
from tandem_protocol.home import Home
from tandem_server.core.config import McpServerConfig
from tandem_server.sandbox.launcher import Launcher
from tandem_server.features.mcp.oauth import Logins
from tandem_server.features.mcp.pool import McpPool

async def main(server, here=pathlib.Path.cwd()):
    lease = McpPool(Launcher(Home(here / "state")), Logins(here / "logins"), wait_s=60).lease()
    await lease.sync({"odd": server.model_copy(update={"enabled": False})}, here, {})
    print("mcp" in sys.modules, len((await lease.sync({"odd": server}, here, {}))[0]), flush=True)
    await asyncio.Event().wait()

uvloop.run(main(McpServerConfig.model_validate_json(sys.argv[1])))
"""


async def test_the_sdk_loads_late_and_servers_die_with_a_killed_daemon(user):
    command = [sys.executable, "-c", DAEMON, user.odd("wrapper").model_dump_json()]
    with subprocess.Popen(command, cwd=user.folder, stdout=subprocess.PIPE) as daemon:
        try:
            assert daemon.stdout.readline() == b"False 12\n"
        finally:
            daemon.kill()
    pids = user.logged("started") + user.logged("child")
    assert len(pids) == 2
    await user.until(lambda: not any(map(psutil.pid_exists, pids)))
