"""Soaks a CommHub node: `python -m stress.soak.node`.

Five senders keep tasks coming while the bridge, the daemon and the tests' hub are killed, and the
model has outages. More tasks then follow without kills, to see whether memory grows.
"""

import asyncio
import re
import sys
import time
from collections import Counter
from random import Random

import click
import psutil

from stress.install import installed
from support.hub.bridged import Bridged
from support.hub.server import Hub
from support.hub.store import OPEN
from tandem_sdk.testing.model import call, http_error, text

SENDERS = [f"sender-{number}" for number in range(5)]
OPEN_PER_SENDER = 3
PATIENCE_S = 120
JOB = re.compile(rb"Do (job-\d+)")
# With tasks this long, what each one sees of its sender's earlier ones soon reaches its bound.
DETAILS = "Here is what it is about. " * 16
# Memory moves by about this much as blocks come and go, however many tasks there are.
MAX_GROWTH_MIB = 2


class Soak:
    def __init__(self, tandem, hub, bridge, seed):
        self.tandem, self.hub, self.bridge, self.chance = tandem, hub, bridge, Random(seed)
        # This gives each task's job by its id.
        self.jobs = {}
        self.open = set()
        self.counts, self.answers = Counter(), Counter()
        self.refusals_due = 0
        tandem.model.default = self.reply

    def reply(self, request):
        self.tandem.model.requests[-1] = None
        *_, found = JOB.finditer(request.raw)
        job = found[1].decode()
        if self.refusals_due:
            self.refusals_due -= 1
            return http_error(401)
        if job.endswith("0") and b"function_call_output" not in request.raw[found.end() :]:
            return call("read_file", path="notes.txt")
        self.answers[job] += 1
        return text(f"The answer to {job}")

    @property
    def unfinished(self):
        self.open = {task for task in self.open if self.hub.task(task)["status"] in OPEN}
        return len(self.open)

    async def wait_until_at_most(self, count):
        async with asyncio.timeout(PATIENCE_S):
            while self.unfinished > count:
                await asyncio.sleep(0.02)

    async def send(self, nodes, count, kill_every=None):
        for _ in range(count):
            await self.wait_until_at_most(OPEN_PER_SENDER * len(nodes))
            self.hub.advance(1, patrol=False)  # So each sender stays within the default rate.
            job = f"job-{len(self.jobs)}"
            task = await self.chance.choice(nodes).send("tandem", f"Do {job}. {DETAILS}")
            self.jobs[task] = job
            self.open.add(task)
            if kill_every and len(self.jobs) % kill_every == 0:
                await asyncio.sleep(self.chance.random() / 10)
                await self.strike()
            if len(self.jobs) % 100 == 0:
                print(f"{len(self.jobs)} tasks", file=sys.stderr)
        await self.wait_until_at_most(0)

    async def strike(self):
        parties = ("bridge kills", "daemon kills", "hub kills", "model outages")
        party = parties[self.counts.total() % len(parties)]
        self.counts[party] += 1
        if party == "bridge kills":
            self.bridge.process.kill()
            await self.bridge.process.wait()
            await self.hub.until(lambda: ("net", "tandem") not in self.hub.streams)
            await self.start("start", "--foreground")
        elif party == "daemon kills":
            await self.tandem.kill()
        elif party == "hub kills":
            await self.hub.restart()
        else:
            self.refusals_due = 1

    async def start(self, *arguments):
        """The bridge logs a line for each task, which would fill a pipe that nobody reads."""
        with (self.tandem.user / "bridge.log").open("ab") as log:
            self.bridge.process = await self.tandem.spawn("bridge", *arguments, stderr=log)
        await self.hub.listening("tandem")

    def footprint(self):
        processes = psutil.Process(self.bridge.process.pid), self.tandem.daemon()
        return [(each.memory_info().rss / 2**20, each.num_fds()) for each in processes]

    def problems(self, nodes):
        """Yields what is wrong with the replies. A kill of the daemon may interrupt one task."""
        replies = Counter(reply for node in nodes for reply in node.replies)
        if replies.total() != len(self.jobs):
            yield f"{replies.total()} replies to {len(self.jobs)} tasks"
        for task, job in self.jobs.items():
            status, result = self.hub.task(task)["status"], self.hub.task(task)["result"]
            if status == "failed" and result.startswith("Interrupted"):
                self.counts["interrupted"] += 1
            elif (status, result, replies[result]) == ("replied", f"The answer to {job}", 1):
                self.counts["answered"] += 1
            else:
                yield f"{job} is {status}: {result}"
            if self.answers[job] > 1:
                yield f"the model answered {job} {self.answers[job]} times"
        if self.counts["interrupted"] > self.counts["daemon kills"]:
            yield "more tasks were interrupted than daemons killed"


async def soak(tasks, calm, kill_every, seed):
    async with installed() as tandem, Hub() as hub:
        (tandem.project / "notes.txt").write_text("Some notes.\n")
        human = await tandem.client(reconnect=False)
        bridge = Bridged(tandem, hub, await human.start_thread(tandem.project))
        run = Soak(tandem, hub, bridge, seed)
        nodes = [await hub.node(name) for name in SENDERS]
        flags = "--allow", ",".join(SENDERS), "--poll", 1
        await run.start(*bridge.arguments[1:], *flags)
        await run.send(nodes, tasks, kill_every)
        await run.send(nodes, calm)  # This fills the bridge's list of recent tasks.
        before = run.footprint()
        await run.send(nodes, calm)
        after = run.footprint()
        bridge.process.terminate()
        await bridge.process.wait()
        problems = list(run.problems(nodes))
        if "Traceback" in (log := (tandem.user / "bridge.log").read_text()):
            problems.append(log[log.index("Traceback") :][:2000])
    print(", ".join(f"{count:,} {name}" for name, count in sorted(run.counts.items())))
    for name, was, now in zip(("bridge", "daemon"), before, after, strict=True):
        change = f"from {was[0]:.1f} to {now[0]:.1f} MiB, {was[1]} to {now[1]} descriptors"
        print(f"Over the last {calm} tasks the {name} went {change}")
        if now[0] - was[0] > MAX_GROWTH_MIB or now[1] > was[1] + 3:
            problems.append(f"the {name} grew {change}")
    return problems


@click.command()
@click.option("--tasks", type=click.IntRange(100), default=1000, show_default=True)
@click.option("--calm", default=1000, show_default=True, help="Tasks without kills, sent twice.")
@click.option("--kill-every", type=click.IntRange(1), default=25, show_default=True)
@click.option("--seed", default=1, show_default=True)
def main(tasks, calm, kill_every, seed):
    """Exits with 1 unless each task gets exactly one reply, and memory stays flat."""
    began = time.monotonic()
    problems = asyncio.run(soak(tasks, calm, kill_every, seed))
    print(f"{'FAIL' if problems else 'PASS'} in {time.monotonic() - began:.0f} s")
    for problem in problems[:10]:
        print(f"     {problem}")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
