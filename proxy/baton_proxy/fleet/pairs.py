"""Tracks which prefill engines a decode engine must not get tickets from, and why."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from baton_connector.wire.failure import Reason
from baton_connector.wire.traits import Traits
from baton_proxy.fleet.engine import BOTH, Engine, Pool, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.report import Report

logger = logging.getLogger(__name__)

_MAX_FAILURES = 3
_FIRST_ASIDE_SECS = 10.0
_MAX_ASIDE_SECS = 300.0


@dataclass
class _Record:
    failures: int = 0  # since a transfer last worked
    cause: str = ""
    aside_secs: float = 0.0
    aside_until: float = 0.0


class _Kind(NamedTuple):
    connectors: frozenset[str]
    traits: Traits | None
    path: object  # that the model was loaded from, if nothing else names its weights

    def mismatch(self, prefill: "_Kind") -> str | None:
        # NixlConnector's scheduler fails an assertion on a ticket of ours, and its engine dies.
        if self.connectors and prefill.connectors and not self.connectors & prefill.connectors:
            theirs, ours = (" and ".join(sorted(each.connectors)) for each in (prefill, self))
            return f"the connector is {theirs} on prefill and {ours} on decode"
        if self.path and prefill.path and self.path != prefill.path:  # NIXL refuses such a peer
            return f"--model is {prefill.path} on prefill and {self.path} on decode"
        return self.traits.mismatch(prefill.traits) if self.traits and prefill.traits else None


class Pairs:
    """The pairs that cannot transfer KV. An engine without traits matches any, until it fails."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._kinds: dict[Engine, _Kind] = {}
        # These two are by decode engine, then by prefill engine.
        self._mismatches: dict[Engine, dict[Engine, str]] = {}
        self._records: dict[Engine, dict[Engine, _Record]] = {}

    def partners(self, decode: Engine, prefills: Sequence[Engine]) -> Sequence[Engine]:
        apart = self._apart(decode)
        return [engine for engine in prefills if engine not in apart] if apart else prefills

    def partnered(self, decodes: Sequence[Engine], prefills: Sequence[Engine]) -> Sequence[Engine]:
        """Return those of `decodes` that can take a ticket from one of `prefills`."""
        if not (prefills and (self._mismatches or self._records)):
            return decodes if prefills else ()
        aparts = zip(decodes, map(self._apart, decodes), strict=True)
        return [each for each, apart in aparts if any(engine not in apart for engine in prefills)]

    def reasons(self, engine: Engine, role: Pool | None = None) -> dict[str, str]:
        """Return, by URL, why each engine with a model in common is not paired with `engine`."""
        roles, apart = {role} if role else engine.roles, dict[Engine, str]()
        if roles != {Role.PREFILL}:
            apart |= {e: why for e, why in self._apart(engine).items() if e.roles != {Role.DECODE}}
        if roles & {Role.PREFILL, BOTH}:
            aparts = ((each, self._apart(each)) for each in self._fleet.able(Role.DECODE))
            apart |= {decode: others[engine] for decode, others in aparts if engine in others}
        return {e.url: why for e, why in apart.items() if e.models.keys() & engine.models.keys()}

    def cause(self, decode: Engine) -> str | None:
        """Return a one-word reason why a decode engine lacks prefill partners, if any is known."""
        for cause in (cause for _, each, cause in self.failing() if each is decode):
            return cause if " " not in cause else "kv_load_failed"
        return Reason.OTHER_FINGERPRINT.value if decode in self._mismatches else None

    def failing(self) -> list[tuple[Engine, Engine, str]]:
        """List the pairs that are set aside, as prefill engine, decode engine and cause."""
        now, rows = time.monotonic(), self._records.items()
        return [(p, d, r.cause) for d, row in rows for p, r in row.items() if r.aside_until > now]

    def note_report(self, engine: Engine, report: Report) -> None:
        has_only_nixl = report.connectors == {"NixlConnector"}
        path = engine.identity.model(None).path if has_only_nixl else None
        kind = _Kind(report.connectors, report.traits, path)
        if (report.connectors or report.traits) and kind != self._kinds.get(engine):
            self.forget(engine)
            self._kinds[engine] = kind
            self._match(engine, kind)

    def note_success(self, prefill: Engine, decode: Engine) -> None:
        _drop(self._records, decode, prefill)

    def note_failures(self, prefill: Engine, decode: Engine, cause: str, count: int = 1) -> None:
        record = self._records.setdefault(decode, {}).setdefault(prefill, _Record())
        record.failures += count
        record.cause = cause
        if record.failures >= _MAX_FAILURES and record.aside_until <= (now := time.monotonic()):
            record.aside_secs = min(2 * record.aside_secs or _FIRST_ASIDE_SECS, _MAX_ASIDE_SECS)
            record.aside_until = now + record.aside_secs
            logger.warning(
                "transfers from %s to %s keep failing (%s); the pair is set aside for %g s",
                *(prefill.url, decode.url, cause, record.aside_secs),
            )

    def forget(self, engine: Engine) -> None:
        self._kinds.pop(engine, None)
        for table in (self._mismatches, self._records):
            table.pop(engine, None)
            for decode in list(table):
                _drop(table, decode, engine)

    def _apart(self, decode: Engine) -> Mapping[Engine, str]:
        mismatches = self._mismatches.get(decode, {})
        if (records := self._records.get(decode)) is None:
            return mismatches
        now = time.monotonic()
        failing = {
            prefill: f"the last {record.failures} transfers failed: {record.cause}"
            for prefill, record in records.items()
            if record.aside_until > now
        }
        return failing | mismatches

    def _match(self, engine: Engine, kind: _Kind) -> None:
        """Record an engine's mismatches in both directions, as any engine can gain a role."""
        for other in [other for other, theirs in self._kinds.items() if theirs != kind]:
            for prefill, decode in ((engine, other), (other, engine)):
                if why := self._kinds[decode].mismatch(self._kinds[prefill]):
                    self._mismatches.setdefault(decode, {})[prefill] = why


def _drop(table: dict[Engine, dict[Engine, Any]], decode: Engine, prefill: Engine) -> None:
    if (row := table.get(decode)) is not None:
        row.pop(prefill, None)
        if not row:
            del table[decode]
