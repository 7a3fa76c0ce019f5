"""Puts the real values back into a file that was edited in its masked form.

A value goes back only to the setting that it came from. So an edit can neither write a mask over a
secret, nor carry a secret to another name, host or file.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from tandem_protocol.diffs import file_sections, names_in
from tandem_server.core.errors import EditError
from tandem_server.core.files import stamp_of
from tandem_server.core.secret_files import holds_secrets, read_secrets
from tandem_server.core.secrets import MASK, Secrets, mask_for
from tandem_server.workspace.git import git
from tandem_server.workspace.text import split_lines

# A line may be indented, commented out or exported, and still be the same setting.
_DECORATION = re.compile(r"[\s#;]*(?:export\s+)?")
_SPACING = re.compile(r"""[\s"']""")
# What follows a password in a URL is the host that it is sent to.
_ATTACHED = re.compile(r"""[^\s"'`/:?&,;<]*""")

# A mask, with what stands before it on its line and what is attached to its end.
Place = tuple[str, str, str]


def unmask(
    secrets: Secrets, original: str, lines: Sequence[str], origins: Sequence[int | None], name: str
) -> str:
    """Returns a file's new text. `origins` has the old index of each line that the edit kept."""
    text = "".join(lines)
    if "[secret:" not in text and not secrets.spans(original):
        return text
    old = split_lines(original)
    kept = set(origins)
    values: dict[Place, list[str]] = {}
    for line in (line for index, line in enumerate(old) if index not in kept):
        for place, value in _values_in(secrets, line):
            values.setdefault(place, []).append(value)
    # With a secret's line gone, whatever resembles its mask was meant to stand for it.
    remains = {mask.removeprefix("[secret") for _, mask, _ in values}
    remains |= {"[secret:"} if values else set()

    def restore(found: re.Match[str]) -> str:
        if candidates := values.get(_place(found.string, found.start(), found.end())):
            if len(set(candidates)) > 1:
                raise EditError(
                    f"{name} has several lines with {found[0]}, which stands for a different "
                    "value in each. Change one such line at a time."
                )
            return candidates.pop()
        if found[0] not in original and (values or secrets.masks_in(found[0])):
            raise _refusal(name, found[0])
        return found[0]

    def rewritten(line: str) -> str:
        rest = MASK.sub("", line)
        if damaged := next((part for part in remains if part in rest and part not in original), ""):
            raise _refusal(name, damaged)
        return MASK.sub(restore, line)

    return "".join(
        rewritten(line) if origin is None else _with_ending_of(line, old[origin])
        for line, origin in zip(lines, origins, strict=True)
    )


def require_still_secret(name: str, source: Path, target: Path) -> None:
    """Refuses to move a secret file to a name under which its values would not be masked."""
    path = str(source)
    if (
        holds_secrets(path)
        and not holds_secrets(str(target))
        and read_secrets(path, stamp_of(path))
    ):
        raise EditError(
            f"{name} holds secrets, which would not be masked in a file named {target.name}. "
            "Choose a name such as .env.local, or ask the person to move it."
        )


def require_no_mask(secrets: Secrets, command: str) -> None:
    """Refuses a command that holds a mask, which it might write over the real value."""
    if masks := secrets.masks_in(command):
        raise EditError(
            f"{masks[0]} only stands for a secret, and a command would get it as plain text. Let "
            "the program read the value from its file or variable, or use an edit tool, which "
            "keeps the real value in its line."
        )


def _values_in(secrets: Secrets, line: str) -> Iterator[tuple[Place, str]]:
    shown, shift = secrets.mask(line), 0
    for start, end, name in secrets.spans(line):
        length = len(mask_for(name))
        yield _place(shown, start + shift, start + shift + length), line[start:end]
        shift += length - (end - start)


def _place(line: str, start: int, end: int) -> Place:
    before = _SPACING.sub("", _DECORATION.sub("", line[:start], count=1))
    attached = _ATTACHED.match(line, end)
    return before, line[start:end], attached[0] if attached else ""


def _with_ending_of(line: str, real: str) -> str:
    """Returns `real` with the ending of `line`, since an edit may add or remove the last one."""
    return real.rstrip("\r\n") + line[len(line.rstrip("\r\n")) :]


def _refusal(name: str, mask: str) -> EditError:
    return EditError(
        f"{name} was not changed: {mask} only stands for a secret, and would be written as plain "
        "text. A mask keeps its real value only in its own file and setting, with the same name "
        "and host. Leave that part of the line as it is, or ask the person to change it."
    )


def added_secrets(secrets: Secrets, diff: str, published: str = "") -> dict[str, str]:
    """Returns the names of the real values that a diff adds, for each file that gains any.

    A value that the text `published` holds does not count.
    """
    known = {published[start:end] for start, end, _ in secrets.spans(published)}

    def names_on(sign: str, section: str) -> set[str]:
        text = "\n".join(line[1:] for line in section.split("\n") if line.startswith(sign))
        return {name for start, end, name in secrets.spans(text) if text[start:end] not in known}

    found = {}
    for section in file_sections(diff):
        path, added = names_in(section)[1], names_on("+", section)
        if path and not path.startswith("../") and (added := added - names_on("-", section)):
            found[path] = ", ".join(sorted(added))
    return found


async def copied_secrets(secrets: Secrets, diff: str, root: str) -> list[str]:
    """Says which real values a diff adds to files that git does not ignore, one for each file.

    Wherever such a file is shown, the mask looks like the placeholder of a template.
    """
    if not (found := added_secrets(secrets, diff)):
        return []
    listing = ("-z", "--cached", "--others", "--exclude-standard", "--", *islice(found, 200))
    offered = (await git(root, "ls-files", *listing, check=False)).text.split("\0")
    return [f"{found[path]} is now in {path}" for path in found if path in offered]
