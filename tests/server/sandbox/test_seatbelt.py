"""What the Seatbelt profile says, read by the rules of its language. Only macOS can enforce it."""

import re
from pathlib import Path

import pytest

from tandem_server.core.authority import Authority
from tandem_server.core.boundaries import Boundaries
from tandem_server.core.errors import TandemError
from tandem_server.sandbox.scratch import Folders
from tandem_server.sandbox.seatbelt import Seatbelt
from tandem_server.sandbox.view import build_view
from tandem_server.sandbox.watch import Watch


def parse(text):
    stack = [[]]
    for token in re.findall(r'#?"[^"]*"|;.*|[()]|[^\s()]+', text):
        if token == "(":
            stack.append([])
        elif token == ")":
            stack[-2].append(stack.pop())
        elif not token.startswith(";"):
            stack[-1].append(token.lstrip("#").strip('"'))
    [rules] = stack
    return rules


class Profile:
    def __init__(self, recipe):
        _, _, self.text, *options, _ = recipe.wrapper
        self.parameters = dict(option.split("=", 1) for option in options[1::2])
        self.rules = parse(self.text)

    def allows(self, operation, target):
        """The last rule that matches, of the most exact operation that has one."""
        for name in (operation, "-".join(operation.split("-")[:2]) + "*"):
            for verdict, *words in reversed(self.rules):
                filters = [word for word in words if isinstance(word, list)]
                if name in words and (not filters or any(self.fits(f, target) for f in filters)):
                    return verdict == "allow"
        assert ["deny", "default"] in self.rules
        return False

    def fits(self, condition, target):
        match condition:
            case [kind, ["param", name]]:
                return self.fits([kind, self.parameters[name]], target)
            case ["literal" | "global-name" | "extension", name]:
                return str(target) == name
            case ["subpath", folder]:
                return Path(target).is_relative_to(folder)
            case ["regex", pattern]:
                return re.search(pattern, str(target))
            case ["require-all", *conditions]:
                return all(self.fits(each, target) for each in conditions)
            case ["local" | "remote", "unix-socket", place]:
                return self.fits(place, target)
            case ["local" | "remote", "ip", "*:*"]:
                return not str(target).startswith("/")
        raise AssertionError(condition)

    def access(self, path):
        operations = {"r": "file-read-data", "w": "file-write-data"}
        return "".join(letter for letter, name in operations.items() if self.allows(name, path))


@pytest.fixture
def folders(tmp_path):
    temps, caches = tmp_path / "temps", tmp_path / "caches"
    for folder in (temps / "1", caches / "ours"):
        folder.mkdir(parents=True)
    return Folders(temps / "1", caches / "ours", temps / "empty", temps, private=(temps, caches))


@pytest.fixture
def profile_of(tandem_home, user_home, folders):
    def make(workspace, **powers):
        powers = {"sandbox": "workspace-write", "approval": "never"} | powers
        authority = Authority(workspace=str(workspace), **powers)
        view = build_view(authority, Boundaries.of(tandem_home, {}), folders, (), (), Watch())
        return Profile(Seatbelt().recipe(view))

    return make


def test_each_path_gets_its_access(profile_of, workspace, tandem_home, user_home, folders):
    for folder in (workspace / ".git", workspace / ".anet", tandem_home.skills):
        folder.mkdir()
    expected = {
        workspace / "new": "rw",
        workspace / ".git/config": "r",
        workspace / ".anet/token": "",
        user_home / "notes": "r",
        user_home / ".ssh/made-later": "",
        tandem_home.owner_token: "",
        tandem_home.skills / "a/SKILL.md": "r",
        folders.temp / "file": "rw",
        folders.temp.parent / "2/file": "",
        folders.cache / "pip": "rw",
        "/dev/null": "rw",
        "/dev/ttys001": "",
    }

    profile = profile_of(workspace)

    assert {path: profile.access(path) for path in expected} == expected
    assert profile.allows("file-read-metadata", folders.temp.parent)
    assert not profile.allows("file-link", workspace / ".git/config")
    assert profile_of(workspace, sandbox="read-only").access(workspace / "new") == "r"


def test_tokens_and_hooks_outside_git_are_closed(profile_of, workspace, user_home, git):
    git(workspace, "init")
    git(workspace, "config", "core.hooksPath", "not-yet/hooks")
    (npmrc := user_home / ".npmrc").write_text("//r.invalid/:_authToken=q7Lm2vXw9Rt4Zp8Kc3Nb\n")

    profile = profile_of(workspace)

    assert profile.access(workspace / "not-yet/hooks/pre-commit") == "r"
    assert profile.access(user_home / ".zsh_history") == profile.access(npmrc) == ""
    assert profile_of(workspace, network=True).access(npmrc) == ""
    assert profile_of(workspace, network=True, tokens=True).access(npmrc) == "r"


def test_apples_tools_get_their_temp_files_and_no_others(profile_of, workspace):
    profile = profile_of(workspace, sandbox="read-only")

    assert profile.allows("mach-lookup", "com.apple.bsd.dirhelper")
    assert profile.access("/private/var/tmp/sh-thd-1798262195") == "rw"
    assert profile.access("/private/var/tmp/other") == "r"
    assert profile.access("/private/var/folders/ab/cd/T/xcrun_db") == "r"


def test_git_gets_its_data_but_not_its_controls(profile_of, workspace, make_repository):
    profile = profile_of(make_repository(workspace), git=True)

    names = ("index", "config", "hooks/pre-commit")
    assert [profile.access(workspace / ".git" / name) for name in names] == ["rw", "r", "r"]
    assert not profile.allows("file-write-unlink", workspace / ".git")


def test_no_folder_above_a_hidden_path_can_be_renamed(profile_of, user_home):
    (user_home / ".config/gh").mkdir(parents=True)

    profile = profile_of(user_home)

    assert not profile.allows("file-write-unlink", user_home)
    assert not profile.allows("file-write-unlink", user_home / ".config")
    assert profile.allows("file-write-unlink", user_home / ".config/editor")


@pytest.mark.parametrize("network", [False, True])
def test_only_its_own_socket_files_answer(profile_of, workspace, tandem_home, folders, network):
    profile = profile_of(workspace, network=network)

    assert profile.allows("network-outbound", "127.0.0.1:80") == network
    assert profile.allows("network-outbound", folders.temp / "own.sock")
    assert not profile.allows("network-outbound", tandem_home.socket)
    assert not profile.allows("mach-lookup", "com.apple.SecurityServer")


def test_a_path_stays_text(profile_of, tmp_path):
    odd = tmp_path / 'a=b {0} \\"))\n(allow default) ; é'
    odd.mkdir()

    profile = profile_of(odd)

    assert str(tmp_path) not in profile.text and "allow default" not in profile.text
    assert (profile.access(odd / "new"), profile.access(tmp_path / "new")) == ("rw", "r")


def test_another_agents_task_gets_no_commands(profile_of, workspace):
    with pytest.raises(TandemError, match="another agent's task"):
        profile_of(workspace, sandbox="read-only", workspace_only=True)
