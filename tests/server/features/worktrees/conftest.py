import pytest

from support.watching import git
from tandem_protocol.home import Home
from tandem_server.features.worktrees.registry import Worktrees


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path.resolve() / "user"))
    for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    return Home(tmp_path.resolve() / "home")


@pytest.fixture
def worktrees(home):
    return Worktrees(home)


@pytest.fixture
def origin(project):
    """With `lines`, which holds the numbers 1 to 20."""
    (project / "lines").write_text("".join(f"{n}\n" for n in range(1, 21)))
    (project / "src").mkdir()
    (project / "src/app.py").write_text("app\n")
    (project / ".gitignore").write_text("*.local\ncache/\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "More")
    return project
