"""Every setting of the proxy, once. Each is a flag, a `BATON_*` variable and a key of the file."""

import math
import re
from dataclasses import Field, dataclass, field, fields
from enum import Enum
from typing import Any, NamedTuple

from baton_connector.wire.references import is_reference

FIRST_TOKEN_TARGET_MS, TOKEN_GAP_TARGET_MS = 2000, 250
DEFAULT_TEAM = "default"  # of the clients that `--api-key` lets in, or that need no key
IS_A_NAME = "looks like the name of a variable, which anyone could guess; give the key itself"
_NUMBER = r"\s*(\d{1,12}(?:\.\d+)?(?:[eE]\+?\d\d?)?)?\s*"
_MODEL_TARGETS = re.compile(rf"(.+?)\s*={_NUMBER}(?:[:,]{_NUMBER})?")
_LOG_LEVELS = ("debug", "info", "warning", "warn", "error")


class Group(Enum):
    """The headings of `--help`, in their order."""

    COMMON = "Common options"
    SECURITY = "Keys and TLS"
    REPLICAS = "Several replicas of the proxy"
    KUBERNETES = "Finding engines in Kubernetes"
    QUEUE = "When the engines are full"
    FAULTS = "When an engine fails"
    ROUTING = "Choosing engines"
    MODELS = "Several models, and data-parallel ranks"
    TELEMETRY = "Logs, metrics and traces"
    LIMITS = "Clients' connections"
    SHUTDOWN = "Shutting down"


def _about(group: Group, text: str, restart: bool = False, **limits: float) -> dict[str, Any]:
    """Build a setting's metadata. With `restart`, a running proxy cannot take a new value."""
    return {"group": group, "help": text, "restart": restart, **limits}


