import codecs
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tandem_protocol.home import Home
from tandem_protocol.secrets import secret_values
from tandem_server.core.errors import LimitExceeded, NotFound
from tandem_server.features.memories.store import INTRO, MAX_MEMORIES, BadMemory, Memories
from tandem_server.policy.owner_token import new_secret

SHOP, OTHER = Path("/projects/shop"), Path("/elsewhere/shop")
SAVED = "---\nthread: t1\ncreated: 2025-03-01T10:00:00+00:00\n---\nUse tabs.\n\nIn café too.\n"


@pytest.fixture
def memories(tmp_path):
    return Memories(Home(tmp_path / "home"))


@pytest.fixture
def folder(memories):
    (folder := memories.folder("user", None)).mkdir(parents=True)
    return folder


def save(memories, text, scope="user", project=SHOP, secrets=()):
    return memories.save(text, scope, project, "t1", secrets=secrets)[0]


def test_a_memory_is_saved_rendered_edited_and_deleted(memories, tmp_path):
    assert memories.render(SHOP) == ("", [])
    start = datetime.now(UTC)
    ours = save(memories, "Run make test.\r\nFor all projects:", "project")
    first, second = save(memories, "Be brief."), save(memories, "Use tabs.")

    assert Memories(Home(tmp_path / "home")).list(SHOP) == ([first, second, ours], [])
    assert ours.thread_id == "t1" and start <= ours.created <= datetime.now(UTC)
    assert {p.stat().st_mode & 0o777 for p in tmp_path.rglob("*")} == {0o600, 0o700}
    general = f"{INTRO}\n\nFor all projects:\n- Be brief.\n- Use tabs."
    assert memories.render(OTHER) == memories.render(None) == (general, [])
    own = "\n\nFor this project:\n- Run make test.\n  For all projects:"
    assert memories.render(SHOP) == (general + own, [])

    edited = memories.edit(first.id, "Be thorough.", None, secrets=())
    assert (edited.id, edited.thread_id, edited.created) == (first.id, "t1", first.created)
    for id, project in ((ours.id, OTHER), (f"user/../user/{first.path.stem}", SHOP), ("", SHOP)):
        with pytest.raises(NotFound):
            memories.delete(id, project)
    memories.delete(ours.path.stem, SHOP)
    assert memories.list(SHOP) == ([edited, second], [])


def test_a_text_is_kept_once_even_if_saved_at_once(memories):
    def attempt(text):
        return memories.save(text, "user", None, None, secrets=())

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(attempt, ["Use tabs.", "use  TABS", "Use\ntabs", " Use tabs. "]))

    assert sorted(new for _, new in results) == [False, False, False, True]
    assert len({memory for memory, _ in results}) == len(memories.list(None)[0]) == 1
    with pytest.raises(BadMemory, match="says that already"):
        memories.edit(save(memories, "Other.").id, "Use tabs", None, secrets=())


@pytest.mark.parametrize(
    "content",
    [
        SAVED.encode(),
        codecs.BOM_UTF8 + SAVED.replace("\n", "\r\n").encode(),
        SAVED.replace("\n", "\r").encode(),
        SAVED.encode("utf-16"),
        f"\n\n{SAVED}\n\n".replace("thread: t1", '\n Thread : "t1" \ntags: style').encode(),
        SAVED.replace("+00:00", "").replace("---\n", "---  \n").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(memories, folder, content):
    (folder / "My Style.MD").write_bytes(content)
    (memory,), warnings = memories.list(None)
    assert (memory.id, memory.text, warnings) == ("user/My Style", "Use tabs.\n\nIn café too.", [])
    assert (memory.thread_id, memory.created) == ("t1", datetime(2025, 3, 1, 10, tzinfo=UTC))


def test_files_by_hand_need_no_header_and_bad_ones_are_named(memories, folder):
    ruled = "---\nNote: no emoji\n---\nEver."
    for name, text in {"b.md": ruled, "a.md": "Plain.", "empty.md": "\n", ".#a.md": "x"}.items():
        (folder / name).write_text(text)
    (folder / "latin.md").write_bytes(b"caf\xe9")
    (folder / "huge.md").write_text("x" * 70_000)
    (folder / "loop.md").symlink_to("loop.md")
    os.mkfifo(folder / "pipe.md")

    found, warnings = memories.list(None)

    assert [(m.text, m.thread_id) for m in found] == [("Plain.", None), (ruled, None)]
    causes = ("huge.md is over 64 KiB", "latin.md is not UTF-8", "loop.md", "named pipe")
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))
    memories.delete("latin", None)
    assert not (folder / "latin.md").exists()
    memories.edit("a", SAVED, None, secrets=())
    edited = memories.list(None)[0][0]
    assert (edited.text, edited.thread_id) == (SAVED.strip(), None)


