"""Sums up recent failures and refusals in sentences for the status page."""

from collections import Counter, deque

from baton_connector.wire.signing import SECRET_VARIABLE
from baton_proxy.teams.team import LIMITS
from baton_proxy.telemetry.access import Record

_SAMPLES = 30  # a second each
_UNSPLIT_BY_A_FAULT = ("no_ticket", "kv_load_failed", "no_matching_engine")
_KV_FIXES = {
    "bad_signature": f"Give every engine the same {SECRET_VARIABLE}.",
    "other_fingerprint": "Start the engines with the same model and flags.",
    "no_ticket": "Start the prefill engines with `baton engine --role prefill`.",
}
_REFUSAL_FIXES = {
    "full": "Add engines, or raise --queue-size.",
    "deadline": "Add engines, or raise --queue-timeout-secs.",
    "uploads": "Raise --body-memory-size.",
}


def kv_fix(reason: str) -> str:
    return _KV_FIXES.get(reason, "`baton check` finds the cause and the fix.")


class RecentWarnings:
    def __init__(self) -> None:
        self._seconds = deque([Counter[tuple[str, str, str]]()], maxlen=_SAMPLES)

    def note(self, record: Record, had_ticket: bool) -> None:
        counts = self._seconds[-1]
        if record.refusal is not None:
            team = record.team if record.refusal in LIMITS else None
            counts["refused", record.refusal, team or ""] += 1
        elif record.outcome == "server_error":
            counts["failed", str(record.status or 500), ""] += 1
        if record.kv_crossed is False and (had_ticket or record.unsplit in _UNSPLIT_BY_A_FAULT):
            counts["kv", record.kv_reason or "", ""] += 1

    def sample(self) -> None:
        self._seconds.append(Counter())

    def sentences(self) -> list[str]:
        counts = sum(self._seconds, Counter[tuple[str, str, str]]())
        return [_sentence(count, *key) for key, count in sorted(counts.items())]


def _sentence(count: int, kind: str, reason: str, team: str) -> str:
    requests = f"{count} request{'s' * (count != 1)} in the last {_SAMPLES} s"
    if kind == "kv":
        return f"KV transfers failed for {requests} ({reason}). {kv_fix(reason)}"
    if kind == "failed":
        return f"{requests} failed with status {reason}."
    if team:
        return f"Refused {requests} with 429: team {team} is over its {reason.replace('_', '-')}."
    return f"Refused {requests} with 429 ({reason}). {_REFUSAL_FIXES.get(reason, 'Add engines.')}"
