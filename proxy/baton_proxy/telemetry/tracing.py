"""OpenTelemetry spans. This file, and the library, are imported only when tracing is on."""

import os
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton_proxy.telemetry.access import Leg, Phase, Record

_PROPAGATOR = TraceContextTextMapPropagator()
_LEGS = ("prefill_leg", "decode_leg")
_EXPORT_SECS = 2  # a collector that is down holds up the proxy's exit for so long


class Tracing:
    def __init__(self, endpoint: str) -> None:
        """Set up the exporter, or raise `ValueError`. The `OTEL_*` variables apply."""
        exporter, resource = _exporter(endpoint), Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "baton-proxy"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("baton")

    def start(self, method: str, route: str, headers: Iterable[tuple[bytes, bytes]]) -> "Spans":
        carrier: dict[str, list[str]] = {}
        for name, value in headers:
            if name in (b"traceparent", b"tracestate"):
                carrier.setdefault(name.decode(), []).append(value.decode("latin-1"))
        attributes = {"http.request.method": method, "http.route": route}
        root = self._tracer.start_span(
            f"{method} {route}", _PROPAGATOR.extract(carrier), SpanKind.SERVER, attributes
        )
        return Spans(self._tracer, root)

    def close(self) -> None:
        self._provider.shutdown()


class Spans:
    """A request's span, with a child for each phase."""

    def __init__(self, tracer: trace.Tracer, root: trace.Span) -> None:
        trace_id = root.get_span_context().trace_id
        self.id = trace.format_trace_id(trace_id) if root.is_recording() else None
        self._tracer = tracer
        self._root = self._last = root
        self._open: dict[str, trace.Span] = {}

    def begin(self, phase: str) -> None:
        kind = SpanKind.CLIENT if phase in _LEGS else SpanKind.INTERNAL
        parent = trace.set_span_in_context(self._root)
        self._open[phase] = self._last = self._tracer.start_span(phase, parent, kind)

    def header_lines(self) -> bytes:
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(self._last))
        return "".join(f"{name}: {value}\r\n" for name, value in carrier.items()).encode()

    def end(self, phase: Phase, legs: Sequence[Leg]) -> None:
        span = self._open.pop(phase.name)
        if phase.name == "prefill_leg":  # a decode leg may have begun since
            legs = [leg for leg in legs if leg.role == "prefill"]
        if phase.name != "queue" and legs:
            leg = legs[-1]
            _describe(span, {"baton.engine": leg.engine, "http.response.status_code": leg.status})
            if phase.cut and leg.problem:
                span.set_status(StatusCode.ERROR, leg.problem)
        span.end()

    def close(self, record: Record) -> None:
        facts = {
            "http.response.status_code": record.status,
            "baton.request_id": record.request_id,
            "baton.outcome": record.outcome,
            "baton.team": record.team,
            "baton.output_tokens": record.output_tokens,
            "baton.unsplit": record.unsplit,
            "baton.resumed": record.resumed,
            "baton.first_token_secs": record.first_token_secs,
            "baton.overlap_secs": record.overlap_secs,
            "baton.prompt_tokens": record.prompt_tokens,
            "baton.cached_tokens": record.cached_tokens,
            "baton.fetched_tokens": record.fetched_tokens or None,
        }
        _describe(self._root, facts)
        if record.outcome == "server_error":
            self._root.set_status(StatusCode.ERROR)
        self._root.end()


def _describe(span: trace.Span, facts: "dict[str, str | float | None]") -> None:
    span.set_attributes({name: value for name, value in facts.items() if value is not None})


def _exporter(endpoint: str) -> SpanExporter:
    """Build the exporter: gRPC by default, as in vLLM, so that one endpoint suits both."""
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    given = next(filter(None, map(os.environ.get, names)), "").strip().lower()
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        is_url = url.scheme in ("http", "https", "grpc") and url.hostname and url.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        raise ValueError(
            f"--otlp-traces-endpoint is {endpoint!r}; write it like http://collector:4317, or "
            "http://collector:4318/v1/traces for OTLP over HTTP"
        )
    base = f"{'https' if url.scheme == 'https' else 'http'}://{url.netloc}"
    path = url.path.rstrip("/")
    match given or ("http/protobuf" if path else "grpc"):  # no gRPC endpoint has a path
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter(base, timeout=_EXPORT_SECS)
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter(base + (path or "/v1/traces"), timeout=_EXPORT_SECS)
    raise ValueError(f"the OTLP protocol is {given!r}; set {names[0]} to grpc or http/protobuf")
