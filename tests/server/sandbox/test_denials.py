"""Which failures look like the sandbox's doing."""

import pytest

from tandem_server.core.authority import Authority
from tandem_server.sandbox.backends import SandboxStatus
from tandem_server.sandbox.denials import denial_hint

OFFLINE = "curl: (6) Could not resolve host: example.invalid"
PIP_BUSY = "Could not install packages due to an OSError: [Errno 16] Device or resource busy: 'a'"
READ_ONLY = "OSError: [Errno 30] Read-only file system: '/home/u/.tool'"


def hint(output, backend, needs=(), failed=False, **powers):
    powers = {"sandbox": "workspace-write", "approval": "never", "workspace": "/w"} | powers
    status = SandboxStatus(backend, (), (), True, True)
    return denial_hint(output, Authority(**powers), status, needs, failed)


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "seatbelt"])
@pytest.mark.parametrize(
    "output",
    [
        "FAILED test_a.py::test_permission_denied - assert 403 == 200",
        "ls: cannot access 'x': No such file or directory",
        "/usr/bin/bash: line 1: ./run.sh: Permission denied",
        "/usr/bin/bash: line 1: /w/run.sh: Permission denied",
        "git@example.invalid: Permission denied (publickey).",
        "ConnectionRefusedError: [Errno 111] Connection refused",
        "fatal: Unable to create '/w/.git/index.lock': File exists.",
    ],
)
def test_an_ordinary_failure_gets_no_hint(output, backend):
    assert hint(output, backend) is None


@pytest.mark.parametrize(
    ("output", "backend", "permission"),
    [
        (OFFLINE, "bubblewrap", "network"),
        ("[Errno -3] Temporary failure in name resolution", "landlock", "network"),
        ("npm error code EAI_AGAIN", "bubblewrap", "network"),
        (READ_ONLY, "bubblewrap", "require_escalated"),
        (PIP_BUSY, "bubblewrap", "require_escalated"),
        ("touch: cannot touch '/opt/x': Permission denied", "landlock", "require_escalated"),
        ("touch: /opt/x: Operation not permitted", "seatbelt", "require_escalated"),
        ("Unable to create '/w/.git/index.lock': Operation not permitted", "seatbelt", "git"),
        ("[Errno 8] nodename nor servname provided, or not known", "seatbelt", "network"),
    ],
)
def test_a_denial_names_the_permission_to_ask_for(output, backend, permission):
    assert f'sandbox_permissions ["{permission}"]' in hint(output, backend)


def test_nothing_is_suggested_that_is_already_granted_or_cannot_be():
    assert hint(OFFLINE, "bubblewrap", network=True) is None
    assert hint(READ_ONLY, "bubblewrap", sandbox="danger-full-access") is None
    assert "sandbox_permissions" not in hint(OFFLINE, "bubblewrap", workspace_only=True)


FETCH_HEAD = "error: cannot open '.git/FETCH_HEAD': Read-only file system"
NO_UNPACK = "error: remote unpack failed: unable to create temporary object directory\nTo "
BOTH = ("git", "network")


@pytest.mark.parametrize(
    ("output", "given", "asked"),
    [
        (FETCH_HEAD, {"network": True}, '["git", "network"]'),
        (OFFLINE, {"git": True}, '["git", "network"]'),
        (FETCH_HEAD, {"needs": BOTH}, '["git", "network"]'),
        ("fatal: Failed to connect", {"needs": BOTH, "git": True}, '["git", "network"]'),
        ("errno=Connection refused", {"needs": BOTH}, '["git", "network"]'),
        ("", {"needs": ["git"], "failed": True}, '["git"]'),
        (FETCH_HEAD, {"git": True, "network": True}, '["require_escalated"]'),
        (f"{NO_UNPACK}../remote.git", {"needs": BOTH, "git": True, "network": True}, '["req'),
        (f"{NO_UNPACK}/srv/remote.git", {"needs": BOTH}, '["require_escalated"]'),
        ("Host key verification failed.", {"needs": BOTH, "git": True, "network": True}, '["req'),
    ],
)
def test_a_hint_asks_for_more_than_the_command_had_and_never_for_less(output, given, asked):
    assert f"sandbox_permissions {asked}" in hint(output, "bubblewrap", **given)


def test_a_git_command_that_fails_with_all_it_needs_gets_no_hint():
    assert hint("fatal: bad revision", "bubblewrap", ["git"], failed=True, git=True) is None
    assert hint(f"{NO_UNPACK}host:a.git", "bubblewrap", BOTH, git=True, network=True) is None


def test_a_warning_names_the_refused_path_and_only_if_the_command_failed():
    warning = (
        "  /v/_pytest/cacheprovider.py:475: PytestCacheWarning: could not write path "
        "/w/.pytest_cache/nodeids: [Errno 30] Read-only file system"
    )
    assert hint(warning, "bubblewrap") is None
    assert "access to /w/.pytest_cache/nodeids;" in hint(warning, "bubblewrap", failed=True)
