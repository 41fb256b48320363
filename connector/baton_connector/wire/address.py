"""Where an engine listens."""

import ipaddress
from typing import Annotated, NamedTuple

import msgspec

Host = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,253}\Z")]
Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class Address(NamedTuple):
    host: Host
    port: Port

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host


class Endpoint(NamedTuple):
    """Where an engine listens, and the host that others are told to dial for it."""

    listen: Address
    told_host: str


def is_loopback(host: str) -> bool:
    """Whether `host` is this machine, decided without a DNS look-up."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    # A dual-stack socket shows an IPv4 peer as ::ffff:a.b.c.d.
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