@dataclass(frozen=True)
class TeamSettings:
    name: str
    api_key: tuple[str, ...] = field(default=(), repr=False)
    api_key_file: str = ""
    priority: int = field(default=0, metadata={"min": -(2**63), "max": 2**63 - 1})  # as vLLM's
    max_running: int | None = field(default=None, metadata={"min": 1})
    tokens_per_minute: int | None = field(default=None, metadata={"min": 1})
    first_token_target_ms: float | None = field(default=None, metadata={"min": 1})
    token_gap_target_ms: float | None = field(default=None, metadata={"min": 1})
    cache: str = ""  # teams that give the same name share cached prompts
    no_load_shedding: bool = False  # its requests wait out an overload, as a batch job's should
    models: tuple[str, ...] = ()  # that it may call and list; without any, all
    requests_per_minute: int | None = field(default=None, metadata={"min": 1})

    def may_call(self, model: str) -> bool:
        return not self.models or model.casefold() in map(str.casefold, self.models)


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = field(
        default="127.0.0.1",
        metadata=_about(
            Group.COMMON, "Address to listen on. 0.0.0.0 lets other machines in.", restart=True
        ),
    )
    port: int = field(
        default=8000,
        metadata=_about(Group.COMMON, "Port to listen on.", restart=True, min=0, max=65535),
    )
    prefill: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.COMMON, "URL of an engine that only runs prefill. Repeat it for several."
        ),
    )
    decode: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.COMMON, "URL of an engine that only runs decode. Repeat it for several."
        ),
    )
    api_key: tuple[str, ...] = field(
        default=(),
        repr=False,
        metadata=_about(
            Group.COMMON,
            "Key that clients must send. Repeat it for several. Without any, anyone may call.",
        ),
    )
    engine: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.COMMON, "URL of an engine that can take either role. Repeat it for several."
        ),
    )
    intra_node_data_parallel_size: int = field(
        default=1,
        metadata=_about(
            Group.MODELS,
            "Data-parallel ranks behind one port, for the servers whose metrics do not show them.",
            restart=True,
            min=1,
            max=1024,
        ),
    )
    first_token_target_ms: float | None = field(
        default=None,
        metadata=_about(
            Group.COMMON,
            f"TTFT target for streams; by default {FIRST_TOKEN_TARGET_MS}. Fixed pools "
            "follow the targets only if one is given.",
            min=1,
        ),
    )
    token_gap_target_ms: float | None = field(
        default=None,
        metadata=_about(
            Group.COMMON,
            f"ITL target, for a stream's longest pause; by default {TOKEN_GAP_TARGET_MS}.",
            min=1,
        ),
    )
    model_targets: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.MODELS,
            "One model's own targets, as NAME=TTFT_MS:ITL_MS. Either number may be left out. "
            "Repeat it for several.",
        ),
    )
    expect_model: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.MODELS,
            "A model whose requests get 503, and not 404, while no engine serves it. Repeat it "
            "for several.",
        ),
    )
    config: str = field(
        default="",
        metadata=_about(
            Group.COMMON,
            "YAML file of teams and of any of these settings. It is read again when it changes.",
            restart=True,
        ),
    )
    engine_api_key: str = field(
        default="",
        repr=False,
        metadata=_about(Group.SECURITY, "Key that the proxy sends to engines."),
    )
    admin_key: str = field(
        default="",
        repr=False,
        metadata=_about(
            Group.SECURITY,
            "Key for adding and draining engines. It also opens the status to other machines, and "
            "on a port with client keys.",
        ),
    )
    api_key_file: str = field(
        default="", metadata=_about(Group.SECURITY, "File of client keys, one a line.")
    )
    engine_api_key_file: str = field(
        default="", metadata=_about(Group.SECURITY, "File whose first key is sent to engines.")
    )
    admin_key_file: str = field(
        default="", metadata=_about(Group.SECURITY, "File of admin keys, one a line.")
    )
    admin_port: int = field(
        default=0,
        metadata=_about(
            Group.SECURITY,
            "Move the status page, /workers and /metrics to this port.",
            restart=True,
            min=0,
            max=65535,
        ),
    )
    admin_host: str = field(
        default="",
        metadata=_about(
            Group.SECURITY, "Address that the admin port listens on, if not --host.", restart=True
        ),
    )
    ssl_certfile: str = field(
        default="",
        metadata=_about(
            Group.SECURITY, "Serve HTTPS with the certificate in this PEM file.", restart=True
        ),
    )
    ssl_keyfile: str = field(
        default="",
        metadata=_about(
            Group.SECURITY,
            "File of that certificate's private key, if it has its own.",
            restart=True,
        ),
    )
    engine_ca_file: str = field(
        default="",
        metadata=_about(
            Group.SECURITY,
            "PEM file of the authorities that signed https engines' certificates.",
            restart=True,
        ),
    )
    cors_allowed_origins: tuple[str, ...] = field(
        default=("*",),
        metadata=_about(
            Group.SECURITY,
            "Web site whose pages may call the proxy. Repeat it for several.",
            restart=True,
        ),
    )
    root_path: str = field(
        default="",
        metadata=_about(
            Group.LIMITS,
            "Path under which a reverse proxy publishes this one, such as /llm.",
            restart=True,
        ),
    )
    peer: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.REPLICAS,
            "Admin address of a replica, which may be this one. Repeat it for several. Replicas "
            "with the same admin key then act as one proxy.",
            restart=True,
        ),
    )
    service_discovery: bool = field(
        default=False,
        metadata=_about(Group.KUBERNETES, "Find engines among Kubernetes pods.", restart=True),
    )
    prefill_selector: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.KUBERNETES,
            "Label of prefill pods, as key=value. Repeat it for several.",
            restart=True,
        ),
    )
    decode_selector: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.KUBERNETES,
            "Label of decode pods, as key=value. Repeat it for several.",
            restart=True,
        ),
    )
    service_discovery_port: int = field(
        default=8000,
        metadata=_about(
            Group.KUBERNETES, "Port that engine pods serve on.", restart=True, min=1, max=65535
        ),
    )
    service_discovery_namespace: str = field(
        default="",
        metadata=_about(
            Group.KUBERNETES, "Namespace of the engine pods, if not the proxy's own.", restart=True
        ),
    )
    selector: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.KUBERNETES,
            "Label of pods that can take either role, as key=value. Repeat it for several.",
            restart=True,
        ),
    )
    queue_size: int | None = field(
        default=None,
        metadata=_about(
            Group.QUEUE,
            "Requests that may wait for room on the engines. By default, as many as fit in memory.",
            min=0,
        ),
    )
    queue_timeout_secs: float | None = field(
        default=None,
        metadata=_about(
            Group.QUEUE,
            "How long a request may wait before it gets a 429. By default, as long as its client "
            "does.",
            min=0,
        ),
    )
    no_load_shedding: bool = field(
        default=False,
        metadata=_about(
            Group.QUEUE, "Let requests wait even if the queue keeps growing. For batch jobs."
        ),
    )
    health_check_interval_secs: float = field(
        default=5.0,
        metadata=_about(
            Group.FAULTS, "Time between checks of a healthy engine.", restart=True, min=0.01
        ),
    )
    no_prefill_fallback: bool = field(
        default=False,
        metadata=_about(
            Group.FAULTS,
            "When no decode engine is healthy, answer 503 instead of using prefill engines.",
        ),
    )
    no_stream_resume: bool = field(
        default=False,
        metadata=_about(
            Group.FAULTS,
            "End a stream with an error when its engine dies, instead of going on with another.",
        ),
    )
    stall_secs: float = field(
        default=15.0,
        metadata=_about(
            Group.FAULTS,
            "An engine that makes no progress for this long counts as hung. Long prompts get "
            "extra time.",
            restart=True,
            min=0.01,
        ),
    )
    quarantine_secs: float = field(
        default=60.0,
        metadata=_about(
            Group.FAULTS,
            "Once a request is found to crash engines, its team's requests like it are refused for "
            "this long.",
            restart=True,
            min=0,
        ),
    )
    policy: str = field(
        default="cache_aware",
        metadata=_about(
            Group.ROUTING, "How engines are chosen, if not by the scheduler's own costs."
        ),
    )
    prefill_policy: str = field(
        default="", metadata=_about(Group.ROUTING, "Another policy for the prefill pool.")
    )
    decode_policy: str = field(
        default="", metadata=_about(Group.ROUTING, "Another policy for the decode pool.")
    )
    min_prefill_tokens: int = field(
        default=64,
        metadata=_about(
            Group.ROUTING,
            "Do not split a prompt with fewer uncached tokens than this. 0 splits all. It is "
            "ignored where latency targets apply.",
            min=0,
        ),
    )
    no_overlap: bool = field(
        default=False,
        metadata=_about(Group.ROUTING, "Move a prompt's KV only once all of it is computed."),
    )
    no_fetch: bool = field(
        default=False,
        metadata=_about(Group.ROUTING, "Fetch no prefix from another engine, and move no stream."),
    )
    kv_events: bool = field(
        default=False,
        metadata=_about(
            Group.ROUTING,
            "Learn what the engines have cached from their KV events.",
            restart=True,
        ),
    )
    kv_events_port: int = field(
        default=5557,
        metadata=_about(
            Group.ROUTING,
            "Port on which engines publish their KV events.",
            restart=True,
            min=1,
            max=65535,
        ),
    )
    kv_event_source: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            Group.ROUTING,
            "Where one engine publishes them instead, as ENGINE_URL=tcp://HOST:PORT. Repeat it "
            "for several.",
            restart=True,
        ),
    )
    public_load_metrics: bool = field(
        default=False,
        metadata=_about(
            Group.TELEMETRY,
            "Show any caller of /metrics, on --port too, the three gauges of an InferencePool.",
        ),
    )
    public_metrics: bool = field(
        default=False,
        metadata=_about(
            Group.TELEMETRY, "Serve /metrics, which names engines and teams, without the admin key."
        ),
    )
    log_level: str = field(
        default="", metadata=_about(Group.TELEMETRY, f"One of {', '.join(_LOG_LEVELS)}.")
    )
    otlp_traces_endpoint: str = field(
        default="",
        metadata=_about(
            Group.TELEMETRY, "OpenTelemetry collector to send traces to.", restart=True
        ),
    )
    max_payload_size: int = field(
        default=64 << 20,
        metadata=_about(Group.LIMITS, "Largest request body, in bytes.", restart=True, min=1),
    )
    keep_alive_secs: float = field(
        default=5.0,
        metadata=_about(
            Group.LIMITS,
            "Send a comment on a stream that has been silent this long. 0 sends none.",
            min=0,
        ),
    )
    max_header_size: int = field(
        default=64 << 10,
        metadata=_about(
            Group.LIMITS, "Largest request line and headers, in bytes.", restart=True, min=1
        ),
    )
    read_timeout_secs: float = field(
        default=20.0,
        metadata=_about(
            Group.LIMITS,
            "How long a client may take to send its headers, or pause in its body.",
            restart=True,
            min=0.01,
        ),
    )
    write_timeout_secs: float = field(
        default=60.0,
        metadata=_about(
            Group.LIMITS,
            "Drop a client that has read none of its answer for this long. 0 never does.",
            restart=True,
            min=0,
            max=86_400,
        ),
    )
    body_memory_size: int = field(
        default=384 << 20,
        metadata=_about(
            Group.LIMITS,
            "Memory for all request bodies, in bytes; at least twice --max-payload-size. When it "
            "is full, uploads wait.",
            restart=True,
            min=0,
        ),
    )
    enable_mm_embeds: bool = field(
        default=False,
        metadata=_about(
            Group.LIMITS,
            "Pass clients' image, audio and video embeddings on to engines with another connector "
            "than Baton's. Bad ones can crash an engine.",
        ),
    )
    drain_secs: int = field(
        default=30,
        metadata=_about(
            Group.SHUTDOWN, "How long requests may take to finish after SIGTERM.", min=0
        ),
    )
    shutdown_delay_secs: float = field(
        default=0.0,
        metadata=_about(
            Group.SHUTDOWN, "How long new requests are still taken after SIGTERM.", min=0
        ),
    )
    teams: tuple[TeamSettings, ...] = ()  # only the file has these
    # The names of those that the file cannot change, as a flag or a variable has set them.
    overrides: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        self._check_keys()
        Targets.by_model(self)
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

    def _check_keys(self) -> None:
        for name in ("api_key", "engine_api_key", "admin_key"):
            value = getattr(self, name)
            for key in (value,) if isinstance(value, str) else value:
                if not fits_a_header(key):
                    raise ValueError(f"{flag(name)} must be printable ASCII, to fit in a header")
                if is_reference(key.strip("\"'")):
                    raise ValueError(f"{flag(name)} {IS_A_NAME}")

    @property
    def follows_kv_events(self) -> bool:
        return self.kv_events or bool(self.kv_event_source)

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"


