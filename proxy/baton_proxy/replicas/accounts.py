"""Keeps the teams' accounts among replicas: all count each charge, and the decider admits it."""

import time
from itertools import count

from baton_proxy.formats import errors
from baton_proxy.replicas.messages import Admission, Admit, Charged, Debts, Ping, Settled
from baton_proxy.replicas.peers import Peer, Peers
from baton_proxy.teams.team import MAX_RUNNING, Charge, Team, Teams


class Accounts:
    def __init__(self, teams: Teams, peers: Peers) -> None:
        self._teams, self._peers, self._numbers = teams, peers, count()
        self._own: dict[Charge, tuple[int, Team]] = {}
        self._theirs: dict[Peer, dict[int, tuple[Charge, Team]]] = {}
        peers.on_linked.append(self._introduce)
        peers.on_lost.append(self._forget)
        peers.handle(Admit, self._take_admit)
        peers.handle(Charged, self._take_charged)
        peers.handle(Settled, self._take_settled)
        peers.handle(Debts, self._take_debts)

    async def admit(self, team: Team, prompt_tokens: int, answer_tokens: int) -> Charge:
        """Open a request's charge, or raise a 429. `answer_tokens` is its limit, or a guess."""
        charge = team.estimate(prompt_tokens, answer_tokens, time.monotonic())
        number = next(self._numbers)
        if team.has_limits:
            obstacle = await self._obstacle(number, team, charge)
            if obstacle and obstacle[0] == MAX_RUNNING and self._theirs:
                # Its client may have come straight from the end of a request on another replica.
                await self._peers.ask_all(Ping(), type(None))
                obstacle = await self._obstacle(number, team, charge)
            if obstacle:
                limit, secs = obstacle
                raise errors.over_limit(team.name, limit, getattr(team.settings, limit), secs)
        team.open(charge, time.monotonic())
        self._own[charge] = number, team
        if self._theirs and self._teams.are_defined:
            self._peers.tell(Charged(number, team.name, charge.tokens, None))
        return charge

    def settle(self, charge: Charge, prompt_tokens: int, output_tokens: int) -> None:
        number, team = self._own.pop(charge)
        team.settle(charge, prompt_tokens, output_tokens, time.monotonic())
        if self._theirs:
            self._peers.tell(Settled(number, prompt_tokens, output_tokens), team.has_limits)

    async def _obstacle(self, number: int, team: Team, charge: Charge) -> tuple[str, int] | None:
        question = Admit(number, team.name, charge.tokens, _limits(team))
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
        if (team := self._teams.get(admit.team)) is None or _limits(team) != admit.limits:
            return Admission(is_judged=False)
        now = time.monotonic()
        if (obstacle := team.obstacle(Charge(admit.tokens, now), now)) is None:
            self._take_charged(peer, Charged(admit.number, admit.team, admit.tokens, None))
        return Admission(True, obstacle)

    def _take_charged(self, peer: Peer, charged: Charged) -> None:
        theirs, now = self._theirs[peer], time.monotonic()
        if charged.number not in theirs and (team := self._teams.get(charged.team)) is not None:
            charge = Charge(charged.tokens, now - (charged.age_secs or 0.0), is_foreign=True)
            theirs[charged.number] = charge, team
            if charged.age_secs is None:
                team.open(charge, now)
            else:
                team.running[charge] = None

    def _take_settled(self, peer: Peer, settled: Settled) -> None:
        if (found := self._theirs[peer].pop(settled.number, None)) is not None:
            charge, team = found
            team.settle(charge, settled.prompt_tokens, settled.output_tokens, time.monotonic())

    def _take_debts(self, peer: Peer, debts: Debts) -> None:
        for name in debts.tokens.keys() & self._teams.keys():
            self._teams[name].owe(debts.tokens[name], time.monotonic())

    def _introduce(self, peer: Peer) -> None:
        self._theirs[peer], now = {}, time.monotonic()
        peer.send(Debts({name: team.debt(now) for name, team in self._teams.items()}))
        for charge, (number, team) in self._own.items():
            peer.send(Charged(number, team.name, charge.tokens, now - charge.since))

    def _forget(self, peer: Peer) -> None:
        """Close a lost peer's charges. Their teams owe what was estimated."""
        for charge, team in self._theirs.pop(peer).values():
            del team.running[charge]


def _limits(team: Team) -> tuple[int | None, int | None]:
    return team.settings.max_running, team.settings.tokens_per_minute
