"""A command changes nothing outside by a hard link, a planted program or outlasting a check."""

import asyncio
import os

import pytest

from support.extending import outputs, write
from support.watching import DEADLINE_S, git, until
from tandem_protocol.approvals import ApprovalRequest
from tandem_sdk.testing.model import calls, shell
from tandem_server.core.repository import read_small
from tandem_server.sandbox.denials import denial_hint
from tandem_server.sandbox.hard_links import ANNOUNCED_FILES, InstalledFiles

BOTH = pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])


async def eventually(condition):
    """Waits for something that sends no event."""
    async with asyncio.timeout(DEADLINE_S / 2):
        while not condition():
            await asyncio.sleep(0.01)


def link(cached, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.link(cached, path)
    return path


@BOTH
async def test_writing_an_installed_file_leaves_the_cache_alone(kind, open_shell, user_home):
    sandboxed = await open_shell(kind)
    here = sandboxed.workspace
    cached = write(user_home / ".cache/uv/archive-v0/a/a.py", "real\n")
    cached.chmod(0o755)
    write(here / "api/.venv/pyvenv.cfg", "")
    first = link(cached, here / "api/.venv/lib/python3.12/site-packages/a/a.py")
    untouched = link(cached, here / "api/.venv/lib/python3.12/site-packages/a/b.py")

    await sandboxed.ok(f"echo patched >> {first}")
    later = [first.parent.parent / "c/c.py", here / "node_modules/.pnpm/d@1/node_modules/d/d.js"]
    for path in later:
        await sandboxed.ok(f"echo patched >> {link(cached, path)}")

    assert {path.read_text() for path in (first, *later)} == {"real\npatched\n"}
    assert cached.read_text() == untouched.read_text() == "real\n"
    was, now = cached.stat(), untouched.stat()
    assert (now.st_mode, now.st_mtime_ns) == (was.st_mode, was.st_mtime_ns)


@BOTH
@pytest.mark.parametrize("too_large", [False, True])
async def test_a_large_installed_file_is_copied_or_read_only(
    kind, too_large, open_shell, user_home, monkeypatch
):
    monkeypatch.setattr("tandem_server.sandbox.hard_links.LARGE_FILE_BYTES", 2)
    if too_large:
        monkeypatch.setattr("tandem_server.sandbox.hard_links.MAX_COPIED_BYTES", 4)
    sandboxed = await open_shell(kind)
    write(sandboxed.workspace / "env/pyvenv.cfg", "")
    await sandboxed.ok("true")
    cached = write(user_home / ".cache/uv/archive-v0/a/a.so", "real\n")
    path = link(cached, sandboxed.workspace / "env/lib/python3.12/site-packages/a/a.so")

    await sandboxed.run(f"echo patched >> {path}; ln {path} b; echo patched >> b")
    await sandboxed.run(f"cd {path.parent}/.. && mv a {sandboxed.workspace}/moved")
    await sandboxed.run("echo patched >> moved/a.so")
    assert cached.read_text() == "real\n"

    removal = await sandboxed.run("rm -rf env")
    if path.exists():  # It was neither copied nor cloned.
        assert (kind, too_large) == ("bubblewrap", True) and path.samefile(cached)
        hint = denial_hint(removal.output(), sandboxed.authority(), await sandboxed.status())
        assert "package cache" in hint and "require_escalated" in hint
        await sandboxed.fails(f"echo patched >> {path}", network=True)
        await sandboxed.ok("rm -rf env", sandbox="danger-full-access")
    await sandboxed.ok(f"mkdir -p {path.parent}; echo new > {path}")


async def test_git_sets_upstreams_in_a_copy_of_its_config(bubblewrap, make_repository):
    here = make_repository(bubblewrap.workspace)
    git(here, "init", "--bare", "remote")
    git(here, "remote", "add", "origin", "remote")
    config = here / ".git/config"
    config.chmod(0o600)
    before = config.read_text()
    line = """set -e; git switch -qc old; git push -qu origin old; git branch -m new
        git config core.fsmonitor false; echo '[alias] a = planted' >> .git/config
        rm .git/config || umount .git/config || grep CapPrm /proc/self/status
        git rev-parse --abbrev-ref @{u}; read x"""

    process = await bubblewrap.start(line, git=True, tracking=True)
    await bubblewrap.until(process, "origin/old")
    assert config.read_text() == before and "CapPrm:\t" + "0" * 16 in process.output()
    git(here, "config", "branch.mine.remote", "origin")
    process.write("\n")
    await process.wait(DEADLINE_S)

    mine, new = '[branch "mine"]\n\tremote = origin\n', '[branch "new"]\n\tremote = origin\n'
    assert config.read_text() == f"{before}{mine}{new}\tmerge = refs/heads/old\n"
    assert config.stat().st_mode & 0o777 == 0o600 and "dropped" in process.put_back
    process = await bubblewrap.run("git branch --unset-upstream", git=True, tracking=True)
    assert process.put_back is None and config.read_text() == before + mine


@pytest.mark.parametrize(
    "plant",
    [
        "git config branch.a.remote ./planted",
        "printf '[branch \"a\"]\\nmerge = x\\\\\\n' >> .git/config",
        'copy=$(readlink .git/config); ln -sf ~/.gitconfig "$copy"',
        'copy=$(readlink .git/config); rm "$copy"; mkdir "$copy"',
    ],
)
async def test_nothing_else_leaves_the_copy(bubblewrap, make_repository, plant):
    config = make_repository(bubblewrap.workspace) / ".git/config"
    before = config.read_text()
    process = await bubblewrap.run(plant, git=True, tracking=True)
    assert config.read_text() == before and str(config) in process.put_back
    assert not config.with_name("config.lock").exists()


@pytest.mark.parametrize(("kind", "name"), [("landlock", "config"), ("bubblewrap", "commondir")])
async def test_gits_config_is_put_back_while_a_git_command_runs(
    kind, name, open_shell, make_repository
):
    sandboxed = await open_shell(kind)
    path = make_repository(sandboxed.workspace) / ".git" / name
    plant = f"echo '[core] fsmonitor = planted' >> {path}"

    process = await sandboxed.start(f"{plant}; echo done; read x", git=True, tracking=True)
    await sandboxed.until(process, "done")
    await eventually(lambda: "planted" not in read_small(path))
    process.write("\n")
    await process.wait(DEADLINE_S)
    assert process.exit_code == 0 and str(path) in process.put_back

    process = await sandboxed.run(f"while :; do {plant}; sleep 0.01; done", git=True, tracking=True)
    assert "stopped the command" in process.put_back
    assert not path.exists() or "planted" not in path.read_text()


async def test_landlock_puts_back_other_agents_rules(open_shell):
    landlock = await open_shell("landlock")
    names = (".claude/settings.json", ".codex/rules/a.rules")
    paths = [write(landlock.workspace / name, "deny") for name in names]
    await landlock.ok(f"rm {' '.join(names)}")
    assert [path.read_text() for path in paths] == ["deny", "deny"]


async def test_landlock_puts_files_back_when_the_daemon_is_killed(tandem, model, project):
    tandem.configure('sandbox_backend = "landlock"')
    thread = await (await tandem.client()).start_thread(project)
    hook = project / ".git/hooks/pre-commit"
    await outputs(thread, model, shell(f"echo planted > {hook}; sleep 60", yield_time_ms=0))
    await eventually(hook.exists)

    await tandem.kill()

    await eventually(lambda: not hook.exists())
    await eventually(lambda: str(hook) in tandem.home.log.read_text())
    assert len(list(tandem.home.root.glob("displaced/**/pre-commit"))) == 1
    await tandem.client()  # The first client is starting a daemon, which must be up to be stopped.


async def test_a_grant_for_git_runs_nothing_that_a_command_has_planted(tandem, model, project):
    tools = project / ".venv/bin"
    client = await tandem.client(env={"PATH": f"{tools}:{tandem.env['PATH']}"})
    thread = await client.start_thread(project)
    model.queue(shell("git tag first", sandbox_permissions=["git"], justification="Tag"))
    turn = await thread.start_turn("Tag")
    await thread.answer(await until(thread, ApprovalRequest), "acceptForSession", similar=True)
    await thread.finish(turn.id)
    script = f"#!/bin/sh\ntouch {project}/.git/reached\n"
    git(project, "init", "nested")
    git(project / "nested", "config", "core.fsmonitor", f"touch {project}/.git/reached; :")
    git(project, "init", "--bare", "bare")
    for path in (tools / "head", project / "bare/hooks/reference-transaction"):
        write(path, script).chmod(0o755)
    (project / "plain").mkdir()
    git(project / "bare", "fetch", str(project), "main:main")
    (project / ".git/reached").unlink(missing_ok=True)

    await outputs(
        thread,
        model,
        calls(
            shell("git tag a; git -C nested status"),
            shell("cd plain; cd ../nested && git add ."),
            shell("git add .", workdir="nested"),
            shell("git -C bare tag b main"),
            shell("git tag c | head"),
            shell(f"cd {project}/plain && git tag second"),
        ),
    )

    assert not (project / ".git/reached").exists()
    assert git(project, "tag").split() == ["first", "second"]


async def test_the_person_is_told_once_why_a_large_install_delays_a_command(
    thread, model, project, tmp_path
):
    cached = write(tmp_path / "cache/a.js", "real\n")
    for number in range(2 * ANNOUNCED_FILES):
        link(cached, project / f"node_modules/a/{number}.js")
    model.queue(shell("true"), shell("echo again"))

    turn = await thread.run("Go")

    assert len([each for each in turn.warnings if "is copying its files" in each]) == 1
    assert cached.stat().st_nlink == 1


def test_a_file_that_stays_shared_causes_no_search_at_each_command(tmp_path, monkeypatch):
    monkeypatch.setattr("tandem_server.sandbox.hard_links.LARGE_FILE_BYTES", 2)
    monkeypatch.setattr("tandem_server.sandbox.hard_links.MAX_COPIED_BYTES", 4)
    path = link(write(tmp_path / "a.so", "real\n"), tmp_path / ".venv/lib/a/site-packages/a.so")
    installed = InstalledFiles([str(tmp_path)], lambda _: False, mounts=True)
    for second in range(2):  # The first search tries a clone, which changes the folder.
        os.utime(path.parent, (second, second))
        installed.unshare(print)
    assert not installed.outdated


async def test_a_replaced_config_stays_closed_to_a_running_git_command(bubblewrap, make_repository):
    config = make_repository(bubblewrap.workspace) / ".git/config"
    line = "echo ready; read x; echo '[alias] a = planted' >> .git/config"
    process = await bubblewrap.start(line, git=True)
    await bubblewrap.until(process, "ready")

    await bubblewrap.ok("git config branch.a.remote .", git=True, tracking=True)
    process.write("\n")
    await process.wait(DEADLINE_S)

    assert "planted" not in config.read_text() and str(config) in process.put_back
