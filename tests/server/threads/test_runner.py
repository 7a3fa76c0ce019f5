"""Each kind of work has one function that runs it."""

import pytest

from tandem_server.threads.feature import Feature
from tandem_server.threads.runner import TurnRunner


def test_a_feature_cannot_replace_the_cores_runner():
    class Shells(Feature):
        def runs(self):
            return {"shell": print}

    with pytest.raises(ValueError, match="Shells is a second runner of 'shell'"):
        TurnRunner([Shells()], None)
