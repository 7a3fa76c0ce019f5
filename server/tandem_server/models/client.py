"""Sends model requests over HTTP, streams the replies and retries what may pass."""

import asyncio
import math
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import aiohttp
from msgspec.structs import replace

from tandem_protocol.network import backoff
from tandem_server.core.conversation import BYTES_PER_TOKEN, Usage
from tandem_server.core.hosts import describe_network_error
from tandem_server.core.text import quotable
from tandem_server.models.adjustments import adjust, remember
from tandem_server.models.catalog import Target
from tandem_server.models.endpoint import Endpoint
from tandem_server.models.errors import ErrorKind, Failure, ModelError, http_failure, hung_up
from tandem_server.models.events import Finished, ModelEvent, Retrying, Stop
from tandem_server.models.probe import read_at_most
from tandem_server.models.request import WIRES
from tandem_server.models.wire import Reader, ReplySplitter

CONNECT_TIMEOUT_S = 20
KEEP_ALIVE_S = 60
# A finished reply waits this long for the end of its response, which frees the connection.
DRAIN_S = 0.05
MAX_BACKOFF_S = 30
# A rate limit or an overload is waited out for this long. No single wait is longer.
MAX_WAIT_S = 120
# Servers stop this close to the end of the window.
WINDOW_MARGIN_TOKENS = 16
MAX_ERROR_BYTES = 64 << 10
MAX_QUOTE_CHARS = 500

ADVICE: dict[ErrorKind, str] = {
    "unauthorized": "Check {key}, and that it may use this model.",
    "quota": "Add credit or raise the account's limit, or choose another provider.",
    "rate_limited": "Wait, then send the message again.",
    "unavailable": "Check that {origin} is up and can be reached, then send the message again.",
    "overflow": "Start a new thread, or choose a model with a larger context window.",
    "reasoning_rejected": "Start a new thread, or choose another model.",
    "bad_request": "Check the model's name, and base_url and wire_api in [{table}] of config.toml.",
}
# An image or encrypted reasoning takes far fewer tokens than its length suggests.
ENCODED = re.compile(rb"[\w+/=-]{64,}")
MAX_ENCODED_BYTES = 6000


