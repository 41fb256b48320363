"""The tickets that a decode engine has accepted, as its scheduler side sees them.

    waiting --start--> loading --every rank has reported--> (gone)
       |                |   ^
       |                cancel
       +--local hit or abort------------------------------> (gone)

A ticket is spent once it leaves `waiting`, so a preempted or failed request is offered nothing.
Whichever way a ticket goes, it is returned exactly once, for its lease to be released.
"""

from collections.abc import Collection
from dataclasses import dataclass

from baton_connector.wire.failure import TransferError
from baton_connector.wire.ticket import Ticket


@dataclass(frozen=True)
class Start:
    request_id: str
    ticket: Ticket
    first_positions: tuple[int, ...]  # for each cache group: where in the prompt `block_ids` begin
    block_ids: tuple[tuple[int, ...], ...]
    num_tokens: int = 0  # the prompt tokens that the request has once the blocks are loaded


@dataclass(frozen=True)
class Cancel:
    request_id: str


@dataclass(frozen=True)
class Outcome:
    """How a load went on one rank or, once merged, on all."""

    num_bytes: int = 0
    secs: float = 0.0
    error: TransferError | None = None
    shared_bytes: int = 0  # those of `num_bytes` that came through shared memory
    early_bytes: int = 0  # those of `num_bytes` that came while the prefill was still running
    link_secs: float = 0.0  # the part of `secs` in which KV was moving

    def merged(self, other: "Outcome") -> "Outcome":
        return Outcome(
            self.num_bytes + other.num_bytes,
            max(self.secs, other.secs),
            self.error or other.error,
            self.shared_bytes + other.shared_bytes,
            self.early_bytes + other.early_bytes,
            max(self.link_secs, other.link_secs),
        )


@dataclass
class Load:
    ticket: Ticket
    outcome: Outcome
    cancelled: bool = False


class Loads:
    def __init__(self) -> None:
        self._waiting: dict[str, Ticket] = {}
        self._loading: dict[str, Load] = {}
        self._orders: list[Start | Cancel] = []

    @property
    def waiting(self) -> Collection[str]:
        return self._waiting.keys()

    @property
    def any_loading(self) -> bool:
        return bool(self._loading)

    def accept(self, request_id: str, ticket: Ticket) -> None:
        self._waiting[request_id] = ticket

    def is_waiting(self, request_id: str) -> bool:
        return request_id in self._waiting

    def ticket(self, request_id: str) -> Ticket | None:
        """Return the request's ticket, unless it has been used."""
        return self._waiting.get(request_id)

    def is_loading(self, request_id: str) -> bool:
        return request_id in self._loading

    def start(
        self,
        request_id: str,
        first_positions: tuple[int, ...],
        block_ids: tuple[tuple[int, ...], ...],
        num_tokens: int,
    ) -> None:
        ticket = self._waiting.pop(request_id)
        self._loading[request_id] = Load(ticket, Outcome())
        self._orders.append(Start(request_id, ticket, first_positions, block_ids, num_tokens))

    def drop(self, request_id: str) -> Ticket | None:
        """Give up a ticket that has not been used, and return it."""
        return self._waiting.pop(request_id, None)

    def cancel(self, request_id: str) -> None:
        """Stop a load in progress. It still ends through `finish`: ranks may be writing."""
        load = self._loading.get(request_id)
        if load is not None and not load.cancelled:
            load.cancelled = True
            self._orders.append(Cancel(request_id))

    def report(self, request_id: str, outcome: Outcome) -> None:
        if (load := self._loading.get(request_id)) is not None:
            load.outcome = load.outcome.merged(outcome)

    def finish(self, request_id: str) -> Load | None:
        """End a load that every rank has reported. None for another connector's request."""
        return self._loading.pop(request_id, None)

    def take_orders(self) -> list[Start | Cancel]:
        orders, self._orders = self._orders, []
        return orders
