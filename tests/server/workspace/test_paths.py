"""The limits that no approval lifts, and those that one does."""

import os
import subprocess
import threading
from contextlib import suppress

import pytest

from tandem_server.core.errors import FileError, Forbidden, MissingFile, TandemError
from tandem_server.workspace.edits import commit, plan_edit, plan_patch, plan_write
from tandem_server.workspace.reader import read_bytes, read_file

MODES = ["read-only", "workspace-write", "danger-full-access"]


def patch(workspace, body):
    return plan_patch(workspace, f"*** Begin Patch\n{body}\n*** End Patch")


def assert_unreadable(workspace, name):
    with pytest.raises(Forbidden):
        read_file(workspace, name)
    with pytest.raises(Forbidden):
        read_bytes(workspace, name, 100)


def assert_unwritable(workspace, name):
    with pytest.raises(Forbidden):
        plan_write(workspace, name, "x")
    with pytest.raises(Forbidden):
        plan_edit(workspace, name, "no such text", "x", False)
    for body in (
        f"*** Add File: {name}\n+x",
        f"*** Delete File: {name}",
        f"*** Update File: {name}\n-text\n+x",
        f"*** Update File: {name}\n*** Move to: taken",
        f"*** Add File: fresh\n+x\n*** Update File: fresh\n*** Move to: {name}",
    ):
        with pytest.raises(Forbidden):
            patch(workspace, body)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", ["../state/owner.token", "../user/.ssh/id", "../user/.netrc", ".anet/a", "d/.ANET/a"]
)
def test_hidden_files_are_closed_by_every_route(workspace_with, root, put, mode, name):
    path = put(name)
    (root / "link").symlink_to(path)
    (root / "folder").symlink_to(path.parent)
    for route in (name, str(path), f"/{path}", "link", f"folder/{path.name}", f"absent/../{name}"):
        assert_unreadable(workspace_with(mode), route)
        assert_unwritable(workspace_with(mode), route)


@pytest.mark.parametrize("name", ["/proc/self/status", "//proc/self/cwd/a", "/sys/a", "link"])
def test_kernel_folders_are_closed(workspace_with, root, name):
    (root / "link").symlink_to("/proc/self/status")
    assert_unreadable(workspace_with("danger-full-access"), name)
    assert_unwritable(workspace_with("danger-full-access"), name)


@pytest.mark.parametrize("alias", ["/System/Volumes/Data", "/.nofollow", "/DEV/fd/3"])
def test_the_aliases_of_macos_are_closed(workspace_with, root, alias):
    assert_unreadable(workspace_with("danger-full-access"), f"{alias}{root}/a")


def test_a_link_loop_does_not_cut_resolution_short(workspace, root, put):
    token = put("../state/owner.token")
    (root / "loop").symlink_to("loop")
    for name in ("loop", f"loop/{token}", f"loop//{token}", "loop/../../state/owner.token"):
        with pytest.raises(FileError, match="loop"):
            read_file(workspace, name)


def test_skills_are_readable_but_lead_nowhere_else(workspace, put):
    skill = put("../state/skills/a/SKILL.md")
    (skill.parent / "token").symlink_to(put("../state/owner.token"))
    assert read_bytes(workspace, skill, 100) == b"text\n"
    assert_unwritable(workspace, str(skill))
    assert_unreadable(workspace, str(skill.parent / "token"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [".git/config", "a/b/.GiT/hooks/x", "sub/.git", ".tandem/rules"])
def test_git_and_project_settings_are_read_only(workspace_with, root, put, mode, name):
    (root / "link").symlink_to(put(name))
    for route in (name, "link"):
        assert read_file(workspace_with(mode), route).text == "1\ttext"
        assert_unwritable(workspace_with(mode), route)


@pytest.mark.parametrize("name", [".git", ".tandem", ".anet"])
def test_a_protected_name_that_is_a_link_protects_its_target(workspace, root, put, name):
    (root / name).symlink_to(put("store/config").parent)
    assert_unwritable(workspace, "store/config")


@pytest.mark.parametrize("name", [".gitignore", ".github/ci.yml", "a.git/x", "../state2/x"])
def test_names_that_only_resemble_protected_ones_are_writable(workspace, root, name):
    commit(plan_write(workspace, name, "x"))
    assert (root / name).read_text() == "x"


def test_a_linked_worktrees_git_data_is_read_only(workspace_with, root):
    def git(*args):
        env = {"PATH": os.environ["PATH"], "HOME": str(root)}
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *args], cwd=root, env=env, check=True)

    store = root.parent / "store"
    git("init", "-q", f"--separate-git-dir={store}")
    git("commit", "-q", "--allow-empty", "-m", "First")
    git("worktree", "add", "-q", str(store / "linked"))
    workspace = workspace_with("danger-full-access", folder=store / "linked")
    for name in (".git", "../hooks/pre-commit", "../config", "../worktrees/linked/HEAD"):
        assert_unwritable(workspace, name)
    assert plan_write(workspace, "code.py", "x").beyond == ()


