"""Puts the real scheduler in front of simulated engines, and tells it what a proxy would."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from baton_connector.wire.traits import Traits
from baton_proxy.fleet.engine import BOTH, POOLS, Engine, Pool, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.report import Report
from baton_proxy.replicas.jobs import SharedDriver
from baton_proxy.replicas.peers import Peers
from baton_proxy.routing.policy import DEFAULT_POLICY, Demand, make_policy
from baton_proxy.routing.prompt import Prompt
from baton_proxy.scheduler.job import Job, Outcome, Placement
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.scheduler.world import Rules
from baton_proxy.settings import Settings, Targets
from baton_proxy.simulation.agenda import Agenda
from baton_proxy.simulation.asks import Ask, Result
from baton_proxy.simulation.engine import Costs, Leg, Loop, Stepped

HOP_SECS = 0.002  # from the proxy to an engine's scheduler
_PEER_SECS = 0.0005  # from one replica to another
_REPORT_SECS = 0.25
_TOKEN_BYTES = 100_000  # only its ratio to a link's speed matters

Done = Callable[[Result], None]


class Layout(NamedTuple):
    prefill: int = 0
    decode: int = 0  # without a prefill pool these are plain engines
    both: int = 0
    policy: str = DEFAULT_POLICY
    replicas: int = 1
    are_linked: bool = True  # or the replicas know nothing of each other
    ranks: int = 1  # so many of the engines in a row are the data-parallel ranks of one server

    def __str__(self) -> str:
        if self.both:
            return "Baton" if self.replicas == 1 else f"Baton, {self.replicas} replicas"
        return f"{self.prefill}:{self.decode}" if self.prefill else "plain"

    def pools(self) -> Sequence[Pool]:
        return (Role.PREFILL,) * self.prefill + (Role.DECODE,) * self.decode + (BOTH,) * self.both


class Cluster:
    def __init__(
        self,
        layout: Layout,
        costs: Costs,
        targets: Targets,
        make_core: Callable[[Costs, Loop], Stepped] = Stepped,
        lean_report_secs: float | None = None,
    ) -> None:
        """With `lean_report_secs`, only engines at work are read, and that often, to save time."""
        self.lean_report_secs = lean_report_secs
        self.agenda, self.chance = Agenda(), random.Random(0)
        self.began = self.agenda.time()
        self.cores = [make_core(costs, self.agenda) for _ in layout.pools()]
        self.replicas = [Replica(self, n, layout, targets) for n in range(layout.replicas)]
        for pair in combinations(self.replicas, 2) if layout.are_linked else ():
            _Channel.between(*(replica.peers for replica in pair))
        self.results: list[Result] = []
        self.on_result: Done = lambda result: None

    def serve(self, ask: Ask, done: Done) -> None:
        replica = self.chance.choice(self.replicas)
        if ask.known_tokens:
            replica.remember(ask._replace(tokens=ask.known_tokens))
        _Request(replica, ask, done).submit()

    def offer(self, asks: Iterable[Ask]) -> None:
        """Send each request at its own time, whatever becomes of the others."""
        for ask in asks:
            self.agenda.call_later(ask.secs, self.serve, ask, self._record)

    def converse(self, asks: Iterator[Ask]) -> None:
        """Add a client that sends each request its own pause after the last one's end."""

        def go_on(result: Result) -> None:
            self._record(result)
            self.converse(asks)

        if (ask := next(asks, None)) is not None:
            self.agenda.call_later(ask.secs, self.serve, ask, go_on)

    def kill(self, number: int) -> None:
        """Kill an engine. Its requests are tried again, and its streams go on elsewhere."""
        for replica in self.replicas:
            replica.engines[number].mark_unhealthy("it has died")
        self.cores[number].die()

    def _record(self, result: Result) -> None:
        self.results.append(result)
        self.on_result(result)


