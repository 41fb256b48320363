"""Drives the scheduler among replicas: asks the decider, and tells all what comes of each job.

Every replica thus keeps the books of every job, and any of them can decide at any moment. Only the
queue is the decider's alone. A peer's jobs are in the books for as long as its link lasts.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, get_args

from msgspec import Struct, field

from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.replicas import forms
from baton_proxy.replicas.messages import (
    Decided,
    Ended,
    JobForm,
    Message,
    Output,
    Placed,
    Prefilled,
    Sent,
    Submitted,
    Takers,
)
from baton_proxy.replicas.peers import Peer, Peers
from baton_proxy.scheduler.driver import Driver
from baton_proxy.scheduler.job import Job, Placement, Reason, Refusal
from baton_proxy.scheduler.scheduler import Scheduler

_Event = Prefilled | Sent | Output | Ended
_MESSAGES: dict[Callable[..., None], Callable[..., _Event]] = {
    Scheduler.note_prefilled: Prefilled,
    Scheduler.note_sent: Sent,
    Scheduler.note_output: Output,
    Scheduler.note_ended: Ended,
}


class _Own(Struct):
    """A job of this replica's. It has a new `number` for each decider that it is put to."""

    number: int = 0
    asked: Peer | None = None  # until that one has decided
    is_in_books: bool = True  # here. One that a peer has yet to decide, or has refused, is not
    on_decided: Callable[[], None] | None = None
    events: list[Message] = []  # so far, for a peer that is linked later


class _Theirs(Struct):
    """The jobs of one peer."""

    jobs: dict[int, Job] = {}
    prefilled: set[Job] = field(default_factory=set)
    writing: set[Job] = field(default_factory=set)  # that have had output
    # The engines that it would not use. Its waiting jobs share this, so that they see it change.
    barred: dict[Role, set[Engine]] = {}


