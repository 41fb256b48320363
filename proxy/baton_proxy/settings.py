"""Every setting of the proxy, once. Each field is also a flag and a `BATON_*` variable."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

FIRST_TOKEN_TARGET_MS, TOKEN_GAP_TARGET_MS = 2000, 250
_LOG_LEVELS = ("debug", "info", "warning", "warn", "error")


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
    policy: str = field(default="cache_aware", metadata=_about("How an engine is chosen."))
    prefill_policy: str = field(default="", metadata=_about("Replaces --policy for prefill."))
    decode_policy: str = field(default="", metadata=_about("Replaces --policy for decode."))
    min_prefill_tokens: int = field(
        default=64,
        metadata=_about(
            "Skip the prefill engine when the decode engine would have to compute fewer than this "
            "many prompt tokens. 0 never skips it. Where the targets apply, they decide instead.",
            min=0,
        ),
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
        default=30, metadata=_about("How long requests may take to finish after SIGTERM.", min=0)
    )
    shutdown_delay_secs: float = field(
        default=0.0, metadata=_about("How long new requests are still taken after SIGTERM.", min=0)
    )
    log_level: str = field(default="", metadata=_about(f"One of {', '.join(_LOG_LEVELS)}."))
    # Faults
    no_prefill_fallback: bool = field(
        default=False,
        metadata=_about(
            "When no decode engine is healthy, answer 503 instead of using prefill engines."
        ),
    )
    no_stream_resume: bool = field(
        default=False, metadata=_about("End a stream with an error when its engine dies.")
    )
    no_overlap: bool = field(
        default=False, metadata=_about("Begin each decode leg only when its prefill has ended.")
    )
    keep_alive_secs: float = field(
        default=5.0,
        metadata=_about(
            "Send a comment on a stream that has been silent this long. 0 sends none.", min=0
        ),
    )
    stall_secs: float = field(
        default=15.0,
        metadata=_about(
            "An engine that makes no progress for this long counts as hung. Long prompts get "
            "extra time.",
            min=0.01,
        ),
    )
    quarantine_secs: float = field(
        default=60.0,
        metadata=_about(
            "If two engines crash while serving a request, requests like it are refused for this "
            "long.",
            min=0,
        ),
    )
    # The door
    api_key_file: str = field(default="", metadata=_about("File of client keys, one a line."))
    engine_api_key_file: str = field(
        default="", metadata=_about("File whose first key is sent to engines.")
    )
    admin_key_file: str = field(default="", metadata=_about("File of admin keys, one a line."))
    admin_port: int = field(
        default=0,
        metadata=_about("Serve the admin routes on this port alone.", min=0, max=65535),
    )
    admin_host: str = field(default="", metadata=_about("Replaces --host for --admin-port."))
    ssl_certfile: str = field(default="", metadata=_about("Serve HTTPS with this PEM chain."))
    ssl_keyfile: str = field(default="", metadata=_about("Its private key, if in another file."))
    engine_ca_file: str = field(
        default="", metadata=_about("PEM authorities that https engines are checked against.")
    )
    cors_allowed_origins: tuple[str, ...] = field(
        default=("*",), metadata=_about("Origin whose pages may call. Repeat it for several.")
    )
    max_header_size: int = field(
        default=64 << 10, metadata=_about("Largest request line and headers, in bytes.", min=1)
    )
    read_timeout_secs: float = field(
        default=20.0,
        metadata=_about(
            "How long a client may take to send its headers, or pause in its body.", min=0.01
        ),
    )
    # Routing
    queue_size: int | None = field(
        default=None,
        metadata=_about(
            "Requests that may wait for room on the engines. By default, as many as fit in memory.",
            min=0,
        ),
    )
    queue_timeout_secs: float | None = field(
        default=None,
        metadata=_about(
            "How long a request may wait in the queue before it gets a 429. By default, as long "
            "as its client does.",
            min=0,
        ),
    )
    no_load_shedding: bool = field(
        default=False,
        metadata=_about("Let requests wait even if the queue keeps growing. For batch jobs."),
    )
    kv_events: bool = field(
        default=False, metadata=_about("Follow the engines' KV events to know what they cache.")
    )
    kv_events_port: int = field(
        default=5557,
        metadata=_about("Port on which engines publish their KV events.", min=1, max=65535),
    )
    kv_event_source: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            "URL=ENDPOINT of an engine that publishes elsewhere. Repeat it for several."
        ),
    )
    # Discovery
    service_discovery: bool = field(
        default=False, metadata=_about("Find engines among Kubernetes pods.")
    )
    prefill_selector: tuple[str, ...] = field(
        default=(), metadata=_about("Label of prefill pods, as key=value. Repeat it for several.")
    )
    decode_selector: tuple[str, ...] = field(
        default=(), metadata=_about("Label of decode pods, as key=value. Repeat it for several.")
    )
    service_discovery_port: int = field(
        default=8000, metadata=_about("Port that those pods serve on.", min=1, max=65535)
    )
    service_discovery_namespace: str = field(
        default="", metadata=_about("Namespace of those pods, if not the proxy's own.")
    )
    # Telemetry
    otlp_traces_endpoint: str = field(
        default="", metadata=_about("OpenTelemetry collector to send spans to.")
    )
    # What one client can hold
    write_timeout_secs: float = field(
        default=60.0,
        metadata=_about(
            "Drop a client that has taken none of its answer for this long. 0 never does.",
            min=0,
            max=86_400,
        ),
    )
    body_memory_size: int = field(
        default=384 << 20,
        metadata=_about(
            "Bytes that request bodies may hold together before uploads wait. Twice "
            "--max-payload-size is used if that is more.",
            min=0,
        ),
    )
    # No fixed roles
    engine: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            "URL of an engine that can take either role. Repeat it for several, or list them "
            "after --worker-urls."
        ),
    )
    selector: tuple[str, ...] = field(
        default=(),
        metadata=_about("Label of such engines' pods, as key=value. Repeat it for several."),
    )
    first_token_target_ms: float | None = field(
        default=None,
        metadata=_about(
            f"How soon a stream should begin; by default {FIRST_TOKEN_TARGET_MS}. Fixed pools "
            "follow the targets only if one is given.",
            min=1,
        ),
    )
    token_gap_target_ms: float | None = field(
        default=None,
        metadata=_about(
            f"The longest pause that a stream should have; by default {TOKEN_GAP_TARGET_MS}.", min=1
        ),
    )

    def __post_init__(self) -> None:
        for name in ("api_key", "engine_api_key", "admin_key"):
            value = getattr(self, name)
            for key in (value,) if isinstance(value, str) else value:
                if not fits_a_header(key):
                    raise ValueError(f"{flag(name)} must be printable ASCII, to fit in a header")
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                unit = "milliseconds" if name.endswith("_ms") else "seconds"
                raise ValueError(f"{flag(name)} is {value}; give a number of {unit}")
        if not all(self.api_key):
            raise ValueError("--api-key is empty; give a key, or leave the flag out")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        if self.admin_port and self.admin_port == self.port:
            raise ValueError("--admin-port must differ from --port")
        if self.admin_host and not self.admin_port:
            raise ValueError("--admin-host needs --admin-port")
        if self.log_level and self.log_level.lower() not in _LOG_LEVELS:
            raise ValueError(f"--log-level is {self.log_level!r}; use {', '.join(_LOG_LEVELS)}")

    @property
    def follows_kv_events(self) -> bool:
        return self.kv_events or bool(self.kv_event_source)

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"


SETTINGS = fields(Settings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def fits_a_header(text: str) -> bool:
    return text.isascii() and text.isprintable()
