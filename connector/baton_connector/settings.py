"""The connector's settings: `kv_connector_extra_config` and the `BATON_KV_SECRET*` variables."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import psutil

from baton_connector.wire.address import is_loopback
from baton_connector.wire.messages import MAX_ADDRESSES
from baton_connector.wire.signing import SECRET_FILE_VARIABLE, SECRET_VARIABLE, Signer

Transport = Literal["auto", "tcp", "shm"]

_EVERY_INTERFACE = ("0.0.0.0", "::")
_MOST_CONNECTIONS = 8  # by default


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    host: str = ""  # addresses, names or networks, with commas between them
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0
    lease_secs: Annotated[float, msgspec.Meta(ge=0.1, le=86400)] = 30.0
    staging_mb: Annotated[int, msgspec.Meta(gt=0)] | None = None
    transport: Transport = "auto"
    encryption: bool = True
    connections: Annotated[int, msgspec.Meta(ge=1, le=64)] | None = None
    weights_id: str = ""
    copy_stall_ms: Annotated[float, msgspec.Meta(gt=0)] = 20.0
    lends_cache: bool | None = None  # by default, unless its role is `kv_consumer`

    def hosts(self, signer: Signer, own_address: Callable[[], str]) -> list[tuple[str, str]]:
        """Return each address to listen on, with the one that peers are told to dial for it."""
        hosts = list(dict.fromkeys(_expand(self.host)))
        hosts = hosts or [own_address() if signer.has_secret else "127.0.0.1"]
        if len(hosts) > MAX_ADDRESSES:
            raise ValueError(
                f"BatonConnector's `host` names {len(hosts)} addresses, and the limit is "
                f"{MAX_ADDRESSES}"
            )
        for host in hosts:
            if not (signer.has_secret or is_loopback(host)):
                raise ValueError(
                    f"BatonConnector will not listen on {host} without {SECRET_VARIABLE}, since "
                    "anyone could then read KV; set it to the same value on every engine"
                )
            if hosts[1:] and host in _EVERY_INTERFACE:
                raise ValueError(
                    f"BatonConnector's `host` has {host} among other addresses; give it alone, or "
                    "name the address of each link"
                )
        return [(host, own_address() if host in _EVERY_INTERFACE else host) for host in hosts]

    @property
    def most_connections(self) -> int:
        return self.connections or min(_MOST_CONNECTIONS, len(os.sched_getaffinity(0)))

    def port_at(self, offset: int) -> int:
        """Return the port `offset` places after `port`, or 0 when the system is to choose."""
        return self.port + offset if self.port else 0


def read_settings(extra_config: Mapping[str, object]) -> Settings:
    typed = dict(extra_config)
    if isinstance(hosts := typed.get("host"), list):
        typed["host"] = ",".join(map(str, hosts))
    for name in ("host", "transport"):
        if isinstance(value := typed.get(name), str):
            typed[name] = value.strip().lower()
    try:
        return msgspec.convert(typed, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"BatonConnector cannot use its kv_connector_extra_config: {error}. "
            f"The settings are {', '.join(Settings.__struct_fields__)}"
        ) from None


def read_signer() -> Signer:
    file = os.environ.get(SECRET_FILE_VARIABLE, "").strip()
    return Signer(os.environ.get(SECRET_VARIABLE, ""), Path(file).expanduser() if file else None)


def _expand(typed: str) -> Iterator[str]:
    """Yield the hosts in a list. A network stands for this machine's addresses in it."""
    for entry in re.findall(r"""[^\s,;"'\[\]]+""", typed):
        if "/" not in entry:
            yield entry
            continue
        try:
            network = ipaddress.ip_network(entry, strict=False)
        except ValueError as error:
            raise ValueError(f"BatonConnector cannot use its `host`: {error}") from None
        if not (found := [str(each) for each in _own_addresses() if each in network]):
            raise ValueError(
                f"BatonConnector's `host` has {entry}, and this machine has no address in that "
                f"network, only {', '.join(map(str, _own_addresses()))}"
            )
        yield from found


def _own_addresses() -> Iterator[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            with contextlib.suppress(ValueError):  # a hardware address
                yield ipaddress.ip_address(entry.address)
