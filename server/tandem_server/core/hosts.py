"""The entries of `[web] allow`, and which hosts and addresses they cover."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from msgspec import Struct
from yarl import URL

Address = IPv4Address | IPv6Address
# IPv6 addresses that stand for the IPv4 address in their last four bytes.
IPV4_CARRIERS = tuple(map(IPv6Network, ("::ffff:0:0/96", "64:ff9b::/96")))
HOST_NAME = re.compile(r"(\*\.)?[\w-]+(\.[\w-]+)*|\*")


class HostEntry(Struct, frozen=True):
    """A name such as `*.python.org` or a range of addresses, on one port or on all."""

    host: str | IPv4Network | IPv6Network
    port: int | None = None

    def names(self, url: URL) -> bool:
        """Returns whether the entry covers the URL's host as it is written."""
        host = host_of(url)
        if not isinstance(self.host, str):
            with suppress(ValueError):
                return self.holds(ip_address(host), url)
            return False
        matches = host.endswith(self.host[1:]) if self.host[0] == "*" else host == self.host
        return matches and self.port in (None, url.port)

    def holds(self, address: Address, url: URL) -> bool:
        """Returns whether the entry covers an address to which the URL's host resolves."""
        if isinstance(self.host, str):
            return self.host == "localhost" and self.names(url) and address.is_loopback
        return _unwrapped(address) in self.host and self.port in (None, url.port)


def parse_entry(text: str) -> HostEntry:
    """Raises ValueError, with the forms that an entry may have."""
    text = text.strip()
    with suppress(ValueError):
        return HostEntry(ip_network(text, strict=False))
    with suppress(ValueError):
        url = URL(text if "://" in text else f"//{text}")
        if url.path in ("", "/") and not (url.query or url.user):
            with suppress(ValueError):
                return HostEntry(ip_network(host_of(url)), url.explicit_port)
            if HOST_NAME.fullmatch(host_of(url)):
                return HostEntry(host_of(url), url.explicit_port)
    raise ValueError(
        f"{text!r} is not a host. Write docs.python.org, *.python.org, localhost:3000 or "
        "10.0.0.0/8, with no path"
    )


def check_entry(text: str) -> str:
    parse_entry(text)
    return text


def host_of(url: URL) -> str:
    """Returns the host in ASCII, so that a look-alike name shows as what it is."""
    return (url.raw_host or "").rstrip(".").lower()


def is_reachable(address: Address, url: URL, entries: Iterable[HostEntry]) -> bool:
    """Returns True if the daemon may connect to the address.

    A public address is reachable. Any other needs an entry that covers the address itself.
    """
    plain = _unwrapped(address)
    site_local = isinstance(plain, IPv6Address) and plain.is_site_local
    public = plain.is_global and not (plain.is_multicast or plain.is_reserved or site_local)
    return public or any(entry.holds(address, url) for entry in entries)


def _unwrapped(address: Address) -> Address:
    if isinstance(address, IPv4Address):
        return address
    if any(address in carrier for carrier in IPV4_CARRIERS):
        return IPv4Address(address.packed[-4:])
    return address.sixtofour or address


def describe_network_error(error: Exception) -> str:
    """Words an error of aiohttp's, whose own text shows the TLS context even for plain HTTP."""
    text = re.sub(r" ssl:(<[^>]*>|\w+)", "", str(error))
    if isinstance(error, OSError) and error.errno and "[Connect call failed" in text:
        return f"{text.partition(' [')[0]}: {os.strerror(error.errno)}"
    return text
