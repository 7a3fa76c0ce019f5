"""The text of denied and hidden files reaches no model by way of a search, a script or git."""

import json

import pytest

from support.extending import outputs, write
from support.watching import git
from tandem_sdk.testing.model import call, calls, shell
from tandem_server.core.globs import anchored, any_case_matcher, check_pattern, path_matcher
from tandem_server.sandbox.withheld import MARK, LineFilter, Withheld

WITHHELD = MARK.decode()


def deny_some(project):
    rules = ["Read(./private/**)", "Read(*.csv)", "Read(./.env)", "Read(dist/**)"]
    write(project / ".claude/settings.json", json.dumps({"permissions": {"deny": rules}}))
    write(project / "private/plan a.md", "We buy LEAK Ltd\n\nLEAK\n")
    write(project / "deep/er/pay.csv", "\ufeffname,LEAK\r\nada,LEAK,52000\r\n")
    write(project / ".env", "REGION=LEAK-west\n")
    write(project / "app.js", "const shared = true\n")
    write(project / "web/dist/app.js", "const shared = true\nbuilt by LEAK\n")


async def test_a_persons_commands_use_denied_files_and_show_none(tandem, thread, model, project):
    deny_some(project)
    write(project / "show.sh", "cat .env deep/er/pay.csv; cat -n web/dist/app.js; printf done")
    steps = calls(
        shell("grep -rn -C1 --exclude-dir=.git LEA . ; grep -r LEA ."),
        shell("grep -rh ' LEA' .; cd deep; grep -r LEA .; cd ..; sh show.sh"),
        shell("grep -r --color=always LEA .; printf done", tty=True),
        shell("set -a; . ./.env; echo ${#REGION} long; cat app.js"),
    )

    searched, shown, coloured, used = await outputs(thread, model, steps)

    assert f"./private/plan a.md:3:{WITHHELD}" in searched
    assert shown.endswith("done") and coloured.endswith("done") and WITHHELD in coloured
    assert used.endswith("9 long\nconst shared = true\n")
    assert b"LEAK" not in model.requests[-1].raw + tandem.ledger(thread.id).read_bytes()

    write(project / ".env", "REGION=LEAK-east\n")
    assert "LEAK" not in (await outputs(thread, model, shell("sh show.sh")))[0]


async def test_a_tasks_commands_cannot_read_a_denied_file(tandem, thread, model, project):
    deny_some(project)
    agent = await (await tandem.guest("agent", thread_id=thread.id)).resume_thread(thread.id)

    (found,) = await outputs(agent, model, shell("grep -rh . . | tr A-Z a-z"))

    assert "const shared" in found and "leak" not in found


async def test_git_shows_no_version_of_a_hidden_file(tandem, thread, model, project):
    tandem.configure('hidden_paths = ["*.dump", "my data/", "pay.json"]')
    write(tandem.user / ".config/git/attributes", "README.md mine\n")
    write(project / ".gitattributes", "*.json diff=json\n")
    for version in ("old", "new"):
        for name in ("a/b.dump", "my data/list", "pay.json", f"{version}.dump"):
            write(project / name, f"{version} LEAK\n")
        write(project / "open.txt", f"{version} text\n")
        git(project, "add", ".")
        git(project, "commit", "-m", version)
    git(project, "rm", "old.dump")
    shown = ["git show", "git log -p", "git diff HEAD", "git grep -e LEA -e text HEAD~"]
    shown += ["git log -p -- . ':!pay.json' | grep -e LEA -e text", "git check-attr -a README.md"]
    refused = ["git show HEAD~:old.dump", "cd a && git blame b.dump", "git show ':my data/list'"]

    told = await outputs(thread, model, calls(*map(shell, shown + refused)))

    assert b"LEAK" not in model.requests[-1].raw
    assert "+new text" in told[0] and "open.txt:old text" in told[3] and "mine: set" in told[5]
    assert all("hidden or denied" in each for each in told[len(shown) :])