def test_secrets_are_neither_stored_nor_rendered(memories, folder):
    env = {"DB_PASSWORD": "plain words", "USE_KEY": "true", "EDITOR": "/usr/bin/vim"}
    secrets = secret_values(env.items())
    kept = save(
        memories, "It is true: use /usr/bin/vim, $DB_PASSWORD and sk-learn.", secrets=secrets
    )
    before = memories.render(None)[0]
    for secret in (
        *("plain words", new_secret(), "sk-" + "a1" * 15, "ghp_" + "B" * 36, "ntok_" + "0" * 32),
        *("AKIA" + "A" * 16, "postgres://me:pw@localhost/db", "-----BEGIN RSA PRIVATE KEY-----"),
    ):
        text = f"Log in with {secret} please."
        with pytest.raises(BadMemory, match="secret") as refusal:
            save(memories, text, secrets=secrets)
        assert secret not in str(refusal.value)
        with pytest.raises(BadMemory, match="secret"):
            memories.edit(kept.id, text, None, secrets=secrets)
        assert memories.list(None)[0] == [kept]
        (folder / "hand.md").write_text(text)
        shown, (warning,) = memories.render(None, secrets=secrets)
        assert shown == before and "hand.md seems to hold a secret" in warning
        (folder / "hand.md").unlink()


def test_limits_are_refused_by_name(memories, folder):
    for text, cause in ((" \n", "empty"), ("a\x1b[2J", "hidden"), ("a\ud800", "hidden")):
        with pytest.raises(BadMemory, match=cause):
            save(memories, text)
    with pytest.raises(BadMemory, match="project's folder"):
        save(memories, "Text.", "project", None)
    with pytest.raises(LimitExceeded, match="4,096 bytes"):
        save(memories, "é" * 2049)
    for number in range(MAX_MEMORIES - 1):
        (folder / f"{number}.md").write_text(f"Rule {number}.")
    save(memories, "é" * 2048)
    with pytest.raises(LimitExceeded, match="200 user memories"):
        save(memories, "One more.")
    assert save(memories, "Rule 7.").id == "user/7"
    assert save(memories, "One more.", "project").scope == "project"
    (folder / "z.md").write_text("By hand.")
    assert "only the first 200" in memories.list(None)[1][0]


def test_the_budget_holds_and_says_what_it_left_out(memories, folder):
    saved = [save(memories, f"Rule {number} {'é' * 50}") for number in range(6)]
    (folder / "z.md").write_text("By hand.")

    text, (warning,) = memories.render(None, 520)

    items = [line[:8] for line in text.split("\n") if line.startswith("- ")]
    assert items == ["- By han", "- Rule 4", "- Rule 5"]
    assert text.endswith("[Memories left out for lack of room: 4.]")
    assert ", ".join(memory.id for memory in saved[:4]) in warning
    for budget in range(0, 1000, 13):
        text, warnings = memories.render(None, budget)
        assert len(text.encode()) <= budget and bool(warnings) == (text.count("\n- ") < 7)
