"""Leases the prefixes that this engine has cached to the engines that ask for them.

A query waits for the end of the step that runs, and for nothing else: it takes no slot, no new
block and no turn in the queue. The lease opens in the ranks as the next step begins.
"""

import logging
import time
from array import array
from collections import deque
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from baton_connector.ledger.leases import Open
from baton_connector.vllm_adapter.identity import prompt_digest
from baton_connector.vllm_adapter.internals import EngineHandles
from baton_connector.vllm_adapter.scheduler.prefill import PrefillSide
from baton_connector.vllm_adapter.scheduler.prefix_cache import Pin, PrefixCache
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.wire.fetching import sign_address
from baton_connector.wire.messages import Lent, Wanted
from baton_connector.wire.ticket import write_ticket

logger = logging.getLogger("vllm.baton")

_SIGN_EVERY_SECS = 1.0  # the address is signed again, in case the secret has changed


@dataclass
class _Query:
    wanted: Wanted
    request: Request
    digest: str
    answer: "futures.Future[Lent]"


@dataclass
class _Loan:
    pin: Pin
    ranks_left: int


class Lender:
    def __init__(
        self,
        setup: Setup,
        engine: EngineHandles,
        cache: PrefixCache,
        prefill: PrefillSide,
        num_ranks: int,
        num_blocks: int,
        unverified_steps: int,
    ) -> None:
        """`unverified_steps` is how long another connector's load can fail unnoticed."""
        self._setup, self._engine, self._cache = setup, engine, cache
        self._prefill, self._stats = prefill, setup.stats
        self._num_ranks, self._most_blocks = num_ranks, num_blocks // 2
        self._unverified_steps, self._steps = unverified_steps, 0
        self._unverified_hits: dict[
            str, tuple[int, int]
        ] = {}  # a request's own hit, and until which step
        self._queries: deque[_Query] = deque()
        self._loans: dict[str, _Loan] = {}  # by their requests' ids
        self._adapters: dict[str, tuple[LoRARequest, str] | None] = {}  # with their digests
        self._streams: dict[str, tuple[Request, Any]] = {}  # that may move, with their token counts
        self._signed_address, self._sign_at = "", 0.0
        self._is_closed = False
        prefill.control.lend = self._lend

    @property
    def has_work(self) -> bool:
        return bool(self._queries or self._loans)

    def admit(self, request: Request) -> None:
        if request.max_tokens > 1:
            self._streams[request.request_id] = request, request.prefill_stats
        if (adapter := request.lora_request) is not None:
            # vLLM may cache by an adapter's name alone. So a name that was reused lends nothing.
            name, now = adapter.lora_name, (adapter, self._setup.adapters.digest(request))
            known = self._adapters.setdefault(name, now)
            if known and (known[0].lora_path, known[1]) != (adapter.lora_path, now[1]):
                self._adapters[name] = None

    def note_lookup(self, request: Request, num_local_tokens: int) -> None:
        if self._unverified_steps:
            self._unverified_hits[request.request_id] = (
                num_local_tokens,
                self._steps + self._unverified_steps,
            )

    def ended(self, request: Request) -> None:
        self._streams.pop(request.request_id, None)

    def step(self) -> None:
        """Answer the queries. Call it after a step is scheduled, before its orders are taken."""
        if self._unverified_hits:
            self._unverified_hits = {
                key: each for key, each in self._unverified_hits.items() if each[1] >= self._steps
            }
        self._steps += 1
        for _ in range(len(self._queries)):
            query = self._queries.popleft()
            if query.answer.set_running_or_notify_cancel():
                try:
                    query.answer.set_result(self._answer(query))
                except Exception as error:
                    query.answer.set_exception(error)
        if (now := time.monotonic()) >= self._sign_at:
            signed = sign_address(self._prefill.address, self._setup.signer)
            if signed != self._signed_address:
                self._stats.signed_address(signed)
            self._signed_address, self._sign_at = signed, now + _SIGN_EVERY_SECS

    def note_unpinned(self, unpinned: list[str]) -> None:
        """Free the loans that every rank is done with. Each rank reports each loan once."""
        for request_id in unpinned:
            loan = self._loans[request_id]
            loan.ranks_left -= 1
            if not loan.ranks_left:
                self._loans.pop(request_id).pin.free()

    def close(self) -> None:
        self._is_closed = True
        for query in list(self._queries):
            query.answer.cancel()

    def _lend(self, wanted: Wanted) -> Lent:
        """Queue a query and wait for its answer, on its connection's thread, which hashes it."""
        known = self._adapters.get(wanted.adapter) if wanted.adapter else None
        if wanted.adapter and known is None:
            return Lent()
        answer = futures.Future[Lent]()
        try:
            request = self._cache.as_request(wanted, known[0] if known else None)
            self._queries.append(_Query(wanted, request, prompt_digest(request), answer))
            self._engine.wake()
            return answer.result(0 if self._is_closed else 1 + wanted.patience_ms / 1000)
        except (futures.TimeoutError, futures.CancelledError):
            answer.cancel()
        except Exception:
            logger.exception("could not look for a prefix that another engine has asked for")
        return Lent()

    def _answer(self, query: _Query) -> Lent:
        wanted, request = query.wanted, query.request
        counts = self._first_counts(wanted) if wanted.moved_id else None
        is_void = wanted.adapter and self._adapters[wanted.adapter] is None
        if is_void or request.request_id in self._loans:
            return Lent(first_counts=counts)
        ticket = self._prefill.ticket(request, wanted.lease_id, query.digest)
        unverified = {
            request_id: tokens for request_id, (tokens, _) in self._unverified_hits.items()
        }
        if (pin := self._cache.pin(wanted, request, unverified)) is None:
            return Lent(first_counts=counts)
        lease = Open(
            wanted.lease_id, request.request_id, ticket.digest, pin.block_ids, pin.num_tokens, True
        )
        is_moving = counts is not None  # so its blocks are held in any case
        if not ((is_moving or self._has_room_for(pin)) and self._prefill.control.open(lease)):
            pin.free()
            return Lent(first_counts=counts)
        self._loans[request.request_id] = _Loan(pin, self._num_ranks)
        self._stats.lent(pin.num_tokens)
        ticket = msgspec.structs.replace(ticket, num_tokens=pin.num_tokens)
        return Lent(msgspec.json.encode(write_ticket(ticket, self._setup.signer)), counts)

    def _has_room_for(self, pin: Pin) -> bool:
        """Whether another pin leaves the engine's own requests enough blocks."""
        pins = [pin, *(loan.pin for loan in self._loans.values())]
        blocks = set[int]().union(*(table for each in pins for table in each.block_ids))
        return len(pins) == 1 or len(blocks) <= self._most_blocks

    def _first_counts(self, wanted: Wanted) -> tuple[int, int] | None:
        """Return a moving stream's cached-token counts, which its usage must still report."""
        for request_id, (request, stats) in self._streams.items():
            if request_id.rpartition("-")[0] == wanted.moved_id and request.num_output_tokens:
                prompt = array("q", request.prompt_token_ids or ()).tobytes()
                is_same = (request.cache_salt or None) == wanted.salt
                if is_same and wanted.token_ids.startswith(prompt):
                    return stats.num_cached_tokens, getattr(stats, "num_cache_creation_tokens", 0)
        return None
