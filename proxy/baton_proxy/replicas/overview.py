"""Puts together what operators see of the whole cluster, so that every replica shows the same."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import xxhash

from baton_proxy.fleet.engine import BOTH, POOLS, Engine, Pool, read_pool
from baton_proxy.fleet.registry import ModelPool
from baton_proxy.replicas.dialling import Dialler
from baton_proxy.replicas.messages import Counted, Hello, Look, Needs, View
from baton_proxy.replicas.peers import Peer, Peers
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.scheduler.sizing import reach, wanted
from baton_proxy.settings import Settings
from baton_proxy.teams.team import LIMITS
from baton_proxy.telemetry.advice import unreachable
from baton_proxy.telemetry.recent_warnings import kv_fix
from baton_proxy.telemetry.requests import SHOWN_OPEN, Row, best_matches
from baton_proxy.telemetry.status import Status
from baton_proxy.telemetry.verdict import verdict

logger = logging.getLogger(__name__)

_WARN_SECS = 600.0

# The settings that the decider applies to every replica's requests.
_SHARED = (
    *("first_token_target_ms", "token_gap_target_ms", "policy", "prefill_policy", "decode_policy"),
    *("queue_size", "queue_timeout_secs", "no_load_shedding", "no_fetch", "model_targets"),
)


class Overview:
    def __init__(
        self, peers: Peers, dialler: Dialler, scheduler: Scheduler, status: Status
    ) -> None:
        self.own_warnings: Callable[[], list[str]] = list  # of this replica's files
        self.open_requests: Callable[[], int] = int
        self._peers, self._dialler, self._status = peers, dialler, status
        self._scheduler, self._fleet = scheduler, scheduler.fleet
        self._needs: dict[Peer, Needs] = {}
        self._settings = 0
        self._warned_at: dict[str, float] = {}  # by model
        status.on_counted = lambda counts: peers.tell(Counted([*counts.items()]))
        peers.on_tick.append(lambda: peers.tell(self._own_needs()))
        peers.on_linked.append(lambda peer: peer.send(self._own_needs()))
        peers.on_lost.append(self._forget)
        peers.handle(Needs, self._needs.__setitem__)
        peers.handle(Counted, lambda peer, told: status.add(dict(told.counts)))
        peers.handle(Look, lambda peer, look: self._view(look.request_id))

    def follow(self, settings: Settings) -> None:
        teams = sorted(
            (t.name, t.priority, *(getattr(t, limit) for limit in LIMITS)) for t in settings.teams
        )
        shared = [teams, *(getattr(settings, name) for name in _SHARED)]
        self._settings = xxhash.xxh3_64_intdigest(msgspec.json.encode(shared))

    def wanted(self) -> Mapping[ModelPool, int]:
        """Return the servers that each pool needs, as the decider sees it."""
        own, decider = wanted(self._scheduler, time.monotonic()), self._peers.decider
        told = self._needs[decider].wanted if decider in self._needs else {}
        return {pool: told.get(_key(pool), count) for pool, count in own.items()}

    def queued_for(self, pool: ModelPool) -> int:
        tables = (self._own_queues(), *(needs.queued for needs in self._needs.values()))
        return sum(table.get(_key(pool), 0) for table in tables)

    def row(self, pool: Pool, engine: Engine) -> Row:
        """Return an engine's entry in `/workers`, for one of the pools that it is in."""
        work, world = engine.work, self._scheduler.world
        return {
            "url": engine.url,
            "server": engine.server,
            "worker_type": pool.value,
            "is_healthy": engine.takes(pool),
            "is_draining": pool in engine.draining,
            "load": engine.load_in(pool),
            "models": list(engine.models),
            "problem": engine.problem or engine.role_mismatch,
            "doing": world.ranks[engine].doing(),
            "other_load": work.others,
            "slots": work.slots,
            "kv_usage": work.report and work.report.kv_usage,
            "follows_kv_events": engine in world.caches.blocks.followed,
            **({"streams": world.ranks[engine].streams} if pool is BOTH else {}),
            "unpaired": world.pairs.reasons(engine, pool),
        }

    async def workers(self) -> list[Row]:
        """List the engines. One that drains is listed until it has left every replica."""
        return self._workers(await self._peers.ask_all(Look(None), View))

    def caveat(self) -> str:
        urls = ", ".join(self._dialler.unreached)
        return urls and f"Replicas that are not linked have not heard of this yet: {urls}."

    def warn_of_targets(self) -> None:
        """Log the targets that a model's engines cannot meet, every few minutes."""
        now, world = time.monotonic(), self._scheduler.world
        for model in filter(None, self._scheduler.traffics) if self._status.targets_apply() else ():
            is_due = now >= self._warned_at.get(model, -_WARN_SECS) + _WARN_SECS
            found = is_due and reach(self._scheduler, model, now)
            if found and (text := unreachable(found, world.targets(model))):
                self._warned_at[model] = now
                logger.warning("%s: %s", model, text)

    async def describe(
        self, request_id: str, obstacle: Callable[[], str], problems: Mapping[str, str]
    ) -> dict[str, Any]:
        """Put together `/status`. `obstacle` tells why this replica is not ready, if it is not."""
        theirs, me = await self._peers.ask_all(Look(request_id), View), self._peers.me
        views = [(me, own := self._view(request_id)), *((p.hello, v) for p, v in theirs.items())]
        views.sort(key=lambda each: (each[0].since, each[0].id))
        warnings = [*self._status.sentences("kv"), *self._fleet_warnings(), *own.warnings]
        notes = self._status.sentences("quota")  # which are no fault of the cluster's
        for peer, view in theirs.items():
            warnings += [f"Replica {peer.hello.name}: {each}" for each in view.warnings]
            if view.settings != own.settings:
                notes.append(
                    f"Replica {peer.hello.name} has other teams, targets, policies or queue "
                    "settings than this one. That is usual during a rollout."
                )
        warnings += self._dialler.warnings()
        waiting = sum((Counter(view.waiting) for _, view in views), Counter[str]())
        scheduler, refused = self._scheduler, self._status.sentences("failed", "refused")
        status: dict[str, Any] = {
            "ready": not (why := obstacle()),
            "problems": problems,
            "warnings": [*refused, *notes, *warnings],
            "workers": self._workers(theirs),
            "replicas": [self._replica(hello, view) for hello, view in views],
            **_requests(views, request_id),
            **self._status.describe(
                waiting, scheduler.world.targets, lambda m: reach(scheduler, m, time.monotonic())
            ),
        }
        missed = self._status.missed_targets(names_models=len(status["models"]) > 1)
        return verdict(status, why, self._fleet.expected, [*refused, *missed, *warnings]) | status

    def _replica(self, hello: Hello, view: View) -> Row:
        decider = self._peers.decider.hello if self._peers.decider else self._peers.me
        return {
            "name": hello.name,
            "release": hello.release,
            "is_this_one": hello.id == self._peers.me.id,
            "decides": hello.id == decider.id,
            "is_draining": hello.is_leaving,
            "requests": view.open_requests,
        }

    def _workers(self, views: Mapping[Peer, View]) -> list[Row]:
        rows = {(p.value, engine.url): self.row(p, engine) for p, engine in self._fleet.members()}
        for row in (row for view in views.values() for row in view.leaving):
            rows.setdefault((row["worker_type"], row["url"]), row)
        return sorted(rows.values(), key=lambda row: POOLS.index(read_pool(row["worker_type"])))

    def _view(self, request_id: str | None) -> View:
        self._status.collect()  # which the peers get ahead of the answer
        return View(
            [self.row(pool, each) for pool, each in self._fleet.members() if pool in each.draining],
            self._settings,
            self.open_requests(),
            self._scheduler.waiting.by_team(),
            self.own_warnings(),
            [] if request_id is None else self._status.requests.find(request_id),
            self._status.requests.longest_open() if request_id == "" else [],
        )

    def _fleet_warnings(self) -> list[str]:
        return [
            *(
                f"KV transfers from {prefill.url} to {decode.url} keep failing ({cause}), so that "
                f"pair is set aside. {kv_fix(cause)}"
                for prefill, decode, cause in self._scheduler.world.pairs.failing()
            ),
            *(f"{each.url}: {each.role_mismatch}." for each in self._fleet if each.role_mismatch),
        ]

    def _own_queues(self) -> dict[str, int]:
        """Count each model's queue for its two-way pool, if any, or else the one that it lacks."""
        scheduler, queues = self._scheduler, {}
        pools = self._fleet.model_pools() if scheduler.waiting else {}
        for model, wait in scheduler.last_waits.items() if pools else ():
            pool = (model or "", BOTH if (model, BOTH) in pools else wait.lacks)
            queues[_key(pool)] = scheduler.waiting.length(model)
        return queues

    def _own_needs(self) -> Needs:
        counts = {} if self._peers.decider else self.wanted()
        return Needs(self._own_queues(), {_key(pool): count for pool, count in counts.items()})

    def _forget(self, peer: Peer) -> None:
        self._needs.pop(peer, None)


def _requests(views: Sequence[tuple[Hello, View]], request_id: str) -> dict[str, Any]:
    found = [each | {"replica": hello.name} for hello, view in views for each in view.requests]
    found.sort(key=lambda each: each["time"] + each["secs"], reverse=True)
    found, is_exact = best_matches(found, request_id, lambda each: each["request_id"])
    running = [each | {"replica": hello.name} for hello, view in views for each in view.running]
    running.sort(key=lambda each: each["time"])
    return {"requests": found, "is_exact_match": is_exact, "running": running[:SHOWN_OPEN]}


def _key(pool: ModelPool) -> str:
    return f"{pool[1].value} {pool[0]}"
