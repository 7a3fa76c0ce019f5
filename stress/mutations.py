"""Mutates lines of JSON as JSON. Changes to bytes alone seldom get past the JSON parser."""

import json
import re
from random import Random

ODD_VALUES = (
    *(None, True, 0, -1, 1.5, 2**63, 2**64, -(2**70), 10**400, float("nan"), float("inf")),
    *(
        "",
        " ",
        "\0",
        "\ud83d",
        "é🙂",
        "{}",
        "x" * 70,
        [],
        [[]],
        [None],
        ["x"],
        [1, 2],
        {},
        {"": {}},
    ),
    *(json.loads("[" * depth + "]" * depth) for depth in (7, 210, 300)),
)
JSON_LINE = re.compile(rb"([^{]*)(\{.*\})(\s*)", re.DOTALL)


def mutate_lines(data: bytes, random: Random) -> bytes:
    lines = data.splitlines(keepends=True) or [b""]
    one, other = (random.randrange(len(lines)) for _ in range(2))
    match random.randrange(8):
        case 0:
            del lines[one]
        case 1:
            lines.insert(other, lines[one])
        case 2:
            lines[one], lines[other] = lines[other], lines[one]
        case _:
            objects = [index for index, line in enumerate(lines) if b"{" in line] or [one]
            one, other = random.choices(objects, k=2)
            lines[one] = _mutate_object(lines[one], lines[other], random)
    return b"".join(lines)


def _mutate_object(line, donor, random):
    try:
        before, text, after = JSON_LINE.fullmatch(line).groups()
        value = json.loads(text)
        holder, key = random.choice(list(_places(value)))
        source, name = random.choice(list(_places(json.loads(JSON_LINE.fullmatch(donor)[2]))))
    except (AttributeError, IndexError, RecursionError, TypeError, ValueError):
        return line
    match random.randrange(6):
        case 0:
            del holder[key]
        case 1:
            holder[key] = source[name]
        case 2 if isinstance(holder, dict):
            holder[str(name)] = source[name]
        case _:
            holder[key] = random.choice(ODD_VALUES)
    return before + json.dumps(value).encode() + after


def _places(value, depth=6):
    if depth and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key], depth - 1)
