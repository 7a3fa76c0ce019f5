"""Commands that show the thread's state."""

from tandem_protocol.methods.threads import ContextRead
from tandem_protocol.vocabulary import POLICY_WORDS, SANDBOX_WORDS
from tandem_tui.session import Session
from tandem_tui.slash import Command
from tandem_tui.text import phrases
from tandem_tui.text.lines import ACCENT, DIM, Line, StaticBlock, fact_lines

BAR_CELLS = 30


async def status(session: Session, _: str) -> None:
    settings, thread = session.transcript.settings, session.transcript.thread
    here = [
        "this window" if session.client.is_me(each) else session.name(each)
        for each in thread.attached
    ]
    total = thread.token_usage.total if thread.token_usage else None
    spent = f"{phrases.spending(total)}; {total.cached_input_tokens:,} cached" if total else None
    facts = {
        "Thread": thread.id,
        "Name": thread.name,
        "Forked from": thread.forked_from_id,
        "Folder": settings.cwd,
        "Model": settings.model and f"{settings.model} ({settings.model_provider})",
        "Sandbox": SANDBOX_WORDS[settings.sandbox_policy.mode],
        "Network": "on" if phrases.usual_authority(settings).network else "off",
        "Also writes": "\n".join(settings.sandbox_policy.writable_roots),
        "Approval": POLICY_WORDS[settings.approval_policy],
        "Tokens": spent,
        "Approver": session.name(thread.lease) if thread.lease else None,
        "Attached": "\n".join(here),
        "Stored in": thread.path,
    }
    session.ui.add_block(StaticBlock(fact_lines(facts, "  ")))


async def cost(session: Session, _: str) -> None:
    if not ((usage := session.transcript.thread.token_usage) and usage.total.total_tokens):
        return session.ui.note("This thread has used no tokens yet.")
    total = usage.total
    unknown = "not known; [model_prices] in /config sets a price"
    facts = {
        "Cost": unknown if total.cost_usd is None else phrases.dollars(total.cost_usd),
        "Input": f"{total.input_tokens:,} tokens, {total.cached_input_tokens:,} of them cached",
        "Output": f"{total.output_tokens:,} tokens, {total.reasoning_output_tokens:,} reasoning",
    }
    session.ui.add_block(StaticBlock(fact_lines(facts, "  ")))


async def context(session: Session, _: str) -> None:
    used = await session.client.call(ContextRead(thread_id=session.thread.id))
    title = f"The next request holds about {used.total:,} tokens"
    title += f" of {used.window:,}." if used.window else "."
    title += f" Compaction starts at {used.compact_at:,}." if used.compact_at else ""
    lines = [Line(title, gutter=[("• ", DIM)])]
    column = max(map(len, used.parts), default=0)
    for name, tokens in sorted(used.parts.items(), key=lambda part: -part[1]):
        bar = "━" * round(BAR_CELLS * tokens / max(1, used.total))
        lines.append(
            Line((f"{name:<{column}}", DIM), f" {tokens:>8,} ", (bar, ACCENT), gutter=["  "])
        )
    session.ui.add_block(StaticBlock(lines))


COMMANDS = [
    Command("/status", "The thread's id, settings, spending and clients", status),
    Command("/cost", "What this thread has cost, in money and tokens", cost),
    Command("/context", "What fills the model's context", context),
]