class Replica:
    """One proxy: its scheduler, and its own view of the engines."""

    def __init__(self, cluster: Cluster, number: int, layout: Layout, targets: Targets) -> None:
        self.cluster, agenda = cluster, cluster.agenda
        self.engines = [
            Engine(f"e{at // layout.ranks}:1" + f"@{at % layout.ranks}" * (layout.ranks > 1), pool)
            for at, pool in enumerate(layout.pools())
        ]
        self.cores = dict(zip(self.engines, cluster.cores, strict=True))
        self.legs = dict.fromkeys(self.engines, 0)
        self._unread: set[Engine] = set()
        policies = {role: make_policy(layout.policy) for role in Role}
        rules = Rules(policies, Settings.min_prefill_tokens, targets if layout.both else None)
        self.scheduler = Scheduler(Fleet(self.engines), rules)
        self.peers = Peers("simulated", "", lambda: number, agenda.call_later)
        self.driver = SharedDriver(self.scheduler, agenda.time, self.peers)
        for engine in self.engines:
            self._report(engine)
            engine.mark_healthy({"m": {}})

    def remember(self, ask: Ask) -> None:
        """Put a prompt in the emptiest cache of each pool, as if it had just been answered."""
        caches, now = self.scheduler.world.caches, self.cluster.agenda.time()
        size = self.cluster.cores[0].costs.block_tokens
        prompt, blocks = Prompt(ask.text(size), tokens=ask.tokens), ask.blocks[: ask.tokens // size]
        caches.estimate(prompt, "m")
        for pool in filter(None, map(self.scheduler.fleet.pool, POOLS)):
            engine = min(pool, key=lambda each: caches.prefixes.live_tokens(each, now))
            self.cores[engine].cache.touch(blocks)
            self.cores[engine].stored_tokens += ask.tokens
            visit = caches.prefixes.add(engine, prompt, True, now)
            visit.computed_bytes = visit.size
            caches.prefixes.end(engine, prompt, visit, 0, now)
        caches.note_answered(prompt)

    def add_leg(self, engine: Engine) -> None:
        self.legs[engine] += 1
        if engine in self._unread:
            self._unread.remove(engine)
            self.cluster.agenda.call_later(_REPORT_SECS, self._report, engine)

    def _report(self, engine: Engine) -> None:
        core, costs, traits = self.cores[engine], self.cores[engine].costs, None
        if core.is_dead:
            return
        if costs.fingerprint is not None:
            traits = Traits(
                dict(costs.fingerprint),
                chunk_tokens=costs.chunk_tokens if costs.mixes or costs.pads else 0,
                lends_cache=True,
                fetches=True,
                token_bytes=_TOKEN_BYTES,
            )
        output_tokens = core.generated_tokens()
        report = Report(
            running=core.running,
            waiting=sum(leg.choices for leg in core.waiting) + len(core.loading),
            blocked=len(core.waiting),
            slots=costs.slots if costs.tells_slots else None,
            kv_usage=core.kv_usage,
            cache_tokens=costs.cache_tokens,
            block_tokens=costs.block_tokens,
            stored_tokens=core.stored_tokens + output_tokens,
            traits=traits,
            output_tokens=output_tokens,
            signed_addresses=(engine.url,),
        )
        engine.note_report(report, self.legs[engine] + engine.foreign_legs)
        self.driver.tell(Scheduler.note_report, engine)
        if (lean_secs := self.cluster.lean_report_secs) and not self.legs[engine]:
            self._unread.add(engine)
            return
        secs = max(_REPORT_SECS, lean_secs or 0) * self.cluster.chance.uniform(0.8, 1.2)
        self.cluster.agenda.call_later(secs, self._report, engine)


class _Channel:
    """One replica's end of a link, which never fails."""

    order, peer_id = b"", ""
    _other: "_Channel"

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    @classmethod
    def between(cls, *both: Peers) -> None:
        one, other = map(cls, both)
        one._other, other._other = other, one
        for end in (one, other):
            end._peers.opened(end)

    def write(self, data: bytes) -> None:
        self._peers.call_later(_PEER_SECS, lambda: self._other._peers.receive(self._other, data))

    def close(self, problem: str) -> None:
        raise AssertionError(problem)


class _Request:
    """Sends a request's legs where the scheduler says, and tells it what comes of them."""

    def __init__(self, replica: Replica, ask: Ask, done: Done) -> None:
        self._replica, self._ask, self._done = replica, ask, done
        self._agenda, self._tell = replica.cluster.agenda, replica.driver.tell
        self._since, self._first_at, self._lost_at = self._agenda.time(), 0.0, 0.0
        self._longest_gap = 0.0

    def submit(self, is_retry: bool = False) -> None:
        ask, replica = self._ask, self._replica
        prompt = Prompt(ask.text(replica.cluster.cores[0].costs.block_tokens))
        is_long = prompt.size // 4 >= replica.scheduler.min_prefill_tokens("m")
        demand = Demand(
            "m",
            None if ask.session is None else b"%d" % ask.session,
            prompt,
            is_split=is_long and ask.choices == 1,
            answer_tokens=ask.limit,
            is_stream=ask.is_stream,
            since=self._lost_at or self._since,
            priority=ask.priority,
            token_gap_secs=ask.itl_secs,
            is_retry=is_retry,
        )
        charge = ask.tokens + ask.answer_tokens
        self._job = Job(demand, ask.party, prompt.size, charge, ask.choices, not ask.hidden_tokens)
        if replica.driver.submit(self._job):
            self._begin()
        else:
            replica.driver.listen(self._job, self._begin)

    def _begin(self) -> None:
        if not isinstance(placement := self._job.decision, Placement):
            self._replica.driver.withdraw(self._job)
            self._done(Result(self._ask, ended=self._agenda.time() - self._replica.cluster.began))
            return
        self._placement, ask = placement, self._ask
        if placement.prefill is None:
            self._decode(has_ticket=False)
        else:
            leg = Leg(ask.blocks, ask.tokens, 1, lambda: None, self._prefilled)
            self._send(placement.prefill, leg)

    def _prefilled(self) -> None:
        if self._has_ended():
            outcome = Outcome(self._ask.tokens, self._leg.cached_tokens)
            self._tell(Scheduler.note_prefilled, self._job, outcome)
            self._decode(has_ticket=True)

    def _decode(self, has_ticket: bool) -> None:
        ask = self._ask
        leg = Leg(ask.blocks, ask.tokens, ask.answer_tokens, self._note_token, self._end)
        leg.has_ticket, leg.choices, leg.hidden_tokens = has_ticket, ask.choices, ask.hidden_tokens
        self._tell(Scheduler.note_sent, self._job, has_ticket)
        self._send(self._placement.decode, leg)

    def _note_token(self) -> None:
        now = self._agenda.time()
        if self._lost_at:
            self._longest_gap = max(self._longest_gap, now - self._lost_at)
        self._first_at = self._first_at or now
        if self._ask.is_stream:
            self._tell(Scheduler.note_output, self._job)

    def _end(self) -> None:
        ask, leg, placement, replica = self._ask, self._leg, self._placement, self._replica
        if not self._has_ended():
            return
        shown, now = ask.answer_tokens - ask.hidden_tokens, self._agenda.time()
        if not ask.is_stream:
            self._tell(Scheduler.note_output, self._job)
        output = ask.answer_tokens * ask.choices
        events = shown * ask.choices if ask.is_stream else 0
        outcome = Outcome(ask.tokens, leg.cached_tokens, output, events, leg.longest_gap)
        self._tell(Scheduler.note_ended, self._job, outcome)
        result = Result(
            ask,
            first_token=self._first_at - self._since,
            longest_gap=max(self._longest_gap, leg.longest_gap),
            mean_gap=(now - self._first_at) / max(1, shown - 1),
            ended=now - replica.cluster.began,
            why=placement.why,
            prefill=replica.engines.index(placement.prefill or placement.decode),
            decode=replica.engines.index(placement.decode),
        )
        self._done(result)

    def _send(self, engine: Engine, leg: Leg) -> None:
        replica, self._engine, self._leg = self._replica, engine, leg
        if (fetch := self._placement.fetch) is not None and not leg.has_ticket:
            leg.lender = replica.cores[fetch.holder]
            links, secs = replica.scheduler.world.links, fetch.tokens * leg.lender.costs.link
            num_bytes = fetch.tokens * _TOKEN_BYTES
            links.note(fetch.holder, engine, num_bytes, max(1e-6, secs), self._agenda.time())
        replica.add_leg(engine)
        self._agenda.call_later(HOP_SECS, replica.cores[engine].add, leg)

    def _has_ended(self) -> bool:
        """Close the leg. If its engine has died, try the request again and return false."""
        self._replica.legs[self._engine] -= 1
        if has_failed := self._leg.has_failed:
            self._tell(Scheduler.note_ended, self._job, None)
            self._lost_at = self._agenda.time() if self._first_at else 0.0
            self.submit(is_retry=True)
        return not has_failed
