"""The read of one stripe: asks a prefill rank for it, and writes its parts to the cache."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from baton_connector.layout.groups import Group
from baton_connector.layout.pages import Selection
from baton_connector.layout.parts import part_of
from baton_connector.ledger.loads import Start
from baton_connector.memory.base import KVMemory
from baton_connector.transfer.channel import Channel
from baton_connector.transport.chunks import CHUNK_BYTES
from baton_connector.transport.session import Session
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import (
    PROGRESS,
    VERDICT,
    Accept,
    Pending,
    Piece,
    Read,
    Refuse,
    new_nonce,
)


class RankRead:
    def __init__(
        self,
        order: Start,
        pieces: tuple[Piece, ...],
        memory: KVMemory,
        groups: Sequence[Group],
    ) -> None:
        self._order, self._pieces = order, pieces
        self._memory, self._groups = memory, groups
        self._positions = tuple(
            (first, first + len(block_ids))
            for first, block_ids in zip(order.first_positions, order.block_ids, strict=True)
        )
        self._unchecked: Selection | None = None
        self.was_answered = False  # once it is, it cannot be retried on another connection
        self.has_last = False  # the last part has been offered, so the prefill has ended
        self.awaits_prefill = self.by_ring = False
        self.num_bytes = self.early_bytes = 0
        self.waited_secs = 0.0  # for the prefill
        self.link_secs = 0.0

    def run(self, channel: Channel) -> None:
        order, self.by_ring = self._order, channel.ring is not None
        read = Read(
            new_nonce(),
            order.ticket.lease_id,
            order.ticket.digest,
            self._pieces,
            self._positions,
            CHUNK_BYTES,
            order.num_tokens,
            self.by_ring,
            channel.in_clear,
            follows=order.ticket.is_early,
        )
        channel.session.send(read)
        parts = self._parts(channel.session, read)
        try:
            with contextlib.closing(self._memory.write_parts(parts, CHUNK_BYTES)) as chunks:
                channel.carrier.receive_chunks(chunks, read.nonce)
        except BaseException:
            if self._unchecked is not None:
                self._memory.erase_unchecked(self._unchecked)
            raise

    def _parts(self, session: Session, read: Read) -> Iterator[Selection]:
        num_tokens = 0
        while not self.has_last:
            offer = self._await_offer(session, read)
            if read.follows:
                part = self._part(range(num_tokens, offer.num_tokens))
            else:
                part = Selection(self._pieces, self._order.block_ids, read.num_tokens)
            if offer.num_bytes != (num_bytes := self._memory.measure(part)):
                raise TransferError(
                    Reason.MALFORMED, f"the peer offers {offer.num_bytes} bytes, not {num_bytes}"
                )
            num_tokens, self.has_last = part.num_tokens, part.num_tokens == read.num_tokens
            self._unchecked, began = part, time.monotonic()
            yield part
            self.link_secs += time.monotonic() - began
            self._unchecked = None
            self.num_bytes += num_bytes
            self.early_bytes += 0 if self.has_last else num_bytes

    def _await_offer(self, session: Session, read: Read) -> Accept:
        self.awaits_prefill, began = read.follows, time.monotonic()
        while True:
            verdict = session.receive(PROGRESS) if read.follows else session.receive(VERDICT)
            self.was_answered = True
            if not isinstance(verdict, Pending):
                break
        self.awaits_prefill = False
        self.waited_secs += time.monotonic() - began if read.follows else 0
        if isinstance(verdict, Refuse):
            raise verdict.as_error()
        return verdict

    def _part(self, tokens: range) -> Selection:
        order = self._order
        if not tokens or tokens.stop > order.num_tokens:
            detail = f"the peer offers tokens {tokens.start} to {tokens.stop} of {order.num_tokens}"
            raise TransferError(Reason.MALFORMED, detail)
        positions, skipped = part_of(self._positions, self._groups, tokens, order.num_tokens)
        places = zip(positions, order.first_positions, order.block_ids, strict=True)
        block_ids = [
            ids[start - first : stop - first] if stop else ()
            for (start, stop), first, ids in places
        ]
        return Selection(self._pieces, block_ids, tokens.stop, skipped)
