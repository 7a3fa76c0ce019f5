"""Downloads one URL as Markdown, from addresses that have been judged, in bounded size and time."""

import asyncio
import inspect
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from msgspec import Struct
from yarl import URL

from tandem_protocol.network import BadProxy, route_to
from tandem_protocol.version import VERSION
from tandem_server.core.errors import TandemError
from tandem_server.core.hosts import HostEntry, describe_network_error, host_of, is_reachable
from tandem_server.core.tasks import run_program
from tandem_server.features.web import convert

CONVERTER = inspect.getsource(convert)
CONVERTED_TYPES = ("text/html", "application/xhtml+xml", "application/pdf")
TEXT_ENDINGS = ("json", "xml", "javascript", "yaml", "toml", "x-sh")
HEADERS = {
    "User-Agent": f"Tandem/{VERSION}",
    "Accept": "text/markdown, text/html;q=0.9, text/*;q=0.8, */*;q=0.5",
}
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10


class FetchError(TandemError):
    """The URL gave no page. The message is for the model."""


class Document(Struct, frozen=True):
    """What a URL held, and the URL at which it was found."""

    url: URL
    text: str


class _Pinned(AbstractResolver):
    """Gives the addresses that were judged, so that a second look-up cannot give others."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        """Does nothing, since there is nothing to release."""


def parse_url(text: str) -> URL:
    with suppress(ValueError):
        url = URL(text.strip() if "://" in text else f"https://{text.strip()}")
        if (
            url.scheme in ("http", "https")
            and url.host
            and url.port
            and "@" not in url.raw_authority
        ):
            return url.with_fragment(None)
    raise FetchError("Give an http or https URL with a host, and with no user name or password.")


def site_of(url: URL) -> str:
    """Returns what one approval covers: the host, and the port unless it is the usual one."""
    host = f"[{host_of(url)}]" if ":" in host_of(url) else host_of(url)
    return host if url.is_default_port() else f"{host}:{url.port}"


async def download(
    url: URL, entries: Sequence[HostEntry], env: Mapping[str, str], max_bytes: int, timeout_s: float
) -> Document:
    """Follows redirects within the site. Another site needs a call, and gates, of its own."""
    try:
        async with asyncio.timeout(timeout_s):
            for _ in range(MAX_REDIRECTS + 1):
                found = await _get(url, entries, env, max_bytes)
                if isinstance(found, Document):
                    return found
                if site_of(found) != site_of(url):
                    raise FetchError(
                        f"It redirects to another site. To go on, call again with {found}"
                    )
                url = found
    except TimeoutError:
        raise FetchError(f"It took over {timeout_s:g} s, which is web.timeout_s.") from None
    except BadProxy as error:
        raise FetchError(str(error)) from None
    except aiohttp.ClientHttpProxyError as error:  # Its text holds the proxy's password.
        raise FetchError(f"The proxy refused it with HTTP {error.status}.") from None
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        said = describe_network_error(error)[:300]
        raise FetchError(f"Cannot reach {site_of(url)}: {said}") from None
    raise FetchError(f"It redirects more than {MAX_REDIRECTS} times.")


async def _get(
    url: URL, entries: Sequence[HostEntry], env: Mapping[str, str], max_bytes: int
) -> Document | URL:
    route = route_to(str(url), env)
    addresses = await _addresses(url, entries, proxied=route.proxy is not None)
    connector = aiohttp.TCPConnector(resolver=None if route.proxy else _Pinned(addresses))
    async with (
        aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session,
        session.get(
            url, headers=HEADERS, proxy=route.proxy, ssl=route.tls, allow_redirects=False
        ) as response,
    ):
        if response.status in REDIRECTS and (location := response.headers.get("Location")):
            with suppress(ValueError, FetchError):
                return parse_url(str(url.join(URL(location))))
            raise FetchError("It redirects to something that is no http or https URL.")
        if response.status >= 300:
            raise FetchError(f"The server answered HTTP {response.status}.")
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > max_bytes:
                raise FetchError(f"It is over {max_bytes:,} bytes, which is web.max_bytes.")
    media_type = "application/pdf" if body.startswith(b"%PDF-") else response.content_type
    if media_type in CONVERTED_TYPES:
        return Document(url, await _converted(bytes(body), media_type, response.charset or "", url))
    if not (media_type.startswith("text/") or media_type.endswith(TEXT_ENDINGS)):
        raise FetchError(f"It is {media_type[:100]!r}, and not text, a page or a PDF.")
    if (charset := response.charset or "utf-8").lower() in ("utf-8", "utf8", "us-ascii"):
        return Document(url, body.decode(errors="replace"))
    # The server names the codec, and some take quadratic time or give text that cannot be stored.
    return Document(url, await _converted(bytes(body), "text/plain", charset, url))


async def _addresses(url: URL, entries: Sequence[HostEntry], *, proxied: bool) -> list[str]:
    """Looks up the addresses of the URL's host.

    A name is looked up only after the gates, since the look-up alone could carry data out.
    """
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        if proxied:  # Behind a proxy, often only the proxy can look up public names.
            return []
        raise
    addresses = list(dict.fromkeys(str(each[4][0]) for each in found))
    for address in addresses:
        if not is_reachable(ip_address(address), url, entries):
            raise _not_public(url, address)
    return addresses


def require_may_reach(url: URL, entries: Sequence[HostEntry]) -> None:
    """Raises FetchError if it takes no look-up to know that the URL's address is refused."""
    host = host_of(url)
    try:
        known = [ip_address(a) for a in (("127.0.0.1", "::1") if host == "localhost" else (host,))]
    except ValueError:
        return
    if not any(is_reachable(address, url, entries) for address in known):
        raise _not_public(url, str(known[0]))


def _not_public(url: URL, address: str) -> FetchError:
    entry = site_of(url) if host_of(url) in ("localhost", address) else address
    return FetchError(
        f"{host_of(url)} is at {address}, which is not a public address, so nothing was sent. "
        f'The person can list "{entry}" in `allow` under [web] in config.toml.'
    )


async def _converted(body: bytes, media_type: str, charset: str, url: URL) -> str:
    command = (sys.executable, "-I", "-c", CONVERTER, media_type, charset[:50], str(url))
    done = await run_program(command, {}, cwd="/", stdin=body)
    if done.status:
        raise FetchError(
            "It cannot be read: it is damaged, encrypted, too deeply nested, or in an unknown "
            "character set."
        )
    return done.output.decode()
