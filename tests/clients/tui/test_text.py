import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from tandem_protocol.items import Change, ChangeKind
from tandem_tui.composer.completions import matching
from tandem_tui.composer.outbox import inputs
from tandem_tui.text.diffs import file_diff, file_lines
from tandem_tui.text.lines import Line
from tandem_tui.text.markdown import MarkdownStream, language_of, markdown
from tandem_tui.transcript.tools import is_read_only

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
DOCUMENT = """# Title

Some *text* with `code`,
and [a link](https://example.invalid).

1. one
2. two
   - nested

```python
def f():

    return "```"
```

> quoted

| a | b |
|---|---|
| 1 | 字 |

The end.
"""


def rows(lines, width=60):
    drawn = (line.segments(*row) for line in lines for row in line.rows(width))
    return ["".join(segment.text for segment in row).rstrip() for row in drawn]


@seeded
@given(st.text("ab 字é\t\x1b", max_size=120), st.integers(12, 40), st.booleans())
def test_wrapping_loses_nothing_and_fits(text, width, words):
    line = Line(text, gutter=["> "], words=words)
    assert "".join(line.text[start:end] for start, end in line.rows(width)) == line.text
    assert all(cell_len(row) <= width and "\x1b" not in row for row in rows([line], width))


@seeded
@given(st.lists(st.integers(0, len(DOCUMENT)), max_size=40))
def test_markdown_looks_the_same_however_it_is_cut_into_deltas(cuts):
    stream = MarkdownStream(60)
    for cut in sorted(cuts):
        stream.lines(DOCUMENT[:cut])
    assert rows(stream.lines(DOCUMENT)) == rows(markdown(DOCUMENT, 60))


@seeded
@given(st.lists(st.sampled_from([*"*_`[]()>|-#!<\\\n ~a1.", "```", "    ", "&#x202e;", "\n\n"])))
def test_any_markdown_can_be_drawn(pieces):
    text, stream = "", MarkdownStream(30)
    for piece in pieces:
        text += piece
        assert "\u202e" not in "".join(rows(stream.lines(text), 30))


@pytest.mark.parametrize(
    "opening, piece", [("", "w{} "), ("```c\n", "int a{};\n"), ("", "- i{}\n")]
)
def test_one_endless_block_streams_without_loss(opening, piece):
    text, stream = opening, MarkdownStream(60)
    for number in range(0, 1500, 50):
        text += "".join(piece.format(number + each) for each in range(50))
        lines = stream.lines(text)
    whole = markdown(text, 60)
    assert " ".join(line.text for line in lines) == " ".join(line.text for line in whole)


@pytest.mark.parametrize(
    "text, shown",
    [
        ("<b>rows[i]</b>", ["  <b>rows[i]</b>"]),
        ("[x]: y", ["  [x]: y"]),
        ("[docs](http://a.invalid)", ["  docs (http://a.invalid)"]),
        (
            "|k|v|\n|-|-|\n|a|" + "b" * 50 + " and more|",
            ["  k  v", "  ─  " + "─" * 55, "  a  " + "b" * 50 + " and", "     more"],
        ),
        ("|k" * 5 + "|\n" + "|-" * 5 + "|\n" + ("|" + "b" * 20) * 5, ["  k: " + "b" * 20] * 5),
        ("- [x] a\n- [ ] b\n- [y] c", ["  ✓ a", "  ○ b", "  • [y] c"]),
        ("- a\n\n  - b\n- c", ["  • a", "    • b", "  • c"]),
    ],
)
def test_markdown_hides_nothing(text, shown):
    assert rows(markdown(text, 60)) == shown


def test_table_columns_keep_their_alignment():
    table = "|left|middle|right|\n|-|:-:|-:|\n|a|bb|c|"
    assert rows(markdown(table, 60))[-1] == "  a       bb        c"


@pytest.mark.parametrize(
    "command, looks",
    [
        ("cd src && rg -n 'a|b; c' -i . 2>/dev/null | head -20", True),
        ("sed -n '1,80p' a.py; git log --oneline", True),
        ("cat a > b", False),
        ("cat a; make", False),
        ("cat $(make)", False),
        ("cat a\nmake", False),
        ("sed -n -i p a", False),
        ("find . -delete", False),
        ("git commit", False),
        ("catalog", False),
        ("cat 'a", False),
        ("", False),
    ],
)
def test_only_searches_and_reads_count_as_looking(command, looks):
    assert is_read_only(command) is looks


def test_diff_lines_are_numbered_from_their_hunks():
    diff = "@@ -9,2 +9,3 @@\n a\n--- b\n+++ c\n+d\n@@ -40 +41 @@\n-e\n+f\n\\ No newline\n"
    change = Change(path="/p/a.py", kind=ChangeKind(type="update"), diff=diff)
    assert [row.strip() for row in rows(file_lines(file_diff(change, "/p"), ""))] == [
        "Edit a.py +3 -2",
        *("9   a", "10 - -- b", "10 + ++ c", "11 + d", "⋮", "40 - e", "41 + f", "\\ No newline"),
    ]


@pytest.mark.parametrize(
    "kind, diff, shown",
    [
        ("add", "a\r\nb\r\nc", ["a", "b", "c"]),
        ("update", "@@ -1 +1 @@\n-a\r\n+b\r\n", ["a", "b"]),
        ("update", "@@ -1 +1 @@\n-a\n+a\r\n", ["a", "a␍"]),
        ("add", "echo \\\r\nrm x\r\n", ["echo \\␍", "rm x"]),
    ],
)
def test_a_carriage_return_shows_where_it_changes_the_meaning(kind, diff, shown):
    change = Change(path="/p/a.sh", kind=ChangeKind(type=kind), diff=diff)
    assert [line.text for line in file_lines(file_diff(change, "/p"), "")[1:]] == shown


def test_file_names_rank_before_folders_and_scattered_letters():
    files = ["fee/a.py", "src/deep/Fee.py", "src/fixed_entries.py"]
    assert matching(files, "fee") == ["src/deep/Fee.py", "fee/a.py"]
    assert matching(files, "fxen") == ["src/fixed_entries.py"]
    assert matching(files, "]^\\") == []


@pytest.mark.parametrize("written", ["'{}'", '@"{}"', "{escaped}", "it's {escaped}, isn't it?"])
def test_an_image_is_found_however_its_path_is_written(tmp_path, written):
    image = tmp_path / "my shot.PNG"
    image.touch()
    typed = written.format(image, escaped="my\\ shot.PNG") + " missing.png"
    assert [part.path for part in inputs(typed, str(tmp_path), typed)[1:]] == [str(image)]


def test_a_files_language_comes_from_its_whole_name_or_else_its_suffix():
    names = {"a.py": "python", "a.sql": "sql", "CMakeLists.txt": "cmake", "a.zzz": "", "a": ""}
    assert {name: language_of(name) for name in names} == names
