"""The dashboard that /bridge opens."""

from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, ClassVar

from textual.binding import BindingType
from textual.widget import Widget

from tandem_protocol.bridges import (
    TOKEN_PREFIX,
    Binding,
    BridgeAction,
    BridgeNode,
    BridgeReport,
    BridgeTask,
)
from tandem_protocol.methods.bridges import BridgeControl
from tandem_protocol.text import shorten
from tandem_protocol.turns import Proposal
from tandem_sdk import SdkError
from tandem_sdk.display import counted, one_line
from tandem_tui.bridge import senders
from tandem_tui.bridge.link import VISIBLE_HISTORY, bridge_command, link_state
from tandem_tui.bridge.proposals import find_turn, proposal_entry, review, toggle_included
from tandem_tui.dialogs import Dialog, Pager, pick
from tandem_tui.session import Listener, Session, report_errors
from tandem_tui.text.lines import ACCENT, BAD, BLANK, PLAIN, WARN, Line, fact_lines
from tandem_tui.text.phrases import DOT, ago, amount, dollars, dotted, vouched_for
from tandem_tui.widgets.controls import Entry, Label, Menu, hints

# The nodes get this share of the rows that the tasks could have, and at least this many.
NODES_SHARE, LEAST_NODES = 0.4, 3
TEXT_CHARS = 26
# The panel needs this many rows besides the list.
OTHER_ROWS = 17


def _activity(node: BridgeNode) -> str:
    facts = [
        counted(node.tasks, "task"),
        node.unfinished and f"{node.unfinished} open",
        node.refused and f"{node.refused} refused",
        node.hourly_tokens and f"{amount(node.hourly_tokens)} tokens in the last hour",
    ]
    return ", ".join(fact for fact in facts if fact)


def _cost(task: BridgeTask) -> str:
    tokens = f"{amount(task.tokens)} tokens" if task.tokens else ""
    return tokens if task.cost_usd is None else f"{tokens}, {dollars(task.cost_usd)}"


def _binding(binding: Binding) -> str:
    steering = "; chat may steer your turns" if binding.chat_steering else ""
    return f"tasks see {VISIBLE_HISTORY[binding.history]}{steering}"


def _allowed(binding: Binding, report: BridgeReport | None) -> str | None:
    if binding.senders:
        return f"{binding.senders.summary}{DOT}any member can claim any name"
    return ", ".join(report.allow or ["every node"]) if report else None


