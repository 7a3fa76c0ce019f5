"""The home's private files, git's hooks wherever they are, and putting protected files back."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tandem_server
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.errors import Forbidden
from tandem_server.sandbox import protected
from tandem_server.sandbox.guard import Guard
from tandem_server.workspace.paths import Workspace

BOTH = pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
TOKEN = "q7Lm2vXw9Rt4Zp8Kc3Nb"


def put(path, text="top secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def file_tools(shell, home, *patterns):
    boundaries = Boundaries.of(home, shell.env, patterns, str(shell.workspace))
    return Workspace(shell.authority(), boundaries, protection=protected.objection)


@BOTH
async def test_stores_histories_profiles_and_logins_are_hidden(
    kind, open_shell, tandem_home, user_home
):
    shell = await open_shell(kind)
    names = """.bash_history .pgpass .cargo/credentials.toml .mozilla/firefox/a/logins.json
        .config/google-chrome/Default/Cookies .codex/auth.json .claude/.credentials.json
        .local/share/opencode/auth.json .local/share/keyrings/login.keyring .vault-token"""
    skill = put(user_home / ".claude/skills/a/SKILL.md", "a skill")
    await shell.ok("true")
    paths = [str(put(user_home / name)) for name in names.split()]

    output = (await shell.run(f"cat {' '.join(paths)} {skill}")).output()

    assert "top secret" not in output and "a skill" in output
    for path in paths:
        with pytest.raises(Forbidden):
            file_tools(shell, tandem_home).resolve(path)


async def test_a_growing_history_does_not_part_commands_from_their_server(bubblewrap, user_home):
    history = put(user_home / ".bash_history")
    network = await bubblewrap.ok("readlink /proc/self/ns/net; sleep 60 &")
    history.write_text("more")
    assert await bubblewrap.ok("readlink /proc/self/ns/net") == network


@BOTH
async def test_a_mixed_file_gives_its_settings_always_and_its_token_only_when_approved(
    kind, open_shell, user_home
):
    shell = await open_shell(kind)
    await shell.ok("true")
    put(user_home / ".npmrc", f"registry=https://r.invalid/\n//r.invalid/:_authToken={TOKEN}\n")
    put(user_home / ".pypirc", f"[pypi]\npassword = {TOKEN}\n")
    put(user_home / ".bashrc", f"export MY_TOKEN={TOKEN}\n")
    as_npm = "cat ${NPM_CONFIG_USERCONFIG:-~/.npmrc}"

    assert "registry=https://r.invalid/" in await shell.ok(as_npm)
    assert TOKEN not in (await shell.run(f"{as_npm} ~/.npmrc ~/.pypirc ~/.bashrc")).output()
    assert TOKEN not in (await shell.run(f"{as_npm} ~/.npmrc ~/.pypirc", network=True)).output()
    assert (await shell.ok(f"{as_npm} ~/.pypirc", network=True, tokens=True)).count(TOKEN) == 2
    assert TOKEN not in (await shell.run("cat ~/.bashrc", network=True, tokens=True)).output()


@BOTH
async def test_patterns_hide_what_they_match_also_later(kind, open_shell, tandem_home, user_home):
    shell = await open_shell(kind)
    patterns = ("*.dump", "private/", "~/notes/**/*.md", "~/diary")
    here = shell.workspace
    paths = [put(here / "a/b/x.dump"), put(here / "a/private/x"), put(user_home / "diary")]
    shown = put(user_home / "notes/2/list.txt", "ordinary")
    await shell.ok("true", hidden=patterns)
    tools = file_tools(shell, tandem_home, *patterns)
    paths += [put(here / "c/new.dump"), put(user_home / "notes/2/x.md")]

    process = await shell.run(f"cat {shown} {' '.join(map(str, paths))}", hidden=patterns)

    assert "top secret" not in process.output() and "ordinary" in process.output()
    for path in paths:
        with pytest.raises(Forbidden):
            tools.resolve(str(path))


async def test_git_cannot_stage_a_hidden_file_as_empty(bubblewrap, git, make_repository):
    here = make_repository(bubblewrap.workspace)
    put(here / "x.dump")
    await bubblewrap.fails("git add -A", git=True, hidden=("*.dump",))
    assert git(here, "ls-files") == ""


@pytest.fixture
def hooked(workspace, user_home, git, make_repository):
    """Puts hooks and config in the working tree, and gives the files that must not change."""
    make_repository(workspace)
    put(workspace / ".husky/_/pre-commit", "stub")
    put(workspace / "team.config", '[core] hooksPath = ".husky"/_ # husky\n')
    git(workspace, "config", "includeIf.onbranch:main.path", "../team.config")
    (workspace / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    with (user_home / ".gitconfig").open("a") as config:
        config.write("[core]\nhooksPath = absent-hooks\n")
    put(workspace / ".husky/pre-commit", "hook")
    put(workspace / "scripts/check", "hook")
    put(workspace / ".tandem/rules.toml", "rules")
    names = ".husky/_/pre-commit .husky/pre-commit .husky/new team.config scripts/check"
    names += " absent-hooks/pre-commit .git/config .git/hooks/new .tandem/rules.toml .tandem/new"
    return [workspace / name for name in names.split()]


def contents(paths):
    return [path.read_text() if path.exists() else None for path in paths]


@BOTH
async def test_hooks_and_config_are_unchanged_after_a_command(
    kind, open_shell, hooked, tandem_home
):
    shell, before = await open_shell(kind), contents(hooked)
    writes = "; ".join(f"echo planted >> {path}" for path in hooked)

    process = await shell.run(f"mkdir absent-hooks; {writes}; echo ok > scripts/other")

    assert contents(hooked) == before
    assert (shell.workspace / "scripts/other").read_text() == "ok\n"
    assert "absent-hooks" in process.take_output(10_000).partition("[Tandem: ")[2]
    await shell.run("rm -rf .husky .tandem .git/hooks scripts/check; ln -s / .tandem")
    assert contents(hooked) == before
    for path in hooked:
        with pytest.raises(Forbidden):
            file_tools(shell, tandem_home).resolve(str(path), write=True)
    file_tools(shell, tandem_home).resolve("scripts/other", write=True)


async def test_putting_back_destroys_nothing_of_the_persons(open_shell, hooked, git, tandem_home):
    shell = await open_shell("landlock")
    rules = shell.workspace / ".tandem/rules.toml"
    await shell.ok("true")
    git(shell.workspace, "remote", "add", "origin", "../elsewhere")
    rules.write_text("between commands")
    await shell.ok("git config alias.st status", sandbox="danger-full-access")
    running = await shell.start("read line")
    git(shell.workspace, "config", "branch.main.remote", "origin")
    git(shell.workspace, "config", "user.name", "Another Name")
    rules.write_text("during a command")
    running.write("\n")
    await running.wait(60)

    assert rules.read_text() == "between commands"
    (kept,) = (tandem_home.root / "displaced").rglob("rules.toml")
    assert kept.read_text() == "during a command"
    assert str(kept).removesuffix(str(rules)) in running.put_back
    settings = git(shell.workspace, "config", "--local", "--list")
    assert all(each in settings for each in ("=origin", "alias.st", "Another Name"))


@pytest.fixture
def guard(tandem_home):
    return Guard(tandem_home.root / "displaced", tandem_home.root / "journal")


def test_a_hook_that_cannot_be_read_or_listed_is_still_taken_away(tandem_home, workspace):
    (hooks := workspace / "hooks").mkdir()
    script = f"""
