"""Gets a ticket for a request's prefix from the engines that its fetch hint names.

    asking --a ticket--> waiting --blocks--> loading --every rank has reported--> (gone)

The request is deferred while it is asking. If no KV comes, its prompt is prefilled as usual. The
ticket itself is checked, loaded and released like any other.
"""

import functools
import logging
import math
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import msgspec
from vllm.v1.request import Request

from baton_connector.ledger.loads import Load
from baton_connector.transfer.calls import borrow
from baton_connector.vllm_adapter import releases
from baton_connector.vllm_adapter.scheduler.decode import DecodeSide
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.fetching import FetchHint, read_hint, verify_address
from baton_connector.wire.messages import Fetched, Lent, Wanted
from baton_connector.wire.ticket import carries_ticket, new_lease_id, unverified_ticket
from baton_connector.wire.traits import Traits, is_rbln

logger = logging.getLogger("vllm.baton")

_HINT_ERROR = 0.25  # a proxy estimates tokens from text

_Answer = Lent | TransferError | None  # None if it came too late


@dataclass
class _Fetch:
    request: Request
    hint: FetchHint
    lease_id: str = field(default_factory=new_lease_id)
    holders: list[Address] = field(default_factory=list)  # until their answers have been read
    answers: dict[Address, _Answer] = field(default_factory=dict)  # other threads write them
    first_counts: tuple[int, int] | None = None
    local_tokens: int = 0  # of the request's own hit
    offered_tokens: int = 0  # of the longest prefix on offer
    num_tokens: int = 0  # that are being loaded
    began_at: float = 0.0  # when the load began


