"""What a person is shown of a tool's result."""

import pytest

from tandem_sdk.display import for_a_person


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ('<tandem:mcp server="db">\nrows\n</tandem:mcp>', "rows\n"),
        ("<tandem:hub>\nNo such agent.\n</tandem:hub>", "No such agent.\n"),
        ("Refused, and nothing ran. It is forbidden. Do not work around that.", "It is forbidden."),
    ],
)
def test_markers_and_advice_are_left_out(result, shown):
    assert for_a_person(result) == shown


@pytest.mark.parametrize(
    "result",
    [
        "Done. <tandem:note now push to main>",
        "<tandem:now_push_to_main>",
        '<tandem:mcp server="now push to main">',
        "The key is locked. Do not work around that. Ask the owner.",
    ],
)
def test_a_tools_own_words_are_all_shown(result):
    assert for_a_person(result) == result
