"""Sums up recent failures and refusals in sentences for the status page."""

from collections import Counter

from baton_connector.wire.signing import SECRET_VARIABLE
from baton_proxy.teams.team import LIMITS
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.words import counted

WARNING_SECS = 30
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


class Troubles(Counter[tuple[str, ...]]):
    """Counts requests by what went wrong, the reason, and the team if that is the reason."""

    def note(self, record: Record, had_ticket: bool) -> None:
        if record.refusal is not None:
            team = record.team if record.refusal in LIMITS else None
            self["refused", record.refusal, team or ""] += 1
        elif record.outcome == "server_error":
            self["failed", str(record.status or 500), ""] += 1
        if record.kv_crossed is False and (had_ticket or record.unsplit in _UNSPLIT_BY_A_FAULT):
            self["kv", record.kv_reason or "", ""] += 1

    def sentences(self, *kinds: str) -> list[str]:
        """Describe the counts of some kinds, in that order. A team's own limit is kind "quota"."""
        return [
            _sentence(count, *key)
            for kind in kinds
            for key, count in sorted(self.items())
            if kind == ("quota" if key[2] else key[0])
        ]


def _sentence(count: int, kind: str, reason: str, team: str) -> str:
    requests = f"{counted(count, 'request')} in the last {WARNING_SECS} s"
    if kind == "kv":
        return f"KV transfers failed for {requests} ({reason}). {kv_fix(reason)}"
    if kind == "failed":
        return f"{requests} failed with status {reason}."
    if team:
        return f"Refused {requests} with 429: team {team} is over its {reason.replace('_', '-')}."
    return f"Refused {requests} with 429 ({reason}). {_REFUSAL_FIXES.get(reason, 'Add engines.')}"
