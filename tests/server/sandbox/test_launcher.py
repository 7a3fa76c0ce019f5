"""Choosing a backend by trying it, and checking the sandbox that it makes."""

import pytest
from msgspec.structs import replace

from tandem_server.sandbox.backends import Recipe
from tandem_server.sandbox.bubblewrap import Bubblewrap
from tandem_server.sandbox.landlock import Landlock
from tandem_server.sandbox.processes import StartFailed
from tandem_server.sandbox.seatbelt import Seatbelt


class Blocked(Bubblewrap):
    """Fails as bwrap does under Ubuntu's AppArmor."""

    def recipe(self, view):
        script = "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
        return Recipe(wrapper=("/bin/sh", "-c", script))


class Toothless(Bubblewrap):
    def recipe(self, view):
        return Recipe()


class Revealing(Bubblewrap):
    def recipe(self, view):
        return super().recipe(replace(view, hidden=()))


async def test_a_backend_that_cannot_start_gives_way_and_says_why(open_shell):
    landlock = await (await open_shell("landlock")).launcher.backend("landlock")
    shell = await open_shell("auto", backends=[Blocked(0), landlock])

    status = await shell.status()

    assert (status.backend, status.protects_git) == ("landlock", False)
    [problem] = status.problems
    assert "uid map: Permission denied" in problem and "AppArmor" in problem
    await shell.fails("touch ../outside")
    assert (await shell.launcher.status("bubblewrap")).backend is None


async def test_a_backend_of_another_system_is_not_used(open_shell):
    status = await (await open_shell("auto", backends=[Seatbelt()])).status()
    named = await (await open_shell("auto")).launcher.status("seatbelt")

    assert status.backend is None and "sandbox-exec" in status.problems[0]
    assert named.backend is None and 'sandbox_backend to "auto"' in named.problems[0]


@pytest.mark.parametrize("faulty", [Toothless, Revealing])
async def test_a_backend_that_fails_to_stop_a_write_or_a_read_is_not_used(open_shell, faulty):
    await open_shell("bubblewrap")
    status = await (await open_shell("auto", backends=[faulty(0)])).status()

    assert status.backend is None
    assert "in a trial" in status.problems[0]


@pytest.mark.parametrize("swapped_for", ["link", "folder"])
async def test_no_command_runs_if_a_folder_is_swapped_before_it_is_mounted(
    bubblewrap, workspace, tmp_path, monkeypatch, swapped_for
):
    inner, outside, plan = workspace / "inner", tmp_path / "outside", Bubblewrap.recipe
    for folder in (inner, outside):
        folder.mkdir()
        (folder / "secret").touch()

    def plan_then_swap(self, view):
        recipe = plan(self, view)
        inner.rename(workspace / "moved")
        inner.symlink_to("../outside") if swapped_for == "link" else outside.rename(inner)
        return recipe

    monkeypatch.setattr(Bubblewrap, "recipe", plan_then_swap)
    # The newest versions of bubblewrap refuse a link themselves.
    with pytest.raises(StartFailed, match=r"inner changed while the sandbox|on symlink.*inner"):
        await bubblewrap.run("touch inner/planted", hidden=("inner/secret",))

    assert not (inner / "planted").exists()


async def test_landlock_grants_nothing_through_a_swapped_folder(open_shell, tmp_path, monkeypatch):
    shell, plan = await open_shell("landlock"), Landlock.recipe
    for name in ("above", "outside"):
        (tmp_path / name / "root").mkdir(parents=True)

    def plan_then_swap(self, view):
        recipe = plan(self, view)
        (tmp_path / "above").rename(tmp_path / "moved")
        (tmp_path / "above").symlink_to("outside")
        return recipe

    monkeypatch.setattr(Landlock, "recipe", plan_then_swap)
    await shell.fails("touch ../outside/root/x", writable_roots=(str(tmp_path / "above/root"),))
