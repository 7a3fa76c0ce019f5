"""The method that adds up the tokens and the money of all threads."""

from pydantic import Field

from tandem_protocol.base import Request, Returns, Wire


class UsageRow(Wire):
    """What the replies of one day, project, model or sender used."""

    name: str
    replies: int = 0
    # The input includes the cached input.
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    # This covers the replies whose price is known, which is all but `unpriced_replies`.
    cost_usd: float = 0
    unpriced_replies: int = 0
    # This many of the tokens are estimated, since their reply ended before they were counted.
    estimated_tokens: int = 0


class CacheBreak(Wire):
    """The requests that missed the cache for one cause, and the tokens that were paid for again."""

    cause: str
    requests: int
    tokens: int


class UsageReport(Wire):
    """Days are the daemon's local ones, oldest first. The other lists start with the dearest."""

    total: UsageRow
    days: list[UsageRow]
    projects: list[UsageRow]
    models: list[UsageRow]
    senders: list[UsageRow]
    cache_breaks: list[CacheBreak]
    daily_limit_usd: float | None = None


class UsageRead(Request, Returns[UsageReport]):
    """Adds up so many days, of which today is the last."""

    method = "tandem/usage/read"

    days: int = Field(default=30, ge=1, le=36_500)
