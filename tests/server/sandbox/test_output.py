"""Turning a command's bytes into clean, capped text."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem_server.core.authority import Authority
from tandem_server.core.secret_files import Secret
from tandem_server.core.secrets import Secrets
from tandem_server.sandbox.output_log import MOST_FILES, OutputLog, SavedOutputs
from tandem_server.sandbox.streams import Cleaner, HeadAndTail

PIECES = [b"\x1b", b"[", b"]", b"\\", b"(", b"31", b"m", b"\x07", b"\r", b"\n", b"\x00", b" "]
PIECES += [b"\xe2\x82", b"\xac", b"\xc2", b"\x9b", b"\xff", b"text"]
chunks = st.lists(st.sampled_from(PIECES), max_size=60)
quick = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"\x1b[1;31mred\x1b[0m\r\n", "red\n"),
        (b"\x1b]0;title\x07a\x1b]8;;file:///x\x1b\\b\x1b(B", "ab"),
        (b"\r10%\r20%\x1b[K\r\r\n\r\ndone", "10%\n20%\n\ndone"),
        (b"a\tb\x00\x08\xc2\x9b\xff", "a\tb\ufffd"),
        (b"\x1b]never closed\nnext", "never closed\nnext"),
    ],
)
def test_output_becomes_plain_text(data, text):
    assert Cleaner().feed(data, final=True) == text


@quick
@given(chunks)
def test_how_output_is_split_makes_no_difference(pieces):
    cleaner = Cleaner()
    text = "".join(map(cleaner.feed, pieces)) + cleaner.feed(b"", final=True)

    assert text == Cleaner().feed(b"".join(pieces), final=True)
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)


@quick
@given(st.text("a€😀\n", max_size=200), st.integers(20, 400), st.integers(40, 400))
def test_a_cut_splits_no_character_and_counts_what_it_omits(text, limit, cap):
    kept = HeadAndTail(limit)
    for byte in text.encode():
        kept.add(bytes([byte]))

    result, _ = kept.text(Cleaner(), cap, final=True)

    assert len(result.encode()) <= cap
    if len(text.encode()) <= min(limit, cap):
        assert result == text
    else:
        head, omitted, tail = re.split(r"\n\[\.\.\. (\d+) bytes omitted \.\.\.\]\n", result)
        assert text.startswith(head) and text.endswith(tail)
        assert len((head + tail).encode()) + int(omitted) == len(text.encode())


READER = Authority(sandbox="workspace-write", approval="never", workspace="/w")
TOKEN = "q7Lm2vXw9Rt4Zp8Kc3Nb"
CUT = re.compile(r"\[\.\.\. lines (\d+)-(\d+) omitted; (.*) \.\.\.\]\n")


def log_of(folder, data, step=1 << 16, limit=1 << 30, files=None, reader=READER):
    secrets = Secrets()
    secrets.add([Secret("TOKEN", TOKEN)], readable=True)
    log = OutputLog(files or SavedOutputs(), folder, reader, secrets, limit)
    for start in range(0, len(data), step):
        log.add(data[start : start + step])
    return log


def numbered(count):
    return "".join(f"line {number}\n" for number in range(1, count + 1))


@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"a\r\n\r10%\r20%\x1b[K\r100%\r\ndone\r", "a\n100%\ndone"),
        (b"1%\r2%\r", "2%"),
        (b"def a(): ...\n\n\ndef b(): ...\n", "def a(): ...\n\n\ndef b(): ...\n"),
        (b"a" + b"\r\n" * 41 + b"b", "a\n[... 40 blank lines ...]\nb"),
        (f"key {TOKEN}\n".encode(), "key [secret:TOKEN]\n"),
    ],
)
def test_short_output_is_tidied_and_needs_no_file(tmp_path, data, text, step):
    assert log_of(tmp_path, data, step).take(1000, ended=True) == text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "shown"),
    [("Name: ", "Name: "), ("Go on? [y/N]", "Go on? [y/N]"), ("key A=Zz8", "key "), ("Zz8", "")],
)
def test_a_full_buffer_holds_back_a_split_word_but_no_prompt(tmp_path, line, shown):
    log = log_of(tmp_path, f"\n{line}".rjust(2048, ".").encode())
    assert log.take(4000, ended=False).partition("\n")[2] == shown
    assert log.take(4000, ended=True) == line.removeprefix(shown)


@pytest.mark.parametrize("count", [200, 40_000])
def test_long_output_is_cut_at_line_ends_and_saved_whole(tmp_path, count):
    log = log_of(tmp_path, f"{TOKEN}\n".encode())
    assert log.take(1000, ended=False) == "[secret:TOKEN]\n"
    log.add(numbered(count).encode())
    log.close()

    head, first, last, where, tail = CUT.split(log.take(1000, ended=True))

    (saved,) = tmp_path.iterdir()
    lines = saved.read_text().splitlines(keepends=True)
    assert "".join(lines) == "[secret:TOKEN]\n" + numbered(count) and where.endswith(str(saved))
    assert (head, tail) == ("".join(lines[1 : int(first) - 1]), "".join(lines[int(last) :]))
    assert 900 < len(head + tail) <= 1000


def test_past_the_limit_the_file_stops_and_the_result_still_has_the_end(tmp_path):
    log = log_of(tmp_path, numbered(60_000).encode(), limit=10_000)

    head, _, last, where, tail = CUT.split(log.take(1000, ended=True))

    (saved,) = tmp_path.iterdir()
    assert saved.read_text() == numbered(1110) and head.startswith("line 1\n")
    assert "only the first 1110 (past the limit of 10,000 bytes)" in where
    assert tail.startswith(f"line {int(last) + 1}\n") and tail.endswith("line 60000\n")


def test_one_long_line_is_cut_between_characters_even_if_it_cannot_be_saved(tmp_path):
    log = log_of(tmp_path / "no" / "folder", "€".encode() * 100_000)
    head, *lines, where, tail = CUT.split(log.take(1000, ended=True))
    assert (head, lines, tail) == ("€" * 166 + "\n", ["1", "1"], "€" * 167)
    assert where.startswith("not saved")


def test_old_files_go_and_so_do_those_that_a_lesser_turn_could_reach(tmp_path):
    files, online = SavedOutputs(), READER.model_copy(update={"network": True})
    for reader in [READER] * MOST_FILES + [online]:
        log_of(tmp_path, numbered(50).encode(), files=files, reader=reader).take(100, ended=True)
    files.keep_from(online, tmp_path)
    assert len(list(tmp_path.iterdir())) == MOST_FILES
    files.keep_from(READER, tmp_path)
    assert len(list(tmp_path.iterdir())) == MOST_FILES - 1
