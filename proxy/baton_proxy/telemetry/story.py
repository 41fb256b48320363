"""Tells what became of a request, in words: a few for its row, and sentences for its own view."""

from collections.abc import Iterable, Iterator

from baton_proxy.teams.team import LIMITS
from baton_proxy.telemetry.access import RUNNING, Phase, Record
from baton_proxy.telemetry.recent_warnings import kv_fix
from baton_proxy.telemetry.words import counted, duration, listed

_UNSPLIT = {
    "several_choices": "it asks for several choices",
    "several_prompts": "it has several prompts",
    "beam_search": "it uses beam search",
    "prompt_logprobs": "it asks for the prompt's log-probabilities",
    "truncation": "its prompt may be truncated",
    "built_in_tools": "it offers tools that the engine runs itself",
    "previous_response": "it goes on from a stored response",
    "background": "it runs in the background",
    "pass_through": "its route is never split",
    "short_prompt": "its prompt is short",
    "planned": "the targets allowed that",
    "cached_on_decode": "the decode engine had its prompt cached",
    "no_matching_engine": "no prefill engine can be paired with its decode engine",
    "no_prefill_engine": "no prefill engine was ready",
    "no_decode_engine": "no decode engine was ready",
    "prefill_rejected": "the prefill engine refused it",
    "no_ticket": "the prefill engine gave no ticket",
    "kv_load_failed": "its KV could not be loaded",
    "decode_rejected": "the decode engine refused its split leg",
}
_WHY = {
    "free_engine": "the engine had no streams",
    "brief_answer": "the engine had no streams, and its answer should be brief",
    "within_gap": "its prefill fitted between other streams' tokens",
    "would_stall": "its prefill would have stalled other streams",
    "sooner": "another engine could compute its prompt sooner",
    "stragglers": "stalling a few streams cost less than waiting for them",
    "least_harm": "that stalled the fewest streams",
}
_WAITED_FOR = {
    "slot": "for a free slot on an engine",
    "memory": "for KV memory on an engine",
    "prefills": "for other prompts' prefills to end",
    "streams": "for streams to end that its prefill would have stalled",
    "priority": "because the remaining room is kept for higher priorities",
}
_REFUSALS = {
    "full": "the queue was full",
    "overload": "the engines are overloaded",
    "deadline": "it waited too long in the queue",
    "uploads": "too many large uploads were in memory",
    "engine": "an engine refused it",
    **{limit: f"its team is over its {limit.replace('_', '-')}" for limit in LIMITS},
}
_KV_FAILURES = {
    "malformed": "the ticket was malformed",
    "unknown_version": "the engines run different versions of Baton",
    "bad_signature": "the engines have different secrets",
    "other_prompt": "the engines read the prompt differently",
    "other_fingerprint": "the engines' models or flags differ",
    "needs_logits": "it needs the prompt's logits",
    "unhashed_media": "its media have no hashes",
    "unreachable": "the prefill engine's KV port was unreachable",
    "restarted": "the prefill engine had restarted",
    "lease_gone": "the lease had ended",
    "checksum": "the KV was damaged on its way",
    "cut": "the connection was cut",
    "stalled": "the transfer stalled",
    "no_shared_memory": "the engines share no memory",
    "internal": "the connector had an error",
}
_RESUMED = {
    "continued": ("resumed", "Its stream lost its engine, and went on from its last token."),
    "replayed": ("resumed", "Its stream lost its engine, and another generated it again."),
    "failed": ("not resumed", "Its stream lost its engine, and could not be resumed."),
}
_TOKEN = "token"
_NOTABLE_SECS = 0.01  # a shorter time in the queue is no wait


def tone(record: Record) -> str:
    """Return "bad", "warn" or "", by how well a request went."""
    if record.outcome == "server_error":
        return "bad"
    is_fine = record.outcome in ("ok", RUNNING) and not _kv_failure(record)
    return "" if is_fine and not (_is_late(record) or _has_stalled(record)) else "warn"


