"""The proxy: which engines it has, and whether it splits a request."""

import asyncio
import secrets
from typing import NamedTuple

import msgspec

from baton_deploy.check.calls import Refusal, Server
from baton_deploy.check.engine import COMPLETIONS, Engine
from baton_deploy.check.findings import Fault, ProxyResult, Status
from baton_deploy.check.pairs.handover import Handover
from baton_proxy.fleet.engine import BOTH, Role, read_pool
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.upstream.endpoint import plain_engine_url

_FIRST_TOKENS = 96  # above the default --min-prefill-tokens
_MOST_TOKENS = 8192
_TRIES = 3
_PAUSE_SECS = 0.2
_TOO_SHORT = (Unsplit.SHORT_PROMPT, Unsplit.CACHED_ON_DECODE)


class Worker(msgspec.Struct):
    url: str
    worker_type: str  # a `Pool`, once it has been read
    is_healthy: bool
    is_draining: bool = False
    problem: str | None = None


class _Workers(msgspec.Struct):
    workers: list[Worker]
    problems: dict[str, str] = {}


class _Record(msgspec.Struct):
    request_id: str
    unsplit: str | None


class _Status(msgspec.Struct):
    requests: list[_Record]


class ProxyServers(NamedTuple):
    """The proxy as clients and admins call it: two keys, and two ports with --admin-port."""

    clients: Server
    admin: Server


class Proxy:
    def __init__(self, servers: ProxyServers) -> None:
        self._servers, self.clients = servers, servers.clients
        self._problems: dict[str, str] = {}
        self.result = ProxyResult(servers.clients.url)
        self.workers: list[Worker] = []

    async def check_reach(self) -> str:
        await self._list_workers()
        return f"lists {len(self.workers)} engines that are not draining"

    async def takes_key(self) -> bool:
        """Try the client key now, since the check that needs it may be minutes away."""
        try:
            await self._servers.clients.fetch("/v1/models")
        except Fault as fault:
            if fault.cause == "wrong_key":
                self.result.note("split", fault)
        return not self.result.has_failed

    async def _list_workers(self) -> None:
        try:
            listed = await self._servers.admin.ask("/workers", _Workers)
        except Refusal as refusal:
            if refusal.code == 404:
                refusal.fix = (
                    "if it is Baton's proxy, give its --admin-port; name an engine with --prefill "
                    "or --decode"
                )
            raise
        try:
            for worker in listed.workers:
                worker.url, worker.worker_type = (
                    plain_engine_url(worker.url),
                    read_pool(worker.worker_type),
                )
        except ValueError as error:
            raise self._servers.admin.misread("/workers", str(error)) from None
        self.workers = [worker for worker in listed.workers if not worker.is_draining]
        self._problems = listed.problems

    async def check_pools(self, roles: list[Role]) -> str:
        # Asked again, since a proxy that has just started is ready before it has probed them all.
        await self._list_workers()
        problems = [f"{source}: {problem}" for source, problem in self._problems.items()]
        for role in roles:
            if not any(worker.worker_type in (role, BOTH) for worker in self.workers):
                raise Fault(
                    "empty_pool",
                    "; ".join([f"it has no {role.value} engine", *problems]),
                    f"start one, and check the proxy's --{role.value} or --{role.value}-selector",
                )
        if out := [worker for worker in self.workers if not worker.is_healthy]:
            raise Fault(
                "engine_out",
                "; ".join(f"it sends nothing to {each.url}: {each.problem}" for each in out),
                "wait for an engine that is starting; else see its log, and the proxy's engine key",
            )
        if problems:
            fix = "mend what it names; until then the proxy may miss engines"
            raise Fault("discovery", "; ".join(problems), fix, Status.WARN)
        return f"it has engines for {' and '.join(role.value for role in roles)}, all healthy"

    async def check_split(self, pair: Handover) -> str:
        """Check that the proxy splits a request. `pair` gives only the model and tokenizer."""
        most = min(_MOST_TOKENS, (pair.context_tokens or _MOST_TOKENS) - 1)
        length = min(_FIRST_TOKENS, most)
        while (reason := await self._why_unsplit(pair, length)) in _TOO_SHORT and length < most:
            length = min(2 * length, most)
        if reason is None:
            return f"split a prompt of {length} tokens"
        if reason == Unsplit.PLANNED:
            return f"ran a prompt of {length} tokens unsplit, as its TTFT and ITL targets allow"
        detail = f"it ran a prompt of {length} tokens unsplit, for the reason {reason}"
        if reason in _TOO_SHORT:
            raise Fault(reason, detail, "lower its --min-prefill-tokens")
        fix = "mend any failure of an engine or pair; else see the proxy's /workers and its log"
        raise Fault(reason, detail, fix)

    def explain(self, engine: Engine) -> None:
        """Correct the advice for an engine that the proxy reaches and this host does not."""
        is_well = any(each.url == engine.url and each.is_healthy for each in self.workers)
        for finding in engine.result.checks:
            if is_well and finding.cause == "no_connection":
                finding.fix = "the proxy reaches it, so run this command where the proxy runs"

    async def _why_unsplit(self, pair: Handover, length: int) -> str | None:
        """Send a request, and return its own record's reason for running unsplit, if any."""
        for _ in range(_TRIES):
            request_id = f"baton-check-{secrets.token_hex(8)}"
            prompt = await pair.new_prompt(length)
            try:
                await self._servers.clients.fetch(COMPLETIONS, prompt.body(2), request_id)
            except Refusal as refusal:
                if refusal.code == 404:
                    refusal.fix = "give the clients' port in the URL, and any other as --admin-port"
                if refusal.code != 429:
                    raise
                why = "it is overloaded, and refused the request"
                await asyncio.sleep(_PAUSE_SECS)
                continue
            if (record := await self._find(request_id)) is not None:
                return record.unsplit
            why = "it answered, but /status has no record of whether it split the request"
        fix = (
            "check again when it is less busy, at the address of one replica if they are not linked"
        )
        raise Fault("undecided", why, fix, Status.WARN)

    async def _find(self, request_id: str) -> _Record | None:
        for _ in range(_TRIES):  # a record is made just after its answer is sent
            try:
                records = (await self._servers.admin.ask("/status", _Status)).requests
            except Refusal as refusal:
                if refusal.code == 404:  # not Baton's proxy, though it has /workers
                    return None
                raise
            if found := [record for record in records if record.request_id == request_id]:
                return found[0]
            await asyncio.sleep(_PAUSE_SECS)
        return None