class Dashboard(Dialog[None], Listener):
    """Shows the bridge's link, binding, nodes, proposals and tasks, and keeps them up to date."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("up,k", "step(-1)"),
        ("down,j", "step(1)"),
        ("pageup", "step(-10)"),
        ("pagedown", "step(10)"),
        ("enter", "open"),
        ("p", "pause"),
        ("c", "cancel"),
        ("i", "include"),
        ("n", "nodes"),
        ("a", "allow"),
        ("d", "deny"),
        ("r", "rights"),
        ("q", "close"),
    ]

    def __init__(self, session: Session) -> None:
        keys = {"enter": "open", "p": "pause/resume", "c": "cancel", "i": "include", "n": "nodes"}
        # This stands in for the report of a bridge that is not running.
        self._stored: BridgeReport | None = None
        self._was_running = True
        rows = session.app.size.height - OTHER_ROWS
        self._node_rows = max(LEAST_NODES, int(rows * NODES_SHARE))
        super().__init__("The bridge", *keys.items())
        self.session = session
        self._facts, self._detail = Label(), Label(BLANK)
        self.menu = Menu[BridgeTask | Proposal](
            rows=max(3, rows - self._node_rows + LEAST_NODES), empty="No task yet."
        )

    def contents(self) -> Iterable[Widget]:
        return self._facts, self.menu, self._detail

    def on_mount(self) -> None:
        self.session.listeners.append(self)
        self.draw()

    def on_unmount(self) -> None:
        self.session.listeners.remove(self)

    def session_changed(self) -> None:
        self.draw()

    @property
    def _chosen(self) -> BridgeTask | Proposal | None:
        return self.menu.current.value if self.menu.current else None

    def draw(self) -> None:
        bridge = self.session.bridge
        if self._was_running and not bridge.report:
            self._try(self._read_stored())
        self._was_running, self._stored = bool(bridge.report), bridge.report or self._stored
        report, (state, style) = self._stored, link_state(bridge)
        nodes = [f"{self._label(node)}: {self._about(node)}" for node in self._known_nodes]
        if len(nodes) > (most := self._node_rows):
            nodes[most - 1 :] = [f"and {len(nodes) - most + 1} more: n"]
        link = [report.hub, f"as {report.alias}"] if report else []
        link.append(bridge.report.status if bridge.report else "/bridge start")
        no_model = bridge.report.model_trouble if bridge.report else None
        facts = fact_lines(
            {
                "Hub": (DOT.join([state, *link]), style),
                "Trouble": (report.trouble, BAD) if report and report.trouble else None,
                "Model": (no_model, BAD) if no_model else None,
                "Binding": _binding(bridge.binding) if bridge.binding else "none",
                "Allowed": _allowed(bridge.binding, report) if bridge.binding else None,
                "Nodes": "\n".join(nodes),
            }
        )
        entries: list[Entry[Any]] = [
            proposal_entry(self.session, p) for p in self.session.pending_proposals
        ]
        entries += map(
            self._entry, sorted(report.tasks if report else (), key=lambda t: not t.open)
        )
        self._facts.show([*facts, BLANK])
        # The pointer stays on its task, so that a key never acts on one that moved under it.
        chosen = self._chosen and self._chosen.id
        self.menu.offer(
            entries, next((i for i, e in enumerate(entries) if e.value.id == chosen), 0)
        )
        self.action_step(0)

    async def _read_stored(self) -> None:
        if binding := self.session.bridge.binding:
            alias = binding.name.removeprefix(TOKEN_PREFIX)
            with suppress(SdkError):  # Another program is the bridge, or it ran on another machine.
                printed, _ = await bridge_command(self.session, "report", f"--alias={alias}")
                self._stored = BridgeReport.model_validate_json(printed)
                if self.is_attached:
                    self.draw()

    @property
    def _known_nodes(self) -> list[BridgeNode]:
        return self._stored.nodes if self._stored else []

    def _label(self, node: BridgeNode) -> str:
        allowed = senders.rights_of(self.session, node.name)
        return one_line(node.name) + ("" if allowed else " (not allowed)")

    def _about(self, node: BridgeNode) -> str:
        rights = senders.rights_of(self.session, node.name)
        return _activity(node) + (DOT + rights.summary if rights else "")

    def _entry(self, task: BridgeTask) -> Entry[BridgeTask]:
        style = ACCENT if task.open else WARN if task.reason else PLAIN
        sender = vouched_for(task.sender, task.vouched)
        age = ago(int(task.received_at)) if task.received_at else None
        detail = dotted(sender, age, _cost(task) or task.reason)
        label = shorten(one_line(task.text), TEXT_CHARS)
        return Entry(task, label, detail, (f"{task.state:<9} ", style))

    def action_step(self, by: int) -> None:
        self.menu.step(by)
        task = self._chosen
        if not isinstance(task, BridgeTask):
            self._detail.show([BLANK])
            return
        name, reason = shorten(one_line(task.sender), TEXT_CHARS), task.reason or ""
        if senders.rights_of(self.session, task.sender):
            keys = hints(("r", f"rights of {name}"), ("d", "deny"))
        else:
            keys = hints(("a", f"allow {name}"))
        self._detail.show([Line(*keys, (f"  {reason}", WARN), clip=True)])

    def action_open(self) -> None:
        match self._chosen:
            case Proposal() as proposal:
                self._try(review(self.session, proposal))
            case BridgeTask() as task:
                facts = {
                    "Sender": vouched_for(task.sender, task.vouched),
                    "State": task.state,
                    "Reason": task.reason,
                    "Cost": _cost(task),
                    "Text": task.text,
                }
                self._try(Pager(f"Task {task.task_id}", fact_lines(facts)).ask(self.session))

    on_menu_clicked = action_open

    def action_pause(self) -> None:
        report = self.session.bridge.report
        self._try(control(self.session, "resume" if report and report.paused else "pause"))

    def action_cancel(self) -> None:
        if isinstance(task := self._chosen, BridgeTask) and task.open:
            self._try(control(self.session, "cancel", task.id))
        else:
            self._warn("Only an open task can be cancelled.")

    def action_include(self) -> None:
        async def include(turn_id: str) -> None:
            await toggle_included(self.session, await find_turn(self.session, turn_id))
            self.answer(None)

        if self._chosen and self._chosen.turn_id:
            self._try(include(self._chosen.turn_id))
        else:
            self._warn("Only a task that ran can be included.")

    def action_nodes(self) -> None:
        async def choose() -> None:
            entries = [
                Entry(each.name, self._label(each), self._about(each)) for each in self._known_nodes
            ]
            if name := await pick(self.session, "Choose a node, to change its rights", entries):
                await senders.edit_rights(self.session, name)

        self._try(choose())

    def action_allow(self) -> None:
        self._for_sender(senders.allow)

    def action_deny(self) -> None:
        self._for_sender(lambda session, name: senders.set_rights(session, name, None))

    def action_rights(self) -> None:
        self._for_sender(senders.edit_rights)

    def _for_sender(self, act: Callable[[Session, str], Coroutine[Any, Any, object]]) -> None:
        if isinstance(task := self._chosen, BridgeTask):
            self._try(act(self.session, task.sender))
        else:
            self._warn("Move to a task, to pick its sender.")

    def _warn(self, text: str) -> None:
        self._detail.show([Line((text, BAD))])

    def _try(self, work: Coroutine[Any, Any, object]) -> None:
        """Runs a job and shows any error here, since the dashboard covers the transcript."""
        self.session.ui.spawn(report_errors(work, self._warn))


async def control(session: Session, action: BridgeAction, task: str | None = None) -> None:
    order = BridgeControl(thread_id=session.thread.id, action=action, task=task)
    await session.client.call(order)
