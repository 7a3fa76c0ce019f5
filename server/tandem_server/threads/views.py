"""A thread as one principal is shown it: whole, since an event, or a page at a time."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from tandem_protocol.base import Wire
from tandem_protocol.methods.threads import Items, ThreadItemsList, ThreadTurnsList, TurnItem, Turns
from tandem_protocol.threads import Thread, ThreadStatus
from tandem_protocol.turns import Turn as TurnView
from tandem_server.core.authority import Principal
from tandem_server.core.errors import TandemError
from tandem_server.ledger.index import Summary, summarise
from tandem_server.ledger.turn_state import TurnState
from tandem_server.ledger.turn_table import Outline, PackedTurn
from tandem_server.policy.access import may_see
from tandem_server.threads.feed import outline
from tandem_server.threads.live import LiveThread

T = TypeVar("T")
DEFAULT_PAGE, MAX_PAGE = 50, 1000


def page_size(limit: int | None) -> int:
    return min(limit or DEFAULT_PAGE, MAX_PAGE)


def listed(
    summary: Summary, path: Path | None, principal: Principal, live: LiveThread | None
) -> Thread:
    private = principal.history == "private"
    holder = live.approvals.holder if live else None
    return Thread(
        id=summary.id,
        session_id=summary.id,
        created_at=summary.created_ms // 1000,
        updated_at=summary.updated_ms // 1000,
        cwd=summary.cwd,
        ephemeral=path is None,
        model_provider=summary.provider,
        model=summary.model,
        preview="" if private else summary.preview,
        name=None if private else summary.name,
        status=live.status if live else ThreadStatus(type="notLoaded"),
        path=str(path) if path and principal.role != "agent" else None,
        forked_from_id=summary.forked_from,
        parent_thread_id=summary.parent,
        archived=summary.archived,
        scripted=summary.scripted,
        goal=live.state.goal if live and not private else None,
        lease=holder.sender if holder and not private else None,
        token_usage=live.state.token_usage if live and not private else None,
        attached=[each.sender for each in live.feed.subscribers] if live and not private else [],
    )


def describe(thread: LiveThread, principal: Principal) -> Thread:
    return listed(summarise(thread.state), thread.ledger.path, principal, thread)


def turn_view(
    thread: LiveThread, principal: Principal, turn: TurnState, after: int = 0
) -> TurnView:
    """Returns a turn with only the items that are in progress or that changed after the event
    `after`.
    """
    view = turn.view
    if not may_see(principal, turn):
        return outline(view)
    if not after and view.status != "inProgress" and not view.open_items:
        return view
    fresh = thread.feed.open_items(turn)
    items = {i.id: i for i in view.items if i.id in fresh or turn.places[i.id][1] > after} | fresh
    return view.model_copy(update={"items": list(items.values()), "open_items": list(fresh)})


def with_turns(
    reply: Wire, thread: LiveThread, principal: Principal, after: int = 0, recent: int | None = None
) -> bytes:
    """Encodes a reply that describes the thread, and puts the thread's turns in it."""
    state = thread.state
    if after > state.seq:  # The client saw events that a full disk or a power cut then lost.
        after = 0
    queue = [turn for turn in state.queue.values() if may_see(principal, turn)]
    turns = [*state.history.outlines(-(recent or 0)), *queue]
    changed = (turn for turn in turns if turn.seq > after or turn.is_open)
    return _filled(reply, b"turns", (_encode(thread, principal, turn, after) for turn in changed))


def _filled(reply: Wire, key: bytes, encoded: Iterable[bytes]) -> bytes:
    """Encodes a reply, and puts values that are already encoded in its empty list of this name."""
    whole = b'"%b":[%b]' % (key, b",".join(encoded))
    return reply.model_dump_json().encode().replace(b'"%b":[]' % key, whole, 1)


def _encode(thread: LiveThread, principal: Principal, turn: Outline, after: int) -> bytes:
    if isinstance(turn, PackedTurn) and after < turn.items_seq and principal.history != "private":
        return turn.json
    view = turn_view(thread, principal, thread.state.turns[turn.id], after)
    return view.model_dump_json().encode()


def older_cursor(thread: LiveThread, recent: int | None) -> str | None:
    history = thread.state.history
    return str(len(history) - recent - 1) if recent and len(history) > recent else None


def turns_page(thread: LiveThread, principal: Principal, request: ThreadTurnsList) -> bytes:
    history = thread.state.history
    positions, cursor = _page(range(len(history)), request, request.sort_direction or "desc")
    turns = (history.outlines(at, at + 1)[0] for at in positions)
    encoded = (_encode(thread, principal, turn, 0) for turn in turns)
    return _filled(Turns(data=[], next_cursor=cursor), b"data", encoded)


def items_page(thread: LiveThread, principal: Principal, request: ThreadItemsList) -> Items:
    state = thread.state
    turns = [turn for turn in state.history.outlines() if request.turn_id in (None, turn.id)]
    if principal.history == "private":
        turns = [turn for turn in turns if may_see(principal, state.turns[turn.id])]
    rows = [(turn.id, index) for turn in turns for index in range(turn.item_count)]
    places, cursor = _page(rows, request, request.sort_direction or "asc")
    paged = {turn_id: state.turns[turn_id] for turn_id in dict(places)}
    page = [(turn_id, paged[turn_id].view.items[index]) for turn_id, index in places]
    data = [TurnItem(turn_id=turn_id, item=item) for turn_id, item in page]
    return Items(data=data, next_cursor=cursor)


def _page(
    rows: Sequence[T], request: ThreadTurnsList | ThreadItemsList, direction: str
) -> tuple[list[T], str | None]:
    """Returns one page of the rows, and the cursor of the next.

    A cursor is the index of the next row, which holds since rows are only added at the end.
    """
    cursor, size = request.cursor, page_size(request.limit)
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 12):
        raise TandemError("That cursor is not one that this method gave. Start again without it.")
    if direction == "asc":
        indexes = range(int(cursor or 0), len(rows))
    else:
        indexes = range(min(int(cursor or len(rows)), len(rows) - 1), -1, -1)
    following = str(indexes[size]) if len(indexes) > size else None
    return [rows[index] for index in islice(indexes, size)], following
