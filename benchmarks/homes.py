"""A small home and a large one, in which commands and screens are timed as a person uses them."""

import json
from contextlib import AsyncExitStack
from typing import NamedTuple

from scale import add_files, add_threads

from tandem_protocol.methods.memories import MemoryWrite
from tandem_protocol.methods.threads import ThreadList, ThreadNameSet
from tandem_sdk import Client
from tandem_sdk.testing.model import Reply, call, calls, patch, shell, text

from model import Model
from peers import Server, running

NAME, BIG_FILE = "long", "big.py"
ITEMS_PER_TURN = 10
LOCAL_SERVERS = ("OLLAMA_HOST", "LLAMACPP_HOST", "LMSTUDIO_HOST")
SECTION = """## Step {number}

The fee is now **waived** from exactly {number}, as the `shipping_fee` docstring promises. The
comparison was strict, so an order on the boundary fell through to the flat fee.

- `shipping.py`: the comparison
- `test_shipping.py`: unchanged, and passing

```python
def shipping_fee(order_total: int) -> int:
    return 0 if order_total >= {number} else FEE
```

"""


class Size(NamedTuple):
    threads: int
    turns: int
    files: int
    # An edit changes so many files, and adds one of so many lines. An output and a paste have as
    # many lines, and an answer has a section for each hundred.
    edited: int
    lines: int

    def __str__(self) -> str:
        return (
            f"{self.threads:,} threads, one of {self.turns * ITEMS_PER_TURN:,} items, "
            f"{self.files:,} files, edits of {self.edited:,} files, texts of {self.lines:,} lines"
        )


SIZES = {"small": Size(10, 6, 100, 12, 300), "large": Size(3000, 200, 10_000, 200, 20_000)}


class Home(NamedTuple):
    """The last turn of `thread` made a `big_edit`, which is uncommitted."""

    size: Size
    server: Server
    client: Client
    thread: str


def code(size: Size) -> list[str]:
    return [f"fee_{n} = fee({n}, 'flat')  # row {n}" for n in range(1, size.lines + 1)]


def long_answer(size: Size) -> str:
    return "".join(SECTION.format(number=number) for number in range(size.lines // 100))


def big_edit(size: Size, new_file: str, first: int = 0) -> Reply:
    """Adds a long file, and changes the modules from number `first` on."""
    updates = (
        f"*** Update File: part0/package{n // 50}/module{n}.py\n-VALUE = {n}\n+VALUE = {n + 1}"
        for n in range(first, first + size.edited)
    )
    return patch("\n".join([f"*** Add File: {new_file}", *(f"+{r}" for r in code(size)), *updates]))


async def start_home(stack: AsyncExitStack, threads: int) -> tuple[Server, Client]:
    """Returns a running daemon whose index has so many threads, and a person's client of it."""
    server = await stack.enter_async_context(running("tandem", Model()))
    # The search for local models must not reach the developer's own servers.
    server.env |= dict.fromkeys(LOCAL_SERVERS, server.env["HTTP_PROXY"])
    await add_threads(server, threads)
    await server.restart()
    client = await stack.enter_async_context(Client(role="human", env=server.env))
    await client.call(ThreadList())  # This waits until the copied threads are in the index.
    return server, client


async def fill(stack: AsyncExitStack, size: Size) -> Home:
    server, client = await start_home(stack, size.threads)
    add_files(server, size.files)
    thread = await client.start_thread(server.workspace)
    reads = [call("read_file", path="README.md")] * (ITEMS_PER_TURN - 6)
    for number in range(1, size.turns + 1):
        last = number == size.turns
        edit = big_edit(size, BIG_FILE) if last else patch(f"*** Add File: notes/{number}.md\n+Fee")
        work = calls(shell("seq 40"), *reads, edit).saying("Looking.").thinking("Where is it?")
        server.model.queue(work, text(SECTION.format(number=number), f"Answer {number} ends."))
        if last:
            server.commit()
        await thread.run(f"Task {number} is to mend the fee.")
        server.model.requests.clear()
    await thread.leave()
    sent = (json.dumps(f"Earlier message {number}.") for number in range(size.threads))
    (server.home / "history.jsonl").write_text("\n".join(sent) + "\n")
    await client.call(ThreadNameSet(thread_id=thread.id, name=NAME))
    for number in range(size.edited // 2):
        await client.call(MemoryWrite(text=f"Fee {number} is flat.", cwd=str(server.workspace)))
    return Home(size, server, client, thread.id)
