"""The kinds of turn differ only through their table."""

import re
from pathlib import Path
from typing import get_args

from tandem_protocol.kinds import KINDS, TurnKind

ROOT = Path(__file__).parents[2]


def test_every_kind_has_traits_and_no_code_tests_a_kinds_name():
    assert set(KINDS) == set(get_args(TurnKind))
    names = "|".join(KINDS)
    # A peer's message, the bridge's note of one and a need on the board have kinds of their own.
    test = re.compile(rf'(?<!peer|note|need)\.kind (==|!=|in|not in) \(?"({names})"')
    sources = [*ROOT.glob("server/**/*.py"), *ROOT.glob("clients/**/*.py")]
    assert sources and [str(path) for path in sources if test.search(path.read_text())] == []
