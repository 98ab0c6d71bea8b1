"""Which addresses a client's URL may lead to. Nothing here uses the network."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from yarl import URL

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Python takes these for public. Azure's and Oracle's hosts answer their machines there.
_OF_THE_HOST = (IPv4Network("168.63.129.16/32"), IPv4Network("192.0.0.0/24"))
# Pods and Services get their addresses from ranges of about this size, by IP version.
_CLUSTER_PREFIX = {4: 16, 6: 64}
_LOCAL_DOMAINS = (".svc", ".local", ".internal")


def _unwrapped(text: str) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 address leads to, if it leads to one."""
    address = ip_address(text)
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _around(hosts: Iterable[str]) -> Iterator[IPv4Network | IPv6Network]:
    for host in hosts:
        # Some clusters give their API server by name.
        with suppress(ValueError):
            yield ip_network((host, _CLUSTER_PREFIX[ip_address(host).version]), strict=False)


def is_public(text: str, of_the_cluster: Iterable[str] = ()) -> bool:
    """Whether an address is on the internet, and near none that the cluster is known to use.

    Some clusters take their addresses from a public range.
    """
    address = _unwrapped(text)
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    is_ours = any(address in network for network in (*_OF_THE_HOST, *_around(of_the_cluster)))
    return address.is_global and not (address.is_multicast or is_ours)


def host_of(url: URL) -> str:
    """A URL's host in the one spelling that is compared."""
    return (url.raw_host or "").lower().rstrip(".")


def is_local_name(host: str) -> bool:
    """Whether a name can only mean something inside the cluster, whatever its address."""
    return host.endswith(_LOCAL_DOMAINS) or not ("." in host or ":" in host)


def is_listed(url: URL, entries: Iterable[str]) -> bool:
    """Whether one of the entries, each `host` or `host:port`, names the URL's server."""
    host = host_of(url)
    names = {host, f"[{host}]", f"[{host}]:{url.port}" if ":" in host else f"{host}:{url.port}"}
    return any(entry.lower().rstrip(".") in names for entry in entries)
