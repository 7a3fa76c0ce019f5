"""Writes examples/shipping.jsonl, the recording that `tandem demo` replays.

Run it after a change to the example or to the shape of requests. The model's side is the script
below, and the rest is what a real daemon recorded, moved to the folder /shipping.
"""

import asyncio
import hashlib
import os
import shutil
from pathlib import Path

from tandem_sdk.testing import Rig, call, patch, shell, text
from tandem_server.agent.prompt import request_body
from tandem_server.ledger import records as r
from tandem_server.ledger.fold import apply, fold

EXAMPLES = Path(__file__).parent.parent / "examples"
PROMPT = "An order of exactly 100 is charged a shipping fee, and a test fails. Fix it."
TESTS = "python3 -B -m unittest"
FIX = "@@\n-    if order_total > FREE_FROM:\n+    if order_total >= FREE_FROM:"


async def record() -> bytes:
    # With no user's folder, whose skills would be listed in the requests.
    async with Rig(env={"PATH": os.environ["PATH"], "HOME": "/nonexistent"}) as rig:
        project = rig.root / "shipping"
        shutil.copytree(EXAMPLES / "shipping", project, ignore=shutil.ignore_patterns("__*"))
        rig.model.queue(
            shell(TESTS).saying("First I'll run the tests."),
            call("read_file", path="shipping.py").saying("One fails, at 100. Now the code."),
            patch(f"*** Update File: shipping.py\n{FIX}").saying(
                "The docstring says 100 or more, but the comparison leaves 100 out."
            ),
            shell(TESTS).saying("The tests again."),
            text("Fixed: shipping_fee compared with > where it needed >=. All three tests pass."),
        )
        thread = await rig.client.start_thread(project, approval_policy="never")
        await thread.run(PROMPT)
        ledger = rig.home.ledger(thread.id).read_bytes()
        return ledger.replace(bytes(project), b"/shipping")


def rehashed(ledger: bytes) -> bytes:
    """The folder's name is in every request."""
    records = list(map(r.record_parser().validate_json, ledger.splitlines()))
    assert isinstance(records[0], r.ThreadCreated)
    state, lines = fold(records[0], []), []
    for record in records:
        if isinstance(record, r.ModelRequested):
            record.sha256 = hashlib.sha256(request_body(state, record)).hexdigest()
        lines.append(r.encode(record))
        apply(state, record)
    return b"".join(lines)


if __name__ == "__main__":
    (EXAMPLES / "shipping.jsonl").write_bytes(rehashed(asyncio.run(record())))