SETTINGS = tuple(setting for setting in fields(Settings) if setting.metadata)


GOOD_SHARE = 0.9  # of streams, that should meet both targets


class Targets(NamedTuple):
    first_token_secs: float = FIRST_TOKEN_TARGET_MS / 1000
    token_gap_secs: float = TOKEN_GAP_TARGET_MS / 1000  # the limit on a stream's longest ITL

    def within_reach_of(self, idle: "Targets") -> "Targets":
        """Replace each target that idle engines miss by a round one with room for load."""

        def raised(secs: float) -> float:
            power = 10.0 ** math.floor(math.log10(3 * secs))
            return next(step * power for step in (1, 2, 5, 10) if step * power >= 3 * secs)

        return Targets(
            *(own if own >= at else raised(at) for own, at in zip(self, idle, strict=True))
        )

    @classmethod
    def given_in(cls, settings: Settings) -> "Targets | None":
        given = (settings.first_token_target_ms, settings.token_gap_target_ms)
        secs = (ms / 1000 if ms else default for ms, default in zip(given, cls(), strict=True))
        teams = (t.first_token_target_ms or t.token_gap_target_ms for t in settings.teams)
        return cls(*secs) if any(given) or any(teams) else None

    @classmethod
    def by_model(cls, settings: Settings) -> "dict[str, Targets]":
        """Read --model-targets, by case-folded name. Raises `ValueError`."""
        usual, found = cls.given_in(settings) or cls(), {}
        for text in settings.model_targets:
            match = _MODEL_TARGETS.fullmatch(text.strip().strip("\"'"))
            numbers = (
                [float(each) if each else None for each in match.groups()[1:]] if match else []
            )
            if not (match and any(numbers)) or any(
                each is not None and each < 1 for each in numbers
            ):
                raise ValueError(
                    f"--model-targets is {text!r}; write it like my-model=2000:250, with the "
                    "TTFT and ITL targets in milliseconds, and at least one of them"
                )
            if (name := match[1].casefold()) in found:
                raise ValueError(f"--model-targets names {match[1]} twice")
            secs = (ms / 1000 if ms else other for ms, other in zip(numbers, usual, strict=True))
            found[name] = cls(*secs)
        return found


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def limits_of(setting: Field[Any]) -> dict[str, Any]:
    return {name: setting.metadata[name] for name in ("min", "max") if name in setting.metadata}


def fits_a_header(text: str) -> bool:
    return text.isascii() and text.isprintable()