def summary(record: Record) -> str:
    words = [{"client_left": "client left", RUNNING: "running"}.get(record.outcome, "")]
    words[0] = "queued" if _is_queued(record) else words[0] or str(record.status or "failed")
    if record.refusal:
        words.append(_REFUSALS.get(record.refusal, record.refusal))
    if failure := _kv_failure(record):
        words.append(f"KV failed: {failure}")
    elif record.legs:
        words.append("split" if _is_split(record) else "unsplit")
    words += ["KV crossed"] * bool(record.kv_crossed)
    if record.fetched_tokens:
        words.append(f"fetched {counted(record.fetched_tokens, 'token')}")
    words += ["moved"] * bool(record.moves)
    if record.resumed in _RESUMED:
        words.append(_RESUMED[record.resumed][0])
    words += ["began late"] * _is_late(record)
    if _has_stalled(record):
        words.append(f"stalled for {duration(record.longest_gap_secs or 0)}")
    return " · ".join(words)


def story(record: Record) -> list[str]:
    parts = (_outcome, _queueing, _placement, _prompt, _stream, _faults)
    return [sentence for part in parts for sentence in part(record)]


def stalled_by(record: Record, others: Iterable[Record]) -> list[str]:
    """Name the requests whose prompts a stream's engine computed during its longest stall."""
    if not (_has_stalled(record) and record.longest_gap_start is not None and record.legs):
        return []
    start, engine = record.time + record.longest_gap_start, record.legs[-1].engine
    end, names = start + (record.longest_gap_secs or 0), []
    for other in others:
        if other.time == record.time or not (leg := _prefill_of(other)) or leg[0] != engine:
            continue
        began, secs = other.time + leg[1].start, leg[1].secs
        is_all_prefill = other.first_token_secs is not None or leg[1].name == "prefill_leg"
        if began < end and start < began + (secs if is_all_prefill else min(secs, end - start)):
            tokens = other.prompt_tokens
            names.append(other.request_id + (f" ({counted(tokens, 'token')})" if tokens else ""))
    return names


def _outcome(record: Record) -> Iterator[str]:
    secs = duration(record.secs)
    if record.outcome == RUNNING:
        yield f"It came {secs} ago, and is still {'queued' if _is_queued(record) else 'running'}."
    elif record.outcome == "client_left":
        yield f"Its client left after {secs}."
    elif record.refusal:
        why = _REFUSALS.get(record.refusal, record.refusal)
        yield f"It was refused with status 429 after {secs}, because {why}."
    elif record.outcome == "ok":
        tokens = record.output_tokens
        yield f"It was answered in {secs}{f', with {counted(tokens, _TOKEN)}' if tokens else ''}."
    else:
        yield f"It failed with status {record.status or 500} after {secs}."


def _queueing(record: Record) -> Iterator[str]:
    if record.phases and (secs := min(each.start for each in record.phases)) >= 10 * _NOTABLE_SECS:
        yield f"Receiving and reading it took {duration(secs)}."
    if (secs := sum(each.secs for each in record.phases if each.name == "queue")) >= _NOTABLE_SECS:
        verb, cause = "has waited" if _is_queued(record) else "waited", record.waited_for or ""
        yield f"It {verb} {duration(secs)} in the queue {_WAITED_FOR.get(cause, 'for its turn')}."