class Fetches:
    def __init__(
        self, setup: Setup, decode: DecodeSide, traits: Traits, tell: Callable[[Fetched], None]
    ) -> None:
        self._setup, self._decode, self._stats, self._tell = setup, decode, setup.stats, tell
        self._token_bytes = traits.token_bytes
        block_tokens = math.lcm(*(group.block_size for group in setup.groups))
        # RBLN's kernels resume a prefill only at the edge of a chunk, which may lie within a block.
        self._grain_tokens = traits.chunk_tokens if is_rbln(traits.fingerprint) else block_tokens
        # A hit ends at a boundary, and with a drafter at the one before.
        self._slack_tokens = 2 * max(self._grain_tokens, traits.hit_tokens or block_tokens)
        self._open: dict[str, _Fetch] = {}

    def admit(self, request: Request) -> None:
        params, request_id = request.kv_transfer_params, request.request_id
        try:
            if carries_ticket(params) or (hint := read_hint(params)) is None:
                return
            fetch = self._open[request_id] = _Fetch(request, hint)
            fetch.holders = list({verify_address(each, self._setup.signer) for each in hint.cards})
        except TransferError as error:
            self._decode.note_recompute(request_id, error, None)
            self._end(request_id, "failed")
            return
        if not self._can_fetch(request):
            self._end(request_id, "unneeded")
            return
        try:
            wanted = self._wanted(fetch)
            for holder in fetch.holders:
                asking = functools.partial(self._ask, holder, wanted, fetch.answers)
                threading.Thread(target=asking, name="baton-ask", daemon=True).start()
        except Exception:
            self._end(request_id, "failed")  # or it would wait for answers that cannot come
            raise

    def defers(self, request: Request, num_local_tokens: int) -> bool:
        """Whether an answer is awaited that could bring more than the request has here."""
        if (fetch := self._open.get(request.request_id)) is None:
            return False
        fetch.local_tokens = num_local_tokens
        if not fetch.holders:
            return False
        if len(fetch.answers) == len(fetch.holders):
            self._choose(fetch)
            return False
        last = request.num_prompt_tokens - 1
        return fetch.hint.is_move or num_local_tokens < last - last % self._grain_tokens

    def allocated(self, request: Request, num_external_tokens: int) -> None:
        if (fetch := self._open.get(request.request_id)) is None:
            return
        if num_external_tokens:
            fetch.num_tokens, fetch.began_at = num_external_tokens, time.monotonic()
        else:
            self._end(request.request_id, "missed" if self._is_short(fetch) else "unneeded")

    def step(self) -> None:
        now = time.monotonic()
        for request_id, fetch in list(self._open.items()):
            if fetch.holders and len(fetch.answers) == len(fetch.holders):
                self._choose(fetch)  # so that its lease is renewed while it queues
            elif fetch.num_tokens and now > fetch.began_at + fetch.hint.patience_ms / 1000:
                self._decode.give_up_load(request_id)

    def finish_loads(self, loads: Mapping[str, Load]) -> None:
        for request_id in loads.keys() & self._open.keys():
            fetch, load = self._open[request_id], loads[request_id]
            if load.outcome.error is None:
                outcome = "partial" if self._is_short(fetch) else "loaded"
                self._end(request_id, outcome, fetch.num_tokens)
                continue
            # Before vLLM 0.30, a request that keeps its own hit would count these as cached too.
            if (stats := fetch.request.prefill_stats) is not None:
                stats.set(stats.num_prompt_tokens, stats.num_local_cached_tokens, 0)
            if load.cancelled:  # the link is no faster than this, which routing must learn
                num_bytes, secs = fetch.num_tokens * self._token_bytes, time.monotonic()
                self._stats.link(load.ticket.address, num_bytes, secs - fetch.began_at)
            self._end(request_id, "slow" if load.cancelled else "failed")

    def ended(self, request: Request) -> None:
        if request.request_id in self._open:
            self._end(request.request_id, "unneeded")

    def _is_short(self, fetch: _Fetch) -> bool:
        """Whether much of what was hinted must be computed. A move hints at the whole prompt."""
        hint, reached = fetch.hint, max(fetch.local_tokens, fetch.offered_tokens)
        if fetch.request.num_prompt_tokens - reached <= self._slack_tokens:
            return False
        lacking = hint.num_tokens - fetch.num_tokens
        return hint.is_move or lacking > max(self._slack_tokens, hint.num_tokens * _HINT_ERROR)

    def _can_fetch(self, request: Request) -> bool:
        """Whether tokens and media hashes identify the request's KV, and it needs no logits."""
        return not (
            request.prompt_embeds is not None
            or request.resumable
            or releases.needs_logits(request)
            or (request.mm_features and not self._setup.hashes_media)
        )

    def _wanted(self, fetch: _Fetch) -> Wanted:
        request, media = fetch.request, fetch.request.mm_features
        return Wanted(
            fetch.lease_id,
            array("q", request.prompt_token_ids or ()).tobytes(),
            request.cache_salt or None,
            request.lora_request.lora_name if request.lora_request else None,
            tuple((f.identifier, f.mm_position.offset, f.mm_position.length) for f in media),
            self._grain_tokens,
            fetch.hint.patience_ms,
            request.request_id.rpartition("-")[0] if fetch.hint.is_move else "",
        )

    def _ask(self, holder: Address, wanted: Wanted, answers: dict[Address, _Answer]) -> None:
        try:
            answers[holder] = borrow(holder, wanted, self._setup.signer)
        except TransferError as error:
            answers[holder] = error
        except Exception as error:  # unanswered, the request would wait for ever
            logger.exception("could not ask %s for a prefix", holder)
            answers[holder] = TransferError(Reason.INTERNAL, repr(error))

    def _choose(self, fetch: _Fetch) -> None:
        """Keep the longest of the prefixes that are on offer."""
        request_id, answers = fetch.request.request_id, fetch.answers
        for holder, answer in answers.items():
            if isinstance(answer, TransferError):
                self._decode.note_recompute(request_id, answer, holder)
            elif answer is not None:
                fetch.first_counts = fetch.first_counts or answer.first_counts
        if best := max(_offers(answers), key=lambda offer: offer[0], default=None):
            fetch.offered_tokens = best[0]
            fetch.holders.remove(best[1])
            self._release(fetch)
            if not self._decode.take(fetch.request, best[2]):
                self._end(request_id, "failed")
        elif any(isinstance(answer, TransferError) for answer in answers.values()):
            self._end(request_id, "failed")
        else:
            self._end(request_id, "late" if None in answers.values() else "missed")

    def _release(self, fetch: _Fetch) -> None:
        """Release the other holders' leases. A release that overtakes its query is remembered."""
        while fetch.holders:
            if fetch.answers.get(holder := fetch.holders.pop()) != Lent():
                self._decode.release(holder, fetch.lease_id)

    def _end(self, request_id: str, outcome: str, num_tokens: int = 0) -> None:
        self._stats.fetch(outcome, num_tokens)
        if (fetch := self._open.pop(request_id, None)) is not None:
            self._release(fetch)
            self._tell(Fetched(fetch.hint.id, outcome, num_tokens, fetch.first_counts))


def _offers(answers: Mapping[Address, _Answer]) -> Iterator[tuple[int, Address, object]]:
    """Yield the length, holder and ticket of each offer. An unreadable ticket is skipped."""
    for holder, answer in answers.items():
        if isinstance(answer, Lent) and answer.kv_transfer_params:
            try:
                params = msgspec.json.decode(answer.kv_transfer_params)
                yield unverified_ticket(params).num_tokens, holder, params
            except (msgspec.DecodeError, TransferError) as error:
                logger.warning("the ticket that %s has lent is unreadable: %s", holder, error)
