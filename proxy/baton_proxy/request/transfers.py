"""Works out the outcomes of KV transfers from the counters that decode engines publish.

A recompute gives the same answer as a transfer, and vLLM's streams carry nothing from a connector.
The decode engine's metrics do count its loads, by prefill engine and outcome, and they are the one
source that every engine has: a decode engine need not have a control port. Each scrape's increases
go to three places: the access log's verdict on a request, the pairs' health and the links' speeds.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from baton_connector.wire.failure import Reason
from baton_proxy.fleet.engine import Engine
from baton_proxy.fleet.pairs import Pairs
from baton_proxy.fleet.report import Report
from baton_proxy.formats.usage import Usage
from baton_proxy.scheduler.estimates.links import Links

UNKNOWN = "unknown"
_OK = "ok"
_OUTCOMES = {_OK, *(reason.value for reason in Reason)}
# A load that fails once it has begun can leave its tokens counted as cached.
_IN_TRANSIT = {"unreachable", "restarted", "lease_gone", "checksum", "cut", "stalled", "internal"}
# These do not count against the pair. The last is also the reason for an adapter that differs.
_OF_THE_REQUEST = {
    reason.value for reason in (Reason.NEEDS_LOGITS, Reason.UNHASHED_MEDIA, Reason.OTHER_PROMPT)
}
_PATIENCE_SECS = 3.0  # how long a transfer waits for a scrape

_Rises = Mapping[str, Mapping[str, int]]  # by the prefill engine's control address, and outcome


class Transfer:
    """The transfer behind one decode leg's ticket, from that leg's first output on."""

    __slots__ = ("is_open", "on_closed", "outcomes", "output_at", "peers", "sent_at")

    def __init__(self, peers: Collection[object], sent_at: float, output_at: float) -> None:
        self.peers, self.sent_at, self.output_at = peers, sent_at, output_at
        self.is_open = False  # true while it waits for a scrape
        self.on_closed: Callable[[], None] | None = None
        self.outcomes: list[str] = []  # that were counted meanwhile, the latest last

    def verdict(self, usage: Usage | None) -> tuple[bool | None, str | None]:
        """Whether the KV crossed, or None if nothing tells, and the reason if it may not have.

        Where the counters leave a doubt, the cached tokens in the leg's own `usage` decide.
        """
        failures = [each for each in self.outcomes if each != _OK]
        has_worked, cause = _OK in self.outcomes, failures[-1] if failures else UNKNOWN
        if self.outcomes and not (failures and has_worked):
            return (True, None) if has_worked else (False, cause)
        if usage is None or usage.cached is None or not usage.prompt:
            return None, cause
        if usage.cached < usage.prompt - 1:  # the last token is always computed
            return False, cause
        return (True, None) if _IN_TRANSIT.isdisjoint(failures) else (None, cause)


class _Ledger:
    """What is known of one decode engine's loads."""

    def __init__(self) -> None:
        self.report: Report | None = None  # the last
        self.risen_at: dict[str, dict[str, float]] = {}  # by peer and outcome
        self.failed_at = 0.0  # when it last reported a failed load
        self.tickets: dict[Engine, int] = {}  # of this replica's, whose outcome is not known
        self.was_idle = False  # at its last report, and it has had no ticket since
        self.open: list[Transfer] = []  # oldest first

    def note_rises(self, earlier: Report, report: Report, now: float) -> _Rises:
        rises: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self.risen_at = {peer: self.risen_at.get(peer, {}) for peer, _ in report.peer_loads}
        for (peer, outcome), count in report.peer_loads.items():
            if (rise := round(count - earlier.peer_loads.get((peer, outcome), 0))) > 0:
                rises[peer][outcome] = rise
                self.risen_at[peer][outcome if outcome in _OUTCOMES else UNKNOWN] = now
                self.failed_at = self.failed_at if outcome == _OK else now
        return rises

    def close_transfers(self, before: float, is_scraped: bool = False) -> None:
        """Close the transfers with output `before` then, and give them outcomes if `is_scraped`."""
        closing = [each for each in self.open if each.output_at < before]
        del self.open[: len(closing)]
        latest: dict[int, list[tuple[float, str]]] = {}  # by prefill engine
        for transfer in closing:
            if is_scraped:
                if (rises := latest.get(id(transfer.peers))) is None:
                    rises = latest[id(transfer.peers)] = self._latest_rises(transfer.peers)
                transfer.outcomes = [outcome for at, outcome in rises if at > transfer.sent_at]
            transfer.is_open, on_closed, transfer.on_closed = False, transfer.on_closed, None
            if on_closed is not None:
                on_closed()

    def _latest_rises(self, peers: Collection[object]) -> list[tuple[float, str]]:
        by_peer = (self.risen_at.get(str(peer), {}) for peer in peers)
        return sorted((at, outcome) for each in by_peer for outcome, at in each.items())


