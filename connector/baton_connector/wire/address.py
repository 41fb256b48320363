"""Where an engine listens."""

import ipaddress
from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host


def is_loopback(host: str) -> bool:
    """Whether `host` is this machine, decided without a DNS look-up."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    # A dual-stack socket shows an IPv4 peer as ::ffff:a.b.c.d.
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
