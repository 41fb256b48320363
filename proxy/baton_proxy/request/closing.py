"""A request's one exit: it settles the team's account, and writes the record of what happened.

The record goes to the metrics, the trace, the status page and the access log.
"""

from baton_proxy.dialects.route import Route
from baton_proxy.formats.errors import ApiError
from baton_proxy.formats.usage import Usage
from baton_proxy.request.intake import logged_id
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.server.caller import Caller
from baton_proxy.settings import Targets
from baton_proxy.teams.team import Team
from baton_proxy.telemetry.access import RUNNING, Record
from baton_proxy.telemetry.attainment import Group
from baton_proxy.telemetry.timeline import Timeline

_NO_ANSWER = "no_answer"
_NOTHING = Usage(0, None, 0)


def close(
    services: Services,
    route: Route,
    caller: Caller,
    timeline: Timeline,
    team: Team | None,
    request: Request | None,
    refusal: ApiError | None,
) -> None:
    """Settle and record a request. `team` and `request` are None if it was refused that early."""
    has_ended = request is not None and request.stream.is_over
    timeline.end_all(is_cut=not has_ended)
    services.status.requests.open.pop(timeline, None)
    request_id = request.id if request else logged_id(caller.request_id.decode("latin-1"))
    record = _record(route, caller, timeline, team, request_id)
    if has_ended:
        record.status = 200  # clients often hang up as soon as they have the last event
    elif refusal is not None:
        record.status = refusal.status
        record.refusal = refusal.reason or ("engine" if refusal.status == 429 else None)
    elif request is not None:
        record.status = request.served.status
    record.outcome = _outcome(record.status, caller.has_left)
    group = _group(request) if request else None
    if request is not None:
        _add_how_it_was_served(record, request, group)
        if request.account.is_open:
            _charge(record, request)
    if timeline.trace is not None:
        timeline.trace.close(record)
    services.metrics.note_request(record, group)
    services.status.requests.append(record)
    _log(services, record, request)


def record_so_far(request: Request) -> Record:
    timeline = request.timeline
    record = _record(request.route, request.caller, timeline, request.account.team, request.id)
    record.outcome = RUNNING
    timeline.add_what_is_open(record)
    _add_how_it_was_served(record, request, _group(request))
    return record


def _record(
    route: Route, caller: Caller, timeline: Timeline, team: Team | None, request_id: str
) -> Record:
    return Record(
        route.path,
        caller.host,
        timeline.began_on,
        request_id,
        secs=timeline.secs_so_far(),
        legs=timeline.legs,
        phases=timeline.phases,
        first_token_secs=timeline.ttft_secs,
        trace_id=timeline.trace.id if timeline.trace else None,
        longest_gap_secs=timeline.longest_gap_secs,
        longest_gap_start=timeline.longest_gap_start,
        overlap_secs=timeline.overlap_secs,
        team=team.name if team else None,
    )


def _outcome(status: int | None, has_left: bool) -> str:
    if status is None:
        return "client_left" if has_left else "server_error"
    return "ok" if status < 400 else "client_error" if status < 500 else "server_error"


def _add_how_it_was_served(record: Record, request: Request, group: Group | None) -> None:
    served = request.served
    if group is not None:
        record.first_token_target_secs, record.token_gap_target_secs = group.targets
    if served.job is not None and served.job.waited_for is not None:
        record.waited_for = served.job.waited_for.value
    record.priority, record.model = request.account.priority, served.model_name
    record.why, record.unsplit = served.why, served.unsplit.value if served.unsplit else None
    record.resumed, record.moves = request.continuity.resumed, request.continuity.moves
    record.fetched_from, record.fetched_tokens = served.fetched_from, served.fetched_tokens
    record.kv_reason = served.unpaired_cause
    if (prefilled := served.prefilled) is not None:
        record.prompt_tokens, record.cached_tokens = prefilled.prompt or None, prefilled.cached


def _charge(record: Record, request: Request) -> None:
    used = _usage(record, request)
    request.account.close(used)
    if used.prompt or used.output:
        record.prompt_tokens, record.output_tokens = used.prompt, used.output
        record.cached_tokens = used.cached
    prompt, cached = record.prompt_tokens, record.cached_tokens
    if prompt and cached is not None and 0 <= cached <= prompt:
        record.computed_tokens = prompt - cached


def _usage(record: Record, request: Request) -> Usage:
    """Return the tokens to charge: the engines' counts or, if none came, an estimate."""
    streamed = request.stream.usage
    told = request.served.usage or streamed.told or _NOTHING
    is_told = bool(told.prompt or told.output)
    if is_told and (record.outcome == "ok" or request.served.usage):
        if told.cached is None:
            return Usage(told.prompt, record.cached_tokens, told.output)
        return told
    was_abandoned = record.outcome == "client_left" and bool(record.legs)
    if not (was_abandoned or record.outcome == "ok" or streamed.tokens):
        return _NOTHING  # an error costs nothing
    record.estimated = True
    return Usage(
        told.prompt or record.prompt_tokens or request.account.prompt_tokens,
        told.cached if is_told else record.cached_tokens,
        max(told.output, request.stream.output_tokens(), request.served.unseen_tokens),
    )


def _group(request: Request) -> Group | None:
    if not request.stream.is_asked_for:
        return None
    team, scheduler = request.account.team, request.services.scheduler
    usual = scheduler.world.targets(model := scheduler.base_of(request.model))
    if team.ttft_secs is None and team.itl_secs is None:
        return Group(model or "", "", usual)
    own = Targets(team.ttft_secs or usual.first_token_secs, team.itl_secs or usual.token_gap_secs)
    return Group(model or "", team.name, own)


def _log(services: Services, record: Record, request: Request | None) -> None:
    """Write the access log line. A short split request's waits for its transfer's outcome."""
    if request is None or (transfer := request.served.transfer) is None:
        has_ticket = record.unsplit is None and any(leg.role == "decode" for leg in record.legs)
        record.kv_crossed = None if has_ticket and record.outcome == "client_left" else False
        record.kv_reason = record.kv_reason or record.unsplit or _NO_ANSWER
        services.status.troubles.note(record, had_ticket=False)
        record.write()
        return
    usage = None if record.moves else request.served.leg_usage or request.stream.usage.of_leg

    def finish() -> None:
        record.kv_crossed, record.kv_reason = transfer.verdict(usage)
        services.metrics.note_handover(record)
        services.status.troubles.note(record, had_ticket=True)
        record.write()

    if transfer.is_open:
        record.kv_crossed, record.kv_reason = transfer.verdict(usage)
        transfer.on_closed = finish
    else:
        finish()