@pytest.mark.parametrize(
    "name", [".env", "a/KEY.PEM", ".git/config", ".tandem/a", "../other", "../state/skills/a"]
)
def test_a_workspace_only_turn_cannot_learn_of_secrets(workspace_with, root, put, name):
    (root / "innocent").symlink_to(put(name))
    workspace = workspace_with("read-only", workspace_only=True)
    for route in (name, "innocent"):
        assert_unreadable(workspace, route)
        assert_unwritable(workspace, route)


def test_a_workspace_only_turn_is_judged_by_the_name_it_asks_for_too(workspace_with, root, put):
    (root / ".env").symlink_to(put("settings"))
    put(".env.example")
    workspace = workspace_with("read-only", workspace_only=True)
    assert_unreadable(workspace, ".env")
    assert read_file(workspace, ".env.example").text == "1\ttext"


def test_suggestions_name_only_what_may_be_read(workspace_with, put):
    put("secrets.json")
    put("secrets.js")
    with pytest.raises(MissingFile, match=r"Did you mean secrets\.js\?"):
        read_file(workspace_with("read-only", workspace_only=True), "secrets.jso")
    with pytest.raises(MissingFile, match=r"secrets\.json or secrets\.js\?"):
        read_file(workspace_with(), "secrets.jso")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("read-only", ["project/a", "project/b", "extra/c", "project2/d", "project2/e"]),
        ("workspace-write", ["project2/d", "project2/e"]),
        ("danger-full-access", []),
    ],
)
def test_targets_beyond_the_authority_are_listed(workspace_with, root, put, mode, expected):
    put("a")
    put("b")
    (root / "link").symlink_to(put("../project2/d"))
    plan = patch(
        workspace_with(mode, writable_roots=(str(root.parent / "extra"),)),
        "*** Delete File: a\n*** Add File: ../extra/c\n*** Update File: link\n-text\n+x\n"
        "*** Update File: b\n*** Move to: ../project2/e",
    )
    assert sorted(plan.beyond) == sorted(root.parent / name for name in expected)


def test_a_folder_that_keeps_turning_into_a_link_is_never_followed(workspace, root, put):
    token = put("../state/file", "secret\n")
    put("folder/file")
    (root / "link").symlink_to(token.parent)
    stop = threading.Event()

    def swap():
        while not stop.is_set():
            for name in ("folder", "link"):
                with suppress(OSError):
                    os.rename(root / name, root / "d")
                    os.sched_yield()
                    os.rename(root / "d", root / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    seen = set()
    try:
        for _ in range(1000):
            with suppress(TandemError):
                seen.add(read_bytes(workspace, "d/file", 100))
            with suppress(TandemError):
                plan = plan_edit(workspace, "d/file", "\n", "\n\n", True)
                seen.add(plan.changes[0].diff.encode())
            with suppress(TandemError):
                commit(patch(workspace, "*** Update File: d/file\n+more"))
    finally:
        stop.set()
        swapper.join()
    assert not any(b"secret" in data for data in seen)
    assert (os.listdir(token.parent), token.read_text()) == (["file"], "secret\n")
