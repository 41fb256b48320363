"""What a check finds. These records are also `--json`: add fields, and never rename one."""

from collections.abc import Awaitable, Iterator
from enum import Enum

import msgspec

from baton_proxy.simulation.profile import Profile


class Status(str, Enum):
    PASS = "pass"
    WARN = "warn"  # worth reading, or could not be decided
    FAIL = "fail"


class Finding(msgspec.Struct):
    check: str
    status: Status
    detail: str
    cause: str | None = None
    fix: str | None = None


class Fault(Exception):
    """Ends one check. `cause` is a word for scripts; the other two are for people."""

    def __init__(self, cause: str, detail: str, fix: str, status: Status = Status.FAIL) -> None:
        super().__init__(cause, detail, fix)
        self.cause, self.detail, self.fix, self.status = cause, detail, fix, status


class Subject(msgspec.Struct, kw_only=True):
    """Something that is checked. A check that an earlier failure made pointless is left out."""

    checks: list[Finding] = []

    @property
    def has_failed(self) -> bool:
        return any(finding.status is Status.FAIL for finding in self.checks)

    def note(self, check: str, fault: Fault) -> None:
        self.checks.append(Finding(check, fault.status, fault.detail, fault.cause, fault.fix))

    async def run(self, check: str, proof: Awaitable[str]) -> bool:
        """Record what `proof` returns or raises. False if that is a failure."""
        try:
            self.checks.append(Finding(check, Status.PASS, await proof))
        except Fault as fault:
            self.note(check, fault)
        return self.checks[-1].status is not Status.FAIL


class ProxyResult(Subject):
    url: str


class EngineResult(Subject):
    url: str
    role: str


class Speed(msgspec.Struct):
    gb_per_sec: float
    num_bytes: int
    transport: str
    is_mixed: bool  # other clients' transfers are in the figures


class PairResult(Subject):
    prefill: str
    decode: str
    model: str
    lengths: list[int] = []
    gap: float | None = None
    tolerance: float | None = None
    speed: Speed | None = None


class SizeResult(Subject):
    engine: str
    prompt_tokens: int
    answer_tokens: int
    concurrency: int | None = None
    slots: int | None = None
    costs: Profile | None = None
    file: str | None = None  # that they were saved in


class Results(msgspec.Struct):
    proxy: ProxyResult | None = None
    engines: list[EngineResult] = []
    pairs: list[PairResult] = []
    size: SizeResult | None = None

    @property
    def subjects(self) -> Iterator[Subject]:
        every = (self.proxy, *self.engines, *self.pairs, self.size)
        return (subject for subject in every if subject is not None)

    @property
    def is_ok(self) -> bool:
        return not any(subject.has_failed for subject in self.subjects)
