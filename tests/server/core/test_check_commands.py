"""Tests, builds and linters are recognised, and a hidden exit code is never taken for a pass."""

import random
import subprocess

import pytest

from tandem_server.core.check_commands import checks_in, ran_no_tests, with_pipefail

SEEN = {
    "pytest -q": "pytest",
    "cd app && CI=1 timeout 60 .venv/bin/python -m pytest -x 2>&1": "pytest",
    "uv run --frozen pytest tests": "pytest",
    "(cd web && npm run test:unit)": "npm test:unit",
    "bash -lc 'go test ./...'": "go test",
    "pip install x || true; python3 -m unittest\n": "unittest",
    "set -euo pipefail\npytest | tail -3\necho done": "pytest",
    "cat > t.py <<EOF\npytest | x\nEOF\npython test_fee.py": "test_fee.py",
    "ruff check . && mypy . && make -C sub test > log": "ruff, mypy, make test",
    "npx vitest run && echo fine | cat": "vitest",
    "node --test": "node --test",
    "scripts/test a": "scripts/test",
    "cargo +nightly clippy": "cargo clippy",
    "gradle build -x test": "gradle build",
    "exec 2>&1; set -eu; make -j4 -Ctests test": "make test",
    "pytest -n 4 -l -c a.ini": "pytest",
    "make -ki test": "",
    "npm test --if-present": "",
    "ruff check --exit-zero": "",
}
HIDDEN = [
    *("pytest | tail", "pytest; echo done", "pytest || true", "pytest &", "! pytest"),
    *("pytest\necho $?", "true || pytest", "exit 0; pytest", "bash -c 'pytest' | cat"),
    *("sh -c 'pytest; true'", "if pytest; then echo; fi", "pytest() { :; }; pytest"),
    *("set -e; pytest && echo ok; echo done", "for a in 1 2; do pytest; done"),
    *("trap 'exit 0' EXIT; pytest", "exec true; pytest", "exit $?; pytest", "set -n; pytest"),
    *("builtin exit; pytest", "eval 'exit 0'; pytest", "hash -p /bin/true pytest; pytest"),
    *("PYTEST_ADDOPTS=--co pytest", "export PYTEST_ADDOPTS='-q --co'; pytest"),
]
NO_CHECK = [
    *("echo pytest", "pip install pytest", "grep -r pytest .", "cat test_fee.py", "test -f a"),
    *("pytest --version", "pytest --collect-only", "npm install test", "make -n test"),
    *("uv run --with pytest python app.py", "python -c 'import pytest'", "ruff format ."),
    *("git commit -m 'make test'", "go run test", "python latest.py"),
    *("pytest -V", "pytest --setup-only", "make -ns test", "make -t test", "go test -c", "tox -l"),
    *("go test -list=. ./...", "tox --notest", "ctest -N", "vitest list", "cargo nextest list"),
    *("mvn -Dmaven.test.skip=true test", "python -V test_a.py", "node --check a.test.js"),
]


@pytest.mark.parametrize(("line", "names"), SEEN.items())
def test_a_check_whose_exit_code_is_the_lines_is_seen(line, names):
    assert ", ".join(check.name for check in checks_in(line) if check.visible) == names


@pytest.mark.parametrize("line", HIDDEN)
def test_a_hidden_exit_code_is_known_to_be_hidden(line):
    assert {(check.name, check.visible) for check in checks_in(line)} == {("pytest", False)}


@pytest.mark.parametrize("line", NO_CHECK)
def test_naming_a_runner_is_not_running_it(line):
    assert checks_in(line) == ()


@pytest.mark.parametrize(
    ("output", "empty"),
    [
        ("Ran 0 tests in 0.000s\n\nOK", True),
        ("=== 3 skipped, 1 warning in 0.1s ===", True),
        ("2 passed, 3 skipped in 0.1s", False),
        ("ok  \tapp\t0.002s [no tests to run]", True),
        ("ok  \tapp\t0.002s [no tests to run]\nok  \tapp/fee\t(cached)", False),
        ("test result: ok. 0 passed; 0 failed", True),
        ("test result: ok. 4 passed; 0 failed\ntest result: ok. 0 passed; 0 failed", False),
        ("No tests found, exiting with code 0", True),
        ("", False),
    ],
)
def test_a_run_of_no_tests_is_known_by_its_output(output, empty):
    assert ran_no_tests(output) == empty


def test_a_build_of_tests_is_no_test():
    lines = ("mvn test-compile", "npm run build:test", "npm run test:install")
    assert not any(check.kind == "test" for line in lines for check in checks_in(line))


def test_bash_fails_every_line_in_which_a_failing_check_is_taken_as_seen():
    rng = random.Random(18)

    def script(parts):
        if len(parts) == 1:
            return parts[0]
        at = rng.randrange(1, len(parts))
        joint = rng.choice([" && ", " && ", " || ", "; ", " | ", "\n", " &&\n"])
        form = rng.choice(["%s"] * 5 + ["(%s)", "{ %s; }", "if true; then %s; fi", "! { %s; }"])
        return form % (script(parts[:at]) + joint + script(parts[at:]))

    lines = set()
    for _ in range(1500):
        parts = ["pytest", *rng.choices(["true", "true", "false"], k=rng.randrange(1, 4))]
        rng.shuffle(parts)
        line = rng.choice(["", "set -e; ", "set -eo pipefail; "]) + script(parts)
        if any(check.visible for check in checks_in(line)):
            lines.add(line)
    driver = 'pytest() { return 1; }; for l; do (eval "$l"); [ $? = 0 ] && echo "$l" && echo; done'
    passed = subprocess.run(["bash", "-c", driver, "-", *lines], capture_output=True, text=True)
    assert len(lines) > 200 and passed.stdout == ""


@pytest.mark.parametrize(
    "line",
    [
        "pytest | head",
        "pytest | grep passed | tail",
        "pytest | tail && git commit",
        "pytest | tail; echo done",
        "yes | head -1 && pytest | tail",
        "set -o pipefail; pytest | tail",
        "bash -c 'pytest | tail'",
        "cat log | tail",
    ],
)
def test_pipefail_is_not_added_where_it_would_do_more_or_less_than_show_the_result(line):
    assert with_pipefail(line) == line
