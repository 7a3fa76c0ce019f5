import base64
import os
import tracemalloc

import pytest

from tandem_server.core.errors import FileError, MissingFile
from tandem_server.workspace.edits import plan_write
from tandem_server.workspace.reader import MAX_IMAGE_BYTES, NOT_UTF8, read_bytes, read_file


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"a\n\nb", "1\ta\n2\t\n3\tb"),
        (b"\xef\xbb\xbfa\r\nb\r\n", "1\ta\n2\tb"),
        ("é\r\nb\r\n".encode("utf-16"), "1\té\n2\tb"),
        ("é\n".encode("utf-32"), "1\té"),
        (b"caf\xe9\n", f"1\tcaf\ufffd\n{NOT_UTF8}"),
        ("a\fb\u2028c\n", "1\ta\fb\u2028c"),
        (b"", "[The file is empty.]"),
    ],
)
def test_text_is_numbered_however_it_was_saved(workspace, put, content, text):
    path = put("a.txt", content)
    reading = read_file(workspace, "a.txt")
    assert (reading.path, reading.text, reading.image) == (path, text, None)


@pytest.mark.parametrize("width", [1, 300])
def test_following_the_last_line_reads_the_whole_file(workspace, put, width):
    lines = [f"{n}" + "é" * width for n in range(4500)]
    put("a", "\r\n".join(lines))
    rows, offset = [], 1
    while offset:
        page = read_file(workspace, "a", offset).text
        assert len(page.encode()) < 50_100 and page.count("\n") <= 2000
        page, _, rest = page.partition("\n[The file has 4500 lines. Read on with offset=")
        rows += page.split("\n")
        offset = int(rest.removesuffix(".]") or 0)
    assert rows == [f"{n}\t{line}" for n, line in enumerate(lines, 1)]


def test_offset_and_limit_choose_the_lines(workspace, put):
    put("a", "a\nb\nc")
    assert (
        read_file(workspace, "a", 2, 1).text
        == "2\tb\n[The file has 3 lines. Read on with offset=3.]"
    )
    assert read_file(workspace, "a", 2, 2).text == "2\tb\n3\tc"
    for offset in (4, 99):
        with pytest.raises(FileError, match="has 3 lines"):
            read_file(workspace, "a", offset)
    with pytest.raises(FileError, match="at least 1"):
        read_file(workspace, "a", 0)


def test_a_huge_line_is_cut_in_flat_memory(workspace, put):
    put("a", b"x" * 20_000_000 + b"\nend\n")
    tracemalloc.start()
    text = read_file(workspace, "a").text
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text == f"1\t{'x' * 2000} [line cut at 2,000 characters]\n2\tend"
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("kind", "magic"),
    [
        ("png", b"\x89PNG\r\n\x1a\n"),
        ("jpeg", b"\xff\xd8\xff\xe0"),
        ("gif", b"GIF89a"),
        ("webp", b"RIFF\n\0\0\0WEBP"),
    ],
)
def test_images_are_known_by_their_bytes(workspace, put, kind, magic):
    put("a.txt", magic + bytes(20_000))
    image = read_file(workspace, "a.txt").image
    assert image.media_type == f"image/{kind}"
    assert base64.b64decode(image.base64) == magic + bytes(20_000)
    put("a.txt", magic + bytes(MAX_IMAGE_BYTES))
    with pytest.raises(FileError, match="smaller copy"):
        read_file(workspace, "a.txt")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pipe", "named pipe"),
        (".", "folder"),
        ("/", "folder"),
        ("/dev/null", "device"),
        ("binary", "binary"),
        ("binary/a", "not a folder"),
        ("", "empty"),
        ("a\0b", "control character"),
        ("a\ud800", "not UTF-8"),
        ("~/a", "absolute path"),
        ("a" * 300, "too long"),
        ("a/" * 3000, "4,096"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_what_is_not_a_text_file_is_refused(workspace, root, put, name, message):
    os.mkfifo(root / "pipe")
    put("binary", b"\x7fELF\0")
    with pytest.raises(FileError, match=message):
        read_file(workspace, name)
    with pytest.raises(FileError, match=message):
        plan_write(workspace, name, "x")


@pytest.mark.parametrize("name", ["src/mian.py", "src/MAIN.PY", "srcs/main.py"])
def test_a_missing_file_suggests_near_names(workspace, put, name):
    put("src/main.py")
    with pytest.raises(MissingFile, match=r"Did you mean src/main\.py\?"):
        read_file(workspace, name)


def test_read_bytes_gives_one_byte_over_the_limit(workspace, put):
    assert read_bytes(workspace, put("a", b"\0abcdef"), 3) == b"\0abc"
    with pytest.raises(MissingFile):
        read_bytes(workspace, "b", 3)