class SharedDriver(Driver):
    def __init__(self, scheduler: Scheduler, clock: Callable[[], float], peers: Peers) -> None:
        super().__init__(scheduler, clock, peers.call_later)
        # Told of each transfer that a peer's job will make: the holder, and the engine that loads.
        self.on_transfer: Callable[[Engine, Engine], None] = lambda holder, engine: None
        self._peers, self._fleet, self._numbers = peers, scheduler.fleet, count()
        self._own: dict[Job, _Own] = {}
        self._asked: dict[int, Job] = {}
        self._theirs: dict[Peer, _Theirs] = {}
        self._has_new_engine = False
        self._fleet.on_ready.append(self._note_ready)
        peers.on_linked.append(self._introduce)
        peers.on_lost.append(self._forget)
        peers.on_new_decider.append(self._ask_anew)
        peers.on_tick.append(lambda: peers.tell(self._takers()))
        peers.handle(Submitted, self._take_submitted)
        peers.handle(Decided, self._take_decided)
        peers.handle(Placed, self._take_placed)
        peers.handle(Takers, self._take_takers)
        for kind in get_args(_Event):
            peers.handle(kind, self._take_event)

    # This replica's jobs

    def submit(self, job: Job, advice: Placement | None = None) -> bool:
        own = self._own[job] = _Own()
        self._put(job, own, self._peers.decider if job.demand.may_wait else None)
        return job.decision is not None

    def listen(self, job: Job, on_decided: Callable[[], None]) -> None:
        self._own[job].on_decided = on_decided

    def withdraw(self, job: Job) -> None:
        if isinstance(job.decision, Placement):
            super().withdraw(job)
        else:
            self._take_back(job, self._own.pop(job))

    def tell(self, event: Callable[..., None], *details: Any) -> None:
        super().tell(event, *details)
        if (kind := _MESSAGES.get(event)) is None or (own := self._own.get(details[0])) is None:
            return
        job, message = details[0], kind(own.number, *details[1:])
        own.events.append(message)
        if kind is Ended:
            del self._own[job]
        if self._theirs and isinstance(job.decision, Placement):
            self._peers.tell(message, is_urgent=kind is not Sent)  # the others can make room

    def foreigners_on(self, engines: list[Engine]) -> Iterator[tuple[tuple[str, float], bool]]:
        """Yield the peers' requests that have a leg on `engines`, and whether each had output."""
        for peer, theirs in self._theirs.items():
            for job in theirs.jobs.values():
                if isinstance(placed := job.decision, Placement):
                    prefill = None if job in theirs.prefilled else placed.prefill
                    if (prefill or placed.decode) in engines:
                        yield (peer.hello.id, job.request), job in theirs.writing

    def _put(self, job: Job, own: _Own, decider: Peer | None) -> None:
        own.number, own.asked, own.is_in_books = next(self._numbers), decider, decider is None
        if decider is not None:
            self._asked[own.number] = job
            if self._has_new_engine:  # which the decider would keep it from until the next tick
                self._has_new_engine = False
                decider.send(self._takers())
            decider.send(Submitted(own.number, self._form_of(job)))
        else:
            super().submit(job)
            self._await(job, own)

    def _await(self, job: Job, own: _Own) -> None:
        if job.decision is None:
            super().listen(job, functools.partial(self._announce, job, own, None))
        else:
            self._announce(job, own, None)

    def _announce(self, job: Job, own: _Own, decider: Peer | None) -> None:
        if len(self._theirs) > bool(decider) and isinstance(job.decision, Placement):
            placement = forms.write_placement(job.decision)
            placed = Placed(own.number, self._form_of(job), placement, is_fresh=True)
            self._peers.tell(placed, is_urgent=True, but=decider)
        if own.on_decided is not None:
            own.on_decided()

    def _take_decided(self, peer: Peer, decided: Decided) -> None:
        if (job := self._asked.pop(decided.number, None)) is None:
            return  # it has been taken back meanwhile
        own, form, job.waited_for = self._own[job], decided.placement, decided.waited_for
        own.asked, advice = None, forms.read_placement(form, self._fleet) if form else None
        if decided.refusal and decided.refusal.reason is not Reason.NO_ENGINE:
            job.decision = decided.refusal
        else:
            own.is_in_books = True
            super().submit(job, advice)
        if advice is not None and job.decision is advice:
            self._announce(job, own, peer)
        else:  # if the two see the engines differently, this replica goes by what it sees
            peer.send(Ended(own.number, None))
            own.number = next(self._numbers)
            self._await(job, own)

    def _take_back(self, job: Job, own: _Own) -> None:
        if own.asked is not None:
            del self._asked[own.number]
            own.asked.send(Ended(own.number, None))
        elif own.is_in_books:
            self._listeners.pop(job, None)
            super().tell(Scheduler.note_ended, job, None)

    def _ask_anew(self) -> None:
        decider = self._peers.decider
        for job, own in [*self._own.items()]:
            if job.decision is None and own.asked is not decider:
                self._take_back(job, own)
                self._put(job, own, decider)

    def _introduce(self, peer: Peer) -> None:
        self._theirs[peer] = _Theirs()
        peer.send(self._takers())
        for job, own in self._own.items():
            if isinstance(job.decision, Placement):
                placement = forms.write_placement(job.decision)
                peer.send(Placed(own.number, self._form_of(job), placement, is_fresh=False))
                for message in own.events:
                    peer.send(message)

    def _form_of(self, job: Job) -> JobForm:
        return forms.write_job(job, self.scheduler.world, self.clock())

    def _note_ready(self, engine: Engine) -> None:
        self._has_new_engine = True

    def _takers(self) -> Takers:
        now, urls = self.clock(), dict[Role, list[str]]()
        for role in Role:
            engines = [each for each in self._fleet.able(role) if each.takes(role)]
            if role is Role.PREFILL:
                engines = [e for e in engines if e.lends_from <= now or BOTH not in e.roles]
            willing = [each for each in engines if each.backed_off_until <= now]
            urls[role] = [each.url for each in willing or engines]
        return Takers(urls)

    # The peers' jobs

    def _take_takers(self, peer: Peer, takers: Takers) -> None:
        for role, usable in forms.engines_at(takers.urls, self._fleet).items():
            others = (each for each in self._fleet.able(role) if each not in usable)
            self._theirs[peer].barred[role] = {each for each in others if each.takes(role)}

    def _take_submitted(self, peer: Peer, submitted: Submitted) -> None:
        theirs, job = self._theirs[peer], forms.read_job(submitted.job, self._fleet, self.clock())
        barred, tried = theirs.barred, job.tried
        job.tried = {r: {*barred.get(r, ()), *tried.get(r, ())} for r in Role} if tried else barred
        theirs.jobs[submitted.number] = job
        answer = functools.partial(self._answer, peer, submitted.number, job)
        if super().submit(job):
            answer()
        else:
            super().listen(job, answer)

    def _answer(self, peer: Peer, number: int, job: Job) -> None:
        if isinstance(decision := job.decision, Placement):
            peer.send(Decided(number, forms.write_placement(decision), None, job.waited_for))
            self._expect_transfers(decision)
        elif isinstance(decision, Refusal):
            peer.send(Decided(number, None, decision, job.waited_for))

    def _take_placed(self, peer: Peer, placed: Placed) -> None:
        # A job on engines that this replica does not have shows as another caller's, if at all.
        if (placement := forms.read_placement(placed.placement, self._fleet)) is not None:
            job = forms.read_job(placed.job, self._fleet, self.clock())
            job.is_timed = placed.is_fresh
            job.fetch = placement.fetch if placement.forecast.prefill_secs is None else None
            self._theirs[peer].jobs[placed.number] = job
            super().tell(Scheduler.note_placed, job, placement)
            self._expect_transfers(placement)

    def _expect_transfers(self, placement: Placement) -> None:
        if placement.prefill is not None:
            self.on_transfer(placement.prefill, placement.decode)
        if placement.fetch is not None:
            self.on_transfer(placement.fetch.holder, placement.prefill or placement.decode)

    def _take_event(self, peer: Peer, event: _Event) -> None:
        theirs, tell = self._theirs[peer], super().tell
        if (job := theirs.jobs.get(event.number)) is None:
            return
        if isinstance(event, Sent):
            tell(Scheduler.note_sent, job, event.has_ticket)
        elif isinstance(event, Output):
            theirs.writing.add(job)
            tell(Scheduler.note_output, job)
        elif isinstance(event, Prefilled):
            theirs.prefilled.add(job)
            tell(Scheduler.note_prefilled, job, event.outcome)
        else:
            del theirs.jobs[event.number]
            theirs.writing.discard(job)
            theirs.prefilled.discard(job)
            self._listeners.pop(job, None)
            tell(Scheduler.note_ended, job, event.outcome)

    def _forget(self, peer: Peer) -> None:
        """Drop a lost peer's jobs. If they still run, the engines' reports will show them."""
        for number in [*self._theirs[peer].jobs]:
            self._take_event(peer, Ended(number, None))
        del self._theirs[peer]
