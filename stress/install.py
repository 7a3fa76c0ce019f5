"""A throwaway Tandem with a project and a scripted model, as the tests' fixtures make it."""

import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from support.bodies import check_pairing
from support.installation import Installation
from support.watching import git
from tandem_sdk.testing.model import ScriptedModel


@asynccontextmanager
async def installed(folder=None):
    """Its files are deleted afterwards, unless a `folder` is given for them."""
    with tempfile.TemporaryDirectory(prefix="tandem-stress-") as temporary:
        root = Path(folder or temporary).resolve()
        (project := root / "project").mkdir()
        git(project, "init", "-b", "main")
        async with ScriptedModel(check_pairing) as model:
            tandem = Installation(root, project, model)
            try:
                yield tandem
            finally:
                await tandem.close()
