"""Whether a request's KV crossed, and if not, why.

A recompute gives the same answer, and vLLM's streams carry no word of a connector's. So there are
two witnesses: the decode engine's count of cached tokens in that answer, and its connector's counts
of outcomes by prefill engine, which show in the next reading of its metrics.
"""

from collections.abc import Callable, Collection, Mapping

from baton_connector.wire.failure import Reason
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats.usage import Usage

UNKNOWN = "unknown"
_OK = "ok"
_REASONS = {reason.value for reason in Reason}
# A load that fails once it has begun can leave its tokens counted as cached.
_IN_TRANSIT = {"unreachable", "restarted", "lease_gone", "checksum", "cut", "stalled", "internal"}
_PATIENCE_SECS = 3.0


class Crossing:
    """One decode leg's ticket, from that leg's first output on."""

    __slots__ = ("is_open", "on_closed", "outcomes", "output_at", "peers", "sent_at")

    def __init__(self, peers: Collection[object], sent_at: float, output_at: float) -> None:
        self.peers, self.sent_at, self.output_at = peers, sent_at, output_at
        self.is_open = False  # a reading is awaited
        self.on_closed: Callable[[], None] | None = None
        self.outcomes: list[str] = []  # that were counted meanwhile, the latest last

    def verdict(self, usage: Usage | None) -> tuple[bool | None, str | None]:
        """Whether it crossed, or None if nothing tells, and why not. `usage` is the leg's own."""
        failures = [each for each in self.outcomes if each != _OK]
        has_worked, cause = _OK in self.outcomes, failures[-1] if failures else UNKNOWN
        if self.outcomes and not (failures and has_worked):
            return (True, None) if has_worked else (False, cause)
        if usage is None or usage.cached is None or not usage.prompt:
            return None, cause
        if usage.cached < usage.prompt - 1:  # the last token is always computed
            return False, cause
        return (True, None) if _IN_TRANSIT.isdisjoint(failures) else (None, cause)


class Crossings:
    def __init__(self) -> None:
        self._open: dict[Engine, list[Crossing]] = {}  # these three are by decode engine
        self._counts: dict[Engine, Mapping[tuple[str, str], float]] = {}
        self._risen_at: dict[Engine, dict[str, dict[str, float]]] = {}  # by peer and outcome

    def watch(self, prefill: Engine, decode: Engine, sent_at: float, now: float) -> Crossing:
        crossing = Crossing(prefill.control.addresses, sent_at, now)
        if decode.traits is not None:  # or it counts no outcomes
            crossing.is_open = True
            self._open.setdefault(decode, []).append(crossing)
        return crossing

    def note_report(self, engine: Engine, now: float) -> None:
        if (report := engine.work.report) is None:
            return
        earlier = self._counts.get(engine, report.peer_loads)
        counts = self._counts[engine] = report.peer_loads
        if counts != earlier:
            known = self._risen_at.get(engine, {})
            risen_at = self._risen_at[engine] = {peer: known.get(peer, {}) for peer, _ in counts}
            for (peer, outcome), count in counts.items():
                if count > earlier.get((peer, outcome), 0):
                    risen_at[peer][outcome if outcome in (*_REASONS, _OK) else UNKNOWN] = now
        self._close(engine, engine.work.asked_at, is_read=True)

    def expire(self, now: float) -> None:
        """Stop waiting for readings that do not come."""
        for engine in list(self._open):
            self._close(engine, now - _PATIENCE_SECS)

    def forget(self, engine: Engine) -> None:
        self._close(engine, float("inf"))
        self._counts.pop(engine, None)
        self._risen_at.pop(engine, None)

    def _close(self, engine: Engine, before: float, is_read: bool = False) -> None:
        waiting, risen_at = self._open.pop(engine, []), self._risen_at.get(engine, {})
        if later := [each for each in waiting if each.output_at >= before]:
            self._open[engine] = later
        for crossing in waiting[: len(waiting) - len(later)]:
            rises = (pair for p in crossing.peers for pair in risen_at.get(str(p), {}).items())
            since = sorted((at, outcome) for outcome, at in rises if at > crossing.sent_at)
            crossing.outcomes = [outcome for _, outcome in since] if is_read else []
            crossing.is_open, on_closed, crossing.on_closed = False, crossing.on_closed, None
            if on_closed is not None:
                on_closed()