def _placement(record: Record) -> Iterator[str]:
    if not record.legs:
        return
    why = _WHY.get(record.why or "")
    if not _is_split(record):
        if record.unsplit != "planned" or not why:
            why = _UNSPLIT.get(record.unsplit or "")
        engines = listed([*dict.fromkeys(leg.engine for leg in record.legs)])
        yield f"It ran unsplit on {engines}{f', because {why}' if why else ''}."
        return
    yield f"It was split{f', because {why}' if why else ''}."
    if leg := _prefill_of(record):
        verb = "has taken" if leg[1].is_open else "was cut off after" if leg[1].cut else "took"
        yield f"Its prefill on {leg[0]} {verb} {duration(leg[1].secs)}."
    decodes = [leg.engine for leg in record.legs if leg.role == "decode"]
    if failure := _kv_failure(record):
        fix = kv_fix(record.kv_reason or "")
        yield f"Its KV did not cross, because {failure}, so its prompt was computed twice. {fix}"
    elif decodes:
        known = "Its KV crossed to" if record.kv_crossed else "It was sent on to"
        early = record.overlap_secs and duration(record.overlap_secs)
        begun = f", which began {early} before the prefill ended" if early else ""
        yield f"{known} {listed([*dict.fromkeys(decodes)])} for its decode{begun}."


def _prompt(record: Record) -> Iterator[str]:
    if not record.prompt_tokens:
        return
    text = f"Its prompt had {'about ' * record.estimated}{counted(record.prompt_tokens, _TOKEN)}"
    fetched, cached = record.fetched_tokens or 0, record.cached_tokens
    if cached is None:
        yield f"{text}."
    else:
        shares = [f"{cached - fetched:,} were cached"] * (cached > fetched)
        shares += [f"{fetched:,} were fetched from {record.fetched_from}"] * bool(fetched)
        shares.append(f"{max(0, record.prompt_tokens - cached):,} were computed")
        yield f"{text}, of which {listed(shares)}."


def _stream(record: Record) -> Iterator[str]:
    if (secs := record.first_token_secs) is not None:
        target = _against(secs, record.first_token_target_secs)
        yield f"Its first token came after {duration(secs)}{target}."
    if (secs := record.longest_gap_secs) and (start := record.longest_gap_start) is not None:
        target = _against(secs, record.token_gap_target_secs)
        if record.outcome == RUNNING and start + secs >= record.secs - _NOTABLE_SECS:
            yield f"It has had no token for {duration(secs)}{target}."
        else:
            when = f"{duration(start)} after it came"
            yield f"Its longest pause began {when}, and lasted {duration(secs)}{target}."


def _faults(record: Record) -> Iterator[str]:
    for leg in record.legs:
        if leg.problem:
            yield f"Its {leg.role} leg on {leg.engine} ended early: {leg.problem.rstrip('.')}."
    if record.moves:
        yield f"Its stream moved from an engine that was leaving, to {record.legs[-1].engine}."
    if record.resumed in _RESUMED:
        yield _RESUMED[record.resumed][1]


def _against(secs: float, target_secs: float | None) -> str:
    if target_secs is None:
        return ""
    return f", {'over' if secs > target_secs else 'within'} its target of {duration(target_secs)}"


def _prefill_of(record: Record) -> tuple[str, Phase] | None:
    """Return the engine that last computed a request's prompt, and the phase in which it did."""
    is_split = _is_split(record)
    legs = [leg for leg in record.legs if leg.role == "prefill" or not is_split]
    name = "prefill_leg" if is_split else "decode_leg"
    phases = [each for each in record.phases if each.name == name]
    return (legs[-1].engine, phases[-1]) if legs and phases else None


def _is_split(record: Record) -> bool:
    return record.unsplit is None and any(each.name == "prefill_leg" for each in record.phases)


def _is_queued(record: Record) -> bool:
    return any(each.is_open and each.name == "queue" for each in record.phases)


def _is_late(record: Record) -> bool:
    secs, target_secs = record.first_token_secs, record.first_token_target_secs
    return secs is not None and target_secs is not None and secs > target_secs


def _has_stalled(record: Record) -> bool:
    secs, target_secs = record.longest_gap_secs, record.token_gap_target_secs
    return secs is not None and target_secs is not None and secs > target_secs


def _kv_failure(record: Record) -> str | None:
    if record.kv_crossed is not False or record.kv_reason in (record.unsplit, "no_answer"):
        return None
    if not _is_split(record):
        return None
    return _KV_FAILURES.get(record.kv_reason or "", "the decode engine did not load it")
