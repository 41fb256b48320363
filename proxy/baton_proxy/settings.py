"""Every setting of the proxy, once. Each field is also a flag and a `BATON_*` variable."""

from dataclasses import dataclass, field, fields
from typing import Any


def _about(text: str, **limits: float) -> dict[str, Any]:
    return {"help": text, **limits}


@dataclass(frozen=True)
class Settings:
    host: str = field(default="127.0.0.1", metadata=_about("Address to listen on."))
    port: int = field(default=8000, metadata=_about("Port to listen on.", min=0, max=65535))
    prefill: tuple[str, ...] = field(
        default=(), metadata=_about("URL of a prefill engine. Repeat it for several.")
    )
    decode: tuple[str, ...] = field(
        default=(), metadata=_about("URL of a decode engine. Repeat it for several.")
    )
    policy: str = field(default="least_load", metadata=_about("How an engine is chosen."))
    prefill_policy: str = field(default="", metadata=_about("Replaces --policy for prefill."))
    decode_policy: str = field(default="", metadata=_about("Replaces --policy for decode."))
    min_prefill_tokens: int = field(
        default=0,
        metadata=_about("Shorter prompts run whole on a decode engine. 0 splits them all.", min=0),
    )
    api_key: tuple[str, ...] = field(
        default=(),
        repr=False,
        metadata=_about("Key that clients must send. Repeat it for several."),
    )
    engine_api_key: str = field(default="", repr=False, metadata=_about("Key sent to engines."))
    admin_key: str = field(
        default="", repr=False, metadata=_about("Key that opens admin routes to other machines.")
    )
    public_metrics: bool = field(
        default=False, metadata=_about("Serve /metrics, which names the engines, to anyone.")
    )
    max_payload_size: int = field(
        default=64 << 20, metadata=_about("Largest request body, in bytes.", min=1)
    )
    health_check_interval_secs: float = field(
        default=5.0, metadata=_about("Time between probes of a healthy engine.", min=0.01)
    )
    drain_secs: int = field(
        default=30, metadata=_about("How long requests may run on after SIGTERM.", min=0)
    )

    def __post_init__(self) -> None:
        for name in ("api_key", "engine_api_key", "admin_key"):
            value = getattr(self, name)
            for key in (value,) if isinstance(value, str) else value:
                if not (key.isascii() and key.isprintable()):
                    raise ValueError(f"{flag(name)} must be printable ASCII, to fit in a header")
        if not all(self.api_key):
            raise ValueError("--api-key is empty; give a key, or leave the flag out")


SETTINGS = fields(Settings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
