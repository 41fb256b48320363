"""Keeps the teams' accounts among replicas: all count each charge, and the decider admits it."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import count

from baton_proxy.formats import errors
from baton_proxy.loop.jobs import until
from baton_proxy.replicas.messages import Admission, Admit, Charged, Debts, Ping, Settled
from baton_proxy.replicas.peers import Peer, Peers
from baton_proxy.teams.team import MAX_RUNNING, MUST_WAIT, Answers, Charge, Team, Teams

# A request waits so long for the team's others to end: since one last did, and in all.
_QUIET_SECS, _MOST_WAIT_SECS = 5.0, 30.0
_LOOK_SECS = 0.005


class Accounts:
    def __init__(self, teams: Teams, peers: Peers) -> None:
        self._teams, self._peers, self._numbers = teams, peers, count()
        self._own: dict[Charge, tuple[int, Team]] = {}
        self._theirs: dict[Peer, dict[int, tuple[Charge, Team]]] = {}
        self._lines = defaultdict[str, asyncio.Lock](asyncio.Lock)  # these two are by team
        self._waiting = Counter[str]()
        peers.on_linked.append(self._introduce)
        peers.on_lost.append(self._forget)
        peers.handle(Admit, self._take_admit)
        peers.handle(Charged, self._take_charged)
        peers.handle(Settled, self._take_settled)
        peers.handle(Debts, self._take_debts)

    async def admit(self, team: Team, prompt_tokens: int, answers: Answers) -> Charge:
        """Open a request's charge. Raises a 429, or a 400 if it could never be admitted."""
        if answers.number > (most := team.settings.max_running or math.inf):
            raise errors.bad_request(
                f"The request asks for {answers.number} answers, and team {team.name} may have "
                f"{most} at once (max-running). Lower `n`, or send fewer prompts together."
            )

        def estimate() -> Charge:
            return team.estimate(prompt_tokens, answers, time.monotonic())

        charge, number = estimate(), next(self._numbers)
        if team.has_limits:
            is_behind = charge.risk_tokens and self._waiting[team.name]
            obstacle = MUST_WAIT if is_behind else await self._obstacle(number, team, charge)
            if obstacle and obstacle[0] == MAX_RUNNING and self._theirs:
                # Its client may have come straight from the end of a request on another replica.
                await self._peers.ask_all(Ping(), type(None))
                obstacle = await self._obstacle(number, team, charge)
            if obstacle == MUST_WAIT:
                self._waiting[team.name] += 1
                try:
                    charge, obstacle = await self._wait(number, team, estimate)
                finally:
                    self._waiting[team.name] -= 1
            if obstacle:
                limit, secs = obstacle
                raise errors.over_limit(team.name, limit, getattr(team.settings, limit), secs)
        team.open(charge, time.monotonic())
        self._own[charge] = number, team
        if self._theirs and self._teams.are_defined:
            self._peers.tell(_charged(number, team, charge, None))
        return charge

    def settle(self, charge: Charge, prompt_tokens: int, output_tokens: int) -> None:
        number, team = self._own.pop(charge)
        team.settle(charge, prompt_tokens, output_tokens, time.monotonic())
        if self._theirs:
            self._peers.tell(Settled(number, prompt_tokens, output_tokens), team.has_limits)

    async def _wait(
        self, number: int, team: Team, estimate: Callable[[], Charge]
    ) -> tuple[Charge, tuple[str, int] | None]:
        """Wait in line until the team's running requests leave room for the worst case."""
        began = time.monotonic()
        async with self._lines[team.name]:
            while True:
                charge, ended_at = estimate(), team.ended_at  # each end has taught it more
                if (obstacle := await self._obstacle(number, team, charge)) != MUST_WAIT:
                    return charge, obstacle
                deadline = min(began + _MOST_WAIT_SECS, max(began, team.ended_at) + _QUIET_SECS)
                if (left_secs := deadline - (now := time.monotonic())) <= 0:
                    return charge, (MUST_WAIT[0], math.ceil(team.secs_to_an_end(now)))
                await until(lambda: team.ended_at != ended_at, left_secs, _LOOK_SECS)  # noqa: B023

    async def _obstacle(self, number: int, team: Team, charge: Charge) -> tuple[str, int] | None:
        size = charge.slots, charge.risk_tokens
        question = Admit(number, team.name, charge.tokens, *_limits(team), *size)
        while (decider := self._peers.decider) is not None:
            try:
                admission = await self._peers.ask(decider, question, Admission)
            except BaseException:  # its client has left
                decider.send(Settled(number, 0, 0))
                raise
            if admission is not None:
                if admission.is_judged:
                    return admission.obstacle
                break  # in a rollout, each replica holds a team to the limits that it was given
        return team.obstacle(charge, time.monotonic())

    def _take_admit(self, peer: Peer, admit: Admit) -> Admission:
        team = self._teams.get(admit.team)
        if team is None or _limits(team) != (admit.limits, admit.requests_per_minute):
            return Admission(is_judged=False)
        charge = Charge(admit.tokens, time.monotonic(), True, admit.slots, admit.risk_tokens)
        if (obstacle := team.obstacle(charge, charge.since)) is None:
            self._take_charged(peer, _charged(admit.number, team, charge, None))
        return Admission(True, obstacle)

    def _take_charged(self, peer: Peer, charged: Charged) -> None:
        theirs, now = self._theirs[peer], time.monotonic()
        if charged.number not in theirs and (team := self._teams.get(charged.team)) is not None:
            since = now - (charged.age_secs or 0.0)
            charge = Charge(charged.tokens, since, True, charged.slots, charged.risk_tokens)
            theirs[charged.number] = charge, team
            if charged.age_secs is None:
                team.open(charge, now)
            else:
                team.hold(charge)

    def _take_settled(self, peer: Peer, settled: Settled) -> None:
        if (found := self._theirs[peer].pop(settled.number, None)) is not None:
            charge, team = found
            team.settle(charge, settled.prompt_tokens, settled.output_tokens, time.monotonic())

    def _take_debts(self, peer: Peer, debts: Debts) -> None:
        """Take on the debts that another replica knows of, where those are greater."""
        now = time.monotonic()
        for name, team in self._teams.items():
            for allowance, theirs in ((team.tokens, debts.tokens), (team.requests, debts.requests)):
                allowance.use(max(0.0, theirs.get(name, 0.0) - allowance.used(now)), now)

    def _introduce(self, peer: Peer) -> None:
        self._theirs[peer], now, teams = {}, time.monotonic(), self._teams.items()
        tokens = {name: team.tokens.used(now) for name, team in teams}
        peer.send(Debts(tokens, {name: team.requests.used(now) for name, team in teams}))
        for charge, (number, team) in self._own.items():
            peer.send(_charged(number, team, charge, now - charge.since))

    def _forget(self, peer: Peer) -> None:
        """Close a lost peer's charges. Their teams owe what was estimated."""
        for charge, team in self._theirs.pop(peer).values():
            team.drop(charge, time.monotonic())


def _charged(number: int, team: Team, charge: Charge, age_secs: float | None) -> Charged:
    return Charged(number, team.name, charge.tokens, age_secs, charge.slots, charge.risk_tokens)


def _limits(team: Team) -> tuple[tuple[int | None, int | None], int | None]:
    given = team.settings
    return (given.max_running, given.tokens_per_minute), given.requests_per_minute