class TransferOutcomes:
    """Judges transfers by scrapes or, for an engine without traits, by how the decode leg ends."""

    def __init__(self, pairs: Pairs, links: Links) -> None:
        self._pairs, self._links = pairs, links
        self._ledgers: defaultdict[Engine, _Ledger] = defaultdict(_Ledger)
        self._engines: dict[str, Engine] = {}  # by control address

    def note_ticket(self, prefill: Engine, decode: Engine) -> None:
        """Record that a leg was sent which makes `decode` load from `prefill`."""
        if decode.traits is not None:
            ledger = self._ledgers[decode]
            ledger.tickets[prefill], ledger.was_idle = ledger.tickets.get(prefill, 0) + 1, False

    def note_output(self, prefill: Engine, decode: Engine, sent_at: float, now: float) -> Transfer:
        """Return the transfer of a decode leg that had a ticket and has given its first output."""
        transfer = Transfer(prefill.control.addresses, sent_at, now)
        if decode.traits is None:
            self._pairs.note_success(prefill, decode)
        else:
            transfer.is_open = True
            self._ledgers[decode].open.append(transfer)
        return transfer

    def note_failed_leg(self, prefill: Engine, decode: Engine) -> None:
        """Record a decode leg that failed before output, as a bad load does under policy `fail`."""
        if prefill.is_healthy and decode.is_healthy and decode.traits is None:
            self._pairs.note_failures(prefill, decode, "the decode leg failed")

    def has_failed_since(self, decode: Engine, since: float) -> bool:
        return decode in self._ledgers and self._ledgers[decode].failed_at > since

    def note_report(self, engine: Engine, report: Report, now: float) -> None:
        ledger = self._ledgers[engine]
        earlier, ledger.report = ledger.report or report, report
        self._engines.update((str(address), engine) for address in report.controls)
        if earlier.peer_loads != report.peer_loads:
            self._judge_pairs(engine, ledger.tickets, ledger.note_rises(earlier, report, now))
        if earlier.links != report.links:
            self._time_links(engine, earlier, report, now)
        if ledger.was_idle:  # the tickets that are left had no outcome, as when nothing crosses
            ledger.tickets.clear()
        ledger.was_idle |= not engine.load
        ledger.close_transfers(engine.work.asked_at, is_scraped=True)

    def expire(self, now: float) -> None:
        """Close the transfers that have waited too long for a scrape."""
        for ledger in self._ledgers.values():
            ledger.close_transfers(now - _PATIENCE_SECS)

    def forget(self, engine: Engine) -> None:
        self._ledgers.pop(engine, _Ledger()).close_transfers(float("inf"))
        self._engines = {key: each for key, each in self._engines.items() if each is not engine}
        for ledger in self._ledgers.values():
            ledger.tickets.pop(engine, None)

    def _judge_pairs(self, decode: Engine, tickets: dict[Engine, int], rises: _Rises) -> None:
        for prefill in tickets:
            for address in prefill.control.addresses:
                risen = rises.get(str(address), {}).items()
                failures = {key: count for key, count in risen if key not in _OF_THE_REQUEST}
                worked, failed = failures.pop(_OK, 0), sum(failures.values())
                # The counts are of all its callers, and another's bad tickets are not the pair's.
                if (own := min(failed - worked, tickets[prefill])) > 0:
                    cause = max(failures, key=failures.__getitem__)
                    self._pairs.note_failures(prefill, decode, cause, own)
                elif worked >= max(1, failed):
                    self._pairs.note_success(prefill, decode)
                tickets[prefill] = max(0, tickets[prefill] - worked - failed)

    def _time_links(self, engine: Engine, earlier: Report, report: Report, now: float) -> None:
        for address, (num_bytes, secs) in report.links.items():
            old_bytes, old_secs = earlier.links.get(address, (0.0, 0.0))
            if num_bytes > old_bytes and secs > old_secs and (peer := self._engines.get(address)):
                self._links.note(engine, peer, num_bytes - old_bytes, secs - old_secs, now)