class RetrySchedule:
    """Decides when one request is tried again. Waits for a busy server are counted apart."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.count = 0
        self._endpoint = endpoint
        self._busy_count = 0
        self._waited_s = 0.0
        self._busy_pauses = backoff(endpoint.retry_delay_s, MAX_BACKOFF_S)
        self._fault_pauses = backoff(endpoint.retry_delay_s, MAX_BACKOFF_S)

    def next_delay_s(self, failure: Failure) -> float | None:
        """Returns how long to wait before the next attempt, or None to give up."""
        endpoint, asked_s = self._endpoint, failure.wait_s
        if not failure.retry or (asked_s or 0) > MAX_WAIT_S:
            return None
        if failure.busy:
            made, left_s = self._busy_count, MAX_WAIT_S - self._waited_s
            if made >= endpoint.busy_retries or left_s <= 0:
                return None
            delay_s = min(next(self._busy_pauses), left_s)
            self._busy_count += 1
        else:
            made = self.count - self._busy_count
            if made >= endpoint.max_retries:
                return None
            delay_s = next(self._fault_pauses)
        if asked_s is not None:  # If the server's own short waits keep failing, they are stretched.
            delay_s = asked_s if made < endpoint.max_retries else max(asked_s, delay_s)
        self.count += 1
        self._waited_s += delay_s
        return delay_s


class ModelClient:
    """The daemon's one HTTP client for models.

    It keeps connections alive, and holds no key or cookie between requests.
    """

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    async def stream(
        self, target: Target, body: bytes, abandoned: list[Usage] | None = None
    ) -> AsyncGenerator[ModelEvent, None]:
        """Sends a request, and yields deltas and retries, and then one `Finished`.

        Raises ModelError when it gives up. Closing or cancelling the generator ends the request.
        `abandoned` gets the usage of each attempt that the model began and that gave no reply.
        """
        endpoint, retries = target.endpoint, RetrySchedule(target.endpoint)
        while True:
            try:
                async with aclosing(self._attempt(target, body, abandoned)) as events:
                    async for event in events:
                        yield event
                return
            except Failure as caught:
                failure = caught
            except (aiohttp.ClientError, OSError, UnicodeError) as caught:
                failure = _transport_failure(caught, endpoint)
            # Errors are raised out here, so that no chained exception carries the request's
            # headers.
            if failure.stop:
                yield Finished((), Usage(), failure.stop, _quote(failure.said, endpoint))
                return
            if adjusted := adjust(target.choice, failure):
                message = f"{_describe(failure, endpoint)} Trying again {adjusted[1]}."
                raise ModelError(message, "adjustable", _quote(failure.said, endpoint), adjusted[0])
            error = _model_error(failure, endpoint, retries.count)
            if (delay_s := retries.next_delay_s(failure)) is None:
                raise error
            plan = f"Retry {retries.count} in {delay_s:.1f} s."
            yield Retrying(f"{_describe(failure, endpoint)} {plan}", retries.count, delay_s, error)
            await asyncio.sleep(delay_s)

    async def _attempt(
        self, target: Target, body: bytes, abandoned: list[Usage] | None
    ) -> AsyncGenerator[ModelEvent, None]:
        response = await self._post(target, body)
        wire = WIRES[target.choice.wire_api]
        splitter, reader = ReplySplitter(wire.json_lines), wire.reader(target.choice)
        try:
            if response.status != 200 or response.content_type in ("application/json", "text/html"):
                raise await _refusal(response)
            while reader.finished is None:
                chunk = await response.content.readany()
                events = splitter.feed(chunk) if chunk else splitter.end()
                for delta in reader.read(events, last=not chunk):
                    yield delta
            with suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(DRAIN_S):
                    await response.content.wait_eof()
        except BaseException as error:
            # A provider that reports a failure before any output has not run the model.
            begun = reader.written_bytes or reader.usage().input or not isinstance(error, Failure)
            if abandoned is not None and response.status == 200 and begun:
                abandoned.append(_usage_so_far(reader, body))
            raise
        finally:
            response.close()  # A response that reached its end has given its connection back.
        remember(target.choice, target.endpoint)
        detail = _quote(reader.finished.detail, target.endpoint)
        yield replace(reader.finished, stop=_stop(reader.finished, target), detail=detail)

    async def _post(self, target: Target, body: bytes) -> aiohttp.ClientResponse:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S)
            jar = aiohttp.DummyCookieJar()
            self._session = aiohttp.ClientSession(connector=connector, cookie_jar=jar)
        endpoint = target.endpoint
        idle_s = endpoint.idle_timeout_s
        async with asyncio.timeout(idle_s):  # `sock_read` starts only once the body is sent.
            return await self._session.post(
                endpoint.request_url(target.choice.wire_api),
                data=aiohttp.BytesPayload(body),
                headers={"Accept": "text/event-stream", **endpoint.headers},
                proxy=endpoint.route.proxy,
                ssl=endpoint.route.tls,
                allow_redirects=False,  # A redirect could take the key to another host.
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=idle_s),
            )


def _usage_so_far(reader: Reader, body: bytes) -> Usage:
    """Returns what an unfinished reply has used. What its stream has not reported is estimated."""
    usage = reader.usage()
    if reader.finished:
        return usage
    prompt = usage.input
    if not prompt:
        # An interrupt waits for this, so only the strings that are long enough are searched.
        long = b'"'.join(each for each in body.split(b'"') if len(each) > MAX_ENCODED_BYTES)
        excess = sum(max(0, len(run) - MAX_ENCODED_BYTES) for run in ENCODED.findall(long))
        prompt = (len(body) - excess) // BYTES_PER_TOKEN
    output = max(usage.output, math.ceil(reader.written_bytes / BYTES_PER_TOKEN))
    estimated = prompt - usage.input + output - usage.output
    counts = {"input": prompt, "output": output, "estimated": estimated or None}
    return usage.model_copy(update=counts)


def _stop(reply: Finished, target: Target) -> Stop:
    """Returns why a reply ended. Local servers report a full window as they do the output limit."""
    window, usage = target.context_window, reply.usage
    full = window and usage.input + usage.output >= window - WINDOW_MARGIN_TOKENS
    at_limit = usage.output >= target.choice.options.get("max_output_tokens", math.inf)
    return "window" if reply.stop == "length" and full and not at_limit else reply.stop


async def _refusal(response: aiohttp.ClientResponse) -> Failure:
    body = await read_at_most(response, MAX_ERROR_BYTES)
    failure = http_failure(response.status, response.headers, body)
    if response.status == 200:
        failure.cause = f"answered with {response.content_type} instead of a stream"
    elif location := response.headers.get("location"):
        failure.said = f"redirected to {location}"
    return failure


def _transport_failure(error: Exception, endpoint: Endpoint) -> Failure:
    said = describe_network_error(error)
    match error:
        case aiohttp.ClientSSLError():
            advice = "Check base_url in [{table}], or set SSL_CERT_FILE to your CA's file."
            return Failure("unavailable", "failed the TLS handshake", said, advice=advice)
        case aiohttp.ClientHttpProxyError() | aiohttp.ClientProxyConnectionError():
            if isinstance(error, aiohttp.ClientHttpProxyError):
                said = f"HTTP {error.status}"
            advice = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
            cause = "could not be reached through the proxy"
            return Failure("unavailable", cause, said, retry=True, advice=advice)
        case aiohttp.InvalidURL() | UnicodeError():
            return Failure("bad_request", "has an address that is not a valid URL")
        case aiohttp.ClientConnectorError() | aiohttp.ConnectionTimeoutError():
            return Failure("unavailable", "could not be reached", said, retry=True)
        case TimeoutError():
            cause = f"sent nothing for {endpoint.idle_timeout_s:g} s"
            advice = "Send the message again, or raise {table}.stream_idle_timeout_ms."
            return Failure("unavailable", cause, retry=True, advice=advice)
        case aiohttp.ClientResponseError():
            return Failure("unavailable", "did not answer in HTTP", error.message)
    return hung_up()


def _quote(said: str, endpoint: Endpoint) -> str:
    """Returns a server's words as one safe line.

    They may echo the key, or hold terminal controls.
    """
    return quotable(endpoint.redact(said), MAX_QUOTE_CHARS)


def _describe(failure: Failure, endpoint: Endpoint) -> str:
    said = _quote(failure.said, endpoint)
    return f"{endpoint.name} {failure.cause}{': ' if said else ''}{said}."


def _model_error(failure: Failure, endpoint: Endpoint, retries: int) -> ModelError:
    table = f"model_providers.{endpoint.provider}"
    sentences = [_describe(failure, endpoint)]
    if retries:
        sentences.append(f"Gave up after {retries + 1} attempts.")
    if failure.wait_s:
        sentences.append(f"It asks for a wait of {failure.wait_s:.0f} s.")
    advice = failure.advice or ADVICE[failure.kind]
    sentences.append(advice.format(table=table, key=endpoint.key_name, origin=endpoint.origin))
    said = _quote(failure.said, endpoint) if failure.answered else ""
    return ModelError(" ".join(sentences), failure.kind, said)