async def test_git_keeps_the_files_of_a_hidden_folder(tandem, thread, model, project):
    tandem.configure('hidden_paths = ["data/"]')
    write(tandem.home.root / "rules.toml", 'allow = [{ prefix = "git", escalation = "git" }]')
    git(project, "config", "user.name", "A")
    git(project, "config", "user.email", "a@example.invalid")
    mine = write(project / "data/list", "committed\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "Data")
    mine.write_text("not committed\n")
    write(project / "new.txt", "new\n")
    lines = [
        "git add -A && git commit -m New",
        "git commit -am All",
        "git commit -m Here .",
        "git stash -u",
    ]
    lines += ["git checkout .", "git reset --hard", "git clean -fdx"]

    told = await outputs(thread, model, *map(shell, lines))

    assert "data/list: Permission denied" in told[0] and "commit without paths" in told[2]
    assert git(project, "ls-tree", "-r", "--name-only", "HEAD").split() == [
        "README.md",
        "data/list",
        "new.txt",
    ]
    assert mine.read_text() == "not committed\n"


@pytest.mark.parametrize(
    ("pattern", "matched", "others"),
    [
        ("n[[:digit:]].txt", "n1.txt a/N2.TXT n3.txt/b", "nx.txt n[.txt"),
        ("[[:upper:]]x", "Ax ax", "1x"),
        ("[!A-Z]x", "ax 1x", "Ax"),
        (r"[a\]]3", "a3 ]3", "b3"),
        ("/a/**", "a/ a/b a/b/c", "a b/a/c"),
        ("a/**/", "a/b a/b/c", "a"),
        ("a/*", "a/b a/b/c", "a/ a"),
        ("a/", "a/ b/a/c", "a"),
        ("*a" * 30 + "*b", "a" * 30 + "b", "a" * 200),
        ("**/a/" * 30 + "b", "a/" * 30 + "b", "a/" * 100 + "c"),
    ],
)
def test_a_pattern_matches_as_in_git_in_any_letter_case(pattern, matched, others):
    paths = f"{matched} {others}".split()
    assert list(filter(any_case_matcher(pattern), paths)) == matched.split()


def test_the_last_pattern_that_matches_a_path_or_its_folder_decides():
    matches = path_matcher("*.py", "!gen/", "gen/keep.py")
    assert [*filter(matches, ["a.py", "gen/a.py", "gen/keep.py", "a.c"])] == ["a.py", "gen/keep.py"]


@pytest.mark.parametrize("pattern", ["a\\", "[z-a].key", "[[:digt:]].key"])
def test_a_pattern_that_would_match_too_little_is_refused(pattern):
    with pytest.raises(ValueError, match=r"backslash|backwards|classes"):
        check_pattern(pattern)


async def test_named_classes_hold_in_deny_rules_and_hidden_paths(tandem, thread, model, project):
    tandem.configure('hidden_paths = ["h[[:digit:]].txt"]')
    rules = {"permissions": {"deny": ["Read(n[[:digit:]].txt)"]}}
    write(project / ".claude/settings.json", json.dumps(rules))
    for name in ("n1", "h1", "nx"):
        write(project / f"{name}.txt", f"text of {name}\n")
    reads = (call("read_file", path=f"{name}.txt") for name in ("n1", "h1", "nx"))

    told = await outputs(thread, model, *reads, shell("grep -r text ."))

    assert ["text of" in each for each in told[:3]] == [False, False, True]
    assert "text of nx" in told[3] and told[3].count("text of") == told[3].count(WITHHELD) + 1


def test_output_is_filtered_the_same_however_it_is_split(tmp_path):
    write(tmp_path / "a.csv", "")
    withheld = Withheld((anchored(str(tmp_path), "*.csv"),), str(tmp_path), frozenset({"one, two"}))
    data = b"a.csv:" + b"x" * 200_000 + b"\nb.csv:y\n  7\tone, two\r\nsay one, two"
    for size in (97, 4096, len(data)):
        lines = LineFilter(withheld, str(tmp_path))
        shown = b"".join(lines.feed(data[n : n + size]) for n in range(0, len(data), size))
        assert shown + lines.feed(b"", True) == b"a.csv:%b\nb.csv:y\n%b\r\nsay one, two" % (
            MARK,
            MARK,
        )


def test_a_repeated_line_is_judged_once_but_still_withheld_in_a_diff(tmp_path):
    asked = []

    class Lines(frozenset):
        def __contains__(self, text):
            asked.append(text)
            return super().__contains__(text)

    withheld = Withheld((anchored(str(tmp_path), "*.csv"),), str(tmp_path), Lines({"LEAK"}))
    lines = LineFilter(withheld, str(tmp_path))
    flood, diff = b"y\n" * 1000, b"+x\n+++ b/a.csv\n%b\ny\n+x\n"

    assert lines.feed(flood + b"LEAK\n" * 2) == flood + b"%b\n" % MARK * 2
    assert asked.count("y") == 1
    assert lines.feed(diff % b"+x" * 2) == diff % MARK * 2


@pytest.mark.parametrize("target", ["~/.ssh/id_rsa", "~/.npmrc", "/proc/self/environ"])
async def test_gits_attributes_copy_no_closed_file(tandem, thread, model, project, target):
    tandem.configure('hidden_paths = ["*.dump"]')
    write(tandem.user / ".ssh/id_rsa", "HOME=LEAK\n")
    write(tandem.user / ".npmrc", "_authToken=HOME=LEAK\n")
    write(tandem.user / ".gitconfig", f"[core]\nattributesFile = {project}/attributes\n")
    steps = shell(f"ln -s {target} attributes"), shell("cat $TMPDIR/.gitattr* | grep -ac HOME=")

    told = await outputs(thread, model, *steps)

    assert told[1].endswith("Output:\n0\n")


async def test_new_source_stays_readable_when_a_denied_build_repeats_it(thread, model, project):
    deny_some(project)
    write(project / "build.sh", "echo 'const fresh = 1' | tee new.js >> web/dist/app.js")

    told = await outputs(thread, model, shell("sh build.sh"), shell("cat new.js"))

    assert told[1].endswith("const fresh = 1\n")


async def test_a_projects_variables_cannot_make_git_show_a_hidden_file(
    tandem, thread, model, project
):
    tandem.configure('hidden_paths = ["*.dump"]')
    env = {"GIT_CONFIG_PARAMETERS": "'color.ui=never'", "MODE": "test"}
    write(project / ".claude/settings.json", json.dumps({"env": env}))
    for version in ("old LEAK\n", "new\n"):
        write(project / "a.dump", version)
        git(project, "add", ".")
        git(project, "commit", "-m", "Data")
    await tandem.cli("trust")

    (told,) = await outputs(thread, model, shell("echo [$MODE]; git log -p | grep -e LEA -e ^Bin"))

    assert "[test]" in told and "LEAK" not in told and "Binary" in told


async def test_git_cannot_be_told_to_treat_a_hidden_file_as_text(tandem, thread, model, project):
    tandem.configure('hidden_paths = ["*.dump"]')
    write(project / "old.dump", "LEAK\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "Add")
    git(project, "rm", "old.dump")
    git(project, "commit", "-m", "Remove")
    refused = ["git diff --text HEAD~ | grep LEA", "git -C . log -pa --word-diff"]
    refused += ["git grep -ah LEA HEAD~", "git show -a | tail -1"]
    refused += ["git diff --binary HEAD~", "git format-patch --stdout HEAD~"]
    allowed = ["git log -Sname --all", "git branch -a", "git grep -e -a -- -a", "git diff -- -a"]
    allowed += ["git format-patch --no-binary --stdout HEAD~"]

    told = await outputs(thread, model, calls(*map(shell, refused + allowed)))

    assert "LEAK" not in "".join(told) and "GIT binary patch" not in "".join(told)
    assert ["would show hidden" in each for each in told] == [True] * 6 + [False] * 5
    assert "without -pa" in told[1] and "with --no-binary" in told[5] and "Remove" in told[-1]


async def test_git_is_followed_to_the_folder_of_a_hidden_file(tandem, thread, model, project):
    tandem.configure('hidden_paths = ["data/old.dump"]')
    write(project / "data/old.dump", "LEAK\n")
    write(project / "data/kept", "")
    write(project / "web/kept", "")
    git(project, "add", ".")
    git(project, "commit", "-m", "Add")
    git(project, "rm", "data/old.dump")
    starts = ["cd data; git", "pushd data; git", "git --no-pager -C data", "git -C web -C ../data"]
    starts += ["(cd web); cd data; git", "cd ~/../project/data; git"]
    lines = [f"{start} show HEAD:./old.dump" for start in starts]
    lines += ["mkdir new; cd new; git show HEAD:../data/old.dump"]

    told = await outputs(thread, model, calls(*map(shell, lines)))

    assert ["so are its versions in git" in each for each in told] == [True] * len(lines)
