"""Reads a file whose text is meant for a prompt: instructions, a skill, a command or an agent."""

import codecs
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from tandem_server.core.boundaries import is_secret_file
from tandem_server.core.errors import Forbidden
from tandem_server.core.files import with_lf
from tandem_server.core.front_matter import BrokenFile, Markdown, parse_markdown
from tandem_server.workspace.files import file_errors, open_file
from tandem_server.workspace.paths import Workspace
from tandem_server.workspace.text import encoding_of

MAX_MARKDOWN_BYTES = 256 << 10


class Prose(Struct, frozen=True):
    """A file's text, with LF for every line end."""

    text: str
    # The file goes on past the text.
    partial: bool
    # Some bytes did not decode, and were replaced.
    lossy: bool


def read_prose(workspace: Workspace | None, path: Path, max_bytes: int) -> Prose:
    """Reads under the limits of the file tools, so that no link brings in a hidden file. Blocks.

    Pass no workspace for a file in Tandem's home, which is closed to those tools.
    """
    real = workspace.resolve(str(path)) if workspace else path.resolve()
    if is_secret_file(real.name):
        raise Forbidden("it is a kind of file that holds secrets, or a link to one.")
    with file_errors(str(path)), open_file(real) as file:
        return _decode(file.read(max_bytes + 1), max_bytes)


def read_markdown(workspace: Workspace | None, path: Path) -> Markdown:
    """Reads a whole file with its front matter, or raises TandemError. Blocks."""
    if path.resolve().suffix.lower() != ".md":
        raise BrokenFile("it is a link to a file that is not Markdown.")
    prose = read_prose(workspace, path, MAX_MARKDOWN_BYTES)
    if prose.partial:
        raise BrokenFile(f"it is over {MAX_MARKDOWN_BYTES >> 10} KiB. Move details to other files.")
    if prose.lossy:
        raise BrokenFile("it is not UTF-8 text. Save it as UTF-8.")
    return parse_markdown(prose.text)


@lru_cache(maxsize=128)
def _decode(data: bytes, max_bytes: int) -> Prose:
    encoding, partial = encoding_of(data, "it"), len(data) > max_bytes
    data = data[len(encoding.mark) :]
    try:
        # Partial data may end in mid-character.
        text = codecs.getincrementaldecoder(encoding.codec)().decode(data, not partial)
    except UnicodeDecodeError:
        return Prose(with_lf(data.decode(encoding.codec, "replace")), partial, lossy=True)
    return Prose(with_lf(text), partial, lossy=False)