from pathlib import Path
from {Guard.__module__} import Guard
home, hooks = Path({str(tandem_home.root)!r}), Path({str(hooks)!r})
guard = Guard(home / "displaced", home / "journal")
guard.begin([hooks])
(hooks / "pre-commit").write_text("planted")
(hooks / "pre-commit").chmod(0o111)
hooks.chmod(0o111)
print(guard.end([hooks]))
"""
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    said = subprocess.check_output([*as_a_user, sys.executable, "-c", script], text=True)
    assert "has undone that" in said and os.listdir(hooks) == []


@pytest.mark.parametrize("step", ["_move_away", "_write"])
def test_a_folder_swapped_for_a_link_does_not_redirect_putting_back(
    step, guard, workspace, tmp_path, monkeypatch
):
    config, outside = put(workspace / "data/config", "before"), tmp_path / "outside"
    put(outside / ("config" if step == "_move_away" else "other"), "outside")
    names, real = os.listdir(outside), getattr(sys.modules[Guard.__module__], step)

    def swap_first(*arguments):
        config.parent.rename(workspace / "moved")
        config.parent.symlink_to(outside)
        real(*arguments)

    guard.begin([config])
    config.write_text("planted")
    monkeypatch.setattr(f"{Guard.__module__}.{step}", swap_first)

    assert "has become a link" in guard.end([config])
    assert {each.name: each.read_text() for each in outside.iterdir()} == {names[0]: "outside"}


def test_a_file_behind_a_link_is_never_copied_into_the_workspace(guard, workspace, tmp_path):
    config = workspace / "data/config"
    config.parent.symlink_to(put(tmp_path / "hidden/config").parent)
    guard.begin([config])
    config.parent.unlink()
    config.parent.mkdir()
    guard.end([config])

    assert not config.exists()


def test_what_is_taken_away_is_kept_on_another_file_system_too(guard, workspace, monkeypatch):
    def rename(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    hooks = workspace / "hooks"
    put(hooks / "inner/run", "planted").chmod(0o755)
    (hooks / "link").symlink_to(put(workspace / "other/file").parent)
    os.mkfifo(hooks / "pipe")
    monkeypatch.setattr(os, "rename", rename)
    kept = Path(guard.displace([hooks]) + str(hooks))

    assert not hooks.exists() and (workspace / "other/file").exists()
    assert (kept / "inner/run").read_text() == "planted" and os.access(kept / "inner/run", os.X_OK)
    assert (kept / "link").readlink() == workspace / "other"


async def test_a_command_without_a_sandbox_neither_runs_nor_shelters_what_is_planted(
    open_shell, hooked
):
    shell = await open_shell("landlock")
    plant = "echo planted | tee .git/hooks/new .tandem/new"
    planter = await shell.start(f"{plant}; echo one; read x; {plant}; echo two; read x")
    await shell.until(planter, "one")
    free = await shell.start(
        "test ! -e .git/hooks/new && echo clean && read x", sandbox="danger-full-access"
    )
    await shell.until(free, "clean")
    planter.write("\n")
    await shell.until(planter, "two")

    for process in (free, planter):
        process.write("\n")
        await process.wait(60)
        assert (
            contents(shell.workspace / n for n in (".git/hooks/new", ".tandem/new")) == [None] * 2
        )
    assert "stop those first" in free.put_back


async def test_a_command_that_starts_later_does_not_adopt_a_planted_hook(open_shell, hooked):
    shell = await open_shell("landlock")
    planter = await shell.start("echo planted > .git/hooks/new; echo done; read line")
    await shell.until(planter, "done")
    later = await shell.start("read line")
    for process in (planter, later):
        process.write("\n")
        await process.wait(60)
        assert not (shell.workspace / ".git/hooks/new").exists()


@BOTH
async def test_tandems_own_code_is_read_only_in_a_workspace(
    kind, open_shell, tandem_home, monkeypatch
):
    shell = await open_shell(kind)
    real = (Path(tandem_server.__file__), Path(sys.prefix, "pyvenv.cfg"), Path(os.__file__))
    for path in real:
        with pytest.raises(Forbidden, match="Tandem itself"):
            file_tools(shell, tandem_home).resolve(str(path), write=True)

    # Commands are tried on a stand-in, so that a fault here cannot damage the real installation.
    module = put(shell.workspace / ".venv/lib/module.py", "kept")
    put(shell.workspace / "src/app.py")
    monkeypatch.setattr("tandem_server.sandbox.view.installed_code", lambda: (module.parents[1],))
    await shell.fails(f"echo lost > {module} || touch .venv/lib/a.pth || mv .venv moved")
    await shell.ok("echo changed > src/app.py")
    assert module.read_text() == "kept"
