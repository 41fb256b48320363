"""Completes a request's record, and hands it to the metrics, the status page and the log."""

from baton_proxy.fleet.pace import Targets
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.teams.team import LIMITS
from baton_proxy.telemetry.access import Record

_NO_ANSWER = "no_answer"


def close_record(services: Services, record: Record, request: Request | None) -> None:
    """The line of a brief split request waits a moment, for the word on its KV."""
    metrics = services.metrics
    metrics.outcomes(record.route, record.outcome).inc()
    if record.unsplit is not None:
        metrics.unsplit.labels(record.unsplit).inc()
    if record.refusal is not None:
        metrics.refusals.labels(record.refusal).inc()
    if request is not None and request.stream.is_asked_for and record.refusal not in LIMITS:
        demand, (first_secs, gap_secs) = request.demand, metrics.attainment.targets
        own = Targets(demand.first_token_secs or first_secs, demand.token_gap_secs or gap_secs)
        metrics.teams.note_stream(record, metrics.attainment.note(record, own))
    metrics.teams.note_request(record)
    metrics.note_sources(record)
    services.on_record(record)
    if request is None or (crossing := request.crossing) is None:
        has_ticket = record.unsplit is None and any(leg.role == "decode" for leg in record.legs)
        record.kv_crossed = None if has_ticket and record.outcome == "client_left" else False
        record.kv_reason = record.kv_reason or record.unsplit or _NO_ANSWER
        services.on_verdict(record, False)
        record.write()
        return
    usage = None if record.moves else request.leg_usage or request.stream.usage.of_leg()

    def finish() -> None:
        record.kv_crossed, record.kv_reason = crossing.verdict(usage)
        metrics.note_crossing(record)
        services.on_verdict(record, True)
        record.write()

    if crossing.is_open:
        record.kv_crossed, record.kv_reason = crossing.verdict(usage)
        crossing.on_closed = finish
    else:
        finish()
