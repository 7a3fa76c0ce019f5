"""What a worktree gets besides the commit: dependencies and the contents of filtered files."""

import os
import subprocess
import sys

import pytest

from support.watching import git
from tandem_server.features.worktrees.extras import current_notes, environment_in, environment_notes


def put(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(content)


@pytest.mark.parametrize("data_home", ["data", "Application Support"])
async def test_a_virtualenv_imports_the_worktrees_code(
    worktrees, origin, tmp_path, monkeypatch, data_home
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / data_home))
    venv = origin / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    script = f"#!{venv}/bin/python\nimport app_path; print(app_path.__file__)\n"
    put(venv, {".gitignore": "*\n", "bin/where": script})
    put(next(venv.glob("lib/*/site-packages")), {"app.pth": f"{origin}/src\n"})
    put(origin, {"src/app_path.py": ""})
    (venv / "bin/where").chmod(0o755)
    active = {"PATH": f"{venv}/bin:/usr/bin:/bin", "VIRTUAL_ENV": str(venv)}

    made = await worktrees.create(origin, carry=True)

    env = environment_in(made, active)
    found = subprocess.check_output(["where"], env=env, text=True)
    assert (found, tuple(current_notes(made))) == (f"{made.path}/src/app_path.py\n", ())
    assert environment_notes(made, env) == []
    assert "imports the project from" in environment_notes(made, active)[0]


async def test_dependencies_are_copies_and_what_is_lacking_is_named(worktrees, origin, tmp_path):
    put(origin, {".gitignore": "node_modules\ntarget/\ndist/\n__pycache__/\n"})
    names = ("node_modules/a/index.js", "node_modules/a/.anet/key", "src/node_modules/b", "dist/c")
    put(origin, dict.fromkeys([*names, "src/__pycache__/d"], "one") | {"target/big": "x" * 99_000})
    links = {"own": "../src", "absolute": origin / "src", "linked": "../../library"}
    for name, text in links.items():
        (origin / "node_modules" / name).symlink_to(text)
    os.utime(origin / names[0], (5, 5))

    made = await worktrees.create(origin, copy_bytes=90_000)

    modules = made.path / "node_modules"
    ends = [(modules / name).resolve() for name in links]
    assert ends == [made.path / "src", made.path / "src", origin.parent / "library"]
    assert [(made.path / name).exists() for name in names] == [True, False, True, False]
    assert (modules / "a/index.js").stat().st_mtime == 5
    assert tuple(current_notes(made)) == (
        "The worktree lacks target/ (over worktrees.copy_bytes).",
        "The worktree lacks dist/ (ignored by git, and not in worktrees.copy_files).",
        "The worktree starts from the last commit, and lacks the uncommitted changes to "
        ".gitignore. One made with --carry has them.",
    )
    (modules / "a/index.js").write_text("two")
    assert (origin / names[0]).read_text() == "one"
    # The commit's .gitignore does not name them, and yet they are no work.
    assert not (await worktrees.status(made)).unapplied


@pytest.mark.parametrize("carry", [False, True])
async def test_filtered_files_are_real_and_merge_without_conflict(
    worktrees, origin, tmp_path, carry
):
    ran = tmp_path / "ran"
    for key, command in {"clean": "base64", "smudge": "base64 -d"}.items():
        git(origin, "config", f"filter.code.{key}", f"touch {ran}; {command}")
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    put(origin, {"a.dat": "1\n2\n3\n4\n5\n", "b.dat": "same\n", "c.dat": pointer})
    put(origin, {".gitattributes": "*.dat filter=code\n"})
    git(origin, "add", ".")
    git(origin, "commit", "-m", "Filtered")
    put(origin, {"new.dat": "private\n"})
    ran.unlink()

    made = await worktrees.create(origin, carry=carry)

    assert (made.path / "a.dat").read_text() == "1\n2\n3\n4\n5\n"
    assert "lacks the real contents of c.dat" in current_notes(made)[0]
    assert git(made.path, "status", "--porcelain") == ("?? new.dat\n" if carry else "")
    assert not (await worktrees.status(made)).unapplied
    put(made.path, {"a.dat": "one\n2\n3\n4\n5\n"})
    put(origin, {"a.dat": "1\n2\n3\n4\nfive\n"})
    assert "-1\n+one\n" in (await worktrees.diff(made.name)).text
    assert (await worktrees.apply(made.name)).changed == ["a.dat"]
    assert (origin / "a.dat").read_text() == "one\n2\n3\n4\nfive\n"
    (made.path / "new.dat").unlink(missing_ok=True)
    assert (await worktrees.apply(made.name)).changed == (["new.dat"] if carry else [])
    assert not ran.exists()
