"""The connector's settings: `kv_connector_extra_config` and the `BATON_KV_SECRET*` variables."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from baton_connector.wire.address import is_loopback
from baton_connector.wire.signing import SECRET_FILE_VARIABLE, SECRET_VARIABLE, Signer

Transport = Literal["auto", "tcp", "shm"]

_EVERY_INTERFACE = ("0.0.0.0", "::")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    host: str = ""
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0
    lease_secs: Annotated[float, msgspec.Meta(ge=0.1, le=86400)] = 30.0
    staging_mb: Annotated[int, msgspec.Meta(gt=0)] | None = None
    transport: Transport = "auto"
    weights_id: str = ""
    copy_stall_ms: Annotated[float, msgspec.Meta(gt=0)] = 20.0
    lends_cache: bool | None = None  # by default, unless its role is `kv_consumer`

    def hosts(self, signer: Signer, own_address: Callable[[], str]) -> tuple[str, str]:
        """Return the address to listen on, and the one that peers are told to dial."""
        if not signer.has_secret:
            host = self.host or "127.0.0.1"
            if not is_loopback(host):
                raise ValueError(
                    f"BatonConnector will not listen on {host} without {SECRET_VARIABLE}, since "
                    "anyone could then read KV; set it to the same value on every engine"
                )
            return host, host
        host = self.host or own_address()
        return host, own_address() if host in _EVERY_INTERFACE else host

    def port_at(self, offset: int) -> int:
        """Return the port `offset` places after `port`, or 0 when the system is to choose."""
        return self.port + offset if self.port else 0


def read_settings(extra_config: Mapping[str, object]) -> Settings:
    typed = dict(extra_config)
    for name in ("host", "transport"):
        if isinstance(value := typed.get(name), str):
            typed[name] = value.strip().strip("[]").lower()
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
